"""`Summary`: a fit on one screen, as data, text and HTML."""

import dataclasses
import html
import itertools
from typing import Any

import numpy as np
import pandas as pd

from ppojax.analysis.data.formatting import format_value
from ppojax.analysis.reports.text_tables import TextTable, format_estimate, format_fixed, format_number, format_p_value

MAX_PRINTED_CUTPOINTS = 12  # with more, the summary shows only a selection

_TEST_NAMES = {"lr": "LR", "score": "Score", "wald": "Wald"}


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """The result of `summary`. It prints as text, and displays as HTML in a notebook.

    If there are more than 12 cutpoints, the tables hold only about five, at evenly spaced quantiles of Y. The
    `summary` methods of `Pooled` and `Posterior` say how their results differ from that of a `Model`.

    Attributes:
        formula: The formula of the model.
        response: The name of Y.
        link: The name of the link function.
        family: The name of the family.
        status: The name of the fit's status, followed by its causes and any other limitations.
        covariance: A description of the covariance.
        confidence: The coverage of the intervals.
        counts: The weighted count of each level, indexed by the levels. With censoring, it is Turnbull's estimate.
        statistics: A dict with these entries. One that does not apply is NaN.

            - `n`: the sum of the weights. `censored`: that of the censored rows.
            - `rows`, `dropped_rows`: the numbers of rows fitted, and dropped for a missing value.
            - `distinct_y`, `median_y`: the number of observed levels, and the median level.
            - `effective_n`: Whitehead's effective sample size, which allows for ties in Y.
            - `loglik`, `aic`, `bic`: the log-likelihood and the information criteria.
            - `max_gradient`: the largest absolute gradient before the solver's last step, in its coordinates.
            - `df`, `lr_chi2`, `lr_p`: the likelihood-ratio test that all slopes are 0.
            - `lr_denominator_df`, `lr_f`, and the same for the other tests: the F reference and the F ratio. Present
              only with such a reference, as with few groups.
            - `score_chi2`, `score_p`: the score test.
            - `wald_chi2`, `wald_p`, `wald_denominator_df`: the Wald test. Present only with clusters, sampling
              weights, a prior or bias reduction, which leave the other tests without p-values.
            - `r2`: Nagelkerke's R2.
            - `r2_adjusted`, `r2_adjusted_effective`: Cox and Snell's R2, adjusted for `df`, at the sample sizes `n`
              and `effective_n`.
            - `rho`, `dxy`: Spearman's and Somers' rank correlations of Y with the linear predictor at the median.
              With censoring, `rho` is NaN and `dxy` compares the rows whose ranges do not overlap.
            - `median_probability_distance`: the mean over the rows of |P(Y >= median) - 1/2|.
        coefficients: The table of `Model.coefficients`, with the thresholds.
        odds_ratios: The table of `Model.odds_ratios`. None under another link than the logit, or with scale effects.
        notes: The reason for each missing value in the printed tables.
    """

    formula: str
    response: str
    link: str
    family: str
    status: str
    covariance: str
    confidence: float
    counts: pd.Series
    statistics: dict[str, Any]
    coefficients: pd.DataFrame
    odds_ratios: pd.DataFrame | None
    notes: list[str]
    _model_description: list[str]  # lines
    _coefficient_labels: list[str]
    _median_bounds: tuple[float, float] | None = None  # if censoring leaves the median inside an interval

    def _format_median(self) -> str:
        if self._median_bounds is None:
            return format_value(self.statistics["median_y"])
        low, high = self._median_bounds
        if np.isinf(low) and np.isinf(high):
            return "unknown"
        if np.isinf(high):
            return f">= {format_value(low)}"
        if np.isinf(low):
            return f"<= {format_value(high)}"
        return f"between {format_value(low)} and {format_value(high)}"

    def _format_level_counts(self) -> str:
        levels = self.counts.index
        if len(levels) - 1 > MAX_PRINTED_CUTPOINTS:
            level_range = f"from {format_value(levels[0])} to {format_value(levels[-1])}"
            text = f"{len(levels):,}, {level_range}; some cutpoints are shown"
        else:
            text = ", ".join(f"{format_value(level)}: {round(count, 2):,.10g}" for level, count in self.counts.items())
        censored_count = self.statistics["censored"]
        if censored_count:
            text += f"; {censored_count:,.10g} censored, so counts and the median are Turnbull's estimates"
        return text

    def _format_heading(self) -> list[str]:
        statistics = self.statistics
        sample_line = (
            f"Obs {statistics['n']:,.10g} in {statistics['rows']:,} rows "
            f"({statistics['dropped_rows']:,} dropped for missing values); "
            f"distinct Y {statistics['distinct_y']:,}; median {self._format_median()}"
        )
        return [
            f"Ordinal regression: {self.formula}",
            *self._model_description,
            f"Status: {self.status}",
            sample_line,
            f"Levels: {self._format_level_counts()}",
            f"Covariance: {self.covariance}",
        ]

    def _format_test_column(self) -> list[str]:
        statistics = self.statistics
        methods = [method for method in _TEST_NAMES if f"{method}_p" in statistics]
        cells = []
        for method in select_printed_tests(methods):
            denominator_df = statistics.get(f"{method}_denominator_df", np.inf)
            df_text = str(statistics["df"])
            if np.isfinite(denominator_df):
                df_text = f"F {format_fixed(statistics[f'{method}_f'], 2)} on {df_text} and {denominator_df:.1f}"
            cells.append(f"{_TEST_NAMES[method]} chi2 {format_fixed(statistics[f'{method}_chi2'], 2)}")
            cells.append(f"  {df_text} df, p {format_p_value(statistics[f'{method}_p'])}")
        return cells

    def _format_discrimination_column(self) -> list[str]:
        statistics = self.statistics
        df = statistics["df"]
        cells = [
            f"R2 {statistics['r2']:.3f}",
            f"R2({df}, {statistics['n']:.10g}) {statistics['r2_adjusted']:.3f}",
            f"R2({df}, {statistics['effective_n']:.1f}) {statistics['r2_adjusted_effective']:.3f}",
        ]
        if not statistics["censored"]:
            cells.append(f"rho {format_fixed(statistics['rho'], 3)}")
        cells.append(f"Dxy {format_fixed(statistics['dxy'], 3)}")
        cells.append(f"|P(Y >= median) - 1/2| {format_fixed(statistics['median_probability_distance'], 3)}")
        return cells

    def _format_fit_column(self) -> list[str]:
        statistics = self.statistics
        criteria = [f"{key.upper()} {statistics[key]:.2f}" for key in ("aic", "bic") if not np.isnan(statistics[key])]
        return [
            f"log-likelihood {statistics['loglik']:.3f}",
            *criteria,
            f"max |gradient| {statistics['max_gradient']:.0e}",
        ]

    def _build_statistics_table(self) -> TextTable:
        columns = (self._format_test_column(), self._format_discrimination_column(), self._format_fit_column())
        rows = [list(row) for row in itertools.zip_longest(*columns, fillvalue="")]
        return TextTable(header=["Tests of all slopes", "Discrimination", "Fit"], rows=rows, is_numeric=False)

    @property
    def _interval_header(self) -> list[str]:
        return [f"{100 * self.confidence:.4g}% lower", "upper"]

    def _build_coefficient_table(self) -> TextTable:
        has_df = "df" in self.coefficients
        rows = []
        for label, row in zip(self._coefficient_labels, self.coefficients.itertuples()):
            cells = [label, format_estimate(row.estimate), format_number(row.se), format_fixed(row.z, 2)]
            if has_df:
                cells.append(format_fixed(row.df if np.isfinite(row.se) else np.nan, 1))
            rows.append([*cells, format_p_value(row.p), format_number(row.lower), format_number(row.upper)])
        statistic_header = ["Wald t", "df"] if has_df else ["Wald z"]
        return TextTable(header=["", "estimate", "SE", *statistic_header, "p", *self._interval_header], rows=rows)

    def _build_odds_ratio_tables(self) -> list[TextTable]:
        """Return the table of odds ratios, or none if it would be empty."""
        if self.odds_ratios is None or not len(self.odds_ratios):
            return []
        rows = []
        for row in self.odds_ratios.itertuples():
            label = f"{row.name} (at {row.at})" if row.at else row.name
            limits = [format_number(row.lower), format_number(row.upper)]
            rows.append([label, row.odds_of, format_estimate(row.odds_ratio), *limits])
        return [TextTable(header=["", "odds of", "odds ratio", *self._interval_header], rows=rows)]

    def _build_tables(self) -> list[TextTable]:
        return [self._build_statistics_table(), self._build_coefficient_table(), *self._build_odds_ratio_tables()]

    def __repr__(self) -> str:
        paragraphs = [self._format_heading(), *(table.format_lines() for table in self._build_tables())]
        if self.notes:
            paragraphs.append(self.notes)
        return "\n\n".join("\n".join(lines) for lines in paragraphs)

    def _repr_html_(self) -> str:
        heading = "<br>".join(map(html.escape, self._format_heading()))
        tables = "".join(table.format_html() for table in self._build_tables())
        notes = "<br>".join(map(html.escape, self.notes))
        # The classes keep notebooks from reading dollar signs in labels as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore"><p>{heading}</p>{tables}<p>{notes}</p></div>'


def select_printed_tests(methods: list[str]) -> list[str]:
    """Return the methods whose tests are printed. The Wald test is run only if the others are invalid."""
    return ["wald"] if "wald" in methods else methods
