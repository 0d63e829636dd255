"""Operations on arrays of rows, whose shape is (..., batch, n).

The row axis is last, so that loops over it are long and contiguous. Coefficients and sums within levels have the batch
axis last, as the parameters do.
"""

import functools
import math

from jax import Array

from ppojax.core.kernels import batched_ops, fused, xla_hints
from ppojax.core.kernels.backend import is_numpy, lax, xp
from ppojax.core.kernels.shapes import ColumnArray, LevelArray, RowArray

MIN_MATMUL_ROWS = 32  # from this many rows, a matrix product is faster than a plain sum

# Up to this many levels, one mask for each level can replace a gather or a scatter. A gather is scalar code, and a
# GPU's scatters are atomic, so they contend with each other and their order varies.
_MAX_MASKED_LEVELS = 16
_MIN_MASKED_GATHER_SIZE = 2000  # outside a fused reduction, the masks are worthwhile from this many rows in the batch

_MAXIMUM_SLICE_COUNT = 8  # `find_row_maximum` first takes the elementwise maximum of this many slices
_MIN_SLICED_ROWS = 4 * _MAXIMUM_SLICE_COUNT  # provided that there are this many rows


def sum_over_rows(values: Array) -> Array:
    """Return the sum over the last axis."""
    return xla_hints.materialize(values).sum(-1)


def find_row_maximum(values: Array) -> Array:
    """Return the maximum over the last axis."""
    # XLA's maximum along an axis is scalar code. An elementwise maximum is vectorised, so it does most of the work.
    row_count = values.shape[-1]
    if row_count >= _MIN_SLICED_ROWS and row_count % _MAXIMUM_SLICE_COUNT == 0 and not is_numpy():
        slices = xp.split(values, _MAXIMUM_SLICE_COUNT, axis=-1)
        values = xla_hints.materialize(functools.reduce(xp.maximum, slices))
    return values.max(-1)


def combine_columns(coefficients: Array, columns: ColumnArray) -> RowArray:
    """Return the linear combination of (k, batch, n) `columns` with (k, batch) `coefficients`."""
    if is_numpy():
        return transform_columns(coefficients[None], columns)[0]
    return batched_ops.contract_first_axis(coefficients[..., None], columns)


def transform_columns(matrix: Array, columns: ColumnArray) -> ColumnArray:
    """Return the (i, batch, n) product of an (i, k, batch) `matrix` and (k, batch, n) `columns`."""
    if is_numpy():
        return (matrix.transpose(2, 0, 1) @ columns.swapaxes(0, 1)).swapaxes(0, 1)
    return batched_ops.contract_first_axis(matrix.swapaxes(0, 1)[..., None], columns[:, None])


def compute_gram(left: ColumnArray, right: ColumnArray) -> Array:
    """Return the (i, j, batch) inner products of (i, batch, n) and (j, batch, n) columns."""
    if is_numpy():
        return (left.swapaxes(0, 1) @ right.transpose(1, 2, 0)).transpose(1, 2, 0)
    if left.shape[-1] >= MIN_MATMUL_ROWS:
        return batched_ops.einsum("iln,jln->ijl", left, right)
    return sum_over_rows(left[:, None] * right[None])


def compute_column_means(weights: RowArray, *tables: Array) -> Array:
    """Return the (columns, batch) means of (batch, n, k) tables, which is the user's layout. `weights` sum to 1."""
    column_count = sum(table.shape[-1] for table in tables)
    if not fused.should_fuse(1 + column_count):
        return xp.concatenate([batched_ops.einsum("ln,lnk->kl", weights, table) for table in tables])

    def build_summands() -> list[fused.Summands]:
        weighted_columns = [weights * column for table in tables for column in batched_ops.unstack_array(table, 2)]
        return [weighted_columns, weights]

    sums, total_weight = fused.compute_row_sums(build_summands)
    return sums / total_weight


def _index_cells(level: RowArray) -> RowArray:
    """Return each row's index in a flattened (K, batch) array."""
    batch_size = level.shape[-2]
    if batch_size == 1:
        return level
    return level * batch_size + xp.arange(batch_size, dtype=level.dtype)[:, None]


def gather_by_level(values: Array, level: RowArray) -> Array:
    """Return the (..., batch, n) entries of (..., K, batch) `values` at each row's level."""
    n_levels = values.shape[-2]
    if is_numpy():
        return lax.collapse(values, values.ndim - 2, values.ndim).take(_index_cells(level), axis=-1)
    uses_masks = n_levels <= _MAX_MASKED_LEVELS and (fused.is_enabled() or level.size >= _MIN_MASKED_GATHER_SIZE)
    if not uses_masks:
        return batched_ops.take_levels(values.swapaxes(-1, -2), level, axis=-1)
    leading_shape = values.shape[:-2]
    candidates = [
        lax.broadcast_in_dim(level_values, (*leading_shape, *level.shape), range(level_values.ndim))
        for level_values in batched_ops.unstack_array(values, -2)
    ]
    result = candidates[0]
    for index in range(1, n_levels):
        result = lax.select(lax.broadcast(level == index, leading_shape), candidates[index], result)
    return result


def scatter_by_level(values: Array, level: RowArray, n_levels: int) -> Array:
    """Return the (..., K, batch) sums within levels of (batch * n, ...) `values`."""
    batch_size = len(level)
    value_shape = values.shape[1:]
    if not xla_hints.is_on_cpu() and n_levels <= _MAX_MASKED_LEVELS:
        is_in_level = level[..., None] == xp.arange(n_levels, dtype=level.dtype)
        row_values = xp.moveaxis(values, 0, -1).reshape(*value_shape, *level.shape, 1)
        return xp.where(is_in_level, row_values, 0).sum(-2).swapaxes(-1, -2)
    indices = _index_cells(level).reshape(-1, 1)
    if is_numpy():
        cell_count = n_levels * batch_size
        value_count = math.prod(value_shape)
        indices = indices + cell_count * xp.arange(value_count)
        sums = xp.bincount(indices.ravel(), values.ravel(), minlength=value_count * cell_count)
        return sums.reshape(*value_shape, n_levels, batch_size)
    # XLA converts every scatter to this form, at the cost of a copy.
    dimension_numbers = lax.ScatterDimensionNumbers(
        update_window_dims=tuple(range(1, 2 + len(value_shape))),
        inserted_window_dims=(),
        scatter_dims_to_operand_dims=(0,),
    )
    zeros = xp.zeros((n_levels * batch_size, *value_shape), values.dtype)
    sums = lax.scatter_add(zeros, indices, values[:, None], dimension_numbers, mode="promise_in_bounds")
    return xp.moveaxis(sums, 0, -1).reshape(*value_shape, n_levels, batch_size)


def sum_by_level(values: RowArray, level: RowArray, n_levels: int) -> LevelArray:
    """Return the (K, batch) sums within levels of (batch, n) `values`."""
    if n_levels > _MAX_MASKED_LEVELS or not fused.should_fuse(n_levels):
        return scatter_by_level(values.ravel(), level, n_levels)
    (sums,) = fused.compute_row_sums(lambda: [[xp.where(level == index, values, 0) for index in range(n_levels)]])
    return sums


def add_intercept(columns: ColumnArray) -> ColumnArray:
    """Return `columns` with a column of ones before them."""
    return xp.concatenate([xp.ones((1, *columns.shape[1:]), columns.dtype), columns])
