import duckdb
import pytest
from support.datasets import NAMES_TABLE

from fedopt.api import options
from fedopt.execution import batch_config


@pytest.fixture(autouse=True)
def small_batches_use_every_worker(monkeypatch):
    """Tests have little data, and must still exercise the threads."""
    monkeypatch.setattr(batch_config, "MIN_THREADED_BATCH_ROWS", 1)


@pytest.fixture(autouse=True)
def free_jit_startup(monkeypatch):
    """Tests have little data, and must still exercise the SPE's kernels."""
    monkeypatch.setattr(options, "DEFAULT_JIT_COST", 0)


@pytest.fixture(autouse=True)
def no_saved_profile(monkeypatch, tmp_path):
    """Plans must not depend on whether whoever runs the tests has calibrated."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))


@pytest.fixture(scope="session")
def names_database():
    with duckdb.connect() as connection:
        connection.from_arrow(NAMES_TABLE).create("names")
        yield connection


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """Change to an empty working directory, and return it."""
    monkeypatch.chdir(tmp_path)
    return tmp_path
