"""Connectors that are defined outside the package, and use only its public names."""

import json
import subprocess
import sys
import threading
import time
from pathlib import Path

import pyarrow as pa
import pytest

import fedopt
from fedopt.plugins import (
    BoundedArrowSource,
    Sink,
    SinkConnector,
    SinkFactory,
    SourceConnector,
    UnboundedArrowSource,
    register_connector,
)

SCHEMA = pa.schema({"n": pa.int64(), "square": pa.int64()})


def build_batch(numbers):
    return pa.record_batch([list(numbers), [number**2 for number in numbers]], schema=SCHEMA)


class SquaresSource(BoundedArrowSource):
    def __init__(self, declared, options, requests):
        super().__init__(SCHEMA, declared, options)
        self._count = options.get_integer("count") or 10
        self._requests = requests

    def read_record_batches(self, request):
        self._requests.append(request)
        yield build_batch(range(self._count))


class SquaresConnector(SourceConnector):
    source_options = ("count",)

    def __init__(self):
        self.requests = []

    def create_source(self, declared, options):
        return SquaresSource(declared, options, self.requests)


class LogSource(UnboundedArrowSource):
    """Tails a file with one number per line. The offset is a line count."""

    def __init__(self, declared, options):
        super().__init__(SCHEMA, declared, options)
        self._path = Path(options.get_text("path"))

    def read_from_offset(self, offset):
        line_count = offset or 0
        while True:
            for line in self._path.read_text().splitlines()[line_count:]:
                line_count += 1
                yield build_batch([int(line)]), line_count
            yield None
            time.sleep(0.01)  # The poll interval of this source.

    def commit_offset(self, offset):
        self._path.with_suffix(".committed").write_text(str(offset))


class LogSink(Sink):
    """Appends the first column to a file. Its state holds the prepared lines and their start index."""

    def __init__(self, path, state):
        self._path = path
        self._prepared = state or {"start": 0, "lines": []}
        self._lines = []

    def write(self, batch):
        self._lines += map(str, batch.column(0).to_pylist())

    def prepare(self, reason):
        start = self._prepared["start"] + len(self._prepared["lines"])
        self._prepared = {"start": start, "lines": self._lines}
        self._lines = []
        return self._prepared

    def commit(self):
        lines = self._path.read_text().split() if self._path.exists() else []
        lines[self._prepared["start"] :] = self._prepared["lines"]
        self._path.write_text("".join(f"{line}\n" for line in lines))


class LogConnector(SourceConnector, SinkConnector):
    source_options = sink_options = ("path",)

    def create_source(self, declared, options):
        return LogSource(declared, options)

    def create_sink_factory(self, options):
        path = Path(options.get_text("path"))
        return SinkFactory(f"the log {path}", lambda context, state: LogSink(path, state), path)


@pytest.fixture(params=["function", "entry point"])
def install_connector(request, tmp_path, monkeypatch):
    """Return a function that installs a connector class, and returns a name that no other test uses."""

    def install_class(connector_class):
        name = f"{connector_class.__name__}_{tmp_path.name}".lower()
        if request.param == "function":
            register_connector(name, connector_class())
        else:
            write_entry_point(tmp_path, name, f"{__name__}:{connector_class.__name__}")
            monkeypatch.syspath_prepend(tmp_path)
        return name

    return install_class


