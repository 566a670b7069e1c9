"""Dense ids for keys of any number of columns."""

import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from fedopt.execution.batch import Integers
from fedopt.execution.snapshots import Snapshot, Stateful
from fedopt.plan.types import SqlType
from fedopt.state.arrays import get_validity, to_validity_bitmap
from fedopt.state.fixed_width import get_canonical_values, get_dtype, to_arrow
from fedopt.state.hash_table import ABSENT, FixedWidthHashTable
from fedopt.state.perfect_hash import KeyColumn, PerfectHashTable
from fedopt.state.string_dictionary import StringDictionary

COPY_CHUNK_ROWS = 1 << 16
"""State is copied this many rows at a time, since one array of strings can hold only 2 GB."""
_MIN_PERFECT_HASH_ROWS = 4_096
"""Fewer rows say too little to build or drop a perfect hash table."""


class KeyTable(Stateful):
    """Maps keys to the ids `0, 1, 2, ...` in order of first appearance, and back.

    A key is packed into 64-bit words: each column's value, or the id of its string, and NULL flags once a
    NULL has occurred. A hash table holds all keys. Once integer keys repeat, a perfect hash table is probed
    first. Without key columns, there is one key.
    """

    def __init__(self, types: Sequence[SqlType], capacity: int = 0) -> None:
        self.types = types
        self._reset(capacity)

    def _reset(self, capacity: int) -> None:
        """Remove all keys, and allocate an empty hash table for at least `capacity` keys."""
        types = self.types
        self._dictionaries = {
            index: StringDictionary() for index, sql_type in enumerate(types) if sql_type.is_text
        }
        self._single_dictionary = self._dictionaries.get(0) if len(types) == 1 else None
        """For a key of one string column: its ids are the key ids, until a NULL needs an id too."""
        self._has_nulls = False
        self._key_dtype = _build_key_dtype(types, has_nulls=False)
        self._hash_table = FixedWidthHashTable(
            self._key_dtype.itemsize // 8, 0 if self._single_dictionary else capacity
        )
        self._perfect_hash_table: PerfectHashTable | None = None
        self._hashed_row_count = 0
        """The rows that `_hash_table` has been probed for since the last attempt at a perfect hash table."""
        self._sparse_key_count: int | None = None
        """The key count at which that attempt failed, if it did."""

    @property
    def key_count(self) -> int:
        return (self._single_dictionary or self._hash_table).key_count

    def get_ids(self, columns: Sequence[pa.Array], row_count: int, *, insert: bool = True) -> Integers:
        """Return the id of each row's key in `columns`. NULL is a value like any other.

        A new key gets the next id if `insert`, else `ABSENT`.
        """
        if not columns and self.key_count:
            return np.zeros(row_count, np.int64)
        if not self._has_nulls and any(column.null_count for column in columns):
            self._add_null_flags()
        keys = []
        for index, column in enumerate(columns):
            dictionary = self._dictionaries.get(index)
            values = dictionary.get_ids(column, insert=insert) if dictionary else get_canonical_values(column)
            keys.append(KeyColumn(values, get_validity(column)))
        if self._single_dictionary:
            return keys[0].values.view(np.int64)
        if not self._perfect_hash_table:
            return self._probe_hash_table(keys, row_count, insert=insert)

        ids, has_all_keys = self._perfect_hash_table.get_ids(keys)
        if not has_all_keys and (insert or self._perfect_hash_table.key_count < self.key_count):
            missed_rows = np.flatnonzero(ids == ABSENT)
            if 2 * len(missed_rows) > row_count > _MIN_PERFECT_HASH_ROWS:
                self._perfect_hash_table = None
            missed_keys = [key_column.take(missed_rows) for key_column in keys]
            ids[missed_rows] = self._probe_hash_table(missed_keys, len(missed_rows), insert=insert)
        return ids

    def get_keys(self, ids: Integers) -> list[pa.Array]:
        """Return the keys with `ids`, as one array for each key column."""
        if self._single_dictionary:
            return [self._single_dictionary.get_strings(ids, self.types[0].arrow, None)]
        columns = []
        for index, (values, is_valid) in enumerate(self._unpack(self._hash_table.keys.take(ids, axis=0))):
            arrow_type = self.types[index].arrow
            validity_bitmap = to_validity_bitmap(is_valid)
            if dictionary := self._dictionaries.get(index):
                columns.append(dictionary.get_strings(values.astype(np.int64), arrow_type, validity_bitmap))
            else:
                columns.append(to_arrow(values, arrow_type, validity_bitmap))
        return columns

    def retain_keys(self, ids: Integers) -> None:
        """Evict all keys but those with `ids`. The new id of each is its index in `ids`."""
        retained_keys = self._export_keys(ids)
        self._reset(2 * len(ids))
        self.restore(retained_keys)

    def snapshot(self) -> Snapshot:
        """Return all keys in the order of their ids, in chunks. The hash table itself is not stored."""
        return self._export_keys(np.arange(self.key_count))

    def restore(self, snapshot: Snapshot) -> None:
        """Insert the keys in `snapshot` in order. In an empty table, they get their previous ids."""
        for columns, row_count in snapshot["keys"]:
            self.get_ids(columns, row_count)

    def _export_keys(self, ids: Integers) -> Snapshot:
        """Return the snapshot of a table with only the keys with `ids`: chunks of `[columns, row_count]`."""
        chunks = []
        for start in range(0, len(ids), COPY_CHUNK_ROWS):
            chunk_ids = ids[start : start + COPY_CHUNK_ROWS]
            chunks.append([self.get_keys(chunk_ids), len(chunk_ids)])
        return {"keys": chunks}

    def _probe_hash_table(self, keys: Sequence[KeyColumn], row_count: int, *, insert: bool) -> Integers:
        """Return the ids of the `row_count` `keys` in the general hash table, adding new keys if `insert`.

        Once enough rows have been probed for the number of keys, also try to build `_perfect_hash_table`.
        """
        ids = self._hash_table.get_ids(self._pack(keys, row_count), insert=insert)
        self._hashed_row_count += row_count
        # Building a perfect hash table takes a pass over all keys, so it waits until they repeat.
        key_count = self._hash_table.key_count
        min_row_count = (2 * key_count if insert else key_count) + _MIN_PERFECT_HASH_ROWS
        if keys and self._hashed_row_count > min_row_count and key_count != self._sparse_key_count:
            all_keys = self._unpack(self._hash_table.keys[:key_count])
            self._perfect_hash_table = PerfectHashTable.try_build(all_keys)
            self._hashed_row_count = 0
            self._sparse_key_count = None if self._perfect_hash_table else key_count
        return ids

    def _pack(self, keys: Sequence[KeyColumn], row_count: int) -> Integers:
        """Return `keys` as a matrix of words in the layout of `_key_dtype`. A NULL's value is zero."""
        if len(keys) == 1 and not self._has_nulls and keys[0].values.itemsize == 8:
            return keys[0].values.view(np.int64).reshape(-1, 1)
        words = np.zeros((row_count, self._key_dtype.itemsize // 8), np.int64)
        records = words.view(self._key_dtype)[:, 0]
        for index, (values, is_valid) in enumerate(keys):
            packed_values = records[f"value{index}"]
            packed_values[:] = values
            if is_valid is not None:
                records[f"null{index}"] = ~is_valid
                np.copyto(packed_values, np.zeros(1, packed_values.dtype), where=~is_valid)
        return words

    def _unpack(self, words: Integers) -> list[KeyColumn]:
        """Split the packed keys in `words` into one `KeyColumn` per key column.

        This is the inverse of `_pack`.
        """
        records = words.view(self._key_dtype)[:, 0]
        return [
            KeyColumn(records[f"value{index}"], ~records[f"null{index}"] if self._has_nulls else None)
            for index in range(len(self.types))
        ]

    def _add_null_flags(self) -> None:
        """Widen the keys by NULL flags. These follow the values, so existing keys are only padded."""
        key_count = self.key_count
        old_keys = self._hash_table.keys
        self._key_dtype = _build_key_dtype(self.types, has_nulls=True)
        words = np.zeros((key_count, self._key_dtype.itemsize // 8), np.int64)
        if self._single_dictionary:
            words.view(self._key_dtype)["value0"][:, 0] = np.arange(key_count)
        else:
            words[:, : old_keys.shape[1]] = old_keys[:key_count]
        self._hash_table = FixedWidthHashTable(words.shape[1], len(old_keys))
        self._hash_table.get_ids(words, insert=True)
        self._has_nulls = True
        self._single_dictionary = None


def _build_key_dtype(types: Sequence[SqlType], *, has_nulls: bool) -> np.dtype:
    """Return the record type of a packed key: values from widest to narrowest, flags, padding to a word."""
    value_dtypes = {
        f"value{index}": np.dtype(np.int32) if sql_type.is_text else get_dtype(sql_type.arrow)
        for index, sql_type in enumerate(types)
    }
    names = sorted(value_dtypes, key=lambda name: -value_dtypes[name].itemsize)
    formats = [value_dtypes[name] for name in names]
    if has_nulls:
        names += [f"null{index}" for index in range(len(types))]
        formats += [np.dtype(np.bool_)] * len(types)
    word_count = max(math.ceil(sum(dtype.itemsize for dtype in formats) / 8), 1)
    return np.dtype({"names": names, "formats": formats, "itemsize": 8 * word_count})
