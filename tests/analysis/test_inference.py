"""Coefficients, covariances and tests, against R and against closed forms."""

import functools

import numpy as np
import oracle
import pandas as pd
import pytest
from cases import CISPLATIN, LINKS, R, assert_close, simulate_rows
from scipy import stats

import ppojax

FRAME = pd.DataFrame(R["data"])
FORMULA = "y ~ x + tx + g"
COUNTS = pd.DataFrame(CISPLATIN)
ROWS = COUNTS.loc[COUNTS.index.repeat(COUNTS["count"])]
ORM_INDEX_NAMES = {
    "n": "Obs",
    "effective_n": "ESS",
    "distinct_y": "Distinct Y",
    "lr_chi2": "Model L.R.",
    "df": "d.f.",
    "score_chi2": "Score",
    "rho": "rho",
    "r2": "R2",
    "median_probability_distance": "pdm",
}


@pytest.fixture(params=["rows", "counts"])
def fit_cisplatin(request):
    """Return a function that fits the cisplatin data, with one row for each patient or for each cell."""
    if request.param == "rows":
        return functools.partial(ppojax.fit, "nausea ~ tx", ROWS)
    return functools.partial(ppojax.fit, "nausea ~ tx", COUNTS, weights="count")


def assert_fit_matches(model, expected):
    assert_close(np.r_[model.thresholds, model.beta], expected["estimates"], 1e-7)
    assert_close(np.r_[model.se.thresholds, model.se.beta], expected["se"], 1e-6)
    assert_close(model.loglik, expected["loglik"], 1e-10)


def assert_indexes_match(model, expected):
    actual = model.summary().statistics
    for name, orm_name in ORM_INDEX_NAMES.items():
        assert_close(actual[name], expected[orm_name], 1e-6)
    expected_r2 = [value for key, value in expected.items() if key.startswith("R2(") and "," in key]
    assert_close([actual["r2_adjusted"], actual["r2_adjusted_effective"]], expected_r2, 1e-6)


@pytest.mark.parametrize("link", LINKS)
def test_links_match_clm(link):
    assert_fit_matches(ppojax.fit(FORMULA, FRAME, link=link), R["links"][link])


def test_offsets_interactions_and_varying_slopes_match_clm():
    offset_model = ppojax.fit("y ~ x + tx + offset(base)", FRAME)
    assert_fit_matches(offset_model, R["offset"])
    assert_close(offset_model.summary().statistics["lr_chi2"], offset_model.test(method="lr").chi2.iloc[-1])
    assert_fit_matches(ppojax.fit("y ~ x * tx", FRAME), R["interaction"])
    model = ppojax.fit(FORMULA, FRAME, varying=["tx"])
    assert_close(np.r_[model.thresholds, -model.gamma[:, 0], model.beta], R["ppo"]["estimates"], 1e-7)
    assert_close(np.r_[model.se.thresholds, model.se.gamma[:, 0], model.se.beta], R["ppo"]["se"], 1e-6)


def test_indexes_match_orm(fit_cisplatin):
    assert_indexes_match(fit_cisplatin(), R["cisplatin_stats"])
    assert_indexes_match(ppojax.fit(FORMULA, FRAME), R["stats"])
    text = str(fit_cisplatin().summary())
    for number in ("0.9112", "0.2714", "11.42", "11.49", "0.052", "0.229", "0.059", "1.7254", "0.1994"):
        assert number in text


def test_continuous_y_matches_orm_and_has_a_short_summary():
    model = ppojax.fit("score ~ x + tx + g", FRAME)
    expected = R["continuous"]
    assert_close(np.r_[model.beta, model.se.beta], expected["beta"] + expected["se"], 1e-6)
    assert len(str(model.summary()).splitlines()) < 35
    means = model.mean({"x": 0.5, "tx": [0, 1], "g": "b"})
    assert_close(np.r_[means.estimate, means.lower], expected["mean"] + expected["mean_lower"], 1e-6)
    assert model.po_test("tx", "brant").df[0] == 8


