"""The state of every stateful operator: its snapshot keys, which are a stored format, and its size."""

from contextlib import closing
from typing import NamedTuple

import numpy as np
import pytest
from support.operator_harness import OperatorHarness, plan_stage

from fedopt.plan.physical.fragments import EngineId, Fragment

ROW_COUNT = 20_000
TUMBLE = "TUMBLE(events, ts, INTERVAL 1 SECOND)"
HOP = "HOP(events, ts, INTERVAL 1 MILLISECOND, INTERVAL 1 SECOND)"
SESSION = "SESSION(events PARTITION BY k, ts, INTERVAL 1 SECOND)"
BY_KEY = "OVER (PARTITION BY k ORDER BY ts)"
WINDOW_KEYS = "buffers.rows complete done"
MINI_BATCH_KEYS = "waiting marks passed_mark has_begun"
MULTISET_KEYS = f"{MINI_BATCH_KEYS} table.keys parts.groups parts.contents"


class OperatorCase(NamedTuple):
    sql: str
    stage_name: str
    snapshot_keys: str
    """The path of each leaf of the snapshot, separated by spaces."""
    engine: EngineId = EngineId.SPE


CASES = {
    "tumbling aggregate": OperatorCase(
        f"SELECT window_end, k, sum(v) FROM {TUMBLE} GROUP BY ALL",
        "aggregate_1",
        "keys.keys open.starts open.keys open.states slider done folding.counted",
    ),
    "hopping aggregate": OperatorCase(
        f"SELECT window_end, k, sum(v) FROM {HOP} GROUP BY ALL",
        "aggregate_1",
        "keys.keys open.starts open.keys open.states done folding.counted"
        " slider.count slider.cells slider.states slider.keys slider.listed slider.cursor",
    ),
    "session aggregate": OperatorCase(
        f"SELECT k, window_end, sum(v) FROM {SESSION} GROUP BY ALL",
        "session_1",
        f"{WINDOW_KEYS} keys.keys latest sessions folding.counted states",
    ),
    "session rows": OperatorCase(
        f"SELECT v, window_end FROM {SESSION}",
        "session_1",
        f"{WINDOW_KEYS} keys.keys latest sessions rows session_of",
    ),
    "window assigner": OperatorCase(f"SELECT v, window_end FROM {TUMBLE}", "project_1", WINDOW_KEYS),
    "window top-n": OperatorCase(
        f"FROM {TUMBLE} QUALIFY row_number() OVER (PARTITION BY window_end ORDER BY v) = 1",
        "over_1",
        WINDOW_KEYS,
    ),
    "window join": OperatorCase(
        f"SELECT a.v FROM {TUMBLE} a JOIN {TUMBLE} b USING (window_end, k)", "join_1", WINDOW_KEYS
    ),
    "over aggregate": OperatorCase(
        f"SELECT sum(v) {BY_KEY} FROM events",
        "over_1",
        f"{WINDOW_KEYS} rows.table.keys rows.batch rows.times rows.ids counts numbered aggregates.dropped",
    ),
    "as-of join": OperatorCase(
        "SELECT v, w FROM events ASOF JOIN others ON k = id AND ts >= seen",
        "asof_1",
        f"{WINDOW_KEYS} right.table.keys right.batch right.times right.ids",
    ),
    "group aggregate": OperatorCase(
        "SELECT k, sum(x), max(v), count(DISTINCT v) FROM changes GROUP BY k",
        "aggregate_1",
        f"{MINI_BATCH_KEYS} table.keys parts.stored parts.exceptions.stored parts.groups parts.bands.stored"
        " parts.bag.groups parts.bag.contents parts.copies.table.keys parts.copies.counts",
    ),
    "streaming join": OperatorCase(
        "SELECT v, w FROM changes JOIN other_changes ON k = id", "join_1", MULTISET_KEYS
    ),
    "top-n": OperatorCase(
        "SELECT v FROM changes QUALIFY row_number() OVER (PARTITION BY k ORDER BY v) = 1",
        "over_1",
        MULTISET_KEYS,
    ),
    "upsert": OperatorCase("FROM upserts", "upsert_1", MULTISET_KEYS),
    "window MIG": OperatorCase(
        f"SELECT window_end, median(v) FROM {TUMBLE} GROUP BY ALL", "aggregate_1", WINDOW_KEYS, EngineId.DB
    ),
    "time-ordered MIG": OperatorCase(
        f"SELECT median(v) {BY_KEY} FROM events",
        "over_1",
        f"{WINDOW_KEYS} kept.rows kept.merged kept.small",
        EngineId.DB,
    ),
    "incremental MIG": OperatorCase(
        "SELECT k, median(v) FROM changes GROUP BY k", "aggregate_1", MULTISET_KEYS, EngineId.DB
    ),
}


