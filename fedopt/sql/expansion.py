"""Rejects SQL that grows exponentially when DuckDB inlines its lateral aliases or its macros."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fedopt.sql.syntax import split_select_list
from fedopt.sql.tokens import NAMED_ARGUMENT_OPERATORS, SET_OPERATORS, TokenSpan, TokenStream

MAX_EXPANDED_TOKENS = 50_000
"""How many tokens the aliases of one select list, or the macro calls of one statement, may add."""
MAX_NESTED_MACRO_CALLS = 1_000
"""How many calls one macro may lead to. DuckDB takes quadratic time to optimize them."""

_CALL_KEY = "\0"
_BODY_TOKEN_KEY = ""
_SELECT_LIST_TERMINATORS = frozenset((")", ";", "FROM", "WHERE", "GROUP BY", "ORDER BY", *SET_OPERATORS))


class MacroSize(NamedTuple):
    """The size of a macro's body, with the macros that it calls inlined."""

    token_count: int
    parameter_use_counts: Mapping[str, int]
    """By parameter name, in the order of declaration."""
    call_count: int


def check_alias_expansion(tokens: TokenStream) -> None:
    """Raise `SqlError` if inlining the aliases of a select list exceeds `MAX_EXPANDED_TOKENS`."""
    for index in range(len(tokens)):
        if tokens.get_word(index) == "SELECT":
            items = split_select_list(tokens, TokenSpan(index + 1, len(tokens)), _SELECT_LIST_TERMINATORS)
            _check_select_list(tokens, items)


def _check_select_list(tokens: TokenStream, items: Sequence[TokenSpan]) -> None:
    """Raise `SqlError` if inlining the lateral aliases in `items` adds over `MAX_EXPANDED_TOKENS`."""
    alias_sizes: dict[str, int] = {}
    column_names: set[str] = set()
    total_count = 0
    for item in items:
        alias, value = _split_alias(tokens, item)
        names = [tokens.get_lowercase(index) for index in value.indexes if _is_bare_name(tokens, index)]
        added_count = sum(alias_sizes.get(name, 0) for name in names)
        total_count += added_count
        if total_count > MAX_EXPANDED_TOKENS:
            message = (
                f"Inlining the aliases in this select list adds over {MAX_EXPANDED_TOKENS:,} tokens."
                " Compute some of them in a subquery."
            )
            raise tokens.create_error(item.start, message)
        # A name that is used before it is an alias refers to a column, which takes precedence.
        column_names.update(name for name in names if name not in alias_sizes)
        if alias and alias not in column_names:
            alias_sizes[alias] = value.length + added_count


def _split_alias(tokens: TokenStream, item: TokenSpan) -> tuple[str, TokenSpan]:
    """Return the lower-case alias of the select `item`, or "" if it has none, and its value's span.

    This is a heuristic: the last operand of an item without an alias may be mistaken for one.
    """
    if tokens.get_word(item.start + 1) == ":" and item.length > 2:
        return tokens.get_lowercase(item.start), item.skip(2)
    last_index = item.stop - 1
    previous_word = tokens.get_word(last_index - 1)
    follows_value = (
        previous_word in (")", "]", "}", "") or previous_word.isidentifier() or previous_word[:1].isdigit()
    )
    if item.length > 1 and follows_value and _is_bare_name(tokens, last_index):
        return tokens.get_lowercase(last_index), TokenSpan(item.start, last_index)
    return "", item


def _is_bare_name(tokens: TokenStream, index: int) -> bool:
    """Return whether the token at `index` is a name that is neither qualified nor called."""
    word = tokens.get_word(index)
    is_name = word.isidentifier() if word else not tokens.is_string(index)
    return is_name and tokens.get_word(index - 1) != "." and tokens.get_word(index + 1) != "("


def measure_macro(
    tokens: TokenStream, body: TokenSpan, parameters: Sequence[str], macro_sizes: Mapping[str, MacroSize]
) -> MacroSize:
    """Count the tokens, the uses of each of `parameters` and the macro calls in a macro's `body`.

    The counts are those after inlining the other macros, whose sizes `macro_sizes` has by name. Raise
    `SqlError` if the inlining exceeds `MAX_NESTED_MACRO_CALLS` or `MAX_EXPANDED_TOKENS`.
    """
    counts = _count_tokens(tokens, body, macro_sizes)
    call_count = counts.pop(_CALL_KEY, 0)
    if call_count > MAX_NESTED_MACRO_CALLS:
        message = f"This macro expands to over {MAX_NESTED_MACRO_CALLS:,} macro calls."
        raise tokens.create_error(body.start, message)
    check_macro_expansion(tokens, body, macro_sizes)
    return MacroSize(counts.total(), {name: counts[name] for name in parameters}, call_count)


def check_macro_expansion(tokens: TokenStream, span: TokenSpan, macro_sizes: Mapping[str, MacroSize]) -> None:
    """Raise `SqlError` if inlining the macro calls in `span` adds over `MAX_EXPANDED_TOKENS`."""
    counts = _count_tokens(tokens, span, macro_sizes)
    if counts.total() - counts[_CALL_KEY] - span.length > MAX_EXPANDED_TOKENS:
        message = f"Inlining the macro calls here adds over {MAX_EXPANDED_TOKENS:,} tokens."
        raise tokens.create_error(span.start, message)


def _count_tokens(tokens: TokenStream, span: TokenSpan, macro_sizes: Mapping[str, MacroSize]) -> Counter[str]:
    """Count the tokens of `span` by their lower-case text, with its macro calls inlined.

    Tokens from a macro's body count under `_BODY_TOKEN_KEY`, and macro calls under `_CALL_KEY`.
    """
    counts = Counter[str]()
    index = span.start
    while index < span.stop:
        name = tokens.get_lowercase(index)
        if name not in macro_sizes or tokens.get_word(index + 1) != "(":
            counts[name] += 1
            index += 1
            continue
        size = macro_sizes[name]
        parentheses = tokens.get_parentheses(index + 1)
        counts[_CALL_KEY] += 1 + size.call_count
        counts[_BODY_TOKEN_KEY] += size.token_count - sum(size.parameter_use_counts.values())
        arguments = tokens.split(parentheses.interior)
        for parameter, argument in zip(size.parameter_use_counts, arguments, strict=False):
            if tokens.get_word(argument.start + 1) in NAMED_ARGUMENT_OPERATORS:
                parameter = tokens.get_lowercase(argument.start)
            use_count = size.parameter_use_counts.get(parameter, 1)
            for key, count in _count_tokens(tokens, argument, macro_sizes).items():
                counts[key] += count * use_count
        index = parentheses.stop
    return counts
