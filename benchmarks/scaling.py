"""Measures the speedup of a keyed aggregate from one worker to two, for several key distributions.

In `threads`, the workers are threads of one process and the rows are in memory. In `dask`, they are Dask
workers that are each pinned to a core and read half of the rows from Parquet.
"""

import argparse
import contextlib
import logging
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from harness import (
    check_results,
    format_ratio,
    format_throughput,
    prepare_fedopt_query,
    print_header,
    print_row,
    time_best_run,
)

import fedopt

SQL = """SELECT window_end, k, avg(x) AS mean, max(x) AS peak
    FROM TUMBLE(t, ts, INTERVAL 1 MINUTE) GROUP BY ALL"""
SITES = ("a", "b")
SCHEDULER_OPTIONS = {"host": "127.0.0.1", "port": 0, "dashboard": False, "dashboard_address": "127.0.0.1:0"}
WORKER_FLAGS = (
    "--no-nanny --nthreads 1 --memory-limit 0 --host 127.0.0.1 --no-dashboard --dashboard-address 127.0.0.1:0"
)


def generate_inputs(row_count: int) -> Iterator[tuple[str, pa.Table]]:
    """Yield a label and a table for each key distribution. Each table spans four windows."""
    rng = np.random.default_rng(0)
    columns = {
        "ts": pa.array(np.arange(row_count) * (240_000_000 // row_count), pa.timestamp("us")),
        "x": rng.random(row_count),
    }
    for key_count in (1_000, 100_000, 1_000_000):
        keys = pa.array(rng.integers(key_count, size=row_count) * 7_919)
        yield f"{key_count:,} integer keys", pa.table(columns | {"k": keys})
        yield f"{key_count:,} string keys", pa.table(columns | {"k": keys.cast(pa.string())})
    is_hot_key = rng.random(row_count) < 0.9
    skewed_keys = pa.array(np.where(is_hot_key, 0, rng.integers(100_000, size=row_count) * 7_919))
    yield "100,000 string keys, 90% on one", pa.table(columns | {"k": skewed_keys.cast(pa.string())})


def measure_speedup(
    row_count: int, run_serial: Callable[[], pa.Table], run_parallel: Callable[[], pa.Table]
) -> list[str]:
    """Return table cells: the throughput of each function and their ratio. Exit if the results differ."""
    serial_seconds, expected = time_best_run(run_serial)
    parallel_seconds, actual = time_best_run(run_parallel)
    check_results(actual, expected)
    return [
        format_throughput(row_count, serial_seconds),
        format_throughput(row_count, parallel_seconds),
        format_ratio(serial_seconds / parallel_seconds),
    ]


def describe_partitioning(plan: fedopt.Plan) -> str:
    """Return how the exchange of `plan` partitions rows, or "no" if `plan` has no exchange."""
    for operator in plan.operators:
        if "exchange_1" in operator.steps:
            return operator.steps["exchange_1"].removeprefix("to 2 parts ")
    return "no"


def report_thread_scaling(row_count: int) -> None:
    print_header("Keys", "One worker, M rows/s", "Two", "Ratio", "Partitioned")
    for label, table in generate_inputs(row_count):
        inputs = {"t": table}
        partitioning = describe_partitioning(fedopt.optimize(SQL, inputs, workers=2))
        run_serial = prepare_fedopt_query(SQL, inputs, workers=1)
        run_parallel = prepare_fedopt_query(SQL, inputs, workers=2)
        print_row(label, *measure_speedup(row_count, run_serial, run_parallel), partitioning)


@contextlib.contextmanager
def start_cluster() -> Iterator[object]:
    """Start a Dask worker process for each of SITES, pinned to one core, and yield a client."""
    from distributed import Client, Scheduler, SpecCluster  # The `threads` experiment runs without Dask.

    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(SpecCluster({}, {"cls": Scheduler, "options": SCHEDULER_OPTIONS}))
        for core, site in enumerate(SITES):
            arguments = f"-m dask worker {cluster.scheduler_address} --resources {site}=1 {WORKER_FLAGS}"
            command = ["taskset", "-c", str(core), sys.executable, *arguments.split()]
            process = stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
            stack.callback(process.kill)
        client = stack.enter_context(Client(cluster))
        client.wait_for_workers(len(SITES))
        yield client


def report_dask_scaling(row_count: int) -> None:
    print_header("Keys", "One worker, M rows/s", "Two", "Ratio")
    with start_cluster() as client, tempfile.TemporaryDirectory() as directory:
        paths = {name: str(Path(directory, f"{name}.parquet")) for name in ("all", *SITES)}
        one_site = {"sites": {"a": {"tables": {"t": paths["all"]}}}}
        two_sites = {
            "sites": {site: {"tables": {"t": paths[site]}} for site in SITES},
            "links": [{"between": list(SITES), "mbps": 2_000}],
        }
        run_serial = prepare_fedopt_query(SQL, {}, sites=one_site, cluster=client)
        run_parallel = prepare_fedopt_query(SQL, {}, sites=two_sites, cluster=client)
        for label, table in generate_inputs(row_count):
            pq.write_table(table, paths["all"])
            pq.write_table(table[::2], paths["a"])
            pq.write_table(table[1::2], paths["b"])
            print_row(label, *measure_speedup(row_count, run_serial, run_parallel))


def main() -> None:
    experiments = {"threads": report_thread_scaling, "dask": report_dask_scaling}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiments", nargs="*", choices=list(experiments))
    parser.add_argument("--rows", dest="row_count", type=int, default=40_000_000)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    for name in arguments.experiments or experiments:
        experiments[name](arguments.row_count)


if __name__ == "__main__":
    main()
