"""Counts of response patterns with a random intercept, compared with the same data with one row for each response."""

import numpy as np
import pandas as pd
import pytest
from cases import assert_close

import ppojax

FORMULA = "y ~ item + old + (1 | id)"
SUBJECT_COUNT = 120
COPY_ID_STRIDE = 1000  # in the expanded table, the id of copy k of a pattern is its id plus k times this


def make_pattern_table():
    """Return two rows, one for each item, for every distinct pattern of responses and age group."""
    rng = np.random.default_rng(0)
    age_group = np.arange(SUBJECT_COUNT) % 2
    subject_effects = 1.5 * rng.normal(size=SUBJECT_COUNT) + 2 * age_group
    item_effects = np.array([0, 1])
    latent = subject_effects[:, None] + item_effects + rng.logistic(size=(SUBJECT_COUNT, 2))
    responses = np.digitize(latent, [0, 1.5, 3])
    patterns, counts = np.unique(np.column_stack([responses, age_group]), axis=0, return_counts=True)
    row_indices = np.arange(2 * len(patterns))
    return pd.DataFrame(
        {
            "y": patterns[:, :2].ravel(),
            "old": patterns[:, 2].repeat(2),
            "count": counts.repeat(2),
            "item": row_indices % 2,
            "id": row_indices // 2,
        }
    )


PATTERNS = make_pattern_table()


def test_group_weights_give_the_results_of_the_expanded_data():
    expanded_table = PATTERNS.loc[PATTERNS.index.repeat(PATTERNS["count"])]
    copy_indices = expanded_table.groupby(level=0).cumcount()
    expanded_table = expanded_table.assign(id=expanded_table.id + COPY_ID_STRIDE * copy_indices)
    actual = ppojax.fit(FORMULA, PATTERNS, weights="count", weight_kind="group")
    expected = ppojax.fit(FORMULA, expanded_table)

    most_frequent_id = PATTERNS.id[PATTERNS["count"].idxmax()]
    for compute_table in (
        lambda model: model.coefficients(thresholds=True),
        lambda model: model.group_effects().query(f"id < {COPY_ID_STRIDE}"),
        lambda model: model.mean({"item": [0, 1]}),
        lambda model: model.mean({"item": 0, "old": 1, "id": most_frequent_id}),
    ):
        pd.testing.assert_frame_equal(compute_table(actual), compute_table(expected), rtol=1e-3)
    assert_close(actual.loglik, expected.loglik, 1e-6)
    assert "(1 | id) in 120 groups" in str(actual.summary())


UNEQUAL_WEIGHTS = PATTERNS["count"].mask(PATTERNS.index == 6, PATTERNS["count"] + 1)  # Row 6 has the id 3.


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        (FORMULA, {"weights": "count"}, "constant within every id.*weight_kind='group'.*weight_kind='frequency'"),
        (FORMULA, {"weights": UNEQUAL_WEIGHTS, "weight_kind": "group"}, "within id 3$"),
        ("y ~ item", {"weights": "count", "weight_kind": "group"}, "needs random effects"),
    ],
)
def test_missing_or_inapplicable_weight_kind_is_rejected(formula, options, message):
    with pytest.raises(ValueError, match=message):
        ppojax.fit(formula, PATTERNS, **options)
