"""List scheduling of stages and transfers. A resource, which is a link or a site, serves one at a time."""

import bisect
import heapq
import math
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from types import MappingProxyType
from typing import NamedTuple

type Resource = tuple[int, int]
"""An origin site and a target site. They are equal for work at a site."""
type StartTimes = Mapping[Activity, float]

_K_CANDIDATES = (2, 3, 4, 6)
_NOTHING_STARTED: StartTimes = MappingProxyType({})
_EPSILON_SECONDS = math.ulp(1e3)
"""Keeps an activity that takes no time strictly ahead of its dependents."""


@dataclass(frozen=True, eq=False)
class Activity:
    """Occupies `resource` for `seconds`, once all of its `dependencies` have finished."""

    resource: Resource
    seconds: float
    dependencies: Sequence[Activity]


class BatchJob(NamedTuple):
    """The activities of one query."""

    activities: Sequence[Activity]
    """In topological order."""
    arrival_time: float = 0

    def compute_duration(self, start_times: StartTimes) -> float:
        """Return the seconds from the job's arrival to the end of its last activity."""
        return (
            max(start_times[activity] + activity.seconds for activity in self.activities) - self.arrival_time
        )

    def compute_min_duration(self) -> float:
        """Return the length of the critical path, which is the duration without any contention."""
        return max(_compute_critical_paths(self).values())


def enumerate_schedules(
    jobs: Sequence[BatchJob], k: int | None = None, started: StartTimes = _NOTHING_STARTED, now: float = 0
) -> Iterator[StartTimes]:
    """Yield candidate start times for the activities of `jobs`, which are in order of priority.

    In each schedule, the first `k` unfinished jobs may take any free link (k-shortest-job-first). There is
    one schedule for a given `k`, and one for each of several values if `k` is None. The `started` activities
    keep their times, and no other starts before `now`.
    """
    base_schedule = schedule_shortest_first(jobs, started, now)
    if k in (None, 1):
        yield base_schedule
    if k != 1:
        k_values = [k] if k else sorted({min(value, len(jobs)) for value in (*_K_CANDIDATES, len(jobs))})
        for k_value in k_values:
            yield schedule_k_shortest_first(jobs, k_value, base_schedule, started, now)


def schedule_shortest_first(
    jobs: Sequence[BatchJob], started: StartTimes = _NOTHING_STARTED, now: float = 0
) -> StartTimes:
    """Return the schedule in which each of `jobs` in turn takes the earliest gaps that remain.

    `jobs` must already be in order of priority. The `started` activities keep their times, and no other
    starts before `now`.
    """
    start_times = dict(started)
    reservations: dict[Resource, list[tuple[float, float]]] = defaultdict(list)
    for activity, start in started.items():
        bisect.insort(reservations[activity.resource], (start, start + activity.seconds))
    for job in jobs:
        critical_paths = _compute_critical_paths(job)
        pending = [activity for activity in job.activities if activity not in started]
        for activity in sorted(pending, key=critical_paths.__getitem__, reverse=True):
            dependency_ends = [start_times[other] + other.seconds for other in activity.dependencies]
            intervals = reservations[activity.resource]
            start = _find_gap(intervals, max([now, job.arrival_time, *dependency_ends]), activity.seconds)
            bisect.insort(intervals, (start, start + activity.seconds))
            start_times[activity] = start
    return start_times


def schedule_k_shortest_first(
    jobs: Sequence[BatchJob],
    k: int,
    base_schedule: StartTimes,
    started: StartTimes = _NOTHING_STARTED,
    now: float = 0,
) -> StartTimes:
    """Return start times at which a free link takes the shortest ready transfer of the first `k` open jobs.

    `jobs` are in order of priority, and are open until they finish. The transfers of the other jobs keep
    their order in `base_schedule`. The `started` activities keep their times, and no other starts before
    `now`.
    """
    return _ScheduleSimulation(jobs, k, base_schedule, started).run(now)


