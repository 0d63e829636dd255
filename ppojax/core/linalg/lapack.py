"""Cholesky factorisations by LAPACK, for the core on NumPy, where a Python loop over rows would be slow.

LAPACK cannot drop a dependent row. So each function returns None unless every pivot is safely positive, and the
caller then uses its general algorithm.
"""

import functools

import numpy as np
lazy from scipy.linalg import lapack


def factorize_dense(matrix: np.ndarray, min_pivots: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the inverse factor and the pivots of (size, size, ...) matrices, if the pivots exceed `min_pivots`."""
    try:
        upper_factor = np.linalg.cholesky(matrix.T, upper=True)
    except np.linalg.LinAlgError:
        return None
    pivots = upper_factor.diagonal(axis1=-2, axis2=-1).T ** 2
    if not ((pivots > min_pivots) & (min_pivots > 0)).all():
        return None
    return np.linalg.inv(upper_factor).T, pivots


@functools.cache
def _index_band(block_size: int) -> tuple[tuple[np.ndarray, ...], tuple[np.ndarray, ...]]:
    """Return the rows and columns of a diagonal block's lower triangle, and those of a whole block."""
    return np.tril_indices(block_size), tuple(np.indices((block_size, block_size)).reshape(2, -1))


def solve_banded(
    diagonal: np.ndarray, previous: np.ndarray, columns: np.ndarray, min_pivots: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """Solve a batch of block tridiagonal systems as one banded system. Return the solutions and the pivots.

    The arguments have the shapes that `tridiagonal.solve_tridiagonal` takes.
    """
    block_size, column_count, cutpoint_count, batch_size = columns.shape
    if not np.isfinite(columns).all():  # a NaN would spread from one data set to the next
        return None
    (lower_rows, lower_columns), (block_rows, block_columns) = _index_band(block_size)
    # The last axis is the distance below the main diagonal. The others index the banded matrix's columns.
    band = np.zeros((batch_size, cutpoint_count, block_size, 2 * block_size))
    band[:, :, lower_columns, lower_rows - lower_columns] = diagonal[lower_rows, lower_columns].T
    band[:, :-1, block_columns, block_size + block_rows - block_columns] = previous[block_rows, block_columns, 1:].T
    factor, error_code = lapack.dpbtrf(band.reshape(-1, 2 * block_size).T, lower=True)
    pivots = factor[0].reshape(batch_size, cutpoint_count, block_size).T ** 2
    if error_code or not (pivots > min_pivots).all():
        return None
    right_sides = columns.transpose(1, 3, 2, 0).reshape(column_count, -1).T
    solution, _ = lapack.dpbtrs(factor, right_sides, lower=True)
    return solution.T.reshape(column_count, batch_size, cutpoint_count, block_size).transpose(3, 0, 2, 1), pivots
