"""Tables of coefficients: their estimates and intervals, covariance matrix and influence values."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from scipy import special

from ppojax.analysis.fitted_model import FittedModel
from ppojax.analysis.inference import nan_notes
from ppojax.analysis.inference.covariance import (
    Covariance,
    Linearization,
    ModelBased,
    compute_critical_value,
    require_likelihood,
)
from ppojax.analysis.inference.draws import Draws, summarise_draws
from ppojax.analysis.inference.parameters import (
    GROUP_SD,
    Parameter,
    build_gradients,
    diagnose_parameters,
    estimate_parameters,
    evaluate_parameters,
    flatten_coefficients,
    list_dispersion_parameters,
    list_random_parameters,
    list_slope_parameters,
    unflatten_coefficients,
)
from ppojax.analysis.inference.pooling import Uncertainty, pool_estimates, pool_limits
from ppojax.core import MAX_COVARIANCE_SIZE, Operation
lazy from ppojax.analysis.inference.profile import (
    compute_profile_interval,
    compute_sd_profile_interval,
)
lazy from ppojax.analysis.inference.variance_intervals import compute_random_limits


def _compute_uncertainty(covariance: Covariance, parameters: Sequence[Parameter], with_df: bool = True) -> Uncertainty:
    """Return each parameter's standard error and degrees of freedom, and the reason if the error is NaN."""
    fit = covariance.fitted_model.fit
    notes = diagnose_parameters(covariance.fitted_model, parameters)
    df = np.full(len(parameters), np.inf)
    # The fit already has the model-based error of each single coefficient. All other errors are overwritten below.
    se = evaluate_parameters(flatten_coefficients(fit.result.se), parameters)
    is_model_based = isinstance(covariance, ModelBased)
    is_precomputed = np.array([is_model_based and parameter.weights == (1.0,) for parameter in parameters], bool)
    indices = np.flatnonzero((notes == "") & ~is_precomputed)

    def linearize_chunk(chunk: slice) -> Linearization:
        return Linearization(build_gradients(fit, [parameters[index] for index in indices[chunk]]))

    result = covariance.apply_delta_method(len(indices), linearize_chunk, with_df)
    se[indices] = result.se
    df[indices] = result.df
    if with_df and covariance.group_reference is not None:
        for chunk in covariance.generate_chunks(len(parameters)):
            df[chunk] = covariance.group_reference.compute_df(build_gradients(fit, parameters[chunk]))
    notes[indices[result.is_absorbed]] = nan_notes.ABSORBED
    return Uncertainty(se=np.where(notes == "", se, np.nan), df=df, notes=notes)


@dataclasses.dataclass(frozen=True, repr=False)
class StandardErrors:
    """The sandwich or bootstrap standard errors of a model's coefficients: `model.se`.

    Each array is computed when it is first read, because a continuous Y has a threshold for every row. An error is
    NaN where `coefficients()` gives a note. Iteration yields `thresholds`, `beta` and `gamma`.

    Attributes:
        thresholds: (K-1,) errors of the thresholds.
        beta: (p,) errors of the common slopes.
        gamma: (K-1, r) errors of the varying slopes.
        zeta: (t,) errors of the slopes of the log scale, in a model that has a scale.
        group_sd: The errors of the SDs of any random effects, in the shape of their estimates.
        group_correlation: The same for their correlations, unless the model has a lone intercept.
    """

    _covariance: Covariance

    def _compute_errors(self, field_name: str) -> np.ndarray:
        estimates = self._covariance.fitted_model.fit.estimates
        all_indices = unflatten_coefficients(np.arange(len(flatten_coefficients(estimates))), estimates)
        indices = getattr(all_indices, field_name)
        parameters = [Parameter(positions=(index,)) for index in indices.ravel().tolist()]
        return _compute_uncertainty(self._covariance, parameters, with_df=False).se.reshape(indices.shape)

    @functools.cached_property
    def thresholds(self) -> np.ndarray:
        """The (K-1,) errors of the thresholds."""
        return self._compute_errors("thresholds")

    @functools.cached_property
    def beta(self) -> np.ndarray:
        """The (p,) errors of the common slopes."""
        return self._compute_errors("beta")

    @functools.cached_property
    def gamma(self) -> np.ndarray:
        """The (K-1, r) errors of the varying slopes."""
        return self._compute_errors("gamma")

    @functools.cached_property
    def zeta(self) -> np.ndarray:
        """The (t,) errors of the slopes of the log scale."""
        return self._compute_errors("zeta")

    @functools.cached_property
    def group_sd(self) -> np.ndarray | None:
        """The errors of the SDs of the random effects, or None without any."""
        return None if self._covariance.fitted_model.fit.result.group_sd is None else self._compute_errors("group_sd")

    @functools.cached_property
    def group_correlation(self) -> np.ndarray | None:
        """The (m, m) errors of the correlations of the random effects, or None if the fit has no such matrix."""
        correlation = self._covariance.fitted_model.fit.result.group_correlation
        return None if correlation is None else self._compute_errors("group_correlation")

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter((self.thresholds, self.beta, self.gamma))

    def __repr__(self) -> str:
        return f"StandardErrors(thresholds={self.thresholds!r}, beta={self.beta!r}, gamma={self.gamma!r})"


