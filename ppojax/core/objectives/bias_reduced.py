"""Bias reduction: the score, adjusted so that its root has no bias of order 1/n (Firth 1993; Kosmidis 2014).

Let f be the link's density, and v the variance of a row's predictor at cutpoint k. The adjustment transfers
``f' v / 2`` of each observation from level k + 1 to level k. It is the gradient of a penalty only for two levels under
the logit link.
"""

import dataclasses
from typing import ClassVar

from ppojax.core.kernels import batched_ops
from ppojax.core.kernels.backend import xp
from ppojax.core.kernels.cutpoint_grid import GridArray, compute_grid_variances
from ppojax.core.kernels.matmul_reductions import scatter_to_cutpoints, sum_cutpoints
from ppojax.core.kernels.shapes import RowArray
from ppojax.core.kernels.stages import run_as_kernel
from ppojax.core.linalg.bordered import ParameterVector
from ppojax.core.linalg.tridiagonal import compute_inverse_block_factors
from ppojax.core.objectives.bordered import BorderedObjective, apply_curvature_floor
from ppojax.core.objectives.expected_information import ExpectedTerms, compute_expected_terms, sum_expected_information
from ppojax.core.objectives.hessian import arrange_system, compute_row_terms
from ppojax.core.objectives.penalty import BorderedSystem
from ppojax.core.solvers.objective import ConstraintTerms, LineSearchFunction, QuadraticModel


@run_as_kernel
def _compute_relative_transfer(expected: ExpectedTerms, variances: GridArray) -> GridArray:
    """Return the weight that the adjustment transfers into each level, divided by that level's probability."""
    return xp.diff(expected.density_slope * variances / 2, axis=1) * expected.inverse_probability


@run_as_kernel
def _compute_leverage(expected: ExpectedTerms, variances: GridArray) -> RowArray:
    return batched_ops.contract_first_axis(
        expected.cutpoint_curvature.swapaxes(0, 1), variances[:, 1:-1].swapaxes(0, 1)
    )


@dataclasses.dataclass(frozen=True)
class BiasReducedObjective(BorderedObjective):
    """An objective whose gradient is the adjusted score, and whose information is the expected one."""

    is_gradient_system: ClassVar[bool] = False

    @run_as_kernel
    def _compute_weighted_variances(self, expected: ExpectedTerms, point: ParameterVector) -> GridArray:
        """Return the variance of each row's predictor at each cutpoint, times the row's share of the weight."""
        problem = self.problem
        layout = problem.layout
        matrix = sum_expected_information(problem, expected)
        solution = matrix.solve(point)  # only the factorisation is used
        schur_factor = solution.schur_inverse_factor

        coupling_factors = -batched_ops.multiply_matrices(solution.coupling, schur_factor.swapaxes(0, 1)[:, :, None])
        tau_factors = layout.sum_over_taus(schur_factor[:, layout.tau, None].swapaxes(0, 1) * problem.scores[:, None])
        scored_padding = ((0, 0), (0, len(layout.scored_columns)), (0, 0), (0, 0))
        variances = compute_grid_variances(
            problem.rows,
            local_factors=xp.pad(compute_inverse_block_factors(matrix.tridiagonal), scored_padding),
            shared_factors=xp.concatenate([coupling_factors, tau_factors]),
            x_factor=schur_factor[:, : layout.shared_column_count],
        )
        return variances * (problem.rows.weights / self.coordinates.total_weight[:, None])[:, None]

    def compute_information(self, point: ParameterVector, constraints: ConstraintTerms | None = None) -> BorderedSystem:
        """Return the expected information and the adjusted score."""
        expected = compute_expected_terms(self.problem, self.link, point)
        adjusted_score = self.build_quadratic_model(point, constraints).gradient
        return sum_expected_information(self.problem, expected, constraints), adjusted_score

    def build_quadratic_model(
        self, point: ParameterVector, constraints: ConstraintTerms | None = None
    ) -> QuadraticModel:
        problem = self.problem
        rows = problem.rows
        expected = compute_expected_terms(problem, self.link, point)
        variances = self._compute_weighted_variances(expected, point)
        adjustment = -expected.density * xp.diff(_compute_relative_transfer(expected, variances), axis=1)
        # The adjustment's curvature at constant leverage. Without it, steps on separated data overshoot.
        adjustment_curvature = _compute_leverage(expected, variances)[:, None] * expected.cutpoint_curvature

        predictors = problem.compute_predictors(point)
        terms = run_as_kernel(compute_row_terms)(rows, self.link, predictors)
        observed = run_as_kernel(apply_curvature_floor)(rows, predictors, terms)
        assert observed.curvature_gap is not None

        def convert_to_grid(upper: RowArray, lower: RowArray) -> GridArray:
            return scatter_to_cutpoints(upper, lower, rows, problem.level_count)

        sums = sum_cutpoints(
            convert_to_grid(observed.gradient_upper, observed.gradient_lower) + adjustment,
            convert_to_grid(observed.curvature_upper, observed.curvature_lower) + adjustment_curvature,
            convert_to_grid(observed.curvature_gap, 0 * observed.curvature_gap)[:, 1:],
            rows,
        )

        def make_line_search(step: ParameterVector) -> LineSearchFunction:
            """Return the log-likelihood along `step`, plus the adjustment as a constant linear term."""
            unadjusted = self.make_line_search(point, predictors, terms, step)
            adjustment_sums = sum_cutpoints(adjustment, expected.cutpoint_curvature, expected.gap_curvature, rows)
            slope = arrange_system(problem, adjustment_sums, None)[1].dot(step)
            return unadjusted._replace(
                compute_increase=lambda length: unadjusted.compute_increase(length) + length * slope,
                relative_gradient_change=self.compute_step_norm(step),
            )

        matrix, gradient = arrange_system(problem, sums, constraints)
        return QuadraticModel(matrix, gradient, make_line_search)
