"""The fallback solver, for any data set that the fast solver could not finish.

1. Round noisy discrete predictors to their codes, since the noise could hide a separation (`model/rounding.py`).
   Whiten the design, which also finds dependent columns (SINGULAR).
2. Decide whether the data are separated (`separation.py`). If they are, find which coefficients diverge
   (`divergence.py`), and replace the problem by its *limit problem*, which has a finite maximum.
3. Maximise by a barrier method with a line search, which converges from any feasible start.
4. Find the coefficients that the data leave unidentified (`identifiability.py`), and let an objective that is not
   concave classify the end point.
"""

from typing import NamedTuple

import jax

from ppojax.core.data.model_data import ModelData
from ppojax.core.fitting.build_result import build_fit
from ppojax.core.fitting.constraint_penalty import compute_constraint_penalties
from ppojax.core.fitting.divergence import find_nonfinite_values, mark_diverging_dispersion
from ppojax.core.fitting.identifiability import find_bounded_flat_direction, fix_unidentified, mark_unidentified
from ppojax.core.fitting.multistart import maximise_multistart
from ppojax.core.fitting.separation import Recession, RecessionInequalities, find_recession, make_limit_problem
from ppojax.core.fitting.solution import Solution, compute_final_step, make_finite_solution, select_status
from ppojax.core.kernels import batched_ops
from ppojax.core.kernels.backend import xp
from ppojax.core.kernels.shapes import BatchArray
from ppojax.core.linalg.bordered import ParameterVector
from ppojax.core.model.results import Fit, Status
from ppojax.core.model.spec import Spec
from ppojax.core.objectives.base import ConvergenceDiagnostics, ModelObjective
from ppojax.core.objectives.initial_values import compute_interior_start, interpolate_points
from ppojax.core.objectives.problem import make_problem
from ppojax.core.objectives.selection import make_margin_map, make_objective
from ppojax.core.parameters.coordinates import choose_coordinates
from ppojax.core.parameters.user_scale import convert_direction_to_user
from ppojax.core.solvers.barrier import BarrierPolicy
from ppojax.core.solvers.newton import SolverState, maximise_newton
from ppojax.core.solvers.objective import ConstraintTerms

# The location's maximum may lie on a constraint, so the start is this fraction of the way from it to the null model.
_INTERIOR_FRACTION = 0.05


class _StatusFlags(NamedTuple):
    """The findings that determine each data set's status."""

    is_singular: BatchArray
    is_converged: BatchArray
    is_separated: BatchArray  # SEPARATED also covers a flat direction, and a diverging scale or SD
    is_on_boundary: BatchArray


def run_fallback_solver(data: ModelData, spec: Spec) -> Fit:
    """Fit a batch of float64 data sets. The result has no score statistic: the fast solver computes that."""
    data = data.remove_rounding_errors()
    coordinates = choose_coordinates(data, spec, whitened=True)
    problem = make_problem(data, spec, coordinates, whitened=True)
    is_singular = coordinates.is_dependent.any(0)
    solve_mask = coordinates.is_valid & ~is_singular

    can_diverge = not spec.bias_reduction  # the root of the adjusted score is always finite
    flat_direction = None
    if can_diverge:
        margin_map = make_margin_map(problem, spec)
        if problem.has_varying_slopes and not spec.is_cumulative:
            problem, flat_direction = fix_unidentified(problem, margin_map)
        inequalities = RecessionInequalities.from_problem(problem, margin_map)
        recession = find_recession(inequalities, solve_mask)
        problem = make_limit_problem(inequalities, recession)
        solve_mask = solve_mask & recession.is_decided

    objective = make_objective(problem, spec, coordinates)
    state = _maximise_with_barrier(objective, solve_mask)
    solution = _make_constrained_solution(objective, state)
    is_active = solution.constraint_terms.gradient > 0

    is_separated = xp.zeros_like(is_singular)
    if can_diverge:
        solution = _record_separation(solution, inequalities, recession)
        is_separated = recession.is_separated
        if spec.is_cumulative and (problem.has_varying_slopes or spec.threshold_basis is not None):
            flat_direction = find_bounded_flat_direction(problem, margin_map, is_active)
        if flat_direction is not None:
            solution, has_flat_direction = mark_unidentified(solution, flat_direction, is_bounded=spec.is_cumulative)
            is_separated = is_separated | has_flat_direction
    flags = _StatusFlags(is_singular, state.converged, is_separated, is_on_boundary=is_active.any((0, 1)))

    objective, point = objective.fix_vanishing_sd(solution.vector)
    objective = objective.prepare_for_point(point)
    solution = solution._replace(vector=point)
    step = compute_final_step(objective, solution)
    if not objective.is_concave:
        diagnostics = objective.diagnose_convergence(point, step)
        flags = _apply_diagnostics(flags, diagnostics, solve_mask, has_scale=spec.n_scale > 0)
        solution = mark_diverging_dispersion(solution, diagnostics)

    status = select_status(
        (~coordinates.is_valid, Status.INVALID_DATA),
        (flags.is_singular, Status.SINGULAR),
        (~flags.is_converged, Status.NOT_CONVERGED),
        (flags.is_separated, Status.SEPARATED),
        (flags.is_on_boundary, Status.BOUNDARY),
    )
    direction = jax.tree.map(lambda rates: xp.where(status == int(Status.SEPARATED), rates, 0), solution.direction)
    solution = solution._replace(status=status, direction=direction)
    fit = build_fit(objective, spec, solution, objective.invert_information(step))
    if fit.group_sd is not None:  # no quadrature rule reaches the supremum at an infinite SD
        fit = fit._replace(loglik=xp.where(xp.isinf(xp.atleast_2d(fit.group_sd)).any(0), xp.nan, fit.loglik))
    return fit


