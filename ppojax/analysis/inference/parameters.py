"""Parameters: the linear functions of the coefficients that form the rows of tables and the hypotheses of Wald tests.

A parameter refers to coefficients by their indices in the vector that `flatten_coefficients` returns.
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ppojax.analysis.data.cutpoint_bases import find_independent_columns, find_independent_rows, reshape_to_matrix
from ppojax.analysis.data.groups import Groups
from ppojax.analysis.data.sample import Sample
from ppojax.analysis.fitted_model import FittedModel
from ppojax.analysis.inference import nan_notes
from ppojax.analysis.inference.covariance import Gradients
from ppojax.analysis.specification import ModelSpecification
from ppojax.batch.single_fit import SingleFit
from ppojax.core import Status

THRESHOLD_STRUCTURE = "threshold structure"  # the `term` of the parameters of structured thresholds
GROUP_SD = "(group SD)"  # the `term` of the SD of a random effect
GROUP_CORRELATION = "(group correlation)"  # the `term` of the correlation of two random effects
SCALE_PREFIX = "scale: "  # the start of the `term` and the `name` of a slope of the log scale

_CANCELLATION_TOLERANCE = 1e-8  # a sum is 0 if it is below this fraction of the sum of its absolute values


def flatten_coefficients(coefficients: Any) -> np.ndarray:
    """Concatenate the thresholds, beta, gamma, zeta, and the random effects' SDs and correlations, each row by row.

    Any leading axes are kept.
    """
    leading_shape = np.shape(coefficients.beta)[:-1]

    def flatten_leaf(leaf: np.ndarray) -> np.ndarray:
        return np.reshape(leaf, (*leading_shape, math.prod(np.shape(leaf)[len(leading_shape) :])))

    return np.concatenate([flatten_leaf(leaf) for leaf in jax.tree.leaves(coefficients)], axis=-1)


def unflatten_coefficients[Record](values: np.ndarray, template: Record) -> Record:
    """Invert `flatten_coefficients`: split the last axis of `values` into arrays with the shapes in `template`."""
    template_leaves, structure = jax.tree.flatten(template)
    segment_ends = np.cumsum([np.size(leaf) for leaf in template_leaves])
    segments = np.split(values, segment_ends[:-1], axis=-1)
    leaves = [
        segment.reshape((*values.shape[:-1], *np.shape(leaf))) for segment, leaf in zip(segments, template_leaves)
    ]
    return jax.tree.unflatten(structure, leaves)


class _StartIndices(NamedTuple):
    """The index at which each array starts in the flattened coefficients. The thresholds start at 0."""

    beta: int
    gamma: int
    zeta: int
    group_sd: int  # the SDs are followed by the matrix of correlations


def _compute_start_indices(specification: ModelSpecification) -> _StartIndices:
    cutpoint_count = len(specification.sample.levels) - 1
    gamma_start = cutpoint_count + len(specification.x_columns)
    zeta_start = gamma_start + cutpoint_count * len(specification.z_columns)
    sd_start = zeta_start + sum(map(len, specification.sample.scale_term_columns.values()))
    return _StartIndices(beta=cutpoint_count, gamma=gamma_start, zeta=zeta_start, group_sd=sd_start)


@dataclasses.dataclass(frozen=True)
class Parameter:
    """A weighted sum of coefficients, with its labels in a table.

    Attributes:
        term: The term of the formula to which it belongs.
        name: The name of its column or contrast.
        cutpoint: The index of the cutpoint at which it applies, or None if it applies at all of them.
        positions: The indices of its coefficients in the flattened coefficients.
        weights: The weight of each of those coefficients.
        is_trend: Whether it is a tau in the slope ``b + tau * score`` of a scored column.
    """

    term: str = ""
    name: str = ""
    cutpoint: int | None = None
    positions: tuple[int, ...] = ()
    weights: tuple[float, ...] = (1.0,)
    is_trend: bool = False

    @property
    def is_random(self) -> bool:
        """Whether it is an SD or a correlation of random effects."""
        return self.term in (GROUP_SD, GROUP_CORRELATION)


def combine_parameters(parameters: Sequence[Parameter], weights: Iterable[float], **labels: Any) -> Parameter:
    """Return the weighted sum of `parameters`. It has the labels of the first, except those given in `labels`."""
    positions: list[int] = []
    coefficient_weights: list[float] = []
    for parameter, weight in zip(parameters, weights):
        if weight:
            positions += parameter.positions
            coefficient_weights += [weight * inner_weight for inner_weight in parameter.weights]
    return dataclasses.replace(parameters[0], positions=tuple(positions), weights=tuple(coefficient_weights), **labels)


def list_threshold_parameters(cutpoints: Iterable[int]) -> list[Parameter]:
    return [Parameter("threshold", "threshold", cutpoint=cutpoint, positions=(cutpoint,)) for cutpoint in cutpoints]


def list_structure_parameters(sample: Sample) -> list[Parameter]:
    """Return the functions of the thresholds that describe their structure, if they have one.

    They are the spacing of equidistant thresholds, the centre of symmetric ones, or the coefficients of the columns of
    the user's basis if those are unique.
    """
    basis = sample.threshold_basis
    structure = sample.threshold_structure
    if basis is None:
        return []
    if isinstance(structure, str):
        if structure == "equidistant":
            return [Parameter(THRESHOLD_STRUCTURE, "spacing", positions=(0, 1), weights=(-1.0, 1.0))]
        return [Parameter(THRESHOLD_STRUCTURE, "centre", positions=(0, len(basis) - 1), weights=(0.5, 0.5))]
    if structure.shape != basis.shape:
        return []
    cutpoints = sample.independent_cutpoints
    thresholds = list_threshold_parameters(cutpoints.tolist())
    return [
        combine_parameters(thresholds, weights, term=THRESHOLD_STRUCTURE, name=f"basis column {number}", cutpoint=None)
        for number, weights in enumerate(np.linalg.inv(structure[cutpoints]), start=1)
    ]


def select_independent_parameters(sample: Sample, parameters: list[Parameter]) -> list[Parameter]:
    """Return `parameters` without the free slopes that structured thresholds make combinations of the others."""
    retained_cutpoints = {None, *sample.independent_cutpoints.tolist()}
    return [parameter for parameter in parameters if parameter.cutpoint in retained_cutpoints]


def _list_cutpoint_slopes(
    specification: ModelSpecification, term: str, column: int, cutpoints: Iterable[int]
) -> list[Parameter]:
    """Return the slope of a varying `column` at each of the `cutpoints`."""
    name = specification.sample.design.column_names[column]
    z_columns = specification.z_columns
    first_index = _compute_start_indices(specification).gamma + z_columns.index(column)
    return [
        Parameter(term, name, cutpoint=cutpoint, positions=(first_index + len(z_columns) * int(cutpoint),))
        for cutpoint in cutpoints
    ]


def _list_trend_parameters(
    specification: ModelSpecification, term: str, column: int, scores: np.ndarray, cutpoints: np.ndarray
) -> list[Parameter]:
    """Return b and each tau of the slope ``b + scores @ tau``, except a tau that `cutpoints` do not determine.

    They come from the slopes at as many cutpoints: that with the scores nearest to 0, and those most distant from it.
    """
    score_matrix = reshape_to_matrix(scores)[cutpoints]
    score_indices = find_independent_columns(score_matrix)
    score_matrix = score_matrix[:, score_indices]
    rows = find_independent_rows(score_matrix, first_index=int(np.abs(score_matrix).sum(1).argmin()))
    slopes = _list_cutpoint_slopes(specification, term, column, cutpoints[rows])

    base_scores = score_matrix[rows[0]]
    inverse_differences = np.linalg.inv(score_matrix[rows[1:]] - base_scores)
    tau_weights = np.c_[-inverse_differences.sum(1), inverse_differences]
    intercept_weights = np.eye(len(rows))[0] - base_scores @ tau_weights
    parameters = [combine_parameters(slopes, intercept_weights, cutpoint=None)]
    for index, weights in zip(score_indices, tau_weights):
        name = f"{slopes[0].name} x score" if scores.ndim == 1 else f"{slopes[0].name} x score {index + 1}"
        parameters.append(combine_parameters(slopes, weights, cutpoint=None, name=name, is_trend=True))
    return parameters


def list_column_parameters(
    specification: ModelSpecification,
    term: str,
    column: int,
    cutpoints: np.ndarray | None = None,
    everywhere: bool = False,
) -> list[Parameter]:
    """Return the parameters of one `column` of the design, which belongs to `term`.

    A column with a common slope has one. A varying column has its slope at each of the `cutpoints`, or if that is
    None, b and each tau if it has scores, and otherwise its slope at each estimable cutpoint. With `everywhere`, the
    cutpoints next to unobserved levels count as estimable, as they do in a posterior.
    """
    sample = specification.sample
    if term not in specification.varying:
        index = _compute_start_indices(specification).beta + specification.x_columns.index(column)
        return [Parameter(term, sample.design.column_names[column], positions=(index,))]
    if cutpoints is not None:
        return _list_cutpoint_slopes(specification, term, column, cutpoints)
    estimable_cutpoints = np.arange(len(sample.levels) - 1) if everywhere else sample.estimable_cutpoints
    scores = specification.varying[term]
    if scores is None:
        return _list_cutpoint_slopes(specification, term, column, estimable_cutpoints)
    return _list_trend_parameters(specification, term, column, scores, estimable_cutpoints)


def list_term_columns(specification: ModelSpecification, terms: Iterable[str]) -> list[tuple[str, int]]:
    """Return a (term, column index) pair for each column of `terms`."""
    return [(term, column) for term in terms for column in specification.get_columns([term])]


def list_slope_parameters(specification: ModelSpecification, everywhere: bool = False) -> list[Parameter]:
    """Return the parameters of every column. For `everywhere`, see `list_column_parameters`."""
    parameters = []
    for term, column in list_term_columns(specification, specification.terms):
        parameters += list_column_parameters(specification, term, column, everywhere=everywhere)
    return parameters


def list_scale_parameters(specification: ModelSpecification) -> list[Parameter]:
    """Return the slopes of the log scale."""
    sample = specification.sample
    scale_design = sample.design.scale_design
    if scale_design is None:
        return []
    start = _compute_start_indices(specification).zeta
    return [
        Parameter(SCALE_PREFIX + term, SCALE_PREFIX + scale_design.column_names[column], positions=(start + column,))
        for term, columns in sample.scale_term_columns.items()
        for column in columns
    ]


def list_grouping_parameters(specification: ModelSpecification, groups: Groups) -> list[Parameter]:
    """Return the SD or the correlation for each of the `covariance_entries` of one of the sample's groupings."""
    sample = specification.sample
    effect_count = sample.effect_slices[-1].stop
    first_effect = sample.effect_slices[sample.groupings.index(groups)].start
    sd_start = _compute_start_indices(specification).group_sd
    names = groups.effect_names
    parameters = []
    for row, column in groups.covariance_entries:
        if row == column:
            name = f"SD of {names[row]} in {groups.name}" if groups.slope_designs else f"SD of {groups.name}"
            parameters.append(Parameter(GROUP_SD, name, positions=(sd_start + first_effect + row,)))
        else:
            name = f"correlation of {names[row]} and {names[column]} in {groups.name}"
            index = sd_start + effect_count * (1 + first_effect + row) + first_effect + column
            parameters.append(Parameter(GROUP_CORRELATION, name, positions=(index,)))
    return parameters


