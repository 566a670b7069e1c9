"""The interface between the execution graph and whatever runs its fragments, and its local implementation."""

from collections.abc import Callable, Sequence
from typing import Protocol

from fedopt.checkpoints.checkpoint import Checkpoint
from fedopt.errors import ExecutionError
from fedopt.execution.batch import Batch
from fedopt.execution.operator import Operator
from fedopt.plan.nodes import Scan, TableToStream
from fedopt.plan.physical.fragments import Fragment, collect_stream_scans
from fedopt.plan.row_checks import PlanRoot
from fedopt.plan.time_domain import MIN_WATERMARK
from fedopt.runtime import table_loader
from fedopt.runtime.dataflow import Dataflow
from fedopt.runtime.graph_change import RunningFragment
from fedopt.runtime.metrics.cpu_profiler import measure_cpu_time
from fedopt.runtime.resources import RuntimeResources
from fedopt.runtime.scheduler.task import OperatorTask, Producer


class ExecutionBackend(Protocol):
    """Runs fragments, in this process or on a cluster. Only the execution graph calls it."""

    @property
    def is_local(self) -> bool:
        """Whether the operators use this process's CPU time, so that a profiler can measure them here."""

    @property
    def progress_token(self) -> object:
        """A value that changes whenever the result of `snapshot_state` would."""

    @property
    def is_at_checkpoint_boundary(self) -> bool:
        """Whether every source could resume from its current position."""

    def open_sources(self, fragments: Sequence[Fragment], dataflow: Dataflow, state: Checkpoint) -> None:
        """Prepare the streams that the new `fragments` of `dataflow` read, at their positions in `state`."""

    def deploy_fragment(
        self, running: RunningFragment, state: Checkpoint, incomplete_until: int
    ) -> Producer | None:
        """Deploy one new fragment, after its inputs, and return its unconnected task.

        The fragment takes its state from `state`, or else skips the windows whose emit time is at most
        `incomplete_until`. A table, and a fragment whose rows never reach this process, has no task.
        """

    def snapshot_state(self, tasks: Sequence[Producer]) -> Checkpoint:
        """Return the state of `tasks` and of the fragments that they represent. Requires quiescence.

        The result has no plan, and only the current state of each input.
        """

    def stop_sources(self) -> None:
        """End the sources after the rows that they could not read again. Thread-safe."""

    def close(self) -> None:
        """Release the backend's resources. No task is running."""


type BackendFactory = Callable[[RuntimeResources], ExecutionBackend]


