"""Labels, legends, colours and ticks that several plots use."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ppojax.analysis.estimands.effect_labels import RANDOM_EFFECT_COLUMN, describe_random_effect_label
from ppojax.extras import import_optional_dependency

type Axes = Any  # matplotlib.axes.Axes, which cannot be imported here because matplotlib is optional

# The columns of a result table that hold results. The others are labels.
RESULT_COLUMNS = frozenset(
    {"estimate", "odds_ratio", "se", "z", "df", "p", "p_below", "p_above", "lower", "upper", "note", "rule_1_52"}
)
MAX_LINE_COUNT = 12
MAX_ROW_COUNT = 60

_LEGEND_COLUMN_LENGTH = 17  # entries at which a legend gets another column
_MAX_FULL_SIZE_ENTRIES = 8  # a longer legend has a small font
_RUG_MARK_COUNT = 500
_MAX_HORIZONTAL_TICKS = 6  # more tick labels are rotated
_AXIS_WIDTH = 60  # characters
_ROTATED_TICK_WIDTH = 24  # characters


def has_numeric_dtype(values: np.ndarray | pd.Series) -> bool:
    """Return whether the values are integers or floats."""
    return values.dtype.kind in "iuf"


def is_comparison_table(table: pd.DataFrame) -> bool:
    """Return whether a result table tests its estimates against no effect."""
    return "p" in table or "p_below" in table


def _format_scalar(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def format_label(value: object) -> str:
    """Return a user's value as a label, escaped so that matplotlib does not read it as mathematics."""
    return _format_scalar(value).replace("$", r"\$")


def wrap_label(value: object, width: int = 28) -> str:
    """Return `format_label`, broken into lines of at most `width` characters."""
    return textwrap.fill(format_label(value), width)


def describe_setting(setting: Mapping[Any, object]) -> str:
    """Return text such as "tx = 1, age = 50"."""
    return ", ".join(f"{name} = {_format_scalar(value)}" for name, value in setting.items())


def set_title(ax: Axes, *phrases: str, width: int = 70) -> None:
    """Write the `phrases` that are not empty above the axes, in lines of at most `width` characters."""
    ax.set_title(wrap_label("; ".join(filter(None, phrases)), width), fontsize="small", loc="left")


def split_random_effect(table: pd.DataFrame) -> tuple[pd.DataFrame, str]:
    """Return `table` without its column `random_effect`, and a phrase for a title that states that column's value.

    If the table has no such column, or its rows differ in it, the table is unchanged and the phrase is empty.
    """
    if RANDOM_EFFECT_COLUMN not in table or table[RANDOM_EFFECT_COLUMN].nunique() != 1:
        return table, ""
    phrase = describe_random_effect_label(table[RANDOM_EFFECT_COLUMN].iloc[0])
    return table.drop(columns=RANDOM_EFFECT_COLUMN), phrase


def get_first_row(table: pd.DataFrame) -> dict[Any, Any]:
    """Return the first row as a dict, with each column's own type. It is empty if the table has no columns."""
    records = table.head(1).to_dict("records")
    return records[0] if records else {}


def split_settings(labels: pd.DataFrame) -> list[tuple[str, np.ndarray]]:
    """Return the description and the row positions of each distinct row of `labels`, in order of appearance."""
    if labels.columns.empty:
        return [("", np.arange(len(labels)))]
    groups = labels.reset_index(drop=True).groupby(list(labels), sort=False, observed=True)
    return [(describe_setting(get_first_row(rows)), rows.index.to_numpy()) for _, rows in groups]


def add_legend(ax: Axes, handles: list[Any], labels: list[str], title: str | None = None) -> None:
    """Add a legend to the right of the axes."""
    legend = ax.legend(
        handles,
        ["-"] * len(labels),
        title=title,
        frameon=False,
        loc="upper left",
        bbox_to_anchor=(1, 1),
        ncols=1 + len(labels) // _LEGEND_COLUMN_LENGTH,
        fontsize="small" if len(labels) > _MAX_FULL_SIZE_ENTRIES else None,
    )
    # The labels are set afterwards, because `legend` hides an entry whose label starts with an underscore.
    for entry, label in zip(legend.get_texts(), labels):
        entry.set_text(label)


def select_colours(count: int) -> np.ndarray:
    """Return (count, 4) RGBA colours for ordered levels, from dark to light."""
    colour_map = import_optional_dependency("matplotlib", "plot").colormaps["viridis"]
    return colour_map(np.linspace(0.05, 0.95, count))


def draw_rug(ax: Axes, values: ArrayLike) -> None:
    """Mark the observed values along the x axis, or evenly spaced quantiles of them if there are many."""
    probabilities = np.linspace(0, 1, _RUG_MARK_COUNT)
    quantiles = np.quantile(np.asarray(values), probabilities, method="nearest")
    positions = np.unique(quantiles)
    y_values = np.full(len(positions), 0.01)
    ax.plot(positions, y_values, "|", color="black", alpha=0.4, transform=ax.get_xaxis_transform())


def shorten_label(value: object) -> str:
    """Return `format_label`, cut to the length of a tick label."""
    if isinstance(value, str):
        value = textwrap.shorten(value, _ROTATED_TICK_WIDTH, placeholder="...")
    return format_label(value)


def set_category_ticks(ax: Axes, names: Sequence[object]) -> None:
    """Label the positions 0, 1, ... of the x axis, wrapped or rotated so that the labels do not overlap."""
    positions = range(len(names))
    if len(names) <= _MAX_HORIZONTAL_TICKS:
        ax.set_xticks(positions, [wrap_label(name, _AXIS_WIDTH // len(names)) for name in names], fontsize="small")
    else:
        ax.set_xticks(positions, [shorten_label(name) for name in names], rotation=90, fontsize="small")
