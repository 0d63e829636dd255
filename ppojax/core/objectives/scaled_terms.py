"""Linear functions of the parameters that are divided by a scale, and the chain rule through them.

With scale effects, a row's predictors, its offset, its random intercept and the rows of a prior all have this form.
"""

from typing import Annotated, NamedTuple

from jax import Array

from ppojax.core.kernels import batched_ops, special
from ppojax.core.kernels.backend import xp
from ppojax.core.kernels.design_ops import (
    DesignArray,
    FlatMatrix,
    FlatVector,
    TermArray,
    apply_design,
    sum_outer_products,
)
from ppojax.core.objectives.design import DenseSystem, sum_linear_terms


class LogScale(NamedTuple):
    """The log of each row's scale, as a linear function of zeta."""

    columns: Annotated[Array, "batch, t, 1, n"]
    start: int  # the index of zeta in the flattened parameters

    def compute_inverse_scale(self, vector: FlatVector) -> TermArray:
        zeta = vector[self.start : self.start + self.columns.shape[1]]
        return special.exp(-apply_design(self.columns, zeta))

    def pad_to_parameters(self, values: Array, parameter_count: int, axis: int) -> Array:
        """Return `values`, which have an entry for each zeta on `axis`, with zeros for the other parameters."""
        trailing_count = parameter_count - self.start - self.columns.shape[1]
        return batched_ops.pad_level_axis(values.swapaxes(axis, -2), self.start, trailing_count).swapaxes(axis, -2)


class Expansion(NamedTuple):
    """The values of `ScaledTerms` at one point, with their derivatives."""

    values: TermArray
    jacobian: DesignArray
    log_scale: LogScale | None

    def sum_second_derivatives(self, weights: TermArray) -> FlatMatrix | float:
        """Return the sum of each term's Hessian times its weight.

        For a term f with the gradient J, and the gradient S of its log scale, the Hessian is ``-(S H' + H S')`` with
        ``H = J + f S / 2``.
        """
        if self.log_scale is None:
            return 0.0
        parameter_count = self.jacobian.shape[1]
        columns = self.log_scale.columns
        half_terms = self.log_scale.pad_to_parameters(columns * self.values[:, None] / 2, parameter_count, axis=1)
        products = sum_outer_products(columns * weights[:, None], self.jacobian + half_terms)
        products = self.log_scale.pad_to_parameters(products, parameter_count, axis=0)
        return -(products + products.swapaxes(0, 1))

    def sum_derivatives(self, gradient: TermArray, curvature: TermArray) -> DenseSystem:
        """Return the system of a function with this `gradient` and diagonal `curvature` in the terms."""
        system = sum_linear_terms(self.jacobian, gradient, curvature)
        return system._replace(information=system.information - self.sum_second_derivatives(gradient))


class ScaledTerms(NamedTuple):
    """The functions ``(design @ parameters + constant) / scale``. None means a constant of 0, or a scale of 1."""

    design: DesignArray
    constant: TermArray | None = None
    log_scale: LogScale | None = None

    def evaluate(self, vector: FlatVector) -> TermArray:
        values = apply_design(self.design, vector)
        if self.constant is not None:
            values = values + self.constant
        return values if self.log_scale is None else values * self.log_scale.compute_inverse_scale(vector)

    def expand(self, vector: FlatVector) -> Expansion:
        values = self.evaluate(vector)
        log_scale = self.log_scale
        if log_scale is None:
            return Expansion(values, self.design, log_scale)
        through_scale = log_scale.pad_to_parameters(log_scale.columns * values[:, None], len(vector), axis=1)
        return Expansion(
            values, self.design * log_scale.compute_inverse_scale(vector)[:, None] - through_scale, log_scale
        )


def make_constant_design(coefficients: Array, like: TermArray) -> DesignArray:
    """Return the design of one term, which has the same (parameters,) `coefficients` in every row of `like`."""
    batch_size, _, row_count = like.shape
    column = xp.asarray(coefficients, like.dtype)[:, None, None]
    return xp.broadcast_to(column, (batch_size, len(column), 1, row_count))
