"""A normal prior in the solver's coordinates, as extra rows of a least-squares problem (Theil and Goldberger 1961).

Each *penalty row* is a linear function of the parameters, of unit length, with a prior mean and a precision. The row of
a free column of z is repeated at every cutpoint. So the rows' values have the shape of a `ParameterVector`, and the
Hessian keeps its bordered form.
"""

from typing import Annotated, NamedTuple

import jax
import numpy as np
from jax import Array

from ppojax.core.data.model_data import ModelData
from ppojax.core.kernels import batched_ops, row_ops
from ppojax.core.kernels.backend import lax, set_entries, xp
from ppojax.core.kernels.shapes import BatchArray
from ppojax.core.linalg.bordered import BorderedMatrix, ParameterVector
from ppojax.core.parameters.coordinates import Coordinates
from ppojax.core.parameters.user_scale import compute_shared_slope_maps

type BorderedSystem = tuple[BorderedMatrix, ParameterVector]  # minus a Hessian, and a gradient

# The curvature that enforces an equality constraint. Both its violation and the rounding error are then about 1e-8.
CONSTRAINT_PENALTY = 1e7


class Penalty(NamedTuple):
    """Minus the log prior is half of ``sum(precision * (mean - evaluate_rows(vector))**2)``."""

    local: Annotated[Array, "free, m, batch"]  # a repeated row's coefficients on its cutpoint's parameters
    coupling: Annotated[Array, "free, q, batch"]  # its coefficients on the shared parameters
    shared: Annotated[Array, "rows, q, batch"]  # the rows that involve shared parameters only
    mean: ParameterVector
    precision: ParameterVector

    def evaluate_rows(self, vector: ParameterVector) -> ParameterVector:
        shared = vector.shared[:, None]
        repeated_values = batched_ops.multiply_matrices(self.local[:, :, None], vector.local[:, None])[:, 0]
        repeated_values = repeated_values + batched_ops.multiply_matrices(self.coupling, shared)
        return ParameterVector(repeated_values, batched_ops.multiply_matrices(self.shared, shared)[:, 0])

    def compute_residuals(self, vector: ParameterVector) -> ParameterVector:
        return self.mean.add_scaled(-1.0, self.evaluate_rows(vector))

    def apply_precision(self, values: ParameterVector) -> ParameterVector:
        return jax.tree.map(xp.multiply, self.precision, values)

    def compute_quadratic_form(self, values: ParameterVector) -> BatchArray:
        return values.dot(self.apply_precision(values))

    def compute_log_prior(self, vector: ParameterVector) -> BatchArray:
        """Return the log density at `vector`, up to a constant, divided by the total weight."""
        return -self.compute_quadratic_form(self.compute_residuals(vector)) / 2

    def add_row_quadratics(
        self, system: BorderedSystem, gradient: ParameterVector, curvature: ParameterVector
    ) -> BorderedSystem:
        """Add to `system` a quadratic in each row's value, with this `gradient` and `curvature`."""
        matrix, right_side = system
        all_rows = xp.concatenate([self.coupling, self.shared])

        def sum_over_cutpoints(values: ParameterVector) -> Array:
            return xp.concatenate([values.local.sum(1), values.shared])[:, None]

        weighted_local = self.local[:, :, None] * curvature.local[:, None]
        matrix = matrix._replace(
            diagonal=matrix.diagonal + batched_ops.multiply_transposed(weighted_local, self.local[:, :, None]),
            border=matrix.border + batched_ops.multiply_transposed(weighted_local, self.coupling[:, :, None]),
            corner=matrix.corner + batched_ops.multiply_transposed(all_rows * sum_over_cutpoints(curvature), all_rows),
        )
        return matrix, ParameterVector(
            local=right_side.local + batched_ops.contract_first_axis(self.local[:, :, None], gradient.local[:, None]),
            shared=right_side.shared + batched_ops.contract_first_axis(all_rows, sum_over_cutpoints(gradient)),
        )

    def add_log_prior(self, system: BorderedSystem, vector: ParameterVector) -> BorderedSystem:
        """Add to `system` the curvature of the log prior, and its gradient at `vector`."""
        return self.add_row_quadratics(system, self.apply_precision(self.compute_residuals(vector)), self.precision)


