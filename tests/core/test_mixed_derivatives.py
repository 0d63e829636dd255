"""`core.fit` with general random effects: compiled results equal those on NumPy, and derivatives equal differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import assert_close
from mixed_oracle import N_LEVELS, simulate_model

from ppojax import core, fit_batch

pytestmark = pytest.mark.usefixtures("float64")


@pytest.mark.parametrize(
    ("structure", "quadrature_nodes"),
    [
        ("crossed slopes", None),
        pytest.param("slope", 9, marks=pytest.mark.slow),
        pytest.param("nested slope", None, marks=pytest.mark.slow),
    ],
)
def test_derivatives_through_the_fit(structure, quadrature_nodes):
    model = simulate_model(structure, row_count=128, sd=1.2)
    rng = np.random.default_rng(0)
    x_change, slope_change = rng.normal(size=(2, len(model.y), 1))
    weight_change = rng.normal(size=len(model.y))

    def build_arguments(length):
        random = [
            term if term.slopes is None else term._replace(slopes=term.slopes + length * slope_change)
            for term in model.random
        ]
        changed = {"x": model.x + length * x_change, "weights": 1 + length * weight_change, "random": random}
        return changed | {"n_levels": N_LEVELS, "quadrature_nodes": quadrature_nodes}

    def list_results(fit):
        results = [fit.loglik, fit.beta, fit.se.beta, fit.group_sd, fit.group_correlation, fit.groups[0].effect]
        return jnp.concatenate([jnp.ravel(values) for values in results])

    def fit_traced(length):
        return list_results(core.fit(model.y, careful=False, **build_arguments(length)))

    def fit_on_numpy(length):
        return list_results(fit_batch(model.y[None], **build_arguments(length)))

    values, derivatives = jax.jit(lambda length: jax.jvp(fit_traced, (length,), (1.0,)))(0.0)
    assert_close(values, fit_on_numpy(0.0))
    tolerance = 1e-4 if structure == "crossed slopes" else 0.01  # derivatives use the finest quadrature
    assert_close(derivatives, (fit_on_numpy(1e-3) - fit_on_numpy(-1e-3)) / 2e-3, tolerance)
