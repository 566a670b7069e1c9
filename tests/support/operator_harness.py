"""Steps one physical operator directly: no source, scheduler, thread or clock is involved."""

import copy
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass

import pyarrow as pa

from fedopt.checkpoints.codec import CheckpointDecoder, CheckpointEncoder
from fedopt.common.duckdb_connection import DatabasePool
from fedopt.engines.base import OperatorContext
from fedopt.engines.registry import create_operator, get_engine
from fedopt.execution.batch import Batch
from fedopt.execution.batch_config import BatchConfig
from fedopt.execution.operator import Message, Operator
from fedopt.optimizer.rules.driver import apply_rules, list_normalization_rules
from fedopt.optimizer.rules.parallelize import parallelize_all
from fedopt.plan.expressions import WEIGHT_COLUMN, Column
from fedopt.plan.physical.fragments import EngineId, Fragment
from fedopt.plan.physical.stages import Stage, build_stages
from fedopt.plan.table_descriptor import ResolvedTable, TableDescriptor
from fedopt.plan.time_domain import MAX_WATERMARK
from fedopt.plan.types import BIGINT, DOUBLE, VARCHAR, SqlType
from fedopt.sql import bind_script

_TIMESTAMP = SqlType("TIMESTAMP")
_COLUMN_TYPES = {
    "events": {"ts": _TIMESTAMP, "k": BIGINT, "v": BIGINT},
    "others": {"seen": _TIMESTAMP, "id": BIGINT, "w": BIGINT},
    "instants": {"ts": SqlType("TIMESTAMP WITH TIME ZONE"), "v": BIGINT},
    "changes": {"k": BIGINT, "v": BIGINT, "x": DOUBLE, "s": VARCHAR, "_diff": BIGINT},
    "other_changes": {"id": BIGINT, "w": BIGINT, "_diff": BIGINT},
    "upserts": {"k": BIGINT, "v": BIGINT, "_deleted": SqlType("BOOLEAN")},
    "names": {"id": BIGINT, "label": VARCHAR},
}
"""The tables that a query can read. All but `names` are unbounded."""
_DECLARATIONS = """
CREATE TABLE events (WATERMARK FOR ts AS ts);
CREATE TABLE others (WATERMARK FOR seen AS seen);
CREATE TABLE upserts (k BIGINT PRIMARY KEY, v BIGINT) WITH (changelog = 'upsert');
"""

type Columns = Mapping[str, Sequence[object]]
"""Values by column name. Times are in microseconds, and `weight` is the weight column of a changelog."""


@dataclass(frozen=True)
class Watermark:
    """A watermark among the output rows of an operator."""

    time: int


FINAL_WATERMARK = Watermark(MAX_WATERMARK)

type Output = list[tuple[object, ...] | Watermark]
"""Rows and watermarks in the order emitted. A row has the stage's columns, with any weight last."""


class _FixedTables:
    """Provides the tables of `_COLUMN_TYPES` to the binder."""

    def __init__(self, *, is_unbounded: bool) -> None:
        self.names = list(_COLUMN_TYPES)
        self.macros: dict[str, str] = {}
        self._is_unbounded = is_unbounded

    def open(self, table: TableDescriptor) -> ResolvedTable:
        is_unbounded = self._is_unbounded and table.name != "names"
        return ResolvedTable(_COLUMN_TYPES[table.name], is_unbounded, is_unbounded)


def plan_stage(sql: str, stage_name: str, *, parallelism: int = 1, is_unbounded: bool = True) -> Stage:
    """Return the stage called `stage_name`, such as `aggregate_1`, in the normalized plan of `sql`.

    An aggregate over overlapping windows is not split in two, so that one operator computes it from rows.
    """
    plan, _ = bind_script(_DECLARATIONS + sql, _FixedTables(is_unbounded=is_unbounded))
    rules = list_normalization_rules(
        get_engine(EngineId.SPE), is_unbounded=is_unbounded, force_changelog=False
    )
    plan = apply_rules(plan, [rule for rule in rules if rule.name != "slice_aggregate"])
    if parallelism > 1:
        plan = parallelize_all(plan, parallelism)
    stages = {stage.name: stage for stage in build_stages(plan)}
    assert stage_name in stages, f"The plan has only the stages {list(stages)}."
    return stages[stage_name]


def build_batch(columns: Iterable[Column], values: Columns) -> Batch:
    """Return a batch with `columns`. Those not in `values` are NULL, but weights are 1 and offsets ascend."""
    row_count = len(next(iter(values.values())))
    defaults = {"weight": [1] * row_count, "_offset": range(row_count)}
    arrays = {}
    for column in columns:
        name = "weight" if column is WEIGHT_COLUMN else column.name
        column_values = values.get(name, defaults.get(name, [None] * row_count))
        arrays[column] = pa.array(column_values, column.type.arrow)
    return Batch(arrays, row_count)


