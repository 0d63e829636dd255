"""A forest plot of any table of estimates."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ppojax.analysis.estimands.expectations import MEASURES
from ppojax.analysis.plots.drawing import (
    MAX_ROW_COUNT,
    RESULT_COLUMNS,
    Axes,
    describe_setting,
    get_first_row,
    has_numeric_dtype,
    is_comparison_table,
    set_title,
    split_random_effect,
    wrap_label,
)
from ppojax.extras import get_or_create_axes, import_optional_dependency

_LABEL_WIDTH = 40  # characters
_TITLE_WIDTH = 60
_UNLABELLED_COLUMNS = ("term", "cutpoint", "odds_of", "favours")
# How these columns are written in a label. Any other is written as "name = value".
_LABEL_FORMATS = {"name": "{}", "contrast": "{}", "event": "{}", "measure": "{}", "at": "at {}", "versus": "vs {}"}
_UNBOUNDED_AXIS_MARGIN = 1.3  # the axis limit for intervals through infinity, relative to the largest finite value

# The height of a new figure, in inches.
_MARGIN_HEIGHT = 1.5
_ROW_HEIGHT = 0.3
_EXTRA_LINE_HEIGHT = 0.17


class _EffectScale(NamedTuple):
    """What the estimates of a table measure."""

    label: str
    null_value: float | None  # the value of no effect, if there is one

    @property
    def is_ratio(self) -> bool:
        return self.null_value == 1


def _infer_scale(table: pd.DataFrame) -> _EffectScale:
    """Recognise from its columns which method made the table."""
    if "measure" in table:  # effect
        measures = table["measure"].unique()
        null_values = {MEASURES[name].null if name in MEASURES else None for name in measures}
        if len(null_values) > 1:
            raise ValueError(f"the measures {list(measures)} have no scale in common; plot them separately")
        names = ["number needed to treat" if name == "nnt" else name.replace("_", " ") for name in measures]
        return _EffectScale(", ".join(names), null_value=null_values.pop())
    if "odds_of" in table:  # odds_ratios, or contrast under the logit link
        is_double_contrast = "contrast" in table and table["contrast"].str.contains(") vs (", regex=False).all()
        return _EffectScale("ratio of odds ratios" if is_double_contrast else "odds ratio", null_value=1)
    if "rule_1_52" in table:
        return _EffectScale("concordance", null_value=0.5)
    return _EffectScale("estimate", null_value=0 if is_comparison_table(table) else None)


def _describe_row(row: dict[Any, Any]) -> str:
    phrases = []
    for name, value in row.items():
        if pd.isna(value) or value == "":
            continue
        phrases.append(
            _LABEL_FORMATS[name].format(value) if name in _LABEL_FORMATS else describe_setting({name: value})
        )
    return ", ".join(phrases)


def _build_labels(table: pd.DataFrame) -> tuple[list[str], str]:
    """Return a label for each row, from the columns that differ between rows, and a title from the others."""
    labels = table.drop(columns=[*RESULT_COLUMNS, *_UNLABELLED_COLUMNS], errors="ignore")
    events = table.get("odds_of", pd.Series("", table.index))
    # The event of a row that has its own cutpoint goes in its label. That of the other rows goes in the title.
    labels["event"] = events.where(table["cutpoint"].notna(), "") if "cutpoint" in table else ""
    is_row_label = (labels.astype(str).nunique() > 1) | labels.columns.isin(["name", "contrast"])
    if not is_row_label.any():
        is_row_label.iloc[0] = True
    row_labels = [_describe_row(row) for row in labels.loc[:, is_row_label].to_dict("records")]

    constant_labels = labels.loc[:, ~is_row_label].drop(columns="measure", errors="ignore")
    title_phrases = [_describe_row(get_first_row(constant_labels))]
    common_events = events[labels["event"] == ""].unique()
    if len(common_events) and common_events[0]:
        title_phrases.append(f"odds of {common_events[0]}")
    return row_labels, "; ".join(phrase for phrase in title_phrases if phrase)


def _set_log_axis(ax: Axes) -> None:
    """Make the x axis logarithmic, with ticks at round numbers whose spacing suits its range."""
    ticker = import_optional_dependency("matplotlib.ticker", "plot")
    ax.set_xscale("log")
    low, high = ax.get_xlim()
    if high / low < 5:
        locator = ticker.MaxNLocator(5)
    elif high / low < 100:
        locator = ticker.LogLocator(subs=(1, 2, 5))
    else:
        locator = ticker.LogLocator(subs=(1,))
    ax.xaxis.set_major_locator(locator)
    ax.xaxis.set_major_formatter("{x:g}")
    ax.minorticks_off()


def _create_axes(row_labels: list[str]) -> Axes:
    ax = get_or_create_axes(None)
    row_height = _ROW_HEIGHT + _EXTRA_LINE_HEIGHT * max(label.count("\n") for label in row_labels)
    ax.figure.set_size_inches(9, _MARGIN_HEIGHT + len(row_labels) * row_height)
    return ax


def _draw_intervals(ax: Axes, values: np.ndarray, scale: _EffectScale) -> None:
    """Draw the rows (estimate, lower, upper) of `values`, without the numbers that the axis cannot show."""
    is_drawable = np.isfinite(values)
    if scale.is_ratio:
        is_drawable &= values > 0
    values = np.where(is_drawable, values, np.nan)
    estimates, lower, upper = values.T
    positions = np.arange(len(values))
    is_unbounded = lower > upper  # the interval of a number needed to treat can pass through infinity
    ax.plot(estimates, positions, "s")
    ax.hlines(positions[~is_unbounded], lower[~is_unbounded], upper[~is_unbounded])
    if is_unbounded.any():
        axis_limit = _UNBOUNDED_AXIS_MARGIN * np.nanmax(np.abs(values))
        ax.hlines(positions[is_unbounded], lower[is_unbounded], axis_limit)
        ax.hlines(positions[is_unbounded], -axis_limit, upper[is_unbounded])
        ax.set_xlim(-axis_limit, axis_limit)


def forest(table: pd.DataFrame, ax: Axes = None) -> Axes:
    """Draw a forest plot: each estimate with its interval, and a line at the value of no effect.

    Ratios get a logarithmic axis. Contrasts under the logit link are shown as odds ratios.

    Args:
        table: A result of 1 to 60 rows from a method such as `odds_ratios`, `contrast`, `effect` or `mean`. It needs
            the numeric columns `lower`, `upper`, and `estimate` or `odds_ratio`. Its other columns label the rows.
        ax: The matplotlib axes to draw on. By default, a new figure's.

    Returns:
        The axes.

    Raises:
        ValueError: If the table has no rows, too many, or no numeric limits, or mixes measures on different scales.
    """
    has_limits = "lower" in table and "upper" in table and has_numeric_dtype(table["lower"])
    if not has_limits or not 0 < len(table) <= MAX_ROW_COUNT:
        raise ValueError(f"a forest plot takes a table of 1 to {MAX_ROW_COUNT} rows, with numbers in lower and upper")
    scale = _infer_scale(table)
    estimate_column = "odds_ratio" if "odds_ratio" in table else "estimate"
    values = table[[estimate_column, "lower", "upper"]].to_numpy(float)
    if scale.is_ratio and "contrast" in table:
        values = np.exp(values)
    table, random_effect_phrase = split_random_effect(table)
    row_labels, title = _build_labels(table.reset_index(drop=True))
    row_labels = [wrap_label(label, _LABEL_WIDTH) for label in row_labels]

    if ax is None:
        ax = _create_axes(row_labels)
    _draw_intervals(ax, values, scale)
    if scale.null_value is not None:
        ax.axvline(scale.null_value, color="black", linewidth=0.8)
    if scale.is_ratio:
        _set_log_axis(ax)
    for position, (estimate, lower, upper) in enumerate(values):
        text = f"{estimate:#.3g} ({lower:#.3g}, {upper:#.3g})"
        ax.text(1.02, position, text, transform=ax.get_yaxis_transform(), va="center")
    ax.set_yticks(np.arange(len(table)), row_labels)
    ax.set(ylim=(len(table) - 0.5, -0.5), xlabel=scale.label)
    set_title(ax, title, random_effect_phrase, width=_TITLE_WIDTH)
    return ax
