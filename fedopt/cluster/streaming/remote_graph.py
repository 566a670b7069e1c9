"""The execution backends of a client whose query runs on a cluster."""

import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from fedopt.checkpoints.checkpoint import Checkpoint
from fedopt.cluster.batch.executor import BatchExecutor
from fedopt.cluster.dask_cluster import DaskCluster
from fedopt.cluster.remote_source import SourceDescriptor
from fedopt.cluster.serialization import SerializedPlan, StateSerializer, deserialize_message
from fedopt.cluster.streaming.coordinator import Epoch, StreamingCoordinator
from fedopt.cluster.streaming.messages import ClusterSnapshot, FragmentMetrics
from fedopt.costs.network import CALLER, Network
from fedopt.plan.nodes import Scan
from fedopt.plan.physical.fragments import Fragment
from fedopt.plan.physical.job_graph import SINGLE_QUERY_NAME, JobGraph, select_upstream_fragments
from fedopt.plan.time_domain import MIN_WATERMARK
from fedopt.runtime.backend import LocalBackend
from fedopt.runtime.dataflow import Dataflow
from fedopt.runtime.graph_change import RunningFragment
from fedopt.runtime.resources import RuntimeResources
from fedopt.runtime.scheduler.task import Producer, SourceOutput, SourcePause, SourceTask


class RemoteStreamingBackend:
    """Runs one continuous query on its sites. To the client's graph, all sites together are one source."""

    is_local = False

    def __init__(
        self,
        cluster: DaskCluster,
        network: Network,
        source_descriptors: Mapping[str, SourceDescriptor],
        resources: RuntimeResources,
    ) -> None:
        self._cluster = cluster
        self._network = network
        self._source_descriptors = source_descriptors
        self._resources = resources
        self._coordinator: StreamingCoordinator | None = None
        self._coordinator_thread = threading.Thread(
            target=self._collect_epochs, name="fedopt-coordinator", daemon=True
        )
        self._source = SourceTask(SINGLE_QUERY_NAME, is_at_boundary=lambda: self.is_at_checkpoint_boundary)
        self._fragments: dict[str, RunningFragment] = {}
        self._root_name = ""
        self._serializer = StateSerializer(())
        self._snapshot = ClusterSnapshot()
        """The state after the latest epoch whose results have all been emitted."""
        self._epochs: deque[Epoch | BaseException] = deque()
        self._is_between_epochs = True
        self._is_stopping = False
        self._has_ended = False

    @property
    def progress_token(self) -> object:
        """A value that changes whenever the result of `snapshot_state` would."""
        return self._snapshot.inputs

    @property
    def is_at_checkpoint_boundary(self) -> bool:
        """Whether no epoch is partly emitted and, after a stop request, the last epoch has ended."""
        return self._is_between_epochs and (self._has_ended or not self._is_stopping)

    @property
    def is_ready_for_epoch(self) -> bool:
        """Whether no completed epoch is queued, so that the coordinator may end the next."""
        return not self._epochs

    def open_sources(self, fragments: Sequence[Fragment], dataflow: Dataflow, state: Checkpoint) -> None:
        """Assign `fragments` to sites, and create the coordinator that will run them from `state`.

        No source is opened here: the sites are deployed when the result source takes its first step.
        """
        located = [self._assign_site(fragment, fragments) for fragment in fragments]
        job_graph = JobGraph(located, dataflow.job_graph.output_edges)
        root = located[-1]
        plan, self._serializer = SerializedPlan.from_plan(
            [located, job_graph.output_edges[SINGLE_QUERY_NAME]], root.context
        )
        self._root_name = root.name
        self._snapshot = ClusterSnapshot.from_checkpoint(state, self._serializer, {})
        self._coordinator = StreamingCoordinator(
            self._cluster,
            replace(dataflow, job_graph=job_graph),
            self._source_descriptors,
            plan,
            self._snapshot,
            self,
        )
        if self._is_stopping:
            self._coordinator.stop()

    def deploy_fragment(
        self, running: RunningFragment, state: Checkpoint, incomplete_until: int
    ) -> Producer | None:
        """Register `running` to receive the metrics of the fragment, which runs at a site.

        For the root fragment, also start the source that emits the results, and return its port, which starts
        at the watermark in `state`. Return None for any other fragment. `incomplete_until` is ignored.
        """
        name = running.fragment.name
        self._fragments[name] = running
        if name != self._root_name:
            return None
        self._source.start(self._emit_results())
        self._resources.task_queue.add_source(self._source)
        return self._source.add_port(name, running.stats, state.watermarks.get(name, MIN_WATERMARK))

    def snapshot_state(self, tasks: Sequence[Producer]) -> Checkpoint:
        """Return the state of all sites after the latest emitted epoch, or no state without `tasks`."""
        return self._snapshot.to_checkpoint(self._serializer) if tasks else Checkpoint()

    def update_metrics(self, metrics: Mapping[str, FragmentMetrics]) -> None:
        """Copy a site's `metrics` to the client's fragments, except the row count of the root."""
        for name, fragment_metrics in metrics.items():
            running = self._fragments[name]
            if name == self._root_name:  # The result rows are counted here, when they are emitted.
                operator = replace(fragment_metrics.operator, rows=running.stats.rows)
                fragment_metrics = fragment_metrics._replace(operator=operator)
            fragment_metrics.copy_to(running)

    def stop_sources(self) -> None:
        """Make the current epoch the last, or the first if the coordinator has not been created yet."""
        self._is_stopping = True
        if self._coordinator:
            self._coordinator.stop()

    def close(self) -> None:
        """Abort the query on its sites, and wait for the coordinator thread to end."""
        if self._coordinator:
            self._coordinator.close()
        if self._coordinator_thread.is_alive():
            self._coordinator_thread.join()

    def _assign_site(self, fragment: Fragment, fragments: Sequence[Fragment]) -> Fragment:
        """Return `fragment` with a site of the current network.

        A stored plan may be from other sites, or from a local run. A stream scan moves to the site of its
        input, and unknown sites among `fragments` map round-robin to the current ones.
        """
        network = self._network
        node = fragment.root.node
        if isinstance(node, Scan) and node.is_stream:
            return replace(fragment, site=network.table_locations[node.source.lower()])
        if node.is_table or fragment.site in network.sites:
            return fragment
        scans = JobGraph(select_upstream_fragments(fragments, [fragment.root.output_edge])).scans
        if fragment.site == CALLER and all(
            network.table_locations[scan.source.lower()] == CALLER for scan in scans
        ):
            return fragment
        stored_sites = sorted({other.site for other in fragments})
        return replace(fragment, site=network.sites[stored_sites.index(fragment.site) % len(network.sites)])

    def _collect_epochs(self) -> None:
        """Queue each epoch, or the coordinator's error, and wake the source. Runs on its own thread."""
        assert self._coordinator
        try:
            for epoch in self._coordinator.run_epochs():
                self._epochs.append(epoch)
                self._resources.worker_pool.wake_source(self._source)
        except BaseException as error:
            self._epochs.append(error)
            self._resources.worker_pool.wake_source(self._source)

    def _emit_results(self) -> Iterator[SourceOutput | SourcePause]:
        """Start the coordinator thread, and yield the results of each queued epoch as source events.

        Pauses while no epoch is queued, and raises a queued error. An epoch's snapshot becomes current only
        after its last result.
        """
        assert self._coordinator
        columns = self._coordinator.channels[-1].columns
        get_time = self._resources.config.clock.get_monotonic_time
        self._coordinator_thread.start()
        while not self._has_ended:
            if not self._epochs:
                yield SourcePause(None)
                continue
            epoch = self._epochs[0]
            if isinstance(epoch, BaseException):
                raise epoch
            self._is_between_epochs = False
            for message in epoch.results:
                yield SourceOutput([(self._root_name, deserialize_message(message, columns))], get_time())
            self._epochs.popleft()
            self._snapshot = epoch.snapshot or self._snapshot
            self._has_ended = epoch.is_last
            self._is_between_epochs = epoch.snapshot is not None or epoch.is_last
            self._coordinator.notify()


