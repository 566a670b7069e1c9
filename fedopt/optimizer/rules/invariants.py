"""The invariants that every rewrite preserves: column references resolve, and the result schema is kept."""

from collections.abc import Iterable, Iterator

from fedopt.plan.expressions import WEIGHT_COLUMN, Column, collect_columns
from fedopt.plan.nodes import BaseJoin, Gather, LogicalPlan, MultiQueryRoot, Node, Scan, Union
from fedopt.plan.types import SqlType

type _ResultSchema = list[tuple[str, SqlType]]


class PlanChecker:
    """Checks the successive rewrites of one plan. A node is checked only in the first plan that has it."""

    def __init__(self, original: LogicalPlan) -> None:
        self._schema = _get_result_schema(original)
        self._checked_nodes: set[Node] = set()

    def find_violation(self, plan: LogicalPlan) -> str | None:
        """Return a description of an invariant that `plan` violates, or None if it is valid.

        The result schema must equal the original plan's, and each column reference must resolve. Valid nodes
        are recorded, and skipped in later calls.
        """
        schema = _get_result_schema(plan)
        if schema != self._schema:
            return f"the result changed from ({_format_schema(self._schema)}) to ({_format_schema(schema)})"
        missing_outputs = list(_iter_missing_columns((column for _, column in plan.outputs), plan.root))
        if missing_outputs:
            return f"the root does not produce the result column {missing_outputs[0].name}"
        stack = [plan.root]
        while stack:
            node = stack.pop()
            if node in self._checked_nodes:
                continue
            unresolved_columns = list(_iter_unresolved_columns(node))
            if unresolved_columns:
                column_name = unresolved_columns[0].name
                return f"{type(node).__name__} references the column {column_name}, which its input lacks"
            self._checked_nodes.add(node)
            stack += node.inputs
        return None


def _iter_unresolved_columns(node: Node) -> Iterator[Column]:
    """Yield the columns that `node` references but that the corresponding input does not produce."""
    match node:
        case Scan():
            for time in node.event_times.values():
                expressions = (time.value, time.guard) if time.guard else (time.value,)
                yield from _iter_missing_columns(collect_columns(*expressions), node)
            return
        case BaseJoin():
            for index, child in enumerate(node.inputs):
                yield from _iter_missing_columns((pair[index] for pair in node.keys), child)
        case Union():
            for index, child in enumerate(node.inputs):
                yield from _iter_missing_columns(node.get_input_mapping(index).values(), child)
        case Gather():
            for child in node.inputs:
                yield from _iter_missing_columns(node.referenced_columns, child)
        case MultiQueryRoot():
            for columns, child in zip(node.required_columns, node.inputs, strict=True):
                yield from _iter_missing_columns(columns, child)
            return
    unresolved = set(node.referenced_columns)
    for child in node.inputs:
        unresolved -= child.column_set
    yield from unresolved


def _iter_missing_columns(columns: Iterable[Column], node: Node) -> Iterator[Column]:
    """Yield those of `columns` that are not in the output of `node`."""
    for column in columns:
        if column not in node.column_set and not (column is WEIGHT_COLUMN and node.emits_retractions):
            yield column


def _get_result_schema(plan: LogicalPlan) -> _ResultSchema:
    """Return the names and types of the result columns, without the weight column that one rule adds."""
    schema = [(name, column.type) for name, column in plan.outputs]
    if isinstance(plan.root, MultiQueryRoot):
        for query_name, columns in zip(plan.root.names, plan.root.required_columns, strict=True):
            schema += [(f"{query_name}.{column.name}", column.type) for column in columns]
    return schema[:-1] if plan.is_changelog else schema


def _format_schema(schema: _ResultSchema) -> str:
    return ", ".join(f"{name} {column_type.declaration}" for name, column_type in schema)
