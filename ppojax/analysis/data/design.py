"""The mapping from a table's predictors to the columns of the design matrix, for new rows as for the fitted ones.

Each `Factor` is evaluated here, and formulaic only applies contrasts and multiplies the factors of each term. Its
matrix also has an intercept, the offsets and any aliased columns, so `Design` records the indices of each kind.
"""

import dataclasses
import functools
import re
from collections.abc import Iterable, Sequence

import formulaic
import numpy as np
import pandas as pd

from ppojax.analysis.data.columns import TableLike, convert_to_frame, select_columns
from ppojax.analysis.data.factors import EvaluatedValues, Factor
from ppojax.analysis.data.formatting import format_values
from ppojax.analysis.data.formula import translate_formulaic_errors
from ppojax.analysis.data.normalization import normalize_text
from ppojax.analysis.data.predictors import read_new_predictor

_FACTOR_KEY = re.compile(r"_ppojax_factor_(?P<index>\d+)_")
_ALIAS_TOLERANCE = 1e-7  # a residual of an aliased column is 0 if it is within this fraction of its summands


def format_factor_key(index: int) -> str:
    """Return the name by which formulaic refers to the factor at `index` of `Design.factors`."""
    return f"_ppojax_factor_{index}_"


def get_column_names(model_spec: formulaic.ModelSpec, factors: list[Factor], indices: Iterable[int]) -> list[str]:
    """Return the names of the columns `indices` of formulaic's matrix, with each factor's label in place of its key."""

    def get_label(key: re.Match[str]) -> str:
        return factors[int(key["index"])].expression.label

    keyed_names = model_spec.column_names
    return [_FACTOR_KEY.sub(get_label, keyed_names[index]) for index in indices]


def multiply_factors(
    formula: formulaic.Formula | formulaic.ModelSpec, factor_values: Sequence[EvaluatedValues], row_count: int
) -> formulaic.ModelMatrix:
    """Return formulaic's matrix for a `formula` whose variables are the keys of the factors."""
    context = {format_factor_key(index): values for index, values in enumerate(factor_values)}
    empty_frame = pd.DataFrame(index=range(row_count))
    with translate_formulaic_errors():
        return formula.get_model_matrix(empty_frame, context=context, na_action="ignore", output="numpy")


def normalize_term(text: str) -> list[str]:
    """Return the sorted factors of a term, in a form that does not depend on spaces, quotes or R's spellings."""
    text = normalize_text(text).replace('"', "'")
    text = re.sub(r"Q\('(.*?)'\)", r"\1", text)
    text = text.replace("^", "**")
    text = re.sub(r"\b(as\.)?factor\(", "C(", text)
    text = re.sub(r"[\s`]|\bnp\.(?=\w+\()", "", text)
    return sorted(text.split(":"))


def _collect_variables(factors: Iterable[Factor]) -> list[str]:
    return list(dict.fromkeys(name for factor in factors for name in factor.expression.variables.values()))


@dataclasses.dataclass(frozen=True)
class AliasedColumns:
    """The columns that were dropped because, in the fitted rows, they are linear combinations of the others.

    An empty cell of an interaction has that effect.

    Attributes:
        column_names: the name of each aliased column.
        terms: the term of each.
        formulaic_indices: the index of each in formulaic's matrix.
        coefficients: (1 + retained columns, aliased columns) the linear combinations. The first row is the constant.
    """

    column_names: list[str]
    terms: list[str]
    formulaic_indices: list[int]
    coefficients: np.ndarray

    def compute_residuals(self, formulaic_matrix: np.ndarray, retained_matrix: np.ndarray) -> np.ndarray:
        """Return each aliased column minus its linear combination, with rounding error set to 0."""
        aliased_matrix = formulaic_matrix[:, self.formulaic_indices]
        constants = self.coefficients[0]
        slopes = self.coefficients[1:]
        residuals = aliased_matrix - constants - retained_matrix @ slopes
        magnitudes = np.abs(aliased_matrix) + np.abs(constants) + np.abs(retained_matrix) @ np.abs(slopes)
        return np.where(np.abs(residuals) > _ALIAS_TOLERANCE * magnitudes, residuals, 0)


@dataclasses.dataclass(frozen=True)
class DesignMatrices:
    """The encoded predictors of n rows, without a response. A row with a missing value is NaN.

    Attributes:
        matrix: (n, columns) the design matrix.
        offset: (n,) the sum of the offsets, or None if the formula has none.
        alias_residuals: (n, aliased columns) not 0 where a row needs a cell for which the fit had no data.
        scale: (n, scale columns) the design matrix of the log of the scale.
    """

    matrix: np.ndarray
    offset: np.ndarray | None
    alias_residuals: np.ndarray
    scale: np.ndarray


