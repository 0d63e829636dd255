"""Intervals for functions of predicted distributions, by the delta method or from posterior draws.

To first order, such a function is a sum of expectations: each takes a value for every level, and averages those under
one setting's distribution. An estimand supplies that linearisation, and the chain rule gives the gradient of
each expectation in the coefficients.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from scipy import special

from ppojax.analysis.estimands.distributions import Distributions
from ppojax.analysis.estimands.settings import build_labelled_table
from ppojax.analysis.fitted_model import FittedModel
from ppojax.analysis.inference import nan_notes
from ppojax.analysis.inference.covariance import Covariance, Gradients, Linearization, compute_critical_value
from ppojax.analysis.inference.draws import Draws, summarise_draws
from ppojax.analysis.inference.pooling import Uncertainty, pool_estimates
from ppojax.core import Status

type Bounds = tuple[float, float]  # the range of an estimand's values

UNBOUNDED: Bounds = (-np.inf, np.inf)
POSITIVE: Bounds = (0, np.inf)  # the range of a ratio

_MAX_ESTIMATION_WORK = 2_000_000_000  # outputs, times rows averaged over, times levels
_MAX_ZERO_FRACTION = 0.5  # an output has no interval if a level that it depends on is fixed at 0 in more of the rows
_MAX_RELATIVE_BIAS = 0.5  # nor if the levels fixed at 0 could bias it by more than this fraction of its standard error


class ExpectationTerm(NamedTuple):
    """One summand in the linearisation of each of several outputs."""

    setting_indices: np.ndarray  # (outputs,) the setting whose distribution is used
    level_values: np.ndarray  # (outputs, K) the values whose expectation is taken


type Linearizer = Callable[[slice], list[ExpectationTerm]]  # returns the summands for a slice of the outputs


class Estimand(NamedTuple):
    """A vector of outputs, each a function of the settings' distributions. An output is a row of the result's table.

    Attributes:
        distributions: The distributions at the fitted coefficients.
        setting_indices: (outputs,) the setting that labels each output, or None for no such labels.
        label_columns: Further (outputs,) columns of labels, such as `level`.
        evaluate: Returns the (..., outputs) values, from (..., settings, K) probabilities and the coefficients.
        linearize: Returns the linearisation in the probabilities.
        bounds: The range of the outputs, which determines the scale of their intervals.
        null: The value that means no effect, or None if the outputs have no test.
        direct_gradients: The outputs' gradients in the coefficients at fixed probabilities, or None if those are 0.
    """

    distributions: Distributions
    setting_indices: np.ndarray | None
    label_columns: Mapping[str, Any]
    evaluate: Callable[[np.ndarray, Any], np.ndarray]
    linearize: Linearizer
    bounds: Bounds = UNBOUNDED
    null: float | None = None
    direct_gradients: Gradients | None = None


def check_estimation_work(distributions: Distributions, output_count: int) -> None:
    """Raise ValueError if the intervals of this many outputs would take too long."""
    if output_count * distributions.probability_count > _MAX_ESTIMATION_WORK:
        raise ValueError(
            f"{output_count:,} intervals, each from {distributions.probability_count:,} probabilities (rows times "
            f"levels), exceed the limit of {_MAX_ESTIMATION_WORK:,} probabilities; request fewer levels or settings"
        )


def list_outputs(distributions: Distributions, item_count: int, is_comparison: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the setting index and the item index of each output, where an item is a level or a quantile, say.

    There is an output for each item in each setting, except that a reference setting is not compared with itself.
    """
    setting_indices = np.arange(len(distributions.labels))
    if is_comparison:
        setting_indices = setting_indices[distributions.reference_indices != setting_indices]
    if not len(setting_indices):
        raise ValueError(
            "a comparison is with the first row of at, so at needs two rows or more that have the same values of by"
        )
    check_estimation_work(distributions, len(setting_indices) * item_count)
    return np.repeat(setting_indices, item_count), np.tile(np.arange(item_count), len(setting_indices))


