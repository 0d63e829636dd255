"""A batch of data sets as the solvers receive it."""

import dataclasses
from typing import Annotated, NamedTuple

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ppojax.core.data.rows import RowData
from ppojax.core.kernels import batched_ops, fused, row_ops
from ppojax.core.kernels.backend import xp
from ppojax.core.kernels.shapes import ColumnArray, LevelArray, RowArray
from ppojax.core.model.censoring import decode_censoring
from ppojax.core.model.groupings import Groupings
from ppojax.core.model.rounding import find_noisy_columns, get_rounding_errors

INVALID_CODE = -1


class ModelData(NamedTuple):
    """Data sets in the user's layout and units. Every array has a leading batch axis."""

    rows: RowData[Array]  # as `encode_rows` returns them
    scores: Annotated[Array, "batch, K-1, scored columns"]
    domain: Annotated[Array, "batch, points, r"]  # values of z, besides the rows, where the curves must be ordered
    is_padding: Annotated[Array, "batch, p"] | None = None  # columns of zeros that pad x; their slopes are fixed at 0
    prior: Annotated[Array, "batch, 2 r + p, 2"] | None = None  # see `build_prior_table`

    @property
    def row_count(self) -> int:
        return self.rows.y.shape[1]

    @property
    def x_count(self) -> int:
        """The number of columns of x, p."""
        return self.rows.x.shape[-1]

    @property
    def z_count(self) -> int:
        """The number of columns of z, r."""
        return self.rows.z.shape[-1]

    def get_padding_mask(self, leading_count: int) -> Annotated[Array, "leading_count + p, batch"]:
        """Return which columns are padding, in a design that has `leading_count` other columns before x."""
        is_padding = self.is_padding
        if is_padding is None:
            is_padding = xp.zeros((len(self.rows.x), self.x_count), bool)
        return batched_ops.pad_level_axis(is_padding.T, leading_count, 0)

    def stack_predictors(self) -> ColumnArray:
        """Return the columns of z and then those of x, with shape (r + p, batch, n)."""
        return xp.concatenate([xp.moveaxis(design, -1, 0) for design in (self.rows.z, self.rows.x)])

    def remove_rounding_errors(self) -> ModelData:
        """Round each discrete predictor to its codes. The domain is rounded as z is."""
        rows = self.rows

        def round_columns(values: Array, design: Array) -> Array:
            is_noisy = find_noisy_columns(design, rows.weights)
            return values - xp.where(is_noisy, get_rounding_errors(values), 0)

        rounded_rows = dataclasses.replace(
            rows,
            x=round_columns(rows.x, rows.x),
            z=round_columns(rows.z, rows.z),
            s=None if rows.s is None else round_columns(rows.s, rows.s),
        )
        return self._replace(rows=rounded_rows, domain=round_columns(self.domain, rows.z))

    def pad_rows(self) -> ModelData:
        """Append copies of the first row, with weight 0, if that row count suits the kernels better."""
        padding_count = fused.count_padding_rows(self.row_count)
        if padding_count == 0:
            return self

        def repeat_first_row(values: Array) -> Array:
            return xp.concatenate([values, values[:, :1].repeat(padding_count, 1)], 1)

        weights = xp.pad(self.rows.weights, ((0, 0), (0, padding_count)))
        return self._replace(rows=dataclasses.replace(self.rows.map_fields(repeat_first_row), weights=weights))

    def sum_weights_by_level(self, codes: RowArray, n_levels: int) -> LevelArray:
        """Return the total weight of the rows with each of the level `codes`."""
        return row_ops.sum_by_level(self.rows.weights, xp.clip(codes, 0, n_levels - 1), n_levels)


def _convert_to_codes(values: Array, code_count: ArrayLike) -> Array:
    """Return `values` as int32, with `INVALID_CODE` for any that is not a whole number from 0 to `code_count` - 1."""
    if values.dtype.itemsize < 4:
        values = values.astype("int32")
    highest_code = xp.asarray(code_count - 1).astype(values.dtype)
    codes = xp.clip(values, 0, highest_code).astype("int32")
    return xp.where(codes.astype(values.dtype) == values, codes, INVALID_CODE)


def encode_rows(rows: RowData[Array], n_levels: ArrayLike, groupings: Groupings) -> RowData[Array]:
    """Convert the user's numbers in `y`, `high` and `group` to int32 codes, and replace `censored` by `high`."""
    y = _convert_to_codes(rows.y, n_levels)
    high = None
    if rows.censored is not None:
        y, high = decode_censoring(y, rows.censored, n_levels)
    elif rows.high is not None:
        high = _convert_to_codes(rows.high, n_levels)
    group_counts = np.array([grouping.group_count for grouping in groupings], "int32")
    group = None if rows.group is None else _convert_to_codes(rows.group, group_counts)
    return dataclasses.replace(rows, y=y, high=high, censored=None, group=group)
