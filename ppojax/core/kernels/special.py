"""Special functions that are accurate in both tails, with derivatives of every order.

They keep their mathematical names. Each derivative is written in terms of these same functions, in a form that neither
overflows nor needs the function's own value.
"""

import functools
import math
from collections.abc import Callable

import jax
from jax import Array
lazy from scipy.special import ndtri

from ppojax.core.kernels import elementary
from ppojax.core.kernels.backend import is_numpy, lax, xp
from ppojax.core.kernels.elementary import ElementwiseFunction, expm1
from ppojax.core.kernels.xla_hints import materialize

# The asymptotic series of ``-t * (mills(t) + t)`` in 1 / t**2, and the value of -t beyond which it is used.
_MILLS_SERIES_COEFFICIENTS = (1.0, -2.0, 10.0, -74.0, 706.0, -8162.0, 110410.0)
_MILLS_SERIES_START_FLOAT64 = 30.0
_MILLS_SERIES_START_FLOAT32 = 10.0

_MIN_LOG_HAZARD = -50  # below this, the log of the Gumbel distribution function equals its argument
_MAX_LOG_HAZARD = 7  # above this, the Gumbel distribution function equals 1
_FINITE_EXP_RANGE_FRACTION = 0.85  # `finite_exp` is exact up to this fraction of the argument at which exp overflows


def _define_derivative(derivative: ElementwiseFunction) -> Callable[[ElementwiseFunction], ElementwiseFunction]:
    """Return a decorator that makes automatic differentiation use `derivative`."""

    def decorator(function: ElementwiseFunction) -> ElementwiseFunction:
        differentiable_function = jax.custom_jvp(function)
        differentiable_function.defjvps(lambda tangent, _, t: tangent * derivative(t))

        @functools.wraps(function)
        def dispatch_call(t: Array) -> Array:
            return function(t) if is_numpy() else differentiable_function(t)

        return dispatch_call

    return decorator


@_define_derivative(lambda t: exp(t))
def exp(t: Array) -> Array:
    return elementary.exp(t)


@_define_derivative(lambda t: 1 / t)
def log(t: Array) -> Array:
    return elementary.log(t)


def finite_exp(t: Array) -> Array:
    """Return exp(t), continued by a quadratic from short of overflow, so that it and its derivatives stay finite."""
    limit = _FINITE_EXP_RANGE_FRACTION * math.log(xp.finfo(t.dtype).max)
    excess = xp.where(t > limit, t - limit, 0)
    return exp(xp.where(t > limit, limit, t)) * (1 + excess * (1 + excess / 2))


@_define_derivative(lambda t: -_compute_reciprocal_expm1(t) * (1 + _compute_reciprocal_expm1(t)))
def _compute_reciprocal_expm1(t: Array) -> Array:
    return 1 / expm1(t)


@_define_derivative(_compute_reciprocal_expm1)
def log1mexp(t: Array) -> Array:
    """Return ``log(1 - exp(-t))`` (Maechler 2012)."""
    return materialize(elementary.log(materialize(-expm1(-t))))


def _compute_logistic_probability(t: Array, is_upper_tail: bool) -> Array:
    """Return either tail of the logistic distribution. Both use the same exponential, which XLA then computes once."""
    odds = elementary.exp(-lax.abs(t))
    larger_tail = 1 / (1 + odds)
    return lax.select((t < 0) ^ is_upper_tail, odds * larger_tail, larger_tail)


@_define_derivative(lambda t: logistic(t) * logistic_tail(t))
def logistic(t: Array) -> Array:
    """Return ``1 / (1 + exp(-t))``."""
    return _compute_logistic_probability(t, is_upper_tail=False)


@_define_derivative(lambda t: -logistic(t) * logistic_tail(t))
def logistic_tail(t: Array) -> Array:
    """Return ``1 - logistic(t)``."""
    return _compute_logistic_probability(t, is_upper_tail=True)


@_define_derivative(logistic_tail)
def log_sigmoid(t: Array) -> Array:
    """Return ``log(logistic(t))``."""
    odds = materialize(elementary.exp(-lax.abs(t)))
    return xp.minimum(t, 0) - elementary.compute_log1p_of_fraction(odds)


