"""Small-sample corrections for the sandwich and the bootstrap, from the leverage of each cluster.

Residuals are inflated by each cluster's leverage (the CR2 estimator of Bell and McCaffrey 2002), and the degrees of
freedom match the moments of the variance estimate (Pustejovsky and Tipton 2018). Both come from a working model: the
weighted least-squares problem of one Newton step, with one intercept and a common slope for each column. Their cost
therefore does not grow with the number of levels of Y.

Computations use whitened coordinates, in which the working model's information matrix is the identity. A "direction"
is the gradient of a function of the coefficients in those coordinates.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
lazy from scipy import sparse

from ppojax.analysis.fitted_model import FittedModel
from ppojax.analysis.inference.clusters import build_membership_matrix, count_cluster_copies
from ppojax.analysis.inference.working_model import weight_design
from ppojax.core import Coefficients

_NEGLIGIBLE_LEVERAGE = 0.005  # the residuals of a cluster with less total leverage are not inflated
_UNIT_LEVERAGE = 1 - 1e-8  # above this, a single cluster determines a direction, which it "absorbs"
_MAX_ABSORBED_FRACTION = 0.1  # the largest fraction of a function's variance that may lie in absorbed directions
_MIN_ROWS_FOR_NORMAL = 30  # a function with a smaller effective number of observations gets a t reference
# The largest product of clusters and functions for which the covariances between clusters are computed. Beyond it,
# they hardly change the degrees of freedom.
_MAX_PAIRWISE_SIZE = 2000
_RANK_TOLERANCE = 1e-9
_CONSTANT_COLUMN_TOLERANCE = 1e-12  # a column is constant if its SD is below this fraction of its mean
_MIN_NORM = 1e-300  # avoids division by 0


class ReferenceDistribution(NamedTuple):
    """The null distribution of a Wald statistic."""

    df: float  # of the t or Hotelling distribution; inf for the normal or chi-square
    is_absorbed: bool = False  # the function depends on what single clusters determine, such as their fixed effects


def _compute_whitening(weighted_design: np.ndarray, constant_column_norms: np.ndarray) -> np.ndarray:
    """Return the (columns, rank) matrix whose product with `weighted_design` has orthonormal columns.

    A column whose norm does not exceed its entry of `constant_column_norms` is ignored.
    """
    norms = np.linalg.norm(weighted_design, axis=0)
    norms = np.where(norms > constant_column_norms, norms, np.inf)
    triangular_factor = np.linalg.qr(weighted_design / norms, mode="r")
    _, singular_values, right_vectors = np.linalg.svd(triangular_factor, full_matrices=False)
    is_nonzero = singular_values > _RANK_TOLERANCE
    return (right_vectors[is_nonzero].T / singular_values[is_nonzero]) / norms[:, None]


def _find_orthonormal_basis(directions: np.ndarray) -> np.ndarray:
    """Return orthonormal rows that span the `directions`; or no rows, unless all their entries are finite."""
    norms = np.linalg.norm(directions, axis=1)
    if not (np.isfinite(norms).all() and norms.any()):
        return directions[:0]
    unit_directions = directions[norms > 0] / norms[norms > 0, None]
    _, singular_values, right_vectors = np.linalg.svd(unit_directions, full_matrices=False)
    return right_vectors[singular_values > _RANK_TOLERANCE]


class _Inflation(NamedTuple):
    """The CR2 adjustment of one cluster. It divides each principal direction by ``sqrt(1 - leverage)``."""

    cluster: int
    rows: np.ndarray  # the indices of the cluster's rows
    directions: np.ndarray  # (directions, rank)
    leverages: np.ndarray  # (directions,)

    @property
    def absorbed_directions(self) -> np.ndarray:
        return self.directions[self.leverages > _UNIT_LEVERAGE]

    def apply(self, values: np.ndarray) -> np.ndarray:
        """Return the adjusted (..., rank) `values`. An absorbed direction is unchanged."""
        factors = (1 - np.where(self.leverages > _UNIT_LEVERAGE, 0, self.leverages)) ** -0.5
        return values + (values @ self.directions.T * (factors - 1)) @ self.directions


def _list_inflations(
    orthonormal_design: np.ndarray, membership: sparse.csr_array, copy_counts: np.ndarray
) -> list[_Inflation]:
    """Return the adjustment of each cluster whose leverage is not negligible."""
    total_leverages = membership @ (orthonormal_design**2).sum(1) / copy_counts
    inflations = []
    for cluster in np.flatnonzero(total_leverages > _NEGLIGIBLE_LEVERAGE).tolist():
        rows = membership.indices[membership.indptr[cluster] : membership.indptr[cluster + 1]]
        _, singular_values, directions = np.linalg.svd(orthonormal_design[rows], full_matrices=False)
        inflations.append(_Inflation(cluster, rows, directions, singular_values**2 / copy_counts[cluster]))
    return inflations


def _inflate_rows(values: np.ndarray, inflations: list[_Inflation]) -> np.ndarray:
    """Return the (rows, rank) `values` after the adjustment of each row's cluster."""
    inflated_values = values.copy()
    for inflation in inflations:
        inflated_values[inflation.rows] = inflation.apply(values[inflation.rows])
    return inflated_values


