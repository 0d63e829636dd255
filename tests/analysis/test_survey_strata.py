"""Stratified surveys: `robust` and `bootstrap` with `strata`, against R's `survey::svyolr`."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import ppojax

REFERENCE_DIRECTORY = Path(__file__).parent.parent / "reference"
SURVEY = pd.read_csv(REFERENCE_DIRECTORY / "survey_data.csv")
R_VALUES = pd.read_csv(REFERENCE_DIRECTORY / "survey_values.csv")
SUBGROUP_BY_WEIGHT = SURVEY.assign(w=SURVEY.w * SURVEY.in_subgroup)
SUBGROUP_BY_MISSING_Y = SURVEY.assign(y=SURVEY.y.where(SURVEY.in_subgroup == 1))


def fit_survey(frame=SURVEY, formula="y ~ x + tx"):
    return ppojax.fit(formula, frame, weights="w", weight_kind="sampling")


def assert_equal_to_r(model, design):
    expected = R_VALUES[R_VALUES.design == design]
    np.testing.assert_allclose(np.r_[model.thresholds, model.beta], expected.estimate, atol=1e-6)
    # svyolr differentiates its gradient numerically, with a step of 0.001.
    np.testing.assert_allclose(model.vcov(thresholds=True), expected.filter(like="covariance"), atol=1e-6)
    assert (model.coefficients().df == expected.df.iloc[0]).all()


@pytest.mark.parametrize(
    ("design", "frame", "cluster"),
    [
        ("nested", SURVEY, "psu"),
        ("nested", SURVEY.sample(frac=1, random_state=0).astype({"psu": str, "stratum": "category"}), "psu"),
        ("rows", SURVEY, None),
        ("subgroup", SUBGROUP_BY_WEIGHT, "psu"),
        ("subgroup", SUBGROUP_BY_MISSING_Y, "psu"),
    ],
)
def test_covariance_and_degrees_of_freedom_equal_svyolr(design, frame, cluster):
    assert_equal_to_r(fit_survey(frame).robust(cluster, strata="stratum"), design)


def test_a_stratum_with_one_unit_is_centred_at_the_overall_mean():
    with pytest.warns(UserWarning, match="strata 7 have one sampling unit"):
        model = fit_survey().robust("psu", strata="single_stratum")
    assert_equal_to_r(model, "single_unit")


def test_joint_test_is_the_adjusted_wald_test():
    model = fit_survey().robust("psu", strata="stratum")
    df = 19 - 6
    chi2 = model.beta @ np.linalg.solve(model.vcov(), model.beta)
    assert model.test().p.iloc[-1] == pytest.approx(stats.f.sf(chi2 * (df - 1) / (2 * df), 2, df - 1))
    assert model.covariance.name == "design-based sandwich, 19 clusters in 6 strata"


def test_subgroup_mean_of_a_saturated_model_has_the_variance_of_a_ratio_of_totals():
    frame = SURVEY.assign(y=SURVEY.y > 1)
    model = fit_survey(frame, "y ~ tx * in_subgroup").robust("psu", strata="stratum")
    table = model.exceedance(None, True, by="in_subgroup")
    weights = frame.w * frame.in_subgroup
    mean = np.average(frame.y, weights=weights)
    totals = (weights * (frame.y - mean) / weights.sum()).groupby([frame.stratum, frame.psu]).sum()
    variance = (totals.groupby("stratum").var() * totals.groupby("stratum").size()).sum()
    assert table.estimate.iloc[1] == pytest.approx(mean)
    assert table.se.iloc[1] == pytest.approx(np.sqrt(variance))


@pytest.mark.filterwarnings("ignore:the strata")
def test_bootstrap_weights_have_the_covariance_of_the_design():
    strata = fit_survey(SUBGROUP_BY_WEIGHT).robust("psu", strata="single_stratum").covariance.strata
    multipliers = strata.draw_multipliers(np.random.default_rng(0), 200_000)
    factor = strata.compute_factor(np.eye(len(strata.codes)))
    np.testing.assert_allclose(multipliers.mean(0), 1, atol=0.015)
    np.testing.assert_allclose(np.cov(multipliers.T), factor @ factor.T, atol=0.02)


@pytest.mark.parametrize("method", ["robust", "bootstrap"])
def test_strata_survive_save_and_load(method, tmp_path):
    options = {"replicates": 30} if method == "bootstrap" else {}
    model = getattr(fit_survey(SUBGROUP_BY_MISSING_Y), method)(cluster="psu", strata="stratum", **options)
    model.save(tmp_path / "model", extra_columns=["psu", "stratum"])
    loaded = ppojax.load(tmp_path / "model")
    assert loaded.covariance.name == model.covariance.name
    pd.testing.assert_frame_equal(loaded.mean({"tx": [0, 1]}), model.mean({"tx": [0, 1]}))
    assert_equal_to_r(loaded.robust("psu", strata="stratum"), "subgroup")


def test_pooled_copies_of_a_survey_keep_its_standard_errors():
    pooled = ppojax.pool("y ~ x + tx", [SURVEY, SURVEY], weights="w", weight_kind="sampling")
    expected = fit_survey().robust("psu", strata="stratum").se.beta
    np.testing.assert_allclose(pooled.robust("psu", strata="stratum").coefficients().se, expected)


def test_invalid_designs_name_their_cause():
    with pytest.raises(ValueError, match="each of the 6 strata has one cluster"):
        fit_survey().robust("stratum", strata="stratum")
    with pytest.raises(ValueError, match="strata must have no missing values"):
        fit_survey().robust("psu", strata=SURVEY.stratum.where(SURVEY.index > 0))
    with pytest.raises(ValueError, match="weight_kind='sampling' if they are survey weights"):
        ppojax.fit("y ~ x", SURVEY, weights=SURVEY.w.round()).robust(strata="stratum")
