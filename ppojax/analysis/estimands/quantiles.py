"""Quantiles of Y, and their differences between settings.

A quantile's interval is Woodruff's (1952): the interval of the cumulative probability, mapped back to Y through the
estimated distribution. Its standard error is derived from the width of that interval.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ppojax.analysis.data.formatting import format_values
from ppojax.analysis.data.sample import Sample
from ppojax.analysis.estimands.distributions import Distributions
from ppojax.analysis.estimands.estimation import (
    UNBOUNDED,
    ExpectationTerm,
    build_interval_table,
    compute_delta_uncertainty,
    compute_wald_columns,
    list_outputs,
)
from ppojax.analysis.estimands.settings import build_labelled_table
from ppojax.analysis.inference import nan_notes
from ppojax.analysis.inference.covariance import Covariance, compute_critical_value
from ppojax.analysis.inference.draws import Draws, summarise_draws
from ppojax.analysis.inference.level_grouping import MAX_DISCRETE_CUTPOINTS
from ppojax.analysis.inference.pooling import Uncertainty, pool_estimates

_PROBABILITY_TOLERANCE = 1e-12  # a cumulative probability that is this close to q reaches it
_NO_SE_NOTE = "levels that are not numbers have no se"


class QuantileTable(NamedTuple):
    """The quantiles from one fit, with what pooling needs."""

    table: pd.DataFrame
    df: np.ndarray  # of the t reference of each row


class _Intervals(NamedTuple):
    estimates: np.ndarray  # (outputs,)
    limits: np.ndarray  # (2, outputs): lower and upper
    notes: np.ndarray  # (outputs,)


def _has_numeric_levels(sample: Sample) -> bool:
    return sample.levels.dtype.kind in "iuf"


@dataclasses.dataclass(frozen=True)
class _Quantiles:
    """Each requested quantile in each setting. The outputs are ordered by setting, and then by quantile.

    Attributes:
        distributions: The settings' distributions.
        setting_indices: (outputs,) the setting of each output.
        reference_outputs: (outputs,) the output with the same q in the reference setting.
        q: (outputs,) the cumulative probability of each output.
    """

    distributions: Distributions
    setting_indices: np.ndarray
    reference_outputs: np.ndarray
    q: np.ndarray

    @property
    def sample(self) -> Sample:
        return self.distributions.fitted_model.sample

    @functools.cached_property
    def cumulative_probabilities(self) -> np.ndarray:
        """The (settings, K) probabilities of each level or a lower one."""
        return np.cumsum(self.distributions.probabilities, axis=1)

    @functools.cached_property
    def nearest_cutpoints(self) -> np.ndarray:
        """For each output, the estimable cutpoint whose cumulative probability is nearest to its q."""
        cutpoints = self.sample.estimable_cutpoints
        indices = [
            np.abs(self.cumulative_probabilities[setting, cutpoints] - q).argmin()
            for setting, q in zip(self.setting_indices, self.q)
        ]
        return cutpoints[np.array(indices, int)]

    def invert_distributions(self, probabilities: np.ndarray) -> np.ndarray:
        """Return, for each output, the lowest level at which its setting reaches its entry of `probabilities`."""
        targets = np.maximum(probabilities - _PROBABILITY_TOLERANCE, _PROBABILITY_TOLERANCE)
        level_indices = [
            np.searchsorted(self.cumulative_probabilities[setting], target)
            for setting, target in zip(self.setting_indices, targets)
        ]
        highest_observed_index = np.flatnonzero(self.sample.level_counts)[-1]
        return self.sample.levels[np.minimum(level_indices, highest_observed_index)]

    def build_cumulative_term(self, outputs: np.ndarray | slice, sign: int = 1) -> ExpectationTerm:
        """Return the cumulative probability at the nearest cutpoint of each of the `outputs`, times `sign`."""
        is_at_or_below = np.arange(len(self.sample.levels)) <= self.nearest_cutpoints[outputs, None]
        return ExpectationTerm(self.setting_indices[outputs], sign * is_at_or_below.astype(float))

    def compute_cumulative_uncertainty(self, covariance: Covariance) -> Uncertainty:
        """Return the uncertainty of each output's cumulative probability."""
        return compute_delta_uncertainty(
            self.distributions, covariance, len(self.q), lambda chunk: [self.build_cumulative_term(chunk)]
        )

    def compute_difference_uncertainty(self, covariance: Covariance, outputs: np.ndarray) -> Uncertainty:
        """Return the uncertainty of the cumulative probability of each of the `outputs`, minus its reference's."""

        def linearize_differences(chunk: slice) -> list[ExpectationTerm]:
            references = self.reference_outputs[outputs[chunk]]
            return [self.build_cumulative_term(outputs[chunk]), self.build_cumulative_term(references, sign=-1)]

        return compute_delta_uncertainty(self.distributions, covariance, len(outputs), linearize_differences)


