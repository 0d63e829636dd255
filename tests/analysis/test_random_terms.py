"""The notation of random effects, and the structure that the data give it. Nothing is fitted here."""

import numpy as np
import pandas as pd
import pytest

from ppojax.analysis.data.groups import NO_GROUP
from ppojax.analysis.data.sample_reader import read_sample


def make_frame():
    """Return 4 schools of 3 classes of 2 pupils, each of whom is seen in 4 weeks."""
    rows = np.arange(96)
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"school": rows // 24, "class": rows // 8, "id": rows // 4, "week": rows % 4})
    return frame.assign(
        section=np.array(list("abc"))[frame["class"] % 3],
        tx=frame["id"] % 2,
        item=rng.integers(0, 5, 96),
        task=rng.choice(list("pqr"), 96),
        y=rng.integers(0, 3, 96),
    )


FRAME = make_frame()


def read_groupings(terms, frame=FRAME, **options):
    return read_sample(f"y ~ tx + {terms}", frame, **options).groupings


@pytest.mark.parametrize(
    ("terms", "effect_names", "block_sizes"),
    [
        ("(1 | id)", ["Intercept"], (1,)),
        ("(1|factor(id))", ["Intercept"], (1,)),
        ("(1 + week | id)", ["Intercept", "week"], (2,)),
        ("(week | id)", ["Intercept", "week"], (2,)),
        ("(0 + week | id)", ["week"], (1,)),
        ("(week - 1 | id)", ["week"], (1,)),
        ("(week || id)", ["Intercept", "week"], (1, 1)),
        ("(0 + week | id) + (1 | id)", ["Intercept", "week"], (1, 1)),
        ("(sqrt(week) | id) + (0 + item | id)", ["Intercept", "np.sqrt(week)", "item"], (2, 1)),
        ("(task | id)", ["Intercept", "task[T.q]", "task[T.r]"], (3,)),
        ("(0 + task | id)", ["task[p]", "task[q]", "task[r]"], (3,)),
        ("(I((week > 2) | (item > 2)) | id)", ["Intercept", "I((week > 2) | (item > 2))"], (2,)),
    ],
)
def test_effects_of_one_grouping(terms, effect_names, block_sizes):
    (groups,) = read_groupings(terms)
    assert (groups.name, groups.effect_names, groups.block_sizes) == ("id", effect_names, block_sizes)
    assert groups.effect_design.shape == (96, len(effect_names))
    np.testing.assert_array_equal(groups.encode_effects(FRAME[5:9]), groups.effect_design[5:9])


def test_backticked_names_may_contain_operators():
    frame = FRAME.rename(columns={"id": "patient | (id)", "week": "week / day"})
    (groups,) = read_groupings("(`week / day` | `patient | (id)`)", frame)
    assert (groups.name, groups.effect_names) == ("patient | (id)", ["Intercept", "week / day"])


@pytest.mark.parametrize(
    "terms",
    [
        "(1 | school/section)",
        "(1 | school) + (1 | class)",
        "(1 | class) + (1 | school)",
        "(1 | school:section) + (1 | school)",
    ],
)
def test_nesting_is_detected_from_the_data(terms):
    outer, inner = read_groupings(terms)
    assert (outer.is_nested, inner.is_nested) == (False, True)
    np.testing.assert_array_equal(outer.codes, FRAME["school"])
    np.testing.assert_array_equal(inner.codes, FRAME["class"])


def test_a_crossed_grouping_does_not_separate_nested_ones():
    groupings = read_groupings("(1 | id) + (1 | school) + (1 | item) + (1 | class)")
    assert [(groups.name, groups.is_nested) for groups in groupings] == [
        ("school", False),
        ("class", True),
        ("id", True),
        ("item", False),
    ]


