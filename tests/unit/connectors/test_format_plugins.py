"""Formats that are defined and registered outside the package."""

import contextlib
import gzip
import io
import sys
import threading
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from support.kafka_broker import ScriptedKafkaCluster

import fedopt
from fedopt.connectors.formats import registry
from fedopt.connectors.formats.registry import get_format_for_path
from fedopt.connectors.plugin_registry import PluginRegistry
from fedopt.connectors.registry import open_source
from fedopt.errors import InputError, OptionError
from fedopt.plugins import (
    DecodedMessages,
    DecodedRows,
    Format,
    InferredSchema,
    MessageDecoder,
    MessageFormat,
    ParsedColumns,
    RawRecords,
    RowProvenance,
    ScanRequest,
    SourceBatch,
    TextFormat,
    TextParser,
    WritableFormat,
    register_format,
)


class LineParser(TextParser):
    """Reads each line as the column `line`."""

    def split_records(self, block):
        lines = block.split_lines()
        return RawRecords(lines, block.first_line + np.arange(len(lines)))

    def find_shapes(self, block):
        return {"line": None}

    def parse_fields(self, block, keys):
        lines = pc.utf8_rtrim(block.split_lines().cast(pa.string()), "\r\n")
        return ParsedColumns([lines for _ in keys], len(lines), {})


class LinesFormat(TextFormat, WritableFormat):
    name = "lines"
    extensions = ("lines",)
    options = (*TextFormat.options, "lines.note")
    is_appendable = True

    def create_parser(self, label, head, declared, options):
        return LineParser(label, options)

    @contextlib.contextmanager
    def open_writer(self, file, schema):
        yield lambda batch: file.write("".join(f"{value}\n" for value in batch[0].to_pylist()).encode())


INTEGER_SCHEMA = pa.schema({"n": pa.int64()})


class IntegerMessageProvenance(RowProvenance):
    def __init__(self, messages, indices):
        self._messages = messages
        self._indices = indices

    def get_locations(self, row_indices):
        return self._messages.format_locations(self._indices[list(row_indices)].tolist())

    def get_raw_rows(self, row_indices):
        return [self._messages.list_values()[index] for index in self._indices[list(row_indices)]]


class IntegerDecoder(MessageDecoder):
    def infer_schema(self, messages, declared):
        return InferredSchema(INTEGER_SCHEMA, observed_names=["n"])

    def decode(self, messages, schema):
        values = messages.list_values()
        indices = np.flatnonzero([value is not None for value in values])
        batch = pa.record_batch({"n": [int.from_bytes(values[index]) for index in indices]}, INTEGER_SCHEMA)
        rows = SourceBatch.from_batch(
            batch.select(schema.names), {}, IntegerMessageProvenance(messages, indices)
        )
        yield DecodedMessages(DecodedRows(rows), range(len(messages)), indices)


class IntegerFormat(MessageFormat):
    """A binary format, whose values have zero bytes and line feeds."""

    name = "integer"

    def create_message_decoder(self, label, declared, options):
        return IntegerDecoder()

    def open_message_encoder(self, schema, options):
        return contextlib.nullcontext(lambda batch: [value.to_bytes(8) for value in batch[0].to_pylist()])


@pytest.fixture(autouse=True)
def register_test_formats(monkeypatch, working_directory):
    """Register the formats of this module in a registry that lasts for one test."""
    monkeypatch.setattr(
        registry, "FORMATS", PluginRegistry("fedopt.formats", Format, registry._BUILTIN_FORMATS)
    )
    register_format(LinesFormat())
    register_format(IntegerFormat())
    yield
    registry._load_plugin_formats.cache_clear()


def fetch_rows(sql, inputs=None):
    return [tuple(row.values()) for row in pa.table(fedopt.optimize(sql, inputs).execute()).to_pylist()]


def test_text_format_is_chosen_by_its_extension_and_inherits_compression():
    Path("a.lines.gz").write_bytes(gzip.compress(b"a,b\n{c\n"))
    assert fetch_rows("SELECT * FROM t", {"t": "a.lines.gz"}) == [("a,b",), ("{c",)]


def test_text_format_is_chosen_by_name_and_inherits_type_inference():
    Path("a.txt").write_text("1\n2\n")
    sql = "CREATE TABLE t WITH (path = 'a.txt', format = 'lines'); SELECT sum(line) FROM t"
    assert fetch_rows(sql) == [(3,)]


def test_bad_row_of_a_text_format_has_its_line_number():
    Path("a.lines").write_text("1\nx\n")
    with pytest.raises(InputError, match=r"a\.lines, line 2, column line: cannot read 'x' as INTEGER"):
        fetch_rows("CREATE TABLE t (line INT) WITH (path = 'a.lines'); SELECT * FROM t")


