"""The base classes from which plug-ins build sources.

A subclass only yields Arrow record batches. These classes cast them to the declared types, locate bad rows,
sample them for the optimizer, and store their position in checkpoints.
"""

import contextlib
import copy
import json
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import pyarrow as pa

from fedopt.connectors.casting.name_matching import find_name_indices, select_stored_names
from fedopt.connectors.casting.schemas import project_schema, resolve_schema
from fedopt.connectors.input_errors import wrap_input_errors
from fedopt.connectors.options import ConnectorOptions
from fedopt.connectors.python.arrow_batches import cast_batches
from fedopt.connectors.scan import ScanRequest
from fedopt.connectors.source import Sample, SingleSplitSource
from fedopt.connectors.source_batch import SourceBatch, SourcePosition, SourceProgress
from fedopt.connectors.unbounded.prefetch_queue import PREFETCH_ROW_COUNT, PrefetchQueue, get_item_size
from fedopt.connectors.unbounded.source import Decode, PrefetchingSource
from fedopt.errors import InputError
from fedopt.execution.batch import count_bytes


class BoundedArrowSource(SingleSplitSource):
    """A bounded source that yields the same rows, in the same order, on every scan."""

    accepts_filters = True

    def __init__(self, schema: pa.Schema, declared: pa.Schema, options: ConnectorOptions) -> None:
        """`schema` has the source's own columns. `declared` and `options` are those of `create_source`."""
        self.label = _format_label(options)
        self.options = options.source_options
        self.schema = resolve_schema(self.label, declared, schema)
        self._native_schema = schema

    @abstractmethod
    def read_record_batches(self, request: ScanRequest) -> Iterable[pa.RecordBatch]:
        """Yield the rows with at least `request.columns`. Its filters and its limit may be ignored."""

    def sample(self, columns: Sequence[str]) -> Sample:
        return self._sample_first_rows(columns)

    def read_rows(self, request: ScanRequest) -> Iterator[SourceBatch]:
        """Yield the batches of `read_record_batches`, cast to `schema`, with bad rows marked."""
        schema = project_schema(self.schema, request.columns)
        native_request = self._translate_request(request)
        with wrap_input_errors(self.label):
            batches = (
                _check_batch(self.label, batch, native_request.columns)
                for batch in self.read_record_batches(native_request)
            )
            yield from cast_batches(self.label, batches, schema, self.options)

    def _translate_request(self, request: ScanRequest) -> ScanRequest:
        """Return `request` in the source's own column names, with only the filters that are safe to apply."""
        native_fields = _match_native_fields(self._native_schema, request.columns)
        columns = select_stored_names(self._native_schema.names, request.columns)
        if self.options.is_lenient:  # A rejected row is written with all its columns.
            columns = self._native_schema.names
        elif not columns:  # A batch that a plug-in builds from no columns would have no rows.
            columns = self._native_schema.names[:1]
        # A cast could fail on a skipped row, change a row number in its error, or change a comparison.
        needs_cast = len(native_fields) < len(request.columns) or any(
            field.type != self.schema.field(name).type for name, field in native_fields.items()
        )
        filters = []
        if request.can_skip_silently and not needs_cast:
            filters = [
                replace(column_filter, column=native_fields[column_filter.column].name)
                for column_filter in request.filters
            ]
        return ScanRequest(columns, request.batch_rows, filters, request.limit)


class _OffsetBatch(NamedTuple):
    batch: pa.RecordBatch
    offset: Any
    """The offset from which the rows after `batch` are read."""


