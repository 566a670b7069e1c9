"""The unbounded source of dicts or record batches, pulled from an iterable or pushed to an `Inlet`."""

import functools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import pyarrow as pa

from fedopt.connectors.casting.name_matching import find_name_indices, normalize_identifier
from fedopt.connectors.casting.schemas import (
    create_no_columns_error,
    is_text,
    merge_schemas,
    replace_null_types,
    resolve_schema,
)
from fedopt.connectors.casting.value_format import NULL_MARKERS
from fedopt.connectors.formats.text.column_inference import MAX_ISOLATED_MISMATCHES
from fedopt.connectors.input_errors import wrap_input_errors
from fedopt.connectors.options import DEFAULT_SOURCE_OPTIONS, ConnectorOptions, SourceOptions
from fedopt.connectors.python.arrow_batches import ArrowProvenance
from fedopt.connectors.python.dict_rows import (
    DictProvenance,
    InvalidItem,
    Item,
    bind_date_formats,
    get_data_frame_library,
    group_items,
    infer_date_formats,
    to_item,
)
from fedopt.connectors.python.single_use import SingleUseInput
from fedopt.connectors.python.type_inference import Record, ValueColumn, copy_mutable_values
from fedopt.connectors.source_batch import ProvenanceSpan, SourceBatch
from fedopt.connectors.unbounded.field_monitor import check_weight_column
from fedopt.connectors.unbounded.prefetch_queue import PREFETCH_ROW_COUNT, PrefetchQueue, get_item_size
from fedopt.connectors.unbounded.provisional_types import fill_null_types, find_null_type_paths
from fedopt.connectors.unbounded.source import Decode, SchemaInferringSource
from fedopt.errors import InputError
from fedopt.execution.batch import RowWidthEstimator

_MIN_DECIMAL_PRECISION = 18
_MEASURED_RECORD_INTERVAL = 64
"""Only one dict in this many has its size measured."""


class Inlet:
    """An unbounded input that any thread can push rows into. It serves one run."""

    def __init__(self) -> None:
        self._queue = PrefetchQueue[Item]("the inlet", lambda _: (), PREFETCH_ROW_COUNT)

    def push(self, rows: object) -> None:
        """Add `rows`: a dict, a record batch, a table or a list of these. This blocks under backpressure.

        Raise `InputError` if an item has another type, or if the inlet is closed or its run has ended.
        """
        values = rows if isinstance(rows, list | tuple) else [rows]
        for item, size in _measure_items("the inlet", DEFAULT_SOURCE_OPTIONS, values):
            if not self._queue.put(item, size):
                raise InputError("This inlet takes no more rows: it is closed, or its run has ended.")

    def close(self) -> None:
        """End the input after the rows already pushed. A later `push` raises `InputError`."""
        self._queue.end()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: object
    ) -> None:
        """Close the inlet. If the block raised `error`, the run fails with an `InputError`."""
        # A failed producer must not be taken for the end of the data, which would close every window.
        self._queue.end(InputError(f"The code that pushes to the inlet raised {error!r}.") if error else None)


