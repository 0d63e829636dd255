"""Small jobs of every kind compile nothing but the link's derivatives, and repeated or large jobs compile."""

import warnings

import numpy as np
import pandas as pd
import pytest
from cases import simulate_rows

import ppojax
from ppojax.batch import chunks
from ppojax.core import Grouping, Spec
from ppojax.runtime import compiling, tiering


@pytest.fixture
def forbid_executables(monkeypatch):
    """Fail on a request for any executable other than those of `numpy_backend`."""

    def fail_test(identity, *_, **__):
        pytest.fail(f"{identity} was compiled")

    monkeypatch.setattr(compiling, "get_executable", fail_test)
    monkeypatch.setattr(chunks, "get_executable", fail_test)


def simulate_frame(row_count, n_levels):
    y, x = simulate_rows(0, row_count, 2, n_levels)
    return pd.DataFrame({"y": y, "tx": (x[:, 0] > 0) * 1, "age": x[:, 1], "site": np.arange(row_count) % 12})


@pytest.mark.usefixtures("forbid_executables")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"varying": ["tx"]},
        {"scale": "~ tx"},
        {"family": "adjacent_category"},
        {"threshold_structure": "equidistant"},
    ],
    ids=str,
)
def test_an_analysis_compiles_no_executable_of_its_own(options):
    frame = simulate_frame(300, 5)
    model = ppojax.fit("y ~ tx + age", frame, **options)
    assert "tx" in str(model.summary())
    tables = [model.test(), model.po_test(), model.coefficients(interval="profile")]
    tables += [model.robust().coefficients(), model.bootstrap(50).coefficients()]
    tables += [model.mean({"tx": [0, 1]}, difference=True), model.predict(frame)]
    assert all(len(table) for table in tables)


@pytest.mark.usefixtures("forbid_executables")
def test_other_small_fits_compile_no_executable_of_their_own():
    frame = simulate_frame(300, 5)
    frame["top"] = (frame.y == 4) & (frame.age > 0.5)
    frame["high"] = np.minimum(frame.y + frame.site % 2, 4)
    frame["rank"] = (frame.y + np.sin(np.arange(300))).rank()
    with warnings.catch_warnings(action="ignore", category=ppojax.FitWarning):
        models = [
            ppojax.fit("y ~ tx + (1 | site)", frame),
            ppojax.fit("y ~ tx + top", frame),
            ppojax.fit("y ~ tx + top", frame, bias_reduction=True),
            ppojax.fit("y ~ tx + top", frame, prior={"top": (0, 1)}),
            ppojax.fit("interval(y, high) ~ tx", frame),
            ppojax.fit("rank ~ tx + age", frame),
        ]
    assert all(model.status <= ppojax.Status.SEPARATED for model in models)


@pytest.mark.parametrize(
    "spec", [Spec(11), Spec(11, groupings=(Grouping(500),)), Spec(11, "cauchit"), Spec(11, family="adjacent_category")]
)
@pytest.mark.parametrize("use_fallback", [False, True])
def test_20_000_rows_and_100_parameters_are_small(spec, use_fallback):
    job = tiering.Job(spec, row_count=20_000, x_count=89, z_count=0, use_fallback=use_fallback)
    assert not tiering.should_compile_fit(job, key=spec)
    assert tiering.should_compile_fit(job._replace(row_count=200_000), key=spec)


def test_repeated_jobs_compile_once_they_have_cost_enough():
    job = tiering.Job(Spec(7), row_count=512, x_count=5, z_count=0)
    fit_choices = [tiering.should_compile_fit(job, key="fit") for _ in range(400)]
    batch_choices = [tiering.should_compile_batch(job._replace(dataset_count=100)) for _ in range(40)]
    for choices in (fit_choices, batch_choices):
        assert choices == sorted(choices)
        assert not any(choices[:5])
        assert choices[-1]
    assert tiering.should_compile_batch(job._replace(x_count=4, dataset_count=5000))
