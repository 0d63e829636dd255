"""Rounding error in discrete predictors, such as a 0/1 column that has been through float32 arithmetic.

If it is fitted as data, an error of 1e-8 gives a separated data set a finite optimum, at a slope of about 20. A *code*
is a small multiple of 1/2, which is how discrete predictors are usually coded.
"""

from typing import Annotated

from jax import Array

from ppojax.core.kernels.backend import lax, xp
from ppojax.core.kernels.shapes import RowArray

_MAX_ROUNDING_ERROR = 1e-5  # a few float32 ulps of a number up to 64, which is what a subtraction can leave
_MAX_CODE = 10  # the largest absolute value of a code
_FLOAT32_QUANTUM = 2.0**-32  # the ulp of a float32 number near 0.002


def _find_nearest_codes(values: Array) -> tuple[Array, Array]:
    """Return the nearest multiples of 1/2, and a mask of the values that could be those codes with rounding error."""
    codes = xp.round(2 * values) / 2
    return codes, (xp.abs(values - codes) <= _MAX_ROUNDING_ERROR) & (xp.abs(codes) <= _MAX_CODE)


def get_rounding_errors(values: Array) -> Array:
    """Return each value minus its nearest code if that could be rounding error, and otherwise 0."""
    codes, is_near_code = _find_nearest_codes(values)
    return xp.where(is_near_code, values - codes, 0)


def find_noisy_columns(
    table: Annotated[Array, "batch, n, columns"], weights: RowArray
) -> Annotated[Array, "batch, 1, columns"]:
    """Return a mask of the columns that hold two or more codes, and otherwise only rounding error.

    Tiny real values with one outlier are also near two codes. So the errors must show one of three signs of rounding:
    they occur at several codes; they have no more bits than float32 arithmetic leaves; or the column is a 0/1 indicator
    in float32.
    """
    is_used = weights[..., None] > 0
    codes, is_near_code = _find_nearest_codes(table)

    def is_true_in_used_rows(condition: Array) -> Array:
        return (condition | ~is_used).all(1, keepdims=True)

    def has_several_codes(row_mask: Array) -> Array:
        lowest_code = xp.where(row_mask, codes, xp.inf).min(1, keepdims=True)
        return (row_mask & (codes > lowest_code)).any(1, keepdims=True)

    has_errors_at_several_codes = has_several_codes(is_used & (table != codes))

    quanta = table / _FLOAT32_QUANTUM
    is_quantized = is_true_in_used_rows(quanta == xp.round(quanta))

    is_float32 = lax.reduce_precision(table, exponent_bits=8, mantissa_bits=23) == table
    weight_of_ones = xp.where(codes == 1, weights[..., None], 0).sum(1, keepdims=True)
    is_float32_indicator = is_true_in_used_rows(is_float32 & ((codes == 0) | (codes == 1))) & (weight_of_ones > 1)

    is_discrete = is_true_in_used_rows(is_near_code) & has_several_codes(is_used)
    return is_discrete & (has_errors_at_several_codes | is_quantized | is_float32_indicator)
