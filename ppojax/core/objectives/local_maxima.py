"""A likelihood that is not concave: where to look for other maxima, and what kind of point a solver stopped at.

That point may be a saddle, the likelihood may be flat there, and a scale may tend to 0 or to infinity.
"""

import dataclasses

import jax
from jax import Array

from ppojax.core.kernels import batched_ops, row_ops
from ppojax.core.kernels.backend import lax, set_entries, xp
from ppojax.core.kernels.rows import SolverRows
from ppojax.core.kernels.shapes import CONSTRAINT_AXES, BatchArray, RowArray
from ppojax.core.linalg.bordered import ParameterVector
from ppojax.core.model.links import get_link
from ppojax.core.objectives.base import ConvergenceDiagnostics, ModelObjective
from ppojax.core.objectives.initial_values import compute_interior_start
from ppojax.core.solvers.objective import ConstraintTerms, NewtonStep

_ALTERNATIVE_LOG_SCALES = (-3.0, 1.0, 4.0, 10.0)  # of the scale at the means of s, relative to that at s = 0
_MAX_INITIAL_ZETA = 1.0  # its norm, for standardised columns

_SHARP_START_FACTOR = 3.0  # multiplies the location, so that the rows that it fits badly count as outliers
_TRIMMING_ROUNDS = 3
_DISTANCE_TOLERANCE = 1e-9  # relative; it keeps the rows of a column that trimming has made constant
_MAX_TRIMMED_DISTANCE = 2.5  # in mean deviations; the trimmed start omits a row with a more distant value
_MAX_GAP_DECREASE = 0.5  # the fraction of a gap that the step to that start may remove

# The likelihood counts as flat at a smaller relative pivot, or at a larger variance for one observation.
_MIN_PIVOT = 1e-12
_MAX_VARIANCE = 1e8
_MAX_STEP_NORM = 1e-4  # of the Newton step at a maximum

# A flat likelihood with a scale counts as diverging at a smaller tail probability, or at a larger log scale.
_MIN_TAIL_PROBABILITY = 1e-9
_MAX_LOG_SCALE = 10


def _make_scale_starts(objective: ModelObjective) -> list[ParameterVector]:
    """Return null models with a range of scales, if a model with a scale has an offset or a prior.

    Both are in units of the scale at s = 0, so zeta also determines how much they matter. The likelihood can then
    have one local maximum where they matter fully, one where they hardly do, and others in between.
    """
    problem = objective.problem
    moments = objective.coordinates.scale_moments
    if moments is None or (problem.penalty is None and problem.rows.offset is None):
        return []
    null = objective.extend_start(compute_interior_start(problem, objective.link))
    direction = moments.standardised_mean
    distance = xp.sqrt(batched_ops.contract_first_axis(direction, direction))
    starts = []
    for log_scale in _ALTERNATIVE_LOG_SCALES:
        norm = xp.clip(log_scale / distance, -_MAX_INITIAL_ZETA, _MAX_INITIAL_ZETA)
        zeta = xp.where(distance > 0, norm * direction / distance, 0)
        starts.append(null._replace(shared=set_entries(null.shared, problem.layout.zeta, zeta)))
    return starts


def _trim_weights(rows: SolverRows) -> RowArray:
    """Return the weights, with 0 for each row that has a distant value of x.

    A cluster of such rows inflates the mean deviation that defines *distant*, so that is estimated again without them.
    """

    def trim_columns(is_included: Array, _: Array) -> tuple[Array, None]:
        weights = xp.where(is_included, rows.weights, 0)
        total_weight = row_ops.sum_over_rows(weights)
        distance = xp.abs(rows.x - (row_ops.sum_over_rows(weights * rows.x) / total_weight)[..., None])
        mean_distance = row_ops.sum_over_rows(weights * distance) / total_weight
        return distance <= _MAX_TRIMMED_DISTANCE * mean_distance[..., None] + _DISTANCE_TOLERANCE * xp.abs(rows.x), None

    is_included, _ = lax.scan(trim_columns, xp.ones(rows.x.shape, bool), xp.arange(_TRIMMING_ROUNDS))
    return xp.where(is_included.all(0), rows.weights, 0)


