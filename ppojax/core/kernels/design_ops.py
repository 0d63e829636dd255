"""Operations on dense design matrices, which give each row a few linear functions of all the parameters."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Annotated

import jax
from jax import Array
lazy from scipy.sparse import csc_array

from ppojax.core.kernels import batched_ops, fused, row_ops, xla_hints
from ppojax.core.kernels.backend import is_numpy, lax, xp
from ppojax.core.kernels.shapes import RowArray
from ppojax.core.kernels.xla_hints import KernelMode, kernel_mode

type TermArray = Annotated[Array, "batch, terms, n"]  # some functions take leading axes too
type DesignArray = Annotated[Array, "batch, parameters, terms, n"]
type FlatVector = Annotated[Array, "parameters, batch"]
type FlatMatrix = Annotated[Array, "parameters, parameters, batch"]

_MAX_FUSED_PARAMETERS = 22  # a matrix product must first write and transpose a weighted copy of the design
_MAX_UNROLLED_LENGTH = 17
_MAX_SLICE_VALUES = 1_000_000  # in the largest array of one step of `map_in_slices` or `sum_in_slices`


def apply_design(design: DesignArray, vector: FlatVector) -> TermArray:
    """Return the value of each term."""
    batch_size, _, term_count, row_count = design.shape
    if is_numpy():
        return (vector.T[:, None] @ lax.collapse(design, 2, 4)).reshape(batch_size, term_count, row_count)
    if 0 < len(vector) <= _MAX_FUSED_PARAMETERS and kernel_mode.value != KernelMode.FAST_COMPILE:
        products = [column * entry[:, None] for column, entry in zip(_list_columns(design), vector)]
        values = functools.reduce(operator.add, products)
    else:
        values = batched_ops.einsum("pb,bpn->bn", vector, lax.collapse(design, 2, 4))
    return xla_hints.materialize(values).reshape(batch_size, term_count, row_count)


def _list_columns(design: DesignArray) -> list[Array]:
    """Return a (batch, terms x n) array for each parameter."""
    return batched_ops.unstack_array(lax.collapse(design, 2, 4), 1)


def sum_outer_products(left: DesignArray, right: DesignArray) -> FlatMatrix:
    """Return the sum, over terms and rows, of the outer products of two designs with equal numbers of terms."""
    if is_numpy():
        return (lax.collapse(left, 2, 4) @ lax.collapse(right, 2, 4).mT).transpose(1, 2, 0)
    if fused.should_fuse(left.shape[1] * right.shape[1]):
        (sums,) = fused.compute_row_sums(
            lambda: [[[column * other for other in _list_columns(right)] for column in _list_columns(left)]]
        )
        return sums
    left = lax.collapse(xla_hints.materialize(left), 2, 4)
    right = xla_hints.materialize_layout(lax.collapse(right, 2, 4).swapaxes(1, 2))
    return lax.batch_matmul(left, right, precision="highest").transpose(1, 2, 0)


def select_design_mode(parameter_count: int) -> KernelMode:
    """Return the kernel mode for work that is mostly `sum_quadratic_terms`."""
    return fused.select_kernel_mode(parameter_count) if parameter_count <= _MAX_FUSED_PARAMETERS else kernel_mode.value


def sum_quadratic_terms(
    design: DesignArray, gradient: TermArray, curvature: TermArray
) -> tuple[FlatMatrix, FlatVector]:
    """Return ``D' diag(curvature) D`` and ``D' gradient``, for the matrix D with a row for each term of each row."""
    parameter_count = design.shape[1]
    if parameter_count > _MAX_FUSED_PARAMETERS or not fused.is_enabled():
        matrix = sum_outer_products(design * curvature[:, None], design)
        if is_numpy():
            return matrix, sum_outer_products(gradient[:, None], design)[0]
        return matrix, row_ops.sum_over_rows(lax.collapse(design * gradient[:, None], 2, 4)).T

    def build_summands() -> list[fused.Summands]:
        columns = _list_columns(design)
        weighted_columns = [lax.collapse(curvature, 1, 3) * column for column in columns]
        products = [
            [weighted * other for other in columns[: index + 1]] for index, weighted in enumerate(weighted_columns)
        ]
        indices = range(parameter_count)
        symmetric = [[products[max(row, column)][min(row, column)] for column in indices] for row in indices]
        return [symmetric, [lax.collapse(gradient, 1, 3) * column for column in columns]]

    matrix, vector = fused.compute_row_sums(build_summands)
    return matrix, vector


def sum_short_axis(values: Array, axis: int) -> Array:
    """Return the sum over the nodes or the terms. XLA's reduction over such an axis is ten times slower on a CPU."""
    if is_numpy() or values.shape[axis] > _MAX_UNROLLED_LENGTH:
        return xla_hints.materialize(values).sum(axis)
    return functools.reduce(operator.add, batched_ops.unstack_array(values, axis % values.ndim))


def sum_over_terms(values: TermArray) -> TermArray:
    """Return each row's sum of its terms, as one term."""
    return sum_short_axis(values, -2)[..., None, :]


def combine_terms(design: DesignArray, weights: TermArray) -> DesignArray:
    """Return each row's sum of its terms times the `weights`, as one term. Leading axes of `weights` are kept."""
    if is_numpy():
        return xp.einsum("bptn,...btn->...bpn", design, weights)[..., None, :]
    return sum_over_terms(design * weights[..., None, :, :])


def sum_by_group(values: Array, group: RowArray, group_count: int) -> Array:
    """Return the (..., groups, batch) sums of (..., batch, n) `values`."""
    rows_first = xp.moveaxis(lax.collapse(values, values.ndim - 2, values.ndim), -1, 0)
    return row_ops.scatter_by_level(rows_first, group, group_count)


