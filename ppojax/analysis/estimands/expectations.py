"""Measures on the scale of Y, such as risks, means and concordance, and the level values that they take.

A measure is a function of a setting's distribution, its reference setting's distribution, and a value for each level.
For a risk, those values are the indicators of an event.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ppojax.analysis.data.columns import read_values
from ppojax.analysis.data.formatting import format_values
from ppojax.analysis.data.normalization import find_labels
from ppojax.analysis.data.rounding import ROUNDING_TOLERANCE
from ppojax.analysis.estimands.distributions import Distributions
from ppojax.analysis.estimands.estimation import POSITIVE, UNBOUNDED, Bounds, Estimand, ExpectationTerm, list_outputs
from ppojax.analysis.estimands.settings import Settings
from ppojax.analysis.fitted_model import FittedModel
from ppojax.analysis.inference import nan_notes
from ppojax.batch.conversions import convert

type LevelArray = np.ndarray  # with the levels on its last axis
# It returns the (2, outputs, K) gradients in a setting's probabilities and in its reference's, each up to a constant.
type MeasureGradient = Callable[[LevelArray, LevelArray, LevelArray], np.ndarray]

_NNT_THROUGH_INFINITY = "the interval runs outward from both limits, through infinity"


def _compute_expectation(probabilities: LevelArray, values: LevelArray) -> LevelArray:
    """Return the expectation of `values`. It is exact for a constant, whatever the probabilities' rounding error."""
    return values[..., 0] + (probabilities * (values - values[..., :1])).sum(-1)


def _compute_win_probability(probabilities: LevelArray, reference: LevelArray) -> LevelArray:
    """Return the probability that a draw from `probabilities` is higher than an independent one from `reference`."""
    return (probabilities[..., 1:] * reference.cumsum(-1)[..., :-1]).sum(-1)


def _compute_mean(probabilities: LevelArray, reference: LevelArray, values: LevelArray) -> LevelArray:
    return _compute_expectation(probabilities, values)


def _compute_difference(probabilities: LevelArray, reference: LevelArray, values: LevelArray) -> LevelArray:
    return _compute_expectation(probabilities, values) - _compute_expectation(reference, values)


def _compute_ratio(probabilities: LevelArray, reference: LevelArray, values: LevelArray) -> LevelArray:
    return _compute_expectation(probabilities, values) / _compute_expectation(reference, values)


def _compute_odds_ratio(probabilities: LevelArray, reference: LevelArray, values: LevelArray) -> LevelArray:
    return _compute_ratio(probabilities, reference, values) / _compute_ratio(probabilities, reference, 1 - values)


def _compute_concordance(probabilities: LevelArray, reference: LevelArray, values: LevelArray) -> LevelArray:
    win_probability = _compute_win_probability(probabilities, reference)
    loss_probability = _compute_win_probability(reference, probabilities)
    return (1 + win_probability - loss_probability) / 2  # a tie counts as half a win


def _compute_win_ratio(probabilities: LevelArray, reference: LevelArray, values: LevelArray) -> LevelArray:
    return _compute_win_probability(probabilities, reference) / _compute_win_probability(reference, probabilities)


def _compute_win_odds(probabilities: LevelArray, reference: LevelArray, values: LevelArray) -> LevelArray:
    concordance = _compute_concordance(probabilities, reference, values)
    return concordance / _compute_concordance(reference, probabilities, values)


def _apply_quotient_rule(
    numerator: np.ndarray, numerator_gradients: np.ndarray, denominator: np.ndarray, denominator_gradients: np.ndarray
) -> np.ndarray:
    quotient = numerator / denominator
    return (numerator_gradients - quotient[:, None] * denominator_gradients) / denominator[:, None]


def _differentiate_mean(probabilities: LevelArray, reference: LevelArray, values: LevelArray) -> np.ndarray:
    return np.array([values, np.zeros_like(values)])


def _differentiate_difference(probabilities: LevelArray, reference: LevelArray, values: LevelArray) -> np.ndarray:
    return np.array([values, -values])


def _differentiate_ratio(probabilities: LevelArray, reference: LevelArray, values: LevelArray) -> np.ndarray:
    gradients = _differentiate_mean(probabilities, reference, values - values[:, :1])
    mean = _compute_expectation(probabilities, values)
    return _apply_quotient_rule(mean, gradients, _compute_expectation(reference, values), gradients[::-1])


