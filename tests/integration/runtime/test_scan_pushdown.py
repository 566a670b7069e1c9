"""Filter and limit pushdown: how much is read, and that neither results nor errors change."""

import datetime as dt
import json
import math
from decimal import Decimal
from random import Random

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fedopt
from fedopt.runtime.sources.pushdown import ScanPushdown

GROUP_ROWS = 100
GROUP_COUNT = 40
ROW_COUNT = GROUP_ROWS * GROUP_COUNT
TUMBLE = "TUMBLE(t, ts, INTERVAL 1 MINUTE)"


def build_table(**replacements):
    """Return rows in time order whose `k` is the number of their row group."""
    indexes = np.arange(ROW_COUNT)
    columns = {
        "k": indexes // GROUP_ROWS,
        "v": indexes,
        "ts": indexes.astype("datetime64[s]").astype("M8[us]"),
    }
    return pa.table(columns | replacements)


def write_parquet(path, table):
    pq.write_table(table, path, row_group_size=GROUP_ROWS)
    return path


@pytest.fixture
def parquet_path(tmp_path):
    return write_parquet(tmp_path / "t.parquet", build_table())


def run_query(sql, inputs=None, execute_options=None, **options):
    """Return the result rows in sorted order, and the number of input rows that were read."""
    result = fedopt.optimize(sql, inputs, **options).execute(**execute_options or {})
    rows = sorted(zip(*result.to_arrow_table().to_pydict().values(), strict=True), key=repr)
    return rows, result.stats.input_rows


def compare_with_full_scan(sql, inputs=None, **options):
    """Assert that `sql` has the same result without pushdown, and return the rows read with it."""
    rows, read_count = run_query(sql, inputs, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ScanPushdown, "_derive_filters", lambda *_: [])
        expected_rows, _ = run_query(sql, inputs, **options)
    assert repr(rows) == repr(expected_rows), sql
    return read_count


def test_filter_that_matches_one_row_group_reads_only_that(parquet_path):
    rows, read_count = run_query("SELECT sum(v) FROM t WHERE k = 3", {"t": parquet_path}, memory_limit="30MB")
    assert rows == [(sum(range(300, 400)),)]
    assert read_count == GROUP_ROWS


@pytest.mark.parametrize(
    ("sql", "expected_group_count"),
    [
        ("SELECT v FROM t WHERE 3 >= k", 4),
        ("SELECT v FROM t WHERE k BETWEEN 3 AND 5 AND v % 2 = 0", 3),
        ("SELECT v FROM t WHERE k IN (1, 7, NULL)", 2),
        (f"SELECT v FROM t WHERE k IN ({', '.join(map(str, range(38, 400)))})", 2),
        ("SELECT v FROM t WHERE k <> 3", 39),
        ("SELECT v FROM t WHERE k IS NULL", 0),
        ("SELECT v FROM t WHERE ts < '1970-01-01 00:01:41'", 2),
        ("SELECT v, _offset FROM t WHERE k = 3", 1),
        ("SELECT v FROM t WHERE k = 3 OR v = 0", 40),
        ("SELECT v FROM t WHERE k < 3.5", 40),
        ("SELECT v FROM (FROM t ORDER BY v LIMIT 350) WHERE k = 3", 40),
        ("SELECT n FROM (SELECT k, row_number() OVER (ORDER BY v) AS n FROM t) WHERE k = 3", 40),
        (f"SELECT window_start, count(*), min(_offset) FROM {TUMBLE} WHERE k IN (3, 9) GROUP BY ALL", 2),
        (f"SELECT window_start, count(*) FROM {TUMBLE} WHERE k > 99 GROUP BY ALL", 0),
    ],
)
def test_filter_skips_the_row_groups_that_cannot_match(parquet_path, sql, expected_group_count):
    assert compare_with_full_scan(sql, {"t": parquet_path}) == expected_group_count * GROUP_ROWS


