"""Intervals for the SDs and correlations of random effects, which stay valid near the boundary of their range.

The data estimate the covariance of a group's observed effects, which is that of the true effects plus the sampling
covariance within the group. That sum is far from its own boundary, so the intervals are computed for it and then
truncated. They are defined at an SD of 0 and at a correlation of 1 or -1 too.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
from scipy import special

from ppojax.analysis.inference.covariance import Covariance, compute_critical_value
from ppojax.analysis.inference.group_models import GroupModel
from ppojax.analysis.inference.group_reference import GroupReference
from ppojax.analysis.inference.parameters import Parameter, build_gradients, list_grouping_parameters

_MIN_DF = 0.5  # of the estimate of a variance; with fewer, its upper limit would overflow
_MAX_RELATIVE_BIAS = 0.95
_MAX_TOTAL_CORRELATION = 1 - 1e-12  # keeps Fisher's z finite
_MAX_LOG_CHANGE = 100.0  # keeps a product of two variances finite
_SPHERE_POINT_COUNT = 20_000  # the limits of a correlation have an error of about 0.01% of their distance
_GOLDEN_ANGLE = np.pi * (3 - np.sqrt(5))


def _compute_entry_covariance(model: GroupModel) -> np.ndarray:
    """Return the working model's covariance matrix of the estimates of the user's `covariance_entries`."""
    jacobian = model.user_jacobian
    return jacobian @ model.theta_covariance @ jacobian.T


def _compute_total_variance(model: GroupModel, effect: int) -> float:
    """Return the variance of an effect plus its sampling variance in a typical group.

    The standard error of the estimated variance is proportional to that sum, which therefore follows from its slope.
    """
    se = np.sqrt(_compute_entry_covariance(model)[effect, effect])
    # In this direction, the result does not depend on the origins of the other effects' predictors.
    inverse_factor = np.linalg.inv(model.groups.effect_factor)
    direction = inverse_factor @ inverse_factor[effect]
    direction = direction / direction[effect]
    increased_model = dataclasses.replace(model, covariance=model.covariance + se * np.outer(direction, direction))
    increased_se = np.sqrt(_compute_entry_covariance(increased_model)[effect, effect])
    return max(se**2 / (increased_se - se), model.covariance[effect, effect])


def _compute_sd_limits(model: GroupModel, effect: int, variance_se: float, confidence: float) -> np.ndarray:
    """Return the limits of an SD, from a scaled chi-square distribution for the estimate of its total variance.

    They are exact for groups of equal size in a normal linear model.
    """
    total_variance = _compute_total_variance(model, effect)
    bias = (model.user_jacobian @ model.theta_bias)[effect]
    expected_ratio = 1 - np.clip(bias / total_variance, 0, _MAX_RELATIVE_BIAS)
    df = max(2 * expected_ratio * (total_variance / variance_se) ** 2, _MIN_DF)
    quantiles = special.chdtri(df, [(1 - confidence) / 2, (1 + confidence) / 2])
    total_limits = total_variance / expected_ratio * df / quantiles
    variance = model.covariance[effect, effect]
    lower, upper = np.sqrt(np.maximum(variance + total_limits - total_variance, 0))
    return np.array([min(lower, np.sqrt(variance)), upper])


def _build_sphere_points() -> np.ndarray:
    """Return the (3, points) Fibonacci lattice, which covers the unit sphere evenly."""
    indices = np.arange(_SPHERE_POINT_COUNT)
    z_values = (2 * indices + 1) / _SPHERE_POINT_COUNT - 1
    radii = np.sqrt(1 - z_values**2)
    return np.array([radii * np.cos(_GOLDEN_ANGLE * indices), radii * np.sin(_GOLDEN_ANGLE * indices), z_values])


def _compute_total_entries(model: GroupModel, indices: list[int]) -> np.ndarray:
    """Return two variances and their covariance, each plus its sampling value in a typical group.

    `indices` are those of the three among the `covariance_entries`. In a Wishart matrix, the regression of the
    covariance on a variance has the ratio of their expectations as its slope.
    """
    total_variances = np.array([_compute_total_variance(model, effect) for effect in indices[:2]])
    entry_covariance = _compute_entry_covariance(model)[np.ix_(indices, indices)]
    slopes = entry_covariance[2, :2] / entry_covariance.diagonal()[:2]
    bound = _MAX_TOTAL_CORRELATION * np.sqrt(total_variances.prod())
    return np.r_[total_variances, np.clip((slopes * total_variances).mean(), -bound, bound)]


def _apply_changes(entries: np.ndarray, changes: np.ndarray) -> np.ndarray:
    """Return two variances and a covariance after (3, points) `changes`, applied to their logs and to Fisher's z."""
    variances = entries[:2, None]
    log_changes = changes[:2] / variances
    sd_product = np.sqrt(variances.prod())
    correlation = entries[2] / sd_product
    correlation_changes = changes[2] / sd_product - correlation * log_changes.mean(0)
    new_variances = variances * np.exp(log_changes.clip(-_MAX_LOG_CHANGE, _MAX_LOG_CHANGE))
    new_correlations = np.tanh(np.arctanh(correlation) + correlation_changes / (1 - correlation**2))
    return np.vstack([new_variances, new_correlations * np.sqrt(new_variances.prod(0))])


