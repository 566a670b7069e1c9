"""Specs of the SPE's aggregation operators."""

from collections.abc import Mapping

from fedopt.costs.cost import WorkUnits
from fedopt.costs.rates import StageRates
from fedopt.costs.state_sizes import StageSize
from fedopt.engines.base import OperatorContext
from fedopt.engines.descriptions import (
    ALL_KEYS,
    describe_aggregate,
    describe_incremental_state,
    describe_session,
    format_description,
)
from fedopt.engines.spe.costs import estimate_incremental_work, estimate_key_work, estimate_time_ordered_work
from fedopt.engines.spe.specs.base import SpeOperatorSpec, are_hashable, estimate_keyed_state_bytes
from fedopt.engines.spe.supported import split_aggregates
from fedopt.execution.batch_config import MIN_COMPACTION_SIZE
from fedopt.execution.operator import Operator
from fedopt.plan.expressions import Call
from fedopt.plan.nodes import Aggregate, SessionWindow
from fedopt.plan.physical.fragments import Fragment
from fedopt.plan.physical.stages import Stage

MAX_RETAINED_KEYS = MIN_COMPACTION_SIZE // 2
"""A window aggregate with fewer keys per window seldom evicts one, so it does not insert it again."""


class WindowAggregateSpec(SpeOperatorSpec[Aggregate]):
    """Keeps a partial aggregate for each slice and key, and combines the slices of each closed window."""

    node_type = Aggregate
    uses_kernels = True

    def supports(self, node: Aggregate) -> bool:
        """Return whether `node` has hashable non-window keys, and aggregates that the SPE can compute."""
        return are_hashable(node.non_window_keys) and split_aggregates(node) is not None

    def estimate_data_work(self, stage: Stage, rates: StageRates) -> WorkUnits:
        node = self.get_node(stage)
        edge = stage.edges[0]
        output = rates.output
        state_count = len(_list_partial_aggregates(node))
        row_rate = 0 if self._counts_whole_batches(stage) else rates.inputs[edge].row_rate
        result_values = output.row_rate * len(stage.columns)
        work = {
            "spe.aggregate.batch": rates.inputs[edge].batch_rate
            * (state_count + len(node.non_window_keys) + 1),
            "spe.aggregate.call": output.watermark_rate * (len(stage.columns) + 2),
            "spe.aggregate.row": row_rate,
            "spe.aggregate.value": row_rate * state_count,
            "spe.aggregate.result": result_values,
            "spe.aggregate.result.miss": result_values * rates.cache_miss_ratio,
            "spe.aggregate.miss": row_rate * (state_count + 1) * rates.cache_miss_ratio,
            "spe.copy.text": output.row_rate * rates.count_text_units(stage.columns),
        }
        if edge.window and not edge.window.windows.is_tumbling:
            work["spe.slide.call"] = output.watermark_rate
            work["spe.slide.value"] = output.row_rate * (state_count + 1)
        work.update(estimate_key_work(row_rate, node.non_window_keys, rates))
        return work

    def estimate_state(self, fragment: Fragment, sizes: Mapping[Stage, StageSize]) -> float:
        """Return the bytes of one entry per open slice and key, and per result between two watermarks."""
        size = sizes[fragment.root]
        edge = fragment.root.edges[0]
        slice_count = edge.window.windows.size / edge.window.windows.slices.size if edge.window else 1
        open_entries = min(size.rates.key_count * slice_count, size.inputs[edge].window_row_count)
        entries_between_watermarks = size.rates.output.row_rate / size.rates.inputs[edge].watermark_rate
        return estimate_keyed_state_bytes(size, open_entries + entries_between_watermarks)

    def describe(self, stage: Stage) -> str:
        return format_description(stage, describe_aggregate(self.get_node(stage)))

    def create(self, fragment: Fragment, context: OperatorContext) -> Operator:
        from fedopt.engines.spe.aggregate.window_aggregate import WindowAggregate

        return WindowAggregate(fragment.root, context.config)

    def _counts_whole_batches(self, stage: Stage) -> bool:
        """Return whether `stage` only counts the rows of each window, so it has no work per row.

        This assumes that a window assigned upstream arrives as one batch, which holds for large windows.
        """
        node = stage.node
        edge = stage.edges[0]
        is_count = set(node.referenced_columns) <= set(node.time_attributes.offsets)
        return is_count and not edge.window and not isinstance(edge.producer.node, Aggregate)


