"""Initial values and step control for the factor L of the random effects' covariance.

The log-likelihood is convex in an SD near 0, and again above about 1.7 times its estimate. Plain Newton steps are
erratic there. Nothing in this module affects the maximum.
"""

from typing import TYPE_CHECKING

import jax
import numpy as np
from jax import Array

from ppojax.core.kernels.backend import xp
from ppojax.core.kernels.design_ops import sum_by_group
from ppojax.core.linalg.bordered import ParameterVector
from ppojax.core.model.groupings import Groupings, list_effect_slices
from ppojax.core.model.links import get_link
from ppojax.core.parameters.effect_covariance import FactorEntries, build_factor, index_factor_entries

if TYPE_CHECKING:
    from ppojax.core.objectives.mixed import MixedObjective

# At an SD of 0 the gradient in that SD is 0, whatever the data. A slope's SD is for one SD of its predictor.
DEFAULT_INITIAL_SD = 0.8
_MIN_RELATIVE_VARIANCE = 0.2  # of an initial value, relative to the sampling variance of one group's effect
_MAX_VARIANCE_FRACTION = 0.85  # of the latent variable's variance that initial values attribute to the effects
_NORMAL_TAIL = 0.1587  # beyond one SD
_GROWTH_DAMPING = 1.5  # 1 would give Newton's step in the variance, whose curvature in the SD is 0 at 0
_NOISE_SD = 1e-6  # below it, the sign of a gradient may be rounding error
_SMALL_SD = 0.3  # below it, a shrinking SD takes plain Newton steps, which converge quickly to 0


def make_diagonal_entries(groupings: Groupings, sds: Array) -> FactorEntries:
    """Return the factor of independent effects with these (m, batch) SDs."""
    rows, columns = index_factor_entries(groupings)
    return xp.where((rows == columns)[:, None], sds[rows], 0)


def _estimate_marginal_variances(objective: MixedObjective, location: ParameterVector) -> Array:
    """Return each effect's variance on the scale of the fit without effects, from the products of its rows' scores."""
    assert objective.problem.random is not None
    columns = objective.problem.random.columns
    conditional = objective.make_conditional(location.flatten())
    derivatives = conditional.differentiate_rows(xp.zeros_like(columns[0]))
    scores = derivatives.compute_slope(objective.design.shift) * columns
    information = xp.maximum(derivatives.compute_curvature(objective.design.shift), 0) * columns**2
    by_row = conditional.frequencies * xp.stack([scores, scores**2, information, information**2])

    variances = []
    effect_slices = list_effect_slices(objective.groupings)
    for effects, codes, weights in zip(effect_slices, conditional.space.codes, objective.list_group_weights()):
        score, own_products, total, own_expectation = sum_by_group(by_row[:, effects], codes, len(weights))
        products = (weights * (score**2 - own_products)).sum(1)
        expectation = (weights * (total**2 - own_expectation)).sum(1)
        sampling_variance = (weights * total).sum(1) / (weights * total**2).sum(1)
        min_variance = xp.minimum(_MIN_RELATIVE_VARIANCE * sampling_variance, DEFAULT_INITIAL_SD**2)
        has_pairs = expectation > 1e-6 * (weights * own_expectation).sum(1)
        variances.append(xp.where(has_pairs, xp.maximum(products / expectation, min_variance), min_variance))
    return xp.concatenate(variances)


def estimate_start(objective: MixedObjective, location: ParameterVector) -> ParameterVector:
    """Return moment estimates, given the fit without effects. That fit is attenuated (Zeger and others 1988)."""
    variances = _estimate_marginal_variances(objective, location)
    tails = xp.asarray(np.array([_NORMAL_TAIL, 1 - _NORMAL_TAIL]), variances.dtype)
    low, high = get_link(objective.link).quantile(tails, tails[::-1])
    fraction = variances.sum(0) / ((high - low) / 2) ** 2
    capped_fraction = xp.minimum(fraction, _MAX_VARIANCE_FRACTION)
    sds = xp.sqrt(variances * capped_fraction / fraction)
    marginal = objective.set_factor_entries(location, make_diagonal_entries(objective.groupings, sds))
    return jax.tree.map(lambda values: values / xp.sqrt(1 - capped_fraction), marginal)


def compute_factor_damping(groupings: Groupings, entries: FactorEntries, gradient: FactorEntries) -> FactorEntries:
    """Return curvature to add for each entry of L. It vanishes with the `gradient`, so convergence stays quadratic.

    A shrinking SD then moves as its logarithm would under Newton's method. One that grows from near 0 triples.
    """
    rows, columns = index_factor_entries(groupings)
    is_diagonal = (rows == columns)[:, None]
    row_norms = xp.sqrt((build_factor(groupings, entries) ** 2).sum(1))
    sizes = xp.where(is_diagonal, xp.abs(entries), row_norms[rows])
    is_growing = is_diagonal & (gradient * entries > 0)
    return xp.abs(gradient) * xp.where(
        is_growing, _GROWTH_DAMPING / (sizes + _NOISE_SD), sizes / (sizes**2 + _SMALL_SD**2)
    )
