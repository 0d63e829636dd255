"""The fast solver: damped Newton steps with no line search, which prove a maximum or return NOT_CONVERGED.

It stops when a full step would change no row's predictor, and no gap, by more than the tolerance. That proves that a
finite maximum exists, which a small gradient does not. After the step, the rows' gradients sum to exactly 0, and none
can have changed its sign. So no direction increases one row's probability without decreasing another's. On the
boundary, the multipliers of the active constraints are part of that sum, and must be clearly positive. Concavity makes
the maximum global.

A separated data set never meets this test, since its steps stay long. It gets NOT_CONVERGED here.
"""

import dataclasses
from typing import cast

import jax
from jax import Array

from ppojax.core.data.model_data import ModelData
from ppojax.core.fitting.build_result import build_fit
from ppojax.core.fitting.mixed_precision import maximise_in_mixed_precision
from ppojax.core.fitting.multistart import maximise_multistart
from ppojax.core.fitting.plan import ScoreTest, SolverPlan, Start, plan_solver
from ppojax.core.fitting.solution import make_finite_solution, select_status
from ppojax.core.kernels import batched_ops
from ppojax.core.kernels.backend import lax, xp
from ppojax.core.kernels.shapes import BatchArray
from ppojax.core.kernels.xla_hints import kernel_mode
from ppojax.core.linalg.bordered import ParameterVector
from ppojax.core.model.results import Fit, Status
from ppojax.core.model.spec import Spec
from ppojax.core.objectives.base import ModelObjective
from ppojax.core.objectives.bordered import BorderedObjective
from ppojax.core.objectives.initial_values import compute_least_squares_start, compute_null_start, rescale_start
from ppojax.core.objectives.local_maxima import compute_shared_variances
from ppojax.core.objectives.problem import make_problem
from ppojax.core.objectives.selection import list_finer_objectives, make_fast_objective
from ppojax.core.parameters.coordinates import choose_coordinates
from ppojax.core.solvers.active_set import ActiveSetPolicy, compute_penalty_weights, has_strict_complementarity
from ppojax.core.solvers.damped import MIN_RELIABLE_PIVOT, DampedPolicy, apply_final_step
from ppojax.core.solvers.newton import SolverState, get_step_tolerance, maximise_newton
from ppojax.core.solvers.objective import ConstraintTerms, NewtonStep
lazy from ppojax.core.fitting.quasi_newton import run_quasi_newton

_MIN_COLUMN_RANGE_ULPS = 1e4  # a column whose range is fewer ulps of its mean is left to the fallback solver
# Several random effects give a likelihood with flat and convex regions, which take more and shorter steps to cross.
_MIXED_STALL_COUNT = 16
_MIXED_STEP_NORM = 3.0
_MAX_RESTART_GRADIENT = 1e-3  # of the mean log-likelihood, at a point from which a finer quadrature continues
# For one observation and a standardised column. The information is from before the last step, where a ridge of equal
# maxima still has some curvature, so a larger variance is left to the fallback solver.
_MAX_SCALE_VARIANCE = 1e3
_MAX_CONDITION_NUMBER = 1e11  # with active constraints, whose penalty weights account for about 1e8 of it


def run_fast_solver(data: ModelData, spec: Spec, score_test: bool | None = None) -> Fit:
    """Fit a batch. Each status is CONVERGED or BOUNDARY if proved, INVALID_DATA, or else NOT_CONVERGED.

    `score_test` says whether `Fit.score_statistic` will be read, if the caller knows.
    """
    plan = plan_solver(data, spec, score_test)
    with kernel_mode(plan.kernel_mode):
        coordinates = choose_coordinates(data, spec, whitened=plan.use_whitening)
        problem = make_problem(data, spec, coordinates, whitened=plan.use_whitening)
        objective = make_fast_objective(problem, spec, coordinates, plan.prefer_general)
        solve_mask = coordinates.is_valid & ~coordinates.is_dependent.any(0) & _has_resolved_columns(objective)
        if objective.is_concave:
            return _fit_concave(objective, spec, plan, solve_mask)
        return _fit_from_location(objective, spec, plan, solve_mask)


