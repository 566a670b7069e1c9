"""A Dask cluster inside this process. Dask runs any code that it is sent, so this one opens no socket."""

import contextlib
import logging
from collections.abc import Iterator, Sequence

from distributed import Scheduler, SpecCluster, Worker
from distributed.comm.inproc import global_manager


class _NoHttpServer:
    """Dask otherwise serves its logs and state over HTTP, even without a dashboard."""

    def start_http_server(self, *args: object, **kwargs: object) -> None:
        """Do nothing, so that Dask opens no HTTP port."""


class _PrivateScheduler(_NoHttpServer, Scheduler):  # type: ignore[misc]
    pass


class _PrivateWorker(_NoHttpServer, Worker):  # type: ignore[misc]
    pass


@contextlib.contextmanager
def start_local_cluster(sites: Sequence[str], thread_count: int) -> Iterator[str]:
    """Start a worker for each of `sites`, and yield the scheduler's `inproc://` address."""
    # The host is only a label in these addresses. Dask would find one by looking up a route to the internet.
    global_manager._ip = global_manager._ip or "127.0.0.1"
    options = {"protocol": "inproc://", "dashboard": False}
    worker_options = options | {"nthreads": thread_count, "memory_limit": 0}
    workers = {
        site: {"cls": _PrivateWorker, "options": worker_options | {"resources": {site: 1}}} for site in sites
    }
    logger = logging.getLogger("distributed")
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with SpecCluster(workers, {"cls": _PrivateScheduler, "options": options}) as cluster:
            yield str(cluster.scheduler_address)
    finally:
        logger.setLevel(previous_level)
