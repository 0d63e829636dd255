"""The division of a batch into partitions, whose data sets share an executable, and of each partition into chunks."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from ppojax.batch.aggregation import ContingencyTable, plan_contingency_table
from ppojax.batch.inputs import Batch, DatasetIndex
from ppojax.core import Spec, estimate_block_shape, get_fallback_batch_size
from ppojax.runtime.chunking import ChunkShape, get_chunk_shape, get_numpy_chunk_shape, partition_by_length
from ppojax.runtime.devices import get_default_device
from ppojax.runtime.padding import MAX_UNPADDED_LEVELS, get_padded_level_count, get_padded_size
from ppojax.runtime.tiering import Job, should_compile_batch
from ppojax.runtime.workers import get_worker_count

_HOST_COPIES = 4  # Reading and aggregating a chunk takes about this many times the memory of its input.
_FALLBACK_MEMORY_FACTOR = 8  # The fallback solver takes about this many times the memory of the fast solver.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Partition:
    """Data sets of a batch that are padded to one shape and fitted by one executable.

    Attributes:
        dataset_indices: Their indices in the batch; a range if they are the whole batch.
        row_count: The number of rows after padding.
        n_levels: The number of levels that these data sets can contain, before padding.
        spec: The model, with the number of levels after padding.
        table: The cells that the rows are aggregated into, or None to fit the rows themselves.
        use_fallback: Whether the fallback solver is used, and not the fast solver.
        use_numpy: Whether the solver runs on NumPy, and not as an executable.
    """

    dataset_indices: range | np.ndarray
    row_count: int
    n_levels: int
    spec: Spec
    table: ContingencyTable | None = None
    use_fallback: bool = False
    use_numpy: bool = False

    @property
    def fitted_row_count(self) -> int:
        """The number of rows that the solver sees."""
        return self.row_count if self.table is None else self.table.cell_count

    def choose_backend(self, x_count: int, z_count: int) -> Partition:
        """Return this partition with `use_numpy` set, unless an executable would repay its compilation."""
        job = Job(self.spec, self.fitted_row_count, x_count, z_count, len(self.dataset_indices), self.use_fallback)
        return dataclasses.replace(self, use_numpy=not should_compile_batch(job))

    def select_datasets(self, is_selected: np.ndarray) -> Partition:
        """Return this partition with only the data sets for which the (B,) mask `is_selected` is true."""
        if isinstance(self.dataset_indices, range):
            indices = np.flatnonzero(is_selected)
        else:
            indices = self.dataset_indices[is_selected[self.dataset_indices]]
        return dataclasses.replace(self, dataset_indices=indices)

    def choose_chunk_shape(self, x_count: int, z_count: int) -> ChunkShape:
        """Return the chunk size and block size for the default device."""
        solver_values, block_size = estimate_block_shape(
            self.spec, self.fitted_row_count, x_count, z_count, self.use_fallback
        )
        input_values = self.row_count * (2 + x_count + z_count)  # The 2 is for y and the weights.
        values_per_dataset = max(solver_values, _HOST_COPIES * input_values)
        if self.use_numpy:
            return get_numpy_chunk_shape(values_per_dataset, len(self.dataset_indices))
        if self.use_fallback:
            block_size = get_fallback_batch_size(block_size)
            values_per_dataset *= _FALLBACK_MEMORY_FACTOR
        return get_chunk_shape(values_per_dataset, block_size, len(self.dataset_indices), get_default_device())

    def split_into_chunks(self, shape: ChunkShape) -> Iterator[DatasetIndex]:
        """Yield the data sets of each chunk.

        The chunks have equal sizes, in whole blocks and at most `shape.chunk_size`. Their number is about a multiple of
        the number of workers, so that all workers finish together.
        """
        dataset_count = len(self.dataset_indices)
        worker_count = 1 if self.use_numpy else get_worker_count()  # NumPy's fixed costs do not run in parallel
        chunks_per_worker = math.ceil(dataset_count / (shape.chunk_size * worker_count))
        blocks_per_chunk = math.ceil(dataset_count / (chunks_per_worker * worker_count * shape.block_size))
        datasets_per_chunk = blocks_per_chunk * shape.block_size
        for start in range(0, dataset_count, datasets_per_chunk):
            indices = self.dataset_indices[start : start + datasets_per_chunk]
            yield slice(indices.start, indices.stop) if isinstance(indices, range) else indices


def partition_batch(batch: Batch, spec: Spec, highest_codes: np.ndarray | None) -> list[Partition]:
    """Divide `batch` by the lengths of its data sets.

    If `highest_codes` has an entry for each data set, a partition omits the levels above its own highest code. Short
    data sets with a continuous Y then do not pay for the levels of the long ones.
    """
    can_omit_levels = (
        spec.n_levels > MAX_UNPADDED_LEVELS and spec.allows_padding and not spec.scored and not spec.censoring
    )
    index_sets: list[range | np.ndarray] = [range(batch.dataset_count)]
    if batch.is_ragged:
        index_sets = list(partition_by_length(batch.row_counts))

    partitions = []
    for indices in index_sets:
        n_levels = spec.n_levels
        if can_omit_levels and highest_codes is not None and len(highest_codes) == batch.dataset_count:
            n_levels = int(np.clip(highest_codes[indices].max() + 1, MAX_UNPADDED_LEVELS, spec.n_levels))
        longest_index = indices[0]
        row_count = get_padded_size(int(batch.row_counts[longest_index]))
        partition = Partition(
            dataset_indices=indices,
            row_count=row_count,
            n_levels=n_levels,
            spec=dataclasses.replace(
                spec, n_levels=get_padded_level_count(n_levels) if spec.allows_padding else n_levels
            ),
            table=plan_contingency_table(batch, indices, row_count, n_levels),
        )
        partitions.append(partition)
    return partitions
