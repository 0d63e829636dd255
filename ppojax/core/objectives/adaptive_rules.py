"""The placement of quadrature nodes, around the mode of each group's integrand."""

from jax import Array

from ppojax.core.kernels import batched_ops
from ppojax.core.kernels.backend import lax, xp
from ppojax.core.kernels.design_ops import sum_by_group
from ppojax.core.linalg.cholesky import compute_inverse_cholesky
from ppojax.core.linalg.effect_matrices import EffectPattern, multiply_blocks
from ppojax.core.linalg.effect_space import EffectSpace, EffectVector
from ppojax.core.model.groupings import list_effect_slices
from ppojax.core.model.links import get_link
from ppojax.core.model.quadrature_rules import Parents, Quadrature, make_hermite_tier, make_legendre_rule
from ppojax.core.objectives.conditional import ConditionalLikelihood
from ppojax.core.solvers.modes import Modes, find_modes, find_support

_MIN_LEGENDRE_NODES = 40  # an integrand of one effect that needs this many is far from normal


def search_single_modes(conditional: ConditionalLikelihood) -> Modes:
    """Return the modes of a model with one effect. In one dimension, each group can have its own bracket."""
    conditional = lax.stop_gradient(conditional)
    (loading,) = conditional.loadings
    (codes,) = conditional.space.codes

    def differentiate(effects: EffectVector) -> tuple[EffectVector, EffectVector]:
        slope, curvature = conditional.differentiate_in_shift(conditional.compute_shifts_at(effects))
        slope, curvature = sum_by_group(xp.stack([slope * loading, curvature * loading**2]), codes, len(effects))
        return slope, curvature

    zeros = xp.zeros((conditional.space.size, len(loading)), loading.dtype)
    return find_modes(differentiate, zeros, get_link(conditional.link).is_log_concave)


def _make_single_rule(conditional: ConditionalLikelihood, node_count: int, modes: EffectVector | None) -> Quadrature:
    if modes is None:
        modes, sd = search_single_modes(conditional)
    else:
        sd = conditional.factorize_at(modes).block_factors[0, 0]
    if node_count < _MIN_LEGENDRE_NODES:
        return make_hermite_tier(modes[None], sd[None, None], 1, node_count)
    support = find_support(lambda nodes: conditional.sum_log_likelihood_at_nodes(nodes[:, None]), modes)
    return make_legendre_rule(modes, support, node_count)


def _make_tier_space(space: EffectSpace, parents: Parents, tier: int) -> EffectSpace:
    """Return a space with one row for each group of a `tier`. That row's codes in the inner tiers are 0."""
    shape = (space.codes.shape[1], space.groupings[tier].group_count)
    codes = [xp.broadcast_to(xp.arange(shape[1], dtype="int32"), shape)]
    for parent_codes in reversed(parents[:tier]):
        codes.insert(0, xp.take_along_axis(parent_codes, codes[0], axis=1))
    inner_codes = [xp.zeros(shape, "int32")] * (len(space.groupings) - len(codes))
    return EffectSpace(space.groupings, xp.stack(codes + inner_codes))


def _compute_cholesky(covariance: Array) -> Array:
    inverse_factor, _ = compute_inverse_cholesky(covariance, batched_ops.get_diagonal(covariance))
    return multiply_blocks(covariance, inverse_factor.swapaxes(0, 1))


def make_adaptive_rule(
    conditional: ConditionalLikelihood, node_count: int, parents: Parents, modes: EffectVector | None
) -> Quadrature:
    """Return a rule with `node_count` nodes for each effect, around the `modes` if they are known.

    The integral does not depend on the nodes, so they have no derivative.
    """
    conditional = lax.stop_gradient(conditional)
    if len(conditional.loadings) == 1:
        return _make_single_rule(conditional, node_count, modes)
    if modes is None:
        modes = conditional.search_modes()
    inverse = conditional.factorize_at(modes).compute_inverse()

    tiers = []
    for tier, effects in enumerate(list_effect_slices(conditional.space.groupings)):
        space = _make_tier_space(conditional.space, parents, tier)
        mode = space.gather_to_rows(modes)[: effects.stop].swapaxes(-1, -2)
        covariance = EffectPattern(space).gather_to_rows(inverse)[: effects.stop, : effects.stop].swapaxes(-1, -2)
        tiers.append(make_hermite_tier(mode, _compute_cholesky(covariance), effects.stop - effects.start, node_count))
    return Quadrature(tiers[-1].nodes, tuple(tier.log_weights[0] for tier in tiers))
