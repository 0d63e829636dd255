"""The sizes that arrays are padded to, so that similar shapes share one executable.

XLA compiles for exact shapes, and a compilation takes seconds. A batch is padded finely (`get_padded_size`), because
its run time grows with the padding. One small data set is padded coarsely (`get_bucket_size`), because its run time is
negligible beside a compilation.
"""

import math

import numpy as np

MAX_UNPADDED_LEVELS = 16  # A batch with up to this many levels is compiled for its exact level count.

# The coarse sizes. They lie away from the round numbers that users choose, so that nearby sizes share a bucket.
_BUCKET_SIZES = (92, 370, 1480, 5920)
_MIN_ROW_COUNT = _BUCKET_SIZES[1]
_MAX_SMALL_ROW_COUNT = _BUCKET_SIZES[2]  # Up to this row count, a fit costs far less than a compilation.

_SIZES_PER_DOUBLING = 4
_COLUMN_MULTIPLE = 4
_MIN_LEVEL_COUNT = 8
_VALUES_PER_BLOCK = 50_000  # This many float64 values fit in the processor's cache.
_MIN_POINTS_PER_BLOCK = 8  # This many float64 values fill a SIMD register.


def round_up_to_multiple(size: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `size`."""
    return math.ceil(size / multiple) * multiple


def round_up_to_power_of_two(size: int) -> int:
    """Return the smallest power of two that is at least the positive `size`."""
    return 1 << (size - 1).bit_length()


def round_down_to_power_of_two(size: int) -> int:
    """Return the largest power of two that is at most `size`, or 1 if there is none."""
    return 1 << (max(1, size).bit_length() - 1)


def get_padded_size(size: int) -> int:
    """Round `size` up to one of four evenly spaced sizes per doubling: ..., 16, 20, 24, 28, 32, 40, ..."""
    lower_power_of_two = round_up_to_power_of_two(size) // 2
    spacing = max(1, lower_power_of_two // _SIZES_PER_DOUBLING)
    return max(1, round_up_to_multiple(size, spacing))


def get_bucket_size(size: int) -> int:
    """Round a small `size` up to the next of `_BUCKET_SIZES`, and a larger one as `get_padded_size` does."""
    for bucket_size in _BUCKET_SIZES:
        if size <= bucket_size:
            return bucket_size
    return get_padded_size(size)


def get_padded_row_count(row_count: int) -> int:
    """Return the padded row count of a single data set."""
    return max(get_bucket_size(row_count), _MIN_ROW_COUNT)


def get_padded_column_count(column_count: int, row_count: int) -> int:
    """Return the padded column count of a single data set. With few rows, similar formulas share an executable."""
    if column_count > 1 and row_count <= _MAX_SMALL_ROW_COUNT:
        return round_up_to_multiple(column_count, _COLUMN_MULTIPLE)
    return column_count


def get_padded_level_count(n_levels: int) -> int:
    """Return `n_levels` if it is at most `MAX_UNPADDED_LEVELS`, and otherwise its padded size."""
    return n_levels if n_levels <= MAX_UNPADDED_LEVELS else get_padded_size(n_levels)


def get_bucket_level_count(n_levels: int, row_count: int) -> int:
    """Return the padded level count of a single data set.

    With few rows, all responses with few levels share an executable, as do the binary fits at their cutpoints.
    """
    return max(n_levels, _MIN_LEVEL_COUNT) if row_count <= _MAX_SMALL_ROW_COUNT else n_levels


def pad_scores(scores: np.ndarray, n_levels: int) -> np.ndarray:
    """Extend (scored columns, cutpoints) `scores` to `n_levels` - 1 cutpoints, by repeating each last score."""
    cutpoint_count = n_levels - 1
    if len(scores) == 0:
        return np.zeros((0, cutpoint_count), scores.dtype)
    return np.pad(scores, ((0, 0), (0, cutpoint_count - scores.shape[1])), mode="edge")


def get_points_per_block(values_per_point: int) -> int:
    """Return how many points to evaluate together, for a function that computes `values_per_point` values at each."""
    return max(_MIN_POINTS_PER_BLOCK, round_down_to_power_of_two(_VALUES_PER_BLOCK // values_per_point))
