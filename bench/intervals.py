"""Estimate the error rate of each test and interval by simulation: python bench/intervals.py [REPLICATES] [DESIGN ...]

Each line gives how often a test at the 5% level rejects a true hypothesis, or a 95% interval misses the true value. The
rate excludes the replicates in which ppojax withholds the result.

A *design* is a function that simulates and analyses one replicate. It yields a label and an error indicator for each
test and interval.
"""

import collections
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pandas as pd
from scipy.special import expit, logit

import ppojax

ALPHA = 0.05
THRESHOLDS = np.array([-1.0, 0.0, 1.0])
TREATMENT_SLOPE = 0.6
ARMS = {"tx": [0, 1]}
HERMITE_NODES, HERMITE_WEIGHTS = np.polynomial.hermite_e.hermegauss(60)

type Errors = Iterator[tuple[str, float]]  # An indicator is 1 for an error, 0 for none, and NaN for a withheld result.
type Transform = Callable[[np.ndarray], np.ndarray]


def check_interval(table: pd.DataFrame, true_value: float, row: int = 0) -> float:
    """Return the error indicator of the interval in `row` of `table`."""
    lower = table.lower.iloc[row]
    upper = table.upper.iloc[row]
    if np.isnan(lower):
        return np.nan
    return float(not lower <= true_value <= upper)


def check_tests(table: pd.DataFrame, prefix: str = "") -> Errors:
    """Yield the error indicator of each test in `table`, all of whose null hypotheses are true."""
    for row in table.itertuples():
        indicator = np.nan if np.isnan(row.p) else float(row.p < ALPHA)
        yield f"{prefix}{row.term}, {row.method}", indicator


def compute_exceedances(predictor_mean: float, predictor_sd: float) -> np.ndarray:
    """Return P(Y > k) for each cutpoint k when the linear predictor is normal, by Gauss-Hermite quadrature."""
    predictors = predictor_mean + predictor_sd * HERMITE_NODES[:, None]
    return HERMITE_WEIGHTS @ expit(predictors - THRESHOLDS) / HERMITE_WEIGHTS.sum()


def compute_level_probabilities(predictor_mean: float, predictor_sd: float) -> np.ndarray:
    """Return P(Y = k) for each level k when the linear predictor is normal."""
    return -np.diff(compute_exceedances(predictor_mean, predictor_sd), prepend=1, append=0)


def check_estimands(model: ppojax.Model, predictor_sd: float, prefix: str = "") -> Errors:
    """Yield the error indicators of four estimands. `predictor_sd` is the SD of the linear predictor within an arm."""
    control = compute_exceedances(0, predictor_sd)
    treated = compute_exceedances(TREATMENT_SLOPE, predictor_sd)
    yield f"{prefix}slope", check_interval(model.coefficients(), TREATMENT_SLOPE)
    yield f"{prefix}mean in an arm", check_interval(model.mean({"tx": 0}), control.sum())
    yield f"{prefix}risk in an arm", check_interval(model.exceedance({"tx": 1}, 3), treated[2])
    yield f"{prefix}difference in means", check_interval(model.mean(ARMS, difference=True), (treated - control).sum())


def draw_levels(rng: np.random.Generator, predictor: np.ndarray, thresholds: np.ndarray = THRESHOLDS) -> np.ndarray:
    """Return a draw of Y from the PO model for each value of the linear predictor."""
    return np.digitize(predictor + rng.logistic(size=len(predictor)), thresholds)


def draw_patients(rng: np.random.Generator, n: int, covariate_slope: float = 2.0) -> pd.DataFrame:
    """Return a two-arm trial with a standard normal covariate x."""
    tx = rng.integers(0, 2, n)
    x = rng.normal(size=n)
    return pd.DataFrame({"tx": tx, "x": x, "y": draw_levels(rng, TREATMENT_SLOPE * tx + covariate_slope * x)})


def draw_seed(rng: np.random.Generator) -> int:
    return rng.integers(2**32)


def impute_covariate(rng: np.random.Generator, frame: pd.DataFrame, strata: list[str]) -> pd.DataFrame:
    """Return `frame` with its missing x imputed within each stratum, by the approximate Bayesian bootstrap."""
    x = frame.x.to_numpy().copy()
    for rows in frame.groupby(strata).indices.values():
        is_missing = np.isnan(x[rows])
        observed_values = x[rows[~is_missing]]
        donors = rng.choice(observed_values, len(observed_values))
        x[rows[is_missing]] = rng.choice(donors, is_missing.sum())
    return frame.assign(x=x)


def simulate_averages(rng: np.random.Generator) -> Errors:
    """Check estimands that average over a covariate, with model-based, sandwich and bootstrap errors."""
    model = ppojax.fit("y ~ tx + x", draw_patients(rng, 300))
    yield from check_estimands(model, 2)
    yield "profile interval", check_interval(model.coefficients(interval="profile"), TREATMENT_SLOPE)
    control = compute_level_probabilities(0, 2)
    treated = compute_level_probabilities(TREATMENT_SLOPE, 2)
    true_concordance = treated @ (np.cumsum(control) - control / 2)
    yield "concordance", check_interval(model.concordance(ARMS), true_concordance)
    yield from check_estimands(model.robust(), 2, "sandwich: ")
    yield from check_estimands(model.bootstrap(200, seed=draw_seed(rng)), 2, "bootstrap: ")


