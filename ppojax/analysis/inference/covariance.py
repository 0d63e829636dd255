"""The base class of covariances, and the model-based and sandwich covariances.

A covariance gives the covariance matrix of any functions of the coefficients, from their gradients. It never forms
the matrix of all the coefficients, which for a continuous Y has a row for every observation.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import special

from ppojax.analysis.data.sample import Sample
from ppojax.analysis.fitted_model import FittedModel
from ppojax.analysis.inference.clusters import (
    build_group_membership_matrix,
    build_membership_matrix,
    count_cluster_copies,
)
from ppojax.analysis.inference.strata import Strata
from ppojax.core import Operation, require_support
from ppojax.runtime.padding import round_down_to_power_of_two
lazy from ppojax.analysis.inference.group_reference import GroupReference
lazy from ppojax.analysis.inference.leverage import Leverage, ReferenceDistribution

# `Coefficients`, or `Extended` in a model with a scale or groups. Each array has a leading axis of functions.
type Gradients = Any

_MAX_VALUES_PER_CHUNK = 4_000_000


class Linearization(NamedTuple):
    """The first derivatives of functions of the coefficients.

    Attributes:
        gradients: The derivatives in the coefficients.
        weight_gradients: (functions, rows) derivatives in each row's weight, at fixed coefficients. They are None
            unless the functions are averages over the sample.
        independent_loadings: (functions, errors) loadings on other errors, which have variance 1 and are independent
            of the coefficients and of each other; or None.
    """

    gradients: Gradients
    weight_gradients: np.ndarray | None = None
    independent_loadings: np.ndarray | None = None


class DeltaMethodResult(NamedTuple):
    """Arrays with one entry for each function."""

    se: np.ndarray
    df: np.ndarray  # of the t reference; inf for the normal
    is_absorbed: np.ndarray  # as in `ReferenceDistribution`


def check_confidence(confidence: float) -> None:
    """Raise ValueError unless `confidence` is strictly between 0 and 1."""
    if not 0 < confidence < 1:
        raise ValueError(f"confidence must lie between 0 and 1; got {confidence!r}")


def compute_critical_value(confidence: float, df: np.ndarray | float = np.inf) -> np.ndarray:
    """Return the two-sided critical value of the t distribution, or of the normal where `df` is infinite."""
    check_confidence(confidence)
    probability = (1 + confidence) / 2
    return np.where(np.isinf(df), special.ndtri(probability), special.stdtrit(df, probability))


@dataclasses.dataclass(frozen=True, repr=False)
class Covariance:
    """The method by which a result computes its standard errors, intervals and Wald tests: `model.covariance`.

    Attributes:
        fitted_model: The specification and the fit whose coefficients it describes.
        clusters: (rows,) cluster codes from 0, or None if the rows are independent.
        strata: The strata within which the clusters were sampled, or None.
    """

    fitted_model: FittedModel
    clusters: np.ndarray | None = None
    strata: Strata | None = dataclasses.field(default=None, kw_only=True)

    def __repr__(self) -> str:
        return self.name

    @property
    def name(self) -> str:
        """The description that a summary prints, such as "sandwich, 20 clusters"."""
        raise NotImplementedError

    @property
    def members(self) -> list[Covariance]:
        """The covariance of each imputation; without multiple imputation, only this one."""
        return [self]

    @property
    def is_design_based(self) -> bool:
        """Whether there are clusters or sampling weights, so that the rows are not a simple random sample."""
        return self.clusters is not None or self.fitted_model.sample.has_sampling_weights

    @functools.cached_property
    def leverage(self) -> Leverage:
        """The working model for small-sample corrections."""
        return Leverage.from_fit(self.fitted_model, self.clusters)

    @property
    def _uses_leverage(self) -> bool:
        """Whether small-sample corrections apply. They need rows with information, which separation can remove."""
        return bool(self.fitted_model.fit.row_gradients.information.sum() > 0)

    @property
    def group_reference(self) -> GroupReference | None:
        """The source of the degrees of freedom, if those are due to estimating the covariance of random effects."""
        return None

    def _describe_units(self) -> list[str]:
        """Return the numbers of any clusters and strata, as phrases for `name`."""
        if self.clusters is None:
            return []
        phrase = f"{count_cluster_copies(self.fitted_model.sample, self.clusters).sum():,.0f} clusters"
        return [phrase if self.strata is None else f"{phrase} in {len(self.strata.unit_counts):,} strata"]

    def apply_to_model(self, fitted_model: FittedModel) -> Covariance:
        """Return the same kind of covariance for another model of the same rows."""
        return dataclasses.replace(self, fitted_model=fitted_model)

    def compute_factors(self, linearization: Linearization) -> tuple[np.ndarray, np.ndarray]:
        """Return matrices A and B such that ``A @ B.T`` is the covariance matrix of the linearised functions."""
        raise NotImplementedError

    def compute_matrix(self, gradients: Gradients) -> np.ndarray:
        """Return the (functions, functions) covariance matrix of the functions with these `gradients`."""
        left_factor, right_factor = self.compute_factors(Linearization(gradients))
        product = left_factor @ right_factor.T
        return (product + product.T) / 2

    def compute_reference_distribution(self, gradients: Gradients) -> ReferenceDistribution:
        """Return the reference distribution for a joint Wald test of the functions with these `gradients`."""
        if not self._uses_leverage:
            return ReferenceDistribution(np.inf)
        return self._match_reference_distribution(self.leverage.compute_directions(gradients))

    def _match_reference_distribution(self, directions: np.ndarray) -> ReferenceDistribution:
        if self.strata is None:
            return self.leverage.compute_reference_distribution(directions)
        return ReferenceDistribution(self.strata.df, self.leverage.is_any_combination_absorbed(directions))

    def generate_chunks(self, function_count: int) -> Iterator[slice]:
        """Yield slices of the functions, each with few enough to hold their derivatives in memory."""
        dataset = self.fitted_model.specification.dataset
        values_per_function = len(dataset.rows.y) + dataset.spec.n_levels * (1 + dataset.rows.z.shape[1])
        chunk_size = round_down_to_power_of_two(_MAX_VALUES_PER_CHUNK // values_per_function)
        for start in range(0, function_count, chunk_size):
            yield slice(start, min(start + chunk_size, function_count))

    def apply_delta_method(
        self, function_count: int, linearize: Callable[[slice], Linearization], with_df: bool = True
    ) -> DeltaMethodResult:
        """Compute standard errors by the delta method, in chunks of functions that bound the memory.

        Args:
            function_count: The number of functions.
            linearize: Returns the derivatives of a slice of the functions.
            with_df: If false, the degrees of freedom are not computed and are left infinite.

        Returns:
            Each function's standard error, its degrees of freedom, and whether a single cluster determines it.
        """
        se = np.zeros(function_count)
        df = np.full(function_count, np.inf)
        is_absorbed = np.zeros(function_count, bool)
        for chunk in self.generate_chunks(function_count):
            linearization = linearize(chunk)
            variances = np.einsum("ij,ij->i", *self.compute_factors(linearization))
            se[chunk] = np.sqrt(np.maximum(variances, 0))
            if with_df and self.group_reference is not None:
                fractions = _compute_coefficient_fractions(linearization, variances)
                df[chunk] = self.group_reference.compute_df(linearization.gradients, fractions)
            if not self._uses_leverage:
                continue
            directions = self.leverage.compute_directions(linearization.gradients)
            is_absorbed[chunk] = self.leverage.is_absorbed(directions)
            if with_df:
                df[chunk] = [self._match_reference_distribution(row[None]).df for row in directions]
        return DeltaMethodResult(se=se, df=df, is_absorbed=is_absorbed)


def _compute_coefficient_fractions(linearization: Linearization, variances: np.ndarray) -> np.ndarray:
    """Return the part of each of the `variances` that is not due to independent errors."""
    if linearization.independent_loadings is None:
        return np.ones(len(variances))
    independent_variances = (linearization.independent_loadings**2).sum(1)
    return 1 - independent_variances / np.where(variances > 0, variances, np.inf)


def _flatten_gradients(gradients: Gradients) -> np.ndarray:
    return np.concatenate([leaf.reshape(len(leaf), leaf[0].size) for leaf in jax.tree.leaves(gradients)], axis=1)


class ModelBased(Covariance):
    """The inverse of the information matrix, which is valid if the model is correct."""

    @property
    def name(self) -> str:
        """The kind of information matrix."""
        sample = self.fitted_model.sample
        if sample.prior:
            return "penalised information"
        return "expected information" if sample.bias_reduction else "observed information"

    @property
    def _uses_leverage(self) -> bool:
        return False

    @functools.cached_property
    def group_reference(self) -> GroupReference | None:
        """The source of the degrees of freedom in a model with random effects."""
        return GroupReference.from_fit(self.fitted_model) if self.fitted_model.sample.groupings else None

    def compute_factors(self, linearization: Linearization) -> tuple[np.ndarray, np.ndarray]:
        """Return the gradients and their product with the covariance, each with columns for independent errors."""
        independent_factors = []
        if linearization.independent_loadings is not None:
            independent_factors.append(linearization.independent_loadings)
        if linearization.weight_gradients is not None:
            # Under the model, the coefficients' errors have mean 0 given the predictors, so the two variances add.
            independent_factors.append(self._compute_sampling_factor(linearization.weight_gradients))
        left_factor = _flatten_gradients(linearization.gradients)
        right_factor = _flatten_gradients(self.fitted_model.fit.multiply_covariance(linearization.gradients))
        if not independent_factors:
            return left_factor, right_factor
        return np.hstack([left_factor, *independent_factors]), np.hstack([right_factor, *independent_factors])

    def _compute_sampling_factor(self, weight_gradients: np.ndarray) -> np.ndarray:
        """Return the (functions, sampling units) factor of the covariance that is due to sampling the predictors."""
        weights = self.fitted_model.sample.rows.weights
        if not self.fitted_model.sample.groupings:
            return weight_gradients * np.sqrt(weights)
        # The rows of a group are sampled together, and often share their predictors. A nested group is sampled with
        # its outer one. The variances of crossed groupings add (Davezies, D'Haultfoeuille and Guyonvarch 2018).
        factors = []
        for groups in self.fitted_model.sample.groupings:
            if not groups.is_nested:
                group_frequencies = np.where(weights > 0, groups.frequencies[groups.codes], 1)
                row_factors = weight_gradients * weights / np.sqrt(group_frequencies)
                factors.append(row_factors @ build_membership_matrix(groups.codes).T)
        return np.hstack(factors)


@dataclasses.dataclass(frozen=True, repr=False)
class Sandwich(Covariance):
    """The Huber-White covariance.

    With clusters it has Bell and McCaffrey's (2002) small-sample correction. With strata it is instead the usual
    linearisation estimate of a survey (Binder 1983).
    """

    @property
    def name(self) -> str:
        """The kind of sandwich, and the number of clusters."""
        kind = "design-based sandwich" if self.fitted_model.sample.has_sampling_weights else "sandwich"
        return ", ".join([kind, *self._describe_units()])

    def compute_factors(self, linearization: Linearization) -> tuple[np.ndarray, np.ndarray]:
        """Return, as both factors, the influence of each cluster or row on each function, and any other errors."""
        if self.clusters is None:
            factor = self._compute_row_factor(linearization)
        else:
            factor = self._compute_cluster_factor(linearization, self.clusters)
        if linearization.independent_loadings is not None:
            factor = np.hstack([factor, linearization.independent_loadings])
        return factor, factor

    def _compute_row_factor(self, linearization: Linearization) -> np.ndarray:
        sample = self.fitted_model.sample
        influence = self.fitted_model.fit.compute_row_influence(linearization.gradients)
        if linearization.weight_gradients is not None:
            influence = influence + linearization.weight_gradients
        if not sample.has_sampling_weights:  # a frequency weight counts independent copies of its row
            return influence * np.sqrt(sample.rows.weights)
        row_count = sample.row_frequencies.sum()
        return influence * sample.rows.weights * np.sqrt(row_count / (row_count - 1))

    def _compute_cluster_factor(self, linearization: Linearization, clusters: np.ndarray) -> np.ndarray:
        sample = self.fitted_model.sample
        direct_totals: np.ndarray | float = 0
        if linearization.weight_gradients is not None:
            direct_totals = _sum_by_cluster(sample, clusters, linearization.weight_gradients)
        if self.strata is not None:
            totals = compute_cluster_influence(self.fitted_model, clusters, linearization.gradients)
            return self.strata.compute_factor(totals + direct_totals)
        copy_counts = count_cluster_copies(sample, clusters)
        bessel_correction = np.sqrt(copy_counts.sum() / (copy_counts.sum() - 1))
        totals = self._compute_corrected_influence(linearization.gradients, clusters, bessel_correction)
        return (totals + bessel_correction * direct_totals) / np.sqrt(copy_counts)

    def _compute_corrected_influence(
        self, gradients: Gradients, clusters: np.ndarray, bessel_correction: float
    ) -> np.ndarray:
        """Return `compute_cluster_influence`, with the correction for each cluster's leverage."""
        fitted_model = self.fitted_model
        if not self._uses_leverage:
            return compute_cluster_influence(fitted_model, clusters, gradients)
        if not fitted_model.sample.groupings:
            influence = fitted_model.fit.compute_row_influence(gradients, self.leverage.adjusted_design)
            return _sum_by_cluster(fitted_model.sample, clusters, influence)
        # A group's score is not a sum over its rows. Its part in the working model's coefficients gets the correction
        # for leverage, and the remainder, as in the variances of the effects, gets Bessel's.
        directions = self.leverage.compute_common_directions(gradients)
        remainder = compute_cluster_influence(fitted_model, clusters, gradients) - directions @ self._working_scores.T
        return directions @ self.leverage.inflate_clusters(self._working_scores).T + bessel_correction * remainder

    @functools.cached_property
    def _working_scores(self) -> np.ndarray:
        """The (clusters, rank) influence of each cluster on the whitened coefficients of the working model."""
        assert self.clusters is not None
        gradients = self.leverage.build_coordinate_gradients(self.fitted_model)
        return compute_cluster_influence(self.fitted_model, self.clusters, gradients).T