def _make_trimmed_start(objective: ModelObjective) -> ParameterVector:
    """Return one Newton step from the null model, on the rows without a distant predictor."""
    location = objective.location_objective
    assert location is not None
    problem = location.problem
    trimmed_rows = problem.rows._replace(weights=_trim_weights(problem.rows))
    trimmed = dataclasses.replace(location, problem=problem._replace(rows=trimmed_rows))

    null = compute_interior_start(problem, location.link)
    # With constraint terms, the objective takes every level's weight from the rows, which are the trimmed ones.
    zeros = xp.zeros(problem.is_constrained.shape, trimmed_rows.weights.dtype)
    matrix, gradient = trimmed.compute_information(null, ConstraintTerms(zeros, zeros))
    step = matrix.solve(gradient, drop_below=_MIN_PIVOT).step
    step = jax.tree.map(lambda values: xp.where(xp.isfinite(values), values, 0), step)

    gap_decreases = -objective.compute_slacks(step) / objective.compute_slacks(null)
    largest_decrease = xp.where(objective.must_be_positive, gap_decreases, 0).max(CONSTRAINT_AXES)
    length = 1 / xp.maximum(1, largest_decrease / _MAX_GAP_DECREASE)
    return objective.extend_start(null.add_scaled(length, step))


def make_alternative_starts(
    objective: ModelObjective, start: ParameterVector, has_line_search: bool
) -> list[ParameterVector]:
    """Return the initial values to try besides `start`, which is near the maximum of the concave location objective.

    A link with heavy tails has one maximum for each set of rows that the fit treats as outliers. `start` accommodates
    all rows, and the trimmed start ignores those with distant predictors. A multiple of `start` ignores those that it
    fits badly, but only a solver that `has_line_search` converges from there.
    """
    starts = _make_scale_starts(objective)
    if not objective.is_link_log_concave:
        starts.append(_make_trimmed_start(objective))
        if has_line_search:
            starts.append(objective.extend_start(jax.tree.map(lambda values: _SHARP_START_FACTOR * values, start)))
    return starts


def has_extreme_scale(objective: ModelObjective, point: ParameterVector) -> BatchArray:
    """Return whether some row's scale is very large or small, or leaves almost no probability beyond a margin."""
    if objective.problem.s is None:
        return xp.zeros_like(objective.coordinates.is_valid)
    terms, (is_finite, shift), _ = objective.evaluate_rows(point)
    margins = terms[:, : is_finite.shape[1]]
    is_upper = shift[:, : is_finite.shape[1]] > 0
    lower_tail, upper_tail = get_link(objective.link).tails(xp.where(is_upper, margins, -margins))
    has_vanishing_tail = (is_finite & (xp.where(is_upper, upper_tail, lower_tail) < _MIN_TAIL_PROBABILITY)).any((1, 2))
    return has_vanishing_tail | (
        row_ops.find_row_maximum(xp.abs(objective.problem.compute_log_scale(point))) > _MAX_LOG_SCALE
    )


def compute_shared_variances(point: ParameterVector, step: NewtonStep) -> Array:
    """Return the shared parameters' part of the diagonal of the inverse of the matrix in `step`."""
    inverse_factor = step.solution.schur_inverse_factor
    shared_columns = inverse_factor[:, len(inverse_factor) - len(point.shared) :]
    return batched_ops.contract_first_axis(shared_columns, shared_columns)


def is_variance_unbounded(variances: Array) -> Array:
    """Return whether each variance is huge, or is 0 because the solve dropped its parameter."""
    return (variances > _MAX_VARIANCE) | (variances == 0)


def diagnose_convergence(objective: ModelObjective, point: ParameterVector, step: NewtonStep) -> ConvergenceDiagnostics:
    """Classify `point`, given the Newton `step` from the unmodified information there."""
    zeta_variances = compute_shared_variances(point, step)[objective.problem.layout.zeta]
    min_pivot = step.solution.pivots.find_minimum()
    is_stationary = objective.compute_step_norm(step.solution.step) < _MAX_STEP_NORM
    is_regular = ~is_variance_unbounded(zeta_variances).any(0) & (min_pivot > _MIN_PIVOT) & is_stationary
    false = xp.zeros_like(is_regular)
    return ConvergenceDiagnostics(
        is_regular=is_regular,
        is_saddle=min_pivot < -(_MIN_PIVOT**0.5),
        is_accurate=~false,
        is_diverging=~is_regular & has_extreme_scale(objective, point),
        is_sd_diverging=false,
        is_sd_zero=false,
    )
