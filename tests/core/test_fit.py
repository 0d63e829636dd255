"""`core.fit`: its methods, batching, precision and argument errors; and the admissibility checks."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import sparse_problems
from cases import CISPLATIN, assert_close, fit_under_jit, simulate_rows

from ppojax import Status, core
from ppojax.core.fitting import fast_solver
from ppojax.core.solvers.damped import DampedPolicy

pytestmark = pytest.mark.usefixtures("float64")

NAUSEA = CISPLATIN["nausea"]
TREATMENT = CISPLATIN["tx"][:, None].astype(float)
COUNTS = CISPLATIN["count"].astype(float)


@pytest.mark.parametrize("method", ["newton", "bfgs", "lbfgs"])
def test_every_method_fits_cisplatin(method):
    fit = core.fit(NAUSEA, TREATMENT, n_levels=6, weights=COUNTS, method=method, careful=False)
    assert_close(fit.beta[0], 0.911240, 1e-6)
    assert_close(fit.se.beta[0], 0.271431, 1e-6)
    assert_close(fit.loglik, -374.752491, 1e-6)
    assert_close(2 * (fit.loglik - fit.null_loglik), 11.420717, 1e-6)
    assert_close(fit.score_statistic, 11.487435, 1e-6)


@pytest.mark.parametrize("method", ["bfgs", "lbfgs"])
def test_quasi_newton_methods_converge_without_newton_iterations(method, monkeypatch):
    # One iteration lets Newton's method test for convergence, but is too few to find the optimum.
    monkeypatch.setattr(fast_solver, "DampedPolicy", functools.partial(DampedPolicy, max_iterations=1))
    fit = fit_under_jit(NAUSEA, z=TREATMENT, n_levels=6, weights=COUNTS, method=method, careful=False)
    assert fit.status == Status.CONVERGED
    assert fit.iterations > 5
    assert_close(fit.loglik, -371.456666, 1e-8)


def test_nested_vmap_traces_once_and_matches_the_oracle_on_each_data_set():
    rng = np.random.default_rng(0)
    problems = [sparse_problems.draw_problem(rng, 4, 1, 1) for _ in range(150)]
    y, x, z, weights = map(np.array, zip(*problems))
    x[0, 3] = np.nan
    y[1, 5] = 4  # out of range
    weights[2, 0] = -1
    y[3] = 2  # a single level
    x[4] = z[4]  # collinear
    trace_count = 0

    def fit_data_set(y, x, z, weights):
        nonlocal trace_count
        trace_count += 1
        fit = core.fit(y, x, z, n_levels=4, weights=weights)
        return fit.status, fit.loglik, core.category_probabilities(fit, x, z)

    fit_nested_batch = jax.jit(jax.vmap(jax.vmap(fit_data_set)))
    nested_arrays = [values.reshape(10, 15, *values.shape[1:]) for values in (y, x, z, weights)]
    fit_nested_batch(*nested_arrays)
    results = fit_nested_batch(*nested_arrays)
    assert trace_count == 1

    status, loglik, probabilities = (np.asarray(values).reshape(150, *values.shape[2:]) for values in results)
    assert status[:5].tolist() == [Status.INVALID_DATA] * 4 + [Status.SINGULAR]
    assert np.isnan(loglik[:5]).all()
    assert {Status.CONVERGED, Status.BOUNDARY, Status.SEPARATED} <= set(status.tolist())
    for index in range(5, 150):
        expected = oracle.fit_model(y[index], x[index], z[index], weights[index], 4)
        assert status[index] == expected.status or expected.has_weakly_active_constraint
        assert_close(loglik[index], expected.loglik, 1e-7)
        if status[index] <= Status.SEPARATED:
            # Under separation the predictions are limits, which must reproduce the log-likelihood too.
            is_included = weights[index] > 0
            assert probabilities[index, is_included].min() >= 0
            assert_close(probabilities[index, is_included].sum(1), 1)
            observed_probabilities = probabilities[index, is_included, y[index, is_included]]
            assert_close(weights[index, is_included] @ np.log(observed_probabilities), loglik[index], 1e-7)


def test_unobserved_declared_levels_change_no_slope():
    observed_levels = np.array([1, 2, 4, 5, 6, 7])
    empty_levels = np.array([0, 3, 8])
    fit = fit_under_jit(observed_levels[NAUSEA], z=TREATMENT, n_levels=9, weights=COUNTS, careful=False)
    assert fit.status == Status.CONVERGED
    assert not fit.active.any()
    assert fit.thresholds[0] == -np.inf
    assert fit.thresholds[-1] == np.inf
    assert fit.thresholds[2] == fit.thresholds[3]
    assert_close(fit.gamma[observed_levels[:-1], 0], [0.976431, 1.1824, 1.24458, 0.977984, 0.370374], 1e-5)
    probabilities = np.asarray(jax.jit(core.category_probabilities)(fit, z=TREATMENT))
    assert (probabilities[:, empty_levels] == 0).all()


def test_float32_is_opt_in():
    y, x = simulate_rows(1, 300, 2, 5)
    with pytest.raises(TypeError, match="allow_float32"):
        core.fit(y, x.astype("float32"), n_levels=5)
    with jax.enable_x64(False):
        float32_fit = core.fit(y, x, n_levels=5, allow_float32=True)
    assert float32_fit.beta.dtype == "float32"
    expected = oracle.fit_model(y, x, z=np.zeros((300, 0)), weights=np.ones(300), n_levels=5)
    assert_close(float32_fit.loglik, expected.loglik, 1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"link": "identity"}, "link"),
        ({"method": "sgd"}, "method"),
        ({"n_levels": 1}, "n_levels"),
        ({"weights": np.ones(3)}, "weights"),
        ({"scores": [0, 1, 2, 3, 4]}, "no z"),
        ({"z": TREATMENT, "scores": [0, 1]}, "scores"),
        ({"z": TREATMENT, "n_levels": 500}, "scores"),
        ({"domain": np.ones((2, 1))}, "domain"),
        ({"n_levels": 5000, "method": "bfgs"}, "dense BFGS"),
    ],
)
def test_errors_name_the_invalid_argument(options, message):
    with pytest.raises(ValueError, match=message):
        core.fit(NAUSEA, TREATMENT, **{"n_levels": 6, **options})


def test_admissibility_checks_report_the_location_and_size_of_each_violation():
    params = core.Coefficients(jnp.array([0.0, 1.0, 3.0]), None, jnp.array([[0.0], [0.5], [-0.5]]))
    assert_close(jax.jit(core.admissible_interval)(params), [-2, 2])
    row_check = jax.jit(core.check_rows)(params, jnp.array([[0.0], [2.0], [4.0], [-3.0]]))
    assert_close(row_check.violation, [[0, 0], [0, 0], [1, 0], [0, 1]])
    assert not row_check.admissible
    assert jax.jit(core.check_box)(params, jnp.array([-2.0]), jnp.array([2.0])).admissible


def test_the_largest_violation_in_a_box_is_at_a_vertex():
    params = core.Coefficients(jnp.array([0.0, 1.0, 3.0]), None, np.random.default_rng(0).normal(size=(3, 3)))
    low = -np.ones(3)
    high = np.array([1.0, 2.0, 3.0])
    box_check = jax.device_get(jax.jit(core.check_box)(params, low, high))
    vertex_check = jax.device_get(jax.jit(core.check_rows)(params, core.box(low, high)))
    assert_close(box_check.violation.max(0), vertex_check.violation.max(0))
