"""The traversals of fragments."""

import sys

from fedopt.plan.physical.fragments import EngineId, Fragment
from fedopt.plan.physical.job_graph import collect_upstream_fragments, select_upstream_fragments
from fedopt.plan.physical.stages import Edge, Stage


def create_stage(name, *producers):
    """Return a stage without a node or columns, which the traversals do not read."""
    return Stage(name, None, tuple(Edge(producer, {}, None, None, ()) for producer in producers), ())


def create_chain(length):
    stages = [create_stage("0")]
    for index in range(1, length):
        stages.append(create_stage(str(index), stages[-1]))
    return stages


def list_names(items):
    return [item.name for item in items]


def test_upstream_fragments_come_once_and_after_their_inputs():
    scan = create_stage("scan")
    left = create_stage("left", scan)
    right = create_stage("right", scan)
    join = create_stage("join", left, right)
    fragments = {stage: Fragment(EngineId.SPE, stage) for stage in (scan, right, left, join)}
    upstream = collect_upstream_fragments([join.output_edge, left.output_edge], fragments.get)
    assert list_names(upstream) == ["scan", "left", "right", "join"]
    assert list_names(select_upstream_fragments(list(fragments.values()), [join.output_edge])) == [
        "scan",
        "right",
        "left",
        "join",
    ]
    assert list_names(select_upstream_fragments(list(fragments.values()), [left.output_edge])) == [
        "scan",
        "left",
    ]


def test_traversal_skips_fused_stages_and_ends_at_a_missing_fragment():
    stages = create_chain(4)
    fragments = [
        Fragment(EngineId.SPE, stages[1]),
        Fragment(EngineId.DB, stages[3], frozenset(stages[3].edges)),
    ]
    assert select_upstream_fragments(fragments, [stages[3].output_edge]) == fragments


def test_traversals_are_not_limited_by_the_recursion_depth():
    stages = create_chain(2 * sys.getrecursionlimit())
    fused_edges = frozenset(edge for stage in stages for edge in stage.edges)
    assert list(Fragment(EngineId.DB, stages[-1], fused_edges).stages) == stages
    fragments = [Fragment(EngineId.SPE, stage) for stage in stages]
    assert select_upstream_fragments(fragments, [stages[-1].output_edge]) == fragments
