"""Symmetric matrices on an `EffectSpace` that are sums of one small matrix for each row.

No row belongs to two groups of one grouping. So with the largest grouping first, such a matrix has the form

    [ blocks  cross  ]    the largest grouping, with one small block for each group
    [ cross'  corner ]    all other groupings, whose R effects are treated as dense

Only the Schur complement of the blocks needs a dense factorisation. A single grouping has R = 0.
"""

import dataclasses
import functools
from typing import Annotated, NamedTuple

import numpy as np
from jax import Array

from ppojax.core.kernels import batched_ops, row_ops
from ppojax.core.kernels.backend import lax, xp
from ppojax.core.kernels.design_ops import multiply_dense, sum_by_group, sum_short_axis
from ppojax.core.linalg.cholesky import compute_inverse_cholesky
from ppojax.core.linalg.effect_space import EffectSpace, EffectVector
from ppojax.core.model.groupings import Grouping, count_effects, find_largest_grouping, list_effect_slices

# Each of these may have leading axes. The largest grouping has G groups of q effects.
type RowMatrices = Annotated[Array, "m, m, batch, n"]
type Blocks = Annotated[Array, "q, q, G, batch"]
type Columns = Annotated[Array, "q x G, columns, batch"]


class EffectMatrix(NamedTuple):
    """A matrix of the form above; or those entries of one that is dense, such as its inverse."""

    blocks: Blocks
    cross: Columns
    corner: Annotated[Array, "R, R, batch"]


def _transpose(matrix: Array) -> Array:
    return matrix.swapaxes(-3, -2)


