"""The check that the data can identify the covariance of the random effects.

The latent responses of the observations have the covariance matrix ``I + sum(theta[a] * V[a])``, in which theta holds
the variances and covariances of the effects, and the identity matrix I is due to the link. An ordinal Y does not
determine the unit of the latent scale, so theta is identified if I and the matrices V[a] are linearly independent.
Their inner products follow from sums over groups, without any matrix of n by n.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from ppojax.analysis.data.formatting import format_values
from ppojax.analysis.data.groups import Groups, sum_products_by_group
from ppojax.core import MAX_RANDOM_EFFECTS

_COLLINEARITY_TOLERANCE = 1e-10  # the smallest norm of a column of norm 1, after the earlier columns are projected out
_MIN_EIGENVALUE = 1e-11  # of the correlation matrix of the V[a] and I
_MIN_LOADING = 1e-3  # a parameter with a smaller part in a linear dependence is not reported


def _check_group_sizes(groups: Groups, row_counts: np.ndarray) -> None:
    if len(groups.labels) < 2 or np.bincount(groups.codes, row_counts).max() <= 1:
        raise ValueError(f"random effects need two groups or more in {groups.name!r}, and some with two rows or more")


def _check_effects(groups: Groups, row_counts: np.ndarray) -> None:
    """Raise ValueError unless the predictors of the effects are few enough, distinct and linearly independent."""
    names = groups.effect_names
    if len(names) > MAX_RANDOM_EFFECTS:
        raise ValueError(f"each {groups.name} has {len(names):,} random effects; the limit is {MAX_RANDOM_EFFECTS}")
    repeated_names = [name for name in dict.fromkeys(names) if names.count(name) > 1]
    if repeated_names:
        raise ValueError(f"{groups.name} has two random slopes of {format_values(repeated_names)}; remove one")

    columns = groups.effect_design[row_counts > 0]
    residual_norms = np.zeros(len(names))
    diagonal = np.linalg.qr(columns, mode="r").diagonal()
    residual_norms[: len(diagonal)] = np.abs(diagonal)
    is_dependent = residual_norms <= _COLLINEARITY_TOLERANCE * np.linalg.norm(columns, axis=0)
    if is_dependent.any():
        raise ValueError(
            f"among the random effects of {groups.name}, {names[is_dependent.argmax()]!r} is constant or a combination "
            "of the others; remove it"
        )


def _check_distinct_partitions(first: Groups, second: Groups) -> None:
    if first.has_same_partition(second):
        raise ValueError(
            f"{first.name} and {second.name} divide the rows into the same groups, so their effects cannot be "
            "separated; use one of them"
        )


def _compute_inner_products(groupings: Sequence[Groups], weights: np.ndarray) -> np.ndarray:
    """Return the Frobenius inner products of the matrices V[a] of all the `groupings` and, last, of I."""
    designs = [groups.orthonormal_design * np.sqrt(len(weights)) for groups in groupings]

    def compute_block(first: int, second: int) -> np.ndarray:
        pair_codes = groupings[first].codes * len(groupings[second].labels) + groupings[second].codes
        _, cell_codes = np.unique(pair_codes, return_inverse=True)
        cell_sums = sum_products_by_group(cell_codes, weights[:, None] * designs[first], designs[second])
        moments = np.tensordot(cell_sums, cell_sums, (0, 0))
        bases = groupings[first].covariance_basis, groupings[second].covariance_basis
        return np.einsum("apq,prqs,brs->ab", bases[0], moments, bases[1], optimize=True)

    indices = range(len(groupings))
    products = np.block([[compute_block(first, second) for second in indices] for first in indices])
    design_products = [design.T @ (weights[:, None] * design) for design in designs]
    traces = np.concatenate(
        [np.tensordot(groups.covariance_basis, products) for groups, products in zip(groupings, design_products)]
    )
    return np.block([[products, traces[:, None]], [traces, weights.sum()]])


def _check_covariance_parameters(groupings: Sequence[Groups], row_counts: np.ndarray) -> None:
    # Only the pattern of replication matters, so a row stands for at most two observations.
    weights = np.ceil(row_counts).clip(max=2)
    products = _compute_inner_products(groupings, weights)
    norms = np.sqrt(products.diagonal().clip(_MIN_EIGENVALUE * products.max()))
    eigenvalues, eigenvectors = np.linalg.eigh(products / np.outer(norms, norms))
    if eigenvalues[0] > _MIN_EIGENVALUE:
        return

    *is_involved, involves_link = np.linalg.norm(eigenvectors[:, eigenvalues <= _MIN_EIGENVALUE], axis=1) > _MIN_LOADING
    owners = [groups for groups in groupings for _ in groups.covariance_basis]
    terms = dict.fromkeys(groups.label for groups, is_selected in zip(owners, is_involved) if is_selected)
    if involves_link:
        cause = "a group has no more rows than effects, so they cannot be told from the variation within it"
        advice = "Remove a random slope"
    else:
        cause = (
            "different covariances give the same model, as with the correlated slope of a binary predictor that is "
            "constant within groups"
        )
        advice = "Remove that slope, or write || to make it independent"
    raise ValueError(f"the data cannot identify the covariance of {' + '.join(terms)}: {cause}. {advice}")


def check_identifiability(groupings: Sequence[Groups], row_weights: np.ndarray) -> None:
    """Raise ValueError, with the cause, unless rows with these (n,) `row_weights` identify the random effects."""
    # Copies of a whole group do not add rows to it.
    row_counts = row_weights if groupings[0].weights is None else (row_weights > 0).astype(float)
    for groups in groupings:
        _check_group_sizes(groups, row_counts)
    for first, second in itertools.combinations(groupings, 2):
        _check_distinct_partitions(first, second)
    if len(groupings) == 1 and not groupings[0].slope_designs:
        return
    for groups in groupings:
        _check_effects(groups, row_counts)
    _check_covariance_parameters(groupings, row_counts)
