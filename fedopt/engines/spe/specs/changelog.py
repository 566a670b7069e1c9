"""Specs of the SPE operators that convert between changelog formats."""

from collections.abc import Mapping

from fedopt.costs.cost import WorkUnits
from fedopt.costs.rates import StageRates
from fedopt.costs.state_sizes import StageSize
from fedopt.engines.base import OperatorContext
from fedopt.engines.descriptions import (
    ALL_KEYS,
    describe_changelog,
    describe_incremental_state,
    describe_upsert,
    format_description,
)
from fedopt.engines.spe.costs import estimate_incremental_work
from fedopt.engines.spe.specs.base import SpeOperatorSpec, estimate_keyed_state_bytes
from fedopt.execution.operator import Operator
from fedopt.plan.nodes import Consolidate, DecodeChangelog, Upsert
from fedopt.plan.physical.fragments import Fragment
from fedopt.plan.physical.stages import Stage


class ChangelogDecoderSpec(SpeOperatorSpec[DecodeChangelog]):
    """Converts rows with a weight column into insertions and retractions."""

    node_type = DecodeChangelog
    uses_kernels = True

    def estimate_data_work(self, stage: Stage, rates: StageRates) -> WorkUnits:
        return {}

    def describe(self, stage: Stage) -> str:
        return format_description(stage, describe_changelog(stage.node))

    def create(self, fragment: Fragment, context: OperatorContext) -> Operator:
        from fedopt.engines.spe.changelog import ChangelogDecoder

        return ChangelogDecoder(fragment.root, self.get_node(fragment.root), context.config)


class ConsolidateSpec(SpeOperatorSpec[Consolidate]):
    """Cancels the opposite changes within each mini-batch."""

    node_type = Consolidate
    uses_kernels = True

    def estimate_data_work(self, stage: Stage, rates: StageRates) -> WorkUnits:
        work = {"spe.revise.call": rates.output.watermark_rate}
        if stage.node.input.emits_retractions:
            work["spe.emit.value"] = rates.input_row_rate * len(stage.columns)
        return work

    def describe(self, stage: Stage) -> str:
        return format_description(stage, describe_changelog(stage.node))

    def create(self, fragment: Fragment, context: OperatorContext) -> Operator:
        from fedopt.engines.spe.changelog import ConsolidateOperator

        return ConsolidateOperator(fragment.root.edges)


class UpsertSpec(SpeOperatorSpec[Upsert]):
    """Keeps the last row of each key, and converts upserts into insertions and retractions."""

    node_type = Upsert
    is_incremental = True
    uses_kernels = True

    def supports(self, node: Upsert) -> bool:
        return node.has_hashable_keys

    def estimate_data_work(self, stage: Stage, rates: StageRates) -> WorkUnits:
        return estimate_incremental_work(stage, rates)

    def estimate_state(self, fragment: Fragment, sizes: Mapping[Stage, StageSize]) -> float:
        size = sizes[fragment.root]
        return estimate_keyed_state_bytes(size, size.rates.key_count)

    def describe(self, stage: Stage) -> str:
        notes = describe_incremental_state(stage, ALL_KEYS)
        return format_description(stage, describe_upsert(self.get_node(stage)), notes)

    def create(self, fragment: Fragment, context: OperatorContext) -> Operator:
        from fedopt.engines.spe.upsert import UpsertOperator

        return UpsertOperator(fragment.root, self.get_node(fragment.root))
