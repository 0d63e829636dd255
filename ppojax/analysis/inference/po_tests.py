"""The tests of proportional odds, or in another family of parallel slopes: `Model.po_test`.

Each compares a model in which an effect has one slope with a model in which that slope varies by cutpoint. The other
terms are the same in both, as in the user's model.
"""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from ppojax.analysis.argument_types import VaryingArgument
from ppojax.analysis.data.cutpoint_bases import find_independent_columns, reshape_to_matrix
from ppojax.analysis.data.scores import read_varying
from ppojax.analysis.fitted_model import fit_model
from ppojax.analysis.inference import nan_notes
from ppojax.analysis.inference.clusters import MIN_CLUSTER_COUNT
from ppojax.analysis.inference.covariance import Covariance
from ppojax.analysis.inference.hypotheses import (
    HypothesisTest,
    Statistic,
    build_test_table,
    compute_lr_statistic,
    compute_quadratic_form,
    compute_score_statistic,
    compute_wald_statistic,
    flag_miscalibration,
    read_methods,
)
from ppojax.analysis.inference.level_grouping import group_levels, list_scores
from ppojax.analysis.inference.model_cache import ModelCache
from ppojax.analysis.inference.parameters import (
    Parameter,
    combine_parameters,
    list_column_parameters,
    list_term_columns,
)
from ppojax.analysis.inference.restrictions import ALL_TERMS, find_containing_terms, group_terms_by_effect
from ppojax.analysis.inference.separate_fits import SeparateFits
from ppojax.analysis.specification import ModelSpecification, VaryingTerms
from ppojax.core import Operation, require_support

_NOT_FITTED = "not fitted"  # the `ppo_status` of a test that does not fit the alternative


def _find_marginal_terms(specification: ModelSpecification, tested: VaryingTerms) -> VaryingTerms:
    """Return the untested terms that are contained in a tested interaction, each with that interaction's scores.

    They must vary in both models. Otherwise the test would depend on a reference level or on a variable's origin.
    """
    design = specification.sample.design
    marginal_terms = {}
    for term in specification.terms:
        if term in tested:
            continue
        variables = design.get_variables([term])
        for other_term in find_containing_terms(specification, variables):
            if other_term in tested and design.get_variables([other_term]) != variables:
                marginal_terms[term] = tested[other_term]
                break
    return marginal_terms


def _add_scale_terms(specification: ModelSpecification, terms: Iterable[str]) -> ModelSpecification:
    """Return the model in which the `terms` also have an effect on the scale."""
    sample = specification.sample
    matrices = {term: sample.rows.x[:, specification.get_columns([term])] for term in terms}
    return dataclasses.replace(specification, sample=sample.replace_scale(matrices | sample.scale_matrices))


def _list_departures(specification: ModelSpecification, terms: Iterable[str]) -> list[Parameter]:
    """Return parameters that are all 0 if these varying `terms` have the same slope at every cutpoint."""
    departures = []
    for term, column in list_term_columns(specification, terms):
        baseline, *parameters = list_column_parameters(specification, term, column)
        for parameter in parameters:
            departures.append(parameter if parameter.is_trend else combine_parameters([parameter, baseline], (1, -1)))
    return departures


def _find_brant_columns(specification: ModelSpecification, tested: VaryingTerms) -> dict[int, np.ndarray | None]:
    """Return the scores, or None, of each column of the tested terms and of the interactions that contain them.

    In a separate fit every term has its own slopes, so a term's slope is interpretable only with its interactions.
    """
    design = specification.sample.design
    scores_by_term = {}
    for term, scores in tested.items():
        for containing_term in find_containing_terms(specification, design.get_variables([term])):
            scores_by_term[containing_term] = tested.get(containing_term, scores)
    return {column: scores_by_term[term] for term, column in list_term_columns(specification, scores_by_term)}


def _build_departure_basis(separate_fits: SeparateFits, scores: np.ndarray | None) -> np.ndarray:
    """Return columns that span the differences between one column's adjacent separate slopes, under the alternative."""
    threshold_basis = separate_fits.sample.threshold_basis
    if scores is None:
        if threshold_basis is None:
            return np.eye(len(separate_fits.cutpoints) - 1)
        scores = threshold_basis[:, 1:]  # column 0 is the constant
    slope_basis = reshape_to_matrix(scores)[separate_fits.cutpoints]
    return np.diff(slope_basis[:, find_independent_columns(slope_basis)], axis=0)


