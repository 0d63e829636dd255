"""Each plot draws the numbers of the corresponding table."""

import numpy as np
import pytest
from cases import assert_close
from matplotlib import pyplot
from matplotlib.figure import Figure
from matplotlib.text import Text
from reference_trial import AGES, ARMS, SPLINE_FORMULA, TRIAL
from scipy import special

import ppojax
from ppojax import plots


@pytest.fixture
def model():
    return ppojax.fit(SPLINE_FORMULA, TRIAL)


@pytest.fixture
def ax():
    return Figure().subplots()


def test_effect_curve_equals_the_predicted_exceedance(model, ax):
    treated_line = plots.effect(model, "age", "tx", {"g": "b"}, level=3, ax=ax).lines[1]
    ages, actual = treated_line.get_data()
    assert_close(actual, model.predict({"age": ages, "tx": 1, "g": "b"})[:, 2:].sum(1))
    assert ax.get_title("left") == "at g = b"


def test_forest_plot_shows_contrasts_as_odds_ratios(model, ax):
    table = model.contrast({"tx": 1, "age": AGES}, {"tx": 0, "age": AGES})
    assert_close(plots.forest(table, ax).lines[0].get_xdata(), np.exp(table.estimate))


def test_forest_plot_draws_an_unbounded_nnt_interval_away_from_zero(model, ax):
    axes = plots.forest(model.effect(ARMS | {"age": 75}, "nnt", 4), ax)
    for collection in axes.collections:
        for (start, _), (end, _) in collection.get_segments():
            assert start * end > 0


def test_forest_plot_marks_a_concordance_of_one_half(model, ax):
    _, null_line = plots.forest(model.concordance(ARMS), ax).lines
    assert null_line.get_xdata()[0] == 0.5


def test_observed_bars_equal_the_proportions(model, ax):
    lowest_level_bars = plots.stacked_probabilities(model, ax=ax, observed="tx").containers[0]
    assert_close([bar.get_width() for bar in lowest_level_bars], (TRIAL.y == 1).groupby(TRIAL.tx).mean())


def test_residual_plot_shows_the_group_means(model, ax):
    error_bars = plots.residuals(model, "g", ax).containers[0]
    assert_close(error_bars.lines[0].get_ydata(), model.residuals().groupby(TRIAL.g).mean())


def test_conversion_chart_positions_its_labels_by_the_requested_rule(ax):
    labels = plots.conversion_chart(ax, rule="sqrt2").texts
    (position,) = (label.get_position()[0] for label in labels if label.get_text() == "0.9")
    assert_close(position, np.sqrt(2) * special.logit(0.9))


@pytest.mark.parametrize(("shift", "expected_origin"), [(0, 0), (-1, -0.09), (100, 100.91)])
def test_survival_curves_start_at_one(ax, shift, expected_origin):
    model = ppojax.fit("y ~ tx", TRIAL.assign(y=TRIAL.y + shift))
    lines = plots.survival_curves(model, ARMS, ax).lines
    for tx, line in enumerate(lines):
        times, survival = line.get_data()
        assert_close(times, [expected_origin, *model.levels])
        assert_close(survival[:-1], [1, *model.survival({"tx": tx}).estimate])
    assert len(lines) == 2


@pytest.mark.parametrize(
    "draw",
    [
        lambda model, ax: plots.survival_curves(model, ARMS, ax),
        lambda model, ax: plots.stacked_probabilities(model, ARMS, ax),
        lambda model, ax: plots.effect(model, "age", "tx", ax=ax),
        lambda model, ax: plots.forest(model.mean(ARMS), ax),
        lambda model, ax: plots.forest(model.mean(), ax),
    ],
)
def test_a_plot_says_once_that_it_averages_over_the_random_effect(ax, draw):
    model = ppojax.fit("y ~ tx + age + (1 | site)", TRIAL.assign(site=TRIAL.g))
    texts = [text.get_text() for text in draw(model, ax).findobj(Text) if "averaged" in text.get_text()]
    assert len(texts) == 1
    assert "averaged over the random effect" in texts[0].replace("\n", " ")


OCCUPANCY = ppojax.expand_grid({"tx": [0, 1], "day": [1, 2, 3], "level": ["home", "ward"]}).assign(
    estimate=np.linspace(0.1, 0.9, 12), lower=0, upper=1
)


def test_occupancy_has_a_panel_for_each_arm():
    panels = plots.occupancy(OCCUPANCY)
    pyplot.close(panels[0].figure)
    assert [panel.get_title("left") for panel in panels] == ["tx = 0", "tx = 1"]
    assert_close(panels[1].lines[1].get_ydata(), OCCUPANCY.query("tx == 1 and level == 'ward'").estimate)


def test_occupancy_draws_on_the_given_axes(ax):
    assert plots.occupancy(OCCUPANCY, ax) is ax
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["home", "ward", "tx = 0", "tx = 1"]
    assert [len(panel.lines) for panel in plots.occupancy(OCCUPANCY, Figure().subplots(2))] == [2, 2]
    with pytest.raises(ValueError, match="one for each of the 2 settings; got 3"):
        plots.occupancy(OCCUPANCY, Figure().subplots(3))
