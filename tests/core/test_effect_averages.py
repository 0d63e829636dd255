"""Probabilities that are averaged over several random effects, against integration over all of them."""

import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose
from scipy import special

from ppojax import core
from ppojax.runtime.numpy_backend import run_on_numpy

PARAMS = core.Extended(
    thresholds=np.array([-1.5, 0.2, 1.4]),
    beta=np.array([0.7, -0.4]),
    gamma=np.array([[0.3], [0.0], [0.2]]),
    zeta=np.array([0.3]),
    group_sd=np.array([0.9, 0.5, 0.7]),
    group_correlation=np.array([[1, -0.4, 0.2], [-0.4, 1, 0.3], [0.2, 0.3, 1]]),
)
FAMILIES = ["cumulative", "continuation_ratio", "adjacent_category"]


@pytest.fixture(autouse=True)
def enable_float64():
    with jax.enable_x64():
        yield


def make_rows(seed):
    values = np.random.default_rng(seed).uniform(-1, 1, (5, 8))
    x, z, s, offset, effect_design = np.split(values, [2, 3, 4, 5], axis=1)
    return core.RowArrays(x=x, z=z, s=s, offset=offset[:, 0], effect_design=effect_design)


ROWS = make_rows(seed=0)
ROWS.effect_design[0] = 0  # a row without a random effect, as at time 0 under a random slope alone


def compute_categories(params, rows, **options):
    return core.category_probabilities(
        params, rows.x, rows.z, s=rows.s, offset=rows.offset, effect_design=rows.effect_design, **options
    )


def integrate_cumulative_probabilities():
    """Return P(Y <= k) for `PARAMS` and `ROWS`, by a product rule in all three effects."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(30)
    indices = np.indices([len(nodes)] * 3).reshape(3, -1)
    covariance = PARAMS.group_correlation * np.outer(PARAMS.group_sd, PARAMS.group_sd)
    totals = ROWS.effect_design @ np.linalg.cholesky(covariance) @ nodes[indices]
    predictors = PARAMS.thresholds - (ROWS.x @ PARAMS.beta + ROWS.offset)[:, None] - ROWS.z @ PARAMS.gamma.T
    standardized = (predictors[..., None] - totals[:, None]) / np.exp(ROWS.s @ PARAMS.zeta)[:, None, None]
    return special.expit(standardized) @ (weights / weights.sum())[indices].prod(0)


@pytest.mark.parametrize("run", [run_on_numpy, jax.jit])
def test_averages_equal_the_integral_over_all_effects(run):
    expected = np.diff(integrate_cumulative_probabilities(), prepend=0, append=1)
    assert_allclose(run(compute_categories)(PARAMS, ROWS), expected, rtol=1e-8)
    assert_allclose(run_on_numpy(core.evaluate_rows)(PARAMS, ROWS, "cumulative", "logit"), expected, rtol=1e-8)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_effect_design_alone_gives_the_rows(family):
    params = PARAMS._replace(beta=None, gamma=None, zeta=None)
    compute_cumulative = run_on_numpy(core.cumulative_probabilities)
    actual = compute_cumulative(params, effect_design=ROWS.effect_design, family=family)
    assert_allclose(
        actual, compute_cumulative(params, offset=np.zeros(5), effect_design=ROWS.effect_design, family=family)
    )


def test_an_undefined_correlation_with_an_sd_of_zero_has_no_effect():
    params = PARAMS._replace(group_sd=np.array([0.9, 0.5, 0]))
    correlation = PARAMS.group_correlation.copy()
    correlation[2] = correlation[:, 2] = np.nan
    actual = run_on_numpy(compute_categories)(params._replace(group_correlation=correlation), ROWS)
    assert_allclose(actual, run_on_numpy(compute_categories)(params, ROWS))


def test_autodiff_is_finite_in_a_row_without_a_random_effect():
    gradients = jax.jit(jax.grad(lambda params: compute_categories(params, ROWS)[0, 1]))(PARAMS)
    assert np.isfinite(ravel_pytree(gradients)[0]).all()
    assert not gradients.group_sd.any()


@pytest.mark.parametrize(
    ("params", "effect_design", "message"),
    [
        (PARAMS, None, r"effect_design must have shape \(n, 3\) to match group_sd; got None"),
        (PARAMS, np.ones((5, 2)), r"effect_design must have shape \(n, 3\)"),
        (PARAMS._replace(group_sd=None, group_correlation=None), np.ones((5, 1)), r"must have shape \(n, 0\)"),
    ],
)
def test_an_effect_design_must_match_the_sds(params, effect_design, message):
    with pytest.raises(ValueError, match=message):
        run_on_numpy(compute_categories)(params, ROWS._replace(effect_design=effect_design))


def differentiate_numerically(function, step=1e-5):
    return (function(step) - function(-step)) / (2 * step)


@pytest.mark.parametrize("family", FAMILIES)
def test_tangents_equal_finite_differences(family):
    tangents = make_rows(seed=1)
    evaluate_rows = run_on_numpy(core.evaluate_rows)

    def evaluate_moved_rows(step):
        rows = jax.tree.map(lambda values, tangent: values + step * tangent, ROWS, tangents)
        return evaluate_rows(PARAMS, rows, family, "logit")

    actual = evaluate_rows(PARAMS, ROWS._replace(tangents=tangents), family, "logit")
    assert_allclose(actual, differentiate_numerically(evaluate_moved_rows), atol=1e-8)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("tangents", [None, make_rows(seed=1)])
def test_gradients_equal_finite_differences(family, tangents):
    rng = np.random.default_rng(2)
    rows = ROWS._replace(tangents=tangents)
    weights = rng.uniform(size=5)
    level_values = rng.normal(size=(5, 4))
    gradients, _ = run_on_numpy(core.differentiate_expectations)(PARAMS, rows, weights, level_values, family, "logit")
    for name, values in PARAMS._asdict().items():
        direction = rng.normal(size=values.shape)
        if name == "group_correlation":
            direction = np.triu(direction, 1) + np.triu(direction, 1).T

        def evaluate_sum(step, name=name, values=values, direction=direction):
            params = PARAMS._replace(**{name: values + step * direction})
            return weights @ (run_on_numpy(core.evaluate_rows)(params, rows, family, "logit") * level_values).sum(1)

        actual = (getattr(gradients, name) * direction).sum()
        assert_allclose(actual, differentiate_numerically(evaluate_sum), atol=1e-8, err_msg=name)
