"""Checks that sqlglot parsed a query level as DuckDB does.

sqlglot drops or reinterprets syntax that it does not know. So its tree is written back as SQL, with each
operator in parentheses, and DuckDB's syntax tree for that text must equal the one for the user's text.
"""

import functools
import json
from typing import Any

from sqlglot import exp
from sqlglot.errors import ErrorLevel, SqlglotError

from fedopt.common.duckdb_connection import ERRORS, open_cursor
from fedopt.sql.tokens import DIALECT

type _JsonNode = dict[str, Any]

_OPERATORS = (exp.Binary, exp.Not, exp.Neg, exp.BitwiseNot, exp.In, exp.Between, exp.AtTimeZone)
_NOT_OPERATORS = (exp.Dot, exp.PropertyEQ, exp.Kwarg)
_IGNORED_KEYS = ("query_location", "query_location_length", "syntax_type", "is_operator")
_SERIALIZE = "json_serialize_sql(?::VARCHAR, skip_null := true, skip_empty := true)"
_NEGATIONS = {
    "OPERATOR_IS_NULL": "OPERATOR_IS_NOT_NULL",
    "COMPARE_NOT_DISTINCT_FROM": "COMPARE_DISTINCT_FROM",
}
_FUNCTION_SYNONYMS = {
    "position": "strpos",
    "^@": "starts_with",
    "**": "power",
    "^": "power",
    "@": "abs",
    "<=>": "list_cosine_distance",
    "percentile_cont": "quantile_cont",
    "percentile_disc": "quantile_disc",
}
_DATE_PART_SYNONYMS = {"dow": "dayofweek", "weekday": "dayofweek", "doy": "dayofyear", "dayofmonth": "day"}


def generate_sql(tree: exp.Expr) -> str | None:
    """Return the SQL of `tree` with explicit parentheses, or None if sqlglot cannot generate it."""
    tree = tree.copy()
    for node in list(tree.find_all(*_OPERATORS)):
        if _needs_parentheses(node):
            parentheses = exp.Paren()
            node.replace(parentheses)
            parentheses.set("this", node)
    try:
        return tree.sql(DIALECT, copy=False, unsupported_level=ErrorLevel.RAISE, comments=False)
    except SqlglotError:
        return None


def _needs_parentheses(node: exp.Expr) -> bool:
    """Return whether the operator `node` must be parenthesized to make its precedence explicit."""
    if not node.parent or isinstance(node, _NOT_OPERATORS) or isinstance(node.parent, exp.Escape | exp.Paren):
        return False
    # A chain of one operator groups from the left in both parsers, and parentheses would make it deep.
    return not (type(node) is type(node.parent) and isinstance(node, exp.Binary) and node.arg_key == "this")


@functools.lru_cache(1024)
def is_equivalent(original_sql: str, generated_sql: str) -> bool:
    """Return whether DuckDB parses `original_sql` and `generated_sql` to the same normalized tree.

    Return False also for a syntax error, and for a tree that has a `#1` or a `*` within an expression.
    """
    with open_cursor() as connection:
        query = f"SELECT {_SERIALIZE}, {_SERIALIZE}"
        (documents,) = connection.execute(query, [original_sql, generated_sql]).fetchall()
    original, generated = (json.loads(document, object_hook=_normalize_node) for document in documents)
    if not original.get("statements") or original != generated:
        return False
    return not _has_implicit_reference(original)


def _has_implicit_reference(tree: _JsonNode) -> bool:
    """Return whether DuckDB's JSON `tree` has a positional reference `#1`, or a `*` in an expression.

    The native binder would resolve those to the wrong columns.
    """
    # A long chain of operators is deeper than Python's recursion limit.
    pending: list[tuple[object, bool]] = [(tree, False)]
    while pending:
        value, in_expression = pending.pop()
        if isinstance(value, list):
            pending += ((member, in_expression) for member in value)
        elif isinstance(value, dict):
            node_class = value.get("class")
            if node_class == "POSITIONAL_REFERENCE" or (node_class == "STAR" and in_expression):
                return True
            pending += ((member, in_expression or node_class is not None) for member in value.values())
    return False