def _format_labels(levels: np.ndarray, parameters: Sequence[Parameter]) -> list[str]:
    return [
        parameter.name if parameter.cutpoint is None else f"{parameter.name} at {levels[parameter.cutpoint]}"
        for parameter in parameters
    ]


def build_covariance_table(covariance: Covariance, parameters: list[Parameter]) -> pd.DataFrame:
    """Build the table of `Model.vcov`.

    Args:
        covariance: The model's covariance.
        parameters: The rows and columns of the table.

    Returns:
        The covariance matrix, with NaN in the row and the column of a parameter that has no standard error.

    Raises:
        ValueError: If there are no parameters, or more than `MAX_COVARIANCE_SIZE`.
    """
    if not 0 < len(parameters) <= MAX_COVARIANCE_SIZE:
        raise ValueError(
            f"a covariance matrix must have 1 to {MAX_COVARIANCE_SIZE:,} coefficients; got {len(parameters):,}"
        )
    fitted_model = covariance.fitted_model
    is_defined = _compute_uncertainty(covariance, parameters, with_df=False).notes == ""
    matrix = covariance.compute_matrix(build_gradients(fitted_model.fit, parameters))
    labels = _format_labels(fitted_model.sample.levels, parameters)
    return pd.DataFrame(np.where(np.outer(is_defined, is_defined), matrix, np.nan), index=labels, columns=labels)


def build_influence_table(fitted_model: FittedModel) -> pd.DataFrame:
    """Return the table of `Model.influence`: by row of the user's table, or with random effects by group."""
    sample = fitted_model.sample
    specification = fitted_model.specification
    fit = fitted_model.fit
    parameters = list_slope_parameters(specification) + list_dispersion_parameters(specification)
    if sample.groupings:
        groups = sample.groupings[0]
        index = groups.labels.set_names(list(groups.variables))
        is_fitted = np.ones(len(index), bool)
        weights = groups.frequencies
    else:
        index = sample.source_frame.index
        is_fitted = sample.fitted_row_mask
        weights = sample.rows.weights

    values = np.full((len(index), len(parameters)), np.nan)
    if parameters:
        is_finite = np.isfinite(estimate_parameters(fit, parameters))
        compute_influence = fit.compute_group_influence if sample.groupings else fit.compute_row_influence
        values[is_fitted] = np.where(is_finite, compute_influence(build_gradients(fit, parameters)).T, np.nan)
    if sample.has_sampling_weights:  # a copy adds its sampling weight, and not 1
        values[is_fitted] *= weights[:, None]
    return pd.DataFrame(values, index=index, columns=_format_labels(sample.levels, parameters))


def build_label_columns(levels: np.ndarray, parameters: Sequence[Parameter]) -> dict[str, object]:
    """Return the columns `term`, `name` and `cutpoint` of a table with a row for each of the `parameters`."""
    cutpoints = [None if parameter.cutpoint is None else levels.item(parameter.cutpoint) for parameter in parameters]
    return {
        "term": [parameter.term for parameter in parameters],
        "name": [parameter.name for parameter in parameters],
        "cutpoint": pd.Series(cutpoints, dtype=object),
    }


def _estimate_with_uncertainty(
    covariance: Covariance, parameters: Sequence[Parameter]
) -> tuple[np.ndarray, Uncertainty]:
    """Return the estimates of the parameters and their uncertainty, pooled over any imputations."""
    results = [
        (estimate_parameters(member.fitted_model.fit, parameters), _compute_uncertainty(member, parameters))
        for member in covariance.members
    ]
    return pool_estimates(covariance, results)


def _compute_pooled_random_limits(covariance: Covariance, confidence: float) -> dict[Parameter, np.ndarray]:
    """Return the limits of every SD and correlation, pooled over any imputations. They may exceed its range."""
    parameters = list_random_parameters(covariance.fitted_model.specification)
    estimates = []
    limits = []
    for member in covariance.members:
        errors = _compute_uncertainty(member, parameters, with_df=False).se
        member_limits = compute_random_limits(member, dict(zip(parameters, errors)), confidence)
        limits.append([member_limits.get(parameter, (np.nan, np.nan)) for parameter in parameters])
        estimates.append(estimate_parameters(member.fitted_model.fit, parameters))
    return dict(zip(parameters, pool_limits(np.array(estimates), np.array(limits), confidence)))


