"""A compact notation for rows, and queries that run on a background thread.

The row `a@12=4` has the key `k = 'a'`, the event time `ts` 12 seconds after the epoch, and the value `v = 4`.
"""

import contextlib
import datetime as dt
import json
import re
import threading
import time

import fedopt

EPOCH = dt.datetime(1970, 1, 1)
TIMEOUT_SECONDS = 120
"""Long enough for numba to compile the kernels on a loaded machine."""
POLL_INTERVAL_SECONDS = 0.005
TUMBLING_SUMS_SQL = """
SELECT epoch(window_end)::INT AS until, k, sum(v)::INT AS v
FROM TUMBLE(t, ts, INTERVAL 10 SECONDS) GROUP BY window_end, k
"""
"""`format_results` writes its results in the row notation, with the window's end as the time."""


def declare_table(**options):
    """Return the DDL of the stream `t` with the table `options`, in whose names `__` stands for a dot."""
    ddl = "CREATE TABLE t (k VARCHAR, ts TIMESTAMP, v INT, WATERMARK FOR ts AS ts)"
    if not options:
        return f"{ddl};"
    option_list = ", ".join(f"'{key.replace('__', '.')}' = '{value}'" for key, value in options.items())
    return f"{ddl} WITH ({option_list});"


def parse_rows(text):
    """Return a dict for each row of `text`, which is in the row notation."""
    return [
        {"k": key, "ts": EPOCH + dt.timedelta(seconds=float(second)), "v": int(value)}
        for key, second, value in re.findall(r"(\w+)@([\d.]+)=(\d+)", text)
    ]


def to_json_lines(text):
    """Return the rows of `text`, which is in the row notation, as JSON Lines."""
    return "".join(json.dumps(row, default=str) + "\n" for row in parse_rows(text))


def format_results(results):
    """Return `results`, dicts of `k`, `until` and `v`, in the row notation and sorted by time and key."""
    sorted_rows = sorted(results, key=lambda row: (row["until"], row["k"]))
    return " ".join(f"{row['k']}@{row['until']}={row['v']}" for row in sorted_rows)


def run_and_format(sql, data=None, *, placement="auto", **options):
    """Run `sql` to its end, with `data` as `t` and `options` for `execute`. Return the formatted results."""
    inputs = None if data is None else {"t": data}
    result = fedopt.optimize(sql, inputs, placement=placement).execute(**options)
    return format_results(result.to_arrow_table().to_pylist())


def wait_until(condition, timeout=TIMEOUT_SECONDS):
    """Poll `condition` until it returns a true value. Fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"The condition is still false after {timeout} seconds."
        time.sleep(POLL_INTERVAL_SECONDS)


class BackgroundRun:
    """Collects the `rows` of `result` on a thread. As a context manager, it stops the run on exit."""

    def __init__(self, result):
        self.result = result
        self.rows = []
        self.error = None
        self.thread = threading.Thread(target=self._collect_rows, daemon=True)
        self.thread.start()

    def __enter__(self):
        return self

    def __exit__(self, *exception_info):
        self.result.stop()
        self.wait_for_end()

    def wait_until(self, condition):
        """Wait until `condition` returns a true value. If the run ends first, raise its error or fail."""
        wait_until(lambda: condition() or not self.thread.is_alive())
        if self.error and not condition():
            raise self.error
        assert condition(), self.rows

    def wait_for_input_rows(self, count):
        """Wait until the run has read at least `count` rows."""
        self.wait_until(lambda: self.result.stats.input_rows >= count)

    def wait_for_results(self, expected):
        """Wait for as many results as `expected` has in the row notation, and assert that they equal it."""
        self.wait_until(lambda: len(self.rows) >= len(expected.split()))
        assert format_results(self.rows) == expected

    def wait_for_end(self):
        """Wait until the run has ended. Raise its error, if any, on the first call only."""
        self.thread.join(TIMEOUT_SECONDS)
        assert not self.thread.is_alive()
        error = self.error
        self.error = None
        if error:
            raise error

    def _collect_rows(self):
        try:
            for batch in self.result:
                self.rows += batch.to_pylist()
        except Exception as error:
            self.error = error


@contextlib.contextmanager
def run_in_background(sql, data=None, *, placement="auto", **options):
    """Yield a `BackgroundRun` of `sql`, with `data` as `t` and `options` for `execute`. Stop it on exit."""
    inputs = None if data is None else {"t": data}
    plan = fedopt.optimize(sql, inputs, placement=placement, latency=0.02)
    with BackgroundRun(plan.execute(**options)) as run:
        yield run
