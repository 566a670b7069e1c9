"""Adding and cancelling the queries of a runtime, before and while it runs."""

import pytest
from support.changelogs import accumulate_changes
from support.live_runs import TIMEOUT_SECONDS, TUMBLING_SUMS_SQL, declare_table, parse_rows, wait_until
from support.multi_query_runs import (
    ORDERED_EVENTS,
    QueryCollector,
    build_hop_query,
    build_hopping_sums_query,
    run_runtime_in_background,
)
from support.oracle import assert_tables_equal, run_oracle

import fedopt

DECLARATION = declare_table()
PROJECTION_SQL = "SELECT v AS until, k, v FROM t"


@pytest.fixture
def inlet():
    """An open `Inlet` with one row, from which the planner infers the schema."""
    inlet = fedopt.Inlet()
    inlet.push(parse_rows("a@1=1"))
    return inlet


@pytest.mark.parametrize("placement", ["spe", "db"])
def test_queries_are_added_and_cancelled_while_the_runtime_runs(inlet, placement):
    runtime = fedopt.Runtime({"t": inlet}, latency=0.01, placement=placement)
    short_hop = QueryCollector(runtime, DECLARATION + build_hopping_sums_query(10, 20))
    with run_runtime_in_background(runtime):
        inlet.push(parse_rows("a@11=2"))
        short_hop.wait_for_results("a@10=1")
        long_hop = QueryCollector(runtime, DECLARATION + build_hopping_sums_query(10, 30))
        tumble = QueryCollector(runtime, DECLARATION + TUMBLING_SUMS_SQL.replace("sum", "max"))
        projection = QueryCollector(runtime, PROJECTION_SQL)
        assert long_hop.query.state == "running"
        assert projection.formatted_results == ""
        shared_operators = long_hop.query.stats.operators.keys() & short_hop.query.stats.operators.keys()
        assert shared_operators == {"scan_1", "slice_1"}

        inlet.push(parse_rows("a@12=4 a@21=8 a@31=16"))
        short_hop.wait_for_results("a@10=1 a@20=7 a@30=14")
        short_hop.query.cancel()
        inlet.push(parse_rows("a@41=32 a@51=64"))
        long_hop.wait_for_results("a@50=56")  # Windows that started before the query are skipped.
        tumble.wait_for_results("a@30=8 a@40=16 a@50=32")
        projection.wait_for_results("a@4=4 a@8=8 a@16=16 a@32=32 a@64=64")
    assert short_hop.formatted_results == "a@10=1 a@20=7 a@30=14"
    assert (short_hop.query.state, long_hop.query.state) == ("cancelled", "stopped")


def test_added_query_never_evaluates_an_incomplete_window(inlet):
    runtime = fedopt.Runtime({"t": inlet}, latency=0.01)
    projection = QueryCollector(runtime, DECLARATION + PROJECTION_SQL)
    with run_runtime_in_background(runtime):
        projection.wait_for_results("a@1=1")
        collectors = []
        for aggregate in ("sum(v)", "median(v) * 2"):
            checked_aggregate = f"CASE WHEN count(*) = 2 THEN {aggregate} ELSE error('incomplete window') END"
            sql = DECLARATION + TUMBLING_SUMS_SQL.replace("sum(v)", checked_aggregate)
            collectors.append(QueryCollector(runtime, sql))
        inlet.push(parse_rows("a@2=2 a@11=4 a@12=8 a@21=1"))
        for collector in collectors:
            collector.wait_for_results("a@20=12")


@pytest.mark.parametrize(
    "subquery",
    [
        "SELECT a.ts, 1 AS n FROM t a JOIN t b"
        " ON a.k = b.k AND b.ts BETWEEN a.ts - INTERVAL 15 SECONDS AND a.ts",
        "SELECT ts, count(*) OVER (ORDER BY ts RANGE INTERVAL 15 SECONDS PRECEDING) AS n FROM t",
    ],
    ids=["interval_join", "over"],
)
def test_added_query_skips_windows_whose_lookback_precedes_its_start(subquery):
    sql = f"""{DECLARATION} SELECT 'a' AS k, epoch(window_end)::INT AS until, sum(n)::INT AS v
        FROM TUMBLE(({subquery}), ts, INTERVAL 10 SECONDS) GROUP BY window_end"""
    inlet = fedopt.Inlet()
    runtime = fedopt.Runtime({"t": inlet}, latency=0.02)
    initial = QueryCollector(runtime, sql)
    with run_runtime_in_background(runtime):
        inlet.push(parse_rows(" ".join(f"a@{second}=1" for second in range(13))))
        initial.wait_for_results("a@10=55")
        added = QueryCollector(runtime, sql)
        inlet.push(parse_rows(" ".join(f"a@{second}=1" for second in range(13, 42))))
        added.wait_for_results("a@40=160")


