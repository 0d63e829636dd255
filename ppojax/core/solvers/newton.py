"""Newton's method (Boyd and Vandenberghe 2004, 9.5), for a batch of independent problems.

Each iteration has four steps:

1. Build a quadratic model of the objective around the current point.
2. Solve the model's linear system for the Newton step.
3. Choose a step length, move, and test for convergence or failure.
4. Record the result for the data sets that are still running.

A `Policy` supplies steps 1 and 3. The loop ends when every data set has stopped.
"""

from typing import NamedTuple, Protocol

from jax.typing import DTypeLike

from ppojax.core.kernels import batched_ops
from ppojax.core.kernels.backend import lax, xp
from ppojax.core.kernels.shapes import BatchArray
from ppojax.core.linalg.bordered import ParameterVector
from ppojax.core.solvers.objective import NewtonStep, Objective, QuadraticModel

# The step norms at which to stop. The last step is still taken, which roughly squares the error.
_FLOAT64_STEP_TOLERANCE = 2e-6
_FLOAT32_STEP_TOLERANCE = 5e-3


class SolverState[PolicyState](NamedTuple):
    """The state of the iteration.

    Attributes:
        point: the current parameters.
        policy_state: what the policy carries from one iteration to the next.
        iterations: the number of iterations that each data set has run.
        running: a mask of the data sets that have not stopped.
        converged: a mask of those that stopped because they converged.
    """

    point: ParameterVector
    policy_state: PolicyState
    iterations: BatchArray
    running: BatchArray
    converged: BatchArray


class StepResult[PolicyState](NamedTuple):
    """The next point and policy state, and masks of the data sets that should stop."""

    point: ParameterVector
    policy_state: PolicyState
    converged: BatchArray
    failed: BatchArray


class Policy[PolicyState](Protocol):
    """The treatment of the constraints, the rule for step lengths and the stopping rule of a Newton method."""

    @property
    def max_iterations(self) -> int:
        """The number of iterations after which a data set stops, unconverged."""

    @property
    def needs_stable_solve(self) -> bool:
        """Whether the policy's matrices can be so ill-conditioned that they need a backward-stable factorisation."""

    def init_state(self, objective: Objective, start: ParameterVector) -> PolicyState:
        """Return the policy's state before the first iteration."""

    def build_quadratic_model(self, objective: Objective, state: SolverState[PolicyState]) -> QuadraticModel:
        """Return the expansion around `state.point` of the objective and the policy's terms for the constraints."""

    def take_step(
        self, objective: Objective, state: SolverState[PolicyState], model: QuadraticModel, step: NewtonStep
    ) -> StepResult[PolicyState]:
        """Move along `step`, which maximises `model`, and test for convergence or failure."""


def get_step_tolerance(dtype: DTypeLike) -> float:
    """Return the step norm at which an iteration in this precision has converged."""
    return _FLOAT64_STEP_TOLERANCE if dtype == xp.float64 else _FLOAT32_STEP_TOLERANCE


def maximise_newton[PolicyState](
    objective: Objective, policy: Policy[PolicyState], start: ParameterVector, solve_mask: BatchArray
) -> SolverState[PolicyState]:
    """Iterate from `start` until each data set converges, fails or reaches the policy's iteration limit.

    A data set where `solve_mask` is False stays at `start`, and is reported as not converged.
    """

    def run_iteration(state: SolverState[PolicyState]) -> SolverState[PolicyState]:
        model = policy.build_quadratic_model(objective, state)
        step = NewtonStep.from_system(model.matrix, model.gradient, policy.needs_stable_solve)
        result = policy.take_step(objective, state, model, step)
        return _update_state(state, result, policy.max_iterations)

    initial_state = SolverState(
        point=start,
        policy_state=policy.init_state(objective, start),
        iterations=xp.zeros(solve_mask.shape, "int32"),
        running=solve_mask,
        converged=solve_mask & False,
    )
    return lax.while_loop(lambda state: state.running.any(), run_iteration, initial_state)


def _update_state[PolicyState](
    state: SolverState[PolicyState], result: StepResult[PolicyState], max_iterations: int
) -> SolverState[PolicyState]:
    """Apply `result` to the data sets that are running. The others keep their points and iteration counts."""
    iterations = state.iterations + state.running.astype("int32")
    return SolverState(
        point=batched_ops.select_tree(state.running, result.point, state.point),
        policy_state=result.policy_state,
        iterations=iterations,
        running=state.running & ~result.converged & ~result.failed & (iterations < max_iterations),
        converged=state.converged | (state.running & result.converged),
    )
