"""Conversion of the arguments of a pure function to a batch of one data set."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from ppojax.core.data.model_data import ModelData, encode_rows
from ppojax.core.data.random_terms import RandomEffects, build_grouping
from ppojax.core.data.rows import DESIGN_FIELDS, RowData
from ppojax.core.data.threshold_basis import ThresholdStructure
from ppojax.core.data.validation import Scores, read_model_options
from ppojax.core.model.groupings import Groupings
from ppojax.core.model.masking import clear_masked_rows
from ppojax.core.model.priors import Prior
from ppojax.core.model.scalars import read_count
from ppojax.core.model.size_limits import check_model_size
from ppojax.core.model.spec import Spec


def _read_design(name: str, values: ArrayLike, row_count: int, dtype: np.dtype) -> Array:
    """Return an (n, columns) array. A vector is one column."""
    design = jnp.asarray(values, dtype)
    if design.ndim not in (1, 2) or len(design) != row_count:
        raise ValueError(f"{name} must have shape ({row_count}, columns); got {design.shape}")
    return design[:, None] if design.ndim == 1 else design


def _read_vector(name: str, values: ArrayLike, row_count: int, dtype: np.dtype) -> Array:
    vector = jnp.asarray(values, dtype)
    if vector.shape != (row_count,):
        raise ValueError(f"{name} must have shape ({row_count},), as y does; got {vector.shape}")
    return vector


def _read_rows(arguments: RowData[ArrayLike | None], dtype: np.dtype) -> RowData[Array]:
    """Check the shapes of the `arguments`, and supply defaults for x, z and the weights."""
    y = jnp.asarray(arguments.y)
    if y.ndim != 1 or len(y) == 0:
        raise ValueError(f"y must be a vector with at least one row; got shape {y.shape}. For a batch, use jax.vmap")
    no_columns = jnp.zeros((len(y), 0), dtype)
    fields = {"y": y, "x": no_columns, "z": no_columns, "weights": jnp.ones(len(y), dtype)}
    for name, values in arguments.get_present_fields().items():
        if name != "y" and values is not None:
            read_array = _read_design if name in DESIGN_FIELDS else _read_vector
            fields[name] = read_array(name, values, len(y), dtype)
    if "s" in fields and fields["s"].shape[1] == 0:
        del fields["s"]
    return RowData(**fields)


class RandomArrays(NamedTuple):
    """The random effects of a pure function."""

    groupings: Groupings
    group: Array | None
    w: Array | None


def read_random_terms(terms: list[RandomEffects], y: ArrayLike, dtype: np.dtype) -> RandomArrays:
    """Check the shapes of the `terms` against `y`, and join their arrays."""
    row_count = np.size(y)
    groupings = []
    codes = []
    slopes = []
    for term in terms:
        if term.n_groups is None:
            raise ValueError("group and n_groups must both be given; got n_groups=None, and group is an array")
        codes.append(_read_vector("group", term.group, row_count, dtype))
        slope_count = 0
        if term.slopes is not None:
            slopes.append(_read_design("slopes", term.slopes, row_count, dtype))
            slope_count = slopes[-1].shape[1]
        groupings.append(build_grouping(term, read_count("n_groups", term.n_groups, 1), slope_count))
    return RandomArrays(
        groupings=tuple(groupings),
        group=jnp.stack(codes, axis=1) if codes else None,
        w=jnp.concatenate(slopes, axis=1) if any(grouping.slope_count for grouping in groupings) else None,
    )


def _clear_masked_rows(rows: RowData[Array]) -> RowData[Array]:
    """Set to 0 each row of weight 0 that could not be evaluated. `rows` are encoded, and have no batch axis."""
    is_invalid = rows.y < 0
    if rows.high is not None:
        is_invalid |= rows.high < rows.y
    if rows.group is not None:
        is_invalid |= (rows.group < 0).any(-1)
    other_fields = rows.get_present_fields()
    del other_fields["weights"]
    weights, other_fields = clear_masked_rows(rows.weights, other_fields, is_invalid)
    return RowData(weights=weights, **other_fields)


def read_model_data(
    arguments: RowData[ArrayLike | None],
    spec: Spec,
    dtype: np.dtype,
    *,
    scores: Scores | None = None,
    domain: ArrayLike | None = None,
    prior: Prior | None = None,
    threshold_structure: ThresholdStructure = "flexible",
) -> tuple[ModelData, Spec]:
    """Validate the arguments of a pure function. Return them as a batch of one, and the completed `spec`."""
    rows = _read_rows(arguments, dtype)
    row_count, x_count = rows.x.shape
    z_count = rows.z.shape[1]
    spec = dataclasses.replace(spec, n_scale=0 if rows.s is None else rows.s.shape[1])
    options = read_model_options(spec, x_count, z_count, scores, domain, prior, threshold_structure)
    check_model_size(options.spec, row_count, x_count, z_count, point_count=row_count + len(options.domain))

    rows = encode_rows(rows, spec.n_levels, spec.groupings)
    if arguments.weights is not None:
        rows = _clear_masked_rows(rows)
    data = ModelData(
        rows=rows,
        scores=jnp.asarray(options.scores, dtype).T,
        domain=jnp.asarray(options.domain, dtype),
        prior=None if options.prior is None else jnp.asarray(options.prior, dtype),
    )
    return jax.tree.map(lambda values: values[None], data), options.spec
