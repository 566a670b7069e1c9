"""Writes result batches as CSV, JSON Lines or an aligned table. DuckDB formats the values of every type."""

import contextlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedopt.common.duckdb_connection import ArrowView, quote_name, quote_text
from fedopt.connectors.casting.name_matching import deduplicate_names
from fedopt.connectors.casting.schemas import get_time_zone, is_number
from fedopt.connectors.formats.base import EncodeMessages, WriteBatch
from fedopt.connectors.formats.text.csv_rows import is_quoted_empty_null
from fedopt.connectors.options import is_time_zone, open_zoned_cursor
from fedopt.plan.types import SqlType, get_type_annotation

_MAX_PADDED_WIDTH = 60
_QUOTED_TEXT = re.compile(r"""(?:"[^"]*"|'[^']*')""")
# JSON has no such numbers. Strings are matched only to be skipped.
_STRING_OR_NON_FINITE = re.compile(rb'("(?:[^"\\]|\\.)*+")|(NaN|-?Infinity)')


def quote_non_finite_numbers(lines: bytes) -> bytes:
    """Return the JSON text `lines` with NaN and the infinities as strings."""
    if b"NaN" in lines or b"Infinity" in lines:
        return _STRING_OR_NON_FINITE.sub(lambda match: match[1] or b'"%b"' % match[2], lines)
    return lines


def contains_type(sql_type: SqlType | None, *type_names: str) -> bool:
    """Return whether `sql_type`, or a type nested in it, is one of `type_names`."""
    if sql_type is None:
        return False
    return not set(type_names).isdisjoint(re.findall(r"\w+", _QUOTED_TEXT.sub("", sql_type.name)))


def build_text_sql(index: int, field: pa.Field) -> str:
    """Return the SQL expression that formats the column `c<index>` of `open_projection` as text.

    The text can be parsed back into the type of `field`. Unions, and nested types that contain JSON or
    VARIANT, become JSON text.
    """
    # A cast would drop a union's tag, not tell a variant's '1' from its 1, and leave nested JSON unquoted.
    json_type_names = ("VARIANT", "JSON") if pa.types.is_nested(field.type) else ()
    has_union = any(map(pa.types.is_union, _walk_types(field.type)))
    if has_union or contains_type(get_type_annotation(field), *json_type_names):
        return f"CAST({_build_json_sql(index, field)} AS VARCHAR)"
    return f"CAST(c{index} AS VARCHAR)"


@contextlib.contextmanager
def open_projection(
    schema: pa.Schema, expressions: Iterable[str]
) -> Iterator[Callable[[pa.RecordBatch], pa.Table]]:
    """Yield a function that evaluates the SQL `expressions` over a batch of `schema` in DuckDB.

    `expressions` refer to the columns by index, as c0, c1 and so on.
    """
    names = [f"c{index}" for index in range(len(schema))]
    # DuckDB formats times in one named zone per connection, so Arrow formats those of any other zone.
    time_zone = _choose_time_zone(schema)
    other_zone_indices = [
        index
        for index, data_type in enumerate(schema.types)
        if get_time_zone(data_type) not in (None, time_zone)
    ]

    def prepare_input(rows: pa.Table) -> pa.Table:
        """Return `rows` with the columns renamed c0, c1 and so on, and times of other zones cast to text."""
        for index in other_zone_indices:
            rows = rows.set_column(index, names[index], rows.column(index).cast(pa.string()))
        return pa.Table.from_arrays(rows.columns, names)

    view = ArrowView(prepare_input(pa.Table.from_batches([], schema)))
    restored_columns = ", ".join(map(_build_restore_sql, names, schema, strict=True))
    with open_zoned_cursor(time_zone) as connection:
        connection.register("batch", view)
        relation = connection.sql(
            f"SELECT {', '.join(expressions)} FROM (SELECT {restored_columns} FROM batch)"
        )

        def evaluate(batch: pa.RecordBatch) -> pa.Table:
            view.set_table(prepare_input(pa.Table.from_batches([batch])))
            return relation.to_arrow_table()

        yield evaluate


@contextlib.contextmanager
def open_csv_writer(file: BinaryIO, schema: pa.Schema) -> Iterator[WriteBatch]:
    """Write a CSV header to `file`, and yield a function that appends rows."""
    # Without a scalar column, a row of NULLs is an empty line. A quoted header tells readers to keep it.
    quotes_all_names = not any(map(is_quoted_empty_null, schema.types))
    names = [
        quote_name(name) if quotes_all_names or re.search('[,"\r\n]', name) else name for name in schema.names
    ]
    file.write((",".join(names) + "\n").encode())
    with _open_csv_formatter(schema) as format_lines:

        def write_batch(batch: pa.RecordBatch) -> None:
            file.write(_concat_strings(format_lines(batch)))

        yield write_batch


