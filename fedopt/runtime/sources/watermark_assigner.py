"""`WatermarkAssigner`: the timestamps, watermarks, late rows and bad rows of one scan of a stream."""

from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedopt.connectors.scan import ScanRequest
from fedopt.connectors.source import BoundedSource, Source
from fedopt.connectors.source_batch import RowErrors, SourceBatch, SourceProgress
from fedopt.errors import InputError
from fedopt.execution.batch import Batch
from fedopt.execution.snapshots import Snapshot
from fedopt.plan.nodes import Scan
from fedopt.plan.time_domain import MAX_WATERMARK, MIN_WATERMARK, NULL_TIMESTAMP
from fedopt.runtime.bad_rows.row_history import RowHistory
from fedopt.runtime.bad_rows.screening import RowScreen
from fedopt.runtime.execution_config import ExecutionConfig
from fedopt.runtime.metrics.stats import InputStats
from fedopt.runtime.sources.bounded_watermarks import BoundedWatermarkGenerator
from fedopt.runtime.sources.prescan import prescan_source, should_order_splits
from fedopt.runtime.sources.rejected_rows import RejectedRowWriter
from fedopt.runtime.sources.timestamp_extraction import (
    AcceptedRows,
    ScannedRows,
    extract_rows,
    mask_null_timestamps,
    replay_rows,
)
from fedopt.runtime.sources.watermark_generator import WatermarkGenerator


