"""Text files of many blocks: types that a late block decides, and the cache of parsed columns."""

import gzip
import json
import os
import tempfile
from datetime import datetime, timedelta

import duckdb
import pyarrow as pa
import pytest
from support.sources import open_test_source

import fedopt
from fedopt.connectors.formats.text import block_reader, column_cache
from fedopt.connectors.formats.text import source as text_source
from fedopt.connectors.formats.text.csv_parser import CsvParser
from fedopt.connectors.scan import ScanRequest
from fedopt.errors import InputError

ROW_COUNT = 3_000
SQL = "SELECT window_start, list(v ORDER BY id) AS v FROM TUMBLE(t, ts, INTERVAL 1 DAY) GROUP BY ALL"
DECLARATION = "CREATE TABLE t (id INT, ts TIMESTAMP, v BIGINT);"


@pytest.fixture(autouse=True)
def use_small_blocks(monkeypatch):
    monkeypatch.setattr(text_source, "HEAD_BYTES", 4_096)
    monkeypatch.setattr(block_reader, "HEAD_BYTES", 4_096)
    monkeypatch.setattr(block_reader, "_BLOCK_BYTES", 16_384)


def build_file_text(file_format, late_value=2_500):
    """Return `ROW_COUNT` rows in which `v` equals `id`, but is the literal `late_value` in row 2,500."""
    lines = ["id,ts,v"] if file_format == "csv" else []
    for index in range(ROW_COUNT):
        timestamp = datetime(2024, 1, 1) + timedelta(seconds=index)
        value = late_value if index == 2_500 else index
        if file_format == "csv":
            lines.append(f"{index},{timestamp},{value}")
        else:
            lines.append(f'{{"id":{index},"ts":"{timestamp}","v":{value}}}')
    return "\n".join(lines) + "\n"


def fetch_values(plan):
    return pa.table(plan.execute())["v"][0].as_py()


@pytest.fixture
def parsed_byte_counts(monkeypatch):
    """The size of each buffer that the CSV parser has parsed."""
    byte_counts = []
    read_csv = CsvParser._read_csv

    def record_size(parser, data, *arguments):
        byte_counts.append(len(data))
        return read_csv(parser, data, *arguments)

    monkeypatch.setattr(CsvParser, "_read_csv", record_size)
    return byte_counts


@pytest.mark.parametrize("declaration", ["", DECLARATION])
def test_file_is_parsed_once(write_file, parsed_byte_counts, monkeypatch, declaration):
    monkeypatch.setattr(text_source, "get_sample_row_count", lambda _: 16)
    path = write_file(gzip.compress(build_file_text("csv").encode(), 0), "t.csv.gz")
    plan = fedopt.optimize(declaration + SQL, {"t": path})
    assert fetch_values(plan) == list(range(ROW_COUNT))
    assert sum(parsed_byte_counts) < 1.2 * len(build_file_text("csv"))
    assert fetch_values(plan) == list(range(ROW_COUNT))


@pytest.mark.parametrize(
    ("file_format", "late_value", "expected_first", "expected_late"),
    [
        ("csv", "0.5", 0.0, 0.5),
        ("csv", "007", "0", "007"),
        ("csv", "-01", "0", "-01"),
        ("csv", " NULL", 0, None),
        ("csv", '"0,5"', 0.0, 0.5),
        ("csv", str(10**30), 0, 10**30),
        ("jsonl", "0.5", 0.0, 0.5),
        ("jsonl", '"Infinity"', 0.0, float("inf")),
        ("jsonl", "null", 0, None),
        ("jsonl", 'null,"V":7', 0, None),
        ("jsonl", str(2**63), 0, 2**63),
    ],
)
def test_late_value_decides_the_type_of_blocks_before_it(
    write_file, file_format, late_value, expected_first, expected_late
):
    actual = fetch_values(
        fedopt.optimize(SQL, {"t": write_file(build_file_text(file_format, late_value), f"t.{file_format}")})
    )
    assert (actual[0], actual[2_500], len(actual)) == (expected_first, expected_late, ROW_COUNT)
    assert isinstance(actual[0], float) == isinstance(expected_first, float)


