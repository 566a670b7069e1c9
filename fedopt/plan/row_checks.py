"""Derives from a plan the expressions that can fail on one source row, and the filters that guard them.

The result depends only on the plan's nodes, so it is the same for every placement and for a stored plan.
"""

import hashlib
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from fedopt.common.duckdb_connection import SessionContext, quote_text
from fedopt.plan import nodes
from fedopt.plan.expressions import (
    Call,
    Column,
    Constant,
    Expression,
    collect_columns,
    make_call,
    make_case,
    make_constant,
    substitute_expressions,
    to_sql,
    walk_expression,
)
from fedopt.plan.fallibility import can_fail
from fedopt.plan.fingerprints import compute_fingerprint
from fedopt.plan.nodes import JoinType, Node, Scan, walk_post_order
from fedopt.plan.nodes.changelog import MAX_WEIGHT
from fedopt.plan.passthrough.row_wise_calls import create_passthrough_call
from fedopt.plan.physical.fragments import Fragment
from fedopt.plan.short_circuits import force_short_circuit, get_eager_arguments, is_deterministic
from fedopt.plan.types import BOOLEAN

_ROW_INDEPENDENT_NODE_TYPES = (
    nodes.Filter,
    nodes.Project,
    nodes.Rename,
    nodes.Union,
    nodes.Window,
    nodes.ZonedWindow,
    nodes.TableToStream,
    nodes.Exchange,
    nodes.ExchangePartition,
    nodes.Gather,
    nodes.DecodeChangelog,
    nodes.Consolidate,
)
"""In these nodes, removing a row does not change the output of any other row."""


class PlanRoot(NamedTuple):
    """The root of a query's plan or of a fragment, with what is required of it."""

    node: Node
    columns: Collection[Column]
    """The required columns of `node`."""
    context: SessionContext

    @classmethod
    def from_query(cls, plan: nodes.LogicalPlan) -> PlanRoot:
        """Return the root node of `plan`, with its `required_columns` and session context."""
        return cls(plan.root, plan.required_columns, plan.context)

    @classmethod
    def from_fragment(cls, fragment: Fragment) -> PlanRoot:
        """Return the root node of `fragment`, with its root stage's columns and its session context."""
        return cls(fragment.root.node, fragment.root.columns, fragment.context)


@dataclass(frozen=True, slots=True)
class ConstraintCall(Call):
    """Fails on a row that an operator refuses. The user did not write it, so messages show `problem`."""

    problem: str = field(kw_only=True)


class TableLookup(NamedTuple):
    """The condition that `table` has a row whose `table_keys` equal the source row's `row_keys`."""

    table: Node
    row_keys: tuple[Column, ...]
    table_keys: tuple[Column, ...]


@dataclass(eq=False)
class Selection:
    """The source rows that satisfy a chain of conditions."""

    conditions: tuple[tuple[Column, bool], ...] = ()
    """Each condition, and whether it has to be true (or else false or NULL)."""
    checks: dict[Column, bool] = field(default_factory=dict)
    """The fallible values computed on these rows, and whether every such row is certain to reach them."""
    children: dict[tuple[Column, bool], Selection] = field(default_factory=dict)
    parent: Selection | None = None
    has_checks: bool = False
    """Whether this selection or a descendant has a check."""

    def get_child(self, condition: Column, *, expected: bool = True) -> Selection:
        """Return the subset in which the truth of `condition` equals `expected`, creating it if needed."""
        key = (condition, expected)
        if key not in self.children:
            self.children[key] = Selection((*self.conditions, key), parent=self)
        return self.children[key]

    def add_check(self, column: Column, *, is_certain: bool) -> None:
        """Record that the fallible value `column` is computed on these rows, and set `has_checks` up to the
        root.

        `is_certain` says that every row of this selection reaches that computation.
        """
        self.checks[column] = self.checks.get(column, False) or is_certain
        ancestor: Selection | None = self
        while ancestor:
            ancestor.has_checks = True
            ancestor = ancestor.parent


@dataclass(frozen=True)
class _RowPath:
    """One route of the source's rows through the plan, as far as some node."""

    selection: Selection
    columns: Mapping[Column, Column]
    """For each plan column that depends on the source row alone, the equal column of the checks."""
    is_certain: bool = True
    """False once rows may have been dropped for a reason that the row alone does not decide."""
    is_independent: bool = True
    """False once a row may have influenced the output of other rows."""
    feeds_window_function: bool = False
    """Whether the rows have passed through a window function or a session window."""

    @property
    def deduplication_key(self) -> Hashable:
        """A key that is equal for paths with the same `selection`, `columns` and `is_independent`."""
        return self.selection, frozenset(self.columns.items()), self.is_independent


