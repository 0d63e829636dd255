"""The likelihood at fixed parameters, as a function of the standardised random effects v.

A row's linear predictor is shifted by ``loadings @ v``, over the m effects of the row's own groups. The *integrand* is
this likelihood times the standard normal density of v.
"""

import dataclasses

import jax
from jax import Array

from ppojax.core.kernels import batched_ops, row_ops
from ppojax.core.kernels.backend import lax, xp
from ppojax.core.kernels.design_ops import TermArray, sum_by_group, sum_short_axis
from ppojax.core.kernels.shapes import RowArray
from ppojax.core.kernels.stages import run_as_kernel
from ppojax.core.linalg.effect_matrices import EffectFactorization, factorize_rows
from ppojax.core.linalg.effect_space import EffectSpace, EffectVector, RowEffects
from ppojax.core.model.families import Family, Margins, RowDerivatives
from ppojax.core.model.links import get_link
from ppojax.core.solvers.joint_modes import NewtonProposal, find_joint_mode

_REFINEMENT_COUNT = 2  # each Newton step squares the error of the modes, and makes one more derivative right


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class ConditionalLikelihood:
    """The rows of one copy of each group. The methods that take `shifts` keep their leading axes."""

    link: str = dataclasses.field(metadata={"static": True})
    family: Family
    margins: Margins
    terms: TermArray  # at v = 0
    loadings: RowEffects
    frequencies: RowArray  # the number of observations in each row
    space: EffectSpace

    @run_as_kernel
    def compute_shifts(self, row_effects: RowEffects) -> RowArray:
        return sum_short_axis(self.loadings * row_effects, -3)

    @run_as_kernel
    def compute_log_probabilities(self, shifts: RowArray) -> RowArray:
        """Return the log-probability of one observation in each row."""
        return self.family.compute_log_probability(self.link, self.terms, self.margins, shifts)

    @run_as_kernel
    def differentiate_rows(self, shifts: RowArray) -> RowDerivatives:
        return self.family.differentiate(self.link, self.terms, self.margins, shifts)

    def differentiate_in_shift(self, shifts: RowArray) -> tuple[RowArray, RowArray]:
        """Return the first derivative of each row's log-likelihood in its shift, and minus the second."""
        derivatives = self.differentiate_rows(shifts)
        slope = -self.frequencies * derivatives.compute_slope(self.margins.shift)
        return slope, self.frequencies * derivatives.compute_curvature(self.margins.shift)

    def compute_shifts_at(self, effects: EffectVector) -> RowArray:
        return self.compute_shifts(self.space.gather_to_rows(effects))

    @run_as_kernel
    def gather_nodes(self, values: Array) -> Array:
        """Return the (..., batch, n) entries of (..., groups, batch) `values` for the rows' innermost groups."""
        return row_ops.gather_by_level(values, self.space.codes[-1])

    def sum_log_likelihood_at_nodes(self, nodes: Array) -> Array:
        """Return the (nodes, groups, batch) log-likelihoods of those groups, at (nodes, m, groups, batch) effects."""
        log_probabilities = self.compute_log_probabilities(self.compute_shifts(self.gather_nodes(nodes)))
        return sum_by_group(self.frequencies * log_probabilities, self.space.codes[-1], nodes.shape[-2])

    def factorize_curvature(self, row_curvature: RowArray) -> EffectFactorization:
        """Factorise minus the Hessian of the log integrand, given each row's curvature in its shift."""
        return factorize_rows(self.space, row_curvature * self.loadings * self.loadings[:, None])

    def factorize_at(self, effects: EffectVector) -> EffectFactorization:
        _, curvature = self.differentiate_in_shift(self.compute_shifts_at(effects))
        return self.factorize_curvature(curvature)

    def _compute_newton_step(self, effects: EffectVector, shifts: RowArray) -> tuple[EffectVector, EffectVector]:
        """Return the gradient of the log integrand, and an ascending step, which is Newton's near a mode."""
        slope, curvature = self.differentiate_in_shift(shifts)
        gradient = self.space.sum_by_effect(slope * self.loadings) - effects
        step = self.factorize_curvature(curvature).solve_vector(gradient)
        if get_link(self.link).is_log_concave:
            return gradient, step

        def replace_failed_steps() -> EffectVector:
            safe_step = self.factorize_curvature(xp.maximum(curvature, 0)).solve_vector(gradient)
            return xp.where(xp.isnan(step).any(0), safe_step, step)

        return gradient, lax.cond(xp.isnan(step).any(), replace_failed_steps, lambda: step)

    def _propose_step(self, effects: EffectVector) -> NewtonProposal:
        shifts = self.compute_shifts_at(effects)
        gradient, step = self._compute_newton_step(effects, shifts)
        log_likelihood = row_ops.sum_over_rows(self.frequencies * self.compute_log_probabilities(shifts))
        return NewtonProposal(
            value=log_likelihood - batched_ops.sum_level_axis(effects**2) / 2,
            step=step,
            decrement=batched_ops.sum_level_axis(gradient * step),
        )

    def search_modes(self) -> EffectVector:
        """Return the approximate mode of the integrand. It has no derivative."""
        constant = lax.stop_gradient(self)
        zeros = xp.zeros((self.space.size, len(self.terms)), self.terms.dtype)
        return find_joint_mode(constant._propose_step, zeros)

    def refine_modes(self, effects: EffectVector) -> EffectVector:
        """Return the mode at full precision, and with its derivatives, from approximate `effects`."""

        def take_step(effects: EffectVector, _: Array) -> tuple[EffectVector, None]:
            _, step = self._compute_newton_step(effects, self.compute_shifts_at(effects))
            return effects + step, None

        effects, _ = lax.scan(take_step, effects, xp.arange(_REFINEMENT_COUNT))
        return effects
