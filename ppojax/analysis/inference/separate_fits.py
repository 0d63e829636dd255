"""A separate binary model at each cutpoint, which assumes nothing about how the slopes vary."""

import dataclasses
import functools

import numpy as np

from ppojax.analysis.data.sample import Sample
from ppojax.analysis.fitted_model import FittedModel, fit_models
from ppojax.analysis.inference.clusters import read_clusters
from ppojax.analysis.inference.covariance import Gradients, Linearization, Sandwich
from ppojax.analysis.inference.level_grouping import select_coarse_cutpoints
from ppojax.analysis.inference.parameters import build_gradients, list_slope_parameters
from ppojax.analysis.specification import ModelSpecification
from ppojax.batch.fitting import fit_batch
from ppojax.batch.links import evaluate_link
from ppojax.batch.results import BatchFit
from ppojax.core import Status


def _build_binary_model(sample: Sample, cutpoint: int) -> ModelSpecification:
    """Return the model, with every term, of whether Y is above `cutpoint`."""
    binary_sample = dataclasses.replace(
        sample.replace_rows(y=(sample.rows.y > cutpoint).astype(int)),
        levels=np.arange(2),
        method="newton",
        family="cumulative",
        threshold_structure="flexible",
    )
    return ModelSpecification(binary_sample, tuple(sample.design.term_columns), {})


def _mark_compared_levels(family: str, levels: np.ndarray, cutpoint: int) -> np.ndarray:
    """Return whether each of the level codes `levels` is in the comparison that `family` makes at `cutpoint`."""
    if family == "continuation_ratio":
        return levels >= cutpoint
    if family == "adjacent_category":
        return (levels == cutpoint) | (levels == cutpoint + 1)
    return np.ones(len(levels), bool)


def _build_slope_gradients(model: FittedModel, columns: list[int]) -> Gradients:
    """Return the gradients of a binary model's slopes of these `columns`."""
    slopes = list_slope_parameters(model.specification)
    return build_gradients(model.fit, [slopes[column] for column in columns])


def has_separate_fits(sample: Sample) -> bool:
    """Return whether the sample has a binary model at each cutpoint.

    A censored row has no binary outcome at the cutpoints within its range, and a binary outcome cannot separate a
    scale effect from a slope.
    """
    return sample.rows.high is None and sample.rows.s is None


