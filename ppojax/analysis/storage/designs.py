"""Conversion of a `Design` to a model's state and back.

The formula's text is never parsed again. Each factor is stored as the code that was fitted, with its knots, centres
and levels, so a release that reads formulas differently still predicts with the terms that were fitted.

formulaic's `ModelSpec`, which holds the contrasts and the structure of interactions, is not stored. It follows from
the factors and the terms, and is built again when new rows are first encoded.
"""

import dataclasses
import functools
from typing import Any

import formulaic
import numpy as np
import pandas as pd

from ppojax.analysis.data.design import AliasedColumns, Design, format_factor_key, multiply_factors
from ppojax.analysis.data.expression import Expression
from ppojax.analysis.data.factors import Factor
from ppojax.analysis.storage.labels import State
from ppojax.analysis.storage.tables import (
    decode_index,
    decode_table,
    decode_value,
    encode_index,
    encode_table,
    encode_value,
)

_MATRIX_TOLERANCE = 1e-6  # relative to a column's largest magnitude; float32 functions differ between processors


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeferredModelSpec:
    """A substitute for formulaic's `ModelSpec` that evaluates no formula code until it is used.

    Attributes:
        factors: the design's factors.
        term_factor_indices: for each term and then each offset, the indices of its factors.
        predictor_frame: the variables in the fitted rows.
        column_count: the number of columns that the terms and offsets must give, with any intercept.
        has_intercept: whether the matrix starts with an intercept.
        formulaic_indices: the indices among those of the columns of `stored_matrix`.
        stored_matrix: the model matrix that was fitted.
    """

    factors: list[Factor]
    term_factor_indices: list[list[int]]
    predictor_frame: pd.DataFrame
    column_count: int
    has_intercept: bool
    formulaic_indices: list[int]
    stored_matrix: np.ndarray

    def _is_stored_matrix(self, formulaic_matrix: np.ndarray) -> bool:
        if formulaic_matrix.shape[1] != self.column_count:
            return False
        differences = np.abs(formulaic_matrix[:, self.formulaic_indices] - self.stored_matrix)
        return bool((differences <= _MATRIX_TOLERANCE * np.abs(self.stored_matrix).max(axis=0)).all())

    @functools.cached_property
    def _model_spec(self) -> formulaic.ModelSpec:
        """The result of encoding the fitted rows again. Raises RuntimeError if that changes the model matrix."""
        terms = [":".join(map(format_factor_key, indices)) for indices in self.term_factor_indices]
        formula = formulaic.Formula(["1", *terms] if self.has_intercept else terms, _ordering="none")
        factor_values = [factor.compute_values(self.predictor_frame) for factor in self.factors]
        matrix = multiply_factors(formula, factor_values, len(self.predictor_frame))
        if not self._is_stored_matrix(np.asarray(matrix, float)):
            raise RuntimeError(
                "the stored terms no longer give the model matrix that was fitted, so new rows cannot be encoded. "
                "A function in the formula has changed, in ppojax or in a library; fit the model again with ppojax.fit"
            )
        return matrix.model_spec

    @property
    def column_names(self) -> Any:
        """As in `ModelSpec`."""
        return self._model_spec.column_names

    def get_model_matrix(self, *arguments: Any, **options: Any) -> Any:
        """Return the result of `ModelSpec.get_model_matrix`."""
        return self._model_spec.get_model_matrix(*arguments, **options)


def _encode_factor(factor: Factor) -> State:
    expression = factor.expression
    return {
        "label": expression.label,
        "code": expression.code,
        "variables": [{"symbol": symbol, "column": name} for symbol, name in expression.variables.items()],
        "fitted_code": factor.code,
        "constants": encode_value(factor.constants),
        "transform_state": encode_value(factor.transform_state),
        "categories": None if factor.categories is None else encode_index(factor.categories),
        "width": factor.width,
    }


def _decode_factor(state: State) -> Factor:
    variables = {variable["symbol"]: variable["column"] for variable in state["variables"]}
    return Factor(
        expression=Expression(label=state["label"], code=state["code"], variables=variables),
        code=state["fitted_code"],
        constants=decode_value(state["constants"]),
        transform_state=decode_value(state["transform_state"]),
        categories=None if state["categories"] is None else decode_index(state["categories"]),
        width=state["width"],
    )


