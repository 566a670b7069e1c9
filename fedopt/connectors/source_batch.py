"""`SourceBatch`: a record batch with its row errors, the provenance of its rows and the source's progress."""

import bisect
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fedopt.errors import InputError
from fedopt.execution.batch import from_numpy


class RowError(NamedTuple):
    """The reason why a row is bad or late."""

    problem: str
    advice: str = ""
    column: str | None = None
    is_fatal: bool = False
    """Whether the cause lies outside the row, so that the option `rejects` does not apply."""
    further_errors: tuple[RowError, ...] = ()
    """The errors in later columns of the same row."""
    star_columns: frozenset[str] = frozenset()
    """If the error affects only queries with `*`: the columns that such a query reads."""
    new_columns: frozenset[str] = frozenset()
    """If the error affects only a resumed `*`: the columns that it lacks, which a later query may read."""

    def affects_reader(self, columns: Collection[str]) -> bool:
        """Return whether the error makes the row bad for a query that reads `columns`."""
        if not self.new_columns.isdisjoint(columns):
            return False
        return (self.column is None or self.column in columns) and self.star_columns.issubset(columns)

    def to_input_error(self, location: str) -> InputError:
        """Return the exception that stops a query at this row, which is at `location`."""
        if self.column is not None:
            location = f"{location}, column {self.column}"
        if self.is_fatal:
            return InputError(f"{location}: {self.problem}. {self.advice}")
        advice = f"{self.advice} To reject such rows and continue, give the table the option rejects = 'FILE'"
        return InputError(f"{location}: {self.problem}. {advice.lstrip()}.")


type RowErrors = Mapping[int, RowError]
"""Row errors by row index."""


def add_row_error(errors: dict[int, RowError], row_index: int, error: RowError) -> None:
    """Add `error` to `errors`, after any error that the row `row_index` already has."""
    if first_error := errors.get(row_index):
        errors[row_index] = first_error._replace(further_errors=(*first_error.further_errors, error))
    else:
        errors[row_index] = error


class RowProvenance(ABC):
    """Consecutive rows in their original form. It is consulted only for rows that are reported."""

    @abstractmethod
    def get_locations(self, row_indexes: Sequence[int], /) -> Sequence[str]:
        """Return the location of each row for messages, such as its file and line."""

    @abstractmethod
    def get_raw_rows(self, row_indexes: Sequence[int], /) -> Sequence[str | bytes]:
        """Return each whole row, as a JSON object or as the input's bytes. `row_indexes` ascend."""

    def estimate_bytes(self) -> int:
        """Return the approximate memory that this keeps alive, beyond the decoded columns."""
        return 0


class ProvenanceSpan(NamedTuple):
    """The rows of one `RowProvenance` from index `start` up to but excluding `stop`."""

    provenance: RowProvenance
    start: int
    stop: int


type SourcePosition = dict[str, Any]
"""How far an input has been read, as JSON values. It is stored in checkpoints, and opaque to the runtime."""


class PartitionState(IntEnum):
    """The state of one partition of an unbounded source."""

    BUSY = 0
    """The partition may have unread rows."""
    DRAINED = 1
    """The partition is known to have no unread row."""
    ENDED = 2


class SourceProgress(NamedTuple):
    """The state of an unbounded source after all the rows of one poll."""

    position: SourcePosition | None = None
    partition_states: Sequence[PartitionState] = (PartitionState.BUSY,)
    backlog_row_count: float = 0
    """The approximate number of rows that were waiting beyond those of the poll."""
    is_behind: bool = False
    """Whether the source's buffer was full."""
    arrival_time: float | None = None
    """The monotonic time at which the last row of the poll arrived."""


