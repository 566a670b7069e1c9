"""Substitutes literals for the parameters `$name`, `$1` and `?` of a script."""

import itertools
from collections.abc import Mapping, Sequence

from fedopt.common.duckdb_connection import ERRORS, get_error_message, open_cursor, quote_text
from fedopt.errors import OptionError, suggest_name
from fedopt.sql.tokens import TokenSpan, TokenStream

type Parameters = Mapping[str, object] | Sequence[object]


def tokenize_script(sql: str, parameters: Parameters | None) -> TokenStream:
    """Tokenize `sql`, with the literal of a value in `parameters` in place of each placeholder.

    Raise `SqlError` for a placeholder without a value, and `OptionError` if `parameters` is no mapping or
    sequence, or has a value that is unused or has no SQL type.
    """
    tokens = TokenStream(sql.removeprefix("\N{BYTE ORDER MARK}"))
    if isinstance(parameters, str | bytes) or not isinstance(parameters, Mapping | Sequence | None):
        raise OptionError('params takes a dict, such as {"threshold": 5}, or a list.')
    items = parameters.items() if isinstance(parameters, Mapping) else enumerate(parameters or (), 1)
    values = {str(name).lower(): value for name, value in items}
    placeholders = _find_placeholders(tokens)
    for span, name in placeholders.items():
        if name not in values:
            advice = suggest_name(name, values) or f" Give it with params= or --param {name}=VALUE."
            raise tokens.create_error(span.start, f"The parameter {name} has no value.{advice}")
    if unused_names := values.keys() - placeholders.values():
        name = min(unused_names)
        raise OptionError(f"The SQL has no parameter {name}.{suggest_name(name, placeholders.values())}")
    literals = {span: _format_literal(name, values[name]) for span, name in placeholders.items()}
    return tokens.apply_edits(literals)


def _find_placeholders(tokens: TokenStream) -> dict[TokenSpan, str]:
    """Return the lower-case name of each `$name`, `$1` and `?` in `tokens`, by span.

    The name of a `?` is its position among the question marks, from 1.
    """
    placeholders = {}
    positions = itertools.count(1)
    for index in range(len(tokens)):
        if tokens.get_word(index) == "?":
            placeholders[TokenSpan(index, index + 1)] = str(next(positions))
        elif tokens.get_word(index) == "$":
            next_word = tokens.get_word(index + 1)
            name = next_word if next_word.isdigit() else tokens.parse_name(index + 1)
            placeholders[TokenSpan(index, index + 2)] = name.lower()
    return placeholders


def _format_literal(name: str, value: object) -> str:
    """Return SQL for the `value` of the parameter `name`, with the type that DuckDB would give it.

    Raise `OptionError` if DuckDB has no type for `value`.
    """
    if value is None:
        return "NULL"
    if isinstance(value, str):
        return quote_text(value)
    if type(value) is int:
        return str(value) if value >= 0 else f"({value})"
    with open_cursor() as connection:
        try:
            ((type_name, text),) = connection.execute("SELECT typeof($1), $1::VARCHAR", [value]).fetchall()
        except ERRORS as error:
            raise OptionError(f"The parameter {name} has no SQL type: {get_error_message(error)}") from error
    return "NULL" if text is None else f"CAST({quote_text(text)} AS {type_name})"