def simulate_quantiles(rng: np.random.Generator) -> Errors:
    """Check medians of a continuous Y."""
    tx = rng.integers(0, 2, 300)
    x = rng.normal(size=300)
    y = TREATMENT_SLOPE * tx + 2 * x + rng.logistic(size=300)
    model = ppojax.fit("y ~ tx + x", {"tx": tx, "x": x, "y": y})
    yield "median", check_interval(model.quantile({"tx": 1}), TREATMENT_SLOPE)
    yield "difference in medians", check_interval(model.quantile(ARMS, difference=True), TREATMENT_SLOPE)


def simulate_sampling_weights(rng: np.random.Generator) -> Errors:
    """Check a weighted fit to a sample whose inclusion probabilities depend on Y."""
    population = draw_patients(rng, 3000, covariate_slope=1.0)
    inclusion_probability = expit(-1.6 + 0.5 * population.x + 0.5 * population.tx * (population.y - 1.5))
    is_sampled = rng.random(3000) < inclusion_probability
    sample = population.assign(w=1 / inclusion_probability)[is_sampled][:360]
    model = ppojax.fit("y ~ tx + x", sample, weights="w", weight_kind="sampling")
    yield from check_estimands(model, 1)
    yield from check_tests(model.po_test("tx"), "PO of ")
    yield from check_estimands(model.bootstrap(200, seed=draw_seed(rng)), 1, "bootstrap: ")


def simulate_clusters(rng: np.random.Generator, cluster_sizes: list[int], treated_count: int) -> Errors:
    """Check a cluster-randomised trial in which no predictor has an effect."""
    cluster_count = len(cluster_sizes)
    site = np.repeat(np.arange(cluster_count), cluster_sizes)
    is_treated = rng.permutation(cluster_count) < treated_count
    x, noise = rng.normal(size=(2, len(site)))
    cluster_effects = rng.normal(size=cluster_count)
    y = draw_levels(rng, cluster_effects[site])
    model = ppojax.fit("y ~ tx + x + noise", {"y": y, "tx": is_treated[site], "x": x, "noise": noise})
    yield from check_tests(model.robust(site).test())
    yield from check_tests(model.robust(site).po_test("tx"), "PO of ")
    yield "mean in an arm", check_interval(model.robust(site).mean({"tx": 0}), 1.5)
    yield from check_tests(model.bootstrap(200, seed=draw_seed(rng), cluster=site).test(), "bootstrap: ")


def simulate_survey(rng: np.random.Generator, stratum_count: int, unit_count: int) -> Errors:
    """Check a survey with `unit_count` units of 20 rows in each stratum. No predictor has an effect."""
    unit = np.arange(stratum_count * unit_count * 20) // 20
    stratum = unit // unit_count
    unit_effects, unit_predictors = rng.normal(size=(2, unit.max() + 1))
    stratum_effects = np.linspace(-1, 1, stratum_count)
    stratum_weights = 1 + np.abs(stratum_effects)  # symmetric, so the mean of Y is 1.5
    frame = pd.DataFrame({"stratum": stratum, "psu": unit % unit_count, "area": unit_predictors[unit]})
    frame["x"] = rng.normal(size=len(unit))
    frame["y"] = draw_levels(rng, stratum_effects[stratum] + 0.5 * unit_effects[unit])
    weights = stratum_weights[stratum] * rng.uniform(0.5, 1.5, len(unit))
    model = ppojax.fit("y ~ x + area", frame, weights=weights, weight_kind="sampling")
    sandwich_model = model.robust("psu", strata="stratum")
    yield from check_tests(sandwich_model.test())
    yield "mean", check_interval(sandwich_model.mean({"x": 0}), 1.5)
    bootstrap_model = model.bootstrap(50, seed=draw_seed(rng), cluster="psu", strata="stratum")
    yield from check_tests(bootstrap_model.test(), "bootstrap: ")


def simulate_fixed_effects(rng: np.random.Generator) -> Errors:
    """Check cluster sandwich errors when each cluster has a fixed effect, and the slopes of x vary around 0."""
    site = np.arange(360) % 12
    x = rng.normal(size=360)
    intercepts, slopes = rng.normal(size=(2, 12)) / 2
    y = draw_levels(rng, intercepts[site] + slopes[site] * x)
    model = ppojax.fit("y ~ x + C(site)", {"y": y, "x": x, "site": site}).robust("site")
    yield from check_tests(model.test("x"))
    yield "mean at x = 0", check_interval(model.mean({"x": 0}), 1.5)


def simulate_terms(rng: np.random.Generator) -> Errors:
    """Check tests of a main effect, an interaction and the nonlinear part of a spline."""
    frame = {"tx": rng.integers(0, 2, 360), "g": rng.choice(list("abc"), 360), "age": rng.uniform(30, 80, 360)}
    frame["y"] = draw_levels(rng, 0.03 * (frame["age"] - 55))
    model = ppojax.fit("y ~ tx * g + cr(age, df=3)", frame)
    yield from check_tests(model.test().query("term in ['tx', 'tx:g', 'age (nonlinear)']"))
    yield "odds ratio of tx at the typical g", check_interval(model.odds_ratios(), 1)


