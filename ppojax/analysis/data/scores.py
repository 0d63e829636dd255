"""The `varying` argument of `fit`: which terms vary by cutpoint, and their scores."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from ppojax.analysis.data.design import Design
from ppojax.analysis.data.design_builder import build_design
from ppojax.analysis.data.formatting import format_values
from ppojax.analysis.data.formula import parse_formula
from ppojax.analysis.data.sample import Sample


def read_names(design: Design, terms: object) -> list[Any]:
    """Return `terms`, which is one name or an iterable of names, as a list."""
    if not isinstance(terms, Iterable):
        raise TypeError(f"expected a list of terms, from {list(design.term_columns)}; got {terms!r}")
    return [terms] if isinstance(terms, str) else list(terms)


def _get_ordered_levels(sample: Sample) -> np.ndarray | pd.Categorical:
    """Return the levels of Y. Text becomes an ordered categorical, so that comparisons follow the order of Y."""
    levels = sample.levels
    return levels if levels.dtype.kind in "biuf" else pd.Categorical(levels, categories=levels, ordered=True)


def _evaluate_score_formula(sample: Sample, text: str) -> np.ndarray:
    """Return the columns of the formula `text` in Y, at the level under each cutpoint.

    Knots are placed as for a predictor, by the distribution of Y in the sample, or in all imputations together.
    """
    sample = sample.stacked_sample or sample
    if sample.levels.dtype.kind not in "biuf":
        raise ValueError(
            f"the scores {text!r} are a formula in Y, which needs numeric levels, and Y has "
            f"{format_values(sample.levels)}; give an array of scores, or a function of the levels"
        )
    frame = pd.DataFrame({sample.response_name: sample.levels})
    counts = sample.level_counts if sample.rows.high is not None else sample.level_frequencies
    try:
        # The parser requires a response. This one is never evaluated.
        formula = parse_formula(f"log(score) ~ {text}", frame)
        if formula.random_terms or not formula.terms or formula.has_offset:
            raise ValueError("it needs a term, and takes neither a random effect nor an offset")
        _, matrices = build_design(formula, frame, counts)
    except ValueError as error:
        raise ValueError(
            f"the scores {text!r} must be the right side of a formula in {sample.response_name!r} alone: {error}"
        ) from None
    return matrices.matrix[:-1]


def _read_scores(sample: Sample, name: str, value: Any) -> np.ndarray:
    """Return (K-1,) scores, or a (K-1, m) matrix of them with m > 1."""
    if isinstance(value, str):
        value = _evaluate_score_formula(sample, value)
    elif callable(value):
        value = value(_get_ordered_levels(sample)[:-1])
    scores = np.array(value, float)
    cutpoint_count = len(sample.levels) - 1
    if scores.ndim not in (1, 2) or len(scores) != cutpoint_count or scores.size == 0:
        raise ValueError(
            f"{name!r} needs one score for each of the {cutpoint_count} cutpoints, in a vector or in each column of a "
            f"matrix; got shape {scores.shape}"
        )
    if not np.isfinite(scores).all():
        raise ValueError(f"the scores of {name!r} must be finite; got {scores[~np.isfinite(scores)][0]}")
    return scores.ravel() if scores.size == cutpoint_count else scores


def read_varying(sample: Sample, varying: object) -> dict[str, np.ndarray | None]:
    """Validate the argument `varying` of `ppojax.fit`, and return the scores, or None, of each term that it names.

    It is None, one term, a list of terms, or a mapping from each term to None or to its scores: an array, a function
    of the levels under the cutpoints, or a formula in Y.
    """
    design = sample.design
    if varying is None:
        return {}
    if not isinstance(varying, Mapping):
        return dict.fromkeys(design.resolve_term(name) for name in read_names(design, varying))
    return {
        design.resolve_term(name): None if value is None else _read_scores(sample, name, value)
        for name, value in varying.items()
    }