def _summarise_posterior(
    quantiles: _Quantiles, posterior: Draws, outputs: np.ndarray, difference: bool, confidence: float
) -> pd.DataFrame:
    """Return the table of posterior medians and credible intervals of the `outputs`."""
    levels = quantiles.sample.levels
    is_numeric = _has_numeric_levels(quantiles.sample)
    cumulative_draws = np.cumsum(quantiles.distributions.compute_posterior_draws(posterior), axis=2)
    level_indices = np.count_nonzero(cumulative_draws[:, quantiles.setting_indices, :-1] < quantiles.q[:, None], axis=2)
    values = levels[level_indices] if is_numeric else level_indices
    if difference:
        values = values - values[:, quantiles.reference_outputs]
    values = values[:, outputs]

    columns = summarise_draws(values, confidence, null=0 if difference else None)
    columns["estimate"] = np.quantile(values, 0.5, axis=0, method="inverted_cdf")
    if not is_numeric:
        columns = {name: levels[columns[name]] for name in ("estimate", "lower", "upper")}
    columns = {"q": quantiles.q[outputs], **columns}
    return build_labelled_table(quantiles.distributions.labels, quantiles.setting_indices[outputs], columns)


def _apply_censoring(intervals: _Intervals, levels: np.ndarray, level_bounds: np.ndarray) -> _Intervals:
    """Return the intervals for levels that are ranges of values.

    A limit extends to the outer end of its level's range, and an estimate in an unbounded range is NaN.
    """
    lower_bounds, upper_bounds = level_bounds.T
    estimate_indices = np.searchsorted(levels, intervals.estimates)
    is_censored = np.isinf(upper_bounds[estimate_indices] - lower_bounds[estimate_indices])
    lower_indices, upper_indices = np.searchsorted(levels, np.nan_to_num(intervals.limits)).clip(max=len(levels) - 1)
    outer_limits = np.array([lower_bounds[lower_indices], upper_bounds[upper_indices]])
    return _Intervals(
        estimates=np.where(is_censored, np.nan, intervals.estimates),
        limits=np.where(np.isnan(intervals.limits), np.nan, outer_limits),
        notes=np.where(is_censored, nan_notes.CENSORED_QUANTILE, intervals.notes),
    )


def _subtract_references(
    quantiles: _Quantiles, covariance: Covariance, intervals: _Intervals, cumulative_se: np.ndarray, outputs: np.ndarray
) -> _Intervals:
    """Return the intervals of the `outputs` minus their references, by the method of variance estimates recovery.

    On a discrete Y the intervals are asymmetric, so each limit of a difference combines the margins that move it that
    way: the lower limit takes the output's lower margin and its reference's upper margin.
    """
    references = quantiles.reference_outputs[outputs]
    difference_uncertainty = quantiles.compute_difference_uncertainty(covariance, outputs)
    output_se = cumulative_se[outputs]
    reference_se = cumulative_se[references]
    correlations = (output_se**2 + reference_se**2 - difference_uncertainty.se**2) / (2 * output_se * reference_se)
    # With few levels two quantiles jump separately, however strongly their probabilities are correlated.
    is_discrete = len(quantiles.sample.estimable_cutpoints) <= MAX_DISCRETE_CUTPOINTS
    correlations = np.minimum(correlations, 0 if is_discrete else 1)

    with np.errstate(invalid="ignore"):
        margins = np.abs(intervals.limits - intervals.estimates)
        output_margins = margins[:, outputs]
        reference_margins = margins[::-1, references]
        squared_margins = (
            output_margins**2 + reference_margins**2 - 2 * correlations * output_margins * reference_margins
        )
        lower_margins, upper_margins = np.sqrt(np.maximum(squared_margins, 0))
        differences = intervals.estimates[outputs] - intervals.estimates[references]
        limits = np.array([differences - lower_margins, differences + upper_margins])
    notes = nan_notes.merge_notes([intervals.notes[outputs], intervals.notes[references], difference_uncertainty.notes])
    return _Intervals(estimates=differences, limits=limits, notes=notes)


