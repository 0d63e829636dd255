"""The groupings of a sample: the labels of their groups, and the predictors of their random effects."""

import dataclasses
import functools
import itertools
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd
lazy from scipy import sparse

from ppojax.analysis.data.columns import select_columns
from ppojax.analysis.data.design import Design
from ppojax.analysis.data.formatting import format_value, format_values
from ppojax.analysis.data.normalization import find_labels
from ppojax.core import Grouping

INTERCEPT_NAME = "Intercept"
NO_GROUP = -1  # the code of a new row that names no group


@dataclasses.dataclass(frozen=True, eq=False)
class Groups:
    """One grouping of the rows, and its random effects: the intercept, if it has one, and then the slopes.

    Attributes:
        variables: the columns that label the groups; several for an interaction such as `(1 | a:b)`.
        labels: (groups,) the distinct labels, as a MultiIndex if there are several `variables`.
        codes: (n,) the index in `labels` of each row's group.
        effect_design: (n, effects) the predictor of each effect. That of the intercept is a column of ones.
        weights: (groups,) the number of copies of each group with `weight_kind="group"`, and otherwise None.
        has_intercept: whether the first effect is an intercept.
        block_sizes: the number of effects in each block. Effects of different blocks are independent.
        is_nested: whether each group lies within one group of the previous grouping of the sample.
        slope_designs: how the predictors become the columns of `effect_design` after the intercept.
    """

    variables: tuple[str, ...]
    labels: pd.Index
    codes: np.ndarray
    effect_design: np.ndarray
    weights: np.ndarray | None = None
    has_intercept: bool = True
    block_sizes: tuple[int, ...] = (1,)
    is_nested: bool = False
    slope_designs: tuple[Design, ...] = ()

    @property
    def name(self) -> str:
        """The name of the grouping, such as "id" or "school:class"."""
        return ":".join(self.variables)

    @property
    def effect_names(self) -> list[str]:
        """The name of each effect: "Intercept", or that of a slope's column."""
        slope_names = [name for design in self.slope_designs for name in design.column_names]
        return [INTERCEPT_NAME, *slope_names] if self.has_intercept else slope_names

    @property
    def label(self) -> str:
        """The grouping's terms as a formula writes them, such as "(1 + week | id)"."""
        slope_terms = [term for design in self.slope_designs for term in design.term_columns]
        summands = " + ".join([str(int(self.has_intercept)), *slope_terms])
        if len(self.block_sizes) == 1:
            return f"({summands} | {self.name})"
        if max(self.block_sizes) == 1:
            return f"({summands} || {self.name})"
        names = ["1", *self.effect_names[1:]] if self.has_intercept else self.effect_names
        blocks = [" + ".join(names[effects]) for effects in self.block_slices]
        blocks[self.has_intercept :] = [f"0 + {block}" for block in blocks[self.has_intercept :]]
        return " + ".join(f"({block} | {self.name})" for block in blocks)

    @property
    def structure(self) -> Grouping:
        """The grouping's static structure, as the core takes it."""
        return Grouping(len(self.labels), self.has_intercept, self.block_sizes, self.is_nested)

    @property
    def slope_matrix(self) -> np.ndarray:
        """The (n, slopes) columns of `effect_design` after the intercept."""
        return self.effect_design[:, self.has_intercept :]

    @property
    def effect_count(self) -> int:
        """The number of effects of each group."""
        return sum(self.block_sizes)

    @property
    def block_slices(self) -> list[slice]:
        """The indices of each block's effects."""
        stops = itertools.accumulate(self.block_sizes)
        return [slice(stop - size, stop) for size, stop in zip(self.block_sizes, stops)]

    @property
    def covariance_entries(self) -> list[tuple[int, int]]:
        """The indices (i, j) of the free entries of the covariance matrix: the diagonal, and then those with i < j."""
        variances = [(index, index) for index in range(self.effect_count)]
        blocks = [range(effects.start, effects.stop) for effects in self.block_slices]
        return variances + [pair for block in blocks for pair in itertools.combinations(block, 2)]

    @property
    def covariance_basis(self) -> np.ndarray:
        """The (entries, effects, effects) derivative of the covariance matrix in each of its `covariance_entries`."""
        entries = self.covariance_entries
        basis = np.zeros((len(entries), self.effect_count, self.effect_count))
        for matrix, (row, column) in zip(basis, entries):
            matrix[row, column] = matrix[column, row] = 1
        return basis

    @functools.cached_property
    def effect_factor(self) -> np.ndarray:
        """The block-diagonal R for which ``effect_design @ inverse(R)`` has orthonormal columns within each block."""
        factor = np.zeros((self.effect_count, self.effect_count))
        for effects in self.block_slices:
            factor[effects, effects] = np.linalg.qr(self.effect_design[:, effects], mode="r")
        return factor

    @property
    def orthonormal_design(self) -> np.ndarray:
        """The `effect_design` in a well-conditioned basis, which allows the same covariances between rows."""
        return self.effect_design @ np.linalg.inv(self.effect_factor)

    @property
    def frequencies(self) -> np.ndarray:
        """The number of groups that each label represents, with shape (groups,)."""
        return np.ones(len(self.labels)) if self.weights is None else self.weights

    def format_labels(self) -> list[str]:
        """Return each group's label as text. Those of an interaction's variables are joined by colons."""
        rows = self.labels.to_frame(index=False).itertuples(index=False)
        return [":".join(map(format_value, row)) for row in rows]

    def select_rows(self, rows: slice | np.ndarray) -> Groups:
        """Return the grouping of the selected `rows`, with the same labels."""
        return dataclasses.replace(self, codes=self.codes[rows], effect_design=self.effect_design[rows])

    def encode_effects(self, table: pd.DataFrame) -> np.ndarray:
        """Return the (rows, effects) `effect_design` of new rows. A slope is NaN where its predictor is missing."""
        intercept = np.ones((len(table), int(self.has_intercept)))
        return np.hstack([intercept, *(design.encode_table(table).matrix for design in self.slope_designs)])

    def find_codes(self, table: pd.DataFrame) -> np.ndarray:
        """Return the index in `labels` of each row's group, or `NO_GROUP` if the row lacks any of the `variables`.

        Raises:
            ValueError: for a label that is not among `labels`.
        """
        codes = np.full(len(table), NO_GROUP)
        if any(variable not in table for variable in self.variables):
            return codes
        frame = select_columns(table, self.variables)
        is_named = frame.notna().to_numpy().all(axis=1)
        frame = frame[is_named]
        if isinstance(self.labels, pd.MultiIndex):
            level_codes = [find_labels(level, frame[name]) for name, level in zip(self.variables, self.labels.levels)]
            fitted_codes = pd.MultiIndex.from_arrays(list(self.labels.codes))
            codes[is_named] = fitted_codes.get_indexer(pd.MultiIndex.from_arrays(level_codes))
        else:
            codes[is_named] = find_labels(self.labels, frame[self.name])

        unknown_rows = frame[codes[is_named] < 0].drop_duplicates()
        if len(unknown_rows):
            unknown_labels = unknown_rows.squeeze(axis=1) if len(self.variables) == 1 else _join_labels(unknown_rows)
            raise ValueError(
                f"the fit did not see {self.name} {format_values(unknown_labels)}; "
                "leave the group out, to average over the random effect"
            )
        return codes

    def find_outer_codes(self, outer: Groups) -> np.ndarray:
        """Return the (groups,) code in `outer` of each group, for a grouping `outer` in which this one is nested."""
        outer_codes = np.zeros(len(self.labels), int)
        outer_codes[self.codes] = outer.codes
        return outer_codes

    def is_within(self, outer: Groups) -> bool:
        """Return whether the rows of each group all belong to one group of `outer`."""
        return np.array_equal(self.find_outer_codes(outer)[self.codes], outer.codes)

    def has_same_partition(self, other: Groups) -> bool:
        """Return whether `other` divides the rows into the same groups, under any labels."""
        return self.is_within(other) and other.is_within(self)


