"""A column whose name is generated, because its stored name is blank or repeated, can be read by itself."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fedopt
from fedopt import plugins
from fedopt.connectors.registry import SOURCE_CONNECTORS

TABLE = pa.table([[1, 2], [3, 4], [5, 6], [7, 8], [9, 10]], names=["a", "A", "b", "", "b"])
EXPECTED = {"a": [1, 2], "A_1": [3, 4], "b": [5, 6], "column3": [7, 8], "b_1": [9, 10]}


class StoredNamesSource(plugins.BoundedArrowSource):
    def read_record_batches(self, request):
        indexes = [index for index, name in enumerate(TABLE.column_names) if name in request.columns]
        return TABLE.select(indexes).to_batches()


class StoredNamesConnector(plugins.SourceConnector):
    def create_source(self, declared, options):
        return StoredNamesSource(TABLE.schema, declared, options)


@pytest.fixture(params=["parquet", "arrow", "memory", "plugin"])
def run_query(request, tmp_path, monkeypatch):
    """Return a function that runs a query over `TABLE`, which is the table t of one type of source."""
    declaration = ""
    inputs = {"t": tmp_path / f"t.{request.param}"}
    if request.param == "parquet":
        pq.write_table(TABLE, inputs["t"], row_group_size=1)
    elif request.param == "arrow":
        with pa.ipc.new_file(inputs["t"], TABLE.schema) as writer:
            writer.write_table(TABLE)
    elif request.param == "memory":
        inputs = {"t": TABLE}
    else:
        monkeypatch.setattr(SOURCE_CONNECTORS, "_plugins", {})
        plugins.register_connector("stored_names", StoredNamesConnector())
        declaration = "CREATE TABLE t WITH (connector = 'stored_names');"
        inputs = {}
    return lambda sql: fedopt.optimize(declaration + sql, inputs).execute().to_arrow_table().to_pydict()


def test_each_column_has_its_values_in_any_projection(run_query):
    assert run_query("SELECT * FROM t") == EXPECTED
    for name, values in EXPECTED.items():
        assert run_query(f"SELECT {name} FROM t") == {name: values}
        assert run_query(f"SELECT a FROM t WHERE {name} = {values[1]}") == {"a": [2]}
