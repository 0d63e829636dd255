"""Positive definite block tridiagonal systems: the block of the information that belongs to the local parameters.

There are three algorithms. Block Cholesky factorisation is the general one, the Thomas algorithm is faster for
well-conditioned 1 x 1 blocks, and cyclic reduction suits a GPU with many cutpoints. For the term *inverse factor*, see
`cholesky`.
"""

from typing import Annotated, Any, NamedTuple

from jax import Array

from ppojax.core.kernels import xla_hints
from ppojax.core.kernels.backend import is_numpy, lax, xp
from ppojax.core.kernels.batched_ops import (
    get_diagonal,
    multiply_matrices,
    multiply_transposed,
    pad_level_axis,
    scan_recurrence,
    select_tree,
)
from ppojax.core.linalg import lapack
from ppojax.core.linalg.cholesky import compute_inverse_cholesky, compute_min_pivots

_MIN_CYCLIC_REDUCTION_CUTPOINTS = (
    32  # from this many, a GPU kernel launch or a NumPy call for each cutpoint is too slow
)
_CUTPOINT_AXIS = 2

BlockArray = Annotated[Array, "m, m, K-1, batch"]
RightSides = Annotated[Array, "m, columns, K-1, batch"]
PivotArray = Annotated[Array, "m, K-1, batch"]


class Tridiagonal(NamedTuple):
    """A symmetric block tridiagonal matrix.

    Attributes:
        diagonal: the block of each cutpoint with itself.
        previous: the block of each cutpoint with the one before it. It is symmetric, and 0 at the first cutpoint.
    """

    diagonal: BlockArray
    previous: BlockArray


def solve_tridiagonal(
    matrix: Tridiagonal, columns: RightSides, drop_below: float, stable: bool
) -> tuple[RightSides, PivotArray]:
    """Return the solution for each of `columns`, and the relative pivots. `SymmetricMatrix.solve` has the options."""
    if is_numpy():
        reference = get_diagonal(matrix.diagonal)
        result: Any = lapack.solve_banded(*matrix, columns, compute_min_pivots(reference, drop_below))  # type: ignore[arg-type, call-arg]
        if result is not None:
            solution, pivots = result
            return solution, pivots / reference
    if _should_use_cyclic_reduction(matrix):
        return _solve_cyclic_reduction(matrix, columns, drop_below)
    if len(columns) == 1 and not stable:
        return _solve_thomas(matrix, columns)
    return _solve_block_cholesky(matrix, columns, drop_below)


def compute_inverse_block_factors(matrix: Tridiagonal, stable: bool = True) -> BlockArray:
    """Return a factor F for each cutpoint, such that ``F' F`` is its diagonal block of the inverse of `matrix`.

    Parallel cyclic reduction (Hockney and Jesshope 1981) decouples all the cutpoints at once, in log2(K) steps.
    """
    reference = get_diagonal(matrix.diagonal)
    block_size, cutpoint_count = reference.shape[:2]
    if block_size == 1 and not stable and not _should_use_cyclic_reduction(matrix):
        return _compute_scalar_inverse_factors(matrix)

    def eliminate_neighbours(remainder: Tridiagonal, stride: Array) -> tuple[Tridiagonal, None]:
        inverse_factor, _ = compute_inverse_cholesky(remainder.diagonal, reference)
        return _eliminate_cutpoints(remainder, inverse_factor, stride).remainder, None

    decoupled, _ = lax.scan(eliminate_neighbours, matrix, _make_strides(cutpoint_count - 1))
    inverse_factor, _ = compute_inverse_cholesky(decoupled.diagonal, reference)
    return inverse_factor


def _should_use_cyclic_reduction(matrix: Tridiagonal) -> bool:
    is_loop_slow = is_numpy() or not xla_hints.is_on_cpu()
    return is_loop_slow and matrix.diagonal.shape[_CUTPOINT_AXIS] >= _MIN_CYCLIC_REDUCTION_CUTPOINTS


class _CholeskyRow(NamedTuple):
    """One cutpoint's block row of the Cholesky factorisation, after forward substitution."""

    inverse_factor: Array
    coupling: Array  # the transpose of the Cholesky factor's block for this cutpoint and the previous one
    reduced_columns: Array


