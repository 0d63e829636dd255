"""Statistics of a whole fit: the tests of all slopes, and the indexes that rms prints for an `orm` fit."""

import dataclasses
import functools
from typing import Any

import numpy as np

from ppojax.analysis.data.sample import Sample
from ppojax.analysis.fitted_model import FittedModel, fit_model
from ppojax.analysis.inference import nan_notes
from ppojax.analysis.inference.covariance import Covariance
from ppojax.analysis.inference.hypotheses import (
    Statistic,
    apply_group_reference,
    compute_p_value,
    compute_score_statistic,
    compute_wald_statistic,
    flag_miscalibration,
)
from ppojax.analysis.inference.parameters import list_scale_parameters, list_slope_parameters
from ppojax.analysis.reports.marginal import MarginalDistribution, compute_effective_size, get_median_bounds
from ppojax.analysis.reports.ranks import compute_somers_dxy, compute_spearman_rho
from ppojax.analysis.specification import ModelSpecification


class NullModel:
    """The model with no slopes, of the location or of the scale. An offset and random effects stay.

    It is fitted at most once, and only if the solver did not report what is needed.
    """

    def __init__(self, full_model: FittedModel) -> None:
        null_sample = dataclasses.replace(full_model.sample.replace_scale({}), prior={}, bias_reduction=False)
        self.specification = ModelSpecification(null_sample, terms=(), varying={})
        self._full_model = full_model

    @functools.cached_property
    def _fitted_model(self) -> FittedModel:
        return fit_model(self.specification)

    @property
    def loglik(self) -> float:
        """The maximum of the log-likelihood."""
        reported_loglik = float(self._full_model.fit.result.null_loglik)
        return float(self._fitted_model.fit.result.loglik) if np.isnan(reported_loglik) else reported_loglik

    def run_score_test(self, df: int) -> Statistic:
        """Return the score test of this model within the full one, which has `df` more parameters."""
        full_specification = self._full_model.specification
        if full_specification.sample.is_adjusted:
            return Statistic(np.nan, df)
        # The solver's statistic uses the observed information, which is not calibrated with varying slopes.
        reported_chi2 = float(self._full_model.fit.result.score_statistic)
        if np.isnan(reported_chi2) or full_specification.varying:
            return compute_score_statistic(self._fitted_model, full_specification)
        return Statistic(reported_chi2, df)


def run_wald_test(covariance: Covariance) -> Statistic:
    """Return the Wald test that all slopes are 0."""
    specification = covariance.fitted_model.specification
    return compute_wald_statistic(
        covariance, list_slope_parameters(specification) + list_scale_parameters(specification)
    )


def run_overall_tests(covariance: Covariance, null_model: NullModel) -> dict[str, Statistic]:
    """Return the tests that all slopes are 0, by method.

    If the likelihood is not valid for inference, its tests get a note instead of a p-value, and Wald's test is added.
    """
    fitted_model = covariance.fitted_model
    specification = fitted_model.specification
    sample = fitted_model.sample
    null_specification = null_model.specification
    df = specification.slope_count - null_specification.slope_count

    lr_chi2 = float(np.maximum(2 * (fitted_model.fit.result.loglik - null_model.loglik), 0))
    lr_statistic = Statistic(lr_chi2, df, note=nan_notes.NOT_CONVERGED if np.isnan(lr_chi2) else "")
    tests = {
        method: apply_group_reference(statistic, method, null_specification, fitted_model)
        for method, statistic in {"lr": lr_statistic, "score": null_model.run_score_test(df)}.items()
    }
    if covariance.is_design_based or sample.is_adjusted:
        note = nan_notes.DESIGN_BASED if covariance.is_design_based else nan_notes.ADJUSTED_ESTIMATE
        tests = {method: test._replace(note=note) for method, test in tests.items()}
        tests["wald"] = run_wald_test(covariance)
    return {
        method: flag_miscalibration(test, method, null_specification, specification) for method, test in tests.items()
    }


def tabulate_tests(tests: dict[str, Statistic]) -> dict[str, float]:
    """Return the entries of `Summary.statistics` for these `tests` of one hypothesis, by method."""
    entries: dict[str, float] = {"df": next(iter(tests.values())).df}
    entries |= {f"{method}_chi2": test.chi2 for method, test in tests.items()}
    entries |= {f"{method}_p": compute_p_value(test) for method, test in tests.items()}
    for method, test in tests.items():
        if method == "wald" or np.isfinite(test.denominator_df):
            entries[f"{method}_denominator_df"] = test.denominator_df
        if np.isfinite(test.denominator_df):
            entries[f"{method}_f"] = test.f_ratio
    return entries


def _compute_r2_indexes(lr_test: Statistic, null_loglik: float, size: float, effective_size: float) -> dict[str, float]:
    """Return Nagelkerke's R2, and Cox and Snell's R2 adjusted for the number of slopes at two sample sizes."""
    adjusted_chi2 = lr_test.chi2 - lr_test.df
    return {
        "r2": np.expm1(-lr_test.chi2 / size) / np.expm1(2 * null_loglik / size),
        "r2_adjusted": np.maximum(0.0, -np.expm1(-adjusted_chi2 / size)),
        "r2_adjusted_effective": np.maximum(0.0, -np.expm1(-adjusted_chi2 / effective_size)),
    }


