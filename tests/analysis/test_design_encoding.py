"""A formula's terms become the intended columns, and new rows are encoded as the fitted rows were."""

import io
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest
from cases import assert_close, simulate_patients

import ppojax

TRIAL = simulate_patients()
ARMS = {"tx": [0, 1]}
COLUMN_TYPES = {
    "default": {},
    "boolean": {"tx": bool, "age": "int8"},
    "nullable": {"tx": "boolean", "age": "Int64", "g": "string"},
    "categorical": {"tx": "category", "g": "category", "age": "float32"},
    "object": {"tx": object, "g": object, "age": object},
}
RIGHT_SIDES = [
    "C(tx) + g",
    "C(tx) * age",
    "factor(tx) + C(g, contr.sum)",
    "C(tx) + C(g, contr.treatment('b'))",
    "I(age > age.median()) + C(tx)",
    "C(age > np.quantile(age, 0.3)) + I(age / age.max())",
    "C(np.digitize(age, np.quantile(age, [0.3, 0.6])))",
    "np.where(age > 50, 'old', 'young') + g.map({'a': 'x', 'b': 'x', 'c': 'z'})",
    "C(age // 20) + I(g == g.mode()[0])",
    "bs(age - age.min(), df=4)",
    "cr(age, df=3) + offset(age / len(age))",
    "rcs(age, 4)",
    "poly(age, 2) + scale(np.log(age))",
    "age + I(age^2) + g.isin(['a'])",
]


@pytest.mark.parametrize("column_types", COLUMN_TYPES)
@pytest.mark.parametrize("right_side", RIGHT_SIDES)
def test_prediction_of_a_row_is_independent_of_the_other_rows(right_side, column_types):
    table = TRIAL.astype(COLUMN_TYPES[column_types])
    model = ppojax.fit(f"y ~ {right_side}", table)
    probabilities = model.predict(table)
    observed_probabilities = probabilities[np.arange(len(table)), table.y]
    assert_close(np.log(observed_probabilities).sum(), model.loglik)

    rng = np.random.default_rng(0)
    for subset_size in (1, 2, 7, 100):
        indices = rng.permutation(len(table))[:subset_size]
        subset = table.iloc[indices]
        assert_close(model.predict(subset), probabilities[indices])
        unpickled_model = pickle.loads(pickle.dumps(model))
        assert_close(unpickled_model.predict(subset.to_dict("list")), probabilities[indices])


@pytest.mark.parametrize("right_side", RIGHT_SIDES)
def test_frequency_weights_give_the_fit_of_the_repeated_rows(right_side):
    repeated_rows = TRIAL.loc[TRIAL.index.repeat(np.where(TRIAL.age < 45, 5, 1))]
    zero_weight_rows = pd.DataFrame({"tx": 0, "g": ["unseen", "a"], "age": [40, 120], "y": 1, "count": 0})
    weighted_rows = pd.concat([repeated_rows.value_counts().reset_index(), zero_weight_rows])
    expected = ppojax.fit(f"y ~ {right_side}", repeated_rows)
    actual = ppojax.fit(f"y ~ {right_side}", weighted_rows, weights="count")
    assert_close(actual.predict(TRIAL), expected.predict(TRIAL))
    assert_close(actual.odds_ratios().odds_ratio, expected.odds_ratios().odds_ratio, 1e-6)


@pytest.mark.parametrize("at", [ARMS, {"tx": [False, True]}])
def test_boolean_factor_has_the_effect_of_its_indicator(at):
    expected = ppojax.fit("y ~ tx", TRIAL).mean(ARMS, difference=True)
    actual = ppojax.fit("y ~ C(tx)", TRIAL.astype({"tx": bool})).mean(at, difference=True)
    assert_close(actual.estimate, expected.estimate)


@pytest.mark.parametrize("term", ["age.rank()", "np.cumsum(age)", "I(age.groupby(g).transform('mean'))"])
def test_row_dependent_term_cannot_predict(term):
    model = ppojax.fit(f"y ~ tx * {term}", TRIAL)
    assert "recomputed" in str(model.summary())
    with pytest.raises(ValueError, match="recomputed"):
        model.predict(TRIAL[:2])


@pytest.mark.parametrize(
    ("right_side", "message"),
    [
        ("C(g.map({'a': 'A', 'b': 'B'}))", r"g.map.*missing in \d+ rows"),
        ("g.map({'a': 'A', 'b': 'B'})", r"g.map.*missing in \d+ rows"),
        ("C(g, levels=['a', 'b'])", "outside its levels.*'c'"),
        ("ns(age, 4)", r"rcs\(x, 4\)"),
        ("relevel(g, ref='b')", "contr.treatment"),
        ("tx + age | g", "in its own parentheses"),
        ("tx %in% g", "a / b"),
        ("I(age.mean())", "a value for each row"),
        ("np.log(agee)", "agee"),
    ],
)
def test_invalid_term_raises_a_specific_error(right_side, message):
    with pytest.raises(ValueError, match=message):
        ppojax.fit(f"y ~ {right_side}", TRIAL)


def test_setting_of_a_variable_outside_the_model_is_rejected():
    with pytest.raises(ValueError, match="not in the model: 'age'"):
        ppojax.fit("y ~ tx", TRIAL).exceedance(ARMS | {"age": 70}, 2)


@pytest.mark.parametrize(
    "name", ["age (y)", "a:b", "it's", 'a"b', "a~b|c^2", "1st", "a.b", "class", "C", "%", "{x}", "a\\"]
)
def test_column_name_may_contain_any_character(name):
    table = TRIAL.rename(columns={"age": name})
    expected = ppojax.fit("y ~ tx * bs(age, df=3)", TRIAL)
    actual = ppojax.fit(f"y ~ tx * bs(`{name}`, df=3)", table)
    assert_close(actual.predict(table), expected.predict(TRIAL))
    assert_close(actual.test(name, "wald").chi2, expected.test("age", "wald").chi2)
    assert ppojax.fit(f"y ~ `{name}`", table, varying={name: [0, 1, 2]}).z_names == [name]


