"""Inference of column types from CSV text, and the options that resolve an ambiguous column."""

import math
from datetime import UTC, date, datetime, time
from decimal import Decimal

import pyarrow as pa
import pytest
from support.sources import open_test_source, read_all, read_columns

from fedopt.connectors.scan import ScanRequest
from fedopt.errors import InputError


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["00501", "12"], ["00501", "12"]),
        (["1", "1" + "0" * 20], [Decimal(1), Decimal(10**20)]),
        (["1", "1e3", "-inf"], [1.0, 1000.0, -math.inf]),
        (["TRUE", "false"], [True, False]),
        (["NA", "DE"], ["NA", "DE"]),
        (["192.168.100.200"], ["192.168.100.200"]),
        (["10:00:01"], [time(10, 0, 1)]),
        (["2024-01-02", "2024-01-02 03:00"], [datetime(2024, 1, 2), datetime(2024, 1, 2, 3)]),
        (["2024-01-02T03:00:00+02:00", "2024-01-02 01:00:00Z"], [datetime(2024, 1, 2, 1, tzinfo=UTC)] * 2),
        (["1/13/2024 3:04 PM"], [datetime(2024, 1, 13, 15, 4)]),
        (["2024-02-30"], ["2024-02-30"]),
    ],
)
def test_inference_changes_no_value(write_file, texts, expected):
    actual = read_columns(write_file("k,v\n" + "".join(f"a,{text}\n" for text in texts)))["v"]
    assert (actual, type(actual[0])) == (expected, type(expected[0]))


@pytest.mark.parametrize(("leading_value", "expected_sum"), [("1", 400_000.5), ("", 0.5)])
def test_inferred_types_hold_for_the_whole_file(write_file, leading_value, expected_sum):
    values = read_columns(write_file("k,v\n" + f"key,{leading_value}\n" * 400_000 + "key,0.5\n"))["v"]
    assert sum(filter(None, values)) == expected_sum


def test_late_date_resolves_the_order_of_day_and_month(write_file):
    path = write_file("k,v\n" + "some key,01/02/2024\n" * 15_000 + "k,01/13/2024\n")
    days = read_all(open_test_source(path))["v"]
    assert days[0].as_py() == date(2024, 1, 2)


@pytest.mark.parametrize(
    ("row", "option", "option_value", "expected"),
    [
        ("a;01/02/2024", "date_format", "%d/%m/%Y", date(2024, 2, 1)),
        ("a;01-02-24", "date_format", "%m-%d-%y", date(2024, 1, 2)),
        ("a;01/02/2024 10:00", "timestamp_format", "%m/%d/%Y %H:%M", datetime(2024, 1, 2, 10)),
        ("a;1,234", "decimal_separator", ",", 1.234),
        ("a;1,234", "decimal_separator", ".", 1234),
        ("2,5;1.234", "decimal_separator", ",", 1234),
    ],
)
def test_error_for_an_ambiguous_column_names_the_option_that_resolves_it(
    write_file, row, option, option_value, expected
):
    path = write_file(f"k;v\n{row}\n")
    assert read_all(open_test_source(path), ["k"]).num_rows == 1
    with pytest.raises(InputError, match=f"column v: a value such as .* Set {option}"):
        read_columns(path)
    assert read_columns(path, **{option: option_value})["v"] == [expected]


def test_schema_of_a_changed_file_is_inferred_again(write_file):
    assert read_columns(write_file("k,v\na,1\n"))["v"] == [1]
    assert read_columns(write_file("k,v\na,one\n"))["v"] == ["one"]


@pytest.mark.parametrize("row_count", [4, 40_000])
@pytest.mark.parametrize(
    ("outlier_row", "relative_position", "column"),
    [("End,9,x", 1, "day"), ("2024-01-02,kW,x", 0, "v"), ("Day,V,s", 0.5, "v")],
)
def test_outlier_row_does_not_make_a_column_text(
    write_file, row_count, outlier_row, relative_position, column
):
    lines = ["2024-01-02,10,a"] * row_count
    index = int(relative_position * row_count)
    lines.insert(index, outlier_row)
    path = write_file("\n".join(["day,v,s", *lines]))
    assert read_all(open_test_source(path), ["s"]).num_rows == row_count + 1
    with pytest.raises(
        InputError, match=f"line {index + 2}, column {column}: cannot read .*declare.*rejects"
    ):
        read_all(open_test_source(path), [column])
    assert read_all(open_test_source(path, {column: pa.string()}), [column]).num_rows == row_count + 1
    source_batches = open_test_source(path, rejects="unused.jsonl").scan(ScanRequest([column], 100_000))
    assert sum(source_batch.drop_bad_rows().num_rows for source_batch in source_batches) == row_count


@pytest.mark.parametrize(
    "texts", [["1", "x"], ["1", "2", "3", "x"] * 10, ["00501"] + ["12"] * 50 + ["x"], ["x"] * 500 + ["1"]]
)
def test_codes_and_mixed_columns_stay_text(write_file, texts):
    assert read_columns(write_file("k,v\n" + "".join(f"a,{text}\n" for text in texts)))["v"] == texts
