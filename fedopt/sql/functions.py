"""What the binder knows about function calls: their names, their volatility and their use of row order."""

import re
from dataclasses import replace

from sqlglot import exp

from fedopt.common.duckdb_connection import SessionContext

ORDER_SENSITIVE_AGGREGATES = frozenset(
    {"first", "last", "arbitrary", "any_value", "list", "array_agg", "string_agg", "group_concat", "listagg"}
)
VOLATILE_FUNCTIONS = frozenset(
    {"random", "uuid", "uuidv4", "uuidv7", "gen_random_uuid", "now", "today", "get_current_timestamp"}
    | {"transaction_timestamp", "current_localtime", "current_localtimestamp", "error", "nextval", "proctime"}
)

_SPECIAL_ARGUMENTS = (
    exp.Distinct,
    exp.Order,
    exp.Lambda,
    exp.PropertyEQ,
    exp.Kwarg,
    exp.IgnoreNulls,
    exp.Alias,
)


def get_function_name(node: exp.Expr) -> str:
    """Return the lower-case name of the function that `node` calls, or "" if it is no ordinary call."""
    return node.name.strip().lower() if isinstance(node, exp.Anonymous) else ""


def is_simple_call(node: exp.Anonymous) -> bool:
    """Return whether `node` has only a name and positional values: no lambda, DISTINCT or ORDER BY."""
    if any(isinstance(argument, _SPECIAL_ARGUMENTS) for argument in node.expressions):
        return False
    name = get_function_name(node)
    return name.isidentifier() and name not in ("struct_pack", "try")


def has_volatile_call(sql: str, context: SessionContext) -> bool:
    """Return whether `sql` or a macro in it may call a volatile function. May give a false positive."""
    lowercase_sql = sql.lower()
    called_names = set(re.findall(r"(\w+)\"?\s*\(", lowercase_sql))
    if called_names & VOLATILE_FUNCTIONS or "current_" in lowercase_sql:
        return True
    # A definition contains its macro's own name, so the recursion leaves out the macros that it has seen.
    other_macros = tuple(
        (name, definition) for name, definition in context.macros if name not in called_names
    )
    return any(
        has_volatile_call(definition, replace(context, macros=other_macros))
        for name, definition in context.macros
        if name in called_names
    )


def format_sort_direction(sort_key: exp.Ordered) -> str:
    """Return the direction and null order of `sort_key`, such as "ASC NULLS LAST"."""
    direction = "DESC" if sort_key.args.get("desc") else "ASC"
    null_order = "FIRST" if sort_key.args.get("nulls_first") else "LAST"
    return f"{direction} NULLS {null_order}"
