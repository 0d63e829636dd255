"""The strata of a survey, within each of which the sampling units were drawn with replacement.

The variance estimate is that of R's package survey: the variance of the units' totals within each stratum. The design
includes the units that have no fitted row, as outside a subgroup. Their totals are 0.
"""

import dataclasses
import warnings

import numpy as np

from ppojax.analysis.data.formatting import format_values
from ppojax.analysis.data.sample import Sample
from ppojax.analysis.inference.clusters import (
    build_membership_matrix,
    count_cluster_copies,
    read_clusters,
    read_label_codes,
    renumber_clusters,
)


@dataclasses.dataclass(frozen=True)
class Strata:
    """The strata that have fitted rows. A cluster is a sampling unit that has fitted rows of positive weight.

    Attributes:
        codes: (clusters,) the stratum of each cluster, from 0.
        unit_counts: (strata,) the number of sampling units in each stratum, including those that are not clusters.
    """

    codes: np.ndarray
    unit_counts: np.ndarray

    @property
    def df(self) -> int:
        """The design's degrees of freedom: the number of clusters minus the number of strata."""
        return len(self.codes) - len(self.unit_counts)

    def compute_factor(self, totals: np.ndarray) -> np.ndarray:
        """Return F such that ``F @ F.T`` is the covariance of the sums of these (functions, clusters) `totals`.

        A stratum with one unit has no mean of its own. It is centred at the mean of all units, which for influence
        values is 0.
        """
        counts = self.unit_counts
        means = np.where(counts > 1, totals @ build_membership_matrix(self.codes).T / counts, 0)
        corrections = np.sqrt(counts / np.maximum(counts - 1, 1))
        cluster_factor = (totals - means[:, self.codes]) * corrections[self.codes]
        empty_unit_counts = counts - np.bincount(self.codes)
        return np.hstack([cluster_factor, means * corrections * np.sqrt(empty_unit_counts)])

    def draw_multipliers(self, rng: np.random.Generator, replicate_count: int) -> np.ndarray:
        """Return the (replicates, clusters) factors by which Rao and Wu's (1988) bootstrap multiplies the weights.

        Each resample draws one unit fewer than a stratum has. A stratum with one unit gets the factor 0 or 2, which
        has the variance of `compute_factor`.
        """
        multipliers = np.empty((replicate_count, len(self.codes)))
        for stratum, unit_count in enumerate(np.maximum(self.unit_counts, 2)):
            clusters = np.flatnonzero(self.codes == stratum)
            draw_counts = rng.multinomial(unit_count - 1, np.full(unit_count, 1 / unit_count), replicate_count)
            multipliers[:, clusters] = draw_counts[:, : len(clusters)] * unit_count / (unit_count - 1)
        return multipliers


def _read_unit_codes(sample: Sample, cluster: object) -> np.ndarray:
    """Return a code for the sampling unit of each row of the user's table, or -1 if it is unknown."""
    if cluster is not None:
        return read_label_codes(sample, "cluster", cluster)[0]
    if sample.groupings:
        raise ValueError(f"strata with random effects require cluster, such as cluster={sample.groupings[0].name!r}")
    if not np.isin(sample.row_frequencies, (0, 1)).all():
        raise ValueError(
            "strata without cluster make each row one sampling unit, but the weights count observations; "
            "fit with weight_kind='sampling' if they are survey weights, or give cluster"
        )
    return np.arange(len(sample.fitted_row_mask))


def read_sampling_design(sample: Sample, cluster: object, strata: object) -> tuple[np.ndarray | None, Strata | None]:
    """Return the cluster code of each fitted row and the strata, from the arguments of `Model.robust`.

    Equal labels of `cluster` in different strata are different units. Without `strata`, see `read_clusters`.

    Raises:
        ValueError: If the labels are invalid, or no stratum has two units with fitted rows.

    Warns:
        UserWarning: If a stratum has one unit.
    """
    if strata is None:
        return read_clusters(sample, cluster), None
    stratum_codes, stratum_labels = read_label_codes(sample, "strata", strata)
    pairs = np.column_stack([stratum_codes, _read_unit_codes(sample, cluster)])
    units, unit_indices = np.unique(pairs, axis=0, return_inverse=True)
    fitted_unit_indices = unit_indices[sample.fitted_row_mask]
    clusters = renumber_clusters(sample, fitted_unit_indices)
    if (count_cluster_copies(sample, clusters) != 1).any():
        raise ValueError("strata need one group for each sampling unit; fit with weight_kind='sampling', not 'group'")

    cluster_strata = units[np.unique(fitted_unit_indices[sample.rows.weights > 0]), 0]
    fitted_strata, codes = np.unique(cluster_strata, return_inverse=True)
    is_labelled = (units >= 0).all(1)
    design = Strata(codes, unit_counts=np.bincount(units[is_labelled, 0])[fitted_strata])
    if design.df == 0:
        raise ValueError(f"each of the {len(codes):,} strata has one cluster, so there are no degrees of freedom")
    single_unit_labels = stratum_labels[fitted_strata[design.unit_counts == 1]]
    if len(single_unit_labels):
        warnings.warn(
            f"the strata {format_values(single_unit_labels)} have one sampling unit each, so they are centred at the "
            "mean of all units, which overstates the variance; merge each with a similar stratum",
            stacklevel=3,
        )
    return clusters, design