class IterableSource(SchemaInferringSource[Item]):
    """An `Inlet` or an iterable.

    All plans over one iterator share it and the items peeked from it. Any other iterable is iterated
    from its start for each plan.
    """

    def __init__(
        self, label: str, iterable: Iterable[object] | Inlet, declared: pa.Schema, options: ConnectorOptions
    ) -> None:
        """Peek at the first items of `iterable` to infer the schema.

        If no column is `declared`, wait for a row, and raise `InputError` if the input ends without one.
        """
        super().__init__(label, options.source_options)
        measure_items = functools.partial(_measure_items, label, options.source_options)
        self._create_queue = functools.partial(PrefetchQueue, label, measure_items, PREFETCH_ROW_COUNT)
        self._single_use_input: SingleUseInput[PrefetchQueue[Item]] | None = None
        self._restartable_queue: PrefetchQueue[Item] | None = None
        if isinstance(iterable, Inlet):
            self._single_use_input = SingleUseInput(label, iterable, lambda: iterable._queue)
        elif isinstance(iterable, Iterator):
            self._single_use_input = SingleUseInput(label, iterable, self._create_queue)
            self._single_use_input.peek().attach(self, iterable)
        else:
            self._restartable_iterable = iterable
        items = self._peek_sample(is_required=not declared, declared=declared)
        if not self._is_sample_sufficient(items) and not declared:
            raise create_no_columns_error(label)
        self._infer_columns(items, declared, options)

    def _infer_columns(self, items: list[Item], declared: pa.Schema, options: ConnectorOptions) -> None:
        """Set `schema` and `untyped_paths` from `declared` and the first `items`.

        Also record the date formats and the types that later rows may contradict, and create the field
        monitor.
        """
        with wrap_input_errors(self.label):
            chunks = list(group_items(self.label, items, declared.names))
            schemas = [chunk.infer_schema(range(chunk.table.num_rows)) for chunk in chunks]
        seen_names = [name for schema in schemas for name in schema.names]
        are_dicts = not any(isinstance(item, pa.Table) for item in items)
        if are_dicts:  # A dict may omit a key that later ones have.
            inferred_schema = pa.schema(
                map(_widen_decimal, merge_schemas(self.label, [*schemas, declared], declared))
            )
        else:
            inferred_schema = merge_schemas(self.label, schemas, declared)
        partial_types = [_PartialType(field.name, field.type) for field in inferred_schema]
        filled_schema = pa.schema(
            field.with_type(partial_type.type)
            for field, partial_type in zip(inferred_schema, partial_types, strict=True)
        )
        schema = resolve_schema(self.label, declared, filled_schema)
        self.schema, self._date_formats = infer_date_formats(chunks, schema, declared, options)
        self._provisional_types = {
            partial_type.name.strip(): partial_type
            for partial_type in partial_types
            if partial_type.is_provisional
        }
        if are_dicts:
            for field in inferred_schema:
                is_untyped = is_text(field.type) or pa.types.is_null(field.type)
                if is_untyped and field.name not in declared.names and field.name not in self._date_formats:
                    self._provisional_types[field.name] = _ProvisionalDictText(field.name)
        self.untyped_paths = [
            path for field in inferred_schema for path in find_null_type_paths(field.type, (field.name,))
        ]
        self._create_field_monitor(declared, seen_names)

    def _get_sample_queue(self) -> PrefetchQueue[Item]:
        """Return the queue that planning samples, restarting a restartable iterable if it has no queue.

        Raise `InputError` if a run has already consumed an iterator or `Inlet`.
        """
        if self._single_use_input:
            return self._single_use_input.peek()
        if self._restartable_queue is None:
            self._restartable_queue = self._create_queue()
            self._restartable_queue.attach(self, self._restartable_iterable)
        return self._restartable_queue

    def _claim_queue(self, schema: pa.Schema) -> PrefetchQueue[Item]:
        """Take the queue and its sampled items for a run. `schema` is unused, since items are queued whole.

        An iterator or `Inlet` allows only one claim; a second raises `InputError`.
        """
        queue = self._single_use_input.claim() if self._single_use_input else self._get_sample_queue()
        self._restartable_queue = None
        return queue

    def _is_sample_sufficient(self, items: list[Item]) -> bool:
        """Return whether `items` include a dict or table for schema inference, not only `InvalidItem`s."""
        return not all(isinstance(item, InvalidItem) for item in items)

    def _estimate_work(self, items: list[Item], row_count: int, schema: pa.Schema) -> dict[str, float]:
        """Return the work units per row: the number of dict values in `items` divided by `row_count`."""
        return {"read.dict.value": sum(len(item) for item in items if type(item) is dict) / max(row_count, 1)}

    def _create_decoder(self, schema: pa.Schema) -> Decode[Item]:
        row_offset = 0

        def decode_items(items: list[Item]) -> Iterator[SourceBatch]:
            """Yield `items` cast to `schema` with bad rows marked, and advance `row_offset` past them."""
            nonlocal row_offset
            with wrap_input_errors(self.label):
                for unbound_chunk in group_items(self.label, items, self.schema.names, row_offset):
                    chunk = bind_date_formats(unbound_chunk, self._date_formats)
                    check_weight_column(self.label, self.schema, chunk.keys)
                    for source_batch in chunk.cast_rows(schema, self.options, PREFETCH_ROW_COUNT):
                        shapes = _ItemShapes(chunk, source_batch.spans[0], self.schema.names)
                        yield self._add_field_errors(source_batch, shapes)
                    row_offset += chunk.table.num_rows

        return decode_items


@dataclass(frozen=True)
class _ItemShapes:
    """The `RecordShapes` of the rows in `span` of `chunk`, by which new fields are detected."""

    chunk: ArrowProvenance
    span: ProvenanceSpan
    column_names: Sequence[str]

    def is_fully_read(self) -> bool:
        """Return False, so that the caller always checks `find_summary`."""
        return False  # Computing the summary is as fast as checking this would be.

    def find_summary(self, keys_to_inspect: Collection[str]) -> Mapping[str, object]:
        """Return the shape of each key over all rows of `chunk`, not only those in `span`.

        In dicts, a known column that is not in `keys_to_inspect` is reported as VARCHAR without being read.
        """
        if not isinstance(self.chunk, DictProvenance):
            return {field.name: _get_arrow_shape(field.type) for field in self.chunk.table.schema}
        columns = self.chunk.columns
        skipped_keys = set(map(normalize_identifier, self.column_names)) - set(
            map(normalize_identifier, keys_to_inspect)
        )
        return {
            key: "VARCHAR"
            if normalize_identifier(key) in skipped_keys
            else columns.get_column([key]).find_shape()
            for key in columns.keys
        }

    def group_rows(self) -> Iterator[tuple[object, Sequence[int]]]:
        """Yield the shape of each row in `span` as a group of its own, with its index within `span`."""
        indexes = slice(self.span.start, self.span.stop)
        if isinstance(self.chunk, DictProvenance):
            records = self.chunk.records[indexes]
        else:
            records = self.chunk.table[indexes].to_pylist()
        return ((ValueColumn([record]).find_shape(), [index]) for index, record in enumerate(records))