def _differentiate_odds_ratio(probabilities: LevelArray, reference: LevelArray, values: LevelArray) -> np.ndarray:
    return _apply_quotient_rule(
        _compute_ratio(probabilities, reference, values),
        _differentiate_ratio(probabilities, reference, values),
        _compute_ratio(probabilities, reference, 1 - values),
        _differentiate_ratio(probabilities, reference, 1 - values),
    )


def _differentiate_win_probability(probabilities: LevelArray, reference: LevelArray) -> np.ndarray:
    gradients = np.zeros((2, *probabilities.shape))
    gradients[0, :, 1:] = reference[:, :-1].cumsum(1)  # the reference's probability of a lower level
    gradients[1, :, :-1] = probabilities[:, :0:-1].cumsum(1)[:, ::-1]  # the setting's probability of a higher one
    return gradients


def _differentiate_concordance(probabilities: LevelArray, reference: LevelArray, values: LevelArray) -> np.ndarray:
    loss_gradients = _differentiate_win_probability(reference, probabilities)[::-1]
    return (_differentiate_win_probability(probabilities, reference) - loss_gradients) / 2


def _differentiate_win_ratio(probabilities: LevelArray, reference: LevelArray, values: LevelArray) -> np.ndarray:
    return _apply_quotient_rule(
        _compute_win_probability(probabilities, reference),
        _differentiate_win_probability(probabilities, reference),
        _compute_win_probability(reference, probabilities),
        _differentiate_win_probability(reference, probabilities)[::-1],
    )


def _differentiate_win_odds(probabilities: LevelArray, reference: LevelArray, values: LevelArray) -> np.ndarray:
    gradients = _differentiate_concordance(probabilities, reference, values)
    concordance = _compute_concordance(probabilities, reference, values)
    discordance = _compute_concordance(reference, probabilities, values)
    return _apply_quotient_rule(concordance, gradients, discordance, -gradients)


class Measure(NamedTuple):
    """The definition of a measure.

    Attributes:
        function: Computes it from a setting's probabilities, its reference's probabilities, and the level values.
        gradient: Differentiates it in the two distributions, for arguments with the shape (outputs, K).
        bounds: The range of its values.
        null: Its value when the two distributions are equal, or None if it does not compare them.
    """

    function: Callable[[LevelArray, LevelArray, LevelArray], LevelArray]
    gradient: MeasureGradient
    bounds: Bounds
    null: float | None


MEASURES = {
    "risk": Measure(_compute_mean, _differentiate_mean, bounds=(0, 1), null=None),
    "mean": Measure(_compute_mean, _differentiate_mean, bounds=UNBOUNDED, null=None),
    "risk_difference": Measure(_compute_difference, _differentiate_difference, bounds=(-1, 1), null=0),
    "mean_difference": Measure(_compute_difference, _differentiate_difference, bounds=UNBOUNDED, null=0),
    "risk_ratio": Measure(_compute_ratio, _differentiate_ratio, bounds=POSITIVE, null=1),
    "odds_ratio": Measure(_compute_odds_ratio, _differentiate_odds_ratio, bounds=POSITIVE, null=1),
    "concordance": Measure(_compute_concordance, _differentiate_concordance, bounds=(0, 1), null=0.5),
    "win_ratio": Measure(_compute_win_ratio, _differentiate_win_ratio, bounds=POSITIVE, null=1),
    "win_odds": Measure(_compute_win_odds, _differentiate_win_odds, bounds=POSITIVE, null=1),
}


class LevelValues(NamedTuple):
    """The level values of several items, such as the indicators of several events.

    They are computed on demand, because with a continuous Y the (items, K) matrix would be too large.

    Attributes:
        labels: The (items,) columns that label the items in a table. With no columns, there is one item.
        compute_values: Returns the (len(indices), K) values of the items with these indices.
    """

    labels: dict[str, np.ndarray]
    compute_values: Callable[[np.ndarray], np.ndarray]


