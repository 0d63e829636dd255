"""The curvature with which the final information matrix enforces each active constraint."""

from jax import Array

from ppojax.core.kernels import batched_ops
from ppojax.core.kernels.backend import xp
from ppojax.core.kernels.shapes import ConstraintArray
from ppojax.core.linalg.bordered import ParameterVector
from ppojax.core.objectives.base import ModelObjective
from ppojax.core.objectives.bordered import BorderedObjective
from ppojax.core.objectives.penalty import CONSTRAINT_PENALTY


def _sum_over_runs(values: ConstraintArray, is_active: ConstraintArray) -> ConstraintArray:
    """Sum `values` over each run of adjacent active levels at one point. A level's own value counts twice."""

    def accumulate_run(total: Array, value: Array, is_in_run: Array) -> Array:
        return xp.where(is_in_run, total + value, 0)

    levels_first = values.swapaxes(0, 1), is_active.swapaxes(0, 1)
    zeros = xp.zeros_like(values[:, 0])
    upward = batched_ops.scan_recurrence(accumulate_run, zeros, *levels_first)
    downward = batched_ops.scan_recurrence(accumulate_run, zeros, *levels_first, reverse=True)
    return (upward + downward).swapaxes(0, 1)


def compute_constraint_penalties(
    objective: ModelObjective, point: ParameterVector, is_active: ConstraintArray
) -> ConstraintArray:
    """Return a penalty weight for each active constraint, and 0 for the others.

    It must far exceed the rows' curvature at the cutpoints that the constraint ties together, but not so far that other
    curvature is lost in rounding. The rows' curvature is normally of order 1. At a distant value of z that many rows
    share, such as a sentinel, it grows with the squared distance of that value, and is at most that.
    """
    problem = objective.problem
    if not problem.has_varying_slopes or not problem.is_cumulative:
        return xp.where(is_active, CONSTRAINT_PENALTY, xp.zeros((), point.local.dtype))
    # Only the order of magnitude matters, so the location's curvature serves for any objective.
    location = BorderedObjective(problem, objective.coordinates, objective.link)
    _, cutpoint_curvature, *_ = location.sum_row_derivatives(point, include_gap=True)
    by_cutpoint = cutpoint_curvature[:, : len(problem.points)]
    by_level = batched_ops.pad_level_axis(by_cutpoint, 1, 0) + batched_ops.pad_level_axis(by_cutpoint, 0, 1)
    curvature = batched_ops.einsum("ipb,ijkb,jpb->pkb", problem.points, by_level, problem.points)
    squared_distance = problem.points[0, :, None] ** -2
    curvature = _sum_over_runs(xp.minimum(curvature, squared_distance), is_active)
    return xp.where(is_active, CONSTRAINT_PENALTY * xp.fmax(curvature, 1), 0)
