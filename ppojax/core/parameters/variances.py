"""Variances on the user's scale, for weights that sum to 1, from a factorised information matrix."""

import jax
from jax import Array

from ppojax.core.kernels import batched_ops
from ppojax.core.kernels.backend import xp
from ppojax.core.kernels.design_ops import map_over_directions
from ppojax.core.linalg.bordered import LinearSolution, ParameterVector
from ppojax.core.model.results import Coefficients
from ppojax.core.parameters.coordinates import Coordinates
from ppojax.core.parameters.user_scale import (
    UserCoefficients,
    compute_basis_jacobian,
    convert_change_to_user,
    expand_to_all_cutpoints,
    make_coefficients,
)


def _compute_squared_norms(factor: Array, vectors: Array) -> Array:
    """Return ``|factor @ vector|**2`` for each column of `vectors`."""
    products = batched_ops.multiply_matrices(factor, vectors)
    return batched_ops.contract_first_axis(products, products)


def compute_bordered_variances(
    coordinates: Coordinates, solution: LinearSolution, block_factors: Array
) -> Coefficients[Array]:
    """Return each coefficient's variance without forming the inverse of a bordered information matrix.

    By block inversion, a variance is the sum of two terms: one from the inverse of the tridiagonal part, whose diagonal
    blocks have the factors `block_factors`, and one from the inverse of the Schur complement.
    """
    layout = coordinates.layout
    jacobian = compute_basis_jacobian(coordinates)
    local_size = 1 + layout.z_count
    schur_factor = solution.schur_inverse_factor

    local_gradients = jacobian[: layout.local_count, :local_size, None]
    tridiagonal_term = expand_to_all_cutpoints(coordinates, _compute_squared_norms(block_factors, local_gradients))

    coupling = expand_to_all_cutpoints(coordinates, solution.coupling)
    indirect_gradients = batched_ops.multiply_transposed(coupling, local_gradients)
    column_gradients = xp.broadcast_to(
        jacobian[local_size:, :local_size, None], (layout.shared_column_count, *indirect_gradients.shape[1:])
    )
    tau_gradients = (
        layout.repeat_for_taus(jacobian[layout.local_count : local_size, :local_size, None])
        * coordinates.scores[:, None]
    )
    direct_gradients = xp.concatenate([column_gradients, tau_gradients])
    schur_term = _compute_squared_norms(schur_factor[:, :, None], direct_gradients - indirect_gradients)

    beta = _compute_squared_norms(schur_factor[:, : layout.shared_column_count], jacobian[local_size:, local_size:])
    return make_coefficients(tridiagonal_term + schur_term, beta)


def compute_dense_variances(
    coordinates: Coordinates, vector: ParameterVector, inverse_factor: Array
) -> UserCoefficients:
    """Return each coefficient's variance by the delta method, for the covariance ``inverse_factor' inverse_factor``."""

    def convert_direction(context: tuple[Coordinates, ParameterVector], direction: Array) -> UserCoefficients:
        coordinates, vector = context
        return convert_change_to_user(coordinates, vector, vector.unflatten(direction))

    derivatives = map_over_directions(convert_direction, (coordinates, vector), inverse_factor)
    return jax.tree.map(lambda values: (values**2).sum(0), derivatives)
