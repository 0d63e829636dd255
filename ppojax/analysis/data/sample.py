"""The complete rows of a user's table, encoded and ready to fit."""

import dataclasses
import functools
from typing import Any, Literal

import numpy as np
import pandas as pd

from ppojax.analysis.data.censoring import find_turnbull_intervals
from ppojax.analysis.data.column_types import is_boolean_column
from ppojax.analysis.data.cutpoint_bases import find_independent_rows
from ppojax.analysis.data.design import Design
from ppojax.analysis.data.groups import Groups, find_group_codes, is_hierarchical
from ppojax.analysis.data.priors import TermPriors
from ppojax.core import Feature, Groupings, RowData, Spec, list_effect_slices, read_model_options


@dataclasses.dataclass(frozen=True)
class Sample:
    """The n fitted rows of a table, and the options that all models of those rows share.

    A `ModelSpecification` adds which terms a model has, and which of them vary by cutpoint. Y has K levels, and
    cutpoint k is between the levels k and k + 1.

    Attributes:
        formula: the user's formula.
        response_name: the name of Y in reports.
        design: how the predictors become columns.
        levels: (K,) the levels of Y from lowest to highest.
        rows: the arrays of the rows. `rows.x` is the whole design matrix and `rows.z` has no columns, until a
            specification splits the matrix. `rows.group` is None, because `groupings` has the codes.
        domain: (points, columns) further rows of the design matrix, at which the cumulative curves must be ordered.
        link: the name of the link function.
        method: the name of the solver.
        has_sampling_weights: whether the weights are sampling weights. The positive ones then have a mean of 1.
        source_frame: the user's whole table, in which later calls can name clusters and subgroups.
        used_columns: the columns of `source_frame` that the model reads.
        fitted_row_mask: for each row of `source_frame`, whether it is among the fitted rows.
        dropped_row_count: the number of rows that were dropped for a missing value.
        family: "cumulative", "continuation_ratio" or "adjacent_category".
        threshold_structure: "flexible", "equidistant", "symmetric", or the user's (K-1, columns) basis.
        prior: the normal priors by term; empty without a prior.
        bias_reduction: whether to solve Firth's adjusted score equations.
        level_bounds: (K, 2) the range of values that each level spans if Y is a censored number, and otherwise None.
        scale_term_columns: the indices in `rows.s` of the columns of each term of the scale.
        groupings: the groupings that have random effects. A nested one follows the grouping that contains it.
        quadrature_nodes: the nodes for each random effect; 1 for the Laplace approximation, or None for the default.
        stacked_sample: if this is one of several imputations, the sample of all their rows; otherwise None.
    """

    formula: str
    response_name: str
    design: Design
    levels: np.ndarray
    rows: RowData[np.ndarray]
    domain: np.ndarray
    link: str
    method: str
    has_sampling_weights: bool
    source_frame: pd.DataFrame
    used_columns: list[str]
    fitted_row_mask: np.ndarray
    dropped_row_count: int
    family: str = "cumulative"
    threshold_structure: str | np.ndarray = "flexible"
    prior: TermPriors = dataclasses.field(default_factory=dict)
    bias_reduction: bool = False
    level_bounds: np.ndarray | None = None
    scale_term_columns: dict[str, list[int]] = dataclasses.field(default_factory=dict)
    groupings: tuple[Groups, ...] = ()
    quadrature_nodes: int | None = None
    stacked_sample: Sample | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Return the state to pickle. A saved fit may be shared, so it omits the columns that the model ignores."""
        return vars(self) | {"source_frame": self.source_frame[self.used_columns]}

    @property
    def features(self) -> frozenset[Feature]:
        """The features of the sample's models, as the capability table names them."""
        presence = {
            Feature.CENSORING: self.rows.high is not None,
            Feature.SCALE: self.rows.s is not None,
            Feature.RANDOM_EFFECTS: bool(self.groupings),
            Feature.CROSSED_GROUPS: not is_hierarchical(self.groupings),
            Feature.FAMILY: not self.is_cumulative,
            Feature.ADJACENT_CATEGORY: self.family == "adjacent_category",
            Feature.THRESHOLD_STRUCTURE: self.threshold_basis is not None,
            Feature.CAUCHIT: self.link == "cauchit",
            Feature.PRIOR: bool(self.prior),
            Feature.BIAS_REDUCTION: self.bias_reduction,
        }
        return frozenset(feature for feature, is_present in presence.items() if is_present)

    @property
    def effect_design(self) -> np.ndarray | None:
        """The (n, effects) predictors of the random effects of all groupings, or None without any."""
        return np.hstack([groups.effect_design for groups in self.groupings]) if self.groupings else None

    @property
    def is_cumulative(self) -> bool:
        """Whether the family is the cumulative one, in which the linear predictors are those of P(Y <= k)."""
        return self.family == "cumulative"

    @functools.cached_property
    def threshold_basis(self) -> np.ndarray | None:
        """The (K-1, columns) orthonormal basis of the thresholds and of free slopes; None if they are unrestricted."""
        if isinstance(self.threshold_structure, str) and self.threshold_structure == "flexible":
            return None
        spec = Spec(len(self.levels), family=self.family)
        basis = read_model_options(spec, 0, 0, None, None, None, self.threshold_structure).spec.threshold_basis
        return None if basis is None else np.array(basis)

    @property
    def is_adjusted(self) -> bool:
        """Whether a prior or bias reduction moves the estimate away from the maximum of the likelihood."""
        return bool(self.prior) or self.bias_reduction

    @property
    def censoring(self) -> Literal["ends", "intervals"] | None:
        """The kind of censoring: "ends" if every censored row is left- or right-censored, "intervals", or None."""
        low = self.rows.y
        high = self.rows.high
        if high is None:
            return None
        is_interval_censored = (low > 0) & (low < high) & (high < len(self.levels) - 1)
        return "intervals" if is_interval_censored.any() else "ends"

    def _mark_censored_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Return (n,) whether each row is censored and has weight, and the highest code of each row."""
        high = self.rows.y if self.rows.high is None else self.rows.high
        return (self.rows.y < high) & (self.rows.weights > 0), high

    @property
    def has_only_right_censoring(self) -> bool:
        """Whether every censored row, if there is any, extends to the highest level."""
        is_censored, high = self._mark_censored_rows()
        return bool((high[is_censored] == len(self.levels) - 1).all())

    @property
    def has_one_sided_censoring(self) -> bool:
        """Whether the censored rows, if there are any, are all right-censored or all left-censored."""
        is_censored, _ = self._mark_censored_rows()
        return self.has_only_right_censoring or not self.rows.y[is_censored].any()

    def is_boolean(self, name: str) -> bool:
        """Return whether the user's column `name` holds booleans. The design stores them as numbers."""
        return name in self.source_frame and is_boolean_column(self.source_frame[name])

    @property
    def numeric_predictors(self) -> list[str]:
        """The names of the predictors that are neither categorical nor boolean."""
        names = self.design.predictor_frame.columns
        return [name for name in names if not (self.design.is_factor(name) or self.is_boolean(name))]

    @property
    def scale_matrices(self) -> dict[str, np.ndarray]:
        """The (n, columns) matrix of each term of the scale; empty without scale effects."""
        if self.rows.s is None:
            return {}
        return {term: self.rows.s[:, columns] for term, columns in self.scale_term_columns.items()}

    @property
    def group_variables(self) -> list[str]:
        """The names of the columns that label groups and are not also predictors."""
        names = dict.fromkeys(name for groups in self.groupings for name in groups.variables)
        return [name for name in names if name not in self.design.predictor_frame]

    @property
    def group_structure(self) -> Groupings:
        """The static structure of the `groupings`, as the core takes it."""
        return tuple(groups.structure for groups in self.groupings)

    @property
    def effect_slices(self) -> list[slice]:
        """The indices of each grouping's random effects among those of all the groupings."""
        return list_effect_slices(self.group_structure)

    def find_group_codes(self, table: pd.DataFrame) -> np.ndarray:
        """Return the (rows, groupings) codes of the groups that new rows name; see `groups.find_group_codes`."""
        return find_group_codes(self.groupings, table, list(self.design.predictor_frame))

    def replace_rows(self, **changes: Any) -> Sample:
        """Return the sample with the named fields of `rows` replaced."""
        return dataclasses.replace(self, rows=dataclasses.replace(self.rows, **changes))

    def replace_scale(self, matrices: dict[str, np.ndarray]) -> Sample:
        """Return the sample whose `scale_matrices` are `matrices`. An empty dict removes the scale effects."""
        term_columns = {}
        start = 0
        for term, matrix in matrices.items():
            stop = start + matrix.shape[1]
            term_columns[term] = list(range(start, stop))
            start = stop
        scale_matrix = np.hstack(list(matrices.values())) if matrices else None
        return dataclasses.replace(self.replace_rows(s=scale_matrix), scale_term_columns=term_columns)

    @property
    def row_frequencies(self) -> np.ndarray:
        """The number of observations that each row represents, with shape (n,)."""
        return compute_row_frequencies(self.rows.weights, self.has_sampling_weights)

    @functools.cached_property
    def level_counts(self) -> np.ndarray:
        """The total weight at each level, with shape (K,).

        A censored row counts at the lowest level of its range that can have any probability, which is the start of
        one of Turnbull's intervals.
        """
        codes = self.rows.y
        if self.rows.high is not None:
            has_weight = self.rows.weights > 0
            interval_starts = find_turnbull_intervals(codes[has_weight], self.rows.high[has_weight])[:, 0]
            interval_indices = np.searchsorted(interval_starts, codes).clip(max=len(interval_starts) - 1)
            codes = interval_starts[interval_indices]
        return np.bincount(codes, self.rows.weights, minlength=len(self.levels))

    @property
    def level_frequencies(self) -> np.ndarray:
        """The number of observations at each level, with shape (K,). A censored row counts at its lowest level."""
        return np.bincount(self.rows.y, self.row_frequencies, minlength=len(self.levels))

    @property
    def median_code(self) -> int:
        """The index of the median level, by `level_counts`."""
        return int(np.searchsorted(np.cumsum(self.level_counts), self.level_counts.sum() / 2))

    @property
    def median_cutpoint(self) -> int:
        """The index of the cutpoint just below the median level, clipped to the range of `observed_cutpoints`."""
        cutpoints = self.observed_cutpoints
        return int(np.clip(self.median_code - 1, cutpoints[0], cutpoints[-1]))

    @property
    def observed_cutpoints(self) -> np.ndarray:
        """The indices of the cutpoints just above each observed level but the highest."""
        return np.flatnonzero(self.level_counts > 0)[:-1]

    @property
    def estimable_cutpoints(self) -> np.ndarray:
        """The `observed_cutpoints`, or with structured thresholds all of them.

        The threshold of any other cutpoint equals that of an adjacent one, or is infinite.
        """
        return self.observed_cutpoints if self.threshold_basis is None else np.arange(len(self.levels) - 1)

    @functools.cached_property
    def independent_cutpoints(self) -> np.ndarray:
        """The estimable cutpoints, from the first, whose thresholds and free slopes determine those of the others."""
        if self.threshold_basis is None:
            return self.observed_cutpoints
        return np.sort(find_independent_rows(self.threshold_basis[:, 1:]))  # column 0 is the constant

    @property
    def threshold_count(self) -> int:
        """The number of estimable parameters of the thresholds, and of each column that has free slopes."""
        return len(self.independent_cutpoints)

    def select_cutpoints(self, max_count: int) -> np.ndarray:
        """Return `estimable_cutpoints`, or if there are more than `max_count`, those at equally spaced quantiles."""
        cutpoints = self.estimable_cutpoints
        if len(cutpoints) <= max_count:
            return cutpoints
        cumulative_proportions = np.cumsum(self.level_counts)[cutpoints] / self.level_counts.sum()
        probabilities = np.linspace(0, 1, max_count + 2)[1:-1]
        indices = np.searchsorted(cumulative_proportions, probabilities).clip(0, len(cutpoints) - 1)
        return cutpoints[np.unique(indices)]


def compute_row_frequencies(weights: np.ndarray, has_sampling_weights: bool) -> np.ndarray:
    """Return the number of observations that each row represents. A positive sampling weight is one observation."""
    return (weights > 0).astype(float) if has_sampling_weights else weights
