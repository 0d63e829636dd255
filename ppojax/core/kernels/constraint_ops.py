"""Operations on the solvers' (points, K, batch) constraint arrays, and on the masks derived from them.

Each result is small and has many uses in an iteration. It is materialised, or XLA would recompute it for every use.
"""

from jax.typing import DTypeLike

from ppojax.core.kernels.backend import xp
from ppojax.core.kernels.shapes import CONSTRAINT_AXES, BatchArray, ConstraintArray
from ppojax.core.kernels.xla_hints import materialize_small


def compute_max_norm(values: ConstraintArray, minimum: BatchArray) -> BatchArray:
    """Return each data set's largest absolute value, or `minimum` if that is larger."""
    return materialize_small(xp.maximum(minimum, xp.abs(values).max(CONSTRAINT_AXES)))


def split_among_active(values: ConstraintArray, is_active: ConstraintArray, dtype: DTypeLike) -> ConstraintArray:
    """Return `values` divided by the number of active constraints in their level, and 0 for inactive constraints."""
    active_counts = is_active.sum(0).astype(dtype)
    return materialize_small(xp.where(is_active, values / active_counts, 0))


def project_multipliers(estimates: ConstraintArray, is_new: ConstraintArray, initial_value: float) -> ConstraintArray:
    """Return `estimates` clipped below at 0, with `initial_value` where `is_new`."""
    return materialize_small(xp.where(is_new, initial_value, xp.maximum(estimates, 0)))


def intersect_masks(first: BatchArray, second: BatchArray) -> BatchArray:
    """Return ``first & second``."""
    return materialize_small(first & second)
