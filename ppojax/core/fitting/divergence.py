"""Which of the user's coefficients diverge in a separated fit, and whether the data determine their signs.

Separated data usually have a whole cone of recession directions (see `separation.py`). There are three cases for a
coefficient, which its *non-finite value* encodes:

- 0 if no direction moves it. It then keeps its finite estimate from the limit problem.
- inf or -inf if it must diverge that way for the likelihood to reach its supremum.
- NaN if some direction moves it, but it could also stay finite or take the other sign.

Let ``c @ d`` be the coefficient's rate along a direction d, signed so that it is positive for the known direction. Let
A hold the diverging inequalities. The linear program is to minimise ``c @ d`` subject to ``A d >= 0``, with the bounded
inequalities constant. If the rate can be negative, the sign is undetermined. Otherwise c is a non-negative combination
of the rows of A (Farkas's lemma). The coefficient must then diverge only if that combination includes a data row: a gap
alone may grow or not, at the same likelihood.

Each program is solved by affine scaling (Dikin 1967). With ``slack = A d``, a step finds the multipliers y that satisfy
``A' y = c`` with the least ``sum((slack * y)**2)``. Each ``slack * y`` is an inequality's *contribution*, and they add
up to the rate. The step then shrinks each slack in proportion to its contribution.
"""

from typing import Annotated, NamedTuple

import jax
from jax import Array

from ppojax.core.fitting.separation import InequalityArray, Recession, RecessionInequalities
from ppojax.core.fitting.solution import Solution
from ppojax.core.kernels import batched_ops
from ppojax.core.kernels.backend import xp
from ppojax.core.kernels.shapes import BatchArray
from ppojax.core.linalg.bordered import ParameterVector
from ppojax.core.model.results import Coefficients, Extended
from ppojax.core.objectives.base import ConvergenceDiagnostics
from ppojax.core.parameters.coordinates import Coordinates
from ppojax.core.parameters.effect_covariance import build_factor, compute_dispersion
from ppojax.core.parameters.user_scale import (
    compute_coefficient_scales,
    convert_gradient_to_solver,
    convert_location_to_user,
    flatten_coefficients,
    unflatten_coefficients,
)

type CoefficientArray = Annotated[Array, "coefficients, batch"]

_MAX_PROGRAMS = 200  # solved one at a time; the coefficients that remain get NaN
_MAX_STEPS = 30  # for each program; one that is then undecided gives NaN
_STEP_FRACTION = 0.8  # of the distance to the nearest boundary of the cone
_MIN_SLACK = 1e-12
_MIN_RATE = 1e-10  # of a coefficient that moves, relative to its scale; rounding error is far smaller
_PROPORTIONALITY_TOLERANCE = 1e-7
# The weight of the diverging inequalities beside the bounded ones. It is small enough that those stay constant, and
# large enough to exceed rounding error.
_DIVERGING_WEIGHT = 1e-9
_REVERSAL_TOLERANCE = 1e-4  # this and the next are relative to the coefficient's rate
_ZERO_TOLERANCE = 1e-5
_MIN_ROW_CONTRIBUTION = 1e-2  # relative to the largest; affine scaling makes the necessary contributions about equal


class _SignSearch(NamedTuple):
    """The state of a loop that takes one affine-scaling step, for one *target* coefficient, in each iteration."""

    is_pending: CoefficientArray
    is_infinite: CoefficientArray
    slack: InequalityArray  # each diverging inequality's value for the direction being tried
    initial_rate: BatchArray  # of the target, along the first direction
    step_count: BatchArray  # for the target
    program_count: BatchArray


class _StepResult(NamedTuple):
    slack: InequalityArray
    initial_rate: BatchArray
    is_finished: BatchArray
    is_infinite: BatchArray


