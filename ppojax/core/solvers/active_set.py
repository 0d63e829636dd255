"""Damped Newton steps with an active set (Nocedal and Wright 2006, 16.5), enforced by an augmented Lagrangian (17.3).

A constraint becomes active when a full step would violate it. The objective then gains the terms

    multiplier * residual - penalty_weight * residual**2 / 2,

where the residual is the constraint's slack minus a tiny positive target. Each iteration updates the multiplier, and
the constraint becomes inactive again if the multiplier falls to 0. So the positive multipliers are the active set.

This reaches a regular optimum on the boundary in half the iterations of the barrier policy. It has no safeguards: a
data set whose optimum it cannot verify is left to the barrier policy.

The constraints are (points, K, batch) arrays. Those of one level, at different points, compete: only the first that a
step violates becomes active, together with any exact duplicates of it.
"""

import dataclasses
from typing import Protocol, cast

from ppojax.core.kernels import constraint_ops
from ppojax.core.kernels.backend import lax, xp
from ppojax.core.kernels.shapes import CONSTRAINT_AXES, BatchArray, ConstraintArray, LevelArray
from ppojax.core.linalg.bordered import ParameterVector, SymmetricMatrix
from ppojax.core.solvers.damped import DampedPolicy, DampedState, StepGeometry
from ppojax.core.solvers.newton import SolverState, StepResult
from ppojax.core.solvers.objective import ConstraintTerms, NewtonStep, Objective, QuadraticModel

_DUPLICATE_RATIO = 1 - 1e-9  # constraints are duplicates if the ratio of their relative slack changes exceeds this
_INITIAL_MULTIPLIER = 1e-30  # marks a constraint as active until the next step estimates its multiplier

# These three are free of a constraint's units. They apply to its slack times the square root of its penalty parameter,
# and to its multiplier divided by that square root.
_TARGET_SLACK = 3e-11  # the slack of an active constraint; above 0, so that rounding error leaves it feasible
_MULTIPLIER_TOLERANCE = _TARGET_SLACK / 5  # the multipliers have converged when they change by less
_MIN_STRICT_MULTIPLIER = 1e-8  # a larger multiplier is distinguishable from 0


class ActiveSetObjective(Objective, Protocol):
    """What the active-set policy requires in addition to `Objective`."""

    @property
    def penalty_parameter(self) -> ConstraintArray:
        """The curvature of each constraint's quadratic penalty, which is large enough to fix its slack."""

    def compute_information(
        self, point: ParameterVector, constraints: ConstraintTerms
    ) -> tuple[SymmetricMatrix, ParameterVector]:
        """Return minus the Hessian, and the gradient, of the objective plus `constraints`."""

    def is_pole_reached(self, point: ParameterVector, step: ParameterVector, changes: LevelArray, /) -> LevelArray:
        """Return whether `step` takes the objective to -inf no later than it takes a slack of each level to 0.

        `changes` holds the relative change in that slack over the full step.
        """


def compute_penalty_weights(objective: ActiveSetObjective, multipliers: ConstraintArray) -> ConstraintArray:
    """Return each constraint's penalty weight: 0 if it is inactive. A level's active constraints share one penalty."""
    return constraint_ops.split_among_active(objective.penalty_parameter, multipliers > 0, multipliers.dtype)


def has_strict_complementarity(objective: ActiveSetObjective, multipliers: ConstraintArray) -> BatchArray:
    """Return whether the multiplier of every active constraint is distinguishable from 0.

    A constraint with a tiny multiplier may really be inactive, or may be all that fixes a flat direction.
    """
    is_active = multipliers > 0
    active_counts = is_active.sum(0).astype(multipliers.dtype)
    scaled_multipliers = multipliers * active_counts / xp.sqrt(objective.penalty_parameter)
    return (~is_active | (scaled_multipliers > _MIN_STRICT_MULTIPLIER)).all(CONSTRAINT_AXES)


@dataclasses.dataclass(frozen=True)
class _ActiveFace:
    """The `StepGeometry` of the face of the feasible region on which the active slacks are fixed."""

    objective: ActiveSetObjective
    penalty_weights: ConstraintArray

    @property
    def must_be_positive(self) -> ConstraintArray:
        """Only the inactive constraints limit the step length."""
        return self.objective.must_be_positive & (self.penalty_weights == 0)

    @property
    def is_constrained(self) -> bool:
        """False, so that an infeasible step adds nothing to the stall count. It activates a constraint instead."""
        return False

    def compute_slacks(self, point: ParameterVector) -> ConstraintArray:
        return self.objective.compute_slacks(point)

    def compute_step_norm(self, step: ParameterVector) -> BatchArray:
        return self.objective.compute_step_norm(step)

    def compute_exact_curvature(self, step: ParameterVector) -> BatchArray:
        """Return the objective's exact curvature plus that of the penalties, which are exactly quadratic too."""
        penalty_curvature = (self.penalty_weights * self.compute_slacks(step) ** 2).sum(CONSTRAINT_AXES)
        return self.objective.compute_exact_curvature(step) + penalty_curvature


