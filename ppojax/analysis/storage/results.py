"""Conversion of a fit's reported results, and of its covariance, to a model's state and back.

The keys are the stored format. They are written out here, so that renaming a field of a record cannot change them.
"""

from typing import Any

import jax
import numpy as np

from ppojax.analysis.data.sample import Sample
from ppojax.analysis.fitted_model import FittedModel
from ppojax.analysis.inference.bootstrap import Bootstrap, Resampling
from ppojax.analysis.inference.covariance import Covariance, ModelBased, Sandwich
from ppojax.analysis.inference.strata import Strata
from ppojax.analysis.storage.labels import State
from ppojax.analysis.storage.restored_fit import RestoredFit
from ppojax.analysis.storage.tables import decode_value, encode_value
from ppojax.batch.dataset import Dataset
from ppojax.batch.results import BatchFit
from ppojax.batch.single_fit import SingleFit
from ppojax.core import Coefficients, Extended, Fit, GroupEffects, Limit, PredictedEffects, Status, Trend
from ppojax.version import __version__

_LOCATION_KEYS = ("thresholds", "beta", "gamma")
_DISPERSION_KEYS = ("zeta", "group_sd", "group_correlation")  # each is present only if the model has that parameter


def _get_coefficient_keys(state: State) -> list[str]:
    """Return the keys of a coefficient record that `state` has, in the order of the parameters."""
    return [key for key in (*_LOCATION_KEYS, *_DISPERSION_KEYS) if key in state]


def _encode_coefficients(record: object) -> State:
    """Return the coefficient arrays of `record`, which is a fit, a batch of fits, or a record of coefficients."""
    arrays = {key: getattr(record, key, None) for key in (*_LOCATION_KEYS, *_DISPERSION_KEYS)}
    return {key: np.asarray(values) for key, values in arrays.items() if values is not None}


def _decode_coefficients(state: State) -> Any:
    has_dispersion = any(key in state for key in _DISPERSION_KEYS)
    return Extended(**state) if has_dispersion else Coefficients(**state)


def _encode_limit(limit: Limit) -> State:
    """Return the state of the limit ``origin + t * direction``."""
    return {"origin": _encode_coefficients(limit.origin), "direction": _encode_coefficients(limit.direction)}


def _decode_limit(state: State) -> Limit:
    return Limit(origin=_decode_coefficients(state["origin"]), direction=_decode_coefficients(state["direction"]))


def _encode_group_effects(groups: PredictedEffects[Any] | None) -> State | list[State] | None:
    """Return one record for a lone intercept, and otherwise a list with one for each grouping."""
    if isinstance(groups, GroupEffects):
        return {"effect": groups.effect, "se": groups.se}
    return None if groups is None else [{"effect": effects.effect, "se": effects.se} for effects in groups]


def _decode_group_effects(state: State | list[State] | None) -> PredictedEffects[Any] | None:
    if isinstance(state, list):
        return tuple(GroupEffects(**effects) for effects in state)
    return None if state is None else GroupEffects(**state)


def _encode_common_results(fit: Fit | BatchFit) -> State:
    """Return the results that one fit and a batch of fits both have."""
    trend = fit.trend
    return {
        "status": np.asarray(fit.status),
        "loglik": np.asarray(fit.loglik),
        "null_loglik": np.asarray(fit.null_loglik),
        "iterations": np.asarray(fit.iterations),
        "estimates": _encode_coefficients(fit),
        "standard_errors": _encode_coefficients(fit.se),
        "active_levels": np.asarray(fit.active),
        "has_sparse_levels": np.asarray(fit.thin),
        "trend": {"b": trend.b, "tau": trend.tau, "se_b": trend.se_b, "se_tau": trend.se_tau},
        "group_effects": _encode_group_effects(fit.groups),
    }


def _decode_common_results(state: State) -> dict[str, Any]:
    """Return the keyword arguments that `Fit` and `BatchFit` both take."""
    return {
        "status": state["status"],
        "loglik": state["loglik"],
        "null_loglik": state["null_loglik"],
        "iterations": state["iterations"],
        **dict.fromkeys(_DISPERSION_KEYS),
        **state["estimates"],
        "se": _decode_coefficients(state["standard_errors"]),
        "active": state["active_levels"],
        "thin": state["has_sparse_levels"],
        "trend": Trend(**state["trend"]),
        "groups": _decode_group_effects(state["group_effects"]),
    }


