"""Macros. DuckDB creates those that only compute values.

A macro that contains a query may read a stream, so its calls are inlined in the script's text.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from fedopt.errors import SqlError
from fedopt.sql.expansion import MacroSize, check_macro_expansion, measure_macro
from fedopt.sql.syntax import QUERY_KEYWORDS, check_syntax, has_subquery, match_subquery
from fedopt.sql.tokens import (
    MAX_NESTING_DEPTH,
    NAMED_ARGUMENT_OPERATORS,
    NO_EDITS,
    TextEdits,
    TokenSpan,
    TokenStream,
)


@dataclass(frozen=True)
class CreateMacro:
    """A `CREATE MACRO` statement. `tokens` is the script, or the definition stored in the user's database."""

    tokens: TokenStream
    span: TokenSpan
    name_index: int

    @property
    def name(self) -> str:
        return self.tokens.parse_name(self.name_index)

    @property
    def or_replace(self) -> bool:
        """Whether the statement is `CREATE OR REPLACE`."""
        return self.tokens.get_word(self.span.start + 1) == "OR"

    @property
    def body(self) -> TokenSpan:
        """The span of the expression or query after `AS` or `AS TABLE`."""
        start = self.tokens.get_parentheses(self.name_index + 1).stop + 1
        _, start = self.tokens.accept_words(start, "TABLE")
        return TokenSpan(start, self.span.stop)

    @property
    def parameters(self) -> dict[str, TokenSpan]:
        """The declaration of each parameter, by its name in lower case."""
        declarations = self.tokens.split(self.tokens.get_parentheses(self.name_index + 1).interior)
        return {self.tokens.parse_name(span.start).lower(): span for span in declarations}

    @property
    def has_query(self) -> bool:
        """Whether the body is a query or contains a subquery. The macros that it calls are not examined."""
        return self.tokens.get_word(self.body.start) in QUERY_KEYWORDS or has_subquery(self.tokens, self.body)

    def to_sql(self) -> str:
        """Return the statement that creates this macro in DuckDB."""
        return f"CREATE OR REPLACE MACRO {self.tokens.to_sql(TokenSpan(self.name_index, self.span.stop))}"

    def inline_call(self, caller: TokenStream, call: TokenSpan) -> str:
        """Return the parenthesized body with the arguments of `call`, a span of `caller`, substituted.

        The SQL has no line break between tokens, so that `caller` keeps its line numbers. Raise `SqlError` if
        the arguments do not match the parameters.
        """
        body = self.body
        arguments = self._bind_arguments(caller, call)
        edits = self._substitute_parameters(body, arguments)
        is_scalar = self.tokens.get_word(body.start - 1) != "TABLE"
        if is_scalar and any(map(caller.is_identifier, call.skip(2).indexes)):
            edits |= self._rewrite_subqueries(arguments)
        return f"({_format_on_one_line(self.tokens, body, edits)})"

    def _rewrite_subqueries(self, arguments: Mapping[str, str]) -> dict[TokenSpan, str]:
        """Return edits that evaluate `arguments` outside each outermost subquery of the body.

        `arguments` has the SQL for each parameter name. Within a subquery, the subquery's columns would
        shadow the columns that an argument reads.
        """
        # These names are part of the query's text digest, which checkpoints store.
        aliases = {name: f"_argument{position}" for position, name in enumerate(arguments)}
        select_list = ", ".join(f"{arguments[name]} AS {alias}" for name, alias in aliases.items())
        edits = {}
        resume_index = 0
        for index in self.body.indexes:
            subquery = match_subquery(self.tokens, index)
            if subquery and index >= resume_index:
                sql = _format_on_one_line(
                    self.tokens, subquery, self._substitute_parameters(subquery, aliases)
                )
                edits[subquery] = f"(SELECT _body.* FROM (SELECT {select_list}), {sql} _body)"
                resume_index = subquery.stop
        return edits

    def _substitute_parameters(self, span: TokenSpan, arguments: Mapping[str, str]) -> dict[TokenSpan, str]:
        """Return the edits that replace each use of a parameter in `span` by its SQL in `arguments`.

        A whole `query_table(parameter)` call is replaced by the argument without its quotes.
        """
        tokens = self.tokens
        edits = {}
        for index in span.indexes:
            name = tokens.get_lowercase(index)
            if name not in arguments or not self._is_operand(index):
                continue
            if tokens.get_word(index - 2) == "QUERY_TABLE" and tokens.get_word(index + 1) == ")":
                edits[TokenSpan(index - 2, index + 2)] = arguments[name].strip("'")
            else:
                edits[TokenSpan(index, index + 1)] = arguments[name]
        return edits

    def _is_operand(self, index: int) -> bool:
        """Return whether the name at `index` is a value, and no alias, unit, type, field or label."""
        tokens = self.tokens
        if tokens.is_string(index) or tokens.get_word(index + 1) in ("(", ":", *NAMED_ARGUMENT_OPERATORS):
            return False
        previous_word = tokens.get_word(index - 1)
        if index == self.body.start or previous_word in ("ZONE", "ESCAPE"):
            return True
        if previous_word in (".", "::", "AS"):
            return False
        if previous_word == "(" and tokens.get_word(index - 2) in ("EXTRACT", "USING"):
            return False
        follows_value = (
            previous_word in (")", "]", "END")
            or previous_word[:1].isdigit()
            or tokens.is_string(index - 1)
            or tokens.is_identifier(index - 1)
        )
        return not follows_value

    def _bind_arguments(self, caller: TokenStream, call: TokenSpan) -> dict[str, str]:
        """Return the argument SQL of `call`, a span of `caller`, by lower-case parameter name.

        Defaults are filled in and declared types are cast. Raise `SqlError` for a missing, repeated, unknown
        or surplus argument.
        """
        tokens = self.tokens
        parameters = self.parameters
        argument_spans = caller.split(call.skip(1).interior)
        arguments = {}
        for name, span in zip(parameters, argument_spans, strict=False):
            if caller.get_word(span.start + 1) in NAMED_ARGUMENT_OPERATORS:
                arguments[caller.parse_name(span.start).lower()] = _format_operand(caller, span.skip(2))
            else:
                arguments[name] = _format_operand(caller, span)
        is_valid = len(arguments) == len(argument_spans) and arguments.keys() <= parameters.keys()
        for name, span in parameters.items():
            operator_index = tokens.find_word(span, NAMED_ARGUMENT_OPERATORS)
            if operator_index < span.stop:
                arguments.setdefault(name, _format_operand(tokens, TokenSpan(operator_index + 1, span.stop)))
            type_span = TokenSpan(span.start + 1, operator_index)
            if type_span.length > 0 and name in arguments:
                arguments[name] = f"CAST({arguments[name]} AS {_format_on_one_line(tokens, type_span)})"
        if not is_valid or len(arguments) < len(parameters):
            signature = TokenSpan(self.name_index, tokens.get_parentheses(self.name_index + 1).stop)
            message = f"Call this macro as {_format_on_one_line(tokens, signature)}."
            raise caller.create_error(call.start, message)
        return arguments


