"""The derivatives of the levels' probabilities, by the chain rule through each row's predictors.

Only the link's density comes from automatic differentiation, so these functions run on NumPy too. A *standardised*
predictor has had the total random effect subtracted, and has been divided by the scale.
"""

from typing import Any, NamedTuple

import jax
from jax import Array

from ppojax.core.kernels.backend import xp
from ppojax.core.kernels.flags import suspend_checks
from ppojax.core.model.effect_averages import (
    average_over_effects,
    compute_effect_covariance,
    compute_row_sds,
    convert_covariance_gradient,
)
from ppojax.core.model.family_probabilities import sum_after_cutpoints, sum_before_levels
from ppojax.core.model.gaps import RowPredictors, compute_row_predictors
from ppojax.core.model.predictor import compute_linear_predictor
from ppojax.core.model.probabilities import compute_level_probabilities, compute_link_tails, standardize_predictors
from ppojax.core.model.results import split_limit
from ppojax.core.model.row_derivatives import compute_density_and_slope


class RowArrays(NamedTuple):
    """The designs of some rows, as NumPy or JAX arrays with the same leading axes.

    Attributes:
        x: (..., p) columns with one slope.
        z: (..., r) columns with varying slopes.
        s: (..., t) columns of the log scale.
        offset: (...) offsets.
        effect_design: (..., m) predictors of the random effects. A column of zeros leaves its effect out of the
            average. It may be None with a lone random intercept or no random effects.
        tangents: If not None, the derivatives of those arrays in some variable. Every probability is then
            replaced by its derivative in that variable.
    """

    x: Any
    z: Any
    s: Any
    offset: Any
    effect_design: Any = None
    tangents: RowArrays | None = None


def _append_zero(values: Array) -> Array:
    return xp.concatenate([values, xp.zeros_like(values[..., :1])], axis=-1)


class _CumulativeDerivatives(NamedTuple):
    """The derivatives of (..., K) probabilities in the (..., K-1) standardised predictors, in the cumulative family."""

    probabilities: Array
    density: Array
    density_slope: Array

    def compute_level_tangents(self, tangents: Array) -> Array:
        """Return the derivatives of the probabilities as the predictors move along `tangents`."""
        level_tangents = xp.diff(self.density * tangents, axis=-1, prepend=0.0, append=0.0)
        return xp.where(xp.isnan(self.probabilities), xp.nan, level_tangents)

    def compute_gradient(self, level_values: Array) -> Array:
        """Return the gradient of the expectation of the (..., K) `level_values`."""
        return -xp.diff(level_values, axis=-1) * self.density

    def multiply_hessian(self, level_values: Array, tangents: Array) -> Array:
        """Return the Hessian of that expectation, times `tangents`."""
        return -xp.diff(level_values, axis=-1) * (self.density_slope * tangents)


class _LogWeightDerivatives(NamedTuple):
    """The same derivatives in the other two families.

    There, a level's probability is proportional to a weight. The log of that weight has a term for each cutpoint below
    the level, and may have one for the cutpoint just above it. Each field but the first holds (..., K-1) derivatives
    of those terms in their own predictors.
    """

    probabilities: Array
    below_slope: Array
    below_curvature: Array
    above_slope: Array
    above_curvature: Array

    def _centre_values(self, level_values: Array) -> Array:
        """Subtract the expectation. The value at the mode is subtracted first, which keeps the tails accurate."""
        is_mode = xp.arange(self.probabilities.shape[-1]) == self.probabilities.argmax(-1)[..., None]
        deviations = level_values - xp.where(is_mode, level_values, 0).sum(-1, keepdims=True)
        return deviations - (self.probabilities * deviations).sum(-1, keepdims=True)

    def _apply_slopes(self, log_weight_gradient: Array) -> Array:
        below_terms = self.below_slope * sum_after_cutpoints(log_weight_gradient)
        return below_terms + self.above_slope * log_weight_gradient[..., :-1]

    def compute_level_tangents(self, tangents: Array) -> Array:
        log_weight_tangents = sum_before_levels(self.below_slope * tangents) + _append_zero(self.above_slope * tangents)
        return self.probabilities * self._centre_values(log_weight_tangents)

    def compute_gradient(self, level_values: Array) -> Array:
        return self._apply_slopes(self.probabilities * self._centre_values(level_values))

    def multiply_hessian(self, level_values: Array, tangents: Array) -> Array:
        deviations = self._centre_values(level_values)
        log_weight_gradient = self.probabilities * deviations
        below_terms = self.below_curvature * sum_after_cutpoints(log_weight_gradient)
        curvature_terms = below_terms + self.above_curvature * log_weight_gradient[..., :-1]
        products = self.compute_level_tangents(tangents) * deviations
        gradient_tangents = products - self.probabilities * products.sum(-1, keepdims=True)
        return curvature_terms * tangents + self._apply_slopes(gradient_tangents)


