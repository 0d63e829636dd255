"""Equally weighted draws from the posterior of one data set.

The first method is importance sampling from a multivariate t proposal, followed by resampling. Its points have the
shape (parameters, points), in coordinates in which the core's approximation is standard normal. If its weights are too
uneven, or the model has random effects, the draws come from the Markov chains of `chains.py`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from ppojax import core
from ppojax.batch.chains import (
    CHAIN_COUNT,
    SEED_LIMIT,
    SEGMENT_LENGTH,
    ChainDraws,
    Diagnostics,
    advance_chains,
    diagnose_chains,
    start_chains,
)
from ppojax.batch.chunks import PaddedChunk
from ppojax.batch.posterior_data import CoefficientDraws, PosteriorData
from ppojax.core import EffectTerm, JointDraw, JointPosterior, LaplaceApproximation, Spec, Status
from ppojax.runtime.compiling import compile_for_numpy
from ppojax.runtime.padding import get_points_per_block

MAX_WORK = 2_000_000_000  # The limit on draws times (distinct rows + levels).
_MAX_SAMPLED_VALUES = 50_000_000  # The limit on draws times random effects.

# Importance sampling adds rounds of points, with at least one point per requested draw in each round, until the
# effective sample size is this fraction of the requested draws.
_MIN_EFFECTIVE_FRACTION = 0.9
_MAX_ROUNDS = 8
_MIN_POINTS_PER_ROUND = 1024
_RESAMPLING_VARIANCE = 0.25  # The variance that resampling adds to a mean, relative to that of independent draws.

# The chains are lengthened and thinned until every coefficient meets the criteria of Vehtari et al. (2021).
_TARGET_R_HAT = 1.01
_TARGET_ESS = 400
_THINNINGS = (2, 4, 8)
_MAX_R_HAT = 1.1  # With a larger final value there is no result.
# With a larger fraction of divergent transitions, the chains run again with half the step size.
_MAX_DIVERGENT_FRACTION = 0.0025
_MAX_STEP_HALVINGS = 2


class PosteriorSample(NamedTuple):
    """Draws from a posterior. Those of several chains alternate, so draw i is from the chain ``i % chain_count``."""

    draws: CoefficientDraws
    effects: tuple[np.ndarray, ...]  # The (draws, groups, effects) random effects of each grouping.
    method: str  # "importance sampling" or "the No-U-Turn sampler"
    effective_draws: float  # The number of independent draws that would estimate each coefficient's mean as precisely.
    chain_count: int = 1
    is_divergent: np.ndarray | None = None  # (draws,), or None without Markov chains.
    warning: str = ""  # Why the chains may be unreliable.

    def split_chains(self, values: np.ndarray) -> np.ndarray:
        """Return (draws, ...) `values` as (draws per chain, chains, ...), without those of an incomplete last round."""
        length = len(values) // self.chain_count
        return values[: length * self.chain_count].reshape(length, self.chain_count, *values.shape[1:])


class _WeightedPoints(NamedTuple):
    """The output of importance sampling."""

    points: np.ndarray
    weights: np.ndarray  # These are scaled to a maximum of 1.
    effective_size: float


def _map_in_blocks(function: Callable[[Array], Array], points: Array, row_count: int) -> Array:
    """Apply `function`, which returns one value per point, to blocks of `points` that fit in the processor's cache."""
    dimension, point_count = points.shape
    block_size = min(point_count, get_points_per_block(row_count + dimension))
    blocks = points.reshape(dimension, -1, block_size).swapaxes(0, 1)
    return jax.lax.map(jax.checkpoint(function), blocks).reshape(-1)


@compile_for_numpy("spec")
def _approximate_posterior(
    chunk: PaddedChunk, concentration: Array, log_scale_sd: Array, terms: tuple[EffectTerm, ...], spec: Spec
) -> JointPosterior:
    approximation = core.approximate_posterior(chunk.build_model_data(spec), spec, concentration, log_scale_sd)
    return JointPosterior(approximation, terms, core.build_working_model(approximation, terms[-1]) if terms else None)


@compile_for_numpy(estimate_work=lambda approximation, points: approximation.row_count * points.shape[1])
def _compute_log_density(approximation: LaplaceApproximation, points: Array) -> Array:
    return _map_in_blocks(lambda block: approximation.compute_log_density(block), points, approximation.row_count)


@compile_for_numpy()
def _convert_segment(posterior: JointPosterior, positions: Array) -> JointDraw:
    return jax.vmap(posterior.convert_position)(positions)


