"""The likelihood-ratio test between two models that were fitted separately, and the check that they are nested."""

import numpy as np
import pandas as pd

from ppojax.analysis.data.formatting import format_values
from ppojax.analysis.data.sample import Sample
from ppojax.analysis.fitted_model import FittedModel, fit_model
from ppojax.analysis.inference.boundary_tests import find_boundary_sizes
from ppojax.analysis.inference.hypotheses import (
    HypothesisTest,
    build_test_table,
    compute_lr_statistic,
    flag_miscalibration,
)
from ppojax.analysis.specification import ModelSpecification

# The nesting of the linear predictors is checked at random pairs of a row and a cutpoint.
_BASE_ROW_COUNT = 200
_ROWS_PER_SLOPE = 20
_CUTPOINTS_PER_ROW = 4
_MAX_DISTINCT_CUTPOINTS = 20
_PREDICTOR_TOLERANCE = 1e-6  # these two are relative to the largest absolute value
_SCALE_TOLERANCE = 1e-7
_MIN_COLUMN_SCALE = 1e-300  # avoids division by 0


def _check_same_data(first: Sample, second: Sample) -> None:
    has_same_y = np.array_equal(first.rows.y, second.rows.y) and np.all(first.rows.high == second.rows.high)
    if not (has_same_y and np.array_equal(first.rows.weights, second.rows.weights) and first.link == second.link):
        raise ValueError(
            f"the fits must share their rows, weights and link; they have {len(first.rows.y):,} and "
            f"{len(second.rows.y):,} rows, and the links {first.link} and {second.link}"
        )


def _check_same_family(first: Sample, second: Sample) -> None:
    if first.family != second.family:
        raise ValueError(
            f"models of the families {first.family!r} and {second.family!r} are not nested; compare their AIC instead"
        )


def _compute_projection(values: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Return the least-squares projection of `values` on the columns of `basis`."""
    return basis @ np.linalg.lstsq(basis, values)[0]


def _has_nested_scale(smaller: Sample, larger: Sample) -> bool:
    if smaller.rows.s is None:
        return True
    if larger.rows.s is None:
        return False
    smaller_columns = smaller.rows.s - smaller.rows.s.mean(0)
    larger_columns = larger.rows.s - larger.rows.s.mean(0)
    tolerance = _SCALE_TOLERANCE * np.abs(smaller_columns).max()
    return bool(np.allclose(_compute_projection(smaller_columns, larger_columns), smaller_columns, atol=tolerance))


def _has_nested_thresholds(smaller: Sample, larger: Sample) -> bool:
    if larger.threshold_basis is None:
        return True
    if smaller.threshold_basis is None or len(smaller.levels) != len(larger.levels):
        return False
    projection = _compute_projection(smaller.threshold_basis, larger.threshold_basis)
    return bool(np.allclose(projection, smaller.threshold_basis, rtol=0, atol=_PREDICTOR_TOLERANCE))


def _build_predictor_basis(specification: ModelSpecification, rows: np.ndarray, cutpoints: np.ndarray) -> np.ndarray:
    """Return columns that span the model's linear predictors at the pairs ``(rows[i], cutpoints[i])``."""
    x, z = specification.split_columns(specification.sample.rows.x[rows])
    if specification.sample.threshold_basis is None:
        threshold_basis = (cutpoints[:, None] == np.unique(cutpoints)).astype(float)
    else:
        threshold_basis = specification.sample.threshold_basis[cutpoints]
    blocks = [threshold_basis, x - x.mean(0)]
    for column, scores in zip((z - z.mean(0)).T, specification.z_scores):
        slope_basis = threshold_basis if scores is None else np.c_[np.ones(len(rows)), scores[cutpoints]]
        blocks.append(column[:, None] * slope_basis)
    basis = np.column_stack(blocks)
    return basis / np.maximum(np.abs(basis).max(0), _MIN_COLUMN_SCALE)


def _get_offset(sample: Sample) -> np.ndarray:
    return np.zeros(len(sample.rows.y)) if sample.rows.offset is None else sample.rows.offset


def _has_nested_predictors(smaller: ModelSpecification, larger: ModelSpecification) -> bool:
    """Return whether the larger model can reproduce the smaller one's linear predictors for random coefficients."""
    rng = np.random.default_rng(0)
    distinct_rows = rng.permutation(len(smaller.sample.rows.y))[
        : _BASE_ROW_COUNT + _ROWS_PER_SLOPE * larger.slope_count
    ]
    rows = np.repeat(distinct_rows, _CUTPOINTS_PER_ROW)
    cutpoints = rng.choice(smaller.sample.select_cutpoints(_MAX_DISTINCT_CUTPOINTS), len(rows))
    smaller_basis = _build_predictor_basis(smaller, rows, cutpoints)
    offset_differences = _get_offset(smaller.sample) - _get_offset(larger.sample)
    coefficients = rng.normal(size=(smaller_basis.shape[1],))
    predictors = smaller_basis @ coefficients + offset_differences[rows]
    residuals = predictors - _compute_projection(predictors, _build_predictor_basis(larger, rows, cutpoints))
    return bool(np.abs(residuals).max() < _PREDICTOR_TOLERANCE * np.abs(predictors).max())


def _is_strictly_nested(smaller: ModelSpecification, larger: ModelSpecification) -> bool:
    return (
        smaller.parameter_count < larger.parameter_count
        and _has_nested_thresholds(smaller.sample, larger.sample)
        and _has_nested_predictors(smaller, larger)
        and find_boundary_sizes(smaller.sample.groupings, larger.sample.groupings) is not None
        and _has_nested_scale(smaller.sample, larger.sample)
    )


def _check_observed_levels(first: Sample, second: Sample) -> None:
    """Raise ValueError if only one model fixes the probability of an unobserved level at 0."""
    for structured, flexible in ((first, second), (second, first)):
        if structured.threshold_basis is None or flexible.threshold_basis is not None:
            continue
        unobserved_levels = structured.levels[structured.level_counts == 0]
        if len(unobserved_levels):
            raise ValueError(
                f"level {format_values(unobserved_levels)} has no observations, so the flexible thresholds are on a "
                "boundary and the test has no chi-square distribution; compare with a larger basis, or omit the level"
            )


def _refit_by_laplace(fitted_model: FittedModel) -> FittedModel:
    """Return the fit of the same model by the Laplace approximation, if it used quadrature."""
    specification = fitted_model.specification
    if specification.uses_laplace or not specification.sample.groupings:
        return fitted_model
    return fit_model(specification.replace_sample_fields(quadrature_nodes=1))


def compare_nested_models(first: FittedModel, second: FittedModel) -> pd.DataFrame:
    """Return the table of `Model.compare`. The models may be in either order."""
    smaller, larger = sorted((first, second), key=lambda model: model.specification.parameter_count)
    _check_same_family(smaller.sample, larger.sample)
    _check_same_data(smaller.sample, larger.sample)
    _check_observed_levels(smaller.sample, larger.sample)
    if not _is_strictly_nested(smaller.specification, larger.specification):
        raise ValueError("neither model is a special case of the other; compare their AIC instead")
    if smaller.specification.uses_laplace or larger.specification.uses_laplace:
        # The error of that approximation cancels only if both log-likelihoods have it.
        smaller, larger = _refit_by_laplace(smaller), _refit_by_laplace(larger)
    statistic = compute_lr_statistic(smaller, larger)
    statistic = flag_miscalibration(statistic, "lr", smaller.specification, larger.specification)
    return build_test_table([HypothesisTest("difference", "lr", statistic)])
