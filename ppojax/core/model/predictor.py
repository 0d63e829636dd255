"""The linear predictor of the partial proportional-odds model (Peterson and Harrell 1990)."""

import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from ppojax.core.kernels.backend import xp
from ppojax.core.kernels.batched_ops import contract_last_axis


def compute_linear_predictor[Values: (Array, np.ndarray)](
    thresholds: Values,
    beta: Values | None,
    gamma: Values | None,
    x: Values | None,
    z: Values | None,
    offset: Values | None = None,
) -> Values:
    """Return ``thresholds - x @ beta - z @ gamma - offset``, in NumPy or JAX.

    The last axis of `x`, `z`, `beta` and `gamma` indexes the columns, and the other axes broadcast. A term whose `x`,
    `z` or `offset` is None is omitted.
    """
    predictor = thresholds
    for design, slopes in ((x, beta), (z, gamma)):
        if design is not None:
            assert slopes is not None
            predictor = predictor - contract_last_axis(design, slopes)
    return predictor if offset is None else predictor - offset


def convert_optional_array(values: ArrayLike | None, dtype: DTypeLike) -> Array | None:
    """Return `values` as an array of `dtype`, or None if it is None."""
    return None if values is None else xp.asarray(values, dtype)


def read_design(
    name: str, design: ArrayLike | None, slope_name: str, slopes: ArrayLike | None, dtype: DTypeLike
) -> Array | None:
    """Return `design` as an (n, columns) array, or None if it has no columns.

    Raises:
        ValueError: its columns do not match the last axis of `slopes`. None counts as no columns.
    """
    shape = None if design is None else xp.shape(design)
    column_count = 0 if shape is None else shape[-1]
    slope_count = 0 if slopes is None else xp.shape(slopes)[-1]
    is_matrix = shape is not None and len(shape) == 2
    if column_count != slope_count or (column_count > 0 and not is_matrix):
        raise ValueError(f"{name} must have shape (n, {slope_count}) to match {slope_name}; got {shape}")
    return xp.asarray(design, dtype) if column_count > 0 else None
