"""The covariance of the random effects, in the solver's parameters and as the user's SDs and correlations.

The solver whitens the effects' predictors within each block. Its parameters are the lower triangle of a factor L, such
that the whitened effects are ``L @ v`` for standard normal v. L is unconstrained, and the sign of a column has no
meaning. So a singular covariance is an interior point, at which a diagonal entry of L is 0.
"""

from typing import Annotated, NamedTuple

import numpy as np
from jax import Array

from ppojax.core.data.rows import RowData
from ppojax.core.kernels import batched_ops, row_ops
from ppojax.core.kernels.backend import xp
from ppojax.core.kernels.shapes import RowArray
from ppojax.core.linalg.cholesky import compute_inverse_cholesky
from ppojax.core.model.groupings import Groupings, build_block_mask, build_intercept_mask, has_lone_intercept
from ppojax.core.parameters.whitening import compute_rounding_error

type SquareMatrix = Annotated[Array, "m, m, batch"]
type EffectColumns = Annotated[Array, "m, batch, n"]
type FactorEntries = Annotated[Array, "covariance parameters, batch"]

_MIN_PIVOT = 1e-12  # a predictor with a smaller relative pivot depends on the earlier ones of its block
_CORRELATION_ULPS = 100  # a correlation this close to 1 in magnitude is that of a singular block


class EffectBasis(NamedTuple):
    """The whitened predictors of the effects are ``transform @ predictors``."""

    transform: SquareMatrix  # lower triangular within each block
    is_dependent: Annotated[Array, "m, batch"]


class Dispersion(NamedTuple):
    """SDs and correlations, or changes or derivatives in them."""

    sd: Annotated[Array, "m, batch"]
    correlation: SquareMatrix


def build_effect_columns(rows: RowData[Array], groupings: Groupings) -> EffectColumns:
    """Return the predictor of each effect: 1 for an intercept, and otherwise the next column of w."""
    slopes = iter(() if rows.w is None else batched_ops.unstack_array(rows.w, 2))
    ones = xp.ones_like(rows.weights)
    return xp.stack([ones if is_intercept else next(slopes) for is_intercept in build_intercept_mask(groupings)])


def choose_effect_basis(rows: RowData[Array], groupings: Groupings, proportions: RowArray) -> EffectBasis:
    """Whiten each block's predictors. Centring is a change of basis only in a block that has an intercept."""
    columns = build_effect_columns(rows, groupings)
    means = row_ops.sum_over_rows(proportions * columns)
    identity = batched_ops.make_identity(len(columns), columns)
    if rows.w is None:
        return EffectBasis(identity * xp.ones_like(means), is_dependent=xp.zeros(means.shape, bool))
    is_same_block = build_block_mask(groupings)
    is_intercept = build_intercept_mask(groupings)
    is_own_intercept = is_same_block & is_intercept & ~is_intercept[:, None]
    centring = identity - xp.where(is_own_intercept[..., None], means[:, None], 0)
    centred = row_ops.transform_columns(centring, columns)
    moments = xp.where(is_same_block[..., None], row_ops.compute_gram(proportions * centred, centred), 0)
    mean_squares = batched_ops.get_diagonal(moments)
    inverse_factor, pivots = compute_inverse_cholesky(moments, mean_squares, _MIN_PIVOT)
    is_constant = xp.sqrt(mean_squares) <= compute_rounding_error(means)
    return EffectBasis(batched_ops.multiply_matrices(inverse_factor, centring), (pivots <= _MIN_PIVOT) | is_constant)


def index_factor_entries(groupings: Groupings) -> tuple[np.ndarray, ...]:
    """Return the row and the column in L of each of the solver's parameters."""
    return np.nonzero(np.tril(build_block_mask(groupings)))


def build_factor(groupings: Groupings, entries: FactorEntries) -> SquareMatrix:
    """Return L."""
    is_parameter = np.tril(build_block_mask(groupings))
    indices = np.cumsum(is_parameter).reshape(is_parameter.shape) - 1
    return xp.where(is_parameter[..., None], entries[indices], 0)


def build_user_factor(groupings: Groupings, basis: EffectBasis, entries: FactorEntries) -> SquareMatrix:
    """Return the matrix that maps v to the effects in the user's units."""
    return batched_ops.multiply_transposed(basis.transform, build_factor(groupings, entries))


def _invert_sd(sd: Array) -> Array:
    """Return the reciprocal, or 0 for an SD of 0, in which nothing has a derivative."""
    return xp.where(sd == 0, 0, 1 / xp.where(sd == 0, 1, sd))


def compute_dispersion(factor: SquareMatrix) -> Dispersion:
    """Return the SDs and correlations of ``factor @ v``. An effect with an SD of 0 has correlations of 0."""
    covariance = batched_ops.compute_gram(factor, factor)
    variance = batched_ops.get_diagonal(covariance)
    sd = xp.where(variance == 0, 0, xp.sqrt(xp.where(variance == 0, 1, variance)))
    inverse_sd = _invert_sd(sd)
    correlation = covariance * (inverse_sd * inverse_sd[:, None])
    is_perfect = xp.abs(correlation) > 1 - _CORRELATION_ULPS * xp.finfo(sd.dtype).eps
    correlation = xp.where(is_perfect, xp.sign(correlation), correlation)
    return Dispersion(sd, xp.where(batched_ops.make_identity(len(sd), factor) > 0, 1, correlation))


def differentiate_dispersion(factor: SquareMatrix, change: SquareMatrix) -> Dispersion:
    """Return the derivative of `compute_dispersion` at `factor`, in the direction `change`."""
    sd, correlation = compute_dispersion(factor)
    inverse_sd = _invert_sd(sd)
    half_change = batched_ops.compute_gram(change, factor) * (inverse_sd * inverse_sd[:, None])
    log_sd_change = batched_ops.get_diagonal(half_change)
    is_diagonal = batched_ops.make_identity(len(sd), factor) > 0
    half_change = xp.where(is_diagonal, 0, half_change - correlation * log_sd_change[:, None])
    return Dispersion(sd * log_sd_change, half_change + half_change.swapaxes(0, 1))


def convert_dispersion_gradient(factor: SquareMatrix, gradient: Dispersion) -> SquareMatrix:
    """Return a `gradient` in the SDs and correlations as one in `factor`, by the transpose of the function above."""
    sd, correlation = compute_dispersion(factor)
    inverse_sd = _invert_sd(sd)
    symmetric = gradient.correlation + gradient.correlation.swapaxes(0, 1)
    log_sd_gradient = sd * gradient.sd - (symmetric * correlation).sum(1)
    half_gradient = symmetric + batched_ops.make_identity(len(sd), factor) * log_sd_gradient
    return batched_ops.multiply_matrices(half_gradient * (inverse_sd * inverse_sd[:, None]), factor)


def get_result_fields(groupings: Groupings, dispersion: Dispersion) -> dict[str, Array]:
    """Return `dispersion` as fields of `Extended`. A lone intercept has one SD, and no correlations."""
    if has_lone_intercept(groupings):
        return {"group_sd": dispersion.sd[0]}
    return {"group_sd": dispersion.sd, "group_correlation": dispersion.correlation}
