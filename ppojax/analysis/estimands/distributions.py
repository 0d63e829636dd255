"""The distribution of Y that a model predicts, in single rows and in settings."""

import dataclasses
import operator
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from ppojax.analysis.data.design import DesignMatrices
from ppojax.analysis.data.formatting import format_values
from ppojax.analysis.estimands.draw_mixtures import ParameterDraws, compute_draw_mixtures
from ppojax.analysis.estimands.named_effects import (
    NamedEffects,
    append_effect_columns,
    append_effect_slopes,
    encode_effect_design,
    label_random_effects,
    remove_random_effects,
)
from ppojax.analysis.estimands.probabilities import (
    Mixtures,
    compute_expectation_gradients,
    compute_mixtures,
    compute_probabilities,
)
from ppojax.analysis.estimands.settings import Settings
from ppojax.analysis.fitted_model import FittedModel
from ppojax.analysis.inference.covariance import Gradients, Linearization
from ppojax.analysis.inference.draws import Draws
from ppojax.batch.results import check_probability_count
from ppojax.core import Limit, RowArrays
from ppojax.runtime.chunking import PROBABILITIES_PER_BLOCK
from ppojax.runtime.padding import round_down_to_power_of_two, round_up_to_power_of_two

_MAX_BOOTSTRAP_WEIGHTS_PER_CALL = 20 * PROBABILITIES_PER_BLOCK
_MIN_BOOTSTRAP_WEIGHT = 1e-300  # a gamma variate with a small shape can underflow to 0


def slice_with_padding[Tree](arrays: Tree, start: int, size: int, total_count: int) -> Tree:
    """Return `size` entries from `start` on the first axis of each array; past `total_count`, the last is repeated."""
    indices = np.arange(start, start + size).clip(max=total_count - 1)
    return jax.tree.map(operator.itemgetter(indices), arrays)


def _has_estimates(fitted_model: FittedModel) -> bool:
    """Return whether the fit has estimates, in which case a NaN probability means that the curves cross."""
    return not np.isnan(float(fitted_model.fit.result.loglik))


def make_crossing_error(location: str) -> ValueError:
    return ValueError(
        f"the fitted cumulative curves cross at {location}, so some probabilities would be negative. "
        "Refit with domain= covering those values, or give the varying terms one slope"
    )


def build_single_rows(fitted_model: FittedModel, rows: DesignMatrices, effect_design: np.ndarray | None) -> RowArrays:
    """Return the `rows` with the leading axes (rows, 1), so that each is a setting of its own."""
    check_probability_count(len(rows.matrix) * len(fitted_model.sample.levels))
    offset = np.zeros(len(rows.matrix)) if rows.offset is None else np.asarray(rows.offset, float)
    x, z = fitted_model.specification.split_columns(rows.matrix)
    row_arrays = RowArrays(x=x, z=z, s=rows.scale, offset=offset, effect_design=effect_design)
    return jax.tree.map(lambda values: values[:, None], row_arrays)


def compute_conditional_probabilities(fitted_model: FittedModel, rows: DesignMatrices) -> np.ndarray:
    """Return the (rows, K) level probabilities at random effects of 0; NaN for a missing value or crossing curves."""
    limit: Limit = Limit._make(map(remove_random_effects, fitted_model.fit.result.limit))
    return compute_probabilities(fitted_model.sample, limit, build_single_rows(fitted_model, rows, None))[:, 0]


class NewRows(NamedTuple):
    """The rows of a table for which predictions are requested."""

    arrays: RowArrays  # with the leading axes (rows, 1)
    named_effects: NamedEffects | None
    labels: pd.Index

    @staticmethod
    def from_table(fitted_model: FittedModel, table: pd.DataFrame) -> NewRows:
        sample = fitted_model.sample
        matrices = sample.design.encode_identified_table(table)
        arrays = build_single_rows(fitted_model, matrices, encode_effect_design(sample.groupings, table))
        return NewRows(arrays, NamedEffects.from_table(fitted_model, table), table.index)

    def check_ordered(self, probabilities: np.ndarray, qualifier: str = "") -> None:
        """Raise ValueError if a row without a missing value has NaN `probabilities`, because its curves cross."""
        rows = self.arrays
        is_complete = ~np.isnan(rows.offset + np.dstack([rows.x, rows.z, rows.s, rows.effect_design]).sum(-1))[:, 0]
        has_crossing = np.isnan(probabilities[:, 0]) & is_complete
        if has_crossing.any():
            raise make_crossing_error(f"rows {format_values(self.labels[has_crossing])}{qualifier}")