def _join_labels(frame: pd.DataFrame) -> list[str]:
    """Return the values in each row of `frame`, joined by colons."""
    return [":".join(map(str, row)) for row in frame.itertuples(index=False)]


def find_group_codes(groupings: Sequence[Groups], table: pd.DataFrame, predictors: Collection[str]) -> np.ndarray:
    """Return the (rows, groupings) code of the group that each new row names, or `NO_GROUP` where it names none.

    A row that names a nested group also names the group that contains it.

    Args:
        groupings: the groupings of the sample.
        table: the new rows.
        predictors: the columns that the model also reads as predictors, and that therefore need not name a group.

    Raises:
        ValueError: for an unknown label, a group outside the outer group that its row names, or a label that names
            no group without the other variables of its grouping.
    """
    codes = np.full((len(table), len(groupings)), NO_GROUP)
    for index, groups in enumerate(groupings):
        codes[:, index] = groups.find_codes(table)

    for variable in {variable for groups in groupings for variable in groups.variables}:
        if variable in table and variable not in predictors:
            indices = [index for index, groups in enumerate(groupings) if variable in groups.variables]
            is_unused = table[variable].notna().to_numpy() & (codes[:, indices] == NO_GROUP).all(axis=1)
            if is_unused.any():
                groups = groupings[indices[0]]
                raise ValueError(f"to name a group of {groups.name}, give all of {format_values(groups.variables)}")

    for index in reversed(range(1, len(groupings))):
        outer, inner = groupings[index - 1 : index + 1]
        if not inner.is_nested:
            continue
        is_named = codes[:, index] != NO_GROUP
        implied_codes = inner.find_outer_codes(outer)[codes[is_named, index]]
        given_codes = codes[is_named, index - 1]
        if ((given_codes != NO_GROUP) & (given_codes != implied_codes)).any():
            raise ValueError(f"a row names a {inner.name} that the fit did not see in that row's {outer.name}")
        codes[is_named, index - 1] = implied_codes
    return codes


def is_hierarchical(groupings: Sequence[Groups]) -> bool:
    """Return whether each grouping is nested in the previous one, so that the first one's groups are independent."""
    return all(groups.is_nested for groups in groupings[1:])


def order_groupings(groupings: Sequence[Groups]) -> tuple[Groups, ...]:
    """Return the `groupings` as chains from the outermost to the innermost, with `is_nested` set from their codes.

    Chains that cross each other keep the order of their outermost groupings in `groupings`.
    """
    chains: list[list[int]] = []
    for index in sorted(range(len(groupings)), key=lambda index: len(groupings[index].labels)):
        outer_chains = [chain for chain in chains if groupings[index].is_within(groupings[chain[-1]])]
        if outer_chains:
            outer_chains[-1].append(index)
        else:
            chains.append([index])
    return tuple(
        dataclasses.replace(groupings[index], is_nested=index != chain[0])
        for chain in sorted(chains)
        for index in chain
    )


def sum_products_by_group(codes: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return the (groups, a, b) sums within groups of the outer products of (n, a) `left` and (n, b) `right`."""
    row_indices = np.arange(len(codes))
    return np.stack([sparse.csr_array((column, (codes, row_indices))) @ right for column in left.T], axis=1)
