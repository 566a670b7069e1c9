"""Gives window aggregates over the same rows and keys equal slices, so that they can share the slice step."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import replace

from fedopt.optimizer.rules.slice_windows import slice_aggregate
from fedopt.plan.event_time import StateScope, WindowSpec
from fedopt.plan.nodes import Aggregate, Node, Window, transform_up, walk_post_order

type SliceStrategy = Callable[[WindowSpec, Collection[WindowSpec]], WindowSpec]
"""Chooses an aggregate's slices, given its tumbling windows and those of all that it could share with."""


def choose_shortest_slices(windows: WindowSpec, candidates: Collection[WindowSpec]) -> WindowSpec:
    """Return the slices from which to compute `windows`: the shortest of `candidates` that divides it.

    `candidates` are the tumbling windows that could share slices, and at least one must divide both the size
    of `windows` and the difference of their offsets. For 5 min, 1 min qualifies, but not 90 s.
    """
    divisors = [
        candidate
        for candidate in candidates
        if windows.size % candidate.size == 0 and (windows.offset - candidate.offset) % candidate.size == 0
    ]
    return min(divisors, key=lambda divisor: (divisor.size, divisor.offset)).slices


def choose_common_divisor(windows: WindowSpec, candidates: Collection[WindowSpec]) -> WindowSpec:
    """Return the longest slices that divide all `candidates`: 30 s for 1 min and 90 s."""
    sizes = [candidate.size for candidate in candidates]
    offset_differences = [windows.offset - candidate.offset for candidate in candidates]
    length = math.gcd(*sizes, *offset_differences)
    return WindowSpec(length, length, windows.offset % length)


def choose_common_slices(root: Node, strategy: SliceStrategy) -> dict[Node, WindowSpec]:
    """Return the slices that `strategy` chooses for the tumbling window aggregates under `root`.

    An aggregate is included only if another one with the same input, time and keys gets the same slices.
    """
    groups: dict[Hashable, dict[Aggregate, WindowSpec]] = defaultdict(dict)
    for node in walk_post_order(root):
        if not isinstance(node, Aggregate) or node.state_scope is not StateScope.WINDOW:
            continue
        window = node.input
        if isinstance(window, Window) and window.windows.is_tumbling and _can_reslice(node, window.windows):
            groups[window.input, window.time, frozenset(node.non_window_keys)][node] = window.windows
    common_slices: dict[Node, WindowSpec] = {}
    for group in groups.values():
        candidates = set(group.values())
        choices = {aggregate: strategy(windows, candidates) for aggregate, windows in group.items()}
        choice_counts = Counter(choices.values())
        common_slices |= {
            aggregate: slices for aggregate, slices in choices.items() if choice_counts[slices] > 1
        }
    return common_slices


def reslice_aggregates(root: Node, slices: Mapping[Node, WindowSpec]) -> Node:
    """Compute each aggregate in `slices` from the slices given for it.

    Before                                After
      Aggregate                             Aggregate: combine
        Window: tumble 5 min                  Window: tumble 5 min
                                                Aggregate: slice
                                                  Window: tumble 1 min
    """

    def reslice_node(node: Node, original: Node) -> Node:
        if original not in slices:
            return node
        assert isinstance(node, Aggregate)
        assert isinstance(node.input, Window)
        if node.role == "slice":
            return node.with_inputs(replace(node.input, windows=slices[original]))
        return slice_aggregate(node, slices[original])

    return transform_up(root, reslice_node)


def _can_reslice(node: Aggregate, windows: WindowSpec) -> bool:
    """Return whether `node` is a slice aggregate, or is unsliced and can be decomposed over `windows`."""
    return node.role == "slice" or (node.role == "aggregate" and slice_aggregate(node, windows) is not node)
