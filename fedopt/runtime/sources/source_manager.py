"""`SourceManager`: the source readers of a run, and which scans share one."""

import json
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from fedopt.connectors.batch_utils import SAMPLE_ROWS
from fedopt.connectors.scan import ScanRequest
from fedopt.connectors.source import BoundedSource, Sample, Source, UnboundedSource
from fedopt.connectors.source_batch import SourceBatch, SourcePosition
from fedopt.errors import InputError
from fedopt.execution.snapshots import Snapshot
from fedopt.optimizer.statistics.estimate import SampleProvider
from fedopt.plan.expressions import to_sql
from fedopt.plan.nodes import Scan
from fedopt.plan.time_domain import MIN_WATERMARK
from fedopt.runtime.dataflow import Dataflow
from fedopt.runtime.sources.idleness import compute_peer_watermark
from fedopt.runtime.sources.prescan import should_order_splits
from fedopt.runtime.sources.pushdown import ScanPushdown
from fedopt.runtime.sources.source_reader import ReaderStep, SourceReader
from fedopt.runtime.sources.timestamp_extraction import extract_rows, mask_null_timestamps
from fedopt.runtime.sources.watermark_assigner import WatermarkAssigner


class RunningScan(NamedTuple):
    """The runtime objects of one stream scan."""

    reader: SourceReader
    assigner: WatermarkAssigner


class SampleBuffer(NamedTuple):
    """The latest rows of a running stream, in the form in which the optimizer samples a source."""

    batches: Sequence[SourceBatch]
    is_repeatable: bool = False

    def sample(self, columns: Sequence[str]) -> Sample:
        """Return `columns` of the last `SAMPLE_ROWS` valid rows."""
        table = pa.Table.from_batches([source_batch.drop_bad_rows() for source_batch in self.batches]).select(
            columns
        )
        return Sample(table[max(len(table) - SAMPLE_ROWS, 0) :])


class _ReadOrder(NamedTuple):
    """Scans can share a reader only if they read the same table in the same order."""

    table: str
    split_order_sql: str | None
    """The event time by which the splits are sorted, if they are."""


