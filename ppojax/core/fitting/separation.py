"""Separation: whether the likelihood has a finite maximum, and which rows diverge if it has none.

A row's probability increases in each of its *margins* (see `model/families.py`). In a cumulative model it is
``F(upper) - F(lower)``, and the margins are ``upper`` and ``-lower``. Moving the parameters along a direction d,
however far, cannot lower that probability if ``margin(d) >= 0`` for each of them.
Such a move also must not make curves cross, so ``gap(d) >= 0`` at each point of the domain. And a
slope with a prior cannot grow without bound, so both it and its negative must be ``>= 0``. These are the *recession
inequalities*, and a direction that satisfies them all is a *recession direction*.

The data are *separated* if a recession direction makes some inequality strict. That inequality then *diverges*: its
value tends to infinity along the direction. The others are *bounded*. The likelihood rises along the direction if a
row's inequality diverges, and is constant if only gaps do. Either way there is no unique finite maximum. Deciding this
is a linear program (Albert and Anderson 1984), which depends neither on the link nor on the size of the weights.

`find_recession` solves that program by Newton's method on ``sum(log(1 + value))`` over the inequalities' values. That
function has a maximum exactly when the data are not separated. Otherwise each step eventually doubles the *slack*,
``1 + value``, of every inequality that can diverge, and leaves the other slacks unchanged. Its Hessian has the same
form as the likelihood's, so a step costs as much as one of the fit.

`make_limit_problem` then sets the diverging margins to infinity. That *limit problem* has a finite maximum, whose
value is the supremum of the original likelihood. A scale or a random intercept can diverge in other ways, which
`objectives/local_maxima.py` and `objectives/group_diagnostics.py` detect.
"""

from typing import Annotated, NamedTuple

import jax
from jax import Array
from jax.typing import DTypeLike

from ppojax.core.kernels import batched_ops
from ppojax.core.kernels.backend import lax, xp
from ppojax.core.kernels.shapes import BatchArray
from ppojax.core.linalg.bordered import BorderedMatrix, ParameterVector
from ppojax.core.linalg.dense import DenseMatrix
from ppojax.core.model.families import MarginArray
from ppojax.core.objectives.margin_maps import MarginMap, MarginValues
from ppojax.core.objectives.problem import Problem

type InequalityArray = Annotated[Array, "inequalities, batch"]

_MAX_ITERATIONS = 300

# A step's *growth* of a slack is the change in it divided by its value, so a growth of 1 doubles it.
_MIN_DIVERGING_GROWTH = 0.5
_DOUBLING_TOLERANCE = 0.05
_MAX_BOUNDED_GROWTH = 0.9  # any limit under 1 proves a finite maximum; this one leaves a margin for rounding error
_MAX_BOUNDED_CHANGE = 1e-9  # of a bounded inequality, relative to the largest change

# Precision is exhausted at a smaller pivot or a larger slack.
_MIN_RELIABLE_PIVOT = 1e-13
_MAX_SLACK = 1e12
_MIN_SEPARATED_SLACK = 1e5

REDUNDANT_PIVOT = 1e-10
_NEGLIGIBLE_SQUARED_NORM = 1e-20  # of a column that is only rounding error, which a relative pivot would not reveal
_MAX_BOUNDED_RATE = 1e-3  # of a bounded row's predictor along the direction, relative to the fastest row's


def _concatenate_blocks(values: MarginValues, negate_prior: bool = False) -> InequalityArray:
    """Return one entry for each inequality. A row of the prior gives two: one for it, and one for its negative."""
    blocks = [lax.collapse(values.margins, 1, 3).T, lax.collapse(values.gaps, 0, 2)]
    if values.prior is not None:
        blocks.extend([values.prior, -values.prior if negate_prior else values.prior])
    return xp.concatenate(blocks)


