"""Parses `FOR SYSTEM_TIME AS OF`, and binds the table before it as a versioned table or a lookup table."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from fedopt.errors import SqlError, UnsupportedError
from fedopt.plan.expressions import Call, Column
from fedopt.plan.nodes import Node, Project, Scan, collect_scans, map_nodes, walk_post_order
from fedopt.plan.uniqueness import require_unique_key
from fedopt.plan.versions import VersionHistory, find_versions, has_every_version
from fedopt.sql.relation import Relation
from fedopt.sql.table_resolver import TableResolver
from fedopt.sql.tokens import TokenSpan, TokenStream

_WORDS_BEFORE_TABLE_NAME = ("FROM", "JOIN", ",", ".", "(")
_TIME_OPERATORS = ("+", "-", "::", "AT")
_EXPECTED_TIME = "AS OF takes a time column of the left side, or PROCTIME()."
_DUPLICATE_KEY_ADVICE = (
    "If those are versions, declare their time with a WATERMARK and join AS OF a time column."
    " To keep the last one, set changelog = 'upsert'."
)


class TemporalClause(NamedTuple):
    """`table_name FOR SYSTEM_TIME AS OF time_name`."""

    table_name: str
    time_name: tuple[str, ...]
    """The qualified name after `AS OF`. Empty for `proctime()`."""
    offset: int
    """Where the clause starts in the SQL text."""


@dataclass(frozen=True, eq=False)
class VersionedTable(Node):
    """The right side of a temporal join, until that join is bound. It never reaches the optimizer."""

    clause: TemporalClause
    versions: VersionHistory | None
    """None if the table has an event time, but a view's operators hide its versions."""
    lookup: Node | None
    """What a join on processing time reads, or None if the table is unbounded."""


def extract_temporal_clauses(tokens: TokenStream) -> tuple[TokenStream, dict[int, TemporalClause]]:
    """Return `tokens` with each `FOR SYSTEM_TIME AS OF …` blanked out, and the parsed clauses.

    DuckDB cannot parse these clauses. The key of a clause is the character offset of its table's name.
    """
    spans = []
    clauses = {}
    for index in range(len(tokens)):
        is_clause, time_index = tokens.accept_words(index, "FOR", "SYSTEM_TIME", "AS", "OF")
        if not is_clause:
            continue
        table_index = index - 1
        if tokens.get_word(table_index - 1) not in _WORDS_BEFORE_TABLE_NAME:  # The clause follows an alias.
            table_index -= 2 if tokens.get_word(table_index - 1) == "AS" else 1
        if not tokens.is_string(table_index):
            tokens.parse_name(table_index, "a table or view before FOR SYSTEM_TIME")
        time_name, stop = _parse_time(tokens, time_index)
        spans.append(TokenSpan(index, stop))
        clause = TemporalClause(tokens[table_index].text, time_name, tokens.get_offset(index))
        clauses[tokens.get_offset(table_index)] = clause
    return tokens.mask_spans(spans), clauses


def _parse_time(tokens: TokenStream, index: int) -> tuple[tuple[str, ...], int]:
    """Parse the time after `AS OF` at `index`. Return its qualified name and the next index to parse.

    The name is empty for `PROCTIME()` and `NOW()`. Raise `SqlError` for a literal or another expression.
    """
    first_word = tokens.get_word(index)
    if first_word in ("TIMESTAMP", "TIMESTAMPTZ", "DATE"):
        raise tokens.create_error(index, _EXPECTED_TIME)
    time_name, stop = tokens.parse_qualified_name(index, "a time column or PROCTIME()")
    if tokens.get_word(stop) == "(":
        if first_word not in ("PROCTIME", "NOW") or tokens.get_word(stop + 1) != ")":
            raise tokens.create_error(index, _EXPECTED_TIME)
        time_name = ()
        stop += 2
    if tokens.get_word(stop) in _TIME_OPERATORS:
        raise tokens.create_error(stop, f"{_EXPECTED_TIME} Compute this time in a subquery on the left side.")
    return time_name, stop