class RowChecks:
    """The values that a query computes from single rows of one input, and the rows on which it does so.

    They form a tree of selections under `root`. Evaluating each selection's checks on its rows finds the rows
    on which the query would fail, without running its operators.
    """

    def __init__(self, input_columns: Iterable[Column], plan_nodes: Iterable[Node], root: PlanRoot) -> None:
        self.input_columns = tuple(input_columns)
        self.root = Selection()
        self.definitions: dict[Column, Expression] = {}
        """Each value in terms of `input_columns` and earlier definitions."""
        self.lookups: dict[Column, TableLookup] = {}
        """The conditions that have no definition."""
        self.exits: set[Selection] = set()
        """A row that is in none of these selections cannot affect the query's result."""
        self.row_columns: dict[Node, list[frozenset[Column]]] = {}
        """By node, for each route to it, the columns that depend on the source row alone."""
        self._columns_by_expression: dict[Expression, Column] = {}
        self._used_columns = set(root.columns).union(*(node.referenced_columns for node in plan_nodes))
        self._context = root.context

    @classmethod
    def derive(cls, scan: Scan, root: PlanRoot) -> RowChecks:
        """Return the fallible values that the plan at `root` computes from single rows of `scan`.

        Each is recorded with the conditions under which a row reaches it.
        """
        plan_nodes = walk_post_order(root.node)
        checks = cls(scan.columns, plan_nodes, root)
        paths: dict[Node, list[_RowPath]] = {scan: [checks._create_source_path()]}
        for node in plan_nodes:
            distinct_paths: dict[Hashable, _RowPath] = {}
            for port, child in enumerate(node.inputs):
                for path in paths.get(child, ()):
                    if new_path := checks._extend_path(path, node, port):
                        distinct_paths.setdefault(new_path.deduplication_key, new_path)
            if distinct_paths:
                paths[node] = list(distinct_paths.values())
        for path in paths.get(root.node, ()):
            checks._add_exit(path)
        checks.row_columns = {
            node: list(dict.fromkeys(frozenset(path.columns) for path in node_paths))
            for node, node_paths in paths.items()
        }
        return checks

    @classmethod
    def derive_along(
        cls, columns: Iterable[Column], route: Sequence[tuple[Node, int]], root: PlanRoot
    ) -> RowChecks:
        """Return the fallible values that the nodes of `route` compute from single rows with `columns`.

        Each item of `route` is a node and the index of the input at which the rows enter it. `root` gives the
        required output columns and the session context. Every row counts as able to affect the result.
        """
        checks = cls(columns, [node for node, _ in route], root)
        checks.exits.add(checks.root)
        path: _RowPath | None = checks._create_source_path()
        for node, port in route:
            if path is None:
                break
            path = checks._extend_path(path, node, port)
        return checks

    def compute_digest(self, scan: Scan) -> str:
        """Return a digest that is equal for queries that reject the same rows of the input of `scan`."""
        if not self.root.has_checks:
            return "no checks"
        names = {column: f"field {name!r}" for column, name in scan.fields.items()}
        if scan.offset_column:
            names[scan.offset_column] = "offset"
        times = {column: time.value for column, time in scan.event_times.items() if column not in names}
        for column, value in (times | self.definitions).items():
            names[column] = _hash_text(to_sql(value, names.__getitem__))
        for column, (table, row_keys, table_keys) in self.lookups.items():
            keys = [names[key] for key in row_keys] + [key.name for key in table_keys]
            names[column] = _hash_text(f"{compute_fingerprint(table)} {keys}")
        entries = set()
        pending = [self.root]
        while pending:
            selection = pending.pop()
            pending += selection.children.values()
            conditions = [(names[column], expected) for column, expected in selection.conditions]
            entries |= {f"{conditions} {names[column]}" for column in selection.checks}
            if selection in self.exits:
                entries.add(f"{conditions} exit")
        return _hash_text(str(sorted(entries)))

    def _create_source_path(self) -> _RowPath:
        """Return the initial path, which has all source rows and all `input_columns`."""
        return _RowPath(self.root, nodes.make_identity_mapping(self.input_columns))

    def _add_exit(self, path: _RowPath) -> None:
        """Record in `exits` that the rows of `path.selection` can affect the query's result.

        Do nothing unless `path.is_independent`, since an earlier exit then covers those rows.
        """
        if path.is_independent:
            self.exits.add(path.selection)

    def _extend_path(self, path: _RowPath, node: Node, port: int) -> _RowPath | None:
        """Add the checks and exits of `node`, entered at input `port`, and return the path at its output.

        Return None if `_apply_node` does, or if no output column of `node` depends on the source row alone.
        """
        if not _are_rows_independent(node, port):
            self._add_exit(path)
            path = replace(path, is_independent=False)
        new_path = self._apply_node(path, node, port)
        if new_path is None:
            return None
        columns = {column: value for column, value in new_path.columns.items() if column in node.column_set}
        if not columns:
            self._add_exit(new_path)
            return None
        return replace(new_path, columns=columns)

    def _apply_node(self, path: _RowPath, node: Node, port: int) -> _RowPath | None:
        """Add the checks of `node`, entered at input `port`, and return `path` with its effect applied.

        Return None if no later check can be attributed to a source row: after a `PassthroughQuery`, or where
        `_apply_conditions` returns None.
        """
        match node:
            case nodes.Filter():
                return self._apply_conditions(path, node.conditions)
            case nodes.Project():
                computed = {}
                for column, value in node.computed.items():
                    if check_column := self._add_expression(path, value, column.name):
                        computed[column] = check_column
                return replace(path, columns={**path.columns, **computed})
            case nodes.Rename():
                return _rename_columns(path, node.column_mapping)
            case nodes.Union():
                return _rename_columns(path, node.get_input_mapping(port))
            case nodes.BaseJoin():
                return self._apply_join(path, node, port)
            case nodes.Over(rank_limit=None) | nodes.SessionWindow():
                return replace(path, feeds_window_function=True)
            case nodes.Window() | nodes.ZonedWindow() if not node.has_no_gaps:
                return replace(path, is_certain=False)
            case nodes.DecodeChangelog():
                self._add_expression(path, _create_weight_check(node))
                return replace(path, is_certain=False)
            case nodes.Limit() | nodes.Sort():
                return replace(path, is_certain=False)
            case nodes.Upsert() if node.is_deleted in path.columns:
                selection = path.selection.get_child(path.columns[node.is_deleted], expected=False)
                return replace(path, selection=selection, is_certain=False)
            case nodes.PassthroughQuery():
                if check := create_passthrough_call(node, path.columns, self._used_columns, self._context):
                    self._define_column(path, check)
                return None
        return path

    def _apply_join(self, path: _RowPath, join: nodes.BaseJoin, port: int) -> _RowPath | None:
        """Add the checks of `join`, entered at input `port`, and return the path of the rows that it emits.

        Keys that are looked up in a table become a `TableLookup` condition on the row. Return None if only
        matched rows are emitted and `_apply_conditions` returns None for the join's conditions.
        """
        matched_path = replace(path, is_certain=False)
        unmatched_path = path if join.join_type is JoinType.LEFT else matched_path
        pairs = [(pair[port], pair[1 - port]) for pair in join.keys if pair[port] in path.columns]
        table = join.inputs[1 - port]
        if pairs and table.is_table:
            lookup = TableLookup(
                table, tuple(path.columns[key] for key, _ in pairs), tuple(key for _, key in pairs)
            )
            column = self._define_lookup(lookup)
            is_exact = isinstance(join, nodes.Join) and len(pairs) == len(join.keys)
            matched_path = replace(
                path, selection=path.selection.get_child(column), is_certain=path.is_certain and is_exact
            )
            if join.join_type is JoinType.ANTI and is_exact and not join.conditions:
                unmatched_path = replace(path, selection=path.selection.get_child(column, expected=False))
        qualifying_path = self._apply_conditions(matched_path, join.conditions)
        keeps_unmatched_rows = port == 0 and join.join_type in (JoinType.LEFT, JoinType.ANTI)
        return unmatched_path if keeps_unmatched_rows else qualifying_path

    def _apply_conditions(self, path: _RowPath, conditions: Sequence[Expression]) -> _RowPath | None:
        """Add the checks within `conditions`, and return `path` narrowed to the rows that satisfy them.

        A condition that the source row alone does not determine clears `is_certain` instead, unless it is an
        assertion. If `path.feeds_window_function`, that condition makes the result None, and no later check
        is derived along `path`.
        """
        for condition in conditions:
            if column := self._add_condition(path, condition):
                path = replace(path, selection=path.selection.get_child(column))
            elif _is_assertion(condition):
                continue
            elif path.feeds_window_function:
                # A row that this condition drops may still be needed, as the lag() of the next row, say.
                return None
            else:
                path = replace(path, is_certain=False)
        return path

    def _add_condition(self, path: _RowPath, condition: Expression) -> Column | None:
        """Add the checks within `condition`, with the short-circuit evaluation of a WHERE clause.

        Return the column that holds its value, or None unless the source row alone determines it.
        """
        if _is_row_wise(condition, path):
            condition = force_short_circuit(condition)
        return self._add_expression(path, condition)

    def _add_expression(self, path: _RowPath, expression: Expression, name: str = "") -> Column | None:
        """Add the checks within `expression` to `path.selection`, and return the column of its value.

        Return None unless the source row alone determines the value. `name` names a newly defined column.
        """
        if not _is_row_wise(expression, path):
            if isinstance(expression, Call):
                self._add_arguments(path, expression)
            return None
        value = substitute_expressions(expression, path.columns)
        return value if isinstance(value, Column) else self._define_column(path, value, name)

    def _define_column(self, path: _RowPath, value: Expression, name: str = "") -> Column:
        """Return the column that holds `value`, adding it to `definitions` as `name` if it is new.

        If `value` can fail and is not constant, it also becomes a check of the selection of `path`.
        """
        if value not in self._columns_by_expression:
            column = Column(name or to_sql(value), value.type)
            self._columns_by_expression[value] = column
            self.definitions[column] = value
        column = self._columns_by_expression[value]
        if can_fail(value) and collect_columns(value):
            path.selection.add_check(column, is_certain=path.is_certain)
        return column

    def _define_lookup(self, lookup: TableLookup) -> Column:
        """Return the BOOLEAN column for the result of `lookup`, adding it to `lookups` if it is new."""
        for column, existing_lookup in self.lookups.items():
            if existing_lookup == lookup:
                return column
        column = Column("has_match", BOOLEAN)
        self.lookups[column] = lookup
        return column

    def _add_arguments(self, path: _RowPath, call: Call) -> None:
        """Add the checks within the arguments of `call`, which the source row alone does not determine.

        Only eagerly evaluated arguments count. A branch of a CASE or IF is checked on the rows that select
        it, up to the first condition that the source row alone does not determine.
        """
        if call.name not in ("case", "if"):
            for argument in get_eager_arguments(call):
                self._add_expression(path, argument)
            return
        *branches, otherwise = call.arguments
        for condition, value in zip(branches[::2], branches[1::2], strict=True):
            column = self._add_condition(path, condition)
            if column is None:
                return
            self._add_expression(replace(path, selection=path.selection.get_child(column)), value)
            path = replace(path, selection=path.selection.get_child(column, expected=False))
        self._add_expression(path, otherwise)


