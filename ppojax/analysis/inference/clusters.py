"""The clusters of a sandwich or bootstrap covariance: the units that were sampled independently of each other."""

import numpy as np
import pandas as pd
lazy from scipy import sparse

from ppojax.analysis.data.columns import read_row_values
from ppojax.analysis.data.formatting import format_values
from ppojax.analysis.data.predictors import check_labels
from ppojax.analysis.data.sample import Sample

MIN_CLUSTER_COUNT = 3


def read_label_codes(sample: Sample, argument_name: str, values: object) -> tuple[np.ndarray, pd.Index]:
    """Return a code for each row of the user's table, or -1 for a missing label, and the distinct labels.

    The codes follow the sorted labels, so that results do not depend on the order of the rows.

    Raises:
        ValueError: If a fitted row has no label, or two labels differ only in case or spaces.
    """
    labels = read_row_values(sample.source_frame, argument_name, values)
    fitted_labels = labels[sample.fitted_row_mask]
    missing_count = fitted_labels.isna().sum()
    if missing_count:
        raise ValueError(f"{argument_name} must have no missing values in the fitted rows; got {missing_count}")
    weighted_labels = fitted_labels[sample.rows.weights > 0].unique()
    check_labels(values if isinstance(values, str) else argument_name, pd.Index(np.asarray(weighted_labels)))
    distinct_labels = pd.Index(sorted(labels.dropna().unique(), key=str))
    return distinct_labels.get_indexer(labels), distinct_labels


def _check_groups_within_clusters(sample: Sample, codes: np.ndarray) -> None:
    """Raise ValueError if the rows of a group of the first grouping have different `codes`."""
    groups = sample.groupings[0]
    has_weight = sample.rows.weights > 0
    pairs = np.unique(np.column_stack([groups.codes, codes])[has_weight], axis=0)
    split_groups = np.flatnonzero(np.bincount(pairs[:, 0]) > 1)
    if len(split_groups):
        raise ValueError(
            f"each {groups.name} must lie within one cluster and one stratum, because its rows share random effects; "
            f"{groups.name} {format_values(groups.labels[split_groups])} do not"
        )


def renumber_clusters(sample: Sample, codes: np.ndarray) -> np.ndarray:
    """Return the fitted rows' `codes` as consecutive cluster codes from 0, in the same order.

    A code that occurs only in rows of weight 0 becomes 0. Those rows add nothing to any cluster.

    Raises:
        ValueError: If there are fewer than `MIN_CLUSTER_COUNT` clusters, or they split a group of the random effects.
    """
    distinct_codes = pd.Index(np.unique(codes[sample.rows.weights > 0]))
    clusters = distinct_codes.get_indexer(codes).clip(0)
    if sample.groupings:
        _check_groups_within_clusters(sample, clusters)
    cluster_count = count_cluster_copies(sample, clusters).sum()
    if cluster_count < MIN_CLUSTER_COUNT:
        raise ValueError(
            f"cluster must have {MIN_CLUSTER_COUNT} or more distinct labels, and is by default the first grouping of "
            f"any random effects; got {cluster_count:g} labels"
        )
    return clusters


def read_clusters(sample: Sample, cluster: object) -> np.ndarray | None:
    """Return the cluster code of each fitted row, from a column name or an array of labels.

    If `cluster` is None, the clusters are the groups of the first grouping. Without one the result is None.
    """
    if cluster is None:
        return renumber_clusters(sample, sample.groupings[0].codes) if sample.groupings else None
    codes, _ = read_label_codes(sample, "cluster", cluster)
    return renumber_clusters(sample, codes[sample.fitted_row_mask])


def count_clusters(clusters: np.ndarray) -> int:
    """Return the number of distinct codes in `clusters`."""
    return int(clusters.max()) + 1


def build_membership_matrix(clusters: np.ndarray) -> sparse.csr_array:
    """Return the (clusters, rows) indicator matrix, whose product with row values is their sum in each cluster."""
    row_count = len(clusters)
    return sparse.csr_array((np.ones(row_count), (clusters, np.arange(row_count))))


def build_group_membership_matrix(sample: Sample, clusters: np.ndarray) -> sparse.csr_array:
    """Return the (clusters, groups) matrix that holds, for each group of the first grouping, its weight."""
    groups = sample.groupings[0]
    has_weight = sample.rows.weights > 0
    group_indices, first_rows = np.unique(groups.codes[has_weight], return_index=True)
    weights = np.ones(len(group_indices)) if groups.weights is None else groups.weights[group_indices]
    shape = (count_clusters(clusters), len(groups.labels))
    return sparse.csr_array((weights, (clusters[has_weight][first_rows], group_indices)), shape=shape)


def count_cluster_copies(sample: Sample, clusters: np.ndarray) -> np.ndarray:
    """Return the (clusters,) number of independent copies of each cluster.

    It is 1, unless the clusters are the groups of the first grouping and the weights count copies of those.
    """
    if sample.groupings and not sample.has_sampling_weights:
        membership = build_group_membership_matrix(sample, clusters)
        if membership.nnz == membership.shape[0]:
            return membership.sum(1)
    return np.ones(count_clusters(clusters))
