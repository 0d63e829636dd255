"""A grid in `at` equals the table of all its combinations, and `by` can restrict comparisons within it."""

import itertools

import numpy as np
import pandas as pd
import pytest
from cases import assert_close
from matplotlib.figure import Figure
from reference_trial import AGES, ARMS, LINEAR_FORMULA, TRIAL

import ppojax
from ppojax import plots

GRID = {"tx": [0, 1], "age": AGES, "g": "b"}
TABLE = pd.DataFrame(itertools.product([0, 1], AGES, ["b"]), columns=list(GRID))


@pytest.fixture(scope="module")
def model():
    return ppojax.fit(LINEAR_FORMULA, TRIAL)


@pytest.mark.parametrize("method", ["probabilities", "exceedance", "mean", "quantile", "concordance", "contrast"])
def test_a_grid_equals_the_table_of_its_combinations(model, method):
    pd.testing.assert_frame_equal(getattr(model, method)(GRID), getattr(model, method)(TABLE))


def test_predict_takes_a_grid(model):
    assert_close(model.predict(GRID), model.predict(TABLE))


def test_lists_of_equal_length_are_paired_unless_expanded(model):
    columns = {"tx": [0, 1], "age": [50, 60]}
    assert model.mean(columns)[["tx", "age"]].to_numpy().tolist() == [[0, 50], [1, 60]]
    expanded = model.mean(ppojax.expand_grid(columns))
    assert expanded[["tx", "age"]].to_numpy().tolist() == [[0, 50], [0, 60], [1, 50], [1, 60]]


def test_a_grid_keeps_the_types_of_its_columns():
    bands = pd.Categorical(["low", "high"], ["low", "high"], ordered=True)
    grid = ppojax.expand_grid({"band": bands, "is_treated": [False, True], "week": range(3)})
    assert grid.dtypes.tolist() == [bands.dtype, bool, int]


@pytest.mark.parametrize(
    ("at", "message"),
    [
        ({"tx": [0, 0, 1, 1], "age": AGES}, "'tx' must have one or more values, all distinct"),
        ({"tx": [], "age": AGES}, "'tx' must have one or more values"),
        ({"tx": [0, 1], "age": [50, np.nan, 70]}, "complete values"),
        ({"tx": range(2000), "age": range(1000)}, "2,000,000 combinations"),
    ],
)
def test_an_invalid_grid_is_refused(model, at, message):
    with pytest.raises(ValueError, match=message):
        model.mean(at)


@pytest.mark.parametrize(
    "compare",
    [
        lambda model, at, by: model.effect(at, "risk_ratio", 3, by=by),
        lambda model, at, by: model.mean(at, by=by, difference=True),
        lambda model, at, by: model.quantile(at, [0.3, 0.6], by=by, difference=True),
    ],
)
@pytest.mark.parametrize("subgroup_names", [[], ["g"]])
def test_by_compares_the_arms_at_each_value_of_a_column_of_at(model, compare, subgroup_names):
    actual = compare(model, ARMS | {"age": AGES}, ["age", *subgroup_names])
    expected = pd.concat([compare(model, ARMS | {"age": age}, subgroup_names) for age in AGES])
    sorted_tables = [table.sort_values(["age", *subgroup_names], ignore_index=True) for table in (actual, expected)]
    pd.testing.assert_frame_equal(*sorted_tables)


def test_effect_plot_has_a_line_for_each_combination(model):
    ax = plots.effect(model, "age", at=GRID, level=3, ax=Figure().subplots())
    curves = [line.get_ydata() for line in ax.lines[:2]]
    assert_close(np.ravel(curves), model.exceedance(GRID, 3).estimate)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["tx = 0", "tx = 1"]
    assert ax.get_title("left") == "at g = b"


def test_effect_plot_refuses_a_line_of_one_point(model):
    with pytest.raises(ValueError, match="two values or more of along='age'"):
        plots.effect(model, "age", at={"tx": [0, 1], "age": [50, 60]}, ax=Figure().subplots())
