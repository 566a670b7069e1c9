"""Engine placement, on the worked examples of Ji et al. (BTW 2015) and against brute force."""

import itertools
import math
import random

import pytest

from fedopt.costs.cost import Cost
from fedopt.costs.profile import Profile
from fedopt.optimizer.placement import engine_placement
from fedopt.optimizer.placement.engine_placement import Placement, PlacementProblem
from fedopt.optimizer.placement.tasks import PlacementTask, TaskCost, TaskInput


def test_operator_cost_is_work_times_unit_costs():
    assert Profile({"left": 0.001, "right": 0.002}).price({"left": 300, "right": 200}) == pytest.approx(0.7)


def test_plan_cost_is_the_maximum_and_the_sum_of_operator_costs():
    cost = Cost.from_operators((cost, 1) for cost in (0.5, 0.3, 1.1, 0.7))
    assert (cost.bottleneck, cost.utilization, cost.feasible) == (1.1, pytest.approx(2.6), False)


def test_feasible_plans_rank_by_utilization_and_the_others_by_bottleneck():
    best_first = [Cost(0.9, 1), Cost(0.5, 9), Cost(1.2, 3), Cost(1.5, 2)]
    assert all(
        better.get_sort_key(is_rate_limited=True) < worse.get_sort_key(is_rate_limited=True)
        for better, worse in itertools.pairwise(best_first)
    )


def test_too_few_workers_make_a_plan_infeasible():
    assert Cost(0.9, 2.7, workers=3).feasible
    assert not Cost(0.9, 2.7, workers=2).feasible


TWO_ENGINES = ("spe", "db")
THREE_ENGINES = ("spe", "db", "remote")


def create_input(producer, receive_cost):
    """Return an input that costs only a consumer in DuckDB, and that fuses there."""
    return TaskInput(producer, {(source, "db"): receive_cost for source in TWO_ENGINES}, ["db"])


def create_task(inputs, spe_cost, db_cost, send_cost):
    return PlacementTask(inputs, {"spe": TaskCost(spe_cost), "db": TaskCost(db_cost, send_cost)})


def create_chain(scale):
    """a → b → c, with fragment costs a 0.6, b 0.7, c 0.3, ab 1.05, bc 0.75 and abc 1.1."""
    costs = [(0.4, 0.45, 0.15), (1.2, 0.45, 0.15), (0.1, 0.05, 0.15)]
    tasks = []
    for index, task_costs in enumerate(costs):
        inputs = (create_input(index - 1, 0.1 * scale),) if index else ()
        tasks.append(create_task(inputs, *(cost * scale for cost in task_costs)))
    return PlacementProblem(tasks, TWO_ENGINES)


def place_chain(names_in_db):
    return Placement(tuple("db" if name in names_in_db else "spe" for name in "abc"), frozenset())


@pytest.mark.parametrize(
    ("names_in_db", "expected"),
    [("a", 0.6), ("b", 0.7), ("c", 0.3), ("ab", 1.05), ("bc", 0.75), ("abc", 1.1)],
)
def test_fragment_costs_match_the_worked_example(names_in_db, expected):
    operator_costs = create_chain(1).compute_operator_costs(place_chain(names_in_db))
    assert operator_costs["abc".index(names_in_db[-1])].seconds == pytest.approx(expected)


@pytest.mark.parametrize(
    ("scale", "names_in_db", "expected"), [(1, "bc", (0.75, 1.15)), (2, "b", (1.4, 2.4))]
)
def test_best_placement_matches_the_worked_example(scale, names_in_db, expected):
    problem = create_chain(scale)
    best = problem.find_best({})
    cost = problem.compute_cost(best)
    assert best == place_chain(names_in_db)
    assert (cost.bottleneck, cost.utilization) == pytest.approx(expected)


def draw_problem(generator, task_count, engines):
    """Draw a DAG. With three engines, two of them fuse, and every pair has its own receive cost."""
    workers = generator.choice([1, 2, 4, math.inf])
    parallelisms = {engine: generator.choice([1, min(workers, 4)]) for engine in engines} | {"spe": 1}
    tasks = []
    unread_tasks = []
    for index in range(task_count):
        costs = {}
        for engine in generator.choice([engines] * 5 + [[engine] for engine in engines]):
            if engine == "spe":
                costs[engine] = TaskCost(generator.random() * 1.3)
            else:
                costs[engine] = TaskCost(
                    generator.random() * 0.65, generator.random() / 3, parallelisms[engine]
                )
        is_root = index == task_count - 1
        input_count = len(unread_tasks) if is_root else generator.randint(0, min(2, len(unread_tasks)))
        producers = [unread_tasks.pop(generator.randrange(len(unread_tasks))) for _ in range(input_count)]
        if index and generator.random() < 0.35:
            producers.append(generator.randrange(index))
        inputs = []
        for producer in producers:
            receive_costs = create_input(producer, generator.random() / 3).receive_costs
            if engines == THREE_ENGINES:
                receive_costs = {
                    pair: generator.random() / 3 for pair in itertools.product(engines, repeat=2)
                }
            common_engines = [
                engine for engine in engines[1:] if engine in costs.keys() & tasks[producer].costs
            ]
            fusing_engines = [engine for engine in common_engines if generator.random() < 0.85]
            inputs.append(TaskInput(producer, receive_costs, fusing_engines))
        tasks.append(PlacementTask(tuple(inputs), costs))
        unread_tasks.append(index)
    return PlacementProblem(tasks, engines, workers, is_rate_limited=generator.random() < 0.7)


