"""A logical plan together with the names by which SQL refers to its columns."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fedopt.plan.expressions import Column, Expression, to_sql
from fedopt.plan.nodes import Node, add_projection
from fedopt.plan.nodes.over import Order


class ColumnBinding(NamedTuple):
    """A column in scope, with its name and the name or alias of its table."""

    name: str
    column: Column
    table: str = ""
    is_hidden: bool = False
    """Whether `*` leaves it out, as it does `_offset`."""
    needs_qualifier: bool = False
    """Whether only `table.name` refers to it, as for the right column of a `USING` pair."""


@dataclass(frozen=True)
class Relation:
    """The result of binding a query or a FROM item."""

    node: Node
    bindings: tuple[ColumnBinding, ...]
    offset_columns: tuple[Column, ...] = ()
    """The source offsets of each row, which give `first`, `last` and `list` their order."""
    sort_keys: Order = ()
    """The `ORDER BY` of a subquery, which an outer `LIMIT`, `list` or `OVER ()` follows."""
    lost_property: str = ""
    """Describes what the columns' types cannot express, if anything. No other operator may then read them."""

    @property
    def row_order(self) -> Order:
        """The `(column, direction)` pairs that define the order of the rows, as for `first` or `list`.

        They are `sort_keys`, then `offset_columns`, whose empty direction means ascending.
        """
        return (*self.sort_keys, *((column, "") for column in self.offset_columns))

    @property
    def visible_bindings(self) -> list[ColumnBinding]:
        """The columns that `*` selects."""
        return [binding for binding in self.bindings if not binding.is_hidden and not binding.needs_qualifier]

    @property
    def visible_names(self) -> list[str]:
        """The names of the columns that `*` selects."""
        return [binding.name for binding in self.visible_bindings]

    @property
    def table_name(self) -> str:
        """The name or alias of a relation that is one FROM item."""
        return self.bindings[0].table

    def find_columns(self, name: str, table: str = "") -> list[ColumnBinding]:
        """Return the columns that `table.name`, or `name` without a `table`, may refer to. Ignores case."""
        candidates = [binding for binding in self.bindings if binding.name.lower() == name.lower()]
        if table:
            return [binding for binding in candidates if binding.table.lower() == table.lower()]
        return [binding for binding in candidates if not binding.needs_qualifier]

    def list_exposed_bindings(self, words: set[str]) -> list[ColumnBinding]:
        """Return the bindings that are not hidden, and the hidden ones whose name is among `words`.

        `words` are the lower-case tokens of the query that DuckDB is to bind.
        """
        return [
            binding for binding in self.bindings if not binding.is_hidden or binding.name.lower() in words
        ]

    def with_alias(self, table: str, column_names: Sequence[str] = ()) -> Relation:
        """Return a copy of this relation as the FROM item `table(column_names)`.

        `column_names` rename the leading columns that are not hidden. A repeated name gets a suffix, as in
        `x_1`.
        """
        new_names = iter(column_names)
        used_names = set()
        bindings = []
        for binding in self.bindings:
            base_name = binding.name if binding.is_hidden else next(new_names, binding.name)
            name = base_name
            number = 0
            while name.lower() in used_names:
                number += 1
                name = f"{base_name}_{number}"
            used_names.add(name.lower())
            bindings.append(ColumnBinding(name, binding.column, table, binding.is_hidden))
        return replace(self, bindings=tuple(bindings))


def project_expressions(
    node: Node, expressions: Iterable[Expression], names: Mapping[Expression, str] = {}
) -> tuple[Node, dict[Expression, Column]]:
    """Compute the `expressions` that are not columns over `node`. Return the new node and each one's column.

    A new column takes its name from `names`, or else from its SQL.
    """
    columns = {
        value: value if isinstance(value, Column) else Column(names.get(value) or to_sql(value), value.type)
        for value in expressions
    }
    computed = {column: value for value, column in columns.items() if column is not value}
    return add_projection(node, computed), columns