def test_cisplatin_intervals_and_tests_match_reference_values(fit_cisplatin):
    po_model = fit_cisplatin()
    free_model = fit_cisplatin(varying=["tx"])
    scored_model = fit_cisplatin(varying={"tx": [0, 0, 0, 0, 1]})
    assert_close(po_model.coefficients(interval="profile")[["lower", "upper"]], [[0.38189, 1.44753]], 1e-5)
    assert_close(po_model.robust().se.beta, [0.259997], 1e-6)
    assert_close(po_model.compare(free_model)[["chi2", "df"]], [[6.592, 4]], 1e-4)
    assert_close(scored_model.compare(po_model)[["chi2", "df"]], [[5.120, 1]], 1e-4)
    assert_close(scored_model.coefficients()[["estimate", "se"]], [[1.063887, 0.286446], [-0.629169, 0.300329]], 1e-6)
    assert_close(scored_model.po_test(method=["lr", "wald"]).chi2, [5.120481, (0.629169 / 0.300329) ** 2], 1e-5)
    assert_close(scored_model.odds_ratios().odds_ratio, np.exp(scored_model.gamma[:, 0]))

    # With one binary predictor, the separate fits are the free PPO fit.
    brant_chi2, wald_chi2 = po_model.po_test(method=["brant", "wald"]).chi2
    assert_close(brant_chi2, wald_chi2, 1e-5)

    risk = po_model.exceedance({"tx": 0}, 5).iloc[0]
    threshold_limits = 1.72544 + np.array([0, 1, -1]) * 1.959964 * 0.199357
    assert_close([risk.estimate, risk.lower, risk.upper], 1 / (1 + np.exp(threshold_limits)), 1e-5)


def test_term_tests_and_profiles_match_r():
    model = ppojax.fit(FORMULA, FRAME)
    tests = model.test().pivot(index="term", columns="method", values="chi2").loc[["x", "tx", "g", "(all)"]]
    assert_close(tests.lr[:3], R["lr"], 1e-7)
    assert_close(tests.wald, R["wald"], 1e-6)
    assert_close(tests.score["(all)"], R["stats"]["Score"], 1e-7)
    # The tolerance is wide because R interpolates the profile.
    assert_close(model.coefficients(interval="profile")[["lower", "upper"]], R["profile"], 1e-3)
    assert_close(model.po_test(method="brant").chi2, R["brant"], 1e-7)
    assert_close(model.po_test("tx", "lr").chi2, [R["po_lr_tx"]], 1e-7)


def test_score_test_of_proportional_odds_equals_pearson_chi2_on_a_table(fit_cisplatin):
    model = fit_cisplatin()
    expected_counts = (model.predict({"tx": [0, 1]}) * [[161], [58]]).ravel()
    goodness_of_fit = ((CISPLATIN["count"] - expected_counts) ** 2 / expected_counts).sum()
    assert_close(model.po_test(method="score").chi2, [goodness_of_fit])
    independence_chi2 = stats.chi2_contingency(CISPLATIN["count"].reshape(2, 6)).statistic
    assert_close(fit_cisplatin(varying=["tx"]).summary().statistics["score_chi2"], independence_chi2)


@pytest.mark.slow
def test_proportional_odds_test_has_nominal_size_on_a_continuous_y():
    rng = np.random.default_rng(0)
    tx = np.arange(200) % 2
    models = (ppojax.fit("y ~ tx", {"y": np.exp(0.8 * tx + rng.logistic(size=200)), "tx": tx}) for _ in range(300))
    rejection_count = np.count_nonzero([model.po_test({"tx": np.log}, "score").p[0] < 0.05 for model in models])
    assert stats.binomtest(int(rejection_count), 300, 0.05).pvalue > 0.001


def test_profile_of_a_varying_slope_equals_that_of_the_binary_model(fit_cisplatin):
    # In a saturated model the other cutpoints carry no information about this one.
    binary_model = ppojax.fit("highest ~ tx", COUNTS.assign(highest=COUNTS.nausea == 5), weights="count")
    actual = fit_cisplatin(varying=["tx"]).odds_ratios(interval="profile").iloc[-1]
    expected = binary_model.odds_ratios(interval="profile").iloc[-1]
    assert_close(actual[["lower", "upper"]], expected[["lower", "upper"]], 1e-6)


