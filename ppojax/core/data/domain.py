"""The domain: the values of z at which the cumulative curves must be ordered."""

from typing import Annotated

from jax import Array

from ppojax.core.data.model_data import ModelData
from ppojax.core.kernels import batched_ops, row_ops
from ppojax.core.kernels.backend import set_entries, xp
from ppojax.core.model.spec import Spec

type Points = Annotated[Array, "r, points, batch"]
type PointMask = Annotated[Array, "points, batch"]


def count_domain_points(data: ModelData, spec: Spec) -> int:
    """Return the number of points that `get_domain_points` returns."""
    if data.z_count == 0 or not spec.is_cumulative:
        return 1
    if data.z_count == 1:
        return 2
    return data.domain.shape[1] + (data.row_count if spec.rows_in_domain else 0)


def _mask_duplicates(points: Points, is_present: PointMask) -> PointMask:
    """Keep one copy of each point. Each further copy would add a barrier term, and that term's error."""
    projection = xp.cos(xp.arange(1, len(points) + 1, dtype=points.dtype))
    sort_key = batched_ops.contract_first_axis(projection[:, None, None], points)
    order = xp.argsort(xp.where(is_present, sort_key, xp.inf), axis=0)
    equals_next = (xp.diff(batched_ops.take_levels(points, order), axis=1) == 0).all(0)
    equals_previous = batched_ops.pad_level_axis(equals_next, 1, 0)
    is_duplicate = set_entries(is_present, (order, xp.arange(order.shape[1])), equals_previous)
    return is_present & ~is_duplicate


def get_domain_points(data: ModelData, spec: Spec, *, deduplicate: bool) -> tuple[Points, PointMask]:
    """Return the points at which order is imposed, and which of them are in use.

    Without z, or in a family without constraints, there is one point. For one column of z, its extremes suffice.
    """
    points = data.domain
    batch_size = len(points)
    if data.z_count == 0 or not spec.is_cumulative:
        return xp.zeros((data.z_count, 1, batch_size), points.dtype), xp.ones((1, batch_size), bool)

    is_present = xp.ones(points.shape[:2], bool)
    if spec.rows_in_domain:
        points = xp.concatenate([data.rows.z, points], 1)
        is_present = xp.concatenate([data.rows.weights > 0, is_present], 1)
    if data.z_count == 1:
        minimum = -row_ops.find_row_maximum(xp.where(is_present, -points[..., 0], -xp.inf))
        maximum = row_ops.find_row_maximum(xp.where(is_present, points[..., 0], -xp.inf))
        return xp.stack([minimum, maximum])[None], xp.ones((2, batch_size), bool)
    if deduplicate:
        return points.T, _mask_duplicates(points.T, is_present.T)
    return points.T, is_present.T
