"""Random effects that adaptive quadrature integrates out.

By Louis's (1982) identity, the information is the posterior mean of the rows' information, minus the posterior
covariance of each independent group's score. Both come from the rows' derivatives at the nodes.
"""

import dataclasses
from typing import Annotated, NamedTuple, Self

from jax import Array

from ppojax.core.kernels import batched_ops
from ppojax.core.kernels.backend import lax, xp
from ppojax.core.kernels.design_ops import (
    FlatMatrix,
    FlatVector,
    TermArray,
    combine_terms,
    map_in_slices,
    sum_in_slices,
    sum_node_products,
    sum_outer_products,
    sum_over_terms,
    sum_scores_by_group,
    sum_short_axis,
)
from ppojax.core.kernels.shapes import BatchArray
from ppojax.core.kernels.stages import run_as_kernel
from ppojax.core.linalg.bordered import ParameterVector
from ppojax.core.linalg.effect_space import EffectVector
from ppojax.core.model.quadrature_rules import (
    NodeArray,
    NodePosterior,
    Parents,
    Quadrature,
    gather_from_parents,
    integrate_groups,
    sum_into_parents,
)
from ppojax.core.objectives.adaptive_rules import make_adaptive_rule, search_single_modes
from ppojax.core.objectives.conditional import ConditionalLikelihood
from ppojax.core.objectives.design import DenseSystem
from ppojax.core.objectives.general import GeneralObjective, RowExpansion
from ppojax.core.objectives.mixed import MixedObjective
from ppojax.core.objectives.node_counts import REFERENCE_GROUP_COUNT, NodePlan
from ppojax.core.objectives.scaled_terms import Expansion
from ppojax.core.solvers.line_search import make_generic_line_search
from ppojax.core.solvers.objective import ConstraintTerms, LineSearchFunction, QuadraticModel


class NodeSums(NamedTuple):
    """Sums over the nodes, weighted by their posterior probability. The first five are also weighted by row."""

    term_gradient: TermArray
    term_curvature: TermArray
    loading_gradient: Annotated[Array, "batch, m, n"]
    loading_curvature: Annotated[Array, "m, batch, m, n"]
    mixed_curvature: Annotated[Array, "m, batch, terms, n"]  # in a loading and a term
    score_products: FlatMatrix  # all that is subtracted from the information, but for the outermost groups' means
    group_scores: Annotated[Array, "parameters, groups, batch"]  # those means


def _sum_weighted_products(scores: Array, weights: NodeArray) -> FlatMatrix:
    """Return the sum of the outer products of (parameters, nodes, groups, batch) `scores`."""
    return batched_ops.compute_gram(lax.collapse(scores * weights, 1, 3), lax.collapse(scores, 1, 3))


