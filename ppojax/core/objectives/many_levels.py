"""Quadrature for a Y with thousands of levels, at a cost that is linear in their number.

Random effects make the information in the thresholds dense. But its bordered part penalises the square of the change in
every gap, so the dense part matters only for changes that are smooth along the cutpoints. This objective computes it
in a basis of linear splines, and solves by `linalg/two_grid.py`. The gradient is exact, and so are the estimates.
"""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np
from jax import Array

from ppojax.core.kernels import batched_ops, row_ops
from ppojax.core.kernels.backend import lax, xp
from ppojax.core.kernels.design_ops import FlatVector, TermArray, map_over_directions, sum_by_group
from ppojax.core.kernels.matmul_reductions import RowTerms
from ppojax.core.kernels.shapes import BatchArray
from ppojax.core.linalg.bordered import ParameterVector
from ppojax.core.linalg.dense import DenseMatrix
from ppojax.core.linalg.tridiagonal import compute_inverse_block_factors
from ppojax.core.linalg.two_grid import CutpointBasis, TwoGridMatrix, prolong_vector, restrict_matrix
from ppojax.core.model.spec import SPLINE_KNOT_COUNT
from ppojax.core.objectives.base import InverseInformation, ModelObjective
from ppojax.core.objectives.bordered import BorderedObjective
from ppojax.core.objectives.general import RowExpansion
from ppojax.core.objectives.hessian import assemble_system
from ppojax.core.objectives.problem import Problem
from ppojax.core.objectives.quadrature import QuadratureObjective
from ppojax.core.objectives.scaled_terms import Expansion
from ppojax.core.parameters.user_scale import UserCoefficients
from ppojax.core.parameters.variances import compute_bordered_variances, compute_dense_variances
from ppojax.core.solvers.objective import ConstraintTerms, NewtonStep

_MIN_LEVEL_WIDTH = 0.01  # relative to the mean; censoring can give a level a proportion of 0


