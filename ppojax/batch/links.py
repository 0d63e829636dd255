"""The distribution function of each link, for NumPy arrays."""

from typing import NamedTuple

import numpy as np

from ppojax.core import compute_density_and_slope, compute_link_tails
from ppojax.runtime.numpy_backend import run_on_numpy


class LinkValues(NamedTuple):
    """The latent distribution of a link, with distribution function F, at linear predictors t."""

    lower_tail: np.ndarray  # F(t)
    upper_tail: np.ndarray  # 1 - F(t), computed without cancellation
    density: np.ndarray  # F'(t)


def evaluate_link_tails(predictors: np.ndarray, link: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower tail and the upper tail of `link`, each with the shape of the linear `predictors`."""
    lower_tail, upper_tail = run_on_numpy(compute_link_tails)(link, predictors)
    return np.asarray(lower_tail), np.asarray(upper_tail)


def evaluate_link(predictors: np.ndarray, link: str) -> LinkValues:
    """Return the lower tail, upper tail and density of `link`, each with the shape of the linear `predictors`."""
    is_infinite = np.isinf(predictors)
    density, _ = run_on_numpy(compute_density_and_slope)(link, np.where(is_infinite, 0.0, predictors))
    return LinkValues(*evaluate_link_tails(predictors, link), density=np.where(is_infinite, 0.0, density))
