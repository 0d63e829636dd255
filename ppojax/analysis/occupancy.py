"""State occupancy probabilities of a first-order Markov model, and their derivatives for the delta method.

The einsum subscripts are: a, a row of `at`; t, a time; j, a transient previous state; i and k, states; n, a subject
profile, which is a distinct combination of covariates and initial state; w, a weighting of the times; d, a posterior
draw; c, a cutpoint; p, a column of a design; f, a function whose standard error is needed; q, a
quadrature node; v, one of its dimensions.
"""

import dataclasses
import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppojax import core
from ppojax.analysis.data.sample import Sample
from ppojax.analysis.estimands.distributions import Distributions
from ppojax.analysis.estimands.draw_mixtures import ParameterDraws
from ppojax.analysis.estimands.named_effects import (
    NamedEffects,
    append_effect_columns,
    append_effect_slopes,
    remove_random_effects,
)
from ppojax.analysis.fitted_model import FittedModel
from ppojax.analysis.occupancy_quadrature import QuadratureRule, ReducedEffects, build_product_rule
from ppojax.runtime.compiling import compile_for_numpy
from ppojax.runtime.numpy_backend import run_on_numpy

_QUADRATURE_TOLERANCE = 1e-4  # on the change in a probability; the error of the finer rule is much smaller
_MAX_REFINEMENTS = 8
_MAX_DIMENSION_SD = 40  # on the scale of the link
_MAX_QUADRATURE_WORK = 500_000_000  # transition probabilities, at all nodes of one rule
_MAX_ROWS_PER_BLOCK = 100_000


class TransitionGrid(NamedTuple):
    """The model's rows for every setting, time, transient previous state and subject profile."""

    rows: core.RowArrays  # with the leading axes (settings, times, transient states, profiles)
    initial_probabilities: np.ndarray  # (settings, profiles, K)
    transient_indicators: np.ndarray  # (transient states, K): the one-hot code of each transient state

    def repeat_at_effects(self, effects: np.ndarray) -> TransitionGrid:
        """Return a copy of the settings for each row of the (nodes, m) `effects`, with those added to the offset."""
        offsets = self.rows.offset + np.einsum("atjnp,qp->qatjn", self.rows.effect_design, effects)
        rows, initial_probabilities = jax.tree.map(
            lambda values: np.concatenate([values] * len(effects)), (self.rows, self.initial_probabilities)
        )
        return self._replace(
            rows=rows._replace(offset=np.concatenate(offsets)), initial_probabilities=initial_probabilities
        )

    def build_transitions(self, probabilities: Any) -> Any:
        """Return (..., profiles, K, K) transition matrices from (..., transient states, profiles, K) probabilities."""
        indicators = self.transient_indicators
        absorbing_rows = np.eye(indicators.shape[1]) - indicators.T @ indicators
        return indicators.T @ probabilities.swapaxes(-3, -2) + absorbing_rows


class Occupancy(NamedTuple):
    """The result of the recursion.

    Attributes:
        by_profile: (settings, times, profiles, K) state probabilities.
        jacobian: The derivatives of their mean over the profiles, as a record of the type of the coefficients whose
            arrays have the leading axes (settings, times, K).
        rule: The rule by which both were averaged over the random effects, or None.
    """

    by_profile: np.ndarray
    jacobian: Any
    rule: QuadratureRule | None = None


def _differentiate_step(
    rows: core.RowArrays, row_weights: np.ndarray, jacobian: np.ndarray, log_scale_jacobian: np.ndarray | None
) -> np.ndarray:
    """Return the derivatives of one step's result in the flattened coefficients, at a fixed occupancy before that step.

    `row_weights` is that occupancy, and the Jacobians are from `core.compute_predictor_jacobian`. The result has the
    axes (settings, profiles, coefficients, K).
    """
    weighted_jacobian = (row_weights[..., None] * jacobian).transpose(1, 3, 0, 2, 4)  # axes a, n, c, j, k
    x, z, s = (design.transpose(0, 2, 3, 1) for design in (rows.x, rows.z, rows.s))  # axes a, n, p, j
    gamma = -z[:, :, None] @ weighted_jacobian
    derivatives = [
        weighted_jacobian.sum(3),
        -x @ weighted_jacobian.sum(2),
        gamma.reshape(*gamma.shape[:2], gamma.shape[2] * gamma.shape[3], gamma.shape[4]),
    ]
    if log_scale_jacobian is not None:
        derivatives.append(s @ (row_weights[..., None] * log_scale_jacobian).swapaxes(1, 2))
    return np.concatenate(derivatives, axis=2)


