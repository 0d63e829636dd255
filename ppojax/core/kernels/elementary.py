"""Elementary functions from arithmetic alone, accurate to a few ulps.

In float64 on a CPU, XLA's own take two or three times as long. None of these may be differentiated: `special` supplies
the derivatives. Most end in a division, because XLA stores the result of a division, whereas it would repeat cheaper
operations for every use.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
lazy from numpy.polynomial import chebyshev
lazy from scipy.special import erfcx

from ppojax.core.kernels.backend import is_numpy, xp
from ppojax.core.kernels.xla_hints import KernelMode, is_on_cpu, kernel_mode

type ElementwiseFunction = Callable[[Array], Array]

_MIN_ARRAY_SIZE = 1500  # for a smaller array, the time saved does not repay the longer compilation
_MIN_LOOP_LENGTH = 64  # a last axis of this length is vectorised well

# The float64 format.
_MANTISSA_BITS = 52
_EXPONENT_BIAS = 1023
_MAX_EXP_ARGUMENT = 709  # the largest integer whose exponential is finite

# log(2) is the sum of these two. The first has so few bits that its product with an exponent is exact.
_LOG_2_HIGH = 0xB17217F7 / 2**32
_LOG_2_LOW = 1.9082149292705877e-10

_PADE_COEFFICIENTS = [math.comb(6, k) / math.perm(12, k) for k in range(7)]  # the numerator of exp's (6, 6) approximant
_LOG_SERIES_TERMS = 10
_LOG1P_SERIES_TERMS = 16
_ARCTAN_SERIES_TERMS = 20

_NORMAL_TAIL_MIDPOINT = 5.0  # the argument that maps to the middle of the Chebyshev interval
_NORMAL_TAIL_DEGREE = 23
_NORMAL_TAIL_NODE_COUNT = 500


def evaluate_polynomial(coefficients: Sequence[float], t: Array) -> Array:
    """Return the polynomial at `t`, for two or more `coefficients` in order of increasing degree.

    This is Estrin's scheme, whose short chains of dependent operations pipeline better than Horner's.
    """
    terms: list[Array | float] = list(coefficients)
    power = t
    while len(terms) > 1:
        unpaired = terms[-1:] if len(terms) % 2 else []
        terms = [odd * power + even for even, odd in zip(terms[::2], terms[1::2])]
        terms.extend(unpaired)
        power = power * power
    return cast(Array, terms[0])


def _use_instead_of(name: str) -> Callable[[ElementwiseFunction], ElementwiseFunction]:
    """Return a decorator that uses its function for large float64 arrays on a CPU, and otherwise the library's."""

    def decorator(function: ElementwiseFunction) -> ElementwiseFunction:
        @jax.jit
        def apply_flattened(t: Array) -> Array:
            """Flattening gives one long loop. But an input that is broadcast is then read one element at a time."""
            if t.ndim > 2 and t.shape[-1] >= _MIN_LOOP_LENGTH:
                return function(t)
            return function(t.ravel()).reshape(t.shape)

        @functools.wraps(function)
        def dispatch_call(t: Array) -> Array:
            if is_numpy():
                return getattr(np, name)(t)
            is_worth_compiling = t.size >= _MIN_ARRAY_SIZE or kernel_mode.value == KernelMode.FUSED
            if is_worth_compiling and t.dtype == jnp.float64 and is_on_cpu():
                return apply_flattened(t)
            return getattr(lax, name)(t)

        return dispatch_call

    return decorator


class _ExpTerms(NamedTuple):
    """``exp(t) = scale * (even + odd) / (even - odd)``."""

    scale: Array  # a power of 2, or 0 on underflow
    even: Array
    odd: Array


def _compute_exp_terms(t: Array) -> _ExpTerms:
    """Apply Cody-Waite range reduction and a Pade approximant. `t` is clipped, so the result never overflows."""
    t = jnp.clip(t, -_MAX_EXP_ARGUMENT, _MAX_EXP_ARGUMENT)
    exponent = lax.round(t * math.log2(math.e), lax.RoundingMethod.TO_NEAREST_EVEN)
    remainder = t - exponent * _LOG_2_HIGH - exponent * _LOG_2_LOW
    # Adding 2**52 to a whole number puts it in the lowest bits. The shift then moves it to the exponent field.
    biased_exponent = (exponent + (2.0**_MANTISSA_BITS + _EXPONENT_BIAS)).view("int64")
    square = remainder * remainder
    return _ExpTerms(
        scale=(biased_exponent << _MANTISSA_BITS).view(t.dtype),
        even=evaluate_polynomial(_PADE_COEFFICIENTS[::2], square),
        odd=remainder * evaluate_polynomial(_PADE_COEFFICIENTS[1::2], square),
    )


@_use_instead_of("exp")
def exp(t: Array) -> Array:
    scale, even, odd = _compute_exp_terms(t)
    return scale * (even + odd) / (even - odd)