class SourceManager:
    """Opens and closes the source readers of a run.

    A new scan of an unbounded or rate-limited stream joins its reader at the current position. Any other
    input is read again for a scan that comes after reading has begun.
    """

    def __init__(self, *, has_checkpoints: bool, checkpoint_directory: Path | None = None) -> None:
        """Late rows of an input without `rejects` are kept in `checkpoint_directory`."""
        self.scans: dict[str, RunningScan] = {}
        """By the name of the scan's fragment."""
        self._checkpoint_directory = checkpoint_directory
        self._reader_resources: dict[SourceReader, ExitStack] = {}
        """Each reader, with the resources to release when it closes."""
        self._has_checkpoints = has_checkpoints
        self._read_orders: dict[SourceReader, _ReadOrder] = {}
        self._acknowledge_callbacks: dict[SourceReader, Callable[[SourcePosition], None]] = {}

    def __iter__(self) -> Iterator[SourceReader]:
        """Iterate over a copy of the readers, so that any thread may do so."""
        return iter(self._reader_resources.copy())

    def add_scans(
        self, scans: Mapping[str, Scan], dataflow: Dataflow, snapshots: Mapping[str, Snapshot]
    ) -> None:
        """Attach each of `scans`, by fragment name, to a shared or new reader. Requires quiescence.

        A scan with an entry in `snapshots` resumes from it. Raises `InputError` if a running reader cannot
        supply a scan that has to join it.
        """
        pushdown = ScanPushdown(edge.node for edge in dataflow.job_graph.output_edges.values())
        new_readers: dict[tuple[_ReadOrder, str | None], SourceReader] = {}
        for name, scan in scans.items():
            source = dataflow.sources[scan.source]
            read_order = _get_read_order(scan, source)
            snapshot = snapshots.get(name)
            # Restored scans share a reader only if they stopped at the same position.
            key = (read_order, json.dumps([snapshot["rows"], snapshot["position"]]) if snapshot else None)
            reader = new_readers.get(key)
            if not reader and not snapshot:
                reader = self._find_joinable_reader(read_order)
            if not reader:
                reader = SourceReader(
                    scan.source, source, dataflow.config, dataflow.rate_limits.get(scan.source)
                )
                new_readers[key] = reader
                self._reader_resources[reader] = ExitStack()
                self._read_orders[reader] = read_order
            self._add_scan(name, scan, reader, dataflow, pushdown)
        for reader in new_readers.values():
            if self._has_checkpoints:
                reader.restore(
                    {
                        assigner: snapshots[assigner.name]
                        for assigner in reader.assigners
                        if assigner.name in snapshots
                    }
                )
            if not dataflow.config.is_profiling:
                self._open_acknowledgement(reader)

    def start_reader(self, reader: SourceReader, wake: Callable[[], None]) -> Generator[ReaderStep]:
        """Return the steps of `reader`. Any thread may call `wake` when a pause should end early."""
        steps = reader.generate_steps()
        self._reader_resources[reader].callback(steps.close)
        if isinstance(reader.source, UnboundedSource):
            reader.source.set_arrival_callback(wake)
        return steps

    def remove_scan(self, name: str) -> WatermarkAssigner:
        """Detach the scan `name` from its reader, and return its assigner for the caller to close."""
        reader, assigner = self.scans.pop(name)
        reader.remove_assigner(assigner)
        assigner.remove_queries(assigner.query_scans)
        return assigner

    def remove_query(self, name: str) -> None:
        """Unsubscribe the query `name` from every scan, so that no row is checked on its behalf."""
        for _, assigner in self.scans.values():
            assigner.remove_queries([name])

    def close_reader(self, reader: SourceReader) -> None:
        """Close `reader` and its assigners."""
        self._acknowledge_callbacks.pop(reader, None)
        del self._read_orders[reader]
        with self._reader_resources.pop(reader) as resources:
            for assigner in reader.assigners:
                resources.callback(assigner.close)

    def request_boundaries(self, is_requested: bool) -> None:
        """Ask every reader to reach a checkpoint boundary, or stop asking. Any thread may call this."""
        for reader in self:
            reader.request_boundary(is_requested)

    def enable_mini_batches(self) -> None:
        """Have every reader emit a watermark after each batch."""
        for reader in self:
            reader.enable_mini_batches()

    def acknowledge_positions(self) -> None:
        """Tell each unbounded source that a completed checkpoint covers its current position."""
        for reader, acknowledge in self._acknowledge_callbacks.items():
            if position := reader.position:
                acknowledge(position)

    def get_samples(self) -> dict[str, SampleProvider | None]:
        """Return the recent rows of each started unbounded or rate-limited input, by lower-case name.

        The value is None if the reader has kept no rows.
        """
        samples: dict[str, SampleProvider | None] = {}
        for reader in self:
            if reader.has_started and (reader.source.is_unbounded or reader.rate_limit):
                batches = list(reader.recent_batches)
                samples[reader.name.lower()] = SampleBuffer(batches) if batches else None
        return samples

    def _add_scan(
        self, name: str, scan: Scan, reader: SourceReader, dataflow: Dataflow, pushdown: ScanPushdown
    ) -> None:
        """Create a watermark assigner for `scan`, attach it to `reader`, and add both to `scans` as `name`.

        `pushdown` applies only if skipped rows affect neither a rate limit nor the maximum timestamp. Raises
        `InputError` if `reader` cannot supply `scan`.
        """
        source = reader.source
        config = dataflow.config
        _check_can_join(reader, scan)
        # Skipped rows would be missing from a rate limit, and from the maximum timestamp. That decides late
        # rows, an open stream's watermark, a checkpoint's rewind, and a later query's first complete window.
        tracks_max_timestamp = (
            self._has_checkpoints or config.keep_open or not config.batch_config.is_batch_mode
        )
        if tracks_max_timestamp or reader.rate_limit or config.can_be_late(scan, source):
            request = ScanRequest(list(scan.fields.values()))
        else:
            request = pushdown.build_request(scan, source)
        assigner = WatermarkAssigner(name, scan, source, config, self._compute_peer_watermark, request)
        assigner.advance_max_timestamp(_estimate_max_timestamp(reader, scan))
        assigner.open(self._checkpoint_directory)
        self.scans[name] = RunningScan(reader, assigner)
        # A query that joins a running reader may need any column.
        reads_all_columns = config.allows_new_queries and (source.is_unbounded or reader.rate_limit)
        reader.add_assigner(
            assigner, source.schema.names if reads_all_columns else list(scan.fields.values())
        )

    def _open_acknowledgement(self, reader: SourceReader) -> None:
        """Open the acknowledger of the source of `reader`, if that is an `UnboundedSource`.

        Positions are acknowledged after each checkpoint or, without checkpoints, at each boundary.
        """
        if not isinstance(reader.source, UnboundedSource):
            return
        acknowledge = self._reader_resources[reader].enter_context(reader.source.open_acknowledger())
        if self._has_checkpoints:
            self._acknowledge_callbacks[reader] = acknowledge
        else:
            reader.acknowledge_at_boundaries(acknowledge)

    def _find_joinable_reader(self, read_order: _ReadOrder) -> SourceReader | None:
        """Return a reader with `read_order` that a new scan may share, or None.

        It must be unbounded, rate-limited and not exhausted, or still at its first row.
        """
        for reader, reader_order in self._read_orders.items():
            is_flowing = reader.source.is_unbounded or (reader.rate_limit and not reader.is_exhausted)
            is_at_start = not reader.row_count and not reader.has_started
            if reader_order == read_order and (is_flowing or is_at_start):
                return reader
        return None

    def _compute_peer_watermark(self, assigner: WatermarkAssigner) -> int:
        """Return the watermark that an idle `assigner` adopts: that of its queries' other inputs."""
        running_scans = self.scans.copy().values()  # Another thread may add or remove a query.
        return compute_peer_watermark(assigner, [running_scan.assigner for running_scan in running_scans])


