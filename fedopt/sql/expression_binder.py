"""Binds the scalar and aggregate expressions of one query level. DuckDB infers their types."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from sqlglot import exp
from sqlglot.errors import SqlglotError

from fedopt.common.duckdb_connection import SessionContext, quote_name, quote_text
from fedopt.errors import SqlError, UnsupportedError, suggest_name
from fedopt.plan.aggregates import NULL_SKIPPING_AGGREGATES
from fedopt.plan.expressions import (
    Call,
    Column,
    Expression,
    build_function_syntax,
    collect_aggregates,
    is_volatile,
    make_call,
    make_case,
    make_constant,
    make_function_call,
    make_infix,
)
from fedopt.plan.fallibility import can_fail
from fedopt.sql.errors import BindError
from fedopt.sql.functions import (
    ORDER_SENSITIVE_AGGREGATES,
    VOLATILE_FUNCTIONS,
    format_sort_direction,
    get_function_name,
    has_volatile_call,
    is_simple_call,
)
from fedopt.sql.parsing import find_offset, get_placeholder_span
from fedopt.sql.relation import Relation
from fedopt.sql.templates import INFIX_OPERATORS, SqlTemplate, build_template
from fedopt.sql.tokens import DIALECT, TokenStream

_CLOCK_KEYWORDS = (exp.CurrentDate, exp.CurrentTime, exp.CurrentTimestamp, exp.Localtime, exp.Localtimestamp)
_KEYWORD_FUNCTIONS = tuple(DIALECT.parser_class.NO_PAREN_FUNCTIONS.values())
_NON_SCALAR_SYNTAX = {
    exp.Query: "A subquery in an expression",
    exp.Columns: "COLUMNS",
    exp.Unnest: "unnest",
    exp.Explode: "unnest",
}


@dataclass(frozen=True)
class ExpressionBinder:
    """Converts sqlglot's expressions to the plan's, resolving names against the columns of `relation`."""

    tokens: TokenStream
    context: SessionContext
    relation: Relation
    aliases: Mapping[str, exp.Expr] = field(default_factory=dict)
    """The select list's expressions, by lower-case alias."""
    prefers_aliases: bool = False
    """Whether an alias takes precedence over a column of the same name."""
    bind_window_function: Callable[[ExpressionBinder, exp.Window], Column] | None = None
    """Returns the column that will hold a window function's values. None in a clause that allows none."""

    def bind(self, node: exp.Expr) -> Expression:
        """Bind the expression `node`, which may contain aggregates.

        Raise `BindError` for an unresolved name or type, and `UnsupportedError` for syntax that needs the
        passthrough fallback, such as a subquery, `COLUMNS` or `unnest`.
        """
        for node_type, subject in _NON_SCALAR_SYNTAX.items():
            if descendant := node.find(node_type):
                raise self.create_fallback_error(descendant, subject)
        for keyword in node.find_all(*_KEYWORD_FUNCTIONS):
            name = keyword.sql(DIALECT)
            if self.relation.find_columns(name):
                raise self.create_fallback_error(keyword, f"A column named {name}")
        return self._bind(node)

    def bind_scalar(self, node: exp.Expr) -> Expression:
        """Bind the expression `node` as `bind` does, but raise `BindError` if it contains an aggregate."""
        value = self.bind(node)
        if collect_aggregates(value):
            raise self.create_error(node, "An aggregate cannot stand here. Use HAVING.")
        return value

    def bind_row_expression(self, node: exp.Expr) -> Expression:
        """Bind the scalar `node` where there is no passthrough fallback, as in a computed column.

        Unsupported syntax raises a plain `SqlError` instead of `UnsupportedError`.
        """
        try:
            return self.bind_scalar(node)
        except UnsupportedError as error:
            message = "This expression may depend only on the columns of one row. Compute it in a view."
            raise self.create_error(node, message, SqlError) from error

    def bind_template(self, node: exp.Expr) -> SqlTemplate:
        """Bind the operands of `node`, and return them with the SQL text that surrounds them.

        Raise `UnsupportedError` if sqlglot cannot generate the text.
        """
        try:
            return build_template(self.tokens, node, self._bind)
        except SqlglotError as error:
            raise self.create_fallback_error(node, "This syntax") from error

    def without_alias(self, alias: str) -> ExpressionBinder:
        """Return a copy of this binder for the expression that defines the select list's `alias`.

        `alias` is out of scope there, so that it cannot refer to itself, and columns take precedence over the
        other aliases.
        """
        other_aliases = {name: node for name, node in self.aliases.items() if name != alias.lower()}
        return replace(self, aliases=other_aliases, prefers_aliases=False)

    def create_error(self, node: exp.Expr, message: str, error_type: type[SqlError] = BindError) -> SqlError:
        """Return an error that points at `node`."""
        return self.tokens.create_offset_error(find_offset(node) or 0, message, error_type)

    def create_fallback_error(self, node: exp.Expr, subject: str) -> SqlError:
        """Return an `UnsupportedError` at `node`, which triggers the passthrough fallback when raised.

        `subject` names the unsupported syntax in the message "<subject> is left to DuckDB."
        """
        return self.create_error(node, f"{subject} is left to DuckDB.", UnsupportedError)

    def _bind(self, node: exp.Expr) -> Expression:
        """Bind the operand `node`, and attach `self.context` to the result unless it is a column.

        Unlike `bind`, this does not first search `node` for syntax that needs the passthrough fallback. A
        `SqlError` that has no location is re-raised as a `BindError` at `node`.
        """
        try:
            value = self._convert(node)
        except SqlError as error:
            if error.offset is None:  # Such as DuckDB's type errors, which know nothing of the script.
                raise self.create_error(node, str(error)) from error
            raise
        if not isinstance(value, Column) and value.context is not self.context:
            return replace(value, context=self.context)
        return value

    def _convert(self, node: exp.Expr) -> Expression:
        """Convert `node` to a plan expression by its syntax type, binding its operands recursively.

        Syntax with no case here goes to `_bind_opaque`. A window function raises `BindError` unless
        `bind_window_function` is set.
        """
        match node:
            case exp.Paren():
                return self._bind(node.this)
            case exp.Column():
                return self._resolve_column(node)
            case exp.Window():
                if not self.bind_window_function:
                    raise BindError("A window function cannot stand here. Use QUALIFY or a subquery.")
                return self.bind_window_function(replace(self, bind_window_function=None), node)
            case exp.Literal():
                return make_constant(quote_text(node.name) if node.is_string else node.name)
            case exp.And() | exp.Or():
                return make_infix(node.key, *map(self._bind, node.flatten()))
            case _ if type(node) in INFIX_OPERATORS:
                return make_infix(
                    INFIX_OPERATORS[type(node)], self._bind(node.this), self._bind(node.expression)
                )
            case exp.Not():
                return _build_not(self._bind(node.this))
            case exp.Neg():
                return make_call("negate", ["(- ", ")"], [self._bind(node.this)])
            case exp.Is(expression=exp.Null()):
                is_null = make_call("is null", ["(", " IS NULL)"], [self._bind(node.this)])
                return _build_not(is_null) if node.args.get("negate") else is_null
            case exp.In() if node.expressions:
                return self._bind_in_list(node)
            case exp.Between():
                return self._bind_between(node)
            case exp.Case() if not node.this:
                return self._bind_searched_case(node)
            case exp.Cast() if node.key == "cast":
                return make_call("cast", ["CAST(", f" AS {node.to.sql(DIALECT)})"], [self._bind(node.this)])
            case exp.Collate():
                collation = node.expression.sql(DIALECT)
                return make_call("", ["(", f" COLLATE {collation})"], [self._bind(node.this)])
            case exp.Anonymous() if is_simple_call(node):
                return self._bind_call(node)
            case exp.Anonymous() if argument := _match_count_distinct(node):
                return make_call("count_distinct", ["count(DISTINCT ", ")"], [self._bind(argument)])
            case exp.Filter(this=exp.Anonymous() as aggregate):
                if is_simple_call(aggregate) or _match_count_distinct(aggregate):
                    return self._bind_filtered_aggregate(node)
            case exp.WithinGroup(this=exp.Anonymous() as aggregate) if is_simple_call(aggregate):
                if len(node.expression.expressions) == 1 and len(aggregate.expressions) <= 1:
                    return self._bind_ordered_set_aggregate(aggregate, node.expression.expressions[0])
            case exp.Dot(expression=exp.Anonymous() as method) if is_simple_call(method):
                return self._bind_call(method, self._bind(_convert_to_column(node.this)))
        return self._bind_opaque(node)

    def _resolve_column(self, node: exp.Column) -> Expression:
        """Resolve `node`, which is `[table.]column[.field…]` or an alias of the select list.

        A unique column takes precedence over an alias, unless `prefers_aliases` is set. Raise `BindError` if
        the name is unknown or ambiguous.
        """
        name, *field_names = (identifier.name for identifier in node.parts)
        matches = self.relation.find_columns(field_names[0], table=name) if field_names else []
        if matches:
            del field_names[0]
        else:
            matches = self.relation.find_columns(name)
        if not field_names and name.lower() in self.aliases and (self.prefers_aliases or len(matches) != 1):
            return self.without_alias(name).bind(self.aliases[name.lower()])
        if len(matches) > 1:
            choices = " or ".join(f"{binding.table}.{binding.name}" for binding in matches)
            raise BindError(f"Column {name} is ambiguous. Write {choices}.")
        if not matches:
            known_names = [
                f"{binding.table}.{binding.name}" if field_names else binding.name
                for binding in self.relation.bindings
                if not binding.is_hidden
            ]
            qualified_name = ".".join([name, *field_names])
            raise BindError(
                f"There is no column {qualified_name}.{suggest_name(qualified_name, known_names)}"
            )
        value: Expression = matches[0].column
        for field_name in field_names:
            call_name = "member" if value.type.name.startswith("STRUCT(") else ""
            value = make_call(call_name, ["(", f").{quote_name(field_name)}"], [value])
        return value

    def _bind_in_list(self, node: exp.In) -> Expression:
        """Bind `value IN (…)`. A long list of literals stays SQL text instead of becoming arguments."""
        match node.expressions:
            case [exp.Column() as placeholder] if literals := get_placeholder_span(placeholder):
                syntax = ["(", f" IN ({self.tokens.to_sql(literals)}))"]
                return make_call("in literals", syntax, [self._bind(node.this)])
        syntax = ["(", " IN (", *[", "] * (len(node.expressions) - 1), "))"]
        return make_call("in", syntax, [self._bind(operand) for operand in (node.this, *node.expressions)])

    def _bind_between(self, node: exp.Between) -> Expression:
        """Bind BETWEEN as `value >= low AND value <= high`, where that is equivalent.

        It stays a BETWEEN that only DuckDB evaluates if the value is volatile, or if a collation or an
        implicit cast would differ.
        """
        value = self._bind(node.this)
        if is_volatile(value):  # It must be evaluated once.
            return self._bind_opaque(node)
        low = self._bind(node.args["low"])
        high = self._bind(node.args["high"])
        # BETWEEN compares all three operands in one type and collation.
        has_collation = any(operand.type.collation for operand in (value, low, high))
        has_two_casts = value.type.name == "VARCHAR" and low.type != high.type
        rounds_value = not value.type.is_float and low.type.is_float != high.type.is_float
        if has_collation or has_two_casts or rounds_value:
            return make_call("", ["(", " BETWEEN ", " AND ", ")"], [value, low, high])
        return make_infix("and", make_infix(">=", value, low), make_infix("<=", value, high))

    def _bind_searched_case(self, node: exp.Case) -> Expression:
        """Bind `CASE WHEN condition THEN value … END`. A missing ELSE is NULL."""
        operands = []
        for branch in node.args["ifs"]:
            operands += [self._bind(branch.this), self._bind(branch.args["true"])]
        return make_case(*operands, self._bind(node.args.get("default") or exp.null()))

    def _bind_call(self, node: exp.Anonymous, receiver: Expression | None = None) -> Expression:
        """Bind the call `node`, which has only positional arguments, to a UDF, a macro or a built-in.

        In the method syntax `x.f(y)`, the `receiver` x is the first argument. An order-sensitive aggregate
        gets an ORDER BY on the relation's `row_order`. `alias(…)` raises `UnsupportedError`.
        """
        name = get_function_name(node)
        is_user_defined = self.context.has_function(name)
        has_only_stars = all(isinstance(argument, exp.Star) for argument in node.expressions)
        if name == "count" and receiver is None and has_only_stars:
            return make_function_call("count_star")
        if name == "alias" and not is_user_defined:  # It would return a name from the generated SQL.
            raise self.create_fallback_error(node, "alias")
        arguments = [self._bind(argument) for argument in node.expressions]
        if receiver is not None:
            arguments.insert(0, receiver)
        syntax = build_function_syntax(name, len(arguments))
        if is_user_defined:  # The call has no name, so that the SPE does not take it for a built-in.
            may_be_volatile = has_volatile_call(f"{name}(", self.context)
            return make_call("", syntax, arguments, is_volatile=may_be_volatile, context=self.context)
        if name in ORDER_SENSITIVE_AGGREGATES and arguments and self.relation.row_order:
            return self._build_ordered_aggregate(name, arguments)
        if name == "proctime" and not arguments:
            return make_call(name, ["now()"], [], is_volatile=True)
        return make_call(name, syntax, arguments, is_volatile=name in VOLATILE_FUNCTIONS)

    def _build_ordered_aggregate(self, name: str, arguments: Sequence[Expression]) -> Expression:
        """Return the aggregate call `name(arguments ORDER BY …)`, ordered by `relation.row_order`.

        That order, a subquery's sort keys and then the source offsets, must not be empty.
        """
        row_order = self.relation.row_order
        directions = [f" {direction}".rstrip() for _, direction in row_order]
        syntax = [f"{name}(", *[", "] * (len(arguments) - 1), " ORDER BY "]
        syntax += [f"{direction}, " for direction in directions[:-1]]
        syntax.append(f"{directions[-1]})")
        return make_call("", syntax, [*arguments, *(column for column, _ in row_order)])

    def _bind_ordered_set_aggregate(self, aggregate: exp.Anonymous, sort_key: exp.Ordered) -> Expression:
        """Bind `aggregate([fraction]) WITHIN GROUP (ORDER BY sort_key)`."""
        name = get_function_name(aggregate)
        within_group = ") WITHIN GROUP (ORDER BY "
        syntax = [f"{name}(", within_group] if aggregate.expressions else [f"{name}({within_group}"]
        syntax.append(f" {format_sort_direction(sort_key)})")
        return make_call(
            "", syntax, [self._bind(operand) for operand in (*aggregate.expressions, sort_key.this)]
        )

    def _bind_filtered_aggregate(self, node: exp.Filter) -> Expression:
        """Bind `aggregate FILTER (WHERE condition)`. Raise `BindError` if the call is no aggregate.

        `count(*)` and the aggregates that skip NULLs become `aggregate(CASE WHEN condition THEN argument
        END)`, which supports window slicing. Other aggregates keep their FILTER, and only DuckDB evaluates
        them.
        """
        aggregate = self._bind(node.this)
        condition = self._bind(node.expression.this)
        if not isinstance(aggregate, Call) or not aggregate.is_aggregate:
            raise BindError("FILTER needs an aggregate function.")
        if aggregate.name == "count_star":
            return make_function_call(
                "count", make_case(condition, make_constant("1"), make_constant("NULL"))
            )
        if aggregate.name in (*NULL_SKIPPING_AGGREGATES, "count_distinct") and len(aggregate.arguments) == 1:
            argument = make_case(condition, aggregate.arguments[0], make_constant("NULL"))
            return make_call(aggregate.name, aggregate.syntax, [argument])
        syntax = [*aggregate.syntax[:-1], aggregate.syntax[-1] + " FILTER (WHERE ", ")"]
        return make_call("", syntax, [*_guard_arguments(aggregate.arguments, condition), condition])

    def _bind_opaque(self, node: exp.Expr) -> Expression:
        """Bind `node` as an unnamed call of its SQL text and operands, which only DuckDB evaluates.

        The call is marked volatile if `node` reads the clock or may call a volatile function.
        """
        syntax, arguments = self.bind_template(node)
        syntax[0] = f"({syntax[0]}"
        syntax[-1] += ")"
        if isinstance(node, exp.Filter) and arguments and syntax[-2].endswith("FILTER(WHERE "):
            *operands, condition = arguments
            arguments = [*_guard_arguments(operands, condition), condition]
        may_be_volatile = any(
            isinstance(descendant, _CLOCK_KEYWORDS)
            or has_volatile_call(f"{get_function_name(descendant)}(", self.context)
            for descendant in node.walk()
        )
        return make_call("", syntax, arguments, is_volatile=may_be_volatile, context=self.context)


