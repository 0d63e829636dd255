"""The marginal distribution of Y: that of the whole sample, with no predictors."""

from typing import NamedTuple

import numpy as np

from ppojax.analysis.data.censoring import find_turnbull_intervals
from ppojax.analysis.data.sample import Sample
from ppojax.analysis.fitted_model import fit_model
from ppojax.analysis.specification import ModelSpecification
from ppojax.batch.links import evaluate_link_tails

_PROBABILITY_TOLERANCE = 1e-7  # of a fitted cumulative probability


class MarginalDistribution(NamedTuple):
    """The weighted count of each level of Y, and the median."""

    counts: np.ndarray  # (K,); with censoring they are estimates, and NaN if that fit did not converge
    median_code: int  # the index of the lowest level at which the cumulative probability reaches 0.5
    median_cutpoint: int  # the estimable cutpoint under the median, or the nearest one


def estimate_level_counts(sample: Sample, weights: np.ndarray) -> np.ndarray:
    """Return the (K,) total of the rows' `weights` in each level, or with censoring Turnbull's estimate of it.

    That is the fit of flexible thresholds alone, and is NaN if that does not converge. Under right censoring it equals
    Kaplan and Meier's estimate. Levels that no row with weight distinguishes are counted in the lowest of them.
    """
    rows = sample.rows
    level_count = len(sample.levels)
    if rows.high is None:
        return np.bincount(rows.y, weights, minlength=level_count)
    intervals = find_turnbull_intervals(rows.y[weights > 0], rows.high[weights > 0])
    if len(intervals) == 1:
        return np.bincount(intervals[:, 0], [weights.sum()], minlength=level_count)
    unscaled_sample = sample.replace_scale({}).replace_rows(offset=None, weights=weights)
    null_specification = ModelSpecification(unscaled_sample, terms=(), varying={}).replace_sample_fields(
        groupings=(), prior={}, family="cumulative", threshold_structure="flexible"
    )
    thresholds = np.asarray(fit_model(null_specification).fit.result.thresholds)
    cumulative_probabilities, _ = evaluate_link_tails(thresholds, sample.link)
    return weights.sum() * np.diff(cumulative_probabilities, prepend=0, append=1).clip(0)


def estimate_marginal(sample: Sample) -> MarginalDistribution:
    """Return the result of `estimate_level_counts` for the whole sample, with its median."""
    if sample.rows.high is None:
        return MarginalDistribution(
            counts=sample.level_counts, median_code=sample.median_code, median_cutpoint=sample.median_cutpoint
        )
    counts = estimate_level_counts(sample, sample.rows.weights)
    cumulative_probabilities = np.cumsum(counts)[:-1] / sample.rows.weights.sum()
    median_code = int(np.count_nonzero(cumulative_probabilities < 0.5 - _PROBABILITY_TOLERANCE))
    cutpoints = sample.observed_cutpoints
    return MarginalDistribution(
        counts=counts,
        median_code=median_code,
        median_cutpoint=int(np.clip(median_code - 1, cutpoints[0], cutpoints[-1])),
    )


def compute_effective_size(sample: Sample, marginal: MarginalDistribution) -> float:
    """Return Whitehead's effective sample size, n * (1 - sum of p**3) for level probabilities p.

    It is computed as the sum over rows of 1 - p**2, where p is the probability of the row's level or censored range.
    """
    rows = sample.rows
    cumulative_probabilities = np.r_[0, np.cumsum(marginal.counts)] / rows.weights.sum()
    high_codes = rows.y if rows.high is None else rows.high
    row_probabilities = cumulative_probabilities[high_codes + 1] - cumulative_probabilities[rows.y]
    return float(rows.weights @ (1 - row_probabilities**2))


def get_median_bounds(sample: Sample, marginal: MarginalDistribution) -> tuple[float, float] | None:
    """Return the interval of Y in which censoring leaves the median, or None if the median is one value."""
    if np.isnan(marginal.counts).any():
        return -np.inf, np.inf
    if sample.level_bounds is None:
        return None
    low, high = sample.level_bounds[marginal.median_code]
    return (float(low), float(high)) if low < high else None
