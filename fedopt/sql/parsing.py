"""Parses one query level into sqlglot's syntax tree, and verifies the tree against DuckDB's parser.

Subqueries, window calls and long lists of literals are not parsed. The tree has a placeholder identifier for
each, which encodes its token span.
"""

from sqlglot import exp
from sqlglot.errors import ParseError
from sqlglot.tokenizer_core import Token, TokenType

from fedopt.errors import UnsupportedError
from fedopt.sql.literals import is_literal, match_literal_list, rewrite_interval
from fedopt.sql.roundtrip import generate_sql, is_equivalent
from fedopt.sql.supported import find_unsupported_argument
from fedopt.sql.syntax import match_subquery, match_window_call
from fedopt.sql.tokens import DIALECT, TokenSpan, TokenStream

PLACEHOLDER_MARKER = "\0"
"""No script contains this character, so a name that does is a placeholder."""
_PRINTABLE_MARKER = "placeholder "

_PARSER = DIALECT.parser_class
_NORMALIZED_FUNCTIONS = {*_PARSER.FUNCTIONS, *_PARSER.FUNCTION_PARSERS} - {
    *("CAST", "TRY_CAST", "EXTRACT", "POSITION", "OVERLAY", "CASE", "COLUMNS", "AND", "OR", "IN", "EXISTS"),
    *("LIKE", "ILIKE", "GLOB", "ARRAY", "STRUCT", "UNNEST", "DECIMAL", "ANY", "ALL"),
}
"""The functions whose names or arguments sqlglot would rewrite, apart from those with special syntax."""


def parse_span(tokens: TokenStream, span: TokenSpan, prefix: str = "") -> exp.Expr:
    """Return the syntax tree of the SQL `prefix` followed by `span`: one query level or one expression.

    Raise `UnsupportedError` if sqlglot cannot parse the text, parses it differently from DuckDB, or produces
    a clause that the binder would ignore.
    """
    parser_input = _ParserInput(tokens, span)
    prefix_tokens = _tokenize_replacement(prefix, tokens[span.start])
    try:
        (tree,) = DIALECT.parser().parse([*prefix_tokens, *parser_input.parser_tokens], tokens.sql)
    except ParseError as error:
        raise tokens.create_fallback_error(span.start, "This syntax") from error
    assert tree
    if unsupported := find_unsupported_argument(tree):
        node, argument_name = unsupported
        node_offset = None if node is tree else find_offset(node)
        message = f"{argument_name.upper()} is left to DuckDB."
        raise tokens.create_offset_error(
            node_offset or tokens.get_offset(span.start), message, UnsupportedError
        )
    _split_distinct_arguments(tree)
    select = "" if isinstance(tree, exp.Query) else "SELECT "
    original_sql = f"{select}{prefix} {tokens.to_sql(span, parser_input.edits)}"
    generated_sql = generate_sql(tree)
    if generated_sql is None or not is_equivalent(
        original_sql, select + generated_sql.replace(PLACEHOLDER_MARKER, _PRINTABLE_MARKER)
    ):
        raise tokens.create_fallback_error(span.start, "This syntax")
    return tree


def get_placeholder_span(node: exp.Expr) -> TokenSpan | None:
    """Return the span of the window call, subquery or list of literals that `node` stands for.

    Return None if `node` is no placeholder.
    """
    while isinstance(node, exp.Subquery):
        node = node.this
    name = (node.expressions[0] if isinstance(node, exp.Select) else node).name
    return TokenSpan(*map(int, name[1:].split())) if name.startswith(PLACEHOLDER_MARKER) else None


def find_offset(node: exp.Expr) -> int | None:
    """Return the character offset in the script of the first name or literal in `node`.

    If `node` has none, use its nearest ancestor that has one, or else return None.
    """
    offsets = [descendant.meta["start"] for descendant in node.walk() if "start" in descendant.meta]
    if offsets:
        return int(min(offsets))
    return find_offset(node.parent) if node.parent else None


