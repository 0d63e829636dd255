"""Predictions and estimands of every family, against their definitions and finite differences."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import ppojax
from ppojax import core
from ppojax.analysis.estimands import probabilities as block_probabilities
from ppojax.analysis.estimands.expectations import MEASURES
from ppojax.runtime import compiling
from ppojax.runtime.numpy_backend import run_on_numpy

NEW_FAMILIES = ["continuation_ratio", "adjacent_category"]
MODELS = [("cumulative", "cauchit"), ("continuation_ratio", "cloglog"), ("adjacent_category", "logit")]
DISTRIBUTIONS = {"logit": stats.logistic, "cloglog": stats.gumbel_l, "cauchit": stats.cauchy}
ARMS = {"tx": [0, 1]}
SETTINGS = {"tx": [0, 1], "age": [0.5, 0.5]}
LEVELS = np.arange(4)


def compute_reference(predictors, family, link="logit"):
    """Return the probabilities of the levels, from the family's definition."""
    distribution = DISTRIBUTIONS[link]
    ones = np.ones((len(predictors), 1))
    if family == "adjacent_category":
        return special.softmax(np.c_[0 * ones, -predictors.cumsum(1)], axis=1)
    if family == "continuation_ratio":
        return np.c_[ones, distribution.sf(predictors).cumprod(1)] * np.c_[distribution.cdf(predictors), ones]
    return np.diff(distribution.cdf(predictors), prepend=0, append=1)


def compute_jacobian(function, point, step=1e-4):
    """Return the (outputs, parameters) central differences of `function`."""
    differences = [function(point + shift) - function(point - shift) for shift in step * np.eye(len(point))]
    return np.atleast_2d(np.transpose(differences)) / (2 * step)


def compute_covariance(compute_loglik, point):
    hessian = compute_jacobian(lambda values: compute_jacobian(compute_loglik, values)[0], point)
    return np.linalg.inv(-hessian)


def compute_se(function, point, covariance):
    jacobian = compute_jacobian(function, point)
    return np.sqrt(np.diag(jacobian @ covariance @ jacobian.T))


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"tx": rng.integers(0, 2, 240), "age": rng.normal(size=240), "site": np.arange(240) % 12})
    latent = 0.8 * table.tx + 0.5 * table.age + rng.normal(size=12)[table.site] + rng.logistic(size=240)
    return table.assign(y=np.digitize(latent, [-1, 0.3, 1.6]))


class ScaleModel:
    """The model ``y ~ tx + age`` with the scale ``~ age``, and a second implementation of it in SciPy."""

    def __init__(self, frame, family, link):
        self.family = family
        self.link = link
        self.model = ppojax.fit("y ~ tx + age", frame, scale="~ age", family=family, link=link)
        self.point = np.r_[self.model.thresholds, self.model.beta, self.model.zeta]

        def compute_loglik(point):
            return np.log(self.predict(point, frame)[np.arange(len(frame)), frame.y]).sum()

        self.covariance = compute_covariance(compute_loglik, self.point)

    def predict(self, point, table):
        tx, age = (np.asarray(table[name], float)[:, None] for name in ("tx", "age"))
        predictors = (point[:3] - point[3] * tx - point[4] * age) / np.exp(point[5] * age)
        return compute_reference(predictors, self.family, self.link)

    def check_table(self, table, function):
        assert_allclose(table.estimate, function(self.point), rtol=1e-6)
        assert_allclose(table.se, compute_se(function, self.point, self.covariance), rtol=1e-4)


@pytest.fixture(scope="module", params=MODELS, ids="-".join)
def scale_model(request, frame):
    return ScaleModel(frame, *request.param)


