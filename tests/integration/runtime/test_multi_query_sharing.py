"""Queries in one runtime share scans and operators, and the sharing changes no result."""

import os
import time
from collections import Counter

import pyarrow as pa
import pytest
from support.live_runs import TUMBLING_SUMS_SQL, declare_table, parse_rows
from support.multi_query_runs import (
    ORDERED_EVENTS,
    QueryCollector,
    build_hop_query,
    build_hopping_sums_query,
    check_generated_query_set,
    run_standalone,
)
from support.oracle import assert_tables_equal, run_oracle, to_sorted_rows

import fedopt

SEEDS = range(int(os.environ.get("FEDOPT_TEST_QUERIES", "40")))
INPUTS = {"t": ORDERED_EVENTS}


def count_operator_types(operator_names):
    """Return a `Counter` of the prefixes of `operator_names`, such as `scan` for `scan_1`."""
    return Counter(name.partition("_")[0] for name in operator_names)


def run_and_count_operators(queries, inputs=INPUTS, **options):
    """Assert that `queries` match the oracle in one runtime. Return how many operators of each type ran."""
    runtime = fedopt.Runtime(inputs, **options)
    collectors = [QueryCollector(runtime, sql) for sql in queries]
    stats = runtime.run()
    for collector in collectors:
        assert (collector.query.state, collector.query.error) == ("finished", None)
        assert_tables_equal(collector.table, run_oracle(collector.sql, inputs), collector.sql)
    return count_operator_types(stats.operators)


@pytest.mark.parametrize("seed", SEEDS)
def test_generated_query_set_matches_oracle(seed, names_database):
    check_generated_query_set(seed, names_database)


def test_hopping_windows_of_different_sizes_share_scan_filter_and_slices():
    aggregates = ("sum(v)", "avg(x)")
    queries = [
        build_hop_query(aggregates[index % 2], 10, 10 * index, "WHERE v > 1") for index in range(2, 14)
    ]
    counts = run_and_count_operators(queries, placement="spe")
    assert (counts["scan"], counts["filter"], counts["slice"], counts["combine"]) == (1, 1, 1, 12)


def test_aggregates_of_different_expressions_share_slices():
    queries = [build_hop_query(aggregate, 10, 30) for aggregate in ("max(x * 2)", "sum(x + 1)")]
    assert run_and_count_operators(queries, placement="spe")["slice"] == 1


def test_different_slides_over_bounded_input_share_slices_only_if_cheaper():
    queries = [
        build_hop_query("sum(v)", slide, size) for slide, size in ((20, 60), (30, 90), (50, 50), (70, 70))
    ]
    statistics = {"t": {"rows": 1e9, "rows_per_second": 1e5}}
    assert run_and_count_operators(queries, placement="spe", statistics=statistics)["slice"] == 1

    # The common slice of these two queries would be one millisecond long.
    unaligned_sql = queries[0].replace("20 SECONDS", "20001 MILLISECONDS")
    unaligned_sql = unaligned_sql.replace("60 SECONDS", "60003 MILLISECONDS")
    statistics = {"t": {"rows": 1e9, "rows_per_second": 1e5, "distinct": {"k": 1e4}}}
    counts = run_and_count_operators([queries[0], unaligned_sql], placement="spe", statistics=statistics)
    assert counts["slice"] == 2


def test_hopping_windows_in_duckdb_combine_every_shared_finer_slice():
    statistics = {"t": {"rows": 1e9, "rows_per_second": 1e6}}
    runtime = fedopt.Runtime(INPUTS, placement="db", statistics=statistics)
    collectors = [
        QueryCollector(runtime, build_hop_query("sum(v)", slide, size))
        for slide, size in ((2, 100), (3, 150), (5, 5), (7, 7))
    ]
    step_names = [name for operator in runtime.explain().operators for name in operator.steps]
    assert count_operator_types(step_names)["slice"] == 1
    runtime.run()
    for collector in collectors:
        assert_tables_equal(collector.table, run_oracle(collector.sql, INPUTS))


def test_common_predicates_are_evaluated_once():
    conditions = ["k = 1 AND v > 2 AND x > 5", "x < 9 AND v > 2 AND k = 1", "v > 2"]
    queries = [f"SELECT x FROM t WHERE {condition}" for condition in conditions]
    runtime = fedopt.Runtime(INPUTS, placement="spe")
    for sql in queries:
        runtime.add(sql)
    predicates = []
    for operator in runtime.explain().operators:
        predicates += [description for name, description in operator.steps.items() if "filter" in name]
    assert predicates == ["v > 2", "k = 1", "x > 5", "x < 9"]
    run_and_count_operators(queries)


def test_common_predicate_that_can_fail_is_evaluated_after_its_guard():
    guards = ("v > 0", "v <> 0", "v = 5")
    run_and_count_operators([f"SELECT x FROM t WHERE {guard} AND ln(v) > 1" for guard in guards])


