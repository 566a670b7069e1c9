"""A row on which a row-wise expression fails goes to `rejects`, or stops the query with its location."""

import random
import re

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.changelogs import accumulate_changes
from support.datasets import make_timestamps
from support.oracle import run_oracle, to_sorted_rows
from support.rejected_rows import read_rejects

import fedopt

ROW_COUNT = 90
NAMES = pa.table({"k": [0, 1, 2, 3], "factor": [1, 2, 3, 4], "label": ["a", "b", "a", "b"]})
WINDOWS = "HOP(t, ts, INTERVAL 10 SECONDS, INTERVAL 20 SECONDS)"
BAD_STATUS = "status = '-'"

CASES = {
    "select_list": ("SELECT id, status::INT AS s FROM t", BAD_STATUS),
    "overflow": ("SELECT id, size * 2 AS s FROM t", "size = 2147483647"),
    "strptime": ("SELECT id, strptime(day, '%d.%m.%Y') AS d FROM t", "day = 'never'"),
    "json": ("SELECT id, body ->> 'a' AS a FROM t", "body = '{'"),
    "error": ("SELECT id, CASE WHEN k = 2 THEN error('no ' || id) ELSE kind END AS e FROM t", "k = 2"),
    "two_checks": ("SELECT status::INT AS s, size + 1 AS n FROM t", f"{BAD_STATUS} OR size = 2147483647"),
    "earlier_filter": ("SELECT status::INT AS s FROM t WHERE k < 2", f"{BAD_STATUS} AND k < 2"),
    "later_filter": ("SELECT id FROM t WHERE status::INT >= 500 AND k < 2", f"{BAD_STATUS} AND k < 2"),
    "later_fallible_filter": (
        "SELECT id FROM t WHERE status::INT >= 500 AND kind::INT = 1",
        f"{BAD_STATUS} AND kind = '1'",
    ),
    "or_guard": (
        "SELECT id FROM t WHERE (k = 1 OR status::INT > 0) AND id + 1 > 3",
        f"{BAD_STATUS} AND k <> 1 AND id > 2",
    ),
    "case_guard": ("SELECT CASE WHEN k = 1 THEN status::INT END AS s FROM t", f"{BAD_STATUS} AND k = 1"),
    "coalesce_guard": ("SELECT coalesce(nullif(k, 1), status::INT) AS s FROM t", f"{BAD_STATUS} AND k = 1"),
    "try": ("SELECT TRY(status::INT) AS s, TRY_CAST(status AS INT) AS c FROM t", "false"),
    "unused_column": ("SELECT id FROM (SELECT id, status::INT AS s FROM t)", "false"),
    "grouping_key": ("SELECT status::INT // 100 AS class, count(*) AS n FROM t GROUP BY ALL", BAD_STATUS),
    "over_grouping_key": ("SELECT status::INT AS s, count(*) AS n FROM t GROUP BY status", BAD_STATUS),
    "aggregate_filter": (
        f"SELECT window_end, k, count(*) AS n, count(*) FILTER (status::INT >= 500) AS e FROM {WINDOWS}"
        " GROUP BY ALL",
        BAD_STATUS,
    ),
    "filter_guard": (
        f"SELECT window_end, count(*) AS n, sum(status::INT) FILTER (k = 1) AS s FROM {WINDOWS} GROUP BY ALL",
        f"{BAD_STATUS} AND k = 1",
    ),
    "session": (
        "SELECT window_end, k, max(status::INT) AS s FROM SESSION(t PARTITION BY k, ts, INTERVAL 4 SECONDS)"
        " GROUP BY ALL",
        BAD_STATUS,
    ),
    "over_argument": ("SELECT id, sum(status::INT) OVER (PARTITION BY k ORDER BY ts) FROM t", BAD_STATUS),
    "after_over": ("SELECT status::INT + lag(id) OVER (ORDER BY ts) AS s FROM t", BAD_STATUS),
    "join_key": ("SELECT id, label FROM t JOIN names ON status::INT % 4 = names.k", BAD_STATUS),
    "operand_after_join": ("SELECT id, status::INT * factor AS s FROM t JOIN names USING (k)", BAD_STATUS),
    "filter_on_joined_table": (
        "SELECT id, status::INT AS s FROM t JOIN names USING (k) WHERE label = 'a'",
        f"{BAD_STATUS} AND k IN (0, 2)",
    ),
    "later_join": (
        "SELECT s FROM (SELECT k, status::INT AS s FROM t) JOIN names USING (k) WHERE label = 'a'",
        f"{BAD_STATUS} AND k IN (0, 2)",
    ),
    "anti_join": (
        "SELECT status::INT AS s FROM t ANTI JOIN (FROM names WHERE label = 'a') USING (k)",
        f"{BAD_STATUS} AND k IN (1, 3)",
    ),
    "join_in_one_branch": (
        "SELECT status::INT AS s FROM t SEMI JOIN (FROM names WHERE label = 'a') USING (k)"
        " UNION ALL SELECT id FROM t",
        f"{BAD_STATUS} AND k IN (0, 2)",
    ),
    "unnest": ("SELECT id, unnest([status::INT, 1]) AS s FROM t WHERE k < 2", f"{BAD_STATUS} AND k < 2"),
    "unused_beside_unnest": ("SELECT n FROM (SELECT unnest([id, 1]) AS n, status::INT AS s FROM t)", "false"),
    "filter_of_two_arguments": (
        "SELECT arg_max(status::INT, id) FILTER (k = 1) AS l, count(*) AS n FROM t",
        f"{BAD_STATUS} AND k = 1",
    ),
    "interval_join": (
        "SELECT a.id, b.status::INT AS s FROM t a JOIN t b ON a.k = b.k"
        " AND b.ts BETWEEN a.ts - INTERVAL 5 SECONDS AND a.ts",
        BAD_STATUS,
    ),
    "union": (
        "WITH c AS (SELECT id, status FROM t WHERE k = 1)"
        " SELECT id, status::INT AS s FROM c UNION ALL SELECT id, 0 FROM t",
        f"{BAD_STATUS} AND k = 1",
    ),
}
"""Each query, with the condition that selects the input rows on which it fails."""
ORDER_DEPENDENT_CASES = ("later_fallible_filter", "or_guard", "later_join")
PLANNER_OPTIONS = [
    {"placement": "spe", "batch_rows": 37},
    {"placement": "db", "workers": 1},
    {"parts": 2, "batch_rows": 16, "routing": "lottery"},
]


