"""Weights that count copies of a whole group give the fit of the expanded data."""

import numpy as np
import pytest
from cases import assert_close

from ppojax import Status, core, fit_batch
from ppojax.batch.dataset import Dataset
from ppojax.batch.single_fit import SingleFit


def make_paired_dataset(responses, counts, weights_count_groups):
    """Return a data set with a group for each of the (pairs, 2) `responses`. The second row of a pair is treated."""
    row_index = np.arange(responses.size)
    spec = core.Spec(4, groupings=(core.Grouping(len(responses)),), weights_count_groups=weights_count_groups)
    x = (row_index % 2)[:, None].astype(float)
    options = core.read_model_options(spec, 1, 0, scores=None, domain=None, prior=None)
    rows = core.RowData(y=responses.ravel(), x=x, z=x[:, :0], weights=counts.repeat(2), group=row_index[:, None] // 2)
    return Dataset(rows=rows, options=options, padded_column_count=1)


@pytest.mark.slow
def test_pattern_counts_equal_expanded_data():
    rng = np.random.default_rng(0)
    latent = 1.5 * rng.normal(size=(120, 1)) + [0, 1] + rng.logistic(size=(120, 2))
    responses = np.digitize(latent, [-1, 0.5, 2])
    patterns, first_indices, counts = np.unique(responses, axis=0, return_index=True, return_counts=True)
    expected = SingleFit.from_dataset(make_paired_dataset(responses, np.ones(120), weights_count_groups=False))
    actual = SingleFit.from_dataset(make_paired_dataset(patterns, counts.astype(float), weights_count_groups=True))
    for name in ("loglik", "beta", "group_sd"):
        assert_close(getattr(actual.result, name), getattr(expected.result, name))
    assert_close(actual.result.se.beta, expected.result.se.beta, 1e-6)
    assert_close(actual.result.groups, np.array(expected.result.groups)[:, first_indices])
    assert_close(actual.compute_profile_at_sd(1.0), expected.compute_profile_at_sd(1.0))


def test_batch_counts_groups_and_rejects_unequal_weights():
    """Data set 0 is expanded, 1 has one weighted pair per pattern, and 2 has unequal weights within a pair."""
    patterns = np.argwhere(np.ones((3, 3)))
    counts = np.array([9, 5, 2, 3, 4, 5, 0, 2, 8])
    expanded = patterns.repeat(counts, axis=0)
    row_index = np.arange(expanded.size)
    y = np.tile(expanded.ravel(), (3, 1))
    y[1:, : patterns.size] = patterns.ravel()
    weights = np.zeros(y.shape)
    weights[0] = 1
    weights[1:, : patterns.size] = counts.repeat(2)
    weights[2, 0] += 1
    fits = fit_batch(y, (row_index % 2)[:, None], weights=weights, group=row_index // 2, weight_kind="group")
    assert fits.status.tolist() == [Status.CONVERGED, Status.CONVERGED, Status.INVALID_DATA]
    for values in (fits.loglik, fits.beta, fits.group_sd, fits.se.beta, fits.se.group_sd):
        assert_close(values[1], values[0], 1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight_kind": "cluster"}, "weight_kind must be .* got 'cluster'"),
        ({"weight_kind": "group", "weights": [1, 1]}, "group is None"),
        ({"weight_kind": "group", "group": [0, 0]}, "weights is None"),
    ],
)
def test_error_names_the_invalid_weight_kind(options, message):
    with pytest.raises(ValueError, match=message):
        fit_batch([[0, 1]], **options)