@contextlib.contextmanager
def open_csv_message_encoder(schema: pa.Schema) -> Iterator[EncodeMessages]:
    """Yield a function that encodes each row as a CSV record without a line break."""
    with _open_csv_formatter(schema) as format_lines:
        # A value may hold a line break, so the lines cannot be joined and split.
        yield lambda batch: list(pc.binary_slice(format_lines(batch).cast(pa.binary()), 0, -1).to_numpy())


@contextlib.contextmanager
def open_json_lines_writer(file: BinaryIO, schema: pa.Schema) -> Iterator[WriteBatch]:
    """Yield a function that appends rows to `file` as JSON Lines."""
    with _open_json_formatter(schema) as format_lines:

        def write_batch(batch: pa.RecordBatch) -> None:
            file.write(format_lines(batch))

        yield write_batch


@contextlib.contextmanager
def open_json_message_encoder(schema: pa.Schema) -> Iterator[EncodeMessages]:
    """Yield a function that encodes each row as a JSON object."""
    with _open_json_formatter(schema) as format_lines:
        yield lambda batch: format_lines(batch).split(b"\n")[:-1]


@contextlib.contextmanager
def open_table_writer(file: BinaryIO, schema: pa.Schema) -> Iterator[WriteBatch]:
    """Yield a function that appends aligned rows to `file`.

    No row is buffered, so columns may widen later.
    """
    # Control characters in the data must not break the lines or control the terminal.
    cells = [
        rf"regexp_replace(coalesce(CAST(c{index} AS VARCHAR), 'NULL'), '\p{{Cc}}', ' ', 'g')"
        for index in range(len(schema))
    ]
    writer = _AlignedWriter(file, schema)
    with open_projection(schema, cells) as evaluate:
        yield lambda batch: writer.write_rows(evaluate(batch).columns)
    writer.ensure_header()