def test_r_functions_and_dotted_names_are_translated():
    table = TRIAL.assign(**{"age.years": TRIAL.age})
    actual = ppojax.fit("ordered(y) ~ as.factor(tx) + sqrt(age.years) + I(age.years^2)", table)
    expected = ppojax.fit("y ~ tx + I(age**0.5) + I(age**2)", TRIAL)
    assert_close(actual.loglik, expected.loglik)


@pytest.mark.parametrize("dtype", ["category", object])
def test_bands_are_a_factor_unless_most_labels_are_numbers(dtype):
    band = pd.cut(TRIAL.age, [0, 64, 120], labels=["<65", ">=65"]).astype(dtype)
    assert_close(ppojax.fit("y ~ tx + band", TRIAL.assign(band=band)).beta[1], 0.005197, 1e-6)  # from R's clm

    children = (TRIAL.age % 4).map({0: "0", 1: "1", 2: "2", 3: "3+"}).astype(dtype)
    assert len(ppojax.fit("y ~ children", TRIAL.assign(children=children)).beta) == 3

    censored_age = TRIAL.age.astype(str).mask(TRIAL.age < 40, "<40").astype(dtype)
    with pytest.raises(ValueError, match=r"numbers as text.*<40"):
        ppojax.fit("y ~ age", TRIAL.assign(age=censored_age))


@pytest.mark.parametrize("labelled_value", [99, 30])
def test_stata_measurement_with_a_value_label_is_rejected(labelled_value):
    file = io.BytesIO()
    TRIAL[["y", "age"]].to_stata(file, write_index=False, value_labels={"age": {labelled_value: "no answer"}})
    table = pd.read_stata(io.BytesIO(file.getvalue()))
    with pytest.raises(ValueError, match=r"C\(age\)"):
        ppojax.fit("y ~ age", table)


@pytest.mark.parametrize("level_order", ["abc", "cab"])
def test_empty_cell_is_dropped_and_cannot_be_predicted(level_order):
    table = TRIAL[(TRIAL.g != "c") | (TRIAL.tx == 0)].astype({"g": pd.CategoricalDtype(list(level_order))})
    with pytest.warns(ppojax.FitWarning, match="do not identify"):
        model = ppojax.fit("y ~ C(tx) * g", table)
    assert_close(model.loglik, -272.600509)  # from R's clm

    cell_model = ppojax.fit("y ~ cell", table.assign(cell=table.g.astype(str) + table.tx.astype(str)))
    assert_close(model.mean({"tx": [0, 1], "g": "b"}).se, cell_model.mean({"cell": ["b0", "b1"]}).se, 1e-6)

    comparison = model.compare(ppojax.fit("y ~ g", table))
    assert_close(model.test("tx", "lr")[["chi2", "df"]], comparison[["chi2", "df"]])
    assert "do not identify" in str(model.summary())
    with pytest.raises(ValueError, match="tx = 1, g = 'c'"):
        model.mean(ARMS, difference=True)


def test_natural_spline_has_the_requested_degrees_of_freedom():
    model = ppojax.fit("y ~ tx + cr(age, df=3)", TRIAL)
    assert model.status == ppojax.Status.CONVERGED
    assert model.test("age", "lr").df.tolist() == [3, 2]


def test_too_many_columns_are_rejected_before_allocation():
    rng = np.random.default_rng(0)
    row_count = 20_000
    table = {
        "y": rng.integers(0, 3, row_count),
        "a": pd.Categorical(rng.integers(0, 200, row_count)),
        "b": pd.Categorical(rng.integers(0, 200, row_count)),
    }
    tracemalloc.start()
    with pytest.raises(ValueError, match="39,601 of them from a:b"):
        ppojax.fit("y ~ a * b", table)
    _, max_traced_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert max_traced_bytes < 2e7


def test_pickled_model_omits_unused_columns():
    base_model = ppojax.fit("y ~ tx", TRIAL.assign(name="a private note"))
    for model in (base_model, base_model.robust("age"), base_model.bootstrap(20)):
        pickled_bytes = pickle.dumps(model)
        assert b"a private note" not in pickled_bytes
        assert_close(pickle.loads(pickled_bytes).se.beta, model.se.beta)


def test_concordance_ranks_an_ordered_categorical_by_its_order():
    y = pd.Series(pd.Categorical([1, 1, 2, 2, 3, 3], [3, 2, 1], ordered=True))
    polars_y = pl.Series(["c", "c", "b", "b", "a", "a"], dtype=pl.Enum(["a", "b", "c"]))
    group = [0, 0, 0, 1, 1, 1]
    for values in (y, y.array, polars_y):
        assert_close(ppojax.concordance(values, group), 1 / 18)
    assert_close(ppojax.concordance([y, y], [group, group]), [1 / 18] * 2)


def test_level_values_are_matched_by_label():
    model = ppojax.fit("y ~ tx", TRIAL.assign(y=TRIAL.y.map(dict(enumerate("abcd")))), levels=list("abcd"))
    expected = model.mean(ARMS, values=[0, 1, 2, 5]).estimate
    value_by_level = {"d": 5, "c": 2, "b": 1, "a": 0}
    for values in (value_by_level, pd.Series(value_by_level)):
        assert_close(model.mean(ARMS, values=values).estimate, expected)
    lowest_level_difference = model.exceedance(ARMS, "a", difference=True)
    assert lowest_level_difference[["estimate", "lower", "upper"]].eq(0).all(axis=None)
