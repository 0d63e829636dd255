"""Exact checks that the cumulative curves are ordered, so that every level has a probability of at least 0.

Only the cumulative family needs them. Gap j lies between cutpoints j and j + 1, so it belongs to level j + 1.
"""

import itertools
from typing import Annotated, NamedTuple

import numpy as np
import numpy.typing as npt
from jax import Array
from jax.typing import ArrayLike

from ppojax.core.kernels.backend import xp
from ppojax.core.kernels.flags import suspend_checks
from ppojax.core.model.gaps import DIVERGENCE_TOLERANCE, compute_row_predictors
from ppojax.core.model.results import Coefficients, HasCoefficients, Limit, split_limit

_MAX_BOX_DIMENSION = 12  # the number of corners is 2 to this power


class Admissibility(NamedTuple):
    """The result of a check that the cumulative curves are ordered.

    Attributes:
        admissible: () whether they are ordered at all the points.
        violation: (points, K-2) the amount by which each gap is negative, on the scale of the link, or 0 if it is not.
            Column j belongs to level j + 1.
        points: (points, r) the values of z that were checked.
    """

    admissible: Array
    violation: Annotated[Array, "points, K-2"]
    points: Annotated[Array, "points, r"]


def _drop_beta(params: HasCoefficients) -> Coefficients:
    return Coefficients(thresholds=params.thresholds, beta=None, gamma=params.gamma)


def compute_gaps(params: HasCoefficients | Limit, z: ArrayLike, allow_float32: bool = False) -> Array:
    """Return the (rows, K-2) gaps at the (rows, r) values `z`. They do not depend on x."""
    origin, direction = split_limit(params)
    limit = Limit(origin=_drop_beta(origin), direction=None if direction is None else _drop_beta(direction))
    gaps = compute_row_predictors(limit, x=None, z=z, offset=None, allow_float32=allow_float32).gaps
    assert gaps is not None
    return gaps


@suspend_checks
def check_rows(params: HasCoefficients | Limit, z: ArrayLike, *, allow_float32: bool = False) -> Admissibility:
    """Check whether the cumulative curves cross at given values of z. Crossing within rounding error does not count.

    Args:
        params: a `Params`, `Coefficients` or `Extended`, or a fit or its `limit`.
        z: (rows, r) values of the predictors whose slope varies by cutpoint.
        allow_float32: whether to accept arguments none of which is float64.

    Returns:
        An `Admissibility`, with the fields `admissible` (), `violation` (rows, K-2) and `points` (rows, r).

    Raises:
        ValueError: the columns of `z` do not match `params.gamma`.
        TypeError: no argument is float64, and `allow_float32` is False.
    """
    violation = xp.maximum(-compute_gaps(params, z, allow_float32), 0)
    return Admissibility(admissible=(violation == 0).all(), violation=violation, points=xp.asarray(z))


@suspend_checks
def check_box(
    params: HasCoefficients | Limit, low: ArrayLike, high: ArrayLike, *, allow_float32: bool = False
) -> Admissibility:
    """Check whether the cumulative curves cross at any z from `low` to `high`.

    Each gap is linear in z, so it is enough to check the corner of the box at which that gap is smallest.

    Args:
        params: a `Params`, `Coefficients` or `Extended`, or a fit or its `limit`.
        low: (r,) the smallest value of each column of z.
        high: (r,) the largest value of each column of z.
        allow_float32: whether to accept arguments none of which is float64.

    Returns:
        An `Admissibility`, with the fields `admissible` (), `violation` (K-2, K-2) and `points` (K-2, r). Point j is
        the corner at which gap j is smallest.

    Raises:
        TypeError: no argument is float64, and `allow_float32` is False.
    """
    origin, direction = split_limit(params)
    slopes = xp.diff(xp.asarray(origin.gamma), axis=0)  # the decrease in each gap for a unit of z
    if direction is not None:
        rates = xp.diff(xp.asarray(direction.gamma), axis=0)
        slopes = xp.where(xp.abs(rates) > DIVERGENCE_TOLERANCE, rates, slopes)
    corners = xp.where(slopes > 0, xp.asarray(high), xp.asarray(low))
    return check_rows(params, corners, allow_float32=allow_float32)


