"""Grouping of a Y with many levels, or sparse ones, so that slopes can be compared across its cutpoints.

Within this module, cutpoints are indices into the observed levels: cutpoint k is between observed levels k and k + 1.
The public functions return indices into all the levels, as elsewhere.
"""

import dataclasses
import itertools
from collections.abc import Iterable

import numpy as np

from ppojax.analysis.data.cutpoint_bases import find_independent_columns, reshape_to_matrix
from ppojax.analysis.data.sample import Sample
from ppojax.analysis.specification import ModelSpecification, VaryingTerms
from ppojax.core import MAX_FREE_LEVELS

MAX_DISCRETE_CUTPOINTS = 20  # a Y with more cutpoints is treated as continuous

_TARGET_GROUP_COUNT = 10
_MIN_GROUP_COUNT = 3  # slopes can be compared only across two or more cutpoints
_MIN_GROUP_SIZE = 15  # observations; a group with under half as many is merged with a neighbour
_QUOTIENT_TOLERANCE = 1e-9  # these two absorb rounding error in sums of weights
_CUMULATIVE_TOLERANCE = 1e-12


def _find_score_steps(scores: np.ndarray) -> np.ndarray:
    """Return a cutpoint for each change in a step-function score; or none, if the score changes often.

    Of the two cutpoints next to a change, it is the one in the shorter run of equal scores.
    """
    run_starts = np.flatnonzero(np.diff(reshape_to_matrix(scores), axis=0).any(1)) + 1
    if len(run_starts) >= _TARGET_GROUP_COUNT or 2 * len(run_starts) >= len(scores):
        return run_starts[:0]
    run_lengths = np.diff(np.r_[0, run_starts, len(scores)])
    return np.where(run_lengths[:-1] <= run_lengths[1:], run_starts - 1, run_starts)


def _split_evenly(counts: np.ndarray, group_size: float) -> np.ndarray:
    """Return the cutpoints that divide levels with these `counts` into groups of about `group_size` observations."""
    cumulative_counts = np.cumsum(counts)
    group_count = int(counts.sum() / group_size + _QUOTIENT_TOLERANCE)
    targets = np.arange(1, group_count) * cumulative_counts[-1] / max(group_count, 1)
    cutpoints = np.searchsorted(cumulative_counts, targets * (1 - _CUMULATIVE_TOLERANCE))
    return np.setdiff1d(cutpoints, len(counts) - 1)  # there is no cutpoint above the last level


def _compute_group_size(counts: np.ndarray, is_large: np.ndarray) -> float:
    """Return the target number of observations in a group of the levels that are not large."""
    large_level_count = int(is_large.sum())
    remaining_count = counts[~is_large].sum()
    min_size: float = _MIN_GROUP_SIZE
    if large_level_count < _MIN_GROUP_COUNT - 1:  # in a small sample, smaller groups are needed to have enough of them
        min_size = min(min_size, remaining_count / (_MIN_GROUP_COUNT - large_level_count))
    return max(remaining_count / max(_TARGET_GROUP_COUNT - large_level_count, 1), min_size)


