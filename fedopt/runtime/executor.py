"""The event loop of a run."""

import math
import threading
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing

import pyarrow as pa

from fedopt.plan.stack_depth import DEFAULT_RECURSION_LIMIT, estimate_stack_frames, reserve_stack_frames
from fedopt.runtime.adaptive.monitor import ReoptimizationMonitor
from fedopt.runtime.admission import admit_queries
from fedopt.runtime.backend import BackendFactory, LocalBackend
from fedopt.runtime.checkpoint_coordinator import (
    CheckpointCoordinator,
    DurableCheckpointCoordinator,
    NoOpCheckpointCoordinator,
)
from fedopt.runtime.commands import AddQueries, CancelQuery, CommandQueue, StopRun
from fedopt.runtime.execution_config import ExecutionConfig
from fedopt.runtime.execution_graph import ExecutionGraph
from fedopt.runtime.planning import DataflowPlanner
from fedopt.runtime.query_execution import QueryExecution
from fedopt.runtime.query_manager import QueryManager
from fedopt.runtime.query_state import QueryState
from fedopt.runtime.recovery import RecoveryManager
from fedopt.runtime.resources import RuntimeResources
from fedopt.runtime.scheduler.task import TaskFailure
from fedopt.runtime.scheduler.worker_pool import INTERRUPT_INTERVAL_SECONDS, PoolEvent, ResultMessage
from fedopt.runtime.switch_interval import limit_switch_interval
from fedopt.runtime.table_refresh import TableRefresher
from fedopt.scheduling.policies import DEFAULT_POLICY, create_policy
from fedopt.sinks.sink import TerminationReason

_MAX_WAIT_LATENCIES = 20
"""How long a policy that considers waiting time may starve a query, as a multiple of the target latency."""


