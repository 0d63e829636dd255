"""Computes the contents of a `Summary`."""

from typing import Any

import numpy as np
import pandas as pd

from ppojax.analysis.data import labels
from ppojax.analysis.data.formatting import format_values
from ppojax.analysis.data.priors import describe_priors
from ppojax.analysis.data.sample import Sample
from ppojax.analysis.estimands.odds_ratios import build_odds_ratio_table
from ppojax.analysis.inference.coefficients import build_coefficient_table
from ppojax.analysis.inference.covariance import Covariance
from ppojax.analysis.inference.draws import Draws
from ppojax.analysis.inference.hypotheses import Statistic
from ppojax.analysis.inference.parameters import (
    THRESHOLD_STRUCTURE,
    Parameter,
    list_dispersion_parameters,
    list_slope_parameters,
    list_structure_parameters,
    list_threshold_parameters,
)
from ppojax.analysis.reports.indexes import NullModel, compute_statistics, run_overall_tests
from ppojax.analysis.reports.marginal import MarginalDistribution, estimate_marginal, get_median_bounds
from ppojax.analysis.reports.statuses import explain_status
from ppojax.analysis.reports.summary import MAX_PRINTED_CUTPOINTS, Summary, select_printed_tests
from ppojax.analysis.specification import ModelSpecification
from ppojax.core import Operation, is_supported

_SELECTED_CUTPOINT_COUNT = 5  # shown if there are more than MAX_PRINTED_CUTPOINTS
_MAX_LABELS_PER_NOTE = 3


def _select_printed_cutpoints(sample: Sample) -> np.ndarray:
    if len(sample.estimable_cutpoints) <= MAX_PRINTED_CUTPOINTS:
        return sample.estimable_cutpoints
    return sample.select_cutpoints(_SELECTED_CUTPOINT_COUNT)


def list_printed_parameters(covariance: Covariance) -> list[Parameter]:
    """Return the rows of a summary's coefficients. Those that belong to a cutpoint are of the printed ones only."""
    specification = covariance.fitted_model.specification
    cutpoints = _select_printed_cutpoints(specification.sample)
    slopes = list_slope_parameters(specification, everywhere=isinstance(covariance, Draws))
    return [
        *list_threshold_parameters(cutpoints),
        *list_structure_parameters(specification.sample),
        *(slope for slope in slopes if slope.cutpoint is None or slope.cutpoint in cutpoints),
        *list_dispersion_parameters(specification),
    ]


def _label_coefficient(sample: Sample, parameter: Parameter) -> str:
    if parameter.term == THRESHOLD_STRUCTURE:
        return f"thresholds: {parameter.name}"
    if parameter.cutpoint is None:
        return parameter.name
    if parameter.positions == (parameter.cutpoint,):  # the thresholds are the first coefficients
        return f"threshold for {labels.describe_lower_outcome(sample, parameter.cutpoint)}"
    return f"{parameter.name} on {labels.describe_upper_outcome(sample, parameter.cutpoint)}"


def _collect_notes(
    tests: dict[str, Statistic],
    coefficient_labels: list[str],
    coefficients: pd.DataFrame,
    odds_ratios: pd.DataFrame | None,
) -> list[str]:
    """Return a line for each distinct note of the printed tests and tables, with the rows that it applies to."""
    labelled_notes = [(f"{method} test", tests[method].note) for method in select_printed_tests(list(tests))]
    if "note" in coefficients:
        labelled_notes.extend(zip(coefficient_labels, coefficients["note"]))
    if odds_ratios is not None and "note" in odds_ratios:
        odds_ratio_labels = [f"odds ratio of {name}" for name in odds_ratios["name"]]
        labelled_notes.extend(zip(odds_ratio_labels, odds_ratios["note"]))

    labels_by_note: dict[str, list[str]] = {}
    for label, note in dict.fromkeys(labelled_notes):
        if note:
            labels_by_note.setdefault(note, []).append(label)
    return [
        f"No value for {format_values(row_labels, _MAX_LABELS_PER_NOTE)}: {note}"
        for note, row_labels in labels_by_note.items()
    ]


