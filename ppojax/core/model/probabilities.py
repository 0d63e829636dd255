"""Cumulative and category probabilities of every family. They are NaN where the cumulative curves cross."""

import functools
from collections.abc import Callable

from jax import Array
from jax.typing import ArrayLike

from ppojax.core.kernels.backend import xp
from ppojax.core.kernels.flags import suspend_checks
from ppojax.core.kernels.rows import Interval
from ppojax.core.model.effect_averages import average_over_effects, compute_row_sds, read_effect_design
from ppojax.core.model.family_probabilities import (
    compute_family_log_probabilities,
    compute_log_tail,
    sum_after_cutpoints,
)
from ppojax.core.model.gaps import RowPredictors, compute_row_predictors
from ppojax.core.model.likelihood import compute_log_probability, pad_with_infinities
from ppojax.core.model.links import get_link
from ppojax.core.model.predictor import convert_optional_array, read_design
from ppojax.core.model.results import HasCoefficients, Limit, split_limit
from ppojax.core.model.spec import check_family


def _mask_undefined_rows(probabilities: Array, predictors: RowPredictors) -> Array:
    """Return `probabilities` with NaN in each row that has a negative gap or a NaN predictor."""
    is_undefined = xp.isnan(predictors.values).any(-1)
    if predictors.gaps is not None:
        is_undefined = is_undefined | (predictors.gaps < 0).any(-1)
    return xp.where(is_undefined[..., None], xp.nan, probabilities)


def compute_level_probabilities(family: str, link: str, predictors: RowPredictors) -> Array:
    """Return (..., K) values of P(Y = k)."""
    if family == "cumulative":
        assert predictors.gaps is not None
        padded = pad_with_infinities(predictors.values)
        gaps = pad_with_infinities(predictors.gaps)  # those of the end levels are not used
        interval = Interval(upper=padded[..., 1:], lower=padded[..., :-1], gap=gaps)
        log_probabilities = compute_log_probability(link, interval)
    else:
        log_probabilities = compute_family_log_probabilities(family, link, predictors.values, predictors.is_possible)
    return _mask_undefined_rows(xp.exp(log_probabilities), predictors)


def compute_tail_probabilities(family: str, link: str, predictors: RowPredictors, upper_tail: bool) -> Array:
    """Return (..., K-1) values of P(Y <= k), or of P(Y > k) if `upper_tail`."""
    if family == "cumulative":
        return _mask_undefined_rows(xp.exp(compute_log_tail(link, predictors.values, upper_tail)), predictors)
    probabilities = compute_level_probabilities(family, link, predictors)
    lower_sums = xp.cumsum(probabilities[..., :-1], axis=-1)
    upper_sums = sum_after_cutpoints(probabilities)
    return (upper_sums if upper_tail else lower_sums) / (lower_sums + upper_sums)  # so that none exceeds 1


def compute_link_tails(link: str, predictors: Array) -> tuple[Array, Array]:
    """Return the link's distribution function F and 1 - F, at `predictors` of any shape that may be infinite."""
    is_infinite = xp.isinf(predictors)
    lower_tail, upper_tail = get_link(link).tails(xp.where(is_infinite, 0, predictors))
    return xp.where(is_infinite, predictors > 0, lower_tail), xp.where(is_infinite, predictors < 0, upper_tail)


def _scale_finite_values(values: Array, factor: Array) -> Array:
    """Multiply the finite values by `factor`. The infinite ones are masked first, so that derivatives are not NaN."""
    return xp.where(xp.isinf(values), values, xp.where(xp.isinf(values), 0, values) * factor)


def standardize_predictors(
    predictors: RowPredictors, effect: Array | float, inverse_scale: Array | None
) -> RowPredictors:
    """Subtract a total random `effect` from the predictors, and multiply them by the (..., 1) `inverse_scale`."""
    values = predictors.values - effect
    if inverse_scale is None:
        return predictors._replace(values=values)
    gaps = None if predictors.gaps is None else _scale_finite_values(predictors.gaps, inverse_scale)
    return predictors._replace(values=_scale_finite_values(values, inverse_scale), gaps=gaps)


def _compute_marginal_probabilities(
    compute_probabilities: Callable[[RowPredictors], Array],
    params: HasCoefficients | Limit,
    predictors: RowPredictors,
    s: ArrayLike | None,
    effect_design: ArrayLike | None,
) -> Array:
    """Evaluate a function of the predictors with any scale effects, averaged over any random effects."""
    origin, _ = split_limit(params)
    zeta = getattr(origin, "zeta", None)
    dtype = predictors.values.dtype
    scale_design = read_design("s", s, "zeta", zeta, dtype)
    inverse_scale = None
    if scale_design is not None and zeta is not None:
        inverse_scale = xp.exp(-scale_design @ zeta)[:, None]

    def compute_conditional(effect: Array | float, _: Array | float) -> Array:
        return compute_probabilities(standardize_predictors(predictors, effect, inverse_scale))

    row_sds = compute_row_sds(origin, read_effect_design(origin, effect_design, dtype))
    return average_over_effects(compute_conditional, convert_optional_array(row_sds, dtype))


