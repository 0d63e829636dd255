"""Replicate functions that are written in NumPy, and are not compiled."""

import dataclasses
import random
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ppojax.runtime.tiering import always_compile
from ppojax.studies.running.estimates import ResultArray, check_compatible_results, flatten_results
from ppojax.studies.running.source_digest import compute_source_digest

# A user's functions may share state, such as NumPy's global generator or a buffer, so one chunk runs at a time.
_chunk_lock = threading.RLock()
# This many of a scenario's first replicates are analysed again without the rest of their chunk.
_INDEPENDENCE_CHECK_COUNT = 2


@dataclasses.dataclass(frozen=True)
class NumPy:
    """A replicate function for `run` that is not compiled, so it can use NumPy, SciPy, pandas or `fit_batch`.

    A result that a replicate omits is NaN there, and so is None or a masked value in place of a number. Every
    replicate must return the same statuses and `Estimate`s. The functions are never called from two threads at once.

    Attributes:
        draw: ``draw(rng, scenario)`` is called for each replicate, and must get all its randomness from `rng`, a seeded
            `numpy.random.Generator`. Without `analyse`, it returns a dict of results. With `analyse`, it returns the
            replicate's data: arrays, in a tuple or a dict.
        analyse: ``analyse(data, scenario)`` receives the data of many replicates, so that it can call `fit_batch`. Each
            array is stacked along a new first axis, or is a list if its shape varies. It returns a dict of results,
            each with a first axis for the replicates. It must be deterministic, and treat each replicate separately.

    Examples:
        >>> from ppojax import studies
        >>> replicate = NumPy(
        ...     draw=lambda rng, scenario: rng.normal(size=scenario["n"]),
        ...     analyse=lambda samples, scenario: {"mean": samples.mean(axis=1)},
        ... )
        >>> study = studies.run(replicate, {"n": 25}, 200)
        >>> round(float(study.tallies[0].moments["mean"].sd), 1)
        0.2
    """

    draw: Callable[[np.random.Generator, Any], Any]
    analyse: Callable[[Any, Any], Any] | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class NumPyReplicate:
    """A `NumPy` replicate function on one scenario."""

    function: NumPy
    scenario: Any
    # Returns the digest of `function`. The scenarios of one run share a cached result.
    get_source_digest: Callable[[], str | None]

    def compute_digest(self) -> str | None:
        """Return a digest of the functions and the scenario with its types, or None if the functions have none."""
        source_digest = self.get_source_digest()
        if source_digest is None:
            return None
        return compute_source_digest([source_digest, self.scenario])


def create_generator(seed_array: np.ndarray, index: int) -> np.random.Generator:
    """Return the generator of the replicate `index`, from the result of `derive_seed_array`."""
    return np.random.default_rng([*seed_array.tolist(), int(index)])


def get_global_random_state() -> tuple[object, ...]:
    """Return a copy of the states of NumPy's and Python's global generators, which can be compared with ``==``."""
    numpy_state = np.random.get_state(legacy=False)  # noqa: NPY002
    numpy_state_bytes = [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(numpy_state)]
    return numpy_state_bytes, random.getstate()


def run_numpy_replicates(
    function: NumPy, scenario: Any, seed_array: np.ndarray, indices: np.ndarray
) -> dict[str, ResultArray]:
    """Return the results of the replicates with these `indices`, each with a first axis for the replicates."""
    with _chunk_lock, jax.enable_x64():
        draws = _draw_replicates(function, scenario, seed_array, indices)
        if function.analyse is None:
            return _stack_results([flatten_results(draw, np) for draw in draws])
        results = _analyse_draws(function.analyse, scenario, draws, len(draws))
        is_first_chunk = indices[0] == 0
        if is_first_chunk and len(draws) > _INDEPENDENCE_CHECK_COUNT:
            subset_results = _analyse_draws(function.analyse, scenario, draws, _INDEPENDENCE_CHECK_COUNT)
            _check_independence(results, subset_results)
    return results


