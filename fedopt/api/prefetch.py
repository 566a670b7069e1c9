"""Evaluates a query over bounded inputs while another one is being bound, for the columns of a `PIVOT`."""

from collections.abc import Iterable
from dataclasses import replace

import pyarrow as pa

from fedopt.catalog.catalog import Catalog
from fedopt.execution.batch import Batch
from fedopt.execution.batch_config import BatchConfig
from fedopt.optimizer.rules.prune_columns import prune_columns
from fedopt.optimizer.rules.push_down_filter import push_down_filters
from fedopt.plan.nodes import (
    LogicalPlan,
    Node,
    Scan,
    ZonedWindow,
    add_projection,
    collect_scans,
    map_nodes,
    walk_post_order,
)
from fedopt.plan.physical.fragments import EngineId, Fragment
from fedopt.plan.physical.stages import Stage
from fedopt.runtime.memory_tracker import MemoryTracker
from fedopt.runtime.metrics.stats import InputStats, OperatorStats
from fedopt.runtime.sources.pushdown import ScanPushdown
from fedopt.runtime.sources.rejected_rows import read_table
from fedopt.runtime.table_loader import evaluate_table_fragment


def evaluate_first_column(catalog: Catalog, config: BatchConfig, query: LogicalPlan) -> pa.Array | None:
    """Run `query` in DuckDB over its whole inputs, and return the values of its first output column.

    Return None if `query` has a `ZonedWindow`, or if an input is at a site, has no data, is unbounded, is
    refreshed or can be read only once.
    """
    if catalog.is_distributed:
        return None
    sources = {}
    for scan in collect_scans(query.root):
        source = catalog.get_source(scan.source)
        if (
            not source
            or not source.is_repeatable
            or source.options.refresh_seconds
            or catalog.is_unbounded(scan.source)
        ):
            return None
        sources[scan.source] = source
    if any(isinstance(node, ZonedWindow) for node in walk_post_order(query.root)):
        return None  # DuckDB cannot compute these.

    root = prune_columns(
        replace(query, root=push_down_filters(map_nodes(query.root, _convert_to_table)))
    ).root
    pushdown = ScanPushdown([root])

    def read_scan(scan: Scan) -> Iterable[Batch]:
        # With `total_rows` set, this pass writes no rejects.
        return read_table(scan, sources[scan.source], InputStats(total_rows=0), pushdown=pushdown)

    _, column = query.outputs[0]
    fragment = Fragment(EngineId.DB, Stage("pivot", root, (), (column,)), context=query.context)
    memory_tracker = MemoryTracker(config.memory_limit, is_profiling=False)
    batches = evaluate_table_fragment(fragment, read_scan, config, OperatorStats(), memory_tracker)
    return Batch.concat(batches or [Batch.create_empty([column])]).get_array(column)


def _convert_to_table(node: Node) -> Node:
    """Return a `Scan` as a table scan that projects its computed event times, and other nodes unchanged."""
    if not isinstance(node, Scan):
        return node
    times = {column: time.value for column, time in node.event_times.items() if column not in node.fields}
    return add_projection(replace(node, event_times={}, is_stream=False, is_continuous_source=False), times)
