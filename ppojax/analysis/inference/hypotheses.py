"""Wald, score and likelihood-ratio statistics, their p-values, and tables of them."""

import collections
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from ppojax.analysis.data.sample import Sample
from ppojax.analysis.fitted_model import FittedModel
from ppojax.analysis.inference import nan_notes
from ppojax.analysis.inference.boundary_tests import compute_mixture_p_value, find_boundary_sizes
from ppojax.analysis.inference.covariance import Covariance, ModelBased, require_likelihood
from ppojax.analysis.inference.parameters import (
    Parameter,
    build_gradients,
    diagnose_parameters,
    estimate_parameters,
    select_independent_parameters,
)
from ppojax.analysis.inference.pooling import Imputations, compute_denominator_df
from ppojax.analysis.inference.score_test import compute_score_chi2
from ppojax.analysis.specification import ModelSpecification
from ppojax.core import Feature, Operation, Status, is_supported

# For each method, the sparseness above which a 5% test rejects over 7% of the time. bench/intervals.py checks these.
_MAX_SPARSENESS = {"lr": 0.35, "wald": 0.2, "brant": 0.2, "score": np.inf, "scale": np.inf}
_MAX_OBSERVED_SCORE_SPARSENESS = 0.1  # the same for a score test that has only the observed information
_MIN_CELL_COUNT = 2  # the bias from a cell is assumed to stop growing below this count
_MIN_CORRELATION_EIGENVALUE = 1e-13  # a covariance matrix with a smaller one is singular
_BOUNDARY_CHI2_TOLERANCE = 1e-7  # a smaller statistic for an SD is the solver's error at an estimate of 0

# The operation behind each method that uses the likelihood. The method "scale" is a likelihood-ratio test.
_LIKELIHOOD_OPERATIONS = {
    "lr": Operation.LR_TEST,
    "scale": Operation.LR_TEST,
    "score": Operation.SCORE_TEST,
    "brant": Operation.BRANT_TEST,
}


class Statistic(NamedTuple):
    """A test statistic, with what its p-value needs.

    Attributes:
        chi2: The statistic, on the scale of chi-square.
        df: The number of tested parameters.
        note: The reason why it has no p-value, or "".
        denominator_df: The denominator degrees of freedom of an F reference; inf for a chi-square reference.
        f_factor: With an F reference, the F ratio is ``f_factor * chi2 / df``.
        boundary_sizes: The number of random effects that the hypothesis removes, for each block that loses any.
    """

    chi2: float
    df: int
    note: str = ""
    denominator_df: float = np.inf
    f_factor: float = 1.0
    boundary_sizes: tuple[int, ...] = ()

    @property
    def f_ratio(self) -> float:
        """The statistic that an F reference applies to, or NaN without one."""
        has_f_reference = self.df > 0 and np.isfinite(self.denominator_df)
        return self.f_factor * self.chi2 / self.df if has_f_reference else np.nan


class HypothesisTest(NamedTuple):
    """One row of a table of tests."""

    term: str
    method: str
    statistic: Statistic


def compute_quadratic_form(values: np.ndarray, covariance_matrix: np.ndarray) -> Statistic:
    """Return the statistic ``values @ inverse(covariance_matrix) @ values``, which is NaN if the matrix is singular."""
    df = len(values)
    if not df:
        return Statistic(0.0, 0)
    sds = np.sqrt(np.diag(covariance_matrix).clip(0))
    if (sds > 0).all():
        eigenvalues, eigenvectors = np.linalg.eigh(covariance_matrix / np.outer(sds, sds))
        if eigenvalues[0] > _MIN_CORRELATION_EIGENVALUE:
            components = (values / sds) @ eigenvectors
            return Statistic(float((components**2 / eigenvalues).sum()), df)
    return Statistic(np.nan, df, note=nan_notes.SINGULAR_COVARIANCE)


def compute_wald_statistic(covariance: Covariance, parameters: list[Parameter]) -> Statistic:
    """Return the Wald statistic for the hypothesis that all the `parameters` are 0."""
    parameters = select_independent_parameters(covariance.fitted_model.sample, parameters)
    if isinstance(covariance, Imputations):
        return _compute_pooled_wald_statistic(covariance, parameters)
    df = len(parameters)
    if not df:
        return Statistic(np.nan, df)
    for note in diagnose_parameters(covariance.fitted_model, parameters):
        if note:
            return Statistic(np.nan, df, note=note)
    fit = covariance.fitted_model.fit
    gradients = build_gradients(fit, parameters)
    reference = covariance.compute_reference_distribution(gradients)
    if reference.is_absorbed:
        return Statistic(np.nan, df, note=nan_notes.ABSORBED)
    if reference.df <= df - 1:
        return Statistic(np.nan, df, note=nan_notes.TOO_FEW_CLUSTERS)
    statistic = compute_quadratic_form(estimate_parameters(fit, parameters), covariance.compute_matrix(gradients))
    if covariance.group_reference is not None:
        return statistic._replace(denominator_df=float(covariance.group_reference.compute_joint_error(gradients).df))
    # With few clusters the reference is Hotelling's T-squared, a multiple of F.
    return statistic._replace(denominator_df=reference.df - df + 1, f_factor=1 - (df - 1) / reference.df)


