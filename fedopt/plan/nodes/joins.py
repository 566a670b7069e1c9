"""The join nodes. Their inputs and conditions make them lookup, window, interval, as-of or regular joins."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from fedopt.common.stored_schema import stored_as
from fedopt.plan.event_time import Lookback, StateScope, StreamKind, TimeAttributes
from fedopt.plan.expressions import Call, Column, Expression, collect_columns
from fedopt.plan.nodes.base import Node, PartitionKeys, make_identity_mapping
from fedopt.plan.time_bounds import TimeConstraint, extract_time_constraints, match_time_shift


@stored_as("JoinKind", INNER="INNER", LEFT="LEFT", SEMI="SEMI", ANTI="ANTI")
class JoinType(StrEnum):
    """The join types that have a node. Any other runs as a passthrough query."""

    INNER = "inner"
    LEFT = "left"
    SEMI = "semi"
    ANTI = "anti"


class TimeBounds(NamedTuple):
    """The inclusive bounds on a right row's emit time minus that of a left row that it can match."""

    left: Column
    """The time column of the left input."""
    right: Column
    """The time column of the right input."""
    lower: int | None
    """None if a matching right row can be arbitrarily old."""
    upper: int


@dataclass(frozen=True, eq=False)
class BaseJoin(Node):
    """The base class of joins. The right input is the build side."""

    join_type: JoinType
    keys: tuple[tuple[Column, Column], ...]
    """The equijoin keys, each as a left and a right column."""
    conditions: tuple[Expression, ...]
    """The other conditions that a pair of rows must satisfy in order to match."""

    @cached_property
    def columns(self) -> tuple[Column, ...]:
        left, right = self.inputs
        if self.join_type in (JoinType.SEMI, JoinType.ANTI):
            return left.columns
        return left.columns + right.columns

    @property
    def referenced_columns(self) -> Iterable[Column]:
        return collect_columns(*chain.from_iterable(self.keys), *self.conditions)

    @property
    def partition_keys(self) -> PartitionKeys:
        """The equijoin keys of a hashable type. The left keys are also the result keys."""
        left_keys = tuple(left for left, _ in self.keys if left.type.is_key)
        right_keys = tuple(right for left, right in self.keys if left.type.is_key)
        return PartitionKeys((left_keys, right_keys), left_keys)

    @property
    def is_lookup(self) -> bool:
        """Whether the right input is a bounded table."""
        return self.inputs[1].is_table

    @cached_property
    def time_constraints(self) -> list[TimeConstraint]:
        """The constraints that the keys and conditions put between a left and a right time column."""
        constraints = []
        for left, right in self.keys:
            if left.type.is_temporal:
                constraints += [TimeConstraint(left, right, 0), TimeConstraint(right, left, 0)]
        for condition in self.conditions:
            constraints += extract_time_constraints(condition)
        left_columns = self.input.column_set
        return [
            constraint
            for constraint in constraints
            if (constraint.later in left_columns) != (constraint.earlier in left_columns)
        ]

    @cached_property
    def time_bounds(self) -> TimeBounds | None:
        """The bounds by which the join can run in event-time order, or None if it cannot."""
        raise NotImplementedError

    @property
    def is_monotonic(self) -> bool:
        """Whether an additional input row never removes a result row."""
        return False

    @property
    def residual_conditions(self) -> list[Expression]:
        """The `conditions` that `time_bounds` does not imply, which are evaluated on each row pair."""
        return [condition for condition in self.conditions if not self._is_implied_by_bounds(condition)]

    @property
    def input_delays(self) -> tuple[int, ...]:
        """The microseconds that left and right rows wait past their emit time for the other input.

        The left input waits for a positive `time_bounds.upper`, and the right input for a negative one.
        Without `time_bounds`, the delays are 0.
        """
        right_lead = self.time_bounds.upper if self.time_bounds else 0
        return max(right_lead, 0), max(-right_lead, 0)

    @property
    def lookbacks(self) -> tuple[Lookback, ...]:
        """For the left and the right input, how far back in event time the output depends on it.

        The right lookback is unbounded if `time_bounds.lower` is None.
        """
        bounds = self.time_bounds
        if bounds is None:
            return super().lookbacks
        left_delay, right_delay = self.input_delays
        if bounds.lower is None:
            return Lookback(left_delay), Lookback(right_delay, is_bounded=False)
        return Lookback(left_delay), Lookback(left_delay - bounds.lower)

    @cached_property
    def time_attributes(self) -> TimeAttributes:
        """The left input's attributes for a lookup join, or else those that follow from `time_bounds`.

        A time-bounded join delays the left event time by `input_delays`, and an inner interval join of raw
        rows keeps the right event time too. Without `time_bounds`, the output has no event time.
        """
        left, right = (child.time_attributes for child in self.inputs)
        if self.is_lookup:
            return left
        bounds = self.time_bounds
        if bounds is None:
            return self._derive_unbounded_attributes(is_monotonic=self.is_monotonic)
        left_delay = self.input_delays[0]
        if left.kind is StreamKind.WINDOWS:
            return left.project(make_identity_mapping(self.input.columns), left_delay)
        offsets = {bounds.left: left.offsets[bounds.left] - left_delay}
        if self.join_type is JoinType.INNER and bounds.lower is not None:
            offsets[bounds.right] = right.offsets[bounds.right] + bounds.lower - left_delay
        return TimeAttributes(StreamKind.ROWS, offsets)

    @property
    def state_scope(self) -> StateScope:
        """`STATELESS` for a lookup join, `TIME_ORDERED` with `time_bounds`, and otherwise `UNBOUNDED`."""
        if self.is_lookup:
            return StateScope.STATELESS
        return StateScope.TIME_ORDERED if self.time_bounds else StateScope.UNBOUNDED

    def _is_implied_by_bounds(self, condition: Expression) -> bool:
        """Return whether every pair of rows within `time_bounds` satisfies `condition`.

        This holds if `condition` compares the two time columns with fixed intervals, and neither has
        nanoseconds.
        """
        if self.time_bounds is None:
            return False
        times = {self.time_bounds.left, self.time_bounds.right}
        return (
            _has_fixed_intervals(condition)
            and not any(time.type.has_nanoseconds for time in times)
            and set(collect_columns(condition)) == times
            and any(extract_time_constraints(condition))
        )

    def _list_candidate_bounds(self) -> list[TimeBounds]:
        """Return the tightest bounds for each pair of event times whose difference has an upper bound."""
        left, right = (child.time_attributes for child in self.inputs)
        upper_bounds: dict[tuple[Column | None, Column | None], list[TimeBounds]] = {}
        lower_bounds: dict[tuple[Column | None, Column | None], list[int]] = defaultdict(list)
        for later, earlier, max_difference in self.time_constraints:
            is_upper_bound = earlier in self.input.column_set
            left_time, right_time = (earlier, later) if is_upper_bound else (later, earlier)
            if left_time not in left.offsets or right_time not in right.offsets:
                continue
            # All bounds of a window determine the same emit time, so they count as one event time.
            time_pair = (
                left_time if left.kind is StreamKind.ROWS else None,
                right_time if right.kind is StreamKind.ROWS else None,
            )
            shift = left.offsets[left_time] - right.offsets[right_time]
            candidates = upper_bounds.setdefault(time_pair, [])
            if is_upper_bound:
                candidates.append(TimeBounds(left_time, right_time, None, shift + max_difference))
            else:
                lower_bounds[time_pair].append(shift - max_difference)
        tightest_bounds = []
        for time_pair, candidates in upper_bounds.items():
            if candidates:
                tightest = min(candidates, key=lambda bounds: bounds.upper)
                lower = max(lower_bounds[time_pair], default=None)
                tightest_bounds.append(TimeBounds(tightest.left, tightest.right, lower, tightest.upper))
        return tightest_bounds