def encode_fit(fit: SingleFit) -> State:
    """Return the state of the results that `fit` reports. A loaded fit is not refitted."""
    return {
        "release": fit.release if isinstance(fit, RestoredFit) else __version__,
        **_encode_common_results(fit.result),
        "score_statistic": np.asarray(fit.result.score_statistic),
        "limit": _encode_limit(fit.result.limit),
        "recession_probe": _encode_coefficients(fit.null_vector),
        "max_gradient": fit.largest_gradient,
    }


def decode_fit(state: State, dataset: Dataset) -> RestoredFit:
    """Return the fit of `dataset` that reports the results in `state`."""
    result = Fit(
        **_decode_common_results(state),
        score_statistic=state["score_statistic"],
        limit=_decode_limit(state["limit"]),
        solution=None,
    )
    return RestoredFit(
        dataset,
        stored_result=result,
        stored_null_vector=_decode_coefficients(state["recession_probe"]),
        stored_largest_gradient=state["max_gradient"],
        release=state["release"],
    )


def _encode_draws(draws: BatchFit) -> State:
    """Only a separated refit has a limit that differs from its estimates, so no other limit is stored."""
    indices = np.flatnonzero(draws.status == Status.SEPARATED)
    limit = jax.tree.map(lambda values: values[indices], draws.limit)
    return _encode_common_results(draws) | {"separated_indices": indices, "separated_limit": _encode_limit(limit)}


def _decode_draws(state: State, sample: Sample) -> BatchFit:
    separated = [(state["separated_indices"], _decode_limit(state["separated_limit"]))]
    return BatchFit(**_decode_common_results(state), link=sample.link, family=sample.family, _separated=separated)


def _encode_sampling_design(covariance: Covariance) -> State:
    """Return the clusters, and any strata. The key "strata" is absent without them, as in format version 1."""
    state: State = {"clusters": covariance.clusters}
    if covariance.strata is not None:
        state["strata"] = {"cluster_strata": covariance.strata.codes, "unit_counts": covariance.strata.unit_counts}
    return state


def _decode_strata(state: State) -> Strata | None:
    if "strata" not in state:
        return None
    return Strata(codes=state["strata"]["cluster_strata"], unit_counts=state["strata"]["unit_counts"])


def _encode_bootstrap(covariance: Bootstrap) -> State:
    draws = _encode_draws(covariance.draws)
    resampling = covariance.resampling
    return {
        "seed": encode_value(resampling.seed),
        "cell_rows": resampling.row_indices,
        "cell_weights": resampling.cell_weights,
        "cell_units": resampling.unit_indices,
        "unit_counts": resampling.unit_counts,
        "draws": draws,
        "is_usable": covariance.is_usable,
        "deviations": dict(zip(_get_coefficient_keys(draws["estimates"]), covariance.deviations, strict=True)),
    }


def _decode_bootstrap(state: State, fitted_model: FittedModel) -> Bootstrap:
    draws = _decode_draws(state["draws"], fitted_model.sample)
    resampling = Resampling(
        row_indices=state["cell_rows"],
        cell_weights=state["cell_weights"],
        unit_indices=state["cell_units"],
        unit_counts=state["unit_counts"],
        replicate_count=len(draws),
        seed=decode_value(state["seed"]),
        strata=_decode_strata(state),
    )
    return Bootstrap(
        fitted_model,
        state["clusters"],
        strata=resampling.strata,
        draws=draws,
        resampling=resampling,
        deviations=[state["deviations"][key] for key in _get_coefficient_keys(state["deviations"])],
        is_usable=state["is_usable"],
    )


def encode_covariance(covariance: Covariance) -> State:
    """Return the state of a `Model`'s covariance."""
    match covariance:
        case ModelBased():
            return {"kind": "model_based", "clusters": None}
        case Sandwich():
            return {"kind": "sandwich", **_encode_sampling_design(covariance)}
        case Bootstrap():
            return {"kind": "bootstrap", **_encode_sampling_design(covariance), **_encode_bootstrap(covariance)}
    raise TypeError(f"a model with this covariance cannot be saved: {covariance.name}")


def decode_covariance(state: State, fitted_model: FittedModel) -> Covariance:
    """Return the covariance of `fitted_model` that `state` describes."""
    match state["kind"]:
        case "model_based":
            return ModelBased(fitted_model)
        case "sandwich":
            return Sandwich(fitted_model, state["clusters"], strata=_decode_strata(state))
        case "bootstrap":
            return _decode_bootstrap(state, fitted_model)
    raise ValueError(f"the stored covariance has the unknown kind {state['kind']!r}")
