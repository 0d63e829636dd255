"""Rao's (1948) score test, and each row's own gradient."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from ppojax.core.data.model_data import ModelData
from ppojax.core.fitting.solution import Solution, rebuild_objective
from ppojax.core.kernels.backend import lax, set_entries, xp
from ppojax.core.kernels.design_ops import FlatMatrix
from ppojax.core.kernels.shapes import RowArray
from ppojax.core.linalg.bordered import ParameterVector
from ppojax.core.linalg.dense import DenseMatrix
from ppojax.core.model.families import MarginArray, Margins
from ppojax.core.model.results import Extended
from ppojax.core.model.size_limits import MAX_FREE_LEVELS
from ppojax.core.model.spec import Spec
from ppojax.core.objectives.design import build_design, sum_linear_terms
from ppojax.core.objectives.expected_information import compute_expected_terms, sum_expected_information
from ppojax.core.objectives.general import GeneralObjective
from ppojax.core.objectives.problem import Problem, make_problem, select_kept_cutpoints
from ppojax.core.objectives.selection import make_objective
from ppojax.core.parameters.coordinates import Coordinates, choose_coordinates
from ppojax.core.parameters.scores import regress_on_scores
from ppojax.core.parameters.user_scale import UserCoefficients, compute_scale_factor

_SINGULAR_PIVOT = 1e-12


class RowGradients(NamedTuple):
    """Derivatives of the log-probability of one observation in each row, on the user's scale."""

    predictors: MarginArray  # in the row's predictors at the `cutpoints`
    cutpoints: MarginArray  # indices of the user's cutpoints; where a derivative is 0, any valid index
    information: RowArray  # minus the second derivative in a shift of all the predictors
    log_scale: RowArray  # in the log of the row's scale


def _index_user_cutpoints(data: ModelData, spec: Spec, coordinates: Coordinates) -> MarginArray:
    """Return the user's cutpoint that each margin of each row belongs to."""
    rows = data.rows
    if spec.is_cumulative:
        cutpoints = xp.stack([rows.y if rows.high is None else rows.high, rows.y - 1], axis=1)
    else:
        lowest_kept_level = (coordinates.level_index < 0).sum(0)
        cutpoints = lowest_kept_level[:, None, None] + xp.arange(spec.n_levels - 1)[:, None] + 0 * rows.y[:, None]
    return xp.clip(cutpoints, 0, spec.n_levels - 2)


def compute_row_gradients(data: ModelData, spec: Spec, solution: Solution) -> RowGradients:
    objective = rebuild_objective(data, spec, solution)
    problem = objective.problem
    terms, margins, unit = objective.evaluate_rows(solution.vector)
    derivatives = problem.family.differentiate(spec.link, terms, margins)
    return RowGradients(
        predictors=unit * problem.family.convert_to_cutpoint_gradients(derivatives.gradient, problem.rows),
        cutpoints=_index_user_cutpoints(data, spec, solution.coordinates),
        information=xp.maximum(derivatives.compute_curvature(unit * margins.shift), 0),
        log_scale=-derivatives.compute_slope(terms),
    )


def _convert_location_to_solver(coordinates: Coordinates, coefficients: UserCoefficients) -> ParameterVector:
    """Return the thresholds and slopes as the solver's parameters at a scale of 1. All other parameters are 0."""
    layout = coordinates.layout
    dtype = coordinates.centre.dtype
    thresholds = xp.asarray(coefficients.thresholds, dtype)[:, None]
    beta = xp.asarray(coefficients.beta if layout.x_count else xp.zeros(0), dtype)[:, None]
    gamma = xp.asarray(coefficients.gamma if layout.z_count else xp.zeros((len(thresholds), 0)), dtype).T[..., None]

    z_centre, x_centre = xp.split(coordinates.centre, [layout.z_count])
    centre_effect = (gamma * z_centre[:, None]).sum(0) + (beta * x_centre).sum(0) + coordinates.offset_centre
    free_slopes = gamma[np.array(layout.free_columns, int)]
    local = select_kept_cutpoints(xp.concatenate([(thresholds - centre_effect)[None], -free_slopes]), coordinates)
    slopes = xp.pad(beta, ((0, layout.zero_column_count), (0, 0)))
    if layout.scored_columns:
        b, tau = regress_on_scores(gamma[np.array(layout.scored_columns)], coordinates.scores, layout)
        slopes = xp.concatenate([b, slopes, tau])
    return ParameterVector(layout.project_onto_basis(local), -slopes)