class Executor:
    """Executes commands, writes results to sinks, and coordinates the changes that need quiescence.

    It runs once, on the thread that iterates over `run()`. All other public methods are thread-safe.
    Quiescence is requested only in `_wait_for_event` and by `pause_sources` calls that wake it, and it is
    used only in `_start` and `_handle_quiescence`.
    """

    def __init__(
        self,
        config: ExecutionConfig,
        planner: DataflowPlanner,
        *,
        recovery: RecoveryManager | None = None,
        create_backend: BackendFactory | None = None,
        policy: str = DEFAULT_POLICY,
        is_multi_query: bool = False,
    ) -> None:
        """Create an executor that takes checkpoints if it has a `recovery`.

        If it `is_multi_query`, it logs the failures of queries, since no caller raises them.
        """
        resources = RuntimeResources(
            config,
            create_policy(policy, _MAX_WAIT_LATENCIES * config.batch_config.latency),
            has_checkpoints=recovery is not None,
            checkpoint_directory=recovery.storage.path if recovery else None,
        )
        self.graph = ExecutionGraph(resources, (create_backend or LocalBackend)(resources))
        self._config = config
        self._planner = planner
        self._worker_pool = resources.worker_pool
        self._coordinator: CheckpointCoordinator
        if recovery:
            self._coordinator = DurableCheckpointCoordinator(
                recovery, self.graph, is_multi_query=is_multi_query
            )
        else:
            self._coordinator = NoOpCheckpointCoordinator(config.clock)
        self._table_refresher = TableRefresher(self.graph, planner)
        self._queries = QueryManager(
            self.graph, self._coordinator, self._table_refresher, logs_failures=is_multi_query
        )
        reoptimizer = None if config.adapt is False else planner.create_reoptimizer()
        self._plan_monitor = ReoptimizationMonitor(reoptimizer, self._queries)
        self._commands = CommandQueue()
        self._waiting_queries: list[QueryExecution] = []
        self._stack_scope = ExitStack()
        self._reserved_frame_count = DEFAULT_RECURSION_LIMIT
        self._live_scope = ExitStack()
        """Holds the interpreter settings that live queries need."""
        self._thread: threading.Thread | None = None
        self._runs_until_stopped = False
        self._has_started = False
        self._has_live_settings = False
        self._is_stop_submitted = False
        self._is_stopping = False

    @property
    def can_stop_gracefully(self) -> bool:
        """Whether the run has started and is live or has checkpoints, so that `stop` saves its progress.

        It takes no lock.
        """
        is_live = self._runs_until_stopped or self._queries.has_live_queries
        return self._has_started and (self._coordinator.is_durable or is_live)

    @property
    def can_caller_wait(self) -> bool:
        """Whether the run has begun and can progress while the calling thread blocks.

        That is false within sinks and user-defined functions, which run on the executor's own threads.
        """
        is_other_thread = self._thread not in (None, threading.current_thread())
        return is_other_thread and not self._worker_pool.is_worker_thread

    def add_queries(self, *executions: QueryExecution) -> bool:
        """Submit `executions`. Return False if the run is stopping or has ended."""
        if self._is_stop_submitted and self._thread:
            return False
        is_accepted = self._commands.submit(AddQueries(executions))
        if is_accepted:
            self.graph.pause_sources()
        return is_accepted

    def cancel_query(self, execution: QueryExecution) -> None:
        """Request the permanent cancellation of `execution`, without waiting for it to end."""
        execution.request_cancellation()
        self._commands.submit(CancelQuery(execution))
        self._worker_pool.notify_executor()

    def stop(self) -> None:
        """End the run after a last checkpoint, without closing any window."""
        self._is_stop_submitted = True
        # The command comes first, so that the executor cannot take the stopped sources for finished ones.
        self._commands.submit(StopRun())
        self.graph.stop_sources()
        self.graph.pause_sources()

    def run(self, *, until_stopped: bool = False) -> Generator[pa.RecordBatch]:
        """Return a generator that runs the queries and yields their results. Closing it aborts the run.

        The run ends when no query is left, or with `until_stopped` only after `stop`.
        """
        self._runs_until_stopped = until_stopped
        self._thread = threading.current_thread()
        return self._run_with_cleanup()

    def _run_with_cleanup(self) -> Generator[pa.RecordBatch]:
        """Yield the results of the event loop under the checkpoint lock, then close the graph and commit.

        An exception aborts all active queries. Queries that are still waiting at the end are cancelled.
        """
        try:
            with self._stack_scope, self._coordinator.lock_storage():
                try:
                    with (
                        closing(self.graph),
                        closing(self._table_refresher),
                        closing(self._plan_monitor),
                        self._live_scope,
                    ):
                        yield from self._run_event_loop()
                    self._queries.commit(())
                except BaseException as error:
                    self._queries.abort_all(error)
                    raise
        finally:
            self._cancel_waiting_queries()

    def _run_event_loop(self) -> Generator[pa.RecordBatch]:
        """Start the run, and handle results, failures and quiescence until no work is left.

        Yields each batch that was written to the sinks.
        """
        self._start()
        while self._should_continue():
            event = self._wait_for_event()
            if isinstance(event, ResultMessage):
                yield from self._queries.write_results(event)
            elif isinstance(event, TaskFailure):
                self._queries.handle_failure(event)
            elif event is PoolEvent.QUIESCENT:
                self._handle_quiescence()

    def _start(self) -> None:
        """Resume the queries that the checkpoint holds, admit the others, and start the sources."""
        queries = self._queries
        self._execute_commands()
        executions = self._take_waiting_queries()
        recovery = self._coordinator.recover(executions, self._planner)
        if recovery.dataflow:
            queries.deploy(recovery.dataflow, recovery.resumed, recovery.checkpoint)
        new_executions = []
        for execution in executions:
            if execution in recovery.errors:
                queries.fail(execution, recovery.errors[execution])
            elif execution in recovery.finished:
                queries.complete_finished(execution)
            elif execution.name in queries.deployed:
                queries.open_sinks(execution)
            else:
                new_executions.append(execution)
        self._admit(new_executions)
        self._has_started = True
        self._execute_commands()
        if self._is_stopping:  # The command may have been executed before the sources were opened.
            self.graph.stop_sources()
        self.graph.resume_sources(keep_paused=self._is_stopping)

    def _execute_commands(self) -> None:
        """Execute the submitted commands. Added queries only join `_waiting_queries`."""
        for command in self._commands.take_all():
            match command:
                case AddQueries(executions):
                    self._waiting_queries += executions
                case CancelQuery(execution) if execution.state is QueryState.RUNNING:
                    self._queries.finish(execution, TerminationReason.STOPPED)
                case CancelQuery(execution) if execution in self._waiting_queries:
                    self._waiting_queries.remove(execution)
                case StopRun():
                    self._is_stopping = True
                    self.graph.stop_sources()  # A source may have been opened since `stop` was called.

    def _should_continue(self) -> bool:
        """Execute the pending commands, and return whether any work is left or may still be submitted.

        The command queue is closed before False is returned.
        """
        while True:
            self._execute_commands()
            if self._queries.deployed:
                return True
            if self._is_stopping:
                self._commands.close()
                return False
            if self._waiting_queries or self._runs_until_stopped:
                return True
            if self._commands.close_if_empty():
                return False

    def _wait_for_event(self) -> ResultMessage | TaskFailure | PoolEvent:
        """Run expired timers, and return the next event of the worker pool, or `TIMEOUT` at the next timer.

        Requests quiescence if a checkpoint, stop, new query, plan switch or table refresh needs it, and
        closes removed operators. A commit without a checkpoint is done at once.
        """
        queries = self._queries
        coordinator = self._coordinator
        now = self._config.clock.get_monotonic_time()
        needs_commit = queries.has_finishing_queries or (
            coordinator.get_commit_deadline(queries.sink_deadline) <= now
            and coordinator.confirm_commit(queries.deployed.values(), queries.sink_deadline)
        )
        if needs_commit and not coordinator.is_durable:
            self._commit()
            return PoolEvent.TIMEOUT
        if self._plan_monitor.deadline <= now:
            self._plan_monitor.poll()
        if (
            needs_commit
            or self._is_stopping
            or self._waiting_queries
            or self._plan_monitor.candidates
            or self._table_refresher.has_pending_refresh
        ):
            self.graph.pause_sources()
            deadline = math.inf
        else:
            deadline = min(
                coordinator.get_commit_deadline(queries.sink_deadline), self._plan_monitor.deadline
            )
        if not self.graph.close_removed():
            deadline = min(deadline, now + INTERRUPT_INTERVAL_SECONDS)
        return self._worker_pool.wait_for_event(deadline)

    def _handle_quiescence(self) -> None:
        """Apply all changes that need quiescence, and then resume the sources or end the queries."""
        queries = self._queries
        graph = self.graph
        self._execute_commands()
        if not graph.is_at_checkpoint_boundary:  # A source has failed, so the others stopped at once.
            graph.resume_sources()
            return
        if self._is_stopping:
            queries.suspend_all(TerminationReason.STOPPED)
            return
        is_exhausted = bool(queries.deployed) and graph.are_sources_exhausted
        if is_exhausted and not self._waiting_queries:  # The inputs have ended without a final watermark.
            queries.suspend_all(TerminationReason.FINISHED)
            return
        queries.refresh_tables()
        self._plan_monitor.switch_plan()
        if self._waiting_queries:
            if queries.has_finishing_queries:  # A new query may reuse the name or the sinks of one of them.
                self._commit()
            self._admit(self._reject_conflicts(self._take_waiting_queries()))
        commit_deadline = self._coordinator.get_commit_deadline(queries.sink_deadline)
        if queries.has_finishing_queries or commit_deadline <= self._config.clock.get_monotonic_time():
            queries.commit(self._coordinator.select_queries(queries.deployed.values()), graph.resume_sources)
        else:
            graph.resume_sources()
        if is_exhausted:  # If no new query was deployed, no task would run and cause quiescence again.
            graph.pause_sources()

    def _commit(self) -> None:
        """Commit the finishing queries, and the deployed queries that the coordinator selects."""
        self._queries.commit(self._coordinator.select_queries(self._queries.deployed.values()))

    def _take_waiting_queries(self) -> list[QueryExecution]:
        """Empty `_waiting_queries`, and return those not cancelled, now in the state STARTING.

        Raises the recursion limit if their plans need it.
        """
        executions = self._queries.start(self._waiting_queries)
        self._waiting_queries = []
        for execution in executions:
            self._reserve_stack_frames(execution)
        return executions

    def _reserve_stack_frames(self, execution: QueryExecution) -> None:
        """Raise the recursion limit until the run ends, if the plan of `execution` is deep."""
        frame_count = estimate_stack_frames(execution.query.root)
        if frame_count > self._reserved_frame_count:
            self._reserved_frame_count = frame_count
            self._stack_scope.enter_context(reserve_stack_frames(frame_count))

    def _reject_conflicts(self, executions: Sequence[QueryExecution]) -> list[QueryExecution]:
        """Fail those of `executions` that conflict with a detached savepoint, and return the others."""
        errors = self._coordinator.find_conflicts(executions, self._queries.deployed.values())
        for execution, error in errors.items():
            self._queries.fail(execution, error)
        return [execution for execution in executions if execution not in errors]

    def _admit(self, executions: Sequence[QueryExecution]) -> None:
        """Plan and deploy `executions`, open their sinks, commit, and mark all deployed queries running.

        Requires quiescence. The first live query also lowers the interpreter's thread switch interval.
        """
        queries = self._queries
        queries.apply_to_each(admit_queries(queries, self._planner, executions), queries.open_sinks)
        if executions:  # With this first checkpoint, a later run can roll back every row that is written.
            self._commit()
        if queries.has_live_queries and not self._has_live_settings:
            self._has_live_settings = True
            self._live_scope.enter_context(limit_switch_interval(self._config.batch_config.latency))
        queries.mark_running()

    def _cancel_waiting_queries(self) -> None:
        """Close the command queue, and cancel every submitted query that has not started."""
        self._commands.close()
        for command in self._commands.take_all():
            if isinstance(command, AddQueries):
                self._waiting_queries += command.executions
        for execution in self._waiting_queries:
            execution.request_cancellation()
