"""Conversion of dicts, record batches and data frames to Arrow."""

import collections
import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, cast

import numpy as np
import pyarrow as pa

from fedopt.connectors.batch_utils import build_record_batch
from fedopt.connectors.casting.json_text import TEXT_FIELD
from fedopt.connectors.casting.name_matching import match_keys
from fedopt.connectors.casting.schemas import get_field_type_name, is_instant, is_text, replace_null_types
from fedopt.connectors.casting.value_format import ValueFormat
from fedopt.connectors.formats.text.column_inference import ColumnInference
from fedopt.connectors.formats.text.type_candidates import create_ambiguity_error, list_type_candidates
from fedopt.connectors.options import ConnectorOptions, SourceOptions
from fedopt.connectors.python.arrow_batches import ArrowProvenance, format_as_json
from fedopt.connectors.python.type_inference import Record, RecordColumns, ValueColumn
from fedopt.connectors.source_batch import RowError, SourceBatch
from fedopt.plan.types import SQL_TYPE_KEY

type Item = Record | pa.Table
"""An element of a list or iterable: one row, or a table of rows."""

_HOMOGENEOUS_OBJECT_DTYPES = ("string", "bytes", "floating", "boolean", "decimal", "empty")
"""The results of pandas' `infer_dtype` for object columns that Arrow converts without loss."""


def get_data_frame_library(value: object) -> str | None:
    """Return "pandas" or "polars" if `value` is one of their data frames, without importing either."""
    if isinstance(value, pa.Table | pa.RecordBatch):  # These are the usual items of an unbounded iterable.
        return None
    for base_class in type(value).__mro__:
        package = base_class.__module__.partition(".")[0]
        if base_class.__name__ == "DataFrame" and package in ("pandas", "polars"):
            return package
    return None


def is_tabular(value: object) -> bool:
    """Return whether `value` is an Arrow table or record batch, or a pandas or Polars data frame."""
    return isinstance(value, pa.Table | pa.RecordBatch) or get_data_frame_library(value) is not None


def to_arrow_table(value: Any) -> pa.Table:
    """Convert a table, record batch or data frame to a table, without copying where possible."""
    if isinstance(value, pa.Table):
        return value
    if isinstance(value, pa.RecordBatch):
        return pa.Table.from_batches([value])
    if get_data_frame_library(value) == "pandas":
        # A named index is data; an unnamed one only numbers the rows.
        index_names = [name for name in value.index.names if name is not None and name not in value.columns]
        return _convert_pandas_frame(value.reset_index(index_names) if index_names else value)
    polars = sys.modules["polars"]
    if polars.Int128 in value.dtypes:  # Arrow has no such type.
        value = value.cast({polars.Int128: polars.Decimal(38, 0)})
    # Polars' other exports copy every column, to join its chunks or to convert its strings.
    return value.to_arrow(compat_level=polars.CompatLevel.newest())


def _convert_pandas_frame(frame: Any) -> pa.Table:
    """Convert the pandas `frame` to an Arrow table without its index.

    Columns of mixed or nested objects go through `_convert_objects`, since Arrow's inference would truncate
    or refuse them.
    """
    infer_dtype = sys.modules["pandas"].api.types.infer_dtype
    mixed_indexes = [
        index
        for index, dtype in enumerate(frame.dtypes)
        if dtype == np.dtype(object) and infer_dtype(frame.iloc[:, index]) not in _HOMOGENEOUS_OBJECT_DTYPES
    ]
    if not mixed_indexes and frame.columns.is_unique:
        return pa.Table.from_pandas(frame, preserve_index=False)
    fields, columns = [], []
    for index, (name, series) in enumerate(frame.items()):
        if index in mixed_indexes:
            column_field, values = _convert_objects(str(name), series.where(series.notna(), None).tolist())
        else:
            values = pa.array(series)
            column_field = pa.field(str(name), values.type)
        fields.append(column_field)
        columns.append(values)
    return pa.Table.from_arrays(columns, schema=pa.schema(fields))


def _convert_objects(name: str, values: list[object]) -> tuple[pa.Field, pa.Array]:
    """Return the Arrow field and array for `values`, the Python objects of the pandas column `name`.

    Mixed `values` become text whose field records the majority type, so that only values of another type are
    bad rows.
    """
    column = ValueColumn(values)
    inferred_field = pa.field(name, replace_null_types(column.infer_type()))
    is_sparse = pa.types.is_nested(inferred_field.type) and column.has_absent_keys()
    array = column.to_array(TEXT_FIELD if is_sparse else inferred_field)
    if array.type == inferred_field.type:
        return inferred_field, array
    return pa.field(name, array.type, metadata={SQL_TYPE_KEY: get_field_type_name(inferred_field)}), array


