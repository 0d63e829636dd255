"""The formula interface for other families, structured thresholds, the cauchit link and matrices of scores."""

import json
import zipfile

import numpy as np
import pandas as pd
import pytest
from cases import REFERENCE, assert_close
from matplotlib.figure import Figure
from scipy import special, stats
from variant_oracle import compute_hessian

import ppojax
from ppojax import plots

DIRECTORY = REFERENCE / "extensions"
TABLE = pd.read_csv(DIRECTORY / "independent.csv")
CASES = json.loads((DIRECTORY / "cases.json").read_text())
R_FITS = json.loads((DIRECTORY / "varying_slopes.json").read_text())
FORMULA = "y ~ tx + x"
FAMILIES = ["cumulative", "continuation_ratio", "adjacent_category"]
THRESHOLD_COUNTS = {"flexible": 5, "equidistant": 2, "symmetric": 3}
QUADRATIC = np.c_[np.arange(5), np.arange(5) ** 2]
VARIANTS = {
    "continuation ratio": {"family": "continuation_ratio", "varying": ["tx"]},
    "adjacent category": {"family": "adjacent_category", "varying": {"tx": QUADRATIC}},
    "equidistant": {"threshold_structure": "equidistant", "varying": ["tx"]},
    "basis": {"threshold_structure": np.c_[np.ones(5), QUADRATIC], "family": "continuation_ratio", "link": "cloglog"},
    "cauchit": {"link": "cauchit"},
    "score matrix": {"varying": {"tx": QUADRATIC}},
}
for_each_variant = pytest.mark.parametrize("options", VARIANTS.values(), ids=VARIANTS)
for_each_family = pytest.mark.parametrize("family", FAMILIES)


def fit_table(table=TABLE, formula=FORMULA, **options):
    return ppojax.fit(formula, table, **options)


def compute_probabilities(family, predictors):
    """Return the (rows, K) level probabilities of a logit model from its (rows, K-1) linear predictors."""
    if family == "adjacent_category":
        return special.softmax(np.c_[np.zeros(len(predictors)), -predictors.cumsum(1)], axis=1)
    lower_tails = special.expit(predictors)
    if family == "continuation_ratio":
        lower_tails = 1 - np.cumprod(1 - lower_tails, axis=1)
    return np.diff(lower_tails, prepend=0, append=1)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_parallel_model_matches_r(case):
    model = fit_table(**{key: case[key] for key in ("link", "family", "threshold_structure") if key in case})
    assert model.status == ppojax.Status.CONVERGED
    assert_close(model.loglik, case["loglik"], 1e-9)
    assert_close(model.thresholds, case["thresholds"], 1e-5)
    assert_close(model.beta, case["beta"], 1e-5)
    if "se_beta" in case:
        assert_close(model.coefficients().se, case["se_beta"], 1e-5)


@for_each_family
@pytest.mark.parametrize("structure", THRESHOLD_COUNTS)
def test_free_slopes_and_their_test_match_vglm(family, structure):
    expected = R_FITS["vglm"][family][structure]
    model = fit_table(family=family, threshold_structure=structure, varying=["tx"])
    assert_close(model.thresholds, expected["free"]["thresholds"], 1e-6)
    assert_close(model.gamma[:, 0], expected["free"]["gamma"], 1e-6)
    assert_close(model.predict(TABLE[:1])[0], expected["free"]["first_row_probabilities"], 1e-6)
    statistics = model.summary().statistics
    assert_close(statistics["aic"], expected["free"]["aic"])
    assert statistics["df"] == THRESHOLD_COUNTS[structure] + 1
    assert model.test("tx").df.tolist() == [THRESHOLD_COUNTS[structure]] * 3

    tests = model.po_test(["tx"], ["lr", "score", "wald"])
    assert_close(tests.chi2[0], 2 * (expected["free"]["loglik"] - expected["parallel"]["loglik"]), 1e-6)
    assert tests.df.tolist() == [THRESHOLD_COUNTS[structure] - 1] * 3
    assert tests.p.notna().all()


