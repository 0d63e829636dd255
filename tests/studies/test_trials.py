"""Two-arm trials with one look: their draws, power, sample size and large-sample limit, and the `power` command."""

import json

import jax
import numpy as np
import pytest
from cases import CONTROL, assert_close
from matplotlib.figure import Figure
from scipy import stats
from trial_cases import THREE_LEVEL_CONTROL, assert_within_mc_error

import ppojax
from ppojax import Status, studies
from ppojax.cli import main
from ppojax.studies import Analysis, Binary, Normal, Trial, plots

# A benefit at the lower cutpoints, and harm at the highest.
MIXED_ODDS_RATIOS = [0.65, 0.65, 0.65, 0.65, 0.9, 1.3]


def test_multinomial_counts_have_binomial_marginals(float64):
    probabilities = np.array([0.02, 0.0, 0.6, 0.38, 0.0])
    draw_count = 100_000
    keys = jax.random.split(jax.random.key(0), draw_count)
    draw_counts = jax.jit(jax.vmap(studies.multinomial, in_axes=(0, None, None)))
    for n in (1.0, 12.0, 5000.0):
        counts = np.asarray(draw_counts(keys, n, probabilities))
        assert (counts.sum(axis=1) == n).all()
        for level_counts, probability in zip(counts.T, probabilities):
            actual_cdf = np.cumsum(np.bincount(level_counts.astype(int), minlength=int(n) + 1)) / draw_count
            expected_cdf = stats.binom.cdf(np.arange(n + 1), n, probability)
            assert np.abs(actual_cdf - expected_cdf).max() < 2.3 / np.sqrt(draw_count)  # Kolmogorov-Smirnov


@pytest.mark.usefixtures("production_compiler")
def test_power_type_one_error_and_coverage_match_their_expected_values():
    mixed_trial = Trial(CONTROL, MIXED_ODDS_RATIOS, n=700)
    result = studies.operating_characteristics([Trial(CONTROL, 0.65, n=700), Trial(CONTROL, 1, n=700), mixed_trial])
    measures, null_measures, mixed_measures = result.measures
    assert_within_mc_error(measures["power_wilcoxon"], 0.900, 0.001)
    assert_within_mc_error(measures["power_lr"], 0.900, 0.001)
    assert_within_mc_error(measures["coverage"], 0.95)
    assert_within_mc_error(measures["empirical_se"], measures["model_se"].estimate)
    for test in ("lr", "wald", "score", "wilcoxon"):
        assert_within_mc_error(null_measures[f"power_{test}"], 0.05)
    assert_within_mc_error(mixed_measures["power_wilcoxon"], 0.747, 0.002)
    assert_within_mc_error(mixed_measures["bias"], 0, 0.002)
    assert_close(mixed_trial.plan.probabilities[1, -1], 0.15, 1e-3)
    assert len(result.frame()) == 3 * len(measures)


@pytest.mark.slow
@pytest.mark.usefixtures("production_compiler")
def test_the_simulated_sample_size_is_near_whiteheads():
    size = studies.sample_size(Trial(CONTROL, 0.65, n=100), replicates=100_000)
    assert abs(size.n - 698) < 15
    assert round(size.whitehead) in (697, 698)


@pytest.mark.slow
def test_sample_size_supports_a_test_of_a_trial_whose_po_slope_is_zero():
    trial = Trial([0.25, 0.5, 0.25], [2, 0.5], 200, analyses={"ppo": Analysis(varying=True)})
    size = studies.sample_size(trial, test="ppo", replicates=4000)
    probabilities = trial.plan.probabilities
    noncentrality = size.n * (probabilities * np.log(probabilities / probabilities.mean(axis=0))).sum()
    asymptotic_power = stats.ncx2.sf(stats.chi2.isf(0.05, 2), 2, noncentrality)
    assert abs(asymptotic_power - 0.9) < 4 * size.power.mc_se
    assert np.isnan(size.whitehead)
    assert 1 < size.mc_se < 10
    with pytest.raises(ValueError, match="no effect on the PO slope"):
        studies.sample_size(trial)


