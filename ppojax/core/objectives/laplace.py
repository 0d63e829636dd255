"""Random effects that the Laplace approximation integrates out, with its gradient and Hessian.

Let f be the log integrand and H minus its Hessian in the standardised effects v. The log-likelihood is
``f - log(det(H)) / 2`` at the mode of f. Its derivatives follow by the adjoint method (Skaug and Fournier 2006). With
`multipliers` for the equations of the mode, and with the inverse of H held constant, each row contributes

    l + mean * l' + variance * l'' / 2

Here l is the row's log-probability and a prime is a derivative in its shift. `variance` is the conditional variance of
that shift, and `mean` is the shift by the multipliers. The gradient is that of these *row functions* at constant v. The
Hessian is theirs along the path of the mode, plus a *trace term* for the change in the inverse of H.

That needs the rows' gradients and curvatures differentiated twice more in the shift. Central differences in that one
number supply those for every family and link, with a relative error below 1e-7.
"""

import dataclasses
from typing import Annotated, NamedTuple

import jax
import numpy as np
from jax import Array

from ppojax.core.kernels import batched_ops, row_ops
from ppojax.core.kernels.backend import lax, xp
from ppojax.core.kernels.design_ops import (
    DesignArray,
    FlatMatrix,
    FlatVector,
    TermArray,
    combine_terms,
    map_in_slices,
    sum_by_group,
    sum_outer_products,
    sum_short_axis,
)
from ppojax.core.kernels.shapes import BatchArray, RowArray
from ppojax.core.kernels.stages import run_as_kernel
from ppojax.core.linalg.bordered import ParameterVector
from ppojax.core.linalg.effect_matrices import EffectFactorization, EffectMatrix, RowMatrices
from ppojax.core.linalg.effect_space import EffectVector, RowEffects
from ppojax.core.model.families import RowDerivatives
from ppojax.core.objectives.conditional import ConditionalLikelihood
from ppojax.core.objectives.design import DenseSystem
from ppojax.core.objectives.general import RowExpansion
from ppojax.core.objectives.mixed import MixedObjective
from ppojax.core.objectives.scaled_terms import Expansion


class _Stencil(NamedTuple):
    """The rows' derivatives at the mode, and at one `spacing` on either side of it, on a first axis."""

    derivatives: RowDerivatives
    spacing: float

    def compute_first_difference(self) -> TermArray:
        """Return the derivative of the rows' gradient in the shift."""
        below, _, above = self.derivatives.gradient
        return (above - below) / (2 * self.spacing)

    def compute_second_difference(self) -> TermArray:
        below, centre, above = self.derivatives.gradient
        return ((above - centre) - (centre - below)) / self.spacing**2

    def compute_weights(self, mean: RowArray, variance: RowArray) -> Annotated[Array, "3, batch, 1, n"]:
        """Return the weights of the three points in the row functions."""
        even = variance / (2 * self.spacing**2)
        odd = mean / (2 * self.spacing)
        return xp.stack([even - odd, 1 - 2 * even, even + odd])[:, :, None]


def _make_stencil(conditional: ConditionalLikelihood, shifts: RowArray) -> _Stencil:
    spacing = float(xp.finfo(shifts.dtype).eps) ** 0.2  # it balances truncation against rounding in the differences
    offsets = xp.asarray(np.array([-spacing, 0, spacing])[:, None, None], shifts.dtype)
    return _Stencil(conditional.differentiate_rows(shifts + offsets), spacing)


class ModeExpansion(NamedTuple):
    """The rows at the mode. A derivative is that of one observation."""

    terms: RowExpansion
    loadings: Expansion
    conditional: ConditionalLikelihood
    modes: EffectVector
    row_modes: RowEffects
    stencil: _Stencil
    slope: RowArray  # l'
    curvature: RowArray  # minus l''
    factorization: EffectFactorization  # of H


class _Adjoint(NamedTuple):
    """The derivatives of the row functions, and what they are made of."""

    inverse: EffectMatrix  # of H
    row_covariance: RowMatrices  # its entries for each row
    row_multipliers: RowEffects
    shift_covariance: RowEffects  # of the row's effects with its shift
    stencil_weights: Array
    term_gradient: TermArray
    shift_gradient: RowArray
    loading_gradient: RowEffects  # including the change in the shift at constant v


class ModePath(NamedTuple):
    """Derivatives in each parameter, as the mode follows the parameters."""

    modes: Annotated[Array, "size, parameters, batch"]
    row_modes: DesignArray
    loadings: DesignArray
    terms: DesignArray


def expand_at_mode(objective: MixedObjective, vector: FlatVector) -> ModeExpansion:
    terms = objective.expand_terms(vector)
    loadings = objective.expand_loadings(vector)
    conditional = objective.build_conditional(terms.values, loadings.values)
    modes = conditional.refine_modes(objective.search_modes(conditional))
    row_modes = conditional.space.gather_to_rows(modes)
    stencil = _make_stencil(conditional, conditional.compute_shifts(row_modes))
    at_mode = jax.tree.map(lambda values: values[1], stencil.derivatives)
    slope = -at_mode.compute_slope(terms.shift)
    curvature = at_mode.compute_curvature(terms.shift)
    factorization = conditional.factorize_curvature(conditional.frequencies * curvature)
    return ModeExpansion(terms, loadings, conditional, modes, row_modes, stencil, slope, curvature, factorization)