@pytest.mark.parametrize("outlier", ['"twelve"', "true", "[1]"])
def test_late_json_outlier_is_a_bad_row(write_file, outlier):
    with pytest.raises(InputError, match=r"line 2501, column v: cannot read .* as BIGINT"):
        fetch_values(fedopt.optimize(SQL, {"t": write_file(build_file_text("jsonl", outlier), "t.jsonl")}))


def test_late_key_is_a_column(write_file):
    plan = fedopt.optimize(
        "SELECT id, w FROM t WHERE w", {"t": write_file(build_file_text("jsonl", '1,"w":true'), "t.jsonl")}
    )
    assert pa.table(plan.execute()).to_pylist() == [{"id": 2_500, "w": True}]


def test_two_objects_on_one_line_are_an_error(write_file):
    with pytest.raises(InputError, match="line 2501: the JSON is malformed"):
        fedopt.optimize(SQL, {"t": write_file(build_file_text("jsonl", '1}{"v":2'), "t.jsonl")})


@pytest.mark.parametrize(("file_format", "line_number"), [("csv", 2_502), ("jsonl", 2_501)])
def test_cached_bad_row_is_rejected_with_its_original_text(write_file, tmp_path, file_format, line_number):
    file_text = build_file_text(file_format, 0.5)
    path = write_file(file_text, f"t.{file_format}")
    rejects_path = tmp_path / "rejects"
    plan = fedopt.optimize(f"{DECLARATION[:-1]} WITH (rejects = '{rejects_path}'); {SQL}", {"t": path})
    assert len(fetch_values(plan)) == ROW_COUNT - 1
    rejected = json.loads(rejects_path.read_text())
    assert rejected["place"] == f"{path}, line {line_number}"
    assert rejected["text"] == file_text.splitlines()[line_number - 1]


@pytest.mark.parametrize("file_format", ["csv", "parquet"])
def test_file_that_changes_after_planning_is_read_with_its_new_content(tmp_path, file_format):
    path = tmp_path / f"t.{file_format}"
    times = "make_timestamp(range * 1_000_000) AS ts"

    def write_rows(columns):
        duckdb.sql(f"COPY (SELECT {columns} FROM range(1_000, 4_000)) TO '{path}' (USE_TMP_FILE false)")
        os.utime(path, (0, 0))

    write_rows(f"range AS id, {times}, 1_000 AS v")
    plan = fedopt.optimize(SQL, {"t": path})
    write_rows(f"2_000 AS v, {times}, range AS id")
    assert fetch_values(plan) == [2_000] * 3_000


def test_file_may_be_renamed_and_appended_to_while_it_is_read(write_file):
    path = write_file(build_file_text("csv"))
    source_batches = open_test_source(path).scan(ScanRequest(["v"], 100))
    next(source_batches)
    with path.rename(path.with_name("done.csv")).open("a") as renamed_file:
        renamed_file.write("0,2024-01-02,0\n")
    *_, last_batch = source_batches
    assert last_batch.get_location(last_batch.num_rows - 1) == f"{path}, line {ROW_COUNT + 1}"


def test_run_that_ends_early_closes_the_cache(write_file, monkeypatch):
    created_files = []
    create_file = tempfile.TemporaryFile

    def record_file(**options):
        created_files.append(create_file(**options))
        return created_files[-1]

    monkeypatch.setattr(tempfile, "TemporaryFile", record_file)
    plan = fedopt.optimize("FROM t LIMIT 3", {"t": write_file(build_file_text("csv"))}, batch_rows=8)
    assert plan.execute().run().output_rows == 3
    assert [file.closed for file in created_files] == [True]


@pytest.mark.parametrize("declaration", ["", DECLARATION])
def test_blocks_beyond_the_cache_capacity_are_parsed_again(write_file, monkeypatch, declaration):
    monkeypatch.setattr(column_cache, "MAX_CACHE_BYTES", 30_000)
    assert fetch_values(
        fedopt.optimize(declaration + SQL, {"t": write_file(build_file_text("csv"))})
    ) == list(range(ROW_COUNT))


def test_unwritable_cache_is_disabled(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    cache = column_cache.ParsedColumnCache()
    cache.put("block", {"v": pa.array([1])})
    assert (cache.has_capacity, cache.get("block", ["v"])) == (False, None)
