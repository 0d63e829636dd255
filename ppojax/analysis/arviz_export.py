"""The export of posterior draws and pointwise log-likelihoods to ArviZ."""

from typing import Any, NamedTuple

import numpy as np

from ppojax.analysis.data.formatting import format_value
from ppojax.analysis.data.sample import Sample
from ppojax.analysis.estimands.draw_predictions import compute_row_log_likelihoods
from ppojax.analysis.inference.draws import Draws
from ppojax.analysis.inference.parameters import (
    GROUP_CORRELATION,
    GROUP_SD,
    SCALE_PREFIX,
    list_random_parameters,
    list_scale_parameters,
)
from ppojax.extras import import_optional_dependency

_MAX_LOG_LIKELIHOODS = 200_000_000  # draws times observations


class _Variable(NamedTuple):
    """The draws of one array, and the labels along each of its other axes, by the name of that dimension."""

    values: np.ndarray
    coordinates: dict[str, list[str]]


def _collect_variables(posterior: Draws) -> dict[str, _Variable]:
    """Return the variables of the group `posterior`. Those that the model lacks are left out."""
    specification = posterior.fitted_model.specification
    sample = specification.sample
    draws = posterior.posterior_sample.draws
    column_names = sample.design.column_names
    cutpoints = {"cutpoint": [format_value(level) for level in sample.levels[:-1].tolist()]}
    x_names = [column_names[column] for column in specification.x_columns]
    z_names = [column_names[column] for column in specification.z_columns]
    variables = {
        "thresholds": _Variable(draws.thresholds, cutpoints),
        "beta": _Variable(draws.beta, {"x_name": x_names}),
        "gamma": _Variable(draws.gamma, cutpoints | {"z_name": z_names}),
    }

    random_parameters = list_random_parameters(specification)
    dispersion_parameters = {
        "zeta": list_scale_parameters(specification),
        "group_sd": [parameter for parameter in random_parameters if parameter.term == GROUP_SD],
        "group_correlation": [parameter for parameter in random_parameters if parameter.term == GROUP_CORRELATION],
    }
    for name, parameters in dispersion_parameters.items():
        labels = [parameter.name.removeprefix(SCALE_PREFIX) for parameter in parameters]
        variables[name] = _Variable(posterior.evaluate_parameters(parameters), {f"{name}_name": labels})

    for groups, effects in zip(sample.groupings, posterior.posterior_sample.effects):
        coordinates = {f"{groups.name}_group": groups.format_labels(), f"{groups.name}_effect": groups.effect_names}
        variables[f"effects_{groups.name}"] = _Variable(effects, coordinates)
    return {name: variable for name, variable in variables.items() if variable.values.size}


def _list_observation_rows(sample: Sample, draw_count: int) -> np.ndarray:
    """Return the index of each observation's fitted row. A row of weight w stands for w observations."""
    weights = sample.rows.weights
    is_fractional = ~np.isclose(weights, weights.round())
    if is_fractional.any():
        raise ValueError(
            "pointwise log-likelihoods need weights that count observations, and the model has the weight "
            f"{weights[is_fractional][0]:g}; give log_likelihood=False"
        )
    if draw_count * weights.sum() > _MAX_LOG_LIKELIHOODS:
        raise ValueError(
            f"draws times observations may be at most {_MAX_LOG_LIKELIHOODS:,} pointwise log-likelihoods, and is "
            f"{draw_count * weights.sum():,.0f}; ask for fewer draws, or give log_likelihood=False"
        )
    return np.repeat(np.arange(len(weights)), weights.round().astype(int))


def export_to_arviz(posterior: Draws, include_log_likelihood: bool) -> Any:
    """Return the result of `Posterior.to_arviz`."""
    arviz = import_optional_dependency("arviz", "arviz")
    sample = posterior.fitted_model.sample

    def arrange_by_chain(values: np.ndarray) -> np.ndarray:
        return posterior.posterior_sample.split_chains(values).swapaxes(0, 1)

    variables = _collect_variables(posterior)
    groups = {"posterior": {name: arrange_by_chain(variable.values) for name, variable in variables.items()}}
    dimensions = {name: list(variable.coordinates) for name, variable in variables.items()}
    coordinates = {name: labels for variable in variables.values() for name, labels in variable.coordinates.items()}
    if posterior.posterior_sample.is_divergent is not None:
        groups["sample_stats"] = {"diverging": arrange_by_chain(posterior.posterior_sample.is_divergent)}
    if include_log_likelihood:
        row_indices = _list_observation_rows(sample, posterior.draw_count)
        groups["log_likelihood"] = {"y": arrange_by_chain(compute_row_log_likelihoods(posterior)[:, row_indices])}
        groups["constant_data"] = {"row": np.flatnonzero(sample.fitted_row_mask)[row_indices]}
        dimensions |= {"y": ["observation"], "row": ["observation"]}
    return arviz.from_dict(groups, coords=coordinates, dims=dimensions)
