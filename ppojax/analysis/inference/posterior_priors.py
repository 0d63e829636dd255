"""The priors that only `Model.posterior` has: those of the thresholds, the scale and the random effects."""

import numbers
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ppojax.analysis.data.formatting import format_values
from ppojax.analysis.data.sample import Sample
from ppojax.core import DEFAULT_LOG_SCALE_SD

type GroupingValues = float | Mapping[str, float]  # one number, or one for each of some groupings by name

_DEFAULT_SD_SCALE = 2.5
_DEFAULT_CORRELATION_SHAPE = 1.0
# Y counts as continuous if it has more levels than this, and fewer observations per level than the next constant.
_MAX_DISCRETE_LEVELS = 20
_MIN_OBSERVATIONS_PER_LEVEL = 4
_SUGGESTED_TOTAL_CONCENTRATION = 3  # for a continuous Y


class PosteriorPriors(NamedTuple):
    """The validated arguments of `Model.posterior`, with their defaults filled in."""

    concentration: np.ndarray  # (K,)
    log_scale_sd: float
    sd_scales: dict[str, float]  # by the name of each grouping
    correlation_shapes: dict[str, float]  # by the name of each grouping that has correlated effects

    def format_lines(self, sample: Sample) -> list[str]:
        """Return a line that describes each prior that the model of `sample` has."""
        values = np.unique(self.concentration)
        concentration = format_values(values if len(values) == 1 else self.concentration)
        lines = [f"Prior of the level probabilities: concentration {concentration}"]
        if sample.rows.s is not None:
            lines.append(f"Prior of the standardised scale slopes: normal with SD {self.log_scale_sd:g}")
        for name, sd_scale in self.sd_scales.items():
            line = f"Prior of the effects of {name}: half-normal total SD with scale {sd_scale:g}"
            if name in self.correlation_shapes:
                line += f", LKJ({self.correlation_shapes[name]:g}) correlations"
            lines.append(line)
        return lines


def _read_concentration(sample: Sample, concentration: ArrayLike | None) -> np.ndarray:
    """Return the (K,) parameters of the Dirichlet prior on the level probabilities."""
    level_count = len(sample.levels)
    if concentration is None:
        total_weight = sample.rows.weights.sum()
        if level_count > _MAX_DISCRETE_LEVELS and total_weight < _MIN_OBSERVATIONS_PER_LEVEL * level_count:
            raise ValueError(
                f"Y appears to be continuous: the default prior adds one observation to each of its {level_count:,} "
                f"levels, which is large relative to the {total_weight:,.0f} observations in the data; "
                f"give concentration={_SUGGESTED_TOTAL_CONCENTRATION / level_count:.2g}, or group Y"
            )
        concentration = 1.0
    values = np.asarray(concentration, float)
    if values.shape not in ((), (level_count,)) or not ((values > 0) & np.isfinite(values)).all():
        raise ValueError(
            f"concentration must be a positive number, or one for each of the {level_count} levels; got {values}"
        )
    return np.broadcast_to(values, level_count)


def _read_positive_number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) < np.inf:
        raise ValueError(f"{name} must be a positive, finite number; got {value!r}")
    return float(value)


def _read_grouping_values(
    name: str, values: GroupingValues | None, default: float, grouping_names: list[str], feature: str
) -> dict[str, float]:
    """Return the argument `name` for each of the `grouping_names`, which are the groupings that have the `feature`."""
    if values is None:
        return dict.fromkeys(grouping_names, default)
    if not grouping_names:
        raise ValueError(f"{name} applies to {feature}, and the model has none")
    if not isinstance(values, Mapping):
        return dict.fromkeys(grouping_names, _read_positive_number(name, values))
    unknown_names = [key for key in values if key not in grouping_names]
    if unknown_names:
        raise ValueError(
            f"the keys of {name} must be among the groupings with {feature}, {format_values(grouping_names)}; "
            f"got {format_values(unknown_names)}"
        )
    return {key: _read_positive_number(f"{name}[{key!r}]", values.get(key, default)) for key in grouping_names}


def read_posterior_priors(
    sample: Sample,
    concentration: ArrayLike | None,
    log_scale_sd: float | None,
    sd_scale: GroupingValues | None,
    correlation_shape: GroupingValues | None,
) -> PosteriorPriors:
    """Validate the arguments of `Model.posterior` with these names. Raises ValueError if one does not apply."""
    if log_scale_sd is None:
        log_scale_sd = DEFAULT_LOG_SCALE_SD
    elif sample.rows.s is None:
        raise ValueError("log_scale_sd applies to scale effects, and the model has none")
    names = [groups.name for groups in sample.groupings]
    correlated_names = [groups.name for groups in sample.groupings if max(groups.block_sizes) > 1]
    return PosteriorPriors(
        concentration=_read_concentration(sample, concentration),
        log_scale_sd=_read_positive_number("log_scale_sd", log_scale_sd),
        sd_scales=_read_grouping_values("sd_scale", sd_scale, _DEFAULT_SD_SCALE, names, "random effects"),
        correlation_shapes=_read_grouping_values(
            "correlation_shape", correlation_shape, _DEFAULT_CORRELATION_SHAPE, correlated_names, "correlated effects"
        ),
    )
