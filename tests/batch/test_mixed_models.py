"""Random slopes, and nested and crossed groupings, against brute-force integration and a dense Laplace formula."""

import dataclasses

import jax
import numpy as np
import pytest
from cases import assert_close
from mixed_oracle import N_LEVELS, simulate_model
from variant_oracle import compute_gradient, compute_hessian

from ppojax import Prior, RandomEffects, Status, fit_batch

EXTENSIONS = [
    ("slope", ("z", "offset", "high"), {"link": "probit"}),
    ("slope", ("s",), {"link": "cloglog"}),
    ("nested", ("s",), {"family": "adjacent_category"}),
    ("independent", ("z",), {"family": "continuation_ratio"}),
]


def check_maximum(model, fits, compute_log_likelihood, tolerance):
    """Check the value, the estimates in standard errors, and the relative errors of the standard errors."""
    assert fits.status[0] == Status.CONVERGED
    parameters = model.flatten(fits)
    assert abs(compute_log_likelihood(parameters) - fits.loglik[0]) < tolerance
    covariance = np.linalg.inv(-compute_hessian(compute_log_likelihood, parameters, step=3e-3))
    errors = np.sqrt(np.diag(covariance))
    step = covariance @ compute_gradient(compute_log_likelihood, parameters, step=3e-4)
    assert np.abs(step / errors).max() < tolerance
    assert_close(model.flatten(fits.se) / errors, np.ones(len(errors)), max(tolerance, 3e-4))


@pytest.mark.parametrize(
    ("structure", "features", "options"),
    [(name, (), {}) for name in ("intercept", "slope only", "slope", "nested slope", "crossed", "crossed slopes")]
    + EXTENSIONS,
    ids=str,
)
def test_the_laplace_fit_maximises_the_dense_approximation(structure, features, options):
    model = simulate_model(structure, features, **options)
    check_maximum(model, model.fit(quadrature_nodes=1), model.compute_laplace, 1e-5)


@pytest.mark.parametrize(
    ("structure", "features", "options"),
    [(name, (), {}) for name in ("slope only", "slope", "nested")]
    + [pytest.param(*case, marks=pytest.mark.slow) for case in EXTENSIONS],
    ids=str,
)
def test_the_default_fit_maximises_the_integral(structure, features, options):
    model = simulate_model(structure, features, **options)
    check_maximum(model, model.fit(), model.integrate, 0.01)  # the documented tolerance of the quadrature


@pytest.mark.parametrize("structure", ["two slopes", "nested slope", "three tiers"])
def test_three_effects_have_the_value_of_the_integral(structure):
    model = simulate_model(structure)
    fits = model.fit()
    assert abs(model.integrate(model.flatten(fits)) - fits.loglik[0]) < 0.02


def test_quadrature_adds_nodes_for_large_sds():
    model = simulate_model("slope", sd=3.0)
    fits = model.fit()
    coarse_fits = model.fit(quadrature_nodes=5)
    assert abs(model.integrate(model.flatten(fits), spacing=0.1) - fits.loglik[0]) < 0.01
    assert abs(model.integrate(model.flatten(coarse_fits), spacing=0.1) - coarse_fits.loglik[0]) > 0.03


@pytest.mark.parametrize("structure", ["slope", "nested slope", "crossed slopes"])
def test_predicted_effects_are_the_conditional_modes(structure):
    model = simulate_model(structure)
    fits = model.fit()
    _, modes, covariance = model.find_modes(model.flatten(fits))
    assert_close(np.concatenate([groups.effect.ravel() for groups in fits.groups]), modes)
    assert_close(np.concatenate([groups.se.ravel() for groups in fits.groups]), np.sqrt(np.diag(covariance)))


@pytest.mark.parametrize("quadrature_nodes", [None, 1])
def test_a_prior_is_added_to_the_integral(quadrature_nodes):
    model = simulate_model("slope")
    fits = model.fit(prior=Prior(beta=(0, 0.2)), quadrature_nodes=quadrature_nodes)
    compute_log_likelihood = model.compute_laplace if quadrature_nodes else model.integrate
    gradient = compute_gradient(compute_log_likelihood, model.flatten(fits), step=3e-4)
    expected = np.zeros(len(gradient))
    expected[N_LEVELS - 1] = fits.beta[0, 0] / 0.2**2
    assert_close(gradient, expected, 0.01)


