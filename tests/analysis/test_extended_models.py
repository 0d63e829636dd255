"""Censoring, scale effects and random intercepts, through formulas."""

import numpy as np
import pandas as pd
import pytest
from cases import REFERENCE, assert_close, simulate_patients
from matplotlib.figure import Figure
from scipy import optimize, special, stats

import ppojax

RIGHT_CENSORED = pd.read_csv(REFERENCE / "family/right_censored.csv")
INTERVAL_CENSORED = pd.read_csv(REFERENCE / "family/intervals.csv")
VISITS = pd.read_csv(REFERENCE / "family/repeated.csv")
ARMS = {"tx": [0, 1]}


def test_right_censoring_matches_orm_and_mirrors_left_censoring():
    model = ppojax.fit("interval(low, high) ~ tx + x", RIGHT_CENSORED)
    assert_close(model.loglik, -1735.001804, 1e-6)
    assert_close(model.beta, [0.403730, 0.969424], 1e-6)
    assert_close(model.se.beta, [0.178837, 0.102359], 1e-6)

    mirrored_model = ppojax.fit("interval(-high, -low) ~ tx + x", RIGHT_CENSORED)
    assert_close(mirrored_model.survival(ARMS, -0.5001).lower, 1 - model.survival(ARMS, 0.5001).upper, 1e-6)
    assert_close(mirrored_model.robust().se.beta, model.robust().se.beta, 1e-6)

    assert_close(model.residuals().mean(), 0)  # Their sum is the score for a shift of all thresholds.
    assert model.test().method.unique().tolist() == ["wald", "score", "lr"]
    assert "censored" in str(model.summary())
    treated_curve = ppojax.plots.survival_curves(model, ARMS, Figure().subplots()).lines[1]
    times, survival = treated_curve.get_data()
    assert_close(survival[5], model.survival({"tx": 1}, times[5]).estimate)


def test_a_detection_limit_is_left_censoring():
    values = np.round(RIGHT_CENSORED.low - 0.5, 1).clip(lower=0)
    is_undetected = values == 0
    frame = pd.DataFrame({"value": values, "tx": RIGHT_CENSORED.tx})
    model = ppojax.fit("interval(low, value) ~ tx", frame.assign(low=values.mask(is_undetected, -np.inf)))
    assert_close(model.beta, ppojax.fit("value ~ tx", frame).beta)
    assert "censored" in model.quantile(q=0.05).note[0]
    with pytest.raises(ValueError, match="values="):
        model.mean()
    with pytest.raises(ValueError, match="unknown"):
        model.survival(levels=-1)

    # A limit that is written as text or as NaN gives an error that shows the correct form.
    with pytest.raises(ValueError, match=r"interval\(low"):
        ppojax.fit("value ~ tx", frame.assign(value=values.astype(str).replace("0.0", "<0.1")))
    with pytest.raises(ValueError, match="-inf"):
        ppojax.fit("interval(low, value) ~ tx", frame.assign(low=values.mask(is_undetected)))


def test_interval_censoring_matches_a_dense_solver():
    model = ppojax.fit("interval(low, high) ~ tx + x", INTERVAL_CENSORED)
    assert_close(model.loglik, -570.101561, 1e-6)
    assert_close(model.beta, [0.405812, 0.979367], 1e-6)
    assert_close(model.se.beta, [0.186181, 0.105736], 1e-6)


def test_a_scale_model_is_invariant_to_the_origin_of_its_predictor():
    frame = VISITS.assign(year=VISITS.x + 2020)
    model = ppojax.fit("y ~ tx + x", frame, scale="~ x")
    shifted_model = ppojax.fit("y ~ tx + x", frame, scale="~ year")
    assert_close(shifted_model.zeta, model.zeta, 1e-6)
    assert_close(shifted_model.se.zeta, model.se.zeta, 1e-6)
    assert_close(shifted_model.test().chi2, model.test().chi2, 1e-6)
    expected_se = model.robust().mean(ARMS, difference=True).se
    assert_close(shifted_model.robust().mean(ARMS, difference=True).se, expected_se, 1e-6)


def test_a_scale_model_has_consistent_predictions_tests_and_intervals():
    model = ppojax.fit("y ~ tx + x", VISITS, scale="~ x")
    codes = np.searchsorted(model.levels, VISITS.y)
    observed_probabilities = model.predict(VISITS)[np.arange(len(VISITS)), codes]
    assert_close(np.log(observed_probabilities).sum(), model.loglik)

    location_model = ppojax.fit("y ~ tx + x", VISITS)
    expected_chi2 = model.test("scale: x", "lr").chi2[0]
    assert_close(location_model.po_test("x", "scale").chi2[0], expected_chi2)
    assert_close(location_model.compare(model).chi2[0], expected_chi2)

    profile_limits = model.coefficients(interval="profile").iloc[-1][["lower", "upper"]]
    wald_limits = model.coefficients().iloc[-1][["lower", "upper"]]
    assert_close(profile_limits, wald_limits, 0.01)
    assert "scale: x" in str(model.summary())


