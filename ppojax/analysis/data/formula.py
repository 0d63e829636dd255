"""The text of a formula, parsed into terms.

formulaic parses the operators between terms. This module adds the random terms (`random_terms`), the translation of
names (`formula_names`) and of the operators inside calls (`operators`), and error messages for unsupported syntax.
"""

import ast
import contextlib
import dataclasses
import re
import warnings
from collections.abc import Callable, Iterator

import formulaic
import numpy as np
import pandas as pd
from formulaic.errors import DataMismatchWarning, FormulaicError
from formulaic.parser.algos.tokenize import tokenize

from ppojax.analysis.data.columns import get_raw_column
from ppojax.analysis.data.expression import Expression
from ppojax.analysis.data.formatting import format_values
from ppojax.analysis.data.formula_names import NameTranslator
from ppojax.analysis.data.normalization import normalize_text
from ppojax.analysis.data.operators import OperatorRewriter, replace_carets
from ppojax.analysis.data.random_terms import RandomTermText, split_random_terms

type Term = tuple[Expression, ...]  # the product of these factors

_STRING = re.compile(r"""'[^']*'|"[^"]*\"""")
_SECOND_TILDE_OR_CARET_BEFORE_NAME = re.compile(r"~.*~|\^\s*[^\W\d]", re.DOTALL)
_POWER_OF_NAME = re.compile(r"\w\s*(\^|\*\*)\s*\d")
_DOT_TERM = re.compile(r"[~+]\s*\.\s*($|[-+])")


@dataclasses.dataclass(frozen=True)
class TermSum:
    """A sum of terms, from which `build_design` makes a design matrix.

    Attributes:
        terms: the terms without the intercept, in order of their number of factors.
        has_intercept: whether the sum has an intercept. Without one, the first categorical factor has no reference.
    """

    terms: list[Term]
    has_intercept: bool

    @property
    def factors(self) -> list[Expression]:
        """The distinct factors of the terms, in order of first use."""
        return list(dict.fromkeys(factor for term in self.terms for factor in term))

    @property
    def predictors(self) -> list[str]:
        """The names of the columns that the terms read, in order of first use."""
        return list(dict.fromkeys(name for factor in self.factors for name in factor.variables.values()))

    @property
    def has_offset(self) -> bool:
        """Whether any term is an offset."""
        return any(factor.is_offset for factor in self.factors)


@dataclasses.dataclass(frozen=True)
class RandomTerm:
    """The random effects of one grouping, such as `(1 + week | id)`. The text `(1 | a/b)` gives two of these.

    Attributes:
        effects: the intercept and the slopes that vary between groups.
        variables: the columns whose combinations label the groups.
        is_correlated: whether the effects have a free covariance matrix. With `||` they are independent.
    """

    effects: TermSum
    variables: tuple[str, ...]
    is_correlated: bool


@dataclasses.dataclass(frozen=True)
class Formula(TermSum):
    """A parsed formula. Its `terms` are the fixed effects.

    Attributes:
        response: the left side.
        random_terms: the random effects.
    """

    response: Expression
    random_terms: list[RandomTerm]


@contextlib.contextmanager
def translate_formulaic_errors() -> Iterator[None]:
    """Raise formulaic's errors, and its warning of values outside a factor's levels, as ValueError.

    NumPy's floating-point warnings are suppressed, because `Design` later names each column that is not finite.
    """
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("error", DataMismatchWarning)
            warnings.simplefilter("ignore", DeprecationWarning)
            yield
    except DataMismatchWarning as error:
        raise ValueError(f"a factor has values outside its levels: {re.findall('{.*}', str(error))}") from error
    except SyntaxError as error:
        raise ValueError(f"the formula cannot be evaluated: {error}. Put Python code inside I(...)") from error
    except FormulaicError as error:
        raise ValueError(f"the formula cannot be evaluated: {error}") from error


def _replace_python_code(text: str, replace_code: Callable[[str], str]) -> str:
    """Return the formula `text`, with `replace_code` applied to each call and to each expression in braces."""
    # Replace from the end, so that the positions of the remaining tokens stay valid.
    for token in reversed(list(tokenize(text))):
        if token.kind is token.Kind.PYTHON:
            start = text.index(token.token, token.source_start)
            stop = start + len(token.token)
            text = text[:start] + replace_code(token.token) + text[stop:]
    return text


def _check_operators(text: str) -> None:
    """Raise ValueError, with the correct spelling, for an operator that is unsupported or would be misread."""
    text_without_strings = _STRING.sub("", text)
    if "%in%" in text_without_strings:
        raise ValueError("%in% is R's spelling; here, write a / b for nested terms, or g.isin(['a', 'b'])")
    if "::" in text_without_strings:
        raise ValueError("leave out R's package names; splines are bs(x, df=4) and cr(x, df=3)")

    text_without_code = _replace_python_code(text, lambda _: "code")
    if "|" in text_without_code:
        raise ValueError(
            "a random term is added to the formula in its own parentheses, with one | or ||, as in "
            "y ~ x + (1 + x | group). For the logical or, write I(a | b)"
        )
    if "&" in text_without_code or _SECOND_TILDE_OR_CARET_BEFORE_NAME.search(text_without_code):
        raise ValueError("the logical operators &, |, ^ and ~ work only inside a call, as in I(a & b) or I(~a)")
    if _POWER_OF_NAME.search(text_without_code):
        raise ValueError("in a formula, ^ and ** cross terms and do not raise to a power; write I(x**2)")
    if _DOT_TERM.search(text_without_code):
        raise ValueError("the formula must name its predictors; '.' is not supported")


