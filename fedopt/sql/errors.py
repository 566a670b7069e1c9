"""The errors that steer the binder's fallback to a passthrough node.

A query level falls back on an `UnsupportedError` or a `BindError`. Any other `SqlError` is final.

The error's message becomes the node's `reason`, which is hashed into the fingerprints under which cost
profiles store corrections. Rewording one of these errors therefore orphans the saved corrections.
"""

from fedopt.errors import SqlError, UnsupportedError


class BindError(SqlError):
    """A name or a type does not resolve within one query level.

    The query may still be valid: DuckDB also resolves correlated columns, table names used as structs, and
    its system tables. The error reaches the user only if DuckDB rejects the query too.
    """


class TypeLossError(UnsupportedError):
    """A subquery's result would lose part of its type, such as a nested collation, by leaving DuckDB.

    The subquery must run in one statement with the query that reads it.
    """
