"""The eddy operator. It routes each batch depth first, so that rows leave in the order in which they came."""

import time
from collections.abc import Iterable, Iterator

from fedopt.engines.base import OperatorContext
from fedopt.engines.db.batch_sql import ExpressionEvaluator
from fedopt.engines.eddy.routing import Router
from fedopt.engines.eddy.steps import (
    EddyStep,
    FilterStep,
    InputPort,
    LookupStep,
    RoutingGraph,
    SymmetricJoinStep,
)
from fedopt.engines.eddy.symmetric_hash_join import SymmetricHashJoin
from fedopt.engines.spe.expressions import CompiledExpression, compile_expression
from fedopt.engines.spe.join.hash_join import HashJoin
from fedopt.errors import ExecutionError
from fedopt.execution.batch import Batch, broadcast_scalar, find_true_rows
from fedopt.execution.memory_usage import measure_reachable_arrays
from fedopt.execution.operator import Message, Operator
from fedopt.plan.expressions import Column, Expression
from fedopt.plan.physical.fragments import Fragment
from fedopt.plan.short_circuits import force_short_circuit
from fedopt.plan.time_domain import MAX_WATERMARK, MIN_WATERMARK

_SPE_CALL_SECONDS = 2e-5
"""The assumed overhead of one call of a step that does not use DuckDB."""
_MAX_COUNTED_ROUTES = 1_000

type RoutePrefix = tuple[str, ...]
"""The name of an input, followed by the names of the steps that rows have been through."""


