"""The objectives are interchangeable: on a model that both can express, they give the same values."""

import jax
import numpy as np
import pytest
from cases import assert_close, simulate_rows

from ppojax.core import Prior, RowData, Spec
from ppojax.core.data.arguments import read_model_data
from ppojax.core.objectives.bordered import BorderedObjective
from ppojax.core.objectives.general import GeneralObjective
from ppojax.core.objectives.initial_values import compute_least_squares_start
from ppojax.core.objectives.problem import make_problem
from ppojax.core.objectives.selection import make_fast_objective
from ppojax.core.parameters.coordinates import choose_coordinates
from ppojax.core.solvers.objective import NewtonStep

pytestmark = pytest.mark.usefixtures("float64")


def evaluate_objective(objective, point):
    step = NewtonStep.from_system(*objective.compute_information(point))
    points = jax.tree.map(lambda values: values * np.array([1, 0.9, 1.1]), point)
    return {
        "value": objective.compute_value(point),
        "values": objective.compute_value_at_points(points),
        "step": step.solution.step,
        "variances": objective.compute_variances(point, objective.invert_information(step)),
    }


def test_the_bordered_and_the_general_objective_agree():
    y, design = simulate_rows(0, 40, 3, 4)
    arguments = RowData(y=y, x=design[:, :1], z=design[:, 1:], weights=None)
    options = {"scores": [None, np.arange(3)], "prior": Prior(beta=(0.5, 1), departures=0.3)}
    data, spec = read_model_data(arguments, Spec(4), np.dtype("float64"), **options)

    @jax.jit
    def evaluate_both(data):
        coordinates = choose_coordinates(data, spec, whitened=False)
        problem = make_problem(data, spec, coordinates, whitened=False)
        point = compute_least_squares_start(problem, spec.link)
        bordered = BorderedObjective(problem, coordinates, spec.link)
        general = make_fast_objective(problem, spec, coordinates, prefer_general=True)
        assert isinstance(general, GeneralObjective)
        return evaluate_objective(bordered, point), evaluate_objective(general, point)

    with jax.numpy_rank_promotion("allow"):
        bordered, general = evaluate_both(data)
    assert all(np.isfinite(values).all() for values in jax.tree.leaves(bordered))
    jax.tree.map(assert_close, bordered, general)
