"""The joint posterior of the coefficients, the random effects and their covariances, as a density of one vector.

Given its random effects, a model is one without any, whose offset holds them. So the coefficients keep the standard
coordinates of that model's `LaplaceApproximation`. A *position* holds those, and then for each grouping the parameters
of its covariance and one *innovation* for each effect of each group.

A group's effects are ``factor @ v``, where v is standard normal under the prior. If the innovations were v, large
groups would confine them to a narrow, curved ridge. So in the last grouping, v is the mean of a normal approximation to
its conditional posterior, plus the innovations scaled by its covariance (Tan 2021). That is only a change of variables,
and the density is exact.
"""

import dataclasses
from collections.abc import Callable
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import block_diag

from ppojax.core.inference.covariance_prior import count_covariance_parameters, transform_covariance_parameters
from ppojax.core.inference.posterior import LaplaceApproximation
from ppojax.core.kernels import batched_ops
from ppojax.core.linalg.bordered import ParameterVector
from ppojax.core.linalg.cholesky import compute_inverse_cholesky
from ppojax.core.objectives.base import ModelObjective
from ppojax.core.parameters.user_scale import UserCoefficients, compute_scale_factor

type EffectArray = Annotated[Array, "effects, groups"]
type RowVector = Annotated[Array, "n"]

_INITIAL_RADIUS = 1.0  # a chain starts uniformly within this distance of 0 in each coordinate


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class EffectTerm:
    """The random effects of one grouping, and their prior."""

    codes: RowVector  # the group of each row
    design: Annotated[Array, "effects, n"]  # the effects' predictors, which are orthonormal within each block
    sd_scale: Array  # see `transform_covariance_parameters`
    correlation_shape: Array
    group_count: int = dataclasses.field(metadata={"static": True})
    block_sizes: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    @property
    def dimension(self) -> int:
        """The number of this grouping's entries in a position."""
        return sum(map(count_covariance_parameters, self.block_sizes)) + sum(self.block_sizes) * self.group_count

    def sum_by_group(self, values: Array) -> Array:
        """Return the (..., groups) sums of (..., n) `values`."""
        totals = jax.ops.segment_sum(jnp.moveaxis(values, -1, 0), self.codes, self.group_count)
        return jnp.moveaxis(totals, 0, -1)

    def compute_shifts(self, effects: EffectArray) -> RowVector:
        """Return what `effects` add to each row's linear predictor."""
        return batched_ops.contract_first_axis(self.design, effects[:, self.codes])

    def split_entries(self, entries: Array) -> tuple[Array, Array, EffectArray]:
        """Return the Cholesky factor of the covariance, its log prior, and the innovations."""
        block_ends = np.cumsum([count_covariance_parameters(size) for size in self.block_sizes])
        *block_parameters, innovations = jnp.split(entries, block_ends)
        blocks = [
            transform_covariance_parameters(parameters, size, self.sd_scale, self.correlation_shape)
            for parameters, size in zip(block_parameters, self.block_sizes)
        ]
        factors, log_priors = zip(*blocks)
        return block_diag(*factors), jnp.stack(log_priors).sum(), innovations.reshape(-1, self.group_count)


class WorkingModel(NamedTuple):
    """A quadratic approximation to the log-likelihood of the last grouping's effects, around effects of 0."""

    row_curvatures: RowVector  # minus the second derivative in each row's shift
    information: Annotated[Array, "effects, effects, groups"]
    score: EffectArray  # extrapolated to solver's parameters of 0
    score_jacobian: Annotated[Array, "parameters, effects, groups"]

    def map_innovations(
        self, term: EffectTerm, factor: Array, innovations: EffectArray, vector: ParameterVector, shifts: Array | None
    ) -> tuple[EffectArray, Array]:
        """Return v and the log-Jacobian, given the coefficients' `vector` and the other groupings' `shifts`."""
        score = self.score + jnp.tensordot(vector.flatten()[:, 0], self.score_jacobian, 1)
        if shifts is not None:
            score -= term.sum_by_group(term.design * self.row_curvatures * shifts)
        factor = factor[..., None]
        information = batched_ops.multiply_transposed(factor, batched_ops.multiply_matrices(self.information, factor))
        precision = information + batched_ops.make_identity(len(factor), information)
        inverse_factor, _ = compute_inverse_cholesky(precision, batched_ops.get_diagonal(precision))
        standard_score = batched_ops.multiply_transposed(factor, score[:, None])
        whitened = batched_ops.multiply_matrices(inverse_factor, standard_score) + innovations[:, None]
        log_jacobian = jnp.log(batched_ops.get_diagonal(inverse_factor)).sum()
        return batched_ops.multiply_transposed(inverse_factor, whitened)[:, 0], log_jacobian


class JointDraw(NamedTuple):
    """One position, in the user's units. The effects are still the coefficients of each term's `design`."""

    coefficients: UserCoefficients  # without the groups' SDs
    factors: tuple[Array, ...]  # the Cholesky factor of each grouping's covariance
    effects: tuple[EffectArray, ...]


class _Parameters(NamedTuple):
    """One position, in the solver's units."""

    vector: ParameterVector
    factors: tuple[Array, ...]
    effects: tuple[EffectArray, ...]
    shifts: RowVector | None  # the sum of each row's effects
    log_prior: Array  # with every Jacobian, and without the slopes' normal priors, which are part of the objective


