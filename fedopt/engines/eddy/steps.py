"""The steps into which an eddy breaks its stages, and the constraints on their order.

A batch carries *done* bits: one for each input that its rows come from, and one for each step that they have
been through. Inside the eddy, a column keeps the identity that it has on its input edge, however it is
renamed between stages.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fedopt.engines.spe.expressions import compile_expression
from fedopt.plan.expressions import (
    Column,
    Expression,
    collect_columns,
    contains_udf_call,
    make_infix,
    substitute_expressions,
    to_sql,
)
from fedopt.plan.nodes import Filter, Join, JoinType, Project
from fedopt.plan.physical.fragments import Fragment
from fedopt.plan.physical.stages import Edge, Stage

type KeyPair = tuple[Column, Column]


@dataclass(frozen=True)
class InputPort:
    """One input of a step. A join of two streams has two."""

    required_bits: int
    """The done bits that a batch must have to enter."""
    columns: tuple[Column, ...]
    computations: tuple[ComputeStep, ...]
    """The values to compute first, in order. A value is computed only once a step needs it."""


@dataclass(frozen=True, eq=False)
class EddyStep:
    """One operation that the eddy can apply to a batch."""

    name: str
    bit: int
    ports: tuple[InputPort, ...]
    predecessor_bits: int
    """The inputs and steps before it in the query. After those, it sees no row that the query would not."""

    def has_predecessors(self, done: int) -> bool:
        """Return whether the `done` bits include every input and step before this step in the query."""
        return done & self.predecessor_bits == self.predecessor_bits


@dataclass(frozen=True, eq=False)
class FilterStep(EddyStep):
    """Drops the rows for which `condition` is not true."""

    condition: Expression


@dataclass(frozen=True, eq=False)
class ComputeStep(EddyStep):
    """Adds `value` as `column`. It is not routed, but run before the first step that reads the column."""

    column: Column
    value: Expression


@dataclass(frozen=True, eq=False)
class LookupStep(EddyStep):
    """Joins to a table. Its port reads the keys of the stream."""

    join_type: JoinType
    table: Edge
    table_keys: tuple[Column, ...]
    table_columns: tuple[Column, ...]
    """The columns that it adds to the rows."""


@dataclass(frozen=True, eq=False)
class SymmetricJoinStep(EddyStep):
    """A symmetric hash join. Its ports read the keys of its two sides."""


class _StageOutput(NamedTuple):
    column_mapping: dict[Column, Column]
    """The eddy's column for each column of the stage that was renamed."""
    done: int
    """The bits of the stage's steps, and of all inputs and steps below it."""


