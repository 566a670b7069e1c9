"""Plans and expressions that are deeper than Python's recursion limit are explained, run and resumed."""

import sys

import pytest

import fedopt

WINDOW_SUM = (
    "SELECT second(window_end) AS end_second, sum(v) AS v FROM TUMBLE({}, ts, '10s') GROUP BY window_end"
)
ROWS = "ts,v\n2026-05-01 09:00:01,1\n2026-05-01 09:00:11,2\n"
CTE_COUNT = 50
TERMS_PER_CTE = 8


def declare_events(path, options=""):
    path.write_text(ROWS)
    return (
        f"CREATE TABLE events (ts TIMESTAMP, v INT, WATERMARK FOR ts AS ts) WITH (path = '{path}'{options});"
    )


def build_cte_chain(cte_count):
    """Return a WITH clause through which a condition on `v` gains `TERMS_PER_CTE` levels for each CTE."""
    ctes = ["c0 AS (FROM events)"]
    for index in range(cte_count):
        ctes.append(f"c{index + 1} AS (SELECT ts, v{' + 1' * TERMS_PER_CTE} AS v FROM c{index})")
    return f"WITH {', '.join(ctes)} "


def build_deep_condition_query():
    return build_cte_chain(CTE_COUNT) + WINDOW_SUM.format(f"(FROM c{CTE_COUNT} WHERE v > 0)")


@pytest.fixture(autouse=True)
def check_recursion_limit_is_restored():
    original_limit = sys.getrecursionlimit()
    yield
    assert sys.getrecursionlimit() == original_limit


def test_deep_condition_runs_and_resumes(tmp_path):
    input_path = tmp_path / "events.csv"
    output_path = tmp_path / "sums.csv"
    sql = declare_events(input_path, ", follow = true") + build_deep_condition_query()

    def run_until_window_closes():
        result = fedopt.optimize(sql, placement="spe").execute(
            sink=output_path, checkpoint=tmp_path / "state"
        )
        for _ in result:
            result.stop()

    run_until_window_closes()
    with input_path.open("a") as file:
        file.write("2026-05-01 09:00:21,4\n")
    run_until_window_closes()
    increment = CTE_COUNT * TERMS_PER_CTE
    assert output_path.read_text() == f"end_second,v\n10,{1 + increment}\n20,{2 + increment}\n"


def test_deep_condition_is_explained_and_analyzed(tmp_path):
    plan = fedopt.optimize(declare_events(tmp_path / "events.csv") + build_deep_condition_query())
    assert "filter_1" in plan.at({"events": 5}).to_text(sql=True)
    assert plan.analyze().stats.output_rows == 2


def test_runtime_runs_deep_expression_in_small_plan(tmp_path):
    output_path = tmp_path / "sums.csv"
    query_sql = WINDOW_SUM.format(f"(SELECT ts, v{' + 1' * 400} AS v FROM events)")
    runtime = fedopt.Runtime()
    runtime.add(declare_events(tmp_path / "events.csv") + query_sql, sink=output_path)
    runtime.run()
    assert output_path.read_text() == "end_second,v\n10,401\n20,402\n"


def test_deep_batch_query_over_sites_is_explained():
    declaration = "CREATE TABLE events (ts TIMESTAMP, v INT);"
    sql = f"{declaration} {build_cte_chain(120)} SELECT sum(v) FROM c120 WHERE v > 0"
    sites = {
        "home": "paris",
        "sites": {"paris": {}, "tokyo": {"tables": {"events": {"bytes": "8MB"}}}},
        "links": [{"between": ["paris", "tokyo"], "mbps": 64}],
    }
    assert "step_1 runs at tokyo as" in fedopt.optimize(sql, sites=sites).to_text(sql=True)