@for_each_family
def test_score_matrix_matches_vglm(family):
    expected = R_FITS["vglm"][family]["flexible"]
    model = fit_table(family=family, varying={"tx": QUADRATIC})
    table = model.coefficients()
    assert table.name.tolist() == ["tx", "tx x score 1", "tx x score 2", "x"]
    assert_close(table.estimate[:3], expected["quadratic"]["tx_parameters"], 1e-6)
    if family == "adjacent_category":  # its link is canonical, so the observed information is the expected one
        assert_close(table.se[:3], expected["quadratic"]["tx_expected_se"], 1e-6)
    assert_close(model.summary().statistics["aic"], expected["quadratic"]["aic"])

    (comparison,) = model.compare(fit_table(family=family, varying={"tx": np.arange(5)})).itertuples()
    assert comparison.df == 1
    assert_close(comparison.chi2, 2 * (expected["quadratic"]["loglik"] - expected["linear"]["loglik"]), 1e-6)


def test_equidistant_thresholds_with_nominal_effects_match_clm():
    expected = R_FITS["clm_equidistant_nominal"]
    model = fit_table(threshold_structure="equidistant", varying=["tx"])
    table = model.coefficients(thresholds=True)
    assert (table.term[5], table.name[5]) == ("threshold structure", "spacing")
    names = ["threshold.1.(Intercept)", "spacing.(Intercept)", "threshold.1.tx", "x"]
    rows = table.iloc[[0, 5, 6, -1]]
    assert_close(rows.estimate * [1, 1, -1, 1], [expected["estimates"][name] for name in names], 1e-6)
    assert_close(rows.se, [expected["se"][name] for name in names], 1e-6)
    assert_close(model.test("tx", "wald").chi2, expected["tx_wald_chi2"], 1e-6)
    departure_z = expected["estimates"]["spacing.tx"] / expected["se"]["spacing.tx"]
    assert_close(model.po_test(["tx"], "wald").chi2, departure_z**2, 1e-6)


def test_coefficients_of_a_basis_reproduce_the_thresholds():
    basis = np.c_[np.ones(5), QUADRATIC]
    model = fit_table(threshold_structure=basis)
    table = model.coefficients(thresholds=True).query("term == 'threshold structure'")
    assert_close(basis @ table.estimate, model.thresholds)


@for_each_family
def test_score_test_of_parallel_slopes_matches_finite_differences(family):
    model = fit_table(family=family)
    tx, x = TABLE[["tx"]].to_numpy(), TABLE[["x"]].to_numpy()
    estimates = np.r_[model.thresholds, np.repeat(model.beta[0], 5), model.beta[1]]

    def predict_levels(parameters):
        return compute_probabilities(family, parameters[:5] - tx * parameters[5:10] - x * parameters[10])

    probabilities = predict_levels(estimates)
    steps = 1e-5 * np.eye(11)
    derivatives = (
        np.array([predict_levels(estimates + step) - predict_levels(estimates - step) for step in steps]) / 2e-5
    )
    gradient = (derivatives / probabilities)[:, np.arange(len(TABLE)), TABLE.y].sum(1)
    information = -compute_hessian(
        lambda parameters: np.log(predict_levels(parameters)[np.arange(len(TABLE)), TABLE.y]).sum(), estimates
    )
    if family == "cumulative":  # its test uses the expected information
        information = np.einsum("ink,jnk->ij", derivatives / probabilities, derivatives)
    assert_close(model.po_test(["tx"], "score").chi2, gradient @ np.linalg.solve(information, gradient), 1e-6)


