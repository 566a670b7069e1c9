"""The executor's interface to the optimizer, and the assembly of a dataflow from a physical plan."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from fedopt.catalog.source_opener import SourceOpener
from fedopt.connectors import Source
from fedopt.optimizer.plan_search import PhysicalPlan
from fedopt.optimizer.planner import Planner
from fedopt.optimizer.reoptimization import Reoptimizer
from fedopt.optimizer.statistics.estimate import SampleProvider
from fedopt.plan.nodes import LogicalPlan, Scan
from fedopt.plan.physical.fragments import Fragment
from fedopt.runtime.dataflow import Dataflow
from fedopt.runtime.execution_config import ExecutionConfig


class DataflowPlanner(Protocol):
    """What an executor needs from the planner and the catalog."""

    def plan_dataflow(
        self,
        queries: Mapping[str, LogicalPlan],
        running: Sequence[Fragment],
        samples: Mapping[str, SampleProvider | None],
    ) -> Dataflow:
        """Return a dataflow for `queries`, which may reuse the `running` fragments.

        `samples` replaces the statistics of the inputs that are already being read.
        """

    def open_sources(self, scans: Iterable[Scan], *, reopen: bool = False) -> Mapping[str, Source]:
        """Return the sources of `scans` by name. With `reopen`, they read the current data of each input."""

    def create_reoptimizer(self) -> Reoptimizer | None:
        """Return a `Reoptimizer`, which proposes better plans from one run's measured statistics.

        Return None if the plan must not change during the run.
        """


@dataclass(frozen=True)
class FixedPlanner:
    """Returns a dataflow that was planned before the run."""

    dataflow: Dataflow
    source_opener: SourceOpener | None = None
    """Required for checkpoints and for tables with `refresh`."""
    planner: Planner | None = None
    """Required for re-optimization."""

    def plan_dataflow(
        self,
        queries: Mapping[str, LogicalPlan],
        running: Sequence[Fragment],
        samples: Mapping[str, SampleProvider | None],
    ) -> Dataflow:
        """Return the `dataflow` that was planned before the run, ignoring the arguments."""
        return self.dataflow

    def open_sources(self, scans: Iterable[Scan], *, reopen: bool = False) -> Mapping[str, Source]:
        """Return the sources of `scans` by name. With `reopen`, they read the current data of each input.

        Requires `source_opener`.
        """
        assert self.source_opener
        return self.source_opener.open_sources(scans, reopen=reopen)

    def create_reoptimizer(self) -> Reoptimizer | None:
        """Return a `Reoptimizer`, which proposes better plans from one run's measured statistics.

        Return None without a `planner`, or if placement hints or sites fix the plan.
        """
        return self.planner.create_reoptimizer() if self.planner else None


@dataclass(frozen=True)
class IncrementalPlanner:
    """Plans each set of queries when it is added, together with the fragments that are running."""

    planner: Planner
    source_opener: SourceOpener
    config: ExecutionConfig
    paced: bool

    def plan_dataflow(
        self,
        queries: Mapping[str, LogicalPlan],
        running: Sequence[Fragment],
        samples: Mapping[str, SampleProvider | None],
    ) -> Dataflow:
        """Optimize `queries`, open their sources, and return a dataflow that may reuse `running` fragments.

        `samples` replaces the statistics of the inputs that are already being read.
        """
        plan = self.planner.plan(queries, running, samples)
        return build_dataflow(plan, self.source_opener, self.config, paced=self.paced, with_estimates=True)

    def open_sources(self, scans: Iterable[Scan], *, reopen: bool = False) -> Mapping[str, Source]:
        """Return the sources of `scans` by name. With `reopen`, they read the current data of each input."""
        return self.source_opener.open_sources(scans, reopen=reopen)

    def create_reoptimizer(self) -> Reoptimizer | None:
        """Return a `Reoptimizer`, which proposes better plans from one run's measured statistics.

        Return None if placement hints or sites fix the plan.
        """
        return self.planner.create_reoptimizer()


def build_dataflow(
    plan: PhysicalPlan,
    source_opener: SourceOpener,
    config: ExecutionConfig,
    *,
    paced: bool,
    with_estimates: bool = False,
) -> Dataflow:
    """Return the dataflow that executes `plan`, with the batch sizes of `plan` in place of those of `config`.

    Args:
        paced: Limits each bounded input to the rate that `plan` was made for.
        with_estimates: Adds the estimates that prioritize several queries and predict their total load.
    """
    costed_plan, placement = plan
    fragment_costs = costed_plan.build_fragments(placement)
    job_graph = costed_plan.build_job_graph(fragment_costs)
    sources = source_opener.open_sources(job_graph.scans)
    unbounded_names = {name for name, source in sources.items() if source.is_unbounded}
    rate_limits = {}
    if paced and costed_plan.is_rate_limited:
        rate_limits = {name: rate for name, rate in costed_plan.rates.items() if name not in unbounded_names}
    is_batch_mode = not (unbounded_names or rate_limits or config.keep_open)
    config = replace(config, batch_config=replace(costed_plan.config, is_batch_mode=is_batch_mode))
    dataflow = Dataflow(job_graph, sources, config, rate_limits)
    if not with_estimates:
        return dataflow
    estimates = {
        fragment.name: estimate
        for fragment, estimate in costed_plan.estimate_operators(fragment_costs).items()
    }
    cost = costed_plan.problem.compute_cost(placement) if costed_plan.is_rate_limited else None
    return replace(dataflow, estimates=estimates, cost=cost)
