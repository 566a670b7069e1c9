"""Reading, sampling and unifying the schemas of Parquet and Arrow IPC files."""

from datetime import UTC, datetime

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.sources import get_block_minimums, open_test_source, read_all, read_columns

import fedopt
from fedopt.connectors import SAMPLE_ROWS
from fedopt.errors import InputError

TABLE = pa.table({"n": np.arange(200_000), "v": np.random.default_rng(0).random(200_000)})


@pytest.fixture
def write_parquet(tmp_path):
    def write_table(table, name="data.parquet", **options):
        pq.write_table(pa.table(table), tmp_path / name, **options)
        return tmp_path / name

    return write_table


@pytest.mark.parametrize("row_group_size", [700, 9000, 70_000, 200_000])
def test_parquet_is_read_in_order_and_sampled_from_end_to_end(write_parquet, row_group_size):
    source = open_test_source(write_parquet(TABLE, row_group_size=row_group_size))
    sample = source.sample(["n"])
    numbers = sample.table["n"].to_numpy()
    assert (sample.covers_input, sample.total_rows, numbers[0], numbers[-1]) == (True, 200_000, 0, 199_999)
    assert (len(numbers), np.count_nonzero(np.diff(numbers) != 1)) == (SAMPLE_ROWS, 15)
    assert read_all(source, ["v", "n"], 5000).equals(TABLE.select(["v", "n"]))
    assert read_all(source, [], 5000).num_rows == 200_000


def test_block_minimums_come_from_statistics_and_have_the_column_type(write_parquet):
    times = pa.array([5, 3, 9, 8, 7], pa.timestamp("s", "Europe/Paris"))
    table = {"ts": times, "n": [2, 1, 4, 3, 5], "s": list("abcde")}
    source = open_test_source(write_parquet(table, row_group_size=2), {"N": pa.int8()})
    assert [(row_count, min_time.as_py()) for row_count, min_time in get_block_minimums(source, "ts")] == [
        (row_count, datetime.fromtimestamp(second, UTC)) for row_count, second in [(2, 3), (2, 8), (1, 7)]
    ]
    assert get_block_minimums(source, "N")[1] == (2, pa.scalar(3, pa.int8()))
    assert get_block_minimums(source, "s") is None
    assert get_block_minimums(open_test_source(write_parquet(table, write_statistics=False)), "n") is None


def test_schemas_of_files_are_unified_by_column_name(write_parquet, tmp_path):
    write_parquet({"n": pa.array([1], pa.int32()), "s": [None]}, "a.parquet")
    write_parquet({"s": ["x", "y"], "N": [2.0, 0.5], "extra": [True, False]}, "b.parquet")
    assert read_columns(tmp_path) == {"n": [1, 2, 0.5], "s": [None, "x", "y"], "extra": [None, True, False]}
    with pytest.raises(InputError, match=r"b.parquet, row 2, column n: cannot read 0.5 as INTEGER"):
        read_columns(tmp_path, {"n": pa.int32()})


def test_file_without_rows_is_an_empty_input(write_parquet):
    source = open_test_source(write_parquet(TABLE.slice(0, 0)))
    assert source.sample(["n"]).total_rows == 0
    assert read_all(source).num_rows == 0
    assert get_block_minimums(source, "n") == []


def test_bound_file_need_not_have_the_declared_format(write_parquet):
    assert read_columns(write_parquet({"n": [1]}), path="other.csv", format="csv", delimiter=";") == {
        "n": [1]
    }


@pytest.mark.parametrize("name", ["data.arrow", "data.arrow.gz"])
@pytest.mark.parametrize("create_writer", [pa.ipc.new_file, pa.ipc.new_stream])
def test_arrow_file_and_stream_formats_are_read(tmp_path, create_writer, name):
    table = TABLE.slice(0, 20_000)
    with pa.output_stream(tmp_path / name) as stream, create_writer(stream, table.schema) as writer:
        writer.write_table(table, 3000)
    source = open_test_source(tmp_path / name)
    assert source.sample(["n"]).table.equals(table.select(["n"]).slice(0, SAMPLE_ROWS))
    assert read_all(source).equals(table)


@pytest.mark.parametrize("name", ["broken.parquet", "broken.arrow"])
def test_corrupt_file_is_named_in_the_error(write_file, name):
    with pytest.raises(InputError, match=f"Cannot read .*{name}"):
        open_test_source(write_file("a,b\n1,2\n", name))


@pytest.mark.parametrize(
    "expression",
    ["s", "[s, s]", "{'a': [1], 's': s, 'b': 'x'}", "MAP {1: [s]}", "if(s IS NULL, NULL, [{'s': s}])"],
)
def test_parquet_intervals_keep_their_type_and_values(tmp_path, expression):
    intervals = "unnest([INTERVAL '14 months 3 days 23:00:04.5', NULL, INTERVAL 0 DAYS]) AS _(s)"
    relation = duckdb.sql(f"SELECT {{'x': 1, 'y': 2}} AS pair, {expression} AS span FROM {intervals}")
    path = tmp_path / "intervals.parquet"
    relation.to_parquet(str(path))
    assert fedopt.optimize("FROM t", {"t": path}).execute().to_arrow_table() == relation.to_arrow_table()