@for_each_family
def test_nested_threshold_structures_are_compared(family):
    models = {name: fit_table(family=family, threshold_structure=name) for name in THRESHOLD_COUNTS}
    logliks = {name: fits["parallel"]["loglik"] for name, fits in R_FITS["vglm"][family].items()}
    for smaller, larger in (("equidistant", "symmetric"), ("symmetric", "flexible"), ("equidistant", "flexible")):
        (test,) = models[larger].compare(models[smaller]).itertuples()
        chi2 = 2 * (logliks[larger] - logliks[smaller])
        df = THRESHOLD_COUNTS[larger] - THRESHOLD_COUNTS[smaller]
        assert_close([test.chi2, test.df, test.p], [chi2, df, stats.chi2.sf(chi2, df)], 1e-6)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({"family": "continuation_ratio"}, {"varying": ["tx"]}, "families"),
        ({"link": "cauchit"}, {"varying": ["tx"]}, "link"),
        ({}, {"threshold_structure": "symmetric", "varying": ["tx", "x"]}, "special case"),
        (
            {"threshold_structure": "symmetric"},
            {"threshold_structure": np.vander(np.arange(5), 3), "varying": ["tx"]},
            "special case",
        ),
        ({"varying": {"tx": [0, 0, 0, 0, 1]}}, {"varying": {"tx": QUADRATIC}}, "special case"),
        ({"levels": range(7)}, {"levels": range(7), "threshold_structure": "equidistant"}, "6 has no observations"),
    ],
)
def test_models_that_are_not_nested_are_not_compared(first, second, message):
    with pytest.raises(ValueError, match=message):
        fit_table(**first).compare(fit_table(**second))


def test_scores_can_be_a_formula_or_a_function_of_y():
    expected = fit_table(varying={"tx": QUADRATIC}).coefficients()
    for scores in ("y + I(y^2)", lambda y: np.c_[y, y**2]):
        pd.testing.assert_frame_equal(fit_table(varying={"tx": scores}).coefficients(), expected)
    with pytest.raises(ValueError, match="formula in 'y' alone"):
        fit_table(varying={"tx": "rcs(x, 3)"})
    with pytest.raises(ValueError, match="combinations of the others"):
        fit_table(varying={"tx": "y + I(2 * y)"})


def test_spline_in_y_has_its_knots_at_quantiles_of_the_observations():
    knots = np.quantile(TABLE.y, [0.1, 0.5, 0.9]).tolist()
    expected = fit_table(varying={"tx": f"rcs(y, {knots})"})
    assert_close(fit_table(varying={"tx": "rcs(y, 3)"}).gamma, expected.gamma)
    counts = TABLE.value_counts().reset_index()
    assert_close(fit_table(counts, weights="count", varying={"tx": "rcs(y, 3)"}).gamma, expected.gamma, 1e-7)


def test_complete_score_matrix_gives_the_tests_of_free_slopes():
    model = fit_table()
    methods = ["lr", "score", "brant", "wald"]
    actual = model.po_test({"tx": np.vander(np.arange(5), 5)[:, :-1]}, methods)
    pd.testing.assert_frame_equal(actual, model.po_test(["tx"], methods), rtol=1e-6)


def test_degrees_of_freedom_of_scores_omit_unobserved_levels():
    table = TABLE.assign(y=TABLE.y.clip(upper=2))
    model = fit_table(table, levels=range(6))
    assert model.po_test({"tx": QUADRATIC}, "brant").df.tolist() == [1]


@for_each_variant
def test_results_do_not_depend_on_origins_row_order_or_counts(options):
    table = TABLE.assign(x=TABLE.x.round())
    recoded = table.assign(tx=1 - table.tx, x=table.x + 50).value_counts().reset_index()
    models = fit_table(table, **options), fit_table(recoded, weights="count", **options)
    for method in (ppojax.Model.test, ppojax.Model.po_test):
        pd.testing.assert_frame_equal(*map(method, models), rtol=1e-5)
    first, second = (pd.Series(model.summary().statistics).drop(["rows", "max_gradient"]) for model in models)
    assert_close(first, second, 1e-6)


@pytest.mark.parametrize(
    "options", [{"family": "adjacent_category"}, {"threshold_structure": "symmetric"}, {"link": "cauchit"}]
)
def test_reversing_y_mirrors_a_symmetric_model(options):
    model = fit_table(varying=["tx"], **options)
    mirror = fit_table(varying=["tx"], levels=range(5, -1, -1), **options)
    assert_close(mirror.thresholds, -model.thresholds[::-1], 1e-6)
    assert_close(mirror.gamma, -model.gamma[::-1], 1e-6)
    assert_close(mirror.residuals(), -model.residuals(), 1e-6)
    assert_close(mirror.test().chi2, model.test().chi2, 1e-5)


