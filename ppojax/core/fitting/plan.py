"""The choice among the fast solver's routes. All routes find the same maximum, and differ in speed."""

import enum
from typing import NamedTuple

import jax.numpy as jnp

from ppojax.core.data.domain import count_domain_points
from ppojax.core.data.model_data import ModelData
from ppojax.core.kernels import fused
from ppojax.core.kernels.backend import is_numpy
from ppojax.core.kernels.design_ops import select_design_mode
from ppojax.core.kernels.reductions import count_sums
from ppojax.core.kernels.row_ops import MIN_MATMUL_ROWS
from ppojax.core.kernels.xla_hints import KernelMode, kernel_mode
from ppojax.core.model.spec import Spec
from ppojax.core.parameters.layout import ParameterLayout

# float32 speeds up arithmetic but not memory. So the rows must be most of a step's cost, and still fit in the cache.
_MIXED_PRECISION_ROW_COUNTS = range(256, 32_768)
# The active-set policy slows every step by several passes over the domain, but may avoid compiling the fallback solver.
_MAX_ACTIVE_SET_POINTS = 32
# Up to this many rows times parameters, NumPy's time is mostly the fixed cost of each operation.
_MAX_GENERAL_DESIGN_SIZE = 30_000


class Start(enum.Enum):
    """The point from which Newton's method starts."""

    NULL_MODEL = enum.auto()
    LEAST_SQUARES = enum.auto()  # one scoring step from the null model, which is cheaper than a Newton step
    QUASI_NEWTON = enum.auto()  # where BFGS or L-BFGS stops


class ScoreTest(enum.Enum):
    """How the score statistic of the null model is computed."""

    FIRST_STEP = enum.auto()  # it is the decrement of the first Newton step from the null model, at no cost
    EXTRA_STEP = enum.auto()  # XLA removes this step if the statistic is not read
    OMITTED = enum.auto()


class SolverPlan(NamedTuple):
    """The fast solver's route. It depends only on shapes, options and the platform, so it is fixed while tracing."""

    kernel_mode: KernelMode
    start: Start
    score_test: ScoreTest
    prefer_general: bool  # use the general objective even if the Hessian is bordered
    use_whitening: bool  # quasi-Newton methods are not affine invariant
    use_active_set: bool  # find a maximum on an order constraint, instead of leaving it to the fallback solver
    use_mixed_precision: bool  # compute the sums of the early steps in float32


def is_general_objective_faster(data: ModelData, spec: Spec) -> bool:
    """Return whether the general objective is the faster one. It takes fewer operations, on larger arrays."""
    design_size = data.rows.weights.size * spec.count_parameters(data.x_count, data.z_count)
    return is_numpy() and design_size <= _MAX_GENERAL_DESIGN_SIZE


def _select_kernel_mode(data: ModelData, spec: Spec, is_plain_newton: bool) -> KernelMode:
    """Only a plain Newton step is mostly sums over rows, and so gains from fusing them.

    With several random effects, the work at the nodes outweighs those sums.
    """
    if not is_plain_newton or spec.effect_count > 1 or spec.has_many_levels:
        return kernel_mode.value
    if not spec.has_bordered_sums:
        return select_design_mode(spec.count_parameters(data.x_count, data.z_count))
    return fused.select_kernel_mode(count_sums(spec.n_levels, data.z_count, data.x_count + len(spec.scored)))


def _select_start(data: ModelData, spec: Spec, needs_score_test: bool | None) -> Start:
    if spec.method != "newton":
        return Start.QUASI_NEWTON
    if needs_score_test or spec.censoring or not spec.is_cumulative or data.row_count < MIN_MATMUL_ROWS:
        return Start.NULL_MODEL
    return Start.LEAST_SQUARES


def plan_solver(data: ModelData, spec: Spec, needs_score_test: bool | None = None) -> SolverPlan:
    """Choose the route for `data`. `needs_score_test` is None if the caller cannot know whether it will be read."""
    is_plain_newton = spec.method == "newton" and not spec.bias_reduction
    is_float64 = data.rows.weights.dtype == jnp.float64
    mode = _select_kernel_mode(data, spec, is_plain_newton)
    start = _select_start(data, spec, needs_score_test)

    if start == Start.NULL_MODEL:
        score_test = ScoreTest.FIRST_STEP
    elif needs_score_test is False:
        score_test = ScoreTest.OMITTED
    else:
        score_test = ScoreTest.EXTRA_STEP

    has_order_constraints = data.z_count > 0 and not spec.is_dense
    is_speed_secondary = mode == KernelMode.FAST_COMPILE or is_numpy()
    is_active_set_cheap = count_domain_points(data, spec) <= _MAX_ACTIVE_SET_POINTS or is_speed_secondary

    layout = ParameterLayout.from_spec(spec, data.x_count, data.z_count)
    sum_count = count_sums(spec.n_levels, data.z_count, layout.shared_column_count)
    has_fused_sums = mode == KernelMode.FUSED and spec.has_bordered_sums and fused.can_fuse(sum_count)
    is_float32_faster = (
        has_fused_sums and start == Start.LEAST_SQUARES and data.row_count in _MIXED_PRECISION_ROW_COUNTS
    )

    return SolverPlan(
        kernel_mode=mode,
        start=start,
        score_test=score_test,
        prefer_general=is_general_objective_faster(data, spec),
        use_whitening=start == Start.QUASI_NEWTON,
        use_active_set=is_plain_newton and is_float64 and has_order_constraints and is_active_set_cheap,
        use_mixed_precision=is_plain_newton and is_float64 and is_float32_faster,
    )