@dataclass(frozen=True)
class _ProvisionalDictText:
    """A column of dicts that was inferred as text, whose first strings may yet prove to be bad values."""

    name: str
    values: tuple[object, ...] = ()

    @property
    def type(self) -> pa.DataType:
        """The type inferred from the column's values so far, with text for any part that has had no value."""
        return replace_null_types(ValueColumn(list(self.values)).infer_type())

    @property
    def is_provisional(self) -> bool:
        """Whether the column has had at most `MAX_ISOLATED_MISMATCHES` values, which may all be invalid."""
        return len(self.values) <= MAX_ISOLATED_MISMATCHES

    def add_rows(self, span: ProvenanceSpan) -> _ProvisionalDictText:
        """Return a copy with the column's values in `span` appended, except None and `NULL_MARKERS`."""
        assert isinstance(span.provenance, ArrowProvenance)
        new_values = [
            value
            for value in span.provenance.get_values(self.name, range(span.start, span.stop))
            if value is not None and not (isinstance(value, str) and value in NULL_MARKERS)
        ]
        return _ProvisionalDictText(self.name, (*self.values, *new_values))


@dataclass(frozen=True)
class _PartialType:
    """A column type with nested fields, or a whole value, that no row has shown yet."""

    name: str
    known_type: pa.DataType
    """The type so far, with Arrow's null type wherever there has been no value."""

    @property
    def type(self) -> pa.DataType:
        """`known_type` with text in place of each null type."""
        return fill_null_types(self.known_type, None)

    @property
    def is_provisional(self) -> bool:
        """Whether `known_type` still has the null type at any depth."""
        return bool(self.type != self.known_type)

    def add_rows(self, span: ProvenanceSpan) -> _PartialType:
        """Return a new `_PartialType`, with the types that were unknown inferred from more rows.

        `span` identifies those rows, and must have an `ArrowProvenance`.
        """
        assert isinstance(span.provenance, ArrowProvenance)
        schema = span.provenance.infer_schema(range(span.start, span.stop))
        [index] = find_name_indices(schema.names, [self.name])
        if index is None:
            return self
        return _PartialType(self.name, fill_null_types(self.known_type, schema[index].type))


def _widen_decimal(field: pa.Field) -> pa.Field:
    """Return a decimal `field` with a precision of at least `_MIN_DECIMAL_PRECISION`, any other unchanged.

    The first values do not bound the later ones.
    """
    if pa.types.is_decimal128(field.type) and field.type.precision < _MIN_DECIMAL_PRECISION:
        return field.with_type(pa.decimal128(_MIN_DECIMAL_PRECISION, field.type.scale))
    return field


def _get_arrow_shape(arrow_type: pa.DataType) -> object:
    """Return the JSON shape of `arrow_type`: a dict for a struct, a list, `NULL`, or else `VARCHAR`."""
    if pa.types.is_struct(arrow_type):
        return {field.name: _get_arrow_shape(field.type) for field in arrow_type}
    if pa.types.is_list(arrow_type) or pa.types.is_large_list(arrow_type):
        return [_get_arrow_shape(arrow_type.value_type)]
    return "NULL" if pa.types.is_null(arrow_type) else "VARCHAR"


def _measure_items(
    label: str, source_options: SourceOptions, values: Iterable[Any]
) -> Iterator[tuple[Item, int]]:
    """Yield each of `values` as an item with its size in rows, where a wide row counts as several.

    Whatever a producer could overwrite while the item is buffered is copied.
    """
    width_estimator = RowWidthEstimator()
    record_size = 1
    for index, value in enumerate(values):
        item = value
        if type(value) is not dict:
            is_mutable_frame = get_data_frame_library(value) == "pandas"
            item = to_item(label, value.copy() if is_mutable_frame else value, source_options)
        if isinstance(item, pa.Table):
            byte_count = item.num_rows * width_estimator.estimate_row_bytes(item)
            yield item, max(get_item_size(item.num_rows, byte_count), 1)
            continue
        if not index % _MEASURED_RECORD_INTERVAL:
            record_size = get_item_size(1, _count_text_bytes(item))
        yield item if type(item) is InvalidItem else copy_mutable_values(item), record_size


def _count_text_bytes(record: Record) -> int:
    """Return the total length of the top-level `str` and `bytes` values of `record`, as a size estimate."""
    return sum(len(value) for value in record.values() if isinstance(value, str | bytes))
