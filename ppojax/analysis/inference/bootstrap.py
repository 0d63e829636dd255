"""The nonparametric bootstrap covariance."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import pandas as pd

from ppojax.analysis.data.sample import Sample
from ppojax.analysis.fitted_model import FittedModel
from ppojax.analysis.inference.clusters import count_cluster_copies
from ppojax.analysis.inference.covariance import Covariance, Linearization
from ppojax.analysis.inference.strata import Strata
from ppojax.batch.fitting import fit_batch
from ppojax.batch.results import BatchFit, concatenate_results
from ppojax.core import Coefficients, RandomEffects, Status, read_count

_MAX_RESAMPLED_WEIGHTS = 500_000_000  # replicates times distinct rows
_MAX_STORED_ESTIMATES = 20_000_000  # replicates times coefficients
_MAX_WEIGHTS_PER_CHUNK = 10_000_000
_FAY_DAMPING = 0.5  # the fraction of a resample's change in the weights that a damped refit uses


def _build_row_keys(fitted_model: FittedModel) -> np.ndarray:
    """Return a (rows, keys) array whose rows are equal exactly where the sample's rows are interchangeable."""
    sample = fitted_model.sample
    rows = fitted_model.specification.dataset.rows
    predictor_codes = [pd.factorize(values, sort=True)[0] for _, values in sample.design.predictor_frame.items()]
    highest_levels = rows.y if rows.high is None else rows.high
    # Frequency weights add up within a cell, but rows with different sampling weights are different observations.
    sampling_weights = rows.weights if sample.has_sampling_weights else np.zeros(len(rows.y))
    return np.column_stack([rows.y, rows.x, rows.z, *predictor_codes, highest_levels, sampling_weights])


def _list_cluster_cells(sample: Sample) -> tuple[np.ndarray, np.ndarray]:
    """Return the row index and the weight of each cell, when clusters are resampled.

    A refit with random effects reads its weights as copies of whole groups. A row whose weight counts copies within
    its group therefore becomes one cell for each copy.
    """
    weights = sample.rows.weights
    row_indices = np.arange(len(weights))
    if not sample.groupings or sample.groupings[0].weights is not None:
        return row_indices, weights
    if (weights != np.round(weights)).any():
        raise ValueError("resampling groups repeats each row by its weight, but the weights are not all whole numbers")
    row_indices = np.repeat(row_indices, weights.astype(int))
    return row_indices, np.ones(len(row_indices))


