"""The working model of the small-sample corrections: the weighted least-squares problem of one Newton step.

With random effects it is a linear mixed model, whose rows are transformed here so that their errors are independent.
"""

import numpy as np

from ppojax.analysis.data.groups import sum_products_by_group
from ppojax.analysis.fitted_model import FittedModel


def _list_effect_loadings(fitted_model: FittedModel) -> list[np.ndarray]:
    """Return, for each grouping, the (rows, effects) coefficients of standard normal effects in the predictor."""
    estimates = fitted_model.fit.result.limit.origin
    sds = np.nan_to_num(np.atleast_1d(estimates.group_sd), posinf=0)
    correlation = np.eye(1) if len(sds) == 1 else np.nan_to_num(estimates.group_correlation)
    loadings = []
    for groups, effects in zip(fitted_model.sample.groupings, fitted_model.sample.effect_slices):
        eigenvalues, eigenvectors = np.linalg.eigh(correlation[effects, effects])
        loadings.append(groups.effect_design * sds[effects] @ eigenvectors * np.sqrt(eigenvalues.clip(0)))
    return loadings


def decorrelate_rows(matrix: np.ndarray, loadings: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Multiply each group's rows of `matrix` by the inverse square root of ``I + A @ A.T``, for its `loadings` A."""
    eigenvalues, eigenvectors = np.linalg.eigh(sum_products_by_group(codes, loadings, loadings))
    roots = np.sqrt(1 + eigenvalues.clip(0))
    shrinkage = eigenvectors / (roots * (1 + roots))[:, None] @ eigenvectors.swapaxes(1, 2)
    coefficients = shrinkage @ sum_products_by_group(codes, loadings, matrix)
    return matrix - np.einsum("ne,nec->nc", loadings, coefficients[codes])


def weight_design(fitted_model: FittedModel, design: np.ndarray) -> np.ndarray:
    """Return the (rows, columns) `design` transformed so that its Gram matrix is the working model's information.

    Any random effects must be hierarchical. Each transformed row then depends only on the rows of its own group.
    """
    sample = fitted_model.sample
    information = sample.rows.weights * fitted_model.fit.row_gradients.information
    if not sample.groupings:
        return np.sqrt(information)[:, None] * design

    # The weight of a whole group multiplies its information after its effects are integrated out.
    first = sample.groupings[0]
    group_weights = 1 if first.weights is None else np.where(sample.rows.weights > 0, sample.rows.weights, 1)[:, None]
    loadings = _list_effect_loadings(fitted_model)
    matrix = np.sqrt(information[:, None] / group_weights) * np.hstack([design, *loadings])
    for groups in reversed(sample.groupings):
        matrix, innermost_loadings = np.split(matrix, [-groups.effect_count], axis=1)
        matrix = decorrelate_rows(matrix, innermost_loadings, groups.codes)
    return np.sqrt(group_weights) * matrix
