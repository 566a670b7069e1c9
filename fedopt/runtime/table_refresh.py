"""Reloads the tables that have a `refresh` interval while a run continues."""

import logging
import threading
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from fedopt.errors import InputError
from fedopt.execution.batch import Batch
from fedopt.plan.nodes import collect_scans
from fedopt.plan.physical.stages import Stage
from fedopt.runtime import table_loader
from fedopt.runtime.execution_graph import ExecutionGraph
from fedopt.runtime.graph_change import GraphChange, RunningFragment, TableRefresh
from fedopt.runtime.memory_tracker import MemoryTracker
from fedopt.runtime.metrics.stats import InputStats, OperatorStats
from fedopt.runtime.planning import DataflowPlanner

_log = logging.getLogger("fedopt")


class TableRefresher:
    """Loads tables and builds their readers' operators on a background thread.

    All operators that read the reloaded tables then switch to them together, during quiescence.
    """

    def __init__(self, graph: ExecutionGraph, planner: DataflowPlanner) -> None:
        self._graph = graph
        self._planner = planner
        self._clock = graph.resources.config.clock
        self._condition = threading.Condition()
        self._deadlines: dict[RunningFragment, float] = {}
        self._pending: TableRefresh | None = None
        self._thread: threading.Thread | None = None
        self._is_closed = False

    @property
    def has_pending_refresh(self) -> bool:
        """Whether reloaded tables are waiting for `apply_refresh`."""
        return self._pending is not None

    def schedule_tables(self, fragments: Iterable[RunningFragment]) -> None:
        """Start to reload those of `fragments` that are tables with a refresh interval in a live dataflow."""
        with self._condition:
            for running in fragments:
                if (
                    running.fragment.root.node.is_table
                    and not running.dataflow.config.batch_config.is_batch_mode
                ):
                    interval = _get_refresh_interval(running)
                    if interval:
                        self._deadlines[running] = self._clock.get_monotonic_time() + interval
            if self._deadlines and not self._thread:
                self._thread = threading.Thread(target=self._run_loop, name="fedopt-refresh", daemon=True)
                self._thread.start()
            self._condition.notify()

    def apply_refresh(self) -> set[Stage]:
        """Switch to the reloaded tables, if any, and return their root stages. Requires quiescence."""
        pending = self._pending
        if pending is None:
            return set()
        self._graph.apply_change(GraphChange(table_refresh=pending))
        with self._condition:
            self._pending = None
            self._condition.notify()
        return set(pending.tables)

    def close(self) -> None:
        """Tell the background thread to exit, without waiting for a reload in progress."""
        with self._condition:
            self._is_closed = True
            self._condition.notify()

    def _run_loop(self) -> None:
        """Reload expired tables, prepare their refresh and request quiescence, until `close`.

        Runs on the background thread. An error is logged, and the previous rows stay in use.
        """
        while expired := self._wait_for_expired_tables():
            try:
                tables = {table.fragment.root: self._reload_table(table) for table in expired}
                self._pending = self._graph.prepare_refresh(tables)
                self._graph.pause_sources()
            except Exception as error:  # No error may end the refreshing while the run continues.
                if not self._is_closed:
                    _log.warning(f"A refresh failed, so the previously loaded rows stay in use. {error}")

    def _wait_for_expired_tables(self) -> list[RunningFragment]:
        """Block until a refresh interval has passed and no refresh is pending, and return the expired tables.

        Their deadlines restart, and removed tables are unscheduled. Return an empty list after `close`.
        """
        with self._condition:
            while not self._is_closed:
                self._deadlines = {
                    table: deadline
                    for table, deadline in self._deadlines.items()
                    if self._graph.get_fragment(table.fragment.root)
                }
                if self._pending is not None or not self._deadlines:
                    self._condition.wait()
                    continue
                now = self._clock.get_monotonic_time()
                expired = [table for table, deadline in self._deadlines.items() if deadline <= now]
                if expired:
                    for table in expired:
                        self._deadlines[table] = now + _get_refresh_interval(table)
                    return expired
                self._condition.wait(min(self._deadlines.values()) - now)
            return []

    def _reload_table(self, table: RunningFragment) -> list[Batch]:
        """Reopen the sources of `table` and return its current rows, without updating its metrics.

        Raises `InputError` if all of its files are empty, which suggests that they are being rewritten.
        """
        sources = self._planner.open_sources(collect_scans(table.fragment.root.node), reopen=True)
        paths = [path for source in sources.values() for path in source.files]
        if paths and not any(path.stat().st_size for path in paths):
            raise InputError(f"{paths[0]} is empty, probably because it is being rewritten.")
        dataflow = replace(table.dataflow, sources=sources)
        memory_tracker = MemoryTracker(dataflow.config.batch_config.memory_limit, is_profiling=False)
        return table_loader.load_table_fragment(
            table.fragment,
            dataflow,
            defaultdict(InputStats),
            OperatorStats(),
            memory_tracker,
            databases=self._graph.resources.databases,
        )


def _get_refresh_interval(table: RunningFragment) -> float:
    """Return the shortest `refresh` option of the inputs of `table` in seconds, or 0 if none has one."""
    sources = (table.dataflow.sources[scan.source] for scan in collect_scans(table.fragment.root.node))
    return min(
        (source.options.refresh_seconds for source in sources if source.options.refresh_seconds), default=0
    )
