"""The scheduling policies. Each is a priority queue of the groups that have work."""

import heapq
import math
from collections.abc import Callable, Sequence
from functools import partial

from fedopt.errors import OptionError, suggest_name
from fedopt.scheduling.priorities import (
    SchedulingGroup,
    assign_rate_priorities,
    assign_shortest_first_priorities,
)

DEFAULT_POLICY = "bsd"
CLUSTER_COUNT = 24
"""The number of distinct static priorities under a policy with aging."""
_MAX_PRIORITY_RATIO = 1e9
"""Bounds the ratio of static priorities, so that a query without any result still has a positive one."""
_DEQUEUES_PER_GROUP = 2
"""Priorities are recomputed after this many dequeues per group, which bounds the harm of a bad estimate."""
_MIN_DEQUEUES_PER_UPDATE = 64

type AssignPriorities = Callable[[Sequence[SchedulingGroup]], None]
type _GroupHeap = list[tuple[float, int, SchedulingGroup]]
"""Entries `(sort_key, group.index, group)` for `heapq`, which compares plain tuples fastest."""


class SchedulingPolicy:
    """Dequeues the group with the highest static priority. Subclasses change the order."""

    def __init__(self, assign_priorities: AssignPriorities | None = None) -> None:
        self._assign_priorities = assign_priorities
        self._groups: Sequence[SchedulingGroup] = ()
        self._heap: _GroupHeap = []
        self._dequeues_until_update = 0
        self.ready_count = 0
        """The number of queued groups."""

    def set_groups(self, groups: Sequence[SchedulingGroup]) -> None:
        """Schedule `groups`, which are in topological order, from now on. Queued ones stay queued."""
        self._groups = groups
        for index, group in enumerate(groups):
            group.index = index
        self._update_priorities()

    def enqueue(self, group: SchedulingGroup, arrival_time: float, now: float) -> None:
        """Queue `group`, which must not be queued. Its oldest input entered the system at `arrival_time`."""
        group.arrival_time = arrival_time
        group.enqueued_at = now
        self.ready_count += 1
        self._push_group(group)

    def dequeue(self, now: float) -> SchedulingGroup:
        """Remove and return the group to run at the time `now`. `ready_count` must be positive.

        It periodically recomputes the static priorities first.
        """
        self._dequeues_until_update -= 1
        if self._dequeues_until_update < 0 and self._assign_priorities:
            self._update_priorities()
        group = self._pop_group(now)
        group.enqueued_at = None
        self.ready_count -= 1
        return group

    def _update_priorities(self) -> None:
        """Recompute the static priorities, decay the groups' measurements, and rebuild the queue."""
        if self._assign_priorities:
            self._assign_priorities(self._groups)
        self._dequeues_until_update = max(_DEQUEUES_PER_GROUP * len(self._groups), _MIN_DEQUEUES_PER_UPDATE)
        self.ready_count = 0
        self._reset_queue()
        for group in self._groups:
            group.decay_measurements()
            if group.enqueued_at is not None:
                self.enqueue(group, group.arrival_time, group.enqueued_at)

    def _reset_queue(self) -> None:
        """Empty the ready queue, without changing `ready_count` or the groups."""
        self._heap = []

    def _push_group(self, group: SchedulingGroup) -> None:
        """Insert `group` into the ready queue, ordered by `_get_sort_key` and then by its index."""
        heapq.heappush(self._heap, (self._get_sort_key(group), group.index, group))

    def _pop_group(self, now: float) -> SchedulingGroup:
        """Remove and return the ready group with the lowest sort key. `now` is for policies with aging."""
        _, _, group = heapq.heappop(self._heap)
        return group

    def _get_sort_key(self, group: SchedulingGroup) -> float:
        """Return the key of `group` in the heap. The lowest runs first."""
        return -group.static_priority


class _FirstComeFirstServedPolicy(SchedulingPolicy):
    def _get_sort_key(self, group: SchedulingGroup) -> float:
        """Return the arrival time of the oldest input of `group`, so that the oldest runs first."""
        return group.arrival_time


class _RoundRobinPolicy(SchedulingPolicy):
    """Cycles through the queued groups by index."""

    _cycle_number = 0.0
    _last_index = -1

    def _get_sort_key(self, group: SchedulingGroup) -> float:
        """Return the cycle in which `group` runs: the current one, unless its index has been passed."""
        return self._cycle_number if group.index > self._last_index else self._cycle_number + 1

    def _pop_group(self, now: float) -> SchedulingGroup:
        """Remove and return the next group, and advance the cycle to its position."""
        self._cycle_number, self._last_index, group = heapq.heappop(self._heap)
        return group


