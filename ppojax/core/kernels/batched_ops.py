"""Operations on small arrays in the solver's layout.

The last axis is the batch axis, with one entry for each data set. Levels or cutpoints come just before it, and matrix
axes come first. Algebra on small matrices is then elementwise along the batch axis, so it vectorises. For arrays of
rows, see `row_ops`.

A short sum or loop is *unrolled*: it is traced as separate elementwise operations, which XLA fuses with their
neighbours.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from ppojax.core.kernels.backend import is_numpy, lax, xp
from ppojax.core.kernels.xla_hints import (
    MIN_VECTOR_BATCH,
    KernelMode,
    is_on_cpu,
    kernel_mode,
    materialize,
    materialize_small,
)

# Unrolling a sum of more products than this costs more in compilation than it saves. Cheaper terms and larger results
# allow a multiple of this limit.
_UNROLL_LIMIT = 6
_LARGE_RESULT_SIZE = 64  # a contraction with this many results is worth unrolling further
_MIN_MATMUL_RESULT_SIZE = 16  # a contraction with fewer results is faster as a plain sum than as a matrix product
_MIN_MATMUL_MATRIX_SIZE = 1024  # so is the product of a vector and a matrix with fewer entries
_MIN_MATMUL_GRAM_SIZE = 256  # a Gram matrix with this many entries is a matrix product, however short its sums are


def _get_unroll_limit() -> int:
    return 1 if kernel_mode.value == KernelMode.FAST_COMPILE else _UNROLL_LIMIT


def should_unroll(step_count: int, batch_size: int) -> bool:
    """Return whether to unroll a loop. With a small batch on a CPU, XLA compiles the loop itself as one function."""
    if is_numpy():
        return False
    return step_count <= 2 * _get_unroll_limit() and (batch_size >= MIN_VECTOR_BATCH or not is_on_cpu())


def einsum(subscripts: str, *operands: Array) -> Array:
    """Return the Einstein sum in full precision, which is not an accelerator's default."""
    if is_numpy():
        return xp.einsum(subscripts, *operands)
    return xp.einsum(subscripts, *operands, precision="highest")


def subtract_adjacent_levels(values: Array) -> Array:
    """Return the differences along the axis before the batch axis. `np.diff` has several times this overhead."""
    return values[..., 1:, :] - values[..., :-1, :]


def stack_arrays(arrays: list[Array]) -> Array:
    """Return `xp.stack(arrays)`, as plain copies. Fused with anything, even a reshape, it is scalar code on a CPU."""
    shape = arrays[0].shape
    concatenated = lax.concatenate(arrays, 0)
    if shape[-1] >= MIN_VECTOR_BATCH:
        concatenated = materialize_small(concatenated)
    return concatenated.reshape(len(arrays), *shape)


def unstack_array(values: Array, axis: int = 0) -> list[Array]:
    """Return the slices of `values` along `axis`."""
    return [lax.index_in_dim(values, index, axis, keepdims=False) for index in range(values.shape[axis])]


def contract_first_axis(left: Array, right: Array) -> Array:
    """Return the sum of ``left * right`` over the first axis. The other axes broadcast."""
    if is_numpy():
        return left[0] * right[0] if len(left) == 1 else einsum("k...,k...->...", left, right)
    result_shape = np.broadcast_shapes(left.shape[1:], right.shape[1:])
    result_size = math.prod(result_shape)
    unroll_limit = 8 * _get_unroll_limit() if result_size >= _LARGE_RESULT_SIZE else _get_unroll_limit()
    if 0 < len(left) <= unroll_limit:
        return functools.reduce(lax.add, map(operator.mul, unstack_array(left), unstack_array(right)))
    is_vector_product = left.size == len(left)
    if result_size < _MIN_MATMUL_RESULT_SIZE or (is_vector_product and right.size < _MIN_MATMUL_MATRIX_SIZE):
        return (left * right).sum(0)
    if is_vector_product:
        # `left` is a vector. einsum would transpose `right`, and a vector-matrix product is scalar code on a CPU,
        # so the vector is repeated to make a matrix of two rows.
        repeated = materialize(xp.broadcast_to(left.ravel(), (2, len(left))), consumer=right)
        product = xp.matmul(repeated, right.reshape(len(right), result_size), precision="highest")
        return product[0].reshape(result_shape)
    return einsum("k...,k...->...", left, right)


def multiply_transposed(left: Array, right: Array) -> Array:
    """Return the (i, j, ...) product ``left' right`` of (k, i, ...) and (k, j, ...) matrices."""
    if is_numpy() or (len(left) > _get_unroll_limit() and min(left.shape[1], right.shape[1]) > 2):
        return einsum("ki...,kj...->ij...", left, right)
    return contract_first_axis(left[:, :, None], right[:, None])


def multiply_matrices(left: Array, right: Array) -> Array:
    """Return the (i, j, ...) product of (i, k, ...) and (k, j, ...) matrices."""
    return multiply_transposed(left.swapaxes(0, 1), right)


def compute_gram(left: Array, right: Array) -> Array:
    """Return the (i, j, batch) product ``left right'`` of (i, k, batch) and (j, k, batch) matrices."""
    if is_numpy():
        return (left.transpose(2, 0, 1) @ right.T).transpose(1, 2, 0)
    if left.shape[1] > 2 * _get_unroll_limit() or len(left) * len(right) >= _MIN_MATMUL_GRAM_SIZE:
        return einsum("ikl,jkl->ijl", left, right)
    return contract_first_axis(left.swapaxes(0, 1)[:, :, None], right.swapaxes(0, 1)[:, None])