class MacroExpansion(NamedTuple):
    """A script after macro inlining, and the macros that DuckDB still has to create."""

    tokens: TokenStream
    """The script, with each call of a macro that contains a query inlined."""
    macros: dict[str, CreateMacro]
    """The other macros that the script uses, by name in lower case. Each follows those that it calls."""


def match_create_macro(tokens: TokenStream, statement: TokenSpan) -> CreateMacro | None:
    """Parse `statement` if it is `CREATE MACRO` or `CREATE FUNCTION`, and otherwise return None.

    Raise `SqlError` if DuckDB cannot parse the macro.
    """
    index = tokens.skip_words(statement.start + 1, "OR", "REPLACE", "TEMP", "TEMPORARY")
    if tokens.get_word(statement.start) != "CREATE" or tokens.get_word(index) not in ("MACRO", "FUNCTION"):
        return None
    check_syntax(tokens, statement)
    return CreateMacro(tokens, statement, tokens.skip_words(index + 1, "IF", "NOT", "EXISTS"))


def expand_macros(tokens: TokenStream, stored_macros: Mapping[str, str]) -> MacroExpansion:
    """Inline in `tokens` the calls of each macro that contains a query, directly or through a callee.

    `stored_macros` has the CREATE statement of each macro in the user's database, by lower-case name. Raise
    `SqlError` if the expansion is too large, too deep or recursive.
    """
    macros = _collect_macros(tokens, stored_macros)
    _check_sizes(tokens, macros)
    inlined_macros: dict[str, CreateMacro] = {}
    for name, macro in macros.items():
        callees = (callee for callee, _ in _find_calls(macro.tokens, macro.body))
        if macro.has_query or any(callee in inlined_macros for callee in callees):
            inlined_macros[name] = macro
    remaining_macros = {name: macro for name, macro in macros.items() if name not in inlined_macros}
    for _ in range(MAX_NESTING_DEPTH):
        edits = _inline_outermost_calls(tokens, inlined_macros)
        if not edits:
            return MacroExpansion(tokens, remaining_macros)
        tokens = tokens.apply_edits(edits)
    raise SqlError(f"Macro calls are nested deeper than the limit of {MAX_NESTING_DEPTH}.")


