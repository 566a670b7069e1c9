"""A query that fails does not affect the other queries of its runtime."""

import numpy as np
import pyarrow as pa
import pytest
from support.changelogs import accumulate_changes
from support.live_runs import TUMBLING_SUMS_SQL, declare_table, parse_rows
from support.multi_query_runs import ORDERED_EVENTS, QueryCollector, build_hop_query, run_standalone
from support.oracle import assert_tables_equal, run_oracle, to_sorted_rows

import fedopt


@pytest.mark.parametrize("placement", ["spe", "db"])
def test_operator_and_sink_errors_fail_only_their_query(placement, caplog):
    runtime = fedopt.Runtime({"t": ORDERED_EVENTS}, placement=placement, batch_rows=100)
    healthy = QueryCollector(runtime, build_hop_query("sum(v)", 10, 20, "WHERE k > 0"))
    integer_overflow = runtime.add(build_hop_query("sum(v + 9223372036854775807)", 10, 20, "WHERE k > 0"))
    decimal_overflow = runtime.add(build_hop_query("sum((x * 1e35)::DECIMAL(38, 0))", 10, 20, "WHERE k > 0"))
    failing_sink = runtime.add(healthy.sql, sink=lambda batch: 1 / 0, name="dividing")
    runtime.run()
    assert_tables_equal(healthy.table, run_oracle(healthy.sql, {"t": ORDERED_EVENTS}))
    assert [query.state for query in runtime.queries] == ["finished", "failed", "failed", "failed"]
    assert "overflow" in str(integer_overflow.error).lower()
    assert isinstance(decimal_overflow.error, fedopt.ExecutionError)
    assert isinstance(failing_sink.error, ZeroDivisionError)
    assert "dividing failed: division by zero" in caplog.text


@pytest.mark.usefixtures("working_directory")
@pytest.mark.parametrize("has_rejects", [False, True])
@pytest.mark.parametrize("batch_rows", [1, 100])
def test_bad_row_affects_only_the_queries_that_read_its_bad_value(has_rejects, batch_rows):
    rows = parse_rows("a@1=1 a@11=2 b@12=4 a@21=8 b@22=16 a@31=32 a@41=64")
    rows[2]["ts"] = None
    rows[4] |= {"v": "x", "w": "y"}
    rows[5]["w"] = "z"
    table_options = {"rejects": "r.jsonl"} if has_rejects else {}
    declaration = declare_table(**table_options).replace("v INT", "v INT, w INT")
    filtered_sums_sql = TUMBLING_SUMS_SQL.replace("TUMBLE(t,", "TUMBLE((FROM t WHERE k = 'a'),")
    reads_bad_value = {
        TUMBLING_SUMS_SQL: True,
        filtered_sums_sql: True,
        filtered_sums_sql.replace("sum(v)", "count(*)"): False,
        "SELECT k FROM t": False,
        "SELECT w FROM t": True,
    }
    runtime = fedopt.Runtime({"t": iter(rows)}, batch_rows=batch_rows)
    collectors = {sql: QueryCollector(runtime, declaration + sql) for sql in reads_bad_value}
    runtime.run()
    for sql, collector in collectors.items():
        expected_batches, expected_error = run_standalone(collector.sql, {"t": iter(rows)})
        expected = pa.Table.from_batches(expected_batches, collector.query.schema)
        assert to_sorted_rows(collector.table) == to_sorted_rows(expected), sql
        assert str(collector.query.error) == str(expected_error)
        assert bool(collector.query.error) == (reads_bad_value[sql] and not has_rejects), sql


def test_bad_value_in_a_table_fails_only_the_query_that_reads_its_column():
    names = [{"k": 0, "size": "1"}, {"k": 1, "size": "big"}]
    runtime = fedopt.Runtime({"t": ORDERED_EVENTS, "names": names})
    sql_template = "CREATE TABLE names (k BIGINT, size INT); SELECT {} FROM t JOIN names USING (k)"
    healthy = QueryCollector(runtime, sql_template.format("v"))
    failing = runtime.add(sql_template.format("size"))
    runtime.run()
    assert (len(healthy.table), healthy.query.error) == (4_000, None)
    assert "column size: cannot read 'big'" in str(failing.error)


def test_wrong_provisional_type_fails_only_the_query_that_reads_its_column():
    with fedopt.Inlet() as inlet:
        inlet.push({"a": 1, "b": None})
        runtime = fedopt.Runtime({"t": inlet})
        healthy = QueryCollector(runtime, "SELECT a FROM t")
        failing = runtime.add("SELECT b FROM t")
        inlet.push([{"a": 2, "b": 5}, {"a": 3, "b": 6}])
    runtime.run()
    assert healthy.table["a"].to_pylist() == [1, 2, 3]
    assert "row 2, column b: the first rows did not show" in str(failing.error)


def test_memory_limit_fails_the_query_with_the_largest_state():
    inputs = {"t": pa.table({"k": np.arange(400_000)})}
    runtime = fedopt.Runtime(inputs, changes=True, memory_limit="4MB", batch_rows=10_000, placement="spe")
    small_state = QueryCollector(runtime, "SELECT max(k) FROM t")
    large_state = runtime.add("SELECT k, count(*) FROM t GROUP BY k")
    runtime.run()
    assert accumulate_changes(small_state.batches) == [("399999",)]
    assert "memory limit" in str(large_state.error)


@pytest.mark.parametrize("is_unbounded", [False, True])
@pytest.mark.parametrize("query_order", [["healthy", "failing"], ["failing", "healthy"]])
def test_table_load_error_does_not_end_the_stream_of_another_query(query_order, is_unbounded):
    healthy_sql = "CREATE TABLE t (WATERMARK FOR ts AS ts); SELECT v FROM TUMBLE(t, ts, INTERVAL 1 SECOND)"
    sql_by_name = {
        "healthy": healthy_sql,
        "failing": healthy_sql + " JOIN (SELECT name::BIGINT AS v FROM names) USING (v)",
    }
    table = pa.table({"ts": pa.array(range(1_000), pa.timestamp("s")), "v": range(1_000)})
    inputs = {
        "t": iter(table.to_batches()) if is_unbounded else table,
        "names": pa.table({"name": ["no number"]}),
    }
    runtime = fedopt.Runtime(inputs, batch_rows=10)
    queries = {name: runtime.add(sql_by_name[name]) for name in query_order}
    runtime.run()
    assert (queries["healthy"].state, queries["healthy"].stats.output_rows) == ("finished", 1_000)
    assert "no number" in str(queries["failing"].error)