def _take_affine_scaling_step(
    inequalities: RecessionInequalities, is_diverging: InequalityArray, gradient: ParameterVector, state: _SignSearch
) -> _StepResult:
    """Move the direction within the cone so as to reduce the rate of the coefficient with this `gradient`."""
    # The multipliers come from normal equations with weights 1 / slack**2. Those weights are scaled far down, so that
    # the bounded inequalities, with weight 1, act as equality constraints.
    weight = _DIVERGING_WEIGHT * xp.where(is_diverging, state.slack, 1).min(0)
    matrix, _ = inequalities.build_system(
        xp.zeros_like(state.slack), xp.where(is_diverging, weight / state.slack**2, 1)
    )
    values = inequalities.evaluate(matrix.solve(gradient).step)
    contributions = xp.where(is_diverging, weight * values / state.slack, 0)
    rate = contributions.sum(0)
    max_contribution = contributions.max(0)
    initial_rate = xp.where(state.step_count == 0, rate, state.initial_rate)

    # The rate after the longest step, which takes the slack with the largest contribution to 0.
    rate_at_boundary = rate - (contributions**2).sum(0) / max_contribution
    is_reversed = rate_at_boundary < -_REVERSAL_TOLERANCE * initial_rate
    is_positive_combination = xp.minimum(contributions, 0).sum(0) > -_ZERO_TOLERANCE * rate
    involves_row = inequalities.split(contributions).margins.max((1, 2)) > _MIN_ROW_CONTRIBUTION * max_contribution

    # The rate is bounded below by 0 if the multipliers prove it, or if it has converged to 0 without a reversal.
    has_converged_to_zero = rate < _ZERO_TOLERANCE * initial_rate
    is_infinite = ~is_reversed & involves_row & (is_positive_combination | has_converged_to_zero)
    is_finished = is_infinite | is_reversed | has_converged_to_zero | (state.step_count >= _MAX_STEPS)
    return _StepResult(
        slack=state.slack * (1 - _STEP_FRACTION * contributions / max_contribution),
        initial_rate=initial_rate,
        is_finished=is_finished,
        is_infinite=is_infinite,
    )


