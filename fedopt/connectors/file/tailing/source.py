"""Tails a growing file, or a directory that receives files, as an unbounded input."""

import copy
import functools
import itertools
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol, Self

import pyarrow as pa

from fedopt.connectors.casting.schemas import project_schema
from fedopt.connectors.file.listing import list_files
from fedopt.connectors.file.partitions import PartitionColumns
from fedopt.connectors.file.tailing.content import get_compression_suffix
from fedopt.connectors.file.tailing.line_reader import CHUNK_BYTES, LineReader
from fedopt.connectors.file.tailing.monitor import FileMonitor
from fedopt.connectors.file.tailing.names import parse_log_name
from fedopt.connectors.file.tailing.parser_finder import ParserFinder
from fedopt.connectors.file.tailing.position import FileRole, OffsetStore, decode_offsets
from fedopt.connectors.file.tailing.predecessors import create_sampling_position, find_predecessor_headers
from fedopt.connectors.file.tailing.scan import ScanResult
from fedopt.connectors.file.tailing.whole_file_reader import (
    OpenSource,
    WholeFileReader,
    open_if_complete,
)
from fedopt.connectors.file_system import get_codec
from fedopt.connectors.formats.base import FileFormat
from fedopt.connectors.formats.text.blocks import Block
from fedopt.connectors.formats.text.format import TextFormat
from fedopt.connectors.formats.text.parser import ScannedBlock, TextParser
from fedopt.connectors.formats.text.scanner import HEAD_BYTES
from fedopt.connectors.formats.text.stream_decoder import TextStreamDecoder, has_valid_rows
from fedopt.connectors.input_errors import wrap_input_errors
from fedopt.connectors.options import ConnectorOptions
from fedopt.connectors.source import Sample, Source
from fedopt.connectors.source_batch import PartitionState, SourceBatch, SourcePosition, SourceProgress
from fedopt.connectors.unbounded.prefetch_queue import PREFETCH_ROW_COUNT, PrefetchQueue
from fedopt.connectors.unbounded.source import Decode, PrefetchingSource, SchemaInferringSource
from fedopt.errors import InputError

_SCAN_RETRY_SECONDS = 0.01


class _TailedChunk[T](NamedTuple):
    """The result of one read, and the position after it."""

    contents: list[T]
    position: SourcePosition
    partition_state: PartitionState
    unread_byte_count: int = 0


class _ChunkReader[T](Protocol):
    def read_chunk(self) -> tuple[list[T], int] | None:
        """Return the next contents and their size, or None if there are none now."""


def _read_chunks[T](
    monitor: FileMonitor, reader: _ChunkReader[T]
) -> Iterator[tuple[_TailedChunk[T], int] | None]:
    """Poll `monitor` forever, and yield each chunk of `reader` with its size, or None while idle.

    An empty chunk reports a drained input or a changed position. A gap raises `InputError`. The monitor's
    descriptors are closed on exit.
    """
    reported_position = None
    try:
        while True:
            monitor.poll_files()
            result = reader.read_chunk()
            position = monitor.get_position()
            if result:
                contents, size = result
                reported_position = None
                yield (_TailedChunk(contents, position, PartitionState.BUSY, monitor.unread_byte_count), size)
                monitor.raise_if_gap(is_idle=False)
                continue
            monitor.raise_if_gap(is_idle=True)
            # Files that are renamed or deleted change the position too.
            if position is reported_position:
                yield None
            else:
                yield _TailedChunk([], position, PartitionState.DRAINED), 0
            reported_position = position
            monitor.wait_for_changes()
    finally:
        monitor.close_descriptors()