class InvalidItem(dict[str, object]):
    """A row without values, which stands for an `item` that is neither a row nor a table."""

    def __init__(self, item: object) -> None:
        self.item = item
        self.error = RowError(
            f"the items must be dicts or record batches, but one is a {type(item).__name__}"
        )


def to_item(label: str, value: object, source_options: SourceOptions) -> Item:
    """Return `value`, an element of the input `label`, as a mapping or an Arrow table.

    Any other `value` raises `InputError`, or becomes an `InvalidItem` if `source_options.is_lenient`.
    """
    if isinstance(value, Mapping):
        return value
    if is_tabular(value):
        return to_arrow_table(value)
    invalid_item = InvalidItem(value)
    if not source_options.is_lenient:
        raise invalid_item.error.to_input_error(label)
    return invalid_item


@dataclass(frozen=True)
class DictProvenance(ArrowProvenance):
    """Consecutive dicts, whose columns are built on demand in the types that are read.

    `table` holds only the row count.
    """

    records: Sequence[Record] = ()
    column_names: Sequence[str] = ()
    """All the columns of the input or, until these are inferred, the declared ones."""
    date_formats: Mapping[str, ColumnInference] = field(default_factory=dict)
    """The result of `infer_date_formats`, by column name."""
    columns: RecordColumns = field(kw_only=True)
    _array_cache: dict[tuple[object, ...], pa.Array] = field(default_factory=dict, kw_only=True)

    @classmethod
    def from_records(
        cls, label: str, records: Sequence[Record], column_names: Sequence[str]
    ) -> DictProvenance:
        """Wrap the dicts `records` of the input `label`, without converting any column yet.

        `column_names` are all columns of the input, to which the records' keys are matched.
        """
        table = pa.Table.from_batches([build_record_batch([], pa.schema([]), len(records))])
        return cls(label, table, records=records, column_names=column_names, columns=RecordColumns(records))

    @property
    def schema(self) -> pa.Schema:
        """The inferred types. A column of only None has the null type, which other chunks may resolve."""
        inferred_schema = self.infer_schema(range(len(self.records)))
        column_keys = self.columns.group_keys_by_column(self.column_names).values()
        fields = []
        for column, keys in zip(inferred_schema, column_keys, strict=True):
            is_null = self.columns.get_column(keys).is_null
            fields.append(column if is_null else column.with_type(replace_null_types(column.type)))
        return pa.schema(fields)

    @property
    def keys(self) -> list[str]:
        return list(self.columns.keys)

    def infer_schema(self, row_indexes: range) -> pa.Schema:
        columns = self._slice_columns(row_indexes)
        keys_by_name = columns.group_keys_by_column(self.column_names)
        return pa.schema({name: columns.get_column(keys).infer_type() for name, keys in keys_by_name.items()})

    def get_values(self, name: str, row_indexes: range) -> list[object]:
        columns = self._slice_columns(row_indexes)
        return columns.get_column(match_keys(columns.keys, self.column_names).get(name, [])).values

    def bind_columns(self, column_names: Sequence[str]) -> DictProvenance:
        """Return a copy that matches the records' keys to `column_names`, all the columns of the input."""
        return replace(self, column_names=column_names)

    def cast_rows(
        self,
        schema: pa.Schema,
        source_options: SourceOptions,
        batch_rows: int,
        input_range: range | None = None,
    ) -> Iterator[SourceBatch]:
        """Yield the rows as `ArrowProvenance.cast_rows` does, adding a row error for each `InvalidItem`."""
        for source_batch in super().cast_rows(schema, source_options, batch_rows, input_range):
            if source_options.is_lenient and self._has_invalid_items:
                [span] = source_batch.spans
                errors = dict(source_batch.errors)
                for index, record in enumerate(self.records[span.start : span.stop]):
                    if isinstance(record, InvalidItem):
                        errors[index] = record.error
                source_batch = replace(source_batch, errors=errors)
            yield source_batch

    def estimate_bytes(self) -> int:
        """Return the approximate size of `records` in bytes, extrapolated from the first record for speed."""
        first_record = self.records[0] if self.records else {}
        record_bytes = sys.getsizeof(first_record) + sum(map(sys.getsizeof, first_record.values()))
        return len(self.records) * record_bytes

    def get_raw_rows(self, row_indexes: Sequence[int]) -> list[str]:
        records = (self.records[index] for index in row_indexes)
        return [
            format_as_json(record.item if isinstance(record, InvalidItem) else dict(record))
            for record in records
        ]

    @cached_property
    def _has_invalid_items(self) -> bool:
        """Whether a record is an `InvalidItem`, which replaces an element that is no mapping or table."""
        return InvalidItem in set(map(type, self.records))

    def _slice_columns(self, row_indexes: range) -> RecordColumns:
        """Return the columns of the records at `row_indexes`, reusing `columns` if these are all records."""
        if len(row_indexes) == len(self.records):
            return self.columns
        return RecordColumns(self.records[row_indexes.start : row_indexes.stop])

    def _get_value_formats(self, schema: pa.Schema) -> Mapping[str, ValueFormat]:
        """Return the inferred date formats by column name.

        Raise `InputError` if the format of a column of `schema` is ambiguous.
        """
        if not self.date_formats:
            return {}
        for column in schema:
            inference = self.date_formats.get(column.name)
            if inference and inference.is_ambiguous:
                raise create_ambiguity_error(self.label, column, inference.example)
        return {name: inference.best_candidate.value_format for name, inference in self.date_formats.items()}

    def _select_columns(self, schema: pa.Schema) -> pa.Table:
        """Return the columns of `schema` that the records have, as arrays ready to cast, which are cached."""
        keys_by_name = match_keys(self.columns.keys, self.column_names)
        arrays = {}
        for column in schema:
            if keys := keys_by_name.get(column.name):
                cache_key = (*keys, column.type, *(column.metadata or {}).items())
                if cache_key not in self._array_cache:
                    self._array_cache[cache_key] = self.columns.get_column(keys).to_array(column)
                arrays[column.name] = self._array_cache[cache_key]
        return pa.table(arrays) if arrays else self.table