def build_spline_basis(problem: Problem, cutpoint_count: BatchArray) -> CutpointBasis:
    """Return hat functions on the kept cutpoints, linear in the cumulative proportion. The tails have closer knots."""
    dtype = problem.level_proportions.dtype
    fractions = xp.asarray((1 - np.cos(np.linspace(0, np.pi, SPLINE_KNOT_COUNT)))[:, None] / 2, dtype)
    extra_count = xp.maximum(cutpoint_count - SPLINE_KNOT_COUNT, 0).astype(dtype)
    knots = xp.arange(SPLINE_KNOT_COUNT, dtype="int32")[:, None] + xp.round(extra_count * fractions).astype("int32")

    widths = lax.stop_gradient(problem.level_proportions[:-1]) + _MIN_LEVEL_WIDTH / problem.level_count
    positions = xp.cumsum(widths, axis=0)
    knot_positions = batched_ops.take_levels(positions, knots)
    ramps = xp.clip((positions[:, None] - knot_positions[:-1]) / xp.diff(knot_positions, axis=0), 0, 1)
    ones = xp.ones_like(positions[:, None])
    hats = -xp.diff(xp.concatenate([ones, ramps, xp.zeros_like(ones)], axis=1), axis=1)
    return xp.where(problem.is_fixed.local[0, :, None], 0, hats)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ManyLevelObjective(QuadratureObjective):
    """A cumulative model without a scale. Its `design` has the coefficients of `basis` in place of the thresholds."""

    basis: CutpointBasis

    compute_slacks = ModelObjective.compute_slacks
    compute_exact_curvature = ModelObjective.compute_exact_curvature
    add_linear_function = ModelObjective.add_linear_function

    @property
    def _bordered(self) -> BorderedObjective:
        return BorderedObjective(self.problem, self.coordinates, self.link)

    def compute_terms(self, vector: FlatVector) -> TermArray:
        terms, _, _ = self._bordered.evaluate_rows(self.problem.is_fixed.unflatten(vector))
        return terms

    def expand_terms(self, vector: FlatVector) -> RowExpansion:
        return RowExpansion(Expansion(self.compute_terms(vector), self.design.terms, None), None, self.design.shift)

    def compute_value(self, point: ParameterVector) -> BatchArray:
        return self._bordered.add_log_prior(self._compute_mean_log_likelihood(point.flatten()), point)

    def _build_system(  # type: ignore[override]
        self, point: ParameterVector, constraints: ConstraintTerms | None, use_floor: bool
    ) -> tuple[TwoGridMatrix, ParameterVector]:
        vector = point.flatten()
        expansion = self.expand_terms(vector)
        loadings = self.expand_loadings(vector)
        sums = self.sum_over_nodes(expansion, loadings)
        upper_gradient, lower_gradient, _ = batched_ops.unstack_array(sums.term_gradient, 1)
        terms = RowTerms(upper_gradient, -lower_gradient, *batched_ops.unstack_array(sums.term_curvature, 1))
        system = assemble_system(self.problem, lambda: terms, constraints)
        fine, gradient = self._bordered.add_prior_derivatives(system, point)

        effect_system = self.sum_effect_terms(expansion, loadings, sums)
        coarse = restrict_matrix(self.basis, fine) + effect_system.information
        factor_gradient = effect_system.gradient[self.basis.shape[1] :][self.problem.layout.group_factor]
        # The bordered part has no curvature in the factor. Any positive value there cancels in the two-grid inverse.
        placeholder = self.set_factor_entries(jax.tree.map(xp.zeros_like, point), xp.ones_like(factor_gradient))
        matrix = TwoGridMatrix(fine.add_diagonal(placeholder), coarse, self.basis, shift=xp.zeros_like(coarse[0, 0]))
        return matrix, self.set_factor_entries(gradient, factor_gradient)

    def make_step_matrix(  # type: ignore[override]
        self, information: TwoGridMatrix, point: ParameterVector, gradient: ParameterVector
    ) -> TwoGridMatrix:
        coarse_gradient = gradient._replace(local=xp.zeros_like(self.basis[:1]))  # only its shape is used
        coarse = DenseMatrix(information.coarse, information.shift)
        entries, shift = super().make_step_matrix(coarse, point, coarse_gradient)
        return information._replace(coarse=entries, shift=shift)

    def make_empty_step(self, template: ParameterVector) -> NewtonStep:
        step = self._bordered.make_empty_step(template)
        size = self.design.terms.shape[1]
        coarse = xp.zeros((size, size, template.shared.shape[1]), template.shared.dtype)
        matrix = TwoGridMatrix(step.matrix, coarse, self.basis, shift=coarse[0, 0])
        return NewtonStep(matrix, template, step.solution._replace(schur_inverse_factor=coarse))

    def compute_variances(self, point: ParameterVector, inverse: InverseInformation) -> UserCoefficients:
        matrix: TwoGridMatrix = inverse.step.matrix

        def compute_coarse_variances(factor: Array) -> UserCoefficients:
            directions = map_over_directions(
                lambda basis, row: prolong_vector(basis, row).flatten(), self.basis, factor
            )
            return compute_dense_variances(self.coordinates, point, directions)

        coarse = compute_coarse_variances(inverse.step.solution.schur_inverse_factor)
        covered = compute_coarse_variances(matrix.factorize_restricted_part())
        block_factors = compute_inverse_block_factors(matrix.fine.tridiagonal)
        fine = compute_bordered_variances(self.coordinates, matrix.fine.solve(point), block_factors)
        return coarse._replace(
            **{
                name: getattr(coarse, name) + (values - getattr(covered, name))
                for name, values in fine._asdict().items()
            }
        )

    def _replace_threshold_gradients(self, gradients: Array, by_cutpoint: Array) -> Array:
        """Return (design columns, count, batch) `gradients` with the (count, K-1, batch) ones of the thresholds."""
        return xp.concatenate([by_cutpoint.swapaxes(0, 1), gradients[self.basis.shape[1] :]])

    def complete_gradients(self, gradients: Array, compute_term_gradients: Callable[[], TermArray]) -> Array:
        rows = self.problem.rows
        upper, lower, _ = batched_ops.unstack_array(compute_term_gradients(), -2)
        level_count = self.problem.level_count
        by_cutpoint = (
            sum_by_group(upper, rows.level, level_count)[:, :-1] - sum_by_group(lower, rows.lowest, level_count)[:, 1:]
        )
        return self._replace_threshold_gradients(gradients, by_cutpoint)

    def compute_group_scores(self, vector: FlatVector) -> Array:
        sums = self.sum_over_nodes(self.expand_terms(vector), self.expand_loadings(vector))
        groups = self.effect_space.codes[0]
        group_weights = self.list_group_weights()[0]
        row_weights = row_ops.gather_by_level(group_weights, groups)
        upper, lower, _ = batched_ops.unstack_array(sums.term_gradient, 1)
        level_count = self.problem.level_count

        def sum_by_group_and_level(values: Array, level: Array) -> Array:
            per_copy = xp.where(row_weights > 0, values / row_weights, 0)
            sums = sum_by_group(per_copy, groups * level_count + level, len(group_weights) * level_count)
            return sums.reshape(len(group_weights), level_count, -1)

        rows = self.problem.rows
        by_cutpoint = (
            sum_by_group_and_level(upper, rows.level)[:, :-1] - sum_by_group_and_level(lower, rows.lowest)[:, 1:]
        )
        return self._replace_threshold_gradients(sums.group_scores, by_cutpoint)
