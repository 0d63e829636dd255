"""A study returns what its replicate function computes, whichever executables are cached or shared."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import assert_close

from ppojax import core, studies
from ppojax.runtime import compiling, memory_cache
from ppojax.studies.running import tracing
from ppojax.studies.running.estimates import flatten_results

# These arrays are too large for JAX to embed in a module.
LARGE_ARRAYS = dict(zip(range(-3, 4), np.random.default_rng(0).normal(size=(7, 400))))


def solve_for_root(root):
    return jax.lax.custom_root(
        lambda value: value - root,
        jnp.zeros(()),
        solve=lambda residual, start: start - residual(start),
        tangent_solve=lambda linear_function, value: value / linear_function(1.0),
    )


def run_doubling_loop(limit, start):
    return jax.lax.while_loop(lambda value: value < limit, lambda value: 2 * value + 0.1, start)


def run_recurrence(start, scenario):
    def take_step(carry, increment):
        return carry * scenario["x"] + increment, carry

    _, history = jax.lax.scan(take_step, start, jnp.arange(3.0), reverse=scenario["flag"])
    return history


def differentiate_loop(point, scenario):
    def run_loop(value):
        return jax.lax.fori_loop(0, 3, lambda _, carry: jax.nn.relu(carry * value + scenario["x"]), value)

    return jax.grad(run_loop)(point)


def compute_reciprocal(denominator):
    try:
        return 1 / denominator
    except ZeroDivisionError:
        return -1.0


# Functions of a uniform draw `u` and a scenario `s`. Each would have another value if it received tracers in place of
# the scenario's Python values, or if it ran in another scenario's executable.
EXPRESSIONS = {
    "negative power": lambda u, s: u * 2 ** s["k"],
    "overflow": lambda u, s: u * float(1000 ** abs(3 * s["k"])),
    "sum of comparisons": lambda u, s: u + ((s["x"] > 0) + (s["k"] > 0)),
    "type check": lambda u, s: u + isinstance(s["x"], int),
    "weak type": lambda u, s: jnp.float32(0.1) * s["x"],
    "python branch": lambda u, s: jnp.sin(u) if s["x"] > 0.5 else jnp.cos(u),
    "exception": lambda u, s: u * compute_reciprocal(s["k"]),
    "math and numpy": lambda u, s: u * math.exp(s["x"]) + np.round(s["x"], 1),
    "signed zero": lambda u, s: jnp.copysign(u, 0.0 * s["k"]),
    "exact division": lambda u, s: (jnp.arange(20.0) / (10 + 0.0 * s["x"]) == 0.3).sum(),
    "shape": lambda u, s: (u * jnp.arange(4 + s["k"])).sum(),
    "text": lambda u, s: u * len(s["name"]),
    "digitize": lambda u, s: jnp.digitize(jnp.floor(2 * u), jnp.ones(1), right=s["flag"]),
    "searchsorted": lambda u, s: jnp.searchsorted(jnp.arange(3), jnp.int32(3 * u), "left" if s["flag"] else "right"),
    "custom root": lambda u, s: u + solve_for_root(1.0 * s["x"]),
    "scan": run_recurrence,
    "while": lambda u, s: run_doubling_loop(5.0 + s["k"], u),
    "cond": lambda u, s: jax.lax.cond(u > 0.5, lambda: u * s["x"], lambda: u - s["k"]),
    "gradient": differentiate_loop,
    "inner jit": lambda u, s: jax.jit(lambda v: v * s["x"] + jnp.sum(v * LARGE_ARRAYS[s["k"]]))(u),
    "large constant": lambda u, s: jnp.sum(u * LARGE_ARRAYS[s["k"]]),
    "array": lambda u, s: u * s["array"],
}


def draw_scenario(rng):
    return {
        "k": int(rng.integers(-3, 4)),
        "x": [0, 1, -0.25, 0.75, 1.0, 2.5][rng.integers(6)],
        "flag": bool(rng.integers(2)),
        "name": "ab"[: rng.integers(1, 3)],
        "array": rng.normal(size=2),
    }


def assert_results_equal_reruns(study, indices):
    for scenario_index, results in enumerate(study.results):
        for index in indices:
            expected_results = flatten_results(study.rerun(index, scenario_index), np)
            assert results.keys() == expected_results.keys()
            for name, expected in expected_results.items():
                tolerance = 1e-6 if expected.dtype == np.float32 else 1e-9
                assert results[name].dtype == expected.dtype, name
                np.testing.assert_allclose(results[name][index], expected, rtol=tolerance, atol=1e-12, err_msg=name)


@pytest.mark.parametrize("seed", range(3))
def test_every_kept_result_equals_its_rerun_whatever_the_other_scenarios(seed):
    rng = np.random.default_rng(seed)
    for names in np.array_split(rng.permutation(list(EXPRESSIONS)), 6):

        def simulate_replicate(key, scenario, names=names):
            uniform = jax.random.uniform(key)
            return {str(name): EXPRESSIONS[name](uniform, scenario) for name in names}

        scenarios = [draw_scenario(rng) for _ in range(3)]
        joint_study = studies.run(simulate_replicate, scenarios, 4, seed=seed, keep=True)
        with jax.disable_jit():  # Otherwise each rerun would compile its loops and branches again.
            assert_results_equal_reruns(joint_study, [0, 3])
        last_scenario_study = studies.run(simulate_replicate, scenarios[-1], 4, seed=seed, keep=True)
        np.testing.assert_equal(last_scenario_study.results[0], joint_study.results[-1])


@pytest.mark.slow
def test_rerun_also_uses_the_fallback_solver():
    arm = np.arange(40) % 2

    def simulate_replicate(key, scenario):
        y = jax.random.bernoulli(key, scenario["risk"] + 0.4 * arm)
        fit = core.fit(y, arm, n_levels=2, careful=False)
        return {"status": fit.status, "po": studies.Estimate(fit.beta[0], fit.se.beta[0], 0.0)}

    study = studies.run(simulate_replicate, studies.grid(risk=[0.02, 0.3]), 16, keep=True)
    assert study.tallies[0].counts()["SEPARATED"] > 0
    assert_results_equal_reruns(study, range(16))


def simulate_mean(function, directory):
    return studies.run(function, {}, 4, folder=directory).tallies[0].moments["value"].mean


@pytest.mark.parametrize(
    ("name", "original_settings", "edited_settings"),
    [
        ("digitize", {"flag": False}, {"flag": True}),
        ("searchsorted", {"flag": False}, {"flag": True}),
        ("custom root", {"x": 1.0}, {"x": 2.0}),
        ("inner jit", {"x": 1.0, "k": 1}, {"x": 1.0, "k": 2}),
        ("large constant", {"k": 1}, {"k": 2}),
    ],
)
def test_an_edit_invalidates_the_disk_cache_and_a_saved_study(
    name, original_settings, edited_settings, tmp_path, monkeypatch
):
    def make_replicate(settings):
        return lambda key, _: {"value": EXPRESSIONS[name](0.5 + 0.1 * jax.random.uniform(key), settings)}

    original_mean = simulate_mean(make_replicate(original_settings), tmp_path)
    # Only the disk cache remains, as in a new process.
    monkeypatch.setattr(compiling, "_executables", memory_cache.ExecutableCache())
    monkeypatch.setattr(tracing, "_computations", memory_cache.LruCache())
    assert simulate_mean(make_replicate(original_settings), tmp_path) == original_mean

    edited_study = studies.run(make_replicate(edited_settings), {}, 4, keep=True)
    assert_results_equal_reruns(edited_study, [0])
    assert edited_study.tallies[0].moments["value"].mean != original_mean
    with pytest.raises(ValueError, match="computes something else"):
        simulate_mean(make_replicate(edited_settings), tmp_path)


def test_a_study_resumes_after_a_jitted_helper_is_renamed(tmp_path):
    def make_replicate(helper_name):
        def scale_value(value):
            return 2 * value

        scale_value.__name__ = helper_name
        return lambda key, _: {"value": jax.jit(scale_value)(jax.random.uniform(key))}

    expected = simulate_mean(make_replicate("double"), tmp_path)
    assert simulate_mean(make_replicate("twice"), tmp_path) == expected


def test_a_captured_array_may_be_mutated_between_scenarios():
    values = np.ones(1000)

    def simulate_replicate(key, scenario):
        values[0] = scenario["first"]
        return {"value": jnp.sum(values)}

    study = studies.run(simulate_replicate, studies.grid(first=[1.0, 2.0, 3.0]), 4)
    assert_close([tally.moments["value"].mean for tally in study.tallies], [1000, 1001, 1002])


def test_a_function_that_needs_jax_arrays_receives_them():
    def simulate_replicate(key, scenario):
        updated_effects = scenario["effects"].at[0].set(scenario["first"].astype(float))
        first_index = jax.random.randint(key, (), 0, 2)
        second_index = jax.random.bernoulli(key).astype(int)
        return {"value": updated_effects[first_index] + scenario["effects"][second_index]}

    study = studies.run(simulate_replicate, studies.grid(effects=[np.full(2, 0.1)], first=[0.1, 0.7]), 4, keep=True)
    np.testing.assert_array_equal(study.results[0]["value"], 0.2)
    assert_results_equal_reruns(study, range(4))


def test_scenarios_that_differ_in_constants_share_one_computation():
    names = ["negative power", "math and numpy", "while", "cond", "gradient", "large constant", "array"]

    def simulate_replicate(key, scenario):
        return {name: EXPRESSIONS[name](jax.random.uniform(key), scenario) for name in names}

    scenarios = studies.grid(k=[-2, -1], x=[0.5, 1.5], array=[np.zeros(2), np.ones(2)])
    traces = [tracing.TracedReplicate(simulate_replicate, scenario, array_pool={}) for scenario in scenarios]
    assert len({trace.computation for trace in traces}) == 1