def _compute_row_norms(*blocks: Array) -> Array:
    """Return the norm of each row of the `blocks` side by side, or 1 for a row of zeros."""
    squared_norms = sum((block**2).sum(1) for block in blocks)
    return xp.sqrt(xp.where(squared_norms > 0, squared_norms, 1))


def _compute_z_variances(data: ModelData, coordinates: Coordinates, columns: np.ndarray) -> Array:
    """Return the mean squared distance of these `columns` of z from their centres, or 1 where that is 0."""
    centred = data.rows.z.transpose(2, 0, 1)[columns] - coordinates.centre[columns, :, None]
    variances = row_ops.sum_over_rows(data.rows.weights * centred**2) / coordinates.total_weight
    variances = lax.stop_gradient(variances)
    return xp.where(variances > 0, variances, 1)


def make_penalty(
    data: ModelData, coordinates: Coordinates, is_fixed: ParameterVector
) -> tuple[Penalty, ParameterVector]:
    """Return the penalty of `data.prior`, and `is_fixed` without the parameters that this prior determines."""
    assert data.prior is not None
    layout = coordinates.layout
    free = np.array(layout.free_columns, int)
    scored = np.array(layout.scored_columns, int)
    # The prior's table has a row for the departures (or tau) of each column of z, and then one for each slope.
    mean = data.prior[..., 0].T
    precision = data.prior[..., 1].T ** -2 / coordinates.total_weight
    slope_map, tau_map = compute_shared_slope_maps(coordinates)

    # A repeated row is a free column's slope at one cutpoint, minus the column's common slope if it has one.
    local = -coordinates.basis[: layout.local_count, 1 + free].swapaxes(0, 1)
    repeated_mean = mean[layout.z_count + free]
    repeated_precision = precision[layout.z_count + free]
    common_slope_map = xp.zeros_like(slope_map[free])
    if layout.common_slope_count:
        is_pooled = precision[free] > 0
        variances = _compute_z_variances(data, coordinates, free)
        selection = xp.eye(len(free), len(is_fixed.shared), layout.common_slopes.start, dtype=mean.dtype)
        common_slope_map = xp.where(is_pooled[:, None], selection[..., None] / xp.sqrt(variances)[:, None], 0)
        departure_precision = xp.minimum(precision[free], CONSTRAINT_PENALTY * variances)
        repeated_mean = xp.where(is_pooled, 0, repeated_mean)
        repeated_precision = xp.where(is_pooled, departure_precision, repeated_precision)
    coupling = slope_map[free] - common_slope_map

    # The other rows are each tau, and each slope that all cutpoints share.
    shared = xp.concatenate([tau_map, set_entries(slope_map, free, common_slope_map)])
    table_indices = np.r_[scored[layout.tau_owners], layout.z_count : len(mean)]

    repeated_norms = _compute_row_norms(local, coupling)
    shared_norms = _compute_row_norms(shared)
    precisions = ParameterVector(
        local=xp.where(is_fixed.local[:1], 0, (repeated_precision * repeated_norms**2)[:, None]),
        shared=xp.where((shared != 0).any(1), precision[table_indices] * shared_norms**2, 0),
    )
    means = ParameterVector(
        local=xp.broadcast_to((repeated_mean / repeated_norms)[:, None], precisions.local.shape),
        shared=mean[table_indices] / shared_norms,
    )
    penalty = Penalty(
        local=local / repeated_norms[:, None],
        coupling=coupling / repeated_norms[:, None],
        shared=shared / shared_norms[:, None],
        mean=means,
        precision=precisions,
    )
    has_prior = ((shared != 0) & (precisions.shared > 0)[:, None]).any(0)
    is_common_slope = (common_slope_map != 0).any(0)
    return penalty, is_fixed._replace(shared=is_fixed.shared & ~(has_prior | is_common_slope))
