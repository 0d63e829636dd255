"""Conversions among five scales for the effect of one arm against another."""

import math
from types import ModuleType

import jax.scipy.special
from jax import Array
from jax.typing import ArrayLike
lazy from scipy import special

from ppojax.core.kernels.backend import is_numpy, lax, xp
from ppojax.core.kernels.flags import suspend_checks
from ppojax.core.model.scalars import select_float_dtype

SCALES = ("beta", "odds_ratio", "c", "somers_d", "cohens_d")
RULES = {"1.52": 1.52, "sqrt2": math.sqrt(2), "exact": None}  # the ratio of beta to logit(c), if it is constant

_SERIES_LIMIT = 0.02  # for a smaller abs(beta), the closed form of c cancels, so its Taylor series is used

# The fixed-point iteration for beta. The slope of logit(c) in beta is from 2/3 to 1, so with this step size each
# iteration divides the error by at least 5.
_FIXED_POINT_STEP_SIZE = 1.2
_FIXED_POINT_ITERATIONS = 30
_INITIAL_BETA_RATIO = 1.52  # the iteration starts at this multiple of logit(c)


def _get_special_functions() -> ModuleType:
    return special if is_numpy() else jax.scipy.special


def _compute_exact_logit_c(beta: Array) -> Array:
    """Return logit(c), for ``c = r (r - log r - 1) / (r - 1)**2`` and ``r = exp(beta)``. It is odd in `beta`."""
    uses_series = xp.abs(beta) < _SERIES_LIMIT
    small_beta = xp.where(uses_series, beta, 0)
    series = _get_special_functions().logit(
        0.5 + small_beta * (1 / 6 - small_beta**2 * (1 / 180 - small_beta**2 / 5040))
    )

    magnitude = xp.where(uses_series, 1, xp.abs(beta))
    # This is the log of the smaller of c and 1 - c.
    log_tail = xp.log(magnitude + xp.expm1(-magnitude)) - magnitude - 2 * xp.log(-xp.expm1(-magnitude))
    closed_form = xp.sign(beta) * xp.where(xp.isinf(beta), xp.inf, xp.log1p(-xp.exp(log_tail)) - log_tail)
    return xp.where(uses_series, series, closed_form)


def _solve_exact_beta(logit_c: Array) -> Array:
    """Invert `_compute_exact_logit_c` by fixed-point iteration."""
    target = xp.where(xp.isinf(logit_c), 0, logit_c)

    def update_beta(_: Array, beta: Array) -> Array:
        return beta + _FIXED_POINT_STEP_SIZE * (target - _compute_exact_logit_c(beta))

    beta = lax.fori_loop(0, _FIXED_POINT_ITERATIONS, update_beta, _INITIAL_BETA_RATIO * target)
    return xp.where(xp.isinf(logit_c), logit_c, beta)


def _convert_to_logit_c(value: Array, source: str) -> Array:
    """Return logit(c) from a value on the scale "c", "somers_d" or "cohens_d"."""
    if source == "c":
        return _get_special_functions().logit(value)
    if source == "somers_d":
        return 2 * xp.arctanh(value)
    normal_score = value / math.sqrt(2)
    normal_cdf = _get_special_functions().ndtr
    return xp.log(normal_cdf(normal_score) / normal_cdf(-normal_score))


def _convert_from_logit_c(logit_c: Array, target: str) -> Array:
    """Return the value on the scale "c", "somers_d" or "cohens_d"."""
    if target == "c":
        return _get_special_functions().expit(logit_c)
    if target == "somers_d":
        return xp.tanh(logit_c / 2)
    # The normal quantile is more accurate in the lower tail.
    lower_tail = _get_special_functions().expit(xp.where(logit_c > 0, -logit_c, logit_c))
    return xp.where(logit_c > 0, -1, 1) * math.sqrt(2) * _get_special_functions().ndtri(lower_tail)


@suspend_checks
def convert(value: ArrayLike, source: str, target: str, rule: str = "1.52", *, allow_float32: bool = False) -> Array:
    """Convert the effect of one arm against another from one scale to another.

    The scales are "beta" (the log odds ratio), "odds_ratio", "c" (the concordance probability), "somers_d" (2c - 1) and
    "cohens_d". Cohen's d assumes normal arms of equal variance, so that ``c = Phi(d / sqrt(2))``.

    Args:
        value: effects on the scale `source`, of any shape.
        source: the scale of `value`.
        target: the scale of the result.
        rule: the relation between beta and c. "1.52" and "sqrt2" take beta to be that multiple of logit(c). "exact" is
            the relation for a continuous Y under proportional odds.
        allow_float32: whether to accept a `value` that is not float64.

    Returns:
        The effects on the scale `target`, with the shape of `value`.

    Raises:
        ValueError: `source`, `target` or `rule` is unknown.
        TypeError: the precision is not float64, and `allow_float32` is False.

    Examples:
        >>> import jax
        >>> with jax.enable_x64():
        ...     print(f"{convert(2.0, 'odds_ratio', 'c'):.3f}")
        0.612
    """
    if source not in SCALES or target not in SCALES or rule not in RULES:
        raise ValueError(
            f"source and target must be among the scales {SCALES}, and rule among {tuple(RULES)}; "
            f"got source={source!r}, target={target!r} and rule={rule!r}"
        )
    value = xp.asarray(value, select_float_dtype([value], allow_float32))
    beta_ratio = RULES[rule]
    if source in ("beta", "odds_ratio"):
        beta = value if source == "beta" else xp.log(value)
        logit_c = _compute_exact_logit_c(beta) if beta_ratio is None else beta / beta_ratio
    else:
        logit_c = _convert_to_logit_c(value, source)
        beta = _solve_exact_beta(logit_c) if beta_ratio is None else beta_ratio * logit_c
    if target == "beta":
        return beta
    if target == "odds_ratio":
        return xp.exp(beta)
    return _convert_from_logit_c(logit_c, target)
