"""The properties of a fragment that follow from the stages downstream of it."""

from collections.abc import Sequence

from fedopt.common.duckdb_connection import SessionContext
from fedopt.plan.event_time import StateScope
from fedopt.plan.nodes import MultiQueryRoot
from fedopt.plan.physical.stages import Stage


def find_ordered_stages(stages: Sequence[Stage]) -> set[Stage]:
    """Return the `stages` whose rows reach the last one through stateless stages alone, and so in order."""
    ordered_stages = {stages[-1]}
    for stage in reversed(stages):
        if stage in ordered_stages and stage.state_scope is StateScope.STATELESS:
            ordered_stages.update(edge.producer for edge in stage.stream_edges)
    return ordered_stages


def assign_contexts(stages: Sequence[Stage], root_context: SessionContext) -> dict[Stage, SessionContext]:
    """Return for each of `stages`, which are in post-order, the session context of a query that uses it."""
    contexts = {stages[-1]: root_context}
    for stage in reversed(stages):
        node = stage.node
        for index, edge in enumerate(stage.edges):
            contexts[edge.producer] = (
                node.contexts[index] if isinstance(node, MultiQueryRoot) else contexts[stage]
            )
    return contexts
