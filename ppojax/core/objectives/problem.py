"""A data set in the solver's coordinates, and the linear maps from parameters to predictors and gaps.

The solver's predictor at cutpoint k is ``coefficients[k] @ [1, z] + shared @ x - offset``. Its columns are centred, its
levels are the kept ones, and its weights sum to 1. A scored predictor is a column of both z and x: its b is a shared
parameter, and its coefficient at cutpoint k is ``tau * score[k]``.

A level's *gap* is the predictor at the cutpoint above it minus that at the cutpoint below. The level's probability is
positive exactly when its gap is.
"""

from typing import Annotated, NamedTuple

import numpy as np
from jax import Array

from ppojax.core.data.domain import get_domain_points
from ppojax.core.data.model_data import ModelData
from ppojax.core.kernels import batched_ops, row_ops
from ppojax.core.kernels.backend import lax, xp
from ppojax.core.kernels.rows import Interval, SolverRows
from ppojax.core.kernels.shapes import BatchArray, ColumnArray, ConstraintArray, LevelArray, RowArray
from ppojax.core.kernels.stages import make_contiguous, run_as_kernel
from ppojax.core.linalg.bordered import ParameterVector
from ppojax.core.model.censoring import compute_kaplan_meier
from ppojax.core.model.families import FAMILIES, Cumulative, Family, MarginArray
from ppojax.core.model.spec import Spec
from ppojax.core.objectives.penalty import Penalty, make_penalty
from ppojax.core.objectives.random_design import RandomDesign, build_random_design
from ppojax.core.parameters.coordinates import Coordinates
from ppojax.core.parameters.layout import ParameterLayout


class Problem(NamedTuple):
    """All that an objective needs to know of a batch of data sets."""

    layout: ParameterLayout
    family: Family
    rows: SolverRows
    scores: Annotated[Array, "taus, K-1, batch"]  # at the kept cutpoints
    level_proportions: LevelArray  # of the weight; a censored row's weight is distributed over its levels
    uncensored_proportions: LevelArray  # of the weight, counting only the rows that are not censored
    points: Annotated[Array, "1 + r, points, batch"]  # [1, z] at each point of the domain, scaled to unit length
    is_ordered: ConstraintArray  # the gaps that must not be negative
    is_constrained: ConstraintArray  # those that need a constraint; without z, a level's own rows keep its gap positive
    column_max_abs: Annotated[Array, "design columns, batch"]
    is_fixed: ParameterVector  # the parameters that are not estimated, and keep their initial values
    penalty: Penalty | None
    s: ColumnArray | None  # the standardised predictors of the scale
    random: RandomDesign | None
    finite_margins: MarginArray | None  # None in the cumulative family, for which `rows` has these masks

    @property
    def level_count(self) -> int:
        return len(self.level_proportions)

    @property
    def has_varying_slopes(self) -> bool:
        return self.layout.z_count > 0

    @property
    def is_cumulative(self) -> bool:
        return isinstance(self.family, Cumulative)

    def get_finite_margins(self) -> MarginArray:
        """Return a mask of the margins that are in the likelihood; see `model/families.py`."""
        if self.finite_margins is not None:
            return self.finite_margins
        return xp.stack([self.rows.has_upper, self.rows.has_lower], axis=1)

    def restrict_rows(self, finite_margins: MarginArray, is_fixed: ParameterVector) -> Problem:
        """Return the problem in which the rows' other margins are infinite, and these parameters are fixed."""
        if not self.is_cumulative:
            return self._replace(finite_margins=finite_margins, is_fixed=is_fixed)
        has_upper = finite_margins[:, 0]
        has_lower = finite_margins[:, 1]
        is_ordered = self.is_ordered
        if not self.has_varying_slopes:
            # A gap without a constraint is kept positive only by a row that lies in that level and has both predictors.
            has_both_predictors = has_upper & has_lower & (self.rows.lowest == self.rows.level)
            indicators = has_both_predictors.astype(self.level_proportions.dtype).ravel()
            has_own_row = row_ops.scatter_by_level(indicators, self.rows.level, self.level_count) > 0
            is_ordered = is_ordered & (self.is_constrained | has_own_row)
        rows = self.rows._replace(has_upper=has_upper, has_lower=has_lower)
        return self._replace(rows=rows, is_ordered=is_ordered, is_fixed=is_fixed)

    def get_shared_slopes(self, vector: ParameterVector) -> Array:
        """Return the coefficients of the design's shared columns."""
        return vector.shared[: self.layout.shared_column_count]

    def get_cutpoint_coefficients(self, vector: ParameterVector) -> Annotated[Array, "1 + r, K + 1, batch"]:
        """Return the coefficients of [1, z] at each cutpoint, with zeros for the two infinite ends."""
        layout = self.layout
        coefficients = layout.apply_basis(vector.local)
        if layout.scored_columns:
            scored_coefficients = layout.sum_over_taus(vector.shared[layout.tau, None] * self.scores)
            coefficients = xp.concatenate([coefficients, scored_coefficients])
        return batched_ops.pad_level_axis(coefficients, 1, 1)

    def compute_predictor_change(self, step: ParameterVector) -> Interval:
        """Return the change in each row's predictors that `step` causes."""
        return self.rows.compute_predictors(self.get_cutpoint_coefficients(step), self.get_shared_slopes(step))

    def compute_predictors(self, vector: ParameterVector) -> Interval:
        """Return each row's predictors at the cutpoints above and below its level."""
        predictors = self.compute_predictor_change(vector)
        offset = self.rows.offset
        if offset is None:
            return predictors
        return predictors._replace(upper=predictors.upper - offset, lower=predictors.lower - offset)

    def compute_log_scale(self, vector: ParameterVector) -> RowArray:
        assert self.s is not None
        return row_ops.combine_columns(vector.shared[self.layout.zeta], self.s)

    def compute_step_norm(self, step: ParameterVector) -> BatchArray:
        """Return an upper bound on the change that `step` causes in any row's predictor."""
        local_max_abs = xp.abs(self.get_cutpoint_coefficients(step)).max(1)
        coefficient_max_abs = xp.concatenate([local_max_abs, xp.abs(self.get_shared_slopes(step))])
        return batched_ops.contract_first_axis(coefficient_max_abs, self.column_max_abs)

    def compute_gaps(self, vector: ParameterVector) -> ConstraintArray:
        """Return each level's gap at each point of the domain."""
        differences = batched_ops.subtract_adjacent_levels(self.get_cutpoint_coefficients(vector))
        return batched_ops.contract_first_axis(self.points[:, :, None], differences[:, None])


