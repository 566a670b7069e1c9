"""Traversing and transforming a plan that is a DAG."""

import sys
from dataclasses import replace

from fedopt.plan.nodes import Gather, Limit, Node, count_consumers, transform_up, walk_post_order

LEAF = Node(())
SHARED = Limit((LEAF,), 9, 0)
LEFT = Limit((SHARED,), 1, 0)
RIGHT = Limit((SHARED,), 2, 0)
DIAMOND = Gather((LEFT, RIGHT))


def test_post_order_has_a_shared_node_once():
    assert walk_post_order(DIAMOND) == [LEAF, SHARED, LEFT, RIGHT, DIAMOND]


def test_consumers_are_counted_per_edge():
    assert count_consumers(DIAMOND) == {LEAF: 1, SHARED: 2, LEFT: 1, RIGHT: 1}


def test_transform_receives_each_node_over_new_inputs_with_its_original():
    nodes_by_original = {}

    def record_and_replace(node, original):
        nodes_by_original[original] = node
        return replace(node, count=0) if original is SHARED else node

    root = transform_up(DIAMOND, record_and_replace)
    assert list(nodes_by_original) == [LEAF, SHARED, LEFT, RIGHT, DIAMOND]
    assert nodes_by_original[LEFT].input.count == 0
    assert root.inputs[0].input is root.inputs[1].input
    assert SHARED.count == 9


def test_identity_transform_returns_the_same_nodes():
    assert transform_up(DIAMOND, lambda node, _: node) is DIAMOND


def test_plan_may_be_deeper_than_the_recursion_limit():
    depth = sys.getrecursionlimit() + 100
    root = LEAF
    for _ in range(depth):
        root = Limit((root,), 1, 0)
    assert len(walk_post_order(transform_up(root, lambda node, _: replace(node)))) == depth + 1
