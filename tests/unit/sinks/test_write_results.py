"""Writing the result of a bounded query to a file, a pipe or standard output, in each format."""

import csv
import json
import os
import sys
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.sources import open_test_source, read_all, write_results

from fedopt.common.duckdb_connection import open_cursor, run_query
from fedopt.errors import ExecutionError, OutputError

SIMPLE_TABLE = pa.table({"n": [1, 200, None], "s": ["a", 'say "hi",\nok', None]})
ALL_TYPES_TABLE = run_query(
    """SELECT 12345678901234567890.12 AS d, 0.5::DECIMAL(2, 2) AS d, 'nan'::DOUBLE AS x, 'NaN' AS "a,""b",
              INTERVAL 90 SECOND AS i, [{'v': '-inf'::DOUBLE, 'i': INTERVAL 1 DAY}] AS l, MAP {'k': 1} AS m,
              TIMESTAMPTZ '2024-01-02 03:00:00+02' AS z, '\\xFF,'::BLOB AS b,
              union_value(n := 1) AS u, NULL AS e"""
)


def write_table(table, path=None, output_format=None):
    return write_results(table.to_batches(2), table.schema, output_format=output_format, path=path)


def fail_on_iteration():
    pytest.fail("A batch was requested before the destination was checked.")
    yield


@pytest.mark.parametrize(
    "name", ["out.csv", "out.jsonl", "out.parquet", "out.csv.gz", "out.jsonl.zst", "out.csv.bz2"]
)
def test_written_file_reads_back_equal(tmp_path, name):
    table = SIMPLE_TABLE.append_column("v", [[0.1, 1e300, 2.0]])
    assert write_table(table, tmp_path / name) == 3
    assert read_all(open_test_source(tmp_path / name)).equals(table)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_standard_output_is_csv_unless_it_is_a_terminal(capsys, monkeypatch):
    write_table(SIMPLE_TABLE)
    assert capsys.readouterr().out == 'n,s\n1,a\n200,"say ""hi"",\nok"\n"",\n'
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    write_table(SIMPLE_TABLE, "-")
    assert capsys.readouterr().out.splitlines() == [
        "  n  s",
        "───  ────────────",
        "  1  a",
        '200  say "hi", ok',
        "NULL  NULL",
    ]


def test_each_batch_is_flushed_before_the_next_is_requested(capfd):
    def generate_batches():
        yield pa.record_batch({"n": [1]})
        assert capfd.readouterr().out == '{"n":1}\n'

    assert (
        write_results(generate_batches(), pa.schema({"n": pa.int64()}), output_format="jsonl", path=None) == 1
    )


def test_csv_formats_every_type(capsys):
    write_table(ALL_TYPES_TABLE)
    names, cells = csv.reader(capsys.readouterr().out.splitlines())
    assert names == ALL_TYPES_TABLE.column_names
    assert [Decimal(cell) for cell in cells[:2]] == [Decimal("12345678901234567890.12"), Decimal("0.5")]
    assert cells[2:] == [
        *("nan", "NaN", "00:01:30", "[{'v': -inf, 'i': 1 day}]", "{k=1}"),
        *("2024-01-02 01:00:00+00", "\\xFF,", '{"n":1}', ""),
    ]


def test_json_lines_are_valid_json_for_every_type(capsys):
    write_table(ALL_TYPES_TABLE, output_format="jsonl")
    assert json.loads(capsys.readouterr().out, parse_float=Decimal, parse_constant=pytest.fail) == {
        "d": Decimal("12345678901234567890.12"),
        "d_1": Decimal("0.5"),
        "x": "NaN",
        'a,"b': "NaN",
        "i": "00:01:30",
        "l": [{"v": "-Infinity", "i": "1 day"}],
        "m": {"k": 1},
        "z": "2024-01-02 01:00:00+00",
        "b": "\\xFF,",
        "u": {"n": 1},
        "e": None,
    }


def test_parquet_stores_every_type(tmp_path):
    write_table(ALL_TYPES_TABLE, tmp_path / "out.parquet")
    [row] = pq.read_table(tmp_path / "out.parquet").to_pylist()
    assert (row["d_1"], row["i"], row["m"], row["b"]) == (Decimal("0.5"), "00:01:30", [("k", 1)], b"\xff,")


