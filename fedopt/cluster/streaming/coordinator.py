"""Runs a continuous query on its sites in epochs, and restarts it when a worker is lost.

An epoch ends when all sources are paused and every message has been received. The client then gets the state
of all sites, and only with it the results of the epoch. A restart from the latest state thus repeats no row.
"""

import contextlib
import logging
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Concatenate, NamedTuple, Protocol

from fedopt.cluster.dask_cluster import DaskCluster
from fedopt.cluster.remote_source import SourceDescriptor, load_broadcast_tables
from fedopt.cluster.retry import RetryBudget
from fedopt.cluster.rpc import WorkerLostError, check_udfs_are_picklable
from fedopt.cluster.serialization import SerializedMessage, SerializedPlan
from fedopt.cluster.streaming.exchange import RESULT_TARGET, list_channels
from fedopt.cluster.streaming.messages import (
    ClusterSnapshot,
    DeploymentDescriptor,
    FragmentMetrics,
    WorkerStatus,
)
from fedopt.cluster.streaming.result_fetcher import ResultFetcher
from fedopt.cluster.streaming.worker_service import ServiceKey, WorkerService, call_service, open_service
from fedopt.costs.network import CALLER
from fedopt.errors import Error, ExecutionError, OptionError
from fedopt.plan.physical.job_graph import SINGLE_QUERY_NAME
from fedopt.plan.time_domain import MAX_WATERMARK
from fedopt.runtime.dataflow import Dataflow

_MAX_EPOCH_SECONDS = 2
_LIVE_OVERHEAD_FRACTION = 0.2
"""The share of the time that a live query may spend on ending epochs."""
_BATCH_OVERHEAD_FRACTION = 0.03
_HEARTBEAT_SECONDS = 0.2
_QUIESCENCE_POLL_SECONDS = 0.002

_log = logging.getLogger("fedopt")


class Epoch(NamedTuple):
    results: Sequence[SerializedMessage]
    snapshot: ClusterSnapshot | None
    """The state after `results`. None after the query's last result, and before an error."""
    is_last: bool


class EpochConsumer(Protocol):
    """The client's side of a query. The coordinator calls it from its own thread."""

    @property
    def is_ready_for_epoch(self) -> bool:
        """Whether the results of the previous epoch have been consumed."""

    def update_metrics(self, metrics: Mapping[str, FragmentMetrics]) -> None:
        """Receive the cumulative `metrics` of one site, by fragment name."""


