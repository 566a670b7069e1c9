"""Fixtures for the tests that step a `FileMonitor`."""

import pytest

from fedopt.connectors.file.tailing import monitor


@pytest.fixture(autouse=True)
def shorten_gap_timeout(monkeypatch):
    monkeypatch.setattr(monitor, "_GAP_TIMEOUT_SECONDS", 0)
