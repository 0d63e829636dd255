"""The probabilities of the levels in the continuation-ratio and adjacent-category families (Agresti 2010, chapter 4).

Each depends on a row's predictors at many cutpoints. Any values of those give a distribution.
"""

from jax import Array

from ppojax.core.kernels.backend import lax, xp
from ppojax.core.model.links import get_link


def sum_before_levels(values: Array) -> Array:
    """Return the (..., K) sums of (..., K-1) `values` over the cutpoints below each level."""
    return xp.concatenate([xp.zeros_like(values[..., :1]), xp.cumsum(values, axis=-1)], axis=-1)


def sum_after_cutpoints(values: Array) -> Array:
    """Return the (..., K-1) sums of (..., K) `values` over the levels above each cutpoint."""
    return xp.cumsum(values[..., :0:-1], axis=-1)[..., ::-1]


def compute_log_tail(link: str, predictors: Array, upper_tail: bool) -> Array:
    """Return the log of the link's distribution function F, or of 1 - F if `upper_tail`. Predictors may be infinite."""
    is_finite = ~xp.isinf(predictors)
    finite_predictors = xp.where(is_finite, predictors, 0)
    zeros = xp.zeros_like(predictors)
    is_bounded = xp.zeros_like(is_finite)  # at the other end of the tail
    log_probability = get_link(link).log_probability
    if upper_tail:
        log_tail = log_probability(zeros, finite_predictors, zeros + 1, is_bounded, is_finite)
    else:
        log_tail = log_probability(finite_predictors, zeros, zeros + 1, is_finite, is_bounded)
    return xp.where(predictors == (xp.inf if upper_tail else -xp.inf), -xp.inf, log_tail)


def _compute_continuation_log_probabilities(link: str, predictors: Array) -> Array:
    """Return the (..., K) log-probabilities of continuing past each lower level, and then stopping."""
    log_reaching = sum_before_levels(compute_log_tail(link, predictors, upper_tail=True))
    log_stopping = compute_log_tail(link, predictors, upper_tail=False)
    return log_reaching + xp.concatenate([log_stopping, xp.zeros_like(log_stopping[..., :1])], axis=-1)


def find_possible_levels(predictors: Array, rates: Array | None, rate_tolerances: Array | None) -> Array:
    """Return a (..., K) mask of the levels of an adjacent-category model that have a positive probability.

    A predictor of -inf excludes the levels below its cutpoint, and one of inf those above it. In the limit of
    ``predictors + t * rates``, only those other levels remain whose log-probabilities have the highest rate.
    """
    is_excluded_above = sum_before_levels(predictors == xp.inf) > 0
    negative_counts = sum_before_levels(predictors == -xp.inf)
    is_possible = ~is_excluded_above & (negative_counts == negative_counts[..., -1:])
    if rates is None or rate_tolerances is None:
        return is_possible
    level_rates = xp.where(is_possible, -sum_before_levels(xp.where(xp.isinf(predictors), 0, rates)), -xp.inf)
    tie_tolerance = rate_tolerances.sum(-1, keepdims=True)
    return is_possible & (level_rates >= level_rates.max(-1, keepdims=True) - tie_tolerance)


def _compute_adjacent_log_probabilities(predictors: Array, is_possible: Array) -> Array:
    """Return the (..., K) log-probabilities, as a softmax over the levels that are possible. NaN if none is."""
    log_weights = -sum_before_levels(xp.where(xp.isinf(predictors), 0, predictors))
    log_weights = xp.where(is_possible, log_weights, -xp.inf)
    log_weights = log_weights - lax.stop_gradient(log_weights.max(-1, keepdims=True))
    return log_weights - xp.log(xp.exp(log_weights).sum(-1, keepdims=True))


def compute_family_log_probabilities(family: str, link: str, predictors: Array, is_possible: Array | None) -> Array:
    """Return the (..., K) log-probabilities of the levels in either family, from the fields of a `RowPredictors`."""
    if family == "continuation_ratio":
        return _compute_continuation_log_probabilities(link, predictors)
    assert is_possible is not None
    return _compute_adjacent_log_probabilities(predictors, is_possible)