@pytest.mark.parametrize(
    "sql",
    [
        "WITH c AS MATERIALIZED (FROM t) SELECT v FROM c WHERE k = 3 UNION ALL SELECT v FROM c WHERE k = 4",
        "SELECT count(*) FROM t a JOIN t b ON a.v = b.v + 100 WHERE a.k = 3",
        f"SELECT window_start, count(*) FROM {TUMBLE} WHERE k = 3 GROUP BY ALL"
        f" UNION ALL SELECT window_start, count(*) FROM {TUMBLE} WHERE k = 4 GROUP BY ALL",
    ],
)
def test_shared_scan_serves_every_consumer(parquet_path, sql):
    assert run_query(sql, {"t": parquet_path})[0] == run_query(sql, {"t": build_table()})[0] != []


def test_queries_that_share_a_reader_each_get_their_rows(parquet_path):
    batches = {3: [], 4: []}
    runtime = fedopt.Runtime({"t": parquet_path})
    for key, received in batches.items():
        sql = f"SELECT window_start, sum(v) AS total FROM {TUMBLE} WHERE k = {key} GROUP BY ALL"
        runtime.add(sql, sink=received.append)
    runtime.run()
    for key, received in batches.items():
        totals = pa.Table.from_batches(received)["total"].to_pylist()
        assert sum(totals) == sum(range(key * GROUP_ROWS, (key + 1) * GROUP_ROWS))


def test_rows_that_can_be_late_are_all_read(tmp_path):
    seconds = np.arange(ROW_COUNT)
    seconds[:GROUP_ROWS] = 100_000  # These rows fail the filter, but make all later ones late.
    path = write_parquet(tmp_path / "t.parquet", build_table(ts=seconds.astype("M8[s]").astype("M8[us]")))
    sql = f"""CREATE TABLE t (ts TIMESTAMP, WATERMARK FOR ts AS ts);
        SELECT window_start, count(*) FROM {TUMBLE} WHERE k = 3 GROUP BY ALL"""
    assert run_query(sql, {"t": path}, {"as_live": True}) == ([], ROW_COUNT)


def test_checkpointed_stream_reads_every_row(parquet_path, tmp_path):
    sql = f"SELECT window_start, count(*) FROM {TUMBLE} WHERE k = 3 GROUP BY ALL"
    assert run_query(sql, {"t": parquet_path}, {"checkpoint": tmp_path / "state"})[1] == ROW_COUNT


def replace_value(name, index, value):
    """Return the table of `build_table`, with `value` in row `index` of the column `name`."""
    values = build_table()[name]
    python_values = values.to_pylist()
    python_values[index] = value
    return build_table(**{name: pa.array(python_values, values.type)})


@pytest.mark.parametrize(
    ("table", "sql", "message"),
    [
        (replace_value("v", 950, 2**40), "CREATE TABLE t (v INT); SELECT v FROM t WHERE k = 3", "row 951"),
        (
            replace_value("v", 950, None),
            "CREATE TABLE t (v BIGINT NOT NULL); SELECT v FROM t WHERE k = 3",
            "row 951",
        ),
        (
            replace_value("ts", 950, None),
            f"SELECT window_start, count(*) FROM {TUMBLE} WHERE k = 3 GROUP BY ALL",
            "row 951",
        ),
        (replace_value("v", 350, 2**40), "SELECT v::INT FROM t WHERE k = 3", "row 351"),
    ],
    ids=["cast", "not null", "event time", "expression"],
)
def test_bad_row_is_reported_with_its_number(tmp_path, table, sql, message):
    with pytest.raises(fedopt.Error, match=message):
        run_query(sql, {"t": write_parquet(tmp_path / "t.parquet", table)})


