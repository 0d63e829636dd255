"""Average slopes: the derivative of each level's probability in one predictor, averaged over rows."""

import numpy as np
import pandas as pd

from ppojax.analysis.data.formatting import format_values
from ppojax.analysis.data.normalization import find_name
from ppojax.analysis.data.sample import Sample
from ppojax.analysis.estimands.derivatives import differentiate_rows
from ppojax.analysis.estimands.distributions import Distributions
from ppojax.analysis.estimands.estimation import Estimand, ExpectationTerm, list_outputs
from ppojax.analysis.estimands.expectations import LevelValues
from ppojax.analysis.estimands.settings import Settings, SubgroupColumns, read_labels, read_settings
from ppojax.analysis.fitted_model import FittedModel


def _expand_settings(sample: Sample, settings: Settings, at: object, by: SubgroupColumns) -> pd.DataFrame:
    """Return the predictors of each row of each setting, in the order of `settings.matrix`."""
    setting_indices, row_indices = np.indices(settings.offset.shape).reshape(2, -1)
    fixed_names = list(read_labels(sample, at, by))
    frames = [settings.labels[fixed_names].iloc[setting_indices]]
    if settings.sample_row_indices is not None:
        distinct_indices, first_rows = np.unique(settings.sample_row_indices, return_index=True)
        first_rows = first_rows[distinct_indices >= 0]
        averaged_predictors = sample.design.predictor_frame.drop(columns=fixed_names, errors="ignore")
        frames.append(averaged_predictors.iloc[first_rows[row_indices]])
    return pd.concat([frame.reset_index(drop=True) for frame in frames], axis=1)


def _compute_predictor_sd(sample: Sample, variable: str) -> float:
    values = sample.design.predictor_frame[variable].to_numpy(float)
    variance = np.cov(values, aweights=sample.rows.weights, ddof=0)
    return float(variance) ** 0.5


def build_average_slopes(
    fitted_model: FittedModel, variable: str, at: object, by: SubgroupColumns, events: LevelValues
) -> Estimand:
    """Return the estimand of `slopes`: the derivative in `variable` of the probability of each of the `events`."""
    sample = fitted_model.sample
    variable = find_name(variable, sample.design.predictor_frame)
    if variable not in sample.numeric_predictors:
        raise ValueError(
            f"variable must be a numeric predictor, one of {format_values(sample.numeric_predictors)}; got {variable!r}"
        )
    settings = read_settings(sample, at, by)
    row_derivatives = differentiate_rows(sample, _expand_settings(sample, settings, at, by), variable)
    # A slope per SD is comparable with a probability, so whether it gets an interval does not depend on its unit.
    unit = _compute_predictor_sd(sample, variable) or 1.0
    tangents = settings._replace(
        matrix=unit * row_derivatives.matrix.reshape(settings.matrix.shape),
        scale=unit * row_derivatives.scale.reshape(settings.scale.shape),
        effect_design=unit * row_derivatives.effect_design.reshape(settings.effect_design.shape),
        offset=unit * row_derivatives.offset.reshape(settings.offset.shape),
    )
    slopes = Distributions.from_settings(fitted_model, settings).differentiate_along(tangents)
    levels = events.labels["level"]
    setting_indices, event_indices = list_outputs(slopes, len(levels), is_comparison=False)

    def evaluate_outputs(derivatives: np.ndarray, coefficients: object) -> np.ndarray:
        outputs = []
        for setting, event in zip(setting_indices, event_indices):
            (indicators,) = events.compute_values(np.array([event]))
            outputs.append(derivatives[..., setting, :] @ indicators)
        return np.stack(outputs, axis=-1) / unit

    def linearize_outputs(chunk: slice) -> list[ExpectationTerm]:
        return [ExpectationTerm(setting_indices[chunk], events.compute_values(event_indices[chunk]) / unit)]

    return Estimand(
        distributions=slopes,
        setting_indices=setting_indices,
        label_columns={"level": levels[event_indices]},
        evaluate=evaluate_outputs,
        linearize=linearize_outputs,
        null=0,
    )
