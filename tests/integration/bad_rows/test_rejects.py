"""Late and malformed input rows, which go to the `rejects` file or fail the run with their location."""

import base64
import datetime as dt
import io
import json
import queue
import sys

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.live_runs import EPOCH
from support.rejected_rows import read_rejects

import fedopt
from fedopt.connectors.casting import schema_adapter
from fedopt.runtime.bad_rows import failing_rows

pytestmark = pytest.mark.usefixtures("working_directory")
WINDOW_SUMS_SQL = (
    "SELECT epoch(window_start), sum(v) FROM TUMBLE(t, ts, INTERVAL 10 SECONDS) GROUP BY window_start"
)
EVENT_COLUMNS = "ts TIMESTAMP, v INT, WATERMARK FOR ts AS ts - INTERVAL 0 SECONDS"


def format_timestamp(second):
    return str(EPOCH + dt.timedelta(seconds=second))


def create_plan(
    data, query=WINDOW_SUMS_SQL, columns=EVENT_COLUMNS, options="rejects = 'rejects.jsonl'", **planner_options
):
    """Return the plan of `query` over `data` as the table `t`, declared with `columns` and `options`."""
    with_clause = f"WITH ({options})" if options else ""
    return fedopt.optimize(
        f"CREATE TABLE t ({columns}) {with_clause}; {query}", {"t": data}, **planner_options
    )


def fetch_sorted_rows(result):
    return sorted(zip(*(column.to_pylist() for column in result.to_arrow_table().columns), strict=True))


def write_file(name, content):
    """Write `content` to the file `name`, compressed according to its extension, and return `name`."""
    with pa.output_stream(name) as file:
        file.write(content.encode() if isinstance(content, str) else content)
    return name


def to_csv(rows):
    lines = [",".join(rows[0])]
    for row in rows:
        lines.append(",".join(cell or "" for cell in row.values()))
    return "\n".join(lines) + "\n"


def to_jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def write_parquet_file(rows):
    pq.write_table(pa.Table.from_pylist(rows), "t.parquet", row_group_size=2)
    return "t.parquet"


def write_arrow_file(rows):
    table = pa.Table.from_pylist(rows)
    with pa.ipc.new_file("t.arrow", table.schema) as writer:
        writer.write_table(table, 4)
    return "t.arrow"


@pytest.fixture
def redirect_stdin(monkeypatch):
    """A function that makes its argument the content of standard input, and returns the path `-`."""

    def set_content(text):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
        return "-"

    return set_content


MIXED_ROWS = [
    {"ts": ts, "v": value, "note": note}
    for ts, value, note in [
        (format_timestamp(1), "1", "good"),
        (format_timestamp(500), "0.5", "no integer, and must not advance the watermark"),
        ("soon", "64", "no time"),
        (format_timestamp(3), "2", "good"),
        (None, "32", "NULL time"),
        (format_timestamp(25), "8", "good"),
        (format_timestamp(2), "4", "late"),
    ]
]
SOURCE_FACTORIES = {
    "csv": lambda rows: write_file("t.csv", to_csv(rows).replace("integer,", "integer")),
    "jsonl": lambda rows: write_file("t.jsonl.gz", to_jsonl(rows)),
    "parquet": write_parquet_file,
    "arrow": write_arrow_file,
    "table": pa.Table.from_pylist,
    "pandas": pd.DataFrame,
    "polars": pl.DataFrame,
    "relation": lambda rows: duckdb.connect().from_arrow(pa.Table.from_pylist(rows)),
    "reader": lambda rows: pa.Table.from_pylist(rows).to_reader(3),
    "list": list,
    "dicts": iter,
    "batches": lambda rows: iter(pa.Table.from_pylist(rows).to_batches(3)),
}
BOUNDED_SOURCE_TYPES = [name for name in SOURCE_FACTORIES if name not in ("dicts", "batches")]