def _merge_small_groups(cutpoints: np.ndarray, required_cutpoints: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Remove cutpoints next to very small groups, smallest first, but keep the `required_cutpoints`."""
    cumulative_counts = np.cumsum(counts)
    while len(cutpoints) >= _MIN_GROUP_COUNT:
        removable_cutpoints = np.setdiff1d(cutpoints, required_cutpoints)
        if not len(removable_cutpoints):
            break
        group_sizes = np.diff(np.r_[0, cumulative_counts[cutpoints], cumulative_counts[-1]])
        adjacent_sizes = np.minimum(group_sizes[:-1], group_sizes[1:])[np.searchsorted(cutpoints, removable_cutpoints)]
        if adjacent_sizes.min() >= _MIN_GROUP_SIZE / 2:
            break
        cutpoints = cutpoints[cutpoints != removable_cutpoints[adjacent_sizes.argmin()]]
    return cutpoints


def _select_grouping_cutpoints(sample: Sample, scores: Iterable[np.ndarray]) -> np.ndarray:
    """Return the cutpoints at about the deciles of Y, and those at which one of the `scores` has a step.

    A level with a tenth of the observations or more is a group by itself.
    """
    observed_cutpoints = sample.observed_cutpoints
    counts = sample.level_frequencies if sample.rows.high is None else sample.level_counts
    counts = counts[counts > 0]
    is_large = counts >= max(counts.sum() / _TARGET_GROUP_COUNT, _MIN_GROUP_SIZE)
    large_level_cutpoints = np.flatnonzero(is_large[:-1] | is_large[1:])
    score_steps = [_find_score_steps(values[observed_cutpoints]) for values in scores]
    step_cutpoints = np.concatenate([np.zeros(0, int), *score_steps])
    fixed_cutpoints = np.union1d(large_level_cutpoints, step_cutpoints)

    group_size = _compute_group_size(counts, is_large)
    segments = itertools.pairwise(np.r_[0, fixed_cutpoints + 1, len(counts)])
    even_cutpoints = np.concatenate([start + _split_evenly(counts[start:stop], group_size) for start, stop in segments])
    cutpoints = _merge_small_groups(np.union1d(even_cutpoints, fixed_cutpoints), step_cutpoints, counts)
    return observed_cutpoints[cutpoints]


def select_coarse_cutpoints(sample: Sample, scores: Iterable[np.ndarray]) -> np.ndarray:
    """Return the cutpoints for separate fits: every observed one if Y is discrete, and otherwise about 10."""
    if len(sample.observed_cutpoints) <= MAX_DISCRETE_CUTPOINTS:
        return sample.observed_cutpoints
    return _select_grouping_cutpoints(sample, scores)


def list_scores(scores: Iterable[np.ndarray | None]) -> list[np.ndarray]:
    """Return the scores of the scored terms, without the None of each free term."""
    return [values for values in scores if values is not None]


def _drop_dependent_scores(scores: np.ndarray) -> np.ndarray:
    """Return a matrix of `scores` without the columns that have become redundant. A vector is unchanged."""
    return scores if scores.ndim == 1 else scores[:, find_independent_columns(scores)]


def _replace_free_slopes_with_steps(specification: ModelSpecification, varying: VaryingTerms) -> VaryingTerms:
    """Return `varying`, with free slopes constant within each of about 10 groups if Y has many levels."""
    sample = specification.sample
    if sample.threshold_basis is not None or len(sample.observed_cutpoints) <= MAX_DISCRETE_CUTPOINTS:
        return varying
    grouping_cutpoints = _select_grouping_cutpoints(sample, [])
    is_in_later_group = np.arange(len(sample.levels) - 1)[:, None] > grouping_cutpoints
    steps = _drop_dependent_scores(is_in_later_group.astype(float))
    return {term: steps if scores is None else scores for term, scores in varying.items()}


def _merge_level_codes(sample: Sample, cutpoints: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the group of each row's level, or with censoring, the groups of the two ends of its range.

    A row that is right-censored within a group was at risk in only a part of it. Always rounding that end down would
    drop its exposure but keep the group's events, and so bias the hazard. As in a life table, it is rounded to the
    nearer boundary, by the group's exact observations. Left censoring is the mirror image.
    """
    rows = sample.rows
    low_groups = np.searchsorted(cutpoints, rows.y)
    if rows.high is None:
        return low_groups, None
    high_groups = np.searchsorted(cutpoints, rows.high)
    level_count = len(sample.levels)
    is_censored = rows.y < rows.high
    counts_below = np.r_[0, np.cumsum(np.bincount(rows.y, rows.weights * ~is_censored, minlength=level_count))]
    boundaries = counts_below[np.r_[0, cutpoints + 1, level_count]]
    midpoints = (boundaries[:-1] + boundaries[1:]) / 2
    rounds_up = (rows.high == level_count - 1) & (counts_below[rows.y] > midpoints[low_groups])
    rounds_down = (rows.y == 0) & (counts_below[rows.high + 1] < midpoints[high_groups])
    spans_groups = low_groups < high_groups
    return low_groups + (spans_groups & rounds_up), high_groups - (spans_groups & rounds_down)


def merge_levels(sample: Sample, cutpoints: np.ndarray) -> Sample:
    """Return the `sample` with only these `cutpoints`. Each group of levels is labelled by its lowest."""
    grouped_y, grouped_high = _merge_level_codes(sample, cutpoints)
    return dataclasses.replace(
        sample.replace_rows(y=grouped_y, high=grouped_high),
        levels=sample.levels[np.r_[0, cutpoints + 1]],
        level_bounds=None,
        threshold_structure="flexible" if sample.threshold_basis is None else sample.threshold_basis[cutpoints],
    )


def group_levels(specification: ModelSpecification, varying: VaryingTerms) -> tuple[ModelSpecification, VaryingTerms]:
    """Return the model and the additional `varying` terms on levels of Y that are coarse enough to fit both.

    They are unchanged if Y needs no grouping. Otherwise each group is labelled by its lowest level.

    Only a cumulative model still holds after levels are merged. In the other families the levels therefore stay, and
    the free slopes in `varying` are grouped instead.
    """
    sample = specification.sample
    if not sample.is_cumulative:
        return specification, _replace_free_slopes_with_steps(specification, varying)
    full_model = specification.replace_varying({**specification.varying, **varying})
    max_cutpoint_count = MAX_DISCRETE_CUTPOINTS if full_model.free_column_count else MAX_FREE_LEVELS - 1
    if len(sample.estimable_cutpoints) <= max_cutpoint_count and not full_model.has_sparse_levels.any():
        return specification, varying

    cutpoints = _select_grouping_cutpoints(sample, list_scores([*specification.z_scores, *full_model.z_scores]))
    grouped_sample = merge_levels(sample, cutpoints)

    def select_scores(terms: VaryingTerms) -> VaryingTerms:
        return {
            term: None if scores is None else _drop_dependent_scores(scores[cutpoints])
            for term, scores in terms.items()
        }

    grouped_model = ModelSpecification(grouped_sample, specification.terms, select_scores(specification.varying))
    return grouped_model, select_scores(varying)
