"""Parses the columns, constraints and options of `CREATE TABLE`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from fedopt.errors import SqlError, UnsupportedError
from fedopt.plan.table_options import VARIABLE_REFERENCE, TableOptions
from fedopt.sql.syntax import check_syntax
from fedopt.sql.tokens import TokenSpan, TokenStream

_CREATE_IN_DATABASE = "For a target, create the table in the database, whose constraints then apply."
_UNSUPPORTED_CLAUSES = {
    "DEFAULT": f"For an input, compute a column with coalesce. {_CREATE_IN_DATABASE}",
    "CHECK": f"For an input, use WHERE. {_CREATE_IN_DATABASE}",
    "UNIQUE": f"Declare a PRIMARY KEY. {_CREATE_IN_DATABASE}",
    "REFERENCES": _CREATE_IN_DATABASE,
    "FOREIGN KEY": _CREATE_IN_DATABASE,
    "METADATA": "Compute the column from a hidden one, as in: ts AS _timestamp.",
    "GENERATED": "Write a computed column as: name AS expression.",
    "AS": "Write a computed column without a type: name AS expression.",
}
_TYPE_TERMINATORS = ("NOT", "NULL", "CONSTRAINT", "PRIMARY KEY", "COMMENT", "USING", *_UNSUPPORTED_CLAUSES)
_UNQUOTED_OPTION_NAME = re.compile(r"\w+([.-]\w+)*")
_SHELL_EXPANSION = re.compile(r"\$\{\w+[^\w}][^}]*\}")


class ColumnDeclaration(NamedTuple):
    """One column of `CREATE TABLE`."""

    name: str
    is_computed: bool
    definition: TokenSpan
    """The expression of a computed column, or else the type."""


class WatermarkDeclaration(NamedTuple):
    """`WATERMARK FOR column AS column - delay`."""

    column_index: int
    """The index of the token that names the event time column."""
    delay: TokenSpan | None


@dataclass(frozen=True)
class TableDeclaration:
    """A source or a sink. An input that is bound and not declared has only a name."""

    name: str
    columns: tuple[ColumnDeclaration, ...] = ()
    watermark: WatermarkDeclaration | None = None
    options: Mapping[str, str] = field(default_factory=TableOptions)
    primary_key: tuple[str, ...] = ()
    not_null_columns: tuple[str, ...] = ()
    options_span: TokenSpan = TokenSpan(0, 0)  # noqa: RUF009 (immutable)
    """The `WITH (…)` clause."""

    @property
    def computed_column_names(self) -> set[str]:
        """The names of the computed columns, in lower case."""
        return {column.name.lower() for column in self.columns if column.is_computed}


def parse_table(tokens: TokenStream, name: str, definition: TokenSpan) -> TableDeclaration:
    """Parse the `definition` that follows `CREATE TABLE name`, or raise `SqlError`.

    Its form is `[(elements)] [COMMENT 'text'] [PARTITIONED BY (columns)] [WITH (options)]`. The partition
    columns become the option `partition_by`.
    """
    elements = _TableElementParser(tokens)
    index = definition.start
    if tokens.get_word(index) == "(":
        parentheses = tokens.get_parentheses(index)
        for element in tokens.split(parentheses.interior):
            elements.parse_element(element)
        index = parentheses.stop
    index = _skip_comment_clause(tokens, index)

    templates: dict[str, str] = {}
    locations: dict[str, str] = {}
    if tokens.get_word(index) in ("PARTITION BY", "PARTITIONED BY"):
        if tokens.get_word(index + 1) != "(":
            raise tokens.create_error(index + 1, "Expected the partition columns in parentheses.")
        partition_columns, index = parse_column_names(tokens, index + 1)
        templates["partition_by"] = ",".join(partition_columns)
    options_start = index
    if tokens.get_word(index) == "WITH":
        parentheses = tokens.get_parentheses(index + 1)
        for option in tokens.split(parentheses.interior):
            key, value = _parse_option(tokens, option)
            if key in templates:
                raise tokens.create_error(option.start, f"Option {key} is given twice.")
            templates[key] = value
            if VARIABLE_REFERENCE.search(value):
                locations[key] = tokens.format_location(tokens.get_offset(option.stop - 1))
        index = parentheses.stop
    if index < definition.stop:
        message = "Expected the columns in parentheses, WITH (options), or a semicolon."
        raise tokens.create_error(index, message)
    return TableDeclaration(
        name,
        tuple(elements.columns),
        elements.watermark,
        TableOptions(templates, locations),
        elements.primary_key,
        tuple(elements.not_null_columns),
        TokenSpan(options_start, index),
    )


def parse_column_names(
    tokens: TokenStream, index: int, *, allow_duplicates: bool = False
) -> tuple[tuple[str, ...], int]:
    """Return the column names in the parentheses at `index`, and the next index to parse.

    Without a parenthesis at `index`, return `((), index)`. Raise `SqlError` for an empty or malformed list,
    and unless `allow_duplicates` for a name that repeats in any case.
    """
    if tokens.get_word(index) != "(":
        return (), index
    parentheses = tokens.get_parentheses(index)
    if not parentheses.interior.length:
        raise tokens.create_error(index + 1, "Expected a column's name.")
    names: list[str] = []
    lowercase_names: set[str] = set()
    for element in tokens.split(parentheses.interior):
        name = tokens.parse_name(element.start, "a column's name")
        if element.length > 1:
            message = "Expected a comma: this list takes only names of columns."
            raise tokens.create_error(element.start + 1, message)
        if name.lower() in lowercase_names and not allow_duplicates:
            raise tokens.create_error(element.start, f"Column {name} is listed twice.")
        names.append(name)
        lowercase_names.add(name.lower())
    return tuple(names), parentheses.stop


class _TableElementParser:
    """Collects the columns, the constraints and the watermark of one table."""

    def __init__(self, tokens: TokenStream) -> None:
        self._tokens = tokens
        self.columns: list[ColumnDeclaration] = []
        self.watermark: WatermarkDeclaration | None = None
        self.primary_key: tuple[str, ...] = ()
        self.not_null_columns: list[str] = []

    def parse_element(self, element: TokenSpan) -> None:
        """Parse the watermark, table constraint or column at `element`, and record it in this parser.

        Raise `SqlError` if it is malformed, unsupported or a duplicate.
        """
        tokens = self._tokens
        index = _skip_constraint_name(tokens, element.start)
        keyword = tokens.get_word(index)
        next_word = tokens.get_word(index + 1)
        if keyword == "WATERMARK" and next_word == "FOR":
            if self.watermark:
                raise tokens.create_error(index, "A table has one WATERMARK.")
            self.watermark = _parse_watermark(tokens, element)
        elif keyword == "PRIMARY KEY":
            if next_word != "(":
                message = "Expected the columns of the PRIMARY KEY in parentheses."
                raise tokens.create_error(index + 1, message)
            names, next_index = parse_column_names(tokens, index + 1)
            self._set_primary_key(index, names)
            _, next_index = tokens.accept_words(next_index, "NOT", "ENFORCED")
            if next_index < element.stop:
                raise _create_clause_error(tokens, next_index)
        elif keyword in _UNSUPPORTED_CLAUSES and next_word == "(":
            raise _create_clause_error(tokens, index)
        else:
            self._parse_column(element)

    def _parse_column(self, element: TokenSpan) -> None:
        """Parse `name AS expression` or `name type [constraints]` at `element`, and append it to `columns`.

        Constraints update `primary_key` and `not_null_columns`. Raise `SqlError` for a duplicate name or
        invalid syntax.
        """
        tokens = self._tokens
        name = tokens.parse_name(element.start, "a column's name")
        if any(name.lower() == column.name.lower() for column in self.columns):
            raise tokens.create_error(element.start, f"Column {name} is declared twice.")
        if tokens.get_word(element.start + 1) == "AS" and element.length > 2:
            expression = element.skip(2)
            if _skip_comment_clause(tokens, element.stop - 2) == element.stop and expression.length > 2:
                expression = TokenSpan(expression.start, element.stop - 2)
            # After OFFSET, the parser accepts neither an alias nor a FROM clause.
            check_syntax(tokens, expression, prefix="SELECT 1 LIMIT 1 OFFSET ")
            self.columns.append(ColumnDeclaration(name, is_computed=True, definition=expression))
            return
        index = tokens.find_word(element.skip(1), _TYPE_TERMINATORS)
        type_span = TokenSpan(element.start + 1, index)
        if not type_span.length:
            raise tokens.create_error(element.start, f"Column {name} needs a type, or AS and an expression.")
        self.columns.append(ColumnDeclaration(name, is_computed=False, definition=type_span))
        while index < element.stop:
            index = self._parse_column_constraint(name, _skip_constraint_name(tokens, index))

    def _parse_column_constraint(self, column_name: str, index: int) -> int:
        """Parse the constraint or comment of `column_name` at `index`, and return the next index to parse.

        `NOT NULL` and `PRIMARY KEY` are recorded, `NULL` and `COMMENT` are skipped, and anything else raises
        `SqlError`.
        """
        tokens = self._tokens
        is_not_null, next_index = tokens.accept_words(index, "NOT", "NULL")
        if is_not_null:
            self.not_null_columns.append(column_name)
        elif tokens.get_word(index) == "NULL":
            next_index = index + 1
        elif tokens.get_word(index) == "PRIMARY KEY":
            self._set_primary_key(index, (column_name,))
            _, next_index = tokens.accept_words(index + 1, "NOT", "ENFORCED")
        else:
            next_index = _skip_comment_clause(tokens, index)
        if next_index == index:
            raise _create_clause_error(tokens, index)
        return next_index

    def _set_primary_key(self, index: int, names: tuple[str, ...]) -> None:
        """Set `primary_key` to `names`. If it is already set, raise `SqlError` at the token `index`."""
        if self.primary_key:
            message = "A table has one PRIMARY KEY. For several columns, write PRIMARY KEY (a, b)."
            raise self._tokens.create_error(index, message)
        self.primary_key = names


def _skip_constraint_name(tokens: TokenStream, index: int) -> int:
    """Return the index after `CONSTRAINT name` if a constraint follows it at `index`, or else `index`."""
    constraints = ("PRIMARY KEY", "NOT", *_UNSUPPORTED_CLAUSES)
    is_named = tokens.get_word(index) == "CONSTRAINT" and tokens.get_word(index + 2) in constraints
    return index + 2 if is_named else index


def _skip_comment_clause(tokens: TokenStream, index: int) -> int:
    """Return the index after `COMMENT 'text'` if that starts at `index`, or else `index`."""
    return index + 2 if tokens.get_word(index) == "COMMENT" and tokens.is_string(index + 1) else index


def _create_clause_error(tokens: TokenStream, index: int) -> SqlError:
    """Return the error for an unexpected token at `index`, after a column's type or a constraint."""
    keyword = tokens.get_word(index)
    if keyword in _UNSUPPORTED_CLAUSES:
        message = f"CREATE TABLE does not support {keyword} here. {_UNSUPPORTED_CLAUSES[keyword]}"
        return tokens.create_error(index, message, UnsupportedError)
    if keyword == "COLLATE":
        return tokens.create_error(index, "COLLATE must directly follow the column's type.")
    message = "Expected a comma, or after a type NOT NULL, PRIMARY KEY or COMMENT 'text'."
    return tokens.create_error(index, message)


