"""The SQL front end, which turns a script into a logical plan.

A script passes through these steps, in `script.bind_script`:

1. `tokens` tokenizes it. Every later step addresses the user's text by token index, so that errors have a
   location and DuckDB receives the user's exact spelling.
2. `parameters`, `macros`, `qualifiers` and `temporal` rewrite the text.
3. `statements` parses each statement, and `script_parser` checks them against each other.
4. `binder` binds the query, one query level at a time. `parsing` gives it a level's syntax tree. A level that
   has no native plan becomes a passthrough node, which DuckDB runs unchanged.
"""

from fedopt.sql.script import bind_script
from fedopt.sql.statement_set import split_script

__all__ = ["bind_script", "split_script"]
