"""Plug-ins that import only `fedopt.plugins` get correct results, and errors that name their cause."""

import gzip
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import fedopt
from fedopt import plugins
from fedopt.connectors.formats import registry
from fedopt.connectors.registry import SOURCE_CONNECTORS

COLUMNS = {"n": [1, 2, 3], "name": ["a", "b", "c"]}


@pytest.fixture(autouse=True)
def isolate_plugins(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(SOURCE_CONNECTORS, "_plugins", {})
    monkeypatch.setattr(registry.FORMATS, "_plugins", {})
    yield
    registry._load_plugin_formats.cache_clear()


def run_query(sql, inputs=None):
    return fedopt.optimize(sql, inputs).execute().to_arrow_table().to_pydict()


class ProjectingSource(plugins.BoundedArrowSource):
    def read_record_batches(self, request):
        yield pa.record_batch({name: COLUMNS[name] for name in request.columns})


class ProjectingConnector(plugins.SourceConnector):
    def create_source(self, declared, options):
        return ProjectingSource(pa.table(COLUMNS).schema, declared, options)


class ColumnDocumentSource(plugins.ArrowFileSource):
    def create_reader(self, file):
        return pa.table(json.loads(file.read())).to_reader()


class ColumnDocumentFormat(plugins.FileFormat):
    name = "columns"
    extensions = ("columns",)

    def open_files(self, files, declared, options):
        return ColumnDocumentSource(files, declared, options)


class StrictLineParser(plugins.TextParser):
    """Raises Arrow's own exception for a line that is not UTF-8."""

    def split_records(self, block):
        lines = block.split_lines()
        return plugins.RawRecords(lines, block.first_line + np.arange(len(lines)))

    def find_shapes(self, block):
        return {"line": None}

    def parse_fields(self, block, keys):
        lines = block.split_lines().cast(pa.string())
        return plugins.ParsedColumns([lines for _ in keys], len(lines), {})


class StrictLineFormat(plugins.TextFormat):
    name = "strict"
    extensions = ("strict",)

    def create_parser(self, label, head, declared, options):
        return StrictLineParser(label, options)


def test_source_that_returns_only_requested_columns_keeps_its_row_count():
    plugins.register_connector("projecting", ProjectingConnector())
    declaration = "CREATE TABLE t WITH (connector = 'projecting');"
    assert run_query(f"{declaration} SELECT count(*) AS n FROM t") == {"n": [3]}
    assert run_query(f"{declaration} SELECT 7 AS n FROM t LIMIT 2") == {"n": [7, 7]}


def test_file_format_inherits_compression_partitions_and_casts():
    plugins.register_format(ColumnDocumentFormat())
    Path("data/k=1").mkdir(parents=True)
    Path("data/k=2").mkdir()
    Path("data/k=1/a.columns").write_text(json.dumps(COLUMNS))
    Path("data/k=2/a.columns.gz").write_bytes(gzip.compress(b'{"n": ["4"]}'))
    actual = run_query("CREATE TABLE t (n INT) WITH (path = 'data'); SELECT k, n, name FROM t WHERE n > 2")
    assert actual == {"k": [1, 2], "n": [3, 4], "name": ["c", None]}


@pytest.mark.parametrize("valid_line_count", [1, 100_000])
@pytest.mark.parametrize("declaration", ["", "CREATE TABLE t (line VARCHAR);"])
def test_exception_of_parser_becomes_input_error(declaration, valid_line_count):
    plugins.register_format(StrictLineFormat())
    Path("log.strict").write_bytes(b"message\n" * valid_line_count + b"\xff\n")
    with pytest.raises(fedopt.InputError, match=r"Cannot read log\.strict: Invalid UTF8"):
        run_query(f"{declaration} SELECT line FROM t", {"t": "log.strict"})


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({}, "name must be a string in lower case, not None"),
        ({"name": "Avro"}, "name must be a string in lower case, not 'Avro'"),
        ({"name": "avro", "extensions": (".avro",)}, "without dots"),
        ({"name": "avro", "extensions": ("AVRO",)}, "lower-case strings"),
        ({"name": "avro", "extensions": "avro"}, "must be a tuple"),
    ],
)
def test_format_that_could_never_be_selected_is_refused(attributes, message):
    with pytest.raises(fedopt.OptionError, match=message):
        plugins.register_format(type("AvroFormat", (plugins.Format,), attributes)())


def test_format_class_is_refused_in_place_of_instance():
    with pytest.raises(fedopt.OptionError, match="must be an instance of Format"):
        plugins.register_format(StrictLineFormat)
