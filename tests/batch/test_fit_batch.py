"""`fit_batch`: its input forms, padding, aggregation, precision and errors."""

import contextlib

import jax
import numpy as np
import oracle
import pytest
from cases import assert_close, simulate_rows

from ppojax import Status, core, fit_batch
from ppojax.batch import chunks, inputs
from ppojax.runtime.tiering import always_compile

pytestmark = pytest.mark.production_kernels

Y, X = simulate_rows(0, (40, 60), 2, 5)


@pytest.fixture(params=["numpy", "compiled"])
def each_backend(request):
    with always_compile() if request.param == "compiled" else contextlib.nullcontext():
        yield


def assert_fits_equal(actual, expected, index=slice(None)):
    """Compare `actual` with the data sets `index` of `expected`."""
    assert (actual.status == expected.status[index]).all()
    for name in ("loglik", "thresholds", "beta", "gamma"):
        assert_close(getattr(actual, name), getattr(expected, name)[index])
    for actual_se, expected_se in zip(actual.se, expected.se):
        assert_close(actual_se, expected_se[index], 1e-6)


@always_compile()
def test_batch_matches_core_fits_and_returns_numpy_float64(production_compiler):
    fits = fit_batch(Y, X)
    assert not jax.config.jax_enable_x64
    for values in (fits.loglik, fits.beta, fits.gamma, *fits.se):
        assert type(values) is np.ndarray
        assert values.dtype == float
    assert fits.gamma.shape == (40, 4, 0)
    assert fits.counts()["CONVERGED"] == 40
    with jax.enable_x64():
        for index in range(3):
            expected = core.fit(Y[index], X[index], n_levels=5, careful=False)
            assert_close(fits.beta[index], expected.beta, 1e-12)
            assert_close(fits.thresholds[index], expected.thresholds, 1e-12)
            assert_close(fits.se.beta[index], expected.se.beta, 1e-12)
            assert_close(fits.predict(X[0])[index], core.category_probabilities(expected, X[0]))


@always_compile()
def test_other_batch_sizes_give_the_same_fits_without_compiling(monkeypatch):
    expected = fit_batch(Y, X)
    monkeypatch.setattr(chunks, "fit_chunk", lambda *_, **__: pytest.fail("fit_chunk was traced again"))
    assert np.array_equal(fit_batch(Y[7:9], X[7:9]).beta, expected.beta[7:9])
    indices = np.arange(3000) % 40
    assert_fits_equal(fit_batch(Y[indices], X[indices]), expected, indices)
    assert fit_batch(Y[:, :57], X[:, :57]).counts()["CONVERGED"] == 40


@pytest.mark.usefixtures("each_backend")
def test_invalid_and_singular_datasets_do_not_affect_the_others():
    y = Y.astype(float)
    x = X.copy()
    weights = np.ones(Y.shape)
    x[0, 1, 0] = np.nan
    x[1, 2, 1] = np.inf
    y[2, 0] = 5
    y[3, 0] = -1
    y[4, 0] = 0.5
    y[5, 0] = np.nan
    weights[6, 3] = -1
    y[7] = 2
    weights[8] = 0
    x[9, :, 1] = 3 - 2 * x[9, :, 0]
    x[10, :, 0] = np.where(np.arange(60) % 2, 0.1 + 0.2, 0.3)  # This is constant, except for rounding error.
    fits = fit_batch(y, x, weights=weights, n_levels=5)
    assert fits.status[:11].tolist() == [Status.INVALID_DATA] * 9 + [Status.SINGULAR] * 2
    for values in (fits.loglik, fits.thresholds, fits.beta, fits.se.beta):
        assert np.isnan(values[:11]).all()
    assert_close(fits.beta[11:], fit_batch(Y, X).beta[11:], 1e-13)