def test_rejects_receive_the_bad_rows_that_the_filter_excludes(tmp_path):
    path = write_parquet(tmp_path / "t.parquet", replace_value("v", 950, None))
    rejects_path = tmp_path / "rejects.jsonl"
    sql = f"CREATE TABLE t (v BIGINT NOT NULL) WITH (rejects = '{rejects_path}'); SELECT v FROM t WHERE k = 3"
    assert run_query(sql, {"t": path})[1] == ROW_COUNT
    assert json.loads(rejects_path.read_text())["place"].endswith("row 951")


@pytest.mark.parametrize("extension", ["parquet", "csv"])
def test_partition_directories_are_pruned(tmp_path, extension):
    with duckdb.connect() as connection:
        connection.register("rows", build_table())
        connection.execute(f"COPY rows TO '{tmp_path / 't'}' (FORMAT {extension}, PARTITION_BY k)")
    inputs = {"t": tmp_path / "t"}
    assert compare_with_full_scan("SELECT sum(v) FROM t WHERE k IN (3, 20)", inputs) == 2 * GROUP_ROWS
    assert compare_with_full_scan("SELECT count(*) FROM t WHERE k = 3", inputs) == GROUP_ROWS
    # Rows can be skipped with their numbers preserved only if the format knows how many there are.
    expected_count = GROUP_ROWS if extension == "parquet" else ROW_COUNT
    assert compare_with_full_scan("SELECT v, _offset FROM t WHERE k = 3", inputs) == expected_count
    sql = f"SELECT window_start, sum(v) FROM {TUMBLE} WHERE k = 3 GROUP BY ALL"
    assert compare_with_full_scan(sql, inputs) == expected_count


@pytest.fixture
def database():
    with duckdb.connect() as connection:
        connection.from_arrow(build_table()).create("t")
        yield connection


def test_database_table_is_filtered_and_limited_in_sql(database):
    assert compare_with_full_scan("SELECT k FROM t WHERE v < 7", database=database) == 7
    assert compare_with_full_scan("SELECT sum(k) FROM t WHERE v < 7", database=database) == 7
    assert run_query("SELECT v FROM t LIMIT 2 OFFSET 3", database=database) == ([(3,), (4,)], 5)
    assert compare_with_full_scan("SELECT _offset FROM t WHERE v = 7", database=database) == ROW_COUNT
    declared_sql = "CREATE TABLE t (v DOUBLE); SELECT k FROM t WHERE v < 6.4"
    assert compare_with_full_scan(declared_sql, database=database) == ROW_COUNT


def test_failing_row_of_a_filtered_database_table_keeps_its_number(database):
    database.execute("CREATE TABLE numbers AS SELECT range AS n FROM range(200000)")
    with pytest.raises(fedopt.Error, match="row 150,001"):
        run_query("SELECT n::TINYINT FROM numbers WHERE n = 150000", database=database)


@pytest.mark.parametrize("declaration", ["", "CREATE TABLE words (s VARCHAR);"])
@pytest.mark.parametrize("condition", ["s = 'a'", "s <> 'a'", "s < 'a'", "s IN ('B', 'it''s')"])
def test_database_collation_changes_no_result(database, declaration, condition):
    database.execute("CREATE TABLE words (s VARCHAR COLLATE nocase)")
    database.execute("INSERT INTO words VALUES ('a'), ('A'), ('b'), ('B'), ('it''s')")
    compare_with_full_scan(f"{declaration} SELECT s FROM words WHERE {condition}", database=database)


@pytest.mark.parametrize(
    ("data_type", "value", "condition"),
    [
        (pa.decimal128(38, 2), Decimal("1.50"), "x > 1.499"),
        (pa.decimal128(38, 0), Decimal(1), "x < 1.4"),
        (pa.int64(), 2**53 + 1, "x = 9007199254740992e0"),
        (pa.float32(), 0.1, "x > 0.1::DOUBLE"),
        (pa.timestamp("ms"), dt.datetime(2026, 1, 1), "x < TIMESTAMP '2026-01-01 00:00:00.0001'"),
        (pa.string(), "a", "x = 'A' COLLATE nocase"),
    ],
)
def test_constant_is_not_rounded_to_the_type_of_the_column(tmp_path, data_type, value, condition):
    path = write_parquet(tmp_path / "t.parquet", pa.table({"x": pa.array([value], data_type)}))
    assert run_query(f"SELECT count(*) FROM t WHERE {condition}", {"t": path})[0] == [(1,)]


