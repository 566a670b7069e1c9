"""Reading and writing DuckDB's STRUCT without members."""

import pyarrow as pa
import pytest

import fedopt

TABLE = pa.table({"id": [1, 2], "value": pa.array([{}, None], pa.struct([]))})


def test_arrow_column_keeps_its_type():
    result = fedopt.optimize("SELECT typeof(value) AS name, value FROM t", {"t": TABLE}).execute()
    assert result.to_arrow_table().to_pydict() == {"name": ["STRUCT"] * 2, "value": [{}, None]}


def test_declared_text_is_json():
    result = fedopt.optimize("CREATE TABLE t (value TEXT); SELECT value FROM t", {"t": TABLE}).execute()
    assert result.to_arrow_table().to_pydict() == {"value": ["{}", None]}


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl", "out.parquet"])
def test_output_reads_back_equal(tmp_path, name):
    fedopt.optimize("FROM t", {"t": TABLE}).execute(sink=tmp_path / name).run()
    plan = fedopt.optimize("CREATE TABLE t (id BIGINT, value STRUCT); FROM t", {"t": tmp_path / name})
    assert plan.execute().to_arrow_table().to_pylist() == TABLE.to_pylist()


def test_other_text_is_a_bad_row():
    with pytest.raises(fedopt.InputError, match="row 1, column value: cannot read 'x' as STRUCT"):
        fedopt.optimize("CREATE TABLE t (value STRUCT); FROM t", {"t": [{"value": "x"}]}).execute().run()
