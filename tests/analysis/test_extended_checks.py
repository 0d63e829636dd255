"""Score tests, checks of proportional odds, validation and plots, with censoring, scale effects and random effects."""

import numpy as np
import pandas as pd
import pytest
from cases import assert_close
from matplotlib.figure import Figure
from scipy import stats
from scipy.special import expit

import ppojax
from ppojax import plots

ROW_COUNT = 320
LEVEL_COUNT = 4
NODES, NODE_WEIGHTS = np.polynomial.hermite_e.hermegauss(40)
NODE_WEIGHTS = NODE_WEIGHTS / NODE_WEIGHTS.sum()


def simulate_rows():
    """Return rows in sites, with an exact y and its right-censored range (low, high)."""
    rng = np.random.default_rng(0)
    site = np.arange(ROW_COUNT) // 8
    frame = pd.DataFrame({"site": site, "tx": np.arange(ROW_COUNT) % 2, "x": rng.normal(size=ROW_COUNT)})
    latent = 0.4 * frame.tx + frame.x + rng.normal(size=site.max() + 1)[site] + rng.logistic(size=ROW_COUNT)
    y = np.digitize(latent, [-1, 0.2, 1.4])
    limits = rng.integers(1, 6, ROW_COUNT)
    return frame.assign(y=y, low=np.minimum(y, limits), high=np.where(y >= limits, LEVEL_COUNT - 1, y))


ROWS = simulate_rows()
TX, X = ROWS.tx.to_numpy(), ROWS.x.to_numpy()
IS_IN_RANGE = (ROWS.low.to_numpy()[:, None] <= range(LEVEL_COUNT)) & (
    ROWS.high.to_numpy()[:, None] >= range(LEVEL_COUNT)
)
IS_OBSERVED = ROWS.y.to_numpy()[:, None] == range(LEVEL_COUNT)
CENSORED = "interval(low, high) ~ tx + x"


def differentiate(function, point, step=1e-4):
    """Return central differences, with the parameters on a new first axis."""
    return np.array(
        [(function(point + step * e) - function(point - step * e)) / (2 * step) for e in np.eye(len(point))]
    )


def compute_probabilities(parameters, shift=0.0, zeta=0.0):
    """Return (..., rows, K) probabilities. The parameters are 3 thresholds, the slope of x, and 1 or 3 slopes of tx."""
    predictors = parameters[:3] - parameters[3] * X[:, None] - parameters[4:] * TX[:, None] - shift
    return np.diff(expit(predictors / np.exp(zeta * TX[:, None])), prepend=0, append=1)


def compute_censored_loglik(parameters):
    return np.log((compute_probabilities(parameters) * IS_IN_RANGE).sum(1)).sum()


def compute_mixed_loglik(parameters, sd):
    probabilities = (compute_probabilities(parameters, sd * NODES[:, None, None]) * IS_OBSERVED).sum(-1)
    return np.log(NODE_WEIGHTS @ probabilities.reshape(len(NODES), -1, 8).prod(-1)).sum()


def compute_score_statistic(compute_loglik, point, added_information=0):
    gradient = differentiate(compute_loglik, point)
    information = -differentiate(lambda inner: differentiate(compute_loglik, inner), point) + added_information
    return gradient @ np.linalg.solve(information, gradient)


def compute_gap_information(thresholds, counts):
    """Return the information of log(1 - exp(-gap)) under proportional odds, summed with these (rows, K) `counts`."""
    information = np.zeros((7, 7))
    for level in (1, 2):
        difference = np.eye(3)[level] - np.eye(3)[level - 1]
        design = np.c_[np.tile(difference, (ROW_COUNT, 1)), np.zeros(ROW_COUNT), -np.outer(TX, difference)]
        curvature = 1 / (2 * np.sinh(thresholds @ difference / 2)) ** 2
        information += curvature * design.T @ (counts[:, [level]] * design)
    return information


def get_free_parameters(model):
    return np.r_[model.thresholds, model.beta[1], [model.beta[0]] * 3]


def test_score_test_with_censoring_matches_finite_differences():
    null_model = ppojax.fit("interval(low, high) ~ x", ROWS)
    expected = compute_score_statistic(compute_censored_loglik, np.r_[null_model.thresholds, null_model.beta, 0])
    assert_close(ppojax.fit(CENSORED, ROWS).test("tx", "score").chi2, expected, 1e-4)


def test_score_test_with_a_random_intercept_matches_numerical_integration():
    null_model = ppojax.fit("y ~ x + (1 | site)", ROWS)
    point = np.r_[null_model.thresholds, null_model.beta, 0]
    expected = compute_score_statistic(lambda point: compute_mixed_loglik(point, null_model.group_sd), point)
    assert_close(ppojax.fit("y ~ tx + x + (1 | site)", ROWS).test("tx", "score").chi2, expected, 1e-3)


