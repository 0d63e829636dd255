"""Maximisation from several starts, for an objective that may have several local maxima."""

from collections.abc import Callable

import jax
from jax import Array

from ppojax.core.kernels import batched_ops
from ppojax.core.kernels.backend import lax, xp
from ppojax.core.kernels.shapes import BatchArray
from ppojax.core.linalg.bordered import ParameterVector
from ppojax.core.objectives.base import ModelObjective
from ppojax.core.objectives.initial_values import interpolate_points
from ppojax.core.solvers.newton import SolverState

_INTERIOR_FRACTION = 1e-3  # of the way back to the start, which moves a point off any constraint
_CONVERGENCE_BONUS = 1e-9  # in the mean log-likelihood; it breaks ties in favour of a run that converged


def maximise_multistart(
    objective: ModelObjective,
    run_solver: Callable[[ModelObjective, ParameterVector], SolverState],
    start: ParameterVector,
    *,
    has_line_search: bool,
) -> SolverState:
    """Run the solver from `start` and from the objective's alternative starts, and return the highest maximum.

    Unless the solver `has_line_search`, a run may fail short of the highest maximum. The result then counts as
    converged only if every run did.
    """
    alternative_starts = objective.make_alternative_starts(start, has_line_search)
    if not alternative_starts:
        return run_solver(objective, start)

    def run_stage(start: ParameterVector, is_scale_fixed: Array) -> tuple[ParameterVector, SolverState]:
        """Return the start of the next stage, and this stage's result."""
        state = run_solver(objective.fix_shared_parameters(objective.problem.layout.zeta, is_scale_fixed), start)
        near_maximum = interpolate_points(state.point, start, _INTERIOR_FRACTION)
        return batched_ops.select_tree(state.converged, near_maximum, start), state

    def run_from_start(start: ParameterVector) -> tuple[SolverState, BatchArray]:
        """Fix any zeta at first, so that a poor location cannot move it toward another maximum. Then free it."""
        if objective.problem.s is None:
            state = run_solver(objective, start)
        else:
            _, both_states = lax.scan(run_stage, start, xp.array([True, False]))
            state = jax.tree.map(lambda both: both[1], both_states)
        value = objective.compute_value(state.point) + xp.where(state.converged, _CONVERGENCE_BONUS, 0)
        return state, xp.where(xp.isnan(value), -xp.inf, value)

    starts = jax.tree.map(lambda *blocks: xp.stack(blocks), start, *alternative_starts)
    states, values = lax.map(run_from_start, starts)
    best_index = xp.argmax(values, axis=0).astype("int32")
    best = jax.tree.map(lambda runs: lax.select_n(xp.broadcast_to(best_index, runs.shape[1:]), *runs), states)
    return best if has_line_search else best._replace(converged=states.converged.all(0))
