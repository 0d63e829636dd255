"""Tests and intervals with few groups. Large balanced groups are compared with the exact analysis of their means."""

import functools

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import ppojax

GROUP_COUNT = 12
GROUP_SIZE = 2000
ARMS = np.arange(GROUP_COUNT) % 3
GROUP_MEANS = np.random.default_rng(0).normal(0, 0.5, GROUP_COUNT) + 0.4 * ARMS


def make_count_table(latent_means, **columns):
    """Return the expected counts of four levels in cells with these `latent_means`."""
    cumulative = stats.logistic.cdf([-np.inf, -1, 0, 1, np.inf] - latent_means[:, None])
    frame = pd.DataFrame(columns).loc[np.arange(len(latent_means)).repeat(4)]
    return frame.assign(y=np.tile(np.arange(4), len(latent_means)), count=GROUP_SIZE * np.diff(cumulative).ravel())


def fit_counts(formula, frame, **options):
    return ppojax.fit(formula, frame, weights="count", weight_kind="frequency", quadrature_nodes=1, **options)


@functools.cache
def get_cluster_model(terms, **options):
    frame = make_count_table(GROUP_MEANS, site=np.arange(GROUP_COUNT), arm=ARMS, tx=ARMS > 0)
    return fit_counts(f"y ~ {terms} + (1 | site)", frame, **options)


def test_interval_equals_the_t_interval_of_the_group_means():
    expected = stats.ttest_ind(GROUP_MEANS[ARMS > 0], GROUP_MEANS[ARMS == 0]).confidence_interval()
    model = get_cluster_model("tx")
    tolerance = 0.01 * (expected.high - expected.low)
    tables = [model.coefficients(), model.coefficients(interval="profile"), model.contrast({"tx": 1}, {"tx": 0})]
    for table in tables:
        assert_allclose([table.lower[0], table.upper[0]], expected, atol=tolerance, rtol=0)
        assert_allclose(table.df[0], 2 * GROUP_COUNT / (2 + 2), rtol=0.01)
    assert_allclose(np.log(model.odds_ratios().loc[0, ["lower", "upper"]].tolist()), expected, atol=tolerance, rtol=0)


def test_estimand_has_the_degrees_of_freedom_of_its_slope():
    model = get_cluster_model("tx")
    row = model.mean({"tx": [0, 1]}, difference=True).iloc[0]
    assert_allclose((row.upper - row.estimate) / row.se, stats.t.isf(0.025, model.coefficients().df[0]), rtol=0.01)


def test_joint_tests_have_the_critical_value_of_the_analysis_of_variance():
    f_ratio = stats.f_oneway(*(GROUP_MEANS[arm == ARMS] for arm in range(3))).statistic
    model = get_cluster_model("C(arm)")
    table = model.test("arm", ["wald", "lr", "score"])
    assert_allclose(table.p[1], table.p[0], rtol=0.02)
    assert_allclose(table.denominator_df, 2 * GROUP_COUNT / (3 + 2), rtol=0.01)
    assert_allclose(model.summary().statistics["lr_p"], table.p[1], rtol=1e-6)
    assert_allclose(model.compare(get_cluster_model("1")).p, table.p[1], rtol=1e-6)
    # Each statistic as a fraction of its critical value. The F reference only approximates the exact one.
    actual = table.chi2[0] / 2 / stats.f.isf(0.05, 2, table.denominator_df[0])
    assert_allclose(actual, f_ratio / stats.f.isf(0.05, 2, GROUP_COUNT - 3), rtol=0.06)


def test_interval_of_the_sd_equals_the_chi_square_interval_of_the_group_means():
    residuals = GROUP_MEANS - (np.bincount(ARMS, GROUP_MEANS) / 4)[ARMS]
    expected = np.sqrt(residuals @ residuals / stats.chi2.isf([0.025, 0.975], GROUP_COUNT - 3))
    row = get_cluster_model("C(arm)").variance_components().iloc[0]
    assert_allclose([row.lower, row.upper], expected, rtol=0.02)


def test_departures_from_proportional_odds_keep_the_chi_square_reference():
    assert "denominator_df" not in get_cluster_model("tx").po_test(method=["wald", "lr"])


@pytest.mark.parametrize(("terms", "is_between"), [("(1 | id)", False), ("(time | id)", True), ("(time || id)", True)])
def test_a_random_slope_gives_its_predictor_the_degrees_of_freedom_of_the_groups(terms, is_between):
    patient, time = np.divmod(np.arange(3 * GROUP_COUNT), 3)
    slopes = np.random.default_rng(1).normal(0, 0.3, GROUP_COUNT)
    frame = make_count_table(GROUP_MEANS[patient] + slopes[patient] * (time - 1), id=patient, time=time - 1)
    table = fit_counts(f"y ~ time + {terms}", frame).coefficients()
    if is_between:
        expected = stats.ttest_1samp(slopes, 0).confidence_interval()
        assert_allclose([table.lower[0], table.upper[0]], expected, atol=0.01 * (expected.high - expected.low), rtol=0)
    else:
        assert "df" not in table


def test_interval_of_a_correlation_is_close_to_that_of_fisher():
    patient, time = np.divmod(np.arange(3 * GROUP_COUNT), 3)
    slopes = 0.3 * GROUP_MEANS + np.random.default_rng(1).normal(0, 0.3, GROUP_COUNT)
    frame = make_count_table(GROUP_MEANS[patient] + slopes[patient] * (time - 1), id=patient, time=time - 1)
    row = fit_counts("y ~ time + (time | id)", frame).variance_components().iloc[-1]
    assert_allclose([row.lower, row.upper], stats.pearsonr(GROUP_MEANS, slopes).confidence_interval(), atol=0.03)
