"""`optimize()`: from SQL text to a plan."""

import os
from collections.abc import Mapping

import duckdb

from fedopt.api.compiled_query import compile_query
from fedopt.api.options import parse_planner_options
from fedopt.api.plan import Plan
from fedopt.api.plan_request import PlanRequest
from fedopt.api.udf import Functions
from fedopt.costs.profile import ProfileSource
from fedopt.errors import sanitize_exception_chain
from fedopt.sql.parameters import Parameters


def optimize(
    sql: str,
    inputs: Mapping[str, object] | None = None,
    *,
    params: Parameters | None = None,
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
    sites: Mapping[str, object] | str | os.PathLike[str] | None = None,
    cluster: object = None,
    siting: str = "auto",
) -> Plan:
    """Choose a join order for a continuous query, and an engine for each of its operators.

    Args:
        sql: Any declarations of tables, views and macros, then one query or `INSERT INTO`.
        inputs: The data of each table: a path or glob, an Arrow, pandas or Polars table, or an iterable of
            dicts or record batches.
        params: A dict of the values of `$name`, or a list of those of `$1` and `?`.
        functions: Python UDFs for the SQL to call, typed by their annotations.
        database: A DuckDB file or connection, whose tables, views and macros the SQL may use.
        changes: Whether to return a changelog, with a `_diff` column, that follows bounded input too.
        rates: Rows per second, by input. Without them, bounded input is planned for the highest throughput.
        placement: `auto`, `spe`, `db`, or a dict that assigns an engine to some operators by name.
        join_order: `auto`, or `written` to keep the order in the query.
        routing: `auto`, `fixed` for no eddy, or an eddy's policy: `rank`, `naive`, `lottery` or `windowed`.
        parts: `auto`, or the parallelism of every stateful operator.
        statistics: Statistics by input, which replace those from its sample.
        costs: A profile from `calibrate()`, its path, or a dict of unit costs.
        workers: The maximum number of cores to use, including DuckDB's. By default, all.
        latency: The target for the seconds from a live row's arrival to its results.
        batch_rows: The maximum number of rows in a source's batch. By default, it depends on the query.
        memory_limit: Bytes, or text such as `2GB`. By default, most of the machine's memory.
        jit_cost: The seconds charged for loading the SPE's compiled kernels. A query over bounded input
            leaves its joins and aggregates to DuckDB if it is predicted to lose less. By default, 0.025.
        sites: A TOML file, or a dict, of the sites that hold the inputs and the links between them.
        cluster: The address of a Dask scheduler, or a Dask client, to run on.
        siting: `auto`, or for comparison a strategy that knows less of the network.
    """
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
    cluster_options = None
    if sites is not None or cluster is not None or siting != "auto":
        from fedopt.cluster.deployment import parse_cluster_options  # The cluster package is slow to import.

        with sanitize_exception_chain():
            cluster_options = parse_cluster_options(
                sites, cluster, siting, local_worker_threads=options.batch_config.workers
            )
    request = PlanRequest(
        sql=sql,
        params=params,
        inputs=inputs,
        options=options,
        database=database,
        changes=bool(changes),
        cluster_options=cluster_options,
    )
    return Plan(compile_query(request))
