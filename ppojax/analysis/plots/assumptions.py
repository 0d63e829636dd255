"""Plots that check proportional odds, and the order of the cumulative curves."""

from typing import Any

import numpy as np
import pandas as pd

from ppojax.analysis.argument_types import TableLike
from ppojax.analysis.data.columns import convert_to_frame, read_column
from ppojax.analysis.data.formatting import format_values
from ppojax.analysis.data.labels import describe_cumulative_event, describe_linear_predictor, describe_upper_outcome
from ppojax.analysis.data.normalization import find_name
from ppojax.analysis.data.sample import Sample
from ppojax.analysis.estimands.distributions import compute_conditional_probabilities
from ppojax.analysis.estimands.settings import compute_typical_values
from ppojax.analysis.fitted_model import fit_model
from ppojax.analysis.inference.cutpoint_slopes import estimate_column_slope, estimate_cutpoint_slopes
from ppojax.analysis.inference.separate_fits import has_separate_fits
from ppojax.analysis.model import Model
from ppojax.analysis.plots.drawing import (
    MAX_LINE_COUNT,
    Axes,
    add_legend,
    draw_rug,
    format_label,
    has_numeric_dtype,
    select_colours,
    set_category_ticks,
    wrap_label,
)
from ppojax.analysis.reports.marginal import estimate_level_counts
from ppojax.extras import get_or_create_axes

_MAX_CATEGORICAL_LEVELS = 20  # a numeric Y with more levels is drawn on its own scale
_CURVE_POINT_COUNT = 300


def _resolve_column_name(sample: Sample, name: str) -> str:
    """Return the name of the design column that `name` means: itself, or the only column of that term."""
    design = sample.design
    name = find_name(name, [*design.term_columns, *design.column_names])
    term_columns = design.term_columns.get(name, [])
    if len(term_columns) == 1:
        return design.column_names[term_columns[0]]
    if name not in design.column_names:
        raise ValueError(
            f"{name!r} is not a column of the model; its columns are {format_values(design.column_names, 20)}"
        )
    return name


def slopes_by_cutpoint(model: Model, name: str, ax: Axes = None, *, confidence: float = 0.95) -> Axes:
    """Draw one column's slope from a separate binary fit at each cutpoint, against the common slope.

    Under proportional odds, the separate slopes differ from the common one only by chance. If the column's slope
    varies in `model`, its estimates are drawn too. In a continuation-ratio or adjacent-category model, each binary fit
    uses the rows that the family compares at its cutpoint. With random effects, each has its own covariance of them.

    A model with censoring or scale effects has no binary fits. The slopes then come from one model, in which the
    column's term has a free slope at each cutpoint.

    Args:
        model: The fitted model. The intervals use its kind of covariance.
        name: The name of a column of the model, or of a term that has one column.
        ax: The matplotlib axes to draw on. By default, a new figure's.
        confidence: The coverage of the intervals, between 0 and 1.

    Returns:
        The axes.

    Raises:
        ValueError: If `name` is not a column, or a scale effect leaves its free slopes unidentified.
    """
    sample = model.specification.sample
    name = _resolve_column_name(sample, name)
    cutpoints, estimates = estimate_cutpoint_slopes(model.covariance, name, confidence)
    positions = np.arange(len(cutpoints))
    ax = get_or_create_axes(ax)

    slopes, _, upper_limits = estimates.T
    is_finite = np.isfinite(slopes)
    half_widths = upper_limits[is_finite] - slopes[is_finite]
    handles = [ax.errorbar(positions[is_finite], slopes[is_finite], half_widths, fmt="o", capsize=3)]
    labels = ["separate fits" if has_separate_fits(sample) else "free slopes"]
    for position in positions[~is_finite]:
        ax.annotate(str(slopes[position]), (position, 0.5), xycoords=("data", "axes fraction"), ha="center", color="C0")

    common_model = fit_model(model.specification.replace_varying({}))
    ((common_slope, lower, upper),) = estimate_column_slope(model.covariance, common_model, name, confidence)
    if np.isfinite(common_slope):
        ax.axhspan(lower, upper, color="C1", alpha=0.15, linewidth=0)
        handles.append(ax.axhline(common_slope, color="C1"))
        labels.append("common slope")
    if name in model.z_names:
        model_slopes = model.gamma[cutpoints, model.z_names.index(name)]
        handles += ax.plot(positions, model_slopes, "s--", color="C2", markersize=4)
        labels.append("this model")

    set_category_ticks(ax, [describe_upper_outcome(sample, cutpoint) for cutpoint in cutpoints])
    ax.set(
        xlabel="outcome of the separate fit" if has_separate_fits(sample) else "outcome",
        ylabel=f"slope of {format_label(name)}",
        xlim=(-0.5, len(positions) - 0.5),
    )
    add_legend(ax, handles, labels)
    return ax


def _compute_empirical_logits(family: str, counts: np.ndarray) -> np.ndarray:
    """Return the (K-1,) observed log odds that `family` models, from the (K,) `counts`. Some may be infinite or NaN."""
    lower_counts = np.cumsum(counts)[:-1] if family == "cumulative" else counts[:-1]
    upper_counts = counts[1:] if family == "adjacent_category" else np.cumsum(counts[::-1])[::-1][1:]
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.log(lower_counts / upper_counts)


