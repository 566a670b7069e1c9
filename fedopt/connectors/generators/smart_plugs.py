"""Synthetic smart-plug readings in the shape of the DEBS 2014 Grand Challenge data.

Every plug reports its accumulated work (kWh) and its load (W) once a second. A plug draws standby
power, except during the interval of its cycle in which its appliance runs. Each value is a function of
the plug and the second alone.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fedopt.connectors.batch_utils import build_record_batch
from fedopt.connectors.casting.name_matching import normalize_identifier
from fedopt.connectors.connector import SourceConnector
from fedopt.connectors.generators.base import CHUNK_ROWS, GeneratorSource
from fedopt.connectors.options import ConnectorOptions
from fedopt.connectors.source import BlockMinimum

_SCHEMA = pa.schema(
    {
        "id": pa.int64(),
        "ts": pa.timestamp("us"),
        "value": pa.float64(),
        "property": pa.int32(),
        "plug_id": pa.int32(),
        "household_id": pa.int32(),
        "house_id": pa.int32(),
    }
)
_START_SECOND = 1_377_986_400  # 2013-08-31 22:00:00
_PLUGS_PER_HOUSEHOLD = 8
_JOULES_PER_KWH = 3.6e6
_JITTER_COUNT = 65_521  # A prime, so that no plug's cycle stays in phase with the noise.
_MAX_BLOCK_COUNT = 10_000


class SmartPlugsConnector(SourceConnector):
    """The connector `smart_plugs`."""

    source_options = ("seconds", "plugs", "houses", "seed")

    def create_source(self, declared: pa.Schema, options: ConnectorOptions) -> SmartPlugsSource:
        return SmartPlugsSource(declared, options)


class SmartPlugsSource(GeneratorSource):
    """The readings of all plugs, in time order."""

    label = "the smart_plugs generator"

    def __init__(self, declared: pa.Schema, options: ConnectorOptions) -> None:
        seconds = options.get_integer("seconds")
        plug_count = options.get_integer("plugs", minimum=1, maximum=10_000_000) or 2125
        house_count = options.get_integer("houses", minimum=1, maximum=plug_count) or min(40, plug_count)
        self._rows_per_second = 2 * plug_count
        total_rows = (600 if seconds is None else seconds) * self._rows_per_second
        super().__init__(_SCHEMA, declared, options, total_rows)

        house_ids = np.arange(plug_count) * house_count // plug_count
        indexes_in_house = np.arange(plug_count) - np.searchsorted(house_ids, house_ids)
        household_ids, plug_ids = np.divmod(indexes_in_house, _PLUGS_PER_HOUSEHOLD)
        self._repeated_columns = {
            "property": np.tile(np.array([0, 1], np.int32), plug_count),
            "plug_id": plug_ids.astype(np.int32).repeat(2),
            "household_id": household_ids.astype(np.int32).repeat(2),
            "house_id": house_ids.astype(np.int32).repeat(2),
        }
        """The values for one second of the columns that are the same every second."""
        random = np.random.default_rng(options.get_integer("seed", maximum=2**64 - 1) or 0)
        standby_watts = random.exponential(2.0, plug_count)
        self._standby_watts = np.where(random.random(plug_count) < 0.6, standby_watts, 0.0)
        self._running_watts = random.lognormal(4.0, 1.1, plug_count)
        self._cycle_seconds = random.integers(120, 3600, plug_count).astype(float)
        self._running_seconds = np.ceil(self._cycle_seconds * random.uniform(0.05, 0.7, plug_count))
        self._phase_seconds = np.floor(self._cycle_seconds * random.random(plug_count))
        self._initial_kwh = random.exponential(20.0, plug_count)
        self._jitter = random.normal(1.0, 0.02, _JITTER_COUNT)

    def get_block_minimums(self, column: str, splits: Sequence[None]) -> list[BlockMinimum] | None:
        """Return the per-block minimums of `column`, or None unless it is `id` or `ts` in its native type."""
        name = normalize_identifier(column)
        data_type = self.schema.field(column).type
        if name not in ("id", "ts") or data_type != _SCHEMA.field(name).type:
            return None
        block_rows = max(CHUNK_ROWS, self.total_rows // _MAX_BLOCK_COUNT)
        starts = np.arange(0, self.total_rows, block_rows)
        minimums = starts if name == "id" else _to_timestamps(starts // self._rows_per_second)
        row_counts = np.minimum(block_rows, self.total_rows - starts).tolist()
        return list(map(BlockMinimum, row_counts, _to_arrow(minimums, data_type), strict=True))

    def generate(self, schema: pa.Schema, row_indexes: range) -> pa.RecordBatch:
        # Whole seconds are generated, and then trimmed to `row_indexes`.
        first_second, start = divmod(row_indexes.start, self._rows_per_second)
        seconds = np.arange(first_second, -(-row_indexes.stop // self._rows_per_second))
        arrays = [
            _to_arrow(
                self._generate_column(field.name, seconds)[start : start + len(row_indexes)], field.type
            )
            for field in schema
        ]
        return build_record_batch(arrays, schema, len(row_indexes))

    def _generate_column(self, name: str, seconds: NDArray[np.int64]) -> NDArray[np.number]:
        """Return the column `name` for all rows of `seconds`, which count from the start of the data."""
        match name:
            case "id":
                return (seconds[:, None] * self._rows_per_second + np.arange(self._rows_per_second)).ravel()
            case "ts":
                return _to_timestamps(seconds).repeat(self._rows_per_second)
            case "value":
                return self._generate_readings(seconds[:, None])
            case _:
                return np.tile(self._repeated_columns[name], len(seconds))

    def _generate_readings(self, seconds: NDArray[np.int64]) -> NDArray[np.float64]:
        """Return the accumulated work (kWh) and the load (W), interleaved, by second and then by plug.

        `seconds` is a column vector of seconds since the start of the data.
        """
        elapsed_seconds = seconds + self._phase_seconds
        cycle_counts = np.floor(elapsed_seconds / self._cycle_seconds)
        cycle_offsets = elapsed_seconds - cycle_counts * self._cycle_seconds
        run_seconds = cycle_counts * self._running_seconds + np.minimum(cycle_offsets, self._running_seconds)
        joules = self._standby_watts * elapsed_seconds + self._running_watts * run_seconds
        is_running = cycle_offsets < self._running_seconds
        watts = self._standby_watts + np.where(is_running, self._running_watts, 0.0)
        plug_count = len(self._phase_seconds)
        jitter = self._jitter[(seconds * (plug_count + 7919) + np.arange(plug_count)) % _JITTER_COUNT]
        readings: NDArray[np.float64] = np.stack(
            [self._initial_kwh + joules / _JOULES_PER_KWH, watts * jitter], axis=-1
        )
        return readings.round(3).ravel()


def _to_timestamps(seconds: NDArray[np.int64]) -> NDArray[np.int64]:
    """Convert `seconds` since the start of the data to microseconds since 1970."""
    return (seconds + _START_SECOND) * 1_000_000


def _to_arrow(values: NDArray[np.number], data_type: pa.DataType) -> pa.Array:
    """Wrap the buffer of `values` as an array of `data_type`, without copying or converting it."""
    return pa.Array.from_buffers(data_type, len(values), [None, pa.py_buffer(values)])