@pytest.mark.slow
@pytest.mark.usefixtures("production_compiler")
def test_the_power_curve_is_plotted_in_increasing_order_of_n():
    result = studies.operating_characteristics([Trial(CONTROL, 0.65, n=n) for n in (400, 200)])
    actual = plots.power_curve(result, ax=Figure().subplots()).lines[0].get_ydata()
    expected = [measures["power_lr"].estimate for measures in reversed(result.measures)]
    assert_close(actual, expected)


def test_common_random_numbers_give_correlated_estimates_along_a_power_curve():
    trial = Trial(THREE_LEVEL_CONTROL, 0.7, 400)
    curve = studies.power_curve(trial, {"n": [400, 404], "alpha": [0.05, 0.01]}, 4000, keep=True)
    betas, betas_at_other_alpha, betas_at_larger_n, _ = (results["beta"] for results in curve.study.results)
    assert np.array_equal(betas, betas_at_other_alpha)
    assert np.corrcoef(betas, betas_at_larger_n)[0, 1] > 0.97
    assert_within_mc_error(curve.measures[0]["coverage"], 0.95)


def test_failed_fits_stay_in_the_denominator_of_power():
    replicates = 2000
    trial = Trial([0.8, 0.15, 0.05], 3, n=10, allocation=0.3)
    result = studies.operating_characteristics(trial, replicates, keep=True)
    status_counts = result.statuses[0]
    measures = result.measures[0]
    replicate_results = result.study.results[0]

    assert sum(status_counts.values()) == replicates
    assert status_counts["NOT_CONVERGED"] == 0
    assert status_counts["SEPARATED"] > 0
    assert status_counts["INVALID_DATA"] > 0
    assert measures["power_lr"].undefined == status_counts["INVALID_DATA"]
    assert measures["power_wald"].undefined == replicates - status_counts["CONVERGED"]
    assert measures["bias"].undefined == replicates - status_counts["CONVERGED"]
    assert_close(measures["power_lr"].estimate, np.nansum(replicate_results["lr"]) / replicates)

    separated_index = int(np.argmax(replicate_results["status"] == Status.SEPARATED))
    data = result.study.redraw(studies.draw, separated_index)
    arm_sizes = data.weights.reshape(2, 3).sum(axis=1)
    assert arm_sizes.tolist() == [7, 3]


@pytest.mark.slow
def test_a_small_study_resolves_its_separated_replicates():
    status_counts = studies.operating_characteristics(Trial([0.5, 0.5], 5, n=10), 20).statuses[0]
    assert status_counts["SEPARATED"] > 0
    assert status_counts["NOT_CONVERGED"] == 0


@pytest.mark.production_kernels
@pytest.mark.slow
def test_covariates_preserve_the_marginal_probabilities_and_the_level_of_the_tests():
    covariates = [Normal(2.5), Binary(0.3, 3)]
    trial = Trial(CONTROL, 2, n=400, covariates=covariates)
    null_trial = Trial(CONTROL, 1, n=400, covariates=covariates)

    def compute_control_proportions(key, plan):
        data = studies.draw(key, plan)
        control_weights = data.weights[0] * (1 - data.x[:, 0])
        return {"proportions": control_weights @ jax.nn.one_hot(data.y, len(CONTROL)) / control_weights.sum()}

    proportions = studies.run(compute_control_proportions, trial, 3000).tallies[0].moments["proportions"]
    assert (np.abs(proportions.mean - CONTROL) < 4 * proportions.mc_se).all()

    null_measures, measures = studies.operating_characteristics([null_trial, trial], 3000).measures
    for test in ("lr", "wald", "score"):
        assert_within_mc_error(null_measures[f"power_{test}"], 0.05)
    assert_within_mc_error(measures["coverage"], 0.95)


def test_a_continuous_outcome_has_the_power_of_whiteheads_formula():
    trial = Trial("continuous", 2, n=200)
    power = studies.operating_characteristics(trial, 3000).measures[0]["power_lr"].estimate
    assert_close(studies.whitehead(trial, power) / 200, 1, 0.05)


@pytest.mark.slow
def test_the_large_sample_limit_equals_the_fit_of_the_expected_table(float64):
    expected_counts = 350 * Trial(CONTROL, MIXED_ODDS_RATIOS, 700).plan.probabilities.ravel()
    table = {"y": np.tile(np.arange(7), 2), "tx": np.repeat([0, 1], 7), "w": expected_counts}
    model = ppojax.fit("y ~ tx", table, weights="w", weight_kind="frequency")
    limit = studies.large_sample(CONTROL, MIXED_ODDS_RATIOS, n=700)
    assert_close(limit.beta, model.beta[0], 1e-6)
    assert_close(limit.sandwich_se, model.robust().se.beta[0], 1e-6)
    assert_close(limit.model_se, model.se.beta[0], 1e-6)


