"""Predictions and estimands with random slopes and several groupings, against integration and finite differences."""

import effect_oracle as oracle
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import linalg, stats

import ppojax
from ppojax import plots

SUBJECT_COUNT = 24
RATER_COUNT = 6
LEVELS = np.arange(4)
NODES, WEIGHTS = oracle.build_normal_rule([[1.0]], node_count=120)


def simulate_ratings():
    """Return ratings of subjects over time. The raters are crossed with the subjects, which are nested in sites."""
    rng = np.random.default_rng(0)
    frame = ppojax.expand_grid({"id": range(SUBJECT_COUNT), "week": [0.0, 1.0, 2.0, 3.0], "repeat": range(3)})
    frame = frame.assign(tx=frame.id % 2, site=frame.id // 3, rater=rng.integers(RATER_COUNT, size=len(frame)))
    intercepts, slopes, ages, site_effects, rater_effects = rng.normal(size=(5, SUBJECT_COUNT))
    frame["age"] = ages[frame.id] + frame.rater / 3
    predictors = 0.5 * frame.tx - 0.3 * frame.week + 0.6 * frame.age + 1.5 * site_effects[frame.site]
    predictors += intercepts[frame.id] + 0.6 * slopes[frame.id] * frame.week + rater_effects[frame.rater]
    return frame.assign(y=np.digitize(predictors + rng.logistic(size=len(frame)), [-1.5, 0, 1.5]))


RATINGS = simulate_ratings()
ROWS = pd.DataFrame({"tx": [0, 1, 1], "week": [0.0, 1.5, 3.0], "age": [0.2, 0.2, -1.0]})
SECOND_GROUPINGS = {"crossed": "rater", "nested": "site"}


class MixedModel:
    """A fit with a random slope for each subject and an intercept for another grouping, and its dense description."""

    def __init__(self, other_name):
        self.other_name = other_name
        self.model = ppojax.fit(
            f"y ~ tx + week + age + (1 + week | id) + (1 | {other_name})", RATINGS, quadrature_nodes=1
        )
        self.params = oracle.get_parameters(self.model)
        self.names = [groups.name for groups in self.model.specification.sample.groupings]
        self.effect_owners = np.repeat(self.names, [2 if name == "id" else 1 for name in self.names])

    def encode_effects(self, rows, name):
        return np.c_[np.ones(len(rows)), rows.week][:, : 2 if name == "id" else 1]

    def encode_groups(self, rows):
        """Return the design of all effects of all groups. It is 0 for a grouping that `rows` does not name."""
        blocks = []
        for name in self.names:
            is_member = rows.get(name, pd.Series(-1, rows.index)).to_numpy()[:, None] == np.unique(RATINGS[name])
            blocks.append((is_member[:, :, None] * self.encode_effects(rows, name)[:, None]).reshape(len(rows), -1))
        return np.hstack(blocks)

    def find_modes(self, params):
        covariance = oracle.compute_covariance(params)
        blocks = []
        for name in self.names:
            is_own = self.effect_owners == name
            blocks += [covariance[is_own][:, is_own]] * RATINGS[name].nunique()
        predictors = RATINGS[self.model.x_names].to_numpy() @ params.beta
        design = self.encode_groups(RATINGS)
        y = RATINGS.y.to_numpy()
        return oracle.find_joint_modes(params.thresholds, predictors, y, design, linalg.block_diag(*blocks))

    def predict(self, params, rows, modes=None):
        """Return the probabilities at the `modes` of the groups in `rows`, integrated over every other effect."""
        predictors = rows[self.model.x_names].to_numpy() @ params.beta
        if any(name in rows for name in self.names):
            predictors = predictors + self.encode_groups(rows) @ (
                self.find_modes(params)[0] if modes is None else modes
            )
        design = np.hstack([self.encode_effects(rows, name) * (name not in rows) for name in self.names])
        # The core's tests compare this reduction to one dimension with the integral over all effects.
        sds = np.sqrt(np.diag(design @ oracle.compute_covariance(params) @ design.T))
        return WEIGHTS @ oracle.compute_level_probabilities(
            params.thresholds, predictors[:, None] + sds[:, None] * NODES.T
        )

    def compute_se(self, function):
        """Return the errors of `function(params, modes)`, from those of the coefficients and of the modes."""
        modes, mode_covariance = self.find_modes(self.params)
        jacobian = oracle.compute_jacobian(lambda values: function(self.params, values), modes)
        variances = oracle.compute_delta_variances(self.model, lambda params: function(params, None))
        return np.sqrt(variances + np.diag(jacobian @ mode_covariance @ jacobian.T))


@pytest.fixture(scope="module")
def mixed_models():
    return {kind: MixedModel(name) for kind, name in SECOND_GROUPINGS.items()}


NAMED_CASES = [
    ("crossed", {}, "averaged over"),
    ("crossed", {"id": [3, 3, 8]}, "averaged over rater"),
    ("crossed", {"rater": [0, 4, 4]}, "averaged over id"),
    ("crossed", {"id": [3, 3, 8], "rater": [0, 4, 4]}, "this group's"),
    ("nested", {"site": [1, 1, 2]}, "averaged over id"),
    ("nested", {"site": [1, 1, 2], "id": [3, 3, 8]}, "this group's"),
]


@pytest.mark.parametrize(("kind", "groups", "label"), NAMED_CASES)
def test_means_and_their_errors_equal_brute_force(mixed_models, kind, groups, label):
    mixed = mixed_models[kind]
    rows = ROWS.assign(**groups)
    expected = mixed.predict(mixed.params, rows)
    assert_allclose(mixed.model.predict(rows), expected, atol=1e-6)
    table = mixed.model.mean(rows)
    assert (table.random_effect == label).all()
    assert_allclose(table.estimate, expected @ LEVELS, atol=1e-6)

    def compute_means(params, modes):
        means = mixed.predict(params, rows, modes) @ LEVELS
        return np.r_[means, means[1:] - means[0]]

    assert_allclose(
        [*table.se, *mixed.model.mean(rows, difference=True).se], mixed.compute_se(compute_means), rtol=1e-4
    )


@pytest.mark.parametrize("groups", [{}, {"id": [3, 3, 8]}])
def test_average_slopes_include_the_random_slope(mixed_models, groups):
    mixed = mixed_models["crossed"]
    rows = ROWS.assign(**groups)

    def compute_slopes(params, modes):
        later, earlier = (mixed.predict(params, rows.assign(week=rows.week + step), modes) for step in (1e-3, -1e-3))
        return (later - earlier)[:, 0] / 2e-3

    table = mixed.model.slopes("week", rows, 0)
    assert_allclose(table.estimate, compute_slopes(mixed.params, None), atol=1e-6)
    assert_allclose(table.se, mixed.compute_se(compute_slopes), rtol=1e-4)


@pytest.mark.parametrize("groups", [{"id": [3, 3, 8]}, {"id": [3, 3, 8], "rater": [0, 4, 4]}])
def test_a_posterior_uses_the_named_effects_of_each_draw(mixed_models, groups):
    mixed = mixed_models["crossed"]
    rows = ROWS.assign(**groups)
    posterior, draws = oracle.build_posterior(mixed.model)
    means = [mixed.predict(params, rows, np.concatenate(effects, axis=None)) @ LEVELS for params, effects in draws]
    table = posterior.mean(rows)
    assert_allclose(table.estimate, np.mean(means, axis=0), atol=1e-6)
    assert_allclose(table.se, np.std(means, axis=0, ddof=1), atol=1e-6)


def test_each_row_of_a_prediction_names_its_own_groups(mixed_models):
    model = mixed_models["crossed"].model
    rows = ROWS.assign(id=[3, None, None], rater=[0, 4, None])
    expected = [model.predict(row.dropna().to_dict())[0] for _, row in rows.iterrows()]
    assert_allclose(model.predict(rows), expected, atol=1e-10)


def test_a_nested_group_implies_its_outer_group(mixed_models):
    model = mixed_models["nested"].model
    assert_allclose(model.predict(ROWS.assign(id=3)), model.predict(ROWS.assign(id=3, site=1)))


@pytest.mark.parametrize(("kind", "sampled_names"), [("crossed", ["id", "rater"]), ("nested", ["site"])])
def test_an_average_over_the_sample_counts_the_outermost_groups(mixed_models, kind, sampled_names):
    mixed = mixed_models[kind]
    rows = RATINGS[["age"]].assign(tx=1, week=1.0)
    distinct_rows = rows.drop_duplicates()

    def compute_row_means(params):
        return rows.age.map(dict(zip(distinct_rows.age, mixed.predict(params, distinct_rows) @ LEVELS)))

    row_means = compute_row_means(mixed.params)
    deviations = (row_means - row_means.mean()) / len(rows)
    sampling_variance = sum((deviations.groupby(RATINGS[name]).sum() ** 2).sum() for name in sampled_names)
    model_variance = oracle.compute_delta_variances(mixed.model, lambda params: compute_row_means(params).mean())
    table = mixed.model.mean({"tx": 1, "week": 1.0})
    assert_allclose(table.estimate, row_means.mean(), atol=1e-6)
    assert_allclose(table.se, np.sqrt(model_variance + sampling_variance), rtol=1e-4)


def test_estimands_do_not_depend_on_the_origin_of_a_random_slope():
    tables = []
    for shift in (0, 2020):
        model = ppojax.fit("y ~ tx * week + (1 + week | id)", RATINGS.assign(week=RATINGS.week + shift))
        grid = {"tx": [0, 1], "week": shift + np.array([0, 1, 3])}
        tables.append(pd.concat([model.mean(grid), model.mean(grid | {"id": 5})])[["estimate", "se"]])
    assert_allclose(*tables, rtol=1e-4)


def test_a_random_slope_needs_no_fixed_slope():
    model = ppojax.fit("y ~ tx + (0 + week | id)", RATINGS)
    at_baseline = oracle.compute_level_probabilities(model.thresholds, 0)
    assert_allclose(model.probabilities({"tx": 0, "week": 0}).estimate, at_baseline)
    assert_allclose(model.mean({"tx": 0}).estimate, (model.predict(RATINGS[["week"]].assign(tx=0)) @ LEVELS).mean())
    assert np.isfinite(model.slopes("week", {"tx": 0, "week": [0, 1]}).se).all()
    assert np.isnan(model.predict({"tx": 0, "week": [np.nan]})).all()


def test_batch_predictions_equal_those_of_the_model():
    model = ppojax.fit("y ~ week + (1 + week | id)", RATINGS)
    week = RATINGS[["week"]].to_numpy()
    effects = ppojax.RandomEffects(RATINGS.id.to_numpy(), SUBJECT_COUNT, slopes=week)
    fits = ppojax.fit_batch([RATINGS.y] * 2, week, random=[effects])
    actual = fits.predict(ROWS[["week"]], effect_design=np.c_[np.ones(3), ROWS.week])
    assert_allclose(actual, [model.predict(ROWS)] * 2, atol=1e-5)
    with pytest.raises(ValueError, match="effect_design must have shape"):
        fits.predict(ROWS[["week"]])


def test_caterpillar_plot_shows_the_sorted_modes(mixed_models):
    mixed = mixed_models["crossed"]
    modes, covariance = mixed.find_modes(mixed.params)
    indices = np.flatnonzero(mixed.encode_groups(pd.DataFrame({"id": range(SUBJECT_COUNT), "week": 2})).max(0) == 2)
    order = np.argsort(modes[indices])
    ax = plots.caterpillar(mixed.model, "id", "week", Figure().subplots(), confidence=0.9)
    assert_allclose(ax.lines[0].get_xdata(), modes[indices][order], atol=1e-6)
    assert [label.get_text() for label in ax.get_yticklabels()] == [str(label) for label in order]
    widths = [end - start for (start, _), (end, _) in ax.collections[0].get_segments()]
    assert_allclose(widths, 2 * stats.norm.ppf(0.95) * np.sqrt(np.diag(covariance))[indices][order], rtol=1e-5)


def test_caterpillar_plot_of_many_groups_shows_their_ranks():
    model = ppojax.fit("y ~ tx + (1 | id:week)", RATINGS)
    ax = plots.caterpillar(model, ax=Figure().subplots())
    assert len(ax.lines[0].get_xdata()) == 4 * SUBJECT_COUNT
    assert ax.get_ylabel() == "rank of id:week"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grouping": "site"}, "grouping must be one of"),
        ({"grouping": "rater", "effect": "week"}, "effect must be one"),
    ],
)
def test_caterpillar_plot_names_the_valid_choices(mixed_models, options, message):
    with pytest.raises(ValueError, match=message):
        plots.caterpillar(mixed_models["crossed"].model, **options)
