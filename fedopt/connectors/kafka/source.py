"""Reads a Kafka topic whose values are in any `MessageFormat`."""

import contextlib
import copy
import math
import time
from collections.abc import Callable, Iterable, Iterator

import pyarrow as pa

from fedopt.connectors.batch_utils import SAMPLE_ROWS
from fedopt.connectors.casting.name_matching import deduplicate_names, find_name_indices, normalize_identifier
from fedopt.connectors.kafka.client import Topic
from fedopt.connectors.kafka.committer import OffsetCommitter
from fedopt.connectors.kafka.consumer import FetchResult, PartitionFetcher
from fedopt.connectors.kafka.cursor import TopicCursor
from fedopt.connectors.kafka.formats import get_key_schema, get_value_schema, parse_topic_formats
from fedopt.connectors.kafka.messages import KafkaMessageBatch
from fedopt.connectors.kafka.offsets import TopicSnapshot, fetch_snapshot, find_start_offsets, restore_cursor
from fedopt.connectors.kafka.rows import METADATA_SCHEMA, RowBuilder
from fedopt.connectors.kafka.sampling import sample_messages
from fedopt.connectors.options import ConnectorOptions
from fedopt.connectors.source_batch import RowError, SourceBatch, SourcePosition, SourceProgress
from fedopt.connectors.unbounded.prefetch_queue import PREFETCH_ROW_COUNT, PrefetchQueue
from fedopt.connectors.unbounded.source import Decode, SchemaInferringSource
from fedopt.errors import InputError
from fedopt.plan.table_descriptor import DELETED_COLUMN

_DELETED_FIELD = pa.field(DELETED_COLUMN, pa.bool_())