class RecessionInequalities(NamedTuple):
    """The recession inequalities of a problem, each a linear function of a direction and scaled to unit length."""

    problem: Problem
    margin_map: MarginMap
    inverse_norms: MarginArray
    is_present: InequalityArray  # False, for example, for the upper predictor of a row in the top level

    @classmethod
    def from_problem(cls, problem: Problem, margin_map: MarginMap) -> RecessionInequalities:
        has_prior = None if problem.penalty is None else problem.penalty.precision.flatten() > 0
        is_present = MarginValues(problem.get_finite_margins(), problem.is_constrained, has_prior)
        inverse_norms = xp.broadcast_to(1 / margin_map.compute_norms(problem), is_present.margins.shape)
        return cls(problem, margin_map, inverse_norms, _concatenate_blocks(is_present))

    def evaluate(self, direction: ParameterVector) -> InequalityArray:
        """Return each inequality's value for `direction`. None is negative for a recession direction."""
        values = self.margin_map.evaluate(self.problem, direction)
        values = values._replace(margins=values.margins * self.inverse_norms)
        return xp.where(self.is_present, _concatenate_blocks(values, negate_prior=True), 0)

    def split(self, values: InequalityArray) -> MarginValues:
        """Return the entries of each kind. Those of the prior's rows are followed by those of their negatives."""
        constraints = self.problem.is_constrained
        margin_count = self.inverse_norms[0].size
        prior_start = margin_count + constraints[..., 0].size
        return MarginValues(
            margins=values[:margin_count].T.reshape(self.inverse_norms.shape),
            gaps=values[margin_count:prior_start].reshape(constraints.shape),
            prior=None if self.problem.penalty is None else values[prior_start:],
        )

    def _scale_to_map(self, values: InequalityArray, power: int) -> MarginValues:
        """Return weights for the inequalities, raised to `power`, as weights for the outputs of the margin map."""
        margins, gaps, prior = self.split(xp.where(self.is_present, values, 0))
        if prior is not None:
            positive, negative = xp.split(prior, 2)
            prior = positive + (-1) ** power * negative
        return MarginValues(margins * self.inverse_norms**power, gaps, prior)

    def build_system(
        self, gradient: InequalityArray, curvature: InequalityArray
    ) -> tuple[BorderedMatrix | DenseMatrix, ParameterVector]:
        """Return ``A' diag(curvature) A`` and ``A' gradient``, where A is the matrix of `evaluate`."""
        return self.margin_map.build_system(
            self.problem, self._scale_to_map(gradient, 1), self._scale_to_map(curvature, 2)
        )


class Recession(NamedTuple):
    """The answer for each data set. The last four fields are all 0 or False unless it is separated."""

    is_decided: BatchArray  # False if the search failed, which gives NOT_CONVERGED
    is_separated: BatchArray
    is_diverging: InequalityArray
    direction: ParameterVector  # increases every diverging inequality, the fastest by 1, and changes no bounded one
    null_vector: ParameterVector  # a generic vector that changes no bounded inequality; what it moves is not finite
    is_redundant: ParameterVector  # parameters to fix, so that the bounded inequalities identify the others


class _SearchState(NamedTuple):
    slack: InequalityArray
    direction: ParameterVector  # the last Newton step
    is_diverging: InequalityArray
    iterations: BatchArray
    has_finite_maximum: BatchArray
    is_precision_exhausted: BatchArray
    is_separated: BatchArray


def _take_search_step(inequalities: RecessionInequalities, state: _SearchState) -> _SearchState:
    """Take one Newton step on ``sum(log(slack))``, and test what that step proves."""
    matrix, gradient = inequalities.build_system(1 / state.slack, state.slack**-2)
    solution = matrix.solve(gradient)
    change = inequalities.evaluate(solution.step)
    growth = change / state.slack

    # The Newton equations say that the inequalities, weighted by (1 - growth) / slack, sum to 0. If all those weights
    # are positive, no direction can increase one inequality without decreasing another (Stiemke's lemma).
    has_finite_maximum = growth.max(0) < _MAX_BOUNDED_GROWTH

    # The step is itself a recession direction if it doubles some slacks and leaves the others unchanged.
    is_diverging = growth > _MIN_DIVERGING_GROWTH
    is_constant = inequalities.is_present & ~is_diverging
    doubling_error = xp.where(is_diverging, xp.abs(growth - 1), 0).max(0)
    is_doubling = ~is_constant.any(0) | (doubling_error < _DOUBLING_TOLERANCE)
    residual_change = xp.where(is_constant, xp.abs(change), 0).max(0)
    is_separated = ~has_finite_maximum & is_doubling & (residual_change <= _MAX_BOUNDED_CHANGE * change.max(0))

    damping = 1 + xp.maximum(-growth.min(0), 0)  # keeps every slack positive
    next_state = _SearchState(
        slack=state.slack + change / damping,
        direction=solution.step,
        is_diverging=is_diverging,
        iterations=state.iterations + 1,
        has_finite_maximum=has_finite_maximum,
        is_precision_exhausted=state.is_precision_exhausted,
        is_separated=is_separated,
    )

    # If precision is exhausted, stop at the previous step. No slack is negative, so a huge one shows separation to
    # within the precision of the data.
    max_slack = state.slack.max(0)
    has_precision = (solution.pivots.find_minimum() > _MIN_RELIABLE_PIVOT) & (max_slack < _MAX_SLACK)
    final_state = state._replace(is_precision_exhausted=~has_precision, is_separated=max_slack > _MIN_SEPARATED_SLACK)
    return batched_ops.select_tree(has_precision, next_state, final_state)


def _search_for_direction(inequalities: RecessionInequalities, solve_mask: BatchArray) -> _SearchState:
    dtype = inequalities.inverse_norms.dtype
    initial_state = _SearchState(
        slack=xp.ones(inequalities.is_present.shape, dtype),
        direction=jax.tree.map(lambda mask: xp.zeros(mask.shape, dtype), inequalities.problem.is_fixed),
        is_diverging=xp.zeros_like(inequalities.is_present),
        iterations=xp.zeros(solve_mask.shape, "int32"),
        has_finite_maximum=xp.zeros_like(solve_mask),
        is_precision_exhausted=xp.zeros_like(solve_mask),
        is_separated=xp.zeros_like(solve_mask),
    )

    def is_running(state: _SearchState) -> BatchArray:
        has_stopped = state.has_finite_maximum | state.is_separated | state.is_precision_exhausted
        return solve_mask & ~has_stopped & (state.iterations < _MAX_ITERATIONS)

    return batched_ops.run_masked_loop(is_running, lambda state: _take_search_step(inequalities, state), initial_state)


