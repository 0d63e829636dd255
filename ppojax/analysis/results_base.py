"""The coefficient tables and estimands that `Model`, `Posterior` and `Pooled` have in common."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ppojax.analysis.argument_types import ColumnNames, LevelValues, TableLike
from ppojax.analysis.data.formatting import format_value, format_values
from ppojax.analysis.data.sample import Sample
from ppojax.analysis.estimands import expectations
from ppojax.analysis.estimands.distributions import Distributions
from ppojax.analysis.estimands.estimation import Estimand, build_estimand_table
from ppojax.analysis.estimands.odds_ratios import build_odds_ratio_table
from ppojax.analysis.estimands.settings import read_settings
from ppojax.analysis.fitted_model import FittedModel
from ppojax.analysis.inference.coefficients import build_coefficient_table
from ppojax.analysis.inference.covariance import Covariance
from ppojax.analysis.inference.draws import Draws
from ppojax.analysis.inference.nan_notes import add_notes
from ppojax.analysis.inference.parameters import (
    Parameter,
    list_dispersion_parameters,
    list_slope_parameters,
    list_structure_parameters,
    list_threshold_parameters,
)
from ppojax.analysis.specification import ModelSpecification
from ppojax.batch.single_fit import SingleFit
from ppojax.core import Operation, require_support
lazy from ppojax.analysis.estimands.contrasts import build_contrast_table
lazy from ppojax.analysis.estimands.quantiles import estimate_quantiles, pool_quantiles
lazy from ppojax.analysis.estimands.slopes import build_average_slopes
lazy from ppojax.analysis.estimands.user_functions import build_function_estimand
lazy from ppojax.analysis.reports.random_effects import build_group_effect_table, build_variance_table

_EVENT_MEASURES = ("risk_difference", "risk_ratio", "odds_ratio", "nnt")  # compare the probabilities of one event
_RANK_MEASURES = ("concordance", "win_ratio", "win_odds")  # compare whole distributions

# The label columns of some quantities, and a function from their indices to the value that each gives to each level.
type _LevelWeights = tuple[dict[str, np.ndarray], Callable[..., np.ndarray]]


def compute_distributions(fitted_model: FittedModel, at: TableLike, by: ColumnNames | None = None) -> Distributions:
    """Return the distribution of Y at each row of `at`, within each subgroup of `by`."""
    return Distributions.from_settings(fitted_model, read_settings(fitted_model.sample, at, by))


def _describe_references(estimand: Estimand) -> np.ndarray:
    """Return, for each output, its reference setting's values of the predictors that the comparisons vary."""
    labels = estimand.distributions.labels
    references = labels.iloc[estimand.distributions.reference_indices].reset_index(drop=True)
    varying_columns = [column.tolist() for name, column in references.items() if not column.equals(labels[name])]
    descriptions = [", ".join(format_value(column[row]) for column in varying_columns) for row in range(len(labels))]
    return np.array(descriptions)[estimand.setting_indices]


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class ResultsBase:
    """The base class of `Model`, `Posterior` and `Pooled`.

    K is the number of levels of Y, and a cutpoint is the boundary between two adjacent levels. A setting is one row
    of the argument `at`, which gives values to some predictors. The predictors that it omits are averaged over the
    sample, and the interval includes the sampling error of that average. A dict whose lists differ in length is a
    grid, with a setting for every combination of its values; see `ppojax.expand_grid`. A comparison is with the first
    setting, or if `by` names columns of `at`, with the first that has the same values in them.

    Every table has the columns `estimate`, `se`, `lower` and `upper`, unless its method says otherwise. For a
    `Posterior`, they are the posterior mean (the geometric mean of a ratio), the SD and an equal-tailed credible
    interval, and `p_below` and `p_above` replace `p`: the probabilities of lying below and above the value of no
    effect. A table that holds a NaN also has the column `note`, with the reason. With random effects, the column
    `random_effect` says whether an estimand is averaged over them or is that of a group named in `at`.

    Attributes:
        specification: The sample and the terms of the model. It is internal, and may change between releases.
        fit: The solver's result. It is internal too.
        covariance: The source of the standard errors and intervals. Its `name` describes it.
    """

    specification: ModelSpecification
    fit: SingleFit
    covariance: Covariance

    @classmethod
    def from_covariance(cls, covariance: Covariance) -> Self:
        """Return the results of the fit that `covariance` belongs to. For internal use."""
        fitted_model = covariance.fitted_model
        return cls(specification=fitted_model.specification, fit=fitted_model.fit, covariance=covariance)

    @property
    def _fitted_model(self) -> FittedModel:
        return self.covariance.fitted_model

    @property
    def _sample(self) -> Sample:
        return self.specification.sample

    @property
    def levels(self) -> np.ndarray:
        """The (K,) values of Y, from the lowest level to the highest."""
        return self._sample.levels.copy()

    @property
    def x_names(self) -> list[str]:
        """The names of the p columns that have one slope, in the order of `beta`."""
        return [self._sample.design.column_names[column] for column in self.specification.x_columns]

    @property
    def z_names(self) -> list[str]:
        """The names of the r columns whose slopes vary by cutpoint, in the order of the last axis of `gamma`."""
        return [self._sample.design.column_names[column] for column in self.specification.z_columns]

    def _list_parameters(self, include_thresholds: bool, include_structure: bool = False) -> list[Parameter]:
        threshold_count = len(self._sample.levels) - 1 if include_thresholds else 0
        is_posterior = isinstance(self.covariance, Draws)
        return [
            *list_threshold_parameters(range(threshold_count)),
            *(list_structure_parameters(self._sample) if include_structure else []),
            *list_slope_parameters(self.specification, is_posterior),
            *list_dispersion_parameters(self.specification),
        ]

    def coefficients(
        self, *, thresholds: bool = False, interval: str = "wald", confidence: float = 0.95
    ) -> pd.DataFrame:
        """Tabulate the coefficients, on the scale of the link. A positive slope means higher Y.

        Args:
            thresholds: Whether to put the K-1 thresholds before the slopes. Structured thresholds are followed by
                their spacing, their centre or the coefficients of their basis, under the term "threshold structure".
            interval: "wald", or "profile" for profile-likelihood intervals of the slopes.
            confidence: The coverage of the intervals, between 0 and 1.

        Returns:
            A row for each slope, scale slope, and SD or correlation of random effects. A free slope has a row for each
            cutpoint, and a scored one has a row for b and a row for each tau (named "... x score", and numbered from 1
            for a matrix). The columns are `term` (of the formula), `name` (of the column), `cutpoint` (the level under
            it; None for a slope that all cutpoints share), `estimate`, `se`, `z` (estimate / se), `df` (only if the
            reference distribution is t), `p` (two-sided, against 0), `lower`, `upper`, and `note` (only if a value is
            NaN, with the reason). A `Posterior` has `p_below` and `p_above` instead of `z` and `p`.

        Raises:
            ValueError: If `interval` is unknown, or if profile intervals are requested with `thresholds`, a prior,
                bias reduction, or a covariance that is not model-based.

        Examples:
            >>> import ppojax
            >>> trial = {"tx": [0, 0, 0, 1, 1, 1], "y": [0, 1, 2] * 2, "count": [20, 15, 5, 10, 15, 15]}
            >>> model = ppojax.fit("y ~ tx", trial, weights="count")
            >>> model.coefficients()[["name", "estimate", "se", "p"]].round(3)
              name  estimate     se      p
            0   tx     1.225  0.435  0.005
        """
        if thresholds and interval == "profile":
            raise ValueError("interval='profile' is available only for slopes; omit thresholds=True")
        parameters = self._list_parameters(include_thresholds=thresholds, include_structure=thresholds)
        return build_coefficient_table(self.covariance, parameters, confidence, interval)

    def variance_components(self, *, confidence: float = 0.95) -> pd.DataFrame:
        """Tabulate the SDs, variances and correlations of the random effects, on the scale of the link.

        The intervals allow for few groups, and remain valid if an SD is near 0 or a correlation is near 1 or -1.

        Args:
            confidence: The coverage of the intervals, between 0 and 1.

        Returns:
            Two rows for each effect, and one for each correlated pair. The columns are `grouping`, `effect` (a name,
            or two for a correlation), `parameter` ("SD", "variance" or "correlation"), `estimate`, `se`, `lower`,
            `upper`, and `note` (only if a value is NaN, with the reason).

        Raises:
            ValueError: If the model has no random effects, or `confidence` is out of range.
        """
        return build_variance_table(self.covariance, confidence)

    def group_effects(self, grouping: str | None = None) -> pd.DataFrame:
        """Tabulate the estimated random effects of each group.

        Args:
            grouping: The name of one grouping, such as "id" or "school:class". By default, all.

        Returns:
            A row for each group and effect. The columns are the grouping variables, `grouping` (only if there are
            several), `name` (of the effect; only if any is a slope), `effect` (its conditional mode given the data, on
            the scale of the link) and `se` (the conditional SD at that mode). A `Posterior` has their posterior means
            and SDs, and a `Pooled` combines them by Rubin's rules.

        Raises:
            ValueError: If the model has no random effects, or no grouping of that name.
        """
        return build_group_effect_table(self.covariance, grouping)

    def odds_ratios(self, *, interval: str = "wald", confidence: float = 0.95) -> pd.DataFrame:
        """Tabulate the odds ratio for an increase of one unit in each column.

        A variable in an interaction or a spline has no single slope, so it gets a contrast: each level against the
        reference level, one unit if its effect is linear, and otherwise its upper quartile against its lower. The
        variables that it interacts with are fixed at their medians or most frequent levels.

        Args:
            interval: "wald", or "profile" for profile-likelihood intervals.
            confidence: The coverage of the intervals, between 0 and 1.

        Returns:
            A row for each column or contrast, and for each cutpoint if its slope varies. The columns are `term`,
            `name`, `cutpoint` (the level under it, or None), `odds_ratio`, `lower`, `upper`, `odds_of` (the event
            whose odds are compared), `at` (the values of the variables that are fixed), and `note` (only if a value
            is NaN).

        Raises:
            ValueError: If the link is not the logit, the model has scale effects, or `coefficients` would refuse
                `interval`.

        Examples:
            >>> import ppojax
            >>> trial = {"tx": [0, 0, 0, 1, 1, 1], "y": [0, 1, 2] * 2, "count": [20, 15, 5, 10, 15, 15]}
            >>> model = ppojax.fit("y ~ tx", trial, weights="count")
            >>> model.odds_ratios()[["name", "odds_ratio", "lower", "upper", "odds_of"]].round(2)
              name  odds_ratio  lower  upper   odds_of
            0   tx        3.41   1.45   7.99  higher y
        """
        sample = self._sample
        if sample.link != "logit":
            raise ValueError(f"the slopes of a {sample.link} model are not log odds ratios; see coefficients()")
        require_support(Operation.ODDS_RATIOS, sample.features)
        return build_odds_ratio_table(self.covariance, sample.estimable_cutpoints, confidence, interval)

    def contrast(
        self,
        a: TableLike,
        b: TableLike = None,
        c: TableLike = None,
        d: TableLike = None,
        *,
        simultaneous: bool = False,
        confidence: float = 0.95,
    ) -> pd.DataFrame:
        """Estimate differences of the linear predictor between settings: log odds ratios, under the logit link.

        Predictors that the settings omit are fixed at their medians or most frequent levels.

        Args:
            a: A table or a dict of predictor values. If it is the only one, all pairs of its rows are compared.
            b: The settings to subtract from `a`, row by row. Each table has one row, or as many as the longest.
            c: With `d`, a second contrast to subtract from the first, which gives (a - b) - (c - d).
            d: The settings to subtract from `c`.
            simultaneous: Whether the intervals and p-values hold for all rows at once, by the maximum of |z|.
            confidence: The coverage of the intervals, between 0 and 1.

        Returns:
            A row for each contrast, and for each of up to 100 cutpoints if a slope in it varies. The columns are
            `contrast` (a label), the predictors that are equal on all sides and affect the result, `cutpoint` (only
            if a slope varies), the columns of `coefficients` from `estimate` on, and `odds_of` (the event that a
            positive value makes more likely; named `favours` under other links).

        Raises:
            ValueError: If the model has scale effects, or if the settings are all equal, differ in their offset, name
                a group that has random effects, or give more than 2,000 contrasts.

        Examples:
            >>> import ppojax
            >>> trial = {"tx": [0, 0, 0, 1, 1, 1], "y": [0, 1, 2] * 2, "count": [20, 15, 5, 10, 15, 15]}
            >>> model = ppojax.fit("y ~ tx", trial, weights="count")
            >>> model.contrast({"tx": 1}, {"tx": 0})[["contrast", "estimate", "se"]].round(3)
                       contrast  estimate     se
            0  tx = 1 vs tx = 0     1.225  0.435
        """
        return build_contrast_table(self.covariance, [a, b, c, d], simultaneous, confidence)

    def _estimate_measure(
        self, measure: str, level_weights: _LevelWeights, at: TableLike, by: ColumnNames | None, confidence: float
    ) -> pd.DataFrame:
        """Return the table of one of `expectations.MEASURES`."""

        def build_estimand(fitted_model: FittedModel) -> Estimand:
            distributions = compute_distributions(fitted_model, at, by)
            return expectations.build_measure_estimand(distributions, measure, *level_weights)

        return build_estimand_table(self.covariance, build_estimand, confidence)

    def _build_event_indicators(self, levels: LevelValues, relation: str) -> _LevelWeights:
        """Return the indicators of Y = level ("at"), Y >= level ("from") or Y > level ("beyond")."""
        return expectations.build_event_indicators(self.levels, levels, relation, self._sample.level_bounds)

    def _build_unused_weights(self) -> _LevelWeights:
        """Return a placeholder for the rank measures, which attach no values to the levels."""
        return expectations.build_constant_values(np.zeros(len(self._sample.levels)))

    def probabilities(
        self,
        at: TableLike = None,
        levels: LevelValues = None,
        *,
        by: ColumnNames | None = None,
        difference: bool = False,
        confidence: float = 0.95,
    ) -> pd.DataFrame:
        """Estimate P(Y = level), with intervals computed on the logit scale.

        Args:
            at: A table or a dict of predictor values, with a setting in each row. The predictors that it omits (by
                default, all) are averaged over the sample.
            levels: One value of Y or several. By default, all K.
            by: A column or several of the fitted table. The average is then taken within each of their subgroups. A
                column of `at` instead restricts each difference to the settings that share its value.
            difference: Whether to report each later setting minus the first.
            confidence: The coverage of the intervals, between 0 and 1.

        Returns:
            A row for each subgroup, setting and level. The columns are those of `by` and `at`, `level`, `estimate`,
            `se`, `lower`, `upper`, `p` (only for a difference; `p_below` and `p_above` for a `Posterior`), and
            `note` (only if a value is NaN).

        Raises:
            ValueError: If `at` names an unknown predictor, a level is unknown, the cumulative curves cross at a
                setting, or a difference has only one setting.

        Examples:
            >>> import ppojax
            >>> trial = {"tx": [0, 0, 0, 1, 1, 1], "y": [0, 1, 2] * 2, "count": [20, 15, 5, 10, 15, 15]}
            >>> model = ppojax.fit("y ~ tx", trial, weights="count")
            >>> model.probabilities({"tx": [0, 1]}, levels=2).round(3)
               tx  level  estimate     se  lower  upper
            0   0      2     0.143  0.046  0.074  0.257
            1   1      2     0.362  0.073  0.234  0.513
        """
        measure = "risk_difference" if difference else "risk"
        return self._estimate_measure(measure, self._build_event_indicators(levels, "at"), at, by, confidence)

    def exceedance(
        self,
        at: TableLike = None,
        levels: LevelValues = None,
        *,
        by: ColumnNames | None = None,
        difference: bool = False,
        confidence: float = 0.95,
    ) -> pd.DataFrame:
        """Estimate P(Y >= level), in the order of the levels, with intervals computed on the logit scale.

        Args:
            at: A table or a dict of predictor values, with a setting in each row. The predictors that it omits (by
                default, all) are averaged over the sample.
            levels: One value of Y or several. For an increasing numeric Y, they may lie between levels. By default,
                every level but the lowest.
            by: A column or several of the fitted table. The average is then taken within each of their subgroups. A
                column of `at` instead restricts each difference to the settings that share its value.
            difference: Whether to report each later setting minus the first.
            confidence: The coverage of the intervals, between 0 and 1.

        Returns:
            A row for each subgroup, setting and level. The columns are those of `by` and `at`, `level`, `estimate`,
            `se`, `lower`, `upper`, `p` (only for a difference; `p_below` and `p_above` for a `Posterior`), and
            `note` (only if a value is NaN).

        Raises:
            ValueError: As for `probabilities`, or if a value lies inside an interval that censoring leaves unresolved.
        """
        measure = "risk_difference" if difference else "risk"
        return self._estimate_measure(measure, self._build_event_indicators(levels, "from"), at, by, confidence)

    def survival(
        self,
        at: TableLike = None,
        levels: LevelValues = None,
        *,
        by: ColumnNames | None = None,
        difference: bool = False,
        confidence: float = 0.95,
    ) -> pd.DataFrame:
        """Estimate P(Y > level), in the order of the levels, with intervals computed on the logit scale.

        Args:
            at: A table or a dict of predictor values, with a setting in each row. The predictors that it omits (by
                default, all) are averaged over the sample.
            levels: One value of Y or several, such as times. For an increasing numeric Y, they may lie between
                levels. By default, every level but the highest.
            by: A column or several of the fitted table. The average is then taken within each of their subgroups. A
                column of `at` instead restricts each difference to the settings that share its value.
            difference: Whether to report each later setting minus the first.
            confidence: The coverage of the intervals, between 0 and 1.

        Returns:
            A row for each subgroup, setting and level. The columns are those of `by` and `at`, `level`, `estimate`,
            `se`, `lower`, `upper`, `p` (only for a difference; `p_below` and `p_above` for a `Posterior`), and
            `note` (only if a value is NaN).

        Raises:
            ValueError: As for `probabilities`, or if a value lies inside an interval that censoring leaves unresolved.
        """
        measure = "risk_difference" if difference else "risk"
        return self._estimate_measure(measure, self._build_event_indicators(levels, "beyond"), at, by, confidence)

    def mean(
        self,
        at: TableLike = None,
        *,
        values: ArrayLike | Mapping[Any, float] | None = None,
        by: ColumnNames | None = None,
        difference: bool = False,
        confidence: float = 0.95,
    ) -> pd.DataFrame:
        """Estimate the mean of Y, or of a value assigned to each level.

        Args:
            at: A table or a dict of predictor values, with a setting in each row. The predictors that it omits (by
                default, all) are averaged over the sample.
            values: K numbers in the order of `levels`, or a mapping from each level to a number. By default, the
                levels themselves.
            by: A column or several of the fitted table. The average is then taken within each of their subgroups. A
                column of `at` instead restricts each difference to the settings that share its value.
            difference: Whether to report each later setting minus the first.
            confidence: The coverage of the intervals, between 0 and 1.

        Returns:
            A row for each subgroup and setting, in the units of Y or of `values`. The columns are those of `by` and
            `at`, `estimate`, `se`, `lower`, `upper`, `p` (only for a difference; `p_below` and `p_above` for a
            `Posterior`), and `note` (only if a value is NaN).

        Raises:
            ValueError: As for `probabilities`, or if `values` is omitted although the levels are not numbers or are
                intervals, or does not give one finite number for each level.

        Examples:
            >>> import ppojax
            >>> trial = {"tx": [0, 0, 0, 1, 1, 1], "y": [0, 1, 2] * 2, "count": [20, 15, 5, 10, 15, 15]}
            >>> model = ppojax.fit("y ~ tx", trial, weights="count")
            >>> model.mean({"tx": [0, 1]}).round(3)
               tx  estimate     se  lower  upper
            0   0     0.633  0.112  0.413  0.852
            1   1     1.128  0.122  0.889  1.366
        """
        level_values = expectations.read_level_values(self.levels, values, self._sample.level_bounds)
        measure = "mean_difference" if difference else "mean"
        return self._estimate_measure(measure, expectations.build_constant_values(level_values), at, by, confidence)

    def quantile(
        self,
        at: TableLike = None,
        q: ArrayLike = 0.5,
        *,
        by: ColumnNames | None = None,
        difference: bool = False,
        confidence: float = 0.95,
    ) -> pd.DataFrame:
        """Estimate quantiles of Y: the lowest level at which the cumulative probability reaches `q`.

        The interval is that of the cumulative probability, mapped back to Y. A `Posterior` reports the posterior
        median of the quantile.

        Args:
            at: A table or a dict of predictor values, with a setting in each row. The predictors that it omits (by
                default, all) are averaged over the sample.
            q: One probability or several, strictly between 0 and 1.
            by: A column or several of the fitted table. The average is then taken within each of their subgroups. A
                column of `at` instead restricts each difference to the settings that share its value.
            difference: Whether to report each later setting minus the first.
            confidence: The coverage of the intervals, between 0 and 1.

        Returns:
            A row for each subgroup, setting and `q`, in the units of Y. The columns are those of `by` and `at`, `q`,
            `estimate`, `se` (the width of the interval over twice the critical value; only numeric levels have one),
            `lower`, `upper`, and `note` (only if a value is NaN). A difference from a `Posterior` also has `p_below`
            and `p_above`.

        Raises:
            ValueError: If `q` is out of range, if `at` is invalid, or if the levels are not numbers and the quantiles
                would have to be subtracted or pooled.
        """
        member_results = []
        for covariance in self.covariance.members:
            distributions = compute_distributions(covariance.fitted_model, at, by)
            member_results.append(estimate_quantiles(distributions, covariance, q, difference, confidence))
        return pool_quantiles(self.covariance, member_results, confidence)

    def effect(
        self,
        at: TableLike,
        measure: str,
        levels: LevelValues = None,
        *,
        by: ColumnNames | None = None,
        confidence: float = 0.95,
    ) -> pd.DataFrame:
        """Compare each later setting with the first, by a marginal effect measure.

        Args:
            at: A table or a dict of predictor values, with two or more rows. The predictors that it omits are
                averaged over the sample.
            measure: "risk_difference", "risk_ratio", "odds_ratio" or "nnt" (the number needed to treat, which is
                1 / risk difference) of the event Y >= level. Or "concordance", "win_ratio" or "win_odds", which
                compare a random draw from each of the two distributions and count the higher level as a win.
            levels: For the first four measures, one value of Y or several. By default, every level but the lowest.
            by: A column or several of the fitted table. The comparison is then made within each of their subgroups.
                A column of `at` instead restricts each comparison to the settings that share its value.
            confidence: The coverage of the intervals, between 0 and 1. Those of ratios are computed on the log scale.

        Returns:
            A row for each subgroup, later setting and level. The columns are those of `by` and `at`, `versus` (the
            reference setting), `measure`, `level` (only for an event), `estimate`, `se`, `lower`, `upper`, `p` (against
            no effect; `p_below` and `p_above` for a `Posterior`), and `note` (only if a value is NaN, or if the
            interval of a number needed to treat passes through infinity).

        Raises:
            ValueError: As for `exceedance`, or if `measure` is unknown or does not take `levels`.

        Examples:
            >>> import ppojax
            >>> trial = {"tx": [0, 0, 0, 1, 1, 1], "y": [0, 1, 2] * 2, "count": [20, 15, 5, 10, 15, 15]}
            >>> model = ppojax.fit("y ~ tx", trial, weights="count")
            >>> model.effect({"tx": [0, 1]}, "risk_ratio", 2)[["level", "estimate", "lower", "upper"]].round(2)
               level  estimate  lower  upper
            0      2      2.54    1.3   4.94
        """
        if measure in _EVENT_MEASURES:
            level_weights = self._build_event_indicators(levels, "from")
        elif measure not in _RANK_MEASURES:
            raise ValueError(
                f"measure must be one of {format_values([*_EVENT_MEASURES, *_RANK_MEASURES])}; got {measure!r}"
            )
        elif levels is not None:
            raise ValueError(f"{measure} compares whole distributions, so it takes no levels; got levels={levels!r}")
        else:
            level_weights = self._build_unused_weights()

        estimated_measure = "risk_difference" if measure == "nnt" else measure

        def build_estimand(fitted_model: FittedModel) -> Estimand:
            distributions = compute_distributions(fitted_model, at, by)
            estimand = expectations.build_measure_estimand(distributions, estimated_measure, *level_weights)
            label_columns = {"versus": _describe_references(estimand), "measure": measure, **estimand.label_columns}
            return estimand._replace(label_columns=label_columns)

        table = build_estimand_table(self.covariance, build_estimand, confidence)
        return expectations.convert_to_nnt(table) if measure == "nnt" else table

    def concordance(self, at: TableLike, *, confidence: float = 0.95) -> pd.DataFrame:
        """Estimate the concordance probability c of each later setting against the first.

        c is the probability that a draw of Y from the setting exceeds one from the first setting, plus half the
        probability of a tie.

        Args:
            at: A table or a dict of predictor values, with two or more rows. The predictors that it omits are
                averaged over the sample.
            confidence: The coverage of the intervals, between 0 and 1.

        Returns:
            A row for each later setting. The columns are those of `at`, `estimate` (the exact c under the model),
            `se`, `lower`, `upper`, `p` (against 0.5; `p_below` and `p_above` for a `Posterior`), `rule_1_52` (the
            approximation logit(c) = log odds ratio / 1.52; NaN unless one log odds ratio separates the settings),
            and `note` (only if a value is NaN).

        Raises:
            ValueError: If `at` has one row or names an unknown predictor, or the cumulative curves cross at a setting.
        """
        table = self._estimate_measure("concordance", self._build_unused_weights(), at, None, confidence)
        member_approximations = []
        for covariance in self.covariance.members:
            settings = read_settings(covariance.fitted_model.sample, at)
            member_approximations.append(expectations.approximate_concordance(covariance.fitted_model, settings))
        approximation = np.mean(member_approximations, axis=0)
        notes = table.pop("note") if "note" in table else np.full(len(table), "")
        notes = np.where((notes == "") & np.isnan(approximation), "the 1.52 rule needs a single log odds ratio", notes)
        return add_notes(table.assign(rule_1_52=approximation), notes)

    def slopes(
        self,
        variable: str,
        at: TableLike = None,
        levels: LevelValues = None,
        *,
        by: ColumnNames | None = None,
        confidence: float = 0.95,
    ) -> pd.DataFrame:
        """Estimate the derivative of P(Y = level) with respect to a numeric predictor, averaged over the sample.

        The jump of a term such as ``I(age >= 65)`` is not included. A row at a kink gets the mean of the two
        one-sided derivatives.

        Args:
            variable: The predictor. The derivative is per unit of it, however the formula transforms it.
            at: A table or a dict of predictor values, with a setting in each row. It may include `variable`.
            levels: One value of Y or several. By default, all K.
            by: A column or several of the fitted table. The average is then taken within each of their subgroups.
            confidence: The coverage of the intervals, between 0 and 1.

        Returns:
            A row for each subgroup, setting and level. The columns are those of `by` and `at`, `level`, `estimate`,
            `se`, `lower`, `upper`, `p` (against 0; `p_below` and `p_above` for a `Posterior`), and `note` (only if a
            value is NaN).

        Raises:
            ValueError: If `variable` is not numeric, acts only through steps, or has no finite derivative in some
                row, as under ``sqrt(x)`` at 0.
        """
        indicators = expectations.build_event_indicators(self.levels, levels, "at")

        def build_estimand(fitted_model: FittedModel) -> Estimand:
            return build_average_slopes(fitted_model, variable, at, by, indicators)

        return build_estimand_table(self.covariance, build_estimand, confidence)

    def estimate(
        self,
        function: Callable[[Any, Any], Any],
        at: TableLike = None,
        *,
        by: ColumnNames | None = None,
        confidence: float = 0.95,
    ) -> pd.DataFrame:
        """Estimate any smooth function of the coefficients and the level probabilities.

        The standard errors come from the delta method, with derivatives by autodiff, or from the posterior draws.

        Args:
            function: ``function(coefficients, probabilities)``, written with `jax.numpy`, which returns a number, an
                array or a dict of them. `coefficients` has the fields `thresholds` (K-1,), `beta` (p,) and `gamma`
                (K-1, r). `probabilities` is (settings, K): the rows of `at`, repeated for each subgroup in turn.
            at: A table or a dict of predictor values, with a setting in each row. The predictors that it omits (by
                default, all) are averaged over the sample.
            by: A column or several of the fitted table. The average is then taken within each of their subgroups.
            confidence: The coverage of the intervals, between 0 and 1.

        Returns:
            A row for each number that `function` returns. The columns are `name` (its key, or "value", with its
            index), `estimate`, `se`, `lower`, `upper`, `p` (against 0; `p_below` and `p_above` for a `Posterior`),
            and `note` (only if a value is NaN).

        Raises:
            TypeError: If `function` applies NumPy functions to its arguments.
            ValueError: If `at` names an unknown predictor, or the cumulative curves cross at a setting.
        """

        def build_estimand(fitted_model: FittedModel) -> Estimand:
            return build_function_estimand(fitted_model, function, at, by)

        return build_estimand_table(self.covariance, build_estimand, confidence)
