"""Parquet types that Arrow's reader does not restore by default."""

import datetime as dt
import gzip

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.sources import get_block_minimums, open_test_source

import fedopt


@pytest.mark.parametrize("declaration", ["", "(valid_to TIMESTAMP)"])
def test_int96_timestamps_do_not_overflow(tmp_path, declaration):
    times = [dt.datetime(9999, 12, 31), dt.datetime(1, 1, 1), dt.datetime(2026, 5, 1, 0, 0, 0, 1)]
    table = pa.table({"valid_to": times, "history": [[time] for time in times]})
    path = tmp_path / "spark.parquet"
    pq.write_table(table, path, use_deprecated_int96_timestamps=True, store_schema=False)
    result = fedopt.optimize(f"CREATE TABLE t {declaration} WITH (path = '{path}'); FROM t").execute()
    assert pa.table(result).to_pydict() == table.to_pydict()


@pytest.mark.parametrize("name", ["[a].parquet", "a.parquet.gz"])
def test_shredded_variants_and_geometries_equal_those_of_duckdb(tmp_path, name):
    original_path = tmp_path / "original.parquet"
    duckdb.sql(
        f"""COPY (
            SELECT n, CASE n % 3 WHEN 0 THEN {{'day': DATE '2024-01-01' + n::INT}}::VARIANT
                                 WHEN 1 THEN n::VARIANT END AS v,
                   ('POINT (1 ' || n || ')')::GEOMETRY AS g
            FROM range(20_000) AS t(n)
        ) TO '{original_path}' (ROW_GROUP_SIZE 6000)"""
    )
    content = original_path.read_bytes()
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    sql = "SELECT n, typeof(v), variant_typeof(v), v.day::DATE, v::VARCHAR, typeof(g), g::VARCHAR FROM t"
    actual = pa.table(fedopt.optimize(sql, {"t": tmp_path / name}).execute())
    expected = duckdb.sql(f"WITH t AS (FROM '{original_path}') {sql}").to_arrow_table()
    assert actual.columns == expected.columns


def test_statistics_of_timestamps_in_seconds_keep_their_unit(tmp_path):
    fedopt.optimize("SELECT TIMESTAMP_S '2026-05-01' AS ts").execute(sink=tmp_path / "a.parquet").run()
    [(row_count, min_time)] = get_block_minimums(open_test_source(tmp_path / "a.parquet"), "ts")
    assert (row_count, min_time) == (1, pa.scalar(dt.datetime(2026, 5, 1), pa.timestamp("s")))


@pytest.mark.parametrize("nanoseconds", [[1_700_000_000_123_456_789, None], [-1, 0]])
@pytest.mark.parametrize("container", ["time", "list", "struct", "map"])
def test_int96_timestamps_keep_their_nanoseconds(tmp_path, container, nanoseconds):
    times = pa.array(nanoseconds, pa.timestamp("ns"))
    values = {
        "time": times,
        "list": pa.ListArray.from_arrays([0, 2, 2], times),
        "struct": pa.StructArray.from_arrays([pa.array([1, 2]), times], ["id", "time"]),
        "map": pa.MapArray.from_arrays([0, 2, 2], pa.array(["a", "b"]), times),
    }[container]
    path = tmp_path / "hive.parquet"
    pq.write_table(pa.table({"v": values}), path, use_deprecated_int96_timestamps=True, store_schema=False)
    actual = pa.table(fedopt.optimize("FROM t", {"t": path}).execute())["v"].combine_chunks()
    assert actual.cast(values.type) == values
