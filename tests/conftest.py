"""Compilation is most of the suite's time, so tests use the unoptimised, fastest-compiling configuration by default.

A test with the `production_compiler` fixture gets the configuration that users get. That is also the faster one for a
study of 100,000 replicates.
"""

import ctypes
import gc
import os
import platform
import sys
from pathlib import Path

os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_backend_optimization_level=0"
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # each worker has one core, on which idle threads would spin

import jax
import pytest

from ppojax.runtime import chunking, compiler_options, compiling, devices, memory_cache, tiering
from ppojax.runtime.compiler_options import OptimizationLevel, get_compiler_options
from ppojax.studies.running import tracing

gc.set_threshold(500_000)  # tracing creates millions of objects, which the collector would traverse repeatedly
jax.config.update("jax_traceback_in_locations_limit", 0)  # lowering would copy pytest's deep stack into every operation
devices._MIN_ACCELERATOR_VALUES = 0  # if there is an accelerator, even small fits run on it
gc.freeze()  # the imported modules are never garbage, so no collection needs to traverse them

REPLICATES_PER_CALL = 1024
MIN_OPTIMIZED_VALUES = 5_000_000  # a larger job, such as NUTS, would spend more time running than compiling

# A worker that is larger releases its executables. The limit within a file is higher, because its tests share some.
MAX_BYTES_BETWEEN_FILES = 800_000_000
MAX_BYTES_BETWEEN_TESTS = 1_200_000_000

# These files start first, so that the workers finish at about the same time.
LONGEST_FILES = [
    "tests/analysis/test_extended_posterior.py",
    "tests/test_package.py",
    "tests/studies/test_trials.py",
    "tests/test_production_configuration.py",
    "tests/core/test_fit.py",
    "tests/analysis/test_posterior.py",
    "tests/studies/test_replicate_identity.py",
    "tests/core/test_hessian.py",
    "tests/studies/test_direction_of_benefit.py",
]


def pytest_collection_modifyitems(items):
    def get_priority(item):
        path, _, _ = item.nodeid.partition("::")
        return LONGEST_FILES.index(path) if path in LONGEST_FILES else len(LONGEST_FILES)

    items.sort(key=get_priority)


def limit_memory(max_bytes):
    """On Linux, free all traces and executables if this process is larger than `max_bytes`."""
    if sys.platform != "linux":
        return
    resident_page_count = int(Path("/proc/self/statm").read_text().split()[1])
    if resident_page_count * os.sysconf("SC_PAGE_SIZE") <= max_bytes:
        return
    compiling._executables = memory_cache.ExecutableCache()
    tracing._computations = memory_cache.LruCache()
    jax.clear_caches()
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)  # otherwise the allocator keeps the freed pages


def get_unoptimised_options(level, one_core):
    return get_compiler_options(OptimizationLevel.O0, one_core)


@pytest.fixture(autouse=True, scope="session")
def shared_disk_cache(tmp_path_factory):
    """Give all workers of a test run one new disk cache."""
    base_directory = tmp_path_factory.getbasetemp()
    run_name = os.environ.get("PYTEST_XDIST_TESTRUNUID", base_directory.name)
    os.environ.setdefault("PPOJAX_CACHE", str(base_directory.parent / run_name))


@pytest.fixture(autouse=True, scope="module")
def memory_limit_between_files():
    limit_memory(MAX_BYTES_BETWEEN_FILES)


@pytest.fixture(autouse=True)
def memory_limit_between_tests():
    limit_memory(MAX_BYTES_BETWEEN_TESTS)


@pytest.fixture(autouse=True)
def empty_job_history():
    """Make the choice between NumPy and an executable independent of the earlier tests."""
    tiering._costs_by_key.clear()


@pytest.fixture(autouse=True)
def fast_compilation(request, monkeypatch):
    """Compile without optimisation, in the kernel mode that compiles fastest, and for one batch size of studies."""
    if "production_compiler" in request.fixturenames:
        return
    if request.node.get_closest_marker("production_kernels"):
        monkeypatch.setattr(compiling, "get_compiler_options", get_unoptimised_options)
        return
    monkeypatch.setattr(compiler_options, "_MIN_OPTIMIZED_VALUES", MIN_OPTIMIZED_VALUES)
    monkeypatch.setattr(OptimizationLevel, "select_for_batch", lambda: OptimizationLevel.O0)
    monkeypatch.setattr(chunking, "get_padded_size", lambda _: REPLICATES_PER_CALL)


@pytest.fixture
def production_compiler(monkeypatch):
    """Use the compiler options and the kernel modes that users get."""
    monkeypatch.setattr(compiling, "_executables", memory_cache.ExecutableCache())


@pytest.fixture
def float64():
    """Enable float64, since the core follows the caller's precision. Strict promotion detects a silent mix of types."""
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"):
        yield