def build_measure_estimand(
    distributions: Distributions,
    measure: str,
    labels: dict[str, np.ndarray],
    compute_values: Callable[[np.ndarray], np.ndarray],
) -> Estimand:
    """Return the estimand of a measure for each item in each setting. The last two arguments are a `LevelValues`."""
    definition = MEASURES[measure]
    is_comparison = definition.null is not None
    item_count = max((len(column) for column in labels.values()), default=1)
    setting_indices, item_indices = list_outputs(distributions, item_count, is_comparison)
    reference_indices = distributions.reference_indices[setting_indices]

    @np.errstate(all="ignore")
    def evaluate_outputs(probabilities: np.ndarray, coefficients: object) -> np.ndarray:
        outputs = []
        for setting, reference, item in zip(setting_indices, reference_indices, item_indices):
            (values,) = compute_values(np.array([item]))
            outputs.append(
                definition.function(probabilities[..., setting, :], probabilities[..., reference, :], values)
            )
        return np.stack(outputs, axis=-1)

    @np.errstate(all="ignore")
    def linearize_outputs(chunk: slice) -> list[ExpectationTerm]:
        settings = setting_indices[chunk]
        values = compute_values(item_indices[chunk])
        if not is_comparison:
            return [ExpectationTerm(settings, values)]
        references = reference_indices[chunk]
        probabilities = distributions.probabilities
        gradients = definition.gradient(probabilities[settings], probabilities[references], values)
        # A gradient is not finite only where the estimate is not, and then no standard error is reported.
        return [
            ExpectationTerm(indices, np.nan_to_num(gradient, posinf=0, neginf=0))
            for indices, gradient in zip((settings, references), gradients)
        ]

    return Estimand(
        distributions=distributions,
        setting_indices=setting_indices,
        label_columns={name: column[item_indices] for name, column in labels.items()},
        evaluate=evaluate_outputs,
        linearize=linearize_outputs,
        bounds=definition.bounds,
        null=definition.null,
    )


def _get_default_level_values(levels: np.ndarray, bounds: np.ndarray | None) -> np.ndarray:
    if bounds is not None and (bounds[:, 0] < bounds[:, 1]).any():
        raise ValueError(
            "with censoring, some levels are intervals and have no single value; "
            "pass values=, or use quantile() or survival()"
        )
    if levels.dtype.kind not in "biuf":
        raise ValueError(f"the levels {format_values(levels)} are not numbers; pass values=, one number for each level")
    return levels


def _look_up_level_values(levels: np.ndarray, values: Mapping[Any, float] | pd.Series) -> np.ndarray:
    """Return the entry of `values` for each level."""
    if isinstance(values, pd.Series):
        has_default_index = values.index.equals(pd.RangeIndex(len(levels)))
        if has_default_index and 0 not in list(levels):  # the index cannot be the levels, so the order counts
            return values.to_numpy()
    values_by_level = dict(values.items())
    indices = find_labels(values_by_level, pd.Series(levels))
    if (indices < 0).any():
        raise ValueError(f"values has no number for the levels {format_values(levels[indices < 0])}")
    return np.array(list(values_by_level.values()), object)[indices]


def read_level_values(levels: np.ndarray, values: object, bounds: np.ndarray | None) -> np.ndarray:
    """Return the (K,) numbers in the argument `values` of `mean`: a sequence, a mapping, or None for the levels.

    `bounds` is the (K, 2) range of each level of a censored Y, or None.
    """
    if values is None:
        values = _get_default_level_values(levels, bounds)
    elif isinstance(values, Mapping | pd.Series):
        values = _look_up_level_values(levels, values)
    numbers = np.asarray(values, float)
    if numbers.shape != levels.shape or not np.isfinite(numbers).all():
        raise ValueError(f"values must hold one finite number for each of the {len(levels):,} levels")
    return numbers


def build_constant_values(values: np.ndarray) -> LevelValues:
    """Return a single item with these (K,) level values."""
    return LevelValues(labels={}, compute_values=lambda indices: np.tile(values, (len(indices), 1)))


