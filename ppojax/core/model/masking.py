"""Rows of weight 0, whose values must reach no result and no derivative."""

import jax
from jax import Array

from ppojax.core.kernels.backend import xp


def clear_masked_rows[Rows](weights: Array, rows: Rows, is_invalid: Array | bool = False) -> tuple[Array, Rows]:
    """Replace by zeros each row of weight 0 that `is_invalid`, or that holds a NaN or a value that could overflow.

    A product with the weight would not remove it, since 0 times NaN is NaN. Other rows of weight 0 are kept, because
    the derivative in their weight is defined.

    Args:
        weights: (n,) floating-point weights.
        rows: a pytree of arrays whose first axis has length n.
        is_invalid: (n,) True for other rows that cannot be evaluated, such as those with a code out of range.

    Returns:
        `weights` and `rows`, both constant in the rows that were replaced.
    """
    max_magnitude = float(xp.finfo(weights.dtype).max) ** 0.25  # a product of up to four such values is finite
    for values in jax.tree.leaves(rows):
        is_in_range = xp.abs(values.astype(weights.dtype)) <= max_magnitude
        is_invalid = is_invalid | ~is_in_range.all(tuple(range(1, values.ndim)))
    is_cleared = (weights == 0) & is_invalid

    def clear_rows(values: Array) -> Array:
        return xp.where(xp.expand_dims(is_cleared, tuple(range(1, values.ndim))), xp.zeros_like(values), values)

    return clear_rows(weights), jax.tree.map(clear_rows, rows)
