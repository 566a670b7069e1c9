"""The SPE as an `Engine`."""

from fedopt.costs.cost import WorkUnits
from fedopt.costs.rates import StageRates
from fedopt.engines.base import Engine
from fedopt.engines.spe.expressions import compile_expression
from fedopt.engines.spe.specs import aggregate, calc, changelog, exchange, join, over, sources
from fedopt.engines.spe.supported import split_aggregates
from fedopt.execution.batch_config import BatchConfig
from fedopt.plan.expressions import Expression
from fedopt.plan.nodes import Aggregate
from fedopt.plan.physical.fragments import EngineId
from fedopt.plan.physical.stages import Edge, Stage


class StreamEngine(Engine):
    """Runs each stage as its own operator, directly on Arrow batches, so transfers cost nothing."""

    id = EngineId.SPE
    label = "SPE"
    sentence_label = "the SPE"

    def __init__(self) -> None:
        self.specs = [
            sources.StreamScanSpec(),
            sources.TableToStreamSpec(),
            sources.MultiQueryRootSpec(),
            calc.FilterSpec(),
            calc.ProjectSpec(),
            calc.UnionSpec(),
            calc.LimitSpec(),
            calc.ZonedWindowAssignerSpec(),
            aggregate.WindowAggregateSpec(),
            aggregate.GroupAggregateSpec(),
            aggregate.SessionAggregateSpec(),
            aggregate.SessionWindowAssignerSpec(),
            join.LookupJoinSpec(),
            join.WindowJoinSpec(),
            join.IntervalJoinSpec(),
            join.StreamingJoinSpec(),
            over.WindowTopNSpec(),
            over.OverAggregateSpec(),
            over.TopNSpec(),
            changelog.ChangelogDecoderSpec(),
            changelog.ConsolidateSpec(),
            changelog.UpsertSpec(),
            exchange.RepartitionSpec(),
            exchange.GatherSpec(),
            exchange.SortPreservingMergeSpec(),
        ]

    def get_parallelism(self, rates: StageRates, config: BatchConfig) -> int:
        """Return all workers for a scan that parses text, and 1 for any other operator."""
        return config.workers if rates.parsed_bytes else 1

    def estimate_receive_work(self, edge: Edge, rates: StageRates, source: EngineId) -> WorkUnits:
        return {}

    def estimate_send_work(self, stage: Stage, rates: StageRates) -> WorkUnits:
        return {}

    def can_fuse(self, stage: Stage, edge: Edge) -> bool:
        return False

    def can_evaluate(self, expression: Expression) -> bool:
        return compile_expression(expression) is not None

    def can_accumulate(self, aggregate: Aggregate) -> bool:
        return split_aggregates(aggregate) is not None


STREAM_ENGINE = StreamEngine()
