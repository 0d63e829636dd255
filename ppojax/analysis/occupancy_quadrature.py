"""The quadrature that averages a Markov model's occupancy over its random effects.

A subject keeps the same effects at every time, so the whole path is integrated, and not each transition. The integral
has a dimension for each linearly independent column of the effect design: the intercepts of all groupings share one.
These *reduced effects* are linear combinations of the m effects.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import special

from ppojax.core import compute_effect_covariance, xp

_RANK_TOLERANCE = 1e-10  # a smaller singular value of the normalised effect design is 0
_MIN_VARIANCE = 1e-12  # a smaller variance of a reduced effect is 0
_MIN_NODE_COUNT = 2
_MIN_WEIGHT = 1e-9  # a node with a smaller weight is omitted


class QuadratureRule(NamedTuple):
    """A rule for the mean over independent standard normal variables."""

    nodes: np.ndarray  # (nodes, dimensions)
    weights: np.ndarray  # (nodes,)


def build_product_rule(sds: np.ndarray, refinement: int) -> QuadratureRule:
    """Return a product of Gauss-Hermite rules. A dimension gets more nodes with its entry of `sds` and `refinement`.

    `sds` has the largest change in a standardised predictor for one unit of each dimension.
    """
    nodes = np.zeros((1, 0))
    weights = np.ones(1)
    for sd in sds:
        node_count = _MIN_NODE_COUNT + refinement + int(np.ceil(2**refinement * sd * (1 + sd)))
        new_nodes, new_weights = special.roots_hermitenorm(node_count)
        products = np.outer(weights, new_weights / new_weights.sum())
        indices, new_indices = np.nonzero(products > _MIN_WEIGHT)
        nodes = np.c_[nodes[indices], new_nodes[new_indices]]
        weights = products[indices, new_indices]
    return QuadratureRule(nodes, weights / weights.sum())


class ReducedEffects(NamedTuple):
    """The fewest linear combinations of the random effects that determine the total effect in each row of a design.

    Attributes:
        projection: (dimensions, m) the map from the effects to the reduced effects, whose predictors are orthonormal.
        inverse: (m, dimensions) a map back, to effects that give each row the same total effect.
    """

    projection: np.ndarray
    inverse: np.ndarray

    @staticmethod
    def from_design(effect_design: np.ndarray) -> ReducedEffects:
        """Return the reduction for the rows of a (..., m) `effect_design`."""
        design = effect_design.reshape(-1, effect_design.shape[-1])
        norms = np.linalg.norm(design, axis=0)
        norms = np.where(norms > 0, norms, 1)
        _, singular_values, directions = np.linalg.svd(design / norms, full_matrices=False)
        is_kept = singular_values > _RANK_TOLERANCE
        lengths = singular_values[is_kept, None] / np.sqrt(len(design))
        return ReducedEffects(directions[is_kept] * lengths * norms, (directions[is_kept] / lengths / norms).T)

    def _decompose_covariance(self, params: Any) -> tuple[Any, Any]:
        """Return the increasing variances of the principal components of the reduced effects, and their directions."""
        variances, directions = xp.linalg.eigh(self.projection @ compute_effect_covariance(params) @ self.projection.T)
        return xp.where(variances < _MIN_VARIANCE, 0, variances), directions

    def compute_loadings(self, params: Any) -> Any:
        """Return the (m, dimensions) map from a node of a `QuadratureRule` to the effects, under these coefficients."""
        variances, directions = self._decompose_covariance(params)
        return self.inverse @ directions * xp.sqrt(variances)

    def compute_covariance_gradient(self, params: Any, moments: np.ndarray) -> np.ndarray:
        """Return the (..., m, m) gradient of a mean over the effects in their covariance.

        `moments` is (..., m, dimensions): the mean of the integrand's gradient in the effects, times the node. The
        result is half the mean Hessian (Price's theorem), which Stein's identity obtains from those moments. It omits
        the block for the components that have no variance, since the fit holds those at 0.
        """
        variances, directions = self._decompose_covariance(params)
        has_variance = variances > 0
        inverse_sds = 1 / np.sqrt(np.where(has_variance, variances, np.inf))
        components = directions.T @ self.projection
        hessian_columns = (self.inverse @ directions).T @ moments * inverse_sds
        hessian = np.where(has_variance, hessian_columns, hessian_columns.swapaxes(-1, -2))
        return components.T @ hessian @ components / 2
