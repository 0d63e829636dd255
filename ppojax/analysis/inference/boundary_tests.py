"""Likelihood-ratio tests of random effects, whose hypotheses lie on the boundary of the parameter space.

If a block loses k of its effects, the covariance matrix of those k, given the others, is 0 under the hypothesis and
positive semidefinite otherwise. The statistic then has a mixture of chi-square distributions (Self and Liang 1987;
Stram and Lee 1994), whose weights are the intrinsic volumes of that cone of matrices.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
from scipy import special

from ppojax.analysis.data.groups import Groups, order_groupings
from ppojax.analysis.specification import ModelSpecification

_SPAN_TOLERANCE = 1e-6  # for the residual of a column of norm 1

# By k, the weights of 0 to k (k + 1) / 2 degrees of freedom (Amelunxen and Bürgisser 2015). For k > 1 they are exact
# if all groups have the same design.
_ROOT_2 = np.sqrt(2)
_LOWER_WEIGHTS_OF_3 = [1 / 4 - _ROOT_2 / (2 * np.pi), (_ROOT_2 - 1) / 4, _ROOT_2 / (2 * np.pi)]
_CONE_WEIGHTS = {
    1: [1 / 2, 1 / 2],
    2: [1 / 2 - _ROOT_2 / 4, _ROOT_2 / 4, _ROOT_2 / 4, 1 / 2 - _ROOT_2 / 4],
    3: [*_LOWER_WEIGHTS_OF_3, 1 - _ROOT_2 / 2, *reversed(_LOWER_WEIGHTS_OF_3)],
}
_UPPER_BOUND_WEIGHTS = [1 / 2, 1 / 2]  # on the two highest degrees of freedom, they bound any cone's p-value


def compute_mixture_p_value(chi2: float, df: int, boundary_sizes: Sequence[int]) -> float:
    """Return the p-value of a test of `df` parameters, which removes these numbers of effects from their blocks.

    The blocks count as orthogonal. Their scores can only be positively correlated, which makes the test conservative.
    """
    weights = np.ones(1)
    for size in boundary_sizes:
        weights = np.convolve(weights, np.asarray(_CONE_WEIGHTS.get(size, _UPPER_BOUND_WEIGHTS)))
    component_dfs = np.arange(df + 1 - len(weights), df + 1)
    # With no degrees of freedom, chi-square is a point mass at 0.
    p_values = np.where(component_dfs > 0, special.chdtrc(component_dfs.clip(1), chi2), chi2 == 0)
    return min(float(weights @ p_values), 1.0)


def _list_block_bases(groups: Groups) -> list[np.ndarray]:
    """Return the (n, effects) orthonormal predictors of each block."""
    design = groups.orthonormal_design
    return [design[:, effects] for effects in groups.block_slices]


def _count_added_effects(smaller: Groups | None, larger: Groups) -> list[int] | None:
    """Return the effects that each block of `larger` adds, or None unless each block of `smaller` is in one of them."""
    added_counts = list(larger.block_sizes)
    if smaller is None:
        return added_counts
    larger_bases = _list_block_bases(larger)
    for columns in _list_block_bases(smaller):
        residual_norms = [np.linalg.norm(columns - basis @ (basis.T @ columns)) for basis in larger_bases]
        if min(residual_norms) > _SPAN_TOLERANCE:
            return None
        added_counts[int(np.argmin(residual_norms))] -= columns.shape[1]
    return added_counts


def _is_same_grouping(first: Groups, second: Groups) -> bool:
    has_same_copies = np.array_equal(first.frequencies[first.codes], second.frequencies[second.codes])
    return has_same_copies and first.has_same_partition(second)


def find_boundary_sizes(smaller: Sequence[Groups], larger: Sequence[Groups]) -> tuple[int, ...] | None:
    """Return the number of effects that `smaller` lacks, for each block of `larger` in which it lacks any.

    The result is None unless the random effects `smaller` are a special case of `larger`, for the same rows.
    """
    if smaller is larger:
        return ()
    sizes = []
    matched_count = 0
    for larger_groups in larger:
        smaller_groups = next((groups for groups in smaller if _is_same_grouping(groups, larger_groups)), None)
        added_counts = _count_added_effects(smaller_groups, larger_groups)
        if added_counts is None:
            return None
        sizes += [count for count in added_counts if count]
        matched_count += smaller_groups is not None
    return tuple(sizes) if matched_count == len(smaller) else None


def _drop_slopes(groups: Groups, variables: set[str]) -> Groups | None:
    """Return `groups` without the slopes of the terms that contain all the `variables`; None if no effect is left.

    The result can be fitted, but has no `slope_designs` with which to encode new rows.
    """
    is_retained = [True] * groups.has_intercept
    for design in groups.slope_designs:
        for term, columns in design.term_columns.items():
            is_retained += [not variables <= set(design.get_variables([term]))] * len(columns)
    if not any(is_retained):
        return None
    block_sizes = [sum(is_retained[effects]) for effects in groups.block_slices]
    return dataclasses.replace(
        groups,
        effect_design=groups.effect_design[:, is_retained],
        block_sizes=tuple(size for size in block_sizes if size),
        slope_designs=(),
    )


def _replace_grouping(specification: ModelSpecification, old: Groups, new: Groups | None) -> ModelSpecification:
    """Return the model with `new` or nothing in place of the grouping `old`, and the same kind of integration."""
    sample = specification.sample
    groupings = [new if groups is old else groups for groups in sample.groupings]
    return specification.replace_sample_fields(
        groupings=order_groupings([groups for groups in groupings if groups is not None]),
        quadrature_nodes=1 if specification.uses_laplace else sample.quadrature_nodes,
    )


def build_reduced_models(specification: ModelSpecification, groups: Groups) -> dict[str, ModelSpecification]:
    """Return, by the label of its test, the model without each random slope of `groups`, and that without `groups`.

    A slope is removed with every term that contains its variables, so that no reference level changes the test.
    """
    models = {}
    labels_by_variables: dict[frozenset[str], list[str]] = {}
    for design in groups.slope_designs:
        for term in design.term_columns:
            labels_by_variables.setdefault(frozenset(design.get_variables([term])), []).append(term)
    for variables, terms in labels_by_variables.items():
        reduced_groups = _drop_slopes(groups, set(variables))
        if reduced_groups is not None:
            label = f"{' + '.join(terms)} in {groups.label}"
            models[label] = _replace_grouping(specification, groups, reduced_groups)
    return models | {groups.label: _replace_grouping(specification, groups, None)}