def _is_bounded_row_moving(
    inequalities: RecessionInequalities, is_diverging: InequalityArray, direction: ParameterVector
) -> BatchArray:
    """Return whether `direction` moves the predictor of a row that was classified as bounded.

    An outlying row can look constant when scaled to unit length, and still move as fast as the diverging rows. The
    limit problem would then be wrong, so such a data set is left undecided.
    """
    rates = xp.abs(inequalities.split(inequalities.evaluate(direction)).margins) / inequalities.inverse_norms
    bounded_rates = xp.where(inequalities.split(is_diverging).margins, 0, rates)
    return bounded_rates.max((1, 2)) > _MAX_BOUNDED_RATE * xp.maximum(rates.max((1, 2)), 1)


def make_generic_vector(is_fixed: ParameterVector, dtype: DTypeLike) -> ParameterVector:
    """Return a pseudo-random vector that is 0 where `is_fixed`, and whose other entries have no simple relation."""

    mask = is_fixed.flatten()
    index = xp.arange(len(mask), dtype=dtype)[:, None]
    return is_fixed.unflatten(xp.where(mask, 0, xp.sin((index + 3) ** 2)))


def project_onto_null_space(
    inequalities: RecessionInequalities, is_constant: InequalityArray, vector: ParameterVector
) -> tuple[ParameterVector, ParameterVector]:
    """Remove from `vector`, by least squares, what changes the inequalities where `is_constant`.

    Also return the pivots of those normal equations. A pivot near 0 marks a parameter that they do not determine.
    """
    weights = is_constant.astype(inequalities.inverse_norms.dtype)
    matrix, right_side = inequalities.build_system(weights * inequalities.evaluate(vector), weights)
    solution = matrix.zero_small_diagonal(_NEGLIGIBLE_SQUARED_NORM).solve(right_side, drop_below=REDUNDANT_PIVOT)
    return vector.add_scaled(-1.0, solution.step), solution.pivots


def find_recession(inequalities: RecessionInequalities, solve_mask: BatchArray) -> Recession:
    """Decide whether each data set in `solve_mask` is separated, and if so find a recession direction."""
    search = _search_for_direction(inequalities, solve_mask)
    is_separated = search.is_separated
    is_diverging = search.is_diverging & is_separated

    def project_and_normalise(vector: ParameterVector) -> tuple[ParameterVector, ParameterVector]:
        vector, pivots = project_onto_null_space(inequalities, ~is_diverging, vector)
        norm = xp.abs(inequalities.evaluate(vector)).max(0)
        return jax.tree.map(lambda values: xp.where(is_separated, values / norm, 0), vector), pivots

    # Both vectors go through one loop, so that the projection is compiled once.
    generic_vector = make_generic_vector(inequalities.problem.is_fixed, search.slack.dtype)
    both_vectors = jax.tree.map(lambda *blocks: xp.stack(blocks), search.direction, generic_vector)
    projected, pivots = lax.map(project_and_normalise, both_vectors)
    direction = jax.tree.map(lambda both: both[0], projected)
    is_direction_finite = xp.isfinite(direction.flatten()).all(0)  # it is not if nothing was left after projection
    is_direction_valid = (
        is_separated & is_direction_finite & ~_is_bounded_row_moving(inequalities, is_diverging, direction)
    )
    return Recession(
        is_decided=search.has_finite_maximum | is_direction_valid,
        is_separated=is_separated,
        is_diverging=is_diverging,
        direction=direction,
        null_vector=jax.tree.map(lambda both: both[1], projected),
        is_redundant=jax.tree.map(lambda both: is_separated & (both[0] <= REDUNDANT_PIVOT), pivots),
    )


def make_limit_problem(inequalities: RecessionInequalities, recession: Recession) -> Problem:
    """Return the problem at the end of the recession direction. It is the same problem if the data are not separated.

    A diverging margin is infinite, as it is beyond an end level. A diverging gap needs no constraint. The redundant
    parameters are fixed, so the maximum is unique.
    """
    problem = inequalities.problem
    stays_finite = inequalities.split(inequalities.is_present & ~recession.is_diverging)
    is_ordered_by_rows = problem.is_ordered & ~problem.is_constrained
    problem = problem._replace(is_ordered=stays_finite.gaps | is_ordered_by_rows, is_constrained=stays_finite.gaps)
    is_fixed = jax.tree.map(xp.logical_or, problem.is_fixed, recession.is_redundant)
    return problem.restrict_rows(stays_finite.margins, is_fixed)