def _compute_bias_bounds(distributions: Distributions, term: ExpectationTerm, max_risk: float) -> np.ndarray:
    """Return how much each expectation could change if the probabilities that are fixed at 0 were `max_risk`."""
    zero_fractions = distributions.zero_fractions[term.setting_indices]
    cutpoint_fractions = np.maximum(zero_fractions[:, 1:], zero_fractions[:, :-1])
    value_steps = np.abs(np.diff(term.level_values))
    is_mostly_fixed = ((cutpoint_fractions > _MAX_ZERO_FRACTION) & (value_steps > 0)).any(1)
    return np.where(is_mostly_fixed, np.inf, max_risk * (cutpoint_fractions * value_steps).sum(1))


def _has_fixed_cluster_predictor(distributions: Distributions, clusters: np.ndarray) -> bool:
    """Return whether the settings fix a predictor that is constant within every cluster."""
    predictors = distributions.fitted_model.sample.design.predictor_frame.filter(list(distributions.labels))
    return bool((predictors.groupby(clusters).nunique() <= 1).all().any())


def compute_delta_uncertainty(
    distributions: Distributions,
    covariance: Covariance,
    output_count: int,
    linearize: Linearizer,
    direct_gradients: Gradients | None = None,
) -> Uncertainty:
    """Return the outputs' standard errors by the delta method, with a note for each for which it is not valid."""
    fitted_model = distributions.fitted_model
    fit = fitted_model.fit
    # Rows that separation fits exactly add nothing to the standard error. Yet with no event in m of them, the true
    # risk can still be about 2 / m.
    max_risk = 2 / max(2, fitted_model.sample.row_frequencies @ fit.diverging_rows)
    bias_bounds = np.zeros(output_count)

    def linearize_chunk(chunk: slice) -> Linearization:
        """Return the derivatives of these outputs, and record their `bias_bounds`."""
        terms = linearize(chunk)
        for term in terms:
            bias_bounds[chunk] += _compute_bias_bounds(distributions, term, max_risk)
        summands = [distributions.linearize_expectations(term.setting_indices, term.level_values) for term in terms]
        total = jax.tree.map(lambda *leaves: sum(leaves), *summands)
        if direct_gradients is None:
            return total
        gradients = jax.tree.map(lambda indirect, direct: indirect + direct[chunk], total.gradients, direct_gradients)
        return total._replace(gradients=gradients)

    se, df, is_absorbed = covariance.apply_delta_method(output_count, linearize_chunk)
    if is_absorbed.any() and distributions.is_average and covariance.clusters is not None:
        # In an average over the clusters, the variance that their fixed effects absorb reappears as the sampling
        # variance of those effects. That fails only if the settings fix a cluster-level predictor.
        is_absorbed &= _has_fixed_cluster_predictor(distributions, covariance.clusters)
    masks: dict[str, np.ndarray | bool] = {
        nan_notes.NOT_CONVERGED: fit.status == Status.NOT_CONVERGED,
        nan_notes.SPARSE_LEVELS: bool(fitted_model.specification.has_sparse_levels.any()),
        nan_notes.DIVERGING_DISPERSION: fit.has_diverging_dispersion,
        nan_notes.ZERO_PROBABILITY: bias_bounds > _MAX_RELATIVE_BIAS * se,
        nan_notes.ABSORBED: is_absorbed,
    }
    notes = nan_notes.select_notes(masks, output_count)
    return Uncertainty(se=np.where(notes == "", se, np.nan), df=df, notes=notes)


def _transform_to_real_line(values: np.ndarray, bounds: Bounds) -> tuple[np.ndarray, np.ndarray | float]:
    """Return the identity, log or logit transform that removes the `bounds` of `values`, and its derivative."""
    lower, upper = bounds
    if np.isinf(lower):
        return values, 1
    if np.isinf(upper):
        return np.log(values - lower), 1 / (values - lower)
    width = upper - lower
    fractions = np.clip((values - lower) / width, 0, 1)
    return special.logit(fractions), 1 / (width * fractions * (1 - fractions))


