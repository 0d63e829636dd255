"""The operators &, |, ^ and ~ on booleans in a formula, and ^ as the power of numbers."""

import numpy as np
import pandas as pd
import pytest
from cases import assert_close, simulate_patients

import ppojax
from ppojax.analysis.data.sample_reader import read_sample

TRIAL = simulate_patients()
# The boolean columns a, b and c.
A = TRIAL.tx == 1
B = TRIAL.age > 55
C = TRIAL.g == "a"
AGE = TRIAL.age
FRAME = TRIAL.assign(a=A, b=B, c=C, old=B.astype(int))
EXPECTED_VALUES = {
    "I(a & b)": A & B,
    "I(a | b)": A | B,
    "I(a ^ b)": A != B,
    "I(~a)": ~A,
    "{a & ~b}": A & ~B,
    "I(a & b ^ c)": (A & B) != C,
    "I(a ^ b & c)": A != (B & C),
    "I(a ^ b ^ c)": (A != B) != C,
    "I((a | b) ^ ~c)": (A | B) == C,
    "I(~(((age > 55) | a) & c))": ~((B | A) & C),
    "I((age^2 > 3025) ^ (g == 'a'))": B != C,
    "I(g.isin(['a', 'é^']) ^ age.between(56, 99))": C != B,
    "I(tx & old)": A & B,
    "I(tx ^ b)": A != B,
    "I(a ^ TRUE)": ~A,
    "np.where(a & b, age, 0)": AGE.where(A & B, 0),
    "I(age * (a | b))": AGE.where(A | B, 0),
    "I(a + b)": A.astype(int) + B.astype(int),
    "I((tx == 1) + (a & b))": A.astype(int) + (A & B).astype(int),
    "I((tx == 1) - (age > 55))": A.astype(int) - B.astype(int),
    "I(-(tx == 1))": -A.astype(int),
    "I(age - age[b].mean())": AGE - AGE[B].mean(),
    "I(age * 0.5^a)": AGE.where(~A, AGE / 2),
    "I(1 + tx^2)": 1 + TRIAL.tx,
    "I((age - 50)^2)": (AGE - 50) ** 2,
    "I((age / 10)^(tx + 1))": (AGE / 10) ** (TRIAL.tx + 1),
    "I(-age^-1)": -1 / AGE,
    "I(2^(age / 10)^0.5)": 2 ** np.sqrt(AGE / 10),
}


@pytest.mark.parametrize("dtype", [bool, "boolean", "bool[pyarrow]", object])
@pytest.mark.parametrize("term", EXPECTED_VALUES)
def test_term_has_the_expected_values(term, dtype):
    frame = FRAME.astype(dict.fromkeys("abc", dtype))
    sample = read_sample(f"y ~ {term}", frame)
    assert_close(sample.rows.x[:, 0], EXPECTED_VALUES[term])
    new_rows = sample.design.encode_table(FRAME[:5])
    assert_close(new_rows.matrix[:, 0], EXPECTED_VALUES[term][:5])


def test_row_with_a_missing_boolean_is_dropped():
    frame = FRAME.assign(a=A.astype("boolean").mask(TRIAL.index < 3))
    model = ppojax.fit("y ~ I(a ^ b)", frame, varying=["I(a^b)"])
    expected = ppojax.fit("y ~ x", FRAME.assign(x=A != B)[3:], varying=["x"])
    assert model.dropped_rows == 3
    assert model.z_names == ["I(a ^ b)"]
    assert_close(model.gamma, expected.gamma)


def test_operators_work_in_the_response():
    frame = FRAME.assign(a=A.astype("boolean").mask(TRIAL.index < 3))
    assert read_sample("I(~a | b) ~ age", frame).rows.y.tolist() == (~A | B)[3:].tolist()
    assert read_sample("I(a + b) ~ age", frame).levels.tolist() == [0, 1, 2]
    rows = read_sample("interval(y, np.where(a & b, inf, y)) ~ age", frame).rows
    is_censored = A & B & (TRIAL.y < 3)
    assert (rows.high > rows.y).tolist() == is_censored[3:].tolist()


def test_operators_work_on_a_boolean_that_is_also_a_factor():
    for values in (A, pd.Categorical(A)):
        sample = read_sample("y ~ C(a) + C(a ^ b)", FRAME.assign(a=values))
        assert sample.design.column_names == ["C(a)[T.True]", "C(a ^ b)[T.True]"]
        assert_close(sample.rows.x, np.column_stack([A, A != B]))


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("I(a & age)", r"I\(a & age\).*& needs boolean operands"),
        ("I(~g)", "~ needs boolean operands.*'a'"),
        ("I(tx == 1 & b)", "each comparison in parentheses"),
        ("I(a ^ b * age)", r"\^ needs boolean operands"),
        ("I(tx ^ old)", r"tx \^ old is ambiguous"),
        ("I(a and b)", "Write & for and"),
        ("a & b", r"I\(a & b\)"),
        ("a ^ b", "only inside a call"),
        ("age + ~a", "only inside a call"),
        ("age * (a | b)", r"I\(a \| b\)"),
    ],
)
def test_invalid_operator_raises_a_specific_error(term, message):
    with pytest.raises(ValueError, match=message):
        read_sample(f"y ~ {term}", FRAME)
