"""Decides when a run commits, and stores a checkpoint between the two phases of each commit."""

import logging
import shutil
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from fedopt.checkpoints.checkpoint import Checkpoint, QueryCheckpoint
from fedopt.checkpoints.query_upgrade import SourceHistories, append_to_history
from fedopt.checkpoints.storage import CheckpointStorage
from fedopt.common.clock import Clock
from fedopt.errors import CheckpointError
from fedopt.runtime.bad_rows.unsharing import separate_queries
from fedopt.runtime.execution_graph import ExecutionGraph
from fedopt.runtime.planning import DataflowPlanner
from fedopt.runtime.query_execution import QueryExecution
from fedopt.runtime.recovery import RecoveryManager, RecoveryPlan
from fedopt.runtime.sink_writer import SinkBinding
from fedopt.sinks.write_ahead import list_write_ahead_logs

MIN_INTERVAL_SECONDS = 1.0
MAX_TIME_FRACTION = 0.03
"""The share of the time spent on writing checkpoints. Draining the queues may raise it to about 5%."""

_log = logging.getLogger("fedopt")


class CheckpointCoordinator(Protocol):
    """The storage side of the commit protocol: prepare the sinks, `save`, and then commit the sinks."""

    @property
    def is_durable(self) -> bool:
        """Whether a later run can resume from a commit. A commit then requires quiescence."""

    @property
    def directory(self) -> Path | None:
        """The directory in which sinks may keep files that belong to the checkpoint."""

    def lock_storage(self) -> AbstractContextManager[None]:
        """Exclude other runs from the storage for the duration of the block."""

    def recover(self, executions: Sequence[QueryExecution], planner: DataflowPlanner) -> RecoveryPlan:
        """Restore the run's first `executions` from the stored checkpoint, and return what to deploy."""

    def find_conflicts(
        self, added: Sequence[QueryExecution], running: Collection[QueryExecution]
    ) -> Mapping[QueryExecution, CheckpointError]:
        """Return an error for each query in `added` that conflicts with a stored query outside `running`."""

    def bind_sinks(self, execution: QueryExecution) -> Sequence[SinkBinding]:
        """Return the sinks of `execution`, each with its stored state."""

    def get_commit_deadline(self, sink_deadline: float) -> float:
        """Return the monotonic time of the next commit, if a sink requests one at `sink_deadline`."""

    def confirm_commit(self, running: Collection[QueryExecution], sink_deadline: float) -> bool:
        """Return whether a commit whose deadline has passed is needed. If not, move the deadline."""

    def select_queries(self, running: Collection[QueryExecution]) -> Sequence[QueryExecution]:
        """Return the `running` queries that a commit must include now."""

    def save(self, executions: Sequence[QueryExecution]) -> None:
        """Store a checkpoint of the prepared `executions`. Requires quiescence, unless all have finished."""

    def discard(self, cancelled: Collection[QueryExecution], running: Sequence[QueryExecution]) -> None:
        """Remove the `cancelled` queries from the checkpoint, so that adding one again starts it anew."""


class NoOpCheckpointCoordinator:
    """Stores nothing. Each query commits by itself, when one of its sinks requests it."""

    is_durable = False
    directory = None

    def __init__(self, clock: Clock) -> None:
        self._clock = clock

    def lock_storage(self) -> AbstractContextManager[None]:
        """Return a context that does nothing, since there is no storage to lock."""
        return nullcontext()

    def recover(self, executions: Sequence[QueryExecution], planner: DataflowPlanner) -> RecoveryPlan:
        """Return an empty plan, since there is no checkpoint from which to resume `executions`."""
        return RecoveryPlan()

    def find_conflicts(
        self, added: Sequence[QueryExecution], running: Collection[QueryExecution]
    ) -> Mapping[QueryExecution, CheckpointError]:
        """Return no errors, since there is no stored query with which `added` could conflict."""
        return {}

    def bind_sinks(self, execution: QueryExecution) -> Sequence[SinkBinding]:
        """Return a binding for each sink of `execution`, without a key or stored state."""
        return [SinkBinding(factory) for factory in execution.sink_factories]

    def get_commit_deadline(self, sink_deadline: float) -> float:
        """Return `sink_deadline`, the monotonic time at which a sink requests the next commit."""
        return sink_deadline

    def confirm_commit(self, running: Collection[QueryExecution], sink_deadline: float) -> bool:
        """Return True: without checkpoints, a commit whose deadline has passed is never skipped."""
        return True

    def select_queries(self, running: Collection[QueryExecution]) -> Sequence[QueryExecution]:
        """Return the `running` queries that must commit now, because a sink's deadline has passed."""
        now = self._clock.get_monotonic_time()
        return [execution for execution in running if execution.sinks.commit_deadline <= now]

    def save(self, executions: Sequence[QueryExecution]) -> None:
        """Do nothing: no checkpoint is stored."""

    def discard(self, cancelled: Collection[QueryExecution], running: Sequence[QueryExecution]) -> None:
        """Do nothing: there is no checkpoint from which to remove the `cancelled` queries."""


