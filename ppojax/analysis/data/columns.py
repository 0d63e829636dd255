"""The columns of a user's table, from any container, in the standard types of `column_types`."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
import pyarrow as pa

from ppojax.analysis.data.column_types import convert_arrow, create_series, standardize_column, standardize_type
from ppojax.analysis.data.formatting import format_values
from ppojax.analysis.data.normalization import find_name, normalize_name

# The libraries that users may take these from have no common base class, so the types are checked at run time.
type TableLike = Any  # a pandas frame, another eager frame that narwhals supports, or a mapping from names to columns
type ColumnLike = Any  # a scalar, a sequence, an array, or a pandas, polars or Arrow series

UNINDEXED_ATTRIBUTE = "ppojax_is_unindexed"
# The key in `DataFrame.attrs` that marks the table of a loaded model, which may lack columns of the original.
RESTORED_ATTRIBUTE = "ppojax_is_restored"
_TYPES_WITHOUT_ARROW_FORM = (nw.Object, nw.Int128, nw.UInt128)


def _wrap_in_narwhals(data: TableLike | ColumnLike) -> object:
    """Return `data` as a narwhals frame or series, or unchanged if narwhals does not support its type."""
    # narwhals reads only the chunked forms of Arrow data.
    if isinstance(data, pa.RecordBatch):
        data = pa.table(data)
    if isinstance(data, pa.Array):
        data = pa.chunked_array([data])
    return nw.from_native(data, allow_series=True, pass_through=True)


def _convert_narwhals_series(series: nw.Series[Any]) -> pd.Series:
    if series.dtype in _TYPES_WITHOUT_ARROW_FORM:
        return create_series(series.to_list())
    return convert_arrow(series.to_frame().to_arrow().column(0))


def _has_permuted_index(values: pd.Series, index: pd.Index) -> bool:
    """Return whether the index of `values` is `index` in another order."""
    if values.index.equals(index):
        return False
    return values.index.is_unique and len(values) == len(index) and values.index.isin(index).all()


def _convert_to_series(values: ColumnLike, index: pd.Index | None = None) -> pd.Series:
    """Return one-dimensional `values` as a series that is indexed by position.

    A pandas series whose index is a permutation of `index` is first put in the order of `index`.
    """
    if isinstance(values, pd.Series):
        if index is not None and _has_permuted_index(values, index):
            values = values.reindex(index)
        return values.reset_index(drop=True)
    wrapped_values = _wrap_in_narwhals(values)
    if isinstance(wrapped_values, nw.Series):
        return _convert_narwhals_series(wrapped_values)
    if isinstance(values, np.ma.MaskedArray):
        return create_series(values.tolist())
    if isinstance(values, pd.Index | pd.api.extensions.ExtensionArray):
        return pd.Series(values)
    if hasattr(values, "__array__"):
        return pd.Series(np.asarray(values))
    return create_series(values)


def count_dimensions(values: ColumnLike) -> int:
    """Return what `np.ndim` does, without converting a list or an Arrow array to NumPy."""
    if isinstance(values, list | tuple):
        return 1 + count_dimensions(values[0]) if values else 1
    if isinstance(_wrap_in_narwhals(values), nw.Series):
        return 1
    return np.ndim(values)


def _mark_unindexed(frame: pd.DataFrame) -> pd.DataFrame:
    """Record that the user's table had no index, so that no series is aligned with the index that pandas adds."""
    frame.attrs[UNINDEXED_ATTRIBUTE] = True
    return frame


def _convert_mapping(table: Mapping[Hashable, ColumnLike]) -> pd.DataFrame:
    """Return a mapping of columns as a frame. Its first pandas series supplies the index, and a scalar is repeated."""
    index = next((values.index for values in table.values() if isinstance(values, pd.Series)), None)
    columns = dict(table)
    lengths = {}
    for name, values in table.items():
        dimension_count = count_dimensions(values)
        if dimension_count > 1:
            raise ValueError(f"column {name!r} must have one dimension; got {dimension_count}")
        if dimension_count == 1:
            columns[name] = _convert_to_series(values, index).array
            lengths[name] = len(values)
    if len(set(lengths.values())) > 1:
        raise ValueError(f"the columns differ in length: {lengths}")
    if index is not None:
        return pd.DataFrame(columns, index=index)
    row_count = max(lengths.values(), default=1)
    return _mark_unindexed(pd.DataFrame(columns, index=range(row_count)))


