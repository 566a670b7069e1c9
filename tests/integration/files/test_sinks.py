"""File, directory and callback sinks, through `INSERT INTO` and `sink=`."""

import itertools
import time
from pathlib import Path

import duckdb
import pyarrow as pa
import pytest
from support.live_runs import (
    TUMBLING_SUMS_SQL,
    declare_table,
    parse_rows,
    run_and_format,
    run_in_background,
    wait_until,
)

import fedopt

pytestmark = pytest.mark.usefixtures("working_directory")


def run_statement(sql, rows):
    fedopt.optimize(sql, {"t": rows}).execute().run()


def test_insert_appends_to_a_text_file_in_its_declared_columns():
    sql = "CREATE TABLE o (name VARCHAR, gap INT, n DOUBLE) WITH (path = 'o.csv');"
    sql += "INSERT INTO o (n, name) SELECT v, k FROM t"
    Path("o.csv").write_text("name,gap,n\nold,,0.5")
    run_statement(sql, parse_rows("a@1=1"))
    run_statement(sql, iter(parse_rows("b@1=2")))
    with pytest.raises(fedopt.ExecutionError):
        run_statement(sql.replace("SELECT v", "SELECT k"), parse_rows("c@1=1"))
    assert Path("o.csv").read_text() == "name,gap,n\nold,,0.5\na,,1.0\nb,,2.0\n"
    assert [path.name for path in Path().iterdir()] == ["o.csv"]
    with pytest.raises(fedopt.OutputError, match="its header is not title,gap,n"):
        run_statement(sql.replace("name", "title"), parse_rows("a@1=1"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("path = 'old.parquet'", "cannot be added to"),
        ("path = 'o', partition_by = 'kk'", "no column kk to partition by"),
        ("path = 'o', partition_by = 'k, v, ts'", "no column: all"),
        ("path = 'o.csv', rol = '1 s'", "Did you mean roll"),
        ("path = 'o', roll = 'soon'", "a length of time"),
        ("connector = 'kafka'", "needs the option 'topic'"),
        ("connector = 'kafkaa'", "Did you mean kafka"),
        ("format = 'csv'", "needs a path"),
    ],
)
def test_invalid_sink_options_are_rejected(options, message):
    Path("old.parquet").touch()
    with pytest.raises(fedopt.Error, match=message):
        run_statement(f"CREATE TABLE o WITH ({options}); INSERT INTO o FROM t", parse_rows("a@1=1"))


def test_print_connector_writes_to_standard_output(capsys):
    run_statement(
        "CREATE TABLE o WITH (connector = 'print', format = 'json'); INSERT INTO o SELECT v FROM t",
        parse_rows("a@1=1"),
    )
    assert capsys.readouterr().out == '{"v":1}\n'


@pytest.mark.parametrize("file_format", ["parquet", "csv"])
def test_partitions_keep_their_values_as_text(file_format):
    keys = ["a", "../x", "a=b/c", None, "é '"]
    sql = f"CREATE TABLE o (k VARCHAR, v INT) PARTITIONED BY (k) WITH (path = 'o', format = '{file_format}');"
    sql += "INSERT INTO o FROM t"
    run_statement(sql, [{"k": key, "v": index} for index, key in enumerate(keys * 2)])
    assert len(list(Path().glob("o/*/*"))) == len(keys)
    actual = duckdb.sql(f"SELECT k FROM 'o/*/*.{file_format}' ORDER BY v").fetchall()
    assert actual == [(key,) for key in keys * 2]


def test_continuous_run_rolls_part_files_and_publishes_the_remainder_on_stop():
    sql = (
        f"{declare_table()} CREATE TABLE o WITH (path = 'o/', roll = '50 ms');"
        f" INSERT INTO o {TUMBLING_SUMS_SQL}"
    )
    inlet = fedopt.Inlet()
    with run_in_background(sql, inlet, sink=["slow/", "one.parquet", "lines.csv"]) as run:
        inlet.push(parse_rows("a@1=1 a@11=2"))
        run.wait_until(lambda: list(Path().glob("o/part*")))
        assert Path("lines.csv").read_text() == "until,k,v\n10,a,1\n"
        assert not list(Path().glob("slow/*"))
        inlet.push(parse_rows("a@21=4"))
    assert len(list(Path("o").iterdir())) == 2
    for path in ("o/*", "slow/*", "one.parquet"):
        assert duckdb.sql(f"SELECT v FROM read_parquet('{path}') ORDER BY v").fetchall() == [(1,), (2,)]


def test_failed_continuous_run_replaces_the_file_only_if_it_emitted_rows():
    sql = declare_table() + TUMBLING_SUMS_SQL
    bad_row = {"ts": "no time"}
    for name in ("o.csv", "o.parquet"):
        Path(name).write_text("old")
        with pytest.raises(fedopt.InputError):
            run_and_format(sql, iter([*parse_rows("a@1=1"), bad_row]), sink=name)
        assert Path(name).read_text() == "old"
        with pytest.raises(fedopt.InputError):
            run_and_format(sql, iter([*parse_rows("a@1=1 a@11=2"), bad_row]), sink=name)
        assert duckdb.sql(f"SELECT v FROM '{name}'").fetchall() == [(1,)]


def test_slow_sink_backpressures_the_source():
    batch = pa.record_batch({"n": range(10_000)})
    batch_counter = itertools.count()
    written_row_counts = []

    def generate_batches():
        for _ in batch_counter:
            yield batch

    def write_slowly(output_batch):
        time.sleep(0.05)  # The sink's latency causes the backpressure.
        written_row_counts.append(output_batch.num_rows)

    with run_in_background("FROM t", generate_batches(), sink=write_slowly) as run:
        wait_until(lambda: run.result.stats.output_rows >= 10 * batch.num_rows)
        write_count = len(written_row_counts)
        wait_until(lambda: len(written_row_counts) >= write_count + 6)
        assert next(batch_counter) * batch.num_rows - run.result.stats.output_rows < 25 * 65_536


def test_failing_sink_does_not_lose_the_rows_of_another_sink():
    with pytest.raises(ZeroDivisionError):
        run_and_format(
            declare_table() + TUMBLING_SUMS_SQL,
            iter(parse_rows("a@1=1 a@11=2")),
            sink=["o/", lambda _: 1 / 0],
        )
    assert duckdb.sql("SELECT min(v) FROM 'o/*.parquet'").fetchall() == [(1,)]