def _estimate_with_woodruff_intervals(
    quantiles: _Quantiles, covariance: Covariance, outputs: np.ndarray, difference: bool, confidence: float
) -> QuantileTable:
    sample = quantiles.sample
    cumulative_se, df, notes = quantiles.compute_cumulative_uncertainty(covariance)
    has_interval = ~np.isnan(cumulative_se)
    critical_values = compute_critical_value(confidence, df)
    margins = critical_values * np.nan_to_num(cumulative_se)
    estimates = quantiles.invert_distributions(quantiles.q)
    limits = np.array([quantiles.invert_distributions(quantiles.q + sign * margins) for sign in (-1, 1)])

    if _has_numeric_levels(sample):
        # The limits are sorted because the levels may be in decreasing order.
        intervals = _Intervals(estimates.astype(float), np.where(has_interval, np.sort(limits, axis=0), np.nan), notes)
        if sample.level_bounds is not None:
            intervals = _apply_censoring(intervals, sample.levels, sample.level_bounds)
        if difference:
            intervals = _subtract_references(quantiles, covariance, intervals, cumulative_se, outputs)
        estimates, (lower, upper), notes = intervals
        se = (upper - lower) / (2 * critical_values[outputs])
    else:
        missing_level: Any = None
        lower, upper = np.where(has_interval, limits, missing_level)
        se = np.full(len(outputs), np.nan)
        notes = np.where(notes == "", _NO_SE_NOTE, notes)
    columns = {"q": quantiles.q[outputs], "estimate": estimates, "se": se, "lower": lower, "upper": upper}
    table = build_interval_table(quantiles.distributions, quantiles.setting_indices[outputs], columns, notes)
    return QuantileTable(table, df[outputs])


def estimate_quantiles(
    distributions: Distributions, covariance: Covariance, q: ArrayLike, difference: bool, confidence: float
) -> QuantileTable:
    """Estimate quantiles from one fit.

    Args:
        distributions: The settings' distributions.
        covariance: The fit's covariance, or its posterior draws.
        q: One cumulative probability or several, each between 0 and 1.
        difference: Whether each setting is compared with its reference.
        confidence: The level of the intervals, between 0 and 1.

    Returns:
        The table of `quantile`, and the degrees of freedom of each row.

    Raises:
        ValueError: If `q` is out of range, or `difference` is true and the levels are not numbers.
    """
    sample = distributions.fitted_model.sample
    probabilities = np.atleast_1d(np.asarray(q, float))
    if not ((probabilities > 0) & (probabilities < 1)).all():
        raise ValueError(f"q must lie between 0 and 1; got {q!r}")
    if difference and not _has_numeric_levels(sample):
        raise ValueError(
            f"the levels {format_values(sample.levels)} are not numbers, so their quantiles have no difference; "
            "compare exceedance(), or mean() with values="
        )
    # A difference needs the reference setting's quantiles too, but the table does not show them.
    reported_settings, _ = list_outputs(distributions, len(probabilities), is_comparison=difference)
    setting_indices, q_indices = list_outputs(distributions, len(probabilities), is_comparison=False)
    outputs = np.flatnonzero(np.isin(setting_indices, reported_settings))
    reference_outputs = distributions.reference_indices[setting_indices] * len(probabilities) + q_indices
    quantiles = _Quantiles(distributions, setting_indices, reference_outputs, q=probabilities[q_indices])
    if isinstance(covariance, Draws):
        table = _summarise_posterior(quantiles, covariance, outputs, difference, confidence)
        return QuantileTable(table, df=np.full(len(outputs), np.inf))
    return _estimate_with_woodruff_intervals(quantiles, covariance, outputs, difference, confidence)


def pool_quantiles(covariance: Covariance, members: Sequence[QuantileTable], confidence: float) -> pd.DataFrame:
    """Return the table pooled by Rubin's rules from the quantiles of each imputation, or a single table unchanged."""
    first_table = members[0].table
    if len(members) == 1:
        return first_table
    if not _has_numeric_levels(covariance.fitted_model.sample):
        raise ValueError("quantiles that are not numbers cannot be pooled; use exceedance()")
    results = [
        (table.estimate.to_numpy(), Uncertainty(se=table.se.to_numpy(), df=df, notes=nan_notes.get_notes(table)))
        for table, df in members
    ]
    estimates, uncertainty = pool_estimates(covariance, results)
    columns = compute_wald_columns(estimates, uncertainty, confidence, UNBOUNDED, null=None)
    return nan_notes.add_notes(first_table.drop(columns="note", errors="ignore").assign(**columns), uncertainty.notes)