@pytest.mark.slow
def test_a_scale_that_tends_to_zero_is_separated():
    frame = {"y": [0, 1, 2, 3] * 10 + [1, 2] * 6, "tx": [0] * 40 + [1] * 12}
    with pytest.warns(ppojax.FitWarning, match="SEPARATED.*scale: tx"):
        model = ppojax.fit("y ~ tx", frame, scale="~ tx")
    assert model.zeta.tolist() == [-np.inf]
    assert model.mean(ARMS).se.isna().all()
    assert_close(model.loglik, 40 * np.log(1 / 4) + 12 * np.log(1 / 2), 1e-6)


@pytest.mark.slow
def test_a_prior_or_an_offset_with_an_uncentred_scale_predictor_gives_a_warning():
    frame = simulate_patients()
    with pytest.warns(ppojax.FitWarning, match="where 'age' is 0.*Centre"):
        ppojax.fit("y ~ tx", frame, scale="~ age", prior={"tx": (0, 1)})
    with pytest.warns(ppojax.FitWarning, match="where 'age' is 0.*Centre"):
        ppojax.fit("y ~ offset(tx)", frame, scale="~ age")
    centred_model = ppojax.fit("y ~ tx", frame, scale="~ I(age - 55)", prior={"tx": (0, 1)})
    assert centred_model.status == ppojax.Status.CONVERGED


@pytest.fixture
def mixed_model():
    return ppojax.fit("y ~ tx + x + (1 | patient)", VISITS)


def compute_profile_loglik(model, group_sd):
    """Return the maximum log-likelihood of VISITS at a fixed `group_sd`, integrating by the trapezoid rule."""
    nodes = np.linspace(-7, 7, 71)[:, None]
    log_node_weights = special.log_softmax(-(nodes**2) / 2)
    codes = np.searchsorted(model.levels, VISITS.y)
    patient_indicators = pd.get_dummies(VISITS.patient).to_numpy(float)
    design = VISITS[["tx", "x"]].to_numpy()

    def compute_loss(theta):
        thresholds, beta = np.split(theta, [len(model.thresholds)])
        level_bounds = np.r_[-np.inf, np.sort(thresholds), np.inf]
        location = design @ beta + group_sd * nodes
        upper_cdf = special.expit(level_bounds[codes + 1] - location)
        lower_cdf = special.expit(level_bounds[codes] - location)
        patient_terms = np.log((upper_cdf - lower_cdf).clip(1e-300)) @ patient_indicators
        return -special.logsumexp(patient_terms + log_node_weights, axis=0).sum()

    start = np.r_[model.thresholds, model.beta]
    return -optimize.minimize(compute_loss, start, method="SLSQP", options={"ftol": 1e-9}).fun


def test_a_random_intercept_matches_clmm(mixed_model):
    assert_close(mixed_model.beta, [0.398918, 0.830029], 1e-3)
    assert_close(mixed_model.se.beta, [0.458979, 0.126263], 1e-3)
    assert_close(mixed_model.group_sd, 2.037998, 1e-3)
    assert "SD of patient" in str(mixed_model.summary())


def test_predictions_are_conditional_on_a_named_group_and_otherwise_marginal(mixed_model):
    marginal_setting = {"tx": 1, "x": 0.3}
    conditional_setting = marginal_setting | {"patient": 2}
    first_predictor = mixed_model.thresholds[0] - mixed_model.beta @ [1, 0.3]

    patient_effect = mixed_model.group_effects().set_index("patient").effect[2]
    assert_close(mixed_model.predict(conditional_setting)[0, 0], special.expit(first_predictor - patient_effect))

    effect_distribution = stats.norm(0, mixed_model.group_sd)
    marginal_probability = effect_distribution.expect(lambda effect: special.expit(first_predictor - effect))
    assert_close(mixed_model.predict(marginal_setting)[0, 0], marginal_probability)
    assert_close(mixed_model.probabilities(marginal_setting).estimate[0], marginal_probability)

    marginal_mean = mixed_model.mean(marginal_setting)
    conditional_mean = mixed_model.mean(conditional_setting)
    assert marginal_mean.random_effect[0] == "averaged over"
    assert conditional_mean.random_effect[0] == "this group's"
    assert conditional_mean.se[0] > marginal_mean.se[0]


def test_the_likelihood_ratio_test_of_the_group_sd_halves_its_p_value(mixed_model):
    row = mixed_model.test("patient").iloc[0]
    assert_close(row.chi2, 2 * (mixed_model.loglik - ppojax.fit("y ~ tx + x", VISITS).loglik))
    assert_close(2 * row.p, stats.chi2.sf(row.chi2, 1))


def test_the_profile_interval_of_the_group_sd_matches_numerical_integration(mixed_model):
    row = mixed_model.coefficients(interval="profile").iloc[-1]
    for group_sd in (row.lower, row.upper):
        deviance = 2 * (mixed_model.loglik - compute_profile_loglik(mixed_model, group_sd))
        assert_close(deviance, stats.chi2.ppf(0.95, 1), 2e-3)