def test_lookup_joins_for_different_columns_are_merged():
    names = pa.table({"k": [0, 1], "name": ["a", "b"], "size": [5, 6]})
    view = "CREATE VIEW u AS FROM t JOIN names USING (k);"
    queries = [
        view + build_hop_query(aggregate, 10, 20).replace("(t,", "(u,")
        for aggregate in ("max(name)", "sum(size)", "sum(v)")
    ]
    counts = run_and_count_operators(queries, INPUTS | {"names": names}, placement="spe")
    assert (counts["lookup"], counts["table"]) == (1, 1)


def test_slices_are_shared_only_between_queries_with_the_same_late_rows():
    rows = parse_rows("a@1=1 a@7=2 a@3=4 a@12=8 a@6=16 a@11=32 a@40=64")
    declaration = declare_table()
    delayed_declaration = declaration.replace("AS ts)", "AS ts - INTERVAL 9 SECONDS)")
    queries = [
        declaration + TUMBLING_SUMS_SQL,
        declaration + build_hopping_sums_query(10, 20),
        declaration + build_hopping_sums_query(10, 30),
        declaration + build_hopping_sums_query(5, 20),
        delayed_declaration + build_hopping_sums_query(10, 20),
    ]
    runtime = fedopt.Runtime({"t": iter(rows)}, placement="spe", statistics={"t": {"rows_per_second": 1e6}})
    collectors = [QueryCollector(runtime, sql) for sql in queries]
    counts = count_operator_types(runtime.run().operators)
    for collector in collectors:
        expected_batches, _ = run_standalone(collector.sql, {"t": iter(rows)})
        assert to_sorted_rows(collector.table) == to_sorted_rows(pa.Table.from_batches(expected_batches))
    assert [collector.query.stats.late_rows for collector in collectors] == [1, 1, 1, 2, 0]
    assert (counts["scan"], counts["slice"]) == (3, 3)


def test_cost_counts_shared_operators_once():
    def estimate_utilization(query_count):
        runtime = fedopt.Runtime(INPUTS, rates={"t": 1e8}, statistics={"t": {"rows_per_second": 1e6}})
        for index in range(query_count):
            runtime.add(build_hop_query("sum(v)", 10, 20 + 10 * index))
        return runtime.cost.utilization

    single_query_utilization = estimate_utilization(1)
    assert single_query_utilization < estimate_utilization(10) < 2 * single_query_utilization


def test_infeasible_query_set_is_reported(caplog):
    runtime = fedopt.Runtime(INPUTS, rates={"t": 5e6}, workers=1)
    queries = [f"SELECT x * {factor} FROM t WHERE x * {factor} > 1" for factor in range(40)]
    runtime.add(queries[0])
    assert runtime.cost.feasible
    for sql in queries[1:]:
        runtime.add(sql)
    assert "FALLS BEHIND" in str(runtime.explain())
    runtime.run()
    assert "The 40 queries together are predicted to fall behind" in caplog.text


def test_backlog_of_a_slow_query_loses_no_row_and_shows_in_latency_stats():
    def delay_batch(value: pa.Int64Array) -> pa.Int64Array:
        time.sleep(0.02)  # The elapsed time creates the backlog.
        return value

    queries = [
        build_hop_query("sum(v)", 10, 20, "WHERE delay_batch(v) > 1"),
        build_hop_query("sum(v)", 10, 20),
    ]
    runtime = fedopt.Runtime(INPUTS, functions=[delay_batch], rates={"t": 20_000}, paced=True, latency=0.002)
    collectors = [QueryCollector(runtime, sql) for sql in queries]
    runtime.run()
    for collector in collectors:
        assert_tables_equal(collector.table, run_oracle(collector.sql.replace("delay_batch", ""), INPUTS))
        response = collector.query.stats.response
        slowdown = collector.query.stats.slowdown
        assert response.count == slowdown.count == len(collector.table)
        assert 0 < response.percentile(50) <= response.max
        assert 0 < slowdown.mean <= slowdown.max <= slowdown.l2


@pytest.mark.parametrize(("policy", "expected"), [("rr", ["costly", "cheap"]), ("bsd", ["cheap", "costly"])])
def test_scheduling_policy_determines_the_order_of_queries(policy, expected):
    inlet = fedopt.Inlet()
    inlet.push({"s": "a"})
    output_order = []
    runtime = fedopt.Runtime({"t": inlet}, policy=policy, workers=1, rates={"t": 1e5})
    runtime.add("SELECT md5(s) FROM t", sink=lambda _: output_order.append("costly"))
    runtime.add("SELECT s IS NULL FROM t", sink=lambda _: output_order.append("cheap"))
    inlet.close()
    runtime.run()
    assert output_order == expected