def _select_median_pending(is_pending: CoefficientArray) -> CoefficientArray:
    """Return a mask of the middle pending coefficient, so that ordered thresholds are decided by bisection."""
    rank = xp.cumsum(is_pending, axis=0)
    return is_pending & (rank == (rank[-1] + 1) // 2)


def find_nonfinite_values(
    inequalities: RecessionInequalities, recession: Recession, coordinates: Coordinates
) -> Coefficients[Array]:
    """Return the non-finite value of each threshold and slope: 0, inf, -inf or NaN."""
    direction = convert_location_to_user(coordinates, recession.direction)
    scales = flatten_coefficients(compute_coefficient_scales(coordinates))
    rates = flatten_coefficients(direction) / scales
    null_rates = flatten_coefficients(convert_location_to_user(coordinates, recession.null_vector)) / scales
    is_moving = xp.maximum(xp.abs(rates), xp.abs(null_rates)) > _MIN_RATE
    has_sign = xp.abs(rates) > _MIN_RATE
    signs = xp.sign(rates)
    rate_ratios = null_rates / xp.where(has_sign, rates, 1)

    index = xp.arange(len(rates))[:, None]
    # Thresholds are values at z = 0, so they are ordered only if there is no z.
    has_ordered_thresholds = inequalities.problem.is_cumulative and coordinates.layout.z_count == 0
    is_ordered_threshold = (index < len(direction.thresholds)) & has_ordered_thresholds
    initial_slack = xp.where(
        recession.is_diverging, xp.maximum(inequalities.evaluate(recession.direction), _MIN_SLACK), 1
    )

    def find_equivalent(is_target: CoefficientArray, is_infinite: BatchArray) -> CoefficientArray:
        """Return the coefficients whose answer follows from the target's."""

        def get_target_value(values: Array) -> BatchArray:
            return xp.where(is_target, values, 0).sum(0)

        # Two coefficients with the same ratio of rates along two generic directions are proportional along all.
        ratio_difference = xp.abs(rate_ratios - get_target_value(rate_ratios))
        is_proportional = ratio_difference <= _PROPORTIONALITY_TOLERANCE * (1 + xp.abs(rate_ratios))
        # A threshold is beyond the target if it lies further from it in the direction in which both move.
        is_beyond = (index - get_target_value(index)).astype(signs.dtype) * signs > 0
        # If the target must diverge, so must those beyond it. If it need not, neither need the others.
        shares_answer = xp.where(is_infinite, is_beyond, ~is_beyond)
        are_both_thresholds = is_ordered_threshold & (is_target & is_ordered_threshold).any(0)
        is_implied = are_both_thresholds & (signs == get_target_value(signs)) & shares_answer
        return is_target | is_proportional | is_implied

    def advance_search(state: _SignSearch) -> _SignSearch:
        is_target = _select_median_pending(state.is_pending)
        user_gradient = unflatten_coefficients(xp.where(is_target, signs / scales, 0), direction)
        gradient = convert_gradient_to_solver(coordinates, recession.direction, user_gradient)
        result = _take_affine_scaling_step(inequalities, recession.is_diverging, gradient, state)
        is_decided = result.is_finished & state.is_pending & find_equivalent(is_target, result.is_infinite)
        return _SignSearch(
            is_pending=state.is_pending & ~is_decided,
            is_infinite=state.is_infinite | (is_decided & result.is_infinite),
            slack=xp.where(result.is_finished, initial_slack, result.slack),
            initial_rate=result.initial_rate,
            step_count=xp.where(result.is_finished, 0, state.step_count + 1),
            program_count=xp.where(result.is_finished, state.program_count + 1, state.program_count),
        )

    def is_running(state: _SignSearch) -> BatchArray:
        return state.is_pending.any(0) & (state.program_count < _MAX_PROGRAMS)

    zero_count = xp.zeros(recession.is_separated.shape, "int32")
    initial_state = _SignSearch(
        is_pending=has_sign,
        is_infinite=xp.zeros_like(has_sign),
        slack=initial_slack,
        initial_rate=xp.zeros_like(initial_slack[0]),
        step_count=zero_count,
        program_count=zero_count,
    )
    is_infinite = batched_ops.run_masked_loop(is_running, advance_search, initial_state).is_infinite
    values_if_moving = xp.where(is_infinite, signs * xp.inf, xp.nan)
    return unflatten_coefficients(xp.where(is_moving, values_if_moving, 0), direction)


def mark_diverging_dispersion(solution: Solution, diagnostics: ConvergenceDiagnostics) -> Solution:
    """Set the non-finite values of a fit with a scale or random effects that has no regular maximum.

    As a heuristic, the standardised SDs that are at least half the largest are infinite if an SD diverges; otherwise
    such entries of zeta are. Every coefficient that was finite gets NaN. The solver's point is left where it stopped.
    """
    nonfinite_values = jax.tree.map(
        lambda nonfinite: xp.where(diagnostics.is_regular | (nonfinite != 0), nonfinite, xp.nan),
        solution.nonfinite_values,
    )
    if not isinstance(nonfinite_values, Extended):
        return solution
    if nonfinite_values.zeta is not None:
        zeta = solution.vector.shared[solution.coordinates.layout.zeta]
        is_large = xp.abs(zeta) >= xp.abs(zeta).max(0) / 2
        is_infinite = diagnostics.is_diverging & ~diagnostics.is_sd_diverging & is_large
        nonfinite_values = nonfinite_values._replace(
            zeta=xp.where(is_infinite, xp.sign(zeta) * xp.inf, nonfinite_values.zeta)
        )
    if nonfinite_values.group_sd is not None:
        layout = solution.coordinates.layout
        sd, _ = compute_dispersion(build_factor(layout.groupings, solution.vector.shared[layout.group_factor]))
        is_infinite = (diagnostics.is_sd_diverging & (sd >= sd.max(0) / 2)).reshape(nonfinite_values.group_sd.shape)
        nonfinite_values = nonfinite_values._replace(group_sd=xp.where(is_infinite, xp.inf, nonfinite_values.group_sd))
    return solution._replace(nonfinite_values=nonfinite_values)
