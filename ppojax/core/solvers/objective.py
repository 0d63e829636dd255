"""What a solver requires of the function that it maximises.

Every array has a batch axis, and each data set along it is an independent problem. The constraints are linear
inequalities ``slack(point) > 0``. In an ordinal model, a slack is the gap between two adjacent linear predictors.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from ppojax.core.kernels.shapes import BatchArray, ConstraintArray
from ppojax.core.linalg.bordered import LinearSolution, ParameterVector, SymmetricMatrix


class ConstraintTerms(NamedTuple):
    """A quadratic to add to the objective for each constraint, such as the expansion of a barrier or a penalty.

    If a slack changes by d, its term is ``gradient * d - curvature * d**2 / 2``.
    """

    gradient: ConstraintArray
    curvature: ConstraintArray


class LineSearchFunction(NamedTuple):
    """The objective along ``point + length * step``.

    Attributes:
        value: the objective at length 0.
        compute_increase: maps a length to the objective there, minus `value`.
        inverse_max_step: the reciprocal of the length at which the objective has a pole, where it becomes -inf. It
            is 0 or negative if there is no such length.
        relative_gradient_change: the largest relative change that the full step makes in the gradient of any one
            term of the objective.
    """

    value: BatchArray
    compute_increase: Callable[[BatchArray], BatchArray]
    inverse_max_step: BatchArray
    relative_gradient_change: BatchArray


class QuadraticModel[Matrix: SymmetricMatrix](NamedTuple):
    """The second-order expansion ``gradient' step - step' matrix step / 2`` of an objective around a point.

    Attributes:
        matrix: minus the Hessian, or a positive definite substitute for it.
        gradient: the gradient.
        make_line_search: maps a step to the objective along it. It may be None in a model that was built without
            constraint terms, because the only policy with a line search always supplies them.
    """

    matrix: Matrix
    gradient: ParameterVector
    make_line_search: Callable[[ParameterVector], LineSearchFunction] | None


class Objective(Protocol):
    """A function to maximise under linear constraints."""

    @property
    def is_concave(self) -> bool:
        """Whether the function is concave, so that a local maximum is global."""

    @property
    def must_be_positive(self) -> ConstraintArray:
        """A mask of the slacks that must stay positive."""

    @property
    def is_constrained(self) -> ConstraintArray:
        """A mask of those that the solver must enforce. The objective itself tends to -inf as any other tends to 0."""

    def compute_value(self, point: ParameterVector, /) -> BatchArray:
        """Return the function's value at a feasible `point`."""

    def compute_slacks(self, point: ParameterVector) -> ConstraintArray:
        """Return the slacks at `point`. They are linear in it, so for a step this returns their changes."""

    def build_quadratic_model(
        self, point: ParameterVector, constraints: ConstraintTerms | None = None
    ) -> QuadraticModel:
        """Return the expansion around `point` of the objective plus `constraints`."""

    def compute_step_norm(self, step: ParameterVector) -> BatchArray:
        """Return the size of `step`, in units such that a step of size 1 changes the curvature substantially."""

    def compute_exact_curvature(self, step: ParameterVector) -> BatchArray | float:
        """Return the contribution to ``step' matrix step`` of the terms that are exactly quadratic, such as a prior."""


class NewtonStep[Matrix: SymmetricMatrix](NamedTuple):
    """The linear system ``matrix @ step = gradient``, and its solution."""

    matrix: Matrix
    gradient: ParameterVector
    solution: LinearSolution

    @staticmethod
    def from_system[SystemMatrix: SymmetricMatrix](
        matrix: SystemMatrix, gradient: ParameterVector, stable: bool = True
    ) -> NewtonStep[SystemMatrix]:
        """Solve the system. See `SymmetricMatrix.solve` for `stable`."""
        return NewtonStep(matrix=matrix, gradient=gradient, solution=matrix.solve(gradient, stable=stable))

    @property
    def decrement(self) -> BatchArray:
        """The squared Newton decrement: twice the increase that the quadratic model predicts for the full step."""
        return self.gradient.dot(self.solution.step)
