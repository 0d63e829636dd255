"""Measure the error of the Laplace approximation on small groups: python bench/laplace.py [REPLICATES]

Each data set is fitted by quadrature and by the approximation, so the difference between their mean estimates is the
bias that the approximation adds. Y has four levels, and the slope of a binary predictor is 1.
"""

import sys
from typing import NamedTuple

import numpy as np

import ppojax

DEFAULT_REPLICATES = 100
THRESHOLDS = [-1.5, 0, 1.5]


class Design(NamedTuple):
    """Groups of equal size, with a random intercept of SD `sd`, and perhaps a second effect of the same SD."""

    group_count: int
    group_size: int
    sd: float
    second_effect: str | None = None  # "slope", or "nested" for an intercept of each pair of rows


DESIGNS = [
    Design(200, 2, 1.0),
    Design(200, 2, 2.0),
    Design(80, 5, 1.0),
    Design(80, 5, 2.0),
    Design(20, 20, 1.0),
    Design(100, 4, 1.0, "nested"),
    Design(100, 4, 1.0, "slope"),
]


def simulate_data(design: Design, replicates: int) -> tuple[np.ndarray, np.ndarray, list[ppojax.RandomEffects]]:
    """Return y, x and the random effects, as arguments of `fit_batch`."""
    rng = np.random.default_rng(0)
    rows = np.arange(design.group_count * design.group_size)
    group, visit = np.divmod(rows, design.group_size)
    x = rng.integers(0, 2, (replicates, len(rows), 1))
    first_effects, second_effects = design.sd * rng.normal(size=(2, replicates, len(rows)))
    latent = x[..., 0] - 0.5 + first_effects[:, group] + rng.logistic(size=x.shape[:2])
    random = [ppojax.RandomEffects(group)]
    if design.second_effect == "nested":
        latent += second_effects[:, rows // 2]
        random.append(ppojax.RandomEffects(rows // 2, nested=True))
    elif design.second_effect == "slope":
        time = (visit - visit.mean()) / visit.std()
        latent += second_effects[:, group] * time
        random = [ppojax.RandomEffects(group, slopes=time[:, None])]
    return np.digitize(latent, THRESHOLDS), x, random


def main() -> None:
    replicates = int(sys.argv[1]) if len(sys.argv) > 1 else DEFAULT_REPLICATES
    for design in DESIGNS:
        y, x, random = simulate_data(design, replicates)
        exact = ppojax.fit_batch(y, x, random=random, progress=False)
        approximate = ppojax.fit_batch(y, x, random=random, quadrature_nodes=1, progress=False)
        is_fitted = np.isfinite(exact.loglik + approximate.loglik)
        slope_bias = approximate.beta[is_fitted].mean() / exact.beta[is_fitted].mean() - 1
        sd_biases = approximate.group_sd[is_fitted].mean(0) / exact.group_sd[is_fitted].mean(0) - 1
        sd_text = ", ".join(f"{bias:+.1%}" for bias in np.atleast_1d(sd_biases))
        print(f"{design}: slope {slope_bias:+.1%}; SDs {sd_text}; {is_fitted.sum()} data sets", flush=True)


if __name__ == "__main__":
    main()
