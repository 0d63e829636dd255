"""Profile-likelihood intervals."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
lazy from scipy import optimize

from ppojax.analysis.inference.covariance import Gradients
from ppojax.batch.single_fit import SingleFit

_MAX_BRACKETING_STEPS = 30
_MAX_STEP_SIZE = 3.0
_LOG_MULTIPLIER_STEP_SIZE = 0.1
_LOG_MULTIPLIER_TOLERANCE = 1e-8
_MAX_FIXED_POINT_STEPS = 4
_MAX_REGULAR_ERROR = 1.0  # in the log of the deviance; with a larger one the profile is far from quadratic
_LOG_DEVIANCE_TOLERANCE = 5e-4  # the final correction leaves an error of about its square, in standard errors
_SD_STEP_SIZE = 0.25
_SD_TOLERANCE = 1e-5
_DEVIANCE_RATIO_BOUNDS = (1e-12, 1e12)  # keep its logarithm finite
_MAX_LOG_DEVIANCE_ERROR = 1e-2  # with a larger error, the search ended at a discontinuity and not at a root


class Interval(NamedTuple):
    lower: float
    upper: float


_UNDEFINED_INTERVAL = Interval(np.nan, np.nan)


def _find_root(function: Callable[[float], float], start: float, step_size: float, tolerance: float) -> float:
    """Return the root of an increasing `function`, or NaN if the search fails.

    Steps from `start` double in size until they bracket the root, and Brent's method then refines it.
    """
    evaluate = functools.cache(function)
    for _ in range(_MAX_BRACKETING_STEPS):
        end = start - np.sign(evaluate(start)) * step_size
        if np.isnan(evaluate(end)):
            break
        if evaluate(start) * evaluate(end) <= 0:
            return optimize.brentq(evaluate, start, end, xtol=tolerance, disp=False)
        start = end
        step_size = min(2 * step_size, _MAX_STEP_SIZE)
    return np.nan


def _find_profile_limit(
    fit: SingleFit, gradient: Gradients, sign: int, initial_multiplier: float, critical_value: float
) -> float:
    """Return the value of a parameter, on the side of `sign`, at which its profile deviance is ``critical_value**2``.

    The maximum of ``loglik + multiplier * parameter`` is a point of the profile, so the search is over that Lagrange
    multiplier. In a regular fit the deviance is proportional to the multiplier squared, so one or two corrections by
    that rule suffice. Otherwise a bracketing search follows.
    """

    @functools.cache
    def compute_point(log_multiplier: float) -> tuple[float, float, float]:
        return fit.compute_profile_point(gradient, sign * np.exp(log_multiplier))

    def compute_log_deviance_error(log_multiplier: float) -> float:
        loglik, _, _ = compute_point(log_multiplier)
        deviance = 2 * (float(fit.result.loglik) - loglik)
        ratio = np.clip(deviance / critical_value**2, *_DEVIANCE_RATIO_BOUNDS)
        return float(np.log(ratio))

    def compute_limit(log_multiplier: float) -> float:
        """Move from a nearby point to the limit, by one Newton step on the root of the deviance."""
        loglik, value, slope = compute_point(log_multiplier)
        root_deviance = np.sqrt(2 * (float(fit.result.loglik) - loglik))
        return value - (critical_value - root_deviance) * root_deviance / slope

    log_multiplier = np.log(initial_multiplier)
    for _ in range(_MAX_FIXED_POINT_STEPS):
        error = compute_log_deviance_error(log_multiplier)
        if abs(error) < _LOG_DEVIANCE_TOLERANCE:
            return compute_limit(log_multiplier)
        if not abs(error) < _MAX_REGULAR_ERROR:
            break
        log_multiplier -= error / 2

    root = _find_root(compute_log_deviance_error, log_multiplier, _LOG_MULTIPLIER_STEP_SIZE, _LOG_MULTIPLIER_TOLERANCE)
    if np.isfinite(root) and abs(compute_log_deviance_error(root)) < _MAX_LOG_DEVIANCE_ERROR:
        _, parameter_value, _ = compute_point(root)
        return parameter_value
    return np.nan


def _estimate_parameter_scale(fit: SingleFit, gradient: Gradients) -> float:
    """Return a substitute for a standard error: about the change in the parameter that moves the predictor by 1."""
    rows = fit.dataset.rows
    column_sds = np.concatenate([rows.x, rows.z], axis=1).std(0)
    column_weights = np.r_[np.abs(gradient.beta[0]), np.abs(gradient.gamma[0]).max(0)]
    return (column_weights / column_sds).max(initial=0) or 1.0


def compute_profile_interval(
    fit: SingleFit, gradient: Gradients, estimate: float, se: float, critical_value: float
) -> Interval:
    """Return the profile-likelihood interval of the one linear function that has this `gradient`.

    Its standard error `se` only sets the start of the search, and may be NaN. A limit is infinite on a side to which
    the estimate diverges, and NaN if the search fails.
    """
    if np.isnan(float(fit.result.loglik)) or fit.has_diverging_dispersion:
        return _UNDEFINED_INTERVAL
    scale = se if se > 0 else _estimate_parameter_scale(fit, gradient)

    def find_limit(sign: int) -> float:
        if np.isnan(estimate) or estimate == sign * np.inf:
            return sign * np.inf
        return _find_profile_limit(fit, gradient, sign, critical_value / scale, critical_value)

    return Interval(find_limit(-1), find_limit(1))


def compute_sd_profile_interval(fit: SingleFit, critical_value: float) -> Interval:
    """Return the profile-likelihood interval of the SD of a lone random intercept."""
    estimate = float(fit.estimates.group_sd)
    if not np.isfinite(estimate):
        return _UNDEFINED_INTERVAL

    def compute_excess_deviance(sd: float) -> float:
        return 2 * (float(fit.result.loglik) - fit.compute_profile_at_sd(sd)) - critical_value**2

    lower = 0.0
    if compute_excess_deviance(0) > 0:
        # The deviance decreases below the estimate, so its negative is the increasing function.
        lower = _find_root(lambda sd: -compute_excess_deviance(max(sd, 0)), estimate, _SD_STEP_SIZE, _SD_TOLERANCE)
    return Interval(lower, _find_root(compute_excess_deviance, estimate, _SD_STEP_SIZE, _SD_TOLERANCE))
