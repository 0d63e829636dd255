"""The tests of a model's terms: `Model.test`."""

import dataclasses
import functools
from collections.abc import Hashable, Iterable, Sequence

import pandas as pd

from ppojax.analysis.data.groups import Groups
from ppojax.analysis.fitted_model import FittedModel, fit_model
from ppojax.analysis.inference.boundary_tests import build_reduced_models
from ppojax.analysis.inference.covariance import Covariance
from ppojax.analysis.inference.hypotheses import (
    HypothesisTest,
    Statistic,
    apply_group_reference,
    build_test_table,
    compute_lr_statistic,
    compute_score_statistic,
    compute_wald_statistic,
    flag_miscalibration,
    read_methods,
)
from ppojax.analysis.inference.parameters import SCALE_PREFIX, list_scale_parameters
from ppojax.analysis.inference.restrictions import Restriction, build_restrictions, group_terms_by_effect


def _test_restriction(
    covariance: Covariance, label: str, restriction: Restriction, methods: Sequence[str]
) -> list[HypothesisTest]:
    """Return the test of a hypothesis about the slopes by each of the `methods`."""
    smaller, larger = restriction.build_nested_models()
    fit_smaller_model = functools.cache(functools.partial(fit_model, smaller))  # a Wald test does not need the fit
    tests = []
    for method in methods:
        if method == "wald":
            statistic = compute_wald_statistic(covariance, restriction.list_parameters())
        elif method == "lr":
            statistic = compute_lr_statistic(fit_smaller_model(), covariance.fitted_model)
        else:
            statistic = compute_score_statistic(fit_smaller_model(), larger)
            statistic = apply_group_reference(statistic, method, smaller, covariance.fitted_model)
        tests.append(HypothesisTest(label, method, flag_miscalibration(statistic, method, smaller, larger)))
    return tests


def _list_scale_effects(fitted_model: FittedModel) -> dict[str, list[str]]:
    """Return, by the label of each effect on the scale, the scale's terms that contain its variables."""
    design = fitted_model.sample.design.scale_design
    if design is None:
        return {}
    effects = {}
    for label, terms in group_terms_by_effect(design, design.term_columns).items():
        variables = set(design.get_variables(terms))
        effects[SCALE_PREFIX + label] = [
            term for term in design.term_columns if variables <= set(design.get_variables([term]))
        ]
    return effects


def _compute_scale_statistic(covariance: Covariance, tested_terms: list[str], method: str) -> Statistic:
    """Return the statistic of this `method` for the hypothesis that these terms of the scale have no effect."""
    fitted_model = covariance.fitted_model
    specification = fitted_model.specification
    if method == "wald":
        parameters = [
            parameter
            for parameter in list_scale_parameters(specification)
            if parameter.term.removeprefix(SCALE_PREFIX) in tested_terms
        ]
        return compute_wald_statistic(covariance, parameters)
    sample = fitted_model.sample
    remaining_matrices = {term: matrix for term, matrix in sample.scale_matrices.items() if term not in tested_terms}
    smaller = dataclasses.replace(specification, sample=sample.replace_scale(remaining_matrices))
    if method == "score":
        return compute_score_statistic(fit_model(smaller), specification)
    return compute_lr_statistic(fit_model(smaller), fitted_model)


def _test_random_effects(fitted_model: FittedModel, groups: Groups) -> list[HypothesisTest]:
    """Return the likelihood-ratio tests of each random slope of `groups`, and of all its effects."""
    return [
        HypothesisTest(label, "lr", compute_lr_statistic(fit_model(smaller), fitted_model))
        for label, smaller in build_reduced_models(fitted_model.specification, groups).items()
    ]


def _check_no_grouping_is_named(fitted_model: FittedModel, names: Sequence[Hashable]) -> None:
    sample = fitted_model.sample
    for groups in sample.groupings:
        if groups.name in names and groups.name not in sample.design.predictor_frame:
            raise ValueError(
                f"the random effects of {groups.name!r} have only a likelihood-ratio test, which needs method='lr' and "
                "one maximum-likelihood fit with model-based errors; variance_components() gives their intervals"
            )


def run_term_tests(
    covariance: Covariance, names: Sequence[Hashable] | None, methods: str | Iterable[str] | None
) -> pd.DataFrame:
    """Return the tests of the slopes, then those of the scale, and then those of the random effects.

    `names` selects variables and terms, effects on the scale as "scale: tx", and random effects by the name of
    their grouping. None selects all of them.
    """
    fitted_model = covariance.fitted_model
    test_methods = read_methods(methods, ("wald", "score", "lr"), covariance)
    scale_effects = _list_scale_effects(fitted_model)
    # Random effects have only likelihood-ratio tests.
    groupings = {groups.name: groups for groups in fitted_model.sample.groupings}
    if "lr" not in test_methods:
        _check_no_grouping_is_named(fitted_model, names or [])
        groupings = {}
    dispersion_names = [*scale_effects, *groupings]

    def is_selected(name: str) -> bool:
        return names is None or name in names

    slope_names = None if names is None else [name for name in names if name not in dispersion_names]
    has_slopes_to_test = bool(fitted_model.specification.terms if slope_names is None else slope_names)
    tests = []
    if has_slopes_to_test or not dispersion_names:  # with nothing at all to test, `build_restrictions` raises
        for label, restriction in build_restrictions(fitted_model.specification, slope_names).items():
            tests += _test_restriction(covariance, label, restriction, test_methods)
    for label in filter(is_selected, scale_effects):
        for method in test_methods:
            statistic = _compute_scale_statistic(covariance, scale_effects[label], method)
            tests.append(HypothesisTest(label, method, statistic))
    for name in filter(is_selected, groupings):
        tests += _test_random_effects(fitted_model, groupings[name])
    if not tests:
        raise ValueError("there are no terms to test")
    return build_test_table(tests)
