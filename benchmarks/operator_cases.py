"""A query for each streaming operator, with an equivalent batch query tuned for DuckDB, and their inputs."""

import numpy as np
import pyarrow as pa
from harness import QueryCase, generate_keys

ROWS_PER_SECOND = 2_000
START_MICROSECONDS = 1_700_000_000_000_000


def generate_streams(
    row_count: int, key_count: int = 1_000, has_string_keys: bool = False, start_row: int = 0
) -> dict[str, pa.Table]:
    """Return the streams `a` and `b`, each with `row_count` rows from `start_row` on.

    Every timestamp is unique across both streams.
    """
    keys = generate_keys(key_count, as_strings=has_string_keys)
    offsets = np.arange(start_row, start_row + row_count) * (1_000_000 // ROWS_PER_SECOND)
    streams = {}
    for index, name in enumerate("ab"):
        rng = np.random.default_rng([index, start_row])
        columns = {
            "ts": pa.array(START_MICROSECONDS + offsets + index, pa.timestamp("us")),
            "key": keys.take(rng.integers(0, key_count, row_count)),
            "value": rng.random(row_count),
        }
        streams[name] = pa.table(columns)
    return streams


def build_bucket_index(seconds: int, time_column: str = "ts") -> str:
    """Return an expression for the index of the bucket of `seconds` that contains `time_column`."""
    return f"(epoch_us({time_column}) // {seconds}_000_000)"


def build_tumble_case(template: str) -> QueryCase:
    """Substitute the streams, in ten-second tumbling windows, for `{a}` and `{b}` in `template`."""
    window_end = f"make_timestamp(({build_bucket_index(10)} + 1) * 10_000_000) AS window_end"
    return QueryCase(
        template.format(a="TUMBLE(a, ts, INTERVAL 10 SECONDS)", b="TUMBLE(b, ts, INTERVAL 10 SECONDS)"),
        template.format(a=f"(SELECT *, {window_end} FROM a)", b=f"(SELECT *, {window_end} FROM b)"),
    )


def build_interval_join_case(join_type: str) -> QueryCase:
    """Return a one-second interval join.

    The baseline also joins on the second, since DuckDB would otherwise compare all pairs of rows of a key.
    """
    condition = "a.key = b.key AND b.ts BETWEEN a.ts - INTERVAL 1 SECOND AND a.ts"
    columns = "a.ts, a.value" if join_type == "ANTI" else "a.ts, a.value, b.value"
    bucketed_rows = f"(SELECT *, {build_bucket_index(1)} + unnest([0, 1]) AS second FROM b)"
    bucket_condition = f"second = {build_bucket_index(1, 'a.ts')}"
    return QueryCase(
        f"SELECT {columns} FROM a {join_type} JOIN b ON {condition}",
        f"SELECT {columns} FROM a {join_type} JOIN {bucketed_rows} b ON {condition} AND {bucket_condition}",
    )


def build_over_case(function_call: str, frame: str = "") -> QueryCase:
    return QueryCase(f"SELECT ts, key, {function_call} OVER (PARTITION BY key ORDER BY ts {frame}) FROM a")


SESSIONIZED_ROWS = """(
    SELECT *, max(opens) OVER (PARTITION BY key ORDER BY ts) AS window_start FROM (
        SELECT *, if(ts <= lag(ts) OVER (PARTITION BY key ORDER BY ts) + INTERVAL 1 SECOND, NULL, ts) AS opens
        FROM a))"""
GROUP_BY_SESSION = "FROM SESSION(a PARTITION BY key, ts, INTERVAL 1 SECOND) GROUP BY ALL"
SET_TIME_ZONE = "SET TimeZone = 'Europe/Berlin'; "
ZONED_ROWS = "(SELECT make_timestamptz(epoch_us(ts)) AS ts, key, value FROM a)"

CASES = {
    "Cumulate": QueryCase(
        "SELECT window_end, key, sum(value) FROM CUMULATE(a, ts, INTERVAL 1 MINUTE, INTERVAL 5 MINUTES)"
        " GROUP BY ALL",
        f"""SELECT make_timestamp((minute + range + 1) * 60_000_000), key, sum(total)
            FROM (SELECT {build_bucket_index(60)} AS minute, key, sum(value) AS total FROM a GROUP BY ALL),
                 range(5)
            WHERE minute % 5 + range < 5 GROUP BY minute + range, key""",
    ),
    "Session": QueryCase(
        f"SELECT window_start, key, sum(value) {GROUP_BY_SESSION}",
        f"SELECT window_start, key, sum(value) FROM {SESSIONIZED_ROWS} GROUP BY ALL",
    ),
    "Session, median": QueryCase(
        f"SELECT window_start, key, median(value) {GROUP_BY_SESSION}",
        f"SELECT window_start, key, median(value) FROM {SESSIONIZED_ROWS} GROUP BY ALL",
    ),
    "Local days": QueryCase(
        f"{SET_TIME_ZONE} SELECT window_start, key, sum(value) FROM TUMBLE({ZONED_ROWS}, ts, INTERVAL 1 DAY)"
        " GROUP BY ALL",
        f"{SET_TIME_ZONE} SELECT date_trunc('day', ts), key, sum(value) FROM {ZONED_ROWS} GROUP BY ALL",
    ),
    "Top 3 per window": build_tumble_case(
        "SELECT window_end, key, value FROM {a}"
        " QUALIFY row_number() OVER (PARTITION BY window_end ORDER BY value DESC) <= 3"
    ),
    "Rollup per window": build_tumble_case(
        "SELECT window_end, key, sum(value) FROM {a} GROUP BY window_end, ROLLUP (key)"
    ),
    "Correlated subquery": build_tumble_case(
        "SELECT ts, value FROM {a} x WHERE value > (SELECT avg(value) FROM {b} y"
        " WHERE y.window_end = x.window_end)"
    ),
    "Except per window": build_tumble_case(
        "SELECT window_end, key FROM {a} EXCEPT SELECT window_end, key FROM {b} WHERE value < 0.1"
    ),
    "Full join per window": build_tumble_case(
        "SELECT window_end, key, x, y FROM (SELECT window_end, key, sum(value) AS x FROM {a} GROUP BY ALL)"
        " FULL JOIN (SELECT window_end, key, sum(value) AS y FROM {b} GROUP BY ALL) USING (window_end, key)"
    ),
    "Interval join": build_interval_join_case(""),
    "Interval join, left": build_interval_join_case("LEFT"),
    "Interval join, anti": build_interval_join_case("ANTI"),
    "ASOF join": QueryCase("SELECT ts, a.value, b.value FROM a ASOF JOIN b USING (key, ts)"),
    "lag": build_over_case("lag(value)"),
    "ROWS frame": build_over_case("avg(value)", "ROWS 9 PRECEDING"),
    "RANGE frame": build_over_case("max(value)", "RANGE INTERVAL 10 SECONDS PRECEDING"),
    "ROWS frame, median": build_over_case("median(value)", "ROWS 9 PRECEDING"),
    "Unbounded frame": build_over_case("sum(value)"),
    "First row per key": QueryCase("FROM a QUALIFY row_number() OVER (PARTITION BY key ORDER BY ts) = 1"),
    "Union": QueryCase(
        "SELECT window_end, sum(value) FROM TUMBLE((FROM a UNION ALL FROM b), ts, INTERVAL 1 MINUTE)"
        " GROUP BY 1",
        f"SELECT make_timestamp(({build_bucket_index(60)} + 1) * 60_000_000), sum(value)"
        f" FROM (FROM a UNION ALL FROM b) GROUP BY {build_bucket_index(60)}",
    ),
    "unnest": QueryCase("SELECT ts, unnest([value, -value / 2]) FROM a"),
}
