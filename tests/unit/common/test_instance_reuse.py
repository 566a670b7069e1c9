"""Nothing that one run leaves in a DuckDB instance reaches a later run."""

from contextlib import closing

import pyarrow as pa
import pyarrow.parquet as pq

import fedopt
from fedopt.common.duckdb_connection import DEFAULT_CONTEXT, DatabasePool

SETTINGS = {"memory_limit": "96MiB"}


def measure_memory_of_new_pool():
    with closing(DatabasePool()) as pool:
        connection = pool.connect(DEFAULT_CONTEXT, 1, SETTINGS)
        return connection.sql("SELECT sum(memory_usage_bytes) FROM duckdb_memory()").fetchall()[0][0]


def count_result_rows(sql):
    return sum(batch.num_rows for batch in fedopt.optimize(sql).execute())


def test_unfinished_reader_uses_no_memory_of_a_later_pool():
    with closing(DatabasePool()) as pool:
        connection = pool.connect(DEFAULT_CONTEXT, 1, SETTINGS)
        connection.execute("CREATE TEMP TABLE t AS FROM range(1_000_000)")
        reader = connection.sql("FROM t").to_arrow_reader(1_000)
        reader.read_next_batch()

    with closing(reader):
        assert measure_memory_of_new_pool() == 0


def test_cached_file_does_not_reach_a_later_pool(tmp_path):
    path = tmp_path / "numbers.parquet"
    pq.write_table(pa.table({"number": range(1_000)}), path)
    with closing(DatabasePool()) as pool:
        connection = pool.connect(DEFAULT_CONTEXT, 1, SETTINGS)
        connection.execute("SELECT sum(number) FROM read_parquet(?)", [str(path)]).fetchall()

    assert measure_memory_of_new_pool() == 0


def test_logging_enabled_by_one_query_does_not_record_later_queries():
    count_result_rows("SELECT * FROM enable_logging()")
    count_result_rows("SELECT * FROM range(3)")
    assert count_result_rows("SELECT message FROM duckdb_logs()") == 0
