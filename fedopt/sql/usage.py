"""Derives a script's `ColumnUsage` from its tokens, before any input is opened."""

from sqlglot.tokenizer_core import TokenType

from fedopt.plan.usage import ColumnUsage
from fedopt.sql.tokens import SET_OPERATORS, TokenStream

_STAR_FILTERS = frozenset(("EXCLUDE", "EXCEPT", "LIKE", "ILIKE", "GLOB", "SIMILAR", "SIMILAR TO", "NOT"))
_STAR_MODIFIERS = _STAR_FILTERS | {"REPLACE", "RENAME"}
_WORDS_BEFORE_STAR = frozenset(("SELECT", "DISTINCT", "ALL", ",", "."))
_WORDS_AFTER_STAR = frozenset((",", "FROM", "EXCLUDE"))
_QUERY_TERMINATORS = frozenset((";", *SET_OPERATORS))


def find_column_usage(tokens: TokenStream) -> ColumnUsage:
    """Return whether the script has a star, and the lower-case names that it may use as columns.

    This is a lexical approximation over all of `tokens`, so the names include keywords and table names.
    """
    has_star = _has_implicit_star(tokens)
    has_partial_star = False
    value_names = set()
    qualifier_names = set()
    for index in range(len(tokens)):
        previous_word = tokens.get_word(index - 1)
        word = tokens.get_word(index)
        next_word = tokens.get_word(index + 1)
        if word == "*" and (previous_word in _WORDS_BEFORE_STAR or next_word in _WORDS_AFTER_STAR):
            has_star = True
            has_partial_star |= next_word in _STAR_FILTERS
        elif word == "COLUMNS" and next_word == "(":
            has_star = True
            if tokens.get_word(index + 2) == "*" and tokens.get_word(index + 3) in _STAR_MODIFIERS:
                has_partial_star = True
        elif word.isidentifier() or tokens[index].token_type is TokenType.IDENTIFIER:
            if next_word == "." and tokens.get_word(index + 2) != "*" and tokens.get_word(index + 3) != "(":
                qualifier_names.add(tokens.get_lowercase(index))
            elif next_word not in ("IS", "ISNULL", "NOTNULL") and previous_word != "AS":
                value_names.add(tokens.get_lowercase(index))
    return ColumnUsage(has_star, has_partial_star, frozenset(value_names), frozenset(qualifier_names))


def _has_implicit_star(tokens: TokenStream) -> bool:
    """Return whether a query has FROM and no SELECT, as in `FROM t WHERE x > 0`."""
    clause_stack: list[set[str]] = [set()]  # The clauses seen within each open parenthesis.
    for index in range(len(tokens)):
        word = tokens.get_word(index)
        if word == "(":
            clause_stack.append(set())
        elif word == ")" or word in _QUERY_TERMINATORS:
            if clause_stack.pop() == {"FROM"}:
                return True
            if word != ")":
                clause_stack.append(set())
        elif word == "SELECT":
            clause_stack[-1].add(word)
        elif word == "FROM":
            # Within parentheses, a FROM that is not first belongs to a SELECT or a call such as `extract`.
            previous_word = tokens.get_word(index - 1)
            if previous_word == "(" or (len(clause_stack) == 1 and previous_word != "DISTINCT"):
                clause_stack[-1].add(word)
    return clause_stack[-1] == {"FROM"}
