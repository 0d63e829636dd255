"""Where a fitted model's cumulative curves touch or cross.

A gap is the difference between the linear predictors of two adjacent cutpoints. Gap j belongs to level j + 1, whose
probability is 0 if the gap is 0, and would be negative if the gap were. In the other families, any gaps
give a distribution, so nothing crosses.
"""

import numpy as np
import pandas as pd

from ppojax import core
from ppojax.analysis.fitted_model import FittedModel
from ppojax.batch.dataset import find_hull_vertices
from ppojax.runtime.numpy_backend import run_on_numpy

# The solver leaves an active gap slightly above 0, but far below its value at any point where it is inactive.
_ACTIVE_GAP_FACTOR = 10
_ACTIVE_GAP_TOLERANCE = 1e-9

_compute_gaps = run_on_numpy(core.compute_gaps)
_check_rows = run_on_numpy(core.check_rows)
_compute_interval = run_on_numpy(core.admissible_interval)


def find_crossings(fitted_model: FittedModel, frame: pd.DataFrame) -> pd.DataFrame:
    """Return the table of `Model.crossings`."""
    sample = fitted_model.sample
    _, z = fitted_model.specification.split_columns(sample.design.encode_table(frame).matrix)
    violations = _check_rows(fitted_model.fit.result.limit, z).violation
    row_indices, gap_indices = np.nonzero((violations > 0) & sample.is_cumulative)
    return pd.DataFrame(
        {
            "row": frame.index[row_indices],
            "level": sample.levels[gap_indices + 1],
            "violation": violations[row_indices, gap_indices],
        }
    )


def find_active_constraints(fitted_model: FittedModel) -> pd.DataFrame:
    """Return the table of `Model.active_constraints`."""
    sample = fitted_model.sample
    result = fitted_model.fit.result
    z_names = [sample.design.column_names[column] for column in fitted_model.specification.z_columns]
    if not result.active.any():
        return pd.DataFrame(columns=["level", *z_names])

    dataset = fitted_model.specification.dataset
    observed_points = dataset.rows.z[dataset.rows.weights > 0]
    vertices = find_hull_vertices(np.concatenate([observed_points, dataset.options.domain]))
    gaps = _compute_gaps(result.limit, vertices)  # (vertices, K-2)
    max_active_gap = _ACTIVE_GAP_FACTOR * gaps.min(0).clip(0) + _ACTIVE_GAP_TOLERANCE
    is_active = result.active[1:-1] & (gaps <= max_active_gap)
    gap_indices, vertex_indices = np.nonzero(is_active.T)
    levels = pd.DataFrame({"level": sample.levels[gap_indices + 1]})
    return pd.concat([levels, pd.DataFrame(vertices[vertex_indices], columns=z_names)], axis=1)


def compute_admissible_interval(fitted_model: FittedModel) -> tuple[float, float]:
    """Return the range of the one varying column on which the cumulative curves are ordered."""
    low, high = _compute_interval(fitted_model.fit.result.limit)
    return (float(low), float(high)) if fitted_model.sample.is_cumulative else (-np.inf, np.inf)
