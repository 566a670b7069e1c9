"""Specs of the SPE's operators for window functions and top-N."""

from collections.abc import Mapping

from fedopt.costs.cost import WorkUnits
from fedopt.costs.rates import StageRates
from fedopt.costs.state_sizes import StageSize
from fedopt.engines.base import OperatorContext
from fedopt.engines.descriptions import (
    ALL_KEYS,
    ALL_ROWS,
    describe_incremental_state,
    describe_over,
    describe_unbounded_state,
    format_description,
)
from fedopt.engines.spe.costs import (
    estimate_incremental_work,
    estimate_input_batch_rate,
    estimate_key_work,
    estimate_time_ordered_work,
    estimate_window_assignment_work,
)
from fedopt.engines.spe.specs.base import (
    SpeOperatorSpec,
    are_compilable,
    are_hashable,
    estimate_keyed_state_bytes,
)
from fedopt.engines.spe.supported import FRAME_AGGREGATES, MAX_WINDOW_TOP_N, split_frames
from fedopt.execution.operator import Operator
from fedopt.plan.event_time import StateScope
from fedopt.plan.expressions import Column, Constant, make_cast
from fedopt.plan.nodes import Over, WindowFunctionCall
from fedopt.plan.physical.fragments import Fragment
from fedopt.plan.physical.stages import Stage


class WindowTopNSpec(SpeOperatorSpec[Over]):
    """Keeps the first N rows of each window and key."""

    node_type = Over
    uses_kernels = True

    def supports(self, node: Over) -> bool:
        """Return whether `node` is a top-N per window with `N <= MAX_WINDOW_TOP_N`, on supported types."""
        is_top_n = node.rank_limit is not None and node.rank_limit <= MAX_WINDOW_TOP_N
        return node.state_scope is StateScope.WINDOW and is_top_n and _supports_keys_and_order(node)

    def estimate_data_work(self, stage: Stage, rates: StageRates) -> WorkUnits:
        node = self.get_node(stage)
        keys = [key for key in node.keys if not node.time_attributes.determines_window([key])]
        compared_values = rates.input_row_rate * (len(node.total_order) + 1)
        work = estimate_window_assignment_work(stage, rates)
        work["spe.top.call"] = estimate_input_batch_rate(rates)
        work["spe.top.value"] = compared_values + rates.output.row_rate * len(stage.columns)
        work.update(estimate_key_work(rates.input_row_rate, keys, rates))
        return work

    def describe(self, stage: Stage) -> str:
        return format_description(stage, describe_over(self.get_node(stage)))

    def create(self, fragment: Fragment, context: OperatorContext) -> Operator:
        from fedopt.engines.spe.over.window_top_n import WindowTopN

        return WindowTopN(fragment.root, self.get_node(fragment.root), context.config)


class OverAggregateSpec(SpeOperatorSpec[Over]):
    """Computes `lag`, `row_number` and aggregates over frames, in order of event time."""

    node_type = Over
    uses_kernels = True

    def supports(self, node: Over) -> bool:
        """Return whether `node` is ordered by event time, and the SPE supports its keys, order and functions.

        An event time in nanoseconds is not supported.
        """
        return (
            node.state_scope is StateScope.TIME_ORDERED
            and _supports_keys_and_order(node)
            and not node.order[0][0].type.has_nanoseconds
            and all(self._supports_call(call, column) for column, call in node.computed.items())
            and all(split_frames(node).values())
        )

    def estimate_data_work(self, stage: Stage, rates: StageRates) -> WorkUnits:
        node = self.get_node(stage)
        calls = node.computed.values()
        decompositions = filter(None, split_frames(node).values())
        work = estimate_time_ordered_work(
            stage,
            rates,
            node.keys,
            sorts_by_key=any(call.function != "row_number" for call in calls),
            state_count=sum(
                3 * len(decomposition.partial_aggregates) + 3 for decomposition in decompositions
            ),
        )
        if any(call.frame and not call.frame.is_row_based for call in calls):
            work["spe.history.search"] = rates.input_row_rate
        return work

    def describe(self, stage: Stage) -> str:
        node = self.get_node(stage)
        notes = [describe_unbounded_state(ALL_KEYS)] if node.is_unbounded else []
        return format_description(stage, describe_over(node), notes)

    def create(self, fragment: Fragment, context: OperatorContext) -> Operator:
        from fedopt.engines.spe.over.over_aggregate import OverAggregate

        return OverAggregate(fragment.root, self.get_node(fragment.root), context.config)

    def _supports_call(self, call: WindowFunctionCall, result: Column) -> bool:
        """Return whether `call`, which computes `result`, is `row_number`, a frame aggregate or a simple
        `lag`.

        The operand of `lag` must be a column of the type of `result`, and its default, if any, a constant.
        """
        if call.function != "lag":
            return call.function == "row_number" or call.function in FRAME_AGGREGATES
        value = call.arguments[0]
        if not isinstance(value, Column) or value.type != result.type:
            return False
        if len(call.arguments) < 3:
            return True
        default = call.arguments[2]
        is_constant = isinstance(default, Constant) and result.type.is_key
        return is_constant and are_compilable([make_cast(default, result.type)])


class TopNSpec(SpeOperatorSpec[Over]):
    """Maintains the first N rows of each key, and emits the changes of each mini-batch."""

    node_type = Over
    is_incremental = True
    uses_kernels = True

    def supports(self, node: Over) -> bool:
        """Return whether `node` has a rank limit, hashable keys, and an order on text or 64-bit keys."""
        is_sortable = all(
            column.type.has_int64_sort_key or column.type.is_text for column, _ in node.total_order
        )
        return node.rank_limit is not None and is_sortable and are_hashable(node.keys)

    def estimate_data_work(self, stage: Stage, rates: StageRates) -> WorkUnits:
        return estimate_incremental_work(stage, rates)

    def estimate_state(self, fragment: Fragment, sizes: Mapping[Stage, StageSize]) -> float:
        if self._keeps_all_rows(fragment.root):
            return super().estimate_state(fragment, sizes)
        size = sizes[fragment.root]
        return estimate_keyed_state_bytes(size, size.window_row_count)

    def describe(self, stage: Stage) -> str:
        node = self.get_node(stage)
        contents = ALL_KEYS if node.keys else None
        if self._keeps_all_rows(stage):
            contents = ALL_ROWS
        return format_description(stage, describe_over(node), describe_incremental_state(stage, contents))

    def create(self, fragment: Fragment, context: OperatorContext) -> Operator:
        from fedopt.engines.spe.over.top_n import TopN

        return TopN(fragment.root, self.get_node(fragment.root))

    def _keeps_all_rows(self, stage: Stage) -> bool:
        """Return whether the input has retractions, after which any row may be among the first N again."""
        return stage.node.input.emits_retractions


def _supports_keys_and_order(node: Over) -> bool:
    """Return whether the keys of `node` can be hashed, and its order can be encoded as integers."""
    return are_hashable(node.keys) and all(column.type.has_int64_sort_key for column, _ in node.total_order)