class UnboundedArrowSource(PrefetchingSource[_OffsetBatch]):
    """An unbounded source that can resume at an offset: any JSON value that the subclass chooses."""

    position: SourcePosition

    def __init__(self, schema: pa.Schema, declared: pa.Schema, options: ConnectorOptions) -> None:
        """`schema` has the source's own columns. `declared` and `options` are those of `create_source`."""
        super().__init__(_format_label(options), options.source_options)
        self.schema = resolve_schema(self.label, declared, schema)
        self.position = {"kind": "offset", "connector": options.connector_name, "offset": None}
        self._native_schema = schema

    @abstractmethod
    def read_from_offset(self, offset: Any) -> Iterable[tuple[pa.RecordBatch, Any] | None]:
        """Yield each batch after `offset`, with the offset that follows it. None means the first row.

        This runs on its own thread, and may block. It should yield None about once a second while it has no
        rows, since a run that ends can close it only at a `yield`. Returning ends the stream.
        """

    def commit_offset(self, offset: Any) -> None:
        """Release the rows before `offset`, if the system needs that: no run will ask for them again."""

    def sample(self, columns: Sequence[str]) -> Sample:
        """Return no rows, since planning must not consume any."""
        return Sample(pa.Table.from_batches([], project_schema(self.schema, columns)))

    def resume_from(self, position: SourcePosition) -> Self | None:
        if position["kind"] != "offset" or position["connector"] != self.position["connector"]:
            return None
        source = copy.copy(self)
        source.position = self._build_position(position["offset"])
        return source

    @contextlib.contextmanager
    def open_acknowledger(self) -> Iterator[Callable[[SourcePosition], None]]:
        """Open a callback that calls `commit_offset` whenever the acknowledged offset changes."""
        committed_offset = None

        def acknowledge(position: SourcePosition) -> None:
            nonlocal committed_offset
            if position["offset"] != committed_offset:
                committed_offset = position["offset"]
                with wrap_input_errors(self.label):
                    self.commit_offset(committed_offset)

        yield acknowledge

    def _build_position(self, offset: Any) -> SourcePosition:
        """Return a copy of `position` with `offset`, the plug-in's value for `read_from_offset`."""
        return {**self.position, "offset": offset}

    def _claim_queue(self, schema: pa.Schema) -> PrefetchQueue[_OffsetBatch]:
        """Start a new thread that prefetches from `read_from_offset`, and return its queue."""
        columns = [field.name for field in _match_native_fields(self._native_schema, schema.names).values()]
        queue = PrefetchQueue[_OffsetBatch](self.label, self._produce_items, PREFETCH_ROW_COUNT)
        queue.attach(self, columns)
        return queue

    def _produce_items(self, columns: Sequence[str]) -> Iterator[tuple[_OffsetBatch, int] | None]:
        """Yield the items for the queue, each with its size in rows, where a wide row counts as several."""
        for item in self.read_from_offset(self.position["offset"]):
            if item is None:
                yield None
                continue
            batch, offset = item
            _check_batch(self.label, batch, columns)
            # This gives a private copy, in the form that a checkpoint would restore.
            stored_offset = json.loads(json.dumps(offset, allow_nan=False))
            yield (
                _OffsetBatch(batch, stored_offset),
                max(get_item_size(batch.num_rows, count_bytes(batch)), 1),
            )

    def _create_decoder(self, schema: pa.Schema) -> Decode[_OffsetBatch]:
        """Return a decoder that casts the queued batches to `schema`, numbering rows across calls."""
        row_offset = 0

        def decode_items(items: list[_OffsetBatch]) -> Iterator[SourceBatch]:
            nonlocal row_offset
            with wrap_input_errors(self.label):
                yield from cast_batches(
                    self.label, (item.batch for item in items), schema, self.options, row_offset
                )
            row_offset += sum(item.batch.num_rows for item in items)

        return decode_items

    def _get_progress(self, items: list[_OffsetBatch], previous: SourceProgress) -> SourceProgress:
        """Return the progress at the offset of the last of `items`, or of `previous` if empty."""
        position = self._build_position(items[-1].offset) if items else previous.position
        return super()._get_progress(items, previous)._replace(position=position)


def _format_label(options: ConnectorOptions) -> str:
    """Return the table's name for messages: "the CONNECTOR table TABLE"."""
    return f"the {options.connector_name} table {options.table}"


def _match_native_fields(native_schema: pa.Schema, columns: Sequence[str]) -> dict[str, pa.Field]:
    """Map each of `columns` to its field in `native_schema`, ignoring case. Absent columns are omitted."""
    indexes = find_name_indices(native_schema.names, columns)
    return {
        name: native_schema[index] for name, index in zip(columns, indexes, strict=True) if index is not None
    }


def _check_batch(label: str, batch: pa.RecordBatch, columns: Sequence[str]) -> pa.RecordBatch:
    """Return `batch`. Raise `InputError` if it is not a `RecordBatch` or lacks one of `columns`.

    A missing column would otherwise be read as NULL.
    """
    if not isinstance(batch, pa.RecordBatch):
        raise InputError(f"The connector of {label} yielded a {type(batch).__name__}, not a RecordBatch.")
    if missing_names := set(columns).difference(batch.schema.names):
        raise InputError(f"The connector of {label} yielded a batch without the column {min(missing_names)}.")
    return batch
