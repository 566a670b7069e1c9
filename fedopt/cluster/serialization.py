"""Serializes plans, state and batches for transfer between the processes of a cluster."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from fedopt.checkpoints.codec import Blob, CheckpointDecoder, CheckpointEncoder, Json
from fedopt.common.duckdb_connection import SessionContext
from fedopt.execution.batch import Batch, PartitionedBatch
from fedopt.execution.operator import Message
from fedopt.plan.expressions import Column

_WATERMARK_BYTES = 64
"""The size that a watermark counts for in a queue that is bounded in bytes."""


class SerializedBatch(NamedTuple):
    """A batch as Arrow IPC. `partition_index` is set if it is addressed to one exchange partition."""

    partition_index: int | None
    row_count: int
    data: pa.Buffer


type SerializedMessage = int | SerializedBatch
"""A watermark or a batch."""


@dataclass(frozen=True)
class SerializedPlan:
    """A picklable plan or subplan. Pickle alone would lose the identity by which columns are compared."""

    objects: list[Json]
    content: Json
    context: SessionContext

    @classmethod
    def from_plan(cls, content: object, context: SessionContext) -> tuple[SerializedPlan, StateSerializer]:
        """Serialize `content`, a structure of plan objects, with its session `context` for another process.

        Also return a serializer for operator state that refers to the columns in `content`.
        """
        encoder = CheckpointEncoder()
        encoded_content = encoder.encode(content)
        return cls(encoder.objects, encoded_content, context), StateSerializer(encoder.source_objects)

    def deserialize(self) -> tuple[Any, StateSerializer]:
        """Return a copy of the content, and a serializer for state that refers to the copy's columns."""
        decoder = CheckpointDecoder(self.objects, [self.context], load_blob=lambda _: None)
        return decoder.decode(self.content), StateSerializer(decoder.objects)


class StateSerializer:
    """Serializes snapshots that refer to the columns of a plan which both processes have."""

    def __init__(self, plan_objects: Sequence[object]) -> None:
        self._plan_objects = plan_objects
        self._encoder = CheckpointEncoder.from_known_objects(plan_objects)

    def serialize(self, state: object) -> bytes:
        """Pickle `state`, with plan objects as indexes and record batches as Arrow IPC."""
        blobs: list[Blob] = []

        def store_blob(blob: Blob) -> int:
            blobs.append(_write_ipc(blob) if isinstance(blob, pa.RecordBatch) else blob)
            return len(blobs) - 1

        return pickle.dumps((self._encoder.encode(state, store_blob), blobs))

    def deserialize(self, data: bytes) -> Any:
        """Reverse `serialize`, resolving plan object indexes against this process's plan."""
        content, blobs = pickle.loads(data)

        def load_blob(index: int) -> Blob:
            blob = blobs[index]
            return _read_ipc(blob) if isinstance(blob, pa.Buffer) else blob

        return CheckpointDecoder([], [], load_blob, self._plan_objects).decode(content)


def serialize_message(message: Message, columns: Sequence[Column]) -> SerializedMessage:
    """Serialize a watermark, or the `columns` of a batch."""
    if not isinstance(message, Batch):
        return message
    record_batch = pa.record_batch([message.get_array(column) for column in columns], [""] * len(columns))
    partition_index = message.partition_index if isinstance(message, PartitionedBatch) else None
    return SerializedBatch(partition_index, message.length, _write_ipc(record_batch))


def deserialize_message(message: SerializedMessage, columns: Sequence[Column]) -> Message:
    """Reverse `serialize_message`, given the receiver's `columns` in the same order."""
    if isinstance(message, int):
        return message
    arrays = _read_ipc(message.data).columns
    batch = Batch(dict(zip(columns, arrays, strict=True)), message.row_count)
    return batch if message.partition_index is None else PartitionedBatch(batch, message.partition_index)


def get_message_size(message: SerializedMessage) -> int:
    """Return the IPC size of a batch in bytes, or `_WATERMARK_BYTES` for a watermark."""
    return _WATERMARK_BYTES if isinstance(message, int) else int(message.data.size)


def _write_ipc(batch: pa.RecordBatch) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return sink.getvalue()


def _read_ipc(data: pa.Buffer) -> pa.RecordBatch:
    return pa.ipc.open_stream(data).read_next_batch()
