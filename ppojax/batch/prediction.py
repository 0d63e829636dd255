"""Predicted probabilities from every fit of a batch."""

import operator
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

from ppojax.batch.arguments import read_real_array
from ppojax.batch.inputs import HostOrDeviceArray
from ppojax.core import Limit, category_probabilities
from ppojax.runtime.compiling import compile_for_numpy
from ppojax.runtime.numpy_backend import run_on_numpy

_PROBABILITIES_PER_CALL = 4_000_000

# NumPy predicts from one fit at a time. Beyond this many probabilities, a compilation is faster.
_MAX_NUMPY_WORK = 2_000_000
_NUMPY_WORK_PER_FIT = 4000  # The overhead of NumPy's calls takes as long as this many probabilities.
_QUADRATURE_COST = 100  # Random effects multiply the work by about this factor.


class Predictors(NamedTuple):
    """The rows at which to predict, keyed by the parameter names of `core.category_probabilities`."""

    shared: dict[str, HostOrDeviceArray]  # These arrays are the same for all data sets.
    per_dataset: dict[str, HostOrDeviceArray]  # These have the data sets on the first axis.

    @property
    def row_count(self) -> int:
        """The number of rows, which is 1 without any predictors."""
        shared_counts = [values.shape[0] for values in self.shared.values()]
        per_dataset_counts = [values.shape[1] for values in self.per_dataset.values()]
        return max(shared_counts + per_dataset_counts, default=1)


def read_predictors(arguments: dict[str, ArrayLike | None], dataset_count: int) -> Predictors:
    """Convert the `arguments` that are not None to float64, and sort them by whether they have a batch axis."""
    predictors = Predictors(shared={}, per_dataset={})
    for name, values in arguments.items():
        if values is None:
            continue
        array = read_real_array(name, values).astype(float)
        is_design = name != "offset"
        shared_ndim = 2 if is_design else 1
        if array.ndim == shared_ndim:
            predictors.shared[name] = array
        elif array.ndim == shared_ndim + 1 and len(array) == dataset_count:
            predictors.per_dataset[name] = array
        else:
            axes = "rows, columns" if is_design else "rows"
            raise ValueError(
                f"{name} must have shape ({dataset_count}, {axes}), or ({axes}) for all data sets; got {array.shape}"
            )
    return predictors


def _predict_dataset(limit: Limit, arrays: dict[str, HostOrDeviceArray], link: str, family: str) -> jax.Array:
    x, z, s, offset, effect_design = map(arrays.get, ("x", "z", "s", "offset", "effect_design"))
    return category_probabilities(
        limit, x, z, s=s, offset=offset, effect_design=effect_design, link=link, family=family
    )


@compile_for_numpy("link", "family")
def _predict_chunk(limits: Limit, predictors: Predictors, link: str, family: str) -> jax.Array:
    def predict_dataset(limit: Limit, dataset_predictors: dict[str, HostOrDeviceArray]) -> jax.Array:
        return _predict_dataset(limit, predictors.shared | dataset_predictors, link, family)

    return jax.vmap(predict_dataset)(limits, predictors.per_dataset)


def _is_small_job(limits: Limit, probability_count: int) -> bool:
    work = probability_count + _NUMPY_WORK_PER_FIT * len(limits.origin.thresholds)
    has_random_effects = getattr(limits.origin, "group_sd", None) is not None
    return work * (_QUADRATURE_COST if has_random_effects else 1) <= _MAX_NUMPY_WORK


def predict_probabilities(limits: Limit, predictors: Predictors, link: str, family: str) -> np.ndarray:
    """Return the (B, rows, K) probabilities of the B fits in `limits`, computed one chunk of fits at a time."""
    dataset_count, cutpoint_count = limits.origin.thresholds.shape
    probabilities = np.empty((dataset_count, predictors.row_count, cutpoint_count + 1))
    if _is_small_job(limits, probabilities.size):
        shared, per_dataset = jax.tree.map(np.asarray, predictors)
        for dataset_index in range(dataset_count):
            limit, arrays = jax.tree.map(operator.itemgetter(dataset_index), (limits, per_dataset))
            probabilities[dataset_index] = run_on_numpy(_predict_dataset)(limit, shared | arrays, link, family)
        return probabilities

    probabilities_per_dataset = max(1, probabilities[0].size)
    chunk_size = min(dataset_count, max(1, _PROBABILITIES_PER_CALL // probabilities_per_dataset))
    for start in range(0, dataset_count, chunk_size):
        # The last chunk overlaps the one before it, so that all chunks have one shape and share an executable.
        index = slice(min(start, dataset_count - chunk_size), start + chunk_size)
        select_chunk = operator.itemgetter(index)
        chunk_predictors = predictors._replace(per_dataset=jax.tree.map(select_chunk, predictors.per_dataset))
        chunk_limits = jax.tree.map(select_chunk, limits)
        probabilities[index] = _predict_chunk(chunk_limits, chunk_predictors, link=link, family=family)
    return probabilities