def _solve_adjoint(mode: ModeExpansion) -> _Adjoint:
    conditional = mode.conditional
    inverse = mode.factorization.compute_inverse()
    row_covariance = mode.factorization.pattern.gather_to_rows(inverse)
    shift_covariance = conditional.compute_shifts(row_covariance)
    variance = conditional.compute_shifts(shift_covariance)

    second_difference = mode.stencil.compute_second_difference()
    third_derivative = -sum_short_axis(second_difference * mode.terms.shift, -2)
    skewness = conditional.frequencies * variance * third_derivative / 2
    multipliers = mode.factorization.solve_vector(conditional.space.sum_by_effect(skewness * conditional.loadings))
    row_multipliers = conditional.space.gather_to_rows(multipliers)

    stencil_weights = mode.stencil.compute_weights(conditional.compute_shifts(row_multipliers), variance)
    term_gradient = run_as_kernel(sum_short_axis)(stencil_weights * mode.stencil.derivatives.gradient, 0)
    shift_gradient = -sum_short_axis(term_gradient * mode.terms.shift, -2)
    direct_gradient = row_multipliers * mode.slope - shift_covariance * mode.curvature
    return _Adjoint(
        inverse=inverse,
        row_covariance=row_covariance,
        row_multipliers=row_multipliers,
        shift_covariance=shift_covariance,
        stencil_weights=stencil_weights,
        term_gradient=term_gradient,
        shift_gradient=shift_gradient,
        loading_gradient=direct_gradient + shift_gradient * mode.row_modes,
    )


def _move_effects_to_terms(values: RowEffects) -> TermArray:
    """Put the effects on the axis of the terms, as the loadings' derivatives have them."""
    return values.swapaxes(-3, -2)


def differentiate_mode(objective: MixedObjective, mode: ModeExpansion) -> ModePath:
    """Differentiate the equations of the mode, by the implicit function theorem."""
    conditional = mode.conditional
    shift = mode.terms.shift[:, None]
    row_loadings = mode.loadings.values
    loadings = objective.pad_to_parameters(mode.loadings.jacobian, axis=1)
    terms_at_constant_modes = mode.terms.jacobian - shift * combine_terms(
        loadings, _move_effects_to_terms(mode.row_modes)
    )

    slope_change = combine_terms(terms_at_constant_modes, mode.stencil.compute_first_difference())
    score_change = slope_change * row_loadings[:, None] + mode.slope[:, None, None] * loadings
    right_sides = conditional.space.sum_by_effect(conditional.frequencies * score_change.transpose(1, 2, 0, 3))
    modes = mode.factorization.solve_columns(right_sides.swapaxes(0, 1))
    row_modes = run_as_kernel(conditional.space.gather_to_rows)(modes.swapaxes(0, 1)).transpose(2, 0, 1, 3)
    return ModePath(
        modes, row_modes, loadings, terms_at_constant_modes - shift * combine_terms(row_modes, row_loadings)
    )


def _sum_row_information(mode: ModeExpansion, adjoint: _Adjoint, path: ModePath, weights: TermArray) -> FlatMatrix:
    """Return minus the Hessian of the row functions along the path, without second derivatives of the scale."""
    derivatives = mode.stencil.derivatives
    stencil_weights = weights * adjoint.stencil_weights
    curvature = sum_short_axis(stencil_weights * derivatives.curvature, 0)
    information = sum_outer_products(path.terms * curvature[:, None], path.terms)
    if derivatives.centring is not None:  # the stencil's points take the place of the terms
        means = combine_terms(path.terms, derivatives.centring)[:, :, :, 0].transpose(1, 2, 0, 3)
        information = information - sum_outer_products(means * stencil_weights.transpose(1, 2, 0, 3), means)

    # Each product below has a change in the loadings as its left factor, and occurs with its transpose.
    slope_change = combine_terms(path.terms, mode.stencil.compute_first_difference())
    curvature_change = -combine_terms(path.terms, mode.stencil.compute_second_difference())
    covariance_products = combine_terms(path.loadings, _move_effects_to_terms(adjoint.row_covariance))
    right_factors = (
        _move_effects_to_terms(adjoint.row_multipliers)[:, None] * slope_change
        - _move_effects_to_terms(adjoint.shift_covariance)[:, None] * curvature_change
        - covariance_products[:, :, :, 0].transpose(1, 2, 0, 3) * mode.curvature[:, None, None] / 2
        + adjoint.shift_gradient[:, None, None] * path.row_modes
    )
    products = sum_outer_products(path.loadings * weights[:, None], right_factors)
    return information - products - products.swapaxes(0, 1)


