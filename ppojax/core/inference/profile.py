"""Points of a profile likelihood, by a Lagrange multiplier (Chen and Jennrich 2002)."""

from typing import NamedTuple

from jax import Array

from ppojax.core.data.model_data import ModelData
from ppojax.core.fitting.plan import is_general_objective_faster, plan_solver
from ppojax.core.fitting.solution import Solution
from ppojax.core.inference.covariance import multiply_covariance
from ppojax.core.kernels import batched_ops
from ppojax.core.kernels.backend import is_numpy, set_entries, xp
from ppojax.core.kernels.shapes import BatchArray
from ppojax.core.kernels.xla_hints import kernel_mode
from ppojax.core.linalg.bordered import ParameterVector
from ppojax.core.model.results import Status
from ppojax.core.model.spec import Spec
from ppojax.core.objectives.base import ModelObjective
from ppojax.core.objectives.initial_values import compute_interior_start, interpolate_points
from ppojax.core.objectives.problem import make_problem
from ppojax.core.objectives.selection import make_fast_objective, make_objective
from ppojax.core.parameters.user_scale import UserCoefficients, flatten_coefficients
from ppojax.core.solvers.barrier import BarrierPolicy, LinearPerturbation
from ppojax.core.solvers.newton import maximise_newton

# A start this fraction of the way from the fit to the null model is feasible, and stays near the same local maximum.
_INTERIOR_FRACTION = 0.05
_SEPARATION_RIDGE = 1e-3  # times the barrier parameter; it bounds the coefficients that still diverge
_MAX_DISTANCE = 1e9  # relative to the size of the fit's predictors; a search that goes further has no maximum to find


class ProfilePoint(NamedTuple):
    """One point of the profile likelihood of a linear function."""

    loglik: BatchArray  # -inf if the solver failed
    value: BatchArray  # of the function
    slope: BatchArray  # the derivative of the profile in that value


def _make_full_objective(data: ModelData, spec: Spec, solution: Solution) -> ModelObjective:
    """Return the original objective, and not that of the limit problem, in the coordinates of `solution`."""
    problem = make_problem(data, spec, solution.coordinates, whitened=True)
    is_regular = is_numpy() and bool(solution.status == int(Status.CONVERGED)) and not spec.is_dense
    if is_regular and is_general_objective_faster(data, spec):
        return make_fast_objective(problem, spec, solution.coordinates, prefer_general=True)
    return make_objective(problem, spec, solution.coordinates, solution.node_count)


def compute_profile_point(data: ModelData, spec: Spec, solution: Solution, gradient: UserCoefficients) -> ProfilePoint:
    """Maximise ``loglik + gradient @ coefficients``, which gives a point on the profile of that linear function.

    The objective may add a quadratic in that function too, which keeps the point finite.
    """
    coordinates = solution.coordinates
    objective = _make_full_objective(data, spec, solution)
    is_separated = solution.status == int(Status.SEPARATED)
    needs_interior_start = is_separated | objective.is_constrained.any((0, 1))
    interior_start = compute_interior_start(objective.problem, spec.link)
    start = batched_ops.select_tree(needs_interior_start, interior_start, solution.vector)
    if not objective.is_concave:
        if spec.groupings:  # an SD of 0 has no gradient, so it would stay 0 where that has become a saddle point
            start = objective.extend_start(start)
        start = interpolate_points(solution.vector, start, _INTERIOR_FRACTION)

    variance = (flatten_coefficients(gradient) * flatten_coefficients(multiply_covariance(solution, gradient))).sum(0)
    has_active_constraint = (solution.constraint_terms.curvature > 0).any((0, 1))
    variance = xp.where((solution.status <= int(Status.BOUNDARY)) & ~has_active_constraint, variance, 0)
    tilted = objective.add_linear_function(gradient, solution.vector, variance)

    def is_diverging(point: ParameterVector) -> BatchArray:
        return objective.compute_step_norm(point.add_scaled(-1.0, start)) > _MAX_DISTANCE * start_norm

    start_norm = 1 + objective.compute_step_norm(solution.vector)
    perturbation = LinearPerturbation(tilted.linear_term, xp.where(is_separated, _SEPARATION_RIDGE, 0))
    policy = BarrierPolicy(perturbation, is_diverging=is_diverging)
    with kernel_mode(plan_solver(data, spec).kernel_mode):
        state = maximise_newton(tilted.objective, policy, start, coordinates.is_valid)
    log_likelihood = coordinates.total_weight * objective.compute_log_likelihood(state.point)
    return ProfilePoint(
        loglik=xp.where(state.converged, log_likelihood, -xp.inf),
        value=tilted.evaluate_function(state.point),
        slope=-tilted.compute_slope(state.point) * xp.ones_like(log_likelihood),
    )


def compute_profile_at_sd(data: ModelData, spec: Spec, solution: Solution, sd: Array) -> BatchArray:
    """Return the maximum log-likelihood at this `sd` of a lone random intercept, or NaN if the solver fails.

    A multiplier cannot be used here, since the SD is the absolute value of a parameter and has no derivative at 0.
    """
    coordinates = solution.coordinates
    sd_index = coordinates.layout.group_factor
    problem = make_problem(data, spec, coordinates, whitened=True)
    finest_objective = make_objective(problem, spec, coordinates)  # the fit's own rule may not suit a larger SD
    objective = finest_objective.fix_shared_parameters(sd_index, True)
    start = interpolate_points(
        solution.vector, compute_interior_start(objective.problem, spec.link), _INTERIOR_FRACTION
    )
    start = start._replace(shared=set_entries(start.shared, sd_index, sd))
    state = maximise_newton(objective, BarrierPolicy(), start, coordinates.is_valid)
    return xp.where(state.converged, coordinates.total_weight * objective.compute_log_likelihood(state.point), xp.nan)
