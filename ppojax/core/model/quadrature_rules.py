"""Adaptive quadrature over the standardised random effects v, for one grouping or for nested ones.

Each grouping is one *tier* of the rule, from the outermost. A tier's nodes are those of the previous tier, each
combined with all nodes of the tier's own effects. So given the outer effects, each group is integrated separately.
"""

import functools
from typing import Annotated, NamedTuple

import numpy as np
from jax import Array

from ppojax.core.kernels import batched_ops, row_ops, special
from ppojax.core.kernels.backend import lax, xp
from ppojax.core.kernels.design_ops import sum_by_group, sum_short_axis
from ppojax.core.kernels.shapes import GroupArray

type NodeArray = Annotated[Array, "nodes, groups, batch"]
type Parents = tuple[Annotated[Array, "batch, groups"], ...]  # for each tier but the first; see `data/nesting.py`


# At a large SD, an integrand has a steep edge near its mode and a long tail. A cubic change of variable moves the nodes
# toward both. At an SD of 7 that divides the error by about five, but it needs many nodes to suit a normal integrand.
_MIN_WARPED_NODES = 20
_WARP_SLOPE = 0.7
_WARP_CUBIC = 0.015


class Quadrature(NamedTuple):
    """A rule for each group."""

    nodes: Annotated[Array, "nodes, effects, groups, batch"]  # v of each innermost group and of those that contain it
    log_weights: tuple[NodeArray, ...]  # for each tier; they include the normal density of its own effects


class NodePosterior(NamedTuple):
    """The result of an integration."""

    log_likelihood: GroupArray  # of each outermost group
    conditional: list[NodeArray]  # for each tier, a node's probability given the data and the outer effects
    joint: list[NodeArray]  # its probability given the data alone


@functools.cache
def _make_standard_grid(node_count: int, effect_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the (nodes, effects) Gauss-Hermite product grid, and its log weights divided by the normal density."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(node_count)
    log_weights = np.log(weights / weights.sum()) + nodes**2 / 2
    if effect_count > 1 and node_count >= _MIN_WARPED_NODES:
        log_weights = log_weights + np.log(_WARP_SLOPE + 3 * _WARP_CUBIC * nodes**2)
        nodes = _WARP_SLOPE * nodes + _WARP_CUBIC * nodes**3
    indices = np.indices((node_count,) * effect_count).reshape(effect_count, -1).T
    return nodes[indices], log_weights[indices]


def make_hermite_tier(
    mode: Annotated[Array, "effects, groups, batch"],
    factor: Annotated[Array, "effects, effects, groups, batch"],
    own_count: int,
    node_count: int,
) -> Quadrature:
    """Return one tier of the adaptive Gauss-Hermite rule (Liu and Pierce 1994), which suits a nearly normal integrand.

    Args:
        mode: the integrand's mode in the effects of the outer groups, and then in each group's own.
        factor: the lower Cholesky factor of the covariance of its normal approximation.
        own_count: the number of the group's own effects.
        node_count: the number of nodes for each effect.
    """
    grid, grid_log_weights = _make_standard_grid(node_count, len(mode))
    nodes = mode + sum_short_axis(factor * xp.asarray(grid[:, None, :, None, None], mode.dtype), 2)
    own = slice(len(mode) - own_count, None)
    log_determinant = sum_short_axis(xp.log(batched_ops.get_diagonal(factor)[own]), 0)
    standard_log_weights = xp.asarray(grid_log_weights[:, own].sum(1)[:, None, None], mode.dtype)
    log_weights = log_determinant - sum_short_axis(nodes[:, own] ** 2, 1) / 2 + standard_log_weights
    return Quadrature(nodes, (log_weights,))


def make_legendre_rule(mode: GroupArray, support: Annotated[Array, "2, groups, batch"], node_count: int) -> Quadrature:
    """Return Gauss-Legendre rules for one effect, from the mode to each end of the integrand's `support`.

    At a large SD, a group whose rows are all in an end level has a truncated normal integrand. Its steep edge is near
    the mode or an end of the support, where these nodes are dense. At an SD of 6, the error is 1e-3 with 61 Hermite
    nodes, and 1e-7 with this rule.
    """
    standard_nodes, weights = (
        values[:, None, None, None] for values in np.polynomial.legendre.leggauss(node_count // 2)
    )
    half_widths = (support - mode[None])[None] / 2
    nodes = mode[None, None] + half_widths * (1 + standard_nodes)
    normalised_weights = weights / np.sqrt(2 * np.pi)
    log_weights = xp.log(xp.abs(half_widths)) - nodes**2 / 2 + np.log(normalised_weights)
    return Quadrature(nodes=lax.collapse(nodes, 0, 2)[:, None], log_weights=(lax.collapse(log_weights, 0, 2),))


def sum_into_parents(values: Array, parents: Array, parent_count: int) -> Array:
    """Return the (..., parent groups, batch) sums of (..., groups, batch) `values`."""
    return sum_by_group(values.swapaxes(-1, -2), parents, parent_count)


def gather_from_parents(values: Array, parents: Array) -> Array:
    """Apply the transpose of `sum_into_parents`."""
    return row_ops.gather_by_level(values, parents).swapaxes(-1, -2)


def integrate_groups(log_likelihoods: NodeArray, rule: Quadrature, parents: Parents) -> NodePosterior:
    """Integrate from the innermost tier outward, given the log-likelihood of its groups' rows at each node."""
    conditional: list[NodeArray] = []
    for tier in reversed(range(len(rule.log_weights))):
        log_terms = log_likelihoods + rule.log_weights[tier]
        outer_count = len(rule.log_weights[tier - 1]) if tier else 1
        by_outer_node = log_terms.reshape(outer_count, -1, *log_terms.shape[1:])
        largest_term = lax.stop_gradient(by_outer_node.max(1))
        terms = special.exp(by_outer_node - largest_term[:, None])
        total = sum_short_axis(terms, 1)
        conditional.insert(0, (terms / total[:, None]).reshape(log_terms.shape))
        log_likelihoods = largest_term + special.log(total)
        if tier:
            log_likelihoods = sum_into_parents(log_likelihoods, parents[tier - 1], rule.log_weights[tier - 1].shape[1])

    joint = conditional[:1]
    for probabilities, codes in zip(conditional[1:], parents):
        outer = gather_from_parents(joint[-1], codes)
        joint.append(probabilities * xp.repeat(outer, len(probabilities) // len(outer), axis=0))
    return NodePosterior(log_likelihoods[0], conditional, joint)