class _ScheduleSimulation:
    """A discrete-event simulation of k-SJF."""

    def __init__(
        self, jobs: Sequence[BatchJob], k: int, base_schedule: StartTimes, started: StartTimes
    ) -> None:
        self._k = k
        self._job_indices: dict[Activity, int] = {}
        for index, job in enumerate(jobs):
            self._job_indices |= dict.fromkeys(job.activities, index)
        self._unfinished_counts = {index: len(job.activities) for index, job in enumerate(jobs)}
        """The unfinished activities of each open job, in order of priority."""
        self._dependency_counts = {activity: len(activity.dependencies) for activity in self._job_indices}
        self._dependents: dict[Activity, list[Activity]] = defaultdict(list)
        self._base_queues: dict[Resource, deque[Activity]] = defaultdict(deque)
        self._ready: dict[Resource, list[Activity]] = defaultdict(list)
        for activity in sorted(self._job_indices, key=base_schedule.__getitem__):
            self._base_queues[activity.resource].append(activity)
            for dependency in activity.dependencies:
                self._dependents[dependency].append(activity)
            if not activity.dependencies and activity not in started:
                self._ready[activity.resource].append(activity)

        self._start_times: dict[Activity, float] = {}
        self._free_times: dict[Resource, float] = defaultdict(float)
        self._end_events: list[tuple[float, int, Activity]] = []
        self._event_numbers = count()
        for activity, start in started.items():
            self._start_activity(activity, start)

    def run(self, now: float) -> StartTimes:
        """Simulate from the time `now` until all jobs have finished, and return the start times."""
        changed_resources = set(self._ready)
        while self._unfinished_counts:
            preferred_jobs = set(list(self._unfinished_counts)[: self._k])
            for resource in changed_resources:
                if self._ready[resource] and self._free_times[resource] <= now:
                    self._dispatch_activity(resource, preferred_jobs, now)
            next_end_time, _, _ = self._end_events[0]
            now = max(now, next_end_time)
            changed_resources = set()
            while self._end_events and self._end_events[0][0] <= now:
                _, _, activity = heapq.heappop(self._end_events)
                changed_resources |= self._finish_activity(activity)
        return self._start_times

    def _dispatch_activity(self, resource: Resource, preferred_jobs: set[int], now: float) -> None:
        """Start on the free `resource` the shortest ready activity of the job indices `preferred_jobs`.

        If there is none, start the next activity of the base schedule, provided that it is ready.
        """
        base_queue = self._base_queues[resource]
        while base_queue[0] in self._start_times:
            base_queue.popleft()
        ready = self._ready[resource]
        choices = [activity for activity in ready if self._job_indices[activity] in preferred_jobs]
        if not choices and base_queue[0] in ready:
            choices = [base_queue[0]]
        if choices:
            shortest = min(choices, key=lambda activity: activity.seconds)
            ready.remove(shortest)
            self._start_activity(shortest, now)

    def _start_activity(self, activity: Activity, start: float) -> None:
        """Record that `activity` starts at `start`, reserve its resource, and queue its end event."""
        end = start + activity.seconds
        self._start_times[activity] = start
        self._free_times[activity.resource] = max(self._free_times[activity.resource], end)
        heapq.heappush(self._end_events, (end, next(self._event_numbers), activity))

    def _finish_activity(self, activity: Activity) -> set[Resource]:
        """Release the dependents of `activity`, and return the resources on which another may now start."""
        changed_resources = {activity.resource}
        for dependent in self._dependents[activity]:
            self._dependency_counts[dependent] -= 1
            if not self._dependency_counts[dependent] and dependent not in self._start_times:
                self._ready[dependent.resource].append(dependent)
                changed_resources.add(dependent.resource)
        job_index = self._job_indices[activity]
        self._unfinished_counts[job_index] -= 1
        if not self._unfinished_counts[job_index]:  # Another job moves up among the first k.
            del self._unfinished_counts[job_index]
            changed_resources.update(self._ready)
        return changed_resources


def _find_gap(intervals: Sequence[tuple[float, float]], earliest_start: float, seconds: float) -> float:
    """Return the first time from `earliest_start` with `seconds` free among the sorted `intervals`."""
    start = earliest_start
    first_index = max(bisect.bisect(intervals, (start,)) - 1, 0)
    for interval_start, interval_end in intervals[first_index:]:
        if interval_start >= start + seconds:
            break
        start = max(start, interval_end)
    return start


def _compute_critical_paths(job: BatchJob) -> dict[Activity, float]:
    """Return the minimum seconds from the start of each activity to the end of `job`."""
    paths = {activity: activity.seconds + _EPSILON_SECONDS for activity in job.activities}
    for activity in reversed(job.activities):
        for dependency in activity.dependencies:
            paths[dependency] = max(
                paths[dependency], dependency.seconds + _EPSILON_SECONDS + paths[activity]
            )
    return paths