def _run_recursion(sample: Sample, limit: core.Limit, grid: TransitionGrid, proportions: np.ndarray) -> Occupancy:
    """Differentiate the Chapman-Kolmogorov recursion in forward mode. `limit` must have no random effects."""
    coefficients, structure = jax.tree.flatten(limit.origin)
    sizes = [np.size(values) for values in coefficients]
    occupancy = grid.initial_probabilities
    setting_count, profile_count, level_count = occupancy.shape
    tangents = np.zeros((setting_count, profile_count, sum(sizes), level_count))
    occupancy_by_time = []
    mean_tangents_by_time = []
    for time_index in range(grid.rows.offset.shape[1]):
        rows = jax.tree.map(operator.itemgetter(np.s_[:, time_index]), grid.rows)
        derivatives: Any = run_on_numpy(core.compute_predictor_jacobian)(limit, rows, sample.family, sample.link)
        probabilities, *jacobians = derivatives
        transitions = grid.build_transitions(probabilities)
        row_weights = grid.transient_indicators @ occupancy.swapaxes(1, 2)
        tangents = tangents @ transitions + _differentiate_step(rows, row_weights, *jacobians)
        occupancy = np.einsum("ani,anik->ank", occupancy, transitions)
        occupancy_by_time.append(occupancy)
        mean_tangents_by_time.append(np.einsum("anpk,n->akp", tangents, proportions))

    mean_tangents = np.stack(mean_tangents_by_time, axis=1)
    blocks = np.split(mean_tangents, np.cumsum(sizes)[:-1], axis=-1)
    jacobian = [block.reshape(*block.shape[:-1], *values.shape) for block, values in zip(blocks, coefficients)]
    return Occupancy(np.stack(occupancy_by_time, axis=1), jax.tree.unflatten(structure, jacobian))


