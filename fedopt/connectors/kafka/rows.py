"""Completes the rows decoded from message values with tombstones, primary keys and metadata columns."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedopt.connectors.batch_utils import build_record_batch
from fedopt.connectors.casting.name_matching import normalize_identifier
from fedopt.connectors.casting.schema_adapter import cast_column, scatter_values
from fedopt.connectors.casting.schemas import TIMESTAMPTZ_TYPE
from fedopt.connectors.formats.decoding import KeyDecoder, MessageDecoder, PaddedProvenance
from fedopt.connectors.kafka.client import NO_TIMESTAMP, get_timestamps, kafka
from fedopt.connectors.kafka.messages import KafkaMessageBatch
from fedopt.connectors.options import SourceOptions
from fedopt.connectors.source_batch import ProvenanceSpan, RowError, SourceBatch
from fedopt.execution.batch import Integers, find_true_rows, from_numpy
from fedopt.plan.table_descriptor import DELETED_COLUMN

METADATA_SCHEMA = pa.schema({"_partition": pa.int32(), "_key": pa.string(), "_timestamp": TIMESTAMPTZ_TYPE})
_TOMBSTONE = RowError(
    "the message is a tombstone, which deletes its key",
    "To apply it, declare a PRIMARY KEY and set changelog = 'upsert'. To ignore it, set tombstones = 'skip'.",
)
_TOMBSTONE_WITH_COMPUTED_KEY = RowError(
    "the message is a tombstone, which has no value to compute the PRIMARY KEY from",
    "Declare the fields of the message key as the PRIMARY KEY, or set tombstones = 'skip'.",
)


@dataclass(frozen=True)
class _MessageProvenance(PaddedProvenance):
    """The provenance of a batch in which some rows, such as tombstones, were not decoded from a value."""

    batch: KafkaMessageBatch
    message_indices: Integers
    """For each row, the index of its message in `batch`."""
    decoded_span: ProvenanceSpan
    decoded_rows: Integers
    """For each row of `decoded_span`, its index among the rows of this provenance."""

    def get_decoded_span(self, start: int, stop: int) -> ProvenanceSpan | None:
        provenance, offset, _ = self.decoded_span
        decoded_start, decoded_stop = (self.decoded_rows.searchsorted([start, stop]) + offset).tolist()
        return (
            ProvenanceSpan(provenance, decoded_start, decoded_stop) if decoded_start < decoded_stop else None
        )

    def get_locations(self, rows: Sequence[int]) -> list[str]:
        return self.batch.format_locations(self.message_indices[list(rows)].tolist())

    def get_raw_rows(self, rows: Sequence[int]) -> list[bytes]:
        """Return the values, or the key for a message without a value."""
        messages = (self.batch.messages[index] for index in self.message_indices[list(rows)].tolist())
        return [message.value() or message.key() or b"" for message in messages]

    def estimate_bytes(self) -> int:
        return len(self.batch.joined_values)


@dataclass(frozen=True)
class RowBuilder:
    """Adds to decoded message values what only the messages themselves hold."""

    source_options: SourceOptions
    value_decoder: MessageDecoder
    key_decoder: KeyDecoder | None
    """None without a primary key, or if that has a computed column."""
    skips_tombstones: bool

    def build_rows(
        self,
        decoded: SourceBatch,
        messages: KafkaMessageBatch,
        message_indices: Integers | None,
        schema: pa.Schema,
    ) -> SourceBatch:
        """Return the columns of `schema`, given those that were `decoded` from the values of `messages`.

        `message_indices` has the message of each decoded row, or is None if each message gave one row.
        """
        if message_indices is not None:
            decoded, message_indices = self._add_empty_messages(decoded, messages, message_indices)
        columns = dict(
            zip(map(normalize_identifier, decoded.batch.schema.names), decoded.batch.columns, strict=True)
        )
        errors = dict(decoded.errors)
        if self.key_decoder:
            _fill_primary_key(self.key_decoder, columns, errors, messages, message_indices)
        for field in schema:
            name = normalize_identifier(field.name)
            if name == DELETED_COLUMN and self.source_options.is_upsert:
                values = _get_tombstone_flags(messages, message_indices, columns.get(name))
            elif name in METADATA_SCHEMA.names:
                values = _get_metadata_column(name, messages)
                values = values if message_indices is None else values.take(message_indices)
            else:
                continue
            columns[name] = cast_column(values, field, self.source_options, errors)
        batch = build_record_batch(
            [columns[normalize_identifier(name)] for name in schema.names], schema, decoded.num_rows
        )
        return SourceBatch(batch, errors, decoded.spans)

    def _add_empty_messages(
        self, decoded: SourceBatch, messages: KafkaMessageBatch, decoded_indices: Integers
    ) -> tuple[SourceBatch, Integers]:
        """Return `decoded` with a NULL row for each message that gave no row but needs one.

        Also return each row's message index. `decoded_indices` has those of the rows of `decoded`.
        """
        has_row = np.zeros(len(messages), bool)
        has_row[decoded_indices] = True
        added_indices, message_errors = self._classify_empty_messages(messages, np.flatnonzero(~has_row))
        if not len(added_indices):
            return decoded, decoded_indices
        message_indices = np.sort(np.concatenate([decoded_indices, added_indices]))
        decoded_rows = np.arange(decoded.num_rows) + added_indices.searchsorted(decoded_indices)
        row_count = len(message_indices)
        columns = [scatter_values(column, decoded_rows, row_count) for column in decoded.batch.columns]
        errors = {int(decoded_rows[row]): error for row, error in decoded.errors.items()}
        error_rows = message_indices.searchsorted(list(message_errors)).tolist()
        errors.update(zip(error_rows, message_errors.values(), strict=True))
        provenance = _MessageProvenance(messages, message_indices, decoded.spans[0], decoded_rows)
        batch = build_record_batch(columns, decoded.batch.schema, row_count)
        return SourceBatch.from_batch(batch, errors, provenance), message_indices

    def _classify_empty_messages(
        self, messages: KafkaMessageBatch, indices: Integers
    ) -> tuple[Integers, dict[int, RowError]]:
        """Return which of the `messages` at `indices`, which decoded to no row, need a NULL row.

        A tombstone needs one unless `skips_tombstones`, and the value decoder decides for any other. Also
        return the errors of those rows by message index.
        """
        values = _get_values(messages).take(indices)
        errors: dict[int, RowError] = {}
        needs_row = np.ones(len(indices), bool)
        if self.skips_tombstones:
            needs_row[find_true_rows(values.is_null())] = False
        elif not self.key_decoder:
            error = _TOMBSTONE_WITH_COMPUTED_KEY if self.source_options.is_upsert else _TOMBSTONE
            errors = dict.fromkeys(indices[find_true_rows(values.is_null())].tolist(), error)
        for value_index in find_true_rows(values.is_valid()).tolist():
            result = self.value_decoder.classify_empty_message(values[value_index].as_py())
            needs_row[value_index] = result.needs_row
            if result.error:
                errors[int(indices[value_index])] = result.error
        return indices[needs_row], errors


def _fill_primary_key(
    key_decoder: KeyDecoder,
    columns: dict[str, pa.Array],
    errors: dict[int, RowError],
    messages: KafkaMessageBatch,
    message_indices: Integers | None,
) -> None:
    """Replace in place each NULL in a primary-key column of `columns` by its value in the message key.

    `message_indices` has each row's index in `messages`, or is None if each message gave one row. A key that
    `key_decoder` cannot decode adds a row error to `errors`.
    """
    key_names = [normalize_identifier(name) for name in key_decoder.schema.names]
    null_masks = [columns[name].is_null() for name in key_names if name in columns]
    if not null_masks:
        return
    rows = find_true_rows(functools.reduce(pc.or_, null_masks))
    if not len(rows):
        return
    keys = _get_metadata_column("_key", messages).take(
        rows if message_indices is None else message_indices[rows]
    )
    decoded_keys = key_decoder.decode_keys(keys)
    for name, key_column in zip(key_names, decoded_keys.columns, strict=True):
        if name in columns:
            columns[name] = pc.coalesce(columns[name], scatter_values(key_column, rows, len(columns[name])))
    for row, error in decoded_keys.errors.items():
        errors.setdefault(int(rows[row]), error)


def _get_values(batch: KafkaMessageBatch) -> pa.Array:
    """Return the value of each message as a binary array, with NULL for a tombstone."""
    return pa.array(map(kafka.Message.value, batch.messages), pa.binary(), size=len(batch))


def _get_tombstone_flags(
    batch: KafkaMessageBatch, message_indices: Integers | None, deleted_field: pa.Array | None
) -> pa.Array:
    """Return whether each row is a deletion: a tombstone, or a value whose `deleted_field` is true.

    `message_indices` has each row's index in `batch`, or is None if each message gave one row.
    """
    if message_indices is None:  # Each message gave a row, so none is a tombstone.
        flags = pa.repeat(False, len(batch))
    else:
        flags = _get_values(batch).is_null().take(message_indices)
    return flags if deleted_field is None else pc.or_(flags, deleted_field.fill_null(False))


def _get_metadata_column(name: str, batch: KafkaMessageBatch) -> pa.Array:
    """Return the column `name` (`_partition`, binary `_key` or `_timestamp`), with one value per message."""
    if name == "_partition":
        return from_numpy(batch.partitions.astype(np.int32), pa.int32())
    if name == "_key":
        return pa.array(map(kafka.Message.key, batch.messages), pa.binary(), size=len(batch))
    milliseconds = get_timestamps(batch.messages)
    return pa.array(milliseconds, pa.timestamp("ms", "UTC"), mask=milliseconds == NO_TIMESTAMP)