def _separate_groups(columns: Columns, effect_count: int) -> Annotated[Array, "q, G, columns, batch"]:
    *leading_shape, size, column_count, batch_size = columns.shape
    return columns.reshape(*leading_shape, effect_count, size // effect_count, column_count, batch_size)


def _apply_blocks(blocks: Blocks, columns: Columns) -> Columns:
    """Return the product of a block diagonal matrix and `columns`."""
    by_group = _separate_groups(columns, blocks.shape[-3])
    products = sum_short_axis(blocks[..., None, :] * by_group[..., None, :, :, :, :], -4)
    return lax.collapse(products, products.ndim - 4, products.ndim - 2)


def multiply_blocks(left: Blocks, right: Blocks) -> Blocks:
    """Return the product of each pair of small matrices, which have two trailing axes."""
    return sum_short_axis(left[..., None, :, :] * right[..., None, :, :, :, :], -4)


def _compute_product_blocks(left: Columns, right: Columns, effect_count: int) -> Blocks:
    """Return the diagonal blocks of ``left @ right'``."""
    left = _separate_groups(left, effect_count)
    right = _separate_groups(right, effect_count)
    return batched_ops.einsum("...igrb,...jgrb->...ijgb", left, right)


@dataclasses.dataclass(frozen=True)
class EffectPattern:
    """Where the entries of each row's matrix lie in an `EffectMatrix`."""

    space: EffectSpace

    @functools.cached_property
    def _largest_index(self) -> int:
        return find_largest_grouping(self.space.groupings)

    @property
    def _largest(self) -> Grouping:
        return self.space.groupings[self._largest_index]

    @property
    def _block_effects(self) -> slice:
        """The indices among the m effects of those of the largest grouping."""
        return list_effect_slices(self.space.groupings)[self._largest_index]

    @functools.cached_property
    def _corner_effects(self) -> np.ndarray:
        return np.delete(np.arange(count_effects(self.space.groupings)), self._block_effects)

    @property
    def corner_size(self) -> int:
        """R."""
        return self.space.size - self._largest.size

    @functools.cached_property
    def _corner_indices(self) -> list[np.ndarray]:
        """For each grouping, the (effects, groups) indices in the corner. The largest has no effects there."""
        indices = []
        start = 0
        for index, grouping in enumerate(self.space.groupings):
            size = 0 if index == self._largest_index else grouping.size
            indices.append(np.arange(start, start + size, dtype="int32").reshape(-1, grouping.group_count))
            start = start + size
        return indices

    def _index_cells(self) -> tuple[Array, Array]:
        """Return the rows' indices in the flattened cross and corner. Each (batch, n) array is one entry of theirs."""
        starts_and_codes = zip(self._corner_indices, self.space.codes)
        columns = [int(start) + codes for indices, codes in starts_and_codes for start in indices[:, 0]]
        groups = self.space.codes[self._largest_index]
        cross = [groups * self.corner_size + column for column in columns]
        corner = [row * self.corner_size + column for row in columns for column in columns]
        return xp.concatenate(cross, axis=-1), xp.concatenate(corner, axis=-1)

    def sum_rows(self, matrices: RowMatrices) -> EffectMatrix:
        """Return the sum of the rows' symmetric `matrices`."""
        *leading_shape, _, _, batch_size, _ = matrices.shape
        largest = self._largest
        block_rows = matrices[..., self._block_effects, :, :, :]
        groups = self.space.codes[self._largest_index]
        blocks = sum_by_group(block_rows[..., self._block_effects, :, :], groups, largest.group_count)
        cross_shape = (*leading_shape, largest.size, self.corner_size, batch_size)
        corner_shape = (*leading_shape, self.corner_size, self.corner_size, batch_size)
        if self.corner_size == 0:
            return EffectMatrix(blocks, xp.zeros(cross_shape, blocks.dtype), xp.zeros(corner_shape, blocks.dtype))

        others = self._corner_effects.tolist()
        cross_cells, corner_cells = self._index_cells()
        cross_entries = xp.concatenate([block_rows[..., j, :, :] for j in others], axis=-1)
        corner_entries = xp.concatenate([matrices[..., i, j, :, :] for i in others for j in others], axis=-1)
        cross = sum_by_group(cross_entries, cross_cells, largest.group_count * self.corner_size)
        corner = sum_by_group(corner_entries, corner_cells, self.corner_size**2)
        return EffectMatrix(blocks, cross.reshape(cross_shape), corner.reshape(corner_shape))

    def gather_to_rows(self, matrix: EffectMatrix) -> RowMatrices:
        """Return the entries of `matrix` for the effects of each row."""
        blocks = row_ops.gather_by_level(matrix.blocks, self.space.codes[self._largest_index])
        if self.corner_size == 0:
            return blocks
        *leading_shape, effect_count, _, batch_size, row_count = blocks.shape
        other_count = len(self._corner_effects)

        def gather_entries(values: Array, cells: Array, row_effect_count: int) -> Array:
            entries = row_ops.gather_by_level(values, cells)
            entries = entries.reshape(*entries.shape[:-1], -1, row_count).swapaxes(-3, -2)
            return entries.reshape(*leading_shape, row_effect_count, other_count, batch_size, row_count)

        cross_cells, corner_cells = self._index_cells()
        cross = gather_entries(
            matrix.cross.reshape(*leading_shape, effect_count, -1, batch_size), cross_cells, effect_count
        )
        corner = gather_entries(matrix.corner.reshape(*leading_shape, -1, batch_size), corner_cells, other_count)
        top = xp.concatenate([blocks, cross], axis=-3)
        bottom = xp.concatenate([cross.swapaxes(-4, -3), corner], axis=-3)
        order = np.argsort(np.r_[self._block_effects, self._corner_effects])
        return xp.concatenate([top, bottom], axis=-4)[..., order[:, None], order, :, :]

    def list_group_blocks(self, matrix: EffectMatrix) -> list[Blocks]:
        """Return the diagonal blocks of `matrix` for each grouping."""
        return [
            matrix.blocks if index == self._largest_index else matrix.corner[indices[:, None], indices]
            for index, indices in enumerate(self._corner_indices)
        ]

    @property
    def _block_entries(self) -> slice:
        """The indices in an `EffectVector` of the largest grouping."""
        start = sum(grouping.size for grouping in self.space.groupings[: self._largest_index])
        return slice(start, start + self._largest.size)

    def split_columns(self, columns: Array) -> tuple[Columns, Array]:
        """Return the rows of (size, columns, batch) `columns` that belong to the blocks, and those of the corner."""
        entries = self._block_entries
        return columns[entries], xp.concatenate([columns[: entries.start], columns[entries.stop :]])

    def join_columns(self, block_part: Array, corner_part: Array) -> Array:
        """Invert `split_columns`."""
        start = self._block_entries.start
        return xp.concatenate([corner_part[:start], block_part, corner_part[start:]])


class EffectFactorization(NamedTuple):
    """The factorisation of the identity plus an `EffectMatrix`. A *factor* F gives an inverse as ``F' F``."""

    pattern: EffectPattern
    block_factors: Blocks
    block_inverses: Blocks
    coupling: Columns  # the inverse of the blocks, times the cross
    schur_factor: Array

    def compute_log_pivots(self) -> EffectVector:
        """Return terms whose sum is the log-determinant. Those of independent sets of groups do not mix."""
        block_diagonal = lax.collapse(batched_ops.get_diagonal(self.block_factors), 0, 2)
        return -2 * xp.log(self.pattern.join_columns(block_diagonal, batched_ops.get_diagonal(self.schur_factor)))

    def _reduce_columns(self, columns: Array) -> tuple[Columns, Array]:
        """Return the blocks' part of `columns`, and the whitened right side of the Schur complement's system."""
        block_part, corner_part = self.pattern.split_columns(columns)
        reduced = corner_part - multiply_dense(_transpose(self.coupling), block_part)
        return block_part, multiply_dense(self.schur_factor, reduced)

    def whiten_columns(self, columns: Array) -> Array:
        """Return a matrix whose Gram matrix is ``columns' inverse columns``."""
        block_part, corner_part = self._reduce_columns(columns)
        return xp.concatenate([_apply_blocks(self.block_factors, block_part), corner_part])

    def solve_columns(self, columns: Array) -> Array:
        """Return the inverse times the (size, columns, batch) `columns`."""
        if self.pattern.corner_size == 0:
            return _apply_blocks(self.block_inverses, columns)
        block_part, whitened = self._reduce_columns(columns)
        corner_solution = multiply_dense(_transpose(self.schur_factor), whitened)
        block_solution = _apply_blocks(self.block_inverses, block_part) - multiply_dense(self.coupling, corner_solution)
        return self.pattern.join_columns(block_solution, corner_solution)

    def solve_vector(self, vector: EffectVector) -> EffectVector:
        return self.solve_columns(vector[:, None])[:, 0]

    def compute_inverse(self) -> EffectMatrix:
        """Return the entries of the inverse that an `EffectMatrix` holds."""
        if self.pattern.corner_size == 0:
            return EffectMatrix(self.block_inverses, self.coupling, self.schur_factor)
        corner = multiply_dense(_transpose(self.schur_factor), self.schur_factor)
        cross = -multiply_dense(self.coupling, corner)
        blocks = self.block_inverses - _compute_product_blocks(self.coupling, cross, len(self.block_inverses))
        return EffectMatrix(blocks, cross, corner)

    def differentiate_inverse(self, inverse: EffectMatrix, change: EffectMatrix) -> EffectMatrix:
        """Return the derivative of `compute_inverse` in the direction `change`, which may have leading axes."""
        blocks = -multiply_blocks(multiply_blocks(self.block_inverses, change.blocks), self.block_inverses)
        if self.pattern.corner_size == 0:
            return change._replace(blocks=blocks)
        residual = change.cross - _apply_blocks(change.blocks, self.coupling)
        coupling_change = _apply_blocks(self.block_inverses, residual)
        half_reduction = multiply_dense(_transpose(self.coupling), (change.cross + residual) / 2)
        schur_change = change.corner - half_reduction - _transpose(half_reduction)
        corner = -multiply_dense(multiply_dense(inverse.corner, schur_change), inverse.corner)
        cross = -multiply_dense(coupling_change, inverse.corner) - multiply_dense(self.coupling, corner)
        effect_count = len(self.block_inverses)
        blocks = blocks - _compute_product_blocks(coupling_change, inverse.cross, effect_count)
        return EffectMatrix(blocks - _compute_product_blocks(self.coupling, cross, effect_count), cross, corner)


def _compute_inverse_factor(matrix: Array) -> Array:
    """Return the inverse Cholesky factor of the identity plus `matrix`, or NaN unless that is positive definite."""
    if len(matrix) == 0:
        return matrix
    matrix = matrix + batched_ops.make_identity(len(matrix), matrix)
    inverse_factor, pivots = compute_inverse_cholesky(matrix, batched_ops.get_diagonal(matrix))
    return xp.where((pivots > 0).all(0), inverse_factor, xp.nan)


def factorize_rows(space: EffectSpace, matrices: RowMatrices) -> EffectFactorization:
    """Factorise the identity plus the sum of the rows' `matrices`."""
    pattern = EffectPattern(space)
    blocks, cross, corner = pattern.sum_rows(matrices)
    block_factors = _compute_inverse_factor(blocks)
    block_inverses = multiply_blocks(block_factors.swapaxes(0, 1), block_factors)
    if pattern.corner_size == 0:
        return EffectFactorization(pattern, block_factors, block_inverses, cross, corner)
    whitened = _apply_blocks(block_factors, cross)
    schur_factor = _compute_inverse_factor(corner - multiply_dense(_transpose(whitened), whitened))
    return EffectFactorization(
        pattern, block_factors, block_inverses, _apply_blocks(block_inverses, cross), schur_factor
    )
