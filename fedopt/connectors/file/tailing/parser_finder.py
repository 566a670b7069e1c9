"""Creates the parser of a tailed text file, which may continue the previous generation of its log."""

import re
from collections.abc import Mapping
from typing import BinaryIO, NamedTuple

from fedopt.connectors.file.tailing.completion import is_json_object
from fedopt.connectors.file.tailing.tracked_file import TrackedFile
from fedopt.connectors.formats.text.block_splitter import BlockSplitter
from fedopt.connectors.formats.text.blocks import MAX_LINE_BYTES, Block, count_lines
from fedopt.connectors.formats.text.parser import TextParser
from fedopt.connectors.formats.text.scanner import HEAD_BYTES, ScannerFactory
from fedopt.connectors.options import ConnectorOptions

HEADER_ENCODING = "latin-1"
"""It maps bytes to characters one to one, so that a checkpoint can hold any header as text."""
_WORD = re.compile(rb"[\w\x80-\xff]+")


class FileHead(NamedTuple):
    """What the first lines of a file determine."""

    parser: TextParser
    header: bytes
    data_offset: int
    """The bytes before it are a hole, or the end of a line that `copytruncate` split."""
    skipped_line_count: int
    is_final: bool
    """Whether the file had a row. A header alone says little about the dialect."""


def starts_with_header(head: bytes, header: bytes) -> bool:
    """Return whether `head` starts with `header`, or with a header that has over half of its names.

    It is also True if `head` is a prefix of `header`, and False if `header` is empty.
    """
    if not header:
        return False
    if head.startswith(header) or header.startswith(head):
        return True
    header_lines = header.lower().splitlines()
    names = set(_WORD.findall(header_lines[-1]))
    first_lines = head[: 4 * len(header) + 1_024].lower().splitlines()[: len(header_lines)]
    return 2 * len(names.intersection(_WORD.findall(b" ".join(first_lines)))) > len(names)


def read_head(content: BinaryIO) -> tuple[int, bytes]:
    """Return the offset and the first bytes of `content`, after any leading NUL bytes.

    A writer without `O_APPEND` keeps its offset after a truncation, which leaves a hole of NUL bytes.
    """
    content.seek(0)
    while (data := content.read(HEAD_BYTES)) and not data.lstrip(b"\0"):
        pass
    head = data.lstrip(b"\0")
    if b"\n" not in head:
        head += content.read(MAX_LINE_BYTES + 1)
    return content.tell() - len(head), head


class ParserFinder:
    """Finds the parsers of successive files.

    `headers` apply, by the path of a log, until one of its generations has been read.
    """

    def __init__(
        self, create_scanner: ScannerFactory, options: ConnectorOptions, headers: Mapping[str, str]
    ) -> None:
        self._create_scanner = create_scanner
        self._headers = headers
        self._options = options
        self._previous_parser: TextParser | None = None
        self._previous_header = b""

    def parse_head(self, file: TrackedFile, content: BinaryIO, *, is_last: bool) -> FileHead | None:
        """Return the parser and header of `file` from its `content`, or None if it has no whole line.

        If `is_last`, the end of `content` ends a line. A file without a header inherits that of its log. The
        parser is kept as a hint for the next call.
        """
        path = file.offset.path
        data_offset, head = read_head(content)
        is_whole_file = not content.read(1)
        predecessor = file.find_started_predecessor()
        skipped_line_count = 0
        if self._starts_in_mid_line(file, head):
            skipped_byte_count = head.index(b"\n") + 1
            data_offset += skipped_byte_count
            head = head[skipped_byte_count:]
            skipped_line_count = 1
        splitter = BlockSplitter(path, self._options)
        splitter.add_bytes(head, is_last=False)
        lines = splitter.peek_lines(is_last=is_last and is_whole_file)
        if not lines.strip():
            return None
        inherited_header = (
            predecessor.offset.header if predecessor else self._headers.get(file.offset.base_path)
        )
        header = (file.offset.header or inherited_header or "").encode(HEADER_ENCODING)
        is_continuation = bool(header) and not starts_with_header(lines, header)
        if is_continuation:
            lines = header + lines
        parser = self._create_scanner(path, previous_parser=self._previous_parser).find_parser(lines)
        if not parser:
            return None
        self._previous_parser = parser
        if is_continuation:
            parser = parser.copy_without_header(path)
        else:
            header = self._extract_header(parser, lines)
        is_final = count_lines(lines) > count_lines(header)
        return FileHead(parser, header, data_offset, skipped_line_count, is_final)

    def _starts_in_mid_line(self, file: TrackedFile, head: bytes) -> bool:
        """Return whether `head`, the start of `file`, is the rest of a line that `copytruncate` split."""
        predecessor = file.find_nonempty_predecessor()
        first_line, line_break, rest = head.partition(b"\n")
        if not predecessor or not line_break or not first_line.strip() or is_json_object(first_line):
            return False
        if predecessor.offset.ends_in_mid_line:
            return True
        # The start of the line may have been written between the copy and the truncation.
        was_json = self._previous_parser is not None and self._previous_parser.has_json_records
        is_json = first_line.rstrip().endswith(b"}") and (
            was_json or is_json_object(rest.partition(b"\n")[0])
        )
        return predecessor.offset.is_copy and is_json

    def _extract_header(self, parser: TextParser, lines: bytes) -> bytes:
        """Return the bytes of `lines` before the first record, or no bytes if `parser` has no header.

        The result is cached for later files that start with the same bytes.
        """
        if not parser.get_header():
            return b""
        if not (self._previous_header and lines.startswith(self._previous_header)):
            record_lines = parser.split_records(Block(lines, 1)).line_numbers
            header_line_count = record_lines[0] - 1 if len(record_lines) else None
            self._previous_header = b"".join(lines.splitlines(keepends=True)[:header_line_count])
        return self._previous_header if self._previous_header.strip() else b""
