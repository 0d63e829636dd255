"""The posterior density of one data set, in coordinates where it is unconstrained and nearly normal.

`threshold_prior.py` has the prior of the thresholds at the predictors' means. In the cumulative family, the gaps of
flexible thresholds are softplus increments, widened by just enough to keep the curves ordered throughout the domain.
Under the logit link, a raw increment is then nearly the logit of a beta variable, whose skew `transport.py` removes.
In any other model a point is the solver's own vector, and the density is 0 where that violates an order constraint.

The data are a batch of one, and the points at which the density is evaluated take the place of the batch axis.
"""

from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ppojax.core.inference.logit_scale import map_from_logits
from ppojax.core.inference.threshold_prior import compute_log_threshold_prior
from ppojax.core.kernels import batched_ops, row_ops, special
from ppojax.core.linalg.bordered import ParameterVector
from ppojax.core.model.spec import Spec
from ppojax.core.objectives.base import ModelObjective
from ppojax.core.objectives.problem import Problem
from ppojax.core.objectives.selection import make_objective
from ppojax.core.parameters.coordinates import Coordinates
from ppojax.core.parameters.user_scale import UserCoefficients, compute_scale_factor, convert_to_user

# Below this raw increment a level's probability is proportional to exp(raw), and its gap would be lost in rounding.
_MIN_RAW_INCREMENT = -25.0


def _select_maximum(values: Array, is_present: Array) -> Array:
    """Return the maximum over the first axis, selected by its index.

    The derivative of `max` searches for an equal value, and finds none if XLA has rounded a copy differently.
    """
    index = jnp.where(is_present, values, -jnp.inf).argmax(0)
    return jnp.where(jnp.arange(len(values))[:, None, None] == index, values, 0).sum(0)


def has_increments(spec: Spec) -> bool:
    """Return whether a point holds the raw increments of the thresholds, and not the solver's parameters of them."""
    return spec.is_cumulative and spec.threshold_basis is None


class TransformedPoints(NamedTuple):
    """Unconstrained points, converted to the solver's parameters."""

    vector: ParameterVector
    thresholds: Annotated[Array, "K-1, points"]  # at the predictors' means
    gaps: Annotated[Array, "K-2, points"]  # between those thresholds, without the rounding error of a subtraction
    log_jacobian: Array


