"""Tailing a growing file, or a directory that receives files, with `follow = true`."""

import gzip
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.live_runs import declare_table, parse_rows, run_and_format, run_in_background, to_json_lines
from support.tailing import append_text

import fedopt
from fedopt.connectors.file.tailing.tracked_file import SETTLE_SECONDS

pytestmark = pytest.mark.usefixtures("working_directory")
SELECT_SQL = "SELECT epoch(ts)::INT AS until, k, v FROM t"
STALL_SECONDS = SETTLE_SECONDS + 0.2
"""Long enough for the source to consider an unmodified file settled."""


def build_tailing_sql(path, **options):
    return declare_table(path=path, follow=True, **options) + SELECT_SQL


def test_line_is_read_once_it_is_complete_even_across_a_restart():
    append_text("t.csv", '\ufeffExport\r\nV;K;ts\r\n1;a;1970-01-01 00:00:01\r\n2;"b\n')
    with run_in_background(build_tailing_sql("t.csv"), checkpoint="state") as run:
        run.wait_for_results("a@1=1")
    append_text("t.csv", 'c";1970-01-01 00:00:0')
    with run_in_background(build_tailing_sql("t.csv"), checkpoint="state") as run:
        time.sleep(STALL_SECONDS)  # The writer stalls with its write incomplete.
        append_text("t.csv", "2\r\n")
        run.wait_until(lambda: run.rows)
        assert run.rows == [{"until": 2, "k": "b\nc", "v": 2}]
        append_text("t.csv", "x;a;1970-01-01\r\n")
        with pytest.raises(fedopt.InputError, match=r"t\.csv, line 6, column v"):
            run.wait_for_end()


@pytest.mark.parametrize("path", ["t.log", "*.log"])
@pytest.mark.parametrize("is_running", [True, False])
def test_rotated_log_is_read_to_its_end(is_running, path):
    def rotate_log():
        Path("t.log").rename("t.log.1")
        append_text("t.log.1", to_json_lines("a@2=2"))
        append_text("t.log", to_json_lines("a@3=4"))

    append_text("t.log", to_json_lines("a@1=1"))
    with run_in_background(build_tailing_sql(path), checkpoint="state") as run:
        run.wait_for_results("a@1=1")
        if is_running:
            rotate_log()
            run.wait_for_results("a@1=1 a@2=2 a@3=4")
    if not is_running:
        rotate_log()
    append_text("t.log", to_json_lines("a@4=8"))
    with run_in_background(build_tailing_sql(path), checkpoint="state") as run:
        run.wait_for_results("a@4=8" if is_running else "a@2=2 a@3=4 a@4=8")


def test_rewritten_file_is_an_error():
    append_text("t.jsonl", to_json_lines("a@1=1"))
    with run_in_background(build_tailing_sql("t.jsonl"), checkpoint="state") as run:
        run.wait_for_results("a@1=1")
    Path("t.jsonl").write_text(to_json_lines("b@1=1 b@2=2"))
    with pytest.raises(fedopt.InputError, match="has changed since the checkpoint"):
        run_and_format(build_tailing_sql("t.jsonl"), checkpoint="state")
    with run_in_background(build_tailing_sql("t.jsonl")) as run:
        run.wait_for_results("b@1=1 b@2=2")
        Path("t.jsonl").write_text("")
        with pytest.raises(fedopt.InputError, match="was truncated or rewritten"):
            run.wait_for_end()


