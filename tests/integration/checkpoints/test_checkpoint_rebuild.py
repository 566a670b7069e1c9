"""With `rebuild=True`, a changed query replays its input and continues after the committed results."""

from pathlib import Path

import pytest
from support.checkpoint_runs import (
    CHECKPOINT_PATH,
    DECLARED_SUMS_SQL,
    KEEP_OPEN_OPTIONS,
    append_rows,
    build_tailing_query,
    read_results,
)
from support.live_runs import declare_table, parse_rows, run_and_format, run_in_background

import fedopt

pytestmark = pytest.mark.usefixtures("working_directory")
REBUILD_OPTIONS = {"checkpoint": "state", "rebuild": True}


@pytest.mark.parametrize(
    ("old_text", "new_text", "expected", "max_input_rows"),
    [
        ("sum(v)", "max(v)", "a@40=32", 4),
        ("10 SECONDS", "20 SECONDS", "a@40=52", 5),
        ("10 SECONDS", "5 SECONDS", "a@35=48", 3),
        ("TUMBLE(t, ts, INTERVAL 10 SECONDS)", "SESSION(t PARTITION BY k, ts, '8 seconds')", "a@40=48", 6),
    ],
)
def test_rebuild_emits_only_uncommitted_windows(old_text, new_text, expected, max_input_rows):
    sql = build_tailing_query("t.jsonl")
    for rows_text in ("a@1=1", "a@11=2", "a@21=4", "a@31=16"):
        append_rows("t.jsonl", rows_text)
        with run_in_background(sql, checkpoint="state", sink="out.csv") as run:
            run.wait_for_input_rows(1)
    append_rows("t.jsonl", "a@32=32 b@42=1")

    changed_sql = sql.replace(old_text, new_text)
    with run_in_background(changed_sql, sink="out.csv", **REBUILD_OPTIONS) as run:
        run.wait_for_results(expected)
    assert run.result.stats.input_rows <= max_input_rows

    # The query now matches its checkpoint, so the second rebuild only resumes.
    with run_in_background(changed_sql, sink="out.csv", **REBUILD_OPTIONS) as run:
        run.wait_for_results("")
    assert run.result.stats.input_rows == 0
    assert read_results("out.csv") == f"a@10=1 a@20=2 a@30=4 {expected}"


def test_rebuild_rejects_non_replayable_input_and_updating_queries():
    run_and_format(DECLARED_SUMS_SQL, iter(parse_rows("a@1=1 a@11=2")), **KEEP_OPEN_OPTIONS)
    original_checkpoint = CHECKPOINT_PATH.read_bytes()
    with pytest.raises(fedopt.CheckpointError, match="cannot be read again"):
        run_and_format(DECLARED_SUMS_SQL.replace("sum", "max"), iter(parse_rows("a@12=1")), **REBUILD_OPTIONS)
    updating_sql = declare_table() + "SELECT k, sum(v) FROM t GROUP BY k"
    with pytest.raises(fedopt.CheckpointError, match="neither may be an updating query"):
        run_and_format(updating_sql, iter(parse_rows("a@12=1")), **REBUILD_OPTIONS)
    assert CHECKPOINT_PATH.read_bytes() == original_checkpoint


def test_rebuilt_stateless_query_continues_at_the_stored_position():
    sql = build_tailing_query("t.jsonl", "SELECT 0 AS until, k, v FROM t")
    append_rows("t.jsonl", "a@1=1")
    with run_in_background(sql, checkpoint="state") as run:
        run.wait_for_results("a@0=1")
    append_rows("t.jsonl", "a@2=2 b@3=4")
    with run_in_background(f"{sql} WHERE k = 'a'", **REBUILD_OPTIONS) as run:
        run.wait_for_results("a@0=2")


def test_rebuild_requires_the_files_of_open_windows():
    sql = build_tailing_query("in")
    append_rows("in/1.jsonl", "a@1=1 a@11=2")
    with run_in_background(sql, checkpoint="state") as run:
        run.wait_for_results("a@10=1")
    Path("in/1.jsonl").unlink()
    with pytest.raises(fedopt.InputError, match=r"1\.jsonl again, but it is gone"):
        run_and_format(sql.replace("sum", "max"), **REBUILD_OPTIONS)


def test_committed_windows_are_not_repeated_after_a_failed_rebuild():
    sql = build_tailing_query("t.jsonl")
    append_rows("t.jsonl", "a@1=1 a@11=2")
    with run_in_background(sql, checkpoint="state") as run:
        run.wait_for_results("a@10=1")
    with pytest.raises(fedopt.ExecutionError):
        run_and_format(sql.replace("sum(v)", "sum(k::INT)"), **REBUILD_OPTIONS)
    append_rows("t.jsonl", "a@21=4")
    with run_in_background(sql, **REBUILD_OPTIONS) as run:
        run.wait_for_results("a@20=2")
