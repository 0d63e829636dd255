"""Timers that the benchmarks share.

A *cold* run compiles its executables. A *cached* run is a new process that loads them from ppojax's disk cache. A
*warm* call repeats an earlier call in the same process, after a warm-up.
"""

import contextlib
import multiprocessing
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest import mock

type Command = Sequence[str | Path]

# `fit_batch` compiles for a shape only after about 1.5 s of estimated work on NumPy. This allows for an underestimate.
WARM_UP_SECONDS = 4


class CallTiming[Result](NamedTuple):
    """The times of repeated calls in one process, and the result of the last call."""

    first_seconds: float
    warm_seconds: float
    result: Result


def time_calls[Result](function: Callable[[], Result], repeats: int = 5) -> CallTiming[Result]:
    """Return the time of the first call of `function`, and the median time of `repeats` calls after a warm-up."""
    start_time = time.perf_counter()
    result = function()
    first_seconds = time.perf_counter() - start_time

    warm_up_end = time.perf_counter() + WARM_UP_SECONDS
    while time.perf_counter() < warm_up_end:
        result = function()

    seconds = []
    for _ in range(repeats):
        start_time = time.perf_counter()
        result = function()
        seconds.append(time.perf_counter() - start_time)
    return CallTiming(first_seconds=first_seconds, warm_seconds=statistics.median_high(seconds), result=result)


def time_command(command: Command, repeats: int = 3) -> float:
    """Return the median wall time of `repeats` runs of `command`, in seconds."""
    seconds = []
    for _ in range(repeats):
        start_time = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        seconds.append(time.perf_counter() - start_time)
    return statistics.median_high(seconds)


@contextlib.contextmanager
def use_empty_cache() -> Iterator[None]:
    """Give this process and its children a temporary, initially empty disk cache of executables."""
    with tempfile.TemporaryDirectory() as cache_directory, mock.patch.dict(os.environ, PPOJAX_CACHE=cache_directory):
        yield


def time_cold_and_cached(command: Command) -> tuple[float, float]:
    """Return the seconds that `command` takes with an empty disk cache, and then with the cache that it filled."""
    with use_empty_cache():
        cold_seconds = time_command(command, repeats=1)
        cached_seconds = time_command(command)
    return cold_seconds, cached_seconds


def read_peak_megabytes() -> float:
    """Return this process's peak resident memory. It works only on Linux."""
    for line in Path("/proc/self/status").read_text().splitlines():
        if line.startswith("VmHWM:"):
            _, kilobytes, _ = line.split()
            return int(kilobytes) / 1000
    raise RuntimeError("/proc/self/status has no VmHWM field")


def run_in_new_process[Result](function: Callable[..., Result], *arguments: object) -> Result:
    """Return `function(*arguments)`, computed in a process that has compiled nothing yet."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
