"""The fast solver's route is a function of shapes and options, so these tests compile nothing."""

import numpy as np
import pytest

from ppojax.core import Grouping, KernelMode, ModelData, RowData, Spec, is_on_cpu, kernel_mode
from ppojax.core.fitting.plan import ScoreTest, Start, plan_solver
from ppojax.core.parameters.layout import ParameterLayout

pytestmark = pytest.mark.skipif(not is_on_cpu(), reason="an accelerator has no fused or mixed-precision route")


def make_data(row_count=500, x_count=5, z_count=0, dtype="float64"):
    rows = RowData(
        y=np.zeros((1, row_count), "int32"),
        x=np.zeros((1, row_count, x_count), dtype),
        z=np.zeros((1, row_count, z_count), dtype),
        weights=np.ones((1, row_count), dtype),
    )
    return ModelData(rows=rows, scores=np.zeros((1, 6, 0), dtype), domain=np.zeros((1, 0, z_count), dtype))


def test_a_plain_fit_takes_every_fast_route():
    plan = plan_solver(make_data(), Spec(7), needs_score_test=False)
    assert plan.kernel_mode == KernelMode.FUSED
    assert plan.start == Start.LEAST_SQUARES
    assert plan.score_test == ScoreTest.OMITTED
    assert plan.use_mixed_precision
    assert not plan.use_whitening
    assert not plan.use_active_set


@pytest.mark.parametrize(
    ("data", "spec", "needs_score_test"),
    [
        (make_data(), Spec(7), True),
        (make_data(row_count=14), Spec(7), None),
        (make_data(), Spec(7, censoring="ends"), None),
    ],
)
def test_the_score_test_few_rows_and_censoring_start_from_the_null_model(data, spec, needs_score_test):
    plan = plan_solver(data, spec, needs_score_test)
    assert plan.start == Start.NULL_MODEL
    assert plan.score_test == ScoreTest.FIRST_STEP
    assert not plan.use_mixed_precision


@pytest.mark.parametrize(
    "spec",
    [
        Spec(500),
        Spec(7, bias_reduction=True),
        Spec(7, "logit", "bfgs"),
        Spec(7, groupings=(Grouping(9, block_sizes=(2,)),)),
    ],
)
def test_only_a_small_model_under_plain_newton_is_fused(spec):
    plan = plan_solver(make_data(), spec)
    assert plan.kernel_mode == KernelMode.DEFAULT
    assert not plan.use_mixed_precision
    assert plan.use_whitening == (spec.method == "bfgs")


def test_the_active_set_needs_float64_and_a_small_domain_or_a_small_job():
    assert plan_solver(make_data(z_count=1), Spec(7)).use_active_set
    assert not plan_solver(make_data(z_count=1, dtype="float32"), Spec(7)).use_active_set
    assert not plan_solver(make_data(z_count=2), Spec(7)).use_active_set
    with kernel_mode(KernelMode.FAST_COMPILE):
        plan = plan_solver(make_data(z_count=2), Spec(7))
    assert plan.use_active_set
    assert plan.kernel_mode == KernelMode.FAST_COMPILE


def test_the_layout_slices_partition_the_shared_parameters():
    spec = Spec(5, scored=(1,), has_prior=True, pooled=True, n_scale=2, groupings=(Grouping(9),))
    layout = ParameterLayout.from_spec(spec, x_count=4, z_count=3)
    names = np.empty(layout.tau.stop, object)
    for name in ("scored_slopes", "beta", "common_slopes", "zeta", "group_factor", "tau"):
        names[getattr(layout, name)] = name
    expected = ["scored_slopes", *["beta"] * 4, *["common_slopes"] * 2, *["zeta"] * 2, "group_factor", "tau"]
    assert names.tolist() == expected
    assert layout.local_predictors == [0, 2, 1]