def find_group_minimum(values: RowArray, group: RowArray, group_count: int) -> Annotated[Array, "batch, groups"]:
    """Return the smallest of each group's `values`, or inf if it has no row."""
    minimum = xp.full((len(group), group_count), xp.inf, values.dtype)
    index = (xp.arange(len(group))[:, None], group)
    if not is_numpy():
        return minimum.at[index].min(values)
    xp.minimum.at(minimum, index, values)
    return minimum


def sum_node_products(left: Array, right: Array) -> Array:
    """Return the sum of ``left * right`` over the first axis, which is long. The other axes broadcast."""
    if is_numpy():
        return batched_ops.contract_first_axis(left, right)
    return sum_short_axis(left * right, 0)


def sum_scores_by_group(design: DesignArray, gradients: TermArray, group: RowArray, group_count: int) -> Array:
    """Return the (parameters, nodes, groups, batch) sums of `design` times the (nodes, batch, terms, n) `gradients`."""
    if not is_numpy():
        # A scatter needs the rows first. Transposing the two factors costs less than transposing their product.
        columns = [xla_hints.materialize_layout(term.swapaxes(1, 2)) for term in batched_ops.unstack_array(design, 2)]
        weights = batched_ops.unstack_array(xla_hints.materialize(gradients), 2)
        products = [xp.moveaxis(weight, 0, -1)[..., None] * term[:, :, None] for weight, term in zip(weights, columns)]
        row_scores = xla_hints.materialize(functools.reduce(operator.add, products))
        return row_ops.scatter_by_level(lax.collapse(row_scores, 0, 2), group, group_count).swapaxes(0, 1)
    # A sparse matrix does both sums in one pass. It has a column for each term of each row.
    batch_size, parameter_count, term_count, _ = design.shape
    cell_count = group_count * batch_size
    cells = group * batch_size + xp.arange(batch_size)[:, None]
    indices = xp.repeat(cells[:, None, :, None], term_count, 1) + cell_count * xp.arange(parameter_count)
    column_starts = xp.arange(0, design.size + 1, parameter_count)
    shape = (parameter_count * cell_count, len(column_starts) - 1)
    matrix = csc_array((design.transpose(0, 2, 3, 1).ravel(), indices.ravel(), column_starts), shape)
    sums = matrix @ gradients.reshape(len(gradients), -1).T
    return xp.moveaxis(sums.reshape(parameter_count, group_count, batch_size, -1), -1, 1)


def multiply_dense(left: Array, right: Array) -> Array:
    """Return the product of (..., i, k, batch) and (..., k, j, batch) matrices that may be large."""
    if is_numpy():
        return xp.moveaxis(xp.moveaxis(left, -1, -3) @ xp.moveaxis(right, -1, -3), -3, -1)
    return batched_ops.einsum("...ikb,...kjb->...ijb", left, right)


def _count_slices(item_count: int, values_per_item: int) -> int:
    """Return the smallest number of equal slices whose arrays are small enough, or else `item_count`."""
    min_count = math.ceil(item_count * values_per_item / _MAX_SLICE_VALUES)
    return next((count for count in range(max(min_count, 1), item_count) if item_count % count == 0), item_count)


def _split_first_axis[Tree](values: Tree, slice_count: int) -> Tree:
    return jax.tree.map(lambda array: array.reshape(slice_count, -1, *array.shape[1:]), values)


def map_in_slices(function: Callable[[Array], Array], items: Array, values_per_item: int) -> Array:
    """Return ``function(items)``, which keeps their first axis, for as many items at a time as memory allows."""
    slice_count = _count_slices(len(items), values_per_item)
    if slice_count == 1:
        return function(items)
    return lax.collapse(lax.map(function, _split_first_axis(items, slice_count)), 0, 2)


def sum_in_slices[Sums](
    compute_sums: Callable[..., Sums], inputs: tuple[object, ...], item_count: int, values_per_item: int
) -> Sums:
    """Return ``compute_sums(*inputs)``, which sums over items, for as many at a time as memory allows.

    The first axis of each array of `inputs` has the same number of consecutive entries for each item.
    """
    slice_count = _count_slices(item_count, values_per_item)
    if slice_count == 1:
        return compute_sums(*inputs)

    def add_slice(total: Sums, slice_inputs: tuple[object, ...]) -> tuple[Sums, None]:
        return jax.tree.map(operator.add, total, compute_sums(*slice_inputs)), None

    slices = _split_first_axis(inputs, slice_count)
    first_inputs = jax.tree.map(lambda values: values[0], slices)
    if is_numpy():
        total = compute_sums(*first_inputs)
        slices = jax.tree.map(lambda values: values[1:], slices)
    else:  # so that `compute_sums` is compiled once
        total = jax.tree.map(xp.zeros_like, jax.eval_shape(compute_sums, *first_inputs))
    total, _ = lax.scan(add_slice, total, slices)
    return total


def map_over_directions[Context, Result](
    function: Callable[[Context, FlatVector], Result], context: Context, directions: Array
) -> Result:
    """Return ``function(context, direction)`` for each of the (count, parameters, batch) `directions`, stacked.

    The arrays of `context` and of the result have the batch axis last. NumPy merges the directions into that axis.
    """
    if not is_numpy():
        return jax.vmap(lambda direction: function(context, direction))(directions)
    count, _, batch_size = directions.shape
    if batch_size > 1:  # a batch of one broadcasts
        context = jax.tree.map(lambda values: xp.tile(values, count), context)
    results = function(context, lax.collapse(directions.swapaxes(0, 1), 1, 3))
    return jax.tree.map(
        lambda values: xp.moveaxis(values.reshape(*values.shape[:-1], count, batch_size), -2, 0), results
    )