class _TailingSource[T](PrefetchingSource[_TailedChunk[T]]):
    """Tracks the files that match `pattern`. Its position has one offset for each."""

    _reads_whole_files = False
    _row_bytes = 100.0
    """The estimated size of a row, for reporting the backlog in rows."""
    position: SourcePosition

    def __init__(self, pattern: str, options: ConnectorOptions) -> None:
        super().__init__(pattern, options.source_options)
        self.tailed_pattern = pattern
        self._allows_gaps = bool(options.get_boolean("allow_gaps"))

    def _create_monitor(self, position: SourcePosition) -> FileMonitor:
        """Return a monitor of the tailed pattern whose files start at the offsets in `position`."""
        return FileMonitor(
            self.label, position, reads_whole_files=self._reads_whole_files, allows_gaps=self._allows_gaps
        )

    def _start_monitor(self) -> FileMonitor:
        """Return a new monitor after its first successful scan, and set `position` from that scan.

        A run then also reads the generations that are rotated after planning.
        """
        monitor = self._create_monitor({"pattern": self.label, "files": []})
        while not monitor.scan_files():
            time.sleep(_SCAN_RETRY_SECONDS)
        monitor.close_descriptors()
        self.position = monitor.get_position()
        return monitor

    def resume_from(self, position: SourcePosition) -> Self | None:
        """Return a copy that starts at `position`, which may also be that of a bounded run.

        Return None if `position` is of another connector, or of another pattern with no started file in
        common. Raise `InputError` if a rebuild needs a file that is gone.
        """
        if position["kind"] not in ("follow", "rows"):
            return None
        offsets = decode_offsets(position)
        is_relocated = position.get("pattern", self.label) != self.label
        if is_relocated and offsets and not self._has_tracked_file(position):
            return None
        later_position = position.get("rewound_from")
        if later_position and later_position["kind"] == "follow":
            self._check_rewind(position, later_position)
        source = copy.copy(self)
        source.position = {key: value for key, value in position.items() if key != "rewound_from"}
        source.position["kind"] = "follow"
        source._sampled_row_count = 0
        return source

    def _locate_files(self, position: SourcePosition) -> ScanResult:
        """Return a scan that matches the files of `position` to the disk, retrying during a rotation."""
        monitor = self._create_monitor(position)
        with wrap_input_errors(self.label):
            result = monitor.compute_scan()
            while not result:
                time.sleep(_SCAN_RETRY_SECONDS)
                result = monitor.compute_scan()
        return result

    def _has_tracked_file(self, position: SourcePosition) -> bool:
        """Return whether the pattern matches a file or log that `position` has started."""
        result = self._locate_files(position)
        base_paths = {entry.name.base_path for entry in result.listing.entries.values() if entry.is_matched}
        return any(
            file.is_started and entry.name.base_path in base_paths for file, entry in result.matches.items()
        )

    def _check_rewind(self, position: SourcePosition, later_position: SourcePosition) -> None:
        """Raise `InputError` unless all files read from `position` to `later_position` still exist."""
        earlier_states = {(offset.fingerprint, offset.byte_count) for offset in decode_offsets(position)}
        offsets = [
            offset._replace(is_missing=False)
            for offset in decode_offsets(later_position)
            if offset.role == FileRole.INPUT
            and offset.byte_count
            and (offset.fingerprint, offset.byte_count) not in earlier_states
        ]
        result = self._locate_files(OffsetStore(later_position["pattern"], offsets).get_position())
        matched_offsets = {file.offset for file in result.matches}
        for offset in offsets:
            if offset not in matched_offsets:
                raise InputError(
                    f"A rebuild has to read {offset.path} again, but it is gone."
                    " Restore it, or start over with a new checkpoint directory."
                )

    def _get_progress(self, items: list[_TailedChunk[T]], previous: SourceProgress) -> SourceProgress:
        if not items:
            return previous
        chunk = items[-1]
        return SourceProgress(
            chunk.position, (chunk.partition_state,), chunk.unread_byte_count / self._row_bytes
        )

    def _start_prefetch(
        self, monitor: FileMonitor, reader: _ChunkReader[T], capacity: int
    ) -> PrefetchQueue[_TailedChunk[T]]:
        """Start a thread that polls `monitor` and queues the chunks of `reader`, and return its queue.

        `capacity` is in the unit of the sizes that `reader` returns.
        """
        # Polling under backpressure opens each new generation before rotation can delete it.
        queue = PrefetchQueue[_TailedChunk[T]](
            self.label, functools.partial(_read_chunks, monitor), capacity, monitor.poll_files
        )
        queue.attach(self, reader)
        return queue


