"""One Parquet file: its schema in DuckDB's types, and the decoding of its row groups."""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from fedopt.connectors.casting.name_matching import normalize_identifier, select_stored_names
from fedopt.connectors.file_system import FileSystem
from fedopt.connectors.formats.parquet_intervals import decode_intervals, find_interval_leaves
from fedopt.connectors.formats.parquet_types import (
    choose_int96_unit,
    find_duckdb_columns,
    read_duckdb_columns,
    replace_columns,
    restore_annotated_type,
)
from fedopt.connectors.formats.random_access import open_decompressed
from fedopt.connectors.input_errors import wrap_input_errors
from fedopt.execution.batch import measure_row_bytes
from fedopt.execution.batch_config import get_batch_row_count

DECODE_BATCH_ROWS = 65_536
PROBE_ROWS = 64
"""The row count of a first batch, which measures the row width."""
_READ_BUFFER_BYTES = 1 << 20  # Without a buffer, Arrow loads each column chunk whole.


class ParquetFileReader:
    """The footer of one version of a Parquet file. Each read opens the file again."""

    def __init__(self, file_system: FileSystem, path: Path) -> None:
        self.path = path
        self.identity = file_system.get_identity(path)
        self._file_system = file_system
        with wrap_input_errors(str(path)), open_decompressed(file_system, path) as stream:
            self.metadata: pq.FileMetaData = pq.read_metadata(stream)
            self._int96_unit = choose_int96_unit(stream, self.metadata)
            file = pq.ParquetFile(
                stream, metadata=self.metadata, coerce_int96_timestamp_unit=self._int96_unit
            )
            self.stored_schema: pa.Schema = file.schema_arrow
            """The columns as Arrow decodes them. Statistics are in these types."""
            self._duckdb_columns = find_duckdb_columns(path, file)
            self._interval_leaves = {
                name: leaves
                for name, leaves in find_interval_leaves(file).items()
                if name not in self._duckdb_columns
            }
            self.schema: pa.Schema = pa.schema(map(self._restore_field, self.stored_schema))
            """The columns as `read_batches` yields them."""

    @cached_property
    def row_group_offsets(self) -> list[int]:
        """The index of the first row of each row group, followed by the file's row count."""
        row_groups = map(self.metadata.row_group, range(self.metadata.num_row_groups))
        return [0, *itertools.accumulate(row_group.num_rows for row_group in row_groups)]

    def estimate_compressed_row_bytes(self, columns: Sequence[str]) -> float:
        """Return the compressed bytes per row of `columns` in the first row group."""
        if not self.metadata.num_row_groups:
            return 0
        row_group = self.metadata.row_group(0)
        names = set(map(normalize_identifier, columns))
        byte_count = sum(
            chunk.total_compressed_size
            for chunk in map(row_group.column, range(row_group.num_columns))
            if normalize_identifier(chunk.path_in_schema.split(".")[0]) in names
        )
        return float(byte_count / max(row_group.num_rows, 1))

    def read_batches(
        self, columns: Sequence[str] | None, max_rows: int, row_groups: range | None = None
    ) -> Iterator[pa.RecordBatch]:
        """Yield those of `columns` that the file has, from `row_groups`, in batches of up to `max_rows`.

        The batches may have further columns. None for `columns` or `row_groups` means all.
        """
        names = self.schema.names if columns is None else select_stored_names(self.schema.names, columns)
        # Selecting by name would put columns that have the same name side by side.
        projection = None if names == self.schema.names else list(dict.fromkeys(names))
        with wrap_input_errors(str(self.path)), open_decompressed(self._file_system, self.path) as stream:
            file = pq.ParquetFile(
                stream,
                metadata=self.metadata,
                pre_buffer=False,
                buffer_size=_READ_BUFFER_BYTES,
                coerce_int96_timestamp_unit=self._int96_unit,
            )
            batches = _decode_batches(file, projection, row_groups, max_rows)
            if self._duckdb_columns.keys() & names:
                batches = self._replace_duckdb_columns(batches, names, row_groups)
            interval_names = self._interval_leaves.keys() & names
            for batch in batches:
                for name in interval_names:
                    index = batch.schema.names.index(name)
                    intervals = decode_intervals(batch.column(index), self._interval_leaves[name])
                    batch = batch.set_column(index, name, intervals)
                yield batch

    def _restore_field(self, field: pa.Field) -> pa.Field:
        """Return the stored `field` in the type that `read_batches` yields, such as VARIANT or INTERVAL."""
        if field.name in self._duckdb_columns:
            return self._duckdb_columns[field.name].to_field(field.name)
        field = restore_annotated_type(field)
        if field.name in self._interval_leaves:
            intervals = decode_intervals(pa.nulls(0, field.type), self._interval_leaves[field.name])
            return pa.field(field.name, intervals.type)
        return field

    def _replace_duckdb_columns(
        self, batches: Iterable[pa.RecordBatch], names: Sequence[str], row_groups: range | None
    ) -> Iterator[pa.RecordBatch]:
        """Return `batches` with the VARIANT and GEOMETRY columns among `names` re-read by DuckDB.

        `row_groups` are those that `batches` cover, or None for the whole file.
        """
        types = {name: sql_type for name, sql_type in self._duckdb_columns.items() if name in names}
        if row_groups is None:
            row_indexes = range(self.metadata.num_rows)
        else:
            row_indexes = range(
                self.row_group_offsets[row_groups.start], self.row_group_offsets[row_groups.stop]
            )
        indexed_types = [(self.schema.names.index(name), sql_type) for name, sql_type in types.items()]
        decoded_batches = read_duckdb_columns(self.path, indexed_types, row_indexes)
        return replace_columns(batches, decoded_batches, [self.schema.field(name) for name in types])


