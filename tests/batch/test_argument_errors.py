"""Traced arguments of the NumPy functions, and counts that are passed as floats."""

import jax
import numpy as np
import pytest

import ppojax
from ppojax import core

Y = np.array([0, 1, 0, 1])


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("y", lambda values: ppojax.fit_batch(values[None])),
        ("x", lambda values: ppojax.fit_batch([Y], [values])),
        ("prior", lambda values: ppojax.fit_batch([Y], Y[:, None], prior=ppojax.Prior(beta=(0, values[0])))),
        ("y", lambda values: ppojax.concordance(values, Y)),
        ("weights", lambda values: ppojax.rank_summary(Y, Y, values)),
        ("value", lambda values: ppojax.convert(values, "beta", "c")),
    ],
)
def test_error_names_the_traced_argument(name, function):
    with pytest.raises(TypeError, match=rf"{name} is a JAX tracer.*ppojax\.core\..*studies\.NumPy"):
        jax.eval_shape(function, np.ones(4))


def test_integral_floats_are_accepted_as_counts():
    assert repr(core.Spec(4.0)) == repr(core.Spec(4))
    assert ppojax.fit_batch([Y], group=[0, 0, 1, 1], n_groups=np.float32(3)).groups.effect.shape == (1, 3)
    fits = ppojax.fit_batch([Y] * 2, np.array([[0], [0], [1], [1]]), weights=[[3, 1, 1, 3]] * 2, n_levels=2.0)
    assert np.allclose(fits.beta, np.log(9))


@pytest.mark.parametrize(
    ("name", "value"), [("n_levels", 2.5), ("n_levels", np.inf), ("n_levels", "4"), ("n_groups", 0)]
)
def test_error_names_the_invalid_count(name, value):
    with pytest.raises(ValueError, match=f"{name} must be a whole number .*; got {value!r}"):
        ppojax.fit_batch([Y], group=Y, **{name: value})
