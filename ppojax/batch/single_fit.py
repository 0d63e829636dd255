"""The fit of one data set, with the solver's state that covariance products and profile likelihoods need."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax import Array

from ppojax import core
from ppojax.batch.chunks import PaddedChunk
from ppojax.batch.dataset import Dataset
from ppojax.core import (
    Coefficients,
    Fit,
    Limit,
    Solution,
    Spec,
    Status,
    get_estimates,
    run_fallback_solver,
    run_fast_solver,
)
from ppojax.runtime.compiling import compile_for_numpy
from ppojax.runtime.numpy_backend import run_on_numpy
from ppojax.runtime.tiering import is_large_fit

_DENSE_WORK_FACTOR = 10  # a dense Hessian involves every parameter in every row
_QUADRATURE_WORK_FACTOR = 100  # a random effect repeats that work at each quadrature node


def _estimate_work(chunk: PaddedChunk, *other_arguments: object) -> float:
    """Return the approximate number of values that one iteration of a fit processes."""
    work = sum(leaf.size for leaf in jax.tree.leaves((chunk, other_arguments)))
    if chunk.rows.s is not None or chunk.rows.high is not None:
        work *= _DENSE_WORK_FACTOR
    if chunk.rows.group is not None:
        work *= _QUADRATURE_WORK_FACTOR
    return work


def _run_function(function: Callable[..., Any], is_compiled: bool, *arguments: object, spec: Spec) -> Any:
    """Run a function of a chunk and further `arguments`, as an executable or on NumPy."""
    decorate = compile_for_numpy("spec", estimate_work=_estimate_work) if is_compiled else run_on_numpy
    return decorate(function)(*arguments, spec=spec)


def _run_fast_solver(chunk: PaddedChunk, spec: Spec) -> Fit:
    return run_fast_solver(chunk.build_model_data(spec), spec, score_test=True)


def _run_fallback_solver(chunk: PaddedChunk, spec: Spec) -> Fit:
    return run_fallback_solver(chunk.build_model_data(spec), spec)


def _compute_row_gradients(chunk: PaddedChunk, solution: Solution, spec: Spec) -> core.RowGradients:
    return core.compute_row_gradients(chunk.build_model_data(spec), spec, solution)


def _compute_group_scores(chunk: PaddedChunk, solution: Solution, spec: Spec) -> Array:
    return core.compute_group_scores(chunk.build_model_data(spec), spec, solution)


def _differentiate_effect_functions(
    chunk: PaddedChunk, solution: Solution, errors: Any, functions: list[Array], spec: Spec
) -> tuple[Any, Array]:
    return core.differentiate_effect_functions(chunk.build_model_data(spec), spec, solution, errors, functions)


def _compute_profile_point(
    chunk: PaddedChunk, solution: Solution, linear_term: Coefficients[Array], spec: Spec
) -> core.ProfilePoint:
    return core.compute_profile_point(chunk.build_model_data(spec), spec, solution, linear_term)


def _compute_profile_at_sd(chunk: PaddedChunk, solution: Solution, sd: Array, spec: Spec) -> Array:
    return core.compute_profile_at_sd(chunk.build_model_data(spec), spec, solution, sd)


class PaddedFit(NamedTuple):
    """The solver's input and its result. Both have a batch axis of length 1, and padding if the fit was compiled."""

    chunk: PaddedChunk
    spec: Spec
    fit: Fit


def _remove_batch_axis[Record](record: Record) -> Record:
    """Return a copy of the only data set's arrays. The batch axis is last."""
    return jax.tree.map(lambda leaf: leaf[..., 0].copy(), record)


def fit_padded_dataset(dataset: Dataset) -> PaddedFit:
    """Run the fast solver, and the fallback solver if it is needed."""
    padded = dataset.pad_if_compiled()
    chunk, spec = padded or dataset.unpadded

    def retry_with_fallback(fast_fit: Fit, _: object) -> Fit:
        is_compiled = is_large_fit(dataset.job._replace(use_fallback=True))
        return core.merge_fallback_result(fast_fit, _run_function(_run_fallback_solver, is_compiled, chunk, spec=spec))

    fast_fit = _run_function(_run_fast_solver, padded is not None, chunk, spec=spec)
    return PaddedFit(chunk, spec, core.retry_unconverged(fast_fit, retry_with_fallback))


def _remove_padding(coefficients: Any, dataset: Dataset, n_levels: int) -> Any:
    """Return a record that has `thresholds`, `beta` and `gamma`, cut to `n_levels` and to the data set's columns."""
    return coefficients._replace(
        thresholds=coefficients.thresholds[..., : n_levels - 1],
        beta=coefficients.beta[..., : dataset.rows.x.shape[1]],
        gamma=coefficients.gamma[..., : n_levels - 1, :],
    )


def extract_coefficients(padded_coefficients: Any, dataset: Dataset) -> Any:
    """Return coefficients in the solver's shapes without their padding and batch axis."""
    return _remove_padding(_remove_batch_axis(padded_coefficients), dataset, dataset.spec.n_levels)


