"""The nodes of a logical plan.

Most nodes forward all columns of their input and add new ones, so moving a node never invalidates a column
reference. The columns that an edge really carries are decided last, in `physical.stages`.
"""

from fedopt.plan.nodes.base import (
    Node,
    PartitionKeys,
    count_consumers,
    make_identity_mapping,
    map_nodes,
    transform_up,
    walk_post_order,
)
from fedopt.plan.nodes.changelog import Consolidate, DecodeChangelog, Upsert
from fedopt.plan.nodes.exchange import Exchange, ExchangePartition, Gather
from fedopt.plan.nodes.joins import AsOfJoin, BaseJoin, Join, JoinType, TimeBounds
from fedopt.plan.nodes.over import ASCENDING, Over, Sort, WindowFrame, WindowFunctionCall
from fedopt.plan.nodes.passthrough import PassthroughInput, PassthroughQuery
from fedopt.plan.nodes.relational import (
    Filter,
    Limit,
    Project,
    Rename,
    TableToStream,
    Union,
    add_filter,
    add_projection,
)
from fedopt.plan.nodes.roots import LogicalPlan, MultiQueryRoot
from fedopt.plan.nodes.scan import EventTime, Scan, collect_scans
from fedopt.plan.nodes.windows import Aggregate, BaseWindow, SessionWindow, Window, WindowBounds, ZonedWindow

__all__ = [
    "ASCENDING",
    "Aggregate",
    "AsOfJoin",
    "BaseJoin",
    "BaseWindow",
    "Consolidate",
    "DecodeChangelog",
    "EventTime",
    "Exchange",
    "ExchangePartition",
    "Filter",
    "Gather",
    "Join",
    "JoinType",
    "Limit",
    "LogicalPlan",
    "MultiQueryRoot",
    "Node",
    "Over",
    "PartitionKeys",
    "PassthroughInput",
    "PassthroughQuery",
    "Project",
    "Rename",
    "Scan",
    "SessionWindow",
    "Sort",
    "TableToStream",
    "TimeBounds",
    "Union",
    "Upsert",
    "Window",
    "WindowBounds",
    "WindowFrame",
    "WindowFunctionCall",
    "ZonedWindow",
    "add_filter",
    "add_projection",
    "collect_scans",
    "count_consumers",
    "make_identity_mapping",
    "map_nodes",
    "transform_up",
    "walk_post_order",
]
