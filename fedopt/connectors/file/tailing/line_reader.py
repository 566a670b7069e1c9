"""Reads the pending files of a monitor by line, one chunk at a time."""

import logging
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from fedopt.connectors.bounded_position import create_changed_input_error
from fedopt.connectors.file.tailing.completion import CompletionDetector, is_json_object
from fedopt.connectors.file.tailing.content import (
    IncompleteFileError,
    StaleListingError,
    decompress_file,
    has_byte_at,
    open_content,
    translate_codec_errors,
)
from fedopt.connectors.file.tailing.monitor import FileMonitor, raise_if_stalled
from fedopt.connectors.file.tailing.parser_finder import (
    HEADER_ENCODING,
    FileHead,
    ParserFinder,
    read_head,
    starts_with_header,
)
from fedopt.connectors.file.tailing.position import FileSignature, Fingerprint
from fedopt.connectors.file.tailing.tracked_file import SETTLE_SECONDS, TrackedFile, get_age_seconds
from fedopt.connectors.formats.registry import get_format_for_path
from fedopt.connectors.formats.text.block_splitter import BlockSplitter
from fedopt.connectors.formats.text.blocks import LINE_AFTER_ANY_HEADER, Block, count_lines
from fedopt.connectors.formats.text.format import TextFormat
from fedopt.connectors.formats.text.parser import ScannedBlock, TextParser, TextProvenance
from fedopt.connectors.formats.text.scanner import HEAD_BYTES
from fedopt.connectors.options import ConnectorOptions
from fedopt.errors import InputError

CHUNK_BYTES = 2 << 20
_STALL_WARNING_SECONDS = 5


@dataclass
class _ReadSession:
    """The reader's state within one file."""

    file: TrackedFile
    descriptor: BinaryIO
    signature: FileSignature
    content: BinaryIO
    file_head: FileHead | None = None
    splitter: BlockSplitter | None = None
    read_offset: int = 0
    """The end of the bytes that `splitter` has received."""
    is_at_end: bool = False
    blocks: list[Block] = field(default_factory=list)