def test_rows_of_weight_zero_do_not_hide_a_nesting():
    empty_cells = FRAME.assign(school=3 - FRAME["school"], count=0)
    frame = pd.concat([FRAME.assign(count=1), empty_cells])
    assert read_groupings("(1 | school) + (1 | class)", frame, weights="count")[1].is_nested


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("(1 | id) + (week | id)", "2 random intercepts"),
        ("(1 | school/section) + (1 | school)", "2 random intercepts"),
        ("(week | id) + (0 + week | id)", "two random slopes of 'week'"),
        ("(1 | id) + (0 + task | id)", "combination of the others"),
        ("(week + I(2 * week) | id)", "combination of the others"),
        ("(1 | class) + (1 | school:section)", "same groups"),
        ("(tx | id)", r"cannot identify the covariance of \(1 \+ tx \| id\).*constant within groups"),
        ("(C(week) | id)", "no more rows than effects"),
        ("(1 | id) + (1 | id:week)", "two rows or more"),
        ("(0 + tx + I(1 - tx) | id)", "cannot identify"),
        ("(1 | tx)", "cannot also be a predictor"),
        ("(y | id)", "is the response"),
        ("(0 | id)", "no effects"),
        ("( | id)", r"must be \(effects \| groups\)"),
        ("(1 | )", "groups must be columns"),
        ("(1 | np.log(id + 1))", "groups must be columns"),
        ("(1 | absent)", "no column 'absent'"),
        ("(offset(week) | id)", "cannot be random"),
        ("week * (1 | id)", "own parentheses"),
        ("week - (1 | id)", "own parentheses"),
        ("(1 | id | school)", "own parentheses"),
    ],
)
def test_invalid_terms_are_refused_with_their_cause(terms, message):
    with pytest.raises(ValueError, match=message):
        read_groupings(terms)


@pytest.mark.parametrize("terms", ["(tx || id)", "(1 | school/tx)", "(I(week + 1e6) | id)", "(I(week + 2020) || id)"])
def test_identified_terms_are_accepted(terms):
    assert sum(groups.effect_count for groups in read_groupings(terms)) == 2


def test_copies_of_a_row_identify_an_effect_for_each_row():
    counts = np.arange(96) % 3 + 1
    assert read_groupings("(C(week) | id)", weights=counts)[0].block_sizes == (4,)


def test_group_weights_count_the_outermost_groups():
    outer, inner = read_groupings("(1 | school/section)", weights=FRAME["school"] + 1, weight_kind="group")
    assert outer.frequencies.tolist() == [1, 2, 3, 4]
    assert inner.frequencies.tolist() == np.repeat([1, 2, 3, 4], 3).tolist()
    with pytest.raises(ValueError, match="differ within school"):
        read_groupings("(1 | school/section)", weights=FRAME["class"] + 1, weight_kind="group")
    with pytest.raises(ValueError, match="constant within every school:section"):
        read_groupings("(1 | school/section)", weights=FRAME["class"] + 1)
    with pytest.raises(ValueError, match="are crossed"):
        read_groupings("(1 | school) + (1 | item)", weights=FRAME["school"] + 1, weight_kind="group")


def test_new_rows_name_groups():
    sample = read_sample("y ~ (1 | school/section)", FRAME)
    table = pd.DataFrame({"school": [1, 2, None], "section": ["c", None, None]})
    assert sample.find_group_codes(table).tolist() == [[1, 5], [2, NO_GROUP], [NO_GROUP, NO_GROUP]]
    with pytest.raises(ValueError, match="give all of 'school', 'section'"):
        sample.find_group_codes(pd.DataFrame({"section": ["c"]}))
    with pytest.raises(ValueError, match="did not see school:section '1:d'"):
        sample.find_group_codes(pd.DataFrame({"school": [1], "section": ["d"]}))


def test_a_nested_group_names_the_group_that_contains_it():
    sample = read_sample("y ~ (1 | school) + (1 | class)", FRAME)
    assert sample.find_group_codes(pd.DataFrame({"class": [5]})).tolist() == [[1, 5]]
    with pytest.raises(ValueError, match="did not see in that row's school"):
        sample.find_group_codes(pd.DataFrame({"class": [5], "school": [0]}))


def test_the_predictors_of_random_slopes_belong_to_the_design():
    design = read_sample("y ~ tx + (C(item) | school)", FRAME).design
    assert list(design.predictor_frame) == ["tx", "item"]
    assert design.is_factor("item")