def test_predictions_match_the_definition(scale_model, frame):
    expected = scale_model.predict(scale_model.point, frame)
    assert_allclose(scale_model.model.predict(frame), expected, rtol=1e-9)
    batch = ppojax.fit_batch(
        frame.y.to_numpy()[None],
        frame[["tx", "age"]],
        s=frame[["age"]],
        family=scale_model.family,
        link=scale_model.link,
    )
    assert_allclose(batch.predict(frame[["tx", "age"]], s=frame[["age"]])[0], expected, rtol=1e-5)
    cumulative = scale_model.predict(scale_model.point, SETTINGS).cumsum(1)
    assert scale_model.model.quantile(SETTINGS, 0.4).estimate.tolist() == (cumulative < 0.4).sum(1).tolist()


def test_estimands_match_the_delta_method_by_finite_differences(scale_model):
    model = scale_model.model

    def predict(point):
        return scale_model.predict(point, SETTINGS)

    def compute_concordance(point):
        control, treated = predict(point)
        return treated @ (control.cumsum() - control / 2)

    def compute_slopes(point):
        higher, lower = (scale_model.predict(point, SETTINGS | {"age": [age, age]}) for age in (0.5001, 0.4999))
        return (higher - lower).ravel() / 2e-4

    check_table = scale_model.check_table
    check_table(model.probabilities(SETTINGS), lambda point: predict(point).ravel())
    check_table(model.survival(SETTINGS, 1), lambda point: predict(point)[:, 2:].sum(1))
    check_table(model.mean(SETTINGS, difference=True), lambda point: np.diff(predict(point) @ LEVELS))
    check_table(model.concordance(SETTINGS), compute_concordance)
    check_table(model.slopes("age", SETTINGS), compute_slopes)
    check_table(model.estimate(lambda _, values: values[1, 2], SETTINGS), lambda point: predict(point)[1, 2])


@pytest.mark.parametrize("name", MEASURES)
def test_gradient_of_a_measure_matches_finite_differences(name):
    measure = MEASURES[name]
    rng = np.random.default_rng(0)
    distributions = rng.dirichlet(np.ones(5), (2, 3))
    values = rng.uniform(size=(3, 5))
    tangents = rng.dirichlet(np.ones(5), (2, 3)) - distributions  # each sums to 0
    higher, lower = (measure.function(*(distributions + step * tangents), values) for step in (1e-6, -1e-6))
    derivatives = (measure.gradient(*distributions, values) * tangents).sum((0, 2))
    assert_allclose(derivatives, (higher - lower) / 2e-6, rtol=1e-6)


@pytest.mark.parametrize("max_numpy_work", [np.inf, 0], ids=["numpy", "compiled"])
def test_results_do_not_depend_on_the_blocks(frame, monkeypatch, max_numpy_work):
    model = ppojax.fit("y ~ tx + age", frame, family="adjacent_category")
    requests = [{"tx": [0, 1]}] if max_numpy_work == 0 else [ARMS, {"tx": 0, "age": np.linspace(-1, 1, 31)}]
    expected = [model.probabilities(at) for at in requests]
    monkeypatch.setattr(block_probabilities, "_MAX_NUMPY_WORK", max_numpy_work)
    monkeypatch.setattr(block_probabilities, "_NUMPY_PROBABILITIES_PER_BLOCK", 4 * 7)
    monkeypatch.setattr(block_probabilities, "PROBABILITIES_PER_BLOCK", 4 * 7)
    monkeypatch.setattr(block_probabilities, "_MAX_FUNCTIONS_PER_BLOCK", 3)
    for at, table in zip(requests, expected):
        pd.testing.assert_frame_equal(model.probabilities(at), table, rtol=1e-9)