class ParquetRowFetcher:
    """Reads whole rows for the rejects file, decoding only the row groups that hold a rejected row."""

    def __init__(self, file: ParquetFileReader) -> None:
        self._file = file
        self._batches: Iterator[pa.RecordBatch] = iter(())
        self._batch: pa.RecordBatch = None
        self._batch_rows = range(0)
        """The indexes in the file of the rows of `_batch`."""
        self._row_group_stop = 0

    def fetch_rows(self, row_indexes: range) -> pa.Table:
        """Return all columns of the file's rows at `row_indexes`. Ascending calls reuse the open reader."""
        batches = []
        start = row_indexes.start
        while start < row_indexes.stop:
            self._seek(start)
            batches.append(self._batch.slice(start - self._batch_rows.start, row_indexes.stop - start))
            start = self._batch_rows.stop
        return pa.Table.from_batches(batches)

    def _seek(self, row_index: int) -> None:
        """Make `_batch` the batch that holds `row_index`.

        The reader is reopened if `row_index` precedes `_batch` or lies in another row group.
        """
        if not self._batch_rows.start <= row_index < self._row_group_stop:
            offsets = self._file.row_group_offsets
            row_group = bisect.bisect_right(offsets, row_index) - 1
            self._batches = self._file.read_batches(None, DECODE_BATCH_ROWS, range(row_group, row_group + 1))
            self._batch_rows = range(offsets[row_group], offsets[row_group])
            self._row_group_stop = offsets[row_group + 1]
        while row_index not in self._batch_rows:
            self._batch = next(self._batches)
            self._batch_rows = range(self._batch_rows.stop, self._batch_rows.stop + self._batch.num_rows)


def _decode_batches(
    file: pq.ParquetFile, names: list[str] | None, row_groups: range | None, max_rows: int
) -> Iterator[pa.RecordBatch]:
    """Yield the columns `names` of `row_groups` in batches of up to `max_rows` rows. None means all.

    Each batch is sized by the row width of the previous batch. The metadata cannot tell that width, since it
    counts a repeated value once.
    """
    for batch in file.iter_batches(min(max_rows, PROBE_ROWS), row_groups, names):
        file.reader.set_batch_size(get_batch_row_count(measure_row_bytes(batch), max_rows))
        yield batch
