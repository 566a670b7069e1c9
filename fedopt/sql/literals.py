"""Finds the literals that bypass sqlglot, which would change them or be too slow to parse them."""

import re

from sqlglot.tokenizer_core import TokenType

from fedopt.sql.tokens import TokenSpan, TokenStream

MIN_LIST_TOKENS = 200
"""A shorter IN list is bound value by value."""

_UNIT = r"(?:year|quarter|month|week|day|hour|minute|second|millisecond|microsecond)s?"
_COUNT_AND_UNIT = re.compile(rf"(\d{{1,9}}) +({_UNIT})", re.IGNORECASE | re.ASCII)
_ANY_UNIT = re.compile(rf"{_UNIT}|decades?|century|centuries|millenni(?:um|a)", re.IGNORECASE)
_LITERAL_WORDS = frozenset((",", "-", "+", "(", ")", "::", "NULL", "TRUE", "FALSE", "CAST", "AS"))
_TYPED_LITERAL_PREFIXES = ("DATE", "TIMESTAMP", "TIMESTAMPTZ", "TIME", "UUID")


def match_literal_list(tokens: TokenStream, index: int) -> TokenSpan | None:
    """Return the span of the values in the `IN (…)` list whose parenthesis opens at `index`.

    Return None unless the list has only literals and at least `MIN_LIST_TOKENS` tokens.
    """
    if tokens.get_word(index) != "(" or tokens.get_word(index - 1) != "IN":
        return None
    values = tokens.get_parentheses(index).interior
    if values.length < MIN_LIST_TOKENS:
        return None
    return values if all(_is_literal_syntax(tokens, index) for index in values.indexes) else None


def is_literal(tokens: TokenStream, index: int) -> bool:
    """Return whether the token at `index` is a number or a string."""
    return tokens[index].token_type in (TokenType.NUMBER, TokenType.STRING)


def _is_literal_syntax(tokens: TokenStream, index: int) -> bool:
    """Return whether the token at `index` is a literal, or punctuation, a sign or a cast around one."""
    if is_literal(tokens, index):
        return True
    word = tokens.get_word(index)
    if word in _LITERAL_WORDS or tokens.get_word(index - 1) in ("::", "AS"):
        return True
    return word in _TYPED_LITERAL_PREFIXES and tokens.is_string(index + 1)


def rewrite_interval(tokens: TokenStream, index: int) -> str | None:
    """Return SQL to parse in place of the tokens `INTERVAL 'text'` at `index`.

    sqlglot would truncate '1.5 hours' to one hour. Return None if `index` starts no such literal, or a unit
    follows the string.
    """
    if tokens.get_word(index) != "INTERVAL" or not tokens.is_string(index + 1):
        return None
    if _ANY_UNIT.fullmatch(tokens.get_word(index + 2)):
        return None
    if match := _COUNT_AND_UNIT.fullmatch(tokens[index + 1].text):
        return f"INTERVAL '{match[1]}' {match[2]}"
    return f"CAST({tokens.get_source_text(index + 1)} AS INTERVAL)"
