"""Running one chunk of a scenario's replicates.

A traced replicate is vectorised, and its executable is called on one *batch* of replicates at a time. Fits first run
with the fast solver only. The replicates in which one does not converge run again with the fallback solver, whose
executable is therefore compiled only if some replicate needs it.
"""

import contextlib
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppojax.core import Status
from ppojax.runtime import chunking
from ppojax.runtime.callback_precision import enable_x64_globally
from ppojax.runtime.compiler_options import OptimizationLevel
from ppojax.runtime.compiling import Executable, disable_jax_checks, get_executable
from ppojax.runtime.devices import get_default_device
from ppojax.studies.running.chunk_results import (
    ChunkResult,
    PackedSummary,
    build_chunk_result,
    merge_chunk_results,
    reorder_results,
    summarise_results,
)
from ppojax.studies.running.estimates import is_status
from ppojax.studies.running.numpy_replicate import NumPyReplicate, run_numpy_replicates
from ppojax.studies.running.scenarios import SEED_ARRAY_LENGTH
from ppojax.studies.running.tracing import Computation, TracedReplicate

# Few replicates need the fallback solver, so its batches are smaller by this factor.
_FALLBACK_BATCH_DIVISOR = 32


class Task(NamedTuple):
    """All that a worker needs in order to run replicates of one scenario."""

    replicate: TracedReplicate | NumPyReplicate
    seed_array: np.ndarray  # from `derive_seed_array`
    keep: bool
    max_chunk_size: int


class ChunkJob(NamedTuple):
    """The replicates `start` to `stop` - 1 of a task."""

    task: Task
    start: int
    stop: int


def get_traced_batch_size(largest_array_size: int, max_chunk_size: int) -> int:
    """Return the number of replicates in one call of an executable, on this process's default device."""
    return chunking.get_replicates_per_call(largest_array_size, max_chunk_size, get_default_device())


def get_batch_size(task: Task) -> int:
    """Return the number of replicates of `task` that are computed together in this process."""
    if isinstance(task.replicate, NumPyReplicate):
        return min(task.max_chunk_size, chunking.NUMPY_REPLICATES_PER_CHUNK)
    summary = task.replicate.computation.properties.summary
    return get_traced_batch_size(summary.largest_array_size, task.max_chunk_size)


def _run_batch(
    computation: Computation, seed_array: Array, indices: Array, used_count: Array, arguments: list[Array]
) -> tuple[PackedSummary, Array, dict[str, Array]]:
    """Run the replicates with these `indices`, of which those after the first `used_count` are padding.

    The summary is computed on the device, so that the results need not leave it.

    Returns:
        The summary of the replicates that are finished, a flag for each that needs the fallback solver instead, and
        the results of all.
    """
    run_replicates = jax.vmap(computation.run_replicate, in_axes=(None, 0, None))
    results, needs_fallback = run_replicates(seed_array, indices, arguments)
    if computation.has_careful_parameter:  # The function may have a solver of its own, which leaves no fit marker.
        for name in filter(is_status, results):
            codes = results[name].reshape(len(indices), -1).astype(int)
            needs_fallback |= (codes == int(Status.NOT_CONVERGED)).any(1)
    is_used = jnp.arange(len(indices), dtype=used_count.dtype) < used_count
    can_retry = not computation.use_fallback
    needs_fallback &= is_used & can_retry
    return summarise_results(results, is_used & ~needs_fallback, jnp), needs_fallback, results


def get_batch_executable(computation: Computation, batch_size: int) -> Executable:
    """Return the executable of `_run_batch` for `batch_size` replicates, on the default device."""
    seed_array = np.zeros(SEED_ARRAY_LENGTH, "uint32")
    indices = np.zeros(batch_size, "uint32")
    used_count = np.int32(0)
    is_single_core = batch_size > 1  # Chunks run in parallel. Only a batch of one large replicate needs every core.
    return get_executable(
        computation.identity,
        functools.partial(_run_batch, computation),
        (seed_array, indices, used_count, computation.argument_types),
        OptimizationLevel.select_for_batch(),
        is_single_core,
        computation.disk_key,
        description="the study's replicate function",
    )


