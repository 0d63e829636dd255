"""The summary of a posterior, and the table of its sampler's diagnostics."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pandas as pd

from ppojax.analysis.inference import nan_notes
from ppojax.analysis.inference.coefficients import build_label_columns
from ppojax.analysis.inference.draws import Draws
from ppojax.analysis.inference.parameters import Parameter
from ppojax.analysis.reports.indexes import describe_sample
from ppojax.analysis.reports.marginal import estimate_marginal
from ppojax.analysis.reports.summary import Summary
from ppojax.analysis.reports.summary_builder import assemble_summary, describe_model, list_printed_parameters
from ppojax.analysis.reports.text_tables import TextTable, format_fixed, format_number
from ppojax.batch.chains import Diagnostics, diagnose_chains

_MIN_DRAWS_PER_CHAIN = 4
_NO_CHAINS = "importance sampling has no chains, and its effective sample size comes from its weights"
_SHORT_CHAINS = f"the diagnostics need {_MIN_DRAWS_PER_CHAIN} draws or more from each chain"
_CONSTANT = "the parameter is the same in every draw"


@dataclasses.dataclass(frozen=True, repr=False)
class _PosteriorSummary(Summary):
    """A `Summary` whose tables are those of a `Posterior`."""

    def _build_tables(self) -> list[TextTable]:
        return [self._build_coefficient_table(), *self._build_odds_ratio_tables()]

    def _build_coefficient_table(self) -> TextTable:
        header = ["", "mean", "SD", *self._interval_header, "P(> 0)", "R-hat", "bulk ESS", "tail ESS"]
        rows = []
        for label, row in zip(self._coefficient_labels, self.coefficients.itertuples()):
            values = map(format_number, (row.estimate, row.se, row.lower, row.upper))
            sizes = (format_fixed(size, 0) for size in (row.ess_bulk, row.ess_tail))
            rows.append([label, *values, format_fixed(row.p_above, 3), format_fixed(row.r_hat, 3), *sizes])
        return TextTable(header=header, rows=rows)


def build_diagnostic_table(posterior: Draws, parameters: Sequence[Parameter]) -> pd.DataFrame:
    """Return the table of `Posterior.diagnostics`, with a row for each of the `parameters`."""
    sample = posterior.posterior_sample
    values = sample.split_chains(posterior.evaluate_parameters(parameters))
    missing = np.full(len(parameters), np.nan)
    diagnostics = Diagnostics(r_hat=missing, ess_bulk=missing, ess_tail=missing)
    if sample.chain_count == 1:
        diagnostics = diagnostics._replace(ess_bulk=np.full(len(parameters), sample.effective_draws))
        note = _NO_CHAINS
    elif len(values) < _MIN_DRAWS_PER_CHAIN:
        note = _SHORT_CHAINS
    else:
        diagnostics = diagnose_chains(values)
        note = _CONSTANT
    labels = build_label_columns(posterior.fitted_model.sample.levels, parameters)
    table = pd.DataFrame(labels | diagnostics._asdict())
    return nan_notes.add_notes(table, np.where(np.isnan(diagnostics.r_hat), note, ""))


def _describe_sampler(posterior: Draws) -> str:
    sample = posterior.posterior_sample
    if sample.is_divergent is None:
        return "CONVERGED"
    if sample.warning:
        return f"NOT_CONVERGED: {sample.warning}"
    return f"CONVERGED in {sample.chain_count} chains, with {sample.is_divergent.sum():,} divergent transitions"


def build_posterior_summary(posterior: Draws, confidence: float) -> Summary:
    """Return the result of `Posterior.summary`."""
    specification = posterior.fitted_model.specification
    sample = specification.sample
    marginal = estimate_marginal(sample)
    summary = assemble_summary(
        posterior,
        confidence,
        marginal,
        status=_describe_sampler(posterior),
        statistics=describe_sample(sample, marginal),
        description=[*describe_model(specification, is_posterior=True), *posterior.priors.format_lines(sample)],
        summary_type=_PosteriorSummary,
    )
    diagnostics = build_diagnostic_table(posterior, list_printed_parameters(posterior))
    coefficients = summary.coefficients.join(diagnostics[list(Diagnostics._fields)])
    return dataclasses.replace(summary, coefficients=coefficients)