@pytest.mark.parametrize("batch_rows", [1, 3, 1000])
@pytest.mark.parametrize("source_type", SOURCE_FACTORIES)
def test_every_source_rejects_late_and_bad_rows_with_their_content(source_type, batch_rows):
    result = create_plan(SOURCE_FACTORIES[source_type](MIXED_ROWS), batch_rows=batch_rows).execute(
        as_live=True
    )
    assert fetch_sorted_rows(result) == [(0, 3), (20, 8)]
    assert (result.stats.input_rows, result.stats.late_rows, result.stats.rejected_rows) == (7, 1, 4)
    first_row_number = 2 if source_type == "csv" else 1
    for entry, index in zip(read_rejects(), (1, 2, 4, 6), strict=True):
        assert entry["kind"] == ("late" if index == 6 else "bad")
        assert entry["place"].endswith(f" {first_row_number + index}")
        if "row" in entry:
            assert entry["row"] == MIXED_ROWS[index]
        else:
            assert MIXED_ROWS[index]["note"][-4:] in entry["text"]
    assert [entry["reason"] for entry in read_rejects()] == [
        "column v: cannot read '0.5' as INTEGER",
        "column ts: cannot read 'soon' as TIMESTAMP",
        "the event time ts is NULL",
        "ts is 23 s behind",
    ]


@pytest.mark.parametrize("source_type", BOUNDED_SOURCE_TYPES)
def test_bounded_run_rejects_each_row_once_and_planning_rejects_none(source_type, tmp_path, caplog):
    result = create_plan(SOURCE_FACTORIES[source_type](MIXED_ROWS), batch_rows=2).execute()
    assert not (tmp_path / "rejects.jsonl").exists()
    assert fetch_sorted_rows(result) == [(0, 7), (20, 8)]
    assert len(read_rejects()) == result.stats.rejected_rows == 3
    assert caplog.messages == ["t: 3 of 7 rows were bad and left out. They are in rejects.jsonl."]


@pytest.mark.parametrize("source_type", SOURCE_FACTORIES)
def test_without_rejects_the_error_names_the_row_and_the_option(source_type):
    with pytest.raises(fedopt.InputError, match=r" [23], column v: cannot read '0.5'.*rejects = "):
        fetch_sorted_rows(create_plan(SOURCE_FACTORIES[source_type](MIXED_ROWS), options="").execute())


@pytest.mark.parametrize("source_type", SOURCE_FACTORIES)
def test_offsets_count_the_rejected_rows(source_type):
    query = "SELECT _offset, v FROM t WHERE v < 9"
    assert fetch_sorted_rows(
        create_plan(SOURCE_FACTORIES[source_type](MIXED_ROWS), query, "v INT").execute()
    ) == [(0, 1), (3, 2), (5, 8), (6, 4)]


def test_table_that_is_loaded_twice_rejects_each_row_once():
    query = """
        SELECT s.v FROM TUMBLE(s, ts, INTERVAL 10 SECONDS) s
        JOIN t ON s.v = t.v LEFT JOIN (SELECT v + 1 AS w FROM t) u ON s.v = u.w"""
    sql = f"CREATE TABLE t (v INT) WITH (rejects = 'rejects.jsonl'); {query}"
    result = fedopt.optimize(sql, {"t": MIXED_ROWS, "s": [{"ts": EPOCH, "v": 2}]}).execute()
    assert (fetch_sorted_rows(result), result.stats.rejected_rows) == ([(2,)], 1)
    assert [entry["row"] for entry in read_rejects()] == [MIXED_ROWS[1]]


def test_bound_input_keeps_the_rejects_option_of_the_overridden_connector():
    kafka_plan = create_plan(
        MIXED_ROWS[:1], options="connector = 'kafka', topic = 'x', rejects = 'rejects.jsonl'"
    )
    assert fetch_sorted_rows(kafka_plan.execute({"t": MIXED_ROWS})) == [(0, 7), (20, 8)]
    assert len(read_rejects()) == 3


def test_generator_connector_supports_rejects():
    options = "connector = 'smart_plugs', seconds = '1', plugs = '65', rejects = 'rejects.jsonl'"
    generator_plan = fedopt.optimize(f"CREATE TABLE t (id TINYINT) WITH ({options}); SELECT count(id) FROM t")
    assert fetch_sorted_rows(generator_plan.execute()) == [(128,)]
    assert [(entry["row"]["id"], len(entry["row"])) for entry in read_rejects()] == [(128, 7), (129, 7)]


