"""What the specs of all SPE operators have in common."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from typing import cast

from fedopt.costs.cost import WorkUnits
from fedopt.costs.rates import StageRates
from fedopt.costs.state_sizes import HASH_ENTRY_BYTES, StageSize, get_buffer_span
from fedopt.engines.base import OperatorSpec
from fedopt.engines.spe.expressions import compile_expression
from fedopt.plan.event_time import StateScope
from fedopt.plan.expressions import Column, Expression
from fedopt.plan.nodes import Join, Node
from fedopt.plan.physical.fragments import EngineId, Fragment
from fedopt.plan.physical.stages import Stage

_CAPACITY_FACTOR = 2
"""Arrays grow by doubling, so they have unused capacity."""


class SpeOperatorSpec[N: Node](OperatorSpec):
    """The spec of an SPE operator that computes one node of type `N`."""

    engine = EngineId.SPE
    label = "SPE"
    node_type: type[N]
    is_incremental = False
    """Whether the operator is for the nodes that maintain their result incrementally, or for the others."""

    def supports(self, node: N) -> bool:
        """Return whether the operator has kernels for the types and functions that `node` uses."""
        return True

    @abstractmethod
    def estimate_data_work(self, stage: Stage, rates: StageRates) -> WorkUnits:
        """Return the work per second of the operator's algorithm, without the overhead of scheduling it."""

    def get_node(self, stage: Stage) -> N:
        """Return the node of `stage`, which this spec must match."""
        return cast(N, stage.node)

    def matches(self, stage: Stage) -> bool:
        """Return whether `stage.node` is a `node_type` with this spec's `is_incremental` that `supports`
        accepts.

        A table never matches, nor does a node that must wait for the end of its input.
        """
        node = stage.node
        if not isinstance(node, self.node_type) or node.is_incremental != self.is_incremental:
            return False
        is_blocking = node.is_table or (node.state_scope is StateScope.UNBOUNDED and not node.is_incremental)
        return not is_blocking and self.supports(node)

    def estimate_work(self, stage: Stage, rates: StageRates) -> WorkUnits:
        """Return `estimate_data_work` plus the scheduling overhead per run, batch and watermark."""
        if stage.is_source:
            category = "source"
        elif stage.state_scope is StateScope.STATELESS:
            category = "row"
        else:
            category = "state"
        edge_rates = (*rates.inputs.values(), rates.output)
        return {
            **self.estimate_data_work(stage, rates),
            f"spe.{category}.start": rates.run_rate,
            f"spe.{category}.batch": sum(edge.batch_rate for edge in edge_rates),
            "spe.column.batch": rates.output.batch_rate * len(stage.columns),
            "spe.mark.call": rates.output.watermark_rate,
        }

    def estimate_state(self, fragment: Fragment, sizes: Mapping[Stage, StageSize]) -> float:
        """Return the bytes of the stored input rows of `fragment`. Override this for other kinds of state."""
        return estimate_stored_input_bytes(fragment, sizes)


def estimate_stored_input_bytes(fragment: Fragment, sizes: Mapping[Stage, StageSize]) -> float:
    """Return the bytes of the input rows that `fragment` stores unaggregated, given its stages' `sizes`.

    This counts the tables of joins, whole streams for unbounded state, and otherwise the buffered rows.
    """
    total_bytes = 0.0
    for stage in fragment.stages:
        for edge in stage.edges:
            if edge in fragment.fused_edges:
                continue
            size = sizes[stage].inputs[edge]
            rates = sizes[stage].rates
            if edge.carried_node.is_table:
                if isinstance(stage.node, Join):
                    total_bytes += size.estimate_total_bytes(is_hashed=True)
            elif fragment.state_scope is StateScope.UNBOUNDED:
                total_bytes += size.estimate_total_bytes(is_hashed=stage.node.is_incremental)
            elif fragment.state_scope is not StateScope.STATELESS:
                retained_row_count = rates.key_count if stage.state_scope is StateScope.TIME_ORDERED else 0
                total_bytes += size.estimate_buffer_bytes(
                    rates.inputs[edge], get_buffer_span(fragment), retained_row_count
                )
    return total_bytes


def estimate_keyed_state_bytes(size: StageSize, entry_count: float) -> float:
    """Return the bytes of a hash table with `entry_count` entries of `size.row_bytes`, plus overhead."""
    return entry_count * _CAPACITY_FACTOR * (size.row_bytes + HASH_ENTRY_BYTES)


def are_hashable(keys: Iterable[Column]) -> bool:
    """Return whether the SPE's hash tables support the type of each of `keys`."""
    return all(key.type.is_key for key in keys)


def are_compilable(expressions: Iterable[Expression]) -> bool:
    """Return whether the SPE can evaluate all `expressions` without DuckDB."""
    return all(map(compile_expression, expressions))
