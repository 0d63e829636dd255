"""Data that several tests share."""

import json
from pathlib import Path

import jax
import numpy as np

from ppojax import core

LINKS = ("logit", "probit", "cloglog", "loglog")
REFERENCE = Path(__file__).parent / "reference"
R = json.loads((REFERENCE / "r_values.json").read_text())

# Peterson and Harrell (1990)
CISPLATIN = {
    "tx": np.repeat([0, 1], 6),
    "nausea": np.tile(np.arange(6), 2),
    "count": np.array([43, 39, 13, 22, 15, 29, 7, 7, 3, 12, 15, 14]),
}
CONTROL = [0.1, 0.15, 0.15, 0.2, 0.2, 0.08, 0.12]


def simulate_rows(seed, shape, p, n_levels, slope=0.5):
    """Codes of this shape, and normal predictors."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(*np.atleast_1d(shape), p))
    latent = slope * x.sum(-1) + rng.logistic(size=shape)
    return np.digitize(latent, np.linspace(-1.5, 1.5, n_levels - 1)), x


def fit_under_jit(y, *arguments, **options):
    """Return `core.fit` as NumPy arrays. Outside `jit`, it compiles dozens of small operations for each new shape."""
    return jax.device_get(jax.jit(lambda y: core.fit(y, *arguments, **options))(y))


def assert_close(actual, expected, tolerance=1e-8):
    np.testing.assert_allclose(np.asarray(actual, float), np.asarray(expected, float), rtol=tolerance, atol=tolerance)


def simulate_patients(n=240, effect=lambda d: 0.7 * d.tx + 0.02 * (d.age - 55), seed=7):
    """A two-arm trial with a factor and an age."""
    import pandas as pd

    rng = np.random.default_rng(seed)
    d = pd.DataFrame({"tx": np.arange(n) % 2, "g": rng.choice(list("abc"), n), "age": rng.integers(30, 80, n)})
    return d.assign(y=np.digitize(effect(d) + rng.logistic(size=n), [-1, 0, 1]))
