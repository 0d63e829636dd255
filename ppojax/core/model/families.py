"""The families of ordinal models, each as a row's log-probability in terms of a few linear predictors.

A row's *margins* are the sums and differences of its predictors at the cutpoints in which its probability increases.
Its probability tends to 1 if they all tend to infinity, and to 0 if any tends to minus infinity. So separation has
the same definition in every family. A margin that is infinite, or that the row does not have, is masked out.

A row's *terms* are its margins and, in the cumulative family only, its gap. They are on the axis before the rows.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import Annotated, NamedTuple

import jax
from jax import Array

from ppojax.core.kernels import batched_ops, special
from ppojax.core.kernels.backend import lax, xp
from ppojax.core.kernels.design_ops import TermArray, sum_over_terms, sum_short_axis
from ppojax.core.kernels.rows import Interval, SolverRows
from ppojax.core.kernels.shapes import BatchArray, LevelArray, RowArray
from ppojax.core.kernels.stages import run_as_kernel
from ppojax.core.model.likelihood import compute_feasible_log_probability
from ppojax.core.model.links import get_link
from ppojax.core.model.row_derivatives import differentiate_log_probability

type MarginArray = Annotated[Array, "batch, margins, n"]
# It maps (batch, n) indices into the K + 1 cutpoints, which include both infinite ends, to (..., batch, n) values.
# For None, it returns the (K-1, ..., batch, n) values at every finite cutpoint.
type CutpointLookup = Callable[[RowArray | None], Array]


class Margins(NamedTuple):
    """What a family needs to know of the rows, besides the values of their terms."""

    is_finite: MarginArray
    shift: TermArray  # the change in each term if the predictor increases by 1 at every cutpoint

    def shift_terms(self, terms: TermArray, shifts: RowArray | None) -> TermArray:
        """Return the terms after `shifts` are subtracted from the rows' predictors. Their leading axes are kept."""
        return terms if shifts is None else terms - self.shift * shifts[..., None, :]


class RowDerivatives(NamedTuple):
    """Each row's quadratic model in the changes d of its terms:

        sum(gradient * d) - (sum(curvature * d**2) - sum(centring * d)**2) / 2

    A `centring` of None is 0.
    """

    gradient: TermArray
    curvature: TermArray
    centring: TermArray | None = None

    def compute_slope(self, change: TermArray) -> RowArray:
        """Return the first derivative along `change`."""
        return sum_short_axis(self.gradient * change, -2)

    def compute_curvature(self, change: TermArray) -> RowArray:
        """Return minus the second derivative along `change`."""
        curvature = sum_short_axis(self.curvature * change**2, -2)
        return curvature if self.centring is None else curvature - sum_short_axis(self.centring * change, -2) ** 2


@dataclasses.dataclass(frozen=True)
class Family(abc.ABC):
    """A family of models. Levels and cutpoints are the kept ones."""

    @abc.abstractmethod
    def find_margins(self, rows: SolverRows, top_level: BatchArray, level_count: int) -> MarginArray:
        """Return a mask of the margins that each row has."""

    @abc.abstractmethod
    def build_terms(self, get_predictors: CutpointLookup, rows: SolverRows, level_count: int) -> Array:
        """Return the (terms, ..., batch, n) terms, which are linear in the predictors at the cutpoints."""

    @abc.abstractmethod
    def compute_log_probability(
        self, link: str, terms: TermArray, margins: Margins, shifts: RowArray | None = None
    ) -> RowArray:
        """Return the log-probability of one observation in each row, at `Margins.shift_terms`.

        A gap must be positive.
        """

    @abc.abstractmethod
    def differentiate(
        self, link: str, terms: TermArray, margins: Margins, shifts: RowArray | None = None
    ) -> RowDerivatives:
        """Return the derivatives of `compute_log_probability`."""

    @abc.abstractmethod
    def convert_to_cutpoint_gradients(self, gradient: TermArray, rows: SolverRows) -> MarginArray:
        """Return a `gradient` in the terms as one in the predictors at the cutpoints that the margins belong to."""

    @abc.abstractmethod
    def compute_null_thresholds(self, link: str, proportions: LevelArray) -> Array:
        """Return the (K-1, batch) thresholds that give the levels these `proportions` if every slope is 0."""


def _sum_above(proportions: LevelArray) -> Array:
    return batched_ops.compute_cumsum(proportions, reverse=True)[1:]


