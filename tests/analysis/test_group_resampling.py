"""The sandwich, the bootstrap, influence values and validation of models with hierarchical random effects."""

import numpy as np
import pandas as pd
import pytest
from cases import assert_close

import ppojax

GROUP_COUNT = 24
INTERCEPT = "y ~ tx + week + (1 | id)"
SLOPE = "y ~ tx + week + (1 + week | id)"
NESTED = "y ~ tx + week + (1 | id/half)"
COPY_COUNTS = 1 + np.arange(GROUP_COUNT) % 3


def simulate_visits():
    rng = np.random.default_rng(0)
    patient = np.arange(GROUP_COUNT * 12) // 12
    frame = pd.DataFrame({"id": patient, "site": patient // 4, "tx": patient % 2})
    frame["week"] = np.arange(len(frame)) % 6 / 2.5 - 1
    frame["half"] = np.arange(len(frame)) // 6 % 2
    intercepts, slopes = 1.2 * rng.normal(size=(2, GROUP_COUNT))[:, patient]
    half_effects = rng.normal(size=2 * GROUP_COUNT)[2 * patient + frame.half]
    latent = 0.8 * frame.tx + intercepts + half_effects + (0.5 + slopes) * frame.week + rng.logistic(size=len(frame))
    return frame.assign(y=np.digitize(latent, [-1, 0.5, 2]), copies=COPY_COUNTS[patient])


VISITS = simulate_visits()


def repeat_groups(frame, counts):
    """Return `frame` with each group repeated under new labels."""
    copies = [frame[counts[frame.id] > copy].eval(f"id = id + {100 * copy}") for copy in range(counts.max())]
    return pd.concat(copies, ignore_index=True)


@pytest.mark.parametrize("formula", [INTERCEPT, SLOPE, NESTED])
def test_influence_is_the_derivative_in_the_copies_of_a_group(formula):
    def estimate(step):
        weights = 1 + step * (VISITS.id == 5)
        return ppojax.fit(formula, VISITS, weights=weights, weight_kind="group").coefficients().estimate

    influence = ppojax.fit(formula, VISITS).influence()
    assert influence.index.name == "id"
    assert_close(influence.loc[5], (estimate(0.05) - estimate(-0.05)) / 0.1, 3e-4)


@pytest.mark.parametrize("cluster", ["id", "site"])
def test_survey_covariance_is_that_of_the_weighted_influence_values(cluster):
    model = ppojax.fit(INTERCEPT, VISITS, weights=7.5 * VISITS.copies, weight_kind="sampling")
    assert_close(model.beta, ppojax.fit(INTERCEPT, VISITS, weights="copies", weight_kind="group").beta, 1e-5)
    assert model.covariance.name == "design-based sandwich, 24 clusters"
    totals = model.influence().groupby(VISITS.groupby("id")[cluster].first()).sum()
    survey_model = model.robust(cluster, strata=np.zeros(len(VISITS)))
    assert_close(survey_model.coefficients().se, np.sqrt(len(totals) * totals.var()), 1e-5)


def test_sandwich_of_two_equal_arms_is_close_to_the_two_sample_t_test():
    model = ppojax.fit("y ~ tx + (1 | id)", VISITS)
    uncorrected_se = np.linalg.norm(model.influence().tx)
    row = model.robust().coefficients().iloc[0]
    assert row.se == pytest.approx(uncorrected_se * np.sqrt(GROUP_COUNT / (GROUP_COUNT - 2)), rel=0.005)
    assert row.df == pytest.approx(GROUP_COUNT - 2, rel=0.02)


@pytest.mark.parametrize("formula", [INTERCEPT, NESTED])
def test_sandwich_does_not_depend_on_counts_row_order_or_coding(formula):
    counted = ppojax.fit(formula, VISITS, weights="copies", weight_kind="group").robust()
    frame = repeat_groups(VISITS, COPY_COUNTS).sample(frac=1, random_state=0)
    expanded = ppojax.fit(formula, frame.assign(tx=1 - frame.tx, week=frame.week + 10)).robust("id")
    assert counted.covariance.name == expanded.covariance.name == "sandwich, 48 clusters"
    assert_close(counted.coefficients()[["se", "df"]], expanded.coefficients()[["se", "df"]], 1e-3)
    assert_close(counted.se.group_sd, expanded.se.group_sd, 1e-3)
    assert_close(counted.mean({"tx": 1}).se, expanded.mean({"tx": 0}).se, 1e-4)


@pytest.mark.parametrize("formula", [INTERCEPT, SLOPE, NESTED])
def test_a_bootstrap_refit_is_the_fit_of_the_resampled_groups(formula):
    covariance = ppojax.fit(formula, VISITS).bootstrap(2).covariance
    counts = next(covariance.resampling.generate_weights())[0, ::12].astype(int)
    expected = ppojax.fit(formula, repeat_groups(VISITS, counts))
    assert counts.sum() == GROUP_COUNT
    assert_close(covariance.draws.beta[0], expected.beta, 2e-3)
    assert_close(covariance.draws.group_sd[0], expected.group_sd, 2e-3)


def test_bootstrap_with_counts_of_rows_equals_that_of_the_rows(tmp_path):
    table = VISITS.groupby(["id", "tx", "y"]).size().rename("count").reset_index()
    counted = ppojax.fit("y ~ tx + (1 | id)", table, weights="count").bootstrap(10)
    counted.save(tmp_path / "model")
    expanded = ppojax.fit("y ~ tx + (1 | id)", VISITS).bootstrap(10)
    loaded = ppojax.load(tmp_path / "model")
    assert_close(loaded.coefficients().se, expanded.coefficients().se, 1e-5)
    assert_close(loaded.mean().se, expanded.mean().se, 1e-5)


def test_a_named_group_keeps_the_error_of_its_effect():
    model = ppojax.fit(INTERCEPT, VISITS)
    at = {"tx": 0, "week": 0, "id": 4}
    expected = model.mean(at).se[0]
    assert model.robust().mean(at).se[0] == pytest.approx(expected, rel=0.1)
    assert model.bootstrap(10).mean(at).se[0] == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("formula", [INTERCEPT, SLOPE])
def test_validation_scores_the_predictions_for_new_groups(formula):
    model = ppojax.fit(formula, VISITS)
    indexes = model.validate(5, level=2).indexes
    risks = model.predict(VISITS[["tx", "week"]])[:, 2:].sum(1)
    assert_close(indexes.apparent["brier"], np.mean((risks - (VISITS.y >= 2)) ** 2), 1e-5)
    log_odds = np.log(risks / (1 - risks))
    assert_close(indexes.apparent["slope"], ppojax.fit("y ~ x", {"y": VISITS.y >= 2, "x": log_odds}).beta[0], 1e-4)


def test_units_that_are_not_independent_are_rejected():
    with pytest.raises(ValueError, match="each id must lie within one cluster"):
        ppojax.fit(INTERCEPT, VISITS).robust("week")
    with pytest.raises(ValueError, match="needs one weight for each id"):
        ppojax.fit(INTERCEPT, VISITS, weights=1 + VISITS.half, weight_kind="sampling")
    crossed = ppojax.fit("y ~ tx + (1 | id) + (1 | week)", VISITS)
    for method in (crossed.robust, crossed.bootstrap, crossed.validate, crossed.influence):
        with pytest.raises(ValueError, match="crossed groupings"):
            method()
