"""Random slopes and several groupings in `ppojax.fit`: estimates, tables, tests of random effects and storage."""

import functools
import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import ppojax
from ppojax.analysis.inference.boundary_tests import compute_mixture_p_value
from ppojax.analysis.storage import serialize_model

REFERENCE_DIRECTORY = Path(__file__).parent.parent / "reference" / "mixed"
CLMM_CASES = json.loads((REFERENCE_DIRECTORY / "cases.json").read_text())
SLOPE_FORMULA = "y ~ tx + week + (1 + week | id)"


def make_frame():
    """Return 24 patients in 6 sites, each with 8 visits and one of 5 raters at each visit."""
    rng = np.random.default_rng(0)
    patient, visit = np.divmod(np.arange(192), 8)
    week = visit / 2 - 1
    rater = rng.integers(0, 5, 192)
    intercepts, slopes = rng.normal(0, [1.5, 1], (24, 2))[patient].T
    latent = intercepts + slopes * week + rng.normal(size=5)[rater] + 2 * rng.normal(size=6)[patient // 4]
    frame = pd.DataFrame({"id": patient, "site": patient // 4, "bed": patient % 4, "week": week, "rater": rater})
    return frame.assign(tx=patient % 2, y=np.digitize(latent + rng.logistic(size=192), [-2, -0.5, 0.5, 2]))


FRAME = make_frame()


def fit_by_laplace(formula, frame=FRAME, **options):
    return ppojax.fit(formula, frame, quadrature_nodes=1, **options)


@functools.cache
def get_model(formula):
    return fit_by_laplace(formula)


def assert_same_inference(actual, expected, rtol=1e-4):
    assert_allclose(actual.loglik, expected.loglik, rtol=1e-8)
    columns = ["estimate", "se", "df", "lower", "upper"]
    assert_allclose(actual.coefficients()[columns], expected.coefficients()[columns], rtol=rtol, atol=1e-6)


@pytest.mark.parametrize("case", CLMM_CASES, ids=lambda case: case["name"])
def test_laplace_fit_agrees_with_clmm(case):
    model = fit_by_laplace(case["formula"], pd.read_csv(REFERENCE_DIRECTORY / case["file"]))
    assert_allclose(model.loglik, case["loglik"], atol=1e-5, rtol=0)
    assert_allclose([model.beta, model.se.beta], [case["beta"], case["se_beta"]], rtol=1e-3)
    assert model.random_covariance.keys() == case["random_covariance"].keys()
    for name, covariance in case["random_covariance"].items():
        assert_allclose(model.random_covariance[name], covariance, rtol=1e-3)


def test_tables_describe_the_covariance_matrix():
    model = get_model(SLOPE_FORMULA)
    covariance = model.random_covariance["id"]
    sds = np.sqrt(covariance.diagonal())
    correlation = covariance[0, 1] / sds.prod()
    table = model.variance_components()
    assert table.effect.tolist() == ["Intercept", "Intercept", "week", "week", "Intercept, week"]
    assert table.parameter.tolist() == ["SD", "variance", "SD", "variance", "correlation"]
    assert_allclose(table.estimate, [sds[0], sds[0] ** 2, sds[1], sds[1] ** 2, correlation])
    assert_allclose(table.se[[0, 2, 4]], [*model.se.group_sd, model.se.group_correlation[0, 1]])
    assert ((table.lower < table.estimate) & (table.estimate < table.upper)).all()
    assert_allclose(model.group_sd, sds)
    assert_allclose(np.diag(model.vcov()), model.coefficients().se ** 2, rtol=1e-6)
    assert_allclose(model.summary().statistics["aic"], -2 * model.loglik + 2 * (4 + 2 + 3))


def test_group_effects_have_a_row_for_each_group_and_effect():
    model = get_model("y ~ week + (1 + week | id) + (1 | rater)")
    table = model.group_effects()
    assert table.columns.tolist() == ["id", "rater", "grouping", "name", "effect", "se"]
    assert table.grouping.value_counts().to_dict() == {"id": 48, "rater": 5}
    assert model.group_effects("rater").columns.tolist() == ["rater", "effect", "se"]

    # The effects in the table reproduce the prediction for a row that names its groups.
    patient_effects = table.query("id == 7").set_index("name").effect
    shift = patient_effects["Intercept"] + 2 * patient_effects["week"] + table.query("rater == 3").effect.item()
    expected = stats.logistic.cdf(model.thresholds - 2 * model.beta[0] - shift)
    assert_allclose(model.predict({"id": [7], "rater": [3], "week": [2]}).cumsum()[:-1], expected)
    with pytest.raises(ValueError, match="grouping must be one of 'id', 'rater'"):
        model.group_effects("site")


def test_nested_model_does_not_depend_on_its_notation_or_the_row_order():
    expected = get_model("y ~ tx + (1 | site/bed)")
    assert list(expected.random_covariance) == ["site", "site:bed"]
    assert_same_inference(fit_by_laplace("y ~ (1 | id) + tx + (1 | site)", FRAME[::-1]), expected)


def test_correlated_slope_does_not_depend_on_the_origin_of_its_predictor():
    expected = get_model(SLOPE_FORMULA)
    actual = fit_by_laplace(SLOPE_FORMULA, FRAME.assign(week=FRAME.week + 2020))
    columns = ["estimate", "se", "df", "lower", "upper"]
    rows = [0, 1, 3]  # the slopes, and the SD of the random slope
    assert_allclose(actual.coefficients().loc[rows, columns], expected.coefficients().loc[rows, columns], rtol=1e-4)
    assert_allclose(actual.test().p, expected.test().p, rtol=1e-4)


def test_counts_of_rows_equal_repeated_rows():
    counts = 1 + np.arange(192) % 3
    expected = fit_by_laplace(SLOPE_FORMULA, FRAME.loc[FRAME.index.repeat(counts)])
    assert_same_inference(fit_by_laplace(SLOPE_FORMULA, weights=counts), expected)


def test_counts_of_groups_equal_repeated_groups():
    formula = "y ~ tx + (1 | site/bed)"
    copies = FRAME[FRAME.site < 2].assign(site=lambda frame: frame.site + 6)
    expected = fit_by_laplace(formula, pd.concat([FRAME, copies]))
    assert_same_inference(fit_by_laplace(formula, weights=1 + (FRAME.site < 2), weight_kind="group"), expected)


def test_summary_names_the_method_of_integration():
    assert "(1 + week | id) in 24 groups, integrated out by the Laplace" in str(get_model(SLOPE_FORMULA).summary())
    assert "adaptive quadrature with 5 nodes" in str(ppojax.fit("y ~ (1 | id)", FRAME, quadrature_nodes=5).summary())


@pytest.mark.parametrize(
    ("formula", "nodes", "message"),
    [
        ("y ~ tx", 1, "needs random effects"),
        ("y ~ (1 | id)", 2, "or from 3"),
        ("y ~ (1 | id) + (1 | rater)", 5, "must be None or 1"),
    ],
)
def test_inapplicable_quadrature_nodes_are_refused(formula, nodes, message):
    with pytest.raises(ValueError, match=message):
        ppojax.fit(formula, FRAME, quadrature_nodes=nodes)


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_mixture_is_the_distribution_of_a_projection_on_semidefinite_matrices(size):
    draw_count = 50_000
    matrices = np.random.default_rng(0).normal(size=(draw_count, size, size))
    statistics = (np.linalg.eigvalsh(matrices + matrices.swapaxes(1, 2)).clip(0) ** 2).sum(1) / 4
    for chi2 in (0.5, 3, 8):
        expected = (statistics >= chi2).mean()
        actual = compute_mixture_p_value(chi2, size * (size + 1) // 2, [size])
        tolerance = 4 * np.sqrt(expected * (1 - expected) / draw_count)
        assert expected - tolerance < actual < (expected + tolerance if size <= 3 else 1)


@pytest.mark.parametrize(
    ("smaller_terms", "larger_terms", "weights_by_df"),
    [
        ("(week || id)", "(week | id)", {1: 1}),
        ("(1 | id)", "(week | id)", {1: 1 / 2, 2: 1 / 2}),
        ("(1 | site:bed)", "(I(week + 5) | id)", {1: 1 / 2, 2: 1 / 2}),
        ("(1 | id)", "(week || id)", {1: 1 / 2}),
        ("(1 | rater)", "(week || id) + (1 | rater)", {1: 1 / 2, 2: 1 / 4}),
    ],
)
def test_comparison_uses_the_mixture_of_its_boundary(smaller_terms, larger_terms, weights_by_df):
    smaller, larger = (get_model(f"y ~ tx + week + {terms}") for terms in (smaller_terms, larger_terms))
    chi2 = 2 * (larger.loglik - smaller.loglik)
    expected = sum(weight * stats.chi2.sf(chi2, df) for df, weight in weights_by_df.items())
    assert_allclose(larger.compare(smaller).loc[0, ["chi2", "df", "p"]].tolist(), [chi2, max(weights_by_df), expected])


@pytest.mark.parametrize("terms", ["(1 | site)", "(0 + tx | id)"])
def test_other_random_effects_are_not_nested(terms):
    with pytest.raises(ValueError, match="neither model"):
        get_model("y ~ tx + week + (week | id)").compare(get_model(f"y ~ tx + week + {terms}"))


def test_term_tests_compare_with_the_reduced_models():
    model = get_model(SLOPE_FORMULA)
    table = model.test("id")
    assert table.term.tolist() == ["week in (1 + week | id)", "(1 + week | id)"]
    reduced_models = [get_model("y ~ tx + week + (1 | id)"), ppojax.fit("y ~ tx + week", FRAME)]
    expected = pd.concat([model.compare(reduced) for reduced in reduced_models])
    assert_allclose(table[["chi2", "df", "p"]], expected[["chi2", "df", "p"]], rtol=1e-6)


def test_both_models_of_a_test_use_the_laplace_approximation_if_one_does():
    crossed_model = ppojax.fit("y ~ tx + week + (1 | id) + (1 | rater)", FRAME)
    quadrature_model = ppojax.fit("y ~ tx + week + (1 | id)", FRAME)
    laplace_model = get_model("y ~ tx + week + (1 | id)")
    assert abs(quadrature_model.loglik - laplace_model.loglik) > 0.01
    expected = 2 * (crossed_model.loglik - laplace_model.loglik)
    assert_allclose([crossed_model.test("rater").chi2[0], quadrature_model.compare(crossed_model).chi2[0]], expected)


def test_profile_limit_has_the_p_value_of_the_likelihood_ratio_test():
    formula = "y ~ week + (1 + week | id)"
    upper_limit = get_model(formula).coefficients(interval="profile").upper[0]
    frame = FRAME.assign(shift=upper_limit * FRAME.week)
    assert_allclose(fit_by_laplace(f"{formula} + offset(shift)", frame).test("week", "lr").p, 0.05, rtol=2e-3)


def make_boundary_frame(has_slopes):
    """Return groups whose latent values differ by a multiple of 1 or of 1 + week, with no other noise between them."""
    patient, visit = np.divmod(np.arange(288), 24)
    week = visit % 2
    effects = np.linspace(-1.5, 1.5, 12)[patient] * (1 + has_slopes * week)
    errors = stats.logistic.ppf((visit // 2 + 0.5) / 12)
    return pd.DataFrame({"id": patient, "week": week, "y": np.digitize(effects + errors, [-2, -1, 0, 1, 2])})


def test_zero_sd_of_a_slope_has_an_interval_and_leaves_the_rest_unchanged():
    frame = make_boundary_frame(has_slopes=False)
    with pytest.warns(ppojax.FitWarning, match="BOUNDARY: the groups of id differ in 'week' no more than chance"):
        model = fit_by_laplace("y ~ week + (week || id)", frame)
    slope_row = model.variance_components().iloc[2]
    assert (slope_row.estimate, slope_row.lower) == (0, 0)
    assert np.isnan(slope_row.se) and 0 < slope_row.upper < 2 and "SD is 0" in slope_row.note
    assert_allclose(model.se.beta, fit_by_laplace("y ~ week + (1 | id)", frame).se.beta, rtol=1e-5)
    assert model.test("id").p[0] == 1


def test_perfect_correlation_has_an_interval():
    with pytest.warns(ppojax.FitWarning, match=r"BOUNDARY: the covariance of \(1 \+ week \| id\) is singular"):
        model = fit_by_laplace("y ~ week + (week | id)", make_boundary_frame(has_slopes=True))
    table = model.variance_components()
    assert (table.estimate[4], table.upper[4]) == (1, 1)
    assert -1 <= table.lower[4] < 1 and "1 or -1" in table.note[4]
    assert np.isfinite(table.se[:4]).all()


@pytest.mark.parametrize(
    "terms", ["(1 | id)", "(1 | site/bed)", "(0 + C(week > 0) | site) + (1 | rater)", "(scale(week) || id)"]
)
@pytest.mark.filterwarnings("ignore::ppojax.FitWarning")
def test_saved_model_reproduces_its_results(terms, tmp_path):
    model = get_model(f"y ~ tx + week + {terms}")
    model.save(tmp_path / "model.ppojax")
    loaded_model = ppojax.load(tmp_path / "model.ppojax")
    for method in ("coefficients", "variance_components", "group_effects"):
        pd.testing.assert_frame_equal(getattr(loaded_model, method)(), getattr(model, method)())
    for frame in (FRAME[:9], FRAME[["tx", "week"]][:9]):
        assert_allclose(loaded_model.predict(frame), model.predict(frame))
    loaded_model.fit.verify_result()


def test_format_version_is_raised_only_when_needed():
    assert serialize_model(ppojax.fit("y ~ (1 | id)", FRAME))["version"] == 1
    assert serialize_model(get_model("y ~ tx + week + (1 | id)"))["version"] == 3
    assert serialize_model(ppojax.fit("y ~ (1 | site:bed)", FRAME))["version"] == 3


def test_pooled_model_averages_the_covariances_and_its_members_can_be_pickled():
    frames = [FRAME, FRAME.assign(week=np.where(FRAME.index % 7, FRAME.week, 0))]
    pooled = ppojax.pool(SLOPE_FORMULA, frames, quadrature_nodes=1)
    member_estimates = [model.coefficients().estimate for model in pooled.models]
    assert_allclose(member_estimates[0], get_model(SLOPE_FORMULA).coefficients().estimate)
    assert_allclose(pooled.coefficients().estimate, np.mean(member_estimates, axis=0))
    assert_allclose(pooled.test(["tx", "week"]).p[:2], pooled.coefficients().p[:2])
    restored_model = pickle.loads(pickle.dumps(pooled.models[1]))
    assert_allclose(restored_model.predict(FRAME[:3]), pooled.models[1].predict(FRAME[:3]))


def test_a_named_group_keeps_its_own_value_of_a_predictor_that_is_constant_within_groups():
    model = get_model(SLOPE_FORMULA)
    actual = model.mean({"id": [2, 3], "week": 1})
    expected = model.mean({"id": [2, 3], "week": 1, "tx": [0, 1]})
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False)
    assert_allclose(model.slopes("week", {"id": 3}, 2).estimate, model.slopes("week", {"id": 3, "tx": 1}, 2).estimate)

    by_arm = model.mean({"id": 3, "week": 1}, by="tx")
    assert_allclose(by_arm.estimate, model.mean({"id": 3, "week": 1, "tx": [0, 1]}).estimate)


def test_profile_limits_at_an_sd_of_zero_have_the_critical_deviance():
    """Away from the estimate of a slope between groups, the SD that maximises the likelihood is positive."""
    site = np.arange(160) // 20
    counts = [[7, 5, 4, 4], [3, 4, 6, 7], [4, 5, 5, 6], [2, 3, 4, 11]] * 2  # of each level, in each site
    frame = pd.DataFrame({"site": site, "tx": site % 2, "y": np.tile(np.arange(4), 8).repeat(np.ravel(counts))})
    with pytest.warns(ppojax.FitWarning):
        model = ppojax.fit("y ~ tx + (1 | site)", frame)
    assert model.group_sd == 0

    row = model.coefficients(interval="profile").iloc[0]
    offsets = np.outer([row.lower, row.upper], frame.tx)
    fits = ppojax.fit_batch(np.tile(frame.y, (2, 1)), offset=offsets, group=site)
    assert fits.group_sd.max() > 0
    expected = 8 * np.log1p(stats.t.isf(0.025, row.df) ** 2 / 8)  # as in a normal linear model of the 8 sites' means
    assert_allclose(2 * (model.loglik - fits.loglik), expected, rtol=0.01)


def test_p_values_follow_from_the_f_ratio():
    table = get_model(SLOPE_FORMULA).test("tx")
    assert_allclose(table.p, stats.f.sf(table.f, table.df, table.denominator_df))


def test_random_effects_have_no_test_under_robust_errors():
    with pytest.raises(ValueError, match="'id' have only a likelihood-ratio test"):
        get_model(SLOPE_FORMULA).robust().test("id")


def test_a_term_is_found_by_the_spelling_in_the_formula():
    model = fit_by_laplace("y ~ sqrt(week) + (1 + sqrt(week) | id)", FRAME.assign(week=(FRAME.week + 1) ** 2))
    assert model.test("sqrt(week)", "wald").df.tolist() == [1]
    assert "sqrt" in ppojax.plots.caterpillar(model, "id", "sqrt(week)").get_xlabel()
