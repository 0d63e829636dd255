"""Threshold structures, score matrices, the cauchit link and the two further families, against their definitions."""

import collections
import itertools

import numpy as np
import pytest
import variant_oracle
from cases import assert_close, simulate_rows
from scipy import optimize
from sparse_problems import draw_problem

from ppojax import Prior, Status, fit_batch

N_LEVELS = 6
CUTPOINTS = np.arange(N_LEVELS - 1.0)
SPLINE = np.c_[CUTPOINTS, np.maximum(CUTPOINTS - 2, 0) ** 2]
VARIANTS = {
    "equidistant": {"threshold_structure": "equidistant"},
    "symmetric": {"threshold_structure": "symmetric", "link": "probit"},
    "basis": {"threshold_structure": np.c_[np.ones(5), np.sqrt(CUTPOINTS), CUTPOINTS == 4]},
    "score matrix": {"scores": [SPLINE]},
    "cauchit": {"link": "cauchit"},
    "continuation ratio": {"family": "continuation_ratio", "link": "cloglog"},
    "adjacent category": {"family": "adjacent_category"},
    "several": {"family": "continuation_ratio", "threshold_structure": "equidistant", "scores": [CUTPOINTS]},
}
FAMILIES = ["continuation_ratio", "adjacent_category"]


def simulate_model(features, options):
    rng = np.random.default_rng(5)
    row_count = 240
    x = rng.normal(1, 1, (row_count, 2))
    z = rng.integers(1, 3, (row_count, 1)).astype(float)
    group = np.arange(row_count) % 30
    latent = 0.4 * (x.sum(1) - 2) + 0.3 * z[:, 0] + 0.7 * rng.normal(size=30)[group] + rng.logistic(size=row_count)
    available = {
        "offset": rng.normal(0.5, 0.3, row_count),
        "s": rng.normal(0.3, 1, (row_count, 1)),
        "group": group,
        "prior": Prior(beta=(0.1, 0.2)),
    }
    y = np.digitize(latent, np.linspace(-1.3, 2.2, N_LEVELS - 1))
    extensions = {name: available[name] for name in features}
    return variant_oracle.Model(y, x, z, rng.integers(1, 3, row_count), N_LEVELS, **options, **extensions)


def fit_models(models):
    options = models[0]._asdict()
    for name in ("y", "x", "z", "weights", "offset", "s", "group"):
        if options[name] is not None:
            options[name] = np.array([getattr(model, name) for model in models])
    return fit_batch(**options, progress=False)


def flatten_location(coefficients, index=0):
    return np.r_[coefficients.thresholds[index], coefficients.beta[index], coefficients.gamma[index].T.ravel()]


def flatten_dispersion(coefficients):
    arrays = [getattr(coefficients, name, None) for name in ("zeta", "group_sd")]
    return np.concatenate([[], *(values.ravel() for values in arrays if values is not None)])


@pytest.mark.parametrize(
    ("name", "features"),
    [
        *itertools.product(VARIANTS, [(), ("offset", "prior"), ("s", "offset", "prior"), ("group", "s")]),
        ("equidistant", ("group", "s", "offset")),
    ],
    ids=str,
)
def test_the_estimates_and_errors_are_those_of_the_definition(name, features):
    model = simulate_model(features, VARIANTS[name])
    fits = fit_models([model])
    assert fits.status[0] == Status.CONVERGED

    coefficient_map = model.build_coefficient_map()
    location = np.linalg.lstsq(coefficient_map, flatten_location(fits))[0]
    assert_close(coefficient_map @ location, flatten_location(fits))
    parameters = np.r_[location, flatten_dispersion(fits)]
    tolerance = 2e-3 if "group" in features else 2e-5  # the documented error of the quadrature
    assert abs(model.make_log_posterior(include_prior=False)(parameters) - fits.loglik[0]) < tolerance

    log_posterior = model.make_log_posterior()
    covariance = np.linalg.inv(-variant_oracle.compute_hessian(log_posterior, parameters))
    newton_step = covariance @ variant_oracle.compute_gradient(log_posterior, parameters)
    errors = np.sqrt(np.diag(covariance))
    assert (np.abs(newton_step) < tolerance * errors).all()
    count = len(location)
    location_errors = np.sqrt(np.diag(coefficient_map @ covariance[:count, :count] @ coefficient_map.T))
    assert_close(flatten_location(fits.se), location_errors, tolerance)
    assert_close(flatten_dispersion(fits.se), errors[count:], tolerance)
    if model.scores is not None:
        trend_count = 1 + fits.trend.tau.shape[1]
        assert_close(np.r_[fits.trend.b[0], fits.trend.tau[0]], location[-trend_count:])
        assert_close(np.r_[fits.trend.se_b[0], fits.trend.se_tau[0]], errors[count - trend_count : count], tolerance)


