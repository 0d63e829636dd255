"""The covariance of the user's coefficients: the inverse of the information, applied without being formed."""

import jax
import jax.numpy as jnp
from jax import Array

from ppojax.core.fitting.solution import Solution
from ppojax.core.kernels.flags import suspend_checks
from ppojax.core.model.results import Fit
from ppojax.core.parameters.user_scale import (
    UserCoefficients,
    convert_change_to_user,
    convert_gradient_to_solver,
    flatten_coefficients,
    unflatten_coefficients,
)

MAX_COVARIANCE_SIZE = 10_000


def _add_batch_axis[Tree](values: Tree) -> Tree:
    return jax.tree.map(lambda array: array[..., None], values)


def multiply_covariance(solution: Solution, gradient: UserCoefficients) -> UserCoefficients:
    """Return the covariance matrix of a batch of one fit, times each `gradient` on the last axis."""
    coordinates = solution.coordinates
    assert solution.information is not None
    solver_gradient = convert_gradient_to_solver(coordinates, solution.vector, gradient)
    may_have_active_constraints = coordinates.layout.z_count > 0
    product = solution.information.solve_many(solver_gradient, stable=may_have_active_constraints)
    product = jax.tree.map(lambda values: values / coordinates.total_weight, product)
    return convert_change_to_user(coordinates, solution.vector, product)


@suspend_checks
def covariance(fit: Fit) -> Array:
    """Return the full covariance matrix of a fit's coefficients, from the inverse of its information.

    Args:
        fit: the result of `ppojax.core.fit` for one data set. For a batch, use `jax.vmap`.

    Returns:
        An (m, m) matrix. Its rows are the K - 1 thresholds, the p entries of beta, gamma row by row, zeta, and the
        random effects' SDs and then their correlations row by row, as far as the model has them.
        A row and a column are NaN where `fit.se` is NaN.

    Raises:
        ValueError: if there are more than 10,000 coefficients. `standard_error` has no such limit.
    """
    solution = _add_batch_axis(fit.solution)
    errors = _add_batch_axis(fit.se)
    is_defined = ~jnp.isnan(flatten_coefficients(errors)[:, 0])
    size = len(is_defined)
    if size > MAX_COVARIANCE_SIZE:
        raise ValueError(f"a covariance matrix takes at most {MAX_COVARIANCE_SIZE:,} coefficients; got {size:,}")

    unit_vectors = unflatten_coefficients(jnp.eye(size, dtype=fit.loglik.dtype), errors)
    matrix = flatten_coefficients(multiply_covariance(solution, unit_vectors))
    return jnp.where(is_defined & is_defined[:, None], (matrix + matrix.T) / 2, jnp.nan)


@suspend_checks
def standard_error(fit: Fit, gradient: UserCoefficients) -> Array:
    """Return the standard error of a function of the coefficients, by the delta method.

    Its time is linear in the number of levels. Any active order constraints are treated as equalities.

    Args:
        fit: the result of `ppojax.core.fit` for one data set.
        gradient: the function's gradient at the estimates, with the type and shapes of `fit.se`.

    Returns:
        A scalar in the function's units. It is NaN if the fit has no estimates.
    """
    gradient = _add_batch_axis(gradient)
    product = multiply_covariance(_add_batch_axis(fit.solution), gradient)
    variance = (flatten_coefficients(gradient) * flatten_coefficients(product)).sum()
    return jnp.where(jnp.isnan(fit.loglik), jnp.nan, jnp.sqrt(variance))
