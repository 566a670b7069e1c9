"""Keeps the subqueries that a failed attempt has bound, for the next attempt at the same query level.

A level is bound natively first and as a passthrough node second. Binding its subqueries again for the second
attempt would take time exponential in the nesting depth.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from fedopt.errors import SqlError
from fedopt.sql.relation import Relation
from fedopt.sql.tokens import TokenSpan


class SubqueryKey(NamedTuple):
    """Identifies a subquery. The same text can bind differently within the input of a window call."""

    span: TokenSpan
    is_window_input: bool


class SubqueryCache:
    """A pool of bound subqueries. No two references get the same relation, so each has its own columns."""

    def __init__(self) -> None:
        self._acquired: list[tuple[SubqueryKey, Relation]] = []
        """A stack of the subqueries that the attempts in progress use."""
        self._released: dict[SubqueryKey, list[Relation]] = defaultdict(list)
        self._errors: dict[SubqueryKey, SqlError] = {}

    def acquire(self, key: SubqueryKey, bind_subquery: Callable[[], Relation]) -> Relation:
        """Return a relation for `key` that a failed binding attempt released, or else `bind_subquery()`.

        The relation is the caller's alone, unless the enclosing `release_on_error` releases it. A `SqlError`
        is cached, and raised again by later calls with `key`.
        """
        if key in self._errors:
            raise self._errors[key]
        try:
            relation = self._released[key].pop() if self._released[key] else bind_subquery()
        except SqlError as error:
            self._errors[key] = error
            raise
        self._acquired.append((key, relation))
        return relation

    @contextlib.contextmanager
    def release_on_error(self) -> Iterator[None]:
        """Scope one binding attempt. On `SqlError`, return the relations that it acquired to the pool.

        The error propagates. After a success, the relations are never reused.
        """
        start = len(self._acquired)
        try:
            yield
        except SqlError:
            for key, relation in self._acquired[start:]:
                self._released[key].append(relation)
            raise
        finally:
            del self._acquired[start:]
