"""The prior of the thresholds at the predictors' means, which is stated in terms of the levels' probabilities p.

Flexible thresholds give p a Dirichlet distribution (Betancourt 2019). Structured thresholds cannot reach every p, so
their density is ``prod(p ** concentration)``: the likelihood of that many observations in each level.
"""

import jax.numpy as jnp
from jax import Array

from ppojax.core.kernels import batched_ops
from ppojax.core.kernels.rows import Interval
from ppojax.core.model.family_probabilities import compute_family_log_probabilities, compute_log_tail
from ppojax.core.model.likelihood import compute_feasible_log_probability
from ppojax.core.model.links import get_link
from ppojax.core.model.spec import Spec


def _compute_level_log_probabilities(spec: Spec, thresholds: Array, gaps: Array) -> Array:
    if not spec.is_cumulative:
        is_possible = jnp.ones(spec.n_levels, bool)
        return compute_family_log_probabilities(spec.family, spec.link, thresholds.T, is_possible).T
    level = jnp.arange(spec.n_levels)[:, None]
    interval = Interval(
        upper=batched_ops.pad_level_axis(thresholds, 0, 1),
        lower=batched_ops.pad_level_axis(thresholds, 1, 0),
        gap=batched_ops.pad_level_axis(gaps, 1, 1),
    )
    return compute_feasible_log_probability(spec.link, interval, level < len(thresholds), level > 0)


def compute_log_threshold_prior(spec: Spec, thresholds: Array, gaps: Array, concentration: Array) -> Array:
    """Return the log-density of (K-1, points) `thresholds` with these (K-2, points) `gaps`, up to a constant."""
    log_probabilities = _compute_level_log_probabilities(spec, thresholds, gaps)
    log_likelihood = (concentration * log_probabilities).sum(0)
    # In the adjacent-category family the Jacobian is prod(p), which cancels the Dirichlet density's 1 / prod(p).
    if spec.threshold_basis is not None or spec.family == "adjacent_category":
        return log_likelihood
    log_derivatives = get_link(spec.link).log_density(thresholds).sum(0)
    if spec.is_cumulative:
        return log_likelihood + log_derivatives - log_probabilities.sum(0)
    # The continuation ratios of a Dirichlet vector are independent beta variables.
    log_stopping = compute_log_tail(spec.link, thresholds, upper_tail=False)
    log_continuing = compute_log_tail(spec.link, thresholds, upper_tail=True)
    return log_likelihood + log_derivatives - (log_stopping + log_continuing).sum(0)
