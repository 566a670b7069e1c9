"""Rejects the plans that could never emit a row, or could not be correct, on unbounded input."""

from collections.abc import Collection, Sequence

from fedopt.errors import UnsupportedError
from fedopt.plan.expressions import Expression, collect_columns
from fedopt.plan.nodes import (
    Limit,
    LogicalPlan,
    Scan,
    Sort,
    TableToStream,
    Window,
    ZonedWindow,
    collect_scans,
)
from fedopt.plan.physical.stages import Stage


def validate_streaming_plan(
    plan: LogicalPlan, stages: Sequence[Stage], unbounded_sources: Collection[str], *, as_live: bool = False
) -> None:
    """Raise `UnsupportedError` unless `plan` can run although the `unbounded_sources` never end.

    With no `stages`, only the scans are checked. With `as_live`, bounded streams need watermarks too.
    """
    scans = collect_scans(plan.root)
    has_declared_watermark = any(scan.watermark for scan in scans)
    for scan in scans:
        if scan.is_refreshed and scan.is_stream and unbounded_sources:
            raise UnsupportedError(f"{scan.source} is read as a stream, and only a table can have refresh.")
        if scan.has_processing_time and len(scan.event_times) > 1:
            raise UnsupportedError(
                f"The query waits on both event time and processing time of {scan.source}."
            )
        # In a backtest, a file that is only joined in time order needs no watermark of its own.
        is_only_joined = has_declared_watermark and all(
            time.is_optional for time in scan.event_times.values()
        )
        if scan.source in unbounded_sources or (as_live and not is_only_joined):
            _validate_watermarks(scan)
    _validate_stages(stages, unbounded_sources)


def _validate_stages(stages: Sequence[Stage], unbounded_sources: Collection[str]) -> None:
    """Raise `UnsupportedError` if one of `stages`, which are in topological order, cannot run continuously.

    This rejects a full sort or a window without a watermark downstream of `unbounded_sources`, and a
    refreshed table in a stage that is incremental, emits retractions or converts the table to a stream.
    """
    upstream_sources: dict[Stage, str] = {}  # For each stage with unbounded output, a source that causes it.
    for stage in stages:
        node = stage.node
        if stage.reads_refreshed_table and (
            node.emits_retractions or node.is_incremental or isinstance(node, TableToStream)
        ):
            raise UnsupportedError(
                "A table with refresh can only be looked up by rows that are never retracted. Join it to the"
                " stream before any aggregate without windows, or leave refresh out."
            )
        if isinstance(node, Scan) and node.source in unbounded_sources:
            upstream_sources[stage] = node.source
        for edge in stage.stream_edges:
            source = upstream_sources.get(edge.producer)
            if source is None:
                continue
            if isinstance(node, Sort) and node.is_incremental:
                raise UnsupportedError(
                    f"{source} is live, so its rows cannot all be sorted. Start ORDER BY with window_end, add"
                    " a LIMIT, or leave it out."
                )
            window = node if isinstance(node, ZonedWindow) else edge.window
            if window:
                _validate_window(window, source)
            if not isinstance(node, Limit) or node.count is None:
                upstream_sources.setdefault(stage, source)


def _validate_window(window: Window | ZonedWindow, source: str) -> None:
    """Raise `UnsupportedError` if `window` is append-only and no watermark applies to its time column.

    `source` is the unbounded input that the message names.
    """
    if not window.emits_retractions and window.input.time_attributes.get_min_offset(window.time) is None:
        raise UnsupportedError(
            f"{source} is live, and no watermark applies to the window's time column {window.time.name}."
            " Use the WATERMARK's column, or window_time or window_end of an earlier window."
        )


def _validate_watermarks(scan: Scan) -> None:
    """Raise `UnsupportedError` unless each event time of `scan` has a declared delay."""
    for time in scan.event_times.values():
        if time.delay is not None:
            continue
        if scan.watermark:
            declared_columns = _format_column_names(scan.watermark[0])
            used_columns = _format_column_names(time.value)
            raise UnsupportedError(
                f"{scan.source} is live, and its WATERMARK (from {declared_columns}) is not"
                f" on the time that the query waits on, {time.name} (from {used_columns})."
                " Compute that time in CREATE TABLE, and declare the WATERMARK for it."
            )
        raise UnsupportedError(
            f"{scan.source} is live, so the query needs to know how late a row may be. Declare it:\n"
            f"  CREATE TABLE {scan.source} (WATERMARK FOR {time.name} AS {time.name} - INTERVAL '5' SECOND);"
        )


def _format_column_names(expression: Expression) -> str:
    """Return the names of the columns that `expression` reads, separated by commas."""
    return ", ".join(column.name for column in collect_columns(expression))
