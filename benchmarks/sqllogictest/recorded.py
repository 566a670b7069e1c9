"""Reads the result that a sqllogictest file records for a query."""

import collections
import itertools
from pathlib import Path

CANONICAL_VALUES = {None: "NULL", "": "(empty)", "true": "1", "false": "0"}


def read_recorded_rows(source):
    """Return the lines after `----` of the query at `source`, which is FILE:LINE, split at tabs."""
    path, _, line_number = source.rpartition(":")
    lines = Path(path).read_text(errors="replace").splitlines()[int(line_number) :]
    block = list(itertools.takewhile(str.strip, lines))
    return [line.split("\t") for line in block[block.index("----") + 1 :]] if "----" in block else None


def matches_recorded_rows(source, bag):
    """Return whether `bag`, a Counter of rows of text, is the result that the file records."""
    recorded_rows = read_recorded_rows(source)
    if recorded_rows is None or any(count < 0 for count in bag.values()):
        return False
    return count_canonical_rows(recorded_rows) == count_canonical_rows(bag.elements())


def count_canonical_rows(rows):
    return collections.Counter(tuple(CANONICAL_VALUES.get(value, value) for value in row) for row in rows)
