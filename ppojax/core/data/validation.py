"""The one validator of the model options, for `core.fit`, `fit_batch` and `ppojax.fit`.

Shapes are always checked. Values are checked unless they are traced; an invalid traced value gives INVALID_DATA.
"""

import dataclasses
import operator
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from ppojax.core.data.real_arrays import convert_to_real_array
from ppojax.core.data.threshold_basis import ThresholdStructure, is_in_span, read_threshold_basis
from ppojax.core.model.priors import Prior, build_prior_table
from ppojax.core.model.size_limits import LevelsError
from ppojax.core.model.spec import Censoring, Spec

type Scores = ArrayLike | Sequence[ArrayLike | None] | Mapping[int, ArrayLike | None]

_SCORE_RANK_TOLERANCE = 1e-7  # relative to the largest singular value of scores with a range of 1


class ModelOptions(NamedTuple):
    """Validated options. Each array is a NumPy array of float64, unless it depends on a traced value."""

    spec: Spec
    scores: np.ndarray  # (sets of scores, K-1), in the order of the columns of z
    domain: np.ndarray  # (points, r)
    prior: np.ndarray | None  # see `build_prior_table`


def _get_array_module(values: object) -> ModuleType:
    """Return `jax.numpy` if any of `values` is traced, and otherwise NumPy."""
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))
    return jnp if is_traced else np


def _read_finite_array(name: str, values: object) -> np.ndarray | Array:
    if _get_array_module(values) is jnp:
        return jnp.asarray(values)
    array = np.asarray(convert_to_real_array(name, values), float)
    if not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite; got {array[~np.isfinite(array)][0]}")
    return array


def _split_scores(scores: Scores, cutpoint_count: int, z_count: int) -> dict[int, ArrayLike | None]:
    """Return the scores by index of the column of z, from any of the forms that `core.fit` documents."""
    if isinstance(scores, Mapping):
        return dict(scores)
    if isinstance(scores, list | tuple) and len(scores) == z_count:  # noqa: SIM102
        if all(entry is None or np.ndim(entry) > 0 for entry in scores):
            return dict(enumerate(scores))
    table = _read_finite_array("scores", scores)
    if table.shape not in ((cutpoint_count,), (cutpoint_count, z_count)):
        raise LevelsError(
            f"scores must have shape ({cutpoint_count},) or ({cutpoint_count}, {z_count}); got {table.shape}"
        )
    return {index: table if table.ndim == 1 else table[:, index] for index in range(z_count)}


def _read_column_scores(values: ArrayLike, spec: Spec) -> np.ndarray | Array:
    """Return the (sets, K-1) scores of one column of z, from a vector or from a matrix with a column for each set."""
    cutpoint_count = spec.n_levels - 1
    scores = _read_finite_array("scores", values)
    if scores.ndim not in (1, 2) or len(scores) != cutpoint_count or scores.size == 0:
        raise LevelsError(
            f"scores need one value for each of the {cutpoint_count} cutpoints, in a vector or in each column of a "
            f"matrix; got {scores.shape}"
        )
    scores = scores.reshape(cutpoint_count, -1).T
    if isinstance(scores, np.ndarray):
        _check_score_values(scores, spec)
    return scores


def _check_score_values(scores: np.ndarray, spec: Spec) -> None:
    """Raise ValueError unless each of one column's (sets, K-1) `scores` gives a parameter with a clear meaning."""
    ranges = np.ptp(scores, axis=1, keepdims=True)
    if (ranges == 0).any() and len(scores) == 1:
        raise ValueError("scores that are all equal give one common slope; treat that predictor as not varying")
    centred = (scores - scores.mean(1, keepdims=True)) / np.where(ranges > 0, ranges, 1)
    if len(scores) > 1 and np.linalg.matrix_rank(centred, rtol=_SCORE_RANK_TOLERANCE) < len(scores):
        raise ValueError(
            f"of the {len(scores)} columns of one predictor's scores, some are constant or combinations of the others "
            f"over the {spec.n_levels - 1} cutpoints; remove those. The model already has a constant slope b"
        )
    if spec.threshold_basis is not None and not all(is_in_span(np.array(spec.threshold_basis), row) for row in centred):
        raise ValueError(
            "with threshold_structure, scores must have the same structure as the thresholds. Otherwise the fit "
            "would depend on the varying predictor's origin or reference level; change the scores, or the structure"
        )