def _compute_feasible_start(objective: ModelObjective, solve_mask: BatchArray) -> ParameterVector:
    """Return a start strictly inside the constraints: near the location's maximum, or else the null model."""
    start = compute_interior_start(objective.problem, objective.link)
    location_objective = objective.location_objective
    if location_objective is not None:
        location = maximise_newton(location_objective, BarrierPolicy(), start, solve_mask)
        near_maximum = interpolate_points(location.point, start, _INTERIOR_FRACTION)
        start = batched_ops.select_tree(location.converged, near_maximum, start)
    return objective.extend_start(start)


def _maximise_with_barrier(objective: ModelObjective, solve_mask: BatchArray) -> SolverState:
    policy = BarrierPolicy(max_iterations=objective.max_barrier_iterations, is_diverging=objective.divergence_test)

    def run_newton(objective: ModelObjective, start: ParameterVector) -> SolverState:
        return maximise_newton(objective, policy, start, solve_mask)

    return maximise_multistart(
        objective, run_newton, _compute_feasible_start(objective, solve_mask), has_line_search=True
    )


def _make_constrained_solution(objective: ModelObjective, state: SolverState) -> Solution:
    """Return the solution where the barrier method stopped, with its active constraints. Its status is set later."""
    multipliers = xp.where(state.converged, state.policy_state.multipliers, 0)
    penalties = compute_constraint_penalties(objective, state.point, multipliers > 0)
    status = select_status((~state.converged, Status.NOT_CONVERGED))
    solution = make_finite_solution(objective, state.point, status, state.iterations)
    return solution._replace(constraint_terms=ConstraintTerms(gradient=multipliers, curvature=penalties))


def _record_separation(solution: Solution, inequalities: RecessionInequalities, recession: Recession) -> Solution:
    """Add to `solution` which rows and coefficients diverge, and in which direction."""
    coordinates = solution.coordinates
    is_diverging = inequalities.split(recession.is_diverging)
    location_nonfinite = find_nonfinite_values(inequalities, recession, coordinates)
    return solution._replace(
        is_margin_diverging=is_diverging.margins.transpose(1, 2, 0),
        direction=convert_direction_to_user(coordinates, recession.direction),
        null_vector=convert_direction_to_user(coordinates, recession.null_vector),
        nonfinite_values=solution.nonfinite_values._replace(**location_nonfinite._asdict()),
    )


def _apply_diagnostics(
    flags: _StatusFlags, diagnostics: ConvergenceDiagnostics, solve_mask: BatchArray, has_scale: bool
) -> _StatusFlags:
    """Revise the `flags` of a fit whose objective is not concave."""
    has_diverging_dispersion = solve_mask & diagnostics.is_diverging
    is_separated = flags.is_separated | has_diverging_dispersion
    # A flat likelihood that does not diverge means that the data do not identify the scale or the SD.
    is_flat = solve_mask & flags.is_converged & ~diagnostics.is_regular & ~diagnostics.is_saddle
    is_at_maximum = flags.is_converged & diagnostics.is_accurate & (diagnostics.is_regular | is_separated)
    # The test for a diverging SD uses no quadrature, but that for a diverging scale does.
    is_divergence_proved = has_diverging_dispersion
    if has_scale:
        is_divergence_proved = is_divergence_proved & diagnostics.is_accurate
    return _StatusFlags(
        is_singular=flags.is_singular | (is_flat & ~is_separated),
        is_converged=is_at_maximum | is_divergence_proved,
        is_separated=is_separated,
        is_on_boundary=flags.is_on_boundary | diagnostics.is_sd_zero,
    )