@run_on_numpy
def _integrate_recursion(
    sample: Sample, limit: core.Limit, grid: TransitionGrid, proportions: np.ndarray, rule: QuadratureRule
) -> Occupancy:
    """Return the mean of `_run_recursion` over the nodes of `rule`. The columns of x must end with the effects' own."""
    reduced_effects = ReducedEffects.from_design(grid.rows.effect_design)
    loadings = reduced_effects.compute_loadings(limit.origin)
    conditional_limit: core.Limit = core.Limit._make(map(remove_random_effects, limit))
    block_size = max(1, _MAX_ROWS_PER_BLOCK // grid.rows.offset.size)

    def sum_block(start: int) -> tuple[Occupancy, np.ndarray]:
        nodes, weights = (values[start : start + block_size] for values in rule)
        stacked = _run_recursion(sample, conditional_limit, grid.repeat_at_effects(nodes @ loadings.T), proportions)
        by_node = jax.tree.map(lambda values: np.stack(np.split(values, len(nodes))), stacked)
        effect_gradients = by_node.jacobian.beta[..., -len(loadings) :]
        moments = np.einsum("qatkp,qv->atkpv", effect_gradients, weights[:, None] * nodes)
        return jax.tree.map(lambda values: np.tensordot(weights, values, 1), by_node), moments

    block_sums = map(sum_block, range(0, len(rule.weights), block_size))
    occupancy, moments = functools.reduce(functools.partial(jax.tree.map, np.add), block_sums)
    covariance_gradient: Any = reduced_effects.compute_covariance_gradient(limit.origin, moments)
    jacobian = occupancy.jacobian._replace(**core.convert_covariance_gradient(limit.origin, covariance_gradient))
    return Occupancy(occupancy.by_profile, jacobian, rule)


@run_on_numpy
def _compute_dimension_sds(params: Any, rows: core.RowArrays) -> np.ndarray:
    """Return the largest change in a row's standardised predictor, for one unit of each dimension of the quadrature."""
    changes = rows.effect_design @ ReducedEffects.from_design(rows.effect_design).compute_loadings(params)
    if params.zeta is not None:
        changes = changes / np.exp(rows.s @ params.zeta)[..., None]
    return np.abs(changes).max(axis=(0, 1, 2, 3))


def _average_recursion(sample: Sample, limit: core.Limit, grid: TransitionGrid, proportions: np.ndarray) -> Occupancy:
    """Return `_integrate_recursion` with the first rule that agrees with the coarser one before it."""
    sds = _compute_dimension_sds(limit.origin, grid.rows)
    previous_probabilities = np.array(np.inf)
    for refinement in range(_MAX_REFINEMENTS if sds.max(initial=0) <= _MAX_DIMENSION_SD else 0):
        rule = build_product_rule(sds, refinement)
        if len(rule.weights) * grid.rows.offset.size * len(sample.levels) > _MAX_QUADRATURE_WORK:
            break
        occupancy = _integrate_recursion(sample, limit, grid, proportions, rule)
        probabilities = np.einsum("atnk,n->atk", occupancy.by_profile, proportions)
        # A probability is NaN where the curves cross, which the caller reports.
        if not (np.abs(probabilities - previous_probabilities) > _QUADRATURE_TOLERANCE).any():
            return occupancy
        previous_probabilities = probabilities
    raise ValueError(
        f"the average over the random effects needs too many quadrature nodes: it has {len(sds)} dimensions with "
        f"SDs of up to {sds.max():.3g}, and {grid.rows.offset.size:,} transitions at each node. "
        "Set more covariates or a group in at, or give an earlier until"
    )


def differentiate_occupancy(
    fitted_model: FittedModel, grid: TransitionGrid, proportions: np.ndarray, named_effects: NamedEffects | None
) -> Occupancy:
    """Compute the occupancy and its derivatives, given the `named_effects` and averaged over the other effects.

    `proportions` has the (profiles,) weights of the mean. If there are `named_effects`, the derivatives in `beta` end
    with those in the random effects.
    """
    sample = fitted_model.sample
    limit = fitted_model.fit.result.limit
    if not sample.groupings:
        return _run_recursion(sample, limit, grid, proportions)
    effect_count = grid.rows.effect_design.shape[-1]
    limit = append_effect_slopes(limit, effect_count)
    rows = append_effect_columns(grid.rows)
    if named_effects is not None:
        return _average_recursion(sample, limit, grid._replace(rows=named_effects.condition_rows(rows)), proportions)
    occupancy = _average_recursion(sample, limit, grid._replace(rows=rows), proportions)
    return occupancy._replace(jacobian=occupancy.jacobian._replace(beta=occupancy.jacobian.beta[..., :-effect_count]))


@compile_for_numpy(
    "family", "link", estimate_work=lambda draws, grid, weights, *_: len(weights) * grid.rows.offset.size
)
@core.suspend_checks
def _compute_draw_occupancy(
    draws: ParameterDraws,
    grid: TransitionGrid,
    weights: np.ndarray,
    named_effects: NamedEffects | None,
    quadrature: tuple[ReducedEffects, QuadratureRule] | None,
    family: str,
    link: str,
) -> Any:
    """Return the (draws, settings, times, K) occupancy, averaged with each draw's own weights of the profiles."""

    def compute_average(draw: tuple[ParameterDraws, jax.Array]) -> jax.Array:
        parameters, profile_weights = draw
        params = parameters.coefficients

        def compute_conditional(rows: core.RowArrays) -> jax.Array:
            probabilities = core.evaluate_rows(remove_random_effects(params), rows, family, link)
            transitions = grid.build_transitions(probabilities).swapaxes(0, 1)
            profile_occupancy = core.occupancy(transitions, jnp.asarray(grid.initial_probabilities))
            return jnp.einsum("tank,n->atk", profile_occupancy, profile_weights / profile_weights.sum())

        rows = parameters.condition_rows(grid.rows, named_effects)
        if quadrature is None:
            return compute_conditional(rows)
        reduced_effects, rule = quadrature
        by_node = jax.lax.map(
            lambda effects: compute_conditional(rows._replace(offset=rows.offset + rows.effect_design @ effects)),
            rule.nodes @ reduced_effects.compute_loadings(params).T,
        )
        return jnp.tensordot(rule.weights, by_node, 1)

    return jax.lax.map(compute_average, (draws, weights))


@dataclasses.dataclass(frozen=True, kw_only=True)
class OccupancyDistributions(Distributions):
    """A distribution over the states for each row of `at` and each weighting of the times, in that order.

    A weighting selects one time, or averages over all of them.
    """

    row_arrays: TransitionGrid
    time_weights: np.ndarray  # (weightings, times)
    profile_probabilities: np.ndarray  # (rows of at, weightings, profiles, K)
    jacobian: Any  # for each field of the coefficients, (rows of at, weightings, K, *its shape)
    rule: QuadratureRule | None  # the rule that sufficed for the average over the random effects at the estimates

    @property
    def probability_count(self) -> int:
        """The number of transition probabilities that are computed for each distribution."""
        return self.row_arrays.rows.offset.size * self.probabilities.shape[1] // len(self.labels)

    def _evaluate_draws(self, draws: ParameterDraws, weights: np.ndarray) -> np.ndarray:
        sample = self.fitted_model.sample
        grid = self.row_arrays
        averaged_rows = grid.rows
        named_effects = None
        if self.named_effects is not None:
            first_weightings = np.s_[:: len(self.time_weights)]  # one distribution for each row of at
            named_effects = self.named_effects.select_settings(first_weightings)
            draws = draws._replace(effects=draws.effects[:, first_weightings])
            averaged_rows = named_effects.condition_rows(grid.rows)
        quadrature = None
        if self.rule is not None and self.rule.nodes.size:
            quadrature = (ReducedEffects.from_design(averaged_rows.effect_design), self.rule)
        occupancy = _compute_draw_occupancy(
            draws, grid, weights, named_effects, quadrature, family=sample.family, link=sample.link
        )
        weighted_occupancy = np.einsum("datk,wt->dawk", occupancy, self.time_weights)
        return weighted_occupancy.reshape(len(occupancy), len(self.labels), -1)

    def _differentiate_expectations(
        self, setting_indices: np.ndarray, level_values: np.ndarray
    ) -> tuple[Any, np.ndarray, np.ndarray]:
        """Return the gradients in the coefficients, each profile's expectation, and the weights of the profiles."""
        indices = np.divmod(setting_indices, len(self.time_weights))  # the row of at, and the weighting
        gradients = jax.tree.map(lambda leaf: np.einsum("fk...,fk->f...", leaf[indices], level_values), self.jacobian)
        profile_expectations = np.einsum("fnk,fk->fn", self.profile_probabilities[indices], level_values)
        # Every setting has the same profiles.
        profile_weights = np.tile(self.settings.row_weights[0], (len(setting_indices), 1))
        return gradients, profile_expectations, profile_weights