def predict_probabilities(fitted_model: FittedModel, table: pd.DataFrame) -> np.ndarray:
    """Return the (rows, K) probabilities of `Model.predict`. A row that names a group is conditional on its effects."""
    new_rows = NewRows.from_table(fitted_model, table)
    rows = new_rows.arrays
    limit = fitted_model.fit.result.limit
    if new_rows.named_effects is not None:
        rows = new_rows.named_effects.condition_rows(rows)
        limit = new_rows.named_effects.condition_limit(limit)
    probabilities = compute_probabilities(fitted_model.sample, limit, rows)[:, 0]
    if _has_estimates(fitted_model):
        new_rows.check_ordered(probabilities)
    return probabilities


def build_row_arrays(fitted_model: FittedModel, settings: Settings) -> RowArrays:
    """Return the rows of the `settings`, with the leading axes (settings, rows)."""
    x, z = fitted_model.specification.split_columns(settings.matrix)
    return RowArrays(x=x, z=z, s=settings.scale, offset=settings.offset, effect_design=settings.effect_design)


def _compute_conditional_mixtures(
    fitted_model: FittedModel, rows: RowArrays, proportions: np.ndarray, named_effects: NamedEffects | None
) -> Mixtures:
    """Return `compute_mixtures` at the estimates, given the `named_effects` and averaged over the other effects."""
    limit = fitted_model.fit.result.limit
    if named_effects is not None:
        rows = named_effects.condition_rows(rows)
        limit = named_effects.condition_limit(limit)
    return compute_mixtures(fitted_model.sample, limit, rows, proportions)


def _find_forced_zeros(fitted_model: FittedModel, zero_fractions: np.ndarray) -> np.ndarray:
    """Return the fractions of rows in which an active constraint or separation fixes a level's probability at 0."""
    result = fitted_model.fit.result
    direction = result.limit.direction
    is_separated = direction.thresholds.any() or direction.beta.any() or direction.gamma.any()
    is_observed = fitted_model.sample.level_counts > 0
    # Without separation, a probability of 0 is due to underflow or to an unobserved level.
    return np.maximum(result.active, np.where(is_observed & is_separated, zero_fractions, 0))


