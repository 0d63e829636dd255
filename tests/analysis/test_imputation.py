"""Pooling of multiply imputed data, against mice."""

import numpy as np
import pandas as pd
import pytest
from cases import assert_close
from numpy.testing import assert_allclose
from reference_trial import ARMS, LINEAR_FORMULA, R_RESULTS, SPLINE_FORMULA, TRIAL
from scipy import stats

import ppojax
from ppojax.analysis.data.splines import compute_default_knots
from ppojax.analysis.reports.pooled_validation import average_validations

MICE = R_RESULTS["mice"]
FRAMES = [TRIAL.assign(age=ages) for ages in MICE["ages"]]
ADDITIVE_FORMULA = "y ~ tx + age + g"


def test_pooled_coefficients_match_mice():
    actual = ppojax.pool(ADDITIVE_FORMULA, FRAMES).coefficients()
    columns = ["estimate", "se", "df"]
    assert_allclose(actual[columns].T, [MICE[name] for name in columns], rtol=2e-3)


def test_pooled_joint_test_matches_mice_after_the_small_sample_correction():
    actual = ppojax.pool(ADDITIVE_FORMULA, FRAMES).test(["age", "g"]).iloc[-1]
    # The reference assumes infinite complete-data degrees of freedom. These data have 240 rows less 7 parameters.
    statistic, parameter_count, large_sample_df, _ = MICE["joint"]
    complete_df = 233
    between_df = 12  # 3 parameters, times 5 - 1 imputations
    variance_increase = (1 - 2 / between_df) / (np.sqrt((large_sample_df - 4) / (between_df - 4)) - 1)
    observed_df = (complete_df + 1) / (complete_df + 3) * complete_df / (1 + variance_increase)
    expected_df = 1 / (1 / large_sample_df + 1 / observed_df)
    expected_p = stats.f.sf(statistic, parameter_count, expected_df)
    assert_allclose([actual.denominator_df, actual.p], [expected_df, expected_p], rtol=0.02)


def test_pooled_estimand_follows_rubins_rules():
    pooled = ppojax.pool(ADDITIVE_FORMULA, FRAMES)
    differences = pd.concat([model.mean(ARMS, difference=True) for model in pooled.models])
    expected_variance = (differences.se**2).mean() + (1 + 1 / len(FRAMES)) * differences.estimate.var()
    assert_close(pooled.mean(ARMS, difference=True).se ** 2, expected_variance)


def test_imputations_share_the_knots_of_the_stacked_data():
    models = ppojax.pool(SPLINE_FORMULA, FRAMES).models
    knots = compute_default_knots(np.ravel(MICE["ages"]), 4).tolist()
    expected = ppojax.fit(f"y ~ tx * rcs(age, {knots}) + g", FRAMES[3])
    assert_close(models[3].beta, expected.beta, 1e-6)


def test_frames_of_different_lengths_are_refused():
    with pytest.raises(ValueError, match="same rows"):
        ppojax.pool(LINEAR_FORMULA, [TRIAL, TRIAL[1:]])


def test_pooled_predictions_are_the_pooled_probabilities():
    pooled = ppojax.pool(LINEAR_FORMULA, FRAMES)
    rows = TRIAL.loc[:2, ["tx", "age", "g"]].filter(pooled.specification.sample.used_columns)
    assert_close(pooled.predict(rows).ravel(), pooled.probabilities(rows).estimate)


def test_pooled_po_test_is_the_d1_test_of_the_departures():
    slopes = []
    covariances = []
    for frame in FRAMES:
        model = ppojax.fit("y ~ tx + age", frame, varying=["age"])
        differencing = np.diff(np.eye(len(model.gamma)), axis=0)
        slopes.append(differencing @ model.gamma[:, 0])
        covariances.append(
            differencing @ model.vcov().filter(like="age").filter(like="age", axis=0).to_numpy() @ differencing.T
        )
    mean = np.mean(slopes, axis=0)
    within = np.mean(covariances, axis=0)
    between = (1 + 1 / len(FRAMES)) * np.cov(slopes, rowvar=False)
    variance_increase = np.trace(np.linalg.solve(within, between)) / len(mean)
    expected_f = mean @ np.linalg.solve(within, mean) / (1 + variance_increase) / len(mean)

    actual = ppojax.pool("y ~ tx + age", FRAMES).po_test(["age"]).iloc[0]
    assert (actual.method, actual.df) == ("wald", len(mean))
    assert_allclose(actual.p, stats.f.sf(expected_f, len(mean), actual.denominator_df), rtol=1e-6)