def replace_first_term(model, **changes):
    return dataclasses.replace(model, random=[model.random[0]._replace(**changes), *model.random[1:]])


def test_a_shift_and_a_change_of_units_only_transform_the_covariance():
    model = simulate_model("slope")
    fits = model.fit()
    moved = replace_first_term(model, slopes=1000 * model.random[0].slopes + 20_000).fit()
    assert_close(moved.loglik, fits.loglik, 1e-9)
    assert_close(np.r_[moved.beta, moved.se.beta], np.r_[fits.beta, fits.se.beta], 1e-7)
    transform = np.array([[1, 20_000], [0, 1000]])
    covariance, moved_covariance = (
        result.group_correlation[0] * np.outer(result.group_sd, result.group_sd) for result in (fits, moved)
    )
    assert_close(transform @ moved_covariance @ transform.T, covariance)


@pytest.mark.parametrize("structure", ["slope", "nested", "crossed"])
def test_row_order_group_codes_and_the_direction_of_y_do_not_matter(structure):
    model = simulate_model(structure)
    fits = model.fit()
    order = np.random.default_rng(0).permutation(len(model.y))
    random = [
        term._replace(
            group=term.n_groups - term.group[order],  # group 0 then has no row
            n_groups=term.n_groups + 1,
            slopes=None if term.slopes is None else term.slopes[order],
        )
        for term in model.random
    ]
    mirrored = dataclasses.replace(model, y=N_LEVELS - 1 - model.y[order], x=model.x[order], random=random).fit()
    assert_close(mirrored.loglik, fits.loglik, 1e-9)
    assert_close(
        np.c_[-mirrored.beta, mirrored.se.beta, mirrored.group_sd], np.c_[fits.beta, fits.se.beta, fits.group_sd]
    )
    assert_close(-mirrored.groups[0].effect[:, :0:-1], fits.groups[0].effect)


@pytest.mark.parametrize("quadrature_nodes", [None, 1])
@pytest.mark.parametrize("weight_kind", ["frequency", "group"])
def test_counts_equal_repeated_rows(weight_kind, quadrature_nodes):
    model = simulate_model("nested")
    site, patient = (term.group for term in model.random)
    counts = 1 + (site if weight_kind == "group" else np.arange(len(site))) % 2
    fits = model.fit(weights=counts, weight_kind=weight_kind, quadrature_nodes=quadrature_nodes)

    rows = np.r_[: len(site), np.flatnonzero(counts == 2)]
    is_new_group = (np.arange(len(rows)) >= len(site)) & (weight_kind == "group")
    random = [
        RandomEffects(site[rows] + 8 * is_new_group),
        RandomEffects(patient[rows] + 32 * is_new_group, nested=True),
    ]
    repeated = fit_batch(model.y[None, rows], model.x[rows], random=random, quadrature_nodes=quadrature_nodes)
    assert_close(repeated.loglik, fits.loglik)
    assert_close(model.flatten(repeated), model.flatten(fits))
    assert_close(model.flatten(repeated.se), model.flatten(fits.se))


@pytest.mark.parametrize("structure", ["independent", "nested", "crossed"])
def test_an_sd_of_zero_gives_the_fit_without_that_effect(structure):
    zero_counts = 0
    for seed in range(4):
        model = simulate_model(structure, seed=seed, sd=0.0)
        fits = model.fit()
        is_zero = fits.group_sd[0] == 0
        assert fits.status[0] == (Status.BOUNDARY if is_zero.any() else Status.CONVERGED)
        assert (np.isnan(fits.se.group_sd[0]) == is_zero).all()
        if is_zero.all():
            zero_counts += 1
            plain = fit_batch(model.y[None], model.x)
            assert_close(np.c_[fits.loglik, fits.beta, fits.se.beta], np.c_[plain.loglik, plain.beta, plain.se.beta])
    assert zero_counts > 0


