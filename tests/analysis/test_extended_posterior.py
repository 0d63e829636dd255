"""The posterior of models with censoring, a scale, random effects and the variants, against brute force."""

import functools
import warnings

import jax
import numpy as np
import pandas as pd
import posterior_oracle
import pytest
from cases import assert_close
from posterior_oracle import SLOPE_SD, Block, assert_same_distribution, draw_weighted_posterior

import ppojax
from ppojax.core.inference.covariance_prior import transform_covariance_parameters

pytestmark = pytest.mark.filterwarnings("ignore::ppojax.FitWarning")  # the tiny data sets have no interior maximum

ROWS = pd.DataFrame(
    {
        "y": [0, 0, 1, 0, 1, 2, 2, 1, 0, 1, 2, 2],
        "x": [1.0, 0, 2, 1, 0, 2, 1, 0, 2, 0, 2, 1],
        "s": [1.0, 2] * 6,
        "week": [1.0, 2, 4] * 4,
        "id": np.repeat([0, 1, 2, 3], 3),
        "item": [0, 1, 0, 1, 1, 0, 0, 0, 1, 1, 0, 1],
        "shift": np.linspace(0, 1, 12),
    }
)
Y, X, S, WEEK, ID, ITEM, SHIFT = (ROWS[name].to_numpy() for name in ROWS)
ONES = np.ones((len(ROWS), 1))
PRIOR = {"x": (0, SLOPE_SD)}


def check_coefficients(posterior, draws, likelihoods):
    for name in draws.keys() & {"thresholds", "beta", "zeta"}:
        assert_same_distribution(getattr(posterior, name), posterior.effective_draws, draws[name], likelihoods.prod(1))


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("shape", [0.5, 2.0])
def test_covariance_prior_is_the_density_of_normalised_wishart_matrices(size, shape):
    """Integration by parts gives E[gradient] = 0 and E[gradient * parameter] = -1 under a density's own draws."""
    design = np.sqrt(size) * np.eye(size)
    covariances = Block(np.arange(size), design, 1.7, shape).draw_covariances(np.random.default_rng(0))[:40_000]
    factors = np.linalg.cholesky(covariances)
    remaining_sds = np.sqrt(np.cumsum(factors[..., ::-1] ** 2, axis=2)[..., ::-1])
    rows, columns = np.tril_indices(size, -1)
    partial_correlations = factors[:, rows, columns] / remaining_sds[:, rows, columns]
    parameters = np.c_[np.log(remaining_sds[..., 0]), np.arctanh(partial_correlations)]

    def evaluate_prior(values):
        factor, log_prior = transform_covariance_parameters(values, size, 1.7, shape)
        return log_prior, factor

    with jax.enable_x64():
        differentiate = jax.jit(jax.vmap(jax.grad(evaluate_prior, has_aux=True)))
        gradients, actual_factors = jax.device_get(differentiate(parameters))
    np.testing.assert_allclose(actual_factors, factors, atol=1e-6)
    deviations = np.c_[gradients, gradients * parameters + 1]
    assert (np.abs(deviations.mean(0)) < 4.5 * deviations.std(0) / np.sqrt(len(deviations))).all()


@pytest.mark.slow
def test_interval_censoring_with_a_scale_and_an_offset():
    low = np.array([0, 0, 1, 0, 1, 3, 2, 1, 0, 1, 3, 2])
    high = np.array([0, 1, 2, 0, 1, 3, 3, 1, 2, 3, 3, 2])
    frame = ROWS.assign(low=low, high=high)
    model = ppojax.fit("interval(low, high) ~ x + offset(shift)", frame, scale="~ s", link="probit", prior=PRIOR)
    expected = draw_weighted_posterior(low, X, high=high, s=S, offset=SHIFT, link="probit", log_scale_sd=0.3)
    check_coefficients(model.posterior(log_scale_sd=0.3), *expected)


@pytest.mark.slow
def test_right_censoring_with_a_level_that_only_censored_rows_cover():
    low = np.array([0, 0, 1, 0, 1, 3, 2, 1, 0, 1, 3, 2])
    high = np.array([0, 0, 3, 0, 1, 3, 3, 1, 0, 3, 3, 3])
    model = ppojax.fit("interval(low, high) ~ x", ROWS.assign(low=low, high=high), levels=range(4), prior=PRIOR)
    check_coefficients(
        model.posterior(concentration=0.5), *draw_weighted_posterior(low, X, high=high, concentration=0.5)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "link"), [("continuation_ratio", "cloglog"), ("adjacent_category", "logit"), ("cumulative", "cauchit")]
)
def test_other_families_and_the_cauchit_link(family, link):
    posterior = ppojax.fit("y ~ x", ROWS, family=family, link=link, prior=PRIOR).posterior(concentration=0.7)
    check_coefficients(posterior, *draw_weighted_posterior(Y, X, family=family, link=link, concentration=0.7))


