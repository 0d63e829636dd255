"""The one rule by which every caller sends a data set from the fast solver to the fallback solver."""

from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from ppojax.core.data.model_data import ModelData
from ppojax.core.fitting.fallback_solver import run_fallback_solver
from ppojax.core.fitting.fast_solver import run_fast_solver
from ppojax.core.kernels.blocks import estimate_live_values, get_block_size, get_fallback_batch_size, map_over_batch
from ppojax.core.model.groupings import count_dense_entries
from ppojax.core.model.results import Fit, Status
from ppojax.core.model.spec import Spec
from ppojax.core.objectives.node_counts import count_row_evaluations

type Mask = Any  # a boolean array of NumPy or of JAX, as the results are

# Roughly how many arrays each objective keeps in memory.
_BIAS_REDUCTION_ARRAY_COUNT = 4  # of rows x levels x local parameters
_DESIGN_ARRAY_COUNT = 3  # of rows x parameters x terms
_NODE_ARRAY_COUNT = 3  # of rows x parameters x nodes
_EFFECT_MATRIX_COUNT = 10  # of the Hessian in the random effects
_DENSE_CACHE_FACTOR = 8


class _HasStatus(Protocol):
    @property
    def status(self) -> Any: ...


def needs_fallback(results: _HasStatus) -> Mask:
    return results.status == int(Status.NOT_CONVERGED)


def retry_unconverged[Results](
    results: Results,
    refit: Callable[[Results, Mask], Results],
    find_unconverged: Callable[[Any], Mask] = needs_fallback,
) -> Results:
    """Return the fast solver's `results`, or ``refit(results, is_unconverged)`` if any data set needs the fallback."""
    is_unconverged = find_unconverged(results)
    if isinstance(is_unconverged, jax.core.Tracer):
        return lax.cond(is_unconverged.any(), lambda: refit(results, is_unconverged), lambda: results)
    return refit(results, is_unconverged) if is_unconverged.any() else results


def merge_fallback_result(fast_fit: Fit, fallback_fit: Fit) -> Fit:
    """Return the fallback solver's result, with the score statistic that only the fast solver computes."""
    array_module = fallback_fit.status.__array_namespace__()
    is_singular = fallback_fit.status == int(Status.SINGULAR)
    return fallback_fit._replace(
        score_statistic=array_module.where(is_singular, array_module.nan, fast_fit.score_statistic)
    )


def estimate_block_shape(
    spec: Spec, row_count: int, x_count: int, z_count: int, use_fallback: bool = False
) -> tuple[int, int]:
    """Return how many numbers one data set keeps in memory, and how many data sets to solve together."""
    value_count = estimate_live_values(spec.n_levels, row_count, x_count, z_count)
    if spec.bias_reduction:
        value_count += _BIAS_REDUCTION_ARRAY_COUNT * row_count * spec.n_levels * (1 + z_count)
    cached_value_count = value_count
    if spec.is_dense and (use_fallback or not spec.has_bordered_sums):
        node_count = count_row_evaluations(spec)
        design_size = row_count * spec.count_design_columns(x_count, z_count)
        value_count += design_size * (_DESIGN_ARRAY_COUNT * (1 + spec.margin_count) + _NODE_ARRAY_COUNT * node_count)
        value_count += _EFFECT_MATRIX_COUNT * count_dense_entries(spec.groupings)
        # A dense factorisation is a loop of small steps, whose overhead outweighs some cache misses.
        # With quadrature, the misses cost more.
        cached_value_count = value_count if spec.groupings else value_count // _DENSE_CACHE_FACTOR
    return value_count, get_block_size(cached_value_count, x_count + z_count)


def _refit_unconverged(data: ModelData, spec: Spec, fits: Fit, is_unconverged: Array) -> Fit:
    """Run the fallback solver on the unconverged data sets of a block, a few at a time."""
    if len(is_unconverged) == 1:
        return merge_fallback_result(fits, run_fallback_solver(data, spec))
    batch_size = get_fallback_batch_size(len(is_unconverged))

    def refit_next_batch(state: tuple[Fit, Array]) -> tuple[Fit, Array]:
        fits, is_pending = state
        # If too few remain, the first is repeated.
        (indices,) = jnp.nonzero(is_pending, size=batch_size, fill_value=jnp.argmax(is_pending))
        refits = run_fallback_solver(jax.tree.map(lambda values: values[indices], data), spec)
        refits = merge_fallback_result(jax.tree.map(lambda values: values[..., indices], fits), refits)
        fits = jax.tree.map(lambda old, new: old.at[..., indices].set(new), fits, refits)
        return fits, is_pending.at[indices].set(False)

    def has_pending(state: tuple[Fit, Array]) -> Array:
        _, is_pending = state
        return is_pending.any()

    fits, _ = lax.while_loop(has_pending, refit_next_batch, (fits, is_unconverged))
    return fits


def fit_data_sets(data: ModelData, spec: Spec, use_fallback: bool) -> Fit:
    """Fit a batch inside one traced function. A block in which every fit converges skips the fallback solver."""

    def fit_block(block: ModelData) -> Fit:
        fits = run_fast_solver(block, spec)
        if not use_fallback:
            return fits
        return retry_unconverged(
            fits, lambda fits, is_unconverged: _refit_unconverged(block, spec, fits, is_unconverged)
        )

    _, block_size = estimate_block_shape(spec, data.row_count, data.x_count, data.z_count)
    return map_over_batch(fit_block, data, block_size)
