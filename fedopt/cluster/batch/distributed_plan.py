"""A batch query over sites, reduced to numbers so that many alternatives can be simulated quickly."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import reduce
from typing import NamedTuple

import numpy as np

from fedopt.cluster.batch.link_model import DistributedData, FloatArray, LinkModel, Shuffle
from fedopt.plan.nodes import Node

_MIN_KEY_SHARE = 0.03
"""A smaller fraction of the keys is not worth the transfers to its site."""

type NodeBuilder = Callable[[Sequence[Node]], Node]
"""Creates an operator's logical node from the nodes that produce one site's rows of each input."""


class ExchangeMethod(Enum):
    """How the inputs of an operator are redistributed among the sites."""

    LOCAL = auto()
    """Each site processes the rows that it has."""
    BROADCAST_RIGHT = auto()
    """The left input stays, and each site that has some of it receives the whole right input."""
    BROADCAST_LEFT = auto()
    WEIGHTED_HASH = auto()
    """Each site receives a share of the keys that suits its links."""
    HASH = auto()
    """Each site receives an equal share of the keys."""
    GATHER_FASTEST = auto()
    """All rows go to the site that can have them soonest."""
    GATHER_LARGEST = auto()
    """All rows go to the site that already has the most bytes."""


class GatherAt(NamedTuple):
    """All rows go to a fixed site."""

    site: int


type Redistribution = ExchangeMethod | GatherAt

STATIONARY_INPUTS: Mapping[Redistribution, int] = {
    ExchangeMethod.BROADCAST_RIGHT: 0,
    ExchangeMethod.BROADCAST_LEFT: 1,
}
"""For each broadcast, the index of the input that does not move."""


@dataclass(frozen=True, eq=False)
class DistributedScan:
    """A scan and the row-wise operators above it, at each site that has a partition of the input."""

    nodes: Mapping[int, Node]
    """By site, like the arrays."""
    row_counts: FloatArray
    row_bytes: float
    seconds: FloatArray


@dataclass(frozen=True, eq=False)
class DistributedOperator:
    """An operator with the redistribution of its inputs."""

    build_node: NodeBuilder
    inputs: Sequence[DistributedPlan]
    row_count: float
    row_bytes: float
    work_seconds: float
    """The time that one site would take for all rows."""
    distribution: Redistribution = ExchangeMethod.LOCAL
    max_rows_per_site: float | None = None
    """The bound on each site's output, as for a partial aggregate. With None, the sites share `row_count`."""
    partitioning_seconds_per_byte: float = 0


type DistributedPlan = DistributedScan | DistributedOperator


class PlanEstimate(NamedTuple):
    """The simulated execution of `plan`. Arrays are by site, except for `free_times`."""

    plan: DistributedPlan
    inputs: Sequence[PlanEstimate]
    row_counts: FloatArray
    ready_times: FloatArray
    seconds: FloatArray
    """The time that the root of `plan` takes."""
    key_shares: FloatArray | None
    """The fraction of the input rows that each site receives, unless they stay or are broadcast."""
    free_times: FloatArray
    transferred_bytes: float = 0
    """The total over all links and all operators of `plan`, like `transfer_seconds`."""
    transfer_seconds: float = 0

    @property
    def output(self) -> DistributedData:
        """The bytes of the plan's result at each site, and when they are ready."""
        return DistributedData(self.row_counts * max(self.plan.row_bytes, 1), self.ready_times)

    @property
    def row_count(self) -> float:
        """The rows of the plan's result, over all sites."""
        return float(self.row_counts.sum())

    @property
    def byte_count(self) -> float:
        """The bytes of the plan's result, over all sites."""
        return float(self.output.byte_counts.sum())

    @property
    def finish_time(self) -> float:
        """The simulated time, in seconds, at which the last site has its share of the result."""
        return float(self.ready_times.max())

    def add_seconds(self, seconds: FloatArray) -> PlanEstimate:
        """Return this estimate with `seconds` more work at each site."""
        return self._replace(ready_times=self.ready_times + seconds, seconds=self.seconds + seconds)


