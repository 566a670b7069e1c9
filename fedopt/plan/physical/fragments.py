"""Fragments: the groups of stages that each run as one physical operator."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property

from fedopt.common.duckdb_connection import DEFAULT_CONTEXT, SessionContext
from fedopt.common.stored_schema import stored_as
from fedopt.plan.event_time import StateScope
from fedopt.plan.nodes import Scan
from fedopt.plan.physical.stages import Edge, Stage


@stored_as("Engine", SPE="SPE", DB="DB")
class EngineId(StrEnum):
    """Identifies an engine in plans, placement hints and cost profiles."""

    SPE = "spe"
    DB = "db"


@stored_as(
    "Fragment",
    engine="engine",
    root="top",
    fused_edges="fused",
    is_ordered="ordered",
    context="environment",
    operator_tag="routing",
    site="site",
)
@dataclass(frozen=True, eq=False)
class Fragment:
    """One physical operator: the stage `root`, and every stage that it reaches through `fused_edges`."""

    engine: EngineId
    root: Stage
    fused_edges: frozenset[Edge] = frozenset()
    """It may also contain edges of other fragments."""
    is_ordered: bool = False
    """Whether the rows reach the user in the order in which they leave this fragment."""
    context: SessionContext = DEFAULT_CONTEXT
    operator_tag: str = ""
    """The tag of the `OperatorSpec` that runs it. It is empty for the engine's default operator."""
    site: str = ""
    """Where it runs on a cluster. It is empty for a table, which is loaded wherever it is needed."""

    @cached_property
    def stages(self) -> tuple[Stage, ...]:
        """The stages in post-order. A stage that is copied into two consumers appears twice."""
        reversed_stages = []
        pending = [self.root]  # A fragment can be deeper than the recursion limit.
        while pending:
            stage = pending.pop()
            reversed_stages.append(stage)
            pending.extend(edge.producer for edge in stage.edges if edge in self.fused_edges)
        return tuple(reversed(reversed_stages))

    @property
    def inputs(self) -> list[Edge]:
        """The edges that come from other fragments."""
        return [edge for stage in self.stages for edge in stage.edges if edge not in self.fused_edges]

    @property
    def state_scope(self) -> StateScope:
        """The widest state scope among its stages."""
        return max(stage.state_scope for stage in self.stages)

    @property
    def name(self) -> str:
        """The name of the `root` stage."""
        return self.root.name


def collect_stream_scans(fragments: Iterable[Fragment]) -> dict[str, Scan]:
    """Return the scans of streams among `fragments`, by fragment name."""
    scans = {}
    for fragment in fragments:
        node = fragment.root.node
        if isinstance(node, Scan) and node.is_stream:
            scans[fragment.name] = node
    return scans