class RemoteBatchBackend(LocalBackend):
    """Runs one batch query on its sites. To the client's graph, the whole query is one table."""

    def __init__(self, executor: BatchExecutor, resources: RuntimeResources) -> None:
        super().__init__(resources)
        self._executor = executor

    def deploy_fragment(self, running: RunningFragment, state: Checkpoint, incomplete_until: int) -> None:
        """Run the whole batch query on the cluster, and store its result as the table of the fragment
        `running`.

        This blocks until the query ends, and updates the metrics of `running`. `state` and `incomplete_until`
        are ignored.
        """
        record = self._executor.run()
        stage_graph = self._executor.schedule.stage_graphs[SINGLE_QUERY_NAME]
        root = running.fragment.root
        # After a restart, the fragment belongs to the stored plan, which has its own column objects.
        column_mapping = dict(zip(root.columns, stage_graph.result_stages[0].columns, strict=True))
        batches = [batch.rename(column_mapping) for batch in record.results[SINGLE_QUERY_NAME]]
        self.resources.tables.store(root, batches)
        operator_stats = replace(running.stats, rows=sum(batch.length for batch in batches))
        input_stats = {
            name: stats for name, stats in record.input_stats.items() if name in running.input_stats
        }
        FragmentMetrics(operator_stats, input_stats).copy_to(running)
