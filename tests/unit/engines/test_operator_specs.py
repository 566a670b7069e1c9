"""Properties that the specs of all engines must have together."""

import subprocess
import sys
from dataclasses import dataclass, replace

import pytest
from support.logical_plans import bind_normalized_plan

from fedopt.engines.registry import get_spec, list_engines
from fedopt.errors import ExecutionError
from fedopt.plan.nodes import Node
from fedopt.plan.physical.fragments import EngineId, Fragment
from fedopt.plan.physical.stages import build_stages

TUMBLE = "TUMBLE(events, ts, INTERVAL 1 MINUTE)"
SESSION = "TABLE(SESSION(TABLE events PARTITION BY k, DESCRIPTOR(ts), INTERVAL 1 MINUTE))"
WATERMARKS = """
CREATE TABLE events (ts TIMESTAMP, k BIGINT, v BIGINT, WATERMARK FOR ts AS ts);
CREATE TABLE others (seen TIMESTAMP, id BIGINT, w BIGINT, WATERMARK FOR seen AS seen);
"""


def find_stage(sql, name):
    stages = build_stages(bind_normalized_plan(WATERMARKS + sql, is_unbounded=True))
    return {stage.name: stage for stage in stages}[name]


def list_matching_specs(stage):
    return [
        type(spec).__name__
        for engine in list_engines()
        for spec in engine.specs
        if not spec.tag and spec.matches(stage)
    ]


@pytest.mark.parametrize(
    ("sql", "stage_name", "expected"),
    [
        ("FROM events", "scan_1", ["StreamScanSpec"]),
        ("FROM events WHERE v > 1", "filter_1", ["FilterSpec", "StatelessMigSpec"]),
        ("SELECT md5(v::TEXT) FROM events", "project_1", ["StatelessMigSpec"]),
        ("FROM events LIMIT 3", "limit_1", ["LimitSpec"]),
        ("FROM events JOIN names USING (k)", "table_1", ["TableLoadSpec"]),
        ("FROM events JOIN names USING (k)", "lookup_1", ["LookupJoinSpec", "StatelessMigSpec"]),
        (
            f"SELECT sum(v) FROM {TUMBLE} GROUP BY window_end",
            "aggregate_1",
            ["WindowAggregateSpec", "WindowMigSpec"],
        ),
        (f"SELECT median(v) FROM {TUMBLE} GROUP BY window_end", "aggregate_1", ["WindowMigSpec"]),
        (
            f"FROM {TUMBLE} QUALIFY row_number() OVER (PARTITION BY window_end ORDER BY v) <= 3",
            "over_1",
            ["WindowTopNSpec", "WindowMigSpec"],
        ),
        (f"FROM {SESSION}", "session_1", ["SessionWindowAssignerSpec", "TimeOrderedMigSpec"]),
        (
            f"SELECT sum(v) FROM {SESSION} GROUP BY k, window_start, window_end",
            "session_1",
            ["SessionAggregateSpec", "TimeOrderedMigSpec"],
        ),
        (
            "SELECT lag(v) OVER (ORDER BY ts) FROM events",
            "over_1",
            ["OverAggregateSpec", "TimeOrderedMigSpec"],
        ),
        (
            "FROM events ASOF JOIN others ON k = id AND ts >= seen",
            "asof_1",
            ["IntervalJoinSpec", "TimeOrderedMigSpec"],
        ),
        (
            "SELECT k, sum(v) FROM events GROUP BY k",
            "aggregate_1",
            ["GroupAggregateSpec", "IncrementalMigSpec"],
        ),
        ("SELECT k, sum(v) FROM events GROUP BY k", "emit_1", ["ConsolidateSpec"]),
        ("FROM events JOIN others ON k = id", "join_1", ["StreamingJoinSpec", "IncrementalMigSpec"]),
        ("FROM events ORDER BY v LIMIT 3", "over_1", ["TopNSpec", "IncrementalMigSpec"]),
        ("FROM changes", "changelog_1", ["ChangelogDecoderSpec"]),
    ],
)
def test_at_most_one_default_spec_of_each_engine_matches(sql, stage_name, expected):
    assert list_matching_specs(find_stage(sql, stage_name)) == expected


def test_no_engine_claims_an_unknown_node():
    @dataclass(frozen=True, eq=False)
    class UnknownNode(Node):
        pass

    stage = find_stage("FROM events WHERE v > 1", "filter_1")
    stage = replace(stage, node=UnknownNode(stage.node.inputs))
    assert list_matching_specs(stage) == []
    with pytest.raises(ExecutionError, match="filter_1 cannot run in DuckDB"):
        get_spec(Fragment(EngineId.DB, stage))


def test_planning_and_explaining_import_no_kernel_and_no_lottery():
    script = """
import sys, fedopt, pyarrow as pa
table = pa.table({"ts": pa.array([1], pa.timestamp("us")), "k": [1]})
sql = '''SELECT count(*) FROM TUMBLE((FROM t WHERE k > 0 AND k % 2 = 1), ts, INTERVAL 1 DAY)
         GROUP BY window_end'''
plan = fedopt.optimize(sql, {"t": table}, placement="spe", routing="lottery")
print("eddy" in str(plan), "numba" in sys.modules, "fedopt.engines.eddy.lottery_routing" in sys.modules)
"""
    completed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert completed.stdout.split() == ["True", "False", "False"]
