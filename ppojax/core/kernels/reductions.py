"""The solver's sums over rows. Each is one fused reduction for a small model, and matrix products for a large one."""

from collections.abc import Callable

from jax import Array

from ppojax.core.kernels import batched_ops, fused, row_ops, xla_hints
from ppojax.core.kernels.backend import lax, xp
from ppojax.core.kernels.fused import Summands
from ppojax.core.kernels.matmul_reductions import RowSums, RowTerms, sum_rows
from ppojax.core.kernels.rows import SolverRows
from ppojax.core.kernels.shapes import BatchArray, RowArray


class _ProductCache:
    """Products of one term with columns of the design. Equal products are the same array, so they are summed once."""

    def __init__(self, term: RowArray, columns: list[RowArray]) -> None:
        self._columns = columns
        self._products: dict[tuple[int, ...], RowArray] = {(): term}

    def multiply_columns(self, *indices: int) -> RowArray:
        """Return the term times the columns at `indices`. Column 0 is the intercept, so it is skipped."""
        key = tuple(sorted(index for index in indices if index != 0))
        if key not in self._products:
            self._products[key] = lax.mul(self.multiply_columns(*key[:-1]), self._columns[key[-1]])
        return self._products[key]


def _build_summands(terms: RowTerms, rows: SolverRows, n_levels: int) -> list[Summands]:
    """Return the summands of each field of `RowSums`, in order."""
    columns = batched_ops.unstack_array(rows.design, 1)
    zeros = xp.zeros_like(rows.weights)
    all_indices = range(len(columns))
    local_indices = all_indices[: 1 + len(rows.z)]
    shared_indices = all_indices[1 + len(rows.z) :]
    is_highest = [rows.level == level for level in range(n_levels)]
    is_lowest = is_highest if rows.low is None else [rows.low == level for level in range(n_levels)]

    def split_by_cutpoint(upper: RowArray, lower: RowArray) -> list[_ProductCache]:
        """Return, for each cutpoint, `upper` in the rows just below it and `lower` in the rows just above it."""
        return [
            _ProductCache(lax.select(is_below, upper, lax.select(is_above, lower, zeros)), columns)
            for is_below, is_above in zip(is_highest, is_lowest[1:])
        ]

    gradients = split_by_cutpoint(terms.gradient_upper, terms.gradient_lower)
    curvatures = split_by_cutpoint(terms.curvature_upper, terms.curvature_lower)
    row_gradient = _ProductCache(terms.gradient_upper + terms.gradient_lower, columns)
    row_curvature = _ProductCache(terms.curvature_upper + terms.curvature_lower, columns)
    gaps: list[_ProductCache | None] = [None] * n_levels  # the two end levels have no gap
    if terms.curvature_gap is not None:
        for level in range(1, n_levels - 1):
            gaps[level] = _ProductCache(lax.select(is_highest[level], terms.curvature_gap, zeros), columns)

    def multiply_each(caches: list[_ProductCache] | list[_ProductCache | None], *indices: int) -> Summands:
        return [None if cache is None else cache.multiply_columns(*indices) for cache in caches]

    return [
        [multiply_each(gradients, i) for i in local_indices],
        [[multiply_each(curvatures, i, j) for j in all_indices] for i in local_indices],
        [[multiply_each(gaps, i, j) for j in local_indices] for i in local_indices],
        [[row_curvature.multiply_columns(i, j) for j in shared_indices] for i in shared_indices],
        [row_gradient.multiply_columns(i) for i in shared_indices],
    ]


def count_sums(n_levels: int, r: int, q: int) -> int:
    """Return roughly how many sums over rows a Newton step needs, with r columns of z and q shared columns."""
    cutpoint_sum_count = (n_levels - 1) * (1 + r) * (2 + r + q)
    shared_sum_count = q * (q + 3) // 2
    return cutpoint_sum_count + shared_sum_count


def _count_step_sums(rows: SolverRows, n_levels: int) -> int:
    return count_sums(n_levels, len(rows.z), len(rows.x))


def sum_terms(compute_terms: Callable[[], RowTerms], rows: SolverRows, n_levels: int) -> RowSums:
    """Return the sums of a Newton step. The terms are passed as a function, so that they can be fused into the sums."""
    shared_count = len(rows.x)
    if not fused.should_fuse(count_sums(n_levels, len(rows.z), shared_count)):
        return sum_rows(compute_terms(), rows, n_levels)
    sums = RowSums._make(fused.compute_row_sums(lambda: _build_summands(compute_terms(), rows, n_levels)))
    # Without shared columns, the corner's nested list is empty and has lost an axis.
    return sums._replace(corner=sums.corner.reshape(shared_count, shared_count, len(rows.level)))


def compute_weighted_sum(compute_values: Callable[[], RowArray], rows: SolverRows, n_levels: int) -> BatchArray:
    """Return the sum over rows of the weights times ``compute_values()``."""
    if not fused.should_fuse(_count_step_sums(rows, n_levels)):
        return row_ops.sum_over_rows(rows.weights * compute_values())

    def split_terms() -> list[RowArray]:
        """XLA does not fuse a single sum, so the rows are divided between two."""
        terms = rows.weights * compute_values()
        return [xp.where(rows.has_upper, terms, 0), xp.where(rows.has_upper, 0, terms)]

    first_sum, second_sum = fused.compute_row_sums(split_terms)
    return first_sum + second_sum


def compute_weighted_moments(
    compute_values: Callable[[SolverRows], RowArray], rows: SolverRows, n_levels: int
) -> Array:
    """Return the (1 + r + q, r + q, batch) weighted cross-products of ``[values, z, x]`` with ``[z, x]``."""
    column_count = rows.design.shape[1]
    predictor_count = column_count - 1
    predictor_indices = range(1, column_count)

    def build_summands(block: SolverRows) -> list[Summands]:
        columns = batched_ops.unstack_array(block.design, 1)
        weighted_values = _ProductCache(block.weights * compute_values(block), columns)
        weights = _ProductCache(block.weights, columns)
        value_products = [weighted_values.multiply_columns(j) for j in predictor_indices]
        predictor_products = [[weights.multiply_columns(i, j) for j in predictor_indices] for i in predictor_indices]
        return [[value_products, *predictor_products]]

    def sum_block(block: SolverRows) -> Array:
        if fused.should_fuse(predictor_count * (predictor_count + 3) // 2):
            return fused.compute_row_sums(lambda: build_summands(block))[0]
        # The values overwrite the design's intercept, which avoids a concatenation.
        is_intercept = xp.arange(column_count)[:, None] == 0
        values = xla_hints.materialize(compute_values(block))[:, None]
        weighted_columns = block.weights[:, None] * xp.where(is_intercept, values, block.design)
        return block.multiply_design(weighted_columns, first_column=1)

    return rows.sum_in_blocks(sum_block, n_levels)
