"""The scores of the scored columns of z, in the solver's coordinates. A column has one tau for each set of scores."""

from typing import Annotated, NamedTuple

from jax import Array

from ppojax.core.kernels import batched_ops
from ppojax.core.kernels.backend import xp
from ppojax.core.kernels.shapes import LevelArray
from ppojax.core.linalg.cholesky import apply_inverse, compute_inverse_cholesky
from ppojax.core.parameters.layout import ParameterLayout

type ScoreArray = Annotated[Array, "taus, K-1, batch"]
type TauArray = Annotated[Array, "taus, batch"]

_REDUNDANT_PIVOT = 1e-13  # of a set of scores that the column's earlier sets and a constant explain


class ScoreMap(NamedTuple):
    """The solver's scores are ``intercept + slope * score``, for each set of the user's scores."""

    intercept: TauArray
    slope: TauArray
    is_redundant: TauArray  # constant over the observed range of Y, or there a combination of the earlier sets


def _factorize_gram(centred_scores: ScoreArray, layout: ParameterLayout) -> tuple[Array, TauArray]:
    """Return the inverse factor and the pivots of each column's normal equations, as one block diagonal system."""
    is_same_column = layout.tau_owners[:, None, None] == layout.tau_owners[:, None]
    gram = xp.where(is_same_column, batched_ops.compute_gram(centred_scores, centred_scores), 0)
    return compute_inverse_cholesky(gram, batched_ops.get_diagonal(gram), _REDUNDANT_PIVOT)


def _find_redundant_scores(scores: ScoreArray, is_inside: Array, layout: ParameterLayout) -> TauArray:
    """Return `ScoreMap.is_redundant`, for scores that are 0 at the cutpoints `is_inside` if they are constant there."""
    inside_scores = xp.where(is_inside, scores, 0)
    if not layout.has_score_matrix:
        return (inside_scores == 0).all(1)
    means = inside_scores.sum(1, keepdims=True) / is_inside.sum(0).astype(scores.dtype)
    _, pivots = _factorize_gram(xp.where(is_inside, scores - means, 0), layout)
    return pivots <= _REDUNDANT_PIVOT


def standardise_scores(
    scores: ScoreArray, is_observed: LevelArray, layout: ParameterLayout
) -> tuple[ScoreArray, ScoreMap, LevelArray]:
    """Return the `scores` mapped onto [-1, 1], that map, and the levels to keep."""
    if not layout.scored_columns:
        return scores, ScoreMap(intercept=scores[:, 0], slope=scores[:, 0], is_redundant=scores[:, 0] > 0), is_observed
    observed_count = xp.cumsum(is_observed, axis=0)
    is_inside = (observed_count > 0) & (observed_count < observed_count[-1])

    # An empty level across which a score changes still constrains the fit, so it cannot be removed.
    has_score_change = batched_ops.pad_level_axis((xp.diff(scores, axis=1) != 0).any(0), 1, 1)
    is_kept = is_observed | (is_inside & has_score_change)

    minimum = xp.where(is_inside[:-1], scores, xp.inf).min(1)
    maximum = xp.where(is_inside[:-1], scores, -xp.inf).max(1)
    midpoint = (maximum + minimum) / 2
    half_range = xp.where(maximum > minimum, (maximum - minimum) / 2, 1)
    standardised = (scores - midpoint[:, None]) / half_range[:, None]
    is_redundant = _find_redundant_scores(standardised, is_inside[:-1], layout)
    return standardised, ScoreMap(-midpoint / half_range, 1 / half_range, is_redundant), is_kept


def regress_on_scores(slopes: Array, scores: ScoreArray, layout: ParameterLayout) -> tuple[Array, TauArray]:
    """Return the slope at scores of 0, and the taus, that give the (scored columns, K-1, batch) `slopes`."""
    mean_scores = scores.mean(1)
    centred_scores = scores - mean_scores[:, None]
    inverse_factor, _ = _factorize_gram(centred_scores, layout)
    tau = apply_inverse(inverse_factor, (layout.repeat_for_taus(slopes) * centred_scores).sum(1))
    return slopes.mean(1) - layout.sum_over_taus(tau * mean_scores), tau
