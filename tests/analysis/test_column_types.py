"""A table gives the same fit, whatever its container, column types and row order."""

import decimal
import unicodedata

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from cases import assert_close, simulate_patients

import ppojax
from ppojax.analysis.data.columns import convert_to_frame, read_column
from ppojax.analysis.data.sample_reader import read_sample

TRIAL = simulate_patients()
GRADES = ["none", "légère", "very bad", "dead"]
ARMS = ["placebo", "low", "high"]
SITES = ["Aix", "New York", "Réunion"]
LARGE_ID = 2**62
FORMULA = "grade ~ arm + site + C(dose) + C(batch) + I(is_smoker & (age > 50)) + is_smoker + age + price"
EXPECTED_NAMES = [
    "arm[T.low]",
    "arm[T.high]",
    "site[T.New York]",
    "site[T.Réunion]",
    "C(dose)[T.20]",
    "C(dose)[T.100]",
    f"C(batch)[T.{LARGE_ID + 1}]",
    "I(is_smoker & (age > 50))",
    "is_smoker",
    "age",
    "price",
]
DECLARED_LEVELS = {"grade": GRADES, "arm": ARMS}
ARROW_TYPES = {
    "site": [pa.string(), pa.large_string(), pa.string_view()],
    "dose": [pa.int8(), pa.uint8(), pa.int64(), pa.float32(), pa.float64(), pa.decimal128(22, 2)],
    "batch": [pa.int64(), pa.uint64(), pa.decimal128(22, 0)],
    "is_smoker": [pa.bool_(), pa.int8(), pa.float64()],
    "age": [pa.int8(), pa.uint32(), pa.float32(), pa.decimal128(22, 1)],
    "price": [pa.float32(), pa.float64(), pa.decimal128(10, 2)],
    "count": [pa.uint8(), pa.float64(), pa.decimal128(22, 0)],
}
NULLABLE_TYPES = {
    pa.bool_(): pd.BooleanDtype(),
    pa.int8(): pd.Int8Dtype(),
    pa.int64(): pd.Int64Dtype(),
    pa.uint8(): pd.UInt8Dtype(),
    pa.uint64(): pd.UInt64Dtype(),
    pa.float32(): pd.Float32Dtype(),
    pa.float64(): pd.Float64Dtype(),
    pa.string(): pd.StringDtype("python"),
}
CONTAINERS = {
    "arrow": lambda table: table,
    "record_batch": lambda table: table.combine_chunks().to_batches()[0],
    "arrow_arrays": lambda table: dict(zip(table.column_names, table.columns)),
    "pandas_arrow": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
    "pandas_nullable": lambda table: convert_to_pandas(table, types_mapper=NULLABLE_TYPES.get),
    "pandas_object": lambda table: convert_to_pandas(table, integer_object_nulls=True),
    "polars": lambda table: convert_to_polars(table),
    "polars_series": lambda table: convert_to_polars(table).to_dict(),
    "lists": lambda table: table.to_pydict() | {name: table[name].to_pandas().array for name in DECLARED_LEVELS},
}


def convert_to_pandas(table, **options):
    """Return a pandas frame. Even an unordered categorical would declare an order, so `site` becomes text."""
    return table.to_pandas(**options).assign(site=table["site"].to_pylist())


def convert_to_polars(table):
    enums = {name: pl.Enum(table[name].chunk(0).dictionary.to_pylist()) for name in DECLARED_LEVELS}
    enum_columns = [pl.Series(name, table[name].to_pylist(), enum) for name, enum in enums.items()]
    return pl.from_arrow(table).with_columns(enum_columns)


def create_columns(rng, row_count=240):
    """Return a list of Python values for each column. Each has None in one row."""
    choices = DECLARED_LEVELS | {
        "site": SITES,
        "dose": [10, 20, 100],
        "batch": [LARGE_ID, LARGE_ID + 1],
        "is_smoker": [False, True],
        "age": range(30, 80),
        "price": np.arange(20) / 4,
        "count": [1, 2],
    }
    columns = {name: rng.choice(values, row_count).tolist() for name, values in choices.items()}
    for values in columns.values():
        values[rng.integers(row_count)] = None
    return columns


def create_expected_frame(columns):
    """Return the model's columns in the complete rows, encoded without ppojax."""
    frame = pd.DataFrame(columns, dtype=object).dropna()
    predictors = [
        frame.arm == "low",
        frame.arm == "high",
        frame.site == "New York",
        frame.site == "Réunion",
        frame.dose == 20,
        frame.dose == 100,
        frame.batch == LARGE_ID + 1,
        frame.is_smoker.astype(bool) & (frame.age > 50),
        frame.is_smoker,
        frame.age,
        frame.price,
    ]
    x_columns = {f"x{index}": values for index, values in enumerate(predictors)}
    return pd.DataFrame(x_columns | {"y": frame.grade.map(GRADES.index), "count": frame["count"]}).astype(float)


