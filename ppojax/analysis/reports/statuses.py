"""The explanation of a fit's status, for its `FitWarning` and its summary."""

import numpy as np

from ppojax.analysis.data.formatting import format_values
from ppojax.analysis.data.groups import Groups
from ppojax.analysis.data.sample import Sample
from ppojax.analysis.fitted_model import FittedModel
from ppojax.analysis.inference import nan_notes
from ppojax.analysis.inference.parameters import flatten_coefficients, list_dispersion_parameters
from ppojax.core import Operation, Status, is_supported

_MAX_ORIGIN_DISTANCE = 0.1  # from 0 to the range of a scale column, as a fraction of that range


def find_uncentred_scale_terms(sample: Sample) -> list[str]:
    """Return the scale terms whose range is far from 0, if the model has a prior or an offset.

    Those two are in units of the scale at s = 0, so they make the model depend on the origin of s.
    """
    if not sample.prior and sample.rows.offset is None:
        return []
    terms = []
    for term, columns in sample.scale_matrices.items():
        origin_distances = np.maximum(columns.min(0), -columns.max(0))
        if (origin_distances > _MAX_ORIGIN_DISTANCE * np.ptp(columns, axis=0)).any():
            terms.append(term)
    return terms


def _find_diverging_columns(fitted_model: FittedModel) -> list[str]:
    """Return the names of the columns that have a slope with no finite estimate."""
    specification = fitted_model.specification
    estimates = fitted_model.fit.estimates
    is_finite = np.r_[np.isfinite(estimates.beta), np.isfinite(estimates.gamma).all(0)]
    columns = np.array(specification.x_columns + specification.z_columns, int)
    return [fitted_model.sample.design.column_names[column] for column in columns[~is_finite]]


def _find_unobserved_interior_levels(sample: Sample) -> np.ndarray:
    """Return the levels whose lack of observations makes a threshold diverge. A cumulative model has none."""
    if sample.is_cumulative or sample.threshold_basis is not None:
        return sample.levels[:0]
    observed_codes = np.flatnonzero(sample.level_counts)
    return sample.levels[np.setdiff1d(np.arange(observed_codes[0], observed_codes[-1]), observed_codes)]


def _explain_separation(fitted_model: FittedModel) -> str:
    sample = fitted_model.sample
    column_names = _find_diverging_columns(fitted_model)
    unobserved_levels = _find_unobserved_interior_levels(sample)
    subject = f"slope for {format_values(column_names)}" if column_names else "estimate for some thresholds"
    sentences = [
        f"the data give no finite {subject}",
        "Such coefficients are shown as inf, or NaN if the data do not determine them",
    ]
    if not sample.has_sampling_weights and not sample.is_adjusted:
        sentences.append("Likelihood-ratio tests and profile intervals still hold")
    if len(unobserved_levels):
        sentences[0] += f", and level {format_values(unobserved_levels)} has no observations"
        remedy = "do not declare the unobserved levels, and merge rare groups or levels"
        if sample.family == "adjacent_category":
            remedy += " (each level removed makes two steps one, which changes the slopes)"
    elif sample.has_sampling_weights or not column_names:
        remedy = "merge rare groups or levels"
    elif is_supported(Operation.BIAS_REDUCTION, sample.features):
        remedy = "use bias_reduction=True, or a prior on those terms"
    else:
        remedy = "use a prior on those terms, or fewer terms"
    sentences.append(f"For finite estimates, {remedy}")
    return ". ".join(sentences)


def _explain_diverging_dispersion(fitted_model: FittedModel) -> str:
    """Name the scale slopes or group SDs that diverge: the infinite ones, or if there are none, those that are NaN."""
    flat_estimates = flatten_coefficients(fitted_model.fit.estimates)
    parameters = list_dispersion_parameters(fitted_model.specification)
    estimates = {parameter.name: flat_estimates[parameter.positions[0]] for parameter in parameters}
    infinite_names = [name for name, estimate in estimates.items() if np.isinf(estimate)]
    nan_names = [name for name, estimate in estimates.items() if np.isnan(estimate)]
    return (
        f"{format_values(infinite_names or nan_names)} has no finite estimate, so the other coefficients are not "
        f"identified: {nan_notes.DIVERGING_DISPERSION}"
    )


def _mark_censored_only_levels(sample: Sample) -> np.ndarray:
    """Return for each level whether the sample is censored and has no exact observation of that level."""
    rows = sample.rows
    if rows.high is None:
        return np.zeros(len(sample.levels), bool)
    is_exact = rows.y == rows.high
    return np.bincount(rows.y[is_exact], rows.weights[is_exact], minlength=len(sample.levels)) == 0


