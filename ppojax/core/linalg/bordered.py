"""Positive definite systems that are block tridiagonal with a dense border, solved in time linear in the cutpoints.

A parameter is *local* if it belongs to one cutpoint, and *shared* if it applies to all. There are m local parameters at
each of K - 1 cutpoints, and q shared ones. A row of data involves only two adjacent cutpoints, so the information is

    [ tridiagonal  border ]    local
    [ border'      corner ]    shared
"""

from typing import Annotated, NamedTuple, Protocol, Self

import jax
from jax import Array
from jax.typing import DTypeLike

from ppojax.core.kernels import batched_ops, xla_hints
from ppojax.core.kernels.backend import xp
from ppojax.core.kernels.shapes import BatchArray
from ppojax.core.linalg.cholesky import apply_inverse, compute_inverse_cholesky
from ppojax.core.linalg.tridiagonal import Tridiagonal, solve_tridiagonal


class ParameterVector(NamedTuple):
    """One value for each parameter, in the solver's coordinates."""

    local: Annotated[Array, "m, K-1, batch"]
    shared: Annotated[Array, "q, batch"]

    def add_scaled(self, length: BatchArray | float, step: ParameterVector) -> ParameterVector:
        """Return ``self + length * step``."""
        return ParameterVector(local=self.local + length * step.local, shared=self.shared + length * step.shared)

    def dot(self, other: ParameterVector) -> BatchArray:
        """Return the inner product for each data set."""
        local_product = batched_ops.sum_level_axis(batched_ops.contract_first_axis(self.local, other.local))
        return local_product + batched_ops.contract_first_axis(self.shared, other.shared)

    def flatten(self) -> Annotated[Array, "parameters, batch"]:
        """Return the local values followed by the shared ones, as one array."""
        return xp.concatenate([self.local.reshape(-1, self.local.shape[-1]), self.shared])

    def unflatten(self, values: Annotated[Array, "parameters, batch"]) -> ParameterVector:
        """Return `values` as a vector with the same parameters as this one. It is the inverse of `flatten`."""
        local_count = len(values) - len(self.shared)
        local = values[:local_count].reshape(*self.local.shape[:2], values.shape[-1])
        return ParameterVector(local=local, shared=values[local_count:])

    def find_minimum(self) -> BatchArray:
        """Return the smallest value for each data set."""
        return xp.minimum(self.local.min((0, 1)), self.shared.min(0, initial=xp.inf))


def make_fixed_parameter_penalty(is_fixed: ParameterVector, dtype: DTypeLike) -> ParameterVector:
    """Return a diagonal to add to a matrix, so large where `is_fixed` that those steps and variances vanish."""
    penalty = xp.finfo(dtype).max ** 0.5
    return ParameterVector(local=xp.where(is_fixed.local, penalty, 0), shared=xp.where(is_fixed.shared, penalty, 0))


class LinearSolution(NamedTuple):
    """The solution of a linear system, and the by-products of the factorisation that give variances.

    Attributes:
        step: the solution.
        coupling: the inverse of the tridiagonal block times the border.
        schur_inverse_factor: the inverse Cholesky factor F of the Schur complement. ``F' F`` is the shared
            parameters' block of the matrix's inverse.
        pivots: each pivot as a fraction of its diagonal entry. One near 0 holds only rounding error.
    """

    step: ParameterVector
    coupling: Annotated[Array, "m, q, K-1, batch"]
    schur_inverse_factor: Annotated[Array, "q, q, batch"]
    pivots: ParameterVector


class SymmetricMatrix(Protocol):
    """The operations that the solvers need on a symmetric matrix over the parameters."""

    def add_diagonal(self, increments: ParameterVector, /) -> Self:
        """Return the matrix with `increments` added to its diagonal."""

    def scale_diagonal(self, relative_increase: BatchArray, /) -> Self:
        """Return the matrix with its diagonal multiplied by ``1 + relative_increase``."""

    def solve(self, right_side: ParameterVector, /, *, drop_below: float = 0.0, stable: bool = True) -> LinearSolution:
        """Solve ``matrix @ step = right_side`` for a positive semidefinite matrix.

        Args:
            right_side: the right-hand side.
            drop_below: a parameter whose relative pivot is at most this is dropped, and its step is 0.
            stable: True is required for an ill-conditioned or singular matrix. If False, a faster algorithm may be
                used, which drops no local parameter and reports every local pivot as 1.
        """


