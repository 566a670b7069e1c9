"""Reading the dead-letter file that the table option `rejects` names."""

import json
from pathlib import Path

import pytest


def read_rejects(path="rejects.jsonl"):
    """Return the entries of the file at `path`. Fails the test on NaN or Infinity, which are not JSON."""
    return [json.loads(line, parse_constant=pytest.fail) for line in Path(path).read_bytes().splitlines()]
