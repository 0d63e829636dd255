"""Conversion of the records in a pickle of ppojax 0.3.0 to a `Model`.

Every attribute that is read from a `Record` here has the name that it had in 0.3.0, and must never be renamed.
"""

import types
from typing import Any, Self

import numpy as np

from ppojax.analysis.data.design import AliasedColumns, Design
from ppojax.analysis.data.expression import Expression
from ppojax.analysis.data.factors import Factor
from ppojax.analysis.data.groups import Groups
from ppojax.analysis.data.normalization import normalize_text
from ppojax.analysis.data.sample import Sample
from ppojax.analysis.fitted_model import FittedModel
from ppojax.analysis.inference.bootstrap import Bootstrap, Resampling
from ppojax.analysis.inference.covariance import Covariance, ModelBased, Sandwich
from ppojax.analysis.model import Model
from ppojax.analysis.specification import ModelSpecification
from ppojax.analysis.storage.restored_fit import RestoredFit
from ppojax.batch.dataset import Dataset
from ppojax.batch.results import BatchFit
from ppojax.batch.single_fit import extract_coefficients, extract_result
from ppojax.core import Coefficients, Extended, Fit, GroupEffects, Limit, RowData, Trend

_RELEASE = "0.3.0"

# A pickle holds a named tuple's values without their names. These are the names of the leading fields in 0.3.0.
_TUPLE_FIELDS = {
    "Coefficients": "thresholds beta gamma",
    "Extended": "thresholds beta gamma zeta group_sd",
    "GroupEffects": "effect se",
    "Limit": "origin direction",
    "Trend": "b tau se_b se_tau",
    "Fit": (
        "status loglik thresholds beta gamma se null_loglik score_statistic iterations active thin trend limit "
        "solution zeta group_sd groups"
    ),
    "Solution": (
        "status iterations coordinates vector pinned upper_diverges lower_diverges held direction probe limits "
        "information gradient"
    ),
    "Coordinates": "valid dependent weight",
    "Vector": "local shared",
    "Groups": "name labels codes",
}


