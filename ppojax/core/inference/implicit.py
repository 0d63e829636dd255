"""Derivatives through the fit, by the implicit function theorem (Blondel and others 2022).

As the data change, the gradient of the Lagrangian stays 0 and the active constraints stay active. One Newton step from
the solution, with a constant matrix, has that same derivative. So autodiff is applied to that step, and never to the
solver's loops.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from ppojax.core.data.model_data import ModelData
from ppojax.core.fitting.build_result import build_fit
from ppojax.core.fitting.fast_solver import compute_null_score_statistic
from ppojax.core.fitting.retry import fit_data_sets
from ppojax.core.fitting.solution import Solution, compute_final_step, rebuild_objective
from ppojax.core.kernels.flags import suspend_checks
from ppojax.core.linalg.bordered import ParameterVector
from ppojax.core.model.results import Fit
from ppojax.core.model.spec import Spec
from ppojax.core.objectives.base import ModelObjective
from ppojax.core.objectives.problem import make_problem
from ppojax.core.solvers.autodiff_objective import compute_jacobian
from ppojax.core.solvers.objective import ConstraintTerms


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def fit_differentiably(data: ModelData, spec: Spec, use_fallback: bool) -> Fit:
    return fit_data_sets(data, spec, use_fallback)


def _solve_unsymmetric(
    compute_equations: Callable[[ParameterVector], ParameterVector], solution: Solution, right_side: ParameterVector
) -> ParameterVector:
    """Solve with minus the Jacobian of equations that are not a gradient, for a batch of one data set."""
    is_fixed = solution.is_fixed.flatten()
    _, transposed_jacobian = compute_jacobian(compute_equations, solution.vector)
    jacobian = transposed_jacobian[..., 0].T
    matrix = jnp.where(is_fixed | is_fixed.T, jnp.eye(len(is_fixed), dtype=jacobian.dtype), -jacobian)
    return solution.vector.unflatten(jnp.linalg.solve(matrix, jnp.where(is_fixed, 0, right_side.flatten())))


def _update_scores(solution: Solution, data: ModelData) -> Solution:
    """Make the solver's scores a function of the user's, so that they have a derivative. The map is constant."""
    score_map = solution.coordinates.score_map
    scores = score_map.intercept[:, None] + score_map.slope[:, None] * data.scores.T
    return solution._replace(coordinates=solution.coordinates._replace(scores=scores))


def _remove_separation(solution: Solution, data: ModelData, spec: Spec) -> Solution:
    """Return a solution whose objective is the original one, and not that of the limit problem."""
    is_fixed = make_problem(data, spec, solution.coordinates, whitened=True).is_fixed
    return solution._replace(is_margin_diverging=jnp.zeros_like(solution.is_margin_diverging), is_fixed=is_fixed)


@fit_differentiably.defjvp
@suspend_checks
def _differentiate_fit(
    spec: Spec, use_fallback: bool, primals: tuple[ModelData], tangents: tuple[ModelData]
) -> tuple[Fit, Fit]:
    (fitted_data,) = primals
    fit = fit_differentiably(fitted_data, spec, use_fallback)
    solution = fit.solution
    fitted_objective = rebuild_objective(fitted_data, spec, solution)
    information, fitted_gradient = fitted_objective.compute_information(solution.vector, solution.constraint_terms)
    fitted_slacks = fitted_objective.compute_slacks(solution.vector)
    unseparated_solution = _remove_separation(solution, fitted_data, spec)

    def compute_constraint_terms(objective: ModelObjective, vector: ParameterVector) -> ConstraintTerms:
        """Return the terms of an augmented Lagrangian that keeps the active slacks at their fitted values."""
        multipliers, penalties = solution.constraint_terms
        violation = jnp.where(penalties > 0, objective.compute_slacks(vector) - fitted_slacks, 0)
        return ConstraintTerms(gradient=multipliers - penalties * violation, curvature=penalties)

    def compute_equations(objective: ModelObjective, vector: ParameterVector) -> ParameterVector:
        return objective.compute_information(vector, compute_constraint_terms(objective, vector))[1]

    def solve_equations(residual: ParameterVector) -> ParameterVector:
        if fitted_objective.is_gradient_system:
            return information.solve(residual).step
        return _solve_unsymmetric(functools.partial(compute_equations, fitted_objective), solution, residual)

    def refit_by_one_step(data: ModelData) -> Fit:
        updated = _update_scores(solution, data)
        objective = rebuild_objective(data, spec, updated)
        residual = compute_equations(objective, solution.vector).add_scaled(-1.0, fitted_gradient)
        vector = solution.vector.add_scaled(1.0, solve_equations(residual))
        updated = updated._replace(vector=vector, constraint_terms=compute_constraint_terms(objective, vector))

        score_statistic = None
        if not spec.features:
            score_statistic = compute_null_score_statistic(
                rebuild_objective(data, spec, _update_scores(unseparated_solution, data))
            )
        inverse = objective.invert_information(compute_final_step(objective, updated))
        return build_fit(objective, spec, updated, inverse, score_statistic)

    return fit, jax.jvp(refit_by_one_step, primals, tangents)[1]
