"""The planner: from SQL text to a physical plan.

Every entry point takes the same steps. `bind` resolves names against the catalog and applies the rewrite
rules. `plan` estimates cardinalities, enumerates join orders, merges the queries if they share a run,
resolves the input rates, and places the operators. A single query is a set of one, and a local run has no
network.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import pyarrow as pa

from fedopt.catalog.catalog import Catalog
from fedopt.catalog.identifiers import to_identifier
from fedopt.common.recursion import increase_recursion_limit, restore_recursion_limit
from fedopt.connectors import Source
from fedopt.costs.network import CALLER, Network
from fedopt.errors import InputError, OptionError, SqlError, sanitize_exception_chain
from fedopt.optimizer.input_partitions import add_partition_statistics, expand_partitioned_scans
from fedopt.optimizer.multi_query.merge_queries import merge_queries
from fedopt.optimizer.multi_query.subplan_matching import ScanDropPolicy
from fedopt.optimizer.options import PlannerOptions
from fedopt.optimizer.plan_search import PhysicalPlan, PlanSearch
from fedopt.optimizer.reoptimization import Reoptimizer
from fedopt.optimizer.rules.driver import normalize_plan
from fedopt.optimizer.statistics.cardinality import CardinalityEstimator
from fedopt.optimizer.statistics.declared import validate_statistic_names
from fedopt.optimizer.statistics.estimate import SampleProvider
from fedopt.optimizer.statistics.input_rates import has_declared_rate, resolve_rates, validate_rate_names
from fedopt.optimizer.validate_streaming import validate_streaming_plan
from fedopt.plan.expressions import to_sql
from fedopt.plan.nodes import Filter, LogicalPlan, Scan, collect_scans, walk_post_order
from fedopt.plan.physical.fragments import Fragment
from fedopt.plan.physical.stages import build_stages
from fedopt.plan.stack_depth import estimate_stack_frames
from fedopt.plan.table_descriptor import InsertTarget, is_upsert
from fedopt.plan.uniqueness import is_final_table, require_unique_output
from fedopt.sinks.registry import create_insert_sink_factory
from fedopt.sinks.sink import SinkFactory
from fedopt.sql import bind_script
from fedopt.sql.parameters import Parameters

MAX_REORDERED_QUERY_COUNT = 8
"""A larger set of queries is placed only with the best join order of each, to bound the planning time."""


class BoundQuery(NamedTuple):
    """A query after binding and rewriting, with its joins in the written order."""

    query: LogicalPlan
    destination: SinkFactory | None
    target_table: str | None
    """The qualified name in its `INSERT INTO`."""


@dataclass(frozen=True, kw_only=True)
class Planner:
    """Plans queries over the inputs of `catalog`."""

    options: PlannerOptions
    catalog: Catalog
    evaluate_pivot: Callable[[LogicalPlan], pa.Array | None]
    """Runs a query for the binder, which needs the values that become the columns of a `PIVOT`."""
    as_live: bool = False
    keep_open: bool = False
    network: Network | None = None
    """The sites and their links, without the locations of inputs. None for a run in this process."""
    is_centralized: bool = False
    """Whether all rows are sent to one site before any operator runs."""

    def bind(self, sql: str, params: Parameters | None = None) -> BoundQuery:
        """Bind and rewrite the query in `sql`, and register the columns that it reads in the catalog.

        Scans of partitioned inputs are expanded. With `keep_open`, the catalog is also told which inputs to
        keep open. Raises `SqlError` for invalid SQL, and `UnsupportedError` if the query cannot run on its
        inputs.
        """
        with wrap_planning_errors(sql):
            bound = self._bind_and_rewrite(sql, params)
            if self.keep_open:
                input_names = self.catalog.find_inputs_to_keep_open(collect_scans(bound.query.root))
                if self.catalog.keep_open(input_names):
                    bound = self._bind_and_rewrite(sql, params)
            self.catalog.register_scans(collect_scans(bound.query.root))
            return bound._replace(query=expand_partitioned_scans(bound.query, self.catalog))

    def validate(self, queries: Sequence[LogicalPlan], destinations: Iterable[SinkFactory | None]) -> None:
        """Check the options against the complete set of `queries`.

        Raises `OptionError` if no query uses a declared rate or statistic, and `InputError` if the database
        does not exist and none of `destinations` writes a table.
        """
        database = self.catalog.database
        creates_database = any(destination and destination.table for destination in destinations)
        if database and database.is_missing and not creates_database:
            raise InputError(f"There is no database {database.label}.")
        if self.options.statistics:
            column_names = {entry.name: entry.schema.names for entry in self.catalog.entries}
            validate_statistic_names(self.options.statistics, column_names, _list_conditions(queries))
        validate_rate_names(self.options.rates, self.catalog)

    def plan(
        self,
        queries: Mapping[str, LogicalPlan],
        running: Sequence[Fragment] = (),
        samples: Mapping[str, SampleProvider | None] | None = None,
    ) -> PhysicalPlan:
        """Return the best physical plan for the bound `queries`, which are keyed by name.

        Args:
            running: Deployed fragments that the plan may reuse. They keep their engines.
            samples: Recent rows of the inputs that a run is reading, which replace their sources' samples.
        """
        with wrap_planning_errors():
            return self.plan_with_estimator(queries, self.create_estimator(samples), running)

    def plan_with_estimator(
        self,
        queries: Mapping[str, LogicalPlan],
        estimator: CardinalityEstimator,
        running: Sequence[Fragment] = (),
    ) -> PhysicalPlan:
        """Return the best physical plan for `queries`, like `plan`, but with the estimates in `estimator`.

        This may raise the recursion limit, so call it within `wrap_planning_errors`, which restores the
        limit.
        """
        increase_recursion_limit(max(estimate_stack_frames(plan.root) for plan in queries.values()))
        search = self._create_search()
        if search.network and all(query.root.is_table for query in queries.values()):
            # The batch planner distributes such a query. The runtime sees one table, whatever its joins are.
            search = PlanSearch(replace(self.options, join_order="written", parts=1))
        candidates = self._enumerate_candidates(search, queries, estimator, running)
        scans = [scan for candidate in candidates for scan in collect_scans(candidate.root)]
        is_unbounded = bool(self.catalog.list_unbounded_inputs(scans))
        is_rate_limited = is_unbounded or has_declared_rate(self.options.rates, scans, self.catalog)
        rates = resolve_rates(self.options.rates, scans, estimator, self.catalog, is_unbounded=is_unbounded)
        if running:
            plans = search.rank_plans(
                candidates, estimator, rates, is_rate_limited=is_rate_limited, running=running
            )
            return plans[0]
        return search.find_initial_plan(candidates, estimator, rates, is_rate_limited=is_rate_limited)

    def create_estimator(
        self, samples: Mapping[str, SampleProvider | None] | None = None
    ) -> CardinalityEstimator:
        """Return an estimator over the catalog's sources, or over `samples` for the inputs that it names."""
        statistics = add_partition_statistics(self.options.statistics, self.catalog)
        return CardinalityEstimator(
            {**self.catalog.sources, **(samples or {})}, statistics, self.options.profile.corrections
        )

    def create_reoptimizer(self) -> Reoptimizer | None:
        """Return a `Reoptimizer`, which proposes cheaper plans from the measurements of one running job.

        Return None if the plan must not change, because of placement hints or because it runs on several
        sites.
        """
        if self.options.has_placement_hints or self.network:
            return None
        return Reoptimizer(self._create_search())

    def locate_inputs(self) -> Network | None:
        """Return `network` with the site of each opened input and partition, or None for a local run."""
        if self.network is None:
            return None
        sites: dict[str, str] = {}
        for entry in self.catalog.entries:
            sites[to_identifier(entry.name)] = CALLER
            sites |= {to_identifier(partition.name): partition.site for partition in entry.partitions}
        return replace(self.network, table_locations=sites)

    def _create_search(self) -> PlanSearch:
        """Return a search for physical plans under `options`, on the network of the opened inputs if any."""
        return PlanSearch(self.options, self.locate_inputs(), self.is_centralized)

    def _bind_and_rewrite(self, sql: str, params: Parameters | None) -> BoundQuery:
        """Bind `sql`, apply the normalization rules, and check that the plan can run on its unbounded inputs.

        For an `INSERT INTO`, also create the sink factory, and require unique keys where an upsert needs
        them.
        """
        written_query, target = self._bind_script(sql, params)
        unbounded_inputs = self.catalog.list_unbounded_inputs(collect_scans(written_query.root))

        def rewrite_query(query: LogicalPlan) -> LogicalPlan:
            return normalize_plan(
                query, is_unbounded=bool(unbounded_inputs), force_changelog=self.catalog.changes
            )

        query = rewrite_query(written_query)
        if (
            target
            and is_upsert(target.options)
            and (query.root.emits_retractions or is_final_table(written_query.root))
        ):
            query = rewrite_query(require_unique_output(written_query, target))
        destination = create_insert_sink_factory(target, self.catalog.database) if target else None
        validate_streaming_plan(query, build_stages(query), unbounded_inputs, as_live=self.as_live)
        return BoundQuery(query, destination, ".".join(target.name) if target else None)

    def _bind_script(self, sql: str, params: Parameters | None) -> tuple[LogicalPlan, InsertTarget | None]:
        """Return the plan for `sql` as written, and its `INSERT INTO` target or None.

        An `SqlError` is raised again with the catalog's hints about a missing database or column types.
        """
        try:
            return bind_script(sql, self.catalog, params, self.options.functions, self.evaluate_pivot)
        except SqlError as error:
            lines = [str(error)]
            database = self.catalog.database
            if database and database.is_missing:
                lines.append(f"The database {database.label} does not exist yet.")
            lines += filter(None, (source.get_type_advice() for source in self.catalog.sources.values()))
            if len(lines) > 1:
                error.args = ("\n".join(lines),)
            raise

    def _enumerate_candidates(
        self,
        search: PlanSearch,
        queries: Mapping[str, LogicalPlan],
        estimator: CardinalityEstimator,
        running: Sequence[Fragment],
    ) -> list[LogicalPlan]:
        """Return the logical plans to place: for each n, the n-th best join order of all `queries`.

        With a shared catalog, each order gives the candidates of `merge_queries`, which reuse `running`
        fragments.
        """
        orders = {name: search.enumerate_join_orders(query, estimator) for name, query in queries.items()}
        if not self.catalog.is_shared:
            (candidates,) = orders.values()
            return candidates
        order_count = max(map(len, orders.values())) if len(queries) <= MAX_REORDERED_QUERY_COUNT else 1
        candidates = []
        for rank in range(order_count):
            ordered_queries = {name: plans[min(rank, len(plans) - 1)] for name, plans in orders.items()}
            candidates += merge_queries(ordered_queries, running, self._get_drop_policy)
        return candidates

    def _get_drop_policy(self, scan: Scan) -> ScanDropPolicy:
        """Return which rows `scan` may drop. Queries can share only scans that drop the same rows."""
        source = self.catalog.get_source(scan.source)
        if source is None:
            return ScanDropPolicy(True, False)
        drops_late_rows = self.keep_open or can_be_late(scan, source, as_live=self.as_live)
        return ScanDropPolicy(drops_late_rows, source.options.is_lenient)