class Record(types.SimpleNamespace):
    """The attributes of a pickled object. Each subclass has the name of the object's class."""

    # formulaic's objects are keys of dicts.
    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__

    def __new__(cls, *values: object) -> Self:
        """Store the `values` of a named tuple, which pickle passes to `__new__` alone."""
        record = super().__new__(cls)
        field_names = _TUPLE_FIELDS.get(cls.__name__, "").split()
        vars(record).update(zip(field_names, values))
        return record

    def __init__(self, *values: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        """Store the attributes of an ordinary object. Only formulaic's objects have another kind of `state`."""
        if isinstance(state, dict):
            vars(self).update(state)


def _convert_factor(old: Record) -> Factor:
    """The code is kept as 0.3.0 parsed it, even where later releases read the same formula differently."""
    return Factor(
        expression=Expression(label=old.expression.label, code=old.expression.code, variables=old.expression.variables),
        code=old.code,
        constants=old.constants,
        transform_state=old.state,
        categories=old.categories,
        width=old.width,
    )


def _convert_design(old: Record) -> Design:
    """The result has no `model_spec`. `deserialize_model` supplies one."""
    no_model_spec: Any = None
    aliases = AliasedColumns(
        column_names=old.aliases.names,
        terms=old.aliases.terms,
        formulaic_indices=old.aliases.positions,
        coefficients=old.aliases.combinations,
    )
    return Design(
        factors=[_convert_factor(factor) for factor in old.factors],
        model_spec=no_model_spec,
        predictor_frame=old.sample,
        column_names=old.names,
        term_columns=old.terms,
        term_factors={term: [_convert_factor(factor) for factor in factors] for term, factors in old.parts.items()},
        formulaic_indices=old.positions,
        offset_indices=old.offsets,
        aliases=aliases,
        scale_design=None if old.scale is None else _convert_design(old.scale),
    )


def _convert_groups(old: Record) -> Groups:
    """The column names of new rows are now normalized, so the group's column is found only by its normalized name."""
    return Groups((normalize_text(old.name),), old.labels, old.codes, effect_design=np.ones((len(old.codes), 1)))


def _convert_sample(old: Record) -> Sample:
    rows = RowData(
        y=old.y, x=old.matrix, z=old.matrix[:, :0], weights=old.weights, offset=old.offset, high=old.high, s=old.s
    )
    return Sample(
        formula=old.formula,
        response_name=old.response,
        design=_convert_design(old.design),
        levels=old.levels,
        rows=rows,
        domain=old.domain,
        link=old.link,
        method=old.method,
        has_sampling_weights=old.is_sampled,
        source_frame=old.source,
        used_columns=old.used,
        fitted_row_mask=old.kept,
        dropped_row_count=old.dropped_rows,
        prior=old.prior,
        bias_reduction=old.bias_reduction,
        level_bounds=old.bounds,
        scale_term_columns=old.s_terms,
        groupings=() if old.groups is None else (_convert_groups(old.groups),),
        stacked_sample=None if old.whole is None else _convert_sample(old.whole),
    )


def _convert_result_field(old: Any) -> Any:
    """Return a field of a fit: an array, None, or one of the public named tuples, whose field names are unchanged."""
    if not isinstance(old, Record):
        return old
    tuple_classes = {cls.__name__: cls for cls in (Coefficients, Extended, GroupEffects, Limit, Trend)}
    return tuple_classes[type(old).__name__](
        **{name: _convert_result_field(value) for name, value in vars(old).items()}
    )


def _convert_result_fields(old: Record, names: list[str]) -> dict[str, Any]:
    return {name: _convert_result_field(getattr(old, name)) for name in names}


def _compute_largest_gradient(solution: Record) -> float:
    """Return the `max_gradient` that the summary of 0.3.0 reported."""
    local = np.where(solution.pinned.local, 0, solution.gradient.local)
    shared = np.where(solution.pinned.shared, 0, solution.gradient.shared)
    largest = max(np.abs(local).max(initial=0), np.abs(shared).max(initial=0))
    return float(solution.coordinates.weight[0] * largest)


def _convert_fit(old: Record, dataset: Dataset) -> RestoredFit:
    """0.3.0 stored the solver's result, with padding and a batch axis."""
    padded_fit = old._padded_fit
    field_names = [name for name in vars(padded_fit) if name != "solution"]
    result = Fit(**_convert_result_fields(padded_fit, field_names), solution=None)
    return RestoredFit(
        dataset,
        stored_result=extract_result(result, dataset, dataset.spec.n_levels),
        stored_null_vector=extract_coefficients(_convert_result_field(padded_fit.solution.probe), dataset),
        stored_largest_gradient=_compute_largest_gradient(padded_fit.solution),
        release=_RELEASE,
    )


def _convert_draws(old: Record) -> BatchFit:
    field_names = [name for name in vars(old) if name not in ("_separated", "limit")]  # `limit` is a cached property
    separated = [(indices, _convert_result_field(limit)) for indices, limit in old._separated]
    fields = _convert_result_fields(old, field_names)
    return BatchFit(**fields, group_correlation=None, family="cumulative", _separated=separated)


def _convert_bootstrap(old: Record, fitted_model: FittedModel) -> Bootstrap:
    resampling = Resampling(
        row_indices=old._resampling.rows,
        cell_weights=old._resampling.weights,
        unit_indices=old._resampling.units,
        unit_counts=old._resampling.sizes,
        replicate_count=old._resampling.replicates,
        seed=old._resampling.seed,
    )
    return Bootstrap(
        fitted_model,
        old.clusters,
        draws=_convert_draws(old.draws),
        resampling=resampling,
        deviations=old._deviations,
        is_usable=old._usable,
    )


def _convert_covariance(old: Record, fitted_model: FittedModel) -> Covariance:
    match type(old).__name__:
        case "Sandwich":
            return Sandwich(fitted_model, old.clusters)
        case "Bootstrap":
            return _convert_bootstrap(old, fitted_model)
    return ModelBased(fitted_model)


def convert_model(old: Record) -> Model:
    """Return a model that can be serialized. Raises AttributeError if `old` is not a `Model` of 0.3.0."""
    layout = old.covariance.layout
    specification = ModelSpecification(
        sample=_convert_sample(layout.sample), terms=layout.terms, varying=layout.varying
    )
    fitted_model = FittedModel(specification, _convert_fit(layout.fitted, specification.dataset))
    return Model.from_covariance(_convert_covariance(old.covariance, fitted_model))