def draw_sparse_models(options, z_count, count):
    """Return sparse data sets that have both end levels, so that the oracle need not remove any."""
    rng = np.random.default_rng(11)
    models = []
    while len(models) < count:
        y, x, z, weights = draw_problem(rng, 5, 1, z_count)
        design = np.c_[np.ones(len(y)), x, z][weights > 0]
        if {0, 4} <= set(y[weights > 0]) and np.linalg.matrix_rank(design) == design.shape[1]:
            models.append(variant_oracle.Model(y, x, z, weights, 5, **options))
    return models


@pytest.mark.parametrize(
    "scores", [None, [None], [np.c_[[0, 1, 2, 3], [0, 0, 0, 1]]]], ids=["parallel", "free", "scored"]
)
@pytest.mark.parametrize("family", FAMILIES)
def test_separation_in_the_families_is_that_of_a_linear_program(family, scores):
    models = draw_sparse_models({"family": family, "scores": scores}, len(scores or []), count=24)
    fits = fit_models(models)
    assert set(fits.status) == {Status.CONVERGED, Status.SEPARATED}
    for index, model in enumerate(models):
        margins = model.list_margins()
        estimates = flatten_location(fits, index)
        for functional, estimate in zip(model.build_coefficient_map(), estimates):
            can_rise = variant_oracle.is_unbounded(functional, margins)
            can_fall = variant_oracle.is_unbounded(-functional, margins)
            assert np.isfinite(estimate) == (not can_rise and not can_fall)
            assert np.isnan(estimate) == (can_rise and can_fall)
            assert np.isnan(estimate) or (estimate == np.inf) == can_rise
        assert (fits.status[index] == Status.CONVERGED) == np.isfinite(estimates).all()

        # The log-likelihood is concave, so any point is at most the supremum, and the limit approaches it.
        log_likelihood = model.make_log_posterior()
        origin, direction = (flatten_location(coefficients, index) for coefficients in fits.limit)
        distant = np.linalg.lstsq(model.build_coefficient_map(), origin + 1e7 * direction)[0]
        assert abs(log_likelihood(distant) - fits.loglik[index]) < 1e-5
        search = optimize.minimize(lambda point, f=log_likelihood: -f(point), 0 * distant, options={"maxiter": 20})
        assert -search.fun < fits.loglik[index] + 1e-7


@pytest.mark.parametrize("z_count", [0, 1])
@pytest.mark.parametrize("structure", ["equidistant", "symmetric"])
def test_structured_thresholds_attain_the_constrained_maximum_of_sparse_data(structure, z_count):
    models = draw_sparse_models({"threshold_structure": structure}, z_count, count=24)
    fits = fit_models(models)
    assert (fits.status <= Status.SEPARATED).all(), collections.Counter(fits.status)
    for index, model in enumerate(models):
        gaps = np.diff(model.build_predictor_map()[model.weights > 0], axis=1)
        gaps = np.unique(gaps.reshape(-1, gaps.shape[-1]), axis=0)
        margins = model.list_margins()
        if variant_oracle.is_unbounded(margins.sum(0), np.r_[margins, gaps]):
            assert fits.status[index] == Status.SEPARATED
        log_likelihood = model.make_log_posterior()
        start = np.linalg.lstsq(model.build_coefficient_map()[:4], np.linspace(-1, 1, 4))[0]
        constraint = optimize.LinearConstraint(gaps, lb=0)
        search = optimize.minimize(
            lambda point, f=log_likelihood: -f(point), start, method="SLSQP", constraints=constraint
        )
        assert -search.fun < fits.loglik[index] + 1e-4
        if fits.status[index] != Status.SEPARATED:
            location = np.linalg.lstsq(model.build_coefficient_map(), flatten_location(fits, index))[0]
            assert abs(log_likelihood(location) - fits.loglik[index]) < 1e-7
            assert (gaps @ location > -1e-9).all()


def draw_contaminated_models(count, seed):
    """Return data sets with a strong slope, and a few distant rows that contradict it."""
    rng = np.random.default_rng(seed)
    models = []
    for _ in range(count):
        x = rng.normal(size=(60, 2))
        y = np.digitize(x @ rng.uniform([1.5, 0], [4, 1]) + rng.logistic(size=60), [-1.5, 0, 1.5])
        outliers = np.arange(rng.integers(4, 12))
        x[outliers, 0] = rng.uniform(4, 15, len(outliers))
        y[outliers] = rng.integers(0, 2, len(outliers))
        models.append(variant_oracle.Model(y, x, x[:, :0], np.ones(60), 4, link="cauchit"))
    return models


