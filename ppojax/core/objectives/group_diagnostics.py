"""Classification of the point where a fit with random effects has stopped. An SD may tend to 0 or to infinity."""

from typing import TYPE_CHECKING

import numpy as np

from ppojax.core.kernels.backend import lax, xp
from ppojax.core.kernels.design_ops import find_group_minimum
from ppojax.core.kernels.shapes import BatchArray
from ppojax.core.linalg.bordered import ParameterVector
from ppojax.core.objectives import local_maxima
from ppojax.core.objectives.base import ConvergenceDiagnostics
from ppojax.core.parameters.effect_covariance import FactorEntries, index_factor_entries
from ppojax.core.solvers.objective import NewtonStep

if TYPE_CHECKING:
    from ppojax.core.objectives.mixed import MixedObjective

_NEGLIGIBLE_SD = 1e-4  # the likelihood is an even function of an SD, so Newton's method approaches 0 from either side
_SMALL_SD = 1e-2
_VALUE_TOLERANCE = 1e-13  # in the mean log-likelihood

_MIN_DIVERGING_SD = 1.5  # an SD that is merely unidentified stays near its initial value, below this
_MAX_LOG_SD_VARIANCE = 1e3  # for one observation; a maximum that is flatter may be due to quadrature error
_MAX_FINITE_SD = 40  # beyond it, separated groups have practically the likelihood of an infinite SD


def find_negligible_entries(
    objective: MixedObjective, point: ParameterVector, tolerance: float = _NEGLIGIBLE_SD
) -> FactorEntries:
    """Return the entries of the covariance's factor that are 0 within `tolerance`, and make the covariance singular.

    Those are diagonal entries, and others in their rows and columns.
    """
    rows, columns = index_factor_entries(objective.groupings)
    is_small = xp.abs(objective.get_factor_entries(point)) < tolerance
    has_small_diagonal = is_small[np.flatnonzero(rows == columns)]
    return is_small & (has_small_diagonal[rows] | has_small_diagonal[columns])


def find_vanishing_entries(objective: MixedObjective, point: ParameterVector) -> FactorEntries:
    """Return the entries that are negligible, and those that are small if the likelihood is no lower at 0.

    With exactly no correlation within groups, the likelihood falls as the fourth power of the SD. Newton's method then
    stops before it reaches 0, where the information about the SD is 0.
    """
    is_small = find_negligible_entries(objective, point, _SMALL_SD)

    def is_no_lower() -> BatchArray:
        compute_value = objective.freeze_integration(point).compute_value
        return compute_value(objective.set_entries_to_zero(point, is_small)) > compute_value(point) - _VALUE_TOLERANCE

    is_vanishing = is_small & lax.cond(is_small.any(), is_no_lower, lambda: xp.zeros_like(is_small[0]))
    return find_negligible_entries(objective, point) | is_vanishing


def _compute_total_sd(objective: MixedObjective, point: ParameterVector) -> BatchArray:
    """Return the root mean square, over the rows, of the SD of the sum of a row's random terms."""
    return xp.sqrt((objective.get_factor_entries(point) ** 2).sum(0))


def _has_separated_groups(objective: MixedObjective, point: ParameterVector) -> BatchArray:
    """Return whether some effects make all the margins of the rows positive.

    Only then does the likelihood stay positive as the SDs, the thresholds and the slopes grow in proportion. For a
    lone intercept the answer is exact. Otherwise only the conditional modes are tried.
    """
    vector = point.flatten()
    is_finite = objective.margins.is_finite
    margin_count = is_finite.shape[1]
    if not objective.problem.layout.has_lone_intercept:
        conditional = objective.make_conditional(vector)
        shifts = conditional.compute_shifts_at(objective.search_modes(conditional))
        terms = objective.margins.shift_terms(conditional.terms, shifts)
        return ((terms[:, :margin_count] > 0) | ~is_finite).all((1, 2))

    shift = objective.design.shift[:, :margin_count]
    distances = objective.compute_terms(vector)[:, :margin_count] / (xp.abs(shift) * objective.compute_unit(vector))
    space = objective.effect_space

    def find_max_distance(is_limiting: BatchArray) -> BatchArray:
        """Return how far each group's effect can move in the direction that reduces these margins."""
        by_row = xp.where(is_finite & is_limiting, distances, xp.inf).min(1)
        return find_group_minimum(by_row, space.codes[0], space.size)

    return (-find_max_distance(shift < 0) < find_max_distance(shift > 0)).all(-1)


def is_sd_diverging(
    objective: MixedObjective, point: ParameterVector, min_sd: BatchArray | float = _MAX_FINITE_SD
) -> BatchArray:
    """Return whether the total SD of the random effects exceeds `min_sd`, with nothing in the data to bound it."""
    is_large = _compute_total_sd(objective, point) > min_sd
    return is_large & lax.cond(is_large.any(), lambda: _has_separated_groups(objective, point), lambda: is_large)


def diagnose_convergence(objective: MixedObjective, point: ParameterVector, step: NewtonStep) -> ConvergenceDiagnostics:
    """Classify `point`, given the Newton `step` from the unmodified information there."""
    diagnostics = local_maxima.diagnose_convergence(objective, point, step)
    variances = local_maxima.compute_shared_variances(point, step)[objective.problem.layout.group_factor]
    is_zero = find_negligible_entries(objective, point)
    is_regular = diagnostics.is_regular & (is_zero | ~local_maxima.is_variance_unbounded(variances)).all(0)

    is_sd_determined = variances.max(0) < _MAX_LOG_SD_VARIANCE * _compute_total_sd(objective, point) ** 2
    min_sd = xp.where(is_regular & is_sd_determined, _MAX_FINITE_SD, _MIN_DIVERGING_SD)
    has_infinite_sd = is_sd_diverging(objective, point, min_sd)
    is_regular = is_regular & ~has_infinite_sd
    return diagnostics._replace(
        is_regular=is_regular,
        is_accurate=objective.is_integral_accurate(point),
        is_diverging=has_infinite_sd | (~is_regular & local_maxima.has_extreme_scale(objective, point)),
        is_sd_diverging=has_infinite_sd,
        is_sd_zero=is_zero.any(0),
    )
