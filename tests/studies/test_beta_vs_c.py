"""The beta-versus-c experiment, and its command."""

import json

import numpy as np
import pytest
from cases import assert_close

import ppojax
from ppojax import Status, studies
from ppojax.cli import main


@pytest.mark.usefixtures("production_compiler")
def test_the_command_prints_the_regression_and_saves_a_plot(capsys, tmp_path):
    plot_path = tmp_path / "plot.png"
    assert main(["beta-vs-c", "--json", "--plot", str(plot_path)]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert summary["samples"] == 1840
    assert summary["excluded"] <= 6
    assert 1.50 < summary["slope"] < 1.57
    assert summary["r2"] > 0.99
    assert plot_path.read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.usefixtures("production_compiler")
def test_the_experiment_agrees_with_fit_batch_on_its_samples():
    result = studies.beta_vs_c(200, seed=1)
    leading_count = 20
    indices = [*np.flatnonzero(result.status != Status.CONVERGED), *range(leading_count)]
    y, arms = zip(*map(result.sample, indices))
    fits = ppojax.fit_batch(y, arms)

    assert Status.SEPARATED in fits.status
    assert (fits.status == result.status[indices]).all()
    assert "Worst sample" in str(result)
    is_converged = result.status[:leading_count] == Status.CONVERGED
    assert_close(fits.beta[-leading_count:, 0][is_converged], result.beta[:leading_count][is_converged])
    assert_close(ppojax.concordance(y, arms), result.c[indices])
