"""Reads the pending files of a monitor whose format can be read only as a whole, such as Parquet."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from fedopt.connectors.batch_utils import build_record_batch
from fedopt.connectors.bounded_position import create_changed_input_error
from fedopt.connectors.casting.name_matching import normalize_identifier
from fedopt.connectors.casting.schemas import project_schema
from fedopt.connectors.file.tailing.content import StaleListingError, has_byte_at, open_content, open_file
from fedopt.connectors.file.tailing.listing import read_signature
from fedopt.connectors.file.tailing.monitor import FileMonitor
from fedopt.connectors.file.tailing.position import Fingerprint
from fedopt.connectors.file.tailing.tracked_file import (
    SETTLE_SECONDS,
    STALL_TIMEOUT_SECONDS,
    TrackedFile,
    get_age_seconds,
)
from fedopt.connectors.scan import ScanRequest
from fedopt.connectors.source import Source
from fedopt.connectors.source_batch import SourceBatch
from fedopt.connectors.unbounded.prefetch_queue import PREFETCH_ROW_COUNT, get_item_size
from fedopt.errors import InputError
from fedopt.execution.batch import count_bytes

type OpenSource = Callable[[Path, pa.Schema], Source]
"""Opens one file, which must have the columns of the schema."""


def open_if_complete(
    monitor: FileMonitor, file: TrackedFile, open_source: Callable[[Path], Source]
) -> Source | None:
    """Return `open_source` of the path of `file`, or None if it may still be being written.

    A changed file makes `monitor` scan again. An `InputError` from `open_source` is raised only once the file
    has been unmodified for `STALL_TIMEOUT_SECONDS`.
    """
    path = file.offset.path
    if read_signature(path) != file.signature:
        monitor.request_scan()
        return None
    age_seconds = get_age_seconds(file.signature)
    try:
        return open_source(Path(path)) if age_seconds >= SETTLE_SECONDS else None
    except InputError:
        if age_seconds >= STALL_TIMEOUT_SECONDS and read_signature(path) == file.signature:
            raise
        return None


class WholeFileReader:
    """Reads each complete file of `monitor` through a bounded source, and advances its offset by rows."""

    def __init__(
        self,
        monitor: FileMonitor,
        open_source: OpenSource,
        schema: pa.Schema,
        required_columns: Sequence[str],
        columns: Sequence[str],
        *,
        refuses_new_columns: bool,
    ) -> None:
        """A file may lack any column of `schema` but `required_columns`. The reader returns `columns`."""
        self._refuses_new_columns = refuses_new_columns
        self._monitor = monitor
        self._open_source = open_source
        self._schema = schema
        self._required_keys = set(map(normalize_identifier, required_columns))
        self._output_schema = project_schema(schema, columns)
        self._batches: Iterator[SourceBatch] | None = None

    def read_chunk(self) -> tuple[list[SourceBatch], int] | None:
        """Return the next batch, in a list, and its size in the prefetch queue, or None if none is ready.

        This advances the file's offset in the monitor. The list is empty at the end of a file.
        """
        try:
            if not self._batches:
                file = self._monitor.get_next_file()
                if not file:
                    return None
                if file.is_started and file.offset.row_count is None:
                    self._check_unchanged(file)
                    return [], 0
                source = open_if_complete(self._monitor, file, self._open_available_columns)
                if not source:
                    return None
                if self._refuses_new_columns:
                    self._check_columns(source)
                self._batches = self._read_batches(file, source)
            source_batch = next(self._batches, None)
        except StaleListingError:
            self._batches = None
            self._monitor.request_scan()
            return None
        if source_batch is None:
            self._batches = None
            return [], 0
        return [source_batch], get_item_size(source_batch.num_rows, count_bytes(source_batch.batch))

    def _check_unchanged(self, file: TrackedFile) -> None:
        """Mark the fully read `file` as drained again, or raise `InputError` if it has grown."""
        offset = file.offset
        is_raw = offset.is_raw and offset.line_count is None
        with open_content(offset.path, offset.signature.inode, is_raw=is_raw) as content:
            if has_byte_at(content, offset.byte_count):
                raise create_changed_input_error(
                    offset.path, "has grown after it was read, but its format does not allow appending"
                )
        self._monitor.update_offset(file, offset._replace(is_drained=True))

    def _check_columns(self, source: Source) -> None:
        """Raise `InputError` if `source` has a column that `_schema` lacks, which `*` would drop."""
        known_keys = set(map(normalize_identifier, self._schema.names))
        for name in source.schema.names:
            if normalize_identifier(name) not in known_keys:
                raise InputError(
                    f"{source.label} has the column {name}, which the first file lacks, so * would drop it."
                    " Name the columns in the query."
                )

    def _open_available_columns(self, path: Path) -> Source:
        """Open `path` with `_schema` or, if that fails, with only its stored and the required columns."""
        try:
            return self._open_source(path, self._schema)
        except InputError:
            stored_schema = self._open_source(path, pa.schema([])).schema
            keys = self._required_keys.union(map(normalize_identifier, stored_schema.names))
            return self._open_source(
                path, pa.schema(field for field in self._schema if normalize_identifier(field.name) in keys)
            )

    def _read_batches(self, file: TrackedFile, source: Source) -> Iterator[SourceBatch]:
        """Yield the rows of `source` after `file.offset.row_count`, advancing that before each yield."""
        size = file.signature.size
        with open_file(file.offset.path, file.signature.inode) as descriptor:
            fingerprint = Fingerprint.from_stream(descriptor, size)
        skipped_row_count = file.offset.row_count or 0
        row_count = 0
        columns = [name for name in self._output_schema.names if name in source.schema.names]
        for source_batch in source.scan(ScanRequest(columns, PREFETCH_ROW_COUNT)):
            row_count += source_batch.num_rows
            unread_row_count = min(row_count - skipped_row_count, source_batch.num_rows)
            if unread_row_count > 0:
                self._commit_rows(file, fingerprint, row_count)
                yield self._add_null_columns(
                    source_batch.slice(source_batch.num_rows - unread_row_count, unread_row_count)
                )
        self._commit_rows(file, fingerprint, None)

    def _commit_rows(self, file: TrackedFile, fingerprint: Fingerprint, row_count: int | None) -> None:
        """Store in the monitor that `row_count` rows of `file` have been read, or all if it is None.

        `fingerprint` identifies the content that was read. The file is drained only if it still has that
        length.
        """
        offset = file.offset._replace(
            fingerprint=fingerprint,
            byte_count=fingerprint.length,
            line_count=None,
            row_count=row_count,
            is_drained=row_count is None and file.signature.size == fingerprint.length,
        )
        self._monitor.update_offset(file, offset)

    def _add_null_columns(self, source_batch: SourceBatch) -> SourceBatch:
        """Return `source_batch` with a NULL column for each output column that its file lacks."""
        batch = source_batch.batch
        schema = self._output_schema
        if batch.num_columns == len(schema):
            return source_batch
        columns = [
            batch[field.name] if field.name in batch.schema.names else pa.nulls(batch.num_rows, field.type)
            for field in schema
        ]
        return replace(source_batch, batch=build_record_batch(columns, schema, batch.num_rows))
