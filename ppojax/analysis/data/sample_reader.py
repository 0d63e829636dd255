"""Construction of a `Sample` from the arguments of `fit`."""

import dataclasses

import numpy as np
import pandas as pd

from ppojax.analysis.data.censoring import encode_censored_response
from ppojax.analysis.data.columns import (
    ColumnLike,
    TableLike,
    convert_to_frame,
    convert_to_numbers,
    read_row_values,
    select_columns,
)
from ppojax.analysis.data.design_builder import build_design
from ppojax.analysis.data.expression import Expression
from ppojax.analysis.data.factors import evaluate_interval_ends, evaluate_response
from ppojax.analysis.data.formatting import format_values
from ppojax.analysis.data.formula import Formula, parse_formula
from ppojax.analysis.data.group_reader import read_groupings
from ppojax.analysis.data.response import EncodedResponse, encode_response
from ppojax.analysis.data.sample import Sample, compute_row_frequencies
from ppojax.core import RowData, ThresholdStructure, check_family, convert_to_real_array

_WHOLE_NUMBER_TOLERANCE = 1e-9  # a weight within this relative distance of a whole number is a count


def _read_weights(frame: pd.DataFrame, weights: str | ColumnLike | None, weight_kind: str | None) -> np.ndarray:
    """Return the weight of each row of `frame`, with NaN where it is missing."""
    if weight_kind not in (None, "frequency", "sampling", "group"):
        raise ValueError(f"weight_kind must be 'frequency', 'sampling' or 'group'; got {weight_kind!r}")
    if weights is None:
        if weight_kind is not None:
            raise ValueError(f"weight_kind={weight_kind!r} describes the weights, and there are none; give weights=")
        return np.ones(len(frame))

    description = f"the weights in {weights!r}" if isinstance(weights, str) else "weights"
    numbers = convert_to_numbers(read_row_values(frame, "weights", weights))
    if numbers is None or (numbers < 0).any() or np.isinf(numbers).any():
        raise ValueError(f"{description} must be finite numbers, and not negative")
    values = numbers.astype(float)
    remainders = values - np.round(values)
    is_fractional = np.abs(remainders) > _WHOLE_NUMBER_TOLERANCE * values
    if weight_kind is None and is_fractional.any():
        raise ValueError(
            f"{description} are not all whole numbers, so weight_kind is required: weight_kind='sampling' for survey "
            "or inverse-probability weights, or weight_kind='frequency' if each counts observations"
        )
    return values


def _parse_scale_formula(scale: str | None, frame: pd.DataFrame) -> Formula | None:
    """Return the formula of the log of the scale, or None if there is none or it has no terms."""
    if scale is None:
        return None
    if not isinstance(scale, str) or not scale.lstrip().startswith("~"):
        raise ValueError(f"scale must be a formula with no response, such as '~ tx'; got {scale!r}")
    # The parser requires a response. This one is never evaluated.
    formula = parse_formula(f"log(scale) {scale}", frame)
    if formula.random_terms or formula.has_offset:
        raise ValueError(f"the scale takes neither a random effect nor an offset; got scale={scale!r}")
    return formula if formula.terms else None


def _list_predictors(formula: Formula, scale_formula: Formula | None) -> list[str]:
    """Return the columns that the right sides of both formulas read, with those of the random terms."""
    names = list(formula.predictors)
    if scale_formula is not None:
        names.extend(scale_formula.predictors)
    for term in formula.random_terms:
        names.extend([*term.effects.predictors, *term.variables])
    if formula.response.label in names:
        raise ValueError(f"{formula.response.label!r} is the response, so it cannot also be a predictor")
    for term in formula.random_terms:
        name, *other_names = term.variables
        is_predictor = name in formula.predictors or name in term.effects.predictors
        if is_predictor and term.effects.has_intercept and not other_names:
            raise ValueError(f"{name!r} has a random intercept, so it cannot also be a predictor")
    return list(dict.fromkeys(names))


def _check_interval_ends(response: Expression, frame: pd.DataFrame) -> None:
    """Raise ValueError if a row lacks only one end. That may mean an open end, so the row must not be dropped."""
    # NumPy cannot evaluate pandas' NA, so nullable integers and booleans become floats.
    nullable_names = [name for name, values in frame.items() if values.dtype.kind in "biu" and values.hasnans]
    low, high = evaluate_interval_ends(response, frame.astype(dict.fromkeys(nullable_names, float)))
    row_count = (low.isna() != high.isna()).sum()
    if row_count:
        raise ValueError(f"{response.label} lacks one end in {row_count:,} rows; write an open end as inf or -inf")


def _find_complete_rows(frame: pd.DataFrame, weights: np.ndarray) -> np.ndarray:
    """Return whether each row has a weight and a value in every column. Raises ValueError if no row has."""
    missing_masks = {name: values.isna().to_numpy() for name, values in frame.items()}
    is_complete = ~np.logical_or.reduce([np.isnan(weights), *missing_masks.values()])
    if not is_complete.any():
        details = ", ".join(f"{name!r} lacks {mask.sum()}" for name, mask in missing_masks.items() if mask.any())
        message = f"none of the {len(frame)} rows is complete"
        raise ValueError(f"{message}: {details}" if details else message)
    return is_complete