def _compute_pooled_wald_statistic(covariance: Imputations, parameters: list[Parameter]) -> Statistic:
    """Return the D1 statistic of Li, Raghunathan and Rubin (1991)."""
    df = len(parameters)
    member_statistics = [compute_wald_statistic(member, parameters) for member in covariance.members]
    for statistic in member_statistics:
        if statistic.note or not df:
            return statistic
    components = covariance.decompose_variance(build_gradients(covariance.fitted_model.fit, parameters))
    variance_increase = float(np.trace(np.linalg.solve(components.within, components.between))) / df
    complete_df = min(statistic.denominator_df for statistic in member_statistics)
    denominator_df = compute_denominator_df(covariance, variance_increase, df, complete_df)
    chi2 = compute_quadratic_form(components.mean, (1 + variance_increase) * components.within).chi2
    f_factor = min(statistic.f_factor for statistic in member_statistics)
    return Statistic(chi2, df, denominator_df=denominator_df, f_factor=f_factor)


def compute_lr_statistic(smaller: FittedModel, larger: FittedModel) -> Statistic:
    """Return the likelihood-ratio statistic of two nested models."""
    chi2 = float(np.maximum(2 * (larger.fit.result.loglik - smaller.fit.result.loglik), 0))
    df = larger.specification.parameter_count - smaller.specification.parameter_count
    boundary_sizes = find_boundary_sizes(smaller.sample.groupings, larger.sample.groupings)
    assert boundary_sizes is not None
    if boundary_sizes and chi2 < _BOUNDARY_CHI2_TOLERANCE:
        chi2 = 0.0
    note = nan_notes.NOT_CONVERGED if np.isnan(chi2) else ""
    statistic = Statistic(chi2, df, note=note, boundary_sizes=boundary_sizes)
    return statistic if boundary_sizes else apply_group_reference(statistic, "lr", smaller.specification, larger)


def apply_group_reference(
    statistic: Statistic, method: str, smaller: ModelSpecification, larger: FittedModel
) -> Statistic:
    """Return an "lr" or "score" `statistic` with an F reference, if the tested slopes are estimated from few groups."""
    reference = ModelBased(larger).group_reference
    if reference is None or not statistic.df:
        return statistic
    error = reference.compute_restriction_error(smaller, statistic.df)
    chi2 = statistic.chi2
    f_factor = error.convert_to_wald(chi2, method) / chi2 if chi2 > 0 else 1.0
    return statistic._replace(denominator_df=float(error.df), f_factor=f_factor)


def compute_score_statistic(smaller: FittedModel, larger: ModelSpecification) -> Statistic:
    """Return Rao's score statistic of a fit within a larger model of the same rows, columns and random effects."""
    df = larger.slope_count - smaller.specification.slope_count
    fit = smaller.fit
    # The test treats the covariance of the random effects as known, so that may be on its boundary.
    has_only_variance_boundary = bool(smaller.sample.groupings) and not np.any(fit.result.active)
    if fit.status > (Status.BOUNDARY if has_only_variance_boundary else Status.CONVERGED):
        return Statistic(np.nan, df, note=nan_notes.IRREGULAR_NULL_MODEL)
    chi2 = compute_score_chi2(smaller, larger)
    return Statistic(chi2, df, note=nan_notes.SINGULAR_COVARIANCE if np.isnan(chi2) else "")


def _compute_sparseness(cell_counts: np.ndarray, df: int) -> float:
    """Return the approximate upward bias, in null SDs, of a test with `df` in a table with these mean `cell_counts`.

    As in a contingency table, each degree of freedom adds a bias that is inversely proportional to its cell's count.
    """
    return float(np.sqrt(df / 2) * np.mean(1 / np.maximum(cell_counts, _MIN_CELL_COUNT)))


def _compute_slope_sparseness(sample: Sample, departure_counts: Sequence[int]) -> float:
    """Return the sparseness of a test of columns whose slopes gain these numbers of parameters.

    The table has columns by levels. A column with fewer parameters than free slopes would have pools adjacent levels.
    """
    if not departure_counts:
        return 0.0
    level_counts = sample.level_frequencies[sample.level_frequencies > 0]
    free_count = len(level_counts) - 2
    counts = np.minimum(departure_counts, free_count)
    levels_per_cell = len(level_counts) / (counts.mean() + 2)
    return _compute_sparseness(level_counts * levels_per_cell / (len(counts) + 1), int(counts.sum()))


