"""Represents a row-wise passthrough query, such as an UNNEST, as one expression for the row checks."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from fedopt.common.duckdb_connection import SessionContext
from fedopt.plan.event_time import StateScope
from fedopt.plan.expressions import Call, Column
from fedopt.plan.nodes import PassthroughQuery, TableToStream
from fedopt.plan.types import BOOLEAN


@dataclass(frozen=True, slots=True)
class PassthroughCall(Call):
    """A call that fails on a batch if computing the `results` of `node` from it fails. Its value is NULL."""

    node: PassthroughQuery = field(kw_only=True)
    parameters: tuple[Column, ...] = field(kw_only=True)
    """The column of the node's input for each argument."""
    results: tuple[Column, ...] = field(kw_only=True)
    """The result columns of `node` that the plan uses. An error in another column does not count."""


def create_passthrough_call(
    node: PassthroughQuery,
    arguments: Mapping[Column, Column],
    used_columns: Collection[Column],
    context: SessionContext,
) -> PassthroughCall | None:
    """Return a call that evaluates the query of `node` on one row, for its results in `used_columns`.

    `arguments` maps each input column of `node` to the column to pass for it. Return None unless `node` is
    non-volatile, each of its rows derives from one input row, and it reads at least one column, all of them
    in `arguments`.
    """
    parameters = tuple(dict.fromkeys(node.referenced_columns))
    if len(node.inputs) != 1 or node.is_volatile or not all(column in arguments for column in parameters):
        return None
    # Lineage is traced for streams only, so a table input is treated as a stream.
    streaming_node = node.with_inputs(TableToStream((node.input,))) if node.input.is_table else node
    if streaming_node.state_scope is not StateScope.STATELESS or not parameters:
        return None
    results = tuple(column for column in node.results if column in used_columns)
    # The syntax is never executed. It only distinguishes calls.
    result_indexes = [node.results.index(column) for column in results]
    syntax = (f"({node.sql}){result_indexes}(", *[", "] * (len(parameters) - 1), ")")
    values = tuple(arguments[column] for column in parameters)
    return PassthroughCall(
        "", syntax, values, BOOLEAN, context=context, node=node, parameters=parameters, results=results
    )