def generate_rows(seed):
    generator = random.Random(seed)

    def choose_values(*values):
        return generator.choices(values, k=ROW_COUNT)

    return pa.table(
        {
            "id": range(ROW_COUNT),
            "ts": make_timestamps(range(ROW_COUNT)),
            "k": choose_values(0, 1, 2, 3),
            "kind": choose_values("0", "1"),
            "status": choose_values("200", "201", "404", "503", "-", "-", None),
            "size": pa.array(choose_values(1, 20, 300, None, 2**31 - 1), pa.int32()),
            "day": choose_values("01.02.2026", "31.12.1999", "never", None),
            "body": choose_values('{"a": 1}', "{}", "{", None),
        }
    )


def split_rows(rows, bad_condition):
    """Return the good rows, and the ids of the bad ones."""
    relation = duckdb.from_arrow(rows)
    bad_ids = [row_id for (row_id,) in relation.filter(bad_condition).select("id").fetchall()]
    return rows.filter([row_id not in bad_ids for row_id in rows["id"].to_pylist()]), bad_ids


def declare_rejects(path, columns=""):
    return f"CREATE TABLE t {columns} WITH (rejects = '{path}');"


def compute_expected(query, good_rows):
    """Return the oracle's rows. Casts are wrapped in TRY, since DuckDB evaluates some guarded operands."""
    oracle_sql = re.sub(r"(\w\.)?status::INT", r"TRY(\g<0>)", query)
    return to_sorted_rows(run_oracle(oracle_sql, {"t": good_rows, "names": NAMES}))


@pytest.mark.parametrize("name", CASES)
def test_result_equals_duckdb_over_the_good_rows(name, tmp_path):
    query, bad_condition = CASES[name]
    for index, options in enumerate(PLANNER_OPTIONS):
        rows = generate_rows(f"{name} {index}")
        good_rows, bad_ids = split_rows(rows, bad_condition)
        path = tmp_path / f"{index}.jsonl"
        columns = "(WATERMARK FOR ts AS ts)" if index != 1 else ""
        sql = declare_rejects(path, columns) + query
        result = fedopt.optimize(sql, {"t": rows, "names": NAMES}, **options).execute()
        assert to_sorted_rows(result.to_arrow_table()) == compute_expected(query, good_rows), options
        assert [entry["row"]["id"] for entry in read_rejects(path)] == bad_ids, options
        assert result.stats.rejected_rows == len(bad_ids)


