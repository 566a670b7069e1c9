"""Parses a script into its declarations and its query, and checks the statements against each other."""

from dataclasses import dataclass, replace

from fedopt.errors import SqlError, UnsupportedError
from fedopt.plan.table_descriptor import is_upsert
from fedopt.sql.macros import CreateMacro
from fedopt.sql.statements import (
    ConflictAction,
    CreateRelation,
    InsertStatement,
    NamedQuery,
    SelectStatement,
    SetTimeZone,
    parse_statement,
)
from fedopt.sql.table_declarations import TableDeclaration
from fedopt.sql.tokens import TokenStream


@dataclass(frozen=True)
class ParsedScript:
    """The final statement of a script, with the declarations and the time zone that apply to it."""

    statement: SelectStatement | InsertStatement
    declarations: dict[str, TableDeclaration | NamedQuery]
    """The tables and views by lower-case name, in the order of declaration."""
    time_zone: str

    @property
    def tables(self) -> list[TableDeclaration]:
        """The tables among `declarations`, without the views."""
        return [table for table in self.declarations.values() if isinstance(table, TableDeclaration)]

    @property
    def views(self) -> list[NamedQuery]:
        """The named queries among `declarations`."""
        return [view for view in self.declarations.values() if isinstance(view, NamedQuery)]


def parse_script(tokens: TokenStream) -> ParsedScript:
    """Parse any number of declarations, followed by exactly one `SELECT` or `INSERT INTO`.

    Raise `SqlError` for a syntax error, a missing or extra query, a duplicate declaration, or a clause that
    the INSERT's target does not support.
    """
    relations: dict[str, CreateRelation] = {}
    macro_names: set[str] = set()
    time_zone = "UTC"
    final_statement = None
    for span in tokens.split_statements():
        if final_statement:
            message = (
                "A script has one query, which comes last."
                " fedopt.Runtime and the command line also take several INSERT INTO statements."
            )
            raise tokens.create_error(span.start, message, UnsupportedError)
        statement = parse_statement(tokens, span)
        match statement:
            case CreateMacro():
                if statement.name.lower() in macro_names and not statement.or_replace:
                    raise tokens.create_error(span.start, f"The macro {statement.name} is declared twice.")
                macro_names.add(statement.name.lower())
            case SetTimeZone():
                time_zone = statement.time_zone
            case CreateRelation():
                _add_relation(tokens, relations, statement)
            case SelectStatement() | InsertStatement():
                final_statement = statement
    if final_statement is None:
        raise SqlError("The SQL has no query. End it with a SELECT.")
    if isinstance(final_statement, InsertStatement):
        target = relations.get(final_statement.qualified_name.lower())
        if target:
            _check_target_clauses(tokens, final_statement, target)
        _check_replacement_key(tokens, final_statement, target)
    declarations = {name: relation.declaration for name, relation in relations.items()}
    return ParsedScript(final_statement, declarations, time_zone)


def _add_relation(tokens: TokenStream, relations: dict[str, CreateRelation], create: CreateRelation) -> None:
    """Add `create` to `relations` under its lower-case name.

    If the name exists, `IF NOT EXISTS` keeps the old entry, `OR REPLACE` replaces it, and otherwise
    `SqlError` is raised. Replacing a relation that a `CREATE TABLE … AS` reads raises `UnsupportedError`.
    """
    name = create.declaration.name
    if name.lower() in relations:
        if create.if_not_exists:
            return
        if not create.or_replace:
            raise tokens.create_error(create.span.start, f"{name} is declared twice.")
        # CREATE TABLE … AS is evaluated with the final query, so it would read the replacement.
        unqualified_name = name.lower().rpartition(".")[2]
        for relation in (*relations.values(), create):
            reader = relation.declaration
            if relation.is_view or not isinstance(reader, NamedQuery):
                continue
            if unqualified_name in tokens.collect_lowercase(reader.body):
                message = f"{name} cannot be replaced, since CREATE TABLE {reader.name} AS reads it."
                raise tokens.create_error(create.span.start, f"{message} Use another name.", UnsupportedError)
        create = replace(create, or_replace=False)  # It replaces a declaration, and no database table.
    relations[name.lower()] = create


def _check_target_clauses(tokens: TokenStream, insert: InsertStatement, target: CreateRelation) -> None:
    """Raise `UnsupportedError` for a clause of `insert` or `target` that the sink would ignore.

    A connector's table rejects `INSERT OR …`, except `OR REPLACE` for upserts. A database table rejects
    `CREATE OR REPLACE`, `TEMPORARY` and computed columns.
    """
    table = target.declaration
    if not isinstance(table, TableDeclaration):
        return
    if table.options.keys() - {"changelog"}:
        action = insert.conflict_action
        if action and not (action is ConflictAction.REPLACE and is_upsert(table.options)):
            message = f"INSERT OR {action} needs a table of the database, which {table.name} is not."
            raise tokens.create_error(insert.span.start + 1, message, UnsupportedError)
        return
    if target.or_replace or target.is_temporary:
        clause = "OR REPLACE" if target.or_replace else "TEMPORARY"
        message = f"INSERT INTO adds to {table.name} in the database, and never drops it. Remove {clause}."
        raise tokens.create_error(target.span.start + 1, message, UnsupportedError)
    for column in table.columns:
        if column.is_computed:
            message = f"Column {column.name} of a target cannot be computed. Compute it in the query."
            raise tokens.create_error(column.definition.start, message, UnsupportedError)


def _check_replacement_key(
    tokens: TokenStream, insert: InsertStatement, target: CreateRelation | None
) -> None:
    """Raise `UnsupportedError` if `insert` has `OR REPLACE` and `target` declares no primary key.

    Without a key, the statement would append.
    """
    table = target.declaration if target else None
    has_key = isinstance(table, TableDeclaration) and table.primary_key
    if insert.conflict_action is ConflictAction.REPLACE and not has_key:
        message = (
            f"INSERT OR REPLACE needs a CREATE TABLE {insert.qualified_name} with a PRIMARY KEY. If the"
            " table already has one, remove OR REPLACE: a row always replaces the one with its key."
        )
        raise tokens.create_error(insert.span.start + 1, message, UnsupportedError)