@pytest.mark.parametrize("batch_rows", [1, 1000])
def test_far_future_timestamp_is_rejected_and_does_not_advance_the_watermark(batch_rows):
    rows = [
        {"ts": format_timestamp(1), "v": 1},
        *[{"ts": "2099-01-01", "v": 2}] * 2,
        {"ts": format_timestamp(3), "v": 4},
    ]
    with pytest.raises(fedopt.InputError, match=r"row 2: ts is 2099.*more than a day ahead.*rejects"):
        fetch_sorted_rows(create_plan(iter(rows), options="", batch_rows=batch_rows).execute())
    result = create_plan(iter(rows), batch_rows=batch_rows).execute()
    assert (fetch_sorted_rows(result), result.stats.late_rows) == ([(0, 5)], 0)
    assert [entry["row"] for entry in read_rejects()] == rows[1:3]


def test_event_time_may_exceed_the_wall_clock_in_increments_below_a_day():
    now = dt.datetime.now(dt.UTC).replace(tzinfo=None)
    rows = [{"ts": now + dt.timedelta(hours=hours), "v": 1} for hours in (20, 40, 900, 60)]
    assert len(fetch_sorted_rows(create_plan(iter(rows)).execute())) == 3
    assert [entry["place"] for entry in read_rejects()] == ["the iterable t, row 3"]


@pytest.mark.parametrize("is_piped", [False, True])
@pytest.mark.parametrize("malformed_index", [0, 1, 2])
def test_malformed_json_line_is_rejected_alone(is_piped, malformed_index, redirect_stdin):
    lines = ['{"k": "a", "v": 1}', '{"k": "c", "v": 4}']
    lines.insert(malformed_index, '{"k": "b", "v": "2')

    def run_with_options(options):
        data = redirect_stdin("\n".join(lines)) if is_piped else write_file("t.jsonl", "\n".join(lines))
        return fetch_sorted_rows(create_plan(data, "SELECT k, v + 1 FROM t", "k VARCHAR", options).execute())

    with pytest.raises(
        fedopt.InputError, match=f"line {malformed_index + 1}: the JSON is malformed.*rejects"
    ):
        run_with_options("")
    assert run_with_options("rejects = 'rejects.jsonl'") == [("a", 2), ("c", 5)]
    assert [entry["text"] for entry in read_rejects()] == [lines[malformed_index]]


@pytest.mark.parametrize("header", [b"n;s;x\n", b""])
@pytest.mark.parametrize("preceding_count", [0, 1, 30_000])
@pytest.mark.parametrize("line", [b"7", b"7;a;1;2", b'7;"cut', b'7;"a";"', b"7;\xfc;1", b"7;a;one"])
def test_malformed_csv_line_affects_neither_the_dialect_nor_other_rows(line, preceding_count, header):
    good_record = b'1;"two\nlines";1,5\n'
    path = write_file("t.csv", header + good_record * preceding_count + line + b'\n2;"b";2,25\n\n3;c;1\n')
    query = "SELECT count(*), sum(x), max(s), max(_offset) FROM t"
    result = create_plan(path, query, "n INT, s VARCHAR, x DOUBLE").execute()
    assert fetch_sorted_rows(result) == [
        (
            preceding_count + 2,
            1.5 * preceding_count + 3.25,
            "two\nlines" if preceding_count else "c",
            preceding_count + 2,
        )
    ]
    (entry,) = read_rejects()
    first_line_number = 2 if header else 1
    assert entry["place"] == f"t.csv, line {first_line_number + 2 * preceding_count}"
    assert (base64.b64decode(entry["base64"]) if "base64" in entry else entry["text"].encode()) == line


def test_standard_input_reports_line_numbers_and_rejects_a_partial_first_line(redirect_stdin, caplog):
    text = (
        '01", "v": 9}\n'
        + to_jsonl([{"ts": format_timestamp(25), "v": 1}])
        + "\n"
        + to_jsonl([{"ts": format_timestamp(1), "v": 2}])
    )
    assert fetch_sorted_rows(create_plan(redirect_stdin(text)).execute()) == [(20, 1)]
    assert [entry["place"] for entry in read_rejects()] == [
        "standard input, line 1",
        "standard input, line 4",
    ]
    assert caplog.messages[-1] == (
        "t: 2 of 3 rows were late (1) or bad (1) and left out."
        " A delay of 24 s would have kept the late ones. They are in rejects.jsonl."
    )