@pytest.mark.parametrize("name", [name for name in CASES if name not in ORDER_DEPENDENT_CASES])
def test_error_names_the_first_bad_row(name):
    query, bad_condition = CASES[name]
    rows = generate_rows(name)
    _, bad_ids = split_rows(rows, bad_condition)
    for options in PLANNER_OPTIONS[:2]:
        result = fedopt.optimize(query, {"t": rows, "names": NAMES}, **options).execute()
        if not bad_ids:
            assert to_sorted_rows(result.to_arrow_table()) == compute_expected(query, rows)
            continue
        with pytest.raises(fedopt.InputError, match=f", row {bad_ids[0] + 1}: cannot compute .*TRY.*rejects"):
            result.to_arrow_table()


@pytest.mark.parametrize("placement", ["spe", "db"])
@pytest.mark.parametrize("name", ["grouping_key", "aggregate_filter", "operand_after_join"])
def test_unbounded_input_rejects_the_same_rows(name, placement, tmp_path):
    query, bad_condition = CASES[name]
    rows = generate_rows(name)
    good_rows, bad_ids = split_rows(rows, bad_condition)
    sql = declare_rejects(tmp_path / "r", "(WATERMARK FOR ts AS ts)") + query
    inputs = {"t": iter(rows.to_batches(20)), "names": NAMES}
    table = fedopt.optimize(sql, inputs, placement=placement, changes=False).execute().to_arrow_table()
    actual = (
        accumulate_changes(table.to_batches()) if "_diff" in table.column_names else to_sorted_rows(table)
    )
    assert actual == compute_expected(query, good_rows)
    assert [entry["row"]["id"] for entry in read_rejects(tmp_path / "r")] == bad_ids


@pytest.mark.parametrize("changes", [False, True])
def test_changelog_rejects_a_row_and_its_retraction(changes, tmp_path):
    rows = pa.table({"status": ["1", "-", "2", "-", "1"], "_diff": [1, 1, 1, -1, -1]})
    sql = declare_rejects(tmp_path / "r") + "SELECT count(*) AS n, max(status::INT) AS s FROM t"
    table = fedopt.optimize(sql, {"t": rows}, changes=changes, batch_rows=2).execute().to_arrow_table()
    actual = accumulate_changes(table.to_batches()) if changes else to_sorted_rows(table)
    assert actual == to_sorted_rows(pa.table({"n": [1], "s": [2]}))
    assert [entry["row"]["_diff"] for entry in read_rejects(tmp_path / "r")] == [1, -1]


@pytest.mark.parametrize("changes", [False, True])
def test_row_without_a_weight_is_bad(changes, tmp_path):
    rows = pa.table({"v": [1, 2], "_diff": [1, None]})
    query = "SELECT max(v) AS v FROM t"
    plan = fedopt.optimize(declare_rejects(tmp_path / "r") + query, {"t": rows}, changes=changes)
    assert plan.execute().to_arrow_table()["v"].to_pylist() == [1]
    with pytest.raises(fedopt.InputError, match=r"row 2: _diff must be a whole number"):
        fedopt.optimize(query, {"t": rows}, changes=changes).execute().to_arrow_table()


def test_failure_of_a_whole_batch_rejects_no_row(tmp_path):
    def take_first(values: pa.Int64Array) -> pa.Int64Array:
        return values[:1]

    sql = declare_rejects(tmp_path / "r") + "SELECT take_first(v) FROM t"
    plan = fedopt.optimize(sql, {"t": pa.table({"v": [1, 2]})}, functions=[take_first], placement="spe")
    with pytest.raises(fedopt.ExecutionError, match="gave 1 values for 2 rows"):
        plan.execute().to_arrow_table()
    assert read_rejects(tmp_path / "r") == []


