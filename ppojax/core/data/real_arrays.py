"""Conversion of an argument to an array of real numbers."""

from decimal import Decimal
from numbers import Real

import numpy as np


def convert_to_real_array(name: str, values: object) -> np.ndarray:
    """Return the argument `name` as an array of real numbers, without a copy. Missing values become NaN."""
    if isinstance(values, np.ma.MaskedArray):
        values = np.ma.filled(values.astype(float), np.nan)
    array = np.asarray(values)
    if array.dtype.kind == "O" and not any(isinstance(value, str | bytes) for value in array.flat):
        numbers = [value if isinstance(value, Real | Decimal | np.bool_) else np.nan for value in array.flat]
        array = np.array(numbers, float).reshape(array.shape)
    if array.dtype.kind not in "biuf":
        examples = array.ravel()[:3].tolist()
        raise ValueError(f"{name} must hold real numbers; got {array.dtype} values such as {examples}")
    return array