@pytest.mark.parametrize(("initial_value", "expected_sum"), [("1", 1_000_000.5), ("", 0.5)])
def test_inferred_type_is_widened_for_a_later_value_in_a_file(initial_value, expected_sum):
    path = write_file("t.csv", "k,v\n" + f"a,{initial_value}\n" * 1_000_000 + "a,0.5\n")
    assert fetch_sorted_rows(fedopt.optimize("SELECT sum(v) FROM t", {"t": path}).execute()) == [
        (expected_sum,)
    ]


def test_value_outside_the_inferred_type_is_a_bad_row_on_unbounded_input():
    def run_with_options(options):
        input_queue = queue.Queue()
        input_queue.put({"ts": format_timestamp(1), "v": 1})
        plan = create_plan(
            iter(input_queue.get, None), columns=EVENT_COLUMNS.replace("v INT, ", ""), options=options
        )
        for item in ({"ts": format_timestamp(2), "v": 0.5}, {"ts": format_timestamp(3), "v": 2}, None):
            input_queue.put(item)
        return fetch_sorted_rows(plan.execute())

    with pytest.raises(fedopt.InputError, match=r"row 2, column v: cannot read 0\.5 as BIGINT"):
        run_with_options("")
    assert run_with_options("rejects = 'rejects.jsonl'") == [(0, 3)]


def test_rejects_are_flushed_while_an_unbounded_run_continues(caplog):
    input_queue = queue.Queue()
    non_json_row = {"ts": format_timestamp(2), "v": "x", "nan": float("nan"), 5: {(1, 2): 3}}
    for item in (
        {"ts": format_timestamp(1), "v": 1},
        None,
        non_json_row,
        {"ts": format_timestamp(11), "v": 1},
    ):
        input_queue.put(item)
    batches = iter(create_plan(iter(input_queue.get, "end")).execute())
    next(batches)
    assert [entry["row"] for entry in read_rejects()] == [None, repr(non_json_row)]
    batches.close()
    input_queue.put("end")
    assert "2 of 4 rows were bad" in caplog.messages[-1]


def test_row_with_an_invalid_computed_event_time_is_rejected_unless_filtered_out():
    rows = [
        {"s": text, "v": value}
        for text, value in [
            (format_timestamp(1), 1),
            ("soon", 2),
            ("infinity", 4),
            ("x", 0),
            (format_timestamp(2), 8),
        ]
    ]
    view = "CREATE VIEW u AS SELECT s::TIMESTAMP AS ts, v FROM t WHERE v > 0;"
    assert fetch_sorted_rows(
        create_plan(rows, view + WINDOW_SUMS_SQL.replace("(t,", "(u,"), "v INT").execute()
    ) == [(0, 9)]
    first, second = read_rejects()
    assert (first["row"], second["row"]) == (rows[1], rows[2])
    assert "cannot be computed" in first["reason"]
    assert "infinite" in second["reason"]


def test_cast_failures_are_located_without_bisection(monkeypatch):
    def assert_single_row(_evaluate, _error_type, start, stop):
        assert stop - start == 1
        return ()

    for module in (schema_adapter, failing_rows):
        monkeypatch.setattr(module, "bisect_failing_rows", assert_single_row)
    column_cases = [  # The column type, a valid value and invalid values.
        ("INT", "1", ["x", "1.5", "9" * 12, "0x1F"]),
        ("DOUBLE", "1.5", ["1.5.1"]),
        ("DECIMAL(4, 1)", "1.5", ["1.55", "12345"]),
        ("BOOLEAN", "yes", ["maybe"]),
        ("DATE", "2024-02-29", ["2023-02-29", "2024-01-01 10:00"]),
        ("TIMESTAMPTZ", "2024-01-01 10:00Z", ["2024-01-01 25:00", "2024-01-01 10:0"]),
        ("TIME", "10:00:00", ["99:00"]),
        ("INT[]", "[1]", ["[1, 0.5]", "[1"]),
        ("STRUCT(a INT)", '{"a": 1}', ['{"a": "x"}', "{"]),
    ]
    good_row = {f"c{index}": value for index, (_, value, _) in enumerate(column_cases)} | {
        "s": format_timestamp(1)
    }
    bad_rows = []
    column_definitions = []
    for index, (column_type, _, invalid_values) in enumerate(column_cases):
        bad_rows += [good_row | {f"c{index}": value} for value in invalid_values]
        column_definitions.append(f"c{index} {column_type}")
    bad_rows.append(good_row | {"s": "soon"})
    columns = ", ".join([*column_definitions, "ts AS s::TIMESTAMP"])
    result = create_plan([good_row, *bad_rows] * 50, "FROM TUMBLE(t, ts, INTERVAL 1 DAY)", columns).execute()
    assert result.to_arrow_table().num_rows == 50
    assert [entry["row"] for entry in read_rejects()] == bad_rows * 50


