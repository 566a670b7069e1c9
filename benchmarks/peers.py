"""Compares fedopt's throughput and peak memory with DuckDB, hand-fused loops, Flink and Pathway.

W1 to W5 run in a new process for each engine. With --flink, Nexmark runs too. The script fails if the
digests of two results differ.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import duckdb
import peer_flink
import pyarrow as pa
import pyarrow.compute as pc
from harness import (
    NEXMARK_DIRECTORY,
    WORKLOAD_PATHS,
    Measurement,
    are_digests_equal,
    check_digests,
    compute_digest,
    generate_nexmark_events,
    generate_smart_plugs,
    prepare_duckdb_query,
    prepare_fedopt_query,
    print_header,
    print_row,
    run_with_peak_memory,
    time_best_run,
)
from workloads import BASELINE_QUERIES

import fedopt
from fedopt.explain.chart import Axis, render_line_chart

INPUT_SECONDS = {
    "DuckDB by hand": dict.fromkeys(WORKLOAD_PATHS, 2_400),
    "Hand-fused": dict.fromkeys(("W1", "W2", "W4"), 2_400),
    "Flink": {"W1": 2_400, "W2": 2_400, "W3": 600, "W4": 600},
    "Pathway": {"W1": 600, "W2": 60, "W4": 10},
}
"""The seconds of smart-plug readings, by peer and workload. fedopt gets the same input as the peer."""
NEXMARK_EVENT_COUNT = 2_000_000
NEXMARK_EVENT_TIME = "coalesce(bid.`dateTime`, auction.`dateTime`, person.`dateTime`)"


def print_measurement(engine: str, workload: str, input_seconds: int, csv_path: str | None = None) -> None:
    """Run `workload` in this process, and print the best time of four runs and the digest as JSON."""
    inputs = {"plugs": csv_path or generate_smart_plugs(input_seconds)}
    if engine == "Hand-fused":
        import peer_fused  # At module level, numba would add to the other engines' peak memory.

        run_query = peer_fused.prepare_workload(workload, inputs["plugs"])
    elif engine == "fedopt":
        run_query = prepare_fedopt_query(WORKLOAD_PATHS[workload].read_text(), inputs)
    else:
        run_query = prepare_duckdb_query(BASELINE_QUERIES[workload], inputs)

    def run_uncached() -> pa.Table:
        if csv_path:
            Path(csv_path).touch()  # A new modification time invalidates the cache of inferred types.
        return run_query()

    seconds, result = time_best_run(run_uncached, run_count=4)
    print(json.dumps([seconds, compute_digest(result)]))


def measure_command(command: Sequence[object], environment: Mapping[str, str] = {}) -> Measurement:
    """Run `command`, whose last line of output must be `[seconds, digest]` in JSON."""
    output_lines, peak_megabytes = run_with_peak_memory(command, environment)
    seconds, digest = json.loads(output_lines[-1])
    return Measurement(seconds, peak_megabytes, tuple(digest))


def measure_engine(
    engine: str, workload: str, input_seconds: int, csv_path: str | None = None
) -> Measurement:
    """Run `print_measurement` in a new process."""
    code = f"import peers; peers.print_measurement({engine!r}, {workload!r}, {input_seconds}, {csv_path!r})"
    return measure_command([sys.executable, "-c", code])


def compare_with_pathway(
    python_path: Path, workload: str, input_seconds: int
) -> tuple[Measurement, Measurement]:
    """Return the measurements of fedopt and of Pathway at its best thread count. Both read CSV."""
    with tempfile.TemporaryDirectory() as directory:
        fedopt_path = f"{directory}/fedopt.csv"
        pathway_path = f"{directory}/pathway.csv"
        readings = duckdb.from_arrow(generate_smart_plugs(input_seconds))
        readings.to_csv(fedopt_path)
        # Pathway gets epoch seconds, so it parses no timestamps.
        readings.select("* REPLACE (epoch(ts)::BIGINT AS ts)").to_csv(pathway_path)
        fedopt_run = measure_engine("fedopt", workload, input_seconds, fedopt_path)
        command = [python_path, "peer_pathway.py", workload, pathway_path]
        thread_counts = sorted({1, os.process_cpu_count()})
        pathway_runs = [measure_command(command, {"PATHWAY_THREADS": str(count)}) for count in thread_counts]
    return fedopt_run, min(pathway_runs, key=lambda run: run.seconds)


def compare_with_peer(
    peer: str, workload: str, arguments: argparse.Namespace
) -> tuple[Measurement, Measurement]:
    """Return the measurements of fedopt and of `peer` on `workload`."""
    input_seconds = INPUT_SECONDS[peer][workload]
    if peer == "Pathway":
        return compare_with_pathway(arguments.pathway, workload, input_seconds)
    if peer == "Flink":
        readings = generate_smart_plugs(input_seconds)
        flink_runs = peer_flink.measure_queries(
            arguments.flink, "workloads", [workload], readings, event_time="ts", delay_seconds=0.001
        )
        peer_run = flink_runs[workload]
    else:
        peer_run = measure_engine(peer, workload, input_seconds)
    return measure_engine("fedopt", workload, input_seconds), peer_run


def report_workloads(arguments: argparse.Namespace) -> None:
    peers = ["DuckDB by hand", "Hand-fused"]
    if arguments.flink:
        peers.append("Flink")
    if arguments.pathway:
        peers.append("Pathway")
    rows_per_second = generate_smart_plugs(1).num_rows
    speedups = {peer: [] for peer in peers}
    print_header(
        "Workload", "Peer", "M rows", "Peer, M rows/s", "fedopt", "Speedup", "Peer, peak MB", "fedopt"
    )
    for number, workload in enumerate(WORKLOAD_PATHS, 1):
        for peer in peers:
            if workload not in INPUT_SECONDS[peer]:
                continue
            fedopt_run, peer_run = compare_with_peer(peer, workload, arguments)
            check_digests(fedopt_run.digest, peer_run.digest)
            million_rows = rows_per_second * INPUT_SECONDS[peer][workload] / 1e6
            speedup = peer_run.seconds / fedopt_run.seconds
            speedups[peer].append((number, speedup))
            print_row(
                workload,
                peer,
                f"{million_rows:.3g}",
                f"{million_rows / peer_run.seconds:.3g}",
                f"{million_rows / fedopt_run.seconds:.3g}",
                f"{speedup:.3g}×",
                peer_run.peak_megabytes,
                fedopt_run.peak_megabytes,
            )
    if arguments.images:
        x_axis = Axis("Workload", 0.6, 5.4, step=1)
        y_axis = Axis("fedopt's speed, as a multiple of each peer's", 0.1, 3_000, is_logarithmic=True)
        chart = render_line_chart(x_axis, y_axis, speedups, level=(1, "the same speed"))
        (arguments.images / "peers.svg").write_text(str(chart))


def sum_columns(batch: pa.RecordBatch) -> None:
    """Sum every column of `batch`, which is the work that Flink's sink does within its measured time."""
    for column in batch.columns:
        if pa.types.is_string(column.type):
            pc.sum(pc.binary_length(column))
        elif pa.types.is_temporal(column.type):
            pc.sum(column.view(f"int{column.type.bit_width}"))
        else:
            pc.sum(column)


