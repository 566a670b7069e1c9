"""Scalar and aggregate expressions.

A call is DuckDB syntax with placeholders for its arguments, so that anything DuckDB can compute is an
expression. Its type comes from DuckDB's binder, and a call that DuckDB would reject cannot be built.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import duckdb
import pyarrow as pa

from fedopt.common.duckdb_connection import (
    DEFAULT_CONTEXT,
    ERRORS,
    SessionContext,
    get_error_message,
    open_cursor,
    run_query,
)
from fedopt.common.stored_schema import stored_as
from fedopt.errors import SqlError
from fedopt.plan.result_types import describe_query
from fedopt.plan.sql_tokens import ResolvedCalls, resolve_calls
from fedopt.plan.types import BIGINT, BOOLEAN, SqlType, relabel_time_zones

MAX_EXPRESSION_NODES = 100_000
"""The maximum size of an expression, after inlining the aliases and computed columns that it refers to."""


@stored_as("Column", name="name", type="type")
@dataclass(frozen=True, slots=True, eq=False)
class Column:
    """A column of a plan, which is compared by identity. Its `name` is for display and need not be unique."""

    name: str
    type: SqlType


WEIGHT_COLUMN = Column("_diff", BIGINT)
"""The weight of a row on every edge that carries retractions: 1 for an insertion, -1 for a retraction."""


@stored_as("Constant", sql="sql", type="type", context="environment")
@dataclass(frozen=True, slots=True)
class Constant:
    """An expression that references no column and always has the same value."""

    sql: str
    type: SqlType
    context: SessionContext = DEFAULT_CONTEXT

    def evaluate(self, as_type: SqlType | None = None) -> pa.Scalar | None:
        """Return the value cast to `as_type`, or None if that fails.

        A failure is not raised here, since it is an error only if a row reaches the expression.
        """
        return _evaluate_constant(self.sql, as_type or self.type, self.context)


INSERT_WEIGHT = Constant("CAST(1 AS BIGINT)", BIGINT)
"""The weight of an inserted row."""


@stored_as(
    "Call",
    name="name",
    syntax="syntax",
    arguments="arguments",
    type="type",
    is_aggregate="is_aggregate",
    is_volatile="is_volatile",
    context="environment",
)
@dataclass(frozen=True, slots=True)
class Call:
    """A function, an operator or any other syntax, applied to `arguments`."""

    name: str
    """The lower-case name, for the plain use of a built-in function or operator. Otherwise empty."""
    syntax: tuple[str, ...]
    """The text before, between and after the arguments."""
    arguments: tuple[Expression, ...]
    type: SqlType
    is_aggregate: bool = False
    is_volatile: bool = False
    """Whether this call, apart from its arguments, can differ between evaluations, as `random()` does."""
    context: SessionContext = DEFAULT_CONTEXT
    _hash: int = field(init=False, compare=False, repr=False)
    node_count: int = field(init=False, compare=False, repr=False)
    """The size of the expression tree, counting a shared argument once for each use."""

    def __post_init__(self) -> None:
        """Cache the hash and `node_count`. Raises `SqlError` if that exceeds `MAX_EXPRESSION_NODES`."""
        node_count = 1 + sum(map(count_nodes, self.arguments))
        if node_count > MAX_EXPRESSION_NODES:
            raise SqlError(
                f"An expression has over {MAX_EXPRESSION_NODES:,} terms once the aliases and computed"
                " columns that it refers to are inlined."
            )
        object.__setattr__(self, "node_count", node_count)
        object.__setattr__(self, "_hash", hash((self.syntax, self.arguments)))

    def __hash__(self) -> int:
        return self._hash

    @property
    def template_sql(self) -> str:
        """The SQL of this call alone, with NULL for each argument."""
        return " NULL ".join(self.syntax)

    def resolve_callees(self) -> ResolvedCalls:
        """Return the functions and macros that this call invokes, apart from those in its arguments."""
        return resolve_calls(self.template_sql, self.context)


type Expression = Column | Constant | Call


def count_nodes(expression: Expression) -> int:
    """Return the size of the tree of `expression`, in constant time."""
    return expression.node_count if isinstance(expression, Call) else 1


def make_call(
    name: str,
    syntax: Sequence[str],
    arguments: Sequence[Expression],
    *,
    is_volatile: bool = False,
    context: SessionContext = DEFAULT_CONTEXT,
) -> Expression:
    """Return the typed call of `syntax` on `arguments`, or a `Constant` if it always has the same value.

    `syntax` is the SQL text before, between and after the arguments. `name` is the lower-case name of a plain
    built-in function or operator, and otherwise empty. `context` defaults to that of the arguments. Raises
    `SqlError` if DuckDB rejects the call.
    """
    variable_types: list[SqlType] = []
    arguments_sql = []
    for argument in arguments:
        if context is DEFAULT_CONTEXT:
            context = get_context(argument)
        if isinstance(argument, Constant):
            # Constants stay in the text, since DuckDB casts literals more freely than columns.
            arguments_sql.append(argument.sql)
        else:
            arguments_sql.append(f"_{len(variable_types)}")
            variable_types.append(argument.type)
    sql = fill_syntax(syntax, arguments_sql)
    result_type, is_aggregate = _bind_expression(sql, tuple(variable_types), context)
    if variable_types or is_aggregate or is_volatile:
        return Call(name, tuple(syntax), tuple(arguments), result_type, is_aggregate, is_volatile, context)
    return Constant(sql, result_type, context)


def make_constant(sql: str, context: SessionContext = DEFAULT_CONTEXT) -> Constant:
    """Return the constant `sql`, with the type that DuckDB gives it."""
    return Constant(sql, _bind_expression(sql, (), context).type, context)


def make_function_call(name: str, *arguments: Expression) -> Expression:
    """Return a call of the built-in function `name`."""
    return make_call(name, build_function_syntax(name, len(arguments)), arguments)


def build_function_syntax(name: str, argument_count: int) -> list[str]:
    """Return the `Call.syntax` of the function `name` with `argument_count` arguments."""
    if not argument_count:
        return [f"{name}()"]
    return [f"{name}(", *[", "] * (argument_count - 1), ")"]


def make_infix(operator: str, *arguments: Expression) -> Expression:
    """Return `arguments` joined by the lower-case `operator`, such as `+` or `and`."""
    return make_call(operator, ["(", *[f" {operator.upper()} "] * (len(arguments) - 1), ")"], arguments)


def make_cast(value: Expression, target: SqlType) -> Expression:
    """Return `value` cast to `target`, or `value` itself if the type names are equal, ignoring collation."""
    if value.type.name == target.name:
        return value
    return make_call("cast", ["CAST(", f" AS {target.name})"], [value])


def make_case(*arguments: Expression) -> Expression:
    """Return `CASE WHEN a THEN b … ELSE z END` for the `arguments` a, b, …, z."""
    separators = [" THEN ", " WHEN "] * (len(arguments) // 2)
    return make_call("case", ["CASE WHEN ", *separators[:-1], " ELSE ", " END"], arguments)


def find_common_type(*values: Expression) -> SqlType:
    """Return the type in which DuckDB compares `values`. Raises `SqlError` if there is none."""
    first_type = values[0].type
    if all(value.type == first_type for value in values):
        return first_type
    return make_function_call("coalesce", *values).type


def to_sql(
    expression: Expression, format_column: Callable[[Column], str] = lambda column: column.name
) -> str:
    """Return the SQL of `expression`. The default `format_column` does not quote, and so is for display."""
    match expression:
        case Column():
            return format_column(expression)
        case Constant():
            return expression.sql
        case Call():
            arguments_sql = [to_sql(argument, format_column) for argument in expression.arguments]
            return fill_syntax(expression.syntax, arguments_sql)


def walk_expression(expression: Expression) -> Iterator[Expression]:
    """Yield `expression` and all its subexpressions, in pre-order."""
    stack = [expression]
    while stack:
        current = stack.pop()
        yield current
        if isinstance(current, Call):
            stack += reversed(current.arguments)


def iter_calls(expression: Expression) -> Iterator[Call]:
    """Yield the calls in `expression`, in pre-order."""
    return (subexpression for subexpression in walk_expression(expression) if isinstance(subexpression, Call))


def collect_columns(*expressions: Expression) -> tuple[Column, ...]:
    """Return the distinct columns that `expressions` reference, in order of first appearance."""
    columns: dict[Column, None] = {}
    stack = list(reversed(expressions))
    while stack:
        current = stack.pop()
        if isinstance(current, Column):
            columns[current] = None
        elif isinstance(current, Call):
            stack += reversed(current.arguments)
    return tuple(columns)


def collect_aggregates(*expressions: Expression) -> tuple[Call, ...]:
    """Return the distinct aggregate calls in `expressions`, in order of first appearance."""
    aggregates: list[Call] = []
    for expression in expressions:
        aggregates += (candidate for candidate in iter_calls(expression) if candidate.is_aggregate)
    return tuple(dict.fromkeys(aggregates))


def split_conjuncts(condition: Expression) -> list[Expression]:
    """Return the operands of the nested ANDs in `condition`, each cast to BOOLEAN."""
    if not isinstance(condition, Call) or condition.name != "and":
        return [make_cast(condition, BOOLEAN)]
    operands = []
    for argument in condition.arguments:
        operands += split_conjuncts(argument)
    return operands


def substitute_expressions[Old: Expression](
    expression: Expression, replacements: Mapping[Old, Expression]
) -> Expression:
    """Return `expression` with each outermost subexpression that is a key of `replacements` replaced.

    Calls are not bound again, so each replacement must have the type of its key.
    """
    replacement = replacements.get(expression)  # type: ignore[arg-type]
    if replacement is not None:
        return replacement
    if isinstance(expression, Call):
        arguments = tuple(substitute_expressions(argument, replacements) for argument in expression.arguments)
        return replace(expression, arguments=arguments)
    return expression


def is_volatile(expression: Expression) -> bool:
    """Return whether any call in `expression` is volatile."""
    return isinstance(expression, Call) and any(candidate.is_volatile for candidate in iter_calls(expression))


def is_udf_call(expression: Call) -> bool:
    """Return whether `expression`, apart from its arguments, invokes a Python UDF, even through a macro."""
    udfs = expression.context.functions
    if expression.name or not udfs:
        return False
    function_names = expression.resolve_callees().functions
    return any(udf.name in function_names for udf in udfs)


def contains_udf_call(expression: Expression) -> bool:
    """Return whether any call in `expression` invokes a Python UDF."""
    return any(map(is_udf_call, iter_calls(expression)))


def get_context(expression: Expression) -> SessionContext:
    """Return the session context in which `expression` is evaluated."""
    return DEFAULT_CONTEXT if isinstance(expression, Column) else expression.context


def fill_syntax(syntax: Sequence[str], arguments: Sequence[str]) -> str:
    """Return `syntax` with the SQL of `arguments` inserted between its elements."""
    return "".join(text + argument for text, argument in zip(syntax, [*arguments, ""], strict=True))


class _BindResult(NamedTuple):
    type: SqlType
    is_aggregate: bool


@functools.lru_cache(16_384)
def _bind_expression(sql: str, variable_types: tuple[SqlType, ...], context: SessionContext) -> _BindResult:
    """Return the type that DuckDB binds the expression `sql` to, and whether it is an aggregate.

    In `sql`, `_0`, `_1`, … are columns of `variable_types`. Raises `SqlError` if DuckDB rejects `sql`, or if
    the result has a `ResultColumn.lost_property`.
    """
    variables_sql = "".join(
        f", {variable_type.build_cast_sql('NULL')} AS _{index}"
        for index, variable_type in enumerate(variable_types)
    )
    from_clause = f"FROM (SELECT 0 AS _row{variables_sql})"
    is_aggregate = False
    with open_cursor(context) as connection:
        try:
            try:
                results = describe_query(connection, f"SELECT {sql}, _row {from_clause}")
            except duckdb.BinderException:  # Only an aggregate cannot be selected beside a bare column.
                results = describe_query(connection, f"SELECT {sql} {from_clause}")
                is_aggregate = True
        except ERRORS as error:
            raise SqlError(get_error_message(error)) from error
    if results[0].lost_property:
        raise SqlError(f"{results[0].lost_property} cannot be passed between operators.")
    return _BindResult(results[0].type, is_aggregate)


@functools.lru_cache(16_384)
def _evaluate_constant(sql: str, as_type: SqlType, context: SessionContext) -> pa.Scalar | None:
    """Evaluate `sql` in DuckDB and return it cast to `as_type`, or None if DuckDB raises an error."""
    try:
        result = run_query(f"SELECT {as_type.build_export_sql(as_type.build_cast_sql(sql))}", {}, context)
        return relabel_time_zones(result.column(0).combine_chunks(), as_type.arrow)[0]
    except ERRORS:
        return None