def _differentiate_log_tail(tail: Array, slope: Array, curvature: Array) -> tuple[Array, Array]:
    """Return the first two derivatives of ``log(tail)`` from those of `tail`. They are 0 where it underflows."""
    divisor = xp.where(tail < xp.finfo(tail.dtype).tiny, xp.inf, tail)
    log_slope = slope / divisor
    return log_slope, curvature / divisor - log_slope**2


def _differentiate_levels(
    family: str, link: str, predictors: RowPredictors
) -> _CumulativeDerivatives | _LogWeightDerivatives:
    """Return the probabilities at the standardised `predictors`, with their derivatives, which are 0 at infinity."""
    probabilities = compute_level_probabilities(family, link, predictors)
    is_infinite = xp.isinf(predictors.values)
    if family == "adjacent_category":
        zeros = xp.zeros_like(predictors.values)
        return _LogWeightDerivatives(probabilities, xp.where(is_infinite, 0.0, -1.0), zeros, zeros, zeros)

    density, density_slope = compute_density_and_slope(link, xp.where(is_infinite, 0, predictors.values))
    density = xp.where(is_infinite, 0, density)
    density_slope = xp.where(is_infinite, 0, density_slope)
    if family == "cumulative":
        return _CumulativeDerivatives(probabilities, density, density_slope)
    stopping, continuing = compute_link_tails(link, predictors.values)
    return _LogWeightDerivatives(
        probabilities,
        *_differentiate_log_tail(continuing, -density, -density_slope),
        *_differentiate_log_tail(stopping, density, density_slope),
    )


class _LinearTerms(NamedTuple):
    """The terms of a model that are linear in its coefficients, in some rows.

    Attributes:
        predictors: The linear predictors, with the rows' leading axes.
        inverse_scale: (..., 1) the reciprocal of the scale, or None without scale effects.
        effect_sd: The SD of the total random effect, as a scalar or (..., 1); or None without random effects.
        predictor_tangents: (..., K-1) the derivatives of the predictors along the rows' tangents, or None.
        log_scale_tangents: (..., 1) those of the log of the scale, or None.
        effect_sd_tangents: (..., 1) those of `effect_sd`, or None.
    """

    predictors: RowPredictors
    inverse_scale: Array | None
    effect_sd: Array | None
    predictor_tangents: Array | None = None
    log_scale_tangents: Array | None = None
    effect_sd_tangents: Array | None = None

    def condition_tangents(self, node: Array | float) -> _LinearTerms:
        """Return the terms with the `predictor_tangents` at a total effect of ``effect_sd * node``."""
        if self.effect_sd_tangents is None or self.predictor_tangents is None:
            return self
        return self._replace(predictor_tangents=self.predictor_tangents - node * self.effect_sd_tangents)

    def divide_by_scale(self, values: Array) -> Array:
        return values if self.inverse_scale is None else values * self.inverse_scale

    def standardize_tangents(self, standardized: RowPredictors) -> Array:
        """Return the derivatives of the `standardized` predictors along the rows' tangents."""
        assert self.predictor_tangents is not None
        tangents = self.divide_by_scale(self.predictor_tangents)
        if self.log_scale_tangents is None:
            return tangents
        return tangents - _replace_infinities(standardized.values) * self.log_scale_tangents


def _replace_infinities(values: Array) -> Array:
    return xp.where(xp.isinf(values), 0, values)


def _divide_by_sd(values: Array, sd: Array) -> Array:
    """Return ``values / sd``, or 0 where `sd` is 0."""
    return values / xp.where(sd == 0, xp.inf, sd)


def _compute_linear_terms(params: Any, rows: RowArrays, family: str) -> _LinearTerms:
    origin: Any = split_limit(params)[0]
    x, z = (design.reshape(rows.offset.size, design.shape[-1]) for design in (rows.x, rows.z))
    predictors = compute_row_predictors(params, x, z, rows.offset.ravel(), allow_float32=False, family=family)
    predictors = jax.tree.map(lambda values: values.reshape(*rows.offset.shape, values.shape[-1]), predictors)
    zeta = getattr(origin, "zeta", None)
    inverse_scale = None if zeta is None else xp.exp(-rows.s @ zeta)[..., None]
    effect_sd = compute_row_sds(origin, rows.effect_design)
    tangents = rows.tangents
    if tangents is None:
        return _LinearTerms(predictors, inverse_scale, effect_sd)
    predictor_tangents = compute_linear_predictor(
        xp.zeros_like(origin.thresholds),
        origin.beta,
        origin.gamma,
        tangents.x[..., None, :],
        tangents.z[..., None, :],
        tangents.offset[..., None],
    )
    log_scale_tangents = None if zeta is None else (tangents.s @ zeta)[..., None]
    effect_sd_tangents = None
    if effect_sd is not None and tangents.effect_design is not None:
        products = rows.effect_design @ compute_effect_covariance(origin) * tangents.effect_design
        effect_sd_tangents = _divide_by_sd(products.sum(-1, keepdims=True), effect_sd)
    return _LinearTerms(
        predictors, inverse_scale, effect_sd, predictor_tangents, log_scale_tangents, effect_sd_tangents
    )


