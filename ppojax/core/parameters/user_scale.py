"""The map from the solver's parameters to the coefficients that users see."""

from typing import Annotated

import jax
import numpy as np
from jax import Array

from ppojax.core.kernels import batched_ops, row_ops
from ppojax.core.kernels.backend import lax, set_entries, xp
from ppojax.core.kernels.shapes import BatchArray
from ppojax.core.linalg.bordered import ParameterVector
from ppojax.core.model.results import Coefficients, Extended
from ppojax.core.parameters.coordinates import Coordinates
from ppojax.core.parameters.effect_covariance import (
    Dispersion,
    build_user_factor,
    compute_dispersion,
    convert_dispersion_gradient,
    differentiate_dispersion,
    get_result_fields,
    index_factor_entries,
)

type UserCoefficients = Coefficients[Array] | Extended[Array]  # `Extended` if the model has a scale or groups


def compute_basis_jacobian(coordinates: Coordinates) -> Annotated[Array, "design columns, 1 + r + p, batch"]:
    """Return what the coefficient of each of the solver's columns adds to the threshold and to each slope of [z, x]."""
    slopes = -coordinates.basis[:, 1:]
    centring = batched_ops.contract_first_axis(slopes.swapaxes(0, 1), coordinates.centre[:, None])
    threshold = coordinates.basis[:, 0] + centring
    return xp.concatenate([threshold[:, None], slopes], axis=1)


def _index_kept_cutpoints(coordinates: Coordinates) -> Annotated[Array, "K-1, batch"]:
    """Return the kept cutpoint that each of the user's equals. Beyond either end, it is the nearest."""
    return xp.minimum(xp.maximum(coordinates.level_index[:-1], 0), xp.maximum(coordinates.top_level - 1, 0))


def expand_to_all_cutpoints(coordinates: Coordinates, values: Array) -> Array:
    """Return `values` at the kept cutpoints as values at the user's."""
    return batched_ops.take_levels(values, _index_kept_cutpoints(coordinates))


def get_infinite_threshold_signs(coordinates: Coordinates) -> Annotated[Array, "K-1, batch"]:
    """Return -1 at cutpoints below every observation, 1 at those above every observation, and 0 at the others."""
    level_below = coordinates.level_index[:-1]
    is_above_all = level_below >= coordinates.top_level
    is_below_all = level_below < 0
    return is_above_all.astype("int32") - is_below_all.astype("int32")


def make_coefficients(by_cutpoint: Annotated[Array, "1 + r, K-1, batch"], beta: Array) -> Coefficients[Array]:
    return Coefficients(thresholds=by_cutpoint[0], beta=beta, gamma=by_cutpoint[1:].swapaxes(0, 1))


def compute_scale_factor(coordinates: Coordinates, vector: ParameterVector) -> BatchArray:
    """Return the user's scale at the means of s. The solver's scale is 1 there, and the user's is 1 at s = 0."""
    assert coordinates.scale_moments is not None
    zeta = vector.shared[coordinates.layout.zeta]
    return xp.exp(batched_ops.contract_first_axis(zeta, coordinates.scale_moments.standardised_mean))


def apply_scale_factor(coordinates: Coordinates, vector: ParameterVector) -> ParameterVector:
    """Return `vector` with its thresholds and slopes in the user's units. Its other entries have no meaning."""
    if coordinates.scale_moments is None:
        return vector
    factor = compute_scale_factor(coordinates, vector)
    return jax.tree.map(lambda values: values * factor, vector)


def convert_location_to_user(coordinates: Coordinates, vector: ParameterVector) -> Coefficients[Array]:
    """Return the thresholds, beta and gamma. The map is linear unless the model has a scale.

    The thresholds leave out the centre of the offset, and are finite even beyond the observed levels.
    """
    layout = coordinates.layout
    vector = apply_scale_factor(coordinates, vector)
    jacobian = compute_basis_jacobian(coordinates)
    local_size = 1 + layout.z_count

    scored_coefficients = layout.sum_over_taus(vector.shared[layout.tau, None] * coordinates.scores)
    free_coefficients = expand_to_all_cutpoints(coordinates, layout.apply_basis(vector.local))
    local_coefficients = xp.concatenate([free_coefficients, scored_coefficients])
    shared_coefficients = vector.shared[: layout.shared_column_count]
    from_shared = batched_ops.contract_first_axis(jacobian[local_size:], shared_coefficients[:, None])
    from_local = batched_ops.contract_first_axis(jacobian[:local_size, :local_size, None], local_coefficients[:, None])
    return make_coefficients(from_shared[:local_size, None] + from_local, beta=from_shared[local_size:])