def _transform_from_real_line(values: np.ndarray, bounds: Bounds) -> np.ndarray:
    lower, upper = bounds
    if np.isinf(lower):
        return values
    if np.isinf(upper):
        return lower + np.exp(values)
    return lower + (upper - lower) * special.expit(values)


@np.errstate(all="ignore")
def compute_wald_columns(
    estimates: np.ndarray, uncertainty: Uncertainty, confidence: float, bounds: Bounds, null: float | None
) -> dict[str, np.ndarray]:
    """Return the columns estimate, se, lower and upper, and p if there is a `null` value.

    The interval and the test are on the log or logit scale of the `bounds`, so that the limits stay inside them.
    """
    se = uncertainty.se
    centres, derivatives = _transform_to_real_line(estimates, bounds)
    margins = compute_critical_value(confidence, uncertainty.df) * se * derivatives
    limits = _transform_from_real_line(np.array([centres - margins, centres + margins]), bounds)
    lower, upper = np.where(np.isfinite(centres), limits, np.nan)
    columns = {"estimate": estimates, "se": se, "lower": lower, "upper": upper}
    if null is not None:
        transformed_null, _ = _transform_to_real_line(np.array(null, float), bounds)
        distances = np.abs(centres - transformed_null)
        statistics = np.where((distances == 0) & (se == 0), 0, distances / (se * derivatives))
        columns["p"] = 2 * special.stdtr(uncertainty.df, -statistics)
    return columns


def build_interval_table(
    distributions: Distributions, setting_indices: np.ndarray | None, columns: Mapping[str, Any], notes: np.ndarray
) -> pd.DataFrame:
    """Return the `columns` after the settings' labels, with a `note` column if any row needs one."""
    notes = np.where((notes == "") & pd.isna(columns["lower"]), nan_notes.AT_RANGE_BOUND, notes)
    if any(notes):
        columns = {**columns, "note": notes}
    return build_labelled_table(distributions.labels, setting_indices, columns)


def _estimate_outputs(estimand: Estimand, covariance: Covariance) -> tuple[np.ndarray, Uncertainty]:
    """Return the estimates from one fit, and their uncertainty."""
    distributions = estimand.distributions
    estimates = estimand.evaluate(distributions.probabilities, covariance.fitted_model.fit.result.limit.origin)
    se, df, notes = compute_delta_uncertainty(
        distributions, covariance, len(estimates), estimand.linearize, estimand.direct_gradients
    )
    notes = np.where(np.isnan(estimates) & (notes == ""), nan_notes.UNDEFINED_ESTIMATE, notes)
    return estimates, Uncertainty(se=np.where(np.isfinite(estimates), se, np.nan), df=df, notes=notes)


def build_estimand_table(
    covariance: Covariance, build: Callable[[FittedModel], Estimand], confidence: float
) -> pd.DataFrame:
    """Estimate the outputs of an estimand, with their intervals.

    Args:
        covariance: The model's covariance, its posterior draws, or the covariances of several imputations.
        build: Returns the estimand of a fitted model. It is called once for each imputation.
        confidence: The level of the intervals, between 0 and 1.

    Returns:
        A row for each output: its labels, and the columns of `compute_wald_columns` or of `summarise_draws`.
    """
    member_estimands = [build(member.fitted_model) for member in covariance.members]
    estimand = member_estimands[0]  # all have the same labels, bounds and null value
    distributions = estimand.distributions
    is_ratio = estimand.bounds == POSITIVE
    if isinstance(covariance, Draws):
        values = estimand.evaluate(distributions.compute_posterior_draws(covariance), covariance.posterior_sample.draws)
        columns = {**estimand.label_columns, **summarise_draws(values, confidence, estimand.null, is_ratio)}
        return build_labelled_table(distributions.labels, estimand.setting_indices, columns)
    results = list(map(_estimate_outputs, member_estimands, covariance.members))
    estimates, uncertainty = pool_estimates(covariance, results, is_ratio)
    wald_columns = compute_wald_columns(estimates, uncertainty, confidence, estimand.bounds, estimand.null)
    columns = {**estimand.label_columns, **wald_columns}
    return build_interval_table(distributions, estimand.setting_indices, columns, uncertainty.notes)
