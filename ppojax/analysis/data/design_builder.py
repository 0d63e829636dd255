"""Construction of a `Design` from a formula and the fitted rows."""

import math

import formulaic
import numpy as np
import pandas as pd
from formulaic.parser import types as parser_types

from ppojax.analysis.data.design import (
    AliasedColumns,
    Design,
    DesignMatrices,
    format_factor_key,
    get_column_names,
    multiply_factors,
)
from ppojax.analysis.data.expression import Expression
from ppojax.analysis.data.factors import Factor, fit_factor
from ppojax.analysis.data.formula import Term, TermSum
from ppojax.analysis.data.predictors import read_predictor
from ppojax.core import MAX_PREDICTORS


def _format_term_label(term: Term) -> str:
    """Return the labels of the factors, joined by colons. A column whose name contains a colon is in backticks."""
    labels = [f"`{factor.label}`" if factor.is_column and ":" in factor.label else factor.label for factor in term]
    return ":".join(labels)


def _read_predictor_frame(formula: TermSum, frame: pd.DataFrame) -> pd.DataFrame:
    declared_factors = {expression.declared_factor for expression in formula.factors}
    columns = {
        name: read_predictor(name, frame[name], is_declared_factor=name in declared_factors)
        for name in formula.predictors
    }
    return pd.DataFrame(columns, index=range(len(frame)), copy=True)


def _get_min_column_count(factor: Factor) -> int:
    """Return a lower bound on the factor's number of columns. Contrasts may omit one category."""
    return factor.width if factor.categories is None else factor.width - 1


def _check_column_count(terms: list[Term], factor_by_expression: dict[Expression, Factor]) -> None:
    """Raise ValueError if the matrix would have too many columns, before memory is allocated for it."""
    column_counts = {
        _format_term_label(term): math.prod(_get_min_column_count(factor_by_expression[factor]) for factor in term)
        for term in terms
        if not term[0].is_offset
    }
    total_count = sum(column_counts.values())
    if total_count > MAX_PREDICTORS:
        widest_term = max(column_counts, key=lambda label: column_counts[label])
        raise ValueError(
            f"the formula gives {total_count:,} columns or more, {column_counts[widest_term]:,} of them from "
            f"{widest_term}; the limit is {MAX_PREDICTORS:,} columns"
        )


def _build_keyed_formula(formula: TermSum) -> formulaic.SimpleFormula:
    """Return any intercept and the terms of `formula`, in the same order, with a key in place of each factor."""
    keyed_factors = {
        expression: parser_types.Factor(format_factor_key(index), eval_method="lookup")
        for index, expression in enumerate(formula.factors)
    }
    intercept = parser_types.Term([parser_types.Factor("1", eval_method="literal")])
    keyed_terms = [parser_types.Term(keyed_factors[factor] for factor in term) for term in formula.terms]
    return formulaic.SimpleFormula(
        [intercept, *keyed_terms] if formula.has_intercept else keyed_terms, _ordering="none"
    )


def _assemble_design(
    formula: TermSum,
    factor_by_expression: dict[Expression, Factor],
    model_spec: formulaic.ModelSpec,
    predictor_frame: pd.DataFrame,
) -> Design:
    """Return the design in which each column of formulaic's matrix is assigned to a term or to the offset."""
    term_columns: dict[str, list[int]] = {}
    term_factors: dict[str, list[Factor]] = {}
    formulaic_indices: list[int] = []
    offset_indices: list[int] = []
    indices_by_term = list(model_spec.term_indices.values())[formula.has_intercept :]
    for term, indices in zip(formula.terms, indices_by_term):
        label = _format_term_label(term)
        factors = [factor_by_expression[expression] for expression in term]
        if term[0].is_offset:
            if factors[0].width != 1 or factors[0].categories is not None:
                raise ValueError(f"an offset must be one column of numbers; got {label}")
            offset_indices.extend(indices)
            continue
        if not indices:
            raise ValueError(f"the term {label!r} has only one level in these rows; remove it")
        first_column = len(formulaic_indices)
        term_columns[label] = list(range(first_column, first_column + len(indices)))
        term_factors[label] = factors
        formulaic_indices.extend(indices)

    all_factors = list(factor_by_expression.values())
    no_aliases = AliasedColumns(
        column_names=[], terms=[], formulaic_indices=[], coefficients=np.zeros((1 + len(formulaic_indices), 0))
    )
    return Design(
        factors=all_factors,
        model_spec=model_spec,
        predictor_frame=predictor_frame,
        column_names=get_column_names(model_spec, all_factors, formulaic_indices),
        term_columns=term_columns,
        term_factors=term_factors,
        formulaic_indices=formulaic_indices,
        offset_indices=offset_indices,
        aliases=no_aliases,
        has_intercept=formula.has_intercept,
    )


def build_design(formula: TermSum, frame: pd.DataFrame, frequencies: np.ndarray) -> tuple[Design, DesignMatrices]:
    """Return the design of the terms of `formula`, and the rows of `frame` encoded by it.

    Args:
        formula: the parsed terms.
        frame: the n complete rows, standardized.
        frequencies: (n,) the number of observations that each row represents, for knots and summaries.

    Raises:
        ValueError: for an invalid predictor or offset, a term with one level, too many columns, or a value that is
            not finite.
    """
    predictor_frame = _read_predictor_frame(formula, frame)
    factor_by_expression = {}
    factor_values = []
    for expression in formula.factors:
        factor, values = fit_factor(expression, predictor_frame, frequencies)
        factor_by_expression[expression] = factor
        factor_values.append(values)
    _check_column_count(formula.terms, factor_by_expression)

    formulaic_matrix = multiply_factors(_build_keyed_formula(formula), factor_values, len(frame))
    design = _assemble_design(formula, factor_by_expression, formulaic_matrix.model_spec, predictor_frame)
    return design, design.split_formulaic_matrix(formulaic_matrix)
