"""The synthetic inputs on which the machine is measured."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fedopt.common.duckdb_connection import open_cursor, quote_text
from fedopt.plan.time_domain import SECOND

INPUT_FORMATS = ("parquet", "csv", "json", "dict")
_MAX_DENSE_KEY_COUNT = 50_000
_SPARSE_KEY_STRIDE = 1_009


class DatasetSpec(NamedTuple):
    """The parameters of the generated tables, and the batch size in which they are read."""

    max_row_count: int
    rows_per_second: int
    key_count: int
    has_text_keys: bool
    is_wide: bool
    batch_rows: int


class CalibrationTables(NamedTuple):
    events: pa.Table
    keys: pa.Table
    """A dimension table with one row for each key."""


# Large batches reveal the cost of a row, and many keys that of a cache miss. Small batches reveal the cost of
# a call if windows close often, and that of a batch if they do not. A short input reveals the start-up cost.
_FIXED_SPECS = (
    DatasetSpec(2_000_000, 2_000, 1_000, has_text_keys=False, is_wide=False, batch_rows=65_536),
    DatasetSpec(60_000, 60, 20, has_text_keys=False, is_wide=True, batch_rows=256),
    DatasetSpec(1_000_000, 8_000, 400_000, has_text_keys=False, is_wide=False, batch_rows=65_536),
    DatasetSpec(1_000_000, 300, 300, has_text_keys=True, is_wide=True, batch_rows=65_536),
    DatasetSpec(12_000, 10, 100, has_text_keys=True, is_wide=False, batch_rows=65_536),
    DatasetSpec(200_000, 10_000, 3_000, has_text_keys=False, is_wide=False, batch_rows=1_024),
    DatasetSpec(600_000, 3_000, 100_000, has_text_keys=True, is_wide=False, batch_rows=16_384),
)


def iter_dataset_specs() -> Iterator[DatasetSpec]:
    """Yield the specifications of calibration data sets: `_FIXED_SPECS`, then endless random ones."""
    yield from _FIXED_SPECS
    for seed in itertools.count():
        random = np.random.default_rng(seed)
        row_count = min(_draw_log_uniform(random, 20_000, 20_000_000), 3_000_000)
        rows_per_second = _draw_log_uniform(random, 5, 20_000)
        key_count = min(_draw_log_uniform(random, 10, 1_000_000), row_count)
        batch_rows = min(_draw_log_uniform(random, 256, 2_000_000), 65_536)
        has_text_keys, is_wide = (random.random(2) < 0.4).tolist()
        yield DatasetSpec(row_count, rows_per_second, key_count, has_text_keys, is_wide, batch_rows)


def generate_tables(spec: DatasetSpec) -> CalibrationTables:
    """Return a reproducible event table of `spec.max_row_count` rows, and its dimension table."""
    random = np.random.default_rng(0)
    row_count = spec.max_row_count
    key_numbers = np.arange(spec.key_count, dtype=np.int32)
    key_indices = random.integers(0, spec.key_count, row_count, np.int32)
    labels = pc.binary_join_element_wise("sensor", pa.array(key_numbers).cast(pa.string()), "-")
    # Numerous keys are usually ids that lie too far apart for a perfect hash table.
    stride = _SPARSE_KEY_STRIDE if spec.key_count > _MAX_DENSE_KEY_COUNT else 1
    keys = labels if spec.has_text_keys else pa.array(key_numbers * stride)
    values = random.random(row_count) * 100
    event_columns = {
        "ts": pa.array(np.arange(row_count) * (SECOND // spec.rows_per_second), pa.timestamp("us")),
        "key": keys.take(key_indices),
        "number": key_indices,
        "label": labels.take(key_indices),
        "value": values,
        "flag": random.integers(0, 2, row_count, np.int32),
    }
    key_columns = {"key": keys, "weight": key_numbers / 7}
    if spec.is_wide:
        event_columns |= {f"extra{index}": values + index for index in range(5)}
        notes = pc.binary_repeat(labels[:100], 12)
        event_columns["note"] = notes.take(key_indices % len(notes))
        key_columns["title"] = labels
    return CalibrationTables(pa.table(event_columns), pa.table(key_columns))


def convert_events(events: pa.Table, input_format: str, directory: Path) -> object:
    """Return `events` as a query input in `input_format`, one of `INPUT_FORMATS`.

    For "dict", that is an unbounded input of Python rows. Otherwise it is the path of a file that is written
    to `directory`.
    """
    if input_format == "dict":
        return _UnboundedRows(events.to_pylist())
    path = directory / f"{events.num_rows}.{input_format}"
    if input_format == "parquet":
        pq.write_table(
            events, path, row_group_size=1 << 17, use_dictionary=["key", "number", "label", "flag"]
        )
    else:
        with open_cursor() as connection:
            connection.register("events", events)
            connection.execute(f"COPY events TO {quote_text(str(path))}")
    return path


def _draw_log_uniform(random: np.random.Generator, minimum: int, maximum: int) -> int:
    """Return an integer from `minimum` to `maximum` whose logarithm is uniformly distributed."""
    return int(np.exp(random.uniform(np.log(minimum), np.log(maximum))))


class _UnboundedRows:
    """An iterable without a length, which is read as an unbounded source. A list would be a table."""

    def __init__(self, rows: list[dict[str, object]]) -> None:
        self._rows = rows

    def __iter__(self) -> Iterator[dict[str, object]]:
        return iter(self._rows)
