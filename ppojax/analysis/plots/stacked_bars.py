"""Stacked bars of the fitted or the observed distribution of Y."""

import numpy as np
import pandas as pd

from ppojax.analysis.argument_types import ColumnNames, TableLike
from ppojax.analysis.data.columns import read_column
from ppojax.analysis.data.sample import Sample
from ppojax.analysis.inference.draws import Draws
from ppojax.analysis.plots.drawing import (
    MAX_ROW_COUNT,
    Axes,
    add_legend,
    describe_setting,
    select_colours,
    set_title,
    split_random_effect,
    wrap_label,
)
from ppojax.analysis.reports.marginal import estimate_level_counts
from ppojax.analysis.results_base import ResultsBase, compute_distributions
from ppojax.extras import get_or_create_axes

_MAX_COLOUR_COUNT = 32  # more levels are merged into ranges
_RANGE_CUTPOINT_COUNT = 5
_MIN_LABELLED_PROPORTION = 0.04  # a narrower segment has no room for its percentage
_DARK_GREEN_LIMIT = 0.6  # a colour with a smaller green component is dark, and gets white text


def _tabulate_observed(sample: Sample, observed: ColumnNames) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the combinations of the `observed` columns that occur, and the (groups, K) proportions of Y in them."""
    names = list(dict.fromkeys([observed] if isinstance(observed, str) else observed))
    if not names:
        raise ValueError(f"observed must name one column or more; got {observed!r}")
    has_weight = sample.rows.weights > 0
    table = pd.DataFrame(
        {name: read_column(sample.source_frame, name)[sample.fitted_row_mask][has_weight].array for name in names}
    )
    groups = table.groupby(names, observed=True, dropna=False)
    if groups.ngroups > MAX_ROW_COUNT:
        raise ValueError(f"observed={observed!r} gives {groups.ngroups:,} groups, and the limit is {MAX_ROW_COUNT}")
    group_codes = groups.ngroup().to_numpy()
    row_codes = np.full(len(has_weight), -1)
    row_codes[has_weight] = group_codes
    weights = sample.rows.weights
    counts = np.array([estimate_level_counts(sample, weights * (row_codes == code)) for code in range(groups.ngroups)])
    _, first_rows = np.unique(group_codes, return_index=True)
    return table.iloc[first_rows], counts / counts.sum(1, keepdims=True)


def _tabulate_fitted(model: ResultsBase, at: TableLike) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the settings, and their (settings, K) probabilities averaged over any draws or imputations."""
    covariance = model.covariance
    distributions = [compute_distributions(member.fitted_model, at) for member in covariance.members]
    if isinstance(covariance, Draws):
        probabilities = distributions[0].compute_posterior_draws(covariance)
    else:
        probabilities = np.array([member.probabilities for member in distributions])
    return distributions[0].labels, probabilities.mean(0)


def _group_levels(sample: Sample) -> tuple[np.ndarray, list[str]]:
    """Return the index of the first level of each segment of a bar, and the segments' labels."""
    level_count = len(sample.levels)
    if level_count <= _MAX_COLOUR_COUNT:
        cutpoints = np.arange(level_count - 1)
    else:
        cutpoints = sample.select_cutpoints(_RANGE_CUTPOINT_COUNT)
    first_codes = np.r_[0, cutpoints + 1]
    last_codes = np.r_[cutpoints, level_count - 1]
    labels = []
    for first_code, last_code in zip(first_codes, last_codes):
        label = wrap_label(sample.levels[first_code])
        if last_code > first_code:
            label += f" to {wrap_label(sample.levels[last_code])}"
        labels.append(label)
    return first_codes, labels


def _format_percentage(proportion: float) -> str:
    return f"{100 * proportion:.0f}"


def _draw_bars(ax: Axes, proportions: np.ndarray) -> list[object]:
    """Draw a bar for each row of the (bars, segments) `proportions`, and return a legend handle for each segment."""
    bar_count, segment_count = proportions.shape
    left_edges = np.cumsum(proportions, axis=1) - proportions
    handles = []
    for segment, colour in enumerate(select_colours(segment_count)):
        widths = proportions[:, segment]
        bars = ax.barh(np.arange(bar_count), widths, left=left_edges[:, segment], color=colour, edgecolor="white")
        texts = [_format_percentage(width) if width >= _MIN_LABELLED_PROPORTION else "" for width in widths]
        _, green, _, _ = colour
        text_colour = "white" if green < _DARK_GREEN_LIMIT else "black"
        ax.bar_label(bars, texts, label_type="center", fontsize="small", color=text_colour)
        handles.append(bars)
    return handles


def stacked_probabilities(
    model: ResultsBase, at: TableLike = None, ax: Axes = None, *, observed: ColumnNames | None = None
) -> Axes:
    """Draw stacked bars of the percentage in each level of Y. More than 32 levels are merged into a few ranges.

    Args:
        model: A `Model`, a `Posterior` or a `Pooled`.
        at: A table or a dict of predictor values, for a bar of fitted percentages at each row or grid point. The
            predictors that it omits (by default, all) are averaged over the sample.
        ax: The matplotlib axes to draw on. By default, a new figure's.
        observed: Instead of `at`, a column or several of the fitted table, for a bar of observed percentages at each
            combination of their values. A missing value is a group of its own. With censoring, the percentages are
            Turnbull's estimates.

    Returns:
        The axes.

    Raises:
        ValueError: If `observed` comes with `at`, or gives more than 60 groups.
    """
    if at is not None and observed is not None:
        raise ValueError(f"give at for fitted percentages or observed for observed ones; got observed={observed!r} too")
    sample = model.specification.sample
    random_effect_phrase = ""
    if observed is None:
        settings, probabilities = _tabulate_fitted(model, at)
        settings, random_effect_phrase = split_random_effect(settings)
    else:
        settings, probabilities = _tabulate_observed(sample.stacked_sample or sample, observed)
    first_codes, segment_labels = _group_levels(sample)
    bar_count = len(probabilities)

    if ax is None:
        ax = get_or_create_axes(None)
        ax.figure.set_size_inches(w=11, h=max(3.4, 1 + 0.6 * bar_count))
    handles = _draw_bars(ax, np.add.reduceat(probabilities, first_codes, axis=1))
    bar_labels = [describe_setting(row) or "sample" for row in settings.to_dict("records") or [{}]]
    ax.set_yticks(np.arange(bar_count), [wrap_label(label, 32) for label in bar_labels])
    x_label = "fitted percentage" if observed is None else "observed percentage"
    ax.set(xlabel=x_label, xlim=(0, 1), ylim=(bar_count - 0.5, -0.5))
    ax.xaxis.set_major_formatter(lambda proportion, _: _format_percentage(proportion))
    set_title(ax, random_effect_phrase)
    add_legend(ax, handles, segment_labels, title=wrap_label(sample.response_name))
    return ax
