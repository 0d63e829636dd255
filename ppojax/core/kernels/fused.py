"""Many sums over the rows in one variadic reduction, which writes no intermediate array of products to memory."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata

from ppojax.core.kernels import batched_ops
from ppojax.core.kernels.backend import is_numpy
from ppojax.core.kernels.shapes import BatchArray, RowArray
from ppojax.core.kernels.xla_hints import KernelMode, is_on_cpu, is_tracing_reduction, kernel_mode

# The terms of one sum, None for a sum that is 0, or a rectangular nested list of those.
type Summands = RowArray | Sequence[Summands] | None

_MAX_FUSED_SUMS = 130  # at about this many, matrix products become as fast
_MAX_CPU_RESULTS = 95  # XLA fuses nothing into a reduction with more results, so more sums take another pass
_MAX_GPU_RESULTS = 10  # XLA fuses less into a reduction with more results, so those are paired as complex numbers
_VECTOR_ROWS = 8  # a CPU processes this many rows at a time, and any remainder one by one
_MAX_PADDED_ROWS = 16 * _VECTOR_ROWS  # from this many rows, the remainder's cost is negligible


def can_fuse(sum_count: int) -> bool:
    """Return whether this many sums suit a fused reduction. One does not: XLA writes its terms to memory first."""
    return 1 < sum_count <= _MAX_FUSED_SUMS


def is_enabled() -> bool:
    """Return whether fused reductions are in use. On an accelerator they always are, and on NumPy never."""
    return not is_numpy() and (kernel_mode.value == KernelMode.FUSED or not is_on_cpu())


def should_fuse(sum_count: int) -> bool:
    """Return whether to compute this many sums by `compute_row_sums` in the current kernel mode."""
    return can_fuse(sum_count) and is_enabled()


def select_kernel_mode(sum_count: int) -> KernelMode:
    """Return the mode for work that is mostly this many sums: FUSED if they suit it and the current mode is DEFAULT."""
    if can_fuse(sum_count) and kernel_mode.value == KernelMode.DEFAULT and is_on_cpu() and not is_numpy():
        return KernelMode.FUSED
    return kernel_mode.value


def count_padding_rows(row_count: int) -> int:
    """Return how many rows of padding make a small data set faster, by completing its last vector of rows."""
    if row_count >= _MAX_PADDED_ROWS or kernel_mode.value == KernelMode.FAST_COMPILE or not is_on_cpu():
        return 0
    return -row_count % _VECTOR_ROWS


def reduce_rows(operands: list[RowArray], combine: Callable[[Array, Array], Array]) -> list[BatchArray]:
    """Reduce each operand over its rows with `combine`, starting from 0, in one variadic reduction."""
    initial_values = [np.zeros((), operand.dtype) for operand in operands]
    return lax.reduce(operands, initial_values, lambda left, right: list(map(combine, left, right)), (1,))


@jax.jit
def _add_reassociable(left: Array, right: Array) -> Array:
    """Return ``left + right``, written as a reduction over two elements.

    On a CPU, XLA reorders the additions of a reduction, and so vectorises them, only if it has a single result.
    """
    pair = lax.select(lax.iota("int32", 2) == 0, lax.broadcast(left, (2,)), lax.broadcast(right, (2,)))
    return lax.reduce(pair, np.array(-0.0, left.dtype), lambda first, second: first + second, (0,))


@jax.custom_jvp
def _sum_operands(operands: list[RowArray]) -> list[BatchArray]:
    """Return the sum of each operand over its rows, from one reduction."""
    if is_on_cpu():
        return reduce_rows(operands, _add_reassociable)
    if len(operands) <= _MAX_GPU_RESULTS:
        return reduce_rows(operands, lax.add)
    real_parts = operands[::2]
    imaginary_parts = [*operands[1::2], operands[0]]  # the extra one completes the last pair if the count is odd
    complex_sums = reduce_rows(list(map(lax.complex, real_parts, imaginary_parts)), lax.add)
    sums = [component for complex_sum in complex_sums for component in (complex_sum.real, complex_sum.imag)]
    return sums[: len(operands)]


@_sum_operands.defjvp
def _differentiate_sums(
    primals: tuple[list[RowArray]], tangents: tuple[list[RowArray]]
) -> tuple[list[BatchArray], list[BatchArray]]:
    """The tangents use ordinary sums, which JAX can transpose for reverse-mode differentiation."""
    return _sum_operands(primals[0]), [tangent.sum(1) for tangent in tangents[0]]


def _sum_in_passes(compute_operands: Callable[[], list[RowArray]], operand_count: int) -> list[BatchArray]:
    """Return the sum of each operand, in as few passes over the rows as the platform allows."""
    if not is_on_cpu():
        return _sum_operands(compute_operands())
    pass_count = math.ceil(operand_count / _MAX_CPU_RESULTS)
    pass_size = math.ceil(operand_count / pass_count)

    def run_pass(start: int) -> list[BatchArray]:
        """As a call that is not inlined, a pass is fused whole, and no earlier computation is fused into it."""
        compute_sums = jax.jit(lambda: _sum_operands(compute_operands()[start : start + pass_size]))
        return set_xla_metadata(compute_sums(), inlineable="false")

    return [row_sum for start in range(0, operand_count, pass_size) for row_sum in run_pass(start)]


def _index_distinct_arrays(groups: Sequence[Summands]) -> tuple[list[RowArray], list[np.ndarray]]:
    """Return the distinct arrays in `groups`, and each group as indices into them. None gets the next index."""
    arrays_by_id = {id(array): array for array in jax.tree.leaves(groups)}
    indices_by_id = {array_id: index for index, array_id in enumerate([*arrays_by_id, id(None)])}
    nested_indices = jax.tree.map(lambda array: indices_by_id[id(array)], groups, is_leaf=lambda array: array is None)
    return list(arrays_by_id.values()), [np.array(indices, int) for indices in nested_indices]


def compute_row_sums(compute_summands: Callable[[], Sequence[Summands]]) -> list[Array]:
    """Sum many (batch, n) arrays over their rows, in a fused reduction.

    Args:
        compute_summands: returns a list of `Summands`. It is a function so that its operations are traced inside the
            reduction. An array that occurs several times is summed once.

    Returns:
        One array for each entry of that list, with the shape of its nested lists followed by the batch axis.
    """
    index_arrays: list[np.ndarray] = []  # filled while `compute_operands` is traced

    @jax.jit  # so that it is traced once for all the passes
    def compute_operands() -> list[RowArray]:
        with is_tracing_reduction.set(True):
            groups = compute_summands()
        operands, indices = _index_distinct_arrays(groups)
        index_arrays[:] = indices
        return operands

    sums = _sum_in_passes(compute_operands, len(compute_operands.eval_shape()))
    sums = [*sums, jnp.zeros_like(sums[0])]  # the last is the sum of None

    def gather_sums(indices: np.ndarray) -> Array:
        entries = [sums[index] for index in indices.flat] if indices.size else [sums[0][:0]]
        return batched_ops.stack_arrays(entries).reshape(*indices.shape, len(sums[0]))

    return [gather_sums(indices) for indices in index_arrays]
