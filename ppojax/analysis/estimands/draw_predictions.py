"""The probabilities of single rows under each posterior draw: predictions, and pointwise log-likelihoods."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from ppojax.analysis.estimands.distributions import NewRows, build_single_rows, slice_with_padding
from ppojax.analysis.estimands.draw_mixtures import ParameterDraws, compute_draw_mixtures
from ppojax.analysis.estimands.named_effects import NamedEffects
from ppojax.analysis.inference.draws import Draws
from ppojax.batch.results import check_probability_count
from ppojax.core import RowArrays
from ppojax.runtime.padding import round_down_to_power_of_two, round_up_to_power_of_two

_MAX_PROBABILITIES_PER_CALL = 4_000_000


def _generate_row_probabilities(
    posterior: Draws, rows: RowArrays, named_effects: NamedEffects | None
) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield slices of the `rows`, which have the leading axes (rows, 1), with their (draws, rows, K) probabilities."""
    sample = posterior.fitted_model.sample
    row_count = len(rows.offset)
    probabilities_per_row = posterior.draw_count * len(sample.levels)
    check_probability_count(row_count * probabilities_per_row)
    max_chunk_size = round_down_to_power_of_two(_MAX_PROBABILITIES_PER_CALL // probabilities_per_row)
    chunk_size = min(round_up_to_power_of_two(row_count), max_chunk_size)
    membership = np.ones((chunk_size, 1), bool)
    weights = np.ones((posterior.draw_count, 1))
    for start in range(0, row_count, chunk_size):
        chunk_rows, chunk_effects = slice_with_padding((rows, named_effects), start, chunk_size, row_count)
        draws = ParameterDraws.from_sample(posterior.posterior_sample, chunk_effects)
        probabilities = compute_draw_mixtures(
            draws, chunk_rows, chunk_effects, membership, weights, sample.family, sample.link
        )
        yield slice(start, start + chunk_size), probabilities[:, : row_count - start]


def predict_posterior_probabilities(posterior: Draws, table: pd.DataFrame) -> np.ndarray:
    """Return the (rows, K) posterior means of `Posterior.predict`."""
    new_rows = NewRows.from_table(posterior.fitted_model, table)
    means = np.empty((len(table), len(posterior.fitted_model.sample.levels)))
    for chunk, probabilities in _generate_row_probabilities(posterior, new_rows.arrays, new_rows.named_effects):
        means[chunk] = probabilities.mean(0)
    new_rows.check_ordered(means, ", in some draws")
    return means


def compute_row_log_likelihoods(posterior: Draws) -> np.ndarray:
    """Return the (draws, fitted rows) log-likelihood of one observation in each row, given that draw's effects."""
    fitted_model = posterior.fitted_model
    sample = fitted_model.sample
    effect_design = sample.effect_design
    named_effects = None
    if effect_design is not None:
        codes = np.column_stack([groups.codes for groups in sample.groupings])
        named_effects = NamedEffects(codes, np.ones(effect_design.shape, bool), np.zeros(effect_design.shape))
    rows = build_single_rows(fitted_model, fitted_model.specification.sample_rows, effect_design)

    lowest = sample.rows.y
    highest = lowest if sample.rows.high is None else sample.rows.high
    levels = np.arange(len(sample.levels))
    likelihoods = np.empty((posterior.draw_count, len(lowest)))
    for chunk, probabilities in _generate_row_probabilities(posterior, rows, named_effects):
        is_in_range = (lowest[chunk, None] <= levels) & (levels <= highest[chunk, None])
        likelihoods[:, chunk] = (probabilities * is_in_range).sum(2)
    return np.log(likelihoods, out=likelihoods)