class _ParserInput:
    """The tokens that sqlglot parses for `span`, and the edits that give the user's text the same meaning."""

    def __init__(self, tokens: TokenStream, span: TokenSpan) -> None:
        self._tokens = tokens
        self._span = span
        self.parser_tokens: list[Token] = []
        self.edits: dict[TokenSpan, str] = {}
        index = span.start
        while index < span.stop:
            index = self._convert(index)

    def _convert(self, index: int) -> int:
        """Append the construct at `index` to `parser_tokens`, and return the next index to convert.

        A window call, a subquery or a long list of literals becomes a placeholder, and syntax that sqlglot
        would alter is respelled. Placeholders and rewritten intervals are also recorded in `edits`.
        """
        tokens = self._tokens
        token = tokens[index]
        if call := match_window_call(tokens, index):
            self.edits[call] = self._add_placeholder(token, call)
            return call.stop
        if subquery := match_subquery(tokens, index):
            self.parser_tokens += [token, _create_token(token, TokenType.SELECT, "SELECT")]
            self.edits[subquery] = f"(SELECT {self._add_placeholder(token, subquery)})"
            self.parser_tokens.append(tokens[subquery.stop - 1])
            return subquery.stop
        if values := match_literal_list(tokens, index):
            self.parser_tokens.append(token)
            self.edits[values] = self._add_placeholder(token, values)
            return values.stop
        if interval := rewrite_interval(tokens, index):
            self.parser_tokens += _tokenize_replacement(interval, token)
            self.edits[TokenSpan(index, index + 2)] = interval
            return index + 2

        word = tokens.get_word(index)
        previous_word = tokens.get_word(index - 1)
        if word == "." and tokens.get_word(index + 1)[:1].isdigit():
            # sqlglot would write .5 as 0.5, which has another type.
            number = tokens.to_sql(TokenSpan(index, index + 2))
            self.parser_tokens.append(_create_token(token, TokenType.NUMBER, number))
            return index + 2
        if previous_word in ("->", "->>") and is_literal(tokens, index):
            # sqlglot would rewrite a bare key as a JSON path, which 'a.b' is not.
            self.parser_tokens += [
                *_tokenize_replacement("(", token),
                token,
                *_tokenize_replacement(")", token),
            ]
        elif word == "[" and previous_word == "IN":
            # sqlglot would take the list for IN (…), which treats NULL differently.
            self.parser_tokens += [*_tokenize_replacement("ARRAY", token), token]
        elif self._is_normalized_call(index):
            # With a space in its name, sqlglot does not recognize the function and leaves it unchanged.
            self.parser_tokens.append(_create_token(token, TokenType.VAR, token.text + " "))
        else:
            self.parser_tokens.append(token)
        return index + 1

    def _add_placeholder(self, location: Token, span: TokenSpan) -> str:
        """Append an identifier that encodes `span` to `parser_tokens`, and return its spelling for DuckDB.

        The identifier gets the source position of `location`.
        """
        name = f"{span.start} {span.stop}"
        self.parser_tokens.append(_create_token(location, TokenType.IDENTIFIER, PLACEHOLDER_MARKER + name))
        return f'"{_PRINTABLE_MARKER}{name}"'

    def _is_normalized_call(self, index: int) -> bool:
        """Return whether `index` starts a call of a function that sqlglot would rewrite on parsing.

        Those are the `_NORMALIZED_FUNCTIONS`. Special syntax that sqlglot must parse itself, such as `TRIM(x
        FROM y)` or an aggregate's `FILTER (…)`, gives False.
        """
        tokens = self._tokens
        name = tokens.get_word(index)
        previous_word = tokens.get_word(index - 1)
        if name not in _NORMALIZED_FUNCTIONS or tokens.get_word(index + 1) != "(" or previous_word == "::":
            return False
        arguments = tokens.get_parentheses(index + 1).interior
        if name in ("SUBSTRING", "TRIM"):
            return not tokens.has_word(arguments, ("FROM", "FOR", "BOTH", "LEADING", "TRAILING"))
        last_words = (tokens.get_word(arguments.stop - 2), tokens.get_word(arguments.stop - 1))
        if last_words in (("IGNORE", "NULLS"), ("RESPECT", "NULLS")):
            return name not in ("FIRST_VALUE", "LAST_VALUE", "LAG", "LEAD")
        if name == "FILTER":
            return previous_word != ")"
        if name == "REPLACE":
            return not tokens.has_word(arguments, ("AS",))
        return index == self._span.start or previous_word != "AS"


def _split_distinct_arguments(tree: exp.Expr) -> None:
    """Rewrite each `f(DISTINCT a, b)` in `tree` in place to have the arguments `DISTINCT a` and `b`.

    sqlglot parses them as one row value.
    """
    for distinct in list(tree.find_all(exp.Distinct)):
        order = distinct.parent if isinstance(distinct.parent, exp.Order) else None
        call = (order or distinct).parent
        if len(distinct.expressions) < 2 or not isinstance(call, exp.Anonymous) or len(call.expressions) > 1:
            continue
        first, *middle, last = distinct.expressions
        if order:
            order.set("this", last)
        call.set("expressions", [exp.Distinct(expressions=[first]), *middle, order or last])


def _tokenize_replacement(sql: str, location: Token) -> list[Token]:
    """Return the tokens of `sql`, each with the source position of `location`."""
    return [_create_token(location, token.token_type, token.text) for token in DIALECT.tokenize(sql)]


def _create_token(location: Token, token_type: TokenType, text: str) -> Token:
    """Return a token of `token_type` and `text` with the source position of `location`."""
    return Token(token_type, text, location.line, location.col, location.start, location.end)