def simulate_scores(rng: np.random.Generator, observe_latent: Transform, score: Transform = lambda y: y) -> Errors:
    """Check a constrained partial PO model with the given `score`, when PO holds and Y has many levels."""
    tx = np.arange(512) % 2
    frame = {"tx": tx, "y": observe_latent(0.3 * tx + rng.logistic(size=512))}
    po_model = ppojax.fit("y ~ tx", frame)
    scored_model = ppojax.fit("y ~ tx", frame, varying={"tx": score})
    yield from check_tests(scored_model.compare(po_model))
    yield "tau", check_interval(scored_model.coefficients(), 0, row=1)
    yield from check_tests(po_model.po_test({"tx": score}), "PO of ")
    yield from check_tests(po_model.po_test(), "free slopes of ")


def simulate_sites(rng: np.random.Generator, site_count: int, site_size: int, n_levels: int) -> Errors:
    """Check each test of PO in a model with a fixed effect for each site."""
    row_count = site_count * site_size
    site = np.arange(row_count) % site_count
    tx = rng.integers(0, 2, row_count)
    site_effects = 0.3 * rng.normal(size=site_count)
    thresholds = logit(np.arange(1, n_levels) / n_levels)
    y = draw_levels(rng, 0.5 * (tx - 0.5) + site_effects[site], thresholds)
    model = ppojax.fit("y ~ tx + C(site)", {"y": y, "tx": tx, "site": site})
    tests = model.po_test(method=["lr", "score", "brant", "wald"])
    yield from check_tests(tests.query("term != '(all)'"), "PO of ")


def simulate_tiny_sites(rng: np.random.Generator) -> Errors:
    """Check a model in which three sites have only two or three patients, so that their effects often diverge."""
    site = np.r_[0, 0, 1, 1, 2, 2, 2, 3 + np.arange(353) % 2]
    model = ppojax.fit("y ~ tx + x + C(site)", draw_patients(rng, 360, covariate_slope=1.0).assign(site=site))
    true_difference = compute_exceedances(TREATMENT_SLOPE, 1)[1] - compute_exceedances(0, 1)[1]
    yield "risk difference", check_interval(model.exceedance(ARMS, 2, difference=True), true_difference)
    bootstrap_model = model.bootstrap(100, seed=draw_seed(rng))
    yield "bootstrap: slope", check_interval(bootstrap_model.coefficients(), TREATMENT_SLOPE)
    bootstrap_difference = bootstrap_model.exceedance(ARMS, 2, difference=True)
    yield "bootstrap: risk difference", check_interval(bootstrap_difference, true_difference)


def simulate_random_intercepts(rng: np.random.Generator, group_count: int, group_size: int, group_sd: float) -> Errors:
    """Check marginal and group-specific estimands, and the interval or test of the group SD."""
    row_count = group_count * group_size
    frame = draw_patients(rng, row_count).assign(site=np.arange(row_count) % group_count)
    group_effects = group_sd * rng.normal(size=group_count)
    y = draw_levels(rng, TREATMENT_SLOPE * frame.tx + frame.x + group_effects[frame.site])
    model = ppojax.fit("y ~ tx + x + (1 | site)", frame.assign(y=y))
    yield from check_estimands(model, np.hypot(1, group_sd))
    sites = [0, 1, 2, 3]
    risks = model.exceedance({"tx": 0, "x": 0, "site": sites}, 2)
    indicators = [check_interval(risks, expit(group_effects[site]), row=site) for site in sites]
    yield "risk in a named group", np.mean(indicators)
    if group_sd > 0:
        yield "SD", check_interval(model.coefficients(), group_sd, row=-1)
    else:
        yield from check_tests(model.test("site"))


def simulate_slope_estimands(rng: np.random.Generator) -> Errors:
    """Check marginal and subject-specific estimands of 100 subjects with random slopes, at four visits each."""
    frame = ppojax.expand_grid({"id": range(100), "week": range(4)})
    frame["tx"] = frame.id % 2
    covariance = np.array([[1.5, -0.2], [-0.2, 0.4]])
    effects = rng.multivariate_normal([0, 0], covariance, 100)
    slopes = TREATMENT_SLOPE / 3 * frame.tx + effects[frame.id, 1]
    y = draw_levels(rng, effects[frame.id, 0] + slopes * frame.week)
    model = ppojax.fit("y ~ tx * week + (1 + week | id)", frame.assign(y=y))
    yield from check_marginal_estimands(model, np.sqrt([1, 3] @ covariance @ [1, 3]), {"week": 3})
    subjects = [0, 2, 4, 6]
    risks = model.exceedance({"tx": 0, "week": 3, "id": subjects}, 2)
    indicators = [check_interval(risks, expit(effects[subject] @ [1, 3]), row) for row, subject in enumerate(subjects)]
    yield "risk in a named group", np.mean(indicators)