class CheckpointSchedule:
    """Spaces checkpoints so that their cost stays bounded, and skips those that would store nothing new."""

    def __init__(self, clock: Clock) -> None:
        self.deadline = clock.get_monotonic_time() + MIN_INTERVAL_SECONDS
        """The monotonic time of the next checkpoint."""
        self._clock = clock
        self._stored_progress: object = None

    def confirm(self, progress_token: object, sink_deadline: float) -> bool:
        """Return whether a due checkpoint is needed, and otherwise postpone it by `MIN_INTERVAL_SECONDS`.

        It is needed if `progress_token`, which identifies the current state, differs from the last
        checkpoint's, or if `sink_deadline`, the monotonic time at which a sink requests a commit, has passed.
        """
        now = self._clock.get_monotonic_time()
        if sink_deadline <= now or progress_token != self._stored_progress:
            return True
        self.deadline = now + MIN_INTERVAL_SECONDS
        return False

    def record_checkpoint(self, started_at: float, progress_token: object) -> None:
        """Set `deadline` after a checkpoint that began at `started_at`, and remember `progress_token`.

        The interval is the checkpoint's duration divided by `MAX_TIME_FRACTION`, and at least
        `MIN_INTERVAL_SECONDS`.
        """
        duration = self._clock.get_monotonic_time() - started_at
        self.deadline = started_at + max(MIN_INTERVAL_SECONDS, duration / MAX_TIME_FRACTION)
        self._stored_progress = progress_token