def _convert_with_narwhals(table: TableLike) -> pd.DataFrame:
    """Return a polars, Arrow or other eager frame as a pandas frame."""
    frame = _wrap_in_narwhals(table)
    if not isinstance(frame, nw.DataFrame):
        advice = "; collect it first" if isinstance(frame, nw.LazyFrame) else ""
        raise TypeError(
            f"the data must be a pandas, polars or Arrow table, or a dict of arrays; got {type(table).__name__}{advice}"
        )
    # Arrow's conversion of a whole table is fast on a wide frame. But it rounds an integer column that has a null to
    # floats, and keeps an unordered dictionary's order of first appearance, so such columns are converted separately.
    separate_names = [
        name
        for name, dtype in frame.schema.items()
        if dtype in (nw.Categorical, nw.Enum, *_TYPES_WITHOUT_ARROW_FORM)
        or (dtype.is_integer() and frame.get_column(name).null_count())
    ]
    bulk_columns = frame.drop(separate_names).to_arrow().to_pandas(ignore_metadata=True)
    separate_columns = pd.DataFrame({name: _convert_narwhals_series(frame.get_column(name)) for name in separate_names})
    all_columns = pd.concat([bulk_columns, separate_columns], axis=1)
    return _mark_unindexed(all_columns[frame.columns])


def convert_to_frame(table: TableLike) -> pd.DataFrame:
    """Return `table` as a pandas frame with normalized column names. Read its columns with `read_column`.

    Args:
        table: a pandas frame, any other eager frame that narwhals supports, or a mapping from names to arrays.

    Raises:
        TypeError: if `table` is none of those.
        ValueError: if the arrays of a mapping differ in length, or have more than one dimension.
    """
    if isinstance(table, pd.DataFrame):
        frame = table
    elif isinstance(table, Mapping):
        frame = _convert_mapping(table)
    else:
        frame = _convert_with_narwhals(table)
    names = [normalize_name(name) for name in frame.columns]
    return frame if names == frame.columns.tolist() else frame.set_axis(names, axis=1)


def read_values(argument_name: str, values: ColumnLike) -> pd.Series:
    """Return one value or a sequence of values as a standardized series. Errors name `argument_name`."""
    dimension_count = count_dimensions(values)
    if dimension_count > 1:
        raise ValueError(f"{argument_name} must be one value or a list of values; got {dimension_count} dimensions")
    if dimension_count == 0:
        values = np.atleast_1d(values) if hasattr(values, "__array__") else [values]
    return standardize_column(argument_name, _convert_to_series(values))


def read_row_values(frame: pd.DataFrame, argument_name: str, values: str | ColumnLike) -> pd.Series:
    """Return a standardized series with one value for each row of `frame`. Errors name `argument_name`.

    `values` is the name of a column of `frame`, or an array with one value for each row.
    """
    if isinstance(values, str):
        return read_column(frame, values)
    if count_dimensions(values) != 1 or len(values) != len(frame):
        raise ValueError(
            f"{argument_name} must name a column or hold {len(frame)} values; got shape {np.shape(values)}"
        )
    is_unindexed = frame.attrs.get(UNINDEXED_ATTRIBUTE)
    if is_unindexed and isinstance(values, pd.Series) and _has_permuted_index(values, frame.index):
        raise ValueError(
            f"{argument_name} is a pandas series with a reordered index, and the data have no index to align it with; "
            "pass .to_numpy() to pair the rows by position, or .sort_index() to pair them by that index"
        )
    return standardize_column(argument_name, _convert_to_series(values, frame.index))


def get_raw_column(frame: pd.DataFrame, name: str) -> pd.Series:
    """Return the column `name` as it is stored. Raises ValueError unless exactly one column has that name."""
    if name not in frame.columns:
        name = find_name(name, frame.columns)
    if name not in frame.columns:
        message = f"the given table has no column {name!r}; it has {format_values(frame.columns, max_count=20)}"
        if frame.attrs.get(RESTORED_ATTRIBUTE):
            message += (
                f". A saved or pickled model keeps only its formula's columns: use save(path, extra_columns=[{name!r}])"
            )
        raise ValueError(message)
    values = frame[name]
    if isinstance(values, pd.DataFrame):
        raise ValueError(f"the data have {values.shape[1]} columns named {name!r}")
    return values


def read_column(frame: pd.DataFrame, name: str) -> pd.Series:
    """Return the column `name`, standardized. Only columns that are read are converted, or can raise ValueError."""
    raw_values = get_raw_column(frame, name)
    values = standardize_column(name, raw_values)
    return raw_values if values is raw_values else values.rename(raw_values.name)


def select_columns(frame: pd.DataFrame, names: Iterable[str]) -> pd.DataFrame:
    """Return a frame of the standardized columns `names`, with the index of `frame`."""
    columns = {name: read_column(frame, name).array for name in names}
    return pd.DataFrame(columns, index=frame.index, copy=False)


def convert_to_numbers(values: pd.Series) -> np.ndarray | None:
    """Return `values` as a NumPy array, or None unless all are numbers. A missing value becomes a float's NaN."""
    values = standardize_type(values)
    if values.dtype.kind in "biuf":
        is_numpy_type = isinstance(values.dtype, np.dtype)
        return values.to_numpy() if is_numpy_type else values.to_numpy(float, na_value=np.nan)
    is_numeric = pd.api.types.infer_dtype(values) in ("integer", "mixed-integer-float", "decimal")
    return values.to_numpy(float, na_value=np.nan) if is_numeric else None