def _describe_random_effects(specification: ModelSpecification, is_posterior: bool) -> str:
    """Return the line that lists the groupings, and says how their effects were integrated out."""
    sample = specification.sample
    terms = ", ".join(f"{groups.label} in {groups.frequencies.sum():,.0f} groups" for groups in sample.groupings)
    if is_posterior:
        return f"Slopes are conditional on the random effects {terms}, which are sampled with them"
    method = "the Laplace approximation" if specification.uses_laplace else "adaptive quadrature"
    if sample.quadrature_nodes not in (None, 1):
        method += f" with {sample.quadrature_nodes} nodes"
    return f"Slopes are conditional on the random effects {terms}, integrated out by {method}"


def describe_model(specification: ModelSpecification, is_posterior: bool = False) -> list[str]:
    """Return the lines that state the model's equation and how it was estimated."""
    sample = specification.sample
    equation = f"{labels.describe_linear_predictor(sample, sample.link)} = threshold[k] - slopes * predictors"
    lines = [f"{equation}: a positive slope means {labels.describe_positive_direction(sample)}"]
    if sample.threshold_basis is not None:
        structure = sample.threshold_structure
        description = structure if isinstance(structure, str) else "combinations of a basis"
        lines.append(f"Thresholds and any free slopes are {description}, with {sample.threshold_count} parameters each")
    if sample.link == "cauchit" and not is_posterior:
        lines.append("The cauchit likelihood can have several maxima, and this is the highest that was found")
    if sample.prior:
        lines.append(f"{'Prior of the slopes' if is_posterior else 'Posterior mode'}: {describe_priors(sample.prior)}")
    if sample.bias_reduction:
        lines.append("Bias-reduced estimates")
    if sample.rows.s is not None:
        lines.append("All of that is divided by exp(scale slopes * predictors)")
    if sample.groupings:
        lines.append(_describe_random_effects(specification, is_posterior))
    return lines


def assemble_summary(
    covariance: Covariance,
    confidence: float,
    marginal: MarginalDistribution,
    *,
    status: str,
    statistics: dict[str, Any],
    description: list[str],
    tests: dict[str, Statistic] | None = None,
    summary_type: type[Summary] = Summary,
) -> Summary:
    """Return a summary with the tables of `covariance`, given the parts that differ between the kinds of results."""
    sample = covariance.fitted_model.sample
    parameters = list_printed_parameters(covariance)
    coefficients = build_coefficient_table(covariance, parameters, confidence, "wald")
    coefficient_labels = [_label_coefficient(sample, parameter) for parameter in parameters]

    odds_ratios = None
    if sample.link == "logit" and is_supported(Operation.ODDS_RATIOS, sample.features):
        odds_ratios = build_odds_ratio_table(covariance, _select_printed_cutpoints(sample), confidence, "wald")

    return summary_type(
        formula=sample.formula,
        response=sample.response_name,
        link=sample.link,
        family=sample.family,
        status=status,
        covariance=covariance.name,
        confidence=confidence,
        counts=pd.Series(marginal.counts, index=sample.levels, name="count"),
        statistics=statistics,
        coefficients=coefficients,
        odds_ratios=odds_ratios,
        notes=_collect_notes(tests or {}, coefficient_labels, coefficients, odds_ratios),
        _model_description=description,
        _coefficient_labels=coefficient_labels,
        _median_bounds=get_median_bounds(sample, marginal),
    )


def build_summary(covariance: Covariance, confidence: float) -> Summary:
    """Return the result of `Model.summary`."""
    fitted_model = covariance.fitted_model
    null_model = NullModel(fitted_model)
    tests = run_overall_tests(covariance, null_model)
    marginal = estimate_marginal(fitted_model.sample)
    return assemble_summary(
        covariance,
        confidence,
        marginal,
        status=explain_status(fitted_model),
        statistics=compute_statistics(fitted_model, tests, marginal, null_model.loglik),
        description=describe_model(fitted_model.specification),
        tests=tests,
    )
