"""`optimize_workload()`: plans batch queries that share the links between sites."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import pyarrow as pa

from fedopt.api.distributed_planner import BatchTarget, SitePlanner
from fedopt.api.options import parse_planner_options
from fedopt.api.plan_request import PlanRequest
from fedopt.api.udf import Functions
from fedopt.cluster.batch.workload import BatchQuery, ScheduledWorkload, schedule_workload
from fedopt.cluster.deployment import parse_cluster_options
from fedopt.cluster.topology import SitesArgument
from fedopt.costs.profile import ProfileSource
from fedopt.errors import Error, OptionError, UnsupportedError
from fedopt.explain.batch_schedule import ScheduleExplanation
from fedopt.optimizer.input_partitions import convert_streams_to_tables
from fedopt.optimizer.planner import wrap_planning_errors
from fedopt.optimizer.statistics.declared import parse_non_negative
from fedopt.runtime.sink_writer import build_result_batch, build_result_schema
from fedopt.sql.parameters import Parameters

MAX_QUERIES = 200


class Workload(ScheduleExplanation):
    """Batch queries over sites with one schedule. `fedopt.optimize_workload()` creates it."""

    def __init__(self, workload: ScheduledWorkload) -> None:
        super().__init__(workload.schedule, workload.network)
        self._workload = workload

    def execute(self) -> dict[str, pa.Table]:
        """Run the queries, none before its arrival time, and return their results by name."""
        results = self._workload.create_executor().run().results
        tables = {}
        for name, batch_query in self._workload.queries.items():
            schema = build_result_schema(batch_query.query)
            batches = [build_result_batch(batch_query.query, schema, batch) for batch in results[name]]
            tables[name] = pa.Table.from_batches(batches, schema)
        return tables

    def analyze(self) -> ScheduleExplanation:
        """Run the queries without writing anything, and return the measurements beside the predictions."""
        return BatchTarget(self._workload).analyze()


def optimize_workload(
    queries: Mapping[str, str] | Sequence[str],
    inputs: Mapping[str, object] | None = None,
    *,
    sites: SitesArgument | None = None,
    cluster: object = None,
    arrivals: Mapping[str, float] | None = None,
    fairness: float = 0,
    k: int | None = None,
    siting: str = "auto",
    params: Parameters | None = None,
    functions: Functions | None = None,
    statistics: Mapping[str, Mapping[str, object]] | None = None,
    costs: ProfileSource | None = None,
    workers: int | None = None,
    memory_limit: int | str | None = None,
) -> Workload:
    """Choose the plans of some batch queries and the times of their transfers, for the lowest mean duration.

    The arguments that are not described here are those of `optimize()`.

    Args:
        queries: The SQL of each query, by name. Those of a list are named `query_1` and so on.
        arrivals: The second at which each query is submitted, by name. By default, 0.
        fairness: From 0, which runs the shortest query first, to 1, which runs the most delayed one first.
        k: How many of the shortest queries may take any free link. By default, the best number is searched.
    """
    named_queries = _parse_queries(queries)
    arrival_times = _parse_arrivals(arrivals, named_queries)
    if k is not None and (type(k) is not int or k < 1):
        raise OptionError(f"k must be a whole number from 1 up, not {k!r}.")
    fairness = parse_non_negative("fairness", fairness, 1)
    options = parse_planner_options(
        functions=functions, statistics=statistics, costs=costs, workers=workers, memory_limit=memory_limit
    )
    cluster_options = parse_cluster_options(
        sites, cluster, siting, local_worker_threads=options.batch_config.workers
    )
    request = PlanRequest(
        sql="", params=params, inputs=inputs, options=options, cluster_options=cluster_options
    )
    batch_queries = {}
    with cluster_options.discover_resources(options) as resources:
        for name, sql in named_queries.items():
            try:
                with wrap_planning_errors(sql):
                    site_planner = SitePlanner(replace(request, sql=sql), cluster_options, resources)
                    batch_queries[name] = _plan_query(site_planner, sql, params, arrival_times.get(name, 0))
            except Error as error:
                error.args = (f"{name}: {error}",)
                raise
    return Workload(
        schedule_workload(batch_queries, resources.network, is_joint=siting == "auto", fairness=fairness, k=k)
    )


def _parse_queries(queries: Mapping[str, str] | Sequence[str]) -> Mapping[str, str]:
    """Return the SQL of `queries` by name, naming a list's items `query_1`, `query_2`, ...

    Raises `OptionError` unless `queries` is a list or a dict of 1 to `MAX_QUERIES` items.
    """
    is_collection = isinstance(queries, Mapping | Sequence) and not isinstance(queries, str)
    if not is_collection or not 0 < len(queries) <= MAX_QUERIES:
        raise OptionError(f"queries takes a list or a dict of 1 to {MAX_QUERIES} SQL strings.")
    if isinstance(queries, Mapping):
        return queries
    return {f"query_{number}": sql for number, sql in enumerate(queries, 1)}


def _parse_arrivals(arrivals: Mapping[str, float] | None, queries: Mapping[str, str]) -> dict[str, float]:
    """Return `arrivals` in seconds by query name, or an empty dict for None.

    Raises `OptionError` for a name that is not in `queries`, or a time that is not a non-negative number.
    """
    arrivals = arrivals or {}
    if not isinstance(arrivals, Mapping) or not arrivals.keys() <= queries.keys():
        raise OptionError(f"arrivals takes a dict of seconds by the names of queries, not {arrivals!r}.")
    return {name: parse_non_negative(f"The arrival of {name}", seconds) for name, seconds in arrivals.items()}


def _plan_query(
    site_planner: SitePlanner, sql: str, params: Parameters | None, arrival_time: float
) -> BatchQuery:
    """Bind `sql` and plan it as a batch query over the sites, arriving at `arrival_time` seconds.

    Raises `UnsupportedError` if it has `INSERT INTO` or cannot be converted to a query over tables.
    """
    bound = site_planner.planner.bind(sql, params)
    query = convert_streams_to_tables(bound.query)
    if not query.root.is_table or bound.destination:
        raise UnsupportedError("A workload takes only queries over tables, without streams or INSERT INTO.")
    return site_planner.plan_batch_query(query, site_planner.planner.create_estimator(), arrival_time)
