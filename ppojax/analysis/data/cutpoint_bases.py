"""Linear algebra on matrices with a row for each cutpoint: scores, and bases of the thresholds.

The model always has a term that is constant over the cutpoints, so independence here is independence of a constant too.
"""

import numpy as np

_RANK_TOLERANCE = 1e-7  # the norm of a residual, for columns with a range of 1


def _scale_to_unit_range(matrix: np.ndarray) -> np.ndarray:
    ranges = np.ptp(matrix, axis=0)
    magnitudes = np.abs(matrix).max(0)
    is_constant = ranges <= 100 * np.finfo(float).eps * magnitudes
    return (matrix - matrix[0]) / np.where(is_constant, np.inf, ranges)


def _remove_component(vectors: np.ndarray, direction: np.ndarray) -> np.ndarray:
    """Return the rows of `vectors` minus their projections on `direction`."""
    return vectors - np.outer(vectors @ direction, direction / (direction @ direction))


def find_independent_columns(matrix: np.ndarray) -> list[int]:
    """Return the indices of the columns that are not combinations of a constant and of earlier columns."""
    residuals = _scale_to_unit_range(matrix).T
    indices = []
    for index in range(len(residuals)):
        if np.linalg.norm(residuals[index]) > _RANK_TOLERANCE:
            indices.append(index)
            residuals = _remove_component(residuals, residuals[index])
    return indices


def find_independent_rows(matrix: np.ndarray, first_index: int = 0) -> list[int]:
    """Return the indices of the fewest rows whose values determine a combination of a constant and the columns.

    They start with `first_index`. Each later row is the farthest from the affine span of those before it.
    """
    scaled_matrix = _scale_to_unit_range(matrix)
    residuals = scaled_matrix - scaled_matrix[first_index]
    indices = [first_index]
    for _ in find_independent_columns(matrix):
        indices.append(int(np.linalg.norm(residuals, axis=1).argmax()))
        residuals = _remove_component(residuals, residuals[indices[-1]])
    return indices


def reshape_to_matrix(scores: np.ndarray) -> np.ndarray:
    """Return a term's scores, which are a vector or a matrix, with the shape (cutpoints, sets of scores)."""
    return scores.reshape(len(scores), -1)
