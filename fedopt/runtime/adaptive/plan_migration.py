"""Moves running queries to another physical plan."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from fedopt.checkpoints.checkpoint import Checkpoint
from fedopt.engines.registry import list_engines
from fedopt.optimizer.reoptimization import CandidatePlan
from fedopt.plan.nodes import Join, Node
from fedopt.plan.physical.fragments import Fragment
from fedopt.plan.physical.job_graph import JobGraph
from fedopt.plan.physical.plan_migration import plan_migration
from fedopt.plan.time_domain import MIN_WATERMARK
from fedopt.runtime.dataflow import Dataflow
from fedopt.runtime.execution_graph import ExecutionGraph
from fedopt.runtime.query_execution import QueryExecution
from fedopt.runtime.query_manager import QueryManager
from fedopt.runtime.scheduler.task import OperatorTask

_MAX_LISTED_NAMES = 5

_log = logging.getLogger("fedopt")


def migrate_queries(queries: QueryManager, candidate: CandidatePlan, adaptive_names: Collection[str]) -> bool:
    """Move the queries of `candidate` to its plan, and return whether that was possible. Requires quiescence.

    Either the new operators take over all state at once, or the old plan finishes the windows that have
    begun. Only queries in `adaptive_names` may move. After False, nothing has changed.
    """
    graph = queries.graph
    costed_plan, placement = candidate.physical_plan
    fragment_costs = costed_plan.build_fragments(placement)
    job_graph = costed_plan.build_job_graph(fragment_costs)
    if not all(name in adaptive_names for name in job_graph.output_edges):
        return False
    current_graph = JobGraph(
        [running.fragment for running in graph.list_fragments()],
        {name: execution.output_edges[-1] for name, execution in queries.deployed.items()},
    )
    current_edges = [current_graph.output_edges[name] for name in job_graph.output_edges]
    dataflows = [running.dataflow for running in graph.collect_upstream(current_edges)]
    planned = replace(
        dataflows[-1].with_config(batch_config=replace(costed_plan.config, is_batch_mode=False)),
        job_graph=job_graph,
        sources={name: source for dataflow in dataflows for name, source in dataflow.sources.items()},
        estimates={
            fragment.name: estimate
            for fragment, estimate in costed_plan.estimate_operators(fragment_costs).items()
        },
    )
    dataflow = graph.reuse_fragments(planned, current_graph.fragments)
    migration = plan_migration(current_graph, dataflow.job_graph)
    if not migration:
        return False

    executions = [queries.deployed[name] for name in migration.query_names]
    incomplete_until: Mapping[Node, int] = {}
    if migration.state_mapping is None:
        new_edges = (dataflow.job_graph.output_edges[name] for name in migration.query_names)
        incomplete_until = graph.find_incomplete_windows(new_edges)
        if not all(_can_drain(execution, dataflow, incomplete_until) for execution in executions):
            return False
    initial_state = _snapshot_inherited_state(graph, migration.state_mapping or {})
    try:
        applied = queries.switch_plan(dataflow, executions, initial_state, incomplete_until)
    except Exception as error:  # For example, a table that is loaded again for a new join may be unreadable.
        _log.warning(f"A better plan could not be deployed, so the current plan stays. {error}")
        return False
    new_fragments = [running.fragment for running in applied.deployed_fragments]
    _log.warning(
        f"{_describe_migration(executions, current_graph.fragments, new_fragments)} {candidate.reason}"
    )
    return True


def _can_drain(execution: QueryExecution, dataflow: Dataflow, incomplete_until: Mapping[Node, int]) -> bool:
    """Return whether the old plan of `execution` can emit the open windows, and `dataflow` the later ones.

    The results must have an emit time column, and `incomplete_until`, which has the last emit time for which
    each new node would lack rows, must give a time for the new output.
    """
    edge = dataflow.job_graph.output_edges[execution.name]
    return incomplete_until[edge.node] > MIN_WATERMARK and execution.results.can_split_by_emit_time(edge)


def _snapshot_inherited_state(
    graph: ExecutionGraph, state_mapping: Mapping[Fragment, Fragment]
) -> Checkpoint:
    """Return the state and watermarks of running fragments under the names of their successors.

    `state_mapping` maps each new fragment to the running fragment whose state it inherits.
    """
    snapshots = {}
    watermarks = {}
    for new_fragment, old_fragment in state_mapping.items():
        task = graph.get_task(old_fragment.root)
        if isinstance(task, OperatorTask):
            snapshots[new_fragment.name] = task.operator.snapshot()
        watermarks[new_fragment.name] = graph.get_watermark(old_fragment.root)
    return Checkpoint(operator_snapshots=snapshots, watermarks=watermarks)


def _describe_migration(
    executions: Sequence[QueryExecution], old_fragments: Sequence[Fragment], new_fragments: Sequence[Fragment]
) -> str:
    """Return a log sentence on when `executions` switch plans, and which join order or engines change."""
    old_engines = {stage.node: fragment.engine for fragment in old_fragments for stage in fragment.stages}
    new_stages = [(stage, fragment.engine) for fragment in new_fragments for stage in fragment.stages]
    changes = []
    if any(isinstance(stage.node, Join) and stage.node not in old_engines for stage, _ in new_stages):
        changes.append("another join order")
    for engine in list_engines():
        moved_names = [
            stage.name
            for stage, engine_id in new_stages
            if engine_id is engine.id and old_engines.get(stage.node, engine_id) is not engine_id
        ]
        if moved_names:
            changes.append(f"{_format_names(moved_names)} in {engine.sentence_label}")
    switch_times = [
        execution.results.switch_time for execution in executions if execution.results.draining_output
    ]
    timing = "at once"
    if switch_times:
        timing = f"after the windows due by {np.datetime64(max(switch_times), 'us').item()}"
    subject = _format_names([execution.name for execution in executions])
    verb = "moves" if len(executions) == 1 else "move"
    return (
        f"{subject} {verb} to a new plan {timing}, with {' and '.join(changes) or 'other operator fusion'}."
    )


def _format_names(names: Sequence[str]) -> str:
    """Join the first `_MAX_LISTED_NAMES` of `names` with commas, and append the count of the rest."""
    text = ", ".join(names[:_MAX_LISTED_NAMES])
    if len(names) > _MAX_LISTED_NAMES:
        text += f" and {len(names) - _MAX_LISTED_NAMES:,} more"
    return text
