"""An input that is past its `idle_timeout` adopts the watermark of its query's other inputs."""

import threading

import pytest
from support.live_runs import (
    TIMEOUT_SECONDS,
    TUMBLING_SUMS_SQL,
    BackgroundRun,
    declare_table,
    format_results,
    parse_rows,
    wait_until,
)

import fedopt

UNION_SUMS_SQL = "WITH t AS (FROM active UNION ALL FROM idle) " + TUMBLING_SUMS_SQL
ASOF_JOIN_SQL = """
SELECT epoch(active.ts)::INT AS until, active.k, idle.v
FROM active ASOF JOIN idle ON active.k = idle.k AND active.ts >= idle.ts
"""


def declare_stream(name, **options):
    return declare_table(**options).replace("TABLE t ", f"TABLE {name} ")


DECLARATIONS = declare_stream("active") + declare_stream("idle", idle_timeout="100 ms")


def create_inlet(rows_text):
    inlet = fedopt.Inlet()
    if rows_text:
        inlet.push(parse_rows(rows_text))
    return inlet


def start_query(sql, inputs, placement="auto"):
    return BackgroundRun(fedopt.optimize(sql, inputs, placement=placement, latency=0.02).execute())


@pytest.mark.parametrize("placement", ["spe", "db"])
@pytest.mark.parametrize(
    ("sql", "idle_rows", "expected"),
    [
        (UNION_SUMS_SQL, "a@1=7", "a@10=7 a@3610=3"),
        (UNION_SUMS_SQL, "", "a@3610=3"),
        (ASOF_JOIN_SQL, "a@1=7", "a@3601=7 a@3602=7"),
    ],
    ids=["union", "union_with_empty_input", "asof_join"],
)
def test_idle_input_does_not_delay_results(sql, idle_rows, expected, placement):
    inputs = {"active": create_inlet("a@3601=1 a@3602=2 a@3615=4"), "idle": create_inlet(idle_rows)}
    with start_query(DECLARATIONS + sql, inputs, placement) as run:
        run.wait_for_results(expected)


def test_rows_behind_the_adopted_watermark_are_late(caplog):
    inputs = {"active": create_inlet("a@3601=1 a@3615=2"), "idle": fedopt.Inlet()}
    with start_query(DECLARATIONS + UNION_SUMS_SQL, inputs) as run:
        run.wait_for_results("a@3610=1")
        inputs["idle"].push(parse_rows("a@3605=4 a@3611=8"))
        run.wait_for_input_rows(4)
        inputs["active"].push(parse_rows("a@3625=16"))
        run.wait_for_results("a@3610=1 a@3620=10")
    assert run.result.stats.inputs["idle"].late_rows == 1
    assert "late" in caplog.text


def test_inputs_that_are_all_idle_advance_with_the_most_recent_one():
    inputs = {"active": create_inlet("a@3609.9=1"), "idle": create_inlet("a@1=7")}
    declarations = "".join(declare_stream(name, idle_timeout="100 ms") for name in inputs)
    with start_query(declarations + UNION_SUMS_SQL, inputs) as run:
        run.wait_for_results("a@10=7 a@3610=1")


def test_idle_input_follows_the_slowest_active_input():
    sql = UNION_SUMS_SQL.replace("FROM idle", "FROM idle UNION ALL FROM slow")
    inputs = {
        "active": create_inlet("a@7201=1"),
        "slow": create_inlet("a@3601=2 a@3615=4"),
        "idle": fedopt.Inlet(),
    }
    with start_query(DECLARATIONS + declare_stream("slow") + sql, inputs) as run:
        run.wait_for_results("a@3610=2")
        inputs["idle"].push(parse_rows("a@3612=8"))
        run.wait_for_input_rows(4)
    assert run.result.stats.late_rows == 0


def test_idle_input_ignores_the_inputs_of_other_queries():
    inputs = {"active": create_inlet("a@3601=1 a@3615=2"), "idle": create_inlet("a@9.9=1")}
    results = []

    def collect_rows(batch):
        results.extend(batch.to_pylist())

    runtime = fedopt.Runtime(inputs, latency=0.02)
    for name, options in (("active", {}), ("idle", {"idle_timeout": "100 ms"})):
        sql = declare_stream(name, **options) + TUMBLING_SUMS_SQL.replace("TUMBLE(t,", f"TUMBLE({name},")
        runtime.add(sql, sink=collect_rows)
    thread = threading.Thread(target=runtime.run, daemon=True)
    thread.start()
    try:
        wait_until(lambda: len(results) == 2)
        inputs["idle"].push(parse_rows("a@1801=4 a@1815=8"))
        wait_until(lambda: len(results) >= 3 or runtime.stats.late_rows)
    finally:
        runtime.stop()
        thread.join(TIMEOUT_SECONDS)
    assert format_results(results[:3]) == "a@10=1 a@1810=4 a@3610=1"
