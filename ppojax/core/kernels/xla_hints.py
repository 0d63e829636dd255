"""Kernel modes, the platform switch, and the optimisation barriers that control what XLA fuses.

To *materialise* an array is to put an optimisation barrier after it. XLA then computes it once and writes it to memory,
and does not fuse its computation into each operation that uses it. The values do not change.
"""

import enum
from contextvars import ContextVar

import jax
from jax import Array, lax

from ppojax.core.kernels.backend import is_numpy

# A barrier on a smaller array gains nothing, and XLA cannot emit one in a loop that touches less than a kilobyte.
_MIN_MATERIALIZED_BYTES = 4096
MIN_VECTOR_BATCH = 8  # the smallest batch size for which a CPU vectorises along the batch axis


class KernelMode(enum.Enum):
    """Which implementations the kernels use, for a caller that knows how they will be compiled. The results agree."""

    DEFAULT = enum.auto()
    FAST_COMPILE = enum.auto()  # as few operations as possible, for a job whose time is mostly compilation
    FUSED = enum.auto()  # all the sums of a small model in one reduction


kernel_mode = jax.make_user_context(default_value=KernelMode.DEFAULT)

# True while the terms of a fused reduction are being traced. A barrier among them would split the reduction.
is_tracing_reduction = ContextVar("is_tracing_reduction", default=False)


def is_on_cpu() -> bool:
    """Return whether the default device is a CPU. This selects layouts and algorithms, and never changes a result."""
    if is_numpy():
        return True
    device = jax.default_device.value  # a device, the name of a platform, or None
    platform = getattr(device, "platform", device) or jax.default_backend()
    return platform == "cpu"


def _count_bytes(array: Array) -> int:
    return array.size * array.dtype.itemsize


def materialize[Tree](values: Tree, consumer: Array | None = None) -> Tree:
    """On a CPU, materialise the large arrays in `values`. Fused into a gather or a sum, they would not be vectorised.

    Args:
        values: a pytree of arrays.
        consumer: an array that `values` will be broadcast against. If it is large, small arrays are materialised too.
    """
    if is_numpy() or not is_on_cpu() or is_tracing_reduction.get():
        return values
    has_large_consumer = consumer is not None and _count_bytes(consumer) >= _MIN_MATERIALIZED_BYTES

    def materialize_array(array: Array) -> Array:
        is_worthwhile = has_large_consumer or _count_bytes(array) >= _MIN_MATERIALIZED_BYTES
        return lax.optimization_barrier(array) if is_worthwhile else array

    return jax.tree.map(materialize_array, values)


def materialize_small[Tree](values: Tree) -> Tree:
    """On a CPU, materialise small arrays whose last axis is the batch. XLA would recompute them for each use."""
    if is_numpy() or not is_on_cpu():
        return values

    def materialize_array(array: Array) -> Array:
        is_worthwhile = array.shape[-1] >= MIN_VECTOR_BATCH and array.size > 0
        return lax.optimization_barrier(array) if is_worthwhile else array

    return jax.tree.map(materialize_array, values)


def materialize_layout(values: Array) -> Array:
    """Materialise a transposed array in its new memory order."""
    if is_numpy():
        return values.copy()
    if not is_on_cpu():
        return lax.optimization_barrier(values)
    # Without a reshape around the barrier, a CPU keeps the old memory order and reads it with a stride.
    *leading_shape, length = values.shape
    group_size = 2 if length % 2 == 0 else 1
    return materialize(values.reshape(*leading_shape, length // group_size, group_size)).reshape(values.shape)
