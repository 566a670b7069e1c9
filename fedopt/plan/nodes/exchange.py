"""The nodes that partition rows among the parallel instances of an operator, and gather their results."""

from collections.abc import Iterable
from dataclasses import dataclass

from fedopt.common.stored_schema import stored_as
from fedopt.plan.event_time import StateScope
from fedopt.plan.expressions import Column
from fedopt.plan.nodes.base import Node


@stored_as("Exchange", inputs="inputs", keys="keys", parallelism="parts")
@dataclass(frozen=True, eq=False)
class Exchange(Node):
    """Assigns each row to a partition: by the hash of `keys` or, if there are none, round-robin."""

    keys: tuple[Column, ...]
    parallelism: int

    @property
    def referenced_columns(self) -> Iterable[Column]:
        return self.keys


@stored_as("Share", inputs="inputs", partition_index="part")
@dataclass(frozen=True, eq=False)
class ExchangePartition(Node):
    """The rows of one partition of an exchange. Like a window, it belongs to an edge and is no operator."""

    partition_index: int

    @property
    def exchange(self) -> Exchange:
        """The input `Exchange`, of which this node selects one partition."""
        assert isinstance(self.input, Exchange)
        return self.input


@stored_as("Gather", inputs="inputs", keys="keys", emit_time_column="due")
@dataclass(frozen=True, eq=False)
class Gather(Node):
    """Emits the rows of all its inputs, which have the same columns."""

    keys: tuple[Column, ...] = ()
    """The columns by which the inputs are hash-partitioned, if they are."""
    emit_time_column: Column | None = None
    """The time column in whose order the inputs are merged, or None to emit rows as they arrive."""

    @property
    def referenced_columns(self) -> Iterable[Column]:
        return (self.emit_time_column,) if self.emit_time_column else ()

    @property
    def state_scope(self) -> StateScope:
        """`WINDOW` if the inputs are merged by `emit_time_column`, and otherwise `STATELESS`."""
        return StateScope.WINDOW if self.emit_time_column else StateScope.STATELESS
