"""Timestamps without a UTC offset are read in the session time zone, as in DuckDB."""

import json
from datetime import UTC, date, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.sources import get_block_minimums, read_all

from fedopt.common.duckdb_connection import open_cursor
from fedopt.connectors import open_source
from fedopt.errors import OptionError

TIMESTAMPTZ = pa.timestamp("us", "UTC")
# In Berlin: standard time, in the DST gap, just after the gap, in the DST overlap, and summer time.
LOCAL_TEXTS = [
    "2024-01-02 03:00",
    "2024-03-31 02:30",
    "2024-03-31 03:00",
    "2024-10-27 02:30",
    "2024-07-01 00:00",
]
NAIVE_TIMESTAMPS = pa.array(LOCAL_TEXTS).cast(pa.timestamp("us"))


def open_in_berlin(value, declared_type=TIMESTAMPTZ, **options):
    declared = pa.schema({"ts": declared_type} if declared_type else {})
    return open_source("t", value, declared, options, time_zone="Europe/Berlin")


def read_timestamps(*arguments, **options):
    return read_all(open_in_berlin(*arguments, **options))["ts"].combine_chunks()


def parse_with_duckdb(texts):
    with open_cursor() as connection:
        connection.execute("SET TimeZone = 'Europe/Berlin'")
        rows = connection.sql("SELECT unnest($texts)::TIMESTAMPTZ", params={"texts": texts}).to_arrow_table()
    return rows.column(0).combine_chunks().cast(TIMESTAMPTZ)


def test_times_without_an_offset_are_local_as_in_duckdb(write_file, tmp_path):
    parquet_path = tmp_path / "t.parquet"
    pq.write_table(pa.table({"ts": NAIVE_TIMESTAMPS}), parquet_path)
    for value in (
        write_file("ts\n" + "\n".join(LOCAL_TEXTS)),
        write_file(
            "ts\n" + "\n".join(f"{time:%d.%m.%Y %H:%M}" for time in NAIVE_TIMESTAMPS.to_pylist()),
            "day_first.csv",
        ),
        write_file("\n".join(json.dumps({"ts": text}) for text in LOCAL_TEXTS), "t.jsonl"),
        parquet_path,
        pa.table({"ts": NAIVE_TIMESTAMPS.cast(pa.timestamp("s"))}),
        pa.table({"ts": pa.array(LOCAL_TEXTS).dictionary_encode()}),
        iter([{"ts": time} for time in NAIVE_TIMESTAMPS.to_pylist()]),
    ):
        assert read_timestamps(value).equals(parse_with_duckdb(LOCAL_TEXTS))
    assert get_block_minimums(open_in_berlin(parquet_path), "ts") is None


def test_explicit_offset_takes_precedence_and_a_naive_type_is_not_converted(write_file):
    texts = ["2024-01-02 03:00:00+05", "2024-01-02 03:00:00", "2024-01-02"]
    path = write_file("ts\n" + "\n".join(texts))
    assert read_timestamps(path).equals(parse_with_duckdb(texts))
    assert read_timestamps(path, None).equals(parse_with_duckdb(texts))
    assert read_timestamps(path, pa.timestamp("us"))[1].as_py() == datetime(2024, 1, 2, 3)
    formats = {"timestamp_format": "%Y-%m-%d %H:%M:%S%z", "date_format": "%Y-%m-%d"}
    assert read_timestamps(write_file("ts\n" + "\n".join(texts[::2])), **formats).equals(
        parse_with_duckdb(texts[::2])
    )


def test_dates_nested_times_and_nanoseconds_are_local_too():
    midnight = datetime(2024, 1, 1, 23, tzinfo=UTC)
    assert read_timestamps([{"ts": date(2024, 1, 2)}]).to_pylist() == [midnight]
    assert read_timestamps([{"ts": midnight}, {"ts": datetime(2024, 1, 2)}]).to_pylist() == [midnight] * 2
    assert read_timestamps([{"ts": '["2024-01-02"]'}], pa.list_(TIMESTAMPTZ)).to_pylist() == [[midnight]]
    timestamps = read_timestamps([{"ts": "1970-01-01 00:59:59.999999999"}], pa.timestamp("ns", "UTC"))
    assert timestamps[0].value == -1


def test_unknown_time_zone_is_rejected():
    with pytest.raises(OptionError, match="no time zone 'Mars/Olympus'"):
        open_source("t", [{"n": 1}], pa.schema({}), {}, time_zone="Mars/Olympus")
