"""The connection to a Dask cluster, and the mapping from sites to its workers."""

import asyncio
import contextlib
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

from fedopt.cluster.reservations import hold_reservation, release_reservation
from fedopt.cluster.rpc import PROCESS_ID, WorkerLostError, call_worker, get_versions, install_handler
from fedopt.common.duckdb_connection import MEMORY_FRACTION
from fedopt.errors import Error, ExecutionError, OptionError
from fedopt.execution.batch_config import BatchConfig

CONNECT_TIMEOUT_SECONDS = 10
REPLACEMENT_SECONDS = 60
"""How long a run waits for a new worker at a site that has lost its worker."""
MAX_ATTEMPTS = 4
"""How many times a query is started if it loses a worker each time without making progress."""
_POLL_SECONDS = 0.25

type WorkerCall = tuple[str, Callable[[], object]]
"""A worker's address, and the function to run there."""


class DaskCluster:
    """A reference-counted connection to the user's Dask cluster, or to one with a local worker per site."""

    def __init__(self, cluster: Any, sites: Sequence[str], thread_count: int) -> None:
        """Validate `cluster`: a scheduler address, a Dask client, or None for an in-process cluster.

        If `sites` is empty, each worker is a site. `thread_count` applies to each in-process worker. No
        connection is opened until `connect`.
        """
        if cluster is not None and not isinstance(cluster, str) and not hasattr(cluster, "scheduler_info"):
            raise OptionError(
                f'cluster takes an address such as "tcp://host:8786", or a Dask client, not {cluster!r}.'
            )
        if getattr(cluster, "asynchronous", False):
            raise OptionError("cluster takes a Dask client that is not asynchronous.")
        self.is_local = cluster is None
        self.client: Any = None
        self._address_or_client = cluster
        self._declared_sites = sites
        self._thread_count = thread_count
        self._lock = threading.RLock()
        self._reference_count = 0
        self._cleanup = contextlib.ExitStack()

    @contextlib.contextmanager
    def connect(self) -> Iterator[None]:
        """Keep `client` connected for the duration of the block. Blocks may nest or overlap."""
        with self._lock:
            if not self._reference_count:
                with contextlib.ExitStack() as cleanup:
                    self.client = self._create_client(cleanup)
                    self._cleanup = cleanup.pop_all()
            self._reference_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._reference_count -= 1
                if not self._reference_count:
                    self._cleanup.close()

    def list_workers(self) -> dict[str, dict[str, Any]]:
        """Return the scheduler's description of each worker by address, in the order of their names."""
        try:
            workers = self.client.sync(self.client.scheduler.identity, n_workers=-1)["workers"]
        except (OSError, AttributeError) as error:  # `client.scheduler` is None once the connection is lost.
            raise ExecutionError(f"The cluster's scheduler is gone: {error}") from error
        return dict(sorted(workers.items(), key=lambda item: str(item[1]["name"])))

    def list_worker_sites(self) -> list[str]:
        """Return the site name `worker NAME` of each worker. Raises `OptionError` if there is none."""
        sites = [_format_site_name(worker) for worker in self.list_workers().values()]
        if not sites:
            raise OptionError("The cluster has no worker. Start one with: dask worker ADDRESS")
        return sites

    def prepare_workers(
        self, sites: Sequence[str], should_wait: Callable[[], bool] = lambda: False
    ) -> dict[str, str]:
        """Install fedopt's call handler on a worker for each of `sites`, and return the addresses by site.

        While `should_wait` returns true, a site without a worker has `REPLACEMENT_SECONDS` to get one. Raises
        `WorkerLostError` for an unreachable worker, and `OptionError` for one with other package versions.
        """
        addresses = self._wait_for_workers(sites, should_wait)
        workers = list(set(addresses.values()))
        replies = self.client.run(install_handler, PROCESS_ID, workers=workers, on_error="return")
        for address, reply in replies.items():
            if isinstance(reply, OSError):
                raise WorkerLostError(f"The worker {address} cannot be reached ({reply}).")
            if reply != get_versions():
                raise OptionError(
                    f"The worker {address} needs {_format_versions(get_versions())},"
                    f" but has: {_format_versions(reply)}"
                )
        return addresses

    @contextlib.contextmanager
    def reserve_workers(self, addresses: Iterable[str]) -> Iterator[None]:
        """Keep a task on each worker in `addresses` for the duration of the block.

        Dask retires workers and schedulers that have no task. An in-process cluster gets no tasks.
        """
        futures = {}
        if not self.is_local:
            for address in set(addresses):
                key = f"fedopt-reservation-{uuid.uuid4().hex}"
                futures[address] = self.client.submit(
                    partial(hold_reservation, key), workers=[address], key=key
                )
        try:
            yield
        finally:
            for address, future in futures.items():
                # Dask logs a warning if the user closes the cluster while the task still runs.
                with contextlib.suppress(Error, TimeoutError, CancelledError):
                    [had_started] = self.call_workers((address, partial(release_reservation, future.key)))
                    if had_started:
                        future.exception(_POLL_SECONDS)
                future.release()

    def fit_memory_limit(self, config: BatchConfig, address: str | None) -> BatchConfig:
        """Return `config` with `MEMORY_FRACTION` of the Dask memory limit of the worker at `address`.

        `config` is unchanged if it has a `memory_limit`, `address` is None, or the worker has no limit.
        """
        if config.memory_limit or address is None:
            return config
        worker_limit = self.list_workers().get(address, {}).get("memory_limit")
        return replace(config, memory_limit=int(MEMORY_FRACTION * worker_limit)) if worker_limit else config

    def call_workers(self, *calls: WorkerCall) -> list[Any]:
        """Run `calls` concurrently, block until all have returned, and return their results in order.

        Raises the first error of a call, or `WorkerLostError` once the scheduler no longer lists a called
        worker.
        """

        async def gather_results() -> list[Any]:
            coroutines = [call_worker(self.client.rpc, address, function) for address, function in calls]
            return await asyncio.gather(*coroutines)

        future = asyncio.run_coroutine_threadsafe(gather_results(), self.client.loop.asyncio_loop)
        try:
            while True:
                with contextlib.suppress(TimeoutError):
                    return future.result(_POLL_SECONDS)
                self.check_workers(address for address, _ in calls)
        finally:
            future.cancel()

    def check_workers(self, addresses: Iterable[str]) -> None:
        """Raise `WorkerLostError` if the scheduler no longer lists one of `addresses`."""
        lost_addresses = set(addresses) - self.list_workers().keys()
        if lost_addresses:
            raise WorkerLostError(f"The worker {min(lost_addresses)} has left the cluster.")

    def _wait_for_workers(self, sites: Sequence[str], should_wait: Callable[[], bool]) -> dict[str, str]:
        """Poll until each of `sites` has a worker, and return the addresses by site.

        While a site has none, raise `OptionError` if `should_wait()` is false, and `ExecutionError` after
        `REPLACEMENT_SECONDS`.
        """
        deadline = time.monotonic() + REPLACEMENT_SECONDS
        while True:
            addresses = self._find_addresses(sites)
            missing_sites = [site for site in sites if site not in addresses]
            if not missing_sites:
                return addresses
            message = f"The cluster has no worker for the site {missing_sites[0]}."
            message += " Start one with: dask worker ADDRESS"
            if self._declared_sites:
                message += f" --resources {missing_sites[0]}=1"
            if not should_wait():
                raise OptionError(message)
            if time.monotonic() >= deadline:
                raise ExecutionError(message)
            time.sleep(_POLL_SECONDS)

    def _find_addresses(self, sites: Sequence[str]) -> dict[str, str]:
        """Return a worker address for each of `sites` that has a worker.

        A declared site matches a Dask resource name. Otherwise sites match by worker name, and any worker
        substitutes for a missing one.
        """
        workers = self.list_workers()
        addresses: dict[str, str] = {}
        if self._declared_sites:
            for address, worker in workers.items():
                for site in worker["resources"]:
                    if site in sites:
                        addresses.setdefault(site, address)
        elif workers:
            # Without declared sites, any worker can replace a lost one.
            by_site = {_format_site_name(worker): address for address, worker in workers.items()}
            substitutes = list(reversed(workers))
            for index, site in enumerate(sites):
                addresses[site] = by_site.get(site, substitutes[index % len(substitutes)])
        return addresses

    def _create_client(self, cleanup: contextlib.ExitStack) -> Any:
        """Return the user's Dask client, or a new one for the address or for a new in-process cluster.

        Whatever is created is registered with `cleanup`. Raises `OptionError` if Dask is not installed, the
        user's client is closed, or the connection fails.
        """
        if not find_spec("distributed"):
            raise OptionError(
                "Running on sites or on a cluster needs Dask. Install fedopt with its extra: cluster"
            )
        from distributed import Client

        from fedopt.cluster.local_cluster import start_local_cluster

        if self.is_local:
            # Its workers are in this process, so the user's script needs no `__main__` guard.
            address = cleanup.enter_context(start_local_cluster(self._declared_sites, self._thread_count))
        elif isinstance(self._address_or_client, str):
            address = self._address_or_client
        elif self._address_or_client.status == "running":
            return self._address_or_client
        else:
            raise OptionError("The Dask client is closed.")
        try:
            return cleanup.enter_context(
                Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
            )
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise OptionError(f"Cannot connect to the cluster {address}: {error}") from error


def _format_site_name(worker: Mapping[str, Any]) -> str:
    """Return the site name `worker NAME`, given the Dask scheduler's description of a `worker`."""
    return f"worker {worker['name']}"


def _format_versions(versions: Mapping[str, str] | Exception) -> str:
    """Return `versions` as "package version, ...", or the message if it is the error from querying them."""
    if isinstance(versions, Exception):
        return str(versions)
    return ", ".join(f"{name} {version}" for name, version in versions.items())
