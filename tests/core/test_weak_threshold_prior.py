"""The posterior under a weak Dirichlet prior, against an independent importance sampler."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import ppojax
from ppojax import Status, core
from ppojax.core.inference.logit_scale import map_from_logits
from ppojax.core.inference.transport import LogitBetaTransport, compute_tails, tabulate_tails

PROBABILITIES = np.r_[0.30, 0.22, np.full(11, 0.01), np.linspace(0.02, 0.054, 10)]


def integrate_posterior(table, concentration, distribution=stats.logistic, draw_count=40_000):
    """Return the slope's posterior mean, SD and P(slope < 0) for a (2, K) `table` of two arms of equal size.

    The importance sampler proposes level probabilities from their posterior at a slope of 0, and slopes from a t
    distribution.
    """
    rng = np.random.default_rng(0)
    level_counts = table.sum(0)
    level_probabilities = rng.dirichlet(level_counts + concentration, draw_count)
    proposal = stats.t(5, scale=4 * distribution.std() / np.sqrt(table.sum()))
    slopes = proposal.rvs(draw_count, random_state=rng)
    thresholds = distribution.ppf(level_probabilities.cumsum(1)[:, :-1].clip(0, 1))
    null_loglik = special.xlogy(level_counts, level_probabilities).sum(1)
    log_weights = stats.norm.logpdf(slopes) - proposal.logpdf(slopes) - null_loglik
    for counts, arm in zip(table, (-0.5, 0.5)):
        probabilities = np.diff(distribution.cdf(thresholds - arm * slopes[:, None]), prepend=0, append=1)
        log_weights += special.xlogy(counts, probabilities.clip(0)).sum(1)
    weights = special.softmax(log_weights)
    mean = weights @ slopes
    sd = np.sqrt(weights @ (slopes - mean) ** 2)
    return mean, sd, weights @ (slopes < 0)


def test_sparse_tables_converge_within_their_error_bound(float64):
    y = np.tile(np.arange(23), 2)
    arm = np.repeat([0.0, 1.0], 23)

    @jax.jit
    def compute_posterior(table, concentration):
        prior = core.Prior(beta=(0.0, 1.0))
        return core.posterior(y, arm, n_levels=23, weights=table.ravel(), prior=prior, concentration=concentration)

    rng = np.random.default_rng(0)
    for arm_size, concentration in [(50, 1 / 23)] * 4 + [(50, 1e-4), (50, 1.0), (15, 1 / 23), (15, 0.3)]:
        table = rng.multinomial(arm_size, PROBABILITIES, 2).astype(float)
        result = jax.device_get(compute_posterior(table, concentration))
        mean, sd, negative_probability = integrate_posterior(table, concentration)
        assert result.status == Status.CONVERGED
        assert abs(result.below.beta[0] - negative_probability) < 3 * result.error
        assert_allclose([result.mean.beta[0], result.sd.beta[0]], [mean, sd], atol=0.05 * sd)


def test_cloglog_draws_with_empty_end_levels_match_importance_sampling():
    table = np.array([[0, 0, 6, 0, 4, 2, 0, 0], [0, 0, 3, 0, 4, 5, 0, 0]])
    frame = {"y": np.tile(np.arange(8), 2), "tx": np.repeat([0, 1], 8), "n": table.ravel()}
    model = ppojax.fit("y ~ tx", frame, weights="n", link="cloglog", prior={"tx": (0, 1)})
    posterior = model.posterior(concentration=0.05)
    mean, sd, _ = integrate_posterior(table, 0.05, stats.gumbel_l)
    mc_error = sd / np.sqrt(posterior.effective_draws)
    assert_allclose([posterior.beta.mean(), posterior.beta.std()], [mean, sd], atol=4 * mc_error)
    assert posterior.distributions({"tx": [0, 1]}).min() >= 0


@pytest.mark.parametrize("link", ["probit", "cloglog", "loglog", "cauchit"])
def test_map_from_logits_returns_consistent_gaps_and_log_jacobian(link):
    logits = np.array([[-500, -3, -3 + 1e-7, 0.5, 500]]).T

    def map_shifted_logits(shift):
        with jax.enable_x64():
            return jax.device_get(map_from_logits(link, logits + shift, np.diff(logits, axis=0), True))

    step = 1e-4
    thresholds, gaps, log_jacobian = map_shifted_logits(0)
    backward_thresholds, _, _ = map_shifted_logits(-step)
    forward_thresholds, _, _ = map_shifted_logits(step)
    derivatives = (forward_thresholds - backward_thresholds) / (2 * step)
    assert_allclose(gaps, np.diff(thresholds, axis=0), rtol=1e-6)
    assert_allclose(log_jacobian, np.log(derivatives).sum(0), atol=1e-6)


def test_transport_is_monotone_and_approximates_the_logit_of_a_beta_variable():
    shapes = np.geomspace(1e-4, 1e6, 21)
    left, right = (grid.reshape(-1, 1) for grid in np.meshgrid(shapes, shapes))
    normal_values = np.linspace(-8, 8, 801)
    with jax.enable_x64():
        assert_allclose(compute_tails(normal_values), tabulate_tails(normal_values), rtol=1e-10, atol=1e-15)
        transport = LogitBetaTransport.from_shapes(left, right)
        values, log_derivatives = jax.device_get(
            transport.transform_values(normal_values, tabulate_tails(normal_values))
        )
    assert np.isfinite(log_derivatives).all()
    logits = np.log(left / right) + values * np.sqrt(1 / left + 1 / right)
    log_densities = left * special.log_expit(logits) + right * special.log_expit(-logits) + log_derivatives
    densities = special.softmax(log_densities, axis=1)
    normal_density = special.softmax(-(normal_values**2) / 2)
    total_variation_distances = np.abs(densities - normal_density).sum(1) / 2
    assert total_variation_distances.max() < 0.15
