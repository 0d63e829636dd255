"""Working models that give the error with which the covariance of random effects is estimated.

Near its estimates, an ordinal mixed model is a linear mixed model whose rows have the precision of their information
about location. Each grouping gets such a model, with one intercept and one common slope for each column. Groupings that
are nested in it are part of its errors, and any others are left out, so that its groups are independent.

In the formulas, the group g has the effects' predictors Z, the design X and the covariance matrix
``V = I + Z @ covariance @ Z.T``. Rows are scaled to errors of variance 1, and theta holds the free entries of the
effects' covariance matrix.
"""

import dataclasses
import functools

import numpy as np

from ppojax.analysis.data.groups import Groups, sum_products_by_group
from ppojax.analysis.fitted_model import FittedModel
from ppojax.analysis.inference.working_model import decorrelate_rows

_MAX_CUTPOINTS = 10  # more levels add little information
_LOCATION_STEP = 1e-3  # of a finite difference, in units of the scale


@dataclasses.dataclass(frozen=True, kw_only=True)
class GroupModel:
    """The working model of one grouping. Its effects are orthonormal within each block, to keep it well conditioned.

    Attributes:
        groups: The grouping.
        covariance: (effects, effects) covariance matrix of the user's effects.
        effect_products: (groups, effects, effects) Z'Z.
        cross_products: (groups, effects, columns) Z'X.
        design_products: (columns, columns) X'X, summed over all groups and their copies.
    """

    groups: Groups
    covariance: np.ndarray
    effect_products: np.ndarray
    cross_products: np.ndarray
    design_products: np.ndarray

    @property
    def orthonormal_covariance(self) -> np.ndarray:
        """The covariance matrix of the orthonormal effects."""
        return self.groups.effect_factor @ self.covariance @ self.groups.effect_factor.T

    def _apply_precision(self, products: np.ndarray) -> np.ndarray:
        """Return Z' inverse(V) A for each group, from its `products` Z'A."""
        identity = np.eye(self.groups.effect_count)
        return np.linalg.solve(identity + self.effect_products @ self.orthonormal_covariance, products)

    @functools.cached_property
    def _cross_information(self) -> np.ndarray:
        """The (groups, effects, columns) Z' inverse(V) X."""
        return self._apply_precision(self.cross_products)

    @functools.cached_property
    def coefficient_covariance(self) -> np.ndarray:
        """The (columns, columns) covariance matrix of the coefficients of X."""
        weighted_products = self.groups.frequencies[:, None, None] * self.cross_products
        predicted_effects = self.orthonormal_covariance @ self._cross_information
        information = self.design_products - np.tensordot(weighted_products, predicted_effects, ((0, 1), (0, 1)))
        return np.linalg.pinv(information, hermitian=True)

    @functools.cached_property
    def theta_covariance(self) -> np.ndarray:
        """The (entries, entries) inverse of the expected information about theta."""
        terms = self.groups.covariance_basis @ self._apply_precision(self.effect_products)[:, None]
        information = np.einsum("g,gaij,gbji->ab", self.groups.frequencies, terms, terms, optimize=True) / 2
        norms = np.sqrt(information.diagonal())
        scales = np.outer(norms, norms).clip(np.finfo(float).tiny)
        return np.linalg.pinv(information / scales, hermitian=True) / scales

    @functools.cached_property
    def theta_bias(self) -> np.ndarray:
        """The (entries,) amounts by which maximum likelihood underestimates theta, because it also fits X."""
        loadings = self._cross_information
        leverages = loadings @ self.coefficient_covariance @ loadings.swapaxes(1, 2)
        total_leverage = np.tensordot(self.groups.frequencies, leverages, 1)
        return self.theta_covariance @ np.tensordot(self.groups.covariance_basis, total_leverage) / 2

    @property
    def user_jacobian(self) -> np.ndarray:
        """The (entries, entries) derivatives in theta of the `covariance_entries` of the user's effects."""
        inverse_factor = np.linalg.inv(self.groups.effect_factor)
        user_basis = inverse_factor @ self.groups.covariance_basis @ inverse_factor.T
        rows, columns = np.transpose(self.groups.covariance_entries)
        return user_basis[:, rows, columns].T

    def differentiate_covariance(self, gradients: np.ndarray) -> np.ndarray:
        """Return the (sets, entries, functions, functions) derivatives in theta of the covariance of linear functions.

        `gradients` is (sets, functions, columns): the functions' gradients in the coefficients of X.
        """
        loadings = np.tensordot(gradients @ self.coefficient_covariance, self._cross_information, (2, 2))
        weighted_loadings = loadings * self.groups.frequencies[:, None]
        moments = np.einsum("sfgi,shgj->sfhij", weighted_loadings, loadings, optimize=True)
        return np.einsum("sfhij,aij->safh", moments, self.groups.covariance_basis)


def _compute_row_information(fitted_model: FittedModel) -> np.ndarray:
    """Return the (n,) Fisher information about a shift in each row's location, given the effects of its groups.

    It is the squared derivative of the roots of the probabilities, so it needs no refit of a loaded model.
    """
    rows = fitted_model.build_conditional_rows()
    cutpoints = fitted_model.sample.select_cutpoints(_MAX_CUTPOINTS)
    steps = np.full(len(rows.matrix), _LOCATION_STEP)
    if rows.scale.size:
        steps *= np.exp(rows.scale @ fitted_model.fit.result.limit.origin.zeta)

    def compute_root_probabilities(shifts: np.ndarray) -> np.ndarray:
        lower_tails, _ = fitted_model.compute_tails(dataclasses.replace(rows, offset=rows.offset + shifts), cutpoints)
        return np.sqrt(np.diff(lower_tails, prepend=0, append=1).clip(0))

    differences = compute_root_probabilities(steps) - compute_root_probabilities(-steps)
    return np.nan_to_num((differences**2).sum(1) / steps**2)


def _build_group_model(groups: Groups, covariance: np.ndarray, design: np.ndarray, effects: np.ndarray) -> GroupModel:
    """Return the model of the scaled rows of `design` and of the orthonormal `effects`."""
    row_copies = groups.frequencies[groups.codes, None]
    return GroupModel(
        groups=groups,
        covariance=covariance,
        effect_products=sum_products_by_group(groups.codes, effects, effects),
        cross_products=sum_products_by_group(groups.codes, effects, design),
        design_products=design.T @ (row_copies * design),
    )


def build_group_models(fitted_model: FittedModel, design: np.ndarray) -> list[GroupModel]:
    """Return the working model of each grouping, for the (n, columns) `design`. The estimates must be finite."""
    sample = fitted_model.sample
    groupings = sample.groupings
    row_counts = sample.rows.weights if groupings[0].weights is None else sample.rows.weights > 0
    root_information = np.sqrt(row_counts * _compute_row_information(fitted_model))[:, None]
    scaled_columns = root_information * np.hstack([design, *(groups.orthonormal_design for groups in groupings)])

    models = []
    columns = scaled_columns
    for groups, covariance in reversed(list(zip(groupings, fitted_model.random_covariances))):
        columns, effects = np.split(columns, [-groups.effect_count], axis=1)
        models.append(_build_group_model(groups, covariance, columns[:, : design.shape[1]], effects))
        if groups.is_nested:
            eigenvalues, eigenvectors = np.linalg.eigh(models[-1].orthonormal_covariance)
            columns = decorrelate_rows(columns, effects @ eigenvectors * np.sqrt(eigenvalues.clip(0)), groups.codes)
        else:
            columns = scaled_columns[:, : columns.shape[1]]
    return models[::-1]