class WatermarkAssigner:
    """One scan of a stream, shared by the queries that agree on which of its rows are late.

    If rows can be late, a `WatermarkGenerator` decides the watermarks. Otherwise they are exact, from a
    prescan. Two row offsets occur: one in the stream, which several sources may continue in turn, and one
    in the current source.
    """

    def __init__(
        self,
        name: str,
        scan: Scan,
        source: Source,
        config: ExecutionConfig,
        get_peer_watermark: Callable[[WatermarkAssigner], int],
        request: ScanRequest,
    ) -> None:
        """An idle scan adopts `get_peer_watermark(self)`. `request` says which rows it can do without."""
        self.name = name
        self.scan = scan
        self.source = source
        self.request = request
        self.stats = InputStats()
        self.query_scans: Mapping[str, Scan] = {}
        """By query, its own scan, which decides what is a bad row for it. It is replaced, never mutated."""
        self.watermark = MIN_WATERMARK
        """The latest watermark that was emitted."""
        self.can_be_late = config.can_be_late(scan, source)
        self.is_prescanned = False
        self.has_unscreened_rows = False
        """Whether the operators' state may hold rows that an earlier run read without row checks."""
        self._screen: RowScreen | None = None
        self._config = config
        self._get_peer_watermark = get_peer_watermark
        self._generates_watermarks = bool(scan.event_times) and (self.can_be_late or config.keep_open)
        self._generator = self._create_generator() if self._generates_watermarks else None
        """With checkpoints there is one in any case, to track the maximum timestamps that they store."""
        self._bounded_generator = BoundedWatermarkGenerator(None)
        self._max_timestamp = MIN_WATERMARK
        self._rejected_row_writer: RejectedRowWriter | None = None
        self._history: RowHistory | None = None
        self._splits: Sequence[Any] | None = None

    @property
    def max_timestamp(self) -> int:
        """An upper bound of the timestamps so far. It is not tracked in batch mode."""
        return max(self._max_timestamp, self._generator.max_timestamp if self._generator else MIN_WATERMARK)

    @property
    def is_idle(self) -> bool:
        """Whether the watermark generator considers the source idle. False without a generator."""
        return self._generator is not None and self._generator.is_idle

    @property
    def generated_watermark(self) -> int:
        """The bounded-out-of-orderness watermark, which may not be emitted yet, or `MIN_WATERMARK`."""
        return self._generator.watermark if self._generator else MIN_WATERMARK

    @property
    def needs_history(self) -> bool:
        """Whether a row that fails an operator could be located only if the latest rows were kept."""
        can_replay = self.source.is_repeatable and not self.can_be_late
        return not (self._history or can_replay or self.source.options.is_lenient)

    def open(self, checkpoint_directory: Path | None) -> None:
        """Open the writer of rejected rows. Without `rejects`, late rows go to `checkpoint_directory`."""
        self._rejected_row_writer = RejectedRowWriter(
            self.scan.source, self.source, self.stats, checkpoint_directory
        )

    def close(self) -> None:
        """Close the writer of rejected rows, which logs its summary. Repeated calls do nothing."""
        writer = self._rejected_row_writer
        self._rejected_row_writer = None
        if writer:
            writer.close()

    def add_query(self, name: str, scan: Scan) -> None:
        """Deliver rows to the query `name`, whose unshared plan reads them with `scan`."""
        self.query_scans = {**self.query_scans, name: scan}

    def remove_queries(self, names: Iterable[str]) -> None:
        """Unsubscribe the queries `names`, so that no row is checked for them. Ignores unknown names."""
        removed_names = set(names)
        self.query_scans = {
            name: scan for name, scan in self.query_scans.items() if name not in removed_names
        }

    def set_screen(self, screen: RowScreen | None) -> None:
        """Reject the rows that fail `screen` from now on."""
        self._screen = screen

    def enable_history(self) -> None:
        """Keep the latest rows for `replay_rows`."""
        self._history = RowHistory()

    def advance_max_timestamp(self, timestamp: int) -> None:
        """Record that the stream has had rows up to `timestamp`."""
        self._max_timestamp = max(self._max_timestamp, timestamp)

    def sync_rejects(self) -> None:
        """Make the rejected rows durable. Any thread may call this."""
        if writer := self._rejected_row_writer:
            writer.sync_rows()

    def snapshot(self) -> Snapshot:
        """Return the emitted watermark, the maximum timestamps, and whether all rows were screened."""
        return {
            "mark": self.watermark,
            "greatest": self.max_timestamp,
            "by_partition": self._generator.partition_max_timestamps.tolist() if self._generator else [],
            "is_screened": self.source.options.is_lenient and not self.has_unscreened_rows,
        }

    def restore(self, snapshot: Snapshot, source: Source, *, is_same_source: bool) -> None:
        """Restore the watermark and maximum timestamps from `snapshot`, to continue reading `source`.

        The maximums by partition are restored only if `is_same_source`, that is, if `snapshot` was taken on
        `source`.
        """
        self.source = source
        self.watermark = snapshot["mark"]
        self.has_unscreened_rows = bool(snapshot.get("rows")) and not snapshot.get("is_screened")
        if self.scan.event_times:
            self._generator = self._create_generator()
            partition_max_timestamps = snapshot["by_partition"] if is_same_source else []
            self._generator.restore(self.watermark, snapshot["greatest"], partition_max_timestamps)

    def replay_rows(self, row_count: int) -> Iterable[AcceptedRows]:
        """Return those of the first `row_count` rows that were not screened and are still available."""
        if self._history:
            return self._history
        if self.needs_history or self.source.options.is_lenient:
            return ()
        # Rows that a filter has skipped may be missing from `row_count`.
        return replay_rows(self.scan, self.source, None if self.request.filters else row_count, self._splits)

    def prescan(
        self, source: BoundedSource, splits: Sequence[Any], source_offset: int, *, is_rate_limited: bool
    ) -> Generator[None, None, Sequence[Any]]:
        """Find the minimum event times of blocks of `source` if needed, and return `splits` in reading order.

        They give exact watermarks, and the order of the splits. `source_offset` rows were read by earlier
        runs, and do not count toward `total_rows`. With `is_rate_limited`, a block is one batch. Yields
        regularly, so that a run can stop.
        """
        self.is_prescanned = True
        self._splits = splits
        if self.can_be_late:
            needs_prescan = should_order_splits(self.scan, source, splits)
        else:
            needs_prescan = bool(self.scan.event_times) and source.is_repeatable
        if not needs_prescan:
            return splits
        result = yield from prescan_source(
            self.scan, source, splits, self._config.batch_config, has_batch_sized_blocks=is_rate_limited
        )
        self._splits = result.splits
        self._bounded_generator = BoundedWatermarkGenerator(result.blocks)
        total_rows = self._bounded_generator.total_rows
        self.stats.set_total_rows(total_rows - source_offset if total_rows else total_rows)
        return result.splits

    def refine_watermarks(self, source_batch: SourceBatch, stream_offset: int, source_offset: int) -> None:
        """Compute an exact watermark after each row of `source_batch`, which will be emitted in slices.

        `source_offset` rows of the current source precede the batch, and `stream_offset` rows of the whole
        stream. Does nothing if rows can be late or have no event time.
        """
        if not self.scan.event_times or self.can_be_late:
            return
        rows = extract_rows(self.scan, replace(source_batch, errors={}), stream_offset, is_lenient=True)
        timestamps = np.full(source_batch.num_rows, NULL_TIMESTAMP)
        indexes = slice(rows.consumed_count) if rows.source_indexes is None else rows.source_indexes
        timestamps[indexes] = np.minimum.reduce(rows.timestamps)
        self._bounded_generator.refine(source_offset, timestamps)

    def extract(
        self, source_batch: SourceBatch, stream_offset: int
    ) -> tuple[ScannedRows, dict[str, InputError]]:
        """Return the rows of `source_batch` before the first that fails a query, and the errors by query.

        `stream_offset` rows of the stream precede the batch. This changes no state.
        """
        query_scans = self.query_scans
        is_lenient = self.source.options.is_lenient
        if is_lenient:
            source_batch = self._add_query_errors(source_batch, stream_offset, query_scans)
        elif any(query_scan is not self.scan for query_scan in query_scans.values()):
            return self._extract_for_each_query(source_batch, stream_offset, query_scans)
        rows = extract_rows(self.scan, source_batch, stream_offset, is_lenient=is_lenient)
        rows = self._reject_future_timestamps(rows)
        return rows, dict.fromkeys(query_scans, rows.error) if rows.error else {}

    def accept(self, rows: ScannedRows, source_offset: int, progress: SourceProgress | None) -> Batch:
        """Return the batch to emit for `rows`, without the late rows and those that fail the screen.

        Counts the rows, writes the rejected ones, and advances the generated watermark with `progress`.
        `source_offset` rows of the source precede `rows`. Raises `InputError` if a row that cannot be late
        precedes a watermark.
        """
        assert self._rejected_row_writer
        batch = rows.batch
        late_rows: RowErrors = {}
        if self._generator and self.can_be_late:
            batch, late_rows = self._generator.remove_late_rows(
                rows, self._rejected_row_writer.late_rows_path
            )
        else:
            self._check_order(rows, source_offset)
            if self._generator:
                self._generator.observe(rows)
            elif not self._config.batch_config.is_batch_mode:
                for timestamps in rows.timestamps:
                    self.advance_max_timestamp(
                        int(mask_null_timestamps(timestamps).max(initial=MIN_WATERMARK))
                    )
        if self._screen:
            rows, batch = AcceptedRows(rows, batch).apply_screen(self._screen)
        elif self._history:
            self._history.append(AcceptedRows(rows, batch))
        self._rejected_row_writer.record(rows, late_rows, self.query_scans)
        self.advance_generator(progress)
        return batch

    def record_skipped_rows(self, row_count: int) -> None:
        """Remove `row_count` rows, which the source has skipped, from the rows left to read."""
        if self.stats.total_rows is not None:
            self.stats.set_total_rows(self.stats.total_rows - row_count)

    def record_backlog(self, row_count: float) -> None:
        """Record in the stats that about `row_count` rows of the source wait to be read."""
        self.stats.set_backlog(round(row_count))

    def advance_generator(self, progress: SourceProgress | None) -> bool:
        """Recompute `generated_watermark`, and return whether it has advanced. False without a generator.

        `progress` is the state of the source's partitions, if known, which decides those that hold it back.
        """
        if not (self._generator and self._generates_watermarks):
            return False
        return self._generator.advance(
            progress, keep_open=self._config.keep_open, get_peer_watermark=self.get_peer_watermark
        )

    def get_peer_watermark(self) -> int:
        """Return the watermark of the other inputs of this scan's queries."""
        return self._get_peer_watermark(self)

    def compute_watermark(self, source_offset: int) -> int:
        """Return the watermark that holds after `source_offset` rows of the source."""
        if self.can_be_late:
            return self.generated_watermark
        watermark = self._bounded_generator.get_watermark(source_offset)
        # The source that continues an open stream may have any row that an unbounded one could.
        return min(watermark, self.generated_watermark) if self._config.keep_open else watermark

    def emit_watermark(self, watermark: int) -> int:
        """Raise the emitted watermark to at least `watermark`, and return it."""
        self.watermark = max(self.watermark, watermark)
        return self.watermark

    def _create_generator(self) -> WatermarkGenerator:
        """Return a watermark generator for the first event time of the scan."""
        event_time, *_ = self.scan.event_times.values()
        return WatermarkGenerator(event_time, self.source, self.stats, self._config.clock)

    def _add_query_errors(
        self, source_batch: SourceBatch, stream_offset: int, query_scans: Mapping[str, Scan]
    ) -> SourceBatch:
        """Return `source_batch` with the rows marked as errors that are bad for the first of `query_scans`.

        It is unchanged unless the shared scan was planned without `rejects`: such a scan also reads the
        columns of other queries, and requires no event time. `stream_offset` rows of the stream precede the
        batch.
        """
        query_scan, *_ = query_scans.values() or [self.scan]
        if self.scan.checks_digest or query_scan is self.scan:
            return source_batch
        query_rows = extract_rows(query_scan, source_batch, stream_offset, is_lenient=True)
        errors = {**source_batch.select_errors(query_scan.fields.values()), **query_rows.bad_rows}
        return replace(source_batch, errors=errors)

    def _extract_for_each_query(
        self, source_batch: SourceBatch, stream_offset: int, query_scans: Mapping[str, Scan]
    ) -> tuple[ScannedRows, dict[str, InputError]]:
        """Return the rows of `source_batch` before the first that fails a query, and the errors by query.

        This is for a shared scan without `rejects`, where a row may be bad for only some queries.
        `query_scans` has each query's own scan. `stream_offset` rows of the stream precede the batch.
        """
        rows = extract_rows(self.scan, replace(source_batch, errors={}), stream_offset, is_lenient=False)
        has_null_timestamp = any((timestamps == NULL_TIMESTAMP).any() for timestamps in rows.timestamps)
        rows_by_query = {}
        if rows.error or has_null_timestamp or source_batch.select_errors(self.scan.fields.values()):
            rows_by_query = {
                name: extract_rows(query_scan, source_batch, stream_offset, is_lenient=False)
                for name, query_scan in query_scans.items()
            }
            row_count = min(query_rows.consumed_count for query_rows in rows_by_query.values())
            if row_count < rows.consumed_count:
                valid_batch = replace(source_batch.slice(0, row_count), errors={})
                rows = extract_rows(self.scan, valid_batch, stream_offset, is_lenient=False)
        rows = self._reject_future_timestamps(rows)
        errors = dict.fromkeys(query_scans, rows.error) if rows.error else {}
        for name, query_rows in rows_by_query.items():
            if query_rows.error and query_rows.consumed_count == rows.consumed_count:
                errors[name] = query_rows.error
        return rows, errors

    def _reject_future_timestamps(self, rows: ScannedRows) -> ScannedRows:
        """Return `rows` with those rejected that are over a day ahead of the clock and all earlier rows.

        `rows` is unchanged unless rows can be late.
        """
        if self._generator and self.can_be_late:
            return self._generator.reject_future_timestamps(rows)
        return rows

    def _check_order(self, rows: ScannedRows, source_offset: int) -> None:
        """Raise `InputError` if one of `rows`, which cannot be late, has a timestamp behind the watermark.

        That is the emitted watermark, or the prescanned one after the `source_offset` rows that precede
        `rows`.
        """
        min_timestamp = (
            min(rows.min_timestamps, default=MAX_WATERMARK) if rows.batch.length else MAX_WATERMARK
        )
        if min_timestamp < self._bounded_generator.get_watermark(source_offset):
            raise InputError(f"{self.source.label} changed while it was being read.")
        if min_timestamp < self.watermark:
            raise InputError(
                f"{self.source.label} has a row at {np.datetime64(min_timestamp, 'us')}, but the checkpoint"
                f" has closed the windows up to {np.datetime64(self.watermark, 'us')}."
                " To drop such rows as late, use --as-live."
            )