def _snap_to_levels(levels: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Replace each of the `values` that is within rounding error of a floating-point level by that level."""
    if levels.dtype.kind != "f" or values.dtype.kind not in "iuf":
        return values
    nearest_levels = np.array([levels[np.abs(levels - value).argmin()] for value in values])
    return np.where(np.isclose(values, nearest_levels, rtol=ROUNDING_TOLERANCE, atol=0), nearest_levels, values)


def find_level_indices(levels: np.ndarray, requested_levels: object, between: bool) -> np.ndarray:
    """Return the index in `levels` of each of the `requested_levels`.

    If `between` is true and the levels are increasing numbers, a number between two levels means the higher one.
    """
    values = _snap_to_levels(levels, read_values("levels", requested_levels).to_numpy())
    is_numeric = levels.dtype.kind in "iuf" and values.dtype.kind in "iuf"
    if between and is_numeric and (levels[1:] > levels[:-1]).all():
        indices = np.where(np.isnan(values), -1, np.searchsorted(levels, values))
    else:
        indices = find_labels(levels, pd.Series(values))
    if (indices < 0).any():
        raise ValueError(f"{format_values(values[indices < 0])} is not among the levels {format_values(levels)}")
    return indices


def _check_not_censored(values: np.ndarray, kind: str, bounds: np.ndarray) -> None:
    """Raise ValueError if an event "from" or "beyond" one of the `values` would divide a level that is an interval."""
    lower_ends, upper_ends = bounds.T
    is_range = lower_ends < upper_ends
    for lower, upper in bounds[is_range]:
        dividing_endpoint = upper if kind == "from" else lower
        is_inside = ((values > lower) & (values < upper)) | (values == dividing_endpoint)
        if is_inside.any():
            raise ValueError(
                f"with this censoring, the distribution of Y is unknown from {lower:g} to {upper:g}; "
                f"got the levels {format_values(values[is_inside], 3)}"
            )


def _list_default_events(levels: np.ndarray, kind: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the label and the lowest level index of every event of this `kind` that is not certain or impossible."""
    indices = np.arange(len(levels))
    if kind == "at":
        return levels[indices], indices
    labels = levels[indices[1:]] if kind == "from" else levels[indices[:-1]]
    return labels, indices[1:]


def build_event_indicators(
    levels: np.ndarray, requested_levels: object, kind: str, bounds: np.ndarray | None = None
) -> LevelValues:
    """Build the indicators of one event for each requested level.

    Args:
        levels: The (K,) levels of Y.
        requested_levels: One level or several, or None for all.
        kind: "at" for Y = level, "from" for that level or a later one, and "beyond" for a later one.
        bounds: The (K, 2) range of each level of a censored Y, or None.

    Returns:
        The indicators, labelled by the column `level`.
    """
    if requested_levels is None:
        labels, lowest_indices = _list_default_events(levels, kind)
    else:
        labels = read_values("levels", requested_levels).to_numpy()
        lowest_indices = find_level_indices(levels, labels, between=kind != "at")
        if kind == "beyond":
            # A value between two levels already has the index of the higher one.
            is_level = find_labels(levels, pd.Series(_snap_to_levels(levels, labels))) >= 0
            lowest_indices = np.where(is_level, lowest_indices + 1, lowest_indices)
        if kind != "at" and bounds is not None:
            _check_not_censored(labels, kind, bounds)
    compare = np.equal if kind == "at" else np.greater_equal

    def compute_indicators(event_indices: np.ndarray) -> np.ndarray:
        return compare(np.arange(len(levels)), lowest_indices[event_indices, None]).astype(float)

    return LevelValues(labels={"level": labels}, compute_values=compute_indicators)


def approximate_concordance(fitted_model: FittedModel, settings: Settings) -> np.ndarray:
    """Return ``expit(log odds ratio / 1.52)`` for each setting against the first: the 1.52 rule for concordance.

    The result is NaN unless a single cumulative log odds ratio holds at every cutpoint and in every row that is
    averaged over.
    """
    sample = fitted_model.sample
    x_differences, z_differences = fitted_model.specification.split_columns(settings.matrix[1:] - settings.matrix[0])
    offset_differences = settings.offset[1:] - settings.offset[0]
    has_cumulative_odds_ratios = sample.is_cumulative and sample.link == "logit"
    has_marginal_odds_ratios = has_cumulative_odds_ratios and sample.rows.s is None and not sample.groupings
    with np.errstate(invalid="ignore"):
        # An infinite slope adds nothing if its column does not differ.
        contributions = np.where(x_differences == 0, 0, x_differences * fitted_model.fit.result.beta)
        log_odds_ratios = contributions.sum(-1) + offset_differences
        is_constant = np.isclose(log_odds_ratios, log_odds_ratios[:, :1]).all(1) & (z_differences == 0).all((1, 2))
    return convert(np.where(is_constant & has_marginal_odds_ratios, log_odds_ratios[:, 0], np.nan), "beta", "c")


def convert_to_nnt(table: pd.DataFrame) -> pd.DataFrame:
    """Return a table of numbers needed to treat, from one of risk differences.

    If the interval of the difference contains 0, that of its reciprocal passes through infinity (Altman 1998).
    """
    nnt_table = table.drop(columns="note", errors="ignore").assign(
        estimate=1 / table.estimate, se=table.se / table.estimate**2, lower=1 / table.upper, upper=1 / table.lower
    )
    notes = nan_notes.get_notes(table)
    contains_zero = (table.lower * table.upper <= 0).to_numpy()
    return nan_notes.add_notes(nnt_table, np.where((notes == "") & contains_zero, _NNT_THROUGH_INFINITY, notes))