def list_random_parameters(specification: ModelSpecification) -> list[Parameter]:
    """Return the SDs and then the correlations of each grouping's random effects."""
    groupings = specification.sample.groupings
    return [parameter for groups in groupings for parameter in list_grouping_parameters(specification, groups)]


def list_dispersion_parameters(specification: ModelSpecification) -> list[Parameter]:
    """Return the slopes of the log scale and the parameters of the random effects, as far as the model has them."""
    return list_scale_parameters(specification) + list_random_parameters(specification)


def combine_column_slopes(
    specification: ModelSpecification, weights: np.ndarray, cutpoints: np.ndarray, term: str = "", name: str = ""
) -> list[Parameter]:
    """Return the sum of the columns' slopes with these (design columns,) `weights`, labelled by `term` and `name`.

    The result is one parameter, or if any column with a nonzero weight varies, one for each of the `cutpoints`.
    """
    slopes_by_column = []
    nonzero_weights = []
    has_varying_column = False
    for column_term, column in list_term_columns(specification, specification.terms):
        if weights[column]:
            slopes_by_column.append(list_column_parameters(specification, column_term, column, cutpoints))
            nonzero_weights.append(weights[column])
            has_varying_column |= column_term in specification.varying
    if not slopes_by_column:
        return [Parameter(term, name, positions=(), weights=())]
    parameters = []
    for index, cutpoint in enumerate(cutpoints if has_varying_column else [None]):
        summands = [slopes[index] if len(slopes) > 1 else slopes[0] for slopes in slopes_by_column]
        parameters.append(combine_parameters(summands, nonzero_weights, term=term, name=name, cutpoint=cutpoint))
    return parameters


