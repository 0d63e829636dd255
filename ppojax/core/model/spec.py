"""The static description of a model: what is known before the data's values are seen."""

import dataclasses
from collections.abc import Callable
from typing import Literal

import jax

from ppojax.core.model.capabilities import EXTENSIONS, VARIANTS, Feature, Operation, require_support
from ppojax.core.model.groupings import (
    Groupings,
    allows_quadrature,
    count_covariance_parameters,
    count_effects,
    has_lone_intercept,
    is_hierarchical,
    read_quadrature_nodes,
)
from ppojax.core.model.links import get_link
from ppojax.core.model.scalars import read_count

METHODS = ("newton", "bfgs", "lbfgs")
FAMILIES = ("cumulative", "continuation_ratio", "adjacent_category")
SPLINE_KNOT_COUNT = 64  # see `objectives/many_levels.py`
MAX_LEVELS = 10_000_000
_DENSE_FEATURES = (Feature.SCALE, Feature.RANDOM_EFFECTS, *VARIANTS)
_MAX_PROJECTED_THRESHOLDS = 24  # projecting a bordered matrix takes the levels times the square of this
_MAX_DENSE_MIXED_LEVELS = 300
_UNPROJECTED_FEATURES = (Feature.SCALE, Feature.RANDOM_EFFECTS, Feature.PRIOR)

type Basis = tuple[tuple[float, ...], ...]  # a (K-1, columns) matrix that can be hashed
type Censoring = Literal["ends", "intervals"]  # left and right censoring only, or any intervals


