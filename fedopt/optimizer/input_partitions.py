"""Plans for inputs that are partitioned over sites. For local inputs, nothing here has any effect."""

from collections.abc import Mapping
from dataclasses import replace

from fedopt.catalog.catalog import Catalog
from fedopt.catalog.entries import InputPartition
from fedopt.catalog.identifiers import normalize_keys, to_identifier
from fedopt.errors import InputError
from fedopt.optimizer.statistics.cardinality import CardinalityEstimator
from fedopt.optimizer.statistics.declared import DeclaredStatistics
from fedopt.plan.expressions import Column, Constant, collect_columns
from fedopt.plan.nodes import (
    Gather,
    Limit,
    LogicalPlan,
    Node,
    Scan,
    add_projection,
    map_nodes,
    walk_post_order,
)
from fedopt.plan.types import from_field

_OFFSETS_PER_PARTITION = 1 << 48
"""Each partition has its own range of `_offset`, which orders the rows as if they were concatenated."""


def expand_partitioned_scans(plan: LogicalPlan, catalog: Catalog) -> LogicalPlan:
    """Replace each scan of a partitioned input with a `Gather` over one scan per partition.

    If the plan has a `Limit`, its streams become tables where that is possible for all of them, so that the
    selected rows are deterministic.
    """
    if all(len(entry.partitions) < 2 for entry in catalog.entries):
        return plan

    def expand_scan(node: Node) -> Node:
        partitions = catalog.get_entry(node.source).partitions if isinstance(node, Scan) else ()
        if not isinstance(node, Scan) or len(partitions) < 2:
            return node
        scans = (_scan_partition(node, partition, index) for index, partition in enumerate(partitions))
        return Gather(tuple(scans))

    plan = replace(plan, root=map_nodes(plan.root, expand_scan))
    node_types = {type(node) for node in walk_post_order(plan.root)}
    if {Limit, Gather} <= node_types:
        # As streams, the partitions would race for the first rows.
        table_plan = convert_streams_to_tables(plan)
        if table_plan.root.is_table:
            return table_plan
    return plan


def convert_streams_to_tables(plan: LogicalPlan) -> LogicalPlan:
    """Return `plan` with each bounded input that has no event time scanned as a table.

    The binder streams those inputs for row-wise queries.
    """

    def convert_scan(node: Node) -> Node:
        if isinstance(node, Scan) and not node.event_times and not node.is_continuous_source:
            return replace(node, is_stream=False)
        return node

    return replace(plan, root=map_nodes(plan.root, convert_scan))


def add_partition_statistics(
    statistics: Mapping[str, DeclaredStatistics], catalog: Catalog
) -> dict[str, DeclaredStatistics]:
    """Return `statistics` with an entry for each partition in `catalog`.

    A partition inherits the statistics of its input and an equal share of its rows, unless the sites file
    declares its size.
    """
    input_statistics = normalize_keys(statistics)
    all_statistics = dict(statistics)
    for entry in catalog.entries:
        declared = input_statistics.get(to_identifier(entry.name), DeclaredStatistics())
        partition_count = len(entry.partitions)
        for partition in entry.partitions:
            row_count = partition.row_count
            if not row_count and partition.byte_count:
                columns = [
                    Column(field.name, from_field(field)) for field in entry.descriptor.declared_schema
                ]
                row_bytes = CardinalityEstimator({}, {}, {}).estimate_row_bytes(columns)
                row_count = partition.byte_count / (row_bytes or 1)
            all_statistics[partition.name] = replace(
                declared,
                rows=row_count or _divide_optional(declared.rows, partition_count),
                rows_per_second=_divide_optional(declared.rows_per_second, partition_count),
            )
    return all_statistics


def _divide_optional(value: float | None, divisor: int) -> float | None:
    return None if value is None else value / divisor


def _scan_partition(scan: Scan, partition: InputPartition, index: int) -> Node:
    """Return `scan` restricted to `partition`, which has this `index` among the partitions of its input.

    Columns that `partition` lacks are NULL. Raises `InputError` if an event time needs one of those.
    """
    source = partition.source
    missing_columns = [
        column for column, name in scan.fields.items() if source and name not in source.schema.names
    ]
    time_columns = collect_columns(*(time.value for time in scan.event_times.values()))
    for column in missing_columns:
        if column in time_columns:
            raise InputError(f"{partition.name} has no column {column.name}, which is its event time.")
    partition_scan = replace(
        scan,
        source=partition.name,
        fields={column: name for column, name in scan.fields.items() if column not in missing_columns},
        first_offset=index * _OFFSETS_PER_PARTITION,
    )
    nulls = {column: Constant(column.type.build_cast_sql("NULL"), column.type) for column in missing_columns}
    return add_projection(partition_scan, nulls)
