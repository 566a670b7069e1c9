"""The delimiter, quote and escape of a CSV file. DuckDB's sniffer proposes them, and options override it."""

import contextlib
import csv
import io
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from fedopt.common.duckdb_connection import ERRORS, quote_text, run_query
from fedopt.connectors.casting.name_matching import normalize_identifier
from fedopt.connectors.options import ConnectorOptions
from fedopt.errors import InputError


class CsvRecord(NamedTuple):
    """One parsed record of the first or last lines of a file."""

    line_indices: range
    """The lines that the record spans, counted from 0."""
    cells: list[str]


@dataclass(frozen=True)
class CsvDialect:
    """The special characters of a CSV file. `quote` and `escape` are empty if there is none."""

    delimiter: str
    quote: str
    escape: str
    """It escapes only a quote or itself, inside quotes. In a dialect without quotes, it always escapes."""

    def double_literal_escapes(self, data: bytes) -> bytes:
        """Double the escape characters that are literal text, as in C:\\temp, since parsers remove each."""
        if not (self.quote and self.escape and self.escape.encode() in data):
            return data
        delimiter, quote, escape = map(re.escape, (self.delimiter, self.quote, self.escape))
        quoted_value = (
            rf"(?<![^{delimiter}\r\n]){quote}(?:[^{quote}{escape}]++|{quote}{quote}|{escape}.)*+{quote}"
        )
        for preserved_pattern in (quoted_value, f"{escape}[{escape}{quote}]"):
            data = re.sub(f"(?s)({preserved_pattern})|({escape})".encode(), rb"\1\2\2", data)
        return data

    def parse_records(self, data: bytes) -> Iterator[CsvRecord]:
        """Yield the non-empty records of `data`. This is slow, and meant for headers and footers."""
        reader = csv.reader(
            io.StringIO(self.double_literal_escapes(data).decode(errors="replace"), newline=""),
            delimiter=self.delimiter,
            quotechar=self.quote or None,
            escapechar=self.escape or None,
            quoting=csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE,
        )
        start = 0
        try:
            for cells in reader:
                if cells:
                    yield CsvRecord(range(start, reader.line_num), cells)
                start = reader.line_num
        except csv.Error:  # A cell exceeds `csv.field_size_limit`, which is a setting of the whole process.
            return

    def parse_first_record(self, data: bytes) -> list[str]:
        """Return the cells of the first non-empty record of `data`, or an empty list."""
        for record in self.parse_records(data):
            return record.cells
        return []


def detect_dialect(
    label: str, head: bytes, declared: pa.Schema, options: ConnectorOptions, *, prefers_tabs: bool
) -> CsvDialect:
    """Return the dialect of the file `label` from `options` or, where unset, from its first lines `head`.

    The default delimiter is tab if `prefers_tabs` and `head` has one, or else comma if that splits the first
    record into all `declared` names. Raise `InputError` if the delimiter equals the quote or the escape.
    """
    delimiter = options.get_character("delimiter")
    if not delimiter and prefers_tabs and b"\t" in head:
        delimiter = "\t"
    if not delimiter and _is_comma_separated_header(head, declared):
        delimiter = ","
    quote = options.get_character("quote", allows_empty=True)
    if quote is None:
        quote = '"'
    escape = options.get_character("escape", allows_empty=True)
    proposal = _run_sniffer(head, delimiter)
    delimiter = delimiter or proposal.get("Delimiter", ",")
    if escape is None:
        has_escaped_quote = quote and proposal.get("Escape") == "\\" and f"\\{quote}".encode() in head
        escape = "\\" if has_escaped_quote and not _is_rfc_4180(head, delimiter, quote) else ""
    dialect = CsvDialect(delimiter, quote, "" if escape == quote else escape)
    if dialect.delimiter in (dialect.quote, dialect.escape):
        raise InputError(f"{label}: the delimiter must differ from the quote and the escape.")
    return dialect


def _is_comma_separated_header(head: bytes, declared: pa.Schema) -> bool:
    """Return whether the first record of `head`, split at commas, has every `declared` column name.

    Return False if no column is declared.
    """
    cells = CsvDialect(",", '"', "").parse_first_record(head)
    return bool(declared) and set(map(normalize_identifier, declared.names)) <= set(
        map(normalize_identifier, cells)
    )


def _is_rfc_4180(head: bytes, delimiter: str, quote: str) -> bool:
    """Return whether every quote in `head` opens or closes a value, or is doubled inside one."""
    separators = re.escape(delimiter) + r"\r\n"
    quote = re.escape(quote)
    quoted_value = f"{quote}(?:[^{quote}]++|{quote}{quote})*+(?:{quote}|\\Z)"
    value = f"(?:{quoted_value}|[^{quote}{separators}]*+)"
    return bool(re.fullmatch(f"{value}(?:[{separators}]{value})*+".encode(), head))


def _run_sniffer(head: bytes, delimiter: str | None) -> dict[str, Any]:
    """Return the result row of DuckDB's `sniff_csv` for `head`, which is written to a temporary file.

    `delimiter`, if set, is imposed on the sniffer. Return {} if it fails or detects only one column; parsing
    then reports any error.
    """
    text = b"\n".join(line for line in head.splitlines() if line.strip()).decode(errors="replace")
    delimiter_argument = f", delim = {quote_text(delimiter)}" if delimiter else ""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "head.csv")
        path.write_text(text + "\n", encoding="utf-8")
        # One bad row, or a quoted value that `head` truncates, makes it fail or detect a single column.
        for lenient_argument in ("", ", ignore_errors = true", ", null_padding = true"):
            with contextlib.suppress(*ERRORS):
                sql = f"FROM sniff_csv({quote_text(str(path))}{delimiter_argument}{lenient_argument})"
                [proposal] = run_query(sql).to_pylist()
                if len(proposal["Columns"]) > 1:
                    return dict(proposal)
    return {}
