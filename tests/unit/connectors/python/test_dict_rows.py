"""Type inference for rows that are Python dicts."""

import json
from datetime import UTC, date, datetime

import pyarrow as pa
import pytest
from support.sources import open_test_source, read_all, read_columns


def test_dicts_may_differ_in_keys_and_types():
    rows = [{"n": 1, "at": date(2024, 1, 2)}, {"N": 0.5, "at": datetime(2024, 1, 2, 3), "late": "x"}]
    assert read_columns(rows, {"at": pa.timestamp("us")}) == {
        "at": [datetime(2024, 1, 2), datetime(2024, 1, 2, 3)],
        "n": [1, 0.5],
        "late": [None, "x"],
    }


@pytest.mark.parametrize(
    "wrap_value",
    [lambda value: value, lambda value: {"t": value}, lambda value: [{"t": [None, value]}, None]],
)
@pytest.mark.parametrize("step", [1, -1])
def test_timestamps_mixed_with_dates_are_not_truncated(wrap_value, step):
    values = [date(2024, 1, 1), None, datetime(2024, 1, 1, 0, 0, 5)][::step]
    expected = [datetime(2024, 1, 1), None, datetime(2024, 1, 1, 0, 0, 5)][::step]
    assert read_columns([{"a": wrap_value(value)} for value in values])["a"] == list(
        map(wrap_value, expected)
    )


def test_mixed_list_elements_keep_their_values():
    assert read_columns([{"a": [1.5]}, {"a": [True]}])["a"] == [["1.5"], ["true"]]
    times = [datetime(2024, 1, 1), datetime(2024, 1, 1, 1, tzinfo=UTC)]
    assert read_columns([{"a": times}])["a"] == [[time.replace(tzinfo=UTC) for time in times]]


@pytest.mark.parametrize("create_input", [list, iter])
@pytest.mark.parametrize(
    "text", ["2024-01-02", "2024-01-02T03:04:05", "2024-01-02 03:04:05+02:00", "03:04:05", "12", "2024-02-30"]
)
def test_text_in_dicts_is_typed_as_in_json(write_file, create_input, text):
    rows = [{"v": text, "nested": {"v": text}}, {"v": None, "nested": None}]
    path = write_file("".join(json.dumps(row) + "\n" for row in rows), "t.jsonl")
    assert read_all(open_test_source(create_input(rows))).equals(read_all(open_test_source(path)))
    assert read_columns(create_input(rows), {"v": pa.string()})["v"] == [text, None]


def test_empty_string_does_not_make_numbers_text():
    assert read_columns([{"v": ""}, {"v": 9}, {"v": 10}]) == {"v": [None, 9, 10]}
