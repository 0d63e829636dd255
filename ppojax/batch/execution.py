"""The execution of a batch on worker threads, in up to three rounds for each data set.

1. The fast solver fits every data set, as a contingency table where the predictors are discrete.
2. The fallback solver refits those that did not converge, such as separated ones.
3. A data set that has a row outside the contingency table goes through both steps again, without aggregation.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from ppojax.batch.chunks import PaddedChunk, fit_chunk_on_numpy, run_chunk
from ppojax.batch.inputs import Batch, ChunkLayout, DatasetIndex, HostOrDeviceArray
from ppojax.batch.partitions import Partition
from ppojax.batch.results import BatchFit, store_fits
from ppojax.core import Fit, ModelOptions, RowData, needs_fallback, retry_unconverged
from ppojax.runtime.chunking import ChunkShape
from ppojax.runtime.padding import pad_scores, round_up_to_multiple
from ppojax.runtime.workers import map_in_threads

_AGGREGATION_FAILED = -1  # This replaces the status of a data set until it is refitted without aggregation.


class _ChunkJob(NamedTuple):
    partition: Partition
    indices: DatasetIndex
    shape: ChunkShape

    @property
    def dataset_count(self) -> int:
        return self.indices.stop - self.indices.start if isinstance(self.indices, slice) else len(self.indices)


def _select_datasets(partitions: list[Partition], is_selected: np.ndarray) -> list[Partition]:
    """Restrict the `partitions` to the data sets of the (B,) mask `is_selected`, and drop those that become empty."""
    restricted = [partition.select_datasets(is_selected) for partition in partitions]
    return [partition for partition in restricted if len(partition.dataset_indices)]


def _mark_unmatched(fits: Fit, is_unmatched: np.ndarray) -> Fit:
    """Discard the fits of wrong contingency tables. `active` is cleared, since a refit may leave it as it is."""
    if not is_unmatched.any():
        return fits
    status = np.where(is_unmatched, _AGGREGATION_FAILED, fits.status)
    active = fits.active & ~is_unmatched[:, None]
    return fits._replace(status=status, active=active)  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True, kw_only=True)
class BatchRunner:
    """Fits the data sets of `batch`, and writes each fit into `results`.

    Attributes:
        batch: The data sets.
        options: The validated model options.
        dtype: The precision of the fast solver. The fallback solver always uses float64.
        results: Preallocated arrays. Worker threads write to disjoint entries.
        report_progress: Called after each chunk with the number of data sets whose result became final.
    """

    batch: Batch
    options: ModelOptions
    dtype: str
    results: BatchFit
    report_progress: Callable[[int], object]

    def fit_partitions(self, partitions: list[Partition]) -> None:
        """Give every data set of the `partitions` its final result."""
        self._fit_with_fallback(partitions)
        unmatched = _select_datasets(partitions, self.results.status == _AGGREGATION_FAILED)
        self._fit_with_fallback([dataclasses.replace(partition, table=None) for partition in unmatched])

    def _fit_with_fallback(self, partitions: list[Partition]) -> None:
        def run_fallback(_: BatchFit, is_unconverged: np.ndarray) -> BatchFit:
            unconverged = _select_datasets(partitions, is_unconverged)
            return self._run_jobs([dataclasses.replace(partition, use_fallback=True) for partition in unconverged])

        retry_unconverged(self._run_jobs(partitions), run_fallback)

    def _run_jobs(self, partitions: list[Partition]) -> BatchFit:
        """Fit every chunk of the `partitions` once, and return the updated results."""
        # The partitions are interleaved, so that their executables compile in parallel.
        rounds = itertools.zip_longest(*(self._make_jobs(partition) for partition in partitions))
        jobs = (job for job in itertools.chain.from_iterable(rounds) if job is not None)
        for finished_count in map_in_threads(self._run_job, jobs):
            self.report_progress(finished_count)
        return self.results

    def _make_jobs(self, partition: Partition) -> Iterator[_ChunkJob]:
        if not self.batch.is_on_accelerator and (self.dtype == "float64" or partition.use_fallback):
            partition = partition.choose_backend(self.batch.x_count, self.batch.z_count)
        shape = partition.choose_chunk_shape(self.batch.x_count, self.batch.z_count)
        for index in partition.split_into_chunks(shape):
            yield _ChunkJob(partition=partition, indices=index, shape=shape)

    def _run_job(self, job: _ChunkJob, device: jax.Device) -> int:
        """Fit one chunk and store its fits. Return the number of data sets that need no further round."""
        partition = job.partition
        dataset_count = job.dataset_count
        dtype = "float64" if partition.use_fallback else self.dtype
        rows, is_unmatched = self._read_rows(job, dtype)
        chunk = PaddedChunk(
            rows=rows,
            dataset_count=np.int32(dataset_count),
            n_levels=np.int32(partition.n_levels),
            scores=pad_scores(self.options.scores, partition.spec.n_levels).astype(dtype),
            domain=self.options.domain.astype(dtype),
            prior=None if self.options.prior is None else self.options.prior.astype(dtype),
        )
        if partition.use_numpy:
            padded_fits = fit_chunk_on_numpy(chunk, partition.spec, partition.use_fallback)
        else:
            padded_fits = run_chunk(chunk, device, partition.spec, partition.use_fallback, job.shape)
        fits = jax.tree.map(lambda values: np.asarray(values)[:dataset_count], padded_fits)
        if is_unmatched is not None:
            fits = _mark_unmatched(fits, is_unmatched[:dataset_count])
        store_fits(self.results, job.indices, fits, is_fallback=partition.use_fallback)
        if partition.use_fallback:
            return dataset_count
        needs_refit = needs_fallback(fits) | (fits.status == _AGGREGATION_FAILED)
        return dataset_count - int(np.count_nonzero(needs_refit))

    def _read_rows(self, job: _ChunkJob, dtype: str) -> tuple[RowData[HostOrDeviceArray], np.ndarray | None]:
        """Return the padded rows of a chunk and, if they are aggregated, `AggregatedChunk.is_unmatched`."""
        chunk_size = job.dataset_count if job.partition.use_numpy else job.shape.chunk_size
        fitted_count = round_up_to_multiple(job.dataset_count, job.shape.block_size)
        layout = ChunkLayout(dataset_count=fitted_count, row_count=job.partition.row_count, dtype=dtype)
        table = job.partition.table
        if table is None:
            layout = layout._replace(uninitialised_count=chunk_size - fitted_count)
            return self.batch.read_chunk(job.indices, layout), None
        rows = self.batch.read_chunk(job.indices, layout).map_fields(np.asarray)
        aggregated = table.aggregate_rows(rows, fitted_count, chunk_size)
        return aggregated.rows, aggregated.is_unmatched  # type: ignore[return-value]