@_use_instead_of("expm1")
def expm1(t: Array) -> Array:
    scale, even, odd = _compute_exp_terms(t)
    return ((scale - 1) * even + (scale + 1) * odd) / (even - odd)


def _compute_log_ratio(t: Array, term_count: int) -> Array:
    """Return ``log((1 + t) / (1 - t))`` from the first `term_count` terms of its Taylor series."""
    return 2 * t * evaluate_polynomial([1 / (2 * k + 1) for k in range(term_count)], t * t)


def compute_log1p_of_fraction(fraction: Array) -> Array:
    """Return ``log(1 + fraction)``, for a `fraction` from 0 to 1."""
    if is_numpy():
        return xp.log1p(fraction)
    return _compute_log_ratio(fraction / (2 + fraction), _LOG1P_SERIES_TERMS)


def _get_float_bits(value: float) -> int:
    return int(np.float64(value).view("int64"))


@_use_instead_of("log")
def log(t: Array) -> Array:
    # Write t as factor * 2**exponent, with the factor between sqrt(1/2) and sqrt(2).
    one_bits = _get_float_bits(1)
    rounding_offset = one_bits - _get_float_bits(math.sqrt(0.5))
    biased_exponent = lax.shift_right_logical(t.view("int64") + rounding_offset, jnp.int64(_MANTISSA_BITS))
    factor = (t.view("int64") + one_bits - (biased_exponent << _MANTISSA_BITS)).view(t.dtype)
    # With an integer in its lowest bits, the float 2**52 becomes 2**52 plus that integer.
    shifted_exponent = (biased_exponent | _get_float_bits(2**_MANTISSA_BITS)).view(t.dtype)
    exponent = shifted_exponent - (2.0**_MANTISSA_BITS + _EXPONENT_BIAS)
    value = exponent * math.log(2) + _compute_log_ratio((factor - 1) / (factor + 1), _LOG_SERIES_TERMS)

    limit = jnp.where(t == 0, -jnp.inf, jnp.where(t > 0, t, jnp.nan))
    return jnp.where((t > 0) & (t < jnp.inf), value, limit)


def _compute_exact_normal_tail_ratio[Values: (Array, np.ndarray)](t: Values) -> Values:
    return math.sqrt(math.pi / 2) * erfcx(t / math.sqrt(2))


def compute_angle(sine: Array, cosine: Array) -> Array:
    """Return ``arctan2(sine, cosine)`` for a `sine` of at least 0. XLA's own is not vectorised on a CPU."""
    if is_numpy():
        return xp.arctan2(sine, cosine)
    # Reflect the angle into the first octant, and rotate it by pi / 4 if it is in that octant's upper half.
    smaller = jnp.minimum(sine, lax.abs(cosine))
    larger = jnp.maximum(sine, lax.abs(cosine))
    is_rotated = smaller > math.tan(math.pi / 8) * larger
    tangent = jnp.where(is_rotated, smaller - larger, smaller) / jnp.where(is_rotated, smaller + larger, larger)
    coefficients = [(-1) ** index / (2 * index + 1) for index in range(_ARCTAN_SERIES_TERMS)]
    angle = tangent * evaluate_polynomial(coefficients, tangent * tangent)
    angle = jnp.where(is_rotated, angle + math.pi / 4, angle)
    angle = jnp.where(sine > lax.abs(cosine), math.pi / 2 - angle, angle)
    return jnp.where(cosine < 0, math.pi - angle, angle)


@functools.cache
def _fit_normal_tail_polynomial() -> list[float]:
    """Return a Chebyshev approximation to ``(1 + t) * compute_normal_tail_ratio(t)``, which is smooth out to infinity.

    It is a polynomial in ``u = (t - midpoint) / (t + midpoint)``, which runs from -1 to 1.
    """
    u = chebyshev.chebpts1(_NORMAL_TAIL_NODE_COUNT)
    t = _NORMAL_TAIL_MIDPOINT * (1 + u) / (1 - u)
    values = (1 + t) * _compute_exact_normal_tail_ratio(t)
    return chebyshev.cheb2poly(chebyshev.chebfit(u, values, _NORMAL_TAIL_DEGREE)).tolist()


@jax.jit
def _evaluate_normal_tail_polynomial(t: Array) -> Array:
    u = 1 - 2 * _NORMAL_TAIL_MIDPOINT / (t + _NORMAL_TAIL_MIDPOINT)
    return evaluate_polynomial(_fit_normal_tail_polynomial(), u) / (1 + t)


def compute_normal_tail_ratio(t: Array) -> Array:
    """Return the standard normal's upper tail probability divided by its density, for t >= 0."""
    return _compute_exact_normal_tail_ratio(t) if is_numpy() else _evaluate_normal_tail_polynomial(t)
