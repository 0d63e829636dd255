"""Directions along which the likelihood is constant, so that the data do not identify the coefficients that move.

In a cumulative model it is constant over a finite range, between two order constraints. An example is a varying slope
at a cutpoint where no adjacent row has a non-zero z. No recession direction moves that slope, since it would make
curves cross. In a continuation-ratio model it is constant everywhere, for a slope at a cutpoint that only rows with
equal z reach.
"""

import jax

from ppojax.core.fitting.separation import (
    REDUNDANT_PIVOT,
    RecessionInequalities,
    make_generic_vector,
    project_onto_null_space,
)
from ppojax.core.fitting.solution import Solution
from ppojax.core.kernels.backend import xp
from ppojax.core.kernels.shapes import BatchArray, ConstraintArray
from ppojax.core.linalg.bordered import ParameterVector
from ppojax.core.objectives.margin_maps import MarginMap
from ppojax.core.objectives.problem import Problem
from ppojax.core.parameters.user_scale import (
    compute_coefficient_scales,
    convert_direction_to_user,
    convert_location_to_user,
)

_MIN_CHANGE = 1e-6  # of a gap or a coefficient that moves, along a direction of order 1
_MAX_RESIDUAL = 1e-9  # the change in what should be constant, relative to the change in the gaps
_DIRECTION_WEIGHT = 0.618  # any number that is unlikely to cancel an entry of the null vector


def _find_null_vector(inequalities: RecessionInequalities) -> tuple[ParameterVector, ParameterVector]:
    """Return a generic direction that changes none of the `inequalities`, and the pivots of their normal equations."""
    generic_vector = make_generic_vector(inequalities.problem.is_fixed, inequalities.inverse_norms.dtype)
    return project_onto_null_space(inequalities, inequalities.is_present, generic_vector)


def fix_unidentified(problem: Problem, margin_map: MarginMap) -> tuple[Problem, ParameterVector]:
    """Fix enough parameters that the rows identify the others. Also return a flat direction, or 0 if there is none."""
    direction, pivots = _find_null_vector(RecessionInequalities.from_problem(problem, margin_map))
    is_fixed = jax.tree.map(lambda mask, values: mask | (values <= REDUNDANT_PIVOT), problem.is_fixed, pivots)
    is_flat = pivots.find_minimum() <= REDUNDANT_PIVOT
    return problem._replace(is_fixed=is_fixed), jax.tree.map(lambda values: xp.where(is_flat, values, 0), direction)


def find_bounded_flat_direction(problem: Problem, margin_map: MarginMap, is_active: ConstraintArray) -> ParameterVector:
    """Return a direction that moves a gap while every row, prior and active constraint is constant, or 0."""
    inequalities = RecessionInequalities.from_problem(problem._replace(is_constrained=is_active), margin_map)
    direction, _ = _find_null_vector(inequalities)
    gap_change = xp.where(problem.is_constrained, xp.abs(problem.compute_gaps(direction)), 0).max((0, 1))
    residual = xp.abs(inequalities.evaluate(direction)).max(0)
    is_flat = (gap_change > _MIN_CHANGE) & (residual < _MAX_RESIDUAL * gap_change)
    return jax.tree.map(lambda values: xp.where(is_flat, values / gap_change, 0), direction)


def mark_unidentified(solution: Solution, direction: ParameterVector, is_bounded: bool) -> tuple[Solution, BatchArray]:
    """Give the value NaN to each coefficient that the flat `direction` moves. Also return whether it is not 0.

    If the direction `is_bounded`, it cannot stop a coefficient from diverging, so an infinite one keeps its value.
    """
    coordinates = solution.coordinates
    rates = convert_location_to_user(coordinates, direction)
    scales = compute_coefficient_scales(coordinates)
    nonfinite_values = {}
    for name, rate, scale in zip(rates._fields, rates, scales):
        nonfinite = getattr(solution.nonfinite_values, name)
        is_unidentified = xp.abs(rate) > _MIN_CHANGE * scale
        if is_bounded:
            is_unidentified = is_unidentified & (nonfinite == 0)
        nonfinite_values[name] = xp.where(is_unidentified, xp.nan, nonfinite)
    null_vector = jax.tree.map(
        lambda old, rate: old + _DIRECTION_WEIGHT * rate,
        solution.null_vector,
        convert_direction_to_user(coordinates, direction),
    )
    solution = solution._replace(
        nonfinite_values=solution.nonfinite_values._replace(**nonfinite_values), null_vector=null_vector
    )
    return solution, (direction.flatten() != 0).any(0)
