"""An append-only store of rows of any types, addressed by row id."""

from bisect import bisect
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from fedopt.execution.batch import Batch, Integers
from fedopt.plan.expressions import Column

_MERGE_FAN_IN = 16
# A chunk of either size is not merged further.
_LARGE_CHUNK_ROWS = 1 << 19
_LARGE_CHUNK_BYTES = 1 << 25
_MIN_MEAN_BATCH_ROWS = 4_096


class IndexedRows(NamedTuple):
    """Some of the rows of a lookup."""

    rows: Batch
    request_indices: Integers
    """For each row, the index of the id that requested it."""


class RowStore:
    """Holds rows in immutable chunks. A row's id is its index in order of arrival.

    Small chunks are merged by level, as in a log-structured merge tree. Rows are taken chunk by chunk, since
    Arrow would concatenate all chunks of a chunked array first.
    """

    def __init__(self, columns: Iterable[Column]) -> None:
        self.columns = tuple(columns)
        self._chunks: list[Batch] = []
        self._offsets = [0]
        """The id of each chunk's first row, followed by the row count."""
        self._merge_levels: list[int] = []
        """For each chunk after the last large one, how often its rows have been merged."""

    @property
    def row_count(self) -> int:
        return self._offsets[-1]

    def append(self, rows: Batch) -> None:
        """Store `rows` with consecutive ids from `row_count` on, and merge small trailing chunks."""
        if not rows.length:
            return
        self._append_chunk(Batch({column: rows.get_array(column) for column in self.columns}, rows.length), 0)
        levels = self._merge_levels
        while len(levels) >= _MERGE_FAN_IN and levels[-_MERGE_FAN_IN] == levels[-1]:
            merged_chunk = Batch.concat(self._chunks[-_MERGE_FAN_IN:])
            merged_level = levels[-1] + 1
            del self._chunks[-_MERGE_FAN_IN:], self._offsets[-_MERGE_FAN_IN:], levels[-_MERGE_FAN_IN:]
            self._append_chunk(merged_chunk, merged_level)

    def take(self, row_ids: Integers) -> Batch:
        """Return the rows with `row_ids`, in that order."""
        if not len(row_ids) or not self.columns:
            return Batch(Batch.create_empty(self.columns).columns, len(row_ids))
        rows, request_indices = _concat_rows(self._take_by_chunk(row_ids))
        if (request_indices[1:] > request_indices[:-1]).all():
            return rows
        order = np.empty_like(request_indices)
        order[request_indices] = np.arange(len(request_indices))
        return rows.select(order)

    def take_unordered(self, row_ids: Integers) -> list[IndexedRows]:
        """Return the rows with the non-empty `row_ids` in any order, with less copying than `take`."""
        batches = self._take_by_chunk(row_ids)
        return batches if len(row_ids) >= _MIN_MEAN_BATCH_ROWS * len(batches) else [_concat_rows(batches)]

    def _take_by_chunk(self, row_ids: Integers) -> list[IndexedRows]:
        """Return the rows with the non-empty `row_ids`, as one `IndexedRows` per chunk that has any."""
        first_chunk = bisect(self._offsets, int(row_ids.min())) - 1
        last_chunk = bisect(self._offsets, int(row_ids.max())) - 1
        if first_chunk == last_chunk:
            rows = self._chunks[first_chunk].select(row_ids - self._offsets[first_chunk])
            return [IndexedRows(rows, np.arange(len(row_ids)))]
        relative_chunks = np.searchsorted(self._offsets[first_chunk + 1 : last_chunk + 1], row_ids, "right")
        # numpy sorts narrow integers with a radix sort.
        narrow_type = np.min_scalar_type(last_chunk - first_chunk)
        order = np.argsort(relative_chunks.astype(narrow_type), kind="stable")
        indices_by_chunk = np.split(order, np.cumsum(np.bincount(relative_chunks))[:-1])
        return [
            IndexedRows(self._chunks[chunk].select(row_ids[indices] - self._offsets[chunk]), indices)
            for chunk, indices in enumerate(indices_by_chunk, first_chunk)
            if len(indices)
        ]

    def _append_chunk(self, chunk: Batch, merge_level: int) -> None:
        """Append `chunk`, which has been merged `merge_level` times.

        A large chunk excludes itself and all earlier chunks from further merges.
        """
        self._chunks.append(chunk)
        self._offsets.append(self.row_count + chunk.length)
        self._merge_levels.append(merge_level)
        if chunk.length >= _LARGE_CHUNK_ROWS or chunk.count_bytes() >= _LARGE_CHUNK_BYTES:
            self._merge_levels.clear()


def _concat_rows(batches: list[IndexedRows]) -> IndexedRows:
    rows, request_indices = zip(*batches, strict=True)
    return IndexedRows(Batch.concat(rows), np.concatenate(request_indices))
