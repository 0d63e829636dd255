"""Time warm batches of the variants of the model, against their peers: python bench/variants.py [VARIANT ...]

The data are the regressions of race.py, and the peers are timed in the same way. The calls to R are in peers.R.
"""

import dataclasses
import sys
import warnings

import numpy as np
from race import SLOPE_TOLERANCE, Benchmark, compare_with_peers, measure_workload, print_measurement
from workloads import Workload, simulate_regressions

LEVEL_COUNT = 7
TARGET_SPEEDUP = 20
QUADRATIC_SCORES = np.arange(LEVEL_COUNT - 1.0)[:, None] ** [1, 2]  # peers.R has the same matrix

_CLM_FIT_COUNT = 300
_VGLM_FIT_COUNT = 30
_EDI_FIT_COUNT = 300


def make_benchmark(peer_fit_counts: dict[str, int], varying: int = 0, **options: object) -> Benchmark:
    """Return the benchmark that passes `options` to `fit_batch`, with `varying` predictors in z."""

    def make_workload() -> Workload:
        workload = simulate_regressions(size=10_000, n=500, p=5, n_levels=LEVEL_COUNT, varying=varying)
        return dataclasses.replace(workload, options=options)

    return Benchmark(make_workload, TARGET_SPEEDUP, peer_fit_counts)


BENCHMARKS = {
    "equidistant": make_benchmark({"clm-equidistant": _CLM_FIT_COUNT}, threshold_structure="equidistant"),
    "symmetric": make_benchmark({"clm-symmetric": _CLM_FIT_COUNT}, threshold_structure="symmetric"),
    "cauchit": make_benchmark({"clm-cauchit": _CLM_FIT_COUNT, "edi-cauchit": _EDI_FIT_COUNT}, link="cauchit"),
    "continuation": make_benchmark(
        {"vglm-sratio": _VGLM_FIT_COUNT, "edi-sratio": _EDI_FIT_COUNT}, family="continuation_ratio"
    ),
    "continuation-varying": make_benchmark({"vglm-sratio": _VGLM_FIT_COUNT}, varying=1, family="continuation_ratio"),
    "adjacent": make_benchmark({"vglm-acat": _VGLM_FIT_COUNT, "edi-acat": _EDI_FIT_COUNT}, family="adjacent_category"),
    "adjacent-varying": make_benchmark({"vglm-acat": _VGLM_FIT_COUNT}, varying=1, family="adjacent_category"),
    "score-matrix": make_benchmark({"vglm-scores": _VGLM_FIT_COUNT}, varying=1, scores=[QUADRATIC_SCORES]),
}


def run_benchmark(name: str) -> bool:
    """Print the warm times of ppojax and of each installed peer, and return whether their slopes agree."""
    benchmark = BENCHMARKS[name]
    workload = benchmark.make_workload()
    measurement = measure_workload(workload, repeats=5)
    print_measurement(name, measurement)
    return compare_with_peers(benchmark, workload, measurement).has_agreement


def main() -> None:
    warnings.simplefilter("ignore")
    names = sys.argv[1:] or list(BENCHMARKS)
    unknown_names = [name for name in names if name not in BENCHMARKS]
    if unknown_names:
        sys.exit(f"unknown variants: {', '.join(unknown_names)}; choose from {', '.join(BENCHMARKS)}")
    failed_names = [name for name in names if not run_benchmark(name)]
    if failed_names:
        sys.exit(f"a peer's slopes are not within {SLOPE_TOLERANCE} of ppojax's in: {', '.join(failed_names)}")


if __name__ == "__main__":
    main()
