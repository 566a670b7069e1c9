"""The source interface: what the optimizer and the runtime need from an input."""

import copy
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import pyarrow as pa

from fedopt.connectors.batch_utils import (
    SAMPLE_ROWS,
    build_sample_table,
    is_within_sample_size,
    rebatch,
    take_first_batches,
)
from fedopt.connectors.casting.schemas import get_field_type_name, project_schema
from fedopt.connectors.options import DEFAULT_SOURCE_OPTIONS, SourceOptions
from fedopt.connectors.scan import ScanRequest
from fedopt.connectors.source_batch import SourceBatch, SourcePosition, raise_at_first_error
from fedopt.plan.usage import NO_USAGE, ColumnUsage

type FieldPath = tuple[str, ...]
"""A column name, followed by the names of nested struct fields."""


@dataclass(frozen=True)
class Sample:
    """About `SAMPLE_ROWS` rows of an input, in input order."""

    table: pa.Table
    total_rows: int | None = None
    """The exact or estimated row count of the whole input, if it is known."""
    covers_input: bool = False
    """Whether the rows are drawn from the whole input, and not only from its start."""
    work_units: Mapping[str, float] = field(default_factory=dict)
    """The work units that reading the sampled columns takes per row, by cost feature."""


class BlockMinimum(NamedTuple):
    """The minimum of one column over a block of consecutive rows."""

    row_count: int
    value: pa.Scalar


def estimate_read_work(format_name: str, schema: pa.Schema) -> dict[str, float]:
    """Return the cost model's work units for reading one row of `schema` in `format_name`.

    `read.FORMAT.value` counts the primitive columns, and `read.FORMAT.text` all others.
    """
    variable_width_count = sum(not pa.types.is_primitive(data_type) for data_type in schema.types)
    return {
        f"read.{format_name}.value": len(schema) - variable_width_count,
        f"read.{format_name}.text": variable_width_count,
    }


