"""What an objective supplies, so that no caller needs to know which kind it has."""

import abc
import dataclasses
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

import jax
from jax import Array

from ppojax.core.kernels import row_ops
from ppojax.core.kernels.backend import set_entries, xp
from ppojax.core.kernels.design_ops import TermArray
from ppojax.core.kernels.shapes import BatchArray, ConstraintArray, LevelArray, RowArray
from ppojax.core.linalg.bordered import BorderedMatrix, ParameterVector
from ppojax.core.linalg.dense import DenseMatrix
from ppojax.core.model.families import Margins
from ppojax.core.model.links import get_link
from ppojax.core.model.results import PredictedEffects
from ppojax.core.objectives.penalty import CONSTRAINT_PENALTY
from ppojax.core.objectives.problem import Problem
from ppojax.core.parameters.coordinates import Coordinates
from ppojax.core.parameters.user_scale import UserCoefficients, convert_gradient_to_solver
from ppojax.core.solvers.objective import ConstraintTerms, NewtonStep, QuadraticModel

RELATIVE_CURVATURE_FLOOR = 1e-10  # times a row's gradient, divided by the size of its predictors


class InverseInformation(NamedTuple):
    """A factorisation of the information matrix at a solution, from which variances follow."""

    step: NewtonStep
    block_factors: Array | None  # of the diagonal blocks of the inverse of a bordered matrix's tridiagonal part


class ConvergenceDiagnostics(NamedTuple):
    """What kind of point a solver stopped at. A likelihood that is not concave may be flat there, or have a saddle."""

    is_regular: BatchArray  # a strict local maximum
    is_saddle: BatchArray
    is_accurate: BatchArray  # the quadrature error is within its tolerance
    is_diverging: BatchArray  # the scale or the SD tends to infinity
    is_sd_diverging: BatchArray
    is_sd_zero: BatchArray


class TiltedObjective(NamedTuple):
    """An objective plus a linear function of the user's coefficients, whose maximum lies on a profile likelihood."""

    objective: ModelObjective
    linear_term: ParameterVector  # the part of that function which `objective` leaves for the solver to add
    evaluate_function: Callable[[ParameterVector], BatchArray]
    compute_slope: Callable[[ParameterVector], BatchArray | float]  # of all that is added, in that function's value