def _has_resolved_columns(objective: ModelObjective) -> BatchArray:
    """Return whether every column varies by clearly more than the rounding error of its centring."""
    coordinates = objective.coordinates
    centres = batched_ops.contract_first_axis(coordinates.basis[1:, 1:].swapaxes(0, 1), coordinates.centre[:, None])
    min_range = _MIN_COLUMN_RANGE_ULPS * xp.finfo(centres.dtype).eps * xp.abs(centres)
    return (objective.problem.column_max_abs[1:] >= min_range).all(0)


def _maximise_concave(objective: ModelObjective, spec: Spec, plan: SolverPlan, solve_mask: BatchArray) -> SolverState:
    """Run Newton's method from the plan's start, by the plan's policy."""
    start = compute_null_start(objective.problem, objective.link)
    earlier_iterations: Array | int = 0
    if plan.start == Start.QUASI_NEWTON:
        start, earlier_iterations = run_quasi_newton(objective, spec.method, start, solve_mask)
    elif plan.start == Start.LEAST_SQUARES:
        start = compute_least_squares_start(objective.problem, objective.link)

    policy_type = ActiveSetPolicy if plan.use_active_set else DampedPolicy
    needs_rescaling = plan.start == Start.NULL_MODEL and spec.is_cumulative
    policy = policy_type(objective.make_empty_step(start), rescale_start if needs_rescaling else None)
    if plan.use_mixed_precision:
        state = maximise_in_mixed_precision(cast(BorderedObjective, objective), policy, start, solve_mask)
    else:
        state = maximise_newton(objective, policy, start, solve_mask)
    state = apply_final_step(objective, state)
    return state._replace(iterations=earlier_iterations + state.iterations)


def compute_null_score_statistic(objective: ModelObjective) -> BatchArray:
    """Return Rao's statistic for the null model, divided by the total weight: the Newton decrement there."""
    matrix, gradient = objective.compute_information(compute_null_start(objective.problem, objective.link))
    return NewtonStep.from_system(matrix, gradient, stable=False).decrement


def _is_well_conditioned(step: NewtonStep, block_factors: Array | None) -> BatchArray:
    """Return whether every relative pivot of the information is large enough to trust the step and the errors."""
    min_pivot = step.solution.pivots.find_minimum()
    if block_factors is not None:  # the fast solve of a bordered matrix reports no local pivots
        inverse_diagonal = batched_ops.contract_first_axis(block_factors, block_factors)
        min_local_pivot = 1 / (inverse_diagonal * batched_ops.get_diagonal(step.matrix.diagonal)).max((0, 1))
        min_pivot = xp.minimum(min_pivot, min_local_pivot)
    return min_pivot > MIN_RELIABLE_PIVOT[min_pivot.dtype.name]


def _is_boundary_maximum_proved(
    objective: ModelObjective, state: SolverState, block_factors: Array | None
) -> BatchArray:
    """Apply the stricter test that active constraints need.

    The rounding error of their penalty weights could look like curvature, and a row could lie on the boundary itself.
    """
    matrix, _, solution = state.policy_state.step
    condition_number = xp.maximum(
        matrix.estimate_condition_number(solution, block_factors), 1 / xp.maximum(solution.pivots.find_minimum(), 0)
    )
    max_gap_change = objective.compute_max_gap_change(state.point, solution.step)
    return (
        (condition_number < _MAX_CONDITION_NUMBER)
        & (max_gap_change < 2 * get_step_tolerance(max_gap_change.dtype))
        & has_strict_complementarity(objective, state.policy_state.multipliers)
    )


