"""Descriptions of events of Y for reports.

They are correct whether the levels are increasing numbers, decreasing numbers, text or a mixture. "Above" and "at
most" refer to the order of the levels, so with decreasing numbers the event above a cutpoint reads "y < 3".
"""

import enum

import numpy as np

from ppojax.analysis.data.formatting import format_value
from ppojax.analysis.data.sample import Sample

_MAX_LISTED_LEVELS = 4  # a larger set of levels is written as {first, ..., last}
_MAX_LISTED_CHARACTERS = 40  # a set whose labels are longer is written as "up to" or "from" one level


class _LevelOrder(enum.Enum):
    """How the order of the levels relates to their numeric values."""

    INCREASING = enum.auto()
    DECREASING = enum.auto()
    OTHER = enum.auto()  # text, mixed types, or numbers that are not monotonic


def _get_level_order(sample: Sample) -> _LevelOrder:
    levels = sample.levels
    if levels.dtype.kind not in "iuf":
        return _LevelOrder.OTHER
    if (levels[1:] > levels[:-1]).all():
        return _LevelOrder.INCREASING
    if (levels[1:] < levels[:-1]).all():
        return _LevelOrder.DECREASING
    return _LevelOrder.OTHER


def _describe_level_set(sample: Sample, levels: np.ndarray) -> str:
    """Return the event that Y is among `levels`, which are consecutive and include the lowest or the highest level."""
    response = sample.response_name
    first_label = format_value(levels[0])
    last_label = format_value(levels[-1])
    if len(levels) == 1:
        return f"{response} = {first_label}"

    is_abbreviated = len(levels) > _MAX_LISTED_LEVELS
    labels = [first_label, last_label] if is_abbreviated else [format_value(level) for level in levels]
    if sum(map(len, labels)) > _MAX_LISTED_CHARACTERS:
        has_lowest_level = levels[0] == sample.levels[0]
        return f"{response} up to {last_label}" if has_lowest_level else f"{response} from {first_label}"
    separator = ", ..., " if is_abbreviated else ", "
    return f"{response} in {{{separator.join(labels)}}}"


def describe_event_above(sample: Sample, cutpoint: int) -> str:
    """Return the event that Y is above the cutpoint with index `cutpoint`, such as "y > 2"."""
    order = _get_level_order(sample)
    if order is _LevelOrder.OTHER:
        return _describe_level_set(sample, sample.levels[cutpoint + 1 :])
    comparison = ">" if order is _LevelOrder.INCREASING else "<"
    return f"{sample.response_name} {comparison} {format_value(sample.levels[cutpoint])}"


def describe_event_at_most(sample: Sample, cutpoint: int) -> str:
    """Return the event that Y is below the cutpoint with index `cutpoint`, such as "y <= 2"."""
    order = _get_level_order(sample)
    if order is _LevelOrder.OTHER:
        return _describe_level_set(sample, sample.levels[: cutpoint + 1])
    comparison = "<=" if order is _LevelOrder.INCREASING else ">="
    return f"{sample.response_name} {comparison} {format_value(sample.levels[cutpoint])}"


def describe_cumulative_event(sample: Sample) -> str:
    """Return the event of the cumulative probability at any level k, such as "y <= k"."""
    comparisons = {_LevelOrder.INCREASING: "<=", _LevelOrder.DECREASING: ">=", _LevelOrder.OTHER: "up to"}
    return f"{sample.response_name} {comparisons[_get_level_order(sample)]} k"


def describe_positive_direction(sample: Sample) -> str:
    """Return the outcome that a positive slope makes more probable, such as "higher y"."""
    response = sample.response_name
    order = _get_level_order(sample)
    if order is _LevelOrder.INCREASING:
        return f"higher {response}"
    if order is _LevelOrder.DECREASING:
        return f"lower {response}"
    first_label = format_value(sample.levels[0])
    last_label = format_value(sample.levels[-1])
    if len(sample.levels) == 2:
        return f"{response} = {last_label}"
    return f"{response} nearer {last_label} than {first_label}"


def describe_linear_predictor(sample: Sample, link: str) -> str:
    """Return what the linear predictor at any level k equals in the sample's family, such as "logit P(y <= k)"."""
    response = sample.response_name
    if sample.family == "adjacent_category":
        return f"log(P({response} = k) / P({response} = next level))"
    if sample.family == "continuation_ratio":
        comparisons = {_LevelOrder.INCREASING: ">=", _LevelOrder.DECREASING: "<=", _LevelOrder.OTHER: "from"}
        return f"{link} P({response} = k | {response} {comparisons[_get_level_order(sample)]} k)"
    return f"{link} P({describe_cumulative_event(sample)})"


def _describe_level(sample: Sample, code: int) -> str:
    return f"{sample.response_name} = {format_value(sample.levels[code])}"


def _describe_risk_set(sample: Sample, cutpoint: int) -> str:
    """Return the condition of the continuation ratio at `cutpoint`, such as " given y > 1". The first has none."""
    return f" given {describe_event_above(sample, cutpoint - 1)}" if cutpoint else ""


def describe_lower_outcome(sample: Sample, cutpoint: int) -> str:
    """Return the outcome that the threshold at `cutpoint` is for in the sample's family, such as "y <= 2"."""
    if sample.family == "adjacent_category":
        return f"{_describe_level(sample, cutpoint)} vs {_describe_level(sample, cutpoint + 1)}"
    if sample.family == "continuation_ratio":
        return _describe_level(sample, cutpoint) + _describe_risk_set(sample, cutpoint)
    return describe_event_at_most(sample, cutpoint)


def describe_upper_outcome(sample: Sample, cutpoint: int) -> str:
    """Return the outcome that a positive slope at `cutpoint` makes more probable in the sample's family."""
    if sample.family == "adjacent_category":
        return f"{_describe_level(sample, cutpoint + 1)} vs {_describe_level(sample, cutpoint)}"
    if sample.family == "continuation_ratio":
        return describe_event_above(sample, cutpoint) + _describe_risk_set(sample, cutpoint)
    return describe_event_above(sample, cutpoint)
