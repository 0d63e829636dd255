"""One model of a sample: which of its columns have one slope, free slopes or scored slopes."""

import dataclasses
import functools
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from ppojax.analysis.data.cutpoint_bases import find_independent_columns, reshape_to_matrix
from ppojax.analysis.data.design import DesignMatrices
from ppojax.analysis.data.priors import FLAT_PRIOR
from ppojax.analysis.data.sample import Sample
from ppojax.batch.dataset import Dataset
from ppojax.core import Prior, RowData, Spec, has_sparse_levels, read_model_options

# For each varying term, its (K-1,) scores or a (K-1, m) matrix of them, or None for a free slope at each cutpoint.
type VaryingTerms = Mapping[str, np.ndarray | None]


@dataclasses.dataclass(frozen=True)
class ModelSpecification:
    """A model of a sample, before it is fitted. `fit_model` turns it into a `FittedModel`.

    The columns of the terms with one slope form the matrix x, and those of the varying terms form z.

    Attributes:
        sample: The rows, with a design matrix that may have more terms than this model uses.
        terms: The terms of `sample.design` that are in this model.
        varying: The terms whose slopes vary by cutpoint, with their scores.
    """

    sample: Sample
    terms: tuple[str, ...]
    varying: VaryingTerms

    def get_columns(self, terms: Iterable[str]) -> list[int]:
        """Return the indices in `sample.rows.x` of the columns of `terms`, in the order of `terms`."""
        return [column for term in terms for column in self.sample.design.term_columns[term]]

    @property
    def _common_terms(self) -> list[str]:
        return [term for term in self.terms if term not in self.varying]

    @property
    def _varying_terms(self) -> list[str]:
        return [term for term in self.terms if term in self.varying]

    @property
    def x_columns(self) -> list[int]:
        """The indices in `sample.rows.x` of the columns that have one slope."""
        return self.get_columns(self._common_terms)

    @property
    def z_columns(self) -> list[int]:
        """The indices in `sample.rows.x` of the columns whose slopes vary by cutpoint."""
        return self.get_columns(self._varying_terms)

    @property
    def z_scores(self) -> list[np.ndarray | None]:
        """For each column of z, its scores, or None if its slopes are free."""
        return [self.varying[term] for term in self._varying_terms for _ in self.get_columns([term])]

    def _count_departures(self, scores: np.ndarray | None) -> int:
        """Return the number of estimable parameters that a varying column has besides one common slope."""
        if scores is None:
            return self.sample.threshold_count - 1
        return len(find_independent_columns(reshape_to_matrix(scores)[self.sample.estimable_cutpoints]))

    @functools.cached_property
    def slope_count(self) -> int:
        """The number of estimable parameters other than thresholds, with those of the scale and of random effects."""
        count = len(self.x_columns)
        count += sum(1 + self._count_departures(scores) for scores in self.z_scores)
        count += sum(len(columns) for columns in self.sample.scale_term_columns.values())
        count += sum(len(groups.covariance_entries) for groups in self.sample.groupings)
        return count

    @property
    def parameter_count(self) -> int:
        """The number of all estimable parameters."""
        return self.sample.threshold_count + self.slope_count

    @property
    def uses_laplace(self) -> bool:
        """Whether the model has random effects, and integrates them out by the Laplace approximation."""
        return bool(self.sample.groupings) and not self._build_core_spec().uses_quadrature

    @property
    def free_column_count(self) -> int:
        """The number of columns that have a free slope at each cutpoint."""
        return sum(scores is None for scores in self.z_scores)

    @property
    def departure_counts(self) -> list[int]:
        """For each column with free slopes or a matrix of scores, its number of parameters besides a common slope."""
        return [self._count_departures(scores) for scores in self.z_scores if scores is None or scores.ndim > 1]

    @functools.cached_property
    def has_sparse_levels(self) -> np.ndarray:
        """For each column of z, whether its levels are too sparse for a standard error, as a fit's `thin` reports."""
        sample = self.sample
        is_sparse = np.zeros(len(self.z_columns), bool)
        # The information is lost to the gaps between free thresholds, which only the cumulative family has.
        if sample.is_cumulative and sample.threshold_basis is None:
            for index, scores in enumerate(self.z_scores):
                if scores is not None:
                    score_sets = reshape_to_matrix(scores).T[:, :, None]
                    is_sparse[index] = has_sparse_levels(sample.level_counts[:, None], score_sets).any()
        return is_sparse

    def is_same_model(self, other: ModelSpecification) -> bool:
        """Return whether `other` has the same `Sample` object, the same terms and the same scores."""
        if self.sample is not other.sample or self.terms != other.terms or self.varying.keys() != other.varying.keys():
            return False
        return all(
            np.array_equal(np.asarray(scores), np.asarray(other.varying[term])) for term, scores in self.varying.items()
        )

    def drop_terms(self, terms: Collection[str]) -> ModelSpecification:
        """Return this model without `terms`."""
        remaining_terms = tuple(term for term in self.terms if term not in terms)
        varying = {term: scores for term, scores in self.varying.items() if term in remaining_terms}
        return ModelSpecification(self.sample, remaining_terms, varying)

    def replace_varying(self, varying: VaryingTerms) -> ModelSpecification:
        """Return the model with the same terms, of which those in `varying` vary by cutpoint."""
        return dataclasses.replace(self, varying=varying)

    def replace_sample_fields(self, **changes: Any) -> ModelSpecification:
        """Return this model of a copy of the sample in which the fields in `changes` are replaced."""
        return dataclasses.replace(self, sample=dataclasses.replace(self.sample, **changes))

    def split_columns(self, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the x columns and the z columns of a (..., design columns) array."""
        return matrix.take(self.x_columns, axis=-1), matrix.take(self.z_columns, axis=-1)

    @property
    def sample_rows(self) -> DesignMatrices:
        """The sample's own rows, in the form that the design gives to new rows."""
        sample = self.sample
        no_columns = sample.rows.x[:, :0]
        return DesignMatrices(
            sample.rows.x, sample.rows.offset, no_columns, no_columns if sample.rows.s is None else sample.rows.s
        )

    @property
    def model_options(self) -> dict[str, Any]:
        """The keyword arguments `scores`, `domain`, `prior` and `threshold_structure` of `fit_batch`."""
        options: dict[str, Any] = {"scores": None, "domain": None, "prior": None}
        options["threshold_structure"] = self.sample.threshold_structure
        if self.z_columns:
            options["scores"] = dict(enumerate(self.z_scores))
            options["domain"] = self.sample.domain.take(self.z_columns, axis=-1)
        if self.sample.prior:
            options["prior"] = self._build_prior()
        return options

    def _stack_priors(self, kind: str, terms: list[str]) -> np.ndarray | None:
        """Return the (2, columns) means and SDs of the priors of this `kind` on `terms`, or None if all are flat."""
        priors = [
            self.sample.prior.get(term, {}).get(kind, FLAT_PRIOR) for term in terms for _ in self.get_columns([term])
        ]
        if all(prior == FLAT_PRIOR for prior in priors):
            return None
        return np.array(priors).T

    def _build_prior(self) -> Prior:
        """Convert the sample's priors by term into the core's priors by column."""
        free_terms = [term for term in self._varying_terms if self.varying[term] is None]
        scored_terms = [term for term in self._varying_terms if self.varying[term] is not None]
        departure_priors = self._stack_priors("departures", free_terms)
        departure_sds = None if departure_priors is None else departure_priors[1]
        return Prior(
            beta=self._stack_priors("slope", self._common_terms),
            gamma=self._stack_priors("slope", self._varying_terms),
            tau=self._stack_priors("tau", scored_terms),
            departures=departure_sds,
        )

    def _build_core_spec(self) -> Spec:
        sample = self.sample
        return Spec(
            len(sample.levels),
            link=sample.link,
            method=sample.method,
            family=sample.family,
            bias_reduction=sample.bias_reduction,
            censoring=sample.censoring,
            n_scale=0 if sample.rows.s is None else sample.rows.s.shape[1],
            groupings=sample.group_structure,
            quadrature_nodes=sample.quadrature_nodes if sample.groupings else None,
            weights_count_groups=any(groups.weights is not None for groups in sample.groupings),
        )

    @functools.cached_property
    def dataset(self) -> Dataset:
        """The arrays and options that the solver takes."""
        sample = self.sample
        x, z = self.split_columns(sample.rows.x)
        options = read_model_options(self._build_core_spec(), x.shape[1], z.shape[1], **self.model_options)
        slope_matrices = [groups.slope_matrix for groups in sample.groupings if groups.slope_matrix.size]
        rows = RowData(
            y=sample.rows.y,
            x=x,
            z=z,
            weights=sample.rows.weights,
            offset=sample.rows.offset,
            high=sample.rows.high,
            s=sample.rows.s,
            group=np.column_stack([groups.codes for groups in sample.groupings]) if sample.groupings else None,
            w=np.hstack(slope_matrices) if slope_matrices else None,
        )
        # x is padded to the width of the whole design, so that nested models share one executable.
        padded_column_count = sample.rows.x.shape[1] - z.shape[1]
        return Dataset(rows, options, padded_column_count)