class PosteriorDensity(NamedTuple):
    """The density. With increments, a point's ``local[0]`` holds a weighted mean of the thresholds, and then those."""

    spec: Spec
    problem: Problem
    coordinates: Coordinates
    concentration: Annotated[Array, "K, 1"]
    shapes: Annotated[Array, "K, 1"]  # a level's probability p has a density proportional to p**(shape - 1) near 0
    uses_logit_scale: Array  # whether a point is in the logits of cumulative probabilities, whatever the link
    log_scale_sd: Array  # the prior SD of each slope of the log scale, if the columns of s were orthonormal

    @property
    def has_constraints(self) -> bool:
        """Whether some points violate an order constraint."""
        return self.spec.is_cumulative and not has_increments(self.spec)

    def make_objective(self) -> ModelObjective:
        """Return the mean log-likelihood, with the normal priors of the slopes."""
        return make_objective(self.problem, self.spec, self.coordinates)

    def accumulate_gaps(self, gaps: Array) -> Array:
        """Return values with these `gaps` and a weighted mean of 0.

        The weights are largest in the middle of Y, where the data determine a threshold best, and 0 beyond its range.
        """
        proportions = self.problem.level_proportions
        below = batched_ops.compute_cumsum(proportions)[:-1]
        above = batched_ops.compute_cumsum(proportions, reverse=True)[1:]
        adjacent_proportions = proportions[1:] + proportions[:-1]
        weights = adjacent_proportions * below * above
        weights = jnp.where(weights.sum(0) > 0, weights, adjacent_proportions)  # all of Y may lie in one level
        values = batched_ops.pad_level_axis(batched_ops.compute_cumsum(gaps), 1, 0)
        return values - batched_ops.contract_first_axis(weights / weights.sum(0), values)

    def _widen_gaps(self, gaps: Array, slopes: ParameterVector, mean_effects: Array) -> tuple[Array, Array]:
        """Return gaps at the predictors' means that keep every gap in the domain positive, and the log-Jacobian."""
        problem = self.problem
        domain_gaps = problem.compute_gaps(slopes) / problem.points[0][:, None]
        required_gaps = jnp.diff(mean_effects, axis=0) - domain_gaps[:, 1:-1]
        is_present = problem.is_ordered[:, 1:-1]
        largest = _select_maximum(required_gaps, is_present)
        smallest = -_select_maximum(-required_gaps, is_present)
        # The result solves (result - largest) (result - smallest) = gaps**2. Unlike largest + gaps, it is
        # differentiable under proportional odds.
        root = jnp.sqrt(gaps**2 + (largest - smallest) ** 2 / 4)
        return (largest + smallest) / 2 + root, special.log(gaps / root).sum(0)

    def transform_points(self, points: ParameterVector) -> TransformedPoints:
        problem = self.problem
        local_size = 1 + problem.layout.z_count
        slopes = ParameterVector(points.local.at[0].set(0), jnp.where(problem.is_fixed.shared, 0, points.shared))
        column_means = row_ops.sum_over_rows(problem.rows.design * problem.rows.weights[:, None]).T
        cutpoint_slopes = problem.get_cutpoint_coefficients(slopes)[:, 1:-1]
        mean_varying_effects = batched_ops.contract_first_axis(column_means[:local_size, None], cutpoint_slopes)
        mean_shared_effect = batched_ops.contract_first_axis(
            column_means[local_size:], problem.get_shared_slopes(slopes)
        )
        if not has_increments(self.spec):
            thresholds = problem.layout.apply_basis(points.local)[0] + mean_varying_effects + mean_shared_effect
            vector = slopes._replace(local=points.local)
            return TransformedPoints(vector, thresholds, jnp.diff(thresholds, axis=0), jnp.zeros_like(thresholds[0]))

        unclipped_raw = points.local[0, 1:]
        raw = jnp.where(unclipped_raw < _MIN_RAW_INCREMENT, _MIN_RAW_INCREMENT, unclipped_raw)
        increments = -special.log_sigmoid(-raw)  # softplus
        unmapped_thresholds = points.local[0, 0] + self.accumulate_gaps(increments)
        thresholds, gaps, log_jacobian = map_from_logits(
            self.spec.link, unmapped_thresholds, increments, self.uses_logit_scale
        )
        # The derivative of softplus, and the density's exponential tail below the clipping.
        log_jacobian += (raw - increments + self.shapes[1:-1] * (unclipped_raw - raw)).sum(0)
        if problem.has_varying_slopes:
            widened_gaps, log_widening = self._widen_gaps(gaps, slopes, mean_varying_effects)
            log_jacobian += log_widening
            thresholds += self.accumulate_gaps(widened_gaps - gaps)
            gaps = widened_gaps

        intercepts = thresholds - mean_varying_effects - mean_shared_effect
        vector = slopes._replace(local=slopes.local.at[0].set(intercepts))
        return TransformedPoints(vector=vector, thresholds=thresholds, gaps=gaps, log_jacobian=log_jacobian)

    def compute_log_barrier(self, vector: ParameterVector) -> Array:
        """Return the sum over the levels of the mean log gap in the domain. It is not finite where curves cross."""
        is_ordered = self.problem.is_ordered
        log_gaps = jnp.log(jnp.where(is_ordered, self.problem.compute_gaps(vector), 1))
        return (log_gaps / jnp.maximum(is_ordered.sum(0), 1)).sum((0, 1))

    def _compute_log_scale_prior(self, vector: ParameterVector) -> Array:
        """Return Zellner's g-prior of zeta, which no origin, unit or reference level of s changes, and a Jacobian."""
        problem = self.problem
        assert problem.s is not None
        columns = problem.s[:, 0]
        zeta = vector.shared[problem.layout.zeta]
        correlation = (columns * problem.rows.weights) @ columns.T
        log_prior = -(zeta * (correlation @ zeta)).sum(0) / (2 * self.log_scale_sd**2)
        if problem.penalty is None:
            return log_prior
        # The normal priors are densities of the user's slopes, which are the solver's times the scale factor.
        has_prior = jax.tree.map(lambda precision: precision > 0, problem.penalty.precision)
        prior_rank = self.spec.threshold_count * has_prior.local[:, 0].sum() + has_prior.shared.sum()
        return log_prior + prior_rank * jnp.log(compute_scale_factor(self.coordinates, vector))

    def apply_prior(self, points: ParameterVector) -> tuple[ParameterVector, Array]:
        """Return the solver's parameters at each point, and the part of the log-density that is not the objective."""
        vector, thresholds, gaps, log_jacobian = self.transform_points(points)
        log_prior = log_jacobian + compute_log_threshold_prior(self.spec, thresholds, gaps, self.concentration)
        # Fixed parameters affect nothing else. They are standard normal, so that the density is proper.
        log_prior -= (jnp.where(self.problem.is_fixed.shared, points.shared, 0) ** 2).sum(0) / 2
        if self.problem.s is not None:
            log_prior += self._compute_log_scale_prior(vector)
        if self.has_constraints:
            log_prior = jnp.where(jnp.isfinite(self.compute_log_barrier(vector)), log_prior, -jnp.inf)
        return vector, log_prior

    def compute_log_density(self, points: ParameterVector) -> Array:
        """Return the log-density at each point, up to a constant."""
        vector, log_prior = self.apply_prior(points)
        value = log_prior + self.coordinates.total_weight * self.make_objective().compute_value_at_points(vector)
        return jnp.where(jnp.isnan(value), -jnp.inf, value)

    def convert_vector(self, vector: ParameterVector) -> UserCoefficients:
        """Return the user's coefficients for the solver's `vector`."""
        coefficients = convert_to_user(self.coordinates, vector)
        return coefficients._replace(thresholds=coefficients.thresholds + self.coordinates.offset_centre)

    def compute_coefficients(self, points: ParameterVector) -> UserCoefficients:
        """Return the user's coefficients at each point."""
        return self.convert_vector(self.transform_points(points).vector)
