"""Time scripts and single calls, as a user would wait for them: python bench/latency.py [SECTION ...]

Large batches are in race.py.
"""

import itertools
import subprocess
import sys
import warnings
from collections.abc import Callable
from functools import partial

import jax
import pandas as pd
from timing import read_peak_megabytes, run_in_new_process, time_calls, time_cold_and_cached, use_empty_cache
from workloads import CONTROL, ODDS_RATIO, simulate_regressions, simulate_tables

import ppojax
from ppojax import core, studies

CISPLATIN = {"tx": [0] * 6 + [1] * 6, "y": [*range(6)] * 2, "n": [43, 39, 13, 22, 15, 29, 7, 7, 3, 12, 15, 14]}
FORMULA = "y ~ tx + a + b"
ARMS = {"tx": [0, 1]}

# It prints its own seconds, which exclude the imports.
ANALYSIS_SCRIPT = """
import time, numpy as np, ppojax, ppojax.analysis.fitting
rng = np.random.default_rng(0)
frame = {"tx": np.arange(300) % 2, "a": rng.normal(size=300), "b": rng.normal(size=300), "y": rng.integers(0, 7, 300)}
start_time = time.perf_counter()
model = ppojax.fit("y ~ tx + a + b", frame)
model.summary()
model.test()
model.po_test()
model.coefficients(interval="profile")
model.mean({"tx": [0, 1]}, difference=True)
print(time.perf_counter() - start_time)
"""


def simulate_frame(row_count: int, n_levels: int) -> pd.DataFrame:
    workload = simulate_regressions(size=1, n=row_count, p=3, n_levels=n_levels)
    return pd.DataFrame(workload.x[0], columns=["tx", "a", "b"]).assign(y=workload.y[0])


def report_call_times(label: str, function: Callable[[], object]) -> None:
    timing = time_calls(function, repeats=3)
    print(f"{label:62}{timing.first_seconds:8.2f} s first {1000 * timing.warm_seconds:10.1f} ms warm", flush=True)


def print_process_times(label: str, cold_seconds: float, cached_seconds: float) -> None:
    print(f"{label:62}{cold_seconds:8.2f} s cold {cached_seconds:6.2f} s cached", flush=True)


def measure_study_megabytes(replicates: int) -> float:
    studies.operating_characteristics(studies.Trial(CONTROL, ODDS_RATIO, 700), replicates, progress=False)
    return read_peak_megabytes()


def time_analysis_script() -> float:
    return float(subprocess.check_output([sys.executable, "-c", ANALYSIS_SCRIPT]))


def time_processes() -> None:
    """Print the cold and cached times of whole processes, and the peak memory of two studies."""
    control = ",".join(map(str, CONTROL))
    power_command = f"-m ppojax power --control {control} --odds-ratio {ODDS_RATIO} --n 700 --replicates 1000000"
    fit_script = f"import ppojax; print(ppojax.fit('y ~ tx', {CISPLATIN}, weights='n').summary())"
    python_arguments = {
        "import ppojax": ["-c", "import ppojax"],
        "a fit and its summary": ["-c", fit_script],
        "ppojax power, a million replicates": power_command.split(),
    }
    for label, arguments in python_arguments.items():
        print_process_times(f"{label}, whole process", *time_cold_and_cached([sys.executable, *arguments]))

    with use_empty_cache():
        cold_seconds = time_analysis_script()
        cached_seconds = time_analysis_script()
    print_process_times("a whole analysis, excluding imports", cold_seconds, cached_seconds)

    for replicates in (1_000_000, 10_000_000):
        label = f"peak memory of {replicates:,} replicates"
        print(f"{label:62}{run_in_new_process(measure_study_megabytes, replicates):8.0f} MB")


def compute_risk_ratio(_: object, probabilities: jax.Array) -> jax.Array:
    """Return the probability of the first level at the second setting, divided by that at the first setting."""
    return probabilities[1, 0] / probabilities[0, 0]


