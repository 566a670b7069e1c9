"""Runs a schedule as Dask tasks. Each link carries its transfers one at a time, in the planned order."""

import contextlib
import logging
import queue
import time
import uuid
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fedopt.cluster.batch.stage_graph import EMPTY_SOURCE_NAME, SiteStage, StageInput, Transfer
from fedopt.cluster.batch.stage_task import (
    StageSummary,
    StageTask,
    get_partition,
    get_summary,
    receive_partition,
    run_stage,
    to_batches,
)
from fedopt.cluster.batch.transfer_scheduler import Activity, Resource
from fedopt.cluster.batch.workload_planner import WorkloadSchedule
from fedopt.cluster.dask_cluster import DaskCluster
from fedopt.cluster.remote_source import SourceDescriptor, load_broadcast_tables
from fedopt.cluster.retry import RetryBudget
from fedopt.cluster.rpc import WorkerLostError, check_udfs_are_picklable, pickle_function
from fedopt.cluster.serialization import SerializedPlan
from fedopt.connectors import Source
from fedopt.errors import ExecutionError
from fedopt.execution.batch import Batch
from fedopt.execution.batch_config import BatchConfig
from fedopt.plan.nodes import collect_scans
from fedopt.plan.row_checks import PlanRoot
from fedopt.runtime.metrics.stats import InputStats

_HEALTH_CHECK_SECONDS = 0.5
_RESULT_TIMEOUT_SECONDS = 2

type _DaskFuture = Any


class ActivityMeasurement(NamedTuple):
    start: float
    """In seconds since the start of the run."""
    seconds: float
    amount: float
    """The rows of a stage, or the bytes of a transfer."""


@dataclass
class ExecutionRecord:
    """The measurements and the results of one execution."""

    measurements: dict[Activity, ActivityMeasurement] = field(default_factory=dict)
    input_stats: dict[str, InputStats] = field(default_factory=dict)
    results: dict[str, list[Batch]] = field(default_factory=dict)
    """By query name."""


class BatchQueryInputs(NamedTuple):
    """What the stages of one query read. The mappings are by `Scan.source`."""

    root: PlanRoot
    source_descriptors: Mapping[str, SourceDescriptor]
    """For the inputs that a site opens itself."""
    sources: Mapping[str, Source]


@dataclass(frozen=True)
class BatchExecutor:
    """Executes the scheduled batch queries on a cluster."""

    schedule: WorkloadSchedule
    queries: Mapping[str, BatchQueryInputs]
    cluster: DaskCluster
    sites: Sequence[str]
    config: BatchConfig
    writes_rejects: bool = True

    def run(self) -> ExecutionRecord:
        """Run all queries, and return their results and measurements.

        No result is visible before the end, so the loss of a worker restarts the run, until the `RetryBudget`
        is exhausted.
        """
        site_indices: set[int] = set()
        for activity in self.schedule.start_times:
            site_indices.update(activity.resource)
        used_sites = [self.sites[index] for index in sorted(site_indices)]
        retry_budget = RetryBudget()
        with self.cluster.connect():
            for query in self.queries.values():
                check_udfs_are_picklable(query.root.context)
            while True:
                try:
                    addresses = self.cluster.prepare_workers(used_sites, lambda: retry_budget.has_failed)
                    with self.cluster.reserve_workers(addresses.values()):
                        return _BatchAttempt(self, addresses).run()
                except WorkerLostError as error:
                    retry_budget.record_failure(error)
                    logging.getLogger("fedopt").warning(f"{error} The query starts over.")