def can_be_late(scan: Scan, source: Source, *, as_live: bool) -> bool:
    """Return whether rows that `scan` reads from `source` can arrive behind its watermark.

    They can if `source` is unbounded or `scan` uses processing time. With `as_live`, which applies watermark
    delays to bounded input too, a declared watermark suffices.
    """
    return source.is_unbounded or scan.has_processing_time or (as_live and scan.has_watermark)


@contextlib.contextmanager
def wrap_planning_errors(sql: object = "") -> Iterator[None]:
    """Redact secrets from errors raised in this context, and convert `RecursionError` to `SqlError`.

    Raises `OptionError` on entry unless `sql` is a string. The recursion limit is restored on exit.
    """
    if not isinstance(sql, str):
        raise OptionError(f"The SQL must be a string, not {type(sql).__name__}.")
    try:
        with sanitize_exception_chain(), restore_recursion_limit():
            yield
    except RecursionError as error:
        raise SqlError(
            "The query nests too deeply. Split its longest expression or chain of CTEs."
        ) from error


def _list_conditions(queries: Iterable[LogicalPlan]) -> list[str]:
    """Return the SQL text of each condition of each `Filter` in `queries`."""
    conditions: list[str] = []
    for query in queries:
        for node in walk_post_order(query.root):
            if isinstance(node, Filter):
                conditions += map(to_sql, node.conditions)
    return conditions
