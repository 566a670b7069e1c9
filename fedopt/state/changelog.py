"""Batches of changes: row weights, row identity, and the cancellation of opposite changes."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from fedopt.common import duckdb_connection
from fedopt.execution.batch import Batch, Booleans, Integers, from_numpy, to_numpy
from fedopt.plan.expressions import WEIGHT_COLUMN, Column
from fedopt.plan.types import BIGINT, BLOB, SqlType
from fedopt.state.arrays import get_validity, to_validity_bitmap
from fedopt.state.fixed_width import to_float64
from fedopt.state.hash_table import assign_row_numbers
from fedopt.state.key_table import KeyTable

INSERTION = 1
RETRACTION = -1

_NULL_TYPE_NAME = '"NULL"'


def get_weights(batch: Batch) -> Integers:
    """Return `INSERTION` or `RETRACTION` for each row. A batch without weights has only insertions."""
    if WEIGHT_COLUMN in batch.columns:
        return to_numpy(batch.get_array(WEIGHT_COLUMN), np.int64)
    return np.ones(batch.length, np.int64)


def add_weights(batch: Batch, weights: Integers | int) -> Batch:
    """Return `batch` with `weights`, one for each row or one for all, in `WEIGHT_COLUMN`."""
    return batch.with_columns({WEIGHT_COLUMN: from_numpy(np.broadcast_to(weights, batch.length), pa.int64())})


def get_identity_type(sql_type: SqlType) -> SqlType:
    """Return the type of the keys that `encode_identity` gives for values of `sql_type`."""
    if sql_type.is_float or sql_type.name == _NULL_TYPE_NAME:
        return BIGINT
    return sql_type if sql_type.is_key else BLOB


def encode_identity(array: pa.Array, sql_type: SqlType) -> pa.Array:
    """Return keys that are equal only if no function can distinguish the values of `array`.

    This is stricter than SQL's equality: 0.0 and -0.0 get different keys.
    """
    if sql_type.name == _NULL_TYPE_NAME:
        return pa.nulls(len(array), pa.int64())
    if sql_type.is_float:
        floats = to_float64(array, copy=True)
        floats[np.isnan(floats)] = np.nan
        return from_numpy(floats, pa.int64(), to_validity_bitmap(get_validity(array)))
    if sql_type.is_key or pa.types.is_string(array.type):
        return array
    tables = {"rows": pa.Table.from_arrays([array], ["value"])}
    sort_keys = duckdb_connection.run_query(
        "SELECT create_sort_key(value, 'ASC NULLS LAST') FROM rows", tables
    )
    return sort_keys[0].combine_chunks()


def consolidate_changes(*batches: Batch) -> Batch:
    """Concatenate `batches`, and cancel each pair of an insertion and a retraction of identical rows.

    The remaining rows keep their order and their weights of 1 or -1. Without `WEIGHT_COLUMN`, all rows
    remain.
    """
    batch = Batch.concat(batches)
    if WEIGHT_COLUMN not in batch.columns:
        return batch
    columns = [column for column in batch.columns if column is not WEIGHT_COLUMN]
    # Most rows differ in a fixed-width column already, and then their strings need not be read.
    fixed_width_columns = [column for column in columns if not get_identity_type(column.type).is_text]
    string_columns = [column for column in columns if column not in fixed_width_columns]

    # Narrow down the candidates: the rows that equal one of opposite weight in the columns compared so far.
    candidate_rows = np.arange(batch.length)
    is_insertion = get_weights(batch) > 0
    row_ids = None
    for compared_columns in (fixed_width_columns, string_columns):
        if not compared_columns:
            continue
        if is_insertion.all() or not is_insertion.any():
            return batch
        candidates = batch if len(candidate_rows) == batch.length else batch.select(candidate_rows)
        row_ids = _assign_row_ids(candidates, compared_columns, row_ids)
        has_opposite = _count_opposite_pairs(row_ids, is_insertion)[row_ids] > 0
        candidate_rows = candidate_rows[has_opposite]
        is_insertion = is_insertion[has_opposite]
        row_ids = row_ids[has_opposite]
    if not len(candidate_rows):
        return batch
    if row_ids is None:  # Rows without columns are all identical.
        row_ids = np.zeros(len(candidate_rows), np.int64)

    # Of each distinct row, cancel as many of the first insertions and retractions as there are pairs.
    pair_counts = _count_opposite_pairs(row_ids, is_insertion)
    occurrence_indices = np.empty(len(candidate_rows), np.int64)
    counters = np.zeros(2 * len(pair_counts), np.int64)
    assign_row_numbers(2 * row_ids + is_insertion, counters, occurrence_indices)
    cancelled_rows = candidate_rows[occurrence_indices < pair_counts[row_ids]]
    return batch.select(np.delete(np.arange(batch.length), cancelled_rows))


def _assign_row_ids(batch: Batch, columns: Sequence[Column], previous_ids: Integers | None) -> Integers:
    """Return one id per row of `batch`, equal for the rows that are identical in `columns`.

    `previous_ids`, if given, are the ids from comparing other columns, and must be equal too.
    """
    types = [get_identity_type(column.type) for column in columns]
    keys = [encode_identity(batch.get_array(column), column.type) for column in columns]
    if previous_ids is not None:
        types.append(BIGINT)
        keys.append(from_numpy(previous_ids, pa.int64()))
    return KeyTable(types, batch.length).get_ids(keys, batch.length)


def _count_opposite_pairs(row_ids: Integers, is_insertion: Booleans) -> Integers:
    """Return for each id the smaller of its numbers of insertions and of retractions."""
    counts = np.bincount(2 * row_ids + is_insertion, minlength=2 * int(row_ids.max()) + 2)
    return np.minimum(counts[::2], counts[1::2])
