"""Dense positive definite systems, solved through the inverse of the Cholesky factor.

For ``matrix = L L'``, row operations reduce ``[matrix, I]`` to ``[L', inverse(L)]``. The *inverse factor* is
``F = inverse(L)``, so that ``inverse(matrix) = F' F``. Matrices are (size, size, ..., batch) arrays.

Compiled code does not use LAPACK: its factorisation cannot drop a dependent column, and its threads compete with those
that fit other data sets.
"""

from typing import Any

from jax import Array

from ppojax.core.kernels import batched_ops, xla_hints
from ppojax.core.kernels.backend import is_numpy, lax, xp
from ppojax.core.linalg import lapack

_BLOCK_SIZE = 32  # the rows that are eliminated at a time in a matrix of more than two such blocks
_MAX_LAPACK_MATRICES_PER_ROW = 16  # with more, NumPy is faster on one row of all the matrices at a time
_PIVOT_ERROR_ULPS = 50  # the rounding error of a pivot, in ulps of its reference value


def compute_inverse_cholesky(matrix: Array, reference: Array, drop_below: float = 0.0) -> tuple[Array, Array]:
    """Return the inverse factor of `matrix`, and the pivots as fractions of `reference`.

    A pivot that is smaller than its rounding error is raised to that error in the factor.

    Args:
        matrix: (size, size, ..., batch) symmetric matrices.
        reference: (size, ..., batch) the diagonal before any elimination. A row where it is not positive is dropped.
        drop_below: if positive, a row whose relative pivot is at most this is dropped too. The inverse is 0 in a
            dropped row and column.
    """
    factorize = _factorize_by_blocks if len(matrix) > 2 * _BLOCK_SIZE else _factorize_by_rows
    if is_numpy():
        factorize = _factorize_on_numpy
    inverse_factor, pivots = factorize(matrix, reference, drop_below)
    return inverse_factor, xp.where(reference > 0, pivots / reference, 0)


def apply_inverse(inverse_factor: Array, vector: Array) -> Array:
    """Return ``inverse(matrix) @ vector``, given the matrix's inverse factor."""
    intermediate = batched_ops.multiply_matrices(inverse_factor, vector[:, None])
    return batched_ops.multiply_transposed(inverse_factor, intermediate)[:, 0]


def compute_min_pivots(reference: Array, drop_below: float) -> Array:
    """Return the values above which a pivot is neither dropped nor raised."""
    return max(drop_below, _PIVOT_ERROR_ULPS * float(xp.finfo(reference.dtype).eps)) * reference


def _factorize_on_numpy(matrix: Array, reference: Array, drop_below: float) -> tuple[Array, Array]:
    """Return the inverse factor and the pivots by LAPACK, unless a row must be dropped or the matrices are many."""
    size = len(matrix)
    result: Any = None
    if size > 1 and reference[0].size <= _MAX_LAPACK_MATRICES_PER_ROW * size:
        result = lapack.factorize_dense(matrix, compute_min_pivots(reference, drop_below))  # type: ignore[arg-type]
    return result or _factorize_by_rows(matrix, reference, drop_below)


def _append_identity(matrix: Array) -> Array:
    """Return the augmented matrix ``[matrix, I]``."""
    identity = xp.broadcast_to(batched_ops.make_identity(len(matrix), matrix), matrix.shape)
    return xp.concatenate([matrix, identity], axis=1)


def _compute_row_scale(pivot: Array, reference: Array, drop_below: float) -> Array:
    """Return ``1 / sqrt(pivot)``, or 0 for a row that is dropped."""
    is_dropped = reference <= 0
    if drop_below:
        is_dropped = is_dropped | (pivot <= drop_below * reference)
    relative_error = _PIVOT_ERROR_ULPS * xp.finfo(pivot.dtype).eps
    safe_pivot = xp.where(is_dropped, 1, xp.maximum(pivot, relative_error * reference))
    return xp.where(is_dropped, 0, 1 / xp.sqrt(safe_pivot))


