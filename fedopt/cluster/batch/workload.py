"""The entry point of the batch planner: schedules bound queries over tables, and creates their executor."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from fedopt.catalog.source_opener import SourceOpener
from fedopt.cluster.batch.executor import BatchExecutor, BatchQueryInputs
from fedopt.cluster.batch.link_model import LinkModel
from fedopt.cluster.batch.plan_enumeration import DistributedPlanEnumerator
from fedopt.cluster.batch.workload_planner import (
    QueryCandidates,
    WorkloadSchedule,
    plan_independently,
    plan_jointly,
)
from fedopt.cluster.deployment import SiteDeployment
from fedopt.costs.network import Network
from fedopt.optimizer.planner import Planner
from fedopt.optimizer.rules.parallelize import push_below_gather
from fedopt.optimizer.statistics.cardinality import CardinalityEstimator
from fedopt.plan.nodes import LogicalPlan, collect_scans
from fedopt.plan.row_checks import PlanRoot


class BatchQuery(NamedTuple):
    """A bound query over tables, with its distributed plans."""

    query: LogicalPlan
    planner: Planner
    deployment: SiteDeployment
    candidates: QueryCandidates


def plan_batch_query(
    query: LogicalPlan,
    planner: Planner,
    estimator: CardinalityEstimator,
    deployment: SiteDeployment,
    arrival_time: float = 0,
) -> BatchQuery:
    """Return `query`, which `planner` has bound, with its candidate plans across the sites of `deployment`.

    Only the best plan is kept unless `deployment.siting` is `auto`. `arrival_time` is when the query is
    submitted, in seconds from the start of the workload.
    """
    network = planner.locate_inputs()
    assert network
    siting = deployment.siting
    rewritten = push_below_gather(query, includes_aggregates=False)
    estimates = DistributedPlanEnumerator(
        rewritten, estimator, planner.options, network, siting
    ).enumerate_plans()
    if siting != "auto":  # A baseline strategy does not adapt its plan to other queries.
        estimates = estimates[:1]
    candidates = QueryCandidates(rewritten, [estimate.plan for estimate in estimates], arrival_time)
    return BatchQuery(query, planner, deployment, candidates)


@dataclass(frozen=True)
class ScheduledWorkload:
    """Batch queries on the same sites, with one schedule for all their stages and transfers."""

    queries: Mapping[str, BatchQuery]
    network: Network
    schedule: WorkloadSchedule

    def create_executor(self, *, writes_rejects: bool = True) -> BatchExecutor:
        """Open the queries' sources, and return an executor with the first query's cluster and settings.

        Unless `writes_rejects`, sites drop bad rows without writing them to a rejects file.
        """
        inputs = {}
        for name, (query, planner, deployment, _) in self.queries.items():
            sources = SourceOpener(planner.catalog).open_sources(collect_scans(query.root))
            inputs[name] = BatchQueryInputs(
                PlanRoot.from_query(query), deployment.source_descriptors, sources
            )
        first_query, *_ = self.queries.values()
        config = first_query.planner.options.batch_config.clear_default_memory_limit()
        cluster = first_query.deployment.cluster
        return BatchExecutor(self.schedule, inputs, cluster, self.network.sites, config, writes_rejects)


def schedule_workload(
    queries: Mapping[str, BatchQuery],
    network: Network,
    *,
    is_joint: bool = True,
    fairness: float = 0,
    k: int | None = None,
) -> ScheduledWorkload:
    """Choose a plan for each of `queries`, and schedule their stages and transfers on `network`.

    Unless `is_joint`, each query ignores the others, and `fairness` and `k` are unused. `fairness` ranges
    from 0 (shortest query first) to 1 (most delayed first). `k` is how many of the shortest queries may take
    any free link, and is searched if None.
    """
    candidates = {name: query.candidates for name, query in queries.items()}
    links = LinkModel.from_network(network)
    if is_joint:
        return ScheduledWorkload(queries, network, plan_jointly(candidates, links, fairness=fairness, k=k))
    return ScheduledWorkload(queries, network, plan_independently(candidates, links))
