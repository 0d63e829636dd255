"""`core.fit` and `fit_batch` share one validator, and every refusal comes from the capability table."""

import re
from pathlib import Path

import numpy as np
import pytest

import ppojax
from ppojax import Prior, core
from ppojax.core.model.capabilities import REFUSALS

ROOT = Path(__file__).parent.parent
Y = np.arange(12) % 3
Z = np.cos(np.arange(12))[:, None]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scores": [1, 1]}, "all equal"),
        ({"scores": [1, np.nan]}, "scores must be finite; got nan"),
        ({"scores": ["low", "high"]}, "scores must hold real numbers"),
        ({"scores": [1, 2, 3]}, r"scores must have shape \(2,\)"),
        ({"domain": [np.inf]}, "domain must be finite; got inf"),
        ({"domain": [[0, 1]]}, r"shape \(points, 1\)"),
        ({"prior": Prior(gamma=(0, -1))}, "positive SDs"),
        ({"prior": Prior(gamma=(0, 1)), "bias_reduction": True}, "bias reduction is not available with a prior"),
        ({"method": "bfgs", "link": "cauchit"}, "not available with the cauchit link"),
    ],
)
def test_both_array_functions_give_the_same_error(float64, options, message):
    with pytest.raises(ValueError, match=message) as core_error:
        core.fit(Y, z=Z, n_levels=3, **options)
    with pytest.raises(ValueError, match=message) as batch_error:
        ppojax.fit_batch([Y], z=Z, n_levels=3, **options)
    assert str(core_error.value) == str(batch_error.value)


def format_refusal(refusal):
    operations = ", ".join(operation.value for operation in refusal.operations)
    features = ", ".join(feature.value for feature in refusal.features)
    return f"| {operations} | {features} | {refusal.explanation} |"


def test_the_manual_shows_the_capability_table():
    assert "\n".join(map(format_refusal, REFUSALS)) in (ROOT / "docs" / "family.md").read_text()


def test_every_operation_is_checked_and_no_refusal_is_written_elsewhere():
    paths = [path for path in (ROOT / "ppojax").rglob("*.py") if path.name != "capabilities.py"]
    source = "\n".join(path.read_text() for path in paths)
    assert set(re.findall(r"Operation\.([A-Z_]+)", source)) == set(core.Operation.__members__)
    assert not re.search(r'"[^"\n]*not available with', source)
