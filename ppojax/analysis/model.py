"""`Model`, the result of `ppojax.fit`. Its methods read their arguments and delegate to other modules.

A method that fits other models or other samples first calls `fit.verify_result`, so that the stored results of a
loaded model are never combined with those of a solver that disagrees with them.
"""

import dataclasses
import functools
import os
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ppojax.analysis.argument_types import ColumnNames, LevelValues, RowValues, TableLike, VaryingArgument
from ppojax.analysis.crossing import compute_admissible_interval, find_active_constraints, find_crossings
from ppojax.analysis.data.columns import convert_to_frame
from ppojax.analysis.data.grids import read_table_or_grid
from ppojax.analysis.data.scores import read_names, read_varying
from ppojax.analysis.estimands.distributions import predict_probabilities
from ppojax.analysis.inference.clusters import read_clusters
from ppojax.analysis.inference.coefficients import StandardErrors, build_covariance_table, build_influence_table
from ppojax.analysis.inference.covariance import ModelBased, Sandwich, require_lr_test
from ppojax.analysis.inference.posterior_priors import GroupingValues, read_posterior_priors
from ppojax.analysis.inference.strata import read_sampling_design
from ppojax.analysis.reports.summary import Summary
from ppojax.analysis.reports.summary_builder import build_summary
from ppojax.analysis.results_base import ResultsBase
from ppojax.core import Operation, Status, require_support
lazy from ppojax.analysis.estimands.impact import build_impact_table
lazy from ppojax.analysis.inference.bootstrap import run_bootstrap
lazy from ppojax.analysis.inference.draws import sample_posterior
lazy from ppojax.analysis.inference.nesting import compare_nested_models
lazy from ppojax.analysis.inference.po_tests import read_alternatives, run_proportional_odds_tests
lazy from ppojax.analysis.inference.terms import run_term_tests
lazy from ppojax.analysis.posterior import Posterior
lazy from ppojax.analysis.reports.residuals import compute_residuals
lazy from ppojax.analysis.reports.validation import Validation, validate_model
lazy from ppojax.analysis.storage import State, deserialize_model, save_model, serialize_model


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Model(ResultsBase):
    """A fitted ordinal regression model, with the covariance that its standard errors and intervals use.

    `ppojax.fit` creates it. With K levels of Y, p columns x that have one slope and r columns z whose slopes vary,
    the model is, for each cutpoint k from 0 to K-2,

        link(P(Y <= levels[k])) = (thresholds[k] - x @ beta - z @ gamma[k] - offset - w @ u) / exp(s @ zeta)

    where the offset, the scale columns s, and the random effects u with their predictors w, are optional. A positive
    slope means higher Y. The left side is ``link(P(Y = k | Y >= k))`` in the continuation-ratio family, and
    ``log(P(Y = k) / P(Y = k + 1))`` in the adjacent-category family.

    A model is immutable: `robust` and `bootstrap` return a new one with another covariance. A table that holds a NaN
    has a column `note`, with the reason.

    Attributes:
        status: How the fit ended. Check it, or the `FitWarning`, before using the estimates.
        loglik: The log-likelihood.
        thresholds: (K-1,) intercepts of the cutpoints.
        beta: (p,) slopes of the columns in `x_names`.
        gamma: (K-1, r) slopes of the columns in `z_names`.
        zeta: (t,) slopes of the log scale.
        group_sd: The SDs of the random effects, or None.
        random_covariance: The covariance matrix of the random effects of each grouping.
        se: The standard errors, under the same names.
        levels: (K,) values of Y.
        covariance: The source of the standard errors. Its `name` describes it.

    Examples:
        >>> import ppojax
        >>> trial = {"tx": [0, 0, 0, 1, 1, 1], "y": [0, 1, 2] * 2, "count": [20, 15, 5, 10, 15, 15]}
        >>> model = ppojax.fit("y ~ tx", trial, weights="count")
        >>> model
        <Model y ~ tx: CONVERGED, log-likelihood -82.4270>
        >>> print(model.x_names, model.beta.round(3), model.se.beta.round(3))
        ['tx'] [1.225] [0.435]
    """

    def __repr__(self) -> str:
        return f"<Model {self._sample.formula}: {self.status.name}, log-likelihood {self.loglik:.4f}>"

    def __reduce__(self) -> tuple[Callable[[State], Model], tuple[State]]:
        """Pickle the versioned state that `save` writes, so that later releases can read the pickle."""
        return deserialize_model, (serialize_model(self),)

    def __copy__(self) -> Model:
        """Share the fit and the whole table. Without this, `copy.copy` would use `__reduce__`."""
        return dataclasses.replace(self)

    @property
    def status(self) -> Status:
        """How the fit ended: CONVERGED, BOUNDARY, SEPARATED or NOT_CONVERGED. See `ppojax.Status`."""
        return self.fit.status

    @property
    def loglik(self) -> float:
        """The weighted log-likelihood at the estimates. It never includes a prior."""
        return float(self.fit.result.loglik)

    @property
    def thresholds(self) -> np.ndarray:
        """The (K-1,) intercepts: the linear predictor at each cutpoint, where every column is 0."""
        return np.array(self.fit.result.thresholds)

    @property
    def beta(self) -> np.ndarray:
        """The (p,) slopes of the columns in `x_names`, per unit of each column, on the scale of the link."""
        return np.array(self.fit.result.beta)

    @property
    def gamma(self) -> np.ndarray:
        """The (K-1, r) slopes at each cutpoint of the columns in `z_names`, on the scale of the link."""
        return np.array(self.fit.result.gamma)

    @property
    def zeta(self) -> np.ndarray:
        """The (t,) slopes of the log scale, one for each column of the formula `scale`. Empty without one."""
        zeta = self.fit.result.zeta
        return np.zeros(0) if zeta is None else np.array(zeta)

    @property
    def group_sd(self) -> float | np.ndarray | None:
        """The SD of a lone random intercept, or the (m,) SDs of other random effects. None without any.

        They are on the scale of the link, and in the order of `random_covariance`.
        """
        group_sd = self.fit.result.group_sd
        if group_sd is None:
            return None
        return np.array(group_sd) if np.ndim(group_sd) else float(group_sd)

    @property
    def random_covariance(self) -> dict[str, np.ndarray]:
        """The (effects, effects) covariance matrix of the random effects, by the name of each grouping.

        The intercept is first. The groupings of ``(1 | school/class)`` are named "school" and "school:class".
        """
        covariances = self._fitted_model.random_covariances
        return {groups.name: covariance for groups, covariance in zip(self._sample.groupings, covariances)}

    @functools.cached_property
    def se(self) -> Any:
        """The standard errors from this model's covariance, as a record with the shapes of the estimates.

        Its fields are `thresholds`, `beta` and `gamma`, and any of `zeta`, `group_sd` and `group_correlation`.
        """
        if isinstance(self.covariance, ModelBased):
            return jax.tree.map(np.array, self.fit.result.se)
        return StandardErrors(self.covariance)

    @property
    def dropped_rows(self) -> int:
        """The number of rows of the table that were dropped for a missing value."""
        return self._sample.dropped_row_count

    def save(self, path: str | os.PathLike[str], *, extra_columns: ColumnNames = ()) -> None:
        """Write the model and its covariance to one file, which `ppojax.load` reads in this and later releases.

        The file holds no pickle. It holds row-level data: the columns that the model uses, the weights and the index.

        Args:
            path: The file, with any name. An existing one is replaced atomically.
            extra_columns: A name or several, of other columns of the fitted table to include, so that the loaded
                model can use them as `cluster`, `by` or the subject of a `Markov`.

        Raises:
            OSError: If `path` cannot be written.
            TypeError: If a label or an index value is an object that the format cannot hold.
            ValueError: If the fitted table lacks one of `extra_columns`.
        """
        save_model(self, path, extra_columns)

    def summary(self, confidence: float = 0.95) -> Summary:
        """Summarise the fit: its status, tests of all slopes, discrimination indexes, coefficients and odds ratios.

        Args:
            confidence: The coverage of the intervals, between 0 and 1.

        Returns:
            A `Summary`. It prints as text, displays as HTML in a notebook, and holds its numbers as attributes.

        Raises:
            ValueError: If `confidence` is out of range.

        Examples:
            >>> import ppojax
            >>> trial = {"tx": [0, 0, 0, 1, 1, 1], "y": [0, 1, 2] * 2, "count": [20, 15, 5, 10, 15, 15]}
            >>> summary = ppojax.fit("y ~ tx", trial, weights="count").summary()
            >>> print(f"{summary.statistics['lr_chi2']:.2f} on {summary.statistics['df']} df")
            8.30 on 1 df
        """
        self.fit.verify_result()
        return build_summary(self.covariance, confidence)

    def vcov(self, *, thresholds: bool = False) -> pd.DataFrame:
        """Compute the covariance matrix of the coefficients.

        Args:
            thresholds: Whether to put the K-1 thresholds before the slopes.

        Returns:
            A square table, with a row and a column for each threshold and slope in `coefficients`. They are NaN for a
            coefficient that has no standard error. With structured thresholds, the matrix can be singular.

        Raises:
            ValueError: If there are no coefficients, or too many for a dense matrix.
        """
        return build_covariance_table(self.covariance, self._list_parameters(thresholds))

    def influence(self) -> pd.DataFrame:
        """Compute the first-order change in each slope when one more copy of a row is added to the data.

        With random effects, the change is that from one more copy of a whole group of the outermost grouping.

        Returns:
            A row for each row of the fitted table, with its index, or for each such group. There is a column for each
            row of `coefficients`, in its units. Dropped rows and slopes without a finite estimate are NaN.

        Raises:
            ValueError: If the model has crossed groupings.
        """
        require_support(Operation.INFLUENCE, self._sample.features)
        return build_influence_table(self._fitted_model)

    def robust(self, cluster: RowValues | None = None, *, strata: RowValues | None = None) -> Model:
        """Replace the covariance with the sandwich estimate.

        With clusters, the sandwich has Bell and McCaffrey's correction for leverage, and the tables use a t
        distribution. `coefficients` and `contrast` show its degrees of freedom, and their `z` is then a t statistic.

        Args:
            cluster: A column name, or a label for each row of the fitted table. By default the rows are independent,
                and a frequency weight counts independent copies of its row. With random effects the default is the
                outermost grouping, and each of its groups must lie within one cluster.
            strata: The strata of a survey, in the same form. The clusters are then its primary sampling units, whose
                labels may repeat between strata. The covariance is that of `svyolr` in R's package survey, and the
                degrees of freedom are the number of clusters minus the number of strata.

        Returns:
            A model with the same estimates, whose `se`, summary, Wald tests and estimands use the sandwich. It refuses
            likelihood-ratio tests, score tests and profile intervals.

        Raises:
            ValueError: If the model has a prior, bias reduction or crossed groupings; if `cluster` has a missing
                label or fewer than three distinct ones, or splits a group; or if no stratum has two clusters.

        Warns:
            UserWarning: If a stratum has one sampling unit. It is centred at the mean of all units.

        Examples:
            >>> import ppojax
            >>> trial = {"tx": [0, 0, 0, 1, 1, 1], "y": [0, 1, 2] * 2, "count": [20, 15, 5, 10, 15, 15]}
            >>> model = ppojax.fit("y ~ tx", trial, weights="count")
            >>> print(model.robust().se.beta.round(3))
            [0.433]
        """
        require_support(Operation.SANDWICH, self._sample.features)
        clusters, survey_strata = read_sampling_design(self._sample, cluster, strata)
        return Model.from_covariance(Sandwich(self._fitted_model, clusters, strata=survey_strata))

    def bootstrap(
        self,
        replicates: int = 2000,
        *,
        seed: int = 0,
        cluster: RowValues | None = None,
        strata: RowValues | None = None,
    ) -> Model:
        """Replace the covariance with that of nonparametric bootstrap refits.

        A resample in which a coefficient has no finite estimate is refitted with its weights moved half as far from
        the sample's, and its change is doubled (Fay's method). A warning reports such resamples.

        Args:
            replicates: The number of resamples, at least 2.
            seed: The seed of the resampling.
            cluster: A column name, or a label for each row of the fitted table, to resample whole clusters. With
                random effects the default is the outermost grouping.
            strata: The strata of a survey, as in `robust`, to resample within them by Rao and Wu's method.

        Returns:
            A model with the same estimates, whose `se`, summary, Wald tests and estimands use the bootstrap. Its
            `covariance.draws` is a `BatchFit` of the refits, and `covariance.failures` counts those without a finite
            estimate.

        Raises:
            ValueError: As for `robust`, if `replicates` exceeds the size limits, or if frequency weights are not whole
                numbers in a model that has random effects or no `cluster`.
        """
        require_support(Operation.BOOTSTRAP, self._sample.features)
        clusters, survey_strata = read_sampling_design(self._sample, cluster, strata)
        self.fit.verify_result()
        covariance = run_bootstrap(self._fitted_model, replicates, seed, clusters, survey_strata)
        if covariance.failures and self.status != Status.SEPARATED:
            message = f"{covariance.name}; the standard errors of the slopes that diverged there are approximate"
            warnings.warn(message, stacklevel=2)
        return Model.from_covariance(covariance)

    def posterior(
        self,
        draws: int = 4000,
        seed: int = 0,
        *,
        concentration: ArrayLike | None = None,
        sd_scale: GroupingValues | None = None,
        correlation_shape: GroupingValues | None = None,
        log_scale_sd: float | None = None,
    ) -> Posterior:
        """Draw from the posterior distribution, by importance sampling or else by the No-U-Turn sampler.

        The slopes have the priors that were given to `ppojax.fit`, and otherwise flat ones. The level probabilities at
        the means of the predictors have a Dirichlet prior. There is no mass where the cumulative curves cross. A
        warning reports chains that miss their convergence criteria.

        Args:
            draws: The number of draws, from 2 to 1,000,000.
            seed: The seed of the sampler.
            concentration: The Dirichlet parameter, in observations: a positive number, or one for each of the K
                levels. The default is 1. It is required if Y has over 20 levels and under 4 observations a level.
            sd_scale: The scale of the half-normal prior of the SD that a random effect, or a block of correlated ones,
                adds to the linear predictor. A number, or a dict by the name of the grouping. The default is 2.5.
            correlation_shape: The parameter of the LKJ prior of the correlations of the standardised random effects,
                in the same form. The default of 1 is uniform, and larger values favour correlations near 0.
            log_scale_sd: The SD of the normal prior of a slope of the log scale, per SD of its predictor. The default
                is 1.

        Returns:
            A `Posterior`, which holds the draws and gives every estimand.

        Raises:
            ValueError: If the posterior is improper, the sampler does not converge, an argument is invalid or does not
                apply to the model, or the model has bias reduction or a covariance that is not model-based.
        """
        self.fit.verify_result()
        priors = read_posterior_priors(self._sample, concentration, log_scale_sd, sd_scale, correlation_shape)
        covariance = sample_posterior(self.covariance, draws, seed, priors)
        if covariance.posterior_sample.warning:
            warnings.warn(covariance.posterior_sample.warning, stacklevel=2)
        return Posterior.from_covariance(covariance)

    def test(self, terms: ColumnNames | None = None, method: ColumnNames | None = None) -> pd.DataFrame:
        """Test that variables or terms have no effect.

        A variable is tested together with every term that contains it, so no reference level or origin changes the
        result. Its nonlinear part, each interaction, each scale term, each random slope and each grouping get tests of
        their own. With few groups, a term that varies only between them or has a random slope gets an F reference.

        Args:
            terms: A name or several, of variables, terms or groupings in the formula. By default, all.
            method: "wald", "score" or "lr" (likelihood ratio), or a list of them. By default, all that apply.

        Returns:
            A row for each hypothesis and method. The columns are `term` ("(all)" for the joint test), `method`,
            `chi2`, `df`, `denominator_df` and `f` (only if the reference distribution is F), `p`, and `note` (only if a
            p-value is withheld, with the reason).

        Raises:
            TypeError: If `terms` is not a name or a list of names.
            ValueError: If a name or a method is unknown, or the method does not apply. "score" and "lr" need the
                model-based covariance, without a prior or bias reduction.

        Examples:
            >>> import ppojax
            >>> trial = {"tx": [0, 0, 0, 1, 1, 1], "y": [0, 1, 2] * 2, "count": [20, 15, 5, 10, 15, 15]}
            >>> model = ppojax.fit("y ~ tx", trial, weights="count")
            >>> model.test(method=["wald", "lr"]).round(3)
              term method   chi2  df      p
            0   tx   wald  7.932   1  0.005
            1   tx     lr  8.297   1  0.004
        """
        names = None if terms is None else read_names(self._sample.design, terms)
        self.fit.verify_result()
        return run_term_tests(self.covariance, names, method)

    def compare(self, other: Model) -> pd.DataFrame:
        """Run the likelihood-ratio test between this model and a nested one.

        If one has fewer random effects, the reference is a mixture of chi-square distributions. If only one uses the
        Laplace approximation, the other is refitted with it.

        Args:
            other: A model of the same rows, weights, link and family. Either model may be the larger one. They may
                differ in their terms, their scores, their random effects and the structure of their thresholds.

        Returns:
            One row, with the columns `term` ("difference"), `method` ("lr"), `chi2`, `df`, `denominator_df` and `f`
            (only if the reference distribution is F), `p`, and `note` (only if the p-value is withheld).

        Raises:
            ValueError: If the models differ in their data or are not nested, or if either has a prior, bias reduction
                or a covariance that is not model-based.
        """
        require_lr_test(self.covariance)
        require_lr_test(other.covariance)
        self.fit.verify_result()
        other.fit.verify_result()
        return compare_nested_models(self._fitted_model, other._fitted_model)

    def po_test(self, varying: VaryingArgument | None = None, method: ColumnNames | None = None) -> pd.DataFrame:
        """Test proportional odds for each effect, and for all effects together.

        In another family than the cumulative one, the hypothesis is that the slopes are parallel within that family.

        If Y has too many levels for the alternative, or too sparse ones, it is first grouped into about ten. The other
        families keep the levels, and the alternative has one slope for each group.

        Args:
            varying: The terms to test and their alternatives, in the form that `ppojax.fit` takes: scores test a
                trend. By default every term is tested, against its scores in this model or else against free slopes.
            method: One or a list of "lr" (likelihood ratio), "score", "brant" (Brant's test on separate binary fits,
                for the cumulative family without censoring, a scale or crossed groupings), "wald", and "scale" (the
                likelihood-ratio test against a scale effect of the term). By default, those of the first three that
                apply, or "wald" if none does.

        Returns:
            A row for each effect and method. The columns are `term` ("(all)" for the joint test), `method`, `chi2`,
            `df`, `denominator_df` and `f` (only if the reference distribution is F), `p`, `ppo_status` (the status of
            the alternative's fit, or "not fitted"), and `note` (only if a p-value is withheld, with the reason).

        Raises:
            ValueError: If Y has two levels, the model has a prior, there is no term to test, or the method is unknown
                or does not apply.
        """
        alternatives = read_alternatives(self.specification, varying)
        self.fit.verify_result()
        return run_proportional_odds_tests(self.covariance, alternatives, method)

    def po_impact(self, at: TableLike = None, varying: VaryingArgument | None = None) -> pd.DataFrame:
        """Show how much the fitted probabilities depend on the assumption of proportional odds.

        Args:
            at: A table or a dict of predictor values, with a setting in each row. The predictors that it omits (by
                default, all) are averaged over the sample.
            varying: The terms that vary in the partial model, in the form that `ppojax.fit` takes. By default, those
                that vary in this model, or if there are none, free slopes for every term.

        Returns:
            A row for each model, setting and level. Many levels are grouped, and a group is named by its lowest
            level. The columns are those of `at`, `model` ("po" for proportional odds, "ppo" for the partial model,
            "separate" for a binary fit at each cutpoint, unless the model has censoring or a scale), `level`,
            `probability` (P(Y = level)), `exceedance` (P(Y >= level)), and `note` (only if a value is NaN, as when the
            separate fits cross).

        Raises:
            ValueError: If `at` or `varying` is invalid.
        """
        if varying is None:
            alternatives = dict(self.specification.varying) or dict.fromkeys(self.specification.terms)
        else:
            alternatives = read_varying(self._sample, varying)
        self.fit.verify_result()
        return build_impact_table(self.specification, alternatives, at)

    def predict(self, frame: TableLike) -> np.ndarray:
        """Compute the probability of each level of Y for new rows.

        With random effects, a row that names a group gets that group's estimated effects. It is averaged over the
        distribution of any others.

        Args:
            frame: A pandas, polars or Arrow table, or a dict of arrays, with every predictor of the model. A dict
                whose lists differ in length is a grid, with the rows of `ppojax.expand_grid`.

        Returns:
            A (rows, K) array, with its columns in the order of `levels`. A row with a missing value is NaN.

        Raises:
            ValueError: If a predictor is absent or has a level that the fit did not see, if a row is in an empty cell
                of an interaction, or if the cumulative curves cross at a row.

        Examples:
            >>> import ppojax
            >>> trial = {"tx": [0, 0, 0, 1, 1, 1], "y": [0, 1, 2] * 2, "count": [20, 15, 5, 10, 15, 15]}
            >>> model = ppojax.fit("y ~ tx", trial, weights="count")
            >>> model.predict({"tx": [0, 1]}).round(3)
            array([[0.51 , 0.347, 0.143],
                   [0.234, 0.404, 0.362]])
        """
        return predict_probabilities(self._fitted_model, read_table_or_grid(frame))

    def residuals(self) -> pd.Series:
        """Compute the probability-scale residuals P(Y < y) - P(Y > y) of Li and Shepherd (2012).

        For a censored row, y is its range. With random effects, they are conditional on the groups' effects.

        Returns:
            A value between -1 and 1 for each row of the fitted table, with its index. Dropped rows are NaN.
        """
        return compute_residuals(self._fitted_model)

    def validate(
        self, replicates: int = 200, *, level: LevelValues = None, seed: int = 0, cluster: RowValues | None = None
    ) -> Validation:
        """Estimate how well the model predicts new data, by Efron's bootstrap correction for optimism.

        Args:
            replicates: The number of resamples, at least 2.
            level: The value of Y that defines the event Y >= level, for the Brier score and the calibration curve. By
                default, the median.
            seed: The seed of the resampling.
            cluster: A column name, or a label for each row of the fitted table, to resample whole clusters. By
                default, the clusters of this model's covariance, or else the groups of the outermost grouping.

        Returns:
            A `Validation`, with the tables `indexes` and `calibration`. `plots.calibration` draws it.

        Raises:
            ValueError: If the model has crossed groupings, no terms or no finite estimates, if the event always or
                never occurs, or if over 10% of the refits have no finite estimate.
        """
        require_support(Operation.VALIDATION, self._sample.features)
        clusters = self.covariance.clusters
        if cluster is not None or clusters is None:
            clusters = read_clusters(self._sample, cluster)
        self.fit.verify_result()
        return validate_model(self._fitted_model, replicates, seed, level, clusters)

    def crossings(self, frame: TableLike) -> pd.DataFrame:
        """Find the rows at which the cumulative curves cross, so that a level would have a negative probability.

        That can occur only with varying slopes, outside the fitted rows and the `domain`.

        Args:
            frame: A pandas, polars or Arrow table, or a dict of arrays, with every predictor of the model.

        Returns:
            A row for each crossing. The columns are `row` (the index in `frame`), `level` (whose probability would be
            negative) and `violation` (the size of the crossing, on the scale of the link).

        Raises:
            ValueError: If a predictor is absent, or has a level that the fit did not see.
        """
        return find_crossings(self._fitted_model, convert_to_frame(frame))

    def admissible_interval(self) -> tuple[float, float]:
        """Compute the range of the one varying column on which the cumulative curves are ordered.

        Returns:
            The lower and the upper end, in the units of that column. Either may be infinite. Both are NaN if there is
            no such range.

        Raises:
            ValueError: If the model does not have exactly one varying column.
        """
        return compute_admissible_interval(self._fitted_model)

    def active_constraints(self) -> pd.DataFrame:
        """List where an order constraint fixes the probability of a level at 0, as in a fit with status BOUNDARY.

        Returns:
            A row for each such level and vertex of the convex hull of the data and the `domain`. The columns are
            `level`, and the values of the columns in `z_names` at the vertex. It is empty if no constraint is active.
        """
        return find_active_constraints(self._fitted_model)
