"""Conversion of a model's definition and data to its state and back."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from ppojax.analysis.data.columns import RESTORED_ATTRIBUTE, UNINDEXED_ATTRIBUTE, select_columns
from ppojax.analysis.data.priors import TermPriors
from ppojax.analysis.data.sample import Sample
from ppojax.analysis.specification import ModelSpecification
from ppojax.analysis.storage.designs import decode_design, encode_design
from ppojax.analysis.storage.groupings import decode_groupings, encode_groupings, is_version_1_structure
from ppojax.analysis.storage.labels import State
from ppojax.analysis.storage.tables import (
    decode_table,
    decode_value,
    encode_table,
    encode_value,
)
from ppojax.core import Feature, RowData

_VERSION_2_FEATURES = (Feature.FAMILY, Feature.THRESHOLD_STRUCTURE, Feature.CAUCHIT)


def _encode_sample(sample: Sample, extra_columns: Sequence[str]) -> State:
    """A saved model is passed around, so of the user's table it holds only the used columns and `extra_columns`."""
    rows = sample.rows
    table = select_columns(sample.source_frame, [*sample.used_columns, *extra_columns])
    return {
        "table": encode_table(table),
        "has_index": not sample.source_frame.attrs.get(UNINDEXED_ATTRIBUTE),
        "is_fitted_row": sample.fitted_row_mask,
        "dropped_row_count": sample.dropped_row_count,
        "response_name": sample.response_name,
        "levels": encode_value(sample.levels),
        "level_bounds": sample.level_bounds,
        "level_codes": rows.y,
        "highest_level_codes": rows.high,
        "weights": rows.weights,
        "has_sampling_weights": bool(sample.has_sampling_weights),
        "matrix": rows.x,
        "offset": rows.offset,
        "scale_matrix": rows.s,
        **encode_groupings(sample),
        "design": encode_design(sample.design),
    }


def _decode_sample(state: State, definition: State, stacked_sample: Sample | None) -> Sample:
    """Return the sample in `state`, without priors, bias reduction or a domain."""
    matrix = state["matrix"]
    rows = RowData(
        y=state["level_codes"],
        x=matrix,
        z=matrix[:, :0],
        weights=state["weights"],
        offset=state["offset"],
        high=state["highest_level_codes"],
        s=state["scale_matrix"],
    )
    # One imputation shares the design of its scale with the others, so that design has the rows of all of them.
    scale_matrix = rows.s if stacked_sample is None else stacked_sample.rows.s
    design = decode_design(state["design"], matrix, scale_matrix)
    groupings = decode_groupings(state, stacked_sample)
    design = design.add_random_slopes([slopes for groups in groupings for slopes in groups.slope_designs])
    table = decode_table(state["table"])
    if not state["has_index"]:
        table.attrs[UNINDEXED_ATTRIBUTE] = True
    table.attrs[RESTORED_ATTRIBUTE] = True
    return Sample(
        formula=definition["formula"],
        response_name=state["response_name"],
        design=design,
        levels=decode_value(state["levels"]),
        rows=rows,
        domain=matrix[:0],
        link=definition["link"],
        method=definition["method"],
        family=definition.get("family", "cumulative"),
        threshold_structure=definition.get("threshold_structure", "flexible"),
        has_sampling_weights=state["has_sampling_weights"],
        source_frame=table,
        used_columns=list(table.columns),
        fitted_row_mask=state["is_fitted_row"],
        dropped_row_count=state["dropped_row_count"],
        level_bounds=state["level_bounds"],
        scale_term_columns={} if design.scale_design is None else design.scale_design.term_columns,
        groupings=groupings,
        quadrature_nodes=definition.get("quadrature_nodes"),
        stacked_sample=stacked_sample,
    )


def _encode_priors(priors: TermPriors) -> list[State]:
    return [
        {"term": term, "parameter": parameter, "mean": mean, "sd": sd}
        for term, term_priors in priors.items()
        for parameter, (mean, sd) in term_priors.items()
    ]


def _decode_priors(records: list[State]) -> TermPriors:
    priors: dict[str, dict[str, tuple[float, float]]] = {}
    for record in records:
        term_priors = priors.setdefault(record["term"], {})
        term_priors[record["parameter"]] = (record["mean"], record["sd"])
    return priors


def select_format_version(specification: ModelSpecification) -> int:
    """Return the oldest format version whose readers would not misread the model."""
    sample = specification.sample
    if sample.quadrature_nodes is not None or not is_version_1_structure(sample.groupings):
        return 3
    has_score_matrix = any(scores is not None and scores.ndim > 1 for scores in specification.z_scores)
    return 2 if has_score_matrix or not sample.features.isdisjoint(_VERSION_2_FEATURES) else 1


def encode_specification(specification: ModelSpecification, extra_columns: Sequence[str]) -> State:
    """Return the entries "definition", "data" and "stacked_imputations" of a model's state."""
    sample = specification.sample
    stacked_sample = sample.stacked_sample
    definition = {
        "formula": sample.formula,
        "link": sample.link,
        "family": sample.family,
        "threshold_structure": sample.threshold_structure,
        "method": sample.method,
        "quadrature_nodes": sample.quadrature_nodes,
        "bias_reduction": bool(sample.bias_reduction),
        "varying": [{"term": term, "scores": scores} for term, scores in specification.varying.items()],
        "priors": _encode_priors(sample.prior),
        "domain": np.asarray(sample.domain),
    }
    return {
        "definition": definition,
        "data": _encode_sample(sample, extra_columns),
        "stacked_imputations": None if stacked_sample is None else _encode_sample(stacked_sample, extra_columns),
    }


def decode_specification(state: State) -> ModelSpecification:
    """Return the specification in a model's `state`."""
    definition = state["definition"]
    stacked_sample = None
    if state["stacked_imputations"] is not None:
        stacked_sample = _decode_sample(state["stacked_imputations"], definition, stacked_sample=None)
    sample = dataclasses.replace(
        _decode_sample(state["data"], definition, stacked_sample),
        prior=_decode_priors(definition["priors"]),
        bias_reduction=definition["bias_reduction"],
        domain=definition["domain"],
    )
    varying = {record["term"]: record["scores"] for record in definition["varying"]}
    return ModelSpecification(sample=sample, terms=tuple(sample.design.term_columns), varying=varying)
