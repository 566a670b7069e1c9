"""`KeyedMultiset` and `consolidate_changes`, against models in plain Python."""

import random
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from fedopt.execution.batch import Batch
from fedopt.plan.expressions import Column
from fedopt.plan.types import BIGINT, DOUBLE, VARCHAR, SqlType
from fedopt.state.changelog import add_weights, consolidate_changes, get_weights
from fedopt.state.compaction import KeyRemapping
from fedopt.state.keyed_multiset import KeyedMultiset, create_top_n_multiset
from fedopt.state.multiplicities import MissingRowError
from fedopt.state.row_store import RowStore

GROUP_COUNT = 4
ALL_GROUPS = np.arange(GROUP_COUNT)
NUMBER = Column("number", BIGINT)
TEXT = Column("text", VARCHAR)


def build_batch(column, values):
    return Batch({column: pa.array(values, column.type.arrow)}, len(values))


def apply_changes(multiset, changes):
    """Apply `changes`, each of which is `(group_id, value, weight)`."""
    group_ids, values, weights = zip(*changes, strict=True)
    multiset.apply_changes(np.array(group_ids), build_batch(multiset.columns[0], values), np.array(weights))


def list_rows(multiset, group_rows):
    values = multiset.take(group_rows.entry_ids).get_array(multiset.columns[0]).to_pylist()
    return list(zip(group_rows.group_indices.tolist(), values, strict=True))


def generate_changes(generator, values, rows, *, has_retractions):
    """Return random changes, and apply them to the list `rows` of `(group_id, value)`."""
    changes = []
    for _ in range(generator.randint(1, 12)):
        if has_retractions and rows and generator.random() < 0.45:
            changes.append((*rows.pop(generator.randrange(len(rows))), -1))
        else:
            rows.append((generator.randrange(GROUP_COUNT), generator.choice(values)))
            changes.append((*rows[-1], 1))
    return changes


@pytest.mark.parametrize("supports_retraction", [False, True])
@pytest.mark.parametrize(
    ("column", "values"), [(NUMBER, [None, *range(-9, 9)]), (TEXT, [None, "", "a", "ab", "b", "b" * 20])]
)
def test_top_n_equals_a_sorted_list(column, values, supports_retraction):
    generator = random.Random(0)
    order = ((column, "DESC NULLS FIRST"),)
    multiset = create_top_n_multiset([column], order, 3, supports_retraction=supports_retraction)
    multiset.reserve(GROUP_COUNT)
    rows = []
    for step in range(60):
        apply_changes(
            multiset, generate_changes(generator, values, rows, has_retractions=supports_retraction)
        )
        if step % 20 == 19:
            multiset.restore(multiset.snapshot())
        expected = []
        for group_id in range(GROUP_COUNT):
            group_rows = [row for row in rows if row[0] == group_id]
            expected += sorted(group_rows, key=lambda row: (row[1] is None, row[1]), reverse=True)[:3]
        assert list_rows(multiset, multiset.get_top_n(ALL_GROUPS, 3)) == expected


def test_unordered_rows_equal_a_counter():
    generator = random.Random(0)
    multiset = KeyedMultiset([NUMBER], supports_retraction=True)
    multiset.reserve(GROUP_COUNT)
    rows = []
    for _ in range(100):
        apply_changes(multiset, generate_changes(generator, range(30), rows, has_retractions=True))
        assert Counter(list_rows(multiset, multiset.get_entries(ALL_GROUPS))) == Counter(rows)


def test_compaction_frees_removed_rows_and_evicted_groups():
    multiset = KeyedMultiset([NUMBER], supports_retraction=True)
    multiset.reserve(3)
    apply_changes(multiset, [(0, 10, 1), (2, 20, 1), (2, 20, 1), (2, 21, 1), (2, 21, -1)])
    multiset.compact(KeyRemapping(old_ids=np.array([2]), new_ids=np.array([-1, -1, 0])))
    assert multiset.entry_count == 1
    assert list_rows(multiset, multiset.get_entries(np.array([0]))) == [(0, 20), (0, 20)]


def test_retraction_from_another_group_is_an_error():
    multiset = KeyedMultiset([NUMBER], supports_retraction=True)
    multiset.reserve(2)
    with pytest.raises(MissingRowError):
        apply_changes(multiset, [(0, 10, 1), (1, 10, -1)])


def test_row_store_takes_rows_across_merged_chunks():
    store = RowStore([NUMBER])
    for start in range(0, 900, 3):
        store.append(build_batch(NUMBER, range(start, start + 3)))
    row_ids = np.random.default_rng(0).integers(0, 900, 200)
    assert store.take(row_ids).get_array(NUMBER).to_pylist() == row_ids.tolist()
    ((rows, request_indices),) = store.take_unordered(row_ids)
    assert rows.get_array(NUMBER).to_pylist() == row_ids[request_indices].tolist()


@pytest.mark.parametrize(
    ("sql_type", "value", "other_value"),
    [(DOUBLE, 0.0, -0.0), (VARCHAR, None, ""), (SqlType("BIGINT[]"), [1, None], [1])],
)
def test_consolidation_cancels_only_identical_rows(sql_type, value, other_value):
    column = Column("value", sql_type)
    insertions = add_weights(build_batch(column, [value, value]), 1)
    retractions = add_weights(build_batch(column, [other_value, value]), -1)
    changes = consolidate_changes(insertions, retractions)
    assert repr(changes.get_array(column).to_pylist()) == repr([value, other_value])
    assert get_weights(changes).tolist() == [1, -1]
