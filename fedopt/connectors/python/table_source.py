"""Bounded sources over Python objects: tables, data frames, lists, DuckDB relations and Arrow streams."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

from fedopt.connectors.batch_utils import (
    SAMPLE_ROWS,
    choose_sample_ranges,
    get_sample_row_count,
    is_within_sample_size,
    map_with_prefetch,
    take_first_batches,
)
from fedopt.connectors.casting.name_matching import find_name_indices
from fedopt.connectors.casting.schemas import (
    create_no_columns_error,
    merge_schemas,
    project_schema,
    resolve_schema,
)
from fedopt.connectors.input_errors import wrap_input_errors
from fedopt.connectors.options import DEFAULT_SOURCE_OPTIONS, ConnectorOptions, SourceOptions
from fedopt.connectors.python.arrow_batches import ArrowProvenance, cast_batches
from fedopt.connectors.python.dict_rows import bind_date_formats, group_items, infer_date_formats, to_item
from fedopt.connectors.python.single_use import SingleUseInput
from fedopt.connectors.scan import ScanRequest
from fedopt.connectors.source import BlockMinimum, Sample, SingleSplitSource
from fedopt.connectors.source_batch import SourceBatch
from fedopt.errors import InputError
from fedopt.execution.batch import from_numpy, to_numpy
from fedopt.execution.batch_config import LARGE_BATCH_ROWS
from fedopt.plan.types import SqlType

_MIN_ROWS_FOR_BLOCK_MINIMUMS = 4 * LARGE_BATCH_ROWS


class TableSource(SingleSplitSource):
    """Rows in memory: one Arrow table, or chunks that may differ in their columns and types."""

    def __init__(
        self,
        label: str,
        table: pa.Table | Sequence[ArrowProvenance],
        declared: pa.Schema,
        source_options: SourceOptions = DEFAULT_SOURCE_OPTIONS,
    ) -> None:
        self.label = label
        self.options = source_options
        chunks = [ArrowProvenance(label, table)] if isinstance(table, pa.Table) else table
        self.schema = resolve_schema(
            label, declared, merge_schemas(label, (chunk.schema for chunk in chunks), declared)
        )
        self._chunks = [chunk.bind_columns(self.schema.names) for chunk in chunks]

    @classmethod
    def from_items(
        cls, label: str, items: Sequence[Any], declared: pa.Schema, options: ConnectorOptions
    ) -> TableSource:
        """Return the source of a list whose `items` are dicts, record batches or data frames.

        Raise `InputError` if `items` is empty and no column is `declared`.
        """
        if not items:
            if not declared:
                raise create_no_columns_error(label)
            return cls(label, pa.Table.from_batches([], declared), declared, options.source_options)
        if set(map(type, items)) != {dict}:
            items = [to_item(label, item, options.source_options) for item in items]
        source = cls(label, list(group_items(label, items, declared.names)), declared, options.source_options)
        source.schema, date_formats = infer_date_formats(source._chunks, source.schema, declared, options)
        source._chunks = [bind_date_formats(chunk, date_formats) for chunk in source._chunks]
        return source

    def sample(self, columns: Sequence[str]) -> Sample:
        schema = project_schema(self.schema, columns)
        row_count = sum(chunk.table.num_rows for chunk in self._chunks)
        byte_count = sum(chunk.count_bytes(columns) for chunk in self._chunks)
        sample_ranges = choose_sample_ranges(row_count, get_sample_row_count(byte_count / max(row_count, 1)))
        batches = self._read_ranges(schema, sample_ranges)
        return Sample(self._build_sample_table(batches, schema), row_count, covers_input=True)

    def read_rows(self, request: ScanRequest) -> Iterator[SourceBatch]:
        schema = project_schema(self.schema, request.columns)
        for chunk in self._chunks:
            yield from chunk.cast_rows(schema, self.options, request.batch_rows)

    def get_block_minimums(self, column: str, splits: Sequence[None]) -> list[BlockMinimum] | None:
        """Return the minimum of `column` for each `LARGE_BATCH_ROWS` rows, computed on several threads.

        Return None unless the source is one large table and `column` is a timestamp without NULLs that needs
        no cast.
        """
        if len(self._chunks) != 1:
            return None
        table = self._chunks[0].table
        data_type = self.schema.field(column).type
        if table.num_rows < _MIN_ROWS_FOR_BLOCK_MINIMUMS or not pa.types.is_timestamp(data_type):
            return None
        [index] = find_name_indices(table.column_names, [column])
        if index is None:
            return None
        timestamps = table.column(index)
        if timestamps.type != data_type or timestamps.null_count:
            return None

        def compute_minimum(start: int) -> BlockMinimum:
            block = timestamps.slice(start, LARGE_BATCH_ROWS)
            minimums = [to_numpy(array, np.int64).min() for array in block.chunks if len(array)]
            return BlockMinimum(len(block), from_numpy(np.min(minimums, keepdims=True), data_type)[0])

        return list(map_with_prefetch(compute_minimum, range(0, len(timestamps), LARGE_BATCH_ROWS)))

    def _read_ranges(self, schema: pa.Schema, row_ranges: Sequence[range]) -> Iterator[SourceBatch]:
        """Yield the rows in each of `row_ranges`, which index the whole input, cast to `schema`."""
        for row_range in row_ranges:
            for chunk in self._chunks:
                yield from chunk.cast_rows(schema, self.options, SAMPLE_ROWS, row_range)


class RelationSource(SingleSplitSource):
    """A DuckDB relation. Each scan fetches its whole result, since an open one would block the connection."""

    def __init__(
        self,
        label: str,
        relation: duckdb.DuckDBPyRelation,
        declared: pa.Schema,
        source_options: SourceOptions = DEFAULT_SOURCE_OPTIONS,
    ) -> None:
        self.label = label
        self.options = source_options
        self._relation = relation
        with wrap_input_errors(label):
            self._types = [SqlType(str(column_type)) for column_type in relation.types]
            self._fields = list(map(SqlType.to_field, self._types, relation.columns, strict=True))
            self.schema = resolve_schema(label, declared, pa.schema(self._fields))

    def sample(self, columns: Sequence[str]) -> Sample:
        """Fetch the relation's first `SAMPLE_ROWS` rows. `total_rows` is known only if it has fewer."""
        sample = self._fetch_table(columns, SAMPLE_ROWS).sample(columns)
        is_complete = (sample.total_rows or 0) < SAMPLE_ROWS
        return sample if is_complete else Sample(sample.table)

    def read_rows(self, request: ScanRequest) -> Iterator[SourceBatch]:
        return self._fetch_table(request.columns, request.limit).read_rows(request)

    def _fetch_table(self, columns: Sequence[str], limit: int | None) -> TableSource:
        """Execute the relation, and return `columns` of at most `limit` rows as an in-memory source."""
        with wrap_input_errors(self.label):
            selected_columns = self._select_columns(columns)
            expressions = [
                self._types[index].build_export_sql(f"#{index + 1}") for index, _ in selected_columns
            ]
            relation = self._relation.project(", ".join(expressions) or "true")
            table = (relation if limit is None else relation.limit(limit)).to_arrow_table()
        if selected_columns:  # The relation's connection may have another time zone, so the Arrow types stay.
            schema = pa.schema(
                self._fields[index].with_name(name).with_type(data_type)
                for (index, name), data_type in zip(selected_columns, table.schema.types, strict=True)
            )
            table = pa.Table.from_arrays(table.columns, schema=schema)
        return TableSource(self.label, table, project_schema(self.schema, columns), self.options)

    def _select_columns(self, columns: Sequence[str]) -> list[tuple[int, str]]:
        """Return the index in the relation, and the name, of each column to fetch for `columns`.

        A lenient source fetches all columns of the relation, so that it can report whole rejected rows.
        """
        if self.options.is_lenient:  # A rejected row is written with all its columns.
            return list(enumerate(self._relation.columns))
        indexes = dict(zip(columns, find_name_indices(self._relation.columns, columns), strict=True))
        return [(index, name) for name, index in indexes.items() if index is not None]


