"""The handle of a query that has been added to a `Runtime`."""

import pyarrow as pa

from fedopt.errors import detach_unsafe_causes
from fedopt.runtime.executor import Executor
from fedopt.runtime.metrics.stats import Stats
from fedopt.runtime.metrics.status import Status, StatusTracker
from fedopt.runtime.query_execution import QueryExecution
from fedopt.runtime.query_state import QueryState
from fedopt.sinks.sink import SinkFactory

_STATE_NAMES = {
    QueryState.WAITING: "waiting",
    QueryState.STARTING: "waiting",
    QueryState.RUNNING: "running",
    QueryState.FINISHING: "running",
    QueryState.FINISHED: "finished",
    QueryState.STOPPED: "stopped",
    QueryState.CANCELLED: "cancelled",
    QueryState.FAILED: "failed",
}


class Query:
    """Reports on one query of a `Runtime`, and can cancel it. Any thread may use it."""

    def __init__(self, execution: QueryExecution, executor: Executor) -> None:
        self._execution = execution
        self._executor = executor
        self._status_tracker = StatusTracker(executor.graph.resources.config.clock)

    @property
    def name(self) -> str:
        return self._execution.name

    @property
    def schema(self) -> pa.Schema:
        """The schema of the query's result."""
        return self._execution.schema

    @property
    def gives_changes(self) -> bool:
        """Whether the result is a changelog, whose last column is `_diff`."""
        return self._execution.query.is_changelog

    @property
    def sink_factories(self) -> tuple[SinkFactory, ...]:
        """The descriptions of the query's sinks."""
        return tuple(self._execution.sink_factories)

    @property
    def stats(self) -> Stats:
        """The query's metrics so far."""
        return self._execution.stats

    @property
    def error(self) -> BaseException | None:
        """The error that ended the query, if it has failed."""
        detach_unsafe_causes(self._execution.error)
        return self._execution.error

    @property
    def state(self) -> str:
        """`waiting`, `running`, `finished`, `stopped`, `cancelled` or `failed`."""
        return _STATE_NAMES[self._execution.state]

    def status(self) -> Status:
        """Return the query's current rates, lags and state sizes."""
        return self._status_tracker.get_status(self.stats)

    def cancel(self) -> None:
        """End the query permanently, without closing its open windows.

        This returns after the query's last commit, unless a sink or a user-defined function calls it.
        """
        if not self._execution.state.is_terminal:
            self._executor.cancel_query(self._execution)
            if self._executor.can_caller_wait:
                self.wait()

    def wait(self, timeout: float | None = None) -> bool:
        """Block until the query ends or `timeout` seconds have passed, and return whether it has ended."""
        return self._execution.wait_until_ended(timeout)

    def __repr__(self) -> str:
        return f"<Query {self.name}: {self.state}, {self.stats.output_rows:,} rows>"
