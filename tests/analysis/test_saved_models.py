"""`Model.save`, `ppojax.load`, and pickles of this release."""

import copy
import datetime
import io
import json
import pickle
import pickletools
import zipfile

import numpy as np
import pandas as pd
import pytest
from cases import REFERENCE, assert_close, simulate_patients

import ppojax
from ppojax.analysis import storage
from ppojax.analysis.storage.archive import FORMAT_VERSION

pytestmark = pytest.mark.filterwarnings("ignore::ppojax.FitWarning")

FRAME = simulate_patients(120).assign(
    patient=np.arange(120) // 6,
    count=np.arange(120) % 3,
    weight=np.linspace(0.5, 2, 120),
    is_smoker=np.arange(120) % 5 < 2,
)
GRADES = ["none", "mild", "moderate", "severe"]
FIRST_DAY = datetime.date(2020, 1, 1)
FORMULA = "y ~ tx + age"
TREATMENTS = {"tx": [0, 1]}


def save_and_load(model, directory, **options):
    path = directory / "model.ppojax"
    model.save(path, **options)
    return ppojax.load(path)


def assert_tables_equal(actual, expected):
    pd.testing.assert_frame_equal(actual, expected, check_exact=True)


def assert_stored_results_equal(actual, expected, frame=FRAME):
    assert repr(actual) == repr(expected)
    assert actual.covariance.name == expected.covariance.name
    assert actual.dropped_rows == expected.dropped_rows
    np.testing.assert_array_equal(actual.levels, expected.levels, strict=True)
    assert_tables_equal(actual.coefficients(thresholds=True), expected.coefficients(thresholds=True))
    np.testing.assert_array_equal(actual.predict(frame[:7]), expected.predict(frame[:7]))


def assert_inference_equal(actual, expected):
    assert str(actual.summary()) == str(expected.summary())
    assert_tables_equal(actual.vcov(thresholds=True), expected.vcov(thresholds=True))
    assert_tables_equal(actual.mean(TREATMENTS, difference=True), expected.mean(TREATMENTS, difference=True))


