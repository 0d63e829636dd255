"""Running the core on NumPy, where only its elementwise derivatives are compiled.

Each of those has one executable for each link. It takes blocks of a fixed length, so it serves every model and size.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppojax.core import use_numpy
from ppojax.runtime.compiler_options import OptimizationLevel
from ppojax.runtime.compiling import Executable, disable_jax_checks, get_executable
from ppojax.runtime.devices import use_device_for_size

_BLOCK_LENGTH = 1024  # A call has a fixed cost of about the work on this many values.


@functools.cache
def _get_block_executable(function: Callable[..., Any], link: str, dtypes: tuple[np.dtype, ...]) -> Executable:
    """Return the executable for one block. Its arguments are the rows of one array, and so are its results."""

    def run_block(block: jax.Array) -> jax.Array:
        return jnp.stack(function(link, *(values.astype(dtype) for values, dtype in zip(block, dtypes))))

    identity = (function.__module__, function.__qualname__, link)
    example = np.zeros((len(dtypes), _BLOCK_LENGTH))
    with use_device_for_size(_BLOCK_LENGTH):
        return get_executable(identity, run_block, (example,), OptimizationLevel.O2, is_single_threaded=True)


def _run_elementwise(function: Callable[..., Any], link: str, arrays: tuple[np.ndarray, ...]) -> np.ndarray:
    """Return the results of ``function(link, *arrays)`` on a first axis, computed one block at a time."""
    executable = _get_block_executable(function, link, tuple(values.dtype for values in arrays))
    shape = np.broadcast(*arrays).shape
    size = math.prod(shape)
    block_count = max(1, math.ceil(size / _BLOCK_LENGTH))
    table = np.zeros((len(arrays), block_count * _BLOCK_LENGTH))
    for row, values in zip(table, arrays):
        row[:size].reshape(shape)[...] = values
    blocks = np.ascontiguousarray(table.reshape(len(arrays), block_count, _BLOCK_LENGTH).swapaxes(0, 1))
    block_results = [executable.run_unguarded(block) for block in blocks]
    results = np.concatenate([np.asarray(values) for values in block_results], axis=1)
    return results[:, :size].reshape(len(results), *shape)


def run_on_numpy[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """Decorate a function of the core, so that it runs at once on NumPy arrays of float64."""

    @functools.wraps(function)
    def call_on_numpy(*arguments: object, **options: object) -> Result:
        with jax.enable_x64(), disable_jax_checks(), use_numpy(_run_elementwise):
            return function(*arguments, **options)

    return call_on_numpy