def _explain_active_levels(fitted_model: FittedModel) -> str:
    """Explain each level of probability 0: it has no exact observation, or varying slopes would make curves cross."""
    sample = fitted_model.sample
    is_active = fitted_model.fit.result.active
    has_varying_slopes = bool(fitted_model.specification.z_columns)
    # Without varying slopes, censoring is the only possible cause.
    is_due_to_censoring = _mark_censored_only_levels(sample) if has_varying_slopes else np.ones_like(is_active)
    censored_levels = sample.levels[is_active & is_due_to_censoring]
    crossing_levels = sample.levels[is_active & ~is_due_to_censoring]

    clauses = []
    if len(censored_levels):
        if has_varying_slopes:
            qualifier = " at some or all values of the varying terms"
        else:
            qualifier = ", as is usual for censored data"
        clauses.append(
            f"level {format_values(censored_levels)} is reached only by censored rows that also reach other levels, "
            f"and its estimated probability is 0{qualifier}"
        )
    if len(crossing_levels):
        clauses.append(
            "the cumulative curves would cross, so this is the best admissible fit, with the probability of level "
            f"{format_values(crossing_levels)} constrained to 0 at some values of the varying terms"
        )
    caveat = "Wald inference on the coefficients of the cutpoints beside such a level is non-regular and is omitted"
    sentences = ["; and ".join(clauses), caveat]
    if len(crossing_levels) and sample.rows.high is None:  # the other families refuse censoring
        sentences.append(
            'Models with family="continuation_ratio" or family="adjacent_category" cannot give negative '
            "probabilities, however their slopes vary"
        )
    return ". ".join(sentences)


def _explain_singular_covariance(fitted_model: FittedModel, groups: Groups) -> str:
    """Name the random effects of `groups` whose SD is 0, or else say that they are perfectly correlated."""
    variances = fitted_model.random_covariances[fitted_model.sample.groupings.index(groups)].diagonal()
    if not variances.any():
        return (
            f"the groups of {groups.name} differ no more than chance allows, so their SD is 0 and the other estimates "
            f"equal those of the model without {groups.label}"
        )
    constant_names = [name for name, variance in zip(groups.effect_names, variances) if variance == 0]
    if constant_names:
        return (
            f"the groups of {groups.name} differ in {format_values(constant_names)} no more than chance allows, so "
            "that SD is 0 and the other estimates equal those of the model without that random effect"
        )
    return (
        f"the covariance of {groups.label} is singular, as with a correlation of 1 or -1. That is common if a variance "
        f"is small or the groups are few, and the other estimates remain valid. test({groups.name!r}) tests each slope"
    )


def _list_status_causes(fitted_model: FittedModel) -> list[str]:
    fit = fitted_model.fit
    causes = []
    if fit.status == Status.NOT_CONVERGED:
        causes.append("the optimum was not reached, so every estimate is NaN")
    elif fit.has_diverging_dispersion:
        causes.append(_explain_diverging_dispersion(fitted_model))
    else:
        if fit.status == Status.SEPARATED:
            causes.append(_explain_separation(fitted_model))
        if fit.result.active.any():
            causes.append(_explain_active_levels(fitted_model))
    for groups in filter(fitted_model.has_singular_covariance, fitted_model.sample.groupings):
        causes.append(_explain_singular_covariance(fitted_model, groups))
    return causes


def _list_limitations(fitted_model: FittedModel) -> list[str]:
    """Return the caveats that can apply under any status."""
    sample = fitted_model.sample
    limitations = []
    if fitted_model.specification.has_sparse_levels.any():
        limitations.append(f"scored slopes have no errors or p-values, since {nan_notes.SPARSE_LEVELS}")
    aliased_names = sample.design.aliases.column_names
    if aliased_names:
        limitations.append(
            f"the data do not identify {format_values(aliased_names)}, as when a cell of an interaction is empty. "
            "The model is fitted without those columns, and gives no estimate for such a cell"
        )
    uncentred_terms = find_uncentred_scale_terms(sample)
    if uncentred_terms:
        limitations.append(
            f"a prior or an offset is in units of the scale where {format_values(uncentred_terms)} is 0, which is "
            "outside the data, so its influence may be far larger or smaller than intended. Centre the scale's terms"
        )
    return limitations


def explain_status(fitted_model: FittedModel) -> str:
    """Return the name of the fit's status, followed by its causes and any other limitations of the fit."""
    status_name = fitted_model.fit.status.name
    clauses = _list_status_causes(fitted_model) + _list_limitations(fitted_model)
    return f"{status_name}: {'; and '.join(clauses)}" if clauses else status_name
