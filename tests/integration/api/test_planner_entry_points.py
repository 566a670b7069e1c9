"""Every entry point plans a query alike, and only the arguments decide the plan."""

import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

import fedopt

DECLARATIONS = """
CREATE TABLE clicks (ts TIMESTAMP, page INT, visitor INT, WATERMARK FOR ts AS ts);
CREATE TABLE tags (page INT, tag TEXT);
CREATE TABLE staff (visitor INT);
"""
QUERIES = {
    "star_join": "SELECT tag FROM clicks JOIN tags USING (page) JOIN staff USING (visitor)",
    "hop": """SELECT window_end, page, count(*) FROM HOP(clicks, ts, INTERVAL 1 SECOND, INTERVAL 1 MINUTE)
        WHERE visitor > 3 GROUP BY ALL""",
    "median": """SELECT window_end, tag, median(visitor)
        FROM TUMBLE(clicks, ts, INTERVAL 1 MINUTE) JOIN tags USING (page) GROUP BY ALL""",
}
ROW_COUNTS = {"clicks": 1e7, "tags": 20_000, "staff": 10}
SMALL_AGGREGATE = """CREATE TABLE plugs WITH (connector = 'smart_plugs', seconds = '1');
    SELECT window_end, house_id, avg(value) FROM TUMBLE(plugs, ts, INTERVAL 1 MINUTE) GROUP BY ALL"""


def create_options(sql):
    """Declare statistics for exactly the tables that `sql` reads."""
    statistics = {name: {"rows": row_count} for name, row_count in ROW_COUNTS.items() if name in sql}
    statistics["clicks"]["distinct"] = {"page": 1_000, "visitor": 100_000}
    return {"statistics": statistics, "rates": {"clicks": 50_000}, "workers": 2}


def describe_operators(explanation):
    """Return the engine and steps of each operator, except the root that only a `Runtime` plan has."""
    return [
        (operator.engine, operator.steps)
        for operator in explanation.operators
        if operator.name != "queries_1"
    ]


def explain_in_runtime(sql, inputs=None, **options):
    runtime = fedopt.Runtime(inputs, **options)
    runtime.add(sql)
    return runtime.explain()


@pytest.mark.parametrize("sql", QUERIES.values(), ids=QUERIES)
def test_optimize_runtime_and_one_site_choose_the_same_plan(sql):
    options = create_options(sql)
    sites = {
        "sites": {"paris": {"tables": {name: {"rows": ROW_COUNTS[name]} for name in options["statistics"]}}}
    }
    expected = describe_operators(fedopt.optimize(DECLARATIONS + sql, **options))
    assert describe_operators(explain_in_runtime(DECLARATIONS + sql, **options)) == expected
    assert describe_operators(fedopt.optimize(DECLARATIONS + sql, sites=sites, **options)) == expected


def test_runtime_places_as_many_join_orders_as_optimize():
    """With free joins in the SPE all orders tie, so only placing them in DuckDB can tell which is best."""
    sql = DECLARATIONS + QUERIES["star_join"]
    costs = {"spe.join.probe": 0, "spe.join.build": 0, "spe.join.value": 0}
    options = create_options(sql) | {"placement": "db", "costs": costs}
    written_plan = fedopt.optimize(sql, join_order="written", **options)
    best_plan = fedopt.optimize(sql, **options)
    assert best_plan.cost.utilization < written_plan.cost.utilization
    assert describe_operators(explain_in_runtime(sql, **options)) == describe_operators(best_plan)


def test_workload_of_one_query_has_the_schedule_of_optimize():
    sql = "CREATE TABLE a (k INT); CREATE TABLE b (k INT); SELECT count(*) FROM a JOIN b USING (k)"
    sites = {
        "home": "paris",
        "sites": {"paris": {"tables": {"a": {"rows": 1e6}}}, "tokyo": {"tables": {"b": {"rows": 1e7}}}},
        "links": [{"between": ["paris", "tokyo"], "mbps": 50}],
    }

    def describe_schedule(plan):
        return [(entry.site, entry.target, entry.sql, entry.predicted) for entry in plan.operators]

    expected = describe_schedule(fedopt.optimize(sql, sites=sites))
    assert describe_schedule(fedopt.optimize_workload([sql], sites=sites)) == expected


def test_jit_cost_decides_whether_a_small_query_uses_kernels():
    def find_aggregate_engine(jit_cost):
        operators = fedopt.optimize(SMALL_AGGREGATE, jit_cost=jit_cost).operators
        (engine,) = (operator.engine for operator in operators if "aggregate_1" in operator.steps)
        return engine

    assert find_aggregate_engine(0) == "spe"
    assert find_aggregate_engine(0.025) == "db"


@pytest.mark.parametrize("jit_cost", [-1, "1", float("nan")])
def test_invalid_jit_cost_is_refused(jit_cost):
    with pytest.raises(fedopt.OptionError, match="jit_cost"):
        fedopt.optimize(SMALL_AGGREGATE, jit_cost=jit_cost)


def test_loading_the_kernels_does_not_change_a_plan():
    program = f"""
import sys, fedopt
before = fedopt.optimize({SMALL_AGGREGATE!r}).to_json()
assert "numba" not in sys.modules
import fedopt.state.jit
assert fedopt.optimize({SMALL_AGGREGATE!r}).to_json() == before
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_explain_names_the_cost_profile(tmp_path):
    def get_profile_name(costs):
        plan = fedopt.optimize("FROM t", {"t": pa.table({"n": np.arange(3)})}, costs=costs)
        return json.loads(plan.to_json())["cost_profile"]

    assert get_profile_name(None) == "default"
    assert get_profile_name({"spe.join.probe": 0}) == "default, with custom unit costs"
    assert get_profile_name(fedopt.Profile({})) == "custom"
    path = fedopt.Profile({}).save(tmp_path / "costs.json")
    assert get_profile_name(path) == str(path)
    saved_path = fedopt.Profile({}).save()
    assert get_profile_name(None) == str(saved_path)
