"""Laplace's approximation to the posterior of one data set. The samplers use it as their proposal."""

import dataclasses
from typing import Annotated, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ppojax.core.data.model_data import ModelData
from ppojax.core.fitting.solution import select_status
from ppojax.core.inference.posterior_density import PosteriorDensity, has_increments
from ppojax.core.inference.transport import LogitBetaTransport, NormalTails, compute_tails
from ppojax.core.kernels import batched_ops, special
from ppojax.core.linalg.bordered import ParameterVector
from ppojax.core.linalg.dense import make_positive_definite
from ppojax.core.model.results import Status
from ppojax.core.model.spec import Spec
from ppojax.core.model.thresholds import raw_thresholds
from ppojax.core.objectives.initial_values import compute_null_start
from ppojax.core.objectives.problem import Problem, make_problem
from ppojax.core.objectives.selection import make_objective
from ppojax.core.parameters.coordinates import choose_coordinates
from ppojax.core.solvers.autodiff_objective import AutodiffObjective
from ppojax.core.solvers.barrier import BarrierPolicy
from ppojax.core.solvers.newton import maximise_newton

type Points = Annotated[Array, "parameters, points"]

DEFAULT_LOG_SCALE_SD = 1.0

_MAX_ITERATIONS = 50
_IMPROPER_SD = 1e4  # of a linear predictor; along an improper direction, each iteration multiplies it by about 1.6
_STRONG_R_SQUARED = 0.3


class LaplaceApproximation(NamedTuple):
    """A map from *standard* points u, in which the posterior is nearly standard normal: ``mode + factor' u``.

    The entries of u for the raw increments go through `transport` first, which gives them their skew. `factor` is
    lower triangular and the slopes come last, so the slopes are linear in u.
    """

    status: Array
    density: PosteriorDensity
    mode: ParameterVector
    factor: Annotated[Array, "parameters, parameters"]
    transport: LogitBetaTransport

    @property
    def dimension(self) -> int:
        return len(self.factor)

    @property
    def row_count(self) -> int:
        return self.density.problem.rows.level.size

    @property
    def increment_indices(self) -> slice:
        """The entries of a point that are raw increments."""
        return slice(1, self.mode.local.shape[1] if has_increments(self.density.spec) else 1)

    def _apply_linear_map(self, values: Points) -> ParameterVector:
        return self.mode.unflatten(self.mode.flatten() + jnp.matmul(self.factor.T, values, precision="highest"))

    def map_standard_points(self, standard: Points, tails: NormalTails | None = None) -> tuple[ParameterVector, Array]:
        """Return the density's points, and the log-Jacobian up to a constant."""
        if not has_increments(self.density.spec):
            return self._apply_linear_map(standard), jnp.zeros_like(standard[0])
        indices = self.increment_indices
        if tails is None:
            tails = compute_tails(standard[indices])
        increments, log_derivatives = self.transport.transform_values(standard[indices], tails)
        skewed = jnp.concatenate([standard[: indices.start], increments, standard[indices.stop :]])
        return self._apply_linear_map(skewed), log_derivatives.sum(0)

    def compute_slopes(self, standard: Points) -> Array:
        """Return beta and then gamma, on the first axis, in a model without scale effects."""
        coefficients = self.density.compute_coefficients(self._apply_linear_map(standard))
        return jnp.concatenate([coefficients.beta, lax.collapse(coefficients.gamma, 0, 2)])

    def compute_log_density(self, standard: Points, tails: NormalTails | None = None) -> Array:
        """Return the exact posterior's log-density in u, up to a constant. `tails` may be given if tabulated."""
        points, log_jacobian = self.map_standard_points(standard, tails)
        return self.density.compute_log_density(points) + log_jacobian


def _compute_shapes(problem: Problem, pseudocounts: Array) -> Array:
    """Return `PosteriorDensity.shapes`, from each level's uncensored count plus its concentration.

    A gap bounds the change in a varying slope across it. Integrating over that change adds 1 to a small shape.
    """
    has_varying_gap = (jnp.diff(problem.scores, axis=1) != 0).any(0) | bool(problem.layout.free_columns)
    return jnp.where(batched_ops.pad_level_axis(has_varying_gap, 1, 1), jnp.maximum(pseudocounts, 1), pseudocounts)


def _should_use_logit_scale(problem: Problem, pseudocounts: Array) -> Array:
    """In logits the levels' skew is known. The link's own scale is more nearly normal only under strong predictors."""
    rows = problem.rows
    weights = rows.weights[0]
    columns = jnp.concatenate([rows.level.astype(weights.dtype), rows.design[0, 1:]])
    centred = columns - (columns @ weights)[:, None]
    variances = centred**2 @ weights
    covariances = centred[1:] @ (weights * centred[0])
    # The columns are whitened, so their squared correlations with Y add up to about R squared.
    r_squared = (covariances**2 / jnp.where(variances[1:] > 0, variances[1:], 1)).sum() / variances[0]
    has_empty_end = jnp.minimum(pseudocounts[0], pseudocounts[-1]) <= 1
    return has_empty_end | (r_squared < _STRONG_R_SQUARED)


