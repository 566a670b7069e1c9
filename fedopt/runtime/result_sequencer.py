"""Emits each result of a query once and in window order, across plan switches and restarts."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fedopt.checkpoints.checkpoint import QueryCheckpoint
from fedopt.checkpoints.query_upgrade import find_emit_time_column
from fedopt.execution.batch import Batch
from fedopt.execution.timestamps import to_event_times
from fedopt.plan.event_time import StreamKind
from fedopt.plan.nodes import Node
from fedopt.plan.physical.stages import Edge
from fedopt.plan.time_domain import MAX_EVENT_TIME, MAX_WATERMARK, MIN_WATERMARK
from fedopt.runtime.graph_change import QueryOutput
from fedopt.runtime.scheduler.task import OutputTask


class ResultSequencer:
    """Tracks the outputs of one query, and filters and orders their rows by emit time.

    After a plan switch, the previous plan's output *drains*: it emits the results up to and including the
    switch time. The current output emits the later ones, which are buffered until the drain is complete.
    """

    def __init__(self, record: QueryCheckpoint, *, has_checkpoints: bool) -> None:
        """Continue from the query's checkpoint `record`."""
        self.output: QueryOutput | None = None
        self.draining_output: QueryOutput | None = None
        self.switch_time = record.switch_time
        self._timing = record.logical_plan.root.time_attributes
        self._emit_time_column = find_emit_time_column(record.logical_plan)
        self._has_checkpoints = has_checkpoints
        self._min_emit_time = record.suppressed_until
        """Exclusive. An earlier version of the query has emitted the results up to this time."""
        self._emitted_until = record.committed_time
        self._buffered_results = list(record.buffered_results)
        self._has_output_ended = False

    @property
    def outputs(self) -> list[QueryOutput]:
        """The attached outputs: that of a draining old plan, if any, and then the current one."""
        return [output for output in (self.draining_output, self.output) if output]

    @property
    def is_complete(self) -> bool:
        """Whether all results have been emitted."""
        return self._has_output_ended and not self.draining_output

    def attach(
        self, output: QueryOutput, draining_output: QueryOutput | None, incomplete_until: Mapping[Node, int]
    ) -> None:
        """Start to read results from `output`, and from the old plan's `draining_output`, if any.

        `incomplete_until` has each node's last emit time that lacks rows. `switch_time` rises to that time of
        `output`, which supplies only later windows, and `draining_output` ends there. Requires quiescence.
        """
        self.output = output
        self.draining_output = draining_output
        self._has_output_ended = False
        skipped_until = incomplete_until.get(output.edge.node, MIN_WATERMARK)
        if skipped_until > MIN_WATERMARK and (draining_output or self._timing.kind is StreamKind.WINDOWS):
            self.switch_time = max(self.switch_time, skipped_until + self._get_emit_delay(output.edge))
        if draining_output:
            final_watermark = self.switch_time - self._get_emit_delay(draining_output.edge)
            draining_output.task.set_final_watermark(final_watermark)

    def detach(self) -> list[QueryOutput]:
        """Stop reading, discard the buffered results, and return the outputs that were attached."""
        outputs = self.outputs
        self.output = None
        self.draining_output = None
        self._buffered_results = []
        return outputs

    def can_split_by_emit_time(self, edge: Edge) -> bool:
        """Return whether the rows of `edge` have the column from which their emit time is derived."""
        return self._emit_time_column in edge.node.time_attributes.offsets

    def select_rows(self, task: OutputTask, batch: Batch) -> Batch:
        """Return the rows of `batch` that the output `task` must emit, renamed to the query's columns.

        An old plan emits the rows with emit times up to `switch_time`, and the current plan the later ones.
        Rows that an earlier run has delivered are dropped.
        """
        batch = batch.rename(task.inputs[0].column_mapping)
        if self._is_draining(task):
            return self._filter_by_emit_time(batch, self._min_emit_time, self.switch_time)
        if self._has_checkpoints or self.switch_time > MIN_WATERMARK:
            return self._filter_by_emit_time(batch, max(self._min_emit_time, self.switch_time), MAX_WATERMARK)
        return batch

    def order_batch(self, task: OutputTask, batch: Batch) -> list[Batch]:
        """Return `[batch]` and record its emission, or buffer it and return `[]`.

        `batch` is buffered if `task` is the new plan's output and the previous output is still draining.
        """
        if self.draining_output and not self._is_draining(task):
            self._buffered_results.append(batch)
            return []
        self._record_emission(batch)
        return [batch]

    def end_output(self, task: OutputTask) -> list[Batch]:
        """Record that the output `task` has ended, and return the buffered results that can be emitted."""
        if not self._is_draining(task):
            self._has_output_ended = True
            return []
        batches = self._buffered_results
        self._buffered_results = []
        self.draining_output = None
        for batch in batches:
            self._record_emission(batch)
        return batches

    def update_record(self, record: QueryCheckpoint) -> QueryCheckpoint:
        """Return a copy of `record` with the current outputs, buffered results and committed time.

        The emitted time first advances to the oldest output's watermark. A detached query counts as finished.
        """
        oldest_output = self.draining_output or self.output
        if oldest_output and MIN_WATERMARK < oldest_output.task.watermark < MAX_WATERMARK:
            # A watermark extends to just before the end of the next window, whose rows are not emitted yet.
            watermark = oldest_output.task.watermark + self._get_emit_delay(oldest_output.edge)
            self._emitted_until = max(self._emitted_until, watermark + 1 - max(self._timing.step, 1))
        return replace(
            record,
            output_edge=self.output.edge if self.output else None,
            draining_edge=self.draining_output.edge if self.draining_output else None,
            switch_time=self.switch_time,
            buffered_results=self._buffered_results.copy(),
            committed_time=self._emitted_until,
            is_finished=not oldest_output,
        )

    def _is_draining(self, task: OutputTask) -> bool:
        """Return whether `task` is the old plan's output, which finishes its windows after a plan switch."""
        return self.draining_output is not None and task is self.draining_output.task

    def _get_emit_delay(self, edge: Edge) -> int:
        """Return the microseconds by which the query's emit time of a row exceeds that of `edge`.

        The plan of `edge` may have another join order. The delay is 0 without an emit time column.
        """
        column = self._emit_time_column
        if not column or column not in edge.node.time_attributes.offsets:
            return 0
        return edge.node.time_attributes.offsets[column] - self._timing.offsets[column]

    def _filter_by_emit_time(self, batch: Batch, after: int, until: int) -> Batch:
        """Return the rows of `batch` with an emit time in (`after`, `until`], or all if they have none."""
        if not self._emit_time_column:
            return batch
        emit_times = self._compute_emit_times(batch)
        if emit_times.min() > after and (until == MAX_WATERMARK or emit_times.max() <= until):
            return batch
        return batch.select(np.flatnonzero((after < emit_times) & (emit_times <= until)))

    def _record_emission(self, batch: Batch) -> None:
        """In a run with checkpoints, raise `_emitted_until` to the latest valid emit time in `batch`."""
        if self._has_checkpoints and self._emit_time_column:
            emit_times = self._compute_emit_times(batch)
            max_emit_time = int(emit_times.max(initial=MIN_WATERMARK, where=emit_times <= MAX_EVENT_TIME))
            self._emitted_until = max(self._emitted_until, max_emit_time)

    def _compute_emit_times(self, batch: Batch) -> np.ndarray:
        """Return each row's emit time in microseconds: the emit time column minus its offset."""
        column = self._emit_time_column
        assert column
        return (
            to_event_times(batch.get_array(column), column, is_validated=True) - self._timing.offsets[column]
        )
