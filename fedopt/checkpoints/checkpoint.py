"""The contents of a checkpoint: a run's plan and state at a time when no row was in flight."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fedopt.checkpoints.codec import CheckpointEncoder
from fedopt.common.stored_schema import stored_as
from fedopt.execution.batch import Batch
from fedopt.execution.snapshots import Snapshot
from fedopt.plan.nodes import LogicalPlan
from fedopt.plan.physical.fragments import Fragment
from fedopt.plan.physical.job_graph import select_upstream_fragments
from fedopt.plan.physical.stages import Edge
from fedopt.plan.time_domain import MIN_WATERMARK

_KEYS_EXCLUDED_FROM_PLAN_HASH = (
    "Column.name",
    "EventTime.name",
    "Query.wording",
    "Scan.checks_digest",
    "Scan.first_position",
    "Scan.is_followed",
    "Scan.is_refreshed",
    "Scan.is_stream",
    "Verbatim.outline",
    "Verbatim.reason",
)
"""Stored tags and keys of the fields that do not affect a query's results."""


class QueryFingerprint(NamedTuple):
    """Two hashes by which a resumed run recognizes a query. A match of either is enough."""

    text_hash: str
    """Hash of the SQL tokens. It is stable under other inferred types and other optimizer versions."""
    plan_hash: str
    """Hash of the logical plan. It is stable under other aliases and equivalent syntax."""

    @classmethod
    def from_plan(cls, query: LogicalPlan, *, changes: bool) -> QueryFingerprint:
        """Hash `query`, whose joins must not have been reordered, and the user's `changes` option."""
        encoder = CheckpointEncoder(_KEYS_EXCLUDED_FROM_PLAN_HASH)
        encoder.encode(query)
        context = query.context
        udf_signatures = sorted((udf.name, udf.parameters, udf.result) for udf in context.functions)
        text_hash = _hash_json([query.text_hash, changes, udf_signatures])
        plan_hash = _hash_json([encoder.objects, context.time_zone, context.macros, udf_signatures])
        return cls(text_hash, plan_hash)

    def matches(self, other: QueryFingerprint) -> bool:
        """Return whether `other` identifies the same query."""
        return self.text_hash == other.text_hash or self.plan_hash == other.plan_hash


def _hash_json(value: object) -> str:
    """Return the first 32 hex digits of the SHA-256 hash of `value` encoded as JSON."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


@stored_as(
    "Entry",
    fingerprint="identity",
    logical_plan="query",
    output_edge="outlet",
    draining_edge="retiring",
    switch_time="cut",
    buffered_results="held",
    sink_snapshots="outputs",
    committed_time="committed",
    suppressed_until="floor",
    is_finished="is_finished",
    final_source_snapshots="last_inputs",
    allows_sink_changes="outputs_may_change",
    directory_depth="nesting",
)
@dataclass(frozen=True)
class QueryCheckpoint:
    """The checkpointed progress and sink state of one query. Times are event times in microseconds."""

    fingerprint: QueryFingerprint
    logical_plan: LogicalPlan
    output_edge: Edge | None = None
    """The edge that carries the results with an emit time after `switch_time`. None once finished."""
    draining_edge: Edge | None = None
    """During a plan migration, the old plan's output edge, for emit times up to `switch_time`."""
    switch_time: int = MIN_WATERMARK
    buffered_results: Sequence[Batch] = ()
    """Results from `output_edge` that wait until `draining_edge` has delivered all of its results."""
    sink_snapshots: Mapping[str, Snapshot] = field(default_factory=dict)
    """The state of each exactly-once sink."""
    committed_time: int = MIN_WATERMARK
    """All results with an emit time up to this have been delivered."""
    suppressed_until: int = MIN_WATERMARK
    """Results with an emit time up to this are dropped, since the query before an upgrade delivered them."""
    is_finished: bool = False
    final_source_snapshots: Mapping[str, Snapshot] = field(default_factory=dict)
    """For a finished query, the last snapshot of each stream, by lower-case table name."""
    allows_sink_changes: bool = True
    """Whether a resumed run may use other sinks: before any row, after `keep_open`, or in an upgrade."""
    directory_depth: int = 0
    """Sink paths are relative to the directory this many levels above the checkpoint directory."""

    def has_same_progress(self, other: QueryCheckpoint) -> bool:
        """Return whether `other` is the same query, with the same results committed."""
        return (
            self.fingerprint.matches(other.fingerprint)
            and self.sink_snapshots == other.sink_snapshots
            and self.committed_time == other.committed_time
        )

    @property
    def output_edges(self) -> list[Edge]:
        """The edges that still carry results, the old plan's first."""
        return [edge for edge in (self.draining_edge, self.output_edge) if edge]


@dataclass(frozen=True)
class Checkpoint:
    """A run's physical plan and state. `queries` is keyed by query name, the others by fragment name."""

    fragments: Sequence[Fragment] = ()
    queries: Mapping[str, QueryCheckpoint] = field(default_factory=dict)
    source_histories: Mapping[str, Sequence[Snapshot]] = field(default_factory=dict)
    """The snapshots of each stream scan, oldest first. A query upgrade can rewind to the earlier ones."""
    operator_snapshots: dict[str, Snapshot] = field(default_factory=dict)
    watermarks: Mapping[str, int] = field(default_factory=dict)
    """The latest output watermark of each operator that has emitted one."""

    @property
    def is_empty(self) -> bool:
        """Whether no row has been read and no result delivered, so that any query may replace it."""
        has_read_rows = any(history[-1]["rows"] for history in self.source_histories.values())
        has_results = any(
            query.is_finished or query.committed_time > MIN_WATERMARK for query in self.queries.values()
        )
        return not (has_read_rows or self.watermarks or has_results)

    def select_queries(self, queries: Mapping[str, QueryCheckpoint]) -> Checkpoint:
        """Return a checkpoint of `queries`, with only the fragments and state that they depend on."""
        output_edges = [edge for query in queries.values() for edge in query.output_edges]
        fragments = select_upstream_fragments(self.fragments, output_edges)
        names = [fragment.name for fragment in fragments]
        return Checkpoint(
            fragments,
            queries,
            _select_keys(self.source_histories, names),
            _select_keys(self.operator_snapshots, names),
            _select_keys(self.watermarks, names),
        )


def _select_keys[T](mapping: Mapping[str, T], keys: Sequence[str]) -> dict[str, T]:
    """Return the entries of `mapping` for `keys`, skipping missing keys."""
    return {key: mapping[key] for key in keys if key in mapping}
