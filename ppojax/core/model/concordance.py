"""The exact concordance probability of two arms, and the corresponding Wilcoxon rank-sum test."""

from typing import NamedTuple

import jax
from jax import Array
from jax.typing import ArrayLike

from ppojax.core.kernels.backend import is_numpy, xp
from ppojax.core.kernels.flags import suspend_checks
from ppojax.core.model.masking import clear_masked_rows
from ppojax.core.model.scalars import read_count, select_float_dtype


class RankSummary[Values](NamedTuple):
    """A rank comparison of arm 1 with arm 0. Each field is a scalar, or has one value for each data set of a batch.

    Attributes:
        c: the concordance probability ``P(Y1 > Y0) + P(Y1 = Y0) / 2``.
        somers_d: Somers' D, which is ``2 * c - 1``.
        u: the Mann-Whitney statistic of arm 1, which is `c` times the number of pairs.
        rank_sum: Wilcoxon's statistic, which is the sum of arm 1's mid-ranks.
        z: the standardised test statistic, corrected for ties and without a continuity correction.
    """

    c: Values
    somers_d: Values
    u: Values
    rank_sum: Values
    z: Values


def compute_table_rank_summary(control: Array, treated: Array) -> RankSummary[Array]:
    """Return the summary from each arm's (..., K) weights in the ordered levels. `c` is NaN if an arm is empty."""
    control_count = control.sum(-1)
    treated_count = treated.sum(-1)
    total_count = control_count + treated_count
    pair_count = control_count * treated_count
    controls_below = xp.cumsum(control, axis=-1) - control / 2  # a tie counts as half
    u = (treated * controls_below).sum(-1)
    tie_counts = control + treated
    variance = pair_count * (total_count**3 - (tie_counts**3).sum(-1)) / (12 * total_count * (total_count - 1))
    c = u / pair_count
    return RankSummary(
        c=c,
        somers_d=2 * c - 1,
        u=u,
        rank_sum=u + treated_count * (treated_count + 1) / 2,
        z=(u - pair_count / 2) / xp.sqrt(variance),
    )


def _sum_by_code(arm_weights: Array, codes: Array, code_count: int) -> Array:
    """Return the (code_count, 2) sums of the (n, 2) `arm_weights` in the rows with each code."""
    if is_numpy():
        return xp.column_stack([xp.bincount(codes, weights, code_count) for weights in arm_weights.T])
    return jax.ops.segment_sum(arm_weights, codes, code_count)


def _tabulate_by_rank(y: Array, arm_weights: Array) -> Array:
    """Return the (n, 2) sums of `arm_weights` at each distinct value of `y`, in order and padded with zeros."""
    order = xp.argsort(y)
    sorted_y = y[order]
    dense_ranks = xp.cumsum(xp.pad(sorted_y[1:] != sorted_y[:-1], (1, 0)))
    return _sum_by_code(arm_weights[order], dense_ranks, len(y))


@suspend_checks
def rank_summary(
    y: ArrayLike,
    group: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    n_levels: int | None = None,
    allow_float32: bool = False,
) -> RankSummary[Array]:
    """Compare the rows with `group` 1 to those with `group` 0 by their ranks, for one data set.

    The function works under `jit` and `vmap`.

    Args:
        y: (n,) the outcomes, as any numbers.
        group: (n,) each row's arm, 0 or 1.
        weights: (n,) frequency weights. A row of weight 0 is ignored, whatever it holds.
        n_levels: if `y` holds codes from 0 to `n_levels` - 1, passing this avoids a sort.
        allow_float32: whether to compute in float32 if the weights, or JAX's default, are not float64.

    Returns:
        A `RankSummary` of scalars: `c`, `somers_d`, `u`, `rank_sum` and `z`. All are NaN if `y` has a NaN or an invalid
        code, a group is not 0 or 1, or a weight is negative. `c`, `somers_d` and `z` are NaN if an arm is empty.

    Raises:
        ValueError: `n_levels` is not a positive whole number.
        TypeError: the precision is not float64, and `allow_float32` is False.

    Examples:
        >>> import jax.numpy as jnp
        >>> with jax.enable_x64():
        ...     summary = jax.jit(rank_summary)(jnp.array([1, 2, 2, 3]), jnp.array([0, 0, 1, 1]))
        ...     print(f"{summary.c:.3f}")
        0.875
    """
    y = xp.asarray(y)
    group = xp.asarray(group)
    dtype = select_float_dtype([weights], allow_float32)
    weights = xp.ones(y.shape, dtype) if weights is None else xp.asarray(weights, dtype)
    is_invalid_row = (group.astype(dtype) != 0) & (group.astype(dtype) != 1)
    if n_levels is not None:
        n_levels = read_count("n_levels", n_levels, 1)
        is_invalid_row = is_invalid_row | (xp.clip(y.astype(int), 0, n_levels - 1).astype(y.dtype) != y)
    weights, (y, arm) = clear_masked_rows(weights, (y, group.astype(dtype)), is_invalid_row)
    is_number = y == y  # False for NaN
    is_valid = ((weights == 0) | ((weights > 0) & ~is_invalid_row & is_number)).all()

    arm_weights = xp.stack([weights * (1 - arm), weights * arm], axis=1)
    if n_levels is None:
        table = _tabulate_by_rank(y, arm_weights)
    else:
        table = _sum_by_code(arm_weights, xp.clip(y.astype(int), 0, n_levels - 1), n_levels)
    table = xp.where(is_valid, table, xp.nan)
    return compute_table_rank_summary(control=table[:, 0], treated=table[:, 1])
