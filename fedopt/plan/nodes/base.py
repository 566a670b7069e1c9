"""The base class of plan nodes, and the functions that traverse and transform a plan."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

from fedopt.plan.event_time import Lookback, StateScope, StreamKind, TimeAttributes
from fedopt.plan.expressions import Column, Expression, collect_columns


class PartitionKeys(NamedTuple):
    """Keys that divide a node's work into independent groups: no row affects the result of another key."""

    inputs: tuple[tuple[Column, ...], ...]
    """The keys of each input. A tuple is empty if its input is not partitioned, as a lookup table may be."""
    result: tuple[Column, ...]
    """The output columns that hold the keys, in the same order."""


@dataclass(frozen=True, eq=False)
class Node:
    """An immutable relational operator, compared by identity. A plan is a DAG of nodes.

    The defaults describe a stateless node that forwards the columns of its one input.
    """

    inputs: tuple[Node, ...]

    @property
    def input(self) -> Node:
        """The first input."""
        return self.inputs[0]

    @cached_property
    def columns(self) -> tuple[Column, ...]:
        """The output columns, without the weight column of a changelog."""
        return self.input.columns

    @cached_property
    def column_set(self) -> frozenset[Column]:
        """`columns` as a set."""
        return frozenset(self.columns)

    @property
    def referenced_columns(self) -> Iterable[Column]:
        """The input columns that this node uses, as opposed to those that it only forwards."""
        return ()

    @cached_property
    def time_attributes(self) -> TimeAttributes:
        """How the output relates to event time."""
        return self.input.time_attributes

    @property
    def state_scope(self) -> StateScope:
        """How much state the node keeps: none, one window's rows, rows in time order, or all rows.

        The scope is the set of input rows that must have arrived before the node can emit a row.
        """
        return StateScope.STATELESS

    @property
    def input_delays(self) -> tuple[int, ...]:
        """For each input, the microseconds that its rows wait past their emit time for the other inputs."""
        return (0,) * len(self.inputs)

    @property
    def lookbacks(self) -> tuple[Lookback, ...]:
        """For each input, how far back in event time the output depends on it."""
        is_bounded = self.state_scope <= StateScope.WINDOW
        return tuple(Lookback(delay, is_bounded) for delay in self.input_delays)

    @property
    def is_table(self) -> bool:
        """Whether the output is a bounded table and not a stream."""
        return self.time_attributes.kind is StreamKind.TABLE

    @cached_property
    def is_continuous(self) -> bool:
        """Whether the subplan scans a continuous source, so that results are due before the input ends."""
        return any(child.is_continuous for child in self.inputs)

    @property
    def is_incremental(self) -> bool:
        """Whether the node is continuous with `UNBOUNDED` state, and so updates its result as rows arrive."""
        return self.is_continuous and self.state_scope is StateScope.UNBOUNDED

    @property
    def emits_retractions(self) -> bool:
        """Whether the output is a changelog, which can retract rows."""
        return self.time_attributes.kind is StreamKind.CHANGES

    @property
    def partition_keys(self) -> PartitionKeys:
        """The columns by which the inputs can be hash-partitioned. Empty if any row can affect any result."""
        return PartitionKeys(((),) * len(self.inputs), ())

    @property
    def expiring_key_index(self) -> int | None:
        """The index of the first partition key that is a time bucket in every partitioned input, or None.

        The state of a group expires once the watermark has passed its bucket.
        """
        partition_keys = self.partition_keys
        keys_by_input = list(zip(self.inputs, partition_keys.inputs, strict=True))
        for index in range(len(partition_keys.result)):
            if all(keys[index] in child.time_attributes.buckets for child, keys in keys_by_input if keys):
                return index
        return None

    def can_compute(self, expression: Expression) -> bool:
        """Return whether the output has every column that `expression` references."""
        return self.column_set.issuperset(collect_columns(expression))

    def with_inputs(self, *inputs: Node) -> Self:
        """Return a copy of this node over `inputs`, or `self` if `inputs` are unchanged."""
        return self if inputs == self.inputs else replace(self, inputs=inputs)

    def with_input(self, index: int, new_input: Node) -> Self:
        """Return the same operation with `new_input` as the input at `index`."""
        return self.with_inputs(*self.inputs[:index], new_input, *self.inputs[index + 1 :])

    def _derive_unbounded_attributes(self, *, is_monotonic: bool = False) -> TimeAttributes:
        """Return the time attributes of a node whose state scope is `UNBOUNDED`. They have no event time.

        A node that is not continuous gives `TABLE` if all inputs are tables, and otherwise `ROWS`. A
        continuous node gives `CHANGES`, or `ROWS` if its inputs are append-only and `is_monotonic` says that
        an additional input row never removes a result row. With one input, it keeps the bucket of its
        expiring key.
        """
        if not self.is_continuous:
            return TimeAttributes(
                StreamKind.TABLE if all(child.is_table for child in self.inputs) else StreamKind.ROWS
            )
        is_append_only = is_monotonic and not any(child.emits_retractions for child in self.inputs)
        kind = StreamKind.ROWS if is_append_only else StreamKind.CHANGES
        key_index = self.expiring_key_index
        if key_index is None or len(self.inputs) > 1:
            return TimeAttributes(kind)
        bucket = self.input.time_attributes.buckets[self.partition_keys.inputs[0][key_index]]
        return TimeAttributes(kind, buckets={self.partition_keys.result[key_index]: bucket})


def make_partition_keys(keys: Iterable[Column]) -> PartitionKeys:
    """Return the partition keys of a node that groups its one input by `keys`.

    A key whose equal values can differ in their bytes is left out, which only makes the groups larger.
    """
    hashable_keys = tuple(key for key in keys if key.type.is_key)
    return PartitionKeys((hashable_keys,), hashable_keys)


def make_identity_mapping(columns: Iterable[Column]) -> dict[Column, Column]:
    """Return the mapping of each of `columns` to itself."""
    return {column: column for column in columns}


def walk_post_order(root: Node) -> list[Node]:
    """Return each node of the plan at `root` once, after its inputs."""
    ordered = []
    visited = {root}
    stack = [(root, iter(root.inputs))]  # A plan can be deeper than Python's recursion limit.
    while stack:
        node, remaining_inputs = stack[-1]
        for child in remaining_inputs:
            if child not in visited:
                visited.add(child)
                stack.append((child, iter(child.inputs)))
                break
        else:
            ordered.append(node)
            stack.pop()
    return ordered


def count_consumers(root: Node) -> Counter[Node]:
    """Return how many times each node is an input in the plan at `root`."""
    counts: Counter[Node] = Counter()
    for node in walk_post_order(root):
        counts.update(node.inputs)
    return counts


def transform_up(root: Node, transform: Callable[[Node, Node], Node]) -> Node:
    """Replace each node by `transform(node, original)`, from the leaves up, and return the new root.

    `original` is the node in the plan at `root`, and `node` is its copy over the transformed inputs. A node
    with several consumers is transformed once, and so stays shared.
    """
    transformed: dict[Node, Node] = {}
    for original in walk_post_order(root):
        node = original.with_inputs(*[transformed[child] for child in original.inputs])
        transformed[original] = transform(node, original)
    return transformed[root]


def map_nodes(root: Node, transform: Callable[[Node], Node]) -> Node:
    """Replace each node under `root` by `transform(node)`, from the leaves up, and return the new root.

    `node` already has its transformed inputs. A shared node is transformed once.
    """
    return transform_up(root, lambda node, _: transform(node))
