"""The likelihood of the observed levels."""

import jax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from ppojax.core.kernels.backend import xp
from ppojax.core.kernels.flags import suspend_checks
from ppojax.core.kernels.row_ops import gather_by_level
from ppojax.core.kernels.rows import Interval
from ppojax.core.model.family_probabilities import compute_family_log_probabilities
from ppojax.core.model.gaps import compute_row_predictors
from ppojax.core.model.links import get_link
from ppojax.core.model.masking import clear_masked_rows
from ppojax.core.model.predictor import compute_linear_predictor, convert_optional_array, read_design
from ppojax.core.model.results import HasCoefficients
from ppojax.core.model.scalars import select_float_dtype
from ppojax.core.model.spec import check_family
from ppojax.core.model.thresholds import Params

# Below this raw increment, a level's probability is proportional to exp(raw) to within rounding error.
_MIN_RAW_INCREMENT = -40.0


def compute_feasible_log_probability(link: str, interval: Interval, has_upper: Array, has_lower: Array) -> Array:
    """Return ``log(F(upper) - F(lower))`` for rows whose gaps are positive. Every likelihood uses this function.

    Where `has_upper` or `has_lower` is False, that predictor is infinite, whatever value `interval` holds for it.
    """
    gap = None if interval.gap is None else xp.where(has_upper & has_lower, interval.gap, 1)
    upper = xp.where(has_upper, interval.upper, 0)
    lower = xp.where(has_lower, interval.lower, 0)
    return get_link(link).log_probability(upper, lower, gap, has_upper, has_lower)


def compute_row_log_probability(link: str, interval: Interval, has_upper: Array, has_lower: Array) -> Array:
    """Return `compute_feasible_log_probability`, with -inf where the gap is not positive."""
    if interval.gap is None:
        return compute_feasible_log_probability(link, interval, has_upper, has_lower)
    is_impossible = has_upper & has_lower & (interval.gap <= 0)
    value = compute_feasible_log_probability(link, interval, has_upper & ~is_impossible, has_lower & ~is_impossible)
    return xp.where(is_impossible, -xp.inf, value)


def compute_log_probability(link: str, interval: Interval) -> Array:
    """Return `compute_row_log_probability` for predictors that may be infinite."""
    is_impossible = (interval.upper == -xp.inf) | (interval.lower == xp.inf)
    value = compute_row_log_probability(link, interval, ~xp.isinf(interval.upper), ~xp.isinf(interval.lower))
    return xp.where(is_impossible, -xp.inf, value)


def pad_with_infinities(predictors: Array) -> Array:
    """Return the K - 1 values on the last axis with -inf before them and inf after them."""
    infinities = xp.full((*predictors.shape[:-1], 1), xp.inf, predictors.dtype)
    return xp.concatenate([-infinities, predictors, infinities], axis=-1)


def compute_row_intervals(
    params: HasCoefficients,
    level: Array,
    x: ArrayLike | None,
    z: ArrayLike | None,
    offset: ArrayLike | None,
    dtype: DTypeLike,
) -> tuple[Interval, Array]:
    """Return each row's predictors, and a correction to add to its log-probability.

    The correction is 0 unless `params` is a `Params` with a gap so narrow that it could underflow. That gap is
    enlarged, and the correction is the log of the ratio of the true probability to the enlarged one.
    """
    x = read_design("x", x, "beta", params.beta, dtype)
    z = read_design("z", z, "gamma", params.gamma, dtype)
    thresholds = pad_with_infinities(xp.asarray(params.thresholds, dtype))

    def gather_levels(values: Array) -> Array:
        return gather_by_level(values[:, None], level[None])[0]

    upper_threshold = gather_levels(thresholds[1:])
    lower_threshold = gather_levels(thresholds[:-1])
    threshold_gap = upper_threshold - lower_threshold
    correction = xp.zeros(level.shape, dtype)
    if isinstance(params, Params):
        # The raw increment gives the gap without the cancellation of a subtraction.
        raw_increment = xp.pad(xp.asarray(params.raw, dtype)[1:], 1)[level]
        if z is None:
            correction = xp.where(raw_increment < _MIN_RAW_INCREMENT, raw_increment - _MIN_RAW_INCREMENT, 0)
            raw_increment = xp.where(raw_increment < _MIN_RAW_INCREMENT, _MIN_RAW_INCREMENT, raw_increment)
        threshold_gap = jax.nn.softplus(raw_increment)

    gamma = xp.zeros((len(thresholds), 0)) if z is None else xp.pad(xp.asarray(params.gamma), ((1, 1), (0, 0)))
    beta = convert_optional_array(params.beta, dtype)
    offset = convert_optional_array(offset, dtype)
    interval = Interval(
        upper=compute_linear_predictor(upper_threshold, beta, gamma[level + 1], x, z, offset),
        lower=compute_linear_predictor(lower_threshold, beta, gamma[level], x, z, offset),
        gap=compute_linear_predictor(threshold_gap, beta=None, gamma=gamma[level + 1] - gamma[level], x=None, z=z),
    )
    return interval, correction