@pytest.mark.parametrize("changes", [False, True])
def test_upsert_rejects_a_version_but_never_a_tombstone(changes, tmp_path):
    rows = pa.table(
        {"id": [1, 2, 1, 2], "status": ["1", "2", "-", None], "_deleted": [False, False, False, True]}
    )
    sql = f"""CREATE TABLE t (id BIGINT PRIMARY KEY)
        WITH (changelog = 'upsert', rejects = '{tmp_path / "r"}');
        SELECT id, coalesce(status, 'none')::INT AS s FROM t"""
    table = fedopt.optimize(sql, {"t": rows}, changes=changes, batch_rows=1).execute().to_arrow_table()
    assert (accumulate_changes(table.to_batches()) if changes else to_sorted_rows(table)) == [("1", "1")]
    assert [entry["row"]["status"] for entry in read_rejects(tmp_path / "r")] == ["-"]


def test_primary_key_violation_is_not_a_bad_row(tmp_path):
    sql = f"""CREATE TABLE s (WATERMARK FOR ts AS ts);
        CREATE TABLE t (k BIGINT PRIMARY KEY) WITH (rejects = '{tmp_path / "r"}');
        SELECT rate::INT AS rate FROM s JOIN t FOR SYSTEM_TIME AS OF proctime() ON s.k = t.k"""

    def run_query(keys):
        inputs = {"s": pa.table({"k": [1, 2], "ts": make_timestamps([0, 1])})}
        inputs["t"] = pa.table({"k": keys, "rate": ["5", "n/a", "7"]})
        return fedopt.optimize(sql, inputs).execute().to_arrow_table().to_pylist()

    assert run_query([1, 2, 3]) == [{"rate": 5}]
    with pytest.raises(fedopt.ExecutionError, match="violates its PRIMARY KEY") as caught:
        run_query([1, 2, 1])
    assert "TRY" not in str(caught.value)


def parse_status(text: str) -> int:
    return int(text)


def check_sizes(sizes: pa.Int32Array) -> pa.Int32Array:
    if 2**31 - 1 in sizes.to_pylist():
        raise ValueError("too large")
    return sizes


@pytest.mark.parametrize(
    ("value", "bad_condition", "cause"),
    [
        ("parse_status(status)", BAD_STATUS, "parse_status failed with ValueError: invalid literal"),
        ("check_sizes(size)", "size = 2147483647", "check_sizes failed with ValueError: too large"),
        ("require_known(status)", BAD_STATUS, "unknown status"),
    ],
)
def test_row_on_which_a_udf_or_macro_raises_is_rejected(value, bad_condition, cause, tmp_path):
    rows = generate_rows(value).slice(0, 30)
    good_rows, bad_ids = split_rows(rows, bad_condition)
    query = f"""CREATE MACRO require_known(s) AS CASE WHEN s = '-' THEN error('unknown status') ELSE s END;
        SELECT id, {value} AS v FROM t"""
    functions = [parse_status, check_sizes]
    plan = fedopt.optimize(declare_rejects(tmp_path / "r") + query, {"t": rows}, functions=functions)
    assert plan.execute().to_arrow_table()["id"].equals(good_rows["id"])
    entries = read_rejects(tmp_path / "r")
    assert [entry["row"]["id"] for entry in entries] == bad_ids
    assert all(cause in entry["reason"] for entry in entries)
    with pytest.raises(fedopt.InputError, match=f"row {bad_ids[0] + 1}: .*{cause}"):
        fedopt.optimize(query, {"t": rows}, functions=functions).execute().to_arrow_table()


def test_computed_column_names_file_line_expression_and_cause(working_directory):
    (working_directory / "log.csv").write_text("id,status\n1,200\n2,-\n")
    sql = """CREATE TABLE t (status VARCHAR, code AS status::INT) WITH (path = 'log.csv');
        SELECT sum(code) FROM t"""
    with pytest.raises(fedopt.InputError) as caught:
        fedopt.optimize(sql).execute().to_arrow_table()
    assert str(caught.value) == (
        "log.csv, line 3: cannot compute CAST(status AS INT) for status = '-': Could not convert string '-'"
        " to INT32. To get NULL instead, put TRY(...) around the expression. To reject such rows and"
        " continue, give the table the option rejects = 'FILE'."
    )
    assert isinstance(caught.value, fedopt.ExecutionError)


