"""What the objectives with random effects have in common. Each subclass integrates the effects out in its own way."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Annotated, Self

import jax
import numpy as np
from jax import Array

from ppojax.core.kernels import batched_ops, row_ops
from ppojax.core.kernels.backend import set_entries, xp
from ppojax.core.kernels.design_ops import FlatVector, TermArray, sum_by_group
from ppojax.core.kernels.shapes import BatchArray, GroupArray, RowArray
from ppojax.core.linalg.bordered import ParameterVector
from ppojax.core.linalg.dense import DenseMatrix
from ppojax.core.linalg.effect_matrices import multiply_blocks
from ppojax.core.linalg.effect_space import EffectSpace, EffectVector, GroupingArray
from ppojax.core.model.groupings import Groupings, count_effects, list_effect_slices
from ppojax.core.model.results import GroupEffects
from ppojax.core.objectives import factor_steps, group_diagnostics
from ppojax.core.objectives.base import ConvergenceDiagnostics
from ppojax.core.objectives.conditional import ConditionalLikelihood
from ppojax.core.objectives.general import GeneralObjective
from ppojax.core.objectives.scaled_terms import Expansion, ScaledTerms
from ppojax.core.parameters.effect_covariance import FactorEntries, build_user_factor, index_factor_entries
from ppojax.core.solvers.objective import NewtonStep

_MAX_FINAL_DAMPING = 1e-3  # relative to the information; with more, a matrix does not prove a maximum
_EFFECT_RANGE = 3  # the size of a large random effect, in SDs


@dataclasses.dataclass(frozen=True, kw_only=True)
class MixedObjective(GeneralObjective):
    """A `GeneralObjective` with random effects."""

    frozen_modes: EffectVector | None = None  # approximate; if None, they are searched for at each point

    @property
    def is_concave(self) -> bool:
        return False

    @property
    def max_barrier_iterations(self) -> int:
        """With several effects each iteration is costly, and a search that takes many has too coarse an integral."""
        if count_effects(self.groupings) == 1:
            return super().max_barrier_iterations
        return 100 if self.problem.has_varying_slopes else 60

    # The groups and their weights.

    @property
    def groupings(self) -> Groupings:
        return self.problem.layout.groupings

    @property
    def effect_space(self) -> EffectSpace:
        assert self.problem.random is not None
        return self.problem.random.space

    @property
    def row_frequencies(self) -> RowArray:
        """The number of observations in each row of one copy of its group."""
        assert self.problem.random is not None
        weights = self.problem.rows.weights
        if self.problem.random.group_weights is None:
            return weights * self.coordinates.total_weight[:, None]
        return self.problem.random.group_weights.is_member.astype(weights.dtype)

    def list_group_weights(self) -> list[GroupArray]:
        """Return for each grouping the number of copies of each group, divided by the total weight."""
        random = self.problem.random
        assert random is not None
        total_weight = self.coordinates.total_weight
        if random.group_weights is None:
            shapes = [(grouping.group_count, len(total_weight)) for grouping in self.groupings]
            return [xp.broadcast_to(1 / total_weight, shape) for shape in shapes]
        weights = [random.group_weights.counts / total_weight]
        for parents in random.parents:
            weights.append(row_ops.gather_by_level(weights[-1], parents).T)
        return weights

    def count_groups(self) -> BatchArray:
        """Return the number of groups of the last grouping that have a row, including copies."""
        weights = self.list_group_weights()[-1]
        totals = sum_by_group(self.problem.rows.weights, self.effect_space.codes[-1], len(weights))
        return self.coordinates.total_weight * xp.where(totals > 0, weights, 0).sum(0)

    # The covariance's parameters, and the loadings.

    def get_factor_entries(self, point: ParameterVector) -> FactorEntries:
        return point.shared[self.problem.layout.group_factor]

    def set_factor_entries(self, point: ParameterVector, entries: FactorEntries) -> ParameterVector:
        return point._replace(shared=set_entries(point.shared, self.problem.layout.group_factor, entries))

    def compute_step_norm(self, step: ParameterVector) -> BatchArray:
        return super().compute_step_norm(step) + _EFFECT_RANGE * xp.abs(self.get_factor_entries(step)).max(0)

    @property
    def dispersion_indices(self) -> slice:
        """The indices of zeta and L among the flattened parameters. The loadings depend on no others."""
        dispersion = self.problem.layout.dispersion
        return slice(self.shared_start + dispersion.start, self.shared_start + dispersion.stop)

    def pad_to_parameters(self, values: Array, axis: int) -> Array:
        """Return `values`, which have an entry for each of `dispersion_indices` on `axis`, with zeros for the rest."""
        dispersion = self.problem.layout.dispersion
        trailing_count = len(self.problem.is_fixed.shared) - dispersion.stop
        leading_count = self.design.terms.shape[1] - values.shape[axis] - trailing_count
        return batched_ops.pad_level_axis(values.swapaxes(axis, -2), leading_count, trailing_count).swapaxes(axis, -2)

    def _make_loadings(self) -> ScaledTerms:
        """Return each row's m loadings, which are its whitened predictors times L, divided by its scale."""
        assert self.problem.random is not None
        columns = self.problem.random.columns
        factor_rows, factor_columns = index_factor_entries(self.groupings)
        is_own_effect = factor_columns[:, None] == np.arange(len(columns))
        design = xp.where(is_own_effect[..., None], columns[factor_rows].swapaxes(0, 1)[:, :, None], 0)
        log_scale = self.shift_log_scale
        if log_scale is None:
            return ScaledTerms(design)
        design = xp.pad(design, ((0, 0), (self.problem.layout.scale_count, 0), (0, 0), (0, 0)))
        return ScaledTerms(design, log_scale=log_scale._replace(start=0))

    def expand_loadings(self, vector: FlatVector) -> Expansion:
        """Return the loadings, with their derivatives in the parameters at `dispersion_indices`."""
        return self._make_loadings().expand(vector[self.dispersion_indices])

    # The likelihood given the effects.

    def build_conditional(self, terms: TermArray, loadings: TermArray) -> ConditionalLikelihood:
        return ConditionalLikelihood(
            link=self.link,
            family=self.problem.family,
            margins=self.margins,
            terms=terms,
            loadings=loadings.swapaxes(0, 1),
            frequencies=self.row_frequencies,
            space=self.effect_space,
        )

    def make_conditional(self, vector: FlatVector) -> ConditionalLikelihood:
        loadings = self._make_loadings().evaluate(vector[self.dispersion_indices])
        return self.build_conditional(self.compute_terms(vector), loadings)

    # The predicted effects.

    def search_modes(self, conditional: ConditionalLikelihood) -> EffectVector:
        """Return the approximate conditional modes of the standardised effects, without a derivative."""
        return conditional.search_modes() if self.frozen_modes is None else self.frozen_modes

    def find_effect_modes(self, vector: FlatVector) -> EffectVector:
        """Return the conditional modes of the standardised effects, with their derivatives."""
        conditional = self.make_conditional(vector)
        return conditional.refine_modes(self.search_modes(conditional))

    def prepare_for_point(self, point: ParameterVector) -> Self:
        return dataclasses.replace(self, frozen_modes=self.search_modes(self.make_conditional(point.flatten())))

    def list_user_factors(self, vector: FlatVector) -> list[Annotated[Array, "effects, effects, 1, batch"]]:
        """Return for each grouping the matrix that maps standardised effects to those in the user's units."""
        assert self.coordinates.effect_basis is not None
        entries = self.get_factor_entries(self.problem.is_fixed.unflatten(vector))
        factor = build_user_factor(self.groupings, self.coordinates.effect_basis, entries)
        return [factor[effects, effects, None] for effects in list_effect_slices(self.groupings)]

    def convert_effects_to_user(self, vector: FlatVector, effects: EffectVector) -> list[GroupingArray]:
        """Return the standardised `effects` in the user's units, for each grouping."""
        parts = self.effect_space.split_vector(effects)
        factors = self.list_user_factors(vector)
        return [multiply_blocks(factor, part[:, None])[:, 0] for factor, part in zip(factors, parts)]

    def compute_group_effects(self, point: ParameterVector) -> GroupEffects[Array] | tuple[GroupEffects[Array], ...]:
        vector = point.flatten()
        modes = self.find_effect_modes(vector)
        factorization = self.make_conditional(vector).factorize_at(modes)
        covariances = factorization.pattern.list_group_blocks(factorization.compute_inverse())
        results = []
        for effects, factor, covariance in zip(
            self.convert_effects_to_user(vector, modes), self.list_user_factors(vector), covariances
        ):
            variances = (multiply_blocks(factor, covariance) * factor).sum(1)
            errors = xp.where(variances == 0, 0, xp.sqrt(xp.where(variances == 0, 1, variances)))
            results.append(GroupEffects(effect=effects.swapaxes(0, 1), se=errors.swapaxes(0, 1)))
        if self.problem.layout.has_lone_intercept:
            return GroupEffects._make(values[:, 0] for values in results[0])
        return tuple(results)

    # What a subclass supplies, besides the log-likelihood and its derivatives.

    @abc.abstractmethod
    def compute_group_scores(self, vector: FlatVector) -> Annotated[Array, "parameters, groups, batch"]:
        """Return the gradient of the log-likelihood of one copy of each group of the first grouping."""

    def complete_gradients(self, gradients: Array, compute_term_gradients: Callable[[], TermArray]) -> Array:
        """Return (design columns, functions, batch) `gradients` as gradients in the parameters, if those differ.

        `compute_term_gradients` returns the same functions' derivatives in the rows' terms.
        """
        return gradients

    def is_integral_accurate(self, point: ParameterVector) -> BatchArray:
        """Return whether the error of the integration is within its tolerance, if it has one."""
        return xp.ones_like(self.coordinates.is_valid)

    def freeze_integration(self, centre: ParameterVector) -> Self:
        """Return this objective as a smooth function near the point `centre`."""
        return self

    # Initial values and diagnostics.

    def extend_start(self, location: ParameterVector) -> ParameterVector:
        sds = xp.full((count_effects(self.groupings), 1), factor_steps.DEFAULT_INITIAL_SD, location.shared.dtype)
        return self.set_factor_entries(location, factor_steps.make_diagonal_entries(self.groupings, sds))

    def estimate_start(self, location: ParameterVector) -> ParameterVector:
        return factor_steps.estimate_start(self, location)

    def make_step_matrix(
        self, information: DenseMatrix, point: ParameterVector, gradient: ParameterVector
    ) -> DenseMatrix:
        entries = self.get_factor_entries(point)
        damping = factor_steps.compute_factor_damping(self.groupings, entries, self.get_factor_entries(gradient))
        increments = self.set_factor_entries(jax.tree.map(xp.zeros_like, gradient), damping)
        matrix = super().make_step_matrix(information.add_diagonal(increments), point, gradient)
        is_damped = (increments.flatten() > _MAX_FINAL_DAMPING * batched_ops.get_diagonal(matrix.entries)).any(0)
        return matrix._replace(shift=xp.where(is_damped, 1, matrix.shift))

    @property
    def divergence_test(self) -> Callable[[ParameterVector], BatchArray]:
        return functools.partial(group_diagnostics.is_sd_diverging, self)

    def set_entries_to_zero(self, point: ParameterVector, is_zero: FactorEntries) -> ParameterVector:
        return self.set_factor_entries(point, xp.where(is_zero, 0, self.get_factor_entries(point)))

    def round_sd_to_zero(self, point: ParameterVector) -> ParameterVector:
        return self.set_entries_to_zero(point, group_diagnostics.find_negligible_entries(self, point))

    def fix_vanishing_sd(self, point: ParameterVector) -> tuple[Self, ParameterVector]:
        is_zero = group_diagnostics.find_vanishing_entries(self, point)
        objective = self.fix_shared_parameters(self.problem.layout.group_factor, is_zero)
        return objective, self.set_entries_to_zero(point, is_zero)

    def diagnose_convergence(self, point: ParameterVector, step: NewtonStep) -> ConvergenceDiagnostics:
        return group_diagnostics.diagnose_convergence(self, point, step)