class BorderedMatrix(NamedTuple):
    """A `SymmetricMatrix` with the structure above. `diagonal` and `previous` are the blocks of a `Tridiagonal`."""

    diagonal: Annotated[Array, "m, m, K-1, batch"]
    previous: Annotated[Array, "m, m, K-1, batch"]
    border: Annotated[Array, "m, q, K-1, batch"]
    corner: Annotated[Array, "q, q, batch"]

    @property
    def tridiagonal(self) -> Tridiagonal:
        """The block of the local parameters."""
        return Tridiagonal(self.diagonal, self.previous)

    def get_diagonal_entries(self) -> ParameterVector:
        """Return the main diagonal."""
        return ParameterVector(batched_ops.get_diagonal(self.diagonal), batched_ops.get_diagonal(self.corner))

    def add_diagonal(self, increments: ParameterVector) -> BorderedMatrix:
        """Return the matrix with `increments` added to its diagonal."""
        return self._replace(
            diagonal=self.diagonal + increments.local * batched_ops.make_identity(len(self.diagonal), self.diagonal),
            corner=self.corner + increments.shared * batched_ops.make_identity(len(self.corner), self.corner),
        )

    def scale_diagonal(self, relative_increase: BatchArray) -> BorderedMatrix:
        """Return the matrix with its diagonal multiplied by ``1 + relative_increase``."""
        increments = (relative_increase * entries for entries in self.get_diagonal_entries())
        return self.add_diagonal(ParameterVector(*increments))

    def zero_small_diagonal(self, threshold: float) -> BorderedMatrix:
        """Return the matrix with 0 for each diagonal entry below `threshold`, so that `solve` drops its parameter."""
        increments = (xp.where(entries < threshold, -entries, 0) for entries in self.get_diagonal_entries())
        return self.add_diagonal(ParameterVector(*increments))

    def estimate_condition_number(self, solution: LinearSolution, inverse_block_factors: Array) -> BatchArray:
        """Return the largest product of a diagonal entry and that of the inverse, which multiplies rounding error.

        Args:
            solution: the result of `solve` for any right-hand side.
            inverse_block_factors: the result of `compute_inverse_block_factors` for the tridiagonal block.
        """
        schur_factor = solution.schur_inverse_factor
        coupled_factor = batched_ops.multiply_matrices(schur_factor[:, :, None], solution.coupling.swapaxes(0, 1))
        # For a factor F, the diagonal of F' F is the sum of squares of each column.
        conditional_variances = batched_ops.contract_first_axis(inverse_block_factors, inverse_block_factors)
        coupled_variances = batched_ops.contract_first_axis(coupled_factor, coupled_factor)
        shared_variances = batched_ops.contract_first_axis(schur_factor, schur_factor)
        entries = self.get_diagonal_entries()
        inflation_factors = ParameterVector(
            local=(conditional_variances + coupled_variances) * entries.local,
            shared=shared_variances * entries.shared,
        )
        return inflation_factors.flatten().max(0)

    def solve(self, right_side: ParameterVector, *, drop_below: float = 0.0, stable: bool = True) -> LinearSolution:
        """Solve by block elimination of the local parameters. See `SymmetricMatrix.solve` for the arguments."""
        # Solve the tridiagonal block for the border's q columns and, in the last column, the local right-hand side.
        columns = xp.concatenate([self.border, right_side.local[:, None]], axis=1)
        solved_columns, local_pivots = solve_tridiagonal(self.tridiagonal, columns, drop_below, stable)

        # Solve the Schur complement for the shared parameters.
        corrections = batched_ops.compute_gram(_flatten_local_axes(self.border), _flatten_local_axes(solved_columns))
        schur_complement = self.corner - corrections[:, :-1]
        inverse_factor, shared_pivots = compute_inverse_cholesky(
            schur_complement, batched_ops.get_diagonal(self.corner), drop_below
        )
        shared = xla_hints.materialize_small(apply_inverse(inverse_factor, right_side.shared - corrections[:, -1]))

        # Substitute them back for the local parameters.
        coupling = solved_columns[:, :-1]
        local = solved_columns[:, -1] - batched_ops.contract_first_axis(coupling.swapaxes(0, 1), shared[:, None, None])
        return LinearSolution(
            step=ParameterVector(local, shared),
            coupling=coupling,
            schur_inverse_factor=inverse_factor,
            pivots=ParameterVector(local_pivots, shared_pivots),
        )

    def solve_many(self, right_sides: ParameterVector, *, stable: bool = True) -> ParameterVector:
        """Return the solutions for a batch of one matrix, and any number of `right_sides` on the batch axis."""
        factorisation = self.solve(jax.tree.map(lambda values: values[..., :1], right_sides), stable=stable)
        columns = right_sides.local.swapaxes(1, 2)[..., None]
        solved_columns, _ = solve_tridiagonal(self.tridiagonal, columns, 0.0, stable)
        corrections = batched_ops.compute_gram(_flatten_local_axes(self.border), _flatten_local_axes(solved_columns))
        shared = apply_inverse(factorisation.schur_inverse_factor, right_sides.shared - corrections[..., 0])
        from_shared = batched_ops.einsum("mqk,qc->mkc", factorisation.coupling[..., 0], shared)
        return ParameterVector(solved_columns[..., 0].swapaxes(1, 2) - from_shared, shared)


def _flatten_local_axes(blocks: Array) -> Array:
    """Rearrange (m, columns, K-1, batch) blocks to (columns, local parameters, batch)."""
    block_size, column_count, cutpoint_count, batch_size = blocks.shape
    return blocks.swapaxes(0, 1).reshape(column_count, block_size * cutpoint_count, batch_size)