def _run_in_batches(
    task: Task, replicate: TracedReplicate, indices: np.ndarray, batch_size: int
) -> tuple[ChunkResult, np.ndarray]:
    """Return the result of the finished replicates, and whether each of `indices` needs the fallback solver.

    Kept results have a row for each of `indices`, finished or not.
    """
    executable = get_batch_executable(replicate.computation, batch_size)
    arguments = jax.device_put(replicate.arguments, get_default_device())
    has_callbacks = replicate.computation.properties.summary.has_callbacks
    batch_results = []
    batch_flags = []
    for start in range(0, len(indices), batch_size):
        batch_indices = indices[start : start + batch_size]
        used_count = len(batch_indices)
        padded_indices = np.pad(batch_indices, (0, batch_size - used_count), "edge")
        with enable_x64_globally() if has_callbacks else contextlib.nullcontext():
            outputs = executable(task.seed_array, padded_indices, np.int32(used_count), *arguments)
            summary, padded_flags, results = jax.block_until_ready(outputs) if has_callbacks else outputs
        needs_fallback = np.asarray(padded_flags)[:used_count]
        batch_flags.append(needs_fallback)
        batch_results.append(
            build_chunk_result(jax.device_get(summary), results, batch_indices, ~needs_fallback, task.keep)
        )
    return merge_chunk_results(batch_results), np.concatenate(batch_flags)


def _merge_fallback_results(fast: ChunkResult, fallback: ChunkResult, needs_fallback: np.ndarray) -> ChunkResult:
    """Complete the `fast` result with the replicates that ran again. Its kept results are modified in place."""
    fast_results = fast.results or {}
    fallback_results = fallback.results or {}
    has_same_shapes = jax.tree.map(np.shape, fallback.tally) == jax.tree.map(np.shape, fast.tally)
    if not has_same_shapes or any(fallback_results[name].dtype != fast_results[name].dtype for name in fast_results):
        raise TypeError("the results must have the same names and types, whatever `careful` is")
    for name, values in fast_results.items():
        values[needs_fallback] = fallback_results[name]
    merged = merge_chunk_results([fast._replace(results=None), fallback._replace(results=None)])
    return merged._replace(results=fast.results)


def _run_traced_chunk(task: Task, replicate: TracedReplicate, indices: np.ndarray) -> ChunkResult:
    batch_size = get_batch_size(task)
    with disable_jax_checks():
        chunk, needs_fallback = _run_in_batches(task, replicate, indices, batch_size)
        if needs_fallback.any():
            fallback_batch_size = max(1, batch_size // _FALLBACK_BATCH_DIVISOR)
            fallback_chunk, _ = _run_in_batches(
                task, replicate.get_fallback_version(), indices[needs_fallback], fallback_batch_size
            )
            chunk = _merge_fallback_results(chunk, fallback_chunk, needs_fallback)
    # JAX sorts the keys of a dict that an executable returns.
    return reorder_results(chunk, replicate.computation.properties.result_names)


def _run_numpy_chunk(task: Task, replicate: NumPyReplicate, indices: np.ndarray) -> ChunkResult:
    results = run_numpy_replicates(replicate.function, replicate.scenario, task.seed_array, indices)
    is_used = np.ones(len(indices), bool)
    return build_chunk_result(summarise_results(results, is_used, np), results, indices, is_used, task.keep)


def run_chunk(job: ChunkJob) -> ChunkResult:
    """Run the replicates of `job`, on the default device."""
    indices = np.arange(job.start, job.stop, dtype="uint32")
    replicate = job.task.replicate
    if isinstance(replicate, NumPyReplicate):
        return _run_numpy_chunk(job.task, replicate, indices)
    return _run_traced_chunk(job.task, replicate, indices)
