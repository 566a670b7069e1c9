"""Turns syntax that the binder has no case for into SQL text around bound operands."""

from collections.abc import Callable
from typing import NamedTuple

from sqlglot import exp
from sqlglot.errors import ErrorLevel

from fedopt.common.duckdb_connection import quote_name
from fedopt.plan.expressions import Expression
from fedopt.sql.functions import get_function_name
from fedopt.sql.parsing import PLACEHOLDER_MARKER, get_placeholder_span
from fedopt.sql.tokens import DIALECT, TokenStream

INFIX_OPERATORS: dict[type[exp.Expr], str] = {
    exp.Add: "+",
    exp.Sub: "-",
    exp.Mul: "*",
    exp.Div: "/",
    exp.IntDiv: "//",
    exp.Mod: "%",
    exp.EQ: "=",
    exp.NEQ: "<>",
    exp.LT: "<",
    exp.LTE: "<=",
    exp.GT: ">",
    exp.GTE: ">=",
    exp.NullSafeEQ: "is not distinct from",
    exp.NullSafeNEQ: "is distinct from",
    exp.DPipe: "||",
}
_OPERAND_TYPES = (
    *INFIX_OPERATORS,
    *(exp.Column, exp.Anonymous, exp.Paren, exp.Connector, exp.Not, exp.Neg, exp.Is, exp.In, exp.Between),
    *(exp.Case, exp.Cast, exp.Filter, exp.WithinGroup, exp.Collate, exp.Dot, exp.Window),
)


class SqlTemplate(NamedTuple):
    """SQL text with bound operands, in the form of `Call.syntax` and `Call.arguments`."""

    syntax: list[str]
    """The text before, between and after the `arguments`."""
    arguments: list[Expression]


def build_template(
    tokens: TokenStream, node: exp.Expr, bind_operand: Callable[[exp.Expr], Expression]
) -> SqlTemplate:
    """Return the SQL text of `node`, split around its operands, which `bind_operand` binds.

    Raise `SqlglotError` if sqlglot cannot generate the text.
    """
    arguments: list[Expression] = []

    def replace_operands(parent: exp.Expr, lambda_parameters: frozenset[str]) -> None:
        """Bind each operand below `parent` into `arguments`, and replace it in place by its index marker."""
        lambda_parameters |= _get_lambda_parameters(parent)
        for child in list(parent.iter_expressions()):
            literals = get_placeholder_span(child) if isinstance(child, exp.Column) else None
            if literals and lambda_parameters:
                child.replace(exp.var(tokens.to_sql(literals)))
            elif _is_operand(child, lambda_parameters):
                placeholder = f"{PLACEHOLDER_MARKER}{len(arguments)}{PLACEHOLDER_MARKER}"
                arguments.append(bind_operand(child))
                if isinstance(child, exp.Column) and get_function_name(parent) == "struct_pack":
                    placeholder = f"{quote_name(child.name)} := {placeholder}"
                child.replace(exp.var(placeholder))
            else:
                replace_operands(child, lambda_parameters)
        if isinstance(parent, exp.Anonymous) and isinstance(parent.this, str):
            parent.set("this", parent.this.strip())  # `parsing` appended a space to the name.

    tree = node.copy()
    replace_operands(tree, frozenset())
    chunks = tree.sql(DIALECT, unsupported_level=ErrorLevel.RAISE, comments=False).split(PLACEHOLDER_MARKER)
    return SqlTemplate(chunks[::2], [arguments[int(index)] for index in chunks[1::2]])


def _get_lambda_parameters(node: exp.Expr) -> frozenset[str]:
    """Return the lower-case names that `node` introduces, if it is a lambda or a list comprehension."""
    if isinstance(node, exp.Lambda):
        return frozenset(parameter.name.lower() for parameter in node.expressions)
    if isinstance(node, exp.Comprehension):
        variables = (node.expression, node.args.get("position"))
        return frozenset(variable.name.lower() for variable in variables if variable)
    return frozenset()


def _is_operand(node: exp.Expr, lambda_parameters: frozenset[str]) -> bool:
    """Return whether `node` can be bound in isolation, with the same meaning as within its parent.

    Within a lambda, that holds only for a column that is not among `lambda_parameters`.
    """
    if lambda_parameters:
        return isinstance(node, exp.Column) and node.parts[0].name.lower() not in lambda_parameters
    has_modifier = isinstance(node.parent, exp.Filter | exp.WithinGroup) and node.arg_key == "this"
    is_method = isinstance(node.parent, exp.Dot) and node.arg_key == "expression"
    return isinstance(node, _OPERAND_TYPES) and not has_modifier and not is_method