@suspend_checks
def cumulative_probabilities(
    params: HasCoefficients | Limit,
    x: ArrayLike | None = None,
    z: ArrayLike | None = None,
    *,
    s: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    effect_design: ArrayLike | None = None,
    link: str = "logit",
    family: str = "cumulative",
    upper_tail: bool = False,
    allow_float32: bool = False,
) -> Array:
    """Compute P(Y <= k) at each cutpoint, accurately in the tails, and averaged over any random effects.

    Args:
        params: a `Params`, `Coefficients` or `Extended`, or a fit or its `limit`. A separated fit gives the limits of
            its probabilities along the direction of its `limit`.
        x: (rows, p) predictors with one slope.
        z: (rows, r) predictors whose slope varies by cutpoint.
        s: (rows, t) predictors of the log of the scale.
        offset: (rows,) known terms of the linear predictor.
        effect_design: (rows, m) predictors of the random effects, in the order of `group_sd`, with a column of ones
            for each intercept. It is required unless the model has a lone random intercept or no random effects.
        link: "logit", "probit", "cloglog", "loglog" or "cauchit".
        family: "cumulative", "continuation_ratio" or "adjacent_category". Neither it nor `link` is read from a fit, so
            pass those that were fitted.
        upper_tail: whether to compute P(Y > k) instead.
        allow_float32: whether to accept arguments none of which is float64.

    Returns:
        The (rows, K-1) probabilities, with one row if there are no predictors or offset. A row is NaN if the cumulative
        curves cross there.

    Raises:
        ValueError: the columns of `x`, `z`, `s` or `effect_design` do not match `params`, `link` or `family` is
            unknown, or that family cannot have that link.
        TypeError: no argument is float64, and `allow_float32` is False.
    """
    check_family(family, link)
    predictors = compute_row_predictors(params, x, z, offset, allow_float32, family)
    compute_probabilities = functools.partial(compute_tail_probabilities, family, link, upper_tail=upper_tail)
    return _compute_marginal_probabilities(compute_probabilities, params, predictors, s, effect_design)


@suspend_checks
def category_probabilities(
    params: HasCoefficients | Limit,
    x: ArrayLike | None = None,
    z: ArrayLike | None = None,
    *,
    s: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    effect_design: ArrayLike | None = None,
    link: str = "logit",
    family: str = "cumulative",
    allow_float32: bool = False,
) -> Array:
    """Compute P(Y = k) for each level, accurately in the tails, and averaged over any random effects.

    Args:
        params: a `Params`, `Coefficients` or `Extended`, or a fit or its `limit`. A separated fit gives the limits of
            its probabilities along the direction of its `limit`.
        x: (rows, p) predictors with one slope.
        z: (rows, r) predictors whose slope varies by cutpoint.
        s: (rows, t) predictors of the log of the scale.
        offset: (rows,) known terms of the linear predictor.
        effect_design: (rows, m) predictors of the random effects, in the order of `group_sd`, with a column of ones
            for each intercept. It is required unless the model has a lone random intercept or no random effects.
        link: "logit", "probit", "cloglog", "loglog" or "cauchit".
        family: "cumulative", "continuation_ratio" or "adjacent_category". Neither it nor `link` is read from a fit, so
            pass those that were fitted.
        allow_float32: whether to accept arguments none of which is float64.

    Returns:
        The (rows, K) probabilities, with one row if there are no predictors or offset. A row is NaN if the cumulative
        curves cross there.

    Raises:
        ValueError: the columns of `x`, `z`, `s` or `effect_design` do not match `params`, `link` or `family` is
            unknown, or that family cannot have that link.
        TypeError: no argument is float64, and `allow_float32` is False.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from ppojax import core
        >>> with jax.enable_x64():
        ...     params = core.Coefficients(thresholds=jnp.array([-1.0, 1.0]), beta=jnp.array([1.0]), gamma=None)
        ...     print(jax.jit(category_probabilities)(params, jnp.array([[0.0], [1.0]])).round(3))
        [[0.269 0.462 0.269]
         [0.119 0.381 0.5  ]]
    """
    check_family(family, link)
    predictors = compute_row_predictors(params, x, z, offset, allow_float32, family)
    compute_probabilities = functools.partial(compute_level_probabilities, family, link)
    return _compute_marginal_probabilities(compute_probabilities, params, predictors, s, effect_design)