@jax.tree_util.register_static
class Cumulative(Family):
    """``link(P(Y <= k))`` is the predictor. The terms are the upper predictor, minus the lower one, and their sum."""

    def find_margins(self, rows: SolverRows, top_level: BatchArray, level_count: int) -> MarginArray:
        return xp.stack([rows.level < top_level[:, None], rows.lowest > 0], axis=1)

    def build_terms(self, get_predictors: CutpointLookup, rows: SolverRows, level_count: int) -> Array:
        upper = get_predictors(rows.level + 1)
        lower = get_predictors(rows.lowest)
        return xp.stack([upper, -lower, upper - lower])

    def _get_arguments(
        self, terms: TermArray, margins: Margins, shifts: RowArray | None
    ) -> tuple[Interval, Array, Array]:
        interval = Interval(upper=terms[..., 0, :], lower=-terms[..., 1, :], gap=terms[..., 2, :])
        if shifts is not None:  # the gap stays as it is, so its functions are computed once for all shifts
            interval = interval._replace(upper=interval.upper - shifts, lower=interval.lower - shifts)
        return interval, margins.is_finite[:, 0], margins.is_finite[:, 1]

    def compute_log_probability(
        self, link: str, terms: TermArray, margins: Margins, shifts: RowArray | None = None
    ) -> RowArray:
        return compute_feasible_log_probability(link, *self._get_arguments(terms, margins, shifts))

    def differentiate(
        self, link: str, terms: TermArray, margins: Margins, shifts: RowArray | None = None
    ) -> RowDerivatives:
        interval, has_upper, has_lower = self._get_arguments(terms, margins, shifts)
        row = run_as_kernel(differentiate_log_probability)(link, *interval, has_upper, has_lower)
        assert row.curvature_gap is not None
        gradients = [row.gradient_upper, -row.gradient_lower, xp.zeros(row.curvature_gap.shape, terms.dtype)]
        curvatures = [row.curvature_upper, row.curvature_lower, row.curvature_gap]
        return RowDerivatives(gradient=xp.stack(gradients, axis=-2), curvature=xp.stack(curvatures, axis=-2))

    def convert_to_cutpoint_gradients(self, gradient: TermArray, rows: SolverRows) -> MarginArray:
        return xp.stack([gradient[:, 0], -gradient[:, 1]], axis=1)

    def compute_null_thresholds(self, link: str, proportions: LevelArray) -> Array:
        return get_link(link).quantile(batched_ops.compute_cumsum(proportions)[:-1], _sum_above(proportions))


def _list_cutpoints(rows: SolverRows, level_count: int) -> Annotated[Array, "K-1, 1"]:
    return xp.arange(level_count - 1, dtype=rows.level.dtype)[:, None]


def _split_at_level(get_predictors: CutpointLookup, rows: SolverRows, level_count: int) -> tuple[Array, Array]:
    """Return the (K-1, ..., batch, n) predictors at all cutpoints, and a mask of those below each row's level."""
    predictors = get_predictors(None)
    is_below = _list_cutpoints(rows, level_count)[..., None] < rows.level
    return predictors, xp.expand_dims(is_below, tuple(range(1, predictors.ndim - 2)))


