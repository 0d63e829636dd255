"""The bordered Hessian: each row's derivatives in its two predictors, and then their sums within levels.

A row involves only the two cutpoints next to its level. So the Hessian is block tridiagonal in the cutpoints'
parameters, with a dense border for the shared ones.
"""

from collections.abc import Callable

import jax

from ppojax.core.kernels import batched_ops
from ppojax.core.kernels.backend import xp
from ppojax.core.kernels.matmul_reductions import RowSums, RowTerms
from ppojax.core.kernels.reductions import sum_terms
from ppojax.core.kernels.rows import Interval, SolverRows
from ppojax.core.linalg.bordered import BorderedMatrix, ParameterVector, make_fixed_parameter_penalty
from ppojax.core.model.row_derivatives import differentiate_log_probability
from ppojax.core.objectives.penalty import BorderedSystem
from ppojax.core.objectives.problem import Problem
from ppojax.core.solvers.objective import ConstraintTerms


def compute_row_terms(rows: SolverRows, link: str, predictors: Interval) -> RowTerms:
    """Return the weighted first and second derivatives of each row's log-probability, at these `predictors`."""
    terms = differentiate_log_probability(link, *predictors, rows.has_upper, rows.has_lower)
    return jax.tree.map(lambda values: rows.weights * values, terms)


def _substitute_tau(problem: Problem, matrix: BorderedMatrix, gradient: ParameterVector) -> BorderedSystem:
    """Replace each scored column's coefficients at the cutpoints by its taus, by the chain rule."""
    scores = problem.scores
    count = problem.layout.local_count  # of the parameters that stay local
    scored = count + problem.layout.tau_owners if problem.layout.has_score_matrix else slice(count, None)
    previous = matrix.previous[:, scored]
    from_next = batched_ops.pad_level_axis(previous[:, :, 1:] * scores[:, 1:], 0, 1)
    from_previous = previous * batched_ops.pad_level_axis(scores[:, :-1], 1, 0)
    tau_border = matrix.diagonal[:, scored] * scores + from_previous + from_next
    border = xp.concatenate([matrix.border, tau_border], axis=1)

    tau_rows = batched_ops.sum_level_axis(scores[:, None] * border[scored])
    other_rows = xp.concatenate([matrix.corner, tau_rows[:, : len(matrix.corner)].swapaxes(0, 1)], axis=1)
    reduced_matrix = BorderedMatrix(
        diagonal=matrix.diagonal[:count, :count],
        previous=matrix.previous[:count, :count],
        border=border[:count],
        corner=xp.concatenate([other_rows, tau_rows]),
    )
    tau_gradient = batched_ops.sum_level_axis(scores * gradient.local[scored])
    return reduced_matrix, ParameterVector(gradient.local[:count], xp.concatenate([gradient.shared, tau_gradient]))


def arrange_system(problem: Problem, sums: RowSums, constraints: ConstraintTerms | None) -> BorderedSystem:
    """Return minus the Hessian and the gradient, from the rows' `sums` and a quadratic in each constraint's gap."""
    local_gradient, cutpoint_curvature, gap_curvature, corner, shared_gradient = sums
    if constraints is not None:
        points = problem.points.swapaxes(0, 1)[:, :, None]
        local_gradient = local_gradient - xp.diff(
            batched_ops.contract_first_axis(points, constraints.gradient[:, None]), axis=1
        )
        outer_products = points[:, :, None] * points[:, None]
        gap_curvature = gap_curvature + batched_ops.contract_first_axis(
            outer_products, constraints.curvature[:, None, None]
        )

    local_size = len(local_gradient)
    gap_below = gap_curvature[:, :, :-1]
    gap_above = gap_curvature[:, :, 1:]
    matrix = BorderedMatrix(
        diagonal=cutpoint_curvature[:, :local_size] + gap_below + gap_above,
        previous=-gap_below,
        border=cutpoint_curvature[:, local_size:],
        corner=corner,
    )
    gradient = ParameterVector(local_gradient, shared_gradient)
    if problem.layout.scored_columns:
        matrix, gradient = _substitute_tau(problem, matrix, gradient)
    return matrix.add_diagonal(make_fixed_parameter_penalty(problem.is_fixed, corner.dtype)), gradient


def assemble_system(
    problem: Problem, compute_terms: Callable[[], RowTerms], constraints: ConstraintTerms | None = None
) -> BorderedSystem:
    """Return minus the Hessian and the gradient of any quadratic model of the rows and the constraints."""
    return arrange_system(problem, sum_terms(compute_terms, problem.rows, problem.level_count), constraints)
