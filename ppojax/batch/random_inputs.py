"""The random effects of a batch."""

import dataclasses

from ppojax.batch.inputs import Batch, InputField, JoinedInput, find_highest_codes, read_field
from ppojax.core import Groupings, RandomEffects, build_grouping, read_count

# A code that implies more levels or groups per row than this is probably a data error, such as a missing-value code.
MAX_CODES_PER_ROW = 4


def _count_groups(codes: InputField, n_groups: int | None, row_count: int) -> int:
    """Return `n_groups`, or by default one more than the highest code."""
    group_count = int(find_highest_codes(codes).max()) + 1 if n_groups is None else read_count("n_groups", n_groups, 1)
    if not 0 < group_count <= MAX_CODES_PER_ROW * row_count:
        raise ValueError(
            f"{group_count:,} groups are too many for {row_count:,} rows; "
            "number the groups of each data set from 0, or give n_groups"
        )
    return group_count


def add_random_terms(batch: Batch, terms: list[RandomEffects]) -> tuple[Batch, Groupings]:
    """Return `batch` with the arrays of the `terms`, and their structure. Raise ValueError for a wrong shape."""
    groupings = []
    code_fields = []
    slope_fields = []
    for term in terms:
        codes = read_field("group", term.group, batch.row_counts)
        code_fields.append(codes)
        slope_count = 0
        if term.slopes is not None:
            slopes = read_field("slopes", term.slopes, batch.row_counts, is_design=True)
            (slope_count,) = slopes.column_shape
            if slope_count:
                slope_fields.append(slopes)
        groupings.append(build_grouping(term, _count_groups(codes, term.n_groups, batch.max_row_count), slope_count))
    rows = dataclasses.replace(
        batch.rows,
        group=JoinedInput(code_fields) if code_fields else None,
        w=JoinedInput(slope_fields) if slope_fields else None,
    )
    return dataclasses.replace(batch, rows=rows), tuple(groupings)
