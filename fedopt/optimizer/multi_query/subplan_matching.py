"""Matches the subplans of different queries that emit the same rows and fail on the same rows."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import NamedTuple, override

from fedopt.common.duckdb_connection import DEFAULT_CONTEXT, SessionContext
from fedopt.engines.base import Engine
from fedopt.optimizer.rules.common_subplans import (
    SharedNode,
    SubplanMatch,
    SubplanMatcher,
    canonicalize_expression,
)
from fedopt.plan.event_time import WindowSpec
from fedopt.plan.expressions import (
    Call,
    Column,
    Expression,
    is_volatile,
    make_constant,
    substitute_expressions,
)
from fedopt.plan.fallibility import can_fail
from fedopt.plan.nodes import (
    Aggregate,
    EventTime,
    Filter,
    Join,
    JoinType,
    MultiQueryRoot,
    Node,
    Project,
    Rename,
    Scan,
)
from fedopt.plan.nodes.scan import TimeGranularity

_MAX_SAFE_SUM_PRECISION = 20
"""A sum has 128 bits, which decimals of at most this many digits cannot fill in practice."""


class ScanDropPolicy(NamedTuple):
    """Which of its source's rows a scan may drop."""

    drops_late_rows: bool
    drops_bad_rows: bool


class CrossQueryMatcher(SubplanMatcher):
    """A `SubplanMatcher` for several queries, under which no query sees another's dropped rows or errors."""

    def __init__(self, get_drop_policy: Callable[[Scan], ScanDropPolicy], stream_engine: Engine) -> None:
        super().__init__()
        self._get_drop_policy = get_drop_policy
        self._stream_engine = stream_engine
        self._context = DEFAULT_CONTEXT
        self._slice_inputs: set[Node] = set()
        """The nodes whose output a slice aggregate reads through its window."""

    def match_query(self, root: Node, context: SessionContext) -> SubplanMatch:
        """Match the plan at `root` in the session `context`, which also applies to later calls of `match`.

        Queries with different contexts share nothing.
        """
        self._context = context
        return self.match(root)

    @override
    def _match_node(self, node: Node) -> SubplanMatch:
        """Match `node` like the base class, except for the nodes that need other rules across queries.

        Renames are transparent, filters are matched one condition at a time, and scans and lookup joins have
        their own keys.
        """
        match node:
            case MultiQueryRoot():
                for root, context in zip(node.inputs, node.contexts, strict=True):
                    self.match_query(root, context)
            case Scan():
                return self._match_scan_across_queries(node)
            case Rename():
                shared, mapping = self.match(node.input)
                return SubplanMatch(shared, {new: mapping[old] for new, old in node.column_mapping.items()})
            case Filter() if len(node.conditions) > 1:
                return self.match(split_filter(node))
            case Aggregate(role="slice"):
                self._slice_inputs.add(node.input.input)
            case Join() if (
                node.is_lookup and not node.is_table and not any(map(is_volatile, node.conditions))
            ):
                return self._match_lookup_join(node)
        return super()._match_node(node)

    @override
    def _select_identifying_values(
        self, node: Project | Aggregate, values: tuple[Expression, ...]
    ) -> tuple[Expression, ...]:
        """Return the computed `values` that another query's node must share to be merged with `node`.

        These are all of `values`, with two exceptions. A slice aggregate must share only the sums that can
        overflow. A projection below one must share nothing if its values are infallible and the SPE evaluates
        them.
        """
        # A value that can fail, or that is slow, must not be computed for a query that does not need it.
        if isinstance(node, Aggregate):
            return tuple(filter(_can_overflow, values)) if node.role == "slice" else values
        is_mergeable = node in self._slice_inputs and all(
            not can_fail(value) and self._stream_engine.can_evaluate(value) for value in values
        )
        return () if is_mergeable else values

    def _match_scan_across_queries(self, scan: Scan) -> SubplanMatch:
        """Match `scan` with the scans of the same source that drop exactly the same rows."""
        policy = self._get_drop_policy(scan)
        if not policy.drops_bad_rows:
            # The runtime decides for each query whether a bad time stops it, so the scan forwards every row.
            event_times = {
                column: replace(time, guard=make_constant("false"))
                for column, time in scan.event_times.items()
            }
            scan = replace(scan, event_times=event_times)
        value_keys: dict[Column, Hashable] = dict(scan.fields)
        if scan.offset_column:
            value_keys[scan.offset_column] = None

        def make_time_key(time: EventTime) -> Hashable:
            """Return a key that is equal for event times with the same value that drop the same rows."""
            guard = canonicalize_expression(time.guard, value_keys) if time.guard else None
            lateness = (
                (time.delay, frozenset(map(_make_window_ends_key, time.windows)))
                if policy.drops_late_rows
                else None
            )
            return canonicalize_expression(time.value, value_keys), guard, time.is_optional, lateness

        key = (
            scan.source.lower(),
            scan.is_stream,
            scan.is_continuous_source,
            scan.checks_digest,
            self._context,
            frozenset(map(make_time_key, scan.event_times.values())),
            frozenset(scan.fields.values()) if policy.drops_bad_rows else None,  # Any field can be bad.
        )
        return self._match_scan(scan, key)

    def _match_lookup_join(self, join: Join) -> SubplanMatch:
        """Match a lookup join, whichever columns of the stream and of the table each query uses.

        The stream's shared columns are forwarded. The table's are renamed, since it may be joined twice.
        """
        stream, stream_mapping = self.match(join.inputs[0])
        table, table_mapping = self.match(join.inputs[1])
        value_keys: dict[Column, Hashable] = dict(stream_mapping)
        value_keys |= {column: ("table", shared_column) for column, shared_column in table_mapping.items()}
        key = (
            Join,
            join.join_type,
            frozenset((stream_mapping[left], table_mapping[right]) for left, right in join.keys),
            tuple(canonicalize_expression(condition, value_keys) for condition in join.conditions),
            stream,
            table,
        )
        if key not in self._shared_nodes:
            self._shared_nodes[key] = SharedNode(join, (stream, SharedNode(Rename((), {}), (table,))))
        shared = self._shared_nodes[key]
        mapping = dict(stream_mapping)
        for column, table_column in table_mapping.items():
            mapping[column] = shared.intern_column(table_column, column)
        renamed_columns = {new: old for old, new in shared.columns.items() if isinstance(old, Column)}
        shared.inputs[1].set_template(Rename((), renamed_columns))
        keys = tuple((mapping[left], mapping[right]) for left, right in join.keys)
        conditions = tuple(substitute_expressions(condition, mapping) for condition in join.conditions)
        shared.set_template(replace(join, keys=keys, conditions=conditions))
        return SubplanMatch(
            shared, stream_mapping if join.join_type in (JoinType.SEMI, JoinType.ANTI) else mapping
        )


def split_filter(node: Filter) -> Node:
    """Return a chain of filters with one condition of `node` each, so that queries can share a prefix."""
    chain = node.input
    for condition in node.conditions:
        chain = Filter((chain,), (condition,))
    return chain


def _make_window_ends_key(windows: TimeGranularity) -> Hashable:
    """Return a key for the ends of `windows`. A watermark is rounded down to one, so they decide lateness."""
    return (windows.slide, windows.floor_to_end(0)) if isinstance(windows, WindowSpec) else windows


def _can_overflow(aggregate: Expression) -> bool:
    """Return whether `aggregate` is a sum of decimals with over `_MAX_SAFE_SUM_PRECISION` digits."""
    assert isinstance(aggregate, Call)
    return aggregate.name == "sum" and any(
        argument.type.is_decimal and argument.type.arrow.precision > _MAX_SAFE_SUM_PRECISION
        for argument in aggregate.arguments
    )
