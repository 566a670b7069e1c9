"""The interfaces between the planner, the runtime and the engines.

An `OperatorSpec` holds everything that is known about one physical operator before it runs. An `Engine`
lists its specs, and says what it costs to move rows in and out of it. Neither imports numba, so that planning
does not load kernels: a spec imports its implementation in `create`.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar, Protocol

from fedopt.common.duckdb_connection import DatabasePool
from fedopt.costs.cost import WorkUnits
from fedopt.costs.rates import StageRates
from fedopt.costs.state_sizes import StageSize
from fedopt.execution.batch_config import BatchConfig
from fedopt.execution.operator import MaterializedTables, Operator
from fedopt.plan.expressions import Expression
from fedopt.plan.nodes import Aggregate
from fedopt.plan.physical.fragments import EngineId, Fragment
from fedopt.plan.physical.stages import Edge, Stage


@dataclass(frozen=True)
class OperatorContext:
    """The resources of a run that an operator may use."""

    tables: MaterializedTables
    config: BatchConfig
    databases: DatabasePool
    route_counts: dict[tuple[str, ...], int] = field(default_factory=dict)
    """Where an eddy counts the rows of each route, which is an input's name and then those of steps."""


class OperatorSpec(ABC):
    """One physical operator: where it applies, what it costs, how it is shown, and how it is created."""

    engine: EngineId
    label: str
    """What EXPLAIN shows in its engine column."""
    tag: str = ""
    """Identifies the operator in a stored fragment, so it must never change.

    It is empty for the default operators of an engine, of which at most one matches any stage.
    """
    unit_costs: ClassVar[Mapping[str, float]] = {}
    """The CPU seconds per unit of each cost feature that it introduces, until calibration measures them."""
    uses_kernels: bool = False
    """Whether `create` loads numba, which takes half a second the first time."""
    is_chosen_by_rule: bool = False
    """Whether a rule inserts the operator. Otherwise placement chooses it wherever it is cheapest."""

    @abstractmethod
    def matches(self, stage: Stage) -> bool:
        """Return whether the operator computes `stage` with exactly DuckDB's results.

        The type of `stage.node` does not decide that alone. The operator must handle, or else not match:

        - An edge with a `window`. It carries each row once and without bounds, so the operator assigns them.
        - An input that `emits_retractions`. Its rows have `WEIGHT_COLUMN`.
        - A node that `is_incremental`, whose result is updated after each mini-batch.
        - A node that `is_table`, which the runtime's table loader evaluates without any operator.
        """

    @abstractmethod
    def estimate_work(self, stage: Stage, rates: StageRates) -> WorkUnits:
        """Return the work units per second for `stage`, without the transfer of rows between engines."""

    @abstractmethod
    def estimate_state(self, fragment: Fragment, sizes: Mapping[Stage, StageSize]) -> float:
        """Return the peak size in bytes of the state of `fragment`, from the `sizes` of its stages."""

    @abstractmethod
    def describe(self, stage: Stage) -> str:
        """Return one line for EXPLAIN on what the operator does for `stage`."""

    @abstractmethod
    def create(self, fragment: Fragment, context: OperatorContext) -> Operator:
        """Create the operator for `fragment`, with empty state. It emits the `columns` of the root stage."""

    def render_sql(self, fragment: Fragment) -> str | None:
        """Return the SQL that the operator runs for `fragment`, or None if it is not one statement."""
        return None

    def get_stage_spec(self, stage: Stage) -> OperatorSpec:
        """Return the spec that costs `stage` in this operator: `self`, unless the operator delegates.

        The eddy delegates each stage to a default spec, which may be of another engine.
        """
        return self


class Engine(Protocol):
    """A system in which operators run. All operators exchange Arrow batches, whatever their engines.

    A fragment costs the work of its stages, plus the receive work of each edge that enters it, plus the send
    work of its root. That sum is additive, so placement can grow a fragment one stage at a time.
    """

    id: EngineId
    label: str
    """Its name in a table, such as `SPE`."""
    sentence_label: str
    """Its name in a sentence, such as `the SPE`."""
    specs: list[OperatorSpec]
    """Among specs of equal cost, the first is chosen."""

    def get_parallelism(self, rates: StageRates, config: BatchConfig) -> int:
        """Return how many threads a fragment can use whose root stage has these `rates`."""

    def estimate_receive_work(self, edge: Edge, rates: StageRates, source: EngineId) -> WorkUnits:
        """Return the work per second of reading `edge` from a fragment in the engine `source`.

        `rates` are those of the consuming stage.
        """

    def estimate_send_work(self, stage: Stage, rates: StageRates) -> WorkUnits:
        """Return the work per second of emitting the output of a fragment whose root is `stage`.

        The work is done once for all consumers.
        """

    def can_fuse(self, stage: Stage, edge: Edge) -> bool:
        """Return whether `stage` and the producer of its input `edge` can run as one fragment."""

    def can_evaluate(self, expression: Expression) -> bool:
        """Return whether the engine evaluates the scalar `expression` with exactly DuckDB's results."""

    def can_accumulate(self, aggregate: Aggregate) -> bool:
        """Return whether the engine computes `aggregate` from partial aggregates, without keeping rows."""


def find_default_spec(engine: Engine, stage: Stage) -> OperatorSpec | None:
    """Return the spec without a tag that matches `stage`, or None if `engine` has none."""
    for spec in engine.specs:
        if not spec.tag and spec.matches(stage):
            return spec
    return None
