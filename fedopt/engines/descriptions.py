"""The text for EXPLAIN that several physical operators share, since it describes their logical node."""

from collections.abc import Iterable, Sequence

from fedopt.plan.expressions import Call, Column, Expression, fill_syntax, to_sql
from fedopt.plan.nodes import (
    Aggregate,
    BaseJoin,
    Filter,
    JoinType,
    Node,
    Over,
    Project,
    SessionWindow,
    Upsert,
    Window,
)
from fedopt.plan.physical.stages import Stage
from fedopt.plan.time_domain import format_duration

ALL_ROWS = "all rows"
ALL_KEYS = "all keys"


def format_description(stage: Stage, action: str, notes: Sequence[str] = ()) -> str:
    """Return the EXPLAIN line `action over <windows of stage> [notes]`, without its empty parts."""
    windows = [edge.window for edge in stage.edges if edge.window]
    if isinstance(stage.node, Window):
        windows.append(stage.node)
    description = action
    if windows:
        description += " over " + " and ".join(str(window.windows) for window in windows)
    if notes:
        description += f" [{'; '.join(notes)}]"
    return " ".join(description.split())


def describe_incremental_state(stage: Stage, contents: str | None) -> list[str]:
    """Return the EXPLAIN notes, at most one, on the state of the incremental `stage`.

    The note names the key by which the watermark evicts state, or else the `contents` that accumulate, such
    as `ALL_KEYS`. `contents` is None for state of constant size.
    """
    key_index = stage.node.expiring_key_index
    if key_index is not None:
        return [f"the watermark evicts by {stage.partition_keys.result[key_index].name}"]
    return [describe_unbounded_state(contents)] if contents else []


def describe_unbounded_state(contents: str) -> str:
    """Return the EXPLAIN note `unbounded state: <contents>`, where `contents` names what accumulates."""
    return f"unbounded state: {contents}"


def describe_filter(node: Filter) -> str:
    return format_expressions(node.conditions, " AND ")


def describe_project(node: Project) -> str:
    """Return the comma-separated names of the columns that `node` computes."""
    return ", ".join(column.name for column in node.computed)


def describe_aggregate(node: Aggregate) -> str:
    """Return `<aggregates> by <keys>`, or `distinct by <keys>` if `node` has no aggregates.

    A node that combines partial aggregates shows its column names instead of their SQL.
    """
    if node.role == "combine":
        aggregates = ", ".join(column.name for column in node.computed)
    else:
        aggregates = format_expressions(node.computed.values())
    return (aggregates or "distinct") + _format_keys(node.keys)


def describe_session(node: SessionWindow) -> str:
    """Return `<aggregates> by <keys> over gaps of <gap>`, with `rows` if `node` has no aggregates."""
    aggregates = format_expressions(node.computed.values()) if node.computed else "rows"
    return f"{aggregates}{_format_keys(node.keys)} over gaps of {format_duration(node.gap)}"


def describe_over(node: Over) -> str:
    """Return `<function calls> by <keys> in order of <columns>`, without its empty parts."""
    calls = (fill_syntax(call.syntax, list(map(to_sql, call.arguments))) for call in node.computed.values())
    description = ", ".join(calls) + _format_keys(node.keys)
    if node.order:
        description += f" in order of {format_expressions(column for column, _ in node.order)}"
    return description


def describe_join(node: BaseJoin) -> str:
    """Return `<join type> on <keys and conditions>`. The type of an inner join is omitted."""
    conditions = []
    for left, right in node.keys:
        conditions.append(left.name if left.name == right.name else f"{left.name} = {right.name}")
    conditions.extend(map(_format_expression, node.conditions))
    join_type = "" if node.join_type is JoinType.INNER else f"{node.join_type} "
    return f"{join_type}on {', '.join(conditions) or 'true'}"


def describe_upsert(node: Upsert) -> str:
    """Return the EXPLAIN text `the last row by <keys>`."""
    return f"the last row by {format_expressions(node.keys)}"


def describe_changelog(node: Node) -> str:
    """Return what a changelog operator emits: changes, or for bounded input their sum."""
    return "changes" if node.is_continuous else "the rows that remain"


def format_expressions(expressions: Iterable[Expression], separator: str = ", ") -> str:
    """Return the SQL of `expressions`, each without its outer parentheses."""
    return separator.join(map(_format_expression, expressions))


def _format_expression(expression: Expression) -> str:
    """Return the SQL of `expression` without its outer parentheses, which only an `OR` keeps."""
    match expression:
        case Call(syntax=("(", *_, ")")) if expression.name != "or":
            return to_sql(expression)[1:-1]
    return to_sql(expression)


def _format_keys(keys: Sequence[Column]) -> str:
    """Return the suffix ` by <keys>`, or an empty string if `keys` is empty."""
    return f" by {format_expressions(keys)}" if keys else ""
