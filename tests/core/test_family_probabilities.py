"""The probabilities and likelihoods of every family and link, and their derivatives by the chain rule."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, special, stats

from ppojax import core
from ppojax.runtime.numpy_backend import run_on_numpy

DISTRIBUTIONS = {
    "logit": stats.logistic,
    "probit": stats.norm,
    "cloglog": stats.gumbel_l,
    "loglog": stats.gumbel_r,
    "cauchit": stats.cauchy,
}
NEW_FAMILIES = ["continuation_ratio", "adjacent_category"]
MODELS = [
    ("cumulative", "cauchit"),
    ("adjacent_category", "logit"),
    *(("continuation_ratio", link) for link in DISTRIBUTIONS),
]

compute_categories = run_on_numpy(core.category_probabilities)
compute_cumulative = run_on_numpy(core.cumulative_probabilities)
compute_log_likelihood = run_on_numpy(core.log_likelihood)


@pytest.fixture(autouse=True)
def enable_float64():
    with jax.enable_x64():
        yield


def compute_reference(predictors, family, link="logit"):
    """Return the probabilities of the levels, from the family's definition."""
    distribution = DISTRIBUTIONS[link]
    ones = np.ones((len(predictors), 1))
    if family == "adjacent_category":
        return special.softmax(np.c_[0 * ones, -predictors.cumsum(1)], axis=1)
    if family == "continuation_ratio":
        return np.c_[ones, distribution.sf(predictors).cumprod(1)] * np.c_[distribution.cdf(predictors), ones]
    return np.diff(distribution.cdf(predictors), prepend=0, append=1)


def make_rows(seed, row_count=6):
    rng = np.random.default_rng(seed)
    x, z, s = rng.uniform(-1, 1, (3, row_count, 2))
    return core.RowArrays(x=x, z=z, s=s, offset=rng.normal(size=row_count))


COEFFICIENTS = core.Coefficients(
    thresholds=np.array([-1.5, 0.2, 1.4]),
    beta=np.array([0.7, -0.4]),
    gamma=np.array([[0.3, 0.1], [0.0, -0.2], [0.2, 0.1]]),
)
EXTENDED = core.Extended(*COEFFICIENTS, zeta=np.array([0.3, -0.2]), group_sd=np.array(0.8))
ROWS = make_rows(seed=0)
PREDICTORS = (
    COEFFICIENTS.thresholds - (ROWS.x @ COEFFICIENTS.beta + ROWS.offset)[:, None] - ROWS.z @ COEFFICIENTS.gamma.T
)


@pytest.mark.parametrize(("family", "link"), MODELS)
def test_probabilities_and_likelihood_match_the_definition(family, link):
    expected = compute_reference(PREDICTORS, family, link)
    arguments = (ROWS.x, ROWS.z)
    options = {"offset": ROWS.offset, "family": family, "link": link}
    assert_allclose(compute_categories(COEFFICIENTS, *arguments, **options), expected, rtol=1e-12)
    assert_allclose(compute_cumulative(COEFFICIENTS, *arguments, **options), expected.cumsum(1)[:, :-1], rtol=1e-12)
    upper_tails = compute_cumulative(COEFFICIENTS, *arguments, **options, upper_tail=True)
    assert_allclose(upper_tails, expected[:, :0:-1].cumsum(1)[:, ::-1], rtol=1e-12)
    y = np.array([0, 1, 2, 3, 1, 3])
    terms = compute_log_likelihood(COEFFICIENTS, y, *arguments, **options, pointwise=True)
    assert_allclose(terms, np.log(expected[range(6), y]), rtol=1e-12)


@pytest.mark.parametrize(("family", "link"), MODELS[:3])
@pytest.mark.parametrize("group_sd", [0.2, 0.8])
def test_scale_and_random_intercept_match_numerical_integration(family, link, group_sd):
    params = EXTENDED._replace(group_sd=np.array(group_sd))
    scale = np.exp(ROWS.s @ EXTENDED.zeta)[:, None]

    def compute_integrand(intercept):
        density = stats.norm.pdf(intercept, scale=group_sd)
        return density * compute_reference((PREDICTORS - intercept) / scale, family, link)

    expected, _ = integrate.quad_vec(compute_integrand, -9, 9)
    actual = compute_categories(params, ROWS.x, ROWS.z, s=ROWS.s, offset=ROWS.offset, family=family, link=link)
    assert_allclose(actual, expected, rtol=1e-10)


@pytest.mark.parametrize("family", NEW_FAMILIES)
def test_tails_keep_their_relative_accuracy(family):
    params = core.Coefficients(np.array([0.5, -0.5, 0.0]), None, None)
    offset = np.array([-150.0, 150.0])
    expected = compute_reference(params.thresholds - offset[:, None], family)
    assert_allclose(compute_categories(params, offset=offset, family=family), expected, rtol=1e-12)
    upper_tails = compute_cumulative(params, offset=offset, family=family, upper_tail=True)
    assert_allclose(upper_tails[0], expected[0, 1:], rtol=1e-12)
    assert_allclose(compute_cumulative(params, offset=offset, family=family)[1], expected[1, :-1].cumsum(), rtol=1e-12)
    # The probability itself underflows here.
    assert_allclose(compute_log_likelihood(params, np.array([3]), offset=np.array([-1000.0]), family=family), -3000)


def test_cauchit_tails_keep_their_relative_accuracy():
    params = core.Coefficients(np.array([0.0, 1.0]), None, None)
    probabilities = compute_categories(params, offset=np.array([1e9]), link="cauchit")
    assert_allclose(probabilities[0, :2], np.array([1e-9, 1e-18]) / np.pi, rtol=1e-8)