def check_family(family: str, link: str) -> None:
    """Raise ValueError unless `family` is known and can have this `link`."""
    if family not in FAMILIES:
        raise ValueError(f"family must be one of {', '.join(FAMILIES)}; got {family!r}")
    if family == "adjacent_category" and link != "logit":
        raise ValueError(f"family='adjacent_category' is a model of log odds, so link must be 'logit'; got {link!r}")


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Spec:
    """The static part of a model: one executable serves every data set that shares it and its array shapes."""

    n_levels: int
    link: str = "logit"
    method: str = "newton"
    scored: tuple[int, ...] = ()  # the indices of the columns of z that have scores
    score_counts: tuple[int, ...] = ()  # how many sets of scores each of those has; by default 1
    rows_in_domain: bool = True  # False when the domain's points already enclose every row
    has_prior: bool = False
    pooled: bool = False  # the prior shrinks each column's free slopes toward a common slope
    bias_reduction: bool = False
    censoring: Censoring | None = None
    n_scale: int = 0  # the number of columns of s
    groupings: Groupings = ()  # of the random effects
    quadrature_nodes: int | None = None  # for each effect; 1 is the Laplace approximation, and None is automatic
    all_levels: bool = False  # unobserved levels have parameters too, as under a prior on the thresholds
    weights_count_groups: bool = False  # a weight counts copies of the row's whole group of the first grouping
    family: str = "cumulative"
    # Orthonormal columns that span the thresholds, and each column's free slopes; None if they are unrestricted.
    # The first column is constant. In the cumulative family the second increases.
    threshold_basis: Basis | None = None

    def __post_init__(self) -> None:
        get_link(self.link)
        if self.method not in METHODS:
            raise ValueError(f"method must be one of {', '.join(METHODS)}; got {self.method!r}")
        object.__setattr__(self, "n_levels", read_count("n_levels", self.n_levels, 2, MAX_LEVELS))
        object.__setattr__(self, "quadrature_nodes", read_quadrature_nodes(self.quadrature_nodes, self.groupings))
        object.__setattr__(self, "score_counts", self.score_counts or (1,) * len(self.scored))
        check_family(self.family, self.link)
        if self.weights_count_groups and not self.is_hierarchical:
            raise ValueError("weight_kind='group' counts copies of independent groups, and crossed groupings have none")
        if self.censoring is not None:
            require_support(Operation.CENSORING, self.features)
        if self.bias_reduction not in (False, True):
            raise ValueError(f"bias_reduction must be True or False; got {self.bias_reduction!r}")
        if self.method != "newton":
            require_support(Operation.QUASI_NEWTON, self.features)
        if self.bias_reduction:
            require_support(Operation.BIAS_REDUCTION, self.features)

    @property
    def features(self) -> frozenset[Feature]:
        """The model's features, as the capability table names them."""
        presence = {
            Feature.CENSORING: self.censoring is not None,
            Feature.SCALE: self.n_scale > 0,
            Feature.RANDOM_EFFECTS: bool(self.groupings),
            Feature.CROSSED_GROUPS: not self.is_hierarchical,
            Feature.FAMILY: not self.is_cumulative,
            Feature.ADJACENT_CATEGORY: self.family == "adjacent_category",
            Feature.THRESHOLD_STRUCTURE: self.threshold_basis is not None,
            Feature.CAUCHIT: self.link == "cauchit",
            Feature.PRIOR: self.has_prior,
            Feature.BIAS_REDUCTION: self.bias_reduction,
        }
        return frozenset(feature for feature, is_present in presence.items() if is_present)

    @property
    def extensions(self) -> str:
        """The model's censoring, scale effects and random effects in words; empty if it has none."""
        return " and ".join(feature.value for feature in EXTENSIONS if feature in self.features)

    @property
    def effect_count(self) -> int:
        """The number of random effects that each row has, m."""
        return count_effects(self.groupings)

    @property
    def has_lone_intercept(self) -> bool:
        """Whether the only random effect is an intercept."""
        return has_lone_intercept(self.groupings)

    @property
    def is_hierarchical(self) -> bool:
        """Whether no groupings are crossed, so that the groups of the first are independent."""
        return is_hierarchical(self.groupings)

    @property
    def uses_quadrature(self) -> bool:
        """Whether random effects are integrated out by quadrature, and not by the Laplace approximation."""
        return allows_quadrature(self.groupings) and self.quadrature_nodes != 1

    @property
    def has_many_levels(self) -> bool:
        """Whether the model has random effects, and is fitted at a cost that is linear in its many levels."""
        has_suitable_form = self.has_bordered_location and not self.n_scale and get_link(self.link).is_log_concave
        return self.uses_quadrature and has_suitable_form and self.n_levels > _MAX_DENSE_MIXED_LEVELS

    def pad_group_counts(self, pad_count: Callable[[int], int]) -> Spec:
        """Return the model with more groups, which have no rows."""
        groupings = (dataclasses.replace(old, group_count=pad_count(old.group_count)) for old in self.groupings)
        return dataclasses.replace(self, groupings=tuple(groupings))

    @property
    def is_cumulative(self) -> bool:
        """Whether the family is the cumulative one, which alone has order constraints."""
        return self.family == "cumulative"

    @property
    def is_dense(self) -> bool:
        """Whether the model needs the general objective, whose Hessian is dense."""
        return self.censoring == "intervals" or not self.features.isdisjoint(_DENSE_FEATURES)

    @property
    def has_bordered_location(self) -> bool:
        """Whether the information of the thresholds and slopes is block tridiagonal with a border."""
        return self.is_cumulative and self.threshold_basis is None and self.censoring != "intervals"

    @property
    def has_bordered_sums(self) -> bool:
        """Whether the fast solver can use the sums over rows of the bordered objective for the whole model."""
        if not self.is_dense:
            return True
        if self.threshold_count > _MAX_PROJECTED_THRESHOLDS:
            return False
        return self.is_cumulative and self.censoring != "intervals" and self.features.isdisjoint(_UNPROJECTED_FEATURES)

    @property
    def allows_padding(self) -> bool:
        """Whether the fit is the same with more unobserved levels above the highest."""
        return self.threshold_basis is None

    @property
    def threshold_count(self) -> int:
        """The number of parameters of the thresholds, and of each column that has free slopes."""
        return self.n_levels - 1 if self.threshold_basis is None else len(self.threshold_basis[0])

    @property
    def margin_count(self) -> int:
        """The number of linear predictors on which one row's likelihood can depend."""
        return 2 if self.is_cumulative else self.n_levels - 1

    def get_free_columns(self, z_count: int) -> list[int]:
        """Return the indices of the columns of z that have a separate slope at each cutpoint."""
        return [index for index in range(z_count) if index not in self.scored]

    def count_design_columns(self, x_count: int, z_count: int) -> int:
        """Return the number of columns of the general objective's design matrices."""
        parameter_count = self.count_parameters(x_count, z_count)
        return parameter_count - self.threshold_count + SPLINE_KNOT_COUNT if self.has_many_levels else parameter_count

    def count_parameters(self, x_count: int, z_count: int) -> int:
        """Return the number of parameters that users see: a scored column has b, and a tau for each set of scores."""
        count_per_cutpoint = 1 + len(self.get_free_columns(z_count))
        slope_count = x_count + len(self.scored) + sum(self.score_counts)
        dispersion_count = self.n_scale + count_covariance_parameters(self.groupings)
        return self.threshold_count * count_per_cutpoint + slope_count + dispersion_count