@jax.tree_util.register_static
class ContinuationRatio(Family):
    """``link(P(Y = k | Y >= k))`` is the predictor (Fienberg 1980).

    A row is one binary observation at each cutpoint that it reaches: it continues past those below its level, and
    stops at the next. The margin is minus the predictor where it continues, and the predictor where it stops. A
    right-censored row continues past the cutpoints below its lowest level, and is not observed at any other.
    """

    def find_margins(self, rows: SolverRows, top_level: BatchArray, level_count: int) -> MarginArray:
        cutpoints = _list_cutpoints(rows, level_count)
        observed_count = xp.where(rows.lowest == rows.level, rows.lowest + 1, rows.lowest)
        return (cutpoints < observed_count[:, None]) & (cutpoints < top_level[:, None, None])

    def build_terms(self, get_predictors: CutpointLookup, rows: SolverRows, level_count: int) -> Array:
        predictors, is_below = _split_at_level(get_predictors, rows, level_count)
        return xp.where(is_below, -predictors, predictors)

    def _get_arguments(
        self, terms: TermArray, margins: Margins, shifts: RowArray | None
    ) -> tuple[Interval, Array, Array]:
        predictors = margins.shift_terms(terms, shifts) * margins.shift
        stops = margins.shift > 0
        interval = Interval(upper=predictors, lower=predictors, gap=xp.ones_like(predictors))  # no row has both
        return interval, margins.is_finite & stops, margins.is_finite & ~stops

    def compute_log_probability(
        self, link: str, terms: TermArray, margins: Margins, shifts: RowArray | None = None
    ) -> RowArray:
        return sum_short_axis(compute_feasible_log_probability(link, *self._get_arguments(terms, margins, shifts)), -2)

    def differentiate(
        self, link: str, terms: TermArray, margins: Margins, shifts: RowArray | None = None
    ) -> RowDerivatives:
        interval, stops, continues = self._get_arguments(terms, margins, shifts)
        row = differentiate_log_probability(link, *interval, stops, continues)
        return RowDerivatives(
            gradient=row.gradient_upper - row.gradient_lower, curvature=row.curvature_upper + row.curvature_lower
        )

    def convert_to_cutpoint_gradients(self, gradient: TermArray, rows: SolverRows) -> MarginArray:
        return xp.where(_list_cutpoints(rows, gradient.shape[1] + 1) < rows.level[:, None], -gradient, gradient)

    def compute_null_thresholds(self, link: str, proportions: LevelArray) -> Array:
        return get_link(link).quantile(proportions[:-1], _sum_above(proportions))


@jax.tree_util.register_static
class AdjacentCategory(Family):
    """``log(P(Y = k) / P(Y = k + 1))`` is the predictor (Goodman 1983).

    The margins are the log odds of the row's level against each other level, so the likelihood is a softmax.
    """

    def find_margins(self, rows: SolverRows, top_level: BatchArray, level_count: int) -> MarginArray:
        is_kept = _list_cutpoints(rows, level_count) < top_level[:, None, None]
        return xp.broadcast_to(is_kept, (len(top_level), level_count - 1, rows.level.shape[1]))

    def build_terms(self, get_predictors: CutpointLookup, rows: SolverRows, level_count: int) -> Array:
        predictors, is_below = _split_at_level(get_predictors, rows, level_count)
        against_higher = batched_ops.compute_cumsum(xp.where(is_below, 0, predictors))
        against_lower = batched_ops.compute_cumsum(xp.where(is_below, -predictors, 0), reverse=True)
        return against_higher + against_lower

    def _compute_odds(self, terms: TermArray, margins: Margins) -> tuple[TermArray, TermArray, TermArray]:
        """Return the other levels' scaled odds, their sum with that of the row's level, and the log of the divisor."""
        log_odds = xp.where(margins.is_finite, -terms, 0)
        largest = lax.stop_gradient(xp.maximum(log_odds.max(-2, keepdims=True), 0))  # it only prevents overflow
        odds = xp.where(margins.is_finite, special.exp(log_odds - largest), 0)
        return odds, special.exp(-largest) + sum_over_terms(odds), largest

    def compute_log_probability(
        self, link: str, terms: TermArray, margins: Margins, shifts: RowArray | None = None
    ) -> RowArray:
        _, total, largest = self._compute_odds(margins.shift_terms(terms, shifts), margins)
        return -(largest + special.log(total))[..., 0, :]

    def differentiate(
        self, link: str, terms: TermArray, margins: Margins, shifts: RowArray | None = None
    ) -> RowDerivatives:
        """The gradient is the other levels' probabilities, and the information is their indicators' covariance."""
        odds, total, _ = self._compute_odds(margins.shift_terms(terms, shifts), margins)
        probabilities = odds / total
        return RowDerivatives(gradient=probabilities, curvature=probabilities, centring=probabilities)

    def convert_to_cutpoint_gradients(self, gradient: TermArray, rows: SolverRows) -> MarginArray:
        is_below = _list_cutpoints(rows, gradient.shape[1] + 1) < rows.level[:, None]
        from_below = xp.cumsum(gradient, axis=1)
        from_above = xp.cumsum(gradient[:, ::-1], axis=1)[:, ::-1]
        return xp.where(is_below, -from_below, from_above)

    def compute_null_thresholds(self, link: str, proportions: LevelArray) -> Array:
        return xp.log(proportions[:-1] / proportions[1:])


FAMILIES = {
    "cumulative": Cumulative(),
    "continuation_ratio": ContinuationRatio(),
    "adjacent_category": AdjacentCategory(),
}
