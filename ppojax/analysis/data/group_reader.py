"""Construction of a sample's groupings from the random terms of its formula."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pandas as pd

from ppojax.analysis.data.design_builder import build_design
from ppojax.analysis.data.formatting import format_values
from ppojax.analysis.data.formula import RandomTerm
from ppojax.analysis.data.group_identifiability import check_identifiability
from ppojax.analysis.data.groups import Groups, is_hierarchical, order_groupings
from ppojax.analysis.data.predictors import check_labels, convert_to_categorical
from ppojax.core import Feature, Operation, require_support

_WEIGHT_TOLERANCE = 1e-9  # the relative difference up to which two weights are equal


def _read_labels(variables: Sequence[str], frame: pd.DataFrame) -> tuple[pd.Index, np.ndarray]:
    """Return the sorted labels that the `variables` take in `frame`, and the index among them of each row's label."""
    factors = [convert_to_categorical(frame[name]) for name in variables]
    for name, factor in zip(variables, factors):
        check_labels(name, factor.categories)
    if len(factors) == 1:
        return factors[0].categories, factors[0].codes.astype(int)
    row_codes = np.column_stack([factor.codes for factor in factors])
    combinations, codes = np.unique(row_codes, axis=0, return_inverse=True)
    labels = pd.MultiIndex(levels=[factor.categories for factor in factors], codes=list(combinations.T))
    return labels, codes.ravel()


def _build_grouping(terms: list[RandomTerm], frame: pd.DataFrame, frequencies: np.ndarray) -> Groups:
    """Return the grouping whose effects are those of `terms`, which all have the same variables."""
    variables = terms[0].variables
    terms = sorted(terms, key=lambda term: not term.effects.has_intercept)
    intercept_count = sum(term.effects.has_intercept for term in terms)
    if intercept_count > 1:
        name = ":".join(variables)
        raise ValueError(
            f"{name} has {intercept_count} random intercepts. A term has one unless it starts with 0, so write "
            f"(1 + x | {name}) for a correlated slope, or (1 | {name}) + (0 + x | {name}) for an independent one"
        )

    columns = [np.ones((len(frame), intercept_count))]
    slope_designs = []
    block_sizes = []
    for term in terms:
        effect_count = int(term.effects.has_intercept)
        if term.effects.terms:
            design, matrices = build_design(term.effects, frame, frequencies)
            slope_designs.append(design)
            columns.append(matrices.matrix)
            effect_count += len(design.column_names)
        block_sizes += [effect_count] if term.is_correlated else [1] * effect_count
    labels, codes = _read_labels(variables, frame)
    return Groups(
        variables=variables,
        labels=labels,
        codes=codes,
        effect_design=np.hstack(columns),
        has_intercept=intercept_count == 1,
        block_sizes=tuple(block_sizes),
        slope_designs=tuple(slope_designs),
    )


def _compute_group_weights(groups: Groups, row_weights: np.ndarray) -> np.ndarray:
    """Return the (groups,) largest weight in each group."""
    group_weights = np.zeros(len(groups.labels))
    np.maximum.at(group_weights, groups.codes, row_weights)
    return group_weights


def _find_groups_of_unequal_weights(groups: Groups, row_weights: np.ndarray) -> pd.Index:
    """Return the labels of the groups whose positive weights are not all equal."""
    largest_weights = _compute_group_weights(groups, row_weights)[groups.codes]
    is_unequal = (row_weights > 0) & ~np.isclose(row_weights, largest_weights, rtol=_WEIGHT_TOLERANCE, atol=0)
    return groups.labels[np.unique(groups.codes[is_unequal])]


def _check_unambiguous_weights(groupings: Sequence[Groups], row_weights: np.ndarray) -> None:
    """Raise ValueError if weights that have no `weight_kind` may count groups and not rows."""
    if np.isin(row_weights, (0, 1)).all():
        return
    for groups in groupings:
        if not len(_find_groups_of_unequal_weights(groups, row_weights)):
            outer_name = groupings[0].name
            raise ValueError(
                f"the weights are constant within every {groups.name}, so weight_kind is required: weight_kind='group' "
                f"for copies of a whole {outer_name}, as in a table of response patterns, weight_kind='frequency' "
                f"for copies of a row within its {groups.name}, or weight_kind='sampling' for survey weights"
            )


def _attach_group_weights(
    groupings: Sequence[Groups], row_weights: np.ndarray, weight_kind: str | None
) -> tuple[Groups, ...]:
    """Return the `groupings` for weights of the first one's whole groups, with the groups inside them."""
    if not is_hierarchical(groupings):
        if weight_kind == "sampling":
            require_support(Operation.SAMPLING_WEIGHTS, [Feature.CROSSED_GROUPS])
        names = format_values(groups.name for groups in groupings)
        raise ValueError(
            f"weight_kind='group' counts independent copies of a group, and the groupings {names} are crossed; "
            "use weight_kind='frequency' for copies of a row"
        )
    unequal_labels = _find_groups_of_unequal_weights(groupings[0], row_weights)
    if len(unequal_labels) and weight_kind == "sampling":
        raise ValueError(
            f"with random effects, weight_kind='sampling' needs one weight for each {groupings[0].name}, but the "
            f"weights differ within {format_values(unequal_labels)}; for weights of rows, fit without random effects "
            "and use robust(cluster)"
        )
    if len(unequal_labels):
        raise ValueError(
            "with weight_kind='group' a weight counts copies of a whole group, but the weights differ within "
            f"{groupings[0].name} {format_values(unequal_labels)}"
        )
    return tuple(
        dataclasses.replace(groups, weights=_compute_group_weights(groups, row_weights)) for groups in groupings
    )


def read_groupings(
    random_terms: Sequence[RandomTerm], frame: pd.DataFrame, row_weights: np.ndarray, weight_kind: str | None
) -> tuple[Groups, ...]:
    """Return the groupings of the `random_terms`, in the order of `order_groupings`.

    Terms with the same variables become independent blocks of one grouping.

    Args:
        random_terms: the random terms of the formula.
        frame: the n complete rows, standardized.
        row_weights: (n,) the weights of those rows.
        weight_kind: the argument of `fit`.

    Raises:
        ValueError: for ambiguous labels, a `weight_kind` that does not apply, or random effects whose covariance the
            data cannot identify.
    """
    if not random_terms:
        if weight_kind == "group":
            raise ValueError(
                "weight_kind='group' needs random effects, such as + (1 | id); without them, use 'frequency'"
            )
        return ()

    terms_by_variables: dict[frozenset[str], list[RandomTerm]] = {}
    for term in random_terms:
        terms_by_variables.setdefault(frozenset(term.variables), []).append(term)
    groupings = order_groupings([_build_grouping(terms, frame, row_weights) for terms in terms_by_variables.values()])
    if weight_kind is None:
        _check_unambiguous_weights(groupings, row_weights)
    has_group_weights = weight_kind in ("group", "sampling")
    if has_group_weights:
        groupings = _attach_group_weights(groupings, row_weights, weight_kind)
    check_identifiability(groupings, row_weights)
    return groupings
