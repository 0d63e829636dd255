"""The argument `threshold_structure`, as an orthonormal basis for the thresholds."""

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy import optimize

from ppojax.core.data.real_arrays import convert_to_real_array
from ppojax.core.model.size_limits import MAX_STRUCTURED_LEVELS, LevelsError
from ppojax.core.model.spec import Basis, Spec

type ThresholdStructure = str | ArrayLike

_NAMED_STRUCTURES = ("flexible", "equidistant", "symmetric")
_RANK_TOLERANCE = 1e-10  # relative to the largest singular value of columns of unit length
SPAN_TOLERANCE = 1e-6  # a vector is in a span if it is within this fraction of its length from it


def _build_named_basis(name: str, cutpoint_count: int) -> np.ndarray:
    constant = np.ones(cutpoint_count)
    if name == "equidistant":
        return np.c_[constant, np.arange(cutpoint_count)]
    identity = np.eye(cutpoint_count)
    return np.c_[constant, (identity - identity[::-1])[:, : cutpoint_count // 2]]


def _read_basis(values: ArrayLike, cutpoint_count: int) -> np.ndarray:
    basis = np.asarray(convert_to_real_array("threshold_structure", values), float)
    if basis.ndim != 2 or len(basis) != cutpoint_count:
        raise LevelsError(
            f"a basis in threshold_structure needs one row for each of the {cutpoint_count} cutpoints, and so the "
            f"shape ({cutpoint_count}, columns); got {basis.shape}"
        )
    if not np.isfinite(basis).all():
        raise ValueError(f"threshold_structure must be finite; got {basis[~np.isfinite(basis)][0]}")
    return basis


def _compute_orthonormal_basis(columns: np.ndarray) -> np.ndarray:
    """Return an orthonormal basis for the span of `columns`, in any units."""
    norms = np.linalg.norm(columns, axis=0)
    vectors, singular_values, _ = np.linalg.svd(columns[:, norms > 0] / norms[norms > 0], full_matrices=False)
    return vectors[:, singular_values > _RANK_TOLERANCE * singular_values.max(initial=0)]


def is_in_span(basis: np.ndarray, vector: np.ndarray) -> bool:
    """Return whether `vector` is a combination of the orthonormal columns of `basis`."""
    residual = vector - basis @ (vector @ basis)
    return bool(np.linalg.norm(residual) <= SPAN_TOLERANCE * np.linalg.norm(vector))


def _find_increasing_vector(basis: np.ndarray) -> np.ndarray:
    """Return a combination of the orthonormal columns that increases, with steps that are as equal as possible."""
    line = np.arange(len(basis), dtype=float)
    if is_in_span(basis, line):
        return line
    # The linear program maximises the smallest step, which is its last variable, while no step exceeds 1.
    steps = np.diff(basis, axis=0)
    ones = np.ones(len(steps))
    program = optimize.linprog(
        c=np.r_[np.zeros(basis.shape[1]), -1],
        A_ub=np.vstack([np.c_[-steps, ones], np.c_[steps, 0 * ones]]),
        b_ub=np.r_[0 * ones, ones],
        bounds=(None, None),
    )
    if program.x[-1] < SPAN_TOLERANCE:
        raise ValueError(
            "the thresholds must increase, and no combination of the columns of threshold_structure does; "
            "add a column that increases"
        )
    return basis @ program.x[:-1]


def _start_basis_with(leading_vectors: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Rotate an orthonormal `basis`, so that its first columns are the `leading_vectors` after Gram-Schmidt."""
    rotation, triangle = np.linalg.qr(basis.T @ leading_vectors, mode="complete")
    rotation[:, : triangle.shape[1]] *= np.sign(np.diag(triangle))
    return basis @ rotation


def read_threshold_basis(structure: ThresholdStructure, spec: Spec) -> Basis | None:
    """Return `Spec.threshold_basis`, which is None if `structure` leaves every threshold free. Raises ValueError."""
    if isinstance(structure, str) and structure not in _NAMED_STRUCTURES:
        raise ValueError(
            f"threshold_structure must be one of {', '.join(_NAMED_STRUCTURES)}, or a (K-1, columns) basis; "
            f"got {structure!r}"
        )
    if structure is None or (isinstance(structure, str) and structure == "flexible"):
        return None
    if spec.n_levels > MAX_STRUCTURED_LEVELS:
        raise LevelsError(
            f"threshold_structure takes at most {MAX_STRUCTURED_LEVELS:,} levels, and Y has {spec.n_levels:,}; group Y"
        )
    cutpoint_count = spec.n_levels - 1
    if isinstance(structure, str):
        basis = _compute_orthonormal_basis(_build_named_basis(structure, cutpoint_count))
    else:
        basis = _compute_orthonormal_basis(_read_basis(structure, cutpoint_count))
    if basis.shape[1] == cutpoint_count:
        return None
    leading_vectors = np.ones((cutpoint_count, 1))
    if not is_in_span(basis, leading_vectors[:, 0]):
        raise ValueError(
            "no combination of the columns of threshold_structure is constant, so the fit would depend on each "
            "predictor's origin and reference level; add a column of ones"
        )
    if spec.is_cumulative:
        leading_vectors = np.c_[leading_vectors, _find_increasing_vector(basis)]
    return tuple(map(tuple, _start_basis_with(leading_vectors, basis).tolist()))