class GroupAggregateSpec(SpeOperatorSpec[Aggregate]):
    """Maintains an aggregate without windows, and emits the changes of each mini-batch."""

    node_type = Aggregate
    is_incremental = True
    uses_kernels = True

    def supports(self, node: Aggregate) -> bool:
        """Return whether the keys of `node` are hashable and the SPE can compute its aggregates."""
        return are_hashable(node.keys) and split_aggregates(node) is not None

    def estimate_data_work(self, stage: Stage, rates: StageRates) -> WorkUnits:
        node = self.get_node(stage)
        work = estimate_incremental_work(stage, rates, self._count_value_multisets(node))
        work["spe.aggregate.value"] = rates.input_row_rate * len(_list_partial_aggregates(node))
        return work

    def estimate_state(self, fragment: Fragment, sizes: Mapping[Stage, StageSize]) -> float:
        if self._count_value_multisets(self.get_node(fragment.root)):
            return super().estimate_state(fragment, sizes)
        size = sizes[fragment.root]
        return estimate_keyed_state_bytes(size, size.window_row_count)

    def describe(self, stage: Stage) -> str:
        node = self.get_node(stage)
        contents = ALL_KEYS if node.keys else None
        if self._count_value_multisets(node):
            contents = "all distinct values"
        return format_description(
            stage, describe_aggregate(node), describe_incremental_state(stage, contents)
        )

    def create(self, fragment: Fragment, context: OperatorContext) -> Operator:
        from fedopt.engines.spe.aggregate.group_aggregate import GroupAggregate

        return GroupAggregate(fragment.root, self.get_node(fragment.root))

    def _count_value_multisets(self, node: Aggregate) -> int:
        """Return how many partial aggregates of `node` must store each of their distinct values."""
        names = ("count_distinct", "min", "max") if node.input.emits_retractions else ("count_distinct",)
        return sum(call.name in names for call in _list_partial_aggregates(node))


class _SessionSpec(SpeOperatorSpec[SessionWindow]):
    """The base of the operators that close a key's session after a gap in event time."""

    node_type = SessionWindow
    uses_kernels = True

    def supports(self, node: SessionWindow) -> bool:
        """Return whether `node` has hashable keys and an event time that is not in nanoseconds."""
        return are_hashable(node.keys) and not node.time.type.has_nanoseconds

    def describe(self, stage: Stage) -> str:
        return format_description(stage, describe_session(self.get_node(stage)))


class SessionAggregateSpec(_SessionSpec):
    """Keeps one partial aggregate for each open session."""

    def supports(self, node: SessionWindow) -> bool:
        """Return whether `node` aggregates its sessions, with supported keys, time type and aggregates."""
        return node.computed is not None and super().supports(node) and split_aggregates(node) is not None

    def estimate_data_work(self, stage: Stage, rates: StageRates) -> WorkUnits:
        node = self.get_node(stage)
        state_count = len(node.computed or {})
        work = estimate_time_ordered_work(
            stage, rates, node.keys, sorts_by_key=False, state_count=state_count
        )
        return {**work, "spe.history.session": rates.output.row_rate}

    def create(self, fragment: Fragment, context: OperatorContext) -> Operator:
        from fedopt.engines.spe.aggregate.session_window import SessionAggregate

        return SessionAggregate(fragment.root, self.get_node(fragment.root), context.config)


class SessionWindowAssignerSpec(_SessionSpec):
    """Keeps the rows of each open session, and emits them with its bounds."""

    def supports(self, node: SessionWindow) -> bool:
        """Return whether `node` assigns sessions without aggregating, with a supported key and time type."""
        return node.computed is None and super().supports(node)

    def estimate_data_work(self, stage: Stage, rates: StageRates) -> WorkUnits:
        work = estimate_time_ordered_work(stage, rates, self.get_node(stage).keys, sorts_by_key=True)
        return {**work, "spe.history.session": rates.output.row_rate}

    def create(self, fragment: Fragment, context: OperatorContext) -> Operator:
        from fedopt.engines.spe.aggregate.session_window import SessionWindowAssigner

        return SessionWindowAssigner(fragment.root, self.get_node(fragment.root), context.config)


def _list_partial_aggregates(node: Aggregate) -> list[Call]:
    """Return the distinct partial aggregates into which `node` decomposes. The SPE must support `node`."""
    decomposition = split_aggregates(node)
    assert decomposition
    return list(decomposition.partial_aggregates)
