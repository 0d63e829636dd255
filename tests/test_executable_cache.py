"""The disk cache and the memory cache of executables."""

import gc
import os
import subprocess
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import assert_close

from ppojax.runtime import compiling, executable_cache, memory_cache
from ppojax.runtime.compiler_options import OptimizationLevel

SCRIPT = """
import sys, jax, numpy as np, ppojax
from ppojax import studies
from ppojax.runtime.tiering import always_compile
from ppojax.studies.running.tracing import BuiltInReplicate

is_warm = sys.argv[1] == "warm"

class ScaledUniform(BuiltInReplicate):
    def __repr__(self):
        return "ScaledUniform()"

    def __call__(self, key, scenario):
        assert not is_warm
        return {"u": scenario["scale"] * jax.random.uniform(key)}

    def pad_scenarios(self, scenarios, replicates):
        return scenarios

def compute_determinant(key, scenario):
    return {"u": jax.numpy.linalg.det(jax.random.uniform(key, (5, 5)))}

if is_warm:
    jax.stages.Lowered.compile = None
print(studies.run(compute_determinant, {}, 5).records())  # This calls LAPACK before anything else has loaded it.
if is_warm:
    jax.stages.Traced.lower = None  # Only a user's function is lowered to find its executable.
y = np.arange(60) * 7 % 3
x = np.sin(np.arange(60))
with always_compile():
    print(ppojax.fit_batch(y[None], x[:, None]).beta)
model = ppojax.fit("y ~ x", {"y": y, "x": x})
print(model.summary(), model.mean({"x": [0, 1]}, difference=True))
print(studies.run(ScaledUniform(), {"scale": 2.0}, 10).records())
assert not jax.config.jax_compilation_cache_dir
"""


def test_new_process_loads_every_kind_of_executable(tmp_path):
    environment = os.environ | {"PPOJAX_CACHE": str(tmp_path), "JAX_COMPILATION_CACHE_DIR": ""}

    def run_script(cache_state):
        command = [sys.executable, "-c", SCRIPT, cache_state]
        return subprocess.run(command, capture_output=True, text=True, env=environment)

    cold_run = run_script("cold")
    warm_run = run_script("warm")
    assert warm_run.returncode == 0, warm_run.stderr
    assert warm_run.stderr == ""
    assert warm_run.stdout == cold_run.stdout


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("PPOJAX_CACHE", str(tmp_path))
    return tmp_path / "programs"


def test_corrupt_stale_and_untrusted_entries_are_misses(cache_directory, monkeypatch):
    executable_cache.write_entry("key", [1, 2])
    (path,) = cache_directory.iterdir()
    content = path.read_bytes()
    assert executable_cache.read_entry("key") == [1, 2]
    assert cache_directory.stat().st_mode & 0o077 == 0

    flipped_content = bytearray(content)
    flipped_content[40] ^= 1
    for corrupt_content in (content[:-1], b"", flipped_content):
        path.write_bytes(corrupt_content)
        assert executable_cache.read_entry("key") is None
    path.write_bytes(content)

    for name, value in {"SOURCE_DIGEST": "edited", "_describe_processor": lambda: "another"}.items():
        with monkeypatch.context() as patch:
            patch.setattr(executable_cache, name, value)
            assert executable_cache.read_entry("key") is None
    with jax.default_matmul_precision("bfloat16"):
        assert executable_cache.read_entry("key") is None

    cache_directory.chmod(0o777)
    assert executable_cache.read_entry("key") is None


def test_disk_cache_has_a_size_limit_and_may_be_off_or_unwritable(cache_directory, monkeypatch):
    monkeypatch.setattr(executable_cache, "MAX_BYTES", 2500)
    for timestamp, key in enumerate("abc"):
        executable_cache.write_entry(key, bytes(1000))
        os.utime(executable_cache._get_entry_path(key), (timestamp, timestamp))
    assert [executable_cache.read_entry(key) is None for key in "abc"] == [True, False, False]
    regular_file = executable_cache._get_entry_path("c")
    for setting in ("off", str(regular_file)):
        monkeypatch.setenv("PPOJAX_CACHE", setting)
        executable_cache.write_entry("d", 1)
        assert executable_cache.read_entry("d") is None


def test_evicted_executables_are_garbage_collected(monkeypatch):
    monkeypatch.setattr(compiling, "_executables", memory_cache.ExecutableCache(max_entries=2))
    references = []
    for size in range(1, 5):
        values = np.ones(size, "float32")
        executable = compiling.get_executable(
            "double", lambda x: 2 * x, (values,), OptimizationLevel.O0, disk_key=compiling.DiskKey.NONE
        )
        assert_close(executable(values), np.full(size, 2))
        references.append(weakref.ref(executable._compiled._executable))
    gc.collect()
    assert [reference() is None for reference in references] == [True, True, False, False]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits memory maps")
def test_executables_are_evicted_by_their_memory_maps(monkeypatch):
    def build_executable(size):
        def sum_slices(x):  # This compiles to one kernel for each slice.
            return [jnp.sin(x[:length]).sum() for length in range(2, 14)]

        arguments = (np.ones(size, "float32"),)
        with jax.default_device("cpu"):
            compiling.get_executable(
                "sums", sum_slices, arguments, OptimizationLevel.O0, disk_key=compiling.DiskKey.NONE
            )

    monkeypatch.setattr(compiling, "_executables", memory_cache.ExecutableCache())
    build_executable(30)
    initial_count = memory_cache.count_memory_maps()
    build_executable(31)
    maps_per_executable = memory_cache.count_memory_maps() - initial_count
    monkeypatch.setattr(memory_cache, "get_memory_map_budget", lambda: initial_count + 4 * maps_per_executable)
    for size in range(32, 44):
        build_executable(size)
    assert maps_per_executable > 20
    assert memory_cache.count_memory_maps() < initial_count + 7 * maps_per_executable
