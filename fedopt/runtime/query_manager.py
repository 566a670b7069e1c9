"""Takes the queries of a run through their life cycle, from deployment to their last commit."""

import logging
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import pyarrow as pa

from fedopt.checkpoints.checkpoint import Checkpoint
from fedopt.plan.nodes import Node
from fedopt.runtime.checkpoint_coordinator import CheckpointCoordinator
from fedopt.runtime.dataflow import Dataflow
from fedopt.runtime.execution_graph import ExecutionGraph
from fedopt.runtime.graph_change import AppliedChange, GraphChange
from fedopt.runtime.query_execution import QueryExecution
from fedopt.runtime.query_state import QueryState
from fedopt.runtime.scheduler.task import TaskFailure
from fedopt.runtime.scheduler.worker_pool import ResultMessage
from fedopt.runtime.table_refresh import TableRefresher
from fedopt.sinks.sink import TerminationReason

_log = logging.getLogger("fedopt")


class QueryManager:
    """Performs every state transition of the started queries. An error in one query ends only that query.

    All methods are for the executor's thread.
    """

    def __init__(
        self,
        graph: ExecutionGraph,
        coordinator: CheckpointCoordinator,
        table_refresher: TableRefresher,
        *,
        logs_failures: bool,
    ) -> None:
        self.graph = graph
        self.sink_deadline = math.inf
        """The earliest monotonic time at which a sink requests a commit."""
        self._coordinator = coordinator
        self._table_refresher = table_refresher
        self._logs_failures = logs_failures
        self._get_time = graph.resources.config.clock.get_monotonic_time
        self._active: dict[QueryExecution, None] = {}
        """The queries that have started and not ended."""
        self._deployed: dict[str, QueryExecution] = {}
        """The active queries that have outputs in the graph."""
        self._finishing: dict[QueryExecution, None] = {}
        """The active queries that have left the graph, and wait for their last commit."""

    @property
    def deployed(self) -> Mapping[str, QueryExecution]:
        """The queries that have outputs in the graph, by name."""
        return self._deployed

    @property
    def has_finishing_queries(self) -> bool:
        """Whether a query is waiting for its last commit."""
        return bool(self._finishing)

    @property
    def has_live_queries(self) -> bool:
        """Whether a deployed query has an unbounded, rate-limited or kept-open input. Thread-safe."""
        return any(execution.is_live for execution in self._deployed.copy().values())

    def start(self, executions: Iterable[QueryExecution]) -> list[QueryExecution]:
        """Move the waiting `executions` that are not cancelled to STARTING, track them, and return them."""
        started = [execution for execution in executions if execution.try_start()]
        self._active |= dict.fromkeys(started)
        return started

    def deploy(
        self, dataflow: Dataflow, executions: Sequence[QueryExecution], checkpoint: Checkpoint | None = None
    ) -> None:
        """Deploy `dataflow` for `executions`, with the state in `checkpoint`. Requires quiescence.

        If this raises an error, nothing has changed.
        """
        outputs = {}
        draining_outputs = {}
        for execution in executions:
            outputs[execution] = execution.create_output(dataflow.job_graph.output_edges[execution.name])
            if execution.record.draining_edge:
                draining_outputs[execution] = execution.create_output(execution.record.draining_edge)
        change = GraphChange(
            dataflow=dataflow,
            initial_state=checkpoint or Checkpoint(),
            incomplete_until={} if checkpoint else None,
            added_outputs=[*draining_outputs.values(), *outputs.values()],
        )
        applied = self._apply_change(change)
        is_live = not dataflow.config.batch_config.is_batch_mode
        for execution in executions:
            execution.attach_outputs(
                outputs[execution], draining_outputs.get(execution), applied.incomplete_until, is_live=is_live
            )
            self._deployed[execution.name] = execution

    def switch_plan(
        self,
        dataflow: Dataflow,
        executions: Sequence[QueryExecution],
        initial_state: Checkpoint,
        incomplete_until: Mapping[Node, int],
    ) -> AppliedChange:
        """Move `executions` to the outputs of `dataflow`. Requires quiescence.

        If the new operators lack windows according to `incomplete_until`, the current outputs stay until they
        have emitted those. If this raises an error, nothing has changed.
        """
        outputs = {
            execution: execution.create_output(dataflow.job_graph.output_edges[execution.name])
            for execution in executions
        }
        current_outputs = [output for execution in executions for output in execution.results.outputs]
        change = GraphChange(
            dataflow=dataflow,
            initial_state=initial_state,
            incomplete_until=incomplete_until,
            added_outputs=list(outputs.values()),
            removed_outputs=() if incomplete_until else current_outputs,
        )
        applied = self._apply_change(change)
        for execution, output in outputs.items():
            execution.switch_output(output, incomplete_until)
        return applied

    def open_sinks(self, execution: QueryExecution) -> None:
        """Open the sinks of `execution` with their stored states, and update `sink_deadline`."""
        execution.open_sinks(self._coordinator.bind_sinks(execution), self._coordinator.directory)
        self.sink_deadline = min(self.sink_deadline, execution.sinks.commit_deadline)

    def mark_running(self) -> None:
        """Move the deployed queries from STARTING to RUNNING."""
        for execution in self._deployed.values():
            if execution.state is QueryState.STARTING:
                execution.mark_running()

    def complete_finished(self, execution: QueryExecution) -> None:
        """End a query that had finished in the checkpoint, after its sinks repeat their last commit."""
        self.open_sinks(execution)
        self._close(execution)

    def write_results(self, message: ResultMessage) -> list[pa.RecordBatch]:
        """Pass `message` to its query, and return the batches that were written to the query's sinks.

        A final watermark removes a draining output, or finishes the query. An exception fails the query.
        Without checkpoints, the query commits if `sink_deadline` has passed.
        """
        execution = self._deployed[message.task.query_name]
        results = execution.results
        draining_output = results.draining_output
        if (
            draining_output
            and message.task is draining_output.task
            and isinstance(message.entry.message, int)
        ):
            self.graph.apply_change(GraphChange(removed_outputs=[draining_output]))
        try:
            written = execution.write_results(message.task, message.entry, self._get_time())
        except Exception as error:
            self.fail(execution, error)
            return []
        self.sink_deadline = min(self.sink_deadline, execution.sinks.commit_deadline)
        if results.is_complete:
            self.finish(execution, TerminationReason.FINISHED)
        elif written and not self._coordinator.is_durable and self.sink_deadline <= self._get_time():
            self.commit([execution])
        return written

    def handle_failure(self, failure: TaskFailure) -> None:
        """Fail each deployed query that `failure` affects, with its diagnosed error."""
        for name, error in self.graph.diagnose_failure(failure).items():
            if name in self._deployed:
                self.fail(self._deployed[name], error)

    def refresh_tables(self) -> None:
        """Switch to the tables that have been reloaded, if there are any. Requires quiescence."""
        refreshed_roots = self._table_refresher.apply_refresh()
        if not refreshed_roots:
            return
        for execution in self._deployed.values():
            fragments = self.graph.collect_upstream(execution.output_edges)
            if any(running.fragment.root in refreshed_roots for running in fragments):
                execution.stats.record_table_refresh()

    def finish(self, execution: QueryExecution, reason: TerminationReason) -> None:
        """Remove `execution` from the graph, and queue it for its last commit with `reason`.

        It emits no more rows, in this run or in a later one.
        """
        scans = self.graph.resources.sources.scans.values()
        final_scans = [
            (reader, assigner) for reader, assigner in scans if execution.name in assigner.query_scans
        ]
        execution.mark_finishing(reason, final_scans)
        self._undeploy(execution)
        self._finishing[execution] = None

    def suspend_all(self, reason: TerminationReason) -> None:
        """End all queries with a last commit that stores their state, so that a later run can resume them."""
        for execution in self._deployed.values():
            execution.mark_finishing(reason)
        self.commit(self._deployed.values())

    def fail(self, execution: QueryExecution, error: BaseException) -> None:
        """End `execution` with `error`: remove it from the graph and close its sinks.

        The error is logged if `logs_failures` is set.
        """
        execution.record_error(error)
        if self._logs_failures:
            _log.error(f"{execution.name} failed: {str(error) or repr(error)}")
        self._release(execution)

    def abort_all(self, error: BaseException) -> None:
        """End all active queries with the `error` that has ended the run. The graph must be closed."""
        for execution in list(self._active):
            execution.record_error(error)
            self._close(execution)

    def apply_to_each(
        self, executions: Iterable[QueryExecution], action: Callable[[QueryExecution], object]
    ) -> list[QueryExecution]:
        """Call `action` on each of `executions`. Fail those for which it raises, and return the others."""
        succeeded = []
        for execution in list(executions):
            try:
                action(execution)
            except Exception as error:
                self.fail(execution, error)
            else:
                succeeded.append(execution)
        return succeeded

    def commit(
        self, running: Collection[QueryExecution], on_saved: Callable[[], None] = lambda: None
    ) -> None:
        """Commit the `running` queries and all finishing ones, in two phases around a checkpoint.

        With a durable coordinator, this requires quiescence, and `running` must be all deployed queries.
        `on_saved` is called as soon as the state of the graph is no longer needed. Finishing queries then
        end, cancelled ones leave the checkpoint, and a query whose sink raises fails.
        """
        keep_open = self.graph.resources.config.keep_open
        prepared = self.apply_to_each(
            [*self._finishing, *running], lambda execution: execution.prepare_commit(keep_open=keep_open)
        )
        if prepared:
            self._coordinator.save(prepared)
        cancelled = [
            execution
            for execution in prepared
            if execution.is_cancel_requested and execution.record.is_finished
        ]
        if not cancelled:
            on_saved()
        committed = self.apply_to_each(prepared, lambda execution: execution.sinks.commit())
        if cancelled:
            # A query whose last commit failed stays in the checkpoint, so that a later run repeats it.
            self._coordinator.discard(
                [execution for execution in cancelled if not execution.error],
                [execution for execution in committed if not execution.record.is_finished],
            )
            on_saved()
        for execution in committed:
            if execution.state is QueryState.FINISHING:
                self._release(execution)
        deadlines = (execution.sinks.commit_deadline for execution in self._deployed.values())
        self.sink_deadline = min(deadlines, default=math.inf)

    def _apply_change(self, change: GraphChange) -> AppliedChange:
        """Apply `change` to the graph, and schedule the refreshing of the tables that it deploys."""
        applied = self.graph.apply_change(change)
        self._table_refresher.schedule_tables(applied.deployed_fragments)
        return applied

    def _undeploy(self, execution: QueryExecution) -> None:
        """Remove the outputs of `execution` from the graph, discarding its buffered results."""
        del self._deployed[execution.name]
        self.graph.apply_change(GraphChange(removed_outputs=execution.results.detach()))

    def _release(self, execution: QueryExecution) -> None:
        """Remove `execution` from the graph or from the finishing queries, and end it."""
        if self._deployed.get(execution.name) is execution:
            self._undeploy(execution)
        self._finishing.pop(execution, None)
        self._close(execution)

    def _close(self, execution: QueryExecution) -> None:
        """Close the sinks of `execution` and end it.

        Without checkpoints, a failed live query commits the rows it has written: no later run repeats them.
        """
        try:
            try:
                if execution.error and execution.is_live and not self._coordinator.is_durable:
                    execution.sinks.commit_on_failure()
            finally:
                execution.sinks.close()
        except Exception as error:
            if execution.error or self._logs_failures:
                _log.error(f"Closing the outputs of {execution.name} failed: {error}")
            execution.record_error(error)
        finally:
            del self._active[execution]
            execution.mark_ended()
