"""The stack frames that recursion over a plan needs, which can exceed Python's default recursion limit.

A chain of CTEs gives a deep plan, and a condition that is pushed through one gives a deep expression.
"""

import contextlib
from collections.abc import Iterable, Iterator

from fedopt.common.recursion import increase_recursion_limit, restore_recursion_limit
from fedopt.plan.expressions import Expression, count_nodes
from fedopt.plan.nodes import BaseJoin, Filter, Node, Project, Scan, walk_post_order

DEFAULT_RECURSION_LIMIT = 1_000
_FRAMES_PER_PLAN_NODE = 16
_FRAMES_PER_EXPRESSION_NODE = 4


def estimate_stack_frames(root: Node) -> int:
    """Return a recursion limit that suffices to optimize, explain and run the plan at `root`."""
    nodes = walk_post_order(root)
    max_expression_size = 0
    for node in nodes:
        for expression in _get_expressions(node):
            max_expression_size = max(max_expression_size, count_nodes(expression))
    return _FRAMES_PER_PLAN_NODE * len(nodes) + _FRAMES_PER_EXPRESSION_NODE * max_expression_size


@contextlib.contextmanager
def reserve_stack_frames(frame_count: int) -> Iterator[None]:
    """Allow at least `frame_count` stack frames in every thread, until the context exits."""
    with restore_recursion_limit():
        increase_recursion_limit(frame_count)
        yield


def _get_expressions(node: Node) -> Iterable[Expression]:
    """Return the expressions of `node` that can be deep. Any other node has only columns as operands."""
    match node:
        case Filter() | BaseJoin():
            return node.conditions
        case Project():
            return node.computed.values()
        case Scan():
            times = node.event_times.values()
            return [*(time.value for time in times), *(time.guard for time in times if time.guard)]
    return ()
