"""Upgrades a checkpoint to a changed query, by rewinding its sources far enough to refill open windows."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from fedopt.checkpoints.checkpoint import Checkpoint, QueryCheckpoint
from fedopt.errors import CheckpointError
from fedopt.execution.snapshots import Snapshot
from fedopt.plan.event_time import StateScope
from fedopt.plan.expressions import Column, to_sql
from fedopt.plan.nodes import (
    Limit,
    LogicalPlan,
    Node,
    Scan,
    TableToStream,
    walk_post_order,
)
from fedopt.plan.physical.fragments import Fragment, collect_stream_scans
from fedopt.plan.time_domain import MIN_WATERMARK

_MAX_HISTORY_LENGTH = 32
_START_OVER_ADVICE = "Start over with a new checkpoint directory."

type SourceHistories = Mapping[str, Sequence[Snapshot]]
"""The snapshots of each stream scan, oldest first, by fragment name."""


def append_to_history(history: Sequence[Snapshot], snapshot: Snapshot) -> list[Snapshot]:
    """Return `history` with `snapshot` appended, thinned to `_MAX_HISTORY_LENGTH` snapshots.

    Recent snapshots stay denser than old ones, and the first is always kept. `snapshot` replaces the last one
    if their row counts are equal.
    """
    snapshots = list(history)
    if len(snapshots) > 1 and snapshots[-1]["rows"] == snapshot["rows"]:
        snapshots.pop()
    snapshots.append(snapshot)
    row_counts = [entry["rows"] for entry in snapshots]

    def compute_relative_gap(index: int) -> float:
        """Return the gap that removing a snapshot would leave, relative to that snapshot's age in rows."""
        gap: int = row_counts[index + 1] - row_counts[index - 1]
        age: int = row_counts[-1] - row_counts[index] + 1
        return gap / age

    if len(snapshots) > _MAX_HISTORY_LENGTH:
        del snapshots[min(range(1, len(snapshots) - 1), key=compute_relative_gap)]
    return snapshots


def find_emit_time_column(query: LogicalPlan) -> Column | None:
    """Return the result column of `query` from which each row's emit time is derived.

    That is the time attribute with the largest offset. Return None if `query` is stateless or has no time
    attribute in its result.
    """
    if _is_stateless(query):
        return None
    offsets = query.root.time_attributes.offsets
    candidates = [column for column in query.required_columns if column in offsets]
    return max(candidates, key=lambda column: offsets[column], default=None)


def upgrade_query(
    stored: Checkpoint, new: QueryCheckpoint, fragments: Sequence[Fragment]
) -> tuple[QueryCheckpoint, SourceHistories]:
    """Return the record and the source snapshots from which `new` replaces the only query of `stored`.

    `fragments` are the physical plan of `new`. Unless both queries are stateless, the sources are rewound to
    refill the open windows, and results that were already delivered are suppressed. Raises `CheckpointError`
    if event time cannot separate the results, or a source cannot be rewound.
    """
    [old] = stored.queries.values()
    new = replace(new, sink_snapshots=old.sink_snapshots)
    lookback = _compute_lookback(new.logical_plan.root)
    is_stateless = _is_stateless(old.logical_plan) and _is_stateless(new.logical_plan)
    if not is_stateless and not (
        find_emit_time_column(old.logical_plan) and find_emit_time_column(new.logical_plan) and lookback >= 0
    ):
        raise CheckpointError(
            "A rebuild separates new results from delivered ones by event time. Both queries must therefore"
            " have windows or select their event time, and neither may be an updating query or have a LIMIT."
            f" {_START_OVER_ADVICE}"
        )
    old_scans = collect_stream_scans(stored.fragments)
    old_fragment_names = {scan.source.lower(): name for name, scan in old_scans.items()}
    histories = {}
    for name, scan in collect_stream_scans(fragments).items():
        old_name = old_fragment_names.get(scan.source.lower())
        if old_name is None:
            continue
        history = stored.source_histories[old_name]
        if is_stateless:
            histories[name] = history
        elif _get_event_time_sql(old_scans[old_name]) == _get_event_time_sql(scan):
            histories[name] = _rewind_history(scan, history, old.committed_time - lookback)
        else:
            histories[name] = _rewind_history(scan, history, MIN_WATERMARK)
    if not is_stateless:
        new = replace(new, committed_time=old.committed_time, suppressed_until=old.committed_time)
    return new, histories


def _rewind_history(scan: Scan, history: Sequence[Snapshot], min_time: float) -> list[Snapshot]:
    """Truncate `history` at its last snapshot whose rows all have event times before `min_time`.

    Without such a snapshot, only the first is kept. The watermark of the last returned snapshot is reset.
    Raises `CheckpointError` if the source of `scan` cannot read the later rows again.
    """
    index = 0
    for candidate_index, candidate in enumerate(history):
        if candidate["greatest"] < min_time:
            index = candidate_index
    target = history[index]
    latest = history[-1]
    has_position = latest["position"] is not None
    if has_position and target["takeovers"] == latest["takeovers"]:
        position = {**target["position"], "rewound_from": latest["position"]}
        return [*history[:index], {**target, "mark": MIN_WATERMARK, "position": position}]
    if target["rows"] < latest["rows"]:
        reason = "came from an earlier source" if has_position else "cannot be read again"
        raise CheckpointError(
            f"The open windows have rows of {scan.source} that {reason}. {_START_OVER_ADVICE}"
        )
    return [*history[:index], {**latest, "mark": MIN_WATERMARK}]


def _get_event_time_sql(scan: Scan) -> set[str]:
    """Return the SQL of each event-time expression of `scan`."""
    return {to_sql(time.value) for time in scan.event_times.values()}


def _is_stateless(query: LogicalPlan) -> bool:
    """Return whether no stream node of `query` has state, or is a `Limit` or `TableToStream`."""
    nodes = (node for node in walk_post_order(query.root) if not node.is_table)
    return all(
        node.state_scope is StateScope.STATELESS and not isinstance(node, Limit | TableToStream)
        for node in nodes
    )


def _compute_lookback(root: Node) -> float:
    """Return the maximum microseconds by which a source row precedes the emit time of its results.

    The value is infinite if a result of `root` can depend on rows of any age, and NaN if event time does not
    determine those rows.
    """
    lookbacks: dict[Node, float] = {}
    for node in walk_post_order(root):
        input_lookbacks = [lookbacks[child] for child in node.inputs]
        depends_on_all_rows = node.state_scope is StateScope.UNBOUNDED or isinstance(node, Limit)
        if node.is_table:
            lookbacks[node] = 0
        elif depends_on_all_rows or any(map(math.isnan, input_lookbacks)):
            lookbacks[node] = math.nan
        else:
            delays = [lookback.micros if lookback.is_bounded else math.inf for lookback in node.lookbacks]
            # A time column can lie after the emit time, and a raw row is emitted 1 us after its time.
            max_offset = max([0, *node.time_attributes.offsets.values()])
            lookbacks[node] = max([0, *delays]) + max_offset + max(input_lookbacks, default=1)
    return lookbacks[root]