class LineReader:
    """Reads the unread lines of the files of `monitor` as blocks, and advances their offsets."""

    def __init__(self, monitor: FileMonitor, parser_finder: ParserFinder, options: ConnectorOptions) -> None:
        self._monitor = monitor
        self._options = options
        self._completion = CompletionDetector(monitor)
        self._parser_finder = parser_finder
        self._session: _ReadSession | None = None
        self._last_failure: tuple[FileSignature, IncompleteFileError] | None = None
        """An incomplete file is not decompressed again until it changes."""

    def read_chunk(self) -> tuple[list[ScannedBlock], int] | None:
        """Return the next blocks and their size in bytes, or None if no file can be read further now.

        This advances the file's offset in the monitor. The list may be empty. Raise `InputError` if a
        compressed file has stayed incomplete for `STALL_TIMEOUT_SECONDS`.
        """
        stalled_files: set[TrackedFile] = set()
        while file := self._monitor.get_next_file(stalled_files):
            if self._last_failure and self._last_failure[0] == file.signature:
                raise_if_stalled(self._last_failure[1])
                return None
            try:
                blocks = self._read_file(file)
            except StaleListingError:
                self._session = None
                self._monitor.request_scan()
                return None
            except IncompleteFileError as error:
                self._session = None
                self._last_failure = (file.signature, error) if error.path == file.offset.path else None
                raise_if_stalled(error)
                return None
            if blocks is not None:
                return blocks, sum(len(block.data) for _, block in blocks)
            is_settling = get_age_seconds(file.signature) < SETTLE_SECONDS
            if is_settling and (file.is_rotated or not file.has_grown_after_stall):
                return None  # Its last line would be late after those of the next file.
            stalled_files.add(file)
        return None

    def _read_file(self, file: TrackedFile) -> list[ScannedBlock] | None:
        """Return the next blocks of `file` and advance its offset, or None if it is still stalled.

        The first read that finds only an incomplete line records the stall and returns [].
        """
        if file.offset.is_raw and file.offset.line_count is None and file.offset.row_count is None:
            return self._skip_finished_file(file)
        descriptor = self._monitor.open_descriptor(file)
        is_stalled = file.is_stalled
        if is_stalled and not self._completion.is_complete(file):
            self._report_stall(file)
            return None
        file.record_read()
        with translate_codec_errors(file.offset.path):
            session = self._get_session(file, descriptor)
            try:
                blocks = self._read_session(session, is_complete=is_stalled)
            except InputError:
                self._verify_file(session)  # A truncation explains any malformed content.
                raise
        if not blocks and session.is_at_end and file.is_pending and session.signature == file.signature:
            file.record_stall()
            return None if is_stalled else []
        return blocks

    def _skip_finished_file(self, file: TrackedFile) -> list[ScannedBlock]:
        """Mark as drained the compressed `file` that an earlier run read whole, and return no blocks.

        Raise `InputError` if its size has changed since.
        """
        if file.signature.size != file.offset.fingerprint.length:
            raise create_changed_input_error(file.offset.path, "has grown after it was read as a whole")
        self._monitor.update_offset(file, file.offset._replace(is_drained=True))
        return []

    def _report_stall(self, file: TrackedFile) -> None:
        """Warn once that the last line of `file` has been incomplete for `_STALL_WARNING_SECONDS`.

        There is no warning for a log, a single tailed file, or a file that has grown after a stall.
        """
        is_expected = self._monitor.is_single or file.offset.is_log or file.has_grown_after_stall
        if is_expected or file.has_reported_stall or get_age_seconds(file.signature) < _STALL_WARNING_SECONDS:
            return
        file.record_stall_warning()
        logging.getLogger("fedopt").warning(
            f"{file.offset.path}, line {(file.offset.line_count or 0) + 1} may be incomplete, so it has not"
            " been read yet. It is read once a line break ends it or a newer file arrives."
        )

    def _get_session(self, file: TrackedFile, descriptor: BinaryIO) -> _ReadSession:
        """Return the read state of `file` on its open `descriptor`: the current one, or else a new one.

        A changed signature discards the splitter. Raise `InputError` if the extension names a binary format.
        """
        session = self._session
        if session and session.file is file and session.descriptor is descriptor:
            if session.signature == file.signature:
                return session
            if not file.compression_suffix:
                session.signature = file.signature
                session.splitter = None
                return session
        path = Path(file.offset.path)
        path_format = get_format_for_path(path)
        if path_format and not isinstance(path_format, TextFormat):
            raise InputError(
                f"{path} is not text, unlike the other followed files. Follow a glob such as *{path.suffix}."
            )
        content = decompress_file(descriptor, file.compression_suffix)
        self._session = _ReadSession(file, descriptor, file.signature, content)
        return self._session

    def _read_session(self, session: _ReadSession, *, is_complete: bool) -> list[ScannedBlock]:
        """Return the next blocks of whole lines in the file of `session`, and advance its offset.

        `is_complete` means that the file will not grow, so that its end also ends a line.
        """
        file = session.file
        session.blocks = []
        file_head = session.file_head
        is_renamed = file_head and file_head.parser.label != file.offset.path
        if not file_head or not file_head.is_final or (is_renamed and not file.compression_suffix):
            file_head = self._parse_head(session, is_complete=is_complete)
            session.file_head = file_head
            session.splitter = None
        if not file_head:
            session.is_at_end = True
            self._verify_file(session)
            if is_complete or not has_byte_at(session.content, 0):
                self._finish_file(session)
            return []
        if not session.splitter:
            session.splitter = self._create_splitter(session, file_head)
        splitter = session.splitter
        parser = file_head.parser
        while not session.blocks and not session.is_at_end:
            self._read_bytes(session, splitter)
            session.blocks += splitter.take_blocks(parser, is_last=False)
        is_split_line = False
        if session.is_at_end and splitter.pending:
            is_whole_line = self._is_whole_json_line(file, parser, splitter.pending)
            if is_complete and not is_whole_line:
                is_split_line = self._is_split_line(file, file_head, splitter)
                is_whole_line = not is_split_line
            if is_whole_line:
                session.blocks += splitter.take_blocks(parser, is_last=True)
        self._commit_blocks(session, file_head, splitter, is_split_line=is_split_line)
        return [ScannedBlock(parser, block) for block in session.blocks]

    def _parse_head(self, session: _ReadSession, *, is_complete: bool) -> FileHead | None:
        """Return the parser and header of the session's file, or None if it has no whole line yet.

        The end of the file ends a line if `is_complete`, or if the file is one JSON object and not the only
        tailed file.
        """
        file = session.file
        file_head = self._parser_finder.parse_head(file, session.content, is_last=is_complete)
        if not file_head and not is_complete and not self._monitor.is_single:
            session.content.seek(0)
            if is_json_object(session.content.read(HEAD_BYTES)):
                return self._parser_finder.parse_head(file, session.content, is_last=True)
        return file_head

    def _create_splitter(self, session: _ReadSession, file_head: FileHead) -> BlockSplitter:
        """Move `session` to the first unread line of its file, and return a splitter that starts there.

        Raise `InputError` if a line that was consumed without a line break has since been continued.
        """
        offset = session.file.offset
        content = session.content
        start = offset.byte_count
        line_count = offset.line_count
        if line_count is None and offset.row_count is not None:  # The rows that were read are skipped.
            start = 0
        if not start:
            start = file_head.data_offset
            line_count = file_head.skipped_line_count
        elif line_count is None:
            content.seek(0)
            sizes = (min(CHUNK_BYTES, start - chunk_start) for chunk_start in range(0, start, CHUNK_BYTES))
            line_count = sum(count_lines(content.read(size)) for size in sizes)
        if start > file_head.data_offset:
            content.seek(start - 1)
            boundary = content.read(2)
            if boundary[:1] not in b"\r\n" and boundary[1:].strip():
                raise create_changed_input_error(
                    offset.path, "has grown in mid-line, after that line was taken to be its last"
                )
        session.read_offset = start
        session.is_at_end = False
        return BlockSplitter(offset.path, self._options, line_count + 1)

    def _read_bytes(self, session: _ReadSession, splitter: BlockSplitter) -> None:
        """Feed the next chunk to `splitter`, and update `session.read_offset` and `session.is_at_end`.

        The chunk has up to `CHUNK_BYTES`, or `HEAD_BYTES` at offset 0. An uncompressed file is read only up
        to `session.signature.size`, and raises `StaleListingError` if it was truncated.
        """
        size = CHUNK_BYTES if session.read_offset else HEAD_BYTES
        is_compressed = bool(session.file.compression_suffix)
        if not is_compressed:
            size = max(min(size, session.signature.size - session.read_offset), 0)
        session.content.seek(session.read_offset)
        data = session.content.read(size)
        if not is_compressed and size and not data:
            raise StaleListingError
        session.read_offset += len(data)
        session.is_at_end = (
            len(data) < size if is_compressed else session.read_offset >= session.signature.size
        )
        splitter.add_bytes(data, is_last=False)

    def _is_whole_json_line(self, file: TrackedFile, parser: TextParser, line: bytes) -> bool:
        """Return whether `line`, which lacks a line break, can be consumed since it is a JSON object.

        It is False for the active log of a single tailed file, where the line break is awaited.
        """
        is_active_log = self._monitor.is_single and not file.is_rotated
        return parser.has_json_records and not is_active_log and is_json_object(line)

    def _is_split_line(self, file: TrackedFile, file_head: FileHead, splitter: BlockSplitter) -> bool:
        """Return whether rotation cut the last line of `file`, whose bytes are `splitter.pending`.

        The rest of such a line starts the next generation, which is tested with the header and parser of
        `file_head`.
        """
        successor = file.find_nonempty_successor()
        if not file.offset.is_log or splitter.pending.endswith((b"\n", b"\r")):
            return False
        if not successor:
            return file.offset.is_copy
        head = _read_start(successor)
        if head.startswith((b"\n", b"\r")) or (head and starts_with_header(head, file_head.header)):
            return False
        if file.offset.is_copy:
            return True
        first_line = head[: head.find(b"\n") + 1]
        block = Block(first_line, LINE_AFTER_ANY_HEADER, may_be_truncated=True)
        return bool(first_line and file_head.parser.parse_fields(block, []).errors)

    def _verify_file(self, session: _ReadSession) -> None:
        """Raise `StaleListingError` if the bytes just read may be those of a later generation."""
        file = session.file
        if file.compression_suffix:
            return
        if not file.offset.fingerprint.matches_stream(session.descriptor):
            raise StaleListingError
        if not file.has_distinctive_fingerprint and not file.is_rotated:
            is_modified = FileSignature.from_stat(os.fstat(session.descriptor.fileno())) != session.signature
            if is_modified and self._monitor.has_directory_changed():
                raise StaleListingError

    def _commit_blocks(
        self, session: _ReadSession, file_head: FileHead, splitter: BlockSplitter, *, is_split_line: bool
    ) -> None:
        """Advance the offset of the session's file past `session.blocks`, up to `splitter.pending`.

        If `is_split_line`, rotation cut that pending line, and it is skipped with a warning. The header of
        `file_head` is stored in the offset. Rows that an earlier run has read are removed from the blocks.
        """
        file = session.file
        offset = file.offset
        # The halves cannot be joined: `copytruncate` may have dropped any number of bytes between them.
        byte_count = session.read_offset - (0 if is_split_line else len(splitter.pending))
        if session.blocks or is_split_line:
            offset = offset._replace(
                byte_count=byte_count,
                line_count=splitter.line_number - 1,
                header=file_head.header.decode(HEADER_ENCODING),
                ends_in_mid_line=is_split_line,
            )
            if not file.compression_suffix:
                offset = offset._replace(fingerprint=Fingerprint.from_stream(session.descriptor, byte_count))
        self._verify_file(session)
        if session.blocks and not file.is_started and file_head.skipped_line_count:
            _warn_about_split_line(offset.path, 1)
        if is_split_line:
            _warn_about_split_line(offset.path, splitter.line_number)
            session.splitter = None
        if offset.row_count is not None and session.blocks:
            session.blocks, row_count = _skip_rows(file_head.parser, session.blocks, offset.row_count)
            offset = offset._replace(row_count=row_count or None)
        if session.is_at_end and byte_count == session.read_offset:
            file.set_offset(offset)
            self._finish_file(session)
        else:
            self._monitor.update_offset(file, offset)

    def _finish_file(self, session: _ReadSession) -> None:
        """Mark the session's file as drained, or keep it pending if it is rotated and changed meanwhile."""
        file = session.file
        signature = FileSignature.from_stat(os.fstat(session.descriptor.fileno()))
        if file.is_rotated and signature != session.signature:  # These bytes precede the next generation.
            self._monitor.accept_signature(file, signature)
        else:
            self._monitor.update_offset(file, file.offset._replace(is_drained=True))


def _read_start(file: TrackedFile) -> bytes:
    """Return the first bytes of `file` after any leading NULs, through its descriptor if intact."""
    if descriptor := file.get_intact_descriptor():
        return read_head(descriptor)[1]
    with open_content(file.offset.path, file.offset.signature.inode) as content:
        return read_head(content)[1]


def _warn_about_split_line(path: str, line_number: int) -> None:
    """Warn that line `line_number` of `path` is skipped, since the log was truncated within it."""
    logging.getLogger("fedopt").warning(
        f"{path}, line {line_number} is skipped: the log was truncated in the middle of that line."
        " Rotate it by renaming rather than with copytruncate, or make its writer flush whole lines."
    )


def _skip_rows(parser: TextParser, blocks: list[Block], row_count: int) -> tuple[list[Block], int]:
    """Return `blocks` without their first `row_count` rows, and the number of rows still to skip."""
    remaining_blocks = []
    for block in blocks:
        block_row_count = len(parser.split_records(block).line_numbers)
        if row_count < block_row_count:
            remaining_blocks.append(TextProvenance(parser, block).slice_block(row_count, block_row_count))
        row_count = max(row_count - block_row_count, 0)
    return remaining_blocks, row_count
