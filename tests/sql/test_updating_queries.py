"""Updating queries: the form of their results, and when and how they emit changes."""

import math
import os
import threading

import numpy as np
import pyarrow as pa
import pytest
from support.changelogs import accumulate_changes, add_retractions, iter_accumulated_rows
from support.oracle import get_operator_engines, run_query

import fedopt

PAGE_COUNTS_SQL = "SELECT page, count(*) AS n FROM clicks GROUP BY page"
CLICKS = pa.table({"page": ["a", "b", "a", "a"]})
TIMEOUT_SECONDS = 30


def to_row_tuples(batches):
    """Return one list of row tuples for each of `batches`."""
    return [[tuple(row.values()) for row in batch.to_pylist()] for batch in batches]


def describe_first_join(plan):
    [description] = [operator.steps["join_1"] for operator in plan.operators if "join_1" in operator.steps]
    return description


def test_bounded_input_returns_the_final_table_unless_changes_are_requested():
    plan = fedopt.optimize(PAGE_COUNTS_SQL + " ORDER BY page", {"clicks": CLICKS}, batch_rows=2)
    assert to_row_tuples(plan.execute()) == [[("a", 3), ("b", 1)]]
    expected_changes = [[("a", 1, 1), ("b", 1, 1)], [("a", 1, -1), ("a", 3, 1)]]
    assert to_row_tuples(plan.execute(changes=True)) == expected_changes


def test_inputs_passed_to_execute_determine_whether_the_result_is_a_changelog():
    bounded_plan = fedopt.optimize(PAGE_COUNTS_SQL, {"clicks": CLICKS})
    unbounded_plan = fedopt.optimize(PAGE_COUNTS_SQL, {"clicks": iter(CLICKS.to_batches())})
    assert bounded_plan.execute({"clicks": iter(CLICKS.to_batches())}).schema.names == ["page", "n", "_diff"]
    assert unbounded_plan.execute({"clicks": CLICKS}).schema.names == ["page", "n"]


def test_append_only_result_has_a_diff_column_only_on_request():
    sql = "SELECT DISTINCT page FROM clicks"
    assert run_query(sql, {"clicks": iter(CLICKS.to_batches())}).column_names == ["page"]
    assert run_query(sql, {"clicks": CLICKS}, changes=True)["_diff"].to_pylist() == [1, 1]


@pytest.mark.parametrize("placement", ["spe", "db"])
def test_changes_are_emitted_before_the_input_ends(placement):
    batch_received = threading.Semaphore(0)
    wait_results = []

    def generate_clicks():
        for _ in range(3):
            yield {"page": "a"}
            wait_results.append(batch_received.acquire(timeout=TIMEOUT_SECONDS))

    batches = []
    plan = fedopt.optimize(PAGE_COUNTS_SQL, {"clicks": generate_clicks()}, placement=placement)
    for batch in plan.execute():
        batches.append(batch)
        batch_received.release()
    assert to_row_tuples(batches) == [[("a", 1, 1)], [("a", 1, -1), ("a", 2, 1)], [("a", 2, -1), ("a", 3, 1)]]
    assert all(wait_results)


@pytest.mark.parametrize("workers", [1, 2])
def test_each_snapshot_is_consistent_with_a_prefix_of_each_input(workers):
    sql = """SELECT x.n, y.n, x.n + y.n - z.n
             FROM (SELECT count(*) AS n FROM a) x, (SELECT count(*) AS n FROM b) y,
                  (SELECT count(*) AS n FROM (FROM a UNION ALL FROM b)) z"""
    inputs = dict.fromkeys("ab", pa.table({"v": range(60)}))
    plan = fedopt.optimize(sql, inputs, changes=True, batch_rows=1, workers=workers)
    rows = [row for [row] in iter_accumulated_rows(plan.execute())]
    assert {difference for _, _, difference in rows} == {"0"}
    assert rows[-1] == ("60", "60", "0")
    assert any(0 < int(a_count) < 60 and 0 < int(b_count) < 60 for a_count, b_count, _ in rows)


