"""Specs of the SPE operators that process one row at a time, in any order."""

from fedopt.costs.cost import WorkUnits
from fedopt.costs.rates import StageRates
from fedopt.engines.base import OperatorContext
from fedopt.engines.descriptions import (
    describe_filter,
    describe_project,
    format_description,
    format_expressions,
)
from fedopt.engines.spe.calc import BatchTransform, CalcOperator, create_filter, create_projection
from fedopt.engines.spe.costs import (
    estimate_expression_work,
    estimate_input_batch_rate,
    estimate_window_assignment_work,
)
from fedopt.engines.spe.specs.base import SpeOperatorSpec, are_compilable
from fedopt.engines.spe.union_limit import LimitOperator, UnionOperator
from fedopt.engines.spe.window_assigner import WindowAssigner, ZonedWindowAssigner
from fedopt.execution.batch_config import BatchConfig
from fedopt.execution.operator import Operator
from fedopt.plan.nodes import Filter, Limit, Project, Union, ZonedWindow
from fedopt.plan.physical.fragments import Fragment
from fedopt.plan.physical.stages import Stage


class FilterSpec(SpeOperatorSpec[Filter]):
    """Copies the rows that pass all conditions."""

    node_type = Filter

    def supports(self, node: Filter) -> bool:
        return are_compilable(node.conditions)

    def estimate_data_work(self, stage: Stage, rates: StageRates) -> WorkUnits:
        batch_rate = estimate_input_batch_rate(rates)
        work = estimate_window_assignment_work(stage, rates)
        work.update(
            estimate_expression_work(rates.input_row_rate, batch_rate, self.get_node(stage).conditions)
        )
        work["spe.filter.batch"] = batch_rate * (len(stage.columns) + 1)
        work["spe.filter.row"] = rates.output.row_rate
        work["spe.filter.value"] = rates.output.row_rate * len(stage.columns)
        work["spe.copy.text"] += rates.output.row_rate * rates.count_text_units(stage.columns)
        return work

    def describe(self, stage: Stage) -> str:
        return format_description(stage, describe_filter(self.get_node(stage)))

    def create(self, fragment: Fragment, context: OperatorContext) -> Operator:
        stage = fragment.root
        transform = create_filter(self.get_node(stage).conditions, stage.columns)
        return create_calc_operator(stage, transform, context.config)


class ProjectSpec(SpeOperatorSpec[Project]):
    """Adds computed columns."""

    node_type = Project

    def supports(self, node: Project) -> bool:
        return are_compilable(node.computed.values())

    def estimate_data_work(self, stage: Stage, rates: StageRates) -> WorkUnits:
        expressions = self.get_node(stage).computed.values()
        work = estimate_window_assignment_work(stage, rates)
        work.update(
            estimate_expression_work(rates.input_row_rate, estimate_input_batch_rate(rates), expressions)
        )
        return work

    def describe(self, stage: Stage) -> str:
        return format_description(stage, describe_project(self.get_node(stage)))

    def create(self, fragment: Fragment, context: OperatorContext) -> Operator:
        stage = fragment.root
        return create_calc_operator(
            stage, create_projection(self.get_node(stage), stage.columns), context.config
        )


class UnionSpec(SpeOperatorSpec[Union]):
    """Forwards the batches of all inputs."""

    node_type = Union

    def estimate_data_work(self, stage: Stage, rates: StageRates) -> WorkUnits:
        return {}

    def describe(self, stage: Stage) -> str:
        return format_description(stage, format_expressions(stage.columns))

    def create(self, fragment: Fragment, context: OperatorContext) -> Operator:
        return UnionOperator(fragment.root, self.get_node(fragment.root))


class LimitSpec(SpeOperatorSpec[Limit]):
    """Forwards a range of rows, in order of arrival."""

    node_type = Limit

    def estimate_data_work(self, stage: Stage, rates: StageRates) -> WorkUnits:
        return {}

    def describe(self, stage: Stage) -> str:
        node = self.get_node(stage)
        action = "all" if node.count is None else str(node.count)
        if node.offset:
            action += f" after {node.offset}"
        return format_description(stage, action)

    def create(self, fragment: Fragment, context: OperatorContext) -> Operator:
        return LimitOperator(fragment.root, self.get_node(fragment.root))


class ZonedWindowAssignerSpec(SpeOperatorSpec[ZonedWindow]):
    """Adds the bounds of windows that follow the calendar of a time zone."""

    node_type = ZonedWindow

    def estimate_data_work(self, stage: Stage, rates: StageRates) -> WorkUnits:
        return {"spe.window.value": rates.output.row_rate * len(stage.columns)}

    def describe(self, stage: Stage) -> str:
        return format_description(stage, str(self.get_node(stage).zoned_windows))

    def create(self, fragment: Fragment, context: OperatorContext) -> Operator:
        return ZonedWindowAssigner(fragment.root, self.get_node(fragment.root), context.config)


def create_calc_operator(stage: Stage, transform: BatchTransform, config: BatchConfig) -> Operator:
    """Create the operator that applies `transform` to the first input of `stage`, after its window if any."""
    edge = stage.edges[0]
    return WindowAssigner(edge, transform, config) if edge.window else CalcOperator(edge, transform)
