"""Measures unbounded runs: end-to-end latency, Kafka throughput, idle CPU usage and checkpoint overhead.

Arguments select experiments: `latency`, `kafka`, `idle` and `checkpoints`.
"""

import argparse
import contextlib
import itertools
import logging
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import confluent_kafka as kafka
import numpy as np
import pyarrow as pa
from harness import print_header, print_row, time_best_run

import fedopt

TABLE_DECLARATION = "CREATE TABLE t (ts TIMESTAMP, k BIGINT, v DOUBLE, WATERMARK FOR ts AS ts)"
ROWS_PER_SECOND = 100_000
PUSHES_PER_SECOND = 1_000
LATENCY_RUN_SECONDS = 20
LATENCY_WINDOW_MS = 20
IDLE_RUN_SECONDS = 10
CHECKPOINT_RUN_SECONDS = 30
PARTITION_COUNT = 4
MESSAGE_COUNT = 2_000_000
MOCK_BROKER_SCRIPT = """
import sys, confluent_kafka
producer = confluent_kafka.Producer({"test.mock.num.brokers": 1, "log_level": 0})
(broker,) = producer.list_topics(timeout=10).brokers.values()
print(f"{broker.host}:{broker.port}", flush=True)
sys.stdin.read()
"""


class LatencyCase(NamedTuple):
    aggregate: str
    pushes_dicts: bool = False
    has_checkpoints: bool = False


LATENCY_CASES = (
    LatencyCase("avg"),
    LatencyCase("avg", has_checkpoints=True),
    LatencyCase("avg", pushes_dicts=True),
    LatencyCase("median"),
)


def build_query(aggregate: str = "avg", window_ms: int = 1_000, table_options: str = "") -> str:
    with_clause = f"WITH ({table_options})" if table_options else ""
    return f"""{TABLE_DECLARATION} {with_clause};
        SELECT window_end, k, {aggregate}(v) FROM TUMBLE(t, ts, '{window_ms} ms') GROUP BY ALL"""


@contextlib.contextmanager
def run_in_background(result: fedopt.Result) -> Iterator[threading.Thread]:
    """Run `result` on a new thread, and stop it on exit."""
    thread = threading.Thread(target=result.run)
    thread.start()
    try:
        yield thread
    finally:
        result.stop()
        thread.join()


