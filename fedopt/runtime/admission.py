"""Plans new queries against the running graph, and deploys them."""

import logging
from collections.abc import Sequence

from fedopt.plan.event_time import StateScope
from fedopt.plan.physical.fragments import Fragment
from fedopt.plan.physical.stages import Stage
from fedopt.plan.time_domain import MAX_WATERMARK, MIN_WATERMARK
from fedopt.runtime.dataflow import Dataflow
from fedopt.runtime.execution_graph import ExecutionGraph
from fedopt.runtime.planning import DataflowPlanner
from fedopt.runtime.query_execution import QueryExecution
from fedopt.runtime.query_manager import QueryManager

_log = logging.getLogger("fedopt")


def admit_queries(
    manager: QueryManager, planner: DataflowPlanner, executions: Sequence[QueryExecution]
) -> list[QueryExecution]:
    """Plan and deploy `executions`, and return those deployed. Requires quiescence.

    On an error, `executions` is bisected to isolate and fail the queries that cause it.
    """
    if not executions:
        return []
    graph = manager.graph
    reusable = _collect_reusable_fragments(manager)
    queries = {execution.name: execution.query for execution in executions}
    try:
        planned = planner.plan_dataflow(queries, reusable, graph.resources.sources.get_samples())
        dataflow = graph.reuse_fragments(planned, reusable)
        manager.deploy(dataflow, executions)
    except Exception as error:
        if len(executions) == 1:
            manager.fail(executions[0], error)
            return []
    else:
        _warn_about_incomplete_windows(graph, dataflow)
        _warn_about_overload(graph, dataflow, len(manager.deployed))
        return list(executions)
    middle = len(executions) // 2
    first_half = admit_queries(manager, planner, executions[:middle])
    return first_half + admit_queries(manager, planner, executions[middle:])


def _collect_reusable_fragments(manager: QueryManager) -> list[Fragment]:
    """Return the unfinished running fragments that a new query may share.

    These are tables, scans of unbounded or rate-limited streams, and operators over reusable inputs with at
    most window state: after the first windows, their rows do not depend on when they started.
    """
    graph = manager.graph
    outputs = (execution.results.output for execution in manager.deployed.values())
    reusable: dict[Stage, Fragment] = {}
    for running in graph.collect_upstream(output.edge for output in outputs if output):
        fragment = running.fragment
        if fragment.root.is_source:
            reader, _ = graph.resources.sources.scans[fragment.name]
            is_reusable = bool(reader.source.is_unbounded or reader.rate_limit) and not reader.is_exhausted
        else:
            has_reusable_inputs = all(edge.producer in reusable for edge in fragment.inputs)
            is_reusable = fragment.root.node.is_table or (
                has_reusable_inputs and fragment.state_scope <= StateScope.WINDOW
            )
        if is_reusable and graph.get_watermark(fragment.root) < MAX_WATERMARK:
            reusable[fragment.root] = fragment
    return list(reusable.values())


def _warn_about_incomplete_windows(graph: ExecutionGraph, dataflow: Dataflow) -> None:
    """Warn that the first windows of `dataflow` may lack rows that were read before a checkpoint.

    This applies to each resumed input whose maximum event time was not tracked, so that the incomplete
    windows cannot be skipped.
    """
    open_scans = graph.resources.sources.scans
    for fragment in dataflow.job_graph.fragments:
        if fragment.name not in open_scans:
            continue
        reader, assigner = open_scans[fragment.name]
        is_resumed = reader.row_count and not reader.has_started
        if (
            is_resumed
            and assigner.scan.event_times
            and assigner.max_timestamp == MIN_WATERMARK
            and not assigner.stats.rows
        ):
            _log.warning(
                f"No earlier query tracked the event time of {reader.name}, so the first windows of a new one"
                " may lack the rows that were read before."
            )


def _warn_about_overload(graph: ExecutionGraph, dataflow: Dataflow, query_count: int) -> None:
    """Log a warning if the operators in `graph` are estimated to fall behind their input.

    `dataflow` supplies the worker count, and `query_count` is for the message. Does nothing without
    estimates.
    """
    if not dataflow.cost or not graph.estimates:
        return
    operator_costs = ((estimate.cost, estimate.parallelism) for estimate in graph.estimates.values())
    total_cost = dataflow.cost.from_operators(operator_costs, dataflow.cost.workers, dataflow.cost.overlap)
    if not total_cost.feasible:
        _log.warning(
            f"The {query_count:,} queries together are predicted to fall behind: one second of input takes"
            f" {total_cost.load:.3g} s to process. Their explain output recommends changes."
        )
