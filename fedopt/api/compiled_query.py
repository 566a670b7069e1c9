"""Takes one query through the planner."""

import contextlib
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fedopt.api.plan_request import PlanRequest
from fedopt.api.planner_factory import create_planner
from fedopt.optimizer.plan_search import PhysicalPlan
from fedopt.optimizer.planner import BoundQuery, Planner, wrap_planning_errors
from fedopt.plan.physical.job_graph import SINGLE_QUERY_NAME

if TYPE_CHECKING:
    from fedopt.api.distributed_planner import BatchTarget, StreamingTarget


@dataclass(frozen=True)
class CompiledQuery:
    """A query with its best physical plan, and what that plan was made from."""

    request: PlanRequest
    planner: Planner
    bound: BoundQuery
    physical_plan: PhysicalPlan
    streaming_target: StreamingTarget | None = None
    """Set for a continuous query over sites."""
    batch_target: BatchTarget | None = None
    """Set for a query over tables at sites. To the runtime, its `physical_plan` is one table."""


def compile_query(request: PlanRequest) -> CompiledQuery:
    """Bind and plan the query of `request`, for this process or for its sites."""
    with wrap_planning_errors(request.sql), contextlib.ExitStack() as connection:
        site_planner = None
        if request.cluster_options:
            from fedopt.api.distributed_planner import SitePlanner  # The cluster package is slow to import.

            resources = connection.enter_context(request.cluster_options.discover_resources(request.options))
            site_planner = SitePlanner(request, request.cluster_options, resources)
        planner = (
            site_planner.planner
            if site_planner
            else create_planner(request.options, request.create_catalog())
        )

        bound = planner.bind(request.sql, request.params)
        planner.validate([bound.query], [bound.destination])
        estimator = planner.create_estimator()
        streaming_target = None
        batch_target = None
        if site_planner and bound.query.root.is_table:
            batch_target = site_planner.create_batch_target(bound.query, estimator)
        elif site_planner:
            streaming_target = site_planner.create_streaming_target()
        physical_plan = planner.plan_with_estimator({SINGLE_QUERY_NAME: bound.query}, estimator)
        return CompiledQuery(request, planner, bound, physical_plan, streaming_target, batch_target)
