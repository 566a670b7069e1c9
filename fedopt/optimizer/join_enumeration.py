"""Join enumeration over sets of inputs, for any cost model."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol

from fedopt.optimizer.statistics.join_cardinality import InputSet


class JoinCostModel[PlanT](Protocol):
    """Builds and compares the plans for joining sets of inputs. The enumerator never looks into a plan."""

    def can_join(self, left: InputSet, right: InputSet) -> bool:
        """Return whether a predicate connects the disjoint input sets `left` and `right`."""

    def join_plans(
        self, left: InputSet, right: InputSet, left_plans: Sequence[PlanT], right_plans: Sequence[PlanT]
    ) -> Iterable[PlanT]:
        """Return at least one plan that joins a plan of `left_plans` with a plan of `right_plans`.

        Each pair of sets `left` and `right` is passed in one order only, so the model chooses the build side.
        """

    def prune_plans(self, plans: Sequence[PlanT], *, is_complete: bool) -> Sequence[PlanT]:
        """Return the `plans` to keep for one input set, best first.

        The set `is_complete` if it has all inputs.
        """

    def score_plan(self, input_set: InputSet, plan: PlanT) -> float:
        """Return the score by which the beam search ranks `input_set`, given its best `plan`.

        Among the sets of one size, those with the lowest scores are kept.
        """


def enumerate_joins[PlanT](
    leaf_plans: Sequence[Sequence[PlanT]],
    cost_model: JoinCostModel[PlanT],
    *,
    beam_width: int | None = None,
    allows_cross_products: bool = False,
) -> Sequence[PlanT]:
    """Return the best bushy plans that join all inputs, best first, or none if they cannot be connected.

    This is dynamic programming by increasing set size.

    Args:
        leaf_plans: The plans for reading each input, best first.
        beam_width: How many sets of each size are extended. With None, the search is exhaustive and takes
            exponential time.
        allows_cross_products: Whether to join unconnected sets when no connected pair has the next size.
    """
    input_count = len(leaf_plans)
    best_plans = {1 << index: plans for index, plans in enumerate(leaf_plans)}
    sets_by_size = {1: list(best_plans)}
    for size in range(2, input_count + 1):
        pairs = _list_disjoint_pairs(sets_by_size, size)
        connected_pairs = [(left, right) for left, right in pairs if cost_model.can_join(left, right)]
        if connected_pairs or not allows_cross_products:
            pairs = connected_pairs

        candidates: dict[InputSet, list[PlanT]] = defaultdict(list)
        for left, right in pairs:
            candidates[left | right] += cost_model.join_plans(
                left, right, best_plans[left], best_plans[right]
            )
        for input_set, plans in candidates.items():
            best_plans[input_set] = cost_model.prune_plans(plans, is_complete=size == input_count)

        input_sets = list(candidates)
        if beam_width is not None:
            input_sets.sort(key=lambda input_set: cost_model.score_plan(input_set, best_plans[input_set][0]))
        sets_by_size[size] = input_sets[:beam_width]
    return best_plans.get((1 << input_count) - 1, [])


def join_greedily[PlanT](
    leaf_plans: Sequence[Sequence[PlanT]],
    cost_model: JoinCostModel[PlanT],
    estimate_row_count: Callable[[InputSet], float],
) -> Sequence[PlanT]:
    """Return plans for all inputs, by repeatedly joining the connected pair with the smallest result.

    The result is empty if the inputs cannot be connected. This finds the balanced trees that a beam misses
    when its sets all share the same few inputs.
    """
    forest = {1 << index: plans for index, plans in enumerate(leaf_plans)}
    while len(forest) > 1:
        pairs = [pair for pair in itertools.combinations(forest, 2) if cost_model.can_join(*pair)]
        if not pairs:
            return []
        left, right = min(pairs, key=lambda pair: estimate_row_count(pair[0] | pair[1]))
        plans = list(cost_model.join_plans(left, right, forest.pop(left), forest.pop(right)))
        forest[left | right] = cost_model.prune_plans(plans, is_complete=not forest)
    (plans_for_all,) = forest.values()
    return plans_for_all


def _list_disjoint_pairs(
    sets_by_size: Mapping[int, Sequence[InputSet]], size: int
) -> list[tuple[InputSet, InputSet]]:
    """Return each unordered pair of disjoint sets with `size` inputs together, the larger set first."""
    pairs = []
    for right_size in range(1, size // 2 + 1):
        is_asymmetric = 2 * right_size < size
        right_sets = sets_by_size[right_size]
        for left in sets_by_size[size - right_size]:
            pairs += [
                (left, right) for right in right_sets if not left & right and (is_asymmetric or left < right)
            ]
    return pairs
