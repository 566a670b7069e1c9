"""Runs W1, W2 or W4 in Pathway on a CSV file, and prints `[seconds, digest]` as JSON.

The arguments are the workload and the path. The script imports only Pathway, so it runs in any environment
that has it.
"""

import json
import sys
import time

import pathway as pw


class PlugReadingSchema(pw.Schema):
    ts: int
    value: float
    property: int
    plug_id: int
    household_id: int
    house_id: int


PLUG_KEYS = {name: pw.this[name] for name in ("house_id", "household_id", "plug_id")}


def aggregate_by_plug(
    loads: pw.Table, window: pw.temporal.Window, **aggregates: pw.ColumnExpression
) -> pw.Table:
    windows = loads.windowby(loads.ts, window=window, instance=pw.make_tuple(*PLUG_KEYS.values()))
    keys = {name: pw.this._pw_instance[index] for index, name in enumerate(PLUG_KEYS)}
    return windows.reduce(end=pw.this._pw_window_end, **keys, **aggregates)


def aggregate_sliding_windows(loads: pw.Table, slide_seconds: int, size_seconds: int) -> pw.Table:
    window = pw.temporal.sliding(hop=slide_seconds, duration=size_seconds)
    return aggregate_by_plug(
        loads, window, mean=pw.reducers.avg(pw.this.value), peak=pw.reducers.max(pw.this.value)
    )


def build_workload(name: str, loads: pw.Table) -> pw.Table:
    if name == "W1":
        window = pw.temporal.tumbling(duration=60)
        return aggregate_by_plug(
            loads, window, mean=pw.reducers.avg(pw.this.value), readings=pw.reducers.count()
        )
    if name == "W4":
        return aggregate_sliding_windows(loads, 1, 300)
    long_windows = aggregate_sliding_windows(loads, 10, 300)
    short_windows = aggregate_sliding_windows(loads, 10, 60)
    pairs = long_windows.join(
        short_windows, *(long_windows[key] == short_windows[key] for key in ("end", *PLUG_KEYS))
    )
    return pairs.select(*pw.left, short_mean=short_windows.mean, short_peak=short_windows.peak)


def main(workload: str, csv_path: str) -> None:
    pw.set_monitoring_config(server_endpoint=None)
    readings = pw.io.csv.read(csv_path, schema=PlugReadingSchema, mode="static", autocommit_duration_ms=None)
    results = build_workload(workload, readings.filter(pw.this.property == 1))
    columns = [results.end % 3600, *(results[column] for column in results.column_names() if column != "end")]
    sums = results.reduce(digest=pw.make_tuple(pw.reducers.count(), *map(pw.reducers.sum, columns)))
    digests = []

    def record_digest(key: pw.Pointer, row: dict, time: int, is_addition: bool) -> None:
        if is_addition:
            digests.append(row["digest"])

    pw.io.subscribe(sums, record_digest)
    start_time = time.perf_counter()
    pw.run(monitoring_level=pw.MonitoringLevel.NONE, default_logging=False)
    print(json.dumps([time.perf_counter() - start_time, digests[-1]]))


if __name__ == "__main__":
    main(*sys.argv[1:])