def check_marginal_estimands(model: ppojax.Model, predictor_sd: float, at: dict[str, float]) -> Errors:
    """Yield the error indicators of a mean, a risk and a risk difference, at the values `at` of other predictors."""
    control = compute_exceedances(0, predictor_sd)
    treated = compute_exceedances(TREATMENT_SLOPE, predictor_sd)
    yield "mean in an arm", check_interval(model.mean(at | {"tx": 0}), control.sum())
    yield "risk in an arm", check_interval(model.exceedance(at | {"tx": 1}, 3), treated[2])
    yield "risk difference", check_interval(model.exceedance(at | ARMS, 3, difference=True), treated[2] - control[2])


def simulate_two_groupings(rng: np.random.Generator, is_nested: bool) -> Errors:
    """Check estimands that average over a covariate which has a component for each of two groupings."""
    frame = ppojax.expand_grid(
        {"a": range(25), "b": range(4 if is_nested else 20), "row": range(5 if is_nested else 1)}
    )
    if is_nested:
        frame["b"] += 4 * frame.a
    a_effects, a_covariates, b_effects, b_covariates = 0.7 * rng.normal(size=(4, 100))
    frame = frame.assign(tx=rng.integers(0, 2, len(frame)), x=a_covariates[frame.a] + b_covariates[frame.b])
    y = draw_levels(rng, TREATMENT_SLOPE * frame.tx + frame.x + a_effects[frame.a] + b_effects[frame.b])
    model = ppojax.fit("y ~ tx + x + (1 | a) + (1 | b)", frame.assign(y=y))
    yield from check_marginal_estimands(model, 1.4, {})
    means = model.mean({"tx": 0, "x": 0, "a": range(4)})
    indicators = [check_interval(means, compute_exceedances(a_effects[a], 0.7).sum(), a) for a in range(4)]
    yield "mean in a named group", np.mean(indicators)


def simulate_mixed_markov(rng: np.random.Generator) -> Errors:
    """Check the occupancy of a chain in which each of 100 subjects has a random intercept."""
    tx = np.arange(100) % 2
    effects = rng.normal(size=100)
    states = [rng.integers(0, 4, 100)]
    for _ in range(6):
        states.append(draw_levels(rng, 0.5 * (states[-1] - 2) + TREATMENT_SLOPE * tx + effects))
    diary = ppojax.expand_grid({"day": range(7), "id": range(100)}).assign(y=np.ravel(states), tx=np.tile(tx, 7))
    model = ppojax.fit("y ~ previous + tx + (1 | id)", ppojax.transitions(diary, "id", "day", "y"))
    chain = ppojax.Markov(model, "id", "day")

    # The axes are the arm, the node, the previous state and the state.
    predictors = TREATMENT_SLOPE * np.arange(2)[:, None, None] + HERMITE_NODES[:, None] + 0.5 * (np.arange(4) - 2)
    matrices = np.diff(expit(THRESHOLDS - predictors[..., None]), prepend=0, append=1)
    paths = np.array([np.linalg.matrix_power(matrices, day)[..., 0].mean(-1) for day in range(1, 7)])
    occupancy = paths @ HERMITE_WEIGHTS / HERMITE_WEIGHTS.sum()
    yield "last occupancy", check_interval(chain.occupancy({"tx": 0}, 0), occupancy[-1, 0], row=-1)
    true_difference = occupancy[:, 1].sum() - occupancy[:, 0].sum()
    yield "difference in time", check_interval(chain.time_in(0, ARMS, difference=True), true_difference)


def check_variance_components(model: ppojax.Model, true_values: list[float]) -> Errors:
    """Yield the error indicator of the interval of each SD and correlation, except where the true value is NaN."""
    table = model.variance_components().query("parameter != 'variance'")
    for index, (row, true_value) in enumerate(zip(table.itertuples(), true_values, strict=True)):
        if not np.isnan(true_value):
            yield f"{row.parameter} of {row.effect} in {row.grouping}", check_interval(table, true_value, index)


def simulate_few_groups(rng: np.random.Generator, group_sizes: list[int], group_sd: float, arm_count: int) -> Errors:
    """Check a random intercept in a cluster-randomised trial of few clusters, whose arms do not differ."""
    site = np.repeat(np.arange(len(group_sizes)), group_sizes)
    arm = (rng.permutation(len(group_sizes)) % arm_count)[site]
    y = draw_levels(rng, group_sd * rng.normal(size=len(group_sizes))[site])
    model = ppojax.fit("y ~ C(arm) + (1 | site)", {"y": y, "arm": arm, "site": site})
    yield from check_tests(model.test("arm"))
    yield "difference in means", check_interval(model.mean({"arm": [0, 1]}, difference=True), 0)
    yield from check_variance_components(model, [group_sd])


