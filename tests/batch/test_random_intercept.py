"""Paired data with a random intercept, at SDs from 0 to infinity."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import assert_close
from scipy import optimize, special

from ppojax import Status, fit_batch
from ppojax.core.model.quadrature_rules import integrate_groups, make_legendre_rule
from ppojax.core.solvers.modes import find_modes, find_support

NODES = np.linspace(-8, 8, 1601)  # The trapezoid rule integrates over a standard normal variable at these points.
N_LEVELS = 4
PATTERNS = np.argwhere(np.ones((N_LEVELS, N_LEVELS)))  # These are the possible levels of the two rows of a pair.


def make_differentiator(compute_log_likelihood):
    """Return the function that gives the elementwise slope, and minus the second derivative."""
    compute_slope = jax.grad(lambda effect: compute_log_likelihood(effect).sum())
    return lambda effect: jax.jvp(compute_slope, (effect,), (-jnp.ones_like(effect),))


def convert_to_row_weights(table):
    """Return a weight for each row of `PATTERNS.ravel()`, from a square table of counts of pairs."""
    return np.pad(table, (0, N_LEVELS - len(table))).repeat(2)


def compute_loss(parameters, table):
    """Return the negative log-likelihood of a table of counts of pairs, whose second row is treated."""
    *thresholds, beta, sd = parameters
    predictors = np.r_[-np.inf, thresholds, np.inf][:, None] - sd * NODES
    control_probabilities = np.diff(special.expit(predictors), axis=0)
    treated_probabilities = np.diff(special.expit(predictors - beta), axis=0)
    pair_probabilities = control_probabilities * special.softmax(-(NODES**2) / 2) @ treated_probabilities.T
    return -special.xlogy(table, pair_probabilities).sum()


@pytest.mark.slow
def test_paired_tables_agree_with_scipy():
    regular_tables = [
        [[7, 3, 0, 0], [0, 9, 10, 1], [0, 0, 3, 7], [0, 2, 5, 3]],
        [[20, 2, 0], [1, 6, 2], [0, 1, 18]],
        [[30, 2], [1, 27]],
    ]
    independent_table = [[4, 8], [6, 12]]
    concordant_tables = [[[20, 0], [0, 30]], [[20, 5], [0, 25]]]
    tables = [*regular_tables, independent_table, *concordant_tables]
    weights = np.array([convert_to_row_weights(table) for table in tables])
    row_index = np.arange(PATTERNS.size)
    y = np.tile(PATTERNS.ravel(), (len(tables), 1))
    fits = fit_batch(y, (row_index % 2)[:, None], weights=weights, group=row_index // 2, weight_kind="group")
    assert fits.status.tolist() == [Status.CONVERGED] * 3 + [Status.BOUNDARY] + [Status.SEPARATED] * 2
    assert fits.group_sd[3:].tolist() == [0, np.inf, np.inf]
    for index, table in enumerate(regular_tables):
        start = np.r_[np.linspace(-2, 2, len(table) - 1), 0, 2]
        expected = optimize.minimize(compute_loss, start, args=(table,))
        assert_close([fits.beta[index, 0], fits.group_sd[index]], expected.x[-2:], 1e-3)
        assert_close(fits.loglik[index], -expected.fun, 1e-7)


def test_mode_search_converges_when_the_initial_gradient_is_large(float64):
    """At the start the curvature is 1, so a full Newton step would be as long as the gradient."""
    sd = np.linspace(10, 200, 96)[:, None]

    def compute_log_likelihood(effect):
        return 4 * jax.nn.log_sigmoid(sd * (effect - 1))

    mode = jax.jit(lambda: find_modes(make_differentiator(compute_log_likelihood), jnp.zeros_like(sd)).centre)()
    assert_close(mode, 4 * sd * special.expit(sd * (1 - np.asarray(mode))), 1e-4)


def test_modes_and_integrals_of_steep_integrands(float64):
    """A group has two rows in the top level. Unguarded Newton steps cycle for some of these SDs and thresholds."""
    grids = np.meshgrid(np.linspace(1, 12, 45), np.linspace(-8, 8, 41))
    sd, threshold = (grid.reshape(-1, 1) for grid in grids)

    def compute_log_likelihood(effect):
        return 2 * jax.nn.log_sigmoid(sd * effect - threshold)

    @jax.jit
    def compute_mode_and_integral():
        mode = find_modes(make_differentiator(compute_log_likelihood), jnp.zeros_like(sd)).centre
        rule = make_legendre_rule(mode, find_support(compute_log_likelihood, mode), 64)
        return mode, integrate_groups(compute_log_likelihood(rule.nodes[:, 0]), rule, ()).log_likelihood

    mode, actual = map(np.asarray, compute_mode_and_integral())
    assert_close(mode, 2 * sd * special.expit(threshold - sd * mode), 1e-4)
    log_weights = special.log_softmax(-(NODES**2) / 2)
    expected = special.logsumexp(2 * special.log_expit(sd * NODES - threshold) + log_weights, axis=1)
    assert_close(actual[:, 0], expected, 1e-6)
