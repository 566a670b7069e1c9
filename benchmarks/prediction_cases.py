"""The queries and inputs on which `prediction` tests the cost model. Calibration runs none of them."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import operator_cases
import pyarrow as pa
import pyarrow.compute as pc
from harness import (
    NEXMARK_DIRECTORY,
    WORKLOAD_PATHS,
    generate_nexmark_events,
    generate_smart_plugs,
    write_table,
)

CLICK_QUERIES = {
    "Views per page": """SELECT window_end, section, page, count(*)
        FROM TUMBLE(clicks, ts, '1 minute') GROUP BY ALL""",
    "Sliding time per visitor": """SELECT window_end, visitor, sum(ms)
        FROM HOP(clicks, ts, '30 seconds', '5 minutes') GROUP BY ALL HAVING sum(ms) > 5000""",
    "Percentile per team": """SELECT window_end, team, quantile_cont(ms, 0.99)
        FROM TUMBLE(clicks, ts, '1 minute') JOIN pages USING (page) WHERE ms > 100 GROUP BY ALL""",
    "Running views": "SELECT page, count(*), avg(ms) FROM clicks GROUP BY page",
}
PUBLIC_DATA_FILES = {
    "trips": "green_tripdata_2025-11.parquet",
    "zones": "taxi_zone_lookup.parquet",
    "edits": "wikiticker-2015-09-12.jsonl.gz",
    "trades": "taq_trades.parquet",
    "quotes": "taq_quotes.parquet",
    "house": "debs2014_house0_17h.csv",
}
DEBS_DECLARATIONS = """
CREATE TABLE house (id BIGINT, seconds BIGINT, value DOUBLE, property INT, plug_id INT, household_id INT,
                    house_id INT, ts AS to_timestamp(seconds));
CREATE VIEW plugs AS FROM house;
"""
PUBLIC_DATA_QUERIES = {
    "Fares per borough, taxi": """SELECT window_end, Borough, count(*), avg(fare_amount)
        FROM TUMBLE(trips, lpep_pickup_datetime, '1 hour') JOIN zones ON PULocationID = LocationID
        GROUP BY ALL""",
    "Sliding trips per zone, taxi": """SELECT window_end, PULocationID, count(*), max(trip_distance)
        FROM HOP(trips, lpep_pickup_datetime, '1 hour', '1 day') GROUP BY ALL""",
    "Edits per country, Wikipedia": """SELECT window_end, channel, countryIsoCode, count(*), sum(added)
        FROM TUMBLE(edits, time, '1 hour') WHERE NOT isRobot GROUP BY ALL""",
    "Sessions per channel, Wikipedia": """SELECT window_end, channel, count(*)
        FROM SESSION(edits PARTITION BY channel, time, '1 minute') GROUP BY ALL""",
    "Sliding price, trades": """SELECT window_end, EX, sum(PRICE * SIZE) / sum(SIZE)
        FROM HOP(trades, DT, '10 seconds', '5 minutes') GROUP BY ALL""",
    "Trades to quotes": "SELECT DT, PRICE, BID FROM trades ASOF JOIN quotes USING (EX, DT)",
    "W1, DEBS 2014": DEBS_DECLARATIONS + WORKLOAD_PATHS["W1"].read_text(),
    "W2, DEBS 2014": DEBS_DECLARATIONS + WORKLOAD_PATHS["W2"].read_text(),
}


class PredictionCase(NamedTuple):
    name: str
    sql: str
    inputs: dict[str, object]
    is_changelog: bool = False


def generate_synthetic_cases(directory: Path) -> Iterator[PredictionCase]:
    """Yield the cases on generated data. Input files are written to `directory`."""
    plugs = generate_smart_plugs(900)
    for name, path in WORKLOAD_PATHS.items():
        yield PredictionCase(f"{name}, smart plugs", path.read_text(), {"plugs": plugs})
    for name, file_format, table in (("W2", "parquet", plugs), ("W1", "csv", plugs[:1_000_000])):
        path = directory / f"plugs.{file_format}"
        write_table(table, path)
        yield PredictionCase(f"{name}, {file_format} file", WORKLOAD_PATHS[name].read_text(), {"plugs": path})

    integer_inputs = operator_cases.generate_streams(1_000_000)
    for name in ("Cumulate", "Session", "Top 3 per window", "Interval join", "ASOF join", "RANGE frame"):
        yield PredictionCase(f"{name}, 1,000 keys", operator_cases.CASES[name].sql, integer_inputs)
    string_inputs = operator_cases.generate_streams(1_000_000, key_count=200_000, has_string_keys=True)
    for name in ("Cumulate", "Full join per window", "lag", "First row per key"):
        yield PredictionCase(f"{name}, 200,000 string keys", operator_cases.CASES[name].sql, string_inputs)

    click_inputs = _generate_clicks(2_000_000)
    for name, sql in CLICK_QUERIES.items():
        yield PredictionCase(f"{name}, skewed clicks", sql, click_inputs, is_changelog="Running" in name)

    nexmark_inputs = {"events": generate_nexmark_events(1_000_000)}
    for name in ("q1", "q3", "q5", "q7", "q8", "q11", "q17"):
        sql = (NEXMARK_DIRECTORY / f"{name}.sql").read_text()
        yield PredictionCase(f"Nexmark {name}", sql, nexmark_inputs, is_changelog=True)


def generate_public_data_cases(directory: Path) -> Iterator[PredictionCase]:
    """Yield the cases on PUBLIC_DATA_FILES in `directory`. docs/benchmarks.md lists their origins."""
    inputs = {name: directory / file_name for name, file_name in PUBLIC_DATA_FILES.items()}
    for name, sql in PUBLIC_DATA_QUERIES.items():
        yield PredictionCase(name, sql, inputs)


def _generate_clicks(row_count: int) -> dict[str, pa.Table]:
    """Return clicks with Zipf-distributed pages, which determine the section, and short-lived visitors."""
    rng = np.random.default_rng(7)
    pages = rng.zipf(1.2, row_count) % 500_000
    names = pc.binary_join_element_wise("/page", pa.array(np.arange(500_000)).cast(pa.string()), "/")
    clicks = {
        "ts": pa.array(np.arange(row_count) * 900, pa.timestamp("us")),
        "page": names.take(pages),
        "section": pages % 30,
        "visitor": np.arange(row_count) // 40 + rng.integers(0, 2_000, row_count),
        "ms": rng.lognormal(4, 1, row_count),
    }
    return {
        "clicks": pa.table(clicks),
        "pages": pa.table({"page": names[:20_000], "team": np.arange(20_000) % 9}),
    }
