"""A replicate's draws depend only on the seed, its scenario and its index; other sources of randomness are refused."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import assert_close
from study_cases import SCENARIOS, assert_studies_equal, draw_sample, run_normal_study, summarise_sample

from ppojax import core, studies

ARM = np.arange(40) % 2


@pytest.mark.production_kernels
def test_draws_depend_only_on_the_seed_the_scenario_and_the_index():
    study = run_normal_study()
    first_means = study.results[0]["mean"]
    second_means = study.results[1]["mean"]
    assert_studies_equal(run_normal_study(chunk_size=37), study)
    second_scenario_study = studies.run(summarise_sample, SCENARIOS[1], 10, seed=3, keep=True)
    assert_close(second_scenario_study.results[0]["mean"], second_means[:10], 1e-14)
    assert_close(study.redraw(draw_sample, 777, scenario=1).mean(), second_means[777], 1e-14)
    assert not np.allclose(run_normal_study(seed=4).results[0]["mean"], first_means)
    assert abs(np.corrcoef(first_means, second_means)[0, 1]) < 0.15


@pytest.mark.slow
def test_padding_to_a_larger_trial_does_not_change_the_draws():
    small_trial = studies.Trial([0.5, 0.5], 2, 100, covariates=[studies.Normal(2)])
    large_trial = studies.Trial([0.5, 0.5], 2, 200, covariates=[studies.Normal(2)])
    expected = studies.operating_characteristics(small_trial, 20, keep=True).study
    actual = studies.operating_characteristics([small_trial, large_trial], 20, keep=True).study
    assert_close(actual.results[0]["beta"], expected.results[0]["beta"], 1e-9)


@pytest.mark.parametrize(
    "draw_noise",
    [
        np.random.default_rng(0).logistic,
        lambda size: np.random.default_rng(0).logistic(size=size),
        lambda size: np.array([random.gauss() for _ in range(size)]),
    ],
    ids=["generator", "seeded inside", "python"],
)
def test_random_numbers_that_tracing_would_make_constant_are_refused(draw_noise):
    def simulate_replicate(key, scenario):
        y = jnp.digitize(draw_noise(size=40), jnp.zeros(1))
        return {"beta": core.fit(y, ARM, n_levels=2).beta[0]}

    with pytest.raises(ValueError, match="NumPy"):
        studies.run(simulate_replicate, {}, 10)


def test_a_rare_event_from_a_numpy_generator_is_refused():
    rng = np.random.default_rng(0)
    with pytest.raises(ValueError, match="same data"):
        studies.run(lambda key, _: {"x": jax.random.normal(key) + rng.binomial(1, 1e-9)}, {}, 10)


def test_a_numpy_replicate_with_its_own_unseeded_generator_is_refused():
    with pytest.raises(ValueError, match="only its rng"):
        studies.run(studies.NumPy(lambda rng, _: {"u": np.random.default_rng().random()}), {}, 3)


def test_an_unseeded_global_generator_in_a_rare_branch_is_refused():
    replicate = studies.NumPy(lambda rng, _: {"u": random.random() if rng.random() < 0.01 else 0.0})
    with pytest.raises(ValueError, match="only its rng"):
        studies.run(replicate, {}, 1000)