def _is_row_wise(expression: Expression, path: _RowPath) -> bool:
    """Return whether `expression` is deterministic and reads only columns in `path.columns`.

    The source row alone then determines its value.
    """
    for subexpression in walk_expression(expression):
        if isinstance(subexpression, Column) and subexpression not in path.columns:
            return False
        if isinstance(subexpression, Call) and not is_deterministic(subexpression):
            return False
    return True


def _create_weight_check(node: nodes.DecodeChangelog) -> Expression:
    """Return an expression that fails on the weights that the operator of `node` refuses."""
    is_valid = make_call("", ["(", f" BETWEEN {-MAX_WEIGHT} AND {MAX_WEIGHT})"], [node.weight])
    failure = make_call(
        "error", ["error(", ")"], [make_constant(quote_text(node.INVALID_WEIGHT_MESSAGE))], is_volatile=True
    )
    check = make_case(is_valid, make_constant("true"), failure)
    assert isinstance(check, Call)
    return ConstraintCall(
        check.name, check.syntax, check.arguments, check.type, problem=node.INVALID_WEIGHT_MESSAGE.rstrip(".")
    )


def _is_assertion(condition: Expression) -> bool:
    """Return whether `condition` either fails or is true, as the check of a primary key does."""
    match condition:
        case Call(name="case", arguments=(_, Call(name="error"), Constant(sql="true"))):
            return True
    return False


def _are_rows_independent(node: Node, port: int) -> bool:
    """Return whether removing a row from the input at `port` leaves the other rows' output unchanged."""
    if isinstance(node, nodes.BaseJoin):
        return port == 0 or (isinstance(node, nodes.Join) and node.join_type is JoinType.INNER)
    if isinstance(node, nodes.Sort):
        return node.limit is None and not node.offset
    return isinstance(node, _ROW_INDEPENDENT_NODE_TYPES)


def _rename_columns(path: _RowPath, column_mapping: Mapping[Column, Column]) -> _RowPath:
    """Return `path` with only the columns in `column_mapping`, which maps output to input columns."""
    columns = {new: path.columns[old] for new, old in column_mapping.items() if old in path.columns}
    return replace(path, columns=columns)


def _hash_text(text: str) -> str:
    """Return the BLAKE2s digest of `text`, as 32 hexadecimal digits."""
    return hashlib.blake2s(text.encode(errors="backslashreplace"), digest_size=16).hexdigest()
