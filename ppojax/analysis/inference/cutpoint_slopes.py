"""Estimates of one column's slope at each cutpoint, which do not assume that those slopes are equal."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from ppojax.analysis.data.design import Design
from ppojax.analysis.fitted_model import FittedModel, fit_model
from ppojax.analysis.inference.coefficients import build_coefficient_table
from ppojax.analysis.inference.covariance import Covariance
from ppojax.analysis.inference.level_grouping import group_levels, select_coarse_cutpoints
from ppojax.analysis.inference.parameters import list_column_parameters
from ppojax.analysis.inference.restrictions import find_containing_terms
from ppojax.analysis.inference.separate_fits import SeparateFits, has_separate_fits
from ppojax.analysis.specification import ModelSpecification
from ppojax.core import Status


class CutpointSlopes(NamedTuple):
    """The result of `estimate_cutpoint_slopes`."""

    cutpoints: np.ndarray  # indices among the sample's cutpoints
    estimates: np.ndarray  # (cutpoints, 3): the slope, and the lower and upper limits of its interval


def _find_column(design: Design, name: str) -> tuple[str, int]:
    """Return the term and the index of the column with this `name`."""
    column = design.column_names.index(name)
    return next(term for term, columns in design.term_columns.items() if column in columns), column


def estimate_column_slope(
    covariance: Covariance, model: FittedModel, name: str, confidence: float, cutpoints: np.ndarray | None = None
) -> np.ndarray:
    """Return the slope of the column `name` in `model` and its limits, by this kind of `covariance`.

    The result has three columns. It has one row, or if the slope varies, a row for each of the `cutpoints`.
    """
    term, column = _find_column(model.sample.design, name)
    parameters = list_column_parameters(model.specification, term, column, cutpoints)
    table = build_coefficient_table(covariance.apply_to_model(model), parameters, confidence, "wald")
    return table[["estimate", "lower", "upper"]].to_numpy()


def _list_interacting_terms(specification: ModelSpecification, term: str) -> list[str]:
    """Return the terms that contain the variables of `term`, with every term that those contain."""
    design = specification.sample.design
    containing_terms = find_containing_terms(specification, design.get_variables([term]))
    variables = set(design.get_variables(containing_terms))
    return [other for other in specification.terms if set(design.get_variables([other])) <= variables]


def _estimate_free_slopes(covariance: Covariance, name: str, confidence: float) -> CutpointSlopes:
    """Return the slopes from the model in which the term of the column `name`, with its interactions, varies freely."""
    specification = covariance.fitted_model.specification
    term, _ = _find_column(specification.sample.design, name)
    grouped, free_terms = group_levels(specification, dict.fromkeys(_list_interacting_terms(specification, term)))
    free_model = fit_model(grouped.replace_varying({**grouped.varying, **free_terms}))
    if free_model.fit.status == Status.SINGULAR:
        raise ValueError(f"the data do not identify free slopes of {term} beside the scale effects; fit without scale")
    cutpoints = select_coarse_cutpoints(grouped.sample, [])
    estimates = estimate_column_slope(covariance, free_model, name, confidence, cutpoints)
    # A group of levels is labelled by its lowest level, which is just above its cutpoint.
    codes_above = pd.Index(specification.sample.levels).get_indexer(grouped.sample.levels[cutpoints + 1])
    return CutpointSlopes(codes_above - 1, estimates)


def estimate_cutpoint_slopes(covariance: Covariance, name: str, confidence: float) -> CutpointSlopes:
    """Return the slopes of the column `name` in the separate binary fits, or without those, its free slopes.

    Raises:
        ValueError: If the free slopes are not identified.
    """
    sample = covariance.fitted_model.sample
    if not has_separate_fits(sample):
        return _estimate_free_slopes(covariance, name, confidence)
    separate_fits = SeparateFits.from_sample(sample)
    rows = [estimate_column_slope(covariance, model, name, confidence) for model in separate_fits.conditional_models]
    return CutpointSlopes(separate_fits.cutpoints, np.vstack(rows))