@dataclasses.dataclass(frozen=True, kw_only=True)
class Leverage:
    """The working model of one fit and one clustering of its rows.

    Attributes:
        adjusted_design: (rows, columns) [1, x, z] after the CR2 adjustment. A row's adjusted influence on a function
            is its influence with these values in place of its own.
        whitening: (rank, columns) map from a gradient in the coefficients of [1, x, z] to a direction.
        inverse_whitening: (rank, columns) gradients whose directions are the unit vectors.
        departure_whitening: As `whitening`, for a gradient in the coefficients of [1, z], with the slopes of x fixed.
        orthonormal_design: (rows, rank) whitened design, weighted so that its columns are orthonormal.
        score_loadings: (rows, rank) coefficients of each row's standardised residual in the adjusted score.
        absorbed_directions: (directions, rank) directions that a single cluster determines.
        membership: (clusters, rows) indicators. Without clusters, each row is one.
        copy_counts: (clusters,) number of independent copies of each cluster.
        inflations: The CR2 adjustments of the clusters that need one.
        row_frequencies: (rows,) number of observations in each row without clusters, and None with them.
        is_design_based: Whether there are clusters or sampling weights.
    """

    adjusted_design: np.ndarray
    whitening: np.ndarray
    inverse_whitening: np.ndarray
    departure_whitening: np.ndarray
    orthonormal_design: np.ndarray
    score_loadings: np.ndarray
    absorbed_directions: np.ndarray
    membership: sparse.csr_array
    copy_counts: np.ndarray
    inflations: list[_Inflation]
    row_frequencies: np.ndarray | None
    is_design_based: bool

    @staticmethod
    def from_fit(fitted_model: FittedModel, clusters: np.ndarray | None) -> Leverage:
        """Return the working model for these (rows,) cluster codes, or for independent rows."""
        fit = fitted_model.fit
        has_sampling_weights = fitted_model.sample.has_sampling_weights
        design = fit.dataset.design
        weights = fit.dataset.rows.weights
        information = weights * fit.row_gradients.information
        centre = np.r_[0, information @ design[:, 1:] / information.sum()]  # the intercept is not centred
        centred_design = design - centre
        weighted_design = weight_design(fitted_model, centred_design)

        constant_column_norms = _CONSTANT_COLUMN_TOLERANCE * np.sqrt(information.sum()) * np.abs(centre)
        whitening = _compute_whitening(weighted_design, constant_column_norms)
        whitened_design = centred_design @ whitening
        orthonormal_design = weighted_design @ whitening
        whitening[0] -= centre @ whitening  # so that it applies to columns that are not centred

        if clusters is None:
            membership = build_membership_matrix(np.arange(len(design)))
            copy_counts = np.ones(len(design))
            row_frequencies = np.where(has_sampling_weights | (weights == 0), 1, weights)
            leverages = (orthonormal_design**2).sum(1) / row_frequencies
            inflations = []
            absorbed_directions = orthonormal_design[leverages > _UNIT_LEVERAGE]
        else:
            membership = build_membership_matrix(clusters)
            copy_counts = count_cluster_copies(fitted_model.sample, clusters)
            row_frequencies = None
            inflations = _list_inflations(orthonormal_design, membership, copy_counts)
            absorbed_blocks = [inflation.absorbed_directions for inflation in inflations]
            absorbed_directions = np.concatenate([orthonormal_design[:0], *absorbed_blocks])

        score_loadings = _inflate_rows(orthonormal_design, inflations)
        if has_sampling_weights:  # a sampling weight enters the variance of a row's score twice
            score_loadings *= np.sqrt(weights)[:, None]
        centred_coordinates = orthonormal_design.T @ weighted_design
        inverse_whitening = centred_coordinates + np.outer(centred_coordinates[:, 0], centre)
        x_columns = slice(1, 1 + fit.dataset.rows.x.shape[1])
        varying_coordinates = np.delete(centred_coordinates, x_columns, axis=1)
        varying_norms = np.linalg.norm(varying_coordinates, axis=0).clip(_MIN_NORM)
        return Leverage(
            adjusted_design=design + (_inflate_rows(whitened_design, inflations) - whitened_design) @ inverse_whitening,
            whitening=whitening.T,
            inverse_whitening=inverse_whitening,
            departure_whitening=np.linalg.pinv(varying_coordinates / varying_norms).T / varying_norms,
            orthonormal_design=orthonormal_design,
            score_loadings=score_loadings,
            absorbed_directions=absorbed_directions,
            membership=membership,
            copy_counts=copy_counts,
            inflations=inflations,
            row_frequencies=row_frequencies,
            is_design_based=has_sampling_weights or clusters is not None,
        )

    def compute_common_directions(self, gradients: Coefficients[np.ndarray]) -> np.ndarray:
        """Return the (functions, rank) directions in the working model's intercept and common slopes."""
        design_gradients = np.c_[gradients.thresholds.sum(1), -gradients.beta, -gradients.gamma.sum(1)]
        return design_gradients @ self.whitening.T

    def compute_directions(self, gradients: Coefficients[np.ndarray]) -> np.ndarray:
        """Return the (functions, rank) directions of the functions with these `gradients`.

        A departure from proportional odds, such as a difference between two cutpoints' slopes, does not depend on the
        common slopes. Its direction is that of the cutpoint at which its gradient is largest.
        """
        cutpoint_gradients = np.concatenate([gradients.thresholds[..., None], -gradients.gamma], axis=2)
        cutpoint_norms = np.abs(cutpoint_gradients).sum(2)
        largest_gradients = cutpoint_gradients[np.arange(len(cutpoint_norms)), cutpoint_norms.argmax(1)]
        departure_directions = largest_gradients @ self.departure_whitening.T

        has_zero_sum = np.abs(cutpoint_gradients.sum(1)).sum(1) <= _RANK_TOLERANCE * cutpoint_norms.sum(1)
        is_departure = cutpoint_norms.any(1) & has_zero_sum & ~gradients.beta.any(1)
        return np.where(is_departure[:, None], departure_directions, self.compute_common_directions(gradients))

    def build_coordinate_gradients(self, fitted_model: FittedModel) -> Any:
        """Return the gradients of the working model's whitened coefficients, whose directions are the unit vectors.

        Its intercept and common slopes are means over the cutpoints, weighted by the variance of each binary outcome.
        """
        sample = fitted_model.sample
        cutpoints = sample.observed_cutpoints
        proportions = np.cumsum(sample.level_counts)[cutpoints] / sample.level_counts.sum()
        cutpoint_weights = np.zeros(len(sample.levels) - 1)
        cutpoint_weights[cutpoints] = proportions * (1 - proportions)
        cutpoint_weights /= cutpoint_weights.sum()

        estimates = fitted_model.fit.estimates
        intercept, x, z = np.split(self.inverse_whitening, [1, 1 + len(estimates.beta)], axis=1)
        zeros = jax.tree.map(lambda values: np.zeros((len(intercept), *np.shape(values))), estimates)
        return zeros._replace(
            thresholds=intercept * cutpoint_weights, beta=-x, gamma=-z[:, None] * cutpoint_weights[:, None]
        )

    def inflate_clusters(self, values: np.ndarray) -> np.ndarray:
        """Return the (clusters, rank) whitened `values` after the CR2 adjustment."""
        inflated_values = values.copy()
        for inflation in self.inflations:
            inflated_values[inflation.cluster] = inflation.apply(values[inflation.cluster])
        return inflated_values

    def is_absorbed(self, directions: np.ndarray) -> np.ndarray:
        """Return, for each direction, whether so much of it is absorbed that its variance cannot be estimated."""
        absorbed_variances = ((directions @ self.absorbed_directions.T) ** 2).sum(1)
        return absorbed_variances > _MAX_ABSORBED_FRACTION * (directions**2).sum(1)

    def is_any_combination_absorbed(self, directions: np.ndarray) -> bool:
        """Return whether some linear combination of the `directions` is absorbed."""
        basis = _find_orthonormal_basis(directions)
        # This rotation of the basis includes the combination that is most absorbed.
        _, _, rotation = np.linalg.svd(self.absorbed_directions @ basis.T)
        return bool(self.is_absorbed(rotation @ basis).any())

    def compute_reference_distribution(self, directions: np.ndarray) -> ReferenceDistribution:
        """Return the reference distribution for a joint Wald test of the functions with these `directions`."""
        max_df = float(self.copy_counts.sum()) - 1
        basis = _find_orthonormal_basis(directions)
        if not len(basis):
            return ReferenceDistribution(max_df if self.is_design_based else np.inf)
        if self.is_any_combination_absorbed(basis):
            return ReferenceDistribution(max_df, is_absorbed=True)

        if self.row_frequencies is not None:
            row_df = self._compute_row_df(basis, self.row_frequencies)
            if not self.is_design_based:
                return ReferenceDistribution(row_df)
            max_df = min(max_df, row_df)
        if len(basis) > max_df:
            return ReferenceDistribution(max_df)
        return ReferenceDistribution(min(max_df, self._compute_hotelling_df(basis)))

    def _compute_row_df(self, basis: np.ndarray, row_frequencies: np.ndarray) -> float:
        """Return degrees of freedom from Kish's effective number of observations, or inf if that is large.

        The number is that of the combination of `basis` that depends most on a single observation.
        """
        loadings = self.orthonormal_design @ basis.T
        dominant_row = ((loadings**2).sum(1) / row_frequencies).argmax()
        row_variances = (loadings @ loadings[dominant_row]) ** 2
        effective_count = float(row_variances.sum() ** 2 / (row_variances**2 / row_frequencies).sum())
        if effective_count < _MIN_ROWS_FOR_NORMAL:
            return max(effective_count, 2) + len(basis) - 2
        return np.inf

    def _compute_hotelling_df(self, basis: np.ndarray) -> float:
        """Return the degrees of freedom of a Wishart matrix with the total variance of the estimated covariance.

        This is Pustejovsky and Tipton's approximate Hotelling test, which is Satterthwaite's for one function.
        """
        function_count = len(basis)
        loadings = self.score_loadings @ basis.T

        counts = self.copy_counts

        def sum_products_by_cluster(matrix: np.ndarray) -> np.ndarray:
            """Return the (clusters, functions, columns) sums over one copy of each cluster."""
            sums = np.stack([self.membership @ (loading[:, None] * matrix) for loading in loadings.T], axis=1)
            return sums / counts[:, None, None]

        # Under the working model, the scores of the clusters g and h have the covariance
        # -projections[g] @ projections[h].T, plus squared_loadings[g] if g == h.
        squared_loadings = sum_products_by_cluster(loadings)
        projections = sum_products_by_cluster(self.orthonormal_design)
        within_blocks = squared_loadings - projections @ projections.swapaxes(1, 2)

        inverse_factor = np.linalg.inv(np.linalg.cholesky(np.tensordot(counts, within_blocks, 1)))
        total_variance = counts @ _compute_block_variances(inverse_factor @ within_blocks @ inverse_factor.T)
        if counts.sum() * function_count <= _MAX_PAIRWISE_SIZE:
            projections = inverse_factor @ projections
            between_blocks = np.tensordot(projections, projections, (2, 2)).swapaxes(1, 2)
            pair_counts = np.outer(counts, counts) - np.diag(counts)
            total_variance += (pair_counts * _compute_block_variances(between_blocks)).sum()
        return function_count * (function_count + 1) / total_variance


def _compute_block_variances(blocks: np.ndarray) -> np.ndarray:
    """Return what each covariance block, on the last two axes, adds to the total variance of the estimate."""
    return np.einsum("...ij,...ji->...", blocks, blocks) + np.einsum("...ii->...", blocks) ** 2
