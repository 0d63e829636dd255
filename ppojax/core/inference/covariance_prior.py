"""The prior of the covariance matrix of a block of m correlated random effects, whose predictors are orthonormal.

The *total SD* is the square root of the matrix's trace: the root mean square, over the rows, of the SD that the block
adds to the linear predictor. It is half-normal. The matrix divided by its trace is distributed as a Wishart matrix with
``m - 1 + 2 * shape`` degrees of freedom divided by its trace. So the correlation matrix has the LKJ distribution with
this `shape` (Lewandowski, Kurowicka and Joe 2009), and no rotation of the predictors changes the prior.

The unconstrained parameters are the m log SDs, and then Fisher's z of each partial correlation, row by row.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array


def count_covariance_parameters(size: int) -> int:
    """Return the number of parameters of a block of `size` effects."""
    return size * (size + 1) // 2


def transform_covariance_parameters(parameters: Array, size: int, sd_scale: Array, shape: Array) -> tuple[Array, Array]:
    """Return the (size, size) Cholesky factor of the covariance, and the log prior of `parameters` up to a constant.

    `sd_scale` is the scale of the half-normal prior of the total SD, and `shape` is the LKJ parameter.
    """
    log_sds = parameters[:size]
    sds = jnp.exp(log_sds)
    total_variance = (sds**2).sum()
    degrees_of_freedom = size - 1 + 2 * shape
    log_prior = degrees_of_freedom * log_sds.sum() - (size * degrees_of_freedom - 1) / 2 * jnp.log(total_variance)
    log_prior -= total_variance / (2 * sd_scale**2)

    fisher_z = jnp.zeros((size, size), parameters.dtype).at[np.tril_indices(size, -1)].set(parameters[size:])
    log_residual_sds = np.log(2) - jnp.logaddexp(fisher_z, -fisher_z)  # log sqrt(1 - partial correlation**2)
    beta_shapes = shape + (size - 2 - np.arange(size)) / 2  # of the partial correlations in each column
    log_prior += (2 * beta_shapes * log_residual_sds).sum()

    remaining_sds = jnp.exp(jnp.cumsum(log_residual_sds, axis=1) - log_residual_sds)
    correlation_factor = (jnp.tanh(fisher_z) + np.eye(size)) * remaining_sds
    return sds[:, None] * correlation_factor, log_prior
