"""Converts JSON arrays and pretty-printed objects to JSON Lines while they are read."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedopt.connectors.formats.text.blocks import MAX_LINE_BYTES, Block
from fedopt.connectors.formats.text.json_parser import JsonParser
from fedopt.connectors.formats.text.parser import ScannedBlock
from fedopt.connectors.formats.text.scanner import TextScanner
from fedopt.errors import InputError
from fedopt.execution.batch import Integers

# A truncated line of JSON Lines is followed by `{`, never by a key or an indented value.
_DOCUMENT_START = re.compile(
    rb'\[\s*(\{|\]\s*\Z)|\{([^\n]*[,{\[])?[ \t\r]*\n(\s*"|[ \t]+[^\s{])|\{[ \t\r]*\n\s*\}'
)
_INCONCLUSIVE_START = re.compile(rb"(\[|\{([^\n]*[,{\[])?[ \t\r]*\n)\s*")
_IS_SYNTAX_BYTE = np.zeros(256, bool)
_IS_SYNTAX_BYTE[list(b'"{}[],')] = True
_DEPTH_CHANGES = np.zeros(256, np.int8)
_DEPTH_CHANGES[list(b"{[")] = 1
_DEPTH_CHANGES[list(b"}]")] = -1
_LINE_BREAKS_TO_SPACES = bytes.maketrans(b"\r\n", b"  ")


def is_json_document(head: bytes) -> bool:
    """Return whether `head` starts an array of objects, or an object that spans lines."""
    return bool(_DOCUMENT_START.match(head.lstrip()))


def is_inconclusive_json_start(head: bytes) -> bool:
    """Return whether `head` is too short to distinguish a JSON document from JSON Lines."""
    return bool(_INCONCLUSIVE_START.fullmatch(head.lstrip()))


def is_json_text(head: bytes) -> bool:
    """Return whether `head` starts JSON text. A stream that was joined late starts with the end of a line."""
    if head.startswith(b"{") or is_json_document(head):
        return True
    first_line, _, other_lines = head.partition(b"\n")
    return first_line.rstrip().endswith(b"}") and other_lines.startswith(b"{")


class JsonDocumentParser(JsonParser):
    """Parses the blocks of a `DocumentSplitter`."""

    is_splittable = False
    _record_advice = "Each record must be a JSON object."


class JsonScanner(TextScanner):
    """Splits an input that may be a JSON document. Any other input is split by lines."""

    @cached_property
    def _document_splitter(self) -> DocumentSplitter:
        """The splitter that converts a JSON document to JSON Lines, created on first access."""
        return DocumentSplitter(self._label)

    def _take_blocks(self, *, is_last: bool) -> Iterator[ScannedBlock]:
        """Remove and yield the buffered whole records as blocks, converting a JSON document to JSON Lines.

        Any other input is split by `TextScanner`. Unless `is_last`, nothing is yielded while the buffered
        text is too short to tell a document from JSON Lines.
        """
        if self._parser is None:
            if not is_last and is_inconclusive_json_start(self._splitter.pending):
                return
            if is_json_document(self._splitter.pending):
                self._parser = JsonDocumentParser(self._label, self._options)
        if not isinstance(self._parser, JsonDocumentParser):
            yield from super()._take_blocks(is_last=is_last)
            return
        for block in self._document_splitter.split(self._splitter.take_pending(), is_last=is_last):
            yield ScannedBlock(self._parser, block)


@dataclass(frozen=True, kw_only=True)
class _DocumentBlock(Block):
    """Records of a JSON document, one on each line. Its line numbers are therefore record numbers."""

    source_lines: Integers
    """The line of the file on which each record starts."""

    def format_locations(self, label: str, line_numbers: Integers) -> list[str]:
        """Return a location with the file's line for each of `line_numbers`, which are record numbers."""
        source_lines = self.source_lines[line_numbers - self.first_line].tolist()
        return [
            f"{label}, line {source_line} (record {record_number:,})"
            for source_line, record_number in zip(source_lines, line_numbers.tolist(), strict=True)
        ]


class _DocumentStructure(NamedTuple):
    record_ends: Integers
    """The offsets at which a record may end."""
    delimiter_offsets: Integers
    """The offsets of the brackets and commas between records."""
    is_balanced: bool


