"""The static structure of a model's random effects.

A *grouping* divides the rows into groups, and gives each group a few normal *effects*: an intercept, and slopes. The m
effects of a model are those of its groupings, in order. They fall into *blocks*, which are independent of each other.
"""

import dataclasses
import functools
import itertools

import numpy as np

from ppojax.core.model.scalars import read_count

MAX_QUADRATURE_EFFECTS = 3  # the number of nodes grows exponentially with the number of effects
_MAX_NODES_PER_EFFECT = {1: 200, 2: 60, 3: 25}


@dataclasses.dataclass(frozen=True)
class Grouping:
    """One grouping of the rows.

    Attributes:
        group_count: the number of groups.
        has_intercept: whether the first effect is an intercept. Each other effect is the slope of a column of w.
        block_sizes: the number of effects in each block.
        is_nested: whether each group lies within one group of the previous grouping.
    """

    group_count: int
    has_intercept: bool = True
    block_sizes: tuple[int, ...] = (1,)
    is_nested: bool = False

    @property
    def effect_count(self) -> int:
        return sum(self.block_sizes)

    @property
    def slope_count(self) -> int:
        return self.effect_count - self.has_intercept

    @property
    def size(self) -> int:
        """The number of effects of all the groups."""
        return self.group_count * self.effect_count


type Groupings = tuple[Grouping, ...]


def is_hierarchical(groupings: Groupings) -> bool:
    """Return whether each grouping is nested in the previous one, so that the first one's groups are independent."""
    return all(grouping.is_nested for grouping in groupings[1:])


def count_effects(groupings: Groupings) -> int:
    return sum(grouping.effect_count for grouping in groupings)


def has_lone_intercept(groupings: Groupings) -> bool:
    """Return whether the only random effect is an intercept."""
    return count_effects(groupings) == 1 and groupings[0].has_intercept


def allows_quadrature(groupings: Groupings) -> bool:
    return is_hierarchical(groupings) and 0 < count_effects(groupings) <= MAX_QUADRATURE_EFFECTS


def list_effect_slices(groupings: Groupings) -> list[slice]:
    """Return the indices of each grouping's effects among the m."""
    ends = itertools.accumulate(grouping.effect_count for grouping in groupings)
    return [slice(end - grouping.effect_count, end) for grouping, end in zip(groupings, ends)]


def find_largest_grouping(groupings: Groupings) -> int:
    """Return the index of the grouping that has the most effects in all."""
    return max(range(len(groupings)), key=lambda index: (groupings[index].size, index))


def count_dense_entries(groupings: Groupings) -> int:
    """Return the size of the dense part of the Hessian in the effects; see `linalg/effect_matrices.py`."""
    sizes = sorted(grouping.size for grouping in groupings)
    return sum(sizes) * sum(sizes[:-1])


@functools.cache
def build_block_mask(groupings: Groupings) -> np.ndarray:
    """Return the (m, m) mask of the pairs of effects that are in the same block."""
    sizes = np.array([size for grouping in groupings for size in grouping.block_sizes], int)
    block_indices = np.repeat(np.arange(len(sizes)), sizes)
    return block_indices[:, None] == block_indices


def build_intercept_mask(groupings: Groupings) -> np.ndarray:
    """Return the (m,) mask of the effects that are intercepts."""
    is_intercept = np.zeros(count_effects(groupings), bool)
    for grouping, effects in zip(groupings, list_effect_slices(groupings)):
        is_intercept[effects.start] = grouping.has_intercept
    return is_intercept


def count_covariance_parameters(groupings: Groupings) -> int:
    """Return the number of SDs and correlations."""
    return sum(size * (size + 1) // 2 for grouping in groupings for size in grouping.block_sizes)


def read_quadrature_nodes(quadrature_nodes: int | None, groupings: Groupings) -> int | None:
    """Return the validated number of nodes for each effect. Raise ValueError if these `groupings` cannot have it."""
    if quadrature_nodes is None:
        return None
    if not groupings:
        raise ValueError(f"quadrature_nodes={quadrature_nodes!r} needs random effects, and the model has none")
    node_count = read_count("quadrature_nodes", quadrature_nodes, 1)
    if node_count == 1:
        return node_count
    if not allows_quadrature(groupings):
        raise ValueError(
            f"quadrature takes at most {MAX_QUADRATURE_EFFECTS} random effects, of one grouping or of nested ones, so "
            f"quadrature_nodes must be None or 1 (the Laplace approximation); got {node_count}"
        )
    effect_count = count_effects(groupings)
    max_count = _MAX_NODES_PER_EFFECT[effect_count]
    if not 3 <= node_count <= max_count:  # two nodes cannot represent the variance of a quadratic score
        raise ValueError(
            f"with {effect_count} random effect(s), quadrature_nodes must be 1 (the Laplace approximation) or from 3 "
            f"to {max_count}; got {node_count}"
        )
    return node_count
