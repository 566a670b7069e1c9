"""The remote procedures through which the coordinator and other sites control a site's deployment."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Concatenate, NamedTuple, cast

from fedopt.cluster import rpc
from fedopt.cluster.remote_source import BroadcastTable, SourceDescriptor
from fedopt.cluster.rpc import WorkerLostError
from fedopt.cluster.serialization import SerializedMessage, SerializedPlan
from fedopt.cluster.streaming.exchange import forward_messages
from fedopt.cluster.streaming.messages import ClusterSnapshot, DeploymentDescriptor, WorkerStatus
from fedopt.cluster.streaming.worker_graph import WorkerGraph
from fedopt.connectors import Source
from fedopt.costs.network import CALLER
from fedopt.plan.nodes import Scan
from fedopt.plan.row_checks import PlanRoot

LEASE_SECONDS = 120
"""A service that gets no heartbeat for this long assumes that its coordinator has died, and closes."""
_LEASE_CHECK_SECONDS = 1


class ServiceKey(NamedTuple):
    attempt_id: str
    site: str


class HeartbeatReply(NamedTuple):
    status: WorkerStatus
    warnings: Sequence[str]


_services: dict[ServiceKey, WorkerService] = {}
"""The services of this process. A remote call carries no object reference, so it finds its service here."""


class WorkerService:
    """The endpoint of one site, for one attempt at a query. Its public methods are the remote procedures."""

    def __init__(
        self,
        key: ServiceKey,
        deployment: DeploymentDescriptor,
        addresses: Mapping[str, str],
        client_sources: Mapping[str, Source],
    ) -> None:
        """`addresses` has the worker of each site. `client_sources` has the client's inputs."""
        self._key = key
        self._deployment = deployment
        self._addresses = addresses
        self._client_sources = client_sources
        self._clock = deployment.config.clock
        self._closed = threading.Event()
        self._heartbeat_at = self._clock.get_monotonic_time()
        self._worker = WorkerGraph(deployment, self._fetch_source)

    def start(self) -> None:
        """Start the sources and the fetching from other sites, all of which must be deployed."""
        for index in self._worker.receivers:
            # The client has no address, so it pushes its rows.
            if self._worker.channels[index].producer.site != CALLER:
                threading.Thread(
                    target=self._fetch_channel, args=[index], name="fedopt-fetch", daemon=True
                ).start()
        self._worker.graph.resume_sources()

    def send_heartbeat(self) -> HeartbeatReply:
        """Renew the lease, and return the site's status with the warnings logged since the last call."""
        self._heartbeat_at = self._clock.get_monotonic_time()
        return HeartbeatReply(self._worker.get_status(), _take_warnings())

    def pause_sources(self, is_stopping: bool) -> None:
        """Request quiescence. If `is_stopping`, first end the sources that cannot be read again."""
        if is_stopping:
            self._worker.graph.stop_sources()
        self._worker.graph.pause_sources()

    def snapshot_state(self, should_resume: bool) -> ClusterSnapshot:
        """Return the state of the quiescent site, and then resume its sources if `should_resume`."""
        snapshot = self._worker.snapshot_state()
        if should_resume:
            self._worker.graph.resume_sources()
        return snapshot

    def take_messages(self, channel_index: int) -> list[SerializedMessage]:
        """Remove and return the outgoing messages of a channel. This long poll may return none."""
        return self._worker.senders[channel_index].take_messages()

    def put_messages(self, channel_index: int, messages: Sequence[SerializedMessage]) -> None:
        """Deliver `messages` to the receiver of a channel, blocking while its buffer is full."""
        self._worker.receivers[channel_index].put_messages(messages)

    def close(self) -> list[str]:
        """Close the deployment, and return its last warnings, such as the count of late rows."""
        if _services.pop(self._key, None):
            self._closed.set()
            self._worker.graph.close()
        return _take_warnings()

    def enforce_lease(self) -> None:
        """Block until the service is closed, and close it if its lease expires."""
        while not self._closed.wait(_LEASE_CHECK_SECONDS):
            if self._clock.get_monotonic_time() > self._heartbeat_at + LEASE_SECONDS:
                self.close()

    def _fetch_channel(self, channel_index: int) -> None:
        """Pull the messages of a channel from its producer's site, until the final watermark or `close`.

        Runs on its own thread. An exception becomes the error in the site's status.
        """
        site = self._worker.channels[channel_index].producer.site
        key = ServiceKey(self._key.attempt_id, site)
        request = partial(call_service, key, WorkerService.take_messages, channel_index)
        try:
            forward_messages(
                lambda: self._call_site(site, request),
                partial(self.put_messages, channel_index),
                self._closed.is_set,
            )
        except Exception as error:
            self._worker.record_error(error)

    def _fetch_source(self, scans: Sequence[Scan], root: PlanRoot) -> Source:
        """Return the table that all `scans` read: as the client has sent it, or else loaded by its site's
        worker.

        `root` is the plan that contains `scans`, whose expressions determine which rows are rejected.
        """
        name = scans[0].source
        if name in self._client_sources:
            return self._client_sources[name]
        descriptor = self._deployment.source_descriptors[name]
        plan, _ = SerializedPlan.from_plan([list(scans), root.node, list(root.columns)], root.context)
        return self._call_site(descriptor.site, partial(_read_table, descriptor, plan))

    def _call_site[R](self, site: str, request: Callable[[], R]) -> R:
        """Run `request` on the worker of `site`, and block until it returns its result."""
        return cast(R, rpc.call_peer(self._addresses[self._key.site], self._addresses[site], request))


def open_service(
    attempt_id: str,
    deployment: DeploymentDescriptor,
    addresses: Mapping[str, str],
    client_sources: Mapping[str, Source],
) -> None:
    """Deploy the fragments of `deployment` as a service of this process, and start its lease thread.

    The service is registered under `attempt_id` and its site. `addresses` has the worker of each site, and
    `client_sources` the inputs that the client provides. The fragments run after `WorkerService.start`.
    """
    key = ServiceKey(attempt_id, deployment.site)
    service = WorkerService(key, deployment, addresses, client_sources)
    _services[key] = service
    threading.Thread(target=service.enforce_lease, name="fedopt-lease", daemon=True).start()


def call_service[**P, R](
    key: ServiceKey, method: Callable[Concatenate[WorkerService, P], R], *args: P.args, **kwargs: P.kwargs
) -> R:
    """Call `method` on the service `key` of this process. Raises `WorkerLostError` if it is gone."""
    service = _services.get(key)
    if not service:
        raise WorkerLostError(f"The site {key.site} no longer runs its fragments of the query.")
    return method(service, *args, **kwargs)


def _take_warnings() -> list[str]:
    """Remove and return the warnings that this process has logged and not yet sent to the client."""
    unsent = rpc.warning_buffer.unsent
    return [unsent.popleft() for _ in range(len(unsent))]


def _read_table(descriptor: SourceDescriptor, plan: SerializedPlan) -> Source:
    """Read the table of `descriptor` for the scans in `plan`, and return a source that can be sent."""
    (scans, root_node, root_columns), _ = plan.deserialize()
    source = descriptor.open(*scans)
    with descriptor.add_error_context():
        return BroadcastTable(source, scans, PlanRoot(root_node, root_columns, plan.context))
