"""Plots of an analysis. They need matplotlib, from the `plot` extra.

Each function draws on the axes `ax`, or on a new figure by default, and returns the axes.
"""

from ppojax.analysis.plots.assumptions import cumulative_curves, empirical_logits, slopes_by_cutpoint
from ppojax.analysis.plots.conversions import conversion_chart
from ppojax.analysis.plots.curves import effect, survival_curves
from ppojax.analysis.plots.diagnostics import calibration, residuals
from ppojax.analysis.plots.forest_plot import forest
from ppojax.analysis.plots.group_effects import caterpillar
from ppojax.analysis.plots.occupancy_plot import occupancy
from ppojax.analysis.plots.stacked_bars import stacked_probabilities

__all__ = [
    "calibration",
    "caterpillar",
    "conversion_chart",
    "cumulative_curves",
    "effect",
    "empirical_logits",
    "forest",
    "occupancy",
    "residuals",
    "slopes_by_cutpoint",
    "stacked_probabilities",
    "survival_curves",
]
