"""The derivatives of one row's log-probability in its predictors, by automatic differentiation.

Every gradient and Hessian follows from these by the chain rule. They are all that a fit on NumPy compiles.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from ppojax.core.kernels.backend import compile_elementwise
from ppojax.core.kernels.matmul_reductions import RowTerms
from ppojax.core.kernels.rows import Interval
from ppojax.core.model.likelihood import compute_feasible_log_probability
from ppojax.core.model.links import get_link


@compile_elementwise
def _differentiate_row(
    link: str, upper: Array, lower: Array, gap: Array | None, has_upper: Array, has_lower: Array
) -> tuple[Array | None, ...]:
    """Return the fields of `RowTerms`."""
    ones = jnp.ones_like(upper)

    def compute_values(upper: Array, lower: Array, gap: Array | None) -> Array:
        return compute_feasible_log_probability(link, Interval(upper, lower, gap), has_upper, has_lower)

    def compute_gradients(upper: Array, lower: Array, gap: Array | None) -> tuple[Array, Array]:
        """Return the derivatives in the upper and the lower predictor, including their effect through the gap."""
        in_upper, in_lower = jax.grad(lambda pair: compute_values(pair[0], pair[1], gap).sum())((upper, lower))
        if gap is None:
            return in_upper, in_lower
        # Forward mode lets one gap serve many shifted predictors. Reverse mode would sum over them.
        _, in_gap = jax.jvp(functools.partial(compute_values, upper, lower), (gap,), (jnp.ones_like(gap),))
        return in_upper + in_gap, in_lower - in_gap

    # Shifting both predictors leaves the gap constant, which isolates the curvature that is not the gap's.
    gradients, shift_derivatives = jax.jvp(functools.partial(compute_gradients, gap=gap), (upper, lower), (ones, ones))
    curvature_gap = None
    if gap is not None:
        _, curvature_gap = jax.jvp(
            lambda lower, gap: compute_gradients(upper, lower, gap)[0], (lower, gap), (ones, -jnp.ones_like(gap))
        )
    return (*gradients, -shift_derivatives[0], -shift_derivatives[1], curvature_gap)


def differentiate_log_probability(
    link: str, upper: Array, lower: Array, gap: Array | None, has_upper: Array, has_lower: Array
) -> RowTerms:
    """Return the first and second derivatives of ``log(F(upper) - F(lower))``, for one observation."""
    return RowTerms._make(_differentiate_row(link, upper, lower, gap, has_upper, has_lower))


@compile_elementwise
def compute_density_and_slope(link: str, predictors: Array) -> tuple[Array, Array]:
    """Return the first and second derivatives of the link's distribution function, at finite `predictors`."""
    ones = jnp.ones_like(predictors)

    def compute_density(values: Array) -> Array:
        _, (density, _) = jax.jvp(get_link(link).tails, (values,), (ones,))
        return density

    return jax.jvp(compute_density, (predictors,), (ones,))
