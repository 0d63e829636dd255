"""The concordance probability and the Wilcoxon statistics of two arms, for NumPy arrays."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from ppojax import core
from ppojax.batch.arguments import read_real_array, reject_tracers
from ppojax.batch.inputs import Batch, BatchArgument, ChunkLayout, InputField, read_batch, read_field
from ppojax.core import RankSummary, RowData
from ppojax.runtime.chunking import RANKED_ROWS_PER_CALL, partition_by_length
from ppojax.runtime.compiling import compile_for_numpy
from ppojax.runtime.numpy_backend import run_on_numpy
from ppojax.runtime.padding import get_padded_size, round_up_to_power_of_two
from ppojax.runtime.workers import map_in_threads

_MAX_UNSORTED_LEVELS = 16  # Whole numbers from 0 to one less than this are counted directly, without a sort.
_MAX_NUMPY_DATASETS = 64  # A batch of up to this many data sets is not worth a compilation.
_MAX_EXACT_INTEGER = 2**53  # Larger integers that differ may be equal as float64.
_MAX_EXAMPLE_COUNT = 6  # An error message shows this many values.


class _RankJob(NamedTuple):
    dataset_indices: np.ndarray
    layout: ChunkLayout


@compile_for_numpy("n_levels")
def _summarise_compiled(codes: Array, arm: Array, weights: Array, n_levels: int) -> RankSummary[Array]:
    return jax.vmap(functools.partial(core.rank_summary, n_levels=n_levels))(codes, arm, weights)


@run_on_numpy
def _summarise_on_numpy(codes: np.ndarray, arm: np.ndarray, weights: np.ndarray, n_levels: int) -> RankSummary[Any]:
    summaries = [core.rank_summary(*dataset, n_levels=n_levels) for dataset in zip(codes, arm, weights)]
    return RankSummary._make(np.array(summaries).T)


def _compute_dense_ranks(sorted_y: np.ndarray) -> np.ndarray:
    """Number the distinct values in each row of `sorted_y` from 0. NaN stays NaN."""
    differs_from_next = sorted_y[:, 1:] != sorted_y[:, :-1]
    is_new_value = np.pad(differs_from_next, ((0, 0), (1, 0)))
    return np.where(np.isnan(sorted_y), np.nan, np.cumsum(is_new_value, axis=1))


def _summarise_chunk(batch: Batch, arm_field: InputField, job: _RankJob) -> RankSummary[np.ndarray]:
    """Return the statistics of the data sets of `job`, followed by those of its padding."""
    row_count = job.layout.row_count

    def read_values(field: InputField, dtype: type = np.float64) -> np.ndarray:
        values = field.read_chunk(job.dataset_indices, job.layout._replace(dtype=dtype))
        return np.broadcast_to(values, (job.layout.dataset_count, row_count))

    y = read_values(batch.rows.y)
    if (np.abs(y) > _MAX_EXACT_INTEGER).any() and batch.rows.y.get_dataset(0).dtype.kind in "iu":
        y = read_values(batch.rows.y, np.int64)
    arm = read_values(arm_field)
    weights = read_values(batch.rows.weights)

    summarise_codes = _summarise_on_numpy if batch.dataset_count <= _MAX_NUMPY_DATASETS else _summarise_compiled
    n_levels = min(row_count, _MAX_UNSORTED_LEVELS)
    is_code = (y >= 0) & (y < n_levels) & (y == np.floor(y))
    if is_code.all():
        return summarise_codes(y, arm, weights, n_levels=n_levels)
    order = np.argsort(y, axis=1)  # NumPy sorts several times faster than XLA does on a CPU.
    sorted_y, sorted_arm, sorted_weights = (np.take_along_axis(values, order, axis=1) for values in (y, arm, weights))
    return summarise_codes(_compute_dense_ranks(sorted_y), sorted_arm, sorted_weights, n_levels=row_count)


def _plan_jobs(row_counts: np.ndarray) -> list[_RankJob]:
    """Divide data sets with these `row_counts` into chunks of similar length."""
    jobs = []
    for indices in partition_by_length(row_counts):
        first_index = int(indices[0])
        row_count = get_padded_size(int(row_counts[first_index]))
        max_chunk_size = max(1, RANKED_ROWS_PER_CALL // row_count)
        chunk_size = min(max_chunk_size, round_up_to_power_of_two(len(indices)))
        layout = ChunkLayout(dataset_count=chunk_size, row_count=row_count)
        for start in range(0, len(indices), chunk_size):
            jobs.append(_RankJob(dataset_indices=indices[start : start + chunk_size], layout=layout))
    return jobs


def _summarise_batch(y: BatchArgument, group: BatchArgument, weights: BatchArgument | None) -> RankSummary[np.ndarray]:
    """Return (B,) arrays of statistics, which are NaN for an invalid data set."""
    batch = read_batch(RowData(y=y, x=None, z=None, weights=weights))
    arm_field = read_field("group", group, batch.row_counts)
    jobs = _plan_jobs(batch.row_counts)
    summary = RankSummary(**{name: np.empty(batch.dataset_count) for name in RankSummary._fields})
    chunk_summaries = map_in_threads(lambda job, _: _summarise_chunk(batch, arm_field, job), jobs)
    for job, chunk_summary in zip(jobs, chunk_summaries):
        for values, chunk_values in zip(summary, chunk_summary):
            values[job.dataset_indices] = chunk_values[: len(job.dataset_indices)]
    return summary


def _describe_invalid_data(y: np.ndarray, group: np.ndarray, weights: np.ndarray) -> str:
    """Return the reason why the statistics of one data set are NaN."""
    invalid_weight_indices = np.flatnonzero(~np.isfinite(weights) | (weights < 0))
    if len(invalid_weight_indices):
        index = invalid_weight_indices[0]
        return f"weights must be finite and non-negative; got weights[{index}]={weights[index]}"
    missing_indices = np.flatnonzero(np.isnan(y) & (weights > 0))
    if len(missing_indices):
        return f"y must not be NaN or missing in a row of positive weight; got y[{missing_indices[0]}]=nan"
    for arm in (0, 1):
        if not weights[group == arm].any():
            return f"each arm needs a positive total weight; every row with group={arm} has weight 0"
    return f"the number of pairs is outside the range of float64; rescale the weights, whose maximum is {weights.max()}"


def _summarise_dataset(y: object, group: object, weights: object) -> RankSummary[np.ndarray]:
    """Return the statistics of one data set as scalars, or raise ValueError."""
    y_array = np.asarray(read_real_array("y", y))
    group_array = np.asarray(read_real_array("group", group))
    weight_array = None if weights is None else np.asarray(read_real_array("weights", weights))
    if group_array.shape != y_array.shape:
        raise ValueError(f"group has shape {group_array.shape}, and y has shape {y_array.shape}")
    group_values = np.unique(group_array).tolist()
    if set(group_values) != {0, 1}:
        raise ValueError(f"group must hold 0 and 1, and nothing else; got {group_values[:_MAX_EXAMPLE_COUNT]}")

    summary = _summarise_batch(y_array[None], group_array[None], None if weight_array is None else weight_array[None])
    if np.isnan(summary.c[0]):
        row_weights = np.ones(len(y_array)) if weight_array is None else weight_array
        raise ValueError(_describe_invalid_data(y_array, group_array, row_weights))
    return jax.tree.map(lambda values: values[0], summary)


def _encode_ordered_categories(y: Any) -> Any:
    """Replace each ordered categorical in `y` by its codes, so that it is ranked in the order of its categories."""
    # The pandas, Polars and Arrow types are recognised by their attributes, since those libraries are optional.
    if isinstance(y, list | tuple) and len(y) and np.ndim(y[0]):
        return [_encode_ordered_categories(dataset) for dataset in y]
    is_arrow_backed = hasattr(getattr(y, "dtype", None), "pyarrow_dtype")
    if is_arrow_backed:
        y = getattr(y, "array", y).__arrow_array__()
    if hasattr(y, "to_pandas"):
        y = y.to_pandas()
    if hasattr(y, "columns"):
        return np.column_stack([_encode_ordered_categories(column) for _, column in y.items()])
    is_ordered_categorical = getattr(getattr(y, "dtype", None), "ordered", False)
    if is_ordered_categorical:
        codes = np.asarray(getattr(y, "cat", y).codes)
        return np.where(codes < 0, np.nan, codes)  # pandas gives a missing value the code -1.
    return y


def rank_summary(
    y: BatchArgument, group: BatchArgument, weights: BatchArgument | None = None
) -> RankSummary[np.ndarray]:
    """Compute the exact concordance probability and the Wilcoxon statistics of arm 1 against arm 0.

    No model is fitted. The arguments are vectors for one data set. For a batch of B data sets they are (B, n) arrays,
    or lists of B vectors whose lengths may differ; `group` and `weights` may also be one (n,) vector for all.

    Args:
        y: (n,) responses: any real numbers, or an ordered categorical. Only their order matters.
        group: (n,) arm of each row, 0 or 1.
        weights: (n,) non-negative frequency weights. The default is 1.

    Returns:
        A named tuple of scalars, or of (B,) arrays that are NaN for each invalid data set of a batch. Its fields are:

        - `c`: the concordance probability, ``P(Y1 > Y0) + P(Y1 = Y0) / 2``.
        - `somers_d`: Somers' D, ``2 c - 1``.
        - `u`: the Mann-Whitney statistic of arm 1, which is c times the number of pairs.
        - `rank_sum`: Wilcoxon's statistic, the sum of the mid-ranks of arm 1.
        - `z`: the normal test statistic, corrected for ties, without a continuity correction.

    Raises:
        TypeError: If an argument is a JAX tracer. Use `ppojax.core.rank_summary` under `jit` or `vmap`.
        ValueError: If the shapes do not match. For one data set, also if `group` holds anything but 0 and 1, a weight
            is negative or not finite, `y` is NaN in a row of positive weight, or an arm has no weight.

    Examples:
        >>> summary = rank_summary([6, 10, 11, 12, 1, 1, 2, 3, 4, 4, 4, 9], [0] * 4 + [1] * 8)
        >>> print(summary.c, summary.u, summary.z.round(2))
        0.03125 1.0 -2.57
    """
    reject_tracers("rank_summary", "rank_summary", y=y, group=group, weights=weights)
    responses = _encode_ordered_categories(y)
    is_single_dataset = len(responses) == 0 or np.ndim(next(iter(responses))) == 0
    if is_single_dataset:
        return _summarise_dataset(responses, group, weights)
    return _summarise_batch(responses, group, weights)


def concordance(y: BatchArgument, group: BatchArgument, weights: BatchArgument | None = None) -> np.ndarray:
    """Compute the exact concordance probability ``c = P(Y1 > Y0) + P(Y1 = Y0) / 2`` of arm 1 against arm 0.

    Args:
        y: (n,) responses: any real numbers, or an ordered categorical. For a batch, a (B, n) array or a list of B
            vectors whose lengths may differ.
        group: The arm of each row, 0 or 1, with the shape of `y`; or one (n,) vector for all data sets.
        weights: Non-negative frequency weights, with either of those shapes. The default is 1.

    Returns:
        A scalar from 0 to 1; for a batch, a (B,) array that is NaN for each invalid data set.

    Raises:
        TypeError: If an argument is a JAX tracer. Use `ppojax.core.rank_summary` under `jit` or `vmap`.
        ValueError: If the shapes do not match, or a single data set is invalid; see `rank_summary`.

    Examples:
        >>> float(concordance([6, 10, 11, 12, 1, 1, 2, 3, 4, 4, 4, 9], [0] * 4 + [1] * 8))
        0.03125
    """
    reject_tracers("concordance", "rank_summary", y=y, group=group, weights=weights)
    return rank_summary(y, group, weights).c
