"""The options that say on which sites or workers a query runs."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from fedopt.cluster.dask_cluster import DaskCluster
from fedopt.cluster.remote_source import SourceDescriptor
from fedopt.cluster.topology import SitesArgument, Topology, read_topology
from fedopt.costs.network import Network
from fedopt.errors import OptionError, suggest_name
from fedopt.optimizer.options import PlannerOptions

SITINGS = ("auto", "placement", "blind", "bytes", "central")


class ClusterResources(NamedTuple):
    """The sites that a query is planned for."""

    network: Network
    options: PlannerOptions
    """With `workers` set to the cores of one site."""


@dataclass(frozen=True)
class ClusterOptions:
    """The validated arguments `sites`, `cluster` and `siting` of `fedopt.optimize()`."""

    topology: Topology | None
    """None if each worker of `cluster` is a site."""
    cluster: DaskCluster
    siting: str

    @contextlib.contextmanager
    def discover_resources(self, options: PlannerOptions) -> Iterator[ClusterResources]:
        """Yield the network to plan for, and `options` with the smallest thread count of the workers.

        A worker count that the user has fixed is kept. The user's cluster stays connected during the block.
        An in-process cluster is not started, and leaves `options` unchanged.
        """
        if self.topology and self.cluster.is_local:
            yield ClusterResources(self.topology.network, options)
            return
        with self.cluster.connect():
            network = self.topology.network if self.topology else Network(self.cluster.list_worker_sites())
            addresses = self.cluster.prepare_workers(network.sites)
            if not options.has_fixed_workers:
                workers = self.cluster.list_workers()
                thread_count = min(workers[address]["nthreads"] for address in addresses.values())
                options = replace(options, batch_config=replace(options.batch_config, workers=thread_count))
            yield ClusterResources(network, options)


def parse_cluster_options(
    sites: SitesArgument | None, cluster: object, siting: str, *, local_worker_threads: int
) -> ClusterOptions:
    """Validate the options `sites`, `cluster` and `siting`, and read the sites file.

    Without a `cluster`, each site gets an in-process worker with `local_worker_threads` threads. Raises
    `OptionError` for an invalid option.
    """
    if siting not in SITINGS:
        raise OptionError(f"There is no siting {siting!r}.{suggest_name(str(siting), SITINGS)}")
    if sites is None and cluster is None:
        raise OptionError("Planning for a network needs sites or a cluster.")
    topology = None if sites is None else read_topology(sites)
    site_names = topology.network.sites if topology else ()
    return ClusterOptions(topology, DaskCluster(cluster, site_names, local_worker_threads), siting)


class SiteDeployment(NamedTuple):
    """What a planned query needs to run on its sites."""

    cluster: DaskCluster
    siting: str
    source_descriptors: Mapping[str, SourceDescriptor]
    """By `Scan.source`, for the inputs that a site opens itself."""
