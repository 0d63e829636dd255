"""Time ppojax and its peers on the same data, in one run: python bench/race.py [WORKLOAD ...]

ppojax runs with its defaults in new processes, which give its cold, cached and warm times (see timing.py). A peer fits
an evenly spaced sample of the batch on one core. Its time for the whole batch assumes perfect scaling over the cores.
"""

import os
import sys
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import peers
from timing import (
    read_peak_megabytes,
    run_in_new_process,
    time_calls,
    time_cold_and_cached,
    time_command,
    use_empty_cache,
)
from workloads import (
    Workload,
    simulate_experiment,
    simulate_extended_regressions,
    simulate_random_slopes,
    simulate_ratings,
    simulate_regressions,
    simulate_tables,
)

import ppojax

SLOPE_TOLERANCE = 5e-3  # The peers stop at their own default tolerances.


class Benchmark(NamedTuple):
    """A workload, and the peers that fit it."""

    make_workload: Callable[[], Workload]
    target_speedup: int  # warm, over the fastest peer
    peer_fit_counts: dict[str, int]  # the number of data sets that each peer fits
    slope_tolerance: float = SLOPE_TOLERANCE


class Measurement(NamedTuple):
    """The times and results of ppojax in one process."""

    first_seconds: float
    warm_seconds: float
    peak_megabytes: float
    slopes: np.ndarray  # the last slope of x in each data set
    is_converged: np.ndarray
    device_kind: str


class Comparison(NamedTuple):
    """The result of timing the peers of a benchmark."""

    fastest_seconds: float | None  # for the whole batch; None if no peer is installed
    has_agreement: bool


_SMALL_FIT_COUNTS = {"edi": 2000, "clm.fit": 300, "orm.fit": 300, "vglm": 30, "statsmodels": 10}
BENCHMARKS = {
    "experiment": Benchmark(simulate_experiment, target_speedup=100, peer_fit_counts={"orm.fit": 920}),
    "tables": Benchmark(partial(simulate_tables, size=100_000), target_speedup=20, peer_fit_counts=_SMALL_FIT_COUNTS),
    "regressions": Benchmark(
        partial(simulate_regressions, size=10_000, n=500, p=5, n_levels=7),
        target_speedup=20,
        peer_fit_counts=_SMALL_FIT_COUNTS,
    ),
    "partial": Benchmark(
        partial(simulate_regressions, size=10_000, n=500, p=5, n_levels=7, varying=1),
        target_speedup=50,
        peer_fit_counts={"clm.fit": 300, "vglm": 30},
    ),
    "long": Benchmark(
        partial(simulate_regressions, size=1, n=730_000, p=27, n_levels=10),
        target_speedup=15,
        peer_fit_counts={"orm.fit": 1, "edi": 1},
    ),
    "continuous": Benchmark(
        partial(simulate_regressions, size=1, n=100_000, p=10, n_levels=100_000),
        target_speedup=20,
        peer_fit_counts={"orm.fit": 1},
    ),
    "censored": Benchmark(
        partial(simulate_extended_regressions, "censored", size=2000),
        target_speedup=20,
        peer_fit_counts={"orm-censored": 100},
    ),
    "scale": Benchmark(
        partial(simulate_extended_regressions, "s", size=2000),
        target_speedup=20,
        peer_fit_counts={"clm-scale": 200},
    ),
    "groups": Benchmark(
        partial(simulate_extended_regressions, "group", size=2000),
        target_speedup=20,
        peer_fit_counts={"edi-clmm": 100, "edi-glmm": 100, "clmm2": 3},
    ),
    "slopes": Benchmark(
        partial(simulate_random_slopes, size=400),
        target_speedup=100,
        peer_fit_counts={"clmm-slope": 3},
        slope_tolerance=0.02,  # clmm has the bias of the Laplace approximation
    ),
    "crossed": Benchmark(
        partial(simulate_ratings, size=1000, n=500, rater_count=40, item_count=20),
        target_speedup=100,
        peer_fit_counts={"clmm-crossed": 3},
    ),
    # These two have the proportions of lme4's InstEval. At its full size, clmm does not finish in ten minutes.
    "ratings": Benchmark(
        partial(simulate_ratings, size=1, n=14_600, rater_count=600, item_count=220, n_levels=5),
        target_speedup=20,
        peer_fit_counts={"clmm-crossed": 1},
    ),
    "all-ratings": Benchmark(
        partial(simulate_ratings, size=1, n=73_000, rater_count=3000, item_count=1100, n_levels=5),
        target_speedup=20,
        peer_fit_counts={},
    ),
}


def measure_workload(workload: Workload, repeats: int) -> Measurement:
    """Time `fit_batch` on `workload`, in this process."""
    options = {"weights": workload.weights, "random": workload.random, **workload.extension, **workload.options}
    timing = time_calls(
        lambda: ppojax.fit_batch(workload.y, workload.x, workload.z, progress=False, **options), repeats
    )
    return Measurement(
        first_seconds=timing.first_seconds,
        warm_seconds=timing.warm_seconds,
        peak_megabytes=read_peak_megabytes(),
        slopes=timing.result.beta[:, -1],
        is_converged=timing.result.status == ppojax.Status.CONVERGED,
        device_kind=jax.devices()[0].device_kind,
    )


def measure_benchmark(name: str, repeats: int) -> Measurement:
    """Time the benchmark `name`. A new process creates the workload itself, so that its peak memory has one copy."""
    return measure_workload(BENCHMARKS[name].make_workload(), repeats)


