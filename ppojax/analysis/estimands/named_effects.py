"""Predictions that are conditional on the estimated random effects of named groups, and their errors.

A group's estimated effects are their modes given its rows, so they depend on the coefficients: they compensate for part
of any error in the thresholds and slopes. They also have errors of their own, which are independent of those of the
coefficients (Booth and Hobert 1998).

The effects of all groupings are numbered from 0 to m - 1, in the order of `group_sd`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from ppojax.analysis.data.groups import NO_GROUP, Groups
from ppojax.analysis.estimands.effect_labels import RANDOM_EFFECT_COLUMN, build_random_effect_label
from ppojax.analysis.fitted_model import FittedModel
from ppojax.analysis.inference.covariance import Gradients
from ppojax.core import Limit, RowArrays


def encode_effect_design(groupings: Sequence[Groups], table: pd.DataFrame) -> np.ndarray:
    """Return the (rows, m) predictors of the random effects in the rows of `table`."""
    return np.hstack([np.zeros((len(table), 0)), *(groups.encode_effects(table) for groups in groupings)])


def remove_random_effects(coefficients: Any) -> Any:
    """Return the `coefficients` of the model given its random effects, which the caller adds to the offset."""
    names = [name for name in ("group_sd", "group_correlation") if name in coefficients._fields]
    return coefficients._replace(**dict.fromkeys(names))


def append_effect_slopes(limit: Limit, effect_count: int) -> Limit:
    """Return `limit` with a slope of 0 for each column that `append_effect_columns` adds."""
    return Limit._make(params._replace(beta=np.r_[params.beta, np.zeros(effect_count)]) for params in limit)


def append_effect_columns(rows: RowArrays) -> RowArrays:
    """Return `rows` with the effect design as more columns of x, whose slopes stand for the random effects."""
    tangents = None if rows.tangents is None else append_effect_columns(rows.tangents)
    return rows._replace(x=np.concatenate([rows.x, rows.effect_design], axis=-1), tangents=tangents)


def select_effects(effects_by_grouping: Sequence[np.ndarray], codes: np.ndarray) -> np.ndarray:
    """Return the (..., settings, m) effects of the groups with these (settings, groupings) `codes`; 0 for `NO_GROUP`.

    `effects_by_grouping` has a (..., groups, effects) array for each grouping.
    """
    selected = [
        np.where(column[:, None] == NO_GROUP, 0, effects[..., column, :])
        for effects, column in zip(effects_by_grouping, codes.T)
    ]
    return np.concatenate(selected, axis=-1)


class NamedEffects(NamedTuple):
    """The groups that some settings name. The effects of the groupings that a setting does not name are averaged over.

    Attributes:
        codes: (settings, groupings) the code of each named group, or `NO_GROUP`.
        is_named: (settings, m) whether each effect belongs to a named group.
        values: (settings, m) the estimates of those effects, and 0 for the others.
    """

    codes: np.ndarray
    is_named: np.ndarray
    values: np.ndarray

    @staticmethod
    def from_table(fitted_model: FittedModel, table: pd.DataFrame) -> NamedEffects | None:
        """Return the groups that the rows of `table` name, or None if no row names any."""
        codes = fitted_model.sample.find_group_codes(table)
        has_group = codes != NO_GROUP
        if not has_group.any():
            return None
        estimates = [groups.effect for groups in fitted_model.fit.effects_by_grouping]
        is_named = np.repeat(has_group, [effects.shape[1] for effects in estimates], axis=1)
        return NamedEffects(codes, is_named, values=select_effects(estimates, codes))

    def select_settings(self, indices: np.ndarray | slice) -> NamedEffects:
        return NamedEffects._make(values[indices] for values in self)

    def condition_rows(self, rows: RowArrays) -> RowArrays:
        """Move the named effects from the effect design to the offset. The first axis of `rows` is the settings."""
        index = (slice(None), *[None] * (rows.offset.ndim - 1))
        return rows._replace(
            offset=rows.offset + (rows.effect_design * self.values[index]).sum(-1),
            effect_design=rows.effect_design * ~self.is_named[index],
            tangents=None if rows.tangents is None else self.condition_rows(rows.tangents),
        )

    def condition_limit(self, limit: Limit) -> Limit:
        """Return `limit`, without its random effects if none is left to average over."""
        return Limit._make(map(remove_random_effects, limit)) if self.is_named.all() else limit

    def propagate_gradients(self, fitted_model: FittedModel, gradients: Gradients) -> tuple[Gradients, np.ndarray]:
        """Add the dependence on the estimated effects to the gradients of one function for each setting.

        Args:
            fitted_model: The model.
            gradients: The gradients at fixed effects. Those in `beta` end with the m from `append_effect_columns`.

        Returns:
            The total gradients in the coefficients, and the loadings on the effects' own standardised errors.
        """
        function_count, effect_count = self.is_named.shape
        beta_gradients, effect_gradients = np.split(gradients.beta, [-effect_count], axis=1)
        effect_gradients = np.where(self.is_named, effect_gradients, 0)
        gradients_by_grouping = []
        for groups, codes in zip(fitted_model.sample.groupings, self.codes.T):
            own_gradients, effect_gradients = np.split(effect_gradients, [len(groups.effect_names)], axis=1)
            group_gradients = np.zeros((function_count, len(groups.labels), len(groups.effect_names)))
            group_gradients[np.arange(function_count), codes] = own_gradients  # these are 0 for `NO_GROUP`
            gradients_by_grouping.append(group_gradients)
        indirect_gradients, loadings = fitted_model.fit.propagate_effect_gradients(tuple(gradients_by_grouping))

        def add_direct_gradient(indirect: np.ndarray, direct: np.ndarray | None) -> np.ndarray:
            return indirect if direct is None else indirect + direct

        direct_gradients = gradients._replace(beta=beta_gradients)
        return jax.tree.map(add_direct_gradient, indirect_gradients, direct_gradients), loadings


def label_random_effects(groupings: Sequence[Groups], labels: pd.DataFrame, named: NamedEffects | None) -> pd.DataFrame:
    """Return the settings' `labels`, with the column `random_effect` if there are `groupings`."""
    if not groupings:
        return labels
    # The settings have no missing values, so they all name the same groupings.
    names = [
        groups.name for index, groups in enumerate(groupings) if named is None or named.codes[0, index] == NO_GROUP
    ]
    return labels.assign(**{RANDOM_EFFECT_COLUMN: build_random_effect_label(names, len(groupings))})
