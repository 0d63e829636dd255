"""The t and F references of tests and intervals in a model with few groups.

A standard error depends on the estimated covariance of the random effects, if its term is constant within groups or has
a random slope. With G groups of equal size and p such coefficients, that estimate has G - p degrees of freedom, and
maximum likelihood also makes it too small by the fraction p / G. The squared standard error then has the relative
variance 2 / G and the relative bias p / G, and the Wald statistic has the variance of a t distribution with

    df = 2 / (relative variance + relative bias) = 2 G / (p + 2)

Without the bias this is Satterthwaite's (1946) formula. `GroupModel` gives both quantities for any design.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from ppojax.analysis.fitted_model import FittedModel
from ppojax.analysis.inference.group_models import GroupModel, build_group_models
from ppojax.analysis.specification import ModelSpecification

_MAX_DF = 1000  # with more, the reference is the normal or chi-square
_CANCELLATION_TOLERANCE = 1e-9  # a sum is 0 if it is below this fraction of the sum of its absolute values
_RANK_TOLERANCE = 1e-10  # for an eigenvalue of a correlation matrix or of a projection


class VarianceError(NamedTuple):
    """The relative error of the estimated variance of a function, or its mean over several functions."""

    variance: np.ndarray
    bias: np.ndarray  # positive if the estimate is too small

    @property
    def df(self) -> np.ndarray:
        """The degrees of freedom of the t reference, or those of the denominator of F; inf if there are many."""
        total_error = self.variance + np.maximum(self.bias, 0)
        return np.where(total_error > 2 / _MAX_DF, 2 / np.maximum(total_error, 2 / _MAX_DF), np.inf)

    @property
    def _group_count(self) -> float:
        """The number of groups of equal size that would give this `variance`."""
        return 2 / max(float(self.variance), np.finfo(float).eps)

    def convert_to_wald(self, chi2: float, method: str) -> float:
        """Return the Wald statistic that goes with the statistic `chi2` of "lr" or "score" in a normal linear model."""
        ratio = chi2 / self._group_count
        if method == "score":
            # These are the first terms of chi2 / (1 - ratio), whose pole an unbalanced design can reach.
            return chi2 * (1 + ratio + ratio**2)
        with np.errstate(over="ignore"):
            return float(self._group_count * np.expm1(ratio))

    def convert_to_lr(self, wald_chi2: float) -> float:
        """Invert `convert_to_wald` for the likelihood-ratio statistic."""
        return float(self._group_count * np.log1p(wald_chi2 / self._group_count))


def _build_design(specification: ModelSpecification) -> np.ndarray:
    """Return the (n, 1 + p + r) matrix of a column of ones, x and z, with the means of x and z subtracted."""
    design = specification.dataset.design
    return design - np.r_[0, design[:, 1:].mean(0)]


def _compute_orthonormal_basis(design: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return an (n, rank) orthonormal basis of the columns of `design`, and the (columns, rank) map to it."""
    norms = np.linalg.norm(design, axis=0).clip(np.finfo(float).tiny)
    basis, singular_values, right_vectors = np.linalg.svd(design / norms, full_matrices=False)
    is_nonzero = singular_values > _RANK_TOLERANCE
    return basis[:, is_nonzero], right_vectors[is_nonzero].T / singular_values[is_nonzero] / norms[:, None]


