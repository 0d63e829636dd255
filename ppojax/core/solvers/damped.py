"""The fast solver's policy: damped Newton steps (Nesterov and Nemirovskii 1994) that stay inside the constraints.

The step length follows from the Newton decrement, without a line search. So the objective itself, whose logarithms
cost more than its derivatives, is never evaluated.

The test for convergence is a small step, and not a small gradient. On separated data the gradient tends to 0 while the
parameters diverge, but the steps stay long. Each such step adds to a stall count, and at a limit the data set fails.
The caller can then pass it to the fallback solver.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Protocol

from ppojax.core.kernels import batched_ops, constraint_ops
from ppojax.core.kernels.backend import xp
from ppojax.core.kernels.shapes import CONSTRAINT_AXES, BatchArray, ConstraintArray
from ppojax.core.linalg.bordered import ParameterVector
from ppojax.core.solvers.newton import SolverState, StepResult, get_step_tolerance
from ppojax.core.solvers.objective import NewtonStep, Objective, QuadraticModel

# Below this relative pivot, for each precision, neither a step nor the standard errors are reliable.
MIN_RELIABLE_PIVOT = {"float64": 1e-9, "float32": 1e-4}

_FRACTION_TO_BOUNDARY = 0.8  # the largest fraction of a slack that one step may remove

# A long step that predicts only a small increase suggests divergence.
_LONG_STEP_NORM = 0.1  # a step with a larger norm is long
_SMALL_DECREMENT = 0.02  # a step with a smaller decrement predicts a small increase

# So does a very long step in a late iteration, even if a slack that is growing from near 0 gives it a large decrement.
_EARLY_ITERATION_COUNT = 4  # every iteration after this many is late
_DIVERGING_STEP_NORM = 0.5  # a step with a larger norm is very long

_INFEASIBLE_STEP_STALL_COST = 3  # what a step adds to the stall count if at full length it would violate a constraint


class DampedState(NamedTuple):
    """What the damped and active-set policies carry between iterations.

    Attributes:
        step: the latest Newton step. A data set that has converged stays at its point and so computes the same step
            again, which is cheaper than selecting between the old and new values of these large arrays.
        first_decrement: the decrement of the first step. From the null model, it gives the score statistic.
        stall_count: the accumulated evidence that there is no interior optimum.
        step_norm: the larger of the latest step's norm and its largest relative change in a slack.
        multipliers: the Lagrange multipliers of the active-set policy, or None.
    """

    step: NewtonStep
    first_decrement: BatchArray
    stall_count: BatchArray
    step_norm: BatchArray
    multipliers: ConstraintArray | None = None


class StepGeometry(Protocol):
    """The members of `Objective` that determine the length of a damped step."""

    @property
    def must_be_positive(self) -> ConstraintArray: ...

    @property
    def is_constrained(self) -> ConstraintArray | bool: ...

    def compute_slacks(self, point: ParameterVector) -> ConstraintArray: ...

    def compute_step_norm(self, step: ParameterVector) -> BatchArray: ...

    def compute_exact_curvature(self, step: ParameterVector) -> BatchArray | float: ...


class _StepMeasures(NamedTuple):
    """Measures of a Newton step at its full length."""

    decrement: BatchArray  # without the exactly quadratic terms, which need no damping
    relative_slack_changes: ConstraintArray  # at -1, the step takes a slack to 0
    parameter_norm: BatchArray  # the objective's own norm of the step
    norm: BatchArray  # the larger of `parameter_norm` and the largest absolute relative change in a slack
    is_long: BatchArray


def _measure_step(objective: StepGeometry, point: ParameterVector, step: NewtonStep) -> _StepMeasures:
    direction = step.solution.step
    # A constraint that has just left the active set can have a slack that is a rounding error below 0.
    slacks = xp.abs(objective.compute_slacks(point))
    relative_slack_changes = xp.where(objective.must_be_positive, objective.compute_slacks(direction) / slacks, 0)
    parameter_norm = objective.compute_step_norm(direction)
    norm = constraint_ops.compute_max_norm(relative_slack_changes, minimum=parameter_norm)
    return _StepMeasures(
        decrement=step.decrement - objective.compute_exact_curvature(direction),
        relative_slack_changes=relative_slack_changes,
        parameter_norm=parameter_norm,
        norm=norm,
        is_long=norm > _LONG_STEP_NORM,
    )


def _compute_step_length(measures: _StepMeasures) -> BatchArray:
    """Return the largest length, up to 1, that both the constraints and the damping allow."""
    largest_slack_decrease = (-measures.relative_slack_changes).max(CONSTRAINT_AXES)
    inverse_feasible_length = largest_slack_decrease / _FRACTION_TO_BOUNDARY
    inverse_damped_length = xp.sqrt(xp.abs(measures.decrement) / 2)
    return 1 / xp.maximum(1, xp.maximum(inverse_feasible_length, inverse_damped_length))


def _compute_stall_cost(objective: StepGeometry, measures: _StepMeasures, iterations: BatchArray) -> BatchArray:
    """Return what a step adds to the stall count: 0, unless it suggests divergence or an optimum on the boundary."""
    is_infeasible = ((measures.relative_slack_changes < -1) & objective.is_constrained).any(CONSTRAINT_AXES)
    is_late_and_long = (iterations >= _EARLY_ITERATION_COUNT) & (measures.parameter_norm > _DIVERGING_STEP_NORM)
    is_flat_and_long = measures.is_long & (measures.decrement < _SMALL_DECREMENT)
    is_diverging = is_late_and_long | is_flat_and_long
    return xp.where(is_infeasible, _INFEASIBLE_STEP_STALL_COST, is_diverging.astype("int32"))


@dataclasses.dataclass(frozen=True)
class DampedPolicy:
    """Damped Newton steps to an interior optimum. Call `apply_final_step` on the result of the iteration.

    Attributes:
        placeholder_step: any step with the right shapes. It fills the loop's state until the first step is computed.
        adjust_first_point: a function that improves the point after a long first step, given that step's decrement.
            It is called in every iteration, with a decrement of 0 where the point should stay as it is.
        max_iterations: see `Policy`.
        needs_stable_solve: see `Policy`.
        max_stall_count: a data set fails when its stall count reaches this. A step that suggests divergence adds 1.
        max_step_norm: if not None, a step is shortened to this norm.
    """

    placeholder_step: NewtonStep
    adjust_first_point: Callable[[ParameterVector, BatchArray], ParameterVector] | None = None
    max_iterations: int = 30
    needs_stable_solve: bool = False
    max_stall_count: int = 8
    max_step_norm: float | None = None

    def init_state(self, objective: Objective, start: ParameterVector) -> DampedState:
        zeros = xp.zeros_like(start.local[0, 0])
        return DampedState(
            step=self.placeholder_step, first_decrement=zeros, stall_count=zeros.astype("int32"), step_norm=zeros
        )

    def build_quadratic_model(self, objective: Objective, state: SolverState[DampedState]) -> QuadraticModel:
        return objective.build_quadratic_model(state.point)

    def take_step(
        self, objective: StepGeometry, state: SolverState[DampedState], model: QuadraticModel, step: NewtonStep
    ) -> StepResult[DampedState]:
        is_first = state.iterations == 0
        measures = _measure_step(objective, state.point, step)

        length = _compute_step_length(measures)
        if self.max_step_norm is not None:
            length = xp.minimum(length, self.max_step_norm / measures.parameter_norm)
        next_point = state.point.add_scaled(length, step.solution.step)
        if self.adjust_first_point is not None:
            decrement = xp.where(is_first & measures.is_long, measures.decrement, 0)
            next_point = self.adjust_first_point(next_point, decrement)

        stall_count = state.policy_state.stall_count + _compute_stall_cost(objective, measures, state.iterations)
        has_converged = measures.norm <= get_step_tolerance(measures.norm.dtype)
        return StepResult(
            point=batched_ops.select_tree(has_converged, state.point, next_point),
            policy_state=DampedState(
                step=step,
                first_decrement=xp.where(is_first, measures.decrement, state.policy_state.first_decrement),
                stall_count=stall_count,
                step_norm=measures.norm,
            ),
            converged=has_converged,
            failed=xp.isnan(measures.norm) | (stall_count >= self.max_stall_count),
        )


def apply_final_step(objective: Objective, state: SolverState[DampedState]) -> SolverState[DampedState]:
    """Take the step that passed the convergence test, and reject a result that violates an inactive constraint.

    No damped step crosses a constraint, but the starting point may have violated one.
    """
    point = state.point.add_scaled(1.0, state.policy_state.step.solution.step)
    is_inactive = objective.is_constrained
    if state.policy_state.multipliers is not None:
        is_inactive = is_inactive & (state.policy_state.multipliers == 0)
    is_infeasible = (is_inactive & (objective.compute_slacks(point) <= 0)).any(CONSTRAINT_AXES)
    return state._replace(point=point, converged=state.converged & ~is_infeasible)
