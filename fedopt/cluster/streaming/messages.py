"""The data that the coordinator of a continuous query exchanges with its sites."""

import copy
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from fedopt.checkpoints.checkpoint import Checkpoint
from fedopt.cluster.remote_source import SourceDescriptor
from fedopt.cluster.serialization import SerializedPlan, StateSerializer
from fedopt.runtime.execution_config import ExecutionConfig
from fedopt.runtime.graph_change import RunningFragment
from fedopt.runtime.metrics.stats import InputStats, OperatorStats


class FragmentMetrics(NamedTuple):
    operator: OperatorStats
    inputs: Mapping[str, InputStats]

    def copy_to(self, running: RunningFragment) -> None:
        """Overwrite the metrics of `running`, which represents the same fragment in this process."""
        running.stats.copy_from(self.operator)
        for name, stats in self.inputs.items():
            running.input_stats[name].copy_from(stats)


@dataclass(frozen=True)
class ClusterSnapshot:
    """The serialized state of one or all sites while no message was in flight. Keys are fragment names."""

    inputs: Mapping[str, bytes] = field(default_factory=dict)
    operators: Mapping[str, bytes] = field(default_factory=dict)
    watermarks: Mapping[str, int] = field(default_factory=dict)
    metrics: Mapping[str, FragmentMetrics] = field(default_factory=dict)

    @classmethod
    def from_checkpoint(
        cls, checkpoint: Checkpoint, serializer: StateSerializer, metrics: Mapping[str, FragmentMetrics]
    ) -> ClusterSnapshot:
        """Serialize the operator state and latest source snapshots of `checkpoint`. Copies `metrics`."""
        return cls(
            {
                name: serializer.serialize(history[-1])
                for name, history in checkpoint.source_histories.items()
            },
            {
                name: serializer.serialize(snapshot)
                for name, snapshot in checkpoint.operator_snapshots.items()
            },
            dict(checkpoint.watermarks),
            copy.deepcopy(metrics),
        )

    @classmethod
    def merge(cls, site_snapshots: Collection[ClusterSnapshot]) -> ClusterSnapshot:
        """Return the snapshot of the whole query: the union of the entries of `site_snapshots`."""
        return cls(
            _merge_mappings(snapshot.inputs for snapshot in site_snapshots),
            _merge_mappings(snapshot.operators for snapshot in site_snapshots),
            _merge_mappings(snapshot.watermarks for snapshot in site_snapshots),
            _merge_mappings(snapshot.metrics for snapshot in site_snapshots),
        )

    def to_checkpoint(self, serializer: StateSerializer) -> Checkpoint:
        """Deserialize the state into a checkpoint with no plan and one snapshot for each source."""
        return Checkpoint(
            source_histories={name: [serializer.deserialize(data)] for name, data in self.inputs.items()},
            operator_snapshots={name: serializer.deserialize(data) for name, data in self.operators.items()},
            watermarks=self.watermarks,
        )

    def select_fragments(self, names: Collection[str]) -> ClusterSnapshot:
        """Return the state of the fragments `names`, and all watermarks, since inputs need them too."""

        def select_entries[T](entries: Mapping[str, T]) -> dict[str, T]:
            return {name: entry for name, entry in entries.items() if name in names}

        return ClusterSnapshot(
            select_entries(self.inputs),
            select_entries(self.operators),
            self.watermarks,
            select_entries(self.metrics),
        )


@dataclass(frozen=True, kw_only=True)
class DeploymentDescriptor:
    """Everything that one site needs to run its fragments of a query."""

    site: str
    plan: SerializedPlan
    """The fragments of all sites, and the output edge."""
    config: ExecutionConfig
    rate_limits: Mapping[str, float]
    source_descriptors: Mapping[str, SourceDescriptor]
    snapshot: ClusterSnapshot


class WorkerStatus(NamedTuple):
    """A site's reply to the coordinator's heartbeat."""

    is_idle: bool
    """Whether the site's own sources are paused or exhausted, and no operator has work."""
    is_exhausted: bool
    sent_counts: Mapping[int, int]
    """The number of messages sent so far, by channel index."""
    received_counts: Mapping[int, int]
    metrics: Mapping[str, FragmentMetrics]
    error: BaseException | None


def _merge_mappings[T](mappings: Iterable[Mapping[str, T]]) -> dict[str, T]:
    """Return the union of `mappings`. For a repeated key, the last value is kept."""
    merged: dict[str, T] = {}
    for mapping in mappings:
        merged.update(mapping)
    return merged