def test_row_of_a_lookup_table_is_located_and_rejected(working_directory):
    pq.write_table(pa.table({"k": [1, 2], "rate": ["5", "n/a"]}), "rates.parquet")
    stream = pa.table({"k": [1, 2], "ts": make_timestamps([0, 1])})
    sql = "CREATE TABLE s (WATERMARK FOR ts AS ts); SELECT k * rate::INT AS v FROM s JOIN t USING (k)"
    inputs = {"s": stream, "t": "rates.parquet"}
    with pytest.raises(fedopt.InputError, match=r"rates\.parquet, row 2: cannot compute CAST\(rate"):
        fedopt.optimize(sql, inputs).execute().to_arrow_table()
    table = fedopt.optimize(declare_rejects("r") + sql, inputs).execute().to_arrow_table()
    assert table.to_pylist() == [{"v": 5}]


def test_rejected_row_advances_the_watermark_and_a_late_row_is_not_evaluated(tmp_path):
    rows = pa.table({"ts": make_timestamps([1, 25, 2, 3]), "status": ["1", "-", "2", "-"]})
    sql = declare_rejects(tmp_path / "r", "(WATERMARK FOR ts AS ts)")
    sql += "SELECT sum(status::INT) AS s FROM TUMBLE(t, ts, INTERVAL 10 SECONDS) GROUP BY window_end"
    assert fedopt.optimize(sql, {"t": rows}).execute(as_live=True).to_arrow_table().to_pylist() == [{"s": 1}]
    assert [entry["kind"] for entry in read_rejects(tmp_path / "r")] == ["bad", "late", "late"]


def test_error_on_unbounded_input_skips_late_rows():
    rows = pa.table({"ts": make_timestamps([25, 2, 26]), "status": ["1", "late", "-"]})
    sql = """CREATE TABLE t (WATERMARK FOR ts AS ts);
        SELECT sum(status::INT) FROM TUMBLE(t, ts, INTERVAL 10 SECONDS) GROUP BY window_end"""
    with pytest.raises(
        fedopt.InputError, match=r"row 3: cannot compute CAST\(status AS INT\) for status = '-'"
    ):
        fedopt.optimize(sql, {"t": iter(rows.to_batches(1))}).execute().to_arrow_table()


@pytest.mark.parametrize(
    "query",
    [
        "SELECT CASE WHEN label = 'a' THEN status::INT END AS s FROM t JOIN names USING (k)",
        "SELECT status::INT AS s FROM t QUALIFY lag(status) OVER (ORDER BY k) = '-'",
    ],
    ids=["guard_from_another_input", "filter_on_a_window_function"],
)
def test_row_that_other_rows_guard_is_not_rejected(query, tmp_path):
    rows = pa.table({"k": [1, 2], "status": ["-", "7"]})
    result = fedopt.optimize(declare_rejects(tmp_path / "r") + query, {"t": rows, "names": NAMES}).execute()
    assert 7 in result.to_arrow_table()["s"].to_pylist()
    assert result.stats.rejected_rows == 0


@pytest.mark.parametrize("placement", ["spe", "db"])
def test_failure_on_an_aggregate_result_shows_expression_and_values(placement, tmp_path):
    rows = pa.table({"ts": make_timestamps([1, 2]), "size": pa.array([2**31 - 2, 5], pa.int32())})
    query = "SELECT max(size) + min(size) FROM TUMBLE(t, ts, INTERVAL 10 SECONDS) GROUP BY window_end"
    result = fedopt.optimize(
        declare_rejects(tmp_path / "r") + query, {"t": rows}, placement=placement
    ).execute()
    with pytest.raises(fedopt.ExecutionError, match=re.escape("max(size) + min(size)")) as caught:
        result.to_arrow_table()
    assert "2147483646" in str(caught.value)
    assert read_rejects(tmp_path / "r") == []


@pytest.mark.parametrize("container", [list, iter])
@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("SELECT sum(x::INT) FROM t GROUP BY ROLLUP (x)", "'oops'.*compute the expression in a subquery"),
        ("SELECT unnest([x::INT]) FROM t", r"row 2: cannot compute SELECT unnest\(\[x::INT\]\) FROM .t. for"),
    ],
)
def test_error_in_a_passthrough_query_gives_a_location_or_remedy(container, sql, message):
    with pytest.raises(fedopt.ExecutionError, match=message):
        fedopt.optimize(sql, {"t": container([{"x": "1"}, {"x": "oops"}])}).execute().run()
