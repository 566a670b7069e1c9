"""`StreamPosition`: how far a stream has been read, and how that is stored and resumed."""

from collections.abc import Iterator, Sequence
from typing import Any

from fedopt.connectors.bounded_position import BoundedCursor, create_changed_input_error, is_bounded_position
from fedopt.connectors.scan import ScanRequest
from fedopt.connectors.source import BoundedSource, Source, UnboundedSource
from fedopt.connectors.source_batch import SourceBatch, SourcePosition, SourceProgress
from fedopt.execution.snapshots import Snapshot

_INITIAL_SNAPSHOT: Snapshot = {"rows": 0, "position": None, "may_change": False, "takeovers": 0}


class StreamPosition:
    """The position of one reader of a stream. It hides from the runtime what kind of position that is.

    An unbounded source reports its own position, and a bounded one is counted by a `BoundedCursor`. After a
    run with `keep_open`, a different source may continue the stream, as in a backfill: a source switch.
    """

    def __init__(self, table: str, source: Source) -> None:
        self.source = source
        """The source to scan. `restore` may replace it by one that starts at the stored position."""
        self.stream_offset = 0
        """The rows of the stream so far, including those of earlier runs and of earlier sources."""
        self.source_offset = 0
        """For a bounded source: how many of these rows it has supplied."""
        self._table = table
        self._cursor: BoundedCursor | None = None
        self._reported_position = source.position if isinstance(source, UnboundedSource) else None
        self._allows_source_switch = False
        self._source_switch_count = 0

    @property
    def counts_rows(self) -> bool:
        """Whether the position is a row count, which is known only between two batches of the source."""
        return self._cursor is not None

    @property
    def source_position(self) -> SourcePosition | None:
        """The position within the source, or None if the source cannot be resumed."""
        return self._cursor.position if self._cursor else self._reported_position

    def advance(self, row_count: int) -> None:
        """Add `row_count` to `stream_offset` and `source_offset`.

        A source switch that the restored snapshot allowed is no longer allowed after this.
        """
        self.stream_offset += row_count
        self.source_offset += row_count
        self._allows_source_switch = False

    def record_progress(self, progress: SourceProgress) -> None:
        """Keep `progress.position` as the unbounded source's position for the next snapshot."""
        self._reported_position = progress.position

    def list_splits(self, columns: Sequence[str]) -> Sequence[Any]:
        """Return the bounded source's splits for a scan of `columns`.

        Files that an earlier source of this stream has already read are omitted.
        """
        assert isinstance(self.source, BoundedSource)
        if self._cursor and self._cursor.splits is not None:
            return self._cursor.splits
        return self.source.list_splits(ScanRequest(columns))

    def skip_consumed_rows(
        self, batches: Iterator[SourceBatch], splits: Sequence[Any] | None
    ) -> Iterator[SourceBatch]:
        """Return `batches`, a scan of `splits`, without the rows before the restored position."""
        if not self._cursor:
            return batches
        assert splits is not None
        self._cursor.migrate_row_count(splits)
        self.source_offset = self._cursor.row_count
        return self._cursor.skip_consumed_rows(batches)

    def snapshot(self, *, is_left_open: bool) -> Snapshot:
        """Return the state to store. If the stream `is_left_open`, another source may continue it."""
        return {
            "rows": self.stream_offset,
            "position": self.source_position,
            "may_change": self._allows_source_switch or is_left_open,
            "takeovers": self._source_switch_count,
        }

    def restore(self, snapshot: Snapshot | None, columns: Sequence[str]) -> bool:
        """Resume from `snapshot`, or start to track the position if that is None.

        Return whether `snapshot` belongs to this source. Raise `InputError` if it does not, unless the stream
        was left open or has no rows yet. This may replace `source`.
        """
        snapshot = snapshot or _INITIAL_SNAPSHOT
        self.stream_offset = snapshot["rows"]
        position = snapshot["position"]
        if position and is_bounded_position(position) and not self.stream_offset:
            position = None  # No row of those files was read, so any input may replace them.
        allows_source_switch = snapshot["may_change"] or not self.stream_offset
        if isinstance(self.source, UnboundedSource):
            is_same_source = self._resume_unbounded(self.source, position, allows_source_switch)
        else:
            assert isinstance(self.source, BoundedSource)
            self._cursor = BoundedCursor(
                self.source, columns, position, allows_source_switch=allows_source_switch
            )
            self.source_offset = self._cursor.row_count
            is_same_source = self._cursor.is_resumed
        if not is_same_source and not allows_source_switch:
            problem = f"is not the input that {self._table} had at the checkpoint"
            raise create_changed_input_error(self.source.label, problem)
        self._allows_source_switch = snapshot["may_change"] and is_same_source
        self._source_switch_count = snapshot["takeovers"]
        if not is_same_source and self.stream_offset:
            self._source_switch_count += 1
        return is_same_source

    def _resume_unbounded(
        self, source: UnboundedSource, position: SourcePosition | None, allows_source_switch: bool
    ) -> bool:
        """Replace `self.source` by `source` resumed at the checkpoint's `position`, if it can start there.

        A bounded source's `position` is tried only if `allows_source_switch`. Return whether `position` is
        that of the same source: False for a source switch.
        """
        if position is None:
            return source.position is None
        is_from_bounded_source = is_bounded_position(position)
        if is_from_bounded_source and not allows_source_switch:
            return False
        # A tailing source also takes a bounded position, so that it skips the files of a backfill.
        resumed_source = source.resume_from(position)
        if resumed_source is None:
            return False
        self.source = resumed_source
        self._reported_position = resumed_source.position
        return not is_from_bounded_source