@dataclass(frozen=True)
class SourceBatch:
    """A batch as a source delivers it.

    A bad row stays in the batch, with arbitrary values, so that positions do not depend on the query.
    """

    batch: pa.RecordBatch
    errors: RowErrors
    spans: Sequence[ProvenanceSpan]
    progress: SourceProgress | None = None
    skipped_row_count: int = 0
    """For an empty batch: how many rows a pushed-down filter has skipped at this point of the input."""

    @classmethod
    def from_batch(
        cls, batch: pa.RecordBatch, errors: RowErrors, provenance: RowProvenance, start: int = 0
    ) -> SourceBatch:
        """Wrap `batch`, whose rows are those of `provenance` from index `start` on."""
        return cls(batch, errors, [ProvenanceSpan(provenance, start, start + batch.num_rows)])

    @classmethod
    def from_skipped_rows(cls, schema: pa.Schema, row_count: int) -> SourceBatch:
        """Return the empty batch of `schema` that reports `row_count` skipped rows."""
        return cls(pa.RecordBatch.from_pylist([], schema), {}, (), skipped_row_count=row_count)

    @classmethod
    def concat(cls, batches: Sequence[SourceBatch]) -> SourceBatch:
        """Concatenate `batches`, which have one schema, without `progress` and `skipped_row_count`."""
        errors: dict[int, RowError] = {}
        spans: list[ProvenanceSpan] = []
        offset = 0
        for source_batch in batches:
            errors |= {offset + row_index: error for row_index, error in source_batch.errors.items()}
            spans += source_batch.spans
            offset += source_batch.num_rows
        return cls(pa.concat_batches([source_batch.batch for source_batch in batches]), errors, spans)

    @property
    def num_rows(self) -> int:
        return int(self.batch.num_rows)

    def estimate_bytes(self) -> int:
        """Return the approximate memory that the batch and its provenance keep alive."""
        provenances = {id(span.provenance): span.provenance for span in self.spans}
        provenance_bytes = sum(provenance.estimate_bytes() for provenance in provenances.values())
        return int(self.batch.get_total_buffer_size()) + provenance_bytes

    def slice(self, start: int, length: int) -> SourceBatch:
        """Return `length` rows from index `start` on, without the progress."""
        indexes = range(start, start + length)
        candidates = indexes if length < len(self.errors) else self.errors  # Iterate over the shorter one.
        errors = {
            index - start: self.errors[index]
            for index in candidates
            if index in indexes and index in self.errors
        }
        spans = []
        for span, offset in self._iter_span_offsets():
            span_start = max(span.start + indexes.start - offset, span.start)
            span_stop = min(span.start + indexes.stop - offset, span.stop)
            if span_start < span_stop:
                spans.append(ProvenanceSpan(span.provenance, span_start, span_stop))
        return SourceBatch(self.batch.slice(start, length), errors, spans)

    def select_errors(self, columns: Collection[str]) -> RowErrors:
        """Return the row errors that affect a query which reads `columns`, preferring a row's fatal one."""
        errors = {}
        for row_index, first_error in self.errors.items():
            row_errors = [
                error for error in (first_error, *first_error.further_errors) if error.affects_reader(columns)
            ]
            if row_errors:
                errors[row_index] = max(row_errors, key=lambda error: error.is_fatal)
        return errors

    def drop_bad_rows(self) -> pa.RecordBatch:
        """Return the rows that have no error."""
        if not self.errors:
            return self.batch
        if not self.batch.num_columns:  # `take` would lose the row count.
            return self.batch.slice(0, self.num_rows - len(self.errors))
        valid_indexes = np.delete(np.arange(self.num_rows), list(self.errors))
        return self.batch.take(from_numpy(valid_indexes, pa.int64()))

    def get_location(self, row_index: int) -> str:
        """Return the location of one row in the input."""
        return self.get_locations([row_index])[0]

    def get_locations(self, row_indexes: Sequence[int]) -> list[str]:
        """Return the locations in the input of the rows at `row_indexes`, which ascend."""
        locations: list[str] = []
        for provenance, indexes in self._group_by_provenance(row_indexes):
            locations += provenance.get_locations(indexes)
        return locations

    def get_raw_rows(self, row_indexes: Sequence[int]) -> list[str | bytes]:
        """Return the original form of the rows at `row_indexes`, which ascend."""
        raw_rows: list[str | bytes] = []
        for provenance, indexes in self._group_by_provenance(row_indexes):
            raw_rows += provenance.get_raw_rows(indexes)
        return raw_rows

    def _group_by_provenance(self, row_indexes: Sequence[int]) -> Iterator[tuple[RowProvenance, list[int]]]:
        """Yield each provenance that has some of `row_indexes`, with their indexes in that provenance."""
        start = 0
        for span, offset in self._iter_span_offsets():
            stop = bisect.bisect_left(row_indexes, offset + span.stop - span.start)
            if start < stop:
                yield span.provenance, [index - offset + span.start for index in row_indexes[start:stop]]
                start = stop

    def _iter_span_offsets(self) -> Iterator[tuple[ProvenanceSpan, int]]:
        """Yield each span with the batch index of its first row."""
        offset = 0
        for span in self.spans:
            yield span, offset
            offset += span.stop - span.start


def raise_at_first_error(batches: Iterable[SourceBatch]) -> Iterator[SourceBatch]:
    """Yield the rows of `batches` before the first bad row, and then raise its `InputError`.

    The batch with that row is sliced, so that results do not depend on batch boundaries.
    """
    for source_batch in batches:
        if not source_batch.errors:
            yield source_batch
            continue
        row_index = min(source_batch.errors)
        if row_index:
            yield source_batch.slice(0, row_index)
        raise source_batch.errors[row_index].to_input_error(source_batch.get_location(row_index))


def bisect_failing_rows[E: Exception](
    attempt: Callable[[int, int], object], error_type: type[E], start: int, stop: int
) -> Iterator[tuple[int, E]]:
    """Yield in order each row that makes `attempt(start, stop)` raise `error_type`, with its error.

    The rows are found by bisection, which is slow if they are many.
    """
    try:
        attempt(start, stop)
    except error_type as error:
        if stop - start == 1:
            yield start, error
        elif stop > start:
            middle = (start + stop) // 2
            yield from bisect_failing_rows(attempt, error_type, start, middle)
            yield from bisect_failing_rows(attempt, error_type, middle, stop)
