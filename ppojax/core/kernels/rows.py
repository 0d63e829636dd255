"""The rows of a batch of data sets, in the solver's coordinates and layout."""

from collections.abc import Callable
from typing import Annotated, NamedTuple

import jax
from jax import Array

from ppojax.core.kernels import batched_ops, fused, row_ops, xla_hints
from ppojax.core.kernels.backend import is_numpy, lax, xp
from ppojax.core.kernels.shapes import ColumnArray, RowArray

# The products of this many rows fit in the cache. At a power of 2, the columns would evict each other from it.
_BLOCK_ROWS = 16_400
_MIN_BLOCKED_ROWS = 3 * _BLOCK_ROWS  # fewer rows are summed in one piece
_MAX_BLOCKED_LEVELS = _BLOCK_ROWS // 16  # with more levels, each block's sums would be too large for blocks to help

# Up to this many columns of z, each coefficient has its own gather. One gather of several coefficients interleaves
# them in memory, which slows every later operation.
_MAX_SEPARATE_GATHERS = 3


class Interval(NamedTuple):
    """The linear predictors at the cutpoints above and below each row's level.

    Attributes:
        upper: the predictor at the cutpoint above.
        lower: the predictor at the cutpoint below.
        gap: ``upper - lower``, computed without cancellation. None omits the link's `gap_term` from the likelihood.
    """

    upper: Array
    lower: Array
    gap: Array | None


