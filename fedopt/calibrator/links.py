"""Measures the links between sites, as Dask moves data over them."""

import itertools
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedopt.calibrator.regression import round_significant
from fedopt.cluster.dask_cluster import DaskCluster
from fedopt.cluster.rpc import call_peer
from fedopt.cluster.topology import BYTES_PER_MEGABIT, read_topology
from fedopt.common.atomic_files import replace_atomically
from fedopt.errors import OptionError, OutputError
from fedopt.optimizer.statistics.declared import parse_positive

DEFAULT_LINK_SECONDS = 1
_MAX_LINK_SECONDS = 3_600
_INITIAL_PAYLOAD_BYTES = 1 << 16
_MAX_PAYLOAD_BYTES = 1 << 27
_MAX_PAYLOAD_GROWTH = 8
_PING_COUNT = 4


class _LinkMeasurement(NamedTuple):
    bytes_per_second: float
    round_trip_seconds: float


def calibrate_sites(
    sites: str | os.PathLike[str],
    cluster: object,
    *,
    output: str | os.PathLike[str] | None = None,
    seconds: float | None = None,
    progress: Callable[[float], None] = lambda _: None,
) -> dict[tuple[str, str], float]:
    """Write the measured `mbps` and `ms` of each link to a sites file, and return `mbps` by direction.

    Args:
        sites: The sites file. If it lists no link, all pairs of sites are measured. The rest stays as it is.
        cluster: As for `optimize()`.
        output: The file to write, instead of `sites`.
        seconds: The approximate time for each direction of a link.
        progress: A function that is called after each link with the fraction that is done.
    """
    seconds = parse_positive(
        "seconds", DEFAULT_LINK_SECONDS if seconds is None else seconds, _MAX_LINK_SECONDS
    )
    if cluster is None or not isinstance(sites, str | os.PathLike):
        raise OptionError(
            "Measuring links needs a sites file, and the cluster whose workers are at those sites."
        )
    topology = read_topology(sites, requires_bandwidths=False)
    site_names = topology.network.sites
    links = topology.declared_links or list(itertools.combinations(site_names, 2))
    mbps = {}
    dask_cluster = DaskCluster(cluster, site_names, 1)
    with dask_cluster.connect():
        import tomlkit  # It comes with the extra `cluster`, whose absence `connect` reports.

        addresses = dask_cluster.prepare_workers(site_names)
        document = tomlkit.parse(Path(sites).read_text("utf-8-sig"))
        link_sections = document.setdefault("links", tomlkit.aot())
        for index, (first, second) in enumerate(links):
            round_trips = []
            for origin, target in ((first, second), (second, first)):
                measure = partial(_measure_link, addresses[target], addresses[origin], seconds)
                (measurement,) = dask_cluster.call_workers((addresses[target], measure))
                mbps[origin, target] = round_significant(measurement.bytes_per_second / BYTES_PER_MEGABIT)
                round_trips.append(measurement.round_trip_seconds)
            if not topology.declared_links:
                link_sections.append({"between": [first, second]})
            link_sections[index].update(
                mbps=[mbps[first, second], mbps[second, first]], ms=round(min(round_trips) * 1e3, 1)
            )
            progress((index + 1) / len(links))
    try:
        with replace_atomically(Path(output or sites).resolve()) as file:
            file.write(tomlkit.dumps(document).encode())
    except OSError as error:
        raise OutputError(f"Cannot write {output or sites}: {error.strerror}.") from error
    return mbps


def _measure_link(target_address: str, origin_address: str, seconds: float) -> _LinkMeasurement:
    """Measure the bandwidth and round trip from `origin_address` to `target_address`.

    It runs on the target's worker, and fetches growing payloads until one takes half of `seconds` or reaches
    `_MAX_PAYLOAD_BYTES`.
    """

    def time_fetch(byte_count: int) -> float:
        start_time = time.perf_counter()
        call_peer(target_address, origin_address, partial(_generate_payload, byte_count))
        return time.perf_counter() - start_time

    round_trip_seconds = min(time_fetch(0) for _ in range(_PING_COUNT))
    byte_count = _INITIAL_PAYLOAD_BYTES
    while True:
        transfer_seconds = max(time_fetch(byte_count) - round_trip_seconds, 1e-6)
        if transfer_seconds >= seconds / 2 or byte_count >= _MAX_PAYLOAD_BYTES:
            return _LinkMeasurement(byte_count / transfer_seconds, round_trip_seconds)
        growth = min(seconds / transfer_seconds, _MAX_PAYLOAD_GROWTH)
        byte_count = min(int(byte_count * growth), _MAX_PAYLOAD_BYTES)


def _generate_payload(byte_count: int) -> bytes:
    """Return `byte_count` random bytes, which a link cannot compress."""
    return np.resize(np.frombuffer(os.urandom(min(byte_count, 1 << 20)), np.uint8), byte_count).tobytes()
