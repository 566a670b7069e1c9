"""Exact watermarks for bounded input. Each is the minimum unread timestamp, so that no row is ever late."""

from collections.abc import Sequence

import numpy as np

from fedopt.execution.batch import Integers
from fedopt.plan.time_domain import MAX_WATERMARK, MIN_WATERMARK
from fedopt.runtime.sources.prescan import BlockStatistics


class BoundedWatermarkGenerator:
    """Maps a row count to the minimum timestamp of all the rows after it."""

    def __init__(self, blocks: Sequence[BlockStatistics] | None) -> None:
        """`blocks` are the result of a prescan. Without them, the watermark stays at `MIN_WATERMARK`."""
        final_watermark = MIN_WATERMARK if blocks is None else MAX_WATERMARK - 1
        self._block_stops = np.cumsum([block.row_count for block in blocks or ()], dtype=np.int64)
        block_minimums = [min(block.min_timestamps) for block in blocks or ()]
        self._block_watermarks = _compute_suffix_minimums(np.array([*block_minimums, final_watermark]))
        self.total_rows = int(self._block_stops[-1]) if blocks else None
        self._refined_offset = 0
        self._refined_watermarks = self._block_watermarks[:0]

    def refine(self, row_offset: int, timestamps: Integers) -> None:
        """Make the watermark exact per row for the rows after `row_offset`, which have `timestamps`."""
        following_watermark = self.get_watermark(row_offset + len(timestamps))
        self._refined_offset = row_offset
        self._refined_watermarks = _compute_suffix_minimums(timestamps).clip(max=following_watermark)

    def get_watermark(self, row_count: int) -> int:
        """Return a lower bound of the timestamps after the first `row_count` rows."""
        index = row_count - self._refined_offset
        if 0 <= index < len(self._refined_watermarks):
            return int(self._refined_watermarks[index])
        return int(self._block_watermarks[self._block_stops.searchsorted(row_count, side="right")])


def _compute_suffix_minimums(values: Integers) -> Integers:
    """Return an array whose element `i` is the minimum of `values[i:]`."""
    return np.minimum.accumulate(values[::-1])[::-1]
