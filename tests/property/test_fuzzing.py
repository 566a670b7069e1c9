"""Mutates valid input for each of fedopt's own parsers. The only allowed failure is a `fedopt.Error`.

By default, each target runs a few fixed examples. With `FEDOPT_FUZZ_SECONDS=600`, each draws random ones
for that long. A hang or an abort ends the process, and leaves the input in `last-input` under `tmp_path`.
"""

import contextlib
import faulthandler
import itertools
import json
import os
import shutil
import sys
import time
import traceback
from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from support.sources import read_all

import fedopt
from fedopt.connectors import open_source

FUZZ_SECONDS = float(os.environ.get("FEDOPT_FUZZ_SECONDS", "0"))
HANG_TIMEOUT_SECONDS = 60
PACKAGE = str(Path(fedopt.__file__).parent)
FILE_NUMBERS = itertools.count()

COMMON_TOKENS = [
    b"\0", b"\n", b"\r", b"\r\n", b" ", b"\t", b"\xff", b"\xef\xbb\xbf", b"\xc3", "é𝄞İ".encode(), b"\x1b[",
    b'"', b"'", b"\\", b",", b";", b":", b"=", b"{", b"}", b"[", b"]", b"(", b")", b"-", b".", b"%",
    b"0", b"1e999", b"9" * 40, b"-0.5", b"null", b"NULL", b"true", b"NaN", b"2026-02-30", b"\\ud800",
    b"[" * 600, b'{"a":' * 300, b"x" * 5_000,
]  # fmt: skip
SQL_TOKENS = [
    f" {token} ".encode()
    for token in (
        "SELECT", "FROM", "WHERE", "AS", "WITH", "JOIN", "LEFT", "ASOF", "ON", "USING (k)", "OVER ()", "*",
        "GROUP BY", "ORDER BY", "LIMIT 1", "UNION", "DISTINCT", "INTERVAL", "TABLE", "PRIMARY KEY", "NOT",
        "WATERMARK FOR", "FOR SYSTEM_TIME AS OF", "CREATE", "MACRO", "VIEW", "PARTITION BY", "DEFAULT",
        "t", "k", "ts", "_diff", "_offset", "$1", "?", "${UNSET_NAME}", "=>", "--", "/*", "`", "$$", "::",
    )
]  # fmt: skip
SCRIPTS = [
    b"""SET TimeZone = 'Europe/Berlin';
    CREATE TABLE t (k VARCHAR NOT NULL, v INT, w AS v * 2, WATERMARK FOR ts AS ts - INTERVAL '5' SECOND);
    SELECT window_end, k, sum(w) FROM HOP(t, ts, INTERVAL 1 MINUTE, size => '2 minutes') GROUP BY ALL""",
    b"""CREATE MACRO twice(x, y := 1) AS x * 2 + y; CREATE MACRO top(n) AS TABLE FROM t LIMIT n;
    CREATE VIEW u (a, b) AS SELECT k, twice(v) FROM top(3); WITH c AS (FROM u) SELECT * EXCLUDE (a) FROM c""",
    b"""CREATE TABLE t (WATERMARK FOR ts AS ts);
    CREATE TABLE r (k TEXT, PRIMARY KEY (k) NOT ENFORCED, WATERMARK FOR ts AS ts) WITH (changelog = 'upsert');
    SELECT t.v, x.v FROM t LEFT JOIN r FOR SYSTEM_TIME AS OF t.ts AS x ON t.k = x.k AND x.v > 0""",
    b"""CREATE TABLE o (k TEXT PRIMARY KEY, n BIGINT) PARTITIONED BY (k) WITH ('path' = 'o/', format = 'csv');
    INSERT OR IGNORE INTO o (k, n) SELECT `k`, count(*) FROM t GROUP BY 1 HAVING max(v) IN (1, 2)""",
    b"""SELECT k, lag(v) OVER w, (SELECT max(v) FROM r WHERE r.k = t.k) FROM t WINDOW w AS (ORDER BY ts)
    UNION ALL (SELECT k, v, 1 FROM TABLE(SESSION(TABLE r PARTITION BY k, DESCRIPTOR(ts), '1 hour')))""",
    b"FROM (PIVOT t ON k IN ('a', 'b') USING sum(v)) p, (r JOIN t USING (k)) ORDER BY 1 DESC LIMIT 2",
]
CSV_FILES = [
    b'id,name,price,ts\n1,"a,b",1.5,2026-01-01 10:00:00\n2,"say ""x""\nagain",,2026-01-02T11:00:00Z\n',
    b"Report\n\nid;name;price;ts\r\n1;a;1.234,5;13.01.2026\r\n2;b;2,5;14.01.2026\r\nTotal;;1.237,0;\r\n",
    b'1\t"a\\"b"\t3\t2026-01-01\n2\t""\tNA\t2026-01-02\n',
]
JSON_FILES = [
    b'{"id": 1, "name": "a\\n", "price": 1.5, "ts": "2026-01-01T10:00:00Z"}\n{"id": 2, "ID": null}\n',
    b'[\n {"id": 1, "tags": [1, "b"], "geo": {"x": 1.25, "at": "2026-01-01"}},\n {"name": "]", "geo": {}}\n]',
    b'{\n "id": 1,\n "price": 12345678901234567890.12\n}\n{\n "id": 2, "list": [[{"a": null}], []]\n}\n',
]
DECLARED_SCHEMA = pa.schema(
    {"id": pa.int32(), "name": pa.string(), "price": pa.decimal128(30, 2), "ts": pa.timestamp("us")}
)
TYPED_TEXTS = {
    "INT[]": "[1, NULL, 3]",
    "STRUCT(a VARCHAR, b DATE[])": "{'a': 'x, y', 'b': [2026-01-01]}",
    "MAP(VARCHAR, DECIMAL(9, 2))": "{a=1.25, 'b c'=NULL}",
    "STRUCT(a TIMESTAMPTZ, b DOUBLE)[]": '[{"a": "2026-01-01T00:00:00+01:00", "b": 1e3}]',
    "UNION(n INT, s VARCHAR)": '{"n": 1}',
    "INTERVAL": "1 year 2 days 03:00:00",
    "TIMESTAMP_NS": "2026-01-01 10:00:00.123456789",
    "HUGEINT": "-170141183460469231731687303715884105727",
    "BLOB": "a\\x00b",
    "UUID": "00000000-0000-4000-8000-000000000000",
    "JSON": '{"a": [1]}',
    "VARIANT": '{"a": 1.5}',
}
OPTIONS = {
    "delimiter": ";",
    "quote": '"',
    "skip": "1",
    "header": "true",
    "null": "-",
    "encoding": "latin-1",
    "format": "csv",
    "date_format": "%d.%m.%Y",
    "timestamp_format": "%d/%m/%Y %H:%M",
    "decimal_separator": ",",
    "idle_timeout": "30 seconds",
}
DOCUMENTS = {
    "costs": b'{"version": 1, "seconds": {"db.call": 0.001}, "corrections": {"a": {"rows": 2}}}',
    "statistics": b'{"t": {"rows": 10, "rows_per_second": 5, "distinct": {"k": 2}}}',
    "sites": b"""home = "a"\n[sites.a]\ntables = { s = { rows = 1e6 } }\n[sites.b]
tables = { s = { bytes = "2GB" } }\n[[links]]\nbetween = ["a", "b"]\nmbps = [80, 10]\nms = 5\n""",
}
INPUT_TABLE = pa.table({"k": ["a", "b"], "v": [1, 2], "ts": pa.array([0, 1], pa.timestamp("us"))})


