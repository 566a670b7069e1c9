"""The result of executing a plan, as a lazy stream of Arrow record batches."""

import itertools
import logging
import threading
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, nullcontext
from functools import partial
from typing import NoReturn

import pyarrow as pa

from fedopt.api.signals import defer_stop_signals
from fedopt.catalog.source_opener import SourceOpener
from fedopt.checkpoints.checkpoint import QueryFingerprint
from fedopt.connectors.duckdb_table.database import Database
from fedopt.errors import OptionError, sanitize_exception_chain
from fedopt.optimizer.planner import Planner
from fedopt.plan.nodes import LogicalPlan
from fedopt.plan.physical.job_graph import SINGLE_QUERY_NAME
from fedopt.runtime.backend import BackendFactory
from fedopt.runtime.dataflow import Dataflow
from fedopt.runtime.executor import Executor
from fedopt.runtime.metrics.server import MetricsAddress, serve_metrics
from fedopt.runtime.metrics.stats import Stats
from fedopt.runtime.metrics.status import Status, StatusTracker
from fedopt.runtime.planning import FixedPlanner
from fedopt.runtime.query_execution import QueryExecution
from fedopt.runtime.recovery import RecoveryManager
from fedopt.runtime.sink_writer import build_result_schema
from fedopt.sinks.sink import SinkFactory


class Result:
    """The rows of a query. Each iteration runs the plan again, and leaving one early stops that run."""

    def __init__(
        self,
        query: LogicalPlan,
        dataflow: Dataflow,
        *,
        source_opener: SourceOpener,
        planner: Planner | None = None,
        create_backend: BackendFactory | None = None,
        sink_factories: Sequence[SinkFactory] = (),
        recovery: RecoveryManager | None = None,
        fingerprint: QueryFingerprint | None = None,
        metrics_address: MetricsAddress | None = None,
        database: Database | None = None,
    ) -> None:
        """Prepare the execution of `dataflow`. Without a `planner`, the plan is never re-optimized."""
        self._has_unused_sinks = False
        self._executor: Executor | None = None
        self._create_executor = partial(
            Executor,
            dataflow.config,
            FixedPlanner(dataflow, source_opener, planner),
            recovery=recovery,
            create_backend=create_backend,
        )
        self._create_execution = partial(
            QueryExecution, SINGLE_QUERY_NAME, query, sink_factories, fingerprint
        )
        self._execution = self._create_execution()
        result_query = recovery.find_result_query(self._execution) if recovery else query
        self.dataflow = dataflow
        self.gives_changes = result_query.is_changelog
        """Whether the result is a changelog, whose last column is `_diff`."""
        self.order = result_query.display_order
        self.schema = build_result_schema(result_query)
        self._metrics_address = metrics_address
        self._database = database
        self._stop_event = threading.Event()
        self._is_stopped_before_start = False
        self._status_tracker = StatusTracker(dataflow.config.clock)
        self._has_unused_sinks = bool(sink_factories)

    @property
    def stats(self) -> Stats:
        """The metrics of the latest run."""
        return self._execution.stats

    def status(self) -> Status:
        """Return the run's current rates, lags and state sizes. Thread-safe."""
        return self._status_tracker.get_status(self.stats)

    def stop(self) -> None:
        """End the run after a last checkpoint, without closing its open windows. Thread-safe.

        This does not wait for the run to end. A call before the first run stops that run as soon as it
        starts.
        """
        self._is_stopped_before_start = self._executor is None
        if self._executor:
            self._stop_event.set()
            self._executor.stop()

    def run(self) -> Stats:
        """Run the query for its sinks, and return its metrics.

        Ctrl-C and SIGTERM first `stop` a run that is live or takes checkpoints.
        """
        with defer_stop_signals(
            lambda: bool(self._executor and self._executor.can_stop_gracefully), self.stop
        ):
            deque(self, maxlen=0)
        return self.stats

    def to_arrow_table(self) -> pa.Table:
        """Run the query and return all rows. Unlike `pa.table(result)`, this preserves an error's type."""
        return pa.Table.from_batches(list(self), self.schema)

    def __iter__(self) -> Generator[pa.RecordBatch]:
        """Start a new run and yield its batches, then raise its error, if any. This replaces `stats`."""
        executor = self._create_executor()
        execution = self._create_execution()
        executor.add_queries(execution)
        self._stop_event = threading.Event()
        self._status_tracker = StatusTracker(self.dataflow.config.clock)
        self._has_unused_sinks = False
        self._execution = execution
        self._executor = executor
        if self._is_stopped_before_start:
            self.stop()
        with sanitize_exception_chain():
            with (
                self._database.register_run(self._stop_event) if self._database else nullcontext(),
                serve_metrics(self._metrics_address, self.status),
                closing(executor.run()) as batches,
            ):
                yield from batches
            if execution.error:
                raise execution.error

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        """Reject `pandas.DataFrame(result)` and NumPy, which would otherwise treat each batch as a row."""
        raise OptionError(
            "A Result yields record batches, not rows. Use pandas.DataFrame.from_arrow(result) or"
            " result.to_arrow_table()."
        )

    def __arrow_c_schema__(self) -> object:
        return self.schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        """Start a new run and export it as an Arrow C stream. In batch mode, compute the first batch now."""
        batches: Iterator[pa.RecordBatch] = iter(self)
        if self.dataflow.config.batch_config.is_batch_mode:
            # An error loses its type in Arrow's C interface. Most occur before the first batch.
            batches = itertools.chain(list(itertools.islice(batches, 1)), batches)
        return pa.RecordBatchReader.from_batches(self.schema, batches).__arrow_c_stream__(requested_schema)

    def __del__(self) -> None:
        """Log a warning if the result has sinks and was never run."""
        if self._has_unused_sinks:
            logging.getLogger("fedopt").warning("A query with a sink never ran. Write plan.execute().run().")
