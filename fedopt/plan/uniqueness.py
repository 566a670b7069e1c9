"""Proves that a key is unique, or adds a check that it is."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from fedopt.common.duckdb_connection import quote_text
from fedopt.plan.event_time import StateScope
from fedopt.plan.expressions import (
    Column,
    Expression,
    make_case,
    make_cast,
    make_constant,
    make_function_call,
    make_infix,
)
from fedopt.plan.nodes import (
    Aggregate,
    Filter,
    LogicalPlan,
    Node,
    Over,
    Project,
    Sort,
    Upsert,
    WindowFunctionCall,
)
from fedopt.plan.table_descriptor import InsertTarget
from fedopt.plan.types import BIGINT, VARCHAR
from fedopt.plan.versions import is_deduplication

_COUNT_ROWS = WindowFunctionCall("", ("count(*)",), (), "", None, has_peers=True)


def is_unique(node: Node, keys: Collection[Column], conditions: Sequence[Expression] = ()) -> bool:
    """Return whether the plan implies that the rows of `node` that pass `conditions` differ in `keys`."""
    match node:
        case Filter():
            return is_unique(node.input, keys, (*node.conditions, *conditions))
        case Aggregate() | Upsert():
            return set(node.keys) <= set(keys)
        case Over() if is_deduplication(node, conditions) and set(node.keys) <= set(keys):
            return True
        case Project() | Over() | Sort():
            return is_unique(node.input, keys, conditions)
    return False


def require_unique_key(node: Node, keys: Mapping[str, Column], table_name: str, advice: str) -> Node:
    """Return `node` with a check that fails on two rows with the same `keys`, which are by column name.

    The error names `table_name` and the duplicate key, and ends with `advice`. A key that the plan proves to
    be unique needs no check.
    """
    if is_unique(node, keys.values()):
        return node
    row_count = Column("key_row_count", BIGINT)
    counting_node = Over((node,), tuple(keys.values()), (), {row_count: _COUNT_ROWS}, ())
    # This message is part of the plan, whose hash checkpoints store.
    message_terms: list[Expression] = [
        _make_string_constant(f"{table_name} violates its PRIMARY KEY: "),
        row_count,
    ]
    separator = " rows have "
    for name, column in keys.items():
        message_terms.append(_make_string_constant(f"{separator}{name} = "))
        message_terms.append(
            make_function_call("coalesce", make_cast(column, VARCHAR), _make_string_constant("NULL"))
        )
        separator = " and "
    message_terms.append(_make_string_constant(f". {advice}"))
    failure = make_function_call("error", make_function_call("concat", *message_terms))
    is_duplicate = make_infix(">", row_count, make_constant("1"))
    return Filter((counting_node,), (make_case(is_duplicate, failure, make_constant("true")),))


def is_final_table(node: Node) -> bool:
    """Return whether `node` emits an aggregate's result once, at the end, so that no row is updated."""
    while isinstance(node, Filter | Project | Sort):
        node = node.input
    return isinstance(node, Aggregate) and node.state_scope is StateScope.UNBOUNDED and not node.is_continuous


def require_unique_output(plan: LogicalPlan, target: InsertTarget) -> LogicalPlan:
    """Return `plan` with a check that the primary key of the upsert sink `target` is unique.

    Otherwise a retraction could delete the row of another insertion.
    """
    columns = {name.lower(): column for name, column in plan.outputs}
    keys = {name: columns[name.lower()] for name in target.primary_key}
    advice = "Declare a key that identifies each row of the query's result."
    return replace(plan, root=require_unique_key(plan.root, keys, ".".join(target.name), advice))


def _make_string_constant(text: str) -> Expression:
    return make_constant(quote_text(text))
