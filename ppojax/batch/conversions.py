"""Conversion among effect sizes, for NumPy arrays."""

import numpy as np
from numpy.typing import ArrayLike

from ppojax import core
from ppojax.batch.arguments import read_real_array, reject_tracers
from ppojax.runtime.numpy_backend import run_on_numpy

_BOUNDS_BY_SCALE = {"odds_ratio": (0, np.inf), "c": (0, 1), "somers_d": (-1, 1)}


def convert(value: ArrayLike, source: str, target: str, rule: str = "1.52") -> np.ndarray:
    """Convert the effect of one arm against another from one scale to another.

    The scales are "beta", the log odds ratio; "odds_ratio"; "c", the concordance probability
    ``P(Y1 > Y0) + P(Y1 = Y0) / 2``; "somers_d", which is ``2 c - 1``; and "cohens_d", which assumes normal arms of
    equal variance, so that ``c = Phi(d / sqrt(2))``.

    Args:
        value: A number or an array of any shape, on the scale `source`.
        source: The scale of `value`.
        target: The scale of the result.
        rule: The relation between beta and c. "1.52" and "sqrt2" approximate beta by that multiple of ``logit(c)``.
            "exact" is exact for a continuous Y under proportional odds.

    Returns:
        float64 values with the shape of `value`; a NumPy scalar for a number.

    Raises:
        TypeError: If `value` is a JAX tracer. Use `ppojax.core.convert` under `jit`, `vmap` or `grad`.
        ValueError: If a scale or the rule is unknown, or a value is outside the range of `source`.

    Examples:
        >>> round(float(convert(0.9112, "beta", "c")), 3)
        0.646
    """
    reject_tracers("convert", "convert", value=value)
    values = np.asarray(read_real_array("value", value), float)
    lower_bound, upper_bound = _BOUNDS_BY_SCALE.get(source, (-np.inf, np.inf))
    if ((values < lower_bound) | (values > upper_bound)).any():
        raise ValueError(
            f"{source} must be from {lower_bound} to {upper_bound}; "
            f"got values from {np.nanmin(values)} to {np.nanmax(values)}"
        )
    converted = np.array(run_on_numpy(core.convert)(values, source, target, rule))
    return converted[()]  # This turns an array without axes into a scalar.