def run_nexmark_query(sql: str, events: pa.Table) -> None:
    fedopt.optimize(sql, {"events": events}, changes=True).execute(sink=sum_columns).run()


def report_nexmark(jar_directory: Path, query_names: list[str]) -> None:
    events = generate_nexmark_events(NEXMARK_EVENT_COUNT)
    print_header("Query", "Flink, M events/s", "fedopt", "Speedup")
    flink_runs = peer_flink.measure_queries(
        jar_directory, "nexmark", query_names, events, event_time=NEXMARK_EVENT_TIME, delay_seconds=4
    )
    speedups, mismatches = [], []
    for name, flink_run in flink_runs.items():
        sql = (NEXMARK_DIRECTORY / f"{name}.sql").read_text()
        seconds, _ = time_best_run(partial(run_nexmark_query, sql, events))
        if "proctime() AS" not in sql:  # Processing-time windows are nondeterministic.
            changes = pa.table(fedopt.optimize(sql, {"events": events}, changes=True).execute())
            digest = compute_digest(changes, hashes_strings=False)
            if not are_digests_equal(digest, flink_run.digest):
                mismatches.append(f"{name}: fedopt's digest is {digest}, but Flink's is {flink_run.digest}.")
        speedups.append(flink_run.seconds / seconds)
        print_row(
            name,
            f"{NEXMARK_EVENT_COUNT / flink_run.seconds / 1e6:.2f}",
            f"{NEXMARK_EVENT_COUNT / seconds / 1e6:.1f}",
            f"{speedups[-1]:.1f}×",
        )
    print_row("Geometric mean", "", "", f"{statistics.geometric_mean(speedups):.1f}×")
    if mismatches:
        raise SystemExit("\n".join(mismatches))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flink", type=Path, help="the directory pyflink/lib of apache-flink-libraries")
    parser.add_argument("--pathway", type=Path, help="a Python executable that has Pathway installed")
    parser.add_argument("--images", type=Path, help="output directory for the chart")
    parser.add_argument("--nexmark", nargs="*", help="run only Nexmark, or only these of its queries")
    arguments = parser.parse_args()
    if arguments.nexmark is None:
        report_workloads(arguments)
    if arguments.flink:
        report_nexmark(arguments.flink, arguments.nexmark or list(peer_flink.load_scripts("nexmark")))


if __name__ == "__main__":
    main()