def test_source_stays_open_between_queries(inlet):
    runtime = fedopt.Runtime({"t": inlet}, latency=0.01)
    with run_runtime_in_background(runtime):
        first = QueryCollector(runtime, f"{DECLARATION} {PROJECTION_SQL} LIMIT 1")
        assert first.query.wait(TIMEOUT_SECONDS)
        second = QueryCollector(runtime, f"{DECLARATION} SELECT count(*) FROM t")
        inlet.push(parse_rows("a@2=2 a@3=4"))
        inlet.close()
        assert second.query.wait(TIMEOUT_SECONDS)
        assert "has ended" in str(runtime.add("FROM t").error)
    assert first.formatted_results == "a@1=1"
    assert accumulate_changes(second.batches) == [("2",)]


def test_query_added_from_a_sink_reads_bounded_input_from_the_start():
    runtime = fedopt.Runtime({"t": ORDERED_EVENTS}, batch_rows=50)
    sql = build_hop_query("sum(v)", 10, 20)
    collectors = []

    def replace_initial_query(batch):
        if not collectors:
            collectors.append(QueryCollector(runtime, sql))
            initial_query.cancel()

    initial_query = runtime.add(sql, sink=replace_initial_query)
    runtime.run()
    (replacement,) = collectors
    assert_tables_equal(replacement.table, run_oracle(sql, {"t": ORDERED_EVENTS}))
    assert initial_query.state == "cancelled"
    assert initial_query.stats.output_rows < len(replacement.table)


def test_cancellation_interrupts_a_long_running_operator():
    inlet = fedopt.Inlet()
    runtime = fedopt.Runtime({"t": ORDERED_EVENTS, "u": inlet})
    inlet.push({"n": 1})
    cross_join_query = runtime.add(
        "SELECT max(hash(a.x + b.x + c.x + d.x)) FROM TUMBLE(t, ts, INTERVAL 1 DAY) a, t b, t c, t d"
    )
    other = QueryCollector(runtime, "FROM u")
    with run_runtime_in_background(runtime):
        cross_join_query.cancel()
        inlet.push({"n": 2})
        wait_until(lambda: len(other.table) == 2)


def test_conflicting_declarations_of_an_input_are_rejected(working_directory):
    (working_directory / "a.csv").write_text("k,v\n1,2\n")
    runtime = fedopt.Runtime()
    runtime.add("CREATE TABLE t WITH (path = 'a.csv'); SELECT k FROM t")
    with pytest.raises(fedopt.OptionError, match="reads t with other options"):
        runtime.add("CREATE TABLE t WITH (path = 'b.csv'); FROM t")
    with pytest.raises(fedopt.OptionError, match="no column k of this type"):
        runtime.add("CREATE TABLE t (k VARCHAR); FROM t")
    with pytest.raises(fedopt.SqlError, match="nothing"):
        runtime.add("CREATE TABLE t (v DOUBLE); SELECT nothing FROM t")
    # The rejected query has not fixed the type of v.
    collector = QueryCollector(runtime, "CREATE TABLE T (v VARCHAR); SELECT k, v FROM T")
    runtime.run()
    assert collector.table.to_pylist() == [{"k": 1, "v": "2"}]
    assert [query.state for query in runtime.queries] == ["finished", "finished"]


@pytest.mark.usefixtures("working_directory")
def test_duplicate_name_duplicate_sink_and_use_after_the_run_are_rejected():
    runtime = fedopt.Runtime({"t": ORDERED_EVENTS})
    runtime.add("FROM t", name="a", sink="a.csv")
    with pytest.raises(fedopt.OptionError, match="already has a query a"):
        runtime.add("FROM t", name="a")
    with pytest.raises(fedopt.OutputError, match="output twice"):
        runtime.add("FROM t", sink="a.csv")
    runtime.run()
    with pytest.raises(fedopt.OptionError, match="run has ended"):
        runtime.add("FROM t")
    with pytest.raises(fedopt.OptionError, match="runs once"):
        runtime.run()


def test_unknown_policy_is_rejected():
    with pytest.raises(fedopt.OptionError, match="no policy 'fifo'"):
        fedopt.Runtime(policy="fifo")


def test_rate_of_an_unread_input_is_rejected():
    runtime = fedopt.Runtime({"t": ORDERED_EVENTS}, rates={"u": 5})
    runtime.add("FROM t")
    with pytest.raises(fedopt.OptionError, match="reads no input u"):
        runtime.run()
