"""Random effects with a continuous Y: the two-grid objective against the dense one, and at a size beyond it."""

import numpy as np
import pytest
from cases import assert_close

from ppojax import Prior, RandomEffects, Status, fit_batch
from ppojax.core.model import spec


def simulate_arguments(row_count, group_size=8):
    """Return a data set whose Y has no ties, with slopes of 0.5 and 1 and a group SD of 1."""
    rng = np.random.default_rng(0)
    group = np.arange(row_count) // group_size
    x = np.c_[group % 2, rng.normal(size=row_count)]
    latent = x @ [0.5, 1] + rng.normal(size=row_count)[group] + rng.logistic(size=row_count)
    return {"y": np.argsort(np.argsort(latent))[None], "x": x, "random": [RandomEffects(group)]}


ARGUMENTS = simulate_arguments(320)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"link": "cloglog", "censored": (np.arange(320) % 7 == 0).astype(int), "prior": Prior(beta=(0, 0.5))},
        {"x": ARGUMENTS["x"][:, 1:], "z": ARGUMENTS["x"][:, :1], "scores": np.arange(319) > 160},
        {"y": ARGUMENTS["y"] // 60 * 60, "n_levels": 320},
    ],
    ids=["plain", "censored", "scored", "few observed levels"],
)
def test_the_two_grid_solve_gives_the_dense_result(options, monkeypatch):
    actual = fit_batch(**ARGUMENTS | options)
    monkeypatch.setattr(spec, "_MAX_DENSE_MIXED_LEVELS", 1000)
    expected = fit_batch(**ARGUMENTS | options)
    assert actual.status[0] == expected.status[0] <= Status.BOUNDARY
    for name in ("loglik", "thresholds", "beta", "gamma", "group_sd"):
        assert_close(getattr(actual, name), getattr(expected, name))
    for name in ("thresholds", "beta", "gamma", "group_sd"):
        assert_close(getattr(actual.se, name), getattr(expected.se, name), 1e-3)


def test_thousands_of_levels_recover_the_parameters():
    fits = fit_batch(**simulate_arguments(4000))
    assert fits.status[0] == Status.CONVERGED
    errors = np.r_[fits.se.beta[0], fits.se.group_sd]
    assert (errors < 0.12).all()
    assert (np.abs(np.r_[fits.beta[0], fits.group_sd] - [0.5, 1, 1]) < 3 * errors).all()