@pytest.mark.parametrize("family", NEW_FAMILIES)
@pytest.mark.parametrize(
    "counts",
    [
        [[5, 3, 4, 2], [2, 4, 0, 6]],
        [[0, 3, 4, 2], [2, 4, 3, 0]],
        [[5, 0, 4, 2], [2, 0, 1, 6]],
        [[0, 3, 4, 0], [0, 4, 1, 0]],
    ],
)
@pytest.mark.filterwarnings("ignore:SEPARATED")
def test_saturated_model_predicts_the_observed_proportions_despite_empty_cells(family, counts):
    table = pd.DataFrame({"tx": np.repeat([0, 1], 4), "y": np.tile(LEVELS, 2), "count": np.ravel(counts)})
    expected = counts / np.sum(counts, axis=1, keepdims=True)
    batch = ppojax.fit_batch(
        table.y.to_numpy()[None], z=table[["tx"]], weights=table["count"], n_levels=4, family=family
    )
    assert_allclose(batch.predict(z=[[0], [1]])[0], expected, atol=1e-6)

    model = ppojax.fit("y ~ tx", table, weights="count", varying=["tx"], family=family, levels=LEVELS)
    assert_allclose(model.predict(ARMS), expected, atol=1e-6)
    assert_allclose(model.mean(ARMS).estimate, expected @ LEVELS, atol=1e-6)
    y, tx, weights = table[["y", "tx", "count"]].to_numpy(float).T
    loglik = run_on_numpy(core.log_likelihood)(model.fit.result, y, z=tx[:, None], weights=weights, family=family)
    assert_allclose(loglik, special.xlogy(counts, expected).sum(), atol=1e-6)


@pytest.mark.parametrize("family", NEW_FAMILIES)
def test_nothing_crosses_outside_the_cumulative_family(frame, family):
    model = ppojax.fit("y ~ tx + age", frame, varying=["age"], family=family)
    distant_rows = pd.DataFrame({"tx": 0, "age": [-200, 200]})
    assert_allclose(np.asarray(model.predict(distant_rows)).sum(1), 1)
    assert model.crossings(distant_rows).empty
    assert model.active_constraints().empty
    assert model.admissible_interval() == (-np.inf, np.inf)


@pytest.mark.parametrize(
    ("family", "expected_events"),
    [
        ("continuation_ratio", ["higher y (continuing vs stopping)", "y > 1 given y > 0"]),
        ("adjacent_category", ["higher y (of two adjacent levels)", "y = 2 vs y = 1"]),
    ],
)
def test_odds_ratios_are_those_of_the_family(frame, family, expected_events):
    model = ppojax.fit("y ~ tx + age", frame, varying=["tx"], family=family)
    table = model.odds_ratios()
    shared_row = table[table.term == "age"].iloc[0]
    cutpoint_row = table[table.term == "tx"].iloc[1]
    assert [shared_row.odds_of, cutpoint_row.odds_of] == expected_events
    probabilities = np.asarray(model.predict(SETTINGS))
    higher = probabilities[:, 2:].sum(1) if family == "continuation_ratio" else probabilities[:, 2]
    control_odds, treated_odds = higher / probabilities[:, 1]
    assert_allclose(cutpoint_row.odds_ratio, treated_odds / control_odds)
    assert model.contrast({"tx": 1}, {"tx": 0}).odds_of[1] == expected_events[1]
    assert model.concordance({"tx": [0, 0], "age": [0, 1]}).rule_1_52.isna().all()


@pytest.mark.parametrize("family", NEW_FAMILIES)
def test_po_impact_uses_the_family(frame, family):
    model = ppojax.fit("y ~ tx", frame, family=family)
    probabilities = model.po_impact(ARMS).groupby("model").probability.apply(np.array)
    observed = pd.crosstab(frame.tx, frame.y, normalize="index").to_numpy().ravel()
    assert_allclose(probabilities["po"], np.ravel(model.predict(ARMS)))
    assert_allclose(probabilities["ppo"], observed, atol=1e-7)
    assert_allclose(probabilities["separate"], observed, atol=1e-7)


