"""Posterior moments of tiny data sets by brute force: draws from the documented priors, weighted by the likelihood.

The model has the predictor x, whose slope has a normal prior with SD `SLOPE_SD`. It uses no code of the package.
"""

import dataclasses

import numpy as np
from scipy import linalg, special, stats

SLOPE_SD = 1.5
DRAW_COUNT = 300_000
DISTRIBUTIONS = {"logit": stats.logistic, "probit": stats.norm, "cloglog": stats.gumbel_l, "cauchit": stats.cauchy}


@dataclasses.dataclass(frozen=True)
class Block:
    """Correlated random effects, with a (rows, effects) `design`."""

    codes: np.ndarray
    design: np.ndarray
    sd_scale: float = 2.5
    correlation_shape: float = 1.0

    def draw_covariances(self, rng):
        size = self.design.shape[1]
        wishart = stats.wishart(size - 1 + 2 * self.correlation_shape, np.eye(size))
        matrices = wishart.rvs(DRAW_COUNT, random_state=rng).reshape(-1, size, size)
        total_variances = rng.normal(0, self.sd_scale, DRAW_COUNT) ** 2
        matrices *= (total_variances / np.trace(matrices, axis1=1, axis2=2))[:, None, None]
        whitening = np.linalg.inv(linalg.sqrtm(self.design.T @ self.design / len(self.design)))
        return whitening @ matrices @ whitening


def compute_level_probabilities(predictors, family, link):
    """Return (..., K) probabilities from (..., K-1) predictors."""
    if family == "adjacent_category":
        return special.softmax(-np.cumulative_sum(predictors, axis=-1, include_initial=True), axis=-1)
    values = DISTRIBUTIONS[link].cdf(predictors)
    if family == "continuation_ratio":
        values = 1 - np.cumprod(1 - values, axis=-1)
    return np.diff(values, prepend=0, append=1)


def draw_dirichlet_thresholds(rng, level_count, concentration, family, link):
    probabilities = rng.dirichlet(np.full(level_count, concentration), DRAW_COUNT)
    if family == "adjacent_category":
        return -np.diff(np.log(probabilities))
    if family == "continuation_ratio":
        return DISTRIBUTIONS[link].ppf((probabilities / np.cumsum(probabilities[:, ::-1], axis=1)[:, ::-1])[:, :-1])
    return DISTRIBUTIONS[link].ppf(np.cumsum(probabilities, axis=1)[:, :-1])


def draw_weighted_posterior(
    y,
    x,
    *,
    high=None,
    s=None,
    offset=0.0,
    blocks=(),
    family="cumulative",
    link="logit",
    concentration=1.0,
    log_scale_sd=1.0,
):
    """Return a dict of the parameters' draws, and the (draws, rows) likelihood of each row."""
    rng = np.random.default_rng(0)
    high = y if high is None else high
    level_count = high.max() + 1
    draws = {"beta": rng.normal(0, SLOPE_SD, (DRAW_COUNT, 1))}
    scales = np.ones((DRAW_COUNT, len(y)))
    if s is not None:
        draws["zeta"] = rng.normal(0, log_scale_sd / s.std(), (DRAW_COUNT, 1))
        scales = np.exp(draws["zeta"] * s)
    central_scales = stats.gmean(scales, axis=1, keepdims=True)
    locations = draws["beta"] * x + offset
    central_thresholds = draw_dirichlet_thresholds(rng, level_count, concentration, family, link)
    draws["thresholds"] = central_scales * central_thresholds + locations.mean(1, keepdims=True)

    for index, block in enumerate(blocks):
        covariances = central_scales[..., None] ** 2 * block.draw_covariances(rng)
        standardised = rng.normal(size=(DRAW_COUNT, block.codes.max() + 1, block.design.shape[1]))
        effects = standardised @ np.linalg.cholesky(covariances).swapaxes(1, 2)
        locations = locations + (effects[:, block.codes] * block.design).sum(2)
        draws |= {f"covariance {index}": covariances, f"effects {index}": effects}

    likelihoods = np.empty_like(locations)
    for row, (lowest, highest) in enumerate(zip(y, high)):
        predictors = (draws["thresholds"] - locations[:, [row]]) / scales[:, [row]]
        likelihoods[:, row] = compute_level_probabilities(predictors, family, link)[:, lowest : highest + 1].sum(1)
    return draws, likelihoods


def assert_same_distribution(actual, effective_count, expected, weights):
    """Check that the draws `actual` have the 10%, 50% and 90% quantiles of the weighted draws `expected`."""
    probabilities = np.array([0.1, 0.5, 0.9])
    weighted_count = weights.sum() ** 2 / (weights**2).sum()
    assert weighted_count > 500
    quantiles = np.quantile(
        expected.reshape(len(expected), -1), probabilities, axis=0, weights=weights, method="inverted_cdf"
    )
    fractions = (actual.reshape(len(actual), 1, -1) < quantiles).mean(0)
    se = np.sqrt(probabilities * (1 - probabilities) * (1 / effective_count + 1 / weighted_count))
    z_statistics = (fractions - probabilities[:, None]) / se[:, None]
    assert np.abs(z_statistics).max() < 4.5, z_statistics
