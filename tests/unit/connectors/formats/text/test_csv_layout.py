"""Empty strings, rows of NULLs, totals, units and trailing delimiters in CSV files."""

import os
import threading

import pyarrow as pa
import pytest
from support.sources import open_test_source, read_all, read_columns

import fedopt
from fedopt.connectors.scan import ScanRequest
from fedopt.errors import InputError

READINGS = "room,watts\nhall,10\nattic,20\n"
EXPECTED_READINGS = {"room": ["hall", "attic"], "watts": [10, 20]}
LOGGER_ROWS = '"TIMESTAMP","RECORD","AirT"\n"TS","RN","Deg C"\n"","","Avg"\n"2024-01-02 03:00:00",1,2.5\n'


def test_quoted_empty_value_is_an_empty_string_in_a_text_column(write_file):
    path = write_file('n,s\n1,""\n"",\n3,"NA"\n')
    assert read_columns(path) == {"n": [1, None, 3], "s": ["", None, "NA"]}
    assert read_columns(path, null="")["s"] == [None, None, "NA"]
    assert read_columns(path, null="NA")["s"] == ["", None, None]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('"s"\n\n""\na\n\n', {"s": [None, "", "a", None]}),
        ("s\na\n\n", {"s": ["a"]}),
        ("s\r\na\r\n\r\n", {"s": ["a"]}),
        ('n\n1\n""\n\n', {"n": [1, None]}),
        ('"s","t"\na,b\n,\n\n', {"s": ["a", None], "t": ["b", None]}),
        ("s,t\na,b\n,\n\n", {"s": ["a"], "t": ["b"]}),
        ("s,t\r\na,b\r\n,\r\n", {"s": ["a"], "t": ["b"]}),
        ('s,n\na,1\n,\n,""\n', {"s": ["a", None], "n": [1, None]}),
    ],
)
def test_rows_of_nulls_differ_from_empty_rows(write_file, text, expected):
    assert read_columns(write_file(text)) == expected
    assert read_all(open_test_source(write_file(text)), []).num_rows == pa.table(expected).num_rows


@pytest.mark.parametrize("header_end", ["", ";", ";;", ";;;"])
@pytest.mark.parametrize("row_end", ["", ";", ";;"])
def test_trailing_delimiters_add_no_column(write_file, header_end, row_end):
    path = write_file(f"k;v{header_end}\na;1{row_end}\nb;2{row_end}\n")
    assert read_columns(path) == {"k": ["a", "b"], "v": [1, 2]}


def test_late_value_in_an_unnamed_column_is_a_bad_row(write_file):
    with pytest.raises(InputError, match="line 302: expected 2 values"):
        read_columns(write_file("k;v;\n" + "a;1;\n" * 300 + "b;2;x\n"))


@pytest.mark.parametrize(
    "footer", ["Total,30\n", "TOTAL:,30", '"Grand Total","30"\r\n', "\nSumme,30\n,\n\n", "合计,30\n"]
)
@pytest.mark.parametrize("declared", [{}, {"room": pa.string(), "watts": pa.int64()}])
def test_last_row_labelled_as_a_total_requires_the_totals_option(write_file, footer, declared):
    path = write_file(READINGS + footer)
    for columns in ([], ["watts"]):
        with pytest.raises(InputError, match=r"line [45]: .*labelled as a total.*totals = 'drop'"):
            read_all(open_test_source(path, declared), columns)
    assert read_columns(path, declared, totals="drop") == EXPECTED_READINGS
    assert read_columns(path, declared, totals="keep")["watts"] == [10, 20, 30]
    source_batches = open_test_source(path, declared, rejects="unused.jsonl").scan(
        ScanRequest(["watts"], 100)
    )
    assert [source_batch.drop_bad_rows()["watts"].to_pylist() for source_batch in source_batches] == [
        [10, 20]
    ]


def test_totals_are_dropped_from_each_file_however_long(write_file, tmp_path):
    write_file("day,watts\n" + "2024-01-02,1\n" * 50_000 + "Total,50000\n", "a.csv")
    write_file("day,watts\n2024-01-03,2\nTotal,2\n", "b.csv")
    source = open_test_source(tmp_path, totals="drop")
    assert source.schema.field("day").type == pa.date32()
    assert sum(read_all(source)["watts"].to_pylist()) == 50_002


def test_total_is_detected_on_a_pipe(tmp_path):
    path = tmp_path / "pipe"
    os.mkfifo(path)
    writer = threading.Thread(target=path.write_text, args=(READINGS + "Total,30\n",))
    writer.start()
    with pytest.raises(InputError, match=r"line 4: .*labelled as a total"):
        read_columns(path)
    writer.join()


