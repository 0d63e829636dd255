"""How much work goes into one call of an executable, and which sizes share an executable.

In a batch, a chunk is the data sets of one call, and a block is the data sets that the solver iterates on together.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from ppojax.runtime.padding import get_padded_size, round_down_to_power_of_two, round_up_to_power_of_two

CALLS_PER_CHUNK = 16  # A study saves its results once per chunk, which costs little beside this many calls.
NUMPY_REPLICATES_PER_CHUNK = 256  # This is enough to fit the replicates efficiently as one batch.
PROBABILITIES_PER_BLOCK = 200_000  # The derivative of an average over rows keeps one block in memory at a time.
RANKED_ROWS_PER_CALL = 250_000  # NumPy sorts this many rows within the processor's cache.

_CPU_VALUES_PER_CHUNK = 4_000_000  # This is about 20 ms of work, beside which the overhead of a call is small.
_NUMPY_VALUES_PER_CHUNK = 1_000_000  # Each array then stays in the cache, and still outweighs the cost of a call.
_CPU_STUDY_ARRAY_SIZE = 400_000  # The largest array of a study's call then stays in the processor's cache.

# More replicates per call than these are no faster.
_MAX_CPU_REPLICATES = 4096
_MAX_ACCELERATOR_REPLICATES = 2**18

_FLOAT64_BYTES = 8
_DEFAULT_ACCELERATOR_BYTES = 2**32  # This is assumed for an accelerator that does not report its memory.

# The accelerator memory reserved for one data set or replicate, as a multiple of the estimated size.
_BATCH_MEMORY_FACTOR = 16
_STUDY_MEMORY_FACTOR = 128

# Data sets get their own padded shape if they are shorter than the longest by this factor, and if that avoids
# padding rows that number at least this fraction of all rows, and at least this many.
_MIN_LENGTH_RATIO = 3
_MIN_SAVED_ROW_FRACTION = 0.5
_MIN_SAVED_ROW_COUNT = 30_000

_STUDY_ROWS_PER_COMPILATION = 20_000_000  # Simulating and fitting this many rows takes as long as one compilation.


class ChunkShape(NamedTuple):
    """The number of data sets in a chunk, and in each of its blocks. The first is a multiple of the second."""

    chunk_size: int
    block_size: int


def _count_arrays_in_memory(device: jax.Device, array_size: int) -> int:
    """Return how many float64 arrays of `array_size` values fit in the memory of an accelerator."""
    memory_stats = device.memory_stats() or {}
    byte_count = memory_stats.get("bytes_limit") or _DEFAULT_ACCELERATOR_BYTES
    return byte_count // (_FLOAT64_BYTES * array_size)


def get_chunk_shape(values_per_dataset: int, block_size: int, dataset_count: int, device: jax.Device) -> ChunkShape:
    """Return the chunk shape for `dataset_count` data sets that each keep `values_per_dataset` values in memory.

    On a CPU it does not depend on `dataset_count`, so a new batch size causes no compilation. On an accelerator a chunk
    is one block, of at most `block_size` data sets.
    """
    if device.platform == "cpu":
        block_count = max(1, _CPU_VALUES_PER_CHUNK // (values_per_dataset * block_size))
        return ChunkShape(chunk_size=block_count * block_size, block_size=block_size)
    capacity = _count_arrays_in_memory(device, _BATCH_MEMORY_FACTOR * values_per_dataset)
    chunk_size = min(round_down_to_power_of_two(capacity), round_up_to_power_of_two(dataset_count), block_size)
    return ChunkShape(chunk_size=chunk_size, block_size=chunk_size)


def get_numpy_chunk_shape(values_per_dataset: int, dataset_count: int) -> ChunkShape:
    """Return the chunk shape for NumPy, which fits any number of data sets together and so needs no padding."""
    return ChunkShape(
        chunk_size=min(dataset_count, max(1, _NUMPY_VALUES_PER_CHUNK // values_per_dataset)), block_size=1
    )


def get_replicates_per_call(largest_array_size: int, max_replicates: int, device: jax.Device) -> int:
    """Return how many replicates of a study to vectorise, given the size of the largest array in one replicate."""
    if device.platform == "cpu":
        capacity = min(_MAX_CPU_REPLICATES, _CPU_STUDY_ARRAY_SIZE // largest_array_size)
    else:
        memory_capacity = _count_arrays_in_memory(device, _STUDY_MEMORY_FACTOR * largest_array_size)
        capacity = min(_MAX_ACCELERATOR_REPLICATES, memory_capacity)
    return min(round_down_to_power_of_two(capacity), get_padded_size(max_replicates))


def partition_by_length(row_counts: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the indices of data sets that are to be padded to one length, from the longest to the shortest.

    Shorter data sets start a new partition only if the padding that this avoids is worth another compilation.
    """
    indices = np.argsort(-row_counts, kind="stable")
    lengths = row_counts[indices].astype(float)
    min_saved_rows = max(_MIN_SAVED_ROW_FRACTION * lengths.sum(), _MIN_SAVED_ROW_COUNT)
    while len(indices):
        split_index = int(np.searchsorted(-lengths, -lengths[0] / _MIN_LENGTH_RATIO))
        short_lengths = lengths[split_index:]
        saved_rows = (lengths[0] - short_lengths[0]) * len(short_lengths) if len(short_lengths) else 0
        if saved_rows < min_saved_rows:
            split_index = len(indices)
        yield indices[:split_index]
        indices = indices[split_index:]
        lengths = lengths[split_index:]


def assign_padded_row_counts(row_counts: Sequence[int], replicate_count: int) -> dict[int, int]:
    """Map each of a study's `row_counts` to the row count that it is padded to.

    A size is padded to a larger one of `row_counts`, until the total padding would cost more than a compilation.
    """
    padded_row_counts = {}
    padded_row_count = max(row_counts)
    total_padding = 0
    for row_count in sorted(row_counts, reverse=True):
        total_padding += (padded_row_count - row_count) * replicate_count
        if total_padding > _STUDY_ROWS_PER_COMPILATION:
            padded_row_count = row_count
            total_padding = 0
        padded_row_counts[row_count] = padded_row_count
    return padded_row_counts
