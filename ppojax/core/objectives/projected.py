"""The bordered sums with a dense solve: the fast solver's route for large batches with a basis or the cauchit link.

The sums over rows are those of `BorderedObjective`, which compile to a third of the general objective's work. Only the
small system that results is made dense, so that it can be restricted to a basis or shifted if it is indefinite.
"""

import dataclasses

import numpy as np
from jax import Array

from ppojax.core.kernels import batched_ops
from ppojax.core.kernels.backend import lax, xp
from ppojax.core.linalg.bordered import BorderedMatrix, ParameterVector
from ppojax.core.linalg.dense import DenseMatrix, make_positive_definite
from ppojax.core.objectives.bordered import BorderedObjective
from ppojax.core.objectives.dense_solve import DenseSolveObjective
from ppojax.core.objectives.design import DenseSystem
from ppojax.core.parameters.layout import ParameterLayout
from ppojax.core.solvers.line_search import make_generic_line_search
from ppojax.core.solvers.objective import ConstraintTerms, QuadraticModel


def _project_system(layout: ParameterLayout, matrix: BorderedMatrix, gradient: ParameterVector) -> DenseSystem:
    """Return a system in the coefficients at the cutpoints as a dense one in the parameters."""
    cutpoint_count = gradient.local.shape[1]
    basis = np.eye(cutpoint_count) if layout.threshold_basis is None else layout.basis_matrix
    previous_basis = np.roll(basis, 1, axis=0)  # `matrix.previous` is 0 at the first cutpoint

    def sum_cutpoints(values: Array, weights: np.ndarray) -> Array:
        """Return the (..., weights' shape, batch) weighted sums of (..., K-1, batch) `values`."""
        by_cutpoint = xp.expand_dims(xp.moveaxis(values, -2, 0), tuple(range(-weights.ndim, -1)))
        factors = xp.expand_dims(xp.asarray(weights[..., None], values.dtype), tuple(range(1, values.ndim - 1)))
        return batched_ops.contract_first_axis(factors, by_cutpoint)

    neighbour_products = basis[:, :, None] * previous_basis[:, None]
    blocks = sum_cutpoints(matrix.diagonal, basis[:, :, None] * basis[:, None])
    blocks = blocks + sum_cutpoints(matrix.previous, neighbour_products + neighbour_products.swapaxes(1, 2))
    local = lax.collapse(lax.collapse(blocks.swapaxes(1, 2), 2, 4), 0, 2)
    border = lax.collapse(sum_cutpoints(matrix.border, basis).swapaxes(1, 2), 0, 2)
    local_rows = xp.concatenate([local, border], axis=1)
    shared_rows = xp.concatenate([border.swapaxes(0, 1), matrix.corner], axis=1)
    projected_gradient = ParameterVector(sum_cutpoints(gradient.local, basis), gradient.shared)
    return DenseSystem(xp.concatenate([local_rows, shared_rows]), projected_gradient.flatten())


@dataclasses.dataclass(frozen=True)
class ProjectedObjective(DenseSolveObjective, BorderedObjective):
    """A cumulative objective without intervals, dispersion or a prior, whose information is a `DenseMatrix`."""

    def compute_information(  # type: ignore[override]
        self, point: ParameterVector, constraints: ConstraintTerms | None = None
    ) -> tuple[DenseMatrix, ParameterVector]:
        problem = self.problem
        is_fixed = problem.is_fixed
        nothing_fixed = ParameterVector(xp.zeros_like(is_fixed.local[:, :1]), xp.zeros_like(is_fixed.shared))
        at_cutpoints = dataclasses.replace(self, problem=problem._replace(is_fixed=nothing_fixed))
        matrix, gradient = BorderedObjective.compute_information(at_cutpoints, point, constraints)
        return _project_system(problem.layout, matrix, gradient).fix_parameters(is_fixed)

    def build_quadratic_model(
        self, point: ParameterVector, constraints: ConstraintTerms | None = None
    ) -> QuadraticModel:
        matrix, gradient = self.compute_information(point, constraints)
        if not self.is_concave:
            matrix = make_positive_definite(matrix.entries)
        return QuadraticModel(matrix, gradient, lambda step: make_generic_line_search(self, point, step))

    @property
    def location_objective(self) -> BorderedObjective | None:
        if self.is_concave:
            return None
        objective_type = BorderedObjective if self.problem.layout.threshold_basis is None else ProjectedObjective
        return objective_type(self.problem, self.coordinates, "logit")