def _factorize_by_rows(matrix: Array, reference: Array, drop_below: float) -> tuple[Array, Array]:
    """Return the inverse factor and the pivots, eliminating one row at a time."""
    size = len(matrix)
    if size <= 1:
        return _compute_row_scale(matrix, reference[None], drop_below), matrix.reshape(reference.shape)
    is_unrolled = (size == 2 and not is_numpy()) or batched_ops.should_unroll(2 * size, matrix.shape[-1])
    eliminate_rows = _eliminate_rows_unrolled if is_unrolled else _eliminate_rows_in_loop
    reduced, pivots = eliminate_rows(_append_identity(matrix), reference, drop_below)
    return reduced[:, size:], pivots


def _eliminate_rows_unrolled(augmented: Array, reference: Array, drop_below: float) -> tuple[Array, Array]:
    """Return ``[L', inverse(L)]`` and the pivots, with separate traced operations for each row."""
    rows = batched_ops.unstack_array(augmented)
    row_references = batched_ops.unstack_array(reference)
    reduced_rows: list[Array] = []
    pivots: list[Array] = []
    for index, (row, row_reference) in enumerate(zip(rows, row_references)):
        for reduced_row in reduced_rows:
            row = row - reduced_row[index] * reduced_row
        pivot = xla_hints.materialize_small(row[index])
        pivots.append(pivot)
        reduced_rows.append(xla_hints.materialize_small(row * _compute_row_scale(pivot, row_reference, drop_below)))
    return batched_ops.stack_arrays(reduced_rows), batched_ops.stack_arrays(pivots)


def _eliminate_rows_in_loop(augmented: Array, reference: Array, drop_below: float) -> tuple[Array, Array]:
    """Return ``[L', inverse(L)]`` and the pivots, by a traced loop over the rows."""

    def eliminate_row(reduced: Array, inputs: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        """The rows of `reduced` from `index` on are still 0, so the sum may run over all of them."""
        index, row, row_reference = inputs
        row = row - batched_ops.contract_first_axis(lax.dynamic_index_in_dim(reduced, index, axis=1), reduced)
        pivot = lax.dynamic_index_in_dim(row, index, keepdims=False)
        reduced_row = row * _compute_row_scale(pivot, row_reference, drop_below)
        return lax.dynamic_update_index_in_dim(reduced, reduced_row, index, axis=0), pivot

    indices = xp.arange(len(augmented), dtype="int32")
    return lax.scan(eliminate_row, xp.zeros_like(augmented), (indices, augmented, reference))


def _factorize_by_blocks(matrix: Array, reference: Array, drop_below: float) -> tuple[Array, Array]:
    """Return the inverse factor and the pivots by blocked elimination, in which most of the work is matrix products."""
    size = len(matrix)

    def split_into_blocks(values: Array) -> Array:
        """The rows that pad the last block have a reference of 0, and so are dropped."""
        pad_widths = [(0, -size % _BLOCK_SIZE)] + [(0, 0)] * (values.ndim - 1)
        return xp.pad(values, pad_widths).reshape(-1, _BLOCK_SIZE, *values.shape[1:])

    def eliminate_block(reduced: Array, inputs: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        start, rows, block_reference = inputs
        multipliers = lax.dynamic_slice_in_dim(reduced, start, _BLOCK_SIZE, axis=1)
        rows = rows - batched_ops.multiply_transposed(multipliers, reduced)
        diagonal_block = lax.dynamic_slice_in_dim(rows, start, _BLOCK_SIZE, axis=1)
        inverse_factor, pivots = _factorize_by_rows(diagonal_block, block_reference, drop_below)
        reduced_rows = batched_ops.multiply_matrices(inverse_factor, rows)
        return lax.dynamic_update_slice_in_dim(reduced, reduced_rows, start, axis=0), pivots

    blocks = split_into_blocks(_append_identity(matrix))
    starts = xp.arange(0, size, _BLOCK_SIZE, dtype="int32")
    zeros = xp.zeros_like(lax.collapse(blocks, 0, 2))
    reduced, pivots = lax.scan(eliminate_block, zeros, (starts, blocks, split_into_blocks(reference)))
    return reduced[:size, size:], lax.collapse(pivots, 0, 2)[:size]
