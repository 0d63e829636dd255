"""State occupancy with random effects and scale effects, against integration of whole paths."""

import effect_oracle as oracle
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import ppojax

SUBJECT_COUNT = 90
DAYS = np.arange(1, 7)
AT = {"tx": [0, 1], "previous": 1}


def simulate_transitions():
    """Return transitions among four states, of which the last is absorbing."""
    rng = np.random.default_rng(0)
    subjects = np.arange(SUBJECT_COUNT)
    intercepts, slopes, site_effects = rng.normal(size=(3, SUBJECT_COUNT))
    states = [rng.integers(3, size=SUBJECT_COUNT)]
    for day in DAYS:
        predictors = (
            states[-1] - 0.5 * (subjects % 2) + intercepts + 0.5 * slopes * (day - 3) + site_effects[subjects // 6]
        )
        moved = np.digitize(predictors + rng.logistic(size=SUBJECT_COUNT), [0, 2, 6])
        states.append(np.where(states[-1] == 3, 3, moved))
    diary = ppojax.expand_grid({"day": [0, *DAYS], "id": subjects}).assign(y=np.ravel(states))
    return ppojax.transitions(diary.assign(tx=diary.id % 2, site=diary.id // 6), "id", "day", "y", absorbing=[3])


TRANSITIONS = simulate_transitions()


def multiply_transitions(model, params, tx, offsets):
    """Return the (paths, days, K) occupancy from state 1, given the (paths, days) `offsets`."""
    previous_slopes = dict(zip(model.x_names, params.beta))
    state_terms = np.array([0, previous_slopes["previous[T.1]"], previous_slopes["previous[T.2]"]])
    scale = 1 if params.zeta is None else np.exp(params.zeta[0] * tx)
    occupancy = np.tile([0.0, 1, 0, 0], (len(offsets), 1))
    by_day = []
    for day, day_offsets in zip(DAYS, offsets.T):
        predictors = state_terms + previous_slopes["tx"] * tx + previous_slopes["day"] * day + day_offsets[:, None]
        rows = oracle.compute_level_probabilities(params.thresholds, predictors, scale)
        occupancy = np.einsum("pj,pjk->pk", occupancy[:, :3], rows) + occupancy * [0, 0, 0, 1]
        by_day.append(occupancy)
    return np.stack(by_day, axis=1)


ONES = np.ones(len(DAYS))


@pytest.mark.parametrize(
    ("terms", "scale", "effect_design"),
    [
        ("", "~ tx", None),
        ("+ (1 | id)", "~ tx", np.c_[ONES]),
        ("+ (1 + day | id)", None, np.c_[ONES, DAYS]),
        ("+ (1 | site) + (1 | id)", None, np.c_[ONES, ONES]),
    ],
)
def test_occupancy_and_its_errors_equal_the_integral_over_paths(terms, scale, effect_design):
    model = ppojax.fit(f"y ~ previous + tx + day {terms}", TRANSITIONS, scale=scale)

    def compute_occupancy(params):
        offsets, weights = np.zeros((1, len(DAYS))), np.ones(1)
        if effect_design is not None:
            nodes, weights = oracle.build_normal_rule(oracle.compute_covariance(params), node_count=60)
            offsets = nodes @ effect_design.T
        return np.array([np.tensordot(weights, multiply_transitions(model, params, tx, offsets), 1) for tx in (0, 1)])

    def compute_gain(params):
        return np.diff(compute_occupancy(params)[..., 0].sum(1))

    params = oracle.get_parameters(model)
    chain = ppojax.Markov(model, "id", "day", absorbing=3)
    for table, function in [
        (chain.occupancy(AT), compute_occupancy),
        (chain.time_in(0, AT, difference=True), compute_gain),
    ]:
        assert_allclose(table.estimate, function(params).ravel(), atol=2e-5)
        assert_allclose(table.se, np.sqrt(oracle.compute_delta_variances(model, function)), rtol=1e-3)


@pytest.mark.parametrize("groups", [{"site": 2}, {"id": 13}])
def test_the_first_step_for_a_named_group_is_its_transition_probability(groups):
    model = ppojax.fit("y ~ previous + tx + day + (1 | site) + (1 | id)", TRANSITIONS)
    actual = ppojax.Markov(model, "id", "day", absorbing=3).occupancy(AT | groups).query("day == 1")
    expected = model.probabilities(AT | groups | {"day": 1})
    assert actual.random_effect.tolist() == expected.random_effect.tolist()
    assert_allclose(actual[["estimate", "se"]], expected[["estimate", "se"]], rtol=1e-3)


def test_a_named_subject_keeps_the_same_effects_at_every_time():
    model = ppojax.fit("y ~ previous + tx + day + (1 + day | id)", TRANSITIONS)
    effects = model.fit.effects_by_grouping[0].effect[[4, 9]]
    expected = multiply_transitions(model, oracle.get_parameters(model), 1, effects @ [ONES, DAYS])
    table = ppojax.Markov(model, "id", "day", absorbing=3).occupancy({"id": [4, 9], "tx": 1, "previous": 1})
    assert_allclose(table.estimate, expected.ravel(), atol=1e-10)


def test_a_posterior_integrates_the_paths_in_each_draw():
    model = ppojax.fit("y ~ previous + tx + day + (1 | site) + (1 | id)", TRANSITIONS)
    posterior, draws = oracle.build_posterior(model)
    sites = [2, 7]
    expected = []
    for params, (site_effects, _) in draws:
        nodes, weights = oracle.build_normal_rule([[params.group_sd[1] ** 2]], node_count=60)
        paths = [multiply_transitions(model, params, 1, (site_effects[site] + nodes) * ONES) for site in sites]
        expected.append(np.einsum("sptk,p->stk", paths, weights))
    table = ppojax.Markov(posterior, "id", "day", absorbing=3).occupancy({"site": sites, "tx": 1, "previous": 1})
    assert_allclose(table.estimate, np.mean(expected, axis=0).ravel(), atol=2e-5)


def test_a_grouping_that_changes_within_subjects_must_be_named():
    raters = (TRANSITIONS.y + pd.factorize(TRANSITIONS.id + TRANSITIONS.day)[0] % 3) % 5
    model = ppojax.fit("y ~ previous + tx + (1 | rater)", TRANSITIONS.assign(rater=raters))
    chain = ppojax.Markov(model, "id", "day", absorbing=3)
    with pytest.raises(ValueError, match="'rater' changes within subjects"):
        chain.occupancy(AT)
    assert np.isfinite(chain.occupancy(AT | {"rater": 1}).se).all()
