"""The cardinality of a join of any subset of some inputs, from row counts and distinct counts."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

type InputSet = int
"""A subset of a join's inputs, as a bit mask in which bit i stands for input i."""

_MIN_UNIQUE_FRACTION = 0.9


class JoinInputStatistics(NamedTuple):
    """The statistics of one input of a join."""

    row_count: float
    distinct_counts: Mapping[int, float]
    """The distinct count of each join key, by the index of its class of equal columns."""
    base_row_count: float | None = None
    """The rows of the table before any filter, if other inputs may be assumed to reference it by foreign key.

    `distinct_counts` are then before any filter too, so that a filter which keeps a tenth of the table's keys
    also keeps a tenth of the rows that reference them.
    """


class JoinPredicate(NamedTuple):
    """A join condition other than an equality of columns."""

    inputs: InputSet
    selectivity: float


class JoinCardinalityEstimator:
    """Estimates inner joins, assuming that the keys of the input with fewer of them all occur in the other.

    An estimate depends on the set of inputs and not on their order, as dynamic programming requires.
    """

    def __init__(
        self, inputs: Sequence[JoinInputStatistics], predicates: Sequence[JoinPredicate] = ()
    ) -> None:
        self._inputs = inputs
        self._predicates = predicates
        # With the largest table first, each later one is likely to be referenced by an earlier one.
        self._order = sorted(range(len(inputs)), key=lambda index: -(inputs[index].base_row_count or 0))
        self._row_counts: dict[InputSet, float] = {}
        self._equijoin_row_counts: dict[InputSet, float] = {0: 1.0}

    def estimate_row_count(self, input_set: InputSet) -> float:
        """Return the rows in the join of `input_set`, after all predicates that read only those inputs."""
        if input_set not in self._row_counts:
            row_count = self._estimate_equijoin_row_count(input_set)
            for predicate in self._predicates:
                if predicate.inputs & input_set == predicate.inputs:
                    row_count *= predicate.selectivity
            self._row_counts[input_set] = row_count
        return self._row_counts[input_set]

    def estimate_key_count(self, input_set: InputSet) -> float:
        """Return the factor by which the equalities reduce the cross product of `input_set`."""
        members = self._list_members(input_set)
        return math.prod(
            _estimate_key_count(member, members[:position]) for position, member in enumerate(members)
        )

    def _estimate_equijoin_row_count(self, input_set: InputSet) -> float:
        """Return the rows in the join of `input_set` on its equalities alone.

        Inputs are added one at a time in a fixed order. Each prefix is cached, since many sets share it.
        """
        row_counts = self._equijoin_row_counts
        prefix = 0
        earlier_inputs: list[JoinInputStatistics] = []
        for index in self._order:
            if input_set >> index & 1:
                joined = self._inputs[index]
                extended = prefix | 1 << index
                if extended not in row_counts:
                    fanout = joined.row_count / _estimate_key_count(joined, earlier_inputs)
                    row_counts[extended] = row_counts[prefix] * fanout
                prefix = extended
                earlier_inputs.append(joined)
        return row_counts[input_set]

    def _list_members(self, input_set: InputSet) -> list[JoinInputStatistics]:
        """Return the statistics of the inputs in `input_set`, in descending order of `base_row_count`."""
        return [self._inputs[index] for index in self._order if input_set >> index & 1]


def _estimate_key_count(joined: JoinInputStatistics, earlier_inputs: Sequence[JoinInputStatistics]) -> float:
    """Return the distinct values of the key on which `joined` is joined to the join of `earlier_inputs`.

    This is the divisor of their cross product, and is 1 if they have no key in common.
    """
    base_row_count = joined.base_row_count
    counts_by_partner: dict[int, list[float]] = defaultdict(list)
    for key_class, distinct_count in joined.distinct_counts.items():
        earlier_counts = {
            index: earlier.distinct_counts[key_class]
            for index, earlier in enumerate(earlier_inputs)
            if key_class in earlier.distinct_counts
        }
        if not earlier_counts:
            continue
        # A sample says little about the values of a foreign key, but they are those of the unique key.
        is_unique = base_row_count is not None and distinct_count > _MIN_UNIQUE_FRACTION * base_row_count
        key_count = distinct_count if is_unique else max(distinct_count, min(earlier_counts.values()))
        counts_by_partner[min(earlier_counts)].append(key_count)

    # The columns of a composite foreign key have no more combinations than the referenced table has rows.
    max_count = math.inf if base_row_count is None else base_row_count
    return math.prod(max(min(math.prod(counts), max_count), *counts) for counts in counts_by_partner.values())
