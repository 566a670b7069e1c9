"""Evaluates in DuckDB the fragments of a plan that read only tables."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, suppress
from functools import partial

from fedopt.common.duckdb_connection import DatabasePool, SessionContext
from fedopt.connectors import Source
from fedopt.engines.db.batch_sql import TableSql
from fedopt.engines.db.connection import DuckDBSession
from fedopt.engines.db.table_stream import TableStream
from fedopt.errors import Error, ExecutionError
from fedopt.execution.batch import Batch
from fedopt.execution.batch_config import BatchConfig
from fedopt.execution.memory_usage import measure_reachable_arrays
from fedopt.plan.nodes import Scan, collect_scans, walk_post_order
from fedopt.plan.nodes.passthrough import needs_ordered_input
from fedopt.plan.physical.fragments import EngineId, Fragment
from fedopt.plan.physical.stages import Stage
from fedopt.plan.row_checks import PlanRoot, RowChecks, TableLookup
from fedopt.runtime.bad_rows.row_history import RowHistory
from fedopt.runtime.bad_rows.screening import create_screen
from fedopt.runtime.dataflow import Dataflow
from fedopt.runtime.memory_tracker import MemoryTracker
from fedopt.runtime.metrics.stats import InputStats, OperatorStats
from fedopt.runtime.scheduler.worker_pool import add_error_context
from fedopt.runtime.sources.pushdown import ScanPushdown
from fedopt.runtime.sources.rejected_rows import read_table

_INTERRUPT_INTERVAL_SECONDS = 0.01


class TableCache(Mapping[Stage, Batch]):
    """The results of a run's table fragments, by their root stage.

    A result is concatenated only when an operator asks for it, since a query's result need not fit in one
    batch.
    """

    def __init__(self, results: Mapping[Stage, list[Batch]] = {}) -> None:
        self._batches = dict(results)

    def __getitem__(self, stage: Stage) -> Batch:
        """Return the result of `stage` as one batch, which replaces its stored batches."""
        batches = self._batches[stage]
        batches[:] = [Batch.concat(batches or [Batch.create_empty(stage.columns)])]
        return batches[0]

    def __iter__(self) -> Iterator[Stage]:
        return iter(self._batches)

    def __len__(self) -> int:
        return len(self._batches)

    def get_batches(self, stage: Stage) -> list[Batch]:
        """Return the result of `stage` without concatenating it."""
        return self._batches[stage].copy()

    def store(self, stage: Stage, batches: list[Batch]) -> None:
        """Add or replace the result of `stage`."""
        self._batches[stage] = batches

    def discard(self, stage: Stage) -> None:
        """Remove the cached result of `stage`, if there is one."""
        self._batches.pop(stage, None)

    def with_results(self, results: Mapping[Stage, list[Batch]]) -> TableCache:
        """Return a copy of the cache in which `results` are added or replaced."""
        return TableCache({**self._batches, **results})

    def __contains__(self, stage: object) -> bool:
        return stage in self._batches


def load_table_fragment(
    fragment: Fragment,
    dataflow: Dataflow,
    input_stats: Mapping[str, InputStats],
    stats: OperatorStats,
    memory_tracker: MemoryTracker,
    histories: Mapping[Scan, RowHistory] = {},
    *,
    databases: DatabasePool | None = None,
) -> list[Batch]:
    """Read the sources of the table `fragment`, with filters and limits pushed down, and return its rows.

    Rows are counted in `input_stats`, by source name, and result rows in `stats`. A scan with an entry in
    `histories` retains its latest rows there, to locate a bad row. `memory_tracker` limits the result's size.
    Without `databases`, a private DuckDB instance is used.
    """
    config = dataflow.config.batch_config
    key_loader = KeyLoader(dataflow.sources, fragment.context, config, databases=databases)
    pushdown = ScanPushdown([fragment.root.node])

    def read_scan(scan: Scan) -> Iterator[Batch]:
        screen = create_screen(dataflow.row_checks.get(scan), key_loader.load_keys)
        source = dataflow.sources[scan.source]
        return read_table(scan, source, input_stats[scan.source], screen, histories.get(scan), pushdown)

    return evaluate_table_fragment(fragment, read_scan, config, stats, memory_tracker, databases=databases)


class KeyLoader:
    """Evaluates the other side of a join between tables, once a row of one side has failed a check."""

    def __init__(
        self,
        sources: Mapping[str, Source],
        context: SessionContext,
        config: BatchConfig,
        *,
        databases: DatabasePool | None = None,
    ) -> None:
        self._sources = sources
        self._context = context
        self._config = config
        self._databases = databases
        self._keys: dict[TableLookup, Batch | None] = {}

    def load_keys(self, lookup: TableLookup) -> Batch | None:
        """Return the join keys of the table of `lookup`, evaluated once and cached.

        Return None if an input is missing, not repeatable or refreshed, or if the evaluation fails.
        """
        if lookup not in self._keys:
            self._keys[lookup] = None
            sources = [self._sources.get(scan.source) for scan in collect_scans(lookup.table)]
            if all(
                source and source.is_repeatable and not source.options.refresh_seconds for source in sources
            ):
                with suppress(Error):  # Loading the table itself reports it.
                    self._keys[lookup] = self._evaluate_keys(lookup)
        return self._keys[lookup]

    def _evaluate_keys(self, lookup: TableLookup) -> Batch:
        """Evaluate the table of `lookup` in DuckDB and return its key columns, writing no rejects."""
        columns = tuple(dict.fromkeys(lookup.table_keys))
        fragment = Fragment(EngineId.DB, Stage("keys", lookup.table, (), columns), context=self._context)

        def read_scan(scan: Scan) -> Iterable[Batch]:
            source = self._sources[scan.source]
            checks = (
                RowChecks.derive(scan, PlanRoot.from_fragment(fragment))
                if source.options.is_lenient
                else None
            )
            # With `total_rows` set, this pass writes no rejects.
            return read_table(scan, source, InputStats(total_rows=0), create_screen(checks, self.load_keys))

        memory_tracker = MemoryTracker(self._config.memory_limit, is_profiling=False)
        batches = evaluate_table_fragment(
            fragment, read_scan, self._config, OperatorStats(), memory_tracker, databases=self._databases
        )
        return Batch.concat(batches or [Batch.create_empty(columns)])


def evaluate_table_fragment(
    fragment: Fragment,
    read_scan: Callable[[Scan], Iterable[Batch]],
    config: BatchConfig,
    stats: OperatorStats,
    memory_tracker: MemoryTracker,
    *,
    databases: DatabasePool | None = None,
    reorders_joins: bool = True,
) -> list[Batch]:
    """Run the table `fragment` in DuckDB on the inputs that `read_scan` supplies, and return its rows.

    Each input is read to its end, so that its counts and errors do not depend on how far DuckDB reads ahead.
    The result is counted in `stats` and limited by `memory_tracker`. `reorders_joins` lets DuckDB choose the
    join order. Without `databases`, the statement runs in a private DuckDB instance.
    """
    statement = TableSql(fragment.root)
    inputs = statement.load_inputs(read_scan)
    streams = [table for table in inputs.values() if isinstance(table, TableStream)]
    batches: list[Batch] = []

    def run_statement() -> None:
        """Collect the result in `batches` under the memory limit. Input errors take precedence."""
        try:
            for batch in session.run(str(statement), inputs, fragment.root.columns):
                batches.append(batch)
                memory_tracker.measure_memory(
                    fragment.name, partial(measure_reachable_arrays, batches), stats
                )
        except ExecutionError as error:
            for stream in streams:
                stream.raise_error()
            raise add_error_context(fragment.name, error) from error.__cause__

    keeps_order = any(map(needs_ordered_input, walk_post_order(fragment.root.node)))
    session = DuckDBSession(
        fragment.context,
        config,
        reorders_joins=reorders_joins,
        preserves_order=keeps_order,
        databases=databases,
    )
    # DuckDB runs on another thread, so that Ctrl-C finds this one waiting, and not inside DuckDB.
    with closing(session), ThreadPoolExecutor(1) as pool:
        future = pool.submit(run_statement)
        try:
            future.result()
            for stream in streams:
                stream.read_remaining()
                stream.raise_error()
        finally:
            while not future.done():
                session.interrupt()
                wait([future], _INTERRUPT_INTERVAL_SECONDS)
            for stream in streams:
                stream.detach()
    stats.add_rows(sum(batch.length for batch in batches))
    return batches
