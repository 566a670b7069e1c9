"""Emulates a wide-area cluster on one machine. Requires root and iproute2.

Each site is a network namespace with one Dask worker. `tc` limits the bandwidth of the links between sites.
"""

import contextlib
import itertools
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

CLIENT_NAMESPACE = "hub"
"""The namespace of the Dask scheduler and the client. Its links to the sites are unlimited."""
SCHEDULER_ADDRESS = "tcp://10.77.0.1:8786"
_NAMESPACE_PREFIX = "fedopt-"
_DASHBOARD_FLAGS = ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


def build_namespace_command(namespace: str, *command: str) -> list[str]:
    """Return a command line that runs `command` in `namespace`."""
    return ["ip", "netns", "exec", _NAMESPACE_PREFIX + namespace, *command]


@contextlib.contextmanager
def start_cluster(link_mbps: Mapping[tuple[str, str], float], working_directory: Path) -> Iterator[None]:
    """Start a scheduler, and a worker in `working_directory` for each site that `link_mbps` names."""
    sites = list(dict.fromkeys(itertools.chain.from_iterable(link_mbps)))
    addresses = {name: f"10.77.0.{number}" for number, name in enumerate([CLIENT_NAMESPACE, *sites], 1)}
    with contextlib.ExitStack() as stack:
        for namespace, address in addresses.items():
            stack.enter_context(_create_namespace(namespace, address))
        for link in itertools.combinations(addresses, 2):
            _create_link(link, addresses, link_mbps.get(link))
        dask_commands = {CLIENT_NAMESPACE: "scheduler"}
        for site in sites:
            dask_commands[site] = (
                f"worker {SCHEDULER_ADDRESS} --no-nanny --memory-limit 0 --resources {site}=1"
            )
        for namespace, dask_command in dask_commands.items():
            arguments = [*dask_command.split(), "--host", addresses[namespace], *_DASHBOARD_FLAGS]
            command = build_namespace_command(namespace, sys.executable, "-m", "dask", *arguments)
            process = subprocess.Popen(command, cwd=working_directory, stderr=subprocess.DEVNULL)
            stack.enter_context(process)
            stack.callback(process.kill)
        yield


def _run_command(namespace: str, command: str) -> None:
    subprocess.run(build_namespace_command(namespace, *command.split()), check=True)


@contextlib.contextmanager
def _create_namespace(namespace: str, address: str) -> Iterator[None]:
    subprocess.run(["ip", "netns", "add", _NAMESPACE_PREFIX + namespace], check=True)
    try:
        _run_command(namespace, "ip link set lo up")
        _run_command(namespace, f"ip address add {address}/32 dev lo")
        yield
    finally:
        subprocess.run(["ip", "netns", "delete", _NAMESPACE_PREFIX + namespace])


def _create_link(link: tuple[str, str], addresses: Mapping[str, str], mbps: float | None) -> None:
    """Connect the two namespaces of `link` by a veth pair, limited to `mbps` in each direction."""
    left, right = link
    _run_command(
        left, f"ip link add to-{right} type veth peer name to-{left} netns {_NAMESPACE_PREFIX}{right}"
    )
    for source, target in ((left, right), (right, left)):
        device = f"to-{target}"
        _run_command(source, f"ip link set {device} up")
        _run_command(source, f"ip route add {addresses[target]}/32 dev {device} src {addresses[source]}")
        if mbps:
            _run_command(
                source, f"tc qdisc add dev {device} root tbf rate {mbps}mbit burst 128kb latency 50ms"
            )