def _read_response(
    expression: Expression, frame: pd.DataFrame, levels: ColumnLike | None, frequencies: np.ndarray
) -> EncodedResponse:
    """Return the encoded response of the complete rows. Raises ValueError unless two levels are observed."""
    name = expression.label
    if expression.is_interval:
        low, high = evaluate_interval_ends(expression, frame)
        response = encode_censored_response(name, low, high, levels, has_weight=frequencies > 0)
    else:
        response = encode_response(name, evaluate_response(expression, frame, frequencies), levels)
    level_counts = np.bincount(response.codes, frequencies, minlength=len(response.levels))
    observed_levels = response.levels[level_counts > 0]
    if len(observed_levels) < 2:
        raise ValueError(
            f"{name!r} needs at least two levels with positive weight; found {format_values(observed_levels) or 'none'}"
        )
    return response


def _find_supported_rows(predictors: pd.DataFrame, weights: np.ndarray, formula: Formula) -> np.ndarray:
    """Return whether each of a row's values, and its combination of groups, also occurs in a row with positive weight.

    Any other row has weight 0, and would add a level to a factor, widen the range of a number, or hide a nesting.
    """
    is_supported = np.ones(len(predictors), bool)
    for _, values in predictors.items():
        is_supported &= values.isin(values[weights > 0]).to_numpy()
    group_variables = list({name for term in formula.random_terms for name in term.variables})
    if len(group_variables) > 1:
        combinations = predictors.groupby(group_variables, sort=False).ngroup().to_numpy()
        is_supported &= np.isin(combinations, combinations[weights > 0])
    return is_supported


def _add_scale(sample: Sample, scale_formula: Formula, frame: pd.DataFrame) -> Sample:
    """Return `sample` with the scale effects of `scale_formula`. `frame` holds the sample's rows."""
    scale_design, scale_matrices = build_design(scale_formula, frame, sample.row_frequencies)
    design = dataclasses.replace(sample.design.add_predictors(scale_design), scale_design=scale_design)
    return dataclasses.replace(
        sample.replace_rows(s=scale_matrices.matrix), design=design, scale_term_columns=scale_design.term_columns
    )


def read_sample(
    formula: str,
    table: TableLike,
    weights: str | ColumnLike | None = None,
    weight_kind: str | None = None,
    levels: ColumnLike | None = None,
    link: str = "logit",
    method: str = "newton",
    scale: str | None = None,
    family: str = "cumulative",
    threshold_structure: ThresholdStructure = "flexible",
) -> Sample:
    """Return the complete rows of `table`, encoded for `formula`. `ppojax.fit` documents the arguments.

    Raises:
        TypeError: if `formula` is not a string, or `table` is not a table.
        ValueError: for an invalid formula, column or argument. The message names it.
    """
    check_family(family, link)
    if not isinstance(threshold_structure, str):
        threshold_structure = np.array(convert_to_real_array("threshold_structure", threshold_structure), float)
    source_frame = convert_to_frame(table).copy(deep=False)
    parsed_formula = parse_formula(formula, source_frame)
    row_weights = _read_weights(source_frame, weights, weight_kind)
    scale_formula = _parse_scale_formula(scale, source_frame)
    response_expression = parsed_formula.response
    predictor_names = _list_predictors(parsed_formula, scale_formula)
    used_columns = list(dict.fromkeys([*response_expression.variables.values(), *predictor_names]))
    frame = select_columns(source_frame, used_columns)

    # Drop the rows that have a missing value.
    if response_expression.is_interval:
        _check_interval_ends(response_expression, frame)
    fitted_row_mask = _find_complete_rows(frame, row_weights)
    dropped_row_count = int(np.count_nonzero(~fitted_row_mask))
    row_weights = row_weights[fitted_row_mask]
    if dropped_row_count:
        # Standardizing again converts the nullable columns to NumPy's types.
        frame = select_columns(frame[fitted_row_mask], used_columns)

    has_sampling_weights = weight_kind == "sampling"
    frequencies = compute_row_frequencies(row_weights, has_sampling_weights)
    response = _read_response(response_expression, frame, levels, frequencies)
    if has_sampling_weights:
        row_weights = row_weights / row_weights[row_weights > 0].mean()

    # Drop the rows of weight 0 that would change the design. They are not counted as missing.
    if not row_weights.all():
        is_supported = _find_supported_rows(frame[predictor_names], row_weights, parsed_formula)
        fitted_row_mask[fitted_row_mask] = is_supported
        frame = frame[is_supported]
        row_weights = row_weights[is_supported]
        frequencies = frequencies[is_supported]
        response = response.select_rows(is_supported)

    design, matrices = build_design(parsed_formula, frame, frequencies)
    groupings = read_groupings(parsed_formula.random_terms, frame, row_weights, weight_kind)
    design = design.add_random_slopes([slopes for groups in groupings for slopes in groups.slope_designs])
    rows = RowData(
        y=response.codes,
        x=matrices.matrix,
        z=matrices.matrix[:, :0],
        weights=row_weights,
        offset=matrices.offset,
        high=response.high_codes,
    )
    sample = Sample(
        formula=formula,
        response_name="Y" if response_expression.is_interval else response_expression.label,
        design=design,
        levels=response.levels,
        rows=rows,
        domain=matrices.matrix[:0],
        link=link,
        method=method,
        has_sampling_weights=has_sampling_weights,
        source_frame=source_frame,
        used_columns=used_columns,
        fitted_row_mask=fitted_row_mask,
        dropped_row_count=dropped_row_count,
        family=family,
        threshold_structure=threshold_structure,
        level_bounds=response.level_bounds,
        groupings=groupings,
    )
    return sample if scale_formula is None else _add_scale(sample, scale_formula, frame)
