"""Detects the titles, header and unit rows at the start of a CSV file. Options override the detection.

DuckDB's sniffer is not used for this, because it mistakes data rows for titles and headers.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from fedopt.common.duckdb_connection import quote_name
from fedopt.connectors.casting.name_matching import deduplicate_names, normalize_identifier
from fedopt.connectors.formats.text.csv_dialect import CsvDialect, CsvRecord
from fedopt.connectors.formats.text.csv_rows import (
    CsvRow,
    count_unit_rows,
    find_scalar_columns,
    get_total_label,
    has_number_or_time,
)
from fedopt.connectors.options import ConnectorOptions
from fedopt.errors import InputError, suggest_name

_MAX_TITLE_ROWS = 20


@dataclass(frozen=True)
class CsvHeader:
    """The column names of a CSV file, and what its first rows show about the others."""

    names: list[str]
    line_count: int
    """The number of lines before the data."""
    is_padded: bool = False
    """Whether a space follows each delimiter."""
    trailing_cell_count: int = 0
    """The number of empty cells at the end of each row, after those that have names."""
    units_end_line: int = 0
    """The last line of the rows of units that follow the header, or 0 if there are none."""
    has_null_rows: bool = False
    """Whether a line of empty values is a row of NULLs, and not an empty row of a spreadsheet."""
    repeatable_line: bytes = b""
    """The header line, if it cannot be data and so is skipped where concatenated files repeat it."""
    category_labels: frozenset[str] = frozenset()
    """Labels such as `total` that occur in ordinary rows, and so do not identify a row of totals."""


def detect_header(
    label: str,
    head_lines: Sequence[bytes],
    dialect: CsvDialect,
    declared: pa.Schema,
    options: ConnectorOptions,
) -> CsvHeader:
    """Return the column names and layout of the CSV file `label`, detected from `head_lines`.

    `head_lines` are its first lines after the option `skip`. Without a header line, the columns are the
    `declared` ones in order. Raise `InputError` if the columns do not match `declared`, or if there is
    neither a header nor a declared column.
    """
    skipped_line_count = options.get_integer("skip") or 0
    head = b"".join(head_lines)
    records = [
        CsvRecord(range(lines.start + skipped_line_count, lines.stop + skipped_line_count), cells)
        for lines, cells in dialect.parse_records(head)
        if "".join(cells).strip()
    ]
    if not records:
        options.get_boolean("header")  # An invalid value is an error for an empty file too.
        return CsvHeader(declared.names, skipped_line_count)
    header_index = _find_header_index([record.cells for record in records], declared, options)
    if header_index is None:
        header = _create_positional_header(label, records, declared, options)
        rows = [record.cells for record in records if record.line_indices.start >= header.line_count]
        return replace(header, category_labels=_find_category_labels(rows))

    header = _parse_header(label, records[header_index:], dialect, declared, options)
    header_lines, header_cells = records[header_index]
    data_records = [
        CsvRecord(lines, cells)
        for lines, cells in records
        if lines.start >= header.line_count and [cells[0].removeprefix("\ufeff"), *cells[1:]] != header_cells
    ]
    rows = [record.cells for record in data_records]
    if "skip_after_header" not in options.values:
        unit_row_count = count_unit_rows(header.names, rows, declared)
        if unit_row_count:
            header = replace(header, units_end_line=data_records[unit_row_count - 1].line_indices.stop)
    has_scalar_column = bool(find_scalar_columns(header.names, rows, declared))
    if has_scalar_column and len(header_lines) == 1 and not has_number_or_time(header_cells):
        header_line = head_lines[header_lines.start - skipped_line_count]
        header = replace(header, repeatable_line=header_line.rstrip(b"\r\n"))
    # A spreadsheet's empty row looks like a row of NULLs, unless a scalar column can mark that with "".
    # Otherwise only a fully quoted header, as fedopt writes it, shows that such a line is a row.
    quoted_header = ",".join(map(quote_name, header_cells)) + "\n"
    is_quoted = not skipped_line_count and head.startswith(quoted_header.encode(errors="replace"))
    has_null_rows = is_quoted and not header.trailing_cell_count and not has_scalar_column
    return replace(header, has_null_rows=has_null_rows, category_labels=_find_category_labels(rows))


def _find_category_labels(rows: Sequence[CsvRow]) -> frozenset[str]:
    """Return the labels such as `total` that start a row without empty cells, other than the last row."""
    labels = (get_total_label(cells) for cells in rows[:-1] if all(cells))
    return frozenset(filter(None, labels))


def _find_header_index(rows: list[CsvRow], declared: pa.Schema, options: ConnectorOptions) -> int | None:
    """Return the index of the header among `rows`, the first rows of a file, or None if it has no header.

    A row with all `declared` names takes precedence. If the option `header` is false, the result is None; if
    it is true, the result defaults to 0.
    """
    has_header = options.get_boolean("header")
    if has_header is False:
        return None
    index = _infer_header_index(rows, declared, may_have_titles="skip" not in options.values)
    return 0 if index is None and has_header else index


def _infer_header_index(rows: list[CsvRow], declared: pa.Schema, *, may_have_titles: bool) -> int | None:
    """Return the index of the row of `rows` that looks like the header, or None if they start with data.

    A row with all `declared` names takes precedence. Title rows are skipped only if `may_have_titles`.
    """
    candidates = rows[: _MAX_TITLE_ROWS if may_have_titles else 1]
    declared_names = set(map(normalize_identifier, declared.names))
    for index, cells in enumerate(candidates):
        if declared_names and declared_names <= set(map(normalize_identifier, cells)):
            return index
    width = len(_find_typical_row(rows, declared))
    title_count = 0
    while title_count < len(candidates) - 1 and _is_title(candidates[title_count], width):
        title_count += 1
    if title_count:
        if _is_short_header(rows[title_count - 1], rows[title_count:]):
            return title_count - 1
        if not has_number_or_time(rows[title_count]) and all(map(str.strip, rows[title_count][1:2])):
            return title_count
    # Above rows that have exactly the declared columns, a short line is a malformed row, not a header.
    first_row = rows[title_count if width == len(declared_names) else 0]
    is_data = has_number_or_time(first_row) and declared_names.isdisjoint(map(normalize_identifier, rows[0]))
    return None if is_data else 0


def _is_title(cells: CsvRow, width: int) -> bool:
    """Return whether `cells` may be a title above a table of `width` columns."""
    is_wider = bool("".join(cells[width:]).strip()) and has_number_or_time(cells)
    return width > 1 and (len(cells) < width or is_wider or not "".join(cells[1:]).strip())


def _is_short_header(cells: CsvRow, following_rows: list[CsvRow]) -> bool:
    """Return whether `cells` is a header although it is shorter than `following_rows`.

    Treating it as a title would silently lose the next row, so several names count as a header by default.
    """
    if has_number_or_time(cells) or not all(map(str.strip, cells)):
        return False
    if _count_trailing_cells(following_rows[0], len(cells)):
        return True
    return len(cells) > 1 and not has_number_or_time(*following_rows)


def _parse_header(
    label: str, records: list[CsvRecord], dialect: CsvDialect, declared: pa.Schema, options: ConnectorOptions
) -> CsvHeader:
    """Parse the first of `records` as the header. Raise `InputError` if it lacks a `declared` column."""
    header_lines, cells = records[0]
    data_start = header_lines.stop + (options.get_integer("skip_after_header") or 0)
    rows = [record.cells for record in records[1:] if record.line_indices.start >= data_start]
    typical_row = _find_typical_row(rows or [cells], declared)
    cells = _remove_trailing_columns(cells, rows)
    is_padded = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
    if is_padded:
        cells = [cell.strip().strip(dialect.quote) for cell in cells]
    names = deduplicate_names(cells, declared.names)
    for name in declared.names:
        if normalize_identifier(name) not in map(normalize_identifier, names):
            raise InputError(
                f"{label} has no column {name} in its header (line {header_lines.start + 1})."
                f"{suggest_name(name, names)} To take columns by position, set header = false, and skip = 1"
                " if there is a header to skip."
            )
    return CsvHeader(names, data_start, is_padded, _count_trailing_cells(typical_row, len(cells)))


def _create_positional_header(
    label: str, records: list[CsvRecord], declared: pa.Schema, options: ConnectorOptions
) -> CsvHeader:
    """Return the header of a file without a header line, whose columns are the `declared` ones in order.

    Raise `InputError` if no column is declared, or if the typical row of `records` has another width.
    """
    typical_row = _find_typical_row([record.cells for record in records], declared)
    if not declared:
        raise _create_missing_header_error(label, typical_row, records)
    trailing_cell_count = _count_trailing_cells(typical_row, len(declared))
    column_count = len(typical_row) - trailing_cell_count
    if column_count != len(declared):
        raise InputError(
            f"{label} has no header, so its columns are taken in order, but it has {column_count} and"
            f" {len(declared)} are declared. Declare them all, or set delimiter, header or skip."
        )
    line_count = (options.get_integer("skip") or 0) + (options.get_integer("skip_after_header") or 0)
    return CsvHeader(declared.names, line_count, trailing_cell_count=trailing_cell_count)


def _create_missing_header_error(label: str, typical_row: CsvRow, records: list[CsvRecord]) -> InputError:
    """Return the error for the file `label`, which has neither a header nor declared columns.

    `typical_row` supplies the column count and the example cells. The error suggests a value for the option
    `skip` if one of the later `records` looks like a header.
    """
    for lines, cells in records[1:_MAX_TITLE_ROWS]:
        if len(cells) == len(typical_row) and all(cells) and not has_number_or_time(cells):
            return InputError(
                f"{label} does not start with a header. If line {lines.start + 1} is the header"
                f" ({', '.join(cells[:4])}), set skip = {lines.start}. Otherwise declare its"
                f" {len(typical_row)} columns in order in CREATE TABLE."
            )
    return InputError(
        f"{label} seems to have no header: it starts with {', '.join(typical_row[:4])}. Declare its"
        f" {len(typical_row)} columns in order in CREATE TABLE, or set header = true if these are"
        " their names."
    )


def _remove_trailing_columns(header: CsvRow, rows: Sequence[CsvRow]) -> CsvRow:
    """Return `header` without the unnamed columns at its end that have no value in `rows`."""
    width = len(header)
    while width > 1 and not any("".join(row[width - 1 : width]).strip() for row in (header, *rows)):
        width -= 1
    return header[:width]


def _count_trailing_cells(cells: CsvRow, width: int) -> int:
    """Return the number of `cells` after the first `width` if all of them are blank, and otherwise 0."""
    return 0 if "".join(cells[width:]).strip() else len(cells[width:])


def _find_typical_row(rows: list[CsvRow], declared: pa.Schema) -> CsvRow:
    """Return the first of `rows` that has the most frequent width. The declared width wins a tie."""
    width_counts = Counter(map(len, rows))
    return max(rows, key=lambda cells: (width_counts[len(cells)], len(cells) == len(declared)))
