"""The expected information of a cumulative model, from every row at every cutpoint. It has the bordered form."""

from typing import NamedTuple

from ppojax.core.kernels import batched_ops
from ppojax.core.kernels.backend import xp
from ppojax.core.kernels.cutpoint_grid import GridArray, compute_grid_predictors
from ppojax.core.kernels.matmul_reductions import sum_cutpoints
from ppojax.core.kernels.stages import run_as_kernel
from ppojax.core.linalg.bordered import BorderedMatrix, ParameterVector
from ppojax.core.model.links import get_link
from ppojax.core.model.row_derivatives import compute_density_and_slope
from ppojax.core.objectives.hessian import arrange_system
from ppojax.core.objectives.problem import Problem
from ppojax.core.solvers.objective import ConstraintTerms

_MIN_GAP = 1e-7  # a level of probability 0 would have infinite information


class ExpectedTerms(NamedTuple):
    """The model's distribution for each row, and the expected information of one observation there."""

    density: GridArray  # at the K - 1 cutpoints
    density_slope: GridArray  # at those and at the two infinite ends
    inverse_probability: GridArray  # of the K levels
    cutpoint_curvature: GridArray
    gap_curvature: GridArray  # of the K - 2 interior levels


@run_as_kernel
def _zero_infinite_ends(values: GridArray, is_finite: GridArray) -> GridArray:
    return xp.where(is_finite, values, 0)


@run_as_kernel
def _compute_inverse_probabilities(below: GridArray, above: GridArray, density: GridArray) -> GridArray:
    """Return the inverse of each level's probability, from whichever tail is smaller and so more accurate."""
    probability = xp.where(below[:, :-1] > 0.5, -xp.diff(above, axis=1), xp.diff(below, axis=1))
    floor = _MIN_GAP * xp.minimum(density[:, 1:], density[:, :-1]) + xp.finfo(density.dtype).tiny ** 0.5
    return 1 / xp.maximum(probability, floor)


@run_as_kernel
def _compute_cutpoint_curvature(density: GridArray, inverse_probability: GridArray) -> GridArray:
    level_scores = xp.diff(density, axis=1) * inverse_probability
    return -density[:, 1:-1] * xp.diff(level_scores, axis=1)


def compute_expected_terms(problem: Problem, link: str, point: ParameterVector) -> ExpectedTerms:
    is_finite = batched_ops.pad_level_axis(~problem.is_fixed.local[0], 1, 1)
    predictors, is_finite = compute_grid_predictors(
        problem.rows, problem.get_cutpoint_coefficients(point), problem.get_shared_slopes(point), is_finite
    )
    tails = get_link(link).tails(predictors)
    density, density_slope = compute_density_and_slope(link, predictors)
    density = _zero_infinite_ends(density, is_finite)
    density_slope = _zero_infinite_ends(density_slope, is_finite)

    # The first entry of the grid stands for minus infinity, and any other that is not finite for plus infinity.
    upper_tail_at_ends = (xp.arange(predictors.shape[1]) == 0)[:, None].astype(predictors.dtype)
    below = xp.where(is_finite, tails[0], 1 - upper_tail_at_ends)
    above = xp.where(is_finite, tails[1], upper_tail_at_ends)
    inverse_probability = _compute_inverse_probabilities(below, above, density)

    finite_density = density[:, 1:-1]
    return ExpectedTerms(
        density=finite_density,
        density_slope=density_slope,
        inverse_probability=inverse_probability,
        cutpoint_curvature=_compute_cutpoint_curvature(density, inverse_probability),
        gap_curvature=finite_density[:, 1:] * finite_density[:, :-1] * inverse_probability[:, 1:-1],
    )


def sum_expected_information(
    problem: Problem, expected: ExpectedTerms, constraints: ConstraintTerms | None = None
) -> BorderedMatrix:
    """Return the expected information of all the rows, plus the curvature of the `constraints`."""
    rows = problem.rows
    weights = rows.weights[:, None]
    no_gradient = xp.zeros_like(expected.cutpoint_curvature)
    sums = sum_cutpoints(no_gradient, weights * expected.cutpoint_curvature, weights * expected.gap_curvature, rows)
    return arrange_system(problem, sums, constraints)[0]