def test_a_perfect_correlation_is_a_boundary_with_the_errors_of_one_effect():
    model = simulate_model("slope", sd=0.0)
    (term,) = model.random
    rng = np.random.default_rng(1)
    # Each group's slope is its intercept, and its rows are so evenly spread that they vary less than by chance.
    errors = np.tile([-1.5, -0.5, 1.5, 0.5, 1.5, 0.5, -1.5, -0.5], term.n_groups)
    model.y = np.digitize(rng.normal(size=term.n_groups)[term.group] * (1 + term.slopes[:, 0]) + errors, [-1, 0, 1])
    fits = model.fit()
    assert fits.status[0] == Status.BOUNDARY
    assert fits.group_correlation[0, 0, 1] == 1
    assert np.isnan(fits.se.group_correlation).all()

    def compute_log_likelihood(parameters):
        return model.integrate(np.r_[parameters, 1 - 1e-12], spacing=0.35)

    parameters = model.flatten(fits)[:-1]
    expected = np.sqrt(np.diag(np.linalg.inv(-compute_hessian(compute_log_likelihood, parameters, step=3e-3))))
    assert_close(model.flatten(fits.se)[:-1] / expected, np.ones(len(expected)), 0.01)


def test_one_bad_data_set_leaves_the_others_alone():
    model = simulate_model("nested slope", row_count=128)
    site, patient = model.random
    y, sites, slopes = (np.stack([values] * 6) for values in (model.y, site.group, patient.slopes))
    sites[1, 0] = 1  # a patient is then in two sites
    slopes[2, 0] = np.nan
    slopes[3] = 2.0
    sites[4, 0] = -1
    y[5] = 3 * (model.x[:, 0] > 3)
    random = [site._replace(group=sites), patient._replace(slopes=slopes)]
    fits = fit_batch(y, model.x, random=random, quadrature_nodes=1)
    invalid = Status.INVALID_DATA
    assert fits.status[1:].tolist() == [invalid, invalid, Status.SINGULAR, invalid, Status.SEPARATED]
    alone = model.fit(quadrature_nodes=1)
    assert fits.status[0] == alone.status[0] <= Status.BOUNDARY
    assert_close(np.r_[fits.beta[0], fits.group_sd[0]], np.r_[alone.beta[0], alone.group_sd[0]], 1e-9)


def test_data_sets_may_differ_in_length():
    models = [simulate_model("nested slope", seed=index, row_count=count) for index, count in enumerate((160, 192))]
    random = [
        RandomEffects([model.random[0].group for model in models]),
        RandomEffects(
            [model.random[1].group for model in models],
            slopes=[model.random[1].slopes for model in models],
            nested=True,
        ),
    ]
    fits = fit_batch([model.y for model in models], [model.x for model in models], random=random)
    for index, model in enumerate(models):
        expected = model.fit()
        actual = jax.tree.map(lambda values, index=index: values[index], (fits.loglik, fits.beta, fits.group_sd))
        assert_close(np.hstack(actual), np.c_[expected.loglik, expected.beta, expected.group_sd][0])


@pytest.mark.parametrize("quadrature_nodes", [None, 1])
def test_a_slope_that_groups_cannot_identify_is_not_converged(quadrature_nodes):
    model = simulate_model("intercept")
    arm = model.random[0].group[:, None] % 2.0  # the two arms' variances cannot determine three parameters
    fits = replace_first_term(model, slopes=arm).fit(quadrature_nodes=quadrature_nodes)
    # The error of quadrature tilts the ridge of equal maxima, so the solver may follow it until its iteration limit.
    assert fits.status[0] in ([Status.SINGULAR] if quadrature_nodes == 1 else [Status.SINGULAR, Status.NOT_CONVERGED])
    assert np.isnan(fits.group_sd).all()


GROUP = np.arange(12) // 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"random": RandomEffects(GROUP), "group": GROUP}, "not both"),
        ({"random": [RandomEffects(GROUP, nested=True)]}, "previous entry"),
        ({"random": [RandomEffects(GROUP, intercept=False)]}, "needs slopes"),
        ({"random": [RandomEffects(GROUP, correlated=(1, 1))]}, "add up to the 1 effects"),
        ({"random": [RandomEffects(GROUP, slopes=np.ones(12))]}, "slopes must have shape"),
        ({"random": [RandomEffects(GROUP, slopes=np.ones((12, 12)))]}, "the limit is 12"),
        ({"random": [RandomEffects(GROUP)] * 2, "quadrature_nodes": 7}, "must be None or 1"),
        ({"random": [RandomEffects(GROUP)] * 2, "weights": GROUP, "weight_kind": "group"}, "crossed groupings"),
        ({"group": GROUP, "quadrature_nodes": 2}, "from 3 to 200"),
        ({"quadrature_nodes": 1}, "needs random effects"),
    ],
)
def test_invalid_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        fit_batch([np.arange(12) % 3], **options)
