"""The inputs of Rao's score statistic, from the fit of the restricted model."""

from typing import Any

import numpy as np

from ppojax.analysis.fitted_model import FittedModel
from ppojax.analysis.specification import ModelSpecification
from ppojax.core import MAX_FREE_LEVELS, Extended, category_probabilities
from ppojax.runtime.numpy_backend import run_on_numpy

_MIN_PROBABILITY = 1e-300  # avoids division by 0


def _embed_estimates(smaller: FittedModel, larger: ModelSpecification) -> Any:
    """Return the estimates of the `smaller` model as coefficients of the `larger`, in which the added ones are 0."""
    estimates = smaller.fit.result.limit.origin
    slopes = np.zeros((len(estimates.thresholds), smaller.sample.rows.x.shape[1]))
    slopes[:, smaller.specification.x_columns] = estimates.beta
    slopes[:, smaller.specification.z_columns] = estimates.gamma
    x_slopes, z_slopes = larger.split_columns(slopes)
    coefficients = estimates._replace(beta=x_slopes[0], gamma=z_slopes)
    if larger.sample.rows.s is None:
        return coefficients
    zeta = np.zeros(larger.sample.rows.s.shape[1])
    for term, columns in smaller.sample.scale_term_columns.items():
        zeta[larger.sample.scale_term_columns[term]] = estimates.zeta[columns]
    return Extended(**coefficients._asdict() | {"zeta": zeta})


def _compute_hazards_at_risk(probabilities: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Return the (rows, K) values of P(Y = k | Y >= k) where a right-censored row is at risk, and elsewhere 0."""
    survival = np.cumsum(probabilities[:, ::-1], axis=1)[:, ::-1]
    risk_level_counts = np.where(low == high, low + 1, low)
    is_at_risk = np.arange(probabilities.shape[1]) < risk_level_counts[:, None]
    return np.where(is_at_risk, probabilities / survival.clip(_MIN_PROBABILITY), 0)


def _compute_expected_indicators(fitted_model: FittedModel) -> np.ndarray:
    """Return (rows, K) values that have the same mean as the indicators that a row is observed in exactly one level.

    Without censoring they are the marginal probabilities. With it they are the hazards of the rows at risk, as in the
    variance of the log-rank test, so they need no model of the censoring.
    """
    sample = fitted_model.sample
    rows = fitted_model.specification.dataset.rows
    limit = fitted_model.fit.result.limit
    offset = np.zeros(len(rows.y)) if rows.offset is None else rows.offset  # so that the result has every row
    probabilities: Any = run_on_numpy(category_probabilities)(
        limit, rows.x, rows.z, s=rows.s, offset=offset, effect_design=sample.effect_design, link=sample.link
    )
    probabilities = np.nan_to_num(probabilities)  # the curves may cross in a row of weight 0
    if rows.high is None:
        return probabilities
    if sample.has_only_right_censoring:
        return _compute_hazards_at_risk(probabilities, rows.y, rows.high)
    top_code = len(sample.levels) - 1
    return _compute_hazards_at_risk(probabilities[:, ::-1], top_code - rows.high, top_code - rows.y)[:, ::-1]


def compute_score_chi2(smaller: FittedModel, larger: ModelSpecification) -> float:
    """Return the score statistic of a fit within a larger model, or NaN if the information is not positive definite."""
    sample = larger.sample
    has_incomplete_rows = sample.rows.high is not None or bool(sample.groupings)
    has_varying_gaps = sample.is_cumulative and bool(larger.z_columns) and len(sample.levels) <= MAX_FREE_LEVELS
    expected_indicators = None
    if has_incomplete_rows and has_varying_gaps and sample.has_one_sided_censoring:
        expected_indicators = _compute_expected_indicators(smaller)
    solution = smaller.fit.solution if sample.groupings else None
    return larger.dataset.compute_score_statistic(_embed_estimates(smaller, larger), solution, expected_indicators)
