"""Runs one site's fragments of a continuous query on an ordinary execution graph."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from fedopt.checkpoints.checkpoint import Checkpoint
from fedopt.cluster.remote_source import create_input_stats
from fedopt.cluster.streaming.exchange import ExchangeChannel, ExchangeReceiver, ExchangeSender, list_channels
from fedopt.cluster.streaming.messages import (
    ClusterSnapshot,
    DeploymentDescriptor,
    FragmentMetrics,
    WorkerStatus,
)
from fedopt.connectors import Source
from fedopt.plan.nodes import Scan
from fedopt.plan.physical.fragments import Fragment
from fedopt.plan.physical.job_graph import SINGLE_QUERY_NAME, JobGraph
from fedopt.plan.row_checks import PlanRoot
from fedopt.plan.time_domain import MAX_WATERMARK, MIN_WATERMARK
from fedopt.runtime.backend import LocalBackend
from fedopt.runtime.dataflow import Dataflow
from fedopt.runtime.execution_graph import ExecutionGraph
from fedopt.runtime.graph_change import ExchangeOutput, GraphChange, RunningFragment
from fedopt.runtime.metrics.analyze import discard_rejects
from fedopt.runtime.resources import RuntimeResources
from fedopt.runtime.scheduler.task import OperatorTask, Producer, SourcePort, SourceTask, TaskFailure
from fedopt.scheduling.policies import create_policy

type FetchSource = Callable[[Sequence[Scan], PlanRoot], Source]
"""Returns the rows that the scans of one input read, if the site cannot open that input itself."""


class WorkerBackend(LocalBackend):
    """Runs the fragments of one site, and receives the rows of the other fragments through exchanges."""

    def __init__(
        self,
        resources: RuntimeResources,
        site: str,
        channels: Sequence[ExchangeChannel],
        restored_metrics: Mapping[str, FragmentMetrics],
    ) -> None:
        super().__init__(resources)
        self.receivers: dict[int, ExchangeReceiver] = {}
        """By channel index."""
        self.receiver_tasks: list[SourceTask] = []
        self._site = site
        self._channels = channels
        self._restored_metrics = restored_metrics

    def is_assigned(self, fragment: Fragment) -> bool:
        """Return whether this site runs `fragment`. Every site loads the tables that it reads."""
        return fragment.site == self._site or fragment.root.node.is_table

    def open_sources(self, fragments: Sequence[Fragment], dataflow: Dataflow, state: Checkpoint) -> None:
        """Open the streams that this site's share of `fragments` reads, at their positions in `state`."""
        super().open_sources(list(filter(self.is_assigned, fragments)), dataflow, state)

    def deploy_fragment(
        self, running: RunningFragment, state: Checkpoint, incomplete_until: int
    ) -> Producer | None:
        """Deploy `running` with its restored metrics if it is a fragment of this site, and return its task.

        It takes its state from `state`, or else skips the windows with an emit time up to `incomplete_until`.
        A table has no task. For a fragment of another site, return the port that receives its rows.
        """
        fragment = running.fragment
        if not self.is_assigned(fragment):
            return self._create_receiver_port(running, state.watermarks.get(fragment.name, MIN_WATERMARK))
        if fragment.root.node.is_table:
            # The process that read a shipped table has counted its rejected rows.
            for name, stats in running.input_stats.items():
                if not stats.rows:
                    stats.copy_from(create_input_stats(running.dataflow.sources[name]))
        elif fragment.name in self._restored_metrics:
            self._restored_metrics[fragment.name].copy_to(running)
        return super().deploy_fragment(running, state, incomplete_until)

    def close(self) -> None:
        """Close the receivers of the channels from other sites."""
        for receiver in self.receivers.values():
            receiver.close()

    def _create_receiver_port(self, running: RunningFragment, watermark: int) -> SourcePort:
        """Add a source task that receives the rows of the remote fragment `running`, and return its port.

        The task is not started if the restored `watermark` is final.
        """
        (index,) = (
            index
            for index, channel in enumerate(self._channels)
            if channel.producer is running.fragment and channel.target_site == self._site
        )
        resources = self.resources
        # The task is never at a boundary, so that messages in flight arrive while the sources are paused.
        task = SourceTask(running.fragment.name, is_at_boundary=lambda: False)
        wake_task = partial(resources.worker_pool.wake_source, task)
        receiver = ExchangeReceiver(self._channels[index], wake_task, resources.config.clock)
        if watermark < MAX_WATERMARK:
            task.start(receiver.emit_events())
        resources.task_queue.add_source(task)
        self.receivers[index] = receiver
        self.receiver_tasks.append(task)
        return task.add_port(task.name, running.stats, watermark)