def draw_spelling(rng, text):
    """Return a random Unicode variant that is displayed as `text` is."""
    variants = [
        text,
        unicodedata.normalize("NFD", text),
        f"\ufeff{text}",
        f"{text[0]}\u00ad{text[1:]}\u200b",
        text.replace(" ", "\u00a0") + "\u00a0",
    ]
    return str(rng.choice(variants))


def create_arrow_table(rng, columns, row_order):
    """Return `columns` as an Arrow table of two chunks, in random types and spellings."""
    arrays = {}
    for name, column_values in columns.items():
        values = [column_values[index] for index in row_order]
        if name in DECLARED_LEVELS:
            codes = [None if value is None else DECLARED_LEVELS[name].index(value) for value in values]
            labels = [draw_spelling(rng, label) for label in DECLARED_LEVELS[name]]
            array = pa.DictionaryArray.from_arrays(pa.array(codes, pa.int8()), labels, ordered=True)
        else:
            if name == "site":
                values = [None if value is None else draw_spelling(rng, value) for value in values]
            array = pa.array(values).cast(rng.choice(ARROW_TYPES[name]))
        if name == "site" and rng.random() < 0.5:
            array = array.cast(pa.string()).dictionary_encode()
        arrays[name] = pa.chunked_array([array[:100], array[100:]])
    return pa.table(arrays)


@pytest.mark.parametrize("seed", range(4))
def test_every_container_gives_the_same_fit(seed):
    rng = np.random.default_rng(seed)
    columns = create_columns(rng)
    encoded_frame = create_expected_frame(columns)
    x_names = encoded_frame.columns.drop(["y", "count"])
    expected = ppojax.fit(f"y ~ {' + '.join(x_names)}", encoded_frame, weights="count")
    row_count = len(columns["grade"])
    for name, convert in CONTAINERS.items():
        table = convert(create_arrow_table(rng, columns, rng.permutation(row_count)))
        model = ppojax.fit(FORMULA, table, weights="count")
        assert model.x_names == EXPECTED_NAMES, name
        assert model.levels.tolist() == GRADES, name
        assert model.dropped_rows == row_count - len(encoded_frame), name
        assert_close(model.beta, expected.beta, 1e-7)
        assert_close(model.se.beta, expected.se.beta, 1e-7)
        convert_new_rows = CONTAINERS[rng.choice(list(CONTAINERS))]
        new_rows = convert_new_rows(create_arrow_table(rng, columns, range(row_count)))
        assert_close(model.predict(new_rows)[encoded_frame.index], expected.predict(encoded_frame), 1e-7)


@pytest.mark.parametrize(
    "convert",
    [
        list,
        pl.Series,
        pa.array,
        lambda ids: pd.array(ids, "UInt64"),
        lambda ids: pd.array(ids, pd.ArrowDtype(pa.int64())),
        lambda ids: np.ma.masked_equal([0 if value is None else value for value in ids], 0),
        lambda ids: [None if value is None else decimal.Decimal(value) for value in ids],
        lambda ids: pl.Series(ids, dtype=pl.Int128),
    ],
)
def test_large_group_ids_stay_distinct_in_a_column_with_a_missing_value(convert):
    offsets = np.arange(len(TRIAL) - 1) % 20
    table = dict(TRIAL) | {"id": convert([None, *(LARGE_ID + offsets).tolist()])}
    groups = read_sample("y ~ tx + (1 | id)", table).groupings[0]
    assert groups.labels.tolist() == [LARGE_ID + offset for offset in range(20)]
    assert groups.codes.tolist() == offsets.tolist()
    assert groups.find_codes(pd.DataFrame({"id": [LARGE_ID + 3]}, dtype="uint64")).tolist() == [3]
    with pytest.raises(ValueError, match="did not see"):
        groups.find_codes(pd.DataFrame({"id": [LARGE_ID + 20]}))


def test_large_cluster_ids_stay_distinct():
    codes = np.arange(len(TRIAL)) % 10
    expected = ppojax.fit("y ~ tx", TRIAL[1:]).robust(codes[1:]).se.beta
    ids = [None, *(LARGE_ID + codes[1:]).tolist()]
    model = ppojax.fit("y ~ tx", pl.DataFrame({"y": [None, *TRIAL.y[1:]], "tx": TRIAL.tx, "id": ids}))
    for cluster in ("id", ids, pl.Series(ids), pa.array(ids)):
        assert_close(model.robust(cluster).se.beta, expected)


