"""The tables of a model's random effects: their variance components, and the effects of each group."""

import numpy as np
import pandas as pd

from ppojax.analysis.data.formatting import format_values
from ppojax.analysis.data.groups import Groups
from ppojax.analysis.data.normalization import find_name
from ppojax.analysis.data.sample import Sample
from ppojax.analysis.estimands.settings import build_labelled_table
from ppojax.analysis.inference import nan_notes
from ppojax.analysis.inference.coefficients import build_coefficient_table
from ppojax.analysis.inference.covariance import Covariance
from ppojax.analysis.inference.draws import Draws
from ppojax.analysis.inference.parameters import list_random_parameters
from ppojax.analysis.inference.pooling import Uncertainty, pool_estimates

_VALUE_COLUMNS = ["estimate", "se", "lower", "upper"]


def _require_random_effects(sample: Sample) -> None:
    if not sample.groupings:
        raise ValueError("the model has no random effects; add a term such as + (1 | group) to the formula")


def build_variance_table(covariance: Covariance, confidence: float) -> pd.DataFrame:
    """Return the table of `Model.variance_components`."""
    specification = covariance.fitted_model.specification
    sample = specification.sample
    _require_random_effects(sample)
    parameters = list_random_parameters(specification)
    coefficients = build_coefficient_table(covariance, parameters, confidence, "wald")
    notes = nan_notes.get_notes(coefficients)
    notes = np.where(np.isin(notes, [nan_notes.NO_WALD_TEST_OF_SD, nan_notes.NO_WALD_TEST_OF_CORRELATION]), "", notes)
    entries = [(groups, pair) for groups in sample.groupings for pair in groups.covariance_entries]

    rows = []
    row_notes = []
    value_rows = coefficients[_VALUE_COLUMNS].to_numpy()
    for (groups, (first, second)), parameter, values, note in zip(entries, parameters, value_rows, notes):
        names = groups.effect_names
        if first == second:
            sd, se, lower, upper = values
            rows.append([groups.name, names[first], "SD", *values])
            variance, variance_se = sd**2, 2 * sd * se
            if isinstance(covariance, Draws):
                variances = covariance.evaluate_parameters([parameter]) ** 2
                variance, variance_se = variances.mean(), variances.std(ddof=1)
            rows.append([groups.name, names[first], "variance", variance, variance_se, lower**2, upper**2])
            row_notes += [note, note]
        else:
            rows.append([groups.name, f"{names[first]}, {names[second]}", "correlation", *values])
            row_notes.append(note)
    table = pd.DataFrame(rows, columns=["grouping", "effect", "parameter", *_VALUE_COLUMNS])
    return nan_notes.add_notes(table, row_notes)


def _select_groupings(sample: Sample, name: str | None) -> list[Groups]:
    """Return the grouping that has this `name`, or all of them if it is None."""
    if name is None:
        return list(sample.groupings)
    groupings_by_name = {groups.name: groups for groups in sample.groupings}
    name = find_name(name, groupings_by_name)
    if not isinstance(name, str) or name not in groupings_by_name:
        raise ValueError(f"grouping must be one of {format_values(groupings_by_name)}; got {name!r}")
    return [groupings_by_name[name]]


def _stack_labels(groupings: list[Groups]) -> pd.DataFrame:
    """Return a row for each group and effect, with the group's labels. A variable that does not apply is missing."""
    frames = []
    for groups in groupings:
        labels = groups.labels.repeat(groups.effect_count)
        frames.append(labels.to_frame(index=False).set_axis(groups.variables, axis=1))
    if len(frames) == 1:
        return frames[0]
    return pd.concat([frame.astype(object) for frame in frames], ignore_index=True)  # so that no integer is rounded


def estimate_group_effects(covariance: Covariance, grouping_index: int) -> tuple[np.ndarray, Uncertainty]:
    """Return the estimates of one grouping's effects and their uncertainty, flattened from (groups, effects)."""

    def make_result(estimates: np.ndarray, sds: np.ndarray) -> tuple[np.ndarray, Uncertainty]:
        return estimates.ravel(), Uncertainty(se=sds.ravel(), df=np.full(sds.size, np.inf), notes=np.full(sds.size, ""))

    if isinstance(covariance, Draws):
        draws = covariance.posterior_sample.effects[grouping_index]
        return make_result(draws.mean(0), draws.std(0, ddof=1))
    fits = [member.fitted_model.fit for member in covariance.members]
    return pool_estimates(covariance, [make_result(*fit.effects_by_grouping[grouping_index]) for fit in fits])


def build_group_effect_table(covariance: Covariance, grouping: str | None) -> pd.DataFrame:
    """Return the table of `Model.group_effects`."""
    sample = covariance.fitted_model.sample
    _require_random_effects(sample)
    groupings = _select_groupings(sample, grouping)
    effects = [estimate_group_effects(covariance, sample.groupings.index(groups)) for groups in groupings]

    columns: dict[str, object] = {}
    if len(groupings) > 1:
        columns["grouping"] = [groups.name for groups in groupings for _ in range(groups.structure.size)]
    if any(groups.slope_designs for groups in groupings):
        columns["name"] = [name for groups in groupings for name in groups.effect_names * len(groups.labels)]
    columns["effect"] = np.concatenate([estimates for estimates, _ in effects])
    columns["se"] = np.concatenate([uncertainty.se for _, uncertainty in effects])
    labels = _stack_labels(groupings)
    return build_labelled_table(labels, np.arange(len(labels)), columns)
