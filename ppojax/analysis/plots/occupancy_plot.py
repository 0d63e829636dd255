"""State occupancy probabilities over time, with a panel for each setting."""

import itertools
import math
from typing import Any

import numpy as np
import pandas as pd

from ppojax.analysis.data.formatting import format_values
from ppojax.analysis.plots.drawing import (
    Axes,
    add_legend,
    format_label,
    is_comparison_table,
    select_colours,
    set_title,
    split_random_effect,
    split_settings,
    wrap_label,
)
from ppojax.extras import get_or_create_axes, import_optional_dependency

_LINE_STYLES = ("-", "--", ":", "-.")
_MAX_PANEL_COUNT = 24
_MAX_PANELS_PER_ROW = 4
_PANEL_SIZE = 3.3  # inches
_LEGEND_WIDTH = 1.5  # inches
_PANEL_TITLE_WIDTH = 40  # characters


def _create_panels(panel_count: int) -> list[Axes]:
    """Return the axes of a new figure, in rows of equal length. They share their limits."""
    if panel_count == 1:
        return [get_or_create_axes(None)]
    if panel_count > _MAX_PANEL_COUNT:
        raise ValueError(f"table has {panel_count:,} settings, and the limit is {_MAX_PANEL_COUNT} panels")
    pyplot = import_optional_dependency("matplotlib.pyplot", "plot")
    row_count = math.ceil(panel_count / _MAX_PANELS_PER_ROW)
    column_count = math.ceil(panel_count / row_count)
    size = (_LEGEND_WIDTH + _PANEL_SIZE * column_count, _PANEL_SIZE * row_count)
    figure = pyplot.figure(figsize=size, layout="constrained")
    panels = [figure.add_subplot(row_count, column_count, 1)]
    for index in range(1, panel_count):
        panels.append(figure.add_subplot(row_count, column_count, index + 1, sharex=panels[0], sharey=panels[0]))
    return panels


def _draw_states(ax: Axes, table: pd.DataFrame, time_name: str, states: Any, line_style: str) -> list[Any]:
    """Draw one setting's curve and band for each of the `states`, and return the lines."""
    lines = []
    for state, colour in zip(states, select_colours(len(states))):
        rows = table[table["level"] == state]
        lines += ax.plot(rows[time_name], rows["estimate"], line_style, color=colour)
        ax.fill_between(rows[time_name], rows["lower"], rows["upper"], color=colour, alpha=0.15, linewidth=0)
    return lines


def occupancy(table: pd.DataFrame, ax: Axes = None) -> Axes:
    """Draw state occupancy probabilities over time, with a colour for each state and a panel for each setting.

    Args:
        table: The result of `Markov.occupancy`.
        ax: A sequence of matplotlib axes, with one for each setting; or one axes, on which the settings differ in
            line style. By default, the panels of a new figure.

    Returns:
        The axes, or an array of them if there are several panels.

    Raises:
        ValueError: If the table does not have a column of times followed by the column `level`, if a sequence `ax`
            does not have one axes for each setting, or if a new figure would have over 24 panels.
    """
    table, random_effect_phrase = split_random_effect(table)
    column_names = list(table)
    if "level" not in column_names[1:]:
        raise ValueError(f"table must be the result of Markov.occupancy(); got the columns {format_values(table)}")
    *setting_names, time_name = column_names[: column_names.index("level")]
    settings = split_settings(table[setting_names])
    panels = _create_panels(len(settings)) if ax is None else list(np.ravel(ax))
    if len(panels) not in (1, len(settings)):
        raise ValueError(f"ax must be one axes, or one for each of the {len(settings)} settings; got {len(panels)}")

    states = table["level"].unique()
    is_overlaid = len(panels) < len(settings)
    line_styles = itertools.cycle(_LINE_STYLES if is_overlaid else _LINE_STYLES[:1])
    y_label = "difference in probability" if is_comparison_table(table) else "probability"
    lines_by_setting = []
    setting_handles = []
    for (description, rows), panel, line_style in zip(settings, itertools.cycle(panels), line_styles):
        lines_by_setting.append(_draw_states(panel, table.iloc[rows], time_name, states, line_style))
        panel.set_xlabel(format_label(time_name))
        if is_overlaid:
            setting_handles += panel.plot([], [], line_style, color="black")  # for the legend only
        else:
            set_title(panel, description, width=_PANEL_TITLE_WIDTH)
    setting_labels = [description for description, _ in settings] if is_overlaid else []
    legend_labels = [wrap_label(label) for label in (*states, *setting_labels)]
    add_legend(panels[-1], [*lines_by_setting[0], *setting_handles], legend_labels, title="state")
    panels[0].set_ylabel("\n".join(filter(None, [y_label, wrap_label(random_effect_phrase, 35)])))
    return panels[0] if len(panels) == 1 else np.array(panels)
