"""The same records give the same rows by every route: each file format and each Python input type."""

import csv
import datetime as dt
import json
import tempfile
from decimal import Decimal
from pathlib import Path

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support.sources import iter_source_batches, open_test_source, read_all, read_columns

import fedopt

TEXT = st.text("ab ,\"'\\\n{[é😀", min_size=1, max_size=5).map("x{}x".format)
TIMES = st.datetimes(dt.datetime(1900, 1, 1), dt.datetime(2200, 1, 1))
INTEGERS = st.integers(-(2**63), 2**63 - 1)
DECIMALS = st.integers(1 - 10**30, 10**30 - 1).map(lambda digits: Decimal(f"{digits}e-12"))
DECIMAL = pa.decimal128(30, 12)
INFERRED_SCALARS = {
    pa.int64(): INTEGERS,
    pa.float64(): st.floats(allow_nan=False, allow_infinity=False),
    pa.bool_(): st.booleans(),
    pa.string(): TEXT,
    pa.date32(): TIMES.map(dt.datetime.date),
    pa.timestamp("us"): TIMES,
    pa.timestamp("us", "UTC"): TIMES.map(lambda time: time.replace(tzinfo=dt.UTC)),
}
DECLARED_SCALARS = INFERRED_SCALARS | {DECIMAL: DECIMALS}


def generate_types(scalars):
    def generate_nested_types(types):
        members = st.dictionaries(st.sampled_from(["a", "B", "c d"]), types, min_size=1, max_size=2)
        return types.map(pa.list_) | members.map(pa.struct)

    return st.recursive(st.sampled_from(list(scalars)), generate_nested_types, max_leaves=3)


def generate_values(arrow_type, *, is_complete):
    """Return a strategy for `arrow_type`. If `is_complete`, no NULL or empty list hides part of the type."""
    if pa.types.is_list(arrow_type):
        elements = generate_values(arrow_type.value_type, is_complete=is_complete)
        values = st.lists(elements, min_size=int(is_complete), max_size=2)
    elif pa.types.is_struct(arrow_type):
        members = {field.name: generate_values(field.type, is_complete=is_complete) for field in arrow_type}
        values = st.fixed_dictionaries(members)
    else:
        values = DECLARED_SCALARS[arrow_type]
    return values if is_complete else st.none() | values


@st.composite
def generate_table(draw, scalars):
    types = draw(st.lists(generate_types(scalars), min_size=1, max_size=3))
    record_type = pa.struct({f"c{index}": arrow_type for index, arrow_type in enumerate(types)})
    first_record = draw(generate_values(record_type, is_complete=True))
    other_records = draw(st.lists(generate_values(record_type, is_complete=False).filter(bool), max_size=3))
    records = [{"id": index, **record} for index, record in enumerate([first_record, *other_records])]
    return pa.Table.from_pylist(records, pa.schema([pa.field("id", pa.int64()), *record_type]))


def to_json(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)}: {to_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(to_json, value)) + "]"
    if isinstance(value, Decimal):
        return f"{value:f}"
    return json.dumps(value.isoformat() if isinstance(value, dt.date) else value)


def to_csv_cell(value):
    return to_json(value) if isinstance(value, dict | list | bool | Decimal) else value


def write_csv(table, path):
    with path.open("w", newline="", encoding="utf-8") as file:
        rows = (map(to_csv_cell, record.values()) for record in table.to_pylist())
        csv.writer(file).writerows([table.column_names, *rows])


def fill_inlet(records):
    with fedopt.Inlet() as inlet:
        inlet.push(records)
    return inlet


def create_inputs(table, directory, *, has_csv):
    records = table.to_pylist()
    lines = list(map(to_json, records))
    (directory / "t.jsonl").write_text("\n".join(lines) + "\n")
    (directory / "t.json").write_text("[\n" + ",\n".join(lines) + "\n]")
    write_csv(table, directory / "t.csv")
    pq.write_table(table, directory / "t.parquet")
    with pa.ipc.new_file(directory / "t.arrow", table.schema) as writer:
        writer.write(table)
    extensions = ["jsonl", "json", "parquet", "arrow", *(["csv"] if has_csv else [])]
    return {extension: directory / f"t.{extension}" for extension in extensions} | {
        "list": records,
        "iterator": iter(records),
        "inlet": fill_inlet(records),
        "table": table,
        "stream": table.to_reader(),
        "pandas": table.to_pandas(types_mapper=pd.ArrowDtype),
        "pandas objects": pd.DataFrame(records, dtype=object),
        "polars": pl.from_arrow(table),
    }


def read_tailed_file(path, declared, row_count):
    source = open_test_source(None, declared, path=str(path), follow="true")
    batches = []
    for batch in iter_source_batches(source, source.schema.names):
        batches.append(batch)
        if sum(map(len, batches)) >= row_count:
            source.halt()
    return pa.Table.from_batches(batches)


def assert_routes_agree(table, declared, *, has_csv):
    with tempfile.TemporaryDirectory() as directory:
        inputs = create_inputs(table, Path(directory), has_csv=has_csv)
        results = {route: read_all(open_test_source(value, declared)) for route, value in inputs.items()}
        results["tailed"] = read_tailed_file(inputs["jsonl"], declared, table.num_rows)
    for route, result in results.items():
        assert (route, result.schema, result.to_pylist()) == (route, table.schema, table.to_pylist())


