"""Arrow input before it is cast to the source's schema. It also serves as the provenance of the rows."""

import io
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from fedopt.common import duckdb_connection
from fedopt.connectors.batch_utils import rebatch
from fedopt.connectors.casting.name_matching import find_name_indices
from fedopt.connectors.casting.schema_adapter import cast_batch
from fedopt.connectors.casting.value_format import ValueFormat
from fedopt.connectors.formats import writers
from fedopt.connectors.options import SourceOptions
from fedopt.connectors.source_batch import RowProvenance, SourceBatch
from fedopt.execution.batch import count_bytes, from_numpy
from fedopt.plan.types import is_annotated


@dataclass(frozen=True)
class ArrowProvenance(RowProvenance):
    """Consecutive rows of the input `label`, as an Arrow table in their original types."""

    label: str
    table: pa.Table
    row_offset: int = 0
    """The number of input rows that precede these."""
    fetch_rows: Callable[[range], pa.Table] | None = None
    """Reads a range of the input's rows again, with the columns that `table` lacks."""

    @property
    def schema(self) -> pa.Schema:
        """The types to infer for these rows."""
        return self.table.schema

    @property
    def keys(self) -> list[str]:
        """The column names, as the input has them."""
        return list(self.table.column_names)

    def infer_schema(self, row_indexes: range) -> pa.Schema:
        """Return the types that the rows at `row_indexes` show, with the null type where they show none."""
        return self.schema

    def get_values(self, name: str, row_indexes: range) -> list[object]:
        """Return the Python values of the column `name` at `row_indexes`, or [] if it is absent."""
        [index] = find_name_indices(self.table.column_names, [name])
        if index is None:
            return []
        return list(self.table.column(index)[row_indexes.start : row_indexes.stop].to_pylist())

    def bind_columns(self, column_names: Sequence[str]) -> ArrowProvenance:
        """Return a provenance whose keys are matched to `column_names`, all the columns of the input.

        Only dicts need this, so an Arrow table returns `self`.
        """
        return self

    def cast_rows(
        self,
        schema: pa.Schema,
        source_options: SourceOptions,
        batch_rows: int,
        input_range: range | None = None,
    ) -> Iterator[SourceBatch]:
        """Yield the rows cast to `schema`, in batches of at most `batch_rows`, with bad rows marked.

        If `input_range` is set, yield only the rows whose index in the whole input is in that range.
        """
        start, stop = 0, self.table.num_rows
        if input_range is not None:
            start = max(input_range.start - self.row_offset, 0)
            stop = min(input_range.stop - self.row_offset, stop)
        if start >= stop:
            return
        table = self._select_columns(schema)
        value_formats = self._get_value_formats(schema)
        if stop - start < table.num_rows:
            table = table.slice(start, stop - start)
        for batch in rebatch(table.to_reader(), batch_rows):
            converted, errors = cast_batch(batch, schema, source_options, value_formats)
            yield SourceBatch.from_batch(converted, errors, self, start)
            start += batch.num_rows

    def count_bytes(self, columns: Sequence[str]) -> int:
        """Return the size in bytes of those of `columns` that `table` has."""
        indexes = [
            index for index in find_name_indices(self.table.column_names, columns) if index is not None
        ]
        return count_bytes(self.table.select(indexes))

    def estimate_bytes(self) -> int:
        return int(self.table.get_total_buffer_size())

    def get_locations(self, row_indexes: Sequence[int]) -> list[str]:
        return [f"{self.label}, row {self.row_offset + index + 1:,}" for index in row_indexes]

    def get_raw_rows(self, row_indexes: Sequence[int]) -> list[str]:
        """Return the rows at the ascending `row_indexes` as JSON objects, re-read by `fetch_rows` if set."""
        start, stop = row_indexes[0], row_indexes[-1] + 1
        if self.fetch_rows:
            table = self.fetch_rows(range(self.row_offset + start, self.row_offset + stop))
        else:
            table = self.table.slice(start, stop - start)
        return _format_json_objects(_take_rows(table, [index - start for index in row_indexes]))

    def _get_value_formats(self, schema: pa.Schema) -> Mapping[str, ValueFormat]:
        """Return the format of each column of `schema` whose text is not in the default one."""
        return {}

    def _select_columns(self, schema: pa.Schema) -> pa.Table:
        """Return the columns of `schema` that these rows have, still in their original types.

        Metadata and NOT NULL are dropped, which lets a batch of the right types pass the cast untouched.
        """
        if self.table.schema.equals(schema, check_metadata=True):
            return self.table
        fields, columns = [], []
        for name, index in zip(
            schema.names, find_name_indices(self.table.column_names, schema.names), strict=True
        ):
            if index is not None:
                field = self.table.field(index)
                metadata = field.metadata if is_annotated(field) else None
                fields.append(pa.field(name, field.type, metadata=metadata))
                columns.append(self.table.column(index))
        return pa.Table.from_arrays(columns, schema=pa.schema(fields)) if columns else self.table.select([])


def cast_batches(
    label: str,
    batches: Iterable[pa.RecordBatch],
    schema: pa.Schema,
    source_options: SourceOptions,
    row_offset: int = 0,
    fetch_rows: Callable[[range], pa.Table] | None = None,
) -> Iterator[SourceBatch]:
    """Yield the consecutive `batches` of the input `label` cast to `schema`, with bad rows marked.

    `row_offset` rows precede the first batch. `fetch_rows` re-reads a range of input rows with all columns,
    to report rejected rows.
    """
    for batch in batches:
        converted, errors = cast_batch(batch, schema, source_options)
        yield SourceBatch.from_batch(
            converted,
            errors,
            ArrowProvenance(label, pa.Table.from_batches([batch]), row_offset, fetch_rows),
        )
        row_offset += batch.num_rows


def format_as_json(value: object) -> str:
    """Return any Python `value` as valid JSON, falling back on the text of what JSON cannot hold."""
    try:
        text = json.dumps(value, ensure_ascii=False, default=str)
    except TypeError, ValueError:  # A key is not a string, or the value contains itself.
        return json.dumps(repr(value))
    return writers.quote_non_finite_numbers(text.encode(errors="backslashreplace")).decode()


def _take_rows(table: pa.Table, row_indexes: list[int]) -> pa.Table:
    """Return the rows of `table` at `row_indexes`, even for types that Arrow's `take` does not support."""
    try:
        return table.take(from_numpy(np.array(row_indexes, np.int64), pa.int64()))
    except pa.ArrowNotImplementedError:  # Arrow has no `take` kernel for the string views of Polars.
        return pa.concat_tables([table.slice(index, 1) for index in row_indexes]).combine_chunks()


def _format_json_objects(table: pa.Table) -> list[str]:
    """Return each row of `table` as a JSON object."""
    file = io.BytesIO()
    try:
        with writers.open_json_lines_writer(file, table.schema) as write_batch:
            for batch in table.to_batches():
                write_batch(batch)
    except duckdb_connection.ERRORS:  # Arrow has types that DuckDB lacks.
        return [format_as_json(row) for row in table.to_pylist()]
    return [line.decode() for line in file.getvalue().splitlines()]