@run_as_kernel
def _renumber_levels(codes: RowArray, coordinates: Coordinates) -> RowArray:
    """Return the index of the highest kept level at or below each code."""
    return row_ops.gather_by_level(xp.maximum(coordinates.level_index, 0), codes)


def _build_design(data: ModelData, coordinates: Coordinates, whitened: bool) -> Annotated[Array, "batch, columns, n"]:
    layout = coordinates.layout
    centred = data.stack_predictors() - coordinates.centre[..., None]
    if whitened:
        design = row_ops.transform_columns(coordinates.basis, row_ops.add_intercept(centred))
    else:  # the basis only selects columns, so no matrix product is needed
        if layout.scored_columns:
            centred = centred[np.array(layout.local_predictors + layout.shared_predictors)]
        design = row_ops.add_intercept(xp.where(data.rows.weights > 0, centred, 0))
        design = xp.pad(design, ((0, layout.zero_column_count), (0, 0), (0, 0)))
    return make_contiguous(design.swapaxes(0, 1))


def _build_solver_rows(data: ModelData, spec: Spec, coordinates: Coordinates, whitened: bool) -> SolverRows:
    rows = data.rows
    is_used = rows.weights > 0
    y = xp.clip(rows.y, 0, spec.n_levels - 1)
    if rows.high is None:
        level = _renumber_levels(y, coordinates)
        lowest_level = level
    else:
        level = _renumber_levels(xp.clip(rows.high, 0, spec.n_levels - 1), coordinates)
        kept_count_below = batched_ops.pad_level_axis(coordinates.level_index + 1, 1, 0)
        lowest_level = row_ops.gather_by_level(kept_count_below, y)
    design = _build_design(data, coordinates, whitened)
    return SolverRows(
        level=level,
        weights=rows.weights / coordinates.total_weight[:, None],
        has_upper=is_used & (level < coordinates.top_level[:, None]),
        has_lower=is_used & (lowest_level > 0),
        offset=None if rows.offset is None else rows.offset - coordinates.offset_centre[:, None],
        varying=design[:, 1 : 1 + data.z_count],
        design=design,
        low=None if rows.high is None else lowest_level,
    ).add_transposed_design()


def _estimate_censored_proportions(rows: SolverRows, n_levels: int) -> tuple[LevelArray, LevelArray]:
    """Return the Kaplan-Meier level probabilities, and the weight of the uncensored rows in each level.

    The probabilities are the null model's under right censoring alone. Otherwise they are only initial values, which
    count any other range as its highest level.
    """
    is_right_censored = ~rows.has_upper & (rows.lowest < rows.level)

    def sum_weights(is_included: RowArray, level: RowArray) -> LevelArray:
        return row_ops.scatter_by_level(xp.where(is_included, rows.weights, 0).ravel(), level, n_levels)

    censored_weights = batched_ops.pad_level_axis(sum_weights(is_right_censored, rows.lowest)[1:], 0, 1)
    probabilities = compute_kaplan_meier(sum_weights(~is_right_censored, rows.level), censored_weights)
    return probabilities, sum_weights(rows.lowest == rows.level, rows.level)


