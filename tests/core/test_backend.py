"""Code that runs on both array libraries must not depend on what only one of them does."""

import ast
from pathlib import Path

import jax
import numpy as np
import pytest
from cases import assert_close, simulate_rows

import ppojax
from ppojax import core
from ppojax.core.data.arguments import read_model_data
from ppojax.core.kernels import special
from ppojax.core.linalg.bordered import ParameterVector
from ppojax.core.parameters import user_scale
from ppojax.core.parameters.coordinates import choose_coordinates
from ppojax.runtime.numpy_backend import run_on_numpy


def test_no_array_is_mutated():
    """Integer counters are the only targets of an augmented assignment in a module that imports `xp`."""
    counter_names = {"value_count", "stride"}
    for path in Path(ppojax.core.__file__).parent.rglob("*.py"):
        tree = ast.parse(path.read_text())
        nodes = list(ast.walk(tree))
        if any(isinstance(node, ast.alias) and node.name == "xp" for node in nodes):
            targets = {ast.unparse(node.target) for node in nodes if isinstance(node, ast.AugAssign)}
            assert targets <= counter_names, path


def test_the_angle_and_its_derivatives_are_those_of_arctan2(float64):
    rng = np.random.default_rng(0)
    sine = 10 ** rng.uniform(-9, 9, 2000)
    cosine = rng.choice([-1, 1], 2000) * np.r_[10 ** rng.uniform(-9, 9, 1000), sine[1000:] * rng.uniform(0, 4, 1000)]
    angles, gradients = jax.jit(jax.vmap(jax.value_and_grad(special.angle, (0, 1))))(sine, cosine)
    np.testing.assert_allclose(angles, np.arctan2(sine, cosine), rtol=1e-15)
    np.testing.assert_allclose(gradients, np.array([cosine, -sine]) / (sine**2 + cosine**2), rtol=1e-14)


@pytest.mark.parametrize("structure", ["flexible", "symmetric"])
def test_the_derivatives_of_the_users_coefficients_are_those_of_autodiff(float64, structure):
    y, design = simulate_rows(0, 60, 4, 7)
    y[y == 2] = 3
    rows = core.RowData(y=y, x=design[:, :1], z=design[:, 1:3], s=1 + design[:, 3:], group=y[:, None] % 2, weights=None)
    scores = [None, (np.arange(6) - 2.5)[:, None] ** [1, 3]]
    spec = core.Spec(7, groupings=(core.Grouping(2),))
    data, spec = read_model_data(rows, spec, np.dtype(float), scores=scores, threshold_structure=structure)
    coordinates = run_on_numpy(choose_coordinates)(jax.tree.map(np.asarray, data), spec, whitened=True)
    rng = np.random.default_rng(1)
    vector, change = (
        ParameterVector(rng.normal(size=(2, spec.threshold_count, 1)), rng.normal(size=(6, 1))) for _ in range(2)
    )

    @jax.jit
    def differentiate(coordinates, vector):
        with jax.numpy_rank_promotion("allow"):
            _, push_forward = jax.linearize(lambda point: user_scale.convert_to_user(coordinates, point), vector)
            tangent = push_forward(change)
            return tangent, jax.linear_transpose(push_forward, vector)(tangent)[0]

    tangent, cotangent = jax.tree.map(np.asarray, differentiate(coordinates, vector))
    jax.tree.map(assert_close, run_on_numpy(user_scale.convert_change_to_user)(coordinates, vector, change), tangent)
    actual_cotangent = run_on_numpy(user_scale.convert_gradient_to_solver)(coordinates, vector, tangent)
    jax.tree.map(assert_close, actual_cotangent, cotangent)
