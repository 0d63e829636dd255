"""Trials with interim looks, several arms, a margin, a Bayesian rule or additional analyses."""

import dataclasses

import numpy as np
import pytest
from cases import CONTROL, assert_close
from scipy import stats
from trial_cases import THREE_LEVEL_CONTROL, assert_within_mc_error

from ppojax import studies
from ppojax.studies import Analysis, Bayes, Normal, Trial

THREE_EQUAL_LOOKS = [1 / 3, 2 / 3, 1]


@pytest.mark.parametrize(
    ("spending", "expected"), [("obrien-fleming", [3.71030, 2.51143, 1.99305]), ("pocock", [2.27943, 2.29491, 2.29594])]
)
def test_spending_boundaries_match_gsdesign(spending, expected):
    trial = Trial(CONTROL, 1, 900, looks=THREE_EQUAL_LOOKS, spending=spending)
    assert_close(trial.plan.boundaries, expected, 5e-6)


def test_two_treatments_use_the_critical_value_in_dunnetts_table():
    trial = Trial(THREE_LEVEL_CONTROL, {"a": 1, "b": 1}, 900)
    assert_close(trial.plan.boundaries, 2.21213, 1e-5)


def test_treatments_stop_separately_and_keep_the_familywise_level():
    options = {"looks": [0.5, 1], "spending": "pocock", "alternative": "lower", "alpha": 0.025}
    null_trial = Trial(THREE_LEVEL_CONTROL, {"a": 1, "b": 1}, 1200, futility=[-9], **options)
    mixed_trial = Trial(THREE_LEVEL_CONTROL, {"a": 1, "b": 0.6}, 1200, futility=[0], **options)
    result = studies.operating_characteristics([null_trial, mixed_trial], 20_000)
    null_measures, mixed_measures = result.measures

    assert_within_mc_error(null_measures["familywise_error"], 0.025)
    assert_within_mc_error(mixed_measures["a: futility_at_look_1"], 0.5)
    assert mixed_measures["familywise_error"] == mixed_measures["a: power_lr"]
    power = mixed_measures["b: power_lr"].estimate
    assert power > 0.9
    successes = [mixed_measures[f"b: success_at_look_{look}"].estimate for look in (1, 2)]
    assert_close(sum(successes), power)
    bias_rows = result.frame().query("measure == 'b: bias'")
    assert set(bias_rows.note) == {"unadjusted for stopping"}


def test_a_margin_is_the_null_hypothesis_of_every_test():
    null_trial = Trial(THREE_LEVEL_CONTROL, 1.3, 800, margin=1.3, alternative="lower", alpha=0.025)
    equivalent_trial = dataclasses.replace(null_trial, odds_ratio=1)
    powered_trial = dataclasses.replace(equivalent_trial, n=round(studies.whitehead(equivalent_trial)))
    null_measures, powered_measures = studies.operating_characteristics([null_trial, powered_trial], 20_000).measures
    for test in ("lr", "wald", "score"):
        assert_within_mc_error(null_measures[f"power_{test}"], 0.025)
    assert_within_mc_error(powered_measures["power_lr"], 0.9)


@pytest.mark.slow
def test_assurance_of_a_bayesian_rule_matches_normal_theory():
    prior_sd = 0.2
    effect_sd = 0.15
    rule = Bayes(prior=(0, prior_sd), success=0.95)
    trial = Trial(THREE_LEVEL_CONTROL, 0.8, 1000, alternative="lower", bayes=rule, effect_sd=effect_sd)
    measures = studies.operating_characteristics(trial, 2000).measures[0]

    se = studies.large_sample(THREE_LEVEL_CONTROL, 0.8, n=1000).model_se
    critical_estimate = -stats.norm.ppf(0.95) * se * np.sqrt(1 + se**2 / prior_sd**2)
    expected = stats.norm.cdf(critical_estimate, np.log(0.8), np.hypot(se, effect_sd))
    assert_within_mc_error(measures["assurance_bayes"], expected)


@pytest.mark.slow
def test_additional_analyses_are_calibrated_and_paired_on_the_same_draws():
    analyses = {"adjusted": Analysis(), "plain": Analysis(adjusted=False), "free": Analysis(varying=True)}
    null_trial = Trial(THREE_LEVEL_CONTROL, 1, 320, covariates=[Normal(3)], analyses=analyses)
    effect_trial = dataclasses.replace(null_trial, odds_ratio=0.6)
    null_measures, measures = studies.operating_characteristics([null_trial, effect_trial], 1500).measures
    for name in analyses:
        assert_within_mc_error(null_measures[f"{name}: power"], 0.05)
        assert_within_mc_error(measures[f"{name}: coverage"], 0.95)

    formula_n = studies.whitehead(dataclasses.replace(effect_trial, analyses=None), measures["power_lr"].estimate)
    assert_close(formula_n / 320, 1, 0.1)

    adjusted_power = measures["adjusted: power"]
    unadjusted_power = measures["plain: power"]
    difference = measures["plain - adjusted: power"]
    assert adjusted_power == measures["power_lr"]
    assert_close(difference.estimate, unadjusted_power.estimate - adjusted_power.estimate)
    assert difference.estimate < 0
    assert 0 < difference.mc_se < np.hypot(unadjusted_power.mc_se, adjusted_power.mc_se)


@pytest.mark.usefixtures("production_compiler")
def test_interim_looks_spend_their_alpha():
    obrien_fleming_boundaries = [2.797, 1.977]
    trial = Trial(CONTROL, 1, n=700, looks=[0.5, 1], boundaries=obrien_fleming_boundaries)
    measures = studies.operating_characteristics(trial).measures[0]
    assert_within_mc_error(measures["power_lr"], 0.05)
    assert_within_mc_error(measures["stops_at_look_1"], 2 * stats.norm.cdf(-2.797))
    assert_close(measures["patients"].estimate, 700 - 350 * measures["stops_at_look_1"].estimate)


@pytest.mark.slow
def test_a_lower_concentration_shrinks_a_sparse_trial_less():
    def build_trial(concentration):
        rule = Bayes(prior=(0, 3), concentration=concentration)
        return Trial([1 / 12] * 12, 0.2, 16, bayes=rule, alternative="lower", alpha=0.025)

    trials = [build_trial(None), build_trial(1 / 12)]
    result = studies.operating_characteristics(trials, 64, common_random_numbers=True)
    default_measures, weak_prior_measures = result.measures
    assert weak_prior_measures["bias"].undefined == 0
    assert weak_prior_measures["bias"].estimate < default_measures["bias"].estimate - 0.05