def write_entry_point(directory, name, reference):
    distribution = directory / f"{name}-1.0.dist-info"
    distribution.mkdir()
    (distribution / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    (distribution / "entry_points.txt").write_text(f"[fedopt.connectors]\n{name} = {reference}\n")


def fetch_columns(sql, **execute_options):
    return fedopt.optimize(sql).execute(**execute_options).to_arrow_table().to_pydict()


def test_bounded_source_is_read_with_its_options(install_connector):
    name = install_connector(SquaresConnector)
    sql = f"CREATE TABLE t (n INT) WITH (connector = '{name.upper()}', count = 4); FROM t WHERE n > 1"
    assert fetch_columns(sql) == {"n": [2, 3], "square": [4, 9]}
    with pytest.raises(fedopt.OptionError, match=r"takes no option cuont.*count"):
        fetch_columns(sql.replace("count", "cuont"))
    with pytest.raises(fedopt.OptionError, match="cannot write to the connector"):
        fetch_columns(f"CREATE TABLE t WITH (connector = '{name}'); INSERT INTO t SELECT 1 AS n")


def test_sink_receives_the_result(install_connector, tmp_path):
    output_path = tmp_path / "output.log"
    name = install_connector(LogConnector)
    sql = f"""CREATE TABLE output WITH (connector = '{name}', path = '{output_path}');
        INSERT INTO output SELECT n + 1 AS n FROM t"""
    fedopt.optimize(sql, {"t": pa.table({"n": [1, 2]})}).execute().run()
    assert output_path.read_text() == "2\n3\n"


def test_unbounded_source_and_sink_resume_from_a_checkpoint(install_connector, tmp_path):
    name = install_connector(LogConnector)
    input_path = tmp_path / "input.log"
    output_path = tmp_path / "output.log"
    sql = f"""CREATE TABLE input WITH (connector = '{name}', path = '{input_path}');
        CREATE TABLE output WITH (connector = '{name}', path = '{output_path}');
        INSERT INTO output SELECT square FROM input"""

    def run_until_result(last_square):
        has_arrived = threading.Event()

        def observe_batch(batch):
            if last_square in batch["square"].to_pylist():
                has_arrived.set()

        result = fedopt.optimize(sql).execute(checkpoint=tmp_path / "state", sink=observe_batch)
        thread = threading.Thread(target=result.run)
        thread.start()
        try:
            assert has_arrived.wait(60)
        finally:
            result.stop()
            thread.join()

    input_path.write_text("1\n2\n")
    run_until_result(4)
    assert input_path.with_suffix(".committed").read_text() == "2"
    input_path.write_text("1\n2\n3\n4\n")
    run_until_result(16)
    assert output_path.read_text().split() == ["1", "4", "9", "16"]

    register_connector("other_log", LogConnector())
    with pytest.raises(fedopt.InputError, match="is not the input that input had"):
        fedopt.optimize(sql.replace(name, "other_log", 1)).execute(checkpoint=tmp_path / "state").run()


def test_bounded_source_receives_the_columns_filters_and_limit():
    connector = SquaresConnector()
    register_connector("squares", connector)
    declaration = "CREATE TABLE t WITH (connector = 'squares');"
    assert fetch_columns(f"{declaration} SELECT count(*) AS c FROM t WHERE n >= 7") == {"c": [3]}
    [column_filter] = connector.requests[-1].filters
    assert connector.requests[-1].columns == ["n"]
    assert (column_filter.column, column_filter.operator, column_filter.values[0].as_py()) == ("n", ">=", 7)
    assert fetch_columns(f"{declaration} SELECT square FROM t LIMIT 2") == {"square": [0, 1]}
    assert connector.requests[-1].limit == 2
    fetch_columns("CREATE TABLE t (n VARCHAR) WITH (connector = 'squares'); SELECT n FROM t WHERE n > '10'")
    assert not connector.requests[-1].filters


def test_bad_row_is_written_to_rejects_with_all_its_columns(tmp_path):
    register_connector("squares", SquaresConnector())
    rejects_path = tmp_path / "rejects.jsonl"
    sql = f"""CREATE TABLE t (square TINYINT)
        WITH (connector = 'squares', count = 13, rejects = '{rejects_path}');
        SELECT max(square) AS square FROM t"""
    assert fetch_columns(sql) == {"square": [121]}
    rejected = json.loads(rejects_path.read_text())
    assert (rejected["place"], rejected["row"]) == ("the squares table t, row 13", {"n": 12, "square": 144})


@pytest.mark.parametrize(
    ("read_record_batches", "message"),
    [
        (lambda *_: [pa.record_batch({"n": [1]})], "without the column square"),
        (lambda *_: [{"n": 1}], "yielded a dict"),
        (lambda *_: 1 / 0, "Cannot read the squares table t: division by zero"),
    ],
)
def test_faulty_source_is_an_input_error(monkeypatch, read_record_batches, message):
    register_connector("squares", SquaresConnector())
    monkeypatch.setattr(SquaresSource, "read_record_batches", read_record_batches)
    with pytest.raises(fedopt.InputError, match=message):
        fetch_columns("CREATE TABLE t WITH (connector = 'squares'); FROM t")


def test_invalid_registration_is_rejected(tmp_path, monkeypatch):
    with pytest.raises(fedopt.OptionError, match="built in"):
        register_connector("stdout", SquaresConnector())
    with pytest.raises(fedopt.OptionError, match="must be an instance"):
        register_connector("squares", SquaresConnector)
    write_entry_point(tmp_path, "broken", "missing_module:Connector")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(
        fedopt.OptionError, match=r"Cannot load missing_module:Connector.*ModuleNotFoundError"
    ):
        fetch_columns("CREATE TABLE t WITH (connector = 'broken'); FROM t")
    with pytest.raises(fedopt.OptionError, match=r"unknown connector brokn.*broken"):
        fetch_columns("CREATE TABLE t WITH (connector = 'brokn'); FROM t")


def test_built_in_connector_loads_no_other_and_scans_no_entry_points():
    program = """if True:
        import importlib.metadata, sys, fedopt
        importlib.metadata.entry_points = None
        fedopt.optimize("CREATE TABLE t WITH (connector = 'nexmark', events = 9); SELECT count(*) FROM t")
        assert not [name for name in sys.modules if "kafka" in name or "smart_plugs" in name]
    """
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