class JointPosterior(NamedTuple):
    """The posterior of a model with the random effects of `terms`, of which there may be none."""

    approximation: LaplaceApproximation
    terms: tuple[EffectTerm, ...] = ()
    working_model: WorkingModel | None = None

    @property
    def dimension(self) -> int:
        return self.approximation.dimension + sum(term.dimension for term in self.terms)

    def _transform_position(self, position: Array) -> _Parameters:
        sizes = [self.approximation.dimension, *(term.dimension for term in self.terms)]
        standard, *term_entries = jax.lax.split(position, sizes)
        points, log_jacobian = self.approximation.map_standard_points(standard[:, None])
        vector, log_prior = self.approximation.density.apply_prior(points)
        log_prior = (log_prior + log_jacobian)[0]
        factors = []
        effects = []
        shifts = None
        for term, entries in zip(self.terms, term_entries):
            factor, log_covariance_prior, standardised = term.split_entries(entries)
            if self.working_model is not None and term is self.terms[-1]:
                standardised, log_jacobian = self.working_model.map_innovations(
                    term, factor, standardised, vector, shifts
                )
                log_prior += log_jacobian
            log_prior += log_covariance_prior - (standardised**2).sum() / 2
            factors.append(factor)
            effects.append(batched_ops.contract_first_axis(factor.T[..., None], standardised[:, None]))
            term_shifts = term.compute_shifts(effects[-1])
            shifts = term_shifts if shifts is None else shifts + term_shifts
        return _Parameters(vector, tuple(factors), tuple(effects), shifts, log_prior)

    def make_log_density(self) -> Callable[[Array], Array]:
        """Return the log-density of a position, up to a constant. What no position changes is computed only once."""
        objective = self.approximation.density.make_objective()

        def compute_log_density(position: Array) -> Array:
            parameters = self._transform_position(position)
            value = parameters.log_prior + _evaluate_with_shifts(objective, parameters.vector, parameters.shifts)
            return jnp.where(jnp.isnan(value), -jnp.inf, value)

        return compute_log_density

    def draw_start(self, key: Array) -> Array:
        """Return a random position with a positive density."""
        position = jax.random.uniform(key, (self.dimension,), minval=-_INITIAL_RADIUS, maxval=_INITIAL_RADIUS)
        if not self.approximation.density.has_constraints:
            return position
        is_feasible = jnp.isfinite(self._transform_position(position).log_prior)
        return jnp.where(is_feasible | (jnp.arange(self.dimension) >= self.approximation.dimension), position, 0)

    def convert_position(self, position: Array) -> JointDraw:
        """Return the user's parameters at `position`."""
        density = self.approximation.density
        parameters = self._transform_position(position)
        unit = _compute_unit(density.make_objective(), parameters.vector)
        return JointDraw(
            coefficients=jax.tree.map(lambda values: values[..., 0], density.convert_vector(parameters.vector)),
            factors=tuple(unit * factor for factor in parameters.factors),
            effects=tuple(unit * effects for effects in parameters.effects),
        )


def _compute_unit(objective: ModelObjective, vector: ParameterVector) -> Array | float:
    """Return the solver's unit in the user's units. Priors in that unit do not depend on the origin of s."""
    coordinates = objective.coordinates
    return 1.0 if coordinates.scale_moments is None else compute_scale_factor(coordinates, vector)[0]


def _evaluate_with_shifts(objective: ModelObjective, vector: ParameterVector, shifts: RowVector | None) -> Array:
    """Return the total of `objective` at one point, with `shifts` in the solver's units added to the offset."""
    if shifts is not None:
        rows = objective.problem.rows
        offset = _compute_unit(objective, vector) * shifts[None]
        rows = rows._replace(offset=offset if rows.offset is None else rows.offset + offset)
        objective = dataclasses.replace(objective, problem=objective.problem._replace(rows=rows))
    return (objective.coordinates.total_weight * objective.compute_value_at_points(vector))[0]


def build_working_model(approximation: LaplaceApproximation, term: EffectTerm) -> WorkingModel:
    """Expand the log-likelihood of the effects of `term` at the mode of the model without effects."""
    objective = approximation.density.make_objective()
    mode, _ = approximation.density.apply_prior(approximation.mode)
    flat_mode = mode.flatten()[:, 0]

    def compute_row_scores(flat_vector: Array, shifts: RowVector) -> RowVector:
        return jax.grad(_evaluate_with_shifts, argnums=2)(objective, mode.unflatten(flat_vector[:, None]), shifts)

    zero_shifts = jnp.zeros(len(term.codes))
    row_scores, apply_jacobian = jax.linearize(compute_row_scores, flat_mode, zero_shifts)

    def differentiate_scores(direction: Array) -> RowVector:
        """`direction` is a change in the parameters, followed by a change in every row's shift."""
        return apply_jacobian(direction[:-1], zero_shifts + direction[-1])

    derivatives = jax.lax.map(differentiate_scores, jnp.eye(len(flat_mode) + 1))
    row_curvatures = jnp.maximum(-derivatives[-1], 0)  # the cauchit likelihood is not concave
    score_jacobian = term.sum_by_group(derivatives[:-1, None] * term.design)
    return WorkingModel(
        row_curvatures=row_curvatures,
        information=term.sum_by_group(term.design[:, None] * term.design * row_curvatures),
        score=term.sum_by_group(term.design * row_scores) - jnp.tensordot(flat_mode, score_jacobian, 1),
        score_jacobian=score_jacobian,
    )
