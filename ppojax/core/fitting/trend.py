"""b and tau of each scored column of z, whose slope at a cutpoint is ``b + tau * score``, summed over its scores.

The arrays here have a first axis with every b and then every tau.
"""

import numpy as np
from jax import Array

from ppojax.core.fitting.solution import Solution
from ppojax.core.kernels import batched_ops
from ppojax.core.kernels.backend import add_to_entries, xp
from ppojax.core.model.results import Trend
from ppojax.core.parameters.scores import regress_on_scores
from ppojax.core.parameters.user_scale import compute_scale_factor, compute_shared_slope_maps
from ppojax.core.solvers.objective import NewtonStep

_MIN_RATE = 1e-8  # of b or tau along a direction that moves it, relative to its bound


def _find_unidentified(solution: Solution, b_map: Array, owners: np.ndarray) -> Array:
    """Return which of b and tau have no finite estimate. Either keeps it if no recession direction moves it."""
    coordinates = solution.coordinates
    layout = coordinates.layout
    scored = np.array(layout.scored_columns)

    # One constant score leaves b as the slope. Among several scores, a redundant one confounds the others.
    lacks_tau = solution.is_fixed.shared[layout.tau] & coordinates.score_map.is_redundant
    has_several_scores = np.array(layout.score_counts)[:, None] > 1
    is_confounded = has_several_scores & (layout.sum_over_taus(lacks_tau.astype("int32")) > 0)
    has_no_slope = xp.isnan(solution.nonfinite_values.gamma[:, scored]).all(0)
    is_unidentified = xp.concatenate([xp.zeros_like(is_confounded), lacks_tau]) | (is_confounded | has_no_slope)[owners]

    min_rate = _MIN_RATE * xp.abs(b_map).sum(1)[owners]
    for direction in (solution.direction, solution.null_vector):
        central_rate, tau_rate = regress_on_scores(
            direction.gamma[:, scored].swapaxes(0, 1), coordinates.scores, layout
        )
        b_rate = central_rate + layout.sum_over_taus(tau_rate * coordinates.score_map.intercept)
        is_unidentified = is_unidentified | (xp.abs(xp.concatenate([b_rate, tau_rate])) > min_rate)
    return is_unidentified


def _linearise_trend(solution: Solution, trend_map: Array) -> tuple[Array, Array]:
    """Return b and tau, and their (values, shared parameters, batch) gradients."""
    coordinates = solution.coordinates
    if coordinates.scale_moments is None:
        return (trend_map * solution.vector.shared).sum(1), trend_map
    gradients = trend_map * compute_scale_factor(coordinates, solution.vector)
    values = (gradients * solution.vector.shared).sum(1)
    through_scale = values[:, None] * coordinates.scale_moments.standardised_mean
    return values, add_to_entries(gradients, np.s_[:, coordinates.layout.zeta], through_scale)


def build_trend(solution: Solution, step: NewtonStep, lacks_errors: Array) -> Trend[Array]:
    """Return b, tau and their standard errors. Those are NaN for the columns of z where `lacks_errors`."""
    coordinates = solution.coordinates
    layout = coordinates.layout
    scored = np.array(layout.scored_columns, int)
    if len(scored) == 0:
        empty = coordinates.scores[:, 0]
        return Trend(b=empty, tau=empty, se_b=empty, se_tau=empty)
    owners = np.r_[: len(scored), layout.tau_owners]  # the scored column that each value belongs to

    slope_map, tau_map = compute_shared_slope_maps(coordinates)
    values, gradients = _linearise_trend(solution, xp.concatenate([slope_map[scored], tau_map]))

    # The factor's last columns are those of the shared parameters, which are all that b and tau depend on.
    inverse_factor = step.solution.schur_inverse_factor[:, -gradients.shape[1] :]
    products = batched_ops.multiply_matrices(inverse_factor, gradients.swapaxes(0, 1))
    errors = xp.sqrt((products**2).sum(0) / coordinates.total_weight)

    is_unidentified = _find_unidentified(solution, slope_map[scored], owners)
    values = xp.where(is_unidentified, xp.nan, values)
    errors = xp.where(is_unidentified | lacks_errors[scored[owners]], xp.nan, errors)
    count = len(scored)
    return Trend(b=values[:count], tau=values[count:], se_b=errors[:count], se_tau=errors[count:])