def search_local_maxima(model, rng, start_count):
    log_likelihood = model.make_log_posterior()
    values = []
    for _ in range(start_count):
        size = rng.choice([0.3, 1, 3])
        start = np.r_[size * np.array([-1.5, 0, 1.5]), rng.normal(0, size, 2)]
        values.append(-optimize.minimize(lambda point: -log_likelihood(point), start).fun)
    return np.array(values)


def test_the_cauchit_fit_is_the_highest_of_several_local_maxima():
    models = draw_contaminated_models(count=12, seed=0)
    fits = fit_models(models)
    assert (fits.status == Status.CONVERGED).all()
    rng = np.random.default_rng(1)
    maxima = np.array([search_local_maxima(model, rng, 6) for model in models])
    assert (np.ptp(maxima, axis=1) > 0.1).sum() >= 4
    assert (maxima.max(1) < fits.loglik + 1e-5).all()


@pytest.mark.parametrize("family", FAMILIES)
def test_unobserved_end_levels_change_no_fit_of_a_family(family):
    y, x = simulate_rows(0, (3, 80), 2, 4)
    expected = fit_batch(y, x[..., :1], x[..., 1:], family=family)
    actual = fit_batch(y + 1, x[..., :1], x[..., 1:], family=family, n_levels=7)
    assert (actual.status == Status.CONVERGED).all()
    assert (actual.thresholds[:, 0] == -np.inf).all()
    assert (actual.thresholds[:, 4:] == np.inf).all()
    assert_close(actual.thresholds[:, 1:4], expected.thresholds)
    assert_close(actual.se.gamma[:, 1:4], expected.se.gamma)
    assert_close(actual.loglik, expected.loglik)


def test_scores_that_are_redundant_over_the_observed_levels_give_slopes_and_no_trend():
    y, x = simulate_rows(0, (1, 200), 1, 4)
    matrix = fit_batch(y, z=x, n_levels=N_LEVELS, scores=[SPLINE[:, ::-1] + CUTPOINTS[:, None] * [1, 0]])
    line = fit_batch(y, z=x, scores=CUTPOINTS[:3])
    assert matrix.status[0] == line.status[0] == Status.CONVERGED
    assert_close(matrix.gamma[:, :3], line.gamma)
    assert_close(matrix.se.gamma[:, :3], line.se.gamma, 1e-6)
    assert np.isnan(matrix.trend.tau).all()


def test_a_score_matrix_of_full_rank_gives_free_slopes_with_bias_reduction_too():
    y, x = simulate_rows(0, (2, 200), 3, 4)
    scores = [None, np.eye(3)[:, 1:]]
    for options in ({}, {"bias_reduction": True}):
        expected = fit_batch(y, x[..., :1], x[..., 1:], **options)
        actual = fit_batch(y, x[..., :1], x[..., 1:], scores=scores, **options)
        assert_close(actual.gamma, expected.gamma, 1e-6)
        assert_close(actual.se.gamma, expected.se.gamma, 1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"family": "stopping"}, "family must be one of"),
        ({"family": "adjacent_category", "link": "probit"}, "link must be 'logit'"),
        ({"family": "continuation_ratio", "domain": [[3.0]]}, "they never do"),
        ({"family": "adjacent_category", "censored": np.zeros(50)}, "censoring is not available"),
        ({"link": "cauchit", "bias_reduction": True}, "not available with the cauchit link"),
        ({"threshold_structure": "equal"}, "threshold_structure must be one of"),
        ({"threshold_structure": np.ones((3, 2))}, "one row for each of the 5 cutpoints"),
        ({"threshold_structure": CUTPOINTS[:, None]}, "add a column of ones"),
        ({"threshold_structure": np.c_[np.ones(5), (CUTPOINTS - 2) ** 2]}, "must increase"),
        ({"threshold_structure": "equidistant", "scores": CUTPOINTS**2}, "same structure as the thresholds"),
        ({"scores": [np.c_[CUTPOINTS, 1 - CUTPOINTS]]}, "combinations of the others"),
    ],
)
def test_an_invalid_variant_is_refused_with_its_cause(options, message):
    y, x = simulate_rows(0, (1, 50), 1, N_LEVELS)
    with pytest.raises(ValueError, match=message):
        fit_batch(y, z=x, n_levels=N_LEVELS, **options)
