"""Continuous queries on Dask workers: results, placement, restarts, worker failures and connections."""

import contextlib
import csv
import os
import socket
import subprocess
import sys
import threading

import dask
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from distributed import Security
from support.changelogs import accumulate_changes
from support.clusters import (
    SITES,
    build_topology,
    scatter_inputs,
    start_in_process_cluster,
    start_worker_process,
)
from support.datasets import NAMES_TABLE, generate_events, make_timestamps
from support.live_runs import (
    TUMBLING_SUMS_SQL,
    BackgroundRun,
    declare_table,
    format_results,
    parse_rows,
    to_json_lines,
)
from support.oracle import REPOSITORY_ROOT, assert_tables_equal, run_oracle, to_sorted_rows
from support.query_grammar import WindowedQueryGenerator
from support.updating_grammar import UpdatingQueryGenerator

import fedopt
from fedopt.cluster import dask_cluster
from fedopt.cluster.streaming import worker_service

SEEDS = range(int(os.environ.get("FEDOPT_TEST_QUERIES", "20")))
INDICES = np.arange(60_000)
EVENTS = pa.table({"ts": make_timestamps(INDICES / 100), "k": INDICES % 50, "x": INDICES % 7 / 8})
MEANS_SQL = "SELECT window_end, k, avg(x) AS x FROM TUMBLE(t, ts, INTERVAL 10 SECONDS) GROUP BY ALL"


@pytest.fixture(scope="module")
def client():
    with start_in_process_cluster() as client:
        yield client


def draw_planner_options(random):
    choices = {"parts": ["auto", 2, 3], "placement": ["auto", "spe", "db"], "batch_rows": [7, 1000]}
    return {name: values[random.integers(len(values))] for name, values in choices.items()}


def draw_query_without_parameters(random):
    while True:
        sql = WindowedQueryGenerator(random).generate_query()
        if "$least" not in sql:
            return sql


@pytest.mark.parametrize("seed", SEEDS)
def test_generated_windowed_query_matches_the_oracle(seed, client, tmp_path):
    random = np.random.default_rng(seed)
    sql = draw_query_without_parameters(random)
    inputs = {
        "events": generate_events(random, 100),
        "others": generate_events(random, 40),
        "names": NAMES_TABLE,
    }
    caller_inputs = {name: table for name, table in inputs.items() if random.random() < 0.2}
    site_inputs = {name: table for name, table in inputs.items() if name not in caller_inputs}
    sites = scatter_inputs(random, site_inputs, tmp_path)
    plan = fedopt.optimize(sql, caller_inputs, sites=sites, cluster=client, **draw_planner_options(random))
    assert_tables_equal(plan.execute().to_arrow_table(), run_oracle(sql, inputs), f"{sql}\n{plan}")


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 2])
def test_changelog_of_a_generated_updating_query_matches_the_oracle(seed, client, names_database, tmp_path):
    random = np.random.default_rng(seed)
    sql = UpdatingQueryGenerator(random).generate_query()
    inputs = {"events": generate_events(random, 40)}
    sites = scatter_inputs(random, inputs, tmp_path)
    options = draw_planner_options(random)
    plan = fedopt.optimize(sql, sites=sites, cluster=client, database=names_database, changes=True, **options)
    expected = to_sorted_rows(run_oracle(sql, inputs | {"names": NAMES_TABLE}))
    assert accumulate_changes(list(plan.execute())) == expected, f"{sql}\n{plan}"


def test_stream_is_preaggregated_at_its_site_if_the_link_is_too_slow():
    sites = build_topology({"t": {site: {"rows": 1e9} for site in SITES}}, (8, 8, 8), home="paris")
    sql = f"CREATE TABLE t (ts TIMESTAMP, k BIGINT, x DOUBLE); {MEANS_SQL}"
    options = {"sites": sites, "rates": {"t": 300_000}, "statistics": {"t": {"rows_per_second": 300_000}}}
    central_plan = fedopt.optimize(sql, siting="central", **options)
    assert central_plan.cost.bottleneck == pytest.approx(100_000 * 24 / 1e6)
    assert "The link from lima to paris needs 2.4 times its bandwidth." in str(central_plan)
    edge_plan = fedopt.optimize(sql, siting="auto", **options)
    assert edge_plan.cost.feasible
    slice_sites = {operator.site for operator in edge_plan.operators if "slice" in "".join(operator.steps)}
    assert slice_sites == set(SITES)