def _convert_positions(posterior: JointPosterior, positions: np.ndarray) -> JointDraw:
    """Convert (draws, dimension) `positions`, in blocks of one size so that one executable serves any number."""
    count = len(positions)
    blocks = [
        _convert_segment(posterior, positions[np.arange(start, start + SEGMENT_LENGTH).clip(max=count - 1)])
        for start in range(0, count, SEGMENT_LENGTH)
    ]
    return jax.tree.map(lambda *leaves: np.concatenate(leaves)[:count], *blocks)


def _run_importance_sampling(
    approximation: LaplaceApproximation, draw_count: int, rng: np.random.Generator
) -> _WeightedPoints:
    """Add rounds of points until their effective size suffices for `draw_count` draws, or grows too slowly to."""
    dimension = approximation.dimension
    required_size = _MIN_EFFECTIVE_FRACTION * draw_count
    points_by_round = []
    log_weights_by_round = []
    for round_count in range(1, _MAX_ROUNDS + 1):
        seed = int(rng.integers(SEED_LIMIT))
        points, log_proposal = core.draw_t_points(dimension, max(draw_count, _MIN_POINTS_PER_ROUND), seed)
        points_by_round.append(points)
        log_weights_by_round.append(_compute_log_density(approximation, points) - log_proposal)
        log_weights = np.concatenate(log_weights_by_round)
        weights = np.exp(log_weights - log_weights.max())
        effective_size = weights.sum() ** 2 / (weights**2).sum()  # This is Kish's formula.
        is_sufficient_rate = effective_size > required_size * round_count / _MAX_ROUNDS
        if effective_size >= required_size or not is_sufficient_rate:
            break
    return _WeightedPoints(points=np.hstack(points_by_round), weights=weights, effective_size=effective_size)


def _resample_points(sample: _WeightedPoints, draw_count: int, rng: np.random.Generator) -> np.ndarray:
    """Select `draw_count` points by systematic resampling (Kitagawa 1996), and return them in random order."""
    quantiles = (np.arange(draw_count) + rng.random()) / draw_count
    indices = np.searchsorted(np.cumsum(sample.weights), quantiles * sample.weights.sum())
    indices = indices.clip(max=len(sample.weights) - 1)
    return sample.points[:, rng.permutation(indices)]


def _diagnose_coefficients(data: PosteriorData, posterior: JointPosterior, positions: np.ndarray) -> Diagnostics:
    """Return the worst value of each diagnostic over the coefficients, for (draws, chains, dimension) `positions`."""
    coefficients, _ = data.convert_draws(_convert_positions(posterior, positions.reshape(-1, posterior.dimension)))
    columns = [leaf.reshape(*positions.shape[:2], leaf[0].size) for leaf in jax.tree.leaves(coefficients)]
    r_hat, ess_bulk, ess_tail = diagnose_chains(np.concatenate(columns, axis=2))
    return Diagnostics(r_hat=np.nanmax(r_hat), ess_bulk=np.nanmin(ess_bulk), ess_tail=np.nanmin(ess_tail))


def _meets_targets(worst: Diagnostics) -> bool:
    return bool(worst.r_hat <= _TARGET_R_HAT and min(worst.ess_bulk, worst.ess_tail) >= _TARGET_ESS)


def _has_divergences(posterior: JointPosterior, run: ChainDraws) -> bool:
    """A trajectory that crosses an order constraint also counts as divergent, and does no harm."""
    return not posterior.approximation.density.has_constraints and run.is_divergent.mean() > _MAX_DIVERGENT_FRACTION


