"""The impact of assuming proportional odds: the same probabilities from three models, for `Model.po_impact`."""

import dataclasses

import numpy as np
import pandas as pd

from ppojax.analysis.estimands.distributions import Distributions
from ppojax.analysis.estimands.settings import Settings, build_labelled_table, read_settings
from ppojax.analysis.fitted_model import fit_model
from ppojax.analysis.inference import nan_notes
from ppojax.analysis.inference.level_grouping import group_levels, list_scores
from ppojax.analysis.inference.separate_fits import SeparateFits, has_separate_fits
from ppojax.analysis.specification import ModelSpecification, VaryingTerms

_CROSSING_TOLERANCE = 1e-9  # a negative probability of a smaller size is rounding error
_CROSSING_NOTE = "the separate fits cross, so they define no distribution; use the exceedance column"


def _compute_exceedances(specification: ModelSpecification, settings: Settings, cutpoints: np.ndarray) -> np.ndarray:
    """Fit an ordinal model, and return its (settings, cutpoints) probabilities that Y is above each cutpoint."""
    probabilities = Distributions.from_settings(fit_model(specification), settings).probabilities
    upper_tails = np.cumsum(probabilities[:, ::-1], axis=1)[:, ::-1]
    return upper_tails[:, cutpoints + 1]


def _compute_separate_exceedances(separate_fits: SeparateFits, settings: Settings) -> np.ndarray:
    columns = [Distributions.from_settings(model, settings).probabilities[:, 1] for model in separate_fits.models]
    return np.column_stack(columns)


def _build_model_table(
    model_name: str, exceedances: np.ndarray, levels: np.ndarray, labels: pd.DataFrame
) -> pd.DataFrame:
    """Return one model's rows of the table. `levels` has the lowest level of each interval between cutpoints."""
    setting_count = len(exceedances)
    upper_tails = np.c_[np.ones(setting_count), exceedances]
    probabilities = -np.diff(upper_tails, append=0)
    has_crossing = np.any(probabilities < -_CROSSING_TOLERANCE, axis=1, keepdims=True)
    columns = {
        "model": model_name,
        "level": np.tile(levels, setting_count),
        "probability": np.where(has_crossing, np.nan, probabilities.clip(0)).ravel(),
        "exceedance": upper_tails.ravel(),
    }
    return build_labelled_table(labels, np.repeat(np.arange(setting_count), len(levels)), columns)


def build_impact_table(specification: ModelSpecification, varying: VaryingTerms, at: object) -> pd.DataFrame:
    """Return the probabilities at `at` from the PO model, the PPO model with these `varying` terms, and binary fits."""
    specification, varying = group_levels(specification, varying)
    sample = specification.sample
    settings = read_settings(sample, at)
    separate_fits = SeparateFits.from_sample(sample, list_scores(varying.values()))
    cutpoints = separate_fits.cutpoints
    ppo_sample = sample
    if sample.is_cumulative:
        # The PPO model must give valid probabilities in the settings, so their rows are added to its domain.
        ppo_sample = dataclasses.replace(sample, domain=np.concatenate([sample.domain, *settings.matrix]))
    exceedances = {
        "po": _compute_exceedances(specification.replace_varying({}), settings, cutpoints),
        "ppo": _compute_exceedances(ModelSpecification(ppo_sample, specification.terms, varying), settings, cutpoints),
    }
    if has_separate_fits(sample):
        exceedances["separate"] = _compute_separate_exceedances(separate_fits, settings)
    levels = sample.levels[np.r_[0, cutpoints + 1]]
    tables = [_build_model_table(name, values, levels, settings.labels) for name, values in exceedances.items()]
    table = pd.concat(tables, ignore_index=True)
    reasons = np.where(table.exceedance.isna(), nan_notes.NOT_CONVERGED, _CROSSING_NOTE)
    return nan_notes.add_notes(table, np.where(table.probability.isna(), reasons, ""))
