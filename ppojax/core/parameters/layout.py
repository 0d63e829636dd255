"""Where each parameter lies in a `ParameterVector`. No other module derives these indices."""

import dataclasses
import functools

import jax
import numpy as np
from jax import Array

from ppojax.core.kernels import batched_ops
from ppojax.core.kernels.backend import xp
from ppojax.core.model.groupings import Groupings, count_covariance_parameters, has_lone_intercept
from ppojax.core.model.spec import Basis, Spec


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class ParameterLayout:
    """The order of the solver's parameters.

    `ParameterVector.local` holds, at each cutpoint, a threshold and then a slope for each free column of z. With a
    `threshold_basis`, it holds their coefficients on each column of that basis instead.
    `ParameterVector.shared` holds these blocks, in order. The property of the same name gives each one's slice.

    ==============  =====================================================================
    scored_slopes   b of each scored column of z, whose slope is ``b + tau * score``
    beta            the slopes of x
    common_slopes   the slope toward which a prior shrinks each free column's slopes
    zeta            the slopes of the log of the scale
    group_factor    the covariance of the random effects; see `effect_covariance.py`
    tau             tau of each scored column, for each of its sets of scores
    ==============  =====================================================================
    """

    x_count: int
    free_columns: tuple[int, ...]  # indices in z
    scored_columns: tuple[int, ...]  # indices in z
    score_counts: tuple[int, ...]  # the number of taus of each scored column
    threshold_basis: Basis | None
    common_slope_count: int
    scale_count: int
    groupings: Groupings

    @classmethod
    def from_spec(cls, spec: Spec, x_count: int, z_count: int) -> ParameterLayout:
        free_columns = tuple(spec.get_free_columns(z_count))
        return cls(
            x_count=x_count,
            free_columns=free_columns,
            scored_columns=spec.scored,
            score_counts=spec.score_counts,
            threshold_basis=spec.threshold_basis,
            common_slope_count=len(free_columns) if spec.pooled else 0,
            scale_count=spec.n_scale,
            groupings=spec.groupings,
        )

    @property
    def z_count(self) -> int:
        return len(self.free_columns) + len(self.scored_columns)

    @property
    def local_count(self) -> int:
        """The number of parameters at each cutpoint."""
        return 1 + len(self.free_columns)

    @property
    def scored_slopes(self) -> slice:
        return slice(0, len(self.scored_columns))

    @property
    def beta(self) -> slice:
        return _make_next_slice(self.scored_slopes, self.x_count)

    @property
    def common_slopes(self) -> slice:
        return _make_next_slice(self.beta, self.common_slope_count)

    @property
    def zeta(self) -> slice:
        return _make_next_slice(self.common_slopes, self.scale_count)

    @property
    def group_factor(self) -> slice:
        return _make_next_slice(self.zeta, count_covariance_parameters(self.groupings))

    @property
    def tau(self) -> slice:
        return _make_next_slice(self.group_factor, sum(self.score_counts))

    @property
    def dispersion(self) -> slice:
        """zeta and the random effects' factor. The other parameters are those of the *location*."""
        return slice(self.zeta.start, self.group_factor.stop)

    @property
    def has_dispersion(self) -> bool:
        return self.scale_count > 0 or bool(self.groupings)

    @property
    def has_lone_intercept(self) -> bool:
        return has_lone_intercept(self.groupings)

    @property
    def shared_column_count(self) -> int:
        """The number of shared parameters before tau. Each has a column in the solver's design, if only of zeros."""
        return self.tau.start

    @property
    def zero_column_count(self) -> int:
        """The number of those that multiply no predictor."""
        return self.shared_column_count - self.beta.stop

    @property
    def local_predictors(self) -> list[int]:
        """The indices in [z, x] of the predictors that have a coefficient at each cutpoint."""
        return [*self.free_columns, *self.scored_columns]

    @property
    def shared_predictors(self) -> list[int]:
        """The indices in [z, x] of the predictors that have a shared coefficient. A scored column is in both lists."""
        return [*self.scored_columns, *range(self.z_count, self.z_count + self.x_count)]

    @property
    def has_score_matrix(self) -> bool:
        """Whether some scored column has several taus."""
        return sum(self.score_counts) > len(self.score_counts)

    @functools.cached_property
    def tau_owners(self) -> np.ndarray:
        """For each tau, the index of its column among the scored ones."""
        return np.repeat(np.arange(len(self.score_counts)), np.array(self.score_counts, int))

    def repeat_for_taus(self, values: Array) -> Array:
        """Repeat each scored column's entry, on the first axis, once for each of its taus."""
        return values[self.tau_owners] if self.has_score_matrix else values

    def sum_over_taus(self, values: Array) -> Array:
        """Sum the entries of each scored column's taus, on the first axis."""
        if not self.has_score_matrix:
            return values
        ends = np.cumsum(self.score_counts)
        return xp.stack([values[end - count : end].sum(0) for count, end in zip(self.score_counts, ends)])

    @functools.cached_property
    def basis_matrix(self) -> np.ndarray:
        """`threshold_basis`, with orthogonal columns whose mean square is 1."""
        basis = np.array(self.threshold_basis)
        return basis * np.sqrt(len(basis))

    def apply_basis(self, local: Array) -> Array:
        """Return the (m, K-1, batch) values at the cutpoints of the local parameters."""
        if self.threshold_basis is None:
            return local
        columns = xp.asarray(self.basis_matrix.T[:, None, :, None], local.dtype)
        return batched_ops.contract_first_axis(columns, local.swapaxes(0, 1)[:, :, None])

    def apply_transposed_basis(self, values: Array) -> Array:
        """Apply the transpose of `apply_basis`."""
        if self.threshold_basis is None:
            return values
        return batched_ops.einsum("kj,mkb->mjb", xp.asarray(self.basis_matrix, values.dtype), values)

    def project_onto_basis(self, values: Array) -> Array:
        """Return the local parameters that are nearest to these (m, K-1, batch) values at the cutpoints."""
        return values if self.threshold_basis is None else self.apply_transposed_basis(values) / values.shape[1]

    def expand_constant(self, values: Array) -> Array:
        """Return local parameters, or what broadcasts to them, that give these (m, batch) values at every cutpoint."""
        if self.threshold_basis is None:
            return values[:, None]
        return batched_ops.pad_level_axis(values[:, None], 0, self.basis_matrix.shape[1] - 1)  # its first column is 1


def _make_next_slice(previous: slice, length: int) -> slice:
    return slice(previous.stop, previous.stop + length)
