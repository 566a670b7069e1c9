"""Finds the boundaries of CSV records. Arrow does not report them, and does not detect an unclosed quote."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedopt.connectors.formats.text.blocks import Block, find_last_line_end
from fedopt.connectors.formats.text.csv_dialect import CsvDialect
from fedopt.connectors.formats.text.csv_header import CsvHeader
from fedopt.connectors.formats.text.parser import RawRecords, RecordBoundary
from fedopt.execution.batch import Integers, find_true_rows, to_numpy

_OPTIONAL_BOM = r"(?:\xef\xbb\xbf)?"
"""Concatenated files may have a byte order mark at the start of any record."""


class RecordBoundaryFinder:
    """Splits CSV text with rows of `width` cells into records.

    A quoted value may span lines only if a delimiter or a line break follows its closing quote.
    Otherwise the quote is unclosed, and its record ends with its line.
    """

    def __init__(self, dialect: CsvDialect, width: int, header: CsvHeader) -> None:
        self._quote = dialect.quote.encode()
        self._escape = dialect.escape.encode()
        self._may_precede_opening_quote = np.zeros(256, bool)
        self._may_precede_opening_quote[list(f"{dialect.delimiter}{dialect.quote}\r\n".encode())] = True
        self._non_row_pattern = _build_non_row_pattern(dialect.delimiter, width, header)

        delimiter, quote, escape = map(re.escape, (dialect.delimiter, dialect.quote, dialect.escape))
        or_escaped = rf"|{escape}." if escape else ""
        or_escaped_in_line = rf"|{escape}[^\r\n]" if escape else ""
        if quote:
            open_value = rf"{quote}(?:[^{quote}{escape}]++|{quote}{quote}{or_escaped})*+"
            single_line_value = (
                rf"{quote}(?:[^{quote}{escape}\r\n]++|{quote}{quote}{or_escaped_in_line})*+{quote}"
            )
            multiline_value = rf"{open_value}{quote}(?= *(?:[{delimiter}\r\n]|\Z))"
            # A quote opens a value only at its start: the one in `5" disk` is text.
            literal_quote = rf"(?<=[^{delimiter}\r\n]){quote}"
            quoted = f"{literal_quote}|{single_line_value}|{multiline_value}"
            record = rf"(?:[^{quote}\r\n]++|{quoted})*+"
            self._balanced_text = _compile_pattern(rf"(?:[^{quote}]++|{quoted})*+")
            self._unterminated_value = _compile_pattern(rf"{open_value}\Z")
        else:
            record = rf"(?:[^{escape}\r\n]++{or_escaped})*+"
            self._balanced_text = _compile_pattern(".*")
            self._unterminated_value = _compile_pattern("")
        self._record = _compile_pattern(rf"(?!\Z){record}[^\r\n]*+(?:\r\n?|\n|\Z)")
        self._whole_records = _compile_pattern(rf"(?:{record}(?:\r\n?|\n))*+")
        self._rest_of_line = _compile_pattern(r"[^\r\n]*+")

    def find_last_boundary(self, data: bytes) -> RecordBoundary:
        """Return the offset after the last whole record of `data`, and whether a quote is unclosed.

        A record whose quoted value later bytes may still close is not whole. The offset is 0 if no record is
        whole.
        """
        start = 0
        end = find_last_line_end(data)
        has_unclosed_quote = False
        if self._quote and self._quote in data and not self._are_quotes_paired(data[:end]):
            while True:
                quote_offset = _find_match_end(self._balanced_text, data, start, end)
                if quote_offset >= end:
                    break
                if self._unterminated_value.match(data, quote_offset, end):  # Later bytes may close it.
                    end = _find_match_end(self._whole_records, data, start, quote_offset)
                    return RecordBoundary(end, has_unclosed_quote)
                start = _find_match_end(self._rest_of_line, data, quote_offset, end)
                has_unclosed_quote = True
        if self._escape and not self._quote and data.endswith(self._escape + b"\n", 0, end):
            end = _find_match_end(self._whole_records, data, start, end)
        return RecordBoundary(end, has_unclosed_quote)

    def split_records(self, block: Block) -> RawRecords:
        """Return the rows of `block`, which must not include the header."""
        texts, offsets = self.split_with_offsets(block.data)
        return RawRecords(texts, block.get_line_numbers(offsets))

    def split_with_offsets(self, data: bytes) -> tuple[pa.Array, Integers]:
        """Return the records of `data` and their byte offsets, without blank rows and repeated headers."""
        texts = pa.array(self._record.findall(data), pa.binary())
        lengths = to_numpy(pc.binary_length(texts), np.int32)
        is_row = pc.invert(pc.match_substring_regex(texts, self._non_row_pattern))
        return texts.filter(is_row), (np.cumsum(lengths) - lengths)[find_true_rows(is_row)]

    def find_unclosed_quotes(self, data: bytes) -> list[int]:
        """Return the offsets of the opening quotes in `data` that are never closed."""
        offsets: list[int] = []
        start = 0
        while True:
            quote_offset = _find_match_end(self._balanced_text, data, start, len(data))
            if quote_offset >= len(data):
                return offsets
            offsets.append(quote_offset)
            start = _find_match_end(self._rest_of_line, data, quote_offset, len(data))

    def _are_quotes_paired(self, data: bytes) -> bool:
        """Return whether every second quote in `data` opens a value that is closed on the same line.

        `data` must end with a line break. This is a fast path, which returns False if `data` has an escape.
        """
        if self._escape and self._escape in data:
            return False
        codes = np.frombuffer(data, np.uint8)
        quotes = np.flatnonzero(codes == ord(self._quote))
        line_breaks = np.flatnonzero((codes == ord("\n")) | (codes == ord("\r")))
        # For a quote at offset 0, index -1 selects the last byte, which is a line break.
        is_opening = self._may_precede_opening_quote[codes[quotes[::2] - 1]]
        return bool(is_opening.all() and not (quotes.searchsorted(line_breaks) & 1).any())


def _build_non_row_pattern(delimiter: str, width: int, header: CsvHeader) -> str:
    """Return the RE2 pattern of the records that are not rows: blank lines and repetitions of `header`.

    `width` is the column count. If it exceeds 1, a line of only `delimiter` characters is blank, unless
    `header.has_null_rows`.
    """
    blank_characters = set() if width == 1 else {" ", "\t", delimiter}
    if header.has_null_rows:
        if width == 1:
            return f"^{_OPTIONAL_BOM}$"  # Every record has at least one byte.
        blank_characters.remove(delimiter)
    alternatives = [rf"\x{{{ord(character):x}}}*" for character in blank_characters]
    if header.repeatable_line:
        alternatives.append("".join(rf"\x{{{byte:x}}}" for byte in header.repeatable_line))
    return rf"^{_OPTIONAL_BOM}(?:{'|'.join(alternatives)})[\r\n]*$"


def _compile_pattern(pattern: str) -> re.Pattern[bytes]:
    """Compile `pattern` as a regex over bytes, in which `.` also matches a line feed."""
    return re.compile(pattern.encode(), re.DOTALL)


def _find_match_end(pattern: re.Pattern[bytes], data: bytes, start: int, stop: int) -> int:
    """Return the end of the match of `pattern` at `start` in `data[:stop]`, or `start` if there is none."""
    match = pattern.match(data, start, stop)
    return match.end() if match else start
