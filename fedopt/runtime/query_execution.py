"""One query within a run: its state, its results and its sinks."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from fedopt.checkpoints.checkpoint import QueryCheckpoint, QueryFingerprint
from fedopt.execution.batch import Batch
from fedopt.plan.nodes import LogicalPlan, Node
from fedopt.plan.physical.stages import Edge
from fedopt.runtime.graph_change import QueryOutput
from fedopt.runtime.metrics.stats import Stats
from fedopt.runtime.query_state import QueryState, QueryStateMachine
from fedopt.runtime.result_sequencer import ResultSequencer
from fedopt.runtime.scheduler.task import InboxEntry, OutputTask
from fedopt.runtime.sink_writer import SinkBinding, SinkWriter, build_result_batch, build_result_schema
from fedopt.runtime.sources.source_reader import SourceReader
from fedopt.runtime.sources.watermark_assigner import WatermarkAssigner
from fedopt.sinks.sink import SinkContext, SinkFactory, TerminationReason


class QueryExecution:
    """The live state of a query. `record` is its stored counterpart.

    Any thread may read its attributes, wait for it and request its cancellation. All other methods are for
    the executor's thread.
    """

    def __init__(
        self,
        name: str,
        query: LogicalPlan,
        sink_factories: Sequence[SinkFactory] = (),
        fingerprint: QueryFingerprint | None = None,
    ) -> None:
        """Create a waiting query. It has a `fingerprint` if, and only if, its run takes checkpoints."""
        self.name = name
        self.sink_factories = sink_factories
        self.stats = Stats()
        self.sinks = SinkWriter()
        self.error: BaseException | None = None
        self.is_live = False
        """Whether latency matters, because an input is unbounded, rate-limited or kept open."""
        self.is_cancel_requested = False
        self._has_checkpoints = fingerprint is not None
        self._state_machine = QueryStateMachine()
        self._termination_reason: TerminationReason | None = None
        self._final_scans: Sequence[tuple[SourceReader, WatermarkAssigner]] = ()
        """The scans that the query has read, from its removal from the graph until its last commit."""
        self.restore(QueryCheckpoint(fingerprint or QueryFingerprint("", ""), query))

    @property
    def state(self) -> QueryState:
        return self._state_machine.state

    @property
    def output_edges(self) -> list[Edge]:
        """The plan edges that deliver the query's results, that of a draining old plan first."""
        return [output.edge for output in self.results.outputs]

    def restore(self, record: QueryCheckpoint) -> None:
        """Continue from a checkpoint `record`, with its plan. The query must not be deployed."""
        self.record = record
        """The checkpoint record as of the latest restore or commit."""
        self.query = record.logical_plan
        self.schema = build_result_schema(record.logical_plan)
        self.results = ResultSequencer(record, has_checkpoints=self._has_checkpoints)

    def request_cancellation(self) -> None:
        """Cancel a waiting query at once. Any other is cancelled when the executor ends it."""
        self.is_cancel_requested = True
        self._state_machine.try_transition(QueryState.WAITING, QueryState.CANCELLED)

    def wait_until_started(self) -> None:
        """Block until the query is running or has ended."""
        self._state_machine.wait_until_started()

    def wait_until_ended(self, timeout: float | None = None) -> bool:
        """Block for up to `timeout` seconds, and return whether the query has ended."""
        return self._state_machine.wait_until_ended(timeout)

    def try_start(self) -> bool:
        """Enter the state STARTING. Return False if the query has been cancelled."""
        is_started = self._state_machine.try_transition(QueryState.WAITING, QueryState.STARTING)
        if is_started:
            self.stats.start_timer()
        return is_started

    def create_output(self, edge: Edge) -> QueryOutput:
        """Return a new, unconnected output that delivers the rows of `edge` as this query's results."""
        return QueryOutput(OutputTask(self.name), self.query, edge, self.stats)

    def attach_outputs(
        self,
        output: QueryOutput,
        draining_output: QueryOutput | None,
        incomplete_until: Mapping[Node, int],
        *,
        is_live: bool,
    ) -> None:
        """Start to read the query's results from `output`, at its first deployment.

        `draining_output` is the old plan's output, if a plan switch was in progress at the checkpoint.
        `incomplete_until` has each node's last emit time that lacks rows, up to which windows are skipped.
        `is_live` says whether latency matters.
        """
        self.is_live = is_live
        self.results.attach(output, draining_output, incomplete_until)

    def switch_output(self, output: QueryOutput, incomplete_until: Mapping[Node, int]) -> None:
        """Read the results from the `output` of a new plan, and count the plan switch.

        `incomplete_until` has each new node's last emit time that lacks rows. Unless it is empty, the
        previous output drains: it first emits the windows up to that time.
        """
        self.results.attach(output, self.results.output if incomplete_until else None, incomplete_until)
        self.stats.record_plan_switch()

    def open_sinks(self, bindings: Sequence[SinkBinding], checkpoint_directory: Path | None) -> None:
        """Open the sinks in `bindings` with their stored states, and repeat any interrupted commit.

        They may keep files in `checkpoint_directory`.
        """
        context = SinkContext(self.query, self.schema, self.is_live, checkpoint_directory)
        self.sinks.open(bindings, context, is_finished=self.record.is_finished)

    def mark_running(self) -> None:
        self._state_machine.transition_to(QueryState.RUNNING)

    def write_results(self, task: OutputTask, entry: InboxEntry, now: float) -> list[pa.RecordBatch]:
        """Write the results in `entry` of the output `task` to the sinks, and return the batches written.

        Rows outside the output's emit-time range are dropped, and a new plan's rows are buffered until the
        old plan's final watermark. Updates the row count, and the latency as of the monotonic time `now`.
        """
        if isinstance(entry.message, Batch):
            selected = self.results.select_rows(task, entry.message)
            if not selected.length:
                return []
            self.stats.record_latency(selected.length, now - entry.arrival, entry.work_seconds)
            batches = self.results.order_batch(task, selected)
        else:
            batches = self.results.end_output(task)
        written = []
        for batch in batches:
            self.stats.add_output_rows(batch.length)
            record_batch = build_result_batch(self.query, self.schema, batch)
            self.sinks.write(record_batch)
            written.append(record_batch)
        return written

    def mark_finishing(
        self, reason: TerminationReason, final_scans: Sequence[tuple[SourceReader, WatermarkAssigner]] = ()
    ) -> None:
        """Enter the state FINISHING, so that the next commit is the last and passes `reason` to the sinks.

        That commit stores the positions of `final_scans` in `record`.
        """
        self._state_machine.transition_to(QueryState.FINISHING)
        self._termination_reason = reason
        self._final_scans = final_scans

    def prepare_commit(self, *, keep_open: bool) -> None:
        """Run the first phase of the sinks' commit, and store their states and the progress in `record`.

        With `keep_open`, the last commit allows a resumed run to use other sinks. Checkpoints require
        quiescence.
        """
        sink_states = self.sinks.prepare(self._termination_reason)
        final_inputs = {}
        if self._has_checkpoints:
            for reader, assigner in self._final_scans:
                final_inputs[reader.name.lower()] = reader.snapshot(assigner)
        self.record = replace(
            self.results.update_record(self.record),
            sink_snapshots=sink_states,
            final_source_snapshots=final_inputs,
            allows_sink_changes=keep_open and self._termination_reason is not None,
        )

    def record_error(self, error: BaseException) -> None:
        """Make `error` the cause of the query's failure, unless an earlier error is."""
        self.error = self.error or error

    def mark_ended(self) -> None:
        """Stop the timer, and enter the first that applies of FAILED, CANCELLED, FINISHED and STOPPED.

        The sinks must be closed.
        """
        self._final_scans = ()
        self.stats.stop_timer()
        if self.error:
            state = QueryState.FAILED
        elif self.is_cancel_requested:
            state = QueryState.CANCELLED
        elif self.record.is_finished:
            state = QueryState.FINISHED
        else:
            state = QueryState.STOPPED
        self._state_machine.transition_to(state)
