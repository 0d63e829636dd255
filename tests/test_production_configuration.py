"""The reference cases, with the kernels and the compiler options that users get."""

import json

import numpy as np
import pandas as pd
import pytest
from cases import LINKS, REFERENCE, R, assert_close

import ppojax
from ppojax import Status
from ppojax.runtime.tiering import always_compile

pytestmark = pytest.mark.usefixtures("production_compiler")

FRAME = pd.DataFrame(R["data"])
Y = np.unique(FRAME.y, return_inverse=True)[1]
DESIGN = np.c_[FRAME.x, FRAME.tx, pd.get_dummies(FRAME.g, drop_first=True)]
HARD_CASES = {case["name"]: case for case in json.loads((REFERENCE / "hard" / "cases.json").read_text())}


@always_compile()
def fit_compiled_batch(*arguments, **options):
    return ppojax.fit_batch(*arguments, **options)


def fit_two_copies(**options):
    """Fit a batch in which each row occurs twice with weight 1/2. So many rows also use mixed precision."""
    arrays = {name: np.concatenate([options.pop(name)] * 2) for name in ("x", "z", "offset") if name in options}
    y = np.tile(Y, (3, 2))
    fits = fit_compiled_batch(y, weights=np.full(y.shape, 0.5), **arrays, **options)
    assert (fits.status == Status.CONVERGED).all()
    return fits


def assert_matches_clm(fits, expected):
    # clm subtracts a common slope from the thresholds, and adds a varying one.
    assert_close(np.r_[fits.thresholds[-1], -fits.gamma[-1].ravel(), fits.beta[-1]], expected["estimates"], 1e-7)
    assert_close(np.r_[fits.se.thresholds[-1], fits.se.gamma[-1].ravel(), fits.se.beta[-1]], expected["se"], 1e-6)
    assert_close(fits.loglik, expected["loglik"], 1e-10)


@pytest.mark.parametrize("link", LINKS)
def test_each_link_matches_clm(link):
    assert_matches_clm(fit_two_copies(x=DESIGN, link=link), R["links"][link])


def test_an_offset_matches_clm():
    assert_matches_clm(fit_two_copies(x=DESIGN[:, :2], offset=FRAME.base), R["offset"])


def test_varying_slopes_match_clm():
    assert_matches_clm(fit_two_copies(x=np.delete(DESIGN, 1, axis=1), z=DESIGN[:, 1:2]), R["ppo"])


@always_compile()
def test_a_long_formula_fit_matches_clm():
    """Only a long data set is compiled with optimisation by `fit`."""
    copy_count = 40
    model = ppojax.fit("y ~ x + tx + g", pd.concat([FRAME] * copy_count))
    expected = R["links"]["logit"]
    assert_close(np.r_[model.thresholds, model.beta], expected["estimates"], 1e-7)
    assert_close(np.r_[model.se.thresholds, model.se.beta] * np.sqrt(copy_count), expected["se"], 1e-6)


def test_a_boundary_fit_matches_the_high_precision_solution():
    case = HARD_CASES["ppo_crossing"]
    frame = pd.read_csv(REFERENCE / "hard" / case["file"])
    fits = fit_compiled_batch([np.unique(frame.y, return_inverse=True)[1]], frame[["x"]], frame[["z"]])
    assert fits.status[0] == Status.BOUNDARY
    for name in ("loglik", "thresholds", "beta", "gamma"):
        assert_close(getattr(fits, name)[0], case[name], 1e-6)


def test_a_separated_fit_equals_the_fit_without_its_separated_rows():
    frame = pd.read_csv(REFERENCE / "hard" / "sep_quasi.csv")
    fits = fit_compiled_batch([np.unique(frame.y, return_inverse=True)[1]], frame[["x", "t"]])
    expected = ppojax.fit("y ~ x", frame[frame.t == 0])
    assert fits.status[0] == Status.SEPARATED
    assert_close(fits.beta[0], [expected.beta[0], np.inf], 1e-6)
    assert_close([fits.se.beta[0, 0], fits.loglik[0]], [expected.se.beta[0], expected.loglik], 1e-6)


def test_right_censoring_matches_orm():
    frame = pd.read_csv(REFERENCE / "family" / "right_censored.csv")
    is_censored = np.isinf(frame.high).to_numpy()
    event_times = np.unique(frame.low[~is_censored])
    # A censored time lies strictly above its lower end, so its lowest possible level is the next event time.
    y = np.where(is_censored, np.searchsorted(event_times, frame.low, "right"), np.searchsorted(event_times, frame.low))
    fits = fit_compiled_batch([y], frame[["tx", "x"]], censored=[is_censored])
    expected = [-1735.001804, 0.403730, 0.969424, 0.178837, 0.102359]
    assert_close(np.r_[fits.loglik, fits.beta[0], fits.se.beta[0]], expected, 1e-6)


@pytest.mark.slow
@always_compile()
def test_a_random_intercept_matches_clmm():
    frame = pd.read_csv(REFERENCE / "family" / "repeated.csv")
    model = ppojax.fit("y ~ tx + x + (1 | patient)", frame)
    expected = [0.398918, 0.830029, 0.458979, 0.126263, 2.037998]
    assert_close(np.r_[model.beta, model.se.beta, model.group_sd], expected, 1e-3)