def _remove_padding_groups(groups: Any, spec: Spec) -> Any:
    """Return `Fit.groups` with only the groups of the unpadded model `spec`."""

    def select_groups(effects: core.GroupEffects[np.ndarray], grouping: core.Grouping) -> core.GroupEffects[np.ndarray]:
        return core.GroupEffects._make(values[: grouping.group_count] for values in effects)

    if spec.has_lone_intercept:
        return select_groups(groups, spec.groupings[0])
    return tuple(map(select_groups, groups, spec.groupings)) if spec.groupings else None


def extract_result(padded_fit: Fit, dataset: Dataset, n_levels: int) -> Fit:
    """Return `padded_fit` with `n_levels` levels, and without other padding, batch axis or solver's state."""
    fit = _remove_batch_axis(padded_fit._replace(solution=None))
    limit = Limit(
        origin=_remove_padding(fit.limit.origin, dataset, n_levels),
        direction=_remove_padding(fit.limit.direction, dataset, n_levels),
    )
    return _remove_padding(fit, dataset, n_levels)._replace(
        se=_remove_padding(fit.se, dataset, n_levels),
        active=fit.active[:n_levels],
        limit=limit,
        groups=_remove_padding_groups(fit.groups, dataset.spec),
    )


@dataclasses.dataclass(frozen=True)
class SingleFit:
    """A data set and its fit, in NumPy arrays.

    The methods that take `gradients` work on several functions of the coefficients at once. `gradients` is a record
    of the same type as `estimates`, whose arrays have one more axis, the first, for the functions.
    """

    dataset: Dataset

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> Self:
        """Fit `dataset` now, in the calling thread. The constructor alone fits it when a result is first read."""
        single_fit = cls(dataset)
        _ = single_fit._padded
        return single_fit

    @functools.cached_property
    def _padded(self) -> PaddedFit:
        return fit_padded_dataset(self.dataset)

    @property
    def _padded_fit(self) -> Fit:
        """The solver's own result, with any padding, a batch axis of length 1, and the solver's state in `solution`."""
        return self._padded.fit

    @property
    def solution(self) -> Solution:
        """The solver's state, with any padding and a batch axis of length 1."""
        return self._padded_fit.solution

    def verify_result(self) -> None:
        """Raise RuntimeError unless `result` may be combined with new fits. Only that of a loaded model may not."""

    @functools.cached_property
    def result(self) -> Fit:
        """The reported results, without padding. Its `solution` is None."""
        return extract_result(self._padded_fit, self.dataset, self.dataset.spec.n_levels)

    @property
    def status(self) -> Status:
        """How the fit ended."""
        return Status(int(self.result.status))

    @property
    def effects_by_grouping(self) -> tuple[core.GroupEffects[np.ndarray], ...]:
        """The (groups, effects) conditional modes and SDs of each grouping."""
        groups: Any = self.result.groups
        if isinstance(groups, core.GroupEffects):
            return (core.GroupEffects._make(values[:, None] for values in groups),)
        return groups or ()

    @property
    def estimates(self) -> Any:
        """The estimates as `Coefficients`, or with a scale or random effects as `Extended`."""
        return get_estimates(self.result)

    @property
    def has_diverging_dispersion(self) -> bool:
        """Whether a slope of the scale, or the SD of a random effect, has no finite estimate."""
        if self.status != Status.SEPARATED:
            return False
        dispersion_estimates = jax.tree.leaves((self.result.zeta, self.result.group_sd))
        return not all(np.isfinite(values).all() for values in dispersion_estimates)

    @property
    def dependent_columns(self) -> np.ndarray:
        """The indices in [z, x] of the columns that make the fit SINGULAR."""
        coordinates = self._padded_fit.solution.coordinates
        return np.flatnonzero(coordinates.is_dependent[: len(coordinates.centre)])

    @property
    def largest_gradient(self) -> float:
        """The largest absolute derivative in a free parameter, in the solver's coordinates before its last step."""
        solution = self._padded_fit.solution
        magnitudes = [
            np.abs(np.where(is_fixed, 0, gradient)).max(initial=0)
            for gradient, is_fixed in zip(solution.gradient, solution.is_fixed)
        ]
        return float(solution.coordinates.total_weight[0] * max(magnitudes))

    @property
    def null_vector(self) -> Coefficients[np.ndarray]:
        """A direction in general position along which the likelihood of a separated fit's limit is constant."""
        return extract_coefficients(self._padded_fit.solution.null_vector, self.dataset)

    @property
    def diverging_rows(self) -> np.ndarray:
        """(rows,) whether separation makes one of the row's linear predictors infinite."""
        solution = self._padded_fit.solution
        return np.asarray(solution.is_margin_diverging).any(0)[: len(self.dataset.rows.y), 0]

    def _pad_gradients(self, gradients: Coefficients[np.ndarray]) -> Coefficients[np.ndarray]:
        """Return `gradients` in the solver's shapes, with the functions on the batch axis."""

        def pad_gradient(gradient: np.ndarray, template: np.ndarray) -> np.ndarray:
            padded = np.zeros((*template.shape[:-1], len(gradient)))
            padded[tuple(map(slice, gradient.shape[1:]))] = np.moveaxis(gradient, 0, -1)
            return padded

        return jax.tree.map(pad_gradient, gradients, self._padded_fit.se)

    def multiply_covariance(self, gradients: Any) -> Any:
        """Return the model-based covariance matrix times each of the `gradients`, without forming that matrix."""
        products = run_on_numpy(core.multiply_covariance)(self._padded_fit.solution, self._pad_gradients(gradients))
        products = jax.tree.map(lambda leaf: np.moveaxis(leaf, -1, 0), products)
        return _remove_padding(products, self.dataset, self.dataset.spec.n_levels)

    def _run_inference(self, function: Callable[..., Any], is_compiled: bool, *arguments: object) -> Any:
        """Run a function of the chunk, the solution and further `arguments`."""
        chunk, spec, fit = self._padded
        return _run_function(function, is_compiled, chunk, fit.solution, *arguments, spec=spec)

    @functools.cached_property
    def row_gradients(self) -> core.RowGradients:
        """Derivatives of the log-likelihood of one observation in each row. The rows are on the last axis."""
        padded_gradients = self._run_inference(_compute_row_gradients, False)
        row_count = len(self.dataset.rows.y)
        gradients = core.RowGradients._make(values[0, ..., :row_count] for values in padded_gradients)
        return gradients._replace(cutpoints=gradients.cutpoints.clip(max=self.dataset.spec.n_levels - 2))

    def compute_row_influence(
        self, gradients: Coefficients[np.ndarray], design: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the (functions, rows) derivatives of the functions in each row's weight.

        Each is the row's score times the covariance times the function's gradient. A `design` replaces the rows' own
        [1, x, z] in the scores.
        """
        rows = self.dataset.rows
        scores = self.row_gradients
        products = self.multiply_covariance(gradients)
        if design is None:
            design = self.dataset.design
        intercept, x, z = np.split(design, [1, 1 + rows.x.shape[1]], axis=1)

        influence = -scores.predictors.sum(0) * (products.beta @ x.T)
        if rows.s is not None:
            influence += scores.log_scale * (products.zeta @ rows.s.T)

        for score, cutpoints in zip(scores.predictors, scores.cutpoints):
            influence += score * intercept[:, 0] * products.thresholds[:, cutpoints]
            for column_index, column in enumerate(z.T):
                influence -= score * column * products.gamma[:, cutpoints, column_index]
        return influence

    @functools.cached_property
    def _group_scores(self) -> np.ndarray:
        return self._run_inference(_compute_group_scores, False)[:, : self.dataset.spec.groupings[0].group_count]

    def compute_group_influence(self, gradients: Any) -> np.ndarray:
        """Return the (functions, groups) derivatives of the functions in the number of copies of each group.

        The groups are those of the first grouping. No groupings may be crossed.
        """
        assert self.dataset.spec.is_hierarchical
        solution = self._padded_fit.solution
        compute_influence: Callable[..., Any] = run_on_numpy(core.compute_group_influence)
        return compute_influence(solution, self._group_scores, self._pad_gradients(gradients))

    def propagate_effect_gradients(self, effect_gradients: Sequence[np.ndarray]) -> tuple[Any, np.ndarray]:
        """Describe the errors of linear functions of the predicted random effects.

        Args:
            effect_gradients: for each grouping, the (functions, groups, effects) coefficients of the functions.

        Returns:
            The functions' derivatives in the model's coefficients, as `gradients`; and a matrix F with a row for each
            function, such that ``F @ F.T`` is the covariance of their errors if the coefficients are known.
        """
        functions = []
        for values, grouping in zip(effect_gradients, self._padded.spec.groupings):
            padded = np.pad(values, ((0, 0), (0, grouping.group_count - values.shape[1]), (0, 0)))
            functions.append(padded.transpose(2, 0, 1)[..., None])
        errors = self._padded_fit.se
        gradients, error_factor = self._run_inference(_differentiate_effect_functions, False, errors, functions)
        gradients = jax.tree.map(lambda leaf: np.moveaxis(leaf, -1, 0), gradients)
        return _remove_padding(gradients, self.dataset, self.dataset.spec.n_levels), error_factor

    def compute_profile_point(
        self, gradient: Coefficients[np.ndarray], multiplier: float
    ) -> tuple[float, float, float]:
        """Return the log-likelihood, the value of a linear function and the slope, at one point of its profile.

        The point maximises the log-likelihood plus `multiplier` (a Lagrange multiplier) times the function, whose
        `gradient` has a first axis of length 1.
        """
        linear_term = jax.tree.map(lambda values: multiplier * values, self._pad_gradients(gradient))
        point = self._run_inference(_compute_profile_point, is_large_fit(self.dataset.job), linear_term)
        return float(point.loglik[0]), float(point.value[0]) / multiplier, float(point.slope[0]) * multiplier

    def compute_profile_at_sd(self, sd: float) -> float:
        """Return the profile log-likelihood at this `sd` of a lone random intercept."""
        loglik = self._run_inference(_compute_profile_at_sd, is_large_fit(self.dataset.job), np.float64(sd))
        return float(loglik[0])
