"""The base classes of sources that decode the items of a `PrefetchQueue`."""

import logging
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa

from fedopt.connectors.batch_utils import build_record_batch, rebatch
from fedopt.connectors.casting.name_matching import normalize_identifier
from fedopt.connectors.casting.schemas import project_schema
from fedopt.connectors.formats.decoding import InferredSchema
from fedopt.connectors.options import SourceOptions
from fedopt.connectors.scan import ScanRequest
from fedopt.connectors.source import Sample, UnboundedSource
from fedopt.connectors.source_batch import PartitionState, SourceBatch, SourceProgress, add_row_error
from fedopt.connectors.unbounded.field_monitor import FieldMonitor, RecordShapes
from fedopt.connectors.unbounded.prefetch_queue import PrefetchQueue
from fedopt.connectors.unbounded.provisional_types import ProvisionalType, TypeValidator
from fedopt.errors import InputError
from fedopt.plan.table_descriptor import DELETED_COLUMN

type Decode[T] = Callable[[list[T]], Iterator[SourceBatch]]
"""Decodes the next items of an input. Each resulting batch has a single provenance span."""

_BOUNDED_POLL_SECONDS = 0.1
"""The longest that one poll waits for rows if the input has an end, such as a topic with `end`."""


class _ResumedStar(NamedTuple):
    """The `*` of a resumed query."""

    planned_names: frozenset[str]
    new_names: frozenset[str]
    """The columns that the input has now, but the stored plan lacks."""


class PrefetchingSource[T](UnboundedSource):
    """Polls a queue of items of type `T`, decodes them, and checks the rows against the planned schema."""

    _close_timeout_seconds: float = 0
    """How long the end of a run waits for the queue's thread."""

    def __init__(self, label: str, source_options: SourceOptions) -> None:
        self.label = label
        self.options = source_options
        self._provisional_types: dict[str, ProvisionalType] = {}
        """The columns that are text only because the first rows showed no other type."""
        self._sampled_row_count = 0
        """How many of the rows that a run reads first are already included in `_provisional_types`."""
        self._field_monitor: FieldMonitor | None = None
        self._resumed_stars: dict[_ResumedStar, FieldMonitor] = {}
        self._arrival_callback: Callable[[], None] = lambda: None
        self._active_queue: PrefetchQueue[T] | None = None
        self._is_halted = False

    def scan(self, request: ScanRequest) -> Iterator[SourceBatch]:
        """Claim the prefetch queue, and return the batches of its polls.

        Only `batch_rows` and `columns` of `request` apply.
        """
        schema = project_schema(self.schema, request.columns)
        return self._poll_queue(self._claim_queue(schema), schema, request.batch_rows)

    def set_arrival_callback(self, callback: Callable[[], None]) -> None:
        self._arrival_callback = callback

    def halt(self) -> None:
        self._is_halted = True
        if self._active_queue:
            self._active_queue.end()

    def set_planned_schema(self, schema: pa.Schema, declared: pa.Schema) -> None:
        if self._field_monitor:
            self._field_monitor = FieldMonitor(self.label, schema, declared, self._field_monitor.unseen_names)

    def add_resumed_star(self, planned_names: Collection[str], new_names: Collection[str]) -> None:
        if self._field_monitor:
            star = _ResumedStar(frozenset(planned_names), frozenset(new_names))
            self._resumed_stars[star] = self._field_monitor.exclude_columns(new_names)

    @abstractmethod
    def _claim_queue(self, schema: pa.Schema) -> PrefetchQueue[T]:
        """Return the queue for a run that reads the columns of `schema`. The run closes it."""

    @abstractmethod
    def _create_decoder(self, schema: pa.Schema) -> Decode[T]:
        """Return a decoder for the columns of `schema` that starts at the input's first item."""

    def _get_progress(self, items: list[T], previous: SourceProgress) -> SourceProgress:
        """Return the progress after a poll that took `items`. `previous` is that of the poll before."""
        backlog = self._active_queue.size if self._active_queue else 0
        return SourceProgress(
            None, (PartitionState.BUSY if items or backlog else PartitionState.DRAINED,), backlog
        )

    def _apply_inferred_schema(self, inferred: InferredSchema, declared: pa.Schema) -> None:
        """Set `schema` from `inferred`, and start checking later records for new fields and other types.

        The `declared` columns that the sample lacked are expected in later records.
        """
        self.schema = inferred.schema
        self.untyped_paths = inferred.untyped_paths
        self._provisional_types = dict(inferred.provisional_types)
        # The primary key of an upsert topic may come from the message keys alone.
        key_names = self.options.primary_key if self.options.is_upsert else ()
        self._create_field_monitor(declared, [*inferred.observed_names, *key_names])

    def _create_field_monitor(self, declared: pa.Schema, seen_names: Collection[str]) -> None:
        """Create the field monitor. It expects each `declared` column but `seen_names` in later records."""
        normalized_names = {DELETED_COLUMN, *map(normalize_identifier, seen_names)}
        unseen_names = [name for name in declared.names if normalize_identifier(name) not in normalized_names]
        self._field_monitor = FieldMonitor(self.label, self.schema, declared, unseen_names)

    def _add_field_errors(self, batch: SourceBatch, shapes: RecordShapes | None) -> SourceBatch:
        """Return `batch` with an error for each row whose record has a new field that a query would drop.

        `shapes` describes the fields of those records. If it is None, nothing is checked.
        """
        if shapes is None:
            return batch
        assert self._field_monitor
        read_names = batch.batch.schema.names
        new_errors = list(
            self._field_monitor.find_errors(shapes, batch.num_rows, read_names, self.usage).items()
        )
        for star, monitor in self._resumed_stars.items():
            for row, error in monitor.find_errors(shapes, batch.num_rows, read_names, self.usage).items():
                new_errors.append(
                    (row, error._replace(star_columns=star.planned_names, new_columns=star.new_names))
                )
        if not new_errors:
            return batch
        errors = dict(batch.errors)
        for row, error in new_errors:
            add_row_error(errors, row, error)
        return replace(batch, errors=errors)

    def _poll_queue(
        self, queue: PrefetchQueue[T], schema: pa.Schema, batch_rows: int
    ) -> Iterator[SourceBatch]:
        """Poll `queue` until it ends, yield its items decoded to `schema`, and close it on exit.

        Batches have at most `batch_rows` rows. The last of each poll, which may be empty, has the progress.
        An `InputError` is raised after the rows that precede it.
        """
        decode = self._create_decoder(schema)
        validator = TypeValidator(self._provisional_types, schema, self._sampled_row_count)
        empty_batch = SourceBatch(
            build_record_batch([pa.nulls(0, data_type) for data_type in schema.types], schema, 0), {}, ()
        )
        progress = SourceProgress(self.position, (PartitionState.BUSY,) * self.partition_count)
        self._active_queue = queue
        if self._is_halted:
            queue.end()
        try:
            while prefetched := queue.take(0 if self.is_unbounded else _BOUNDED_POLL_SECONDS):
                decoded = (
                    self._apply_error_policy(map(validator.validate, decode(prefetched.items)))
                    if prefetched.items
                    else ()
                )
                batches, error = _collect_until_error(decoded)
                batches = list(rebatch(batches, batch_rows, SourceBatch.concat))
                if error:
                    yield from batches
                    raise error
                last_batch = batches.pop() if batches else empty_batch
                yield from batches
                progress = self._get_progress(prefetched.items, progress)
                progress = progress._replace(
                    is_behind=prefetched.was_full, arrival_time=prefetched.arrival_time
                )
                queue.request_notification(
                    lambda: self._arrival_callback(), on_any_item=not last_batch.num_rows
                )
                yield replace(last_batch, progress=progress)
            if self._field_monitor:
                self._field_monitor.warn_about_unseen_columns(schema.names)
        finally:
            queue.close(self._close_timeout_seconds)


