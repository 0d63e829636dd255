"""Settings: the values of the predictors at which a model is evaluated.

The user's `at` fixes some predictors, and `by` divides the sample into subgroups. There is one setting for each row of
`at` in each subgroup. The predictors that `at` omits keep their distribution in the subgroup, so a setting is a
weighted set of rows. A name in `by` that is a column of `at` divides the rows of `at` instead of the sample.
"""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ppojax.analysis.data.columns import read_column, select_columns
from ppojax.analysis.data.formatting import format_values
from ppojax.analysis.data.grids import read_table_or_grid
from ppojax.analysis.data.groups import NO_GROUP
from ppojax.analysis.data.normalization import find_name
from ppojax.analysis.data.sample import Sample
from ppojax.analysis.estimands.named_effects import encode_effect_design
from ppojax.batch.results import check_probability_count

type SubgroupColumns = str | Iterable[Hashable] | None  # the argument `by`

_MAX_SUBGROUPS = 100
_WEIGHT_SUM_TOLERANCE = 1e-12  # relative; sums of weights that differ by less are tied


class Settings(NamedTuple):
    """The design matrices of all the settings. Equal rows of the sample are merged into one row of a setting.

    Attributes:
        labels: One row for each setting, with the columns of `by` and of `at`.
        matrix: (settings, rows, columns) design matrices.
        offset: (settings, rows) offsets.
        scale: (settings, rows, scale columns) design matrices of the log scale.
        effect_design: (settings, rows, m) predictors of the random effects of all groupings.
        row_weights: (settings, rows) total weight of the sample's rows that each row represents.
        reference_indices: (settings,) the setting with which each is compared: the first with its values of `by`.
        sample_row_indices: (sample rows,) the row that represents each row of the sample, or -1 for a weight of 0.
            It is None if `at` fixes every predictor, so that nothing is averaged.
    """

    labels: pd.DataFrame
    matrix: np.ndarray
    offset: np.ndarray
    scale: np.ndarray
    effect_design: np.ndarray
    row_weights: np.ndarray
    reference_indices: np.ndarray
    sample_row_indices: np.ndarray | None

    @property
    def row_proportions(self) -> np.ndarray:
        """The `row_weights`, scaled to sum to 1 in each setting."""
        return self.row_weights / self.row_weights.sum(1, keepdims=True)


def compute_predictor_quantile(sample: Sample, variable: str, probability: float) -> float:
    """Return the weighted quantile of a predictor over all imputations. It is one of the observed values."""
    sample = sample.stacked_sample or sample
    weights = sample.rows.weights
    has_weight = weights > 0
    values, value_indices = np.unique(sample.design.predictor_frame[variable][has_weight], return_inverse=True)
    cumulative_weights = np.cumsum(np.bincount(value_indices, weights[has_weight]))
    target_weight = probability * cumulative_weights[-1] * (1 - _WEIGHT_SUM_TOLERANCE)
    return values[np.searchsorted(cumulative_weights, target_weight)].item()


def _find_mode(values: pd.Series, weights: np.ndarray) -> Hashable:
    """Return the level with the largest total weight; among tied levels, the first in alphabetical order."""
    totals = pd.Series(weights).groupby(values, observed=True).sum()
    return min(totals.index[totals >= totals.max() * (1 - _WEIGHT_SUM_TOLERANCE)], key=str)


def compute_typical_values(sample: Sample) -> dict[str, Any]:
    """Return the median of each numeric or Boolean predictor, and the most frequent level of each factor."""
    sample = sample.stacked_sample or sample
    typical_values: dict[str, Any] = {}
    for name, values in sample.design.predictor_frame.items():
        if sample.design.is_factor(name):
            typical_values[name] = _find_mode(values, sample.rows.weights)
        else:
            median = compute_predictor_quantile(sample, name, 0.5)
            typical_values[name] = bool(median) if sample.is_boolean(name) else float(median)
    return typical_values


def build_labelled_table(
    labels: pd.DataFrame, setting_indices: np.ndarray | None, results: Mapping[str, Any]
) -> pd.DataFrame:
    """Return the columns in `results`, after the `labels` of each row's setting unless `setting_indices` is None.

    A predictor that has the name of a result gets the prefix "at_".
    """
    if setting_indices is None:
        return pd.DataFrame(results)
    table = labels.iloc[setting_indices].reset_index(drop=True)
    label_columns = {f"at_{name}" if name in results else name: column for name, column in table.items()}
    return pd.DataFrame({**label_columns, **results}, index=table.index)