@dataclasses.dataclass(frozen=True)
class ModelObjective(abc.ABC):
    """The mean log-likelihood of a `Problem`, plus any log prior divided by the total weight.

    It implements the solvers' `Objective` protocol, with the levels' gaps as the constraints' slacks. It also supplies
    its own initial values, diagnostics and variances. The defaults here suit a concave likelihood.
    """

    problem: Problem
    coordinates: Coordinates
    link: str

    # Whether the equations that are solved are the gradient of `compute_value`, so that their Jacobian is symmetric.
    is_gradient_system: ClassVar[bool] = True

    @property
    def max_barrier_iterations(self) -> int:
        return 400

    # The solvers' protocol.

    @property
    def is_link_log_concave(self) -> bool:
        return get_link(self.link).is_log_concave

    @property
    def is_concave(self) -> bool:
        return self.is_link_log_concave

    @property
    def must_be_positive(self) -> ConstraintArray:
        return self.problem.is_ordered

    @property
    def is_constrained(self) -> ConstraintArray:
        return self.problem.is_constrained

    def compute_slacks(self, point: ParameterVector) -> ConstraintArray:
        return self.problem.compute_gaps(point)

    def compute_step_norm(self, step: ParameterVector) -> BatchArray:
        return self.problem.compute_step_norm(step)

    def compute_exact_curvature(self, step: ParameterVector) -> BatchArray | float:
        penalty = self.problem.penalty
        return 0.0 if penalty is None else penalty.compute_quadratic_form(penalty.evaluate_rows(step))

    @abc.abstractmethod
    def build_quadratic_model(
        self, point: ParameterVector, constraints: ConstraintTerms | None = None
    ) -> QuadraticModel:
        """Return a positive definite quadratic model at `point`."""

    @abc.abstractmethod
    def make_empty_step(self, template: ParameterVector) -> NewtonStep:
        """Return a step with the shapes of this objective's steps, to initialise a loop."""

    # The active-set policy's protocol.

    @property
    def penalty_parameter(self) -> ConstraintArray:
        """The curvature on each active gap, scaled as if its point had a whitened length of 2 in any units of z."""
        return CONSTRAINT_PENALTY / (2 * self.problem.points[0, :, None]) ** 2

    def _compute_relative_gap_changes(self, point: ParameterVector, step: ParameterVector) -> RowArray:
        rows = self.problem.rows
        gap = self.problem.compute_predictor_change(point).gap
        change = self.problem.compute_predictor_change(step).gap
        assert gap is not None and change is not None
        return xp.where(rows.has_upper & rows.has_lower, change / xp.maximum(gap, 0), 0)

    def is_pole_reached(
        self, point: ParameterVector, step: ParameterVector, relative_change: LevelArray, /
    ) -> LevelArray:
        """Return whether `step` closes some row's own gap no later than a slack with this `relative_change`."""
        rows = self.problem.rows
        is_closed = self._compute_relative_gap_changes(point, step) <= row_ops.gather_by_level(
            relative_change, rows.level
        )
        return row_ops.sum_by_level(xp.where(is_closed, rows.weights, 0), rows.level, len(relative_change)) > 0

    def compute_max_gap_change(self, point: ParameterVector, step: ParameterVector) -> BatchArray:
        """Return the largest fraction by which `step` changes the gap of any row."""
        return row_ops.find_row_maximum(xp.abs(self._compute_relative_gap_changes(point, step)))

    # Values and derivatives.

    @abc.abstractmethod
    def compute_log_likelihood(self, point: ParameterVector) -> BatchArray:
        """Return the mean log-likelihood, without the prior."""

    @abc.abstractmethod
    def compute_value(self, point: ParameterVector) -> BatchArray:
        """Return the value that is maximised."""

    def compute_value_at_points(self, points: ParameterVector) -> Array:
        """Return `compute_value` for a batch of one data set, at the many `points` on their last axis."""
        return jax.vmap(self.compute_value, in_axes=-2)(jax.tree.map(lambda values: values[..., None], points))[:, 0]

    @abc.abstractmethod
    def compute_information(
        self, point: ParameterVector, constraints: ConstraintTerms | None = None
    ) -> tuple[BorderedMatrix | DenseMatrix, ParameterVector]:
        """Return the information matrix, unmodified even if it is indefinite, and the gradient."""

    @abc.abstractmethod
    def evaluate_rows(self, point: ParameterVector) -> tuple[TermArray, Margins, TermArray | float]:
        """Return the rows' scaled terms, their margins, and the scaled size of one unit of the user's predictor."""

    def add_linear_function(
        self, gradient: UserCoefficients, point: ParameterVector, variance: BatchArray
    ) -> TiltedObjective:
        """Add ``gradient @ coefficients``, divided by the total weight.

        `point` is the maximum, where that function has this `variance`; or 0 if it has none.
        """
        solver_gradient = convert_gradient_to_solver(self.coordinates, point, gradient)
        linear_term = jax.tree.map(lambda values: values / self.coordinates.total_weight, solver_gradient)
        return TiltedObjective(self, linear_term, solver_gradient.dot, lambda _: 1.0)

    def fix_shared_parameters(self, indices: slice, is_fixed: Array | bool) -> Self:
        """Return this objective with the shared parameters at `indices` fixed where `is_fixed`, and otherwise free."""
        mask = self.problem.is_fixed
        mask = mask._replace(shared=set_entries(mask.shared, indices, is_fixed))
        return dataclasses.replace(self, problem=self.problem._replace(is_fixed=mask))

    # Initial values.

    @property
    def location_objective(self) -> ModelObjective | None:
        """A concave objective whose maximum is a good start for this one; None if this one is concave."""
        return None

    def extend_start(self, location: ParameterVector) -> ParameterVector:
        """Return initial values for all parameters, given those of the thresholds and slopes."""
        return location

    def estimate_start(self, location: ParameterVector) -> ParameterVector:
        """Return initial values that may use the data, given the regular maximum of the `location_objective`."""
        return self.extend_start(location)

    def make_alternative_starts(self, start: ParameterVector, has_line_search: bool) -> list[ParameterVector]:
        """Return initial values besides `start`, if the objective is known to have several local maxima."""
        return []

    # Diagnostics.

    @property
    def divergence_test(self) -> Callable[[ParameterVector], BatchArray] | None:
        """A test that stops a search because the maximum is at infinity, in a way that separation does not detect."""
        return None

    def prepare_for_point(self, point: ParameterVector) -> Self:
        """Return this objective for use at `point` alone, with the work that its methods share there done once."""
        return self

    def round_sd_to_zero(self, point: ParameterVector) -> ParameterVector:
        """Return `point` with a negligible SD set to exactly 0."""
        return point

    def fix_vanishing_sd(self, point: ParameterVector) -> tuple[Self, ParameterVector]:
        """Return the objective and the point with a small SD fixed at 0, if the likelihood is no lower there."""
        return self, point

    def diagnose_convergence(self, point: ParameterVector, step: NewtonStep) -> ConvergenceDiagnostics:
        """Classify the `point` where a solver stopped. `step` is from `compute_information` there."""
        false = xp.zeros_like(self.coordinates.is_valid)
        return ConvergenceDiagnostics(
            is_regular=~false,
            is_saddle=false,
            is_accurate=~false,
            is_diverging=false,
            is_sd_diverging=false,
            is_sd_zero=false,
        )

    @property
    def node_count(self) -> int:
        """The number of quadrature nodes for each random effect, or 0 without quadrature."""
        return 0

    # Results.

    @abc.abstractmethod
    def invert_information(self, step: NewtonStep, *, stable: bool = True) -> InverseInformation:
        """Complete the factorisation in `step`. Unless `stable`, a faster algorithm may be used."""

    @abc.abstractmethod
    def compute_variances(self, point: ParameterVector, inverse: InverseInformation) -> UserCoefficients:
        """Return the variance of each of the user's coefficients, times the total weight."""

    def compute_group_effects(self, point: ParameterVector) -> PredictedEffects[Array] | None:
        """Return each random effect's conditional mode and SD, in the units of the linear predictor."""
        return None
