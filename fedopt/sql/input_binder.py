"""The interface through which the binders of clauses recurse into subqueries, without importing `binder`."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import pyarrow as pa
from sqlglot import exp

from fedopt.plan.nodes import LogicalPlan
from fedopt.sql.relation import Relation
from fedopt.sql.statements import NamedQuery
from fedopt.sql.tokens import TokenSpan

type Prefetch = Callable[[LogicalPlan], pa.Array | None]
"""Evaluates a plan of one column while planning. Returns None if its inputs cannot be read in advance."""


class FromItem(NamedTuple):
    """A table, a subquery or a window call in a FROM clause."""

    relation: Relation
    """The relation before its alias is applied."""
    has_alias: bool


class BoundFromClause(NamedTuple):
    """A parsed query level, the join of its FROM items, and each of those items by its span."""

    select: exp.Select
    """The syntax tree of the whole query level."""
    relation: Relation
    items: dict[TokenSpan, FromItem]


class InputBinder(Protocol):
    """Binds what a query level reads, in the scope of the views and CTEs that the level can see."""

    @property
    def is_window_input(self) -> bool:
        """Whether the query level is within the input of a window call, where a table may become a stream."""

    def bind_subquery(self, span: TokenSpan) -> Relation:
        """Bind the uncorrelated query at `span` as an operator's input, with columns of its own.

        Raise `TypeLossError` if a result type cannot be passed between operators.
        """

    def bind_from_clause(self, span: TokenSpan) -> BoundFromClause:
        """Parse the SELECT at `span`, and bind only its FROM clause."""

    def bind_table_reference(self, span: TokenSpan) -> Relation:
        """Bind the name, quoted file name, subquery or window call at `span`."""

    def find_table(self, name: str) -> Relation | None:
        """Bind the CTE, view or input called `name`, or return None if there is none."""

    def has_table(self, name: str) -> bool:
        """Return whether the lower-case `name` is that of a view, a CTE or an input. Binds nothing."""

    def find_view(self, name: str) -> tuple[NamedQuery, InputBinder] | None:
        """Return the definition of the view with the lower-case `name`, and a binder for its body.

        Return None if there is no such view or a CTE shadows it.
        """

    def prefetch_column(self, plan: LogicalPlan) -> pa.Array | None:
        """Run `plan` now and return its one column, or None if its inputs cannot be read in advance."""
