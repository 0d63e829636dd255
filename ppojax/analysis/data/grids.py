"""Grids: tables with a row for every combination of some predictors' values."""

import math
from collections.abc import Mapping

import numpy as np
import pandas as pd

from ppojax.analysis.data.columns import ColumnLike, TableLike, convert_to_frame, count_dimensions

_MAX_GRID_ROWS = 1_000_000


def expand_grid(columns: Mapping[str, ColumnLike]) -> pd.DataFrame:
    """Build a table with a row for every combination of values, to pass as `at` or to `predict`.

    Those arguments expand a dict by themselves if its lists differ in length. They read lists of equal length as the
    columns of a table, so such a grid needs this function.

    Args:
        columns: One value or a list of distinct values, for each name.

    Returns:
        A table with a column for each name. The first column varies slowest, and the last fastest.

    Raises:
        TypeError: If `columns` is not a mapping.
        ValueError: If a list is empty, nested or repeats a value, or if there are over 1,000,000 combinations.

    Examples:
        >>> expand_grid({"tx": [0, 1], "week": [0, 6], "age": 50})
           tx  week  age
        0   0     0   50
        1   0     6   50
        2   1     0   50
        3   1     6   50
    """
    if not isinstance(columns, Mapping):
        raise TypeError(f"columns must be a dict of values for each name; got {type(columns).__name__}")
    axes = {name: convert_to_frame({name: values}) for name, values in columns.items()}
    lengths = {name: len(axis) for name, axis in axes.items()}
    for name, axis in axes.items():
        if axis.empty or axis.duplicated().any():
            raise ValueError(
                f"{name!r} must have one or more values, all distinct, in a grid of all combinations. The columns of "
                f"a table may repeat values, but must have one length; got the lengths {lengths}"
            )
    row_count = math.prod(lengths.values())
    if row_count > _MAX_GRID_ROWS:
        raise ValueError(f"the lengths {lengths} give {row_count:,} combinations, and the limit is {_MAX_GRID_ROWS:,}")
    indices = np.indices(list(lengths.values())).reshape(len(axes), row_count)
    expanded = {axis.columns[0]: axis.iloc[:, 0].array[rows] for axis, rows in zip(axes.values(), indices)}
    return pd.DataFrame(expanded, index=range(row_count))


def read_table_or_grid(table: TableLike) -> pd.DataFrame:
    """Return `table` as a pandas frame. A mapping whose lists differ in length is expanded to a grid."""
    if isinstance(table, Mapping):
        lengths = {len(values) for values in table.values() if count_dimensions(values) == 1}
        if len(lengths) > 1:
            return expand_grid(table)
    return convert_to_frame(table)
