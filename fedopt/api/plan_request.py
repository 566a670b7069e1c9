"""The arguments of `optimize()`, kept so that a query can be planned again for other inputs."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from fedopt.catalog.catalog import Catalog
from fedopt.catalog.entries import RemoteInputResolver
from fedopt.connectors.inference_cache import InferenceCache
from fedopt.optimizer.options import PlannerOptions
from fedopt.sql.parameters import Parameters

if TYPE_CHECKING:
    from fedopt.cluster.deployment import ClusterOptions


@dataclass(frozen=True, kw_only=True)
class PlanRequest:
    sql: str
    params: Parameters | None
    inputs: Mapping[str, object] | None
    options: PlannerOptions
    database: object = None
    changes: bool = False
    kept_open: Collection[str] = ()
    """The bounded inputs to plan as unbounded, because another source will continue them."""
    cluster_options: ClusterOptions | None = None
    """None for a run in this process."""
    inference_cache: InferenceCache = field(default_factory=InferenceCache)
    """Shared with the requests that are derived from this one, so that no file is scanned twice."""

    def create_catalog(self, remote_resolver: RemoteInputResolver | None = None) -> Catalog:
        """Return a new catalog of `inputs` and `database`. `remote_resolver` finds the inputs at sites."""
        return Catalog(
            self.inputs,
            self.database,
            changes=self.changes,
            kept_open=self.kept_open,
            remote_resolver=remote_resolver,
            inference_cache=self.inference_cache,
        )
