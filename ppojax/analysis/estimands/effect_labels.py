"""The text that says whether an estimand is averaged over the random effects, in a table and in a plot."""

from collections.abc import Sequence

RANDOM_EFFECT_COLUMN = "random_effect"

_AVERAGED = "averaged over"
_CONDITIONAL = "this group's"


def build_random_effect_label(averaged_names: Sequence[str], grouping_count: int) -> str:
    """Return the value of the column `random_effect`, given the names of the groupings that are averaged over."""
    if not averaged_names:
        return _CONDITIONAL
    if len(averaged_names) == grouping_count:
        return _AVERAGED
    return f"{_AVERAGED} {', '.join(averaged_names)}"


def describe_random_effect_label(label: str) -> str:
    """Return a result of `build_random_effect_label` as a phrase that needs no column name."""
    if label == _CONDITIONAL:
        return "at the estimated random effect of the named group"
    averaged_names = label.removeprefix(_AVERAGED)
    return "averaged over the random effect" + (f" of{averaged_names}" if averaged_names else "")