def test_options_of_a_format_are_accepted_only_with_that_format():
    Path("a.lines").write_text("x\n")
    Path("a.csv").write_text("n\n1\n")
    sql = "CREATE TABLE t WITH (path = '{}', 'lines.note' = 'x'); SELECT * FROM t"
    assert fetch_rows(sql.format("a.lines")) == [("x",)]
    with pytest.raises(OptionError, match=r"no option lines\.note"):
        fetch_rows(sql.format("a.csv"))


def test_text_format_reads_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"x,y\nz\n")))
    sql = "CREATE TABLE t WITH (connector = 'stdin', format = 'lines'); SELECT * FROM t"
    assert fetch_rows(sql) == [("x,y",), ("z",)]


def test_text_format_is_tailed():
    Path("a.lines").write_text("first\n")
    source = open_source("t", None, pa.schema([]), {"path": "a.lines", "follow": "true"})
    has_rows = threading.Event()
    source.set_arrival_callback(has_rows.set)
    lines = []
    with contextlib.closing(source.scan(ScanRequest(["line"]))) as batches:
        with Path("a.lines").open("a") as file:
            file.write("second\n")
        while len(lines) < 2:
            new_lines = next(batches).batch["line"].to_pylist()
            lines += new_lines
            assert new_lines or has_rows.wait(10)
            has_rows.clear()
    assert lines == ["first", "second"]


def test_writable_format_appends_to_a_file():
    sql = "CREATE TABLE o (n INT) WITH (path = 'o.lines'); INSERT INTO o SELECT * FROM t"
    for number in (1, 2):
        fedopt.optimize(sql, {"t": [{"n": number}]}).execute().run()
    assert Path("o.lines").read_text() == "1\n2\n"


def test_writable_format_writes_part_files():
    sql = "CREATE TABLE o (n INT) WITH (path = 'o/', format = 'lines'); INSERT INTO o SELECT * FROM t"
    fedopt.optimize(sql, {"t": [{"n": 7}]}).execute().run()
    assert [path.read_text() for path in Path("o").glob("*.lines")] == ["7\n"]


def test_binary_message_format_round_trips_through_kafka():
    with contextlib.closing(ScriptedKafkaCluster()) as cluster:
        options = (
            "connector = 'kafka', topic = 't', format = 'integer',"
            f" 'properties.bootstrap.servers' = '{cluster.bootstrap_address}'"
        )
        insert = f"CREATE TABLE o (n BIGINT) WITH ({options}); INSERT INTO o SELECT * FROM t"
        fedopt.optimize(insert, {"t": [{"n": 10}, {"n": 2**40}]}).execute().run()
        assert cluster.partitions[0].records[0].value == b"\0\0\0\0\0\0\0\n"
        select = f"CREATE TABLE t WITH ({options}, end = 'latest'); SELECT n, _partition FROM t"
        assert fetch_rows(select) == [(10, 0), (2**40, 0)]


def test_format_without_the_required_capability_is_rejected():
    with pytest.raises(OptionError, match=r"must be one of 'csv', .*'lines', not 'integer'"):
        fetch_rows("CREATE TABLE t WITH (path = '-', format = 'integer'); SELECT * FROM t")


def test_entry_points_are_loaded_lazily_and_a_broken_one_is_skipped(monkeypatch, working_directory, caplog):
    Path("custom_csv.py").write_text(
        "from fedopt.connectors.formats.builtin import CsvFormat\n"
        "class CustomCsvFormat(CsvFormat):\n"
        "    name = 'custom_csv'\n"
        "    extensions = ('custom',)\n"
    )
    Path("custom_csv-1.dist-info").mkdir()
    Path("custom_csv-1.dist-info/METADATA").write_text("Name: custom_csv\nVersion: 1\n")
    Path("custom_csv-1.dist-info/entry_points.txt").write_text(
        "[fedopt.formats]\nbroken = no_such_module:Format\ncustom_csv = custom_csv:CustomCsvFormat\n"
    )
    monkeypatch.syspath_prepend(working_directory)
    for name in ("a.csv", "a.custom"):
        Path(name).write_text("n\n1\n")
    assert fetch_rows("SELECT * FROM t", {"t": "a.csv"}) == [(1,)]
    assert "custom_csv" not in sys.modules
    assert get_format_for_path(Path("a.custom")).name == "custom_csv"
    assert "Cannot load no_such_module:Format" in caplog.text
    del sys.modules["custom_csv"]