class _BatchAttempt:
    """One attempt to run a schedule, on a fixed worker for each site."""

    def __init__(self, executor: BatchExecutor, addresses: Mapping[str, str]) -> None:
        self._executor = executor
        self._schedule = executor.schedule
        self._cluster = executor.cluster
        self._addresses = addresses
        self._record = ExecutionRecord()
        self._start_time = time.monotonic()
        self._query_names: dict[Activity, str] = {}
        for name, graph in self._schedule.stage_graphs.items():
            self._query_names |= dict.fromkeys(graph.activities, name)
        self._pending: dict[Resource, deque[Activity]] = defaultdict(deque)
        for activity in sorted(self._schedule.start_times, key=self._schedule.start_times.__getitem__):
            self._pending[activity.resource].append(activity)
        self._running_since: dict[Activity, float] = {}
        self._partitions: dict[tuple[SiteStage, int], _DaskFuture] = {}
        """The rows that a stage has produced for a site. After the transfer, the future is at that site."""
        self._summaries: dict[SiteStage, StageSummary] = {}
        self._completions: queue.SimpleQueue[tuple[Activity, _DaskFuture]] = queue.SimpleQueue()

    def run(self) -> ExecutionRecord:
        """Start each activity when it is ready, and fetch the results after the last has finished.

        Raises `WorkerLostError` if a worker is lost, and a stage's own error if it fails.
        """
        next_check_time = _HEALTH_CHECK_SECONDS
        while len(self._record.measurements) < len(self._query_names):
            now = self._elapsed_seconds
            self._start_ready_activities(now)
            waits = [arrival - now for arrival in self._schedule.arrival_times.values() if arrival > now]
            with contextlib.suppress(queue.Empty):
                self._finish_activity(*self._completions.get(timeout=min([_HEALTH_CHECK_SECONDS, *waits])))
            if now > next_check_time:
                next_check_time = now + _HEALTH_CHECK_SECONDS
                self._cluster.check_workers(self._addresses.values())
        for name, graph in self._schedule.stage_graphs.items():
            self._record.results[name] = []
            for stage in graph.result_stages:
                table = self._wait_for_result(self._partitions[stage, stage.site])
                self._record.results[name] += to_batches(table, stage.columns)
        return self._record

    @property
    def _elapsed_seconds(self) -> float:
        """The wall-clock seconds since this attempt started."""
        return time.monotonic() - self._start_time

    def _start_ready_activities(self, now: float) -> None:
        """Start the next transfer on each free link, and every stage whose inputs have arrived."""
        busy_links = {activity.resource for activity in self._running_since if isinstance(activity, Transfer)}
        for resource, pending in self._pending.items():
            if resource in busy_links or not pending:
                continue
            origin, target = resource
            candidates = list(pending) if origin == target else [pending[0]]
            for activity in candidates:
                has_arrived = self._schedule.arrival_times[self._query_names[activity]] <= now
                if has_arrived and all(other in self._record.measurements for other in activity.dependencies):
                    pending.remove(activity)
                    self._start_activity(activity)

    def _start_activity(self, activity: Activity) -> None:
        """Submit the stage or transfer `activity`, which is put on `_completions` when it ends."""
        self._running_since[activity] = self._elapsed_seconds
        if isinstance(activity, Transfer):
            key = (activity.producer, activity.target_site)
            future = self._submit(activity.target_site, receive_partition, self._partitions[key])
            self._partitions[key] = future
        else:
            assert isinstance(activity, SiteStage)
            future = self._start_stage(activity)
        future.add_done_callback(lambda done: self._completions.put((activity, done)))

    def _start_stage(self, stage: SiteStage) -> _DaskFuture:
        """Submit `stage`, and return the future of its `StageSummary`.

        The futures of its inputs are removed from `_partitions`, and one is added for each target site.
        """
        query = self._executor.queries[self._query_names[stage]]
        received = {
            name: [
                self._partitions.pop((_get_producer(stage_input), stage.site)) for stage_input in stage_inputs
            ]
            for name, stage_inputs in stage.inputs.items()
        }
        content = [
            stage.node,
            list(stage.columns),
            list(stage.partition_keys),
            query.root.node,
            list(query.root.columns),
        ]
        plan, _ = SerializedPlan.from_plan(content, query.root.context)
        key_shares = stage.key_shares or dict.fromkeys(self._list_target_sites(stage), 1)
        config = self._cluster.fit_memory_limit(self._executor.config, self._get_address(stage.site))
        task = StageTask(plan, query.source_descriptors, key_shares, config, self._executor.writes_rejects)
        client_tables = self._send_client_tables(stage, query)
        output = self._submit(stage.site, run_stage, pickle_function(task.run), received, client_tables)
        for target in key_shares:
            self._partitions[stage, target] = self._submit(stage.site, get_partition, output, target)
        return self._submit(stage.site, get_summary, output)

    def _list_target_sites(self, stage: SiteStage) -> list[int]:
        """Return the site of `stage`, followed by the target of each transfer of its rows."""
        target_sites = [stage.site]
        for activity in self._schedule.stage_graphs[self._query_names[stage]].activities:
            if isinstance(activity, Transfer) and activity.producer is stage:
                target_sites.append(activity.target_site)
        return target_sites

    def _send_client_tables(self, stage: SiteStage, query: BatchQueryInputs) -> object:
        """Send the tables of `stage` that only the client can read directly to its worker.

        Return the Dask future of the sources by name, or an empty dict if there is no such table.
        """
        other_names = {EMPTY_SOURCE_NAME, *stage.inputs, *query.source_descriptors}
        scans = [scan for scan in collect_scans(stage.node) if scan.source not in other_names]
        if not scans:
            return {}
        sources = load_broadcast_tables(query.sources, scans, query.root)
        return self._cluster.client.scatter([sources], workers=[self._get_address(stage.site)], hash=False)[0]

    def _finish_activity(self, activity: Activity, future: _DaskFuture) -> None:
        """Record the measurement of `activity`, whose `future` is done, or raise its error."""
        start = self._running_since.pop(activity)
        if isinstance(activity, Transfer):
            if future.status != "finished":  # Fetching a finished transfer would copy its rows to the client.
                self._wait_for_result(future)
            amount = self._summaries[activity.producer].byte_counts[activity.target_site]
        else:
            assert isinstance(activity, SiteStage)
            summary: StageSummary = self._wait_for_result(future)
            if summary.error:
                raise summary.error
            self._summaries[activity] = summary
            self._record.input_stats |= summary.input_stats
            amount = summary.row_count
        self._record.measurements[activity] = ActivityMeasurement(
            start, self._elapsed_seconds - start, amount
        )

    def _wait_for_result(self, future: _DaskFuture) -> Any:
        """Return the result of `future`, checking meanwhile that no worker has been lost.

        Raises `WorkerLostError` if one has, and `ExecutionError` for any other failure of the task.
        """
        while True:
            try:
                return future.result(None if future.done() else _RESULT_TIMEOUT_SECONDS)
            except TimeoutError:
                self._cluster.check_workers(self._addresses.values())
            except Exception as error:
                self._cluster.check_workers(self._addresses.values())
                raise ExecutionError(f"A worker failed with {type(error).__name__}: {error}") from error

    def _submit(self, site: int, function: Callable[..., object], *arguments: object) -> _DaskFuture:
        """Submit `function(*arguments)` as a Dask task on the worker of `site`, under a unique key."""
        key = f"fedopt-{uuid.uuid4().hex}"
        return self._cluster.client.submit(function, *arguments, workers=[self._get_address(site)], key=key)

    def _get_address(self, site: int) -> str:
        """Return the Dask address of the worker of the site with index `site`."""
        return self._addresses[self._executor.sites[site]]


def _get_producer(stage_input: StageInput) -> SiteStage:
    """Return the stage that computes `stage_input`: itself, or the stage whose rows it transfers."""
    return stage_input if isinstance(stage_input, SiteStage) else stage_input.producer