def _add_group_predictors(sample: Sample, labels: pd.DataFrame, varied_names: list[Any]) -> pd.DataFrame:
    """Return `labels`, with each named group's own value of any omitted predictor that is constant within groups."""
    weighted_rows = np.flatnonzero(sample.rows.weights > 0)
    for groups, named_codes in zip(sample.groupings, sample.find_group_codes(labels).T):
        if (named_codes == NO_GROUP).any():
            continue
        row_by_group = np.zeros(len(groups.labels), int)
        row_by_group[groups.codes] = np.arange(len(groups.codes))
        row_by_group[groups.codes[weighted_rows]] = weighted_rows
        for name, column in sample.design.predictor_frame.items():
            if name in labels or name in varied_names:
                continue
            value_codes, _ = pd.factorize(column)
            if np.array_equal(value_codes[weighted_rows], value_codes[row_by_group[groups.codes[weighted_rows]]]):
                labels = labels.assign(**{name: column.array[row_by_group[named_codes]]})
    return labels


def _list_names(names: SubgroupColumns) -> list[Any]:
    if names is None:
        return []
    return [names] if isinstance(names, str) else list(names)


def read_labels(sample: Sample, at: object, varied_names: SubgroupColumns = None) -> pd.DataFrame:
    """Validate `at`, and return it as a frame with the model's column names. None gives one row with no columns.

    A named group keeps its own value of a predictor such as its arm, unless `at` or `varied_names` has that predictor.
    """
    valid_names = [*sample.design.predictor_frame, *sample.group_variables]
    labels = pd.DataFrame(index=range(1)) if at is None else read_table_or_grid(at).reset_index(drop=True)
    labels = select_columns(labels, [find_name(name, valid_names) for name in labels])

    unknown_names = [name for name in labels if name not in valid_names]
    if unknown_names:
        raise ValueError(
            f"at has columns that are not in the model: {format_values(unknown_names)}; "
            f"the predictors are {format_values(valid_names, 20)}"
        )
    if at is not None and (labels.empty or labels.isna().to_numpy().any()):
        raise ValueError(f"at must give complete values for some of the predictors {format_values(valid_names)}")
    boolean_names = [name for name in labels if sample.is_boolean(name)]
    invalid_names = [name for name in boolean_names if not labels[name].astype(object).isin([0, 1]).all()]
    if invalid_names:
        raise ValueError(f"{format_values(invalid_names)} is True or False in the data, and at gives it another value")
    return _add_group_predictors(sample, labels, [find_name(name, valid_names) for name in _list_names(varied_names)])


def _split_by_names(sample: Sample, by: SubgroupColumns, at_labels: pd.DataFrame) -> tuple[list[Any], list[Any]]:
    """Return the names in `by` that are columns of `at`, and the others, which divide the sample."""
    names = [find_name(name, [*at_labels, *sample.source_frame]) for name in _list_names(by)]
    return [name for name in names if name in at_labels], [name for name in names if name not in at_labels]


def _find_reference_rows(at_labels: pd.DataFrame, names: list[Any]) -> np.ndarray:
    """Return, for each row of `at_labels`, the index of the first row that has its values in the columns `names`."""
    if not names:
        return np.zeros(len(at_labels), int)
    codes = at_labels.groupby(names, sort=False, observed=True).ngroup().to_numpy()
    _, first_rows = np.unique(codes, return_index=True)
    return first_rows[codes]


def _read_subgroups(sample: Sample, names: list[Any]) -> tuple[np.ndarray, pd.DataFrame]:
    """Return the subgroup code of each row of the sample, and a frame with the labels of each subgroup."""
    if not names:
        return np.zeros(len(sample.rows.y), int), pd.DataFrame(index=range(1))
    frame = sample.source_frame
    has_weight = sample.rows.weights > 0
    table = pd.DataFrame({name: read_column(frame, name)[sample.fitted_row_mask][has_weight] for name in names})

    incomplete_names = [name for name in names if table[name].isna().any()]
    if incomplete_names:
        raise ValueError(
            f"{format_values(incomplete_names)} has missing values; replace them by a label to make them a subgroup"
        )
    subgroups = table.groupby(names, observed=True)
    if subgroups.ngroups > _MAX_SUBGROUPS:
        raise ValueError(f"by gives {subgroups.ngroups:,} subgroups, and the limit is {_MAX_SUBGROUPS}")
    codes = np.full(len(has_weight), -1)
    codes[has_weight] = subgroups.ngroup()
    return codes, subgroups.size().index.to_frame(index=False)