def sum_changes(output: Output) -> dict[tuple[object, ...], int]:
    """Return the non-zero total weight of each row in a changelog."""
    weights: Counter[tuple[object, ...]] = Counter()
    for element in output:
        if not isinstance(element, Watermark):
            weights[element[:-1]] += element[-1]
    return {row: weight for row, weight in weights.items() if weight}


class OperatorHarness:
    """Runs the operator of `fragment`, and checks the protocol's invariants on its output.

    If `restores_each_step`, the operator is replaced after every call by one restored from its snapshot.
    """

    def __init__(
        self,
        fragment: Fragment,
        *,
        table: Columns | None = None,
        batch_rows: int = 1_024,
        restores_each_step: bool = False,
    ) -> None:
        """`table` has the rows of the fragment's bounded input, if it has one."""
        self._fragment = fragment
        self._restores_each_step = restores_each_step
        tables = {
            edge.producer: build_batch(edge.producer.columns, table)
            for edge in fragment.inputs
            if table and edge.producer.node.is_table
        }
        self._databases = DatabasePool()
        self._context = OperatorContext(tables, BatchConfig(batch_rows, is_batch_mode=False), self._databases)
        self._last_watermark: int | None = None
        self.operator: Operator = create_operator(fragment, self._context)
        self.last_batches: list[Batch] = []
        """The batches that the latest call emitted."""

    @classmethod
    def from_sql(
        cls, sql: str, stage_name: str, *, engine: EngineId = EngineId.SPE, parallelism: int = 1, **options
    ) -> OperatorHarness:
        return cls(Fragment(engine, plan_stage(sql, stage_name, parallelism=parallelism)), **options)

    def process_rows(self, port: int = 0, /, **values: Sequence[object]) -> Output:
        """Pass one batch with `values`, by column name, to input `port`."""
        batch = build_batch(self.operator.inputs[port].column_mapping, values)
        return self._collect_output(self.operator.process_batch(port, batch))

    def process_watermark(self, watermark: int, port: int = 0) -> Output:
        return self._collect_output(self.operator.process_watermark(port, watermark))

    def process_watermark_on_all_ports(self, watermark: int) -> Output:
        output = []
        for port in range(len(self.operator.inputs)):
            output += self.process_watermark(watermark, port)
        return output

    def finish(self) -> Output:
        """End all inputs."""
        return self.process_watermark_on_all_ports(MAX_WATERMARK)

    def flush(self) -> Output:
        """End a mini-batch."""
        return self._collect_output(self.operator.flush())

    def process_mini_batch(self, port: int = 0, /, **values: Sequence[object]) -> Output:
        """Pass one batch to input `port`, and end the mini-batch."""
        return self.process_rows(port, **values) + self.flush()

    def restore_from_snapshot(self) -> None:
        """Replace the operator by a new one, restored from a copy of its state in the stored encoding."""
        blobs = []

        def store_blob(blob: object) -> int:
            blobs.append(copy.deepcopy(blob))
            return len(blobs) - 1

        encoder = CheckpointEncoder()
        with closing(self.operator):
            encoded_snapshot = encoder.encode(self.operator.snapshot(), store_blob)
        self.operator = create_operator(self._fragment, self._context)
        self.operator.restore(
            CheckpointDecoder([], [], blobs.__getitem__, encoder.source_objects).decode(encoded_snapshot)
        )

    def close(self) -> None:
        self.operator.close()
        self._databases.close()

    def _collect_output(self, messages: Iterable[Message]) -> Output:
        output: Output = []
        self.last_batches = []
        for message in messages:
            assert self._last_watermark != MAX_WATERMARK, "The operator continued after its final watermark."
            if isinstance(message, Batch):
                assert message.length, "The operator emitted an empty batch."
                self.last_batches.append(message)
                output += _to_rows(message, self._fragment.root.columns)
            else:
                assert self._last_watermark is None or message >= self._last_watermark
                self._last_watermark = message
                output.append(Watermark(message))
        if self._restores_each_step:
            self.restore_from_snapshot()
        return output


def _to_rows(batch: Batch, columns: Sequence[Column]) -> list[tuple[object, ...]]:
    value_lists = []
    for column in columns:
        array = batch.get_array(column)
        value_lists.append(
            (array.cast(pa.int64()) if pa.types.is_timestamp(array.type) else array).to_pylist()
        )
    return list(zip(*value_lists, strict=True))
