"""The general objective, for any family, link and structure. Its Hessian is dense.

The model's structure is in the matrices of a `Design`. The family differentiates each row's log-probability in that
row's few terms, and matrix products with the design give the gradient and the Hessian.
"""

import dataclasses
from typing import NamedTuple

import jax

from ppojax.core.kernels import row_ops
from ppojax.core.kernels.backend import set_entries, xp
from ppojax.core.kernels.design_ops import (
    DesignArray,
    FlatMatrix,
    FlatVector,
    TermArray,
    apply_design,
    combine_terms,
    sum_over_terms,
)
from ppojax.core.kernels.shapes import BatchArray, ConstraintArray
from ppojax.core.kernels.stages import run_as_kernel
from ppojax.core.linalg.bordered import ParameterVector
from ppojax.core.linalg.dense import DenseMatrix, make_positive_definite
from ppojax.core.model.families import Margins, RowDerivatives
from ppojax.core.objectives.base import (
    RELATIVE_CURVATURE_FLOOR,
    ModelObjective,
    TiltedObjective,
)
from ppojax.core.objectives.bordered import BorderedObjective
from ppojax.core.objectives.dense_solve import DenseSolveObjective
from ppojax.core.objectives.design import DenseSystem, Design, sum_linear_terms
from ppojax.core.objectives.scaled_terms import Expansion, LogScale, ScaledTerms, make_constant_design
from ppojax.core.parameters.user_scale import UserCoefficients, convert_gradient_to_solver
from ppojax.core.solvers.line_search import make_generic_line_search
from ppojax.core.solvers.objective import ConstraintTerms, QuadraticModel

_ANCHOR_STRENGTH = 3.0  # the curvature of a `Tilt`, relative to that of the profile at the maximum


class Tilt(NamedTuple):
    """What a profile adds to the objective: ``t - curvature * (t - centre)**2 / 2``, for a linear function t.

    Any function of t leaves the maximum on the profile of t. With the linear term alone there may be no maximum: a
    likelihood with heavy tails, or one outlying row, can fall more slowly than t rises.
    """

    design: DesignArray  # of t, which is a function of the location in the user's units
    centre: TermArray
    curvature: TermArray

    def compute_value(self, values: TermArray) -> BatchArray:
        return (values - self.curvature * (values - self.centre) ** 2 / 2)[:, 0, 0]

    def compute_slope(self, values: TermArray) -> TermArray:
        return 1 - self.curvature * (values - self.centre)


class RowExpansion(NamedTuple):
    """The rows' terms at one point, which are ``location - shift * offset``, with their derivatives."""

    location: Expansion
    offset: Expansion | None
    shift: TermArray

    @property
    def values(self) -> TermArray:
        values = self.location.values
        return values if self.offset is None else values - self.shift * self.offset.values

    @property
    def jacobian(self) -> DesignArray:
        jacobian = self.location.jacobian
        if self.offset is None or self.offset.log_scale is None:
            return jacobian
        return jacobian - self.shift[:, None] * self.offset.jacobian

    def sum_derivatives(self, gradient: TermArray, curvature: TermArray) -> DenseSystem:
        """Return the system of a function with this `gradient` and diagonal `curvature` in the terms."""
        system = sum_linear_terms(self.jacobian, gradient, curvature)
        if self.location.log_scale is None:
            return system
        return system._replace(information=system.information - self.sum_second_derivatives(gradient))

    def sum_second_derivatives(self, weights: TermArray) -> FlatMatrix | float:
        """Return the sum of each term's Hessian times its weight."""
        total = self.location.sum_second_derivatives(weights)
        if self.offset is None:
            return total
        return total + self.offset.sum_second_derivatives(-sum_over_terms(weights * self.shift))


