"""The groups and the predictors of the random effects, in the solver's coordinates."""

from typing import NamedTuple

from jax import Array

from ppojax.core.data.group_weights import GroupWeights, read_group_weights
from ppojax.core.data.nesting import find_parents
from ppojax.core.data.rows import RowData
from ppojax.core.kernels import row_ops
from ppojax.core.kernels.backend import xp
from ppojax.core.linalg.effect_space import EffectSpace
from ppojax.core.model.quadrature_rules import Parents
from ppojax.core.model.spec import Spec
from ppojax.core.parameters.effect_covariance import EffectBasis, EffectColumns, build_effect_columns


class RandomDesign(NamedTuple):
    """All that an objective needs to know of the random effects."""

    space: EffectSpace
    columns: EffectColumns  # whitened
    parents: Parents  # empty unless the groupings are nested
    group_weights: GroupWeights | None  # of the first grouping, if the weights count whole groups


def build_random_design(rows: RowData[Array], spec: Spec, basis: EffectBasis) -> RandomDesign:
    assert rows.group is not None
    groupings = spec.groupings
    columns = build_effect_columns(rows, groupings)
    nested_indices = range(1, len(groupings)) if spec.is_hierarchical else ()
    return RandomDesign(
        space=EffectSpace(groupings, xp.moveaxis(xp.maximum(rows.group, 0), -1, 0)),
        columns=columns if rows.w is None else row_ops.transform_columns(basis.transform, columns),
        parents=tuple(find_parents(rows, groupings, index) for index in nested_indices),
        group_weights=read_group_weights(rows, groupings[0].group_count) if spec.weights_count_groups else None,
    )
