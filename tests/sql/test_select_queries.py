"""SELECT clauses, window table functions and input declarations, mostly compared with the oracle."""

import datetime as dt

import numpy as np
import pytest
from support.datasets import NAMES_TABLE, generate_events
from support.oracle import assert_matches_oracle, assert_tables_equal, run_oracle, run_query

INPUTS = {"events": generate_events(np.random.default_rng(11), 80), "names": NAMES_TABLE}
TUMBLE = "TUMBLE(events, ts, INTERVAL 10 SECONDS)"
HOP = "HOP(events, ts, INTERVAL 5 SECONDS, INTERVAL 10 SECONDS)"


@pytest.mark.parametrize(
    "sql",
    [
        f"SELECT DISTINCT window_end, k FROM {HOP}",
        f"SELECT window_end AS t, k + 1 AS j, j * 2, sum(x) AS x FROM {TUMBLE} WHERE j > 1 GROUP BY 1, j"
        " HAVING x > 0",
        f"SELECT e.* EXCLUDE (y, ts) REPLACE (k + 1 AS k) RENAME (s AS t), name FROM {TUMBLE} e NATURAL"
        " JOIN names",
        f"SELECT name, E.K, WINDOW_END FROM names, {TUMBLE} AS e WHERE names.k + 1 = e.n",
        f"WITH a (p, q) AS (SELECT window_end, x FROM {HOP}), a2 AS (FROM a) SELECT p, max(q) FROM a2"
        " GROUP BY p",
        f"CREATE VIEW v AS FROM events WHERE b; SELECT window_time, x FROM {TUMBLE.replace('events', 'v')};",
        f"SELECT window_end, count(*) FROM {HOP} WHERE window_start > '1970-01-01' GROUP BY ALL",
        f"SELECT window_end, z, count(*) FROM {HOP} JOIN (VALUES (1, 'p'), (2, 'q')) t(k, z) USING (k)"
        " GROUP BY ALL",
        f"SELECT x, c FROM {TUMBLE} JOIN (SELECT k, count(*) AS c FROM names GROUP BY k) USING (k)"
        " WHERE x > c",
        f"SELECT x, name FROM {TUMBLE} e JOIN names ON e.k < names.k",
        f"SELECT x, name FROM {TUMBLE} e LEFT JOIN (FROM names WHERE false) USING (k) WHERE name IS NULL",
        "SELECT window_end, count(*) FROM TUMBLE(events, ts, INTERVAL 1 WEEK, INTERVAL 4 DAYS) GROUP BY ALL",
        f"WITH w AS (FROM {HOP}) SELECT window_end, count(*)"
        " FROM TUMBLE(w, window_time, INTERVAL 7 SECONDS) GROUP BY 1",
    ],
)
def test_incremental_query_matches_oracle(sql):
    expected = assert_matches_oracle(sql, INPUTS, batch_rows=4)
    assert expected.num_rows


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT 42 AS answer",
        "SELECT k, count(*) FROM events GROUP BY k",
        f"SELECT count(*), max(x) FROM {HOP}",
        f"SELECT window_end, k, rank() OVER (PARTITION BY window_end ORDER BY k) AS r FROM {HOP}"
        " QUALIFY r < 3",
        f"SELECT x FROM {TUMBLE} WHERE k IN (SELECT k FROM names)",
        f"SELECT x FROM {TUMBLE} e WHERE x > (SELECT avg(x) FROM {TUMBLE} o"
        " WHERE o.window_end = e.window_end)",
        f"SELECT x, name FROM {TUMBLE} FULL JOIN names USING (k)",
        f"SELECT x, name FROM names LEFT JOIN {TUMBLE} USING (k)",
        f"SELECT window_end, k, sum(x) FROM {TUMBLE} GROUP BY ROLLUP (window_end, k)",
        f"(SELECT window_end, sum(x) FROM {HOP} GROUP BY 1) UNION ALL SELECT ts, x FROM events",
        f"WITH w AS (FROM {HOP}) SELECT count(*) FROM TUMBLE(w, ts, INTERVAL 7 SECONDS)",
        "WITH RECURSIVE r (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM r WHERE i < 3) FROM r, names",
    ],
)
def test_blocking_query_matches_oracle_on_bounded_input(sql):
    expected = assert_matches_oracle(sql, INPUTS, incremental=False)
    assert expected.num_rows


