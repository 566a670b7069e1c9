"""Parses CSV records into text columns with Arrow."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fedopt.connectors.casting.name_matching import find_name_indices
from fedopt.connectors.casting.schema_adapter import scatter_values
from fedopt.connectors.formats.text.blocks import MAX_LINE_BYTES, Block, FooterBlock
from fedopt.connectors.formats.text.csv_boundaries import RecordBoundaryFinder
from fedopt.connectors.formats.text.csv_dialect import detect_dialect
from fedopt.connectors.formats.text.csv_header import detect_header
from fedopt.connectors.formats.text.csv_rows import CsvRow, get_total_label, is_column_sum
from fedopt.connectors.formats.text.parser import ParsedColumns, RawRecords, RecordBoundary, TextParser
from fedopt.connectors.options import ConnectorOptions
from fedopt.connectors.source_batch import RowError
from fedopt.errors import InputError
from fedopt.execution.batch import Integers, find_true_rows, from_numpy
from fedopt.plan.table_descriptor import DELETED_COLUMN

_SNIFFED_LINE_COUNT = 200
_MAX_FOOTER_BYTES = 64 << 10
_UNCLOSED_QUOTE = RowError(
    "a quote is never closed",
    f"A row may span {MAX_LINE_BYTES >> 20} MB at most. If quotes are text, set quote = ''.",
)
_TOTALS_ROW = RowError(
    "the last row is labelled as a total",
    "Set totals = 'drop' to leave it out, or totals = 'keep' if it is data.",
)


class CsvParser(TextParser):
    """Parses the CSV file `label`, detecting its dialect and header from its first lines, `head`.

    Arrow's columns are named by their index in the file, since a header may repeat a name.
    """

    def __init__(
        self,
        label: str,
        head: bytes,
        declared: pa.Schema,
        options: ConnectorOptions,
        *,
        prefers_tabs: bool = False,
    ) -> None:
        super().__init__(label, options)
        if options.is_upsert:  # The tombstone column is optional, so only a header can name it.
            declared = pa.schema(field for field in declared if field.name != DELETED_COLUMN)
        head_lines = head.splitlines(keepends=True)
        sniffed_lines = head_lines[options.get_integer("skip") or 0 :][:_SNIFFED_LINE_COUNT]
        try:
            self._dialect = detect_dialect(
                label, b"".join(sniffed_lines), declared, options, prefers_tabs=prefers_tabs
            )
            self._header = detect_header(label, sniffed_lines, self._dialect, declared, options)
        except InputError:
            self._check_encoding(head)  # A wrong encoding is the more likely cause.
            raise
        self._preamble = b"".join(head_lines[: max(self._header.line_count, self._header.units_end_line)])
        """The titles, the header and the rows of units."""
        self._check_encoding(self._preamble)
        self._header_cells = self._dialect.parse_first_record(self._header.repeatable_line)
        self._null_text = options.values.get("null")
        self._totals_mode = options.get_choice("totals", {"drop": "drop", "keep": "keep"})
        self._width = max(len(self._header.names), 1) + self._header.trailing_cell_count
        self._boundaries = RecordBoundaryFinder(self._dialect, self._width, self._header)

    def _check_encoding(self, lines: bytes) -> None:
        """Raise `InputError` unless `lines` are UTF-8. They are not rows, so they cannot be rejected."""
        line_indices = Block(lines, 1).find_undecodable_lines()
        if len(line_indices):
            error = self._encoding_error
            raise InputError(
                f"{self.label}, line {line_indices[0] + 1}: {error.problem}. {error.advice}".rstrip()
            )

    def copy_for_file(self, label: str, head: bytes) -> TextParser | None:
        """Return a copy for the file `label` if `head` starts with this file's header lines, else None."""
        if not self._preamble.endswith(b"\n") or not head.startswith(self._preamble):
            return None
        parser = copy.copy(self)
        parser.label = label
        return parser

    def copy_without_header(self, label: str) -> TextParser:
        parser = copy.copy(self)
        parser.label = label
        parser._header = replace(self._header, line_count=0, units_end_line=0)
        parser._preamble = b""
        return parser

    def get_header(self) -> Sequence[str]:
        return self._header.names

    def find_record_boundary(self, data: bytes) -> RecordBoundary:
        return self._boundaries.find_last_boundary(data)

    def find_footer(self, data: bytes, end: int) -> int | None:
        """Return the offset of the last record of `data[:end]` if it is a row of totals, else None.

        A row of totals has a label such as `Total`, or a label such as `Total sales` and the sum of a column.
        Always return None if the option `totals` is 'keep'.
        """
        if self._totals_mode == "keep":
            return None
        tail_offset = max(end - _MAX_FOOTER_BYTES, 0)
        tail = data[tail_offset:end].rstrip(b" \t\r\n" + self._dialect.delimiter.encode())
        line_start = (tail.rfind(b"\n") + 1) or (tail.rfind(b"\r") + 1)
        if tail_offset and not line_start:
            return None
        start = tail_offset + line_start
        cells = self._dialect.parse_first_record(tail[line_start:])
        total_label = get_total_label(cells)
        if total_label is None and not is_column_sum(cells, self._parse_first_rows(data, start)):
            return None
        if self._totals_mode is None and total_label in self._header.category_labels:
            return None
        is_header = start < len(self._preamble) and data.startswith(self._preamble)
        # The line may be the end of a quoted value.
        is_record = self._boundaries.find_last_boundary(data[: start + 1]).offset == start
        return start if is_record and not is_header else None

    def _parse_first_rows(self, data: bytes, end: int) -> Iterator[CsvRow]:
        """Yield the data rows of `data[:end]`, or nothing unless `data` starts with the header lines."""
        if self._preamble and data.startswith(self._preamble):
            for record in self._dialect.parse_records(data[len(self._preamble) : end]):
                yield record.cells

    def split_records(self, block: Block) -> RawRecords:
        return self._boundaries.split_records(self._remove_non_data_lines(block))

    def find_format_2_row_lines(self, block: Block) -> Integers:
        """Return the line number of each record of `block` that checkpoint format 2 counts as a row.

        That format counts repeated headers, and does not count rows of only NULLs.
        """
        header = replace(self._header, has_null_rows=False, repeatable_line=b"")
        boundaries = RecordBoundaryFinder(self._dialect, self._width, header)
        return boundaries.split_records(self._remove_non_data_lines(block)).line_numbers

    def find_shapes(self, block: Block) -> Mapping[str, object]:
        """Return the shape None for each column of the header, since CSV has no typed values."""
        return dict.fromkeys(self._header.names)

    def parse_fields(self, block: Block, keys: Sequence[str]) -> ParsedColumns:
        """Return one text column for each of the column names `keys`, with one row per record of `block`.

        A name that the header lacks gives NULLs. A malformed record gets a row error.
        """
        block = self._remove_non_data_lines(block)
        indices = find_name_indices(self._header.names, keys)
        # At least one column is parsed, to count the rows.
        read_names = list(dict.fromkeys(str(index) for index in indices if index is not None)) or ["0"]
        trailing_indices = range(self._width - self._header.trailing_cell_count, self._width)
        read_names += map(str, trailing_indices)
        errors: dict[int, RowError] = {}
        table = self._parse_fast(block, read_names)
        if table is None:
            table, errors = self._parse_with_errors(block, read_names)
        for index in trailing_indices:
            cells = pc.utf8_trim_whitespace(table[str(index)].combine_chunks())
            error = _create_width_error(len(self._header.names), self._dialect.delimiter, index + 1)
            errors |= dict.fromkeys(find_true_rows(pc.not_equal(cells, "")).tolist(), error)
        columns = [
            pa.nulls(table.num_rows, pa.string()) if index is None else table[str(index)].combine_chunks()
            for index in indices
        ]
        return ParsedColumns([self._normalize_cells(column) for column in columns], table.num_rows, errors)

    def _remove_non_data_lines(self, block: Block) -> Block:
        """Return `block` without titles, the header, or a row of totals that is to be dropped."""
        if isinstance(block, FooterBlock) and self._totals_mode == "drop":
            return Block(b"", block.first_line)
        header_line_count = self._header.line_count + 1 - block.first_line
        if header_line_count <= 0:
            return block
        data = b"".join(block.data.splitlines(keepends=True)[header_line_count:])
        return Block(data, block.first_line + header_line_count, block.may_be_truncated)

    def _parse_fast(self, block: Block, read_names: list[str]) -> pa.Table | None:
        """Parse the columns `read_names`, which are column indices as text, of `block` in one Arrow call.

        Return None if a record may be malformed or not a row, so that `_parse_with_errors` is needed.
        """
        if block.may_be_truncated or block.first_line <= self._header.units_end_line or not block.is_utf8():
            return None
        try:
            table = self._read_csv(block.data, read_names)
        except pa.ArrowInvalid:
            return None
        if self._may_repeat_header(block, table):
            return None
        if self._width > 1 and all(column.null_count for column in table.columns):
            empty_row = self._dialect.delimiter.encode() * (self._width - 1)
            if empty_row in block.data and len(self._boundaries.split_records(block).texts) != table.num_rows:
                return None
        return table

    def _may_repeat_header(self, block: Block, table: pa.Table) -> bool:
        """Return whether the header line may occur in `block`, from which `table` was parsed."""
        # Searching for single bytes, and then in one column, is far faster than searching for the line.
        header_line = self._header.repeatable_line
        if not header_line or not all(byte in block.data for byte in set(header_line)):
            return False
        header_cell = self._header_cells[int(table.column_names[0])]
        has_header_cell = pc.any(pc.ends_with(table.column(0), header_cell)).as_py()  # It may follow a BOM.
        return bool(has_header_cell) and header_line in block.data

    def _parse_with_errors(self, block: Block, read_names: list[str]) -> tuple[pa.Table, dict[int, RowError]]:
        """Parse the columns `read_names` of `block`, and return the table and the errors by row index.

        A malformed record becomes a row of NULLs. Raise `InputError` if Arrow finds other record boundaries.
        """
        texts, offsets = self._boundaries.split_with_offsets(block.data)
        errors = self._find_record_errors(block, offsets)
        parsed_rows = np.delete(np.arange(len(texts)), list(errors))

        def record_width_error(invalid_row: pyarrow.csv.InvalidRow) -> str:
            error = _create_width_error(self._width, self._dialect.delimiter, invalid_row.actual_columns)
            errors[int(parsed_rows[invalid_row.number - 1])] = error
            return "skip"

        data = texts.take(from_numpy(parsed_rows, pa.int64())).buffers()[2]
        table = self._read_csv(data, read_names, record_width_error)
        valid_rows = np.delete(np.arange(len(texts)), list(errors))
        if len(valid_rows) != table.num_rows:
            raise InputError(f"{self.label}, from line {block.first_line}: cannot determine where rows end.")
        columns = [
            scatter_values(column.combine_chunks(), valid_rows, len(texts)) for column in table.columns
        ]
        return pa.Table.from_arrays(columns, table.column_names), errors

    def _find_record_errors(self, block: Block, record_offsets: Integers) -> dict[int, RowError]:
        """Return the errors by row index that need no parsing, for the records at the byte `record_offsets`.

        These are unclosed quotes, undecodable bytes, a row of totals and rows of units.
        """
        errors: dict[int, RowError] = {}
        # Errors are matched to records by offset, since a single CR ends a record but not a line.
        for error, error_offsets in (
            (_UNCLOSED_QUOTE, self._boundaries.find_unclosed_quotes(block.data)),
            (self._encoding_error, _find_undecodable_offsets(block)),
        ):
            rows = record_offsets.searchsorted(error_offsets, side="right") - 1
            errors |= dict.fromkeys(rows.tolist(), error)
        if isinstance(block, FooterBlock) and len(record_offsets):
            errors[0] = _TOTALS_ROW
        line_numbers = block.get_line_numbers(record_offsets)
        unit_row_count = int(line_numbers.searchsorted(self._header.units_end_line, side="right"))
        if unit_row_count:
            errors |= dict.fromkeys(range(unit_row_count), self._create_units_error())
        return errors

    def _create_units_error(self) -> RowError:
        """Return the error for a row below the header that seems to hold units or names instead of data."""
        header_line = self._header.line_count
        unit_line_count = self._header.units_end_line - header_line
        return RowError(
            "the row below the header has no number or time, and seems to hold units or names",
            f"Set skip_after_header = {unit_line_count} to leave out such lines, or 0 if they are data."
            f" If line {header_line} is a title, set skip = {header_line} instead.",
        )

    def _normalize_cells(self, text: pa.Array) -> pa.Array:
        """Trim and unquote `text` if the file is padded, and turn the option `null`'s value into NULL."""
        if self._header.is_padded:
            text = pc.utf8_trim_whitespace(text)
            text = pc.if_else(pc.equal(text, ""), None, text)
            quote = self._dialect.quote
            if quote:  # After a space, Arrow treats quotes as text.
                is_quoted = pc.match_substring_regex(text, rf"(?s)^\Q{quote}\E.*\Q{quote}\E$")
                unquoted = pc.replace_substring(pc.utf8_slice_codeunits(text, 1, -1), quote * 2, quote)
                text = pc.if_else(is_quoted, unquoted, text)
        if self._null_text is not None:
            text = pc.if_else(pc.equal(text, self._null_text), None, text)
        return text

    def _read_csv(
        self,
        data: bytes | pa.Buffer,
        read_names: list[str],
        on_invalid_row: Callable[[pyarrow.csv.InvalidRow], str] | None = None,
    ) -> pa.Table:
        """Parse `data` with Arrow, and return the columns `read_names` (indices as text) as strings.

        An unquoted empty cell is NULL. A record of the wrong width is passed to `on_invalid_row` or, without
        that handler, raises `ArrowInvalid`.
        """
        if self._dialect.escape:
            data = self._dialect.double_literal_escapes(bytes(data or b""))
        return pyarrow.csv.read_csv(
            pa.BufferReader(data or b"\n"),
            pyarrow.csv.ReadOptions(
                column_names=[str(index) for index in range(self._width)],
                block_size=len(data or b"") + 1,
                use_threads=False,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self._dialect.delimiter,
                quote_char=self._dialect.quote or False,
                escape_char=self._dialect.escape or False,
                newlines_in_values=True,
                ignore_empty_lines=not (data and self._width == 1 and self._header.has_null_rows),
                invalid_row_handler=on_invalid_row,
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False,
                include_columns=read_names,
                default_column_type=pa.string(),
                null_values=[""],
                strings_can_be_null=True,
                quoted_strings_can_be_null=False,
            ),
        )


def _find_undecodable_offsets(block: Block) -> Integers:
    """Return the offsets of the bytes that are not valid UTF-8."""
    if block.is_utf8():
        return np.empty(0, np.int64)
    # Each such byte becomes one question mark.
    replaced = block.data.decode(errors="surrogateescape").encode(errors="replace")
    return np.flatnonzero(np.frombuffer(block.data, np.uint8) != np.frombuffer(replaced, np.uint8))


@functools.lru_cache(64)
def _create_width_error(expected_count: int, delimiter: str, actual_count: int) -> RowError:
    """Return the error for a record that has `actual_count` cells instead of `expected_count`."""
    return RowError(
        f"expected {expected_count} values separated by {delimiter!r}, found {actual_count}",
        "Correct the line, or set delimiter, quote or skip.",
    )
