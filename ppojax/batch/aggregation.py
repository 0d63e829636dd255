"""Aggregation of data sets with discrete predictors into contingency tables.

A table has one cell for each combination of predictor values and level. Each cell becomes one row, whose weight is the
total weight of the original rows in that cell. The likelihood is unchanged, and the solver sees far fewer rows.
"""

import dataclasses
import itertools
import math
from typing import NamedTuple

import numpy as np

from ppojax.batch.inputs import Batch, InputField
from ppojax.core import RowData

_AGGREGATED_FIELDS = {"y", "x", "z", "weights"}  # A batch with any other field is not aggregated.
_MAX_DISTINCT_VALUES = 8  # This is per column.
_MIN_ROWS_PER_CELL = 2

# The predictors' values are taken from a sample: up to this many data sets, and this many rows of each.
_SAMPLED_DATASETS = 8
_SAMPLED_ROWS = 1000


class AggregatedChunk(NamedTuple):
    """The contingency tables of a chunk of data sets."""

    rows: RowData[np.ndarray]  # One row per cell. Only the weights differ among data sets.
    is_unmatched: np.ndarray  # (data sets,): whether some row belongs to no cell, so that the table is wrong.


@dataclasses.dataclass(frozen=True, kw_only=True)
class ContingencyTable:
    """The cells that all data sets of a partition are counted in."""

    column_values: list[np.ndarray]  # The distinct values of each column of x, and then of z.
    n_levels: int

    @property
    def cell_count(self) -> int:
        return self.n_levels * math.prod(len(values) for values in self.column_values)

    def aggregate_rows(self, rows: RowData[np.ndarray], dataset_count: int, chunk_size: int) -> AggregatedChunk:
        """Count the `rows` of `dataset_count` data sets, and pad the result to `chunk_size` data sets of weight 0."""
        cell_index, is_unmatched_row = self._find_cells(rows)
        flat_index = np.arange(dataset_count)[:, None] * self.cell_count + cell_index
        row_weights = np.broadcast_to(rows.weights, flat_index.shape)
        cell_weights = np.bincount(flat_index.ravel(), row_weights.ravel(), minlength=chunk_size * self.cell_count)

        dtype = rows.y.dtype
        x_count = rows.x.shape[-1]
        combinations = np.array(list(itertools.product(*self.column_values)), dtype)
        design = np.repeat(combinations, self.n_levels, axis=0)
        levels = np.arange(self.cell_count) % self.n_levels
        cell_rows = RowData(
            y=levels.astype(dtype)[None],
            x=design[None, :, :x_count],
            z=design[None, :, x_count:],
            weights=cell_weights.reshape(chunk_size, -1).astype(dtype),
        )
        return AggregatedChunk(rows=cell_rows, is_unmatched=np.broadcast_to(is_unmatched_row.any(1), dataset_count))

    def _find_cells(self, rows: RowData[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Return the index of each row's cell, and whether the row is invalid or belongs to no cell.

        The index is a mixed-radix number, with a digit for each column and a last digit for the level. Both results
        broadcast to (data sets, rows), so that a design that all data sets share is processed only once.
        """
        columns = [design[..., index] for design in (rows.x, rows.z) for index in range(design.shape[-1])]
        combination_index = np.zeros((1, 1), np.int32)
        is_unmatched = np.zeros((1, 1), bool)
        for column, values in zip(columns, self.column_values):
            combination_index = combination_index * np.int32(len(values))
            is_known = column == values[0]
            for digit, value in enumerate(values[1:], start=1):
                is_equal = column == value
                # Multiplying by the mask has no branches, and so is faster than `np.where`.
                combination_index = combination_index + is_equal * np.int32(digit)
                is_known = is_known | is_equal
            # A finite value in a row of weight 0, such as a padding row, has no effect on the fit.
            affects_fit = (rows.weights != 0) | ~np.isfinite(column)
            is_unmatched = is_unmatched | (~is_known & affects_fit)
        with np.errstate(invalid="ignore"):
            level = rows.y.astype(np.int32).clip(0, self.n_levels - 1)
        is_unmatched = is_unmatched | (level != rows.y) | (rows.weights < 0)
        return combination_index * self.n_levels + level, is_unmatched


def _sample_rows(design: InputField, dataset_indices: range | np.ndarray) -> np.ndarray:
    """Return evenly spaced rows of the first few of the data sets, with shape (rows, columns)."""
    samples = []
    for index in dataset_indices[:_SAMPLED_DATASETS]:
        rows = design.get_dataset(index)
        step = 1 + len(rows) // _SAMPLED_ROWS
        samples.append(rows[::step])
    return np.concatenate(samples)


def plan_contingency_table(
    batch: Batch, dataset_indices: range | np.ndarray, row_count: int, n_levels: int
) -> ContingencyTable | None:
    """Return the table that a sample of rows suggests, or None unless it has far fewer cells than `row_count`."""
    fields = batch.rows.get_present_fields()
    if fields.keys() != _AGGREGATED_FIELDS or _MIN_ROWS_PER_CELL * n_levels > row_count:
        return None
    if batch.is_on_accelerator:
        return None  # Counting would copy the arrays from the accelerator to the host.
    column_values = []
    for design in (batch.rows.x, batch.rows.z):
        for column in _sample_rows(design, dataset_indices).T:
            values = np.unique(column[np.isfinite(column)])
            if not 0 < len(values) <= _MAX_DISTINCT_VALUES:
                return None
            column_values.append(values)
    table = ContingencyTable(column_values=column_values, n_levels=n_levels)
    return table if _MIN_ROWS_PER_CELL * table.cell_count <= row_count else None