@st.composite
def draw_mutated_bytes(draw, samples, tokens=COMMON_TOKENS):
    """Draw one of `samples` with a few ranges deleted, repeated or replaced."""
    data = draw(st.sampled_from(samples))
    for _ in range(draw(st.sampled_from([1, 1, 2, 4]))):
        start = draw(st.integers(0, len(data)))
        stop = start + draw(st.sampled_from([0, 0, 1, 2, 5, 20, len(data)]))
        replacements = st.sampled_from([b"", data[start:stop] * 2]) | st.sampled_from(tokens)
        data = data[:start] + draw(replacements | st.binary(max_size=3)) + data[stop:]
    return data


def draw_mutated_text(samples, tokens=COMMON_TOKENS):
    return draw_mutated_bytes(samples, tokens).map(lambda data: data.decode(errors="surrogateescape"))


def write_file(name, data):
    """Each file gets a new path, since the types of a file are cached by its path and its times."""
    path = Path("inputs", str(next(FILE_NUMBERS)), name)
    path.parent.mkdir(parents=True)
    path.write_bytes(data)
    return str(path)


def plan_script(sql):
    str(fedopt.optimize(sql, {"t": INPUT_TABLE, "r": INPUT_TABLE}))


def read_file(arguments):
    name, data, is_declared, has_rejects = arguments
    options = {"rejects": os.devnull} if has_rejects else {}
    source = open_source(
        "t", write_file(name, data), DECLARED_SCHEMA if is_declared else pa.schema([]), options
    )
    source.sample(source.schema.names)
    read_all(source).validate(full=True)


def read_pipe(arguments):
    data, is_declared = arguments
    read_descriptor, write_descriptor = os.pipe()
    try:
        with os.fdopen(write_descriptor, "wb") as pipe:
            pipe.write(data[:60_000])  # Less than the pipe's buffer.
        with (
            os.fdopen(read_descriptor, closefd=False) as standard_input,
            pytest.MonkeyPatch.context() as patch,
        ):
            patch.setattr(sys, "stdin", standard_input)
            source = open_source("t", "-", DECLARED_SCHEMA if is_declared else pa.schema([]), {})
            read_all(source).validate(full=True)
    finally:
        os.close(read_descriptor)


def convert_text(arguments):
    type_name, text = arguments
    plan = fedopt.optimize(f"CREATE TABLE t (v {type_name}); FROM t", {"t": [{"v": text}]})
    # As in DuckDB's own export, a HUGEINT may have one digit more than its Arrow decimal allows.
    plan.execute().to_arrow_table().validate(full=type_name != "HUGEINT")


