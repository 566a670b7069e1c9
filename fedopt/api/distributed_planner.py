"""Connects the planner to sites, and a plan over sites to the cluster that runs it."""

from dataclasses import dataclass, replace
from functools import partial

from fedopt.api.plan_request import PlanRequest
from fedopt.api.planner_factory import create_planner
from fedopt.cluster.batch.workload import BatchQuery, ScheduledWorkload, plan_batch_query, schedule_workload
from fedopt.cluster.deployment import ClusterOptions, ClusterResources, SiteDeployment
from fedopt.cluster.input_resolver import SiteInputResolver
from fedopt.cluster.streaming.remote_graph import RemoteBatchBackend, RemoteStreamingBackend
from fedopt.costs.network import Network
from fedopt.errors import OptionError
from fedopt.explain.batch_schedule import ScheduleExplanation
from fedopt.optimizer.statistics.cardinality import CardinalityEstimator
from fedopt.plan.nodes import LogicalPlan
from fedopt.plan.physical.job_graph import SINGLE_QUERY_NAME
from fedopt.runtime.backend import BackendFactory


@dataclass(frozen=True)
class StreamingTarget:
    """The sites on which the fragments of a continuous query run."""

    deployment: SiteDeployment
    network: Network

    def create_backend_factory(self) -> BackendFactory:
        """Return a factory of the backend that runs the query's fragments on the sites."""
        cluster, _, source_descriptors = self.deployment
        return partial(RemoteStreamingBackend, cluster, self.network, source_descriptors)


@dataclass(frozen=True)
class BatchTarget:
    """The schedule by which queries over tables run on their sites."""

    workload: ScheduledWorkload

    def create_backend_factory(self) -> BackendFactory:
        """Return a factory of the backend that runs `workload` on the sites, with a new executor."""
        return partial(RemoteBatchBackend, self.workload.create_executor())

    def explain(self) -> ScheduleExplanation:
        """Return the predicted schedule of stages and transfers, without running the queries."""
        return ScheduleExplanation(self.workload.schedule, self.workload.network)

    def analyze(self) -> ScheduleExplanation:
        """Run the queries without writing anything, and return the measurements beside the predictions."""
        record = self.workload.create_executor(writes_rejects=False).run()
        return ScheduleExplanation(self.workload.schedule, self.workload.network, record)


class SitePlanner:
    """Holds the `planner` of one query whose inputs are at sites."""

    def __init__(
        self, request: PlanRequest, cluster_options: ClusterOptions, resources: ClusterResources
    ) -> None:
        resolver = SiteInputResolver(cluster_options, resources.network.sites)
        self.planner = replace(
            create_planner(resources.options, request.create_catalog(resolver)),
            network=resources.network,
            is_centralized=cluster_options.siting == "central",
        )
        self._network = resources.network
        self._deployment = SiteDeployment(
            cluster_options.cluster, cluster_options.siting, resolver.source_descriptors
        )

    def create_streaming_target(self) -> StreamingTarget:
        """Return the deployment and the network, with the site of each input. Bind the query first."""
        network = self.planner.locate_inputs()
        assert network
        return StreamingTarget(self._deployment, network)

    def create_batch_target(self, query: LogicalPlan, estimator: CardinalityEstimator) -> BatchTarget:
        """Plan and schedule `query` as a one-query workload. Raises `OptionError` for placement hints."""
        if self.planner.options.has_placement_hints:
            raise OptionError(
                "A batch query over sites runs only in DuckDB, so placement cannot assign engines to its"
                " operators."
            )
        return BatchTarget(
            schedule_workload({SINGLE_QUERY_NAME: self.plan_batch_query(query, estimator)}, self._network)
        )

    def plan_batch_query(
        self, query: LogicalPlan, estimator: CardinalityEstimator, arrival_time: float = 0
    ) -> BatchQuery:
        """Return `query` with its candidate distributed plans, from which the workload scheduler chooses.

        `arrival_time` is the second at which the query is submitted in the workload.
        """
        return plan_batch_query(query, self.planner, estimator, self._deployment, arrival_time)