def test_files_are_scanned_on_a_worker_and_in_memory_tables_by_the_caller(client, tmp_path):
    path = tmp_path / "t.parquet"
    pq.write_table(EVENTS, path)
    for source, expected_site in ((path, "worker lima"), (EVENTS, "caller")):
        plan = fedopt.optimize(MEANS_SQL, {"t": source}, cluster=client.scheduler.address, parts=3)
        assert plan.operators[0].site == expected_site
        result = plan.execute()
        assert_tables_equal(result.to_arrow_table(), run_oracle(MEANS_SQL, {"t": EVENTS}))
        assert result.stats.input_rows == len(EVENTS)
    assert plan.analyze().operators[-1].measured.rows == 60 * 50


def append_rows(directory, **rows_by_site):
    for site, text in rows_by_site.items():
        with (directory / f"{site}.jsonl").open("a") as file:
            file.write(to_json_lines(text))


def read_csv_results(path):
    with path.open() as file:
        return format_results({**row, "until": int(row["until"])} for row in csv.DictReader(file))


@contextlib.contextmanager
def run_tailing_query(client, directory, **options):
    """Yield a background run that tails one file at paris and one at tokyo, and stop it on exit."""
    paths = {site: directory / f"{site}.jsonl" for site in ("paris", "tokyo")}
    for path in paths.values():
        path.touch()
    sites = build_topology({"t": {site: str(path) for site, path in paths.items()}}, home="lima")
    sql = declare_table(follow="true") + TUMBLING_SUMS_SQL
    run = BackgroundRun(fedopt.optimize(sql, sites=sites, cluster=client, latency=0.02).execute(**options))
    try:
        yield run
    finally:
        run.result.stop()
        run.wait_for_end()


def test_unbounded_partitions_resume_from_a_checkpoint(client, tmp_path, caplog):
    options = {"checkpoint": tmp_path / "state", "sink": tmp_path / "out.csv"}
    with run_tailing_query(client, tmp_path, **options) as run:
        append_rows(tmp_path, paris="a@1=1 a@25=2 a@2=64", tokyo="a@2=4 b@11=8")
        run.wait_for_results("a@10=5")
        run.wait_for_input_rows(5)
    assert run.result.stats.late_rows == 1
    assert "1 of 3 rows were late" in caplog.text
    with run_tailing_query(client, tmp_path, **options) as run:
        append_rows(tmp_path, paris="a@31=1", tokyo="a@26=16 b@32=1")
        run.wait_for_results("b@20=8 a@30=18")
    assert read_csv_results(tmp_path / "out.csv") == "a@10=5 b@20=8 a@30=18"


def test_bad_row_fails_the_run_after_earlier_windows_are_emitted(client, tmp_path):
    with run_tailing_query(client, tmp_path) as run:
        append_rows(tmp_path, tokyo="a@2=4 b@11=8")
        run.wait_for_input_rows(2)
        (tmp_path / "paris.jsonl").write_text(to_json_lines("a@1=1 a@25=2") + '{"ts": "never"}\n')
        with pytest.raises(fedopt.InputError, match=r"paris\.jsonl.*line 3"):
            run.wait_for_end()
    assert format_results(run.rows) == "a@10=5"


def test_rows_pushed_to_an_inlet_reach_the_workers(client):
    inlet = fedopt.Inlet()
    sql = declare_table() + TUMBLING_SUMS_SQL
    run = BackgroundRun(fedopt.optimize(sql, {"t": inlet}, cluster=client, parts=2, latency=0.02).execute())
    with inlet:
        inlet.push(parse_rows("a@1=1 b@2=2 a@11=4"))
        run.wait_for_results("a@10=1 b@10=2")
    run.wait_for_end()
    assert format_results(run.rows) == "a@10=1 b@10=2 a@20=4"


