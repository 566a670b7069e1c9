"""Merges small batches."""

from fedopt.execution.batch import Batch
from fedopt.execution.batch_config import MAX_BATCH_BYTES
from fedopt.execution.snapshots import Stateful

_MAX_SMALL_BATCHES = 64
_LARGE_BATCH_BYTES = MAX_BATCH_BYTES // _MAX_SMALL_BATCHES


class BatchCoalescer(
    Stateful, stored_keys={"row_count": "rows", "_completed_batches": "merged", "_small_batches": "small"}
):
    """Buffers batches in order, and concatenates consecutive small ones.

    Every batch costs Python calls and slows DuckDB's scan. A batch of at least `large_batch_rows` rows is
    not copied, and no concatenation exceeds `MAX_BATCH_BYTES`.
    """

    def __init__(self, large_batch_rows: int = 2_048) -> None:
        self.row_count = 0
        self._large_batch_rows = large_batch_rows
        self._completed_batches: list[Batch] = []
        self._small_batches: list[Batch] = []

    def add(self, batch: Batch) -> None:
        """Append `batch`. It is materialized, so that its unselected rows can be freed."""
        self.row_count += batch.length
        batch = batch.materialize()
        if batch.length >= self._large_batch_rows or batch.count_bytes() >= _LARGE_BATCH_BYTES:
            self._merge_small_batches()
            self._completed_batches.append(batch)
            return
        self._small_batches.append(batch)
        if len(self._small_batches) >= _MAX_SMALL_BATCHES:
            self._merge_small_batches()

    def get_batches(self) -> list[Batch]:
        """Return all buffered rows in order of arrival, and keep them."""
        self._merge_small_batches()
        return self._completed_batches

    def drain(self) -> list[Batch]:
        """Return all buffered rows in order of arrival, and remove them."""
        batches = self.get_batches()
        self._completed_batches = []
        self.row_count = 0
        return batches

    def _merge_small_batches(self) -> None:
        """Concatenate the pending small batches, if any, and move the result to `_completed_batches`."""
        if self._small_batches:
            self._completed_batches.append(Batch.concat(self._small_batches))
            self._small_batches = []