@dataclasses.dataclass(frozen=True)
class Design:
    """How the predictors become the columns of the design matrix. `build_design` creates it from the fitted rows.

    Attributes:
        factors: the distinct factors of the terms.
        model_spec: formulaic's record of the contrasts and products, in terms of the keys of the factors.
        predictor_frame: the predictors in the fitted rows, with those of the scale and of random slopes. New rows get
            their types.
        column_names: the name of each column of the design matrix.
        term_columns: the indices of each term's columns in the design matrix. Offsets are not terms.
        term_factors: the factors of each term.
        formulaic_indices: the index in formulaic's matrix of each column of the design matrix.
        offset_indices: the index in formulaic's matrix of each offset.
        aliases: the columns that were dropped.
        scale_design: the design of the `scale` formula, or None.
        random_factors: the factors of the random slopes.
        has_intercept: whether formulaic's matrix starts with an intercept. Only that of random slopes may not.
    """

    factors: list[Factor]
    model_spec: formulaic.ModelSpec
    predictor_frame: pd.DataFrame
    column_names: list[str]
    term_columns: dict[str, list[int]]
    term_factors: dict[str, list[Factor]]
    formulaic_indices: list[int]
    offset_indices: list[int]
    aliases: AliasedColumns
    scale_design: Design | None = None
    random_factors: list[Factor] = dataclasses.field(default_factory=list)
    has_intercept: bool = True

    @functools.cached_property
    def row_dependent_factors(self) -> list[str]:
        """The labels of factors such as x.rank(), whose value in a row depends on the other rows."""
        return [factor.expression.label for factor in self.factors if factor.is_row_dependent(self.predictor_frame)]

    def get_variables(self, terms: Iterable[str]) -> list[str]:
        """Return the names of the predictors that the `terms` read."""
        return _collect_variables(factor for term in terms for factor in self.term_factors[term])

    def get_transformed_variables(self, terms: Iterable[str]) -> list[str]:
        """Return the names of the predictors to which any of the `terms` applies a function."""
        factors = [factor for term in terms for factor in self.term_factors[term]]
        return _collect_variables(factor for factor in factors if not factor.expression.is_column)

    def is_factor(self, name: str) -> bool:
        """Return whether the predictor `name` is categorical, by its type or because a formula has C(name)."""
        if self.predictor_frame[name].dtype == "category":
            return True
        scale_factors = [] if self.scale_design is None else self.scale_design.factors
        factors = self.factors + scale_factors + self.random_factors
        return any(factor.expression.declared_factor == name for factor in factors)

    def add_predictors(self, other: Design) -> Design:
        """Return the design whose `predictor_frame` also has the predictors of `other`, a design of the same rows."""
        new_predictors = other.predictor_frame.drop(columns=list(self.predictor_frame), errors="ignore")
        if new_predictors.columns.empty:
            return self
        return dataclasses.replace(self, predictor_frame=pd.concat([self.predictor_frame, new_predictors], axis=1))

    def add_random_slopes(self, slope_designs: Iterable[Design]) -> Design:
        """Return the design that also has the predictors and the `random_factors` of these designs of random slopes."""
        design = self
        for other in slope_designs:
            design = dataclasses.replace(
                design.add_predictors(other), random_factors=design.random_factors + other.factors
            )
        return design

    def resolve_term(self, name: object) -> str:
        """Return the formula's spelling of the term that a user calls `name`. Raises ValueError if there is none.

        The factors may be in any order, and `g` also names the factor C(g).
        """
        if isinstance(name, str):
            if name in self.term_columns:
                return name
            normalized_name = normalize_term(name)
            for term, factors in self.term_factors.items():
                short_labels = [factor.expression.declared_factor or factor.expression.label for factor in factors]
                if normalized_name in (normalize_term(term), normalize_term(":".join(short_labels))):
                    return term
        raise ValueError(
            f"{name!r} is not a term of the formula; its terms are {format_values(self.term_columns, max_count=20)}"
        )

    def drop_aliased_columns(self, aliased_columns: list[int], coefficients: np.ndarray) -> Design:
        """Return the design without the columns at the indices `aliased_columns`.

        `coefficients` gives them as combinations of the other columns; see `AliasedColumns`.
        """
        retained_columns = [column for column in range(len(self.column_names)) if column not in aliased_columns]
        new_index_by_column = {column: index for index, column in enumerate(retained_columns)}
        term_by_column = {column: term for term, columns in self.term_columns.items() for column in columns}
        term_columns = {
            term: [new_index_by_column[column] for column in columns if column in new_index_by_column]
            for term, columns in self.term_columns.items()
        }
        aliases = AliasedColumns(
            column_names=[self.column_names[column] for column in aliased_columns],
            terms=[term_by_column[column] for column in aliased_columns],
            formulaic_indices=[self.formulaic_indices[column] for column in aliased_columns],
            coefficients=coefficients,
        )
        return dataclasses.replace(
            self,
            column_names=[self.column_names[column] for column in retained_columns],
            term_columns=term_columns,
            formulaic_indices=[self.formulaic_indices[column] for column in retained_columns],
            aliases=aliases,
        )

    def split_formulaic_matrix(self, formulaic_matrix: formulaic.ModelMatrix) -> DesignMatrices:
        """Return the columns of formulaic's matrix by kind, with no scale. Raises ValueError unless all are finite."""
        values = np.asarray(formulaic_matrix, float)
        is_finite_column = np.isfinite(values).all(axis=0)
        if not is_finite_column.all():
            names = get_column_names(self.model_spec, self.factors, np.flatnonzero(~is_finite_column).tolist())
            raise ValueError(f"the formula gives NaN or infinite values in {format_values(names)}")
        matrix = values[:, self.formulaic_indices]
        return DesignMatrices(
            matrix=matrix,
            offset=values[:, self.offset_indices].sum(axis=1) if self.offset_indices else None,
            alias_residuals=self.aliases.compute_residuals(values, matrix),
            scale=matrix[:, :0],
        )

    def _encode_complete_rows(self, frame: pd.DataFrame, is_complete: np.ndarray) -> DesignMatrices:
        row_count = int(np.count_nonzero(is_complete))
        columns = {
            name: read_new_predictor(name, frame[name][is_complete], fitted_values)
            for name, fitted_values in self.predictor_frame.items()
        }
        predictors = pd.DataFrame(columns, index=range(row_count))
        factor_values = [factor.compute_values(predictors) for factor in self.factors]
        return self.split_formulaic_matrix(multiply_factors(self.model_spec, factor_values, row_count))

    def encode_table(self, table: TableLike) -> DesignMatrices:
        """Return the rows of `table`, encoded with the levels, knots and summaries of the fit.

        Raises:
            ValueError: if a factor depends on other rows, if `table` lacks a predictor or has an unknown level, or if
                the formula gives a value that is not finite.
        """
        if self.row_dependent_factors:
            raise ValueError(
                f"{format_values(self.row_dependent_factors)} would be recomputed from the new rows, and so change its "
                "meaning; make it a column beforehand"
            )
        frame = select_columns(convert_to_frame(table), self.predictor_frame)
        is_complete = frame.notna().to_numpy().all(axis=1)
        matrix = np.full((len(frame), len(self.formulaic_indices)), np.nan)
        offset = np.full(len(frame), np.nan) if self.offset_indices else None
        alias_residuals = np.zeros((len(frame), len(self.aliases.column_names)))
        if is_complete.any():
            complete_rows = self._encode_complete_rows(frame, is_complete)
            matrix[is_complete] = complete_rows.matrix
            alias_residuals[is_complete] = complete_rows.alias_residuals
            if offset is not None:
                offset[is_complete] = complete_rows.offset
        scale = matrix[:, :0] if self.scale_design is None else self.scale_design.encode_table(frame).matrix
        return DesignMatrices(matrix=matrix, offset=offset, alias_residuals=alias_residuals, scale=scale)

    def encode_identified_table(self, table: TableLike) -> DesignMatrices:
        """Return `encode_table(table)`, but raise ValueError if a row needs a cell for which the fit had no data."""
        frame = convert_to_frame(table)
        matrices = self.encode_table(frame)
        is_unidentified = matrices.alias_residuals != 0
        if not is_unidentified.any():
            return matrices
        terms = [self.aliases.terms[index] for index in np.flatnonzero(is_unidentified.any(axis=0))]
        first_row = select_columns(frame[is_unidentified.any(axis=1)].head(1), self.get_variables(terms))
        cell = ", ".join(f"{name} = {format_values(first_row[name])}" for name in first_row)
        raise ValueError(
            f"this needs {cell}, where the data do not identify {format_values(dict.fromkeys(terms))}. "
            "Set them to a cell that has data, or remove the term"
        )