class _AgingPolicy(SchedulingPolicy):
    """Dequeues the group with the highest product of static priority and waiting time.

    Static priorities are rounded to `CLUSTER_COUNT` geometric levels, so a dequeue compares only the oldest
    group of each. A group that has been queued for over `max_wait` seconds goes first, whatever its priority.
    """

    def __init__(self, assign_priorities: AssignPriorities, max_wait: float) -> None:
        super().__init__(assign_priorities)
        self._max_wait = max_wait
        self._clusters: list[tuple[float, _GroupHeap]] = []
        """The relative priority and the heap of each level in use, highest first."""
        self._heaps_by_group: list[_GroupHeap] = []

    def _reset_queue(self) -> None:
        """Assign each group to a level by its static priority, and create an empty heap for each level."""
        max_priority = max((group.static_priority for group in self._groups), default=1) or 1
        priorities = [
            max(group.static_priority, max_priority / _MAX_PRIORITY_RATIO) for group in self._groups
        ]
        min_priority = min(priorities, default=max_priority)
        log_step = math.log(max_priority / min_priority) / CLUSTER_COUNT
        levels = [0] * len(priorities)
        if log_step:
            levels = [
                min(int(math.log(priority / min_priority) / log_step), CLUSTER_COUNT - 1)
                for priority in priorities
            ]
        heaps: dict[int, _GroupHeap] = {level: [] for level in sorted(set(levels), reverse=True)}
        self._clusters = [(math.exp(log_step * level), heap) for level, heap in heaps.items()]
        self._heaps_by_group = [heaps[level] for level in levels]

    def _push_group(self, group: SchedulingGroup) -> None:
        """Insert `group` into the heap of its priority level, ordered by arrival time."""
        heapq.heappush(self._heaps_by_group[group.index], (group.arrival_time, group.index, group))

    def _pop_group(self, now: float) -> SchedulingGroup:
        """Remove and return the best of the levels' oldest groups, by priority times waiting time.

        Of those that have been queued for over `max_wait` seconds, the longest queued goes first instead.
        """
        best_heap = self._heap
        best_priority = -math.inf
        starvation_time = now - self._max_wait
        for static_priority, heap in self._clusters:
            if not heap:
                continue
            arrival_time, _, group = heap[0]
            if arrival_time < starvation_time and (group.enqueued_at or 0) < starvation_time:
                # Only a group that has been queued even longer can replace this one.
                best_heap = heap
                best_priority = math.inf
                starvation_time = group.enqueued_at or 0
                continue
            priority = static_priority * (now - arrival_time)
            if priority > best_priority:
                best_heap = heap
                best_priority = priority
        _, _, group = heapq.heappop(best_heap)
        return group


_POLICY_FACTORIES: dict[str, Callable[[float], SchedulingPolicy]] = {
    "rr": lambda _: _RoundRobinPolicy(),
    "fcfs": lambda _: _FirstComeFirstServedPolicy(),
    "srpt": lambda _: SchedulingPolicy(assign_shortest_first_priorities),
    "hr": lambda _: SchedulingPolicy(partial(assign_rate_priorities, exponent=0)),
    "hnr": lambda _: SchedulingPolicy(partial(assign_rate_priorities, exponent=1)),
    "lsf": partial(_AgingPolicy, assign_shortest_first_priorities),
    "bsd": partial(_AgingPolicy, partial(assign_rate_priorities, exponent=2)),
}
"""By name, a function from `max_wait` to a new policy."""
POLICY_NAMES = tuple(_POLICY_FACTORIES)


def create_policy(name: str, max_wait: float = math.inf) -> SchedulingPolicy:
    """Return a new scheduling policy called `name`. Raises `OptionError` if there is none.

    Under `bsd` and `lsf`, a group that has been queued for over `max_wait` seconds goes first.
    """
    if not isinstance(name, str) or name.lower() not in _POLICY_FACTORIES:
        raise OptionError(f"There is no policy {name!r}.{suggest_name(str(name), POLICY_NAMES)}")
    return _POLICY_FACTORIES[name.lower()](max_wait)
