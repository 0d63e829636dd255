"""Initial values of the thresholds and slopes."""

import numpy as np
from jax import Array

from ppojax.core.kernels import batched_ops, row_ops
from ppojax.core.kernels.backend import add_to_entries, lax, set_entries, xp
from ppojax.core.kernels.reductions import compute_weighted_moments
from ppojax.core.kernels.shapes import BatchArray, LevelArray
from ppojax.core.kernels.stages import scale_tree
from ppojax.core.linalg.bordered import ParameterVector
from ppojax.core.linalg.cholesky import apply_inverse, compute_inverse_cholesky
from ppojax.core.model.row_derivatives import differentiate_log_probability
from ppojax.core.objectives.problem import Problem

_EMPTY_LEVEL_MASS = 0.01  # divided by K, the initial probability of a kept level that has no observation
_MAX_R_SQUARED = 0.9


def _solve_normal_equations(gram: Array, right_side: Array) -> Array:
    inverse_factor, _ = compute_inverse_cholesky(gram, batched_ops.get_diagonal(gram))
    return apply_inverse(inverse_factor, right_side)


def interpolate_points(start: ParameterVector, end: ParameterVector, fraction: float) -> ParameterVector:
    """Return the point that lies this `fraction` of the way from `start` to `end`."""
    return start.add_scaled(fraction, end.add_scaled(-1.0, start))


def _project_thresholds(problem: Problem, thresholds: Array) -> Array:
    """Return coefficients on the thresholds' basis that are near `thresholds`, and that increase if those must."""
    layout = problem.layout
    coefficients = layout.project_onto_basis(thresholds[None])
    if not problem.is_cumulative:
        return coefficients[0]
    is_increasing = (xp.diff(layout.apply_basis(coefficients)[0], axis=0) > 0).all(0)
    # The first two columns of the basis are a constant and an increasing vector.
    is_leading = xp.arange(coefficients.shape[1])[:, None] < 2
    return xp.where(is_increasing | is_leading, coefficients[0], 0)


def compute_null_start(problem: Problem, link: str, added_proportions: Array | float = 0.0) -> ParameterVector:
    """Return the null model, in which every slope is 0.

    It is that model's exact maximum, unless there is an offset, a basis for the thresholds, or an empty level.
    """
    proportions = problem.level_proportions + added_proportions
    has_basis = problem.layout.threshold_basis is not None
    if has_basis or not problem.is_cumulative:  # an empty level would give an infinite threshold
        proportions = xp.where(proportions > 0, proportions, _EMPTY_LEVEL_MASS / problem.level_count)
    thresholds = problem.family.compute_null_thresholds(link, proportions)
    if has_basis:
        thresholds = _project_thresholds(problem, thresholds)
    else:
        # A fixed threshold is above the kept levels or, in a limit problem, involved in no remaining row or
        # constraint. So any value is feasible for it.
        thresholds = xp.where(problem.is_fixed.local[0], 0, thresholds)
    varying_slopes = xp.zeros(problem.is_fixed.local[1:].shape, thresholds.dtype)
    return ParameterVector(
        local=xp.concatenate([thresholds[None], varying_slopes]),
        shared=xp.zeros(problem.is_fixed.shared.shape, thresholds.dtype),
    )


def compute_interior_start(problem: Problem, link: str) -> ParameterVector:
    """Return a point near the null model at which every constrained gap is positive, as a barrier method needs."""
    is_empty = (problem.level_proportions == 0) & problem.is_constrained.any(0)
    start = compute_null_start(problem, link, xp.where(is_empty, _EMPTY_LEVEL_MASS / problem.level_count, 0))
    rows = problem.rows
    if rows.offset is None:
        return start
    # Regress the offset on x, so that the slopes cancel what they can of it. Under a log-log link, a large offset would
    # otherwise put the start where the log-likelihood falls exponentially.
    weighted_x = rows.x * rows.weights / rows.compute_norms() ** 2
    right_side = row_ops.compute_gram(weighted_x, rows.offset[None])[:, 0]
    slopes = _solve_normal_equations(row_ops.compute_gram(weighted_x, rows.x), right_side)
    mean_residual = row_ops.sum_over_rows(rows.weights * (rows.offset - row_ops.combine_columns(slopes, rows.x)))
    threshold_change = problem.layout.expand_constant(mean_residual[None])[0]
    return ParameterVector(
        add_to_entries(start.local, 0, threshold_change), set_entries(start.shared, np.s_[: len(slopes)], slopes)
    )


def rescale_start(vector: ParameterVector, r_squared: BatchArray) -> ParameterVector:
    """Divide `vector` by ``sqrt(1 - r_squared)``.

    Predictors that explain part of Y enlarge all thresholds and slopes by about that factor, which one step from the
    null model does not capture.
    """
    return scale_tree(vector, lax.rsqrt(1 - xp.clip(r_squared, 0, _MAX_R_SQUARED)))


def _compute_null_level_scores(problem: Problem, link: str, null: ParameterVector) -> LevelArray:
    """Return the derivative of each level's log-probability in a shift of the predictor, under the null model."""
    thresholds = problem.get_cutpoint_coefficients(null)[0]
    is_finite = ~problem.is_fixed.local[0]
    if problem.layout.threshold_basis is not None:
        is_finite = xp.ones(thresholds[1:-1].shape, bool)
    has_upper = batched_ops.pad_level_axis(is_finite, 0, 1)
    has_lower = batched_ops.pad_level_axis(is_finite, 1, 0)

    terms = differentiate_log_probability(
        link, thresholds[1:], thresholds[:-1], xp.diff(thresholds, axis=0), has_upper, has_lower
    )
    return xp.where(problem.level_proportions > 0, terms.gradient_upper + terms.gradient_lower, 0)


def compute_least_squares_start(problem: Problem, link: str) -> ParameterVector:
    """Return one Fisher scoring step from the null model, with every slope the same at all cutpoints.

    It is as good a start as a Newton step, and costs far less.
    """
    null = compute_null_start(problem, link)
    level_scores = _compute_null_level_scores(problem, link, null)
    # The first row has each predictor's moment with the scores, and the others are the predictors' Gram matrix.
    moments = compute_weighted_moments(
        lambda rows: row_ops.gather_by_level(level_scores, rows.level), problem.rows, problem.level_count
    )
    # A scored column is in both z and x, so its copy in z is removed.
    free_count = len(problem.layout.free_columns)
    z_count = problem.layout.z_count
    moments = xp.concatenate([moments[: 1 + free_count], moments[1 + z_count :]])
    moments = xp.concatenate([moments[:, :free_count], moments[:, z_count:]], axis=1)

    information = batched_ops.sum_level_axis(problem.level_proportions * level_scores**2)
    slopes = _solve_normal_equations(moments[1:], moments[0]) / information
    start = ParameterVector(
        local=add_to_entries(null.local, np.s_[1:], problem.layout.expand_constant(slopes[:free_count])),
        shared=add_to_entries(null.shared, np.s_[: len(slopes) - free_count], slopes[free_count:]),
    )
    return rescale_start(start, r_squared=batched_ops.contract_first_axis(slopes, moments[0]))
