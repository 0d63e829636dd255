"""The posterior, against quadrature, conjugate results and simulation-based calibration."""

import jax
import numpy as np
import pytest
from cases import CISPLATIN, assert_close
from scipy import special, stats

import ppojax
from ppojax import Status, core

ARMS = {"tx": [0, 1]}


def compute_level_probabilities(lower_predictor, upper_predictor):
    middle = (special.expit(upper_predictor) - special.expit(lower_predictor)).clip(0)
    return special.expit(lower_predictor), middle, special.expit(-upper_predictor)


def integrate_slope_moments(counts, prior_sd):
    """Return the posterior means and SDs of a free slope at both cutpoints, for two arms of equal size.

    The quadrature grid is over each arm's two linear predictors. `counts` has the shape (2 arms, 3 levels).
    """
    grid = np.linspace(-9, 7, 57)
    control_lower, control_upper, treated_lower, treated_upper = np.meshgrid(
        grid, grid + 0.14, grid + 0.07, grid + 0.21, indexing="ij", sparse=True
    )
    slopes = (control_lower - treated_lower, control_upper - treated_upper)
    threshold_prior = stats.logistic.pdf((control_lower + treated_lower) / 2)
    threshold_prior = threshold_prior * stats.logistic.pdf((control_upper + treated_upper) / 2)
    is_ordered = (control_upper > control_lower) & (treated_upper > treated_lower)
    density = np.where(is_ordered, threshold_prior, 0)
    for slope in slopes:
        density *= stats.norm.pdf(slope, 0, prior_sd)
    arm_probabilities = (
        compute_level_probabilities(control_lower, control_upper),
        compute_level_probabilities(treated_lower, treated_upper),
    )
    for arm_counts, probabilities in zip(counts, arm_probabilities):
        for count, probability in zip(arm_counts, probabilities):
            density *= probability**count
    density /= density.sum()
    means = np.array([(density * slope).sum() for slope in slopes])
    second_moments = np.array([(density * slope**2).sum() for slope in slopes])
    return means, np.sqrt(second_moments - means**2)


@pytest.mark.parametrize("use_nuts", [False, True])
def test_draws_match_quadrature_on_a_boundary_table_with_an_empty_extreme_level(use_nuts, monkeypatch):
    counts = np.array([[0, 5, 7], [4, 0, 8]])
    if use_nuts:
        monkeypatch.setattr("ppojax.batch.draws._MIN_EFFECTIVE_FRACTION", 100)
    table = {"y": [0, 1, 2] * 2, "tx": np.repeat([0, 1], 3), "n": counts.ravel()}
    with pytest.warns(ppojax.FitWarning, match="BOUNDARY"):
        posterior = ppojax.fit("y ~ tx", table, weights="n", varying=["tx"], prior={"tx": (0, 2)}).posterior()
    means, sds = integrate_slope_moments(counts, prior_sd=2)
    assert ("No-U-Turn" in repr(posterior)) == use_nuts
    assert posterior.distributions(ARMS).min() >= 0
    slope_draws = posterior.gamma[..., 0]
    assert (np.abs(slope_draws.mean(0) - means) < 4 * sds / np.sqrt(posterior.effective_draws)).all()
    np.testing.assert_allclose(slope_draws.std(0), sds, 0.05)


def test_level_probabilities_without_predictors_are_dirichlet():
    table = {"y": [0, 1, 2, 3], "n": [9, 0, 4, 0]}
    posterior = ppojax.fit("y ~ 1", table, weights="n", link="cloglog").posterior(concentration=[1, 2, 1, 0.7])
    shapes = np.array([10, 2, 5, 0.7])
    expected = stats.beta(shapes, shapes.sum() - shapes)
    actual = posterior.probabilities(confidence=0.8)
    assert (np.abs(actual.estimate - expected.mean()) < 4 * expected.std() / np.sqrt(posterior.effective_draws)).all()
    assert_close([expected.cdf(actual.lower), expected.sf(actual.upper)], np.full((2, 4), 0.1), 0.02)


def test_tables_and_probability_statements_use_the_same_draws():
    posterior = ppojax.fit("nausea ~ tx", CISPLATIN, weights="count").posterior(1000, seed=3)
    differences = np.diff(special.expit(posterior.beta * [0, 1] - posterior.thresholds[:, -1:]))
    actual = posterior.exceedance(ARMS, 5, difference=True).iloc[0]
    assert_close([actual.estimate, actual.se], [differences.mean(), differences.std(ddof=1)])
    assert actual.p_above == posterior.probability(lambda draws: draws.beta[:, 0] > 0)
    assert actual.p_above == posterior.coefficients().p_above[0]
    assert_close(posterior.odds_ratios().odds_ratio, np.exp(posterior.beta.mean()))
    assert posterior.quantile(ARMS).estimate.tolist() == [2, 3]
    assert 0.6 < posterior.concordance(ARMS).estimate[0] < 0.7


def test_improper_posterior_and_sandwich_covariance_are_refused():
    separated_table = {"y": [0, 0, 1, 1] * 3, "tx": [0, 0, 1, 1] * 3}
    with pytest.warns(ppojax.FitWarning), pytest.raises(ValueError, match="improper"):
        ppojax.fit("y ~ tx", separated_table).posterior()
    with pytest.raises(ValueError, match="sandwich"):
        ppojax.fit("nausea ~ tx", CISPLATIN, weights="count").robust().posterior()


@pytest.mark.slow
def test_simulation_based_calibration(float64):
    """For a true value drawn from the prior, the posterior probability below it is uniform (Talts et al. 2018)."""
    rng = np.random.default_rng(0)
    replicate_count = 2000
    thresholds = special.logit(rng.dirichlet(np.ones(4), replicate_count).cumsum(1)[:, :-1])
    beta = rng.normal(0, 1.5, replicate_count)
    cumulative = special.expit(thresholds[:, None] - np.multiply.outer(beta, [-0.5, 0.5])[..., None])
    counts = rng.multinomial(10, np.diff(cumulative, prepend=0, append=1)).reshape(replicate_count, -1).astype(float)
    y = np.tile(np.arange(4), 2)
    arm = np.repeat([0.0, 1.0], 4)
    prior = core.Prior(beta=(0, 1.5))

    def compute_posterior(weights, true_slope):
        return core.posterior(y, arm, n_levels=4, weights=weights, prior=prior, below=true_slope)

    posteriors = jax.vmap(compute_posterior)(counts, beta)
    assert (np.asarray(posteriors.status) == Status.CONVERGED).all()
    assert stats.kstest(posteriors.below.beta[:, 0], "uniform").pvalue > 0.001
    standardized_errors = np.asarray((posteriors.mean.beta - beta[:, None]) / posteriors.sd.beta)
    assert abs(standardized_errors.mean()) < 4 / np.sqrt(replicate_count)
    assert abs(standardized_errors.var() - 1) < 4 * np.sqrt(2.5 / replicate_count)
