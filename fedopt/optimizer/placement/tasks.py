"""The input of the placement search: a DAG of tasks, which it knows only by their costs.

All costs are in CPU seconds per second. A task is identified by its index, and comes after its inputs.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from fedopt.plan.physical.fragments import EngineId

type Pins = Mapping[int, EngineId]
"""The engine in which each of these tasks must run."""


class TaskCost(NamedTuple):
    """What one task costs in one engine."""

    work: float
    send: float = 0
    """The cost of ending a fragment at the task. It is paid once, for any number of consumers."""
    parallelism: float = 1
    """The threads that a fragment can use if it ends at the task."""


class TaskInput(NamedTuple):
    """One edge of the DAG, as its consumer sees it."""

    producer: int
    receive_costs: Mapping[tuple[EngineId, EngineId], float]
    """The cost to the consumer unless the two fuse, by (producer's engine, consumer's engine), or else 0."""
    fusing_engines: Collection[EngineId] = ()
    """The engines in which the two tasks become one fragment. Both must be able to run in each."""


class PlacementTask(NamedTuple):
    """One stage to place."""

    inputs: tuple[TaskInput, ...]
    costs: Mapping[EngineId, TaskCost]
    """For each engine that can run it."""
