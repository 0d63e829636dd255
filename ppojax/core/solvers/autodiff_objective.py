"""An `Objective` for any smooth function, with a dense Hessian by automatic differentiation. It needs JAX."""

import dataclasses
from collections.abc import Callable
from typing import Annotated

import jax
from jax import Array

from ppojax.core.kernels import batched_ops
from ppojax.core.kernels.backend import xp
from ppojax.core.kernels.blocks import map_in_chunks
from ppojax.core.kernels.shapes import BatchArray, ConstraintArray
from ppojax.core.linalg.bordered import ParameterVector, make_fixed_parameter_penalty
from ppojax.core.linalg.dense import DenseMatrix, make_positive_definite
from ppojax.core.solvers.line_search import make_generic_line_search
from ppojax.core.solvers.objective import ConstraintTerms, QuadraticModel


def compute_jacobian(
    function: Callable[[ParameterVector], ParameterVector], point: ParameterVector, size: int = 1
) -> tuple[ParameterVector, Annotated[Array, "inputs, outputs, batch"]]:
    """Return the value and the Jacobian of `function`, whose largest intermediate array has `size` elements."""
    value, apply_jacobian = jax.linearize(function, point)
    flat_point = point.flatten()
    parameter_count = len(flat_point)
    identity = batched_ops.make_identity(parameter_count, flat_point[None])
    unit_vectors = xp.broadcast_to(identity, (parameter_count, *flat_point.shape))

    def compute_column(unit_vector: Array) -> Array:
        return apply_jacobian(point.unflatten(unit_vector)).flatten()

    return value, map_in_chunks(compute_column, unit_vectors, size)


@dataclasses.dataclass(frozen=True)
class AutodiffObjective:
    """An `Objective` that is defined by its value. The attributes that are not listed here are those of `Objective`.

    Attributes:
        compute_value: the function to maximise.
        is_fixed: a mask of the parameters that keep their starting values.
        size: the number of elements in the largest intermediate array of `compute_value`. It limits how many columns
            of the Hessian are computed at once.
    """

    compute_value: Callable[[ParameterVector], BatchArray]
    compute_step_norm: Callable[[ParameterVector], BatchArray]
    is_fixed: ParameterVector
    compute_slacks: Callable[[ParameterVector], ConstraintArray]
    must_be_positive: ConstraintArray
    is_constrained: ConstraintArray
    size: int = 1
    is_concave: bool = False

    @staticmethod
    def make_unconstrained(
        compute_value: Callable[[ParameterVector], BatchArray], template: ParameterVector
    ) -> AutodiffObjective:
        """Return an objective without constraints, for parameters that are shaped like `template` and of order 1."""
        # The solvers need a constraint array that is not empty, so there is one constant slack, which is masked out.
        no_constraints = xp.zeros((1, 1, template.local.shape[-1]), bool)
        return AutodiffObjective(
            compute_value=compute_value,
            compute_step_norm=lambda step: xp.abs(step.flatten()).max(0),
            is_fixed=template.unflatten(xp.zeros(template.flatten().shape, bool)),
            compute_slacks=lambda point: point.local[:1, :1] * 0 + 1,
            must_be_positive=no_constraints,
            is_constrained=no_constraints,
        )

    def compute_exact_curvature(self, step: ParameterVector) -> float:
        """Return 0, because no term is known to be exactly quadratic."""
        return 0.0

    def compute_information(
        self, point: ParameterVector, constraints: ConstraintTerms | None = None
    ) -> tuple[DenseMatrix, ParameterVector]:
        """Return minus the Hessian, which may be indefinite, and the gradient of the objective plus `constraints`."""

        def compute_batch_total(parameters: ParameterVector) -> Array:
            """The data sets are independent, so the gradient of their sum holds the gradient of each."""
            total = self.compute_value(parameters).sum()
            if constraints is None:
                return total
            slack_changes = self.compute_slacks(parameters.add_scaled(-1.0, point))
            midpoint_gradient = constraints.gradient - constraints.curvature * slack_changes / 2
            return total + (slack_changes * midpoint_gradient).sum()

        gradient, hessian = compute_jacobian(jax.grad(compute_batch_total), point, self.size)
        matrix = DenseMatrix(entries=-(hessian + hessian.swapaxes(0, 1)) / 2, shift=xp.zeros_like(hessian[0, 0]))
        return matrix.add_diagonal(make_fixed_parameter_penalty(self.is_fixed, hessian.dtype)), gradient

    def build_quadratic_model(
        self, point: ParameterVector, constraints: ConstraintTerms | None = None
    ) -> QuadraticModel[DenseMatrix]:
        """Return the expansion around `point`, with its matrix shifted if it is not positive definite."""
        matrix, gradient = self.compute_information(point, constraints)
        return QuadraticModel(
            matrix=make_positive_definite(matrix.entries),
            gradient=gradient,
            make_line_search=lambda step: make_generic_line_search(self, point, step),
        )
