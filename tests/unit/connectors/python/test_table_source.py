"""Bounded Python inputs: Arrow tables, data frames, DuckDB relations and lists of dicts."""

import gc
import uuid
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from support.sources import open_test_source, read_all, read_columns

from fedopt.common.duckdb_connection import ArrowView, run_query
from fedopt.connectors import SAMPLE_ROWS
from fedopt.errors import InputError

COLUMNS = {"n": [1, 2, 3], "s": ["a", None, "c"]}


def build_numbered_table(row_count):
    return pa.table({"n": np.arange(row_count), "twice": np.arange(row_count) * 2})


@pytest.mark.parametrize(
    "create_input",
    [
        pa.table,
        pa.record_batch,
        pd.DataFrame,
        pl.DataFrame,
        lambda columns: pd.DataFrame(columns, index=[7, 3, 5]),
        lambda columns: pd.DataFrame(columns).set_index("n"),
        lambda columns: pd.DataFrame(columns).to_dict("records"),
        lambda columns: duckdb.connect().from_arrow(pa.table(columns)),
        lambda columns: pa.table(columns).to_reader(2),
        lambda columns: ArrowView(pa.table(columns)),
        lambda columns: pa.table(columns).to_pylist(),
        lambda columns: pa.table(columns).to_batches(1),
    ],
)
def test_every_input_type_gives_the_same_rows(create_input):
    source = open_test_source(create_input(COLUMNS), {"N": pa.int16()})
    assert source.schema == pa.schema({"N": pa.int16(), "s": pa.string()})
    assert not source.is_unbounded
    assert source.sample(["s"]).table.to_pydict() == {"s": COLUMNS["s"]}
    assert source.sample([]).total_rows == 3
    assert read_all(source, ["s", "N"], 2).to_pydict() == {"s": COLUMNS["s"], "N": COLUMNS["n"]}
    assert read_all(open_test_source(create_input(COLUMNS)), [], 2).num_rows == 3


def test_inferred_types_round_trip_through_duckdb():
    timestamp = datetime(2024, 1, 2, 3, tzinfo=UTC)
    table = pa.table(
        {
            "view": pa.array(["a"], pa.string_view()),
            "large": pa.array([b"a"], pa.large_binary()),
            "dictionary": pa.array(["a"]).dictionary_encode(),
            "zoned": pa.array([timestamp], pa.timestamp("ns", "Asia/Tokyo")),
            "null": pa.nulls(1),
            "day": pa.array([date(2024, 1, 2)], pa.date64()),
            "time": pa.array([time(1, 2)], pa.time32("s")),
            "duration": pa.array([timedelta(seconds=90)]),
            "half": pa.array(np.array([0.5], np.float16)),
            "price": pa.array([Decimal("1.5")], pa.decimal32(3, 1)),
            "key": pa.array([uuid.UUID(int=1).bytes], pa.uuid()),
            "nested": pa.array([[{"s": "a"}]], pa.large_list(pa.struct({"s": pa.large_string()}))),
            "pair": pa.array([[1, 2]], pa.list_(pa.int8(), 2)),
            "map": pa.array([[("k", 1)]], pa.map_(pa.large_string(), pa.int8())),
        }
    )
    result = read_all(open_test_source(table))
    assert run_query("FROM t", {"t": result}).equals(result)
    [row] = result.to_pylist()
    assert (row["zoned"], row["key"], row["nested"]) == (timestamp, str(uuid.UUID(int=1)), [{"s": "a"}])
    assert row["duration"] == pa.MonthDayNano([0, 0, 90 * 10**9])


def test_arrow_table_is_read_without_copying():
    table = build_numbered_table(100_000)
    second_column = list(open_test_source(table).read_batches(["twice"], 50_000))[1].column(0)
    assert second_column.buffers()[1].address == table["twice"].chunk(0).buffers()[1].address


def test_small_chunks_are_coalesced():
    source = open_test_source(pa.Table.from_batches(build_numbered_table(2500).to_batches(10)))
    assert [batch.num_rows for batch in source.read_batches(["n"], 1000)] == [1000, 1000, 500]


def test_sample_is_sixteen_ranges_from_the_first_row_to_the_last():
    sample = open_test_source(build_numbered_table(1_000_000)).sample(["n"])
    numbers = sample.table["n"].to_numpy()
    assert (sample.covers_input, sample.total_rows, len(numbers)) == (True, 1_000_000, SAMPLE_ROWS)
    assert (numbers[0], numbers[-1], np.count_nonzero(np.diff(numbers) != 1)) == (0, 999_999, 15)


def test_reader_loses_no_row_to_planning_and_is_read_once():
    table = build_numbered_table(50_000)
    reader = table.to_reader(1000)
    assert open_test_source(reader).sample(["n"]).table.num_rows == SAMPLE_ROWS
    gc.collect()
    source = open_test_source(reader)
    assert not source.is_repeatable
    assert read_all(source).equals(table)
    for read_again in (lambda: read_all(source), lambda: open_test_source(reader)):
        with pytest.raises(InputError, match="an earlier run consumed it"):
            read_again()


def test_two_relations_of_one_connection_can_be_read_alternately():
    connection = duckdb.connect()
    left, right = (
        open_test_source(connection.sql("FROM range(300000)")).read_batches(["range"], 1000) for _ in range(2)
    )
    assert (
        sum(
            left_batch.num_rows
            for left_batch, right_batch in zip(left, right, strict=True)
            if left_batch.equals(right_batch)
        )
        == 300_000
    )


def test_empty_list_has_its_declared_columns():
    assert read_columns([], {"n": pa.int32()}) == {"n": []}


@pytest.mark.parametrize(
    ("value", "declared", "message"),
    [
        (pa.table({"value": [1]}), {"valu": pa.int64()}, "has no column valu. Did you mean value?"),
        ([], {}, "which is empty"),
        ([(1, 2)], {}, "must be dicts or record batches, but one is a tuple"),
        ({"n": [1]}, {}, "Input t is a dict"),
        (5, {}, "Input t is a int"),
        ([pa.record_batch({"n": [1]}), pa.record_batch({"n": ["a"]})], {}, "BIGINT in one part and VARCHAR"),
    ],
)
def test_error_for_an_unusable_input_states_the_cause(value, declared, message):
    with pytest.raises(InputError, match=message):
        open_test_source(value, declared)