def test_nan_passes_a_lower_bound_that_the_statistics_exclude(tmp_path):
    path = write_parquet(tmp_path / "t.parquet", pa.table({"x": [1.0, math.nan]}))
    for condition in ("x > 5", "x <> 1", "x = 'nan'"):
        assert run_query(f"SELECT count(*) FROM t WHERE {condition}", {"t": path})[0] == [(1,)]


def test_statistics_belong_to_the_right_column_of_each_file(tmp_path):
    write_parquet(tmp_path / "1.parquet", pa.table({"s": [{"a": 7, "b": 7}], "K": pa.array([3], pa.int8())}))
    write_parquet(tmp_path / "2.parquet", pa.table({"k": [4], "s": [{"a": 3, "b": 3}]}))
    write_parquet(tmp_path / "3.parquet", pa.table({"s": [{"a": 3, "b": 3}]}))
    inputs = {"t": tmp_path / "*.parquet"}
    assert run_query("SELECT count(*) FROM t WHERE k = 3", inputs) == ([(1,)], 1)
    assert run_query("SELECT count(*) FROM t WHERE k IS NULL", inputs) == ([(1,)], 1)


def test_limit_stops_reading(tmp_path):
    path = tmp_path / "t.csv"
    path.write_text("n\n" + "".join(f"{number}\n" for number in range(300_000)) + "x\n")
    declaration = "CREATE TABLE t (n INT);"
    assert run_query(f"{declaration} SELECT n + 1 FROM t LIMIT 2", {"t": path}) == ([(1,), (2,)], 2)
    assert run_query(f"{declaration} SELECT sum(n) FROM (FROM t LIMIT 3)", {"t": path}) == ([(3,)], 3)
    assert run_query(f"{declaration} FROM t LIMIT 0", {"t": path}) == ([], 0)
    filtered_sql = f"{declaration} SELECT sum(n) FROM (FROM t WHERE n > 10 AND n % 2 = 0 LIMIT 2)"
    rows, read_count = run_query(filtered_sql, {"t": path})
    assert rows == [(26,)]
    assert read_count < 300_000
    for query in ("FROM t LIMIT 300001", "SELECT sum(n) FROM (FROM t WHERE n > 299997 LIMIT 3)"):
        with pytest.raises(fedopt.InputError, match=r"line 300,?002"):
            run_query(f"{declaration} {query}", {"t": path})