def _fit_concave(objective: ModelObjective, spec: Spec, plan: SolverPlan, solve_mask: BatchArray) -> Fit:
    """Maximise a concave objective, and check the proof."""
    state = _maximise_concave(objective, spec, plan, solve_mask)
    step = state.policy_state.step
    if not objective.is_gradient_system:  # the matrix of its steps is not its information
        step = NewtonStep.from_system(*objective.compute_information(state.point))
    inverse = objective.invert_information(step, stable=False)

    is_proved = _is_well_conditioned(step, inverse.block_factors)
    is_on_boundary = xp.zeros_like(is_proved)
    if plan.use_active_set:
        multipliers = state.policy_state.multipliers
        active_terms = ConstraintTerms(gradient=multipliers, curvature=compute_penalty_weights(objective, multipliers))
        is_on_boundary = (active_terms.curvature > 0).any((0, 1))
        is_proved = xp.where(
            is_on_boundary, _is_boundary_maximum_proved(objective, state, inverse.block_factors), is_proved
        )
    status = select_status(
        (~objective.coordinates.is_valid, Status.INVALID_DATA),
        (~(state.converged & is_proved), Status.NOT_CONVERGED),
        (is_on_boundary, Status.BOUNDARY),
    )
    solution = make_finite_solution(objective, state.point, status, state.iterations)
    if plan.use_active_set:
        is_boundary = status == int(Status.BOUNDARY)
        solution = solution._replace(
            constraint_terms=jax.tree.map(lambda terms: xp.where(is_boundary, terms, 0), active_terms)
        )

    score_statistic = None
    if plan.score_test == ScoreTest.FIRST_STEP:
        score_statistic = xp.where(solve_mask, state.policy_state.first_decrement, xp.nan)
    elif plan.score_test == ScoreTest.EXTRA_STEP:
        score_statistic = xp.where(solve_mask, compute_null_score_statistic(objective), xp.nan)
    return build_fit(objective, spec, solution, inverse, score_statistic)


def _fit_from_location(objective: ModelObjective, spec: Spec, plan: SolverPlan, solve_mask: BatchArray) -> Fit:
    """Maximise an objective that is not concave, from the maximum of its location alone.

    The location's fit proves that the data are not separated. The objective's diagnostics then check the end point.
    """
    location_objective = objective.location_objective
    assert location_objective is not None
    location = _maximise_concave(location_objective, spec, plan, solve_mask)
    start = objective.estimate_start(location.point)
    fit = _fit_from_start(objective, spec, start, location.converged, location.iterations)
    for finer_objective in list_finer_objectives(objective, spec):
        fit = _refine_fit(finer_objective, spec, fit, start, location.converged)
    return fit


def _refine_fit(objective: ModelObjective, spec: Spec, fit: Fit, start: ParameterVector, solve_mask: BatchArray) -> Fit:
    """Refit each unconverged `fit` by a more accurate `objective`, from `start` unless it is near a maximum."""
    solution = fit.solution
    is_pending = solve_mask & (fit.status == int(Status.NOT_CONVERGED))

    def run_refit() -> Fit:
        is_near_maximum = xp.abs(solution.gradient.flatten()).max(0) < _MAX_RESTART_GRADIENT
        restart = batched_ops.select_tree(is_near_maximum, solution.vector, start)
        refit = _fit_from_start(objective, spec, restart, is_pending, fit.iterations)
        return batched_ops.select_tree(is_pending, refit, fit)

    return lax.cond(is_pending.any(), run_refit, lambda: fit)


def _fit_from_start(
    objective: ModelObjective,
    spec: Spec,
    start: ParameterVector,
    solve_mask: BatchArray,
    earlier_iterations: BatchArray,
) -> Fit:
    """Find a local maximum, and let the objective's diagnostics check it."""
    policy = DampedPolicy(objective.make_empty_step(start))
    if spec.effect_count > 1:
        policy = dataclasses.replace(policy, max_stall_count=_MIXED_STALL_COUNT, max_step_norm=_MIXED_STEP_NORM)

    def run_newton(objective: ModelObjective, start: ParameterVector) -> SolverState:
        return apply_final_step(objective, maximise_newton(objective, policy, start, solve_mask))

    state = maximise_multistart(objective, run_newton, start, has_line_search=False)
    step = state.policy_state.step
    point = objective.round_sd_to_zero(state.point)
    objective = objective.prepare_for_point(point)
    diagnostics = objective.diagnose_convergence(point, step)
    is_definite = (step.matrix.shift == 0) & _is_well_conditioned(step, None)
    is_proved = state.converged & is_definite & diagnostics.is_regular & diagnostics.is_accurate
    if spec.n_scale:
        zeta_variances = compute_shared_variances(point, step)[objective.problem.layout.zeta]
        is_proved = is_proved & (zeta_variances < _MAX_SCALE_VARIANCE).all(0)
    status = select_status(
        (~objective.coordinates.is_valid, Status.INVALID_DATA),
        (~is_proved, Status.NOT_CONVERGED),
        (diagnostics.is_sd_zero, Status.BOUNDARY),
    )
    solution = make_finite_solution(objective, point, status, earlier_iterations + state.iterations)
    return build_fit(objective, spec, solution, objective.invert_information(step))