@pytest.mark.slow
@pytest.mark.parametrize("use_nuts", [False, True])
def test_equidistant_thresholds_with_a_varying_slope_keep_the_curves_ordered(use_nuts, monkeypatch):
    if use_nuts:
        monkeypatch.setattr("ppojax.batch.draws._MIN_EFFECTIVE_FRACTION", 100)
    y = np.array([0, 0, 3, 1, 1, 3, 2, 1, 0, 2, 3, 2])  # no row with x = 2 has a middle level
    model = ppojax.fit("y ~ x", ROWS.assign(y=y), varying=["x"], threshold_structure="equidistant", prior=PRIOR)
    posterior = model.posterior()

    rng = np.random.default_rng(0)
    count = posterior_oracle.DRAW_COUNT
    basis, _ = np.linalg.qr(np.c_[np.ones(3), np.arange(3)])
    gamma = rng.normal(0, SLOPE_SD, (count, 2)) @ basis.T
    central_thresholds = rng.uniform(-3, 3, (count, 1)) + rng.uniform(0, 4, (count, 1)) * [-1, 0, 1]
    thresholds = central_thresholds + X.mean() * gamma
    predictors = thresholds[:, None] - np.arange(3)[:, None] * gamma[:, None]  # at each value of x
    probabilities = posterior_oracle.compute_level_probabilities(predictors, "cumulative", "logit")
    prior_weights = probabilities[:, 1].prod(1) * (probabilities > 0).all((1, 2))  # x has the mean 1
    weights = prior_weights * probabilities[:, X.astype(int), y].prod(1)
    assert_same_distribution(posterior.gamma, posterior.effective_draws, gamma, weights)
    assert_same_distribution(posterior.thresholds, posterior.effective_draws, thresholds, weights)


@pytest.mark.slow
def test_the_prior_of_a_random_intercept_is_in_units_of_the_central_scale():
    posterior = ppojax.fit("y ~ x + (1 | id)", ROWS, scale="~ s", prior=PRIOR).posterior(log_scale_sd=0.3)
    draws, likelihoods = draw_weighted_posterior(Y, X, s=S, blocks=[Block(ID, ONES)], log_scale_sd=0.3)
    check_coefficients(posterior, draws, likelihoods)
    weights = likelihoods.prod(1)
    assert_same_distribution(posterior.group_sd**2, posterior.effective_draws, draws["covariance 0"], weights)
    assert_same_distribution(posterior.random_effects["id"], posterior.effective_draws, draws["effects 0"], weights)


@pytest.mark.slow
def test_a_random_slope_crossed_with_an_intercept():
    rows = slice(9)  # with more, too few of the oracle's draws from the prior would have any weight
    model = ppojax.fit("y ~ x + (1 + week | id) + (1 | item)", ROWS[rows], prior=PRIOR)
    posterior = model.posterior(sd_scale={"id": 1.2, "item": 0.7}, correlation_shape=2)
    blocks = [
        Block(ID[rows], np.c_[ONES, WEEK][rows], sd_scale=1.2, correlation_shape=2),
        Block(ITEM[rows], ONES[rows], sd_scale=0.7),
    ]
    draws, likelihoods = draw_weighted_posterior(Y[rows], X[rows], blocks=blocks)
    check_coefficients(posterior, draws, likelihoods)
    weights = likelihoods.prod(1)
    for index, name in enumerate(["id", "item"]):
        count = posterior.effective_draws
        assert_same_distribution(posterior.random_covariance[name], count, draws[f"covariance {index}"], weights)
        assert_same_distribution(posterior.random_effects[name], count, draws[f"effects {index}"], weights)

    # The effect of an item is named, and those of a new subject are averaged over.
    subject_effects = np.linalg.cholesky(draws["covariance 0"]) @ np.random.default_rng(1).normal(
        size=(len(weights), 2, 1)
    )
    locations = 2 * draws["beta"] + [1, 4] @ subject_effects + draws["effects 1"][:, 1]
    predictors = draws["thresholds"] - locations
    expected = np.average(posterior_oracle.compute_level_probabilities(predictors, "cumulative", "logit"), 0, weights)
    new_row = {"x": [2], "week": [4], "item": [1]}
    assert_close(posterior.predict(new_row)[0], expected, 0.03)
    assert_close(posterior.predict(new_row)[0], posterior.probabilities(new_row).estimate)


