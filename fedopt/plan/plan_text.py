"""Formats a logical plan as text, with one node per line and each input indented below its consumer.

    Output: k, total := "sum(v)"
    Aggregate [window]: keys=(k, window_end) computed=("sum(v)" := sum(v))
      Window [window]: tumble 1 min on ts
        Scan: events stream fields=(ts, k, v) event_times=(ts)

Distinct columns of one name are numbered: `k`, `k#2`. A subplan with several consumers is labelled `@1`
where it first appears, and is `-> @1` elsewhere. A stateful node has its state scope in brackets.
"""

from collections import Counter
from collections.abc import Iterable, Mapping

from fedopt.common.duckdb_connection import quote_name
from fedopt.plan import nodes
from fedopt.plan.event_time import StateScope
from fedopt.plan.expressions import Column, Expression, fill_syntax, to_sql
from fedopt.plan.nodes import LogicalPlan, Node, count_consumers, walk_post_order
from fedopt.plan.nodes.over import ASCENDING, Order
from fedopt.plan.time_domain import format_duration

_SCOPE_LABELS = {
    StateScope.WINDOW: "window",
    StateScope.TIME_ORDERED: "time-ordered",
    StateScope.UNBOUNDED: "unbounded",
}


def format_plan(plan: LogicalPlan | Node) -> str:
    """Return the text form of `plan`. It is meant for tests and logs, and is not a stable format."""
    root = plan.root if isinstance(plan, LogicalPlan) else plan
    formatter = _PlanFormatter(root)
    lines = formatter.format_subplan(root, depth=0)
    if isinstance(plan, LogicalPlan) and plan.outputs:
        lines.insert(0, f"Output: {formatter.format_outputs(plan)}")
    return "\n".join(lines)


