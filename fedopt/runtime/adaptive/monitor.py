"""Measures a live run, and has the optimizer search for a better plan while the run continues."""

import logging
import math
import threading
import time
from collections.abc import Mapping
from typing import NamedTuple

from fedopt.optimizer.reoptimization import CandidatePlan, OperatorMeasurement, Reoptimizer, RuntimeStatistics
from fedopt.plan.physical.fragments import Fragment
from fedopt.plan.physical.job_graph import JobGraph
from fedopt.plan.time_domain import MIN_WATERMARK, SECOND
from fedopt.runtime.adaptive.plan_migration import migrate_queries
from fedopt.runtime.query_execution import QueryExecution
from fedopt.runtime.query_manager import QueryManager

POLL_INTERVAL_SECONDS = 1.0
MAX_PLANNING_FRACTION = 0.05
"""The share of one core that re-optimization may use."""
_MIN_COOLDOWN_POLLS = 4
_MAX_COOLDOWN_POLLS = 1_024
_OSCILLATION_COOLDOWNS = 8
"""A switch within this many cooldowns of the previous one doubles the next cooldown."""

_log = logging.getLogger("fedopt")


class _OperatorCounters(NamedTuple):
    row_count: int
    busy_seconds: float
    watermark: int


class _StreamCounters(NamedTuple):
    row_count: int
    max_event_time: int


class _MetricsSample(NamedTuple):
    taken_at: float
    graph_version: int
    operators: Mapping[Fragment, _OperatorCounters]
    streams: Mapping[str, _StreamCounters]
    """By lower-case input name."""