def _compute_trace_term(mode: ModeExpansion, adjoint: _Adjoint, path: ModePath, weights: RowArray) -> FlatMatrix:
    """Return ``trace(inverse(H) H_p inverse(H) H_q) / 2`` for the derivatives of H in each pair of parameters."""
    loadings = mode.conditional.loadings
    pattern = mode.factorization.pattern
    curvature_change = -combine_terms(path.terms, mode.stencil.compute_second_difference()).transpose(1, 2, 0, 3)
    half_factors = curvature_change * loadings / 2 + mode.curvature * path.loadings.transpose(1, 2, 0, 3)
    half_changes = half_factors[:, :, None] * loadings
    changes = half_changes + half_changes.swapaxes(1, 2)

    def differentiate_covariance(row_changes: RowMatrices) -> RowMatrices:
        change = pattern.sum_rows(mode.conditional.frequencies * row_changes)
        return pattern.gather_to_rows(mode.factorization.differentiate_inverse(adjoint.inverse, change))

    matrix_size = sum(part.size for part in adjoint.inverse)
    covariance_changes = map_in_slices(differentiate_covariance, changes, matrix_size)
    left = lax.collapse(weights * covariance_changes, 1, 3).transpose(2, 0, 1, 3)
    return -sum_outer_products(left, lax.collapse(changes, 1, 3).transpose(2, 0, 1, 3)) / 2


@dataclasses.dataclass(frozen=True, kw_only=True)
class LaplaceObjective(MixedObjective):
    """The Laplace approximation, for any groupings."""

    def make_alternative_starts(self, start: ParameterVector, has_line_search: bool) -> list[ParameterVector]:
        """Omit the distant starts. With heavy tails, the approximation has spurious poles where H is singular."""
        return super().make_alternative_starts(start, has_line_search=False)

    def _get_effect_weights(self) -> EffectVector:
        """Return the weight of each effect's group."""
        parts = [
            xp.broadcast_to(weights, (grouping.effect_count, *weights.shape))
            for grouping, weights in zip(self.groupings, self.list_group_weights())
        ]
        return self.effect_space.join_parts(parts)

    def _get_row_weights(self) -> RowArray:
        group_weights = row_ops.gather_by_level(self.list_group_weights()[0], self.effect_space.codes[0])
        return self.row_frequencies * group_weights

    def _compute_mean_log_likelihood(self, vector: FlatVector) -> BatchArray:
        conditional = self.make_conditional(vector)
        modes = self.find_effect_modes(vector)
        log_probabilities = conditional.compute_log_probabilities(conditional.compute_shifts_at(modes))
        penalties = modes**2 + conditional.factorize_at(modes).compute_log_pivots()
        penalty = batched_ops.sum_level_axis(self._get_effect_weights() * penalties) / 2
        return row_ops.sum_over_rows(self._get_row_weights() * log_probabilities) - penalty

    def _compute_row_scores(self, mode: ModeExpansion, adjoint: _Adjoint) -> Annotated[Array, "parameters, batch, n"]:
        """Return the gradient of each row function."""
        through_terms = combine_terms(mode.terms.jacobian, adjoint.term_gradient)
        through_loadings = combine_terms(mode.loadings.jacobian, _move_effects_to_terms(adjoint.loading_gradient))
        return (through_terms + self.pad_to_parameters(through_loadings, axis=1))[:, :, 0].swapaxes(0, 1)

    def compute_group_scores(self, vector: FlatVector) -> Array:
        mode = expand_at_mode(self, vector)
        row_scores = self.row_frequencies * self._compute_row_scores(mode, _solve_adjoint(mode))
        return sum_by_group(row_scores, self.effect_space.codes[0], self.groupings[0].group_count)

    def _sum_likelihood(self, vector: FlatVector, use_floor: bool) -> DenseSystem:
        mode = expand_at_mode(self, vector)
        adjoint = _solve_adjoint(mode)
        path = differentiate_mode(self, mode)
        row_weights = self._get_row_weights()
        weights = row_weights[:, None]

        mode_changes = path.modes.swapaxes(0, 1)
        information = _sum_row_information(mode, adjoint, path, weights)
        information = information + batched_ops.compute_gram(mode_changes * self._get_effect_weights(), mode_changes)
        information = information - _compute_trace_term(mode, adjoint, path, row_weights)
        if self.problem.s is not None:
            loading_gradient = weights * _move_effects_to_terms(adjoint.loading_gradient)
            loading_block = xp.asarray(mode.loadings.sum_second_derivatives(loading_gradient))
            information = information - self.pad_to_parameters(self.pad_to_parameters(loading_block, 0), 1)
            information = information - mode.terms.sum_second_derivatives(weights * adjoint.term_gradient)
        gradient = row_ops.sum_over_rows(row_weights * self._compute_row_scores(mode, adjoint))
        return DenseSystem((information + information.swapaxes(0, 1)) / 2, gradient)
