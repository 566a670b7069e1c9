"""The Nexmark generator follows the benchmark's distributions, and the Nexmark queries match the oracle."""

import re
from collections import Counter

import pytest
from support.changelogs import accumulate_changes
from support.oracle import QUERIES_DIRECTORY, assert_tables_equal, run_oracle, run_query, to_sorted_rows

import fedopt

EVENT_TIME = "coalesce(bid.dateTime, auction.dateTime, person.dateTime)"
TIE_BREAKERS = {
    "q18": ("dateTime DESC", "dateTime DESC, arrival DESC"),
    "q19": ("price DESC", "price DESC, arrival ASC"),
}
"""For each query that breaks ties by arrival order, its sort key and the oracle's explicit equivalent."""


def declare_events(event_count, events_per_second):
    options = f"connector = 'nexmark', events = '{event_count}', rate = '{events_per_second}'"
    return f"CREATE TABLE events WITH ({options});"


@pytest.fixture(scope="module")
def events():
    return run_query(declare_events(12_000, 150) + "FROM events")


def read_query(name):
    return (QUERIES_DIRECTORY / "nexmark" / f"{name}.sql").read_text()


def translate_for_oracle(name, sql):
    """Return the query `name`, whose text is `sql`, as DuckDB SQL over the table `raw_events`."""
    view = f"CREATE VIEW events AS SELECT *, {EVENT_TIME} AS dateTime FROM raw_events;"
    sql = re.sub(r"CREATE TABLE.*?;", view, sql, flags=re.DOTALL)
    if name in TIE_BREAKERS:
        sort_key, total_sort_key = TIE_BREAKERS[name]
        sql = sql.replace("AS dateTime FROM raw_events", "AS dateTime, rowid AS arrival FROM raw_events")
        sql = sql.replace("bid.extra", "bid.extra, arrival").replace(sort_key, total_sort_key)
        sql = re.sub(r"\n\n(.*);", r"SELECT * EXCLUDE (arrival) FROM (\1)", sql, flags=re.DOTALL)
    return sql.replace("FOR SYSTEM_TIME AS OF proctime()", "")


@pytest.mark.parametrize("name", [f"q{number}" for number in range(23) if number != 12])
def test_nexmark_query_matches_oracle(name, events):
    sql = read_query(name)
    expected = run_oracle(translate_for_oracle(name, sql), {"raw_events": events})
    assert expected.num_rows
    assert_tables_equal(run_query(sql, {"events": events}), expected)
    for placement in ("spe", "db"):
        plan = fedopt.optimize(sql, {"events": events}, changes=True, placement=placement, batch_rows=2_500)
        assert "until the end" not in str(plan)
        assert accumulate_changes(plan.execute()) == to_sorted_rows(expected), plan


def test_processing_time_windows_count_every_bid_once(events):
    bid_counts = Counter()
    for row in run_query(read_query("q12"), {"events": events}).to_pylist():
        bid_counts[row["bidder"]] += row["bids"]
    assert bid_counts == Counter(bid["bidder"] for bid in events["bid"].to_pylist() if bid)


def test_generated_events_are_independent_of_batch_size():
    sql = declare_events(70_000, 10_000) + "FROM events"
    assert run_query(sql, batch_rows=777).equals(run_query(sql))


@pytest.mark.parametrize(
    ("statistic", "expected"),
    [
        ("count(person) * 50 / count(*)", 1),
        ("count(auction) * 50 / count(*)", 3),
        ("avg((bid.auction % 100 = 0)::INT)", 0.5),
        ("avg((bid.bidder % 100 = 0)::INT)", 0.75),
        ("avg((auction.seller % 100 = 0)::INT)", 0.75),
        ("avg((bid.channel LIKE 'channel-%')::INT)", 0.5),
        ("count(DISTINCT bid.channel)", 10_004),
        ("avg(log(bid.price))", 5),
        ("avg(auction.category)", 12),
        ("count(DISTINCT person.state)", 6),
        ("min(person.id)", 1_000),
        ("epoch(max(bid.dateTime) - min(bid.dateTime))", 20),
        ("avg(epoch(auction.expires - auction.dateTime)) * count(auction) / 20", 100),
    ],
)
def test_generated_events_follow_the_nexmark_distributions(statistic, expected):
    sql = declare_events(200_000, 10_000) + f"SELECT {statistic} AS actual FROM events"
    assert run_query(sql)["actual"][0].as_py() == pytest.approx(expected, rel=0.02)
