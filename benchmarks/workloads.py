"""Measures the throughput of W1 to W5 on 10 M smart-plug readings in memory, under each placement.

The baseline is DuckDB given all rows at once, with each query rewritten to aggregate window slices.
"""

from harness import (
    PLACEMENT_HEADERS,
    WORKLOAD_PATHS,
    QueryCase,
    compare_with_duckdb,
    generate_smart_plugs,
    print_header,
    print_row,
)

INPUT_SECONDS = 2_400
PLUG_KEYS = "house_id, household_id, plug_id"


def build_slices_cte(seconds: int, keys: str = PLUG_KEYS) -> str:
    """Return the CTE `slices` of partial aggregates. `tick` is the end of a slice, in units of `seconds`."""
    return f"""slices AS MATERIALIZED (
        SELECT epoch_us(ts) // {seconds}_000_000 + 1 AS tick, sum(value) AS total, count(*) AS n,
               max(value) AS top, {keys}
        FROM plugs WHERE property = 1 GROUP BY ALL)"""


def build_hop_subquery(slice_count: int) -> str:
    """Return a subquery that combines `slice_count` slices into each hopping window."""
    return f"""(SELECT tick + range AS tick, {PLUG_KEYS}, sum(total) / sum(n), max(top)
                FROM slices CROSS JOIN range({slice_count}) GROUP BY tick + range, {PLUG_KEYS})"""


SLIDING_LOAD = f"""
    WITH {build_slices_cte(1)},
    ticks AS (SELECT unnest(generate_series(min(tick), max(tick) + 299)) AS tick FROM slices)
    SELECT make_timestamp(tick * 1_000_000) AS window_end, {PLUG_KEYS},
           sum(total) OVER recent / sum(n) OVER recent AS mean, max(top) OVER recent AS peak
    FROM (SELECT {PLUG_KEYS} FROM slices GROUP BY ALL) CROSS JOIN ticks
    LEFT JOIN slices USING ({PLUG_KEYS}, tick)
    WINDOW recent AS (PARTITION BY {PLUG_KEYS} ORDER BY tick ROWS BETWEEN 299 PRECEDING AND CURRENT ROW)
    QUALIFY mean IS NOT NULL"""

BASELINE_QUERIES = {
    "W1": f"""
        SELECT make_timestamp((epoch_us(ts) // 60_000_000 + 1) * 60_000_000), {PLUG_KEYS},
               avg(value), count(*)
        FROM plugs WHERE property = 1 GROUP BY epoch_us(ts) // 60_000_000, {PLUG_KEYS}""",
    "W2": f"""
        WITH {build_slices_cte(10)}
        SELECT * REPLACE (make_timestamp(tick * 10_000_000) AS tick)
        FROM {build_hop_subquery(30)} JOIN {build_hop_subquery(6)} USING (tick, {PLUG_KEYS})""",
    "W3": f"""
        WITH {build_slices_cte(10, "")},
        means AS (SELECT tick + range AS closes, sum(total) / sum(n) AS mean
                  FROM slices, range(30) GROUP BY 1),
        bars AS (SELECT closes, mean, closes - range AS tick FROM means, range(30))
        SELECT make_timestamp(closes * 10_000_000), count(*)
        FROM plugs JOIN bars ON epoch_us(ts) // 10_000_000 + 1 = tick
        WHERE property = 1 AND value > mean GROUP BY closes""",
    "W4": SLIDING_LOAD,
    "W5": f"""
        SELECT window_end, house_id, median(mean), quantile_cont(peak, 0.95)
        FROM ({SLIDING_LOAD}) GROUP BY ALL""",
}


def main() -> None:
    plugs = generate_smart_plugs(INPUT_SECONDS)
    print_header("Workload", "DuckDB rewritten, M rows/s", *PLACEMENT_HEADERS)
    for name, path in WORKLOAD_PATHS.items():
        case = QueryCase(path.read_text(), BASELINE_QUERIES[name])
        print_row(name, *compare_with_duckdb(case, {"plugs": plugs}, plugs.num_rows))


if __name__ == "__main__":
    main()