@pytest.mark.usefixtures("each_backend")
def test_sentinels_and_extreme_scales_do_not_change_the_slopes():
    y = np.repeat(Y[:1], 8, 0)
    x = np.repeat(X[:1], 8, 0)
    weights = np.ones((8, 60))
    top_level_rows = np.flatnonzero(Y[0] == 4)[:2]
    weights[0, top_level_rows] = 0
    x *= np.sign(fit_batch(y, x, weights=weights, n_levels=5).beta[0])
    expected = fit_batch(y, x, weights=weights, n_levels=5)

    # With a positive slope, a row of the top level with a huge predictor has probability 1, and carries no information.
    for index, sentinel in enumerate([9999999, 1e12, 1e15]):
        x[index, top_level_rows, index % 2] = sentinel
    x[3, top_level_rows] = 999999999
    weights[:4] = 1
    x[4] = x[4] * 1e3 + 1.7e9
    x[5] *= 1e-100
    x[6] *= 1e100
    weights[7] = 1e9
    actual = fit_batch(y, x, weights=weights, n_levels=5)
    assert (actual.status == Status.CONVERGED).all()
    assert_close(actual.beta[:4], expected.beta[[0] * 4], 1e-7)
    assert_close(actual.se.beta[:4], expected.se.beta[[0] * 4], 1e-5)
    assert_close(actual.beta[4:] * [[1e3], [1e-100], [1e100], [1]], expected.beta[4:], 1e-7)


def test_sentinel_in_most_rows_does_not_change_the_slopes():
    y = Y[:4].copy()
    x = X[:4].copy()
    weights = np.ones((4, 60))
    weights[:, :36] = 0
    expected = fit_batch(y, x, weights=weights, n_levels=5)
    y[:, :36] = 4
    x[:, :36, 0] = np.sign(expected.beta[:, :1]) * [[9999999], [1e9], [1e12], [1e15]]
    actual = fit_batch(y, x, weights=np.ones((4, 60)), n_levels=5)
    assert_close(actual.beta, expected.beta, 1e-7)


def test_offset_proportional_to_a_predictor_shifts_its_slope():
    fits = fit_batch(Y[[0, 0]], X[0], offset=np.outer([0, 1000], X[0, :, 1]), link="cloglog")
    assert_close(fits.beta[1] + [0, 1000], fits.beta[0], 1e-7)


def test_square_list_of_vectors_is_one_predictor_per_dataset():
    indices = np.arange(60) % 40
    actual = fit_batch(list(Y[indices]), list(X[indices, :, 0]))
    assert_close(actual.beta, fit_batch(Y, X[..., :1]).beta[indices])


@pytest.mark.usefixtures("each_backend")
def test_ragged_batch_keeps_its_order_and_its_level_count():
    rng = np.random.default_rng(1)
    row_counts = [*rng.integers(20, 40, 300), 900, 0]
    x = [rng.normal(size=row_count) for row_count in row_counts]
    y = [(values + rng.logistic(size=len(values))).argsort().argsort() for values in x]
    fits = fit_batch(y, x)
    assert fits.thresholds.shape == (302, 899)
    assert fits.status[-1] == Status.INVALID_DATA
    for index in (0, 17, 299):
        row_count = row_counts[index]
        expected = oracle.fit_model(
            y[index], x[index][:, None], np.zeros((row_count, 0)), np.ones(row_count), row_count
        )
        assert_close(fits.loglik[index], expected.loglik)
        assert np.isfinite(fits.thresholds[index]).sum() == row_count - 1
        assert (fits.thresholds[index, row_count:] == np.inf).all()
    assert np.isfinite(fits.thresholds[300]).all()


def test_nearly_separated_two_arm_sample_matches_the_reference_slope():
    fits = fit_batch([[6, 10, 11, 12, 1, 1, 2, 3, 4, 4, 4, 9]], [[0] * 4 + [1] * 8])
    assert_close(fits.beta, [[-4.537756]], 1e-7)


@pytest.mark.usefixtures("each_backend")
def test_dataset_with_a_row_outside_the_contingency_table_is_refitted():
    x = np.where(X[..., :1] > 0, 2.5, 0)
    x[20, 0] = 7
    x[21, 0] = np.nan
    fits = fit_batch(Y, x)
    assert fits.status[21] == Status.INVALID_DATA
    for index in (0, 20, 39):
        assert_close(fits.loglik[index], oracle.fit_model(Y[index], x[index], x[index, :, :0], np.ones(60), 5).loglik)
    assert_fits_equal(fit_batch(Y, x[0]), fit_batch(Y, np.repeat(x[:1], 40, 0)))