@dataclasses.dataclass(frozen=True)
class GeneralObjective(DenseSolveObjective):
    """An objective that is given by design matrices. `MixedObjective` adds random effects."""

    design: Design
    margins: Margins
    has_bordered_location: bool  # whether a `BorderedObjective` is the faster way to fit the location alone
    tilt: Tilt | None = None

    @property
    def max_barrier_iterations(self) -> int:
        return 200

    @property
    def is_concave(self) -> bool:
        return super().is_concave and self.problem.s is None

    # The terms, and their scales.

    @property
    def shared_start(self) -> int:
        """The index of the first shared parameter among the flattened ones."""
        local_count, threshold_count, _ = self.problem.is_fixed.local.shape
        return local_count * threshold_count

    def _make_log_scale(self, has_rows: bool, is_user_unit: bool) -> LogScale | None:
        """Return the log of the scale that divides a term, or None without scale effects.

        The solver's scale is 1 at the means of s, and the user's at s = 0. An offset, random effects and a prior
        are in the user's units, so their ratio applies to these too.
        """
        moments = self.coordinates.scale_moments
        if self.problem.s is None or moments is None:
            return None
        mean = moments.standardised_mean[..., None]
        columns = -mean
        if has_rows:
            columns = self.problem.s + mean if is_user_unit else self.problem.s
        return LogScale(columns.swapaxes(0, 1)[:, :, None], start=self.shared_start + self.problem.layout.zeta.start)

    @property
    def row_log_scale(self) -> LogScale | None:
        """The log scale of the rows' thresholds and slopes."""
        return self._make_log_scale(has_rows=True, is_user_unit=False)

    @property
    def shift_log_scale(self) -> LogScale | None:
        """The log scale of what shifts a row's predictors in the user's units."""
        return self._make_log_scale(has_rows=True, is_user_unit=True)

    def _convert_to_user_units(self, design: DesignArray) -> ScaledTerms:
        """Return linear functions of the location, as functions of the user's coefficients."""
        return ScaledTerms(design, log_scale=self._make_log_scale(has_rows=False, is_user_unit=True))

    def _make_row_terms(self) -> tuple[ScaledTerms, ScaledTerms | None]:
        """Return the terms of the location, and the offset if there is one."""
        location = ScaledTerms(self.design.terms, log_scale=self.row_log_scale)
        offset = self.problem.rows.offset
        if offset is None:
            return location, None
        no_parameters = make_constant_design(xp.zeros(self.design.terms.shape[1]), like=offset[:, None])
        return location, ScaledTerms(no_parameters, constant=offset[:, None], log_scale=self.shift_log_scale)

    def compute_terms(self, vector: FlatVector) -> TermArray:
        """Return the rows' terms, divided by their scale."""
        location, offset = self._make_row_terms()
        values = location.evaluate(vector)
        return values if offset is None else values - self.design.shift * offset.evaluate(vector)

    def expand_terms(self, vector: FlatVector) -> RowExpansion:
        location, offset = self._make_row_terms()
        return RowExpansion(
            location.expand(vector), None if offset is None else offset.expand(vector), self.design.shift
        )

    def compute_unit(self, vector: FlatVector) -> TermArray | float:
        """Return the change in a row's scaled predictors, per unit of the user's predictor."""
        log_scale = self.shift_log_scale
        return 1.0 if log_scale is None else log_scale.compute_inverse_scale(vector)

    def evaluate_rows(self, point: ParameterVector) -> tuple[TermArray, Margins, TermArray | float]:
        vector = point.flatten()
        return self.compute_terms(vector), self.margins, self.compute_unit(vector)

    # The solvers' protocol.

    def compute_slacks(self, point: ParameterVector) -> ConstraintArray:
        return self.design.compute_gaps(point.flatten())

    def compute_step_norm(self, step: ParameterVector) -> BatchArray:
        norm = self.problem.compute_step_norm(step)
        if self.problem.s is None:
            return norm
        return norm + row_ops.find_row_maximum(xp.abs(self.problem.compute_log_scale(step)))

    def compute_exact_curvature(self, step: ParameterVector) -> BatchArray | float:
        if self.design.penalty is None:
            return 0.0
        _, precision = self._get_prior_moments()
        return (precision * apply_design(self.design.penalty, step.flatten()) ** 2).sum((1, 2))

    def build_quadratic_model(
        self, point: ParameterVector, constraints: ConstraintTerms | None = None
    ) -> QuadraticModel:
        has_line_search = constraints is not None
        matrix, gradient = self._build_system(point, constraints, use_floor=has_line_search and self.is_concave)
        matrix = self.make_step_matrix(matrix, point, gradient)
        return QuadraticModel(matrix, gradient, lambda step: make_generic_line_search(self, point, step))

    def make_step_matrix(
        self, information: DenseMatrix, point: ParameterVector, gradient: ParameterVector
    ) -> DenseMatrix:
        """Return a positive definite matrix for a step. Its `shift` is 0 only if it is practically the information."""
        return information if self.is_concave else make_positive_definite(information.entries)

    # Values and derivatives.

    def _get_prior_moments(self) -> tuple[TermArray, TermArray]:
        """Return the mean and the precision of each row of the penalty."""
        penalty = self.problem.penalty
        assert penalty is not None
        return penalty.mean.flatten().T[:, None], penalty.precision.flatten().T[:, None]

    def _compute_mean_log_likelihood(self, vector: FlatVector) -> BatchArray:
        """Return the log-likelihood that is maximised."""
        log_probabilities = self.problem.family.compute_log_probability(
            self.link, self.compute_terms(vector), self.margins
        )
        return row_ops.sum_over_rows(self.problem.rows.weights * log_probabilities)

    def compute_log_likelihood(self, point: ParameterVector) -> BatchArray:
        return self._compute_mean_log_likelihood(point.flatten())

    def compute_value(self, point: ParameterVector) -> BatchArray:
        vector = point.flatten()
        value = self._compute_mean_log_likelihood(vector)
        if self.tilt is not None:
            value = value + self.tilt.compute_value(self._convert_to_user_units(self.tilt.design).evaluate(vector))
        if self.design.penalty is None:
            return value
        mean, precision = self._get_prior_moments()
        residuals = mean - self._convert_to_user_units(self.design.penalty).evaluate(vector)
        return value - (precision * residuals**2).sum((1, 2)) / 2

    def differentiate_rows(self, terms: TermArray) -> RowDerivatives:
        """Return the derivatives of the log-probability of one observation in each row."""
        return run_as_kernel(self.problem.family.differentiate)(self.link, terms, self.margins)

    def _apply_curvature_floor(self, terms: TermArray, derivatives: RowDerivatives) -> TermArray:
        """Give every margin some curvature. A row with a tiny probability has none, and so an infinite step."""
        floor = RELATIVE_CURVATURE_FLOOR * xp.abs(derivatives.compute_slope(self.design.shift))
        floor = floor / (1 + xp.abs(terms).max(1))
        is_margin = (derivatives.gradient != 0) & (self.design.shift != 0)
        return derivatives.curvature + xp.where(is_margin, floor[:, None], 0)

    def _sum_likelihood(self, vector: FlatVector, use_floor: bool) -> DenseSystem:
        expansion = self.expand_terms(vector)
        terms = expansion.values
        derivatives = self.differentiate_rows(terms)
        curvature = self._apply_curvature_floor(terms, derivatives) if use_floor else derivatives.curvature
        weights = self.problem.rows.weights[:, None]
        system = expansion.sum_derivatives(weights * derivatives.gradient, weights * curvature)
        if derivatives.centring is None:
            return system
        means = combine_terms(expansion.jacobian, derivatives.centring)
        return system.add(sum_linear_terms(means, gradient=xp.zeros_like(weights), curvature=-weights))

    def _build_system(
        self, point: ParameterVector, constraints: ConstraintTerms | None, use_floor: bool
    ) -> tuple[DenseMatrix, ParameterVector]:
        vector = point.flatten()
        system = self._sum_likelihood(vector, use_floor)
        if self.design.penalty is not None:
            mean, precision = self._get_prior_moments()
            prior_rows = self._convert_to_user_units(self.design.penalty).expand(vector)
            system = system.add(prior_rows.sum_derivatives(precision * (mean - prior_rows.values), precision))
        if self.tilt is not None:
            tilt = self._convert_to_user_units(self.tilt.design).expand(vector)
            system = system.add(tilt.sum_derivatives(self.tilt.compute_slope(tilt.values), self.tilt.curvature))
        if constraints is not None:
            system = system.add(self.design.sum_constraints(constraints))
        return system.fix_parameters(self.problem.is_fixed)

    def compute_information(
        self, point: ParameterVector, constraints: ConstraintTerms | None = None
    ) -> tuple[DenseMatrix, ParameterVector]:
        return self._build_system(point, constraints, use_floor=False)

    def add_linear_function(
        self, gradient: UserCoefficients, point: ParameterVector, variance: BatchArray
    ) -> TiltedObjective:
        """Add the function's part in the location as a `Tilt`. With a scale, that is not linear in the parameters."""
        layout = self.problem.layout
        zeros = jax.tree.map(xp.zeros_like, point)
        origin = zeros._replace(
            shared=set_entries(zeros.shared, layout.group_factor, point.shared[layout.group_factor])
        )
        total_weight = self.coordinates.total_weight
        coefficients = convert_gradient_to_solver(self.coordinates, origin, gradient)
        coefficients = jax.tree.map(lambda values: values / total_weight, coefficients)
        location = coefficients._replace(shared=set_entries(coefficients.shared, layout.dispersion, 0))
        linear_term = coefficients.add_scaled(-1.0, location)
        location_function = self._convert_to_user_units(location.flatten().T[:, :, None, None])

        # The quadratic term is centred where a quadratic log-likelihood would have the new maximum.
        is_anchored = (variance > 0) & (linear_term.dot(linear_term) == 0)
        tilt = Tilt(
            design=location_function.design,
            centre=location_function.evaluate(point.flatten()) + (variance / total_weight)[:, None, None],
            curvature=xp.where(is_anchored, _ANCHOR_STRENGTH * total_weight / variance, 0)[:, None, None],
        )

        def evaluate_function(vector: ParameterVector) -> BatchArray:
            return total_weight * (location_function.evaluate(vector.flatten())[:, 0, 0] + linear_term.dot(vector))

        def compute_slope(vector: ParameterVector) -> BatchArray:
            return tilt.compute_slope(location_function.evaluate(vector.flatten()))[:, 0, 0]

        return TiltedObjective(dataclasses.replace(self, tilt=tilt), linear_term, evaluate_function, compute_slope)

    @property
    def location_objective(self) -> ModelObjective | None:
        if self.is_concave:
            return None
        problem = self.problem._replace(s=None, random=None)
        link = self.link if self.is_link_log_concave else "logit"
        objective: ModelObjective = BorderedObjective(problem, self.coordinates, link)
        if not self.has_bordered_location:
            objective = GeneralObjective(problem, self.coordinates, link, self.design, self.margins, False)
        return objective.fix_shared_parameters(problem.layout.dispersion, True)
