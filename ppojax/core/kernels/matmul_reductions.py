"""The sums over rows in a Newton step, by matrix products and scatters. They are most of the step's work.

Level k lies above cutpoint k - 1 and below cutpoint k. The *local columns* are d = [1, z], whose coefficients belong to
a cutpoint, and the *shared columns* are x.
"""

from typing import Annotated, NamedTuple

from jax import Array

from ppojax.core.kernels import batched_ops, row_ops, xla_hints
from ppojax.core.kernels.backend import xp
from ppojax.core.kernels.rows import SolverRows
from ppojax.core.kernels.shapes import RowArray

_MAX_MATMUL_LOCAL_PARAMETERS = 12  # with more, a scatter is cheaper than a matrix product that is mostly zeros

CutpointRowArray = Annotated[Array, "batch, K-1, n"]


class RowTerms(NamedTuple):
    """Each row's quadratic model in the changes du and dl of its upper and lower predictors:

        gradient_upper * du + gradient_lower * dl
        - (curvature_upper * du**2 + curvature_lower * dl**2 + curvature_gap * (du - dl)**2) / 2

    A narrow level has a huge `curvature_gap`. It is kept separate so that its rounding error cannot hide the other two
    curvatures. None means that it is 0.
    """

    gradient_upper: RowArray
    gradient_lower: RowArray
    curvature_upper: RowArray
    curvature_lower: RowArray
    curvature_gap: RowArray | None


class RowSums(NamedTuple):
    """The sums over rows from which the gradient and the information matrix are assembled.

    Attributes:
        gradient: the gradient at each cutpoint, times d.
        cutpoint_curvature: the curvature at each cutpoint, times ``d [d, x]'``.
        gaps: the curvature of each level's gap, times ``d d'``.
        corner: the sum of a row's upper and lower curvatures, times ``x x'``.
        slope: the sum of its upper and lower gradients, times x.
    """

    gradient: Annotated[Array, "1 + r, K-1, batch"]
    cutpoint_curvature: Annotated[Array, "1 + r, 1 + r + q, K-1, batch"]
    gaps: Annotated[Array, "1 + r, 1 + r, K, batch"]
    corner: Annotated[Array, "q, q, batch"]
    slope: Annotated[Array, "q, batch"]


def scatter_to_cutpoints(upper: RowArray, lower: RowArray, rows: SolverRows, n_levels: int) -> CutpointRowArray:
    """Return `upper` at the cutpoint above each row's level, `lower` at the cutpoint below it, and 0 at the others."""
    levels = xp.arange(n_levels, dtype=rows.level.dtype)[:, None]
    upper_terms = xp.where(rows.level[:, None] == levels[:-1], upper[:, None], 0)
    lower_terms = xp.where(rows.lowest[:, None] == levels[1:], lower[:, None], 0)
    return upper_terms + lower_terms


def _sum_outer_products(
    values: Annotated[Array, "batch, k, n"], rows: SolverRows
) -> Annotated[Array, "1 + r, 1 + r + q, k, batch"]:
    """Return the sums over rows of `values` times ``d [d, x]'``, from one matrix product."""
    local_count = 1 + len(rows.z)
    batch_size, value_count, row_count = values.shape
    if local_count > 1:
        products = rows.design[:, :local_count, None] * values[:, None]
        values = xla_hints.materialize(products).reshape(batch_size, -1, row_count)
    return rows.multiply_design(values).reshape(local_count, value_count, -1, batch_size).swapaxes(1, 2)


def _sum_shared_terms(gradient: RowArray, curvature: RowArray, rows: SolverRows) -> tuple[Array, Array]:
    """Return `RowSums.corner` and `RowSums.slope`, from one matrix product."""
    z_count = len(rows.z)
    # The gradient overwrites the design's column before x, which avoids a concatenation.
    is_gradient = xp.arange(1 + len(rows.x))[:, None] == 0
    values = xp.where(is_gradient, gradient[:, None], curvature[:, None] * rows.design[:, z_count:])
    sums = rows.multiply_design(values, first_column=1 + z_count)
    return sums[1:], sums[0]