def sum_level_axis(values: Array) -> Array:
    """Return the sum over the axis before the batch axis."""
    values = materialize(values)
    if values.shape[-1] > 1 or is_numpy():
        return values.sum(-2)
    # XLA's CPU reduction is very slow when a trailing axis of length 1 follows the reduced axis.
    return values[..., 0].sum(-1)[..., None]


def sum_first_axis(values: Array) -> Array:
    """Return the sum over the first axis."""
    if 0 < len(values) <= 4 * _get_unroll_limit() and not is_numpy():
        return functools.reduce(lax.add, unstack_array(values))
    return values.sum(0)


def contract_last_axis[Values: (Array, np.ndarray)](left: Values, right: Values) -> Values:
    """Return the sum of ``left * right`` over the last axis. XLA's reduction over a short last axis is scalar code."""
    term_count = left.shape[-1]
    if 0 < term_count <= _get_unroll_limit():
        return functools.reduce(operator.add, (left[..., index] * right[..., index] for index in range(term_count)))
    return (left * right).sum(-1)


def compute_cumsum(values: Array, reverse: bool = False) -> Array:
    """Return the cumulative sum over the first axis. On a CPU, XLA's own is several slow window reductions."""
    if is_numpy():
        return lax.cumsum(values, reverse=reverse)
    if 0 < len(values) <= 4 * _get_unroll_limit():
        order = slice(None, None, -1 if reverse else 1)
        partial_sums = list(itertools.accumulate(unstack_array(values)[order]))
        return xp.stack(partial_sums[order])
    if len(values) > 0 and is_on_cpu():
        return scan_recurrence(lax.add, xp.zeros_like(values[0]), values, reverse=reverse)
    return lax.cumsum(values, reverse=reverse)


def get_diagonal(matrix: Array) -> Array:
    """Return the (size, ...) diagonal of a (size, size, ...) matrix."""
    size = len(matrix)
    return matrix.reshape(size * size, *matrix.shape[2:])[:: size + 1]


def make_identity(size: int, like: Array) -> Array:
    """Return an identity matrix that has the dtype of the matrices `like`, and broadcasts against them."""
    trailing_shape = (1,) * (like.ndim - 2)
    return xp.eye(size, dtype=like.dtype).reshape(size, size, *trailing_shape)


def pad_level_axis(values: Array, before: int, after: int) -> Array:
    """Pad the axis before the batch axis with `before` zeros at its start and `after` zeros at its end."""
    if is_numpy():
        *leading_shape, level_count, batch_size = values.shape
        padded = xp.zeros((*leading_shape, before + level_count + after, batch_size), values.dtype)
        padded[..., before : before + level_count, :] = values
        return padded
    padding = [(0, 0, 0)] * values.ndim
    padding[-2] = (before, after, 0)
    return lax.pad(values, xp.zeros((), values.dtype), padding)


def take_levels(values: Array, level: Array, axis: int = -2) -> Array:
    """Return the (..., i, batch) entries of (..., K, batch) `values` at the (i, batch) indices `level`."""
    if is_numpy():
        return values[..., level, xp.arange(values.shape[-1])]
    indices = level.reshape((1,) * (values.ndim - 2) + level.shape)
    return xp.take_along_axis(values, indices, axis=axis, mode="promise_in_bounds", wrap_negative_indices=False)


def cast_floats[Tree](values: Tree, dtype: DTypeLike) -> Tree:
    """Cast the floating-point leaves of `values` to `dtype`."""

    def cast_leaf(leaf: Array) -> Array:
        return leaf.astype(dtype) if xp.issubdtype(leaf.dtype, xp.floating) else leaf

    return jax.tree.map(cast_leaf, values)


def select_tree[Tree](condition: Array, on_true: Tree, on_false: Tree) -> Tree:
    """Apply `xp.where` to each pair of leaves. A (batch,) `condition` selects one of the trees for each data set."""
    if is_numpy() and condition.size == 1:
        return on_true if condition.item() else on_false
    return jax.tree.map(functools.partial(xp.where, condition), on_true, on_false)


def scan_recurrence(step: Callable[..., Array], initial: Array, *inputs: Array, reverse: bool = False) -> Array:
    """Return the values of the recurrence ``value[i] = step(value[i - 1], inputs[0][i], inputs[1][i], ...)``.

    It starts from `initial`, which is not part of the result. With `reverse`, it runs from the last index to the first.
    """
    if not should_unroll(len(inputs[0]), initial.shape[-1]):

        def compute_next(previous: Array, entries: tuple[Array, ...]) -> tuple[Array, Array]:
            value = step(previous, *entries)
            return value, value

        _, stacked_values = lax.scan(compute_next, initial, inputs, reverse=reverse)
        return stacked_values

    order = slice(None, None, -1 if reverse else 1)
    entries_by_index = list(zip(*map(unstack_array, inputs)))
    values = []
    value = initial
    for entries in entries_by_index[order]:
        value = materialize_small(step(value, *entries))
        values.append(value)
    return stack_arrays(values[order])


def run_masked_loop[Tree](is_running: Callable[[Tree], Array], step: Callable[[Tree], Tree], initial: Tree) -> Tree:
    """Repeat `step` until `is_running` is False for every data set. A data set that has stopped keeps its state."""

    def step_running(state: Tree) -> Tree:
        return select_tree(is_running(state), step(state), state)

    return lax.while_loop(lambda state: is_running(state).any(), step_running, initial)