def _compute_constraint_residuals(objective: ActiveSetObjective, point: ParameterVector) -> ConstraintArray:
    """Return each slack minus the value at which an active constraint fixes it."""
    return objective.compute_slacks(point) - _TARGET_SLACK / xp.sqrt(objective.penalty_parameter)


def _find_blocking_constraints(
    face: _ActiveFace, point: ParameterVector, direction: ParameterVector, slack_changes: ConstraintArray
) -> ConstraintArray:
    """Return a mask of the constraints to activate: in each level, the first that the full step would violate.

    A constraint is not needed if the objective reaches a pole first, because the pole keeps its slack positive.
    """
    is_inactive = face.must_be_positive & face.objective.is_constrained
    relative_changes = xp.where(is_inactive, slack_changes / xp.abs(face.compute_slacks(point)), 0)
    fastest_decrease = relative_changes.min(0) * _DUPLICATE_RATIO
    is_blocking = (relative_changes < -1) & (relative_changes <= fastest_decrease)
    # The search for a pole is a pass over the rows, so it runs only when it can matter.
    return lax.cond(
        is_blocking.any(),
        lambda: is_blocking & ~face.objective.is_pole_reached(point, direction, fastest_decrease),
        lambda: is_blocking,
    )


def _update_multipliers(
    face: _ActiveFace, multipliers: ConstraintArray, point: ParameterVector, direction: ParameterVector
) -> ConstraintArray:
    """Return the first-order multiplier estimates after the full step, with the blocking constraints activated."""
    slack_changes = face.compute_slacks(direction)
    is_blocking = _find_blocking_constraints(face, point, direction, slack_changes)
    next_residuals = _compute_constraint_residuals(face.objective, point) + slack_changes
    estimates = multipliers - face.penalty_weights * next_residuals
    return constraint_ops.project_multipliers(estimates, is_blocking, _INITIAL_MULTIPLIER)


def _get_multipliers(state: SolverState[DampedState]) -> ConstraintArray:
    multipliers = state.policy_state.multipliers
    assert multipliers is not None  # `ActiveSetPolicy.init_state` sets them
    return multipliers


@dataclasses.dataclass(frozen=True)
class ActiveSetPolicy(DampedPolicy):
    """The damped policy on the augmented Lagrangian of an `ActiveSetObjective`."""

    def init_state(self, objective: Objective, start: ParameterVector) -> DampedState:
        state = super().init_state(objective, start)
        return state._replace(multipliers=xp.zeros_like(objective.compute_slacks(start)))

    def build_quadratic_model(self, objective: Objective, state: SolverState[DampedState]) -> QuadraticModel:
        objective = cast(ActiveSetObjective, objective)
        multipliers = _get_multipliers(state)
        penalty_weights = compute_penalty_weights(objective, multipliers)
        residuals = _compute_constraint_residuals(objective, state.point)
        terms = ConstraintTerms(gradient=multipliers - penalty_weights * residuals, curvature=penalty_weights)
        matrix, gradient = objective.compute_information(state.point, terms)
        return QuadraticModel(matrix=matrix, gradient=gradient, make_line_search=None)

    def take_step(
        self, objective: StepGeometry, state: SolverState[DampedState], model: QuadraticModel, step: NewtonStep
    ) -> StepResult[DampedState]:
        objective = cast(ActiveSetObjective, objective)
        multipliers = _get_multipliers(state)
        face = _ActiveFace(objective, compute_penalty_weights(objective, multipliers))
        result = super().take_step(face, state, model, step)
        next_multipliers = _update_multipliers(face, multipliers, state.point, step.solution.step)

        # Convergence requires both a small step and stable multipliers.
        scaled_changes = xp.abs(next_multipliers - multipliers) / xp.sqrt(objective.penalty_parameter)
        has_stable_multipliers = scaled_changes.sum(0).max(0) < _MULTIPLIER_TOLERANCE
        has_converged = constraint_ops.intersect_masks(result.converged, has_stable_multipliers)

        # A data set that has stopped keeps its multipliers, so that it computes the same step again.
        next_multipliers = xp.where(state.running & ~has_converged, next_multipliers, multipliers)
        policy_state = result.policy_state._replace(multipliers=next_multipliers)
        return result._replace(policy_state=policy_state, converged=has_converged)