@stored_as("Join", inputs="inputs", join_type="kind", keys="keys", conditions="conditions")
@dataclass(frozen=True, eq=False)
class Join(BaseJoin):
    """Matches each left row with every right row that has equal `keys` and satisfies the `conditions`."""

    @cached_property
    def _window_leads(self) -> dict[tuple[Column, Column], int]:
        """For each key pair of window bounds, the right window's end minus the left's, in microseconds."""
        left, right = (child.time_attributes for child in self.inputs)
        return {
            (left_key, right_key): left.offsets[left_key] - right.offsets[right_key]
            for left_key, right_key in self.keys
            if left.determines_window([left_key]) and right.determines_window([right_key])
        }

    @cached_property
    def time_bounds(self) -> TimeBounds | None:
        """The bounds on a right row's emit time minus that of a matching left row, or None if unbounded.

        For a window join, both are the distance between the equated windows' ends. Otherwise they are the
        narrowest bounds with a `lower` limit that the keys and conditions imply.
        """
        if self._window_leads:
            (left_key, right_key), lead = next(iter(self._window_leads.items()))
            return TimeBounds(left_key, right_key, lead, lead)
        candidates = [bounds for bounds in self._list_candidate_bounds() if bounds.lower is not None]
        return min(candidates, key=lambda bounds: bounds.upper - (bounds.lower or 0), default=None)

    @property
    def is_monotonic(self) -> bool:
        return self.join_type in (JoinType.INNER, JoinType.SEMI)

    @property
    def non_window_keys(self) -> tuple[tuple[Column, Column], ...]:
        """The `keys` except the pairs of window bounds that aligning the inputs' windows satisfies."""
        left_delay, right_delay = self.input_delays
        return tuple(pair for pair in self.keys if self._window_leads.get(pair) != left_delay - right_delay)

    @cached_property
    def time_attributes(self) -> TimeAttributes:
        """For a window join, the left input's window bounds and, if it is inner, the right input's too.

        Any other join has the attributes of `BaseJoin`.
        """
        if not self._window_leads:
            return super().time_attributes
        left_input, right_input = self.inputs
        left_delay, right_delay = self.input_delays
        left = left_input.time_attributes.project(make_identity_mapping(left_input.columns), left_delay)
        if self.join_type is not JoinType.INNER:
            return left
        right = right_input.time_attributes.project(make_identity_mapping(right_input.columns), right_delay)
        return replace(
            left,
            offsets={**left.offsets, **right.offsets},
            step=max(left.step, right.step),
            starts={**left.starts, **right.starts},
        )

    @property
    def state_scope(self) -> StateScope:
        """`WINDOW` if a key equates window bounds, and otherwise as for `BaseJoin`."""
        return StateScope.WINDOW if self._window_leads else super().state_scope