class _PlanFormatter:
    """Holds the labels of one plan's columns and shared subplans."""

    def __init__(self, root: Node) -> None:
        self._consumer_counts = count_consumers(root)
        self._subplan_labels: dict[Node, str] = {}
        self._column_labels: dict[Column, str] = {}
        self._name_counts: Counter[str] = Counter()
        # Number the columns from the scans up, and not in the order in which the text mentions them.
        for node in walk_post_order(root):
            for column in node.columns:
                self._format_column(column)

    def format_outputs(self, plan: LogicalPlan) -> str:
        """Return the result columns of `plan`, each with its output name if that differs."""
        outputs = []
        for name, column in plan.outputs:
            label = self._format_column(column)
            outputs.append(label if name == column.name else f"{_format_name(name)} := {label}")
        return ", ".join(outputs)

    def format_subplan(self, node: Node, depth: int) -> list[str]:
        """Return the lines of `node` and its inputs, indented by `depth` levels.

        A shared subplan gets a label `@N` on its first call, and is only the line `-> @N` on later calls.
        """
        line = "  " * depth
        if node in self._subplan_labels:
            return [f"{line}-> {self._subplan_labels[node]}"]
        if self._consumer_counts[node] > 1:
            self._subplan_labels[node] = f"@{len(self._subplan_labels) + 1}"
            line += f"{self._subplan_labels[node]} "
        title, *details = self._describe_node(node)
        line += title
        if not node.is_table and node.state_scope is not StateScope.STATELESS:
            line += f" [{'incremental' if node.is_incremental else _SCOPE_LABELS[node.state_scope]}]"
        if any(details):
            line += ": " + " ".join(filter(None, details)).replace("\n", " ")
        lines = [line]
        for child in node.inputs:
            lines += self.format_subplan(child, depth + 1)
        return lines

    def _describe_node(self, node: Node) -> list[str]:
        """Return the title of `node`, followed by its details, some of which may be empty."""
        match node:
            case nodes.Scan():
                return ["Scan", *self._describe_scan(node)]
            case nodes.Filter():
                return ["Filter", ", ".join(map(self._format_expression, node.conditions))]
            case nodes.Project():
                return ["Project", ", ".join(self._format_definitions(node.computed))]
            case nodes.Rename():
                return ["Rename", ", ".join(self._format_definitions(node.column_mapping))]
            case nodes.Union():
                definitions = [
                    f"{self._format_column(column)} := {' | '.join(map(self._format_column, input_columns))}"
                    for column, input_columns in node.column_mapping.items()
                ]
                return ["Union", ", ".join(definitions)]
            case nodes.Limit():
                return [
                    "Limit",
                    _format_option("count", node.count),
                    _format_option("offset", node.offset or None),
                ]
            case nodes.Sort():
                limit = _format_option("limit", node.limit)
                offset = _format_option("offset", node.offset or None)
                return ["Sort", self._format_order("keys", node.keys), limit, offset]
            case nodes.Aggregate():
                role = "" if node.role == "aggregate" else node.role
                computed = _format_list("computed", self._format_definitions(node.computed))
                return ["Aggregate", role, self._format_expressions("keys", node.keys), computed]
            case nodes.Window():
                return ["Window", f"{node.windows} on {self._format_column(node.time)}"]
            case nodes.ZonedWindow():
                return ["ZonedWindow", f"{node.zoned_windows} on {self._format_column(node.time)}"]
            case nodes.SessionWindow():
                gap = f"gap {format_duration(node.gap)} on {self._format_column(node.time)}"
                computed = _format_list("computed", self._format_definitions(node.computed or {}))
                return ["SessionWindow", gap, self._format_expressions("keys", node.keys), computed]
            case nodes.Over():
                return ["Over", *self._describe_over(node)]
            case nodes.BaseJoin():
                keys = [
                    f"{self._format_column(left)} = {self._format_column(right)}" for left, right in node.keys
                ]
                conditions = self._format_expressions("conditions", node.conditions)
                title = "AsOfJoin" if isinstance(node, nodes.AsOfJoin) else "Join"
                return [title, node.join_type.value, _format_list("keys", keys), conditions]
            case nodes.PassthroughQuery():
                return ["PassthroughQuery", " ".join(node.sql.split())]
            case nodes.DecodeChangelog():
                return ["DecodeChangelog", f"weight={self._format_column(node.weight)}"]
            case nodes.Upsert():
                return ["Upsert", self._format_expressions("keys", node.keys)]
            case nodes.Exchange():
                keys_text = self._format_expressions("keys", node.keys) or "round-robin"
                return ["Exchange", keys_text, f"parallelism={node.parallelism}"]
            case nodes.ExchangePartition():
                return ["ExchangePartition", str(node.partition_index)]
            case nodes.Gather():
                merge_column = node.emit_time_column
                order = f"ordered by {self._format_column(merge_column)}" if merge_column else ""
                return ["Gather", self._format_expressions("keys", node.keys), order]
            case nodes.MultiQueryRoot():
                return ["MultiQueryRoot", ", ".join(node.names)]
            case nodes.TableToStream():
                return ["TableToStream"]
            case nodes.Consolidate():
                return ["Consolidate"]
        return [type(node).__name__]

    def _describe_scan(self, scan: nodes.Scan) -> list[str]:
        """Return the source, kind, fields, event times and check digest of `scan`, empty if absent."""
        fields = [*scan.fields, scan.offset_column] if scan.offset_column else scan.fields
        event_times = {column: time.value for column, time in scan.event_times.items()}
        return [
            scan.source,
            "stream" if scan.is_stream else "table",
            self._format_expressions("fields", fields),
            _format_list("event_times", self._format_definitions(event_times)),
            _format_option("checks", scan.checks_digest[:9] or None),
        ]

    def _describe_over(self, node: nodes.Over) -> list[str]:
        """Return the keys, order, functions and rank limit of `node` as text. Absent details are empty."""
        definitions = []
        for column, call in node.computed.items():
            call_sql = fill_syntax(call.syntax, list(map(self._format_expression, call.arguments)))
            definitions.append(f"{self._format_column(column)} := {call_sql} {call.frame_sql}".rstrip())
        return [
            self._format_expressions("keys", node.keys),
            self._format_order("order", node.order),
            _format_list("computed", definitions),
            _format_option("rank_limit", node.rank_limit),
        ]

    def _format_column(self, column: Column) -> str:
        """Return the unique label of `column`, assigning `name`, `name#2`, ... on its first use."""
        if column not in self._column_labels:
            self._name_counts[column.name] += 1
            number = self._name_counts[column.name]
            suffix = f"#{number}" if number > 1 else ""
            self._column_labels[column] = _format_name(column.name) + suffix
        return self._column_labels[column]

    def _format_expression(self, expression: Expression) -> str:
        """Return the SQL of `expression`, with each column as its unique label."""
        return to_sql(expression, self._format_column)

    def _format_expressions(self, label: str, expressions: Iterable[Expression]) -> str:
        """Return `label=(a, b)` for the SQL of `expressions`, or an empty string if there are none."""
        return _format_list(label, map(self._format_expression, expressions))

    def _format_definitions(self, definitions: Mapping[Column, Expression]) -> list[str]:
        """Return `column := value` for each of `definitions`, or only `column` if it is its own value."""
        texts = []
        for column, value in definitions.items():
            label = self._format_column(column)
            texts.append(label if value is column else f"{label} := {self._format_expression(value)}")
        return texts

    def _format_order(self, label: str, order: Order) -> str:
        """Return `label=(a, b DESC NULLS LAST)`, omitting `ASCENDING`, or an empty string for no keys."""
        keys = [
            self._format_column(column) + ("" if direction == ASCENDING else f" {direction}")
            for column, direction in order
        ]
        return _format_list(label, keys)


def _format_name(name: str) -> str:
    """Return `name`, quoted unless it is a Python identifier."""
    return name if name.isidentifier() else quote_name(name)


def _format_list(label: str, items: Iterable[str]) -> str:
    """Return `label=(a, b)`, or an empty string if there are no `items`."""
    text = ", ".join(items)
    return f"{label}=({text})" if text else ""


def _format_option(label: str, value: object) -> str:
    """Return `label=value`, or an empty string if `value` is None."""
    return "" if value is None else f"{label}={value}"
