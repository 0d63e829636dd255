"""The mode of a log-likelihood of many effects plus their standard normal log density, by Newton's method."""

from collections.abc import Callable
from typing import NamedTuple

from jax import Array

from ppojax.core.kernels import batched_ops
from ppojax.core.kernels.backend import xp
from ppojax.core.kernels.shapes import BatchArray

_MAX_ITERATIONS = 200
_DECREMENT_TOLERANCE = 1e-4  # the squared length of a step in conditional SDs; the step that passes is still taken
_ARMIJO_FRACTION = 0.1  # a step must achieve this fraction of the increase that the initial slope predicts
_BACKTRACKING_FACTOR = 3


class NewtonProposal(NamedTuple):
    """The function's value at a point, and the Newton step from there."""

    value: BatchArray
    step: Array  # (effects, batch)
    decrement: BatchArray  # the gradient times the step


class _SearchState(NamedTuple):
    point: Array
    proposal: NewtonProposal
    length: BatchArray  # of the next trial step
    iterations: BatchArray


def find_joint_mode(propose_step: Callable[[Array], NewtonProposal], start: Array) -> Array:
    """Return the mode within about 1e-4 SDs, or NaN if the search fails. Each iteration tries one step length."""

    def run_iteration(state: _SearchState) -> _SearchState:
        trial_point = state.point + state.length * state.proposal.step
        proposal = propose_step(trial_point)
        required_value = state.proposal.value + _ARMIJO_FRACTION * state.length * state.proposal.decrement
        rounding_error = xp.sqrt(xp.finfo(start.dtype).eps) * xp.abs(required_value)
        is_accepted = proposal.value >= required_value - rounding_error
        iterations = state.iterations + 1
        return batched_ops.select_tree(
            is_accepted | (state.iterations == 0),
            _SearchState(trial_point, proposal, xp.ones_like(state.length), iterations),
            state._replace(length=state.length / _BACKTRACKING_FACTOR, iterations=iterations),
        )

    def is_running(state: _SearchState) -> BatchArray:
        return (state.proposal.decrement > _DECREMENT_TOLERANCE) & (state.iterations < _MAX_ITERATIONS)

    ones = xp.ones_like(start[0])
    null_proposal = NewtonProposal(value=ones, step=xp.zeros_like(start), decrement=ones)
    initial_state = _SearchState(start, null_proposal, length=ones, iterations=xp.zeros(ones.shape, "int32"))
    state = batched_ops.run_masked_loop(is_running, run_iteration, initial_state)
    return xp.where(state.proposal.decrement <= _DECREMENT_TOLERANCE, state.point + state.proposal.step, xp.nan)
