"""Every kernel mode gives the same fit."""

import jax
import numpy as np
import pytest
from cases import assert_close, fit_under_jit, simulate_rows

from ppojax import Status, core
from ppojax.core.kernels import fused

ROW_COUNT = 101
Y, X = simulate_rows(3, ROW_COUNT, 3, 4)
COSINES = np.cos(np.arange(ROW_COUNT))
MODELS = {
    "two levels and no predictor": {"y": Y // 2, "n_levels": 2},
    "scores and an offset": {"y": Y, "x": X[:, 1:], "z": X[:, :1] > 0, "scores": np.arange(3), "offset": COSINES / 4},
    "censored": {"y": Y, "x": X, "censored": np.round(0.6 * COSINES), "link": "probit"},
}


def fit_in_mode(mode, model):
    arguments = {"n_levels": 4, **model}
    with core.kernel_mode(mode):
        return fit_under_jit(**arguments, weights=1 + COSINES**2, careful=False)


def get_estimates(fit):
    return [fit.loglik, fit.thresholds, fit.beta, fit.gamma, fit.se]


@pytest.mark.parametrize("name", MODELS)
def test_fits_agree_in_every_kernel_mode(float64, monkeypatch, name):
    # Without this, the solver would change DEFAULT to FUSED for these small models.
    monkeypatch.setattr(fused, "select_kernel_mode", lambda _: core.kernel_mode.value)
    fits = [fit_in_mode(mode, MODELS[name]) for mode in core.KernelMode]
    expected_estimates = get_estimates(fits[0])
    for fit in fits:
        assert fit.status == Status.CONVERGED
        jax.tree.map(
            lambda actual, expected: assert_close(actual, expected, 1e-11), get_estimates(fit), expected_estimates
        )


def test_the_gradient_of_fused_sums_matches_a_finite_difference(float64):
    def compute_statistic(weights):
        null_model = core.Coefficients(thresholds=np.array([-1.0, 0, 1]), beta=np.zeros(3), gamma=np.zeros((3, 0)))
        return core.score_statistic(null_model, Y, X, weights=weights)

    step = 1e-5
    with core.kernel_mode(core.KernelMode.FUSED):
        gradient = jax.jit(jax.grad(compute_statistic))(np.ones(ROW_COUNT))
        compiled_statistic = jax.jit(compute_statistic)
        difference = compiled_statistic(1 + step * COSINES) - compiled_statistic(1 - step * COSINES)
        assert_close(gradient @ COSINES, difference / (2 * step), 1e-6)
