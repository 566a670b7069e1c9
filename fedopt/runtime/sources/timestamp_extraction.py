"""Turns source batches into the rows of a scan, with their offsets and event times."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fedopt.connectors.casting.constraints import mark_null_violations
from fedopt.connectors.casting.schema_adapter import scatter_values
from fedopt.connectors.scan import ScanRequest
from fedopt.connectors.source import BoundedSource, Source
from fedopt.connectors.source_batch import RowError, RowErrors, SourceBatch
from fedopt.errors import InputError
from fedopt.execution.batch import Batch, Integers, find_true_rows, from_numpy
from fedopt.execution.timestamps import to_event_times
from fedopt.plan.expressions import Column, Expression
from fedopt.plan.nodes import EventTime, Scan
from fedopt.plan.short_circuits import force_short_circuit
from fedopt.plan.time_domain import MAX_EVENT_TIME, MAX_WATERMARK, MIN_WATERMARK, NULL_TIMESTAMP
from fedopt.runtime.bad_rows.failing_rows import evaluate_tolerantly, find_cause
from fedopt.runtime.bad_rows.screening import RowScreen


class ScannedRows(NamedTuple):
    """The rows of one source batch as a scan sees them, divided into valid and bad ones."""

    batch: Batch
    """The valid rows."""
    timestamps: list[Integers]
    """One array for each event time of the scan, with `NULL_TIMESTAMP` where a row has none."""
    min_timestamps: list[int]
    """The minimum of each array of `timestamps`."""
    source_batch: SourceBatch
    """All the rows that were consumed."""
    source_indexes: Integers | None
    """The index in `source_batch` of each row of `batch`, or None if no row was removed."""
    bad_rows: RowErrors
    """By index in `source_batch`."""
    error: InputError | None = None
    """The error of the row that follows these. It stops the query once these have been emitted."""

    @property
    def consumed_count(self) -> int:
        """The number of source rows covered, including the bad ones."""
        return self.source_batch.num_rows

    def to_source_indexes(self, indexes: Integers) -> list[int]:
        """Convert `indexes` of `batch` to indexes of `source_batch`."""
        source_indexes: list[int] = (
            indexes if self.source_indexes is None else self.source_indexes[indexes]
        ).tolist()
        return source_indexes

    def reject(self, errors: RowErrors, *, is_lenient: bool) -> ScannedRows:
        """Return a copy with the rows in `errors`, by index in `batch`, moved to `bad_rows`.

        At the first fatal error, or the first of any kind unless `is_lenient`, the copy is truncated instead
        and has `error` set.
        """
        if not errors:
            return self
        indexes = np.fromiter(errors, np.int64, len(errors))
        bad_rows = dict(zip(self.to_source_indexes(indexes), errors.values(), strict=True))
        fatal_indexes = [index for index, error in errors.items() if error.is_fatal or not is_lenient]
        if not fatal_indexes:
            valid_rows = self._take(np.delete(np.arange(self.batch.length), indexes))
            return valid_rows._replace(bad_rows={**self.bad_rows, **bad_rows})
        stop = min(fatal_indexes)
        [source_stop] = self.to_source_indexes(np.array([stop]))
        earlier_errors = {index: error for index, error in errors.items() if index < stop}
        earlier_rows = self._take(np.arange(stop)).reject(earlier_errors, is_lenient=True)
        error = bad_rows[source_stop].to_input_error(self.source_batch.get_location(source_stop))
        return earlier_rows._replace(source_batch=self.source_batch.slice(0, source_stop), error=error)

    def _take(self, indexes: Integers) -> ScannedRows:
        """Return a copy with only the valid rows at `indexes` of `batch`, and their timestamps."""
        timestamps = [array[indexes] for array in self.timestamps]
        return self._replace(
            batch=self.batch.select(indexes).materialize(),
            timestamps=timestamps,
            min_timestamps=list(map(_find_min_timestamp, timestamps)),
            source_indexes=indexes if self.source_indexes is None else self.source_indexes[indexes],
        )


class AcceptedRows(NamedTuple):
    """The rows of a source batch that go on to a query's operators."""

    rows: ScannedRows
    batch: Batch
    """`rows.batch`, or a selection from it."""

    def get_location(self, index: int) -> str:
        """Return the location in the input of row `index` of `batch`."""
        [source_index] = self._to_source_indexes(np.array([index]))
        return self.rows.source_batch.get_location(source_index)

    def apply_screen(self, screen: RowScreen) -> AcceptedRows:
        """Return a copy without the rows that fail `screen`, with the bad ones added to `rows.bad_rows`."""
        batch, errors = screen.remove_failing_rows(self.batch)
        if not errors:
            return AcceptedRows(self.rows, batch)
        source_indexes = self._to_source_indexes(np.fromiter(errors, np.int64, len(errors)))
        bad_rows = {**self.rows.bad_rows, **dict(zip(source_indexes, errors.values(), strict=True))}
        return AcceptedRows(self.rows._replace(bad_rows=bad_rows), batch)

    def _to_source_indexes(self, indexes: Integers) -> list[int]:
        """Convert `indexes` of `batch` to indexes of `rows.source_batch`."""
        selection = self.batch.selection
        return self.rows.to_source_indexes(indexes if selection is None else selection[indexes])


