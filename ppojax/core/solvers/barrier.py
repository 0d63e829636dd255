"""The fallback solver's policy: a primal-dual interior-point method (Nocedal and Wright 2006, 19.3).

It maximises ``objective + barrier_parameter * sum(log(slack))`` by Newton steps with a line search. The maximisers for
different values of the barrier parameter form the central path, which leads to the constrained optimum as the
parameter tends to 0. A data set passes through three phases:

1. Path following. Whenever the point is near the central path, the barrier parameter is divided by a constant, until
   it reaches its minimum.
2. Convergence at that minimum. The decrement must stay negligible for a number of consecutive iterations.
3. One step with a barrier parameter of 0. It removes the barrier's bias, and identifies the active constraints.

A problem without constraints skips the third phase. The objective must have a finite maximum, so the terms that diverge
on separated data are removed before this policy runs.

The tolerances assume an objective of order 1, such as a mean log-likelihood.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from ppojax.core.kernels import batched_ops
from ppojax.core.kernels.backend import xp
from ppojax.core.kernels.shapes import CONSTRAINT_AXES, BatchArray, ConstraintArray
from ppojax.core.linalg.bordered import ParameterVector
from ppojax.core.solvers.line_search import backtrack_step_length
from ppojax.core.solvers.newton import SolverState, StepResult, get_step_tolerance
from ppojax.core.solvers.objective import ConstraintTerms, LineSearchFunction, NewtonStep, Objective, QuadraticModel

# The barrier parameter. An active constraint's curvature is about its reciprocal, so if the parameter is too small,
# the rounding error of that curvature exceeds the curvature of the objective.
_INITIAL_TOTAL_BARRIER = 0.03  # the initial barrier parameter times the number of constraints
_MIN_BARRIER_PARAMETER = 1e-11  # its usual minimum
_MAX_RELAXED_BARRIER_PARAMETER = 1e-8  # the most to which that minimum is raised for a very flat objective
_BARRIER_REDUCTION_FACTOR = 30  # divides the parameter at each point near the central path
_CENTRAL_PATH_TOLERANCE = 1e3  # the largest decrement at such a point, in units of the barrier parameter
_MIN_CENTRED_STEP_LENGTH = 0.5  # the step length at such a point must exceed this
_STALL_ITERATION_LIMIT = 120  # after this many iterations, assume that the minimum is too small, and raise it

# The step length and the multipliers.
_FRACTION_TO_BOUNDARY = 0.995  # the largest fraction of the distance to a constraint that one step may cover
_FRACTION_TO_POLE = 0.9  # the same for the distance to a pole of the objective
_MAX_MULTIPLIER_REDUCTION = 100  # one step divides a multiplier by at most this
_ACTIVE_SLACK_FRACTION = 0.4  # a constraint is active if the step without a barrier removes more of its slack

# Rounding error.
_VALUE_RELATIVE_ERROR = 1e-13  # of the objective's value
_MATRIX_RELATIVE_ERROR = 1e-14  # of the matrix's diagonal
_SINGULAR_PIVOT_TOLERANCE = 5e-14  # a smaller relative pivot is only rounding error
_RESTORATION_STEP_FRACTION = 1e-6  # the fraction of the distance to the start to go back after a numerical breakdown

# The convergence test. A step is stable if its decrement is negligible and the barrier parameter is at its minimum.
_DECREMENT_TOLERANCE = 1e-12  # a smaller decrement is negligible
_STRICT_DECREMENT_TOLERANCE = 1e-14  # a smaller decrement allows fewer stable steps than the maximum
_SMALL_GRADIENT_CHANGE = 0.1  # a smaller relative change in every term's gradient is small
_SHORT_STABLE_STEP_COUNT = 4  # the stable steps required with such a decrement and a small gradient change
_MAX_STABLE_STEP_COUNT = 40  # the stable steps required otherwise


class LinearPerturbation(NamedTuple):
    """An extra term in the objective: ``linear_term' point - ridge * barrier_parameter * point' point / 2``.

    The ridge penalty vanishes with the barrier.
    """

    linear_term: ParameterVector
    ridge: BatchArray


class BarrierState(NamedTuple):
    """What the barrier policy carries between iterations.

    Attributes:
        start: the starting point, which is strictly feasible.
        multipliers: the estimates of the Lagrange multipliers. After the last step they are 0 for inactive constraints.
        barrier_parameter: the weight of each logarithmic barrier. It is 0 for the last step.
        min_barrier_parameter: the value at which path following ends.
        stable_step_count: the number of consecutive stable steps.
    """

    start: ParameterVector
    multipliers: ConstraintArray
    barrier_parameter: BatchArray
    min_barrier_parameter: BatchArray
    stable_step_count: BatchArray


@dataclasses.dataclass(frozen=True)
class BarrierPolicy:
    """Safeguarded Newton steps from a strictly feasible start, for a problem that has a maximum.

    Attributes:
        perturbation: a term to add to the objective, or None.
        max_iterations: see `Policy`.
        needs_stable_solve: see `Policy`.
        is_diverging: for a problem whose maximum may not exist after all, a test of the point that ends the iteration.
    """

    perturbation: LinearPerturbation | None = None
    max_iterations: int = 400
    needs_stable_solve: bool = True
    is_diverging: Callable[[ParameterVector], BatchArray] | None = None

    def init_state(self, objective: Objective, start: ParameterVector) -> BarrierState:
        constraint_count = objective.is_constrained.sum(CONSTRAINT_AXES).astype(start.local.dtype)
        parameter = xp.maximum(_INITIAL_TOTAL_BARRIER / constraint_count, _MIN_BARRIER_PARAMETER)
        parameter = xp.where(constraint_count > 0, parameter, _MIN_BARRIER_PARAMETER)
        slacks = _compute_barrier_slacks(objective, start)
        return BarrierState(
            start=start,
            multipliers=_compute_barrier_gradient(objective, parameter, slacks),
            barrier_parameter=parameter,
            min_barrier_parameter=xp.full_like(parameter, _MIN_BARRIER_PARAMETER),
            stable_step_count=xp.zeros(parameter.shape, "int32"),
        )

    def build_quadratic_model(self, objective: Objective, state: SolverState[BarrierState]) -> QuadraticModel:
        barrier = state.policy_state
        slacks = _compute_barrier_slacks(objective, state.point)
        terms = ConstraintTerms(
            gradient=_compute_barrier_gradient(objective, barrier.barrier_parameter, slacks),
            curvature=barrier.multipliers / slacks,  # the primal-dual form of barrier_parameter / slack**2
        )
        model = objective.build_quadratic_model(state.point, terms)

        # The rounding error of a large barrier curvature could make the matrix indefinite, so enlarge the diagonal.
        has_constraints = objective.is_constrained.any(CONSTRAINT_AXES)
        diagonal_increase = _MATRIX_RELATIVE_ERROR * has_constraints.astype(slacks.dtype)
        model = model._replace(matrix=model.matrix.scale_diagonal(diagonal_increase))
        if self.perturbation is None:
            return model
        return _add_perturbation(model, self.perturbation, state)

    def take_step(
        self, objective: Objective, state: SolverState[BarrierState], model: QuadraticModel, step: NewtonStep
    ) -> StepResult[BarrierState]:
        barrier = state.policy_state
        direction = step.solution.step
        decrement = step.decrement
        is_constrained = objective.is_constrained
        has_constraints = is_constrained.any(CONSTRAINT_AXES)
        slacks = _compute_barrier_slacks(objective, state.point)
        relative_slack_changes = xp.where(is_constrained, objective.compute_slacks(direction) / slacks, 0)

        # Choose the step length. A slope of 0 skips the line search for a data set that has stopped.
        line = _make_line_search(model, direction)
        slope = xp.where(state.running, decrement, 0)
        length = _search_step_length(line, relative_slack_changes, barrier.barrier_parameter, slope)

        # Move the point and the multipliers. After a numerical breakdown, move toward the start instead: that enlarges
        # the slacks, and so reduces the barrier's curvature.
        has_breakdown = _has_numerical_breakdown(step, decrement) & has_constraints
        restored_point = state.point.add_scaled(_RESTORATION_STEP_FRACTION, barrier.start.add_scaled(-1.0, state.point))
        next_point = batched_ops.select_tree(has_breakdown, restored_point, state.point.add_scaled(length, direction))
        barrier_gradient = _compute_barrier_gradient(objective, barrier.barrier_parameter, slacks)
        multipliers = _update_multipliers(barrier, barrier_gradient, relative_slack_changes)
        multipliers = xp.where(has_breakdown, barrier.multipliers, multipliers)

        # Reduce the barrier parameter. After enough stable steps at its minimum, set it to 0 for the last step.
        min_parameter = _update_min_barrier_parameter(state, is_constrained, step)
        parameter = xp.maximum(_reduce_barrier_parameter(barrier, is_constrained, step, length), min_parameter)
        stable_step_count = _count_stable_steps(barrier, decrement)
        is_stationary = stable_step_count > _get_required_stable_steps(line.relative_gradient_change, decrement)
        next_barrier = BarrierState(
            start=barrier.start,
            multipliers=multipliers,
            barrier_parameter=xp.where(is_stationary, 0, parameter),
            min_barrier_parameter=min_parameter,
            stable_step_count=stable_step_count,
        )

        # Test for convergence and failure.
        is_last_step = (barrier.barrier_parameter == 0) | (is_stationary & ~has_constraints)
        has_failed = ~xp.isfinite(decrement)
        if self.is_diverging is not None:
            has_failed = has_failed | self.is_diverging(state.point)
        return StepResult(
            point=next_point,
            policy_state=batched_ops.select_tree(state.running, next_barrier, barrier),
            converged=xp.isfinite(decrement) & ~has_breakdown & is_last_step,
            failed=has_failed,
        )


def _compute_barrier_slacks(objective: Objective, point: ParameterVector) -> ConstraintArray:
    """Return the slacks, with 1 for those that have no barrier, so that dividing by them is safe."""
    return xp.where(objective.is_constrained, objective.compute_slacks(point), 1)


def _compute_barrier_gradient(objective: Objective, parameter: BatchArray, slacks: ConstraintArray) -> ConstraintArray:
    """Return the derivative of ``parameter * log(slack)``. On the central path it equals the multiplier."""
    return xp.where(objective.is_constrained, parameter / slacks, 0)


def _make_line_search(model: QuadraticModel, direction: ParameterVector) -> LineSearchFunction:
    assert model.make_line_search is not None  # a model that was built with constraint terms has one
    return model.make_line_search(direction)


def _add_perturbation(
    model: QuadraticModel, perturbation: LinearPerturbation, state: SolverState[BarrierState]
) -> QuadraticModel:
    """Return the quadratic model, around `state.point`, of the objective plus `perturbation`."""
    ridge = perturbation.ridge * xp.maximum(state.policy_state.barrier_parameter, _MIN_BARRIER_PARAMETER)
    gradient = perturbation.linear_term.add_scaled(-ridge, state.point)

    def make_line_search(step: ParameterVector) -> LineSearchFunction:
        line = _make_line_search(model, step)

        def compute_increase(length: BatchArray) -> BatchArray:
            midpoint_gradient = gradient.add_scaled(-length * ridge / 2, step)
            return line.compute_increase(length) + length * midpoint_gradient.dot(step)

        return line._replace(compute_increase=compute_increase)

    return QuadraticModel(
        matrix=model.matrix.add_diagonal(ParameterVector(local=ridge, shared=ridge)),
        gradient=model.gradient.add_scaled(1.0, gradient),
        make_line_search=make_line_search,
    )


def _search_step_length(
    line: LineSearchFunction, relative_slack_changes: ConstraintArray, barrier_parameter: BatchArray, slope: BatchArray
) -> BatchArray:
    """Return a length that stops short of every constraint and pole, and increases the objective plus the barrier."""
    inverse_pole_length = line.inverse_max_step / _FRACTION_TO_POLE
    inverse_feasible_length = (-relative_slack_changes).max(CONSTRAINT_AXES) / _FRACTION_TO_BOUNDARY
    max_length = 1 / xp.maximum(1, xp.maximum(inverse_pole_length, inverse_feasible_length))

    def compute_increase(length: BatchArray) -> BatchArray:
        log_slack_change = xp.log1p(length * relative_slack_changes).sum(CONSTRAINT_AXES)
        return line.compute_increase(length) + barrier_parameter * log_slack_change

    return backtrack_step_length(compute_increase, max_length, slope, _VALUE_RELATIVE_ERROR * xp.abs(line.value))


def _has_numerical_breakdown(step: NewtonStep, decrement: BatchArray) -> BatchArray:
    """Return whether rounding error has given a descent direction or an indefinite matrix."""
    is_descent = decrement < -_DECREMENT_TOLERANCE
    is_indefinite = step.solution.pivots.find_minimum() < -_SINGULAR_PIVOT_TOLERANCE
    return is_descent | is_indefinite


def _update_multipliers(
    barrier: BarrierState, barrier_gradient: ConstraintArray, relative_slack_changes: ConstraintArray
) -> ConstraintArray:
    """Return the multipliers after a Newton step on the equations ``multiplier * slack = barrier_parameter``.

    They stay positive until the last step, which sets those of the inactive constraints to 0.
    """
    estimates = barrier_gradient - barrier.multipliers * relative_slack_changes
    positive_estimates = xp.maximum(estimates, barrier.multipliers / _MAX_MULTIPLIER_REDUCTION)
    final_estimates = xp.where(relative_slack_changes < -_ACTIVE_SLACK_FRACTION, estimates, 0)
    return xp.where(barrier.barrier_parameter == 0, final_estimates, positive_estimates)


def _reduce_barrier_parameter(
    barrier: BarrierState, is_constrained: ConstraintArray, step: NewtonStep, length: BatchArray
) -> BatchArray:
    """Return the barrier parameter, reduced for the data sets whose points are near the central path."""
    parameter = barrier.barrier_parameter
    constrained_level_count = is_constrained.any(0).sum(0).astype(length.dtype)
    tolerance = _CENTRAL_PATH_TOLERANCE * parameter * (1 + constrained_level_count)
    is_centred = (length > _MIN_CENTRED_STEP_LENGTH) & (step.decrement < tolerance)
    return xp.where(is_centred, parameter / _BARRIER_REDUCTION_FACTOR, parameter)


def _update_min_barrier_parameter(
    state: SolverState[BarrierState], is_constrained: ConstraintArray, step: NewtonStep
) -> BatchArray:
    """Return the barrier parameter's minimum, raised where the barrier's curvature hides that of the objective.

    The signs of that are a numerically singular matrix before convergence, or a very large number of iterations.
    """
    parameter = state.policy_state.barrier_parameter
    minimum = state.policy_state.min_barrier_parameter
    is_at_minimum = (parameter <= minimum) & (parameter > 0) & is_constrained.any(CONSTRAINT_AXES)
    has_singular_pivot = step.solution.pivots.find_minimum() < _SINGULAR_PIVOT_TOLERANCE
    is_singular = has_singular_pivot & (xp.abs(step.decrement) > _DECREMENT_TOLERANCE)
    is_too_small = is_at_minimum & (is_singular | (state.iterations > _STALL_ITERATION_LIMIT))
    raised_minimum = xp.minimum(_BARRIER_REDUCTION_FACTOR * minimum, _MAX_RELAXED_BARRIER_PARAMETER)
    return xp.where(is_too_small, raised_minimum, minimum)


def _count_stable_steps(barrier: BarrierState, decrement: BatchArray) -> BatchArray:
    """Return the number of consecutive stable steps, including this one. A raised minimum raises the tolerance too."""
    tolerance = _DECREMENT_TOLERANCE * barrier.min_barrier_parameter / _MIN_BARRIER_PARAMETER
    is_stable = (barrier.barrier_parameter <= barrier.min_barrier_parameter) & (xp.abs(decrement) < tolerance)
    return xp.where(is_stable, barrier.stable_step_count + 1, 0)


def _get_required_stable_steps(relative_gradient_change: BatchArray, decrement: BatchArray) -> BatchArray:
    """Return the number of stable steps that must precede convergence.

    A small decrement alone does not prove convergence: far from the optimum, one term can supply all the curvature.
    The steps then keep changing that term's gradient, so the larger that change is, the more steps are required.
    """
    is_change_small = relative_gradient_change < _SMALL_GRADIENT_CHANGE
    is_change_negligible = relative_gradient_change < get_step_tolerance(relative_gradient_change.dtype) / 10
    step_count = xp.where(is_change_small, _SHORT_STABLE_STEP_COUNT, _MAX_STABLE_STEP_COUNT)
    step_count = xp.where(is_change_negligible, 0, step_count)
    return xp.where(xp.abs(decrement) < _STRICT_DECREMENT_TOLERANCE, step_count, _MAX_STABLE_STEP_COUNT)
