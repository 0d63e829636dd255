"""A data set and its random effects in the form that the posterior takes, and the map from its draws to the user's."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
lazy from scipy import linalg

from ppojax.batch.dataset import Dataset
from ppojax.core import Coefficients, EffectTerm, Extended, JointDraw

type CoefficientDraws = Coefficients[np.ndarray] | Extended[np.ndarray]  # The draws are on the first axis.

_MAX_COPIED_ROWS = 1_000_000


class EffectsWithPrior(NamedTuple):
    """The random effects of one grouping of the n rows, and the prior of their covariance."""

    codes: np.ndarray  # (n,) the group of each row.
    design: np.ndarray  # (n, effects) the predictor of each effect.
    group_count: int
    block_sizes: tuple[int, ...]
    sd_scale: float  # The scale of the half-normal prior of each block's total SD.
    correlation_shape: float  # The parameter of the LKJ prior of each block's correlations.

    def select_rows(self, row_indices: np.ndarray) -> EffectsWithPrior:
        return self._replace(codes=self.codes[row_indices], design=self.design[row_indices])


def _select_rows(dataset: Dataset, row_indices: np.ndarray, weights: np.ndarray) -> Dataset:
    rows = dataset.rows.map_fields(lambda values: values[row_indices])
    return dataclasses.replace(dataset, rows=dataclasses.replace(rows, weights=weights))


def _compute_orthonormalising_map(grouping: EffectsWithPrior, weights: np.ndarray) -> np.ndarray:
    """Return the matrix M for which the columns of ``design @ M`` are orthonormal within each block, on average."""
    weighted_design = grouping.design * np.sqrt(weights / weights.sum())[:, None]
    inverse_factors = []
    for block in np.split(weighted_design, np.cumsum(grouping.block_sizes)[:-1], axis=1):
        triangle = np.linalg.qr(block, mode="r")
        inverse_factors.append(np.linalg.inv(np.sign(np.diag(triangle))[:, None] * triangle))
    return linalg.block_diag(*inverse_factors)


@dataclasses.dataclass(frozen=True)
class PosteriorData:
    """The rows that the sampler sees.

    Attributes:
        dataset: The model without its random effects.
        groupings: The random effects of those rows.
        reported_codes: For each grouping, the code here of each of the user's groups.
    """

    dataset: Dataset
    groupings: tuple[EffectsWithPrior, ...]
    reported_codes: tuple[np.ndarray, ...]

    @staticmethod
    def from_dataset(dataset: Dataset, groupings: Sequence[EffectsWithPrior]) -> PosteriorData:
        reported_codes = tuple(np.arange(grouping.group_count) for grouping in groupings)
        return PosteriorData(dataset, tuple(groupings), reported_codes)

    def copy_groups(self) -> PosteriorData:
        """Treat the weights as copies of whole groups, and give each copy its own rows and effects.

        The first copy of a group represents it in the results. Raises ValueError if the weights are not whole numbers,
        or the copies are too many.
        """
        weights = self.dataset.rows.weights
        is_fractional = ~np.isclose(weights, weights.round())
        if is_fractional.any():
            raise ValueError(
                "the posterior samples an effect for each copy of a group, so with weight_kind='group' the weights "
                f"must be whole numbers; got {weights[is_fractional][0]:g}"
            )
        if weights.sum() > _MAX_COPIED_ROWS:
            raise ValueError(
                "the posterior samples an effect for each copy of a group, so with weight_kind='group' the weights "
                f"may sum to at most {_MAX_COPIED_ROWS:,}; got {weights.sum():,.0f}"
            )
        row_copy_counts = weights.round().astype(int)
        row_indices = np.repeat(np.arange(len(weights)), row_copy_counts)
        copy_indices = np.arange(len(row_indices)) - (np.cumsum(row_copy_counts) - row_copy_counts)[row_indices]

        groupings = []
        reported_codes = []
        for grouping in self.groupings:
            group_copy_counts = np.ones(grouping.group_count, int)
            np.maximum.at(group_copy_counts, grouping.codes, row_copy_counts)
            first_codes = np.cumsum(group_copy_counts) - group_copy_counts
            copied = grouping.select_rows(row_indices)
            codes = first_codes[copied.codes] + copy_indices
            groupings.append(copied._replace(codes=codes, group_count=int(group_copy_counts.sum())))
            reported_codes.append(first_codes)
        dataset = _select_rows(self.dataset, row_indices, np.ones(len(row_indices)))
        return PosteriorData(dataset, tuple(groupings), tuple(reported_codes))

    def merge_duplicate_rows(self) -> PosteriorData:
        """Merge equal rows and add their weights. The result does not depend on the order of the rows."""
        fields = self.dataset.rows.get_present_fields()
        weights = fields.pop("weights")
        columns = list(fields.values())
        for grouping in self.groupings:
            columns += [grouping.codes, grouping.design]
        _, row_indices, merged_indices = np.unique(
            np.column_stack(columns), axis=0, return_index=True, return_inverse=True
        )
        dataset = _select_rows(self.dataset, row_indices, np.bincount(merged_indices.ravel(), weights))
        groupings = tuple(grouping.select_rows(row_indices) for grouping in self.groupings)
        return PosteriorData(dataset, groupings, self.reported_codes)

    @property
    def _term_order(self) -> np.ndarray:
        """The index of the grouping of each term. The last term gets the better coordinates, so it is the largest."""
        return np.argsort([grouping.group_count for grouping in self.groupings], kind="stable")

    def build_terms(self, padded_row_count: int) -> tuple[EffectTerm, ...]:
        """Return the groupings as the core takes them."""
        weights = self.dataset.rows.weights
        padding = (0, padded_row_count - len(weights))
        terms = []
        for index in self._term_order:
            grouping = self.groupings[index]
            design = grouping.design @ _compute_orthonormalising_map(grouping, weights)
            arrays: dict[str, Any] = {
                "codes": np.pad(grouping.codes, padding).astype(np.int32),
                "design": np.pad(design.T, ((0, 0), padding)),
                "sd_scale": np.float64(grouping.sd_scale),
                "correlation_shape": np.float64(grouping.correlation_shape),
            }
            term = EffectTerm(**arrays, group_count=grouping.group_count, block_sizes=grouping.block_sizes)
            terms.append(term)
        return tuple(terms)

    def convert_draws(self, draws: JointDraw) -> tuple[CoefficientDraws, tuple[np.ndarray, ...]]:
        """Return the coefficients in the form of a fit's, and each grouping's (draws, groups, effects) effects."""
        coefficients: Any = draws.coefficients._replace(beta=draws.coefficients.beta[:, : self.dataset.rows.x.shape[1]])
        if not self.groupings:
            return coefficients, ()

        factors = []
        effects = []
        for grouping, codes, term_index in zip(self.groupings, self.reported_codes, np.argsort(self._term_order)):
            to_user = _compute_orthonormalising_map(grouping, self.dataset.rows.weights)
            factors.append(to_user @ draws.factors[term_index])
            effects.append((to_user @ draws.effects[term_index][:, :, codes]).swapaxes(1, 2))
        factor = linalg.block_diag(*factors)
        covariance = factor @ factor.swapaxes(1, 2)
        sds = np.sqrt(np.diagonal(covariance, axis1=1, axis2=2))

        extended = Extended(*coefficients)
        is_lone_intercept = sds.shape[1] == 1 and (self.groupings[0].design == 1).all()
        if is_lone_intercept:
            return extended._replace(group_sd=sds[:, 0]), tuple(effects)
        is_diagonal = np.eye(sds.shape[1], dtype=bool)
        correlation = np.where(is_diagonal, 1, covariance / (sds[:, :, None] * sds[:, None]))
        return extended._replace(group_sd=sds, group_correlation=correlation), tuple(effects)