class TemporalTables:
    """Applies the temporal clauses of a script to the tables and views that they follow."""

    def __init__(
        self, tokens: TokenStream, tables: TableResolver, clauses: Mapping[int, TemporalClause]
    ) -> None:
        self._tokens = tokens
        self._tables = tables
        self._clauses = clauses
        self._applied_clauses: set[TemporalClause] = set()
        self._event_time_clauses: set[TemporalClause] = set()

    def apply_clause(self, relation: Relation, name_span: TokenSpan) -> Relation:
        """Apply to `relation` the `FOR SYSTEM_TIME` clause after its name at `name_span`, if there is one.

        The node becomes a `VersionedTable` if the clause names a time column and the table has an event time.
        Otherwise it becomes a lookup table, and an unbounded input raises `UnsupportedError`. The clause is
        recorded as applied.
        """
        clause = self._clauses.get(self._tokens.get_offset(name_span.stop - 1))
        if clause is None:
            return relation
        self._applied_clauses.add(clause)
        lookup = self._build_lookup(relation.node)
        versions = self._find_versions(relation) if clause.time_name else None
        if clause.time_name and _has_event_time(relation.node, versions):
            if versions and not has_every_version(versions):
                versions = None
            self._event_time_clauses.add(clause)
            return replace(relation, node=VersionedTable((relation.node,), clause, versions, lookup))
        if lookup is None:
            raise create_unbounded_lookup_error(self._tokens, clause)
        return replace(relation, node=lookup)

    def list_event_time_clauses(self) -> list[TemporalClause]:
        """Return the applied clauses whose table has an event time, in the order of the script."""
        return sorted(self._event_time_clauses, key=lambda clause: clause.offset)

    def check_passthrough(self, span: TokenSpan, node: Node) -> None:
        """Raise `UnsupportedError` if the passthrough `node` for `span` would ignore a temporal clause.

        That is so if an input of `node` is a `VersionedTable`, or a clause in `span` was never applied.
        """
        for child in node.inputs:
            if isinstance(child, VersionedTable):
                raise create_misplaced_clause_error(self._tokens, child.clause)
        for table_offset, clause in self._clauses.items():
            if self._tokens.contains_offset(span, table_offset) and clause not in self._applied_clauses:
                raise create_misplaced_clause_error(self._tokens, clause)

    def check_joined(self, root: Node) -> None:
        """Raise `UnsupportedError` if the plan `root` has a `VersionedTable` that no join has consumed."""
        for node in walk_post_order(root):
            if isinstance(node, VersionedTable):
                raise create_misplaced_clause_error(self._tokens, node.clause)

    def _find_versions(self, relation: Relation) -> VersionHistory | None:
        """Return the version history of `relation`, or None if it cannot be derived from the plan.

        If `find_versions` finds none, the rows of `relation` are the versions, provided that they have the
        event time column of exactly one table with a `WATERMARK`, and that table is no changelog.
        """
        table_versions = self._tables.table_versions
        if versions := find_versions(relation.node, table_versions):
            return versions
        candidates = [table for table in table_versions if table.time in relation.node.column_set]
        # A changelog gives only its current rows to the operators above it.
        if len(candidates) != 1 or candidates[0].is_present:
            return None
        return VersionHistory(relation.node, candidates[0].time, candidates[0].keys, relation.offset_columns)

    def _build_lookup(self, root: Node) -> Node | None:
        """Return `root` as a table that is loaded before the streams start, or None if it is unbounded.

        A scan with an unenforced primary key gets a check that fails at run time on a duplicate key.
        """
        if any(map(self._tables.is_unbounded, collect_scans(root))):
            return None

        def convert_scan(node: Node) -> Node:
            if not isinstance(node, Scan):
                return node
            table = replace(node, is_stream=bool(node.event_times), is_continuous_source=False)
            keys = self._tables.get_unenforced_key(node)
            return require_unique_key(table, keys, node.source, _DUPLICATE_KEY_ADVICE) if keys else table

        return map_nodes(root, convert_scan)


def _has_event_time(root: Node, versions: VersionHistory | None) -> bool:
    """Return whether the time of `versions`, the history of `root`, is not processing time.

    If `versions` is None, return whether `root` scans a table with a `WATERMARK`.
    """
    if versions:
        return not is_processing_time(versions.time, root)
    return any(scan.watermark for scan in collect_scans(root))


def is_processing_time(column: Column, root: Node) -> bool:
    """Return whether the plan `root` computes `column` from the wall clock."""
    for node in walk_post_order(root):
        if isinstance(node, Scan) and column in node.event_times:
            return node.event_times[column].is_processing_time
        if isinstance(node, Project) and column in node.computed:
            value = node.computed[column]
            return isinstance(value, Call) and value.name == "proctime"
    return False


def create_unbounded_lookup_error(tokens: TokenStream, clause: TemporalClause) -> SqlError:
    """Return the error for a `clause` that would load an unbounded input as a lookup table."""
    message = (
        f"{clause.table_name} is live, so it cannot be loaded for a lookup. To join the version at each"
        " row's event time, declare a WATERMARK on both inputs and write the left time after AS OF."
        " To join its current rows, leave FOR SYSTEM_TIME out."
    )
    return tokens.create_offset_error(clause.offset, message, UnsupportedError)


def create_misplaced_clause_error(tokens: TokenStream, clause: TemporalClause) -> SqlError:
    """Return the error for a `clause` that is not on the right side of an inner or left join."""
    message = (
        f"This use of FOR SYSTEM_TIME is not supported. Write a subquery that only joins {clause.table_name},"
        f" such as (FROM input [LEFT] JOIN {clause.table_name} FOR SYSTEM_TIME AS OF input.ts ON …), and put"
        " the rest of the query around it."
    )
    return tokens.create_offset_error(clause.offset, message, UnsupportedError)