def test_checkpoint_of_a_cluster_backfill_resumes_locally(client, tmp_path):
    sql = declare_table() + TUMBLING_SUMS_SQL
    backfill_plan = fedopt.optimize(sql, {"t": parse_rows("a@1=1 a@11=2")}, cluster=client, parts=2)
    backfill_table = pa.table(backfill_plan.execute(checkpoint=tmp_path, keep_open=True))
    assert format_results(backfill_table.to_pylist()) == "a@10=1"
    local_result = fedopt.optimize(sql, {"t": iter(parse_rows("a@12=4 a@21=8"))}).execute(checkpoint=tmp_path)
    assert format_results(local_result.to_arrow_table().to_pylist()) == "a@20=6 a@30=8"


def test_early_termination_releases_the_worker_services(client):
    sql = "CREATE TABLE t WITH (connector = 'smart_plugs', seconds = '100000'); SELECT id FROM t"
    assert len(fedopt.optimize(f"{sql} LIMIT 3", cluster=client).execute().to_arrow_table()) == 3
    for _ in fedopt.optimize(sql, cluster=client).execute():
        break
    assert not worker_service._services


def test_killed_worker_causes_no_lost_or_duplicate_rows(tmp_path, caplog):
    path = tmp_path / "t.parquet"
    pq.write_table(EVENTS, path)
    sql = MEANS_SQL.replace("avg", "median")
    batches = []
    with start_in_process_cluster(["b"]) as client, start_worker_process(client, "a") as worker_process:
        client.wait_for_workers(2, timeout=60)
        plan = fedopt.optimize(
            sql, {"t": path}, cluster=client, parts=2, rates={"t": 25_000}, batch_rows=1_000
        )
        assert plan.operators[0].site == "worker a"
        result = plan.execute(paced=True)
        for batch in result:
            batches.append(batch)
            if result.stats.output_rows > 500:
                worker_process.kill()
    assert "restarts from its latest snapshot" in caplog.text
    assert_tables_equal(pa.Table.from_batches(batches), run_oracle(sql, {"t": EVENTS}))
    assert result.stats.input_rows == len(EVENTS)


def test_batch_query_is_retried_on_the_replacement_of_a_lost_worker(tmp_path, caplog):
    def crash_once(value: int) -> int:
        sentinel_path = tmp_path / "crashed"
        if not sentinel_path.exists():
            sentinel_path.touch()
            os._exit(1)
        return value

    def replace_worker():
        worker_process.wait(60)
        exit_stack.enter_context(start_worker_process(client, "a"))

    (tmp_path / "t.csv").write_text("n\n1\n2\n")
    sites = {"sites": {"a": {"tables": {"t": str(tmp_path / "t.csv")}}}}
    sql = "SELECT sum(crash_once(n))::INT AS n FROM t"
    with start_in_process_cluster([]) as client, contextlib.ExitStack() as exit_stack:
        worker_process = exit_stack.enter_context(start_worker_process(client, "a"))
        client.wait_for_workers(1, timeout=60)
        plan = fedopt.optimize(sql, sites=sites, cluster=client, functions=[crash_once])
        replacement_thread = threading.Thread(target=replace_worker)
        replacement_thread.start()
        assert plan.execute().to_arrow_table().to_pylist() == [{"n": 3}]
        replacement_thread.join()
    assert "starts over" in caplog.text


def test_stop_interrupts_the_wait_for_a_replacement_worker(tmp_path, caplog):
    with start_in_process_cluster() as client, run_tailing_query(client, tmp_path) as run:
        append_rows(tmp_path, paris="a@1=1 a@11=2", tokyo="a@12=4")
        run.wait_for_results("a@10=1")
        workers = client.scheduler_info(n_workers=-1)["workers"]
        client.retire_workers([address for address, worker in workers.items() if worker["name"] == "tokyo"])
        run.wait_until(lambda: "restarts from" in caplog.text)


