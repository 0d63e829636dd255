"""The texts of a table's `note` column, which say why a row has a NaN.

A note has the form "reason; advice". Where several notes apply to one row, the table shows one of them.
"""

from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd

# The fit, or one of its coefficients, is irregular.
NOT_CONVERGED = "the solver did not converge"
DIVERGING_ESTIMATE = (
    "the estimate is not finite, because the data are separated; merge the rare group, or refit with a prior if the "
    "model supports one. With the model-based covariance, a profile interval and the lr test remain valid"
)
DIVERGING_DISPERSION = (
    "a scale or a group SD diverges to 0 or to infinity; merge the rare group, or remove that term from the model"
)
ACTIVE_CONSTRAINT = (
    "a constraint fixes the probability of an adjacent level at 0; merge that level with a neighbour. "
    "With the model-based covariance, a profile interval and the lr test remain valid"
)
UNOBSERVED_LEVELS = "there are no observations on one side of this cutpoint"
SPARSE_LEVELS = (
    "Y has too few observations in the levels across which the score changes; "
    "group Y so that each level has 10 or more, as po_test does"
)
ZERO_GROUP_SD = "the estimated SD is 0, on the boundary of its range; use its interval, and test()"
PERFECT_CORRELATION = "the estimated correlation is 1 or -1, on the boundary of its range; use its interval"
UNDEFINED_CORRELATION = "an effect whose estimated SD is 0 has no correlation"
NO_WALD_TEST_OF_SD = "an SD has no Wald test; test() has a likelihood-ratio test if the errors are model-based"
NO_WALD_TEST_OF_CORRELATION = "a correlation has no Wald test; compare() the model with one that has ||"
NO_PROFILE = "this is the default interval, because among random effects only a lone intercept has a profile"
PROFILE_FAILED = "the search for a limit of the profile-likelihood interval did not converge"

# A test statistic is undefined, or does not have its reference distribution.
SPARSE_TEST = (
    "there are too few observations per level for this many free slopes; "
    "group Y, test fewer terms, or use the score test"
)
SPARSE_CENSORED_TEST = (
    "with interval or two-sided censoring, the score test needs more observations per level for this many free "
    "slopes; use the lr test, or test fewer terms"
)
SPARSE_STRUCTURE_TEST = (
    "there are too few observations per level for this many free thresholds; "
    "compare with a basis that has a few more columns"
)
ABSORBED = (
    "the standard error is undefined, because the estimate depends on single clusters or rows (leverage 1); "
    "merge them, or use the model-based covariance"
)
TOO_FEW_CLUSTERS = "there are too few clusters for this many slopes; test fewer slopes jointly"
SINGULAR_COVARIANCE = "the covariance matrix of these slopes is singular; test fewer slopes jointly"
NO_DEGREES_OF_FREEDOM = "the data identify no slope to test"
IRREGULAR_NULL_MODEL = "the model without these slopes is separated or on a boundary; merge its rare groups or levels"
IRREGULAR_SEPARATE_FIT = "the separate fit at a cutpoint is separated; merge rare groups or levels"
DESIGN_BASED = "likelihood-based tests are not valid with clusters or sampling weights; use the Wald test"
ADJUSTED_ESTIMATE = "likelihood-based tests are not valid with a prior or bias reduction; use the Wald test"

# An estimand has no estimate or no interval.
ZERO_PROBABILITY = (
    "the estimate depends on a level whose probability is fixed at 0 by separation or a constraint; "
    "merge rare levels or groups"
)
AT_RANGE_BOUND = "the estimate is at a bound of its range, for any values of the coefficients"
UNDEFINED_ESTIMATE = (
    "the estimate is 0/0, or depends on a coefficient with no finite estimate; merge rare levels or groups"
)
CENSORED_QUANTILE = "the quantile is in the range where Y is censored; use a q closer to 0.5"


def select_notes(masks: Mapping[str, np.ndarray | bool], row_count: int) -> np.ndarray:
    """Return, for each row, the first note whose mask is true there, or "". A scalar mask applies to every row."""
    conditions = [np.broadcast_to(mask, row_count) for mask in masks.values()]
    return np.select(conditions, list(masks), "").astype(object)


def merge_notes(notes: Iterable[np.ndarray]) -> np.ndarray:
    """Return, for each row, one of its notes from these arrays. It is empty only if all of them are."""
    return np.array([max(row_notes) for row_notes in zip(*notes)], object)


def get_notes(table: pd.DataFrame) -> np.ndarray:
    """Return the `note` column of `table`, or empty notes if it has none."""
    return table["note"].to_numpy() if "note" in table else np.full(len(table), "", object)


def remove_advice(note: str) -> str:
    """Return only the reason in `note`."""
    return note.partition("; ")[0]


def add_notes(table: pd.DataFrame, notes: Iterable[str]) -> pd.DataFrame:
    """Return `table` with a `note` column, or unchanged if every note is empty."""
    notes = list(notes)
    return table.assign(note=notes) if any(notes) else table