def _normalize_node(node: _JsonNode) -> _JsonNode:
    """Return the `node` of DuckDB's JSON syntax tree in a canonical form. May mutate `node`.

    Source locations are removed, and the equivalent spellings that sqlglot interchanges are unified.
    """
    for key in _IGNORED_KEYS:
        node.pop(key, None)
    match node:
        case {"null_order": null_order, "type": direction}:
            node["null_order"] = null_order.replace("ORDER_DEFAULT", "NULLS LAST").replace("_", " ")
            node["type"] = direction.replace("ORDER_DEFAULT", "ASCENDING")
        case {"type": "OPERATOR_NOT", "children": [{"type": str(operator)} as test]} if (
            operator in _NEGATIONS
        ):
            return _copy_alias(node, test | {"type": _NEGATIONS[operator]})
        case {"kind": "INTEGER" | "NUMERIC", "text": str(digits)}:
            node["text"] = digits.replace("_", "")
        case {"column_names": [str(name)]} if name.lower().startswith(("current_", "localtime")):
            node["column_names"] = [name.lower()]
        case {"class": "TYPE", "type_name": str(type_name)}:
            return _normalize_type(node, type_name)
        case {
            "class": "CAST",
            "type_expr": {"type_name": "DOUBLE" | "INTEGER"},
            "child": {"literal": literal},
        }:
            literal.pop("kind", None)  # INTERVAL 5 DAYS and INTERVAL '5' DAYS
        case {"type": "ARRAY_CONSTRUCTOR"}:
            arguments = [{"expression": child} for child in node.get("children", ())]
            return _copy_alias(
                node, {"class": "FUNCTION", "function_name": "list_value", "arguments": arguments}
            )
        case {"class": "FUNCTION", "function_name": str(name)}:
            return _normalize_function(node, name.lower())
    return node


def _normalize_function(node: _JsonNode, name: str) -> _JsonNode:
    """Return the JSON `node` that calls the lower-case `name` in a canonical form. May mutate `node`.

    Synonyms of functions and of date parts are unified, and a unary plus is removed.
    """
    arguments = node.get("arguments", [])
    match name, arguments:
        case "+", [{"expression": operand}]:
            return _copy_alias(node, operand)
        case "list_value", _ if not node.get("distinct") and "filter" not in node:
            return _copy_alias(node, {"class": "FUNCTION", "function_name": name, "arguments": arguments})
        case "date_part", [{"expression": {"literal": {"text": str(date_part)} as literal}}, _]:
            literal["text"] = _DATE_PART_SYNONYMS.get(date_part.lower(), date_part.lower())
            if literal["text"] == "dayofweek":
                name = "dayofweek"
                node["arguments"] = arguments[1:]
    node["function_name"] = _FUNCTION_SYNONYMS.get(name, name)
    node.get("qualified_name", {}).get("path", [name]).pop()  # The name again, after any qualifiers.
    return node


def _normalize_type(node: _JsonNode, type_name: str) -> _JsonNode:
    """Mutate the JSON type `node` to have the canonical name of `type_name`, and return it.

    Redundant parameters are removed: those of `DECIMAL(18, 3)`, and the length of a VARCHAR.
    """
    node["type_name"] = _resolve_type_name(type_name.upper())
    node.get("qualified_name", {}).get("path", [type_name]).pop()
    parameters = [child.get("literal", {}).get("text") for child in node.get("children", ())]
    is_default_decimal = node["type_name"] == "DECIMAL(18,3)" and parameters == ["18", "3"]
    if is_default_decimal or node["type_name"] == "VARCHAR":  # DuckDB ignores the length of a VARCHAR.
        node.pop("children", None)
    return node


@functools.lru_cache(256)
def _resolve_type_name(type_name: str) -> str:
    """Return DuckDB's canonical name for `type_name`, such as VARCHAR for TEXT, or else `type_name`."""
    with open_cursor() as connection:
        try:
            return str(connection.sqltype(type_name))
        except ERRORS:
            return type_name


def _copy_alias(source: _JsonNode, target: _JsonNode) -> _JsonNode:
    """Return a copy of `target` with the alias of `source`, or `target` itself if `source` has none."""
    return target | {"alias": source["alias"]} if "alias" in source else target