def _build_effect_factor(coordinates: Coordinates, vector: ParameterVector) -> Array:
    """Return the factor of the random effects' covariance in the user's units. It is linear in `vector`."""
    assert coordinates.effect_basis is not None
    layout = coordinates.layout
    return build_user_factor(layout.groupings, coordinates.effect_basis, vector.shared[layout.group_factor])


def convert_to_user(coordinates: Coordinates, vector: ParameterVector) -> UserCoefficients:
    """Return `convert_location_to_user`, with zeta, SDs and correlations if the model has them."""
    layout = coordinates.layout
    location = convert_location_to_user(coordinates, vector)
    if not layout.has_dispersion:
        return location
    moments = coordinates.scale_moments
    zeta = None if moments is None else vector.shared[layout.zeta] / moments.sd
    if not layout.groupings:
        return Extended(*location, zeta=zeta)
    dispersion = compute_dispersion(_build_effect_factor(coordinates, vector))
    return Extended(*location, zeta=zeta, **get_result_fields(layout.groupings, dispersion))


def convert_direction_to_user(coordinates: Coordinates, direction: ParameterVector) -> UserCoefficients:
    """Return a `direction` of the location as the user's coefficients, with 0 for the others."""
    coefficients = convert_to_user(coordinates, direction)
    if isinstance(coefficients, Extended) and coefficients.group_correlation is not None:
        return coefficients._replace(group_correlation=xp.zeros_like(coefficients.group_correlation))
    return coefficients


def convert_change_to_user(
    coordinates: Coordinates, vector: ParameterVector, change: ParameterVector
) -> UserCoefficients:
    """Return the derivative of `convert_to_user` at `vector`, in the direction `change`."""
    layout = coordinates.layout
    moments = coordinates.scale_moments
    zeta = None
    location_change = change
    if moments is not None:
        zeta_change = change.shared[layout.zeta]
        zeta = zeta_change / moments.sd
        location_change = change.add_scaled(
            batched_ops.contract_first_axis(zeta_change, moments.standardised_mean), vector
        )
        location_change = location_change._replace(
            shared=set_entries(location_change.shared, layout.zeta, vector.shared[layout.zeta])
        )
    location = convert_location_to_user(coordinates, location_change)
    if not layout.has_dispersion:
        return location
    if not layout.groupings:
        return Extended(*location, zeta=zeta)
    factor = _build_effect_factor(coordinates, vector)
    dispersion = differentiate_dispersion(factor, _build_effect_factor(coordinates, change))
    return Extended(*location, zeta=zeta, **get_result_fields(layout.groupings, dispersion))


def _convert_dispersion_gradient(coordinates: Coordinates, vector: ParameterVector, gradient: Extended[Array]) -> Array:
    """Return the part of `gradient` that is in the SDs and correlations as a gradient in the solver's factor."""
    assert coordinates.effect_basis is not None and gradient.group_sd is not None
    factor = _build_effect_factor(coordinates, vector)
    correlation = xp.zeros_like(factor) if gradient.group_correlation is None else gradient.group_correlation
    factor_gradient = convert_dispersion_gradient(factor, Dispersion(xp.atleast_2d(gradient.group_sd), correlation))
    solver_gradient = batched_ops.multiply_matrices(coordinates.effect_basis.transform, factor_gradient)
    return solver_gradient[index_factor_entries(coordinates.layout.groupings)]