def extract_data_set(workload: Workload, index: int) -> peers.DataSet:
    """Return one data set of `workload`, in the form that the peers take."""
    row_count = len(workload.y[index])
    weights = np.ones(row_count) if workload.weights is None else workload.weights[index]
    if workload.extension:
        (values,) = workload.extension.values()
        z = values[index].reshape(row_count, 1)
    elif workload.random:
        z = np.column_stack([term.group[index] for term in workload.random])
    elif workload.z is not None:
        z = workload.z[index]
    else:
        z = np.zeros((row_count, 0))
    return peers.DataSet(y=workload.y[index], weights=weights, x=workload.x[index], z=z)


def print_measurement(name: str, measurement: Measurement) -> None:
    fit_count = len(measurement.slopes)
    microseconds_per_fit = 1e6 * measurement.warm_seconds / fit_count
    print(f"\n{name}: {fit_count:,} fits on {measurement.device_kind}, {measurement.is_converged.mean():.1%} CONVERGED")
    print(f"  {'ppojax':16}{microseconds_per_fit:14,.1f} us per fit; {measurement.warm_seconds:.3f} s warm")


def compare_with_peers(benchmark: Benchmark, workload: Workload, measurement: Measurement) -> Comparison:
    """Time each installed peer, and print its time and slopes relative to the warm `measurement`."""
    fit_count = len(measurement.slopes)
    warm_seconds = measurement.warm_seconds
    core_count = min(fit_count, os.process_cpu_count())
    peer_batch_seconds = []
    slope_errors = []
    for peer, peer_fit_count in benchmark.peer_fit_counts.items():
        missing_dependency = peers.find_missing_dependency(peer)
        if missing_dependency:
            print(f"  {peer:16}skipped: it needs {missing_dependency}")
            continue
        indices = np.linspace(0, fit_count - 1, peer_fit_count).round().astype(int)
        timing = peers.time_peer(peer, [extract_data_set(workload, index) for index in indices])
        differences = np.abs(timing.slopes - measurement.slopes[indices])
        slope_error = np.nanmax(differences[measurement.is_converged[indices]])
        seconds_per_fit = timing.seconds / peer_fit_count
        batch_seconds = seconds_per_fit * fit_count / core_count
        print(
            f"  {peer:16}{1e6 * seconds_per_fit:14,.1f} us per fit on one core; "
            f"{batch_seconds / warm_seconds:8,.1f}x; slopes within {slope_error:.0e}"
        )
        slope_errors.append(slope_error)
        peer_batch_seconds.append(batch_seconds)

    fastest_seconds = min(peer_batch_seconds, default=None)
    if fastest_seconds is not None:
        speedup = fastest_seconds / warm_seconds
        print(f"  against the fastest: {speedup:.1f}x warm, for a target of {benchmark.target_speedup}x")
    return Comparison(fastest_seconds, has_agreement=all(error < benchmark.slope_tolerance for error in slope_errors))


def run_benchmark(name: str) -> bool:
    """Print the times of ppojax and of each installed peer, and return whether their slopes agree."""
    benchmark = BENCHMARKS[name]
    with use_empty_cache():
        cold_seconds = run_in_new_process(measure_benchmark, name, 1).first_seconds
        measurement = run_in_new_process(measure_benchmark, name, 5)
    cached_seconds = measurement.first_seconds
    print_measurement(name, measurement)
    print(f"  {cached_seconds:.2f} s cached, {cold_seconds:.1f} s cold, peak {measurement.peak_megabytes:,.0f} MB")
    fastest_seconds, has_agreement = compare_with_peers(benchmark, benchmark.make_workload(), measurement)
    if fastest_seconds is not None:
        print(f"  {fastest_seconds / cached_seconds:.1f}x cached; {fastest_seconds / cold_seconds:.1f}x cold")
    return has_agreement


def run_command_benchmark() -> None:
    """Print the times of `ppojax beta-vs-c` and of experiment.R, as whole processes."""
    cold_seconds, cached_seconds = time_cold_and_cached([sys.executable, "-m", "ppojax", "beta-vs-c"])
    print(f"\ncommand: ppojax beta-vs-c as a whole process: {cached_seconds:.1f} s cached, {cold_seconds:.1f} s cold")
    missing_dependency = peers.find_missing_dependency("orm.fit")
    if missing_dependency:
        print(f"  the R loop is skipped: it needs {missing_dependency}")
        return
    r_seconds = time_command(["Rscript", Path(__file__).with_name("experiment.R")], repeats=1)
    print(
        f"  the R loop: {r_seconds:.1f} s; {r_seconds / cached_seconds:.1f}x cached and "
        f"{r_seconds / cold_seconds:.1f}x cold, for targets of 8x and 4x"
    )


def main() -> None:
    warnings.simplefilter("ignore")
    valid_names = [*BENCHMARKS, "command"]
    names = sys.argv[1:] or valid_names
    unknown_names = [name for name in names if name not in valid_names]
    if unknown_names:
        sys.exit(f"unknown workloads: {', '.join(unknown_names)}; choose from {', '.join(valid_names)}")
    agreement_by_name = {name: run_benchmark(name) for name in names if name in BENCHMARKS}
    if "command" in names:
        run_command_benchmark()
    failed_names = [name for name, has_agreement in agreement_by_name.items() if not has_agreement]
    if failed_names:
        sys.exit(f"a peer's slopes differ from ppojax's by more than the tolerance in: {', '.join(failed_names)}")


if __name__ == "__main__":
    main()