@stored_as(
    "AsOfJoin", inputs="inputs", join_type="kind", keys="keys", conditions="conditions", tie_breakers="ties"
)
@dataclass(frozen=True, eq=False)
class AsOfJoin(BaseJoin):
    """Matches each left row with the nearest right row of its key. The only condition is the inequality."""

    tie_breakers: Sequence[Column] = ()
    """Among right rows with equal key and time, the last in the order of these columns matches."""

    @property
    def referenced_columns(self) -> Iterable[Column]:
        return (*super().referenced_columns, *self.tie_breakers)

    @cached_property
    def time_constraints(self) -> list[TimeConstraint]:
        """The constraints that the ASOF inequality implies. The `keys` add none."""
        return list(extract_time_constraints(self.conditions[0]))

    @cached_property
    def time_bounds(self) -> TimeBounds | None:
        """The bounds from the ASOF inequality, or None if the join cannot run in event-time order.

        The inequality must bound the right event time from above, and have only intervals of fixed length.
        """
        # Only the latest right row is retained, so a margin for months or clock changes would lose matches.
        (condition,) = self.conditions
        candidates = self._list_candidate_bounds() if _has_fixed_intervals(condition) else []
        return candidates[0] if candidates else None


def _has_fixed_intervals(condition: Expression) -> bool:
    """Return whether each operand of `condition` is a time column plus a duration of fixed length."""
    return isinstance(condition, Call) and all(map(match_time_shift, condition.arguments))
