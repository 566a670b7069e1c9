"""`SourceReader`: one pass over a stream, whose batches go to the watermark assigner of each scan."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from fedopt.connectors.batch_utils import get_sample_row_count
from fedopt.connectors.scan import ScanRequest
from fedopt.connectors.source import BoundedSource, Source, UnboundedSource
from fedopt.connectors.source_batch import SourceBatch, SourcePosition, SourceProgress
from fedopt.connectors.stream_position import StreamPosition
from fedopt.errors import InputError
from fedopt.execution.batch import RowWidthEstimator
from fedopt.execution.snapshots import Snapshot
from fedopt.plan.nodes import Scan
from fedopt.plan.time_domain import MAX_WATERMARK, MIN_WATERMARK
from fedopt.runtime.execution_config import ExecutionConfig
from fedopt.runtime.scheduler.task import SourceOutput, SourcePause, TaskFailure
from fedopt.runtime.sources.pushdown import merge_requests
from fedopt.runtime.sources.rate_limiter import RateLimiter, WatermarkRequest
from fedopt.runtime.sources.timestamp_extraction import open_scan
from fedopt.runtime.sources.watermark_assigner import WatermarkAssigner

_IDLE_POLL_SECONDS = 0.5
_MAX_RECENT_BATCHES = 64

type ReaderStep = SourceOutput | SourcePause | TaskFailure


class SourceReader:
    """Reads one source, and emits the batches and watermarks of all the scans that share it.

    The reader is at a checkpoint boundary when it has emitted watermarks after all that it has read, and
    knows its position.
    """

    def __init__(self, name: str, source: Source, config: ExecutionConfig, rate: float | None = None) -> None:
        """`rate` limits a bounded `source` to so many rows per second."""
        self.name = name
        self.rate_limit = rate
        self._batch_config = config.batch_config
        self.assigners: Sequence[WatermarkAssigner] = ()
        """It is replaced, never mutated, and grows only at a checkpoint boundary."""
        self.recent_batches: deque[SourceBatch] = deque(maxlen=_MAX_RECENT_BATCHES)
        """Enough of the latest rows for a sample. None are kept in batch mode."""
        self.has_started = False
        self.is_exhausted = False
        self.has_failed = False
        self._is_boundary_requested = False
        self._columns: list[str] = []
        self._config = config
        self._get_time = config.clock.get_monotonic_time
        self._position = StreamPosition(name, source)
        self._acknowledge: Callable[[SourcePosition], None] | None = None
        self._width_estimator = RowWidthEstimator()
        self._rows_since_watermark = 0
        self._next_watermark_at = 0.0
        self._arrival = 0.0
        """The monotonic time at which the latest row arrived or was scheduled."""
        self._deadline = math.inf
        self._is_at_boundary = True
        self._is_halting = False

    @property
    def source(self) -> Source:
        return self._position.source

    @property
    def row_count(self) -> int:
        """The rows of the stream so far, including those of earlier runs and of earlier sources."""
        return self._position.stream_offset

    @property
    def position(self) -> SourcePosition | None:
        """The position within the current source, or None if the source cannot be resumed."""
        return self._position.source_position

    @property
    def is_at_checkpoint_boundary(self) -> bool:
        """Whether a checkpoint could resume from the current position.

        False while `stop` is ending the source, and for a failed reader that still has assigners.
        """
        if self.has_failed:  # It takes no further step. Once its scans are removed, nothing depends on it.
            return not self.assigners
        return self._is_at_boundary and (self.is_exhausted or not self._is_halting)

    @property
    def _has_emitted_final_watermark(self) -> bool:
        """Whether the reader has assigners, and all are at `MAX_WATERMARK`."""
        return bool(self.assigners) and all(
            assigner.watermark == MAX_WATERMARK for assigner in self.assigners
        )

    def add_assigner(self, assigner: WatermarkAssigner, columns: Sequence[str]) -> None:
        """Deliver all further batches to `assigner`, whose scan needs the source's `columns`.

        `columns` are added to those that are read only if reading has not begun.
        """
        self.assigners = (*self.assigners, assigner)
        self._columns = list(dict.fromkeys([*self._columns, *columns]))
        if isinstance(self.source, UnboundedSource) and self.source.partition_column:
            self._columns = list(dict.fromkeys([*self._columns, self.source.partition_column]))

    def remove_assigner(self, assigner: WatermarkAssigner) -> None:
        """Stop delivering batches to `assigner`, without closing it."""
        self.assigners = [other for other in self.assigners if other is not assigner]

    def request_boundary(self, is_requested: bool) -> None:
        """Ask the reader to reach a checkpoint boundary at each opportunity, or stop asking."""
        self._is_boundary_requested = is_requested

    def enable_mini_batches(self) -> None:
        """Emit a watermark after every batch from now on."""
        self._batch_config = replace(self._batch_config, uses_mini_batches=True)

    def acknowledge_at_boundaries(self, acknowledge: Callable[[SourcePosition], None]) -> None:
        """Call `acknowledge` with the position at each boundary. This is for a run without checkpoints."""
        self._acknowledge = acknowledge

    def stop(self) -> None:
        """End a source that cannot be read again, after its buffered rows. Any thread may call this."""
        source = self.source
        if not isinstance(source, UnboundedSource) or source.is_resumable:
            return
        if source.is_unbounded and not self._has_emitted_final_watermark:
            self._is_halting = True
            source.halt()

    def snapshot(self, assigner: WatermarkAssigner) -> Snapshot:
        """Return the stream position merged with the watermark state of `assigner`."""
        is_left_open = self._config.keep_open and (self.is_exhausted or self.source.is_unbounded)
        return assigner.snapshot() | self._position.snapshot(is_left_open=is_left_open)

    def restore(self, snapshots: Mapping[WatermarkAssigner, Snapshot]) -> None:
        """Resume from `snapshots`, which agree on the position. A run with checkpoints always calls this."""
        any_snapshot, *_ = snapshots.values() or [None]
        is_same_source = self._position.restore(any_snapshot, self._columns)
        for assigner in self.assigners:
            snapshot = snapshots.get(assigner) or assigner.snapshot()
            assigner.restore(snapshot, self.source, is_same_source=is_same_source)

    def generate_steps(self) -> Generator[ReaderStep]:
        """Yield the reader's output up to the end of the source. The scheduler pulls one item per step.

        At the end, the assigners are closed and emit the final watermark, or their current one with
        `keep_open` or after `stop`. An exception sets `has_failed`.
        """
        self.has_started = True
        if self._has_emitted_final_watermark:
            self.is_exhausted = True
            return
        self._deadline = self._get_time() + (self._config.time_limit_seconds or math.inf)
        try:
            yield from self._read_source()
        except Exception as error:
            if isinstance(error, InputError):
                yield from self._emit_watermarks_before_error()
            self.has_failed = True
            raise
        self._is_at_boundary = True
        self.is_exhausted = True
        self._acknowledge_position()
        for assigner in self.assigners:
            assigner.close()
        if self._config.keep_open or self._is_halting:
            yield self._emit_watermarks(
                {assigner: assigner.generated_watermark for assigner in self.assigners}
            )
        else:
            yield self._emit_watermarks(dict.fromkeys(self.assigners, MAX_WATERMARK))

    def _read_source(self) -> Iterator[ReaderStep]:
        """Prescan the source, and yield its batches, watermarks and pauses from the restored position.

        Ends with the source, or at the run's time limit. The final watermark is left to the caller.
        """
        rate_limiter = (
            RateLimiter(self.rate_limit, self._batch_config, self._config.clock) if self.rate_limit else None
        )
        splits = yield from self._prescan()
        request = self._build_request()
        source_batches = self._position.skip_consumed_rows(open_scan(self.source, request, splits), splits)
        for source_batch in source_batches:
            if source_batch.num_rows:
                self._is_at_boundary = False
                progress = source_batch.progress
                self._arrival = (progress.arrival_time if progress else None) or self._get_time()
                if rate_limiter:
                    yield from self._emit_at_rate(source_batch, rate_limiter)
                else:
                    yield from self._emit_batch(source_batch, progress)
            elif source_batch.skipped_row_count:
                self._position.advance(source_batch.skipped_row_count)
                for assigner in self.assigners:
                    assigner.record_skipped_rows(source_batch.skipped_row_count)
            elif self._position.counts_rows:
                # Rows before the checkpoint are being skipped, and some may yet prove to be missing.
                yield SourceOutput((), self._get_time())
                continue
            if self._get_time() >= self._deadline:
                return
            yield from self._finish_batch(source_batch)

    def _build_request(self) -> ScanRequest:
        """Return the merged scan request of all assigners.

        Under a rate limit, a source that is resumed by row count gets batches of at most one watermark
        interval.
        """
        batch_rows = self._batch_config.batch_rows
        if self.rate_limit and self._position.counts_rows:
            # A position lies between two batches, so each is as short as a watermark interval.
            batch_rows = min(math.ceil(self.rate_limit * self._batch_config.watermark_interval), batch_rows)
        return merge_requests([assigner.request for assigner in self.assigners], self._columns, batch_rows)

    def _prescan(self) -> Generator[SourceOutput | TaskFailure, None, Sequence[Any] | None]:
        """Run the pending prescans of the assigners, and return the source's splits in reading order.

        Return None unless the source is a `BoundedSource`. Yields empty outputs so that the run can stop, and
        a failure for the queries whose prescan raises `InputError`.
        """
        source = self.source
        if not isinstance(source, BoundedSource):
            return None
        splits = ordered_splits = self._position.list_splits(self._columns)
        # Assigners may be added or removed between two steps.
        while pending_assigners := [assigner for assigner in self.assigners if not assigner.is_prescanned]:
            assigner = pending_assigners[0]
            steps = assigner.prescan(
                source, splits, self._position.source_offset, is_rate_limited=bool(self.rate_limit)
            )
            try:
                while True:
                    next(steps)
                    yield SourceOutput((), self._get_time())
            except StopIteration as stop:
                ordered_splits = stop.value
            except InputError as error:
                yield self._fail_queries({assigner: dict.fromkeys(assigner.query_scans, error)})
        return ordered_splits

    def _emit_at_rate(self, source_batch: SourceBatch, rate_limiter: RateLimiter) -> Iterator[ReaderStep]:
        """Yield `source_batch` in slices, with the pauses and watermarks that `rate_limiter` schedules.

        A requested checkpoint boundary also causes watermarks. Stops early at the run's time limit.
        """
        stream_offset = self._position.stream_offset
        source_offset = self._position.source_offset
        remaining_count = source_batch.num_rows
        refined_assigners: Sequence[WatermarkAssigner] = ()
        for item in rate_limiter.release(source_batch):
            if isinstance(item, SourceBatch):
                self._is_at_boundary = False
                if refined_assigners is not self.assigners:  # A query may have joined during a pause.
                    yield from self._prescan()
                    refined_assigners = self.assigners
                    for assigner in refined_assigners:
                        assigner.refine_watermarks(source_batch, stream_offset, source_offset)
                remaining_count -= item.num_rows
                self._arrival = rate_limiter.last_scheduled_at
                yield from self._emit_batch(item, None if remaining_count else source_batch.progress)
            elif isinstance(item, SourcePause):
                yield SourcePause(min(item.until or math.inf, self._deadline))
            if isinstance(item, WatermarkRequest) or (
                self._is_boundary_requested and self._rows_since_watermark
            ):
                if self._position.counts_rows:
                    self._is_at_boundary = not remaining_count
                else:
                    self._is_at_boundary = isinstance(self.source, BoundedSource)
                yield self._emit_current_watermarks()
            if self._get_time() >= self._deadline:
                return

    def _emit_batch(self, source_batch: SourceBatch, progress: SourceProgress | None) -> Iterator[ReaderStep]:
        """Yield the rows of `source_batch` for each assigner, and advance the stream position.

        A query that a bad row stops gets the rows before it and then a `TaskFailure`. The other queries get
        all rows. `progress` is the source's progress after the last row, if known.
        """
        position = self._position
        if not self._batch_config.is_batch_mode:
            self._keep_recent_batch(source_batch)
        while source_batch.num_rows:
            extracted = {
                assigner: assigner.extract(source_batch, position.stream_offset)
                for assigner in self.assigners
                if assigner.query_scans
            }
            row_count = min(
                (rows.consumed_count for rows, _ in extracted.values()), default=source_batch.num_rows
            )
            final_progress = progress if row_count == source_batch.num_rows else None
            messages = []
            errors_by_assigner = {}
            for assigner, (rows, errors) in extracted.items():
                if rows.consumed_count > row_count:
                    rows, errors = assigner.extract(source_batch.slice(0, row_count), position.stream_offset)
                batch = assigner.accept(rows, position.source_offset, final_progress)
                if batch.length:
                    messages.append((assigner.name, batch))
                if errors:
                    errors_by_assigner[assigner] = errors
            position.advance(row_count)
            self._rows_since_watermark += row_count
            if messages:
                yield SourceOutput(messages, self._arrival)
            if not errors_by_assigner:
                return
            yield from self._emit_watermarks_before_error()
            yield self._fail_queries(errors_by_assigner)
            source_batch = source_batch.slice(row_count, source_batch.num_rows - row_count)

    def _keep_recent_batch(self, source_batch: SourceBatch) -> None:
        """Append `source_batch` to `recent_batches`, and evict the oldest that a sample does not need."""
        batches = self.recent_batches
        batches.append(source_batch)
        sample_rows = get_sample_row_count(self._width_estimator.estimate_row_bytes(source_batch.batch))
        while sum(batch.num_rows for batch in batches) - batches[0].num_rows >= sample_rows:
            batches.popleft()

    def _fail_queries(
        self, errors_by_assigner: Mapping[WatermarkAssigner, Mapping[str, InputError]]
    ) -> TaskFailure:
        """Remove the queries in `errors_by_assigner` from their assigners, and return their failure."""
        all_errors: dict[str, InputError] = {}
        for assigner, errors in errors_by_assigner.items():
            assigner.remove_queries(errors)
            all_errors |= errors
        return TaskFailure(all_errors)

    def _finish_batch(self, source_batch: SourceBatch) -> Iterator[ReaderStep]:
        """Record the progress of `source_batch`, and yield any due watermarks and a pause if drained.

        Watermarks are due after `source_watermark_rows` rows, or after any row if an unbounded source is
        drained, its watermark interval has passed, or a boundary is requested. If the position is known, they
        make a checkpoint boundary.
        """
        now = self._get_time()
        is_unbounded = self.source.is_unbounded
        progress = source_batch.progress
        is_position_known = progress is not None or isinstance(self.source, BoundedSource)
        if progress:
            self._position.record_progress(progress)
            for assigner in self.assigners:
                assigner.record_backlog(progress.backlog_row_count)
        is_drained = is_unbounded and progress is not None and not progress.is_behind
        min_row_count: float = self._batch_config.source_watermark_rows
        if (
            is_drained
            or (is_unbounded and now >= self._next_watermark_at)
            or (self._is_boundary_requested and is_position_known)
        ):
            min_row_count = 1
        elif self.rate_limit:
            min_row_count = math.inf  # The rate limiter requests the watermarks.
        # The rate limiter's last watermark came before the position was known, so it was no boundary.
        needs_boundary = self.rate_limit and not self._is_at_boundary and not self._rows_since_watermark
        if self._rows_since_watermark >= min_row_count or needs_boundary or self._advance_time(source_batch):
            self._next_watermark_at = now + self._batch_config.watermark_interval
            self._is_at_boundary = is_position_known
            if not self._rows_since_watermark and not needs_boundary:
                self._arrival = now
            if is_position_known:
                self._acknowledge_position()
            yield self._emit_current_watermarks()
        if is_drained:
            resume_at = self._next_watermark_at if source_batch.num_rows else self._get_next_idle_poll(now)
            resume_at = min(resume_at, self._deadline)
            yield SourcePause(None if resume_at == math.inf else resume_at)

    def _advance_time(self, source_batch: SourceBatch) -> bool:
        """Return whether watermarks must be emitted after `source_batch`, regardless of the row count.

        After rows, that holds if a processing-time watermark is ahead of the emitted one. After an empty
        batch, the generators are advanced first, and it holds if one has advanced or the source is bounded.
        """
        if source_batch.num_rows:
            return any(
                assigner.scan.has_processing_time and assigner.generated_watermark > assigner.watermark
                for assigner in self.assigners
            )
        have_advanced = [assigner.advance_generator(source_batch.progress) for assigner in self.assigners]
        # An empty poll of bounded input emits a watermark only to return control to the scheduler.
        return any(have_advanced) or not self.source.is_unbounded

    def _get_next_idle_poll(self, now: float) -> float:
        """Return the monotonic time to poll a drained source to advance its watermarks, or infinity."""
        if any(assigner.scan.has_processing_time for assigner in self.assigners):
            return now + self._batch_config.watermark_interval
        if any(
            assigner.is_idle and assigner.get_peer_watermark() > MIN_WATERMARK for assigner in self.assigners
        ):
            # The results of the other inputs wait for this poll.
            return now + self._batch_config.watermark_interval
        idle_timeout = self.source.options.idle_timeout
        if idle_timeout and any(assigner.scan.event_times for assigner in self.assigners):
            return now + min(idle_timeout, _IDLE_POLL_SECONDS)
        return math.inf

    def _acknowledge_position(self) -> None:
        """Pass the source position, if known, to the callback of `acknowledge_at_boundaries`, if any."""
        if self._acknowledge and self.position:
            self._acknowledge(self.position)

    def _emit_watermarks_before_error(self) -> Iterator[SourceOutput]:
        """Emit the watermarks that close the windows which the valid rows before an error have completed."""
        if self._rows_since_watermark:
            yield self._emit_watermarks(
                {
                    assigner: assigner.generated_watermark
                    for assigner in self.assigners
                    if assigner.can_be_late
                }
            )

    def _emit_current_watermarks(self) -> SourceOutput:
        """Return an output with each assigner's current watermark, and reset `_rows_since_watermark`."""
        self._rows_since_watermark = 0
        source_offset = self._position.source_offset
        return self._emit_watermarks(
            {assigner: assigner.compute_watermark(source_offset) for assigner in self.assigners}
        )

    def _emit_watermarks(self, watermarks: Mapping[WatermarkAssigner, int]) -> SourceOutput:
        """Advance each assigner to its entry in `watermarks`, and return the watermark messages."""
        messages = [
            (assigner.name, assigner.emit_watermark(watermark)) for assigner, watermark in watermarks.items()
        ]
        return SourceOutput(messages, self._arrival)


def verify_position(scan: Scan, source: Source, snapshot: Snapshot) -> None:
    """Raise `InputError` if `source` is not the input that `scan` had read when `snapshot` was taken."""
    StreamPosition(scan.source, source).restore(snapshot, list(scan.fields.values()))
