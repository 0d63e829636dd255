"""The thread pool that keeps every core or accelerator busy."""

import collections
import contextvars
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import jax

from ppojax.runtime.devices import get_local_devices

_WORKERS_PER_ACCELERATOR = 2  # One prepares data while the other's job runs on the device.
_PENDING_JOBS_PER_WORKER = 3


def get_worker_count() -> int:
    """Return the number of worker threads: one per core, or two per accelerator."""
    devices = get_local_devices()
    if devices[0].platform != "cpu":
        return _WORKERS_PER_ACCELERATOR * len(devices)
    return os.process_cpu_count() or 1


def map_in_threads[Job, Result](
    function: Callable[[Job, jax.Device], Result], jobs: Iterable[Job], worker_count: int | None = None
) -> Iterator[Result]:
    """Yield ``function(job, device)`` for each of the `jobs` in order, assigning the local devices round-robin.

    Each call runs with the caller's context variables, with float64 enabled and with `device` as the default. Only a
    few jobs per worker are submitted ahead, so memory does not grow with their number, and an interrupt is prompt.
    """
    worker_count = worker_count or get_worker_count()

    def run_job(job: Job, device: jax.Device) -> Result:
        with jax.enable_x64(), jax.default_device(device):  # A new thread does not inherit these settings.
            return function(job, device)

    pending: collections.deque[Future[Result]] = collections.deque()
    pool = ThreadPoolExecutor(worker_count)
    try:
        for job, device in zip(jobs, itertools.cycle(get_local_devices())):
            pending.append(pool.submit(contextvars.copy_context().run, run_job, job, device))
            if len(pending) > _PENDING_JOBS_PER_WORKER * worker_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
