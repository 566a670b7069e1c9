"""The files of one input are read in event-time order, regardless of their names."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.oracle import run_query
from support.sources import write_results

import fedopt

DECLARATION = "CREATE TABLE t (ts TIMESTAMP, WATERMARK FOR ts AS ts - INTERVAL 0 SECONDS);"
TUMBLE = "TUMBLE(t, ts, INTERVAL 10 SECONDS)"
COUNTS_SQL = f"SELECT window_start, count(*) AS n FROM {TUMBLE} GROUP BY ALL"
for_each_format = pytest.mark.parametrize("extension", ["csv", "jsonl", "parquet", "arrow"])


def write_events(path, seconds):
    """Write one row at each of `seconds`, in the format that `path` implies. Return `path`."""
    seconds = pa.array(seconds, pa.int64())
    table = pa.table({"ts": seconds.cast(pa.timestamp("s")), "second": seconds})
    if path.suffix == ".arrow":
        with pa.ipc.new_file(path, table.schema) as writer:
            writer.write_table(table)
    else:
        write_results(table.to_batches(), table.schema, path=path)
    return path


def write_shuffled_files(directory, extension, file_count=8, rows_per_file=20):
    """Write consecutive seconds to files whose names are in random order. Return the paths sorted by name."""
    paths = []
    for index, name in enumerate(np.random.default_rng(0).permutation(file_count)):
        seconds = range(index * rows_per_file, (index + 1) * rows_per_file)
        paths.append(write_events(directory / f"{name}.{extension}", seconds))
    return sorted(paths)


@for_each_format
@pytest.mark.parametrize("as_live", [False, True])
def test_offsets_follow_event_time_and_no_row_is_late(tmp_path, extension, as_live):
    paths = write_shuffled_files(tmp_path, extension)
    paths.append(write_events(tmp_path / f"empty.{extension}", []))
    for files in (tmp_path, str(tmp_path / f"*.{extension}"), paths):
        plan = fedopt.optimize(f"{DECLARATION} SELECT second, _offset AS n FROM {TUMBLE}", {"t": files})
        actual = plan.execute(as_live=as_live).to_arrow_table().sort_by("n")
        assert actual["second"].to_pylist() == actual["n"].to_pylist() == list(range(160))


@pytest.mark.parametrize("extension", ["csv", "parquet"])
def test_windows_close_before_the_last_file_is_read(tmp_path, extension):
    write_shuffled_files(tmp_path, extension, file_count=20, rows_per_file=200)
    result = fedopt.optimize(COUNTS_SQL, {"t": tmp_path}, batch_rows=10).execute()
    batches = iter(result)
    assert next(batches)["n"][0].as_py() == 10
    assert result.stats.input_rows < 2_000
    batches.close()


@for_each_format
def test_files_with_overlapping_time_ranges_lose_no_row(tmp_path, extension):
    for name, seconds in {"a": [50, 1, 90], "b": [0, 95, 2], "c": [40, 41]}.items():
        write_events(tmp_path / f"{name}.{extension}", seconds * 10)
    actual = run_query(COUNTS_SQL, {"t": tmp_path}, batch_rows=1)
    assert actual.sort_by("window_start")["n"].to_pylist() == [30, 20, 10, 20]


def test_computed_event_time_determines_the_file_order(tmp_path):
    write_shuffled_files(tmp_path, "parquet", rows_per_file=1)
    sql = """CREATE TABLE t (negated_ts AS to_timestamp(-second));
        SELECT second, _offset AS n FROM TUMBLE(t, negated_ts, INTERVAL 10 SECONDS)"""
    actual = run_query(sql, {"t": tmp_path})
    assert actual.sort_by("n")["second"].to_pylist() == list(reversed(range(8)))


def test_files_without_event_time_are_read_in_natural_name_order(tmp_path):
    write_events(tmp_path / "part-10.csv", [1])
    write_events(tmp_path / "part-2.csv", [2])
    actual = run_query("SELECT second FROM t ORDER BY _offset", {"t": tmp_path})
    assert actual["second"].to_pylist() == [2, 1]


def test_infinite_event_time_is_rejected_and_does_not_reorder_its_file(tmp_path):
    input_directory = tmp_path / "in"
    input_directory.mkdir()
    negative_infinity = -(2**63) + 1
    for name, microseconds in {"a": [20_000_000, negative_infinity], "b": [0]}.items():
        table = pa.table({"ts": pa.array(microseconds, pa.timestamp("us"))})
        pq.write_table(table, input_directory / f"{name}.parquet")
    rejects_path = tmp_path / "bad.jsonl"
    declaration = DECLARATION.replace(";", f" WITH (rejects = '{rejects_path}');")
    result = fedopt.optimize(declaration + COUNTS_SQL, {"t": input_directory}).execute(as_live=True)
    assert result.to_arrow_table().num_rows == 2
    assert result.stats.late_rows == 0
    assert "a.parquet, row 2" in rejects_path.read_text()