def time_analysis(row_count: int) -> None:
    """Print the times of a formula fit to `row_count` rows, and of the model's methods."""
    frame = simulate_frame(row_count, n_levels=7)
    prefix = f"n = {row_count:,}"
    # Each of five calls has 2% fewer rows, so that the warm time shows whether a similar size reuses the executable.
    row_counts = itertools.cycle(range(row_count, row_count * 9 // 10, -row_count // 50))
    report_call_times(f"{prefix}: fit, on fewer rows each time", lambda: ppojax.fit(FORMULA, frame[: next(row_counts)]))
    model = ppojax.fit(FORMULA, frame)
    calls = {
        "summary": model.summary,
        "predict": lambda: model.predict(frame),
        "Wald, score and LR tests": model.test,
        "tests of PO": model.po_test,
        "profile intervals": lambda: model.coefficients(interval="profile"),
        "sandwich errors": lambda: model.robust().coefficients(),
        "difference in means, averaged over the sample": lambda: model.mean(ARMS, difference=True),
        "a risk ratio": lambda: model.effect(ARMS, "risk_ratio", 3),
        "three simultaneous contrasts": lambda: model.contrast({"a": [0, 1, 2]}, simultaneous=True),
        "an average slope": lambda: model.slopes("a", levels=3),
        "a user's function": lambda: model.estimate(compute_risk_ratio, ARMS),
        "residuals": model.residuals,
        "five imputations, pooled": lambda: ppojax.pool(FORMULA, [frame] * 5).coefficients(),
        "validation, 50 refits": lambda: model.validate(50),
    }
    for label, function in calls.items():
        report_call_times(f"{prefix}: {label}", function)


def time_other_calls() -> None:
    """Print the times of a quantile, a bootstrap, fits on the boundary and concordance probabilities."""
    continuous_model = ppojax.fit(FORMULA, simulate_frame(2000, n_levels=2000))
    report_call_times(
        "a median and its interval, 2,000 distinct values", lambda: continuous_model.quantile({"tx": 1, "a": 0, "b": 0})
    )

    cisplatin_model = ppojax.fit("y ~ tx", CISPLATIN, weights="n")
    report_call_times("2,000 bootstrap refits of cisplatin", lambda: cisplatin_model.bootstrap(2000).coefficients())

    tables = simulate_tables(10_000, n=100, control=[0.3, 0.02, 0.3, 0.03, 0.2, 0.03, 0.12])

    def fit_sparse_tables() -> ppojax.BatchFit:
        return ppojax.fit_batch(tables.y, z=tables.x, weights=tables.weights, progress=False)

    report_call_times("10,000 sparse free PPO tables", fit_sparse_tables)
    print(f"  {fit_sparse_tables()}")

    samples = simulate_regressions(size=10_000, n=500, p=1, n_levels=7)
    report_call_times("concordance of 10,000 x 500 rows", lambda: ppojax.concordance(samples.y, samples.x[..., 0]))


def time_trials() -> None:
    """Print the times of three simulation studies."""
    trials = {
        "with a covariate": studies.Trial(CONTROL, ODDS_RATIO, 700, covariates=[studies.Normal(2)]),
        "of the Markov example": studies.MarkovTrial(
            thresholds=[3.5, 8.3, 12],
            previous=[0, 5.8, 10, 0],
            time_slopes=[-0.02, -0.01, 0],
            odds_ratio=0.75,
            n=300,
            times=28,
            start=[0, 0.75, 0.25, 0],
            absorbing=[3],
        ),
    }
    for label, trial in trials.items():
        run_study = partial(studies.operating_characteristics, trial, 10_000, progress=False)
        report_call_times(f"10,000 trials {label}", run_study)
    report_call_times("the experiment as a study, 18,400 samples", lambda: studies.beta_vs_c(200, progress=False))


def time_vmapped_fit(careful: bool) -> None:
    workload = simulate_regressions(size=2000, n=500, p=5, n_levels=7)

    @jax.jit
    @jax.vmap
    def compute_standard_errors(y: jax.Array, x: jax.Array) -> jax.Array:
        return core.fit(y, x, n_levels=7, careful=careful).se.beta

    with jax.enable_x64():
        report_call_times(
            f"vmap of core.fit, 2,000 regular data sets, careful={careful}",
            lambda: compute_standard_errors(workload.y, workload.x).block_until_ready(),
        )


def time_core() -> None:
    """Print the times of `core.fit` under `jax.vmap`, without and with the fallback solver."""
    time_vmapped_fit(careful=False)
    time_vmapped_fit(careful=True)


SECTIONS = {
    "processes": time_processes,
    "small": partial(time_analysis, 300),
    "large": partial(time_analysis, 100_000),
    "others": time_other_calls,
    "trials": time_trials,
    "core": time_core,
}


def main() -> None:
    warnings.simplefilter("ignore", ppojax.FitWarning)
    with use_empty_cache():
        for name in sys.argv[1:] or SECTIONS:
            SECTIONS[name]()


if __name__ == "__main__":
    main()