def _sum_by_cluster(sample: Sample, clusters: np.ndarray, row_values: np.ndarray) -> np.ndarray:
    """Return the (functions, clusters) weighted sums of the (functions, rows) `row_values`."""
    return row_values * sample.rows.weights @ build_membership_matrix(clusters).T


def compute_cluster_influence(fitted_model: FittedModel, clusters: np.ndarray, gradients: Gradients) -> np.ndarray:
    """Return the (functions, clusters) derivatives of the functions in the log of each cluster's weight."""
    sample = fitted_model.sample
    if not sample.groupings:
        return _sum_by_cluster(sample, clusters, fitted_model.fit.compute_row_influence(gradients))
    return fitted_model.fit.compute_group_influence(gradients) @ build_group_membership_matrix(sample, clusters).T


def require_likelihood(covariance: Covariance, operation: Operation) -> None:
    """Raise ValueError unless the model and the covariance both support `operation`, which uses the likelihood."""
    require_support(operation, covariance.fitted_model.sample.features)
    if not isinstance(covariance, ModelBased):
        raise ValueError(
            f"{operation.value} uses the likelihood, so it requires the model-based covariance; "
            f"got the covariance {covariance.name!r}. Use Wald's method"
        )


def require_lr_test(covariance: Covariance) -> None:
    """Raise ValueError unless the likelihood-ratio test is valid for this model and covariance."""
    require_likelihood(covariance, Operation.LR_TEST)
