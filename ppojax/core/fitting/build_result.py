"""Conversion of a `Solution` to the `Fit` that users see."""

import jax
import numpy as np
from jax import Array

from ppojax.core.fitting.solution import Solution
from ppojax.core.fitting.trend import build_trend
from ppojax.core.kernels import batched_ops
from ppojax.core.kernels.backend import set_entries, xp
from ppojax.core.kernels.shapes import BatchArray, LevelArray
from ppojax.core.model.groupings import build_block_mask
from ppojax.core.model.results import Coefficients, Extended, Fit, Limit, Status
from ppojax.core.model.sparse_levels import has_sparse_levels
from ppojax.core.model.spec import Spec
from ppojax.core.objectives.base import InverseInformation, ModelObjective
from ppojax.core.objectives.problem import Problem
from ppojax.core.parameters.coordinates import Coordinates
from ppojax.core.parameters.layout import ParameterLayout
from ppojax.core.parameters.user_scale import (
    UserCoefficients,
    convert_to_user,
    expand_to_all_cutpoints,
    get_infinite_threshold_signs,
)


def _expand_to_all_levels(coordinates: Coordinates, values: LevelArray) -> LevelArray:
    """Return `values` of the kept levels as values of the user's levels, with 0 for a level that is not kept."""
    expanded = batched_ops.take_levels(values, xp.maximum(coordinates.level_index, 0))
    return xp.where(coordinates.is_level_kept, expanded, xp.zeros_like(expanded))


def _find_sparse_columns(problem: Problem, coordinates: Coordinates) -> Array:
    """Return, for each column of z, whether it is scored and the levels are too sparse for its standard errors."""
    layout = coordinates.layout
    is_sparse = xp.zeros((layout.z_count, len(coordinates.total_weight)), bool)
    has_threshold_per_gap = problem.is_cumulative and layout.threshold_basis is None  # see `has_sparse_levels`
    if not layout.scored_columns or not has_threshold_per_gap:
        return is_sparse
    counts = coordinates.total_weight * _expand_to_all_levels(coordinates, problem.level_proportions)
    sparse_tau_counts = layout.sum_over_taus(has_sparse_levels(counts, coordinates.scores).astype("int32"))
    return set_entries(is_sparse, np.array(layout.scored_columns), sparse_tau_counts > 0)


def _find_undefined_correlations(layout: ParameterLayout, origin: Extended[Array]) -> Array:
    """Return the pairs of correlated effects of which one has an SD of 0."""
    assert origin.group_sd is not None
    is_same_block = build_block_mask(layout.groupings)
    is_pair = is_same_block & ~np.eye(len(is_same_block), dtype=bool)
    return xp.logical_and(is_pair[..., None], origin.group_sd * origin.group_sd[:, None] == 0)


def _find_undefined_errors(
    coordinates: Coordinates, origin: UserCoefficients, is_active: LevelArray, lacks_trend_errors: Array
) -> UserCoefficients:
    """Return which finite coefficients have no Wald error: those next to an active constraint, and an SD of 0.

    A correlation has none if it is 1 or -1, or if it is not estimated.
    """
    layout = coordinates.layout
    is_next_to_active = expand_to_all_cutpoints(coordinates, is_active[:-1] | is_active[1:])
    by_cutpoint = is_next_to_active | (get_infinite_threshold_signs(coordinates) != 0)
    is_scored = np.isin(np.arange(layout.z_count), layout.scored_columns)[:, None]
    location = Coefficients(
        thresholds=by_cutpoint,
        beta=xp.zeros(origin.beta.shape, bool),
        gamma=xp.where(is_scored, lacks_trend_errors, by_cutpoint[:, None]),
    )
    if not isinstance(origin, Extended):
        return location
    zeta = None if origin.zeta is None else xp.zeros(origin.zeta.shape, bool)
    group_sd = None if origin.group_sd is None else origin.group_sd == 0
    correlation = None
    if origin.group_correlation is not None:
        is_estimated = build_block_mask(layout.groupings)[..., None] & ~_find_undefined_correlations(layout, origin)
        correlation = xp.logical_or(~is_estimated, xp.abs(origin.group_correlation) == 1)
    return Extended(*location, zeta=zeta, group_sd=group_sd, group_correlation=correlation)


