"""A tokenized script, whose token ranges can be parsed, rewritten, passed to DuckDB or cited in errors."""

import re
from collections.abc import Container, Iterator, Mapping
from types import MappingProxyType
from typing import ClassVar, NamedTuple

from sqlglot.dialects.duckdb import DuckDB
from sqlglot.errors import TokenError
from sqlglot.tokenizer_core import Token, TokenType

from fedopt.common.duckdb_connection import list_keywords_before_values, quote_name
from fedopt.errors import SqlError, UnsupportedError
from fedopt.sql.excerpts import format_sql_error

MAX_CHARACTERS = 1_000_000
MAX_NESTING_DEPTH = 64

DIALECT = DuckDB()
SET_OPERATORS = ("UNION", "EXCEPT", "INTERSECT")
NAMED_ARGUMENT_OPERATORS = (":=", "=>")

_QUOTED_TYPES = (TokenType.IDENTIFIER, TokenType.STRING, TokenType.BYTE_STRING, TokenType.HEREDOC_STRING)
_CLOSING_BRACKETS = {"(": ")", "[": "]", "{": "}"}


class _BacktickDialect(DuckDB):
    """DuckDB's lexical rules, and Flink's identifiers in backticks."""

    class Tokenizer(DuckDB.Tokenizer):
        IDENTIFIERS: ClassVar = ['"', "`"]


class TokenSpan(NamedTuple):
    """The half-open range of token indexes from `start` to `stop`."""

    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start

    @property
    def indexes(self) -> range:
        return range(self.start, self.stop)

    @property
    def interior(self) -> TokenSpan:
        """The span without its first and last token, which are usually brackets."""
        return TokenSpan(self.start + 1, self.stop - 1)

    def skip(self, token_count: int) -> TokenSpan:
        """Return the span without its first `token_count` tokens."""
        return TokenSpan(self.start + token_count, self.stop)


type TextEdits = Mapping[TokenSpan, str]
"""The SQL that replaces each span."""
NO_EDITS: TextEdits = MappingProxyType({})


