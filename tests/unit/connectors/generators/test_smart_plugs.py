"""The generator of smart plug measurements: its rows, samples and block minimums."""

from datetime import datetime

import pyarrow as pa
from support.sources import get_block_minimums, open_test_source, read_all

from fedopt.common.duckdb_connection import run_query


def open_generator(declared=None, **options):
    text_options = {key: str(value) for key, value in options.items()}
    return open_test_source(None, declared, connector="smart_plugs", **text_options)


def test_every_plug_reports_work_and_load_each_second():
    rows = read_all(open_generator(seconds=30, plugs=100, houses=7))
    summary = run_query(
        """SELECT count(*), count(DISTINCT (ts, property, house_id, household_id, plug_id)),
                  count(DISTINCT house_id), min(ts), max(ts), bool_and(value >= 0),
                  bool_and(id = position AND ts >= previous_ts),
                  bool_and(property = 1 OR value >= previous_value)
           FROM (SELECT *, row_number() OVER () - 1 AS position, lag(ts) OVER () AS previous_ts,
                        lag(value, 200) OVER () AS previous_value
                 FROM plugs)""",
        {"plugs": rows},
    )
    start = datetime(2013, 8, 31, 22)
    expected = [6000, 6000, 7, start, start.replace(second=29), True, True, True]
    assert [column[0].as_py() for column in summary.columns] == expected


def test_rows_depend_on_the_seed_but_not_on_the_batch_size():
    rows = read_all(open_generator(seconds=20))
    assert read_all(open_generator(seconds=20), batch_rows=777).equals(rows)
    assert not read_all(open_generator(seconds=20, seed=1)).equals(rows)


def test_sample_and_block_minimums_match_the_rows():
    source = open_generator({"TS": pa.timestamp("us")}, seconds=40)
    rows = read_all(source)
    sample = source.sample(source.schema.names)
    assert sample.total_rows == rows.num_rows == read_all(source, []).num_rows == 170_000
    assert sample.table.equals(rows.take(sample.table["id"]))
    offset = 0
    for row_count, min_time in get_block_minimums(source, "TS"):
        assert min_time == rows["TS"][offset]
        offset += row_count
    assert offset == rows.num_rows


def test_zero_seconds_generate_no_rows():
    source = open_generator(seconds=0)
    assert (read_all(source).num_rows, source.sample(["value"]).table.num_rows) == (0, 0)
