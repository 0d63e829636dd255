"""The coordinates in which the solver sees a data set, and whether that data set is valid.

The solver's predictors are centred, and whitened if need be. Its levels are the *kept* ones: a level with no
observation has probability 0 at the maximum, so it is removed and the others are renumbered.
"""

from typing import Annotated, NamedTuple

import numpy as np
from jax import Array

from ppojax.core.data.group_weights import read_group_weights
from ppojax.core.data.model_data import ModelData
from ppojax.core.data.nesting import has_valid_nesting
from ppojax.core.data.rows import RowData
from ppojax.core.kernels import batched_ops, row_ops
from ppojax.core.kernels.backend import add_to_entries, xp
from ppojax.core.kernels.shapes import BatchArray, LevelArray, RowArray
from ppojax.core.kernels.stages import make_contiguous
from ppojax.core.model import priors
from ppojax.core.model.censoring import find_turnbull_intervals
from ppojax.core.model.spec import Spec
from ppojax.core.parameters.effect_covariance import EffectBasis, choose_effect_basis
from ppojax.core.parameters.layout import ParameterLayout
from ppojax.core.parameters.scores import ScoreMap, standardise_scores
from ppojax.core.parameters.whitening import compute_rounding_error, whiten_columns

_MAX_SCORE_RESIDUAL = 1e-4


class ScaleMoments(NamedTuple):
    """The solver's predictors of the scale are the columns of s, standardised by these."""

    mean: Annotated[Array, "t, batch"]
    sd: Annotated[Array, "t, batch"]

    @property
    def standardised_mean(self) -> Array:
        """The displacement from s = 0 to the mean of s, in SDs."""
        return self.mean / self.sd


class Coordinates(NamedTuple):
    """A choice of coordinates. No result depends on it, so derivatives treat it as constant."""

    layout: ParameterLayout
    is_valid: BatchArray
    is_dependent: Annotated[Array, "r + p + t + m, batch"]  # the columns of [z, x, s, w] that make the design singular
    total_weight: BatchArray
    level_index: LevelArray  # the index among the kept levels of the last one at or below each level; -1 if none
    centre: Annotated[Array, "r + p, batch"]  # of [z, x]
    offset_centre: BatchArray
    basis: Annotated[Array, "design columns, 1 + r + p, batch"]  # the solver's columns in terms of [1, centred z and x]
    scores: Annotated[Array, "taus, K-1, batch"]  # from -1 to 1 over the kept cutpoints, or 0 if constant there
    score_map: ScoreMap
    scale_moments: ScaleMoments | None
    effect_basis: EffectBasis | None

    @property
    def is_level_kept(self) -> LevelArray:
        return xp.diff(self.level_index, axis=0, prepend=-1) > 0

    @property
    def top_level(self) -> BatchArray:
        """The index of the highest kept level, which is also the number of kept cutpoints."""
        return self.level_index[-1]


def _find_observed_levels(data: ModelData, spec: Spec, level_weights: LevelArray) -> LevelArray:
    """Return the levels that can have a positive probability at the maximum."""
    is_observed = (level_weights > 0) | spec.all_levels
    if data.rows.high is None or spec.all_levels:
        return is_observed
    return find_turnbull_intervals(is_observed, data.sum_weights_by_level(data.rows.high, spec.n_levels) > 0)


def _add_structural_levels(is_observed: LevelArray, spec: Spec) -> LevelArray:
    """Add the unobserved levels whose removal would change the model.

    Structured thresholds give every level a probability. Outside the cumulative family, removing an interior level
    would join its two cutpoints into one.
    """
    if spec.threshold_basis is not None:
        return xp.ones_like(is_observed)
    if spec.is_cumulative:
        return is_observed
    observed_count = xp.cumsum(is_observed, axis=0)
    return is_observed | ((observed_count > 0) & (observed_count < observed_count[-1]))


def _has_structured_scores(scores: Array, layout: ParameterLayout) -> BatchArray:
    """Return whether the standardised `scores` are combinations of the thresholds' basis. Traced ones may not be."""
    residuals = scores - layout.apply_basis(layout.project_onto_basis(scores))
    return (xp.abs(residuals) < _MAX_SCORE_RESIDUAL).all((0, 1))


def _compute_scale_moments(s: Array, proportions: RowArray) -> ScaleMoments:
    columns = xp.moveaxis(s, -1, 0)
    mean = row_ops.sum_over_rows(proportions * columns)
    variance = row_ops.sum_over_rows(proportions * (columns - mean[..., None]) ** 2)
    return ScaleMoments(mean=mean, sd=xp.sqrt(variance))


def _has_only_right_censoring(rows: RowData[Array], spec: Spec) -> BatchArray:
    """Return whether each censored row extends to the highest level that can have a positive probability."""
    assert rows.high is not None
    is_used = rows.weights > 0
    keeps_all_levels = spec.all_levels or spec.threshold_basis is not None
    top_code = spec.n_levels - 1 if keeps_all_levels else xp.where(is_used, rows.y, 0).max(-1, keepdims=True)
    return (~is_used | (rows.high == rows.y) | (rows.high >= top_code)).all(-1)


def _has_valid_rows(rows: RowData[Array], spec: Spec) -> BatchArray:
    """Return whether all codes are in range and no weight is negative."""
    is_valid = ((rows.y >= 0) & (rows.y < spec.n_levels) & (rows.weights >= 0)).all(-1)
    if rows.high is not None:
        is_valid = is_valid & (rows.high >= rows.y).all(-1)
        if not spec.is_cumulative:
            is_valid = is_valid & _has_only_right_censoring(rows, spec)
    if rows.group is not None:
        is_valid = is_valid & (rows.group >= 0).all((1, 2)) & has_valid_nesting(rows, spec.groupings)
        if spec.weights_count_groups:
            is_valid = is_valid & read_group_weights(rows, spec.groupings[0].group_count).is_valid
    return is_valid


