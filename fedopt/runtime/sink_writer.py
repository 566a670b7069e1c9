"""Writes the results of one query to its sinks, and commits them in two phases."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from typing import NamedTuple

import pyarrow as pa

from fedopt.execution.batch import Batch
from fedopt.plan.nodes import LogicalPlan
from fedopt.plan.types import relabel_time_zones
from fedopt.sinks.sink import Sink, SinkContext, SinkFactory, SinkState, TerminationReason


def build_result_schema(query: LogicalPlan) -> pa.Schema:
    """Return the Arrow schema of the results of `query`."""
    time_zone = query.context.time_zone
    return pa.schema(column.type.to_field(name, time_zone) for name, column in query.outputs)


def build_result_batch(query: LogicalPlan, schema: pa.Schema, batch: Batch) -> pa.RecordBatch:
    """Return the output columns of `query` in `batch` as a record batch with the result `schema`."""
    arrays = [batch.get_array(column) for _, column in query.outputs]
    if query.context.time_zone != "UTC":
        arrays = list(map(relabel_time_zones, arrays, schema.types, strict=True))
    return pa.RecordBatch.from_arrays(arrays, schema=schema)


class SinkBinding(NamedTuple):
    """A sink to open, and its entry in the checkpoint."""

    factory: SinkFactory
    key: str = ""
    """Identifies the sink's state in a checkpoint. Empty if the state is not stored."""
    state: SinkState | None = None


class _OpenSink(NamedTuple):
    key: str
    sink: Sink


class SinkWriter:
    """Applies each operation to all sinks of a query, in order."""

    def __init__(self) -> None:
        self._sinks: list[_OpenSink] = []
        self._cleanup = ExitStack()
        self._active_sink: Sink | None = None
        """The sink whose call is in progress or has raised. Its state is undefined after an error."""

    @property
    def commit_deadline(self) -> float:
        """The earliest monotonic time at which a sink requests a commit."""
        return min((sink.commit_deadline for _, sink in self._sinks), default=math.inf)

    def open(self, bindings: Sequence[SinkBinding], context: SinkContext, *, is_finished: bool) -> None:
        """Open the sinks, and repeat the commit that a crash may have interrupted.

        If the query `is_finished`, only sinks with a stored state are opened, and they are not started.
        """
        for binding in bindings:
            if is_finished and binding.state is None:
                continue
            sink = self._cleanup.enter_context(closing(binding.factory.create_sink(context, binding.state)))
            sink.commit()
            if not is_finished:
                sink.start()
            self._sinks.append(_OpenSink(binding.key, sink))

    def write(self, batch: pa.RecordBatch) -> None:
        """Write `batch` to every open sink, without committing it."""
        for _, sink in self._iterate_sinks():
            sink.write(batch)

    def prepare(self, reason: TerminationReason | None) -> dict[str, SinkState]:
        """Make the written rows durable, and return the states to store, by sink key.

        `reason` is None except in the query's last commit. Sinks without a key are prepared, but not
        returned.
        """
        states = {}
        for key, sink in self._iterate_sinks():
            state = sink.prepare(reason)
            if key:
                states[key] = state
        return states

    def commit(self) -> None:
        """Commit the prepared rows of every open sink: the second phase, after `prepare`."""
        for _, sink in self._iterate_sinks():
            sink.commit()

    def commit_on_failure(self) -> None:
        """Commit the rows written so far to every sink, except one whose error caused the failure."""
        self._sinks = [entry for entry in self._sinks if entry.sink is not self._active_sink]
        self.prepare(TerminationReason.FAILED)
        self.commit()

    def close(self) -> None:
        """Close every sink, without committing."""
        self._sinks = []
        self._cleanup.close()

    def _iterate_sinks(self) -> Iterator[_OpenSink]:
        """Yield each open sink, and keep it in `_active_sink` until the next one is requested."""
        for entry in self._sinks:
            self._active_sink = entry.sink
            yield entry
        self._active_sink = None
