"""A backtracking line search (Armijo 1966), for a batch of independent problems."""

from collections.abc import Callable
from typing import NamedTuple

from ppojax.core.kernels import batched_ops
from ppojax.core.kernels.backend import xp
from ppojax.core.kernels.shapes import CONSTRAINT_AXES, BatchArray
from ppojax.core.linalg.bordered import ParameterVector
from ppojax.core.solvers.objective import LineSearchFunction, Objective

_ARMIJO_FRACTION = 1e-4  # a step must achieve this fraction of the increase that the initial slope predicts
_BACKTRACKING_FACTOR = 3  # divides the length after each failure
_MIN_STEP_LENGTH = 1e-30  # the search ends at this length, even without success


class _SearchState(NamedTuple):
    length: BatchArray
    is_running: BatchArray


def backtrack_step_length(
    compute_increase: Callable[[BatchArray], BatchArray],
    max_length: BatchArray,
    slope: BatchArray,
    rounding_error: BatchArray,
) -> BatchArray:
    """Return a step length, at most `max_length`, that satisfies the Armijo condition of sufficient increase.

    Args:
        compute_increase: maps a length to the increase in the function.
        max_length: the first length to try.
        slope: the derivative of the increase at length 0. Where it is not positive, the result is `max_length`.
        rounding_error: the amount by which an increase may fall short of the condition and still be accepted.
    """

    def try_length(state: _SearchState) -> _SearchState:
        required_increase = _ARMIJO_FRACTION * state.length * slope - rounding_error
        is_sufficient = compute_increase(state.length) >= required_increase
        return _SearchState(
            length=xp.where(is_sufficient, state.length, state.length / _BACKTRACKING_FACTOR),
            is_running=~is_sufficient & (state.length > _MIN_STEP_LENGTH),
        )

    initial_state = _SearchState(length=max_length, is_running=slope > 0)
    return batched_ops.run_masked_loop(lambda state: state.is_running, try_length, initial_state).length


def make_generic_line_search(objective: Objective, point: ParameterVector, step: ParameterVector) -> LineSearchFunction:
    """Return any objective along `step`, by evaluating it at each trial point."""
    value = objective.compute_value(point)
    # The objective has a pole where a slack that must be positive, but is not a constraint, reaches 0.
    has_pole = objective.must_be_positive & ~objective.is_constrained
    slack_decreases = -objective.compute_slacks(step) / objective.compute_slacks(point)
    return LineSearchFunction(
        value=value,
        compute_increase=lambda length: objective.compute_value(point.add_scaled(length, step)) - value,
        inverse_max_step=xp.where(has_pole, slack_decreases, 0).max(CONSTRAINT_AXES),
        relative_gradient_change=objective.compute_step_norm(step),
    )