def _compute_ranking_keys(fitted_model: FittedModel, cutpoint: int) -> np.ndarray:
    """Return numbers that order the rows by their probability of Y above `cutpoint`."""
    specification = fitted_model.specification
    sample = fitted_model.sample
    if not sample.is_cumulative and (specification.z_columns or sample.rows.s is not None):
        lower_tails, upper_tails = fitted_model.compute_tails(specification.sample_rows, [cutpoint])
        return np.arctan2(upper_tails, lower_tails)[:, 0]  # no one linear predictor determines that probability
    origin, rate = fitted_model.compute_predictor_limit(specification.sample_rows, [cutpoint])
    # Complex numbers sort by their real part first, so this ranks by the rate of divergence and then by the origin.
    sort_keys = rate + 1j * origin if rate.any() else origin
    return -sort_keys[:, 0]  # the linear predictor falls as Y rises


def _compute_rank_indexes(fitted_model: FittedModel, cutpoint: int) -> dict[str, float]:
    """Return the rank correlations between Y and the predictions at `cutpoint`. Censoring makes rho NaN."""
    rows = fitted_model.sample.rows
    predictor = _compute_ranking_keys(fitted_model, cutpoint)
    has_estimates = not np.isnan(float(fitted_model.fit.result.loglik))
    return {
        "rho": compute_spearman_rho(predictor, rows.y, rows.weights) if rows.high is None else np.nan,
        "dxy": compute_somers_dxy(predictor, rows.y, rows.weights, rows.high) if has_estimates else np.nan,
    }


def _count_censored(sample: Sample) -> float:
    """Return the total weight of the rows that span several levels, or one level that is an interval."""
    rows = sample.rows
    if rows.high is None:
        return 0.0
    is_censored = rows.y != rows.high
    if sample.level_bounds is not None:
        low, high = sample.level_bounds[rows.y].T
        is_censored |= low < high
    return float(rows.weights @ is_censored)


def _compute_probability_distance(fitted_model: FittedModel, cutpoint: int) -> float:
    """Return the weighted mean over the rows of |P(Y above `cutpoint`) - 1/2|."""
    sample = fitted_model.sample
    _, exceedances = fitted_model.compute_tails(fitted_model.specification.sample_rows, [cutpoint])
    return sample.rows.weights @ np.abs(exceedances[:, 0] - 0.5) / sample.rows.weights.sum()


def _compute_information_criteria(fitted_model: FittedModel, size: float) -> dict[str, float]:
    """Return AIC and BIC. They need a maximised likelihood of a simple random sample, and are otherwise NaN."""
    sample = fitted_model.sample
    if sample.has_sampling_weights or sample.is_adjusted:
        return {"aic": np.nan, "bic": np.nan}
    parameter_count = fitted_model.specification.parameter_count
    deviance = -2 * float(fitted_model.fit.result.loglik)
    return {"aic": deviance + 2 * parameter_count, "bic": deviance + np.log(size) * parameter_count}


def _has_median(sample: Sample, marginal: MarginalDistribution) -> bool:
    median_bounds = get_median_bounds(sample, marginal)
    return median_bounds is None or bool(np.isfinite(median_bounds).all())


def describe_sample(sample: Sample, marginal: MarginalDistribution) -> dict[str, Any]:
    """Return the entries of `Summary.statistics` that depend on no fit."""
    return {
        "n": float(sample.rows.weights.sum()),
        "rows": len(sample.rows.y),
        "dropped_rows": sample.dropped_row_count,
        "distinct_y": len(sample.observed_cutpoints) + 1,
        "median_y": sample.levels[marginal.median_code] if _has_median(sample, marginal) else np.nan,
        "effective_n": compute_effective_size(sample, marginal),
        "censored": _count_censored(sample),
    }


def compute_statistics(
    fitted_model: FittedModel, tests: dict[str, Statistic], marginal: MarginalDistribution, null_loglik: float
) -> dict[str, Any]:
    """Return `Summary.statistics`, whose docstring defines each entry."""
    sample = fitted_model.sample
    sample_statistics = describe_sample(sample, marginal)
    size = sample_statistics["n"]
    has_median = _has_median(sample, marginal)
    cutpoint = marginal.median_cutpoint
    return {
        **sample_statistics,
        "loglik": float(fitted_model.fit.result.loglik),
        "max_gradient": fitted_model.fit.largest_gradient,
        **tabulate_tests(tests),
        **_compute_r2_indexes(tests["lr"], null_loglik, size, sample_statistics["effective_n"]),
        **_compute_rank_indexes(fitted_model, cutpoint),
        "median_probability_distance": _compute_probability_distance(fitted_model, cutpoint) if has_median else np.nan,
        **_compute_information_criteria(fitted_model, size),
    }
