"""Contrasts and effect measures, against rms and marginaleffects."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from cases import assert_close
from reference_trial import AGES, ARMS, LINEAR_FORMULA, R_RESULTS, SPLINE_FORMULA, TRIAL
from scipy import stats

import ppojax
from ppojax.analysis.data.splines import compute_default_knots

RMS = R_RESULTS["rms"]


def test_default_knots_match_rms():
    ages = TRIAL.age.to_numpy()
    cases = [(ages, 4), (ages[:60], 3), (np.r_[np.zeros(30), ages], 5), (ages, 7)]
    for (values, knot_count), expected in zip(cases, RMS["knots"], strict=True):
        assert_close(compute_default_knots(values, knot_count), expected)


def test_spline_slopes_match_rms():
    expected = [RMS["slopes"][name] for name in ("age", "age'", "age''")]
    assert_close(ppojax.fit(SPLINE_FORMULA, TRIAL).beta[1:4], expected, 1e-6)


def test_contrasts_match_rms():
    model = ppojax.fit(SPLINE_FORMULA, TRIAL)
    by_age = model.contrast({"tx": 1, "age": AGES}, {"tx": 0, "age": AGES})
    assert_close(by_age[["estimate", "se", "lower"]].T, list(RMS["by_age"].values()), 1e-6)
    assert by_age.contrast[0] == "tx = 1 vs tx = 0"
    assert by_age.age.tolist() == AGES

    double_contrast = model.contrast(*({"tx": tx, "age": age} for age in (70, 50) for tx in (1, 0)))
    assert_close(double_contrast[["estimate", "se", "lower"]].iloc[0], list(RMS["double"].values()), 1e-6)

    age_contrast = model.contrast({"age": 68, "tx": 0}, {"age": 52, "tx": 0})
    assert_close(age_contrast[["estimate", "se"]].iloc[0], RMS["summary"], 1e-6)


def test_contrast_reports_the_typical_value_of_an_interacting_predictor():
    assert ppojax.fit(SPLINE_FORMULA, TRIAL).contrast({"age": [50, 60]}).tx.tolist() == [0]


def test_wald_tests_match_rms():
    chi2 = ppojax.fit(SPLINE_FORMULA, TRIAL).test(method="wald").set_index("term").chi2
    anova_rows = {"tx": 0, "rcs(age, 4)": 2, "age (nonlinear)": 4, "(all)": -1}
    anova = list(RMS["anova"].values())
    assert_close(chi2[list(anova_rows)], [anova[row] for row in anova_rows.values()], 1e-6)


def test_simultaneous_pairwise_intervals_match_tukeys_method():
    table = pd.DataFrame({"arm": np.repeat(list("abcd"), 60), "y": np.tile([0, 1, 2], 80)})
    pairs = ppojax.fit("y ~ arm", table).contrast({"arm": list("abcd")}, simultaneous=True)
    assert pairs.contrast[0] == "arm = b vs arm = a"
    assert len(pairs) == 6
    expected_critical_value = stats.studentized_range.ppf(0.95, 4, 1e5) / np.sqrt(2)
    assert_close((pairs.upper - pairs.estimate) / pairs.se, expected_critical_value, 1e-3)


def test_effects_match_marginaleffects():
    """That package treats the covariates as fixed, so our standard errors of averages are slightly larger."""
    model = ppojax.fit(LINEAR_FORMULA, TRIAL)
    expected = R_RESULTS["effects"]
    tables = {
        "difference": model.effect(ARMS, "risk_difference", 4),
        "log_ratio": model.effect(ARMS, "risk_ratio", 4),
        "log_odds": model.effect(ARMS, "odds_ratio", 4),
        "by_g": model.effect(ARMS, "risk_difference", 4, by="g"),
        "slope": model.slopes("age", levels=4),
        "at_70": model.effect(ARMS | {"age": 70, "g": "b"}, "risk_ratio", 4),
    }
    for name, table in tables.items():
        if name in ("log_ratio", "log_odds", "at_70"):
            table = table.assign(estimate=np.log(table.estimate), se=table.se / table.estimate)
        assert_close(table.estimate, expected[name]["estimate"], 1e-5)
        se_ratio = table.se / expected[name]["se"]
        max_se_ratio = 1.001 if name == "at_70" else 1.2
        assert (se_ratio > 0.999).all()
        assert (se_ratio < max_se_ratio).all()
    assert_close(model.effect(ARMS, "nnt", 4).estimate, 1 / expected["difference"]["estimate"], 1e-4)


def test_user_function_matches_the_named_measures():
    model = ppojax.fit(LINEAR_FORMULA, TRIAL)

    def compute_measures(coefficients, probabilities):
        pair_probabilities = jnp.outer(probabilities[1], probabilities[0])
        wins = jnp.tril(pair_probabilities, -1).sum()
        losses = jnp.triu(pair_probabilities, 1).sum()
        return {
            "ratio": wins / losses,
            "odds": (1 + wins - losses) / (1 - wins + losses),
            "at 70": coefficients.beta[0] + 70 * coefficients.beta[-1],
        }

    expected = [model.effect(ARMS, "win_ratio"), model.effect(ARMS, "win_odds"), model.contrast(ARMS | {"age": 70})]
    actual = model.estimate(compute_measures, ARMS)
    assert actual.name.tolist() == ["ratio", "odds", "at 70"]
    assert_close(actual[["estimate", "se"]], pd.concat(expected)[["estimate", "se"]], 1e-7)


def test_effects_are_invariant_to_the_coding():
    def compute_results(table):
        model = ppojax.fit(SPLINE_FORMULA, table, weights="count" if "count" in table else None)
        risk_ratios = model.effect(ARMS, "risk_ratio", 3, by="g").sort_values("g", key=lambda g: g.astype(str))
        estimates = pd.concat([risk_ratios, model.contrast(ARMS)])[["estimate", "lower", "p"]]
        return np.r_[estimates.to_numpy().ravel(), model.summary().statistics["dxy"]]

    rows = pd.concat([TRIAL, TRIAL[:50]])
    recoded_rows = rows.assign(g=pd.Categorical(rows.g, list("cab")), age=rows.age + 1900)
    assert_close(compute_results(recoded_rows.value_counts().reset_index()), compute_results(rows), 1e-6)


@pytest.mark.parametrize(
    ("call_method", "message"),
    [
        (lambda model: model.effect(ARMS, "hazard_ratio"), "win_odds"),
        (lambda model: model.effect(ARMS, "win_ratio", 2), "no levels"),
        (lambda model: model.contrast({"tx": 1}), "two rows"),
        (lambda model: model.contrast({"tx": 0}, {"age": TRIAL.age.quantile(0.5, "lower")}), "all the same"),
        (lambda model: model.slopes("g"), "numeric"),
        (lambda model: model.mean(ARMS, by="tx", difference=True), "the same values of by"),
    ],
)
def test_invalid_request_raises_an_error_that_names_the_cause(call_method, message):
    model = ppojax.fit(LINEAR_FORMULA, TRIAL)
    with pytest.raises(ValueError, match=message):
        call_method(model)
