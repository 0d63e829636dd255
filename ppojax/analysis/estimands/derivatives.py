"""The derivative of the design matrices in one variable.

A formula is arbitrary Python, so the derivative is numerical: one-sided difference quotients with Richardson
extrapolation, whose step is halved for each row until it converges. The step thus adapts to a nearby singularity, and
a quotient across a jump never converges.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from ppojax.analysis.data.design import Design
from ppojax.analysis.data.formatting import format_values
from ppojax.analysis.data.groups import Groups
from ppojax.analysis.data.sample import Sample
from ppojax.analysis.estimands.named_effects import encode_effect_design

# The weights of the quotients at the steps h, h/2, h/4 and h/8. The extrapolation is exact for a quartic.
_RICHARDSON_WEIGHTS = np.array([-1, 14, -56, 64]) / 21
_RELATIVE_TOLERANCE = 1e-8
# The absolute tolerance, as a fraction of a column's median quotient. A derivative of 0 needs one, as for x**1.5 at 0.
_ABSOLUTE_TOLERANCE_FRACTION = _RELATIVE_TOLERANCE / 100
_ROUNDING_ERROR = 32 * np.finfo(float).eps  # of a formula's value, as the extrapolation amplifies it
_MIN_STEP_ULPS = 1024  # in units in the last place of the variable
_MAX_HALVINGS = 120
# A row on an isolated point, as for I(age == 65), is shifted off it by this many units in the last place.
_SHIFT_ULPS = 4
_MIN_SHIFT_MAGNITUDE = 1e-100  # as a fraction of the variable's range; it keeps the shift of a 0 from being subnormal


class RowDerivatives(NamedTuple):
    matrix: np.ndarray  # (rows, columns)
    scale: np.ndarray  # (rows, scale columns)
    effect_design: np.ndarray  # (rows, random effects)
    offset: np.ndarray  # (rows,)


def _cast_to_float64(design: Design, variable: str) -> Design:
    """Return the design with `variable` in float64. New rows take the fitted type, which must resolve a small step."""
    frame = design.predictor_frame
    if variable in frame:
        frame = frame.astype({variable: float})
    scale_design = None if design.scale_design is None else _cast_to_float64(design.scale_design, variable)
    return dataclasses.replace(design, predictor_frame=frame, scale_design=scale_design)


@dataclasses.dataclass(frozen=True)
class _RowEncoder:
    """The columns [matrix, scale, effect design, offset] of the rows of `frame`, as a function of one `variable`."""

    design: Design
    groupings: Sequence[Groups]
    frame: pd.DataFrame
    variable: str

    @functools.cached_property
    def bounds(self) -> tuple[float, float]:
        """The range of the variable in the sample and in `frame`. Beyond it a term such as bs(x) may be undefined."""
        values = np.r_[self.design.predictor_frame[self.variable], self.frame[self.variable].to_numpy(float)]
        return values.min(), values.max()

    @property
    def column_names(self) -> list[str]:
        scale_names = [] if self.design.scale_design is None else self.design.scale_design.column_names
        effect_names = [name for groups in self.groupings for name in groups.effect_names]
        return [*self.design.column_names, *scale_names, *effect_names, "the offset"]

    def encode_rows(self, indices: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return the rows at `indices` with the variable at `values`; NaN where the fit does not define them."""
        columns = np.full((len(indices), len(self.column_names)), np.nan)
        lower, upper = self.bounds
        is_inside = (values >= lower) & (values <= upper)
        if not is_inside.any():
            return columns
        frame = self.frame.iloc[indices[is_inside]].reset_index(drop=True)
        frame[self.variable] = values[is_inside]
        try:
            matrices = self.design.encode_table(frame)
            effect_design = encode_effect_design(self.groupings, frame)
        except ValueError:  # a value is outside a term's domain, and the caller will try a smaller step
            return columns
        offset = np.zeros(len(frame)) if matrices.offset is None else matrices.offset
        is_unidentified = matrices.alias_residuals.any(1, keepdims=True)
        columns[is_inside] = np.where(
            is_unidentified, np.nan, np.c_[matrices.matrix, matrices.scale, effect_design, offset]
        )
        return columns


