"""A caterpillar plot: the estimated random effect of each group, in increasing order."""

import numpy as np

from ppojax.analysis.data.design import normalize_term
from ppojax.analysis.data.formatting import format_values
from ppojax.analysis.inference.covariance import Covariance, compute_critical_value
from ppojax.analysis.inference.draws import Draws, summarise_draws
from ppojax.analysis.plots.drawing import MAX_ROW_COUNT, Axes, format_label, set_title, shorten_label
from ppojax.analysis.reports.random_effects import estimate_group_effects
from ppojax.analysis.results_base import ResultsBase
from ppojax.extras import get_or_create_axes

# The size of a new figure with a label for each group, in inches.
_FIGURE_WIDTH = 6
_MARGIN_HEIGHT = 1.3
_ROW_HEIGHT = 0.16
_MIN_HEIGHT = 3
_AXIS_HEIGHT_POINTS = 240  # of a new figure without those labels; it determines the width of the lines
_MIN_LINE_WIDTH = 0.3  # points


def _find_index(argument_name: str, name: str | None, names: list[str]) -> int:
    """Return the index of `name` in `names`, or 0 if it is None."""
    if name is None:
        return 0
    for index, candidate in enumerate(names):
        if isinstance(name, str) and normalize_term(name) == normalize_term(candidate):
            return index
    raise ValueError(f"{argument_name} must be one of {format_values(names)}; got {name!r}")


def _compute_intervals(covariance: Covariance, grouping_index: int, effect_index: int, confidence: float) -> np.ndarray:
    """Return the (3, groups) estimates, lower limits and upper limits of one effect."""
    if isinstance(covariance, Draws):
        columns = summarise_draws(covariance.posterior_sample.effects[grouping_index][..., effect_index], confidence)
        return np.array([columns["estimate"], columns["lower"], columns["upper"]])
    estimates, uncertainty = estimate_group_effects(covariance, grouping_index)
    margins = compute_critical_value(confidence, uncertainty.df) * uncertainty.se
    effect_count = covariance.fitted_model.sample.groupings[grouping_index].effect_count
    return np.array([estimates, estimates - margins, estimates + margins])[:, effect_index::effect_count]


def caterpillar(
    fit: ResultsBase,
    grouping: str | None = None,
    effect: str | None = None,
    ax: Axes = None,
    *,
    confidence: float = 0.95,
) -> Axes:
    """Draw each group's estimated random effect with its interval, from the lowest effect to the highest.

    Up to 60 groups are labelled. With more, the axis shows their ranks. The intervals of a `Model` are the conditional
    modes plus and minus a multiple of the conditional SDs, so they treat the coefficients as known. Those of a
    `Posterior` are credible intervals.

    Args:
        fit: A `Model`, a `Posterior` or a `Pooled`, with random effects.
        grouping: The name of a grouping, such as "id" or "school:class". By default, the first.
        effect: "Intercept", or the name of a random slope of that grouping. By default, its first effect.
        ax: The matplotlib axes to draw on. By default, a new figure's.
        confidence: The coverage of the intervals, between 0 and 1.

    Returns:
        The axes.

    Raises:
        ValueError: If the model has no random effects or no estimates of them, or `grouping` or `effect` is unknown.
    """
    groupings = fit.specification.sample.groupings
    if not groupings:
        raise ValueError("the model has no random effects; add a term such as (1 | group) to the formula")
    grouping_index = _find_index("grouping", grouping, [groups.name for groups in groupings])
    groups = groupings[grouping_index]
    effect_index = _find_index("effect", effect, groups.effect_names)
    intervals = _compute_intervals(fit.covariance, grouping_index, effect_index, confidence)
    if not np.isfinite(intervals[0]).all():
        raise ValueError(
            f"the fit has no estimates of the effects of {groups.name!r}; its status is {fit.fit.status.name}"
        )
    order = np.argsort(intervals[0], kind="stable")
    estimates, lower, upper = intervals[:, order]
    group_count = len(order)
    has_labels = group_count <= MAX_ROW_COUNT

    if ax is None:
        ax = get_or_create_axes(None)
        if has_labels:
            ax.figure.set_size_inches(_FIGURE_WIDTH, max(_MIN_HEIGHT, _MARGIN_HEIGHT + _ROW_HEIGHT * group_count))
    ranks = np.arange(1, group_count + 1)
    line_width = np.clip(_AXIS_HEIGHT_POINTS / group_count / 2, _MIN_LINE_WIDTH, 1.5)
    ax.hlines(ranks, lower, upper, color="C0", alpha=0.8 if has_labels else 0.4, linewidth=line_width)
    ax.plot(estimates, ranks, "o", color="black", markersize=4 if has_labels else 1.5, markeredgewidth=0)
    ax.axvline(0, color="black", linewidth=0.8)
    if has_labels:
        ax.set_yticks(
            ranks, [shorten_label(label) for label in np.take(groups.format_labels(), order).tolist()], fontsize="small"
        )
    is_intercept = groups.has_intercept and effect_index == 0
    x_label = "random intercept" if is_intercept else f"random slope of {groups.effect_names[effect_index]}"
    ax.set(xlabel=format_label(x_label), ylabel=format_label(groups.name if has_labels else f"rank of {groups.name}"))
    has_zero_sd = not intervals.any()
    description = "whose estimated SD is 0" if has_zero_sd else f"with {100 * confidence:g}% intervals"
    set_title(ax, f"{group_count:,} groups, {description}")
    return ax