@pytest.mark.parametrize(
    ("sql", "expected_row_count"),
    [
        ("SELECT page, count(*), random(), now()::TEXT FROM clicks GROUP BY page", 2),
        ("SELECT page, count(*) FROM clicks GROUP BY page HAVING random() + count(*) % 2 > 0.5", 2),
        ("SELECT unnest([random()]), n FROM (SELECT count(*) AS n FROM clicks)", 1),
        (f"FROM ({PAGE_COUNTS_SQL}) LIMIT 1", 1),
    ],
)
def test_nondeterministic_row_is_retracted_with_its_emitted_values(sql, expected_row_count):
    clicks = pa.table({"page": np.arange(42) % 2})
    result = fedopt.optimize(sql, {"clicks": clicks}, changes=True, batch_rows=1).execute()
    assert len(accumulate_changes(result)) == expected_row_count


@pytest.mark.parametrize("seed", range(10))
def test_float_sum_accumulates_no_rounding_error_under_retractions(seed):
    batch_size = 7
    random = np.random.default_rng(seed)
    values = random.normal(size=300) * 10.0 ** random.integers(-320, 300, 300)
    changelog = add_retractions(random, pa.table({"v": values}), 0.45)
    options = {"changes": True, "batch_rows": batch_size, "placement": "spe"}
    plan = fedopt.optimize("SELECT sum(v) FROM t", {"t": changelog}, **options)
    assert get_operator_engines(plan)["aggregate_1"] == "spe"
    terms = (changelog["v"].to_numpy() * changelog["_diff"].to_numpy()).tolist()
    expected_sums = [math.fsum(terms[: start + batch_size]) for start in range(0, len(terms), batch_size)]
    actual_sums = [batch[0][-1].as_py() or 0 for batch in plan.execute()]
    assert actual_sums[-1] == pytest.approx(expected_sums[-1], rel=1e-14, abs=0)
    for actual in actual_sums:
        assert any(math.isclose(actual, expected, rel_tol=1e-14) for expected in expected_sums)


def test_processing_time_closes_windows_without_further_rows():
    window_received = threading.Event()
    wait_results = []

    def generate_clicks():
        yield CLICKS.to_batches()[0]
        wait_results.append(window_received.wait(TIMEOUT_SECONDS))

    sql = """CREATE TABLE clicks (arrival AS proctime());
             SELECT count(*), now() - window_end < INTERVAL 1 MINUTE
             FROM TUMBLE(clicks, arrival, INTERVAL 100 MILLISECONDS) GROUP BY window_end"""
    for batch in fedopt.optimize(sql, {"clicks": generate_clicks()}).execute():
        assert to_row_tuples([batch]) == [[(4, True)]]
        window_received.set()
    assert wait_results == [True]


def test_joins_without_windows_are_reordered():
    sql = """CREATE TABLE a (k INT, j INT); CREATE TABLE b (k INT); CREATE TABLE c (j INT);
             SELECT count(*) FROM a JOIN b USING (k) JOIN c USING (j)"""
    statistics = {"a": {"distinct": {"k": 2, "j": 10**6}}, "b": {"distinct": {"k": 2}}, "c": {"rows": 10}}
    reordered_plan = fedopt.optimize(sql, changes=True, statistics=statistics, join_order="auto")
    written_plan = fedopt.optimize(sql, changes=True, statistics=statistics, join_order="written")
    assert describe_first_join(reordered_plan).startswith("on j")
    assert describe_first_join(written_plan).startswith("on k")
    assert reordered_plan.cost.utilization < written_plan.cost.utilization


@pytest.mark.parametrize("is_piped", [False, True])
def test_diff_column_that_first_appears_after_planning_is_rejected(is_piped, monkeypatch):
    planning_finished = threading.Event()
    read_descriptor, write_descriptor = os.pipe()

    def generate_rows():
        yield {"k": "a"}
        planning_finished.wait()
        yield {"k": "a", "_diff": -1}

    with os.fdopen(read_descriptor) as stdin:
        monkeypatch.setattr("sys.stdin", stdin)
        os.write(write_descriptor, b'{"k": "a"}\n')
        source = "-" if is_piped else generate_rows()
        plan = fedopt.optimize("SELECT k, count(*) FROM t GROUP BY k", {"t": source})
        planning_finished.set()
        os.write(write_descriptor, b'{"k": "a", "_diff": -1}\n')
        os.close(write_descriptor)
        with pytest.raises(fedopt.InputError, match="_diff came after the query was planned"):
            plan.execute().run()