class WorkerGraph:
    """The deployment of a query at one site. The coordinator pauses and resumes it through `graph`."""

    def __init__(self, deployment: DeploymentDescriptor, fetch_source: FetchSource) -> None:
        """Open the sources and deploy the fragments of `deployment.site`, with the sources paused."""
        config = replace(
            deployment.config,
            batch_config=deployment.config.batch_config.with_default_memory_limit(),
            is_profiling=False,
        )
        (fragments, output_edge), self._serializer = deployment.plan.deserialize()
        self.channels = list_channels(fragments, output_edge)
        self.senders: dict[int, ExchangeSender] = {}
        """By channel index."""
        self._resources = RuntimeResources(config, create_policy("fcfs"), has_checkpoints=True)
        self._backend = WorkerBackend(
            self._resources, deployment.site, self.channels, deployment.snapshot.metrics
        )
        self.graph = ExecutionGraph(self._resources, self._backend)
        self._error: BaseException | None = None

        local_fragments = [fragment for fragment in fragments if fragment.site == deployment.site]
        required_roots = {fragment.root for fragment in local_fragments}
        required_roots.update(edge.producer for fragment in local_fragments for edge in fragment.inputs)
        job_graph = JobGraph(
            [fragment for fragment in fragments if fragment.root in required_roots],
            {SINGLE_QUERY_NAME: output_edge},
        )
        nodes = (fragment.root.node for fragment in local_fragments)
        has_mini_batches = any(node.is_incremental or node.emits_retractions for node in nodes)
        try:
            sources = self._open_sources(job_graph, deployment, fetch_source)
            change = GraphChange(
                dataflow=Dataflow(job_graph, sources, config, deployment.rate_limits),
                initial_state=deployment.snapshot.to_checkpoint(self._serializer),
                incomplete_until={},
                added_exchanges=[
                    self._create_exchange(index, has_mini_batches=has_mini_batches)
                    for index, channel in enumerate(self.channels)
                    if channel.producer.site == deployment.site
                ],
            )
            self.graph.apply_change(change)
        except BaseException:
            self.graph.close()
            raise

    @property
    def receivers(self) -> Mapping[int, ExchangeReceiver]:
        """The receiver of each channel that brings rows from another site, by channel index."""
        return self._backend.receivers

    def record_error(self, error: BaseException) -> None:
        """Report `error` in every later status, unless there was an earlier error."""
        self._error = self._error or error

    def get_status(self) -> WorkerStatus:
        """Return the site's idleness, message counts, metrics and first error.

        Also consumes the pending source failures, records the first task failure as the site's error, and
        updates the lag metrics.
        """
        receiver_tasks = self._backend.receiver_tasks
        with self._resources.worker_pool.lock_task_queue() as queue:
            failures = queue.take_source_failures()
            failures += [event for event in queue.router.output_events if isinstance(event, TaskFailure)]
            is_receiving = any(task.thread_count for task in receiver_tasks)
            is_idle = not is_receiving and queue.is_idle(ignored_sources=receiver_tasks)
            is_exhausted = not any(task.events for task in queue.sources if task not in receiver_tasks)
            sent_counts = {index: sender.sent_count for index, sender in self.senders.items()}
            received_counts = {index: receiver.received_count for index, receiver in self.receivers.items()}
        if failures and not self._error:
            self.record_error(self.graph.diagnose_failure(failures[0])[SINGLE_QUERY_NAME])
        self._resources.task_monitor.publish_lag()
        return WorkerStatus(
            is_idle, is_exhausted, sent_counts, received_counts, self._collect_metrics(), self._error
        )

    def snapshot_state(self) -> ClusterSnapshot:
        """Acknowledge the source positions, and return this site's state.

        Every site must be idle, and no message may be in flight.
        """
        self._resources.sources.acknowledge_positions()
        checkpoint = self.graph.snapshot_state(self._list_assigned_fragments())
        return ClusterSnapshot.from_checkpoint(checkpoint, self._serializer, self._collect_metrics())

    def _list_assigned_fragments(self) -> list[RunningFragment]:
        """Return the deployed fragments that run at this site."""
        return [
            running for running in self.graph.list_fragments() if self._backend.is_assigned(running.fragment)
        ]

    def _collect_metrics(self) -> dict[str, FragmentMetrics]:
        """Return the cumulative metrics of this site's fragments, by fragment name."""
        return {
            running.fragment.name: FragmentMetrics(running.stats, running.input_stats)
            for running in self._list_assigned_fragments()
        }

    def _open_sources(
        self, job_graph: JobGraph, deployment: DeploymentDescriptor, fetch_source: FetchSource
    ) -> dict[str, Source]:
        """Return the sources that this site's fragments scan, by input name.

        An input at another site comes from `fetch_source`. A profiling run writes no rejects.
        """
        output_edge = job_graph.output_edges[SINGLE_QUERY_NAME]
        root = PlanRoot(output_edge.node, output_edge.columns, deployment.plan.context)
        scans_by_input: dict[str, list[Scan]] = {}
        for scan in JobGraph(list(filter(self._backend.is_assigned, job_graph.fragments))).scans:
            scans_by_input.setdefault(scan.source, []).append(scan)
        sources = {}
        for name, scans in scans_by_input.items():
            descriptor = deployment.source_descriptors.get(name)
            if descriptor and descriptor.site == deployment.site:
                source = descriptor.open(*scans)
            else:
                source = fetch_source(scans, root)
            sources[name] = discard_rejects(source) if deployment.config.is_profiling else source
        return sources

    def _create_exchange(self, index: int, *, has_mini_batches: bool) -> ExchangeOutput:
        """Create the sender of channel `index`, add it to `senders`, and return it as a graph output.

        `has_mini_batches` says whether the plan runs in mini-batches. A full buffer blocks the sender's task,
        as a full inbox would.
        """

        def update_backpressure() -> None:
            with self._resources.worker_pool.lock_task_queue() as queue:
                queue.set_blocked(task, sender.is_full, self._resources.config.clock.get_monotonic_time())

        channel = self.channels[index]
        sender = ExchangeSender(channel, update_backpressure)
        task = OperatorTask(f"sending {channel.producer.name}", operator=sender)
        self.senders[index] = sender
        return ExchangeOutput(
            task,
            SINGLE_QUERY_NAME,
            channel.producer.root,
            channel.columns,
            channel.partitions,
            has_mini_batches,
        )