class RoutingGraph:
    """The steps of one eddy's fragment, with the bits that each requires."""

    def __init__(self, fragment: Fragment) -> None:
        self.inputs = [edge for edge in fragment.inputs if not edge.producer.node.is_table]
        self.steps: list[EddyStep] = []
        """The steps that are routed, in the order of the query."""
        self.computations: dict[Column, ComputeStep] = {}
        self._provider_bits: dict[Column, int] = {}
        """The bit of the input or lookup that provides each column which is not computed."""
        self._fused_edges = fragment.fused_edges
        column_mapping = self._add_stage(fragment.root).column_mapping
        self.output_mapping: Mapping[Column, Column] = {
            column: column_mapping.get(column, column) for column in fragment.root.columns
        }
        self.output_port = self._create_port(self.output_mapping.values())

    def list_live_columns(self, done: int) -> list[Column]:
        """Return the columns that a batch with the `done` bits has, and a later step or the output reads."""
        ports = [self.output_port]
        for step in self.steps:
            if not done & step.bit:
                ports.extend(step.ports)
        pending_computations = [step for port in ports for step in port.computations if not done & step.bit]
        ports.extend(step.ports[0] for step in pending_computations)
        columns = dict.fromkeys(column for port in ports for column in port.columns)
        return [column for column in columns if done & self._get_provider_bit(column)]

    @property
    def _next_bit(self) -> int:
        """The done bit for the next step or computation that is added."""
        return 1 << (len(self.inputs) + len(self.steps) + len(self.computations))

    def _get_provider_bit(self, column: Column) -> int:
        """Return the done bit of the input, lookup or computation that provides `column`."""
        return self.computations[column].bit if column in self.computations else self._provider_bits[column]

    def _create_port(self, columns: Iterable[Column]) -> InputPort:
        """Create the `InputPort` of a step that reads `columns`.

        It lists the done bits that a batch needs to have their source columns, and the computations to run
        first, in dependency order.
        """
        columns = tuple(columns)
        computations: list[ComputeStep] = []
        required_bits = 0
        for column in columns:
            if step := self.computations.get(column):
                computations += [*step.ports[0].computations, step]
                required_bits |= step.ports[0].required_bits
            else:
                required_bits |= self._provider_bits[column]
        return InputPort(required_bits, columns, tuple(dict.fromkeys(computations)))

    def _add_stage(self, stage: Stage) -> _StageOutput:
        """Add the steps and computations of `stage`, after those of the stages fused below it.

        Return the column mapping and the done bits of its output.
        """
        column_mapping, done = self._add_inputs(stage)
        node = stage.node
        if isinstance(node, Project):
            for column, written_value in node.computed.items():
                value = substitute_expressions(written_value, column_mapping)
                ports = (self._create_port(collect_columns(value)),)
                self.computations[column] = ComputeStep(
                    column.name, self._next_bit, ports, done, column, value
                )
            return _StageOutput(column_mapping, done)
        assert isinstance(node, Filter | Join)
        conditions: list[Expression] = []
        if isinstance(node, Join):
            key_pairs = [
                (column_mapping.get(left, left), column_mapping.get(right, right))
                for left, right in node.keys
            ]
            if node.is_lookup:
                done |= self._add_lookup(stage, node, key_pairs, done)
            else:
                hashed_pairs = self._select_hashed_pairs(key_pairs)
                conditions += [make_infix("=", *pair) for pair in key_pairs if pair not in hashed_pairs]
                done |= self._add_symmetric_join(stage, hashed_pairs, done)
        conditions += [substitute_expressions(condition, column_mapping) for condition in node.conditions]
        for condition in conditions:
            done |= self._add_filter(condition, done)
        return _StageOutput(column_mapping, done)

    def _add_inputs(self, stage: Stage) -> _StageOutput:
        """Add the fused producers of `stage`, and record the provider bits of its other stream inputs.

        Return the combined column mapping and done bits of all its stream inputs.
        """
        column_mapping: dict[Column, Column] = {}
        done = 0
        for edge in stage.stream_edges:
            if edge in self._fused_edges:
                producer = self._add_stage(edge.producer)
                for new, old in edge.column_mapping.items():
                    column_mapping[new] = producer.column_mapping.get(old, old)
                done |= producer.done
            else:
                input_bit = 1 << self.inputs.index(edge)
                self._provider_bits.update(dict.fromkeys(edge.column_mapping, input_bit))
                done |= input_bit
        return _StageOutput(column_mapping, done)

    def _add_lookup(self, stage: Stage, node: Join, key_pairs: Sequence[KeyPair], done: int) -> int:
        """Add a `LookupStep` for the join `node` of `stage` with a table, and return the step's done bit.

        `key_pairs` are the `(stream column, table column)` equality keys. `done` has the bits of the inputs
        and steps that precede the join in the query.
        """
        table = stage.edges[1]
        bit = self._next_bit
        self._provider_bits.update(dict.fromkeys(table.column_mapping, bit))
        port = self._guard_udfs(self._create_port(left for left, _ in key_pairs), done)
        table_keys = tuple(right for _, right in key_pairs)
        required_columns = {*stage.columns, *collect_columns(*node.conditions)}
        table_columns = tuple(column for column in table.columns if column in required_columns)
        self.steps.append(
            LookupStep(stage.name, bit, (port,), done, node.join_type, table, table_keys, table_columns)
        )
        return bit

    def _select_hashed_pairs(self, key_pairs: Sequence[KeyPair]) -> list[KeyPair]:
        """Return the `key_pairs` that require the same inputs as the first pair, to serve as the hash key.

        The join then needs no third input. The caller turns the other pairs into filters.
        """

        def get_required_bits(pair: KeyPair) -> list[int]:
            return [self._create_port([column]).required_bits for column in pair]

        return [pair for pair in key_pairs if get_required_bits(pair) == get_required_bits(key_pairs[0])]

    def _add_symmetric_join(self, stage: Stage, key_pairs: Sequence[KeyPair], done: int) -> int:
        """Add a join of two streams on `key_pairs` after the predecessor bits `done`. Return its bit."""
        bit = self._next_bit
        ports = tuple(self._create_port(keys) for keys in zip(*key_pairs, strict=True))
        self.steps.append(SymmetricJoinStep(stage.name, bit, ports, done))
        return bit

    def _add_filter(self, condition: Expression, done: int) -> int:
        """Add the step that tests `condition` after the predecessor bits `done`. Return its bit."""
        bit = self._next_bit
        port = self._guard_udfs(self._create_port(collect_columns(condition)), done, condition)
        self.steps.append(FilterStep(to_sql(condition), bit, (port,), done, condition))
        return bit

    def _guard_udfs(self, port: InputPort, done: int, *expressions: Expression) -> InputPort:
        """Return `port`, made to wait for the preceding cheap filters if its step calls a UDF.

        The step calls one if its `expressions` or the computations of `port` do. `done` has the bits of the
        steps that precede it in the query. The user may rely on those filters to protect the UDF from invalid
        input.
        """
        computed_values = (step.value for step in port.computations)
        if not any(map(contains_udf_call, (*expressions, *computed_values))):
            return port
        required_bits = port.required_bits
        for step in self.steps:
            if step.bit & done and is_cheap_filter(step):
                required_bits |= step.bit
        return replace(port, required_bits=required_bits)


def is_cheap_filter(step: EddyStep) -> bool:
    """Return whether `step` is a filter that the SPE evaluates itself, with no value to compute first."""
    if not isinstance(step, FilterStep) or step.ports[0].computations or contains_udf_call(step.condition):
        return False
    return bool(compile_expression(step.condition))
