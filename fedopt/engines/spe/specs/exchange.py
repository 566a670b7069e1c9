"""Specs of the SPE operators around the parallel instances of another operator.

Moving a row costs about what it does in a filter, so these use the filter's cost features.
"""

from fedopt.costs.cost import WorkUnits
from fedopt.costs.rates import StageRates
from fedopt.engines.base import OperatorContext
from fedopt.engines.descriptions import format_description, format_expressions
from fedopt.engines.spe.exchange import RepartitionOperator, SortPreservingMerge
from fedopt.engines.spe.specs.base import SpeOperatorSpec
from fedopt.engines.spe.union_limit import UnionOperator
from fedopt.execution.operator import Operator
from fedopt.plan.nodes import Exchange, Gather
from fedopt.plan.physical.fragments import Fragment
from fedopt.plan.physical.stages import Stage

_MERGE_COPY_FACTOR = 0.25
"""A merge copies runs of rows, which is cheaper than gathering single rows."""


class RepartitionSpec(SpeOperatorSpec[Exchange]):
    """Partitions rows by the hash of their keys, or whole batches round-robin."""

    node_type = Exchange

    def estimate_data_work(self, stage: Stage, rates: StageRates) -> WorkUnits:
        keys = self.get_node(stage).keys
        if not keys or not rates.input_row_rate:
            return {}
        text_units = rates.count_text_units(stage.columns) + rates.count_text_units(keys)
        return {
            "spe.filter.row": rates.input_row_rate * (1 + len(keys)),
            "spe.filter.value": rates.input_row_rate * len(stage.columns),
            "spe.filter.batch": rates.output.batch_rate * (len(stage.columns) + 1),
            "spe.copy.text": rates.input_row_rate * text_units,
        }

    def describe(self, stage: Stage) -> str:
        node = self.get_node(stage)
        distribution = f"by {format_expressions(node.keys)}" if node.keys else "in turn"
        return format_description(stage, f"to {node.parallelism} parts {distribution}")

    def create(self, fragment: Fragment, context: OperatorContext) -> Operator:
        return RepartitionOperator(fragment.root, self.get_node(fragment.root))


class GatherSpec(SpeOperatorSpec[Gather]):
    """Forwards the batches of all partitions as they arrive."""

    node_type = Gather

    def supports(self, node: Gather) -> bool:
        """Return whether `node` needs no merge in order of emit time."""
        return node.emit_time_column is None

    def estimate_data_work(self, stage: Stage, rates: StageRates) -> WorkUnits:
        return {}

    def describe(self, stage: Stage) -> str:
        return format_description(stage, f"{len(stage.node.inputs)} parts")

    def create(self, fragment: Fragment, context: OperatorContext) -> Operator:
        return UnionOperator(fragment.root, self.get_node(fragment.root))


class SortPreservingMergeSpec(SpeOperatorSpec[Gather]):
    """Merges the rows of all partitions in order of their emit time."""

    node_type = Gather

    def supports(self, node: Gather) -> bool:
        """Return whether `node` has an `emit_time_column` to merge by."""
        return node.emit_time_column is not None

    def estimate_data_work(self, stage: Stage, rates: StageRates) -> WorkUnits:
        if not rates.input_row_rate:
            return {}
        return {
            "spe.filter.row": rates.input_row_rate,
            "spe.filter.value": rates.input_row_rate * len(stage.columns) * _MERGE_COPY_FACTOR,
            "spe.filter.batch": rates.output.batch_rate * (len(stage.columns) + 1),
        }

    def describe(self, stage: Stage) -> str:
        node = self.get_node(stage)
        assert node.emit_time_column
        return format_description(stage, f"{len(node.inputs)} parts in order of {node.emit_time_column.name}")

    def create(self, fragment: Fragment, context: OperatorContext) -> Operator:
        return SortPreservingMerge(fragment.root, self.get_node(fragment.root), context.config)
