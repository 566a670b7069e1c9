"""Dask clusters on the loopback interface, and inputs that are partitioned across their sites."""

import contextlib
import itertools
import logging
import os
import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
from distributed import Client, Scheduler, SpecCluster, Worker

from support.oracle import REPOSITORY_ROOT

SITES = ("paris", "tokyo", "lima")
LOOPBACK_OPTIONS = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}


@contextlib.contextmanager
def start_in_process_cluster(sites=SITES, **options):
    """Yield a client of a new cluster with one worker per site. `options` go to its scheduler and workers."""
    server_options = LOOPBACK_OPTIONS | options
    worker_options = server_options | {"nthreads": 1, "memory_limit": 0}
    workers = {site: {"cls": Worker, "options": worker_options | {"resources": {site: 1}}} for site in sites}
    scheduler = {"cls": Scheduler, "options": server_options | {"port": 0}}
    security = options.get("security")
    with (
        SpecCluster(workers, scheduler, silence_logs=logging.CRITICAL, security=security) as cluster,
        Client(cluster.scheduler_address, set_as_default=False, security=security) as client,
    ):
        yield client


@contextlib.contextmanager
def start_worker_process(client, site):
    """Yield the process of a new worker for `site` in the cluster of `client`, and kill it on exit."""
    command = [sys.executable, "-m", "dask", "worker", client.scheduler.address]
    command += ["--name", site, "--resources", f"{site}=1", "--nthreads", "1", "--no-nanny"]
    command += ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    python_path = os.pathsep.join([str(REPOSITORY_ROOT), str(REPOSITORY_ROOT / "tests")])
    environment = os.environ | {"PYTHONPATH": python_path}
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, env=environment) as process:
        try:
            yield process
        finally:
            process.kill()


def build_topology(tables, mbps=(80, 100, 40), **other_keys):
    """Return a value for the option `sites`, with a link of bandwidth `mbps` between each pair of `SITES`.

    `tables` maps each table name to its partitions (paths or declared sizes) by site.
    """
    sites = {site: {"tables": {}} for site in SITES}
    for name, partitions in tables.items():
        for site, partition in partitions.items():
            sites[site]["tables"][name] = partition
    links = [
        {"between": list(pair), "mbps": float(bandwidth)}
        for pair, bandwidth in zip(itertools.combinations(SITES, 2), mbps, strict=True)
    ]
    return {"sites": sites, "links": links, **other_keys}


def scatter_inputs(random, inputs, directory):
    """Write each of `inputs` to `directory` as partitions at 1 to 3 random sites, and return the topology.

    Its bandwidths are log-uniform from 0.0001 to 1,000 Mbit/s, and it has a home site with probability 0.5.
    """
    tables = {}
    for name, table in inputs.items():
        sites = sorted(random.choice(SITES, random.integers(1, 4), replace=False).tolist(), key=SITES.index)
        boundaries = [0, *np.sort(random.integers(len(table) + 1, size=len(sites) - 1)), len(table)]
        tables[name] = {site: str(directory / f"{name}-{site}.parquet") for site in sites}
        for path, (start, stop) in zip(tables[name].values(), itertools.pairwise(boundaries), strict=True):
            pq.write_table(table[start:stop], path)
    home = {"home": str(random.choice(SITES))} if random.random() < 0.5 else {}
    return build_topology(tables, 10 ** random.uniform(-4, 3, 3), **home)