def _get_origin_and_nonfinite(solution: Solution) -> tuple[UserCoefficients, UserCoefficients]:
    """Return the solver's point as the user's coefficients, and their non-finite values.

    A threshold beyond all observations is infinite in the first, whether or not the data are separated.
    """
    coordinates = solution.coordinates
    signs = get_infinite_threshold_signs(coordinates)
    origin = convert_to_user(coordinates, solution.vector)
    infinities = xp.where(signs < 0, -xp.inf, xp.inf)
    thresholds = xp.where(signs == 0, origin.thresholds + coordinates.offset_centre, infinities)
    threshold_nonfinite = xp.where(signs == 0, solution.nonfinite_values.thresholds, 0)
    nonfinite_values = solution.nonfinite_values._replace(thresholds=threshold_nonfinite)
    if isinstance(origin, Extended) and isinstance(nonfinite_values, Extended):
        correlation = nonfinite_values.group_correlation
        if correlation is not None:
            is_undefined = _find_undefined_correlations(coordinates.layout, origin)
            nonfinite_values = nonfinite_values._replace(group_correlation=xp.where(is_undefined, xp.nan, correlation))
    return origin._replace(thresholds=thresholds), nonfinite_values


def _compute_null_results(
    objective: ModelObjective, spec: Spec, mean_score_statistic: BatchArray | None
) -> tuple[BatchArray, BatchArray]:
    """Return the null model's log-likelihood and score statistic, or NaN where they are not defined."""
    problem = objective.problem
    total_weight = objective.coordinates.total_weight
    is_valid = objective.coordinates.is_valid
    undefined = xp.full_like(total_weight, xp.nan)
    has_closed_form = problem.rows.offset is None and not (spec.censoring or spec.groupings or spec.threshold_basis)
    if not has_closed_form:
        return undefined, undefined

    # The proportions sum to 1, but their derivatives in the weights do not sum to 0. Dividing by the sum corrects that.
    proportions = problem.level_proportions
    probabilities = xp.where(proportions > 0, proportions / batched_ops.sum_level_axis(proportions)[None], 1)
    log_likelihood = total_weight * batched_ops.sum_level_axis(proportions * xp.log(probabilities))
    log_likelihood = xp.where(is_valid, log_likelihood, xp.nan)
    if mean_score_statistic is None or spec.features:
        return log_likelihood, undefined
    return log_likelihood, xp.where(is_valid, total_weight * mean_score_statistic, xp.nan)


def build_fit(
    objective: ModelObjective,
    spec: Spec,
    solution: Solution,
    inverse: InverseInformation,
    mean_score_statistic: BatchArray | None = None,
) -> Fit:
    """Return the results on the user's scale. A diverging coefficient is its limit, and has an error of NaN."""
    coordinates = solution.coordinates
    origin, nonfinite_values = _get_origin_and_nonfinite(solution)
    estimates = jax.tree.map(
        lambda nonfinite, value: xp.where(nonfinite == 0, value, nonfinite), nonfinite_values, origin
    )

    is_active = (solution.constraint_terms.curvature > 0).any(0)
    is_sparse = _find_sparse_columns(objective.problem, coordinates)
    lacks_trend_errors = is_active.any(0) | is_sparse  # scores tie a column's slopes to every cutpoint

    def compute_standard_error(variance: Array, nonfinite: Array, is_undefined: Array) -> Array:
        is_undefined = is_undefined | (nonfinite != 0)
        safe_variance = xp.where(is_undefined, 1, variance)  # keeps NaN out of derivatives
        return xp.where(is_undefined, xp.nan, xp.sqrt(safe_variance / coordinates.total_weight))

    variances = objective.compute_variances(solution.vector, inverse)
    is_undefined = _find_undefined_errors(coordinates, origin, is_active, lacks_trend_errors)
    standard_errors = jax.tree.map(compute_standard_error, variances, nonfinite_values, is_undefined)

    def mask_failed_fits[Tree](values: Tree) -> Tree:
        has_estimates = solution.status <= int(Status.SEPARATED)
        return jax.tree.map(lambda array: xp.where(has_estimates, array, xp.nan), values)

    null_loglik, score_statistic = _compute_null_results(objective, spec, mean_score_statistic)
    return Fit(
        status=solution.status,
        loglik=mask_failed_fits(coordinates.total_weight * objective.compute_log_likelihood(solution.vector)),
        **mask_failed_fits(estimates)._asdict(),
        se=mask_failed_fits(standard_errors),
        null_loglik=null_loglik,
        score_statistic=score_statistic,
        iterations=solution.iterations,
        active=_expand_to_all_levels(coordinates, is_active),
        thin=is_sparse,
        trend=mask_failed_fits(build_trend(solution, inverse.step, lacks_trend_errors)),
        groups=mask_failed_fits(objective.compute_group_effects(solution.vector)),
        limit=Limit(origin=mask_failed_fits(origin), direction=solution.direction),
        solution=solution._replace(information=inverse.step.matrix, gradient=inverse.step.gradient),
    )
