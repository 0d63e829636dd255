"""The linear predictor of every row at every cutpoint, and its variance. Bias reduction needs both."""

from typing import Annotated

from jax import Array

from ppojax.core.kernels import batched_ops, row_ops, xla_hints
from ppojax.core.kernels.backend import lax, xp
from ppojax.core.kernels.rows import SolverRows

type GridArray = Annotated[Array, "batch, cutpoints or levels, n"]


def _convert_to_grid_layout(values: Array) -> Array:
    """Reshape (..., cutpoints, batch) values so that they broadcast against a `GridArray`."""
    return values.swapaxes(-1, -2)[..., None]


def compute_grid_predictors(
    rows: SolverRows, coefficients: Array, slopes: Array, is_finite: Array
) -> tuple[GridArray, GridArray]:
    """Return the predictors, and the (K + 1, batch) mask `is_finite` in their layout.

    `coefficients` multiply [1, z] and have shape (1 + r, K + 1, batch). `slopes` multiply x.
    """
    shift = row_ops.combine_columns(slopes, rows.x)
    if rows.offset is not None:
        shift = shift - rows.offset
    in_grid_layout = _convert_to_grid_layout(coefficients), _convert_to_grid_layout(is_finite)
    coefficients, is_finite = xla_hints.materialize(in_grid_layout, rows.weights)
    varying = batched_ops.contract_first_axis(coefficients, row_ops.add_intercept(rows.z)[:, :, None])
    return xla_hints.materialize(varying + xla_hints.materialize(shift)[:, None]), is_finite


def compute_grid_variances(rows: SolverRows, local_factors: Array, shared_factors: Array, x_factor: Array) -> GridArray:
    """Return ``|L_k d|**2 + |A_k d + B x|**2`` at each cutpoint k, for d = [1, z], with zeros at the two infinite ends.

    L is `local_factors`, A is the transpose of `shared_factors`, and B is `x_factor`. The squares are multiplied out,
    so that the whole grid is one matrix product.
    """
    local_design = row_ops.add_intercept(rows.z)
    transposed_factors = shared_factors.swapaxes(0, 1)
    quadratic = batched_ops.multiply_transposed(local_factors, local_factors)
    quadratic = quadratic + batched_ops.multiply_transposed(transposed_factors, transposed_factors)
    coefficient_blocks = quadratic, 2 * shared_factors, xp.ones_like(quadratic[:1, :1])
    coefficients = xp.concatenate([lax.collapse(block, 0, 2) for block in coefficient_blocks])

    transformed_x = xla_hints.materialize(row_ops.transform_columns(x_factor, rows.x))
    product_blocks = (
        local_design[:, None] * local_design,
        local_design[:, None] * transformed_x,
        batched_ops.contract_first_axis(transformed_x, transformed_x)[None, None],
    )
    products = xp.concatenate([lax.collapse(block, 0, 2).swapaxes(0, 1) for block in product_blocks], axis=1)
    padded_coefficients = batched_ops.pad_level_axis(coefficients, 1, 1)
    return lax.batch_matmul(padded_coefficients.T, xla_hints.materialize(products), precision="highest")
