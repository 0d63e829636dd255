"""The syntax of random effects, which is that of R's package lme4: `(effects | groups)` or `(effects || groups)`."""

import re
from typing import NamedTuple

_TOKEN = re.compile(r"""'[^']*'|"[^"]*"|\|\||[|()\[\]{}]""")
_OPENING_BRACKETS = ("(", "[", "{")
_CLOSING_BRACKETS = (")", "]", "}")
_START_OF_SUMMAND = re.compile(r"~(.*\+)?\s*$", re.DOTALL)
_END_OF_SUMMAND = re.compile(r"\s*($|[-+])")


class RandomTermText(NamedTuple):
    """The two sides of a random term's bar."""

    effects: str
    groups: str
    is_correlated: bool  # False for a double bar


def split_random_terms(text: str) -> tuple[str, list[RandomTermText]]:
    """Return the formula `text` with 1 in place of each random term, and those terms.

    A random term is a summand of the right side that is in parentheses and has one bar directly inside them.
    """
    random_terms = []
    fixed_parts = []
    fixed_start = 0
    depth = 0
    opening_index = 0
    bars: list[re.Match[str]] = []
    for token in _TOKEN.finditer(text):
        if token[0] in _OPENING_BRACKETS:
            if depth == 0:
                opening_index = token.start()
                bars = []
            depth += 1
        elif token[0] in ("|", "||") and depth == 1:
            bars.append(token)
        elif token[0] in _CLOSING_BRACKETS:
            depth -= 1
            if depth != 0 or len(bars) != 1 or text[opening_index] + token[0] != "()":
                continue
            if _START_OF_SUMMAND.search(text[:opening_index]) and _END_OF_SUMMAND.match(text, token.end()):
                effects = text[opening_index + 1 : bars[0].start()]
                groups = text[bars[0].end() : token.start()]
                random_terms.append(RandomTermText(effects, groups, is_correlated=bars[0][0] == "|"))
                fixed_parts.append(text[fixed_start:opening_index])
                fixed_start = token.end()
    return "1".join([*fixed_parts, text[fixed_start:]]), random_terms