class Source(ABC):
    """One input, as batches in input order. An implementation extends `BoundedSource` or `UnboundedSource`.

    Every batch has exactly the requested columns, with the types in `schema`. Invalid data raises an
    `InputError` that names its location.
    """

    label: str
    """The input's name in messages: a path, or a phrase such as "the DataFrame t"."""
    schema: pa.Schema
    """The declared columns, then the inferred ones, all in types that DuckDB returns unchanged."""
    options: SourceOptions = DEFAULT_SOURCE_OPTIONS
    is_unbounded: bool = False
    """Whether rows arrive over time, so that the input may never end."""
    is_repeatable: bool = True
    """Whether `scan` may be called more than once."""
    files: Sequence[Path] = ()
    """The fixed list of files that the source reads, in listing order."""
    tailed_pattern: str | None = None
    """The file, directory or glob that the source tails."""
    hidden_columns: Collection[str] = ()
    """The columns that `*` omits."""
    usage: ColumnUsage = NO_USAGE
    """The column usage of all scripts that read the source."""
    untyped_paths: Sequence[FieldPath] = ()
    """The columns and struct fields that were inferred as VARCHAR because they had no value."""

    @abstractmethod
    def sample(self, columns: Sequence[str]) -> Sample:
        """Return rows of `columns` for statistics. This consumes nothing: `scan` still yields them."""

    @abstractmethod
    def scan(self, request: ScanRequest) -> Iterator[SourceBatch]:
        """Yield the rows for `request`, in batches of at most `request.batch_rows`.

        A bad row raises `InputError`, unless the source's options ask for it to be marked in its batch.
        """

    def read_batches(self, columns: Sequence[str], batch_rows: int) -> Iterator[pa.RecordBatch]:
        """Yield `columns` as plain record batches, and raise `InputError` at the first bad row."""
        batches = raise_at_first_error(self.scan(ScanRequest(columns, batch_rows)))
        return (source_batch.batch for source_batch in batches)

    @property
    def is_resumable(self) -> bool:
        """Whether a restarted run can read again the rows that followed a checkpoint."""
        return self.is_repeatable

    def with_options(self, options: SourceOptions) -> Self:
        """Return a copy of the source that has other options."""
        source = copy.copy(self)
        source.options = options
        return source

    def with_schema(self, schema: pa.Schema) -> Self:
        """Return a copy of the source that presents `schema` to the planner."""
        source = copy.copy(self)
        source.schema = schema
        return source

    def add_usage(self, usage: ColumnUsage) -> None:
        """Merge into `self.usage` how one more script uses the source's columns, such as through `*`."""
        self.usage = self.usage.union(usage)

    def set_planned_schema(self, schema: pa.Schema, declared: pa.Schema) -> None:  # noqa: B027
        """Check later records against `schema`, that of a stored plan, instead of the inferred one.

        `declared` has its declared columns. Only a source that monitors new fields uses this.
        """

    def add_resumed_star(self, planned_names: Collection[str], new_names: Collection[str]) -> None:  # noqa: B027
        """Record that a query resumed from a checkpoint had expanded `*` to `planned_names`.

        `new_names` are the columns that the source has gained since. A source that monitors new fields
        reports a record with one of them as an error for that query. By default, this does nothing.
        """

    def get_type_advice(self) -> str:
        """Return a hint on a used column whose type could not be inferred, for a binding error, or ""."""
        used_names = self.usage.value_names | self.usage.qualifier_names
        used_paths = [path for path in self.untyped_paths if path[-1].lower() in used_names]
        if not used_paths:
            return ""
        path = used_paths[0]
        advice = (
            f"Planning saw no value of {'.'.join(path)} in {self.label}, so it was taken for VARCHAR."
            f" Declare the type of {path[0]} in CREATE TABLE"
        )
        if path == ("before",) and "after" in self.schema.names:  # Debezium's row images have one type.
            return f"{advice}: before {get_field_type_name(self.schema.field('after'))}"
        return f"{advice}."

    def _apply_error_policy(self, batches: Iterable[SourceBatch]) -> Iterable[SourceBatch]:
        """Raise at the first bad row of `batches`, unless the consumers handle row errors."""
        return batches if self.options.defers_row_errors else raise_at_first_error(batches)

    def _build_sample_table(self, batches: Iterable[SourceBatch], schema: pa.Schema) -> pa.Table:
        """Return the first valid rows of `batches`, up to the size of a sample."""
        return build_sample_table(
            (source_batch.drop_bad_rows() for source_batch in self._apply_error_policy(batches)), schema
        )


class BoundedSource[Split = Any](Source):
    """A source whose rows all exist when it is opened.

    It consists of splits, which can be read independently and in any order. They are opaque to the
    runtime, which may reorder them by event time. Its position is a row count, kept by `BoundedCursor`.
    """

    accepts_filters: bool = False
    """Whether the source makes use of `ScanRequest.filters`, so that deriving them pays."""

    @abstractmethod
    def list_splits(self, request: ScanRequest) -> Sequence[Split]:
        """Return the splits that `request` needs, in input order."""

    @abstractmethod
    def read_splits(self, splits: Sequence[Split], request: ScanRequest) -> Iterator[SourceBatch]:
        """Yield the rows of `splits` in that order, in batches of any size, with bad rows marked."""

    def scan(self, request: ScanRequest, splits: Sequence[Split] | None = None) -> Iterator[SourceBatch]:
        """Yield the rows of `splits`, by default of all. Only a batch that reports skipped rows is empty."""
        batches: Iterable[SourceBatch] = self.read_splits(
            self.list_splits(request) if splits is None else splits, request
        )
        if request.limit is not None:
            batches = _apply_limit(batches, request.limit)
        batches = self._apply_error_policy(batches)
        if request.filters:
            return _rebatch_between_skips(batches, request.batch_rows)
        return rebatch(batches, request.batch_rows, SourceBatch.concat)

    def get_block_minimums(self, column: str, splits: Sequence[Split]) -> list[BlockMinimum] | None:
        """Return the minimum of `column` for each consecutive block of `splits`.

        Return None if that would require a scan.
        """
        return None

    def migrate_row_count(self, row_count: int, splits: Sequence[Split]) -> int:
        """Convert `row_count`, the rows of `splits` that a format 1 or 2 checkpoint had consumed.

        Return the same position in the current row numbering, which by default is `row_count` itself.
        """
        return row_count

    def _sample_first_rows(self, columns: Sequence[str]) -> Sample:
        """Return a sample from the start of the input, for a source that cannot seek."""
        # The extra row tells whether the sample is the whole input.
        request = ScanRequest(columns, SAMPLE_ROWS, limit=SAMPLE_ROWS + 1)
        first_batches = take_first_batches(self.scan(request))
        table = self._build_sample_table(first_batches, project_schema(self.schema, columns))
        is_complete = is_within_sample_size(first_batches)
        return Sample(table, table.num_rows if is_complete else None, covers_input=is_complete)


