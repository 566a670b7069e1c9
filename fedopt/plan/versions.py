"""Recovers every version of each key from a plan that emits only the latest one, for a temporal join."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from fedopt.errors import UnsupportedError
from fedopt.plan.expressions import Call, Column, Constant, Expression, make_case, make_constant, make_infix
from fedopt.plan.fallibility import can_fail
from fedopt.plan.nodes import DecodeChangelog, Filter, Node, Over, Project, Sort, Upsert, walk_post_order
from fedopt.plan.types import BIGINT, BOOLEAN


@dataclass(frozen=True)
class VersionHistory:
    """An append-only relation with one row per version. Each lasts until its key's next one."""

    node: Node
    time: Column
    """The event time from which a version is valid, inclusive."""
    keys: tuple[Column, ...] | None
    """The primary key, or None if none is declared, so that a join's equalities define the key."""
    tie_breakers: tuple[Column, ...]
    """Of a key's versions with the same `time`, the last one in this order counts."""
    is_present: Column | None = None
    """False for a version in which its key has no row, such as a tombstone."""

    def mark_absent_unless(self, condition: Expression) -> VersionHistory:
        """Return a history in which `is_present` is false for the versions where `condition` is not true.

        An absent version still ends the validity of the version before it.
        """
        value = make_case(condition, make_constant("true"), make_constant("false"))
        if self.is_present:
            value = make_case(self.is_present, value, make_constant("false"))
        is_present = Column("is_present", BOOLEAN)
        return replace(self, node=Project((self.node,), {is_present: value}), is_present=is_present)

    def add_columns(self, computed: Mapping[Column, Expression]) -> VersionHistory:
        """Return a history with the `computed` columns. A fallible expression is NULL in absent versions."""
        guarded_values = dict(computed)
        for column, value in computed.items():
            if self.is_present and can_fail(value):
                guarded_values[column] = make_case(self.is_present, value, make_constant("NULL"))
        return replace(self, node=Project((self.node,), guarded_values))


def find_versions(
    node: Node, table_versions: Sequence[VersionHistory], conditions: Sequence[Expression] = ()
) -> VersionHistory | None:
    """Return the history of the changelog or deduplication at `node`, or None if `node` is neither.

    Filters, projections and sorts without a limit may lie above it. `table_versions` describes each use of a
    table with a `WATERMARK`, and `conditions` are those of the filters above `node`.
    """
    match node:
        case Filter():
            versions = find_versions(node.input, table_versions, (*node.conditions, *conditions))
            if versions is None:
                return None
            for condition in node.conditions:
                if not _is_deduplication_filter(condition, node):
                    versions = versions.mark_absent_unless(condition)
            return versions
        case Project():
            versions = find_versions(node.input, table_versions, conditions)
            return versions.add_columns(node.computed) if versions else None
        case Sort(limit=None) if not node.offset:
            return find_versions(node.input, table_versions, conditions)
        case Upsert() | DecodeChangelog():
            for versions in table_versions:
                if versions.time in node.input.column_set:
                    return versions
        case Over() if is_deduplication(node, conditions) and _is_descending(node.order):
            return _build_deduplication_versions(node)
    return None


def has_every_version(versions: VersionHistory) -> bool:
    """Return whether no operator below `versions.node` drops a version because a later one arrives."""
    nodes = (node for node in walk_post_order(versions.node) if versions.time in node.column_set)
    return not any(_is_latest_row_selection(node, versions) for node in nodes)


def _is_latest_row_selection(node: Node, versions: VersionHistory) -> bool:
    """Return whether `node` can drop one of `versions` in favor of a later one."""
    match node:
        case Upsert():
            return set(node.keys) <= set(versions.keys or ())
        case Over() if not node.order:  # As in QUALIFY ts = max(ts) OVER (PARTITION BY key).
            return versions.time in node.referenced_columns
        case Over(order=order) | Sort(keys=order, limit=int()):
            return _is_descending(order) and order[0][0] is versions.time
    return False


def is_deduplication(node: Over, conditions: Sequence[Expression]) -> bool:
    """Return whether `node` only numbers rows, and one of `conditions` keeps only row number 1."""
    if [call.function for call in node.computed.values()] != ["row_number"]:
        return False
    return any(_get_first_row_column(condition) in node.computed for condition in conditions)


def _get_first_row_column(condition: Expression) -> Column | None:
    """Return the column `n` if `condition` is `n = 1`, `n <= 1`, `n < 2` or a mirror of one, else None."""
    match condition:
        case Call(name="=" | "<=" | "<", arguments=(Column() as column, Constant() as bound)):
            pass
        case Call(name="=" | ">=" | ">", arguments=(Constant() as bound, Column() as column)):
            pass
        case _:
            return None
    expected_bound = "2" if condition.name in ("<", ">") else "1"
    return column if bound.sql == expected_bound else None


def _is_deduplication_filter(condition: Expression, node: Node) -> bool:
    """Return whether `condition` is the `row_number() = 1` of a deduplication, which every version passes."""
    while isinstance(node, Filter | Project):
        node = node.input
    return isinstance(node, Over) and is_deduplication(node, [condition])


def _is_descending(order: Sequence[tuple[Column, str]]) -> bool:
    """Return whether the first sort key of `order` is descending."""
    if not order:
        return False
    _, direction = order[0]
    return direction.startswith("DESC")


def _build_deduplication_versions(node: Over) -> VersionHistory:
    """Return the input rows of the deduplication `node` as versions, each with row number 1.

    The first sort key is the version time. Raises `UnsupportedError` if another sort key is not DESC.
    """
    (time, _), *secondary_order = node.order
    if not all(direction.startswith("DESC") for _, direction in secondary_order):
        raise UnsupportedError(
            "FOR SYSTEM_TIME AS OF needs every ORDER BY key of the deduplicating view to be DESC."
        )
    row_numbers = dict.fromkeys(node.computed, Constant(BIGINT.build_cast_sql("1"), BIGINT))
    tie_breakers = (*(column for column, _ in secondary_order), *node.tie_breakers)
    return VersionHistory(Project(node.inputs, row_numbers), time, node.keys, tie_breakers)


def build_changelog_versions(
    node: Upsert | DecodeChangelog, time: Column, keys: tuple[Column, ...] | None, offset_column: Column
) -> VersionHistory:
    """Return the input rows of `node` as row versions, in which tombstones and retractions are absent.

    `time` is the event time from which a version is valid, and the source offset `offset_column` breaks ties.
    `keys` is the primary key, or None if the join's equalities define it.
    """
    if isinstance(node, Upsert):
        is_present = make_infix("is distinct from", node.is_deleted, make_constant("true"))
        return VersionHistory(node.input, time, keys, (offset_column,)).mark_absent_unless(is_present)
    # The retraction in an update carries the old row's time, and must not erase that version.
    versions = VersionHistory(node.input, time, keys, (node.weight, offset_column))
    return versions.mark_absent_unless(make_infix(">", node.weight, make_constant("0")))