def _solve_block_cholesky(matrix: Tridiagonal, columns: RightSides, drop_below: float) -> tuple[RightSides, PivotArray]:
    """Solve by block Cholesky factorisation (Golub and Van Loan 2013, 4.5).

    It is backward stable, which the large curvatures of a barrier require.
    """

    def eliminate_forward(
        carry: tuple[Array, Array], blocks: tuple[Array, Array, Array]
    ) -> tuple[tuple[Array, Array], tuple[_CholeskyRow, Array]]:
        previous_factor, previous_columns = carry
        diagonal, off_diagonal, right_sides = blocks
        coupling = multiply_matrices(previous_factor, off_diagonal)
        schur_complement = diagonal - multiply_transposed(coupling, coupling)
        inverse_factor, pivots = compute_inverse_cholesky(schur_complement, get_diagonal(diagonal), drop_below)
        residuals = right_sides - multiply_transposed(coupling, previous_columns)
        reduced_columns = multiply_matrices(inverse_factor, residuals)
        return (inverse_factor, reduced_columns), (_CholeskyRow(inverse_factor, coupling, reduced_columns), pivots)

    def substitute_backward(correction: Array, row: _CholeskyRow) -> tuple[Array, Array]:
        solution = multiply_transposed(row.inverse_factor, row.reduced_columns - correction)
        return multiply_matrices(row.coupling, solution), solution

    diagonal, off_diagonal, right_sides = (xp.moveaxis(blocks, _CUTPOINT_AXIS, 0) for blocks in (*matrix, columns))
    zero_block = xp.zeros(off_diagonal.shape[1:], off_diagonal.dtype)
    zero_columns = xp.zeros(right_sides.shape[1:], right_sides.dtype)
    _, eliminated = lax.scan(eliminate_forward, (zero_block, zero_columns), (diagonal, off_diagonal, right_sides))
    rows, pivots = eliminated
    _, solution = lax.scan(substitute_backward, zero_columns, rows, reverse=True)
    return xp.moveaxis(solution, 0, _CUTPOINT_AXIS), xp.moveaxis(pivots, 0, 1)


def _compute_scalar_pivots(diagonal: Array, off_diagonal: Array, reverse: bool = False) -> Array:
    """Return the (K-1, batch) pivots of Gaussian elimination on 1 x 1 blocks, from the last cutpoint if `reverse`."""

    def compute_pivot(previous_pivot: Array, entry: Array, squared_off_diagonal: Array) -> Array:
        return entry - squared_off_diagonal / previous_pivot

    return scan_recurrence(compute_pivot, xp.ones_like(diagonal[0]), diagonal, off_diagonal**2, reverse=reverse)


def _solve_thomas(matrix: Tridiagonal, columns: RightSides) -> tuple[RightSides, PivotArray]:
    """Solve a system of 1 x 1 blocks by the Thomas algorithm. Every relative pivot is reported as 1.

    LAPACK's version would process the data sets and the columns one at a time.
    """
    diagonal = matrix.diagonal[0, 0]
    previous = matrix.previous[0, 0]
    right_sides = columns[0].swapaxes(0, 1)
    inverse_pivots = 1 / _compute_scalar_pivots(diagonal, previous)
    forward_multipliers = previous * pad_level_axis(inverse_pivots[:-1], 1, 0)
    backward_multipliers = pad_level_axis(previous[1:], 0, 1) * inverse_pivots

    def substitute_values(values: Array, multipliers: Array, reverse: bool) -> Array:
        return scan_recurrence(
            lambda neighbour, value, multiplier: value - multiplier * neighbour,
            xp.zeros_like(right_sides[0]),
            values,
            multipliers[:, None],
            reverse=reverse,
        )

    reduced = substitute_values(right_sides, forward_multipliers, reverse=False) * inverse_pivots[:, None]
    solution = substitute_values(reduced, backward_multipliers, reverse=True)
    return solution.swapaxes(0, 1)[None], xp.ones_like(matrix.diagonal[0])


def _compute_scalar_inverse_factors(matrix: Tridiagonal) -> BlockArray:
    """Return the square root of the inverse's diagonal, from an elimination in each direction (Meurant 1992)."""
    diagonal = matrix.diagonal[0, 0]
    previous = matrix.previous[0, 0]
    following = pad_level_axis(previous[1:], 0, 1)
    forward_pivots = _compute_scalar_pivots(diagonal, previous)
    backward_pivots = _compute_scalar_pivots(diagonal, following, reverse=True)
    schur_complements = forward_pivots + backward_pivots - diagonal
    return 1 / xp.sqrt(schur_complements.reshape(matrix.diagonal.shape))


class _Elimination(NamedTuple):
    """The result of one step of cyclic reduction."""

    remainder: Tridiagonal  # couples the cutpoints that are twice the stride apart
    previous_coupling: BlockArray  # the inverse factor times the block with the cutpoint one stride before
    next_coupling: BlockArray  # the same for the cutpoint one stride after


