"""A linear map that makes the design well conditioned, even with timestamps or sentinel values.

A *sentinel* is a code for a missing value, such as 999999999, that is far from the real values of its column.
"""

from typing import Annotated, NamedTuple

from jax import Array

from ppojax.core.kernels import batched_ops, row_ops
from ppojax.core.kernels.backend import lax, xp
from ppojax.core.kernels.shapes import ColumnArray, RowArray
from ppojax.core.linalg.cholesky import compute_inverse_cholesky

type ColumnSummary = Annotated[Array, "columns, batch"]

_ROUNDING_ULPS = 64
_MEDIAN_ITERATIONS = 16
_COLLINEARITY_TOLERANCE = 1e-9  # the smallest fraction of a column's norm that earlier columns may leave unexplained
_NEAR_COLLINEARITY_RATIO = 30  # a column's norm divided by the norm of what earlier columns leave unexplained
_OUTLIER_DISTANCE = 1e4  # in units of a column's scale
_NEGLIGIBLE_DISTANCE = 1e-11  # both absolute, and relative to the largest distance in the column
_MIN_SENTINEL = 1e6  # a value this large may make real data look like rounding error; a smaller one cannot
_SENTINEL_SCALE_RATIO = 1e-3


class Whitening(NamedTuple):
    centre: ColumnSummary
    scale: ColumnSummary
    transform: Array  # lower triangular, from [1, centred columns] to the whitened columns
    is_dependent: ColumnSummary  # constant, or a linear combination of the earlier columns


class _RobustMoments(NamedTuple):
    centre: ColumnSummary
    scale: ColumnSummary
    is_varying: ColumnSummary  # whether any row differs from the centre


def compute_rounding_error(values: Array) -> Array:
    """Return the largest difference from `values` that counts as rounding error, and not as variation."""
    return _ROUNDING_ULPS * xp.finfo(values.dtype).eps * xp.abs(values)


def _approximate_median(columns: ColumnArray, is_used: Array) -> ColumnSummary:
    """Return a value of each column near its median, by Weiszfeld's (1937) iteration, which needs no sort."""

    def update_centre(_: Array, centre: ColumnSummary) -> ColumnSummary:
        distance = xp.abs(columns - centre[..., None])
        total_distance = row_ops.sum_over_rows(xp.where(is_used, distance, 0))[..., None]
        inverse_distance = xp.where(total_distance > 0, total_distance / (distance + 1e-18 * total_distance), 1)
        weights = xp.where(is_used, inverse_distance, 0)
        return row_ops.sum_over_rows(weights * columns) / row_ops.sum_over_rows(weights)

    row_count = row_ops.sum_over_rows(is_used.astype(columns.dtype))
    mean = row_ops.sum_over_rows(xp.where(is_used, columns, 0)) / row_count
    centre = lax.fori_loop(0, _MEDIAN_ITERATIONS, update_centre, mean)
    distance = xp.where(is_used, xp.abs(columns - centre[..., None]), xp.inf)
    nearest_index = xp.argmin(distance, axis=-1, keepdims=True)
    return xp.take_along_axis(columns, nearest_index, axis=-1)[..., 0]


def _estimate_robust_moments(columns: ColumnArray, is_used: RowArray) -> _RobustMoments:
    """Return a median of each column, and the geometric mean distance of the other values from it."""
    max_abs = row_ops.find_row_maximum(xp.where(is_used, xp.abs(columns), 0))
    # A 0 that came from a subtraction has the rounding error of the column's large values.
    column_noise = xp.where(max_abs < _MIN_SENTINEL, compute_rounding_error(max_abs), 0)

    def estimate_once(is_included: Array, _: Array) -> tuple[Array, _RobustMoments]:
        centre = _approximate_median(columns, is_included)
        distance = xp.abs(columns - centre[..., None])
        max_distance = row_ops.find_row_maximum(xp.where(is_used, distance, 0))
        noise = xp.maximum(column_noise, _NEGLIGIBLE_DISTANCE * xp.minimum(max_distance, 1))
        tolerance = xp.maximum(compute_rounding_error(centre), noise)
        is_different = is_included & (distance > tolerance[..., None])
        different_count = row_ops.sum_over_rows(is_different.astype(columns.dtype))
        total_log_distance = row_ops.sum_over_rows(xp.log(xp.where(is_different, distance, 1)))
        scale = xp.exp(total_log_distance / xp.maximum(different_count, 1))
        return is_different, _RobustMoments(centre, scale, is_varying=different_count > 0)

    # The second estimate leaves out the rows at the first centre. If its scale is far smaller than the first,
    # that centre was a sentinel that most rows hold.
    _, estimates = lax.scan(estimate_once, xp.broadcast_to(is_used, columns.shape), xp.arange(2))
    centres, scales, is_varying = estimates
    is_sentinel = is_varying[1] & (scales[1] < _SENTINEL_SCALE_RATIO * scales[0])
    return _RobustMoments(
        centre=xp.where(is_sentinel, centres[1], centres[0]),
        scale=xp.where(is_sentinel, scales[1], scales[0]),
        is_varying=is_varying[0],
    )