def build_gradients(fit: SingleFit, parameters: Sequence[Parameter]) -> Gradients:
    """Return the gradient of each parameter in the coefficients of `fit`."""
    matrix = np.zeros((len(parameters), len(flatten_coefficients(fit.estimates))))
    for row, parameter in zip(matrix, parameters):
        np.add.at(row, list(parameter.positions), parameter.weights)
    return unflatten_coefficients(matrix, fit.estimates)


def evaluate_parameters(flat_coefficients: np.ndarray, parameters: Sequence[Parameter]) -> np.ndarray:
    """Return each parameter's weighted sum of `flat_coefficients`."""
    values = flat_coefficients.tolist()  # unlike NumPy's, Python's floats add infinities without a warning

    def evaluate_parameter(parameter: Parameter) -> float:
        return sum(values[index] * float(weight) for index, weight in zip(parameter.positions, parameter.weights))

    return np.array([evaluate_parameter(parameter) for parameter in parameters], float)


def estimate_parameters(fit: SingleFit, parameters: Sequence[Parameter]) -> np.ndarray:
    """Return the estimate of each parameter.

    On separated data, a sum of diverging coefficients is finite if it is constant along every recession direction,
    that is, every direction in which the likelihood does not decrease.
    """
    estimates = evaluate_parameters(flatten_coefficients(fit.estimates), parameters)
    if fit.status != Status.SEPARATED:
        return estimates
    limit = fit.result.limit
    absolute_parameters = [
        dataclasses.replace(parameter, weights=tuple(np.abs(parameter.weights))) for parameter in parameters
    ]
    is_constant_sum = np.array([len(parameter.positions) > 1 for parameter in parameters], bool)
    for direction in map(flatten_coefficients, (limit.direction, fit.null_vector)):
        rates = evaluate_parameters(direction, parameters)
        absolute_rates = evaluate_parameters(np.abs(direction), absolute_parameters)
        is_constant_sum &= np.abs(rates) <= _CANCELLATION_TOLERANCE * absolute_rates
    return np.where(is_constant_sum, evaluate_parameters(flatten_coefficients(limit.origin), parameters), estimates)


