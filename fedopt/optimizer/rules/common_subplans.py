"""Common subplan elimination: finds the subplans that a query computes more than once, and shares them.

Two uses of a CTE, or two aggregates over the same rows, come from the binder with distinct columns. From the
leaves up, each node is rewritten in the columns of the first node that is equivalent to it.
"""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from fedopt.plan.expressions import Call, Column, Expression, is_volatile, substitute_expressions
from fedopt.plan.nodes import (
    Aggregate,
    Filter,
    Join,
    LogicalPlan,
    Node,
    Project,
    Rename,
    Scan,
    Sort,
    Window,
    make_identity_mapping,
)


class SharedNode:
    """The one node that replaces a set of equivalent nodes. Each of them may add columns to it."""

    def __init__(self, template: Node, inputs: tuple[SharedNode, ...]) -> None:
        self.template = template
        """The node in terms of the shared columns. Its inputs are replaced by `inputs` at the end."""
        self.inputs = inputs
        self.columns: dict[Hashable, Column] = {}
        """The columns that this node adds, by a key that identifies their value."""

    def intern_column(self, value_key: Hashable, original: Column) -> Column:
        """Return this node's output column for the value that `value_key` identifies.

        The first call for a key creates the column, with the name and type of `original`.
        """
        return self.columns.setdefault(value_key, Column(original.name, original.type))

    def adopt_columns(self, columns: Mapping[Hashable, Column]) -> None:
        """Register existing `columns` as this node's outputs, by the key that identifies each one's value.

        `intern_column` then returns them instead of creating new ones.
        """
        self.columns.update(columns)

    def set_template(self, template: Node) -> None:
        """Set the logical node that will replace all the equivalent nodes, in terms of the shared columns."""
        self.template = template


class SubplanMatch(NamedTuple):
    """The shared node that replaces one node of the original plan."""

    shared_node: SharedNode
    column_mapping: Mapping[Column, Column]
    """The shared column for each column of the original node."""


def eliminate_common_subplans(plan: LogicalPlan, matcher: SubplanMatcher | None = None) -> LogicalPlan:
    """Replace the subplans that `matcher` finds equivalent by one subplan with several consumers.

    Before                                After
      Join                                  Join
        Filter: v > 0                         Rename
          Scan: t                               @1 Filter: v > 0
        Filter: v > 0                             Scan: t
          Scan: t                             Rename
                                                -> @1
    """
    shared_root, column_mapping = (matcher or SubplanMatcher()).match(plan.root)
    built_nodes: dict[SharedNode, Node] = {}

    def build_node(shared: SharedNode) -> Node:
        if shared not in built_nodes:
            built_nodes[shared] = replace(shared.template, inputs=tuple(map(build_node, shared.inputs)))
        return built_nodes[shared]

    outputs = tuple((name, column_mapping[column]) for name, column in plan.outputs)
    return replace(plan, root=build_node(shared_root), outputs=outputs)