class _AlignedWriter:
    """Pads text columns to the widest value so far."""

    def __init__(self, file: BinaryIO, schema: pa.Schema) -> None:
        self._file = file
        self._names = [re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", name) for name in schema.names]
        self._widths = [len(name) for name in self._names]
        self._pad_functions = [
            pc.utf8_lpad if is_number(data_type) else pc.utf8_rpad for data_type in schema.types
        ]
        self._has_header = False

    def write_rows(self, columns: Sequence[pa.ChunkedArray]) -> None:
        """Widen the columns to fit the text `columns`, up to `_MAX_PADDED_WIDTH`, and write their rows.

        The header is written first, if it has not been written yet.
        """
        for index, column in enumerate(columns):
            width = min(pc.max(pc.utf8_length(column)).as_py(), _MAX_PADDED_WIDTH)
            self._widths[index] = max(self._widths[index], width)
        self.ensure_header()
        self._write_lines(columns)

    def ensure_header(self) -> None:
        """Write the column names and a rule below them, unless they have been written already."""
        if not self._has_header:
            self._has_header = True
            headers = zip(self._names, self._widths, strict=True)
            self._write_lines([pa.chunked_array([[name, "─" * width]]) for name, width in headers])

    def _write_lines(self, columns: Sequence[pa.ChunkedArray]) -> None:
        """Write one line per row of `columns`, padded to the current widths, with numbers right-aligned."""
        padded_columns = [
            pad(column, width)
            for column, pad, width in zip(columns, self._pad_functions, self._widths, strict=True)
        ]
        lines = pc.utf8_rtrim(pc.binary_join_element_wise(*padded_columns, "  "), " ")
        self._file.write(_concat_strings(pc.binary_join_element_wise(lines, "", "\n")))


def _walk_types(data_type: pa.DataType) -> Iterator[pa.DataType]:
    """Yield `data_type` and all types nested in it."""
    yield data_type
    for index in range(data_type.num_fields):
        yield from _walk_types(data_type.field(index).type)


def _choose_time_zone(schema: pa.Schema) -> str:
    """Return the first time zone in `schema` that DuckDB knows, or UTC."""
    for column_type in schema.types:
        for time_zone in map(get_time_zone, _walk_types(column_type)):
            if time_zone and is_time_zone(time_zone):
                return time_zone
    return "UTC"


def _build_restore_sql(name: str, field: pa.Field) -> str:
    """Return the SELECT item for the column `name`, converted to the DuckDB type that `field` annotates.

    Only types that print differently from their Arrow storage, such as JSON and HUGEINT, are converted.
    """
    sql_type = get_type_annotation(field)
    if sql_type and contains_type(sql_type, "JSON", "VARIANT", "GEOMETRY", "TUPLE", "HUGEINT"):
        return f"{sql_type.build_export_sql(sql_type.build_import_sql(name))} AS {name}"
    return name


def _concat_strings(strings: pa.ChunkedArray) -> bytes:
    """Return the concatenation of `strings`, which Arrow already stores contiguously."""
    buffers = []
    for chunk in strings.chunks:
        _, offset_buffer, data = chunk.buffers()
        offsets = np.frombuffer(offset_buffer, np.int32, len(chunk) + 1, 4 * chunk.offset)
        buffers.append(data[int(offsets[0]) : int(offsets[-1])])
    return b"".join(buffers)


@contextlib.contextmanager
def _open_csv_formatter(schema: pa.Schema) -> Iterator[Callable[[pa.RecordBatch], pa.ChunkedArray]]:
    """Yield a function that returns the CSV line of each row."""
    # Readers skip a line of empty values, so a row of NULLs has "" in its first scalar column, if any.
    empty_line = "," * (len(schema) - 1) + "\n"
    scalar_indices = [
        index for index, data_type in enumerate(schema.types) if is_quoted_empty_null(data_type)
    ]
    with open_projection(schema, [_build_csv_line_sql(schema)]) as evaluate:

        def format_lines(batch: pa.RecordBatch) -> pa.ChunkedArray:
            lines = evaluate(batch).column(0)
            if not scalar_indices or not batch.column(scalar_indices[0]).null_count:
                return lines
            is_empty = pc.equal(lines, empty_line)
            if not pc.any(is_empty).as_py():
                return lines
            null_line = empty_line[: scalar_indices[0]] + '""' + empty_line[scalar_indices[0] :]
            return pc.if_else(is_empty, null_line, lines)

        yield format_lines


def _build_csv_line_sql(schema: pa.Schema) -> str:
    """Return the SQL expression that formats the columns c0, c1 and so on as a CSV line ending in LF."""
    special_characters = ',"\n\r'
    if len(schema) == 1:  # The header shows no delimiter, so a reader might take any of these for one.
        special_characters += ";|\t"
    cells = []
    for index, field in enumerate(schema):
        if is_number(field.type) or pa.types.is_temporal(field.type):
            cells.append(f"c{index}")
        else:
            bom = "\ufeff" if index == 0 else ""  # Readers remove one that starts a line.
            cells.append(_build_csv_cell_sql(build_text_sql(index, field), special_characters + bom))
    return f"concat({", ',', ".join(cells)}, chr(10))"


def _build_csv_cell_sql(text: str, special_characters: str) -> str:
    """Return SQL that CSV-quotes the value of the SQL expression `text` where necessary.

    A value is quoted if it has one of `special_characters`, or is empty and so would look like NULL.
    """
    is_special = " OR ".join(f"contains({text}, chr({ord(character)}))" for character in special_characters)
    quoted = f"""'"' || replace({text}, '"', '""') || '"'"""
    return f"CASE WHEN {text} = '' OR {is_special} THEN {quoted} ELSE {text} END"


@contextlib.contextmanager
def _open_json_formatter(schema: pa.Schema) -> Iterator[Callable[[pa.RecordBatch], bytes]]:
    """Yield a function that returns a batch as JSON Lines."""
    members = []
    for index, (name, field) in enumerate(zip(deduplicate_names(schema.names), schema, strict=True)):
        prefix = ("," if index else "{") + json.dumps(name, ensure_ascii=False) + ":"
        value = f"c{index}" if pa.types.is_integer(field.type) else _build_json_sql(index, field)
        members.append(f"{quote_text(prefix)}, coalesce(CAST({value} AS VARCHAR), 'null')")
    with open_projection(schema, [f"concat({', '.join(members)}, '}}', chr(10))"]) as evaluate:
        yield lambda batch: quote_non_finite_numbers(_concat_strings(evaluate(batch).column(0)))


def _build_json_sql(index: int, field: pa.Field) -> str:
    """Return the SQL expression that formats the column `c<index>`, of `field`, as JSON on one line."""
    sql_type = get_type_annotation(field)
    if sql_type and sql_type.name in ("JSON", "VARIANT"):
        return f"json(CAST(c{index} AS JSON))"
    if contains_type(sql_type, "JSON"):
        return f"json(to_json(c{index}))"
    return f"to_json(c{index})"
