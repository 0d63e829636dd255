"""Profile intervals where the profile is far from quadratic, and indexes of models whose slopes vary."""

import numpy as np
import pandas as pd
import pytest
from cases import assert_close, simulate_rows

import ppojax

FAMILIES = ["cumulative", "continuation_ratio", "adjacent_category"]
COUNTS = {
    "y": np.tile(np.arange(5), 2),
    "tx": np.repeat([0, 1], 5),
    "count": np.array([800, 200, 400, 400, 200, 200, 400, 400, 400, 600]),
}


@pytest.mark.parametrize("link", ["logit", "cauchit"])
@pytest.mark.parametrize("outlier", [3, 3000])
def test_the_deviance_at_each_profile_limit_is_the_critical_value(link, outlier):
    y, x = simulate_rows(0, 200, 2, 4)
    frame = pd.DataFrame({"y": y, "age": x[:, 0], "crp": np.exp(x[:, 1] / 2)})
    frame.loc[0, ["y", "crp"]] = [1, outlier]
    model = ppojax.fit("y ~ age + crp", frame, link=link)
    row = model.coefficients(interval="profile").iloc[-1]
    for limit in (row.lower, row.upper):
        restricted = ppojax.fit("y ~ age + offset(known)", frame.assign(known=limit * frame.crp), link=link)
        assert_close(2 * (model.loglik - restricted.loglik), 3.841458820694124, 1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_saturated_model_has_the_empirical_rank_correlation_and_a_calibration_slope_of_one(family):
    """Treatment raises P(Y >= k) at every k, but in two of the families its slope at the median is negative."""
    model = ppojax.fit("y ~ tx", COUNTS, weights="count", varying=["tx"], family=family)
    parallel = ppojax.fit("y ~ tx", COUNTS, weights="count")
    indexes = model.validate(10).indexes.apparent
    assert_close([model.summary().statistics["dxy"], indexes["dxy"]], parallel.summary().statistics["dxy"])
    assert_close(indexes["slope"], 1, 1e-6)


def test_scores_from_text_levels_follow_the_order_of_y():
    levels = ["none", "mild", "moderate", "severe", "fatal"]
    table = COUNTS | {"y": np.tile(levels, 2)}
    options = {"weights": "count", "levels": levels}
    model = ppojax.fit("y ~ tx", table, varying={"tx": lambda y: y >= "moderate"}, **options)
    assert_close(model.gamma, ppojax.fit("y ~ tx", table, varying={"tx": [0, 0, 1, 1]}, **options).gamma)
    with pytest.raises(ValueError, match="needs numeric levels"):
        ppojax.fit("y ~ tx", table, varying={"tx": "rcs(y, 3)"}, **options)
