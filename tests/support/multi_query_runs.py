"""Runs several queries in one `fedopt.Runtime`, and compares their results with the oracle's."""

import contextlib
import threading

import numpy as np
import pyarrow as pa

import fedopt
from fedopt.scheduling.policies import POLICY_NAMES
from support.changelogs import accumulate_changes
from support.datasets import NAMES_TABLE, generate_events, make_timestamps
from support.live_runs import TIMEOUT_SECONDS, TUMBLING_SUMS_SQL, format_results, wait_until
from support.oracle import run_oracle, to_sorted_rows
from support.query_grammar import WindowedQueryGenerator
from support.updating_grammar import UpdatingQueryGenerator

_INDEXES = np.arange(6_000)
ORDERED_EVENTS = pa.table(
    {"ts": make_timestamps(_INDEXES / 10), "k": _INDEXES % 3, "v": _INDEXES % 7, "x": _INDEXES / 8}
)
"""Ten rows per second for ten minutes, in event-time order."""


def build_hop_query(aggregate, slide, size, where_clause=""):
    """Return a query for `aggregate` by key over hopping windows, with `slide` and `size` in seconds."""
    windows = f"HOP(t, ts, INTERVAL {slide} SECONDS, INTERVAL {size} SECONDS)"
    return f"SELECT window_end, k, {aggregate} AS a FROM {windows} {where_clause} GROUP BY ALL"


def build_hopping_sums_query(slide, size):
    """Return `TUMBLING_SUMS_SQL` over hopping windows. `slide` and `size` are in seconds."""
    return TUMBLING_SUMS_SQL.replace(
        "TUMBLE(t, ts, INTERVAL 10 SECONDS)", f"HOP(t, ts, INTERVAL {slide} SECONDS, INTERVAL {size} SECONDS)"
    )


class QueryCollector:
    """Adds the query `sql` to `runtime`, and collects its result batches."""

    def __init__(self, runtime, sql):
        self.sql = sql
        self.batches = []
        self.query = runtime.add(sql, sink=self.batches.append)

    @property
    def table(self):
        """The results so far."""
        return pa.Table.from_batches(self.batches.copy(), self.query.schema)

    @property
    def formatted_results(self):
        """The results so far, in the row notation of `support.live_runs`."""
        return format_results(self.table.to_pylist())

    def wait_for_results(self, expected):
        """Wait for as many results as `expected` has in the row notation, and assert that they equal it."""
        wait_until(lambda: len(self.table) >= len(expected.split()) or self.query.error)
        assert self.query.error is None
        assert self.formatted_results == expected


@contextlib.contextmanager
def run_runtime_in_background(runtime):
    """Run `runtime` on a thread. Enter the block once its queries have started, and stop it on exit."""

    def has_started():
        is_any_waiting = any(query.state == "waiting" for query in runtime.queries)
        return not is_any_waiting and runtime._executor.can_caller_wait

    thread = threading.Thread(target=runtime.run, kwargs={"until_stopped": True})
    thread.start()
    try:
        wait_until(has_started)
        yield
    finally:
        runtime.stop()
        thread.join(TIMEOUT_SECONDS)
        assert not thread.is_alive()


def wait_for_source_offset(runtime, row_count):
    """Wait until every open source of `runtime` has read `row_count` rows, counting earlier runs too."""
    sources = runtime._executor.graph.resources.sources
    wait_until(lambda: all(reader.row_count == row_count for reader in sources))


def run_standalone(sql, inputs):
    """Run `sql` without other queries. Return the batches that it emitted, and its `fedopt.Error` or None."""
    batches = []
    try:
        batches.extend(fedopt.optimize(sql, inputs).execute())
    except fedopt.Error as error:
        return batches, error
    return batches, None


def assert_queries_match_oracle(collectors, inputs, *, is_changelog):
    """Assert that the query of each of `collectors` has no error, and has emitted the oracle's result."""
    all_sql = [collector.sql for collector in collectors]
    for collector in collectors:
        assert collector.query.error is None, collector.sql
        actual = accumulate_changes(collector.batches) if is_changelog else to_sorted_rows(collector.table)
        expected = to_sorted_rows(run_oracle(collector.sql, inputs | {"names": NAMES_TABLE}))
        assert actual == expected, f"{collector.sql}\n{all_sql}"


def check_generated_query_set(seed, names_database):
    """Assert that the queries generated from `seed` return the oracle's results when they share a runtime."""
    random = np.random.default_rng(seed + 2_000_000)
    inputs = {"events": generate_events(random, 80), "others": generate_events(random, 30)}
    windowed_queries = [WindowedQueryGenerator(random).generate_query() for _ in range(5)]
    queries = [sql for sql in windowed_queries if "$least" not in sql]
    queries.append(UpdatingQueryGenerator(random).generate_query())
    similar_queries = [sql.replace("max(", "min(") for sql in queries]
    is_changelog = seed % 4 == 0
    runtime = fedopt.Runtime(
        inputs,
        database=names_database,
        policy=POLICY_NAMES[seed % len(POLICY_NAMES)],
        batch_rows=int(random.choice([3, 20, 1_000])),
        placement=["auto", "spe", "db"][seed % 3],
        changes=is_changelog,
    )
    collectors = [QueryCollector(runtime, sql) for sql in queries + similar_queries]
    runtime.run()
    assert_queries_match_oracle(collectors, inputs, is_changelog=is_changelog)