def flag_miscalibration(
    statistic: Statistic,
    method: str,
    smaller: ModelSpecification,
    larger: ModelSpecification,
    departure_counts: Sequence[int] | None = None,
) -> Statistic:
    """Return `statistic`, with a note if its reference distribution is not valid for these nested models.

    `departure_counts` describes the tested columns, as the property of `ModelSpecification` does. By default they are
    those of the larger model that the smaller one lacks.
    """
    if statistic.df == 0:
        return statistic._replace(note=nan_notes.NO_DEGREES_OF_FREEDOM)
    if larger.has_sparse_levels.sum() > smaller.has_sparse_levels.sum():
        return statistic._replace(note=nan_notes.SPARSE_LEVELS)
    sample = larger.sample
    if departure_counts is None:
        added_counts = collections.Counter(larger.departure_counts) - collections.Counter(smaller.departure_counts)
        departure_counts = list(added_counts.elements())
    slope_sparseness = _compute_slope_sparseness(sample, departure_counts)
    if method == "score" and slope_sparseness > _MAX_OBSERVED_SCORE_SPARSENESS and not sample.has_one_sided_censoring:
        return statistic._replace(note=statistic.note or nan_notes.SPARSE_CENSORED_TEST)
    if slope_sparseness > _MAX_SPARSENESS[method]:
        return statistic._replace(note=statistic.note or nan_notes.SPARSE_TEST)
    threshold_df = max(sample.threshold_count - smaller.sample.threshold_count, 0)
    levels_per_cell = len(sample.levels) / (sample.threshold_count + 1)
    if _compute_sparseness(sample.level_frequencies * levels_per_cell, threshold_df) > _MAX_SPARSENESS[method]:
        return statistic._replace(note=statistic.note or nan_notes.SPARSE_STRUCTURE_TEST)
    return statistic


def compute_p_value(statistic: Statistic) -> float:
    """Return the p-value, or NaN if the statistic has a note."""
    if statistic.note:
        return np.nan
    chi2 = statistic.chi2
    df = statistic.df
    if statistic.boundary_sizes:
        return compute_mixture_p_value(chi2, df, statistic.boundary_sizes)
    denominator_df = statistic.denominator_df
    if np.isinf(denominator_df):
        return float(special.chdtrc(df, chi2))
    return float(special.fdtrc(df, denominator_df, statistic.f_ratio))


def build_test_table(tests: Sequence[HypothesisTest], **extra_columns: Sequence[str]) -> pd.DataFrame:
    """Return the table of `tests`. It has denominator_df and f only if some reference is F."""
    statistics = [test.statistic for test in tests]
    columns: dict[str, Sequence[object]] = {
        "term": [test.term for test in tests],
        "method": [test.method for test in tests],
        "chi2": [statistic.chi2 for statistic in statistics],
        "df": [statistic.df for statistic in statistics],
    }
    denominator_dfs = [statistic.denominator_df for statistic in statistics]
    if np.isfinite(denominator_dfs).any():
        columns["denominator_df"] = denominator_dfs
        columns["f"] = [statistic.f_ratio for statistic in statistics]
    columns["p"] = [compute_p_value(statistic) for statistic in statistics]
    table = pd.DataFrame({**columns, **extra_columns})
    return nan_notes.add_notes(table, [statistic.note for statistic in statistics])


def _select_default_methods(candidates: Sequence[str], covariance: Covariance) -> list[str]:
    """Return the `candidates` that are valid for this model and covariance, or if none uses the likelihood, Wald's."""
    features = covariance.fitted_model.sample.features

    def is_default(method: str) -> bool:
        if method == "scale":
            return False  # its alternative is a different model
        if method == "wald":
            # With a scale, a Wald test of a slope depends on the origin of the scale's columns.
            return Feature.SCALE not in features
        return is_supported(_LIKELIHOOD_OPERATIONS[method], features)

    if isinstance(covariance, ModelBased) and is_supported(Operation.LR_TEST, features):
        return [method for method in candidates if is_default(method)]
    return ["wald"]


def read_methods(methods: str | Iterable[str] | None, candidates: Sequence[str], covariance: Covariance) -> list[str]:
    """Validate the argument `method` of a test, and return it as a list. "wald" is valid besides the `candidates`."""
    if methods is None:
        return _select_default_methods(candidates, covariance)
    requested_methods = [methods] if isinstance(methods, str) else list(methods)
    valid_methods = sorted({*candidates, "wald"})
    if not requested_methods:
        raise ValueError(f"method must be among {valid_methods}; got an empty list")
    for method in requested_methods:
        if method not in valid_methods:
            raise ValueError(f"method must be among {valid_methods}; got {method!r}")
        if method != "wald":
            require_likelihood(covariance, _LIKELIHOOD_OPERATIONS[method])
    return requested_methods
