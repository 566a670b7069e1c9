"""Partitions the operators into the scheduling groups among which a policy selects."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from fedopt.execution.operator import Operator
from fedopt.optimizer.placement.costed_plan import OperatorEstimate
from fedopt.runtime.scheduler.task import INBOX_CAPACITY, OperatorTask, OutputTask, Producer, SourcePort
from fedopt.scheduling.priorities import SchedulingGroup

_SHARED_INBOX_CAPACITY = 256
"""Lets a query fall behind the others that read the same live rows. Otherwise no policy could favor one."""
_DEFAULT_ESTIMATE = OperatorEstimate(1e-4, 1, 1, 1)

type QueryNames = frozenset[str]


def assign_scheduling_groups(
    tasks: Sequence[Producer], estimates: Mapping[str, OperatorEstimate]
) -> dict[SchedulingGroup, list[OperatorTask]]:
    """Group the operators that serve the same set of queries, and size their inboxes. Requires quiescence.

    `tasks` must be in topological order. Each returned group precedes its consumers, and lists its tasks
    most downstream first. A group that existed before keeps its measurements.
    """
    query_names = _collect_served_queries(tasks)
    _mark_repeated_watermark_consumers(tasks)
    _size_inboxes(tasks, query_names)

    seconds: dict[Producer, float] = {}
    row_counts: dict[Producer, float] = {}
    query_seconds: dict[str, float] = defaultdict(float)
    members: dict[QueryNames, list[OperatorTask]] = defaultdict(list)
    for task in tasks:
        estimate = estimates.get(task.name, _DEFAULT_ESTIMATE)
        seconds[task] = estimate.cost / estimate.source_batch_rate
        row_counts[task] = estimate.row_rate / estimate.source_batch_rate
        for query_name in query_names[task]:
            query_seconds[query_name] += seconds[task]
        if isinstance(task, OperatorTask):
            members[query_names[task]].insert(0, task)

    groups: dict[SchedulingGroup, list[OperatorTask]] = {}
    for served_queries in sorted(members, key=len, reverse=True):
        peers = members[served_queries]
        previous_groups = {task.group for task in peers if task.group and task.group not in groups}
        if len(previous_groups) == 1:
            group = previous_groups.pop()
        else:
            group = _create_group(peers, seconds, row_counts, query_seconds)
        groups[group] = peers
        for task in peers:
            task.group = group
            task.peers = peers
    for group, peers in groups.items():
        group.consumers = _collect_consumer_groups(group, peers)
    return groups


def _collect_served_queries(tasks: Sequence[Producer]) -> dict[Producer, QueryNames]:
    """Return the names of the queries downstream of each of the topologically ordered `tasks`."""
    query_names: dict[Producer, QueryNames] = {}
    for task in reversed(tasks):
        names: set[str] = set()
        for edge in task.outputs:
            if isinstance(edge.consumer, OutputTask):
                names.add(edge.consumer.query_name)
            else:
                names |= query_names[edge.consumer]
        query_names[task] = frozenset(names)
    return query_names


def _mark_repeated_watermark_consumers(tasks: Sequence[Producer]) -> None:
    """Set `needs_repeated_watermarks` on each operator task of the topologically ordered `tasks`.

    It is true if the task's operator, or one downstream, overrides `process_watermark`.
    """
    for task in reversed(tasks):
        if isinstance(task, OperatorTask):
            overrides_callback = type(task.operator).process_watermark is not Operator.process_watermark
            task.needs_repeated_watermarks = overrides_callback or any(
                consumer.needs_repeated_watermarks for consumer in _list_downstream_operators(task)
            )


def _size_inboxes(tasks: Sequence[Producer], query_names: Mapping[Producer, QueryNames]) -> None:
    """Set the inbox capacity of each operator in the topologically ordered `tasks`.

    It is large if the operator's live input also feeds other queries, which backpressure would delay.
    `query_names` has the queries downstream of each task.
    """
    live_tasks: set[Producer] = set()
    for task in tasks:
        if isinstance(task, SourcePort):
            if task.source.is_stream and not task.source.is_backfill:
                live_tasks.add(task)
            continue
        live_producers = [edge.producer for edge in task.inputs if edge.producer in live_tasks]
        if live_producers:
            live_tasks.add(task)
        has_shared_input = any(query_names[producer] != query_names[task] for producer in live_producers)
        task.inbox.capacity = _SHARED_INBOX_CAPACITY if has_shared_input else INBOX_CAPACITY


def _create_group(
    peers: Sequence[OperatorTask],
    seconds: Mapping[Producer, float],
    row_counts: Mapping[Producer, float],
    query_seconds: Mapping[str, float],
) -> SchedulingGroup:
    """Return a scheduling group for the tasks `peers`, with its estimates for one source batch.

    `seconds` and `row_counts` are each task's estimated CPU time and output rows. `query_seconds` is each
    query's estimated CPU time, of which the group gets the minimum among the queries whose results it emits.
    """
    result_count = 0.0
    min_query_seconds = math.inf
    for task in peers:
        for edge in task.outputs:
            if isinstance(edge.consumer, OutputTask):
                result_count += row_counts[task]
                min_query_seconds = min(min_query_seconds, query_seconds[edge.consumer.query_name])
    return SchedulingGroup(sum(seconds[task] for task in peers), result_count, min_query_seconds)


def _collect_consumer_groups(group: SchedulingGroup, peers: Sequence[OperatorTask]) -> list[SchedulingGroup]:
    """Return the distinct other groups that directly consume the output of `peers`, the tasks of `group`."""
    consumer_groups: dict[SchedulingGroup, None] = {}
    for task in peers:
        for consumer in _list_downstream_operators(task):
            if consumer.group and consumer.group is not group:
                consumer_groups[consumer.group] = None
    return list(consumer_groups)


def _list_downstream_operators(task: OperatorTask) -> list[OperatorTask]:
    """Return the operator tasks that directly consume the output of `task`."""
    return [edge.consumer for edge in task.outputs if isinstance(edge.consumer, OperatorTask)]
