"""Symmetric matrices without structure, and their modification to be positive definite."""

from typing import Annotated, NamedTuple

from jax import Array

from ppojax.core.kernels import batched_ops
from ppojax.core.kernels.backend import lax, xp
from ppojax.core.kernels.shapes import BatchArray
from ppojax.core.linalg.bordered import LinearSolution, ParameterVector
from ppojax.core.linalg.cholesky import apply_inverse, compute_inverse_cholesky

# A shift is the multiple of a matrix's absolute diagonal that is added to make it positive definite.
_INITIAL_SHIFT = 1e-4  # the first shift to try after 0
_SHIFT_GROWTH_FACTOR = 4  # multiplies the shift after each failure
_MAX_SHIFT = 1e6  # the search ends at this shift, even without success
_NEGATIVE_PIVOT_THRESHOLD = -1e-13  # a relative pivot below this is negative by more than rounding error


class DenseMatrix(NamedTuple):
    """A `SymmetricMatrix` without structure.

    Attributes:
        entries: the matrix, in the order of `ParameterVector.flatten`.
        shift: the shift that `make_positive_definite` found necessary, or 0.
    """

    entries: Annotated[Array, "parameters, parameters, batch"]
    shift: BatchArray

    def add_diagonal(self, increments: ParameterVector) -> DenseMatrix:
        """Return the matrix with `increments` added to its diagonal. They may be one (batch,) array for all entries."""
        diagonal = increments.flatten() if increments.local.ndim > 1 else increments.local
        identity = batched_ops.make_identity(len(self.entries), self.entries)
        return self._replace(entries=self.entries + diagonal * identity)

    def scale_diagonal(self, relative_increase: BatchArray) -> DenseMatrix:
        """Return the matrix with its diagonal multiplied by ``1 + relative_increase``."""
        identity = batched_ops.make_identity(len(self.entries), self.entries)
        return self._replace(entries=self.entries * (1 + relative_increase * identity))

    def zero_small_diagonal(self, threshold: float) -> DenseMatrix:
        """Return the matrix with 0 for each diagonal entry below `threshold`, so that `solve` drops its parameter."""
        is_diagonal = batched_ops.make_identity(len(self.entries), self.entries) > 0
        return self._replace(entries=xp.where(is_diagonal & (self.entries < threshold), 0, self.entries))

    def estimate_condition_number(self, solution: LinearSolution, inverse_block_factors: None) -> BatchArray:
        """Return the largest product of a diagonal entry and that of the inverse, as `BorderedMatrix` does."""
        variances = batched_ops.contract_first_axis(solution.schur_inverse_factor, solution.schur_inverse_factor)
        return (variances * batched_ops.get_diagonal(self.entries)).max(0)

    def solve(self, right_side: ParameterVector, *, drop_below: float = 0.0, stable: bool = True) -> LinearSolution:
        """Solve by Cholesky factorisation. The result's `schur_inverse_factor` covers all the parameters."""
        diagonal = batched_ops.get_diagonal(self.entries)
        inverse_factor, pivots = compute_inverse_cholesky(self.entries, diagonal, drop_below)
        return LinearSolution(
            step=right_side.unflatten(apply_inverse(inverse_factor, right_side.flatten())),
            coupling=inverse_factor[:0],
            schur_inverse_factor=inverse_factor,
            pivots=right_side.unflatten(pivots),
        )

    def solve_many(self, right_sides: ParameterVector, *, stable: bool = True) -> ParameterVector:
        """Return the solutions for a batch of one matrix, and any number of `right_sides` on the batch axis."""
        return self.solve(right_sides).step


class _ShiftState(NamedTuple):
    shift: BatchArray
    is_running: BatchArray


def make_positive_definite(entries: Array) -> DenseMatrix:
    """Add a growing multiple of the diagonal until Cholesky factorisation succeeds (Nocedal and Wright 2006, 3.4)."""
    magnitudes = xp.abs(batched_ops.get_diagonal(entries))
    diagonal_matrix = magnitudes * batched_ops.make_identity(len(entries), entries)

    def try_shift(state: _ShiftState) -> _ShiftState:
        _, pivots = compute_inverse_cholesky(entries + state.shift * diagonal_matrix, magnitudes)
        needs_larger_shift = (pivots < _NEGATIVE_PIVOT_THRESHOLD).any(0) & (state.shift < _MAX_SHIFT)
        larger_shift = xp.maximum(_SHIFT_GROWTH_FACTOR * state.shift, _INITIAL_SHIFT)
        return _ShiftState(xp.where(needs_larger_shift, larger_shift, state.shift), needs_larger_shift)

    zeros = xp.zeros_like(magnitudes[0])
    initial_state = _ShiftState(shift=zeros, is_running=zeros == 0)
    final_state = batched_ops.run_masked_loop(lambda state: state.is_running, try_shift, initial_state)
    shift = lax.stop_gradient(final_state.shift)
    # The first shift that succeeds may leave the matrix nearly singular, so twice as much is added.
    return DenseMatrix(entries=entries + 2 * shift * diagonal_matrix, shift=shift)