def _transpose_location_map(coordinates: Coordinates, gradient: UserCoefficients) -> ParameterVector:
    """Apply the transpose of `convert_location_to_user`, at a scale of 1."""
    layout = coordinates.layout
    jacobian = compute_basis_jacobian(coordinates).swapaxes(0, 1)
    local_size = 1 + layout.z_count
    by_cutpoint = xp.concatenate([gradient.thresholds[None], gradient.gamma.swapaxes(0, 1)])
    totals = xp.concatenate([by_cutpoint.sum(1), gradient.beta])
    shared = batched_ops.contract_first_axis(jacobian[:, local_size:], totals[:, None])

    local = batched_ops.contract_first_axis(jacobian[:local_size, :local_size, None], by_cutpoint[:, None])
    tau = (layout.repeat_for_taus(local[layout.local_count :]) * coordinates.scores).sum(1)
    indices = xp.broadcast_to(_index_kept_cutpoints(coordinates), local.shape[1:])
    kept = row_ops.scatter_by_level(lax.collapse(local[: layout.local_count].T, 0, 2), indices.T, len(indices))
    return ParameterVector(layout.apply_transposed_basis(kept), xp.concatenate([shared, tau]))


def convert_gradient_to_solver(
    coordinates: Coordinates, vector: ParameterVector, gradient: UserCoefficients
) -> ParameterVector:
    """Return a `gradient` in the user's coefficients as a gradient in the solver's parameters, at `vector`."""
    layout = coordinates.layout
    moments = coordinates.scale_moments
    result = _transpose_location_map(coordinates, gradient)
    if moments is not None:
        factor = compute_scale_factor(coordinates, vector)
        result = jax.tree.map(lambda values: values * factor, result)
        zeta = result.dot(vector) * moments.standardised_mean
        if isinstance(gradient, Extended) and gradient.zeta is not None:
            zeta = zeta + gradient.zeta / moments.sd
        result = result._replace(shared=set_entries(result.shared, layout.zeta, zeta))
    if isinstance(gradient, Extended) and gradient.group_sd is not None:
        entries = _convert_dispersion_gradient(coordinates, vector, gradient)
        result = result._replace(shared=set_entries(result.shared, layout.group_factor, entries))
    return result


def compute_shared_slope_maps(coordinates: Coordinates) -> tuple[Array, Array]:
    """Return two matrices that multiply the shared parameters.

    The first gives their contribution to the slope of each column of [z, x], at a score of 0. The second gives the
    user's taus.
    """
    layout = coordinates.layout
    basis = coordinates.basis
    owners = layout.tau_owners
    columns = np.array(layout.scored_columns, int)[owners]
    slope_by_tau = -basis[layout.local_count + owners, 1 + columns]

    is_own_column = np.arange(basis.shape[1] - 1)[:, None, None] == columns[:, None]
    tau_block = xp.where(is_own_column, slope_by_tau * coordinates.score_map.intercept, 0)
    column_block = -basis[1 + layout.z_count :, 1:].swapaxes(0, 1)
    slope_map = xp.concatenate([column_block, tau_block], axis=1)
    tau_map = xp.eye(len(owners), dtype=basis.dtype)[..., None] * (slope_by_tau * coordinates.score_map.slope)
    return slope_map, batched_ops.pad_level_axis(tau_map, layout.shared_column_count, 0)


def compute_coefficient_scales(coordinates: Coordinates) -> Coefficients[Array]:
    """Return a bound on each coefficient when no parameter of the solver exceeds 1: the scale of its rounding error."""
    local_size = 1 + coordinates.layout.z_count
    bounds = xp.abs(compute_basis_jacobian(coordinates)).sum(0)
    by_cutpoint = xp.broadcast_to(bounds[:local_size, None], (local_size, *coordinates.level_index[1:].shape))
    return make_coefficients(by_cutpoint, beta=bounds[local_size:])


def flatten_coefficients(coefficients: UserCoefficients) -> Annotated[Array, "coefficients, batch"]:
    """Return the thresholds, beta, gamma row by row, zeta, the SDs and the correlations as one array."""
    return xp.concatenate([lax.collapse(values[None], 0, values.ndim) for values in jax.tree.leaves(coefficients)])


def unflatten_coefficients[Record](flat: Array, template: Record) -> Record:
    """Invert `flatten_coefficients`, with the type and shapes of `template`, but the batch size of `flat`."""
    leaves, structure = jax.tree.flatten(template)
    blocks = lax.split(flat, [leaf.size // leaf.shape[-1] for leaf in leaves])
    return jax.tree.unflatten(
        structure, [block.reshape(*leaf.shape[:-1], flat.shape[-1]) for block, leaf in zip(blocks, leaves)]
    )