def test_pooled_po_test_groups_a_continuous_y_alike_in_every_imputation():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"tx": np.arange(400) % 2, "y": rng.logistic(size=400).round(2)})
    expected = ppojax.fit("y ~ tx", frame).po_test(method="wald").iloc[0]
    actual = ppojax.pool("y ~ tx", [frame, frame]).po_test().iloc[0]
    assert actual.df == expected.df
    assert_allclose(actual.chi2, expected.chi2, rtol=1e-6)

    imputed = frame.assign(y=np.r_[rng.logistic(size=20).round(2), frame.y[20:]])
    actual = ppojax.pool("y ~ tx", [frame, imputed]).po_test().iloc[0]
    assert actual.df == expected.df
    assert 0 < actual.p < 1


def test_pooled_po_test_refuses_a_likelihood_method():
    with pytest.raises(ValueError, match="Rubin"):
        ppojax.pool("y ~ tx + age", FRAMES).po_test(method="lr")


def test_pooled_validation_is_the_mean_over_the_imputations():
    pooled = ppojax.pool("y ~ tx + age", FRAMES[:3])
    actual = pooled.validate(40)
    separate = [model.validate(40, seed=index) for index, model in enumerate(pooled.models)]
    expected = sum(validation.indexes for validation in separate) / 3
    expected_variance = sum(validation.indexes.mc_se**2 for validation in separate) / 3**2
    assert actual.replicates == 120
    assert_close(actual.indexes.apparent, expected.apparent)
    assert (np.abs(actual.indexes.optimism - expected.optimism) < 4 * np.sqrt(2) * actual.indexes.mc_se).all()
    assert_close(average_validations(separate).indexes.mc_se ** 2, expected_variance)
    assert_close(actual.calibration.apparent, actual.calibration.predicted, 0.15)


def test_pooled_summary_has_the_pooled_test_and_mean_indexes():
    pooled = ppojax.pool(ADDITIVE_FORMULA, FRAMES)
    summary = pooled.summary()
    joint_test = pooled.test().iloc[-1]
    assert_close([summary.statistics["wald_p"], summary.statistics["df"]], [joint_test.p, joint_test.df])
    assert_close(summary.statistics["dxy"], np.mean([model.summary().statistics["dxy"] for model in pooled.models]))
    assert_close(summary.coefficients.se, pooled.coefficients(thresholds=True).se)
    assert summary.counts.sum() == len(TRIAL)
    assert "in 5 of 5 data sets, CONVERGED" in repr(summary)
    assert "LR" not in repr(summary)


def make_repeated_frames(noise_sd):
    """Return two completed copies of 30 subjects at four visits, each with its own normal noise added to x."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"id": np.arange(120) // 4, "week": np.arange(120) % 4, "item": rng.integers(0, 6, 120)})
    x = rng.normal(size=120)
    effects = rng.normal(size=(30, 2))[frame.id]
    latent = x + effects[:, 0] + effects[:, 1] * frame.week + rng.normal(size=6)[frame.item] + rng.logistic(size=120)
    return [frame.assign(y=np.digitize(latent, [-1, 1]), x=x + noise_sd * rng.normal(size=120)) for _ in range(2)]


@pytest.mark.filterwarnings("ignore::ppojax.FitWarning")
@pytest.mark.parametrize("random_terms", ["(1 + week | id)", "(1 | id) + (1 | item)"])
def test_pooled_random_effects_reduce_to_one_fit_and_widen_with_the_imputations(random_terms):
    formula = f"y ~ x + week + {random_terms}"
    frames = make_repeated_frames(noise_sd=0)
    model = ppojax.fit(formula, frames[0])
    pooled = ppojax.pool(formula, frames)
    columns = ["estimate", "se", "lower", "upper"]
    assert_close(pooled.variance_components()[columns], model.variance_components()[columns], 1e-6)
    assert_close(pooled.group_effects()[["effect", "se"]], model.group_effects()[["effect", "se"]], 1e-6)
    new_rows = {"x": [0, 1], "week": [0, 3], "id": [2, None]}
    assert_close(pooled.predict(new_rows), model.predict(new_rows), 1e-6)
    assert_close(pooled.mean({"week": 3}).se, model.mean({"week": 3}).se, 1e-6)

    pooled = ppojax.pool(formula, make_repeated_frames(noise_sd=0.5))
    actual = pooled.summary().coefficients.set_index("name").filter(like="SD of", axis=0)
    mean = sum(model.coefficients().set_index("name")[columns] for model in pooled.models).loc[actual.index] / 2
    assert_close(actual.estimate, mean.estimate)
    assert (actual.upper > mean.upper).all()
    assert (actual.lower <= mean.lower).all()


def test_stacking_does_not_hide_groups_of_one_row():
    with pytest.raises(ValueError, match="two rows or more"):
        ppojax.pool("y ~ x + (1 | row)", [frame.assign(row=frame.index) for frame in make_repeated_frames(0.5)])