def _make_transport(shapes: Array, pseudocounts: Array) -> LogitBetaTransport:
    """A raw increment is about the log of a level's mass over the harmonic sum of the masses below and above it."""
    below = batched_ops.compute_cumsum(pseudocounts)[:-2]
    above = batched_ops.compute_cumsum(pseudocounts, reverse=True)[2:]
    return LogitBetaTransport.from_shapes(shapes[1:-1], 1 / (1 / below + 1 / above))


def _make_start(density: PosteriorDensity) -> ParameterVector:
    """Return the point at which the slopes are 0 and the levels' probabilities are proportional to their shapes."""
    problem = density.problem
    added_proportions = density.shapes / density.coordinates.total_weight - problem.uncensored_proportions
    null = compute_null_start(problem, density.spec.link, added_proportions)
    if not has_increments(density.spec):
        return null
    logits = compute_null_start(problem, "logit", added_proportions).local[0]
    thresholds = jnp.where(density.uses_logit_scale, logits, null.local[0])
    mean_threshold = thresholds[0] - density.accumulate_gaps(jnp.diff(thresholds, axis=0))[0]
    raw = raw_thresholds(thresholds.T).T.at[0].set(mean_threshold)
    return null._replace(local=null.local.at[0].set(raw))


def approximate_posterior(
    data: ModelData, spec: Spec, concentration: Array, log_scale_sd: Array | float = DEFAULT_LOG_SCALE_SD
) -> LaplaceApproximation:
    """Approximate the posterior of a batch of one data set without random effects.

    `concentration` has an entry for each level; it and `log_scale_sd` are as in `PosteriorDensity`.
    The result's status is SEPARATED if the posterior is improper, and INVALID_DATA if a concentration is not positive.
    """
    spec = dataclasses.replace(spec, all_levels=True)
    concentration = concentration[:, None]
    coordinates = choose_coordinates(data, spec, whitened=True)
    problem = make_problem(data, spec, coordinates, whitened=True)
    problem = make_objective(problem, spec, coordinates).problem  # in which the slopes of the scale are not fixed
    pseudocounts = problem.level_proportions * coordinates.total_weight + concentration
    uncensored_pseudocounts = problem.uncensored_proportions * coordinates.total_weight + concentration
    shapes = _compute_shapes(problem, uncensored_pseudocounts)
    density = PosteriorDensity(
        spec=spec,
        problem=problem,
        coordinates=coordinates,
        concentration=concentration,
        shapes=shapes,
        uses_logit_scale=_should_use_logit_scale(problem, pseudocounts),
        log_scale_sd=jnp.asarray(log_scale_sd, concentration.dtype),
    )
    total_count = coordinates.total_weight + concentration.sum()

    def compute_smoothed_density(point: ParameterVector) -> Array:
        """Return a density whose mode is near most of the mass. The exact one may be in a funnel or on a boundary."""
        correction = jnp.zeros_like(concentration)
        if has_increments(spec):
            correction = (shapes - uncensored_pseudocounts)[1:-1] * special.log_sigmoid(point.local[0, 1:])
        elif density.has_constraints:
            correction = density.compute_log_barrier(point)[None]
        return (density.compute_log_density(point) + correction.sum(0)) / total_count

    is_valid = coordinates.is_valid & (concentration > 0).all()
    is_singular = coordinates.is_dependent.any(0)
    start = _make_start(density)
    objective = AutodiffObjective.make_unconstrained(compute_smoothed_density, start)
    mode = maximise_newton(
        objective, BarrierPolicy(max_iterations=_MAX_ITERATIONS), start, is_valid & ~is_singular
    ).point

    mean_information, _ = objective.compute_information(mode)
    information = make_positive_definite(mean_information.entries * total_count)
    factor = information.solve(mode).schur_inverse_factor[..., 0]  # only the factorisation is used
    sds = jnp.sqrt((factor**2).sum(0))
    status = select_status(
        (~is_valid, Status.INVALID_DATA),
        (is_singular, Status.SINGULAR),
        (~jnp.isfinite(sds).all()[None], Status.NOT_CONVERGED),
        (((sds > _IMPROPER_SD) | (sds == 0)).any()[None], Status.SEPARATED),
    )
    transport = _make_transport(shapes, pseudocounts)
    return LaplaceApproximation(status=status[0], density=density, mode=mode, factor=factor, transport=transport)
