"""`studies.run`: its arguments, its summaries, and the fallback solver."""

import dataclasses
import pickle
from types import SimpleNamespace
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import assert_close
from study_cases import SCENARIOS, assert_studies_equal, draw_uniform, run_normal_study, summarise_sample

import ppojax
from ppojax import Status, core, studies
from ppojax.runtime import compiling

if TYPE_CHECKING:
    from collections.abc import Mapping

ARM = np.arange(40) % 2


def test_streamed_summaries_equal_those_of_the_kept_results():
    study = run_normal_study(chunk_size=64)
    results = study.results[0]
    moments = study.tallies[0].moments
    assert_close(moments["ends"].mean, results["ends"].mean(0))
    assert_close(moments["log"].sd, np.nanstd(results["log"], ddof=1))
    assert study.tallies[1].counts()["BOUNDARY"] == study.results[1]["status"].sum() > 0
    record = next(record for record in study.records() if record["result"] == "log")
    assert record["not_finite"] == np.isnan(results["log"]).sum() > 400
    assert record["shift"] == 0
    assert run_normal_study(keep=False).results is None


def test_a_pickled_study_keeps_all_but_its_function():
    study = run_normal_study(chunk_size=64)
    restored = pickle.loads(pickle.dumps(study))
    assert_studies_equal(restored, study)
    assert restored.examples(1) == study.examples(1) != {}
    assert restored.scenarios == SCENARIOS
    assert restored.function is None


@dataclasses.dataclass
class ShiftedTotal:
    n: int
    mean: float

    def __call__(self, key, scenario):
        return {"total": jnp.full(scenario.n, scenario.mean + self.mean).sum()}


def test_dataclasses_serve_as_scenarios_and_as_functions():
    function = ShiftedTotal(n=0, mean=1.0)
    scenario = ShiftedTotal(n=3, mean=2.0)
    (record,) = studies.run(function, scenario, 4).records()
    assert record["mean"] == 9
    assert record["scenario_mean"] == 2


def test_the_annotations_of_a_function_are_not_evaluated():
    def simulate_replicate(key, scenario: Mapping):
        return draw_uniform(key, scenario)

    assert studies.run(simulate_replicate, {}, 10).records() == studies.run(draw_uniform, {}, 10).records()


def test_counts_may_be_whole_floats():
    def count_rows(key, scenario):
        return {"rows": scenario.weights.sum()}

    study = studies.run(count_rows, studies.sizes([20.0]), 1e1, seed=2.0, chunk_size=np.float64(5))
    assert study.tallies[0].replicates == 10
    assert study.seed == 2
    assert study.tallies[0].moments["rows"].mean == 20
    with pytest.raises(ValueError, match=r"replicates must be a whole number.*2\.5"):
        studies.run(count_rows, {}, 2.5)


def test_integers_and_sizes_share_executables(monkeypatch, tmp_path):
    compilations = []
    get_compiler_options = compiling.get_compiler_options

    def record_compilation(*arguments, **options):
        compilations.append(arguments)
        return get_compiler_options(*arguments, **options)

    def compute_total(key, scenario):
        return {"sum": scenario["effect"] * scenario["n"].weights.sum()}

    monkeypatch.setattr(compiling, "get_compiler_options", record_compilation)
    scenarios = studies.grid(n=studies.sizes([20, 25, 30, 500, 1000]), effect=[0, 1, 2])
    table = studies.run(compute_total, scenarios, 3).frame()
    assert len(compilations) == 2
    assert_close(table["mean"], table.n * table.effect)

    # The added size would change the padding of the others, which the saved study must keep.
    studies.run(compute_total, studies.grid(n=studies.sizes([20, 30]), effect=[1]), 3, folder=tmp_path)
    extended = studies.run(compute_total, studies.grid(n=studies.sizes([20, 30, 1000]), effect=[1]), 3, folder=tmp_path)
    assert_close(extended.frame()["mean"], [20, 30, 1000])


def draw_outcome(key):
    return jax.random.bernoulli(key, 0.05 + 0.4 * ARM)


def estimate_slope(key):
    return core.fit(draw_outcome(key), ARM, n_levels=2, careful=False).beta[0]


def fit_table_in_closed_form(data, spec, use_fallback):
    """Stand in for the solvers on a 2 x 2 table. Like them, it resolves separation only with `use_fallback`."""
    y = data.rows.y.ravel()[: len(ARM)]
    log_odds = [jax.scipy.special.logit(y[np.flatnonzero(arm == ARM)].mean(dtype=float)) for arm in (0, 1)]
    slope = log_odds[1] - log_odds[0]
    is_finite = jnp.isfinite(slope)
    status = jnp.where(is_finite, Status.CONVERGED, Status.SEPARATED if use_fallback else Status.NOT_CONVERGED)
    return SimpleNamespace(beta=jnp.where(is_finite | use_fallback, slope, jnp.nan)[None], status=status)


@pytest.mark.parametrize(
    ("compute_slope", "has_mock_solver"),
    [
        (estimate_slope, False),
        (jax.jit(estimate_slope), True),
        (lambda key: jax.lax.map(lambda key: estimate_slope(key), key[None])[0], True),
    ],
    ids=["plain", "jit", "loop"],
)
def test_a_fit_gets_the_fallback_solver_even_if_its_status_is_not_returned(compute_slope, has_mock_solver, monkeypatch):
    if has_mock_solver:  # The cases differ only in how the runner finds the fit, so one compiles the real solvers.
        monkeypatch.setattr("ppojax.core.api._fit_one", fit_table_in_closed_form)
    study = studies.run(lambda key, _: {"beta": compute_slope(key)}, {}, 64, keep=True)
    slopes = study.results[0]["beta"]
    outcomes = np.array([study.redraw(lambda key, _: draw_outcome(key), index) for index in range(64)])
    is_separated = ~outcomes[:, ARM == 0].any(1)
    assert is_separated.any()
    assert np.array_equal(slopes == np.inf, is_separated)
    assert not np.isnan(slopes).any()


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda key, _: 1.0, {}, "dict"),
        (lambda key, _: {"smoking_status": 0.7}, {}, "named as a status"),
        (summarise_sample, {"replicates": 0}, "replicates"),
        (summarise_sample, {"seed": -1}, "seed"),
    ],
)
def test_invalid_arguments_are_refused(function, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        studies.run(function, SCENARIOS, **{"replicates": 5, **options})


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda key, _: {"fit": {"beta": 1.0}}, "'fit' must be a real number.*'beta'.*name of its own"),
        (lambda key, _: {"method": "po"}, "'method' must be a real number.*'po'"),
        (lambda key, _: {"z": 1j}, "'z' must be a real number"),
        (lambda key, _: {"po": studies.Estimate("a", 1, 0)}, "'po.estimate' must be a real number"),
        (lambda key, _: {"fit": ppojax.fit_batch(jax.random.randint(key, (1, 9), 0, 2)).loglik}, "studies.NumPy"),
        (lambda key, _: {"high": 1 if jax.random.uniform(key) > 0.5 else 0}, "decide an `if`.*studies.NumPy"),
        ("simulate", "function must be.*'simulate'"),
    ],
)
def test_the_error_for_a_function_that_cannot_be_traced_names_the_cause(function, message):
    with pytest.raises(TypeError, match=message):
        studies.run(function, {}, 4)
