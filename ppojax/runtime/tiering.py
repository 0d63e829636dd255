"""The choice between running a fit on NumPy at once, and compiling an executable for its model and shape.

An executable is about ten times faster, but takes seconds to compile. So a job runs on NumPy until it and the earlier
jobs that would share its executable have cost a good part of that time. The costs are estimated from the shapes, and
never measured, so a program makes the same choices in every run.
"""

import collections
import contextlib
import threading
from collections.abc import Hashable, Iterator
from contextvars import ContextVar
from typing import NamedTuple

from ppojax.core import Spec, count_dense_entries, count_row_evaluations

# A job this small never compiles by itself.
SMALL_ROW_COUNT = 20_000
SMALL_PARAMETER_COUNT = 100

# Approximate seconds for the fast solver and the plain model, on one core of a slow CPU.
_COMPILATION_SECONDS = 4.5
_SECONDS_PER_CALL = 0.015
_SECONDS_PER_ROW = 1.5e-6
_SECONDS_PER_VALUE = 1e-7  # of a design matrix
_SECONDS_PER_DATASET = 5e-5


class _Factors(NamedTuple):
    """What a feature multiplies the times by."""

    numpy: float
    compilation: float


_GENERAL_FACTORS = _Factors(numpy=3, compilation=2)
_MULTISTART_FACTORS = _Factors(numpy=3, compilation=1.5)
_FALLBACK_FACTORS = _Factors(numpy=8, compilation=3)

# An executable is kept on disk, and a large job is often repeated. So such a job compiles at this fraction of the cost.
_EARLY_FRACTION = 0.3
_MAX_FIT_COST = 0.05  # a single fit counts as at most this, so that an analysis with a few refits compiles nothing
_MAX_COMPILED_EFFECT_ENTRIES = 200_000  # with more, a fit is mostly matrix products, and compiling gains nothing
_MAX_RECORDED_KEYS = 10_000

_is_compilation_forced = ContextVar("is_compilation_forced", default=False)
_costs_by_key: collections.Counter[Hashable] = collections.Counter()
_lock = threading.Lock()


def _get_random_factors(spec: Spec) -> _Factors:
    """Return the factors of a model with random effects."""
    return _Factors(numpy=2 * count_row_evaluations(spec) / 3, compilation=0.5 + spec.effect_count)


class Job(NamedTuple):
    """The size of some fits of one model."""

    spec: Spec
    row_count: int
    x_count: int
    z_count: int
    dataset_count: int = 1
    use_fallback: bool = False

    @property
    def parameter_count(self) -> int:
        return self.spec.count_parameters(self.x_count, self.z_count)

    @property
    def factors(self) -> _Factors:
        spec = self.spec
        is_applicable = {
            _GENERAL_FACTORS: spec.is_dense,
            _MULTISTART_FACTORS: spec.link == "cauchit",
            _get_random_factors(spec): bool(spec.groupings),
            _FALLBACK_FACTORS: self.use_fallback,
        }
        total = _Factors(1, 1)
        for factors, applies in is_applicable.items():
            if applies:
                total = _Factors(total.numpy * factors.numpy, total.compilation * factors.compilation)
        return total

    def estimate_relative_cost(self) -> float:
        """Return the time on NumPy, as a fraction of the time that a compilation takes."""
        spec = self.spec
        if count_dense_entries(spec.groupings) > _MAX_COMPILED_EFFECT_ENTRIES:
            return 0.0
        values_per_row = (1 + self.z_count) * (1 + self.x_count + self.z_count)
        if spec.is_dense:
            values_per_row = spec.count_design_columns(self.x_count, self.z_count) * spec.margin_count // 2
        if spec.bias_reduction or self.z_count > 1:
            values_per_row += 2 * spec.n_levels
        row_seconds = _SECONDS_PER_ROW + _SECONDS_PER_VALUE * values_per_row
        dataset_seconds = _SECONDS_PER_DATASET + (self.row_count + spec.n_levels) * row_seconds
        factors = self.factors
        numpy_seconds = factors.numpy * (_SECONDS_PER_CALL + self.dataset_count * dataset_seconds)
        return numpy_seconds / (factors.compilation * _COMPILATION_SECONDS)


@contextlib.contextmanager
def always_compile() -> Iterator[None]:
    """Compile every fit in this context, so that not even the last bits of a result depend on earlier jobs."""
    with _is_compilation_forced.set(True):
        yield


def _add_cost(key: Hashable, cost: float) -> float:
    """Add `cost` to that of the earlier jobs with this `key`, and return the total."""
    with _lock:
        if len(_costs_by_key) > _MAX_RECORDED_KEYS:
            _costs_by_key.clear()
        _costs_by_key[key] += cost  # type: ignore[assignment]
        return _costs_by_key[key]


def _needs_jax(job: Job) -> bool:
    return _is_compilation_forced.get() or job.spec.method != "newton"  # optax supplies the quasi-Newton line search


def is_large_fit(job: Job) -> bool:
    """Return whether a single fit, or a step of inference that costs as much, is compiled the first time."""
    is_small = job.row_count <= SMALL_ROW_COUNT and job.parameter_count <= SMALL_PARAMETER_COUNT
    return _needs_jax(job) or (not is_small and job.estimate_relative_cost() > _EARLY_FRACTION)


def should_compile_fit(job: Job, key: Hashable) -> bool:
    """Return whether to compile a single fit. Fits with equal `key` share an executable."""
    return is_large_fit(job) or _add_cost(("fit", key), min(job.estimate_relative_cost(), _MAX_FIT_COST)) > 1


def should_compile_batch(job: Job) -> bool:
    """Return whether to compile a batch. Its executable does not depend on the number of data sets."""
    key = ("batch", job._replace(dataset_count=1))
    return _needs_jax(job) or _add_cost(key, job.estimate_relative_cost()) > _EARLY_FRACTION