@pytest.mark.slow
def test_derivatives_of_the_large_sample_limit_match_finite_differences(float64):
    def compute_beta_and_se(odds_ratios):
        limit = studies.large_sample(CONTROL, odds_ratios)
        return limit.beta, limit.sandwich_se

    odds_ratios = np.array(MIXED_ODDS_RATIOS)
    cutpoint = 5
    step_size = 1e-4
    step = step_size * np.eye(len(odds_ratios))[cutpoint]
    gradients = jax.jit(jax.jacrev(compute_beta_and_se))(odds_ratios)
    difference = np.subtract(compute_beta_and_se(odds_ratios + step), compute_beta_and_se(odds_ratios - step))
    assert_close([gradient[cutpoint] for gradient in gradients], difference / (2 * step_size), 1e-5)


@pytest.mark.usefixtures("production_compiler")
def test_the_power_command_prints_the_power_and_reports_an_invalid_odds_ratio(capsys):
    arguments = ["power", "--control", ",".join(map(str, CONTROL)), "--n", "700", "--json"]
    assert main([*arguments, "--odds-ratio", "0.65"]) == 0
    output = json.loads(capsys.readouterr().out)
    assert abs(output["power"] - 0.9) < 4 * output["power_se"] < 0.004

    assert main([*arguments, "--odds-ratio", "-1"]) == 2
    assert "positive" in capsys.readouterr().err


def test_the_power_command_prints_a_sample_size_and_a_curve(capsys):
    command = "power --control 0.3,0.4,0.3 --odds-ratio 0.7 --replicates 4000 --json --looks 2 --spending pocock"
    assert main([*command.split(), "--power", "0.9"]) == 0
    assert main([*command.split(), "--n", "600,1200"]) == 0
    size, smaller_trial, larger_trial = map(json.loads, capsys.readouterr().out.splitlines())
    assert abs(size["n"] - size["whitehead"]) < 4 * size["n_se"]
    assert smaller_trial["power"] < larger_trial["power"] < 0.9


@pytest.mark.usefixtures("production_compiler")
def test_the_power_command_passes_its_options_to_the_study(tmp_path, capsys):
    control = ",".join(map(str, CONTROL))
    options = f"--control {control} --odds-ratio 1 --n 700 --alpha 0.2 --allocation 0.4 --seed 7"
    assert main(["power", *options.split(), "--json", "--out", str(tmp_path)]) == 0
    study = studies.load(tmp_path)
    assert study.seed == 7
    assert study.scenarios[0]["alpha"] == 0.2
    assert study.scenarios[0]["allocation"] == 0.4
    assert_close(json.loads(capsys.readouterr().out)["power"], study.tallies[0].moments["lr"].mean)


@pytest.mark.usefixtures("production_compiler")
def test_alpha_and_dichotomy_set_the_rejection_rates_and_the_power_curve():
    no_effect_at_top_cutpoint = [0.65] * 5 + [1]
    trials = [Trial(CONTROL, ratio, 700, alpha=0.2, dichotomy=6) for ratio in (1, no_effect_at_top_cutpoint)]
    result = studies.operating_characteristics(trials)
    null_measures, dichotomy_null_measures = result.measures
    for measure in (null_measures["power_lr"], dichotomy_null_measures["power_dichotomised"]):
        assert abs(measure.estimate - 0.2) < 0.015  # The binary test is discrete, so its size is not exactly alpha.
    line = plots.power_curve(result, by="alpha", tests=("wald",), ax=Figure().subplots()).lines[0]
    assert_close(line.get_xydata(), [[0.2, null_measures["power_wald"].estimate]])


@pytest.mark.usefixtures("production_compiler")
def test_the_dichotomised_test_needs_a_larger_sample_size():
    trial = Trial(CONTROL, 0.65, 700)
    assert studies.sample_size(trial, test="dichotomised").n > 1.2 * studies.whitehead(trial)
