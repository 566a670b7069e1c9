"""The operators that maintain a result by mini-batch. The last value of an output row is its weight."""

import math

import pytest
from support.operator_harness import FINAL_WATERMARK, Watermark, sum_changes

from fedopt.errors import ExecutionError, InputError
from fedopt.state import compaction

TOP_TWO = "SELECT v, row_number() OVER (PARTITION BY k ORDER BY v DESC) AS rank FROM {} QUALIFY rank <= 2"


def test_group_aggregate_retracts_its_previous_result(create_harness):
    harness = create_harness("SELECT k, sum(v) FROM changes GROUP BY k", "aggregate_1")
    assert harness.process_rows(k=[1, 2], v=[10, None]) == []
    assert harness.flush() == [(1, 10, 1), (2, None, 1)]
    assert harness.process_mini_batch(k=[1], v=[5]) == [(1, 10, -1), (1, 15, 1)]
    assert harness.process_mini_batch(k=[1], v=[0]) == []
    assert harness.process_mini_batch(k=[2], v=[None], weight=[-1]) == [(2, None, -1)]


def test_global_aggregate_has_a_result_without_rows(create_harness):
    harness = create_harness("SELECT count(*) FROM changes", "aggregate_1")
    assert harness.flush() == [(0, 1)]
    assert harness.flush() == []
    assert harness.process_mini_batch(weight=[1]) == [(0, -1), (1, 1)]
    assert harness.process_mini_batch(weight=[-1]) == [(1, -1), (0, 1)]


def test_watermark_follows_the_changes_of_its_mini_batch(create_harness):
    harness = create_harness("SELECT k, count(*) FROM events GROUP BY k", "aggregate_1")
    harness.process_rows(k=[1])
    assert harness.process_watermark(5) == []
    assert harness.flush() == [(1, 1, 1), Watermark(5)]
    harness.process_rows(k=[2])
    assert harness.finish() == [(2, 1, 1), FINAL_WATERMARK]


@pytest.mark.parametrize(
    ("aggregate", "values", "expected"),
    [
        ("max(v)", {"v": [9, 9, 3]}, [9, 9, 3]),
        ("min(s)", {"s": ["a", "ab", "b"]}, ["a", "ab", "b"]),
        ("count(DISTINCT v)", {"v": [1, 1, 2]}, [2, 2, 1]),
        ("sum(x)", {"x": [math.inf, 1e300, 0.1]}, [math.inf, 1e300, 0.1]),
    ],
)
def test_retraction_restores_the_aggregate_of_the_remaining_rows(create_harness, aggregate, values, expected):
    harness = create_harness(f"SELECT {aggregate} FROM changes", "aggregate_1")
    changes = harness.process_mini_batch(**values)
    assert sum_changes(changes) == {(expected[0],): 1}
    for index, result in enumerate(expected[1:]):
        retracted_row = {name: [column[index]] for name, column in values.items()}
        changes += harness.process_mini_batch(**retracted_row, weight=[-1])
        assert sum_changes(changes) == {(result,): 1}


def test_retraction_of_a_missing_row_names_its_source(create_harness):
    harness = create_harness("SELECT k, count(*) FROM changes GROUP BY k", "aggregate_1")
    with pytest.raises(ExecutionError, match="changes retracts a row that it has not added"):
        harness.process_mini_batch(k=[1], weight=[-1])


def test_group_aggregate_continues_after_compaction(create_harness, monkeypatch):
    monkeypatch.setattr(compaction, "MIN_COMPACTION_SIZE", 0)
    sql = "SELECT k, sum(x), max(v), count(DISTINCT v) FROM changes GROUP BY k"
    harness = create_harness(sql, "aggregate_1")
    harness.process_rows(k=range(100), v=range(100), x=[0.5] * 100)
    changes = harness.process_mini_batch(k=range(99), v=range(99), x=[0.5] * 99, weight=[-1] * 99)
    assert harness.operator.key_table.key_count == 1
    changes += harness.process_mini_batch(k=[0, 99], v=[1, 2], x=[2.0, 4.0])
    assert sum_changes(changes) == {(0, 2.0, 1, 1): 1, (99, 4.5, 99, 2): 1}


def test_top_n_emits_only_the_ranks_that_change(create_harness):
    harness = create_harness(TOP_TWO.format("events"), "over_1")
    assert harness.process_mini_batch(k=[1, 1], v=[5, 9]) == [(9, 1, 1), (5, 2, 1)]
    assert harness.process_mini_batch(k=[1], v=[1]) == []
    assert harness.process_mini_batch(k=[1], v=[7]) == [(5, 2, -1), (7, 2, 1)]


def test_top_n_promotes_a_lower_row_after_a_retraction(create_harness):
    harness = create_harness(TOP_TWO.format("changes"), "over_1")
    changes = harness.process_mini_batch(k=[1, 1, 1], v=[1, 5, 9])
    changes += harness.process_mini_batch(k=[1], v=[9], weight=[-1])
    assert sum_changes(changes) == {(5, 1): 1, (1, 2): 1}


def test_upsert_applies_only_the_last_row_of_each_key(create_harness):
    harness = create_harness("FROM upserts", "upsert_1")
    assert harness.process_mini_batch(k=[1, 1, 2], v=[10, 11, 20]) == [(1, 11, 1), (2, 20, 1)]
    assert harness.process_mini_batch(k=[1, 2], v=[12, 20]) == [(1, 11, -1), (1, 12, 1)]
    assert harness.process_mini_batch(k=[2, 3], _deleted=[True, True]) == [(2, 20, -1)]


def test_changelog_decoder_repeats_rows_and_locates_an_invalid_weight(create_harness):
    harness = create_harness("SELECT k FROM changes", "changelog_1")
    assert harness.process_rows(k=[1, 2, 3], _diff=[2, 0, -1]) == [(1, 1), (1, 1), (3, -1)]
    with pytest.raises(InputError, match="changes, row 5: _diff must be"):
        harness.process_rows(k=[4, 5], _diff=[1, None])


def test_consolidation_cancels_pairs_and_puts_retractions_first(create_harness):
    harness = create_harness("SELECT k FROM changes", "emit_1")
    harness.process_rows(k=[1, 2, 2], weight=[1, 1, 1])
    assert harness.process_mini_batch(k=[2, 3], weight=[-1, -1]) == [(3, -1), (1, 1), (2, 1)]
    assert len(harness.last_batches) == 1