def _compute_normal_terms(t: Array) -> tuple[Array, Array]:
    """Return the standard normal's smaller tail probability divided by its density, and the density."""
    tail_ratio = elementary.compute_normal_tail_ratio(lax.abs(t))
    density = elementary.exp(-t * t / 2) / math.sqrt(2 * math.pi)
    return tail_ratio, density


@_define_derivative(lambda t: 1 - mills(t) * _compute_mills_excess(t))
def _compute_mills_excess(t: Array) -> Array:
    """Return ``mills(t) + t``. For very negative t the two terms cancel, so the asymptotic series is used there."""
    series_start = _MILLS_SERIES_START_FLOAT64 if t.dtype == xp.float64 else _MILLS_SERIES_START_FLOAT32
    reciprocal = -1 / xp.minimum(t, -series_start)
    series = elementary.evaluate_polynomial(_MILLS_SERIES_COEFFICIENTS, reciprocal * reciprocal)
    return materialize(lax.select(t < -series_start, series * reciprocal, mills(t) + t))


@_define_derivative(lambda t: -mills(t) * _compute_mills_excess(t))
def mills(t: Array) -> Array:
    """Return the inverse Mills ratio: the standard normal density divided by the distribution function."""
    tail_ratio, density = _compute_normal_terms(t)
    return xp.where(t < 0, 1, density) / lax.select(t < 0, tail_ratio, 1 - density * tail_ratio)


@_define_derivative(mills)
def log_normal_cdf(t: Array) -> Array:
    """Return the log of the standard normal distribution function."""
    tail_ratio, density = _compute_normal_terms(t)
    # For negative t the density can underflow, so its logarithm is added separately.
    log_density = -t * t / 2 - math.log(2 * math.pi) / 2
    log_factor = elementary.log(lax.select(t < 0, tail_ratio, 1 - density * tail_ratio))
    return materialize(log_factor + xp.where(t < 0, log_density, 0))


@_define_derivative(lambda t: exp(-t * t / 2) / math.sqrt(2 * math.pi))
def normal_cdf(t: Array) -> Array:
    """Return the standard normal distribution function."""
    tail_ratio, density = _compute_normal_terms(t)
    return lax.select(t < 0, density * tail_ratio, 1 - density * tail_ratio)


def normal_quantile(probability: Array) -> Array:
    """Return the inverse of `normal_cdf`."""
    return ndtri(probability) if is_numpy() else jax.scipy.special.ndtri(probability)


def _compute_gumbel_hazard(t: Array) -> Array:
    return elementary.exp(xp.clip(t, _MIN_LOG_HAZARD, _MAX_LOG_HAZARD))


@_define_derivative(lambda t: _compute_gumbel_ratio(t) * (1 - _compute_gumbel_hazard(t) - _compute_gumbel_ratio(t)))
def _compute_gumbel_ratio(t: Array) -> Array:
    """Return the Gumbel density divided by the distribution function."""
    return _compute_gumbel_hazard(t) / expm1(_compute_gumbel_hazard(t))


@_define_derivative(_compute_gumbel_ratio)
def log_gumbel_cdf(t: Array) -> Array:
    """Return ``log(gumbel_cdf(t))``."""
    value = materialize(elementary.log(-expm1(-_compute_gumbel_hazard(t))))
    return lax.select(t < _MIN_LOG_HAZARD, t, value)


@_define_derivative(lambda t: exp(t - finite_exp(t)))
def gumbel_cdf(t: Array) -> Array:
    """Return ``1 - exp(-exp(t))``, the distribution function of the Gumbel distribution for minima."""
    return -expm1(-elementary.exp(xp.minimum(t, _MAX_LOG_HAZARD)))


@jax.custom_jvp
def _compute_differentiable_angle(sine: Array, cosine: Array) -> Array:
    return elementary.compute_angle(sine, cosine)


@_compute_differentiable_angle.defjvp
def _differentiate_angle(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    sine, cosine = primals
    inverse_squared_radius = 1 / (sine * sine + cosine * cosine)
    change = (cosine * inverse_squared_radius) * tangents[0] - (sine * inverse_squared_radius) * tangents[1]
    return _compute_differentiable_angle(sine, cosine), change


def angle(sine: Array, cosine: Array) -> Array:
    """Return ``arctan2(sine, cosine)``, for arrays of one shape and a `sine` of at least 0."""
    return elementary.compute_angle(sine, cosine) if is_numpy() else _compute_differentiable_angle(sine, cosine)
