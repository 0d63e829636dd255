"""Contrasts: differences of the linear predictor between settings, which are log odds ratios under the logit link.

A contrast has two operands, for a - b, or four, for (a - b) - (c - d). Each operand is a frame with one row for each
contrast. The predictors that it omits take their typical values.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ppojax.analysis.data.formatting import format_value
from ppojax.analysis.data.labels import describe_positive_direction, describe_upper_outcome
from ppojax.analysis.data.sample import Sample
from ppojax.analysis.estimands.settings import compute_typical_values, read_labels
from ppojax.analysis.inference import nan_notes
from ppojax.analysis.inference.coefficients import build_coefficient_table
from ppojax.analysis.inference.covariance import Covariance
from ppojax.analysis.inference.parameters import Parameter, combine_column_slopes
from ppojax.analysis.inference.simultaneous import adjust_for_multiplicity
from ppojax.core import Operation, require_support

MAX_CONTRASTS = 2000

_OPERAND_SIGNS = (1, -1, -1, 1)
_MAX_CUTPOINTS = 100  # at which a contrast of varying slopes is reported
_ROUNDING_TOLERANCE = 1e-13
_COMPARISONS_BY_FAMILY = {
    "cumulative": "",
    "continuation_ratio": " (continuing vs stopping)",
    "adjacent_category": " (of two adjacent levels)",
}


def zero_rounding_errors(differences: np.ndarray, magnitudes: np.ndarray) -> np.ndarray:
    """Return `differences`, with 0 for those that are rounding error in operands of these `magnitudes`."""
    return np.where(np.abs(differences) < _ROUNDING_TOLERANCE * magnitudes, 0, differences)


def describe_favoured_events(sample: Sample, parameters: Sequence[Parameter]) -> list[str]:
    """Return, for each parameter, the event that a positive value makes more probable.

    Outside the cumulative family that event is conditional, so the text also says what it is compared with.
    """
    direction = describe_positive_direction(sample) + _COMPARISONS_BY_FAMILY[sample.family]
    return [
        direction if parameter.cutpoint is None else describe_upper_outcome(sample, parameter.cutpoint)
        for parameter in parameters
    ]


def _check_contrast_count(contrast_count: int) -> None:
    if contrast_count > MAX_CONTRASTS:
        raise ValueError(f"one call gives at most {MAX_CONTRASTS:,} contrasts; got {contrast_count:,}")


def _build_all_pairs(frame: pd.DataFrame) -> list[pd.DataFrame]:
    """Return two operands that compare each row of `frame` with each earlier one."""
    row_count = len(frame)
    _check_contrast_count(row_count * (row_count - 1) // 2)
    if row_count < 2:
        raise ValueError("a must have two rows or more to compare all its pairs; or give b to compare it with")
    earlier_rows, later_rows = np.triu_indices(row_count, 1)
    return [frame.iloc[rows].reset_index(drop=True) for rows in (later_rows, earlier_rows)]


def _broadcast_rows(frames: list[pd.DataFrame]) -> list[pd.DataFrame]:
    """Return the `frames` with equal lengths, by repeating those that have one row."""
    lengths = [len(frame) for frame in frames]
    row_count = max(lengths)
    _check_contrast_count(row_count)
    if not set(lengths) <= {1, row_count}:
        raise ValueError(f"the settings must have one row or the same number; got {lengths}")
    return [frame.iloc[np.arange(row_count) % len(frame)].reset_index(drop=True) for frame in frames]


def _read_operands(sample: Sample, arguments: Sequence[object]) -> list[pd.DataFrame]:
    """Return two or four frames of equal length, from the `arguments` a, b, c and d. The last ones may be None."""
    frames = [read_labels(sample, argument) for argument in arguments if argument is not None]
    has_gap = any(argument is None for argument in arguments[: len(frames)])
    if has_gap or len(frames) not in (1, 2, 4):
        raise ValueError("give one frame for all pairs of its rows, two for a - b, or four for (a - b) - (c - d)")
    group_names = [name for name in sample.group_variables if any(name in frame for frame in frames)]
    if group_names:
        raise ValueError(
            f"a contrast is within a group, so its settings cannot name {group_names[0]!r}; see group_effects()"
        )
    return _build_all_pairs(frames[0]) if len(frames) == 1 else _broadcast_rows(frames)


def _compute_weights(sample: Sample, operands: list[pd.DataFrame], typical_values: Mapping[str, Any]) -> np.ndarray:
    """Return the (contrasts, design columns) weight of each slope in each contrast."""
    signed_matrices = []
    signed_offsets = []
    for sign, operand in zip(_OPERAND_SIGNS, operands):
        defaults = {name: value for name, value in typical_values.items() if name not in operand}
        matrices = sample.design.encode_identified_table(operand.assign(**defaults))
        signed_matrices.append(sign * matrices.matrix)
        if matrices.offset is not None:
            signed_offsets.append(sign * matrices.offset)
    if np.any(sum(signed_offsets)):
        raise ValueError("the settings differ in their offset, which has no standard error; give it one value in all")
    return zero_rounding_errors(np.sum(signed_matrices, axis=0), np.abs(signed_matrices).max(0))


def _list_relevant_variables(sample: Sample, operands: list[pd.DataFrame]) -> list[str]:
    """Return the variables that the operands name, and those that share a term with a variable that differs."""
    design = sample.design
    named_variables = [name for operand in operands for name in operand]
    differing_variables = {
        name
        for operand in operands
        for name in operand
        if any(not operand[name].equals(other.get(name)) for other in operands)
    }
    affected_terms = [term for term in design.term_columns if differing_variables & set(design.get_variables([term]))]
    return list(dict.fromkeys([*named_variables, *design.get_variables(affected_terms)]))


def _describe_contrasts(
    sample: Sample, operands: list[pd.DataFrame], typical_values: Mapping[str, Any]
) -> tuple[list[str], dict[str, pd.Series]]:
    """Return the text of each contrast, and the values of the relevant variables that are equal in all operands."""
    contrast_count = len(operands[0])
    shared_columns = {}
    differing_columns = {}
    for name in _list_relevant_variables(sample, operands):
        columns = [
            operand[name] if name in operand else pd.Series([typical_values[name]] * contrast_count)
            for operand in operands
        ]
        if all((column.to_numpy() == columns[0].to_numpy()).all() for column in columns):
            shared_columns[name] = columns[0]
        else:
            differing_columns[name] = columns
    if not differing_columns:
        raise ValueError(
            f"the settings are all the same, with the omitted predictors at their typical values: {typical_values}"
        )

    def describe_operand(operand_index: int, row: int) -> str:
        return ", ".join(
            f"{name} = {format_value(columns[operand_index][row])}" for name, columns in differing_columns.items()
        )

    template = "{} vs {}" if len(operands) == 2 else "({} vs {}) vs ({} vs {})"
    descriptions = [
        template.format(*(describe_operand(index, row) for index in range(len(operands))))
        for row in range(contrast_count)
    ]
    return descriptions, shared_columns


def build_contrast_table(
    covariance: Covariance, arguments: Sequence[object], simultaneous: bool, confidence: float
) -> pd.DataFrame:
    """Build the table of `contrast`.

    Args:
        covariance: The model's covariance, or its posterior draws.
        arguments: The user's a, b, c and d.
        simultaneous: Whether the intervals and p-values are adjusted for the number of rows.
        confidence: The level of the intervals, between 0 and 1.

    Returns:
        A row for each contrast, or if it involves a varying slope, for each contrast and cutpoint. The columns are
        `contrast`, the variables that are equal in all operands, those of `build_coefficient_table` after its labels,
        and the event, as `odds_of` for the logit link and `favours` for the others.
    """
    sample = covariance.fitted_model.sample
    operands = _read_operands(sample, arguments)
    require_support(Operation.ODDS_RATIOS, sample.features)
    typical_values = compute_typical_values(sample)
    cutpoints = sample.select_cutpoints(_MAX_CUTPOINTS)
    parameters = []
    contrast_indices = []
    for index, weights in enumerate(_compute_weights(sample, operands, typical_values)):
        for parameter in combine_column_slopes(covariance.fitted_model.specification, weights, cutpoints):
            parameters.append(parameter)
            contrast_indices.append(index)
    estimates = build_coefficient_table(covariance, parameters, confidence, "wald")
    if simultaneous:
        estimates = adjust_for_multiplicity(covariance, parameters, estimates, confidence)
    results = estimates.drop(columns=["term", "name", "note"], errors="ignore")
    if results.cutpoint.isna().all():
        results = results.drop(columns="cutpoint")

    descriptions, shared_columns = _describe_contrasts(sample, operands, typical_values)
    labels: dict[str, object] = {"contrast": descriptions}
    for name, column in shared_columns.items():
        is_reserved = name in results or name == "contrast"
        labels[f"at_{name}" if is_reserved else name] = column
    table = pd.concat([pd.DataFrame(labels).iloc[contrast_indices].reset_index(drop=True), results], axis=1)
    table["odds_of" if sample.link == "logit" else "favours"] = describe_favoured_events(sample, parameters)
    return nan_notes.add_notes(table, nan_notes.get_notes(estimates))
