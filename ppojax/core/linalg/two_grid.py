"""A bordered matrix plus a dense term that matters only in smooth directions, solved in time linear in the cutpoints.

A *basis* Z spans smooth functions of the cutpoints, and all the shared parameters. With the bordered part A and the
whole matrix M, the inverse is taken to be that of a two-grid method (Hackbusch 1985):

    inverse(A) + Z (inverse(Z' M Z) - inverse(Z' A Z)) Z'

There is one local parameter at each cutpoint.
"""

from typing import Annotated, NamedTuple

from jax import Array

from ppojax.core.kernels import batched_ops
from ppojax.core.kernels.backend import xp
from ppojax.core.kernels.design_ops import FlatMatrix, FlatVector, multiply_dense
from ppojax.core.kernels.shapes import BatchArray
from ppojax.core.linalg.bordered import BorderedMatrix, LinearSolution, ParameterVector
from ppojax.core.linalg.cholesky import apply_inverse, compute_inverse_cholesky

type CutpointBasis = Annotated[Array, "K-1, columns, batch"]


def restrict_vector(basis: CutpointBasis, vector: ParameterVector) -> FlatVector:
    """Return ``Z' vector``."""
    return xp.concatenate([batched_ops.contract_first_axis(basis, vector.local[0, :, None]), vector.shared])


def prolong_vector(basis: CutpointBasis, coarse: FlatVector) -> ParameterVector:
    """Return ``Z coarse``."""
    column_count = basis.shape[1]
    local = batched_ops.contract_first_axis(basis.swapaxes(0, 1), coarse[:column_count, None])
    return ParameterVector(local[None], coarse[column_count:])


def restrict_matrix(basis: CutpointBasis, matrix: BorderedMatrix) -> FlatMatrix:
    """Return ``Z' matrix Z``."""
    transposed = basis.swapaxes(0, 1)
    previous_rows = xp.concatenate([xp.zeros_like(basis[:1]), basis[:-1]])
    half_product = matrix.diagonal[0, 0, :, None] * basis / 2 + matrix.previous[0, 0, :, None] * previous_rows
    half_block = multiply_dense(transposed, half_product)
    border = multiply_dense(transposed, matrix.border[0].swapaxes(0, 1))
    local_rows = xp.concatenate([half_block + half_block.swapaxes(0, 1), border], axis=1)
    return xp.concatenate([local_rows, xp.concatenate([border.swapaxes(0, 1), matrix.corner], axis=1)])


def _factorize(matrix: FlatMatrix, drop_below: float = 0.0) -> tuple[Array, Array]:
    return compute_inverse_cholesky(matrix, batched_ops.get_diagonal(matrix), drop_below)


class TwoGridMatrix(NamedTuple):
    """A `SymmetricMatrix` of the form above. A column of zeros in the basis is ignored."""

    fine: BorderedMatrix  # A
    coarse: FlatMatrix  # Z' M Z
    basis: CutpointBasis
    shift: BatchArray  # as in `DenseMatrix`

    def add_diagonal(self, increments: ParameterVector) -> TwoGridMatrix:
        added = BorderedMatrix._make(xp.zeros_like(part) for part in self.fine).add_diagonal(increments)
        coarse = self.coarse + restrict_matrix(self.basis, added)
        return self._replace(fine=self.fine.add_diagonal(increments), coarse=coarse)

    def scale_diagonal(self, relative_increase: BatchArray) -> TwoGridMatrix:
        local, shared = self.fine.get_diagonal_entries()
        return self.add_diagonal(ParameterVector(relative_increase * local, relative_increase * shared))

    def factorize_restricted_part(self, drop_below: float = 0.0) -> Array:
        """Return the inverse Cholesky factor of ``Z' A Z``."""
        inverse_factor, _ = _factorize(restrict_matrix(self.basis, self.fine), drop_below)
        return inverse_factor

    def _compute_correction(
        self, factor: Array, right_side: ParameterVector, drop_below: float = 0.0
    ) -> ParameterVector:
        restricted = restrict_vector(self.basis, right_side)
        covered_part = apply_inverse(self.factorize_restricted_part(drop_below), restricted)
        return prolong_vector(self.basis, apply_inverse(factor, restricted) - covered_part)

    def solve(self, right_side: ParameterVector, *, drop_below: float = 0.0, stable: bool = True) -> LinearSolution:
        """Solve the system. The result's `schur_inverse_factor` is the inverse factor of `coarse`."""
        solution = self.fine.solve(right_side, drop_below=drop_below, stable=stable)
        factor, pivots = _factorize(self.coarse, drop_below)
        column_count = self.basis.shape[1]
        min_local_pivot = xp.where((self.basis != 0).any(0), pivots[:column_count], 1).min(0)
        return solution._replace(
            step=solution.step.add_scaled(1.0, self._compute_correction(factor, right_side, drop_below)),
            schur_inverse_factor=factor,
            pivots=ParameterVector(xp.minimum(solution.pivots.local, min_local_pivot), pivots[column_count:]),
        )

    def solve_many(self, right_sides: ParameterVector, *, stable: bool = True) -> ParameterVector:
        """Return the solutions for a batch of one matrix, and any number of `right_sides` on the batch axis."""
        factor, _ = _factorize(self.coarse)
        return self.fine.solve_many(right_sides, stable=stable).add_scaled(
            1.0, self._compute_correction(factor, right_sides)
        )
