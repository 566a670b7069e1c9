"""Runs many queries over shared inputs."""

import itertools
import os
import threading
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, closing

import duckdb

from fedopt.api.explain_analyze import analyze_plan
from fedopt.api.options import check_run_options, parse_planner_options
from fedopt.api.planner_factory import create_planner
from fedopt.api.query import Query
from fedopt.api.signals import defer_stop_signals
from fedopt.api.udf import Functions
from fedopt.catalog.catalog import Catalog
from fedopt.catalog.identifiers import to_identifier
from fedopt.catalog.source_opener import SourceOpener
from fedopt.checkpoints.checkpoint import QueryFingerprint
from fedopt.checkpoints.storage import CheckpointStorage
from fedopt.costs.cost import Cost
from fedopt.costs.profile import ProfileSource
from fedopt.errors import OptionError, OutputError, sanitize_exception_chain
from fedopt.explain.explanation import Explanation
from fedopt.optimizer.plan_search import PhysicalPlan
from fedopt.optimizer.planner import wrap_planning_errors
from fedopt.plan.nodes import collect_scans
from fedopt.runtime.execution_config import ExecutionConfig
from fedopt.runtime.executor import Executor
from fedopt.runtime.metrics.server import parse_metrics_address, serve_metrics
from fedopt.runtime.metrics.stats import Stats
from fedopt.runtime.metrics.status import Status, StatusTracker
from fedopt.runtime.planning import IncrementalPlanner, build_dataflow
from fedopt.runtime.query_execution import QueryExecution
from fedopt.runtime.recovery import RecoveryManager
from fedopt.scheduling.policies import DEFAULT_POLICY
from fedopt.sinks.registry import create_sink_factories, validate_output_paths
from fedopt.sql import split_script
from fedopt.sql.parameters import Parameters

MAX_QUERIES = 10_000
_MAX_NAME_BYTES = 64
_NAME_SUFFIX_LENGTH = 8


