"""The values of `siting`: which redistributions the batch planner considers, and how it ranks plans.

`auto` is the network-aware strategy. The others know less of the network, and exist for comparison.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import override

from fedopt.cluster.batch.distributed_plan import (
    STATIONARY_INPUTS,
    ExchangeMethod,
    GatherAt,
    PlanEstimate,
    Redistribution,
)

MAX_BROADCAST_BYTES = 10 << 20
"""A planner for one data centre broadcasts a table of up to this size. It is Spark's default."""


class SitingStrategy(ABC):
    """By default, a strategy minimizes the size of intermediate results, as if the network were free."""

    keeps_rows_in_place = True
    """Whether an operator may run where its input is, as a whole or as a partial aggregate."""

    @abstractmethod
    def list_distributions(
        self, inputs: Sequence[PlanEstimate], broadcasts: Sequence[ExchangeMethod], *, has_keys: bool
    ) -> Sequence[Redistribution]:
        """Return the redistributions to try for an operator over `inputs`.

        Args:
            broadcasts: Those that are valid for the operator.
            has_keys: Whether the operator's rows can be partitioned by a hash.
        """

    def score_plan(self, estimate: PlanEstimate) -> float:
        """Return the objective to minimize, by default the total bytes that operators produce."""
        return _sum_intermediate_bytes(estimate)

    def score_pending_bytes(self, byte_count: float) -> float:
        """Return what `byte_count` bytes that are still to be joined will add to the objective."""
        return byte_count


@dataclass(frozen=True)
class NetworkAwareSiting(SitingStrategy):
    """Minimizes the predicted finish time."""

    site_count: int
    client_site: int | None
    mean_seconds_per_byte: float

    @override
    def list_distributions(
        self, inputs: Sequence[PlanEstimate], broadcasts: Sequence[ExchangeMethod], *, has_keys: bool
    ) -> Sequence[Redistribution]:
        """Return `broadcasts`, gathers at the client's and the fastest site, and a weighted hash if
        `has_keys`.
        """
        distributions: list[Redistribution] = [*broadcasts]
        if self.client_site is not None:
            distributions.append(GatherAt(self.client_site))
        distributions.append(ExchangeMethod.GATHER_FASTEST)
        if has_keys:
            distributions.append(ExchangeMethod.WEIGHTED_HASH)
        return distributions

    @override
    def score_plan(self, estimate: PlanEstimate) -> float:
        """Return the finish time in seconds, plus a tenth of the transfer seconds per site."""
        # Time on the links is not available to later operators, nor to other queries.
        return estimate.finish_time + 0.1 * estimate.transfer_seconds / self.site_count

    @override
    def score_pending_bytes(self, byte_count: float) -> float:
        """Return the seconds to send `byte_count` bytes, spread over one site's average links."""
        return byte_count * (self.mean_seconds_per_byte / self.site_count)


class MinimumBytesSiting(SitingStrategy):
    """Minimizes the bytes that are sent, whatever the speed of their links."""

    @override
    def list_distributions(
        self, inputs: Sequence[PlanEstimate], broadcasts: Sequence[ExchangeMethod], *, has_keys: bool
    ) -> Sequence[Redistribution]:
        """Return `broadcasts`, a gather at the site with the most bytes, and a uniform hash if `has_keys`."""
        distributions = [*broadcasts, ExchangeMethod.GATHER_LARGEST]
        return [*distributions, ExchangeMethod.HASH] if has_keys else distributions

    @override
    def score_plan(self, estimate: PlanEstimate) -> float:
        """Return the total bytes that `estimate` sends between sites."""
        return estimate.transferred_bytes


@dataclass(frozen=True)
class BroadcastThresholdSiting(SitingStrategy):
    """Broadcasts a small input and otherwise repartitions, as a planner for one data centre does."""

    with_keys: ExchangeMethod
    without_keys: ExchangeMethod

    @override
    def list_distributions(
        self, inputs: Sequence[PlanEstimate], broadcasts: Sequence[ExchangeMethod], *, has_keys: bool
    ) -> Sequence[Redistribution]:
        """Return one redistribution: the smallest of `broadcasts`, or else a repartition or gather.

        A broadcast over `MAX_BROADCAST_BYTES` is chosen only if there are no keys.
        """

        def get_sent_bytes(broadcast: ExchangeMethod) -> float:
            return inputs[1 - STATIONARY_INPUTS[broadcast]].byte_count

        if broadcasts:
            smallest_broadcast = min(broadcasts, key=get_sent_bytes)
            if get_sent_bytes(smallest_broadcast) <= MAX_BROADCAST_BYTES or not has_keys:
                return [smallest_broadcast]
        return [self.with_keys if has_keys else self.without_keys]


@dataclass(frozen=True)
class CentralSiting(SitingStrategy):
    """Sends all rows to one site after the row-wise operators."""

    site: int
    keeps_rows_in_place = False

    @override
    def list_distributions(
        self, inputs: Sequence[PlanEstimate], broadcasts: Sequence[ExchangeMethod], *, has_keys: bool
    ) -> Sequence[Redistribution]:
        """Return only the gather of all `inputs` at the central `site`."""
        return [GatherAt(self.site)]


def _sum_intermediate_bytes(estimate: PlanEstimate) -> float:
    """Return the total output bytes of the operators in `estimate`, excluding its scans."""
    if not estimate.inputs:
        return 0
    return estimate.byte_count + sum(map(_sum_intermediate_bytes, estimate.inputs))