def simulate_random_slopes(
    rng: np.random.Generator, group_count: int, group_size: int, sds: tuple[float, float], correlation: float
) -> Errors:
    """Check a random slope of time with a mean of 0 in both arms: its fixed effects, its SDs and any true tests."""
    patient = np.repeat(np.arange(group_count), group_size)
    time = np.tile(np.linspace(-1, 1, group_size), group_count)
    covariance = np.outer(sds, sds) * [[1, correlation], [correlation, 1]]
    intercepts, slopes = rng.multivariate_normal([0, 0], covariance, group_count)[patient].T
    frame = {"y": draw_levels(rng, intercepts + slopes * time), "time": time, "tx": patient % 2, "id": patient}
    model = ppojax.fit("y ~ tx * time + (1 + time | id)", frame)
    yield from check_variance_components(model, [*sds, correlation if all(sds) else np.nan])
    if all(sds):
        yield from check_tests(model.test("tx:time", ["wald", "lr"]))
    else:
        yield from check_tests(model.test("id").iloc[[0 if sds[0] else 1]])


def simulate_few_units(rng: np.random.Generator, is_nested: bool) -> Errors:
    """Check a treatment that has no effect, and is given to one of 2 wards in each of 10 sites, or to 4 of 8 items."""
    if is_nested:
        second = np.repeat(np.arange(20), 12)
        first = second // 2
    else:
        first, second = np.divmod(np.arange(240), 8)
    first_effects, second_effects = 0.8 * rng.normal(size=(2, 30))
    frame = {"y": draw_levels(rng, first_effects[first] + second_effects[second]), "tx": second % 2}
    model = ppojax.fit("y ~ tx + (1 | a) + (1 | b)", frame | {"a": first, "b": second})
    yield from check_tests(model.test("tx", ["wald", "lr"]))
    yield from check_variance_components(model, [0.8, 0.8])


def simulate_scale_effect(rng: np.random.Generator) -> Errors:
    """Check a model in which treatment changes both the location and the scale."""
    zeta = 0.4
    frame = draw_patients(rng, 300)
    latent = TREATMENT_SLOPE * frame.tx + frame.x + np.exp(zeta * frame.tx) * rng.logistic(size=300)
    model = ppojax.fit("y ~ tx + x", frame.assign(y=np.digitize(latent, THRESHOLDS)), scale="~ tx")
    yield "slope", check_interval(model.coefficients(), TREATMENT_SLOPE)
    yield "scale", check_interval(model.coefficients(), zeta, row=-1)
    true_risk = expit((TREATMENT_SLOPE - THRESHOLDS[2]) / np.exp(zeta))
    yield "risk", check_interval(model.exceedance({"tx": 1, "x": 0}, 3), true_risk)


def simulate_censoring(rng: np.random.Generator) -> Errors:
    """Check a continuous Y with independent right censoring."""
    tx = np.arange(300) % 2
    censoring_time = 1 + rng.logistic(size=300)
    event_time = TREATMENT_SLOPE * tx + rng.logistic(size=300)
    low = np.minimum(event_time, censoring_time)
    high = np.where(event_time < censoring_time, event_time, np.inf)
    model = ppojax.fit("interval(low, high) ~ tx", {"tx": tx, "low": low, "high": high})
    yield "slope", check_interval(model.coefficients(), TREATMENT_SLOPE)
    yield "survival", check_interval(model.survival({"tx": 0}, 0), 0.5)


def simulate_robust_groups(rng: np.random.Generator, group_count: int, uses_bootstrap: bool = False) -> Errors:
    """Check errors by group, in a model that omits a random slope. No predictor has an effect."""
    site = np.arange(12 * group_count) // 12
    x = rng.normal(size=len(site))
    intercepts, slopes = rng.normal(0, [1, 0.5], (group_count, 2))[site].T
    frame = {"y": draw_levels(rng, intercepts + slopes * x), "tx": site % 2, "x": x, "site": site}
    model = ppojax.fit("y ~ tx + x + (1 | site)", frame)
    model = model.bootstrap(40, seed=draw_seed(rng)) if uses_bootstrap else model.robust()
    yield from check_tests(model.test())
    yield "mean in an arm", check_interval(model.mean({"tx": 0}), 1.5)
    yield from check_variance_components(model, [1])


def simulate_group_weights(rng: np.random.Generator) -> Errors:
    """Check a sample of 60 groups whose inclusion probabilities depend on their arm and their random intercept."""
    effects = rng.normal(size=400)
    tx = np.arange(400) % 2
    inclusion_probability = 0.1 + 0.4 * expit(2 * (2 * tx - 1) * effects)
    site = np.repeat(np.flatnonzero(rng.random(400) < inclusion_probability)[:60], 5)
    frame = {"y": draw_levels(rng, TREATMENT_SLOPE * tx[site] + effects[site]), "tx": tx[site], "site": site}
    model = ppojax.fit("y ~ tx + (1 | site)", frame, weights=1 / inclusion_probability[site], weight_kind="sampling")
    yield from check_estimands(model, 1)


def simulate_mixed_checks(rng: np.random.Generator, group_count: int, n_levels: int) -> Errors:
    """Check the score and Brant tests of 240 rows with a random intercept. Whole groups get an inactive treatment."""
    site = np.arange(240) % group_count
    x = rng.normal(size=240)
    y = draw_levels(rng, 0.5 * x + rng.normal(size=group_count)[site], logit(np.arange(1, n_levels) / n_levels))
    model = ppojax.fit("y ~ tx + x + (1 | site)", {"y": y, "tx": site % 2, "x": x, "site": site})
    yield from check_tests(model.test("tx", "score"))
    yield from check_tests(model.po_test(method=["score", "brant"]), "PO of ")


