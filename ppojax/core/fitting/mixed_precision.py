"""Early Newton steps with float32 sums over rows, which take half the time. They give the float64 steps a start."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ppojax.core.kernels import batched_ops
from ppojax.core.kernels.matmul_reductions import RowSums
from ppojax.core.kernels.shapes import BatchArray
from ppojax.core.linalg.bordered import ParameterVector
from ppojax.core.objectives.bordered import BorderedObjective
from ppojax.core.solvers.damped import MIN_RELIABLE_PIVOT, DampedPolicy
from ppojax.core.solvers.newton import SolverState, StepResult, maximise_newton
from ppojax.core.solvers.objective import NewtonStep, Objective, QuadraticModel

_FLOAT32_STEP_TOLERANCE = 1.5e-3  # such a step leaves an error of about its square, so one float64 step is enough
_MAX_FLOAT32_STEPS = 6


def _round_to_float32(values: Array) -> Array:
    return lax.reduce_precision(values, exponent_bits=8, mantissa_bits=23)


def _mix_precisions(
    objective: BorderedObjective, float32_objective: BorderedObjective, use_float32: Array
) -> BorderedObjective:
    """Return an objective that takes its sums over rows from a float32 copy while `use_float32`."""

    def sum_rows(point: ParameterVector, include_gap: bool) -> RowSums:
        def sum_in_float32() -> RowSums:
            sums = float32_objective.sum_row_derivatives(batched_ops.cast_floats(point, "float32"), include_gap)
            return batched_ops.cast_floats(sums, "float64")

        return lax.cond(use_float32, sum_in_float32, lambda: objective.sum_row_derivatives(point, include_gap))

    return dataclasses.replace(objective, sum_rows=sum_rows)


@dataclasses.dataclass(frozen=True)
class _MixedPrecisionPolicy:
    """A policy that, while `use_float32`, stops each data set once float32 can improve it no further."""

    policy: DampedPolicy
    use_float32: Array

    def __getattr__(self, name: str) -> Any:
        return getattr(self.policy, name)

    def take_step(
        self, objective: Objective, state: SolverState, model: QuadraticModel, step: NewtonStep
    ) -> StepResult:
        result = self.policy.take_step(objective, state, model, step)
        step_norm = result.policy_state.step_norm
        is_reliable = (step.solution.pivots.find_minimum() > MIN_RELIABLE_PIVOT["float32"]) & jnp.isfinite(step_norm)
        is_finished = (
            ~is_reliable | (step_norm < _FLOAT32_STEP_TOLERANCE) | (state.iterations + 1 >= _MAX_FLOAT32_STEPS)
        )
        point = batched_ops.select_tree(self.use_float32 & ~is_reliable, state.point, result.point)
        # The next step must start from exactly the point at which the float32 sums are evaluated.
        point = batched_ops.select_tree(self.use_float32 & ~is_finished, jax.tree.map(_round_to_float32, point), point)
        return result._replace(point=point, failed=result.failed | (self.use_float32 & is_finished))


def maximise_in_mixed_precision(
    objective: BorderedObjective, policy: DampedPolicy, start: ParameterVector, solve_mask: BatchArray
) -> SolverState:
    """Run Newton's method with float32 sums, and then with float64 sums. No data set's steps depend on another's.

    One loop serves both phases, so that only the sums are compiled twice.
    """
    float32_objective = dataclasses.replace(objective, problem=batched_ops.cast_floats(objective.problem, "float32"))

    def run_phase(previous: SolverState, use_float32: Array) -> tuple[SolverState, None]:
        mixed_objective = _mix_precisions(objective, float32_objective, use_float32)
        state = maximise_newton(mixed_objective, _MixedPrecisionPolicy(policy, use_float32), previous.point, solve_mask)
        return state._replace(iterations=previous.iterations + state.iterations), None

    initial_state = SolverState(
        point=start,
        policy_state=policy.init_state(objective, start),
        iterations=jnp.zeros(solve_mask.shape, "int32"),
        running=solve_mask,
        converged=solve_mask,
    )
    final_state, _ = lax.scan(run_phase, initial_state, jnp.array([True, False]))
    return final_state