class TailingTextSource(_TailingSource[ScannedBlock], SchemaInferringSource[_TailedChunk[ScannedBlock]]):
    """Reads lines as they are written."""

    def __init__(
        self, pattern: str, text_format: TextFormat, declared: pa.Schema, options: ConnectorOptions
    ) -> None:
        """List `pattern` and infer the schema. With no `declared` column, block until a row arrives."""
        super().__init__(pattern, options)
        self._table_options = options
        self._partitions = PartitionColumns(list_files(pattern), declared, options.source_options)
        declared_file_schema = self._partitions.declared_file_schema
        self._create_scanner = text_format.create_scanner_factory(declared_file_schema, options)
        monitor = self._start_monitor()
        self._headers = find_predecessor_headers(
            self.position, ParserFinder(self._create_scanner, options, {})
        )
        sampling_position = None if monitor.unread_byte_count else create_sampling_position(self.position)
        if sampling_position:
            monitor = self._create_monitor(sampling_position)
        self._sample_queue = self._start_reader(monitor, HEAD_BYTES)
        try:
            chunks = self._peek_sample(
                is_required=not declared, declared=declared, extra_capacity=CHUNK_BYTES
            )
        finally:
            self._sample_queue.close()
        self._stream_decoder = TextStreamDecoder(
            pattern, _coalesce_blocks(chunks), declared_file_schema, options
        )
        self._row_bytes = self._stream_decoder.row_bytes
        if not sampling_position:  # A run does not read the rows of sampled predecessors.
            self._sampled_row_count = self._stream_decoder.sample_row_count
        self._apply_inferred_schema(self._stream_decoder.inferred, declared_file_schema)
        self._file_schema = self.schema
        self.schema = self._partitions.extend_schema(self._file_schema)

    def _get_sample_queue(self) -> PrefetchQueue[_TailedChunk[ScannedBlock]]:
        return self._sample_queue

    def _claim_queue(self, schema: pa.Schema) -> PrefetchQueue[_TailedChunk[ScannedBlock]]:
        """Start a new thread that reads lines from `position` on, and return its queue."""
        return self._start_reader(self._create_monitor(self.position), CHUNK_BYTES)

    def _is_sample_sufficient(self, items: list[_TailedChunk[ScannedBlock]]) -> bool:
        return has_valid_rows(_coalesce_blocks(items), self.options)

    def _estimate_work(
        self, items: list[_TailedChunk[ScannedBlock]], row_count: int, schema: pa.Schema
    ) -> dict[str, float]:
        return self._stream_decoder.estimate_work(schema) if row_count else {}

    def _create_decoder(self, schema: pa.Schema) -> Decode[_TailedChunk[ScannedBlock]]:
        return lambda chunks: (
            self._decode_block(parser, block, schema) for parser, block in _coalesce_blocks(chunks)
        )

    def _start_reader(self, monitor: FileMonitor, capacity: int) -> PrefetchQueue[_TailedChunk[ScannedBlock]]:
        """Start prefetching the lines of `monitor` into a queue of `capacity` bytes, and return it."""
        parser_finder = ParserFinder(self._create_scanner, self._table_options, self._headers)
        return self._start_prefetch(
            monitor, LineReader(monitor, parser_finder, self._table_options), capacity
        )

    def _decode_block(self, parser: TextParser, block: Block, schema: pa.Schema) -> SourceBatch:
        """Decode `block` to `schema`, adding its file's partition columns and errors for new fields."""
        if not self._partitions and "=" not in parser.label:
            return self._add_field_errors(*self._stream_decoder.decode_block(parser, block, schema))
        path = Path(parser.label)
        file_schema = self._partitions.select_file_columns(path, schema, self._file_schema)
        batch = self._add_field_errors(*self._stream_decoder.decode_block(parser, block, file_schema))
        return self._partitions.add_columns(batch, path, schema)