class SolverRows(NamedTuple):
    """The rows of a batch of data sets.

    Attributes:
        level: each row's level. With censoring, it is the highest level that the row may have.
        weights: each row's weight.
        has_upper: whether the row's upper predictor is finite. It is False in the top level, for an unused row, and
            where separation makes that predictor diverge.
        has_lower: the same for the lower predictor.
        offset: each row's offset, or None.
        varying: the columns of z.
        design: the columns [1, z, x], in the layout of a matrix product's left operand.
        transposed: `design` in the layout of the right operand, or None until `add_transposed_design` is called.
            Without this copy, a matrix product would transpose the design in every step.
        low: with censoring, the lowest level that the row may have, and otherwise None.
    """

    level: RowArray
    weights: RowArray
    has_upper: RowArray
    has_lower: RowArray
    offset: RowArray | None
    varying: Annotated[Array, "batch, r, n"]
    design: Annotated[Array, "batch, columns, n"]
    transposed: Annotated[Array, "batch, n, columns"] | None = None
    low: RowArray | None = None

    @property
    def lowest(self) -> RowArray:
        """The lowest level that each row may have, with or without censoring."""
        return self.level if self.low is None else self.low

    @property
    def z(self) -> ColumnArray:
        """The columns whose coefficients vary by cutpoint."""
        return self.varying.swapaxes(0, 1)

    @property
    def x(self) -> ColumnArray:
        """The columns whose coefficients are shared by all cutpoints."""
        return self.design[:, 1 + len(self.z) :].swapaxes(0, 1)

    def add_transposed_design(self) -> SolverRows:
        """Return these rows with `transposed` set."""
        return self._replace(transposed=xla_hints.materialize_layout(self.design.swapaxes(1, 2)))

    def get_transposed_design(self) -> Array:
        """Return `transposed`, which `add_transposed_design` must have set."""
        assert self.transposed is not None
        return self.transposed

    def compute_norms(self) -> RowArray:
        """Return the Euclidean norm of each row of the design."""
        return xp.sqrt(batched_ops.contract_first_axis(self.design.swapaxes(0, 1), self.design.swapaxes(0, 1)))

    def compute_column_max_abs(self) -> Annotated[Array, "columns, batch"]:
        """Return the largest absolute value in each column of the design."""
        if not fused.should_fuse(self.design.shape[1]):
            return row_ops.find_row_maximum(xp.abs(self.design)).T
        columns = batched_ops.unstack_array(lax.stop_gradient(self.design), 1)
        return xp.stack(fused.reduce_rows([lax.abs(column) for column in columns], lax.max))

    def multiply_design(self, values: Array, first_column: int = 0) -> Array:
        """Return the (i, j, batch) inner products of (batch, i, n) `values` with the columns from `first_column` on."""
        if values.shape[-1] < row_ops.MIN_MATMUL_ROWS or is_numpy():
            return row_ops.compute_gram(values.swapaxes(0, 1), self.design[:, first_column:].swapaxes(0, 1))
        product = lax.batch_matmul(xla_hints.materialize(values), self.get_transposed_design(), precision="highest")
        return xp.moveaxis(product[..., first_column:], 0, -1)

    def compute_predictors(self, cutpoint_coefficients: Array, slopes: Array) -> Interval:
        """Return each row's (batch, n) linear predictors, without the offset.

        Args:
            cutpoint_coefficients: (1 + r, K + 1, batch) the coefficients of [1, z], padded with a cutpoint at each end.
            slopes: (q, batch) the coefficients of x.
        """
        upper = self._compute_local_predictor(cutpoint_coefficients[:, 1:], self.level)
        lower = self._compute_local_predictor(cutpoint_coefficients, self.lowest)
        shared = xla_hints.materialize(row_ops.combine_columns(slopes, self.x))
        return Interval(upper=upper + shared, lower=lower + shared, gap=xla_hints.materialize(upper - lower))

    def _compute_local_predictor(self, coefficients: Array, cutpoint: RowArray) -> RowArray:
        """Return each row's [1, z] times the coefficients at its index `cutpoint`."""
        if is_numpy():
            local_columns = self.design[:, : len(coefficients)].swapaxes(0, 1)
            return batched_ops.contract_first_axis(row_ops.gather_by_level(coefficients, cutpoint), local_columns)
        if len(self.z) > _MAX_SEPARATE_GATHERS:
            row_coefficients = xla_hints.materialize(row_ops.gather_by_level(coefficients, cutpoint))
            return batched_ops.contract_first_axis(row_coefficients, row_ops.add_intercept(self.z))
        gathered = [row_ops.gather_by_level(coefficient, cutpoint) for coefficient in coefficients]
        predictor, *z_slopes = xla_hints.materialize(gathered)
        for slope, column in zip(z_slopes, self.z):
            predictor = predictor + slope * column
        return predictor

    def compute_predictors_at_points(self, cutpoint_coefficients: Array, slopes: Array) -> Interval:
        """Return the (n, points) predictors of a single data set at many parameter values, with the offset.

        The arguments are those of `compute_predictors`, with the points along their batch axis.
        """
        design = self.design[0][..., None]
        local_count = len(cutpoint_coefficients)

        def compute_local_predictor(cutpoint: Array) -> Array:
            row_coefficients = xla_hints.materialize(cutpoint_coefficients)[:, cutpoint]
            return batched_ops.contract_first_axis(design[:local_count], row_coefficients)

        upper = compute_local_predictor(self.level[0] + 1)
        lower = compute_local_predictor(self.lowest[0])
        offset = 0 if self.offset is None else self.offset.T
        shared = batched_ops.contract_first_axis(design[local_count:], slopes[:, None]) - offset
        return xla_hints.materialize(Interval(upper=upper + shared, lower=lower + shared, gap=upper - lower))

    def sum_in_blocks[Tree](self, compute_sums: Callable[[SolverRows], Tree], n_levels: int) -> Tree:
        """Return ``compute_sums(self)``, for a function whose results are weighted sums over the rows.

        On a CPU, many rows are processed one block at a time, so that the intermediate products stay in the cache.
        """
        row_count = self.level.shape[-1]
        if row_count < _MIN_BLOCKED_ROWS or n_levels > _MAX_BLOCKED_LEVELS or is_numpy() or not xla_hints.is_on_cpu():
            return compute_sums(self)
        starts = xp.arange(0, row_count, _BLOCK_ROWS, dtype="int32")
        block_sums = lax.map(lambda start: compute_sums(self._slice_block(start)), starts)
        return jax.tree.map(lambda sums: sums.sum(0), block_sums)

    def _slice_block(self, start: Array) -> SolverRows:
        """Return the block of rows from `start`. The last block is completed by earlier rows, with weight 0."""
        row_count = self.level.shape[-1]
        block = jax.tree.map(
            lambda values: lax.dynamic_slice_in_dim(values, start, _BLOCK_ROWS, axis=-1), self._replace(transposed=None)
        )
        is_repeated = xp.arange(_BLOCK_ROWS, dtype=start.dtype) < start + _BLOCK_ROWS - row_count
        # Transposing directly from the full design would read it with a long stride, and thrash the cache.
        design = xla_hints.materialize(block.design)
        return block._replace(weights=xp.where(is_repeated, 0, block.weights), design=design).add_transposed_design()