def read_with_option(arguments):
    name, data = arguments
    value = data.decode(errors="replace")
    options = {"totals": "drop", name: value}
    read_all(open_source("t", write_file("t.csv", CSV_FILES[1]), pa.schema([]), options))


def read_partition_directory(name):
    try:
        path = write_file(f"t/{name}/part.csv", b"id\n1\n")
    except OSError, ValueError:
        return  # The file system does not allow this name.
    read_all(open_source("t", str(Path(*Path(path).parts[:3])), pa.schema([]), {}))


def plan_with_document(arguments):
    option, data = arguments
    value = write_file("document", data)
    if option == "statistics":
        try:
            value = json.loads(data)
        except ValueError, RecursionError:
            return  # The option takes a dict.
    sql = "CREATE TABLE s (k TEXT); SELECT count(*) FROM " + ("s" if option == "sites" else "t")
    str(fedopt.optimize(sql, {} if option == "sites" else {"t": INPUT_TABLE}, **{option: value}))


def draw_mutated_item(samples, mutate):
    """Draw a key of `samples` with a mutation of its value."""
    return st.one_of(st.tuples(st.just(key), mutate([value])) for key, value in samples.items())


def encode_values(samples):
    return {key: value.encode() for key, value in samples.items()}


PARTITION_NAMES = draw_mutated_text([b"day=2026-01-01/region=a%20b", b"n=007/m=__HIVE_DEFAULT_PARTITION__"])
FLAGS = st.booleans()
TARGETS = {
    "sql": (plan_script, draw_mutated_text(SCRIPTS, SQL_TOKENS + COMMON_TOKENS)),
    "csv": (read_file, st.tuples(st.just("t.csv"), draw_mutated_bytes(CSV_FILES), FLAGS, FLAGS)),
    "json": (read_file, st.tuples(st.just("t.json"), draw_mutated_bytes(JSON_FILES), FLAGS, FLAGS)),
    "live_text": (read_pipe, st.tuples(draw_mutated_bytes(CSV_FILES + JSON_FILES), FLAGS)),
    "values": (convert_text, draw_mutated_item(encode_values(TYPED_TEXTS), draw_mutated_text)),
    "options": (read_with_option, draw_mutated_item(encode_values(OPTIONS), draw_mutated_bytes)),
    "partitions": (read_partition_directory, PARTITION_NAMES.filter(lambda name: ".." not in name)),
    "documents": (plan_with_document, draw_mutated_item(DOCUMENTS, draw_mutated_bytes)),
}


@pytest.mark.parametrize("target", TARGETS)
def test_parser_raises_only_fedopt_errors(target, working_directory):
    parse_input, strategy = TARGETS[target]
    outcome_counts = {"accepted": 0, "refused": 0}
    failures = {}

    @settings(
        max_examples=500 if FUZZ_SECONDS else 40,
        derandomize=not FUZZ_SECONDS,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(strategy)
    def check_input(value):
        if FUZZ_SECONDS:
            (working_directory / "last-input").write_text(ascii(value))
            faulthandler.dump_traceback_later(HANG_TIMEOUT_SECONDS, exit=True, file=sys.__stderr__)
        try:
            parse_input(value)
            outcome_counts["accepted"] += 1
        except fedopt.Error:
            outcome_counts["refused"] += 1
        except Exception as error:  # One run reports every distinct fault.
            frames = traceback.extract_tb(error.__traceback__)
            locations = (f"{frame.filename}:{frame.lineno}" for frame in frames)
            location = [text for text in locations if text.startswith(PACKAGE)][-3:]
            failures.setdefault((type(error), *location), f"{error!r:.300} at {location} for {value!a}")
        finally:
            faulthandler.cancel_dump_traceback_later()
            with contextlib.suppress(FileNotFoundError):
                shutil.rmtree("inputs")

    deadline = time.monotonic() + FUZZ_SECONDS
    check_input()
    while time.monotonic() < deadline:
        check_input()
    print(target, outcome_counts)
    assert not failures, "\n\n".join(failures.values())
    assert outcome_counts["accepted"], "No mutation was accepted, so only the first checks were exercised."


@pytest.mark.parametrize("padding", ["", "x", "xx"])
def test_duckdb_message_truncated_within_a_character_is_an_input_error(working_directory, padding):
    malformed = '{"a": "' + "é𝄞" * 20 + '"' + padding + "é𝄞" * 30
    with pytest.raises(fedopt.InputError, match=r"row 1: cannot compute.*Malformed JSON"):
        fedopt.optimize("SELECT x::JSON FROM t", {"t": [{"x": malformed}]}).execute().run()
    with pytest.raises(fedopt.InputError, match="line 1"):
        fedopt.optimize("FROM t", {"t": write_file("t.jsonl", malformed.encode())}).execute().run()


def test_csv_may_end_with_a_bom(working_directory):
    path = write_file("t.csv", b"k,n\na,1\nTotal,1\n\xef\xbb\xbf")
    sql = "CREATE TABLE t WITH (totals = 'keep'); SELECT count(*) AS n FROM t"
    assert fedopt.optimize(sql, {"t": path}).execute().to_arrow_table().to_pylist() == [{"n": 2}]