@pytest.mark.slow
def test_group_weights_give_each_copy_of_nested_groups_its_own_effects():
    patterns = ROWS.assign(school=ID // 2, copies=np.where(ID < 2, 2, 1))[ROWS.week < 4]
    options = {"weights": "copies", "weight_kind": "group", "family": "continuation_ratio", "prior": PRIOR}
    posterior = ppojax.fit("y ~ x + (1 | school/id)", patterns, **options).posterior()
    rows = pd.concat([patterns, patterns[patterns.copies == 2].assign(school=2, id=lambda frame: frame.id + 4)])
    blocks = [Block(rows[name].to_numpy(), np.ones((len(rows), 1))) for name in ("school", "id")]
    draws, likelihoods = draw_weighted_posterior(
        rows.y.to_numpy(), rows.x.to_numpy(), blocks=blocks, family="continuation_ratio"
    )
    check_coefficients(posterior, draws, likelihoods)
    sds = np.sqrt(np.c_[draws["covariance 0"][:, 0], draws["covariance 1"][:, 0]])
    assert_same_distribution(posterior.group_sd, posterior.effective_draws, sds, likelihoods.prod(1))
    effects = posterior.random_effects["school:id"]
    assert_same_distribution(effects, posterior.effective_draws, draws["effects 1"][:, :4], likelihoods.prod(1))


@functools.cache
def sample_intercept_posterior():
    """Return the posterior of `ROWS`, in which two equal rows are given as one of weight 2, and one row is missing."""
    frame = ROWS.assign(n=[2, 0, *[1] * 10], x=np.r_[X[0], np.nan, X[2:]])
    return ppojax.fit("y ~ x + (1 | id)", frame, weights="n", prior=PRIOR).posterior()


@functools.cache
def integrate_intercept_posterior():
    row_indices = np.r_[0, 0, 2:12]
    return draw_weighted_posterior(Y[row_indices], X[row_indices], blocks=[Block(ID, ONES)])


def test_a_random_intercept():
    posterior = sample_intercept_posterior()
    draws, likelihoods = integrate_intercept_posterior()
    check_coefficients(posterior, draws, likelihoods)
    weights = likelihoods.prod(1)
    assert_same_distribution(posterior.group_sd**2, posterior.effective_draws, draws["covariance 0"], weights)
    assert_same_distribution(posterior.random_effects["id"], posterior.effective_draws, draws["effects 0"], weights)


def test_tables_of_random_effects_summarise_the_draws():
    posterior = sample_intercept_posterior()
    table = posterior.variance_components(confidence=0.8)
    assert_close(table.estimate, [posterior.group_sd.mean(), (posterior.group_sd**2).mean()])
    assert_close(
        [np.mean(posterior.group_sd < table.lower[0]), np.mean(posterior.group_sd > table.upper[0])], 0.1, 0.002
    )
    assert_close(posterior.group_effects().effect, posterior.random_effects["id"].mean(0)[:, 0])
    summary = posterior.summary()
    assert_close(summary.coefficients.r_hat, posterior.diagnostics().r_hat)
    assert "half-normal total SD with scale 2.5" in repr(summary)
    assert "R-hat" in summary._repr_html_()


def test_loo_leaves_out_one_observation_of_a_weighted_row():
    arviz = pytest.importorskip("arviz")
    posterior = sample_intercept_posterior()
    tree = posterior.to_arviz()
    assert tree["constant_data"]["row"].to_numpy().tolist() == [0, 0, *range(2, 12)]
    diagnostics = posterior.diagnostics()
    assert_close(diagnostics.r_hat[:2], arviz.rhat(tree)["thresholds"].to_numpy())
    assert_close(diagnostics.ess_bulk[3], arviz.ess(tree)["group_sd"].to_numpy())

    _, likelihoods = integrate_intercept_posterior()
    expected = [np.log(likelihoods.prod(1).sum() / np.delete(likelihoods, row, 1).prod(1).sum()) for row in range(12)]
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of large Pareto shapes, in 12 rows
        actual = arviz.loo(tree, pointwise=True)
    is_reliable = actual.pareto_k.to_numpy() < 0.7
    assert is_reliable.sum() >= 9
    assert_close(actual.elpd_i.to_numpy()[is_reliable], np.array(expected)[is_reliable], 0.1)


@pytest.mark.parametrize(
    ("formula", "arguments", "message"),
    [
        ("y ~ x", {"sd_scale": 1}, "sd_scale applies to random effects"),
        ("y ~ x", {"log_scale_sd": 1}, "log_scale_sd applies to scale effects"),
        ("y ~ x + (1 | id)", {"correlation_shape": 2}, "applies to correlated effects"),
        ("y ~ x + (1 | id)", {"sd_scale": {"item": 1}}, "keys of sd_scale"),
        ("y ~ x + (1 | id)", {"sd_scale": np.inf}, "positive, finite"),
    ],
)
def test_invalid_priors_are_refused(formula, arguments, message):
    with pytest.raises(ValueError, match=message):
        ppojax.fit(formula, ROWS).posterior(**arguments)


def test_fractional_copies_of_groups_are_refused():
    model = ppojax.fit("y ~ x + (1 | id)", ROWS.assign(n=1.5), weights="n", weight_kind="group")
    with pytest.raises(ValueError, match="whole numbers"):
        model.posterior()