class SubplanMatcher:
    """Assigns equivalent nodes of one query to the same `SharedNode`, by hash consing."""

    def __init__(self) -> None:
        self._shared_nodes: dict[object, SharedNode] = {}
        self._matches: dict[Node, SubplanMatch] = {}

    def match(self, node: Node) -> SubplanMatch:
        """Return the shared node for `node` and the mapping to its columns, registering the whole subplan.

        Equivalent nodes get the same shared node, to which each adds its columns. Results are cached.
        """
        if node not in self._matches:
            self._matches[node] = self._match_node(node)
        return self._matches[node]

    def _match_node(self, node: Node) -> SubplanMatch:
        """Compute the result of `match` by the type of `node`, without the cache.

        Scans, filters, projections, aggregates, windows and deterministic joins can be shared. Any other node
        gets a shared node of its own.
        """
        match node:
            case Scan():
                return self._match_scan(node, node.source)
            case Filter():
                return self._match_filter(node)
            case Project():
                return self._match_project(node)
            case Aggregate():
                return self._match_aggregate(node)
            case Window():
                return self._match_window(node)
            case Sort():
                shared_input, mapping = self.match(node.input)
                keys = tuple((mapping[column], direction) for column, direction in node.keys)
                return SubplanMatch(SharedNode(replace(node, keys=keys), (shared_input,)), mapping)
            case Join() if not any(map(is_volatile, node.conditions)):
                return self._match_join(node)
        return SubplanMatch(
            SharedNode(node, tuple(map(self._restore_columns, node.inputs))),
            make_identity_mapping(node.columns),
        )

    def _select_identifying_values(
        self, node: Project | Aggregate, values: tuple[Expression, ...]
    ) -> tuple[Expression, ...]:
        """Return those of the computed `values` that another node must have too, to be merged with `node`."""
        # All slices of the same rows are merged. Other aggregates may be best placed in different engines.
        return () if isinstance(node, Aggregate) and node.role == "slice" else values

    def _intern_node(self, key: Hashable, template: Node, *inputs: SharedNode) -> SharedNode:
        """Return the shared node for all nodes with the type of `template`, this `key` and these `inputs`.

        `key` has whatever else must be equal for nodes to be equivalent. The first call creates the shared
        node from `template`.
        """
        return self._shared_nodes.setdefault((type(template), key, inputs), SharedNode(template, inputs))

    def _match_scan(self, scan: Scan, key: Hashable) -> SubplanMatch:
        """Match `scan` with the scans that have an equal `key`, which identifies the rows that they read.

        The fields and event times of `scan` are added to their shared scan.
        """
        shared = self._intern_node(key, scan)
        assert isinstance(shared.template, Scan)
        # The value key of a field is its name, of the offset None, and of a computed time its expression.
        mapping = {column: shared.intern_column(name, column) for column, name in scan.fields.items()}
        if scan.offset_column:
            mapping[scan.offset_column] = shared.intern_column(None, scan.offset_column)
        event_times = {} if shared.template is scan else dict(shared.template.event_times)
        for column, time in scan.event_times.items():
            value = substitute_expressions(time.value, mapping)
            shared_column = value if isinstance(value, Column) else shared.intern_column(value, column)
            mapping[column] = shared_column
            guard = substitute_expressions(time.guard, mapping) if time.guard else None
            event_times[shared_column] = replace(time, value=value, guard=guard).merge(
                event_times.get(shared_column)
            )
        fields = {column: name for name, column in shared.columns.items() if isinstance(name, str)}
        shared.set_template(
            replace(scan, fields=fields, offset_column=shared.columns.get(None), event_times=event_times)
        )
        return SubplanMatch(shared, mapping)

    def _match_filter(self, node: Filter) -> SubplanMatch:
        """Match `node` with the filters that have the same input and conditions, unless one is volatile."""
        shared_input, mapping = self.match(node.input)
        conditions = _substitute_all(node.conditions, mapping)
        key = _make_value_key(node, conditions)
        return SubplanMatch(
            self._intern_node(key, replace(node, conditions=conditions), shared_input), mapping
        )

    def _match_window(self, node: Window) -> SubplanMatch:
        """Match `node` with the windows that have the same input, time column and window specification."""
        shared_input, mapping = self.match(node.input)
        time = mapping[node.time]
        shared = self._intern_node((time, node.windows), replace(node, time=time), shared_input)
        assert isinstance(shared.template, Window)
        return SubplanMatch(
            shared, {**mapping, **dict(zip(node.bounds, shared.template.bounds, strict=True))}
        )

    def _match_project(self, node: Project) -> SubplanMatch:
        """Match `node` by its input and identifying values, and add its columns to the shared node."""
        shared_input, mapping = self.match(node.input)
        values = _substitute_all(node.computed.values(), mapping)
        key = _make_value_key(node, self._select_identifying_values(node, values))
        shared = self._intern_node(key, replace(node, computed={}), shared_input)
        return SubplanMatch(shared, {**mapping, **_add_computed_columns(shared, node.computed, values)})

    def _match_aggregate(self, node: Aggregate) -> SubplanMatch:
        """Match `node` by input, keys, role and identifying values, and add its calls to the shared node."""
        shared_input, mapping = self.match(node.input)
        values = _substitute_all(node.computed.values(), mapping)
        key_mapping = {key: mapping[key] for key in node.keys}
        group_keys = tuple(dict.fromkeys(key_mapping.values()))
        value_key = _make_value_key(node, self._select_identifying_values(node, values))
        key = (frozenset(group_keys), node.role, value_key)
        shared = self._intern_node(key, replace(node, keys=group_keys, computed={}), shared_input)
        return SubplanMatch(shared, {**key_mapping, **_add_computed_columns(shared, node.computed, values)})

    def _match_join(self, join: Join) -> SubplanMatch:
        """Match `join` with the joins that have the same type, inputs, keys, conditions and output columns.

        Its two inputs may be one shared node, so each is renamed to its original columns.
        """
        input_matches = [self.match(child) for child in join.inputs]
        value_keys: dict[Column, Hashable] = {}
        for input_index, input_match in enumerate(input_matches):
            for column, shared_column in input_match.column_mapping.items():
                value_keys[column] = (input_index, shared_column)
        key = (
            join.join_type,
            frozenset((value_keys[left], value_keys[right]) for left, right in join.keys),
            tuple(canonicalize_expression(condition, value_keys) for condition in join.conditions),
            frozenset(value_keys[column] for column in join.columns),
            *(input_match.shared_node for input_match in input_matches),
        )
        if key not in self._shared_nodes:
            self._shared_nodes[key] = SharedNode(join, tuple(map(self._restore_columns, join.inputs)))
            self._shared_nodes[key].adopt_columns({value_keys[column]: column for column in join.columns})
        shared = self._shared_nodes[key]
        return SubplanMatch(shared, {column: shared.columns[value_keys[column]] for column in join.columns})

    def _restore_columns(self, node: Node) -> SharedNode:
        """Return the shared form of `node`, renamed back to the original columns of `node`."""
        shared, mapping = self.match(node)
        if isinstance(node, Window):  # A window must stay directly below its consumer.
            return SharedNode(node, (self._restore_columns(node.input),))
        is_unchanged = all(column is shared_column for column, shared_column in mapping.items())
        return shared if is_unchanged else SharedNode(Rename((), mapping), (shared,))


