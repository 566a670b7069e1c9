"""With `keep_open`, another source continues the stream from the checkpoint of a backfill."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.checkpoint_runs import (
    DECLARED_SUMS_SQL,
    KEEP_OPEN_OPTIONS,
    append_rows,
    build_tailing_query,
    read_results,
)
from support.live_runs import parse_rows, run_and_format, run_in_background

import fedopt

pytestmark = pytest.mark.usefixtures("working_directory")


@pytest.mark.parametrize("placement", ["spe", "db"])
def test_unbounded_source_continues_a_backfill(placement):
    sql = DECLARED_SUMS_SQL.replace("AS ts)", "AS ts - INTERVAL 5 SECONDS)")
    pq.write_table(pa.Table.from_pylist(parse_rows("a@22=8 a@1=1 a@11=2 a@19=4")), "old.parquet")
    backfill_options = {"sink": "out.csv", **KEEP_OPEN_OPTIONS}
    assert run_and_format(sql, "old.parquet", placement=placement, **backfill_options) == "a@10=1"
    assert run_and_format(sql, "old.parquet", **backfill_options) == ""
    run_and_format(sql, iter(parse_rows("a@18=16 a@9=64 a@23=32")), checkpoint="state", sink="out.csv")
    assert read_results("out.csv") == "a@10=1 a@20=22 a@30=40"


def test_tailing_a_backfilled_directory_reads_only_new_rows():
    sql = build_tailing_query("in")
    append_rows("in/1.jsonl", "a@1=1 a@11=2")
    assert run_and_format(sql, "in", **KEEP_OPEN_OPTIONS) == "a@10=1"
    append_rows("in/1.jsonl", "a@12=4")
    append_rows("in/2.jsonl", "a@21=8")
    with run_in_background(sql, checkpoint="state") as run:
        run.wait_for_results("a@20=6")


def test_bounded_run_skips_files_that_were_tailed():
    sql = build_tailing_query("in")
    append_rows("in/1.jsonl", "a@1=1")
    with run_in_background(sql, **KEEP_OPEN_OPTIONS) as run:
        run.wait_for_input_rows(1)
    append_rows("in/2.jsonl", "a@2=2")
    assert run_and_format(sql, "in", checkpoint="state") == "a@10=3"


def test_backfill_of_an_updating_query_emits_a_changelog():
    def list_changes(data):
        plan = fedopt.optimize("SELECT k, count(*) AS n FROM t GROUP BY k", {"t": data})
        changelog = plan.execute(**KEEP_OPEN_OPTIONS).to_arrow_table()
        return [(row["n"], row["_diff"]) for row in changelog.to_pylist() if row["k"]]

    assert list_changes(parse_rows("a@1=1")) == [(1, 1)]
    assert list_changes(iter(parse_rows("a@2=1"))) == [(1, -1), (2, 1)]


def test_later_file_with_rows_of_closed_windows_requires_as_live():
    append_rows("1.jsonl", "a@1=1 a@11=2")
    append_rows("2.jsonl", "a@3=4 a@12=8")
    run_and_format(DECLARED_SUMS_SQL, "1.jsonl", **KEEP_OPEN_OPTIONS)
    with pytest.raises(fedopt.InputError, match=r"has closed the windows.*--as-live"):
        run_and_format(DECLARED_SUMS_SQL, "2.jsonl", **KEEP_OPEN_OPTIONS)
    assert run_and_format(DECLARED_SUMS_SQL, "2.jsonl", checkpoint="state", as_live=True) == "a@20=10"