def test_directory_yields_each_row_once_as_files_are_added_renamed_and_deleted():
    Path("in").mkdir()
    with run_in_background(build_tailing_sql("in"), checkpoint="state") as run:
        append_text("in/1.jsonl.tmp", to_json_lines("a@1=1"))
        time.sleep(0.1)  # The temporary file exists during several polls.
        Path("in/1.jsonl.tmp").rename("in/1.jsonl")
        append_text("in/2.jsonl", to_json_lines("a@2=2 a@3=4").rstrip())
        run.wait_for_results("a@1=1 a@2=2 a@3=4")
        Path("in/1.jsonl").rename("in/done.jsonl")
        append_text("in/3.jsonl", to_json_lines("a@4=8"))
        run.wait_for_results("a@1=1 a@2=2 a@3=4 a@4=8")
    Path("in/2.jsonl").unlink()
    append_text("in/0.jsonl", to_json_lines("a@5=16"))
    with run_in_background(build_tailing_sql("in"), checkpoint="state") as run:
        run.wait_for_results("a@5=16")


@pytest.mark.parametrize("suffix", ["parquet", "jsonl.gz"])
def test_parquet_and_compressed_files_are_read_once_they_are_complete(suffix):
    def encode_rows(text):
        if suffix != "parquet":
            return gzip.compress(to_json_lines(text).encode())
        buffer = pa.BufferOutputStream()
        pq.write_table(pa.Table.from_pylist(parse_rows(text)), buffer)
        return bytes(buffer.getvalue())

    sql = build_tailing_sql(f"*.{suffix}")
    with run_in_background(sql, checkpoint="state") as run:
        Path(f"1.{suffix}").write_bytes(encode_rows("a@1=1")[:20])
        time.sleep(STALL_SECONDS)  # The writer stalls with its write incomplete.
        Path(f"1.{suffix}").write_bytes(encode_rows("a@1=1"))
        run.wait_for_results("a@1=1")
    Path(f"2.{suffix}").write_bytes(encode_rows("a@2=2"))
    with run_in_background(sql, checkpoint="state") as run:
        run.wait_for_results("a@2=2")


def test_columns_are_inferred_and_a_binding_replays_the_file():
    append_text("t.jsonl", to_json_lines("a@1=1"))
    sql = f"CREATE TABLE t WITH (path = 't.jsonl', follow = true); {SELECT_SQL}"
    with run_in_background(sql) as run:
        run.wait_for_results("a@1=1")
    assert run_and_format(sql, "t.jsonl") == "a@1=1"


def test_missing_file_and_a_sink_inside_the_input_are_rejected():
    with pytest.raises(fedopt.InputError, match="There is no file"):
        run_and_format(build_tailing_sql("missing.csv"))
    append_text("in/t.jsonl", to_json_lines("a@1=1"))
    with pytest.raises(fedopt.OutputError, match="would read the results"):
        run_and_format(build_tailing_sql("in/*.parquet"), sink="in/")
    for sink in ("in/out.jsonl", "in/out/"):
        with pytest.raises(fedopt.OutputError, match="would read the results"):
            run_and_format(build_tailing_sql("in"), sink=sink)


def test_log_that_was_rotated_twice_between_runs_is_read_in_order():
    append_text("t.log", to_json_lines("a@1=1"))
    with run_in_background(build_tailing_sql("t.log"), checkpoint="state") as run:
        run.wait_for_results("a@1=1")
    Path("t.log").rename("t.log.2")
    append_text("t.log.1", to_json_lines("a@2=2"))
    append_text("t.log", to_json_lines("a@3=4"))
    with run_in_background(build_tailing_sql("t.log"), checkpoint="state") as run:
        run.wait_for_results("a@2=2 a@3=4")


def test_file_created_after_a_deletion_is_new_even_with_the_same_name_and_prefix():
    append_text("in/t.jsonl", to_json_lines("a@1=1"))
    with run_in_background(build_tailing_sql("in"), checkpoint="state") as run:
        run.wait_for_results("a@1=1")
        Path("in/t.jsonl").unlink()
        append_text("in/other.jsonl", to_json_lines("b@2=2"))
        run.wait_for_results("a@1=1 b@2=2")
    append_text("in/t.jsonl", to_json_lines("a@1=1 a@3=4"))
    with run_in_background(build_tailing_sql("in"), checkpoint="state") as run:
        run.wait_for_results("a@1=1 a@3=4")
