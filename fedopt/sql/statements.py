"""The statements of a script, and their parser. Every token of a declaration is understood or rejected."""

import re
from dataclasses import dataclass
from enum import StrEnum

from fedopt.common.duckdb_connection import ERRORS, get_error_message, open_cursor, quote_text
from fedopt.errors import UnsupportedError
from fedopt.sql.macros import CreateMacro, match_create_macro
from fedopt.sql.syntax import QUERY_KEYWORDS, check_syntax, match_subquery
from fedopt.sql.table_declarations import TableDeclaration, parse_column_names, parse_table
from fedopt.sql.tokens import TokenSpan, TokenStream

_TIME_ZONE_SETTING = re.compile(
    r"((global|session) )?(time ?zone|table ?\. ?local ?- ?time ?- ?zone)( =| to)?"
)
_DATA_MODIFICATIONS = (("INSERT", "INTO"), ("INSERT", "OR"), ("DELETE", "FROM"), ("MERGE", "INTO"))


@dataclass(frozen=True)
class NamedQuery:
    """A view or a CTE."""

    name: str
    column_names: tuple[str, ...]
    body: TokenSpan


@dataclass(frozen=True)
class SetTimeZone:
    """`SET TimeZone = 'Area/City'`."""

    time_zone: str
    """DuckDB's canonical name of the zone."""


@dataclass(frozen=True)
class CreateRelation:
    """`CREATE TABLE`, `CREATE VIEW`, or `CREATE TABLE … AS`, which declares a `NamedQuery` as a view does."""

    span: TokenSpan
    declaration: TableDeclaration | NamedQuery
    or_replace: bool
    is_temporary: bool
    if_not_exists: bool
    is_view: bool


@dataclass(frozen=True)
class SelectStatement:
    """A query whose result goes to the caller."""

    query: TokenSpan


class ConflictAction(StrEnum):
    """What `INSERT OR …` does with a row whose primary key exists."""

    IGNORE = "IGNORE"
    REPLACE = "REPLACE"


@dataclass(frozen=True)
class InsertStatement:
    """`INSERT [OR …] INTO table_name [BY NAME | (column_names)] query`."""

    span: TokenSpan
    table_name: tuple[str, ...]
    table_index: int
    """The index of the first token of `table_name`."""
    column_names: tuple[str, ...]
    is_by_name: bool
    conflict_action: ConflictAction | None
    query: TokenSpan

    @property
    def qualified_name(self) -> str:
        """The name of the target table with its qualifiers, such as "schema.table"."""
        return ".".join(self.table_name)


type SqlStatement = CreateMacro | CreateRelation | InsertStatement | SelectStatement | SetTimeZone


def parse_statement(tokens: TokenStream, span: TokenSpan) -> SqlStatement:
    """Parse the statement at `span`. A query within it is checked for syntax, and stays a span.

    Raise `SqlError` if the statement is malformed, and `UnsupportedError` if its type is not supported.
    """
    match tokens.get_word(span.start):
        case "CREATE":
            return match_create_macro(tokens, span) or _parse_create_relation(tokens, span)
        case "SET":
            return _parse_set(tokens, span)
        case "INSERT":
            return _parse_insert(tokens, span)
    check_syntax(tokens, span)
    _check_is_query(tokens, span)
    return SelectStatement(span)


def parse_with_clause(tokens: TokenStream, span: TokenSpan) -> tuple[list[NamedQuery], TokenSpan]:
    """Return the CTEs of the syntactically valid query at `span`, and the rest of the query.

    `WITH RECURSIVE` gives no CTEs, and stays in the rest.
    """
    if tokens.get_word(span.start) != "WITH" or tokens.get_word(span.start + 1) == "RECURSIVE":
        return [], span
    ctes = []
    index = span.start
    while index == span.start or tokens.get_word(index) == ",":
        column_names, next_index = parse_column_names(tokens, index + 2, allow_duplicates=True)
        body = tokens.get_parentheses(tokens.find_word(TokenSpan(next_index, span.stop), ("(",)))
        ctes.append(NamedQuery(tokens.parse_name(index + 1), column_names, body.interior))
        index = body.stop
    return ctes, TokenSpan(index, span.stop)


def _parse_set(tokens: TokenStream, span: TokenSpan) -> SetTimeZone:
    """Parse the `SET TimeZone` at `span`, in DuckDB's or Flink's spelling, to a canonical zone name.

    Raise `UnsupportedError` for any other setting, and `SqlError` if DuckDB does not know the zone.
    """
    value_index = span.stop - 1
    setting = " ".join(map(tokens.get_lowercase, range(span.start + 1, value_index)))
    if not _TIME_ZONE_SETTING.fullmatch(setting):
        message = "The only setting is SET TimeZone = 'Area/City'."
        raise tokens.create_error(span.start, message, UnsupportedError)
    with open_cursor() as connection:
        try:
            connection.execute(f"SET SESSION TimeZone = {quote_text(tokens[value_index].text)}")
        except ERRORS as error:
            raise tokens.create_error(value_index, get_error_message(error)) from error
        ((time_zone,),) = connection.sql("SELECT current_setting('TimeZone')").fetchall()
    return SetTimeZone(time_zone)


