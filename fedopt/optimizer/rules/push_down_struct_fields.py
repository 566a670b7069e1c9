"""Extracts struct fields below filters, which would otherwise copy the entire structs."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from fedopt.plan.expressions import Call, Column, Expression, substitute_expressions, to_sql
from fedopt.plan.nodes import Filter, Node, Project, add_projection


def push_down_struct_fields(node: Node) -> Node:
    """Compute the struct fields that a filter or a projection uses below all adjacent filters.

    Before                                After
      Project: y := s.y                     Filter: "s.x" > 0
        Filter: s.x > 0                       Project: "s.x" := s.x, y := s.y
          Scan                                  Scan
    """
    if isinstance(node, Filter):
        field_columns = _create_field_columns(node.conditions)
        if field_columns:
            conditions = tuple(
                substitute_expressions(condition, field_columns) for condition in node.conditions
            )
            return Filter((_insert_projection(node.input, field_columns),), conditions)
    elif isinstance(node, Project) and _has_adjacent_filter(node):
        field_columns = _create_field_columns(node.computed.values())
        if field_columns:
            # A column that is exactly a field moves down as it is.
            field_columns |= {
                value: column for column, value in node.computed.items() if value in field_columns
            }
            remaining = {
                column: substitute_expressions(value, field_columns)
                for column, value in node.computed.items()
                if field_columns.get(value) is not column
            }
            return add_projection(_insert_projection(node.input, field_columns), remaining)
    return node


def _create_field_columns(expressions: Iterable[Expression]) -> dict[Expression, Column]:
    """Return a new column for each distinct field access in `expressions`."""
    return {field: Column(to_sql(field), field.type) for field in _iter_field_accesses(expressions)}


def _iter_field_accesses(expressions: Iterable[Expression]) -> Iterator[Expression]:
    """Yield the outermost struct field accesses in `expressions`: `s.a.b`, but not the `s.a` within it."""
    for expression in expressions:
        if _is_field_access(expression):
            yield expression
        elif isinstance(expression, Call):
            yield from _iter_field_accesses(expression.arguments)


def _is_field_access(expression: Expression) -> bool:
    """Return whether `expression` is a field, at any depth, of a struct column."""
    if not isinstance(expression, Call) or expression.name != "member":
        return False
    struct = expression.arguments[0]
    return isinstance(struct, Column) or _is_field_access(struct)


def _has_adjacent_filter(node: Node) -> bool:
    """Return whether `node` is a filter, or only projections lie between it and one."""
    while isinstance(node, Project):
        node = node.input
    return isinstance(node, Filter)


def _insert_projection(node: Node, field_columns: Mapping[Expression, Column]) -> Node:
    """Return `node` with the `field_columns` computed below as many filters and projections as possible."""
    computed = {column: field for field, column in field_columns.items()}
    if not isinstance(node, Filter | Project) or not all(map(node.input.can_compute, field_columns)):
        return Project((node,), computed)
    if isinstance(node, Project) and all(map(_is_field_access, node.computed.values())):
        return replace(node, computed={**node.computed, **computed})
    return node.with_inputs(_insert_projection(node.input, field_columns))
