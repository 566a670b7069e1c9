"""The eddy's `OperatorSpec`. The rule `insert_eddies` decides where it is used."""

from collections.abc import Mapping

from fedopt.costs.cost import WorkUnits
from fedopt.costs.rates import StageRates
from fedopt.costs.state_sizes import StageSize
from fedopt.engines.base import OperatorContext, OperatorSpec, find_default_spec
from fedopt.engines.db.engine import DUCKDB_ENGINE
from fedopt.engines.descriptions import (
    ALL_ROWS,
    describe_incremental_state,
    describe_join,
    format_description,
)
from fedopt.engines.spe.engine import STREAM_ENGINE
from fedopt.engines.spe.specs.base import are_compilable, are_hashable, estimate_stored_input_bytes
from fedopt.execution.operator import Operator
from fedopt.plan.expressions import is_volatile, make_infix
from fedopt.plan.nodes import Filter, Join, JoinType, Project
from fedopt.plan.physical.fragments import EngineId, Fragment
from fedopt.plan.physical.stages import Stage

DEFAULT_ROUTING = "rank"
ROUTINGS = (DEFAULT_ROUTING, "naive", "lottery", "windowed")
"""The routing policies. Each name is also the stored tag of the eddy that uses it."""


class EddySpec(OperatorSpec):
    """Runs several filters, projections and joins as one operator, which chooses their order as it runs."""

    engine = EngineId.SPE
    label = "eddy"
    uses_kernels = True
    is_chosen_by_rule = True

    def __init__(self, routing: str) -> None:
        self.tag = routing

    def matches(self, stage: Stage) -> bool:
        """Return whether `stage` can be part of an eddy: a filter, a projection or a supported join.

        Its output must be an insert-only stream, without windows on its edges or volatile expressions.
        """
        node = stage.node
        if node.is_table or node.emits_retractions or any(edge.window for edge in stage.edges):
            return False
        match node:
            case Filter():
                return not any(map(is_volatile, node.conditions))
            case Project():
                return not any(map(is_volatile, node.computed.values()))
            case Join():
                return _supports_join(node)
        return False

    def get_stage_spec(self, stage: Stage) -> OperatorSpec:
        """Return the SPE's spec for `stage`, or else DuckDB's, which the eddy then calls."""
        spec = find_default_spec(STREAM_ENGINE, stage) or find_default_spec(DUCKDB_ENGINE, stage)
        assert spec
        return spec

    def estimate_work(self, stage: Stage, rates: StageRates) -> WorkUnits:
        return self.get_stage_spec(stage).estimate_work(stage, rates)

    def estimate_state(self, fragment: Fragment, sizes: Mapping[Stage, StageSize]) -> float:
        return estimate_stored_input_bytes(fragment, sizes)

    def describe(self, stage: Stage) -> str:
        node = stage.node
        if isinstance(node, Join) and node.is_incremental:
            # The eddy's symmetric hash join stores the rows, even if DuckDB evaluates a condition.
            return format_description(stage, describe_join(node), describe_incremental_state(stage, ALL_ROWS))
        return self.get_stage_spec(stage).describe(stage)

    def create(self, fragment: Fragment, context: OperatorContext) -> Operator:
        from fedopt.engines.eddy.operator import Eddy
        from fedopt.engines.eddy.routing import RankRouter

        if self.tag == DEFAULT_ROUTING:
            return Eddy(fragment, context, RankRouter)
        from fedopt.engines.eddy.lottery_routing import LOTTERY_ROUTERS

        return Eddy(fragment, context, LOTTERY_ROUTERS[self.tag])


def _supports_join(node: Join) -> bool:
    """Return whether an eddy can run `node`, which needs hashable keys and no volatile conditions.

    A lookup join must be inner or have no residual conditions. A join of two streams must be an incremental
    inner equi-join whose state never expires.
    """
    if not are_hashable(key for key, _ in node.keys) or any(map(is_volatile, node.conditions)):
        return False
    if node.is_lookup:
        return node.join_type is JoinType.INNER or not node.conditions
    only_inserts = (
        node.is_incremental and node.join_type is JoinType.INNER and node.expiring_key_index is None
    )
    if not only_inserts or not node.keys:
        return False
    # Keys that involve a third input become filters.
    return len(node.keys) == 1 or are_compilable(make_infix("=", *pair) for pair in node.keys)