def _replace_shared(vector: ParameterVector, indices: slice, values: Array) -> ParameterVector:
    return vector._replace(shared=set_entries(vector.shared, indices, values))


def _convert_to_solver(
    coordinates: Coordinates, coefficients: UserCoefficients, solution: Solution | None
) -> ParameterVector:
    """Return one data set's `coefficients` as the parameters of `coordinates` that are centred, and not whitened.

    The covariance of any random effects comes from `solution`. Its parameters do not depend on the other terms.
    """
    layout = coordinates.layout
    vector = _convert_location_to_solver(coordinates, coefficients)
    if coordinates.scale_moments is not None:
        assert isinstance(coefficients, Extended)
        zeta = xp.asarray(coefficients.zeta)[:, None] * coordinates.scale_moments.sd
        factor = compute_scale_factor(coordinates, _replace_shared(vector, layout.zeta, zeta))
        vector = _replace_shared(jax.tree.map(lambda values: values / factor, vector), layout.zeta, zeta)
    if solution is None:
        return vector
    factor_entries = solution.vector.shared[solution.coordinates.layout.group_factor]
    return _replace_shared(vector, layout.group_factor, factor_entries)


def _replace_rows(objective: GeneralObjective, problem: Problem) -> GeneralObjective:
    """Return the objective of the rows of `problem`, at random effects of 0."""
    design = build_design(problem)
    margins = Margins(is_finite=problem.get_finite_margins(), shift=design.shift)
    return GeneralObjective(problem, objective.coordinates, objective.link, design, margins, False)


def _move_rows_to_level(objective: GeneralObjective, level: Array) -> GeneralObjective:
    """Return the objective in which every row is observed in this kept `level`, at random effects of 0."""
    problem = objective.problem
    top_level = objective.coordinates.top_level
    rows = problem.rows._replace(level=xp.full_like(problem.rows.level, level), low=None)
    is_finite = problem.family.find_margins(rows, top_level, problem.level_count) & (rows.weights > 0)[:, None]
    is_kept = (level <= top_level)[:, None, None]
    return _replace_rows(objective, problem._replace(rows=rows).restrict_rows(is_finite & is_kept, problem.is_fixed))


def _compute_general_expected_information(objective: GeneralObjective, point: ParameterVector) -> DenseMatrix:
    """Return the information if every row were in each kept level in turn, weighted by the probability of that."""

    def compute_level_information(level: Array) -> DenseMatrix:
        level_objective = _move_rows_to_level(objective, level)
        problem = level_objective.problem
        terms, margins, _ = level_objective.evaluate_rows(point)
        probabilities = xp.exp(problem.family.compute_log_probability(objective.link, terms, margins))
        weighted_rows = problem.rows._replace(weights=problem.rows.weights * probabilities)
        weighted = dataclasses.replace(level_objective, problem=problem._replace(rows=weighted_rows))
        information, _ = weighted.compute_information(point)
        return information

    by_level = lax.map(compute_level_information, xp.arange(objective.problem.level_count, dtype="int32"))
    return DenseMatrix(by_level.entries.sum(0), by_level.shift[0])