def empirical_logits(model: Model, by: str, ax: Axes = None) -> Axes:
    """Draw the logit of each group's empirical distribution function. Under proportional odds the curves are parallel.

    For a continuation-ratio or adjacent-category model, they are the observed logits of that family. With
    censoring, the distribution is Turnbull's estimate, which under right censoring is Kaplan and Meier's.

    Args:
        model: The fitted model. Only its data and its family are used.
        by: The name of a column of the fitted table, with at most 12 distinct values.
        ax: The matplotlib axes to draw on. By default, a new figure's.

    Returns:
        The axes.

    Raises:
        ValueError: If `by` is not a column or has too many values.
    """
    sample = model.specification.sample
    group_codes, groups = pd.factorize(read_column(sample.source_frame, by)[sample.fitted_row_mask], sort=True)
    if len(groups) > MAX_LINE_COUNT:
        raise ValueError(f"{by!r} has {len(groups):,} values; group it into at most {MAX_LINE_COUNT}")

    ax = get_or_create_axes(ax)
    levels = sample.levels
    is_categorical = len(levels) <= _MAX_CATEGORICAL_LEVELS or not has_numeric_dtype(levels)
    positions = np.arange(len(levels)) if is_categorical else levels
    line_style = {"marker": "o"} if is_categorical else {"drawstyle": "steps-post"}
    handles = []
    for group_code in range(len(groups)):
        weights = np.where(group_codes == group_code, sample.rows.weights, 0)
        logits = _compute_empirical_logits(sample.family, estimate_level_counts(sample, weights))
        is_finite = np.isfinite(logits)
        handles += ax.plot(positions[:-1][is_finite], logits[is_finite], **line_style)
    if is_categorical:
        set_category_ticks(ax, list(levels[:-1]))
    ax.set(xlabel="k", ylabel=format_label(describe_linear_predictor(sample, "logit")))
    add_legend(ax, handles, [wrap_label(group, 20) for group in groups], title=format_label(by))
    return ax


def _read_fixed_values(sample: Sample, along: str, at: TableLike) -> dict[str, Any]:
    """Validate `along` and `at`, and return each predictor's value: that in `at`, or else a typical one."""
    predictors = sample.design.predictor_frame
    setting = convert_to_frame({} if at is None else at)
    if len(setting) != 1 or setting.isna().any(axis=None):
        raise ValueError("at must give one complete value for each predictor that it names")
    is_numeric_predictor = along in predictors and has_numeric_dtype(predictors[along])
    if not is_numeric_predictor or not set(setting) <= set(predictors) - {along}:
        raise ValueError(f"along must be a numeric predictor, and at set the others, among {format_values(predictors)}")
    return compute_typical_values(sample) | {name: setting[name].iloc[0] for name in setting}


def cumulative_curves(
    model: Model, along: str, limits: tuple[float, float] | None = None, at: TableLike = None, ax: Axes = None
) -> Axes:
    """Draw the fitted P(Y <= k) along a numeric predictor, for up to 12 cutpoints, shaded where the curves cross.

    Args:
        model: The fitted model. Any random effects are set to 0.
        along: The name of a numeric predictor, for the x axis.
        limits: The lowest and highest value of that predictor. By default, its observed range.
        at: A dict with one value for some other predictors. The rest are at their medians or most frequent levels.
        ax: The matplotlib axes to draw on. By default, a new figure's.

    Returns:
        The axes.

    Raises:
        ValueError: If `along` is not a numeric predictor, or `at` is not one setting of other predictors.
    """
    fitted_model = model.covariance.fitted_model
    sample = fitted_model.sample
    along = find_name(along, sample.design.predictor_frame)
    fixed_values = _read_fixed_values(sample, along, at)
    observed_values = sample.design.predictor_frame[along]
    low, high = (observed_values.min(), observed_values.max()) if limits is None else limits
    grid = np.linspace(low, high, _CURVE_POINT_COUNT)
    rows = sample.design.encode_identified_table(fixed_values | {along: grid})
    cutpoints = sample.select_cutpoints(MAX_LINE_COUNT)
    curves, _ = fitted_model.compute_tails(rows, cutpoints)
    has_crossing = np.isnan(compute_conditional_probabilities(fitted_model, rows)[:, 0])

    ax = get_or_create_axes(ax)
    handles = []
    for curve, colour in zip(curves.T, select_colours(len(cutpoints))):
        handles += ax.plot(grid, curve, color=colour)
    labels = [f"k = {format_label(level)}" for level in sample.levels[cutpoints]]
    if has_crossing.any():
        handles.append(ax.fill_between(grid, 0, 1, where=has_crossing, color="C3", alpha=0.15, linewidth=0))
        labels.append("curves cross")
    draw_rug(ax, observed_values)
    y_label = f"P({format_label(describe_cumulative_event(sample))})"
    if sample.groupings:
        y_label += ", at a random effect of 0"
    ax.set(xlabel=format_label(along), ylabel=y_label, xlim=(grid[0], grid[-1]), ylim=(0, 1))
    add_legend(ax, handles, labels)
    return ax