class TokenStream:
    """The tokens of `sql`, with random access. Its brackets are known to be balanced.

    An index counts tokens, and an offset counts characters of `sql`. If given, errors quote `displayed_sql`,
    which must have the same offsets as `sql`.
    """

    def __init__(self, sql: str, displayed_sql: str | None = None) -> None:
        """Tokenize `sql`.

        Raise `SqlError` if it is too long, is not valid text, or has an unclosed quote or comment, or
        brackets that are unbalanced or nest too deeply.
        """
        if len(sql) > MAX_CHARACTERS:
            raise SqlError(f"The SQL has {len(sql):,} characters; the limit is {MAX_CHARACTERS:,}.")
        self.sql = sql
        self._displayed_sql = displayed_sql or sql
        self._check_encoding()
        self._tokens = self._tokenize()
        self._words = [
            "" if token.token_type in _QUOTED_TYPES else " ".join(token.text.upper().split())
            for token in self._tokens
        ]
        self._closing_indexes = self._match_brackets()

    def __len__(self) -> int:
        return len(self._tokens)

    def __getitem__(self, index: int) -> Token:
        return self._tokens[index]

    @property
    def full_span(self) -> TokenSpan:
        return TokenSpan(0, len(self._tokens))

    def get_word(self, index: int) -> str:
        """Return the token at `index` in upper case, or "" if it is quoted or `index` is out of range."""
        return self._words[index] if 0 <= index < len(self._words) else ""

    def get_lowercase(self, index: int) -> str:
        """Return the token at `index` in lower case, without its quotes."""
        return self._tokens[index].text.lower()

    def collect_lowercase(self, span: TokenSpan) -> set[str]:
        """Return the distinct tokens of `span` in lower case, without their quotes."""
        return {token.text.lower() for token in self._tokens[span.start : span.stop]}

    def get_source_text(self, index: int) -> str:
        """Return the token at `index` exactly as it is written, with its quotes."""
        token = self._tokens[index]
        return self.sql[token.start : token.end + 1]

    def get_offset(self, index: int) -> int:
        """Return the character offset of the token at `index`, or past the last token the script's end."""
        return self._tokens[index].start if index < len(self._tokens) else len(self.sql.rstrip())

    def get_end_offset(self, span: TokenSpan) -> int:
        """Return the offset just past the last token of `span`."""
        return self._tokens[span.stop - 1].end + 1

    def contains_offset(self, span: TokenSpan, offset: int) -> bool:
        """Return whether the character at `offset` lies within the text of `span`."""
        return self.get_offset(span.start) <= offset < self.get_end_offset(span)

    def is_string(self, index: int) -> bool:
        """Return whether the token at `index` is a string literal. `index` may be past the last token."""
        return index < len(self._tokens) and self._tokens[index].token_type is TokenType.STRING

    def is_identifier(self, index: int) -> bool:
        """Return whether the token at `index` is a quoted identifier, or a word that is not reserved."""
        if self._tokens[index].token_type is TokenType.IDENTIFIER:
            return True
        word = self.get_word(index)
        return word.isidentifier() and word.lower() not in list_keywords_before_values()

    def is_parenthesized(self, span: TokenSpan) -> bool:
        """Return whether one pair of parentheses encloses all of `span`."""
        return self.get_word(span.start) == "(" and self.get_parentheses(span.start) == span

    def parse_name(self, index: int, expected: str = "a name") -> str:
        """Return the identifier or keyword at `index`, without its quotes and in its original case.

        For any other token, raise a `SqlError` that says what was `expected`.
        """
        is_quoted = index < len(self._tokens) and self._tokens[index].token_type is TokenType.IDENTIFIER
        if not is_quoted and not self.get_word(index).isidentifier():
            raise self.create_error(index, f"Expected {expected}.")
        return self._tokens[index].text

    def parse_qualified_name(self, index: int, expected: str) -> tuple[tuple[str, ...], int]:
        """Return the identifiers of the name such as `schema.table` at `index`, and the next index to parse.

        If an identifier is missing, raise a `SqlError` that says what was `expected`.
        """
        identifiers = [self.parse_name(index, expected)]
        while self.get_word(index + 1) == ".":
            index += 2
            identifiers.append(self.parse_name(index, expected))
        return tuple(identifiers), index + 1

    def get_name_span(self, start: int) -> TokenSpan:
        """Return the span of the qualified name at `start`, without checking its identifiers."""
        index = start
        while self.get_word(index + 1) == "." and index + 2 < len(self._tokens):
            index += 2
        return TokenSpan(start, index + 1)

    def skip_words(self, index: int, *words: str) -> int:
        """Return the first index from `index` on whose word is not among `words`."""
        while self.get_word(index) in words:
            index += 1
        return index

    def accept_words(self, index: int, *words: str) -> tuple[bool, int]:
        """Return whether the sequence of upper-case `words` starts at `index`, and the next index to parse.

        Without a match, the next index is `index` itself.
        """
        is_match = tuple(self._words[index : index + len(words)]) == words
        return is_match, index + len(words) if is_match else index

    def get_parentheses(self, index: int) -> TokenSpan:
        """Return the span from the opening parenthesis at `index` through the one that closes it.

        Raise `SqlError` if the token at `index` is no opening parenthesis.
        """
        if self.get_word(index) != "(":
            raise self.create_error(index, "Expected an opening parenthesis.")
        return TokenSpan(index, self._closing_indexes[index] + 1)

    def walk_top_level(self, span: TokenSpan) -> Iterator[int]:
        """Yield the indexes of `span` that are outside brackets. A bracketed group yields its first index."""
        index = span.start
        while index < span.stop:
            yield index
            index = self._closing_indexes.get(index, index) + 1

    def find_word(self, span: TokenSpan, words: Container[str]) -> int:
        """Return the first index of `span` outside brackets with one of the upper-case `words`.

        Return `span.stop` if there is none.
        """
        for index in self.walk_top_level(span):
            if self._words[index] in words:
                return index
        return span.stop

    def has_word(self, span: TokenSpan, words: Container[str]) -> bool:
        """Return whether one of the upper-case `words` occurs in `span` outside brackets."""
        return self.find_word(span, words) < span.stop

    def split(self, span: TokenSpan, separator: str = ",") -> list[TokenSpan]:
        """Return the non-empty spans between the top-level occurrences of `separator` in `span`."""
        elements = []
        start = span.start
        for index in self.walk_top_level(span):
            if self._words[index] == separator:
                elements.append(TokenSpan(start, index))
                start = index + 1
        elements.append(TokenSpan(start, span.stop))
        return [element for element in elements if element.length]

    def split_statements(self) -> list[TokenSpan]:
        """Return the non-empty statements of the script, without their semicolons."""
        return self.split(self.full_span, ";")

    def to_sql(self, span: TokenSpan, edits: TextEdits = NO_EDITS, *, keep_offsets: bool = False) -> str:
        """Return the user's text of `span` for DuckDB, with `edits` applied and backticks converted.

        An edit within another edit is ignored. With `keep_offsets`, a replacement is padded to the length of
        the text that it replaces.
        """
        if not span.length:
            return ""
        replacements = {
            TokenSpan(index, index + 1): quote_name(self._tokens[index].text)
            for index in span.indexes
            if self.sql[self._tokens[index].start] == "`"
        }
        replacements.update(edits)
        chunks = []
        copied_offset = self.get_offset(span.start)
        for edited_span in sorted(replacements, key=lambda edited: (edited.start, -edited.stop)):
            start_offset = self.get_offset(edited_span.start)
            if start_offset < copied_offset:
                continue
            chunks.append(self.sql[copied_offset:start_offset])
            copied_offset = self.get_end_offset(edited_span)
            replacement = replacements[edited_span]
            chunks.append(replacement.ljust(copied_offset - start_offset) if keep_offsets else replacement)
        chunks.append(self.sql[copied_offset : self.get_end_offset(span)])
        return "".join(chunks)

    def apply_edits(self, edits: TextEdits) -> TokenStream:
        """Return a new stream of the script with the disjoint `edits` applied, or `self` if there are none.

        Token indexes and character offsets change, and errors quote the edited text.
        """
        if not edits:
            return self
        chunks = []
        copied_offset = 0
        for span, replacement in sorted(edits.items()):
            # The spaces keep a replacement from merging with the adjacent tokens.
            chunks += [self.sql[copied_offset : self.get_offset(span.start)], f" {replacement} "]
            copied_offset = self.get_end_offset(span)
        return TokenStream("".join(chunks) + self.sql[copied_offset:])

    def mask_spans(self, spans: list[TokenSpan]) -> TokenStream:
        """Return a new stream with the text of `spans` replaced by spaces, or `self` if there are none.

        Character offsets are preserved, and errors quote the original text.
        """
        if not spans:
            return self
        characters = list(self.sql)
        for span in spans:
            for offset in range(self.get_offset(span.start), self.get_end_offset(span)):
                if characters[offset] != "\n":
                    characters[offset] = " "
        return TokenStream("".join(characters), self._displayed_sql)

    def format_location(self, offset: int) -> str:
        """Return "Line 3, column 7" for `offset`. Both count from 1."""
        line = self.sql.count("\n", 0, offset) + 1
        column = offset - self.sql.rfind("\n", 0, offset)
        return f"Line {line}, column {column}"

    def create_error(self, index: int, message: str, error_type: type[SqlError] = SqlError) -> SqlError:
        """Return an error that points at the token at `index`."""
        return self.create_offset_error(self.get_offset(index), message, error_type)

    def create_offset_error(
        self, offset: int, message: str, error_type: type[SqlError] = SqlError
    ) -> SqlError:
        """Return an `error_type` with `offset` set, and a message that has a location and an excerpt.

        `offset` is the character to point at. Secrets in the excerpt are masked.
        """
        description = format_sql_error(self._displayed_sql, offset, message)
        error = error_type(f"{self.format_location(offset)}: {description}")
        error.offset = offset
        return error

    def create_fallback_error(self, index: int, subject: str) -> SqlError:
        """Return an `UnsupportedError` at the token `index`, which triggers the passthrough fallback.

        `subject` names the unsupported syntax in the message "<subject> is left to DuckDB."
        """
        return self.create_error(index, f"{subject} is left to DuckDB.", UnsupportedError)

    def _check_encoding(self) -> None:
        """Raise `SqlError` if `sql` contains a NUL character or a surrogate code point."""
        if "\0" in self.sql:
            message = "SQL cannot contain a NUL character. Is the file UTF-16?"
            raise self.create_offset_error(self.sql.index("\0"), message)
        if surrogate := re.search("[\ud800-\udfff]", self.sql):
            self._displayed_sql = self.sql.encode(errors="replace").decode()
            raise self.create_offset_error(surrogate.start(), "The SQL is not valid UTF-8 here.")

    def _tokenize(self) -> list[Token]:
        """Return the tokens of `sql`. Raise a located `SqlError` for an unclosed quote or comment."""
        tokenizer = _BacktickDialect().tokenizer()
        try:
            return tokenizer.tokenize(self.sql)
        except TokenError:
            pass  # Its message quotes the SQL, with any secret, so it must not become our error's context.
        tokenized_length = tokenizer.tokens[-1].end + 1 if tokenizer.tokens else 0
        offset = len(self.sql) - len(self.sql[tokenized_length:].lstrip())
        raise self.create_offset_error(offset, "A quote or comment is never closed.")

    def _match_brackets(self) -> dict[int, int]:
        """Return the index of each closing bracket, by the index of its opening bracket.

        Raise `SqlError` if the brackets are unbalanced, or nest deeper than `MAX_NESTING_DEPTH`.
        """
        closing_indexes = {}
        open_indexes = []
        for index, word in enumerate(self._words):
            if word in _CLOSING_BRACKETS:
                open_indexes.append(index)
                if len(open_indexes) > MAX_NESTING_DEPTH:
                    message = f"Brackets nest deeper than the limit of {MAX_NESTING_DEPTH}."
                    raise self.create_error(index, message)
            elif word in (")", "]", "}"):
                if not open_indexes or _CLOSING_BRACKETS[self._words[open_indexes[-1]]] != word:
                    raise self.create_error(index, f"This {word} has no matching opening bracket.")
                closing_indexes[open_indexes.pop()] = index
        if open_indexes:
            index = open_indexes[-1]
            raise self.create_error(index, f"This {self._words[index]} is never closed.")
        return closing_indexes