@pytest.mark.parametrize(
    ("output_format", "expected"), [("csv", "n,s\n"), ("jsonl", ""), ("table", "n  s\n─  ─\n")]
)
def test_empty_result_has_its_header(capsys, output_format, expected):
    assert write_table(SIMPLE_TABLE.slice(0, 0), output_format=output_format) == 0
    assert capsys.readouterr().out == expected


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
@pytest.mark.parametrize("error_class", [ExecutionError, KeyboardInterrupt, OSError])
def test_failed_run_keeps_the_existing_file(tmp_path, error_class, name):
    def generate_batches():
        yield from SIMPLE_TABLE.to_batches()
        raise error_class

    path = tmp_path / name
    path.write_text("old")
    with pytest.raises(error_class):
        write_results(generate_batches(), SIMPLE_TABLE.schema, output_format=None, path=path)
    assert (list(path.parent.iterdir()), path.read_text()) == ([path], "old")


def test_replacing_keeps_links_and_permissions(tmp_path):
    path = tmp_path / "data.csv"
    link = tmp_path / "link.csv"
    path.write_text("old")
    path.chmod(0o600)
    link.symlink_to(path)
    write_table(SIMPLE_TABLE.slice(0, 1), link)
    assert (link.is_symlink(), path.read_text(), path.stat().st_mode & 0o777) == (True, "n,s\n1,a\n", 0o600)


@pytest.mark.parametrize(
    ("name", "output_format", "message"),
    [
        ("out.csv", "jsnl", "Did you mean jsonl?"),
        ("out.xlsx", None, "Cannot tell the format"),
        ("missing/out.csv", None, "out.csv: No such file or directory"),
    ],
)
def test_destination_is_checked_before_the_query_runs(tmp_path, name, output_format, message):
    with pytest.raises(OutputError, match=message):
        write_results(
            fail_on_iteration(), SIMPLE_TABLE.schema, output_format=output_format, path=tmp_path / name
        )


@pytest.mark.parametrize("output_format", ["csv", "parquet"])
def test_pipe_is_written_directly_and_raises_when_its_reader_closes(output_format):
    read_descriptor, write_descriptor = os.pipe()

    def generate_batches():
        os.close(read_descriptor)
        yield from SIMPLE_TABLE.to_batches()

    with os.fdopen(write_descriptor, "wb"):
        assert write_table(SIMPLE_TABLE, f"/dev/fd/{write_descriptor}", output_format) == 3
        assert os.read(read_descriptor, 4) in (b"n,s\n", b"PAR1")
        with pytest.raises(BrokenPipeError):
            write_results(
                generate_batches(),
                SIMPLE_TABLE.schema,
                output_format=output_format,
                path=f"/dev/fd/{write_descriptor}",
            )


def test_json_and_variant_columns_are_written_as_their_values(tmp_path):
    table = run_query("""SELECT 1::VARIANT v, {'a': [1]}::VARIANT o, e'{"a":\n 1}'::JSON j, NULL::JSON n""")
    type_names = ["VARIANT", "VARIANT", "JSON", "JSON"]
    fields = (
        field.with_metadata({"sql_type": type_name})
        for field, type_name in zip(table.schema, type_names, strict=True)
    )
    table = pa.Table.from_arrays(table.columns, schema=pa.schema(fields))
    for name in ("jsonl", "csv", "parquet", "table"):
        write_table(table, tmp_path / name, name)
    assert (tmp_path / "jsonl").read_text() == '{"v":1,"o":{"a":[1]},"j":{"a":1},"n":null}\n'
    assert (tmp_path / "csv").read_text().startswith('"v","o","j","n"\n1,"{""a"":[1]}",')
    assert (tmp_path / "table").read_text().splitlines()[2].startswith("1  {'a': [1]}")
    sql = f"SELECT typeof(v), v::INT, o.a[1]::INT, j, n FROM read_parquet('{tmp_path}/parquet')"
    assert open_cursor().sql(sql).fetchall() == [("VARIANT", 1, 1, '{"a":\n 1}', None)]


@pytest.mark.parametrize("output_format", ["csv", "jsonl", "table"])
def test_timestamps_are_formatted_in_the_time_zone_of_their_type(output_format, tmp_path):
    zones = ("Europe/Berlin", "UTC", "+05:30")
    batch = pa.record_batch({zone: pa.array([0], pa.timestamp("s", zone)) for zone in zones})
    write_results([batch], batch.schema, output_format=output_format, path=tmp_path / "out")
    for expected in ("1970-01-01 01:00:00+01", "1970-01-01 00:00:00Z", "1970-01-01 05:30:00+0530"):
        assert expected in (tmp_path / "out").read_text()