def _read_scores(scores: Scores | None, spec: Spec, z_count: int) -> dict[int, np.ndarray | Array]:
    """Return the (sets, K-1) scores of each scored column of z, in the order of the columns."""
    if scores is None:
        return {}
    if z_count == 0:
        raise ValueError("scores describe how the slopes of z vary, and there is no z")
    scores_by_column = _split_scores(scores, spec.n_levels - 1, z_count)
    for index in scores_by_column:
        if index not in range(z_count):
            raise ValueError(f"scores are given for column {index!r}, and z has {z_count} columns")
    return {
        index: _read_column_scores(values, spec)
        for index, values in sorted(scores_by_column.items(), key=operator.itemgetter(0))
        if values is not None
    }


def _read_domain(domain: ArrayLike | None, z_count: int) -> np.ndarray | Array:
    if domain is None:
        return np.zeros((0, z_count))
    points = _read_finite_array("domain", domain)
    if points.ndim == 1 and z_count == 1:
        points = points[:, None]
    if points.ndim != 2 or points.shape[1] != z_count:
        raise ValueError(f"domain must hold values of z, with shape (points, {z_count}); got {points.shape}")
    return points


def _read_prior(prior: Prior, spec: Spec, x_count: int, z_count: int) -> np.ndarray | Array:
    table = build_prior_table(prior, spec, x_count, z_count, _get_array_module(prior))
    if isinstance(table, np.ndarray):
        means, sds = table.T
        if not (np.isfinite(means) & (sds > 0)).all():
            raise ValueError(f"a prior needs finite means and positive SDs; got {prior}")
    return table


def read_model_options(
    spec: Spec,
    x_count: int,
    z_count: int,
    scores: Scores | None,
    domain: ArrayLike | None,
    prior: Prior | None,
    threshold_structure: ThresholdStructure = "flexible",
) -> ModelOptions:
    """Validate the options after `z_count`, and complete `spec` with what they imply. Raises ValueError."""
    if _get_array_module(threshold_structure) is jnp:
        raise ValueError("threshold_structure sets the shapes of arrays, so it must be a constant; got a traced value")
    spec = dataclasses.replace(spec, threshold_basis=read_threshold_basis(threshold_structure, spec))
    scores_by_column = _read_scores(scores, spec, z_count)
    score_blocks = [np.zeros((0, spec.n_levels - 1)), *scores_by_column.values()]
    score_table = _get_array_module(score_blocks).concatenate(score_blocks)
    points = _read_domain(domain, z_count)
    if len(points) and not spec.is_cumulative:
        raise ValueError(
            f"domain is where cumulative curves must not cross, and with family={spec.family!r} they never do; omit it"
        )
    spec = dataclasses.replace(
        spec,
        scored=tuple(scores_by_column),
        score_counts=tuple(len(column_scores) for column_scores in scores_by_column.values()),
        has_prior=prior is not None,
        pooled=isinstance(prior, Prior) and prior.departures is not None,
    )
    prior_table = None if prior is None else _read_prior(prior, spec, x_count, z_count)
    return ModelOptions(spec, score_table, points, prior_table)  # type: ignore[arg-type]


def read_weight_kind(weight_kind: str, weights: object, group: object) -> bool:
    """Return `Spec.weights_count_groups` for the arguments of an array function."""
    if weight_kind not in ("frequency", "group"):
        raise ValueError(f"weight_kind must be 'frequency' or 'group'; got {weight_kind!r}")
    if weight_kind == "group" and (weights is None or group is None):
        missing_name = "weights" if weights is None else "group"
        raise ValueError(f"weight_kind='group' makes weights count copies of each group, and {missing_name} is None")
    return weight_kind == "group"


def read_censoring_kind(censored: object, high: object) -> Censoring | None:
    """Return `Spec.censoring` for the arguments of an array function."""
    if censored is not None and high is not None:
        raise ValueError("give censored, for left and right censoring, or high, for any intervals; not both")
    if censored is not None:
        return "ends"
    return None if high is None else "intervals"
