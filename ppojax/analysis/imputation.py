"""`pool`, which fits multiply imputed data, and its result `Pooled`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ppojax.analysis.argument_types import ColumnNames, LevelValues, RowValues, TableLike, VaryingArgument
from ppojax.analysis.data.columns import convert_to_frame, read_row_values
from ppojax.analysis.data.grids import read_table_or_grid
from ppojax.analysis.data.group_identifiability import check_identifiability
from ppojax.analysis.data.sample import Sample
from ppojax.analysis.data.sample_reader import read_sample
from ppojax.analysis.data.scores import read_names
from ppojax.analysis.fitting import fit_sample
from ppojax.analysis.inference.po_tests import read_alternatives, run_proportional_odds_tests
from ppojax.analysis.inference.pooling import Imputations
from ppojax.analysis.inference.terms import run_term_tests
from ppojax.analysis.model import Model
from ppojax.analysis.reports.pooled_summary import build_pooled_summary
from ppojax.analysis.reports.pooled_validation import average_validations
from ppojax.analysis.reports.summary import Summary
from ppojax.analysis.reports.validation import Validation
from ppojax.analysis.results_base import ResultsBase
from ppojax.core import ThresholdStructure


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Pooled(ResultsBase):
    """Fits to several imputed data sets, combined by Rubin's rules. `ppojax.pool` creates it.

    It has the same coefficient tables and estimands as a `Model`. Their intervals use a t distribution with Barnard
    and Rubin's degrees of freedom, and ratios are pooled on the log scale.

    Attributes:
        models: The separate `Model` of each data set.
        covariance: The pooled covariance that the intervals use.
    """

    covariance: Imputations

    def __repr__(self) -> str:
        return f"<Pooled {self._sample.formula}: {self.covariance.name}>"

    @property
    def models(self) -> list[Model]:
        """The model of each imputed data set, in the order of `frames`."""
        return [Model.from_covariance(covariance) for covariance in self.covariance.member_covariances]

    def summary(self, confidence: float = 0.95) -> Summary:
        """Summarise the fits: their statuses, the test of all slopes, indexes, coefficients and odds ratios.

        Args:
            confidence: The coverage of the intervals, between 0 and 1.

        Returns:
            A `Summary`. Its test is the pooled Wald test. Its counts, indexes and log-likelihood are means over the
            data sets, and `aic` and `bic` are NaN.

        Raises:
            ValueError: If `confidence` is out of range.
        """
        return build_pooled_summary(self.covariance, confidence)

    def robust(self, cluster: RowValues | None = None, *, strata: RowValues | None = None) -> Pooled:
        """Replace the covariance within each imputation with the sandwich estimate.

        Args:
            cluster: A column name, or a label for each row of one data set. By default the rows are independent.
            strata: The strata of a survey, in the same form. See `Model.robust`.

        Returns:
            The pooled results of `Model.robust` for each data set.

        Raises:
            ValueError: As for `Model.robust`.
        """
        return _pool_models([model.robust(cluster, strata=strata) for model in self.models])

    def test(self, terms: ColumnNames | None = None, method: ColumnNames | None = None) -> pd.DataFrame:
        """Test that variables or terms have no effect, by the pooled Wald test D1 (Li, Raghunathan and Rubin 1991).

        The hypotheses are those of `Model.test`. The test of one slope has the p-value of its coefficient.

        Args:
            terms: A name or several, of variables or of terms in the formula. By default, all.
            method: "wald", which is the default and the only method that applies.

        Returns:
            A row for each hypothesis. The columns are `term` ("(all)" for the joint test), `method`, `chi2`, `df`,
            `denominator_df`, the F ratio `f`, `p`, and `note` (only if a p-value is withheld).

        Raises:
            TypeError: If `terms` is not a name or a list of names.
            ValueError: If a name is unknown, or `method` is not "wald".
        """
        names = None if terms is None else read_names(self._sample.design, terms)
        return run_term_tests(self.covariance, names, method)

    def po_test(self, varying: VaryingArgument | None = None, method: ColumnNames | None = None) -> pd.DataFrame:
        """Test proportional odds for each effect and for all together, by the pooled Wald test D1.

        The hypotheses are those of `Model.po_test`, and each alternative is fitted to every data set. If Y needs
        grouping, the groups of the first data set are used for all.

        Args:
            varying: The terms to test and their alternatives, as in `Model.po_test`.
            method: "wald", which is the default and the only method that applies.

        Returns:
            A row for each effect, with the columns of `test` and `ppo_status` (the worst status of the alternative's
            fits).

        Raises:
            ValueError: As for `Model.po_test`, or if `method` is not "wald".
        """
        return run_proportional_odds_tests(self.covariance, read_alternatives(self.specification, varying), method)

    def predict(self, frame: TableLike) -> np.ndarray:
        """Compute the probability of each level of Y for new rows: the mean of `Model.predict` over the data sets.

        Args:
            frame: A pandas, polars or Arrow table, or a dict of arrays, with every predictor of the model.

        Returns:
            A (rows, K) array, with its columns in the order of `levels`. A row with a missing value is NaN.

        Raises:
            ValueError: As for `Model.predict`.
        """
        table = read_table_or_grid(frame)
        return np.mean([model.predict(table) for model in self.models], axis=0)

    def validate(
        self, replicates: int = 200, *, level: LevelValues = None, seed: int = 0, cluster: RowValues | None = None
    ) -> Validation:
        """Estimate how well the model predicts new, complete rows: the mean of `Model.validate` over the data sets.

        The resamples are not imputed again, so the correction leaves out any optimism of the imputation model.

        Args:
            replicates: The number of resamples of each data set, at least 2.
            level: The value of Y that defines the event Y >= level. By default, the median of all the data sets.
            seed: The seed of the resampling. Each data set gets its own resamples.
            cluster: As in `Model.validate`, for the rows of one data set.

        Returns:
            A `Validation`. Its `replicates` counts the refits of all the data sets, and its calibration curve covers
            the predictions that they have in common.

        Raises:
            ValueError: As for `Model.validate`.
        """
        stacked_sample = self._sample.stacked_sample
        assert stacked_sample is not None
        if level is None:
            level = stacked_sample.levels[stacked_sample.median_cutpoint + 1]
        seeds = np.random.SeedSequence(seed).generate_state(len(self.covariance.members)).tolist()
        validations = [
            model.validate(replicates, level=level, seed=model_seed, cluster=cluster)
            for model, model_seed in zip(self.models, seeds)
        ]
        return average_validations(validations)


def _pool_models(models: list[Model]) -> Pooled:
    covariances = [model.covariance for model in models]
    first = covariances[0]
    return Pooled.from_covariance(Imputations(first.fitted_model, first.clusters, member_covariances=covariances))


def _extract_imputation(stacked_sample: Sample, frame: pd.DataFrame, index: int) -> Sample:
    """Return the sample of `frame`, the imputation at `index`, with the encoding of the stacked imputations."""
    frame_start = index * len(frame)
    fitted_row_mask = stacked_sample.fitted_row_mask[frame_start : frame_start + len(frame)]
    sample_start = stacked_sample.fitted_row_mask[:frame_start].sum()
    row_slice = slice(sample_start, sample_start + fitted_row_mask.sum())

    predictor_frame = stacked_sample.design.predictor_frame[row_slice].reset_index(drop=True)
    groupings = tuple(groups.select_rows(row_slice) for groups in stacked_sample.groupings)
    if groupings:  # stacking repeats every group's rows, so the stacked sample passes where one imputation may not
        check_identifiability(groupings, stacked_sample.rows.weights[row_slice])
    return dataclasses.replace(
        stacked_sample,
        rows=stacked_sample.rows.map_fields(lambda values: values[row_slice]),
        design=dataclasses.replace(stacked_sample.design, predictor_frame=predictor_frame),
        groupings=groupings,
        source_frame=frame,
        fitted_row_mask=fitted_row_mask,
        dropped_row_count=int(np.count_nonzero(~fitted_row_mask)),
        stacked_sample=stacked_sample,
    )


def _read_frames(frames: Sequence[TableLike]) -> list[pd.DataFrame]:
    if not isinstance(frames, list | tuple) or len(frames) < 2:
        raise ValueError("frames must be a list of two or more completed data frames")
    tables = [convert_to_frame(frame) for frame in frames]
    row_counts = {len(table) for table in tables}
    column_names = {tuple(sorted(map(str, table))) for table in tables}
    if len(row_counts) > 1 or len(column_names) > 1:
        raise ValueError("the completed frames must have the same rows and columns")
    return tables


def _check_imputed(stacked_sample: Sample, tables: list[pd.DataFrame]) -> None:
    """Raise ValueError if the tables are copies of one table that has missing values."""
    columns = stacked_sample.used_columns
    if stacked_sample.dropped_row_count and all(table[columns].equals(tables[0][columns]) for table in tables):
        raise ValueError("the frames are all the same and still have missing values; impute them first")


def pool(
    formula: str,
    frames: Sequence[TableLike],
    varying: VaryingArgument | None = None,
    weights: RowValues | None = None,
    levels: LevelValues = None,
    link: str = "logit",
    *,
    family: str = "cumulative",
    threshold_structure: ThresholdStructure = "flexible",
    weight_kind: str | None = None,
    scale: str | None = None,
    **options: Any,
) -> Pooled:
    """Fit a model to each of several imputed data sets, and combine the fits by Rubin's rules.

    Spline knots, factor levels and the typical values of the predictors come from all the data sets together, so the
    coefficients mean the same in each. Impute with any tool, and include Y in the imputation model.

    Args:
        formula: The model, as in `ppojax.fit`.
        frames: A list of two or more completed tables, with the same rows and columns.
        varying: The terms whose slopes vary by cutpoint, as in `ppojax.fit`.
        weights: A column name, or a number for each row of one table.
        levels: The K levels of Y, from lowest to highest. They are required for text.
        link: "logit", "probit", "cloglog", "loglog" or "cauchit".
        family: "cumulative", "continuation_ratio" or "adjacent_category", as in `ppojax.fit`.
        threshold_structure: "flexible", "equidistant", "symmetric" or a (K-1, m) basis, as in `ppojax.fit`.
        weight_kind: "frequency", "sampling" or "group", as in `ppojax.fit`.
        scale: A formula for the log of the scale, such as ``"~ tx"``.
        **options: `prior`, `bias_reduction`, `domain`, `method` or `quadrature_nodes`, as in `ppojax.fit`.

    Returns:
        A `Pooled`, with a summary, estimands, predictions and Wald tests. Its `models` are the separate fits.

    Raises:
        ValueError: As for `ppojax.fit`, or if there are fewer than two tables, they differ in their shape, their
            complete rows or their empty cells, or they have not been imputed.

    Examples:
        >>> import ppojax
        >>> observed = {"tx": [0, 0, 0, 1, 1, 1], "count": [20, 15, 5, 10, 15, 15]}
        >>> frames = [observed | {"y": [0, 1, imputed, 0, 1, 2]} for imputed in (2, 1, 2)]
        >>> pooled = ppojax.pool("y ~ tx", frames, weights="count")
        >>> pooled.coefficients()[["name", "estimate", "se", "df"]].round(2)
          name  estimate    se     df
        0   tx      1.38  0.54  14.43
    """
    tables = _read_frames(frames)
    if weights is not None and not isinstance(weights, str):
        weights = np.concatenate([read_row_values(table, "weights", weights) for table in tables])
    method = options.pop("method", "newton")
    stacked_table = pd.concat(tables, ignore_index=True)
    stacked_sample = read_sample(
        formula, stacked_table, weights, weight_kind, levels, link, method, scale, family, threshold_structure
    )
    _check_imputed(stacked_sample, tables)

    models = [
        fit_sample(_extract_imputation(stacked_sample, table, index), varying, **options)
        for index, table in enumerate(tables)
    ]
    signatures = {(model.dropped_rows, *model.x_names, *model.z_names) for model in models}
    if len(signatures) > 1:
        raise ValueError("the completed frames differ in which rows are complete, or in which cells are empty")
    return _pool_models(models)