@pytest.mark.parametrize("family", NEW_FAMILIES)
def test_infinite_thresholds_remove_the_end_levels(family):
    thresholds = np.array([-np.inf, -np.inf, 0.7, -0.4, np.inf])
    x = ROWS.x[:, :1]
    probabilities = compute_categories(core.Coefficients(thresholds, np.ones(1), None), x, family=family)
    assert_array_equal(probabilities[:, [0, 1, 5]], 0)
    assert_allclose(probabilities[:, 2:5], compute_reference(thresholds[2:4] - x, family), rtol=1e-12)


@pytest.mark.parametrize("family", NEW_FAMILIES)
@pytest.mark.parametrize("threshold_rates", [[1, -1, 0], [0, 0, 0], [0.1, 0.2, -0.3], [-1, 2, -1]])
def test_a_limit_equals_a_distant_point_along_its_direction(family, threshold_rates):
    x = np.array([[-1.0], [0.0], [0.5], [1.0]])
    origin = core.Coefficients(np.array([0.3, -0.2, 0.6]), np.array([0.4]), None)
    direction = core.Coefficients(np.array(threshold_rates, float), np.array([1.0]), None)
    predictors = (origin.thresholds + 1000 * direction.thresholds) - x * (origin.beta + 1000 * direction.beta)
    actual = compute_categories(core.Limit(origin, direction), x, family=family)
    assert_allclose(actual, compute_reference(predictors, family), atol=1e-12)


@pytest.mark.parametrize("family", NEW_FAMILIES)
def test_likelihood_gradient_ignores_rows_of_weight_zero(family):
    y = np.array([0, 1, 2, 3, 1, 9])
    x = np.r_[ROWS.x[:5], [[np.nan, np.inf]]]
    weights = np.array([1.0, 2, 1, 3, 1, 0])
    compute_value = functools.partial(core.log_likelihood, family=family)
    gradient = jax.jit(jax.grad(compute_value))(COEFFICIENTS, y, x, ROWS.z, weights=weights, offset=ROWS.offset)

    def compute_expected(shift):
        return weights[:5] @ np.log(compute_reference(PREDICTORS[:5] - shift * x[:5, :1], family)[range(5), y[:5]])

    assert_allclose(gradient.beta[0], (compute_expected(1e-5) - compute_expected(-1e-5)) / 2e-5, rtol=1e-7)
    assert compute_log_likelihood(COEFFICIENTS, y, ROWS.x, ROWS.z, family=family) == -np.inf


@pytest.mark.parametrize("function", [core.category_probabilities, core.cumulative_probabilities])
def test_invalid_family_is_refused(function):
    with pytest.raises(ValueError, match="family must be one of"):
        function(COEFFICIENTS, ROWS.x, ROWS.z, family="sequential")
    with pytest.raises(ValueError, match="link must be 'logit'"):
        function(COEFFICIENTS, ROWS.x, ROWS.z, family="adjacent_category", link="probit")


@pytest.mark.parametrize(
    ("family", "link", "group_sd"),
    [
        ("cumulative", "logit", None),
        ("continuation_ratio", "cauchit", None),
        ("adjacent_category", "logit", np.array(0.8)),
    ],
)
def test_chain_rule_matches_automatic_differentiation(family, link, group_sd):
    """The model has a scale and an unobserved top level, and some of its rows are separated."""
    origin = EXTENDED._replace(
        thresholds=np.r_[EXTENDED.thresholds, np.inf], gamma=np.r_[EXTENDED.gamma, [[0, 0]]], group_sd=group_sd
    )
    direction = jax.tree.map(np.zeros_like, origin)._replace(beta=np.array([1.0, 0.0]))
    rows = ROWS._replace(x=ROWS.x * np.c_[np.arange(6) >= 4, np.ones(6)])
    tangents = make_rows(seed=1)
    rng = np.random.default_rng(2)
    weights = rng.uniform(size=6)
    level_values = rng.normal(size=(6, 5))

    def compute_sums(coefficients):
        def compute_expectations(designs):
            limit = core.Limit(coefficients, direction)
            x, z, s, offset, *_ = designs
            probabilities = core.category_probabilities(limit, x, z, s=s, offset=offset, family=family, link=link)
            return (probabilities * level_values).sum(1)

        expectations = jnp.stack(jax.jvp(compute_expectations, (rows,), (tangents,)))
        return expectations @ weights, expectations

    expected = jax.device_get(jax.jit(jax.jacfwd(compute_sums, has_aux=True))(origin))
    differentiate = run_on_numpy(core.differentiate_expectations)
    for index, designs in enumerate([rows, rows._replace(tangents=tangents)]):
        actual = differentiate(core.Limit(origin, direction), designs, weights, level_values, family, link)
        for actual_values, expected_values in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
            assert_allclose(actual_values, expected_values[index], atol=1e-12)


@pytest.mark.parametrize("family", core.FAMILIES)
def test_gradient_of_an_almost_certain_event_is_accurate(family):
    params = core.Coefficients(np.array([50.0]), np.zeros(0), np.zeros((1, 0)))
    rows = core.RowArrays(x=np.zeros((1, 0)), z=np.zeros((1, 0)), s=None, offset=np.zeros(1))
    differentiate = run_on_numpy(core.differentiate_expectations)
    gradients, _ = differentiate(params, rows, np.ones(1), np.array([[1.0, 0.0]]), family, "logit")
    assert_allclose(gradients.thresholds, [np.exp(-50)], rtol=1e-12)
