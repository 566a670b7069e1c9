"""Fixtures for the tests of connectors."""

import os
import sys

import pytest

from fedopt.connectors.unbounded import prefetch_queue


@pytest.fixture
def write_file(tmp_path):
    """A function that writes text or bytes to a file, without newline translation, and returns its path."""

    def write_content(content, name="data.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_content


@pytest.fixture
def stdin_writer(monkeypatch):
    """The unbuffered write end of a pipe that replaces standard input."""
    read_descriptor, write_descriptor = os.pipe()
    with os.fdopen(read_descriptor) as stdin, os.fdopen(write_descriptor, "wb", buffering=0) as writer:
        monkeypatch.setattr(sys, "stdin", stdin)
        yield writer


@pytest.fixture
def short_sample_timeout(monkeypatch):
    """Shorten the wait for the first rows of an unbounded input whose columns are declared."""
    monkeypatch.setattr(prefetch_queue, "_OPTIONAL_SAMPLE_TIMEOUT_SECONDS", 0.01)
