"""The summary of the fits to several imputed data sets."""

import collections
from typing import Any

import numpy as np

from ppojax.analysis.inference.hypotheses import flag_miscalibration
from ppojax.analysis.inference.pooling import Imputations
from ppojax.analysis.reports.indexes import (
    NullModel,
    compute_statistics,
    describe_sample,
    run_overall_tests,
    run_wald_test,
    tabulate_tests,
)
from ppojax.analysis.reports.marginal import MarginalDistribution, estimate_marginal
from ppojax.analysis.reports.statuses import explain_status
from ppojax.analysis.reports.summary import Summary
from ppojax.analysis.reports.summary_builder import assemble_summary, describe_model

_UNPOOLED_PREFIXES = ("lr_", "score_", "wald_", "median_y")  # of the statistics whose means have no meaning


def _describe_statuses(covariance: Imputations) -> str:
    members = covariance.members
    counts = collections.Counter(explain_status(member.fitted_model) for member in members)
    return "; ".join(f"in {count} of {len(members)} data sets, {status}" for status, count in counts.items())


def _average_statistics(covariance: Imputations, marginal: MarginalDistribution) -> dict[str, Any]:
    """Return the mean over the imputations of each descriptive statistic, at the median of `marginal`."""
    by_member = []
    for member in covariance.members:
        null_model = NullModel(member.fitted_model)
        tests = run_overall_tests(member, null_model)
        by_member.append(compute_statistics(member.fitted_model, tests, marginal, null_model.loglik))
    names = [name for name in by_member[0] if not name.startswith(_UNPOOLED_PREFIXES)]
    means = {name: float(np.mean([statistics[name] for statistics in by_member])) for name in names}
    max_gradient = np.max([statistics["max_gradient"] for statistics in by_member])
    return means | {"max_gradient": float(max_gradient), "aic": np.nan, "bic": np.nan}


def build_pooled_summary(covariance: Imputations, confidence: float) -> Summary:
    """Return the result of `Pooled.summary`."""
    specification = covariance.fitted_model.specification
    sample = specification.sample
    assert sample.stacked_sample is not None
    marginal = estimate_marginal(sample.stacked_sample)
    marginal = marginal._replace(counts=marginal.counts / len(covariance.members))

    null_specification = NullModel(covariance.fitted_model).specification
    tests = {"wald": flag_miscalibration(run_wald_test(covariance), "wald", null_specification, specification)}
    sample_statistics = describe_sample(sample, marginal)
    statistics = _average_statistics(covariance, marginal) | tabulate_tests(tests)
    statistics |= {name: sample_statistics[name] for name in ("rows", "dropped_rows", "median_y")}
    statistics["distinct_y"] = len(sample.stacked_sample.observed_cutpoints) + 1
    return assemble_summary(
        covariance,
        confidence,
        marginal,
        status=_describe_statuses(covariance),
        statistics=statistics,
        description=[
            *describe_model(specification),
            "Counts, indexes and the log-likelihood are means over the data sets",
        ],
        tests=tests,
    )
