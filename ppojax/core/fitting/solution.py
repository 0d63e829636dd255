"""A solution in the solver's coordinates, and the objective that it maximises."""

from typing import Annotated, NamedTuple

import jax
from jax import Array

from ppojax.core.data.model_data import ModelData
from ppojax.core.kernels import row_ops
from ppojax.core.kernels.backend import xp
from ppojax.core.kernels.shapes import BatchArray
from ppojax.core.linalg.bordered import BorderedMatrix, ParameterVector
from ppojax.core.linalg.dense import DenseMatrix
from ppojax.core.model.results import Status
from ppojax.core.model.spec import Spec
from ppojax.core.objectives.base import ModelObjective
from ppojax.core.objectives.problem import make_problem, standardise_scale_predictors
from ppojax.core.objectives.selection import make_objective
from ppojax.core.parameters.coordinates import Coordinates
from ppojax.core.parameters.user_scale import UserCoefficients, convert_to_user
from ppojax.core.solvers.objective import ConstraintTerms, NewtonStep

_MAX_SAFE_LOG_SCALE = 5  # beyond it, a row of weight 0 could overflow


class Solution(NamedTuple):
    """What inference needs to know of a fit, beyond its reported results. Every array has the batch axis last."""

    status: BatchArray
    iterations: BatchArray
    node_count: BatchArray  # see `ModelObjective.node_count`
    coordinates: Coordinates
    vector: ParameterVector  # the maximum; for separated data, that of the limit problem
    is_fixed: ParameterVector
    constraint_terms: ConstraintTerms  # each active constraint's multiplier and penalty weight, and 0 for the others

    # The next four fields describe separation, and are all 0 without it.
    is_margin_diverging: Annotated[Array, "margins, n, batch"]  # the rows' margins that tend to infinity
    direction: UserCoefficients  # a recession direction
    null_vector: UserCoefficients  # a generic direction that leaves the limit problem unchanged
    nonfinite_values: UserCoefficients  # what a coefficient is reported as (inf, -inf or NaN), or 0 if it is finite

    # `build_fit` adds these, for weights that sum to 1.
    information: BorderedMatrix | DenseMatrix | None = None
    gradient: ParameterVector | None = None


def select_status(*cases: tuple[BatchArray, Status]) -> BatchArray:
    """Return the status of the first of the `cases` whose condition holds, or CONVERGED if none does."""
    first_condition, _ = cases[0]
    status = xp.full(first_condition.shape, int(Status.CONVERGED), "int32")
    for condition, value in reversed(cases):
        status = xp.where(condition, int(value), status)
    return status


def make_finite_solution(
    objective: ModelObjective, point: ParameterVector, status: BatchArray, iterations: BatchArray
) -> Solution:
    """Return a solution at `point`, with no separation and no active constraint."""
    problem = objective.problem
    zero_coefficients = jax.tree.map(xp.zeros_like, convert_to_user(objective.coordinates, point))
    margin_count = 2 if problem.is_cumulative else problem.level_count - 1
    zero_terms = xp.zeros(problem.is_ordered.shape, point.local.dtype)
    return Solution(
        status=status,
        iterations=iterations,
        node_count=xp.full_like(iterations, objective.node_count),
        coordinates=objective.coordinates,
        vector=point,
        is_fixed=problem.is_fixed,
        constraint_terms=ConstraintTerms(gradient=zero_terms, curvature=zero_terms),
        is_margin_diverging=xp.zeros((margin_count, *problem.rows.level.shape[::-1]), bool),
        direction=zero_coefficients,
        null_vector=zero_coefficients,
        nonfinite_values=zero_coefficients,
    )


def rebuild_objective(data: ModelData, spec: Spec, solution: Solution) -> ModelObjective:
    """Return the objective that `solution` maximises.

    A row of weight 0 is included if it has a positive probability, so that there is a derivative in its weight.
    """
    coordinates = solution.coordinates
    is_used = data.rows.weights > 0
    problem = make_problem(data, spec, coordinates, whitened=True)
    if data.rows.s is not None:
        s = standardise_scale_predictors(data.rows.s, coordinates)
        log_scale = row_ops.combine_columns(solution.vector.shared[coordinates.layout.zeta], s)
        problem = problem._replace(s=xp.where(is_used | (xp.abs(log_scale) < _MAX_SAFE_LOG_SCALE), s, 0))

    has_margin = problem.family.find_margins(problem.rows, coordinates.top_level, spec.n_levels)
    is_possible = xp.ones_like(is_used)
    if spec.is_cumulative:
        gap = problem.compute_predictors(solution.vector).gap
        assert gap is not None
        is_possible = (gap > 0) | ~has_margin.all(1)
    if data.rows.high is None:
        is_possible = is_possible & row_ops.gather_by_level(
            coordinates.is_level_kept, xp.clip(data.rows.y, 0, spec.n_levels - 1)
        )
    is_included = is_used | is_possible
    is_finite = is_included[:, None] & has_margin & ~solution.is_margin_diverging.transpose(2, 0, 1)
    problem = problem.restrict_rows(is_finite, solution.is_fixed)
    return make_objective(problem, spec, coordinates, solution.node_count)


def compute_final_step(objective: ModelObjective, solution: Solution) -> NewtonStep:
    """Return the Newton step at `solution`, from the information with its active constraints enforced."""
    matrix, gradient = objective.compute_information(solution.vector, solution.constraint_terms)
    return NewtonStep.from_system(matrix, gradient)
