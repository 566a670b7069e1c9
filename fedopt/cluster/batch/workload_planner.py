"""Chooses the plans and the schedule of batch queries, as Clarinet does (Viswanathan et al., OSDI 2016)."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from fedopt.cluster.batch.distributed_plan import DistributedPlan, estimate_plan
from fedopt.cluster.batch.link_model import FloatArray, LinkModel
from fedopt.cluster.batch.milp_scheduler import find_conflicts, find_optimal_schedule
from fedopt.cluster.batch.stage_graph import StageGraph, build_stage_graph
from fedopt.cluster.batch.transfer_scheduler import (
    Activity,
    BatchJob,
    StartTimes,
    enumerate_schedules,
    schedule_shortest_first,
)
from fedopt.plan.nodes import LogicalPlan

_MAX_MILP_ACTIVITY_COUNT = 60
_MAX_MILP_CONFLICT_COUNT = 24
_MAX_OPTIMALITY_GAP = 1.02
"""The integer program is skipped if a list schedule is within this factor of the lower bound."""


class PlanTrial[T](NamedTuple):
    """The result of simulating one plan on links that are already reserved."""

    finish_time: float
    free_times: FloatArray
    """When each link is available after this plan."""
    build_plan: Callable[[], T]
    """Called only for the plan that is chosen."""
    contention_seconds: float = 0
    """The mean time for which the plan reserves a link, by which it delays each remaining query."""


type PlanSimulator[T] = Callable[[FloatArray], PlanTrial[T]]
"""Simulates one plan of a query, given the times from which the links are available."""


class QueryCandidates(NamedTuple):
    """A query with the distributed plans to choose from, best first."""

    query: LogicalPlan
    plans: Sequence[DistributedPlan]
    arrival_time: float = 0


@dataclass(frozen=True)
class WorkloadSchedule:
    """The stage graph of each query, and the start time of each of its activities."""

    stage_graphs: Mapping[str, StageGraph]
    """By query name, in order of priority."""
    arrival_times: Mapping[str, float]
    start_times: StartTimes

    def compute_duration(self, name: str) -> float:
        """Return the predicted seconds from the arrival of the query `name` to its end."""
        return BatchJob(self.stage_graphs[name].activities, self.arrival_times[name]).compute_duration(
            self.start_times
        )


def plan_jointly(
    candidates: Mapping[str, QueryCandidates], links: LinkModel, *, fairness: float = 0, k: int | None = None
) -> WorkloadSchedule:
    """Choose a plan for each query in `candidates` and schedule them all, for the lowest mean duration.

    At each arrival, the activities that have started keep their times and their queries keep their plans. The
    rest is planned again. `fairness` ranges from 0 (shortest query first) to 1 (most delayed first). `k` is
    how many of the shortest queries may take any free link, and is searched if None.
    """
    arrival_times = {name: candidate.arrival_time for name, candidate in candidates.items()}
    schedule = WorkloadSchedule({}, arrival_times, {})
    for now in sorted(set(arrival_times.values())):
        started = {activity: start for activity, start in schedule.start_times.items() if start < now}
        free_times = links.create_free_times(now)
        for activity, start in started.items():
            free_times[activity.resource] = max(free_times[activity.resource], start + activity.seconds)

        simulators: dict[str, Sequence[PlanSimulator[StageGraph]]] = {}
        for name, candidate in candidates.items():
            graph = schedule.stage_graphs.get(name)
            if graph and any(activity in started for activity in graph.activities):
                simulators[name] = [partial(simulate_activities, graph, graph.activities, started, now)]
            elif candidate.arrival_time <= now:
                simulators[name] = [
                    partial(_simulate_plan, candidate.query, plan, links, now) for plan in candidate.plans
                ]
        graphs = choose_shortest_first(simulators, free_times, fairness, now)
        jobs = [BatchJob(graph.activities, arrival_times[name]) for name, graph in graphs.items()]
        schedule = WorkloadSchedule(
            graphs, arrival_times, _find_best_schedule(jobs, k, started, now, is_fair=fairness > 0)
        )
    return schedule


def plan_independently(candidates: Mapping[str, QueryCandidates], links: LinkModel) -> WorkloadSchedule:
    """Give each query the plan that is best alone, and the links in order of arrival. This is a baseline."""
    arrival_times = {name: candidate.arrival_time for name, candidate in candidates.items()}
    graphs = {}
    for name in sorted(candidates, key=arrival_times.__getitem__):
        query, plans, _ = candidates[name]
        graphs[name] = _simulate_plan(query, plans[0], links, 0, links.create_free_times()).build_plan()
    jobs = [BatchJob(graph.activities, arrival_times[name]) for name, graph in graphs.items()]
    return WorkloadSchedule(graphs, arrival_times, schedule_shortest_first(jobs))


def choose_shortest_first[T](
    simulators: Mapping[str, Sequence[PlanSimulator[T]]],
    free_times: FloatArray,
    fairness: float = 0,
    now: float = 0,
) -> dict[str, T]:
    """Return a plan for each query, by name and in order of priority.

    `simulators` has one function for each candidate plan of a query, which simulates it from the time `now`.
    `free_times` has the time from which each link is available.

    Each round simulates every plan of every remaining query after those already chosen, and takes the one
    that finishes first. A query's slowdown is its duration relative to that in the first round. Only queries
    with at least `fairness` times the highest slowdown can be taken.
    """
    chosen_plans = {}
    remaining = dict(simulators)
    initial_durations: dict[str, float] = {}
    while remaining:
        trials = {}
        slowdowns = {}
        for name, query_simulators in remaining.items():
            trials[name] = _find_best_trial(
                query_simulators, free_times, other_query_count=len(remaining) - 1
            )
            duration = max(trials[name].finish_time - now, 1e-9)
            slowdowns[name] = duration / initial_durations.setdefault(name, duration)
        min_slowdown = fairness * max(slowdowns.values())
        finish_times = {
            name: trial.finish_time for name, trial in trials.items() if slowdowns[name] >= min_slowdown
        }
        name = min(finish_times, key=finish_times.__getitem__)
        chosen_plans[name] = trials[name].build_plan()
        free_times = trials[name].free_times
        del remaining[name]
    return chosen_plans


def simulate_activities[T](
    plan: T, activities: Sequence[Activity], started: StartTimes, now: float, free_times: FloatArray
) -> PlanTrial[T]:
    """Return when the `activities` of `plan` would finish, and when each link would be available again.

    Their sites are already fixed. Those in `started` keep their start times, and no other starts before
    `now`. `free_times` has the time from which each link is available, and is not changed. The trial's
    `build_plan` returns `plan`.
    """
    end_times = {
        activity: started[activity] + activity.seconds for activity in activities if activity in started
    }
    free_times = free_times.copy()
    for activity in activities:
        if activity in started:
            continue
        start = max([now, *(end_times[dependency] for dependency in activity.dependencies)])
        origin, target = activity.resource
        if origin != target:
            start = max(start, free_times[activity.resource])
        end_times[activity] = free_times[activity.resource] = start + activity.seconds
    return PlanTrial(float(max(end_times.values())), free_times, lambda: plan)


def _simulate_plan(
    query: LogicalPlan, plan: DistributedPlan, links: LinkModel, now: float, free_times: FloatArray
) -> PlanTrial[StageGraph]:
    """Return when `plan`, a candidate for `query`, would finish if it started at the time `now`.

    `free_times` has the time from which each of the `links` is available. The trial also has those times
    afterwards, and a `build_plan` that creates the stage graph.
    """
    estimate = estimate_plan(plan, links, free_times, now)
    columns = [column for column in query.root.columns if column in query.required_columns]
    return PlanTrial(
        estimate.finish_time,
        estimate.free_times,
        partial(build_stage_graph, estimate, columns, links),
        contention_seconds=float((estimate.free_times - free_times).mean()),
    )


def _find_best_trial[T](
    simulators: Sequence[PlanSimulator[T]], free_times: FloatArray, other_query_count: int
) -> PlanTrial[T]:
    """Run the `simulators` of one query's candidate plans, and return the best trial.

    `free_times` has the time from which each link is available. A trial's score is its finish time, plus the
    delay that its use of the links causes to each of `other_query_count` waiting queries.
    """
    trials = [simulate(free_times) for simulate in simulators]
    return min(trials, key=lambda trial: trial.finish_time + other_query_count * trial.contention_seconds)


def _find_best_schedule(
    jobs: Sequence[BatchJob], k: int | None, started: StartTimes, now: float, *, is_fair: bool
) -> StartTimes:
    """Return the start times with the lowest total duration of `jobs`, among list schedules and the MILP's.

    The first `k` unfinished jobs may take any free link, and None tries several values. The `started`
    activities keep their times, and no other starts before `now`. The MILP is tried only for a small problem
    without `k` and `started`. With `is_fair`, the worst slowdown may not exceed that of the first list
    schedule.
    """
    min_durations = [job.compute_min_duration() for job in jobs]

    def sum_durations(start_times: StartTimes) -> float:
        return sum(job.compute_duration(start_times) for job in jobs)

    def compute_max_slowdown(start_times: StartTimes) -> float:
        pairs = zip(jobs, min_durations, strict=True)
        return max(job.compute_duration(start_times) / min_duration for job, min_duration in pairs)

    schedules = list(enumerate_schedules(jobs, k, started, now))
    can_improve = min(map(sum_durations, schedules)) > _MAX_OPTIMALITY_GAP * sum(min_durations)
    if k is None and not started and can_improve and _is_small_enough_for_milp(jobs):
        optimal_schedule = find_optimal_schedule(jobs)
        if optimal_schedule:
            schedules.append(optimal_schedule)
    if is_fair:
        max_slowdown = compute_max_slowdown(schedules[0])
        schedules = [schedule for schedule in schedules if compute_max_slowdown(schedule) <= max_slowdown]
    return min(schedules, key=sum_durations)


def _is_small_enough_for_milp(jobs: Sequence[BatchJob]) -> bool:
    activity_count = sum(len(job.activities) for job in jobs)
    return (
        activity_count <= _MAX_MILP_ACTIVITY_COUNT and len(find_conflicts(jobs)) <= _MAX_MILP_CONFLICT_COUNT
    )
