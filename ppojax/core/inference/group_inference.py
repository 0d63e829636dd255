"""Derivatives of a fit with random effects: in the weight of a group, and of the predicted effects."""

from typing import Annotated, NamedTuple

import jax
from jax import Array

from ppojax.core.data.model_data import ModelData
from ppojax.core.fitting.solution import Solution, rebuild_objective
from ppojax.core.kernels import batched_ops
from ppojax.core.kernels.backend import xp
from ppojax.core.linalg.effect_matrices import multiply_blocks
from ppojax.core.model.spec import Spec
from ppojax.core.objectives.laplace import differentiate_mode, expand_at_mode
from ppojax.core.objectives.mixed import MixedObjective
from ppojax.core.parameters.user_scale import (
    UserCoefficients,
    convert_change_to_user,
    convert_gradient_to_solver,
    expand_to_all_cutpoints,
    flatten_coefficients,
    get_infinite_threshold_signs,
    unflatten_coefficients,
)


class EffectDerivatives(NamedTuple):
    """Linear functions of the predicted effects of a batch of one fit."""

    gradients: UserCoefficients  # their derivatives in the coefficients, with the functions on the last axis
    error_factor: Annotated[Array, "functions, size"]  # its Gram matrix is their covariance at known coefficients


def _rebuild_mixed_objective(data: ModelData, spec: Spec, solution: Solution) -> MixedObjective:
    objective = rebuild_objective(data, spec, solution)
    assert isinstance(objective, MixedObjective)
    return objective


def compute_group_scores(data: ModelData, spec: Spec, solution: Solution) -> Annotated[Array, "parameters, groups"]:
    """Return the score, in the solver's parameters, of one copy of each independent group of a batch of one fit."""
    return _rebuild_mixed_objective(data, spec, solution).compute_group_scores(solution.vector.flatten())[..., 0]


def compute_group_influence(solution: Solution, scores: Array, gradients: UserCoefficients) -> Array:
    """Return the (functions, groups) derivatives in each group's number of copies, given `compute_group_scores`."""
    assert solution.information is not None
    solver_gradients = convert_gradient_to_solver(solution.coordinates, solution.vector, gradients)
    products = solution.information.solve_many(solver_gradients).flatten()
    return products.T @ scores / solution.coordinates.total_weight


def _convert_threshold_gradients(solution: Solution, gradients: Array, errors: UserCoefficients) -> UserCoefficients:
    """Return `gradients` in the solver's thresholds as ones in the user's, and zeros for the other coefficients."""
    coordinates = solution.coordinates
    by_cutpoint = expand_to_all_cutpoints(coordinates, gradients.T[..., None])[..., 0].T
    is_own_cutpoint = coordinates.is_level_kept[:-1] & (get_infinite_threshold_signs(coordinates) == 0)
    zeros = jax.tree.map(lambda values: xp.zeros((*values.shape[:-1], gradients.shape[1])), errors)
    return zeros._replace(thresholds=xp.where(is_own_cutpoint, by_cutpoint, 0))


def _convert_gradients_to_user(
    spec: Spec, solution: Solution, gradients: Array, errors: UserCoefficients
) -> UserCoefficients:
    """Return gradients in the user's coefficients that equal the (parameters, functions) `gradients` of the solver.

    The user's coefficients are redundant, so this takes the shortest solution, in those that have standard `errors`.
    The thresholds of a Y with many levels are converted first, so that this system stays small.
    """
    coordinates = solution.coordinates
    vector = solution.vector
    is_free = ~solution.is_fixed.flatten()
    converted = xp.zeros(1)
    first_index = 0
    if spec.has_many_levels:
        first_index = spec.threshold_count
        threshold_part = _convert_threshold_gradients(solution, gradients[:first_index], errors)
        gradients = gradients - convert_gradient_to_solver(coordinates, vector, threshold_part).flatten()
        converted = flatten_coefficients(threshold_part)
        errors = errors._replace(thresholds=xp.full_like(errors.thresholds, xp.nan))

    directions = xp.eye(len(gradients), len(gradients) - first_index, -first_index) * is_free
    jacobian = flatten_coefficients(convert_change_to_user(coordinates, vector, vector.unflatten(directions)))
    norms = xp.linalg.norm(jacobian, axis=1, keepdims=True)
    scales = xp.where(xp.isnan(flatten_coefficients(errors)) | (norms == 0), 0, 1 / norms)
    scaled_gradients, *_ = xp.linalg.lstsq((scales * jacobian).T, (gradients * is_free)[first_index:])
    return unflatten_coefficients(converted + scales * scaled_gradients, errors)


def differentiate_effect_functions(
    data: ModelData, spec: Spec, solution: Solution, errors: UserCoefficients, functions: list[Array]
) -> EffectDerivatives:
    """Differentiate linear `functions` of the effects, which have (effects, functions, groups, 1) weights."""
    objective = _rebuild_mixed_objective(data, spec, solution)
    vector = solution.vector.flatten()
    mode = expand_at_mode(objective, vector)
    space = objective.effect_space

    # The effects are the user's factor times the modes, and both depend on the parameters.
    factors = objective.list_user_factors(vector)
    parts = [multiply_blocks(factor.swapaxes(0, 1), weights) for factor, weights in zip(factors, functions)]
    mode_weights = space.join_parts([part.swapaxes(0, 1) for part in parts])
    mode_changes = differentiate_mode(objective, mode).modes.swapaxes(0, 1)

    def compute_term_gradients() -> Array:
        multipliers = mode.factorization.solve_columns(mode_weights.swapaxes(0, 1)).swapaxes(0, 1)
        row_weights = mode.conditional.frequencies * mode.conditional.compute_shifts_at(multipliers)
        return row_weights[:, :, None] * mode.stencil.compute_first_difference()

    gradients = objective.complete_gradients(
        batched_ops.compute_gram(mode_changes, mode_weights), compute_term_gradients
    )
    gradients = gradients[..., 0]

    shared_count = len(solution.vector.shared)
    directions = xp.eye(len(vector), shared_count, shared_count - len(vector))
    for changes, weights in zip(objective.convert_effects_to_user(directions, mode.modes), functions):
        gradients = gradients + directions @ xp.tensordot(changes, weights[..., 0], axes=([0, 1], [0, 2]))
    return EffectDerivatives(
        gradients=_convert_gradients_to_user(spec, solution, gradients, errors),
        error_factor=mode.factorization.whiten_columns(mode_weights.swapaxes(0, 1))[..., 0].T,
    )
