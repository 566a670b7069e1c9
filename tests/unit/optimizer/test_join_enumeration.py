"""The join enumerator with the stream cost model and with a stub, and join cardinalities."""

import itertools
import random
from typing import NamedTuple

import pytest

from fedopt.optimizer.join_enumeration import enumerate_joins
from fedopt.optimizer.join_order import JoinEdge, JoinUnitCosts, find_best_trees
from fedopt.optimizer.statistics.join_cardinality import (
    JoinCardinalityEstimator,
    JoinInputStatistics,
    JoinPredicate,
)


class JoinProblem(NamedTuple):
    cardinalities: JoinCardinalityEstimator
    edges: list[JoinEdge]
    is_stream: list[bool]
    unit_costs: JoinUnitCosts


def create_random_problem(generator, input_count):
    stream_count = generator.randint(1, input_count)
    inputs = [JoinInputStatistics(10 ** generator.uniform(0, 5), {}) for _ in range(input_count)]
    pairs = [(index, generator.randrange(index)) for index in range(1, input_count)]
    pairs += [generator.sample(range(input_count), 2) for _ in range(generator.randint(0, input_count))]
    edges = []
    for key_class, (first, second) in enumerate(pairs):
        edges.append(JoinEdge(1 << first | 1 << second, connects_streams=max(first, second) < stream_count))
        for index in (first, second):
            inputs[index].distinct_counts[key_class] = inputs[index].row_count ** generator.random()
    return JoinProblem(
        JoinCardinalityEstimator(inputs, [JoinPredicate(0b11, generator.random())]),
        edges,
        [index < stream_count for index in range(input_count)],
        JoinUnitCosts(generator.random(), generator.random(), generator.random()),
    )


def to_input_set(indices):
    return sum(1 << index for index in indices)


def compute_min_cost_by_brute_force(problem, members):
    if len(members) == 1:
        return 0
    costs = [float("inf")]
    for left_size in range(1, len(members)):
        for left in map(set, itertools.combinations(members, left_size)):
            right = members - left
            left_has_stream = any(problem.is_stream[index] for index in left)
            right_has_stream = any(problem.is_stream[index] for index in right)
            is_connected = any(
                edge.inputs & to_input_set(left)
                and edge.inputs & to_input_set(right)
                and (edge.connects_streams or not right_has_stream)
                for edge in problem.edges
            )
            if not is_connected or (right_has_stream and not left_has_stream):
                continue
            left_rows, right_rows, output_rows = (
                problem.cardinalities.estimate_row_count(to_input_set(side))
                for side in (left, right, members)
            )
            if left_has_stream and not right_has_stream:
                probe_rows, build_rows = left_rows, 0
            else:
                build_rows, probe_rows = sorted([left_rows, right_rows])
            build_cost, probe_cost, output_cost = problem.unit_costs
            cost = probe_cost * probe_rows + build_cost * build_rows + output_cost * output_rows
            costs.append(cost + sum(compute_min_cost_by_brute_force(problem, side) for side in (left, right)))
    return min(costs)


@pytest.mark.parametrize("input_count", range(2, 7))
def test_best_tree_equals_brute_force(input_count):
    generator = random.Random(input_count)
    for _ in range(20):
        problem = create_random_problem(generator, input_count)
        costs = [tree.cost for tree in find_best_trees(*problem)]
        assert costs == sorted(costs)
        assert costs[0] == pytest.approx(compute_min_cost_by_brute_force(problem, set(range(input_count))))


def test_wide_join_whose_results_grow_gets_a_balanced_tree():
    inputs = [JoinInputStatistics(1_000, {0: 500})] * 16
    edges = [JoinEdge((1 << 16) - 1, connects_streams=True)]
    (tree,) = find_best_trees(JoinCardinalityEstimator(inputs), edges, [True] * 16, JoinUnitCosts(1, 1, 1))
    assert tree.probe.inputs.bit_count() == tree.build.inputs.bit_count() == 8


def test_streams_without_common_windows_have_no_tree():
    cardinalities = JoinCardinalityEstimator([JoinInputStatistics(10, {0: 10})] * 2)
    edges = [JoinEdge(0b11, connects_streams=False)]
    assert not find_best_trees(cardinalities, edges, [True, True], JoinUnitCosts(1, 1, 1))


class TextCostModel:
    """Plans are text, and those that sort first are best. Only the inputs 0 and 1 are connected."""

    def can_join(self, left, right):
        return left | right == 0b11

    def join_plans(self, left, right, left_plans, right_plans):
        return [f"({left_plans[0]} {right_plans[0]})"]

    def prune_plans(self, plans, *, is_complete):
        return sorted(plans)[:1]

    def score_plan(self, input_set, plan):
        return 0


def test_cross_products_are_enumerated_only_if_allowed():
    leaf_plans = [["a"], ["b"], ["c"]]
    assert enumerate_joins(leaf_plans, TextCostModel()) == []
    assert enumerate_joins(leaf_plans, TextCostModel(), allows_cross_products=True) == ["((a b) c)"]


def test_cardinality_does_not_depend_on_the_order_of_the_inputs():
    inputs = [
        JoinInputStatistics(1_000, {0: 10}),
        JoinInputStatistics(50, {0: 50}),
        JoinInputStatistics(200, {0: 20}),
    ]
    for ordered_inputs in itertools.permutations(inputs):
        row_count = JoinCardinalityEstimator(ordered_inputs).estimate_row_count(0b111)
        assert row_count == pytest.approx(1_000 * 50 * 200 / (50 * 20))


def test_predicate_counts_once_all_its_inputs_are_joined():
    estimator = JoinCardinalityEstimator([JoinInputStatistics(10, {})] * 3, [JoinPredicate(0b101, 0.5)])
    assert estimator.estimate_row_count(0b011) == 100
    assert estimator.estimate_row_count(0b101) == 50


def test_filter_on_a_referenced_table_keeps_the_same_fraction_of_the_facts():
    facts = JoinInputStatistics(1e6, {0: 5_000}, base_row_count=1e6)  # The distinct count is overestimated.
    dimension = JoinInputStatistics(100, {0: 1_000}, base_row_count=1_000)
    assert JoinCardinalityEstimator([dimension, facts]).estimate_row_count(0b11) == pytest.approx(1e5)


def test_composite_foreign_key_matches_one_row():
    facts = JoinInputStatistics(1e6, {0: 2_000, 1: 100}, base_row_count=1e6)
    dimension = JoinInputStatistics(8_000, {0: 2_000, 1: 100}, base_row_count=8_000)
    assert JoinCardinalityEstimator([facts, dimension]).estimate_row_count(0b11) == pytest.approx(1e6)