def test_refitted_dataset_keeps_no_active_constraint_of_its_contingency_table():
    """The last data set has the middle level at z = 0 and z = 2. Its table counts z = 2 as 0, and so has none at 1."""
    y = np.tile(np.arange(3), (10, 8))
    z = np.tile(np.repeat([0.0, 1.0], 12), (10, 1))
    z[-1, (y[-1] == 1) & (z[-1] == 1)] = 2
    z[-1, [0, 2]] = 2
    fits = fit_batch(y, z=z[..., None])
    assert (fits.status == Status.CONVERGED).all()
    assert not fits.active.any()


@pytest.mark.usefixtures("each_backend")
def test_response_with_100000_distinct_values_converges():
    rng = np.random.default_rng(2)
    x = rng.normal(size=(100_000, 2))
    y = (x @ [1, -0.5] + rng.logistic(size=100_000)).argsort().argsort()
    fits = fit_batch(y[None], x)
    assert fits.status[0] == Status.CONVERGED
    assert (np.diff(fits.thresholds) > 0).all()
    assert (np.abs(fits.beta[0] - [1, -0.5]) < 4 * fits.se.beta[0]).all()
    with jax.enable_x64():
        estimates = core.Coefficients(thresholds=fits.thresholds[0], beta=fits.beta[0], gamma=None)
        assert_close(jax.jit(jax.grad(core.log_likelihood))(estimates, y, x).beta, 0, 1e-5)


@always_compile()
def test_repeated_rows_summed_in_blocks_equal_frequency_weights():
    row_indices = np.arange(60 * 900) % 60
    actual = fit_batch(Y[:1, row_indices], X[:1, row_indices])
    expected = fit_batch(Y[:1], X[:1], weights=np.full((1, 60), 900))
    assert_fits_equal(actual, expected)


def test_float32_is_close_to_float64_and_falls_back_to_it():
    x = X.copy()
    x[0, :, 0] = Y[0]
    x[1, :, 0] = 300 * x[1, :, 0] + 1.7e9
    actual = fit_batch(Y, x, dtype="float32")
    expected = fit_batch(Y, x)
    assert actual.status[0] == Status.SEPARATED
    assert not np.array_equal(actual.beta[1:], expected.beta[1:])
    assert_close(actual.beta[1:], expected.beta[1:], 1e-4)


def test_device_arrays_are_chunked_on_their_device(monkeypatch):
    with jax.enable_x64():
        y = jax.numpy.asarray(Y)
        x = jax.numpy.asarray(X)
    expected = fit_batch(Y, X)
    monkeypatch.setattr(inputs, "read_real_array", lambda _, values: values)  # It does this on an accelerator.
    assert_fits_equal(fit_batch(y, x), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": Y[0]}, "data sets, rows"),
        ({"y": Y, "x": X[..., 0]}, r"x\[..., None\]"),
        ({"y": Y, "weights": np.ones((40, 3))}, "weights"),
        ({"y": [[0, 1], [0, 1, 1]], "x": [[0, 1], [0, 1]]}, r"x\[1\]"),
        ({"y": Y.astype(str)}, "real numbers"),
        ({"y": Y * 10**9}, "Recode"),
        ({"y": Y, "z": X, "scores": [1, 1, 1, 1]}, "all equal"),
        ({"y": Y, "x": X, "scores": [0, 1, 2, 3]}, "no z"),
        ({"y": Y, "x": X, "domain": [[0]]}, "domain"),
        ({"y": X[..., 0].argsort(1), "z": X}, "scores"),
        ({"y": Y, "dtype": "float16"}, "dtype"),
    ],
)
def test_error_names_the_invalid_argument(arguments, message):
    with pytest.raises(ValueError, match=message):
        fit_batch(**arguments)


def test_only_errors_about_the_level_count_suggest_n_levels():
    with pytest.raises(ValueError, match="scores") as levels_error:
        fit_batch(Y, z=X, scores=[0, 1, 2])
    with pytest.raises(ValueError, match="link") as link_error:
        fit_batch(Y, link="log")
    assert "give n_levels" in levels_error.value.__notes__[0]
    assert not hasattr(link_error.value, "__notes__")


@always_compile()
def test_uninitialised_end_of_a_chunk_is_never_read(monkeypatch):
    expected = fit_batch(Y, X)
    allocate_aligned = inputs.allocate_aligned

    def allocate_nan_array(shape, dtype):
        array = allocate_aligned(shape, dtype)
        array[...] = np.nan
        return array

    monkeypatch.setattr(inputs, "allocate_aligned", allocate_nan_array)
    assert_fits_equal(fit_batch(Y, X), expected)