def _compute_gap_lines(params: HasCoefficients) -> tuple[Array, Array]:
    """Return the intercepts and slopes such that each gap is ``intercept - slope * z``, for a single column z."""
    thresholds = xp.asarray(params.thresholds)
    gamma = xp.asarray(params.gamma)
    if gamma.shape[1:] != (1,):
        raise ValueError(f"an interval needs exactly one varying predictor; gamma has shape {gamma.shape}")
    # The difference of two equal infinite thresholds would be NaN.
    intercepts = xp.where(thresholds[1:] == thresholds[:-1], 0, xp.diff(thresholds))
    return intercepts, xp.diff(gamma[:, 0])


@suspend_checks
def admissible_interval(params: HasCoefficients | Limit) -> tuple[Array, Array]:
    """Find the interval of z on which the cumulative curves are ordered, in a model with one varying predictor.

    Args:
        params: a `Params`, `Coefficients` or `Extended`, or a fit or its `limit`. Its `gamma` has shape (K-1, 1).

    Returns:
        The scalar lower and upper ends, in the units of z. Either may be infinite. Both are NaN if the curves are not
        ordered at any z.

    Raises:
        ValueError: `gamma` does not have exactly one column.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> params = Coefficients(thresholds=jnp.array([0.0, 1.0]), beta=None, gamma=jnp.array([[0.0], [0.5]]))
        >>> [float(end) for end in jax.jit(admissible_interval)(params)]
        [-inf, 2.0]
    """
    origin, direction = split_limit(params)
    intercepts, slopes = _compute_gap_lines(origin)
    if direction is not None:
        # A gap that diverges has the sign of its rate of change along the direction.
        intercept_rates, slope_rates = _compute_gap_lines(direction)
        total_rates = xp.abs(intercept_rates) + xp.abs(slope_rates)
        is_diverging = xp.isfinite(intercepts) & (total_rates > DIVERGENCE_TOLERANCE)
        intercepts = xp.where(is_diverging, intercept_rates, intercepts)
        slopes = xp.where(is_diverging, slope_rates, slopes)
    roots = intercepts / xp.where(slopes == 0, 1, slopes)
    low = xp.where(slopes < 0, roots, -xp.inf).max(initial=-xp.inf)
    high = xp.where(slopes > 0, roots, xp.inf).min(initial=xp.inf)
    are_constant_gaps_valid = ((slopes != 0) | (intercepts >= 0)).all()
    has_interval = (low <= high) & are_constant_gaps_valid & ~xp.isnan(roots).any()
    return xp.where(has_interval, low, xp.nan), xp.where(has_interval, high, xp.nan)


def box(low: npt.ArrayLike, high: npt.ArrayLike) -> np.ndarray:
    """List the corners of a box of z, to pass as a `domain`. Curves ordered at the corners are ordered throughout it.

    Args:
        low: (r,) the smallest value of each column of z.
        high: (r,) the largest value of each column of z.

    Returns:
        A NumPy array of shape (2**r, r), with one corner in each row.

    Raises:
        ValueError: there are more than 12 columns, a value is not finite, or `low` exceeds `high`.

    Examples:
        >>> box([0, 20], [1, 80]).tolist()
        [[0.0, 20.0], [0.0, 80.0], [1.0, 20.0], [1.0, 80.0]]
    """
    ranges = np.column_stack([low, high]).astype(float)
    is_reversed = (ranges[:, 0] > ranges[:, 1]).any()
    if len(ranges) > _MAX_BOX_DIMENSION or not np.isfinite(ranges).all() or is_reversed:
        raise ValueError(
            f"a box takes at most {_MAX_BOX_DIMENSION} finite ranges with low <= high; got {ranges.tolist()}"
        )
    return np.array(list(itertools.product(*ranges)))
