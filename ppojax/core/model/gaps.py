"""The linear predictors at every cutpoint and the gaps between them, allowing for rounding error and separation."""

from typing import NamedTuple

from jax import Array
from jax.typing import ArrayLike, DTypeLike

from ppojax.core.kernels.backend import xp
from ppojax.core.kernels.batched_ops import contract_last_axis
from ppojax.core.model.family_probabilities import find_possible_levels
from ppojax.core.model.predictor import compute_linear_predictor, convert_optional_array, read_design
from ppojax.core.model.results import HasCoefficients, Limit, split_limit
from ppojax.core.model.rounding import get_rounding_errors
from ppojax.core.model.scalars import select_float_dtype

DIVERGENCE_TOLERANCE = 1e-9  # a quantity diverges if it changes faster than this along a limit's direction

# A predictor's rounding error, in ulps of the sum of its terms' absolute values. The solver adds nothing to that,
# because it leaves an active constraint's gap just above 0.
_ROUNDING_ULPS = 64
# If the distances of a row's values from their nearest codes change its predictor by more than this, they are treated
# as data and not as rounding error.
_MAX_INPUT_ERROR = 1e-3


class RowPredictors(NamedTuple):
    """What determines the distribution of Y in some rows, before any scale or random intercept is applied.

    Attributes:
        values: (rows, K-1) the linear predictors, which can be infinite. In the adjacent-category family, those that
            diverge have their values at the limit's origin, because their sums can converge.
        gaps: (rows, K-2) their differences, in the cumulative family. One that is negative only by rounding error is 0.
        is_possible: (rows, K) whether each level has a positive probability, in the adjacent-category family.
    """

    values: Array
    gaps: Array | None = None
    is_possible: Array | None = None


def _compute_optional_abs(values: Array | None) -> Array | None:
    return None if values is None else xp.abs(values)


def _estimate_input_error(design: Array, absolute_slopes: Array) -> Array:
    """Return a (rows, 1) bound on the change in a predictor if the fit rounded these columns to their nearest codes."""
    largest_slopes = xp.atleast_2d(absolute_slopes).max(0)
    error = 2 * contract_last_axis(xp.abs(get_rounding_errors(design)), largest_slopes)[:, None]
    return xp.where(error < _MAX_INPUT_ERROR, error, 0)


def _compute_predictors_and_errors(
    params: HasCoefficients, x: ArrayLike | None, z: ArrayLike | None, dtype: DTypeLike
) -> tuple[Array, Array]:
    """Return the (rows, K-1) linear predictors, and a bound on their rounding errors."""
    x = read_design("x", x, "beta", params.beta, dtype)
    z = read_design("z", z, "gamma", params.gamma, dtype)
    x_rows = None if x is None else x[:, None]
    z_rows = None if z is None else z[:, None]
    thresholds = xp.asarray(params.thresholds, dtype)
    beta = convert_optional_array(params.beta, dtype)
    gamma = convert_optional_array(params.gamma, dtype)

    absolute_thresholds = xp.abs(xp.where(xp.isinf(thresholds), 0, thresholds))
    absolute_beta, absolute_gamma, absolute_x, absolute_z = map(_compute_optional_abs, (beta, gamma, x_rows, z_rows))
    # The predictor subtracts its other terms, so these signs give the sum of all the absolute values.
    magnitudes = -compute_linear_predictor(
        -absolute_thresholds[None], absolute_beta, absolute_gamma, absolute_x, absolute_z
    )
    errors = _ROUNDING_ULPS * xp.finfo(dtype).eps * magnitudes
    for design, absolute_slopes in ((x, absolute_beta), (z, absolute_gamma)):
        if design is not None and absolute_slopes is not None:
            errors = errors + _estimate_input_error(design, absolute_slopes)
    return compute_linear_predictor(thresholds[None], beta, gamma, x_rows, z_rows), errors


def _compute_limiting_gaps(gaps: Array, predictors: Array) -> Array:
    """Return `gaps`, but infinite next to an infinite predictor, unless both predictors are the same infinity."""
    lower = predictors[:, :-1]
    upper = predictors[:, 1:]
    limiting_gaps = xp.where(upper == lower, 0, xp.where(upper > lower, xp.inf, -xp.inf))
    return xp.where(xp.isinf(lower) | xp.isinf(upper), limiting_gaps, gaps)


def compute_row_predictors(
    params: HasCoefficients | Limit,
    x: ArrayLike | None,
    z: ArrayLike | None,
    offset: ArrayLike | None,
    allow_float32: bool,
    family: str = "cumulative",
) -> RowPredictors:
    """Return the linear predictors of some rows. For a fit or a `Limit`, the results are their limits."""
    origin, direction = split_limit(params)
    dtype = select_float_dtype([origin.thresholds, origin.beta, origin.gamma, x, z, offset], allow_float32)
    predictors, errors = _compute_predictors_and_errors(origin, x, z, dtype)
    if offset is not None:
        predictors = predictors - xp.asarray(offset, dtype)[:, None]
    rates = rate_tolerances = None
    if direction is not None:
        rates, rate_errors = _compute_predictors_and_errors(direction, x, z, dtype)
        rate_tolerances = DIVERGENCE_TOLERANCE + rate_errors
    if family == "adjacent_category":
        return RowPredictors(predictors, is_possible=find_possible_levels(predictors, rates, rate_tolerances))

    limits = predictors
    if rates is not None and rate_tolerances is not None:
        is_diverging = xp.isfinite(predictors) & (xp.abs(rates) > rate_tolerances)
        limits = xp.where(is_diverging, xp.where(rates > 0, xp.inf, -xp.inf), predictors)
    if family == "continuation_ratio":
        return RowPredictors(limits)

    gaps = xp.diff(xp.where(xp.isinf(predictors), 0, predictors), axis=1)
    is_rounding_error = (gaps < 0) & (gaps >= -(errors[:, 1:] + errors[:, :-1]))
    return RowPredictors(limits, gaps=_compute_limiting_gaps(xp.where(is_rounding_error, 0, gaps), limits))