class ReoptimizationMonitor:
    """Samples the metrics periodically, and runs the re-optimizer on a background thread if they change.

    Its methods are for the executor's thread. Without a re-optimizer, its deadline never passes.
    """

    def __init__(self, reoptimizer: Reoptimizer | None, queries: QueryManager) -> None:
        self._reoptimizer = reoptimizer
        self._queries = queries
        self._graph = queries.graph
        self._config = queries.graph.resources.config
        self._get_time = self._config.clock.get_monotonic_time
        self.deadline = self._get_time() + POLL_INTERVAL_SECONDS if reoptimizer else math.inf
        """The monotonic time at which to call `poll`."""
        self.candidates: list[CandidatePlan] = []
        """The plans that wait for `switch_plan`, best first."""
        self._previous_sample: _MetricsSample | None = None
        self._planning_thread: threading.Thread | None = None
        self._planned_version = -1
        self._cooldown_polls = _MIN_COOLDOWN_POLLS
        self._cooldown_until = 0.0
        self._switched_at = -math.inf

    def poll(self) -> None:
        """Sample the metrics, and start a background search for a better plan if `should_search` says so.

        Sets `deadline` to the time of the next poll. No search starts during a cooldown or another search,
        while `candidates` are pending, or if the graph has changed since the previous sample.
        """
        assert self._reoptimizer
        self.deadline = self._get_time() + POLL_INTERVAL_SECONDS
        previous = self._previous_sample
        self._previous_sample = None
        job_graph = self._build_adaptive_graph()
        if not job_graph.output_edges or self.candidates:
            return
        current = self._previous_sample = self._sample_metrics(job_graph)
        if not previous or previous.graph_version != current.graph_version:
            return
        is_planning = self._planning_thread is not None and self._planning_thread.is_alive()
        is_cooling_down = current.taken_at < self._cooldown_until
        if is_planning or is_cooling_down or previous.operators.keys() != current.operators.keys():
            return
        statistics = self._compute_statistics(job_graph, previous, current)
        if self._reoptimizer.should_search(statistics):
            self._planned_version = current.graph_version
            self._planning_thread = threading.Thread(
                target=self._search_plans, args=[statistics], name="fedopt-plan", daemon=True
            )
            self._planning_thread.start()

    def switch_plan(self) -> None:
        """Migrate to the first feasible plan of `candidates`, and start a cooldown. Requires quiescence.

        `candidates` is cleared in any case. No plan is used if the graph has changed since planning.
        """
        candidates = self.candidates
        if not candidates:
            return
        self.candidates = []
        if self._graph.version != self._planned_version:
            return
        now = self._get_time()
        adaptive_names = self._build_adaptive_graph().output_edges.keys()
        for candidate in candidates:
            if migrate_queries(self._queries, candidate, adaptive_names):
                self._start_cooldown(now)
                return

    def close(self) -> None:
        """Wait for a running plan search to finish."""
        if self._planning_thread:
            self._planning_thread.join()

    def _start_cooldown(self, now: float) -> None:
        """Suspend plan searches after a plan switch at the monotonic time `now`.

        The cooldown doubles, up to a maximum, if the previous switch was within `_OSCILLATION_COOLDOWNS`
        cooldowns. Otherwise it returns to the minimum.
        """
        if now < self._switched_at + _OSCILLATION_COOLDOWNS * self._cooldown_polls * POLL_INTERVAL_SECONDS:
            self._cooldown_polls = min(2 * self._cooldown_polls, _MAX_COOLDOWN_POLLS)
        else:
            self._cooldown_polls = _MIN_COOLDOWN_POLLS
        self._switched_at = now
        self._cooldown_until = now + self._cooldown_polls * POLL_INTERVAL_SECONDS

    def _search_plans(self, statistics: RuntimeStatistics) -> None:
        """Set `candidates` to the plans proposed for `statistics`, and request quiescence if there are any.

        Runs on the planning thread. Extends the cooldown to keep planning within `MAX_PLANNING_FRACTION` of a
        core. An error is logged, and starts the maximum cooldown.
        """
        assert self._reoptimizer
        started_at = self._get_time()
        initial_cpu_time = time.thread_time()
        try:
            self.candidates = self._reoptimizer.propose_plans(statistics)
        except Exception as error:  # The run is correct without another plan.
            _log.warning(f"Re-optimization failed, so the current plan stays: {error!r}")
            self._cooldown_until = started_at + _MAX_COOLDOWN_POLLS * POLL_INTERVAL_SECONDS
        cpu_seconds = time.thread_time() - initial_cpu_time
        self._cooldown_until = max(self._cooldown_until, started_at + cpu_seconds / MAX_PLANNING_FRACTION)
        if self.candidates:
            self._graph.pause_sources()

    def _build_adaptive_graph(self) -> JobGraph:
        """Return the job graph of the queries that may switch plans. None may while an old plan drains."""
        executions = self._queries.deployed.values()
        if any(execution.results.draining_output for execution in executions):
            return JobGraph()
        output_edges = {
            execution.name: execution.output_edges[0]
            for execution in executions
            if self._is_adaptive(execution)
        }
        fragments = self._graph.collect_upstream(output_edges.values())
        return JobGraph([running.fragment for running in fragments], output_edges)

    def _is_adaptive(self, execution: QueryExecution) -> bool:
        """Return whether `execution` may switch plans.

        It must read an unbounded stream, or with `adapt` a rate-limited one, and no exhausted stream.
        """
        open_scans = self._graph.resources.sources.scans.values()
        readers = [reader for reader, assigner in open_scans if execution.name in assigner.query_scans]
        if any(reader.is_exhausted for reader in readers):
            return False
        return any(
            reader.source.is_unbounded or (reader.rate_limit and self._config.adapt) for reader in readers
        )

    def _sample_metrics(self, job_graph: JobGraph) -> _MetricsSample:
        """Return the cumulative counters of the operators of `job_graph` and of the timestamped streams."""
        graph = self._graph
        operators = {}
        for running in graph.collect_upstream(job_graph.output_edges.values()):
            watermark = graph.get_watermark(running.fragment.root)
            operators[running.fragment] = _OperatorCounters(
                running.stats.rows, running.stats.busy_seconds, watermark
            )
        streams = {
            reader.name.lower(): _StreamCounters(reader.row_count, assigner.max_timestamp)
            for reader, assigner in graph.resources.sources.scans.values()
            if assigner.max_timestamp > MIN_WATERMARK
        }
        return _MetricsSample(self._get_time(), graph.version, operators, streams)

    def _compute_statistics(
        self, job_graph: JobGraph, previous: _MetricsSample, current: _MetricsSample
    ) -> RuntimeStatistics:
        """Return the re-optimizer's statistics for the interval between `previous` and `current`.

        Operators get output rows and busy seconds per elapsed second. Streams get rows per second of event
        time.
        """
        densities = {}
        max_event_time_span = 0
        for name, counters in current.streams.items():
            if name not in previous.streams:
                continue
            row_count = counters.row_count - previous.streams[name].row_count
            event_time_span = counters.max_event_time - previous.streams[name].max_event_time
            max_event_time_span = max(max_event_time_span, event_time_span)
            if row_count > 0 and event_time_span > 0:
                densities[name] = row_count / event_time_span * SECOND

        elapsed_seconds = current.taken_at - previous.taken_at
        measurements = {}
        for fragment, after in current.operators.items():
            before = previous.operators[fragment]
            window_step = fragment.root.node.time_attributes.step
            # The rates of a windowed operator are typical only if it has closed windows at the usual pace.
            watermark_span = min(after.watermark - before.watermark, 2 * max_event_time_span)
            measurements[fragment] = OperatorMeasurement(
                (after.row_count - before.row_count) / elapsed_seconds,
                (after.busy_seconds - before.busy_seconds) / elapsed_seconds,
                not window_step or window_step <= watermark_span,
            )

        resources = self._graph.resources
        roots = (fragment.root for fragment in job_graph.fragments)
        tables = {root.node: resources.tables[root] for root in roots if root.node.is_table}
        thread_count = self._config.batch_config.thread_count
        return RuntimeStatistics(
            job_graph, measurements, densities, resources.sources.get_samples(), tables, thread_count
        )
