"""Operating a Dask cluster: autoscaling, memory limits, versions, environment variables and type fidelity."""

import contextlib
import re
import sys

import duckdb
import pytest
from support.clusters import start_in_process_cluster
from support.live_runs import BackgroundRun, wait_until

import fedopt
from fedopt.cluster import dask_cluster, rpc
from fedopt.cluster.dask_cluster import DaskCluster
from fedopt.cluster.streaming import worker_graph

TAILING_SQL = "CREATE TABLE t (n INT) WITH (path = 't.jsonl', follow = true); FROM t"


@pytest.fixture(scope="module")
def client():
    with start_in_process_cluster(["only"]) as client:
        yield client


@contextlib.contextmanager
def run_tailing_query(client, directory):
    (directory / "t.jsonl").write_text('{"n": 1}\n')
    run = BackgroundRun(fedopt.optimize(TAILING_SQL, cluster=client).execute())
    try:
        run.wait_until(lambda: run.rows)
        yield
    finally:
        run.result.stop()
        run.wait_for_end()


def get_scheduler_state(client):
    """Return how many workers adaptive scaling would retire, and whether the idle timeout is running."""

    def read_scheduler_state(dask_scheduler):
        dask_scheduler.check_idle()  # The first call only records recent transitions.
        return dask_scheduler.workers_to_close(target=0), dask_scheduler.check_idle() is not None

    retirable_workers, is_idle = client.run_on_scheduler(read_scheduler_state)
    return len(retirable_workers), is_idle


def test_running_query_keeps_its_worker_and_scheduler_busy(client, working_directory):
    with run_tailing_query(client, working_directory):
        wait_until(lambda: get_scheduler_state(client) == (0, False))
        assert client.submit(sum, [1, 2]).result(30) == 3  # The worker's only thread is free.
    wait_until(lambda: get_scheduler_state(client) == (1, True))
    wait_until(lambda: not any(client.run(lambda dask_worker: len(dask_worker.state.long_running)).values()))


def test_default_memory_limit_follows_the_worker(client, working_directory, monkeypatch):
    list_workers = DaskCluster.list_workers
    create_graph = worker_graph.WorkerGraph.__init__
    limits = []

    def list_limited_workers(self):
        return {address: info | {"memory_limit": 10**9} for address, info in list_workers(self).items()}

    def record_limit(self, deployment, fetch_source):
        limits.append(deployment.config.batch_config.memory_limit)
        create_graph(self, deployment, fetch_source)

    monkeypatch.setattr(DaskCluster, "list_workers", list_limited_workers)
    monkeypatch.setattr(worker_graph.WorkerGraph, "__init__", record_limit)
    with run_tailing_query(client, working_directory):
        assert limits == [400_000_000]


def test_another_python_version_is_refused(client, monkeypatch):
    monkeypatch.setattr(dask_cluster, "get_versions", lambda: rpc.get_versions() | {"Python": "3.99"})
    actual_version = re.escape(f"Python {sys.version_info.major}.{sys.version_info.minor}")
    with pytest.raises(fedopt.OptionError, match=rf"needs Python 3\.99.*has: {actual_version}"):
        fedopt.optimize("SELECT 1", cluster=client)


def test_variables_are_expanded_on_the_worker(client, monkeypatch):
    requests = []
    serialize = rpc.pickle_function

    def record_request(function):
        requests.append(serialize(function))
        return requests[-1]

    monkeypatch.setattr(rpc, "pickle_function", record_request)
    sql = "CREATE TABLE t WITH (connector = 'smart_plugs', seconds = '1', seed = '${SEED}'); FROM t LIMIT 3"
    with pytest.raises(fedopt.SqlError, match=r"t at worker only: .* SEED is not set"):
        fedopt.optimize(sql, cluster=client)
    monkeypatch.setenv("SEED", "918273645546")
    assert fedopt.optimize(sql, cluster=client).execute().to_arrow_table().num_rows == 3
    assert any(b"${SEED}" in request for request in requests)
    assert not any(b"918273645546" in request for request in requests)


def test_database_values_reach_a_worker_unchanged(client):
    sql = "SELECT COLUMNS(*)::VARCHAR FROM stored"
    with duckdb.connect() as connection:
        connection.execute(
            """CREATE TABLE stored AS SELECT {'x': 1}::VARIANT AS v, 'POINT(1 2)'::GEOMETRY AS g,
            '{"a": 1.10}'::JSON AS j, 12345678901234567890123::BIGNUM AS b, uuid() AS u"""
        )
        actual = fedopt.optimize(sql, database=connection, cluster=client).execute().to_arrow_table()
        assert actual.to_pylist() == connection.sql(sql).to_arrow_table().to_pylist()
