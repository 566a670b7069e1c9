"""Queries with an eddy: any route gives the result of the written order, and raises no additional error."""

import json
import os
import threading
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from support.changelogs import accumulate_changes
from support.datasets import NAMES_TABLE, generate_events
from support.live_runs import wait_until
from support.oracle import assert_tables_equal, run_oracle, to_sorted_rows

import fedopt
from fedopt.engines.eddy.spec import ROUTINGS

SEEDS = range(int(os.environ.get("FEDOPT_TEST_QUERIES", "60")))
STREAM_NAMES = "abcd"
PREDICATE_TEMPLATES = [
    "{0}.x > -3",
    "{0}.k <> 2",
    "{0}.s LIKE '%a%' OR {0}.b",
    "{0}.k > 0 AND ln({0}.k) < 1",
    "{0}.n < 100 AND {0}.n * {0}.n * {0}.n <> 8",
    "{0}.id % 7 <> {1}.id % 5",
    "abs({0}.x) + 1 > {1}.x OR {1}.x IS NULL",
    "{0}.k IN (SELECT k FROM names)",
]
LOOKUP_TEMPLATES = [
    "JOIN names {table} ON {table}.k = {stream}.k",
    "JOIN names {table} ON {table}.k = {stream}.id % 3 AND {table}.name <> {stream}.s",
    "LEFT JOIN names {table} ON {table}.k = {stream}.k",
    "SEMI JOIN names {table} ON {table}.k = {stream}.id % 2",
    "ANTI JOIN names {table} ON {table}.k = {stream}.n",
]
JOIN_CONDITION_TEMPLATES = [
    "{0}.k = {1}.k",
    "{0}.id = {1}.id",
    "{0}.s = {1}.s AND {0}.b = {2}.b",
    "{0}.id % 9 = {1}.id % 11",
]
INDEXES = np.arange(40_000)
NUMBERS = pa.table({"n": INDEXES, "a": INDEXES * 7 % 100, "b": INDEXES * 13 % 101})


def list_eddies(plan):
    return [operator for operator in plan.operators if operator.routing]