def infer_date_formats(
    chunks: Sequence[ArrowProvenance], schema: pa.Schema, declared: pa.Schema, options: ConnectorOptions
) -> tuple[pa.Schema, dict[str, ColumnInference]]:
    """Find the columns of `chunks` whose strings are dates in a format other than ISO 8601, as for JSON.

    Return `schema` with the types of these columns, and the inferred format of each by name. A `declared`
    column keeps its type, and `options` may set the format. Nothing is inferred unless all `chunks` hold
    dicts.
    """
    if not all(isinstance(chunk, DictProvenance) for chunk in chunks):
        return schema, {}
    columns_by_name = collections.defaultdict(list)
    for chunk in cast("Sequence[DictProvenance]", chunks):
        for name, keys in match_keys(chunk.columns.keys, schema.names).items():
            columns_by_name[name].append(chunk.columns.get_column(keys))
    has_format_option = not options.values.keys().isdisjoint(("date_format", "timestamp_format"))
    declared_names = set(declared.names)
    date_formats = {}
    for index, column in enumerate(schema):
        is_declared = column.name in declared_names
        if not (is_instant(column.type) if is_declared else is_text(column.type)):
            continue
        value_columns = columns_by_name[column.name]
        if not (has_format_option or any(values.can_have_date_strings for values in value_columns)):
            continue
        inference = ColumnInference(
            list_type_candidates(column.type if is_declared else None, options), is_declared=is_declared
        )
        for values in value_columns:
            inference = values.refine_inference(inference)
        if inference.best_candidate.value_format.time_formats:
            date_formats[column.name] = inference
            schema = schema.set(index, column.with_type(inference.best_candidate.type))
    return schema, date_formats


def bind_date_formats(chunk: ArrowProvenance, date_formats: Mapping[str, ColumnInference]) -> ArrowProvenance:
    """Return a copy of `chunk` that parses dates by `date_formats`, or `chunk` if it is an Arrow table."""
    return replace(chunk, date_formats=date_formats) if isinstance(chunk, DictProvenance) else chunk


def group_items(
    label: str, items: Iterable[Item], column_names: Sequence[str], row_offset: int = 0
) -> Iterator[ArrowProvenance]:
    """Yield one chunk for each run of `items` that are dicts, or tables with one schema.

    Dict keys are matched to `column_names`. `row_offset` rows of the input `label` precede `items`.
    """
    for are_tables, run in itertools.groupby(items, lambda item: isinstance(item, pa.Table)):
        chunks: list[ArrowProvenance]
        if are_tables:
            table_runs = itertools.groupby(cast("Iterator[pa.Table]", run), lambda table: table.schema)
            chunks = [ArrowProvenance(label, pa.concat_tables(tables)) for _, tables in table_runs]
        else:
            chunks = [DictProvenance.from_records(label, list(run), column_names)]
        for chunk in chunks:
            yield replace(chunk, row_offset=row_offset)
            row_offset += chunk.table.num_rows