@for_each_variant
def test_summary_tests_all_slopes_against_the_same_form_of_model(options):
    model = fit_table(**options)
    statistics = model.summary().statistics
    null_model = fit_table(formula="y ~ 1", **(options | {"varying": None}))
    assert_close(statistics["lr_chi2"], 2 * (model.loglik - null_model.loglik))
    joint_tests = model.test().query("term == '(all)'").set_index("method")
    assert_close(statistics["score_chi2"], joint_tests.chi2["score"], 1e-6)
    assert statistics["df"] == joint_tests.df["wald"]
    exceedances = model.predict(TABLE)[:, 2:].sum(1)
    assert_close(statistics["median_probability_distance"], np.abs(exceedances - 0.5).mean())


@pytest.mark.parametrize(
    ("name", "phrases"),
    [
        ("continuation ratio", ["logit P(y = k | y >= k) =", "for y = 2 given y > 1", "tx on y > 2 given y > 1"]),
        ("adjacent category", ["log(P(y = k) / P(y = next level)) =", "for y = 2 vs y = 3", "tx x score 2"]),
        ("equidistant", ["are equidistant, with 2 parameters", "thresholds: spacing"]),
        ("cauchit", ["cauchit P(y <= k) =", "several maxima"]),
    ],
)
def test_summary_states_the_model(name, phrases):
    text = str(fit_table(**VARIANTS[name]).summary())
    assert [phrase for phrase in phrases if phrase not in text] == []


@for_each_variant
def test_residuals_and_influence_follow_from_the_fitted_probabilities(options):
    model = fit_table(**options)
    signs = np.sign(TABLE.y.to_numpy()[:, None] - np.arange(6))
    assert_close(model.residuals(), (signs * model.predict(TABLE)).sum(1))

    def refit_slopes(weight_change):
        weights = 1 + weight_change * (TABLE.index == 7)
        return fit_table(weights=weights, weight_kind="frequency", **options).coefficients().estimate

    influence = model.influence()
    assert_close(influence.iloc[7], (refit_slopes(0.01) - refit_slopes(-0.01)) / 0.02, 1e-5)
    assert_close(model.robust().coefficients().se, np.sqrt((influence**2).sum()))


@for_each_variant
def test_bootstrap_and_validation_refit_the_same_model(options):
    model = fit_table(**options)
    covariance = model.bootstrap(3).covariance
    cells = TABLE.iloc[covariance.resampling.row_indices]
    refit = fit_table(cells, weights=next(covariance.resampling.generate_weights())[0], **options)
    assert_close(covariance.draws.loglik[0], refit.loglik)

    parallel_model = fit_table(**(options | {"varying": None}))
    apparent = parallel_model.validate(3).indexes.apparent
    statistics = parallel_model.summary().statistics
    brier_score = np.mean((parallel_model.predict(TABLE)[:, 2:].sum(1) - (TABLE.y >= 2)) ** 2)
    assert_close(apparent, [statistics["dxy"], statistics["r2"], 1, brier_score], 1e-6)


@for_each_variant
def test_saved_model_keeps_its_form(options, tmp_path):
    model = fit_table(**options).bootstrap(20)
    model.save(tmp_path / "model")
    with zipfile.ZipFile(tmp_path / "model") as archive:
        assert json.loads(archive.read("model.json"))["version"] == 2
    loaded = ppojax.load(tmp_path / "model")
    assert_close(loaded.predict(TABLE), model.predict(TABLE))
    assert str(loaded.summary()) == str(model.summary())
    assert loaded.covariance.draws.family == options.get("family", "cumulative")


