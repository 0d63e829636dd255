"""The names in the text of a formula: columns, and functions and constants in R's spelling.

A column's name may contain any character, and may equal the name of a function. So before the formula is parsed, each
one is replaced by an identifier of the form `_ppojax_0_`. Labels and error messages have the names restored.
"""

import re

import numpy as np
import pandas as pd

from ppojax.analysis.data.column_types import is_boolean_column, standardize_type
from ppojax.analysis.data.columns import convert_to_numbers, get_raw_column
from ppojax.analysis.data.normalization import normalize_text
from ppojax.analysis.data.operators import ValueKind

_IDENTIFIER = re.compile(r"_ppojax_\d+_")

# A word may contain dots, as in R, and also combining marks and invisible characters, which \w does not match.
_TOKEN = re.compile(
    r"""
      `(?P<backticked_name>[^`]*)`
    | \bQ\(\s*(?P<quote>['"])(?P<quoted_name>.*?)(?P=quote)\s*\)
    | (?P<string>'[^']*'|"[^"]*")
    | (?<![\w.])(?P<word>[^\W\d](?:[\w.]|[^\x00-\x7f\s])*)(?P<call>\s*\()?
    | (?P<non_ascii_character>[^\x00-\x7f])
    """,
    re.VERBOSE,
)
_KEYWORD_ASSIGNMENT = re.compile(r"\s*=(?!=)")
_NAMESPACES = ("np", "contr")  # in np.log or contr.sum, these are not columns

_R_CONSTANTS = {"TRUE": "True", "FALSE": "False"}
_R_FUNCTIONS = {
    **dict.fromkeys(["factor", "as.factor", "ordered", "as.ordered", "catg"], "C"),
    **{name: f"np.{name}" for name in ("sqrt", "log1p", "floor", "sin", "cos")},
    "ifelse": "np.where",
    "pmin": "np.minimum",
    "pmax": "np.maximum",
    "pol": "poly",
}
# R's functions that have no exact equivalent, and what the error message suggests in place of each.
_R_FUNCTION_ALTERNATIVES = {
    **dict.fromkeys(["ns", "s"], "rcs(x, 4), a natural cubic spline with 4 knots"),
    **dict.fromkeys(["Surv", "Ocens"], "interval(low, high), with inf for an open end"),
    "lsp": "bs(x, degree=1, knots=[40, 60])",
    "relevel": "C(g, contr.treatment('reference level'))",
    "cut": "C(np.digitize(x, [40, 60]))",
    "c": "a list, such as [40, 60]",
    **dict.fromkeys(["as.numeric", "as.integer"], "x.astype(float)"),
    **dict.fromkeys(["mean", "median", "min", "max"], "a method, such as x.median()"),
    "sd": "x.std()",
    "quantile": "x.quantile(0.25)",
    "interaction": "a * b",
    **dict.fromkeys(["strata", "strat"], "the term itself, and name it in varying= for thresholds of its own"),
    "cluster": "the formula without it, and then fit.robust(cluster)",
}


class NameTranslator:
    """Replaces the names of the columns of `frame` in a formula by identifiers, and restores them.

    Attributes:
        frame: the user's table.
        column_by_identifier: the name of the column for each identifier that has been assigned.
    """

    def __init__(self, frame: pd.DataFrame) -> None:
        self.frame = frame
        self.column_by_identifier: dict[str, str] = {}

    def replace_names(self, formula_text: str) -> str:
        """Return `formula_text` with an identifier for each column, and with Python's spelling of R's names.

        Raises:
            ValueError: if a quoted name is not exactly one column, or if a function of R has no equivalent.
        """
        return _TOKEN.sub(self._translate_token, formula_text)

    def restore_names(self, code: str) -> str:
        """Return `code` with the column's name for each identifier, in backticks where the name needs them."""

        def format_name(match: re.Match[str]) -> str:
            name = self.column_by_identifier[match[0]]
            return name if name.isidentifier() else f"`{name}`"

        return _IDENTIFIER.sub(format_name, code)

    def find_variables(self, code: str) -> dict[str, str]:
        """Return the name of the column for each identifier in `code`."""
        return {identifier: self.column_by_identifier[identifier] for identifier in _IDENTIFIER.findall(code)}

    def get_kind(self, identifier: str) -> ValueKind:
        """Return the kind of the values of the column `identifier`, or OTHER if it identifies no column."""
        if identifier not in self.column_by_identifier:
            return ValueKind.OTHER
        values = standardize_type(self.frame[self.column_by_identifier[identifier]])
        if isinstance(values.dtype, pd.CategoricalDtype):
            values = values.cat.categories.to_series()
        if is_boolean_column(values):
            return ValueKind.BOOLEAN
        numbers = convert_to_numbers(values.dropna())
        is_indicator = numbers is not None and np.isin(numbers, [0, 1]).all()
        return ValueKind.INDICATOR if is_indicator else ValueKind.OTHER

    def _assign_identifier(self, name: str) -> str:
        """Return the identifier of the column `name`. Identifiers are numbered in order of first use."""
        get_raw_column(self.frame, name)  # This raises unless exactly one column has the name.
        for identifier, column_name in self.column_by_identifier.items():
            if column_name == name:
                return identifier
        identifier = f"_ppojax_{len(self.column_by_identifier)}_"
        self.column_by_identifier[identifier] = name
        return identifier

    def _translate_token(self, token: re.Match[str]) -> str:
        character = token["non_ascii_character"]
        if character is not None:
            return " " if character.isspace() else normalize_text(character)
        if token["string"] is not None:
            return token["string"]
        if token["backticked_name"] is not None:
            return self._assign_identifier(normalize_text(token["backticked_name"]))
        if token["quoted_name"] is not None:
            return self._assign_identifier(normalize_text(token["quoted_name"]))
        return self._translate_word(token)

    def _translate_word(self, token: re.Match[str]) -> str:
        """Return the replacement of a word, and of the opening parenthesis after it if it is called."""
        word = normalize_text(token["word"])
        is_called = token["call"] is not None
        text = f"{word}(" if is_called else word
        is_keyword_argument = _KEYWORD_ASSIGNMENT.match(token.string, token.end()) is not None
        if is_keyword_argument:
            return text
        if is_called and word in _R_FUNCTION_ALTERNATIVES:
            raise ValueError(f"{word}() is R's spelling; here, write {_R_FUNCTION_ALTERNATIVES[word]}")
        if is_called and word in _R_FUNCTIONS:
            return f"{_R_FUNCTIONS[word]}("
        column_name = self._find_column_prefix(word, is_called)
        if column_name is not None:
            return self._assign_identifier(column_name) + text.removeprefix(column_name)
        return _R_CONSTANTS.get(text, text)

    def _find_column_prefix(self, word: str, is_called: bool) -> str | None:
        """Return the longest prefix of a dotted `word` that names a column. The rest of the word is attributes."""
        components = word.split(".")
        # The last component of a call is a function or a method, and never part of a column's name.
        max_length = len(components) - 1 if is_called else len(components)
        for length in range(max_length, 0, -1):
            prefix = ".".join(components[:length])
            is_namespace = prefix in _NAMESPACES and len(components) > 1
            if prefix in self.frame.columns and not is_namespace:
                return prefix
        return None
