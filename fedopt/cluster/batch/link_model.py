"""Predicts when transfers finish on links that are already reserved.

Sites are indices. A quantity per link is a matrix with a row for each origin and a column for each target.
`free_times` is such a matrix: the time from which each link is available.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedopt.costs.network import Network

type FloatArray = NDArray[np.float64]

TRANSFER_STARTUP_SECONDS = 0.02
"""The time to start a transfer, in addition to a round trip."""
_DEADLINE_GRID = np.linspace(0, 1, 17)[:, None, None]
_GRID_REFINEMENT_COUNT = 3


class DistributedData(NamedTuple):
    """Rows that are spread over the sites."""

    byte_counts: FloatArray
    """By site."""
    ready_times: FloatArray
    """When each site has its rows."""


class Shuffle(NamedTuple):
    """The transfers that redistribute one input."""

    byte_counts: FloatArray
    """By link. The diagonal is what stays at each site."""
    ready_times: FloatArray
    """When each origin can start to send."""


class ShuffleTimes(NamedTuple):
    free_times: FloatArray
    arrival_times: FloatArray
    """When each site has received everything."""


class _TransferBounds(NamedTuple):
    """A row for each input at each origin, and a column for each target that would receive all of it."""

    start_times: FloatArray
    durations: FloatArray

    @property
    def finish_times(self) -> FloatArray:
        """For each target site, the earliest time at which it could finish if it received all inputs."""
        finish_times: FloatArray = (self.start_times + self.durations).max(axis=0)
        return finish_times


@dataclass(frozen=True)
class LinkModel:
    """The links of a network. Each carries one transfer at a time."""

    seconds_per_byte: FloatArray
    latencies: FloatArray
    """The fixed seconds of each transfer."""

    @classmethod
    def from_network(cls, network: Network) -> LinkModel:
        """Return the model of `network`. The link from a site to itself takes no time."""
        site_count = len(network.sites)
        seconds_per_byte = np.zeros((site_count, site_count))
        latencies = np.zeros((site_count, site_count))
        for row, origin in enumerate(network.sites):
            for column, target in enumerate(network.sites):
                if origin != target:
                    seconds_per_byte[row, column] = 1 / network.get_bandwidth(origin, target)
                    latencies[row, column] = TRANSFER_STARTUP_SECONDS + network.round_trip_seconds.get(
                        (origin, target), 0
                    )
        return cls(seconds_per_byte, latencies)

    def create_free_times(self, now: float = 0) -> FloatArray:
        """Return the matrix of the times from which links are available, by origin and target, all `now`."""
        return np.full(self.seconds_per_byte.shape, float(now))

    def estimate_transfer_seconds(self, byte_counts: FloatArray) -> FloatArray:
        """Return the seconds for each link to send its entry of `byte_counts`, or 0 if that is 0."""
        return np.where(byte_counts > 0, self.latencies + byte_counts * self.seconds_per_byte, 0)

    def simulate_shuffles(self, free_times: FloatArray, shuffles: Sequence[Shuffle]) -> ShuffleTimes:
        """Return when each link is available again after `shuffles`, and when each site has received its
        rows.

        `free_times` has the time from which each link is available before, and is not changed. The shuffles
        reserve the links in the order in which their rows become ready.
        """
        arrival_times = np.zeros(len(free_times))
        for shuffle in sorted(shuffles, key=lambda shuffle: shuffle.ready_times.max()):
            seconds = self.estimate_transfer_seconds(shuffle.byte_counts)
            ready_times = shuffle.ready_times[:, None]
            uses_link = seconds > 0
            end_times = np.where(uses_link, np.maximum(free_times, ready_times) + seconds, ready_times)
            free_times = np.where(uses_link, end_times, free_times)
            arrival_times = np.maximum(
                arrival_times, np.where(shuffle.byte_counts > 0, end_times, 0).max(axis=0)
            )
        return ShuffleTimes(free_times, arrival_times)

    def find_fastest_site(self, free_times: FloatArray, inputs: Sequence[DistributedData]) -> int:
        """Return the index of the site that can receive all of `inputs` soonest.

        `free_times` has the time from which each link is available.
        """
        return int(self._compute_bounds(free_times, inputs, 0).finish_times.argmin())

    def find_best_shares(
        self, free_times: FloatArray, inputs: Sequence[DistributedData], work_seconds: float = 0
    ) -> FloatArray:
        """Return the fraction of the keys of `inputs` to send to each site, so that the last finishes
        soonest.

        `free_times` has the time from which each link is available, and `work_seconds` is the time to process
        all keys at one site.

        By a deadline, a site can take as much as its slowest link delivers. A grid search finds the first
        deadline at which all sites together can take everything. On idle links, each share is inversely
        proportional to the time of that link.
        """
        bounds = self._compute_bounds(free_times, inputs, work_seconds)
        earliest = float(bounds.start_times.min())
        latest = float(bounds.finish_times.min())
        shares_per_second = 1 / (bounds.durations + 1e-12)
        for _ in range(_GRID_REFINEMENT_COUNT):
            deadlines = earliest + _DEADLINE_GRID * (latest * (1 + 1e-9) + 1e-9 - earliest)
            shares = ((deadlines - bounds.start_times) * shares_per_second).min(axis=1).clip(0)
            index = int(shares.sum(axis=1).searchsorted(1).clip(1, len(_DEADLINE_GRID) - 1))
            earliest, latest = deadlines[index - 1 : index + 1].ravel().tolist()
        best_shares: FloatArray = shares[index] / shares[index].sum()
        return best_shares

    def _compute_bounds(
        self, free_times: FloatArray, inputs: Sequence[DistributedData], work_seconds: float
    ) -> _TransferBounds:
        """Return the start time and the duration of sending each site's share of `inputs` to each target
        site.

        `free_times` has the time from which each link is available. Each duration includes `work_seconds`,
        the time to process all rows at the target.
        """
        byte_counts = np.array([data.byte_counts for data in inputs])
        ready_times = np.array([data.ready_times for data in inputs])
        if len(inputs) > 1:  # The inputs at one origin share its links, so their sum is a bound too.
            first_ready_times = np.where(byte_counts > 0, ready_times, np.inf).min(axis=0)
            byte_counts = np.vstack([byte_counts, byte_counts.sum(axis=0)])
            ready_times = np.vstack([ready_times, first_ready_times])
        input_indices, origins = np.nonzero(byte_counts)
        seconds_per_byte = self.seconds_per_byte[origins]
        ready_times = ready_times[input_indices, origins][:, None]
        remote_start_times = np.maximum(free_times[origins], ready_times) + self.latencies[origins]
        return _TransferBounds(
            start_times=np.where(seconds_per_byte > 0, remote_start_times, ready_times),
            durations=byte_counts[input_indices, origins][:, None] * seconds_per_byte + work_seconds,
        )
