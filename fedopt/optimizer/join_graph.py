"""Join graphs: the groups of adjacent inner joins whose order can change."""

from collections.abc import Callable, Collection, Iterable, Sequence

from fedopt.optimizer.statistics.cardinality import CardinalityEstimator
from fedopt.optimizer.statistics.join_cardinality import (
    InputSet,
    JoinCardinalityEstimator,
    JoinInputStatistics,
    JoinPredicate,
)
from fedopt.plan.event_time import StreamKind
from fedopt.plan.expressions import Column, Expression, collect_columns
from fedopt.plan.nodes import (
    Filter,
    Gather,
    Join,
    JoinType,
    Node,
    Project,
    Rename,
    count_consumers,
    walk_post_order,
)


class JoinGraph:
    """The inputs of adjacent inner joins, and the predicates between them."""

    def __init__(self, root: Node, interior_joins: Collection[Node]) -> None:
        """Flatten the join `root` and those of `interior_joins` that it reaches."""
        self.is_incremental = root.is_incremental
        self.leaves: list[Node] = []
        self.conditions: list[Expression] = []
        """The predicates other than equalities of columns."""
        equalities: list[tuple[Column, Column]] = []
        pending = [root]
        while pending:
            node = pending.pop()
            if isinstance(node, Join) and (node is root or node in interior_joins):
                equalities += node.keys
                self.conditions += node.conditions
                pending += reversed(node.inputs)
            else:
                self.leaves.append(node)

        self.leaf_indices: dict[Column, int] = {}
        self.window_bounds: set[Column] = set()
        for index, leaf in enumerate(self.leaves):
            self.leaf_indices |= dict.fromkeys(leaf.columns, index)
            if leaf.time_attributes.kind is StreamKind.WINDOWS:
                self.window_bounds.update(leaf.time_attributes.offsets)
        self.key_classes = [
            sorted(columns, key=lambda column: column not in self.window_bounds)
            for columns in _group_equal_columns(equalities)
        ]
        """The classes of equal columns. Window bounds come first, so that a join pairs them if it can."""

    def get_input_set(self, columns: Iterable[Column]) -> InputSet:
        """Return the bit mask of the indices of the leaves that produce `columns`."""
        return sum({1 << self.leaf_indices[column] for column in columns})

    def build_join(self, left: Node, right: Node, left_set: InputSet, right_set: InputSet) -> Join:
        """Return the inner join of `left` and `right` on all predicates between `left_set` and `right_set`.

        Those sets are the leaves that `left` and `right` cover.
        """
        keys: list[tuple[Column, Column]] = []
        for key_class in self.key_classes:
            left_keys = self._select_keys(key_class, left_set)
            right_keys = self._select_keys(key_class, right_set)
            if left_keys and right_keys:
                keys += [(column, right_keys[0]) for column in left_keys]
                keys += [(left_keys[0], column) for column in right_keys[1:]]
        conditions = [
            condition
            for condition in self.conditions
            if spans_sets(self.get_input_set(collect_columns(condition)), left_set, right_set)
        ]
        return Join((left, right), JoinType.INNER, tuple(keys), tuple(conditions))

    def create_cardinality_estimator(self, estimator: CardinalityEstimator) -> JoinCardinalityEstimator:
        """Return the estimator for joins of this graph's leaves.

        Foreign keys are assumed only if all leaves are tables. A table that a stream is joined to often holds
        just a selection of the stream's keys.
        """
        has_foreign_keys = all(leaf.is_table for leaf in self.leaves)
        keys_by_leaf: list[dict[int, Column]] = [{} for _ in self.leaves]
        for class_index, key_class in enumerate(self.key_classes):
            for column in key_class:
                keys_by_leaf[self.leaf_indices[column]][class_index] = column
        inputs = [
            _estimate_base_table(leaf, keys, estimator)
            if has_foreign_keys
            else estimator.estimate_join_input(leaf, keys)
            for leaf, keys in zip(self.leaves, keys_by_leaf, strict=True)
        ]
        predicates = [
            JoinPredicate(
                self.get_input_set(collect_columns(condition)),
                estimator.column_statistics.estimate_default_selectivity(condition),
            )
            for condition in self.conditions
        ]
        return JoinCardinalityEstimator(inputs, predicates)

    def _select_keys(self, key_class: Sequence[Column], input_set: InputSet) -> list[Column]:
        """Return the columns of `key_class` in `input_set` that a join has to compare.

        These are all of them if they come from a single leaf. Otherwise an earlier join has made them equal,
        and only the first is returned.
        """
        columns = [column for column in key_class if input_set >> self.leaf_indices[column] & 1]
        return columns if self.get_input_set(columns).bit_count() == 1 else columns[:1]