def _find_cells(
    predictors: dict[Hashable, pd.Series], subgroup_codes: np.ndarray, strata: np.ndarray | None, has_weight: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's cell, or -1 for a weight of 0, and the first row of each cell.

    The rows of a cell have the same `predictors`, subgroup and stratum.
    """
    keys = [subgroup_codes, *predictors.values(), *([] if strata is None else [strata])]
    cell_codes = np.zeros(np.count_nonzero(has_weight), int)
    for key in keys:
        key_codes, key_values = pd.factorize(key, use_na_sentinel=False)
        cell_codes, _ = pd.factorize(cell_codes * len(key_values) + key_codes[has_weight])
    cell_indices = np.full(len(has_weight), -1)
    cell_indices[has_weight] = cell_codes
    _, first_indices = np.unique(cell_codes, return_index=True)
    return cell_indices, np.flatnonzero(has_weight)[first_indices]


def read_settings(sample: Sample, at: object, by: SubgroupColumns = None, strata: np.ndarray | None = None) -> Settings:
    """Return a setting for each row of `at` within each subgroup of `by`, ordered by subgroup.

    Rows of the sample with different values in the (rows,) array `strata` are never merged.
    """
    by = _list_names(by)
    at_labels = read_labels(sample, at, by)
    comparison_names, subgroup_names = _split_by_names(sample, by, at_labels)
    subgroup_codes, subgroup_labels = _read_subgroups(sample, subgroup_names)
    predictors = sample.design.predictor_frame
    averaged_predictors = {name: column for name, column in predictors.items() if name not in at_labels}
    weights = sample.rows.weights
    has_weight = weights > 0
    cell_indices, first_rows = _find_cells(averaged_predictors, subgroup_codes, strata, has_weight)

    # Every setting has a row for every cell. The cells of the other subgroups have a weight of 0.
    is_in_subgroup = subgroup_codes[first_rows] == np.arange(len(subgroup_labels))[:, None]
    weights_by_subgroup = np.where(is_in_subgroup, np.bincount(cell_indices[has_weight], weights[has_weight]), 0)
    setting_count = len(subgroup_labels) * len(at_labels)
    cell_count = len(first_rows)
    check_probability_count(setting_count * cell_count * max(len(sample.levels), len(sample.design.column_names)))

    subgroup_indices, at_indices = np.divmod(np.arange(setting_count), len(at_labels))
    at_rows = np.repeat(at_indices, cell_count)
    sample_rows = np.tile(first_rows, setting_count)
    columns = {name: at_labels[name].array[at_rows] for name in at_labels}
    columns |= {name: column.array[sample_rows] for name, column in averaged_predictors.items()}
    table = pd.DataFrame(columns, index=range(len(at_rows)))
    matrices = sample.design.encode_identified_table(table)
    effect_design = encode_effect_design(sample.groupings, table)

    shape = (setting_count, cell_count)
    labels = at_labels
    if subgroup_names:
        label_frames = [subgroup_labels.iloc[subgroup_indices], at_labels.iloc[at_indices]]
        labels = pd.concat([frame.reset_index(drop=True) for frame in label_frames], axis=1)
    reference_rows = _find_reference_rows(at_labels, comparison_names)
    is_average = len(averaged_predictors) > 0 or strata is not None
    return Settings(
        labels=labels,
        matrix=matrices.matrix.reshape(*shape, matrices.matrix.shape[1]),
        offset=np.zeros(shape) if matrices.offset is None else matrices.offset.reshape(shape),
        scale=matrices.scale.reshape(*shape, matrices.scale.shape[1]),
        effect_design=effect_design.reshape(*shape, effect_design.shape[1]),
        row_weights=weights_by_subgroup[subgroup_indices],
        reference_indices=subgroup_indices * len(at_labels) + reference_rows[at_indices],
        sample_row_indices=cell_indices if is_average else None,
    )