def _collect_macros(tokens: TokenStream, stored_macros: Mapping[str, str]) -> dict[str, CreateMacro]:
    """Return the script's macros and the `stored_macros` that it reaches, by lower-case name.

    Each macro follows the macros that it calls. Raise `SqlError` if a declared macro with a query is
    recursive.
    """
    declared_macros = {}
    for statement in tokens.split_statements():
        if macro := match_create_macro(tokens, statement):
            declared_macros[macro.name.lower()] = macro
    macros: dict[str, CreateMacro] = {}

    def visit_calls(caller: TokenStream, span: TokenSpan, call_stack: frozenset[str]) -> None:
        """Add each macro called in `span` to `macros`, callees first. `call_stack` detects recursion."""
        for name, call in _find_calls(caller, span):
            if name in call_stack:
                if name in declared_macros and declared_macros[name].has_query:
                    raise caller.create_error(call.start, f"The macro {name} calls itself.")
            elif name not in macros and (name in declared_macros or name in stored_macros):
                callee = declared_macros.get(name) or _parse_stored_macro(stored_macros[name])
                visit_calls(callee.tokens, callee.body, call_stack | {name})
                macros[name] = callee

    visit_calls(tokens, tokens.full_span, frozenset())
    return macros


def _parse_stored_macro(sql: str) -> CreateMacro:
    """Parse `sql`, the `CREATE MACRO` statement of a macro that is stored in the user's database."""
    tokens = TokenStream(sql)
    macro = match_create_macro(tokens, tokens.split_statements()[0])
    assert macro
    return macro


def _check_sizes(tokens: TokenStream, macros: Mapping[str, CreateMacro]) -> None:
    """Raise `SqlError` if inlining `macros` in a macro or in a statement of `tokens` is too large.

    The limits are `MAX_EXPANDED_TOKENS` and `MAX_NESTED_MACRO_CALLS`. Each of `macros` must follow the macros
    that it calls.
    """
    if not macros:
        return
    sizes: dict[str, MacroSize] = {}
    for name, macro in macros.items():
        sizes[name] = measure_macro(macro.tokens, macro.body, list(macro.parameters), sizes)
    for statement in _list_other_statements(tokens):
        check_macro_expansion(tokens, statement, sizes)


def _inline_outermost_calls(tokens: TokenStream, macros: Mapping[str, CreateMacro]) -> TextEdits:
    """Return edits that inline each call of `macros` that is not an argument of another such call.

    `CREATE MACRO` statements are skipped.
    """
    edits = {}
    resume_index = 0
    for statement in _list_other_statements(tokens):
        for name, call in _find_calls(tokens, statement):
            if name in macros and call.start >= resume_index:
                edits[call] = macros[name].inline_call(tokens, call)
                resume_index = call.stop
    return edits


def _list_other_statements(tokens: TokenStream) -> list[TokenSpan]:
    """Return the statements that do not create a macro."""
    return [span for span in tokens.split_statements() if not match_create_macro(tokens, span)]


def _find_calls(tokens: TokenStream, span: TokenSpan) -> Iterator[tuple[str, TokenSpan]]:
    """Yield the lower-case name and the span of everything in `span` that looks like a function call."""
    for index in span.indexes:
        if tokens.get_word(index + 1) == "(" and not tokens.is_string(index):
            yield tokens.get_lowercase(index), TokenSpan(index, tokens.get_parentheses(index + 1).stop)


def _format_operand(tokens: TokenStream, span: TokenSpan) -> str:
    """Return `span` as one line of SQL, in parentheses unless it is a single token."""
    sql = _format_on_one_line(tokens, span)
    return sql if span.length == 1 else f"({sql})"


def _format_on_one_line(tokens: TokenStream, span: TokenSpan, edits: TextEdits = NO_EDITS) -> str:
    """Return `span` with `edits` applied, and one space for each run of whitespace and comments."""
    edited_spans = {edited.start: edited for edited in edits}
    chunks = []
    index = span.start
    while index < span.stop:
        if edited := edited_spans.get(index):
            chunks.append(f" {edits[edited]} ")
            index = edited.stop
            continue
        if index > span.start and tokens[index].start > tokens[index - 1].end + 1:
            chunks.append(" ")
        chunks.append(tokens.get_source_text(index))
        index += 1
    return "".join(chunks)