def _check_row_shapes(y: Array, **arrays: ArrayLike | None) -> None:
    """Raise ValueError unless the designs x and z have a row for each entry of `y`, and the others have its shape."""
    for name, values in arrays.items():
        if values is None:
            continue
        shape = xp.shape(values)
        row_shape = shape[:1] if name in ("x", "z") else shape
        if row_shape != y.shape:
            raise ValueError(f"{name} has shape {shape}, but y has shape {y.shape}")


@suspend_checks
def log_likelihood(
    params: HasCoefficients,
    y: ArrayLike,
    x: ArrayLike | None = None,
    z: ArrayLike | None = None,
    *,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    link: str = "logit",
    family: str = "cumulative",
    pointwise: bool = False,
    allow_float32: bool = False,
) -> Array:
    """Compute the log-likelihood ``sum_i weights[i] * log P(Y = y[i] | x[i], z[i])``.

    The linear predictor is ``thresholds[k] - x @ beta - z @ gamma[k] - offset``. The function works under `jit`, `vmap`
    and `grad`.

    Args:
        params: a `Params`, or any record with `thresholds`, `beta` and `gamma`, such as `Coefficients` or a fit.
            Outside the cumulative family a fit's `limit` is used, so a separated fit gives the supremum.
        y: (n,) level codes from 0 to K - 1.
        x: (n, p) predictors with one slope.
        z: (n, r) predictors whose slope varies by cutpoint.
        weights: (n,) frequency weights. A row of weight 0 adds 0 to the value and to its gradient, even if it holds
            NaN or inf.
        offset: (n,) known terms of the linear predictor.
        link: "logit", "probit", "cloglog", "loglog" or "cauchit".
        family: what the linear predictor equals. For "cumulative" it is ``link(P(Y <= k))``; for "continuation_ratio",
            ``link(P(Y = k | Y >= k))``; and for "adjacent_category", ``log(P(Y = k) / P(Y = k + 1))``. The thresholds
            of the last two need no order, so optimise over `Coefficients` and not `Params`.
        pointwise: whether to return each row's weighted term instead of their sum.
        allow_float32: whether to accept arguments none of which is float64.

    Returns:
        The scalar log-likelihood, or its (n,) terms if `pointwise`. A row gives -inf if its level is impossible under
        `params`, or if its code is not from 0 to K - 1.

    Raises:
        ValueError: the shapes do not match, `link` or `family` is unknown, that family cannot have that link, or
            `params` has scale effects or a random intercept.
        TypeError: no argument is float64, and `allow_float32` is False.

    Examples:
        >>> with jax.enable_x64():
        ...     print(f"{log_likelihood(Params(xp.zeros(1)), xp.array([0, 1])):.4f}")
        -1.3863
    """
    check_family(family, link)
    for name in ("zeta", "group_sd"):
        if getattr(params, name, None) is not None:
            raise ValueError(
                f"log_likelihood supports no scale or random intercept, but params has {name}; read the fit's loglik"
            )
    y = xp.asarray(y)
    dtype = select_float_dtype([params.thresholds, params.beta, params.gamma, x, z, weights, offset], allow_float32)
    _check_row_shapes(y, x=x, z=z, weights=weights, offset=offset)
    row_weights = None
    if weights is not None:
        columns = [convert_optional_array(values, dtype) for values in (x, z, offset)]
        row_weights, columns = clear_masked_rows(xp.asarray(weights, dtype), columns)
        x, z, offset = columns

    level = xp.clip(y.astype(int), 0, xp.size(params.thresholds))
    if family == "cumulative":
        interval, correction = compute_row_intervals(params, level, x, z, offset, dtype)
        log_probabilities = compute_log_probability(link, interval) + correction
    else:
        row_offset = xp.zeros(y.shape, dtype) if offset is None else offset  # so that there is a row for each of y
        predictors = compute_row_predictors(params, x, z, row_offset, allow_float32, family)
        by_level = compute_family_log_probabilities(family, link, predictors.values, predictors.is_possible)
        log_probabilities = xp.take_along_axis(by_level, level[:, None], axis=1)[:, 0]
    is_valid_code = level.astype(y.dtype) == y
    terms = xp.where(is_valid_code, log_probabilities, -xp.inf)
    if row_weights is not None:
        terms = row_weights * xp.where((row_weights == 0) & ~xp.isfinite(terms), 0, terms)
    return terms if pointwise else terms.sum()
