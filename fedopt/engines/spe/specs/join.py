"""Specs of the SPE's join operators."""

from fedopt.costs.cost import WorkUnits
from fedopt.costs.rates import StageRates
from fedopt.engines.base import OperatorContext
from fedopt.engines.descriptions import (
    ALL_ROWS,
    describe_incremental_state,
    describe_join,
    format_description,
)
from fedopt.engines.spe.costs import (
    estimate_expression_work,
    estimate_incremental_work,
    estimate_input_batch_rate,
    estimate_key_work,
    estimate_time_ordered_work,
    estimate_window_assignment_work,
    has_large_windows,
)
from fedopt.engines.spe.specs.base import SpeOperatorSpec, are_compilable, are_hashable
from fedopt.engines.spe.specs.calc import create_calc_operator
from fedopt.execution.operator import Operator
from fedopt.plan.event_time import StateScope
from fedopt.plan.nodes import AsOfJoin, BaseJoin, Join, JoinType
from fedopt.plan.physical.fragments import Fragment
from fedopt.plan.physical.stages import Stage

_MAX_BROADCAST_FANOUT = 1.5
"""A join without keys is costed as a broadcast of one row up to this many matches per input row."""


class _HashJoinSpec(SpeOperatorSpec[Join]):
    """The base of the joins that build a hash table on the right input and probe it with the left."""

    node_type = Join
    uses_kernels = True

    def supports(self, node: Join) -> bool:
        """Return whether `node` is not time-ordered, and has hashable keys and supported conditions."""
        return (
            node.state_scope is not StateScope.TIME_ORDERED
            and are_hashable(key for key, _ in node.non_window_keys)
            and _supports_conditions(node)
        )

    def estimate_data_work(self, stage: Stage, rates: StageRates) -> WorkUnits:
        node = self.get_node(stage)
        left, right = stage.edges
        keys = [key for key, _ in node.non_window_keys]
        batch_rate = estimate_input_batch_rate(rates)
        is_broadcast = (
            not keys
            and has_large_windows(left, rates)
            and rates.match_rate <= _MAX_BROADCAST_FANOUT * rates.input_row_rate
        )
        probe_rate = 0 if is_broadcast else rates.get_expanded_rate(left)
        build_rate = rates.input_row_rate - rates.get_expanded_rate(left)
        if node.is_lookup:
            build_rate += rates.key_count * rates.run_rate
        right_columns = [column for column in stage.columns if column in right.columns]
        work = estimate_window_assignment_work(stage, rates)
        work["spe.join.call"] = batch_rate
        work["spe.join.build"] = build_rate
        work["spe.join.probe"] = probe_rate
        work["spe.join.value"] = 0 if is_broadcast else rates.match_rate * len(stage.columns)
        work["spe.copy.text"] += rates.match_rate * rates.count_text_units(right_columns)
        work["spe.join.miss"] = rates.match_rate * rates.cache_miss_ratio * len(right.columns)
        work.update(estimate_expression_work(rates.match_rate, batch_rate, node.conditions))
        work.update(estimate_key_work(probe_rate + build_rate, keys, rates))
        return work

    def describe(self, stage: Stage) -> str:
        return format_description(stage, describe_join(self.get_node(stage)))


class LookupJoinSpec(_HashJoinSpec):
    """Joins a stream to a table, which it hashes once."""

    def supports(self, node: Join) -> bool:
        """Return whether `node` joins a stream with a table, and the SPE's hash join supports it."""
        return node.is_lookup and super().supports(node)

    def create(self, fragment: Fragment, context: OperatorContext) -> Operator:
        from fedopt.engines.spe.join.hash_join import create_lookup_join

        transform = create_lookup_join(fragment.root, context.tables, context.config)
        return create_calc_operator(fragment.root, transform, context.config)


class WindowJoinSpec(_HashJoinSpec):
    """Joins the rows of two streams within each closed window."""

    def supports(self, node: Join) -> bool:
        """Return whether `node` is not a lookup join, and the SPE's hash join supports it."""
        return not node.is_lookup and super().supports(node)

    def create(self, fragment: Fragment, context: OperatorContext) -> Operator:
        from fedopt.engines.spe.join.hash_join import WindowJoin

        return WindowJoin(fragment.root, context.config)


class IntervalJoinSpec(SpeOperatorSpec[BaseJoin]):
    """Computes an interval join or an `ASOF` join, in order of event time."""

    node_type = BaseJoin
    uses_kernels = True

    def supports(self, node: BaseJoin) -> bool:
        """Return whether `node` is time-ordered, with hashable keys and compilable residual conditions.

        An `ASOF` join must have no residual conditions.
        """
        if node.state_scope is not StateScope.TIME_ORDERED or not are_hashable(key for key, _ in node.keys):
            return False
        return (
            not node.residual_conditions
            if isinstance(node, AsOfJoin)
            else are_compilable(node.residual_conditions)
        )

    def estimate_data_work(self, stage: Stage, rates: StageRates) -> WorkUnits:
        node = self.get_node(stage)
        work = estimate_time_ordered_work(stage, rates, [key for key, _ in node.keys], sorts_by_key=True)
        if isinstance(node, Join):
            work["spe.history.search"] = rates.input_row_rate
        return work

    def describe(self, stage: Stage) -> str:
        return format_description(stage, describe_join(self.get_node(stage)))

    def create(self, fragment: Fragment, context: OperatorContext) -> Operator:
        from fedopt.engines.spe.join.interval_join import IntervalJoin

        return IntervalJoin(fragment.root, self.get_node(fragment.root), context.config)


class StreamingJoinSpec(SpeOperatorSpec[Join]):
    """Maintains a join without time bounds, and emits the changes of each mini-batch."""

    node_type = Join
    is_incremental = True
    uses_kernels = True

    def supports(self, node: Join) -> bool:
        return are_hashable(key for key, _ in node.keys) and _supports_conditions(node)

    def estimate_data_work(self, stage: Stage, rates: StageRates) -> WorkUnits:
        return estimate_incremental_work(stage, rates)

    def describe(self, stage: Stage) -> str:
        notes = describe_incremental_state(stage, ALL_ROWS)
        return format_description(stage, describe_join(self.get_node(stage)), notes)

    def create(self, fragment: Fragment, context: OperatorContext) -> Operator:
        from fedopt.engines.spe.join.streaming_join import StreamingJoin

        return StreamingJoin(fragment.root, self.get_node(fragment.root), context.config)


def _supports_conditions(node: Join) -> bool:
    """Return whether `node` has no residual conditions, or is an inner join with compilable ones."""
    return not node.conditions or (node.join_type is JoinType.INNER and are_compilable(node.conditions))