@dataclass
class _ArrowStreamState:
    """What planning has taken from an Arrow stream."""

    reader: pa.RecordBatchReader | None
    """The reader of the stream, or None if the input is a reader itself."""
    first_batches: list[pa.RecordBatch] | None = None
    error: InputError | None = None


class ArrowStreamSource(SingleSplitSource):
    """An object with `__arrow_c_stream__`, which promises only one pass."""

    is_repeatable = False

    def __init__(
        self,
        label: str,
        stream: Any,
        declared: pa.Schema,
        source_options: SourceOptions = DEFAULT_SOURCE_OPTIONS,
    ) -> None:
        self.label = label
        self.options = source_options
        with wrap_input_errors(label):
            self._input = SingleUseInput(label, stream, lambda: _open_stream(stream))
        self._reader = self._input.peek().reader or stream
        self.schema = resolve_schema(label, declared, self._reader.schema)

    def sample(self, columns: Sequence[str]) -> Sample:
        first_batches = self._get_first_batches(self._input.peek())
        schema = project_schema(self.schema, columns)
        table = self._build_sample_table(
            cast_batches(self.label, first_batches, schema, self.options), schema
        )
        is_complete = is_within_sample_size(first_batches)
        return Sample(table, table.num_rows if is_complete else None, covers_input=is_complete)

    def read_rows(self, request: ScanRequest) -> Iterator[SourceBatch]:
        """Claim the stream, and yield its sampled and then its remaining batches, with bad rows marked.

        Raise `InputError` if a run has already claimed it.
        """
        first_batches = self._get_first_batches(self._input.claim())
        batches = itertools.chain(first_batches, self._read_remaining_batches())
        return cast_batches(self.label, batches, project_schema(self.schema, request.columns), self.options)

    def _get_first_batches(self, state: _ArrowStreamState) -> list[pa.RecordBatch]:
        """Return the batches for the sample, reading them from the stream into `state` on the first call.

        An `InputError` from that read is stored in `state`, and raised again by every later call.
        """
        if state.error:  # The rows before the error are lost, so the stream stays unusable.
            raise state.error
        if state.first_batches is None:
            try:
                state.first_batches = take_first_batches(self._read_remaining_batches())
            except InputError as error:
                state.error = error
                raise
        return state.first_batches

    def _read_remaining_batches(self) -> Iterator[pa.RecordBatch]:
        """Consume and yield the unread batches of the stream, converting read errors to `InputError`."""
        with wrap_input_errors(self.label):
            for batch in self._reader:  # noqa: UP028 (`yield from` would close the reader after a peek)
                yield batch


def _open_stream(stream: object) -> _ArrowStreamState:
    """Return the initial state of `stream`, with a new reader unless `stream` is itself a reader."""
    if isinstance(stream, pa.RecordBatchReader):
        return _ArrowStreamState(None)
    return _ArrowStreamState(pa.RecordBatchReader.from_stream(stream))
