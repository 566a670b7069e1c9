"""Converts a distributed plan to statements at sites and transfers between them."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

import numpy as np

from fedopt.cluster.batch.distributed_plan import (
    STATIONARY_INPUTS,
    DistributedOperator,
    DistributedPlan,
    DistributedScan,
    ExchangeMethod,
    PlanEstimate,
)
from fedopt.cluster.batch.link_model import LinkModel
from fedopt.cluster.batch.transfer_scheduler import Activity
from fedopt.plan.expressions import Column
from fedopt.plan.nodes import DecodeChangelog, Node, Scan

EMPTY_SOURCE_NAME = "no rows"
"""The `Scan.source` of an empty input."""
STAGE_STARTUP_SECONDS = 0.03


@dataclass(frozen=True, eq=False)
class SiteStage(Activity):
    """One statement that a site evaluates. Its resource is the link from that site to itself."""

    node: Node
    columns: Sequence[Column]
    row_count: float
    inputs: Mapping[str, Sequence[StageInput]]
    """The inputs that other stages produce, by the source name of the scan in `node` that reads them."""
    partition_keys: Sequence[Column] = ()
    key_shares: Mapping[int, float] = field(default_factory=dict)
    """Each target site's fraction of the hash range. Without `partition_keys`, each receives all rows."""

    @property
    def site(self) -> int:
        """The index of the site that runs the stage."""
        return self.resource[0]


@dataclass(frozen=True, eq=False)
class Transfer(Activity):
    """Sends the rows that a stage has produced for another site."""

    producer: SiteStage
    byte_count: float

    @property
    def target_site(self) -> int:
        return self.resource[1]


type StageInput = SiteStage | Transfer
"""The rows that a stage has produced for its own site, or those that it has sent to another."""


@dataclass(frozen=True)
class StageGraph:
    """The stages and transfers of one query."""

    activities: Sequence[Activity]
    """In topological order."""
    result_stages: Sequence[SiteStage]
    """The stages whose rows are the result."""


def build_stage_graph(estimate: PlanEstimate, columns: Sequence[Column], links: LinkModel) -> StageGraph:
    """Return the per-site stages and the transfers that compute `columns` of the plan in `estimate`.

    They run at the sites that `estimate` has chosen. `links` gives the duration of each transfer.
    """
    builder = _StageGraphBuilder(links)
    open_stages = builder.visit_plan(estimate, columns)
    results = [
        builder.close_stage(site, stage, estimate, columns) for site, stage in sorted(open_stages.items())
    ]
    return StageGraph(builder.activities, results)


class _OpenStage(NamedTuple):
    """The operators that a site has yet to evaluate. More are added until their rows have to move."""

    node: Node
    seconds: float
    inputs: Mapping[str, Sequence[StageInput]]


class _OperatorInput(NamedTuple):
    estimate: PlanEstimate
    columns: Sequence[Column]
    open_stages: Mapping[int, _OpenStage]


