"""Matches the queries of a run with a stored checkpoint, and decides what each of them starts from."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from fedopt.checkpoints.checkpoint import Checkpoint, QueryCheckpoint
from fedopt.checkpoints.query_upgrade import upgrade_query
from fedopt.checkpoints.storage import CheckpointStorage
from fedopt.errors import CheckpointError
from fedopt.optimizer.validate_streaming import validate_streaming_plan
from fedopt.plan.nodes import LogicalPlan, collect_scans
from fedopt.plan.physical.job_graph import JobGraph
from fedopt.runtime.dataflow import Dataflow
from fedopt.runtime.planning import DataflowPlanner
from fedopt.runtime.query_execution import QueryExecution
from fedopt.runtime.sink_writer import SinkBinding
from fedopt.runtime.sources.source_reader import verify_position
from fedopt.sinks.write_ahead import list_write_ahead_logs


@dataclass(frozen=True, kw_only=True)
class RecoveryPlan:
    """The outcome of recovery. A query that it does not list starts anew."""

    resumed: Sequence[QueryExecution] = ()
    dataflow: Dataflow | None = None
    """The dataflow of the `resumed` queries."""
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    """The initial state of `dataflow`."""
    finished: Sequence[QueryExecution] = ()
    """The queries that had finished. Their sinks only repeat the last commit."""
    errors: Mapping[QueryExecution, CheckpointError] = field(default_factory=dict)
    """The queries that must not start."""
    stored_queries: Mapping[str, QueryExecution | None] = field(default_factory=dict)
    """The unfinished queries of the stored checkpoint, each with the execution that continues it."""


@dataclass(frozen=True)
class RecoveryManager:
    """Reads the checkpoint directory of a run."""

    storage: CheckpointStorage
    allows_rebuild: bool
    """Whether a changed query may continue from the oldest open window of the stored query."""

    def find_result_query(self, execution: QueryExecution) -> LogicalPlan:
        """Return the logical plan that will define the result columns of `execution`.

        That is the checkpointed plan if one matches, and otherwise `execution.query`. Raises
        `CheckpointError` if the checkpoint is incompatible.
        """
        stored, matches = self._load_and_match([execution], with_operators=False)
        return stored.queries[matches[execution]].logical_plan if matches else execution.query

    def restore_queries(self, executions: Sequence[QueryExecution], planner: DataflowPlanner) -> RecoveryPlan:
        """Restore each of `executions` that the checkpoint holds, and return the plan to resume them.

        With `allows_rebuild`, a single changed query replaces the single stored query. Raises
        `CheckpointError` if the queries or their sinks are incompatible with the checkpoint.
        """
        stored, matches = self._load_and_match(executions, with_operators=True)
        matched_names = set(matches.values())
        unmatched = {name: record for name, record in stored.queries.items() if name not in matched_names}
        is_blank = stored.is_empty
        if unmatched and not matches and not is_blank:
            return self._rebuild_query(executions[0], stored, _plan_from_scratch(executions, planner))

        records = {execution: stored.queries[name] for execution, name in matches.items()}
        errors = self.find_detached_conflicts(executions, records)
        submitted_queries = {execution: execution.query for execution in executions}
        finished = []
        for execution in executions:
            if execution in errors:
                continue
            if execution in records:
                execution.restore(records[execution])
                self._check_sinks(execution, is_blank=is_blank)
                if execution.record.is_finished:
                    _check_final_inputs(execution, planner)
                    finished.append(execution)
            elif is_blank and unmatched and (len(executions) == 1 or execution.name in unmatched):
                # The stored query has read nothing, but may have created outputs. This one takes them over.
                predecessor = unmatched.get(execution.name) or next(iter(unmatched.values()))
                execution.restore(replace(execution.record, sink_snapshots=predecessor.sink_snapshots))

        resumed = [
            execution for execution in matches if execution not in errors and execution.record.output_edge
        ]
        stored_queries: dict[str, QueryExecution | None] = {}
        if not is_blank:
            stored_queries = {name: None for name, record in stored.queries.items() if not record.is_finished}
        stored_queries |= {matches[execution]: execution for execution in resumed}
        plan = RecoveryPlan(finished=finished, errors=errors, stored_queries=stored_queries)
        if not resumed:
            return plan
        checkpoint = stored.select_queries({execution.name: execution.record for execution in resumed})
        dataflow = _build_stored_dataflow(checkpoint, _plan_from_scratch(resumed, planner), planner)
        for execution in resumed:
            _add_resumed_stars(execution.query, submitted_queries[execution], dataflow)
        return replace(plan, resumed=resumed, dataflow=dataflow, checkpoint=checkpoint)

    def find_detached_conflicts(
        self, executions: Sequence[QueryExecution], records: Mapping[QueryExecution, QueryCheckpoint] = {}
    ) -> dict[QueryExecution, CheckpointError]:
        """Return an error for each query that has a detached savepoint or would overwrite the output of one.

        `records` has the checkpoint record of each query that the main checkpoint holds.
        """
        errors = {}
        for savepoint, detached_name, detached in self.storage.list_savepoints():
            for execution in executions:
                is_same_query = detached.fingerprint.matches(execution.record.fingerprint)
                keys = (binding.key for binding in self.bind_sinks(execution))
                shared_keys = [key for key in keys if key in detached.sink_snapshots]
                if execution in records:
                    has_conflict = detached.has_same_progress(records[execution])
                else:
                    has_conflict = bool(shared_keys) or (is_same_query and detached_name == execution.name)
                if not has_conflict:
                    continue
                subject = execution.name
                if not is_same_query:
                    subject += f" writes to {shared_keys[0]}, as did {detached_name}, which"
                errors[execution] = CheckpointError(
                    f"{subject} has been detached from the checkpoint in {self.storage.label}. To resume it,"
                    f" run it alone with the checkpoint directory {savepoint.label}. To start it anew, remove"
                    " that directory."
                )
        return errors

    def bind_sinks(self, execution: QueryExecution) -> list[SinkBinding]:
        """Return the sinks of `execution` with their keys and stored states.

        A key holds a relative path, so it stays the same if the checkpoint and the output move together.
        """
        origin = [self.storage.path, *self.storage.path.parents][execution.record.directory_depth]
        bindings = []
        for factory in execution.sink_factories:
            path = _format_output_path(factory.path.resolve(), origin) if factory.path else ""
            key = " in ".join(filter(None, (factory.table, path)))
            bindings.append(SinkBinding(factory, key, execution.record.sink_snapshots.get(key)))
        return bindings

    def _rebuild_query(
        self, execution: QueryExecution, stored: Checkpoint, dataflow: Dataflow
    ) -> RecoveryPlan:
        """Restore the changed `execution` in place of the only query of `stored`, and return its plan.

        `dataflow` starts without operator state, from sources that are rewound to refill the open windows.
        Raises `CheckpointError` if the stored query has finished or cannot be upgraded, or the sinks differ.
        """
        ((stored_name, stored_record),) = stored.queries.items()
        if stored_record.is_finished:
            raise CheckpointError(
                f"The run in {self.storage.label} has finished, so no window is left to rebuild."
            )
        output_edge = dataflow.job_graph.output_edges[execution.name]
        new_record = replace(
            execution.record, output_edge=output_edge, directory_depth=stored_record.directory_depth
        )
        record, input_histories = upgrade_query(stored, new_record, dataflow.job_graph.fragments)
        execution.restore(record)
        self._check_sinks(execution, is_blank=False)
        return RecoveryPlan(
            resumed=[execution],
            dataflow=dataflow,
            checkpoint=Checkpoint(source_histories=input_histories),
            stored_queries={stored_name: execution},
        )

    def _check_sinks(self, execution: QueryExecution, *, is_blank: bool) -> None:
        """Raise `CheckpointError` if the exactly-once sinks of `execution` differ from the stored ones.

        A change is allowed if the record allows it or the checkpoint `is_blank`, unless a removed sink has
        uncommitted rows.
        """
        stored_states = execution.record.sink_snapshots
        keys = [binding.key for binding in self.bind_sinks(execution) if binding.factory.is_exactly_once]
        if set(keys) == stored_states.keys():
            return
        removed_states = (state for key, state in stored_states.items() if key not in keys)
        has_uncommitted_rows = bool(list_write_ahead_logs(self.storage.path, removed_states))
        if has_uncommitted_rows or not (execution.record.allows_sink_changes or is_blank):
            stored_sinks = " and ".join(stored_states) or "no file or table"
            current_sinks = " and ".join(keys) or "no file or table"
            raise CheckpointError(
                f"The run in {self.storage.label} writes to {stored_sinks}, but this one to {current_sinks},"
                " relative to that directory. Both outputs would be incomplete. Outputs may change only"
                " after a run with --keep-open."
            )

    def _load_and_match(
        self, executions: Sequence[QueryExecution], *, with_operators: bool
    ) -> tuple[Checkpoint, dict[QueryExecution, str]]:
        """Return the stored checkpoint, and the stored name of each of `executions` that it holds.

        Queries match by fingerprint. Without a stored checkpoint, an empty one is returned. Raises
        `CheckpointError` for a name conflict, or if no query matches a non-empty checkpoint and no rebuild is
        allowed.
        """
        contexts = [(execution.record.fingerprint, execution.query.context) for execution in executions]
        stored = self.storage.load(contexts, with_operators=with_operators) or Checkpoint()
        unmatched = dict(stored.queries)
        matches: dict[QueryExecution, str] = {}
        # Matches by name come first, so that two equal queries do not exchange their records.
        for execution in executions:
            record = unmatched.get(execution.name)
            if record and record.fingerprint.matches(execution.record.fingerprint):
                matches[execution] = execution.name
                del unmatched[execution.name]
        for execution in executions:
            if execution in matches:
                continue
            for name, record in unmatched.items():
                if record.fingerprint.matches(execution.record.fingerprint):
                    matches[execution] = name
                    del unmatched[name]
                    break
        if not stored.is_empty:
            new_executions = [execution for execution in executions if execution not in matches]
            if matches:
                self._check_name_conflicts(new_executions, unmatched)
            elif unmatched:
                self._check_rebuild(new_executions, unmatched)
        return stored, matches

    def _check_rebuild(
        self, executions: Sequence[QueryExecution], records: Mapping[str, QueryCheckpoint]
    ) -> None:
        """Raise `CheckpointError` unless `allows_rebuild` and one of `executions` replaces one record.

        `executions` and the unmatched stored `records` must each have exactly one entry.
        """
        if not executions:
            raise CheckpointError(f"Add the queries of the checkpoint in {self.storage.label} before run().")
        can_rebuild = len(executions) == len(records) == 1
        if can_rebuild and self.allows_rebuild:
            return
        contents = "another query" if len(records) == 1 else "other queries"
        advice = (
            "To continue with this one from the oldest open window, add --rebuild. " if can_rebuild else ""
        )
        raise CheckpointError(
            f"The checkpoint in {self.storage.label} is of {contents}."
            f" {advice}To start over, use a new directory."
        )

    def _check_name_conflicts(
        self, executions: Sequence[QueryExecution], records: Mapping[str, QueryCheckpoint]
    ) -> None:
        """Raise if one of the new `executions` has the name of a different, unfinished stored query."""
        for execution in executions:
            if execution.name in records and not records[execution.name].is_finished:
                raise CheckpointError(
                    f"{execution.name} is another query in the checkpoint in {self.storage.label}. To start"
                    " the new query at the current position, give it another name. To rebuild the stored one,"
                    " run the other queries without it, which moves its checkpoint to a directory aside-NAME,"
                    " and then run it alone on that directory with --rebuild."
                )


def _format_output_path(path: Path, origin: Path) -> str:
    """Return `path` relative to `origin`, or absolute if it is on another Windows drive."""
    try:
        return os.path.relpath(path, origin)
    except ValueError:
        return str(path)


def _plan_from_scratch(executions: Sequence[QueryExecution], planner: DataflowPlanner) -> Dataflow:
    """Plan a dataflow for `executions` without running fragments or runtime samples."""
    return planner.plan_dataflow({execution.name: execution.query for execution in executions}, (), {})


def _check_final_inputs(finished: QueryExecution, planner: DataflowPlanner) -> None:
    """Raise `InputError` if an input has changed since the last snapshot of the `finished` query.

    The query would otherwise seem to have read the new data.
    """
    snapshots = finished.record.final_source_snapshots
    scans = [scan for scan in collect_scans(finished.query.root) if scan.source.lower() in snapshots]
    sources = planner.open_sources(scans)
    for scan in scans:
        verify_position(scan, sources[scan.source], snapshots[scan.source.lower()])


def _add_resumed_stars(stored_query: LogicalPlan, submitted_query: LogicalPlan, dataflow: Dataflow) -> None:
    """Tell the sources of `dataflow` which new columns a resumed `SELECT *` leaves out.

    These are the columns that `submitted_query` reads and the checkpointed `stored_query`, which has the same
    SQL, does not.
    """

    def collect_column_names(query: LogicalPlan, source_name: str) -> set[str]:
        scans = (scan for scan in collect_scans(query.root) if scan.source.lower() == source_name.lower())
        return {name for scan in scans for name in scan.fields.values()}

    for source_name, source in dataflow.sources.items():
        stored_names = collect_column_names(stored_query, source_name)
        new_names = collect_column_names(submitted_query, source_name) - stored_names
        if new_names:
            source.add_resumed_star(stored_names, new_names)


def _build_stored_dataflow(checkpoint: Checkpoint, planned: Dataflow, planner: DataflowPlanner) -> Dataflow:
    """Return the job graph of `checkpoint` as a dataflow, with the options of the newly `planned` one.

    `planner` opens its sources. Raises if a stored query is not a valid streaming query on them.
    """
    records = checkpoint.queries
    output_edges = {name: record.output_edge for name, record in records.items() if record.output_edge}
    job_graph = JobGraph(checkpoint.fragments, output_edges)
    sources = planner.open_sources(job_graph.scans)
    unbounded_names = [name for name, source in sources.items() if source.is_unbounded]
    config = planned.config
    for record in records.values():
        validate_streaming_plan(
            record.logical_plan, (), unbounded_names, as_live=config.as_live or config.keep_open
        )
    has_mini_batches = any(record.logical_plan.uses_mini_batches for record in records.values())
    config = replace(config, batch_config=replace(config.batch_config, uses_mini_batches=has_mini_batches))
    return replace(planned, job_graph=job_graph, sources=sources, config=config, estimates={})
