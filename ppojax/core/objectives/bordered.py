"""The objective of a plain cumulative model. A Newton step is linear in the rows and the levels.

Its parameters are the thresholds themselves, in which it is concave. In the softplus increments it is not.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
from jax import Array

from ppojax.core.kernels import batched_ops, row_ops
from ppojax.core.kernels.backend import is_numpy, xp
from ppojax.core.kernels.design_ops import TermArray
from ppojax.core.kernels.matmul_reductions import RowSums, RowTerms
from ppojax.core.kernels.reductions import compute_weighted_sum, sum_terms
from ppojax.core.kernels.rows import Interval, SolverRows
from ppojax.core.kernels.shapes import BatchArray, RowArray
from ppojax.core.kernels.stages import run_as_kernel
from ppojax.core.linalg.bordered import BorderedMatrix, LinearSolution, ParameterVector
from ppojax.core.linalg.tridiagonal import compute_inverse_block_factors
from ppojax.core.model.families import Margins
from ppojax.core.model.likelihood import compute_feasible_log_probability, compute_row_log_probability
from ppojax.core.model.links import get_link
from ppojax.core.objectives.base import RELATIVE_CURVATURE_FLOOR, InverseInformation, ModelObjective
from ppojax.core.objectives.hessian import arrange_system, assemble_system, compute_row_terms
from ppojax.core.objectives.penalty import BorderedSystem
from ppojax.core.parameters.user_scale import UserCoefficients
from ppojax.core.parameters.variances import compute_bordered_variances
from ppojax.core.solvers.objective import ConstraintTerms, LineSearchFunction, NewtonStep, QuadraticModel

_NEGLIGIBLE_GRADIENT = 1e-14


def apply_curvature_floor(rows: SolverRows, predictors: Interval, terms: RowTerms) -> RowTerms:
    """Give every row some curvature. A row with a tiny probability has a gradient but none, and so an infinite step."""
    floor = RELATIVE_CURVATURE_FLOOR * xp.abs(terms.gradient_upper + terms.gradient_lower)
    floor = floor / (1 + xp.abs(predictors.upper) + xp.abs(predictors.lower))
    return terms._replace(
        curvature_upper=xp.where(rows.has_upper, xp.maximum(terms.curvature_upper, floor), 0),
        curvature_lower=xp.where(rows.has_lower, xp.maximum(terms.curvature_lower, floor), 0),
    )


def _compute_relative_gradient_change(terms: RowTerms, change: Interval, row_norms: RowArray) -> BatchArray:
    """Return the largest fraction by which a `change` in the predictors alters the gradient of any row."""

    def divide_by_gradient(gradient_change: RowArray, gradient: RowArray) -> RowArray:
        return xp.where(xp.abs(gradient) * row_norms > _NEGLIGIBLE_GRADIENT, xp.abs(gradient_change / gradient), 0)

    assert terms.curvature_gap is not None and change.gap is not None
    through_gap = terms.curvature_gap * change.gap
    upper = divide_by_gradient(terms.curvature_upper * change.upper + through_gap, terms.gradient_upper)
    lower = divide_by_gradient(terms.curvature_lower * change.lower - through_gap, terms.gradient_lower)
    return row_ops.find_row_maximum(xp.maximum(upper, lower))


@dataclasses.dataclass(frozen=True)
class BorderedObjective(ModelObjective):
    """An objective whose Hessian is block tridiagonal with a dense border."""

    # If not None, it replaces `sum_row_derivatives`. Mixed precision uses this.
    sum_rows: Callable[[ParameterVector, bool], RowSums] | None = None

    @property
    def _has_separate_gap_term(self) -> bool:
        """Whether the log-likelihood has a term in the gap alone, equal for all rows of a level.

        That holds for the logit link without z. The term is then evaluated once for each level, and not for each row.
        On NumPy that would take another executable.
        """
        return get_link(self.link).gap_term is not None and not self.problem.has_varying_slopes and not is_numpy()

    def _compute_gap_terms(self, gaps: Array) -> Array:
        gap_term = get_link(self.link).gap_term
        assert gap_term is not None
        is_interior = self.problem.is_ordered[0]
        return xp.where(is_interior, self.problem.uncensored_proportions * gap_term(xp.where(is_interior, gaps, 1)), 0)

    def _compute_predictors(self, rows: SolverRows, point: ParameterVector, include_gap: bool) -> Interval:
        predictors = self.problem._replace(rows=rows).compute_predictors(point)
        return predictors if include_gap else predictors._replace(gap=None)

    def _sum_log_probabilities(self, rows: SolverRows, compute_predictors: Callable[[], Interval]) -> BatchArray:
        """Return the rows' weighted sum. The predictors are a function, so that they can be fused into the sum."""

        def compute_terms() -> RowArray:
            return compute_row_log_probability(self.link, compute_predictors(), rows.has_upper, rows.has_lower)

        return compute_weighted_sum(compute_terms, rows, self.problem.level_count)

    def compute_log_likelihood(self, point: ParameterVector) -> BatchArray:
        include_gap = not self._has_separate_gap_term

        def sum_block(rows: SolverRows) -> BatchArray:
            return self._sum_log_probabilities(rows, lambda: self._compute_predictors(rows, point, include_gap))

        log_likelihood = self.problem.rows.sum_in_blocks(sum_block, self.problem.level_count)
        if self._has_separate_gap_term:
            log_likelihood = log_likelihood + batched_ops.sum_level_axis(
                self._compute_gap_terms(self.compute_slacks(point)[0])
            )
        return log_likelihood

    def add_log_prior(self, log_likelihood: Array, point: ParameterVector) -> Array:
        penalty = self.problem.penalty
        return log_likelihood if penalty is None else log_likelihood + penalty.compute_log_prior(point)

    def compute_value(self, point: ParameterVector) -> BatchArray:
        return self.add_log_prior(self.compute_log_likelihood(point), point)

    def compute_value_at_points(self, points: ParameterVector) -> Array:
        """Return the values at points where all gaps are positive, with the points in place of the batch axis."""
        problem = self.problem
        rows = problem.rows
        predictors = rows.compute_predictors_at_points(
            problem.get_cutpoint_coefficients(points), problem.get_shared_slopes(points)
        )
        terms = run_as_kernel(compute_feasible_log_probability)(
            self.link, predictors, rows.has_upper.T, rows.has_lower.T
        )
        return self.add_log_prior(batched_ops.contract_first_axis(rows.weights.T, terms), points)

    def sum_row_derivatives(self, point: ParameterVector, include_gap: bool) -> RowSums:
        """Return the rows' contribution to the information and the gradient."""
        if self.sum_rows is not None:
            return self.sum_rows(point, include_gap)
        level_count = self.problem.level_count

        def sum_block(rows: SolverRows) -> RowSums:
            def compute_terms() -> RowTerms:
                return compute_row_terms(rows, self.link, self._compute_predictors(rows, point, include_gap))

            return sum_terms(compute_terms, rows, level_count)

        return self.problem.rows.sum_in_blocks(sum_block, level_count)

    def add_prior_derivatives(self, system: BorderedSystem, point: ParameterVector) -> BorderedSystem:
        penalty = self.problem.penalty
        return system if penalty is None else penalty.add_log_prior(system, point)

    def compute_information(self, point: ParameterVector, constraints: ConstraintTerms | None = None) -> BorderedSystem:
        """Return the observed information and the gradient."""
        uses_separate_gap_term = constraints is None and self._has_separate_gap_term
        if uses_separate_gap_term:  # a function of each gap enters the system just as a constraint's terms do
            gaps = self.compute_slacks(point)
            compute_gradient = jax.grad(lambda values: self._compute_gap_terms(values).sum())
            gradient, curvature = jax.jvp(compute_gradient, (gaps,), (-xp.ones_like(gaps),))
            constraints = ConstraintTerms(gradient=gradient, curvature=curvature)
        sums = self.sum_row_derivatives(point, include_gap=not uses_separate_gap_term)
        return self.add_prior_derivatives(arrange_system(self.problem, sums, constraints), point)

    def make_line_search(
        self, point: ParameterVector, predictors: Interval, terms: RowTerms, step: ParameterVector
    ) -> LineSearchFunction:
        """Return the objective along `step` from `point`, where the rows have these `predictors` and `terms`."""
        rows = self.problem.rows
        penalty = self.problem.penalty
        change = self.problem.compute_predictor_change(step)
        initial_value = self._sum_log_probabilities(rows, lambda: predictors)

        def compute_increase(length: BatchArray) -> BatchArray:
            moved = jax.tree.map(lambda values, rates: values + length[:, None] * rates, predictors, change)
            increase = self._sum_log_probabilities(rows, lambda: moved) - initial_value
            if penalty is None:
                return increase
            # A quadratic's increase is its slope at the midpoint times the length, which avoids cancellation.
            penalty_rates = penalty.evaluate_rows(step)
            midpoint_residuals = penalty.compute_residuals(point).add_scaled(-length / 2, penalty_rates)
            return increase + length * midpoint_residuals.dot(penalty.apply_precision(penalty_rates))

        assert change.gap is not None and predictors.gap is not None
        closing_rates = xp.where(rows.has_upper & rows.has_lower, -change.gap / predictors.gap, 0)
        return LineSearchFunction(
            value=initial_value,
            compute_increase=compute_increase,
            inverse_max_step=row_ops.find_row_maximum(closing_rates),
            relative_gradient_change=_compute_relative_gradient_change(terms, change, rows.compute_norms()),
        )

    def build_quadratic_model(
        self, point: ParameterVector, constraints: ConstraintTerms | None = None
    ) -> QuadraticModel:
        if constraints is None:  # the damped policy, which has no line search
            matrix, gradient = self.compute_information(point)
            return QuadraticModel(matrix, gradient, None)
        rows = self.problem.rows
        predictors = self.problem.compute_predictors(point)
        terms = compute_row_terms(rows, self.link, predictors)
        system = assemble_system(self.problem, lambda: apply_curvature_floor(rows, predictors, terms), constraints)
        matrix, gradient = self.add_prior_derivatives(system, point)
        return QuadraticModel(matrix, gradient, functools.partial(self.make_line_search, point, predictors, terms))

    def evaluate_rows(self, point: ParameterVector) -> tuple[TermArray, Margins, float]:
        upper, lower, gap = self.problem.compute_predictors(point)
        assert gap is not None
        shift = xp.asarray([[1], [-1], [0]], gap.dtype)
        return xp.stack([upper, -lower, gap], axis=1), Margins(self.problem.get_finite_margins(), shift), 1.0

    def make_empty_step(self, template: ParameterVector) -> NewtonStep:
        local_count, cutpoint_count, batch_size = template.local.shape
        shared_count = len(template.shared)
        dtype = template.local.dtype
        block = xp.zeros((local_count, local_count, cutpoint_count, batch_size), dtype)
        border = xp.zeros((local_count, shared_count, cutpoint_count, batch_size), dtype)
        corner = xp.zeros((shared_count, shared_count, batch_size), dtype)
        return NewtonStep(
            matrix=BorderedMatrix(diagonal=block, previous=block, border=border, corner=corner),
            gradient=template,
            solution=LinearSolution(step=template, coupling=border, schur_inverse_factor=corner, pivots=template),
        )

    def invert_information(self, step: NewtonStep, *, stable: bool = True) -> InverseInformation:
        return InverseInformation(step, compute_inverse_block_factors(step.matrix.tridiagonal, stable=stable))

    def compute_variances(self, point: ParameterVector, inverse: InverseInformation) -> UserCoefficients:
        assert inverse.block_factors is not None
        return compute_bordered_variances(self.coordinates, inverse.step.solution, inverse.block_factors)