class StreamingCoordinator:
    """One thread iterates over `run_epochs`. The other public methods are thread-safe."""

    def __init__(
        self,
        cluster: DaskCluster,
        dataflow: Dataflow,
        source_descriptors: Mapping[str, SourceDescriptor],
        plan: SerializedPlan,
        snapshot: ClusterSnapshot,
        consumer: EpochConsumer,
    ) -> None:
        """`plan` is the serialized job graph of `dataflow`, and `snapshot` its initial state."""
        job_graph = dataflow.job_graph
        self.channels = list_channels(job_graph.fragments, job_graph.output_edges[SINGLE_QUERY_NAME])
        self._cluster = cluster
        self._dataflow = dataflow
        self._source_descriptors = source_descriptors
        self._plan = plan
        self._snapshot = snapshot
        self._consumer = consumer
        self._clock = dataflow.config.clock
        self._sites = list(dict.fromkeys(fragment.site for fragment in job_graph.fragments if fragment.site))
        self._attempt_id = ""
        self._addresses: Mapping[str, str] = {}
        self._wake_up = threading.Event()
        self._is_stopping = False
        self._is_closed = False

    def notify(self) -> None:
        """Have the coordinator check at once whether the current epoch should end."""
        self._wake_up.set()

    def stop(self) -> None:
        """Make the current epoch the last."""
        self._is_stopping = True
        self.notify()

    def close(self) -> None:
        """Abort the query, without a last epoch."""
        self._is_closed = True
        self.notify()

    def run_epochs(self) -> Iterator[Epoch]:
        """Deploy the query on its sites, and yield each epoch as it ends.

        When a worker is lost, the query restarts from the latest snapshot. Raises `ExecutionError` if a
        source is not resumable, or after `MAX_ATTEMPTS` attempts without a completed epoch.
        """
        retries = RetryBudget()
        with self._cluster.connect():
            check_udfs_are_picklable(self._plan.context)
            while True:
                try:
                    with self._deploy_sites(awaits_replacement=retries.has_failed) as fetcher:
                        for epoch in self._run_attempt(fetcher):
                            retries.reset()
                            self._snapshot = epoch.snapshot or self._snapshot
                            yield epoch
                    return
                except WorkerLostError as error:
                    self._check_restartable(error)
                    retries.record_failure(error)
                    _log.warning(f"{error} The query restarts from its latest snapshot.")
                except OptionError:  # A site has no worker, and the stop request ended the wait for one.
                    if not (retries.has_failed and self._is_stopping):
                        raise
                    yield Epoch((), self._snapshot, is_last=True)
                    return

    def _check_restartable(self, error: WorkerLostError) -> None:
        """Re-raise `error` after `close`, and raise `ExecutionError` if a source is not resumable."""
        if self._is_closed:
            raise error
        for name, source in self._dataflow.sources.items():
            if not source.is_resumable:
                raise ExecutionError(f"{error} The query cannot restart, since {name} cannot be read again.")

    @contextlib.contextmanager
    def _deploy_sites(self, *, awaits_replacement: bool) -> Iterator[ResultFetcher]:
        """Deploy and start all sites from the latest snapshot, and yield the fetcher of the results.

        Each call is a new attempt, whose services are closed on exit. With `awaits_replacement`, a site
        without a worker is waited for.
        """
        dataflow = self._dataflow
        descriptors = self._source_descriptors
        input_sites = [
            descriptor.site for name, descriptor in descriptors.items() if name in dataflow.sources
        ]
        remote_sites = [site for site in dict.fromkeys([*self._sites, *input_sites]) if site != CALLER]
        self._addresses = self._cluster.prepare_workers(
            remote_sites, lambda: awaits_replacement and not (self._is_stopping or self._is_closed)
        )
        self._attempt_id = uuid.uuid4().hex
        client_table_scans = [
            scan for scan in dataflow.job_graph.scans if not scan.is_stream and scan.source not in descriptors
        ]
        client_tables = load_broadcast_tables(
            dataflow.sources, client_table_scans, dataflow.roots[SINGLE_QUERY_NAME]
        )
        fetcher = ResultFetcher(self.notify)
        reservations = contextlib.ExitStack()
        try:
            reservations.enter_context(self._cluster.reserve_workers(self._addresses.values()))
            requests = []
            for site in self._sites:
                if site != CALLER:
                    deployment = self._describe_deployment(site)
                    request = partial(
                        open_service, self._attempt_id, deployment, self._addresses, client_tables
                    )
                    requests.append((self._addresses[site], request))
            self._cluster.call_workers(*requests)
            if CALLER in self._sites:
                open_service(
                    self._attempt_id, self._describe_deployment(CALLER), self._addresses, dataflow.sources
                )
            # An unbounded source may be at another position when it is reopened.
            if not self._snapshot.inputs:
                self._snapshot = self._take_snapshot(should_resume=False)
            self._call_sites(self._sites, WorkerService.start)
            self._start_transfers(fetcher)
            yield fetcher
        finally:
            fetcher.close()
            with reservations:
                self._close_services()

    def _describe_deployment(self, site: str) -> DeploymentDescriptor:
        """Return the descriptor for `site`, with its worker's memory limit and its fragments' state."""
        dataflow = self._dataflow
        fragment_names = {fragment.name for fragment in dataflow.job_graph.fragments if fragment.site == site}
        batch_config = self._cluster.fit_memory_limit(
            dataflow.config.batch_config.clear_default_memory_limit(), self._addresses.get(site)
        )
        return DeploymentDescriptor(
            site=site,
            plan=self._plan,
            config=replace(dataflow.config, batch_config=batch_config),
            rate_limits=dataflow.rate_limits,
            source_descriptors=self._source_descriptors,
            snapshot=self._snapshot.select_fragments(fragment_names),
        )

    def _start_transfers(self, fetcher: ResultFetcher) -> None:
        """Start threads of `fetcher` that fetch the results and forward the client's streams to their sites.

        A channel whose restored watermark is final is skipped. The sites serve the channels between them.
        """
        for index, channel in enumerate(self.channels):
            if self._snapshot.watermarks.get(channel.producer.name) == MAX_WATERMARK:
                continue
            take = partial(self._call_site, channel.producer.site, WorkerService.take_messages, index)
            if channel.target_site == RESULT_TARGET:
                fetcher.start_fetching(take)
            elif channel.producer.site == CALLER:
                fetcher.start_forwarding(take, partial(self._push_messages, index))

    def _push_messages(self, channel_index: int, messages: Sequence[SerializedMessage]) -> None:
        """Deliver `messages` to the target site of channel `channel_index`, blocking while its buffer is
        full.
        """
        target_site = self.channels[channel_index].target_site
        self._call_site(target_site, WorkerService.put_messages, channel_index, messages)

    def _run_attempt(self, fetcher: ResultFetcher) -> Iterator[Epoch]:
        """Yield the epochs of the deployed attempt, until the last epoch or `close`.

        Each epoch ends with quiescence and a snapshot. Epochs are lengthened so that this overhead stays a
        bounded fraction of the time. A site's error is raised after the results that precede it.
        """
        is_batch_mode = self._dataflow.config.batch_config.is_batch_mode
        overhead_fraction = _BATCH_OVERHEAD_FRACTION if is_batch_mode else _LIVE_OVERHEAD_FRACTION
        min_epoch_seconds = 0.0
        started_at = self._clock.get_monotonic_time()
        while self._wait_for_epoch_end(fetcher, started_at, min_epoch_seconds):
            paused_at = self._clock.get_monotonic_time()
            is_stopping = self._is_stopping
            statuses = self._wait_for_quiescence(fetcher, is_stopping=is_stopping)
            if fetcher.has_ended:
                self._poll_sites(fetcher)
                yield Epoch(fetcher.take_results(), None, is_last=True)
                return
            for status in statuses:
                if status.error:
                    yield Epoch(fetcher.take_results(), None, is_last=False)
                    raise status.error
            if is_batch_mode:  # Draining the queues is no overhead, since that work had to be done anyway.
                paused_at = self._clock.get_monotonic_time()
            is_last = is_stopping or all(status.is_exhausted for status in statuses)
            results = fetcher.take_results()
            snapshot = self._take_snapshot(should_resume=not is_last)
            started_at = self._clock.get_monotonic_time()
            min_epoch_seconds = (started_at - paused_at) / overhead_fraction
            yield Epoch(results, snapshot, is_last)
            if is_last:
                return

    def _wait_for_epoch_end(self, fetcher: ResultFetcher, started_at: float, min_seconds: float) -> bool:
        """Send heartbeats until the epoch that began at `started_at` should end. Return False after `close`.

        An epoch lasts at least `min_seconds`, unless the result buffer fills, a stop is requested, a site
        fails or all sources are exhausted. Unless the last result has arrived, it also lasts until the
        consumer is ready.
        """
        while not self._is_closed:
            self._wake_up.clear()
            statuses = self._poll_sites(fetcher)
            target_seconds = (
                self._dataflow.config.batch_config.watermark_interval
                if fetcher.has_rows
                else _MAX_EPOCH_SECONDS
            )
            remaining_seconds = (
                started_at + max(target_seconds, min_seconds) - self._clock.get_monotonic_time()
            )
            should_end = (
                remaining_seconds <= 0
                or fetcher.is_full
                or self._is_stopping
                or any(status.error for status in statuses)
                or all(status.is_exhausted for status in statuses)
            )
            if fetcher.has_ended or (should_end and self._consumer.is_ready_for_epoch):
                return True
            self._wake_up.wait(
                remaining_seconds if 0 < remaining_seconds < _HEARTBEAT_SECONDS else _HEARTBEAT_SECONDS
            )
        return False

    def _wait_for_quiescence(self, fetcher: ResultFetcher, *, is_stopping: bool) -> list[WorkerStatus]:
        """Pause all sources, and return the statuses once no site has work and no message is in flight.

        If `is_stopping`, the sources that cannot be read again are ended first. The sites report at different
        times. That suffices if both ends of every channel have equal counts. The result is empty if `fetcher`
        receives the query's last result first. Raises `ExecutionError` after `close`.
        """
        self._call_sites(self._sites, WorkerService.pause_sources, is_stopping)
        with fetcher.suspend_backpressure():
            while not fetcher.has_ended:
                if self._is_closed:
                    raise ExecutionError("The run was aborted.")
                sent_counts: dict[int, int] = {}
                received_counts = {len(self.channels) - 1: fetcher.received_count}
                statuses = self._poll_sites(fetcher)
                for status in statuses:
                    sent_counts.update(status.sent_counts)
                    received_counts.update(status.received_counts)
                if sent_counts == received_counts and all(status.is_idle for status in statuses):
                    return statuses
                self._clock.sleep(_QUIESCENCE_POLL_SECONDS)
        return []

    def _poll_sites(self, fetcher: ResultFetcher) -> list[WorkerStatus]:
        """Return the status of each site, after publishing its warnings and metrics.

        Raises a site's `WorkerLostError`, or else the error of `fetcher`, which fetches the results. Any
        other error of a site is returned in its status.
        """
        statuses = []
        for reply in self._call_sites(self._sites, WorkerService.send_heartbeat):
            for warning in reply.warnings:
                _log.warning(warning)
            self._consumer.update_metrics(reply.status.metrics)
            statuses.append(reply.status)
        for status in statuses:
            if isinstance(status.error, WorkerLostError):
                raise status.error
        if fetcher.error:
            raise fetcher.error
        return statuses

    def _take_snapshot(self, *, should_resume: bool) -> ClusterSnapshot:
        """Return the merged state of the quiescent sites, and resume their sources if `should_resume`."""
        return ClusterSnapshot.merge(
            self._call_sites(self._sites, WorkerService.snapshot_state, should_resume)
        )

    def _close_services(self) -> None:
        """Close the service of every site, ignoring errors, and log its remaining warnings."""
        for site in self._sites:
            with contextlib.suppress(Error):
                for warning in self._call_site(site, WorkerService.close):
                    _log.warning(warning)

    def _call_site[**P, R](
        self, site: str, method: Callable[Concatenate[WorkerService, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """Call `method` on the `WorkerService` of `site`, and block until it returns its reply."""
        return self._call_sites([site], method, *args, **kwargs)[0]

    def _call_sites[**P, R](
        self,
        sites: Sequence[str],
        method: Callable[Concatenate[WorkerService, P], R],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> list[R]:
        """Call `method` on the service of each of `sites`, and return the replies.

        The client's own service is called first and its reply comes first. The others are called
        concurrently.
        """
        replies = []
        requests = []
        for site in sites:
            request = partial(call_service, ServiceKey(self._attempt_id, site), method, *args, **kwargs)
            if site == CALLER:
                replies.append(request())
            else:
                requests.append((self._addresses[site], request))
        return replies + self._cluster.call_workers(*requests)