class DocumentSplitter:
    """Splits a JSON document into records: the elements of top-level arrays, or top-level objects."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._pending = b""
        """The text after the last whole record. It starts on `_line_number`, outside any string."""
        self._line_number = 1
        self._record_count = 0
        self._has_arrays: bool | None = None
        self._depth = 0

    def split(self, data: bytes, *, is_last: bool) -> Iterator[Block]:
        """Buffer the UTF-8 bytes `data`, and yield a block of the records that they complete, if any.

        Raise `InputError` for a stray bracket, a record over `MAX_LINE_BYTES` or, if `is_last`, an incomplete
        document.
        """
        self._pending += data
        if self._has_arrays is None and self._pending.strip():
            self._has_arrays = self._pending.lstrip().startswith(b"[")
        structure = self._scan_structure()
        if len(structure.record_ends):
            block = self._take_block(structure.record_ends, structure.delimiter_offsets)
            if block:
                yield block
        if not structure.is_balanced:
            raise self._create_error("the JSON has a bracket that belongs to no array of records")
        if len(self._pending) > MAX_LINE_BYTES:
            raise self._create_error(
                f"the JSON record exceeds the limit of {MAX_LINE_BYTES >> 20} MB, or is never closed"
            )
        if is_last and self._pending.strip():
            raise self._create_error("the JSON record is incomplete, or has an unmatched quote or bracket")
        if is_last and self._depth:
            raise self._create_error("the input ends before the JSON array is closed")

    def _scan_structure(self) -> _DocumentStructure:
        """Find the record boundaries in `_pending`, and advance `_depth` to the last of them."""
        unescaped = self._pending.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        codes = np.frombuffer(unescaped, np.uint8)
        offsets = np.flatnonzero(_IS_SYNTAX_BYTE[codes])
        is_quote = codes[offsets] == ord('"')
        offsets = offsets[~(is_quote | np.logical_xor.accumulate(is_quote))]
        symbols = codes[offsets]
        changes = _DEPTH_CHANGES[symbols]
        depths = self._depth + np.cumsum(changes, dtype=np.int64)
        record_depth = 1 if self._has_arrays else 0
        is_outer = np.minimum(depths, depths - changes) < record_depth
        is_invalid = (depths < 0) | (is_outer & (symbols != ord("[")) & (symbols != ord("]")))
        is_delimiter = is_outer | ((depths == record_depth) & (symbols == ord(",")))
        is_end = is_delimiter | ((depths == record_depth) & (changes < 0))
        is_end &= ~np.logical_or.accumulate(is_invalid)
        if is_end.any():
            self._depth = int(depths[is_end][-1])
        return _DocumentStructure(offsets[is_end] + 1, offsets[is_delimiter & is_end], not is_invalid.any())

    def _take_block(self, ends: Integers, delimiter_offsets: Integers) -> Block | None:
        """Remove `_pending` up to the last of the offsets `ends`, and return its records, one per line.

        The brackets and commas at `delimiter_offsets` are dropped, and the line and record counters advance.
        Return None if the removed text has no record.
        """
        data = self._pending[: ends[-1]]
        self._pending = self._pending[ends[-1] :]
        line_breaks = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n"))
        first_line = self._line_number
        self._line_number += len(line_breaks)
        codes = np.frombuffer(bytearray(data.translate(_LINE_BREAKS_TO_SPACES)), np.uint8)
        codes[delimiter_offsets] = ord(" ")
        buffers = [None, pa.py_buffer(np.concatenate([[0], ends]).astype(np.int32)), pa.py_buffer(codes)]
        records = pc.ascii_ltrim_whitespace(pa.Array.from_buffers(pa.string(), len(ends), buffers))
        lengths = pc.binary_length(records).to_numpy()
        is_record = lengths > 0
        if not is_record.any():
            return None
        lines = pc.binary_join_element_wise(records.filter(is_record), "", "\n")
        block = _DocumentBlock(
            lines.buffers()[2].to_pybytes()[: lengths.sum() + len(lines)],
            self._record_count + 1,
            source_lines=first_line + line_breaks.searchsorted((ends - lengths)[is_record]),
        )
        self._record_count += len(lines)
        return block

    def _create_error(self, problem: str) -> InputError:
        """Return an `InputError` for `problem`, located at the first non-blank line of `_pending`."""
        indentation = self._pending[: len(self._pending) - len(self._pending.lstrip())]
        return InputError(f"{self._label}, line {self._line_number + indentation.count(b'\n')}: {problem}.")