@dataclasses.dataclass(frozen=True)
class SeparateFits:
    """The binary models of a sample for which `has_separate_fits`. Each kind of fit is computed when it is first read.

    Attributes:
        sample: The sample with its ordinal Y.
        cutpoints: The increasing indices of the cutpoints that have a model.
    """

    sample: Sample
    cutpoints: np.ndarray

    @staticmethod
    def from_sample(sample: Sample, scores: list[np.ndarray] | None = None) -> SeparateFits:
        """Choose the cutpoints. If Y has to be grouped, they include those at which the `scores` have steps."""
        return SeparateFits(sample, select_coarse_cutpoints(sample, scores or []))

    @functools.cached_property
    def models(self) -> list[FittedModel]:
        """For each cutpoint, the fitted model of whether Y is above it, from all the rows."""
        return fit_models([_build_binary_model(self.sample, cutpoint) for cutpoint in self.cutpoints])

    @functools.cached_property
    def conditional_models(self) -> list[FittedModel]:
        """As `models`, from only the rows that the sample's family compares at each cutpoint."""
        rows = self.sample.rows
        specifications = []
        for cutpoint in self.cutpoints:
            weights = rows.weights * _mark_compared_levels(self.sample.family, rows.y, cutpoint)
            specifications.append(_build_binary_model(self.sample.replace_rows(weights=weights), cutpoint))
        return fit_models(specifications)

    @functools.cached_property
    def _estimates(self) -> BatchFit:
        """The maximum-likelihood estimates of `models` as one batch, which costs about as much as one of them."""
        rows = self.sample.rows
        binary_y = (rows.y > self.cutpoints[:, None]).astype(np.int8)
        return fit_batch(
            binary_y,
            rows.x,
            weights=rows.weights,
            offset=rows.offset,
            n_levels=2,
            link=self.sample.link,
            progress=False,
        )

    @property
    def slopes(self) -> np.ndarray:
        """The (cutpoints, columns) maximum-likelihood estimates of `models`."""
        if self.sample.groupings:
            return np.array([model.fit.result.beta for model in self.models])
        return self._estimates.beta

    @functools.cached_property
    def _sandwiches(self) -> list[Sandwich]:
        """With hierarchical random effects, the covariance of each of the `models`, by groups."""
        clusters = read_clusters(self.sample, None)
        return [Sandwich(model, clusters) for model in self.models]

    def compute_covariance_df(self, columns: list[int]) -> float:
        """Return the degrees of freedom of `slope_covariance` in these columns. Without groups it is not estimated."""
        if not self.sample.groupings:
            return np.inf
        sandwich = self._sandwiches[len(self.cutpoints) // 2]
        reference = sandwich.compute_reference_distribution(_build_slope_gradients(sandwich.fitted_model, columns))
        return 0.0 if reference.is_absorbed else reference.df

    @functools.cached_property
    def slope_covariance(self) -> np.ndarray:
        """The covariance matrix of `slopes.ravel()`. It is NaN unless every fit has finite estimates."""
        if not self.sample.groupings:
            return self._compute_brant_covariance()
        if any(model.fit.status > Status.BOUNDARY for model in self.models):
            return np.full((self.slopes.size, self.slopes.size), np.nan)
        # The binary models do not specify how their random effects are related, so the groups' scores estimate that.
        columns = list(range(self.slopes.shape[1]))
        factors = [
            sandwich.compute_factors(Linearization(_build_slope_gradients(sandwich.fitted_model, columns)))[0]
            for sandwich in self._sandwiches
        ]
        factor = np.vstack(factors)
        return factor @ factor.T

    def _compute_brant_covariance(self) -> np.ndarray:
        """Return `slope_covariance` for independent rows (Brant 1990)."""
        slopes = self.slopes
        if (self._estimates.status != Status.CONVERGED).any():
            return np.full((slopes.size, slopes.size), np.nan)
        rows = self.sample.rows
        predictors = self._estimates.thresholds - slopes @ rows.x.T - (0 if rows.offset is None else rows.offset)
        lower_tails, upper_tails, densities = evaluate_link(predictors, self.sample.link)
        # A row's score for its predictor is this factor times its residual.
        score_factors = densities / np.maximum(lower_tails * upper_tails, np.finfo(float).tiny)

        # Centre and whiten the columns with each row's information as its weight. A row with an extreme sentinel
        # value has no information, whereas it would dominate an unweighted mean.
        information = rows.weights * (score_factors * densities).sum(0)
        centred_x = rows.x - information @ rows.x / information.sum()
        weighted_x = np.sqrt(information)[:, None] * centred_x
        triangular_factor = np.linalg.qr(weighted_x, mode="r")
        whitening = np.linalg.inv(triangular_factor)
        design = np.c_[np.ones(len(rows.y)), centred_x @ whitening]

        @functools.cache
        def compute_score_covariance(lower: int, upper: int) -> np.ndarray:
            """Return the covariance between the scores of two models, for indices with ``lower <= upper``."""
            row_covariances = score_factors[lower] * lower_tails[lower] * score_factors[upper] * upper_tails[upper]
            return design.T @ (design * (rows.weights * row_covariances)[:, None])

        indices = range(len(self.cutpoints))
        # Each maps a model's score to the error of its slopes. Row 0 of the inverse is the intercept's.
        score_to_slopes = [whitening @ np.linalg.inv(compute_score_covariance(index, index))[1:] for index in indices]

        def compute_block(first: int, second: int) -> np.ndarray:
            score_covariance = compute_score_covariance(min(first, second), max(first, second))
            return score_to_slopes[first] @ score_covariance @ score_to_slopes[second].T

        return np.block([[compute_block(first, second) for second in indices] for first in indices])
