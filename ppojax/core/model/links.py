"""The links (McCullagh 1980). Each is defined by its distribution function F, which is the inverse of the link."""

import math
from collections.abc import Callable
from typing import NamedTuple

from jax import Array

from ppojax.core.kernels import special
from ppojax.core.kernels.backend import xp
from ppojax.core.kernels.special import finite_exp, log1mexp, log_gumbel_cdf, log_normal_cdf, log_sigmoid, mills


class Link(NamedTuple):
    """The functions that define a link.

    Attributes:
        log_probability: maps ``(upper, lower, gap, has_upper, has_lower)`` to ``log(F(upper) - F(lower))``. The gap
            ``upper - lower`` is a separate argument because that subtraction would lose precision. A predictor whose
            mask is False is infinite.
        tails: maps t to F(t) and 1 - F(t).
        quantile: the inverse of `tails`. It takes both tails so that it can use the smaller, more precise one.
        log_density: the log of the derivative of F, up to a constant.
        is_log_concave: whether that density is log-concave. If it is, the log-likelihood is concave (Pratt 1981).
        gap_term: the term of `log_probability` that depends only on the gap, if there is one. `log_probability` then
            accepts a gap of None, and omits the term.
    """

    log_probability: Callable[..., Array]
    tails: Callable[[Array], tuple[Array, Array]]
    quantile: Callable[[Array, Array], Array]
    log_density: Callable[[Array], Array]
    is_log_concave: bool
    gap_term: Callable[[Array], Array] | None = None


def _compute_logit_log_probability(
    upper: Array, lower: Array, gap: Array | None, has_upper: Array, has_lower: Array
) -> Array:
    """Use the identity ``F(upper) - F(lower) = F(upper) * F(-lower) * (1 - exp(-gap))``."""
    value = xp.where(has_upper, log_sigmoid(upper), 0) + xp.where(has_lower, log_sigmoid(-lower), 0)
    if gap is None:
        return value
    return value + xp.where(has_upper & has_lower, log1mexp(gap), 0)


def _compute_probit_log_probability(
    upper: Array, lower: Array, gap: Array, has_upper: Array, has_lower: Array
) -> Array:
    """Use the identity ``F(high) - F(low) = F(high) * (1 - F(low) / F(high))``."""
    # By symmetry, the interval can be reflected into the lower tail, where the two log-probabilities differ most.
    is_reflected = ~has_upper | (has_lower & (upper + lower > 0))
    high = xp.where(is_reflected, -lower, upper)
    low = xp.where(is_reflected, -upper, lower)
    is_bounded = has_upper & has_lower
    log_high = log_normal_cdf(high)
    # For a narrow gap the two logs would cancel, so the trapezoid rule integrates their derivative instead.
    is_narrow = gap < xp.finfo(gap.dtype).eps ** (1 / 3)
    log_ratio = xp.where(is_narrow, gap * (mills(high) + mills(low)) / 2, log_high - log_normal_cdf(low))
    log_fraction = xp.where(is_bounded, log1mexp(xp.where(is_bounded, log_ratio, 1)), 0)
    return xp.where(has_upper | has_lower, log_high, 0) + log_fraction


def _compute_cloglog_log_probability(
    upper: Array, lower: Array, gap: Array, has_upper: Array, has_lower: Array
) -> Array:
    """Multiply the probability of surviving to `lower` by that of an event between `lower` and `upper`."""
    log_interval_hazard = upper + xp.where(has_lower, log1mexp(gap), 0)
    log_event_probability = xp.where(has_upper, log_gumbel_cdf(log_interval_hazard), 0)
    return log_event_probability - xp.where(has_lower, finite_exp(lower), 0)


def _compute_loglog_log_probability(
    upper: Array, lower: Array, gap: Array, has_upper: Array, has_lower: Array
) -> Array:
    """The log-log link is the reflection of the complementary log-log link."""
    return _compute_cloglog_log_probability(-lower, -upper, gap, has_upper=has_lower, has_lower=has_upper)


def _compute_probit_quantile(lower_tail: Array, upper_tail: Array) -> Array:
    sign = xp.where(lower_tail < upper_tail, 1, -1)
    return sign * special.normal_quantile(xp.minimum(lower_tail, upper_tail) / (lower_tail + upper_tail))


def _compute_cloglog_tails(t: Array) -> tuple[Array, Array]:
    return special.gumbel_cdf(t), special.exp(-finite_exp(t))


def _compute_cloglog_quantile(lower_tail: Array, upper_tail: Array) -> Array:
    return xp.log(xp.log1p(lower_tail / upper_tail))


def _compute_cauchit_log_probability(
    upper: Array, lower: Array, gap: Array, has_upper: Array, has_lower: Array
) -> Array:
    """Use the identity ``arctan(upper) - arctan(lower) = arctan2(gap, 1 + upper * lower)``, and its limits."""
    sine = xp.where(has_upper & has_lower, gap, (has_upper | has_lower).astype(gap.dtype))
    cosine = xp.where(has_upper, xp.where(has_lower, 1 + upper * lower, -upper), xp.where(has_lower, lower, -1))
    return special.log(special.angle(sine, cosine) / math.pi)


def _compute_cauchit_tails(t: Array) -> tuple[Array, Array]:
    ones = xp.ones_like(t)
    return special.angle(ones, -t) / math.pi, special.angle(ones, t) / math.pi


def _compute_cauchit_quantile(lower_tail: Array, upper_tail: Array) -> Array:
    sign = xp.where(lower_tail < upper_tail, -1, 1)
    return sign / xp.tan(math.pi * xp.minimum(lower_tail, upper_tail) / (lower_tail + upper_tail))


LINKS = {
    "logit": Link(
        log_probability=_compute_logit_log_probability,
        tails=lambda t: (special.logistic(t), special.logistic_tail(t)),
        quantile=lambda lower_tail, upper_tail: xp.log(lower_tail / upper_tail),
        log_density=lambda t: 2 * log_sigmoid(t) - t,
        is_log_concave=True,
        gap_term=log1mexp,
    ),
    "probit": Link(
        log_probability=_compute_probit_log_probability,
        tails=lambda t: (special.normal_cdf(t), special.normal_cdf(-t)),
        quantile=_compute_probit_quantile,
        log_density=lambda t: -t * t / 2,
        is_log_concave=True,
    ),
    "cloglog": Link(
        log_probability=_compute_cloglog_log_probability,
        tails=_compute_cloglog_tails,
        quantile=_compute_cloglog_quantile,
        log_density=lambda t: t - finite_exp(t),
        is_log_concave=True,
    ),
    "loglog": Link(
        log_probability=_compute_loglog_log_probability,
        tails=lambda t: _compute_cloglog_tails(-t)[::-1],
        quantile=lambda lower_tail, upper_tail: -_compute_cloglog_quantile(upper_tail, lower_tail),
        log_density=lambda t: -t - finite_exp(-t),
        is_log_concave=True,
    ),
    "cauchit": Link(
        log_probability=_compute_cauchit_log_probability,
        tails=_compute_cauchit_tails,
        quantile=_compute_cauchit_quantile,
        log_density=lambda t: -xp.log1p(t * t),
        is_log_concave=False,
    ),
}


def get_link(name: str) -> Link:
    """Return the link called `name`. Raise ValueError if there is none."""
    if name not in LINKS:
        raise ValueError(f"link must be one of {', '.join(LINKS)}; got {name!r}")
    return LINKS[name]
