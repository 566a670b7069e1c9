"""Finds the results that a plan cannot compute completely if it starts in the middle of its streams."""

from collections.abc import Iterable, Mapping

import numpy as np

from fedopt.plan.nodes import Node, Scan, Window, ZonedWindow, walk_post_order
from fedopt.plan.time_domain import MIN_WATERMARK


def find_incomplete_windows(roots: Iterable[Node], max_missed_times: Mapping[Scan, int]) -> dict[Node, int]:
    """Return for each node below `roots` the latest emit time whose rows could depend on a missed row.

    `max_missed_times` bounds the event times of the rows that each scan has missed. A node that has missed
    nothing gets `MIN_WATERMARK`.
    """
    incomplete_until: dict[Node, int] = {}
    for root in roots:
        for node in walk_post_order(root):
            if node in incomplete_until:
                continue
            emit_times = []
            if isinstance(node, Scan) and max_missed_times.get(node, MIN_WATERMARK) > MIN_WATERMARK:
                emit_times.append(max_missed_times[node] + 1)
            for input_index, child in enumerate(node.inputs):
                if incomplete_until[child] > MIN_WATERMARK:
                    emit_times.append(_get_last_affected_time(node, input_index, incomplete_until[child]))
            incomplete_until[node] = max(emit_times, default=MIN_WATERMARK)
    return incomplete_until


def _get_last_affected_time(node: Node, input_index: int, emit_time: int) -> int:
    """Return the latest emit time of an output row of `node` that an input row can affect.

    The input row is on the input at `input_index`, and its emit time is at most `emit_time`.
    """
    offsets = node.inputs[input_index].time_attributes.offsets
    match node:
        case Window() if node.is_on_edge:
            return node.windows.get_last_end(emit_time + offsets.get(node.time, 0))
        case ZonedWindow() if not node.emits_retractions:
            event_time = emit_time + offsets.get(node.time, 0)
            starts, ends = node.zoned_windows.list_windows_near(np.array([event_time]))
            return int(ends[starts <= event_time].max(initial=emit_time))
    return emit_time + node.lookbacks[input_index].micros
