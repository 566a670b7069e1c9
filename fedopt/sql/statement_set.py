"""Splits a statement set, a script with several `INSERT INTO` statements, into one script for each."""

from fedopt.errors import UnsupportedError
from fedopt.sql.parameters import Parameters, tokenize_script
from fedopt.sql.tokens import TokenSpan, TokenStream


def split_script(sql: str, parameters: Parameters | None) -> list[str]:
    """Return one script for each `INSERT INTO` of `sql`, with `parameters` substituted.

    Each script has the preceding declarations that its query may need, at their original lines and columns.
    If `sql` has one query or no INSERT, the result is the whole script. Raise `UnsupportedError` if it mixes
    INSERT statements with other queries.
    """
    tokens = tokenize_script(sql, parameters)
    declarations = []
    queries = []
    for statement in tokens.split_statements():
        if tokens.get_word(statement.start) in ("CREATE", "SET"):
            declarations.append(statement)
        else:
            queries.append(statement)
    plain_queries = [query for query in queries if tokens.get_word(query.start) != "INSERT"]
    if len(queries) == 1 or plain_queries == queries:
        return [tokens.sql]
    if plain_queries:
        message = "Where a script has several queries, each is an INSERT INTO."
        raise tokens.create_error(plain_queries[0].start, message, UnsupportedError)

    table_names = {statement: _get_declared_table(tokens, statement) for statement in declarations}
    shared_words: set[str] = set()  # Every script gets the views and macros, so it needs the tables in them.
    for statement, table_name in table_names.items():
        if not table_name:
            shared_words |= tokens.collect_lowercase(statement)
    scripts = []
    for query in queries:
        words = shared_words | tokens.collect_lowercase(query)
        required_declarations = [
            statement
            for statement, table_name in table_names.items()
            if statement.start < query.start and (not table_name or table_name in words)
        ]
        scripts.append(_extract_statements(tokens, [*required_declarations, query]))
    return scripts


def _get_declared_table(tokens: TokenStream, statement: TokenSpan) -> str | None:
    """Return the unqualified lower-case name of the table that `statement` declares.

    Return None for `CREATE TABLE … AS`, and for any statement other than `CREATE TABLE`.
    """
    index = tokens.skip_words(statement.start + 1, "OR", "REPLACE", "TEMP", "TEMPORARY")
    if tokens.get_word(index) != "TABLE":
        return None
    index = tokens.skip_words(index + 1, "IF", "NOT", "EXISTS")
    name, index = tokens.parse_qualified_name(index, "the table's name")
    if tokens.get_word(index) == "(":
        index = tokens.get_parentheses(index).stop
    return None if tokens.get_word(index) == "AS" else name[-1].lower()


def _extract_statements(tokens: TokenStream, statements: list[TokenSpan]) -> str:
    """Return a script of only `statements`, each at its original line and column."""
    chunks: list[str] = []
    previous_end = 0
    for statement in statements:
        start = tokens.get_offset(statement.start)
        end = tokens.get_end_offset(statement)
        line_break_count = tokens.sql.count("\n", previous_end, start)
        if line_break_count:
            padding_start = tokens.sql.rfind("\n", previous_end, start) + 1
        else:
            padding_start = previous_end + 1 if chunks else 0  # The semicolon takes one column.
        chunks.append("\n" * line_break_count + " " * (start - padding_start) + tokens.sql[start:end])
        previous_end = end
    return ";".join(chunks)
