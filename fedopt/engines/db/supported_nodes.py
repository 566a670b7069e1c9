"""The allow list of the nodes that DuckDB runs on a stream, each with its description and its work."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from fedopt.engines import descriptions
from fedopt.engines.db import costs
from fedopt.plan.event_time import StreamKind
from fedopt.plan.nodes import (
    Aggregate,
    AsOfJoin,
    DecodeChangelog,
    Filter,
    Join,
    Node,
    Over,
    PassthroughQuery,
    Project,
    Rename,
    SessionWindow,
    Sort,
    Upsert,
    Window,
)


class SqlNodeSupport(NamedTuple):
    """How one type of node, for which the `Unparser` writes SQL, is described and costed."""

    describe: Callable[[Any], str]
    estimate_work: costs.NodeWorkEstimator
    is_supported: Callable[[Any], bool] = lambda _: True


def _describe_sort(node: Sort) -> str:
    """Return the EXPLAIN text `by <keys> limit <n>`, without its empty parts."""
    order = f"by {descriptions.format_expressions(column for column, _ in node.keys)}" if node.keys else ""
    return order if node.limit is None else f"{order} limit {node.limit}"


def _describe_passthrough(node: PassthroughQuery) -> str:
    """Return the EXPLAIN text `as written (<reason>)`, which says why `node` runs as the user's own SQL."""
    reasons = [node.reason]
    if node.is_incremental and any(child.time_attributes.kind is StreamKind.WINDOWS for child in node.inputs):
        reasons.append(str(node.lineage))
    return f"as written ({' '.join(reason.splitlines()[0] for reason in reasons).rstrip('.')})"


def _supports_upsert(node: Upsert) -> bool:
    """Return whether a MIG may run `node`: if its input is bounded, or the SPE cannot hash its keys."""
    # A MIG would keep every replaced row, so on a stream it is used only if the SPE cannot hash the key.
    return not (node.is_continuous and node.has_hashable_keys)


SUPPORTED_NODES: Mapping[type[Node], SqlNodeSupport] = {
    Filter: SqlNodeSupport(descriptions.describe_filter, costs.estimate_filter_work),
    Project: SqlNodeSupport(descriptions.describe_project, costs.estimate_project_work),
    Aggregate: SqlNodeSupport(descriptions.describe_aggregate, costs.estimate_aggregate_work),
    Join: SqlNodeSupport(descriptions.describe_join, costs.estimate_join_work),
    AsOfJoin: SqlNodeSupport(descriptions.describe_join, costs.estimate_sort_work),
    Over: SqlNodeSupport(descriptions.describe_over, costs.estimate_over_work),
    SessionWindow: SqlNodeSupport(descriptions.describe_session, costs.estimate_sort_work),
    Sort: SqlNodeSupport(_describe_sort, costs.estimate_generic_work),
    PassthroughQuery: SqlNodeSupport(_describe_passthrough, costs.estimate_generic_work),
    Window: SqlNodeSupport(lambda _: "rows", costs.estimate_generic_work),
    Rename: SqlNodeSupport(lambda _: "rows", costs.estimate_generic_work),
    Upsert: SqlNodeSupport(descriptions.describe_upsert, costs.estimate_generic_work, _supports_upsert),
    DecodeChangelog: SqlNodeSupport(
        descriptions.describe_changelog, costs.estimate_generic_work, lambda node: not node.is_continuous
    ),
}