class SingleSplitSource(BoundedSource[None]):
    """A bounded source that can only be read from its first row to its last."""

    @abstractmethod
    def read_rows(self, request: ScanRequest) -> Iterator[SourceBatch]:
        """Yield the rows in batches of any size, with bad rows marked."""

    def list_splits(self, request: ScanRequest) -> Sequence[None]:
        return [None]

    def read_splits(self, splits: Sequence[None], request: ScanRequest) -> Iterator[SourceBatch]:
        return self.read_rows(request)


class FileSource(BoundedSource[Path]):
    """A bounded source whose splits are its `files`."""

    def list_splits(self, request: ScanRequest) -> Sequence[Path]:
        return self.files


class UnboundedSource(Source):
    """A source that delivers rows as they arrive, and tracks its own position.

    `scan` does not block. Each poll yields what has arrived, which may be no rows, and its last batch
    carries the source's progress. An option may give the stream an end, which clears `is_unbounded`.
    """

    is_unbounded = True
    is_repeatable = False
    partition_column: str | None = None
    """The column that holds each row's partition index, if watermarks are generated per partition."""
    position: SourcePosition | None = None
    """The position at which `scan` starts, or None if rows cannot be read again."""

    @property
    def is_resumable(self) -> bool:
        return self.position is not None

    @property
    def partition_count(self) -> int:
        """The number of input partitions, for each of which watermarks are tracked. It may grow."""
        return 1

    def resume_from(self, position: SourcePosition) -> UnboundedSource | None:
        """Return this source starting at `position`, or None if `position` belongs to another input."""
        return None

    def open_acknowledger(self) -> AbstractContextManager[Callable[[SourcePosition], None]]:
        """Open a callback by which a run declares that it will not ask again for rows before a position."""
        return nullcontext(lambda _: None)

    def set_arrival_callback(self, callback: Callable[[], None]) -> None:
        """Register `callback`, which any thread may call when the next poll should not wait.

        That is at an error, at the end, when the buffer is full, and at the first row after an empty poll.
        """

    def halt(self) -> None:
        """End the stream after the rows that are already buffered. Any thread may call this."""


def _apply_limit(batches: Iterable[SourceBatch], limit: int) -> Iterator[SourceBatch]:
    """Yield the first `limit` rows of `batches`, and pull no batch after them."""
    remaining_count = limit
    if not remaining_count:
        return
    for source_batch in batches:
        if source_batch.num_rows >= remaining_count:
            yield source_batch.slice(0, remaining_count)
            return
        remaining_count -= source_batch.num_rows
        yield source_batch


def _rebatch_between_skips(batches: Iterable[SourceBatch], batch_rows: int) -> Iterator[SourceBatch]:
    """Rebatch each run of consecutive rows, and keep the batches that report skipped rows between them."""
    for is_skip, run in itertools.groupby(batches, lambda source_batch: source_batch.skipped_row_count > 0):
        if is_skip:
            yield from run
        else:
            yield from rebatch(run, batch_rows, SourceBatch.concat)
