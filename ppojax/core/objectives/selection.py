"""The choice of an objective for a model."""

import dataclasses

from ppojax.core.kernels.backend import is_numpy
from ppojax.core.kernels.shapes import BatchArray
from ppojax.core.model.families import Margins
from ppojax.core.model.spec import Spec
from ppojax.core.objectives.base import ModelObjective
from ppojax.core.objectives.bias_reduced import BiasReducedObjective
from ppojax.core.objectives.bordered import BorderedObjective
from ppojax.core.objectives.design import build_design
from ppojax.core.objectives.general import GeneralObjective
from ppojax.core.objectives.laplace import LaplaceObjective
from ppojax.core.objectives.many_levels import ManyLevelObjective, build_spline_basis
from ppojax.core.objectives.margin_maps import BorderedMarginMap, DenseMarginMap, MarginMap
from ppojax.core.objectives.node_counts import list_node_plans
from ppojax.core.objectives.problem import Problem
from ppojax.core.objectives.projected import ProjectedObjective
from ppojax.core.objectives.quadrature import QuadratureObjective
from ppojax.core.parameters.coordinates import Coordinates


def _make_general_objective(
    problem: Problem, spec: Spec, coordinates: Coordinates, plan_index: int, has_bordered_location: bool
) -> ModelObjective:
    basis = build_spline_basis(problem, coordinates.top_level) if spec.has_many_levels else None
    design = build_design(problem, basis)
    margins = Margins(is_finite=problem.get_finite_margins(), shift=design.shift)
    arguments = (problem, coordinates, spec.link, design, margins, has_bordered_location)
    objective = GeneralObjective(*arguments)
    if basis is not None:
        objective = ManyLevelObjective(*arguments, plan=list_node_plans(spec)[plan_index], basis=basis)
    elif spec.uses_quadrature:
        objective = QuadratureObjective(*arguments, plan=list_node_plans(spec)[plan_index])
    elif spec.groupings:
        objective = LaplaceObjective(*arguments)
    return objective.fix_shared_parameters(problem.layout.dispersion, False)


def _select_plan_index(spec: Spec, node_count: BatchArray | None) -> int:
    """Return the index of the quadrature plan for inference from a fit that had this `node_count`.

    That is the fit's own plan if it is known, which it is not while tracing. Otherwise it is the finest.
    """
    if node_count is None or not (is_numpy() and spec.uses_quadrature):
        return -1
    return [plan.node_count for plan in list_node_plans(spec)].index(int(node_count.max()))


def make_objective(
    problem: Problem, spec: Spec, coordinates: Coordinates, node_count: BatchArray | None = None
) -> ModelObjective:
    """Return the objective of `problem` for the fallback solver, or for inference given `Solution.node_count`."""
    if spec.bias_reduction:
        return BiasReducedObjective(problem, coordinates, spec.link)
    if spec.is_dense:
        plan_index = _select_plan_index(spec, node_count)
        return _make_general_objective(problem, spec, coordinates, plan_index, spec.has_bordered_location)
    return BorderedObjective(problem, coordinates, spec.link)


def make_fast_objective(problem: Problem, spec: Spec, coordinates: Coordinates, prefer_general: bool) -> ModelObjective:
    """Return the fastest objective of `problem`, for regular data. With `prefer_general`, that is the general one."""
    if spec.bias_reduction or not (spec.is_dense or prefer_general):
        return make_objective(problem, spec, coordinates)
    if spec.has_bordered_sums and not prefer_general:
        return ProjectedObjective(problem, coordinates, spec.link)
    has_bordered_location = spec.has_bordered_location and not prefer_general
    return _make_general_objective(problem, spec, coordinates, 0, has_bordered_location)


def list_finer_objectives(objective: ModelObjective, spec: Spec) -> list[ModelObjective]:
    """Return what the fast solver tries next, in order, if the quadrature of its `objective` is too coarse."""
    if not isinstance(objective, QuadratureObjective):
        return []
    return [dataclasses.replace(objective, plan=plan) for plan in list_node_plans(spec)[1:-1]]


def make_margin_map(problem: Problem, spec: Spec) -> MarginMap:
    """Return the map that decides separation. It involves only the location."""
    if spec.has_bordered_location:
        return BorderedMarginMap()
    design = build_design(problem)
    return DenseMarginMap(design, margins=design.terms[:, :, : spec.margin_count])