def test_integers_past_64_bits_are_distinct_levels():
    ids = [2**70 + value for value in TRIAL.tx.tolist()]
    model = ppojax.fit("y ~ C(id)", {"y": TRIAL.y, "id": ids})
    assert model.x_names == [f"C(id)[T.{2**70 + 1}]"]
    assert_close(model.predict({"id": ids}), ppojax.fit("y ~ tx", TRIAL).predict(TRIAL))


@pytest.mark.parametrize(
    ("formula", "values", "message"),
    [
        ("y ~ x", LARGE_ID + TRIAL.age, "'x' holds integers.*would round"),
        ("y ~ C(x)", LARGE_ID + 1e6 * TRIAL.tx, "'x' has float64 labels past"),
        ("y ~ tx + (1 | x)", LARGE_ID + 500.0 * TRIAL.age, "'x' has float64 labels past"),
        ("y ~ x", [[value] for value in TRIAL.age], "'x' must hold one number or label in each row"),
    ],
)
def test_values_that_cannot_be_read_exactly_are_rejected(formula, values, message):
    with pytest.raises(ValueError, match=message):
        ppojax.fit(formula, TRIAL.assign(x=values))


def test_difference_of_unsigned_columns_does_not_overflow():
    table = pl.DataFrame({"after": TRIAL.y, "before": np.full(len(TRIAL), 2), "tx": TRIAL.tx}).cast(pl.UInt8)
    assert ppojax.fit("I(after - before) ~ tx", table).levels.tolist() == [-2, -1, 0, 1]


def test_unused_columns_of_any_type_are_ignored():
    unused_columns = [
        pl.Series("list", [[1]] * len(TRIAL)),
        pl.Series("object", [object()] * len(TRIAL), pl.Object),
        pl.Series("null", [None] * len(TRIAL)),
    ]
    table = pl.from_pandas(TRIAL).with_columns(unused_columns)
    assert_close(ppojax.fit("y ~ tx", table).beta, ppojax.fit("y ~ tx", TRIAL).beta)


def test_nan_in_an_arrow_column_is_missing():
    table = pa.table({"x": [1.0, np.nan, None]})
    for container in (table, pl.from_arrow(table), table.to_pandas(types_mapper=pd.ArrowDtype)):
        assert read_column(convert_to_frame(container), "x").isna().tolist() == [False, True, True]


@pytest.mark.parametrize(
    ("dictionaries", "is_ordered", "expected_order"),
    [(["ca", "cba"], True, "cba"), (["ca", "ac"], False, "ac"), (["cb", "ca"], False, "abc")],
)
def test_chunks_of_an_ordered_dictionary_need_a_consistent_order(dictionaries, is_ordered, expected_order):
    chunks = [pa.DictionaryArray.from_arrays([0, 1], list(labels), ordered=True) for labels in dictionaries]
    values = read_column(convert_to_frame(pa.table({"x": pa.chunked_array(chunks)})), "x")
    assert values.tolist() == [label for labels in dictionaries for label in labels[:2]]
    assert values.dtype == pd.CategoricalDtype(list(expected_order), is_ordered)


def test_dictionaries_from_other_libraries_keep_their_labels():
    bands = pd.cut(TRIAL.age, [0, 9, 100, 200], right=False)
    assert read_column(convert_to_frame(pa.table({"x": pa.array(bands)})), "x").tolist() == bands.tolist()
    labels = ["b", None, "a"]
    polars_frame = pl.DataFrame({"x": labels, "y": labels}, {"x": pl.Categorical, "y": pl.Enum(["b", "a"])})
    frame = convert_to_frame(pa.table(polars_frame))
    assert read_column(frame, "x").cat.codes.tolist() == [1, -1, 0]
    assert read_column(frame, "y").cat.codes.tolist() == [0, -1, 1]


def test_bytes_are_text_unless_they_are_binary():
    values = [b"a\x01", b"a\x02", "é".encode()]
    assert read_column(convert_to_frame(pa.table({"x": values})), "x").tolist() == [b"a\x01", b"a\x02", "é"]


def test_reordered_series_is_not_aligned_with_a_table_without_an_index():
    rows = TRIAL.sort_values("age")
    for table in (pl.from_pandas(rows), pa.Table.from_pandas(rows), rows.to_dict("list")):
        with pytest.raises(ValueError, match="weights is a pandas series with a reordered index"):
            ppojax.fit("y ~ tx", table, weights=rows.age)
        model = ppojax.fit("y ~ tx", table, weights=rows.age.to_numpy())
        assert_close(model.beta, ppojax.fit("y ~ tx", TRIAL, weights="age").beta)


def test_lazy_frame_is_rejected_with_advice():
    with pytest.raises(TypeError, match="got LazyFrame; collect it first"):
        ppojax.fit("y ~ tx", pl.from_pandas(TRIAL).lazy())
