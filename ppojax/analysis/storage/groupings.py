"""Conversion of a sample's groupings to a model's state and back."""

from collections.abc import Sequence

import numpy as np

from ppojax.analysis.data.design import Design
from ppojax.analysis.data.groups import Groups
from ppojax.analysis.data.sample import Sample
from ppojax.analysis.storage.designs import decode_design, encode_design
from ppojax.analysis.storage.labels import State
from ppojax.analysis.storage.tables import decode_index, encode_index


def _encode_labels(groups: Groups) -> State:
    return {"labels": encode_index(groups.labels), "codes": groups.codes, "weights": groups.weights}


def _encode_grouping(groups: Groups) -> State:
    return {
        "columns": list(groups.variables),
        **_encode_labels(groups),
        "has_intercept": groups.has_intercept,
        "block_sizes": list(groups.block_sizes),
        "is_nested": groups.is_nested,
        "matrix": groups.effect_design,
        "slopes": [
            {"design": encode_design(design), "has_intercept": design.has_intercept} for design in groups.slope_designs
        ],
    }


def is_version_1_structure(groupings: Sequence[Groups]) -> bool:
    """Return whether the random effects are at most an intercept for the groups in one column."""
    return len(groupings) <= 1 and not any(groups.slope_designs or len(groups.variables) > 1 for groups in groupings)


def encode_groupings(sample: Sample) -> State:
    """Return the entry "groups" of format version 1, and "groupings" for random effects that it cannot hold."""
    if not is_version_1_structure(sample.groupings):
        return {"groups": None, "groupings": [_encode_grouping(groups) for groups in sample.groupings]}
    if not sample.groupings:
        return {"groups": None}
    (groups,) = sample.groupings
    return {"groups": {"column": groups.name, **_encode_labels(groups)}}


def _decode_slope_designs(states: list[State], matrix: np.ndarray) -> tuple[Design, ...]:
    """Return the designs that together give the columns of `matrix`."""
    designs = []
    for state in states:
        column_count = sum(len(term["columns"]) for term in state["design"]["terms"])
        columns, matrix = np.split(matrix, [column_count], axis=1)
        designs.append(decode_design(state["design"], columns, has_intercept=state["has_intercept"]))
    return tuple(designs)


def _decode_grouping(state: State, stacked_groups: Groups | None) -> Groups:
    if stacked_groups is None:
        slope_designs = _decode_slope_designs(state["slopes"], state["matrix"][:, state["has_intercept"] :])
    else:  # the imputations share their designs
        slope_designs = stacked_groups.slope_designs
    return Groups(
        variables=tuple(state["columns"]),
        labels=decode_index(state["labels"]),
        codes=state["codes"],
        effect_design=state["matrix"],
        weights=state["weights"],
        has_intercept=state["has_intercept"],
        block_sizes=tuple(state["block_sizes"]),
        is_nested=state["is_nested"],
        slope_designs=slope_designs,
    )


def decode_groupings(state: State, stacked_sample: Sample | None) -> tuple[Groups, ...]:
    """Return the groupings in the `state` of a sample, which is one imputation of `stacked_sample` if that is given."""
    groups = state["groups"]
    if groups is not None:
        intercept = np.ones((len(groups["codes"]), 1))
        return (
            Groups((groups["column"],), decode_index(groups["labels"]), groups["codes"], intercept, groups["weights"]),
        )
    return tuple(
        _decode_grouping(grouping, None if stacked_sample is None else stacked_sample.groupings[index])
        for index, grouping in enumerate(state.get("groupings", []))
    )