def test_order_by_with_limit_and_offset_matches_oracle():
    ordering = "ORDER BY s DESC NULLS FIRST, 1 LIMIT 4 OFFSET 1"
    sql = f"SELECT window_end, sum(x) AS s FROM {HOP} GROUP BY 1 {ordering}"
    assert run_query(sql, INPUTS).to_pylist() == run_oracle(sql, INPUTS).to_pylist()


@pytest.mark.parametrize("placement", ["spe", "db"])
def test_windows_are_emitted_in_event_time_order(placement):
    sql = f"SELECT window_end, k, avg(x) FROM {HOP} GROUP BY ALL"
    window_ends = run_query(sql, INPUTS, placement=placement)["window_end"].to_pylist()
    assert window_ends == sorted(window_ends)


@pytest.mark.parametrize(
    "call",
    [
        "TABLE(HOP(TABLE events, DESCRIPTOR(ts), INTERVAL '5' SECOND, INTERVAL '10' SECOND))",
        "TABLE(HOP(DATA => TABLE `events`, TIMECOL => DESCRIPTOR(ts), SIZE => '10s', SLIDE => '5s'))",
        "hop((SELECT * FROM events), TS, to_seconds(5), 2 * INTERVAL 5 SECONDS)",
    ],
)
def test_window_call_syntax_variants_are_equivalent(call):
    assert_tables_equal(run_query(f"FROM {call}", INPUTS), run_oracle(f"FROM {HOP}", INPUTS))


@pytest.mark.parametrize("time_type", ["TIMESTAMPTZ", "TIMESTAMP_S", "TIMESTAMP_MS", "TIMESTAMP_NS", "DATE"])
def test_event_time_accepts_each_timestamp_type_and_date(time_type):
    inputs = {"events": run_oracle(f"SELECT ts::{time_type} AS ts, x FROM events", INPUTS)}
    assert_matches_oracle(
        f"SELECT window_start, window_end, window_time, sum(x) FROM {HOP} GROUP BY ALL", inputs
    )


def test_computed_columns_and_environment_variables_in_a_declaration(tmp_path, monkeypatch):
    (tmp_path / "it's.csv").write_text("61,2\n0,1\n62,4\n")
    monkeypatch.setenv("INPUT_DIRECTORY", str(tmp_path))
    sql = """
    CREATE TABLE t (epoch BIGINT NOT NULL, `my value` INT, ts AS to_timestamp(epoch), twice AS `my value` * 2,
                    WATERMARK FOR ts AS ts - INTERVAL '5' SECOND)
    WITH ('path' = '${INPUT_DIRECTORY}/it''s.csv');
    SELECT window_start, sum(twice) AS total FROM TUMBLE(t, ts, INTERVAL 1 MINUTE) GROUP BY ALL"""
    minutes = [dt.datetime(1970, 1, 1, 0, minute, tzinfo=dt.UTC) for minute in (0, 1)]
    assert run_query(sql).to_pydict() == {"window_start": minutes, "total": [2, 12]}


def test_quoted_file_path_is_read_as_a_table(tmp_path):
    path = tmp_path / "sizes.csv"
    path.write_text("size\n1\n2\n")
    assert run_query(f"SELECT max(sizes.size) AS max_size FROM '{path}'").to_pylist() == [{"max_size": 2}]


def test_nondeterministic_subqueries_are_not_shared():
    subquery = f"(SELECT window_end, max(random()) AS r FROM {TUMBLE} GROUP BY ALL)"
    sql = f"FROM {subquery} a JOIN {subquery} b USING (window_end) WHERE a.r = b.r"
    assert run_query(sql, INPUTS).num_rows == 0