class _StageGraphBuilder:
    def __init__(self, links: LinkModel) -> None:
        self.activities: list[Activity] = []
        self._links = links
        self._scan_numbers = count(1)
        self._logical_nodes: dict[DistributedPlan, Node] = {}

    def visit_plan(
        self, estimate: PlanEstimate, required_columns: Collection[Column]
    ) -> dict[int, _OpenStage]:
        """Add the stages and transfers that feed the root of `estimate`, and return the root's stage by site.

        The returned stages provide `required_columns`. They are open: not in the graph yet, so that further
        operators can be fused into them.
        """
        plan = estimate.plan
        if isinstance(plan, DistributedScan):
            return {site: _OpenStage(node, estimate.seconds[site], {}) for site, node in plan.nodes.items()}

        input_nodes = [self._get_logical_node(input_estimate.plan) for input_estimate in estimate.inputs]
        node = plan.build_node(input_nodes)
        consumer = _find_consumer(node, input_nodes)
        input_columns = {
            *required_columns,
            *node.referenced_columns,
            *(consumer.referenced_columns if consumer else ()),
        }
        if isinstance(node, DecodeChangelog):
            input_columns.update(node.columns)
        inputs = []
        for input_estimate, input_node in zip(estimate.inputs, input_nodes, strict=True):
            columns = [column for column in input_node.columns if column in input_columns]
            inputs.append(_OperatorInput(input_estimate, columns, self.visit_plan(input_estimate, columns)))

        sites = np.flatnonzero(estimate.row_counts).tolist()
        stages_by_input = self._redistribute_inputs(plan, estimate, consumer, inputs, sites)
        open_stages = {}
        for site in sites:
            # A branch of a union may have no rows at this site.
            input_stages = [
                stages.get(site) or _OpenStage(_create_scan(EMPTY_SOURCE_NAME, input_node.columns), 0, {})
                for stages, input_node in zip(stages_by_input, input_nodes, strict=True)
            ]
            received: dict[str, Sequence[StageInput]] = {}
            for stage in input_stages:
                received.update(stage.inputs)
            seconds = estimate.seconds[site] + sum(stage.seconds for stage in input_stages)
            open_stages[site] = _OpenStage(
                plan.build_node([stage.node for stage in input_stages]), seconds, received
            )
        return open_stages

    def close_stage(
        self,
        site: int,
        open_stage: _OpenStage,
        estimate: PlanEstimate,
        columns: Sequence[Column],
        keys: Sequence[Column] = (),
        key_shares: Mapping[int, float] | None = None,
    ) -> SiteStage:
        """Add `open_stage` to the graph as a finished stage at `site` that produces `columns`, and return it.

        `estimate` gives its row count. `key_shares` has the fraction of its rows for each target site, to
        which they are hash-partitioned if there are `keys`.
        """
        dependencies: list[Activity] = []
        for stage_inputs in open_stage.inputs.values():
            dependencies += stage_inputs
        stage = SiteStage(
            resource=(site, site),
            seconds=STAGE_STARTUP_SECONDS + float(open_stage.seconds),
            dependencies=dependencies,
            node=open_stage.node,
            columns=columns,
            row_count=float(estimate.row_counts[site]),
            inputs=open_stage.inputs,
            partition_keys=keys,
            key_shares=key_shares or {},
        )
        self.activities.append(stage)
        return stage

    def _redistribute_inputs(
        self,
        operator: DistributedOperator,
        estimate: PlanEstimate,
        consumer: Node | None,
        inputs: Sequence[_OperatorInput],
        sites: list[int],
    ) -> list[Mapping[int, _OpenStage]]:
        """Add the transfers of `inputs` to the `sites` that run `operator`, and return their open stages by
        site.

        The result has one mapping for each input. `estimate` has each site's share of the keys, and
        `consumer`, the logical node that reads the inputs, has the partition keys. Nothing moves for a local
        distribution, or if all rows are already at the only site.
        """
        is_colocated = len(sites) == 1 and all(list(entry.open_stages) == sites for entry in inputs)
        if operator.distribution is ExchangeMethod.LOCAL or is_colocated:
            return [entry.open_stages for entry in inputs]
        key_shares = estimate.key_shares
        targets = {site: 1 if key_shares is None else float(key_shares[site]) for site in sites}
        is_partitioned = key_shares is not None and len(sites) > 1
        stages_by_input: list[Mapping[int, _OpenStage]] = []
        for index, entry in enumerate(inputs):
            keys = consumer.partition_keys.inputs[index] if consumer and is_partitioned else ()
            is_stationary = index == STATIONARY_INPUTS.get(operator.distribution)
            stages_by_input.append(self._send_input(entry, keys, None if is_stationary else targets))
        return stages_by_input

    def _send_input(
        self, operator_input: _OperatorInput, keys: Sequence[Column], targets: Mapping[int, float] | None
    ) -> dict[int, _OpenStage]:
        """Close the open stages of `operator_input`, and add the transfers to the sites in `targets`.

        `targets` has the fraction of the rows for each site, partitioned by `keys`. Without it the rows stay,
        but are still computed while the other input is in transit. Return, by site, an open stage that scans
        the received rows.
        """
        estimate, columns, open_stages = operator_input
        received: dict[int, list[StageInput]] = defaultdict(list)
        for site, open_stage in sorted(open_stages.items()):
            stage = self.close_stage(site, open_stage, estimate, columns, keys, targets if keys else None)
            for target, share in (targets or {site: 1}).items():
                if target == site:
                    received[target].append(stage)
                    continue
                byte_count = float(estimate.output.byte_counts[site]) * share
                seconds = (
                    self._links.latencies[site, target]
                    + byte_count * self._links.seconds_per_byte[site, target]
                )
                transfer = Transfer((site, target), float(seconds), [stage], stage, byte_count)
                self.activities.append(transfer)
                received[target].append(transfer)
        scan = _create_scan(f"received {next(self._scan_numbers)}", columns)
        return {target: _OpenStage(scan, 0, {scan.source: inputs}) for target, inputs in received.items()}

    def _get_logical_node(self, plan: DistributedPlan) -> Node:
        """Return the node that `plan` would be if all of its rows were at one site."""
        if plan not in self._logical_nodes:
            if isinstance(plan, DistributedScan):
                self._logical_nodes[plan], *_ = plan.nodes.values()
            else:
                self._logical_nodes[plan] = plan.build_node(list(map(self._get_logical_node, plan.inputs)))
        return self._logical_nodes[plan]


def _find_consumer(node: Node, input_nodes: Sequence[Node]) -> Node | None:
    """Return the node, at or below `node`, that reads `input_nodes`.

    Return None if `node` is in `input_nodes`.
    """
    if node in input_nodes:
        return None
    return node if node.inputs[0] in input_nodes else _find_consumer(node.input, input_nodes)


def _create_scan(source_name: str, columns: Sequence[Column]) -> Scan:
    """Return a table scan of `source_name` that reads `columns` from fields named by position."""
    return Scan(
        (), source_name, {column: str(index) for index, column in enumerate(columns)}, None, {}, False
    )