PROPERTY_SETTINGS = settings(
    derandomize=True, database=None, deadline=None, max_examples=15, phases=[Phase.generate]
)


@PROPERTY_SETTINGS
@given(generate_table(DECLARED_SCALARS))
def test_declared_records_agree_by_every_route(table):
    assert_routes_agree(table, table.schema, has_csv=True)


@PROPERTY_SETTINGS
@given(generate_table(INFERRED_SCALARS))
def test_inferred_records_agree_by_every_route(table):
    assert_routes_agree(table, None, has_csv=not any(map(pa.types.is_nested, table.schema.types)))


@pytest.fixture(params=["list", "iterator", "jsonl", "json"])
def create_input(request, write_file):
    def create_from_records(records):
        if request.param in ("list", "iterator"):
            return records if request.param == "list" else fill_inlet(records)
        lines = map(to_json, records)
        return write_file("\n".join(lines) if request.param == "jsonl" else f"[{','.join(lines)}]", "t.json")

    return create_from_records


def test_keys_of_one_record_that_differ_in_case_are_two_columns(create_input):
    records = [{"t": 1, "T": 2, "k": {"q": 3, "Q": 4}}, {"T": 5, "k": {"Q": 6}}]
    expected = {"t": [1, None], "T_1": [2, 5], "k": [{"q": 3, "Q_1": 4}, {"q": None, "Q_1": 6}]}
    assert read_columns(create_input(records)) == expected


def test_exact_name_takes_precedence_over_a_case_insensitive_match(create_input):
    records = [{"t": 1, "T": 2, "k": {"q": 3, "Q": 4}}, {"t": 5, "T": None, "k": {"q": 6, "Q": None}}]
    declared = {"T": pa.int64(), "k": pa.struct({"Q": pa.int64()})}
    expected = {"T": [2, None], "k": [{"Q": 4}, {"Q": None}], "t_1": [1, 5]}
    assert read_columns(create_input(records), declared) == expected
    assert read_columns(pa.Table.from_pylist(records), declared) == expected


def test_key_that_changes_case_between_records_is_one_column(create_input):
    records = [{"id": 1, "k": {"a": 1}}, {"ID": 2, "k": {"A": 2}}]
    assert read_columns(create_input(records)) == {"id": [1, 2], "k": [{"a": 1}, {"a": 2}]}


def test_empty_key_is_a_column(create_input):
    assert read_columns(create_input([{"": 1, "a": {"": 2}}])) == {"column0": [1], "a": [{"column0": 2}]}


def test_empty_objects_are_text_or_a_struct_of_nulls(create_input):
    records = [{"p": {}, "q": {}}, {"p": {}, "q": {"a": 1}}]
    assert read_columns(create_input(records)) == {"p": ["{}", "{}"], "q": [{"a": None}, {"a": 1}]}


def test_integers_beyond_64_bits_keep_their_digits(create_input):
    records = [{"n": 10**30 + 1, "k": {"n": 2**64 + 1}, "l": [2**63]}]
    assert read_all(open_test_source(create_input(records))).to_pylist() == records


def test_integer_with_a_zero_fraction_keeps_its_digits(create_input):
    records = [{"n": Decimal(f"{2**53 + 1}.0")}]
    assert read_columns(create_input(records), {"n": pa.int64()}) == {"n": [2**53 + 1]}


def test_json_column_holds_each_value_as_written(create_input):
    values = [{"a": 1}, {"b": Decimal("0.12345678901234567891")}, "12", 12, '{"c":1}']
    sql = "CREATE TABLE t (m JSON); SELECT m FROM t"
    result = fedopt.optimize(sql, {"t": create_input([{"m": value} for value in values])}).execute()
    expected = ['{"a":1}', '{"b":0.12345678901234567891}', '"12"', "12", '{"c":1}']
    assert pa.table(result)["m"].to_pylist() == expected


def test_deeply_nested_value_is_json_text(create_input):
    text = '{"a":' * 100 + "1" + "}" * 100
    assert read_columns(create_input([{"v": json.loads(text)}])) == {"v": [text]}


def test_dicts_in_a_data_frame_gain_no_keys():
    frame = pd.DataFrame({"m": [{"a": 1}, {"b": 2}]})
    assert read_columns(frame, {"m": pa.string()}) == {"m": ['{"a":1}', '{"b":2}']}
    assert read_columns(frame) == {"m": [{"a": 1, "b": None}, {"a": None, "b": 2}]}


def test_map_is_read_from_a_dict_or_from_pairs():
    declared = {"m": pa.map_(pa.int32(), pa.string())}
    for value in ({1: "a"}, [(1, "a")]):
        assert read_columns([{"m": value}], declared) == {"m": [[(1, "a")]]}


def test_file_without_values_requires_a_declared_type(write_file):
    with pytest.raises(fedopt.SqlError, match="Declare the type of ts in CREATE TABLE"):
        fedopt.optimize("FROM TUMBLE(t, ts, INTERVAL 1 MINUTE)", {"t": write_file("ts,v\n")})


def test_mixed_list_stays_a_list(create_input):
    records = [{"bids": [["10.5", 2], ["x", "y"]]}]
    assert read_columns(create_input(records)) == {"bids": [[["10.5", "2"], ["x", "y"]]]}