def draw_join_query(random, stream_count):
    """Return a query that joins `stream_count` streams, with random lookup joins and predicates."""

    def choose_one(choices):
        return choices[random.integers(len(choices))]

    streams = STREAM_NAMES[:stream_count]
    columns = [f"{stream}.id AS {stream}_id" for stream in streams]
    joins = []
    for index, stream in enumerate(streams):
        earlier_streams = streams[:index]
        if earlier_streams:
            template = choose_one(JOIN_CONDITION_TEMPLATES)
            condition = template.format(stream, choose_one(earlier_streams), choose_one(earlier_streams))
            joins.append(f"JOIN {stream} ON {condition}")
        for lookup_index in range(random.integers(4 if stream_count == 1 else 2)):
            table = f"n{stream}{lookup_index}"
            lookup = choose_one(LOOKUP_TEMPLATES).format(stream=stream, table=table)
            joins.append(lookup)
            if not lookup.startswith(("SEMI", "ANTI")):
                columns.append(f"{table}.name AS {table}")
    predicates = []
    for _ in range(random.integers(1, 4)):
        template = choose_one(PREDICATE_TEMPLATES)
        predicates.append(f"({template.format(choose_one(streams), choose_one(streams))})")
    return (
        f"SELECT {', '.join(columns)}, a.x * 2 AS y FROM a {' '.join(joins)} WHERE {' AND '.join(predicates)}"
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_generated_query_matches_oracle_across_restarts(seed, names_database, tmp_path):
    random = np.random.default_rng(seed)
    stream_count = 1 + seed % 4
    sql = draw_join_query(random, stream_count)
    inputs = {name: generate_events(random, 40) for name in STREAM_NAMES[:stream_count]}
    expected = to_sorted_rows(run_oracle(sql, inputs | {"names": NAMES_TABLE}))
    for routing in ("rank", ROUTINGS[1 + seed % 3]):
        options = {"routing": routing, "batch_rows": int(random.choice([3, 11])), "changes": True}
        plan = fedopt.optimize(sql, inputs, database=names_database, **options)
        checkpoint_directory = tmp_path / routing
        batches = []
        for _ in range(2):
            result = plan.execute(checkpoint=checkpoint_directory)
            for batch in result:
                batches.append(batch)
                result.stop()
        batches += plan.execute(checkpoint=checkpoint_directory)
        assert accumulate_changes(batches) == expected, f"{sql}\n{plan}"


def test_generated_queries_cover_every_step_type(names_database):
    query_counts = Counter()
    for seed in range(18):
        random = np.random.default_rng(seed)
        sql = draw_join_query(random, 1 + seed % 4)
        inputs = dict.fromkeys(STREAM_NAMES, generate_events(random, 9))
        plan = fedopt.optimize(sql, inputs, database=names_database, routing="rank", changes=True)
        query_counts.update({name.partition("_")[0] for eddy in list_eddies(plan) for name in eddy.steps})
    for step_type in ("filter", "lookup", "project", "join"):
        assert query_counts[step_type] >= 4, step_type


def is_small(value: pa.Int64Array) -> pa.BooleanArray:
    return pc.less(value, 5)


def is_large(value: pa.Int64Array) -> pa.BooleanArray:
    return pc.greater(value, 5)


def test_optimizer_inserts_an_eddy_only_if_order_matters_and_estimates_are_unreliable():
    def has_eddy(condition, *, is_unbounded=False, **options):
        inputs = {"t": iter([NUMBERS]) if is_unbounded else NUMBERS, "u": NUMBERS.select(["n"])}
        sql = f"SELECT n FROM t WHERE {condition}"
        return bool(list_eddies(fedopt.optimize(sql, inputs, functions=[is_small, is_large], **options)))

    two_udfs = "is_large(a) AND is_small(b)"
    two_lookups = "a IN (FROM u) AND b IN (FROM u)"
    assert has_eddy(two_udfs)
    assert has_eddy(two_lookups, is_unbounded=True)
    assert not has_eddy(two_lookups)
    assert not has_eddy("a > 5 AND is_small(b)")
    assert not has_eddy("a > 5 AND b < 5", is_unbounded=True)
    assert not has_eddy(f"{two_udfs} AND random() < 0.5")
    assert not has_eddy(two_udfs, routing="fixed")
    assert not has_eddy(two_udfs, placement="db")


def test_row_order_is_preserved_and_analyze_reports_the_routes():
    sql = "SELECT n FROM t WHERE a > 4 AND b < 2"
    plan = fedopt.optimize(sql, {"t": NUMBERS}, routing="rank", batch_rows=4_000)
    expected = NUMBERS.filter((pc.field("a") > 4) & (pc.field("b") < 2)).select(["n"])
    assert plan.execute().to_arrow_table() == expected

    analysis = plan.analyze()
    (eddy,) = list_eddies(analysis)
    assert sum(route.share for route in eddy.routes) == pytest.approx(1)
    assert "filter_1 is an eddy, which orders its steps as it runs (rank). It took:" in str(analysis)
    assert "scan_1 → (b < 2) → (a > 4)" in str(analysis)
    assert "(b &lt; 2) → (a &gt; 4)" in analysis.to_html()
    assert json.loads(analysis.to_json())["operators"][-1]["routes"][0]["share"] == eddy.routes[0].share


@pytest.mark.parametrize("routing", ROUTINGS)
def test_eddy_raises_only_the_errors_of_the_written_order(routing):
    def has_large_inverse(value: int) -> bool:
        return 100 // (value - 3) > 30

    def plan_query(sql, data, routing):
        inputs = {"t": data, "u": pa.table({"n": [0, 1, 2, 4, 5, 6, 50]})}
        functions = [has_large_inverse, is_large]
        return fedopt.optimize(sql, inputs, routing=routing, functions=functions, batch_rows=3_000)

    for guard in ("a IN (FROM u)", "is_large(a)", "a <> 3"):
        sql = f"SELECT n FROM t WHERE {guard} AND has_large_inverse(a)"
        eddy_plan = plan_query(sql, iter([NUMBERS]), routing)
        fixed_plan = plan_query(sql, iter([NUMBERS]), "fixed")
        assert list_eddies(eddy_plan)
        assert_tables_equal(eddy_plan.execute().to_arrow_table(), fixed_plan.execute().to_arrow_table())
    with pytest.raises(fedopt.ExecutionError, match="has_large_inverse failed with ZeroDivisionError"):
        plan_query("FROM t WHERE is_large(b) AND has_large_inverse(a)", NUMBERS, routing).execute().run()


def test_udf_never_receives_rows_that_a_preceding_builtin_predicate_excludes():
    batch_minimums = []

    def record_minimum(value: pa.Int64Array) -> pa.BooleanArray:
        batch_minimums.append(pc.min(value).as_py())
        return is_small(value)

    sql = "SELECT n FROM t WHERE a > 0 AND record_minimum(a)"
    plan = fedopt.optimize(sql, {"t": NUMBERS}, functions=[record_minimum], routing="naive", batch_rows=1_000)
    plan.execute().run()
    assert min(batch_minimums) == 1


@pytest.mark.parametrize(("first_key", "expected_row_count"), [(None, 4_000), (0, 4_001)])
def test_delayed_input_does_not_make_its_join_appear_selective(first_key, expected_row_count):
    keys = np.arange(20_000)
    delayed_inlet = fedopt.Inlet()
    delayed_inlet.push(pa.table({"a": pa.array([first_key], pa.int64())}))
    inputs = {
        "r": delayed_inlet,
        "s": iter(pa.table({"a": keys, "b": keys}).to_batches(500)),
        "t": pa.table({"b": keys[::5]}),
    }
    sql = "SELECT r.a FROM r JOIN s ON r.a = s.a JOIN t ON s.b = t.b"
    plan = fedopt.optimize(sql, inputs, routing="rank", changes=True, batch_rows=500, latency=0.002)
    result = plan.execute()

    def push_after_other_inputs():
        with delayed_inlet:
            wait_until(lambda: result.stats.input_rows > 24_000)
            delayed_inlet.push(pa.table({"a": keys}))

    threading.Thread(target=push_after_other_inputs).start()
    assert len(result.to_arrow_table()) == expected_row_count

    # A route is the name of an input, followed by the names of the steps that its rows have passed.
    (route_counts,) = [stats.routes for stats in result.stats.operators.values() if stats.routes]
    (delayed_input_name,) = [
        route[0] for route, row_count in route_counts.items() if len(route) == 1 and row_count == 20_001
    ]
    two_step_row_count = sum(
        row_count
        for route, row_count in route_counts.items()
        if route[0] == delayed_input_name and len(route) == 3
    )
    # If the rows of s had been routed to r first, every row of r would match one and continue to t.
    assert two_step_row_count < 6_000