def _get_read_order(scan: Scan, source: Source) -> _ReadOrder:
    """Return the table of `scan`, and the SQL of the event time that orders its splits, if any."""
    split_order_sql = None
    if isinstance(source, BoundedSource):
        splits = source.list_splits(ScanRequest(list(scan.fields.values())))
        if should_order_splits(scan, source, splits):
            split_order_sql = _list_event_time_sql(scan)[0]
    return _ReadOrder(scan.source.lower(), split_order_sql)


def _list_event_time_sql(scan: Scan) -> list[str]:
    """Return the SQL of each event-time expression of `scan`."""
    return [to_sql(event_time.value) for event_time in scan.event_times.values()]


def _check_can_join(reader: SourceReader, scan: Scan) -> None:
    """Raise `InputError` unless `reader` can still supply the columns of `scan`."""
    source = reader.source
    if reader.is_exhausted:
        raise InputError(f"{source.label} has ended, so no query can join it any more.")
    if reader.has_failed:
        raise InputError(f"Reading {source.label} has failed, so no query can join it any more.")
    source_types = {field.name: field.type for field in source.schema}
    for column, name in scan.fields.items():
        if source_types.get(name) != column.type.arrow:
            raise InputError(f"The running queries read {source.label} without a column {name} of this type.")


def _estimate_max_timestamp(reader: SourceReader, scan: Scan) -> int:
    """Return an upper bound of the timestamps, by the event times of `scan`, that `reader` has emitted."""
    event_time_sql = _list_event_time_sql(scan)
    peers = [
        assigner for assigner in reader.assigners if _list_event_time_sql(assigner.scan) == event_time_sql
    ]
    if peers:
        return max(peer.max_timestamp for peer in peers)
    max_timestamp = MIN_WATERMARK
    for source_batch in reader.recent_batches:
        for timestamps in extract_rows(scan, source_batch, 0, is_lenient=True).timestamps:
            max_timestamp = max(
                max_timestamp, int(mask_null_timestamps(timestamps).max(initial=MIN_WATERMARK))
            )
    has_all_rows = sum(source_batch.num_rows for source_batch in reader.recent_batches) == reader.row_count
    if has_all_rows or max_timestamp == MIN_WATERMARK:
        return max_timestamp
    # An earlier row can exceed the recent ones by at most the watermark delay.
    return max_timestamp + max(event_time.delay or 0 for event_time in scan.event_times.values())
