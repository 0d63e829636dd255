"""The group of an outer grouping that contains each group of a nested one."""

from typing import Annotated

from jax import Array

from ppojax.core.data.rows import RowData
from ppojax.core.kernels.backend import xp
from ppojax.core.kernels.design_ops import find_group_minimum
from ppojax.core.kernels.shapes import BatchArray
from ppojax.core.model.groupings import Groupings

type ParentCodes = Annotated[Array, "batch, groups"]


def find_parents(rows: RowData[Array], groupings: Groupings, index: int) -> ParentCodes:
    """Return the code in the previous grouping of each group of the grouping at `index`, or 0 if it has no row.

    A row of weight 0 may be padding, so it counts only in a group that has no other row.
    """
    assert rows.group is not None
    codes = xp.maximum(rows.group, 0)
    parent_count = groupings[index - 1].group_count
    keys = xp.where(rows.weights > 0, 0, parent_count) + codes[..., index - 1]
    smallest_keys = find_group_minimum(keys.astype("float32"), codes[..., index], groupings[index].group_count)
    return xp.where(xp.isinf(smallest_keys), 0, smallest_keys).astype("int32") % parent_count


def has_valid_nesting(rows: RowData[Array], groupings: Groupings) -> BatchArray:
    """Return whether each group that is declared as nested lies within one group of the previous grouping."""
    assert rows.group is not None
    is_consistent = xp.ones(rows.weights.shape, bool)
    for index, grouping in enumerate(groupings):
        if grouping.is_nested:
            codes = xp.maximum(rows.group[..., index], 0)
            expected_parents = xp.take_along_axis(find_parents(rows, groupings, index), codes, axis=1)
            is_consistent = is_consistent & (expected_parents == rows.group[..., index - 1])
    return (is_consistent | (rows.weights == 0)).all(-1)