def list_key_paths(value, prefix=""):
    """Return the dotted path of each leaf of a snapshot. The elements of a list share its path."""
    paths = set()
    if isinstance(value, dict):
        for key, element in value.items():
            paths |= list_key_paths(element, f"{prefix}{key}.") or {prefix + key}
    elif isinstance(value, list):
        for element in value:
            paths |= list_key_paths(element, prefix)
    return paths


def fill_inputs(harness):
    """Pass `ROW_COUNT` rows with distinct keys to each input, all in one second."""
    numbers = np.arange(ROW_COUNT)
    values = dict.fromkeys(["ts", "seen", "k", "id", "v", "w"], numbers) | {"x": numbers / 2}
    for port in range(len(harness.operator.inputs)):
        harness.process_rows(port, **values)


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]


@pytest.fixture
def harness(case):
    with closing(OperatorHarness.from_sql(case.sql, case.stage_name, engine=case.engine)) as harness:
        yield harness


def test_snapshot_keys_are_those_of_stored_checkpoints(case, harness):
    fill_inputs(harness)
    harness.flush()
    assert list_key_paths(harness.operator.snapshot()) == set(case.snapshot_keys.split())


@pytest.mark.parametrize(
    ("sql", "stage_name", "expected_keys"),
    [
        ("SELECT v FROM events UNION ALL SELECT w FROM others", "union_1", "marks"),
        ("SELECT v FROM events LIMIT 1", "limit_1", "seen has_ended"),
        ("SELECT k FROM changes", "changelog_1", "seen"),
        ("SELECT k FROM changes", "emit_1", MINI_BATCH_KEYS),
    ],
)
def test_snapshot_keys_of_operators_with_constant_state(sql, stage_name, expected_keys):
    with closing(OperatorHarness.from_sql(sql, stage_name)) as harness:
        assert list_key_paths(harness.operator.snapshot()) == set(expected_keys.split())


def test_memory_usage_counts_buffered_processed_and_restored_state(harness):
    min_bytes = harness.operator.get_memory_usage() + 8 * ROW_COUNT
    fill_inputs(harness)
    assert harness.operator.get_memory_usage() >= min_bytes
    # This moves the rows from the input buffers into the operator's own structures, and closes no window.
    harness.process_watermark_on_all_ports(ROW_COUNT)
    harness.flush()
    assert harness.operator.get_memory_usage() >= min_bytes
    harness.restore_from_snapshot()
    assert harness.operator.get_memory_usage() >= min_bytes


def test_memory_usage_counts_the_hash_table_of_a_lookup_join():
    sql = "SELECT v, label FROM events JOIN names ON k = id"
    table = {"id": range(ROW_COUNT), "label": ["x" * 100] * ROW_COUNT}
    with closing(OperatorHarness.from_sql(sql, "lookup_1", table=table)) as harness:
        assert harness.operator.get_memory_usage() >= (100 + 8) * ROW_COUNT


@pytest.mark.parametrize(
    ("sql", "stage_name", "engine", "options"),
    [
        ("SELECT k FROM changes", "emit_1", EngineId.SPE, {}),
        (f"SELECT window_end, k FROM {TUMBLE} GROUP BY ALL", "gather_1", EngineId.SPE, {"parallelism": 2}),
        ("SELECT md5(k::TEXT) FROM events", "project_1", EngineId.DB, {}),
        (f"SELECT window_end, k FROM {TUMBLE} ORDER BY k", "sort_1", EngineId.DB, {"is_unbounded": False}),
    ],
)
def test_memory_usage_counts_rows_that_wait_for_a_watermark(sql, stage_name, engine, options):
    fragment = Fragment(engine, plan_stage(sql, stage_name, **options))
    with closing(OperatorHarness(fragment, batch_rows=ROW_COUNT)) as harness:
        assert harness.process_rows(k=range(ROW_COUNT), window_end=[10**6] * ROW_COUNT) == []
        assert harness.operator.get_memory_usage() >= 8 * ROW_COUNT


def test_eddy_counts_and_stores_both_sides_of_its_join():
    stage = plan_stage("SELECT v, w FROM events JOIN others ON k = id", "join_1")
    with closing(OperatorHarness(Fragment(EngineId.SPE, stage, operator_tag="lottery"))) as harness:
        fill_inputs(harness)
        assert harness.operator.get_memory_usage() >= 4 * 8 * ROW_COUNT
        assert list_key_paths(harness.operator.snapshot()) == {
            *("marks", "rows", "joins.keys.keys", "joins.sides.groups", "joins.sides.contents")
        }
        harness.restore_from_snapshot()
        assert harness.process_rows(0, k=[7, None], v=[-1, -2]) == [(-1, 7)]