def _parse_with_formulaic(translated_text: str, user_text: str, names: NameTranslator) -> formulaic.Formula:
    """Return formulaic's parse of `translated_text`. An error message uses the names in `user_text`."""
    try:
        with translate_formulaic_errors():
            _check_operators(translated_text)
            python_text = _replace_python_code(translated_text, lambda code: replace_carets(code, names.get_kind))
            return formulaic.Formula(python_text)
    except ValueError as error:
        first_line = str(error).split("\n")[0]
        message = names.restore_names(first_line)
        irregular_names = [
            name for name in names.frame if isinstance(name, str) and not name.isidentifier() and name in user_text
        ]
        if irregular_names:
            message += f". Put backticks around {format_values(irregular_names)}"
        raise ValueError(message) from error


def _build_expression(factor: formulaic.parser.types.Factor, names: NameTranslator) -> Expression:
    """Return one of formulaic's factors with its label, and with code whose operators work on boolean columns."""
    code = factor.expr
    variables = names.find_variables(code)
    if code in variables:
        return Expression(label=variables[code], code=code, variables=variables)
    if factor.eval_method.value == "lookup":
        get_raw_column(names.frame, names.restore_names(code))  # This raises, because the name is not a column.
    if factor.eval_method.value == "literal":
        raise ValueError(f"to multiply by the number {code}, write I({code} * x)")

    tree = ast.parse(code)
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            node.value = normalize_text(node.value)
    label = names.restore_names(ast.unparse(tree))
    rewritten_tree = OperatorRewriter(names.get_kind).visit(tree)
    return Expression(label=label, code=ast.unparse(rewritten_tree), variables=variables)


def _has_single_response(parsed: formulaic.Formula) -> bool:
    sides = [getattr(parsed, "lhs", None), getattr(parsed, "rhs", None)]
    if not all(isinstance(side, formulaic.SimpleFormula) for side in sides):
        return False
    return len(parsed.lhs) == 1 and len(parsed.lhs[0].factors) == 1


def _build_term_sum(parsed: formulaic.SimpleFormula, names: NameTranslator) -> TermSum:
    terms = [tuple(_build_expression(factor, names) for factor in term.factors) for term in parsed if str(term) != "1"]
    return TermSum(terms=terms, has_intercept="1" in map(str, parsed))


def _parse_random_term(term_text: RandomTermText, user_text: str, names: NameTranslator) -> list[RandomTerm]:
    """Return a random term for each grouping on the right of the bar."""
    bar = "|" if term_text.is_correlated else "||"
    label = names.restore_names(f"({term_text.effects.strip()} {bar} {term_text.groups.strip()})")
    sides = [_parse_with_formulaic(side, user_text, names) for side in (term_text.effects, term_text.groups)]
    if not term_text.effects.strip() or not all(isinstance(side, formulaic.SimpleFormula) for side in sides):
        raise ValueError(f"a random term must be (effects | groups), such as (1 + week | id); got {label}")
    effects, groupings = (_build_term_sum(side, names) for side in sides)
    if effects.has_offset:
        raise ValueError(f"an offset has no coefficient, so it cannot be random; got {label}")
    if not effects.terms and not effects.has_intercept:
        raise ValueError(f"{label} has no effects; write 1 for a random intercept")

    random_terms = []
    for grouping in groupings.terms:
        variables = tuple(dict.fromkeys(factor.untransformed_column or "" for factor in grouping))
        random_terms.append(RandomTerm(effects, variables, term_text.is_correlated))
    if not random_terms or not all(all(term.variables) for term in random_terms):
        raise ValueError(f"the groups must be columns, as in (1 | id), (1 | a:b) or (1 | school/class); got {label}")
    return random_terms


def parse_formula(text: str, frame: pd.DataFrame) -> Formula:
    """Return the formula `text`, whose variables are the columns of `frame`.

    Raises:
        TypeError: if `text` is not a string.
        ValueError: for invalid or unsupported syntax, or a name that is not a column.
    """
    if not isinstance(text, str):
        raise TypeError(f"the formula comes first, as text such as 'y ~ x'; got {type(text).__name__}")
    names = NameTranslator(frame)
    fixed_effects_text, random_term_texts = split_random_terms(names.replace_names(text))
    parsed = _parse_with_formulaic(fixed_effects_text, text, names)
    if not _has_single_response(parsed):
        raise ValueError(f"the formula must be 'response ~ predictors', with one response; got {text!r}")
    fixed_effects = _build_term_sum(parsed.rhs, names)
    if not fixed_effects.has_intercept:
        raise ValueError("the thresholds are the model's intercepts, so the formula cannot remove the intercept")
    if any(len(term) > 1 and factor.is_offset for term in fixed_effects.terms for factor in term):
        raise ValueError("offset() cannot be part of an interaction")
    return Formula(
        terms=fixed_effects.terms,
        has_intercept=True,
        response=_build_expression(parsed.lhs[0].factors[0], names),
        random_terms=[term for term_text in random_term_texts for term in _parse_random_term(term_text, text, names)],
    )
