"""Seeded test cases that combine a generated query with generated input, and their oracle checks."""

import itertools
import math
from typing import NamedTuple

import numpy as np
import pyarrow as pa

import fedopt
from fedopt.state import compaction
from support.changelogs import add_retractions, iter_accumulated_rows, materialize_changelog
from support.datasets import NAMES_TABLE, generate_events
from support.oracle import assert_tables_equal, run_oracle, to_sorted_rows
from support.query_grammar import WindowedQueryGenerator
from support.updating_grammar import UpdatingQueryGenerator

PLACEMENTS = ("spe", "db")
MACROS = """
CREATE MACRO scaled(v, factor := 3) AS v * factor;
CREATE MACRO above(bar) AS TABLE FROM events WHERE x > bar;
"""
TIME_TYPES = [
    *[pa.timestamp("us")] * 4,
    pa.timestamp("s"),
    pa.timestamp("ms"),
    pa.timestamp("ns"),
    pa.timestamp("us", "UTC"),
    pa.date32(),
]


class WindowedCase(NamedTuple):
    """Several plans of one query, the oracle's result, and a description for assertion messages."""

    plans: list
    expected: pa.Table
    description: str


def halved(value: int) -> float:
    """The UDF that generated queries call by this name."""
    return value / 2


def cast_event_time(table, time_type):
    """Return `table` with its `ts` column as `time_type`. For a date, 20 seconds become one day."""
    if time_type == pa.date32():
        microseconds = table["ts"].cast(pa.int64()).to_numpy()
        days = (microseconds // 20_000_000).astype(np.int32)
        return table.set_column(0, "ts", pa.array(days, time_type))
    return table.set_column(0, "ts", table["ts"].cast(time_type, safe=False))


def draw_windowed_case(seed, names_database):
    """Draw an append-only query and its input, and plan it for each engine and two alternative placements."""
    random = np.random.default_rng(seed)
    generator = WindowedQueryGenerator(random)
    row_counts = {"events": generator.choose_one([0, 1, 50, 120, 120]), "others": 40}
    time_type = generator.choose_one(TIME_TYPES)
    inputs = {
        name: cast_event_time(generate_events(random, row_count), time_type)
        for name, row_count in row_counts.items()
    }
    if seed % 25 == 0:
        sql, oracle_sql = generator.generate_time_zone_queries()
    else:
        sql = oracle_sql = generator.generate_query()
    options = {"batch_rows": generator.choose_one([1, 3, 8, 1000]), "workers": generator.choose_one([1, 2])}
    if "$least" in sql:
        options |= {"params": {"least": -1.5}, "functions": [halved]}
        oracle_sql = f"{MACROS} CREATE MACRO halved(v) AS v / 2; {sql}"
        sql = MACROS + sql
    expected = run_oracle(oracle_sql, inputs | {"names": NAMES_TABLE}, options.get("params"))

    if "names" in sql and seed % 2:
        options["database"] = names_database
    else:
        inputs["names"] = NAMES_TABLE
    plans = [fedopt.optimize(sql, inputs, placement=placement, **options) for placement in PLACEMENTS]
    assert "until the end" not in str(plans[0]) or "OFFSET" in sql, f"{sql}\n{plans[0]}"
    alternatives = list(itertools.islice(plans[0].alternatives(), 40))
    plans += generator.choose_subset(alternatives, 2, 2)
    return WindowedCase(plans, expected, f"{sql}\n{time_type} {options}")


def check_windowed_query(seed, names_database):
    """Assert that every plan of the windowed case for `seed` returns the oracle's result."""
    case = draw_windowed_case(seed, names_database)
    for plan in case.plans:
        assert_tables_equal(plan.execute().to_arrow_table(), case.expected, f"{case.description}\n{plan}")


def drop_unchanged_snapshots(snapshots):
    """Return an empty snapshot, followed by each of `snapshots` that differs from its predecessor."""
    return [snapshot for snapshot, _ in itertools.groupby([[], *snapshots])]


def check_updating_query(seed, names_database, monkeypatch):
    """Assert that, after every batch, a generated query's changelog sums to the oracle's result so far."""
    monkeypatch.setattr(compaction, "MIN_COMPACTION_SIZE", 0)  # Even small state is compacted.
    random = np.random.default_rng(seed)
    generator = UpdatingQueryGenerator(random)
    sql = generator.generate_query()
    events = generate_events(random, generator.choose_one([12, 30]))
    if seed % 3:
        events = add_retractions(random, events, generator.choose_one([0.2, 0.5]))
    batch_size = generator.choose_one([math.ceil(events.num_rows / 9), events.num_rows // 3])
    oracle_results = []
    for start in range(0, events.num_rows, batch_size):
        prefix = materialize_changelog(events[: start + batch_size])
        oracle_results.append(run_oracle(sql, {"events": prefix, "names": NAMES_TABLE}))
    expected = drop_unchanged_snapshots(map(to_sorted_rows, oracle_results))

    options = {"database": names_database, "batch_rows": batch_size, "workers": generator.choose_one([1, 2])}
    plans = [
        fedopt.optimize(sql, {"events": events}, changes=True, placement=placement, **options)
        for placement in PLACEMENTS
    ]
    alternatives = list(itertools.islice(plans[0].alternatives(), 20))
    plans += generator.choose_subset(alternatives, 1, 1)
    for plan in plans:
        result = plan.execute()
        actual = drop_unchanged_snapshots(iter_accumulated_rows(result))
        if not plan.operators[-1].name.startswith("emit"):
            # An append-only plan may emit rows before the end of the mini-batch.
            actual = [snapshot for snapshot in actual if snapshot in expected]
        first_index = 0 if result.dataflow.config.batch_config.uses_mini_batches else -1
        assert actual[first_index:] == expected[first_index:], f"{sql}\n{plan}"
        assert result.schema.types[:-1] == oracle_results[-1].schema.types
    assert_tables_equal(plans[0].execute(changes=False).to_arrow_table(), oracle_results[-1], sql)
