"""The test oracle: DuckDB evaluates a query over all rows, with the window functions defined as macros."""

import math
import re
from pathlib import Path

import duckdb

import fedopt

REPOSITORY_ROOT = Path(__file__).parents[2]
QUERIES_DIRECTORY = REPOSITORY_ROOT / "queries"

WINDOW_MACROS = """
SET TimeZone = 'UTC';
CREATE TEMP MACRO window_starts(t, slide, size, shift) AS generate_series(
    time_bucket(slide, t::TIMESTAMP, TIMESTAMP 'epoch' + shift),
    t::TIMESTAMP - size + INTERVAL 1 MICROSECOND,
    -slide);
CREATE TEMP MACRO hop(rows, t, slide, size, shift := INTERVAL 0 DAYS) AS TABLE
    SELECT * EXCLUDE (_start),
           _start AS window_start,
           _start + size AS window_end,
           _start + size - INTERVAL 1 MICROSECOND AS window_time
    FROM (SELECT COLUMNS(lambda name: name NOT SIMILAR TO 'window_(start|end|time)'),
                 cast_to_type(unnest(window_starts(t, slide, size, shift)), t + size) AS _start
          FROM query_table(rows));
CREATE TEMP MACRO tumble(rows, t, size, shift := INTERVAL 0 DAYS) AS TABLE
    FROM hop(rows, t, size, size, shift);
CREATE TEMP MACRO cumulate(rows, t, step, size, shift := INTERVAL 0 DAYS) AS TABLE
    WITH input_rows AS (
        SELECT *, t AS _time, window_starts(t, size, size, shift)[1] AS _start FROM query_table(rows)),
    steps AS (SELECT *, unnest(range(_start + size, _time::TIMESTAMP, -step)) AS _end FROM input_rows)
    SELECT COLUMNS(lambda name: name NOT SIMILAR TO '(window)?_(start|end|time)'),
           cast_to_type(_start, _time + size) AS window_start,
           cast_to_type(_end, _time + size) AS window_end,
           cast_to_type(_end - INTERVAL 1 MICROSECOND, _time + size) AS window_time
    FROM steps;
CREATE TEMP MACRO session(rows, keys, t, gap) AS TABLE
    WITH input_rows AS MATERIALIZED (
        SELECT COLUMNS(lambda name: name NOT SIMILAR TO 'window_(start|end|time)'),
               {'keys': keys}::TEXT AS _keys, t + INTERVAL 0 DAYS AS _time, row_number() OVER () AS _row
        FROM query_table(rows)),
    pairs_within_gap AS (
        SELECT a._keys, a._time, b._time AS _later_time FROM input_rows a JOIN input_rows b USING (_keys)
        WHERE b._time > a._time AND b._time <= a._time + gap),
    first_times AS (
        SELECT _keys, _time FROM input_rows EXCEPT SELECT _keys, _later_time FROM pairs_within_gap),
    last_times AS (SELECT _keys, _time FROM input_rows EXCEPT SELECT _keys, _time FROM pairs_within_gap)
    SELECT input_rows.* EXCLUDE (_keys, _time, _row),
           first_times._time AS window_start,
           last_times._time + gap AS window_end,
           last_times._time + gap - INTERVAL 1 MICROSECOND AS window_time
    FROM input_rows
    ASOF JOIN first_times ON input_rows._keys = first_times._keys AND input_rows._time >= first_times._time
    ASOF JOIN last_times ON input_rows._keys = last_times._keys AND input_rows._time <= last_times._time
    ORDER BY input_rows._row;
"""

_DATABASE = duckdb.connect(config={"threads": 1, "disabled_optimizers": "grouping_sets"})


def run_oracle(sql, inputs, params=None):
    """Return DuckDB's result for `sql` over `inputs`, which maps table names to Arrow tables."""
    with _DATABASE.cursor() as connection:
        connection.execute(WINDOW_MACROS)
        for name, table in inputs.items():
            connection.register("registered_input", table)
            connection.execute(f"CREATE TEMP TABLE {name} AS FROM registered_input")
        return connection.sql(_translate_to_duckdb(sql), params=params).to_arrow_table()


def _translate_to_duckdb(sql):
    """Rewrite Flink's window calls and quotes, and make each created object local to the connection."""
    sql = re.sub(r"TABLE\((\w+)\(TABLE (\w+), DESCRIPTOR\((\w+)\)(.*)\)\)", r"\1(\2, \3\4)", sql)
    sql = re.sub(r"SESSION\((\w+)(?: PARTITION BY (\w+|\([\w, ]+\)))?,", _rewrite_session_call, sql)
    return sql.replace("`", '"').replace("CREATE ", "CREATE TEMP ")


def _rewrite_session_call(match):
    table, partition_keys = match.groups()
    return f"session({table}, {partition_keys or 0},"


def to_comparable(value):
    """Return `value` as a sortable string, with a finite float rounded to seven significant digits."""
    if isinstance(value, float) and math.isfinite(value):
        # The perturbation moves round numbers, which are common, away from rounding boundaries.
        return f"{value * (1 + 1.23e-10) + 1.23e-3:.6e}"
    return repr(value)


def to_sorted_rows(table):
    """Return the rows of `table` as sorted tuples of `to_comparable` strings."""
    columns = [[to_comparable(value) for value in column.to_pylist()] for column in table.columns]
    return sorted(zip(*columns, strict=True))


def assert_tables_equal(actual, expected, context=""):
    """Assert equal column names, types and rows, in any row order. `context` is the failure message."""
    assert actual.column_names == expected.column_names, context
    assert actual.schema.types == expected.schema.types, context
    assert to_sorted_rows(actual) == to_sorted_rows(expected), context


def assert_matches_oracle(sql, inputs, *, placements=("spe", "db"), incremental=True, **options):
    """Assert that `sql` matches the oracle under each of `placements`, and return the oracle's result.

    With `incremental`, also assert that no operator blocks until the end of its input.
    """
    expected = run_oracle(sql, inputs)
    for placement in placements:
        plan = fedopt.optimize(sql, inputs, placement=placement, **options)
        assert not incremental or "until the end" not in str(plan), plan
        assert_tables_equal(plan.execute().to_arrow_table(), expected, f"{sql}\n{plan}")
    return expected


def run_query(sql, inputs=None, **options):
    """Plan and execute `sql` with fedopt, and return the whole result as an Arrow table."""
    return fedopt.optimize(sql, inputs, **options).execute().to_arrow_table()


def get_operator_engines(plan):
    """Return the engine of each step of `plan`, by the step's name."""
    return {step: operator.engine for operator in plan.operators for step in operator.steps}