def find_join_graphs(root: Node, is_reorderable: Callable[[Node], bool]) -> dict[Node, JoinGraph]:
    """Return the maximal graphs of reorderable joins under `root`, by the topmost join of each."""
    consumer_counts = count_consumers(root)
    joins = list(filter(is_reorderable, walk_post_order(root)))
    interior_joins = set()
    for join in joins:
        for child in join.inputs:
            if (
                is_reorderable(child)
                and consumer_counts[child] == 1
                and child.is_incremental == join.is_incremental
            ):
                interior_joins.add(child)
    return {join: JoinGraph(join, interior_joins) for join in joins if join not in interior_joins}


def is_inner_join(node: Node) -> bool:
    return isinstance(node, Join) and node.join_type is JoinType.INNER


def spans_sets(predicate_inputs: InputSet, left: InputSet, right: InputSet) -> bool:
    """Return whether `predicate_inputs` intersects both `left` and `right`, and has no other input."""
    other_inputs = predicate_inputs & ~(left | right)
    return bool(predicate_inputs & left and predicate_inputs & right) and not other_inputs


def _group_equal_columns(equalities: Sequence[tuple[Column, Column]]) -> list[list[Column]]:
    """Return the transitive classes of `equalities`. Classes and columns are in order of first appearance."""
    classes: dict[Column, frozenset[Column]] = {}
    for pair in equalities:
        for column in pair:
            classes.setdefault(column, frozenset([column]))
        merged_class = classes[pair[0]] | classes[pair[1]]
        classes |= dict.fromkeys(merged_class, merged_class)
    members: dict[frozenset[Column], list[Column]] = {}
    for column, key_class in classes.items():
        members.setdefault(key_class, []).append(column)
    return list(members.values())


def _estimate_base_table(
    leaf: Node, keys: dict[int, Column], estimator: CardinalityEstimator
) -> JoinInputStatistics:
    """Return the join statistics of the table `leaf`, whose `keys` are indexed by class of equal columns.

    `row_count` is taken after the filters of `leaf`, and the distinct counts and `base_row_count` before
    them.
    """
    row_count = estimator.estimate(leaf).row_count
    base_row_count = (
        estimator.estimate(_skip_filters(leaf, leaf.columns[0])[0]).row_count if leaf.columns else 1
    )
    distinct_counts = {}
    for class_index, key in keys.items():
        base_node, base_key = _skip_filters(leaf, key)
        distinct_counts[class_index] = estimator.estimate_distinct_count(base_node, [base_key])
    return JoinInputStatistics(row_count, distinct_counts, base_row_count)


def _skip_filters(node: Node, column: Column) -> tuple[Node, Column]:
    """Trace `column` from `node` down through filters, renames and the projections that forward it.

    Return the node at which the trace stops, and the equivalent of `column` in that node's output.
    """
    if isinstance(node, Rename):
        return _skip_filters(node.input, node.column_mapping[column])
    if isinstance(node, Filter | Project) and column in node.input.column_set:
        return _skip_filters(node.input, column)
    if (
        isinstance(node, Gather)
        and isinstance(node.input, Filter | Project)
        and column in node.input.input.column_set
    ):
        return _skip_filters(node.with_inputs(*(partition.input for partition in node.inputs)), column)
    return node, column