def _compute_prior_ridge(prior_table: Array, layout: ParameterLayout, total_weight: BatchArray) -> Array:
    """Return the prior's precision, per observation, for a change in all the slopes of each column of [z, x]."""
    variances = prior_table[..., 1].T ** 2
    z_count = layout.z_count
    departure_variances = variances[:z_count]
    is_scored = np.isin(np.arange(z_count), layout.scored_columns)[:, None]
    departure_variances = xp.where(is_scored | xp.isinf(departure_variances), 0, departure_variances)
    return 1 / add_to_entries(variances[z_count:], np.s_[:z_count], departure_variances) / total_weight


def _make_whitened_basis(
    data: ModelData, layout: ParameterLayout, total_weight: BatchArray
) -> tuple[Array, Array, Array]:
    """Return the centre, the basis and which columns of [z, x] are dependent."""
    # The map is triangular with the free columns first, so that it never gives a shared column a varying slope.
    order = np.array([*layout.free_columns, *layout.shared_predictors], int)
    ridge = None if data.prior is None else _compute_prior_ridge(data.prior, layout, total_weight)[order]
    whitening = whiten_columns(make_contiguous(data.stack_predictors())[order], data.rows.weights > 0, ridge)

    transform = whitening.transform
    identity = batched_ops.make_identity(len(transform), transform)
    free_end = layout.local_count
    scored_end = 1 + layout.z_count
    basis_blocks = [
        xp.broadcast_to(identity[:1], transform[:1].shape),
        transform[1:free_end],
        # Each scored column has its own scores, so its varying part can only be rescaled.
        identity[free_end:scored_end] / whitening.scale[free_end - 1 : scored_end - 1, None],
        transform[free_end:],
    ]
    inverse_order = np.argsort(order)
    basis = xp.concatenate(basis_blocks)[:, np.r_[0, 1 + inverse_order]]
    is_dependent = whitening.is_dependent[inverse_order] & ~data.get_padding_mask(layout.z_count)
    return whitening.centre[inverse_order], basis, is_dependent


def _make_selection_basis(layout: ParameterLayout, total_weight: BatchArray) -> Array:
    """Return the basis that only puts the columns in the solver's order."""
    indices = [0, *(1 + index for index in layout.local_predictors + layout.shared_predictors)]
    selection = np.eye(1 + layout.z_count + layout.x_count)[indices]
    return xp.broadcast_to(xp.asarray(selection[..., None], total_weight.dtype), (*selection.shape, len(total_weight)))


def choose_coordinates(data: ModelData, spec: Spec, *, whitened: bool) -> Coordinates:
    """Check `data`, and choose its coordinates.

    Newton's method is affine invariant, so centring is enough unless the design is ill conditioned. Only `whitened`
    coordinates detect dependent columns of z and x.
    """
    rows = data.rows
    layout = ParameterLayout.from_spec(spec, data.x_count, data.z_count)
    level_weights = data.sum_weights_by_level(rows.y, spec.n_levels)
    total_weight = batched_ops.sum_level_axis(level_weights)
    is_observed = _find_observed_levels(data, spec, level_weights)

    scores, score_map, is_kept = standardise_scores(data.scores.T, _add_structural_levels(is_observed, spec), layout)

    proportions = rows.weights / total_weight[:, None]
    centre = row_ops.compute_column_means(proportions, rows.z, rows.x)
    offset_centre = (
        xp.zeros_like(total_weight) if rows.offset is None else row_ops.sum_over_rows(proportions * rows.offset)
    )
    scale_moments = None if rows.s is None else _compute_scale_moments(rows.s, proportions)

    # A NaN or an infinity in any row, even one of weight 0, makes its column's mean non-finite.
    checksum = centre.sum(0) + offset_centre + total_weight + data.scores.sum((1, 2)) + data.domain.sum((1, 2))
    if scale_moments is not None:
        checksum = checksum + scale_moments.sd.sum(0)
    if rows.w is not None:
        checksum = checksum + row_ops.compute_column_means(proportions, rows.w).sum(0)
    is_valid = _has_valid_rows(rows, spec) & xp.isfinite(checksum) & (is_observed.sum(0) > 1)
    if layout.threshold_basis is not None:
        is_valid = is_valid & _has_structured_scores(scores, layout)
    if data.prior is not None:
        is_valid = is_valid & priors.is_valid_prior(data.prior)

    if whitened:
        centre, basis, is_dependent = _make_whitened_basis(data, layout, total_weight)
    else:
        basis = _make_selection_basis(layout, total_weight)
        is_dependent = xp.zeros(centre.shape, bool)
    if layout.zero_column_count:
        basis = xp.pad(basis, ((0, layout.zero_column_count), (0, 0), (0, 0)))
    if scale_moments is not None:
        is_constant = scale_moments.sd <= compute_rounding_error(scale_moments.mean)
        is_dependent = xp.concatenate([is_dependent, is_constant])
    effect_basis = None
    if spec.groupings:
        effect_basis = choose_effect_basis(rows, spec.groupings, proportions)
        is_dependent = xp.concatenate([is_dependent, effect_basis.is_dependent])

    return Coordinates(
        layout=layout,
        is_valid=is_valid,
        is_dependent=is_dependent,
        total_weight=total_weight,
        level_index=batched_ops.compute_cumsum(is_kept.astype("int32")) - 1,
        centre=centre,
        offset_centre=offset_centre,
        basis=basis,
        scores=scores,
        score_map=score_map,
        scale_moments=scale_moments,
        effect_basis=effect_basis,
    )