def test_tls_settings_are_taken_from_the_dask_configuration(tmp_path):
    pq.write_table(EVENTS, tmp_path / "t.parquet")
    security = Security.temporary()
    options = {"inputs": {"t": tmp_path / "t.parquet"}, "parts": 2}
    pem_by_setting = {
        "tls.ca-file": security.tls_ca_file,
        "tls.client.cert": security.tls_client_cert,
        "tls.client.key": security.tls_client_key,
    }
    for name, pem in pem_by_setting.items():
        (tmp_path / name).write_text(pem)
    with start_in_process_cluster(SITES[:2], security=security, protocol="tls") as client:
        assert all(address.startswith("tls://") for address in client.nthreads())
        with dask.config.set({f"distributed.comm.{name}": str(tmp_path / name) for name in pem_by_setting}):
            plan = fedopt.optimize(MEANS_SQL, cluster=client.scheduler.address, **options)
            assert_tables_equal(plan.execute().to_arrow_table(), run_oracle(MEANS_SQL, {"t": EVENTS}))
        with pytest.raises(fedopt.OptionError, match="Cannot connect to the cluster tls://"):
            fedopt.optimize(MEANS_SQL, cluster=client.scheduler.address, **options)


SOCKET_AUDITING_PROGRAM = """
import sys
from fedopt.cli import main

def audit_socket_use(event, arguments):
    if event in ("socket.bind", "socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
        print(event, host, file=sys.stderr)
        if host != "127.0.0.1":
            raise SystemExit(f"{event} to {host}, which is not the loopback address.")

sys.addaudithook(audit_socket_use)
main()
"""


def test_local_cluster_opens_no_socket(tmp_path):
    data_directory = tmp_path / "data"
    data_directory.mkdir()
    for name in ("a", "b"):
        (data_directory / f"{name}.csv").write_text("n\n1\n2\n")
    (data_directory / "sites.toml").write_text(
        '[sites.a]\ntables = { a = "a.csv" }\n[sites.b]\ntables = { b = "b.csv" }\n'
        '[[links]]\nbetween = ["a", "b"]\nmbps = 80\n'
    )
    arguments = ["run", "SELECT count(*) AS n FROM a JOIN b USING (n)", "--sites", "data/sites.toml"]
    process = subprocess.run(
        [sys.executable, "-c", SOCKET_AUDITING_PROGRAM, *arguments],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(REPOSITORY_ROOT)},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (process.returncode, process.stdout) == (0, "n\n2\n"), process.stderr
    assert process.stderr == ""


def test_unreachable_scheduler_is_an_option_error(monkeypatch):
    monkeypatch.setattr(dask_cluster, "CONNECT_TIMEOUT_SECONDS", 0.2)
    with socket.socket() as refusing_socket:
        refusing_socket.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{refusing_socket.getsockname()[1]}"
        with pytest.raises(fedopt.OptionError, match=r"Cannot connect to the cluster tcp://127\.0\.0\.1"):
            fedopt.optimize(MEANS_SQL, {"t": EVENTS}, cluster=address)


def test_cluster_option_of_another_type_is_refused():
    with pytest.raises(fedopt.OptionError, match="cluster takes an address"):
        fedopt.optimize(MEANS_SQL, {"t": EVENTS}, cluster=8786)


def test_missing_file_is_an_input_error(client):
    with pytest.raises(fedopt.InputError, match="There is no file"):
        fedopt.optimize(MEANS_SQL, {"t": "missing.csv"}, cluster=client)


def test_operator_failure_on_a_worker_is_an_execution_error(client):
    sql = MEANS_SQL.replace("avg(x)", "(sum(k) * 1e9)::INT")
    with pytest.raises(fedopt.ExecutionError, match="out of range"):
        fedopt.optimize(sql, {"t": EVENTS}, cluster=client).execute().run()
