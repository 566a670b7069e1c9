"""Optimal scheduling by a mixed-integer program, with a binary variable for each pair that shares a link."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fedopt.cluster.batch.transfer_scheduler import Activity, BatchJob, Resource, StartTimes

_SOLVER_TIMEOUT_SECONDS = 1


class _LinearConstraint(NamedTuple):
    coefficients: Mapping[int, float]
    """By the index of a variable."""
    lower_bound: float


def find_conflicts(jobs: Sequence[BatchJob]) -> list[tuple[Activity, Activity]]:
    """Return the pairs of activities that share a resource and are not ordered by their dependencies."""
    ancestors: dict[Activity, set[Activity]] = {}
    activities_by_resource: dict[Resource, list[Activity]] = defaultdict(list)
    for activity in _list_activities(jobs):
        ancestors[activity] = set(activity.dependencies)
        for dependency in activity.dependencies:
            ancestors[activity] |= ancestors[dependency]
        activities_by_resource[activity.resource].append(activity)
    conflicts = []
    for activities in activities_by_resource.values():
        for first, second in itertools.combinations(activities, 2):
            if first not in ancestors[second]:
                conflicts.append((first, second))
    return conflicts


def find_optimal_schedule(jobs: Sequence[BatchJob]) -> StartTimes | None:
    """Return the schedule with the lowest mean duration, or None if the solver finds none in time.

    The variables are the start of each activity, the end of each job, and the order of each conflict.
    """
    from scipy.optimize import Bounds, LinearConstraint, milp  # It is slow to import.

    activities = _list_activities(jobs)
    conflicts = find_conflicts(jobs)
    start_variables = {activity: index for index, activity in enumerate(activities)}
    first_end_variable = len(activities)
    first_order_variable = first_end_variable + len(jobs)
    variable_count = first_order_variable + len(conflicts)
    horizon = sum(activity.seconds for activity in activities) + max(job.arrival_time for job in jobs)

    lower_bounds = np.zeros(variable_count)
    constraints = []
    for end_variable, job in enumerate(jobs, first_end_variable):
        for activity in job.activities:
            start = start_variables[activity]
            lower_bounds[start] = job.arrival_time
            constraints.append(_LinearConstraint({end_variable: 1, start: -1}, activity.seconds))
            for dependency in activity.dependencies:
                constraints.append(
                    _LinearConstraint({start: 1, start_variables[dependency]: -1}, dependency.seconds)
                )
    for order_variable, (first, second) in enumerate(conflicts, first_order_variable):
        # With the order variable at 1, `first` precedes `second`. The horizon disables the other constraint.
        first_start = start_variables[first]
        second_start = start_variables[second]
        constraints += [
            _LinearConstraint(
                {second_start: 1, first_start: -1, order_variable: -horizon}, first.seconds - horizon
            ),
            _LinearConstraint({first_start: 1, second_start: -1, order_variable: horizon}, second.seconds),
        ]
    matrix = np.zeros((len(constraints), variable_count))
    for row, constraint in zip(matrix, constraints, strict=True):
        row[list(constraint.coefficients)] = list(constraint.coefficients.values())

    is_order_variable = np.arange(variable_count) >= first_order_variable
    objective = np.zeros(variable_count)
    objective[first_end_variable:first_order_variable] = 1
    solution = milp(
        objective,
        integrality=is_order_variable.astype(int),
        bounds=Bounds(lower_bounds, np.where(is_order_variable, 1, horizon)),
        constraints=LinearConstraint(
            matrix, np.array([constraint.lower_bound for constraint in constraints])
        ),
        options={"time_limit": _SOLVER_TIMEOUT_SECONDS, "presolve": False},  # HiGHS sometimes fails with it.
    )
    if solution.x is None:
        return None
    return _remove_slack(
        jobs, {activity: float(solution.x[index]) for activity, index in start_variables.items()}
    )


def _list_activities(jobs: Sequence[BatchJob]) -> list[Activity]:
    return list(itertools.chain.from_iterable(job.activities for job in jobs))


def _remove_slack(jobs: Sequence[BatchJob], solved_times: StartTimes) -> StartTimes:
    """Start each activity as early as its order in `solved_times` allows. The solver rounds its times."""
    arrival_times: dict[Activity, float] = {}
    for job in jobs:
        arrival_times |= dict.fromkeys(job.activities, job.arrival_time)
    start_times: dict[Activity, float] = {}
    free_times: dict[Resource, float] = defaultdict(float)
    for activity in sorted(solved_times, key=lambda activity: solved_times[activity] + activity.seconds / 2):
        dependency_ends = [start_times[other] + other.seconds for other in activity.dependencies]
        start_times[activity] = max(
            [arrival_times[activity], free_times[activity.resource], *dependency_ends]
        )
        free_times[activity.resource] = start_times[activity] + activity.seconds
    return start_times
