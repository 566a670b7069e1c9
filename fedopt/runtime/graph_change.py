"""The descriptions of changes to the running graph, and of the fragments that they deploy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fedopt.checkpoints.checkpoint import Checkpoint
from fedopt.execution.batch import Batch
from fedopt.execution.operator import Operator
from fedopt.plan.expressions import Column
from fedopt.plan.nodes import LogicalPlan, Node
from fedopt.plan.physical.fragments import Fragment
from fedopt.plan.physical.stages import Edge, Stage
from fedopt.runtime.dataflow import Dataflow
from fedopt.runtime.metrics.stats import InputStats, OperatorStats, Stats
from fedopt.runtime.scheduler.task import OperatorTask, OutputTask


@dataclass(frozen=True, eq=False)
class RunningFragment:
    """A deployed fragment and its metrics."""

    fragment: Fragment
    dataflow: Dataflow
    """The dataflow that deployed it."""
    stats: OperatorStats
    input_stats: Mapping[str, InputStats]
    """The metrics of the inputs that the fragment itself reads, by input name."""


@dataclass(frozen=True, eq=False)
class QueryOutput:
    """Delivers the rows of `edge` to the executor, as results of `query`."""

    task: OutputTask
    query: LogicalPlan
    edge: Edge
    stats: Stats
    """The query's metrics, in which the graph lists the inputs and operators that feed the query."""


@dataclass(frozen=True, eq=False)
class ExchangeOutput:
    """Delivers the rows of `producer` to `task`, which sends them to another site."""

    task: OperatorTask
    query_name: str
    producer: Stage
    columns: Sequence[Column]
    partitions: Sequence[int | None]
    """The partition for each input port of `task`. None stands for all rows."""
    has_mini_batches: bool


class TableRefresh(NamedTuple):
    """New contents for running tables, and operators that were built over them in advance."""

    tables: Mapping[Stage, list[Batch]]
    """The rows of each table, by its root stage."""
    operators: Mapping[RunningFragment, Operator]
    """A new operator without state for each fragment that read one of `tables` at that time."""


@dataclass(frozen=True, kw_only=True)
class GraphChange:
    """One atomic change of the running graph. Unless it only removes outputs, it requires quiescence."""

    table_refresh: TableRefresh | None = None
    """The operators that read its tables are replaced, and keep their state."""
    dataflow: Dataflow | None = None
    """Its fragments are deployed, except those that are running already."""
    initial_state: Checkpoint = field(default_factory=Checkpoint)
    """The source positions, operator states and watermarks of the new fragments, by fragment name."""
    incomplete_until: Mapping[Node, int] | None = None
    """By node, the emit time up to which a new operator skips windows, because it has missed some of their
    rows. By default, this is derived from the rows that the sources have emitted."""
    added_outputs: Sequence[QueryOutput] = ()
    added_exchanges: Sequence[ExchangeOutput] = ()
    removed_outputs: Sequence[QueryOutput] = ()
    """The fragments that feed no other output are removed with them."""


class AppliedChange(NamedTuple):
    deployed_fragments: Sequence[RunningFragment]
    incomplete_until: Mapping[Node, int]
