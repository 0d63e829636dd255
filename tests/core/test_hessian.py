"""The covariance from the bordered tridiagonal Hessian, against a dense Hessian from automatic differentiation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import assert_close, fit_under_jit, simulate_rows
from jax.flatten_util import ravel_pytree

from ppojax import core
from ppojax.core.linalg import cholesky

pytestmark = pytest.mark.usefixtures("float64")

SCORES = np.array([0.0, 1.0, 4.0])


def compute_standard_errors(hessian):
    return np.sqrt(np.diag(np.linalg.inv(-hessian)))


@pytest.mark.parametrize(
    ("link", "row_count", "z_column_count"),
    [("logit", 150, 0), ("probit", 400, 0), ("cloglog", 190, 1), ("loglog", 900, 2)],
)
def test_covariance_is_the_inverse_of_the_negative_autodiff_hessian(link, row_count, z_column_count):
    """The first column of z has free slopes, and the second has the slopes b + tau * SCORES."""
    y, design = simulate_rows(3, row_count, 2 + z_column_count, 4, slope=0.3)
    x = design[:, :2] + 3
    z = np.tanh(design[:, 2:]) + 1
    weights, offset = np.random.default_rng(4).uniform(0.5, 2, (2, row_count))
    options = {"weights": weights, "offset": offset / 4, "link": link}
    scores = [None, SCORES] if z_column_count == 2 else None
    fit = fit_under_jit(y, x, z, n_levels=4, scores=scores, careful=False, **options)
    assert fit.status == core.Status.CONVERGED

    fitted_b = fit.gamma[0, 1:]
    fitted_tau = fit.gamma[1, 1:] - fitted_b
    optimum, unravel = ravel_pytree((fit.thresholds, fit.beta, fit.gamma[:, :1], fitted_b, fitted_tau))

    def build_coefficients(point):
        thresholds, beta, free_slopes, b, tau = unravel(point)
        return core.Coefficients(thresholds, beta, jnp.c_[free_slopes, b + SCORES[:, None] * tau])

    def compute_loglik(point):
        return core.log_likelihood(build_coefficients(point), y, x, z, **options)

    @jax.jit
    def compute_derivatives(point):
        return compute_loglik(point), jax.grad(compute_loglik)(point), jax.hessian(compute_loglik)(point)

    loglik, gradient, hessian = compute_derivatives(optimum)
    assert_close(loglik, fit.loglik, 1e-12)
    assert_close(gradient, 0, 1e-7)
    jacobian = np.asarray(jax.jit(jax.jacfwd(lambda point: ravel_pytree(build_coefficients(point))[0]))(optimum))
    expected = jacobian @ np.linalg.inv(-np.asarray(hessian)) @ jacobian.T
    np.testing.assert_allclose(jax.jit(core.covariance)(fit), expected, rtol=1e-5, atol=1e-8)
    np.testing.assert_allclose(ravel_pytree(fit.se)[0], np.sqrt(np.diag(expected)), rtol=1e-6)


def test_standard_errors_with_many_thresholds_match_the_dense_hessian():
    rng = np.random.default_rng(5)
    x = rng.normal(size=(250, 2))
    latent = x.sum(1) + rng.logistic(size=250)
    ranks = latent.argsort().argsort()
    fit = fit_under_jit(ranks, x, n_levels=250, careful=False)

    def compute_loglik(point):
        return core.log_likelihood(core.Coefficients(point[:-2], point[-2:], None), ranks, x)

    hessian = jax.jit(jax.hessian(compute_loglik))(np.r_[fit.thresholds, fit.beta])
    np.testing.assert_allclose(np.r_[fit.se.thresholds, fit.se.beta], compute_standard_errors(hessian), rtol=1e-6)


@pytest.mark.parametrize(
    ("row_count", "x_column_count", "z_column_count", "n_levels"), [(777, 70, 0, 18), (3001, 1, 4, 3)]
)
def test_standard_errors_with_many_columns_match_the_dense_hessian(row_count, x_column_count, z_column_count, n_levels):
    y, design = simulate_rows(6, row_count, x_column_count + z_column_count, n_levels, slope=0.1)
    x, z = np.hsplit(design, [x_column_count])
    fit = fit_under_jit(y, x, z, n_levels=n_levels, careful=False)
    optimum, unravel = ravel_pytree(core.Coefficients(fit.thresholds, fit.beta, fit.gamma))
    compute_gradient = jax.grad(lambda point: core.log_likelihood(unravel(point), y, x, z))

    @jax.jit
    def compute_derivatives(point):
        return compute_gradient(point), jax.jacfwd(compute_gradient)(point)

    gradient, hessian = compute_derivatives(optimum)
    assert_close(gradient, 0, 1e-7)
    np.testing.assert_allclose(ravel_pytree(fit.se)[0], compute_standard_errors(hessian), rtol=1e-6)


@pytest.mark.parametrize("size", [5, 30, 75])
def test_inverse_cholesky_matches_numpy_and_drops_a_dependent_column(size):
    columns = np.random.default_rng(size).normal(size=(2, size, 200))
    dependent_index = size - 2
    columns[1, dependent_index] = columns[1, 0] + columns[1, 1]
    matrices = columns @ columns.swapaxes(1, 2)
    full_rank_matrix, singular_matrix = matrices
    diagonals = np.diagonal(matrices, axis1=1, axis2=2)
    pivot_tolerance = 1e-10

    # The transposes move the batch axis to the end.
    compute_inverse_cholesky = jax.jit(cholesky.compute_inverse_cholesky, static_argnums=2)
    inverse_factors, pivots = compute_inverse_cholesky(matrices.T, diagonals.T, pivot_tolerance)
    assert_close(inverse_factors[..., 0], np.linalg.inv(np.linalg.cholesky(full_rank_matrix)), 1e-12)

    is_independent = np.arange(size) != dependent_index
    assert np.array_equal(pivots[:, 1] > pivot_tolerance, is_independent)
    singular_inverse_factor = np.asarray(inverse_factors[..., 1])
    assert not singular_inverse_factor[dependent_index].any()
    submatrix = np.ix_(is_independent, is_independent)
    expected = np.linalg.inv(np.linalg.cholesky(singular_matrix[submatrix]))
    assert_close(singular_inverse_factor[submatrix], expected, 1e-12)
