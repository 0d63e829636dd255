"""Probability-scale residuals (Li and Shepherd 2012)."""

import numpy as np
import pandas as pd

from ppojax.analysis.fitted_model import FittedModel


def compute_residuals(fitted_model: FittedModel) -> pd.Series:
    """Return P(Y < y) - P(Y > y) for each row of the source table, given its group. A censored row's y is its range."""
    sample = fitted_model.sample
    last_cutpoint = len(sample.levels) - 2
    lower_cutpoints = sample.rows.y - 1
    upper_cutpoints = sample.rows.y if sample.rows.high is None else sample.rows.high
    cutpoints = np.column_stack([lower_cutpoints, upper_cutpoints]).clip(0, last_cutpoint)
    cdf, survival = fitted_model.compute_sample_tails(cutpoints)
    # The lowest level has no cutpoint below it, and the highest has none above it. Multiplying by the mask, unlike
    # `np.where`, keeps the NaN of a fit that did not converge.
    probability_below = cdf[:, 0] * (lower_cutpoints >= 0)
    probability_above = survival[:, 1] * (upper_cutpoints <= last_cutpoint)

    residuals = np.full(len(sample.fitted_row_mask), np.nan)
    residuals[sample.fitted_row_mask] = probability_below - probability_above
    return pd.Series(residuals, index=sample.source_frame.index, name="residual")
