"""Writes a query's changes as upserts and tombstones."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from fedopt.execution.batch import Batch, Booleans, from_numpy, to_numpy
from fedopt.plan.expressions import WEIGHT_COLUMN, Column
from fedopt.plan.table_descriptor import DELETED_COLUMN
from fedopt.sinks.sink import Sink, SinkContext, SinkFactory, SinkState, TerminationReason


class UpsertSink(Sink):
    """Replaces `_diff` by `_deleted`, and drops each retraction whose key the same batch inserts again.

    A batch is one whole mini-batch of changes, and the plan ensures that the key is unique.
    """

    def __init__(
        self,
        sink_factory: SinkFactory,
        key_names: Sequence[str],
        context: SinkContext,
        state: SinkState | None,
    ) -> None:
        query = context.query
        outputs = query.outputs[:-1] if query.is_changelog else query.outputs
        lowercase_keys = {name.lower() for name in key_names}
        self._keys = {
            index: Column(name, column.type)
            for index, (name, column) in enumerate(outputs)
            if name.lower() in lowercase_keys
        }
        self._column_count = len(outputs)
        self._has_retractions = query.root.emits_retractions
        fields = list(context.schema)[: self._column_count]
        self._schema = pa.schema([*fields, pa.field(DELETED_COLUMN, pa.bool_())])
        self._sink = sink_factory.create_sink(context._replace(schema=self._schema), state)

    @property
    def commit_deadline(self) -> float:  # type: ignore[override]
        """The monotonic time by which the wrapped sink needs a commit."""
        return self._sink.commit_deadline

    def start(self) -> None:
        self._sink.start()

    def write(self, batch: pa.RecordBatch) -> None:
        """Forward the changelog `batch` with a `_deleted` flag, omitting retractions of reinserted keys."""
        is_deleted: Booleans = np.zeros(batch.num_rows, np.bool_)
        if self._has_retractions:
            is_deleted = to_numpy(batch.column(self._column_count), np.int64) < 0
        if is_deleted.any():
            is_written = ~is_deleted | self._find_unpaired_rows(batch)
            batch = batch.take(from_numpy(np.flatnonzero(is_written), pa.int64()))
            is_deleted = is_deleted[is_written]
        flags = from_numpy(is_deleted.view(np.uint8), pa.uint8()).cast(pa.bool_())
        self._sink.write(pa.record_batch([*batch.columns[: self._column_count], flags], self._schema))

    def prepare(self, reason: TerminationReason | None, /) -> SinkState:
        return self._sink.prepare(reason)

    def commit(self) -> None:
        self._sink.commit()

    def close(self) -> None:
        self._sink.close()

    def _find_unpaired_rows(self, batch: pa.RecordBatch) -> Booleans:
        """Return a mask of the rows whose key is only inserted or only retracted in `batch`."""
        from fedopt.state.changelog import consolidate_changes  # Its kernels are slow to load.

        arrays = {column: batch.column(index) for index, column in self._keys.items()}
        unpaired = consolidate_changes(
            Batch({**arrays, WEIGHT_COLUMN: batch.column(self._column_count)}, batch.num_rows)
        )
        is_unpaired = np.full(batch.num_rows, unpaired.selection is None)
        if unpaired.selection is not None:
            is_unpaired[unpaired.selection] = True
        return is_unpaired


def wrap_for_upserts(sink_factory: SinkFactory, key_names: Sequence[str]) -> SinkFactory:
    """Return a factory whose sinks pass upserts by `key_names` to the sinks of `sink_factory`."""
    return sink_factory._replace(create_sink=partial(UpsertSink, sink_factory, key_names))