def _coalesce_blocks(chunks: list[_TailedChunk[ScannedBlock]]) -> Iterator[ScannedBlock]:
    """Join consecutive blocks of one file. Polling gives many small ones, and each costs a parser call."""
    blocks = list(itertools.chain.from_iterable(chunk.contents for chunk in chunks))
    start = 0
    for index, (parser, block) in enumerate(blocks):
        if index + 1 < len(blocks):
            next_parser, next_block = blocks[index + 1]
            if next_parser is parser and not block.may_be_truncated and not next_block.may_be_truncated:
                continue
        data = b"".join(scanned.block.data for scanned in blocks[start : index + 1])
        yield ScannedBlock(parser, type(block)(data, blocks[start].block.first_line, block.may_be_truncated))
        start = index + 1


class TailingWholeFileSource(_TailingSource[SourceBatch]):
    """Reads each file once it is complete, for files such as Parquet or compressed text."""

    _reads_whole_files = True

    def __init__(
        self,
        pattern: str,
        open_source: OpenSource,
        declared: pa.Schema,
        options: ConnectorOptions,
        *,
        requires_declared_columns: bool,
    ) -> None:
        """Take the schema from the first file, waiting until it is complete.

        If there is no file, use `declared`, or wait for a file if `declared` is empty.
        """
        super().__init__(pattern, options)
        self._open_source = open_source
        self._declared_columns = declared.names
        self._required_columns = declared.names if requires_declared_columns else []
        self._first_source: Source | None = None
        monitor = self._start_monitor()
        while not self._first_source:
            file = monitor.get_next_file()
            if file:
                self._first_source = open_if_complete(monitor, file, lambda path: open_source(path, declared))
            elif declared:
                break
            if not self._first_source:
                monitor.wait_for_changes()
                monitor.poll_files()
        self.schema = self._first_source.schema if self._first_source else declared

    def sample(self, columns: Sequence[str]) -> Sample:
        """Return a sample of the first file without a total row count, or no rows if there was no file."""
        if not self._first_source:
            return Sample(pa.Table.from_batches([], project_schema(self.schema, columns)))
        sample = self._first_source.sample(columns)
        return Sample(sample.table, work_units=sample.work_units)

    def _claim_queue(self, schema: pa.Schema) -> PrefetchQueue[_TailedChunk[SourceBatch]]:
        """Start a new thread that reads complete files from `position` on, and return its queue."""
        monitor = self._create_monitor(self.position)
        inferred_columns = set(self.schema.names).difference(self._declared_columns)
        reads_inferred_columns = bool(inferred_columns) and inferred_columns.issubset(schema.names)
        reader = WholeFileReader(
            monitor,
            self._open_source,
            self.schema,
            self._required_columns,
            schema.names,
            refuses_new_columns=self.usage.has_star and reads_inferred_columns,
        )
        return self._start_prefetch(monitor, reader, PREFETCH_ROW_COUNT)

    def _create_decoder(self, schema: pa.Schema) -> Decode[_TailedChunk[SourceBatch]]:
        return lambda chunks: itertools.chain.from_iterable(chunk.contents for chunk in chunks)


def _has_only_compressed_files(pattern: str) -> bool:
    """Return whether `pattern` has only compressed files, other than rotated generations of a plain log."""
    if get_codec(Path(pattern)):
        return True
    paths = list(map(str, list_files(pattern)))
    return bool(paths) and all(
        get_compression_suffix(path) and not parse_log_name(path, (), ()).rotation_suffix for path in paths
    )


def open_tailing_source(
    pattern: str,
    example_path: Path,
    file_format: FileFormat,
    declared: pa.Schema,
    options: ConnectorOptions,
    open_file: OpenSource,
) -> Source:
    """Return a source that tails `pattern` by line, or else reads each complete file with `open_file`.

    Files are read whole if their format is binary, with the option `encoding`, or if all are compressed,
    which is checked only if `example_path`, one file of `pattern`, is.
    """
    with wrap_input_errors(pattern):
        is_compressed = get_codec(example_path) and _has_only_compressed_files(pattern)
        if isinstance(file_format, TextFormat) and not is_compressed and "encoding" not in options.values:
            return TailingTextSource(pattern, file_format, declared, options)
        return TailingWholeFileSource(
            pattern,
            open_file,
            declared,
            options,
            requires_declared_columns=file_format.requires_declared_columns,
        )
