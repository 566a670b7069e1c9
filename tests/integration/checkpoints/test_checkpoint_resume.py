"""Resuming a query from its checkpoint, and the checkpoints and inputs that are rejected."""

import zipfile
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
from support.live_runs import (
    TUMBLING_SUMS_SQL,
    declare_table,
    format_results,
    parse_rows,
    run_and_format,
    run_in_background,
)

import fedopt

pytestmark = pytest.mark.usefixtures("working_directory")
SQL = DECLARED_SUMS_SQL
CORRUPTION_STRIDE_BYTES = 211


@pytest.mark.parametrize("placement", ["spe", "db"])
def test_restarts_without_input_keep_the_open_window(placement):
    for rows_text in ("a@1=1", "", "", ""):
        inlet = fedopt.Inlet()
        with run_in_background(SQL, inlet, placement=placement, checkpoint="state") as run:
            inlet.push(parse_rows(rows_text))
        assert not run.rows
    assert run_and_format(SQL, iter(parse_rows("a@2=2")), checkpoint="state") == "a@10=3"


def test_rerun_of_a_finished_query_modifies_no_file(caplog):
    def get_modification_times():
        return [path.stat().st_mtime_ns for path in (Path("out.csv"), CHECKPOINT_PATH)]

    options = {"checkpoint": "state", "sink": "out.csv"}
    append_rows("t.jsonl", "a@1=1 a@11=2")
    assert run_and_format(SQL, "t.jsonl", **options) == "a@10=1 a@20=2"
    modification_times = get_modification_times()
    assert run_and_format(SQL, "t.jsonl", **options) == ""
    assert get_modification_times() == modification_times
    assert "has finished" in caplog.text
    append_rows("t.jsonl", "a@21=4")
    with pytest.raises(fedopt.InputError, match=r"t\.jsonl has changed"):
        run_and_format(SQL, "t.jsonl", **options)


def test_query_without_streams_emits_its_result_once():
    sql = "SELECT 1 AS until, 'a' AS k, 2 AS v"
    assert run_and_format(sql, checkpoint="state", sink="out.parquet") == "a@1=2"
    assert run_and_format(sql, checkpoint="state", sink="out.parquet") == ""
    assert read_results("out.parquet") == "a@1=2"


@pytest.mark.parametrize(
    "equivalent_sql",
    [
        f"-- A comment\n{declare_table(rejects='bad.jsonl')}\n\n"
        f"{TUMBLING_SUMS_SQL.lower().replace(' ', '  ')};",
        SQL.replace("TUMBLE(t, ts, INTERVAL 10 SECONDS)", "TUMBLE(t, ts, '10000 ms') AS w"),
    ],
    ids=["reformatted", "same_logical_plan"],
)
def test_equivalent_query_resumes_with_the_stored_placement(equivalent_sql):
    run_and_format(SQL, iter(parse_rows("a@1=1")), placement="db", **KEEP_OPEN_OPTIONS)
    plan = fedopt.optimize(equivalent_sql, {"t": iter(parse_rows("a@2=2"))}, placement="spe", workers=1)
    result = plan.execute(checkpoint="state")
    assert format_results(result.to_arrow_table().to_pylist()) == "a@10=3"
    assert len(result.stats.operators) == 2, "Expected the scan and one DuckDB operator."


def test_stored_column_types_override_type_inference():
    sql = "CREATE TABLE t (WATERMARK FOR ts AS ts);" + TUMBLING_SUMS_SQL.replace("sum(v)", "(2 * sum(v))")
    (row,) = parse_rows("a@1=1")
    run_and_format(sql, iter([row | {"v": 0.5}]), **KEEP_OPEN_OPTIONS)
    assert run_and_format(sql, iter(parse_rows("a@2=2")), checkpoint="state") == "a@10=5"


@pytest.mark.parametrize(
    ("old_text", "new_text"), [("sum", "max"), ("10 SEC", "20 SEC"), ("AS ts)", "AS ts - INTERVAL 1 SECOND)")]
)
def test_checkpoint_of_a_different_query_is_rejected(old_text, new_text):
    run_and_format(SQL, parse_rows("a@1=1"), **KEEP_OPEN_OPTIONS)
    with pytest.raises(fedopt.CheckpointError, match=r"of another query.*--rebuild"):
        run_and_format(SQL.replace(old_text, new_text), parse_rows("a@1=1"), checkpoint="state")


def test_run_that_committed_no_input_allows_a_different_query_and_sink():
    append_rows("t.jsonl", "a@1=1")
    with pytest.raises(fedopt.Error):
        run_and_format(SQL.replace("sum(v)", "sum(k::INT)"), "t.jsonl", checkpoint="state", sink="a.csv")
    append_rows("t.jsonl", "a@2=2")
    assert run_and_format(SQL, "t.jsonl", checkpoint="state", sink="b.csv") == "a@10=3"


def test_checkpoint_corruption_is_detected_or_harmless():
    run_and_format(SQL, iter(parse_rows("a@1=1 b@2=2")), **KEEP_OPEN_OPTIONS)
    original = CHECKPOINT_PATH.read_bytes()
    detected_count = 0
    for offset in range(0, len(original), CORRUPTION_STRIDE_BYTES):
        with_flipped_bit = bytearray(original)
        with_flipped_bit[offset] ^= 4
        for corrupted in (original[:offset], with_flipped_bit):
            CHECKPOINT_PATH.write_bytes(corrupted)
            try:
                outcome = run_and_format(SQL, iter(parse_rows("a@3=4")), checkpoint="state")
            except fedopt.CheckpointError as error:
                outcome = str(error)
                detected_count += 1
            if outcome != "a@10=5 b@10=2":
                assert "is damaged" in outcome
                assert CHECKPOINT_PATH.read_bytes() == corrupted
    assert detected_count > len(original) // CORRUPTION_STRIDE_BYTES


def test_newer_checkpoint_format_is_rejected():
    CHECKPOINT_PATH.parent.mkdir()
    with zipfile.ZipFile(CHECKPOINT_PATH, "w") as archive:
        archive.writestr("version", "999")
    with pytest.raises(fedopt.CheckpointError, match="format 999, which needs a newer"):
        run_and_format(SQL, parse_rows("a@1=1"), checkpoint="state")


def test_concurrent_run_in_the_same_checkpoint_directory_is_rejected():
    with run_in_background(SQL, fedopt.Inlet(), checkpoint="state") as run:
        run.wait_until(CHECKPOINT_PATH.exists)
        with pytest.raises(fedopt.CheckpointError, match="Another run is using"):
            run_and_format(SQL, iter(parse_rows("a@1=1")), checkpoint="state")


def test_changed_in_memory_input_is_rejected():
    def run_until_first_batch(rows):
        result = fedopt.optimize(SQL, {"t": rows}, batch_rows=1).execute(checkpoint="state")
        for _ in result:
            result.stop()

    rows = parse_rows(" ".join(f"a@{second}=1" for second in range(1_000)))
    run_until_first_batch(rows)
    for changed_rows in (rows[1:], [rows[0], *rows[2:]], rows[:3]):
        with pytest.raises(fedopt.InputError, match=r"has changed|fewer rows"):
            run_until_first_batch(changed_rows)


def test_different_tailed_file_is_rejected():
    append_rows("a.jsonl", "a@1=1")
    append_rows("b.jsonl", "b@1=1")
    with run_in_background(build_tailing_query("a.jsonl"), checkpoint="state") as run:
        run.wait_for_input_rows(1)
    with pytest.raises(fedopt.InputError, match="is not the input"):
        run_and_format(build_tailing_query("b.jsonl"), checkpoint="state")