def diagnose_parameters(fitted_model: FittedModel, parameters: Sequence[Parameter]) -> np.ndarray:
    """Return, for each parameter, the note that says why Wald inference is not valid for it, or ""."""
    fit = fitted_model.fit
    result = fit.result

    def depends_on_any(coefficient_mask: np.ndarray) -> np.ndarray:
        return np.isnan(evaluate_parameters(np.where(coefficient_mask, np.nan, 0), parameters))

    empty_mask = jax.tree.map(lambda leaf: np.zeros(np.shape(leaf), bool), result.se)
    sparse_mask = empty_mask._replace(gamma=np.logical_or(empty_mask.gamma, result.thin))
    is_infinite_threshold = np.isinf(result.limit.origin.thresholds)
    unobserved_mask = empty_mask._replace(
        thresholds=is_infinite_threshold, gamma=empty_mask.gamma | is_infinite_threshold[:, None]
    )
    is_constrained = np.isnan(flatten_coefficients(result.se)) & np.isfinite(flatten_coefficients(fit.estimates))
    estimates = estimate_parameters(fit, parameters)
    is_sd = np.array([parameter.term == GROUP_SD for parameter in parameters], bool)
    is_correlation = np.array([parameter.term == GROUP_CORRELATION for parameter in parameters], bool)
    masks: dict[str, np.ndarray | bool] = {
        nan_notes.NOT_CONVERGED: fit.status == Status.NOT_CONVERGED,
        nan_notes.DIVERGING_DISPERSION: fit.has_diverging_dispersion,
        nan_notes.SPARSE_LEVELS: depends_on_any(flatten_coefficients(sparse_mask)),
        nan_notes.UNOBSERVED_LEVELS: depends_on_any(flatten_coefficients(unobserved_mask)),
        nan_notes.UNDEFINED_CORRELATION: is_correlation & np.isnan(estimates),
        nan_notes.DIVERGING_ESTIMATE: ~np.isfinite(estimates),
        nan_notes.ZERO_GROUP_SD: is_sd & (estimates == 0),
        nan_notes.PERFECT_CORRELATION: is_correlation & (np.abs(estimates) == 1),
        nan_notes.ACTIVE_CONSTRAINT: depends_on_any(is_constrained),
    }
    return nan_notes.select_notes(masks, len(parameters))
