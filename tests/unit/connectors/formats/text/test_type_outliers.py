"""An isolated value of another type is a bad row, and does not change the inferred type to VARCHAR."""

import datetime as dt
import json

import pandas as pd
import pyarrow as pa
import pytest
from support.sources import open_test_source, read_all, read_columns

import fedopt
from fedopt.connectors.formats.text import block_reader
from fedopt.plan.types import EXCEL_TIME_SQL

ROW_COUNT = 300


@pytest.fixture(params=["csv", "jsonl", "dicts", "pandas"])
def create_input(request, write_file, monkeypatch):
    monkeypatch.setattr(block_reader, "HEAD_BYTES", 1024)
    monkeypatch.setattr(block_reader, "_BLOCK_BYTES", 1024)

    def create_from_values(values):
        records = [{"id": index, "v": value} for index, value in enumerate(values)]
        if request.param == "csv":
            return write_file(
                "id,v\n" + "".join(f'{index},"{value}"\n' for index, value in enumerate(values))
            )
        if request.param == "jsonl":
            return write_file(
                "".join(json.dumps(record, default=str) + "\n" for record in records), "t.jsonl"
            )
        return records if request.param == "dicts" else pd.DataFrame(records)

    return create_from_values


@pytest.mark.parametrize("index", [0, ROW_COUNT // 2, ROW_COUNT - 1])
@pytest.mark.parametrize(
    ("valid_value", "outlier", "type_name"),
    [
        (12, "1 200", "BIGINT"),
        (12, "2024-01-02", "BIGINT"),
        (12, True, "BIGINT"),
        (1.5, "6.25-", "DOUBLE"),
        (1.5, "about 1.5", "DOUBLE"),
        (dt.date(2024, 1, 2), "2024-02-30", "DATE"),
        (dt.datetime(2024, 1, 2, 3), 17, "TIMESTAMP"),
    ],
)
def test_outlier_is_a_bad_row(create_input, valid_value, outlier, type_name, index):
    values = [valid_value] * ROW_COUNT
    values[index] = outlier
    location = rf"(row {index + 1}|line {index + 1}|line {index + 2})"
    with pytest.raises(fedopt.InputError, match=rf"{location}, column v: cannot read .* as {type_name}\."):
        read_all(open_test_source(create_input(values)))


def test_outlier_among_three_values_is_a_bad_row(create_input):
    with pytest.raises(fedopt.InputError, match="cannot read 'x' as BIGINT"):
        read_all(open_test_source(create_input([9, "x", 10])))


def test_frequent_strings_make_a_text_column(create_input):
    assert read_columns(create_input([1, "x", 2, "y"]))["v"] == ["1", "x", "2", "y"]


@pytest.mark.parametrize("is_file", [True, False])
def test_outlier_in_a_struct_member_is_a_bad_row(write_file, is_file):
    records = [{"m": {"v": [value]}} for value in [1, 2, "error", 4]]
    value = write_file("\n".join(map(json.dumps, records)), "t.jsonl") if is_file else records
    with pytest.raises(fedopt.InputError, match=r"3, column m: cannot read .* as STRUCT\(v BIGINT\[\]\)"):
        read_all(open_test_source(value))


def test_suggested_expression_converts_an_excel_serial_date(write_file):
    path = write_file("ts,v\n45292.4375,1\n")
    expression = EXCEL_TIME_SQL.format("ts")
    with pytest.raises(fedopt.InputError) as error:
        read_columns(path, {"ts": pa.timestamp("us")})
    assert expression in str(error.value)
    result = fedopt.optimize(f"SELECT {expression} AS time FROM t", {"t": path}).execute()
    assert pa.table(result).to_pylist() == [{"time": dt.datetime(2024, 1, 1, 10, 30)}]


@pytest.mark.parametrize("row_count", [1, 30])
@pytest.mark.parametrize("is_file", [True, False])
def test_string_in_every_array_is_not_an_outlier(write_file, is_file, row_count):
    records = [{"quote": ["bid", *range(20)], "book": {"levels": [[1, 2, "n"]]}}] * row_count
    value = write_file("\n".join(map(json.dumps, records)), "t.jsonl") if is_file else records
    columns = read_columns(value)
    assert columns["quote"] == [["bid", *map(str, range(20))]] * row_count
    assert columns["book"] == [{"levels": [["1", "2", "n"]]}] * row_count


@pytest.mark.parametrize("other_value", ["word", "room 1", 5])
@pytest.mark.parametrize("wrap_value", [lambda value: value, lambda value: {"member": [value]}])
def test_lone_surrogate_is_a_bad_row(other_value, wrap_value):
    records = [{"id": 1, "v": wrap_value(other_value)}, {"id": 2, "v": wrap_value("cut \ud83d")}]
    assert read_all(open_test_source(records), ["id"]).num_rows == 2
    with pytest.raises(fedopt.InputError, match="row 2, column v: cannot read"):
        read_all(open_test_source(records))


@pytest.mark.parametrize("text", ["cut \ud83d", '{"cut \ud83d": 1}'])
def test_lone_surrogate_in_a_json_column_is_a_bad_row(text):
    sql = "CREATE TABLE t (v JSON); FROM t"
    records = [{"v": "word"}, {"v": text}]
    with pytest.raises(fedopt.InputError, match=r"row 2, column v: cannot read .* as JSON"):
        fedopt.optimize(sql, {"t": records}).execute().run()
