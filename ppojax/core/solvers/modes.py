"""The modes and supports of many integrands of one variable, for adaptive quadrature.

Each integrand is a log-concave likelihood in v times the standard normal density. So the curvature (minus the second
derivative) of its logarithm is at least 1, which bounds the distances to its mode and to the ends of its support.
"""

import math
from collections.abc import Callable
from typing import Annotated, NamedTuple

from jax import Array

from ppojax.core.kernels import batched_ops
from ppojax.core.kernels.backend import lax, xp
from ppojax.core.kernels.shapes import BatchArray

IntegrandArray = Annotated[Array, "integrands, batch"]

# Maps (nodes, integrands, batch) values of v to the log-likelihoods there, which exclude the normal density.
type LogLikelihood = Callable[[Array], Array]
# Maps one v for each integrand to the first derivative of its log-likelihood, and minus the second.
type Differentiator = Callable[[IntegrandArray], tuple[IntegrandArray, IntegrandArray]]

_MAX_ITERATIONS = 60
_STEP_TOLERANCE = 1e-3  # in SDs of the integrand; the step that passes this test is still taken
_MIN_TRUST_RADIUS = 3  # a step from v is at most this plus abs(v)
_SUPPORT_LOG_RATIO = 25.0  # the support ends where the log integrand is this far below its maximum
_LOG_DISTANCE_RANGE = 16.0  # the width of the bracket on the log of the distance from the mode to such an end
_BISECTION_COUNT = 12  # the number of times that this bracket is halved


class Modes(NamedTuple):
    """The mode of each integrand, and the SD of the normal density that has the same curvature there."""

    centre: IntegrandArray
    sd: IntegrandArray


class _SearchState(NamedTuple):
    point: IntegrandArray
    sd: IntegrandArray
    lower_bound: IntegrandArray
    upper_bound: IntegrandArray
    max_step_norm: BatchArray
    iterations: BatchArray
    previous_step: IntegrandArray


def _compute_slope_and_curvature(
    differentiate: Differentiator, point: IntegrandArray
) -> tuple[IntegrandArray, IntegrandArray]:
    """Return the first derivative of each log integrand, and minus its second derivative."""
    likelihood_slope, likelihood_curvature = differentiate(point)
    return likelihood_slope - point, 1 + xp.maximum(likelihood_curvature, 0)


def find_modes(differentiate: Differentiator, zeros: IntegrandArray, is_log_concave: bool = True) -> Modes:
    """Return the modes by Newton's method, safeguarded by bisection. `zeros` is the starting point.

    The curvature is at least 1, so a mode lies between v and ``v + slope``, which gives a bracket. If the slope is
    sigmoid, Newton steps can cycle inside the bracket. So a step longer than half the previous one becomes a bisection.
    Unless the likelihood `is_log_concave`, only the slope's sign bounds a mode, and the result is one of the modes.
    """

    def run_iteration(state: _SearchState) -> _SearchState:
        point = state.point
        slope, curvature = _compute_slope_and_curvature(differentiate, point)
        max_change = slope if is_log_concave else xp.where(slope > 0, xp.inf, -xp.inf)
        lower_bound = xp.maximum(state.lower_bound, point + xp.minimum(max_change, 0))
        upper_bound = xp.minimum(state.upper_bound, point + xp.maximum(max_change, 0))
        midpoint = (lower_bound + upper_bound) / 2
        radius = _MIN_TRUST_RADIUS + xp.abs(point)  # a steep slope gives a bracket that is too wide to bisect

        sd = lax.rsqrt(curvature)
        step = slope / curvature
        step_norm = xp.abs(slope) * sd
        newton_point = point + step
        is_in_bracket = xp.abs(newton_point - midpoint) <= (upper_bound - lower_bound) / 2
        is_short = xp.abs(step) <= xp.minimum(xp.abs(state.previous_step) / 2, radius)
        is_accepted = (is_in_bracket & is_short) | (step_norm < _STEP_TOLERANCE)
        next_point = xp.where(is_accepted, newton_point, xp.clip(midpoint, point - radius, point + radius))
        return _SearchState(
            point=next_point,
            sd=sd,
            lower_bound=lower_bound,
            upper_bound=upper_bound,
            max_step_norm=step_norm.max(0),
            iterations=state.iterations + 1,
            previous_step=next_point - point,
        )

    def is_running(state: _SearchState) -> BatchArray:
        return (state.max_step_norm > _STEP_TOLERANCE) & (state.iterations < _MAX_ITERATIONS)

    initial_state = _SearchState(
        point=zeros,
        sd=zeros + 1,
        lower_bound=zeros - xp.inf,
        upper_bound=zeros + xp.inf,
        max_step_norm=zeros[0] + 1,
        iterations=zeros[0],
        previous_step=zeros + xp.inf,
    )
    final_state = batched_ops.run_masked_loop(is_running, run_iteration, initial_state)
    return Modes(final_state.point, final_state.sd)


def find_support(log_likelihood: LogLikelihood, mode: IntegrandArray) -> Annotated[Array, "2, integrands, batch"]:
    """Return the points below and above each mode beyond which the integrand is negligible.

    The search bisects the logarithm of the distance from the mode. It starts from the largest distance that a
    curvature of at least 1 allows.
    """

    def compute_log_integrand(v: Array) -> Array:
        return log_likelihood(v) - v**2 / 2

    threshold = compute_log_integrand(mode[None]) - _SUPPORT_LOG_RATIO

    def shrink_offsets(offsets: Array, factor: Array) -> tuple[Array, None]:
        is_negligible = compute_log_integrand(mode[None] + factor * offsets) < threshold
        return xp.where(is_negligible, factor * offsets, offsets), None

    max_distance = xp.full_like(mode, math.sqrt(2 * _SUPPORT_LOG_RATIO))
    factors = xp.exp(-_LOG_DISTANCE_RANGE / 2 ** xp.arange(1, _BISECTION_COUNT + 1, dtype=mode.dtype))
    offsets, _ = lax.scan(shrink_offsets, xp.stack([-max_distance, max_distance]), factors)
    return mode[None] + offsets
