"""Row weights that count copies of a whole group of the first grouping.

A row of weight 0 is absent from its group, as padding is.
"""

from typing import NamedTuple

from jax import Array

from ppojax.core.data.rows import RowData
from ppojax.core.kernels import row_ops
from ppojax.core.kernels.backend import xp
from ppojax.core.kernels.shapes import BatchArray, GroupArray, RowArray


class GroupWeights(NamedTuple):
    counts: GroupArray  # the number of copies of each group
    is_member: RowArray  # the rows of one copy
    is_valid: BatchArray  # whether the members of every group have equal weights


def read_group_weights(rows: RowData[Array], group_count: int) -> GroupWeights:
    """Return each group's count as the mean weight of its members, so that they share a derivative in it equally."""
    assert rows.group is not None
    group = xp.maximum(rows.group[..., 0], 0)
    totals = row_ops.scatter_by_level(rows.weights.ravel(), group, group_count)
    # A group of count 0 keeps its rows, for the derivative in that count.
    is_member = (rows.weights > 0) | (row_ops.gather_by_level(totals, group) == 0)
    sizes = row_ops.scatter_by_level(is_member.astype(totals.dtype).ravel(), group, group_count)
    counts = totals / xp.maximum(sizes, 1)
    deviation = xp.abs(rows.weights - row_ops.gather_by_level(counts, group))
    is_equal = deviation <= xp.sqrt(xp.finfo(totals.dtype).eps) * rows.weights
    return GroupWeights(counts=counts, is_member=is_member, is_valid=(is_equal | ~is_member).all(-1))