def _compute_correlation_limits(
    entries: np.ndarray, total_entries: np.ndarray, entry_covariance: np.ndarray, critical_value: float
) -> np.ndarray:
    """Return the range of a correlation on the Wald region of two variances and their covariance, the `entries`.

    As in Fieller's method, the limits reach 1 or -1 if the data allow a variance to be 0.
    """
    errors = np.sqrt(entry_covariance.diagonal())
    eigenvalues, eigenvectors = np.linalg.eigh(entry_covariance / np.outer(errors, errors))
    axes = errors[:, None] * eigenvectors * np.sqrt(eigenvalues.clip(0))
    total_points = _apply_changes(total_entries, critical_value * axes @ _build_sphere_points())
    first_variances, second_variances, covariances = total_points - (total_entries - entries)[:, None]
    bounds = np.sqrt(first_variances.clip(0) * second_variances.clip(0))
    correlations = covariances / np.maximum(bounds, np.abs(covariances))
    return np.array([correlations.min(), correlations.max()])


def _estimate_entry_covariance(
    covariance: Covariance, parameters: Sequence[Parameter], matrix: np.ndarray
) -> np.ndarray:
    """Return the covariance of two variances and a covariance, from the `parameters` of their SDs and correlation."""
    first_sd, second_sd = np.sqrt(matrix.diagonal())
    jacobian = np.diag([2 * first_sd, 2 * second_sd, first_sd * second_sd])
    jacobian[2, :2] = matrix[0, 1] / first_sd, matrix[0, 1] / second_sd
    return jacobian @ covariance.compute_matrix(build_gradients(covariance.fitted_model.fit, parameters)) @ jacobian.T


def _compute_grouping_limits(
    covariance: Covariance, model: GroupModel, parameters: list[Parameter], sd_errors: np.ndarray, confidence: float
) -> list[np.ndarray]:
    """Return the limits of the `parameters` of one grouping, whose SDs have the standard errors `sd_errors`."""
    effect_count = model.groups.effect_count
    is_singular = covariance.fitted_model.has_singular_covariance(model.groups)
    working_covariance = _compute_entry_covariance(model)
    working_errors = np.sqrt(working_covariance.diagonal()[:effect_count])
    variance_errors = 2 * np.sqrt(model.covariance.diagonal()) * sd_errors
    if is_singular:  # the fit's errors then ignore the directions that leave the boundary
        variance_errors = np.fmax(variance_errors, working_errors)
    limits = [_compute_sd_limits(model, effect, variance_errors[effect], confidence) for effect in range(effect_count)]

    critical_value = float(compute_critical_value(confidence, max(model.groups.frequencies.sum() - effect_count, 1)))
    for index, pair in enumerate(model.groups.covariance_entries[effect_count:], effect_count):
        indices = [*pair, index]
        matrix = model.covariance[np.ix_(pair, pair)]
        if is_singular:
            ratios = (variance_errors / working_errors)[list(pair)]
            scales = np.r_[ratios, np.sqrt(ratios.prod())]
            entry_covariance = working_covariance[np.ix_(indices, indices)] * np.outer(scales, scales)
        else:
            entry_covariance = _estimate_entry_covariance(covariance, [parameters[i] for i in indices], matrix)
        entries = np.r_[matrix.diagonal(), matrix[0, 1]]
        total_entries = _compute_total_entries(model, indices)
        limits.append(_compute_correlation_limits(entries, total_entries, entry_covariance, critical_value))
    return limits


def compute_random_limits(
    covariance: Covariance, errors: dict[Parameter, float], confidence: float
) -> dict[Parameter, np.ndarray]:
    """Return the lower and the upper limit of every SD and correlation of the random effects.

    Args:
        covariance: The covariance of one fit.
        errors: The standard error of each SD, which is NaN at an estimate of 0.
        confidence: The level of the intervals, between 0 and 1.

    Returns:
        The limits by parameter. The result is empty if the fit has no finite estimates.
    """
    fitted_model = covariance.fitted_model
    reference = covariance.group_reference or GroupReference.from_fit(fitted_model)
    if reference is None:
        return {}
    limits: dict[Parameter, np.ndarray] = {}
    for model in reference.models:
        parameters = list_grouping_parameters(fitted_model.specification, model.groups)
        sd_errors = np.array([errors[parameter] for parameter in parameters[: model.groups.effect_count]])
        limits |= zip(parameters, _compute_grouping_limits(covariance, model, parameters, sd_errors, confidence))
    return limits
