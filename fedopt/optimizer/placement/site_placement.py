"""Chooses the site of each stage of a streaming plan. A link is one more resource with a utilization."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from fedopt.costs.cost import Cost, OperatorCost, SortKey
from fedopt.costs.network import BYTE_SECONDS, CALLER, MESSAGE_SECONDS, Network, NetworkLink
from fedopt.costs.rates import StageRates
from fedopt.optimizer.statistics.cardinality import CardinalityEstimator
from fedopt.plan.event_time import StateScope
from fedopt.plan.nodes import LogicalPlan, Scan
from fedopt.plan.physical.stages import Edge, Stage

type SiteAssignment = Mapping[Stage, str]
"""The site of each stage that reads a stream."""


class LinkTraffic(NamedTuple):
    """What is sent over a network link per second."""

    byte_rate: float
    message_rate: float


class _StreamEdge(NamedTuple):
    consumer: Stage
    edge: Edge
    traffic: LinkTraffic
    """What the edge sends if it crosses between sites."""


class _Channel(NamedTuple):
    """The rows of one producer that go to one site. They cross once for all their consumers there."""

    producer: Stage
    partition_index: int | None
    target_site: str


@dataclass(frozen=True)
class SitePlacer:
    """Costs and searches the assignments of one plan's stages to the sites of a network."""

    network: Network
    logical_plan: LogicalPlan
    stage_rates: Mapping[Stage, StageRates]
    estimator: CardinalityEstimator
    cores_per_site: int
    overlap: float

    def estimate_link_traffic(self, sites: SiteAssignment) -> dict[NetworkLink, LinkTraffic]:
        """Return the traffic of each link that is used under the assignment `sites`."""
        channels: dict[_Channel, LinkTraffic] = {}
        for consumer, edge, traffic in self._edges:
            if sites[edge.producer] != sites[consumer]:
                channel = _Channel(edge.producer, edge.partition_index, sites[consumer])
                channels[channel] = max(channels.get(channel, traffic), traffic)
        root = self._stages[-1]
        client_site = self.network.client_site
        if client_site and client_site != sites[root]:
            output = self.stage_rates[root].output
            byte_rate = output.row_rate * self.estimator.estimate_row_bytes(root.columns)
            channels[_Channel(root, None, client_site)] = LinkTraffic(byte_rate, output.batch_rate)
        links: dict[NetworkLink, LinkTraffic] = {}
        for channel, traffic in channels.items():
            link = (sites[channel.producer], channel.target_site)
            byte_rate, message_rate = links.get(link, (0, 0))
            links[link] = LinkTraffic(byte_rate + traffic.byte_rate, message_rate + traffic.message_rate)
        return links

    def compute_cost(self, sites: SiteAssignment, operator_costs: Mapping[Stage, OperatorCost]) -> Cost:
        """Return the cost of the assignment `sites`, given `operator_costs` by each operator's root stage.

        The bottleneck is the load of the busiest site or link. The utilization includes the links'.
        """
        operators_by_site: dict[str, list[OperatorCost]] = defaultdict(list)
        for stage, operator_cost in operator_costs.items():
            operators_by_site[sites.get(stage, CALLER)].append(operator_cost)
        link_utilizations = []
        for link, traffic in self.estimate_link_traffic(sites).items():
            link_utilizations.append(traffic.byte_rate / self.network.get_bandwidth(*link))
            cpu_seconds = traffic.byte_rate * BYTE_SECONDS + traffic.message_rate * MESSAGE_SECONDS
            for site in link:
                operators_by_site[site].append(OperatorCost(cpu_seconds, 1))
        site_costs = [
            Cost.from_operators(operators, self.cores_per_site, self.overlap)
            for operators in operators_by_site.values()
        ]
        bottleneck = max([*(cost.load for cost in site_costs), *link_utilizations])
        utilization = sum(cost.utilization for cost in site_costs) + sum(link_utilizations)
        site_count = max(len(site_costs), len(self.network.sites))
        return Cost(bottleneck, utilization, self.cores_per_site * site_count + len(link_utilizations))

    def assign_centrally(self, site: str) -> SiteAssignment:
        """Assign every stage to `site`, except the scans, which run where their input is."""
        return {stage: self._get_input_site(stage) or site for stage in self._stages}

    def find_best(
        self, operator_costs: Mapping[Stage, OperatorCost], *, is_rate_limited: bool
    ) -> SiteAssignment:
        """Return the cheapest site assignment found, given `operator_costs` by each operator's root stage.

        If `is_rate_limited`, assignments that sustain the input rate are ranked by utilization, and otherwise
        by load. One local search starts from the inputs' sites, and another from the best single site.
        """

        def get_sort_key(sites: SiteAssignment) -> SortKey:
            return self.compute_cost(sites, operator_costs).get_sort_key(is_rate_limited=is_rate_limited)

        input_sites = map(self._get_input_site, self._stages)
        central_sites = {site for site in (*input_sites, self.network.client_site) if site and site != CALLER}
        central_assignments = map(self.assign_centrally, sorted(central_sites) or self.network.sites[:1])
        starts = (self._assign_near_inputs(), min(central_assignments, key=get_sort_key))
        results = [self._run_local_search(start, get_sort_key) for start in starts if self._is_allowed(start)]
        return min(results, key=get_sort_key)

    def _run_local_search(
        self, sites: SiteAssignment, get_sort_key: Callable[[SiteAssignment], SortKey]
    ) -> SiteAssignment:
        """Return the local minimum of `get_sort_key` that is reached from `sites` by moving stages."""
        movable_stages = [stage for stage in self._stages if not self._get_input_site(stage)]
        best_key = get_sort_key(sites)
        has_improved = True
        while has_improved:
            has_improved = False
            for stage in movable_stages:
                for candidate in filter(self._is_allowed, self._enumerate_moves(sites, stage)):
                    key = get_sort_key(candidate)
                    if key < best_key:
                        sites = candidate
                        best_key = key
                        has_improved = True
        return sites

    def _enumerate_moves(self, sites: SiteAssignment, stage: Stage) -> Iterator[SiteAssignment]:
        """Yield `sites` with `stage` at a neighbour's site, the client's, or the one with the fewest stages.

        For each target site, `stage` moves once alone, and once with its downstream stages on its current
        site.
        """
        stage_counts = Counter(sites.values())
        target_sites = {min(self.network.sites, key=stage_counts.__getitem__), self.network.client_site}
        downstream_stages = {stage}
        for consumer, edge, _ in self._edges:
            if stage in (consumer, edge.producer):
                target_sites.update((sites[edge.producer], sites[consumer]))
            if edge.producer in downstream_stages and sites[consumer] == sites[stage]:
                downstream_stages.add(consumer)
        for site in sorted(filter(None, target_sites - {sites[stage]})):
            yield {**sites, stage: site}
            yield {**sites, **dict.fromkeys(downstream_stages, site)}

    def _assign_near_inputs(self) -> SiteAssignment:
        """Assign each stage to the site of its largest input, and parallel instances to successive sites."""
        site_names = list(self.network.sites)
        sites: dict[Stage, str] = {}
        for stage in self._stages:
            if input_site := self._get_input_site(stage):
                sites[stage] = input_site
                continue
            inputs = self.stage_rates[stage].inputs
            if not inputs:
                sites[stage] = site_names[0]
                continue
            value_rates = {edge: rates.row_rate * len(edge.column_mapping) for edge, rates in inputs.items()}
            largest_input = max(value_rates, key=value_rates.__getitem__)
            site = sites[largest_input.producer]
            if site == CALLER:
                site = self.network.client_site or site_names[0]
            offset = largest_input.partition_index or 0
            sites[stage] = site_names[(site_names.index(site) + offset) % len(site_names)]
        return sites

    def _is_allowed(self, sites: SiteAssignment) -> bool:
        """Return whether the assignment `sites` can be executed.

        A stage at `CALLER` must be stateless and read only from `CALLER`, and all `_mini_batch_stages` must
        share one site.
        """
        for consumer, edge, _ in self._edges:
            if sites[consumer] == CALLER and (
                sites[edge.producer] != CALLER or consumer.state_scope > StateScope.STATELESS
            ):
                return False
        return len({sites[stage] for stage in self._mini_batch_stages}) <= 1

    def _get_input_site(self, stage: Stage) -> str | None:
        """Return the site of the input that `stage` scans, where it must run, or None if it is not a scan."""
        return (
            self.network.table_locations[stage.node.source.lower()] if isinstance(stage.node, Scan) else None
        )

    @cached_property
    def _stages(self) -> list[Stage]:
        """The stages that need a site: those that produce a stream, in topological order."""
        return [stage for stage in self.stage_rates if not stage.node.is_table]

    @cached_property
    def _edges(self) -> Sequence[_StreamEdge]:
        """Each stream edge with its consumer, and the traffic that it would cause between two sites."""
        edges = []
        for stage in self._stages:
            for edge, rates in self.stage_rates[stage].inputs.items():
                byte_rate = rates.row_rate * self.estimator.estimate_row_bytes(edge.column_mapping.values())
                edges.append(
                    _StreamEdge(stage, edge, LinkTraffic(byte_rate, rates.batch_rate + rates.watermark_rate))
                )
        return edges

    @cached_property
    def _mini_batch_stages(self) -> set[Stage]:
        """The stages that take part in mini-batches: all but each scan and the stateless chain after it."""
        if not self.logical_plan.uses_mini_batches:
            return set()
        consumer_counts = Counter(stream_edge.edge.producer for stream_edge in self._edges)
        chained_stages: set[Stage] = set()
        for stage in self._stages:
            if stage.is_source:
                chained_stages.add(stage)
            elif (
                stage.state_scope is StateScope.STATELESS
                and not stage.node.emits_retractions
                and len(stage.stream_edges) == 1
            ):
                producer = stage.stream_edges[0].producer
                if producer in chained_stages and consumer_counts[producer] == 1:
                    chained_stages.add(stage)
        return set(self._stages) - chained_stages