def canonicalize_expression(expression: Expression, value_keys: Mapping[Column, Hashable]) -> Hashable:
    """Return a value that is equal for expressions that differ only in columns with equal `value_keys`."""
    if isinstance(expression, Column):
        return value_keys[expression]
    if isinstance(expression, Call):
        arguments = tuple(canonicalize_expression(argument, value_keys) for argument in expression.arguments)
        return expression.syntax, arguments
    return expression


def _substitute_all(
    expressions: Iterable[Expression], mapping: Mapping[Column, Column]
) -> tuple[Expression, ...]:
    return tuple(substitute_expressions(expression, mapping) for expression in expressions)


def _make_value_key(node: Node, values: tuple[Expression, ...]) -> Hashable:
    """Return `values` as a key, or the unique `node` if one is volatile, since no two evaluations agree."""
    return node if any(map(is_volatile, values)) else values


def _add_computed_columns(
    shared: SharedNode, columns: Iterable[Column], values: Iterable[Expression]
) -> dict[Column, Column]:
    """Add `values` to the columns that `shared` computes, and return the shared column for each of `columns`.

    `values` has the expression of each of `columns`. Equal expressions share a column unless they are
    volatile.
    """
    assert isinstance(shared.template, Project | Aggregate)
    computed = dict(shared.template.computed)
    mapping = {}
    for column, value in zip(columns, values, strict=True):
        mapping[column] = shared.intern_column(column if is_volatile(value) else value, column)
        computed[mapping[column]] = value
    shared.set_template(replace(shared.template, computed=computed))
    return mapping