def _parse_watermark(tokens: TokenStream, element: TokenSpan) -> WatermarkDeclaration:
    """Parse `element` as `WATERMARK FOR column AS column [- delay]`, or raise `SqlError`."""
    column_index = element.start + 2
    name = tokens.parse_name(column_index, "the event time's column")
    expression = element.skip(4)
    has_expression = tokens.get_word(column_index + 1) == "AS" and expression.length > 0
    if has_expression and tokens.get_lowercase(expression.start) == name.lower():
        if expression.length == 1:
            return WatermarkDeclaration(column_index, None)
        delay = expression.skip(2)
        # In `ts - a - b`, the delay is not `a - b`.
        has_one_term = delay.length > 0 and not tokens.has_word(delay.skip(1), ("+", "-"))
        if tokens.get_word(expression.start + 1) == "-" and has_one_term:
            return WatermarkDeclaration(column_index, delay)
    message = f"Write this as WATERMARK FOR {name} AS {name} - INTERVAL '5' SECOND."
    raise tokens.create_error(element.start, message)


def _parse_option(tokens: TokenStream, option: TokenSpan) -> tuple[str, str]:
    """Parse `option` as `name = 'value'`, and return the lower-case name and the value.

    A `${NAME}` in the value stays unexpanded. Raise `SqlError` for another form, or for `${NAME:-default}`.
    """
    equals_index = tokens.find_word(option, ("=",))
    name_span = TokenSpan(option.start, equals_index)
    is_name = name_span.length == 1 or _UNQUOTED_OPTION_NAME.fullmatch(tokens.to_sql(name_span))
    if equals_index != option.stop - 2 or not is_name:
        raise tokens.create_error(option.start, "Write an option as name = 'value'.")
    name = "".join(map(tokens.get_lowercase, name_span.indexes))
    if re.search(r"[\s=:]", name):  # It may contain the value, so later errors must not show it.
        raise tokens.create_error(option.start, "An option's name cannot contain a space, = or :.")
    value = tokens[equals_index + 1].text
    if _SHELL_EXPANSION.search(value):
        message = "Write an environment variable as ${NAME}, without a default or modifier."
        raise tokens.create_error(equals_index + 1, message)
    return name, value
