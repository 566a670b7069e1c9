"""The unit of deployment: a job graph with its sources and its execution options."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from fedopt.common.duckdb_connection import DEFAULT_CONTEXT
from fedopt.connectors import Source
from fedopt.costs.cost import Cost
from fedopt.optimizer.placement.costed_plan import OperatorEstimate
from fedopt.plan.nodes import Scan, collect_scans
from fedopt.plan.physical.job_graph import JobGraph
from fedopt.plan.row_checks import PlanRoot, RowChecks
from fedopt.runtime.execution_config import ExecutionConfig


@dataclass(frozen=True)
class Dataflow:
    """Everything that is needed to start a run, or to add queries to a running one."""

    job_graph: JobGraph
    sources: Mapping[str, Source]
    config: ExecutionConfig
    rate_limits: Mapping[str, float] = field(default_factory=dict)
    """The rows per second of each rate-limited bounded input."""
    estimates: Mapping[str, OperatorEstimate] = field(default_factory=dict)
    """The optimizer's estimates, by fragment name."""
    cost: Cost | None = None
    """The estimated cost, if rows arrive at the planned rates."""

    @cached_property
    def roots(self) -> Mapping[str, PlanRoot]:
        """The root of each query's logical plan, by query name."""
        contexts = {fragment.root: fragment.context for fragment in self.job_graph.fragments}
        # A site of a cluster may lack the root fragment. All its fragments belong to one query.
        default_context = next(iter(contexts.values()), DEFAULT_CONTEXT)
        return {
            name: PlanRoot(edge.node, edge.columns, contexts.get(edge.producer, default_context))
            for name, edge in self.job_graph.output_edges.items()
        }

    @cached_property
    def row_checks(self) -> Mapping[Scan, RowChecks]:
        """The checks of each scan with `rejects`. All queries that share such a scan have the same checks."""
        checks: dict[Scan, RowChecks] = {}
        for root in self.roots.values():
            for scan in collect_scans(root.node):
                source = self.sources.get(scan.source)
                if source and source.options.is_lenient and scan not in checks:
                    checks[scan] = RowChecks.derive(scan, root)
        return checks

    def with_config(self, **changes: Any) -> Dataflow:
        """Return a copy in which the fields of `config` named in `changes` are replaced."""
        return replace(self, config=replace(self.config, **changes))