class Runtime:
    """Runs a set of queries once. Any thread may add and cancel queries, before and during the run."""

    def __init__(
        self,
        inputs: Mapping[str, object] | None = None,
        *,
        policy: str = DEFAULT_POLICY,
        functions: Functions | None = None,
        database: str | os.PathLike[str] | duckdb.DuckDBPyConnection | None = None,
        changes: bool = False,
        rates: Mapping[str, float] | None = None,
        placement: str | Mapping[str, str] = "auto",
        join_order: str = "auto",
        routing: str = "auto",
        parts: int | str = "auto",
        statistics: Mapping[str, Mapping[str, object]] | None = None,
        costs: ProfileSource | None = None,
        workers: int | None = None,
        latency: float = 0.1,
        batch_rows: int | None = None,
        memory_limit: int | str | None = None,
        jit_cost: float | None = None,
        as_live: bool = False,
        paced: bool = False,
        adapt: bool | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        keep_open: bool = False,
        rebuild: bool = False,
        metrics_port: int | None = None,
        metrics_host: str | None = None,
        sealed: bool = False,
    ) -> None:
        """Create a runtime without queries.

        The other arguments are those of `optimize()` and `Plan.execute()`, and apply to every query.

        Args:
            policy: The scheduling policy: `rr`, `fcfs`, `srpt`, `hr`, `hnr`, `lsf` or `bsd`.
            sealed: Forbids adding queries during the run, so that unused columns of live input are not read.
        """
        check_run_options(checkpoint, keep_open, rebuild)
        self._metrics_address = parse_metrics_address(metrics_host, metrics_port)
        if paced and not rates:
            raise OptionError("paced=True needs rates.")
        options = parse_planner_options(
            functions=functions,
            rates=rates,
            placement=placement,
            join_order=join_order,
            routing=routing,
            parts=parts,
            statistics=statistics,
            costs=costs,
            workers=workers,
            latency=latency,
            batch_rows=batch_rows,
            memory_limit=memory_limit,
            jit_cost=jit_cost,
        )
        self._catalog = Catalog(inputs, database, changes=bool(changes), is_shared=True)
        self._planner = create_planner(options, self._catalog, as_live=as_live, keep_open=keep_open)
        self._source_opener = SourceOpener(self._catalog)
        self._config = ExecutionConfig(
            options.batch_config,
            as_live=as_live,
            keep_open=keep_open,
            allows_new_queries=not sealed,
            adapt=adapt,
        )
        self._has_checkpoints = checkpoint is not None
        recovery = None if checkpoint is None else RecoveryManager(CheckpointStorage(checkpoint), rebuild)
        self._executor = Executor(
            self._config,
            IncrementalPlanner(self._planner, self._source_opener, self._config, paced),
            recovery=recovery,
            policy=policy,
            is_multi_query=True,
        )
        self._queries: dict[str, Query] = {}
        self._executions: dict[str, QueryExecution] = {}
        """Like `_queries`, this is replaced and never modified, so that it can be read without the lock."""
        self._query_numbers = itertools.count(1)
        self._lock = threading.RLock()
        self._has_started = False
        self._status_tracker = StatusTracker(self._config.clock)
        self._stop_event = threading.Event()

    @property
    def queries(self) -> list[Query]:
        """The queries in the order of their addition. An ended query is removed when its name is reused."""
        return list(self._queries.values())

    @property
    def has_unbounded_input(self) -> bool:
        """Whether a query that has been added reads an unbounded input."""
        return self._catalog.has_unbounded_input

    @property
    def stats(self) -> Stats:
        """The combined metrics of all queries."""
        scheduling_seconds = self._executor.graph.resources.worker_pool.scheduling_seconds
        return Stats.merge([query.stats for query in self.queries], scheduling_seconds)

    @property
    def cost(self) -> Cost:
        """The estimated cost of the queries that have not ended, with shared work counted once."""
        costed_plan, placement = self._plan_active_queries()
        return costed_plan.problem.compute_cost(placement)

    def add(
        self, sql: str, *, sink: object = None, name: str | None = None, params: Parameters | None = None
    ) -> Query:
        """Add a query. During the run, this returns once the query has started, unless a sink calls it.

        Args:
            sql: Any declarations, followed by one query or `INSERT INTO`.
            sink: A function, a file or a directory that receives the rows, or a list of these.
            name: By default the target table of the `INSERT INTO`, or else `query_N`.
            params: The values of the query's parameters.
        """
        return self._add_queries([sql], sink, name, params)[0]

    def add_script(self, sql: str, *, params: Parameters | None = None) -> list[Query]:
        """Add a query for each `INSERT INTO` in `sql`. After an error, none has been added."""
        with wrap_planning_errors(sql):
            return self._add_queries(split_script(sql, params), None, None, None)

    def run(self, *, until_stopped: bool = False) -> Stats:
        """Run until every query has ended. A query that fails is logged, and the others continue.

        Args:
            until_stopped: Keeps waiting for new queries until `stop()`, Ctrl-C or SIGTERM.
        """
        with self._lock:
            if self._has_started:
                raise OptionError(
                    "A Runtime runs once, and run() has already been called. Create a new Runtime."
                )
            if not until_stopped and (self._queries or not self._config.allows_new_queries):
                self._validate_options()
            with ExitStack() as setup:
                setup.enter_context(serve_metrics(self._metrics_address, self.status, self._get_query_states))
                setup.enter_context(sanitize_exception_chain())
                if self._catalog.database:
                    setup.enter_context(self._catalog.database.register_run(self._stop_event))
                cleanup = setup.pop_all()
            self._has_started = True
            self._catalog.freeze_schemas()
            batches = self._executor.run(until_stopped=until_stopped)
        with (
            cleanup,
            defer_stop_signals(lambda: self._executor.can_stop_gracefully, self.stop),
            closing(batches),
        ):
            deque(batches, maxlen=0)
        return self.stats

    def stop(self) -> None:
        """End the run after a last checkpoint, without closing any open window. Thread-safe."""
        self._stop_event.set()
        self._executor.stop()

    def status(self) -> Status:
        """Return the current rates, lags and state sizes of all queries. Thread-safe."""
        return self._status_tracker.get_status(self.stats)

    def explain(self) -> Explanation:
        """Return the explanation of a new joint plan for the waiting and running queries.

        It can differ from the plan that is running. Raises `OptionError` if there is no waiting or running
        query.
        """
        return Explanation(*self._plan_active_queries(), profile_name=self._planner.options.profile_name)

    def analyze(self, seconds: float | None = None) -> Explanation:
        """Run and measure the added queries as `Plan.analyze()` does, instead of calling `run()`.

        Raises `OptionError` if `run()` has been called or no query is waiting.
        """
        if self._has_started:
            raise OptionError("analyze() must be called before run().")
        plan = self._plan_active_queries()
        queries = {execution.name: execution.query for execution in self._list_active_executions()}
        dataflow = build_dataflow(plan, self._source_opener, self._config, paced=True, with_estimates=True)
        return analyze_plan(plan, queries, dataflow, seconds, profile_name=self._planner.options.profile_name)

    def _list_active_executions(self) -> list[QueryExecution]:
        """Return the executions that are not in a terminal state, including those that are waiting."""
        return [execution for execution in self._executions.values() if not execution.state.is_terminal]

    def _get_query_states(self) -> dict[str, str]:
        """Return the lifecycle state of each query, such as `running`, by query name."""
        return {query.name: query.state for query in self.queries}

    def _plan_active_queries(self) -> PhysicalPlan:
        """Return a new joint plan for the queries that have not ended, without deploying it.

        Raises `OptionError` if there is no waiting or running query.
        """
        queries = {execution.name: execution.query for execution in self._list_active_executions()}
        if not queries:
            raise OptionError("The Runtime has no waiting or running query.")
        self._validate_options()
        return self._planner.plan(queries, (), self._executor.graph.resources.sources.get_samples())

    def _validate_options(self) -> None:
        """Raise if a declared rate, statistic or database does not match the added queries, ended or not."""
        executions = self._executions.values()
        sink_factories = [factory for execution in executions for factory in execution.sink_factories]
        self._planner.validate([execution.query for execution in executions], sink_factories)

    def _add_queries(
        self, scripts: Sequence[str], sink: object, name: str | None, params: Parameters | None
    ) -> list[Query]:
        """Bind one query for each of `scripts`, submit them to the executor, and return their handles.

        After an error, no query is added and the catalog is rolled back. If `Executor.can_caller_wait`, this
        blocks until the queries have started. The other arguments are those of `add`.
        """
        with self._lock, self._catalog.rollback_on_error():
            if self._has_started and not self._config.allows_new_queries:
                raise OptionError("With sealed=True, no query can be added after run() has been called.")
            active = self._list_active_executions()
            if len(active) + len(scripts) > MAX_QUERIES:
                raise OptionError(f"A Runtime can have at most {MAX_QUERIES:,} waiting or running queries.")
            used_names = {execution.name for execution in active}
            added = []
            for sql in scripts:
                execution = self._create_execution(sql, sink, name, params, used_names)
                used_names.add(execution.name)
                added.append(execution)
            self._check_sinks([*active, *added])
            if not self._executor.add_queries(*added):
                raise OptionError(
                    "The run has ended. Use run(until_stopped=True) to have it wait for queries."
                )
            queries = {execution.name: Query(execution, self._executor) for execution in added}
            self._executions = _append_entries(
                self._executions, {execution.name: execution for execution in added}
            )
            self._queries = _append_entries(self._queries, queries)
        if self._executor.can_caller_wait:
            for execution in added:
                execution.wait_until_started()
        return list(queries.values())

    def _create_execution(
        self, sql: str, sink: object, name: str | None, params: Parameters | None, used_names: Collection[str]
    ) -> QueryExecution:
        """Bind `sql` and return its execution, not yet submitted, with a generated name if `name` is None.

        Binding opens inputs in the catalog. Raises `OptionError` if `name` is invalid or in `used_names`.
        """
        bound = self._planner.bind(sql, params)
        fingerprint = (
            QueryFingerprint.from_plan(bound.query, changes=self._catalog.changes)
            if self._has_checkpoints
            else None
        )
        if name is None:
            name = self._generate_name(bound.target_table, used_names)
        elif not isinstance(name, str) or not 0 < len(name.encode(errors="replace")) <= _MAX_NAME_BYTES:
            raise OptionError(f"name must be a string of 1 to {_MAX_NAME_BYTES} bytes, not {name!r}.")
        elif name in used_names:
            raise OptionError(f"The Runtime already has a query {name}. Pass another name.")
        return QueryExecution(name, bound.query, create_sink_factories(bound.destination, sink), fingerprint)

    def _generate_name(self, target_table: str | None, used_names: Collection[str]) -> str:
        """Return a query name that is not in `used_names`: `target_table`, truncated, then `_2`, `_3`, ...

        Without a `target_table`, the name is `query_N`, and the runtime's counter for N advances.
        """
        if target_table:
            prefix = target_table[: _MAX_NAME_BYTES - _NAME_SUFFIX_LENGTH]
            numbers = itertools.count(2)
            name = prefix
        else:
            prefix = "query"
            numbers = self._query_numbers
            name = f"{prefix}_{next(numbers)}"
        while name in used_names:
            name = f"{prefix}_{next(numbers)}"
        return name

    def _check_sinks(self, executions: Sequence[QueryExecution]) -> None:
        """Raise `OutputError` if a sink of `executions` writes what another sink writes or a query reads.

        Only exactly-once sinks count. A query may read a written table that has the option `refresh`.
        """
        factories = [
            factory
            for execution in executions
            for factory in execution.sink_factories
            if factory.is_exactly_once
        ]
        if not factories:
            return
        validate_output_paths(
            factories, self._catalog.sources, is_continuous=len(executions) > 1 or self.has_unbounded_input
        )
        writers: dict[str, QueryExecution] = {}
        for execution in executions:
            writers |= {factory.table: execution for factory in execution.sink_factories if factory.table}
        if not writers:
            return
        for execution in executions:
            for scan in collect_scans(execution.query.root):
                if writers.get(to_identifier(scan.source), execution) is execution:
                    continue
                source = self._catalog.get_source(scan.source)
                if not (source and source.options.refresh_seconds):
                    raise OutputError(
                        f"{execution.name} reads {scan.source}, which another query of this run writes. Use a"
                        " view of that query instead, or run the two queries in sequence."
                    )


def _append_entries[T](entries: Mapping[str, T], new_entries: Mapping[str, T]) -> dict[str, T]:
    """Return a copy of `entries` with `new_entries` at the end, even where a key exists already."""
    return {name: entry for name, entry in entries.items() if name not in new_entries} | dict(new_entries)