def _compute_brant_statistic(separate_fits: SeparateFits, departure_bases: Mapping[int, np.ndarray]) -> Statistic:
    """Return Brant's (1990) Wald statistic for equal slopes in the separate fits.

    `departure_bases` has the result of `_build_departure_basis` for each tested column.
    """
    slopes = separate_fits.slopes
    cutpoint_count, column_count = slopes.shape
    differencing = np.diff(np.eye(cutpoint_count), axis=0)
    contrast_blocks = [np.zeros((0, slopes.size))]
    alternative_blocks = [np.zeros((len(departure_bases) * (cutpoint_count - 1), 0))]
    for (column, basis), indicator in zip(departure_bases.items(), np.eye(len(departure_bases))):
        contrast_blocks.append(np.kron(differencing, np.eye(1, column_count, column)))
        alternative_blocks.append(np.kron(indicator[:, None], basis))
    contrasts = np.concatenate(contrast_blocks)
    alternative_basis = np.hstack(alternative_blocks)  # block diagonal
    df = alternative_basis.shape[1]
    groupings = separate_fits.sample.groupings
    if groupings and groupings[0].frequencies.sum() < max(MIN_CLUSTER_COUNT, len(contrasts) + 1):
        return Statistic(np.nan, df, note=nan_notes.TOO_FEW_CLUSTERS)
    if np.isnan(separate_fits.slope_covariance).any():
        return Statistic(np.nan, df, note=nan_notes.IRREGULAR_SEPARATE_FIT)
    covariance_df = separate_fits.compute_covariance_df(list(departure_bases))
    denominator_df = covariance_df - len(contrasts) + 1
    if denominator_df <= 0:
        return Statistic(np.nan, df, note=nan_notes.TOO_FEW_CLUSTERS)

    differences = contrasts @ slopes.ravel()
    covariance_matrix = contrasts @ separate_fits.slope_covariance @ contrasts.T
    omnibus_statistic = compute_quadratic_form(differences, covariance_matrix)
    if omnibus_statistic.note:
        return omnibus_statistic._replace(df=df)
    statistic = omnibus_statistic
    if df < len(differences):
        gls_weights = np.linalg.solve(covariance_matrix, alternative_basis).T  # generalised least squares
        statistic = compute_quadratic_form(gls_weights @ differences, gls_weights @ alternative_basis)
    if np.isinf(covariance_df):
        return statistic
    # This is Hotelling's test, in Rao's form that allows for the error in the least-squares weights.
    residual_chi2 = omnibus_statistic.chi2 - statistic.chi2
    return statistic._replace(denominator_df=denominator_df, f_factor=denominator_df / (covariance_df + residual_chi2))


class _TestResult(NamedTuple):
    statistic: Statistic
    alternative_status: str  # the status of the fit of the alternative, or `_NOT_FITTED`


class _Comparison:
    """The two nested models for one effect.

    Attributes:
        specification: The user's model, on grouped levels if Y needs grouping.
        models: The fits, which all the comparisons share.
        tested: The tested terms, with the scores of their alternatives.
        marginal_terms: The terms that vary in both models because a tested interaction contains them.
        smaller: The model in which each tested column has one slope.
        larger: The model in which the tested columns vary.
    """

    def __init__(self, specification: ModelSpecification, tested: VaryingTerms, models: ModelCache) -> None:
        self.specification = specification
        self.models = models
        self.tested = tested
        self.marginal_terms = _find_marginal_terms(specification, tested)
        untested = {term: scores for term, scores in specification.varying.items() if term not in tested}
        self.smaller = specification.replace_varying({**self.marginal_terms, **untested})
        self.larger = specification.replace_varying({**self.smaller.varying, **tested})

    def run_lr_test(self) -> _TestResult:
        larger_model = self.models.get_or_fit(self.larger)
        statistic = compute_lr_statistic(self.models.get_or_fit(self.smaller), larger_model)
        statistic = flag_miscalibration(statistic, "lr", self.smaller, self.larger)
        return _TestResult(statistic, larger_model.fit.status.name)

    def run_wald_test(self, covariance: Covariance) -> _TestResult:
        larger_model = self.models.get_or_fit(self.larger)
        departures = _list_departures(self.larger, self.tested)
        larger_covariance = covariance.apply_to_model(larger_model)
        statistic = compute_wald_statistic(larger_covariance, departures)
        statistic = flag_miscalibration(statistic, "wald", self.smaller, self.larger)
        worst_status = max(member.fitted_model.fit.status for member in larger_covariance.members)
        return _TestResult(statistic, worst_status.name)

    def run_score_test(self) -> _TestResult:
        statistic = compute_score_statistic(self.models.get_or_fit(self.smaller), self.larger)
        return _TestResult(flag_miscalibration(statistic, "score", self.smaller, self.larger), _NOT_FITTED)

    def run_brant_test(self, separate_fits: SeparateFits) -> _TestResult:
        column_scores = _find_brant_columns(self.specification, self.tested)
        bases = {column: _build_departure_basis(separate_fits, scores) for column, scores in column_scores.items()}
        departure_counts = [
            bases[column].shape[1] for column, scores in column_scores.items() if scores is None or scores.ndim > 1
        ]
        statistic = _compute_brant_statistic(separate_fits, bases)
        statistic = flag_miscalibration(statistic, "brant", self.smaller, self.larger, departure_counts)
        return _TestResult(statistic, _NOT_FITTED)

    def run_scale_test(self) -> _TestResult:
        """Return the likelihood-ratio test whose alternative is an effect on the scale, and not a varying slope."""
        smaller = _add_scale_terms(self.specification, self.marginal_terms)
        larger = _add_scale_terms(self.specification, [*self.marginal_terms, *self.tested])
        smaller_model = fit_model(smaller)
        larger_model = fit_model(larger)
        statistic = flag_miscalibration(compute_lr_statistic(smaller_model, larger_model), "scale", smaller, larger)
        return _TestResult(statistic, larger_model.fit.status.name)


