"""The linear map from a direction to the rows' margins, the gaps and the prior's rows. It alone decides separation.

It has a bordered and a dense form, as the objectives do.
"""

from typing import Annotated, NamedTuple

from jax import Array

from ppojax.core.kernels.backend import xp
from ppojax.core.kernels.design_ops import DesignArray, apply_design
from ppojax.core.kernels.matmul_reductions import RowTerms
from ppojax.core.kernels.shapes import ConstraintArray
from ppojax.core.linalg.bordered import BorderedMatrix, ParameterVector
from ppojax.core.linalg.dense import DenseMatrix
from ppojax.core.model.families import MarginArray
from ppojax.core.objectives.design import Design, sum_linear_terms
from ppojax.core.objectives.hessian import assemble_system
from ppojax.core.objectives.problem import Problem
from ppojax.core.solvers.objective import ConstraintTerms

type MarginMap = BorderedMarginMap | DenseMarginMap


class MarginValues(NamedTuple):
    """One number for each output of the map."""

    margins: MarginArray
    gaps: ConstraintArray
    prior: Annotated[Array, "penalty rows, batch"] | None


class BorderedMarginMap(NamedTuple):
    """The map of a cumulative model with free thresholds, in time linear in the rows and the levels."""

    def compute_norms(self, problem: Problem) -> MarginArray:
        """Return the length of each margin's coefficients."""
        return problem.rows.compute_norms()[:, None]

    def evaluate(self, problem: Problem, direction: ParameterVector) -> MarginValues:
        change = problem.compute_predictor_change(direction)
        return MarginValues(
            margins=xp.stack([change.upper, -change.lower], axis=1),
            gaps=problem.compute_gaps(direction),
            prior=None if problem.penalty is None else problem.penalty.evaluate_rows(direction).flatten(),
        )

    def build_system(
        self, problem: Problem, gradient: MarginValues, curvature: MarginValues
    ) -> tuple[BorderedMatrix, ParameterVector]:
        """Return ``A' diag(curvature) A`` and ``A' gradient``, where A is the matrix of `evaluate`."""
        terms = RowTerms(
            gradient_upper=gradient.margins[:, 0],
            gradient_lower=-gradient.margins[:, 1],
            curvature_upper=curvature.margins[:, 0],
            curvature_lower=curvature.margins[:, 1],
            curvature_gap=None,
        )
        system = assemble_system(problem, lambda: terms, ConstraintTerms(gradient.gaps, curvature.gaps))
        penalty = problem.penalty
        if penalty is None or gradient.prior is None or curvature.prior is None:
            return system
        unflatten = penalty.precision.unflatten
        return penalty.add_row_quadratics(system, unflatten(gradient.prior), unflatten(curvature.prior))


class DenseMarginMap(NamedTuple):
    """The map of any model, from its design matrices. The methods are those of `BorderedMarginMap`."""

    design: Design
    margins: DesignArray  # the terms of `design`, without any gap

    def compute_norms(self, problem: Problem) -> MarginArray:
        squared_norms = (self.margins**2).sum(1)
        return xp.sqrt(xp.where(squared_norms > 0, squared_norms, 1))

    def evaluate(self, problem: Problem, direction: ParameterVector) -> MarginValues:
        vector = direction.flatten()
        penalty = self.design.penalty
        return MarginValues(
            margins=apply_design(self.margins, vector),
            gaps=self.design.compute_gaps(vector),
            prior=None if penalty is None else apply_design(penalty, vector)[:, 0].T,
        )

    def build_system(
        self, problem: Problem, gradient: MarginValues, curvature: MarginValues
    ) -> tuple[DenseMatrix, ParameterVector]:
        system = sum_linear_terms(self.margins, gradient.margins, curvature.margins)
        system = system.add(self.design.sum_constraints(ConstraintTerms(gradient.gaps, curvature.gaps)))
        penalty = self.design.penalty
        if penalty is not None and gradient.prior is not None and curvature.prior is not None:
            system = system.add(sum_linear_terms(penalty, gradient.prior.T[:, None], curvature.prior.T[:, None]))
        return system.fix_parameters(problem.is_fixed)