@pytest.mark.parametrize(
    ("text", "row_count"),
    [
        ("name,n\nTotal,1\nShell,2\n", 2),
        ("name,n\nAlien,1\nTotal Recall,2\n", 2),
        ("metric,n\nused,1\ntotal,2\nused,3\ntotal,4\n", 4),
        ('note,n\n"a\nTotal,1,b",2\n', 1),
        ("total,p95\n", 0),
    ],
)
def test_other_rows_are_not_totals(write_file, text, row_count):
    assert read_all(open_test_source(write_file(text))).num_rows == row_count


@pytest.mark.parametrize("title", ["", "Station 7\n", '"TOA5","north","CR1000","1234","Table1"\n'])
def test_rows_of_units_require_skip_after_header(write_file, title):
    path = write_file(title + LOGGER_ROWS)
    with pytest.raises(InputError, match="Set skip_after_header = 2"):
        read_all(open_test_source(path), [])
    table = read_all(open_test_source(path, skip_after_header="2"))
    assert table.schema.types == [pa.timestamp("us"), pa.int64(), pa.float64()]
    assert table["AirT"].to_pylist() == [2.5]
    assert read_all(open_test_source(path, skip_after_header="0"), []).num_rows == 3


def test_error_for_a_title_that_resembles_data_suggests_the_header_line(write_file):
    path = write_file('"TOA5","north",1234\n' + LOGGER_ROWS)
    with pytest.raises(InputError, match=r"If line 2 is the header \(TIMESTAMP, .*set skip = 1"):
        open_test_source(path)
    assert read_columns(path, skip="1", skip_after_header="2")["RECORD"] == [1]


def test_single_unit_is_detected_beside_other_scalar_columns(write_file):
    with pytest.raises(InputError, match=r"line 2: .*skip_after_header = 1"):
        read_all(open_test_source(write_file("day,watts,room\n,kW,\n2024-01-02,1,hall\n")), ["room"])


@pytest.mark.parametrize("prefix", ["", "\ufeff"])
@pytest.mark.parametrize("copy_count", [2, 20_000])
def test_concatenated_files_do_not_repeat_their_header_as_rows(write_file, prefix, copy_count):
    path = write_file((prefix + READINGS.replace("room", "pièce")) * copy_count)
    assert read_columns(path) == {"pièce": ["hall", "attic"] * copy_count, "watts": [10, 20] * copy_count}
    assert read_all(open_test_source(path), []).num_rows == 2 * copy_count


def test_row_of_text_may_equal_the_header(write_file):
    assert read_columns(write_file("a,b\na,b\n")) == {"a": ["a"], "b": ["b"]}


def test_quotes_after_a_space_are_removed(write_file):
    path = write_file('n, s\n1, "say ""hi"""\n2, ""\n3, \n4, 5" disk\n')
    assert read_columns(path)["s"] == ['say "hi"', "", None, '5" disk']


def test_error_before_a_bare_carriage_return_affects_only_its_record(write_file):
    path = write_file(b'n,s\n1,a\n2,\xff,x\r3,b\n4,"c\r5,d\n')
    [source_batch] = open_test_source(path, rejects="unused.jsonl").scan(ScanRequest(["n"], 100))
    assert source_batch.drop_bad_rows()["n"].to_pylist() == [1, 3, 5]


def test_header_without_rows_is_named_as_the_cause_of_a_type_error(write_file):
    sql = "SELECT window_end, count(*) FROM TUMBLE(t, ts, INTERVAL 1 MINUTE) GROUP BY ALL"
    path = write_file("ts,watts\n")
    with pytest.raises(fedopt.SqlError, match=r"no value of ts in .*data\.csv"):
        fedopt.optimize(sql, {"t": path})
    assert not pa.table(fedopt.optimize(f"CREATE TABLE t (ts TIMESTAMP); {sql}", {"t": path}).execute())


@pytest.mark.parametrize(
    "columns",
    [
        {"a": ["\ufeffx", "y"], "n": [1, 2]},
        {"a": [" ", "y"], "n": [None, 2]},
        {"a": [" ", "y"], "b": [None, " "]},
    ],
)
def test_invisible_text_in_output_reads_back_equal(tmp_path, columns):
    fedopt.optimize("FROM t", {"t": pa.table(columns)}).execute(sink=tmp_path / "out.csv").run()
    assert read_columns(tmp_path / "out.csv") == columns


@pytest.mark.parametrize(
    "text", ["k,v\na,1.5\nb,2\nTotal sales,3.5\n", "k;v\na;1.000,5\nb;2\n2025 total;1.002,5\n"]
)
def test_longer_label_identifies_a_total_if_the_row_contains_the_sum(write_file, text):
    with pytest.raises(InputError, match="line 4: the last row is labelled as a total"):
        read_columns(write_file(text))
    assert read_columns(write_file(text), totals="drop")["k"] == ["a", "b"]


def test_value_that_contains_the_word_total_is_data(write_file):
    path = write_file("title,year\nAlien,1979\nHeat,1995\nTotal Recall,1990\n")
    assert read_columns(path)["year"][-1] == 1990
