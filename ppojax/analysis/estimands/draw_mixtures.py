"""The distribution of Y in each setting under each posterior draw. This is compiled, because the draws are many."""

from typing import Any, NamedTuple

import jax
import numpy as np

from ppojax.analysis.estimands.named_effects import NamedEffects, remove_random_effects, select_effects
from ppojax.batch.draws import PosteriorSample
from ppojax.core import RowArrays, evaluate_rows
from ppojax.runtime.chunking import PROBABILITIES_PER_BLOCK
from ppojax.runtime.compiling import compile_for_numpy
from ppojax.runtime.padding import get_padded_size, round_down_to_power_of_two, round_up_to_power_of_two


class ParameterDraws(NamedTuple):
    """Posterior draws of what determines the settings' distributions, with the draws on the first axis."""

    coefficients: Any
    effects: Any  # (draws, settings, m) values of the `NamedEffects`, or None if the settings name no group

    @staticmethod
    def from_sample(sample: PosteriorSample, named_effects: NamedEffects | None) -> ParameterDraws:
        """Return the draws of the coefficients and of the `named_effects`."""
        if named_effects is None:
            return ParameterDraws(sample.draws, effects=None)
        coefficients = remove_random_effects(sample.draws) if named_effects.is_named.all() else sample.draws
        return ParameterDraws(coefficients, select_effects(sample.effects, named_effects.codes))

    def condition_rows(self, rows: RowArrays, named_effects: NamedEffects | None) -> RowArrays:
        """Return `rows` given the named effects of a single draw, which has no axis of draws."""
        return rows if named_effects is None else named_effects._replace(values=self.effects).condition_rows(rows)


def _estimate_work(draws: ParameterDraws, rows: RowArrays, *_: object) -> int:
    return rows.offset.size * draws.coefficients.thresholds.size


@compile_for_numpy("family", "link", estimate_work=_estimate_work)
def _compute_padded_mixtures(
    draws: ParameterDraws,
    rows: RowArrays,
    named_effects: NamedEffects | None,
    membership: jax.Array,
    row_weights: jax.Array,
    family: str,
    link: str,
) -> jax.Array:
    """`rows` and `membership` have the axes (settings, blocks, block rows), and `row_weights` (draws, blocks, rows)."""
    level_count = draws.coefficients.thresholds.shape[1] + 1

    def evaluate_draw(draw: tuple[ParameterDraws, jax.Array]) -> jax.Array:
        parameters, weights = draw
        coefficients = parameters.coefficients

        def add_block(total: jax.Array, block: tuple[RowArrays, jax.Array]) -> tuple[jax.Array, None]:
            block_rows, block_proportions = block
            return total + block_proportions @ evaluate_rows(coefficients, block_rows, family, link), None

        def evaluate_setting(blocks: tuple[RowArrays, jax.Array]) -> jax.Array:
            mixture, _ = jax.lax.scan(add_block, jax.numpy.zeros(level_count), blocks)
            return mixture

        proportions = membership * weights / (membership * weights).sum((1, 2), keepdims=True)
        return jax.lax.map(evaluate_setting, (parameters.condition_rows(rows, named_effects), proportions))

    probabilities_per_draw = rows.offset.shape[-1] * (level_count - 1)
    batch_size = min(len(row_weights), round_down_to_power_of_two(PROBABILITIES_PER_BLOCK // probabilities_per_draw))
    return jax.lax.map(evaluate_draw, (draws, row_weights), batch_size=batch_size)


def compute_draw_mixtures(
    draws: ParameterDraws,
    rows: RowArrays,
    named_effects: NamedEffects | None,
    membership: np.ndarray,
    row_weights: np.ndarray,
    family: str,
    link: str,
) -> np.ndarray:
    """Return the (draws, settings, K) weighted means of `core.evaluate_rows`.

    Args:
        draws: The coefficients and the named effects in each draw.
        rows: Designs with the leading axes (settings, rows).
        named_effects: The random effects on which the settings are conditional, or None.
        membership: (settings, rows) True for a setting's own rows.
        row_weights: (draws, rows) the weights of the rows in each draw.
        family: The model's family.
        link: The model's link.
    """
    setting_count, row_count = membership.shape
    block_size = min(
        get_padded_size(row_count), max(1, PROBABILITIES_PER_BLOCK // draws.coefficients.thresholds.shape[1])
    )
    block_count = get_padded_size(-(-row_count // block_size))  # the quotient is rounded up
    setting_indices = np.arange(round_up_to_power_of_two(setting_count)).clip(max=setting_count - 1)
    row_indices = np.arange(block_count * block_size).reshape(block_count, block_size)
    block_indices = row_indices.clip(max=row_count - 1)

    def split_into_blocks(values: np.ndarray) -> np.ndarray:
        return values[setting_indices[:, None, None], block_indices]

    block_membership = np.where(row_indices < row_count, split_into_blocks(membership), 0.0)
    block_rows = jax.tree.map(split_into_blocks, rows)
    block_weights = row_weights[:, block_indices]
    if named_effects is not None:
        named_effects = named_effects.select_settings(setting_indices)
        draws = draws._replace(effects=draws.effects[:, setting_indices])
    mixtures = _compute_padded_mixtures(
        draws, block_rows, named_effects, block_membership, block_weights, family=family, link=link
    )
    return mixtures[:, :setting_count]
