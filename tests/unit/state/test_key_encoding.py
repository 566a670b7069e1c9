"""How key values map to dense ids, to sort keys and to hash partitions."""

import numpy as np
import pyarrow as pa
import pytest

from fedopt.execution.batch import Batch
from fedopt.plan.expressions import Column
from fedopt.plan.types import VARCHAR, SqlType, from_arrow
from fedopt.state.fixed_width import encode_sort_keys
from fedopt.state.hash_partitioning import partition_by_hash
from fedopt.state.hash_table import ABSENT
from fedopt.state.key_table import KeyTable

KEY_TYPE_NAMES = ["INTEGER", "BIGINT", "TINYINT", "UBIGINT", "UINTEGER", "VARCHAR", "BOOLEAN"]
BATCH_ROWS = 1_500


def generate_dense_keys(random, sql_type, *, distinct_count, null_fraction, is_near_maximum, has_outlier):
    """Return a batch of keys from a narrow range.

    Integers are near the minimum or the maximum of `sql_type`. With `has_outlier`, the first one is near the
    opposite bound.
    """
    offsets = random.integers(distinct_count, size=BATCH_ROWS)
    is_null = random.random(BATCH_ROWS) < null_fraction
    if not sql_type.is_integer:
        return pa.array(offsets, mask=is_null).cast(sql_type.arrow)
    dtype = np.dtype(sql_type.arrow.to_pandas_dtype())
    low_keys = np.iinfo(dtype).min + offsets.astype(dtype)
    high_keys = np.iinfo(dtype).max - offsets.astype(dtype)
    keys, opposite_keys = (high_keys, low_keys) if is_near_maximum else (low_keys, high_keys)
    if has_outlier:
        keys[0] = opposite_keys[0]
    return pa.array(keys, mask=is_null)


@pytest.mark.parametrize("seed", range(30))
def test_ids_from_the_perfect_hash_table_equal_those_of_a_dict(seed):
    random = np.random.default_rng(seed)
    sql_types = [SqlType(name) for name in random.choice(KEY_TYPE_NAMES, random.integers(1, 4)).tolist()]
    near_maximum_flags = random.integers(2, size=len(sql_types))
    table = KeyTable(sql_types)
    expected_ids = {}
    has_used_perfect_hash = False
    for batch_index in range(15):
        has_nulls = seed % 2 == 1 and batch_index > 5
        columns = [
            generate_dense_keys(
                random,
                sql_type,
                distinct_count=4 + batch_index // 3,
                null_fraction=0.1 if has_nulls else 0,
                is_near_maximum=is_near_maximum,
                has_outlier=batch_index > 10,
            )
            for sql_type, is_near_maximum in zip(sql_types, near_maximum_flags, strict=True)
        ]
        keys = list(zip(*(column.to_pylist() for column in columns), strict=True))
        should_insert = batch_index % 3 != 0
        if should_insert:
            for key in keys:
                expected_ids.setdefault(key, len(expected_ids))
        expected = [expected_ids.get(key, ABSENT) for key in keys]
        assert table.get_ids(columns, len(keys), insert=should_insert).tolist() == expected
        has_used_perfect_hash |= table._perfect_hash_table is not None
    assert has_used_perfect_hash or sql_types == [VARCHAR]


def test_float_sort_keys_follow_duckdb_order():
    values = pa.array([-np.inf, -1e300, -5e-324, -0.0, 0.0, 5e-324, np.inf, np.nan, -np.nan])
    sort_keys = encode_sort_keys(values).astype(object)
    assert np.sign(np.diff(sort_keys)).tolist() == [1, 1, 1, 0, 1, 1, 1, 0]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (pa.array([0, 1, 2, -7, 2**40, None]), [0, 39, 15, 43, 18, 0]),
        (pa.array([1, 2, -7], pa.int16()), [39, 15, 43]),
        (pa.array(["", "a", "a key of over sixteen bytes", None]), [0, 18, 13, 0]),
        (pa.array([0.0, -0.0, 1.5, np.nan, -np.nan]), [0, 0, 23, 39, 39]),
        (pa.array([1, 2, -7], pa.decimal128(30, 2)), [52, 48, 58]),
    ],
)
def test_hash_partition_of_a_key_is_stable(values, expected):
    """Stored checkpoints depend on these partition indexes."""
    key_column = Column("key", from_arrow(values.type))
    partitions = partition_by_hash(Batch({key_column: values}, len(values)), [key_column], 64)
    actual = np.full(len(values), -1)
    for partition_index, partition in enumerate(partitions):
        actual[partition.selection] = partition_index
    assert actual.tolist() == expected