def _sum_gap_information(objective: GeneralObjective, point: ParameterVector, weights: RowArray) -> FlatMatrix:
    """Return the weighted sum of the part of each row's information that is due to its gap, which is its last term."""
    expansion = objective.expand_terms(point.flatten())
    curvature = weights[:, None] * objective.differentiate_rows(expansion.values).curvature[:, -1:]
    return sum_linear_terms(expansion.jacobian[:, :, -1:], xp.zeros_like(curvature), curvature).information


def _compute_gap_correction(objective: GeneralObjective, point: ParameterVector, indicators: Array) -> FlatMatrix:
    """Return what replaces the gaps' observed information by its mean, given the (n, K) expected `indicators`.

    The correction has a mean of 0. Under the logit link a gap's information does not depend on the random effects, so
    it removes all the noise of that part. Under another link it removes most of it.
    """
    weights = objective.problem.rows.weights
    kept_levels = xp.maximum(objective.coordinates.level_index[:, 0], 0)

    def compute_level_information(level: Array) -> FlatMatrix:
        level_objective = _move_rows_to_level(objective, kept_levels[level])
        return _sum_gap_information(level_objective, point, weights * indicators[:, level])

    expected = lax.map(compute_level_information, xp.arange(len(kept_levels), dtype="int32")).sum(0)
    return expected - _sum_gap_information(_replace_rows(objective, objective.problem), point, weights)


def compute_restricted_score(
    data: ModelData,
    spec: Spec,
    restricted: UserCoefficients,
    solution: Solution | None = None,
    expected_indicators: Array | None = None,
) -> Array:
    """Compute Rao's statistic for a batch of one data set.

    A cumulative model with varying slopes uses the expected information. Its observed information comes from the gaps
    of a few rows at each cutpoint, and that test rejects two or three times too often. So does a likelihood that is
    not concave, whose observed information may be indefinite.

    With censoring or random effects, the expected information has no closed form, so only the gaps' part of it is
    used. The covariance of the random effects is treated as known: an omitted slope inflates its estimate, which can
    make the whole observed information indefinite.

    Args:
        data: The data of the larger model.
        spec: The larger model.
        restricted: The estimates of a nested model, in the shapes of the larger model.
        solution: With random effects, the solver's state of the nested model; otherwise None.
        expected_indicators: For a cumulative model with censoring or random effects, (n, K) values with the same mean
            as the indicators that a row is observed in exactly one level. None selects the observed information.

    Returns:
        The statistic, or NaN if the information is not positive definite.
    """
    if expected_indicators is not None and spec.censoring is not None:
        spec = dataclasses.replace(spec, censoring="intervals")  # which selects the general objective
    coordinates = choose_coordinates(data, spec, whitened=False)
    problem = make_problem(data, spec, coordinates, whitened=False)
    objective = make_objective(problem, spec, coordinates, None if solution is None else solution.node_count)
    objective = objective.fix_shared_parameters(problem.layout.group_factor, True)
    point = _convert_to_solver(coordinates, restricted, solution)

    information, gradient = objective.compute_information(point)
    needs_expected_information = (spec.is_cumulative and data.z_count > 0) or not objective.is_concave
    has_complete_rows = data.rows.high is None and data.rows.group is None
    if expected_indicators is not None:
        assert isinstance(objective, GeneralObjective) and isinstance(information, DenseMatrix)
        correction = _compute_gap_correction(objective, point, expected_indicators)
        information = information._replace(entries=information.entries + correction)
    elif needs_expected_information and has_complete_rows and spec.n_levels <= MAX_FREE_LEVELS:
        if isinstance(objective, GeneralObjective):
            information = _compute_general_expected_information(objective, point)
        else:
            information = sum_expected_information(problem, compute_expected_terms(problem, spec.link, point))
    newton_step = information.solve(gradient)
    statistic = coordinates.total_weight * gradient.dot(newton_step.step)
    return xp.where(newton_step.pivots.find_minimum() > _SINGULAR_PIVOT, statistic, xp.nan)[0]
