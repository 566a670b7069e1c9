"""Upgrades the contents of a checkpoint from earlier format versions.

Format 3 differs from format 2 only in added fields with defaults and in source positions, which each source
migrates. Operator state has its own versions: see `Stateful.migrate_snapshot`.
"""

from typing import Any

from fedopt.plan.nodes import Scan
from fedopt.plan.physical.fragments import Fragment
from fedopt.plan.physical.job_graph import SINGLE_QUERY_NAME

_QUERY_KEYS_IN_FORMAT_1 = ("outputs", "committed", "floor", "is_finished", "outputs_may_change")


def migrate_format_1(plan: list[Any], state: dict[str, Any]) -> tuple[list[Fragment], dict[str, Any]]:
    """Return the fragments and the format 2 state for the decoded `plan` and `state` of format 1.

    Format 1 has a single query, and keys the source snapshots by lower-case table name.
    """
    fingerprint, logical_plan, fragments = plan
    query = {key: state.pop(key) for key in _QUERY_KEYS_IN_FORMAT_1}
    query["identity"] = fingerprint
    query["query"] = logical_plan
    if query["is_finished"]:
        query["last_inputs"] = {table: history[-1] for table, history in state["inputs"].items()}
    else:
        query["outlet"] = fragments[-1].root.output_edge

    fragment_names = {}
    for fragment in fragments:
        if isinstance(fragment.root.node, Scan):
            fragment_names[fragment.root.node.source.lower()] = fragment.name
    inputs = {fragment_names[table]: history for table, history in state["inputs"].items()}
    return fragments, state | {"inputs": inputs, "queries": {SINGLE_QUERY_NAME: query}}