def simulate_censored_checks(rng: np.random.Generator, kind: str) -> Errors:
    """Check score tests of a Y with 8 levels. The `kind` of censoring is "right" or "interval", and depends on tx."""
    tx = np.arange(240) % 2
    x = rng.normal(size=240)
    y = draw_levels(rng, 0.5 * x, logit(np.arange(1, 8) / 8))
    if kind == "right":
        limits = rng.integers(1, 10 + 6 * tx)
        low, high = np.minimum(y, limits), np.where(y >= limits, 7, y)
    else:  # some rows are observed in pairs of levels
        is_paired = rng.random(240) < 0.2 + 0.2 * tx
        low, high = np.where(is_paired, y - y % 2, y), np.where(is_paired, y - y % 2 + 1, y)
    model = ppojax.fit("interval(low, high) ~ tx + x", {"low": low, "high": high, "tx": tx, "x": x})
    yield from check_tests(model.test("tx", "score"))
    yield from check_tests(model.po_test(method="score"), "PO of ")
    yield from check_tests(model.po_test({"tx": np.arange(len(model.levels) - 1)}, "score"), "trend of ")


def simulate_survival_checks(rng: np.random.Generator) -> Errors:
    """Check the tests of proportional odds for a continuous Y, whose right censoring depends on treatment."""
    tx = np.arange(300) % 2
    censoring_time = 0.5 + tx + rng.logistic(size=300)
    event_time = TREATMENT_SLOPE * tx + rng.logistic(size=300)
    high = np.where(event_time < censoring_time, event_time, np.inf)
    frame = {"tx": tx, "low": np.minimum(event_time, censoring_time), "high": high}
    yield from check_tests(ppojax.fit("interval(low, high) ~ tx", frame).po_test(), "PO of ")


def simulate_scale_checks(rng: np.random.Generator) -> Errors:
    """Check score tests when treatment changes only the scale, and x only the location."""
    frame = draw_patients(rng, 300)
    latent = frame.x + np.exp(0.4 * frame.tx) * rng.logistic(size=300)
    model = ppojax.fit("y ~ tx + x", frame.assign(y=np.digitize(latent, THRESHOLDS)), scale="~ tx + x")
    yield from check_tests(model.test(["tx", "scale: x"], "score"))
    yield from check_tests(model.po_test("x", "score"), "PO of ")


def simulate_effects(rng: np.random.Generator) -> Errors:
    """Check two effect measures, an average slope, and the joint coverage of simultaneous contrasts."""
    model = ppojax.fit("y ~ tx + x", draw_patients(rng, 300))
    control_risk = compute_exceedances(0, 2)[2]
    treated_risk = compute_exceedances(TREATMENT_SLOPE, 2)[2]
    yield "risk ratio", check_interval(model.effect(ARMS, "risk_ratio", 3), treated_risk / control_risk)

    pair_probabilities = np.outer(compute_level_probabilities(TREATMENT_SLOPE, 2), compute_level_probabilities(0, 2))
    true_win_ratio = np.tril(pair_probabilities, -1).sum() / np.triu(pair_probabilities, 1).sum()
    yield "win ratio", check_interval(model.effect(ARMS, "win_ratio"), true_win_ratio)

    x_step = 1e-5
    true_average_slope = (compute_exceedances(2 * x_step, 2)[2] - control_risk) / x_step
    yield "average slope", check_interval(model.slopes("x", {"tx": 0}, 3), true_average_slope)

    contrasts = model.contrast({"tx": [1, 0, 1], "x": [0, 1, 1]}, {"tx": 0, "x": 0}, simultaneous=True)
    true_contrasts = [TREATMENT_SLOPE, 2, TREATMENT_SLOPE + 2]
    indicators = [check_interval(contrasts, true_value, row) for row, true_value in enumerate(true_contrasts)]
    yield "simultaneous contrasts", max(indicators)


def simulate_imputation(rng: np.random.Generator) -> Errors:
    """Check pooled estimands. A third of x is imputed ten times, from rows with the same arm and level."""
    frame = draw_patients(rng, 360)
    frame["x"] = frame.x.mask(rng.random(360) < 1 / 3)
    imputed_frames = [impute_covariate(rng, frame, ["tx", "y"]) for _ in range(10)]
    yield from check_estimands(ppojax.pool("y ~ tx + x", imputed_frames), 2)


def simulate_pooled_tests(rng: np.random.Generator) -> Errors:
    """Check pooled tests of two null predictors. A third of x is imputed five times, from rows with the same level."""
    frame = pd.DataFrame({"tx": rng.integers(0, 2, 240), "x": rng.normal(size=240), "site": np.arange(240) % 12})
    frame["y"] = draw_levels(rng, np.zeros(240))
    frame["x"] = frame.x.mask(np.arange(240) < 80)
    imputed_frames = [impute_covariate(rng, frame, ["y"]) for _ in range(5)]
    pooled_model = ppojax.pool("y ~ tx + x", imputed_frames)
    yield from check_tests(pooled_model.test())
    yield from check_tests(pooled_model.robust("site").test(), "twelve clusters: ")


