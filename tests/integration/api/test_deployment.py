"""Container limits, metrics, and the permissions of checkpoints."""

import ntpath
import os
import socket
import stat
import threading
import urllib.request
from pathlib import PureWindowsPath

import pytest

import fedopt
from fedopt.api.options import parse_planner_options
from fedopt.common import resources
from fedopt.common.duckdb_connection import get_default_memory_limit
from fedopt.runtime import recovery


@pytest.fixture
def write_cgroup_files(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "_CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)

    def write_files(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")
        get_default_memory_limit.cache_clear()

    yield write_files
    get_default_memory_limit.cache_clear()


@pytest.mark.parametrize(
    "files",
    [
        {"membership": "0::/", "cpu.max": "250000 100000", "memory.max": 10**8},
        {
            "membership": "0::/pod/container",
            "pod/cpu.max": "300000 100000",
            "pod/memory.max": 10**8,
            "pod/container/cpu.max": "max 100000",
            "pod/container/memory.max": "max",
        },
        {
            "membership": "4:memory:/docker/id\n2:cpu,cpuacct:/docker/id\n0::/",
            "cpu,cpuacct/cpu.cfs_quota_us": 150000,
            "cpu,cpuacct/cpu.cfs_period_us": 50000,
            "memory/memory.limit_in_bytes": 10**8,
        },
    ],
    ids=["version 2", "version 2, limited parent", "version 1"],
)
def test_defaults_follow_the_cgroup(write_cgroup_files, files):
    write_cgroup_files(files)
    batch_config = parse_planner_options().batch_config
    assert (batch_config.workers, batch_config.memory_limit) == (3, 40_000_000)


@pytest.mark.parametrize(
    "files", [{}, {"membership": "1:cpu:/", "cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}]
)
def test_without_a_quota_all_cores_are_used(write_cgroup_files, files):
    write_cgroup_files(files)
    assert (resources.get_cpu_count(), resources.get_cgroup_memory_limit()) == (64, None)


def test_metrics_endpoint_reports_a_failed_query():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    runtime = fedopt.Runtime({"t": [{"n": 1}]}, metrics_host="127.0.0.1", metrics_port=port)
    query = runtime.add("FROM t", sink=lambda _: 1 / 0, name="failing")
    thread = threading.Thread(target=runtime.run, kwargs={"until_stopped": True})
    thread.start()
    try:
        assert query.wait(60)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{port}/metrics") as response:
            metrics = response.read().decode()
    finally:
        runtime.stop()
        thread.join()
    assert 'fedopt_query_state{query="failing",state="failed"} 1.0' in metrics


@pytest.mark.parametrize(("host", "expected"), [(None, "127.0.0.1"), ("::1", "::1")])
def test_metrics_host_is_passed_to_the_http_server(monkeypatch, host, expected):
    def reject_address(port, address, registry):
        raise OSError(0, f"refused {address}")

    monkeypatch.setattr("fedopt.runtime.metrics.prometheus.start_http_server", reject_address)
    with pytest.raises(fedopt.OptionError, match=f"refused {expected}"):
        fedopt.optimize("SELECT 1").execute(metrics_host=host, metrics_port=9100).run()


def test_metrics_host_needs_a_port():
    with pytest.raises(fedopt.OptionError, match="metrics_host needs metrics_port"):
        fedopt.optimize("SELECT 1").execute(metrics_host="127.0.0.1")


def test_checkpoint_files_are_private_in_an_existing_directory(tmp_path):
    directory = tmp_path / "state"
    directory.mkdir(0o755)
    fedopt.optimize("SELECT sum(n) FROM t", {"t": [{"n": 1}]}).execute(checkpoint=directory).run()
    assert {stat.S_IMODE(path.stat().st_mode) for path in directory.iterdir()} == {0o600}


def test_output_on_another_windows_drive_has_an_absolute_key(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os.path, "relpath", ntpath.relpath)
        key = recovery._format_output_path(PureWindowsPath("D:/out.csv"), PureWindowsPath("C:/state"))
    assert key == r"D:\out.csv"
