"""Runs queries only to measure them, for `EXPLAIN ANALYZE` and calibration. It writes no rows."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from fedopt.connectors import Source
from fedopt.plan.nodes import LogicalPlan
from fedopt.runtime.backend import BackendFactory
from fedopt.runtime.dataflow import Dataflow
from fedopt.runtime.executor import Executor
from fedopt.runtime.metrics.stats import Stats
from fedopt.runtime.planning import FixedPlanner
from fedopt.runtime.query_execution import QueryExecution


def measure_queries(
    queries: Mapping[str, LogicalPlan], dataflow: Dataflow, create_backend: BackendFactory | None = None
) -> Stats:
    """Run `queries`, by name, on `dataflow`, discard their results, and return their merged statistics.

    Raises the error of a failed query. Every CPU second of the process is attributed to an operator, so the
    process should do nothing else. Without `create_backend`, the queries run in this process.
    """
    sources = {name: discard_rejects(source) for name, source in dataflow.sources.items()}
    dataflow = replace(dataflow, sources=sources).with_config(is_profiling=True)
    executor = Executor(dataflow.config, FixedPlanner(dataflow), create_backend=create_backend)
    executions = [QueryExecution(name, query) for name, query in queries.items()]
    executor.add_queries(*executions)
    for _ in executor.run():
        pass
    for execution in executions:
        if execution.error:
            raise execution.error
    return Stats.merge([execution.stats for execution in executions])


def discard_rejects(source: Source) -> Source:
    """Return `source`, or a copy that still skips its bad rows but writes them to no rejects file."""
    if not source.options.is_lenient:
        return source
    return source.with_options(replace(source.options, rejects_path=Path(os.devnull)))
