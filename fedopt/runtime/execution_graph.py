"""The running graph of a run: its fragments, their tasks and the outputs that they feed."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace

from fedopt.checkpoints.checkpoint import Checkpoint
from fedopt.execution.batch import Batch
from fedopt.optimizer.placement.costed_plan import OperatorEstimate
from fedopt.plan.nodes import Node, Scan, collect_scans, make_identity_mapping
from fedopt.plan.physical.fragments import Fragment
from fedopt.plan.physical.incomplete_windows import find_incomplete_windows
from fedopt.plan.physical.job_graph import collect_upstream_fragments, replace_fragments, reuse_fragments
from fedopt.plan.physical.stages import Edge, Stage
from fedopt.plan.row_checks import PlanRoot
from fedopt.plan.time_domain import MIN_WATERMARK
from fedopt.runtime.backend import ExecutionBackend
from fedopt.runtime.dataflow import Dataflow
from fedopt.runtime.graph_change import (
    AppliedChange,
    ExchangeOutput,
    GraphChange,
    QueryOutput,
    RunningFragment,
    TableRefresh,
)
from fedopt.runtime.metrics.cpu_profiler import measure_cpu_time
from fedopt.runtime.metrics.stats import InputStats, OperatorStats
from fedopt.runtime.resources import RuntimeResources
from fedopt.runtime.scheduler.task import (
    OperatorTask,
    OutputTask,
    Producer,
    SourcePort,
    TaskFailure,
    connect_tasks,
)
from fedopt.runtime.scheduler.task_groups import assign_scheduling_groups
from fedopt.runtime.scheduler.task_queue import TaskQueue


class ExecutionGraph:
    """The deployed fragments of all queries of a run. `apply_change` is the only way to change them.

    One control thread calls its methods, except where a docstring says that a method is thread-safe.
    """

    def __init__(self, resources: RuntimeResources, backend: ExecutionBackend) -> None:
        self.resources = resources
        self.estimates: dict[str, OperatorEstimate] = {}
        """The optimizer's estimates for the running fragments, by fragment name."""
        self.version = 0
        """Increases whenever fragments are added or removed."""
        self._backend = backend
        self._fragments: dict[Stage, RunningFragment] = {}
        """By root stage, in topological order."""
        self._fragments_by_name: dict[str, RunningFragment] = {}
        self._consumer_counts: Counter[Stage] = Counter()
        """By root stage, the number of edges to fragments and outputs that keep a fragment running."""
        self._tasks: dict[Stage, Producer] = {}
        self._outputs: dict[str, list[QueryOutput]] = {}
        """By query name. A query has two outputs while a previous plan is draining."""
        self._exchanges: list[ExchangeOutput] = []
        self._removed_operators: list[OperatorTask] = []
        """Each is closed as soon as it is between two steps."""

    @property
    def progress_token(self) -> object:
        """A value that changes whenever the result of `snapshot_state` would."""
        return self._backend.progress_token

    @property
    def is_at_checkpoint_boundary(self) -> bool:
        """Whether every source could resume from its current position."""
        return self._backend.is_at_checkpoint_boundary

    @property
    def are_sources_exhausted(self) -> bool:
        return not any(source.events for source in self.resources.task_queue.sources)

    def list_fragments(self) -> list[RunningFragment]:
        """Return all running fragments in topological order. Thread-safe."""
        return list(self._fragments.copy().values())

    def get_fragment(self, root: Stage) -> RunningFragment | None:
        """Return the running fragment whose root stage is `root`. Thread-safe."""
        return self._fragments.get(root)

    def get_task(self, root: Stage) -> Producer | None:
        """Return the task of the fragment whose root stage is `root`, if it has one in this process."""
        return self._tasks.get(root)

    def get_watermark(self, root: Stage) -> int:
        """Return the output watermark of the fragment with `root`, or `MIN_WATERMARK` if it has no task."""
        task = self._tasks.get(root)
        return task.watermark if task else MIN_WATERMARK

    def collect_upstream(self, edges: Iterable[Edge]) -> list[RunningFragment]:
        """Return the running fragments whose rows reach `edges`, in topological order."""

        def find_fragment(root: Stage) -> Fragment | None:
            running = self._fragments.get(root)
            return running.fragment if running else None

        return [
            self._fragments[fragment.root] for fragment in collect_upstream_fragments(edges, find_fragment)
        ]

    def reuse_fragments(self, dataflow: Dataflow, candidates: Sequence[Fragment]) -> Dataflow:
        """Return `dataflow` with its fragments replaced by equivalent running `candidates`.

        The other fragments are renamed where a running fragment has their name.
        """
        replacements = reuse_fragments(dataflow.job_graph, candidates, self._fragments_by_name)
        estimates = {
            new.name: dataflow.estimates[old.name]
            for old, new in replacements.items()
            if old.name in dataflow.estimates
        }
        return replace(
            dataflow, job_graph=replace_fragments(dataflow.job_graph, replacements), estimates=estimates
        )

    def find_incomplete_windows(self, edges: Iterable[Edge]) -> dict[Node, int]:
        """Return, for each node upstream of `edges`, the emit time of its last incomplete window.

        A window is incomplete if an operator that started now would miss rows that the scans have already
        emitted.
        """
        assigners = (assigner for _, assigner in self.resources.sources.scans.values())
        max_event_times = {assigner.scan: assigner.max_timestamp for assigner in assigners}
        return find_incomplete_windows((edge.node for edge in edges), max_event_times)

    def prepare_refresh(self, tables: Mapping[Stage, list[Batch]]) -> TableRefresh:
        """Build the operators that will read the reloaded `tables`, which can be slow. Thread-safe."""
        cache = self.resources.tables.with_results(tables)
        operators = {
            running: self.resources.create_operator(running, cache)
            for running in self._list_consumers(tables)
        }
        return TableRefresh(tables, operators)

    def apply_change(self, change: GraphChange) -> AppliedChange:
        """Refresh tables, deploy fragments, connect outputs and remove outputs, in that order.

        If the deployment raises an error, the graph is left as it was.
        """
        applied = AppliedChange((), {})
        if change.table_refresh:
            self._apply_refresh(change.table_refresh)
        if change.dataflow:
            try:
                applied = self._deploy(change.dataflow, change)
            except Exception:
                self._remove((), [fragment.root for fragment in change.dataflow.job_graph.fragments])
                raise
        for output in change.added_outputs:
            self._connect_output(output)
        for exchange in change.added_exchanges:
            self._connect_exchange(exchange)
        if change.removed_outputs:
            self._remove(change.removed_outputs, [output.edge.producer for output in change.removed_outputs])
        changed_outputs = (*change.added_outputs, *change.removed_outputs)
        for query_name in dict.fromkeys(output.task.query_name for output in changed_outputs):
            if query_name in self._outputs:
                self._publish_metrics(self._outputs[query_name])
            else:
                self.resources.sources.remove_query(query_name)
        if change.dataflow:
            self._schedule_tasks()
        return applied

    def pause_sources(self) -> None:
        """Request quiescence at the next checkpoint boundary of every source. Thread-safe."""
        self.resources.sources.request_boundaries(True)
        self.resources.worker_pool.request_pause()

    def resume_sources(self, *, keep_paused: bool = False) -> None:
        """End quiescence. With `keep_paused`, the sources run only to their next checkpoint boundary."""
        self.resources.sources.request_boundaries(keep_paused)
        self.resources.worker_pool.resume(keep_paused=keep_paused)

    def stop_sources(self) -> None:
        """End each non-resumable unbounded source after its buffered rows. Thread-safe."""
        self._backend.stop_sources()

    def snapshot_state(self, fragments: Iterable[RunningFragment]) -> Checkpoint:
        """Return the positions, states and watermarks of `fragments`, without a plan. Requires quiescence."""
        roots = (running.fragment.root for running in fragments)
        return self._backend.snapshot_state([self._tasks[root] for root in roots if root in self._tasks])

    def diagnose_failure(self, failure: TaskFailure) -> Mapping[str, BaseException]:
        """Return the errors of `failure`, with the row or the expression on which its operator failed."""
        running = self._fragments_by_name.get(failure.operator_name)
        if not running or not failure.errors:
            return failure.errors
        (query_name, error), *other_errors = failure.errors.items()
        # With the whole query as the root, the first bad row does not depend on which operator failed first.
        query_root = None if other_errors else running.dataflow.roots.get(query_name)
        root = query_root or PlanRoot.from_fragment(running.fragment)
        error = self.resources.bad_rows.diagnose_error(error, running.fragment, root, running.dataflow)
        return dict.fromkeys(failure.errors, error)

    def close_removed(self) -> bool:
        """Close the removed operators and sources, or interrupt their steps. Return whether none is left."""
        for task in self._removed_operators.copy():
            with self.resources.worker_pool.lock_task_queue():
                if task.thread_count:
                    task.operator.interrupt()
                    continue
            self._removed_operators.remove(task)
            self._close_operator(task)
        return self.resources.source_tasks.close_removed() and not self._removed_operators

    def close(self) -> None:
        """Stop the workers, and then close every resource, even if closing one of them fails."""
        resources = self.resources
        with ExitStack() as stack:
            stack.callback(resources.databases.close)
            stack.callback(self._backend.close)
            stack.callback(resources.source_tasks.close)
            for task in (*self._removed_operators, *resources.task_queue.operators):
                stack.callback(self._close_operator, task)
            stack.callback(resources.task_monitor.close)
            resources.worker_pool.close(self._removed_operators)

    def _list_consumers(self, roots: Collection[Stage]) -> list[RunningFragment]:
        """Return the running fragments that directly read one of the stages `roots`."""
        return [
            running
            for running in self.list_fragments()
            if any(edge.producer in roots for edge in running.fragment.inputs)
        ]

    def _apply_refresh(self, refresh: TableRefresh) -> None:
        """Store the reloaded tables of `refresh`, and move their consumers' state to new operators."""
        tables = self.resources.tables
        for root, batches in refresh.tables.items():
            if root in tables:
                tables.store(root, batches)
        operators = dict(refresh.operators)
        for running in self._list_consumers(refresh.tables):
            task = self._tasks[running.fragment.root]
            assert isinstance(task, OperatorTask)
            # A fragment that was deployed during the reload has no prepared operator.
            operator = operators.pop(running, None) or self.resources.create_operator(running, tables)
            task.replace_operator(operator)
        for operator in operators.values():  # Their fragments were removed during the reload.
            operator.close()

    def _deploy(self, dataflow: Dataflow, change: GraphChange) -> AppliedChange:
        """Open the sources, and create and connect the tasks, of the new fragments of `dataflow`.

        `change` supplies their initial state and the incomplete windows to skip. The caller connects the
        outputs, and rolls back after an error.
        """
        fragments = [
            fragment for fragment in dataflow.job_graph.fragments if fragment.root not in self._fragments
        ]
        self._backend.open_sources(fragments, dataflow, change.initial_state)
        deployed = self._register_fragments(fragments, dataflow)
        # Loading tables can be slow and can fail, so a new query shows its metrics beforehand.
        for output in change.added_outputs:
            if output.task.query_name not in self._outputs:
                self._publish_metrics([output])
        incomplete_until = change.incomplete_until
        if incomplete_until is None:
            incomplete_until = self.find_incomplete_windows(output.edge for output in change.added_outputs)
        for running in deployed:
            root = running.fragment.root
            skipped_until = incomplete_until.get(root.node, MIN_WATERMARK)
            task = self._backend.deploy_fragment(running, change.initial_state, skipped_until)
            if task:
                self._tasks[root] = task
            if isinstance(task, OperatorTask):
                for edge in task.operator.inputs:
                    connect_tasks(self._tasks[edge.producer], task, edge.column_mapping, edge.partition_index)
                self.resources.task_queue.add_operator(task)
        return AppliedChange(deployed, incomplete_until)

    def _register_fragments(self, fragments: Sequence[Fragment], dataflow: Dataflow) -> list[RunningFragment]:
        """Add `fragments` to the graph with their metrics but no tasks, and return them as running.

        Also counts them as consumers of their inputs, adds the estimates of `dataflow`, and increments
        `version`.
        """
        self.estimates = {**dataflow.estimates, **self.estimates}
        self.version += 1
        open_scans = self.resources.sources.scans
        table_stats = defaultdict[str, InputStats](InputStats)
        for fragment in fragments:
            node = fragment.root.node
            input_stats = {}
            if fragment.name in open_scans:
                _, assigner = open_scans[fragment.name]
                input_stats[assigner.scan.source] = assigner.stats
            elif isinstance(node, Scan) and node.is_stream:  # Another process reads it.
                input_stats[node.source] = InputStats()
            elif node.is_table:
                input_stats = {scan.source: table_stats[scan.source] for scan in collect_scans(node)}
            running = RunningFragment(fragment, dataflow, OperatorStats(), input_stats)
            self._fragments[fragment.root] = running
            self._fragments_by_name[fragment.name] = running
            self._consumer_counts.update(edge.producer for edge in fragment.inputs)
        return [self._fragments[fragment.root] for fragment in fragments]

    def _connect_output(self, output: QueryOutput) -> None:
        """Connect `output` to the task that produces its edge, and subscribe its query upstream.

        If the result is a table, a new source task emits its rows.
        """
        query_name = output.task.query_name
        edge = output.edge
        producer: Producer
        if edge.producer.node.is_table:
            batches = self.resources.tables.get_batches(edge.producer)
            source_tasks = self.resources.source_tasks
            producer = source_tasks.create_table_port(query_name, OperatorStats(), MIN_WATERMARK, batches)
        else:
            producer = self._tasks[edge.producer]
        connect_tasks(producer, output.task, edge.column_mapping, edge.partition_index)
        self._outputs.setdefault(query_name, []).append(output)
        query_scans = {scan.source.lower(): scan for scan in collect_scans(output.query.root)}
        self._subscribe(query_name, edge, query_scans, has_mini_batches=output.query.uses_mini_batches)

    def _connect_exchange(self, exchange: ExchangeOutput) -> None:
        """Connect the sender task of `exchange` to its producer, with one input port for each partition.

        Also adds the task to the task queue, and subscribes its query upstream.
        """
        for partition in exchange.partitions:
            connect_tasks(
                self._tasks[exchange.producer],
                exchange.task,
                make_identity_mapping(exchange.columns),
                partition,
            )
        # This output receives no rows. It attributes the failures of upstream tasks to the query.
        connect_tasks(exchange.task, OutputTask(exchange.query_name), {}, None)
        self.resources.task_queue.add_operator(exchange.task)
        self._exchanges.append(exchange)
        edge = exchange.producer.output_edge
        self._subscribe(exchange.query_name, edge, {}, has_mini_batches=exchange.has_mini_batches)

    def _subscribe(
        self, query_name: str, edge: Edge, query_scans: Mapping[str, Scan], *, has_mini_batches: bool
    ) -> None:
        """Count the query `query_name` as a consumer of `edge`, and add it to the upstream stream scans.

        With `has_mini_batches`, the upstream tasks use mini-batches. `query_scans` has the query's scans by
        lower-case input name. They define which rows are bad for it.
        """
        self._consumer_counts[edge.producer] += 1
        open_scans = self.resources.sources.scans
        for running in self.collect_upstream([edge]):
            task = self._tasks.get(running.fragment.root)
            if task and has_mini_batches:
                task.enable_mini_batches()
            if running.fragment.name in open_scans:
                _, assigner = open_scans[running.fragment.name]
                assigner.add_query(query_name, query_scans.get(assigner.scan.source.lower(), assigner.scan))

    def _publish_metrics(self, outputs: Sequence[QueryOutput]) -> None:
        """List the inputs and operators that feed the `outputs` of one query in that query's metrics."""
        fragments = self.collect_upstream(output.edge for output in outputs)
        input_stats: dict[str, InputStats] = {}
        for running in fragments:
            input_stats |= {name.lower(): stats for name, stats in running.input_stats.items()}
        output = outputs[-1]
        output.stats.set_plan_stats(
            {scan.source: input_stats[scan.source.lower()] for scan in collect_scans(output.query.root)},
            {running.fragment.name: running.stats for running in fragments},
        )

    def _schedule_tasks(self) -> None:
        """Reassign all tasks to scheduling groups, and start the CPU profiler in a local profiling run."""
        tasks = [*self._tasks.values(), *(exchange.task for exchange in self._exchanges)]
        with self.resources.worker_pool.lock_task_queue() as queue:
            queue.set_groups(assign_scheduling_groups(tasks, self.estimates))
        if self.resources.config.is_profiling and self._backend.is_local and tasks:
            self.resources.task_monitor.start_profiling(tasks)

    def _remove(self, outputs: Sequence[QueryOutput], candidates: list[Stage]) -> None:
        """Remove `outputs`, then the `candidates` without a consumer, and then their unused inputs."""
        resources = self.resources
        with resources.worker_pool.lock_task_queue() as queue:
            now = resources.config.clock.get_monotonic_time()
            resources.task_monitor.publish_lag()
            for output in outputs:
                self._disconnect_output(output, queue, now)
            while candidates:
                root = candidates.pop()
                if root in self._fragments and not self._consumer_counts[root]:
                    fragment = self._fragments[root].fragment
                    self._remove_fragment(fragment, queue, now)
                    candidates += [edge.producer for edge in fragment.inputs]
            resources.source_tasks.remove_unused(self._fragments_by_name)

    def _disconnect_output(self, output: QueryOutput, queue: TaskQueue, now: float) -> None:
        """Remove `output` from the graph and `queue`, and decrement its producer's consumer count."""
        query_name = output.task.query_name
        self._outputs[query_name].remove(output)
        if not self._outputs[query_name]:
            del self._outputs[query_name]
        self._consumer_counts[output.edge.producer] -= 1
        queue.remove_consumer(output.task, now)
        producer = output.task.inputs[0].producer
        if output.edge.producer.node.is_table and isinstance(producer, SourcePort):
            queue.remove_port(producer)  # Each output of a table has a port of its own.

    def _remove_fragment(self, fragment: Fragment, queue: TaskQueue, now: float) -> None:
        """Remove `fragment` with its task, table, estimate and memory accounting, and increment `version`.

        The consumer counts of its inputs are decremented. Its operator is closed later, by `close_removed`.
        """
        task = self._tasks.pop(fragment.root, None)
        if isinstance(task, OperatorTask):
            queue.remove_consumer(task, now)
            self._removed_operators.append(task)
        elif task:
            queue.remove_port(task)
        del self._fragments[fragment.root]
        del self._fragments_by_name[fragment.name]
        del self._consumer_counts[fragment.root]
        self._consumer_counts.subtract(edge.producer for edge in fragment.inputs)
        self.estimates.pop(fragment.name, None)
        self.resources.tables.discard(fragment.root)
        self.resources.memory_tracker.unregister(fragment.name)
        self.version += 1

    def _close_operator(self, task: OperatorTask) -> None:
        with measure_cpu_time(task.stats) if self.resources.config.is_profiling else nullcontext():
            task.close()
