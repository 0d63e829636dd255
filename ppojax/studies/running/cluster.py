"""Running chunks on a Dask cluster. Its scheduler runs again the chunks of a worker that is lost."""

from __future__ import annotations  # Dask is optional, so its types must never be evaluated.

import collections
import contextlib
import functools
import itertools
import pickle
import uuid
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from ppojax.extras import import_optional_dependency
from ppojax.runtime.memory_cache import LruCache
from ppojax.runtime.progress import allow_notices
from ppojax.studies.running.chunk_results import ChunkResult
from ppojax.studies.running.chunks import ChunkJob, Task, get_batch_size, get_traced_batch_size, run_chunk
from ppojax.studies.running.fingerprint import get_environment
from ppojax.studies.running.numpy_replicate import NumPy, NumPyReplicate
from ppojax.studies.running.tracing import ReplicateFunction, TracedReplicate

if TYPE_CHECKING:
    from distributed import Client, Future

_PENDING_CHUNKS_PER_THREAD = 4
_MIN_THREAD_COUNT = 2  # A cluster that has no worker yet is sent work for this many threads.
_POLL_INTERVAL_SECONDS = 0.5  # between counts of the cluster's threads

_deserialized_replicates = LruCache()  # on a worker, by their bytes


class _TraceDescription(NamedTuple):
    """What a worker needs in order to trace a function as the client did, and to verify its trace."""

    function: ReplicateFunction
    scenario: Any
    use_fallback: bool
    trace_digest: str
    environment: dict[str, str]


class _NumPyDescription(NamedTuple):
    function: NumPy
    scenario: Any


def _serialize_replicate(replicate: TracedReplicate | NumPyReplicate) -> bytes:
    """Return `replicate` as bytes. Dask itself would unpickle its arrays before float64 is enabled, and round them."""
    cloudpickle = import_optional_dependency("cloudpickle", "cluster")
    if isinstance(replicate, NumPyReplicate):
        return cloudpickle.dumps(_NumPyDescription(function=replicate.function, scenario=replicate.scenario))
    description = _TraceDescription(
        function=replicate.function,
        scenario=replicate.scenario,
        use_fallback=replicate.computation.use_fallback,
        trace_digest=replicate.compute_trace_digest(),
        environment=get_environment(),
    )
    return cloudpickle.dumps(description)


def _deserialize_replicate(serialized: bytes) -> TracedReplicate | NumPyReplicate:
    """Rebuild a replicate on a worker, and raise `ValueError` if it traces differently there than on the client."""
    description: _TraceDescription | _NumPyDescription = pickle.loads(serialized)
    if isinstance(description, _NumPyDescription):
        return NumPyReplicate(description.function, description.scenario, get_source_digest=lambda: None)
    replicate = TracedReplicate(description.function, description.scenario, {}, description.use_fallback)
    is_comparable = description.environment == get_environment()
    if is_comparable and replicate.compute_trace_digest() != description.trace_digest:
        raise ValueError(
            "the replicate function computes something else on a worker than in the calling process; "
            "restart the workers, so that they import the same code"
        )
    return replicate


def _run_on_worker(
    start: int, stop: int, job_index: int, *, serialized: bytes, seed_array: np.ndarray, keep: bool, max_chunk_size: int
) -> ChunkResult:
    """Run replicates `start` to `stop` - 1. Jobs are assigned to the worker's devices in round-robin order."""
    device = jax.local_devices()[job_index % jax.local_device_count()]
    with jax.enable_x64(), jax.default_device(device), allow_notices(False):
        replicate = _deserialized_replicates.get_or_build(serialized, lambda: _deserialize_replicate(serialized))
        task = Task(replicate=replicate, seed_array=seed_array, keep=keep, max_chunk_size=max_chunk_size)
        return run_chunk(ChunkJob(task, start, stop))


def get_worker_batch_size(client: Client, task: Task) -> int:
    """Return the batch size of `task` on the cluster, whose workers may have GPUs where this process has none."""
    if isinstance(task.replicate, NumPyReplicate) or not client.nthreads():
        return get_batch_size(task)
    summary = task.replicate.computation.properties.summary
    return client.submit(get_traced_batch_size, summary.largest_array_size, task.max_chunk_size).result()


def run_on_cluster(client: Client, jobs: Iterable[ChunkJob]) -> Iterator[ChunkResult]:
    """Yield the results of `jobs` in order. A few are pending for each thread that the cluster currently has."""
    pending_futures: collections.deque[Future] = collections.deque()
    unsubmitted_jobs = enumerate(jobs)
    serialize_replicate = functools.lru_cache(1)(_serialize_replicate)  # A scenario's jobs are consecutive.

    def submit_job(job_index: int, job: ChunkJob) -> Future:
        # Inside a partial, the task is opaque to Dask, which would otherwise search it for keys and futures.
        run_task = functools.partial(
            _run_on_worker,
            serialized=serialize_replicate(job.task.replicate),
            seed_array=job.task.seed_array,
            keep=job.task.keep,
            max_chunk_size=job.task.max_chunk_size,
        )
        return client.submit(run_task, job.start, job.stop, job_index, key=f"ppojax-chunk-{uuid.uuid4().hex}")

    try:
        while True:
            thread_count = max(_MIN_THREAD_COUNT, sum(client.nthreads().values()))
            free_slot_count = max(0, _PENDING_CHUNKS_PER_THREAD * thread_count - len(pending_futures))
            for job_index, job in itertools.islice(unsubmitted_jobs, free_slot_count):
                pending_futures.append(submit_job(job_index, job))
            if not pending_futures:
                return
            with contextlib.suppress(TimeoutError):
                pending_futures[0].exception(_POLL_INTERVAL_SECONDS)  # This waits, without fetching the result.
            while pending_futures and pending_futures[0].done():
                yield pending_futures.popleft().result()
    finally:
        client.cancel(list(pending_futures))
