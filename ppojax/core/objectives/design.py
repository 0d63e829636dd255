"""A model's structure as matrices: its rows' terms, its gaps and its prior, as linear functions of all parameters.

Free slopes, scores, a basis for the thresholds and the family change only the entries of these matrices. The
parameters are in the order of `ParameterVector.flatten`.
"""

from typing import Annotated, NamedTuple

import numpy as np
from jax import Array

from ppojax.core.kernels import batched_ops, row_ops
from ppojax.core.kernels.backend import is_numpy, lax, xp
from ppojax.core.kernels.design_ops import (
    DesignArray,
    FlatMatrix,
    FlatVector,
    TermArray,
    sum_quadratic_terms,
)
from ppojax.core.kernels.shapes import ConstraintArray, RowArray
from ppojax.core.kernels.stages import make_contiguous, run_as_kernel
from ppojax.core.linalg.bordered import ParameterVector, make_fixed_parameter_penalty
from ppojax.core.linalg.dense import DenseMatrix
from ppojax.core.objectives.penalty import Penalty
from ppojax.core.objectives.problem import Problem
from ppojax.core.solvers.objective import ConstraintTerms

type CutpointMap = Annotated[Array, "1 + r, parameters, K + 1, batch"]


class DenseSystem(NamedTuple):
    """Minus the Hessian, and the gradient, of one part of an objective."""

    information: FlatMatrix
    gradient: FlatVector

    def add(self, other: DenseSystem) -> DenseSystem:
        return DenseSystem(self.information + other.information, self.gradient + other.gradient)

    def fix_parameters(self, is_fixed: ParameterVector) -> tuple[DenseMatrix, ParameterVector]:
        """Return the system as the solvers take it, in which the steps of the fixed parameters vanish."""
        matrix = DenseMatrix(entries=self.information, shift=xp.zeros(self.gradient.shape[1], self.gradient.dtype))
        if is_numpy() and not is_fixed.flatten().any():
            return matrix, is_fixed.unflatten(self.gradient)
        penalty = make_fixed_parameter_penalty(is_fixed, self.gradient.dtype)
        return matrix.add_diagonal(penalty), is_fixed.unflatten(self.gradient)


def sum_linear_terms(design: DesignArray, gradient: TermArray, curvature: TermArray) -> DenseSystem:
    """Return the system of a function with this `gradient` and diagonal `curvature` in the terms of `design`."""
    return DenseSystem(*sum_quadratic_terms(design, gradient, curvature))


class Design(NamedTuple):
    """The matrices of a `Problem`."""

    terms: DesignArray  # of the rows, without the offset; see `model/families.py`
    shift: TermArray  # the change in each term if the predictor increases by 1 at every cutpoint
    gaps: Annotated[Array, "1 + r, parameters, K, batch"]  # the coefficients of [1, z] in each level's gap
    points: Annotated[Array, "1 + r, points, batch"]  # see `Problem.points`
    penalty: Annotated[Array, "batch, parameters, 1, penalty rows"] | None

    def compute_gaps(self, vector: FlatVector) -> ConstraintArray:
        """Return each level's gap at each point of the domain."""
        coefficients = batched_ops.contract_first_axis(self.gaps.swapaxes(0, 1), vector[:, None, None])
        return batched_ops.contract_first_axis(self.points[:, :, None], coefficients[:, None])

    def sum_constraints(self, constraints: ConstraintTerms) -> DenseSystem:
        """Return the system of a quadratic in each gap. The points are summed first, since they can be many."""
        gradient = batched_ops.einsum("ipb,pkb->ikb", self.points, constraints.gradient)
        curvature = batched_ops.einsum("ipb,jpb,pkb->ijkb", self.points, self.points, constraints.curvature)
        weighted_gaps = batched_ops.einsum("ijkb,jqkb->qikb", curvature, self.gaps)
        gaps = self.gaps.swapaxes(0, 1)
        return DenseSystem(
            information=batched_ops.compute_gram(lax.collapse(gaps, 1, 3), lax.collapse(weighted_gaps, 1, 3)),
            gradient=batched_ops.einsum("qikb,ikb->qb", gaps, gradient),
        )


