"""Writes Parquet, and records each DuckDB type that Parquet lacks so that the reader can restore it."""

import contextlib
from collections.abc import Iterator
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from fedopt.connectors.casting.name_matching import deduplicate_names
from fedopt.connectors.file.partition_names import PARTITION_TYPES_KEY
from fedopt.connectors.formats.base import WriteBatch
from fedopt.connectors.formats.writers import build_text_sql, open_projection
from fedopt.execution.batch import count_bytes
from fedopt.plan.types import SQL_TYPE_KEY, from_field, get_type_annotation

_ROW_GROUP_ROWS = 131_072
_ROW_GROUP_BYTES = 128 << 20
_DICTIONARY_BYTES = 128 << 10  # Arrow's own limit would have it list a whole row group of unique numbers.
_MAX_BUFFERED_BATCHES = 4096

# Arrow cannot write Parquet's VARIANT annotation. It writes a placeholder field ID instead, which is
# then replaced in the footer. These are the ends of a SchemaElement in Thrift's compact protocol.
_VARIANT_FIELD_ID = 2**31 - 1
_PLACEHOLDER_BYTES = b"\x15\x04\x45\xfe\xff\xff\xff\x0f\x00"  # num_children = 2, field_id
_VARIANT_BYTES = b"\x15\x04\x5c\x0c\x20\x13\x01\x00\x00\x00"  # num_children = 2, logicalType = VARIANT(1)


def _has_parquet_type(data_type: pa.DataType) -> bool:
    """Return whether Arrow can write `data_type` to Parquet: it has no interval, union or empty struct."""
    is_empty_struct = pa.types.is_struct(data_type) and not data_type.num_fields
    if pa.types.is_interval(data_type) or pa.types.is_union(data_type) or is_empty_struct:
        return False
    return all(_has_parquet_type(data_type.field(index).type) for index in range(data_type.num_fields))


def _is_read_back_unchanged(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is free of timestamps in seconds, which Parquet lacks."""
    if pa.types.is_timestamp(data_type) and data_type.unit == "s":
        return False
    return all(_is_read_back_unchanged(data_type.field(index).type) for index in range(data_type.num_fields))


def _get_type_name(field: pa.Field) -> str | None:
    """Return the name of the DuckDB type annotation of `field`, or None if it has no annotation."""
    annotation = get_type_annotation(field)
    return annotation.name if annotation else None


def _build_stored_field(name: str, field: pa.Field) -> pa.Field:
    """Return the Arrow field, named `name`, under which the column `field` is written to Parquet.

    JSON and types that Parquet lacks become text. The metadata records the SQL type if reading would not
    restore it.
    """
    if not _has_parquet_type(field.type) or _get_type_name(field) == "JSON":
        return pa.field(name, pa.string(), metadata={SQL_TYPE_KEY: from_field(field).name})
    metadata = field.metadata or {}
    if _get_type_name(field) == "VARIANT":
        metadata |= {b"PARQUET:field_id": str(_VARIANT_FIELD_ID)}
    elif not _is_read_back_unchanged(field.type):
        metadata |= {SQL_TYPE_KEY: from_field(field).name}
    return pa.field(name, field.type, metadata=metadata or None)


class _FooterEditor:
    """Passes row groups on to `file`, and holds the footer back to annotate its VARIANT columns."""

    closed = False

    def __init__(self, file: BinaryIO, variant_count: int) -> None:
        self._file = file
        self._variant_count = variant_count
        self._trailer: bytearray | None = None

    def write(self, data: bytes) -> None:
        """Write `data` to the file or, once `finish` has been called, buffer it for editing."""
        if self._trailer is None:
            self._file.write(data)
        else:
            self._trailer += data

    def finish(self, writer: pq.ParquetWriter) -> None:
        """Close `writer`, and write its footer with the VARIANT annotations in place."""
        self._trailer = trailer = bytearray()
        writer.close()
        # The file ends with the footer, its length in four bytes, and the magic bytes.
        footer_start = len(trailer) - 8 - int.from_bytes(trailer[-8:-4], "little")
        # The schema precedes the statistics, whose values could contain the placeholder.
        footer = trailer[footer_start:-8].replace(_PLACEHOLDER_BYTES, _VARIANT_BYTES, self._variant_count)
        self._file.write(trailer[:footer_start] + footer + len(footer).to_bytes(4, "little") + trailer[-4:])


@contextlib.contextmanager
def write_parquet(file: BinaryIO, schema: pa.Schema) -> Iterator[WriteBatch]:
    """Yield a function that writes batches of `schema` to `file` as Parquet, buffered into row groups.

    The last row group and the footer are written on exit. Intervals and unions are written as text.
    """
    stored_schema = pa.schema(map(_build_stored_field, deduplicate_names(schema.names), schema, strict=True))
    text_expressions = {
        index: build_text_sql(index, field)
        for index, field in enumerate(schema)
        if field.type != stored_schema[index].type
    }
    editor = _FooterEditor(file, list(map(_get_type_name, schema)).count("VARIANT"))
    buffered_tables: list[pa.Table] = []
    buffered_row_count = buffered_bytes = 0

    def write_row_group() -> None:
        nonlocal buffered_row_count, buffered_bytes
        writer.write_table(pa.concat_tables(buffered_tables))
        buffered_tables.clear()
        buffered_row_count = buffered_bytes = 0

    def write_batch(batch: pa.RecordBatch) -> None:
        """Buffer `batch`, and write a row group once the buffer reaches its row, byte or batch limit."""
        nonlocal buffered_row_count, buffered_bytes
        columns = batch.columns
        if text_expressions:
            for index, text in zip(text_expressions, evaluate_text(batch).columns, strict=True):
                columns[index] = text
        buffered_tables.append(pa.table(columns, schema=stored_schema))
        buffered_row_count += batch.num_rows
        buffered_bytes += count_bytes(batch)
        is_full = buffered_row_count >= _ROW_GROUP_ROWS or buffered_bytes >= _ROW_GROUP_BYTES
        if is_full or len(buffered_tables) >= _MAX_BUFFERED_BATCHES:
            write_row_group()

    with (
        open_projection(schema, list(text_expressions.values()) or ["NULL"]) as evaluate_text,
        pq.ParquetWriter(editor, stored_schema, dictionary_pagesize_limit=_DICTIONARY_BYTES) as writer,
    ):
        yield write_batch
        if buffered_tables:
            write_row_group()
        if partition_types := (schema.metadata or {}).get(PARTITION_TYPES_KEY):
            writer.add_key_value_metadata({PARTITION_TYPES_KEY: partition_types})
        editor.finish(writer)