@suspend_checks
def evaluate_rows(params: Any, rows: RowArrays, family: str, link: str) -> Array:
    """Return the (..., K) probabilities of the levels, or if the `rows` have tangents, their derivatives.

    `params` is a `Limit`, `Coefficients` or `Extended`. The results are averaged over any random effects.
    """
    terms = _compute_linear_terms(params, rows, family)

    def evaluate_conditional(effect: Array | float, node: Array | float) -> Array:
        predictors = standardize_predictors(terms.predictors, effect, terms.inverse_scale)
        if rows.tangents is None:
            return compute_level_probabilities(family, link, predictors)
        derivatives = _differentiate_levels(family, link, predictors)
        return derivatives.compute_level_tangents(terms.condition_tangents(node).standardize_tangents(predictors))

    return average_over_effects(evaluate_conditional, terms.effect_sd)


@suspend_checks
def compute_predictor_jacobian(
    params: Any, rows: RowArrays, family: str, link: str
) -> tuple[Array, Array, Array | None]:
    """Differentiate the probabilities of a model that has no random effects in each row's linear terms.

    Returns:
        The (..., K) probabilities, their (K-1, ..., K) derivatives in the predictor of each cutpoint, and their
        (..., K) derivatives in the log of the scale, which are None without scale effects.
    """
    terms = _compute_linear_terms(params, rows, family)
    predictors = standardize_predictors(terms.predictors, 0.0, terms.inverse_scale)
    derivatives = _differentiate_levels(family, link, predictors)
    unit_tangents = xp.expand_dims(xp.eye(predictors.values.shape[-1]), tuple(range(1, 1 + rows.offset.ndim)))
    predictor_jacobian = derivatives.compute_level_tangents(terms.divide_by_scale(unit_tangents))
    if terms.inverse_scale is None:
        return derivatives.probabilities, predictor_jacobian, None
    log_scale_jacobian = derivatives.compute_level_tangents(-_replace_infinities(predictors.values))
    return derivatives.probabilities, predictor_jacobian, log_scale_jacobian


class _TermGradients(NamedTuple):
    """The gradients of each row's expectation in its `_LinearTerms`. One is None if the model lacks that term."""

    predictors: Array
    log_scale: Array | None = None
    effect_sd: Array | None = None
    predictor_tangents: Array | None = None
    log_scale_tangents: Array | None = None
    effect_sd_tangents: Array | None = None


def _differentiate_conditional(
    terms: _LinearTerms, effect: Array | float, level_values: Array, family: str, link: str
) -> tuple[Array, _TermGradients]:
    """Return the result of `evaluate_rows` at one total `effect`, and the gradients of its products with the values."""
    predictors = standardize_predictors(terms.predictors, effect, terms.inverse_scale)
    derivatives = _differentiate_levels(family, link, predictors)
    gradient = derivatives.compute_gradient(level_values)

    def differentiate_in_log_scale(standardized_gradient: Array) -> Array | None:
        if terms.inverse_scale is None:
            return None
        return -(standardized_gradient * _replace_infinities(predictors.values)).sum(-1)

    if terms.predictor_tangents is None:
        gradients = _TermGradients(terms.divide_by_scale(gradient), differentiate_in_log_scale(gradient))
        return derivatives.probabilities, gradients

    # The function is the product of `gradient` and `tangents`. With scale effects, both depend on the predictors.
    tangents = terms.standardize_tangents(predictors)
    standardized_gradient = derivatives.multiply_hessian(level_values, tangents)
    if terms.log_scale_tangents is not None:
        standardized_gradient = standardized_gradient - gradient * terms.log_scale_tangents
    tangent_gradient = terms.divide_by_scale(gradient)
    log_scale_gradient = differentiate_in_log_scale(standardized_gradient)
    if log_scale_gradient is not None:
        log_scale_gradient = log_scale_gradient - (tangent_gradient * terms.predictor_tangents).sum(-1)
    return derivatives.compute_level_tangents(tangents), _TermGradients(
        predictors=terms.divide_by_scale(standardized_gradient),
        log_scale=log_scale_gradient,
        predictor_tangents=tangent_gradient,
        log_scale_tangents=differentiate_in_log_scale(gradient),
    )