def _guard_arguments(arguments: Sequence[Expression], condition: Expression) -> list[Expression]:
    """Return `arguments`, with each that can fail wrapped in `CASE WHEN condition THEN … END`.

    The plan computes an aggregate's arguments for all rows, including those that its FILTER `condition`
    excludes.
    """
    return [
        make_case(condition, value, make_constant("NULL")) if can_fail(value) else value
        for value in arguments
    ]


def _convert_to_column(node: exp.Expr) -> exp.Expr:
    """Return `node` as an `exp.Column` if it is the identifiers `[table.]name`, or else unchanged.

    sqlglot parses the receiver of a method call as plain identifiers.
    """
    identifiers = list(node.flatten()) if isinstance(node, exp.Dot) else [node]
    if len(identifiers) > 2 or not all(isinstance(identifier, exp.Identifier) for identifier in identifiers):
        return node
    table = identifiers[0].copy() if len(identifiers) == 2 else None
    return exp.Column(this=identifiers[-1].copy(), table=table)


def _match_count_distinct(node: exp.Anonymous) -> exp.Expr | None:
    """Return `x` if `node` is `count(DISTINCT x)` and `x` has no star, or else None."""
    match node.expressions:
        case [exp.Distinct(expressions=[exp.Expr() as argument])]:
            if get_function_name(node) == "count" and not argument.find(exp.Star):
                return argument
    return None


def _build_not(value: Expression) -> Expression:
    """Return the expression `NOT value`."""
    return make_call("not", ["(NOT ", ")"], [value])