class DurableCheckpointCoordinator:
    """Stores one checkpoint of all queries in a directory."""

    is_durable = True

    def __init__(self, recovery: RecoveryManager, graph: ExecutionGraph, *, is_multi_query: bool) -> None:
        self._recovery = recovery
        self._storage = recovery.storage
        self._graph = graph
        self._is_multi_query = is_multi_query
        self._clock = graph.resources.config.clock
        self._schedule = CheckpointSchedule(self._clock)
        self._input_histories: SourceHistories = {}
        self._finished_records: dict[str, QueryCheckpoint] = {}
        self._stored_queries: Mapping[str, QueryExecution | None] = {}
        """The unfinished queries of the stored checkpoint, each with the execution that continues it."""

    @property
    def directory(self) -> Path:
        """The checkpoint directory, in which sinks may keep files too."""
        return self._storage.path

    def lock_storage(self) -> AbstractContextManager[None]:
        """Return a context that locks the checkpoint directory, and raises if another run holds the lock."""
        return self._storage.lock()

    def recover(self, executions: Sequence[QueryExecution], planner: DataflowPlanner) -> RecoveryPlan:
        """Restore those of `executions` that the stored checkpoint holds, and return what to deploy.

        Queries that share a scan but reject different rows get separate operators. Logs a warning for each
        query that has already finished. Raises `CheckpointError` if the checkpoint is incompatible.
        """
        plan = self._recovery.restore_queries(executions, planner)
        if plan.dataflow:
            dataflow, checkpoint = separate_queries(plan.resumed, plan.dataflow, plan.checkpoint)
            plan = replace(plan, dataflow=dataflow, checkpoint=checkpoint)
        self._stored_queries = plan.stored_queries
        self._input_histories = plan.checkpoint.source_histories
        for execution in plan.finished:
            self._finished_records[execution.name] = execution.record
            subject = f"{execution.name} in" if self._is_multi_query else "The run in"
            _log.warning(
                f"{subject} {self._storage.label} has finished, so nothing is read or written."
                " To run the query again, use a new checkpoint directory."
            )
        return plan

    def find_conflicts(
        self, added: Sequence[QueryExecution], running: Collection[QueryExecution]
    ) -> Mapping[QueryExecution, CheckpointError]:
        """Return an error for each query in `added` that conflicts with a savepoint.

        Stored queries that are not `running` are first moved to savepoints.
        """
        self._detach_queries(running)
        return self._recovery.find_detached_conflicts(added)

    def bind_sinks(self, execution: QueryExecution) -> Sequence[SinkBinding]:
        """Return the sinks of `execution`, each with its checkpoint key and stored state."""
        return self._recovery.bind_sinks(execution)

    def get_commit_deadline(self, sink_deadline: float) -> float:
        """Return the monotonic time of the next scheduled checkpoint, ignoring `sink_deadline`."""
        return self._schedule.deadline

    def confirm_commit(self, running: Collection[QueryExecution], sink_deadline: float) -> bool:
        """Return whether the state has changed since the last checkpoint, or `sink_deadline` has passed.

        If not, move the deadline, and record in the stats of `running` that the checkpoint is current.
        """
        if self._schedule.confirm(self._graph.progress_token, sink_deadline):
            return True
        now = self._clock.get_monotonic_time()
        for execution in running:
            execution.stats.record_checkpoint(now, is_written=False)
        return False

    def select_queries(self, running: Collection[QueryExecution]) -> Sequence[QueryExecution]:
        """Return all `running` queries for the next commit, since one checkpoint covers them all."""
        return list(running)

    def save(self, executions: Sequence[QueryExecution]) -> None:
        """Store a checkpoint of the prepared `executions`, schedule the next, and acknowledge the sources.

        Other unfinished stored queries first move to savepoints. Requires quiescence, unless all `executions`
        have finished.
        """
        started_at = self._clock.get_monotonic_time()
        self._detach_queries(executions)
        checkpoint = self._create_checkpoint(executions)
        self._storage.save(checkpoint)
        self._input_histories = checkpoint.source_histories
        self._stored_queries = {
            execution.name: execution for execution in executions if not execution.record.is_finished
        }
        self._finished_records = {
            name: record for name, record in checkpoint.queries.items() if record.is_finished
        }
        self._schedule.record_checkpoint(started_at, self._graph.progress_token)
        for execution in executions:
            execution.stats.record_checkpoint(started_at, is_written=True)
        self._graph.resources.sources.acknowledge_positions()

    def discard(self, cancelled: Collection[QueryExecution], running: Sequence[QueryExecution]) -> None:
        """Store a new checkpoint of the `running` queries, without the `cancelled` ones' records.

        A cancelled query that is added again then starts anew.
        """
        for execution in cancelled:
            del self._finished_records[execution.name]
        self.save(running)

    def _create_checkpoint(self, executions: Sequence[QueryExecution]) -> Checkpoint:
        """Return a checkpoint of `executions`, their upstream fragments, and the finished queries.

        The current snapshot of each source is appended to a copy of its history.
        """
        records = {execution.name: execution.record for execution in executions}
        fragments = self._graph.collect_upstream(
            edge for record in records.values() for edge in record.output_edges
        )
        state = self._graph.snapshot_state(fragments)
        input_histories = {
            name: append_to_history(self._input_histories.get(name, ()), snapshots[-1])
            for name, snapshots in state.source_histories.items()
        }
        return replace(
            state,
            fragments=[running.fragment for running in fragments],
            queries=self._finished_records | records,
            source_histories=input_histories,
        )

    def _detach_queries(self, remaining: Collection[QueryExecution]) -> None:
        """Move each stored query that is not `remaining` to a savepoint of its own.

        A query that has failed or was not added again must not lose its position while the others continue.
        """
        remaining = set(remaining)
        names = [name for name, execution in self._stored_queries.items() if execution not in remaining]
        if not names:
            return
        contexts = [
            (execution.record.fingerprint, execution.query.context)
            for execution in self._stored_queries.values()
            if execution
        ]
        checkpoint = self._storage.load(contexts, with_operators=True)
        assert checkpoint
        for name in names:
            savepoint = self._create_savepoint(checkpoint, name)
            for log_path in list_write_ahead_logs(
                self._storage.path, checkpoint.queries[name].sink_snapshots.values()
            ):
                shutil.move(log_path, savepoint.path)
            _log.warning(
                f"The other queries continue without {name}. To resume it, run it alone with the checkpoint"
                f" directory {savepoint.label}."
            )
        self._stored_queries = {
            name: execution for name, execution in self._stored_queries.items() if name not in names
        }

    def _create_savepoint(self, checkpoint: Checkpoint, query_name: str) -> CheckpointStorage:
        """Store the query `query_name` of `checkpoint` in a subdirectory, and return that storage.

        An existing savepoint of the query with the same progress is reused.
        """
        record = checkpoint.queries[query_name]
        # An earlier run may have crashed after it wrote the savepoint and before its next checkpoint.
        for savepoint, detached_name, detached_record in self._storage.list_savepoints():
            if detached_name == query_name and detached_record.has_same_progress(record):
                return savepoint
        savepoint = self._storage.allocate_savepoint(query_name)
        with savepoint.lock():
            savepoint.save(
                checkpoint.select_queries(
                    {query_name: replace(record, directory_depth=record.directory_depth + 1)}
                )
            )
        return savepoint