@dataclasses.dataclass(frozen=True)
class Distributions:
    """The distribution of Y in each setting, with what is needed to differentiate it.

    A subclass with another kind of distribution overrides `probability_count`, `_evaluate_draws` and
    `_differentiate_expectations`.

    Attributes:
        fitted_model: The model.
        settings: The rows that each distribution is averaged over.
        labels: One row for each setting.
        reference_indices: (settings,) the setting with which each is compared.
        probabilities: (settings, K) level probabilities.
        zero_fractions: (settings, K) fraction of the rows in which a constraint or separation fixes the level at 0.
        row_arrays: The rows: `RowArrays` with the leading axes (settings, rows), or a subclass's own record.
            Their offset does not include the named effects.
        row_proportions: The weights of those rows, which sum to 1 in each setting.
        named_effects: The random effects on which each setting is conditional, or None if it names no group.
    """

    fitted_model: FittedModel
    settings: Settings
    labels: pd.DataFrame
    reference_indices: np.ndarray
    probabilities: np.ndarray
    zero_fractions: np.ndarray
    row_arrays: Any
    row_proportions: np.ndarray
    named_effects: NamedEffects | None

    @staticmethod
    def from_settings(fitted_model: FittedModel, settings: Settings) -> Distributions:
        """Return the distributions, averaged over the random effects of each grouping that the settings do not name."""
        named_effects = NamedEffects.from_table(fitted_model, settings.labels)
        row_arrays = build_row_arrays(fitted_model, settings)
        row_proportions = settings.row_proportions
        probabilities, zero_fractions = _compute_conditional_mixtures(
            fitted_model, row_arrays, row_proportions, named_effects
        )
        has_crossing = np.isnan(probabilities).any(1)
        if has_crossing.any() and _has_estimates(fitted_model):
            raise make_crossing_error(f"rows {format_values(np.flatnonzero(has_crossing))} of at")
        return Distributions(
            fitted_model=fitted_model,
            settings=settings,
            labels=label_random_effects(fitted_model.sample.groupings, settings.labels, named_effects),
            reference_indices=settings.reference_indices,
            probabilities=probabilities,
            zero_fractions=_find_forced_zeros(fitted_model, zero_fractions),
            row_arrays=row_arrays,
            row_proportions=row_proportions,
            named_effects=named_effects,
        )

    @property
    def is_average(self) -> bool:
        """Whether the settings are averages over the sample."""
        return self.settings.sample_row_indices is not None

    @property
    def probability_count(self) -> int:
        """The number of probabilities that are computed for one setting's distribution."""
        return self.row_proportions[0].size * self.probabilities.shape[1]

    def differentiate_along(self, tangents: Settings) -> Distributions:
        """Return these settings, with each probability replaced by its derivative as the rows move along `tangents`."""
        row_arrays = self.row_arrays._replace(tangents=build_row_arrays(self.fitted_model, tangents))
        derivatives, _ = _compute_conditional_mixtures(
            self.fitted_model, row_arrays, self.row_proportions, self.named_effects
        )
        return dataclasses.replace(self, probabilities=derivatives, row_arrays=row_arrays)

    def _evaluate_draws(self, draws: ParameterDraws, weights: np.ndarray) -> np.ndarray:
        """Return the (draws, settings, K) probabilities for these `draws` and (draws, rows) `weights`."""
        sample = self.fitted_model.sample
        membership = self.row_proportions > 0
        return compute_draw_mixtures(
            draws, self.row_arrays, self.named_effects, membership, weights, sample.family, sample.link
        )

    def compute_posterior_draws(self, posterior: Draws) -> np.ndarray:
        """Return the (draws, settings, K) probabilities.

        In each draw, the rows of an average get new weights from the Bayesian bootstrap (Rubin 1981).
        """
        draw_count = posterior.draw_count
        check_probability_count(draw_count * len(self.labels) * self.probability_count)
        draws = ParameterDraws.from_sample(posterior.posterior_sample, self.named_effects)
        row_weights = self.settings.row_weights.max(0)  # a row has its weight in one subgroup, and 0 in the others
        max_chunk_size = round_down_to_power_of_two(_MAX_BOOTSTRAP_WEIGHTS_PER_CALL // len(row_weights))
        chunk_size = min(round_up_to_power_of_two(draw_count), max_chunk_size)
        rng = np.random.default_rng(posterior.seed)
        chunks = []
        for start in range(0, draw_count, chunk_size):
            weights = rng.gamma(row_weights, size=(chunk_size, len(row_weights))) + _MIN_BOOTSTRAP_WEIGHT
            chunks.append(self._evaluate_draws(slice_with_padding(draws, start, chunk_size, draw_count), weights))
        probabilities = np.concatenate(chunks)[:draw_count]
        has_crossing = np.isnan(probabilities).any((0, 2))
        if has_crossing.any():
            raise make_crossing_error(f"rows {format_values(np.flatnonzero(has_crossing))} of at, in some draws")
        return probabilities

    def _differentiate_expectations(
        self, setting_indices: np.ndarray, level_values: np.ndarray
    ) -> tuple[Gradients, np.ndarray, np.ndarray]:
        """Return the expectations' gradients, each row's own expectation, and each row's weight in the average.

        The last two have the shape (functions, rows). If the settings name groups, the gradients in `beta` end with
        those in the random effects.
        """
        limit = self.fitted_model.fit.result.limit
        rows = self.row_arrays
        if self.named_effects is not None:
            limit = append_effect_slopes(self.named_effects.condition_limit(limit), rows.effect_design.shape[-1])
            rows = self.named_effects.condition_rows(append_effect_columns(rows))
        gradients, row_expectations = compute_expectation_gradients(
            self.fitted_model.sample, limit, rows, self.row_proportions, setting_indices, level_values
        )
        return gradients, row_expectations, self.settings.row_weights[setting_indices]

    def linearize_expectations(self, setting_indices: np.ndarray, level_values: np.ndarray) -> Linearization:
        """Return the derivatives of the expectation of each row of the (functions, K) `level_values` in its setting."""
        gradients, row_expectations, row_weights = self._differentiate_expectations(setting_indices, level_values)
        independent_loadings = None
        if self.named_effects is not None:
            named_effects = self.named_effects.select_settings(setting_indices)
            gradients, independent_loadings = named_effects.propagate_gradients(self.fitted_model, gradients)
        weight_gradients = None
        if self.settings.sample_row_indices is not None:
            # The derivative of a weighted mean in one weight is that row's deviation, divided by the total weight.
            total_weights = row_weights.sum(1, keepdims=True)
            means = (row_expectations * row_weights).sum(1, keepdims=True) / total_weights
            row_gradients = np.where(row_weights > 0, row_expectations - means, 0) / total_weights
            # The index -1 of a row with a weight of 0 selects the appended column of zeros.
            weight_gradients = np.pad(row_gradients, ((0, 0), (0, 1)))[:, self.settings.sample_row_indices]
        return Linearization(gradients, weight_gradients=weight_gradients, independent_loadings=independent_loadings)