def rewrite_document(path, edit):
    """Apply `edit` to the JSON document of a saved model."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    document = json.loads(members["model.json"])
    edit(document)
    members["model.json"] = json.dumps(document).encode()
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


@pytest.fixture(scope="module")
def model():
    return ppojax.fit(FORMULA, FRAME)


@pytest.fixture
def model_path(model, tmp_path):
    path = tmp_path / "model.ppojax"
    model.save(path)
    return path


def test_loaded_model_gives_the_same_tables(model, tmp_path):
    loaded = save_and_load(model, tmp_path)
    assert_stored_results_equal(loaded, model)
    assert_inference_equal(loaded, model)
    assert_tables_equal(loaded.coefficients(interval="profile"), model.coefficients(interval="profile"))
    assert_tables_equal(loaded.test(method="lr"), model.test(method="lr"))
    assert_tables_equal(loaded.robust(FRAME.patient).vcov(), model.robust("patient").vcov())


COVARIANCES = {
    "sandwich": lambda model: model.robust(),
    "clusters": lambda model: model.robust("patient"),
    "bootstrap": lambda model: model.bootstrap(20, seed=3),
    "cluster_bootstrap": lambda model: model.bootstrap(20, cluster="patient"),
    "frequency_weights": lambda _: ppojax.fit(FORMULA, FRAME, weights="count"),
    "sampling_weights": lambda _: ppojax.fit(FORMULA, FRAME, weights="weight", weight_kind="sampling"),
    "imputation": lambda _: ppojax.pool(FORMULA, [FRAME, FRAME.assign(age=FRAME.age + 9 * FRAME.tx)]).models[1],
}


@pytest.mark.parametrize("name", COVARIANCES)
def test_loaded_model_keeps_its_covariance(name, model, tmp_path):
    original = COVARIANCES[name](model)
    loaded = save_and_load(original, tmp_path)
    assert_stored_results_equal(loaded, original)
    assert_inference_equal(loaded, original)


CENSORED_FRAME = FRAME.assign(high=np.where(FRAME.is_smoker & (FRAME.y > 0), np.inf, FRAME.y))
MODELS = {
    "scores_priors_and_domain": lambda: ppojax.fit(
        "y ~ tx + age + offset(weight)",
        FRAME,
        varying={"tx": None, "age": [0, 0, 1]},
        prior={"tx": {"slope": (0, 1), "departures": 0.3}, "age": {"tau": (0, 0.1)}},
        domain={"age": (18, 100)},
    ),
    "bias_reduction": lambda: ppojax.fit(FORMULA, FRAME, link="probit", bias_reduction=True),
    "censoring_scale_and_groups": lambda: ppojax.fit(
        "interval(y, high) ~ tx + age + (1 | patient)",
        CENSORED_FRAME.assign(count=1 + FRAME.patient % 3),
        weights="count",
        weight_kind="group",
        scale="~ C(tx)",
    ),
    "separated": lambda: ppojax.fit(FORMULA, FRAME.assign(tx=FRAME.tx * (FRAME.y == 3))),
    "unobserved_levels": lambda: ppojax.fit(FORMULA, FRAME, levels=[-1, 0, 1, 1.5, 2, 3, 4]),
}


@pytest.mark.parametrize("name", MODELS)
def test_loaded_model_keeps_its_definition(name, tmp_path):
    original = MODELS[name]()
    loaded = save_and_load(original, tmp_path)
    assert_stored_results_equal(loaded, original)
    assert_tables_equal(loaded.vcov(thresholds=True), original.vcov(thresholds=True))


# Each formula has four columns, so that all share their executables.
@pytest.mark.parametrize(
    "terms",
    [
        "tx + cr(age, df=3)",
        "tx + bs(age, df=3)",
        "tx + rcs(age, 4)",
        "poly(age, 2) + center(weight) + scale(patient)",
        "C(g, contr.sum) + np.log(age) + I(weight - weight.median())",
        "C(g, contr.treatment('b')) + I((age > 50) & ~is_smoker) + I(is_smoker + tx)",
        "C(np.digitize(age, age.quantile([0.3, 0.6]))) + age.map(age.value_counts()) + C(is_smoker)",
        "g:age + weight.map(lambda value: value**2)",
    ],
)
def test_loaded_model_encodes_new_rows_with_the_fitted_state(terms, tmp_path):
    original = ppojax.fit(f"y ~ {terms}", FRAME, weights=1 + FRAME["count"])
    assert_stored_results_equal(save_and_load(original, tmp_path), original)


def test_loaded_model_keeps_its_aliased_columns(tmp_path):
    frame = FRAME[(FRAME.tx == 0) | ~FRAME.is_smoker]
    original = ppojax.fit("y ~ tx * is_smoker", frame)
    loaded = save_and_load(original, tmp_path)
    assert_stored_results_equal(loaded, original, frame)
    with pytest.raises(ValueError, match="do not identify 'tx:is_smoker'"):
        loaded.predict({"tx": [1], "is_smoker": [True]})


LABELLED_FRAMES = {
    "ordered_response": FRAME.assign(y=pd.Categorical.from_codes(FRAME.y, GRADES, ordered=True)),
    "binned_response": FRAME.assign(y=pd.cut(FRAME.y, [-1, 0, 1, 2, 3])),
    "date_response": FRAME.assign(
        y=pd.Categorical.from_codes(FRAME.y, [FIRST_DAY.replace(day=day) for day in (1, 2, 3, 4)], ordered=True)
    ),
    "big_integer_labels": FRAME.assign(tx=pd.Series([2**70 + int(arm) for arm in FRAME.tx], dtype=object)),
    "boolean_labels": FRAME.assign(tx=FRAME.tx == 1),
    "mixed_labels": FRAME.assign(tx=FRAME.tx.map({0: 0, 1: "treated"})),
    "missing_values": FRAME.assign(age=FRAME.age.astype("Int64").mask(FRAME.index == 3)),
    "multi_index": FRAME.set_axis(pd.MultiIndex.from_arrays([FRAME.g, pd.date_range("2020", periods=120)])),
}


@pytest.mark.parametrize("name", LABELLED_FRAMES)
def test_loaded_model_keeps_its_labels(name, tmp_path):
    frame = LABELLED_FRAMES[name]
    original = ppojax.fit("y ~ C(tx) + age", frame)
    loaded = save_and_load(original, tmp_path)
    assert_stored_results_equal(loaded, original, frame)
    pd.testing.assert_series_equal(loaded.residuals(), original.residuals(), check_exact=True)


def test_loaded_model_remembers_that_its_table_had_no_index(tmp_path):
    loaded = save_and_load(ppojax.fit(FORMULA, FRAME.to_dict("list")), tmp_path)
    with pytest.raises(ValueError, match="reordered index"):
        loaded.robust(FRAME.patient[::-1])


def test_stored_results_and_predictions_need_no_refit(model, model_path, monkeypatch):
    monkeypatch.setattr("ppojax.analysis.storage.restored_fit.fit_padded_dataset", None)
    loaded = ppojax.load(model_path)
    assert_stored_results_equal(loaded, model)
    content = model_path.read_bytes()
    loaded.save(model_path)
    assert model_path.read_bytes() == content


def test_unused_columns_are_saved_only_on_request(model, tmp_path):
    with pytest.raises(ValueError, match="no column 'patient'"):
        save_and_load(model, tmp_path).robust("patient")
    loaded = save_and_load(model, tmp_path, extra_columns=["patient"])
    assert_tables_equal(loaded.robust("patient").vcov(), model.robust("patient").vcov())


def test_label_without_a_stored_form_is_refused_by_save_and_kept_by_pickle(tmp_path):
    original = ppojax.fit(FORMULA, FRAME.set_axis([frozenset([row]) for row in range(120)]))
    with pytest.raises(TypeError, match="of type frozenset"):
        original.save(tmp_path / "model.ppojax")
    assert not list(tmp_path.iterdir())
    pd.testing.assert_series_equal(pickle.loads(pickle.dumps(original)).residuals(), original.residuals())


@pytest.mark.parametrize(
    ("key", "message"), [("estimates", "an estimate was"), ("standard_errors", "a standard error was")]
)
def test_refit_that_disagrees_with_the_stored_results_is_refused(key, message, model):
    state = storage.serialize_model(model)
    state["results"][key]["beta"] = 1.1 * state["results"][key]["beta"]
    state["results"]["release"] = "0.3.9"
    loaded = storage.deserialize_model(state)
    assert np.isfinite(loaded.predict(FRAME[:7])).all()
    operations = [
        loaded.summary,
        loaded.vcov,
        loaded.po_test,
        loaded.po_impact,
        loaded.bootstrap,
        loaded.posterior,
        loaded.validate,
        lambda: loaded.test(method="lr"),
        lambda: loaded.compare(model),
        lambda: model.compare(loaded),
        lambda: loaded.coefficients(interval="profile"),
    ]
    for operation in operations:
        with pytest.raises(RuntimeError, match=rf"ppojax 0\.3\.9 stored: {message}.*Fit the model again"):
            operation()


def test_term_that_has_changed_is_refused_at_prediction_and_not_at_loading(tmp_path):
    path = tmp_path / "model.ppojax"
    original = ppojax.fit("y ~ tx + np.log(age)", FRAME)
    original.save(path)
    rewrite_document(path, lambda document: document["data"]["design"]["factors"][1].update(fitted_code="_ppojax_2_"))
    loaded = ppojax.load(path)
    assert_tables_equal(loaded.coefficients(), original.coefficients())
    with pytest.raises(RuntimeError, match="no longer give the model matrix"):
        loaded.predict(FRAME)


def test_file_holds_only_json_and_plain_arrays(model_path):
    def refuse_constant(name):
        pytest.fail(f"{name} is not standard JSON")

    with zipfile.ZipFile(model_path) as archive:
        document = json.loads(archive.read("model.json"), parse_constant=refuse_constant)
        for name in set(archive.namelist()) - {"model.json"}:
            np.load(io.BytesIO(archive.read(name)), allow_pickle=False)
    assert (document["format"], document["version"]) == ("ppojax-model", 1)


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_pickle_loads_with_pickle_and_with_load(protocol, model, tmp_path):
    path = tmp_path / "model.pickle"
    path.write_bytes(pickle.dumps(model, protocol))
    assert_stored_results_equal(pickle.loads(path.read_bytes()), model)
    assert_stored_results_equal(ppojax.load(path, allow_pickle=True), model)
    with pytest.raises(ValueError, match="allow_pickle=True"):
        ppojax.load(path)


def test_pickle_names_one_function_of_ppojax_and_nothing_of_pandas(model):
    content = pickle.dumps(model.bootstrap(20), protocol=3)
    names = {argument for opcode, argument, _ in pickletools.genops(content) if opcode.name == "GLOBAL"}
    assert {name for name in names if not name.startswith("numpy")} == {"ppojax.analysis.storage deserialize_model"}


def test_copies_and_results_of_a_loaded_model_can_be_pickled(model, model_path):
    loaded = ppojax.load(model_path)
    assert_stored_results_equal(copy.deepcopy(loaded), model)
    assert_tables_equal(copy.copy(model).robust("patient").vcov(), model.robust("patient").vcov())
    assert str(pickle.loads(pickle.dumps(loaded.summary()))) == str(model.summary())
    assert_close(pickle.loads(pickle.dumps(loaded.robust().se)).beta, model.robust().se.beta)
    pooled = ppojax.pool(FORMULA, [FRAME, FRAME.assign(age=FRAME.age + FRAME.tx)])
    assert_tables_equal(pickle.loads(pickle.dumps(pooled)).coefficients(), pooled.coefficients())


def test_newer_format_version_is_refused(model_path):
    rewrite_document(model_path, lambda document: document.update(version=FORMAT_VERSION + 1))
    with pytest.raises(ValueError, match=rf"format version {FORMAT_VERSION + 1}.*upgrade ppojax"):
        ppojax.load(model_path)


def test_damaged_file_is_refused(model_path):
    content = model_path.read_bytes()
    rewrite_document(model_path, lambda document: document.pop("results"))
    with pytest.raises(ValueError, match="lacks the entry 'results'"):
        ppojax.load(model_path)
    for damaged_content in (content[:-100], content[:200] + bytes(20) + content[220:]):
        model_path.write_bytes(damaged_content)
        with pytest.raises(ValueError, match="truncated or damaged"):
            ppojax.load(model_path)


@pytest.mark.parametrize("content", [b"", b"y,tx\n0,1\n", b"cat,dog\n1,2\n"])
def test_foreign_file_is_refused(content, tmp_path):
    (tmp_path / "data.csv").write_bytes(content)
    with pytest.raises(ValueError, match="not a saved ppojax model"):
        ppojax.load(tmp_path / "data.csv", allow_pickle=True)


def test_a_path_may_start_at_home_but_not_end_in_a_separator(model, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    model.save("~/model.ppojax")
    assert ppojax.load("~/model.ppojax").loglik == model.loglik
    with pytest.raises(IsADirectoryError, match="must name a file"):
        model.save(f"{tmp_path}/results/")
    assert [path.name for path in tmp_path.iterdir()] == ["model.ppojax"]


def test_a_column_that_was_not_saved_names_the_remedy(model, tmp_path):
    model.save(tmp_path / "model.ppojax")
    with pytest.raises(ValueError, match=r"no column 'hospital'.*extra_columns=\['hospital'\]"):
        ppojax.load(tmp_path / "model.ppojax").robust("hospital")


def test_other_archives_and_directories_are_refused(model, tmp_path):
    np.savez(tmp_path / "arrays.npz", values=np.arange(3))
    with pytest.raises(ValueError, match=r"without model\.json"):
        ppojax.load(tmp_path / "arrays.npz")
    with pytest.raises(ValueError, match="is a directory"):
        ppojax.load(tmp_path)
    with pytest.raises(IsADirectoryError, match="must name a file"):
        model.save(tmp_path)
    with pytest.raises(FileNotFoundError, match="absent is not a directory"):
        model.save(tmp_path / "absent" / "model.ppojax")
    (tmp_path / "study.json").write_text("{}")
    with pytest.raises(ValueError, match=r"ppojax\.studies\.load"):
        ppojax.load(tmp_path)


def test_file_of_format_version_1_reproduces_its_results():
    directory = REFERENCE / "model-format-1"
    expected = json.loads((directory / "expected.json").read_text())
    loaded = ppojax.load(directory / "model.ppojax")
    coefficients = loaded.coefficients(thresholds=True)
    assert coefficients.name.tolist() == expected["names"]
    assert loaded.levels.tolist() == expected["levels"]
    assert_close(coefficients.estimate, expected["estimates"])
    assert_close(coefficients.se, expected["standard_errors"])
    assert_close(loaded.predict(expected["new_rows"]), expected["predictions"])