def simulate_pooled_groups(rng: np.random.Generator) -> Errors:
    """Check the pooled SD and test of proportional odds of 30 sites. A third of x is imputed three times."""
    frame = draw_patients(rng, 300, covariate_slope=0).assign(site=np.arange(300) % 30)
    group_sd = 0.6
    frame["y"] = draw_levels(rng, TREATMENT_SLOPE * frame.tx + frame.x + group_sd * rng.normal(size=30)[frame.site])
    frame["x"] = frame.x.mask(np.arange(300) < 100)
    imputed_frames = [impute_covariate(rng, frame, ["y"]) for _ in range(3)]
    pooled_model = ppojax.pool("y ~ tx + x + (1 | site)", imputed_frames)
    yield "SD", check_interval(pooled_model.variance_components(), group_sd)
    yield from check_tests(pooled_model.po_test(["x"]), "proportional odds of ")


def simulate_mixed_posterior(rng: np.random.Generator) -> Errors:
    """Check the credible intervals of 30 subjects with random slopes, under the default priors and a fixed truth."""
    frame = ppojax.expand_grid({"id": range(30), "week": range(4)})
    frame["tx"] = frame.id % 2
    sds = np.array([1.2, 0.6])
    correlation = -0.3
    covariance = np.outer(sds, sds) * [[1, correlation], [correlation, 1]]
    effects = rng.multivariate_normal([0, 0], covariance, 30)
    slopes = TREATMENT_SLOPE * frame.tx + effects[frame.id, 1]
    y = draw_levels(rng, effects[frame.id, 0] + slopes * frame.week)
    model = ppojax.fit("y ~ tx * week + (1 + week | id)", frame.assign(y=y), quadrature_nodes=1)
    posterior = model.posterior(1000, draw_seed(rng))
    table = posterior.coefficients()
    for row, true_value in enumerate([0, 0, TREATMENT_SLOPE, *sds, correlation]):
        yield table.name[row], check_interval(table, true_value, row)
    true_risk = compute_exceedances(3 * TREATMENT_SLOPE, np.sqrt([1, 3] @ covariance @ [1, 3]))[1]
    yield "marginal risk", check_interval(posterior.exceedance({"tx": 1, "week": 3}, 2), true_risk)
    named_risk = posterior.exceedance({"tx": 0, "week": 3, "id": 0}, 2)
    yield "risk in a named group", check_interval(named_risk, expit(effects[0] @ [1, 3]))


def draw_variant_levels(rng: np.random.Generator, predictors: np.ndarray, family: str, link: str) -> np.ndarray:
    """Return a draw of Y for each row of the (rows, K-1) linear predictors of `family`."""
    if family == "adjacent_category":
        log_probabilities = np.c_[np.zeros(len(predictors)), -predictors.cumsum(1)]
        return (log_probabilities + rng.gumbel(size=log_probabilities.shape)).argmax(1)
    draw_errors = rng.standard_cauchy if link == "cauchit" else rng.logistic
    errors = draw_errors(size=predictors.shape if family == "continuation_ratio" else (len(predictors), 1))
    return np.cumprod(errors > predictors, axis=1).sum(1)


def simulate_variant(
    rng: np.random.Generator, thresholds: np.ndarray, scores: str | None = None, **options: str
) -> Errors:
    """Check the default tests of a model with the `options` of `ppojax.fit`. Slopes are parallel, and 0 for tx."""
    tx = np.arange(200) % 2
    x = rng.normal(size=200)
    slope = 2 / len(thresholds)
    y = draw_variant_levels(
        rng, thresholds - slope * x[:, None], options.get("family", "cumulative"), options.get("link", "logit")
    )
    frame = {"tx": tx, "x": x, "y": y}
    model = ppojax.fit("y ~ tx + x", frame, **options)
    yield from check_tests(model.test("tx"))
    yield from check_tests(model.po_test({"x": scores}), "PO of ")
    if "threshold_structure" in options:
        yield from check_tests(model.compare(ppojax.fit("y ~ tx + x", frame)), "flexible thresholds: ")