def _compute_variance_error(model: GroupModel, directions: np.ndarray, function_count: int) -> VarianceError:
    """Return the error that one grouping causes in each set of (sets, functions, rank) `directions`."""
    covariances = directions @ model.coefficient_covariance @ directions.swapaxes(1, 2)
    precisions = np.linalg.pinv(covariances, rtol=_RANK_TOLERANCE, hermitian=True)
    derivatives = precisions[:, None] @ model.differentiate_covariance(directions)
    variance = np.einsum("ab,saij,sbji->s", model.theta_covariance, derivatives, derivatives)
    bias = np.einsum("a,saii->s", model.theta_bias, derivatives)
    return VarianceError(variance / function_count, bias / function_count)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GroupReference:
    """The error of a mixed model's standard errors. A "direction" is a gradient in the coefficients of `basis`.

    Attributes:
        models: The working model of each grouping.
        basis: (n, rank) orthonormal columns that span [1, x, z].
        transform: (1 + p + r, rank) map from a gradient in the coefficients of [1, x, z] to a direction.
    """

    models: list[GroupModel]
    basis: np.ndarray
    transform: np.ndarray

    @staticmethod
    def from_fit(fitted_model: FittedModel) -> GroupReference | None:
        """Return the reference of a fit, or None unless it has random effects and finite estimates of them."""
        fit = fitted_model.fit
        if not fitted_model.sample.groupings or np.isnan(float(fit.result.loglik)) or fit.has_diverging_dispersion:
            return None
        basis, transform = _compute_orthonormal_basis(_build_design(fitted_model.specification))
        transform[0] -= fitted_model.specification.dataset.design[:, 1:].mean(0) @ transform[1:]
        return GroupReference(models=build_group_models(fitted_model, basis), basis=basis, transform=transform)

    def _compute_directions(self, gradients: Any) -> np.ndarray:
        """Return the (functions, rank) unit directions. That of a difference between cutpoints is 0."""
        cutpoint_gradients = np.nan_to_num(np.concatenate([gradients.thresholds[..., None], -gradients.gamma], axis=2))
        sums = cutpoint_gradients.sum(1)
        sums[np.abs(sums) <= _CANCELLATION_TOLERANCE * np.abs(cutpoint_gradients).sum(1)] = 0
        directions = np.c_[sums[:, :1], -np.nan_to_num(gradients.beta), sums[:, 1:]] @ self.transform
        norms = np.linalg.norm(directions, axis=1, keepdims=True)
        return directions / np.where(norms > 0, norms, 1)

    def _compute_largest_error(self, directions: np.ndarray, function_count: int) -> VarianceError:
        """Return, for each set of (sets, functions, rank) `directions`, the error from its worst grouping."""
        errors = np.array([_compute_variance_error(model, directions, function_count) for model in self.models])
        largest_indices = errors.sum(1).argmax(0)
        return VarianceError(*errors[largest_indices, :, np.arange(len(directions))].T)

    def _compute_joint_error(self, directions: np.ndarray, function_count: int) -> VarianceError:
        if not directions.any():
            return VarianceError(np.zeros(()), np.zeros(()))
        basis, _ = _compute_orthonormal_basis(directions[directions.any(1)].T)
        variance, bias = self._compute_largest_error(basis.T[None], function_count)
        return VarianceError(variance[0], bias[0])

    def compute_df(self, gradients: Any, fractions: np.ndarray | float = 1.0) -> np.ndarray:
        """Return the (functions,) degrees of freedom of each function with these `gradients` in the coefficients.

        `fractions` is the part of each function's variance that is due to the coefficients.
        """
        variance, bias = self._compute_largest_error(self._compute_directions(gradients)[:, None], 1)
        return VarianceError(variance * fractions**2, bias * fractions).df

    def compute_joint_error(self, gradients: Any) -> VarianceError:
        """Return the error for a joint test of the functions with these `gradients` in the coefficients."""
        directions = self._compute_directions(gradients)
        return self._compute_joint_error(directions, len(directions))

    def compute_restriction_error(self, smaller: ModelSpecification, df: int) -> VarianceError:
        """Return the error for the test of a nested model, which has `df` fewer parameters."""
        smaller_basis, _ = _compute_orthonormal_basis(_build_design(smaller))
        overlaps = self.basis.T @ smaller_basis
        eigenvalues, eigenvectors = np.linalg.eigh(overlaps @ overlaps.T)  # 1 for a retained direction, or else 0
        return self._compute_joint_error(eigenvectors[:, eigenvalues < 0.5].T, df)