def test_rejected_parquet_rows_are_found_in_any_row_group():
    numbers = np.arange(200_000)
    values = np.where(numbers % 33_333, 1, 0.5)
    pq.write_table(pa.table({"n": numbers, "v": values}), "t.parquet", row_group_size=90_000)
    assert fetch_sorted_rows(create_plan("t.parquet", "SELECT sum(v) FROM t", "v INT").execute()) == [
        (199_993,)
    ]
    assert [entry["row"] for entry in read_rejects()] == [
        {"n": n, "v": 0.5} for n in range(0, 200_000, 33_333)
    ]


def test_later_run_appends_to_the_file_after_an_unterminated_line(tmp_path):
    result = create_plan(MIXED_ROWS).execute()
    fetch_sorted_rows(result)
    path = tmp_path / "rejects.jsonl"
    path.write_bytes(path.read_bytes().rstrip())
    fetch_sorted_rows(result)
    assert (len(read_rejects()), result.stats.rejected_rows) == (6, 3)


@pytest.mark.parametrize(
    ("data", "rejects", "message"),
    [
        ("in/t.jsonl", "in/../in/t.jsonl", "would read its own rejects"),
        ("in", "in/bad.jsonl", "would read its own rejects"),
        ("in/*.jsonl", "in/bad.jsonl", "would read its own rejects"),
        (MIXED_ROWS, "in/t.jsonl", "holds something other than rejected rows"),
        (MIXED_ROWS, "nowhere/bad.jsonl", "Cannot write the rejects of table t to nowhere"),
        (MIXED_ROWS, "in", "Cannot write the rejects"),
        (MIXED_ROWS, "bad.jsonl.gz", "must be the path of an uncompressed"),
    ],
)
def test_invalid_rejects_path_is_refused_and_inputs_are_unchanged(data, rejects, message, tmp_path):
    (tmp_path / "in").mkdir()
    write_file("in/t.jsonl", to_jsonl(MIXED_ROWS))
    with pytest.raises(fedopt.Error, match=message):
        fetch_sorted_rows(create_plan(data, options=f"rejects = '{rejects}'").execute())
    assert [path.read_text() for path in (tmp_path / "in").iterdir()] == [to_jsonl(MIXED_ROWS)]


@pytest.mark.parametrize(
    ("column_type", "texts", "expected"),
    [
        ("INT", ["1", "12.345", "0.5"], [1]),
        ("DOUBLE", ["1,5", "oops", "1.000,25"], [1.5, 1000.25]),
        ("DATE", ["13.01.2024", "31.02.2024", "01.02.2024"], [dt.date(2024, 1, 13), dt.date(2024, 2, 1)]),
    ],
)
def test_bad_value_does_not_change_the_format_detected_for_other_values(column_type, texts, expected):
    path = write_file("t.csv", "k;v\n" + "".join(f"a;{text}\n" for text in texts))
    assert fetch_sorted_rows(create_plan(path, "SELECT v FROM t", f"v {column_type}").execute()) == [
        (value,) for value in expected
    ]


def test_value_of_another_type_in_a_data_frame_is_one_bad_row():
    frame = pd.DataFrame({"v": [1, "oops", float("nan"), 2], "k": list("abcd")})
    assert fetch_sorted_rows(create_plan(frame, "SELECT sum(v), count(*) FROM t", "v INT").execute()) == [
        (3, 3)
    ]
    assert [entry["row"] for entry in read_rejects()] == [{"v": "oops", "k": "b"}]
