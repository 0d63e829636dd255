"""How the outer layers call the core: each function is compiled once per machine, and then loaded without tracing.

`get_executable` looks in the memory cache, then in the disk cache, and compiles only if both miss.
`compile_for_numpy` wraps that as a decorator.
"""

import contextlib
import enum
import functools
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import serialize_executable
from jax.stages import Compiled, Lowered
from jax.typing import ArrayLike

from ppojax.runtime import executable_cache
from ppojax.runtime.compiler_options import CompilerOptions, OptimizationLevel, get_compiler_options
from ppojax.runtime.devices import get_default_device, use_device_for_size
from ppojax.runtime.digests import compute_module_digest
from ppojax.runtime.jax_compat import bypass_persistent_cache
from ppojax.runtime.memory_cache import ExecutableCache
from ppojax.runtime.progress import report_slow_compilation

type PyTree = Any  # Nested tuples, dictionaries and records of arrays.

_executables = ExecutableCache()

# Tracing holds the GIL, so concurrent traces would all finish late. With this lock, the first function is already
# being compiled while the next is traced.
_tracing_lock = threading.Lock()


class DiskKey(enum.Enum):
    """What identifies an executable in the disk cache."""

    IDENTITY = enum.auto()  # The `repr` of its identity and the package's source. It is loaded without tracing.
    MODULE = enum.auto()  # The digest of its lowered module. This is for a user's function.
    NONE = enum.auto()  # It is not stored, for example because it has a callback into this process.


@contextlib.contextmanager
def disable_jax_checks() -> Iterator[None]:
    """Turn off, in this thread, the debugging settings that users set for their own code.

    This package broadcasts across ranks, returns NaN and inf as results, and passes NumPy arrays to executables.
    """
    with (
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.debug_key_reuse(False),
        jax.disable_jit(False),
        jax.transfer_guard("allow"),
    ):
        yield