DESIGNS: dict[str, Callable[[np.random.Generator], Errors]] = {
    "averages": simulate_averages,
    "quantiles": simulate_quantiles,
    "sampling-weights": simulate_sampling_weights,
    "ten-clusters": partial(simulate_clusters, cluster_sizes=[30] * 10, treated_count=5),
    "unequal-clusters": partial(
        simulate_clusters, cluster_sizes=[8, 8, 10, 10, 15, 15, 20, 24, 30, 40, 60, 120], treated_count=4
    ),
    "survey": partial(simulate_survey, stratum_count=15, unit_count=2),
    "fixed-effects": simulate_fixed_effects,
    "terms": simulate_terms,
    "mostly-zero": partial(simulate_scores, observe_latent=lambda latent: np.maximum(latent - 2.6, 0)),
    "rounded": partial(simulate_scores, observe_latent=lambda latent: np.round(2 * latent)),
    "death": partial(
        simulate_scores,
        observe_latent=lambda latent: np.digitize(latent, np.linspace(-2.6, 2.6, 29)),
        score=lambda y: y == 0,
    ),
    "small-sites": partial(simulate_sites, site_count=10, site_size=50, n_levels=5),
    "large-sites": partial(simulate_sites, site_count=10, site_size=140, n_levels=4),
    "three-sites": partial(simulate_sites, site_count=3, site_size=60, n_levels=5),
    "tiny-sites": simulate_tiny_sites,
    "centres": partial(simulate_random_intercepts, group_count=30, group_size=8, group_sd=0.8),
    "large-centres": partial(simulate_random_intercepts, group_count=12, group_size=40, group_sd=0.8),
    "no-centres": partial(simulate_random_intercepts, group_count=30, group_size=8, group_sd=0),
    "slope-estimands": simulate_slope_estimands,
    "nested-estimands": partial(simulate_two_groupings, is_nested=True),
    "crossed-estimands": partial(simulate_two_groupings, is_nested=False),
    "mixed-markov": simulate_mixed_markov,
    "twelve-groups": partial(simulate_few_groups, group_sizes=[20] * 12, group_sd=1, arm_count=2),
    "six-groups": partial(simulate_few_groups, group_sizes=[30] * 6, group_sd=1, arm_count=2),
    "unequal-groups": partial(
        simulate_few_groups, group_sizes=[4, 4, 6, 6, 10, 10, 15, 15, 20, 30, 40, 80], group_sd=0.5, arm_count=3
    ),
    "few-slopes": partial(simulate_random_slopes, group_count=10, group_size=20, sds=(1, 1), correlation=0.5),
    "many-slopes": partial(simulate_random_slopes, group_count=50, group_size=6, sds=(1.5, 1.5), correlation=0.3),
    "weak-slopes": partial(simulate_random_slopes, group_count=40, group_size=6, sds=(1.5, 0.5), correlation=0.9),
    "no-slopes": partial(simulate_random_slopes, group_count=40, group_size=6, sds=(1, 0), correlation=0),
    "no-effects": partial(simulate_random_slopes, group_count=40, group_size=6, sds=(0, 0), correlation=0),
    "few-wards": partial(simulate_few_units, is_nested=True),
    "few-items": partial(simulate_few_units, is_nested=False),
    "scale": simulate_scale_effect,
    "censoring": simulate_censoring,
    "robust-groups": partial(simulate_robust_groups, group_count=12),
    "bootstrap-groups": partial(simulate_robust_groups, group_count=12, uses_bootstrap=True),
    "group-weights": simulate_group_weights,
    "mixed-checks": partial(simulate_mixed_checks, group_count=60, n_levels=8),
    "few-group-checks": partial(simulate_mixed_checks, group_count=12, n_levels=4),
    "censored-checks": partial(simulate_censored_checks, kind="right"),
    "interval-checks": partial(simulate_censored_checks, kind="interval"),
    "survival-checks": simulate_survival_checks,
    "scale-checks": simulate_scale_checks,
    "effects": simulate_effects,
    "imputation": simulate_imputation,
    "pooled-tests": simulate_pooled_tests,
    "pooled-groups": simulate_pooled_groups,
    "mixed-posterior": simulate_mixed_posterior,
    "continuation": partial(simulate_variant, thresholds=logit(1 / np.arange(5, 1, -1)), family="continuation_ratio"),
    "adjacent": partial(simulate_variant, thresholds=np.linspace(-0.5, 0.5, 4), family="adjacent_category"),
    "equidistant": partial(simulate_variant, thresholds=np.linspace(-2, 2, 6), threshold_structure="equidistant"),
    "cauchit": partial(simulate_variant, thresholds=np.linspace(-1.5, 1.5, 4), link="cauchit"),
    "spline-scores": partial(simulate_variant, thresholds=np.linspace(-2, 2, 9), scores="rcs(y, 3)"),
}


def report_error_rates(design_name: str, replicates: int) -> None:
    rng = np.random.default_rng(0)
    indicators_by_label = collections.defaultdict(list)
    for _ in range(replicates):
        for label, indicator in DESIGNS[design_name](rng):
            indicators_by_label[label].append(indicator)
    for label, indicators in indicators_by_label.items():
        withheld_fraction = np.isnan(indicators).mean()
        error_rate = f"{np.nanmean(indicators):.1%}" if withheld_fraction < 1 else ""
        note = f"   {withheld_fraction:.0%} withheld" if withheld_fraction > 0 else ""
        print(f"{design_name:18}{label:42}{error_rate:>6}{note}", flush=True)


def main() -> None:
    warnings.simplefilter("ignore")
    replicates = int(sys.argv[1]) if len(sys.argv) > 1 else 2000
    print(f"The Monte Carlo error is about {np.sqrt(ALPHA * (1 - ALPHA) / replicates):.1%}.")
    for design_name in sys.argv[2:] or DESIGNS:
        report_error_rates(design_name, replicates)


if __name__ == "__main__":
    main()