class _CyclicFactor(NamedTuple):
    """What back substitution needs, recorded for each cutpoint in the step that eliminates it."""

    inverse_factor: BlockArray
    previous_coupling: BlockArray
    next_coupling: BlockArray
    reduced_columns: RightSides
    pivots: PivotArray


class _ReductionState(NamedTuple):
    remainder: Tridiagonal
    columns: RightSides
    factor: _CyclicFactor


def _shift_cutpoints(blocks: Array, offset: Array) -> Array:
    """Move each cutpoint's block `offset` cutpoints later. A block that wraps around is 0, or is multiplied by 0."""
    return xp.roll(blocks, offset, axis=_CUTPOINT_AXIS)


def _make_strides(maximum: int) -> Array:
    """Return the powers of 2 from 1 to at most `maximum`."""
    return xp.array([2**exponent for exponent in range(maximum.bit_length())], "int32")


def _eliminate_cutpoints(matrix: Tridiagonal, inverse_factor: BlockArray, stride: Array) -> _Elimination:
    """Eliminate each cutpoint whose `inverse_factor` is not 0 from the equations of the cutpoints `stride` away."""
    previous_coupling = multiply_matrices(inverse_factor, matrix.previous)
    next_coupling = multiply_matrices(inverse_factor, _shift_cutpoints(matrix.previous, -stride).swapaxes(0, 1))
    from_previous = _shift_cutpoints(multiply_transposed(next_coupling, next_coupling), stride)
    from_next = _shift_cutpoints(multiply_transposed(previous_coupling, previous_coupling), -stride)
    remainder = Tridiagonal(
        diagonal=matrix.diagonal - (from_previous + from_next),
        previous=-_shift_cutpoints(multiply_transposed(next_coupling, previous_coupling), stride),
    )
    return _Elimination(remainder, previous_coupling, next_coupling)


def _solve_cyclic_reduction(
    matrix: Tridiagonal, columns: RightSides, drop_below: float
) -> tuple[RightSides, PivotArray]:
    """Solve by cyclic reduction (Heller 1976): each of log2(K) steps eliminates every second remaining cutpoint."""
    cutpoint_count = columns.shape[_CUTPOINT_AXIS]
    reference = get_diagonal(matrix.diagonal)
    strides = _make_strides(cutpoint_count)
    # A cutpoint is eliminated at the largest power of 2 that divides its position, counted from 1.
    positions = xp.arange(1, 1 + cutpoint_count, dtype="int32")[:, None]
    elimination_strides = positions & -positions

    def eliminate_forward(state: _ReductionState, stride: Array) -> tuple[_ReductionState, None]:
        inverse_factor, pivots = compute_inverse_cholesky(state.remainder.diagonal, reference, drop_below)
        inverse_factor = xp.where(elimination_strides == stride, inverse_factor, 0)
        remainder, previous_coupling, next_coupling = _eliminate_cutpoints(state.remainder, inverse_factor, stride)
        reduced_columns = multiply_matrices(inverse_factor, state.columns)
        from_previous = _shift_cutpoints(multiply_transposed(next_coupling, reduced_columns), stride)
        from_next = _shift_cutpoints(multiply_transposed(previous_coupling, reduced_columns), -stride)
        factor = _CyclicFactor(inverse_factor, previous_coupling, next_coupling, reduced_columns, pivots)
        next_state = _ReductionState(
            remainder=remainder,
            columns=state.columns - (from_previous + from_next),
            factor=select_tree(elimination_strides == stride, factor, state.factor),
        )
        return next_state, None

    zero_factor = _CyclicFactor(
        inverse_factor=xp.zeros_like(matrix.diagonal),
        previous_coupling=xp.zeros_like(matrix.diagonal),
        next_coupling=xp.zeros_like(matrix.diagonal),
        reduced_columns=xp.zeros_like(columns),
        pivots=xp.zeros_like(reference),
    )
    final_state, _ = lax.scan(eliminate_forward, _ReductionState(matrix, columns, zero_factor), strides)
    factor = final_state.factor

    def substitute_backward(solution: RightSides, stride: Array) -> tuple[RightSides, None]:
        from_previous = multiply_matrices(factor.previous_coupling, _shift_cutpoints(solution, stride))
        from_next = multiply_matrices(factor.next_coupling, _shift_cutpoints(solution, -stride))
        values = multiply_transposed(factor.inverse_factor, factor.reduced_columns - (from_previous + from_next))
        return xp.where(elimination_strides == stride, values, solution), None

    solution, _ = lax.scan(substitute_backward, xp.zeros_like(columns), strides, reverse=True)
    return solution, factor.pivots