def _sum_over_rows(
    origin: Any, rows: RowArrays, weights: Array, predictor_gradient: Array, log_scale_gradient: Array | None
) -> Any:
    """Return a weighted sum's gradient in the coefficients, from the gradients in each row's two linear terms."""
    row_weights = weights[..., None, :]
    x_products = (row_weights * predictor_gradient.sum(-1)[..., None, :]) @ rows.x
    gradients = origin._replace(
        thresholds=(row_weights @ predictor_gradient)[..., 0, :],
        beta=-x_products[..., 0, :],
        gamma=-predictor_gradient.swapaxes(-1, -2) @ (weights[..., None] * rows.z),
    )
    if log_scale_gradient is None:
        return gradients
    s_products = (row_weights * log_scale_gradient[..., None, :]) @ rows.s
    return gradients._replace(zeta=s_products[..., 0, :])


def _sum_effect_gradients(
    origin: Any, rows: RowArrays, weights: Array, terms: _LinearTerms, row_gradients: _TermGradients
) -> dict[str, Array]:
    """Return a weighted sum's gradients in the SDs and correlations of the random effects, by field name."""
    assert terms.effect_sd is not None and row_gradients.effect_sd is not None
    sd_gradients = weights * row_gradients.effect_sd
    if rows.effect_design is None:
        return {"group_sd": sd_gradients.sum(-1)}

    # With the covariance C, the design w and its tangent t, the SD is sqrt(w C w), and its tangent is w C t / SD.
    sd_factors = _divide_by_sd(sd_gradients[..., None], 2 * terms.effect_sd)
    right_factors = sd_factors * rows.effect_design
    if rows.tangents is not None and row_gradients.effect_sd_tangents is not None:
        assert terms.effect_sd_tangents is not None
        tangent_factors = _divide_by_sd((weights * row_gradients.effect_sd_tangents)[..., None], terms.effect_sd)
        sd_corrections = _divide_by_sd(terms.effect_sd_tangents, 2 * terms.effect_sd) * rows.effect_design
        right_factors = right_factors + tangent_factors * (rows.tangents.effect_design - sd_corrections)
    return convert_covariance_gradient(origin, rows.effect_design.swapaxes(-1, -2) @ right_factors)


@suspend_checks
def differentiate_expectations(
    params: Any, rows: RowArrays, weights: Array, level_values: Array, family: str, link: str
) -> tuple[Any, Array]:
    """Differentiate weighted sums, over rows, of the products of `level_values` and the result of `evaluate_rows`.

    Args:
        params: a `Limit`, `Coefficients` or `Extended`.
        rows: designs with the leading axes (..., rows).
        weights: (..., rows) the weights of the sums.
        level_values: (..., rows, K) values of the levels. The row axis may have length 1. The leading axes broadcast
            against those of `rows`, and there may be more of them.
        family: the model's family.
        link: the model's link.

    Returns:
        The gradients in the coefficients, or in a limit's origin, as a record whose arrays have the leading axes (...);
        and the (..., rows) expectations that are summed.
    """
    origin, _ = split_limit(params)
    terms = _compute_linear_terms(params, rows, family)

    def differentiate_at_node(effect: Array | float, node: Array | float) -> tuple[Array, _TermGradients]:
        outputs, gradients = _differentiate_conditional(
            terms.condition_tangents(node), effect, level_values, family, link
        )
        if terms.effect_sd is not None:
            gradients = gradients._replace(effect_sd=-(node * gradients.predictors).sum(-1))
        if terms.effect_sd_tangents is not None and gradients.predictor_tangents is not None:
            gradients = gradients._replace(effect_sd_tangents=-(node * gradients.predictor_tangents).sum(-1))
        return outputs, gradients

    outputs, row_gradients = average_over_effects(differentiate_at_node, terms.effect_sd)
    gradients = _sum_over_rows(origin, rows, weights, row_gradients.predictors, row_gradients.log_scale)
    if rows.tangents is not None and row_gradients.predictor_tangents is not None:
        tangent_gradients = _sum_over_rows(
            origin, rows.tangents, weights, row_gradients.predictor_tangents, row_gradients.log_scale_tangents
        )
        # The tangents of the predictors do not depend on the thresholds.
        gradients = jax.tree.map(xp.add, gradients, tangent_gradients)._replace(thresholds=gradients.thresholds)
    if terms.effect_sd is not None:
        gradients = gradients._replace(**_sum_effect_gradients(origin, rows, weights, terms, row_gradients))
    return gradients, (outputs * level_values).sum(-1)