LONG_TEXT = "é" * 200
"""DuckDB truncates the statistics of such values."""
NAIVE_TIMES = [dt.datetime(2026, 3, 29, hour) for hour in range(4)]
TIME_LITERALS = [
    "'2026-03-29 01:00:00'",
    "'2026-03-29 02:30:00'",
    "'2026-03-29 01:00:00.0005'",
    "DATE '2026-03-29'",
    "TIMESTAMP '2026-03-29 02:00:00.000001'",
    "TIMESTAMPTZ '2026-03-29 03:00:00+02'",
    "'infinity'",
]
NUMBER_LITERALS = [
    "0",
    "-1",
    "2",
    "1.5",
    "0.1",
    "1e0",
    "'2'",
    "9007199254740993",
    "9007199254740992e0",
    "NULL",
]
FLOAT_LITERALS = [*NUMBER_LITERALS, "'nan'", "'inf'", "-0.0::DOUBLE", "0.1::FLOAT"]
TEXT_LITERALS = ["''", "'a'", "'B'", "'é'", f"'{LONG_TEXT}a'", "'A' COLLATE nocase", "'z''; --'"]
COLUMN_CASES = {
    "int8": (pa.int8(), [-128, -1, 0, 2, 127], [*NUMBER_LITERALS, "200"]),
    "int64": (pa.int64(), [-1, 0, 2, 2**53, 2**53 + 1], NUMBER_LITERALS),
    "uint64": (pa.uint64(), [0, 2, 2**63, 2**64 - 1], [*NUMBER_LITERALS, str(2**63)]),
    "float": (pa.float32(), [-0.0, 0.0, 0.1, 1.5, math.inf, math.nan], FLOAT_LITERALS),
    "double": (pa.float64(), [-1.0, -0.0, 0.1, 1.5, math.inf, math.nan], FLOAT_LITERALS),
    "decimal": (
        pa.decimal128(9, 2),
        list(map(Decimal, ["-1", "0.1", "1.5", "2"])),
        [*NUMBER_LITERALS, "1.499"],
    ),
    "wide decimal": (pa.decimal128(30, 2), list(map(Decimal, ["-1", "0.1", "1.5", "2"])), NUMBER_LITERALS),
    "boolean": (pa.bool_(), [False, True], ["true", "false", "1"]),
    "text": (pa.string(), ["", "B", "a", "z'; --", "é", LONG_TEXT + "a", LONG_TEXT + "b"], TEXT_LITERALS),
    "date": (pa.date32(), [dt.date(2026, 3, day) for day in (28, 29, 30)], TIME_LITERALS),
    "milliseconds": (pa.timestamp("ms"), NAIVE_TIMES, TIME_LITERALS),
    "nanoseconds": (pa.timestamp("ns"), NAIVE_TIMES, TIME_LITERALS),
    "zoned": (
        pa.timestamp("us", "Asia/Tokyo"),
        [time.replace(tzinfo=dt.UTC) for time in NAIVE_TIMES],
        TIME_LITERALS,
    ),
}


def generate_condition(random, literals):
    operator = random.choice(["=", "<>", "<", "<=", ">", ">=", "IN", "IS"])
    if operator == "IS":
        return f"x IS {random.choice(['NULL', 'NOT NULL'])}"
    if operator == "IN":
        return f"x IN ({', '.join(random.sample(literals, 2))})"
    operands = ["x", random.choice(literals)]
    random.shuffle(operands)
    return f" {operator} ".join(operands)


@pytest.mark.parametrize("storage", ["arrow parquet", "duckdb parquet", "database"])
@pytest.mark.parametrize("case_name", COLUMN_CASES)
def test_random_filter_matches_a_full_scan(tmp_path, case_name, storage):
    data_type, values, literals = COLUMN_CASES[case_name]
    random = Random(f"{case_name} {storage}")
    group_rows = 2_048 if storage == "duckdb parquet" else 4  # DuckDB writes no smaller row groups.
    column = []
    for value in [*values, None]:  # Row groups of one value alternate with row groups of two.
        column += [value] * (group_rows + group_rows // 2)
        column += [random.choice([*values, None])] * (group_rows // 2)
    table = pa.table({"x": pa.array(column, data_type), "id": np.arange(len(column))})
    path = tmp_path / "t.parquet"
    with duckdb.connect() as connection:
        connection.from_arrow(table).create("t")
        if storage == "arrow parquet":
            pq.write_table(table, path, row_group_size=group_rows)
        elif storage == "duckdb parquet":
            connection.execute(f"COPY t TO '{path}' (ROW_GROUP_SIZE {group_rows})")
        binding = {"database": connection} if storage == "database" else {"inputs": {"t": path}}
        read_counts = []
        for _ in range(8):
            condition = generate_condition(random, literals)
            sql = f"SET TimeZone = 'Europe/Berlin'; SELECT count(*), sum(id) FROM t WHERE {condition}"
            try:
                read_counts.append(compare_with_full_scan(sql, **binding))
            except fedopt.Error:
                with pytest.raises(duckdb.Error):  # The literal cannot be compared with this type.
                    connection.execute(sql).fetchall()
    assert min(read_counts) < len(column)