@pytest.mark.parametrize("term", ["tx", "scale: tx"])
def test_score_test_with_a_scale_uses_the_expected_information(term):
    if term == "tx":
        null_model = ppojax.fit("y ~ x", ROWS, scale="~ tx")
        point = np.r_[null_model.thresholds, null_model.beta, 0, null_model.zeta]
    else:
        null_model = ppojax.fit("y ~ x + tx", ROWS)
        point = np.r_[null_model.thresholds, null_model.beta, 0]
    probabilities = compute_probabilities(point[:-1], zeta=point[-1])
    scores = differentiate(lambda point: np.log(compute_probabilities(point[:-1], zeta=point[-1])), point)
    gradient = (scores * IS_OBSERVED).sum((1, 2))
    expected = gradient @ np.linalg.solve(np.einsum("ink,jnk,nk->ij", scores, scores, probabilities), gradient)
    assert_close(ppojax.fit("y ~ tx + x", ROWS, scale="~ tx").test(term, "score").chi2, expected, 1e-5)


def test_censored_score_test_of_proportional_odds_weights_the_gaps_by_the_hazards_at_risk():
    model = ppojax.fit(CENSORED, ROWS)
    point = get_free_parameters(model)
    probabilities = compute_probabilities(point)
    hazards = probabilities / probabilities[:, ::-1].cumsum(1)[:, ::-1]
    is_event = IS_IN_RANGE & (ROWS.low == ROWS.high).to_numpy()[:, None]
    is_at_risk = is_event | (ROWS.low.to_numpy()[:, None] > range(LEVEL_COUNT))
    correction = compute_gap_information(model.thresholds, is_at_risk * hazards - is_event)
    expected = compute_score_statistic(compute_censored_loglik, point, correction)
    assert_close(model.po_test("tx", "score").chi2, expected, 1e-4)

    mirrored = ppojax.fit(CENSORED, ROWS.assign(low=-ROWS.high, high=-ROWS.low))
    assert_close(mirrored.po_test("tx", "score").chi2, expected, 1e-4)


def test_mixed_score_test_of_proportional_odds_weights_the_gaps_by_the_marginal_probabilities():
    model = ppojax.fit("y ~ tx + x + (1 | site)", ROWS)
    point = get_free_parameters(model)
    probabilities = np.tensordot(NODE_WEIGHTS, compute_probabilities(point, model.group_sd * NODES[:, None, None]), 1)
    correction = compute_gap_information(model.thresholds, probabilities - IS_OBSERVED)
    expected = compute_score_statistic(lambda point: compute_mixed_loglik(point, model.group_sd), point, correction)
    assert_close(model.po_test("tx", "score").chi2, expected, 1e-3)


