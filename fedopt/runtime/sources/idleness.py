"""The watermark that an idle input adopts from the other inputs of its queries."""

from collections.abc import Iterable, Sequence

from fedopt.execution.timestamps import get_processing_time
from fedopt.plan.time_domain import MAX_WATERMARK, MIN_WATERMARK
from fedopt.runtime.sources.watermark_assigner import WatermarkAssigner


def compute_peer_watermark(
    idle_assigner: WatermarkAssigner, all_assigners: Iterable[WatermarkAssigner]
) -> int:
    """Return the watermark that `idle_assigner` needs to block none of its queries, or `MIN_WATERMARK`.

    That is the maximum, over its queries, of the combined watermark of the query's other event-time inputs in
    `all_assigners`.
    """
    source_name = idle_assigner.scan.source.lower()
    peers = [
        peer for peer in all_assigners if peer.scan.event_times and peer.scan.source.lower() != source_name
    ]
    watermark = MIN_WATERMARK
    for query_name in idle_assigner.query_scans:
        query_peers = [peer for peer in peers if query_name in peer.query_scans]
        watermark = max(watermark, _combine_watermarks(query_peers))
    return watermark


def _combine_watermarks(assigners: Sequence[WatermarkAssigner]) -> int:
    """Return the minimum watermark of the `assigners` that are neither idle nor ended.

    If there is none, return the maximum among those that can have late rows, or `MIN_WATERMARK`.
    """
    active_assigners = [
        assigner for assigner in assigners if not assigner.is_idle and assigner.watermark < MAX_WATERMARK
    ]
    if active_assigners:
        return min(map(_get_watermark, active_assigners))
    return max(
        (_get_watermark(assigner) for assigner in assigners if assigner.can_be_late), default=MIN_WATERMARK
    )


def _get_watermark(assigner: WatermarkAssigner) -> int:
    """Return the unrounded watermark of `assigner`, or an exact one capped at the processing time."""
    if assigner.can_be_late:
        # The emitted watermark is rounded down to this input's windows, which the idle input need not share.
        return MIN_WATERMARK if assigner.stats.watermark is None else assigner.stats.watermark
    # A file may hold future dates. Adopting those would make all rows of the idle input late.
    return min(assigner.watermark, get_processing_time())
