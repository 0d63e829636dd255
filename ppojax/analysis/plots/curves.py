"""Plots of estimated curves with pointwise confidence bands."""

import numpy as np
import pandas as pd

from ppojax.analysis.argument_types import LevelValues, TableLike
from ppojax.analysis.data.formatting import format_values
from ppojax.analysis.data.labels import describe_event_above
from ppojax.analysis.data.normalization import find_name
from ppojax.analysis.data.sample import Sample
from ppojax.analysis.estimands.expectations import find_level_indices
from ppojax.analysis.estimands.settings import compute_predictor_quantile, compute_typical_values, read_labels
from ppojax.analysis.plots.drawing import (
    MAX_LINE_COUNT,
    RESULT_COLUMNS,
    Axes,
    add_legend,
    describe_setting,
    draw_rug,
    get_first_row,
    has_numeric_dtype,
    set_title,
    split_random_effect,
    split_settings,
    wrap_label,
)
from ppojax.analysis.reports.marginal import estimate_marginal
from ppojax.analysis.results_base import ResultsBase
from ppojax.extras import get_or_create_axes

_EFFECT_POINT_COUNT = 64
_EFFECT_RANGE_QUANTILES = (0.01, 0.99)
_QUARTILES = (0.25, 0.5, 0.75)
_MAX_SURVIVAL_POINTS = 128
_SURVIVAL_MARGIN = 0.03  # as a fraction of the range of Y


def _draw_curves(
    ax: Axes, x_values: pd.Series, results: pd.DataFrame, labels: pd.DataFrame, is_stepped: bool = False
) -> None:
    """Draw a line with its band for each distinct row of `labels`. The three tables have the same rows."""
    handles = []
    legend_labels = []
    for description, row_positions in split_settings(labels):
        x = x_values.iloc[row_positions]
        rows = results.iloc[row_positions]
        (line,) = ax.plot(x, rows["estimate"], drawstyle="steps-post" if is_stepped else "default")
        step = "post" if is_stepped else None
        ax.fill_between(x, rows["lower"], rows["upper"], step=step, color=line.get_color(), alpha=0.2, linewidth=0)
        handles.append(line)
        legend_labels.append(wrap_label(description))
    if not labels.columns.empty:
        add_legend(ax, handles, legend_labels)


def _select_line_values(sample: Sample, by: str) -> pd.Series:
    """Return the distinct values of the predictor `by`, or its quartiles if it is a number with many values."""
    values = sample.design.predictor_frame[by].drop_duplicates().sort_values()
    if len(values) > MAX_LINE_COUNT and not sample.design.is_factor(by):
        return pd.Series([compute_predictor_quantile(sample, by, probability) for probability in _QUARTILES])
    return values


def _build_effect_grid(sample: Sample, along: str, by: str | None, at: TableLike) -> pd.DataFrame:
    """Return the rows of `at`, crossed with values of `by` and of `along` unless it sets them itself."""
    predictors = sample.design.predictor_frame
    grid = read_labels(sample, at, varied_names=[along, by])
    if along not in sample.numeric_predictors or by not in (None, *predictors) or by == along:
        raise ValueError(
            f"along must be one of {format_values(sample.numeric_predictors)}, "
            f"and by another of {format_values(predictors)}; got along={along!r} and by={by!r}"
        )
    if by is not None and by not in grid:
        grid = grid.merge(pd.DataFrame({by: _select_line_values(sample, by)}), how="cross")
    if along not in grid:
        low, high = (compute_predictor_quantile(sample, along, probability) for probability in _EFFECT_RANGE_QUANTILES)
        return grid.merge(pd.DataFrame({along: np.linspace(low, high, _EFFECT_POINT_COUNT)}), how="cross")
    if any(grid[along].iloc[rows].nunique() < 2 for _, rows in split_settings(grid.drop(columns=along))):
        raise ValueError(
            f"at must give each line two values or more of along={along!r}, or omit it; "
            "for all combinations of lists of equal length, use ppojax.expand_grid"
        )
    return grid.sort_values(along, kind="stable", ignore_index=True)


def _estimate_effect_curve(
    fit: ResultsBase, settings: pd.DataFrame, level: LevelValues, confidence: float
) -> tuple[pd.DataFrame, str]:
    """Return the estimates that `level` selects, at each row of `settings`, and the label of the y axis."""
    sample = fit.specification.sample
    if level is None:
        cutpoint = estimate_marginal(sample).median_cutpoint
        table = fit.survival(settings, sample.levels[cutpoint], confidence=confidence)
        return table, f"P({describe_event_above(sample, cutpoint)})"

    is_scalar = np.ndim(level) == 0
    is_mean = is_scalar and level == "mean" and "mean" not in list(sample.levels)
    if not is_scalar or (is_mean and not has_numeric_dtype(sample.levels)):
        raise ValueError(f"level must be one level of Y, or for a numeric Y 'mean'; got {level!r}")
    if is_mean:
        return fit.mean(settings, confidence=confidence), f"mean {sample.response_name}"
    table = fit.exceedance(settings, level, confidence=confidence)
    cutpoint = max(0, find_level_indices(sample.levels, level, True)[0] - 1)
    return table, f"P({describe_event_above(sample, cutpoint)})"