def _compute_profile_limits(
    covariance: Covariance, parameter: Parameter, estimate: float, se: float, critical_value: float
) -> tuple[float, float]:
    """Return the profile interval of a slope whose Wald interval has this `critical_value`."""
    fit = covariance.fitted_model.fit
    gradient = build_gradients(fit, [parameter])
    if covariance.group_reference is not None:
        error = covariance.group_reference.compute_joint_error(gradient)
        critical_value = np.sqrt(error.convert_to_lr(critical_value**2))
    return compute_profile_interval(fit, gradient, estimate, se, critical_value)


def _build_frequentist_table(
    covariance: Covariance, parameters: Sequence[Parameter], confidence: float, interval: str
) -> pd.DataFrame:
    fit = covariance.fitted_model.fit
    estimates, (se, df, notes) = _estimate_with_uncertainty(covariance, parameters)
    critical_values = compute_critical_value(confidence, df)
    limits = estimates[:, None] + (critical_values * se)[:, None] * [-1, 1]
    with np.errstate(all="ignore"):
        z_statistics = np.where((estimates == 0) & (se == 0), 0, estimates / se)

    random_limits = {}
    if any(parameter.is_random for parameter in parameters):
        random_limits = _compute_pooled_random_limits(covariance, confidence)
    for index, parameter in enumerate(parameters):
        if parameter.is_random:
            is_sd = parameter.term == GROUP_SD
            limits[index] = random_limits[parameter].clip(*(0, np.inf) if is_sd else (-1, 1))
            z_statistics[index] = np.nan
            no_test_note = nan_notes.NO_WALD_TEST_OF_SD if is_sd else nan_notes.NO_WALD_TEST_OF_CORRELATION
            notes[index] = notes[index] or no_test_note
            if interval == "profile" and fit.dataset.spec.has_lone_intercept:
                limits[index] = np.clip(compute_sd_profile_interval(fit, critical_values[index]), 0, None)
            elif interval == "profile":
                notes[index] = nan_notes.NO_PROFILE
        elif interval == "profile" and notes[index] not in (nan_notes.SPARSE_LEVELS, nan_notes.NOT_CONVERGED):
            arguments = estimates[index], se[index], critical_values[index]
            limits[index] = _compute_profile_limits(covariance, parameter, *arguments)
            has_failed = np.isnan(limits[index]).any()
            notes[index] = nan_notes.PROFILE_FAILED if has_failed else nan_notes.remove_advice(notes[index])

    columns = build_label_columns(covariance.fitted_model.sample.levels, parameters)
    columns |= {"estimate": estimates, "se": se, "z": z_statistics}
    if covariance.is_design_based or np.isfinite(df).any():
        columns["df"] = df
    columns |= {"p": 2 * special.stdtr(df, -np.abs(z_statistics)), "lower": limits[:, 0], "upper": limits[:, 1]}
    return nan_notes.add_notes(pd.DataFrame(columns), notes)


def build_coefficient_table(
    covariance: Covariance, parameters: list[Parameter], confidence: float, interval: str
) -> pd.DataFrame:
    """Build a table of estimates and intervals, such as that of `Model.coefficients`.

    Args:
        covariance: The model's covariance, or its posterior draws.
        parameters: The rows of the table.
        confidence: The level of the intervals, between 0 and 1.
        interval: "wald" or "profile".

    Returns:
        The columns `term`, `name`, `cutpoint`, `estimate`, `se`, `z`, `df` (with a t reference), `p`, `lower`, `upper`
        and `note` (if any row has one). A posterior has the three labels and the columns of `summarise_draws`.

    Raises:
        ValueError: If `interval` is unknown, or is "profile" for a model or a covariance that does not support it.
    """
    if interval not in ("wald", "profile"):
        raise ValueError(f"interval must be 'wald' or 'profile'; got {interval!r}")
    if interval == "profile":
        require_likelihood(covariance, Operation.PROFILE_INTERVAL)
    if not isinstance(covariance, Draws):
        return _build_frequentist_table(covariance, parameters, confidence, interval)
    labels = build_label_columns(covariance.fitted_model.sample.levels, parameters)
    return pd.DataFrame({**labels, **summarise_draws(covariance.evaluate_parameters(parameters), confidence, null=0)})