@dataclasses.dataclass(frozen=True)
class Resampling:
    """A reproducible sequence of resamples, each expressed as new weights for the sample's rows.

    Only the weights change, so the refits form a batch on one design. A cell is a set of equal rows, or with clusters
    a single row. The unit that is drawn with replacement is a cluster, or without clusters an observation in a cell.

    Attributes:
        row_indices: (cells,) one row of the sample for each cell.
        cell_weights: (cells,) total weight of each cell in the sample.
        unit_indices: (cells,) the unit with which each cell is drawn.
        unit_counts: (units,) how many times each unit occurs in the sample.
        replicate_count: The number of resamples.
        seed: The seed of NumPy's random number generator.
        strata: The strata within which the units are drawn, or None.
    """

    row_indices: np.ndarray
    cell_weights: np.ndarray
    unit_indices: np.ndarray
    unit_counts: np.ndarray
    replicate_count: int
    seed: int
    strata: Strata | None = None

    @staticmethod
    def from_fit(
        fitted_model: FittedModel, replicates: int, seed: int, clusters: np.ndarray | None, strata: Strata | None = None
    ) -> Resampling:
        """Return the resampling of the `clusters` within any `strata`, or without clusters, of the observations."""
        replicate_count = read_count("replicates", replicates, 2)
        weights = fitted_model.specification.dataset.rows.weights
        if clusters is not None:
            row_indices, cell_weights = _list_cluster_cells(fitted_model.sample)
            copy_counts = count_cluster_copies(fitted_model.sample, clusters)
            if (copy_counts != np.round(copy_counts)).any():
                raise ValueError("the bootstrap resamples copies of groups, but the weights are not all whole numbers")
            return Resampling(
                row_indices=row_indices,
                cell_weights=cell_weights,
                unit_indices=clusters[row_indices],
                unit_counts=copy_counts,
                replicate_count=replicate_count,
                seed=seed,
                strata=strata,
            )
        frequencies = fitted_model.sample.row_frequencies
        if (frequencies != np.round(frequencies)).any():
            raise ValueError("the bootstrap resamples counts, but the weights are not all whole numbers; give cluster=")
        weighted_rows = np.flatnonzero(weights)
        row_keys = _build_row_keys(fitted_model)[weighted_rows]
        _, first_rows, cell_indices = np.unique(row_keys, axis=0, return_index=True, return_inverse=True)
        return Resampling(
            row_indices=weighted_rows[first_rows],
            cell_weights=np.bincount(cell_indices.ravel(), weights[weighted_rows]),
            unit_indices=np.arange(len(first_rows)),
            unit_counts=np.bincount(cell_indices.ravel(), frequencies[weighted_rows]),
            replicate_count=replicate_count,
            seed=seed,
        )

    def generate_weights(self) -> Iterator[np.ndarray]:
        """Yield the (resamples, cells) weights in chunks of resamples. Every call yields the same values."""
        rng = np.random.default_rng(self.seed)
        total_count = self.unit_counts.sum()
        weight_per_draw = self.cell_weights / self.unit_counts[self.unit_indices]
        max_chunk_size = max(1, _MAX_WEIGHTS_PER_CHUNK // len(self.row_indices))
        for start in range(0, self.replicate_count, max_chunk_size):
            chunk_size = min(max_chunk_size, self.replicate_count - start)
            if self.strata is None:
                draw_counts = rng.multinomial(int(total_count), self.unit_counts / total_count, chunk_size)
            else:
                draw_counts = self.strata.draw_multipliers(rng, chunk_size)
            yield draw_counts[:, self.unit_indices] * weight_per_draw


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Bootstrap(Covariance):
    """The covariance of refits to resampled data: the `covariance` of the result of `Model.bootstrap`.

    Attributes:
        draws: The `BatchFit` of all the resamples, including those with no finite estimate. For example,
            `draws.beta` has the shape (replicates, p). Damped refits are not in it.
        resampling: The record that regenerates each resample's weights.
        deviations: For each array of coefficients, the (usable replicates, ...) deviations from their mean.
        is_usable: (replicates,) whether the refit, or else its damped refit, has finite thresholds.
    """

    draws: BatchFit
    resampling: Resampling
    deviations: list[np.ndarray]
    is_usable: np.ndarray

    @property
    def failures(self) -> int:
        """The number of refits in `draws` that have no finite estimate."""
        return int((self.draws.status > Status.BOUNDARY).sum())

    @property
    def name(self) -> str:
        """The numbers of refits, clusters and failures."""
        phrases = ["bootstrap", f"{len(self.draws):,} refits", *self._describe_units()]
        if self.failures:
            phrases.append(f"{self.failures:,} with no finite estimate redone with damped weights")
        if not self.is_usable.all():
            phrases.append(f"{(~self.is_usable).sum():,} left out")
        return ", ".join(phrases)

    def apply_to_model(self, fitted_model: FittedModel) -> Covariance:
        """Return the bootstrap of another model of the same rows, with the same seed and number of replicates."""
        return run_bootstrap(fitted_model, len(self.draws), self.resampling.seed, self.clusters, self.strata)

    def compute_factors(self, linearization: Linearization) -> tuple[np.ndarray, np.ndarray]:
        """Return, as both factors, the scaled first-order deviation of each function in each usable replicate."""
        function_deviations = sum(
            np.tensordot(gradient, deviation, (list(range(1, gradient.ndim)),) * 2)
            for gradient, deviation in zip(jax.tree.leaves(linearization.gradients), self.deviations)
        )
        if linearization.weight_gradients is not None:
            cell_gradients = linearization.weight_gradients[:, self.resampling.row_indices]
            direct_changes = np.hstack([cell_gradients @ weights.T for weights in self.resampling.generate_weights()])
            direct_changes = direct_changes[:, self.is_usable]
            function_deviations = function_deviations + direct_changes - direct_changes.mean(1, keepdims=True)
        unit_count = self.resampling.unit_counts.sum()
        bessel_correction = unit_count / (unit_count - 1) if self.is_design_based and self.strata is None else 1
        factor = function_deviations * np.sqrt(bessel_correction / (self.is_usable.sum() - 1))
        if linearization.independent_loadings is not None:
            factor = np.hstack([factor, linearization.independent_loadings])
        return factor, factor


def _build_random_options(sample: Sample, rows: np.ndarray) -> dict[str, Any]:
    """Return the arguments of `fit_batch` for the random effects of these `rows`, with weights that count groups."""
    terms = [
        RandomEffects(
            groups.codes[rows],
            len(groups.labels),
            slopes=groups.effect_design[rows, int(groups.has_intercept) :],
            intercept=groups.has_intercept,
            correlated=groups.block_sizes,
            nested=groups.is_nested,
        )
        for groups in sample.groupings
    ]
    return {"random": terms, "weight_kind": "group"} if terms else {}


def refit_with_weights(fitted_model: FittedModel, rows: np.ndarray, weights: np.ndarray) -> BatchFit:
    """Return the model's fits to the sample's `rows`, once for each row of the (fits, rows) `weights`.

    With random effects, the weights count copies of the groups of the first grouping.
    """
    specification = fitted_model.specification
    dataset = specification.dataset
    row_data = dataset.argument_rows.map_fields(lambda values: values[rows])
    return fit_batch(
        np.broadcast_to(row_data.y, weights.shape),
        row_data.x,
        row_data.z,
        weights=weights,
        offset=row_data.offset,
        high=row_data.high,
        censored=row_data.censored,
        s=row_data.s,
        n_levels=dataset.spec.n_levels,
        link=dataset.spec.link,
        family=dataset.spec.family,
        method=dataset.spec.method,
        bias_reduction=dataset.spec.bias_reduction,
        quadrature_nodes=dataset.spec.quadrature_nodes,
        **_build_random_options(fitted_model.sample, rows),
        **specification.model_options,
    )


def _check_size(resampling: Resampling, coefficient_count: int) -> None:
    replicate_count = resampling.replicate_count
    if replicate_count * coefficient_count > _MAX_STORED_ESTIMATES:
        raise ValueError(
            f"replicates times coefficients must be at most {_MAX_STORED_ESTIMATES:,}; got {replicate_count:,} "
            f"replicates and {coefficient_count:,} coefficients; "
            f"use robust(), or replicates={_MAX_STORED_ESTIMATES // coefficient_count}"
        )
    if replicate_count * len(resampling.row_indices) > _MAX_RESAMPLED_WEIGHTS:
        raise ValueError(
            f"replicates times distinct rows must be at most {_MAX_RESAMPLED_WEIGHTS:,}; got {replicate_count:,} "
            f"replicates and {len(resampling.row_indices):,} rows; use robust()"
        )


def _compute_changes(fitted_model: FittedModel, refits: BatchFit) -> Coefficients[np.ndarray]:
    """Return each refit's coefficients minus the fit's own, and 0 for a coefficient that is infinite in the fit."""

    def subtract_original(refitted: np.ndarray, original: np.ndarray) -> np.ndarray:
        return np.where(np.isinf(original), 0, refitted - np.nan_to_num(original, posinf=0, neginf=0))

    return jax.tree.map(subtract_original, refits.limit.origin, fitted_model.fit.result.limit.origin)


def _has_finite_thresholds(changes: Coefficients[np.ndarray]) -> np.ndarray:
    return np.isfinite(changes.thresholds).all(1)


def _refit_chunk(
    fitted_model: FittedModel, resampling: Resampling, weights: np.ndarray
) -> tuple[BatchFit, Coefficients[np.ndarray]]:
    """Return the refits with these `weights`, and the changes in the coefficients.

    If a resample has no finite estimate of a coefficient, its change comes from Fay's method: refit with the weights
    moved only a fraction of the way from the sample's, and divide the change by that fraction. Every row then has a
    positive weight, so exactly the fit's own coefficients are finite. To drop such resamples instead would drop the
    extreme ones, and with a few small sites in the model, nearly all of them.
    """
    refits = refit_with_weights(fitted_model, resampling.row_indices, weights)
    changes = _compute_changes(fitted_model, refits)
    needs_damping = (refits.status > Status.BOUNDARY) | ~_has_finite_thresholds(changes)
    if needs_damping.any():
        damped_weights = resampling.cell_weights + _FAY_DAMPING * (weights[needs_damping] - resampling.cell_weights)
        damped_refits = refit_with_weights(fitted_model, resampling.row_indices, damped_weights)
        damped_changes = _compute_changes(fitted_model, damped_refits)
        for change, damped_change in zip(jax.tree.leaves(changes), jax.tree.leaves(damped_changes)):
            change[needs_damping] = damped_change / _FAY_DAMPING
    return refits, changes


def run_bootstrap(
    fitted_model: FittedModel, replicates: int, seed: int, clusters: np.ndarray | None, strata: Strata | None
) -> Bootstrap:
    """Refit the model to resamples of its observations or clusters.

    Args:
        fitted_model: The model to refit.
        replicates: The number of resamples.
        seed: The seed of the resamples.
        clusters: (rows,) cluster codes, or None to resample observations.
        strata: The strata within which the clusters are resampled, or None.

    Returns:
        The covariance of the refits.

    Raises:
        ValueError: If the replicates exceed a memory limit, or fewer than two refits have an estimate.
    """
    resampling = Resampling.from_fit(fitted_model, replicates, seed, clusters, strata)
    _check_size(resampling, sum(leaf.size for leaf in jax.tree.leaves(fitted_model.fit.result.limit.origin)))

    refit_chunks = []
    change_chunks = []
    for weights in resampling.generate_weights():
        refits, changes = _refit_chunk(fitted_model, resampling, weights)
        refit_chunks.append(refits)
        change_chunks.append(changes)
    draws = concatenate_results(refit_chunks)
    is_usable = np.concatenate([_has_finite_thresholds(changes) for changes in change_chunks])
    if is_usable.sum() < 2:
        raise ValueError(f"fewer than two bootstrap refits have an estimate: {draws!r}")

    deviations = [np.concatenate(leaves)[is_usable] for leaves in zip(*map(jax.tree.leaves, change_chunks))]
    for deviation in deviations:
        deviation -= deviation.mean(0)
    return Bootstrap(
        fitted_model,
        clusters,
        strata=strata,
        draws=draws,
        resampling=resampling,
        deviations=deviations,
        is_usable=is_usable,
    )
