"""DuckDB as an `Engine`."""

from fedopt.costs.cost import WorkUnits
from fedopt.costs.rates import StageRates
from fedopt.engines.base import Engine
from fedopt.engines.db import specs
from fedopt.engines.db.costs import get_call_rate
from fedopt.execution.batch_config import BatchConfig
from fedopt.plan.event_time import StateScope, StreamKind
from fedopt.plan.expressions import Expression
from fedopt.plan.nodes import Aggregate
from fedopt.plan.physical.fragments import EngineId
from fedopt.plan.physical.stages import Edge, Stage


class DuckDBEngine(Engine):
    """Runs adjacent stages as one SQL statement, and converts rows from Arrow and back for each call."""

    id = EngineId.DB
    label = "DuckDB"
    sentence_label = "DuckDB"

    def __init__(self) -> None:
        self.specs = [
            specs.TableLoadSpec(),
            specs.StatelessMigSpec(),
            specs.WindowMigSpec(),
            specs.TimeOrderedMigSpec(),
            specs.BlockingMigSpec(),
            specs.IncrementalMigSpec(),
        ]

    def get_parallelism(self, rates: StageRates, config: BatchConfig) -> int:
        return config.workers

    def estimate_receive_work(self, edge: Edge, rates: StageRates, source: EngineId) -> WorkUnits:
        input_rates = rates.inputs[edge]
        return {
            "db.receive.batch": input_rates.batch_rate,
            "db.receive.value": input_rates.row_rate * len(edge.column_mapping),
            "db.receive.text": input_rates.row_rate * rates.count_text_units(edge.column_mapping),
        }

    def estimate_send_work(self, stage: Stage, rates: StageRates) -> WorkUnits:
        """Return the work per second of starting and calling the statement and exporting its result to Arrow.

        A table stage has none.
        """
        if stage.node.is_table:
            return {}
        return {
            "db.start": rates.run_rate,
            "db.call": get_call_rate(rates),
            "db.send.value": rates.output.row_rate * len(stage.columns),
            "db.send.text": rates.output.row_rate * rates.count_text_units(stage.columns),
        }

    def can_fuse(self, stage: Stage, edge: Edge) -> bool:
        """Return whether one statement can evaluate `stage` and the producer of `edge` on the same windows.

        False if `stage` or the producer has time-ordered or unbounded state. False if `edge` starts a second
        level of windows, since overlapping windows would recompute the first level on every call. False if
        the producer reads a refreshed table, which could change while a row waits for its window.
        """
        producer = edge.producer
        if (
            producer.reads_refreshed_table
            or max(stage.state_scope, producer.state_scope) >= StateScope.TIME_ORDERED
        ):
            return False
        attributes = edge.carried_node.time_attributes
        return not edge.window or (
            attributes.kind is StreamKind.ROWS and edge.window.time in attributes.offsets
        )

    def can_evaluate(self, expression: Expression) -> bool:
        return True

    def can_accumulate(self, aggregate: Aggregate) -> bool:
        return False


DUCKDB_ENGINE = DuckDBEngine()
