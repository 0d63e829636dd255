"""Censored responses, where a row says only that Y lies between two levels, both included."""

from jax import Array
from jax.typing import ArrayLike

from ppojax.core.kernels.backend import lax, xp
from ppojax.core.kernels.shapes import LevelArray


def decode_censoring(y: Array, censored: Array, n_levels: ArrayLike) -> tuple[Array, Array]:
    """Return the lowest and the highest level that each row may have. The lowest is -1 if the row is invalid.

    `censored` is -1 where Y is at most `y`, 0 where it equals `y`, and 1 where it is at least `y`.
    """
    sign = censored.astype(float)
    is_valid = ((sign == 0) | (xp.abs(sign) == 1)) & (y >= 0)
    lowest = xp.where(sign < 0, 0, y)
    highest = xp.where(sign > 0, n_levels - 1, y).astype(y.dtype)
    return xp.where(is_valid, lowest, -1), highest


def find_turnbull_intervals(is_start: LevelArray, is_end: LevelArray) -> LevelArray:
    """Return a mask of the levels at which one of Turnbull's (1976) innermost intervals begins.

    `is_start` and `is_end` mark the levels at which some row's range starts and ends. An innermost interval runs from
    a start to the next end, with no other start in between. The other levels have probability 0 at the maximum, because
    moving their probability to a neighbour lowers no row's likelihood.
    """
    n_levels = len(is_start)
    levels = xp.arange(n_levels, dtype="int32")[:, None]

    def find_next_level(is_marked: LevelArray) -> LevelArray:
        """Return the first marked level at or above each level, or `n_levels` if there is none."""
        return lax.cummin(xp.where(is_marked, levels, n_levels), reverse=True)

    next_start = find_next_level(is_start)
    next_end = find_next_level(is_end)
    following_start = xp.concatenate([next_start[1:], xp.full_like(next_start[:1], n_levels)])
    return is_start & (next_end < following_start)


def compute_kaplan_meier(event_weights: LevelArray, censored_weights: LevelArray) -> LevelArray:
    """Return Kaplan and Meier's (1958) estimate of each level's probability.

    `censored_weights` holds the weight of the censored rows that are last at risk in each level.
    """
    at_risk = lax.cumsum(event_weights + censored_weights, reverse=True)
    hazard = event_weights / xp.where(at_risk > 0, at_risk, 1)
    survival = xp.concatenate([xp.ones_like(hazard[:1]), lax.cumprod(1 - hazard)[:-1]])
    return hazard * survival
