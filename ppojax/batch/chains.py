"""Markov chains for a posterior, by BlackJAX's No-U-Turn sampler (NUTS), and their diagnostics.

Each chain adapts its own step size and a diagonal plus low-rank metric. It then runs in segments of one length, so that
one executable serves any number of draws, and an interrupt is prompt.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
lazy import blackjax
lazy from arviz_stats.base import array_stats

from ppojax.core import JointPosterior
from ppojax.runtime.compiling import compile_for_numpy
from ppojax.runtime.workers import map_in_threads

CHAIN_COUNT = 4
SEGMENT_LENGTH = 250
SEED_LIMIT = 2**32

_WARMUP_LENGTH = 400
_TARGET_ACCEPTANCE = 0.85
_TAIL_PROBABILITIES = (0.05, 0.95)


class Chain(NamedTuple):
    """The state of one chain after its warm-up."""

    state: tuple[Array, ...]  # the position, the log-density and its gradient
    step_size: Array
    inverse_mass_matrix: tuple[Array, ...]  # BlackJAX's low-rank metric


class ChainDraws(NamedTuple):
    """The positions that several chains visited."""

    chains: Sequence[Chain]  # the final states
    positions: np.ndarray  # (draws per chain, chains, dimension)
    is_divergent: np.ndarray  # (draws per chain, chains): whether the transition to each position diverged


class Diagnostics(NamedTuple):
    """The rank-normalised split diagnostics of Vehtari et al. (2021), with one entry for each quantity."""

    r_hat: np.ndarray
    ess_bulk: np.ndarray
    ess_tail: np.ndarray


def _estimate_sampling_work(*_: object) -> float:
    """NUTS is always worth optimising."""
    return np.inf


@compile_for_numpy(estimate_work=_estimate_sampling_work)
def _warm_up_chain(posterior: JointPosterior, seed: Array) -> Chain:
    start_key, warmup_key = jax.random.split(jax.random.key(seed))
    adaptation = blackjax.window_adaptation_low_rank(
        blackjax.nuts, posterior.make_log_density(), target_acceptance_rate=_TARGET_ACCEPTANCE
    )
    (_, parameters), history = adaptation.run(warmup_key, posterior.draw_start(start_key), _WARMUP_LENGTH)
    # The state that BlackJAX returns is an estimate of the mean, which may violate an order constraint.
    state = tuple(values[-1] for values in history.state)
    return Chain(state, parameters["step_size"], tuple(parameters["inverse_mass_matrix"]))


@compile_for_numpy(estimate_work=_estimate_sampling_work)
def _sample_segment(posterior: JointPosterior, chain: Chain, seed: Array) -> tuple[Chain, Array, Array]:
    """Return the chain after `SEGMENT_LENGTH` transitions, its position after each, and whether each diverged."""
    metric = blackjax.mcmc.metrics.LowRankInverseMassMatrix(*chain.inverse_mass_matrix)
    sampler = blackjax.nuts(posterior.make_log_density(), chain.step_size, metric)

    def take_transition(state: Any, key: Array) -> tuple[Any, tuple[Array, Array]]:
        state, info = sampler.step(key, state)
        return state, (state.position, info.is_divergent)

    keys = jax.random.split(jax.random.key(seed), SEGMENT_LENGTH)
    state, history = jax.lax.scan(take_transition, blackjax.mcmc.hmc.HMCState(*chain.state), keys)
    return chain._replace(state=tuple(state)), *history


def start_chains(posterior: JointPosterior, rng: np.random.Generator) -> Sequence[Chain]:
    """Start `CHAIN_COUNT` chains at random positions, and run their warm-up."""
    seeds = rng.integers(SEED_LIMIT, size=CHAIN_COUNT, dtype=np.uint32)
    return list(map_in_threads(lambda seed, _: _warm_up_chain(posterior, seed), seeds))


def advance_chains(
    posterior: JointPosterior, chains: Sequence[Chain], draw_count: int, thinning: int, rng: np.random.Generator
) -> ChainDraws:
    """Return `draw_count` positions of each chain, which are `thinning` transitions apart."""
    segment_count = -(-draw_count * thinning // SEGMENT_LENGTH)  # the quotient is rounded up

    def advance_chain(job: tuple[Chain, np.uint32], _: jax.Device) -> tuple[Chain, np.ndarray, np.ndarray]:
        return _sample_segment(posterior, *job)

    position_segments = []
    divergence_segments = []
    for index in range(segment_count):
        seeds = rng.integers(SEED_LIMIT, size=len(chains), dtype=np.uint32)
        chains, positions, is_divergent = zip(*map_in_threads(advance_chain, zip(chains, seeds)))
        is_kept = (index * SEGMENT_LENGTH + np.arange(SEGMENT_LENGTH)) % thinning == 0
        position_segments.append(np.stack(positions, axis=1)[is_kept])
        divergence_segments.append(np.stack(is_divergent, axis=1)[is_kept])
    return ChainDraws(
        chains=chains,
        positions=np.concatenate(position_segments)[:draw_count],
        is_divergent=np.concatenate(divergence_segments)[:draw_count],
    )


def diagnose_chains(values: np.ndarray) -> Diagnostics:
    """Return the diagnostics of (draws per chain, chains, quantities) `values`. Those of a constant are NaN.

    ArviZ computes them on NumPy. BlackJAX's versions would compile for seconds for each shape of `values`.
    """
    results = np.full((len(Diagnostics._fields), values.shape[2]), np.nan)
    is_varying = (values != values[:1, :1]).any((0, 1))
    if is_varying.any():
        by_chain = values[:, :, is_varying].T
        results[:, is_varying] = [
            array_stats.rhat(by_chain),
            array_stats.ess(by_chain, method="bulk"),
            array_stats.ess(by_chain, method="tail", prob=_TAIL_PROBABILITIES),
        ]
    return Diagnostics(*results)
