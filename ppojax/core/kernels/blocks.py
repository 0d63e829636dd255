"""Many data sets in one traced function, processed in blocks that fit in the CPU's cache."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from ppojax.core.kernels.backend import xp
from ppojax.core.kernels.flags import suspend_checks
from ppojax.core.kernels.xla_hints import MIN_VECTOR_BATCH, is_on_cpu

_CPU_CACHE_VALUES = 200_000  # about the capacity of a level 2 cache
_MAX_CPU_BLOCK_SIZE = 128  # a larger block gains nothing, and waits longer for its slowest data set
_MIN_CACHED_DATA_SETS = 4  # fewer do not fill a vector register, so they are solved one at a time
_MAX_BATCHED_PREDICTORS = 18  # with more, a single data set already makes every sum a matrix product
_ACCELERATOR_BLOCK_SIZE = 2**30  # in effect unlimited
_ACCELERATOR_FALLBACK_BATCH_SIZE = 4096
_CPU_FALLBACK_DIVISOR = 4  # the ratio of the fast solver's batch size to the fallback solver's

_MAX_CHUNK_VALUES = 4_000_000  # in one array of `map_in_chunks`; a derivative has dozens of such arrays
_MIN_SEQUENTIAL_VALUES = 2000  # from this size, a CPU is faster with one item in its cache than with `vmap`


def estimate_live_values(n_levels: int, n: int, p: int, r: int) -> int:
    """Return roughly how many numbers a Newton step keeps in memory for n rows, p columns of x and r columns of z."""
    value_count = (n + 4 * n_levels) * (1 + r) * (8 + 3 * r + 3 * p)
    if r > 1:
        value_count += 4 * n * n_levels  # the constraints, for every row and level
    return value_count


def get_block_size(live_value_count: int, predictor_count: int) -> int:
    """Return how many data sets to solve together: as many as fit in a CPU's cache, and all of them elsewhere."""
    if not is_on_cpu():
        return _ACCELERATOR_BLOCK_SIZE
    capacity = min(_MAX_CPU_BLOCK_SIZE, _CPU_CACHE_VALUES // live_value_count)
    if capacity < _MIN_CACHED_DATA_SETS or predictor_count > _MAX_BATCHED_PREDICTORS:
        return 1
    largest_power_of_two = 1 << (capacity.bit_length() - 1)
    return max(MIN_VECTOR_BATCH, largest_power_of_two)


def get_fallback_batch_size(block_size: int) -> int:
    """Return the fallback solver's batch size. Its data sets are few and take unequal times, so it is smaller."""
    if not is_on_cpu():
        return min(block_size, _ACCELERATOR_FALLBACK_BATCH_SIZE)
    return min(block_size, max(MIN_VECTOR_BATCH, block_size // _CPU_FALLBACK_DIVISOR))


def move_batch_axis_first[Tree](results: Tree) -> Tree:
    """Move the last axis of each leaf to the front."""
    return jax.tree.map(lambda leaf: xp.moveaxis(leaf, -1, 0), results)


def _map_over_blocks[Data, Result](function: Callable[[Data], Result], data: Data, block_size: int) -> Result:
    """Apply `function` to one block of data sets at a time. The batch axis is first in `data` and in the result."""
    batch_size = len(jax.tree.leaves(data)[0])
    if batch_size <= block_size:
        return move_batch_axis_first(function(data))
    block_count = math.ceil(batch_size / block_size)

    def split_into_blocks(leaf: Array) -> Array:
        """Copies of the last data set pad the last block."""
        padding = jnp.broadcast_to(leaf[-1:], (block_count * block_size - batch_size, *leaf.shape[1:]))
        return jnp.concatenate([leaf, padding]).reshape(block_count, block_size, *leaf.shape[1:])

    results = lax.map(lambda block: move_batch_axis_first(function(block)), jax.tree.map(split_into_blocks, data))
    return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2)[:batch_size], results)


def map_over_batch[Data, Result](function: Callable[[Data], Result], data: Data, block_size: int) -> Result:
    """Apply `function` to `block_size` data sets at a time.

    The batch axis is first in `data` and last in the result, as it is for `function`. Under `vmap`, the mapped axis is
    merged into the batch axis, so that the blocks keep their size.
    """

    @jax.custom_batching.custom_vmap
    def apply_to_batch(data: Data) -> Result:
        return _map_over_blocks(function, data, block_size)

    @apply_to_batch.def_vmap
    @suspend_checks
    def apply_under_vmap(axis_size: int, in_batched: list[Data], data: Data) -> tuple[Result, Result]:
        def merge_axes(leaf: Array, is_batched: bool) -> Array:
            if not is_batched:
                leaf = jnp.broadcast_to(leaf, (axis_size, *leaf.shape))
            return lax.collapse(leaf, 0, 2)

        def split_axes(leaf: Array) -> Array:
            return leaf.reshape(axis_size, len(leaf) // axis_size, *leaf.shape[1:])

        results = apply_to_batch(jax.tree.map(merge_axes, data, in_batched[0]))
        out_batched = jax.tree.map(lambda _: True, results)
        return jax.tree.map(split_axes, results), out_batched

    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1), apply_to_batch(data))


def make_sequential_vmap[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """Make `vmap` on a CPU a loop over `function`, for a function that fills the cache with a single data set."""
    return jax.custom_batching.sequential_vmap(suspend_checks(function)) if is_on_cpu() else function


def map_in_chunks(function: Callable[[Array], Array], items: Array, values_per_item: int) -> Array:
    """Return ``vmap(function)(items)``, computed for as many items at a time as memory allows."""
    if is_on_cpu() and values_per_item >= _MIN_SEQUENTIAL_VALUES:
        return lax.map(function, items)
    chunk_size = max(1, _MAX_CHUNK_VALUES // values_per_item)
    if chunk_size >= len(items):
        return jax.vmap(function)(items)
    return lax.map(function, items, batch_size=chunk_size)
