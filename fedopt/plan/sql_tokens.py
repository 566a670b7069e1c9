"""Finds the functions and keywords in SQL text with DuckDB's tokenizer.

Matching the text instead would also find them in string literals, quoted identifiers and comments.
"""

import functools
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

import duckdb

from fedopt.common.duckdb_connection import SessionContext

_LEADING_NAME = re.compile(r'"((?:[^"]|"")*)"|[\w$]+')


class LexicalToken(NamedTuple):
    """One token of SQL."""

    text: str
    """A name in lower case and without quotes, an operator's first character, or empty for a literal."""
    type: duckdb.token_type


class ResolvedCalls(NamedTuple):
    """The lower-case names that SQL text calls, directly or through macros."""

    functions: frozenset[str]
    """The built-in functions and UDFs. Keywords that precede a parenthesis, such as `in`, are included."""
    macros: frozenset[str]


@functools.lru_cache(4096)
def tokenize_sql(sql: str) -> tuple[LexicalToken, ...]:
    """Return the tokens of `sql`, without its comments."""
    encoded_sql = sql.encode()  # DuckDB gives the offsets of tokens in bytes.
    located_tokens = duckdb.tokenize(sql)
    offsets = [*(offset for offset, _ in located_tokens), len(encoded_sql)]
    tokens = []
    for (start, token_type), stop in zip(located_tokens, offsets[1:], strict=True):
        text = encoded_sql[start:stop].decode()
        if token_type in (duckdb.token_type.identifier, duckdb.token_type.keyword):
            tokens.append(LexicalToken(_parse_name(text), token_type))
        elif token_type == duckdb.token_type.operator:
            tokens.append(LexicalToken(text[:1], token_type))
        elif token_type != duckdb.token_type.comment:
            tokens.append(LexicalToken("", token_type))
    return tuple(tokens)


def collect_keywords(sql: str) -> set[str]:
    """Return the unquoted keywords in `sql`, in lower case."""
    return {token.text for token in tokenize_sql(sql) if token.type == duckdb.token_type.keyword}


def resolve_calls(sql: str, context: SessionContext) -> ResolvedCalls:
    """Return the names of the functions and macros that `sql` calls, even through macros of `context`."""
    macro_definitions = dict(context.macros)
    functions = set()
    macros = set()
    pending_sql = [sql]
    while pending_sql:
        for token, next_token in itertools.pairwise(tokenize_sql(pending_sql.pop())):
            if token.type == duckdb.token_type.operator or not _is_operator(next_token, "("):
                continue
            if token.text not in macro_definitions:
                functions.add(token.text)
            elif token.text not in macros:
                macros.add(token.text)
                pending_sql.append(macro_definitions[token.text])
    return ResolvedCalls(frozenset(functions), frozenset(macros))


def iter_argument_counts(sql: str, function_name: str) -> Iterator[int]:
    """Yield the number of arguments of each call of `function_name` in `sql`."""
    tokens = tokenize_sql(sql)
    for index, (token, next_token) in enumerate(itertools.pairwise(tokens)):
        if token.text == function_name and _is_operator(next_token, "("):
            yield _count_arguments(tokens[index + 2 :])


def _count_arguments(tokens: tuple[LexicalToken, ...]) -> int:
    """Count the arguments in `tokens`, which start just after the opening parenthesis of a call."""
    depth = 0
    argument_count = 0
    for token in tokens:
        if _is_operator(token, ")]}"):
            if depth == 0:
                break
            depth -= 1
        elif _is_operator(token, "([{"):
            depth += 1
        elif depth == 0 and _is_operator(token, ","):
            argument_count += 1
        argument_count = max(argument_count, 1)
    return argument_count


def _is_operator(token: LexicalToken, characters: str) -> bool:
    """Return whether `token` is an operator whose first character is one of `characters`."""
    return token.type == duckdb.token_type.operator and token.text in characters


def _parse_name(text: str) -> str:
    """Return the leading identifier of `text`, unquoted and in lower case.

    If there is none, return all of `text`, stripped and in lower case.
    """
    match = _LEADING_NAME.match(text)
    if match is None:
        return text.strip().lower()
    name = match[0] if match[1] is None else match[1].replace('""', '"')
    return name.lower()
