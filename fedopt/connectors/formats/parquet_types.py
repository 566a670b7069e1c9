"""The Parquet column types that Arrow's reader does not restore."""

import contextlib
import glob
import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fedopt.common.duckdb_connection import Connection, open_cursor, quote_text
from fedopt.connectors.file.partition_names import PARTITION_TYPES_KEY
from fedopt.connectors.file_system import get_codec
from fedopt.connectors.formats.writers import contains_type
from fedopt.execution.batch import Integers
from fedopt.plan.types import SQL_TYPE_KEY, SqlType, get_type_annotation

_DUCKDB_BATCH_ROWS = 16_384
_SPARK_SCHEMA_KEY = b"org.apache.spark.sql.parquet.row.metadata"


def restore_annotated_type(field: pa.Field) -> pa.Field:
    """Return `field` in the DuckDB type that `write_parquet` recorded in its metadata, else unchanged."""
    annotation = get_type_annotation(field)
    return annotation.to_field(field.name) if annotation else field


def read_partition_schema(metadata: pq.FileMetaData) -> pa.Schema | None:
    """Return the partition columns that `write_parquet` recorded, if any."""
    encoded = (metadata.metadata or {}).get(PARTITION_TYPES_KEY)
    if not encoded:
        return None
    return pa.schema(
        restore_annotated_type(pa.field(name, pa.string(), metadata={SQL_TYPE_KEY: type_name}))
        for name, type_name in json.loads(encoded).items()
    )


def choose_int96_unit(stream: pa.NativeFile, metadata: pq.FileMetaData) -> str:
    """Return the unit, `ns` or `us`, in which to decode the INT96 timestamps of the Parquet file `stream`.

    It is `ns` if a value has nanoseconds and all lie in the years 1677 to 2262. This scans the INT96 columns,
    unless Spark wrote the file.
    """
    leaf_paths = [column.path for column in metadata.schema if column.physical_type == "INT96"]
    if not leaf_paths or _SPARK_SCHEMA_KEY in (metadata.metadata or {}):  # Spark has only microseconds.
        return "us"

    def read_ticks(unit: str) -> Iterator[Integers]:
        file = pq.ParquetFile(stream, metadata=metadata, pre_buffer=False, coerce_int96_timestamp_unit=unit)
        for batch in file.iter_batches(columns=leaf_paths):
            for column in batch.columns:
                yield from _iter_ticks(column)

    has_nanoseconds = False
    for nanoseconds, microseconds in zip(read_ticks("ns"), read_ticks("us"), strict=True):
        quotients, remainders = np.divmod(nanoseconds, 1000)
        if (quotients != microseconds).any():
            return "us"
        has_nanoseconds = has_nanoseconds or bool(remainders.any())
    return "ns" if has_nanoseconds else "us"


def _iter_ticks(values: pa.Array) -> Iterator[Integers]:
    """Yield the timestamps in `values`, at any depth, as integers."""
    if pa.types.is_timestamp(values.type):
        yield values.drop_null().view(pa.int64()).to_numpy()
    elif pa.types.is_struct(values.type):
        for member in values.flatten():
            yield from _iter_ticks(member)
    elif values.type.num_fields:
        yield from _iter_ticks(values.values)


def find_duckdb_columns(path: Path, file: pq.ParquetFile) -> dict[str, SqlType]:
    """Return the columns that hold VARIANT or GEOMETRY values, which only DuckDB's reader decodes."""
    schema_text = str(file.schema)
    has_annotation = any(f" ({name}(" in schema_text for name in ("Variant", "Geometry", "Geography"))
    if not has_annotation and b"geo" not in (file.metadata.metadata or {}):
        return {}
    with _open_scan(path) as (connection, scan):
        column_types = [SqlType(str(column_type)) for column_type in connection.sql(f"FROM {scan}").types]
    return {
        name: column_type
        for name, column_type in zip(file.schema_arrow.names, column_types, strict=True)
        if contains_type(column_type, "VARIANT", "GEOMETRY")
    }


def read_duckdb_columns(
    path: Path, columns: Sequence[tuple[int, SqlType]], row_indexes: range
) -> Iterator[pa.RecordBatch]:
    """Yield the rows at `row_indexes` of `columns`, each of which is an index in the file and a type."""
    expressions = ", ".join(column_type.build_export_sql(f"#{index + 1}") for index, column_type in columns)
    with _open_scan(path) as (connection, scan):
        sql = f"SELECT {expressions} FROM {scan} LIMIT {len(row_indexes)} OFFSET {row_indexes.start}"
        yield from connection.sql(sql).to_arrow_reader(_DUCKDB_BATCH_ROWS)


def replace_columns(
    batches: Iterable[pa.RecordBatch], replacements: Iterable[pa.RecordBatch], fields: Sequence[pa.Field]
) -> Iterator[pa.RecordBatch]:
    """Yield `batches` with the columns `fields` replaced by the columns of `replacements`.

    `batches` and `replacements` hold the same rows, but their batch boundaries may differ.
    """
    remaining_batches = iter(batches)
    batch = None
    for replacement in replacements:
        start = 0
        while start < replacement.num_rows:
            while batch is None or not batch.num_rows:
                batch = next(remaining_batches)
            row_count = min(batch.num_rows, replacement.num_rows - start)
            result = batch.slice(0, row_count)
            batch = batch.slice(row_count)
            for field, column in zip(fields, replacement.slice(start, row_count).columns, strict=True):
                result = result.set_column(result.schema.get_field_index(field.name), field, column)
            yield result
            start += row_count


@contextlib.contextmanager
def _open_scan(path: Path) -> Iterator[tuple[Connection, str]]:
    """Yield a DuckDB cursor and the `read_parquet` table expression for the file `path`.

    A compressed file is first decompressed into a temporary directory, which is removed on exit.
    """
    with contextlib.ExitStack() as stack:
        if codec := get_codec(path):
            decompressed_path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "data.parquet")
            with pa.input_stream(path, codec) as stream, decompressed_path.open("wb") as file:
                shutil.copyfileobj(stream, file)
            path = decompressed_path
        quoted_path = quote_text(glob.escape(str(path.absolute())))
        yield (
            stack.enter_context(open_cursor()),
            f"read_parquet({quoted_path}, hive_partitioning = false)",
        )