def _encode_term_columns(design: Design, term: str) -> list[State]:
    """Return the name of each column of `term`, in formulaic's order, and whether it was left out as aliased."""
    columns = {
        design.formulaic_indices[index]: {"name": design.column_names[index], "is_aliased": False}
        for index in design.term_columns[term]
    }
    aliases = design.aliases
    for formulaic_index, name, aliased_term in zip(aliases.formulaic_indices, aliases.column_names, aliases.terms):
        if aliased_term == term:
            columns[formulaic_index] = {"name": name, "is_aliased": True}
    return [columns[formulaic_index] for formulaic_index in sorted(columns)]


def encode_design(design: Design) -> State:
    """Return the state of `design`, and of the design of its scale."""
    expressions = [factor.expression for factor in design.factors]
    terms = [
        {
            "label": term,
            "factors": [expressions.index(factor.expression) for factor in factors],
            "columns": _encode_term_columns(design, term),
        }
        for term, factors in design.term_factors.items()
    ]
    return {
        "variables": encode_table(design.predictor_frame),
        "factors": [_encode_factor(factor) for factor in design.factors],
        "terms": terms,
        "offsets": [index for index, expression in enumerate(expressions) if expression.is_offset],
        "alias_coefficients": design.aliases.coefficients,
        "scale": None if design.scale_design is None else encode_design(design.scale_design),
    }


@dataclasses.dataclass(frozen=True)
class _Column:
    """A column of formulaic's matrix."""

    name: str
    term: str
    is_aliased: bool
    formulaic_index: int


def _list_columns(terms: list[State], start_index: int) -> list[_Column]:
    """Return the columns of the terms. In formulaic's matrix they start at `start_index`, before the offsets."""
    columns: list[_Column] = []
    for term in terms:
        for column in term["columns"]:
            columns.append(_Column(column["name"], term["label"], column["is_aliased"], start_index + len(columns)))
    return columns


def decode_design(
    state: State, matrix: np.ndarray, scale_matrix: np.ndarray | None = None, has_intercept: bool = True
) -> Design:
    """Return the design in `state`. `matrix` and `scale_matrix` are what it must give for its own variables."""
    factors = [_decode_factor(factor) for factor in state["factors"]]
    predictor_frame = decode_table(state["variables"])
    terms = state["terms"]
    columns = _list_columns(terms, start_index=int(has_intercept))
    fitted_columns = [column for column in columns if not column.is_aliased]
    aliased_columns = [column for column in columns if column.is_aliased]
    formulaic_indices = [column.formulaic_index for column in fitted_columns]
    first_offset_index = has_intercept + len(columns)
    column_count = first_offset_index + len(state["offsets"])

    term_columns: dict[str, list[int]] = {term["label"]: [] for term in terms}
    for index, column in enumerate(fitted_columns):
        term_columns[column.term].append(index)

    model_spec: Any = DeferredModelSpec(
        factors=factors,
        term_factor_indices=[term["factors"] for term in terms] + [[index] for index in state["offsets"]],
        predictor_frame=predictor_frame,
        column_count=column_count,
        has_intercept=has_intercept,
        formulaic_indices=formulaic_indices,
        stored_matrix=matrix,
    )
    aliases = AliasedColumns(
        column_names=[column.name for column in aliased_columns],
        terms=[column.term for column in aliased_columns],
        formulaic_indices=[column.formulaic_index for column in aliased_columns],
        coefficients=state["alias_coefficients"],
    )
    return Design(
        factors=factors,
        model_spec=model_spec,
        predictor_frame=predictor_frame,
        column_names=[column.name for column in fitted_columns],
        term_columns=term_columns,
        term_factors={term["label"]: [factors[index] for index in term["factors"]] for term in terms},
        formulaic_indices=formulaic_indices,
        offset_indices=list(range(first_offset_index, column_count)),
        aliases=aliases,
        scale_design=None if scale_matrix is None else decode_design(state["scale"], scale_matrix),
        has_intercept=has_intercept,
    )
