"""Key ids, their compaction, and the partition of a key."""

import numpy as np
import pyarrow as pa
import pytest

from fedopt.execution.batch import Batch
from fedopt.plan.expressions import Column
from fedopt.plan.types import BIGINT, DOUBLE, VARCHAR
from fedopt.state import compaction
from fedopt.state.arrays import find_non_null_rows
from fedopt.state.compaction import KeyCompactor, KeyedState
from fedopt.state.hash_partitioning import partition_by_hash
from fedopt.state.hash_table import ABSENT
from fedopt.state.key_table import KeyTable


def get_ids(table, *columns, insert=True):
    arrays = [pa.array(values, sql_type.arrow) for values, sql_type in zip(columns, table.types, strict=True)]
    return table.get_ids(arrays, len(arrays[0]), insert=insert).tolist()


def list_keys(table):
    return [array.to_pylist() for array in table.get_keys(np.arange(table.key_count))]


@pytest.mark.parametrize(("sql_type", "first", "second"), [(BIGINT, 0, -1), (VARCHAR, "", "a" * 20)])
def test_ids_are_stable_when_the_first_null_arrives(sql_type, first, second):
    table = KeyTable([sql_type])
    assert get_ids(table, [first, second, first]) == [0, 1, 0]
    assert get_ids(table, [None, second], insert=False) == [ABSENT, 1]
    assert get_ids(table, [None, first, None]) == [2, 0, 2]
    assert list_keys(table) == [[first, second, None]]


def test_float_keys_have_one_zero_and_one_nan():
    assert get_ids(KeyTable([DOUBLE]), [0.0, -0.0, np.nan, -np.nan]) == [0, 0, 1, 1]


def test_restored_and_retained_keys_span_several_chunks():
    numbers = range(150_000)
    table = KeyTable([BIGINT, VARCHAR])
    get_ids(table, numbers, list(map(str, numbers)))
    restored_table = KeyTable(table.types)
    restored_table.restore(table.snapshot())
    restored_table.retain_keys(np.arange(1, len(numbers), 2))
    assert list_keys(restored_table) == [list(numbers[1::2]), list(map(str, numbers[1::2]))]
    assert get_ids(restored_table, [0, 3], ["0", "3"], insert=False) == [ABSENT, 1]


class KeyIdList(KeyedState):
    """State that needs the keys whose ids it lists."""

    def __init__(self, key_ids):
        self.key_ids = np.array(key_ids, np.int64)
        self.scan_count = 0

    def mark_live_keys(self, is_live):
        self.scan_count += 1
        is_live[self.key_ids] = True

    def compact(self, remapping):
        self.key_ids = remapping.new_ids[self.key_ids]


@pytest.fixture
def ten_keys(monkeypatch):
    monkeypatch.setattr(compaction, "MIN_COMPACTION_SIZE", 2)
    table = KeyTable([BIGINT])
    get_ids(table, range(100, 110))
    return table


def test_compaction_keeps_the_keys_that_any_state_needs(ten_keys):
    states = [KeyIdList([7, 2]), KeyIdList([7, 9])]
    KeyCompactor(ten_keys).compact_if_needed(states)
    assert list_keys(ten_keys) == [[102, 107, 109]]
    assert [state.key_ids.tolist() for state in states] == [[1, 0], [1, 2]]


def test_compaction_evicts_final_keys(ten_keys):
    KeyCompactor(ten_keys).compact_if_needed([KeyIdList(range(10))], find_open_keys=lambda: np.arange(10) > 7)
    assert list_keys(ten_keys) == [[108, 109]]


def test_live_state_is_not_scanned_again_until_it_has_grown(ten_keys):
    compactor = KeyCompactor(ten_keys)
    state = KeyIdList(range(5))
    compactor.compact_if_needed([state])
    get_ids(ten_keys, range(7))
    compactor.compact_if_needed([state])
    assert (ten_keys.key_count, state.scan_count) == (17, 1)
    get_ids(ten_keys, [7])
    compactor.compact_if_needed([state])
    assert (ten_keys.key_count, state.scan_count) == (5, 2)


def test_bound_on_live_size_compacts_shrinking_state_at_once(ten_keys):
    compactor = KeyCompactor(ten_keys)
    compactor.compact_if_needed([KeyIdList(range(10))])
    compactor.compact_if_needed([KeyIdList([3])], max_live_size=1)
    assert list_keys(ten_keys) == [[103]]


def test_rows_with_any_null_key_are_excluded():
    first, second = Column("first", BIGINT), Column("second", BIGINT)
    batch = Batch({first: pa.array([1, None, 3, 4]), second: pa.array([1, 2, None, 4])}, 4)
    assert find_non_null_rows(batch, [first, second]).tolist() == [0, 3]
    assert find_non_null_rows(batch.select(np.array([3, 0])), [first, second]) is None


@pytest.mark.parametrize(
    ("sql_type", "expected"),
    [
        (BIGINT, [[2, 5, None], [1, 4], [3, 6]]),
        (VARCHAR, [["", "nine bytes", "a key of over sixteen bytes", None], ["e"], ["c", "d", "f"]]),
    ],
)
def test_partitions_are_those_of_stored_checkpoints(sql_type, expected):
    column = Column("key", sql_type)
    keys = [*expected[2], *expected[1], *expected[0]]
    partitions = partition_by_hash(Batch({column: pa.array(keys, sql_type.arrow)}, len(keys)), [column], 3)
    assert [partition.get_array(column).to_pylist() for partition in partitions] == expected