def _is_option_supported(name: str, value: str | int) -> bool:
    """Return whether XLA compiles a trivial function with this option."""
    try:
        jax.jit(lambda: 0).lower().compile({name: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True


def _compile_module(lowered: Lowered, options: CompilerOptions) -> Compiled:
    """Compile `lowered`. The `options` only tune speed, so any that this version of XLA rejects are omitted."""
    try:
        return lowered.compile(options)
    except jax.errors.JaxRuntimeError:
        supported_options = {name: value for name, value in options.items() if _is_option_supported(name, value)}
        if supported_options == options:
            raise
        return lowered.compile(supported_options)


def _load_executable(cache_key: str, device: jax.Device) -> Compiled | None:
    """Return the executable that the disk cache holds for `cache_key`, or None."""
    try:
        entry = executable_cache.read_entry(cache_key)
        if entry is None:
            return None
        serialized, in_tree, out_tree = entry
        if b"lapack_" in serialized:
            # JAX registers the LAPACK routines when it first lowers a call to one. An executable that is loaded before
            # that would crash the process.
            jax.jit(jax.lax.linalg.cholesky).lower(np.eye(2))
        return serialize_executable.deserialize_and_load(serialized, in_tree, out_tree, device.client, [device])
    except Exception:  # Any failure to load is a cache miss.
        return None


class Executable:
    """A compiled function, which is called with the leaves of its arguments.

    An executable that was loaded from disk has a `recompile` function. If its first call fails, that function compiles
    it again and replaces the entry on disk.
    """

    def __init__(self, compiled: Compiled, recompile: Callable[[], Compiled] | None = None) -> None:
        self._compiled = compiled
        self._recompile = recompile  # This is None once the executable is known to run.
        self._first_call_lock = threading.Lock()

    def __call__(self, *leaves: ArrayLike) -> PyTree:
        with disable_jax_checks():
            if self._recompile is not None:
                with self._first_call_lock:
                    if self._recompile is not None:  # Another thread may have made the first call meanwhile.
                        return self._run_first_call(self._recompile, leaves)
            return self._compiled(*leaves)

    def run_unguarded(self, *leaves: ArrayLike) -> PyTree:
        """Call the executable from inside `disable_jax_checks`. Entering that costs as much as a small call."""
        return self._compiled(*leaves) if self._recompile is None else self(*leaves)

    def _run_first_call(self, recompile: Callable[[], Compiled], leaves: tuple[ArrayLike, ...]) -> PyTree:
        try:
            results = jax.block_until_ready(self._compiled(*leaves))
        except jax.errors.JaxRuntimeError:
            self._compiled = recompile()
            results = self._compiled(*leaves)
        self._recompile = None
        return results


def _load_or_compile(cache_key: str, compile_function: Callable[[], Compiled], device: jax.Device) -> Executable:
    """Return the executable from the disk cache. On a miss, compile it and store it there."""

    def compile_and_store() -> Compiled:
        with bypass_persistent_cache():
            compiled = compile_function()
        executable_cache.write_entry(cache_key, serialize_executable.serialize(compiled))
        return compiled

    loaded = _load_executable(cache_key, device)
    if loaded is None:
        return Executable(compile_and_store())
    return Executable(loaded, recompile=compile_and_store)


def _format_notice(description: str, disk_key: DiskKey) -> str:
    """Return the line that tells the user what is being compiled, and whether a new process will compile it again."""
    if disk_key != DiskKey.NONE and executable_cache.prepare_directory():
        return f"ppojax: compiling {description}; it will be cached on disk"
    return f"ppojax: compiling {description}; it will not be cached on disk"


def get_executable(
    identity: Hashable,
    function: Callable[..., PyTree],
    arguments: tuple[PyTree, ...],
    level: OptimizationLevel,
    is_single_threaded: bool = False,
    disk_key: DiskKey = DiskKey.IDENTITY,
    description: str = "the solver for this model",
) -> Executable:
    """Return an executable of `function` for the default device, from a cache if possible.

    Args:
        identity: The cache key of `function`. Within a process, functions with equal identities must be equivalent.
        function: A traceable function of `arguments`.
        arguments: Example arguments. The executable takes the leaves of any with the same structure, shapes and dtypes.
        level: The optimisation level.
        is_single_threaded: Whether each core runs its own call of the executable; see `get_compiler_options`.
        disk_key: What identifies the executable in the disk cache.
        description: What the notice of a slow compilation calls `function`.
    """
    leaves, structure = jax.tree.flatten(arguments)
    device = get_default_device()
    array_types = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
    signature = (structure, array_types, level, is_single_threaded, device)

    @functools.cache
    def lower_function() -> Lowered:
        # JAX's caches are keyed weakly on the function, so a new lambda lets an evicted executable be freed.
        flat_function = jax.jit(lambda *leaves: function(*jax.tree.unflatten(structure, leaves)))
        abstract_leaves = [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in array_types]
        lock = _tracing_lock if is_single_threaded else contextlib.nullcontext()
        with lock, level.use_kernel_mode():
            return flat_function.lower(*abstract_leaves)

    def build_executable() -> Executable:
        start_time = time.monotonic()
        options = get_compiler_options(level, is_single_threaded)

        def compile_function() -> Compiled:
            with report_slow_compilation(functools.partial(_format_notice, description, disk_key), start_time):
                return _compile_module(lower_function(), options)

        if disk_key == DiskKey.NONE or not executable_cache.is_enabled():
            return Executable(compile_function())
        function_key = identity if disk_key == DiskKey.IDENTITY else compute_module_digest(lower_function())
        cache_key = repr((function_key, signature, options))
        return _load_or_compile(cache_key, compile_function, device)

    with disable_jax_checks():
        return _executables.get_or_build((identity, signature), build_executable)


def compile_for_numpy(
    *static_names: str, estimate_work: Callable[..., float] | None = None
) -> Callable[[Callable[..., PyTree]], Callable[..., PyTree]]:
    """Return a decorator that compiles a JAX function of this package, to run in float64 and return NumPy arrays.

    Args:
        *static_names: The parameters that are compile-time constants. Callers pass these by keyword, and all others by
            position.
        estimate_work: A function of the positional arguments that returns the number of values that the job processes,
            which selects the device and the optimisation level. The default is the total size of those arguments.
    """

    def decorate_function(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
        description = f"the function {function.__name__.lstrip('_')}"

        @functools.wraps(function)
        def run_executable(*arguments: PyTree, **static_arguments: Hashable) -> PyTree:
            arguments = jax.tree.map(np.asarray, arguments)
            leaves = jax.tree.leaves(arguments)
            value_count = sum(leaf.size for leaf in leaves) if estimate_work is None else estimate_work(*arguments)
            static_values = [static_arguments[name] for name in static_names]
            identity = (function.__module__, function.__qualname__, *static_values)
            bound_function = functools.partial(function, **static_arguments)
            level = OptimizationLevel.select_for_job(value_count)
            with jax.enable_x64(), use_device_for_size(value_count):
                executable = get_executable(identity, bound_function, arguments, level, description=description)
                return jax.tree.map(np.asarray, executable(*leaves))

        return run_executable

    return decorate_function
