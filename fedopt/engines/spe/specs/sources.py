"""Specs of the stages at the ends of a plan, which the runtime runs itself and not through an operator."""

from fedopt.costs.cost import WorkUnits
from fedopt.costs.rates import StageRates
from fedopt.engines.base import OperatorContext
from fedopt.engines.descriptions import format_description, format_expressions
from fedopt.engines.spe.costs import estimate_expression_work
from fedopt.engines.spe.specs.base import SpeOperatorSpec
from fedopt.execution.operator import Operator
from fedopt.plan.nodes import MultiQueryRoot, Node, Scan, TableToStream
from fedopt.plan.physical.fragments import Fragment
from fedopt.plan.physical.stages import Stage


class _EndpointSpec[N: Node](SpeOperatorSpec[N]):
    """The spec of a stage that is costed and explained, but has no operator."""

    def estimate_data_work(self, stage: Stage, rates: StageRates) -> WorkUnits:
        return {}

    def create(self, fragment: Fragment, context: OperatorContext) -> Operator:
        """Raise `TypeError`: the runtime itself produces or consumes the rows of `fragment`."""
        raise TypeError(f"{fragment.name} has no operator: the runtime produces or consumes its rows.")


class StreamScanSpec(_EndpointSpec[Scan]):
    """Reads a stream, and assigns its event times and watermarks."""

    node_type = Scan

    def estimate_data_work(self, stage: Stage, rates: StageRates) -> WorkUnits:
        """Return the work per second of decoding the source's rows and computing their event times."""
        event_times = [time.value for time in self.get_node(stage).event_times.values()]
        output = rates.output
        pass_count = 2 if rates.run_rate else 1  # A bounded input has its event times scanned in advance.
        timestamp_rate = output.row_rate * pass_count
        return {
            "spe.time.batch": output.batch_rate * len(event_times),
            "spe.source.row": timestamp_rate * len(event_times),
            **estimate_expression_work(timestamp_rate, output.batch_rate, event_times),
            **{feature: units * output.row_rate for feature, units in rates.decode_work.items()},
        }

    def describe(self, stage: Stage) -> str:
        node = self.get_node(stage)
        return format_description(stage, f"{node.source} ({', '.join(node.fields.values())})")


class TableToStreamSpec(_EndpointSpec[TableToStream]):
    """Emits the rows of a loaded table as a stream."""

    node_type = TableToStream

    def describe(self, stage: Stage) -> str:
        return format_description(stage, format_expressions(stage.columns))


class MultiQueryRootSpec(_EndpointSpec[MultiQueryRoot]):
    """Stands for the outputs of several queries, and does no work."""

    node_type = MultiQueryRoot

    def estimate_work(self, stage: Stage, rates: StageRates) -> WorkUnits:
        return {}

    def describe(self, stage: Stage) -> str:
        return format_description(stage, ", ".join(self.get_node(stage).names))