def _parse_insert(tokens: TokenStream, span: TokenSpan) -> InsertStatement:
    """Parse the `INSERT [OR IGNORE | OR REPLACE] INTO` statement at `span`. Its query stays a span.

    Raise `SqlError` for a syntax error, and `UnsupportedError` for `RETURNING` or `ON CONFLICT`.
    """
    check_syntax(tokens, span)
    into_index = tokens.find_word(span, ("INTO",))
    match [tokens.get_word(index) for index in range(span.start + 1, into_index)]:
        case []:
            conflict_action = None
        case ["OR", "IGNORE" | "REPLACE" as action]:
            conflict_action = ConflictAction(action)
        case _:
            message = "Expected INTO, OR IGNORE or OR REPLACE."
            raise tokens.create_error(span.start + 1, message, UnsupportedError)
    table_index = into_index + 1
    table_name, index = tokens.parse_qualified_name(table_index, "the table's name")
    is_by_name, index = tokens.accept_words(index, "BY", "NAME")
    _, index = tokens.accept_words(index, "BY", "POSITION")
    column_names: tuple[str, ...] = ()
    if not match_subquery(tokens, index):
        column_names, index = parse_column_names(tokens, index)
    if column_names and is_by_name:
        raise tokens.create_error(table_index, "INSERT INTO takes BY NAME or a list of columns, not both.")
    _reject_insert_clauses(tokens, span)
    query = TokenSpan(index, span.stop)
    _check_is_query(tokens, query)
    return InsertStatement(span, table_name, table_index, column_names, is_by_name, conflict_action, query)


def _reject_insert_clauses(tokens: TokenStream, span: TokenSpan) -> None:
    """Raise `UnsupportedError` if the INSERT at `span` has `RETURNING` or `ON CONFLICT`."""
    for index in tokens.walk_top_level(span):
        if tokens.get_word(index) == "RETURNING":
            raise tokens.create_error(index, "INSERT INTO does not support RETURNING.", UnsupportedError)
        if tokens.get_word(index) == "ON" and tokens.get_word(index + 1) == "CONFLICT":
            message = "Remove ON CONFLICT: rows replace those with their primary key."
            raise tokens.create_error(index, message, UnsupportedError)


def _check_is_query(tokens: TokenStream, span: TokenSpan) -> None:
    """Raise `UnsupportedError` unless `span` is a query. `WITH … INSERT` or other DML is not one."""
    first_word = tokens.get_word(span.start)
    if first_word not in (*QUERY_KEYWORDS, "("):
        message = "A script holds SET TimeZone, CREATE TABLE, VIEW or MACRO, and one SELECT or INSERT INTO."
        raise tokens.create_error(span.start, message, UnsupportedError)
    if first_word != "WITH":
        return
    with_clause = TokenSpan(span.start, tokens.find_word(span, ("SELECT", "FROM", "VALUES")))
    for index in tokens.walk_top_level(with_clause):
        word = tokens.get_word(index)
        is_modification = word == "UPDATE" or (word, tokens.get_word(index + 1)) in _DATA_MODIFICATIONS
        if is_modification and tokens.get_word(index - 1) == ")":
            message = "WITH must be followed by a query. To insert, write INSERT INTO name WITH … SELECT …."
            raise tokens.create_error(index, message, UnsupportedError)


def _parse_create_relation(tokens: TokenStream, span: TokenSpan) -> CreateRelation:
    """Parse the `CREATE TABLE`, `CREATE TABLE … AS` or `CREATE VIEW` statement at `span`.

    Raise `UnsupportedError` for another object type, and `SqlError` if the statement is malformed.
    """
    or_replace, index = tokens.accept_words(span.start + 1, "OR", "REPLACE")
    is_temporary = tokens.get_word(index) in ("TEMP", "TEMPORARY")
    if is_temporary:
        index += 1
    object_type = tokens.get_word(index)
    if object_type not in ("TABLE", "VIEW"):
        raise tokens.create_error(index, "Expected TABLE, VIEW or MACRO.", UnsupportedError)
    if_not_exists, index = tokens.accept_words(index + 1, "IF", "NOT", "EXISTS")
    if or_replace and if_not_exists:
        raise tokens.create_error(span.start, "CREATE takes OR REPLACE or IF NOT EXISTS, not both.")
    identifiers, index = tokens.parse_qualified_name(index, f"the {object_type.lower()}'s name")
    name = ".".join(identifiers)
    definition = TokenSpan(index, span.stop)
    is_view = object_type == "VIEW"
    declaration: TableDeclaration | NamedQuery
    if is_view or tokens.get_word(index) == "AS":
        declaration = _parse_view(tokens, name, definition)
    else:
        declaration = parse_table(tokens, name, definition)
    return CreateRelation(span, declaration, or_replace, is_temporary, if_not_exists, is_view)


def _parse_view(tokens: TokenStream, name: str, definition: TokenSpan) -> NamedQuery:
    """Parse `definition`, the `[(columns)] AS query` of the view `name`, and check the query's syntax."""
    column_names, index = parse_column_names(tokens, definition.start, allow_duplicates=True)
    if tokens.get_word(index) != "AS" or index + 1 == definition.stop:
        raise tokens.create_error(index, "Expected AS and a query.")
    body = TokenSpan(index + 1, definition.stop)
    check_syntax(tokens, body)
    _check_is_query(tokens, body)
    return NamedQuery(name, column_names, body)