def _draw_replicates(function: NumPy, scenario: Any, seed_array: np.ndarray, indices: np.ndarray) -> list[Any]:
    """Return what `function.draw` returns for each of `indices`, and check that it is reproducible."""

    def draw_replicate(index: int) -> Any:
        try:
            return _copy_arrays(function.draw(create_generator(seed_array, index), scenario))
        except Exception as error:
            error.add_note(f"Raised by draw in replicate {index} of the scenario {scenario!r:.200}")
            raise

    initial_state = get_global_random_state()
    draws = [draw_replicate(index) for index in indices]
    # A global generator is reproducible only if `draw` seeds it, so then every replicate is checked. Otherwise only
    # the scenario's first replicate is.
    has_used_global_generator = get_global_random_state() != initial_state
    for index, draw in zip(indices, draws):
        if index > 0 and not has_used_global_generator:
            break
        if not _is_same_draw(draw, draw_replicate(index)):
            raise ValueError(
                f"draw returned different values in two calls for replicate {index}, with identical generators; "
                "use only its rng"
            )
    return draws


def _copy_arrays(value: Any) -> Any:
    """Return `value` with its arrays copied, since `draw` may return a buffer that its next call overwrites.

    Unlike `jax.tree.map`, this keeps the order of a dict.
    """
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, dict):
        return {name: _copy_arrays(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        make_sequence = getattr(value, "_make", type(value))  # A named tuple has `_make`.
        return make_sequence(map(_copy_arrays, value))
    return value


def _is_same_array(first: np.ndarray, second: np.ndarray) -> bool:
    """Compare arrays of any dtype, with NaN equal to NaN. NumPy's `equal_nan` option fails on strings."""
    if first.shape != second.shape:
        return False
    is_nan_in_both = (first != first) & (second != second)
    return bool(((first == second) | is_nan_in_both).all())


def _is_same_draw(first: object, second: object) -> bool:
    first_arrays = [np.asarray(leaf) for leaf in jax.tree.leaves(first)]
    second_arrays = [np.asarray(leaf) for leaf in jax.tree.leaves(second)]
    return len(first_arrays) == len(second_arrays) and all(map(_is_same_array, first_arrays, second_arrays))


def _stack_results(replicates: list[dict[str, ResultArray]]) -> dict[str, ResultArray]:
    """Stack each result of these `replicates` along a new first axis, with NaN where a replicate omits it."""
    shape_by_name = {name: value.shape for name, value in replicates[0].items()}
    for results in replicates[1:]:
        shapes = {name: value.shape for name, value in results.items()}
        if shapes != shape_by_name:
            check_compatible_results(shape_by_name, shapes)
            shape_by_name |= shapes
    stacked_results: dict[str, ResultArray] = {}
    for name, shape in shape_by_name.items():
        missing_value = np.full(shape, np.nan)
        stacked_results[name] = np.stack([results.get(name, missing_value) for results in replicates])
    return stacked_results


def _analyse_draws(
    analyse: Callable[[Any, Any], Any], scenario: Any, draws: list[Any], count: int
) -> dict[str, ResultArray]:
    """Return the results of `analyse` on the first `count` of `draws`, stacked or listed as all of them would be."""

    def stack_leaves(*leaves: Any) -> np.ndarray | list[Any]:
        has_one_shape = len(set(map(np.shape, leaves))) == 1
        return np.stack(leaves)[:count] if has_one_shape else list(leaves[:count])

    with always_compile():  # so that a resumed study repeats every bit of an uninterrupted one
        results = flatten_results(analyse(jax.tree.map(stack_leaves, *draws), scenario), np)
    for name, values in results.items():
        if values.shape[:1] != (count,):
            raise ValueError(
                f"analyse must return a value for each of the {count} replicates; {name!r} has the shape {values.shape}"
            )
    return {name: values.copy() for name, values in results.items()}


def _check_independence(results: dict[str, ResultArray], subset_results: dict[str, ResultArray]) -> None:
    """Raise `ValueError` if a chunk's first replicates have other results when they are analysed alone."""
    for name in results.keys() & subset_results.keys():
        expected = results[name][:_INDEPENDENCE_CHECK_COUNT]
        actual = subset_results[name]
        if expected.shape == actual.shape and not np.allclose(actual, expected, rtol=1e-4, atol=1e-6, equal_nan=True):
            raise ValueError(
                f"analyse returns {name!r} as {expected} for the first replicates of a chunk, and as {actual} for them "
                "alone; it must treat each replicate separately, and get any random numbers from draw"
            )
