"""`core.fit` of the variants under `jit`, with derivatives through the fit against finite differences on NumPy."""

import jax
import numpy as np
import pytest
from cases import assert_close, simulate_rows

from ppojax import Prior, core, fit_batch

pytestmark = pytest.mark.usefixtures("float64")

SCORES = np.arange(4.0)[:, None] ** [1, 2]


@pytest.mark.parametrize(
    "options",
    [
        {"family": "adjacent_category", "scores": [SCORES]},
        {"family": "continuation_ratio", "threshold_structure": "symmetric", "prior": Prior(beta=(0, 0.3))},
        pytest.param({"link": "cauchit", "threshold_structure": "equidistant"}, marks=pytest.mark.slow),
    ],
    ids=["adjacent category", "continuation ratio", "cauchit"],
)
def test_the_derivatives_in_the_data_are_those_of_refitting(options):
    y, design = simulate_rows(2, 120, 2, 5)
    z = (design[:, 1:] > 0).astype(float)
    rng = np.random.default_rng(0)
    primals = (design[:, :1], rng.uniform(1, 2, 120))
    tangents = (rng.normal(size=(120, 1)), rng.normal(size=120))

    def summarise_fit(fit):
        return fit.loglik, fit.thresholds, fit.beta, fit.gamma, fit.se.beta, fit.trend.tau

    def fit_traced(x, weights):
        return summarise_fit(core.fit(y, x, z, weights=weights, n_levels=5, careful=False, **options))

    values, derivatives = jax.jit(lambda: jax.jvp(fit_traced, primals, tangents))()
    steps = (0, 1e-3, -1e-3)
    x, weights = (np.array([primal + step * tangent for step in steps]) for primal, tangent in zip(primals, tangents))
    refits = summarise_fit(fit_batch(np.tile(y, (3, 1)), x, z, weights=weights, **options))
    for value, derivative, (centre, above, below) in zip(values, derivatives, refits):
        assert_close(value, centre, 1e-6)
        assert_close(derivative, (above - below) / 2e-3, 1e-4)
