"""Smooth maps from the logit of a cumulative probability to its threshold under a link.

They are coordinates of the posterior, whose density includes their Jacobian, so a map need not be exact.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from ppojax.core.kernels import special

_TAIL_LOGIT = -40  # below it, the logit and the complementary log-log agree to rounding error
_PROBIT_SLOPE_SQUARED = 2.546  # of the logit of Phi(t) at t = 0. In the tails that logit is about t**2 / 2
_NARROW_GAP = 1e-5  # under which a derivative gives a mapped gap more accurately than a subtraction


def _map_to_probit(logits: Array) -> Array:
    return logits * jnp.sqrt(2 / (jnp.sqrt(_PROBIT_SLOPE_SQUARED**2 + logits**2) + _PROBIT_SLOPE_SQUARED))


def _map_to_cloglog(logits: Array) -> Array:
    is_in_tail = logits < _TAIL_LOGIT
    return jnp.where(is_in_tail, logits, special.log(-special.log_sigmoid(-jnp.where(is_in_tail, 0, logits))))


_MAPS: dict[str, Callable[[Array], Array]] = {
    "probit": _map_to_probit,
    "cloglog": _map_to_cloglog,
    "loglog": lambda logits: -_map_to_cloglog(-logits),
    "cauchit": lambda logits: jnp.pi / 4 * jnp.sinh(logits),
}


def map_from_logits(link: str, logits: Array, gaps: Array, is_enabled: Array) -> tuple[Array, Array, Array]:
    """Map (K-1, points) `logits` with these (K-2, points) `gaps` to the scale of the `link`.

    Returns the thresholds, their gaps and the log-Jacobian. The map is the identity where `is_enabled` is False, and
    for a link with logistic tails.
    """
    if link not in _MAPS:
        return logits, gaps, jnp.zeros_like(logits[0])
    thresholds, derivatives = jax.jvp(
        lambda values: jnp.where(is_enabled, _MAPS[link](values), values), (logits,), (jnp.ones_like(logits),)
    )
    mapped_gaps = jnp.where(gaps < _NARROW_GAP, gaps * derivatives[1:], jnp.diff(thresholds, axis=0))
    return thresholds, mapped_gaps, special.log(derivatives).sum(0)