def _run_until_converged(
    data: PosteriorData, posterior: JointPosterior, length: int, rng: np.random.Generator
) -> tuple[ChainDraws, Diagnostics]:
    """Return an even number `length` of draws from each chain, and their worst diagnostics."""
    run = advance_chains(posterior, start_chains(posterior, rng), length, thinning=1, rng=rng)
    for _ in range(_MAX_STEP_HALVINGS):
        if _has_divergences(posterior, run):
            chains = [chain._replace(step_size=chain.step_size / 2) for chain in run.chains]
            run = advance_chains(posterior, chains, length, thinning=1, rng=rng)

    worst = _diagnose_coefficients(data, posterior, run.positions)
    for thinning in _THINNINGS:
        if _meets_targets(worst):
            break
        extension = advance_chains(posterior, run.chains, length // 2, thinning, rng)
        run = extension._replace(
            positions=np.concatenate([run.positions[::2], extension.positions]),
            is_divergent=np.concatenate([run.is_divergent[::2], extension.is_divergent]),
        )
        worst = _diagnose_coefficients(data, posterior, run.positions)
    return run, worst


def _sample_by_chains(
    data: PosteriorData, posterior: JointPosterior, draw_count: int, rng: np.random.Generator
) -> PosteriorSample:
    length = SEGMENT_LENGTH * -(-draw_count // (SEGMENT_LENGTH * CHAIN_COUNT))  # The quotient is rounded up.
    run, worst = _run_until_converged(data, posterior, length, rng)
    diagnosis = (
        f"largest R-hat {worst.r_hat:.3f}, smallest effective sample size {min(worst.ess_bulk, worst.ess_tail):,.0f}, "
        f"{run.is_divergent.mean():.1%} divergent transitions"
    )
    advice = "ask for more draws, narrow the priors or merge rare levels"
    if not worst.r_hat <= _MAX_R_HAT:
        raise ValueError(f"the No-U-Turn sampler did not converge ({diagnosis}); {advice}")
    is_reliable = _meets_targets(worst) and not _has_divergences(posterior, run)

    positions = run.positions.reshape(-1, posterior.dimension)[:draw_count]
    draws, effects = data.convert_draws(_convert_positions(posterior, positions))
    return PosteriorSample(
        draws=draws,
        effects=effects,
        method="the No-U-Turn sampler",
        effective_draws=draw_count * min(1.0, float(worst.ess_bulk) / run.is_divergent.size),
        chain_count=CHAIN_COUNT,
        is_divergent=run.is_divergent.ravel()[:draw_count],
        warning="" if is_reliable else f"the posterior draws may be inaccurate ({diagnosis}); {advice}",
    )


def _check_size(data: PosteriorData, draw_count: int) -> None:
    rows = data.dataset.rows
    spec = data.dataset.spec
    core.check_posterior_size(spec, rows.x.shape[1], rows.z.shape[1])
    work = draw_count * (len(rows.y) + spec.n_levels)
    if work > MAX_WORK:
        raise ValueError(
            f"draws times (distinct rows + levels) may be at most {MAX_WORK:,}, and is {work:,}; ask for fewer draws"
        )
    value_count = draw_count * sum(grouping.group_count * grouping.design.shape[1] for grouping in data.groupings)
    if value_count > _MAX_SAMPLED_VALUES:
        raise ValueError(
            f"draws times random effects may be at most {_MAX_SAMPLED_VALUES:,}, and is {value_count:,}; "
            "ask for fewer draws"
        )


def _check_approximation(approximation: LaplaceApproximation) -> None:
    status = Status(int(approximation.status))
    if status == Status.SEPARATED:
        raise ValueError("the posterior is improper, since the data do not bound some slope; give that term a prior")
    if status != Status.CONVERGED:
        raise ValueError(f"the posterior cannot be sampled: the search for its mode ended with status {status.name}")


def draw_posterior(
    data: PosteriorData, concentration: np.ndarray, log_scale_sd: float, draw_count: int, seed: int
) -> PosteriorSample:
    """Draw from the posterior.

    Args:
        data: The rows, with the priors of the slopes and of the random effects.
        concentration: The (K,) parameters of the prior on the level probabilities.
        log_scale_sd: The prior SD of the standardised slopes of the log scale, if the model has any.
        draw_count: The number of draws.
        seed: The seed of the sampler.

    Raises:
        ValueError: If the problem exceeds a size limit, the posterior is improper, or the chains do not converge.
    """
    data = data.merge_duplicate_rows()
    _check_size(data, draw_count)
    chunk, spec = data.dataset.pad_minimally()
    terms = data.build_terms(padded_row_count=chunk.rows.y.shape[1])
    posterior = _approximate_posterior(chunk, concentration, np.float64(log_scale_sd), terms, spec=spec)
    _check_approximation(posterior.approximation)

    rng = np.random.default_rng(seed)
    sample = None if terms else _run_importance_sampling(posterior.approximation, draw_count, rng)
    if sample is None or not sample.effective_size >= _MIN_EFFECTIVE_FRACTION * draw_count:
        return _sample_by_chains(data, posterior, draw_count, rng)
    points = _resample_points(sample, draw_count, rng)
    draws, effects = data.convert_draws(_convert_positions(posterior, points.T))
    effective_draws = 1 / (1 / sample.effective_size + _RESAMPLING_VARIANCE / draw_count)
    return PosteriorSample(draws, effects, "importance sampling", float(min(effective_draws, draw_count)))