@dataclasses.dataclass(frozen=True, kw_only=True)
class QuadratureObjective(MixedObjective):
    """Quadrature over the effects of one grouping, or of nested ones."""

    plan: NodePlan
    frozen_rule: Quadrature | None = None  # if None, the nodes are adapted to each point

    @property
    def node_count(self) -> int:
        return self.plan.node_count

    @property
    def _parents(self) -> Parents:
        assert self.problem.random is not None
        return self.problem.random.parents

    # The rule.

    def search_modes(self, conditional: ConditionalLikelihood) -> EffectVector:
        if self.frozen_modes is None and len(conditional.loadings) == 1:
            return search_single_modes(conditional).centre
        return super().search_modes(conditional)

    def _make_rule(self, conditional: ConditionalLikelihood) -> Quadrature:
        if self.frozen_rule is not None:
            return self.frozen_rule
        return make_adaptive_rule(conditional, self.node_count, self._parents, self.frozen_modes)

    def freeze_integration(self, centre: ParameterVector) -> Self:
        return dataclasses.replace(self, frozen_rule=self._make_rule(self.make_conditional(centre.flatten())))

    def _integrate(self, conditional: ConditionalLikelihood, rule: Quadrature) -> NodePosterior:
        log_likelihoods = map_in_slices(conditional.sum_log_likelihood_at_nodes, rule.nodes, conditional.terms.size)
        return integrate_groups(log_likelihoods, rule, self._parents)

    # Values.

    def _compute_mean_log_likelihood(self, vector: FlatVector) -> BatchArray:
        conditional = self.make_conditional(vector)
        by_group = self._integrate(conditional, self._make_rule(conditional)).log_likelihood
        return (self.list_group_weights()[0] * by_group).sum(0)

    def compute_log_likelihood(self, point: ParameterVector) -> BatchArray:
        """Return the mean log-likelihood, by the finer rule that checks the one that is maximised."""
        finer_plan = self.plan._replace(node_count=self.plan.check_count)
        finer_objective = dataclasses.replace(self, plan=finer_plan, frozen_rule=None)
        return finer_objective._compute_mean_log_likelihood(point.flatten())

    def _scale_tolerance(self, tolerance: float) -> BatchArray:
        """Return a `tolerance` of the total log-likelihood of a few groups as one of this data set's mean."""
        growth = xp.sqrt(xp.maximum(1, self.count_groups() / REFERENCE_GROUP_COUNT))
        return tolerance * growth / self.coordinates.total_weight

    def is_integral_accurate(self, point: ParameterVector) -> BatchArray:
        difference = self.compute_log_likelihood(point) - self._compute_mean_log_likelihood(point.flatten())
        return xp.abs(difference) < self._scale_tolerance(self.plan.tolerance)

    # Derivatives.

    def _sum_score_moments(
        self, scores: Array, conditional: list[NodeArray], joint: list[NodeArray]
    ) -> tuple[FlatMatrix, Array]:
        """Return the last two `NodeSums`, from the (parameters, nodes, groups, batch) scores of the innermost groups.

        The covariance is the sum over the tiers of that given the outer effects, by the law of total covariance.
        """
        group_weights = self.list_group_weights()
        products = _sum_weighted_products(scores, joint[-1] * group_weights[-1])
        for tier in reversed(range(1, len(joint))):
            parents = self._parents[tier - 1]
            outer = joint[tier - 1]
            weighted_scores = scores * conditional[tier]
            means = sum_short_axis(weighted_scores.reshape(len(scores), len(outer), -1, *scores.shape[2:]), 2)
            products = products - _sum_weighted_products(
                means, gather_from_parents(outer, parents) * group_weights[tier]
            )
            scores = sum_into_parents(means, parents, outer.shape[1])
            products = products + _sum_weighted_products(scores, outer * group_weights[tier - 1])
        return products, sum_short_axis(scores * joint[0], 1)

    def sum_over_nodes(self, expansion: RowExpansion, loadings: Expansion) -> NodeSums:
        conditional = self.build_conditional(expansion.values, loadings.values)
        rule = self._make_rule(conditional)
        posterior = self._integrate(conditional, rule)
        groups = self.effect_space.codes[-1]
        group_weights = self.list_group_weights()[-1]
        frequencies = conditional.frequencies[:, None]
        jacobian = expansion.jacobian
        shift = expansion.shift
        margin_count = self.margins.is_finite.shape[1]  # a gap has no gradient

        loading_design = self.pad_to_parameters(loadings.jacobian, axis=1)
        score_design = xp.concatenate([jacobian[:, :, :margin_count], loading_design], axis=2)

        def sum_slice(nodes: Array, conditional_posterior: list[NodeArray], joint: list[NodeArray]) -> NodeSums:
            row_nodes = conditional.gather_nodes(nodes)
            derivatives = conditional.differentiate_rows(conditional.compute_shifts(row_nodes))
            effects = row_nodes.swapaxes(1, 2)
            loading_gradient = -sum_over_terms(derivatives.gradient * shift) * effects

            gradients = xp.concatenate([derivatives.gradient[:, :, :margin_count], loading_gradient], axis=2)
            scores = sum_scores_by_group(score_design, frequencies * gradients, groups, len(group_weights))
            score_products, group_scores = self._sum_score_moments(scores, conditional_posterior, joint)

            weights = conditional.gather_nodes(joint[-1] * group_weights)[:, :, None] * frequencies
            if derivatives.centring is not None:  # the nodes take the place of the terms
                through_loadings = combine_terms(
                    loadings.jacobian, sum_over_terms(derivatives.centring * shift) * effects
                )
                means = combine_terms(jacobian, derivatives.centring) - self.pad_to_parameters(through_loadings, axis=2)
                means = means[:, :, :, 0].transpose(1, 2, 0, 3)
                score_products = score_products + sum_outer_products(means * weights.transpose(1, 2, 0, 3), means)

            compute_mean = run_as_kernel(sum_node_products)
            effect_weights = weights[:, None] * row_nodes[:, :, :, None]
            shift_curvature = sum_over_terms(derivatives.curvature * shift**2)
            return NodeSums(
                term_gradient=compute_mean(weights, derivatives.gradient),
                term_curvature=compute_mean(weights, derivatives.curvature),
                loading_gradient=compute_mean(weights, loading_gradient),
                loading_curvature=compute_mean(effect_weights, (shift_curvature * effects)[:, None]),
                mixed_curvature=-shift * compute_mean(effect_weights, derivatives.curvature[:, None]),
                score_products=score_products,
                group_scores=group_scores,
            )

        # A slice holds some nodes of the outermost tier, each with all its inner nodes.
        inputs = (rule.nodes, posterior.conditional, posterior.joint)
        outer_count = len(rule.log_weights[0])
        values_per_node = conditional.frequencies.size * jacobian.shape[1]
        return sum_in_slices(sum_slice, inputs, outer_count, values_per_node * len(rule.nodes) // outer_count)

    def compute_group_scores(self, vector: FlatVector) -> Array:
        return self.sum_over_nodes(self.expand_terms(vector), self.expand_loadings(vector)).group_scores

    def sum_effect_terms(self, expansion: RowExpansion, loadings: Expansion, sums: NodeSums) -> DenseSystem:
        """Return the gradient, and all of the information except the posterior mean of that in the rows' terms."""

        def sum_with_loadings(design: Array, curvature: Array) -> FlatMatrix:
            """Return the sum of `curvature`, between each loading's derivatives and those of the `design`."""
            combined = combine_terms(design, curvature)[:, :, :, 0].transpose(1, 2, 0, 3)
            return sum_outer_products(loadings.jacobian, combined)

        loading_block = sum_with_loadings(loadings.jacobian, sums.loading_curvature)
        loading_block = loading_block - loadings.sum_second_derivatives(sums.loading_gradient)
        half_block = sum_with_loadings(expansion.jacobian, sums.mixed_curvature)
        half_block = self.pad_to_parameters(half_block + self.pad_to_parameters(loading_block / 2, axis=1), axis=0)

        weighted_scores = sums.group_scores * self.list_group_weights()[0]
        score_covariance = sums.score_products - batched_ops.compute_gram(weighted_scores, sums.group_scores)
        information = half_block + half_block.swapaxes(0, 1) - score_covariance
        return DenseSystem(information, gradient=batched_ops.sum_level_axis(weighted_scores))

    def _sum_likelihood(self, vector: FlatVector, use_floor: bool) -> DenseSystem:
        expansion = self.expand_terms(vector)
        loadings = self.expand_loadings(vector)
        sums = self.sum_over_nodes(expansion, loadings)
        term_information, _ = expansion.sum_derivatives(sums.term_gradient, sums.term_curvature)
        information, gradient = self.sum_effect_terms(expansion, loadings, sums)
        return DenseSystem(term_information + information, gradient)

    def build_quadratic_model(
        self, point: ParameterVector, constraints: ConstraintTerms | None = None
    ) -> QuadraticModel:
        frozen = self.freeze_integration(point)

        def make_line_search(step: ParameterVector) -> LineSearchFunction:
            """Also require an increase with nodes adapted to the trial point. Distant nodes can show a false one."""
            line = make_generic_line_search(frozen, point, step)
            tolerance = self._scale_tolerance(self.plan.tolerance) / 2

            def compute_increase(length: BatchArray) -> BatchArray:
                adapted_increase = self.compute_value(point.add_scaled(length, step)) - line.value
                return xp.minimum(line.compute_increase(length), adapted_increase + tolerance)

            return line._replace(compute_increase=compute_increase)

        return GeneralObjective.build_quadratic_model(frozen, point, constraints)._replace(
            make_line_search=make_line_search
        )
