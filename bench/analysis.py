"""Time an exploratory analysis of two small data sets, against R: python bench/analysis.py [REPEATS]

The analysis has 15 steps, and analysis.R has the same ones. Each run is a new process, whose time excludes loading the
packages. The runs of ppojax and R alternate, on the same data, and the table shows the medians.
"""

import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import formulaic  # noqa: F401  (`ppojax.fit` would import it during the first step)
import jax
import numpy as np
import pandas as pd
import peers
from timing import run_in_new_process, use_empty_cache

import ppojax

DEFAULT_REPEATS = 5
SITE_COUNT = 20


class Frames(NamedTuple):
    """The two data sets of one analysis."""

    small: pd.DataFrame
    large: pd.DataFrame


class Condition(NamedTuple):
    """One run of the analysis. It has the disk cache that the earlier conditions left."""

    frames: Frames
    target_ratio: float  # the longest acceptable time, as a multiple of R's


class Measurement(NamedTuple):
    """One run of ppojax."""

    step_seconds: dict[str, float]
    program_count: int  # the number of executables that XLA compiled


def simulate_frame(row_count: int, level_count: int, seed: int) -> pd.DataFrame:
    """Return a trial at several sites. Its factor `region` has one level fewer than Y."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "tx": rng.integers(0, 2, row_count),
            "age": rng.normal(60, 9, row_count),
            "sex": rng.choice(["f", "m"], row_count),
            "region": rng.choice(list("abcdefghijkl"[: level_count - 1]), row_count),
            "site": rng.integers(0, SITE_COUNT, row_count),
        }
    )
    site_effects = 0.6 * rng.normal(size=SITE_COUNT)
    latent = 0.5 * frame.tx + 0.03 * (frame.age - 60) + site_effects[frame.site] + rng.logistic(size=row_count)
    return frame.assign(y=np.digitize(latent, np.linspace(-1.8, 2.2, level_count - 1)))


def make_conditions() -> dict[str, Condition]:
    first_frames = Frames(simulate_frame(300, 5, seed=0), simulate_frame(2500, 11, seed=1))
    other_frames = Frames(simulate_frame(450, 7, seed=2), simulate_frame(1800, 9, seed=3))
    return {
        "empty cache": Condition(first_frames, target_ratio=10),
        "other data": Condition(other_frames, target_ratio=1.5),
        "same data": Condition(first_frames, target_ratio=1),
    }


def make_steps(small: pd.DataFrame, large: pd.DataFrame) -> dict[str, Callable[[], object]]:
    """Return the steps by name. They must run in order, because some use the model of an earlier step."""
    models = {}

    def summarise_fit(formula: str, frame: pd.DataFrame, name: str = "latest", **options: object) -> str:
        models[name] = ppojax.fit(formula, frame, **options)
        return str(models[name].summary())

    def summarise_separated_fit() -> str:
        is_top = (small.y == small.y.max()) & (small.age > 68)
        return summarise_fit("y ~ tx + age + top", small.assign(top=is_top))

    return {
        "first fit and summary": lambda: summarise_fit("y ~ tx", small),
        "add covariates": lambda: summarise_fit("y ~ tx + age + sex", small, "adjusted"),
        "term tests": lambda: models["adjusted"].test(),
        "po_test": lambda: models["adjusted"].po_test(),
        "profile intervals": lambda: models["adjusted"].coefficients(interval="profile"),
        "difference in means": lambda: models["adjusted"].mean({"tx": [0, 1]}, difference=True),
        "spline and factor": lambda: summarise_fit("y ~ tx * rcs(age, 4) + sex + region", small),
        "free slopes": lambda: summarise_fit("y ~ tx + age + region", small, varying=["tx"]),
        "scored slopes": lambda: summarise_fit("y ~ tx + age", small, varying={"tx": np.arange(small.y.max())}),
        "probit": lambda: summarise_fit("y ~ tx + age + sex", small, link="probit"),
        "scale": lambda: summarise_fit("y ~ tx + age", small, scale="~ tx"),
        "random intercept": lambda: summarise_fit("y ~ tx + age + (1 | site)", small),
        "separated": summarise_separated_fit,
        "another data set": lambda: summarise_fit("y ~ tx + age + sex", large, "large"),
        "its po_test": lambda: models["large"].po_test(),
    }


def measure_ppojax(frames: Frames) -> Measurement:
    """Run the analysis in this process."""
    warnings.simplefilter("ignore")
    events = []
    jax.monitoring.register_event_duration_secs_listener(lambda event, _seconds, **_: events.append(event))
    step_seconds = {}
    for name, run_step in make_steps(*frames).items():
        start_time = time.perf_counter()
        run_step()
        step_seconds[name] = time.perf_counter() - start_time
    return Measurement(step_seconds, program_count=sum(event.endswith("backend_compile_duration") for event in events))


def measure_r(frames: Frames) -> float:
    """Return the seconds that analysis.R takes, in a new process."""
    with tempfile.TemporaryDirectory() as directory:
        paths = [Path(directory, f"{name}.csv") for name in frames._fields]
        for frame, path in zip(frames, paths):
            frame.to_csv(path, index=False)
        return float(subprocess.check_output(["Rscript", Path(__file__).with_name("analysis.R"), *paths]))


def print_steps(measurements: dict[str, list[Measurement]]) -> None:
    """Print the median seconds of each step in each condition."""
    median_seconds = {
        name: pd.DataFrame(run.step_seconds for run in runs).median() for name, runs in measurements.items()
    }
    print(pd.DataFrame(median_seconds).round(3), end="\n\n")


def print_total(name: str, condition: Condition, runs: list[Measurement], r_runs: list[float]) -> None:
    seconds = statistics.median(sum(run.step_seconds.values()) for run in runs)
    r_seconds = statistics.median(r_runs) if r_runs else np.nan
    program_count = max(run.program_count for run in runs)
    ratio = seconds / r_seconds
    print(f"{name:12}{seconds:11.2f}{r_seconds:8.2f}{ratio:8.2f}{condition.target_ratio:8}{program_count:10}")


def main() -> None:
    repeats = int(sys.argv[1]) if len(sys.argv) > 1 else DEFAULT_REPEATS
    missing_dependencies = list(filter(None, map(peers.find_missing_dependency, ["orm.fit", "clm.fit", "vglm"])))
    if missing_dependencies:
        print(f"R is skipped: it needs {missing_dependencies[0]}")
    conditions = make_conditions()
    measurements = {name: [] for name in conditions}
    r_seconds = {name: [] for name in conditions}
    for _ in range(repeats):
        with use_empty_cache():
            for name, condition in conditions.items():
                measurements[name].append(run_in_new_process(measure_ppojax, condition.frames))
                if not missing_dependencies:
                    r_seconds[name].append(measure_r(condition.frames))

    print_steps(measurements)
    print(f"{'':12}{'ppojax, s':>11}{'R, s':>8}{'ratio':>8}{'target':>8}{'programs':>10}")
    for name, condition in conditions.items():
        print_total(name, condition, measurements[name], r_seconds[name])


if __name__ == "__main__":
    main()
