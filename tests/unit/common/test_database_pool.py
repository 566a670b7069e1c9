"""Sharing, settings and lifetime of the DuckDB instances in a `DatabasePool`."""

from contextlib import closing

import duckdb
import pytest

from fedopt.common.duckdb_connection import DEFAULT_CONTEXT, DatabasePool

SETTINGS = {"memory_limit": "64MiB"}


def mark_instance(connection, size):
    """Change a global setting, by which `get_instance_marker` tells instances apart."""
    connection.execute(f"SET GLOBAL max_temp_directory_size = '{size}'")


def get_instance_marker(connection):
    return connection.sql("SELECT current_setting('max_temp_directory_size')").fetchall()[0][0]


def test_connections_share_an_instance_only_within_one_pool():
    with closing(DatabasePool()) as pool, closing(DatabasePool()) as other_pool:
        mark_instance(pool.connect(DEFAULT_CONTEXT, 2, SETTINGS), "3.0 MiB")
        assert get_instance_marker(pool.connect(DEFAULT_CONTEXT, 2, SETTINGS)) == "3.0 MiB"
        assert get_instance_marker(other_pool.connect(DEFAULT_CONTEXT, 2, SETTINGS)) != "3.0 MiB"


def test_released_instance_is_reused_without_its_data():
    with closing(DatabasePool()) as pool:
        connection = pool.connect(DEFAULT_CONTEXT, 3, SETTINGS)
        mark_instance(connection, "7.0 MiB")
        connection.execute("CREATE TEMP TABLE t AS FROM range(100_000)")

    with closing(DatabasePool()) as later_pool:
        connection = later_pool.connect(DEFAULT_CONTEXT, 3, SETTINGS)
        assert get_instance_marker(connection) == "7.0 MiB"
        assert connection.sql("SELECT sum(memory_usage_bytes) FROM duckdb_memory()").fetchall() == [(0,)]
        assert connection.sql("SHOW ALL TABLES").fetchall() == []


def test_each_connection_has_the_settings_that_it_asked_for():
    sql = "SELECT current_setting('threads'), current_setting('memory_limit')"
    with closing(DatabasePool()) as pool:
        first = pool.connect(DEFAULT_CONTEXT, 2, SETTINGS)
        second = pool.connect(DEFAULT_CONTEXT, 1, {"memory_limit": "32MiB"})
        assert first.sql(sql).fetchall() == [(2, "64.0 MiB")]
        assert second.sql(sql).fetchall() == [(1, "32.0 MiB")]


def test_closing_the_pool_closes_its_connections():
    pool = DatabasePool()
    connection = pool.connect(DEFAULT_CONTEXT, 1, SETTINGS)
    pool.close()
    with pytest.raises(duckdb.ConnectionException):
        connection.execute("SELECT 1")