def open_scan(
    source: Source, request: ScanRequest, splits: Sequence[Any] | None = None
) -> Iterator[SourceBatch]:
    """Scan `source`, or only its `splits`, with the violations of NOT NULL marked as row errors."""
    return mark_null_violations(_scan_splits(source, request, splits), source.options)


def _scan_splits(source: Source, request: ScanRequest, splits: Sequence[Any] | None) -> Iterator[SourceBatch]:
    """Return the batches of `source` for `request`. `splits` restricts only a `BoundedSource`."""
    return source.scan(request, splits) if isinstance(source, BoundedSource) else source.scan(request)


def replay_rows(
    scan: Scan, source: Source, row_count: int | None = None, splits: Sequence[Any] | None = None
) -> Iterator[AcceptedRows]:
    """Read a repeatable `source`, or its `splits`, again up to the batch that holds row `row_count`."""
    row_offset = 0
    for source_batch in _scan_splits(source, ScanRequest(list(scan.fields.values())), splits):
        rows = extract_rows(scan, source_batch, row_offset, is_lenient=True)
        yield AcceptedRows(rows, rows.batch)
        row_offset += source_batch.num_rows
        if row_count is not None and row_offset >= row_count:
            return


def scan_rows(
    scan: Scan, source: Source, request: ScanRequest, splits: Sequence[Any] | None = None
) -> Iterator[ScannedRows]:
    """Yield the rows of `scan`. If `source` has `rejects`, the caller must account for the bad ones.

    Otherwise a bad row raises, after the rows before it, so that results do not depend on the batch size.
    """
    row_offset = 0
    for source_batch in open_scan(source, request, splits):
        if source_batch.skipped_row_count:
            row_offset += source_batch.skipped_row_count
            continue
        rows = extract_rows(scan, source_batch, row_offset, is_lenient=source.options.is_lenient)
        yield rows
        if rows.error:
            raise rows.error
        row_offset += rows.consumed_count


def extract_rows(scan: Scan, source_batch: SourceBatch, row_offset: int, *, is_lenient: bool) -> ScannedRows:
    """Return the columns, offsets and event times of `scan` for `source_batch`.

    `row_offset` rows of the stream precede the batch. If `is_lenient`, bad rows move to `bad_rows`.
    Otherwise, or at a fatal error, the result ends before the bad row and has `error` set.
    """
    columns = {column: source_batch.batch.column(name) for column, name in scan.fields.items()}
    batch = Batch(columns, source_batch.num_rows)
    if scan.offset_column:
        start = scan.first_offset + row_offset
        batch = batch.with_columns(
            {scan.offset_column: from_numpy(np.arange(start, start + batch.length), pa.int64())}
        )
    rows = ScannedRows(batch, [], [], source_batch, None, {})
    if source_batch.errors:
        rows = rows.reject(source_batch.select_errors(scan.fields.values()), is_lenient=is_lenient)
    for column, event_time in scan.event_times.items():
        rows = _add_timestamps(rows, column, event_time, is_lenient=is_lenient)
    return rows


def mask_null_timestamps(timestamps: Integers) -> Integers:
    """Replace `NULL_TIMESTAMP` by `MIN_WATERMARK`, so that a row without a time raises no maximum."""
    if timestamps.max(initial=0) < NULL_TIMESTAMP:
        return timestamps
    return np.where(timestamps == NULL_TIMESTAMP, MIN_WATERMARK, timestamps)


