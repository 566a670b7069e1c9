"""Chooses the engine of each task in a DAG, among any number of engines.

Adjacent tasks in an engine that can fuse them become one fragment. A task with several consumers either ends
its fragment, or is *copied* into each consumer's. Once the copied tasks are chosen, the other shared ones cut
the DAG into trees, on which `TreeSearch` is exact.
"""

import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from fedopt.costs.cost import Cost, OperatorCost, SortKey
from fedopt.optimizer.placement.tasks import Pins, PlacementTask
from fedopt.optimizer.placement.tree_search import TreeSearch
from fedopt.plan.physical.fragments import EngineId

MAX_COPY_CHOICES = 64
"""Beyond this many ways to copy shared tasks, one is chosen greedily."""
MAX_SHARED_ASSIGNMENTS = 64
"""The beam width for the engines of shared tasks. The search is exact up to this many combinations."""


class Placement(NamedTuple):
    """A solution of a `PlacementProblem`."""

    engines: tuple[EngineId, ...]
    """The engine of each task."""
    copied: frozenset[int]
    """The tasks that are computed again in each consumer's fragment."""


class _TreeSolution(NamedTuple):
    sort_key: SortKey
    engines: tuple[EngineId, ...]
    pins: Pins


@dataclass(frozen=True)
class PlacementProblem:
    """A DAG of tasks to place, and the machine on which they run."""

    tasks: Sequence[PlacementTask]
    """Each task comes after its inputs, and the last is the root."""
    engines: Sequence[EngineId]
    """Between placements of equal cost, the earlier engine is chosen."""
    workers: float = math.inf
    is_rate_limited: bool = True
    overlap: float = 1
    combine_costs: Callable[[Mapping[int, OperatorCost]], Cost] | None = None
    """Computes the plan's cost from its operators', by root task, if they do not all share one machine."""

    def find_best(self, pins: Pins) -> Placement:
        """Return the cheapest assignment of tasks to engines in which each task in `pins` has its pinned
        engine.

        `pins` must allow one. The search is heuristic beyond `MAX_COPY_CHOICES` or `MAX_SHARED_ASSIGNMENTS`.
        """
        copy_choices = list(itertools.islice(self._enumerate_copy_choices(), MAX_COPY_CHOICES + 1))
        if len(copy_choices) > MAX_COPY_CHOICES:
            return self._copy_greedily(pins)
        placements = [self._solve(copied, pins) for copied in copy_choices]
        return min(filter(None, placements), key=self.get_sort_key)

    def enumerate_by_rank(self) -> Iterator[Placement]:
        """Yield the placements, cheapest first, for about `MAX_COPY_CHOICES` sets of copied tasks at most.

        This is Lawler's method: each placement that is yielded partitions the rest of its subspace.
        """
        heap: list[tuple[SortKey, int, Placement, Pins]] = []
        sequence_numbers = itertools.count()

        def add_subspace(copied: frozenset[int], pins: Pins) -> None:
            """Push the best placement under `copied` and `pins` onto the heap, if there is one."""
            if placement := self._solve(copied, pins):
                heapq.heappush(heap, (self.get_sort_key(placement), next(sequence_numbers), placement, pins))

        copy_choices = itertools.islice(self._enumerate_copy_choices(), MAX_COPY_CHOICES)
        for copied in {*copy_choices, self.find_best({}).copied}:
            add_subspace(copied, {})
        while heap:
            _, _, placement, pins = heapq.heappop(heap)
            yield placement
            for index, engine in enumerate(placement.engines):
                if index in pins:
                    continue
                for other_engine in self.tasks[index].costs:
                    if other_engine != engine:
                        add_subspace(placement.copied, {**pins, index: other_engine})
                pins = {**pins, index: engine}

    def find_fused_inputs(self, placement: Placement) -> set[tuple[int, int]]:
        """Return each input that `placement` fuses, as a task index and an index into its `inputs`."""
        is_tree_root = self._find_tree_roots(placement.copied)
        fused_inputs = set()
        for consumer, engine in enumerate(placement.engines):
            for input_index, (producer, _, fusing_engines) in enumerate(self.tasks[consumer].inputs):
                if (
                    engine in fusing_engines
                    and placement.engines[producer] == engine
                    and not is_tree_root[producer]
                ):
                    fused_inputs.add((consumer, input_index))
        return fused_inputs

    def compute_operator_costs(self, placement: Placement) -> dict[int, OperatorCost]:
        """Return the cost of each fragment of `placement`, by the index of its root task."""
        fused_inputs = self.find_fused_inputs(placement)
        open_costs: list[float] = []
        operator_costs: dict[int, OperatorCost] = {}
        for index, (task, engine) in enumerate(zip(self.tasks, placement.engines, strict=True)):
            cost, send, parallelism = task.costs[engine]
            for input_index, (producer, receive_costs, _) in enumerate(task.inputs):
                if (index, input_index) in fused_inputs:
                    cost += open_costs[producer]
                    operator_costs.pop(producer, None)
                else:
                    cost += receive_costs.get((placement.engines[producer], engine), 0)
            open_costs.append(cost)
            operator_costs[index] = OperatorCost(cost + send, parallelism)
        return operator_costs

    def compute_cost(self, placement: Placement) -> Cost:
        """Return the cost of the whole plan under `placement`."""
        operator_costs = self.compute_operator_costs(placement)
        if self.combine_costs:
            return self.combine_costs(operator_costs)
        return Cost.from_operators(operator_costs.values(), self.workers, self.overlap)

    def get_sort_key(self, placement: Placement) -> SortKey:
        """Return `(load, utilization)` of `placement`, by which placements are ranked. Lower is better.

        `load` counts as 0 if the input is rate-limited and `placement` sustains its rate.
        """
        return self.compute_cost(placement).get_sort_key(is_rate_limited=self.is_rate_limited)

    @cached_property
    def _copy_engines(self) -> dict[int, set[EngineId]]:
        """For each task with a consumer, the engines in which each consumer could recompute it.

        These are the engines in which the task fuses with every one of its consumers.
        """
        copy_engines: dict[int, set[EngineId]] = {}
        for task in self.tasks:
            for producer, _, fusing_engines in task.inputs:
                copy_engines.setdefault(producer, set(fusing_engines)).intersection_update(fusing_engines)
        return copy_engines

    @cached_property
    def _narrow_engines(self) -> set[EngineId]:
        """The engines in which some task has a parallelism below `workers`."""
        return {
            engine
            for task in self.tasks
            for engine, cost in task.costs.items()
            if cost.parallelism < self.workers
        }

    @cached_property
    def _tasks_affecting_consumers(self) -> set[int]:
        """The tasks whose engine changes what some consumer pays to receive their rows."""
        indexes = set()
        for task in self.tasks:
            for producer, receive_costs, _ in task.inputs:
                sources = self.tasks[producer].costs
                for engine in task.costs:
                    if len({receive_costs.get((source, engine), 0) for source in sources}) > 1:
                        indexes.add(producer)
        return indexes

    def _find_tree_roots(self, copied: frozenset[int]) -> list[bool]:
        """Return for each task whether it must end a fragment, because it has several consumers or none.

        `copied` has the indexes of the tasks that each consumer recomputes in its own fragment. Such a task
        is never a root, and each of its copies counts as a consumer of its inputs.
        """
        consumer_counts = [0] * len(self.tasks)
        for index in reversed(range(len(self.tasks))):
            copy_count = consumer_counts[index] if index in copied else 1
            for task_input in self.tasks[index].inputs:
                consumer_counts[task_input.producer] += copy_count
        return [count != 1 and index not in copied for index, count in enumerate(consumer_counts)]

    def _list_copyable_tasks(self, copied: frozenset[int]) -> list[int]:
        """Return the indexes of the shared tasks that each consumer could recompute in its own fragment.

        `copied` has the indexes of the tasks that are recomputed already, which are not returned.
        """
        is_tree_root = self._find_tree_roots(copied)
        return [
            index for index, is_root in enumerate(is_tree_root) if is_root and self._copy_engines.get(index)
        ]

    def _enumerate_copy_choices(self, copied: frozenset[int] = frozenset()) -> Iterator[frozenset[int]]:
        """Yield the possible sets of indexes of shared tasks that each consumer recomputes instead of
        reading.

        `copied` is the set chosen so far. It comes first, and then each superset that adds lower indexes:
        copying a task gives its inputs several consumers in turn, so the choices are made from the root down.
        """
        yield copied
        for index in self._list_copyable_tasks(copied):
            if index < min(copied, default=len(self.tasks)):
                yield from self._enumerate_copy_choices(copied | {index})

    def _copy_greedily(self, pins: Pins) -> Placement:
        """Return a placement that respects `pins`, choosing greedily which shared tasks to recompute.

        From the root down, a task is copied into each consumer's fragment if that lowers the cost.
        """
        best = self._solve(frozenset(), pins)
        assert best
        for index in reversed(range(len(self.tasks))):
            if index in self._list_copyable_tasks(best.copied):
                candidate = self._solve(best.copied | {index}, pins)
                if candidate and self.get_sort_key(candidate) < self.get_sort_key(best):
                    best = candidate
        return best

    def _solve(self, copied: frozenset[int], pins: Pins) -> Placement | None:
        """Return the cheapest placement that respects `pins`, or None if there is none.

        `copied` has the indexes of exactly those tasks that each consumer recomputes in its own fragment. A
        task whose engine matters to several subtrees is pinned to each of its engines in turn, keeping only
        the best `MAX_SHARED_ASSIGNMENTS` combinations.
        """
        is_tree_root = self._find_tree_roots(copied)
        shared_tasks = {index for index in self._tasks_affecting_consumers if is_tree_root[index]}
        candidates = [pins]
        for index in sorted((shared_tasks | copied) - pins.keys()):
            engines = list(self.tasks[index].costs)
            if index in copied:
                engines = [engine for engine in engines if engine in self._copy_engines[index]]
            candidates = [{**candidate, index: engine} for candidate in candidates for engine in engines]
            if len(candidates) > MAX_SHARED_ASSIGNMENTS:
                solutions = self._search_trees(is_tree_root, copied, candidates)
                candidates = [solution.pins for solution in solutions[:MAX_SHARED_ASSIGNMENTS]]
        solutions = self._search_trees(is_tree_root, copied, candidates)
        return Placement(solutions[0].engines, copied) if solutions else None

    def _search_trees(
        self, is_tree_root: Sequence[bool], copied: frozenset[int], candidates: Sequence[Pins]
    ) -> list[_TreeSolution]:
        """Return the best assignment of tasks to engines under each set of pins in `candidates`, cheapest
        first.

        `is_tree_root` says for each task whether it must end a fragment. `copied` has the indexes of the
        tasks that each consumer recomputes in its own fragment. Pins that allow no placement are omitted.
        """
        solutions = []
        for pins in candidates:
            search = TreeSearch(
                self.tasks, self.engines, self.workers, self._narrow_engines, is_tree_root, copied, pins
            )
            sort_keys = {}
            for placement in search.run():
                cost = Cost(placement.bottleneck, placement.utilization, self.workers, self.overlap)
                sort_keys[placement] = cost.get_sort_key(is_rate_limited=self.is_rate_limited)
            if sort_keys:
                best = min(sort_keys, key=sort_keys.__getitem__)
                solutions.append(_TreeSolution(sort_keys[best], search.decode_engines(best), pins))
        return sorted(solutions, key=lambda solution: solution.sort_key)
