"""Rank correlations of a predictor with Y, for weighted rows."""

import numpy as np

_CONSTANT_TOLERANCE = 1e-12  # relative to the total weight; ranks with a smaller norm are constant


def _compute_centred_ranks(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weighted mid-ranks, scaled to lie between -0.5 and 0.5."""
    _, value_indices = np.unique(values, return_inverse=True)
    counts = np.bincount(value_indices, weights)
    mid_ranks = (np.cumsum(counts) - counts / 2) / counts.sum()
    return (mid_ranks - 0.5)[value_indices]


def compute_spearman_rho(predictor: np.ndarray, codes: np.ndarray, weights: np.ndarray) -> float:
    """Return Spearman's rank correlation, or NaN if either variable is constant."""
    predictor_ranks = _compute_centred_ranks(predictor, weights)
    response_ranks = _compute_centred_ranks(codes, weights)
    norm_product = np.sqrt((weights @ predictor_ranks**2) * (weights @ response_ranks**2))
    if norm_product > _CONSTANT_TOLERANCE * weights.sum():
        return float(weights @ (predictor_ranks * response_ranks) / norm_product)
    return np.nan


def _mark_run_starts(values: np.ndarray) -> np.ndarray:
    """Return whether each value starts a run of equal values."""
    return np.r_[True, values[1:] != values[:-1]]


def _sum_run_endpoints(is_run_start: np.ndarray, high_weights: np.ndarray, cumulative_low_weights: np.ndarray) -> float:
    """Return the sum over runs of their high weight times the cumulative low weight at their start plus their end."""
    starts = np.flatnonzero(is_run_start)
    stops = np.r_[starts[1:], len(is_run_start)]
    return np.add.reduceat(high_weights, starts) @ (cumulative_low_weights[starts] + cumulative_low_weights[stops])


def _count_net_concordant_pairs(
    predictor: np.ndarray, codes: np.ndarray, lower_weights: np.ndarray, upper_weights: np.ndarray
) -> float:
    """Return concordant minus discordant pairs, each weighted by its lower row's and its upper row's weight.

    The pairs are counted during a most-significant-digit radix sort of the codes, so none is visited: each is counted
    at the highest bit in which its codes differ. At each bit, a block holds the rows whose higher bits agree, sorted
    by the predictor. A row is high if the bit is 1, and low otherwise.
    """
    order = np.argsort(predictor)
    codes = codes[order]
    lower_weights = lower_weights[order]
    upper_weights = upper_weights[order]
    predictor_ranks = np.cumsum(_mark_run_starts(predictor[order]))
    net_concordant_weight = 0.0
    for bit in reversed(range(int(codes.max()).bit_length())):
        is_high = (codes >> bit) & 1 == 1
        high_weights = np.where(is_high, upper_weights, 0)
        cumulative_low_weights = np.r_[0, np.cumsum(np.where(is_high, 0, lower_weights))]
        is_block_start = _mark_run_starts(codes >> (bit + 1))
        is_tie_start = is_block_start | _mark_run_starts(predictor_ranks)
        # With L the cumulative low weight, a high row is concordant with L(start of its ties) - L(start of its block),
        # and discordant with L(end of its block) - L(end of its ties).
        net_concordant_weight += _sum_run_endpoints(is_tie_start, high_weights, cumulative_low_weights)
        net_concordant_weight -= _sum_run_endpoints(is_block_start, high_weights, cumulative_low_weights)

        order = np.argsort(codes >> bit, kind="stable")
        codes = codes[order]
        lower_weights = lower_weights[order]
        upper_weights = upper_weights[order]
        predictor_ranks = predictor_ranks[order]
    return net_concordant_weight


def compute_somers_dxy(
    predictor: np.ndarray, codes: np.ndarray, weights: np.ndarray, high_codes: np.ndarray | None = None
) -> float:
    """Return Somers' (1962) Dxy: concordant minus discordant pairs, over the pairs whose order in Y is known.

    A censored row covers the levels from its code to its entry of `high_codes`. Two rows are then compared only if
    their ranges do not overlap, as in Harrell's concordance index.
    """
    lower_weights = upper_weights = weights
    if high_codes is not None:  # a row is a pair's lower row by its high end, and its upper row by its low end
        predictor = np.tile(predictor, 2)
        codes = np.r_[high_codes, codes]
        lower_weights = np.r_[weights, np.zeros_like(weights)]
        upper_weights = np.r_[np.zeros_like(weights), weights]
    cumulative_lower_weights = np.cumsum(np.bincount(codes, lower_weights))
    ordered_pair_weight = cumulative_lower_weights[:-1] @ np.bincount(codes, upper_weights)[1:]
    return float(_count_net_concordant_pairs(predictor, codes, lower_weights, upper_weights) / ordered_pair_weight)
