"""What the objectives with a dense information matrix have in common."""

import dataclasses

from ppojax.core.kernels.backend import xp
from ppojax.core.linalg.bordered import LinearSolution, ParameterVector
from ppojax.core.linalg.dense import DenseMatrix
from ppojax.core.objectives import local_maxima
from ppojax.core.objectives.base import ConvergenceDiagnostics, InverseInformation, ModelObjective
from ppojax.core.parameters.user_scale import UserCoefficients
from ppojax.core.parameters.variances import compute_dense_variances
from ppojax.core.solvers.objective import NewtonStep


@dataclasses.dataclass(frozen=True)
class DenseSolveObjective(ModelObjective):
    """An objective whose information is a `DenseMatrix`. It need not be concave."""

    def make_empty_step(self, template: ParameterVector) -> NewtonStep:
        flat = template.flatten()
        square = xp.zeros((len(flat), *flat.shape), flat.dtype)
        return NewtonStep(
            matrix=DenseMatrix(entries=square, shift=square[0, 0]),
            gradient=template,
            solution=LinearSolution(step=template, coupling=square[:0], schur_inverse_factor=square, pivots=template),
        )

    def make_alternative_starts(self, start: ParameterVector, has_line_search: bool) -> list[ParameterVector]:
        return local_maxima.make_alternative_starts(self, start, has_line_search)

    def diagnose_convergence(self, point: ParameterVector, step: NewtonStep) -> ConvergenceDiagnostics:
        return local_maxima.diagnose_convergence(self, point, step)

    def invert_information(self, step: NewtonStep, *, stable: bool = True) -> InverseInformation:
        return InverseInformation(step, block_factors=None)  # a dense solve has already factorised the whole inverse

    def compute_variances(self, point: ParameterVector, inverse: InverseInformation) -> UserCoefficients:
        return compute_dense_variances(self.coordinates, point, inverse.step.solution.schur_inverse_factor)