@pytest.mark.filterwarnings("ignore::ppojax.FitWarning")
@pytest.mark.parametrize("random_terms", ["(1 + x | site)", "(1 | site/half)", "(1 | site) + (1 | item)"])
def test_the_tests_of_proportional_odds_agree_for_any_random_effects(random_terms):
    frame = ROWS.assign(half=ROWS.index // 4 % 2, item=ROWS.index % 7)
    tests = ppojax.fit(f"y ~ tx + x + {random_terms}", frame).po_test("tx").set_index("method")
    assert list(tests.index) == ["lr", "score", "brant"][: 2 if "item" in random_terms else 3]
    assert tests.chi2["score"] == pytest.approx(tests.chi2["lr"], rel=0.05)
    assert tests.p.between(0, 1).all()


def test_brant_test_with_a_random_intercept_is_hotellings_test_of_the_binary_fits():
    fits = [ppojax.fit("y ~ tx + x + (1 | site)", ROWS.assign(y=ROWS.y > cutpoint)) for cutpoint in range(3)]
    differences = np.diff([fit.beta[0] for fit in fits])
    influence = np.diff([fit.influence().tx for fit in fits], axis=0)
    group_count = influence.shape[1]
    expected = differences @ np.linalg.solve(group_count * np.cov(influence), differences)
    row = ppojax.fit("y ~ tx + x + (1 | site)", ROWS).po_test("tx", "brant").iloc[0]
    assert row.chi2 == pytest.approx(expected, rel=0.02)  # the correction for leverage differs slightly from Bessel's
    assert row.denominator_df == pytest.approx(group_count - 2, rel=0.1)
    assert_close(row.p, stats.f.sf(row.chi2 / 2 * row.denominator_df / (row.denominator_df + 1), 2, row.denominator_df))


def get_plotted_slopes(model, name):
    return plots.slopes_by_cutpoint(model, name, Figure().subplots()).containers[0].lines[0].get_ydata()


@pytest.mark.parametrize(("formula", "options"), [(CENSORED, {}), ("y ~ tx + x", {"scale": "~ x"})])
def test_a_model_without_binary_fits_is_compared_with_free_slopes(formula, options):
    model = ppojax.fit(formula, ROWS, **options)
    free_model = ppojax.fit(formula, ROWS, varying=["tx"], **options)
    assert_close(get_plotted_slopes(model, "tx"), free_model.gamma[:, 0], 1e-6)
    at = {"tx": 1, "x": 0.5}
    impact = model.po_impact(at, ["tx"])
    assert list(impact.model.unique()) == ["po", "ppo"]
    assert_close(impact.probability, np.r_[model.predict(at)[0], free_model.predict(at)[0]], 1e-6)
    with pytest.raises(ValueError, match="it compares binary fits"):
        model.po_test(method="brant")


def test_separate_fits_keep_the_random_effects():
    formula = "y ~ tx + x + (1 | site)"
    model = ppojax.fit(formula, ROWS)
    fits = [ppojax.fit(formula, ROWS.assign(y=ROWS.y > cutpoint)) for cutpoint in range(3)]
    assert_close(get_plotted_slopes(model, "tx"), [fit.beta[0] for fit in fits], 1e-6)
    at = {"tx": 1, "x": 0.5}
    separate = model.po_impact(at, ["tx"]).query("model == 'separate'")
    assert_close(separate.exceedance[1:], [fit.predict(at)[0, 1] for fit in fits], 1e-6)


def test_validation_with_censoring_compares_ordered_pairs_and_imputes_undecided_events():
    model = ppojax.fit(CENSORED, ROWS)
    indexes = model.validate(5, level=3).indexes.apparent
    predictor = np.c_[TX, X] @ model.beta
    is_ordered = ROWS.high.to_numpy()[:, None] < ROWS.low.to_numpy()
    dxy = np.sign(predictor - predictor[:, None])[is_ordered].mean()
    probabilities = model.predict(ROWS)
    events = (probabilities * IS_IN_RANGE)[:, 3] / (probabilities * IS_IN_RANGE).sum(1)
    brier = np.mean(events * (1 - probabilities[:, 3]) ** 2 + (1 - events) * probabilities[:, 3] ** 2)
    statistics = model.summary().statistics
    assert_close(indexes, [dxy, statistics["r2"], 1, brier], 1e-6)
    assert_close(statistics["dxy"], dxy)


def test_plots_of_censored_data_show_kaplan_meier_estimates():
    model = ppojax.fit(CENSORED, ROWS)
    treated = ROWS[ROWS.tx == 1]
    is_censored = treated.low < treated.high
    times = stats.CensoredData.right_censored(treated.low - 0.5 * is_censored, is_censored)
    expected = stats.ecdf(times).cdf.evaluate([0, 1, 2])
    logit_axes = plots.empirical_logits(model, "tx", Figure().subplots())
    assert_close(expit(logit_axes.lines[1].get_ydata()), expected, 1e-6)
    bar_axes = plots.stacked_probabilities(model, observed="tx", ax=Figure().subplots())
    widths = [bars[1].get_width() for bars in bar_axes.containers]
    assert_close(np.cumsum(widths)[:3] / np.sum(widths), expected, 1e-6)


@pytest.mark.parametrize("link", ["logit", "cloglog"])
def test_right_censored_continuation_ratios_equal_a_binary_fit_of_the_rows_at_risk(link):
    model = ppojax.fit(CENSORED, ROWS, family="continuation_ratio", link=link)
    risk_sets = [ROWS.query(f"low > {level} or low == high == {level}").assign(level=level) for level in range(3)]
    expected = ppojax.fit("y ~ tx + x + C(level)", pd.concat(risk_sets).eval("y = low > level"), link=link)
    assert_close(np.r_[model.loglik, model.beta], np.r_[expected.loglik, expected.beta[:2]], 1e-6)
    assert_close(model.test("tx").chi2, expected.test("tx").chi2, 1e-6)
    assert_close(model.summary().counts, ppojax.fit(CENSORED, ROWS).summary().counts, 1e-6)
    assert_close(model.validate(3).indexes.apparent["slope"], 1, 1e-6)


def test_continuation_ratios_reject_other_censoring():
    with pytest.raises(ValueError, match="left or interval censoring is not available"):
        ppojax.fit(CENSORED, ROWS.assign(low=-ROWS.high, high=-ROWS.low), family="continuation_ratio")
    signs = (ROWS.low < ROWS.high).to_numpy() * np.array([[1], [-1]])
    fits = ppojax.fit_batch([ROWS.low] * 2, X[:, None], censored=signs, family="continuation_ratio")
    assert list(fits.status) == [ppojax.Status.CONVERGED, ppojax.Status.INVALID_DATA]


@pytest.mark.slow
def test_a_quasi_newton_method_fits_censored_data():
    assert_close(ppojax.fit(CENSORED, ROWS, method="lbfgs").beta, ppojax.fit(CENSORED, ROWS).beta, 1e-6)