def sum_cutpoints(gradient: CutpointRowArray, curvature: CutpointRowArray, gaps: Array, rows: SolverRows) -> RowSums:
    """Return the sums for rows that have terms at every cutpoint. `gaps` holds their (batch, K-2, n) gap curvatures."""
    local_count = 1 + len(rows.z)

    def sum_local_products(values: Array) -> Array:
        """Return the sums of `values` times ``d d'``."""
        if local_count == 1:
            return row_ops.sum_over_rows(values).T[None, None]
        return _sum_outer_products(values, rows)[:, :local_count]

    gradient, curvature = xla_hints.materialize((gradient, curvature))
    row_gradient = xla_hints.materialize(batched_ops.sum_first_axis(gradient.swapaxes(0, 1)))
    row_curvature = xla_hints.materialize(batched_ops.sum_first_axis(curvature.swapaxes(0, 1)))
    if gaps.size:
        gap_sums = batched_ops.pad_level_axis(sum_local_products(gaps), 1, 1)
    else:  # there are two levels, and neither has a gap
        gap_sums = xp.zeros((local_count, local_count, 2, len(curvature)), curvature.dtype)
    gradient_sums = sum_local_products(gradient)[0]
    curvature_sums = _sum_outer_products(curvature, rows)
    corner, slope = _sum_shared_terms(row_gradient, row_curvature, rows)
    return RowSums(gradient=gradient_sums, cutpoint_curvature=curvature_sums, gaps=gap_sums, corner=corner, slope=slope)


def sum_rows(terms: RowTerms, rows: SolverRows, n_levels: int) -> RowSums:
    """Return the sums for rows that have terms at their own two cutpoints."""
    terms = xla_hints.materialize(terms)
    local_count = 1 + len(rows.z)
    batch_size, row_count = rows.level.shape
    design = rows.get_transposed_design().reshape(batch_size * row_count, -1)
    local_columns = design[:, :local_count] if local_count > 1 else xp.ones_like(design[:, :1])

    def sum_within_levels(term: RowArray, level: RowArray, columns: Array | None) -> Array:
        """Return the sums of `term` times d, or times ``d columns'``."""
        products = term.reshape(-1, 1) * local_columns
        if columns is not None:
            products = products[..., None] * columns[:, None]
        return row_ops.scatter_by_level(products, level, n_levels)

    def sum_at_cutpoints(upper: RowArray, lower: RowArray, columns: Array | None) -> Array:
        from_below = sum_within_levels(upper, rows.level, columns)[..., :-1, :]
        from_above = sum_within_levels(lower, rows.lowest, columns)[..., 1:, :]
        return from_below + from_above

    if row_count >= row_ops.MIN_MATMUL_ROWS and local_count * (n_levels - 1) <= _MAX_MATMUL_LOCAL_PARAMETERS:
        curvatures = scatter_to_cutpoints(terms.curvature_upper, terms.curvature_lower, rows, n_levels)
        curvature_sums = _sum_outer_products(curvatures, rows)
    else:
        curvature_sums = sum_at_cutpoints(terms.curvature_upper, terms.curvature_lower, design)
    if terms.curvature_gap is None:
        gap_sums = xp.zeros((local_count, local_count, n_levels, batch_size), curvature_sums.dtype)
    else:
        gap_sums = sum_within_levels(terms.curvature_gap, rows.level, local_columns)
    gradient_sums = sum_at_cutpoints(terms.gradient_upper, terms.gradient_lower, None)
    row_gradient = terms.gradient_upper + terms.gradient_lower
    row_curvature = terms.curvature_upper + terms.curvature_lower
    corner, slope = _sum_shared_terms(row_gradient, row_curvature, rows)
    return RowSums(gradient=gradient_sums, cutpoint_curvature=curvature_sums, gaps=gap_sums, corner=corner, slope=slope)