def estimate_plan(
    plan: DistributedPlan, links: LinkModel, free_times: FloatArray, now: float = 0
) -> PlanEstimate:
    """Simulate `plan` from the time `now`, on links that are available from `free_times`.

    Sites are chosen greedily, so that each operator ends soonest.
    """
    if isinstance(plan, DistributedScan):
        ready_times = np.where(plan.row_counts > 0, now + plan.seconds, 0)
        return PlanEstimate(plan, (), plan.row_counts, ready_times, plan.seconds, None, free_times)
    inputs = []
    for input_plan in plan.inputs:
        inputs.append(estimate_plan(input_plan, links, free_times, now))
        free_times = inputs[-1].free_times
    return estimate_operator(plan, inputs, links, free_times)


def estimate_operator(
    operator: DistributedOperator, inputs: Sequence[PlanEstimate], links: LinkModel, free_times: FloatArray
) -> PlanEstimate:
    """Simulate the transfers and the work of `operator`, given the estimates of its `inputs`.

    `free_times` has the time from which each of the `links` is available, by origin and target site.
    """
    distribution = operator.distribution
    if distribution in (ExchangeMethod.WEIGHTED_HASH, ExchangeMethod.HASH):
        seconds_per_byte = operator.partitioning_seconds_per_byte
        inputs = [estimate.add_seconds(estimate.output.byte_counts * seconds_per_byte) for estimate in inputs]
    transferred_bytes = sum(estimate.transferred_bytes for estimate in inputs)
    transfer_seconds = sum(estimate.transfer_seconds for estimate in inputs)
    key_shares = None
    if distribution is ExchangeMethod.LOCAL:
        weights = reduce(np.add, (estimate.row_counts for estimate in inputs))
        arrival_times = reduce(np.maximum, (estimate.ready_times for estimate in inputs))
    else:
        outputs = [estimate.output for estimate in inputs]
        stationary_index = STATIONARY_INPUTS.get(distribution)
        if stationary_index is None:
            weights = key_shares = _choose_key_shares(operator, outputs, links, free_times)
            shuffles = [Shuffle(np.outer(data.byte_counts, key_shares), data.ready_times) for data in outputs]
        else:
            weights = inputs[stationary_index].row_counts
            shuffles = [
                Shuffle(np.outer(data.byte_counts, weights > 0), data.ready_times) for data in outputs
            ]
            stationary = outputs[stationary_index]
            shuffles[stationary_index] = Shuffle(np.diag(stationary.byte_counts), stationary.ready_times)
        free_times, arrival_times = links.simulate_shuffles(free_times, shuffles)
        for shuffle in shuffles:
            transferred_bytes += float(shuffle.byte_counts.sum() - shuffle.byte_counts.trace())
            transfer_seconds += float(links.estimate_transfer_seconds(shuffle.byte_counts).sum())

    weights = weights / weights.sum()
    if operator.max_rows_per_site is None:
        row_counts = operator.row_count * weights
    else:
        row_counts = np.minimum(inputs[0].row_counts, operator.max_rows_per_site)
    seconds = operator.work_seconds * weights
    ready_times = np.where(weights > 0, arrival_times + seconds, 0)
    return PlanEstimate(
        operator,
        inputs,
        row_counts,
        ready_times,
        seconds,
        key_shares,
        free_times,
        transferred_bytes,
        transfer_seconds,
    )


def _choose_key_shares(
    operator: DistributedOperator, inputs: Sequence[DistributedData], links: LinkModel, free_times: FloatArray
) -> FloatArray:
    """Return the fraction of the rows of `inputs` that each site receives under `operator.distribution`.

    A hash gives equal shares, and a gather gives all to one site. A weighted hash and the choice of the
    fastest site depend on `free_times`, the time from which each of the `links` is available.
    """
    site_count = len(free_times)
    match operator.distribution:
        case ExchangeMethod.HASH:
            return np.full(site_count, 1 / site_count)
        case ExchangeMethod.WEIGHTED_HASH:
            shares = links.find_best_shares(free_times, inputs, operator.work_seconds)
            shares[shares < min(_MIN_KEY_SHARE, shares.max() / 4)] = 0
            return shares / float(shares.sum())
        case GatherAt():
            site = operator.distribution.site
        case ExchangeMethod.GATHER_FASTEST:
            site = links.find_fastest_site(free_times, inputs)
        case _:
            site = int(np.sum([data.byte_counts for data in inputs], axis=0).argmax())
    return np.where(np.arange(site_count) == site, 1.0, 0.0)
