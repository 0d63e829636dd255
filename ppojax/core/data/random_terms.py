"""`RandomEffects`, the argument that gives the array functions a grouping."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ppojax.core.model.groupings import Grouping
from ppojax.core.model.scalars import read_count


class RandomEffects(NamedTuple):
    """The normal random effects of one grouping, for the argument `random` of `fit_batch` and `ppojax.core.fit`.

    In `fit_batch`, `group` and `slopes` have a first axis of data sets, unless all data sets share them.

    Attributes:
        group: (n,) group codes from 0 to `n_groups` - 1.
        n_groups: the number of groups. `fit_batch` can infer it, and `ppojax.core.fit` needs a constant.
        slopes: (n, columns) predictors that have a random slope, or None.
        intercept: whether each group has a random intercept. It precedes the slopes in the results.
        correlated: True to estimate every correlation of the effects, or False for independent effects. A tuple of
            sizes divides the effects, in order, into blocks that are independent of each other.
        nested: whether each group lies within one group of the previous entry of `random`. That allows quadrature.
            A data set in which it does not hold gets the status INVALID_DATA.

    Examples:
        lme4's ``(1 + week | id)``, and ``(1 | school/class)`` with class codes that differ between schools:

        >>> week, patient = np.arange(12) % 3, np.arange(12) // 3
        >>> random = [RandomEffects(patient, 4, slopes=week[:, None])]
        >>> school, classroom = np.arange(12) // 6, np.arange(12) // 2
        >>> random = [RandomEffects(school, 2), RandomEffects(classroom, 6, nested=True)]
    """

    group: Any
    n_groups: int | None = None
    slopes: Any = None
    intercept: bool = True
    correlated: bool | tuple[int, ...] = True
    nested: bool = False


type RandomArgument = RandomEffects | Sequence[RandomEffects]


def list_random_terms(random: RandomArgument | None, group: object, n_groups: int | None) -> list[RandomEffects]:
    """Return the entries of `random`, or the intercept that `group` and `n_groups` stand for.

    Raises:
        TypeError: if `random` holds anything but `RandomEffects`.
        ValueError: if the arguments contradict each other.
    """
    if group is None and n_groups is not None:
        raise ValueError(f"n_groups counts the codes in group, and group is None; got n_groups={n_groups!r}")
    if random is None:
        return [] if group is None else [RandomEffects(group, n_groups)]
    if group is not None:
        raise ValueError("give group, for one random intercept, or random, for any random effects; not both")
    terms: list[Any] = (
        [random] if isinstance(random, RandomEffects) or not isinstance(random, list | tuple) else list(random)
    )
    for term in terms:
        if not isinstance(term, RandomEffects):
            raise TypeError(f"random must be a RandomEffects or a list of them; got {type(term).__name__}")
    if terms and terms[0].nested:
        raise ValueError("nested=True refers to the previous entry of random, and random[0] has none")
    return terms


def _read_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False; got {value!r}")
    return bool(value)


def _read_block_sizes(correlated: object, effect_count: int) -> tuple[int, ...]:
    if not isinstance(correlated, list | tuple):
        return (effect_count,) if _read_flag("correlated", correlated) else (1,) * effect_count
    sizes = tuple(read_count("each block size in correlated", size, 1) for size in correlated)
    if sum(sizes) != effect_count:
        raise ValueError(f"the block sizes in correlated must add up to the {effect_count} effects; got {sizes}")
    return sizes


def build_grouping(term: RandomEffects, group_count: int, slope_count: int) -> Grouping:
    """Return the structure of `term`, whose arrays have these counts. Raise ValueError for an invalid option."""
    has_intercept = _read_flag("intercept", term.intercept)
    effect_count = has_intercept + slope_count
    if effect_count == 0:
        raise ValueError("a RandomEffects with intercept=False needs slopes")
    return Grouping(
        group_count=group_count,
        has_intercept=has_intercept,
        block_sizes=_read_block_sizes(term.correlated, effect_count),
        is_nested=_read_flag("nested", term.nested),
    )
