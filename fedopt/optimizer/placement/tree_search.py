"""The dynamic program that assigns engines to a forest of tasks, exactly.

A plan's cost depends on the sum and on the maximum of its operators' costs, so no single subplan is best. For
each task and engine, the search keeps the Pareto frontier of the placements of that task's subtree.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fedopt.optimizer.placement.tasks import Pins, PlacementTask, TaskCost, TaskInput
from fedopt.plan.physical.fragments import EngineId


class PartialPlacement(NamedTuple):
    """A placement of one or more subtrees. Its natural order puts the least utilization first."""

    utilization: float
    bottleneck: float
    """The greatest cost per thread among the fragments that are complete."""
    open_cost: float
    """The cost of the fragment at the root, which may still grow."""
    assignment: int
    """A bit set, with one bit for each pair of a task and an engine."""


type Frontier = list[PartialPlacement]


@dataclass
class TreeSearch:
    """One run of the dynamic program.

    The trees are independent except for the engine of a task that is shared or copied. Unless that task is
    pinned, each consumer assumes the engine that suits it best, and the result is only a lower bound.
    """

    tasks: Sequence[PlacementTask]
    engines: Sequence[EngineId]
    workers: float
    narrow_engines: Collection[EngineId]
    """The engines in which some fragment cannot use all workers. Only there can `open_cost` matter."""
    is_tree_root: Sequence[bool]
    copied: Collection[int]
    pins: Pins
    _open: list[dict[EngineId, Frontier]] = field(default_factory=list, init=False)
    """For each task: the placements of its subtree in which its fragment may still grow."""
    _closed: list[dict[EngineId, Frontier]] = field(default_factory=list, init=False)
    """For each task: the placements of its subtree in which it ends its fragment."""

    def run(self) -> Frontier:
        """Return the frontier of the placements of all tasks. It is empty if the pins allow none."""
        forest = [PartialPlacement(0, 0, 0, 0)]
        for index in range(len(self.tasks)):
            self._place_task(index)
            if self.is_tree_root[index]:
                tree = [placement for frontier in self._closed[index].values() for placement in frontier]
                forest = self._combine(forest, tree, compares_open_cost=False)
        return forest

    def decode_engines(self, placement: PartialPlacement) -> tuple[EngineId, ...]:
        """Return the engine of each task in `placement`, which must be one that `run` returned."""
        engine_count = len(self.engines)
        mask = (1 << engine_count) - 1
        return tuple(
            self.engines[(placement.assignment >> index * engine_count & mask).bit_length() - 1]
            for index in range(len(self.tasks))
        )

    def _place_task(self, index: int) -> None:
        """Compute the Pareto frontiers of the subtree of the task at `index`, for each engine it may use.

        The frontiers in which its fragment may still grow are appended to `_open`, and those in which it ends
        its fragment to `_closed`. Tasks must be placed in order of `index`.
        """
        task = self.tasks[index]
        open_frontiers = {}
        closed_frontiers = {}
        for engine, cost in task.costs.items():
            if self.pins.get(index, engine) != engine:
                continue
            bit = 1 << (index * len(self.engines) + self.engines.index(engine))
            frontier = [PartialPlacement(cost.work, 0, cost.work, bit)]
            for task_input in task.inputs:
                alternatives = self._list_input_placements(task_input, engine)
                frontier = self._combine(frontier, alternatives, engine in self.narrow_engines)
            open_frontiers[engine] = frontier
            closed_frontiers[engine] = self._close_fragment(frontier, cost)
        self._open.append(open_frontiers)
        self._closed.append(closed_frontiers)

    def _list_input_placements(self, task_input: TaskInput, engine: EngineId) -> Frontier:
        """Return the placements of the subtree that produces `task_input`, for a consumer in `engine`.

        Each includes the consumer's receive cost unless the two tasks fuse. A producer that is a tree root is
        costed separately, so it contributes only its lowest receive cost.
        """
        producer, receive_costs, fusing_engines = task_input
        if producer in self.copied:
            return self._open[producer].get(engine, []) if engine in fusing_engines else []
        if self.is_tree_root[producer]:  # Its subtree is counted separately.
            costs = [receive_costs.get((source, engine), 0) for source in self._closed[producer]]
            return [PartialPlacement(min(costs), 0, min(costs), 0)] if costs else []
        placements = []
        for source, frontier in self._closed[producer].items():
            if source == engine and engine in fusing_engines:
                placements += self._open[producer][engine]
            elif cost := receive_costs.get((source, engine)):
                placements += [
                    PartialPlacement(utilization + cost, bottleneck, cost, assignment)
                    for utilization, bottleneck, _, assignment in frontier
                ]
            else:
                placements += frontier
        return placements

    def _close_fragment(self, frontier: Frontier, cost: TaskCost) -> Frontier:
        """Return the frontier after ending the open fragment of each placement in `frontier`.

        `cost` is that of the fragment's root task. `cost.send` is added, and the fragment's cost divided by
        `cost.parallelism` enters the bottleneck.
        """
        _, send, parallelism = cost
        placements = [
            PartialPlacement(
                utilization + send, max(bottleneck, (open_cost + send) / parallelism), 0, assignment
            )
            for utilization, bottleneck, open_cost, assignment in frontier
        ]
        return self._drop_dominated(placements, compares_open_cost=False)

    def _combine(self, first: Frontier, second: Frontier, compares_open_cost: bool) -> Frontier:
        """Return the Pareto frontier of all pairs of a placement from `first` and one from `second`.

        The two frontiers place disjoint tasks, whose costs add up. With `compares_open_cost`, a placement
        also survives if its unfinished fragment is cheaper.
        """
        placements = [
            PartialPlacement(
                left.utilization + right.utilization,
                max(left.bottleneck, right.bottleneck),
                left.open_cost + right.open_cost,
                left.assignment | right.assignment,
            )
            for left in first
            for right in second
        ]
        return self._drop_dominated(placements, compares_open_cost)

    def _drop_dominated(self, placements: Frontier, compares_open_cost: bool) -> Frontier:
        """Return the Pareto frontier of `placements` by utilization and bottleneck, lowest utilization first.

        With `compares_open_cost`, `open_cost` is a third dimension.
        """
        if len(placements) < 2:
            return placements
        frontier: Frontier = []
        for candidate in sorted(placements):
            # A bottleneck matters only where it is a tighter limit than the utilization.
            limit = max(candidate.bottleneck, candidate.utilization / self.workers)
            for other in frontier:
                if other.bottleneck <= limit and (
                    not compares_open_cost or other.open_cost <= candidate.open_cost
                ):
                    break
            else:
                frontier.append(candidate)
        return frontier