def _compute_median_magnitudes(quotients: np.ndarray) -> np.ndarray:
    """Return each column's median absolute value among those that are neither 0 nor NaN; or 0 if there are none."""
    magnitudes = np.abs(quotients)
    is_positive = magnitudes > 0
    positive_magnitudes = np.ma.masked_where(~is_positive, magnitudes)
    medians = np.ma.median(positive_magnitudes, axis=0)
    return np.ma.filled(medians, 0)


def _differentiate_one_side(encoder: _RowEncoder, indices: np.ndarray, values: np.ndarray, sign: int) -> np.ndarray:
    """Return (rows, columns) derivatives toward the side of `sign`; NaN where the quotients do not converge."""
    lower, upper = encoder.bounds
    base_rows = encoder.encode_rows(indices, values)
    derivatives = np.full(base_rows.shape, np.nan)
    # The most recent quotients: enough for two consecutive extrapolations, which converge when they agree.
    quotients = np.full((len(_RICHARDSON_WEIGHTS) + 1, *base_rows.shape), np.nan)
    absolute_tolerance = np.zeros(base_rows.shape[1])
    can_step = values < upper if sign > 0 else values > lower
    exponent = np.log2((upper - lower) / 4)
    step = 2.0 ** float(np.floor(exponent))
    for halving in range(_MAX_HALVINGS):
        step /= 2
        ulps = np.spacing(np.abs(values))
        is_resolved = step >= _MIN_STEP_ULPS * ulps
        is_missing = np.isnan(derivatives).any(1)
        pending = np.flatnonzero(is_missing & is_resolved & can_step)
        if not len(pending):
            break
        shifted_values = values[pending] + sign * step
        row_differences = encoder.encode_rows(indices[pending], shifted_values) - base_rows[pending]
        new_quotients = row_differences / (shifted_values - values[pending])[:, None]
        if halving == len(_RICHARDSON_WEIGHTS):  # the first iteration that can converge
            absolute_tolerance = _ABSOLUTE_TOLERANCE_FRACTION * _compute_median_magnitudes(new_quotients)
        recent_quotients = np.concatenate([quotients[1:, pending], new_quotients[None]])
        quotients[:, pending] = recent_quotients

        previous_estimates = np.tensordot(_RICHARDSON_WEIGHTS, recent_quotients[:-1], 1)
        estimates = np.tensordot(_RICHARDSON_WEIGHTS, recent_quotients[1:], 1)
        linear_terms = values[pending, None] * estimates
        magnitudes = np.abs(base_rows[pending]) + np.abs(linear_terms)
        tolerance: np.ndarray = _RELATIVE_TOLERANCE * np.abs(estimates)
        tolerance += absolute_tolerance
        tolerance += _ROUNDING_ERROR * magnitudes / step
        changes = np.abs(estimates - previous_estimates)
        is_newly_converged = np.isnan(derivatives[pending]) & (changes <= tolerance)
        earlier_derivatives = derivatives[pending]
        updated_derivatives = np.where(is_newly_converged, estimates, earlier_derivatives)
        derivatives[pending] = updated_derivatives
    return derivatives


def _differentiate_both_sides(
    encoder: _RowEncoder, indices: np.ndarray, values: np.ndarray, shifts: np.ndarray | float = 0.0
) -> np.ndarray:
    """Return, for each row, the one-sided derivative that exists in more columns; or if they tie, their mean.

    Each side starts at a distance of `shifts` from `values`.
    """
    left = _differentiate_one_side(encoder, indices, values - shifts, sign=-1)
    right = _differentiate_one_side(encoder, indices, values + shifts, sign=1)
    left_nan_counts = np.isnan(left).sum(1, keepdims=True)
    right_nan_counts = np.isnan(right).sum(1, keepdims=True)
    conditions = [left_nan_counts < right_nan_counts, left_nan_counts > right_nan_counts]
    return np.select(conditions, [left, right], (left + right) / 2)