def _list_required_models(comparisons: Sequence[_Comparison], methods: Sequence[str]) -> list[ModelSpecification]:
    """Return the nested models that the `methods` need, so that they can be fitted in parallel."""
    specifications = []
    if "lr" in methods or "wald" in methods:
        # The joint test is the last and has the slowest fit, so it starts first.
        specifications += [comparison.larger for comparison in reversed(comparisons)]
    if "lr" in methods or "score" in methods:
        specifications += [comparison.smaller for comparison in comparisons]
    return specifications


def _check_testable(covariance: Covariance, varying: VaryingTerms) -> None:
    sample = covariance.fitted_model.sample
    if len(sample.observed_cutpoints) < 2:
        raise ValueError("Y has two levels and thus one cutpoint, so there is no proportional-odds assumption to test")
    require_support(Operation.PO_TEST, sample.features)
    if not varying:
        raise ValueError("there are no terms to test")


def read_alternatives(specification: ModelSpecification, varying: VaryingArgument | None) -> VaryingTerms:
    """Return the argument `varying` of `po_test`. The default is every term, with its scores if it has any."""
    if varying is None:
        return dict.fromkeys(specification.terms) | dict(specification.varying)
    return read_varying(specification.sample, varying)


def run_proportional_odds_tests(
    covariance: Covariance, varying: VaryingTerms, methods: str | Iterable[str] | None
) -> pd.DataFrame:
    """Return a test by each method for each effect in `varying`, and for all of them jointly if there are several."""
    _check_testable(covariance, varying)
    test_methods = read_methods(methods, ("lr", "score", "brant", "scale"), covariance)
    specification, varying = group_levels(covariance.fitted_model.specification, varying)
    effects = group_terms_by_effect(specification.sample.design, varying)
    if len(varying) > 1:
        effects[ALL_TERMS] = list(varying)
    models = ModelCache(covariance.fitted_model)
    comparisons = {
        label: _Comparison(specification, {term: varying[term] for term in terms}, models)
        for label, terms in effects.items()
    }

    @functools.cache
    def get_separate_fits() -> SeparateFits:
        return SeparateFits.from_sample(specification.sample, list_scores(varying.values()))

    def run_test(comparison: _Comparison, method: str) -> _TestResult:
        match method:
            case "lr":
                return comparison.run_lr_test()
            case "wald":
                return comparison.run_wald_test(covariance)
            case "score":
                return comparison.run_score_test()
            case "brant":
                return comparison.run_brant_test(get_separate_fits())
            case _:
                return comparison.run_scale_test()

    models.add_fits(_list_required_models(list(comparisons.values()), test_methods))
    tests = []
    statuses = []
    for label, comparison in comparisons.items():
        for method in test_methods:
            result = run_test(comparison, method)
            tests.append(HypothesisTest(label, method, result.statistic))
            statuses.append(result.alternative_status)
    return build_test_table(tests, ppo_status=statuses)