def test_robust_covariances_match_robcov_and_apply_to_derived_quantities():
    model = ppojax.fit(FORMULA, FRAME)
    assert_close(model.robust().se.beta, R["sandwich_se"], 1e-6)
    clustered = model.robust("site")
    assert_close(np.sqrt((model.influence().groupby(FRAME.site).sum() ** 2).sum()), R["cluster_se"], 1e-6)
    assert (clustered.se.beta > R["cluster_se"]).all()  # robcov has no small-sample correction
    assert_close(np.sqrt(np.diag(clustered.vcov())), clustered.se.beta)
    risks = clustered.exceedance({"x": 0, "tx": 0, "g": "a"})
    assert_close(risks.se, clustered.se.thresholds * risks.estimate * (1 - risks.estimate))
    assert "20 clusters" in str(clustered.summary())
    assert clustered.test().method.unique().tolist() == ["wald"]
    with pytest.raises(ValueError, match="requires the model-based covariance"):
        clustered.coefficients(interval="profile")


def test_bootstrap_approximates_the_sandwich_and_is_equal_for_rows_and_counts():
    row_model = ppojax.fit("nausea ~ tx", ROWS).bootstrap(4000)
    count_model = ppojax.fit("nausea ~ tx", COUNTS, weights="count").bootstrap(4000)
    assert_close(row_model.se.beta, count_model.se.beta)
    assert_close(row_model.se.beta, row_model.covariance.draws.beta.std(0, ddof=1))
    np.testing.assert_allclose(row_model.se.beta, 0.259997, rtol=0.08)
    clustered = ppojax.fit(FORMULA, FRAME).bootstrap(2000, cluster="site", seed=1)
    np.testing.assert_allclose(clustered.se.beta, R["cluster_se"], rtol=0.25)


def test_bootstrap_counts_its_failures():
    model = ppojax.fit("nausea ~ tx", COUNTS.assign(count=[3, 2, 1, 1, 0, 0, 0, 0, 1, 1, 2, 3]), weights="count")
    with pytest.warns(UserWarning, match="no finite estimate"):
        covariance = model.bootstrap(300).covariance
    assert covariance.failures == 300 - covariance.draws.counts()["CONVERGED"] > 0


def test_compare_requires_nested_models():
    model = ppojax.fit("y ~ x", FRAME)
    assert model.compare(ppojax.fit("y ~ x * tx", FRAME)).df[0] == 2
    with pytest.raises(ValueError, match="special case"):
        model.compare(ppojax.fit("y ~ tx + base", FRAME))
    with pytest.raises(ValueError, match="share their rows"):
        model.compare(ppojax.fit("y ~ x + tx", FRAME[1:]))


def test_lr_tests_of_terms_match_an_independent_fit():
    y, x = simulate_rows(8, 200, 3, 5)
    table = {"y": y, "a": x[:, 0], "b": x[:, 1], "c": x[:, 2]}
    full = ppojax.fit("y ~ a + b + c", table)
    reduced = ppojax.fit("y ~ b + c", table)
    assert_close(reduced.loglik, oracle.fit_model(y, x[:, 1:], x[:, :0], np.ones(200), 5).loglik)
    null_loglik = np.bincount(y) @ np.log(np.bincount(y) / 200)
    expected_chi2 = 2 * (full.loglik - np.array([reduced.loglik, null_loglik]))
    assert_close(full.test(method="lr").chi2.iloc[[0, -1]], expected_chi2)
    assert reduced.beta.shape == reduced.se.beta.shape == (2,)


@pytest.mark.parametrize("sentinel", [1e4, 1e9])
def test_brant_ignores_a_row_that_every_cutpoint_predicts_exactly(sentinel):
    y, x = simulate_rows(9, 200, 2, 5, slope=1)
    table = {"y": y, "a": x[:, 0], "b": x[:, 1]}
    extra_row = {"y": 4, "a": sentinel, "b": 0}
    extended_table = {name: np.r_[values, extra_row[name]] for name, values in table.items()}
    expected = ppojax.fit("y ~ a + b", table).po_test(method="brant").chi2
    actual = ppojax.fit("y ~ a + b", extended_table).po_test(method="brant").chi2
    assert_close(actual, expected, 1e-6)


def test_po_impact_without_predictors_gives_the_observed_proportions():
    impact = ppojax.fit("nausea ~ 1", CISPLATIN, weights="count").po_impact()
    counts = np.bincount(CISPLATIN["nausea"], CISPLATIN["count"])
    assert_close(impact.probability, np.tile(counts / counts.sum(), 3))
