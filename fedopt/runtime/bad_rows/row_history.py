"""Keeps the latest rows of an input that cannot be read again, so that an error can name a row's location."""

from collections import deque
from collections.abc import Iterator

from fedopt.runtime.sources.timestamp_extraction import AcceptedRows

MAX_HISTORY_BYTES = 32 << 20
_BYTES_PER_BATCH = 4_096
"""An allowance for the Python objects of a batch."""
_MIN_BATCH_COUNT = 4


class RowHistory:
    """The latest batches of a scan, up to about `MAX_HISTORY_BYTES`. One thread appends, any may iterate."""

    def __init__(self) -> None:
        self._entries: deque[tuple[AcceptedRows, int]] = deque()
        self._byte_count = 0

    def append(self, accepted: AcceptedRows) -> None:
        """Add `accepted`, and evict the oldest batches beyond the size limit."""
        byte_count = accepted.rows.source_batch.estimate_bytes() + _BYTES_PER_BATCH
        self._entries.append((accepted, byte_count))
        self._byte_count += byte_count
        while self._byte_count > MAX_HISTORY_BYTES and len(self._entries) > _MIN_BATCH_COUNT:
            _, evicted_bytes = self._entries.popleft()
            self._byte_count -= evicted_bytes

    def __iter__(self) -> Iterator[AcceptedRows]:
        return (accepted for accepted, _ in self._entries.copy())
