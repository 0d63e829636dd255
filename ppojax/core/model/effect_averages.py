"""Averages of a row's probabilities over the random effects.

A row with the effect design w has the *total effect* ``w @ u``. That is normal with the variance
``w @ covariance @ w``, so one integral suffices for any number of effects and groupings.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from ppojax.core.kernels.backend import is_numpy, lax, xp
from ppojax.core.model.predictor import read_design

_TRAPEZOID_LIMIT = 8  # the trapezoid rule covers v from minus this to this
_TRAPEZOID_NODE_COUNT = 129
_INITIAL_NODE_STRIDE = 8  # on NumPy, the rule starts with the nodes at this stride, and then halves the stride
_REFINEMENT_TOLERANCE = 1e-7  # a halving that changes the result by this fraction leaves an error of about its square
_NUMPY_VALUES_PER_CALL = 16_000  # on NumPy, several nodes share a call whose arrays have up to this size


def _read_sds_and_correlation(origin: Any) -> tuple[Array, Array]:
    """Return the (m,) SDs and the (m, m) correlations. Without `group_correlation`, the effects are independent."""
    sds = xp.atleast_1d(xp.asarray(origin.group_sd))
    identity = xp.eye(len(sds), dtype=sds.dtype)
    correlation = getattr(origin, "group_correlation", None)
    if correlation is None:
        return sds, identity
    is_undefined = xp.isnan(correlation) & (sds[:, None] * sds == 0)
    return sds, xp.where((identity == 1) | is_undefined, identity, correlation)


def compute_effect_covariance(origin: Any) -> Array:
    """Return the (m, m) covariance of the effects of all groupings, from coefficients that have a `group_sd`."""
    sds, correlation = _read_sds_and_correlation(origin)
    return sds[:, None] * correlation * sds


def convert_covariance_gradient(origin: Any, covariance_gradient: Array) -> dict[str, Array]:
    """Convert a (..., m, m) gradient in `compute_effect_covariance` to those in the fields of `origin`, by name."""
    sds, correlation = _read_sds_and_correlation(origin)
    symmetrized_gradient = covariance_gradient + covariance_gradient.swapaxes(-1, -2)
    sd_gradient = (symmetrized_gradient * correlation) @ sds
    gradients = {"group_sd": sd_gradient if xp.ndim(origin.group_sd) else sd_gradient[..., 0]}
    if getattr(origin, "group_correlation", None) is not None:
        is_off_diagonal = 1 - xp.eye(len(sds))
        gradients["group_correlation"] = covariance_gradient * (is_off_diagonal * sds[:, None] * sds)
    return gradients


def read_effect_design(origin: Any, effect_design: ArrayLike | None, dtype: DTypeLike) -> Array | None:
    """Return the (rows, m) `effect_design`, or None for a lone intercept without one or for no random effects.

    Raises:
        ValueError: its columns do not match `origin.group_sd`.
    """
    group_sd = getattr(origin, "group_sd", None)
    if effect_design is None and xp.ndim(0 if group_sd is None else xp.asarray(group_sd)) == 0:
        return None
    sds = None if group_sd is None else xp.atleast_1d(xp.asarray(group_sd))
    return read_design("effect_design", effect_design, "group_sd", sds, dtype)


def compute_row_sds(origin: Any, effect_design: Array | None) -> Array | None:
    """Return the (..., 1) SD of each row's total effect; or without a (..., m) `effect_design`, `group_sd` itself."""
    group_sd = getattr(origin, "group_sd", None)
    if group_sd is None or effect_design is None:
        return group_sd
    variances = (effect_design @ compute_effect_covariance(origin) * effect_design).sum(-1, keepdims=True)
    is_zero = variances <= 0  # masked first, so that the derivative of the square root is not NaN
    return xp.where(is_zero, 0, xp.sqrt(xp.where(is_zero, 1, variances)))


type Integrand[Tree] = Callable[[Array | float, Array | float], Tree]  # a function of the total effect and of v


def _sum_on_numpy[Tree](evaluate: Integrand[Tree], sd: Array, rule: np.ndarray, initial: Tree) -> Tree:
    """Return `initial` plus the weighted sum of `evaluate` over the rows (node, weight) of `rule`."""
    leaves = jax.tree.leaves(initial)
    nodes_per_call = max(1, _NUMPY_VALUES_PER_CALL // max(1, *(leaf.size for leaf in leaves)))
    node_shape = (-1, *[1] * max(leaf.ndim for leaf in leaves))

    def add_terms(weights: np.ndarray, total: np.ndarray, terms: np.ndarray) -> np.ndarray:
        return total + np.tensordot(weights, terms, 1).reshape(total.shape)

    totals = initial
    for start in range(0, len(rule), nodes_per_call):
        nodes, weights = rule[start : start + nodes_per_call].T
        stacked_nodes = xp.asarray(nodes.reshape(node_shape))
        totals = jax.tree.map(
            functools.partial(add_terms, weights), totals, evaluate(sd * stacked_nodes, stacked_nodes)
        )
    return totals


def average_over_effects[Tree](evaluate: Integrand[Tree], sd: Array | None) -> Tree:
    """Return the mean of ``evaluate(sd * v, v)`` over a standard normal v; if `sd` is None, its value at 0.

    `sd` is a scalar, or has the shape (..., 1) to give each row its own. The arguments of `evaluate` may have more
    leading axes than its results otherwise have, and then so must those results.

    This uses the trapezoid rule, which converges geometrically even at a large `sd`. On NumPy, it stops adding nodes
    when the first array of the result has converged.
    """
    if sd is None:
        return evaluate(0.0, 0.0)
    nodes = np.linspace(-_TRAPEZOID_LIMIT, _TRAPEZOID_LIMIT, _TRAPEZOID_NODE_COUNT)
    densities = np.exp(-(nodes**2) / 2)
    rule = np.column_stack([nodes, densities / densities.sum()])

    def add_term(totals: Tree, node_and_weight: Array) -> tuple[Tree, None]:
        node = node_and_weight[0]
        weight = node_and_weight[1]
        return jax.tree.map(lambda total, term: total + weight * term, totals, evaluate(sd * node, node)), None

    zeros = jax.tree.map(xp.zeros_like, evaluate(0 * sd, 0.0))
    if not is_numpy():
        mean, _ = lax.scan(jax.checkpoint(add_term), zeros, xp.asarray(rule, sd.dtype))
        return mean

    stride = _INITIAL_NODE_STRIDE
    mean = _sum_on_numpy(evaluate, sd, rule[::stride] * [1, stride], zeros)
    while stride > 1:
        stride //= 2
        coarse_mean = mean
        midpoint_rule = rule[stride :: 2 * stride] * [1, stride]
        mean = _sum_on_numpy(evaluate, sd, midpoint_rule, jax.tree.map(lambda values: values / 2, coarse_mean))
        coarse_values, values = (jax.tree.leaves(tree)[0] for tree in (coarse_mean, mean))
        if np.allclose(coarse_values, values, rtol=_REFINEMENT_TOLERANCE, atol=0, equal_nan=True):
            break
    return mean
