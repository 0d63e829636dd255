"""Rubin's (1987) rules for multiple imputation."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ppojax.analysis.fitted_model import FittedModel, fit_models
from ppojax.analysis.inference import nan_notes
from ppojax.analysis.inference.covariance import Covariance, Gradients, compute_critical_value
from ppojax.analysis.inference.level_grouping import merge_levels
from ppojax.analysis.inference.parameters import flatten_coefficients

_MIN_VARIANCE_INCREASE = 1e-12  # avoids division by 0 when the imputations agree


class Uncertainty(NamedTuple):
    """Arrays with one entry for each estimate."""

    se: np.ndarray
    df: np.ndarray  # of the t reference; inf for the normal
    notes: np.ndarray  # the reason for each NaN


class VarianceComponents(NamedTuple):
    """The pooled estimates of linear functions, and the two matrices whose sum is their covariance."""

    mean: np.ndarray
    within: np.ndarray
    between: np.ndarray  # includes the factor 1 + 1/m for m imputations


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Imputations(Covariance):
    """The pooled covariance of the fits to several imputed data sets: the `covariance` of a `Pooled`.

    Attributes:
        fitted_model: The model of the first imputation, which supplies names and shapes.
        member_covariances: The covariance of each imputation's fit.
    """

    member_covariances: list[Covariance]

    @property
    def name(self) -> str:
        """The number of imputations, and the covariance of each."""
        return f"Rubin's rules over {len(self.members)} imputations, each by the {self.members[0].name}"

    @property
    def members(self) -> list[Covariance]:
        """The covariance of each imputation."""
        return self.member_covariances

    def apply_to_model(self, fitted_model: FittedModel) -> Imputations:
        """Pool another model, given its fit to the first imputation. That model may have merged levels of Y."""
        specification = fitted_model.specification
        samples = [member.fitted_model.sample for member in self.members[1:]]
        is_kept_level = np.isin(self.fitted_model.sample.levels, specification.sample.levels)
        if not is_kept_level.all():
            samples = [merge_levels(sample, np.flatnonzero(is_kept_level[1:])) for sample in samples]
        other_models = fit_models([dataclasses.replace(specification, sample=sample) for sample in samples])
        covariances = [
            member.apply_to_model(model) for member, model in zip(self.members, [fitted_model, *other_models])
        ]
        return dataclasses.replace(self, fitted_model=fitted_model, member_covariances=covariances)

    def decompose_variance(self, gradients: Gradients) -> VarianceComponents:
        """Return the mean and the variance components of the linear functions with these `gradients`."""
        coefficients = np.array(
            [flatten_coefficients(member.fitted_model.fit.result.limit.origin) for member in self.members]
        )
        # An infinite coefficient would give NaN even in the functions that do not depend on it.
        values = np.where(np.isinf(coefficients), 0, coefficients) @ flatten_coefficients(gradients).T
        return VarianceComponents(
            mean=values.mean(0),
            within=np.mean([member.compute_matrix(gradients) for member in self.members], axis=0),
            between=(1 + 1 / len(values)) * np.atleast_2d(np.cov(values.T)),
        )

    def compute_matrix(self, gradients: Gradients) -> np.ndarray:
        """Return the total covariance matrix of the linear functions with these `gradients`."""
        components = self.decompose_variance(gradients)
        return components.within + components.between


def _compute_observed_df(
    fitted_model: FittedModel, complete_df: np.ndarray | float, missing_fraction: np.ndarray | float
) -> np.ndarray:
    """Return Barnard and Rubin's (1999) observed-data degrees of freedom.

    The complete-data degrees of freedom are `complete_df`, or the residual degrees of freedom if those are fewer.
    """
    residual_df = max(1, fitted_model.sample.row_frequencies.sum() - fitted_model.specification.parameter_count)
    bounded_df = np.minimum(complete_df, residual_df)
    return (bounded_df + 1) / (bounded_df + 3) * bounded_df * (1 - missing_fraction)


def pool_estimates(
    covariance: Covariance, results: Sequence[tuple[np.ndarray, Uncertainty]], is_ratio: bool = False
) -> tuple[np.ndarray, Uncertainty]:
    """Combine estimates by Rubin's rules, with Barnard and Rubin's degrees of freedom.

    Args:
        covariance: The covariance whose `members` gave the results.
        results: The estimates and their uncertainty for each member. A single result is returned unchanged.
        is_ratio: If true, the logarithms of the estimates are pooled.

    Returns:
        The pooled estimates and their uncertainty.
    """
    imputation_count = len(results)
    if imputation_count == 1:
        return results[0]
    values = np.array([estimates for estimates, _ in results], float)
    uncertainties = [uncertainty for _, uncertainty in results]
    member_se = np.array([uncertainty.se for uncertainty in uncertainties])
    complete_df = np.min([uncertainty.df for uncertainty in uncertainties], axis=0)
    with np.errstate(all="ignore"):
        if is_ratio:
            member_se = member_se / values
            values = np.log(values)
        between_variance = (1 + 1 / imputation_count) * values.var(0, ddof=1)
        total_variance = (member_se**2).mean(0) + between_variance
        missing_fraction = np.where(total_variance > 0, between_variance / total_variance, 0)
        observed_df = _compute_observed_df(covariance.fitted_model, complete_df, missing_fraction)
        df = 1 / (missing_fraction**2 / (imputation_count - 1) + 1 / observed_df)
        estimates = values.mean(0)
        se = np.sqrt(total_variance)
        if is_ratio:
            estimates = np.exp(estimates)
            se = se * estimates
    notes = nan_notes.merge_notes(uncertainty.notes for uncertainty in uncertainties)
    return estimates, Uncertainty(se=se, df=df, notes=notes)


def pool_limits(estimates: np.ndarray, limits: np.ndarray, confidence: float) -> np.ndarray:
    """Combine asymmetric intervals, by recovering a variance from each side of them (Zou and Donner 2008).

    On each side, the squared margin is the mean of the imputations' plus that of the error between them. Unlike Rubin's
    rules, this needs no standard error, which an estimate on the boundary of its range lacks.

    Args:
        estimates: (imputations, parameters) estimates.
        limits: (imputations, parameters, 2) lower and upper limits. Those of a single imputation are unchanged.
        confidence: The level of the intervals, between 0 and 1.

    Returns:
        The (parameters, 2) pooled limits.
    """
    imputation_count = len(estimates)
    if imputation_count == 1:
        return limits[0]
    squared_margins = ((limits - estimates[..., None]) ** 2).mean(0)
    between_variance = (1 + 1 / imputation_count) * estimates.var(0, ddof=1)
    squared_margins += compute_critical_value(confidence, imputation_count - 1) ** 2 * between_variance[:, None]
    return estimates.mean(0)[:, None] + np.sqrt(squared_margins) * [-1, 1]


def compute_denominator_df(
    covariance: Imputations, variance_increase: float, parameter_count: int, complete_df: float
) -> float:
    """Compute the denominator degrees of freedom of a pooled Wald test.

    Li, Raghunathan and Rubin's (1991) large-sample value is combined with the observed-data value as in
    `pool_estimates`, so the two functions agree for one parameter.

    Args:
        covariance: The pooled covariance.
        variance_increase: The mean relative increase in variance that is due to the missing values.
        parameter_count: The number of tested parameters.
        complete_df: The denominator degrees of freedom without missing values.

    Returns:
        The degrees of freedom.
    """
    between_df = parameter_count * (len(covariance.members) - 1)
    inverse_increase = 1 / max(variance_increase, _MIN_VARIANCE_INCREASE)
    if parameter_count > 1 and between_df > 4:
        large_sample_df = 4 + (between_df - 4) * (1 + (1 - 2 / between_df) * inverse_increase) ** 2
    else:
        large_sample_df = between_df * (1 + 1 / parameter_count) * (1 + inverse_increase) ** 2 / 2
    observed_df = _compute_observed_df(covariance.fitted_model, complete_df, 1 / (1 + inverse_increase))
    return float(1 / (1 / large_sample_df + 1 / observed_df))
