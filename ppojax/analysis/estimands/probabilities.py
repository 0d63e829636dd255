"""Level probabilities in rows, their weighted means in settings, and the gradients of those means.

The rows have the leading axes (settings, rows), and are processed in blocks to bound the memory. A small job runs on
NumPy. A large one runs the same functions of the core compiled, which repays the compilation.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from ppojax.analysis.data.sample import Sample
from ppojax.analysis.inference.covariance import Gradients
from ppojax.core import Limit, RowArrays, differentiate_expectations, evaluate_rows
from ppojax.runtime.chunking import PROBABILITIES_PER_BLOCK
from ppojax.runtime.compiling import compile_for_numpy
from ppojax.runtime.numpy_backend import run_on_numpy
from ppojax.runtime.padding import round_up_to_power_of_two

# A job runs on NumPy if it has at most this many probabilities. They take about as long as a compilation.
_MAX_NUMPY_WORK = 5_000_000
_QUADRATURE_COST = 5  # Random effects divide that limit by this factor.
# With many levels, the work grows so fast with the sample size that the speed of repeated calls matters more.
_MAX_SMALL_LEVEL_COUNT = 101
_MAX_NUMPY_WORK_WITH_MANY_LEVELS = 250_000

_NUMPY_PROBABILITIES_PER_BLOCK = 16_000  # the temporary arrays of a block then stay in the processor's cache
_MAX_FUNCTIONS_PER_BLOCK = 16  # these share one evaluation of a setting's probabilities


class _Span(NamedTuple):
    """The part of one axis that is in a block. So that all have one length, the last overlaps the one before it."""

    indices: slice
    overlap: int  # the number of its first entries that were in the previous span


def _generate_spans(count: int, length: int) -> Iterator[_Span]:
    for start in range(0, count, length):
        overlap = max(0, start + length - count)
        yield _Span(slice(start - overlap, start - overlap + length), overlap)


class _BlockPlan(NamedTuple):
    """How a function of the core is run on the rows of some settings."""

    run_block: Callable[..., Any]  # takes the function's arguments that follow the coefficients
    setting_spans: list[_Span]
    row_spans: list[_Span]


def _plan_blocks(function: Callable[..., Any], sample: Sample, limit: Limit, shape: tuple[int, ...]) -> _BlockPlan:
    """Return the plan for rows of this (settings, rows) `shape`."""
    setting_count, row_count = shape
    level_count = len(sample.levels)
    work = setting_count * row_count * level_count
    if getattr(limit.origin, "group_sd", None) is not None:
        work *= _QUADRATURE_COST
    is_small = work <= (_MAX_NUMPY_WORK if level_count <= _MAX_SMALL_LEVEL_COUNT else _MAX_NUMPY_WORK_WITH_MANY_LEVELS)
    if is_small:
        run_function = run_on_numpy(function)
    else:
        run_function = compile_for_numpy("family", "link", estimate_work=lambda *_: work)(function)
    is_separated = any(np.any(rates) for rates in jax.tree.leaves(limit.direction))
    params = limit if is_separated else limit.origin

    def run_block(*arguments: Any) -> Any:
        return run_function(params, *arguments, family=sample.family, link=sample.link)

    def list_spans(count: int, max_length: int) -> list[_Span]:
        length = max(1, min(count, max_length))
        if is_small and count:  # the shortest length that needs no more spans, so that they hardly overlap
            length = math.ceil(count / math.ceil(count / length))
        return list(_generate_spans(count, length))

    rows_per_block = (_NUMPY_PROBABILITIES_PER_BLOCK if is_small else PROBABILITIES_PER_BLOCK) // level_count
    setting_spans = list_spans(setting_count, rows_per_block // max(1, row_count))
    return _BlockPlan(run_block, setting_spans, list_spans(row_count, rows_per_block))


def _select_rows(rows: RowArrays, settings: slice | np.ndarray, span: _Span) -> RowArrays:
    return jax.tree.map(lambda values: values[settings, span.indices], rows)


def _select_weights(weights: np.ndarray, settings: slice | np.ndarray, span: _Span) -> np.ndarray:
    """Return the weights of a block, with 0 for the rows that an earlier block included."""
    block_weights = weights[settings, span.indices].copy()
    block_weights[:, : span.overlap] = 0
    return block_weights


def compute_probabilities(sample: Sample, limit: Limit, rows: RowArrays) -> np.ndarray:
    """Return the (settings, rows, K) probabilities of the levels, or if the `rows` have tangents, their derivatives."""
    plan = _plan_blocks(evaluate_rows, sample, limit, rows.offset.shape)
    probabilities = np.empty((*rows.offset.shape, len(sample.levels)))
    for settings, _ in plan.setting_spans:
        for span in plan.row_spans:
            probabilities[settings, span.indices] = plan.run_block(_select_rows(rows, settings, span))
    return probabilities


class Mixtures(NamedTuple):
    """Weighted means over rows, with the axes (settings, K)."""

    probabilities: Any
    zero_fractions: Any  # the weighted fraction of the rows in which the level has a probability of exactly 0


def _compute_block_mixtures(params: Any, rows: RowArrays, proportions: Any, family: str, link: str) -> Mixtures:
    probabilities = evaluate_rows(params, rows, family, link)
    is_zero = (probabilities == 0).astype(float)
    return Mixtures(*((proportions[:, None] @ values)[:, 0] for values in (probabilities, is_zero)))


def compute_mixtures(sample: Sample, limit: Limit, rows: RowArrays, proportions: np.ndarray) -> Mixtures:
    """Return the means of `compute_probabilities` in each setting, with the (settings, rows) weights `proportions`."""
    plan = _plan_blocks(_compute_block_mixtures, sample, limit, proportions.shape)
    mixtures = np.empty((len(Mixtures._fields), len(proportions), len(sample.levels)))
    for settings, _ in plan.setting_spans:
        mixtures[:, settings] = 0
        for span in plan.row_spans:
            block_proportions = _select_weights(proportions, settings, span)
            mixtures[:, settings] += plan.run_block(_select_rows(rows, settings, span), block_proportions)
    return Mixtures(*mixtures)


def _group_by_setting(setting_indices: np.ndarray) -> np.ndarray:
    """Return a matrix of the functions' indices in which each column's functions have the same setting.

    A column that has too few functions repeats some of them.
    """
    order = np.argsort(setting_indices, kind="stable")
    _, starts, counts = np.unique(setting_indices[order], return_index=True, return_counts=True)
    height = min(round_up_to_power_of_two(int(counts.max())), _MAX_FUNCTIONS_PER_BLOCK)
    columns = [
        np.resize(indices[start : start + height], height)
        for indices in np.split(order, starts[1:])
        for start in range(0, len(indices), height)
    ]
    return np.column_stack(columns)


def compute_expectation_gradients(
    sample: Sample,
    limit: Limit,
    rows: RowArrays,
    proportions: np.ndarray,
    setting_indices: np.ndarray,
    level_values: np.ndarray,
) -> tuple[Gradients, np.ndarray]:
    """Differentiate the expectation of each row of the (functions, K) `level_values` in its setting's mixture.

    Returns:
        The gradients in the coefficients, and the (functions, rows) expectations in the setting's own rows.
    """
    function_count = len(setting_indices)
    row_count = proportions.shape[1]
    function_groups = _group_by_setting(setting_indices)
    plan = _plan_blocks(differentiate_expectations, sample, limit, (function_groups.shape[1], row_count))
    gradients = jax.tree.map(lambda values: np.empty((function_count, *np.shape(values))), limit.origin)
    gradient_arrays = jax.tree.leaves(gradients)
    row_expectations = np.empty((function_count, row_count))
    for groups, _ in plan.setting_spans:
        functions = function_groups[:, groups]
        settings = setting_indices[functions[0]]
        values = level_values[functions][:, :, None]
        totals: list[Any] = [0] * len(gradient_arrays)
        for span in plan.row_spans:
            block_proportions = _select_weights(proportions, settings, span)
            block_gradients, expectations = plan.run_block(
                _select_rows(rows, settings, span), block_proportions, values
            )
            row_expectations[functions, span.indices] = expectations
            totals = [total + summand for total, summand in zip(totals, jax.tree.leaves(block_gradients))]
        for array, total in zip(gradient_arrays, totals):
            array[functions] = total
    return gradients, row_expectations
