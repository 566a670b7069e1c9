"""Queries over tailed files: restarts, changing schemas, partitions and stored checkpoints."""

import gzip
import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.live_runs import run_in_background, wait_until
from support.oracle import REPOSITORY_ROOT
from support.tailing import append_numbers, append_text, compress_file, format_json_lines, set_age

import fedopt

pytestmark = pytest.mark.usefixtures("working_directory")
STORED_CHECKPOINT = REPOSITORY_ROOT / "tests/compatibility/checkpoints/following/format-2.zip"


def build_tailing_sql(pattern, options=""):
    return f"CREATE TABLE t (n INT) WITH (path = '{pattern}', follow = true{options}); SELECT n FROM t"


def expect_rows(run, expected):
    run.wait_until(lambda: len(run.rows) >= len(expected))
    assert run.rows == expected


def expect_numbers(run, expected):
    expect_rows(run, [{"n": number} for number in expected])


def test_run_resumes_while_the_log_does_not_exist():
    append_numbers("app.log", [0])
    with run_in_background(build_tailing_sql("app.log"), checkpoint="state") as run:
        expect_numbers(run, [0])
    append_numbers("app.log", [1])
    compress_file(Path("app.log").rename("app.log.1"))
    with run_in_background(build_tailing_sql("app.log"), checkpoint="state") as run:
        expect_numbers(run, [1])
        append_numbers("app.log", [2])
        expect_numbers(run, [1, 2])


def test_run_resumes_with_inferred_columns_while_the_log_is_empty():
    query = "CREATE TABLE t WITH (path = 'app.log', follow = true); SELECT n FROM t"
    append_text("app.log", "x,n\n9,0\n")
    with run_in_background(query, checkpoint="state") as run:
        expect_numbers(run, [0])
    for number, text in enumerate(["", "9,3\n"], 1):
        append_text("app.log", f"9,{number}\n")
        shutil.copyfile("app.log", f"app.log-2026010{number}")
        Path("app.log").write_text(text)
        with run_in_background(query, checkpoint="state") as run:
            expect_numbers(run, [2, 3] if text else [1])


def test_allow_gaps_continues_after_a_truncation():
    append_numbers("app.log", [10])
    with run_in_background(build_tailing_sql("app.log", ", allow_gaps = true")) as run:
        expect_numbers(run, [10])
        Path("app.log").write_text(format_json_lines([1]))
        expect_numbers(run, [10, 1])


@pytest.mark.parametrize("suffix", ["parquet", "jsonl.gz"])
def test_later_file_that_lacks_a_column_gives_null(suffix):
    rows = [{"n": 1, "note": "x"}, {"n": 2}, {"note": "y"}]
    Path("in").mkdir()
    for index, row in enumerate(rows):
        path = Path(f"in/{index}.{suffix}")
        if suffix == "parquet":
            pq.write_table(pa.Table.from_pylist([row]), path)
        else:
            path.write_bytes(gzip.compress(json.dumps(row).encode()))
        set_age(path, 1)
    with run_in_background("CREATE TABLE t WITH (path = 'in', follow = true); SELECT n, note FROM t") as run:
        expect_rows(run, [{"n": None, "note": None} | row for row in rows])


def test_marker_file_is_ignored_and_a_new_column_under_a_star_is_an_error():
    append_text("in/DONE", "")
    for index, row in enumerate([{"n": 1}, {"n": 2, "added": 3}]):
        pq.write_table(pa.Table.from_pylist([row]), f"in/part-{index}.parquet")
    declaration = "CREATE TABLE t WITH (path = 'in', follow = true);"
    with run_in_background(f"{declaration} SELECT n FROM t") as run:
        expect_numbers(run, [1, 2])
    with run_in_background(f"{declaration} SELECT * FROM t") as run:
        with pytest.raises(fedopt.InputError, match=r"part-1\.parquet has the column added"):
            run.wait_for_end()
        assert run.rows == [{"n": 1}]


@pytest.mark.parametrize("columns", ["", "(n INT, day INT)"])
def test_partition_directories_become_columns(columns):
    append_text("in/day=1/a.csv", "n,x\n10,a\n")
    sql = f"CREATE TABLE t {columns} WITH (path = 'in', follow = true); SELECT day, n FROM t"
    with run_in_background(sql) as run:
        expect_rows(run, [{"day": 1, "n": 10}])
        append_text("in/day=2/a.csv", "n,x\n20,b\n")
        expect_rows(run, [{"day": 1, "n": 10}, {"day": 2, "n": 20}])


def test_no_descriptor_outlives_a_run():
    append_numbers("app.log", [0])
    with run_in_background(build_tailing_sql("app.log")) as run:
        expect_numbers(run, [0])
    log_path = Path("app.log").resolve()
    wait_until(lambda: not any(link.resolve() == log_path for link in Path("/proc/self/fd").glob("*")))


def test_bounded_run_skips_the_compressed_generations_that_were_followed():
    append_numbers("in/app.jsonl.1", [0])
    compress_file("in/app.jsonl.1")
    append_numbers("in/app.jsonl", [1])
    with run_in_background(build_tailing_sql("in"), checkpoint="state", keep_open=True) as run:
        expect_numbers(run, [0, 1])
    append_numbers("in/other.jsonl", [2])
    result = fedopt.optimize(build_tailing_sql("in"), {"t": "in"}).execute(checkpoint="state")
    assert result.to_arrow_table().to_pylist() == [{"n": 2}]


@pytest.mark.parametrize("is_rotated", [False, True])
def test_checkpoint_of_format_2_resumes(is_rotated):
    """The checkpoint was written after the lines 0 to 2, beside a predecessor that was not read."""
    Path("state").mkdir()
    shutil.copy(STORED_CHECKPOINT, "state/fedopt-checkpoint.zip")
    append_numbers("logs/app.jsonl.3" if is_rotated else "logs/app.jsonl.1", [-1])
    append_numbers("logs/app.jsonl", range(4))
    if is_rotated:
        compress_file(Path("logs/app.jsonl").rename("logs/app.jsonl.2"))
    append_numbers("logs/app.jsonl.1" if is_rotated else "logs/app.jsonl", [4])
    append_numbers("logs/app.jsonl", [5])
    with run_in_background(build_tailing_sql("logs/app.jsonl"), checkpoint="state") as run:
        expect_numbers(run, [3, 4, 5])