@pytest.mark.parametrize("family", NEW_FAMILIES)
def test_prediction_for_a_group_matches_booth_and_hobert(frame, family):
    model = ppojax.fit("y ~ tx + (1 | site)", frame, family=family)
    point = np.r_[model.thresholds, model.beta, model.group_sd]
    nodes = np.linspace(-6, 6, 121)

    def compute_row_logliks(values, rows, effect):
        predictors = values[:3] - values[3] * rows.tx.to_numpy()[:, None] - effect
        return np.log(compute_reference(predictors, family)[np.arange(len(rows)), rows.y])

    counts = pd.crosstab(frame.site, [frame.tx, frame.y]).to_numpy()

    def compute_loglik(values):
        shifts = (values[4] * nodes[:, None] + values[3] * np.arange(2)).reshape(-1, 1)
        log_probabilities = np.log(compute_reference(values[:3] - shifts, family)).reshape(len(nodes), 8)
        return special.logsumexp(counts @ log_probabilities.T - nodes**2 / 2, axis=1).sum()

    site_rows = frame[frame.site == 3]

    def compute_score(effect, values):
        higher, lower = (compute_row_logliks(values, site_rows, effect + step).sum() for step in (1e-4, -1e-4))
        return (higher - lower) / 2e-4 - effect / values[4] ** 2

    def find_effect(values):
        return optimize.brentq(compute_score, -5, 5, args=(values,), xtol=1e-13)

    def compute_mean(values, error=0.0):
        return compute_reference(values[None, :3] - values[3] - find_effect(values) - error, family) @ LEVELS

    curvature = -compute_jacobian(lambda effect: compute_score(effect[0], point), np.array([find_effect(point)]), 1e-3)
    effect_slope = compute_jacobian(lambda error: compute_mean(point, error[0]), np.zeros(1))
    coefficient_se = compute_se(compute_mean, point, compute_covariance(compute_loglik, point))
    table = model.mean({"tx": 1, "site": 3})
    assert_allclose(table.estimate, compute_mean(point), rtol=1e-6)
    assert_allclose(table.se, np.sqrt(coefficient_se**2 + effect_slope[0] ** 2 / curvature[0]), rtol=1e-4)


@pytest.mark.parametrize("family", NEW_FAMILIES)
def test_occupancy_matches_the_product_of_transition_matrices(family):
    rng = np.random.default_rng(1)
    diary = pd.DataFrame({"id": np.repeat(range(80), 4), "day": np.tile(range(4), 80), "y": rng.integers(0, 3, 320)})
    rows = ppojax.transitions(diary, "id", "day", "y")
    model = ppojax.fit("y ~ previous + day", rows, varying=["day"], family=family)
    point = np.r_[model.thresholds, model.beta, np.ravel(model.gamma)]

    def predict(values, previous, day):
        shifts = np.r_[0, values[2:4]][previous, None] + np.outer(day, values[4:])
        return compute_reference(values[:2] - shifts, family)

    def compute_loglik(values):
        return np.log(predict(values, rows.previous.to_numpy(int), rows.day)[np.arange(len(rows)), rows.y]).sum()

    def compute_occupancy(values):
        distributions = [np.array([0, 1, 0])]
        for day in (1, 2, 3):
            distributions.append(distributions[-1] @ predict(values, np.arange(3), [day] * 3))
        return np.ravel(distributions[1:])

    table = ppojax.Markov(model, "id", "day").occupancy({"previous": 1})
    assert_allclose(table.estimate, compute_occupancy(point), rtol=1e-9)
    assert_allclose(
        table.se, compute_se(compute_occupancy, point, compute_covariance(compute_loglik, point)), rtol=1e-4
    )


def test_estimands_of_a_small_model_of_another_shape_use_no_new_executable(frame, monkeypatch):
    def run_estimands(table, formula):
        model = ppojax.fit(formula, table, varying=["tx"])
        str(model.summary())
        model.predict(table)
        model.crossings(table)
        model.concordance(ARMS)
        model.effect(ARMS, "odds_ratio")
        model.slopes("age")
        ppojax.rank_summary(table.y, table.tx)

    run_estimands(frame, "y ~ tx + age")
    traced_functions = []

    def record_event(event, _, **details):
        if event.endswith("jaxpr_trace_duration"):
            traced_functions.append(details)

    monkeypatch.setattr(compiling, "get_executable", lambda identity, *_, **__: pytest.fail(f"{identity} is compiled"))
    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        run_estimands(frame[:173].assign(y=frame.y.clip(upper=2)), "y ~ tx + age + site")
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)
    assert traced_functions == []