def _sum_into_kept_levels(values: Array, coordinates: Coordinates) -> Array:
    """Move (..., levels or cutpoints, batch) `values` from the user's indices to the solver's."""
    count = values.shape[-2]
    indices = xp.maximum(coordinates.level_index, 0)[:count]
    return row_ops.scatter_by_level(lax.collapse(values.T, 0, 2), indices.T, count)


def select_kept_cutpoints(values: Array, coordinates: Coordinates) -> Array:
    """Return (..., K-1, batch) `values` at the user's cutpoints as values at the kept ones, followed by zeros."""
    if values.size == 0:
        return values
    is_below_top = xp.maximum(coordinates.level_index, 0)[:-1] < coordinates.top_level
    is_kept = coordinates.is_level_kept[:-1] & is_below_top
    return _sum_into_kept_levels(xp.where(is_kept, values, 0), coordinates)


def _transform_domain(points: Array, coordinates: Coordinates) -> Array:
    """Return (r, points, batch) values of z as the solver's [1, z], scaled to unit length."""
    z_count = len(points)
    centred = row_ops.add_intercept(points - coordinates.centre[:z_count, None])
    local_basis = coordinates.basis[: 1 + z_count, : 1 + z_count, None]
    transformed = batched_ops.multiply_matrices(local_basis, centred[:, None])[:, 0]
    return transformed / xp.sqrt(batched_ops.contract_first_axis(transformed, transformed))


def _find_fixed_parameters(data: ModelData, coordinates: Coordinates) -> ParameterVector:
    """Return the parameters of unused cutpoints, of columns of zeros, and the tau of redundant scores.

    A penalty or the general objective then frees those that it determines.
    """
    layout = coordinates.layout
    cutpoint_count, batch_size = coordinates.level_index[:-1].shape
    is_unused = xp.arange(cutpoint_count, dtype="int32")[:, None] >= coordinates.top_level
    shared_blocks = [
        data.get_padding_mask(layout.beta.start),
        xp.ones((layout.zero_column_count, batch_size), bool),
        coordinates.score_map.is_redundant,
    ]
    return ParameterVector(
        local=xp.broadcast_to(is_unused, (layout.local_count, cutpoint_count, batch_size)),
        shared=xp.concatenate(shared_blocks),
    )


def standardise_scale_predictors(s: Annotated[Array, "batch, n, t"], coordinates: Coordinates) -> ColumnArray:
    moments = coordinates.scale_moments
    assert moments is not None
    return (xp.moveaxis(s, -1, 0) - moments.mean[..., None]) / moments.sd[..., None]


def make_problem(data: ModelData, spec: Spec, coordinates: Coordinates, *, whitened: bool) -> Problem:
    """Express `data` in `coordinates`. If `whitened` is False, their basis must be one that only selects columns."""
    rows = _build_solver_rows(data, spec, coordinates, whitened)
    scores = select_kept_cutpoints(coordinates.scores, coordinates)
    if rows.low is None:
        level_weights = data.sum_weights_by_level(data.rows.y, spec.n_levels)
        level_proportions = _sum_into_kept_levels(level_weights, coordinates) / coordinates.total_weight
        uncensored_proportions = level_proportions
    else:
        level_proportions, uncensored_proportions = _estimate_censored_proportions(rows, spec.n_levels)

    points, is_present = get_domain_points(data, spec, deduplicate=whitened)
    level = xp.arange(spec.n_levels, dtype="int32")[:, None]
    is_ordered = is_present[:, None] & (level > 0) & (level < coordinates.top_level) & spec.is_cumulative
    if data.z_count > 0:
        is_constrained = is_ordered
    elif rows.low is not None or spec.threshold_basis is not None:
        is_constrained = is_ordered & (uncensored_proportions == 0)
    else:
        is_constrained = is_ordered & False

    is_fixed = _find_fixed_parameters(data, coordinates)
    penalty = None
    if data.prior is not None:
        penalty, is_fixed = make_penalty(data, coordinates, is_fixed)

    is_fixed = is_fixed._replace(local=is_fixed.local[:, : spec.threshold_count])  # a basis leaves no cutpoint unused

    family = FAMILIES[spec.family]
    finite_margins = None
    if not spec.is_cumulative:
        finite_margins = (
            family.find_margins(rows, coordinates.top_level, spec.n_levels) & (data.rows.weights > 0)[:, None]
        )
    s = None
    if data.rows.s is not None:
        s = xp.where(data.rows.weights > 0, standardise_scale_predictors(data.rows.s, coordinates), 0)

    return Problem(
        layout=coordinates.layout,
        family=family,
        finite_margins=finite_margins,
        rows=rows,
        scores=scores,
        level_proportions=level_proportions,
        uncensored_proportions=uncensored_proportions,
        points=_transform_domain(points, coordinates),
        is_ordered=is_ordered,
        is_constrained=is_constrained,
        column_max_abs=rows.compute_column_max_abs(),
        is_fixed=is_fixed,
        penalty=penalty,
        s=s,
        random=None
        if coordinates.effect_basis is None
        else build_random_design(data.rows, spec, coordinates.effect_basis),
    )