class Eddy(Operator, stored_keys={"_watermarks": "marks", "_row_count": "rows", "_join_states": "joins"}):
    """Applies filters and joins in the order that a `Router` chooses for each batch.

    A step that fails before its predecessors in the query is tried again after them, and from then on always
    waits for them. So the eddy raises only the errors that the query would raise as written.
    """

    def __init__(self, fragment: Fragment, context: OperatorContext, router_type: type[Router]) -> None:
        self._graph = RoutingGraph(fragment)
        self.inputs = self._graph.inputs
        self._route_counts = context.route_counts
        self._router = router_type(self._get_call_overhead, self._get_active_fraction)
        self._evaluators: list[ExpressionEvaluator] = []
        self._duckdb_call_seconds: dict[EddyStep, float] = {}
        self._functions: dict[EddyStep, CompiledExpression] = {}
        self._lookups: dict[EddyStep, HashJoin] = {}
        self._joins: dict[EddyStep, SymmetricHashJoin] = {}
        for step in self._graph.steps:
            if isinstance(step, FilterStep):
                self._functions[step] = self._compile(step, force_short_circuit(step.condition), context)
            elif isinstance(step, LookupStep):
                self._lookups[step] = _build_lookup(step, context)
            elif isinstance(step, SymmetricJoinStep):
                self._joins[step] = SymmetricHashJoin(step, context.config.batch_rows)
        for computation in self._graph.computations.values():
            self._functions[computation] = self._compile(computation, computation.value, context)
        self.uses_external_threads = bool(self._evaluators)

        self._watermarks = [MIN_WATERMARK] * len(self.inputs)
        self._row_count = 0
        self._join_states = list(self._joins.values())
        self._failed_steps: set[EddyStep] = set()
        # These two are caches, by done bits.
        self._ready_steps: dict[int, list[EddyStep]] = {}
        self._live_columns: dict[int, list[Column]] = {}

    def process_batch(self, port: int, batch: Batch) -> Iterable[Message]:
        """Count the rows of `batch`, and return a lazy iterator that routes them through all steps."""
        self._row_count += batch.length
        route = (self.inputs[port].producer.name,)
        self._count_route(route, batch.length)
        return self._route_batch(batch, 1 << port, route)

    def process_watermark(self, port: int, watermark: int) -> Iterable[Message]:
        self._watermarks[port] = watermark
        return (min(self._watermarks),)

    def get_memory_usage(self) -> int:
        """Return the bytes of the joins' rows and of the hashed tables."""
        return measure_reachable_arrays([self._join_states, self._lookups])

    def interrupt(self) -> None:
        for evaluator in self._evaluators:
            evaluator.interrupt()

    def close(self) -> None:
        for evaluator in self._evaluators:
            evaluator.close()

    def _route_batch(self, batch: Batch, done: int, route: RoutePrefix) -> Iterator[Batch]:
        """Route `batch`, which has the `done` bits and has followed `route`, through all remaining steps.

        Yield the output rows, and report each call of a step to the router and the route counts. A step that
        raises `ExecutionError` before its predecessors have run is added to `_failed_steps`, and its rows are
        routed again.
        """
        start = 0
        while start < batch.length:
            ready_steps = self._get_ready_steps(done)
            if not ready_steps:
                batch, _ = self._compute_columns(batch, done, self._graph.output_port)
                yield batch.rename(self._graph.output_mapping).materialize()
                return
            step, max_row_count = self._router.choose(done, ready_steps, batch.length - start)
            chunk = batch.slice(start, start + max_row_count)
            started_at = time.perf_counter()
            try:
                outputs = self._apply_step(step, chunk, done)
            except ExecutionError:
                if step.has_predecessors(done):
                    raise
                self._failed_steps.add(step)
                self._ready_steps.clear()
                continue
            start += max_row_count
            next_route = (*route, step.name)
            self._count_route(next_route, chunk.length)
            output_row_count = 0
            seconds = 0.0  # This leaves out the time of later steps.
            for output, output_done in outputs:
                output_row_count += output.length
                seconds += time.perf_counter() - started_at
                yield from self._route_batch(output, output_done, next_route)
                started_at = time.perf_counter()
            seconds += time.perf_counter() - started_at
            self._router.observe(done, step, chunk.length, output_row_count, seconds)

    def _get_ready_steps(self, done: int) -> list[EddyStep]:
        """Return the steps that a batch with the `done` bits has yet to pass and can enter now. Cached.

        A step in `_failed_steps` is ready only after all its predecessors.
        """
        if done not in self._ready_steps:
            self._ready_steps[done] = [
                step
                for step in self._graph.steps
                if not done & step.bit
                and _find_port(step, done) is not None
                and (step not in self._failed_steps or step.has_predecessors(done))
            ]
        return self._ready_steps[done]

    def _apply_step(self, step: EddyStep, batch: Batch, done: int) -> Iterable[tuple[Batch, int]]:
        """Apply `step` to `batch`, which has the `done` bits.

        Return each output batch with its new done bits.

        Expressions are evaluated eagerly, so this call raises their errors. A join's output is lazy, and a
        symmetric join stores the rows as that output is consumed.
        """
        side = _find_port(step, done) or 0
        batch, done = self._compute_columns(batch, done, step.ports[side])
        done |= step.bit
        if done not in self._live_columns:
            self._live_columns[done] = self._graph.list_live_columns(done)
        live_columns = self._live_columns[done]
        if isinstance(step, FilterStep):
            passing_rows = find_true_rows(broadcast_scalar(self._functions[step](batch), batch.length))
            batch = batch.project(live_columns)
            return [(batch if len(passing_rows) == batch.length else batch.select(passing_rows), done)]
        input_columns = [column for column in live_columns if column in batch.columns]
        if isinstance(step, LookupStep):
            return ((output, done) for output in self._lookups[step].probe(batch, input_columns))
        join = self._joins[step]
        join.record_input(side, batch.length, self._row_count)
        matches = join.insert_and_probe(side, batch, batch.project(input_columns), done)
        return (
            (probe_rows.with_columns(stored_rows.materialize().columns), done | stored_done)
            for probe_rows, stored_rows, stored_done in matches
        )

    def _compute_columns(self, batch: Batch, done: int, port: InputPort) -> tuple[Batch, int]:
        """Add to `batch` the computed columns that `port` reads and the bitmask `done` does not yet include.

        Return the extended batch, and `done` with the bits of those computations set.
        """
        for computation in port.computations:
            if not done & computation.bit:
                batch = batch.with_columns({computation.column: self._functions[computation](batch)})
                done |= computation.bit
        return batch, done

    def _compile(
        self, step: EddyStep, expression: Expression, context: OperatorContext
    ) -> CompiledExpression:
        """Return a function that evaluates `expression`: in the SPE if possible, and otherwise in DuckDB.

        For DuckDB, this opens a connection that `close` releases, and measures the call overhead of `step`.
        """
        if function := compile_expression(expression):
            return function
        evaluator = ExpressionEvaluator(expression, context.config, context.databases)
        self._evaluators.append(evaluator)
        self._duckdb_call_seconds[step] = evaluator.measure_call_overhead()
        return evaluator

    def _get_call_overhead(self, step: EddyStep) -> float:
        """Return the seconds that `step` and its first port's computations take on an empty batch."""
        called_steps = (step, *step.ports[0].computations)
        return sum(self._duckdb_call_seconds.get(called, _SPE_CALL_SECONDS) for called in called_steps)

    def _get_active_fraction(self, step: EddyStep, done: int) -> float:
        """Return the fraction of the eddy's input rows since the probed side of `step` became active.

        `step` is a symmetric join, and the probed side is the one that a batch with the `done` bits does not
        enter. Return 1 if all inputs of that side have ended. The router uses this to extrapolate the join's
        selectivity.
        """
        other_side = 1 - (_find_port(step, done) or 0)
        required_bits = step.ports[other_side].required_bits
        for port, watermark in enumerate(self._watermarks):
            if required_bits >> port & 1 and watermark < MAX_WATERMARK:
                return self._joins[step].get_active_fraction(other_side, self._row_count)
        return 1  # The other side is complete.

    def _count_route(self, route: RoutePrefix, row_count: int) -> None:
        """Add `row_count` to the count of `route`. A new route beyond `_MAX_COUNTED_ROUTES` is ignored."""
        if route in self._route_counts or len(self._route_counts) < _MAX_COUNTED_ROUTES:
            self._route_counts[route] = self._route_counts.get(route, 0) + row_count


def _find_port(step: EddyStep, done: int) -> int | None:
    """Return the index of the port of `step` that a batch with the `done` bits can enter, if any."""
    for index, port in enumerate(step.ports):
        if done & port.required_bits == port.required_bits:
            return index
    return None


def _build_lookup(step: LookupStep, context: OperatorContext) -> HashJoin:
    """Build the hash table of `step` over its table in `context.tables`."""
    table = context.tables[step.table.producer].rename(step.table.column_mapping)
    key_pairs = list(zip(step.ports[0].columns, step.table_keys, strict=True))
    return HashJoin(step.join_type, key_pairs, table, step.table_columns, None, context.config.batch_rows)