class LocalBackend:
    """Runs every fragment in this process."""

    is_local = True

    def __init__(self, resources: RuntimeResources) -> None:
        self.resources = resources

    @property
    def progress_token(self) -> object:
        """The row count and watermark of each scan, which change whenever a checkpoint would."""
        return [
            (reader.row_count, assigner.watermark)
            for reader, assigner in self.resources.sources.scans.values()
        ]

    @property
    def is_at_checkpoint_boundary(self) -> bool:
        """Whether every source could resume from its current position."""
        return self.resources.source_tasks.are_at_checkpoint_boundary

    def open_sources(self, fragments: Sequence[Fragment], dataflow: Dataflow, state: Checkpoint) -> None:
        """Attach the stream scans in the new `fragments` to readers, at their positions in `state`.

        First waits for removed readers to close. Also sets up the bad-row checks, mini-batches and lag
        tracking that `dataflow` needs.
        """
        resources = self.resources
        # A new scan must not join a reader that has been removed, because that reader is about to be closed.
        resources.source_tasks.wait_until_removed_are_closed()
        snapshots = {name: history[-1] for name, history in state.source_histories.items()}
        resources.sources.add_scans(collect_stream_scans(fragments), dataflow, snapshots)
        resources.bad_rows.prepare_scans(dataflow)
        if dataflow.config.batch_config.uses_mini_batches:
            resources.sources.enable_mini_batches()
        if dataflow.rate_limits:
            resources.task_monitor.enable_lag_tracking(resources.task_queue, resources.sources)

    def deploy_fragment(
        self, running: RunningFragment, state: Checkpoint, incomplete_until: int
    ) -> Producer | None:
        """Return an unconnected task for the fragment `running`, or load its table and return None.

        An operator is restored from `state`, or else skips the windows whose emit time is at most
        `incomplete_until`.
        """
        resources = self.resources
        fragment = running.fragment
        node = fragment.root.node
        watermark = state.watermarks.get(fragment.name, MIN_WATERMARK)
        if node.is_table:
            with measure_cpu_time(running.stats):
                resources.tables.store(fragment.root, self._load_table(running))
            return None
        if isinstance(node, Scan):
            return resources.source_tasks.create_stream_port(fragment.name, running.stats, watermark)
        if isinstance(node, TableToStream):
            (edge,) = fragment.root.edges
            table = resources.tables[edge.producer].rename(edge.column_mapping)
            batches = table.split(running.dataflow.config.batch_config.batch_rows)
            return resources.source_tasks.create_table_port(fragment.name, running.stats, watermark, batches)
        return self._create_operator_task(running, state, watermark, incomplete_until)

    def snapshot_state(self, tasks: Sequence[Producer]) -> Checkpoint:
        """Return the source positions, operator states and watermarks of `tasks`. Requires quiescence.

        First makes the rejected rows durable.
        """
        self.resources.source_tasks.sync_rejected_rows()
        names = {task.name for task in tasks}
        scans = self.resources.sources.scans
        return Checkpoint(
            source_histories={
                name: [reader.snapshot(assigner)]
                for name, (reader, assigner) in scans.items()
                if name in names
            },
            operator_snapshots={
                task.name: task.operator.snapshot() for task in tasks if isinstance(task, OperatorTask)
            },
            watermarks={task.name: task.watermark for task in tasks if task.watermark > MIN_WATERMARK},
        )

    def stop_sources(self) -> None:
        """End each non-resumable unbounded source after its buffered rows. Thread-safe."""
        for reader in self.resources.sources:
            reader.stop()

    def close(self) -> None:
        """Do nothing: this backend owns no resources."""

    def _create_operator_task(
        self, running: RunningFragment, state: Checkpoint, watermark: int, incomplete_until: int
    ) -> OperatorTask:
        """Return a task for the fragment `running`, with the initial output `watermark`.

        Its operator is restored from its snapshot, which is removed from `state`. Without one, the operator
        skips the windows with an emit time up to `incomplete_until`.
        """
        name = running.fragment.name
        operator = self._create_operator(running)
        try:
            input_filters = self.resources.bad_rows.screen_restored_rows(
                running.fragment, operator.inputs, state.operator_snapshots.get(name, {}), running.dataflow
            )
            if name in state.operator_snapshots:
                # The snapshot is removed, or it would stay in memory for the whole run.
                operator.restore(state.operator_snapshots.pop(name))
            elif incomplete_until > MIN_WATERMARK:
                operator.skip_incomplete_windows(incomplete_until)
        except BaseException:
            operator.close()
            raise
        return OperatorTask(name, running.stats, watermark, operator=operator, input_filters=input_filters)

    def _create_operator(self, running: RunningFragment) -> Operator:
        """Create the operator of the fragment `running`, and add the CPU time for that to its stats."""
        resources = self.resources
        if running.dataflow.config.is_profiling:
            # The first operator of a type loads code, which must not be measured.
            resources.create_operator(running, resources.tables).close()
        with measure_cpu_time(running.stats):
            return resources.create_operator(running, resources.tables)

    def _load_table(self, running: RunningFragment) -> list[Batch]:
        """Evaluate the table fragment `running`. An `ExecutionError` is re-raised with its bad row."""
        fragment = running.fragment
        bad_rows = self.resources.bad_rows
        try:
            return table_loader.load_table_fragment(
                fragment,
                running.dataflow,
                running.input_stats,
                running.stats,
                self.resources.memory_tracker,
                bad_rows.table_histories,
                databases=self.resources.databases,
            )
        except ExecutionError as error:
            root = PlanRoot.from_fragment(fragment)
            diagnosed_error = bad_rows.diagnose_error(error, fragment, root, running.dataflow)
            raise diagnosed_error from diagnosed_error.__cause__