def measure_latencies(case: LatencyCase, directory: Path) -> np.ndarray:
    """Return the latency of each window in milliseconds.

    It runs from the scheduled time of the row that closes the window to the sink call with its last result.
    """
    row_numbers = np.arange(ROWS_PER_SECOND * LATENCY_RUN_SECONDS)
    timestamps = pa.array(row_numbers * (10**6 // ROWS_PER_SECOND), pa.timestamp("us"))
    rows = pa.record_batch({"ts": timestamps, "k": row_numbers * 7 % 1_000, "v": row_numbers / 8})
    rows_per_push = ROWS_PER_SECOND // PUSHES_PER_SECOND
    batches = [rows.slice(offset, rows_per_push) for offset in range(0, len(rows), rows_per_push)]
    sql = build_query(case.aggregate, LATENCY_WINDOW_MS)
    fedopt.optimize(sql, {"t": iter(batches[:50])}).execute().run()  # The warm-up loads the kernels.

    inlet = fedopt.Inlet()
    plan = fedopt.optimize(sql, {"t": inlet}, latency=0.02, rates={"t": ROWS_PER_SECOND})
    start_time = time.monotonic() + 0.5
    output_times: dict[int, float] = {}

    def record_output_times(batch: pa.RecordBatch) -> None:
        window_ends = batch["window_end"].cast(pa.int64()).unique().to_pylist()
        output_times.update(dict.fromkeys(window_ends, time.monotonic()))

    def push_batches() -> None:
        with inlet:
            for index, batch in enumerate(batches):
                time.sleep(max(start_time + index / PUSHES_PER_SECOND - time.monotonic(), 0))
                inlet.push(batch.to_pylist() if case.pushes_dicts else batch)

    checkpoint_directory = tempfile.mkdtemp(dir=directory) if case.has_checkpoints else None
    threading.Thread(target=push_batches).start()
    plan.execute(sink=record_output_times, checkpoint=checkpoint_directory).run()
    latencies = [output_time - start_time - end / 1e6 for end, output_time in output_times.items()]
    return np.array(latencies[:-1]) * 1e3  # The end of the input closes the last window, not a row.


def report_latency(directory: Path) -> None:
    print_header("Aggregate", "Pushed as", "Checkpoints", "Median, ms", "99th percentile, ms")
    for case in LATENCY_CASES:
        percentiles = np.percentile(measure_latencies(case, directory), [50, 99])
        print_row(
            f"`{case.aggregate}`",
            "dicts" if case.pushes_dicts else "batches",
            "yes" if case.has_checkpoints else "no",
            *percentiles.round(1),
        )


@contextlib.contextmanager
def start_mock_broker() -> Iterator[str]:
    """Start librdkafka's mock broker in a subprocess, fill its topic `t`, and yield its address."""
    command = [sys.executable, "-c", MOCK_BROKER_SCRIPT]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        address = process.stdout.readline().decode().strip()
        produce_messages(address)
        yield address


def produce_messages(address: str) -> None:
    settings = {
        "bootstrap.servers": address,
        "compression.type": "zstd",  # The mock broker retains only 5 MB of each partition.
        "linger.ms": 200,
        "queue.buffering.max.messages": MESSAGE_COUNT,
    }
    producer = kafka.Producer(settings)
    timestamps = (np.arange(MESSAGE_COUNT) // 100).astype("datetime64[ms]").astype(str).tolist()
    for index, timestamp in enumerate(timestamps):
        value = f'{{"ts":"{timestamp}","k":{index * 7 % 1_000},"v":{index % 800 / 8},"site":"north"}}'
        producer.produce("t", value, partition=index % PARTITION_COUNT)
    producer.flush()


def build_kafka_options(address: str) -> str:
    return f"connector = 'kafka', topic = 't', properties.bootstrap.servers = '{address}'"


def consume_with_client(address: str) -> None:
    """Read every message with the Kafka client alone, without decoding."""
    settings = {
        "bootstrap.servers": address,
        "group.id": "bare",
        "fetch.queue.backoff.ms": 5,
        "enable.auto.commit": False,
    }
    with contextlib.closing(kafka.Consumer(settings)) as consumer:
        consumer.assign([kafka.TopicPartition("t", partition, 0) for partition in range(PARTITION_COUNT)])
        remaining_count = MESSAGE_COUNT
        while remaining_count:
            remaining_count -= len(consumer.consume(min(8_192, remaining_count), 1))


def consume_with_fedopt(plan: fedopt.Plan, checkpoint_parent: Path | None = None) -> None:
    """Run `plan` until it has read every message. Checkpoints go to a new child of `checkpoint_parent`."""
    checkpoint_directory = tempfile.mkdtemp(dir=checkpoint_parent) if checkpoint_parent else None
    result = plan.execute(checkpoint=checkpoint_directory)
    with run_in_background(result) as thread:
        while thread.is_alive() and result.stats.input_rows < MESSAGE_COUNT:
            time.sleep(0.01)
    if result.stats.input_rows != MESSAGE_COUNT or result.stats.late_rows:
        raise SystemExit(f"Expected {MESSAGE_COUNT:,} input rows and no late row: {result.stats.inputs}")


def report_kafka_throughput(directory: Path) -> None:
    print_header("Reader", "M messages/s")
    with start_mock_broker() as address:
        plan = fedopt.optimize(build_query(table_options=build_kafka_options(address)))
        readers = {
            "The client alone, without decoding": partial(consume_with_client, address),
            "A windowed average": partial(consume_with_fedopt, plan),
            "The same with checkpoints": partial(consume_with_fedopt, plan, directory),
        }
        for name, read_messages in readers.items():
            seconds, _ = time_best_run(read_messages)
            print_row(name, f"{MESSAGE_COUNT / seconds / 1e6:.2f}")


def measure_idle_cpu(plan: fedopt.Plan, directory: Path) -> float:
    """Return the fraction of a core that `plan` uses with checkpoints on, once it has started."""
    with run_in_background(plan.execute(checkpoint=tempfile.mkdtemp(dir=directory))):
        time.sleep(3)
        start_time = time.process_time()
        time.sleep(IDLE_RUN_SECONDS)
        return (time.process_time() - start_time) / IDLE_RUN_SECONDS


def report_idle_cpu(directory: Path) -> None:
    path = directory / "t.jsonl"
    path.write_text('{"ts": "2026-01-01", "k": 1, "v": 1}\n')
    print_header("Idle input", "CPU usage of one core")
    with start_mock_broker() as address:
        options_by_input = {
            "An inlet": "",
            "A followed file": f"path = '{path}', follow = true, idle_timeout = '1s'",
            "Kafka": f"{build_kafka_options(address)}, start = 'latest', idle_timeout = '1s'",
        }
        for name, table_options in options_by_input.items():
            inputs = None if table_options else {"t": fedopt.Inlet()}
            plan = fedopt.optimize(build_query(table_options=table_options), inputs)
            print_row(name, f"{measure_idle_cpu(plan, directory):.2%}")


def measure_throughput(batches: list[pa.RecordBatch], checkpoint_directory: Path | None) -> tuple[float, int]:
    """Aggregate `batches` in a loop, limited only by backpressure. Return rows/s and the checkpoint count."""
    plan = fedopt.optimize(build_query(), {"t": itertools.cycle(batches)}, placement="spe")
    result = plan.execute(checkpoint=checkpoint_directory)
    threading.Timer(CHECKPOINT_RUN_SECONDS, result.stop).start()
    stats = result.run()
    return stats.input_rows / stats.seconds, stats.checkpoints


def report_checkpoint_overhead(directory: Path) -> None:
    print_header("Keys in the state", "M rows/s", "With checkpoints", "Checkpoints in 30 s")
    row_count = 1 << 22
    for key_count in (1_000, 1_000_000):
        rng = np.random.default_rng(0)
        columns = {
            "ts": pa.repeat(pa.scalar(0, pa.timestamp("us")), row_count),
            "k": rng.integers(key_count, size=row_count),
            "v": rng.random(row_count),
        }
        batches = pa.table(columns).to_batches(65_536)
        baseline_rate, _ = measure_throughput(batches, None)
        rate, checkpoint_count = measure_throughput(batches, directory / str(key_count))
        print_row(
            f"{key_count:,}", f"{baseline_rate / 1e6:.1f}", f"{rate / baseline_rate:.0%}", checkpoint_count
        )


def main() -> None:
    experiments = {
        "latency": report_latency,
        "kafka": report_kafka_throughput,
        "idle": report_idle_cpu,
        "checkpoints": report_checkpoint_overhead,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiments", nargs="*", choices=list(experiments))
    arguments = parser.parse_args()
    logging.getLogger("fedopt").setLevel(logging.ERROR)
    for name in arguments.experiments or experiments:
        with tempfile.TemporaryDirectory() as directory:
            experiments[name](Path(directory))
        print()


if __name__ == "__main__":
    main()
