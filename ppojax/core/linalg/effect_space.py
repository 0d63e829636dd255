"""Vectors with an entry for each random effect of each group, and their relation to the rows.

Such a vector holds the groupings in order, and within each grouping all the groups of one effect before the next.
"""

import dataclasses
from typing import Annotated

import jax
from jax import Array

from ppojax.core.kernels import row_ops
from ppojax.core.kernels.backend import xp
from ppojax.core.kernels.design_ops import sum_by_group
from ppojax.core.model.groupings import Groupings, list_effect_slices

# Each of these may have leading axes.
type EffectVector = Annotated[Array, "size, batch"]
type RowEffects = Annotated[Array, "m, batch, n"]  # a value for each effect of each row's own groups
type GroupingArray = Annotated[Array, "effects, groups, batch"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class EffectSpace:
    """The groups of each row."""

    groupings: Groupings = dataclasses.field(metadata={"static": True})
    codes: Annotated[Array, "groupings, batch, n"]

    @property
    def size(self) -> int:
        """The length of an `EffectVector`."""
        return sum(grouping.size for grouping in self.groupings)

    def split_vector(self, vector: EffectVector) -> list[GroupingArray]:
        """Return the part of `vector` that belongs to each grouping."""
        parts = []
        start = 0
        for grouping in self.groupings:
            shape = (*vector.shape[:-2], grouping.effect_count, grouping.group_count, vector.shape[-1])
            parts.append(vector[..., start : start + grouping.size, :].reshape(shape))
            start = start + grouping.size
        return parts

    def join_parts(self, parts: list[GroupingArray]) -> EffectVector:
        """Invert `split_vector`."""
        flat_parts = [part.reshape(*part.shape[:-3], -1, part.shape[-1]) for part in parts]
        return xp.concatenate(flat_parts, axis=-2)

    def gather_to_rows(self, vector: EffectVector) -> RowEffects:
        """Return the entries of `vector` for each row's groups."""
        parts = [row_ops.gather_by_level(part, codes) for part, codes in zip(self.split_vector(vector), self.codes)]
        return xp.concatenate(parts, axis=-3)

    def sum_by_effect(self, values: RowEffects) -> EffectVector:
        """Apply the transpose of `gather_to_rows`."""
        parts = [
            sum_by_group(values[..., effects, :, :], codes, grouping.group_count)
            for grouping, effects, codes in zip(self.groupings, list_effect_slices(self.groupings), self.codes)
        ]
        return self.join_parts(parts)