def _build_cutpoint_map(problem: Problem, threshold_basis: Array | None) -> CutpointMap:
    """Return the matrix of `Problem.get_cutpoint_coefficients`."""
    layout = problem.layout
    _, threshold_count, batch_size = problem.is_fixed.local.shape
    shared_count = len(problem.is_fixed.shared)
    dtype = problem.level_proportions.dtype
    if threshold_basis is None:
        basis = np.eye(threshold_count) if layout.threshold_basis is None else layout.basis_matrix
        threshold_basis = xp.asarray(basis[..., None], dtype)

    # The thresholds and each column's free slopes have the same basis.
    local_size = layout.local_count * threshold_basis.shape[1]
    columns = batched_ops.pad_level_axis(threshold_basis.swapaxes(0, 1), 1, 1)
    is_own_parameter = np.eye(1 + layout.z_count, layout.local_count, dtype=bool)[..., None, None, None]
    local_map = lax.collapse(xp.where(is_own_parameter, columns, 0), 1, 3)
    cutpoint_map = batched_ops.pad_level_axis(local_map.swapaxes(1, 2), 0, shared_count).swapaxes(1, 2)
    cutpoint_map = xp.broadcast_to(cutpoint_map, (*cutpoint_map.shape[:-1], batch_size))
    if not layout.scored_columns:
        return cutpoint_map
    is_own_column = np.arange(1 + layout.z_count)[:, None] == layout.local_count + layout.tau_owners
    tau_map = xp.where(is_own_column[..., None, None], batched_ops.pad_level_axis(problem.scores, 1, 1), 0)
    return xp.concatenate([cutpoint_map[:, : local_size + layout.tau.start], tau_map], axis=1)


def _build_terms(problem: Problem, cutpoint_map: CutpointMap) -> tuple[DesignArray, TermArray]:
    """Return `Design.terms` and `Design.shift`."""
    rows = problem.rows
    tau_count = len(problem.scores)
    leading_count = cutpoint_map.shape[1] - len(rows.x) - tau_count
    shared_columns = batched_ops.pad_level_axis(rows.x.swapaxes(0, 1), leading_count, tau_count).swapaxes(0, 1)

    def get_coefficients(coefficients: Array, cutpoints: RowArray | None) -> Array:
        if cutpoints is None:
            return coefficients[:, 1:-1].swapaxes(0, 1)[..., None]
        return row_ops.gather_by_level(coefficients, cutpoints)

    @run_as_kernel
    def get_predictors(cutpoints: RowArray | None) -> Array:
        """Return the predictors' derivatives in the parameters."""
        design = get_coefficients(cutpoint_map[0], cutpoints) + shared_columns
        for coefficients, column in zip(cutpoint_map[1:], rows.z):
            design = design + get_coefficients(coefficients, cutpoints) * column
        return design

    def get_ones(cutpoints: RowArray | None) -> Array:
        shape = (problem.level_count - 1, *rows.level.shape) if cutpoints is None else cutpoints.shape
        return xp.ones(shape, rows.weights.dtype)

    terms = run_as_kernel(problem.family.build_terms)(get_predictors, rows, problem.level_count)
    shift = problem.family.build_terms(get_ones, rows, problem.level_count)
    return make_contiguous(terms.transpose(2, 1, 0, 3)), shift.swapaxes(0, 1)


def _build_penalty_rows(penalty: Penalty, cutpoint_map: CutpointMap) -> DesignArray:
    """Return the matrix of `Penalty.evaluate_rows`, with its rows flattened."""
    local_map = cutpoint_map[: penalty.local.shape[1], :, 1:-1]
    local_size = cutpoint_map.shape[1] - penalty.shared.shape[1]
    repeated = batched_ops.einsum("fmb,mqkb->fkqb", penalty.local, local_map)
    repeated = repeated + batched_ops.pad_level_axis(penalty.coupling, local_size, 0)[:, None]
    shared = batched_ops.pad_level_axis(penalty.shared, local_size, 0)
    return xp.concatenate([lax.collapse(repeated, 0, 2), shared]).T[:, :, None]


def build_design(problem: Problem, threshold_basis: Array | None = None) -> Design:
    """Return the matrices. With a (K-1, columns, batch) `threshold_basis`, its coefficients replace the thresholds."""
    cutpoint_map = _build_cutpoint_map(problem, threshold_basis)
    terms, shift = _build_terms(problem, cutpoint_map)
    return Design(
        terms=terms,
        shift=shift,
        gaps=cutpoint_map[:, :, 1:] - cutpoint_map[:, :, :-1],
        points=problem.points,
        penalty=None if problem.penalty is None else _build_penalty_rows(problem.penalty, cutpoint_map),
    )