class KafkaSource(SchemaInferringSource[FetchResult]):
    """A topic. Its schema has the columns of the message values, followed by hidden metadata columns."""

    partition_column = "_partition"
    position: SourcePosition
    _close_timeout_seconds = 1

    def __init__(self, declared: pa.Schema, options: ConnectorOptions) -> None:
        """Contact the brokers to resolve the start and end offsets, and infer the schema from a sample."""
        self._topic = Topic(options, InputError)
        super().__init__(self._topic.label, options.source_options)
        self.is_unbounded = "end" not in options.values
        formats = parse_topic_formats(options)
        skips_tombstones = bool(options.get_choice("tombstones", {"skip": True}))
        hidden_schema = METADATA_SCHEMA
        if options.is_upsert:
            hidden_schema = hidden_schema.append(_DELETED_FIELD)
        data_schema = pa.schema(
            field for field in declared if normalize_identifier(field.name) not in hidden_schema.names
        )
        value_schema = get_value_schema(data_schema, options, formats)
        self._value_decoder = formats.value_format.create_message_decoder(self.label, value_schema, options)
        offset_reset = options.values.get("properties.auto.offset.reset", "").lower()
        self._accepts_loss = offset_reset in ("earliest", "smallest", "beginning")
        snapshot = self._resolve_bounds(options)
        self._infer_columns(snapshot, data_schema, options)
        self._add_hidden_columns(hidden_schema, declared)
        key_decoder = None
        if options.is_upsert and None not in find_name_indices(self.schema.names, options.primary_key):
            key_schema = get_key_schema(self.schema, options)
            key_decoder = formats.key_format.create_key_decoder(self.label, key_schema, options)
        self._row_builder = RowBuilder(self.options, self._value_decoder, key_decoder, skips_tombstones)

    def _add_hidden_columns(self, hidden_schema: pa.Schema, declared: pa.Schema) -> None:
        """Append `hidden_schema`, the columns that `*` omits unless they are `declared`, to `schema`.

        A value field that has the name of a metadata column is renamed with a suffix.
        """
        declared_fields = {normalize_identifier(field.name): field for field in declared}
        # A field that has the name of a metadata column gets a suffix, as a repeated name does.
        names = deduplicate_names([*METADATA_SCHEMA.names, *self.schema.names])[len(METADATA_SCHEMA) :]
        self._field_names = dict(zip(names, self.schema.names, strict=True))
        """The field in the message values that each column reads."""
        self._provisional_types = {
            name: state for name, state in self._provisional_types.items() if name in self._field_names
        }
        value_fields = [
            field.with_name(name)
            for name, field in zip(names, self.schema, strict=True)
            if normalize_identifier(name) not in hidden_schema.names
        ]
        hidden_fields = [declared_fields.get(field.name, field) for field in hidden_schema]
        self.schema = pa.schema([*value_fields, *hidden_fields])
        self.hidden_columns = [name for name in hidden_schema.names if name not in declared_fields]

    def _resolve_bounds(self, options: ConnectorOptions) -> TopicSnapshot:
        """Fetch and return a topic snapshot, and set `position` and `_end_offsets` by `start` and `end`."""
        start_time = _parse_time_bound(options, "start", ("earliest", "latest"))
        self._end_time = _parse_time_bound(options, "end", ("latest",))
        snapshot = fetch_snapshot(self._topic)
        high_offsets = [offsets.stop for offsets in snapshot.offset_ranges]
        self._end_offsets = None if self.is_unbounded else high_offsets
        self._starts_at_earliest = options.values.get("start", "earliest").lower() == "earliest"
        if start_time is not None:
            start_offsets = find_start_offsets(self._topic, snapshot, start_time)
        elif self._starts_at_earliest:
            start_offsets = [offsets.start for offsets in snapshot.offset_ranges]
        else:
            start_offsets = high_offsets
        self._set_start(TopicCursor(snapshot.identity, start_offsets, start_time))
        return snapshot

    def _set_start(self, cursor: TopicCursor) -> None:
        """Set `position`, where a run starts reading, and `partition_count` from `cursor`."""
        self.position = cursor.to_position()
        self._partition_count = len(cursor.offsets)

    def _infer_columns(self, snapshot: TopicSnapshot, declared: pa.Schema, options: ConnectorOptions) -> None:
        """Set `schema` from `declared` and a sample of message values from `position` on.

        An empty unbounded topic with no `declared` column blocks until a message arrives.
        """
        has_offsets = any(snapshot.offset_ranges)
        waits_for_message = self.is_unbounded and not (declared and has_offsets)
        sample = sample_messages(
            self._topic, snapshot, self.position["offsets"], waits_for_message=waits_for_message
        )
        self._sample_queue = self._start_prefetch(sample, SAMPLE_ROWS)
        try:
            items = self._peek_sample(is_required=has_offsets or not declared, declared=declared)
        finally:
            self._sample_queue.close()
        messages = KafkaMessageBatch.from_fetch_results(self.label, items)
        # Otherwise `rejects` would take every row. With start = 'latest', later messages may differ.
        if not declared or options.values.get("start", "").lower() != "latest":
            self._value_decoder.check_sample(messages)
        # A value may mark a deletion with a field, as a record of any upsert input may.
        if options.is_upsert:
            declared = declared.append(_DELETED_FIELD)
        # `_sampled_row_count` stays 0, since partitions interleave differently each time that they are read.
        self._apply_inferred_schema(self._value_decoder.infer_schema(messages, declared), declared)

    def _start_prefetch(
        self, items: Iterable[tuple[FetchResult, int] | None], capacity: int
    ) -> PrefetchQueue[FetchResult]:
        """Start a thread that iterates over `items` into a queue of `capacity` rows, and return it."""
        queue = PrefetchQueue[FetchResult](self.label, iter, capacity)
        queue.attach(self, items)
        return queue

    def resume_from(self, position: SourcePosition) -> KafkaSource | None:
        """Return a copy that starts at `position`, or None if `position` is not in this topic.

        This contacts the brokers, and raises `InputError` for lost messages as `restore_cursor` does.
        """
        if position["kind"] != "topic":
            return None
        cursor = restore_cursor(self._topic, position, accepts_loss=self._accepts_loss)
        if cursor is None:
            return None
        source = copy.copy(self)
        source._set_start(cursor)
        source._starts_at_earliest = False
        if self._end_offsets is not None:
            source._end_offsets = self._end_offsets + [0] * (len(cursor.offsets) - len(self._end_offsets))
            del source._end_offsets[len(cursor.offsets) :]
        return source

    @contextlib.contextmanager
    def open_acknowledger(self) -> Iterator[Callable[[SourcePosition], None]]:
        """Open a callback that commits a position's offsets to the consumer group in the background."""
        with contextlib.closing(OffsetCommitter(self._topic)) as committer:
            yield committer.acknowledge

    def _get_sample_queue(self) -> PrefetchQueue[FetchResult]:
        return self._sample_queue

    def _claim_queue(self, schema: pa.Schema) -> PrefetchQueue[FetchResult]:
        """Start a new consumer that prefetches from `position` on, and return its queue."""
        fetcher = PartitionFetcher(
            self._topic,
            TopicCursor.from_position(self.position, self._end_time),
            self._end_offsets,
            self.options.idle_timeout,
            starts_at_earliest=self._starts_at_earliest,
        )
        return self._start_prefetch(fetcher, PREFETCH_ROW_COUNT)

    def _get_progress(self, items: list[FetchResult], previous: SourceProgress) -> SourceProgress:
        return items[-1].progress if items else previous

    @property
    def partition_count(self) -> int:
        return self._partition_count

    def _is_sample_sufficient(self, items: list[FetchResult]) -> bool:
        return self._value_decoder.has_rows(KafkaMessageBatch.from_fetch_results(self.label, items))

    def _estimate_work(self, items: list[FetchResult], row_count: int, schema: pa.Schema) -> dict[str, float]:
        return self._value_decoder.estimate_work(schema) if row_count else {}

    def _create_decoder(self, schema: pa.Schema) -> Decode[FetchResult]:
        """Return a decoder of fetch results to `schema`. The decoder also updates `partition_count`."""
        names = [name for name in schema.names if name in self._field_names]
        value_schema = pa.schema(schema.field(name).with_name(self._field_names[name]) for name in names)

        def decode_results(results: list[FetchResult]) -> Iterator[SourceBatch]:
            if not results:
                return
            # Only the last batch of a poll reports its progress, but every batch needs an added partition.
            self._partition_count = max(self._partition_count, len(results[-1].progress.partition_states))
            messages = KafkaMessageBatch.from_fetch_results(self.label, results)
            for decoded in self._value_decoder.decode(messages, value_schema):
                batch = _rename_columns(self._add_field_errors(*decoded.rows), names)
                decoded_messages = messages.select_range(decoded.message_range)
                yield self._row_builder.build_rows(batch, decoded_messages, decoded.message_indices, schema)

        return decode_results


def _rename_columns(batch: SourceBatch, names: list[str]) -> SourceBatch:
    """Return `batch` with the column `names`, in its row errors too."""
    if batch.batch.schema.names == names:
        return batch
    new_names = dict(zip(batch.batch.schema.names, names, strict=True))

    def rename_error(error: RowError) -> RowError:
        column = error.column and new_names.get(error.column, error.column)
        return error._replace(column=column, further_errors=tuple(map(rename_error, error.further_errors)))

    errors = {row: rename_error(error) for row, error in batch.errors.items()}
    return SourceBatch(batch.batch.rename_columns(names), errors, batch.spans)


def _parse_time_bound(options: ConnectorOptions, name: str, keywords: tuple[str, ...]) -> int | None:
    """Return option `name` in milliseconds since 1970, or None if it is absent or one of `keywords`.

    Raise `OptionError` if it is not a timestamp, or is in the future.
    """
    if options.values.get(name, keywords[0]).lower() in keywords:
        return None
    seconds = options.get_epoch_seconds(name, ", ".join(map(repr, keywords)))
    if seconds > time.time():
        raise options.create_value_error(name, "a time that has passed")
    return max(math.ceil(round(seconds * 1_000, 3)), 0)
