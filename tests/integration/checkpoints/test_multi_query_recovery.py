"""The queries of one runtime share a checkpoint. A query that leaves the set gets a detached savepoint."""

from pathlib import Path

import pytest
from support.checkpoint_runs import append_rows, read_results
from support.live_runs import TUMBLING_SUMS_SQL, declare_table, wait_until
from support.multi_query_runs import run_runtime_in_background, wait_for_source_offset

import fedopt

pytestmark = pytest.mark.usefixtures("working_directory")
DECLARATION = declare_table(path="in.jsonl", follow="true")
MACRO_SUMS_SQL = TUMBLING_SUMS_SQL.replace("sum(v)", "sum(f(v))")
QUERIES = {
    "sums": DECLARATION + TUMBLING_SUMS_SQL,
    "doubled": DECLARATION + "CREATE MACRO f(v) AS 2 * v;" + MACRO_SUMS_SQL,
    "tripled": DECLARATION + "CREATE MACRO f(v) AS 3 * v;" + MACRO_SUMS_SQL,
    "validated": DECLARATION + TUMBLING_SUMS_SQL.replace("sum(v)", "sum(validate_value(v))"),
}
FIRST_ROWS = "a@1=1 a@11=2"
SECOND_ROWS = "a@12=4 a@21=8 a@31=16"
EXPECTED_SUMS = "a@10=1 a@20=6 a@30=8"


def create_runtime(checkpoint="state", invalid_value=None):
    """Return a runtime whose UDF `validate_value` fails on `invalid_value`."""

    def validate_value(value: int) -> int:
        if value == invalid_value:
            raise ValueError(f"value {value} is invalid.")
        return value

    return fedopt.Runtime(checkpoint=checkpoint, functions=[validate_value], latency=0.02)


def run_queries(names, rows_text="", *, before_stop=None, uses_names=True, **runtime_options):
    """Append `rows_text` to the input, and run the queries `names` until it is read. Return them by name.

    Each query writes to `NAME.csv`. `before_stop` is called with the queries while the runtime still runs.
    Without `uses_names`, the runtime generates the names that the checkpoint stores.
    """
    append_rows("in.jsonl", rows_text)
    runtime = create_runtime(**runtime_options)
    queries = {
        name: runtime.add(QUERIES[name], sink=f"{name}.csv", name=name if uses_names else None)
        for name in names
    }
    with run_runtime_in_background(runtime):
        wait_for_source_offset(runtime, Path("in.jsonl").read_text().count("\n"))
        if before_stop:
            before_stop(queries)
    return queries


def test_queries_resume_in_any_order_with_separate_macros():
    run_queries(["sums", "doubled", "tripled"], FIRST_ROWS)
    run_queries(["tripled", "sums", "doubled"], SECOND_ROWS)
    assert read_results("sums.csv") == EXPECTED_SUMS
    assert read_results("doubled.csv") == "a@10=2 a@20=12 a@30=16"
    assert read_results("tripled.csv") == "a@10=3 a@20=18 a@30=24"


def test_query_added_at_a_restart_emits_only_complete_windows():
    run_queries(["sums"], FIRST_ROWS)
    run_queries(["sums", "doubled"], SECOND_ROWS)
    assert read_results("sums.csv") == EXPECTED_SUMS
    assert read_results("doubled.csv") == "a@30=16"


@pytest.mark.parametrize(
    "expected_states",
    [{"sums": "stopped"}, {"sums": "stopped", "validated": "failed"}],
    ids=["omitted", "failed"],
)
def test_omitted_or_failed_query_resumes_from_its_savepoint(expected_states):
    run_queries(["sums", "validated"], FIRST_ROWS)
    queries = run_queries(list(expected_states), SECOND_ROWS, invalid_value=4)
    assert {name: query.state for name, query in queries.items()} == expected_states
    queries = run_queries(["sums", "validated"])
    assert "aside-validated" in str(queries["validated"].error)
    run_queries(["validated"], checkpoint="state/aside-validated")
    assert read_results("validated.csv") == read_results("sums.csv") == EXPECTED_SUMS


def test_cancelled_query_leaves_no_savepoint():
    def cancel_doubled(queries):
        wait_until(lambda: queries["doubled"].stats.output_rows)
        queries["doubled"].cancel()

    run_queries(["sums", "doubled"], FIRST_ROWS, before_stop=cancel_doubled)
    run_queries(["sums"], SECOND_ROWS)
    assert read_results("sums.csv") == EXPECTED_SUMS
    assert read_results("doubled.csv") == "a@10=2"
    assert not list(Path("state").glob("aside*"))


def test_changed_query_under_a_stored_name_is_rejected():
    run_queries(["sums", "doubled"], FIRST_ROWS)
    runtime = create_runtime()
    runtime.add(QUERIES["sums"], sink="sums.csv", name="sums")
    runtime.add(QUERIES["tripled"], sink="doubled.csv", name="doubled")
    with pytest.raises(fedopt.CheckpointError, match="doubled is another query"):
        runtime.run()
    assert read_results("doubled.csv") == "a@10=2"


def test_queries_that_reuse_a_generated_name_get_separate_savepoints():
    run_queries(["tripled", "sums", "doubled"], FIRST_ROWS, uses_names=False)
    run_queries(["sums", "doubled"], "a@12=4", uses_names=False)
    run_queries(["sums", "doubled"], "a@21=8", uses_names=False)
    run_queries(["doubled"], "a@31=16", uses_names=False)
    run_queries(["sums"], checkpoint="state/aside-query_1-2")
    run_queries(["tripled"], checkpoint="state/aside-query_1")
    assert read_results("sums.csv") == EXPECTED_SUMS
    assert read_results("tripled.csv") == "a@10=3 a@20=18 a@30=24"


@pytest.mark.parametrize("added_name", ["doubled", "tripled"])
def test_added_query_cannot_overwrite_the_output_of_a_detached_query(added_name):
    run_queries(["sums", "doubled"], FIRST_ROWS)
    runtime = create_runtime()
    runtime.add(QUERIES["sums"], sink="sums.csv")
    with run_runtime_in_background(runtime):
        added_query = runtime.add(QUERIES[added_name], sink="doubled.csv")
        assert "aside-doubled" in str(added_query.error)
    assert read_results("doubled.csv") == "a@10=2"


def test_cancellation_during_the_final_checkpoint_does_not_detach_other_queries():
    def cancel_and_stop(batch):
        cancelled_query.cancel()
        runtime.stop()

    append_rows("in.jsonl", FIRST_ROWS)
    runtime = create_runtime()
    stopped_query = runtime.add(QUERIES["sums"], sink="sums.csv", name="sums")
    cancelled_query = runtime.add(QUERIES["doubled"], sink=cancel_and_stop)
    runtime.run()
    assert (stopped_query.state, cancelled_query.state) == ("stopped", "cancelled")
    assert not list(Path("state").glob("aside-*"))
    run_queries(["sums"], SECOND_ROWS)
    assert read_results("sums.csv") == EXPECTED_SUMS
