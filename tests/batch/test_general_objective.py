"""The general and the bordered objective, and NumPy and the executables, give the same fits."""

import jax
import numpy as np
import pytest
from cases import assert_close, simulate_rows
from sparse_problems import CONFIGURATIONS, draw_problem

from ppojax import Prior, Status, fit_batch
from ppojax.core import Spec, get_estimates
from ppojax.core.fitting import plan
from ppojax.runtime import tiering


def draw_sparse_batch(configuration, count):
    rng = np.random.default_rng(3)
    shape = (configuration.n_levels, configuration.x_column_count, configuration.z_column_count)
    y, x, z, weights = map(np.array, zip(*(draw_problem(rng, *shape) for _ in range(count))))
    arguments = {"y": y, "x": x, "z": z, "weights": weights, "n_levels": configuration.n_levels}
    if configuration.has_offset_and_empty_level:
        arguments["offset"] = rng.normal(size=y.shape)
        y[::2] = np.where(y[::2] == 2, 3, y[::2])
    return arguments | {"scores": configuration.scores, "link": configuration.link, "progress": False}


def compute_fitted_probabilities(fits, arguments):
    """Return the probability of each fitted row's own level."""
    probabilities = fits.predict(arguments["x"], arguments["z"], offset=arguments.get("offset"))
    fitted = np.take_along_axis(probabilities, arguments["y"][..., None], axis=-1)[..., 0]
    return np.where(arguments.get("weights", 1) > 0, fitted, 0)


def assert_equal_fits(actual, expected, arguments):
    """Compare the estimates in units of their standard errors, which are in the millions near separation.

    Next to an active constraint there is no such unit, so the fitted probabilities are compared too.
    """
    np.testing.assert_array_equal(actual.status, expected.status)
    np.testing.assert_array_equal(actual.active, expected.active)
    assert_close(actual.loglik, expected.loglik, 1e-7)
    assert_close(*(compute_fitted_probabilities(fits, arguments) for fits in (actual, expected)), 1e-5)
    records = (get_estimates(actual), get_estimates(expected), actual.se, expected.se)
    for estimates, expected_estimates, errors, expected_errors in zip(*map(jax.tree.leaves, records)):
        is_finite = np.isfinite(expected_estimates)
        np.testing.assert_array_equal(estimates[~is_finite], expected_estimates[~is_finite])
        assert np.isfinite(estimates[is_finite]).all()
        has_error = np.isfinite(expected_errors)
        assert (np.abs(estimates[has_error] - expected_estimates[has_error]) < 1e-5 * expected_errors[has_error]).all()
        assert_close(np.minimum(errors, 1000), np.minimum(expected_errors, 1000), 1e-3)


def fit_with_both_objectives(monkeypatch, arguments):
    monkeypatch.setattr(tiering, "_add_cost", lambda *_: 0)
    monkeypatch.setattr(plan, "_MAX_GENERAL_DESIGN_SIZE", 0)
    bordered = fit_batch(**arguments)
    monkeypatch.setattr(Spec, "is_dense", True)
    monkeypatch.setattr(Spec, "has_bordered_location", False)
    return fit_batch(**arguments), bordered


@pytest.mark.parametrize("configuration", CONFIGURATIONS, ids=range(len(CONFIGURATIONS)))
def test_the_objectives_agree_on_sparse_separated_and_boundary_data(monkeypatch, configuration):
    arguments = draw_sparse_batch(configuration, 60)
    general, bordered = fit_with_both_objectives(monkeypatch, arguments)
    expected_statuses = {Status.CONVERGED, Status.SEPARATED} | (
        {Status.BOUNDARY} if configuration.z_column_count else set()
    )
    assert expected_statuses <= set(bordered.status)
    assert_equal_fits(general, bordered, arguments)


def test_the_objectives_agree_under_priors(monkeypatch):
    prior = Prior(beta=(0.5, 1), tau=(0, 0.5), departures=0.3)
    arguments = draw_sparse_batch(CONFIGURATIONS[4], 60) | {"prior": prior}
    assert_equal_fits(*fit_with_both_objectives(monkeypatch, arguments), arguments)


@pytest.mark.slow
def test_numpy_and_the_executables_agree_on_sparse_data():
    arguments = draw_sparse_batch(CONFIGURATIONS[1], 60)
    on_numpy = fit_batch(**arguments)
    with tiering.always_compile():
        assert_equal_fits(fit_batch(**arguments), on_numpy, arguments)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"family": "continuation_ratio", "scores": [np.c_[[0, 1, 2, 3], [0, 0, 0, 1]]]},
        {"family": "adjacent_category", "group": np.arange(150) % 50},
        {"link": "cauchit", "threshold_structure": "equidistant"},
    ],
    ids=["continuation ratio", "adjacent category", "cauchit"],
)
def test_numpy_and_the_executables_agree_on_the_variants(options):
    y, x = simulate_rows(0, (2, 150), 2, 5)
    arguments = {"y": y, "x": x[..., :1], "z": x[..., 1:] > 0, "progress": False} | options
    on_numpy = fit_batch(**arguments)
    assert (on_numpy.status <= Status.BOUNDARY).all()
    with tiering.always_compile():
        assert_equal_fits(fit_batch(**arguments), on_numpy, arguments)