def _add_timestamps(
    rows: ScannedRows, column: Column, event_time: EventTime, *, is_lenient: bool
) -> ScannedRows:
    """Compute `event_time` as `column`, and reject the rows that need a valid one and lack it.

    A row that the guard excludes needs no time. It stays, since other consumers of the scan may use it.
    """
    finds_all_errors = is_lenient or bool(event_time.guard)
    values, evaluation_errors = _evaluate_expression(
        event_time, event_time.value, rows.batch, finds_all_errors=finds_all_errors
    )
    timestamps = to_event_times(values, column, is_validated=True)
    min_timestamp = _find_min_timestamp(timestamps)
    errors: RowErrors = {}
    if min_timestamp < -MAX_EVENT_TIME or timestamps.max(initial=0) > MAX_EVENT_TIME:
        is_valid = (timestamps >= -MAX_EVENT_TIME) & (timestamps <= MAX_EVENT_TIME)
        invalid_indexes = np.flatnonzero(~is_valid)
        infinite_indexes = np.intersect1d(
            invalid_indexes, find_true_rows(values.is_valid()), assume_unique=True
        )
        if event_time.is_optional:  # NULL is then a valid time.
            invalid_indexes = np.union1d(infinite_indexes, np.fromiter(evaluation_errors, np.int64))
        bad_indexes, guard_errors = _apply_guard(
            event_time, rows.batch, invalid_indexes, is_lenient=is_lenient
        )
        errors = {
            index: evaluation_errors.get(index) or _describe_invalid_time(event_time, values[index])
            for index in bad_indexes
        } | guard_errors
        timestamps = np.where(is_valid, timestamps, NULL_TIMESTAMP)
        min_timestamp = _find_min_timestamp(timestamps)
        if len(infinite_indexes) and column is not event_time.value:  # An input column must keep its values.
            valid_indexes = np.flatnonzero(is_valid)
            values = scatter_values(
                values.take(from_numpy(valid_indexes, pa.int64())), valid_indexes, len(values)
            )
    rows = rows._replace(
        batch=rows.batch.with_columns({column: values}),
        timestamps=[*rows.timestamps, timestamps],
        min_timestamps=[*rows.min_timestamps, min_timestamp],
    )
    return rows.reject(errors, is_lenient=is_lenient)


def _find_min_timestamp(timestamps: Integers) -> int:
    """Return the minimum of `timestamps`, at most `MAX_WATERMARK - 1`, which is also the empty result."""
    return int(timestamps.min(initial=MAX_WATERMARK - 1))


def _describe_invalid_time(event_time: EventTime, value: pa.Scalar) -> RowError:
    """Return the row error for an event time `value` that is NULL or out of range."""
    if value.is_valid:
        return RowError(f"the event time {event_time.name} is infinite, or over 36,000 years from 1970")
    advice = f"To skip such rows, read the input through a subquery with WHERE {event_time.name} IS NOT NULL."
    return RowError(f"the event time {event_time.name} is NULL", advice)


def _apply_guard(
    event_time: EventTime, batch: Batch, indexes: Integers, *, is_lenient: bool
) -> tuple[list[int], dict[int, RowError]]:
    """Evaluate the guard of `event_time` on the rows of `batch` at `indexes`.

    Return the indexes that pass, which is all of them without a guard, and the evaluation errors by index.
    Unless `is_lenient`, only the first error is returned.
    """
    if not event_time.guard or not len(indexes):
        return indexes.tolist(), {}
    guard = force_short_circuit(event_time.guard)
    passes, errors = _evaluate_expression(
        event_time, guard, batch.select(indexes).materialize(), finds_all_errors=is_lenient
    )
    errors_by_index = dict(zip(indexes[list(errors)].tolist(), errors.values(), strict=True))
    return indexes[find_true_rows(passes)].tolist(), errors_by_index


def _evaluate_expression(
    event_time: EventTime, expression: Expression, batch: Batch, *, finds_all_errors: bool
) -> tuple[pa.Array, RowErrors]:
    """Return the values of `expression` on `batch`, with NULL where it fails, and the errors by row index.

    The messages name `event_time`, whose value or guard `expression` is. Unless `finds_all_errors`, only the
    first error is returned.
    """
    values, failed_indexes = evaluate_tolerantly(expression, batch, stops_early=not finds_all_errors)
    if not len(failed_indexes):
        return values, {}
    problem = f"the event time {event_time.name} cannot be computed"
    errors = dict.fromkeys(failed_indexes.tolist(), RowError(problem)) if finds_all_errors else {}
    first_index = int(failed_indexes[0])
    cause = find_cause(expression, batch.slice(first_index, first_index + 1))
    errors[first_index] = RowError(f"{problem}: {cause}")
    return values, errors