def _orthogonalise_columns(design: ColumnArray, identity: Array) -> tuple[Array, ColumnSummary]:
    """Return the triangular map that makes the columns orthonormal, and their original norms.

    This is CholeskyQR2 (Fukaya 2014). One factorisation resolves a column only to the square root of the precision.
    """

    def refine_transform(transform: Array, _: Array) -> tuple[Array, Array]:
        whitened = row_ops.transform_columns(transform, design)
        gram = row_ops.compute_gram(whitened, whitened)
        squared_norms = batched_ops.get_diagonal(gram)
        inverse_factor, _ = compute_inverse_cholesky(gram, squared_norms)
        return batched_ops.multiply_matrices(inverse_factor, transform), squared_norms

    transform, squared_norms = lax.scan(refine_transform, identity, xp.arange(2))
    return transform, xp.sqrt(squared_norms[0])


def whiten_columns(columns: ColumnArray, is_used: RowArray, ridge: ColumnSummary | None) -> Whitening:
    """Centre, scale and orthogonalise `columns`, using the rows where `is_used`. A `ridge` acts as more rows."""
    centre, scale, is_varying = _estimate_robust_moments(columns, is_used)
    standardised = (columns - centre[..., None]) / scale[..., None]
    design = xp.where(is_used, row_ops.add_intercept(standardised), 0)
    # Outlying rows are weighted down, so that they cannot hide the structure of the others.
    design = design / xp.maximum(xp.abs(design).max(0), 1)
    design = design / xp.sqrt(row_ops.sum_over_rows(design[0] ** 2))[:, None]
    size = len(design)
    if ridge is not None:
        ridge_diagonal = batched_ops.pad_level_axis(xp.sqrt(ridge) / scale, 1, 0)
        ridge_rows = ridge_diagonal[..., None] * xp.eye(size, dtype=design.dtype)[:, None]
        design = xp.concatenate([design, ridge_rows], axis=-1)

    identity = xp.broadcast_to(batched_ops.make_identity(size, design), (size, size, len(is_used)))
    transform, norms = _orthogonalise_columns(design, identity)

    # A diagonal entry of the transform is the inverse norm of what earlier columns leave unexplained.
    inverse_residuals = batched_ops.get_diagonal(transform)
    resolution = xp.maximum(_COLLINEARITY_TOLERANCE * norms[1:], compute_rounding_error(centre) / scale)
    is_resolved = (inverse_residuals[1:] > 0) & (inverse_residuals[1:] * resolution < 1)
    is_dependent = ~is_varying | ~is_resolved
    if ridge is not None:
        is_dependent = is_dependent & (ridge == 0)

    # Subtracting a column with outliers from another would round away that other's values in the outlying rows.
    # So it is done only if the other column is nearly collinear.
    max_distance = row_ops.find_row_maximum(xp.where(is_used, xp.abs(standardised), 0))
    has_outliers = batched_ops.pad_level_axis(max_distance > _OUTLIER_DISTANCE, 1, 0)
    is_distinct = inverse_residuals * norms < _NEAR_COLLINEARITY_RATIO
    transform = xp.where(has_outliers & is_distinct[:, None] & (identity == 0), 0, transform)

    transform = transform / xp.concatenate([xp.ones_like(transform[0, :1]), scale])
    return Whitening(centre=centre, scale=scale, transform=transform, is_dependent=is_dependent)