class SchemaInferringSource[T](PrefetchingSource[T]):
    """A source whose first items planning samples without consuming them."""

    def sample(self, columns: Sequence[str]) -> Sample:
        """Return `columns` of the first queued items, which may be none. A bad row does not raise."""
        schema = project_schema(self.schema, columns)
        items = self._get_sample_queue().peek_sample(self._is_sample_sufficient, is_required=False)
        # The run reports a bad row, after the results of the rows before it.
        batches, _ = _collect_until_error(self._apply_error_policy(self._create_decoder(schema)(items)))
        row_count = sum(batch.num_rows for batch in batches)
        return Sample(
            self._build_sample_table(batches, schema),
            work_units=self._estimate_work(items, row_count, schema),
        )

    @abstractmethod
    def _get_sample_queue(self) -> PrefetchQueue[T]:
        """Return the queue that planning samples."""

    @abstractmethod
    def _is_sample_sufficient(self, items: list[T]) -> bool:
        """Return whether `items`, the first of the input, hold a row to infer the schema from."""

    @abstractmethod
    def _estimate_work(self, items: list[T], row_count: int, schema: pa.Schema) -> dict[str, float]:
        """Return the cost model's work units for reading the columns `schema` of one row.

        `items` are the sampled queue items, which held `row_count` rows.
        """

    def _peek_sample(self, *, is_required: bool, declared: pa.Schema, extra_capacity: int = 0) -> list[T]:
        """Return the first items for schema inference, exceeding the capacity by up to `extra_capacity`.

        Unless `is_required`, return [] after a timeout, and warn that only the `declared` columns exist.
        """
        queue = self._get_sample_queue()
        items = queue.peek_sample(
            self._is_sample_sufficient, is_required=is_required, extra_capacity=extra_capacity
        )
        if not items and queue.is_sample_pending:
            logging.getLogger("fedopt").warning(
                f"No row of {self.label} has arrived yet, so it has only its declared columns:"
                f" {', '.join(declared.names)}. Declare any other that the query needs."
            )
        return items


def _collect_until_error(batches: Iterable[SourceBatch]) -> tuple[list[SourceBatch], InputError | None]:
    """Return the items of `batches` before its first `InputError`, and that error if there is one."""
    collected: list[SourceBatch] = []
    try:
        collected.extend(batches)
    except InputError as error:
        return collected, error
    return collected, None