def rank_by_brute_force(problem):
    """Return the sort key of every placement, by growing each fragment from its root."""
    tasks = problem.tasks
    consumers = [[] for _ in tasks]
    for index, task in enumerate(tasks):
        for task_input in task.inputs:
            consumers[task_input.producer].append((index, task_input))

    def count_uses(index, copied):
        return sum(count_uses(other, copied) if other in copied else 1 for other, _ in consumers[index])

    def is_fused(index, engines, copied):
        engine = engines[index]
        can_fuse = all(
            engines[other] == engine and engine in edge.fusing_engines for other, edge in consumers[index]
        )
        return bool(consumers[index]) and can_fuse and (count_uses(index, copied) > 1) == (index in copied)

    def sum_fragment_cost(index, engines, fused):
        cost = tasks[index].costs[engines[index]].work
        for producer, receive_costs, _ in tasks[index].inputs:
            if producer in fused:
                cost += sum_fragment_cost(producer, engines, fused)
            else:
                cost += receive_costs.get((engines[producer], engines[index]), 0)
        return cost

    sort_keys = {}
    choices = [[(engine, False) for engine in task.costs] for task in tasks]
    for task_choices in choices:
        task_choices += [(engine, True) for engine, _ in task_choices if engine != "spe"]
    for choice in itertools.product(*choices):
        engines = tuple(engine for engine, _ in choice)
        copied = frozenset(index for index, (_, is_copied) in enumerate(choice) if is_copied)
        fused = {index for index in range(len(tasks)) if is_fused(index, engines, copied)}
        if copied <= fused:
            operators = []
            for root in set(range(len(tasks))) - fused:
                _, send, parallelism = tasks[root].costs[engines[root]]
                operators.append((sum_fragment_cost(root, engines, fused) + send, parallelism))
            cost = Cost.from_operators(operators, problem.workers)
            sort_keys[Placement(engines, copied)] = cost.get_sort_key(is_rate_limited=problem.is_rate_limited)
    return sort_keys


@pytest.mark.parametrize(
    ("engines", "problem_count", "max_task_count"), [(TWO_ENGINES, 400, 7), (THREE_ENGINES, 200, 5)]
)
def test_best_placement_and_ranking_equal_brute_force(engines, problem_count, max_task_count):
    generator = random.Random(1)
    outcomes = set()
    chosen_engines = set()
    for _ in range(problem_count):
        problem = draw_problem(generator, generator.randint(1, max_task_count), engines)
        sort_keys = rank_by_brute_force(problem)
        best = problem.find_best({})
        assert sort_keys[best] == pytest.approx(min(sort_keys.values()))
        ranked = list(problem.enumerate_by_rank())
        assert len(ranked) == len(sort_keys)
        assert set(ranked) == set(sort_keys)
        expected_loads = sorted(load for load, _ in sort_keys.values())
        assert [sort_keys[placement][0] for placement in ranked] == pytest.approx(expected_loads)
        outcomes.add((bool(best.copied), problem.compute_cost(best).feasible))
        chosen_engines.add(frozenset(best.engines))
    assert len(outcomes) == 4
    assert frozenset(engines) in chosen_engines


def test_many_shared_operators_are_copied_greedily(monkeypatch):
    monkeypatch.setattr(engine_placement, "MAX_COPY_CHOICES", 4)
    shared_tasks = [create_task((), 9, 0.01, send_cost=index % 2) for index in range(6)]
    inputs = tuple(create_input(index, 0) for index in range(6)) * 2
    problem = PlacementProblem([*shared_tasks, create_task(inputs, 9, 0.01, 0)], TWO_ENGINES)
    assert problem.find_best({}).copied == {1, 3, 5}


def test_many_shared_operators_get_the_engine_that_their_consumer_reads_cheaply(monkeypatch):
    monkeypatch.setattr(engine_placement, "MAX_SHARED_ASSIGNMENTS", 2)
    costs = {"spe": TaskCost(0.01), "db": TaskCost(0.02), "remote": TaskCost(0.03)}
    expected = THREE_ENGINES * 4
    inputs = []
    for index, cheap_engine in enumerate(expected):
        receive_costs = {(engine, "spe"): 0.1 for engine in THREE_ENGINES if engine != cheap_engine}
        inputs += [TaskInput(index, receive_costs)] * 2
    tasks = [
        *(PlacementTask((), costs) for _ in expected),
        PlacementTask(tuple(inputs), {"spe": TaskCost(0)}),
    ]
    assert PlacementProblem(tasks, THREE_ENGINES).find_best({}).engines == (*expected, "spe")