def effect(
    fit: ResultsBase,
    along: str,
    by: str | None = None,
    at: TableLike = None,
    level: LevelValues = None,
    ax: Axes = None,
    *,
    confidence: float = 0.95,
) -> Axes:
    """Draw P(Y >= level), or the mean of Y, along a numeric predictor, with pointwise confidence bands.

    Args:
        fit: A `Model`, a `Posterior` or a `Pooled`.
        along: The name of a numeric predictor. The x axis runs from its 1st to its 99th percentile.
        by: The name of another predictor, for a line at each of its values, or at its quartiles if it is a number with
            more than 12 values.
        at: A table, a dict or a grid of predictor values, for a line at each combination that it gives. It may also
            set the values of `along` and of `by`. The other predictors are at their medians or most frequent levels.
            The title states the values that all lines share.
        level: One value of Y, or "mean" for the mean of a numeric Y. By default, the median level.
        ax: The matplotlib axes to draw on. By default, a new figure's.
        confidence: The coverage of the bands, between 0 and 1.

    Returns:
        The axes.

    Raises:
        ValueError: If `along`, `by` or `at` does not name suitable predictors, or `level` is invalid.
    """
    sample = fit.specification.sample
    predictors = sample.design.predictor_frame
    along = find_name(along, predictors)
    by = None if by is None else find_name(by, predictors)
    grid = _build_effect_grid(sample, along, by, at)
    typical_values = {name: value for name, value in compute_typical_values(sample).items() if name not in grid}
    table, y_label = _estimate_effect_curve(fit, grid.assign(**typical_values), level, confidence)
    table, random_effect_phrase = split_random_effect(table)
    line_names = [name for name in grid if name != along and (name == by or grid[name].nunique() > 1)]
    shared_values = typical_values | get_first_row(grid.drop(columns=[along, *line_names]))

    ax = get_or_create_axes(ax)
    _draw_curves(ax, grid[along], table, labels=grid[line_names])
    draw_rug(ax, predictors[along])
    ax.set(xlabel=wrap_label(along, 60), ylabel=wrap_label(y_label, 45), xlim=(grid[along].min(), grid[along].max()))
    set_title(ax, f"at {describe_setting(shared_values)}" if shared_values else "", random_effect_phrase)
    return ax


def _find_survival_origin(first_level: float, last_level: float) -> float:
    """Return where a survival curve starts: at 0 if the levels start near it, and otherwise just before them."""
    level_range = last_level - first_level
    return 0.0 if 0 < first_level <= level_range else first_level - _SURVIVAL_MARGIN * level_range


def survival_curves(fit: ResultsBase, at: TableLike = None, ax: Axes = None, *, confidence: float = 0.95) -> Axes:
    """Draw P(Y > t) as a step function of t, with pointwise confidence bands, at up to 128 of the levels.

    Each curve starts at 1 before the lowest level, and ends at the highest.

    Args:
        fit: A `Model`, a `Posterior` or a `Pooled`, of a numeric Y.
        at: A table or a dict of predictor values, for a curve at each row or grid point. The predictors that it omits
            (by default, all) are averaged over the sample.
        ax: The matplotlib axes to draw on. By default, a new figure's.
        confidence: The coverage of the bands, between 0 and 1.

    Returns:
        The axes.

    Raises:
        ValueError: If the levels are not numbers, or `at` is invalid.
    """
    sample = fit.specification.sample
    if not has_numeric_dtype(sample.levels):
        raise ValueError("survival curves need a numeric Y; see stacked_probabilities")
    end_cutpoints = sample.estimable_cutpoints[[0, -1]]
    cutpoints = np.union1d(sample.select_cutpoints(_MAX_SURVIVAL_POINTS - len(end_cutpoints)), end_cutpoints)
    table = fit.survival(at, sample.levels[cutpoints], confidence=confidence)
    table, random_effect_phrase = split_random_effect(table)
    first_level, last_level = sample.levels[[cutpoints[0], cutpoints[-1] + 1]].astype(float)
    origin = _find_survival_origin(first_level, last_level)
    first_points = table.iloc[:: len(cutpoints)].assign(level=origin, estimate=1.0, lower=1.0, upper=1.0)
    last_points = table.iloc[len(cutpoints) - 1 :: len(cutpoints)].assign(level=last_level)  # they end the last step
    table = pd.concat([first_points, table, last_points], ignore_index=True)
    labels = table.drop(columns=[*RESULT_COLUMNS, "level"], errors="ignore")

    ax = get_or_create_axes(ax)
    _draw_curves(ax, table["level"], table, labels, is_stepped=True)
    ax.set(xlabel="t", ylabel=wrap_label(f"P({sample.response_name} > t)", 45), ylim=(0, 1.02))
    set_title(ax, random_effect_phrase)
    return ax