def _check_finite(encoder: _RowEncoder, values: np.ndarray, derivatives: np.ndarray) -> None:
    is_undefined = np.isnan(derivatives)
    if is_undefined.any():
        column_names = np.compress(is_undefined.any(0), encoder.column_names)
        undefined_values = np.unique(values[is_undefined.any(1)])
        raise ValueError(
            f"the fit gives {format_values(column_names)} no finite derivative at {encoder.variable} = "
            f"{format_values(undefined_values, 3)}, so there is no average slope. "
            f"Set {encoder.variable!r} to other values in at, or compare two values with effect()"
        )


def _check_no_steps(encoder: _RowEncoder, values: np.ndarray) -> None:
    """Raise ValueError if a column depends on the variable, given that every derivative is 0."""
    indices = np.arange(len(values))
    extreme_rows = np.array([encoder.encode_rows(indices, np.full(len(values), bound)) for bound in encoder.bounds])
    is_step_function = (np.abs(extreme_rows - encoder.encode_rows(indices, values)) > 0).any((0, 1))
    if is_step_function.any():
        column_names = np.compress(is_step_function, encoder.column_names)
        raise ValueError(
            f"in these rows {encoder.variable!r} acts only through the steps of {format_values(column_names)}, "
            "which have no slope; compare two values with effect()"
        )


def differentiate_rows(sample: Sample, frame: pd.DataFrame, variable: str) -> RowDerivatives:
    """Differentiate the design matrices of some rows in one variable.

    A jump adds nothing: a row exactly on one takes the side on which it is continuous, or if there is none, the slope
    next to it. A row exactly on a kink takes the mean of the two sides.

    Args:
        sample: The fitted sample, whose designs encode the rows.
        frame: The predictors of the rows.
        variable: The name of a numeric predictor.

    Returns:
        The derivatives of the design matrix, of the scale's matrix, of the effect design and of the offset.

    Raises:
        ValueError: If a row has no finite derivative, or if the variable is constant or enters only through steps.
    """
    groupings = [
        dataclasses.replace(
            groups, slope_designs=tuple(_cast_to_float64(design, variable) for design in groups.slope_designs)
        )
        for groups in sample.groupings
    ]
    encoder = _RowEncoder(_cast_to_float64(sample.design, variable), groupings, frame, variable)
    lower, upper = encoder.bounds
    if lower == upper:
        raise ValueError(f"{variable!r} is {lower:g} in every row, so the data identify no slope along it")
    values = frame[variable].to_numpy(float)
    derivatives = _differentiate_both_sides(encoder, np.arange(len(frame)), values)
    isolated_rows = np.flatnonzero(np.isnan(derivatives).any(1))
    if len(isolated_rows):
        isolated_values = values[isolated_rows]
        magnitudes = np.abs(isolated_values) + _MIN_SHIFT_MAGNITUDE * (upper - lower)
        shifts = _SHIFT_ULPS * np.spacing(magnitudes)
        derivatives[isolated_rows] = _differentiate_both_sides(encoder, isolated_rows, isolated_values, shifts)
    _check_finite(encoder, values, derivatives)
    if not derivatives.any():
        _check_no_steps(encoder, values)
    column_count = len(sample.design.column_names)
    effect_count = sum(len(groups.effect_names) for groups in groupings)
    matrix, scale, effect_design, offset = np.split(derivatives, [column_count, -1 - effect_count, -1], axis=1)
    return RowDerivatives(matrix=matrix, scale=scale, effect_design=effect_design, offset=offset[:, 0])