@for_each_variant
def test_pooling_equal_tables_gives_the_single_fit(options):
    model = fit_table(**options)
    pooled = ppojax.pool(FORMULA, [TABLE, TABLE], **options)
    columns = ["estimate", "se"]
    assert_close(pooled.coefficients(thresholds=True)[columns], model.coefficients(thresholds=True)[columns])
    assert pooled.test().df.tolist() == model.test(method="wald").df.tolist()


@for_each_family
def test_narrow_prior_on_every_tau_gives_parallel_slopes(family):
    model = fit_table(family=family, varying={"tx": QUADRATIC}, prior={"tx": {"tau": (0, 1e-5)}})
    assert_close(model.gamma, fit_table(family=family).beta[0], 1e-5)


def test_boundary_warning_names_the_families_without_constraints():
    table = pd.read_csv(REFERENCE / "hard" / "ppo_crossing.csv")
    formula = "y ~ " + " + ".join(table.columns.drop("y"))
    varying = list(table.columns.drop("y"))
    with pytest.warns(ppojax.FitWarning, match='BOUNDARY.*"continuation_ratio".*"adjacent_category"'):
        fit_table(table, formula, varying=varying)
    for family in FAMILIES[1:]:
        assert fit_table(table, formula, varying=varying, family=family).status == ppojax.Status.CONVERGED


@pytest.mark.parametrize("family", FAMILIES[1:])
def test_unobserved_interior_level_is_named(family):
    with pytest.warns(ppojax.FitWarning, match="SEPARATED.*level 3 has no observations"):
        model = fit_table(TABLE[TABLE.y != 3], levels=range(6), family=family)
    assert model.test(method="lr").p.notna().all()


def test_structured_thresholds_keep_unobserved_levels():
    model = fit_table(TABLE[TABLE.y != 3], levels=range(7), threshold_structure="equidistant", varying=["tx"])
    summary = model.summary()
    assert np.isfinite(summary.coefficients.se).all()
    assert (summary.statistics["distinct_y"], summary.statistics["df"]) == (5, 3)
    assert_close(summary.statistics["aic"], 2 * 5 - 2 * model.loglik)


@pytest.mark.parametrize("family", FAMILIES[1:])
def test_default_tests_of_parallel_slopes_adapt_to_the_family(family):
    model = fit_table(family=family)
    assert model.po_test(["tx"]).method.tolist() == ["lr", "score"]
    with pytest.raises(ValueError, match="Brant test is not available"):
        model.po_test(method="brant")


def test_many_levels_are_merged_only_in_the_cumulative_family():
    table = TABLE.assign(y=4 * TABLE.y + np.arange(len(TABLE)) // 2 % 4)
    model = fit_table(table, family="continuation_ratio")
    (test,) = model.po_test(["tx"], "lr").itertuples()
    free_slopes = fit_table(table, family="continuation_ratio", varying=["tx"])
    assert 5 <= test.df <= 10
    assert 0 < test.chi2 < 2 * (free_slopes.loglik - model.loglik)
    assert fit_table(table, threshold_structure="equidistant").po_test(["tx"]).df.tolist() == [1, 1, 1]


@for_each_family
def test_plots_show_the_comparisons_of_the_family(family):
    model = fit_table(formula="y ~ tx", family=family, varying=["tx"])  # saturated, so it equals the observed logits
    control, treated = plots.empirical_logits(model, "tx", Figure().subplots()).lines
    assert_close(control.get_ydata(), model.thresholds, 1e-6)
    assert_close(treated.get_ydata(), model.thresholds - model.gamma[:, 0], 1e-6)
    separate_slopes = plots.slopes_by_cutpoint(model, "tx", Figure().subplots()).containers[0].lines[0]
    assert_close(separate_slopes.get_ydata(), model.gamma[:, 0], 1e-6)

    model = fit_table(family=family)
    x, curve = plots.cumulative_curves(model, "x", at={"tx": 1}, ax=Figure().subplots()).lines[2].get_data()
    predictors = model.thresholds - model.beta[0] - model.beta[1] * x[:, None]
    assert_close(curve, compute_probabilities(family, predictors)[:, :3].sum(1))
