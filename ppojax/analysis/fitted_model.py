"""A model together with its fit: the input of the covariances, the estimands and the reports."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from ppojax.analysis.data.design import DesignMatrices
from ppojax.analysis.data.groups import Groups
from ppojax.analysis.data.sample import Sample
from ppojax.analysis.specification import ModelSpecification
from ppojax.batch.links import evaluate_link_tails
from ppojax.batch.single_fit import SingleFit
from ppojax.core import Coefficients, Status, compute_linear_predictor, cumulative_probabilities
from ppojax.runtime.numpy_backend import run_on_numpy
from ppojax.runtime.workers import map_in_threads

type CutpointIndices = Sequence[int] | np.ndarray  # (cutpoints,) for all rows, or (rows, cutpoints)

_RATE_DECIMALS = 8  # a smaller rate of divergence is rounding error
_SINGULAR_EIGENVALUE = 1e-9  # a correlation matrix with a smaller eigenvalue is singular


@dataclasses.dataclass(frozen=True)
class FittedModel:
    """A specification, and the fit of its data set."""

    specification: ModelSpecification
    fit: SingleFit

    @property
    def sample(self) -> Sample:
        """The rows that were fitted."""
        return self.specification.sample

    @property
    def random_covariances(self) -> list[np.ndarray]:
        """The (effects, effects) estimated covariance matrix of the random effects of each grouping."""
        if not self.sample.groupings:
            return []
        sds = np.atleast_1d(np.asarray(self.fit.result.group_sd))
        correlation = np.eye(1) if len(sds) == 1 else self.fit.result.limit.origin.group_correlation
        with np.errstate(invalid="ignore"):  # an SD may be infinite
            matrix = np.outer(sds, sds) * correlation
        return [matrix[effects, effects] for effects in self.sample.effect_slices]

    def has_singular_covariance(self, groups: Groups) -> bool:
        """Return whether an effect of `groups` has an estimated SD of 0, or is a linear function of the others."""
        covariance = self.random_covariances[self.sample.groupings.index(groups)]
        if self.fit.status == Status.CONVERGED or not np.isfinite(covariance).all():
            return False
        sds = np.sqrt(covariance.diagonal())
        return not sds.all() or np.linalg.eigvalsh(covariance / np.outer(sds, sds))[0] < _SINGULAR_EIGENVALUE

    def compute_predictor_limit(
        self, rows: DesignMatrices, cutpoints: CutpointIndices
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `origin` and `rate`, each (rows, cutpoints), of the linear predictors divided by the scale.

        A predictor is the limit of ``origin + t * rate`` as t grows. The rate is 0 unless the data are separated.
        Equal rows get exactly equal values, so that ranks keep their ties.
        """
        x, z = self.specification.split_columns(rows.matrix)
        limit = self.fit.result.limit

        def compute_predictor(params: Coefficients[np.ndarray], offset: np.ndarray | None) -> np.ndarray:
            return compute_linear_predictor(
                params.thresholds[cutpoints], params.beta, params.gamma[cutpoints], x[:, None], z[:, None], offset
            )

        origin = compute_predictor(limit.origin, None if rows.offset is None else rows.offset[:, None])
        if rows.scale.size:
            origin = origin / np.exp(rows.scale @ limit.origin.zeta)[:, None]
        rate = compute_predictor(limit.direction, None)
        return origin, rate.round(_RATE_DECIMALS)

    def compute_predictors(self, rows: DesignMatrices, cutpoints: CutpointIndices) -> np.ndarray:
        """Return the (rows, cutpoints) linear predictors divided by the scale. They are infinite where they diverge."""
        origin, rate = self.compute_predictor_limit(rows, cutpoints)
        return np.where(rate == 0, origin, np.copysign(np.inf, rate))

    def compute_tails(self, rows: DesignMatrices, cutpoints: CutpointIndices) -> tuple[np.ndarray, np.ndarray]:
        """Return the (rows, cutpoints) values of P(Y <= k) and P(Y > k), at random effects of 0."""
        sample = self.sample
        if sample.family == "cumulative":
            return evaluate_link_tails(self.compute_predictors(rows, cutpoints), sample.link)

        limit = self.fit.result.limit
        if sample.groupings:
            limit = limit._replace(origin=limit.origin._replace(group_sd=None, group_correlation=None))
        x, z = self.specification.split_columns(rows.matrix)
        offset = np.zeros(len(x)) if rows.offset is None else rows.offset  # so that the result has every row
        indices = np.atleast_2d(np.asarray(cutpoints, int))

        def compute_tail(upper_tail: bool) -> np.ndarray:
            tails = run_on_numpy(cumulative_probabilities)(
                limit, x, z, s=rows.scale, offset=offset, link=sample.link, family=sample.family, upper_tail=upper_tail
            )
            return np.take_along_axis(np.asarray(tails), indices, axis=1)

        return compute_tail(upper_tail=False), compute_tail(upper_tail=True)

    def compute_sample_tails(self, cutpoints: CutpointIndices) -> tuple[np.ndarray, np.ndarray]:
        """Return `compute_tails` for the fitted rows, conditional on the estimated effect of each row's group."""
        return self.compute_tails(self.build_conditional_rows(), cutpoints)

    def build_conditional_rows(self) -> DesignMatrices:
        """Return the fitted rows, with the estimated effects of each row's groups added to its offset."""
        rows = self.specification.sample_rows
        if not self.sample.groupings:
            return rows
        effects = np.zeros(len(rows.matrix))
        for groups, predictions in zip(self.sample.groupings, self.fit.effects_by_grouping):
            effects += (groups.effect_design * predictions.effect[groups.codes]).sum(1)
        return dataclasses.replace(rows, offset=effects if rows.offset is None else effects + rows.offset)


def fit_model(specification: ModelSpecification) -> FittedModel:
    """Fit the model. Nothing is cached, so each call runs the solver."""
    return FittedModel(specification, SingleFit.from_dataset(specification.dataset))


def fit_models(specifications: Sequence[ModelSpecification]) -> list[FittedModel]:
    """Fit several models in parallel threads."""
    return list(map_in_threads(lambda specification, _: fit_model(specification), specifications))
